"""The auxiliary loss of --dynamics-coef: predict which of the observation's numbers an action will raise or lower.

Shapes: B environments, T steps of a rollout, A outputs of the actor, V numbers in an observation.
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp


class DynamicsHead(nn.Module):
    """The action gates the hidden layer, since each action has different effects."""

    outputs: int

    @nn.compact
    def __call__(self, features: jax.Array, action: jax.Array) -> jax.Array:  # [..., any], [..., A] -> [..., V]
        hidden = nn.relu(nn.Dense(64, name="hidden")(features))
        gate = nn.Dense(64, use_bias=False, kernel_init=nn.initializers.normal(1.0), name="gate")(action)
        return nn.Dense(self.outputs, kernel_init=nn.initializers.zeros, name="output")(hidden * gate)


def changes(steps: Any) -> jax.Array:  # [B, T] -> [B, T - 1, V]
    """Whether each of the observation's numbers rises (1) or falls (-1) in a step. A reset counts as no change."""
    same_episode = steps.age[:, 1:, None] > 0
    return same_episode * jnp.sign(jnp.diff(steps.observation.values, axis=1))


def dynamics_loss(agent: Any, params: Any, features: jax.Array, steps: Any) -> jax.Array:
    """The squared error in predicting sign(o_{t+1} - o_t), weighted by 1 / (its variance + 0.01).

    The signal is denser than the reward: Craftax rewards only the first wood, but every felled tree adds to the count.
    """
    change = changes(steps)
    variance = jax.lax.stop_gradient(params["statistics"]["changes"].variance)
    target = change / jnp.sqrt(variance + 0.01)
    head = DynamicsHead(outputs=change.shape[-1])
    action = jax.vmap(agent.env.encode_action)(steps.action)
    prediction = head.bind({"params": params["dynamics"]})(features, action)
    return jnp.square(prediction[:, :-1] - target).sum(-1).mean()
