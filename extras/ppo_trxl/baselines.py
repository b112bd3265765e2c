"""What `eval --policy` can play besides the trained policy."""

from collections.abc import Callable
from typing import Any

import jax

from envs.jax_env import JaxEnv


def action_rule(name: str, env: JaxEnv) -> Callable[[Any, jax.Array], jax.Array]:
    """The `choose` of the script's `rollout_step`."""

    def choose(policy: Any, key: jax.Array) -> jax.Array:
        if name == "greedy":
            return policy.mode()
        if name == "random" and not env.has_action_mask:
            return env.random_action(key)
        return policy.sample(key)  # for --policy random the weights are 0, so this is uniform over allowed actions

    return choose
