"""What stays off a GPU. Here JAX is only told that it has one."""

import jax
import numpy as np
import pytest

import ppo_trxl_jax as ppo
from common.jax_tools import backend
from envs.craftax_port import env as port
from envs.gym.adapter import Setup
from envs.gym.naming import EnvName
from envs.gym.pool import EnvPool
from extras.ppo_trxl.placement import beside_environment


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (dict(preset="gym"), "cpu"),
        (dict(preset="gym", previous_action_reward=True), "cpu"),
        (dict(preset="gym", device="gpu"), "gpu"),
        (dict(preset="gym", env_id="MemoryChain"), "gpu"),
        (dict(preset="gym", env_id="meta_envs:OnlyAPicture"), "gpu"),
        (dict(preset="paper", env_id="CartPole-v1"), "gpu"),
    ],
)
def test_only_a_small_network_joins_a_gymnasium_environment_on_the_cpu(flags, expected, monkeypatch):
    args = ppo.Args(**flags)
    agent = ppo.Agent(args, ppo.make_env(args))
    params = jax.eval_shape(lambda: ppo.init_params(agent, 0))
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    with beside_environment(args.device, agent.env, params):
        assert backend() == expected
    assert backend() == "gpu"


def test_child_processes_start_no_gpu(monkeypatch):
    """There is none, so one that tried would fail."""
    monkeypatch.setenv("JAX_PLATFORMS", "cuda")
    pool = EnvPool(Setup(EnvName("own_envs:CallsJax", None)), count=1, num_workers=1, limit=None)
    try:
        pool.call("reset", pool.all_rows, np.zeros(1, int))
        assert pool.call("step", pool.all_rows, np.zeros((1, 1), int))[1].shape == (1, 3)
    finally:
        pool.close()
    assert port._compiler.__wrapped__().wait() == 0
