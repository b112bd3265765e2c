"""A run's metrics: one JSON line per iteration, mirrored to TensorBoard and Weights & Biases, and drawn as a curve."""

import importlib
import json
import math
import os
import sys
import time
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from common.errors import UserError, import_optional, require
from common.files import replacing
from common.messages import say

_NAME = "metrics.jsonl"
_GENERATION = "charts/generation"
_PLAIN_NAMES = {
    "charts/SPS": "steps per second",
    "charts/utilisation": "space utilisation",
    "eval/return": "evaluation return",
    "eval/game_return": "return in the game",
    "eval/dream_return": "return in the dream",
}


def read_metrics(run_dir: Path) -> Iterator[dict[str, float]]:
    """The good rows of metrics.jsonl."""
    return (row for row in map(_parse, _lines(run_dir)) if row)


def learning_curve(rows: Iterable[Mapping[str, float]], tag: str) -> tuple[str, np.ndarray]:
    """The unit of x, and the points [N, 2] of one metric. An evolution strategy's are counted in generations."""
    logged = [row for row in rows if tag in row]
    evolved = bool(logged) and all(_GENERATION in row for row in logged)
    unit, x = ("generations", _GENERATION) if evolved else ("steps", "step")
    return unit, np.array([(row[x], row[tag]) for row in logged], float).reshape(-1, 2)


def plain_name(tag: str) -> str:
    """A metric's name for an axis: "episodic return" for charts/episodic_return."""
    if tag in _PLAIN_NAMES:
        return _PLAIN_NAMES[tag]
    return tag.removeprefix("charts/").removeprefix("losses/").replace("_", " ").replace("/", " ")


def report_damage(run_dir: Path, step: int = 0, checksum: int | None = None) -> None:
    """Name the lines that are no rows. Given a checkpoint's `checksum` of the rows up to `step`, compare that too."""
    path = run_dir / _NAME
    lines = _lines(run_dir)
    rows = list(map(_parse, lines))
    damaged = [
        str(number)
        for number, (line, row) in enumerate(zip(lines, rows, strict=True), 1)
        if not row and line.strip() and line.endswith(b"\n")  # a line without its end is unfinished, not damaged
    ]
    if damaged:
        numbers = ", ".join(damaged[:10]) + (", ..." if len(damaged) > 10 else "")
        say(f"warning: {path} is damaged at line {numbers}: its other rows are used")
    elif checksum not in (None, _checksum(row for row in rows if row and row["step"] <= step)):
        say(f"warning: {path} differs from what checkpoints/latest.safetensors logged: rows are missing or changed")


def _lines(run_dir: Path) -> list[bytes]:
    path = run_dir / _NAME
    return path.read_bytes().splitlines(keepends=True) if path.exists() else []


def _parse(line: bytes) -> dict[str, float] | None:
    """A row is an object of finite numbers, with a step and a time."""
    try:
        row = json.loads(line)
        return row if {"step", "seconds"} <= row.keys() and all(map(math.isfinite, row.values())) else None
    except (ValueError, TypeError, AttributeError, OverflowError):
        return None


def _checksum(rows: Iterable[Mapping[str, float]], so_far: int = 0) -> int:
    for row in rows:
        so_far = zlib.crc32(json.dumps(row).encode(), so_far)
    return so_far


def _drop_rows_after(run_dir: Path, step: int) -> None:
    """Cut the rows after `step` off the end, and a line that a kill left unfinished. Damaged lines stay as they are."""
    lines = _lines(run_dir)
    damaged: list[bytes] = []
    kept = list(lines)
    while kept:
        row = _parse(kept[-1])
        if row and row["step"] <= step:
            break
        line = kept.pop()
        if not row and line.endswith(b"\n"):
            damaged.insert(0, line)
    kept = [line if line.endswith(b"\n") else line.rstrip() + b"\n" for line in kept] + damaged
    if kept != lines:
        with replacing(run_dir / _NAME) as scratch:
            scratch.write_bytes(b"".join(kept))


class MetricsLog:
    """Continues the log after `step`. Later rows were never checkpointed and will come again, so they are dropped."""

    def __init__(
        self, run_dir: Path, step: int, track: Mapping[str, Any] | None = None, run_id: str | None = None
    ) -> None:
        self._wandb = None if track is None else _open_wandb_run(run_dir, run_id, track)
        _drop_rows_after(run_dir, step)
        self.checksum = _checksum(row for row in read_metrics(run_dir) if row["step"] <= step)
        self._file = (run_dir / _NAME).open("ab")
        tensorboardx = _import_tensorboardx()
        self._summaries = tensorboardx.summary
        self._board = tensorboardx.SummaryWriter(
            str(run_dir.absolute()),  # a relative path might be taken for a cloud's address
            purge_step=step + 1,
            filename_suffix=f".{time.time_ns()}",  # two launches may fall into one second
            flush_secs=1,
            max_queue=0,  # no limit, so that a full disk cannot block the run
        )

    def write(self, step: int, seconds: float, metrics: Mapping[str, float]) -> None:
        row = {"step": step, "seconds": round(seconds, 3), **metrics}
        self._file.write(json.dumps(row).encode() + b"\n")
        self._file.flush()
        histograms = defaultdict(list)  # "histograms/name/0", "histograms/name/1", ... are the bars of one
        scalars = self._summaries.Summary()  # an event for each would slow a quick iteration
        for tag, value in metrics.items():
            scalars.MergeFrom(self._summaries.scalar(tag, value))
            if tag.startswith("histograms/"):
                histograms[tag.rpartition("/")[0]].append(value)
        self._board.file_writer.add_summary(scalars, step)
        for tag, bars in histograms.items():
            edges = range(1, len(bars) + 1)
            self._board.add_histogram_raw(tag, 0, len(bars), sum(bars), 0, 0, edges, bars, step)
        if self._wandb is not None:
            self._wandb.log({"step": step, **metrics})
        self.checksum = _checksum([row], self.checksum)

    def write_picture(self, step: int, tag: str, picture: np.ndarray) -> None:
        """Show a [height, width, 3] uint8 picture in TensorBoard."""
        self._board.add_image(tag, picture, step, dataformats="HWC")

    def write_settings(self, step: int, settings: Mapping[str, Any]) -> None:
        """Show the settings in TensorBoard's tab for text, indented so that Markdown takes them literally."""
        lines = [f"    {name}: {json.dumps(value, ensure_ascii=False)}" for name, value in settings.items()]
        self._board.add_text("settings", "\n".join(lines).encode(errors="backslashreplace").decode(), step)

    def sync(self) -> None:
        """Put the rows on disk, ahead of a checkpoint that counts on them."""
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._board.close()
        self._file.close()
        if self._wandb is not None:
            self._wandb.finish()


def _import_tensorboardx() -> Any:
    """It would import torch for a type hint, which costs the JAX script seconds and loads a second CUDA runtime."""
    torch = sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    try:
        return importlib.import_module("tensorboardX")
    finally:
        if torch is None:
            del sys.modules["torch"]


# ---------------------------------------------------------------------------------------------- Weights & Biases


def require_wandb_login() -> None:
    """On a terminal wandb asks for a missing key. Elsewhere its lack is an error."""
    with _wandb() as wandb:
        if wandb.setup().settings.mode not in ("offline", "dryrun", "disabled"):
            wandb.login()


def _open_wandb_run(run_dir: Path, run_id: str | None, settings: Mapping[str, Any]) -> Any:
    """Start this folder's wandb run, or continue it. A copy of the folder has another inode, and so its own run."""
    with _wandb() as wandb:
        users = wandb.setup().settings  # from WANDB_PROJECT and the like, which an argument would override
        run = wandb.init(
            project=users.project or "plainrl",
            name=users.run_name or run_dir.resolve().name,
            id=users.run_id or f"{run_id}-{run_dir.stat().st_ino:x}",
            resume=users.resume or "allow",
            dir=run_dir,
            config=dict(settings),
        )
        run.define_metric("*", step_metric="step")  # wandb's own step would drop those that a resumed run logs again
        return run


@contextmanager
def _wandb() -> Iterator[Any]:
    wandb = import_optional("wandb", "--track")
    try:
        yield wandb
    except wandb.Error as error:
        cause = " ".join(str(error).split())
        advice = "run `wandb login`, or set WANDB_API_KEY or WANDB_MODE=offline"
        raise UserError(f"--track cannot use Weights & Biases ({cause}): {advice}") from None


# --------------------------------------------------------------------------------------------- scores and curves


def mean_and_error(values: np.ndarray) -> tuple[float, float]:
    """The mean and its standard error, which is 0 for a single value."""
    with np.errstate(over="ignore", invalid="ignore"):
        mean = float(values.mean())
        error = float(values.std(ddof=1) / len(values) ** 0.5) if len(values) > 1 else 0.0
    require(np.isfinite([mean, error]).all(), f"the score is {mean} +- {error}: check the environment's rewards")
    return mean, error


def save_curve(run_dir: Path, tag: str, title: str) -> None:
    """Draw one metric of a run against steps or generations, as curve.png in its folder."""
    from matplotlib.figure import Figure

    unit, points = learning_curve(read_metrics(run_dir), tag)
    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    if len(points):
        axes.plot(*points.T, ".", color="C0", alpha=0.25, markersize=3)
        means = np.array([part.mean(axis=0) for part in np.array_split(points, min(len(points), 50))])
        axes.plot(*means.T, color="C0")
    label_axes(axes, title, unit, plain_name(tag))
    with replacing(run_dir / "curve.png") as scratch:
        figure.savefig(scratch, dpi=110)


def label_axes(axes: Any, title: str, x_label: str, y_label: str) -> None:
    """Name a learning curve's axes. Large counts read 200k or 1.5M."""
    from matplotlib.ticker import EngFormatter, MaxNLocator

    axes.set_title(title, parse_math=False)
    axes.set_xlabel(x_label)
    axes.set_ylabel(y_label, parse_math=False)
    axes.grid(alpha=0.3)
    if x_label != "minutes":
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
