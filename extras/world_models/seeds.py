"""Every random draw of a run follows from its seed."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_STEPS = 32  # of a dream, whose random numbers are drawn at a time


def make_rng(seed: int, purpose: str, *indices: int) -> np.random.Generator:
    """Random numbers depend on the seed, their purpose and their place in the run, and never on a rank."""
    return np.random.default_rng([seed, *purpose.encode(), *indices])


def episode_seeds(seed: int, purpose: str, count: int, *indices: int) -> np.ndarray:
    """Tests use the lower half of the range and all else the upper, so a test's episodes are unseen."""
    lowest = 0 if purpose == "test" else 2**30
    return lowest + make_rng(seed, purpose, *indices).integers(2**30, size=count)


class Drawn(NamedTuple):
    normal: Tensor  # [B, Z]
    uniform: Tensor  # [B, Z]
    done_uniform: Tensor  # [B]


class DreamNoise:
    """The random numbers of a batch of dreams. Each dream's depend on its seed alone."""

    def __init__(self, seeds: np.ndarray, size: int) -> None:
        self._size = size
        self._steps = self._generate(seeds)

    def draw(self, live: Tensor) -> Drawn:
        """One step's, for the `live` dreams."""
        normal, uniform, last = next(self._steps)[live].split([self._size, self._size, 1], -1)
        return Drawn(normal=normal, uniform=uniform, done_uniform=last[:, 0])

    def _generate(self, seeds: np.ndarray) -> Iterator[Tensor]:
        distinct_seeds, rows = np.unique(seeds, return_inverse=True)
        rngs = [make_rng(seed, "dream") for seed in distinct_seeds]
        while True:
            normal = [rng.standard_normal((_STEPS, self._size), np.float32) for rng in rngs]
            uniform = [rng.random((_STEPS, self._size + 1), np.float32) for rng in rngs]
            noise = np.concatenate([np.stack(normal, 1), np.stack(uniform, 1)], -1)
            for step_noise in torch.from_numpy(noise):
                yield step_noise[rows]


def dropout_masks(seeds: np.ndarray, size: int, rate: float) -> Iterator[Tensor]:
    """For each step of a batch of dreams a new mask [B, size]. A row depends on its seed alone."""
    distinct_seeds, rows = np.unique(seeds, return_inverse=True)
    rngs = [make_rng(seed, "dropout") for seed in distinct_seeds]
    while True:
        uniform = np.stack([rng.random((_STEPS, size), np.float32) for rng in rngs], 1)
        for kept in torch.from_numpy(uniform >= rate):
            yield kept[rows] / (1 - rate)
