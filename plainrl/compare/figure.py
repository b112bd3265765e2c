"""The figure of a comparison: a panel for each environment, and a curve with its band for each group."""

import math
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from common.files import replacing
from common.logs import label_axes
from plainrl.compare.estimates import Estimate
from plainrl.compare.groups import Group

_MOST_COLUMNS = 3
_LINE_STYLES = ("-", "--", ":", "-.")  # once the ten colours are used up
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # users' text stays text
    "text.usetex": False,
    "pdf.fonttype": 42,  # publishers refuse the default Type 3 fonts
    "svg.fonttype": "none",  # text can be edited
    "axes.titlesize": "medium",
    "axes.spines.top": False,
    "axes.spines.right": False,
}


class Curve(NamedTuple):
    group: Group
    places: np.ndarray
    estimate: Estimate


def save_figure(path: Path, curves: Sequence[Curve], title: str | None, caption: str) -> None:
    from matplotlib import rc_context

    with rc_context(_STYLE), replacing(path) as scratch:
        _draw(curves, title, caption).savefig(scratch, format=path.suffix[1:].lower(), dpi=150)


def _draw(curves: Sequence[Curve], title: str | None, caption: str) -> Any:
    from matplotlib.figure import Figure

    panels = list(dict.fromkeys(curve.group.panel for curve in curves))
    labels = list(dict.fromkeys(curve.group.label for curve in curves))
    rows = math.ceil(len(panels) / _MOST_COLUMNS)
    columns = math.ceil(len(panels) / rows)
    width = max(5.5, 3.5 * columns)  # in inches
    entries = [textwrap.fill(_entry(label, curves), int(12 * width), break_on_hyphens=False) for label in labels]
    legend_lines = 1 + sum(len(entry.splitlines()) for entry in entries)
    figure = Figure(figsize=(width, 2.9 * rows + 0.2 * legend_lines + 0.3 * bool(title)), layout="constrained")
    if title:
        figure.suptitle(textwrap.fill(title, int(10 * width)))

    axes = {panel: figure.add_subplot(rows, columns, number) for number, panel in enumerate(panels, 1)}
    lines = {}
    for group, places, estimate in curves:
        cycle, index = divmod(labels.index(group.label), 10)
        colour = f"C{index}"
        style = _LINE_STYLES[cycle % len(_LINE_STYLES)]
        marker = "." if len(places) < 10 else ""
        (lines[group.label],) = axes[group.panel].plot(places, estimate.value, style, color=colour, marker=marker)
        axes[group.panel].fill_between(places, estimate.low, estimate.high, color=colour, alpha=0.2, linewidth=0)
    for panel in panels:
        label_axes(axes[panel], textwrap.fill(panel.environment, 36), panel.x_label, panel.y_label)

    legend = figure.legend(
        [lines[label] for label in labels],
        [""] * len(labels),  # set below, since matplotlib would hide an entry that starts with an underscore
        title=caption,
        loc="outside lower left",
        alignment="left",
        frameon=False,
        fontsize="small",
        title_fontsize="small",
    )
    for text, entry in zip(legend.get_texts(), entries, strict=True):
        text.set_text(entry)
    return figure


def _entry(label: str, curves: Sequence[Curve]) -> str:
    groups = [curve.group for curve in curves if curve.group.label == label]
    counts = sorted({len(group.runs) for group in groups})
    notes = [f"n = {counts[0]}" if len(counts) == 1 else f"n = {counts[0]} to {counts[-1]}"]
    notes += [f"unfinished in {group.panel.environment}" for group in groups if not group.finished]
    return f"{label} ({'; '.join(notes)})"
