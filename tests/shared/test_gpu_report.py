"""`make gpu-report`, as far as a CPU can try it."""

import importlib
import os
import shutil
import subprocess
import time

from launching import META, ROOT, SCRIPTS, launch, succeed

from benchmarks import gpu_report

REPORT = ROOT / "benchmarks" / "gpu_report.py"


def test_without_a_gpu_make_says_so_and_installs_nothing(tmp_path):
    (tmp_path / "nvidia-smi").symlink_to(shutil.which("false"))
    shutil.copy(ROOT / "Makefile", tmp_path)
    environment = os.environ | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}", "MAKEFLAGS": ""}
    done = subprocess.run(["make", "gpu-report"], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode and "needs an NVIDIA GPU" in done.stderr and not (tmp_path / ".venv").exists()


def test_a_gpu_that_the_frameworks_cannot_use_gives_no_table():
    done = launch(REPORT)
    assert done.returncode == 2 and "needs a GPU" in done.stderr and done.stdout == ""


def test_a_script_gets_its_row():
    _, _, row = succeed(REPORT, "--device", "cpu", "--preset", "smoke", "--scripts", META.stem).splitlines()
    script, device, smoke, timed, rate, peak = row.strip("| ").split(" | ")
    assert (script, device, smoke, timed) == (f"`{META.name}`", "cpu", "ok", "ok")
    assert rate.endswith(" steps") and 0.1 < float(peak) < 8


def test_a_part_that_is_out_of_time_keeps_its_rate_and_fails_the_report(monkeypatch, capsys):
    assert gpu_report.run_apart(time.monotonic(), time.sleep, 600) == "out of time"

    def cut_off(deadline, function, script, device, run_dir, *settings):
        run_dir.mkdir(parents=True)
        rows = (f'{{"step": 1, "seconds": 1, "charts/SPS": {rate}}}\n' for rate in (10, 2000, 3000))
        (run_dir / "metrics.jsonl").write_text("".join(rows))
        return "out of time" if settings else "ok"

    monkeypatch.setattr(gpu_report, "run_apart", cut_off)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    assert gpu_report.report("cpu", ("pct_acktr",)) == 1
    assert "| ok | out of time | 2,000 steps |" in capsys.readouterr().out


def test_every_script_has_valid_settings_and_all_share_nine_minutes():
    trials = gpu_report._TRIALS
    for script in SCRIPTS:
        importlib.import_module(script.stem).Args(**trials[script.stem].settings)
    assert gpu_report._SMOKE_SECONDS + sum(trial.seconds for trial in trials.values()) < 9 * 60
