"""Decorators that compile a function with numba and cache it on disk, if the cache can be written.

numba notices an edit only in a function's own file, and would go on using stale copies of those that it calls. So the
cache's folder is named after the text of all the files that use this module: beside it, and in the folders of envs/
that those import.
"""

import hashlib
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numba
from numba.extending import register_jitable

from common.machine import cache_dir, is_writable

_Function = TypeVar("_Function", bound=Callable[..., Any])


@cache
def _version(folder: Path) -> str:
    text = _kernel_sources(folder)
    imported = {Path(__file__).parent / name.decode() for name in re.findall(rb"^from envs\.(\w+)", text, re.MULTILINE)}
    text += b"".join(map(_kernel_sources, sorted(imported - {folder})))
    return hashlib.sha256(text).hexdigest()[:16]


def _kernel_sources(folder: Path) -> bytes:
    sources = (path.read_bytes() for path in sorted(folder.glob("*.py")))
    return b"".join(text for text in sources if b"envs.compiled" in text)


def _compile(function: _Function, **options: Any) -> _Function:
    config: Any = numba.config
    version = _version(Path(function.__code__.co_filename).parent)
    folder = Path(config.CACHE_DIR or cache_dir("numba"), version)
    chosen, config.CACHE_DIR = config.CACHE_DIR, str(folder)
    try:
        return numba.njit(cache=is_writable(folder), error_model="numpy", **options)(function)  # type: ignore[return-value]
    finally:
        config.CACHE_DIR = chosen


def kernel(function: _Function) -> _Function:
    return _compile(function)


def inline(function: _Function) -> _Function:
    return _compile(function, inline="always")


def threaded_kernel(function: _Function) -> _Function:
    """A kernel that lets other threads run."""
    return _compile(function, nogil=True)


def helper(function: _Function) -> _Function:
    """For a function that only kernels call. It compiles faster, and is cached as a part of them."""
    return register_jitable(error_model="numpy")(function)
