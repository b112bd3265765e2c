"""The limits that a container, Slurm or the user sets on cores, threads and memory."""

import io
import os
import resource
import subprocess
import sys
import time
from dataclasses import dataclass
from unittest import mock

import psutil
import pytest
import torch
from launching import ROOT

from common import machine, mpi_tools, sharing
from common.machine import cgroup_limits
from common.torch_tools import threads
from common.torchrun import torchrun_ranks

pytestmark = pytest.mark.skipif(not psutil.LINUX, reason="these limits are Linux's")

QUOTAS_OF_8_CORES = {
    "v2": {"/sys/fs/cgroup/cpu.max": "800000 100000\n"},
    "v1": {"/sys/fs/cgroup/cpu/cpu.cfs_quota_us": "800000\n", "/sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n"},
}


@pytest.fixture(autouse=True)
def environment():
    with mock.patch.dict(os.environ):
        os.environ.pop("OMP_NUM_THREADS", None)
        yield


@pytest.mark.parametrize("files", QUOTAS_OF_8_CORES.values(), ids=QUOTAS_OF_8_CORES)
def test_a_share_of_8_cores_among_128_gives_8_ranks_and_threads(files):
    with (
        mock.patch("os.cpu_count", lambda: 128),
        mock.patch("os.sched_getaffinity", lambda _: range(128)),
        mock.patch("os.path.exists", files.__contains__),
        mock.patch("builtins.open", lambda path: io.StringIO(files[path])),
        mock.patch.object(mpi_tools, "launch", lambda size, *_: size),
    ):
        ranks = mpi_tools.launch_ranks(launch_me, Flags(), None)
        shared = machine.default_threads(processes=4)
        machine.fit_thread_pools_to_quota()
    assert (ranks, shared, os.environ["OMP_NUM_THREADS"]) == (8, 2, "8")


def test_openmp_has_more_threads_than_cores_just_while_the_caller_is_delayed(monkeypatch):
    """That is when it stops spinning."""
    before, cores = {each.id for each in psutil.Process().threads()}, len(os.sched_getaffinity(0))

    def wait_for_threads(count):
        deadline = time.monotonic() + 60
        while len({each.id for each in psutil.Process().threads()} - before) != count:
            assert time.monotonic() < deadline
            time.sleep(0.01)

    with sharing.sharing_cores():
        for delay, count in ((time.monotonic, 2 + cores), (lambda: 0, 1), (time.monotonic, 2 + cores)):
            monkeypatch.setattr(sharing, "_seconds_delayed", lambda _, delay=delay: delay())
            wait_for_threads(count)
    wait_for_threads(0)


@dataclass
class Flags:
    pass


def launch_me(args):
    pass


@pytest.mark.parametrize(
    ("variable", "flag", "expected"), [("3", None, 3), ("3,1", None, 3), ("3", 5, 5), ("", None, 7)]
)
def test_omp_num_threads_outranks_the_cores_and_a_flag_outranks_it(variable, flag, expected, monkeypatch):
    monkeypatch.setattr(machine, "cores", lambda: 7)
    os.environ["OMP_NUM_THREADS"] = variable
    with threads(1), torchrun_ranks("cpu", flag):
        assert torch.get_num_threads() == expected


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"memory.max": 5}, [5]),
        ("0::/slurm/job/task", {"slurm/job/task/memory.max": "max", "slurm/job/memory.max": 5, "b/memory.max": 1}, [5]),
        ("5:cpu,cpuacct:/a\n4:memory:/slurm/job\n0::/", {"memory/slurm/memory.limit_in_bytes": 5}, [5]),
        ("4:memory:/docker/seen-from-the-host", {"memory/memory.limit_in_bytes": 5}, [5]),
        ("0::/user", {"user/memory.max": "max"}, []),
    ],
    ids=["container", "slurm", "slurm-v1", "container-v1", "none"],
)
def test_the_memory_limits_of_a_cgroup_and_its_parents_are_found(tmp_path, membership, files, expected):
    files = {f"sys/fs/cgroup/{name}": limit for name, limit in files.items()} | {"proc/self/cgroup": membership}
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert list(cgroup_limits(tmp_path)) == expected


@pytest.mark.parametrize("job", [dict(SLURM_MEM_PER_NODE="60"), dict(SLURM_MEM_PER_CPU="20", SLURM_CPUS_ON_NODE="3")])
def test_slurms_memory_is_all_that_is_free(job):
    os.environ.update(job)
    assert machine.free_memory() == 60 * 2**20


def test_under_ulimit_v_what_is_called_free_can_be_had_and_no_more():
    code = f"""
import mmap, psutil, resource
from common import machine
limit = psutil.Process().memory_info().vms + 2**28
resource.setrlimit(resource.RLIMIT_AS, (limit, {resource.getrlimit(resource.RLIMIT_AS)[1]}))
room = machine.free_memory() - psutil.Process().memory_info().rss
mmap.mmap(-1, room - 2**24).close()
print("fits", flush=True)
mmap.mmap(-1, room + 2**24)
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout == "fits\n" and "Cannot allocate memory" in done.stderr
