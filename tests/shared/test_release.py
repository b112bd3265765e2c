"""What a new user meets: the wheel, copies of the scripts, the Slurm job, and tracking."""

import json
import os
import re
import signal
import subprocess
import sys
import zipfile

import psutil
import pytest
from launching import (
    MAPF,
    META,
    PCT,
    PPO,
    ROOT,
    SCRIPTS,
    WORLD,
    assert_same_run,
    loopback_only,
    rows,
    succeed,
    wait_for_rows,
)

from common.errors import UserError
from plainrl.new import NewArgs, new


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The folder into which the wheel is installed. The wheel lies beside it."""
    folder, pip = tmp_path_factory.mktemp("installed"), [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", folder, ROOT], check=True)
    (wheel,) = folder.glob("*.whl")
    subprocess.run([*pip, "install", "--no-deps", "--no-index", "--target", folder / "site", wheel], check=True)
    return folder / "site"


@pytest.fixture
def shell(site, tmp_path):
    """Runs commands in an empty folder, as a user who has installed PlainRL and has no checkout."""
    path = os.pathsep.join([str(site / "bin"), os.path.dirname(sys.executable), os.environ["PATH"]])
    environment = os.environ | {"PYTHONPATH": str(site), "PATH": path}

    def run(commands):
        command = [*loopback_only(), "bash", "-ec", commands]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=900)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def test_the_wheel_gives_five_commands_that_work_from_any_folder(site, shell, tmp_path):
    (wheel,) = site.parent.glob("*.whl")
    policies = list((ROOT / "pretrained").iterdir())
    wanted = [*SCRIPTS, *policies, *ROOT.glob("common/*.py"), *ROOT.glob("envs/**/*.py")]
    wanted += [*ROOT.glob("extras/**/*.py"), *ROOT.glob("extras/**/*.html")]
    assert {f"plainrl/{path.relative_to(ROOT)}" for path in wanted} <= set(zipfile.ZipFile(wheel).namelist())
    assert sum(path.stat().st_size for path in policies) < 25e6

    (tmp_path / "common.py").write_text("raise SystemExit('the user\\'s own module')")
    for script in SCRIPTS:
        assert "--preset" in shell(f"{script.stem.replace('_', '-')} --help")
    assert "--against" in shell("plainrl plot --help")
    assert json.loads(shell("meta-rl-amago-style eval --episodes 50"))["score"] > 7


def test_the_walk_from_a_copy_to_a_labelled_comparison(shell, tmp_path):
    walk, _ = (ROOT / "docs" / "modifying.md").read_text().split("## A copy and its checkpoints")
    install, *blocks = re.findall(r"```(\w*)\n(.*?)```", walk, re.DOTALL)
    assert install[1].startswith("pip install")
    copy, printed = tmp_path / "my_idea.py", ""
    for kind, block in blocks:
        if kind == "diff":
            before, after = ("".join(line[1:] for line in block.splitlines(True) if line[0] != sign) for sign in "+-")
            assert copy.read_text().count(before) == 1
            copy.write_text(copy.read_text().replace(before, after))
        else:
            printed = shell(block.replace("--preset cpu", "--preset smoke --num-threads 1").replace("0 1 2", "0 1"))
    assert re.findall(r"\| ([\w ]+) \| 2 \|", printed) == ["AMAGO", "With entropy"]
    assert (tmp_path / "entropy.pdf").read_bytes().startswith(b"%PDF")

    flags = "--preset smoke --num-threads 1"
    shell(f"python my_idea.py {flags} --ent-coef 0 --run-dir 0")
    assert_same_run(tmp_path / "runs" / "amago-0", tmp_path / "0")
    shell(f"python my_idea.py {flags} --ent-coef 10 --run-dir 10")
    assert rows(tmp_path / "10")[-1]["losses/entropy"] > rows(tmp_path / "0")[-1]["losses/entropy"]
    assert json.loads(shell("python my_idea.py eval --episodes 50"))["score"] > 7  # the bundled policy


@pytest.mark.parametrize(
    ("script", "workers", "episodes"),
    [
        (PPO, "", "--episodes 2"),
        (PCT, "", "--episodes 2"),
        (MAPF, "--num-workers 1", "--episodes 1"),
        (WORLD, "--num-workers 2 --test-episodes 0", "--episodes 1 --num-workers 1"),
    ],
    ids=["ppo", "pct", "ray", "mpi"],
)
def test_a_copy_trains_resumes_and_evaluates_in_any_folder(shell, tmp_path, script, workers, episodes):
    train = f"python my_idea.py --preset smoke {workers} --run-dir run --resume"
    shell(f"plainrl new {script.stem} my_idea.py; {train} --max-minutes 0")
    before = len(rows(tmp_path / "run"))
    printed = shell(f"{train}; python my_idea.py eval --checkpoint run {episodes}")
    assert len(rows(tmp_path / "run")) > before and json.loads(printed)["episodes"]
    assert (tmp_path / "run" / "script" / "my_idea.py").read_text() == (tmp_path / "my_idea.py").read_text()


@pytest.mark.parametrize(
    ("script", "name", "words"),
    [
        ("dqn", "a.py", "choose from ppo_trxl_jax"),
        ("pct_acktr", "a.txt", r"\.py"),
        ("pct_acktr", "torch.py", "would hide the module torch"),
        ("pct_acktr", "pct_acktr.py", "would hide the module pct_acktr"),
        ("pct_acktr", 'a""".py', "use letters"),
        ("pct_acktr", "mine.py", "exists already"),
    ],
)
def test_a_copy_with_a_wrong_name_is_refused(tmp_path, script, name, words):
    (tmp_path / "mine.py").write_text("work")
    with pytest.raises(UserError, match=words):
        new(NewArgs(script, tmp_path / name))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["work"]


@pytest.mark.parametrize(
    "launcher", ["", "-m torch.distributed.run --master-addr 127.0.0.1 --master-port 29517"], ids=["python", "torchrun"]
)
def test_the_slurm_job_queues_itself_until_the_run_is_finished_or_fails(tmp_path, launcher):
    if launcher and not loopback_only():
        pytest.skip("torchrun listens on all addresses")
    (job,) = re.findall(r"```bash\n(.*?)```", (ROOT / "docs" / "runs.md").read_text(), re.DOTALL)
    job = job.replace(f"python {META.name}", f'"$0" {launcher} "$@"')
    job = 'scontrol() { echo "$@" >> asked; }\n' + job
    command = [*loopback_only(), "bash", "-c", job, sys.executable, ROOT / "tests" / "counting.py"]
    options = dict(cwd=tmp_path, env=os.environ | {"SLURM_JOB_ID": "7", "PYTHONPATH": str(ROOT)})
    run_dir = tmp_path / "runs" / "7"

    with psutil.Popen([*command, "--budget", "10000000"], **options) as first:
        wait_for_rows(first, run_dir, 1)
        first.children()[0].send_signal(signal.SIGALRM)  # `timeout` hears that the time is up
    budget = json.loads((run_dir / "summary.json").read_text())["steps"] // 10 + 3
    subprocess.run([*command, "--budget", str(budget)], check=True, **options)
    assert len(rows(run_dir)) == budget
    if not launcher:
        assert subprocess.run([*command, "--seed", "1"], **options).returncode == 2
    assert (tmp_path / "asked").read_text() == "requeue 7\n"


def test_track_writes_an_offline_wandb_run(tmp_path):
    folders = {f"WANDB_{kind}_DIR": str(tmp_path / kind) for kind in ("CACHE", "CONFIG", "DATA")}
    environment = os.environ | folders | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    succeed(
        META, "--preset", "smoke", "--track", "--run-dir", tmp_path / "run", env=environment, prefix=loopback_only()
    )
    (log,) = (tmp_path / "run").glob("wandb/offline-run-*/*.wandb")
    assert log.read_bytes().count(b"losses/critic_loss") >= 3 and b"lake_size" in log.read_bytes()
