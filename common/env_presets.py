"""For a script whose presets depend on --env-id."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import tyro

from common.settings import RunArgs, _FillsDefaults, saved_settings


class _FillsEnvDefaults(_FillsDefaults):
    def __call__(cls: Any, **given: Any) -> Any:
        if not (given.get("resume") and given.get("run_dir") and saved_settings(Path(given["run_dir"]), cls.method)):
            env_id = given.setdefault("env_id", cls.env_id)
            given = {**cls.env_presets.get(env_id, {}).get(given.get("preset", "paper"), {}), **given}
        return super().__call__(**given)


@dataclass
class _Choice:
    env_id: str | None = None


@dataclass(frozen=True, kw_only=True)
class EnvArgs(RunArgs, metaclass=_FillsEnvDefaults):
    """Base of an `Args` with a field `env_id`. The environment's preset outranks the preset of the same name."""

    env_presets: ClassVar[Mapping[str, Mapping[str, Mapping[str, Any]]]]  # by environment, then by preset

    @classmethod
    def for_command(cls, words: Sequence[str]) -> type[Self]:
        """The class whose defaults, and so whose --help, are those of the environment that these words name."""
        choice, _ = tyro.cli(_Choice, args=words, return_unknown_args=True, add_help=False)
        changes = {"env_id": choice.env_id, "__doc__": cls.__doc__, "__module__": cls.__module__}
        return type(cls.__name__, (cls,), changes) if choice.env_id else cls
