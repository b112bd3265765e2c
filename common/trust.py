"""Which code a file may choose. A checkpoint or run folder may be a stranger's, and it names a script and an
environment. Either is run only if this user has run it before, and the user's cache folder keeps that record.
"""

import hashlib
import json
import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from common.errors import require
from common.machine import cache_dir

# --------------------------------------------------------------------------------------------------- environments

_typed_in_this_process: set[Path] = set()  # for a home that cannot be written to


def remember_env_id(env_id: str | None) -> None:
    """The user has typed this --env-id."""
    _remember(_records_of_id(env_id))


def remember_env_kwargs(env_id: str | None, env_kwargs: str | None) -> None:
    """The user has typed these --env-kwargs for that environment."""
    _remember(_records_of_kwargs(env_id, env_kwargs))


def require_typed(env_id: str | None, env_kwargs: str | None) -> None:
    """Refuse a module to import, or keywords to pass, that come from a file and that this user has never typed."""
    records = _records_of_id(env_id) + _records_of_kwargs(env_id, env_kwargs)
    words = ["--env-id", str(env_id), *(["--env-kwargs", env_kwargs] if env_kwargs else [])]
    require(
        all(record in _typed_in_this_process or record.exists() for record in records),
        "the saved run names an environment that you have not used here, and making it would run code that the file "
        f"chose. If you trust it, give these flags once, to `eval` or to training: {shlex.join(words)}",
    )


def without_environment(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Saved settings that can choose no code, for a policy that never makes its environment."""
    harmless = dict(settings)
    if _records_of_id(settings.get("env_id")):
        harmless["env_id"] = "unknown"
    if "env_kwargs" in settings:
        harmless["env_kwargs"] = None
    return harmless


def _records_of_id(env_id: str | None) -> list[Path]:
    """An id without a module only chooses among the environments that are registered."""
    return [_record(env_id)] if ":" in str(env_id) else []


def _records_of_kwargs(env_id: str | None, env_kwargs: str | None) -> list[Path]:
    """One for each keyword, since `eval` adds typed keywords to saved ones."""
    return [_record(env_id, *keyword) for keyword in json.loads(env_kwargs or "{}").items()]


def _record(*typed: Any) -> Path:
    return cache_dir("environments") / hashlib.sha256(json.dumps(typed, sort_keys=True).encode()).hexdigest()


def _remember(records: list[Path]) -> None:
    _typed_in_this_process.update(records)
    for record in records:
        with suppress(OSError):
            record.parent.mkdir(parents=True, exist_ok=True)
            record.touch()


# -------------------------------------------------------------------------------------------------------- scripts

ScriptRecord = dict[str, str]  # {"name": ..., "sha256": ...}, as config.json and checkpoints hold it


class Script(NamedTuple):
    name: str
    source: bytes

    @property
    def record(self) -> ScriptRecord:
        return {"name": self.name, "sha256": hashlib.sha256(self.source).hexdigest()}


@cache  # a later edit of the file does not change the code that this process runs
def find_script(args_type: type) -> Script | None:
    """The file that defines a dataclass of flags. None if there is no such file, as in a notebook."""
    # Unlike sys.modules, the globals of a method outlive `runpy.run_path`.
    namespace = args_type.__init__.__globals__  # type: ignore[misc]
    path = Path(namespace.get("__file__") or "")
    defined_there = args_type.__qualname__.partition(".")[0] in namespace
    return Script(path.name, path.read_bytes()) if defined_there and path.is_file() else None


def remember_script(script: Script) -> None:
    """The user has trained with this script."""
    copy = trusted_copy(script.record)
    with suppress(OSError):  # as in a read-only home
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(script.source)


def trusted_copy(record: ScriptRecord) -> Path:
    """Where the script lies if the user has trained with it. A checkpoint's text is never taken for a path."""
    return cache_dir("scripts") / re.sub(r"\W", "", record["sha256"]) / Path(record["name"]).name
