"""`jax.lax.scan` on every device, cut into several calls, between which the bar moves and Ctrl-C takes effect.

A call back into Python could do that from within one program, but JAX does not cache such programs.

Shapes: B environments, T steps of a rollout.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from common import jax_tools
from common.jax_tools import REPLICATED, SHARDED, data_parallel, largest_divisor
from common.run import advance

_ACTING_STEPS = 8192  # of all environments in one call, on a CPU
_LEARNING_STEPS = 2048  # small minibatches share a call, whose dispatch costs milliseconds


class _Body(NamedTuple):
    function: Callable[..., Any]
    agent: Any


def scan_steps(step: Callable[..., Any], agent: Any, params: Any, carry: Any, xs: np.ndarray) -> tuple[Any, Any]:
    """Scan `step(agent, params, carry, x)` over the T steps of a rollout, and stack its results as [B, T, ...].

    The carry and the results are sharded by environment. The carry is overwritten.
    """
    is_cpu = jax.default_backend() == "cpu"
    length = largest_divisor(len(xs), limit=_ACTING_STEPS // agent.args.num_envs) if is_cpu else len(xs)
    parts = []
    for chunk in xs.reshape(-1, length):
        carry, part = act(_Body(step, agent), params, carry, chunk)
        parts.append(agent.env.wait(part))  # which raises any error of a Gymnasium environment
        advance(length / len(xs) * _share_of_an_epoch(agent))
    return carry, join(agent, parts) if len(parts) > 1 else parts[0]


def scan_minibatches(step: Callable[..., Any], agent: Any, carry: Any, minibatches: Any, *fixed: Any) -> Any:
    """Scan `step(agent, carry, minibatch, *fixed)` over an epoch. Returns the carry, and a NumPy array of each metric.

    The carry and the metrics are replicated.
    """
    minibatches = np.asarray(minibatches)
    count, num_envs = minibatches.shape
    length = largest_divisor(count, limit=_LEARNING_STEPS // (num_envs * agent.args.num_steps))
    carry = jax_tools.copy(carry)  # `learn` overwrites it, and Ctrl-C saves the caller's
    parts = []
    for chunk in minibatches.reshape(-1, length, num_envs):
        carry, metrics = learn(_Body(step, agent), carry, chunk, fixed)
        parts.append(metrics)
        advance(length / count * _share_of_an_epoch(agent))
    return carry, {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _share_of_an_epoch(agent: Any) -> float:
    """On the bar, the rollout counts as one epoch."""
    return 1 / (1 + agent.args.update_epochs)


@data_parallel(outputs=SHARDED, donate=1, when_compiled=lambda body: body.agent.env.finish_compiling())
def act(body: _Body, params: Any, carry: Any, xs: Any) -> tuple[Any, Any]:
    carry, results = jax.lax.scan(lambda carry, x: body.function(body.agent, params, carry, x), carry, xs)
    return carry, jax.tree.map(lambda x: x.swapaxes(0, 1), results)


@data_parallel(outputs=SHARDED)
def join(agent: Any, parts: list[Any]) -> Any:
    return jax.tree.map(lambda *arrays: jnp.concatenate(arrays, axis=1), *parts)


@data_parallel(outputs=REPLICATED, donate=0)
def learn(body: _Body, carry: Any, xs: Any, fixed: tuple[Any, ...]) -> tuple[Any, Any]:
    return jax.lax.scan(lambda carry, x: body.function(body.agent, carry, x, *fixed), carry, xs)
