"""A run records the script that made it, however that was started."""

import hashlib
import json
import runpy
import shutil
import sys
import types

import pytest
from launching import ROOT, contents

from common.checkpoint import read_progress
from common.provenance import kept_copy

COUNTING = ROOT / "tests" / "counting.py"


@pytest.fixture
def idea(tmp_path):
    return shutil.copy(COUNTING, tmp_path / "my_idea.py")


def train(path, **flags):
    script = runpy.run_path(str(path))
    script["train"](script["Args"](**flags))


def record_of(path):
    return {"name": path.name, "sha256": hashlib.sha256(path.read_bytes()).hexdigest()}


def config_of(run):
    return json.loads((run / "config.json").read_text())


def edit(path):
    path.write_text(path.read_text() + "# changed\n")


def test_the_config_and_every_checkpoint_name_the_script_and_a_copy_is_kept(idea, tmp_path, monkeypatch):
    run = tmp_path / "run"
    monkeypatch.setattr(sys, "argv", ["a-command", "--run-dir", str(run), "--keep-every", "3"])
    monkeypatch.setattr("signal.signal", lambda *_: None)
    runpy.run_path(str(idea), run_name="__main__")  # as an installed command does
    assert config_of(run)["script"] == record_of(idea)
    assert [read_progress(path)["script"] for path in (run / "checkpoints").iterdir()] == [record_of(idea)] * 4
    assert contents(run / "script") == {run / "script" / "my_idea.py": idea.read_bytes()}


def test_a_notebook_has_no_script(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "notebook", notebook := types.ModuleType("notebook"))
    exec(COUNTING.read_text(), vars(notebook))
    assert notebook.train(notebook.Args(run_dir=tmp_path))["steps"] == 60
    assert config_of(tmp_path)["script"] is None and not (tmp_path / "script").exists()


def test_resuming_with_changed_code_is_said_and_keeps_both_versions(idea, tmp_path, capsys):
    run, first, first_text = tmp_path / "run", record_of(idea), idea.read_bytes()
    train(idea, run_dir=run, budget=2)
    edit(idea)
    train(idea, run_dir=run, resume=True)  # nothing is left to train
    assert config_of(run)["script"] == first and "warning" not in capsys.readouterr().err

    train(idea, run_dir=run, resume=True, budget=3)
    assert "differs from the my_idea.py that made the first 20 steps" in capsys.readouterr().err
    train(shutil.copy(idea, tmp_path / "renamed.py"), run_dir=run, resume=True, budget=4)
    assert "warning" not in capsys.readouterr().err
    assert config_of(run)["earlier_scripts"] == [first]
    assert kept_copy(run, **first).read_bytes() == first_text
    assert kept_copy(run, **record_of(idea)) == run / "script" / "my_idea.py"
    edit(run / "script" / "my_idea.py")
    assert kept_copy(run, **record_of(idea)) is None
