"""The script's two compiled loops: over the steps of a rollout, and over the minibatches of an epoch.

On a CPU each is cut into several calls, between which the bar moves and Ctrl-C takes effect. A call back into Python
could do that from within one program, but JAX does not cache such programs. The `step` is
`partial(function, agent, *arrays)`, where the agent is static.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from common.jax_tools import REPLICATED, SHARDED, backend, data_parallel, largest_divisor
from common.run import advance
from envs.jax_env import Episodes, with_next_worlds

_ACTING_STEPS = 8192  # of all environments in one call, on a CPU
_LEARNING_STEPS = 2048  # small minibatches share a call, whose dispatch costs milliseconds


def scan_steps(step: partial, carry: Any, count: int) -> tuple[Any, Any]:
    """Repeat `carry, result = step(carry)`, and stack the results as [environments, count, ...].

    The carry and the results are SHARDED. The carry is overwritten.
    """
    agent, *arrays = _arguments_of(step)
    length = _turns_per_call(count, cpu_limit=_ACTING_STEPS // agent.args.num_envs)
    parts = []
    for _ in range(count // length):
        carry, part = act((step.func, agent, length), arrays, carry)
        parts.append(part)
        advance(length / count / (1 + agent.args.update_epochs))  # on the bar, the rollout counts as one epoch
    return carry, _join(agent, parts) if len(parts) > 1 else parts[0]


def scan_minibatches(step: partial, carry: Any, minibatches: Any) -> tuple[Any, dict[str, np.ndarray]]:
    """`jax.lax.scan` over the minibatches of an epoch. The carry and the resulting metrics are REPLICATED."""
    agent, *arrays = _arguments_of(step)
    count, num_envs = minibatches.shape
    length = _turns_per_call(count, cpu_limit=_LEARNING_STEPS // (num_envs * agent.args.num_steps))
    parts = []
    for chunk in np.asarray(minibatches).reshape(-1, length, num_envs):
        carry, metrics = learn((step.func, agent), arrays, carry, chunk)
        parts.append(metrics)
        advance(length / count / (1 + agent.args.update_epochs))
    return carry, {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _turns_per_call(count: int, cpu_limit: int) -> int:
    return largest_divisor(count, cpu_limit) if backend() == "cpu" else count


def _arguments_of(step: partial) -> tuple[Any, ...]:
    if step.keywords:
        raise TypeError(f"give {', '.join(step.keywords)} to partial({step.func.__name__}, ...) by position")
    return step.args


@data_parallel(
    outputs=SHARDED,
    donate=2,
    when_compiled=lambda static: static[1].env.finish_compiling(),
    run_by=lambda static, steps: static[1].env.run(steps),  # which steps Gymnasium's on this thread, and raises errors
)
def act(static: tuple[Any, Any, int], arrays: list[Any], carry: Any) -> tuple[Any, Any]:
    function, agent, length = static
    carry = _map_episodes(partial(with_next_worlds, agent.env), carry)
    carry, results = jax.lax.scan(lambda carry, _: function(agent, *arrays, carry), carry, length=length)
    carry = _map_episodes(lambda episodes: episodes._replace(next_world=None), carry)
    return carry, jax.tree.map(lambda x: x.swapaxes(0, 1), results)


def _map_episodes(function: Callable[[Episodes], Episodes], tree: Any) -> Any:
    def is_episodes(node: Any) -> bool:
        return isinstance(node, Episodes)

    return jax.tree.map(lambda node: function(node) if is_episodes(node) else node, tree, is_leaf=is_episodes)


@data_parallel(outputs=REPLICATED)
def learn(static: tuple[Any, Any], arrays: list[Any], carry: Any, xs: Any) -> tuple[Any, Any]:
    function, agent = static
    return jax.lax.scan(partial(function, agent, *arrays), carry, xs)


@data_parallel(outputs=SHARDED)
def _join(agent: Any, parts: list[Any]) -> Any:
    return jax.tree.map(lambda *arrays: jnp.concatenate(arrays, axis=1), *parts)
