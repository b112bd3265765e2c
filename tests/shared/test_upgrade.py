"""What holds for the stored runs of every method. Each method's folder resumes and scores its own."""

import json
import shutil

import numpy as np
import pytest
from launching import PCT, ROOT, SCRIPTS, call

import pct_acktr
import plainrl
from common import provenance
from common.checkpoint import load_checkpoint, read_config, save_checkpoint
from common.errors import UserError
from common.files import digest
from plainrl.plot import PlotArgs, plot

DATA = ROOT / "tests" / "data"
OF_3955285 = sorted(path.parent for path in DATA.glob("runs_3955285/*/*/config.json"))
OF_3AC3909 = sorted(path.parent for path in DATA.glob("format_1/*/config.json"))
OLD_PCT = DATA / "runs_3955285" / "pct" / "acktr"


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(provenance, "cache_dir", lambda name: tmp_path / "cache" / name)


def leave_in_cache(script):
    copy = provenance.trusted_copy(script.record)
    copy.parent.mkdir(parents=True)
    copy.write_bytes(script.text)


@pytest.mark.parametrize("name", ["acktr", "a2c"])
def test_every_tensor_of_an_old_optimiser_finds_its_place(name):
    checkpoint = load_checkpoint(OLD_PCT.parent / name, "pct")
    args = pct_acktr.Args.from_settings(checkpoint.settings)
    state = pct_acktr.make_train_state(args, pct_acktr.make_network(args, pct_acktr.pick_device("cpu")))
    state.restore(checkpoint.tensors)
    np.testing.assert_equal(state.save(), dict(checkpoint.tensors))


def test_a_stock_run_of_each_script_is_todays_scripts_own():
    records = {tuple(read_config(folder)["script"].values()) for folder in OF_3955285}
    assert records == {(script.name, digest(script)) for script in SCRIPTS}


@pytest.mark.parametrize("folder", OF_3955285 + OF_3AC3909, ids=lambda folder: str(folder.relative_to(DATA)))
def test_a_stored_run_plots_and_is_found_whole(folder, tmp_path, capsys):
    first_row = json.loads((folder / "metrics.jsonl").read_text().splitlines()[0])
    tag = next(name for name in first_row if "/" in name)
    assert "| 1" in plot(PlotArgs((folder,), tmp_path / "plot.svg", tag=tag))
    assert "damaged" not in capsys.readouterr().err


@pytest.mark.parametrize("folder", OF_3AC3909, ids=lambda folder: folder.name)
def test_a_run_without_spaces_or_a_script_loads(folder):
    assert plainrl.load_policy(folder)


def test_a_stock_run_loads_although_training_left_the_old_script_in_the_cache(cache, capsys):
    old = provenance.Source(PCT.name, (OLD_PCT / "script" / PCT.name).read_bytes())
    assert json.loads((OLD_PCT / "config.json").read_text())["script"] == old.record
    leave_in_cache(old)
    assert isinstance(plainrl.load_policy(OLD_PCT), pct_acktr.Packer)
    assert capsys.readouterr().err == ""


def test_the_run_of_an_edited_old_copy_names_the_upgrade_step_and_opens_with_a_fresh_copy(cache, tmp_path):
    edited = provenance.Source("my_idea.py", (OLD_PCT / "script" / PCT.name).read_bytes() + b"# edited\n")
    leave_in_cache(edited)
    checkpoint = load_checkpoint(OLD_PCT, "pct")
    path = tmp_path / "edited.safetensors"
    save_checkpoint(path, checkpoint._replace(progress=checkpoint.progress | {"script": edited.record}))
    with pytest.raises(UserError, match="fresh copy, as CHANGELOG"):
        plainrl.load_policy(path)
    assert plainrl.load_policy(path, script=shutil.copy(PCT, tmp_path / "my_idea.py")).place((1, 1, 1))


def test_a_resumed_run_goes_on_in_format_2_as_one_run_of_one_script(tmp_path, capsys):
    run = shutil.copytree(OLD_PCT, tmp_path / "run")
    assert call(PCT, "--run-dir", run, "--resume") == 0
    config = json.loads((run / "config.json").read_text())
    assert (config["format"], config["earlier_scripts"]) == (2, []) and "warning" not in capsys.readouterr().err
