"""JAX's random numbers, one at a time: Threefry-2x32 with 20 rounds (Salmon et al. 2011), partitionable.

A key is a pair of 32-bit words. An `index` is that of one entry in the flat array that JAX would draw.
"""

import math
from typing import Any

import numpy as np

from envs.compiled import helper

Key = tuple[int, int]

_WORD = 2**32 - 1
_PARITY = 0x1BD11BDA
_ROTATIONS = np.array([[13, 15, 26, 6], [17, 29, 16, 24]])


@helper
def child(key: Key, index: int) -> Key:
    """`jax.random.split(key, n)[index]`, for any n."""
    schedule = (key[0], key[1], key[0] ^ key[1] ^ _PARITY)
    left = key[0]
    right = (key[1] + index) & _WORD
    for group in range(5):
        for each in range(4):
            rotation = _ROTATIONS[group % 2, each]
            left = (left + right) & _WORD
            right = ((right << rotation | right >> 32 - rotation) & _WORD) ^ left
        left = (left + schedule[(group + 1) % 3]) & _WORD
        right = (right + schedule[(group + 2) % 3] + group + 1) & _WORD
    return left, right


@helper
def skip(key: Key, count: int) -> Key:
    """What is left of a key after `count` times `key, subkey = split(key)`."""
    for _ in range(count):
        key = child(key, 0)
    return key


@helper
def subkey(key: Key, number: int) -> Key:
    """The subkey of the split with this number, from 0."""
    return child(skip(key, number), 1)


@helper
def bits(key: Key, index: int) -> int:
    left, right = child(key, index)
    return left ^ right


@helper
def uniform(key: Key, index: int) -> float:
    return (bits(key, index) >> 9) / 2**23


@helper
def randint(key: Key, index: int, low: int, high: int) -> int:
    span = high - low
    upper = bits(child(key, 0), index) % span
    lower = bits(child(key, 1), index) % span
    return low + (upper * (2**32 % span) + lower) % span


@helper
def pick(key: Key, count: int) -> int:
    """Which of `count` equally likely candidates `jax.random.choice` takes, given weights. -1 if there is none."""
    return math.ceil(count * (1 - uniform(key, 0))) - 1


@helper
def choice(key: Key, weights: Any) -> int:
    """An index, with a probability in proportion to its weight. 0 if all the weights are 0."""
    total = 0.0
    for weight in weights:
        total += weight
    remaining = total * (1 - uniform(key, 0))
    for index in range(len(weights)):
        remaining -= weights[index]
        if remaining <= 0:
            return index
    return len(weights) - 1
