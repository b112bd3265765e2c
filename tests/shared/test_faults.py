"""Faults that any script can meet: a damaged log, an error in mid-run, a lost terminal, a read-only home."""

import json
import math
import os
import shlex
import shutil
import subprocess
import sys
import termios
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from counting import Args, train
from launching import ROOT, call, contents, latest, launch, refusal, rows, succeed

from common import messages
from common.cli import with_saved_flags, without_traceback
from common.errors import UserError, users_code
from common.files import check_output_path
from common.logs import mean_and_error, read_metrics
from plainrl.plot import PlotArgs, plot

COUNTING = ROOT / "tests" / "counting.py"


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))


@pytest.fixture(scope="module")
def _finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    train(Args(run_dir=folder))
    return folder


@pytest.fixture
def finished(_finished, tmp_path):
    return shutil.copytree(_finished, tmp_path / "run")


def final_row(folder):
    return plot(PlotArgs((folder,), folder.parent / "plot.png")).splitlines()[-1]


@pytest.mark.parametrize("line", [b'x"step": 20}', b'{"note":1}', b"[1]", b'{"step":"20","seconds":1}', b"\xff\x00"])
@pytest.mark.parametrize("number", [2, 6])
def test_a_damaged_line_of_the_log_is_named_and_no_good_row_is_lost(finished, line, number, capsys):
    path = finished / "metrics.jsonl"
    lines = path.read_bytes().splitlines(keepends=True)
    lines[number - 1] = line + b"\n"
    path.write_bytes(b"".join(lines))
    assert f"| 1 | {50 if number == 6 else 60} steps |" in final_row(finished)
    assert f"{path} is damaged at line {number}:" in capsys.readouterr().err
    assert call(COUNTING, "--run-dir", finished, "--resume", "--budget", 7) == 0
    assert f"{path} is damaged at line {number}:" in capsys.readouterr().err
    assert path.read_bytes().startswith(b"".join(lines))
    assert [row["step"] for row in read_metrics(finished)] == [10 * n for n in range(1, 8) if n != number]


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.rstrip(),
        lambda text: text.replace(b"\n", b"\r\n"),
        lambda text: text.replace(b"\n", b"\n\n"),
        lambda text: b"\xef\xbb\xbf" + text,
    ],
)
def test_a_log_that_an_editor_has_saved_is_the_same_log(finished, saved, capsys):
    path, before = finished / "metrics.jsonl", rows(finished)
    path.write_bytes(saved(path.read_bytes()))
    train(Args(run_dir=finished, resume=True, budget=7))
    after = list(read_metrics(finished))
    assert after[:6] == before and len(after) == 7 and "warning" not in capsys.readouterr().err


def test_a_changed_number_in_the_log_is_noticed(finished, capsys):
    path = finished / "metrics.jsonl"
    path.write_text(path.read_text().replace("0.714", "0.914"))
    final_row(finished)
    assert f"{path} differs" in capsys.readouterr().err


@pytest.mark.parametrize(
    "change", [{"budget": "8"}, {"budget": None}, {"note": 5}, {"shuffle": "no"}, {"seed": -1}, {"seed": [[]]}]
)
def test_a_wrong_value_in_the_config_is_one_line_that_names_the_file(finished, change, capsys):
    path = finished / "config.json"
    config = json.loads(path.read_text())
    path.write_text(json.dumps(config | {"args": config["args"] | change}))
    (line,) = refusal(capsys, COUNTING, "--run-dir", finished, "--resume").splitlines()
    assert str(path) in line


def test_a_numpy_number_from_python_is_saved_as_a_number(tmp_path):
    train(Args(run_dir=tmp_path, seed=np.int64(3), budget=1))
    assert with_saved_flags(Args(run_dir=tmp_path, resume=True)).seed == 3


@pytest.mark.parametrize("also", ["", "summary.json"])
def test_a_run_whose_checkpoints_are_gone_is_not_started_again(tmp_path, also, capsys):
    train(Args(run_dir=tmp_path, checkpoint_every=4 if also else 10))
    shutil.rmtree(tmp_path / "checkpoints")
    if also:
        (tmp_path / also).unlink()
    before = contents(tmp_path)
    assert "latest.safetensors is missing" in refusal(capsys, COUNTING, "--run-dir", tmp_path, "--resume")
    assert contents(tmp_path) == before


def test_an_error_saves_the_last_finished_iteration(tmp_path):
    with pytest.raises(ZeroDivisionError):
        train(Args(run_dir=tmp_path), lambda state: 1 / (int(state["params/count"]) - 5))
    assert latest(tmp_path)["params/count"] == len(rows(tmp_path)) == 4
    assert train(Args(run_dir=tmp_path, resume=True))["steps"] == 10 * len(rows(tmp_path)) == 60


def test_weights_that_turn_nan_unseen_are_never_saved(tmp_path):
    def ruin(state):
        if state["params/count"] == 4:
            state["params/count"] = np.array(math.nan)

    with pytest.raises(UserError, match="params/count is nan"):
        train(Args(run_dir=tmp_path, checkpoint_every=2), ruin)
    assert latest(tmp_path)["params/count"] == 3


def test_the_command_offered_after_a_nan_works_and_keeps_the_other_flags(tmp_path):
    flags = "--preset cpu --learning-rate 50 --final-learning-rate 2 --no-shuffle --sides 3 4 --budget 6 --note"
    failed = launch(COUNTING, *flags.split(), "it's $HOME", "--run-dir", tmp_path / "a run")
    assert failed.returncode == 2 and latest(tmp_path / "a run")["params/count"] == 2
    subprocess.run(failed.stderr.splitlines()[-1], shell=True, check=True)
    runs = (with_saved_flags(Args(run_dir=tmp_path / name, resume=True)) for name in ("a run", "a run-2"))
    first, second = (args.to_settings() for args in runs)
    assert second == first | {"learning_rate": 0.25, "final_learning_rate": 0.2, "run_dir": str(tmp_path / "a run-2")}


def test_a_time_limit_belongs_to_one_launch(tmp_path, capsys):
    assert call(COUNTING, "--run-dir", tmp_path / "a run", "--max-minutes", 0) == 0
    assert len(rows(tmp_path / "a run")) == 1
    assert call(COUNTING, *shlex.split(capsys.readouterr().err.split("Continue with:")[1])) == 0
    assert len(rows(tmp_path / "a run")) == 6


@pytest.mark.parametrize(("prefix", "status", "count"), [((), 129, 2), (("nohup",), 0, 6)])
def test_a_hangup_saves_unless_nohup_ignores_it(tmp_path, prefix, status, count):
    assert launch(COUNTING, "--run-dir", tmp_path, "--hang-up-in", 2, prefix=prefix).returncode == status
    assert latest(tmp_path)["params/count"] == count


def test_a_changed_input_file_is_named_on_resuming(tmp_path, capsys):
    items = tmp_path / "items.csv"
    items.write_text("1")
    train(Args(run_dir=tmp_path / "run", items=items, budget=1))
    train(Args(run_dir=tmp_path / "run", resume=True, budget=2))
    assert "not exact" not in capsys.readouterr().err
    items.write_text("2")
    train(Args(run_dir=tmp_path / "run", resume=True, budget=3))
    assert f"not exact: {items} has changed" in capsys.readouterr().err


@pytest.mark.parametrize("redirection", ["2>&-", "2>/dev/full", "2> >(true)"])
def test_messages_are_never_a_reason_to_fail(tmp_path, redirection, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    prefix = ["bash", "-c", f'"$@" {redirection}', "bash"]
    assert succeed(COUNTING, "--run-dir", tmp_path, prefix=prefix) == ""
    assert len(rows(tmp_path)) == 6
    assert json.loads(succeed(COUNTING, "eval", "--checkpoint", tmp_path, prefix=prefix)) == {"score": 6}
    assert launch(COUNTING, "--run-dir", tmp_path, prefix=prefix).returncode == 2


def test_without_a_terminal_progress_is_a_plain_line_now_and_then(tmp_path, monkeypatch, capsys):
    train(Args(run_dir=tmp_path / "quick"))
    assert len(capsys.readouterr().err.splitlines()) == 1
    monkeypatch.setattr(messages, "_SECONDS_BETWEEN_LINES", 1e-9)
    train(Args(run_dir=tmp_path / "slow"))
    text = capsys.readouterr().err
    assert "\r" not in text and "|" not in text and any(line.startswith("50% 30.0/60.0") for line in text.splitlines())


def test_on_a_terminal_progress_is_a_bar(tmp_path):
    screen, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    subprocess.run([sys.executable, COUNTING, "--run-dir", tmp_path], stderr=terminal, check=True)
    shown = os.read(screen, 2**16)
    os.close(screen)
    os.close(terminal)
    assert b"\r100%" in shown and b"60 steps" in shown


@pytest.mark.parametrize("bonus", ["nan", "inf"])
def test_a_score_that_is_not_finite_is_never_printed(finished, bonus, capsys):
    assert call(COUNTING, "eval", "--checkpoint", finished, "--bonus", bonus) == 2
    assert capsys.readouterr().out == ""
    with pytest.raises(UserError, match="rewards"):
        mean_and_error(np.array([1.0, float(bonus)]))


def test_an_os_error_keeps_its_traceback_only_in_a_users_code(capsys):
    with pytest.raises(ConnectionResetError), without_traceback(), users_code():
        raise ConnectionResetError
    with pytest.raises(SystemExit, match="1"), without_traceback():
        raise ConnectionResetError
    assert capsys.readouterr().err == "error: ConnectionResetError()\n"


def test_no_output_replaces_an_input_a_runs_file_or_a_read_only_file(finished, tmp_path):
    @dataclass
    class Flags:
        plan: Path
        items: Path | None = tmp_path / "items.csv"
        picture: Path | None = tmp_path / "new.png"

    for name in ("items.csv", "locked.csv", "old.csv"):
        (tmp_path / name).touch()
    (tmp_path / "locked.csv").chmod(0o444)
    (tmp_path / "hard.csv").hardlink_to(tmp_path / "items.csv")
    (tmp_path / "soft.csv").symlink_to(finished / "metrics.jsonl")
    refused = {"items.csv": "--items", "hard.csv": "--items", "new.png": "--picture", "locked.csv": "read-only"}
    of_runs = "soft.csv", "my.safetensors", "run/config.json", "run/curve.png", "run/checkpoints/x"
    for name, named in (refused | dict.fromkeys(of_runs, "a run's file")).items():
        with pytest.raises(UserError, match=named):
            check_output_path(tmp_path / name, "--plan", args=Flags(tmp_path / name))
    for name in ("old.csv", "run/play.gif"):
        check_output_path(tmp_path / name, "--plan", args=Flags(tmp_path / name))


def test_a_simulator_runs_uncached_where_nothing_can_be_written(tmp_path):
    (tmp_path / "__pycache__").touch()  # a file in a folder's place stops even root
    (tmp_path / "world.py").write_text("from envs.compiled import kernel\n\nprint(kernel(lambda x: x + 1)(1))")
    nowhere = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(tmp_path / "__pycache__"))
    assert succeed(tmp_path / "world.py", env=os.environ | nowhere) == "2\n"
