"""What this machine offers, and how to get the most from it."""

import atexit
import ctypes
import gc
import os
import platform
import tempfile
from pathlib import Path

import loky
import psutil
from platformdirs import user_cache_path

from common.errors import require
from common.machine import check_device, memory_limits

__all__ = [
    "cache_dir",
    "cores",
    "default_threads",
    "free_memory",
    "local_processes",
    "require_memory",
    "reuse_freed_memory",
    "torch_device_name",
]

MPI_RANK_VARIABLES = ("PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK")


def cores() -> int:
    """The cores that this process may use, by its affinity and its container's quota."""
    return loky.cpu_count()


def default_threads(processes: int = 1) -> int:
    """OMP_NUM_THREADS, or else one thread for each core, shared among these `processes`."""
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]  # it may list nested levels
    wanted = int(outermost) if outermost.isdecimal() else 0
    return wanted or max(cores() // processes, 1)


def fit_thread_pools_to_quota() -> None:
    """OpenMP does not see a container's quota. Call this before torch is imported."""
    if cores() < (os.cpu_count() or 1):
        os.environ.setdefault("OMP_NUM_THREADS", str(default_threads(local_processes())))


def is_rank_zero() -> bool:
    """Under MPI, or in no MPI job at all."""
    return all(os.environ.get(name, "0") == "0" for name in MPI_RANK_VARIABLES)


def local_processes() -> int:
    """How many processes torchrun has started on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def free_memory() -> int:
    """The bytes that this process could hold without swapping, within the limits of its container or job."""
    free = psutil.virtual_memory().available + psutil.Process().memory_info().rss
    return min([free, *memory_limits()])


def require_memory(needed: float, free: float, flags: str) -> None:
    """Refuse a run that may not fit, and name the flags to lower."""
    require(
        needed <= free,
        f"this run may need {needed / 2**30:,.1f} GiB of memory and {free / 2**30:.1f} GiB are free: lower {flags}",
    )


def torch_device_name(wanted: str, has_gpu: bool) -> str:
    """What PyTorch calls the device that --device asks for."""
    on_gpu = has_gpu and wanted != "cpu"
    check_device(wanted, "gpu" if on_gpu else "cpu", "PyTorch")
    return "cuda" if on_gpu else "cpu"


def reuse_freed_memory() -> None:
    """Make glibc keep large freed blocks for this process. Call it before threads start.

    By default each goes back to the kernel, so a compiled program faults in its whole work space on every call.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max, arena_max = -1, -4, -8  # malloc.h; only the main arena can hold large blocks
        for option, value in ((trim_threshold, 2**30), (mmap_max, 0), (arena_max, 1)):
            ctypes.CDLL(None).mallopt(option, value)


def collect_garbage_seldom() -> None:
    """For a process of our own. Walking all of a framework's objects, also at exit, takes a second."""
    gc.set_threshold(700, 10, 1000)  # young cycles, which may hold arrays, are freed as often as ever
    atexit.register(gc.freeze)


def release_freed_memory() -> None:
    """Hand back to the kernel the free blocks that `reuse_freed_memory` has kept so far."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def cache_dir(name: str) -> Path:
    """A folder for what can be made again, such as compiled programs."""
    return user_cache_path("plainrl") / name


def is_writable(folder: Path) -> bool:
    """Make a folder if need be, and try it. Many containers have a read-only home."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return False
    return True
