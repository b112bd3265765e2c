"""Running means and variances, to normalise observations and rewards.

They are kept among the weights, and change only between iterations. Their gradient is 0, so Adam leaves them alone.
Exclude them if you add weight decay.
"""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from common.jax_tools import AXIS
from envs.packed import Observation

_CLIP = 10.0


class Moments(NamedTuple):
    """Of each feature, over all that was seen. No gradient reaches them."""

    samples: jax.Array
    mean: jax.Array  # [features]
    variance: jax.Array  # [features]

    def add(self, x: jax.Array) -> "Moments":
        """Take in x [..., features] from all devices, within a `data_parallel` function (Chan et al. 1979)."""
        x = x.astype(jnp.float32)
        axes = tuple(range(x.ndim - 1))
        added = float(jax.lax.axis_size(AXIS) * jnp.size(x, axes))
        samples = self.samples + added
        share = added / samples
        # The second pass removes the rounding of the first, which would give a constant feature a variance.
        mean = jax.lax.pmean(x.mean(axes), AXIS)
        mean += jax.lax.pmean((x - mean).mean(axes), AXIS)
        variance = jax.lax.pmean(jnp.square(x - mean).mean(axes), AXIS)
        shift = mean - self.mean
        return Moments(
            samples=samples,
            mean=self.mean + share * shift,
            variance=(1 - share) * self.variance + share * variance + share * (1 - share) * jnp.square(shift),
        )

    def standardize(self, x: jax.Array) -> jax.Array:
        """To mean 0 and variance 1, clipped to 10. The floor is relative, so that tiny readings count too."""
        _, mean, variance = jax.lax.stop_gradient(self)
        floor = jnp.square(1e-6 * mean) + 1e-30
        return ((x - mean) * jax.lax.rsqrt(variance + floor)).clip(-_CLIP, _CLIP)

    def root_mean_square(self) -> jax.Array:
        return jnp.sqrt(self.variance + jnp.square(self.mean) + 1e-30)


def no_moments(num_features: int) -> Moments:
    return Moments(samples=jnp.zeros(()), mean=jnp.zeros(num_features), variance=jnp.ones(num_features))


class Standardize(nn.Module):
    """Each of an observation's numbers, and each channel of its pictures. The 0/1 entries are left alone."""

    @nn.compact
    def __call__(self, observation: Observation) -> Observation:
        values = self.param("values", lambda _: no_moments(observation.values.shape[-1]))
        pictures = self.param("pictures", lambda _: [no_moments(each.shape[-1]) for each in observation.pictures])
        return observation._replace(
            values=values.standardize(observation.values),
            pictures=tuple(map(Moments.standardize, pictures, observation.pictures)),
        )


class Normalized(nn.Module):
    """For --normalize-observations: an encoder that reads standardised observations."""

    encoder: nn.Module

    def setup(self) -> None:
        nn.share_scope(self, self.encoder)  # so that its weights have the same names as without this wrapper
        self.statistics = Standardize()

    def __call__(self, observation: Observation) -> jax.Array:
        return self.encoder(self.statistics(observation))


def return_moments(moments: Moments, steps: Any, gamma: float) -> Moments:
    """Add the discounted returns of a rollout [B, T], each counted to the end of its episode or of the rollout."""

    def step_back(later: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        reward, discount = step
        total = reward + discount * later
        return total, total

    discount = jnp.where(steps.ended, 0.0, gamma)
    _, returns = jax.lax.scan(step_back, jnp.zeros(len(discount)), (steps.reward.T, discount.T), reverse=True)
    return moments.add(returns.T[..., None])


def normalized_reward(params: Any, steps: Any, gamma: float) -> jax.Array:  # [B, T]
    """For --normalize-rewards: over the root mean square of all returns so far, this rollout's included."""
    return steps.reward / return_moments(params["statistics"]["returns"], steps, gamma).root_mean_square()
