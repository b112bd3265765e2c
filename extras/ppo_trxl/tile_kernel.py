"""Tile embeddings: the product of each tile's packed 0/1 features with one matrix that all tiles share.

Of a Craftax tile's 83 features three or four are set. So a CPU adds up the rows of those, and unpacks nothing.

Shapes: B observations, N tiles, C features of a tile, E outputs of a tile.
"""

from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numba.cpython.unsafe.numbers import leading_zeros
from numba.extending import register_jitable

from common.jax_host import update_on_host
from common.jax_tools import backend
from envs.compiled import helper, threaded_kernel

_USUAL_COUNT = 8  # a feature that is set on so many tiles has a weight of 1


def embed_tiles(bits: jax.Array, matrix: jax.Array, num_tiles: int) -> jax.Array:  # [..., bytes], [C, E] -> [..., E, N]
    """Each tile's features times the matrix, less the mean of that over the N tiles.

    A feature weighs by the cube root of its rarity on this map, so that one cow stands out among much grass.
    """
    if backend() != "cpu":
        features = jnp.unpackbits(bits, axis=-1, count=num_tiles * len(matrix))
        features = features.reshape(*bits.shape[:-1], num_tiles, -1).astype(matrix.dtype)
        weights = jnp.cbrt(_USUAL_COUNT / jnp.maximum(features.sum(-2, keepdims=True), 1))
        tiles = jnp.einsum("...nc,ce->...en", weights * features, matrix)  # XLA cannot compile (a @ b).mT for a GPU
        return tiles - tiles.mean(-1, keepdims=True)
    _load_kernel()
    return _sparse_dot(bits.reshape(-1, bits.shape[-1]), matrix, num_tiles).reshape(*bits.shape[:-1], -1, num_tiles)


@helper
def _set_features(words: np.ndarray, found: np.ndarray, counts: np.ndarray) -> int:
    """List the tile and number of each set feature in `found`, fill in the `counts` [C], and return how many."""
    for feature in range(len(counts)):
        counts[feature] = 0
    total = 0
    for place in range(len(words)):
        word = words[place]
        while word:
            offset: Any = leading_zeros(word)  # type: ignore[call-arg]
            word ^= np.uint64(2**63) >> offset
            tile, feature = divmod(np.uint32(64 * place + np.int64(offset)), np.uint32(len(counts)))  # type: ignore[assignment]
            found[total, 0], found[total, 1] = tile, feature
            counts[feature] += 1
            total += 1
    return total


@register_jitable(fastmath={"reassoc"})  # which lets a sum use vectors
def _centre(tiles: np.ndarray) -> None:
    num_tiles = tiles.shape[1]
    for entry in range(len(tiles)):
        total = np.float32(0)
        for tile in range(num_tiles):
            total += tiles[entry, tile]
        mean = total / np.float32(num_tiles)
        for tile in range(num_tiles):
            tiles[entry, tile] -= mean


@threaded_kernel
def _add_rows(tiles: np.ndarray, matrix: np.ndarray, words: np.ndarray, rarity: np.ndarray, backward: bool) -> None:
    """Add each set feature's row of the matrix to its tile [B, E, N], or `backward` the other way round."""
    found, counts = np.empty((64 * words.shape[1], 2), np.uint32), np.empty(len(matrix), np.uint32)
    for row in range(len(words)):
        if backward:
            _centre(tiles[row])
        for index in range(_set_features(words[row], found, counts)):
            tile, feature = found[index, 0], found[index, 1]
            weight = rarity[counts[feature]]
            for entry in range(matrix.shape[1]):
                if backward:
                    matrix[feature, entry] += weight * tiles[row, entry, tile]
                else:
                    tiles[row, entry, tile] += weight * matrix[feature, entry]
        if not backward:
            _centre(tiles[row])


def _forward(tiles: np.ndarray, matrix: np.ndarray, bits: np.ndarray) -> None:
    _add_rows(tiles, matrix, _as_words(bits), _rarity(tiles.shape[2]), False)


def _as_words(bits: np.ndarray) -> np.ndarray:
    """Eight bytes in each, with the first one highest."""
    padded = np.zeros((len(bits), bits.shape[1] + -bits.shape[1] % 8), np.uint8)
    padded[:, : bits.shape[1]] = bits
    return padded.view(">u8").astype(np.uint64)


@cache
def _rarity(num_tiles: int) -> np.ndarray:
    """A feature's weight, by the number of tiles that have it."""
    return np.cbrt(_USUAL_COUNT / np.arange(num_tiles + 1).clip(1)).astype(np.float32)


def _load_kernel() -> None:
    """numba imports this module by name on first use. After `plainrl.load_policy`, `extras` may be the caller's own."""
    _forward(np.zeros((0, 1, 1), np.float32), np.zeros((1, 1), np.float32), np.zeros((0, 1), np.uint8))


def _backward(gradient: np.ndarray, cotangent: np.ndarray, bits: np.ndarray) -> None:
    _add_rows(cotangent, gradient, _as_words(bits), _rarity(cotangent.shape[2]), True)


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def _sparse_dot(bits: jax.Array, matrix: jax.Array, num_tiles: int) -> jax.Array:
    return update_on_host(_forward, (jnp.zeros((len(bits), matrix.shape[1], num_tiles)),), matrix, bits)[0]


def _sparse_dot_backward(num_tiles: int, saved: Any, cotangent: jax.Array) -> tuple[None, jax.Array]:
    bits, matrix = saved
    return None, update_on_host(_backward, (jnp.zeros_like(matrix),), cotangent, bits)[0]


_sparse_dot.defvjp(lambda *inputs: (_sparse_dot(*inputs), inputs[:2]), _sparse_dot_backward)
