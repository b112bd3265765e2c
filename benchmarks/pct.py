"""The speed figures of PCT in benchmarks/README.md; its scores come from `pct_acktr.py eval`.

Run these on an idle machine.

python benchmarks/pct.py speed --setting 1
python benchmarks/pct.py simulator
python benchmarks/pct.py decision
python benchmarks/pct.py large-file
python benchmarks/pct.py optimizers --picture curves.png
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import tyro

_ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(_ROOT))


def _run(*words: object) -> dict[str, float]:
    began = time.monotonic()
    process = subprocess.Popen([sys.executable, _ROOT / "pct_acktr.py", *map(str, words)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("the run failed")
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {"seconds": time.monotonic() - began, "peak_gib": peak_bytes / 2**30}


def _train(*flags: object) -> tuple[list[dict[str, float]], dict[str, float]]:
    with tempfile.TemporaryDirectory() as folder:
        cost = _run("--run-dir", folder, *flags)
        return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()], cost


def speed(setting: int = 2, steps: int = 64_000) -> dict[str, Any]:
    """Training steps per second at the original's settings, and peak memory."""
    rows, cost = _train("--setting", setting, "--total-timesteps", steps)
    return {"steps_per_second": rows[-1]["step"] / rows[-1]["seconds"], "peak_gib": cost["peak_gib"]}


def simulator(steps: int = 500) -> dict[str, Any]:
    """Steps per second on one core, with observations and resets, taking random leaves in 64 bins."""
    from pct_acktr import Args, make_envs

    results, rng = {}, np.random.default_rng(0)
    for domain in ("discrete", "continuous"):
        for setting in (1, 2):
            args = Args.from_settings({"setting": setting, "domain": domain})
            envs, clock = make_envs(args), []
            for _ in range(steps + 1):  # the first compiles
                envs.step(rng.integers(envs.observe().num_leaves))
                clock.append(time.perf_counter())
            results[f"{domain}, setting {setting}"] = args.num_envs * steps / (clock[-1] - clock[0])
    return results


def decision(bins: int = 30) -> dict[str, Any]:
    """Milliseconds for Packer.place on one core, filling pallets with cartons."""
    import torch

    from pct_acktr import Packer

    torch.set_num_threads(1)
    packer, rng, clock = Packer((1200, 800, 2000), min_support=0), np.random.default_rng(0), []
    for _ in range(bins):
        packer.reset()
        placed = True
        while placed:
            size, began = rng.integers((250, 120, 100), (600, 400, 360)).tolist(), time.perf_counter()
            placed = packer.place(size) is not None
            clock.append(1000 * (time.perf_counter() - began))
    return {"decisions": len(clock), "median": np.median(clock), "99th percentile": np.percentile(clock, 99)}


def large_file() -> dict[str, Any]:
    """The whole command, from a CSV file to a checked plan. One box shows the cost of starting."""
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        boxes, plan = Path(folder, "boxes.csv"), Path(folder, "plan.csv")
        for count in (1, 1, 1000, 10_000):  # the first may compile
            sizes = np.random.default_rng(0).integers((250, 120, 100), (600, 400, 360), (count, 3))
            np.savetxt(boxes, sizes, "%d", ",", header="length,width,height", comments="")
            flags = "--bin", 1200, 800, 2000, "--min-support", 0, "--plan", plan
            results[f"{count} boxes"] = _run("eval", "--items", boxes, *flags)
    return results


def optimizers(picture: Path, steps: int = 192_000, seeds: tuple[int, ...] = (0, 1, 2)) -> dict[str, Any]:
    """ACKTR and A2C on one core, with the original's five steps an update. A2C's steps are cheaper, so it gets more."""
    from plainrl.plot import PlotArgs, plot

    shared = "--preset cpu --no-outlook --num-steps 5 --log-every 10 --eval-every 0"
    with tempfile.TemporaryDirectory() as folder:
        for name, budget in (("acktr", steps), ("a2c", steps * 11 // 10)):
            for seed in seeds:
                flags = "--optimizer", name, "--total-timesteps", budget, "--seed", seed, "--num-threads", 1
                trust_region = ("--kl-clip", 0.004) if name == "acktr" else ()
                _run(*shared.split(), "--run-dir", Path(folder, f"{name}-{seed}"), *flags, *trust_region)
        runs = tuple(sorted(Path(folder).iterdir()))
        return {"table": plot(PlotArgs(runs, picture, against="time", points=20)).splitlines()}


if __name__ == "__main__":
    benchmarks = {
        each.__name__.replace("_", "-"): each for each in (speed, simulator, decision, large_file, optimizers)
    }
    print(json.dumps(tyro.extras.subcommand_cli_from_dict(benchmarks), indent=2))
