"""Bilinear reduction of RGB pictures of one size: Pillow's result to within rounding, several times as fast."""

import numpy as np

from envs.compiled import kernel

_TAPS = 5  # enough to shrink 2.5 times


class Shrinker:
    def __init__(self, before: tuple[int, int], after: tuple[int, int]) -> None:
        self._shape = (*after, 3)
        self._filters = *_filter(before[0], after[0]), *_filter(before[1], after[1])

    def __call__(self, picture: np.ndarray) -> np.ndarray:
        small = np.empty(self._shape, np.uint8)
        _shrink(picture.reshape(len(picture), -1), small, *self._filters)
        return small


def _filter(before: int, after: int) -> tuple[np.ndarray, np.ndarray]:
    """For each new pixel, the first old one that counts, and the weights from there on: a tent over its neighbours."""
    assert after <= before <= after * _TAPS / 2
    offsets = (np.arange(before) + 0.5) * after / before - (np.arange(after)[:, None] + 0.5)
    tents = np.maximum(1 - abs(offsets), 0)
    first = np.minimum((tents > 0).argmax(axis=1), before - _TAPS)
    weights = np.take_along_axis(tents, first[:, None] + np.arange(_TAPS), axis=1)
    return first.astype(np.uint32), (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)


@kernel
def _shrink(
    rows: np.ndarray, small: np.ndarray, top: np.ndarray, down: np.ndarray, left: np.ndarray, across: np.ndarray
) -> None:
    line = np.empty(rows.shape[1], np.float32)
    for row in range(len(top)):
        line[:] = 0.5  # so that the cast to bytes rounds
        for tap in range(_TAPS):
            source, weight = rows[top[row] + tap], down[row, tap]
            for at in range(len(line)):
                line[at] += weight * np.float32(source[at])
        for column in range(len(left)):
            for channel in range(3):
                total = np.float32(0)
                for tap in range(_TAPS):
                    total += across[column, tap] * line[3 * (left[column] + tap) + channel]
                small[row, column, channel] = np.int32(total)
