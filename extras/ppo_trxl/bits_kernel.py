"""The product of packed 0/1 entries with a matrix.

Most of Craftax's 8,217 bits stand for things that are nowhere in sight, so on a CPU the product skips every bit that
is 0 throughout the batch. That changes no result.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from common.jax_tools import backend

_GROUP = 256  # bits multiplied at a time


def bits_dot(bits: jax.Array, matrix: jax.Array, scale: Any = 1.0) -> jax.Array:  # [..., bytes], [N, D] -> [..., D]
    """(unpacked bits * scale) @ matrix, for a constant scale [N]. Rows of the matrix beyond the bits meet zeros."""
    scale = jnp.broadcast_to(scale, len(matrix))
    if backend() != "cpu":  # there a loop of unknown length would wait for the host at every turn
        return (jnp.unpackbits(bits, axis=-1, count=len(matrix)) * scale) @ matrix
    return _sparse_dot(bits.reshape(-1, bits.shape[-1]), scale, matrix).reshape(*bits.shape[:-1], -1)


def _fold_used_bits(bits: jax.Array, scale: jax.Array, add: Callable[..., jax.Array], total: jax.Array) -> jax.Array:
    """Call add(total, indices [GROUP], scaled entries [GROUP, B]) for each group of the bits that are ever set."""
    used = jnp.unpackbits(jnp.bitwise_or.reduce(bits, axis=0))
    order = jnp.nonzero(used, size=len(used) + _GROUP, fill_value=len(used))[0]  # padding reads as zeros
    by_byte = jnp.transpose(bits)

    def add_group(group: jax.Array, total: jax.Array) -> jax.Array:
        indices = jax.lax.dynamic_slice_in_dim(order, group * _GROUP, _GROUP)
        shifts = (7 - indices % 8).astype(jnp.uint8)
        entries = (by_byte.at[indices // 8].get(mode="fill", fill_value=0) >> shifts[:, None]) & 1
        return add(total, indices, entries * scale.at[indices].get(mode="clip")[:, None])

    return jax.lax.fori_loop(0, (used.sum(dtype=jnp.int32) + _GROUP - 1) // _GROUP, add_group, total)


@jax.custom_vjp
def _sparse_dot(bits: jax.Array, scale: jax.Array, matrix: jax.Array) -> jax.Array:
    def add(total: jax.Array, indices: jax.Array, entries: jax.Array) -> jax.Array:
        return total + entries.T @ matrix.at[indices].get(mode="clip")

    return _fold_used_bits(bits, scale, add, jnp.zeros((len(bits), matrix.shape[1]), matrix.dtype))


def _sparse_dot_backward(saved: tuple[jax.Array, ...], cotangent: jax.Array) -> tuple[None, None, jax.Array]:
    bits, scale, matrix = saved

    def add(total: jax.Array, indices: jax.Array, entries: jax.Array) -> jax.Array:
        return total.at[indices].set(entries @ cotangent, mode="drop")

    return None, None, _fold_used_bits(bits, scale, add, jnp.zeros_like(matrix))


_sparse_dot.defvjp(lambda *inputs: (_sparse_dot(*inputs), inputs), _sparse_dot_backward)
