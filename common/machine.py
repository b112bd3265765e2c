"""What this machine offers (cores, memory, a GPU), and how to get the most from it."""

import atexit
import ctypes
import gc
import math
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

import loky
import psutil
from platformdirs import user_cache_path

from common.errors import UserError, require
from common.messages import say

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
    """Under MPI or torchrun, or in no job at all."""
    return all(os.environ.get(name, "0") == "0" for name in (*MPI_RANK_VARIABLES, "RANK"))


def local_processes() -> int:
    """How many processes torchrun has started on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def call_in_new_process(function: Callable[..., None], *numbers: int, **options: Any) -> subprocess.Popen[bytes]:
    """The process imports the function's module, and not the script. The `options` are those of `Popen`."""
    paths = [str(Path(__file__).parents[1]), *filter(None, sys.path)]
    name = function.__name__
    code = f"import sys; sys.path[:] = {paths!r}; from {function.__module__} import {name}; {name}(*{numbers})"
    variables = os.environ | {"JAX_PLATFORMS": "cpu"}  # or any use of JAX would reserve most of a GPU
    return subprocess.Popen([sys.executable, "-c", code], env=variables, stdin=subprocess.DEVNULL, **options)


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


# ---------------------------------------------------------------------------------------------- limits on memory


def memory_limits() -> list[int]:
    """Each limit that Linux or Slurm puts on this process, in bytes. psutil knows only the machine's."""
    return [*cgroup_limits(), *_slurm_limit(), *_address_space_limit()] if psutil.LINUX else []


def cgroup_limits(root: Path = Path("/")) -> Iterator[int]:
    """Those of this process's cgroup and of all above it, since Slurm limits the job and not its tasks."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers not in ("", "memory"):  # version 2 names none
            continue
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            file = root / "sys/fs/cgroup" / controllers / folder / name
            if os.access(file, os.R_OK) and (limit := file.read_text().strip()) != "max":
                yield int(limit)


def _slurm_limit() -> Iterator[int]:
    """--mem or --mem-per-cpu, which some clusters enforce without a cgroup."""
    per_node = int(os.environ.get("SLURM_MEM_PER_NODE", 0))
    per_cpu = int(os.environ.get("SLURM_MEM_PER_CPU", 0))
    cpus = int(os.environ.get("SLURM_CPUS_ON_NODE", 0))
    if mebibytes := per_node or per_cpu * cpus:
        yield mebibytes * 2**20


def _address_space_limit() -> Iterator[int]:
    """`ulimit -v`, less the addresses that are taken but hold no memory."""
    process = psutil.Process()
    limit, _ = process.rlimit(psutil.RLIMIT_AS)
    if limit != psutil.RLIM_INFINITY:
        memory = process.memory_info()
        yield limit - (memory.vms - memory.rss)


# ------------------------------------------------------------------------------------------- devices and workers

Framework = Literal["JAX", "PyTorch"]


def check_device(wanted: str, found: str, framework: Framework) -> None:
    """`found` is the kind of device that the framework would run on."""
    has_unused_gpu = found == "cpu" and _has_nvidia_driver()
    if wanted == "auto":
        if has_unused_gpu:
            say(f"note: {framework} runs on the cpu, though an NVIDIA driver is present. {_install_line(framework)}")
    elif wanted != found:
        advice = _install_line(framework) if wanted == "gpu" and has_unused_gpu else f"Give --device {found}"
        raise UserError(f"--device {wanted} is not available, {framework} runs on the {found}. {advice}")


def _has_nvidia_driver() -> bool:
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return shutil.which("nvidia-smi") is not None and not is_hidden


def _install_line(framework: Framework) -> str:
    """Both get CUDA 13, since the cuDNN wheels of two CUDAs overwrite each other."""
    if framework == "JAX":
        packages = f'"jax[cuda13]=={version("jax")}"'
    else:  # pip takes an installed 2.13.0+cpu for 2.13.0
        packages = f"--force-reinstall torch=={version('torch').partition('+')[0]}"
    needs = "Linux or WSL 2, driver 580 or later, and a card from Turing (T4, RTX 20) on, so no V100"
    return f"CUDA 13 needs {needs}: pip install {packages}"


def idle_worker_notes(workers: int, kind: str, jobs: Mapping[str, tuple[int, int, str]]) -> Iterator[str]:
    """Work is cut into tasks whatever the number of workers, so that results do not depend on it. Some may then idle.

    `jobs` has, for each kind of work, its items, the items of a task, and the advice that makes more tasks.
    """
    for job, (items, task_size, advice) in jobs.items():
        tasks = math.ceil(items / task_size)
        if tasks < workers:
            yield f"{job} has {tasks} task(s) at a time, so {workers - tasks} of {workers} {kind} wait: {advice}"
