"""What release 3955285 stored: it scores, resumes and loads as it did there."""

import json
import shutil

import pytest
from launching import ROOT, latest, rows
from mapf_helpers import smoke

import mapf_ppo_ray as mapf
import plainrl

STORED = ROOT / "tests" / "data" / "runs_3955285" / "mapf"
EXPECTED = json.loads((STORED / "expected.json").read_text())


@pytest.mark.parametrize("name", EXPECTED)
def test_it_scores_as_it_did_and_steers_a_fleet(name):
    result = mapf.evaluate(mapf.EvalArgs(checkpoint=STORED / name, episodes=8, max_steps=24))
    expected = EXPECTED[name]["eval"]
    assert {key: result[key] for key in expected} == pytest.approx(expected)

    policy = plainrl.load_policy(STORED / name)
    policy.reset(grid=[[False, False]], goals=[(0, 0), (1, 0)])
    assert policy.act([(1, 0), (0, 0)]).tolist() == [[1, 0], [0, 0]]  # they cannot pass each other


@pytest.mark.parametrize("name", ["paper", "teacher"])
def test_it_resumes_with_adams_state_to_the_same_end(name, tmp_path):
    folder = shutil.copytree(STORED / name, tmp_path / name)
    mapf.train(mapf.Args(run_dir=folder, resume=True))
    expected = EXPECTED[name]["last_row"]
    assert {key: rows(folder)[-1][key] for key in expected} == pytest.approx(expected, rel=1e-2)
    steps = {tensor.item() for key, tensor in latest(folder).items() if key.endswith("/step")}
    assert steps == {4 * len(rows(folder))}  # a weight whose state was lost would have counted from 0 again


def test_a_new_run_starts_from_its_weights(tmp_path):
    mapf.train(
        smoke(
            preset="cpu",
            load_model=STORED / "mapf.safetensors",
            run_dir=tmp_path,
            learning_rate=0,
            total_timesteps=2048,
        )
    )
    task = dict(maps=("random", "maze"), sides=(8, 8), num_agents=6, episodes=8, max_steps=24)
    result = mapf.evaluate(mapf.EvalArgs(checkpoint=tmp_path, **task))
    assert result["sum_of_costs"] == EXPECTED["mapf.safetensors"]["eval"]["sum_of_costs"]
