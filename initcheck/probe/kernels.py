"""Seeing calls of custom autograd functions, which no function mode does."""

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.autograd import Function

_OWN_APPLY = inspect.getattr_static(Function, "apply")
_watchers: dict[int, Callable[[str, tuple, Any], None]] = {}  # by thread


@contextmanager
def watched(after_call: Callable[[str, tuple, Any], None]) -> Iterator[None]:
    """`after_call` gets the name, arguments and result of each call in this thread. An earlier alias escapes it."""
    _watchers[threading.get_ident()] = after_call
    Function.apply = classmethod(_apply)
    try:
        yield
    finally:
        _watchers.pop(threading.get_ident(), None)
        if not _watchers:
            Function.apply = _OWN_APPLY


def _apply(function: type, /, *args: Any, **kwargs: Any) -> Any:
    result = _OWN_APPLY.__get__(None, function)(*args, **kwargs)
    if after_call := _watchers.get(threading.get_ident()):
        after_call(f"{function.__name__}.apply", args, result)
    return result
