"""A run folder's config.json: the run's method, arguments, identity, script and package versions."""

import json
import sys
import zlib
from collections.abc import Mapping
from functools import cache
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from common.errors import UserError
from common.files import write_json
from common.messages import say


def write_config(run_dir: Path, config: dict[str, Any]) -> None:
    packages = dict(sorted((package.name, package.version) for package in distributions() if package.name))
    versions = {"python": sys.version.split()[0], "packages": packages}
    write_json(run_dir / "config.json", config | {"checksum": _checksum(config)} | versions)


def read_config(run_dir: Path) -> dict[str, Any]:
    """Empty if there is none."""
    path = run_dir / "config.json"
    if not path.exists():
        return {}
    try:
        config = json.loads(path.read_bytes())
        if _is_well_formed(config):
            return config
    except (ValueError, KeyError, TypeError):
        pass
    raise UserError(f"{path} is damaged or not a PlainRL run's: restore it, or use another run folder")


def _is_well_formed(config: dict[str, Any]) -> bool:
    if [type(config[name]) for name in ("format", "method", "args")] != [int, str, dict]:
        return False
    texts = [script[key] for script in scripts_of(config) for key in ("name", "sha256")]
    return all(isinstance(text, str) for text in texts) and isinstance(config.get("planned_steps", 0), int)


def scripts_of(config: Mapping[str, Any]) -> list[dict[str, str]]:
    """The name and digest of each version of the code that trained the run, in order. Empty if it recorded none."""
    earlier = config.get("earlier_scripts", [])
    last = config.get("script")
    return [*earlier, last or {"name": "code without a file", "sha256": ""}] if earlier or last else []


def report_edits(run_dir: Path) -> None:
    """Say so if the file is not as the run wrote it. One without a checksum is taken as it is."""
    config = read_config(run_dir)
    if config and config.get("checksum") not in (None, _checksum(config)):
        _report_once((run_dir / "config.json").absolute(), _checksum(config))


@cache
def _report_once(path: Path, version: int) -> None:
    say(f"warning: {path} has been edited or damaged since the run wrote it")


def _checksum(config: Mapping[str, Any]) -> int:
    covered = [config.get(name) for name in ("method", "args", "run_id")]
    covered += [config[name] for name in ("script", "earlier_scripts", "planned_steps") if name in config]
    return zlib.crc32(json.dumps(covered, sort_keys=True).encode())
