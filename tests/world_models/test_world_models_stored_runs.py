"""Runs that release 3955285 stopped in each stage go on as they would have, and a stranger's file runs no code."""

import json
import shutil
import sys

import numpy as np
import pytest
from launching import ROOT, rows
from world_agents import load_agent

import es_world_models_mpi as wm
import plainrl
from common.checkpoint import load_checkpoint, save_checkpoint
from common.errors import UserError
from extras.world_models.agent_parts import PARTS, mark_finished

RUNS = ROOT / "tests" / "data" / "runs_3955285" / "world_models"
EXPECTED = json.loads((RUNS / "expected.json").read_text())
OBSERVATIONS = {
    "carracing": (96, 96, 3),
    "doom": (120, 160, 3),
    "CartPole-v1": (4,),
    "Pendulum-v1": (3,),
    "Acrobot-v1": (6,),
}


@pytest.mark.parametrize("name", EXPECTED)
def test_a_stopped_run_resumes_evaluates_and_loads(name, tmp_path, capsys):
    folder, expected = shutil.copytree(RUNS / name, tmp_path / name), EXPECTED[name]
    wm.train(wm.Args(run_dir=folder, resume=True, num_workers=1))
    said = capsys.readouterr().err
    assert not any(words in said for words in ("warning", "not exact", "starts again"))
    last = {tag: value for row in rows(folder) for tag, value in row.items() if tag in expected["last"]}
    assert len(rows(folder)) == expected["rows"] and last == pytest.approx(expected["last"], rel=1e-4)
    tensors = load_checkpoint(folder / "checkpoints" / "latest.safetensors", "world_models").tensors
    assert tensors["es/mean"][:6] == pytest.approx(expected["mean"], abs=1e-5)

    result = wm.evaluate(wm.EvalArgs(checkpoint=folder, episodes=2, fast_frames=True, num_workers=1))
    assert result["score"] == pytest.approx(expected["score"], rel=1e-4)
    shape = (400, 600, 3) if name == "evolve_sprite_pepg" else OBSERVATIONS[result["env_id"]]
    policy = plainrl.load_policy(folder)
    assert policy.action_space.contains(policy.act(np.zeros(shape, np.uint8)))


@pytest.mark.parametrize("name", ["evolve_vae_cma", "evolve_sprite_pepg", "test_patch_oes"])
def test_a_new_search_starts_from_its_controller(name, tmp_path):
    still = dict(optimizer="oes", learning_rate=0, generations=1, max_steps=8, test_episodes=0, num_workers=1)
    wm.train(wm.Args(preset="smoke", load_model=RUNS / name, run_dir=tmp_path, **still))
    assert load_agent(tmp_path).digests.equal(load_agent(RUNS / name).digests)


def test_a_file_that_names_a_module_acts_without_it_and_is_not_evaluated(tmp_path, monkeypatch):
    (tmp_path / "trap.py").write_text("raise AssertionError('imported')")
    monkeypatch.chdir(tmp_path)
    agent = load_agent(RUNS / "evolve_sprite_pepg")
    agent.game.env_id = "trap:make"
    for part in PARTS:
        mark_finished(agent, part)
    checkpoint = load_checkpoint(RUNS / "evolve_sprite_pepg", wm.Args.method)
    checkpoint.settings.update(env_id="trap:make", env_kwargs='{"name": "x"}')
    path = tmp_path / "strangers.safetensors"
    save_checkpoint(path, checkpoint._replace(tensors=wm.snapshot(params=agent)))

    assert plainrl.load_policy(path).act(np.zeros((400, 600, 3), np.uint8)) in (0, 1)
    with pytest.raises(UserError, match="--env-id trap:make"):
        wm.evaluate(wm.EvalArgs(checkpoint=path, num_workers=1))
    for load in ("load_vision", "load_memory", "load_model"):
        with pytest.raises(UserError, match="--env-id trap:make"):
            wm.train(wm.Args(preset="smoke", num_workers=1, run_dir=tmp_path / "run", **{load: path}))
    assert "trap" not in sys.modules
