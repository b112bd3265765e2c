"""From a command line, or a call of `Args(...)`, to the value of every flag: the given ones, a saved run's, a preset's.

`script.py [flags]` trains, and `script.py eval [flags]` evaluates.
"""

import dataclasses
import itertools
import json
import os
import shlex
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar, get_args

import tyro

from common import flags, machine, trust
from common.checkpoint import peek_checkpoint, report_edits, saved_settings
from common.errors import UserError, flag, is_from_users_code, require
from common.flags import LOAD_FLAGS, EnvFlags, Inherited, NetworkFlags, RunArgs, TaskFlags, flags_in
from common.messages import make_stderr_forgiving, say
from common.sharing import sharing_cores

_Args = TypeVar("_Args", bound=RunArgs)
_EvalArgs = TypeVar("_EvalArgs")
Values = Mapping[str, Any]  # of flags, by name

# ------------------------------------------------------------------------------------------ presets and saved runs


def with_presets(
    method: str,
    presets: Mapping[str, Values],
    may_change: Iterable[str] = (),
    for_env: Callable[[str, str], Values] = lambda preset, env_id: {},
) -> Callable[[type[_Args]], type[_Args]]:
    """Decorate a script's `Args`, so that `Args(preset=...)` takes that preset's values for all that is not given.

    `method` marks the script's run folders and checkpoints. The flags `may_change` can be changed on --resume.
    `for_env(preset, env_id)` gives the values that an environment adds to a preset.
    """

    def decorate(args_type: Any) -> Any:
        check = args_type.__post_init__

        def preset_for(preset: str, env_id: str | None) -> dict[str, Any]:
            require(preset in presets, f"unknown --preset {preset}: choose from {', '.join(presets)}")
            env_id = env_id or presets[preset].get("env_id", getattr(args_type, "env_id", ""))
            return {**presets[preset], **for_env(preset, env_id)}

        def fill_and_check(args: RunArgs) -> None:
            given = _given(args)
            vars(args).update(preset_for(args.preset, given.get("env_id")) | given)
            if _waits_for_saved_flags(args):
                RunArgs.__post_init__(args)  # each flag by itself; `with_saved_flags` checks them together
            else:
                check(args)

        args_type.method = method
        args_type.may_change = ("checkpoint_every", "keep_every", "track", *may_change)
        args_type.preset_for = staticmethod(preset_for)
        args_type.__post_init__ = fill_and_check
        return args_type

    return decorate


def with_saved_flags(args: _Args) -> _Args:
    """Take the flags that were not given from the run that --resume continues, and from --load-model's checkpoint."""
    given = _given(args)
    if _waits_for_saved_flags(args):
        _say_if_new(given)
    defaults = _defaults(type(args), given)
    return dataclasses.replace(args, **flags.class_defaults(type(args)) | defaults | given)


def _say_if_new(given: Values) -> None:
    """A scheduler's job starts its run by --resume, and so would a mistyped --run-dir."""
    run_dir = given.get("run_dir")
    is_new = run_dir and not any((run_dir / name).exists() for name in ("config.json", "metrics.jsonl", "checkpoints"))
    if given.get("resume") and is_new and machine.is_rank_zero():
        preset = given.get("preset", "paper")
        say(f"There is no run to resume in {run_dir}, so a new one begins, with --preset {preset}.")


def _given(args: RunArgs) -> dict[str, Any]:
    fields = (field for field in dataclasses.fields(args) if field.name in vars(args)["_given"])
    return {field.name: flags.converted(field, getattr(args, field.name)) for field in fields}


def _waits_for_saved_flags(args: RunArgs) -> bool:
    names_a_file = args.resume or any(getattr(args, name, None) for name in LOAD_FLAGS)
    return names_a_file and not _given(args).keys() >= flags.class_defaults(type(args)).keys()


def _defaults(args_type: type[RunArgs], given: Values) -> dict[str, Any]:
    """What the preset and the saved runs put in the place of the class's defaults."""
    loaded = _loaded_flags(args_type, given)
    preset = args_type.preset_for(given.get("preset", "paper"), (loaded | dict(given)).get("env_id"))
    resumes = given.get("resume") and given.get("run_dir") is not None
    run_dir = Path(given["run_dir"]) if resumes else None
    resumed = saved_settings(run_dir, args_type.method) if run_dir else {}
    saved = loaded | flags.without_launch_flags(args_type, resumed)

    values = flags.class_defaults(args_type) | preset | saved | dict(given)
    env_id = values.get("env_id")
    env_kwargs = flags.json_object("env_kwargs", values.get("env_kwargs"))
    if "env_id" in given or "env_id" not in saved:
        trust.remember_env_id(env_id)
    if "env_kwargs" in given or "env_kwargs" not in saved:
        trust.remember_env_kwargs(env_id, env_kwargs)
    trust.require_typed(env_id, env_kwargs)
    if run_dir:
        _check_resumed(args_type, run_dir, resumed)
    return preset | saved


def _loaded_flags(args_type: type[RunArgs], given: Values) -> dict[str, Any]:
    loaded: dict[str, Any] = {}
    for option in LOAD_FLAGS:
        checkpoint = peek_checkpoint(Path(given[option])) if given.get(option) else None
        if checkpoint is None or checkpoint.method != args_type.method:
            continue  # a file that cannot be used is refused when its weights are needed
        saved = checkpoint.settings
        groups: list[Any] = [NetworkFlags, Inherited]
        if given.get("env_id") in (None, saved.get("env_id")):
            groups.append(EnvFlags)
            if saved.get("env_id") != getattr(args_type, "env_id", None):
                groups.append(TaskFlags)
        names = [name for group in groups for name in flags_in(args_type, group, option)]
        loaded |= {name: saved[name] for name in names if name in saved}
    return loaded


def _check_resumed(args_type: type[RunArgs], run_dir: Path, settings: Values) -> None:
    if not settings:
        begun = (run_dir / "metrics.jsonl").exists() or (run_dir / "checkpoints").exists()
        require(not begun, f"{run_dir} has no config.json: restore it, or choose another --run-dir")
        return
    try:
        args_type.from_settings(settings)
    except (ValueError, TypeError) as error:
        raise UserError(f"cannot resume with the settings in {run_dir / 'config.json'}: {error}") from None
    report_edits(run_dir)


def check_against_source(args: RunArgs, source: Path, settings: Values) -> None:
    """Refuse flags that contradict the `settings` of the checkpoint that the run starts from. Name another task."""
    ours = args.to_settings()
    theirs = ours | dict(settings)
    changed = {name for name in ours if ours[name] != theirs[name]} - set(flags.idle_flags(args.flag_needs))
    for option in (option for option in LOAD_FLAGS if getattr(args, option, None) == source):
        for name in flags_in(type(args), NetworkFlags, option):
            require(
                name not in changed or args.load_partly,
                f"{flag(name)} is {ours[name]}, but {flag(option)} {source} has {theirs[name]}: drop the flag",
            )
        task = [name for name in flags_in(type(args), TaskFlags, option) if name in changed]
        if task:
            differences = "; ".join(f"{flag(name)} {ours[name]}, not {theirs[name]}" for name in task)
            say(f"note: the task differs from that of {source}: {differences}")


# --------------------------------------------------------------------------------------------------- command line


def prepare(module_name: str, extra: str | None = None) -> None:
    """For a script that runs as a command, before it imports its framework. `extra` is pip's name for its packages."""
    if module_name != "__main__":
        return
    machine.collect_garbage_seldom()
    machine.fit_thread_pools_to_quota()
    missing = [package for package in ("numba", "torch") if extra and not find_spec(package)]
    requirements = Path(__file__).parents[1] / "requirements.txt"
    source = f"-r {shlex.quote(str(requirements))}" if requirements.exists() else f'"plainrl[{extra}]"'
    with without_traceback():
        require(not missing, f"this method needs {', '.join(missing)}: pip install {source}")


def run_command(
    args_type: type[_Args],
    train: Callable[[_Args], object],
    eval_args_type: type[_EvalArgs],
    evaluate: Callable[[_EvalArgs], Values],
    failed: Callable[[Values], bool] = lambda _: False,
) -> None:
    """A script's `main`: run the verb on the command line, and report wrong input without a traceback.

    An evaluation whose result has `failed` prints it all the same, and exits with status 3.
    """
    machine.reuse_freed_memory()
    # Python's own handler would wait for a compiler to return. Outside the training loop, which installs
    # its own handler, there is nothing to save.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    words = sys.argv[1:]
    args: Any
    with without_traceback(), flags.typed_on_command_line(words):
        if words[:1] == ["eval"]:
            args = tyro.cli(eval_args_type, args=words[1:], prog=f"{sys.argv[0]} eval")
        else:
            args = parse_train_args(args_type, words)
        flags.note_idle_flags(args.flag_needs)
        with redirect_stdout(sys.stderr):  # whatever a library prints, stdout holds the JSON alone
            if isinstance(args, args_type):
                train(args)
                return
            with sharing_cores():
                result = evaluate(args)
        print(_strict_json(result), flush=True)
    if failed(result):
        sys.exit(3)


@dataclass
class _Sources:
    """The flags that decide the defaults of all the others."""

    preset: str | None = None
    run_dir: Path | None = None
    resume: bool = False
    env_id: str | None = None
    env_kwargs: str | None = None
    load_model: Path | None = None
    load_vision: Path | None = None
    load_memory: Path | None = None


def parse_train_args(args_type: type[_Args], words: Sequence[str]) -> _Args:
    sources, _ = tyro.cli(_Sources, args=words, return_unknown_args=True, add_help=False)
    given = {name: value for name, value in vars(sources).items() if value is not None}
    _say_if_new(given)
    values = _defaults(args_type, given)
    defaults = object.__new__(args_type)  # unchecked: they may be valid only together with the other flags
    for field in dataclasses.fields(args_type):
        if field.name in values:
            vars(defaults)[field.name] = flags.converted(field, values[field.name])
        elif field.default_factory is not dataclasses.MISSING:
            vars(defaults)[field.name] = field.default_factory()
    return tyro.cli(args_type, args=words, default=defaults)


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


def _strict_json(result: Values) -> str:
    try:
        return json.dumps(result, allow_nan=False)
    except ValueError:
        raise UserError(f"the result is not finite: check the rewards and inputs behind {json.dumps(result)}") from None


def command_with_lower_learning_rates(args: RunArgs, run_dir: Path) -> str:
    """For a new run like this one. Each learning rate is its preset's or a tenth of its own, if that is lower."""
    settings = args.to_settings() | {"resume": False}
    usual = dict.fromkeys(settings) | flags.class_defaults(type(args)) | _defaults(type(args), settings)
    usual["preset"] = "paper"
    for name, rate in settings.items():
        if name.endswith("learning_rate") and rate:
            settings[name] = float(f"{min(rate / 10, usual[name] or rate):.3g}")
    folders = (Path(f"{run_dir.absolute()}-{number}") for number in itertools.count(2))
    settings["run_dir"] = str(next(folder for folder in folders if not folder.exists()))
    words = [sys.executable, getattr(sys.modules[type(args).__module__], "__file__", sys.argv[0])]
    hidden = [field.name for field in dataclasses.fields(args) if tyro.conf.Suppress in get_args(field.type)]
    for name, value in settings.items():
        if name not in hidden and _words(name, value) != _words(name, usual[name]):
            words += _words(name, value)
    return shlex.join(words)


def _words(name: str, value: Any) -> list[str]:
    if isinstance(value, bool):
        return [flag(name if value else f"no_{name}")]
    return [flag(name), *map(str, value if isinstance(value, list | tuple) else [value])]
