"""Reading a run folder for a comparison: its code, flags and curve, and whether it is finished."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from common.checkpoint import read_config, read_progress, report_edits, require_same_run, saved_settings, scripts_of
from common.errors import UserError, require
from common.logs import learning_curve, plain_name, read_metrics, report_damage
from common.provenance import CodeRecord
from common.run_folder import checkpoint_path


class Method(NamedTuple):
    script: str | None = None
    score_tag: str = "charts/episodic_return"
    task: str | None = None  # stands for the environment where there is no --env-id
    task_flags: tuple[str, ...] = ()  # and so do these


METHODS = {
    "ppo_trxl": Method("ppo_trxl_jax.py"),
    "meta_rl": Method("meta_rl_amago_style.py", "eval/return"),
    "mapf": Method("mapf_ppo_ray.py", "charts/success_rate", "path finding"),
    "world_models": Method("es_world_models_mpi.py", "eval/game_return"),
    "pct": Method("pct_acktr.py", "charts/utilisation", "packing", ("domain", "setting")),
}
_NO_EFFECT = {  # on what a run learns in a given number of steps
    *("run_dir", "resume", "max_minutes", "checkpoint_every", "keep_every", "track", "disk_buffer", "stage"),
    *("coordinator", "process_id", "ray_address", "test_episodes"),
}
_HARDWARE = {"device", "num_workers", "num_threads", "num_devices", "num_processes"}  # matter only against time


class Panel(NamedTuple):
    """Runs share a pair of axes if they agree in all of these."""

    environment: str
    x_label: str
    y_label: str


@dataclass(frozen=True, eq=False)
class RunRecord:
    folder: Path
    method: str
    scripts: list[CodeRecord]  # each version of the code that trained it
    seed: Any
    settings: dict[str, Any]  # the other flags that can change the curve
    panel: Panel
    curve: np.ndarray  # [N, 2]: x and the metric
    final_score: float
    step: int  # the last one
    finished: bool


def read_run(folder: Path, tag: str | None, against_time: bool) -> RunRecord:
    """A run that has yet to log the metric gets an empty curve."""
    require((folder / "config.json").is_file(), f"{folder} is no run folder: it has no config.json")
    config = read_config(folder)
    method = METHODS.get(config["method"], Method())
    settings = saved_settings(folder, config["method"])
    saved_step = _check_files(folder)
    rows = list(read_metrics(folder))
    step = max([saved_step, *(int(row["step"]) for row in rows)])
    finished = _is_finished(config, rows, step)

    tag = tag or method.score_tag
    x_label, curve = learning_curve(rows, tag)
    if finished and not len(curve):
        raise UserError(missing_metric(folder, tag))
    score = final_score(curve)
    if against_time:
        x_label = "minutes"
        curve[:, 0] = [row["seconds"] / 60 for row in rows if tag in row]
    elif config["method"] == "world_models" and x_label == "steps":
        x_label = "iterations"  # of the stages before the search

    ignored = {"seed", *_NO_EFFECT, *(() if against_time else _HARDWARE)}
    environment = str(settings.get("env_id") or method.task or config["method"])
    environment += "".join(f", {name} {settings[name]}" for name in method.task_flags if name in settings)
    return RunRecord(
        folder=folder,
        method=config["method"],
        scripts=scripts_of(config),
        seed=settings.get("seed"),
        settings={name: value for name, value in settings.items() if name not in ignored and value is not None},
        panel=Panel(environment, x_label, plain_name(tag)),
        curve=curve,
        final_score=score,
        step=step,
        finished=finished,
    )


def final_score(curve: np.ndarray) -> float:
    """The mean of the values in the last tenth of a curve's steps or generations."""
    if not len(curve):
        return math.nan
    x, values = curve.T
    return float(values[(10 * x > 9 * x[-1]) | (x == x[-1])].mean())


def missing_metric(folder: Path, tag: str | None) -> str:
    known = ", ".join(sorted({name for row in read_metrics(folder) for name in row})[:40]) or "none yet"
    return (
        f"{folder / 'metrics.jsonl'} has no {tag or 'score'}: leave it out, or give --tag one of its metrics ({known})"
    )


def _check_files(folder: Path) -> int:
    """Name what is damaged, and return the step of the latest checkpoint."""
    latest = checkpoint_path(folder, "latest")
    progress = read_progress(latest)
    report_edits(folder)
    require_same_run(latest, progress, folder)
    report_damage(folder, progress.get("step", 0), progress.get("log_checksum"))
    return progress.get("step", 0)


def _is_finished(config: dict[str, Any], rows: list[dict[str, float]], step: int) -> bool:
    if "planned_steps" in config:
        return step >= config["planned_steps"]
    if not rows:
        return False
    # An older folder states only the flag of its budget.
    steps_each = math.gcd(*(int(row["step"]) for row in rows))
    reached = {
        "total_timesteps": step + steps_each - 1,  # a budget is rounded down to whole iterations
        "epochs": step // max(steps_each, 1),
        "generations": max(row.get("charts/generation", 0) for row in rows),
    }
    budgets = {name: config["args"].get(name) for name in reached}
    return all(reached[name] >= budget for name, budget in budgets.items() if isinstance(budget, int | float))
