"""The command line of every script: `script.py [flags]` trains and `script.py eval [flags]` evaluates."""

import json
import shlex
import signal
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

import tyro

from common.errors import UserError, require
from common.settings import RunArgs

_Args = TypeVar("_Args", bound=RunArgs)
_EvalArgs = TypeVar("_EvalArgs")

_EXTRAS = {  # what a script imports before anything else; its other packages are named when a flag needs them
    "mapf": ("numba", "torch"),
    "meta-rl": ("numba", "torch"),
    "pct": ("numba", "torch"),
    "world-models": ("numba", "torch"),
}


@dataclass
class _Source:
    """The flags that decide the defaults of all the others."""

    preset: str | None = None
    run_dir: Path | None = None
    resume: bool = False


def parse_train_args(args_type: type[_Args], words: Sequence[str]) -> _Args:
    source, _ = tyro.cli(_Source, args=words, return_unknown_args=True, add_help=False)
    defaults = args_type(**{name: value for name, value in vars(source).items() if value is not None})
    return tyro.cli(args_type, args=words, default=defaults)


def require_extra(extra: str) -> None:
    """Exit with the install line if a method's packages are missing."""
    missing = [package for package in _EXTRAS[extra] if not find_spec(package)]
    requirements = Path(__file__).parents[1] / f"requirements-{extra}.txt"
    source = f"-r {shlex.quote(str(requirements))}" if requirements.exists() else f'"plainrl[{extra}]"'
    with without_traceback():
        require(not missing, f"this method needs {', '.join(missing)}: pip install {source}")


def check_command_line(args_type: type[RunArgs], eval_args_type: type) -> None:
    """Exit if the command line asks for help or is wrong."""
    with without_traceback():
        _parse(args_type, eval_args_type)


def _parse(args_type: type[RunArgs], eval_args_type: type) -> Any:
    # Python's own handler would wait for a compiler to return. Outside the training loop, which installs
    # its own handler, there is nothing to save.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    words = sys.argv[1:]
    if words[:1] == ["eval"]:
        return tyro.cli(eval_args_type, args=words[1:], prog=f"{sys.argv[0]} eval")
    return parse_train_args(args_type, words)


@contextmanager
def without_traceback() -> Iterator[None]:
    try:
        yield
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)


def run_command(
    args_type: type[_Args],
    train: Callable[[_Args], object],
    eval_args_type: type[_EvalArgs],
    evaluate: Callable[[_EvalArgs], Mapping[str, Any]],
    failed: Callable[[Mapping[str, Any]], bool] = lambda _: False,
) -> None:
    """Run the verb on the command line, and report wrong input without a traceback.

    An evaluation whose result has `failed` prints it all the same, and exits with status 3.
    """
    with without_traceback():
        args = _parse(args_type, eval_args_type)
        if isinstance(args, args_type):
            train(args)
            return
        with redirect_stdout(sys.stderr):  # whatever a library prints, stdout holds the JSON alone
            result = evaluate(args)
        print(json.dumps(result))
    if failed(result):
        sys.exit(3)
