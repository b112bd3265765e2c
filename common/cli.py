"""The command line of every script: `script.py [flags]` trains and `script.py eval [flags]` evaluates."""

import json
import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import tyro

from common.errors import UserError
from common.settings import RunArgs

_Args = TypeVar("_Args", bound=RunArgs)
_EvalArgs = TypeVar("_EvalArgs")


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
    # Python's own handler would wait for a compiler to return. Outside the training loop, which installs
    # its own handler, there is nothing to save.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    words = sys.argv[1:]
    try:
        if words[:1] == ["eval"]:
            eval_args = tyro.cli(eval_args_type, args=words[1:], prog=f"{sys.argv[0]} eval")
            with redirect_stdout(sys.stderr):  # whatever a library prints, stdout holds the JSON alone
                result = evaluate(eval_args)
            print(json.dumps(result))
            if failed(result):
                sys.exit(3)
        else:
            train(parse_train_args(args_type, words))
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)
