"""Rollouts, advantages, the loss and the gradient step, each against its definition."""

import dataclasses
import itertools
from functools import cache, partial

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from toy_envs import noise

import ppo_trxl_jax as ppo
from common.jax_host import update_on_host
from common.jax_tools import (
    AXIS,
    REPLICATED,
    SHARDED,
    data_parallel,
    make_mesh,
    put_on_mesh,
    to_tensors,
)
from envs.packed import unpack
from extras import ppo_trxl as extras
from extras.ppo_trxl import scans

ARGS = ppo.Args(preset="smoke", window_mem=5, previous_action_reward=True, learning_rate=0.01, total_timesteps=1280)
ENV = extras.PreviousActionAndReward.around(noise())


def mesh_of(num_devices=None):
    return make_mesh(dataclasses.replace(ARGS, num_devices=num_devices), ARGS.minibatch_envs)


@cache
def first_state():
    return jax.jit(partial(ppo.init_state, ppo.Agent(ARGS, ENV)))(np.uint32(0))


@cache
def setup(num_devices):
    return ppo.Agent(ARGS, ENV), put_on_mesh(first_state(), mesh_of(num_devices))


def updates(count, num_devices=2, learn=True, **changes):
    """Yields the state after, the batch and the metrics of each update."""
    agent = ppo.Agent(dataclasses.replace(ARGS, **changes), ENV)
    params, optimizer, episodes, memory = setup(num_devices)[1]
    for iteration in range(count):
        episodes, steps, last_value = ppo.rollout(agent, params, episodes, memory)
        batch = ppo.Batch(memory, steps, *ppo.advantages_and_targets(agent, params, steps, last_value))
        metrics = extras.rollout_metrics(agent, batch)
        if learn:
            (params, optimizer), losses = ppo.ppo_update(agent, (params, optimizer), batch, iteration)
            metrics |= losses
        memory = ppo.next_memory(agent, memory, steps)
        yield ppo.TrainState(params, optimizer, episodes, memory), jax.device_get(batch), metrics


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
        assert update == 0 or batch.steps.age[:, 0].max() > 0  # and episodes cross from one rollout to the next


def test_the_bootstrap_is_the_first_value_of_the_next_rollout():
    batches, ages = [batch for _, batch, _ in updates(8, learn=False)], []
    for this, following in itertools.pairwise(batches):
        going_on = following.steps.age[:, 0] > 0
        bootstrap = (this.target[:, -1] - (this.steps.action[:, -1] - 1)) / ARGS.gamma
        assert_allclose(bootstrap[going_on], following.steps.value[going_on, 0], atol=1e-5)
        ages += following.steps.age[going_on, 0].tolist()
    assert min(ages) < ARGS.window_mem < max(ages)


def test_a_time_limit_bootstraps_with_the_old_episodes_memory_and_a_death_does_not():
    """The twin environment has no limit, so its values on step 13 are the ones to bootstrap from."""
    agent, state = setup(1)
    endless = dataclasses.replace(ENV.inner, step=lambda *inputs: ENV.inner.step(*inputs)._replace(truncated=False))
    twin = ppo.Agent(ARGS, extras.PreviousActionAndReward.around(endless))
    plays = (ppo.rollout(each, state.params, state.episodes, state.memory)[1] for each in (agent, twin))
    limited, unlimited = jax.device_get(list(plays))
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
    previous = np.concatenate([np.eye(3)[batch.steps.action], batch.steps.action[..., None] - 1.0], axis=-1)[:, :-1]
    assert (batch.steps.age[:, 1:] == 0).any()
    assert_array_equal(unpack(batch.steps.observation, 11)[:, 1:, 12:], previous * (batch.steps.age[:, 1:, None] > 0))


def test_the_loss_follows_its_formula_on_both_sides_of_each_clip():
    agent, rng = setup(1)[0], np.random.default_rng(0)
    state, batch, _ = next(updates(1, num_devices=1))
    steps = batch.steps
    jitter = {name: getattr(steps, name) + rng.normal(0, 0.3, steps.age.shape) for name in ("log_prob", "value")}
    batch, params = batch._replace(steps=steps._replace(**jitter)), state.params

    def forward(network):
        history = ppo.make_history(batch.memory, steps.record)
        return network.heads(network.unroll(steps.observation, history, steps.age), None)

    policy, values = jax.device_get(jax.jit(partial(agent.apply, method=forward))({"params": params}))
    terms, clipped = [], []
    for at in np.ndindex(batch.steps.age.shape):
        probs, advantage = np.exp(policy.log_probs[at]), batch.advantage[at]
        ratio = probs[batch.steps.action[at]] / np.exp(batch.steps.log_prob[at])
        gain = advantage * (min(ratio, 1.2) if advantage > 0 else max(ratio, 0.8))
        near_old = min(max(values[at], batch.steps.value[at] - 0.2), batch.steps.value[at] + 0.2)
        error = max(abs(values[at] - batch.target[at]), abs(near_old - batch.target[at]))
        terms.append(-gain + 0.5 * error**2 / 2 + 0.3 * probs @ np.log(probs))
        clipped.append(not 0.8 <= ratio <= 1.2)
    loss, metrics = jax.jit(ppo.ppo_loss, static_argnums=0)(agent, params, batch, 0.3)
    assert 0.2 < np.mean(clipped) < 0.8
    assert_allclose([loss, metrics["clipfrac"]], [np.mean(terms), np.mean(clipped)], rtol=1e-5)


whole_gradient = jax.jit(jax.grad(ppo.ppo_loss, 1, has_aux=True), static_argnums=0)


@pytest.mark.parametrize(("num_devices", "chunk_steps", "eps"), [(1, 16, 1e-8), (2, 32, 0.5), (2, 1024, 1e-8)])
def test_chunks_and_devices_give_the_gradient_of_the_whole_minibatch(num_devices, chunk_steps, eps):
    agent = ppo.Agent(
        dataclasses.replace(ARGS, chunk_steps=chunk_steps, advantage_eps=eps, max_grad_norm=1e9, adam_beta1=0.0), ENV
    )
    state, batch, _ = list(updates(2))[-1]
    params, envs = jax.device_get(state.params), np.arange(8)
    normalised = batch._replace(advantage=(batch.advantage - batch.advantage.mean()) / (batch.advantage.std() + eps))
    expected = whole_gradient(setup(1)[0], params, normalised, 0.1)[0]

    @data_parallel(outputs=REPLICATED)
    def gradient(agent, params, batch):
        """Without decay, Adam's first moment is the gradient."""
        learner = params, ppo.make_optimizer(agent.args).init(params)
        (_, optimizer), _ = ppo.gradient_step(agent, batch, 0.0, 0.1, learner, jax.numpy.array(envs))
        return optimizer[1].mu

    mesh = mesh_of(num_devices)
    batch = jax.device_put(batch, jax.NamedSharding(mesh, SHARDED))
    got = gradient(agent, jax.device_put(params, jax.NamedSharding(mesh, REPLICATED)), batch)
    jax.tree.map(partial(assert_allclose, atol=2e-6, rtol=1e-4), got, expected)


def test_two_devices_play_and_learn_as_one_does():
    (one, one_batch, one_metrics), (two, two_batch, two_metrics) = (list(updates(2, n))[-1] for n in (1, 2))
    assert_array_equal(one_batch.steps.action, two_batch.steps.action)
    assert not np.array_equal(two_batch.steps.observation.bits[:4], two_batch.steps.observation.bits[4:])
    assert two_metrics == pytest.approx(one_metrics, abs=1e-4)
    for single, leaf in zip(*(jax.tree.leaves(state.params) for state in (one, two)), strict=True):
        assert_array_equal(*(shard.data for shard in leaf.addressable_shards))
        assert_allclose(leaf, single, atol=1e-3)  # a tenth of one Adam step, of which there were eight


def test_each_epoch_uses_every_environment_once_in_new_minibatches():
    args = dataclasses.replace(ARGS, num_envs=24, num_minibatches=4)
    epochs = [np.asarray(ppo.shuffle_envs(args, 0, *when)) for when in [(0, 0), (0, 1), (1, 0)]]
    assert all(sorted(epoch.ravel()) == list(range(24)) for epoch in epochs)
    assert len({frozenset(map(tuple, epoch)) for epoch in epochs}) == 3


def test_schedules():
    args = dataclasses.replace(ARGS, ent_coef=0.1)  # ten updates
    assert [ppo.schedules(args, update) for update in (0, 9)] == [(0.01, 0.1), (pytest.approx(0.001), 0.1)]
    args = dataclasses.replace(args, final_learning_rate=0.002, final_ent_coef=0.0)
    assert ppo.schedules(args, 5) == pytest.approx((0.006, 0.05))
    assert ppo.schedules(dataclasses.replace(args, anneal_lr=False), 5)[0] == 0.01


def test_a_kl_above_the_target_skips_the_remaining_epochs(monkeypatch):
    agent, state = setup(2)
    batch = jax.device_put(next(updates(1))[1], jax.NamedSharding(mesh_of(2), SHARDED))
    learn = scans.learn
    monkeypatch.setattr(scans, "learn", lambda step, *rest: learn((step[0], agent), *rest))  # compiled already
    learners = [ppo.Agent(dataclasses.replace(ARGS, target_kl=target), ENV) for target in (1e-12, 10.0)]
    steps = [ppo.ppo_update(learner, state[:2], batch, 0)[1]["charts/gradient_steps"] for learner in learners]
    assert steps == [2, 4]


def test_an_update_leaves_the_state_before_it_intact():
    """That state is what Ctrl-C saves, although the compiled functions work in place."""
    before = {name: tensor.copy() for name, tensor in to_tensors(setup(2)[1]).items()}
    next(updates(1))
    jax.tree.map(assert_array_equal, dict(to_tensors(setup(2)[1])), before)


def test_a_long_iteration_reports_between_its_calls_and_is_the_same(monkeypatch):
    whole, shares = next(updates(1)), []
    monkeypatch.setattr(scans, "_ACTING_STEPS", 4 * ARGS.num_envs)
    monkeypatch.setattr(scans, "_LEARNING_STEPS", 1)
    monkeypatch.setattr(scans, "advance", shares.append)
    chunked = next(updates(1, track=True))  # an idle flag, for which `learn` is compiled anew
    assert shares == pytest.approx([1 / 12] * 4 + [1 / 6] * 4)
    assert_array_equal(chunked[1].steps.action, whole[1].steps.action)
    jax.tree.map(partial(assert_allclose, atol=1e-4), chunked[0].params, whole[0].params)


def test_a_function_is_traced_once_and_announced_before_it_runs():
    events = []

    @data_parallel(outputs=REPLICATED, donate=1, when_compiled=lambda amount: events.append("compiled"))
    def add(amount, x):
        events.append("traced")
        return update_on_host(lambda _: events.append("run"), (x + amount,))[0]

    x = jax.device_put(np.ones(2), jax.NamedSharding(mesh_of(1), REPLICATED))
    assert add(3, add(3, x)).tolist() == [7, 7] and events == ["traced", "compiled", "run", "run"]


def test_saving_keeps_no_copy_of_an_array():
    x = jax.device_put(np.ones(2), jax.NamedSharding(mesh_of(2), SHARDED))
    assert to_tensors({"x": x})["x"].tolist() == [1, 1] and x._npy_value is None


def test_a_call_is_finished_when_it_returns():
    """Some dozens of calls that queue behind a sum over two CPU devices can leave it without a thread."""

    @data_parallel(outputs=REPLICATED)
    def slow_sum(steps, x):
        return jax.lax.psum(jax.lax.fori_loop(0, steps, lambda _, x: jax.numpy.cos(x), x), AXIS)

    x = jax.device_put(np.ones(2000), jax.NamedSharding(mesh_of(2), SHARDED))
    assert all(slow_sum(2000, x).is_ready() for _ in range(5))


def test_nothing_of_a_loop_without_turns_is_computed():
    calls = []

    @data_parallel(outputs=REPLICATED)
    def maybe_add(_, x, turns):
        def add(_, total):
            return total + update_on_host(lambda *_: calls.append(1), (jax.numpy.zeros(2),), x)[0] + x

        return jax.lax.fori_loop(0, turns, add, x)

    x = jax.device_put(np.ones(2), jax.NamedSharding(mesh_of(2), REPLICATED))
    assert maybe_add(None, x, np.int32(0)).tolist() == [1, 1] and not calls
    assert maybe_add(None, x, np.int32(1)).tolist() == [2, 2] and calls
