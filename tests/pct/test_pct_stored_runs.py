"""What earlier releases stored opens whole, and a made-up checkpoint never reaches the compiled simulator."""

import json
import shutil

import numpy as np
import pytest
from launching import PCT, call, latest, refusal, rows
from packing_helpers import DATA

import pct_acktr as pct
import plainrl
from common.checkpoint import load_checkpoint, save_checkpoint

RUNS = DATA.parent / "runs_3955285" / "pct"
EXPECTED = json.loads((RUNS / "expected.json").read_text())


@pytest.mark.parametrize("name", EXPECTED)
def test_a_run_of_3955285_evaluates_loads_and_resumes(name, tmp_path):
    run = shutil.copytree(RUNS / name, tmp_path / name)
    assert pct.evaluate(pct.EvalArgs(checkpoint=run, episodes=20))["score"] == pytest.approx(EXPECTED[name]["score"])
    packer = plainrl.load_policy(run)
    assert isinstance(packer, pct.Packer) and packer.place((5, 5, 2)) and packer.place((4, 5, 5))
    assert packer.utilisation == 0.15

    pct.train(pct.Args(load_model=run, run_dir=tmp_path / "new", preset="smoke", actor_coef=0, critic_coef=0))
    assert np.array_equal(latest(tmp_path / "new")["params/pointer.weight"], latest(run)["params/pointer.weight"])

    assert pct.train(pct.Args(run_dir=run, resume=True))["steps"] == 160
    assert rows(run)[-1]["losses/value_loss"] == pytest.approx(EXPECTED[name]["last_value_loss"], rel=1e-3)


def test_a_checkpoint_from_before_the_outlook_overrules_the_preset(tmp_path):
    old = DATA.parent / "format_1" / "pct_acktr"
    flags = "--preset", "cpu", "--num-envs", 2, "--total-timesteps", 96, "--eval-every", 0
    assert call(PCT, *flags, "--load-model", old, "--run-dir", tmp_path) == 0
    assert json.loads((tmp_path / "config.json").read_text())["args"]["outlook"] is False


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("counts", lambda counts: counts + 1000),
        ("counts", lambda counts: -counts),
        ("tiles", lambda tiles: tiles * 1000),
        ("spaces", lambda spaces: spaces - 1000),
        ("stacks", lambda stacks: stacks[:, :1]),
        ("boxes", lambda boxes: boxes.astype(np.int8)),
        ("number", lambda number: number[:1]),
    ],
)
def test_bins_that_the_simulator_did_not_make_are_refused(name, change, tmp_path, capsys):
    run = shutil.copytree(RUNS / "acktr", tmp_path / "run")
    path = run / "checkpoints" / "latest.safetensors"
    checkpoint = load_checkpoint(path, "pct")
    changed = {f"envs/{name}": np.ascontiguousarray(change(checkpoint.tensors[f"envs/{name}"]))}
    save_checkpoint(path, checkpoint._replace(tensors=checkpoint.tensors | changed))
    assert "bins are not the simulator's" in refusal(capsys, PCT, "--run-dir", run, "--resume")
