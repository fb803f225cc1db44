"""The errors that initcheck raises on purpose."""

from collections.abc import Iterable
from difflib import get_close_matches


class InitcheckError(Exception):
    """Something could not be checked. The message names the cause."""


class InitializationError(AssertionError):
    """A rule failed. Raised by `Report.raise_on_failure`."""


def nearest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the closest known name, or lists them when they are few."""
    names = {name.lower(): name for name in known}
    if close := get_close_matches(word.lower(), names, n=1):
        return f" Did you mean {names[close[0]]!r}?"
    return f" Known: {', '.join(names.values())}." if 0 < len(names) <= 30 else ""


def describe(error: BaseException) -> str:
    """One message for any exception, with advice where there is some."""
    if isinstance(error, InitcheckError):
        return str(error)
    if isinstance(error, SystemExit):
        return f"the code called sys.exit({error.code!r})"
    text = f"{type(error).__name__}: {error}".removesuffix(": ")
    if isinstance(error, MemoryError) or any(sign in text for sign in _SHORTAGE):
        return out_of_memory(text.splitlines()[0])
    if "device-side assert" in text:
        return (
            "a GPU kernel hit an assert, now or earlier in this process, and the GPU cannot be used again in it. "
            "Most often a label or an index is out of range: a check on the CPU says which."
        )
    if isinstance(error, ModuleNotFoundError) and error.name:
        package = error.name.partition(".")[0]
        if package in _OPTIONAL:
            return f"{package} is not installed. Install it with: pip install {_OPTIONAL[package]}"
    return text


def out_of_memory(detail: str) -> str:
    return (
        f"out of memory ({detail}). Try a smaller --batch or input, --dtype bfloat16, "
        "or sharding the model with torchrun."
    )


_SHORTAGE = ("out of memory", "can't allocate memory", "Cannot allocate memory")
_SAME_NAME = ("diffusers", "lightning", "matplotlib", "peft", "safetensors", "timm", "torchvision", "transformers")
_OPTIONAL = {name: name for name in _SAME_NAME} | {"hydra": "hydra-core", "omegaconf": "hydra-core"}
