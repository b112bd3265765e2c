"""The types of flags, the flags that every script has, and the groups by which a script says where values come from."""

import dataclasses
import inspect
import json
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self, TypeVar, get_args, get_origin

import numpy as np
import tyro

from common import machine, trust
from common.errors import UserError, flag, require
from common.messages import say

# ---------------------------------------------------------------------------------------------------------- types


@dataclass(frozen=True)
class Range:
    """A flag's limits, both included: `Annotated[float, Range(-1, 1)]`. None passes; infinity and NaN do not."""

    low: float
    high: float = math.inf

    def check(self, name: str, value: float | None) -> None:
        fits = value is None or (self.low <= value <= self.high and abs(value) != math.inf)
        wanted = f"at least {self.low}" if self.high == math.inf else f"between {self.low} and {self.high}"
        require(fits, f"{flag(name)} must be {wanted}, not {value}")


def _parse_integer(words: list[str]) -> int:
    try:
        number = Decimal(words[0])
        if abs(number) < 10**18 and number == int(number):
            return int(number)
    except InvalidOperation:
        pass
    raise ValueError(f"{words[0]} is not a whole number below 1e18")


_ACCEPTS_1E9 = tyro.constructors.PrimitiveConstructorSpec(
    nargs=1,
    metavar="INT",
    instance_from_str=_parse_integer,
    is_instance=lambda value: isinstance(value, int),
    str_from_instance=lambda value: [str(value)],
)

Count = Annotated[int, _ACCEPTS_1E9, Range(1)]
Whole = Annotated[int, _ACCEPTS_1E9, Range(0)]
Size = Annotated[int, _ACCEPTS_1E9, Range(1, 8192)]  # of a network: widths, heads, layers
Steps = Annotated[int, _ACCEPTS_1E9]  # a budget, which each script holds against the size of an iteration
Seed = Annotated[int, Range(0, 2**32 - 1)]
Fraction = Annotated[float, Range(0, 1)]
Positive = Annotated[float, Range(1e-30, 1e30)]
NonNegative = Annotated[float, Range(0, 1e30)]
Device = Literal["auto", "cpu", "gpu", "tpu"]
JsonObject = Annotated[str | None, "JSON object"]  # in Python it may be a dict


def check_fields(args: Any) -> None:
    """Give each field of a dataclass the form that the command line would, and hold it to its `Range` or `Literal`."""
    for field in dataclasses.fields(args):
        value = converted(field, getattr(args, field.name))
        object.__setattr__(args, field.name, value)
        items = value if isinstance(value, tuple) else [value]
        kinds = _parts(field.type)
        choices = [choice for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]
        if choices and not (value is None and NoneType in kinds):
            known = all(item in choices for item in items)
            require(known, f"unknown {flag(field.name)} {value}: choose from {', '.join(map(str, choices))}")
        for limits in (kind for kind in kinds if isinstance(kind, Range)):
            for item in items:
                limits.check(field.name, item)


def converted(field: dataclasses.Field, value: Any) -> Any:
    """A value from Python or JSON, as the command line would have given it."""
    kinds = _parts(field.type)
    if "JSON object" in kinds:
        return json_object(field.name, value)
    if field.name == "env_id" and callable(value):
        module, name = getattr(value, "__module__", ""), getattr(value, "__qualname__", "")
        is_found = getattr(sys.modules.get(module), name, None) is value
        require(is_found, f"env_id={value!r} has no name to be saved by: define it at the top level of a module")
        return f"{module}:{name}"
    if isinstance(value, np.generic):  # which JSON would hold as text
        value = value.item()
    if isinstance(value, float) and int in kinds and float not in kinds:  # such as 1e9
        require(value.is_integer(), f"{flag(field.name)} must be a whole number, not {value}")
        return int(value)
    if isinstance(value, list):
        return tuple(value)
    if isinstance(value, str) and Path in kinds:
        return Path(value)
    return value


def json_object(name: str, value: Any) -> str | None:
    """One spelling of a JSON object, or None for an empty one."""
    example = """'{"length": 10}'"""
    try:
        parsed = json.loads(value) if isinstance(value, str) else {} if value is None else value
        require(isinstance(parsed, Mapping), "it is no object")
        return json.dumps(dict(parsed), sort_keys=True) if parsed else None
    except (ValueError, TypeError) as error:
        raise UserError(f"{flag(name)} {value} must be a JSON object such as {example} ({error})") from None


def _parts(kind: Any) -> list[Any]:
    """An annotation and all that is nested in it."""
    return [kind, *(part for inner in get_args(kind) for part in _parts(inner))]


def _could_be_saved(field: dataclasses.Field, value: Any) -> bool:
    """False for text, a number or null in a field whose plain type has no such value."""
    kinds = _parts(field.type)
    numeric = any(kind in kinds for kind in (bool, int, float))
    textual = any(kind in kinds for kind in (str, Path))
    if value is None:
        return field.default is None or NoneType in kinds or not (numeric or textual)
    if isinstance(value, str):
        return textual or not numeric
    return numeric or not textual or not isinstance(value, int | float)


def require_multiple(args: object, whole: str, part: str) -> None:
    total = getattr(args, whole)
    divisor = getattr(args, part)
    require(total % divisor == 0, f"{flag(whole)} {total} must be a multiple of {flag(part)} {divisor}: change either")


# --------------------------------------------------------------------------------------------------------- groups


LOAD_FLAGS = ("load_vision", "load_memory", "load_model")  # each names a checkpoint to start from


class Group:
    """A dataclass that derives from one of the four groups below, and not from `RunArgs`, puts its flags into it."""

    loaded_by: ClassVar[tuple[str, ...]] = ("load_model",)  # the flags that name the checkpoint


class NetworkFlags(Group):
    """--load-model takes these from its checkpoint, and refuses another value."""


class EnvFlags(Group):
    """--load-model takes these from its checkpoint, unless they are given or --env-id is another."""


class TaskFlags(Group):
    """These come from the preset, with a notice if --load-model's differ. Off the default --env-id, like `EnvFlags`."""


class LaunchFlags(Group):
    """These belong to one launch, and are never taken from a saved run."""


_Value = TypeVar("_Value")
Inherited = Annotated[_Value, "inherited"]  # one flag that --load-model takes from its checkpoint, unless it is given


def flags_in(args_type: Any, group: Any, loaded_by: str | None = None) -> list[str]:
    """The flags of a `Group`, or the `Inherited` ones. With `loaded_by`, only those that this flag loads."""
    groups = [base for base in args_type.__mro__ if issubclass(base, Group) and not issubclass(base, RunArgs)]
    owners = {name: base for base in reversed(groups) for name in inspect.get_annotations(base)}
    names = []
    for field in dataclasses.fields(args_type):
        owner = owners.get(field.name, Group)
        is_inherited = "inherited" in _parts(field.type)
        belongs = is_inherited if group is Inherited else issubclass(owner, group) and not is_inherited
        if belongs and loaded_by in (None, *owner.loaded_by):
            names.append(field.name)
    return names


# ----------------------------------------------------------------------------------------------------- idle flags


class Needs(NamedTuple):
    """`Needs("--two-hot", args.two_hot, "num_bins value_range")`: those flags have no effect without it."""

    what: str
    is_met: object
    flags: str


_typed: ContextVar[Sequence[str]] = ContextVar("typed", default=())


@contextmanager
def typed_on_command_line(words: Sequence[str]) -> Iterator[None]:
    token = _typed.set([word.partition("=")[0].replace("_", "-") for word in words])
    try:
        yield
    finally:
        _typed.reset(token)


def times_typed(name: str) -> int:
    return _typed.get().count(flag(name))


def idle_flags(needs: Iterable[Needs]) -> dict[str, str]:
    """Each flag that has no effect, and the first thing that it lacks."""
    return {name: need.what for need in reversed(list(needs)) if not need.is_met for name in need.flags.split()}


def note_idle_flags(needs: Iterable[Needs]) -> None:
    """Name the flags that were typed in vain. A call from Python types none, and so hears nothing."""
    for name, what in idle_flags(needs).items():
        for spelling in (name, f"no_{name}"):
            if times_typed(spelling) and machine.is_rank_zero():
                say(f"warning: {flag(spelling)} has no effect without {what}")


# --------------------------------------------------------------------------------------------------- shared flags


@dataclass(frozen=True, kw_only=True)
class Flags:
    """A dataclass whose fields are checked against their types."""

    def __post_init__(self) -> None:
        check_fields(self)

    @property
    def flag_needs(self) -> list[Needs]:
        """The flags that have an effect only together with others."""
        return []


@dataclass(frozen=True, kw_only=True)
class EvalFlags(Flags):
    """Base of a script's `EvalArgs`."""

    other_script: bool = False
    """score a run that a script of another name trained, with this script's code"""


@dataclass(frozen=True, kw_only=True)
class RunArgs(Flags):
    """Base of a script's `Args`. A given value outranks the resumed run's, then --load-model's, then the preset's."""

    preset: str = "paper"
    """named defaults, which other flags override: paper (the original's), cpu (two cores) or smoke (seconds)"""
    seed: Seed = 0
    """seed of every random draw"""
    device: Device = "auto"
    """kind of device to train on; auto takes a CUDA GPU (in JAX, also a TPU), or else the CPU, also on a Mac"""
    run_dir: Path | None = None
    """folder for logs and checkpoints; by default a new one under runs/"""
    resume: bool = False
    """continue the run in --run-dir with its own settings, or start it if there is none"""
    load_model: Path | None = None
    """start from the weights of this checkpoint or run folder, which also sets the network's flags"""
    load_partly: bool = False
    """take from --load-model only the weights that fit, as for a network with one more layer, and name the rest"""
    max_minutes: NonNegative | None = None
    """stop resumably this long after the launch, once an iteration is done"""
    checkpoint_every: Count | None = None
    """iterations between checkpoints, or None to pace them by the clock; one is also written whenever the run stops"""
    keep_every: Whole = 0
    """iterations between checkpoints that are kept under their step number; 0 keeps none"""
    track: bool = False
    """mirror the metrics to Weights & Biases"""

    # `cli.with_presets` sets these.
    method: ClassVar[str]
    may_change: ClassVar[tuple[str, ...]]
    preset_for: ClassVar[Callable[[str, str | None], dict[str, Any]]]

    def __new__(cls, **given: Any) -> Self:
        args = super().__new__(cls)
        vars(args)["_given"] = frozenset(given)  # the other fields take the values of a preset or a saved run
        return args

    def __post_init__(self) -> None:
        super().__post_init__()
        loads = any(getattr(self, name, None) for name in LOAD_FLAGS)
        require(loads or not self.load_partly or self.resume, "--load-partly needs --load-model")
        require(self.run_dir is not None or not self.resume, "--resume needs --run-dir, the folder of the run")

    def to_settings(self) -> dict[str, Any]:
        """The arguments as JSON values."""
        return json.loads(json.dumps(dataclasses.asdict(self), default=str))

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any], **changes: Any) -> Self:
        """The arguments that a file holds, less those of its launch. It may be a stranger's: see `common.trust`."""
        fields = {field.name: field for field in dataclasses.fields(cls)}
        unknown = sorted(map(flag, settings.keys() - fields.keys()))
        require(not unknown, f"this script lacks the saved run's {', '.join(unknown)}: use the script that made it")
        for name, value in settings.items():
            is_usable = name in changes or isinstance(value, dict) or _could_be_saved(fields[name], value)
            require(is_usable, f"the saved {flag(name)} is {json.dumps(value, default=str)}, which is of another type")
        values = without_launch_flags(cls, settings) | changes
        trust.require_typed(values.get("env_id"), json_object("env_kwargs", values.get("env_kwargs")))
        preset = cls.preset_for(values.get("preset", "paper"), values.get("env_id"))
        return cls(**class_defaults(cls) | preset | values)


def class_defaults(args_type: type[RunArgs]) -> dict[str, Any]:
    fields = dataclasses.fields(args_type)
    return {field.name: field.default for field in fields if field.default is not dataclasses.MISSING}


def without_launch_flags(args_type: type[RunArgs], settings: Mapping[str, Any]) -> dict[str, Any]:
    of_launch = ["run_dir", "resume", "device", "max_minutes", *flags_in(args_type, LaunchFlags)]
    return {name: value for name, value in settings.items() if name not in of_launch}
