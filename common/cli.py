"""The command line of every script: `script.py [flags]` trains and `script.py eval [flags]` evaluates."""

import ast
import json
import os
import shlex
import signal
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

import tyro

from common import machine
from common.errors import UserError, is_from_users_code, require
from common.flags import RunArgs, note_idle_flags, typed_on_command_line
from common.messages import make_stderr_forgiving, say

__all__ = ["answer_help_early", "parse_train_args", "require_extra", "run_command", "without_traceback"]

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
    env_id: str | None = None
    load_model: Path | None = None
    load_vision: Path | None = None
    load_memory: Path | None = None


def parse_train_args(args_type: type[_Args], words: Sequence[str]) -> _Args:
    source, _ = tyro.cli(_Source, args=words, return_unknown_args=True, add_help=False)
    given = {name: value for name, value in vars(source).items() if value is not None}
    return tyro.cli(args_type, args=words, default=args_type._unchecked_defaults(given))


def parse_command_line(args_type: type[RunArgs], eval_args_type: type) -> Any:
    # Python's own handler would wait for a compiler to return. Outside the training loop, which installs
    # its own handler, there is nothing to save.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    words = sys.argv[1:]
    if words[:1] == ["eval"]:
        return tyro.cli(eval_args_type, args=words[1:], prog=f"{sys.argv[0]} eval")
    return parse_train_args(args_type, words)


def require_extra(extra: str) -> None:
    """Exit with the install line if a method's packages are missing."""
    missing = [package for package in _EXTRAS[extra] if not find_spec(package)]
    requirements = Path(__file__).parents[1] / f"requirements-{extra}.txt"
    source = f"-r {shlex.quote(str(requirements))}" if requirements.exists() else f'"plainrl[{extra}]"'
    with without_traceback():
        require(not missing, f"this method needs {', '.join(missing)}: pip install {source}")


def answer_help_early(script: dict[str, Any], extra: str | None = None) -> None:
    """Answer --help, a wrong flag or a missing `extra` before the script imports its framework, which takes seconds.

    Give it the script's `globals()`. It runs the script's text as far as `Args` and `EvalArgs`, with only the imports
    that this part uses. It is only a shortcut: a script works the same without it.
    """
    if script["__name__"] != "__main__":
        return
    machine.collect_garbage_seldom()
    machine.fit_thread_pools_to_quota()
    if extra:
        require_extra(extra)
    path = Path(script["__file__"])
    namespace = dict(script)
    with suppress(NameError, KeyError), without_traceback():  # flags that need the rest of the script are checked there
        exec(compile(_flag_definitions(ast.parse(path.read_bytes())), path, "exec"), namespace)
        parse_command_line(namespace["Args"], namespace["EvalArgs"])


def _flag_definitions(script: ast.Module) -> ast.Module:
    """The statements up to the last class of flags, less the call of `answer_help_early` and unused imports."""
    ends = [end for end, node in enumerate(script.body, 1) if getattr(node, "name", "") in ("Args", "EvalArgs")]
    head = [node for node in script.body[: max(ends, default=0)] if answer_help_early.__name__ not in _names_in(node)]
    used = {name for node in head for name in _names_in(node)}

    def is_needed(node: ast.stmt) -> bool:
        if not isinstance(node, ast.Import | ast.ImportFrom) or getattr(node, "module", "") == "__future__":
            return True
        return any((alias.asname or alias.name).partition(".")[0] in used for alias in node.names)

    return ast.Module(list(filter(is_needed, head)), type_ignores=[])


def _names_in(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


@contextmanager
def without_traceback() -> Iterator[None]:
    make_stderr_forgiving()
    try:
        yield
    except (UserError, OSError) as error:
        if is_from_users_code(error):
            raise
        if isinstance(error, BrokenPipeError):  # as in `--help | head`: the reader has what it wanted
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python's flush at exit would complain
            sys.exit(1)
        say(f"error: {str(error) or repr(error)}")
        sys.exit(2 if isinstance(error, UserError) else 1)


def run_command(
    args_type: type[_Args],
    train: Callable[[_Args], object],
    eval_args_type: type[_EvalArgs],
    evaluate: Callable[[_EvalArgs], Mapping[str, Any]],
    failed: Callable[[Mapping[str, Any]], bool] = lambda _: False,
) -> None:
    """A script's `main`: run the verb on the command line, and report wrong input without a traceback.

    An evaluation whose result has `failed` prints it all the same, and exits with status 3.
    """
    machine.reuse_freed_memory()
    with without_traceback(), typed_on_command_line(sys.argv[1:]):
        args = parse_command_line(args_type, eval_args_type)
        note_idle_flags(getattr(args, "flag_needs", ()))
        with redirect_stdout(sys.stderr):  # whatever a library prints, stdout holds the JSON alone
            if isinstance(args, args_type):
                train(args)
                return
            result = evaluate(args)
        print(_strict_json(result), flush=True)
    if failed(result):
        sys.exit(3)


def _strict_json(result: Mapping[str, Any]) -> str:
    try:
        return json.dumps(result, allow_nan=False)
    except ValueError:
        raise UserError(f"the result is not finite: check the rewards and inputs behind {json.dumps(result)}") from None
