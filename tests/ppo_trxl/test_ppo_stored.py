"""What release 3955285 stored gives the numbers that it gave there."""

import json
import shutil

import jax
import numpy as np
import pytest
from launching import PPO, ROOT, call, rows

import plainrl
import ppo_trxl_jax as ppo
from common.checkpoint import load_checkpoint, named
from envs.gym.spaces import Spaces

DATA = ROOT / "tests" / "data" / "runs_3955285" / "ppo_trxl"
EXPECTED = json.loads((DATA / "expected.json").read_text())


@pytest.mark.parametrize("kind", EXPECTED["runs"])
def test_a_stopped_run_evaluates_resumes_and_loads(kind, tmp_path, capsys):
    expected = EXPECTED["runs"][kind]
    run_dir = shutil.copytree(DATA / kind, tmp_path / kind)
    env_id = "--env-id", expected["eval"]["env_id"]

    assert call(PPO, "eval", "--checkpoint", run_dir, "--episodes", 16, *env_id) == 0
    result = json.loads(capsys.readouterr().out)
    for name, value in expected["eval"].items():
        assert result[name] == (value if isinstance(value, str) else pytest.approx(value, rel=1e-4, abs=1e-5)), name

    policy = plainrl.load_policy(run_dir)
    spaces = Spaces.saved_in(load_checkpoint(run_dir, "ppo_trxl"))
    mask = np.ones(sum(spaces.actions.counts)) if spaces.masked else None
    assert policy.action_space.contains(policy.act(spaces.observation_space.sample(), action_mask=mask))

    assert call(PPO, "--run-dir", run_dir, "--resume", *env_id) == 0
    timeless = {"seconds": 0, "charts/SPS": 0}
    assert rows(run_dir)[-1] | timeless == pytest.approx(expected["last_row"] | timeless, rel=1e-3, abs=1e-5)
    assert "not exact" not in capsys.readouterr().err


def test_a_policy_with_scaled_inputs_takes_the_same_actions():
    rng = np.random.default_rng(0)
    policy = plainrl.load_policy(DATA / "scaled_policy.safetensors")
    policy.reset(seed=0)
    for expected in EXPECTED["actions"]:
        observations = np.hstack([rng.random((4, 8217)) < 0.03, rng.random((4, 51))]).astype(np.float32)
        assert policy.act(observations).tolist() == expected


def test_load_model_takes_along_what_no_flag_can_say(tmp_path):
    source = DATA / "no_conv_encoder"
    small = dict(num_envs=2, total_timesteps=32, learning_rate=0.0)
    ppo.train(ppo.Args(preset="smoke", load_model=source, env_id="toy_envs:bright_half", run_dir=tmp_path, **small))
    old, new = (named(load_checkpoint(path, "ppo_trxl").tensors, "params/") for path in (source, tmp_path))
    assert new["encoder/kernel"].shape == (36 * 36 * 3, 2)
    jax.tree.map(np.testing.assert_array_equal, old, new)
