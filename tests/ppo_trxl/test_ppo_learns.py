"""Whole runs on tasks whose answers are known."""

from functools import partial

import jax
import numpy as np
import pytest
from launching import latest, rows

import ppo_trxl_jax as ppo
from common.checkpoint import load_checkpoint
from common.errors import UserError
from extras.ppo_trxl.evaluation import empty_cache, load_params


def mean_return(some_rows):
    episodes = [row["charts/episodes"] for row in some_rows]
    return np.average([row.get("charts/episodic_return", 0) for row in some_rows], weights=episodes)


def test_memory_solves_the_chain(tmp_path):
    ppo.train(ppo.Args(preset="memory", run_dir=tmp_path))
    assert max(row["charts/episodic_return"] for row in rows(tmp_path) if row["step"] <= 80_000) >= 0.95
    assert ppo.evaluate(ppo.EvalArgs(checkpoint=tmp_path, policy="greedy"))["score"] == 1


def test_a_cue_one_step_out_of_reach_stays_at_chance(tmp_path):
    """Two layers of 2 steps reach back 4, and the cue is 5 back. Anything above chance would be a leak."""
    settings = dict(preset="smoke", window_mem=2, num_envs=32, total_timesteps=60_000, learning_rate=3e-3)
    for length, wanted in [(5, 1.0), (6, 0.0)]:
        run_dir = tmp_path / str(length)
        ppo.train(ppo.Args(**settings, chain_length=length, run_dir=run_dir, checkpoint_every=1000))
        assert mean_return(rows(run_dir)[-20:]) == pytest.approx(wanted, abs=0.1)


def test_the_critic_sees_past_a_time_limit(tmp_path):
    """Counted as a death, the limit would give values below 3.5 rather than 1 / (1 - 0.9)."""
    args = ppo.Args(
        preset="smoke", env_id="toy_envs:treadmill", gamma=0.9, learning_rate=0.01, total_timesteps=25_600,
        window_mem=0, num_heads=1, num_envs=1, num_minibatches=1, gating=False, checkpoint_every=10_000,
        run_dir=tmp_path,
    )  # fmt: skip
    ppo.train(args)
    agent = ppo.Agent(args, ppo.make_env(args))
    params = load_params(load_checkpoint(tmp_path, "ppo_trxl"), partial(ppo.init_params, agent))
    inputs = ppo.Observation(np.zeros((1, 0), np.uint8), np.ones((1, 1))), empty_cache(agent, params, 1), np.zeros(1)
    value = jax.jit(partial(agent.apply, method="step"))({"params": params}, *inputs).value
    np.testing.assert_allclose(value, 10, atol=0.3)


def test_continuous_actions_in_bfloat16_on_a_users_environment(tmp_path):
    args = ppo.Args(
        preset="smoke", env_id="toy_envs:Aim", bfloat16=True, previous_action_reward=True, learning_rate=0.01,
        total_timesteps=20_000, checkpoint_every=1000, run_dir=tmp_path,
    )  # fmt: skip
    assert ppo.train(args)["score"] > -0.15
    assert mean_return(rows(tmp_path)[:2]) < -1
    assert latest(tmp_path)["params/encoder/kernel"].dtype == np.float32


def test_a_gymnax_task(tmp_path):
    pytest.importorskip("gymnax")
    args = ppo.Args(
        preset="smoke", env_id="CartPole-v1", num_envs=16, total_timesteps=40_000, learning_rate=3e-3,
        checkpoint_every=1000, run_dir=tmp_path,
    )  # fmt: skip
    ppo.train(args)
    assert mean_return(rows(tmp_path)[-30:]) > 60  # random play lasts 22 steps


def test_a_nan_stops_the_run_and_leaves_the_last_good_checkpoint(tmp_path):
    with pytest.raises(UserError, match="nan after step 256"):
        ppo.train(ppo.Args(preset="smoke", env_id="toy_envs:poisoned", checkpoint_every=10, run_dir=tmp_path))
    assert latest(tmp_path)["episodes/age"].tolist() == [32] * 8
    assert all(np.isfinite(tensor).all() for tensor in latest(tmp_path).values())
    assert [row["charts/episodes"] for row in rows(tmp_path)] == [0, 0]  # and with no episode, no metric is NaN
    assert "charts/episodic_return" not in rows(tmp_path)[0]
