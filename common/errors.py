"""Mistakes that the user can mend, reported in a line or two instead of a traceback."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

_FROM_USERS_CODE = "This error was raised in the environment's own code."


class UserError(ValueError):
    """Wrong input. The message names the cause and the remedy."""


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


@contextmanager
def users_code() -> Iterator[None]:
    """Goes around calls of a user's environment, so that its errors keep their traceback. Also a decorator."""
    try:
        yield
    except OSError as error:  # any other kind keeps it anyway
        if not is_from_users_code(error):
            error.add_note(_FROM_USERS_CODE)
        raise


def is_from_users_code(error: BaseException) -> bool:
    return _FROM_USERS_CODE in getattr(error, "__notes__", ())
