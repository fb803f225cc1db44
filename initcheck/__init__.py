"""Says before any training whether a PyTorch model's initialization is sound, and how to repair it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from initcheck.api import build, check, fix
    from initcheck.errors import InitcheckError, InitializationError
    from initcheck.findings import Finding
    from initcheck.repair.recipe import Recipe
    from initcheck.report.report import Report

__all__ = ["Finding", "InitcheckError", "InitializationError", "Recipe", "Report", "build", "check", "fix"]
_HOMES = {
    "build": "api", "check": "api", "fix": "api", "InitcheckError": "errors", "InitializationError": "errors",
    "Finding": "findings", "Recipe": "repair.recipe", "Report": "report.report",
}  # fmt: skip


def __getattr__(name: str) -> Any:
    """Imports on first use, so that `initcheck --help` never waits for torch."""
    if name not in _HOMES:
        raise AttributeError(f"module 'initcheck' has no attribute {name!r}")
    return getattr(import_module(f"initcheck.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
