"""A run's metrics: one JSON line per iteration, mirrored to TensorBoard and optionally to Weights & Biases."""

import io
import json
import math
import os
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from common.files import replacing
from common.messages import say
from common.tracking import open_wandb_run

__all__ = ["MetricsLog", "read_metrics"]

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


def _histograms(metrics: Mapping[str, float]) -> dict[str, dict[str, Any]]:
    """The metrics "histograms/name/0", "histograms/name/1", ... are the bars of one histogram, in this order."""
    bars: dict[str, list[float]] = {}
    for tag, value in metrics.items():
        if tag.startswith("histograms/"):
            bars.setdefault(tag.rpartition("/")[0], []).append(value)
    return {
        tag: dict(min=0, max=len(each), num=sum(each), bucket=each, bucket_limit=range(1, len(each) + 1))
        for tag, each in bars.items()
    }


class MetricsLog:
    """Continues the log after `step`. Later rows were never checkpointed and will come again, so they are dropped."""

    def __init__(
        self, run_dir: Path, step: int, track: Mapping[str, Any] | None = None, run_id: str | None = None
    ) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self._wandb = None if track is None else open_wandb_run(run_dir, run_id, track)
        _drop_rows_after(run_dir, step)
        self.checksum = _checksum(row for row in read_metrics(run_dir) if row["step"] <= step)
        self._file = (run_dir / _NAME).open("ab")
        self._board = EventFileWriter(str(run_dir))
        restart = SessionLog(status=SessionLog.START)  # TensorBoard forgets the points from this step on
        self._board.add_event(Event(wall_time=time.time(), step=step + 1, session_log=restart))

    def write(self, step: int, seconds: float, metrics: Mapping[str, float]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.compat.proto.summary_pb2 import Summary

        row = {"step": step, "seconds": round(seconds, 3), **metrics}
        self._file.write(json.dumps(row).encode() + b"\n")
        self._file.flush()
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in metrics.items()]
        values += [Summary.Value(tag=tag, histo=bars) for tag, bars in _histograms(metrics).items()]
        self._board.add_event(Event(wall_time=time.time(), step=step, summary=Summary(value=values)))
        self._board.flush()
        if self._wandb is not None:
            self._wandb.log(dict(metrics), step=step)
        self.checksum = _checksum([row], self.checksum)

    def write_picture(self, step: int, tag: str, picture: np.ndarray) -> None:
        """Show a [height, width, 3] uint8 picture in TensorBoard."""
        from PIL import Image
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.compat.proto.summary_pb2 import Summary

        png, (height, width, _) = io.BytesIO(), picture.shape
        Image.fromarray(picture).save(png, "PNG")
        image = Summary.Image(height=height, width=width, colorspace=3, encoded_image_string=png.getvalue())
        summary = Summary(value=[Summary.Value(tag=tag, image=image)])
        self._board.add_event(Event(wall_time=time.time(), step=step, summary=summary))

    def write_settings(self, step: int, settings: Mapping[str, Any]) -> None:
        """Show the settings in TensorBoard's tab for text."""
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.plugins.text.summary_v2 import text_pb

        # Markdown takes indented lines literally.
        lines = [f"    {name}: {json.dumps(value, ensure_ascii=False)}" for name, value in settings.items()]
        text = "\n".join(lines).encode(errors="backslashreplace")
        self._board.add_event(Event(wall_time=time.time(), step=step, summary=text_pb("settings", text)))

    def sync(self) -> None:
        """Put the rows on disk, ahead of a checkpoint that counts on them."""
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()
        self._board.close()
        if self._wandb is not None:
            self._wandb.finish()
