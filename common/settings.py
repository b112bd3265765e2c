"""The flags that every script shares, and where a flag that was not given gets its value."""

import dataclasses
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, ClassVar, Literal, Self, get_args, get_origin

import tyro

from common.checkpoint import check_origin
from common.errors import UserError, flag, require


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

Device = Literal["auto", "cpu", "gpu", "tpu"]


def require_between(args: object, low: float, high: float, names: str) -> None:
    """Refuse any of the space-separated fields that is neither None nor a finite number in [low, high]."""
    wanted = f"at least {low}" if high == math.inf else f"between {low} and {high}"
    for name in names.split():
        value = getattr(args, name)
        fits = value is None or (low <= value <= high and abs(value) != math.inf)
        require(fits, f"{flag(name)} must be {wanted}, not {value}")


def require_choices(args: Any) -> None:
    """Hold a caller in Python to each Literal field's values, as the command line does."""
    for field in dataclasses.fields(args):
        kinds, value = (field.type, *get_args(field.type)), getattr(args, field.name)
        choices = [choice for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]
        values = value if isinstance(value, tuple | list) else [value]
        known = not choices or all(each in choices for each in values) or (value is None and NoneType in kinds)
        require(known, f"unknown {flag(field.name)} {value}: choose from {', '.join(map(str, choices))}")


def require_multiple(args: object, whole: str, part: str) -> None:
    total, divisor = getattr(args, whole), getattr(args, part)
    require(total % divisor == 0, f"{flag(whole)} {total} must be a multiple of {flag(part)} {divisor}: change either")


def saved_settings(run_dir: Path, method: str) -> dict[str, Any]:
    """The arguments in a run folder's config.json; none if the folder holds no run."""
    path = run_dir / "config.json"
    if not path.exists():
        return {}
    try:
        config = json.loads(path.read_bytes())
        check_origin(path, config, method)
        return dict(config["args"])
    except UserError:
        raise
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{path} is damaged or not a PlainRL run's: restore it, or choose another --run-dir") from None


class _FillsDefaults(type):
    """Gives `Args(preset=...)` and `Args(run_dir=..., resume=True)` the meaning that they have as flags."""

    def __call__(cls: Any, **given: Any) -> Any:
        preset = given.get("preset", "paper")
        require(preset in cls.presets, f"unknown --preset {preset}: choose from {', '.join(cls.presets)}")
        defaults = cls.presets[preset]
        if given.get("resume") and given.get("run_dir") is not None:
            saved = saved_settings(Path(given["run_dir"]), cls.method)
            defaults = {**defaults, **cls._inherit(saved)}
        return type.__call__(cls, **{**defaults, **given})


@dataclass(frozen=True, kw_only=True)
class RunArgs(metaclass=_FillsDefaults):
    """Base of a script's `Args`. A given value outranks the resumed run's, which outranks the preset's."""

    method: ClassVar[str]  # marks the script's run folders and checkpoints
    presets: ClassVar[Mapping[str, Mapping[str, Any]]]  # what each preset changes
    may_change: ClassVar[tuple[str, ...]] = ("max_minutes", "checkpoint_every", "keep_every", "track")  # on resuming
    per_launch: ClassVar[tuple[str, ...]] = ("run_dir", "resume", "device")  # never taken from a saved run

    preset: str = "paper"
    """named defaults, which other flags override: paper (the original's), cpu (two cores) or smoke (seconds)"""
    seed: int = 0
    """every random draw derives from it"""
    device: Device = "auto"
    """auto takes the best kind present"""
    run_dir: Path | None = None
    """where logs and checkpoints go; by default a new folder under runs/"""
    resume: bool = False
    """continue the run in --run-dir with its own settings, or start it if there is none"""
    max_minutes: float | None = None
    """stop resumably this long after the launch, once an iteration is done"""
    checkpoint_every: int = 10
    """iterations between checkpoints; one is also written whenever the run stops"""
    keep_every: int = 0
    """iterations between checkpoints that are kept under their step number; 0 keeps none"""
    track: bool = False
    """mirror the metrics to Weights & Biases"""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.type in (int, Count) and isinstance(value, float):  # 1e9 from Python
                require(value.is_integer(), f"{flag(field.name)} must be a whole number, not {value}")
                object.__setattr__(self, field.name, int(value))
            elif isinstance(value, list):  # from JSON
                object.__setattr__(self, field.name, tuple(value))
            elif isinstance(value, str) and Path in get_args(field.type):
                object.__setattr__(self, field.name, Path(value))
        require_choices(self)
        require_between(self, 0, 2**32 - 1, "seed")
        require_between(self, 0, math.inf, "max_minutes keep_every")
        require_between(self, 1, math.inf, "checkpoint_every")
        require(self.run_dir is not None or not self.resume, "--resume needs --run-dir, the folder of the run")

    def to_settings(self) -> dict[str, Any]:
        """The arguments as JSON values."""
        return json.loads(json.dumps(dataclasses.asdict(self), default=str))

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any], **changes: Any) -> Self:
        """The arguments of a saved run, less those that belong to one launch."""
        return cls(**{**cls._inherit(settings), **changes})

    @classmethod
    def _inherit(cls, settings: Mapping[str, Any]) -> dict[str, Any]:
        unknown = sorted(map(flag, settings.keys() - {field.name for field in dataclasses.fields(cls)}))
        require(not unknown, f"this script lacks the saved run's {', '.join(unknown)}: use the script that made it")
        return {name: value for name, value in settings.items() if name not in cls.per_launch}
