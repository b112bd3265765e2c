"""Gymnasium environments with known answers or one fault each, which also stand for a user's own module."""

import os
import random
import time
from typing import ClassVar

import gymnasium
import numpy as np
from gymnasium import spaces


class Recall(gymnasium.Env):
    """Shows a cue in a picture, then asks for it on step `length`. Every kind of entry is in its observation.

    One array is overwritten on every step, the readings differ in size by 1e12, and the mask forbids the first choice.
    """

    metadata: ClassVar = {"render_modes": ["rgb_array"]}
    action_space = spaces.MultiDiscrete([3, 2], start=[5, -1])
    observation_space = spaces.Dict(
        picture=spaces.Box(0, 255, (2, 6, 6), np.uint8),
        rest=spaces.Tuple([spaces.Discrete(20, start=-1), spaces.Box(-np.inf, np.inf, (3,))]),
        mission=spaces.Text(9),
    )

    def __init__(self, length=3, render_mode=None):
        self.length, self.render_mode = length, render_mode
        self.picture = np.zeros((2, 6, 6), np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        self.cue, self.tiny = self.np_random.integers(2, size=2)
        return self.observe()

    def step(self, action):
        assert self.action_space.contains(action) and action[0] != 5
        self.time += 1
        done = self.time == self.length
        right = int(action[0] - 6 == self.cue) + int(action[1] + 1 == self.tiny)
        observation, info = self.observe()
        if done:
            info = {"action_mask": np.zeros(5), "score": {"right": right}, "name": "x", "lost": np.nan}
        return observation, 1000.0 * right * done, done, False, info

    def observe(self):
        self.picture[:] = 0
        self.picture[self.cue, 2:4] = 9 * (self.time == 0)
        readings = np.float32([1e-6 * self.tiny, 1e6 + 1e4 * self.np_random.normal(), 7.1])
        observation = {"mission": "recall", "rest": (self.time - 1, readings), "picture": self.picture}
        return observation, {"action_mask": (np.int8([0, 1, 1]), np.int8([1, 1]))}

    def render(self):
        return np.full((8, 10, 3), 40 * self.time, np.uint8)


class Invest(gymnasium.Env):
    """An action above 105 gives up 1 now, for a state that pays 1 for ever. A time limit comes before any of that."""

    action_space = spaces.Box(100, 110, (), np.float64)
    observation_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.rich = int(self.np_random.integers(2))
        return self.rich, {}

    def step(self, action):
        assert self.action_space.contains(action)
        was_rich = self.rich
        self.rich = int(was_rich or action > 105)
        return self.rich, float(was_rich or not self.rich), not self.rich, False, {"invested": self.rich}


class Walk(gymnasium.Env):
    """Episodes of 5 to 40 steps, with the `fault` from step `after` of the environment's life on."""

    action_space = spaces.Discrete(2, start=3)
    observation_space = spaces.Box(-np.inf, np.inf, (2,))

    def __init__(self, fault=None, after=0):
        self.fault, self.after, self.life = fault, after, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.left = self.np_random.normal(), self.np_random.integers(5, 40)
        return np.float32([self.place, self.left]), {"action_mask": [1, 1]} if "mask" in str(self.fault) else {}

    def step(self, action):
        self.life += 1
        fault = self.fault if self.life > self.after else None
        self.place += (
            action - 3.5 + (random.SystemRandom().random() if fault == "unseeded" else self.np_random.normal())
        )
        self.left -= fault != "endless"
        observation = {"shape": np.zeros(3), "nan": np.float32([0, np.nan])}.get(fault, [self.place, self.left])
        reward = {"reward": np.inf, "rewards": [1, 2]}.get(fault, -abs(self.place))
        info = {"action_mask": [1, 1]} if "mask" in str(self.fault) else {}
        info = {"no_mask": {}, "empty_mask": {"action_mask": [0, 0]}, "long_mask": {"action_mask": [1] * 3}}.get(
            fault, info
        )
        if fault == "raises":
            raise ConnectionResetError
        if fault == "dies":
            os._exit(9)
        return (observation, reward, self.left == 0, *[False] * (fault != "four"), info)


class Steer(gymnasium.Env):
    """Six steps with two continuous actions, whose bounds are far from -1 and 1."""

    action_space = spaces.Box(np.float32([10, -np.inf]), np.float32([14, 0]))
    observation_space = spaces.Box(-np.inf, np.inf, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return 50 * self.np_random.normal(size=2), {}

    def step(self, action):
        self.time += 1
        return 50 * self.np_random.normal(size=2), float(action.sum() - 12), self.time == 6, False, {}


class Cards(gymnasium.Env):
    """Allows one action, chosen by numpy's global generator."""

    action_space = observation_space = spaces.Discrete(2)

    def __init__(self, seeded=False):
        self.seeded = seeded

    def reset(self, *, seed=None, options=None):
        if self.seeded:
            np.random.seed(seed)
        return self.deal()

    def step(self, action):
        assert action == self.card
        observation, info = self.deal()
        return observation, 1.0, False, False, info

    def deal(self):
        self.card = np.random.randint(2)
        return self.card, {"action_mask": np.arange(2) == self.card}


class CallsJax(Walk):
    def step(self, action):
        import jax.numpy as jnp

        return super().step(int(jnp.abs(action)))


def with_a_simulator(fault):
    """Its child process inherits every open connection, and never ends by itself."""
    if os.fork() == 0:
        time.sleep(600)
        os._exit(0)
    return Walk(fault)


def with_spaces(**kinds):
    env = Walk()
    for name, kind in kinds.items():
        odd = {
            "sequence": spaces.Sequence(spaces.Discrete(2)),
            "text": spaces.Text(3),
            "huge": spaces.Box(0, 1, (70_000,)),
            "old": type("Discrete", (), {"__module__": "gym.spaces.discrete"})(),
        }
        setattr(env, f"{name}_space", odd[kind])
    return env


class OldReset(Walk):
    def reset(self):
        return np.zeros(2)


OldGym = type("OldGym", (type("Env", (), {"__module__": "gym.core"}),), {})


def needs_a_package():
    import no_such_package  # noqa: F401


gymnasium.register("Walk-v0", Walk, max_episode_steps=30)
gymnasium.register("Recall-v0", Recall, max_episode_steps=9)
