"""Observations whose 0/1 entries are packed into bits. One of Craftax takes 1,232 bytes this way instead of 33,072."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


class Observation(NamedTuple):
    bits: Any  # [..., ceil(num_bits / 8)] uint8: the leading entries, which are 0 or 1
    values: Any  # [..., num_values] float32: the other numbers
    pictures: tuple[Any, ...] = ()  # each [..., height, width, channels], uint8 or float32
    action_mask: Any = None  # [..., *logits_shape] bool: the actions that are allowed


def pack(observation: Any, num_bits: int) -> Observation:
    """Flatten one observation, an array or a tree of arrays, whose first `num_bits` entries are 0 or 1."""
    if isinstance(observation, Observation):
        return observation
    flat = jnp.concatenate([jnp.ravel(leaf).astype(jnp.float32) for leaf in jax.tree.leaves(observation)])
    flat = jax.lax.optimization_barrier(flat)  # fused with the packing, Craftax's renderer runs several times slower
    return Observation(jnp.packbits(flat[:num_bits] != 0), flat[num_bits:])


def unpack(observation: Observation, num_bits: int) -> jax.Array:  # [..., num_bits + num_values]
    binary = jnp.unpackbits(observation.bits, axis=-1, count=num_bits)
    return jnp.concatenate([binary.astype(jnp.float32), observation.values], axis=-1)
