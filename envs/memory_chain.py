"""MemoryChain (bsuite; Osband et al. 2020, arXiv:1908.03568): see one bit at the start, and name it at the end."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from envs.jax_env import JaxEnv, Step


class _State(NamedTuple):
    cue: jax.Array  # 0 or 1
    time: jax.Array


def memory_chain(length: int) -> JaxEnv:
    """Steps 0 and 1 show the cue. On step `length` the action earns 1 if it equals the cue, and -1 if not."""

    def observe(state: _State) -> jax.Array:
        time_left = 1 - jnp.maximum(state.time - 1, 0) / length
        return jnp.array([time_left, 0.0, jnp.where(state.time <= 1, 2.0 * state.cue - 1, 0.0)])

    def reset(key: jax.Array) -> tuple[jax.Array, _State]:
        state = _State(jax.random.bernoulli(key).astype(jnp.int32), jnp.int32(0))
        return observe(state), state

    def step(key: jax.Array, state: _State, action: jax.Array) -> Step:
        last = state.time == length
        reward = jnp.where(last, jnp.where(action == state.cue, 1.0, -1.0), 0.0)
        state = state._replace(time=state.time + 1)
        return Step(observe(state), state, reward, terminated=last, truncated=jnp.bool_(False))

    return JaxEnv(reset, step, num_actions=2, max_return=1.0)
