"""Averages over runs, with 95% intervals."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_RESAMPLES = 2000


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
    """The mean of the middle half, with a percentile bootstrap interval (Agarwal et al. 2021, arXiv:2108.13264)."""
    if len(values) == 1:
        return _single(values[0])
    from scipy.stats import bootstrap, trim_mean

    def statistic(sample: np.ndarray, axis: int) -> np.ndarray:
        return trim_mean(sample, 0.25, axis=axis)

    ordered = np.sort(values, axis=0)  # so that the order in which runs are named does not change the draws
    options = {"n_resamples": _RESAMPLES, "batch": 200, "method": "percentile", "random_state": 0}
    interval = bootstrap([ordered], statistic, **options).confidence_interval
    return Estimate(statistic(ordered, 0), interval.low, interval.high)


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
