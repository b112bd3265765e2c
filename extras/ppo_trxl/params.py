"""The parameters of our additions that lie outside the network: the dynamics head, and running statistics."""

from typing import Any

import jax
import jax.numpy as jnp

from common.jax_tools import REPLICATED, data_parallel
from extras.ppo_trxl.dynamics import DynamicsHead, changes
from extras.ppo_trxl.normalization import Moments, no_moments, return_moments


def add_params(agent: Any, params: Any, key: jax.Array) -> Any:
    """The network's `params`, and those that --normalize-rewards and --dynamics-coef need."""
    args = agent.args
    params = dict(params)
    statistics = {}
    if args.normalize_rewards:
        statistics["returns"] = no_moments(1)
    if args.dynamics_coef:
        num_values = agent.env.empty_batch(key, 1)[0].values.shape[-1]
        num_features = len(params["actor"]["hidden1"]["kernel"])
        example = jnp.zeros(num_features), jnp.zeros(agent.env.action_size)
        params["dynamics"] = DynamicsHead(num_values).init(key, *example)["params"]
        statistics["changes"] = no_moments(num_values)
    return params | {"statistics": statistics} if statistics else params


def update_statistics(agent: Any, params: Any, steps: Any) -> Any:
    """Add a rollout to the running statistics in `params`. Do so after its update, which must see it as it was seen."""
    if "statistics" not in params and not agent.args.normalize_observations:
        return params
    params = dict(params)
    seen, others = _with_rollout(agent, params["encoder"].get("statistics"), params.get("statistics", {}), steps)
    if seen:
        params["encoder"] = params["encoder"] | {"statistics": seen}
    if others:
        params["statistics"] = others
    return params


@data_parallel(outputs=REPLICATED)
def _with_rollout(agent: Any, seen: Any, others: Any, steps: Any) -> tuple[Any, Any]:
    if seen:
        values = seen["values"].add(steps.observation.values)
        pictures = list(map(Moments.add, seen["pictures"], steps.observation.pictures))
        seen = {"values": values, "pictures": pictures}
    others = dict(others)
    if "returns" in others:
        others["returns"] = return_moments(others["returns"], steps, agent.args.gamma)
    if "changes" in others:
        others["changes"] = others["changes"].add(changes(steps))
    return seen, others
