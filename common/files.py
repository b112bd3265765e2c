"""Reading users' text, and writing files that are either whole or absent, whenever the process dies."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from common.errors import UserError, require

_MAX_TEXT_BYTES = 256 * 2**20


def read_text(path: Path, *, save_as: str = "UTF-8", if_too_large: str = "") -> str:
    """A user's text file. The keywords word the cure in the two refusals."""
    require(path.stat().st_size <= _MAX_TEXT_BYTES, f"{path} is larger than the limit of 256 MiB{if_too_large}")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text: save it as {save_as}") from None


def check_output_path(path: Path, flag: str, *suffixes: str) -> None:
    """Refuse a file that could not be written, before the work of making it. No `suffixes` allows any."""
    fits = (not suffixes or path.suffix.lower() in suffixes) and (path.is_file() or not path.exists())
    require(fits, f"{flag} {path} must name a {' or '.join(suffixes) or 'plain'} file")
    require(path.parent.is_dir(), f"{flag} {path}: create the folder {path.parent} first")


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
