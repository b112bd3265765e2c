"""Mistakes that the user can mend, reported in a line or two instead of a traceback."""

import importlib
from types import ModuleType


class UserError(ValueError):
    """Wrong input. The message names the cause and the cure."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def flag(name: str) -> str:
    """The command-line spelling of a field name."""
    return "--" + name.replace("_", "-")


def import_optional(package: str, needed_for: str) -> ModuleType:
    """Import a package that the base install lacks."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise UserError(f"{needed_for} needs the optional package {package} ({error}): pip install {package}") from None
