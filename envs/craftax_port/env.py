"""The port behind the interface of a JAX environment. A game's state is its record, as bytes.

Shapes: B environments on one device.
"""

import atexit
import subprocess
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from common.jax_host import update_on_host
from common.machine import call_in_new_process
from envs.craftax_port.batch import compile_kernels, reset_games, step_games
from envs.craftax_port.state import WORLD, Achievement
from envs.jax_env import Episodes, JaxEnv, Step, only_in_batches
from envs.packed import Observation

_MAX_STEPS = 100_000  # the package's time limit


@dataclass(frozen=True, eq=False)
class PortedCraftax(JaxEnv):
    def empty_batch(self, key: jax.Array, count: int) -> tuple[Any, Any]:
        bits = jnp.zeros((count, (self.num_bits + 7) // 8), jnp.uint8)
        values = jnp.zeros((count, self.observation_arrays[0].size - self.num_bits))
        return Observation(bits, values), jnp.zeros((count, WORLD.itemsize), jnp.uint8)

    def finish_compiling(self) -> None:
        _compiler().wait()
        compile_kernels()

    def reset_batch(self, episodes: Episodes, keys: jax.Array, batch: int | None) -> Episodes:
        updated = episodes.state, episodes.observation.bits, episodes.observation.values
        state, bits, values = update_on_host(_reset, updated, keys, episodes.ended)
        return episodes._replace(state=state, observation=Observation(bits, values), ended=episodes.ended & False)

    def step_batch(self, episodes: Episodes, action: jax.Array) -> Step:
        blank = jax.tree.map(jnp.zeros_like, episodes.observation)
        blanks = blank.bits, blank.values, jnp.zeros((len(action), 2 + len(Achievement)))
        state, bits, values, outcomes = update_on_host(_step, (episodes.state, *blanks), episodes.keys(1), action)
        reward, terminated = outcomes[:, 0], outcomes[:, 1] > 0
        truncated = (episodes.age + 1 >= _MAX_STEPS) & ~terminated
        stats = {f"achievements/{each.name.lower()}": outcomes[:, 2 + each] for each in Achievement}
        return Step(Observation(bits, values), state, reward, terminated, truncated, dict(sorted(stats.items())))


def ported(env: JaxEnv) -> PortedCraftax:
    """From the package's Craftax-Symbolic-v1. It plays only in batches, and cannot draw itself."""
    _compiler()
    return PortedCraftax(**vars(replace(env, **only_in_batches("the numba port of Craftax"), draw=None)))


@cache
def _compiler() -> subprocess.Popen[bytes]:
    """A process that fills numba's cache while this one compiles the network. If it fails, this one does the work."""
    process = call_in_new_process(compile_kernels, stderr=subprocess.DEVNULL)
    atexit.register(process.wait)
    atexit.register(process.kill)  # which runs first
    return process


def _reset(state: np.ndarray, bits: np.ndarray, values: np.ndarray, keys: np.ndarray, due: np.ndarray) -> None:
    state[due] = 0
    reset_games(state.reshape(-1).view(WORLD), keys, due, bits, values)


def _step(
    state: np.ndarray, bits: np.ndarray, values: np.ndarray, outcomes: np.ndarray, keys: np.ndarray, action: np.ndarray
) -> None:
    step_games(state.reshape(-1).view(WORLD), keys, action, bits, values, outcomes)
