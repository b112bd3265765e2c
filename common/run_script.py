"""The script behind a run: its name and digest, and the copy that the run folder keeps. Nothing here executes it."""

import hashlib
import re
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from common import machine
from common.files import digest, replacing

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


def keep_copy(run_dir: Path, script: Script) -> None:
    """Write script/NAME. Another version that lies there moves to a folder named after its digest."""
    path = run_dir / "script" / script.name
    if path.exists():
        if path.read_bytes() == script.source:
            return
        earlier = _earlier_path(run_dir, script.name, digest(path))
        earlier.parent.mkdir(exist_ok=True)
        path.replace(earlier)
    path.parent.mkdir(exist_ok=True)
    with replacing(path) as scratch:
        scratch.write_bytes(script.source)


def kept_copy(run_dir: Path, record: ScriptRecord) -> Path | None:
    """The run folder's copy of this version of a script, if it is there and intact."""
    name = Path(record["name"]).name
    places = run_dir / "script" / name, _earlier_path(run_dir, name, record["sha256"])
    return next((path for path in places if path.is_file() and digest(path) == record["sha256"]), None)


def keep_trusted_copy(script: Script) -> None:
    """Keep it in the user's cache too, where no stranger's code arrives."""
    folder = trusted_folder(script.record)
    with suppress(OSError):  # as in a read-only home
        folder.mkdir(parents=True, exist_ok=True)
        (folder / script.name).write_bytes(script.source)


def trusted_folder(record: ScriptRecord) -> Path:
    return machine.cache_dir("scripts") / re.sub(r"\W", "", record["sha256"])  # a checkpoint's text is no path


def _earlier_path(run_dir: Path, name: str, sha256: str) -> Path:
    return run_dir / "script" / sha256[:7] / name
