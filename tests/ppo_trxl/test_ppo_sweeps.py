"""Several calls of `train` in one process: the later ones compile nothing, and never run a stale program."""

import dataclasses
import itertools
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from launching import assert_same_run, rows

import ppo_trxl_jax as ppo
from envs.jax_env import JaxEnv, Step
from extras import ppo_trxl as extras

TINY = dict(preset="smoke", num_layers=1, gating=False, total_timesteps=256)


@pytest.fixture
def compilations():
    events = []

    def note(event, *_, **__):
        if event.endswith(("backend_compile_duration", "jaxpr_to_mlir_module_duration")):  # also from the disk's cache
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(note)
    yield events
    jax.monitoring.unregister_event_duration_listener(note)


@pytest.mark.parametrize("env", [dict(chain_length=3), dict(env_id="own_envs:Recall")], ids=["jax", "gymnasium"])
def test_a_later_trial_compiles_nothing(env, compilations, tmp_path):
    def prune(metrics):
        raise TimeoutError

    ppo.train(ppo.Args(**TINY, **env, run_dir=tmp_path / "first"))
    assert compilations
    compilations.clear()

    changes = dict(seed=1, learning_rate=0.01, ent_coef=0.3)
    with pytest.raises(TimeoutError):
        ppo.train(ppo.Args(**TINY, **env, **changes, run_dir=tmp_path / "pruned"), prune)
    ppo.train(ppo.Args(**TINY, **env, run_dir=tmp_path / "again"))
    assert not compilations

    assert_same_run(tmp_path / "first", tmp_path / "again")
    first, other = rows(tmp_path / "first")[0], rows(tmp_path / "pruned")[0]
    assert (other["charts/learning_rate"], other["charts/ent_coef"]) == (0.01, 0.3)
    assert other["losses/value_loss"] != first["losses/value_loss"]


def agent_of(env=None, **flags):
    args = ppo.Args(**TINY | flags)
    return extras.reuse_compiled(ppo.Agent(args, env or ppo.make_env(args)))


def test_a_flag_that_compiled_code_reads_is_never_stale():
    read = jax.jit(lambda agent: jnp.array([agent.args.learning_rate, agent.args.num_iterations]), static_argnums=0)
    for rate, budget in itertools.product([0.5, 0.25], [256, 512]):
        agent = agent_of(width=2, learning_rate=rate, total_timesteps=budget)
        assert read(agent).tolist() == [rate, budget // 128]
    assert agent == agent_of(width=2, learning_rate=0.25, total_timesteps=512, seed=7)
    assert dataclasses.replace(agent.args, width=4) != dataclasses.replace(agent.args, width=6)


def test_other_flags_code_settings_or_threads_share_nothing(monkeypatch):
    agent = agent_of()
    assert agent == agent_of(seed=1) and agent != agent_of(gamma=0.5)
    with jax.default_matmul_precision("highest"):
        assert agent != agent_of()
    others = []
    thread = threading.Thread(target=lambda: others.append(agent_of()))
    thread.start()
    thread.join()
    assert agent != others[0]
    for owner, name in [(ppo, "skew"), (ppo, "ppo_loss"), (ppo.Categorical, "entropy")]:
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, lambda *_: None)
            assert agent != agent_of()


def test_an_environment_that_computes_something_else_is_not_reused():
    def make(prizes, cost):
        reward = jax.jit(lambda action: jnp.asarray(prizes)[action] - cost)
        return JaxEnv(
            reset=lambda key: (jnp.zeros(1), jnp.zeros(())),
            step=lambda key, state, action: Step(jnp.zeros(1), state, reward(action), True, False),
            num_actions=len(prizes),
        )

    agent = agent_of(make(np.zeros(50), 1.0))
    assert agent == agent_of(make(np.zeros(50), 1.0))
    assert agent != agent_of(make(np.eye(50)[25], 1.0))
    assert agent != agent_of(make(np.zeros(50), 2.0))
