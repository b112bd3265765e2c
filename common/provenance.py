"""The code behind a run: its script, the layers in extras/ and the user's environment. Nothing here executes it."""

import ast
import hashlib
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from common.checkpoint import checkpoint_file, peek_checkpoint
from common.errors import require
from common.files import digest, replacing
from common.machine import cache_dir, is_rank_zero
from common.messages import say

_HOME = Path(__file__).resolve().parents[1]
_NOT_THE_USERS = ("common", "envs", "extras", "plainrl", "gymnasium", "gymnax")

# As config.json and checkpoints hold it: the script's "name" and "sha256", and any further files' digests by name,
# under "extras" and "environment".
CodeRecord = dict[str, Any]


class Source(NamedTuple):
    name: str
    text: bytes

    @property
    def record(self) -> CodeRecord:
        return {"name": self.name, "sha256": hashlib.sha256(self.text).hexdigest()}


# ---------------------------------------------------------------------------------------------------- finding code


def record_of(args_type: type, env_id: str | None) -> CodeRecord | None:
    """The code that a script runs in this environment. None if the script has no file, as in a notebook."""
    script = find_script(args_type)
    if script is None:
        return None
    further = {"extras": find_extras(args_type), "environment": find_environment(env_id or "")}
    digests = {kind: {each.name: each.record["sha256"] for each in files} for kind, files in further.items() if files}
    return script.record | digests


@cache  # a later edit of the file does not change the code that this process runs
def find_script(args_type: Any) -> Source | None:
    """The file that defines a dataclass of flags."""
    namespace = args_type.__init__.__globals__  # unlike sys.modules, these outlive `runpy.run_path`
    path = Path(namespace.get("__file__") or "")
    is_there = args_type.__qualname__.partition(".")[0] in namespace and path.is_file()
    return Source(path.name, path.read_bytes()) if is_there else None


@cache
def find_extras(args_type: Any) -> list[Source]:
    """The files of the script's `extras` that can hold a layer or a loss: those that import its framework."""
    package = args_type.__init__.__globals__.get("extras")
    paths = sorted(path for folder in getattr(package, "__path__", ()) for path in Path(folder).glob("*.py"))
    files = (Source(f"extras.{path.parent.name}.{path.name}", path.read_bytes()) for path in paths)
    return [each for each in files if re.search(rb"^(from|import) (torch|jax|flax)\b", each.text, re.MULTILINE)]


def find_environment(env_id: str) -> list[Source]:
    """The module of the user's environment, and those of the user's that it imports, however indirectly."""
    module = env_id.rpartition(":")[0] or _module_that_registered(env_id)
    top = module.partition(".")[0]
    if module == "__main__":
        path = Path(getattr(sys.modules[module], "__file__", ""))
        return [Source(path.name, path.read_bytes())] if path.is_file() else []
    root = Path.cwd()
    if not top.isidentifier() or (top in _NOT_THE_USERS and (root / "plainrl").is_dir()):
        return []
    if top not in _NOT_THE_USERS and (spec := find_spec(top)):  # which imports nothing, for a name without a dot
        place = next(iter(spec.submodule_search_locations or [spec.origin or ""]))
        root = Path(place).parent
    is_installed = root.name.endswith("-packages")

    found: dict[str, Source] = {}
    waiting = [module]
    while waiting:
        parts = waiting.pop().split(".")
        if (is_installed and parts[0] != top) or (root.resolve() == _HOME and parts[0] in _NOT_THE_USERS):
            continue
        packages = (root.joinpath(*parts[:end], "__init__.py") for end in range(1, len(parts) + 1))
        for path in (*packages, root.joinpath(*parts[:-1], f"{parts[-1]}.py")):
            name = path.relative_to(root).as_posix()
            if name not in found and path.is_file():
                found[name] = Source(name, path.read_bytes())
                waiting += _imports_of(found[name])
    return sorted(found.values())


def _module_that_registered(env_id: str) -> str:
    spec = getattr(sys.modules.get("gymnasium"), "registry", {}).get(env_id)
    entry_point = getattr(spec, "entry_point", None) or ""
    return entry_point.partition(":")[0] if isinstance(entry_point, str) else entry_point.__module__


def _imports_of(source: Source) -> Iterator[str]:
    folders = source.name.split("/")[:-1]
    with suppress(SyntaxError):
        for node in ast.walk(ast.parse(source.text)):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                package = folders[: len(folders) + 1 - node.level] if node.level else []
                module = [*package, *filter(None, [node.module])]
                yield from (".".join([*module, alias.name]) for alias in node.names)
                yield from [".".join(module)] if module else []


# --------------------------------------------------------------------------------------------------- comparing code


def changed_files(before: CodeRecord, now: CodeRecord | None) -> dict[str, str]:
    """Each file of `before` that is now different, with its digest then. A kind that either lacks is not compared."""
    now = now or {}
    changed = {} if before["sha256"] == now.get("sha256") else {before["name"]: before["sha256"]}
    for kind in ("extras", "environment"):
        if kind in before and kind in now:
            changed |= {name: sha256 for name, sha256 in before[kind].items() if now[kind].get(name) != sha256}
    return changed


def check_code(path: Path | None, args_type: Any, other_script: bool = False) -> dict[str, Any]:
    """Name the code that was edited since it trained this checkpoint, on stderr and as an entry for the result.

    The run of a script with another name is refused, unless `other_script`. The bundled policies record no code.
    """
    checkpoint = peek_checkpoint(path) if path else None
    if not path or not checkpoint or checkpoint.method != args_type.method:  # loading it will say what is wrong
        return {}
    trained = checkpoint.progress.get("script")
    if not trained:
        return {}
    now = record_of(args_type, checkpoint.settings.get("env_id"))
    changed = changed_files(trained, now)
    run_dir = checkpoint_file(path).absolute().parent.parent
    copies = {name: kept_copy(run_dir, name, sha256) for name, sha256 in changed.items()}
    if now and trained["name"] in changed and trained["name"] != now["name"]:
        kept = f" (a copy is kept at {copies[trained['name']]})" if copies[trained["name"]] else ""
        advice = f"use that script{kept}, or give --other-script to score it with this one's code"
        require(other_script, f"{path} was trained by {trained['name']}, not by {now['name']}: {advice}")
    for name, copy in copies.items() if is_rank_zero() else ():
        say(f"warning: the code differs from the {name} that trained {path}" + (f", kept at {copy}" if copy else ""))
    return {"edited_since_training": {name: copy and str(copy) for name, copy in copies.items()}} if copies else {}


# --------------------------------------------------------------------------------------------------- keeping copies


def keep_copies(run_dir: Path, args_type: type) -> None:
    """Copy the script and its extras to script/. Another version that lies there moves to a folder of its own."""
    script = find_script(args_type)
    if script is None:
        return
    for source in (script, *find_extras(args_type)):
        path = _copy_path(run_dir, source.name)
        if path.exists() and path.read_bytes() != source.text:
            earlier = _copy_path(run_dir, source.name, digest(path))
            earlier.parent.mkdir(parents=True, exist_ok=True)
            path.replace(earlier)
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as scratch:
                scratch.write_bytes(source.text)
    with suppress(OSError):  # as in a read-only home
        trusted_copy(script.record).parent.mkdir(parents=True, exist_ok=True)
        trusted_copy(script.record).write_bytes(script.text)


def kept_copy(run_dir: Path, name: str, sha256: str) -> Path | None:
    """The run folder's copy of this version of a file, if it is there and intact."""
    places = _copy_path(run_dir, name), _copy_path(run_dir, name, sha256)
    return next((path for path in places if path.is_file() and digest(path) == sha256), None)


def trusted_copy(record: Mapping[str, Any]) -> Path:
    """Where a script lies if this user has trained with it: in the cache folder, where no stranger's code arrives."""
    return cache_dir("scripts") / _folder_name(record["sha256"]) / Path(record["name"]).name


def _copy_path(run_dir: Path, name: str, sha256: str = "") -> Path:
    folder = run_dir / "script" / _folder_name(sha256)[:7]
    return folder / ("extras" if name.startswith("extras.") else "") / Path(name).name


def _folder_name(sha256: str) -> str:
    return re.sub(r"\W", "", sha256)  # a checkpoint's text is never taken for a path
