"""Which environments a file may choose. A checkpoint or run folder may be a stranger's, so a module that it names is
imported, and its keywords are passed, only if this user has typed them before. The cache folder keeps that record.
"""

import hashlib
import json
import shlex
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from common.errors import require
from common.machine import cache_dir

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
    return [_record(env_id)] if ":" in str(env_id).removeprefix("gymnax:") else []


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
