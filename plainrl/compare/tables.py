"""The numbers of a comparison: final scores as Markdown and CSV, and the curves as CSV."""

import csv
import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from common.files import replacing, spreadsheet_text
from plainrl.compare.estimates import Estimate, interquartile_mean, mean
from plainrl.compare.figure import Curve
from plainrl.compare.groups import Group

_MARKUP = re.compile(r"[\\|*`<\[$~&]|(?<![^\W_])_|_(?![^\W_])")  # an underscore within a word is plain


class FinalScore(NamedTuple):
    group: Group
    length: float  # the mean over the runs, in the unit of the x axis
    mean: Estimate
    iqm: Estimate


def summarise(group: Group) -> FinalScore:
    scores = np.array([run.final_score for run in group.runs])
    length = float(np.mean([run.curve[-1, 0] for run in group.runs]))
    return FinalScore(group, length, mean(scores), interquartile_mean(scores))


def markdown(scores: Sequence[FinalScore]) -> str:
    metrics = " or ".join(dict.fromkeys(score.group.panel.y_label for score in scores))
    definition = f"{_escaped(metrics)} in the last 10% of a run"
    header = ["environment", "group", "runs", "length", f"{definition}: mean ± 95% CI", "IQM [95% CI]"]
    lines = [f"| {' | '.join(cells)} |" for cells in [header, *map(_cells, scores)]]
    lines.insert(1, "|---" * len(header) + "|")
    return "\n".join(lines)


def write_scores(path: Path, scores: Sequence[FinalScore]) -> None:
    header = ["environment", "group", "metric", "runs", "left_out", "finished", "length", "unit"]
    header += ["mean", "mean_low", "mean_high", "iqm", "iqm_low", "iqm_high"]
    rows = []
    for score in scores:
        group = score.group
        runs = [len(group.runs), group.left_out, int(group.finished), score.length, group.panel.x_label]
        rows.append([*_names(group), *runs, *map(float, score.mean), *map(float, score.iqm)])
    _write_csv(path, [header, *rows])


def write_curves(path: Path, curves: Sequence[Curve], statistic: str) -> None:
    rows: list[list[Any]] = [["environment", "group", "metric", "unit", "x", statistic, "low", "high"]]
    for group, places, estimate in curves:
        for point in np.column_stack([places, *estimate]).tolist():
            rows.append([*_names(group), group.panel.x_label, *point])
    _write_csv(path, rows)


def _cells(score: FinalScore) -> list[str]:
    group = score.group
    runs = str(len(group.runs))
    if not group.finished:
        runs += " unfinished"
    if group.left_out:
        runs += f" ({group.left_out} unfinished left out)"
    unit = group.panel.x_label
    length = f"{score.length:,.{1 if unit == 'minutes' else 0}f} {unit}"
    average = _rounded(score.mean.value, 4)
    iqm = _rounded(score.iqm.value, 4)
    if len(group.runs) > 1:
        average += f" ± {_rounded(score.mean.high - score.mean.value, 2)}"
        iqm += f" [{_rounded(score.iqm.low, 4)}, {_rounded(score.iqm.high, 4)}]"
    return [_escaped(group.panel.environment), _escaped(group.label), runs, length, average, iqm]


def _rounded(number: np.ndarray, digits: int) -> str:
    """To so many significant digits, and with no exponent at the sizes that scores have."""
    return f"{float(f'{number:.{digits}g}'):.12g}"


def _escaped(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", " ".join(text.split()))


def _names(group: Group) -> list[str]:
    return [group.panel.environment, group.label, group.panel.y_label]


def _write_csv(path: Path, rows: Iterable[Sequence[Any]]) -> None:
    with replacing(path) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
        # Text is always quoted, since some readers also split at a semicolon or a tab.
        csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows(map(_csv_cell, row) for row in rows)


def _csv_cell(value: Any) -> Any:
    if isinstance(value, str):
        return spreadsheet_text(value)
    return "" if math.isnan(value) else value
