"""The `data` commands. Each is imported on first use, because some need torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from buzzasr.data.alignment import align
    from buzzasr.data.conversion import convert
    from buzzasr.data.preparing import prepare
    from buzzasr.reports.check_report import check

__all__ = ["align", "check", "convert", "prepare"]

# No submodule may have one of these names: importing it would replace the function.
_MODULE_BY_FUNCTION = {
    "align": "data.alignment",
    "check": "reports.check_report",
    "convert": "data.conversion",
    "prepare": "data.preparing",
}


def __getattr__(name: str) -> Any:
    if name in _MODULE_BY_FUNCTION:
        return getattr(import_module(f"buzzasr.{_MODULE_BY_FUNCTION[name]}"), name)
    raise AttributeError(f"module 'buzzasr.data' has no attribute {name!r}")
