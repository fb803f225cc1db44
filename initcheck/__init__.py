"""Says before any training whether a PyTorch model's initialization is sound, and how to repair it."""

# Lazy, so that `initcheck --help` never waits for torch.
lazy from initcheck.api import build, check, fix
lazy from initcheck.errors import InitcheckError, InitializationError
lazy from initcheck.findings import Finding
lazy from initcheck.repair.recipe import Recipe
lazy from initcheck.report.report import Report

__all__ = ["Finding", "InitcheckError", "InitializationError", "Recipe", "Report", "build", "check", "fix"]
