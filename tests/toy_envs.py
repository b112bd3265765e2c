"""Small environments with known answers, which also stand for a user's own module."""

import dataclasses
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np

from envs.jax_env import JaxEnv, Step
from envs.memory_chain import memory_chain


def noise():
    """Random observations, 11 bits and then the time. Episodes die at random, or meet a time limit at 13 steps."""

    def observe(key, time):
        return jnp.append(jax.random.bernoulli(key, 0.3, (11,)), time / 10)

    def step(key, time, action):
        see, die = jax.random.split(key)
        return Step(observe(see, time + 1), time + 1, action - 1.0, jax.random.bernoulli(die, 0.08), time + 1 == 13)

    return JaxEnv(lambda key: (observe(key, 0), jnp.int32(0)), step, num_actions=3, num_bits=11)


def treadmill():
    """Pays 1 for ever, but a time limit cuts it off every 4 steps. So every state is worth 1 / (1 - gamma)."""

    def step(key, time, action):
        return Step(jnp.ones(1), time + 1, 1.0, False, time + 1 == 4)

    return JaxEnv(lambda key: (jnp.ones(1), jnp.int32(0)), step, num_actions=2)


def poisoned():
    """Its 41st reward is NaN."""

    def step(key, time, action):
        return Step(jnp.ones(1), time + 1, jnp.where(time == 40, jnp.nan, 0.0), False, False)

    return JaxEnv(lambda key: (jnp.ones(1), jnp.int32(0)), step, num_actions=2)


def bright_half():
    """One step: say which half of a noisy uint8 picture is the brighter."""

    def reset(key):
        side = jax.random.bernoulli(key).astype(jnp.int32)
        picture = jax.random.randint(key, (36, 36, 3), 0, 150) + 100 * (jnp.arange(36)[:, None] // 18 == side)
        return picture.astype(jnp.uint8), side

    def step(key, side, action):
        return Step(jnp.zeros((36, 36, 3), jnp.uint8), side, action == side, True, False)

    return JaxEnv(reset, step, num_actions=2)


def spoiled_chain(spoil):
    """MemoryChain, in which `spoil` changes the third step of each episode."""
    env = memory_chain(5)

    def step(key, state, action):
        good = env.step(key, state, action)
        return jax.tree.map(partial(jnp.where, state.time == 2), spoil(good), good)

    return dataclasses.replace(env, step=step)


def nan_observation():
    return spoiled_chain(lambda step: step._replace(observation=step.observation.at[1].set(jnp.nan)))


def nan_reward():
    return spoiled_chain(lambda step: step._replace(reward=jnp.nan))


def huge_reward():
    return spoiled_chain(lambda step: step._replace(reward=jnp.float32(3e38) * 2))


def disconnected():
    def fail(step):
        raise ConnectionResetError

    return spoiled_chain(fail)


class Aim:
    """In the five-value style: one step, to repeat the two numbers seen. Actions of 0 earn -2/3 on average."""

    default_params = None

    def reset(self, key, params):
        target = jax.random.uniform(key, (2,), minval=-1, maxval=1)
        return {"target": target}, target

    def step(self, key, target, action, params):
        return {"target": target}, target, -jnp.square(action - target).sum(), True, {}

    def action_space(self, params):
        return SimpleNamespace(low=-1.0, high=np.ones(2), shape=(2,))


def pointing():
    """A map of 25 tiles in three colours. The player points at one of the first four, and must name its colour."""

    def reset(key):
        colours = jax.random.randint(key, (25,), 0, 3)
        place = jax.random.randint(jax.random.fold_in(key, 1), (), 0, 4)
        return jnp.hstack([jax.nn.one_hot(colours, 3).ravel(), jax.nn.one_hot(place, 4)]), colours[place]

    def step(key, answer, action):
        return Step(jnp.zeros(79), answer, reward=action == answer, terminated=True, truncated=False)

    return JaxEnv(reset, step, num_actions=3, num_flags=75, num_tiles=25)  # the other name of num_bits


def masked_doors():
    """One of five doors pays, and the mask allows only that one."""

    def step(key, door, action):
        return Step(jnp.ones(1), door, action == door, True, False)

    def reset(key):
        return jnp.ones(1), jax.random.randint(key, (), 0, 5)

    return JaxEnv(reset, step, num_actions=5, action_mask=lambda door: jnp.arange(5) == door)
