"""Command lines that a message offers to the user."""

import itertools
import shlex
import sys
from pathlib import Path
from typing import Any

from common.errors import flag
from common.flags import RunArgs


def with_lower_learning_rates(args: RunArgs, run_dir: Path) -> str:
    """A command for a new run like this one. Each learning rate is its preset's or a tenth of its own, if lower."""
    settings = args.to_settings()
    usual = {name: getattr(type(args), name, None) for name in settings} | args._defaults(settings | {"resume": False})
    for name, rate in settings.items():
        if name.endswith("learning_rate") and rate:
            settings[name] = float(f"{min(rate / 10, usual[name] or rate):.3g}")
    folders = (Path(f"{run_dir.absolute()}-{number}") for number in itertools.count(2))
    settings |= {"run_dir": str(next(folder for folder in folders if not folder.exists())), "resume": False}
    usual["preset"] = "paper"
    script = getattr(sys.modules[type(args).__module__], "__file__", sys.argv[0])
    words = [sys.executable, script]
    for name, value in settings.items():
        if _words(name, value) != _words(name, usual[name]):
            words += _words(name, value)
    return shlex.join(words)


def _words(name: str, value: Any) -> list[str]:
    if isinstance(value, bool):
        return [flag(name if value else f"no_{name}")]
    return [flag(name), *map(str, value if isinstance(value, list | tuple) else [value])]
