"""A run folder: claiming it, and checking what it holds before a run goes on in it."""

import tempfile
import time
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from common import machine
from common.checkpoint import Checkpoint, load_checkpoint, require_same_run, saved_settings
from common.errors import UserError, flag, require
from common.flags import RunArgs, without_launch_flags
from common.logs import read_metrics

SHORTEST_GAP = 60.0  # seconds of training between two checkpoints that the clock paces
_OUR_FILES = ("config.json", "metrics.jsonl", "checkpoints", "summary.json", "curve.png")


def checkpoint_path(run_dir: Path, name: str) -> Path:
    return run_dir / "checkpoints" / f"{name}.safetensors"


def claim(args: RunArgs, cleanup: ExitStack) -> Path:
    """Make the run's folder, and lock it until `cleanup` closes."""
    run_dir = Path(args.run_dir or "runs")
    require(not run_dir.is_file(), f"{run_dir} is a file: give --run-dir a folder")
    require(machine.is_writable(run_dir), f"{run_dir.absolute()} cannot be written to: choose another --run-dir")
    if args.run_dir is None:
        prefix = f"{args.method}-{time.strftime('%Y%m%d-%H%M%S')}-"
        run_dir /= Path(tempfile.mkdtemp(prefix=prefix, dir=run_dir)).name
        run_dir.chmod(run_dir.parent.stat().st_mode)
    try:
        cleanup.enter_context(FileLock(run_dir / ".lock", timeout=0))
    except Timeout:
        raise UserError(f"{run_dir} is in use by another run: stop it, or choose another --run-dir") from None
    if any((run_dir / name).exists() for name in _OUR_FILES):
        require(args.resume, f"{run_dir} already holds a run: add --resume, or choose another --run-dir")
        known = (run_dir / "config.json").exists()
        require(known, f"{run_dir} has no config.json: restore it, or choose another --run-dir")
    return run_dir


def fixed_settings(args: RunArgs) -> dict[str, Any]:
    """The arguments that may not change on --resume."""
    settings = without_launch_flags(type(args), args.to_settings())
    return {name: value for name, value in settings.items() if name not in args.may_change}


def load_latest(args: RunArgs, run_dir: Path) -> Checkpoint | None:
    """The checkpoint to resume from, or None if the run has yet to make its first."""
    settings = saved_settings(run_dir, args.method)
    _refuse_changes(args, settings, run_dir / "config.json")
    path = checkpoint_path(run_dir, "latest")
    if not path.exists():
        require(
            not _has_saved(run_dir, settings, args.method),
            f"{path} is missing: restore it or copy a step_* checkpoint there, or choose another --run-dir",
        )
        return None
    checkpoint = load_checkpoint(path, args.method)
    require_same_run(path, checkpoint.progress, run_dir)
    _refuse_changes(args, checkpoint.settings, path)
    return checkpoint


def _has_saved(run_dir: Path, settings: Mapping[str, Any], method: str) -> bool:
    """Whether the run got beyond its first save, so that starting again would destroy its log or its policy."""
    if (run_dir / "summary.json").exists():
        return True
    rows = list(read_metrics(run_dir))
    checkpoint_every = settings.get("checkpoint_every", 0)
    if checkpoint_every is None:
        return any(row["seconds"] >= SHORTEST_GAP for row in rows[:-1])
    iterations = len(rows)
    best = checkpoint_path(run_dir, "best")
    if best.exists():
        iterations = max(iterations, load_checkpoint(best, method).progress["iteration"])
    return iterations > checkpoint_every


def _refuse_changes(args: RunArgs, settings: Mapping[str, Any], source: Path) -> None:
    for name, value in fixed_settings(args).items():
        saved = settings.get(name, value)
        require(
            value == saved,
            f"{flag(name)} is {value}, but the run has {saved} ({source}). "
            "Only the budget and the hardware may change on --resume: drop the flag, or start a new run",
        )


def fault_of_best(run_dir: Path, method: str) -> str | None:
    """Why `eval` could not use the folder's best checkpoint."""
    path = checkpoint_path(run_dir, "best")
    try:
        require_same_run(path, load_checkpoint(path, method).progress, run_dir)
    except UserError as error:
        return str(error)
    return None
