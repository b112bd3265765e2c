"""World Models' figures in benchmarks/README.md; those of its games are in pixel_games.py. Time on an idle machine.

python benchmarks/world_models.py dream-speed
python benchmarks/world_models.py ranks
python benchmarks/world_models.py traffic
python benchmarks/world_models.py cpu-preset --env-id carracing --run-dir runs/car
python benchmarks/world_models.py optimizers --run-dir runs/tables
python benchmarks/world_models.py vision --run-dir runs/tables
python benchmarks/world_models.py memory --run-dir runs/tables

The last three resume from what their folder holds.
"""

import json
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
import tyro

sys.path.insert(0, str(Path(__file__).parents[1]))

import es_world_models_mpi as wm
from common import cli, machine
from common.logs import read_metrics
from common.mpi_tools import RankPool, _pack
from common.torch_tools import threads
from extras.world_models.agent_copy import AgentCopy
from extras.world_models.stages import make_schedules

_CAR = Path(wm.__file__).with_name("pretrained") / "world_models_car.safetensors"
_SHORT: dict[str, Any] = dict(
    preset="cpu", generations=40, population=24, episodes_per_candidate=2, episodes_per_task=24,
    average_decay=0.0, eval_every=10, eval_episodes=24, test_episodes=0,
)  # fmt: skip


def dream_speed(steps: int = 60) -> dict[str, Any]:
    """Steps per second on one core with the paper's Doom model, in dreams that never end, each with its own noise."""
    machine.reuse_freed_memory()
    args = wm.Args(env_id="doom", done_coef=0.0, train_in="game")
    agent = wm.Agent(args, args.game).requires_grad_(False)
    results = {}
    for batch in (1, 64, args.dreams_per_task, 1024):
        weights = np.random.default_rng(0).normal(0, 0.1, (batch, len(agent.controller.weights)))
        length, clock = steps * (20 if batch == 1 else 1), []
        for _ in range(3):
            began = time.perf_counter()
            with threads(1), torch.inference_mode():
                wm.dream_returns(agent, np.arange(batch), torch.from_numpy(weights).float(), length)
            clock.append(time.perf_counter() - began)
        results[f"batch {batch}"] = batch * length / np.median(clock)
    return results | {"speed_up": results[f"batch {args.dreams_per_task}"] / results["batch 1"]}


def ranks(generations: int = 16) -> dict[str, Any]:
    """Seconds for the same generations on the bundled V and M. The first and last, which evaluate, are left out."""
    results, curves = {}, []
    flags: dict[str, Any] = dict(
        preset="cpu", load_memory=_CAR, generations=generations, eval_every=1000, eval_episodes=2
    )
    for workers in (1, 2):
        with tempfile.TemporaryDirectory() as folder:
            wm.train(wm.Args(run_dir=Path(folder), num_workers=workers, num_threads=1, test_episodes=0, **flags))
            rows = list(read_metrics(Path(folder)))
        results[f"{workers} rank(s)"] = rows[-2]["seconds"] - rows[0]["seconds"]
        curves.append([row["charts/episodic_return"] for row in rows])
    return results | {"speed_up": results["1 rank(s)"] / results["2 rank(s)"], "same_returns": curves[0] == curves[1]}


class _CountingRanks(RankPool):
    """Ranks that do no work. As ever, all get the same message, and task i goes to rank i mod size."""

    counts: dict[str, float]

    def _exchange(self, request: Any, tensors: Any, function: Any = None) -> list[Any]:
        count = request["tasks"]
        self.counts = {
            "megabytes_sent": len(_pack(request, tensors)) * (min(self.size, count) - 1) / 1e6,
            "tasks": count,
            "busiest_over_mean": np.bincount(np.arange(count) % self.size).max() * self.size / count,
        }
        return [{"return": np.zeros(len(tensors["items"]))}]


def traffic(size: int = 64) -> dict[str, Any]:
    """What rank 0 sends in a generation of the paper preset, and how evenly the tasks fall."""
    results = {}
    for env_id in ("carracing", "doom"):
        args = wm.Args(env_id=env_id)
        counting = _CountingRanks(AgentCopy(wm.Agent, wm.Args))
        counting.size = size
        candidates = np.zeros((args.population, len(wm.Controller(args, args.game).weights)))
        wm.score_candidates(args, counting, candidates, wm.generation_seeds(args, 0), args.step_limit)
        results[env_id] = counting.counts
    return results


def cpu_preset(run_dir: Path, env_id: str = "carracing") -> dict[str, Any]:
    """The whole pipeline. Memory is that of all processes together, with shared pages counted once (Linux only)."""
    began, peak = time.monotonic(), 0
    process = psutil.Popen([sys.executable, wm.__file__, "--preset", "cpu", "--env-id", env_id, "--run-dir", run_dir])
    while process.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, sum(each.memory_full_info().pss for each in [process, *process.children(recursive=True)]))
        time.sleep(2)
    test = json.loads((run_dir / "test.json").read_text())["result"]
    return test | {"minutes_in_all": (time.monotonic() - began) / 60, "peak_gib": peak / 2**30} | _stages(run_dir)


def _stages(run_dir: Path) -> dict[str, float]:
    schedules = make_schedules(cli.with_saved_flags(wm.Args(run_dir=run_dir, resume=True)))
    stages = np.array([stage for each in schedules for stage, items in each.stages.items() for _ in items])
    minutes = np.diff([0, *(row["seconds"] for row in read_metrics(run_dir))]) / 60
    return {f"minutes_in_{stage}": minutes[stages == stage].sum() for stage in dict.fromkeys(stages)}


def _trial(folder: Path, **flags: Any) -> dict[str, float]:
    """A short search on the car, scored on 100 unseen tracks with the training renderer."""
    summary = wm.train(wm.Args(**_SHORT | flags, run_dir=folder, resume=True))
    score = wm.evaluate(wm.EvalArgs(checkpoint=folder, episodes=100, fast_frames=True))["score"]
    held_out = {tag: value for row in read_metrics(folder) for tag, value in row.items() if tag.startswith("held_out/")}
    return {"score": round(score), "seconds": round(summary["seconds"]), **held_out}


def optimizers(run_dir: Path, seeds: int = 2, fixed: Path = _CAR) -> dict[str, Any]:
    """Each optimiser at its default rates, on the V and M of the checkpoint `fixed`."""
    return {
        name: [
            _trial(run_dir / f"{name}-{seed}", optimizer=name, load_memory=fixed, seed=seed) for seed in range(seeds)
        ]
        for name in ("cma", "ga", "pepg", "ses", "oes")
    }


def memory(run_dir: Path, seeds: int = 2, fixed: Path = _CAR) -> dict[str, Any]:
    """The fixed M, one that is never trained, and none, on the fixed V. The first is the optimisers' cma."""
    bare: dict[str, Any] = dict(load_vision=fixed, memory_updates=0, collect_episodes=100)
    kinds = {"cma": dict(load_memory=fixed), "untrained": bare, "z-only": bare | dict(controller="z", components=20)}
    return {
        name: [_trial(run_dir / f"{name}-{seed}", seed=seed, **flags) for seed in range(seeds)]
        for name, flags in kinds.items()
    }


def vision(run_dir: Path, seeds: int = 1) -> dict[str, Any]:
    """Each V sees the same 20,000 frames once. An M and a search of equal budgets follow."""
    budget: dict[str, Any] = dict(collect_episodes=220, held_out_episodes=20, vision_epochs=1, memory_updates=500)
    return {
        name: [
            _trial(run_dir / f"{name}-{seed}", vision=name, vision_width=width, seed=seed, **budget)
            for seed in range(seeds)
        ]
        for name, width in {"vae": 8, "vae-gan": 3, "patch-vae": 16}.items()
    }


if __name__ == "__main__":
    every = dream_speed, ranks, traffic, cpu_preset, optimizers, memory, vision
    benchmarks: dict[str, Any] = {each.__name__.replace("_", "-"): each for each in every}
    print(json.dumps(tyro.extras.subcommand_cli_from_dict(benchmarks), indent=2))
