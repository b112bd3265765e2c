"""Reading users' text, and writing files that are either whole or absent, whenever the process dies."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, get_args

import numpy as np

from common import errors
from common.errors import UserError, require

_MAX_TEXT_BYTES = 256 * 2**20
_RUN_FILES = (
    *("config.json", "metrics.jsonl", "summary.json", "curve.png", "events.out.tfevents.*", "checkpoints"),
    *("replay", "episodes", "test.json", "test.gif"),
)


def read_text(path: Path, *, save_as: str = "UTF-8", if_too_large: str = "") -> str:
    """A user's text file. The keywords word the advice in the two refusals."""
    require(path.stat().st_size <= _MAX_TEXT_BYTES, f"{path} is larger than the limit of 256 MiB{if_too_large}")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text: save it as {save_as}") from None


def check_output_path(path: Path, flag: str, *suffixes: str, args: object = None) -> None:
    """Refuse a file that could not or should not be written, before the work of making it. No `suffixes` allows any.

    Given the command's `args`, also refuse a file that another of its flags names.
    """
    fits = (not suffixes or path.suffix.lower() in suffixes) and (path.is_file() or not path.exists())
    require(fits, f"{flag} {path} must name a {' or '.join(suffixes) or 'plain'} file")
    require(path.parent.is_dir(), f"{flag} {path}: create the folder {path.parent} first")

    def refuse_if(condition: object, fault: str) -> None:
        require(not condition, f"{flag} {path}{fault}: choose another name")

    for name, other in vars(args).items() if args is not None else ():
        if errors.flag(name) != flag and isinstance(other, Path | str) and _names_a_file(args, name):
            refuse_if(_is_same_file(path, Path(other)), f" is also given as {errors.flag(name)}")
    refuse_if(_belongs_to_a_run(path.resolve()), " would replace a checkpoint or a run's file")
    writable = not path.exists() or (path.stat().st_mode & 0o222 and os.access(path, os.W_OK))  # root passes `access`
    refuse_if(not writable, " is read-only")
    refuse_if(not os.access(path.resolve().parent, os.W_OK), ": its folder cannot be written to")


def _names_a_file(args: Any, name: str) -> bool:
    kind = args.__dataclass_fields__[name].type
    return Path in (kind, *get_args(kind))


def _is_same_file(one: Path, other: Path) -> bool:
    return one.samefile(other) if one.exists() and other.exists() else one.resolve() == other.resolve()


def _belongs_to_a_run(path: Path) -> bool:
    runs = (folder for folder in path.parents if all((folder / name).is_file() for name in _RUN_FILES[:2]))
    entries = (path.relative_to(folder).parts[0] for folder in runs)
    return path.suffix == ".safetensors" or any(fnmatch(entry, name) for entry in entries for name in _RUN_FILES)


def digest(path: Path) -> str:
    """Tells whether a file has changed."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path to write to, which takes the place of `path` if the block succeeds."""
    path = path.resolve()  # a link keeps pointing at it
    scratch = path.with_name(f".tmp-{path.name}")
    try:
        scratch.touch()
        mode = scratch.stat().st_mode
        yield scratch
        scratch.chmod(mode)  # safetensors would leave the file readable by its owner only
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_json(path: Path, content: object) -> None:
    with replacing(path) as scratch:
        scratch.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def spreadsheet_text(cell: str) -> str:
    """With an apostrophe before what a spreadsheet might run as a formula."""
    may_run = cell.lstrip().startswith(tuple("=+-@")) or not cell[:1].isprintable()
    return f"'{cell}" if may_run else cell


def save_gif(path: Path, frames: Iterable[np.ndarray], frames_per_second: float = 10) -> None:
    """Write [height, width, 3] uint8 frames as a looping GIF."""
    from PIL import Image

    first, *rest = map(Image.fromarray, frames)
    with replacing(path) as scratch:
        first.save(scratch, "GIF", save_all=True, append_images=rest, duration=1000 / frames_per_second, loop=0)
