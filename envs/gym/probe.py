"""A short random play of a Gymnasium environment, which finds its faults before anything is compiled."""

import random
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from common.errors import users_code
from envs.gym.batch import Formatted
from envs.gym.formats import MAX_PICTURE_SIDE, ActionFormat, ObservationFormat

_STEPS = 200
_SECONDS = 1.0


class EnvFacts(NamedTuple):
    observations: ObservationFormat
    actions: ActionFormat
    masked: bool  # it gives info["action_mask"]
    max_episode_steps: int | None  # as far as it declares one
    repeatable: bool  # the same seed and actions were seen to give the same episode
    global_randomness: bool  # it uses `random` or `np.random`, which all environments of a process share
    calls_jax: bool
    step_seconds: float


@users_code()
def examine(env: gymnasium.Env, max_side: int = MAX_PICTURE_SIDE) -> EnvFacts:
    """Play one episode, or the start of one, twice. Then close the environment."""
    try:
        formatted = Formatted(env, max_side=max_side)
        generators = _global_generators()
        began = time.perf_counter()
        first = _play(formatted, _STEPS, deadline=began + _SECONDS)
        seconds = (time.perf_counter() - began) / len(first)
        with _packages_called() as packages:
            second = _play(formatted, len(first) - 1)
        global_randomness = _global_generators() != generators
    finally:
        env.close()
    return EnvFacts(
        observations=formatted.observations,
        actions=formatted.actions,
        masked=bool(formatted.masked),
        max_episode_steps=time_limit(env),
        repeatable=first == second and not global_randomness,
        global_randomness=global_randomness,
        calls_jax="jax" in packages,
        step_seconds=seconds,
    )


def _play(env: Formatted, steps: int, deadline: float = np.inf) -> list[Any]:
    rng = np.random.default_rng(0)
    observation, _ = env.reset(seed=0)
    seen: list[Any] = [[hash(array.tobytes()) for array in observation]]
    for _ in range(steps):
        observation, reward, terminated, truncated, _ = env.step(_random_action(env, observation[1], rng))
        seen.append([reward, *(hash(array.tobytes()) for array in observation)])
        if terminated or truncated or time.perf_counter() > deadline:
            break
    return seen


def _global_generators() -> tuple[Any, ...]:
    _, key, position, *_ = np.random.get_state()
    return random.getstate(), np.asarray(key).tobytes(), position


@contextmanager
def _packages_called() -> Iterator[set[str]]:
    """The packages whose functions this thread calls within the block."""
    packages: set[str] = set()
    previous = sys.getprofile()
    sys.setprofile(lambda frame, *_: packages.add(str(frame.f_globals.get("__name__")).partition(".")[0]))
    try:
        yield packages
    finally:
        sys.setprofile(previous)


def _random_action(env: Formatted, mask: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    if env.masked:
        return (mask * (1 + rng.random(mask.shape))).argmax(-1)
    return rng.integers(env.actions.counts) if env.actions.counts else rng.uniform(-1, 1, env.actions.size)


def time_limit(env: Any) -> int | None:
    """That of a TimeLimit wrapper, which has no `spec` unless the environment is registered."""
    return env.get_wrapper_attr("_max_episode_steps") if env.has_wrapper_attr("_max_episode_steps") else None
