"""The flags that every script shares, their checks, and where a flag that was not given gets its value."""

import dataclasses
import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, ClassVar, Literal, Self, get_args, get_origin

import numpy as np
import tyro

from common.checkpoint import check_origin, peek_checkpoint
from common.errors import UserError, flag, require
from common.flags import Needs, idle_flags
from common.messages import say
from common.run_config import read_config, report_edits

__all__ = [
    "Count",
    "Device",
    "Inherited",
    "JsonObject",
    "Range",
    "RunArgs",
    "Seed",
    "check_fields",
    "require_multiple",
    "require_unchanged",
    "saved_settings",
]


@dataclass(frozen=True)
class Range:
    """A flag's limits, both included: `gamma: Annotated[float, Range(0, 1)]`. None passes; infinity and NaN do not."""

    low: float
    high: float = math.inf

    def check(self, name: str, value: float | None) -> None:
        fits = value is None or (self.low <= value <= self.high and abs(value) != math.inf)
        wanted = f"at least {self.low}" if self.high == math.inf else f"between {self.low} and {self.high}"
        require(fits, f"{flag(name)} must be {wanted}, not {value}")


@dataclass(frozen=True)
class Inherited:
    """The flags whose values a new run takes from the checkpoint that it starts from."""

    architecture: tuple[str, ...]  # another value is refused
    defaults: tuple[str, ...] = ()  # these may be changed
    environment: tuple[str, ...] = ()  # likewise, and they are not taken along to another --env-id
    task: tuple[str, ...] = ()  # from the preset, with a notice; on any but the default --env-id, like `environment`


def _parse_count(words: list[str]) -> int:
    try:
        number = Decimal(words[0])
        if abs(number) < 10**18 and number == int(number):
            return int(number)
    except InvalidOperation:
        pass
    raise ValueError(f"{words[0]} is not a whole number below 1e18")


Count = Annotated[
    int,
    tyro.constructors.PrimitiveConstructorSpec(
        nargs=1,
        metavar="COUNT",
        instance_from_str=_parse_count,
        is_instance=lambda value: isinstance(value, int),
        str_from_instance=lambda value: [str(value)],
    ),
]
"""An int flag that also accepts 1e9."""

Seed = Annotated[int, Range(0, 2**32 - 1)]
JsonObject = Annotated[str | None, "JSON object"]  # `check_fields` gives it one spelling; in Python it may be a dict
Device = Literal["auto", "cpu", "gpu", "tpu"]


def check_fields(args: Any) -> None:
    """Hold each field of a dataclass to its `Range`, or to its `Literal`'s values. A tuple is checked item by item."""
    for field in dataclasses.fields(args):
        value = getattr(args, field.name)
        if field.type == JsonObject:
            object.__setattr__(args, field.name, _json_object(field.name, value))
        items = value if isinstance(value, tuple | list) else [value]
        kinds = _parts(field.type)
        choices = [choice for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]
        if choices and not (value is None and NoneType in kinds):
            known = all(item in choices for item in items)
            require(known, f"unknown {flag(field.name)} {value}: choose from {', '.join(map(str, choices))}")
        for limits in (kind for kind in kinds if isinstance(kind, Range)):
            for item in items:
                limits.check(field.name, item)


def _parts(kind: Any) -> list[Any]:
    """An annotation and all that is nested in it."""
    return [kind, *(part for inner in get_args(kind) for part in _parts(inner))]


def require_multiple(args: object, whole: str, part: str) -> None:
    total = getattr(args, whole)
    divisor = getattr(args, part)
    require(total % divisor == 0, f"{flag(whole)} {total} must be a multiple of {flag(part)} {divisor}: change either")


def require_unchanged(args: "RunArgs", names: Iterable[str], reason: str) -> None:
    """Refuse flags that would be ignored, for this `reason`, unless they have their preset's or an inherited value."""
    source = getattr(args, "load_model", None)
    loaded = args._settings_in(source)
    if source and not loaded:  # the file is gone, so that inherited values cannot be told from given ones
        return
    for name in names:
        usual = args.presets[args.preset].get(name, getattr(type(args), name))
        require(
            getattr(args, name) in (usual, loaded.get(name, usual)), f"{flag(name)} has no effect {reason}: drop it"
        )


def _json_object(name: str, value: Any) -> str | None:
    example = """'{"length": 10}'"""
    try:
        parsed = json.loads(value) if isinstance(value, str) else {} if value is None else value
        require(isinstance(parsed, Mapping), "it is no object")
        return json.dumps(dict(parsed), sort_keys=True) if parsed else None
    except (ValueError, TypeError) as error:
        raise UserError(f"{flag(name)} {value} must be a JSON object such as {example} ({error})") from None


def saved_settings(run_dir: Path, method: str) -> dict[str, Any]:
    """The arguments in a run folder's config.json; none if the folder holds no run."""
    config = read_config(run_dir)
    if config:
        check_origin(run_dir / "config.json", config, method)
    return config.get("args", {})


class _FillsDefaults(type):
    """Gives `Args(preset=...)` and `Args(run_dir=..., resume=True)` the meaning that they have as flags."""

    def __call__(cls: Any, **given: Any) -> Any:
        return super().__call__(**cls._defaults(given) | given)


@dataclass(frozen=True, kw_only=True)
class RunArgs(metaclass=_FillsDefaults):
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
    max_minutes: Annotated[float | None, Range(0)] = None
    """stop resumably this long after the launch, once an iteration is done"""
    checkpoint_every: Annotated[int | None, Range(1)] = 10
    """iterations between checkpoints, or None to pace them by the clock; one is also written whenever the run stops"""
    keep_every: Annotated[int, Range(0)] = 0
    """iterations between checkpoints that are kept under their step number; 0 keeps none"""
    track: bool = False
    """mirror the metrics to Weights & Biases"""

    method: ClassVar[str]  # marks the script's run folders and checkpoints
    presets: ClassVar[Mapping[str, Mapping[str, Any]]]  # what each preset changes
    env_presets: ClassVar[Mapping[str, Mapping[str, Mapping[str, Any]]]] = {}  # and then, for each --env-id
    may_change: ClassVar[tuple[str, ...]] = ("max_minutes", "checkpoint_every", "keep_every", "track")  # on resuming
    per_launch: ClassVar[tuple[str, ...]] = ("run_dir", "resume", "device", "max_minutes")  # never from a saved run
    if_not_saved: ClassVar[Mapping[str, Any]] = {}  # what a run had that is older than these flags
    inherited: ClassVar[Mapping[str, Inherited]] = {}  # for each flag that names a checkpoint, such as load_model

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, _converted(field, getattr(self, field.name)))
        check_fields(self)
        Range(1).check("checkpoint_every", self.checkpoint_every)  # a script may declare it again, with its own default
        require(self.run_dir is not None or not self.resume, "--resume needs --run-dir, the folder of the run")

    def to_settings(self) -> dict[str, Any]:
        """The arguments as JSON values."""
        return json.loads(json.dumps(dataclasses.asdict(self), default=str))

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any], **changes: Any) -> Self:
        """The arguments of a saved run, less those that belong to one launch."""
        return cls(**cls._inherit(settings) | changes)

    @classmethod
    def preset_for(cls, preset: str, env_id: str) -> dict[str, Any]:
        """What a preset changes in this environment."""
        return {**cls.presets[preset], **cls.env_presets.get(env_id, {}).get(preset, {})}

    @classmethod
    def upgraded(cls, settings: Mapping[str, Any]) -> dict[str, Any]:
        """The settings of a saved run, of any release, as today's flags would give them."""
        return {**cls.if_not_saved, **settings}

    @property
    def flag_needs(self) -> list[Needs]:
        """The flags that have an effect only together with others."""
        return []

    def check_against_source(self, source: Path, settings: Mapping[str, Any]) -> None:
        """Refuse flags that contradict the `settings` of the checkpoint that the run starts from. Name another task."""
        ours = self.to_settings()
        theirs = ours | self.upgraded(settings)
        changed = {name for name in ours if ours[name] != theirs[name]} - set(idle_flags(self.flag_needs))
        for option, names in self.inherited.items():
            if getattr(self, option) != source:
                continue
            for name in names.architecture:
                require(
                    name not in changed,
                    f"{flag(name)} is {ours[name]}, but {flag(option)} {source} has {theirs[name]}: drop the flag",
                )
            if task := [f"{flag(name)} {ours[name]}, not {theirs[name]}" for name in names.task if name in changed]:
                say(f"note: the task differs from that of {source}: {'; '.join(task)}")

    @classmethod
    def _defaults(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        preset = given.get("preset", "paper")
        require(preset in cls.presets, f"unknown --preset {preset}: choose from {', '.join(cls.presets)}")
        loaded = cls._loaded_settings(given)
        env_id = {**cls.presets[preset], **loaded, **given}.get("env_id", getattr(cls, "env_id", ""))
        defaults = cls.preset_for(preset, env_id) | loaded
        if given.get("resume") and given.get("run_dir") is not None:
            defaults |= cls._resumed_settings(Path(given["run_dir"]))
        return defaults

    @classmethod
    def _unchecked_defaults(cls, given: Mapping[str, Any]) -> Self:
        """For the command line's parser. They may be valid only together with flags that it has yet to read."""
        values = cls._defaults(given)
        defaults = object.__new__(cls)
        for field in dataclasses.fields(cls):
            if field.name in values:
                vars(defaults)[field.name] = _converted(field, values[field.name])
            elif field.default_factory is not dataclasses.MISSING:
                vars(defaults)[field.name] = field.default_factory()
        return defaults

    @classmethod
    def _loaded_settings(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        loaded: dict[str, Any] = {}
        for option, inherited in cls.inherited.items():
            saved = cls._settings_in(given.get(option))
            names = [*inherited.architecture, *inherited.defaults]
            if given.get("env_id") in (None, saved.get("env_id")):
                is_default_env = saved.get("env_id") == getattr(cls, "env_id", None)
                names += inherited.environment if is_default_env else inherited.environment + inherited.task
            loaded |= {name: saved[name] for name in names if name in saved}
        return loaded

    @classmethod
    def _settings_in(cls, source: Path | str | None) -> dict[str, Any]:
        """Empty for a file that cannot be used, which is refused when its weights are needed."""
        checkpoint = peek_checkpoint(Path(source)) if source else None
        if checkpoint is None or checkpoint.method != cls.method:
            return {}
        return cls.upgraded(checkpoint.settings)

    @classmethod
    def _resumed_settings(cls, run_dir: Path) -> dict[str, Any]:
        path = run_dir / "config.json"
        saved = saved_settings(run_dir, cls.method)
        if not saved:
            begun = (run_dir / "metrics.jsonl").exists() or (run_dir / "checkpoints").exists()
            require(not begun, f"{run_dir} has no config.json: restore it, or choose another --run-dir")
            return {}
        try:
            for field in dataclasses.fields(cls):
                if field.name in saved and not _could_be_saved(field, saved[field.name]):
                    raise TypeError(f"{flag(field.name)} is {json.dumps(saved[field.name])}")
            cls.from_settings(saved)
        except (ValueError, TypeError) as error:
            raise UserError(f"cannot resume with the settings in {path}: {error}") from None
        report_edits(run_dir)
        return cls._inherit(saved)

    @classmethod
    def _inherit(cls, settings: Mapping[str, Any]) -> dict[str, Any]:
        unknown = sorted(map(flag, settings.keys() - {field.name for field in dataclasses.fields(cls)}))
        require(not unknown, f"this script lacks the saved run's {', '.join(unknown)}: use the script that made it")
        return {name: value for name, value in cls.upgraded(settings).items() if name not in cls.per_launch}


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


def _converted(field: dataclasses.Field, value: Any) -> Any:
    """A value from Python or JSON, as the command line would have given it."""
    kinds = _parts(field.type)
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
