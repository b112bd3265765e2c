"""Rollouts, advantages, the loss and the gradient step, each against its definition."""

import dataclasses
import itertools
from functools import cache, partial

import jax
import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from toy_envs import noise

import ppo_trxl_jax as ppo
from common.jax_tools import (
    AXIS,
    REPLICATED,
    SHARDED,
    compile_ahead,
    data_parallel,
    make_mesh,
    put_on_mesh,
    to_tensors,
    update_on_host,
)
from envs.packed import unpack

ARGS = ppo.Args(preset="smoke", window_mem=5, previous_action_reward=True, learning_rate=0.01, total_timesteps=1280)
ENV = noise()


@cache
def setup(num_devices):
    agent = ppo.Agent(dataclasses.replace(ARGS, num_devices=num_devices), ENV)
    state = jax.jit(partial(ppo.init_runner_state, agent))(np.uint32(0))
    return agent, put_on_mesh(state, make_mesh(agent.args), [REPLICATED, SHARDED, SHARDED])


def updates(count, num_devices=2, **changes):
    """Yields the state after, the batch and the metrics of each update. The `changes` apply to learning."""
    agent, (train_state, env_state, memory) = setup(num_devices)
    learner = ppo.Agent(dataclasses.replace(agent.args, **changes), ENV)
    for iteration in range(count):
        env_state, rollout = ppo.collect_rollout(agent, train_state.params, env_state, memory, abs)
        batch, memory, summary = ppo.make_batch(agent, train_state.params, memory, rollout)
        played = summary.metrics()
        train_state, learned = ppo.ppo_update(learner, train_state, batch, iteration, abs)
        yield ppo.RunnerState(train_state, env_state, memory), jax.device_get(batch), played | learned


def lambda_returns(reward, next_value, ended, gamma, lam):
    """The weighted mean of n-step returns, in float64, for one environment."""
    steps = len(reward)

    def n_step(t, n):
        return sum(gamma**k * float(reward[t + k]) for k in range(n)) + gamma**n * float(next_value[t + n - 1])

    def weighted(t):
        left = next(n for n in range(1, steps + 1) if ended[t + n - 1] or t + n == steps)
        shorter = sum((1 - lam) * lam ** (n - 1) * n_step(t, n) for n in range(1, left))
        return shorter + lam ** (left - 1) * n_step(t, left)

    return np.array([weighted(t) for t in range(steps)])


@pytest.mark.smoke
@given(
    st.lists(st.sampled_from(["on", "on", "dead", "cut"]), min_size=10, max_size=10),
    st.floats(0, 1),
    st.floats(0, 1),
    st.integers(0, 100),
)
def test_gae_is_the_weighted_mean_of_n_step_returns(kinds, gamma, lam, seed):
    kinds = np.array(["dead", "dead", "cut", *kinds])
    reward, value, next_value = np.random.default_rng(seed).normal(size=(3, len(kinds)))
    next_value[:-1] = np.where(kinds[:-1] == "on", value[1:], next_value[:-1])
    next_value[kinds == "dead"] = 0
    got = jax.jit(ppo.gae)(reward[None], value[None], next_value[None], (kinds != "on")[None], gamma, lam)[0]
    assert_allclose(got, lambda_returns(reward, next_value, kinds != "on", gamma, lam) - value, atol=1e-5)


@pytest.mark.smoke
def test_the_first_minibatch_repeats_the_acting_policy_in_every_update():
    for update, (_, batch, metrics) in enumerate(updates(5)):
        assert metrics["losses/ratio_error"] < 1e-5
        assert metrics["losses/approx_kl"] > 1e-5  # the weights do move
        assert update == 0 or batch.age[:, 0].max() > 0  # and episodes cross from one rollout to the next


def test_the_bootstrap_is_the_first_value_of_the_next_rollout():
    batches, ages = [batch for _, batch, _ in updates(8, learning_rate=0.0)], []
    for this, following in itertools.pairwise(batches):
        going_on = following.age[:, 0] > 0
        bootstrap = (this.target[:, -1] - (this.action[:, -1] - 1)) / ARGS.gamma
        assert_allclose(bootstrap[going_on], following.value[going_on, 0], atol=1e-5)
        ages += following.age[going_on, 0].tolist()
    assert min(ages) < ARGS.window_mem < max(ages)


def test_a_time_limit_bootstraps_with_the_old_episodes_memory_and_a_death_does_not():
    """The twin environment has no limit, so its values on step 13 are the ones to bootstrap from."""
    agent, state = setup(1)
    twin = dataclasses.replace(ENV, step=lambda *inputs: ENV.step(*inputs)._replace(truncated=False))

    def play(agent):
        carry = ppo.start_rollout(agent, state.train_state.params, state.env_state, state.memory)
        return ppo.rollout_chunk(agent, state.train_state.params, carry, 0)[1]

    limited, unlimited = (jax.device_get(play(each)) for each in (agent, ppo.Agent(agent.args, twin)))
    cut = unlimited.age[:, 13] == 13
    assert cut.any() and limited.ended[cut, 12].all() and limited.ended[~cut].any()
    assert_allclose(limited.final_value[cut, 12], unlimited.value[cut, 13], atol=1e-6)
    assert not limited.final_value[limited.age != 12].any()

    batch = next(updates(1, num_devices=1))[1]
    next_value = np.where(limited.ended, limited.final_value, np.roll(limited.value, -1, axis=1))
    for env in np.flatnonzero(cut):
        parts = (x[env, :13] for x in (limited.reward, next_value, limited.ended))
        assert_allclose(batch.target[env, :13], lambda_returns(*parts, ARGS.gamma, ARGS.gae_lambda), atol=1e-5)


def test_the_previous_action_and_reward_are_inputs_within_an_episode_only():
    batch = next(updates(1))[1]
    previous = np.concatenate([np.eye(3)[batch.action], batch.action[..., None] - 1.0], axis=-1)[:, :-1]
    assert (batch.age[:, 1:] == 0).any()
    assert_array_equal(unpack(batch.observation, 11)[:, 1:, 12:], previous * (batch.age[:, 1:, None] > 0))


def test_the_loss_follows_its_formula_on_both_sides_of_each_clip():
    agent, rng = setup(1)[0], np.random.default_rng(0)
    state, batch, _ = next(updates(1, num_devices=1))
    jitter = {name: getattr(batch, name) + rng.normal(0, 0.3, batch.age.shape) for name in ("log_prob", "value")}
    batch, params = batch._replace(**jitter), state.train_state.params
    policy, values = jax.device_get(jax.jit(agent.apply)({"params": params}, *batch[:1], batch.stored, batch.age))
    terms, clipped = [], []
    for at in np.ndindex(batch.age.shape):
        probs, advantage = np.exp(policy.log_probs[at]), batch.advantage[at]
        ratio = probs[batch.action[at]] / np.exp(batch.log_prob[at])
        gain = advantage * (min(ratio, 1.2) if advantage > 0 else max(ratio, 0.8))
        near_old = min(max(values[at], batch.value[at] - 0.2), batch.value[at] + 0.2)
        error = max(abs(values[at] - batch.target[at]), abs(near_old - batch.target[at]))
        terms.append(-gain + 0.5 * error**2 / 2 + 0.3 * probs @ np.log(probs))
        clipped.append(not 0.8 <= ratio <= 1.2)
    loss, metrics = jax.jit(ppo.ppo_loss, static_argnums=1)(params, agent, batch, 0.3)
    assert 0.2 < np.mean(clipped) < 0.8
    assert_allclose([loss, metrics["clipfrac"]], [np.mean(terms), np.mean(clipped)], rtol=1e-5)


@pytest.mark.parametrize(("num_devices", "chunk_steps", "eps"), [(1, 16, 1e-8), (2, 32, 0.5), (2, 1024, 1e-8)])
def test_chunks_and_devices_give_the_gradient_of_the_whole_minibatch(num_devices, chunk_steps, eps):
    agent = ppo.Agent(dataclasses.replace(ARGS, chunk_steps=chunk_steps, advantage_eps=eps), ENV)
    state, batch, _ = list(updates(2))[-1]
    params, envs = jax.device_get(state.train_state.params), np.arange(8 // num_devices)
    normalised = batch._replace(advantage=(batch.advantage - batch.advantage.mean()) / (batch.advantage.std() + eps))
    expected = jax.jit(jax.grad(ppo.ppo_loss, has_aux=True), static_argnums=1)(params, setup(1)[0], normalised, 0.1)[0]

    @data_parallel(inputs=(REPLICATED, SHARDED), outputs=REPLICATED)
    def gradient(agent, params, batch):
        return ppo.minibatch_gradient(agent, params, batch, envs, 0.1)[0]

    mesh = make_mesh(dataclasses.replace(ARGS, num_devices=num_devices))
    got = gradient(agent, jax.device_put(params, jax.NamedSharding(mesh, REPLICATED)), batch)
    jax.tree.map(partial(assert_allclose, atol=2e-6, rtol=1e-4), got, expected)


def test_two_devices_play_and_learn_as_one_does():
    (one, one_batch, one_metrics), (two, two_batch, two_metrics) = (list(updates(2, n))[-1] for n in (1, 2))
    assert_array_equal(one_batch.action, two_batch.action)
    assert not np.array_equal(two_batch.observation.bits[:4], two_batch.observation.bits[4:])
    assert two_metrics == pytest.approx(one_metrics, abs=1e-4)
    for single, leaf in zip(*(jax.tree.leaves(state.train_state.params) for state in (one, two)), strict=True):
        assert_array_equal(*(shard.data for shard in leaf.addressable_shards))
        assert_allclose(leaf, single, atol=1e-3)  # a tenth of one Adam step, of which there were eight


def test_each_epoch_uses_every_environment_once_in_new_minibatches():
    args = dataclasses.replace(ARGS, num_envs=24, num_minibatches=4)
    epochs = [np.asarray(ppo.minibatch_indices(args, 0, *when)) for when in [(0, 0), (0, 1), (1, 0)]]
    assert all(sorted(epoch.ravel()) == list(range(24)) for epoch in epochs)
    assert len({frozenset(map(tuple, epoch)) for epoch in epochs}) == 3


def test_schedules():
    args = dataclasses.replace(ARGS, ent_coef=0.1)  # ten updates
    assert [ppo.schedules(args, update) for update in (0, 9)] == [(0.01, 0.1), (pytest.approx(0.001), 0.1)]
    args = dataclasses.replace(args, final_learning_rate=0.002, final_ent_coef=0.0)
    assert ppo.schedules(args, 5) == pytest.approx((0.006, 0.05))
    assert ppo.schedules(dataclasses.replace(args, anneal_lr=False), 5)[0] == 0.01


def test_a_kl_above_the_target_skips_the_remaining_epochs():
    steps = [next(updates(1, target_kl=target))[2]["charts/gradient_steps"] for target in (1e-12, 10.0)]
    assert steps == [2, 4]


def test_an_update_leaves_the_state_before_it_intact():
    """That state is what Ctrl-C saves, although the compiled functions work in place."""
    before = {name: tensor.copy() for name, tensor in ppo.state_to_tensors(setup(2)[1]).items()}
    next(updates(1))
    jax.tree.map(assert_array_equal, dict(ppo.state_to_tensors(setup(2)[1])), before)


def test_compiling_ahead_runs_nothing_and_leaves_nothing_to_compile():
    traced = []

    @data_parallel(inputs=(REPLICATED,), outputs=REPLICATED, donate=0)
    def add(amount, x):
        traced.append(amount)
        return x + amount

    x, results = jax.device_put(np.ones(2), jax.NamedSharding(make_mesh(ARGS), REPLICATED)), []
    compile_ahead(lambda: results.append(add(3, add(3, x))))
    assert results[0].tolist() == [0, 0]
    assert add(3, add(3, x)).tolist() == [7, 7] and traced == [3]


def test_neither_compiling_ahead_nor_saving_keeps_a_copy_of_a_large_array():
    @data_parallel(inputs=(SHARDED,), outputs=SHARDED)
    def spread(size, x):
        return x * jax.numpy.ones(size)

    def resident_mib():
        return psutil.Process().memory_info().rss / 2**20

    x, kept = jax.device_put(np.ones(2), jax.NamedSharding(make_mesh(ARGS), SHARDED)), []
    before = resident_mib()
    compile_ahead(lambda: kept.append(spread(2**26, x)))
    assert kept[0].nbytes == 2**29 and resident_mib() - before < 256
    assert to_tensors({"x": x})["x"].tolist() == [1, 1] and x._npy_value is None


def test_a_call_is_finished_when_it_returns():
    """Some dozens of calls that queue behind a sum over two CPU devices can leave it without a thread."""

    @data_parallel(inputs=(SHARDED,), outputs=REPLICATED)
    def slow_sum(steps, x):
        return jax.lax.psum(jax.lax.fori_loop(0, steps, lambda _, x: jax.numpy.cos(x), x), AXIS)

    x = jax.device_put(np.ones(2000), jax.NamedSharding(make_mesh(ARGS), SHARDED))
    assert all(slow_sum(2000, x).is_ready() for _ in range(5))


def test_nothing_of_a_loop_without_turns_is_computed():
    calls = []

    @data_parallel(inputs=(REPLICATED, REPLICATED), outputs=REPLICATED)
    def maybe_add(_, x, turns):
        def add(_, total):
            return total + update_on_host(lambda *_: calls.append(1), (jax.numpy.zeros(2),), x)[0] + x

        return jax.lax.fori_loop(0, turns, add, x)

    x = jax.device_put(np.ones(2), jax.NamedSharding(make_mesh(ARGS), REPLICATED))
    assert maybe_add(None, x, np.int32(0)).tolist() == [1, 1] and not calls
    assert maybe_add(None, x, np.int32(1)).tolist() == [2, 2] and calls
