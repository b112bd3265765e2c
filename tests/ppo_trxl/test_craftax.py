"""The real games. Each compilation takes a minute or so, so there are few."""

import json

import jax
import numpy as np
import pytest
from launching import PPO, latest, rows, succeed
from numpy.testing import assert_array_equal
from PIL import Image

import ppo_trxl_jax as ppo
from envs.craftax_games import craftax_game
from envs.packed import pack, unpack


def test_training_on_craftax(tmp_path, capsys):
    settings = dict(env_id="Craftax-Symbolic-v1", total_timesteps=4096, checkpoint_every=100)
    summary = ppo.train(ppo.Args(preset="smoke", run_dir=tmp_path, prefer_numba=False, **settings))
    ended = [row for row in rows(tmp_path) if row["charts/episodes"]]
    assert ended and summary["score"] > -0.9  # an episode without any achievement returns -0.9
    for row in ended:
        assert sum(tag.startswith("achievements/") for tag in row) == 67
        assert row["charts/percent_of_max"] == pytest.approx(row["charts/episodic_return"] / 2.26, abs=1e-5)
    assert max(row["losses/ratio_error"] for row in rows(tmp_path)) < 1e-5
    assert len({world.tobytes() for world in latest(tmp_path)["episodes/state/map"]}) == 8

    ppo.train(ppo.Args(preset="smoke", run_dir=tmp_path / "port", **settings))
    assert "episodes/state" in latest(tmp_path / "port")
    for row, ported in zip(rows(tmp_path), rows(tmp_path / "port"), strict=True):
        assert ported | {"seconds": 0, "charts/SPS": 0} == pytest.approx(
            row | {"seconds": 0, "charts/SPS": 0}, abs=1e-3
        )

    for run_dir, prefer_numba in ((tmp_path, True), (tmp_path / "port", False)):  # as between a CPU and a GPU
        before = latest(run_dir)
        ppo.train(ppo.Args(run_dir=run_dir, resume=True, prefer_numba=prefer_numba, total_timesteps=4096 + 128))
        after = latest(run_dir)
        assert "the running episodes restart" in capsys.readouterr().err
        assert ("episodes/state" in after) == prefer_numba and len(rows(run_dir)) == 33
        assert (after["episodes/number"] > before["episodes/number"]).all() and after["episodes/age"].max() == 16


def test_the_bundled_policy_plays_well_and_is_drawn_without_a_display(tmp_path, monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    monkeypatch.delenv("JAX_DISABLE_MOST_OPTIMIZATIONS")  # this one plays for longer than it compiles
    result = json.loads(succeed(PPO, "eval", "--episodes", 8, "--video", tmp_path / "play.gif"))
    assert result["episodes"] == 8 and result["score"] > 15
    assert Image.open(tmp_path / "play.gif").n_frames > 20


def test_classic_packs_whole_trajectories_and_tells_a_time_limit_from_a_death():
    env = craftax_game("Craftax-Classic-Symbolic-v1", max_steps=60)
    state, step = jax.jit(env.reset)(jax.random.PRNGKey(0))[1], jax.jit(env.step)
    for time, action in enumerate(np.random.default_rng(0).integers(env.num_actions, size=60)):
        before, outcome = state, step(jax.random.PRNGKey(time), state, action)
        state = outcome.state
        assert_array_equal(unpack(pack(outcome.observation, env.num_bits), env.num_bits), outcome.observation)
        assert (outcome.terminated, outcome.truncated) == (False, time == 59)
    dead = step(jax.random.PRNGKey(0), before.replace(player_health=before.player_health - 100), action)
    assert (dead.terminated, dead.truncated, len(dead.stats)) == (True, False, 22)
