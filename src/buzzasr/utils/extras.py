"""Check for optional dependencies."""

from importlib.util import find_spec

from buzzasr.errors import BuzzError

FULL_INSTALL_HINT = "In buzzasr's clone, run `python3 install.py` without --without-torch."


def format_install_hint(extra: str) -> str:
    return f"In buzzasr's clone, run: pip install '.[{extra}]'"


def require_extra(extra: str, *modules: str) -> None:
    """Raise `BuzzError` with the install command of `extra` if any of `modules` is not installed."""
    if missing := [module for module in modules if not find_spec(module)]:
        raise BuzzError(f"This command needs {', '.join(missing)}. {format_install_hint(extra)}")


def require_torch(subject: str) -> None:
    """Raise `BuzzError` in an installation without torch. `subject` starts the message."""
    if not find_spec("torch"):
        raise BuzzError(f"{subject} needs torch. {FULL_INSTALL_HINT}")
