"""The dense layer that our additions share."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp


def dense(args: Any, features: int, **options: Any) -> nn.Dense:
    """As the script's: it obeys --bfloat16."""
    return nn.Dense(features, dtype=jnp.bfloat16 if args.bfloat16 else jnp.float32, **options)
