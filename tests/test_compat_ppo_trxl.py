"""A training loop written against the functions of 3ac3909 gives today's tensors."""

from functools import partial

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from toy_envs import noise

import ppo_trxl_jax as ppo

ARGS = ppo.Args(preset="smoke", num_layers=1, gating=False)


def test_the_released_loop_equals_todays_iteration():
    agent, mesh = ppo.Agent(ARGS, noise()), ppo.make_mesh(ARGS)
    state = ppo.place(jax.jit(partial(ppo.initial_state, agent))(np.uint32(0)), mesh)
    assert ppo.check_memory(ARGS, state, mesh) > 2**30
    expected, expected_metrics = ppo.train_iteration(agent, ppo.RunnerState(*state), 0)

    programs = ppo.compile_programs(agent, mesh, state)
    state, batch, played = ppo.rollout(ARGS, programs, state, abs)
    learner, learned = ppo.improve(ARGS, programs, state.learner, batch, 0, abs)
    # The two are compiled as different programs, which some processors round differently.
    assert played | learned == pytest.approx(expected_metrics, rel=1e-6, abs=1e-7)
    tensors = ppo.to_tensors(state._replace(learner=learner))
    assert_rounded_alike = partial(assert_allclose, rtol=1e-5, atol=1e-6)
    jax.tree.map(assert_rounded_alike, tensors, ppo.state_to_tensors(expected))

    def first_value(params):
        actors, memory = ppo.new_actors(agent, ppo.stream(0, "training"), ARGS.num_envs)
        actors = actors._replace(episodes=ppo.restart(agent.env, actors.episodes))
        network, age = agent.bind({"params": params}), actors.episodes.age
        rings, positions = network.fill_rings(memory), network.positions()
        _, value, inputs, _ = network.step(actors.inputs(), rings=rings, positions=positions, t=0, age=age)
        x, _ = network.blocks[0].step(inputs, ring=rings[0], positions=positions[0], t=0, age=age)
        return value, network.heads(x[:, 0])[1]

    initial = jax.jit(partial(ppo.initial_state, agent))(np.uint32(0))
    for value in jax.jit(first_value)(initial.learner.params):
        assert_allclose(value, batch.value[:, 0], atol=1e-6)


def test_deal_minibatch_gives_each_device_its_own_rows():
    key = jax.random.fold_in(jax.random.fold_in(ppo.stream(0, "shuffle"), 3), 1)
    mesh = ppo.make_mesh(ARGS)
    deal = jax.shard_map(
        partial(ppo.deal_minibatch, ARGS), mesh=mesh, in_specs=ppo.SHARED, out_specs=ppo.SPLIT, check_vma=False
    )
    assert_array_equal(jax.jit(deal)(key, 1) + np.array([0, 0, 4, 4]), ppo.minibatch_indices(ARGS, 0, 3, 1)[1])
