"""Packed bins as one web page that needs no network, drawn by plotly."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from common.files import replacing
from envs.packing.drawing import colour_of


def bin_on_page(
    name: str, size: np.ndarray, ids: Sequence[str], placements: np.ndarray, unit: Any = 1
) -> dict[str, Any]:
    def lengths(steps: np.ndarray) -> list[float]:
        return [float(each * unit) for each in steps.tolist()]

    def box(name: str, placement: np.ndarray) -> dict[str, Any]:
        colour = "#" + bytes(round(255 * each) for each in colour_of(placement)).hex()
        return {"id": name, "at": lengths(placement[:3]), "size": lengths(placement[3:]), "colour": colour}

    return {"name": name, "size": lengths(size), "boxes": list(map(box, ids, placements))}


def save_page(path: Path, bins: Sequence[dict[str, Any]]) -> None:
    from plotly.offline import get_plotlyjs

    data = json.dumps(bins).replace("<", "\\u003c")  # so that no id can end the script element
    head, tail = Path(__file__).with_suffix(".html").read_text("utf-8").split("/* plan */")
    with replacing(path) as scratch:
        scratch.write_text(head.replace("/* plotly */", get_plotlyjs()) + data + tail, "utf-8")
