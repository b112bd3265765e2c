"""Running means and variances, to normalise observations and rewards in JAX."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from common.jax_tools import AXIS

__all__ = ["Moments", "no_moments"]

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
