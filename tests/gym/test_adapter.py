"""The adapter by itself, and how an environment is found."""

import gc
import json
import os
import random
import subprocess
import sys
from contextlib import closing
from importlib.metadata import EntryPoint

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from launching import ROOT
from numpy.testing import assert_allclose

from common.checkpoint import Checkpoint, load_checkpoint, read_config, save_checkpoint
from common.errors import UserError
from envs.gym.actions import ActionFormat
from envs.gym.adapter import Adapter, Setup
from envs.gym.naming import EnvName
from envs.gym.pool import EnvPool
from envs.gym.probe import EnvFacts
from envs.gym.spaces import Spaces
from envs.pixels.gym_game import SavedSpec


def examine(name, **kwargs):
    return EnvFacts(Setup(EnvName(f"reported:{name}", json.dumps(kwargs))))


def play(adapter, seed=0, limit=None):
    """The rewards of one episode of the first action."""
    adapter.reset(seed, limit)
    rewards, ends = [], []
    while not any(ends):
        _, reward, *ends = adapter.step(np.zeros(1))
        rewards.append(reward)
    return rewards


def test_a_limit_replaces_the_registered_one_up_or_down():
    adapter = Adapter(examine("Endless-v0").setup)
    assert [len(play(adapter, limit=limit)) for limit in (800, None, 30)] == [800, 500, 30]


def test_an_episode_may_last_100_000_steps_and_no_longer():
    assert sum(play(Adapter(examine("Day", length=100_000).setup))) == 100
    with pytest.raises(UserError, match=r"100,000 steps.* --time-limit"):
        play(Adapter(examine("Day", length=100_001).setup))


def test_the_probe_tells_which_environments_have_a_history():
    found = {name: examine(name).has_history for name in ("Levels", "LateLevels", "Tape", "Cue", "Noisy", "Bandit")}
    assert [name for name in found if found[name]] == ["Levels", "LateLevels", "Tape"]
    assert not any(EnvFacts(Setup(EnvName(name))).scores_in_one_copy for name in ("CartPole-v1", "LunarLander-v3"))


def test_a_copy_has_the_global_generators_to_itself():
    setup = examine("Noisy").setup
    one, other = Adapter(setup), Adapter(setup)
    alone, before = play(one, seed=5), (random.getstate(), np.random.get_state()[2])
    one.reset(5)
    for reward in alone:
        assert play(other, seed=6) != alone and one.step(np.zeros(1))[1] == reward
    assert (random.getstate(), np.random.get_state()[2]) == before


def test_the_garbage_collector_is_no_call_of_jax():
    pytest.importorskip("jax")
    hooks = gc.callbacks[:]
    assert hooks and not examine("Collects").calls_jax and gc.callbacks == hooks


@pytest.mark.parametrize("wrapper", ["NormalizeObservation", "NormalizeReward"])
def test_running_statistics_are_refused(wrapper):
    with pytest.raises(UserError, match=f"{wrapper} .*--normalize-observations"):
        examine("normalized", wrapper=wrapper)


@pytest.mark.parametrize("name", ["MaskMethod", "MaskInObservation"])
def test_each_source_of_a_mask(name):
    adapter = Adapter(examine(name).setup)
    seen = adapter.reset(0)
    for _ in range(7):
        assert seen.action_mask.tolist() == [[True, True, adapter.env.cue == 0, adapter.env.cue == 1]]
        seen, *_ = adapter.step(np.zeros(1))


arrays = st.sampled_from(
    [
        spaces.Discrete(3, start=-1),
        spaces.MultiDiscrete([2, 4], start=[1, 0]),
        spaces.MultiBinary(2),
        spaces.Box(2, 5, (2, 1)),
        spaces.Box(-np.inf, np.inf, (2,)),
        spaces.Box(1, np.inf, ()),
    ]
)
action_spaces = st.recursive(
    arrays,
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple)
        | st.dictionaries(st.sampled_from("abc"), inner, min_size=1).map(spaces.Dict)
    ),
    max_leaves=4,
)


@given(action_spaces)
def test_any_nested_action_survives_its_entries_its_vector_and_its_saved_space(space):
    space.seed(0)
    action = space.sample()
    saved = Spaces.saved_in(Checkpoint("", {}, {"spaces": Spaces(spaces.Discrete(2), space).to_json()}, {}))
    game = SavedSpec("absent", saved, render_frames=False)
    again = saved.actions.decode(game.entries_of(game.vector_of(ActionFormat(space).encode(action)), None))
    assert space.contains(again) and space.contains(
        saved.actions.decode(saved.actions.sample(np.random.default_rng(0)))
    )
    assert_allclose(spaces.flatten(space, again), spaces.flatten(space, action), rtol=1e-5, atol=1e-6)


def test_an_exit_in_a_worker_is_one_line():
    setup = Setup(EnvName("reported:Stalls", '{"after": 0, "quits": true}'))
    with closing(EnvPool(setup, 1, num_workers=1, limit=None)) as pool:
        pool.call("reset", pool.all_rows, np.zeros(1))
        with pytest.raises(OSError, match=r"^the environment called sys.exit\(\)$"):
            pool.call("step", pool.all_rows, np.zeros((1, 1)))


def register():
    gymnasium.register("Plugin/Cue-v1", "reported:Cue")


def test_a_package_may_leave_its_registering_to_a_hook(monkeypatch):
    hooks = [EntryPoint("Other", "absent.gym:register", ""), EntryPoint("Plugin", f"{__name__}:register", "")]
    monkeypatch.setattr("envs.gym.naming.entry_points", lambda group: hooks)
    assert EnvName(f"{__name__}:Plugin/Cue-v1").make().unwrapped.length == 8


def test_gymnax_names_no_code():
    with pytest.raises(UserError, match="only PPO"):
        EnvName("gymnax:make").make()


def test_only_what_is_named_is_imported_and_mujoco_renders_without_a_display(tmp_path):
    (tmp_path / "envs.py").write_text("raise AssertionError")
    (tmp_path / "common.py").write_text("import sys; sys.mine = SIZE = 3")
    (tmp_path / "mine.py").write_text("from common import SIZE; import reported; make = lambda: reported.Day(SIZE)")
    code = f"""if True:
        import sys; sys.path[:1] = {[str(ROOT), str(ROOT / "tests")]}
        from envs.gym.adapter import Adapter, EnvName, Setup, UserError
        EnvName("CartPole-v1").make(), EnvName("reported:Cue").make(), EnvName("envs.meta:PassiveTMaze-v0").make()
        assert not hasattr(sys, "mine") and EnvName("mine:make").make().length == 3
        adapter = Adapter(Setup(EnvName("InvertedPendulum-v5", '{{"width": 32, "height": 32}}')), render=True)
        adapter.reset(0)
        try:
            assert adapter.render().any()
        except UserError as error:
            assert "MUJOCO_GL" not in __import__("os").environ and "apt install" in str(error)
        adapter.close()
    """
    headless = {name: value for name, value in os.environ.items() if "DISPLAY" not in name and name != "MUJOCO_GL"}
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True, env=headless)


@pytest.mark.parametrize(
    ("prefer_gymnax", "saved_spaces", "env_id"),
    [
        (True, {"is_jax": True}, "gymnax:Pendulum-v1"),
        (True, {"is_jax": False}, "Pendulum-v1"),  # gymnax was not installed then
        (False, {"is_jax": False}, "Pendulum-v1"),
        (None, None, "gymnax:Pendulum-v1"),  # the first release
    ],
)
def test_an_old_run_names_the_simulator_that_it_played(tmp_path, monkeypatch, prefer_gymnax, saved_spaces, env_id):
    settings = {"env_id": "Pendulum-v1", "window_grad": 4}
    settings |= {} if prefer_gymnax is None else {"prefer_gymnax": prefer_gymnax}
    config = {"format": 1, "method": "ppo_trxl", "args": settings, "packages": {"gymnax": "1"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    path = tmp_path / "checkpoints" / "latest.safetensors"
    path.parent.mkdir()
    with monkeypatch.context() as patch:
        patch.setattr("common.checkpoint.FORMAT_VERSION", 1)
        save_checkpoint(path, Checkpoint("ppo_trxl", settings, {"spaces": saved_spaces}, {}))
    upgraded = load_checkpoint(path, "ppo_trxl").settings
    assert (
        upgraded == read_config(tmp_path)["args"] and upgraded["env_id"] == env_id and "prefer_gymnax" not in upgraded
    )
