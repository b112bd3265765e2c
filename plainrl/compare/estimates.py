"""Averages over runs, with 95% intervals."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Estimate(NamedTuple):
    """A single run has no interval: its ends are NaN."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray


def mean(values: np.ndarray) -> Estimate:  # [runs, ...]
    """The mean, with Student's interval."""
    if len(values) == 1:
        return _single(values[0])
    from scipy.special import stdtrit

    count = len(values)
    centre = values.mean(0)
    margin = stdtrit(count - 1, 0.975) * values.std(0, ddof=1) / count**0.5
    return Estimate(centre, centre - margin, centre + margin)


def interquartile_mean(values: np.ndarray) -> Estimate:  # [runs, ...]
    """The mean of the middle half (Agarwal et al. 2021, arXiv:2108.13264).

    Its interval is Yuen's for a trimmed mean, but never narrower than the mean's: alone, it covers too seldom if a few
    runs fail. The bootstrap's is far too narrow for the few seeds that RL can afford.
    """
    if len(values) == 1:
        return _single(values[0])
    from scipy.special import stdtrit

    count = len(values)
    middle = np.sort(values, axis=0)[count // 4 : count - count // 4]
    kept = len(middle)
    winsorised = values.clip(middle[0], middle[-1])
    standard_error = np.sqrt(count * winsorised.var(0) / (kept * (kept - 1)))
    of_all = mean(values)
    margin = np.maximum(stdtrit(kept - 1, 0.975) * standard_error, of_all.high - of_all.value)
    centre = middle.mean(0)
    return Estimate(centre, centre - margin, centre + margin)


def align(curves: Sequence[np.ndarray], points: int) -> tuple[np.ndarray, np.ndarray]:
    """At most `points` places that all the curves cover, and each curve's local mean there [runs, places]."""
    start = max(curve[0, 0] for curve in curves)
    end = min(curve[-1, 0] for curve in curves)
    smoothed = []
    for curve in curves:
        covered = curve[: np.searchsorted(curve[:, 0], end) + 1]
        parts = np.array_split(covered, min(len(covered), points))
        smoothed.append(np.array([part.mean(0) for part in parts]))
    places = np.unique(min(smoothed, key=len)[:, 0].clip(start, end))
    return places, np.array([np.interp(places, *curve.T) for curve in smoothed])


def _single(value: np.ndarray) -> Estimate:
    return Estimate(value, value * np.nan, value * np.nan)
