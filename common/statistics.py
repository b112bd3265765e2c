"""How sure a score is."""

import numpy as np


def mean_and_error(values: np.ndarray) -> tuple[float, float]:
    """The mean and its standard error, which is 0 for a single value."""
    return float(values.mean()), float(values.std(ddof=1) / len(values) ** 0.5) if len(values) > 1 else 0.0
