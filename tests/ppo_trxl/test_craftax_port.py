"""The numba port of Craftax against the package, and the action masks against the port."""

import hashlib
from functools import cache, partial

import craftax_oracle as oracle
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from common.errors import UserError
from envs.craftax_games import craftax_game
from envs.craftax_masks import valid_actions
from envs.craftax_port import keys
from envs.craftax_port.state import WORLD, Achievement, Action, Block
from envs.jax_catalog import make_env
from envs.jax_env import JaxEnv, reset_ended, step_envs, unstarted
from envs.packed import pack, unpack

words = st.integers(0, 2**32 - 1)


@cache
def new_world(seed):
    return jax.device_get(oracle.package()[0](np.array([7, seed], np.uint32)))


@given(st.tuples(words, words))
def test_the_random_numbers_are_jaxs(key):
    theirs, weights = np.array(key, np.uint32), np.array([0.0, 3, 1, 0, 2])
    assert_array_equal([keys.child(key, index) for index in range(3)], jax.random.split(theirs, 3))
    assert_array_equal([keys.uniform(key, index) for index in range(3)], jax.random.uniform(theirs, (3,)))
    assert_array_equal([keys.randint(key, index, 5, 12) for index in range(3)], jax.random.randint(theirs, (3,), 5, 12))
    assert keys.choice(key, weights) == jax.random.choice(theirs, 5, p=weights)
    assert keys.pick(key, 5) == jax.random.choice(theirs, 5, p=np.ones(5))


def test_new_worlds_are_the_packages_on_all_floors():
    for seed in range(20):
        observation, state = new_world(seed)
        world, seen = oracle.reset(np.array([7, seed], np.uint32))
        assert oracle.differences(world, oracle.as_record(state)) == []
        assert_allclose(seen, observation, atol=1e-6)


def test_every_step_is_the_packages():
    """The package is slow. So it checks two games a floor, and then those in which the port reaches something new."""
    checked = np.zeros(len(Achievement), bool)
    for game in range(5000):
        rng = np.random.default_rng(game)
        state = oracle.scenario(new_world(game % 20)[1], game % 9, rng)
        moves, achieved = oracle.play_on_port(state, rng, steps=60 if game < 18 else 15)
        if game < 18 or (achieved & ~checked).any():
            assert oracle.first_difference(state, moves) is None, game
            checked |= achieved
        if checked.all():
            break
    assert [each.name for each in Achievement if not checked[each]] == []


def test_the_layout_of_a_saved_game_stays():
    assert hashlib.sha256(str(WORLD.descr).encode()).hexdigest()[:16] == "03168e6b7d37d9c3"


def play(env, steps):
    @jax.jit
    def advance(episodes, action):
        return step_envs(env, reset_ended(env, episodes), action)[0]

    history = [unstarted(env, jax.random.PRNGKey(0), 3)]
    for action in np.random.default_rng(0).integers(6, size=(steps, 3)):
        history.append(advance(history[-1], action))
    return jax.device_get(history)


def test_only_a_cpu_plays_the_port_and_it_does_not_change_its_input(monkeypatch):
    env = make_env("Craftax-Symbolic-v1", prefer_numba=True, mask_actions=True, time_limit=4)
    on_cpu = play(env, steps=6)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert type(make_env("Craftax-Symbolic-v1", prefer_numba=True)) is JaxEnv
    assert [episodes.state.view(WORLD)["time"].max() for episodes in on_cpu] == [0, 1, 2, 3, 4, 1, 2]
    observation = on_cpu[-1].observation
    assert_array_equal(observation.action_mask[2], valid_actions(unpack(observation, env.num_bits)[2]))


def test_a_masked_action_does_nothing_and_most_others_do_something():
    rng, mask_of = np.random.default_rng(1), jax.jit(valid_actions)
    allowed, useful = np.zeros((2, len(Action)))
    for game in range(180):
        world = oracle.as_record(oracle.scenario(new_world(game % 20)[1], game % 9, rng))
        is_lit = game % 4 > 0  # in the dark, the mask allows more than is useful
        world["floors"]["lit"] |= is_lit
        if game % 3 == 1:  # iron things need a table and a furnace at once
            level, row, column = (world[name][0] for name in ("level", "row", "column"))
            world["floors"]["blocks"][0, level, row - 1, [column - 1, column]] = Block.CRAFTING_TABLE, Block.FURNACE
        choose_action = oracle.fighter(rng)
        for key, next_key in rng.integers(2**32, size=(8, 2, 2), dtype=np.uint32):
            mask = np.array(mask_of(oracle.step(world, key, choose_action(world[0]))[0]))
            after = [world.view(np.uint8).copy().view(WORLD) for _ in Action]  # as bytes, for the padding's sake
            for action in Action:
                oracle.step(after[action], next_key, action)
            changes = np.array([each.view(np.uint8).data != after[0].view(np.uint8).data for each in after])
            mask[Action.REST] |= changes[Action.REST] and after[0]["health"] < world["health"]  # wounded in that step
            assert not (changes & ~mask).any(), np.flatnonzero(changes & ~mask)
            if is_lit and 0 < world["row"][0] < 47 and 0 < world["column"][0] < 47:  # off the map it is dark too
                allowed, useful = allowed + mask, useful + changes
    assert allowed.all()
    assert {action.name for action in Action if useful[action] <= 0.5 * allowed[action]} <= {"NOOP", "DO"}


def test_masks_are_refused_where_there_are_none():
    with pytest.raises(UserError, match="--mask-actions is for Craftax-Symbolic-v1"):
        make_env("MemoryChain", mask_actions=True)


def test_real_observations_survive_packing():
    from craftax.craftax.renderer import render_craftax_symbolic

    env = craftax_game("Craftax-Symbolic-v1")
    state = jax.device_get(oracle.package()[0](np.zeros(2, np.uint32))[1])
    beside = state.player_position + np.array([0, 1])

    def crowd(mobs):
        return mobs.replace(position=np.broadcast_to(beside, mobs.position.shape), mask=np.ones_like(mobs.mask))

    crowded = state.replace(melee_mobs=crowd(state.melee_mobs), passive_mobs=crowd(state.passive_mobs))
    floors = [state.replace(player_level=np.int32(i), player_position=state.up_ladders[i]) for i in range(1, 9)]
    observations = np.array([jax.jit(render_craftax_symbolic)(each) for each in (crowded, *floors)])
    tiles = observations[:, :8217].reshape(-1, 83)
    assert (tiles[:, 42:82].sum(1) == 2).any() and (tiles.sum(1) == 0).any()  # two creatures on a tile; a dark tile
    packed = jax.vmap(partial(pack, num_bits=env.num_bits))(observations)
    assert sum(part[0].nbytes for part in packed[:2]) == 1232
    assert_array_equal(unpack(packed, env.num_bits), observations)
