"""A learning curve in which every episode counts equally."""

from pathlib import Path

import numpy as np

from common.logs import read_metrics


def episode_curve(run_dir: Path, tag: str, points: int) -> np.ndarray:  # [at most `points`, 2] step and mean
    """A row of the log holds a mean over the episodes that ended in it, so it is weighted by their number."""
    rows = [row for row in read_metrics(run_dir) if row.get("charts/episodes")]
    table = np.array([[row["step"], row[tag], row["charts/episodes"]] for row in rows])
    parts = np.array_split(table, min(points, len(table)))
    return np.array([np.average(part[:, :2], axis=0, weights=part[:, 2]) for part in parts])
