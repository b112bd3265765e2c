"""Try every script on this machine's GPU, within nine minutes and without a network, and print a table for the docs.

    make gpu-report

First all `smoke` presets train, stop, resume and evaluate, side by side, which also compiles the simulators. Then
each `paper` preset has the device to itself for a few iterations. The status is 1 if anything failed.
"""

import importlib
import json
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal, NamedTuple

import tyro

sys.path.insert(0, str(Path(__file__).parents[1]))

from common.cli import without_traceback
from common.errors import require
from common.logs import read_metrics

Device = Literal["gpu", "cpu"]
Script = Literal["ppo_trxl_jax", "meta_rl_amago_style", "mapf_ppo_ray", "es_world_models_mpi", "pct_acktr"]


class Trial(NamedTuple):
    """A few iterations of a preset. Only budgets and workers differ from it."""

    seconds: float  # its time limit, to which is added what the earlier ones left over
    settings: dict[str, Any]
    unit: str = "steps"
    tag: str = "charts/SPS"  # marks the rows of the log whose rate counts


_SMOKE_SECONDS = 140
_TRIALS: dict[Script, Trial] = {
    "pct_acktr": Trial(30, dict(total_timesteps=16_000)),
    "meta_rl_amago_style": Trial(60, dict(epochs=1, eval_episodes=1)),
    "es_world_models_mpi": Trial(
        50,
        dict(
            collect_episodes=5, held_out_episodes=1, vision_epochs=9, memory_updates=0, num_workers=1,
            generations=1, population=4, episodes_per_candidate=1, eval_episodes=1, test_episodes=0,
        ),
        unit="frames of V's training",
        tag="losses/reconstruction",
    ),
    "mapf_ppo_ray": Trial(70, dict(total_timesteps=4096)),
    "ppo_trxl_jax": Trial(170, dict(total_timesteps=4 * 1024 * 128)),
}  # fmt: skip


def train_resume_evaluate(script: Script, device: Device, run_dir: Path) -> None:
    module = importlib.import_module(script)
    workers = {"num_workers": 2} if script in ("mapf_ppo_ray", "es_world_models_mpi") else {}
    settings = dict(preset="smoke", device=device, run_dir=run_dir, resume=True) | workers
    stopped = module.train(module.Args(**settings, max_minutes=0))
    resumed = module.train(module.Args(**settings))
    require(resumed["steps"] > stopped["steps"], "the resumed run made no step")
    hardware = workers if script == "es_world_models_mpi" else {"device": device}  # its ranks play on CPUs
    module.evaluate(module.EvalArgs(checkpoint=run_dir, episodes=2, **hardware))


def train_and_measure(script: Script, device: Device, run_dir: Path, settings: dict[str, Any]) -> None:
    module = importlib.import_module(script)
    module.train(module.Args(device=device, run_dir=run_dir, **settings))
    name, peak_bytes = describe_device(script, device)
    (run_dir / "device.json").write_text(json.dumps({"name": name, "peak_bytes": peak_bytes}))


def describe_device(script: Script, device: Device) -> tuple[str, int]:
    """Its name, and the most memory that this process has held there."""
    if device == "cpu":
        return "cpu", 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if script == "ppo_trxl_jax":
        import jax

        gpu = jax.local_devices()[0]
        return gpu.device_kind, gpu.memory_stats()["peak_bytes_in_use"]
    import torch

    return torch.cuda.get_device_name(), torch.cuda.max_memory_allocated()


def require_gpu() -> None:
    from common.jax_tools import start_jax
    from common.torch_tools import pick_device

    start_jax("gpu")
    pick_device("gpu")


def run_apart(deadline: float, function: Callable[..., None], *arguments: Any) -> str:
    """Call a function in a process of its own, which frees the device afterwards. Returns the outcome in a word."""
    process = multiprocessing.get_context("spawn").Process(target=_call, args=(function, *arguments))
    process.start()
    process.join(max(deadline - time.monotonic(), 0))
    if process.is_alive():
        process.kill()
        process.join()
        return "out of time"
    return "failed" if process.exitcode else "ok"


def _call(function: Callable[..., None], *arguments: Any) -> None:
    os.dup2(2, 1)  # whatever a library prints, stdout holds the table alone
    with without_traceback():
        function(*arguments)


def table_row(script: Script, smoke: str, timed: str, run_dir: Path) -> str:
    """A run that failed or was cut off still shows the rate of the iterations that it finished."""
    trial = _TRIALS[script]
    rates = [row["charts/SPS"] for row in read_metrics(run_dir) if trial.tag in row]
    rate = f"{statistics.median(rates):,.0f} {trial.unit}" if rates else ""
    name = peak = ""
    if timed == "ok":
        device = json.loads((run_dir / "device.json").read_text())
        name = device["name"]
        peak = f"{device['peak_bytes'] / 2**30:.2f}"
    return f"| `{script}.py` | {name} | {smoke} | {timed} | {rate} | {peak} |"


def report(
    device: Device = "gpu", scripts: tuple[Script, ...] = tuple(_TRIALS), preset: Literal["paper", "smoke"] = "paper"
) -> int:
    """Print the table.

    Args:
        device: cpu only tries this program
        scripts: the scripts to try
        preset: the one whose speed and memory are measured
    """
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # or JAX would take three quarters of the device
    deadline = time.monotonic() + _SMOKE_SECONDS
    if device == "gpu":
        require(run_apart(deadline, require_gpu) == "ok", "this report needs a GPU that both JAX and PyTorch can use")

    lines = [
        f"| script | device | `smoke`: train, resume, `eval` | `{preset}` | per second | peak GiB |",
        "|---|---|---|---|---|---|",
    ]
    outcomes = set()
    with tempfile.TemporaryDirectory() as folder:

        def try_smoke(script: Script) -> str:
            return run_apart(deadline, train_resume_evaluate, script, device, Path(folder, "smoke", script))

        with ThreadPoolExecutor(len(scripts)) as pool:
            smoke_outcomes = list(pool.map(try_smoke, scripts))
        for script, smoke in zip(scripts, smoke_outcomes, strict=True):
            deadline += _TRIALS[script].seconds
            settings = _TRIALS[script].settings if preset == "paper" else {"preset": preset}
            run_dir = Path(folder, "timed", script)
            timed = run_apart(deadline, train_and_measure, script, device, run_dir, settings)
            lines.append(table_row(script, smoke, timed, run_dir))
            outcomes |= {smoke, timed}
    print("\n".join(lines))
    return int(outcomes != {"ok"})


if __name__ == "__main__":
    with without_traceback():
        sys.exit(tyro.cli(report))
