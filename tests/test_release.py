"""What a new user meets: the wheel, the walk through a modification, the Slurm job, and tracking."""

import importlib
import json
import os
import re
import signal
import subprocess
import sys
import zipfile

import psutil
from launching import META, ROOT, SCRIPTS, assert_same_run, call, loopback_only, rows, succeed, wait_for_rows


def test_the_wheel_gives_five_commands_that_work_from_any_folder(tmp_path):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, ROOT], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    subprocess.run([*pip, "install", "--no-deps", "--no-index", "--target", tmp_path / "site", wheel], check=True)
    policies = list((ROOT / "pretrained").iterdir())
    wanted = [*SCRIPTS, *policies, *ROOT.glob("common/*.py"), *ROOT.glob("envs/**/*.py")]
    assert {f"plainrl/{path.relative_to(ROOT)}" for path in wanted} <= set(zipfile.ZipFile(wheel).namelist())
    assert sum(path.stat().st_size for path in policies) < 25e6

    def run(command, *words):
        environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
        return succeed(tmp_path / "site" / "bin" / command, *words, cwd=tmp_path, env=environment)

    (tmp_path / "common.py").write_text("raise SystemExit('the user\\'s own module')")
    for script in SCRIPTS:
        assert "--preset" in run(script.stem.replace("_", "-"), "--help")
    assert "--against" in run("plainrl", "plot", "--help")
    assert json.loads(run("meta-rl-amago-style", "eval", "--episodes", 50))["score"] > 7


def test_the_modification_in_the_docs(tmp_path, monkeypatch):
    text = META.read_text()
    for change in re.findall(r"```diff\n(.*?)```", (ROOT / "docs" / "modifying.md").read_text(), re.DOTALL):
        old, new = ("".join(line[1:] for line in change.splitlines(True) if line[0] != sign) for sign in "+-")
        assert text.count(old) == 1
        text = text.replace(old, new)
    (tmp_path / "my_idea.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    importlib.invalidate_caches()
    flags = "--preset", "smoke", "--learning-rate", 0.03, "--run-dir"
    assert call(META, *flags, tmp_path / "parent") == 0
    for weight in (0, 10):
        assert call(tmp_path / "my_idea.py", *flags, tmp_path / str(weight), "--ent-coef", weight) == 0
    assert_same_run(tmp_path / "parent", tmp_path / "0")
    assert rows(tmp_path / "10")[-1]["losses/entropy"] > rows(tmp_path / "0")[-1]["losses/entropy"] + 0.02


def test_the_slurm_job_queues_itself_until_the_run_is_finished(tmp_path):
    (job,) = re.findall(r"```bash\n(.*?)```", (ROOT / "docs" / "runs.md").read_text(), re.DOTALL)
    job = job.replace(f"python {META.name}", '"$0" "$1" --preset smoke --epochs 30 --num-threads 1')
    command = ["bash", "-c", 'scontrol() { echo "$@" >> asked; }\n' + job, sys.executable, META]
    options = dict(cwd=tmp_path, env=os.environ | {"SLURM_JOB_ID": "7"})
    with psutil.Popen(command, **options) as first:
        wait_for_rows(first, tmp_path / "runs" / "7", 1)
        first.children()[0].send_signal(signal.SIGALRM)  # `timeout` hears that the time is up
    assert len(rows(tmp_path / "runs" / "7")) < 30
    subprocess.run(command, check=True, **options)
    assert len(rows(tmp_path / "runs" / "7")) == 30 and (tmp_path / "asked").read_text() == "requeue 7\n"


def test_track_writes_an_offline_wandb_run(tmp_path):
    folders = {f"WANDB_{kind}_DIR": str(tmp_path / kind) for kind in ("CACHE", "CONFIG", "DATA")}
    environment = os.environ | folders | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    succeed(
        META, "--preset", "smoke", "--track", "--run-dir", tmp_path / "run", env=environment, prefix=loopback_only()
    )
    (log,) = (tmp_path / "run").glob("wandb/offline-run-*/*.wandb")
    assert log.read_bytes().count(b"losses/critic_loss") >= 3 and b"lake_size" in log.read_bytes()
