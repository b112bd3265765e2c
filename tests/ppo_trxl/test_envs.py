"""MemoryChain, packed observations, resets and the adapters."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from common.errors import UserError
from envs.jax_catalog import make_env
from envs.jax_env import JaxEnv, Report, Step, reset_ended, step_envs, unstarted, with_next_worlds
from envs.packed import pack, unpack
from extras.ppo_trxl import bits_dot

KEY = jax.random.PRNGKey(0)


@pytest.mark.parametrize("answer", [0, 1])
def test_memory_chain_follows_its_definition(answer):
    env, signs = make_env("MemoryChain", chain_length=4), set()
    for seed in range(6):
        observation, state = env.reset(jax.random.PRNGKey(seed))
        sign, seen, outcomes = float(observation[2]), [], []
        for _ in range(5):
            seen.append(observation)
            observation, state, reward, terminated, truncated, _ = env.step(KEY, state, answer)
            outcomes.append((reward, terminated, truncated))
        assert_allclose(seen, [[1, 0, sign], [1, 0, sign], [0.75, 0, 0], [0.5, 0, 0], [0.25, 0, 0]])
        assert outcomes == [(0, False, False)] * 4 + [(sign * (2 * answer - 1), True, False)]
        signs.add(sign)
    assert signs == {-1, 1}


@given(st.lists(st.booleans(), max_size=20), st.lists(st.floats(width=32, allow_subnormal=False), max_size=3))
def test_unpacking_undoes_packing(binary, values):
    observation = np.array(binary + values, np.float32)
    assert_array_equal(unpack(pack(observation, len(binary)), len(binary)), observation)


@jax.jit
def product_and_gradient(bits, scale, matrix, cotangent):
    product, backward = jax.vjp(partial(bits_dot, bits, scale=scale), matrix)
    return product, backward(cotangent)[0]


@pytest.mark.parametrize("others", [0, 9])
@settings(max_examples=15)
@given(st.sampled_from([0, 1, 255, 256, 257, 512, 603]), st.integers(0, 1000))
def test_the_sparse_product_and_its_gradient_equal_the_dense_ones(others, used, seed):
    rng, binary = np.random.default_rng(seed), np.zeros((6, 603 + others))
    columns = rng.permutation(603)[:used]
    binary[:, columns] = rng.random((6, used)) < 0.3
    binary[rng.integers(6, size=used), columns] = 1
    matrix, cotangent = rng.normal(size=(603 + others, 4)), rng.normal(size=(6, 4))
    scale = rng.random(603 + others)
    product, gradient = product_and_gradient(np.packbits(binary[:, :603] > 0, axis=1), scale, matrix, cotangent)
    assert_allclose(product, (binary * scale) @ matrix, atol=1e-4)
    assert_allclose(gradient, (binary * scale).T @ cotangent, atol=1e-5)


def test_the_product_for_accelerators_equals_the_one_for_cpus(monkeypatch):
    rng = np.random.default_rng(0)
    bits, matrix = np.packbits(rng.random((2, 3, 13)) < 0.5, axis=-1), jnp.asarray(rng.normal(size=(20, 4)))
    expected = bits_dot(bits, matrix, jnp.arange(20.0) / 20)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert_allclose(bits_dot(bits, matrix, jnp.arange(20.0) / 20), expected, atol=1e-5)


def test_no_world_is_used_twice_and_neither_the_reset_batch_nor_the_device_changes_one(monkeypatch):
    def reset(key):
        return jnp.zeros(1), jax.random.bits(key, (2,))

    def step(key, world, action):
        return Step(jnp.zeros(1), world, 1.0, jax.random.bernoulli(key, 0.6), False)

    env = JaxEnv(reset, step, num_actions=1)

    def play(batch):
        def one_step(episodes, _):
            fresh = reset_ended(env, episodes, batch)
            return step_envs(env, fresh, jnp.zeros(7))[0], (fresh.state, fresh.age)

        episodes = with_next_worlds(env, unstarted(env, KEY, 7))
        return jax.device_get(jax.lax.scan(one_step, episodes, length=30)[1])

    worlds, age = play(1)
    assert len(np.unique(worlds[age == 0], axis=0)) == (age == 0).sum() > 100
    assert_array_equal(worlds[1:][age[1:] > 0], worlds[:-1][age[1:] > 0])
    for batch in (3, 100):
        assert_array_equal(play(batch)[0], worlds)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    for batch in (3, None):
        assert_array_equal(play(batch)[0], worlds)
    assert "while" not in str(jax.make_jaxpr(lambda episodes: reset_ended(env, episodes))(unstarted(env, KEY, 7)))
    env = replace(env, costly_reset=True)
    assert_array_equal(play(None)[0], worlds)


def test_an_accelerator_makes_costly_worlds_together_and_only_when_one_is_missing(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    batches = []

    def reset(key):
        jax.debug.callback(lambda: batches.append(1))  # once for a whole batch
        return jnp.zeros(1), jax.random.bits(key)

    env = JaxEnv(reset, None, num_actions=1, costly_reset=True)
    episodes = reset_ended(env, with_next_worlds(env, unstarted(env, KEY, 3)))
    made = [len(batches)]
    for row in (0, 1, 2, None, 1):
        episodes = reset_ended(env, episodes._replace(ended=jnp.array([each == row for each in range(3)])))
        made.append(len(batches))
    assert made == [1, 2, 2, 2, 2, 3]


def test_a_state_that_would_be_rounded_is_refused():
    env = JaxEnv(lambda _: (jnp.zeros(1), {"x": 0}), lambda *_: Step(jnp.zeros(1), {"x": 0.1}, 0, 0, 0), num_actions=1)
    with pytest.raises(UserError, match=r"state\['x'\] is int32"):
        step_envs(env, unstarted(env, KEY, 1), jnp.zeros(1))


def test_reports_weigh_every_episode_alike():
    names = ("charts/episodes", "charts/episodic_return")
    assert Report(names, np.array([[3, 3.0], [1, 9.0], [0, 0]])).means() == dict(zip(names, (4, 3.0), strict=True))
    assert Report(names, np.zeros((5, 2))).means() == {"charts/episodes": 0}


def test_a_gymnax_time_limit_gives_the_last_observation_and_actions_are_clipped():
    gymnax = pytest.importorskip("gymnax")
    env, (raw, params) = make_env("gymnax:Pendulum-v1"), gymnax.make("Pendulum-v1")
    episodes = reset_ended(env, unstarted(env, KEY, 1))
    episodes = episodes._replace(state=episodes.state.replace(time=jnp.array([params.max_steps_in_episode - 1])))
    outcome = step_envs(env, episodes, jnp.array([[50.0]]))[1]
    expected = raw.step_env(KEY, jax.tree.map(lambda x: x[0], episodes.state), jnp.array([2.0]), params)[0]
    assert (outcome.terminated[0], outcome.truncated[0]) == (False, True)
    assert_allclose(outcome.observation.values[0], expected.ravel(), atol=1e-6)
