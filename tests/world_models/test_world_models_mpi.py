"""MPI jobs through the real launcher, with a toy job that starts fast."""

import json
import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest
from launching import ROOT, assert_all_end, launch, loopback_only

from common.mpi_tools import choose_library

TOY = """
import json, os, signal, sys, time
from dataclasses import dataclass
import numpy as np
from common.errors import UserError
from common.mpi_tools import join_job, launch_ranks, must_launch_ranks

class Replica:
    def pack(self, model):
        return {}, {"x": model}
    def update(self, header, tensors):
        self.x = tensors["x"]
    def call(self, function, *rows, **options):
        return function(self.x, *rows, **options)

def work(x, tasks, mode):
    if tasks[0] == 1 and mode == "raise":
        raise RuntimeError("the toy broke")
    if tasks[0] == 1 and mode in ("die", "save"):
        os.kill(os.getpid(), 9)
    if mode == "stop":
        time.sleep(0.01)
    return {"value": tasks[:, None] * x, "pid": np.array([os.getpid()]), "cpu": np.array([time.process_time()])}

def lead(ranks, mode):
    ranks.broadcast(np.arange(100_000))
    def ask(count):
        return ranks.map(work, range(count), task_size=1, mode=mode)
    def refuse(share):
        raise UserError("the toy refuses")
    if mode == "stop":
        ranks.on_progress = refuse
        ask(100_000)
    if mode == "save":  # like a run, which outlasts the launcher's signals to write its checkpoint
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: None)
        try:
            ask(2)
        finally:
            time.sleep(0.2)
            print("saved", flush=True)
    results = ask(7)
    print("working", flush=True)
    time.sleep({"idle": 1, "linger": 600}.get(mode, 0))
    spent = float(ask(2)["cpu"][1] - results["cpu"][1])
    return {"values": results["value"][:, -1].tolist(), "pids": results["pid"].tolist(), "spent": spent}

@dataclass
class Args:
    mode: str
    size: int

def job(args):
    if must_launch_ranks(args.size):
        return launch_ranks(job, args, args.size)
    with join_job(Replica()) as ranks:
        return lead(ranks, args.mode)

if __name__ == "__main__":
    try:
        print(json.dumps(job(Args(sys.argv[1], int(sys.argv[2])))))
    except (UserError, OSError) as error:
        sys.exit(f"{type(error).__name__}: {error}")
"""


@pytest.fixture
def toy(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    (tmp_path / "toy.py").write_text(TOY)
    return tmp_path / "toy.py"


def test_every_rank_works_and_results_keep_their_order(toy):
    result = json.loads(launch(toy, "idle", 3).stdout.splitlines()[-1])
    assert result["values"] == [99_999 * task for task in range(7)]
    assert len(set(result["pids"])) == 3
    assert result["spent"] < 0.3  # processor time, not wall time: a rank that spins would use most of the second


@pytest.mark.parametrize(
    ("mode", "words"),
    [
        ("raise", "rank 1 failed: the toy broke"),
        ("die", "failed or was killed"),
        ("stop", "UserError: the toy refuses"),
    ],
)
def test_a_failure_on_any_rank_ends_the_job(toy, mode, words):
    done = launch(toy, mode, 2)
    assert done.returncode == 1 and words in done.stderr
    assert ("--resume" in done.stderr) == (mode != "stop")
    assert mode != "raise" or f'{toy.name}", line' in done.stderr  # the error keeps its traceback


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGHUP])
def test_the_job_listens_on_no_port_and_ends_with_its_starter(toy, number):
    with subprocess.Popen([sys.executable, toy, "linger", "2"], stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "working\n"
            family = psutil.Process(process.pid).children(recursive=True)
            assert len(family) == 3 and not any(member.net_connections("inet") for member in family)
        finally:
            os.kill(process.pid, number)
        assert_all_end(family)


def test_output_beyond_ascii_arrives_whole(toy):
    toy.write_text(TOY.replace('print("working"', 'print("█ été", file=sys.stderr); print("█ été"'))
    done = launch(toy, "plain", 2)
    assert done.returncode == 0 and done.stderr == "█ été\n" and done.stdout.startswith("█ été\n")


def test_rank_0_saves_and_then_ends_when_another_rank_is_killed(toy):
    done = subprocess.run([sys.executable, toy, "save", "2"], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout) == (1, "saved\n") and "failed or was killed" in done.stderr


@pytest.mark.parametrize("redirection", ["2>&-", "2>/dev/full"])
def test_a_closed_or_full_stderr_is_no_reason_to_fail(toy, redirection):
    toy.write_text(TOY.replace('print("working", flush=True)', 'print("working", file=sys.stderr, flush=True)'))
    done = launch(toy, "plain", 2, prefix=["sh", "-c", f'exec "$@" {redirection}', "sh"])
    assert done.returncode == 0 and len(set(json.loads(done.stdout)["pids"])) == 2


@pytest.mark.parametrize(
    "job",
    [
        dict(PMI_RANK="0", PMI_SIZE="1", PMI_FD="99", SLURM_NTASKS="1"),
        dict(PMIX_RANK="0", PMIX_NAMESPACE="slurm.pmix.7.0", SLURM_STEP_NUM_TASKS="1", MPI4PY_LIBMPI="the-sites-own"),
    ],
    ids=["pmi2", "pmix"],
)
def test_a_single_task_of_srun_starts_its_own_ranks(toy, job):
    done = launch(toy, "plain", 2, env=os.environ | job)
    assert done.returncode == 0, done.stderr
    assert len(set(json.loads(done.stdout.splitlines()[-1])["pids"])) == 2


@pytest.mark.parametrize("library", ["no-such-library", f"{sys.prefix}/lib"], ids=["missing", "mpich"])
def test_a_library_that_cannot_join_the_job_is_named(toy, library):
    job = dict(OMPI_COMM_WORLD_RANK="0", OMPI_COMM_WORLD_SIZE="2", MPI4PY_LIBMPI=library, UCX_TLS="self,sm")
    done = launch(toy, "plain", 2, env=os.environ | job, prefix=loopback_only())
    assert done.returncode == 1 and "set MPI4PY_LIBMPI" in done.stderr and "Traceback" not in done.stderr


def test_under_pmix_it_is_open_mpi_that_is_asked_for(monkeypatch):
    for job, library in [
        (dict(PMIX_RANK="1"), "40"),
        (dict(OMPI_COMM_WORLD_RANK="1", PMI_RANK="0"), "40"),  # mpirun, whose daemons srun started
        (dict(PMI_RANK="1", PMIX_RANK="0"), "none"),  # MPICH's mpiexec, likewise
        (dict(PMIX_RANK="1", MPI4PY_LIBMPI="mine"), "mine"),
    ]:
        monkeypatch.setattr(os, "environ", job)
        choose_library()
        assert library in job.get("MPI4PY_LIBMPI", "none")


@pytest.mark.skipif(not shutil.which("mpirun.openmpi"), reason="needs Debian's openmpi-bin")
def test_open_mpis_launcher_gives_the_ranks(toy):
    if not loopback_only():
        pytest.skip("that launcher listens on all addresses")
    mpirun = ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "-n", "3"]
    done = launch(toy, "plain", 1, prefix=[*loopback_only(), *mpirun])
    assert done.returncode == 0, done.stderr
    assert len(set(json.loads(done.stdout.splitlines()[-1])["pids"])) == 3
