"""Both paths through the network, against the original's outputs and against a naive loop."""

from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import trxl_oracle as oracle
from numpy.testing import assert_allclose, assert_array_equal

import ppo_trxl_jax as ppo
from envs.jax_env import JaxEnv
from envs.packed import Observation


def make_agent(actions=3, **sizes):
    args = ppo.Args(**{"preset": "smoke", "width": 8, "window_mem": 3, "num_steps": 8, "window_grad": 4, **sizes})
    return ppo.Agent(args, JaxEnv(None, None, num_actions=actions))


def make_weights(agent):
    args = agent.args
    sizes = dict(width=args.width, qkv_width=args.qkv_width or args.width, num_layers=args.num_layers)
    weights = oracle.random_weights(np.random.default_rng(0), obs_size=5, gating=args.gating, **sizes)
    return weights, oracle.to_params(weights, args.num_layers, args.gating)


def as_observation(values):
    return Observation(jnp.zeros((*values.shape[:-1], 0), jnp.uint8), values)


def learn(network, obs, history, age):
    return network.heads(network.unroll(as_observation(obs), history, age), None)


@partial(jax.jit, static_argnums=0)
def one_rollout(agent, params, obs, age, memory):
    network = agent.bind({"params": params})

    def step(cache, t):
        policy, value, cache, record = agent.bind({"params": params}).step(as_observation(obs[t]), cache, age[t])
        return cache, (policy.log_probs, value, record)

    *acted, records = jax.lax.scan(step, network.core.start(memory), jnp.arange(len(obs)))[1]
    history = ppo.make_history(memory, jax.tree.map(lambda x: x.swapaxes(0, 1), records))
    policy, value = learn(network, obs.swapaxes(0, 1), history, age.T)
    return [acted, [policy.log_probs.swapaxes(0, 1), value.T]], jax.tree.map(lambda x: x[:, len(obs) :], history)


def both_paths(agent, params, obs, first, unused_memory=0.0):
    """[acting, learning] x [log-probabilities, values], over as many rollouts as the time-major inputs fill."""
    args, time = agent.args, np.arange(len(obs))[:, None]
    age = time - np.maximum.accumulate(np.where(first, time, 0))
    shape = (args.num_layers, obs.shape[1], args.window_mem, args.width)
    memory, parts = list(np.float32(unused_memory * np.random.default_rng(1).normal(size=shape))), []
    for steps in np.split(time[:, 0], len(obs) // args.num_steps):
        outputs, memory = one_rollout(agent, params, obs[steps], age[steps], memory)
        parts.append(outputs)
    return jax.tree.map(lambda *part: np.concatenate(part), *parts)


def random_inputs(envs=2, ending_chance=0.15):
    rng = np.random.default_rng(2)
    first = rng.random((24, envs)) < ending_chance
    first[0] = True
    return rng.normal(size=(24, envs, 5)).astype(np.float32), first


@pytest.mark.parametrize("name", ["gated", "residual"])
def test_both_paths_and_the_oracle_give_the_originals_outputs(name):
    file = dict(np.load(Path(__file__).parents[1] / "data" / "ppo_trxl" / f"forward_{name}.npz"))
    shape = {key: file.pop(key).item() for key in ("num_heads", "num_layers", "window_mem", "gating", "activation")}
    obs, first, *expected = (file.pop(key) for key in ("obs", "first", "log_probs", "values"))
    width, qkv_width = file["layer0.q.w"].shape
    agent = make_agent(
        len(file["actor.2.b"]), width=width, qkv_width=qkv_width, head_width=len(file["actor.0.b"]), **shape
    )
    params = oracle.to_params(file, shape["num_layers"], shape["gating"])
    for outputs in (*both_paths(agent, params, obs, first), oracle.forward(file, obs, first, **shape)):
        for got, wanted in zip(outputs, expected, strict=True):
            assert_allclose(got, wanted, atol=1e-5)


@pytest.mark.parametrize(
    ("envs", "sizes"),
    [
        (2, dict(window_mem=2, window_grad=8, activation="tanh")),  # M < G = T
        (2, dict(window_mem=11, window_grad=1, qkv_width=12)),  # M > T, G = 1, Q != D
        (2, dict(window_mem=0)),
        (1, dict(num_heads=1, num_layers=3, gating=False)),
    ],
)
def test_both_paths_equal_the_naive_loop(envs, sizes):
    agent, (obs, first) = make_agent(**sizes), random_inputs(envs)
    weights, params = make_weights(agent)
    shape = {key: getattr(agent.args, key) for key in ("num_heads", "num_layers", "window_mem", "gating", "activation")}
    expected = oracle.forward(weights, obs, first, **shape)
    for outputs in both_paths(agent, params, obs, first):
        for got, wanted in zip(outputs, expected, strict=True):
            assert_allclose(got, wanted, atol=2e-5)


@pytest.mark.smoke
def test_an_observation_reaches_exactly_layers_times_window_steps_of_its_own_episode():
    agent, (obs, first) = make_agent(), random_inputs(ending_chance=0)
    params, reach = make_weights(agent)[1], 2 * 3
    first[17, 0] = True
    before = both_paths(agent, params, obs, first)
    for changed_step, last_affected in [(5, 5 + reach), (14, 16)]:
        changed, expected = obs.copy(), np.zeros(first.shape, bool)
        changed[changed_step, 0] += 3
        expected[changed_step : last_affected + 1, 0] = True
        for old, new in zip(before, both_paths(agent, params, changed, first), strict=True):
            assert_array_equal(old[1] != new[1], expected)


def test_the_mask_is_the_one_that_the_docstring_draws(monkeypatch):
    drawn = [line.split()[3:10] for line in ppo.Block.unroll.__doc__.splitlines() if line.strip().startswith("t = ")]
    monkeypatch.setattr(
        ppo.Block, "attend_and_mlp", lambda self, x, scores, visible, values: jnp.append(visible, np.zeros(4))
    )
    inputs = np.zeros((1, 4, 8)), np.zeros((1, 7, 8)), np.array([[8, 9, 0, 1]])
    block = ppo.Block(make_agent().args)
    output = jax.jit(partial(block.init_with_output, method="unroll"))(jax.random.PRNGKey(0), *inputs)[0]
    assert_array_equal(output.ravel()[:28].reshape(4, 7), np.array(drawn) != ".")


def test_unused_memory_is_never_read():
    agent, (obs, first) = make_agent(), random_inputs()
    params = make_weights(agent)[1]
    jax.tree.map(assert_array_equal, both_paths(agent, params, obs, first), both_paths(agent, params, obs, first, 1e6))


def test_gradients_stay_inside_the_segment():
    agent, rng = make_agent(), np.random.default_rng(0)
    params, age = make_weights(agent)[1], 10 + np.arange(8)[None]

    def value_on_step_6(obs, history):
        return learn(agent.bind({"params": params}), obs, history, age)[1][0, 6]

    inputs = rng.normal(size=(1, 8, 5)), rng.normal(size=(2, 1, 3 + 8, 8))
    by_obs, by_history = jax.jit(jax.grad(value_on_step_6, (0, 1)))(*inputs)
    assert np.flatnonzero(np.abs(by_obs[0]).sum(-1)).tolist() == [4, 5, 6]
    assert not np.any(by_history)


def test_a_huge_gating_bias_makes_a_block_the_identity():
    x, history, age = np.random.default_rng(0).normal(size=(1, 8, 8)), np.ones((1, 11, 8)), np.full((1, 8), 9)

    def change(bias):
        block = ppo.Block(make_agent(gating_bias=bias).args)
        output = jax.jit(partial(block.init_with_output, method="unroll"))(jax.random.PRNGKey(0), x, history, age)[0]
        return np.abs(output - x).max()

    assert change(100.0) < 1e-6 < 0.01 < change(2.0)


def test_the_default_network_has_the_originals_size_and_initialisation():
    agent = ppo.Agent(ppo.Args(), JaxEnv(lambda key: (jnp.zeros(8268), 0), None, num_actions=43, num_bits=8217))
    params = jax.device_get(jax.jit(partial(ppo.init_params, agent))(0))
    assert sum(leaf.size for leaf in jax.tree.leaves(params)) == 4_888_876
    assert_allclose(params["encoder"]["kernel"].std(), 8268**-0.5, rtol=0.02)
    assert_allclose(params["blocks_1"]["gate2"]["w_rzh"]["kernel"].std(), 256**-0.5, rtol=0.02)
    for head, layer, gain in [("actor", "hidden1", 2**0.5), ("actor", "output", 0.01), ("critic", "output", 1.0)]:
        assert_allclose(np.linalg.svd(params[head][layer]["kernel"], compute_uv=False), gain, rtol=1e-4)
