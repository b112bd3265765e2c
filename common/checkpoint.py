"""What a run stores. A checkpoint is named arrays and a JSON header in one safetensors file, under one checksum.

config.json has the run's method, arguments, identity, script and package versions. Either is upgraded as it is read.
"""

import hashlib
import json
import sys
import zlib
from collections.abc import Mapping
from functools import cache
from importlib.metadata import distributions
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from common.errors import UserError, require
from common.files import replacing, write_json
from common.messages import say
from common.upgrade import FORMAT_VERSION, upgrade_checkpoint, upgrade_config

BUNDLED_POLICIES = Path(__file__).parents[1] / "pretrained"

Tensors = Mapping[str, np.ndarray]


class PartialWeights(dict[str, np.ndarray]):
    """The tensors of --load-model under --load-partly, which need not all fit."""


class Checkpoint(NamedTuple):
    method: str
    settings: dict[str, Any]  # the script's arguments
    progress: dict[str, Any]  # how far the run had come
    tensors: Tensors


def save_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    """Replace `path` atomically."""
    # safetensors writes an array's buffer as it lies, which would scramble a transposed one.
    tensors = {name: np.asarray(tensor, order="C") for name, tensor in checkpoint.tensors.items()}
    fields = {name: getattr(checkpoint, name) for name in ("method", "settings", "progress")}
    header = json.dumps({"format": FORMAT_VERSION, **fields})
    with replacing(path) as scratch:
        try:
            save_file(tensors, scratch, metadata={"plainrl": header, "sha256": _checksum(header, tensors)})
        except SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from None


def load_checkpoint(path: Path, method: str) -> Checkpoint:
    """Read a checkpoint of `method`. A run folder stands for its policy."""
    if path.is_dir():
        file = checkpoint_file(path)
        checkpoint = load_checkpoint(file, method)
        require_same_run(file, checkpoint.progress, path)
        return checkpoint
    path = checkpoint_file(path)
    require(path.is_file(), f"there is no checkpoint at {path}: name a .safetensors file or a run folder")
    advice = "restore it from a backup, or use another checkpoint"
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            ours = "plainrl" in metadata
            tensors = {name: file.get_tensor(name) for name in file.keys() if ours}  # noqa: SIM118 (not a dict)
    except (SafetensorError, TypeError) as error:
        raise UserError(f"{path} is damaged or not a safetensors file ({error}): {advice}") from None
    require(ours, f"{path} is not a PlainRL checkpoint: use one from a run's checkpoints folder")
    intact = metadata.get("sha256") == _checksum(metadata["plainrl"], tensors)
    require(intact, f"{path} is damaged (its checksum does not match): {advice}")
    try:
        header = json.loads(metadata["plainrl"])
        check_origin(path, header, method)
        upgrade_checkpoint(header, tensors)
    except (json.JSONDecodeError, LookupError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is damaged ({error!r}): {advice}") from None
    return Checkpoint(method, header["settings"], header["progress"], tensors)


def checkpoint_file(path: Path) -> Path:
    """The file that a run folder stands for, or pretrained/NAME away from the checkout.

    A folder stands for its best checkpoint if evaluations chose that, and else for its latest.
    """
    if path.is_dir():
        best, latest = (path / "checkpoints" / f"{name}.safetensors" for name in ("best", "latest"))
        progress = (best.is_file() and read_progress(best)) or (latest.is_file() and read_progress(latest)) or {}
        return best if progress.get("best_by_evaluation") else latest
    bundled = BUNDLED_POLICIES / path.name
    is_bundled = path.parent == Path("pretrained") and not path.exists() and bundled.is_file()
    return bundled if is_bundled else path


def peek_checkpoint(path: Path) -> Checkpoint | None:
    """A checkpoint of any method, without its tensors and so unchecked. None if it is missing or unreadable."""
    try:
        with safe_open(checkpoint_file(path), "numpy") as file:
            header = json.loads(file.metadata()["plainrl"])
        upgrade_checkpoint(header, tensors={})
        return Checkpoint(header["method"], dict(header["settings"]), dict(header["progress"]), tensors={})
    except (OSError, SafetensorError, ValueError, LookupError, TypeError, AttributeError):
        return None


def read_progress(path: Path) -> dict[str, Any]:
    """A checkpoint's progress. Empty if it is missing or unreadable."""
    checkpoint = peek_checkpoint(path)
    return checkpoint.progress if checkpoint else {}


def require_same_run(path: Path, progress: Mapping[str, Any], run_dir: Path) -> None:
    """Refuse a checkpoint that lies in another run's folder. Files that name no run pass."""
    ids = {progress.get("run_id"), read_config(run_dir).get("run_id")}
    require(
        len(ids) == 1 or None in ids,
        f"{path} and {run_dir / 'config.json'} belong to different runs: restore the one that was replaced",
    )


def named(tensors: Tensors, prefix: str) -> dict[str, np.ndarray]:
    """The tensors whose names start with `prefix`, under the rest of their names."""
    found = {name.removeprefix(prefix): x for name, x in tensors.items() if name.startswith(prefix)}
    return PartialWeights(found) if isinstance(tensors, PartialWeights) else found


def weights_to_load(saved: Tensors, wanted: Mapping[str, Any], advice: str) -> Tensors:
    """All the `saved` tensors, which must be the `wanted` ones. Of `PartialWeights` those that fit, naming the rest."""
    if not isinstance(saved, PartialWeights):
        require_shapes(saved, wanted, f"{advice}. A new run can start from those that fit, with --load-partly")
        return saved
    fitting = {name: x for name, x in saved.items() if name in wanted and x.shape == tuple(wanted[name].shape)}
    require(fitting or not wanted, f"none of the checkpoint's weights fits this network: {advice}")
    for fate, names in [("start anew", wanted.keys() - fitting.keys()), ("are not used", saved.keys() - wanted.keys())]:
        if names:
            say(f"note: these weights {fate}: {', '.join(sorted(names))}")
    return fitting


def require_shapes(saved: Tensors, wanted: Mapping[str, Any], advice: str) -> None:
    """Refuse saved tensors unless they have the names and shapes of the `wanted` ones, which may be any framework's."""
    for name in sorted(saved.keys() | wanted.keys()):
        found, needed = (tuple(each[name].shape) if name in each else "absent" for each in (saved, wanted))
        if found != needed:
            raise UserError(f"the checkpoint does not fit this network ({name} is {found}, not {needed}): {advice}")


def check_origin(path: Path, header: Mapping[str, Any], method: str) -> None:
    """Refuse a file that another method or a later release wrote."""
    require(header["format"] <= FORMAT_VERSION, f"{path} has the newer format {header['format']}: upgrade PlainRL")
    found = header["method"]
    require(found == method, f"{path} belongs to the method {found}, not {method}: open it with that method's script")


def _checksum(header: str, tensors: Tensors) -> str:
    digest = hashlib.sha256(header.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
        digest.update(tensor.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


# --------------------------------------------------------------------------------------------------- config.json


def write_config(run_dir: Path, config: dict[str, Any]) -> None:
    versions = {"python": sys.version.split()[0], "packages": _package_versions()}
    content = {"format": FORMAT_VERSION, **config, "checksum": _config_checksum(config), **versions}
    write_json(run_dir / "config.json", content)


@cache
def _package_versions() -> dict[str, str]:
    packages = (package.metadata for package in distributions())  # each access would parse the file again
    return dict(sorted((package["Name"], package["Version"]) for package in packages if "Name" in package))


def read_config(run_dir: Path) -> dict[str, Any]:
    """Empty if there is none."""
    path = run_dir / "config.json"
    if not path.exists():
        return {}
    try:
        config = json.loads(path.read_bytes())
        if _is_well_formed(config):
            config["edited"] = config.get("checksum") not in (None, _config_checksum(config))
            upgrade_config(config, lambda: read_progress(run_dir / "checkpoints" / "latest.safetensors"))
            return config
    except (ValueError, LookupError, TypeError, AttributeError):
        pass
    raise UserError(f"{path} is damaged or not a PlainRL run's: restore it, or use another run folder")


def saved_settings(run_dir: Path, method: str) -> dict[str, Any]:
    """The arguments in a run folder's config.json; none if the folder holds no run."""
    config = read_config(run_dir)
    if config:
        check_origin(run_dir / "config.json", config, method)
    return config.get("args", {})


def _is_well_formed(config: dict[str, Any]) -> bool:
    if [type(config[name]) for name in ("format", "method", "args")] != [int, str, dict]:
        return False
    texts = [script[key] for script in scripts_of(config) for key in ("name", "sha256")]
    texts += [
        x for each in scripts_of(config) for kind in ("extras", "environment") for x in each.get(kind, {}).values()
    ]
    return all(isinstance(text, str) for text in texts) and isinstance(config.get("planned_steps", 0), int)


def scripts_of(config: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The name and digest of each version of the code that trained the run, in order. Empty if it recorded none."""
    earlier = config.get("earlier_scripts", [])
    last = config.get("script")
    return [*earlier, last or {"name": "code without a file", "sha256": ""}] if earlier or last else []


def report_edits(run_dir: Path) -> None:
    """Say so if the file is not as the run wrote it. One without a checksum is taken as it is."""
    config = read_config(run_dir)
    if config.get("edited"):
        _report_once((run_dir / "config.json").absolute(), _config_checksum(config))


@cache
def _report_once(path: Path, version: int) -> None:
    say(f"warning: {path} has been edited or damaged since the run wrote it")


def _config_checksum(config: Mapping[str, Any]) -> int:
    covered = [config.get(name) for name in ("method", "args", "run_id")]
    covered += [config[name] for name in ("script", "earlier_scripts", "planned_steps") if name in config]
    return zlib.crc32(json.dumps(covered, sort_keys=True).encode())
