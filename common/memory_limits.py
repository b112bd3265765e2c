"""The limits that Linux and Slurm put on this process's memory. psutil knows only the machine's."""

import os
from collections.abc import Iterator
from pathlib import Path

import psutil


def memory_limits() -> list[int]:
    """Each limit that is set, in bytes."""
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
