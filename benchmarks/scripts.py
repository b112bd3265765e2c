"""Measurements that apply to all the scripts alike. Run them on an idle machine.

python benchmarks/scripts.py peak
python benchmarks/scripts.py start
python benchmarks/scripts.py memory
python benchmarks/scripts.py side-by-side
python benchmarks/scripts.py profile --script pct_acktr --preset cpu
"""

import importlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import psutil
import tyro

_ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(_ROOT))

_LONG_SMOKE_RUNS = {
    "ppo_trxl_jax": "--total-timesteps 128000",
    "meta_rl_amago_style": "--epochs 300 --eval-every 10",
    "mapf_ppo_ray": "--total-timesteps 14400 --num-workers 0 --update-epochs 1",
    "es_world_models_mpi": "--generations 300 --eval-every 10 --test-episodes 0 --num-workers 1",
    "pct_acktr": "--total-timesteps 32000",
}
_SEARCH: dict[str, Any] = dict(  # the car's search alone, with an untrained V and M
    collect_episodes=2, held_out_episodes=1, collect_steps=20, vision_epochs=1, memory_updates=0,
    max_steps=400, patience=0, eval_episodes=1, test_episodes=0, num_workers=1,
)  # fmt: skip
_SHORT_RUNS: dict[tuple[str, str], dict[str, Any]] = {  # each keeps its preset's ratio of acting to learning
    ("meta_rl_amago_style", "paper"): dict(epochs=1, updates_per_epoch=31, num_envs=1, eval_episodes=1),
    ("meta_rl_amago_style", "cpu"): dict(epochs=5, eval_episodes=250),
    ("mapf_ppo_ray", "paper"): dict(total_timesteps=64, num_envs=2, num_steps=32, num_minibatches=1, num_workers=0),
    ("mapf_ppo_ray", "cpu"): dict(total_timesteps=8192, num_workers=0),
    ("es_world_models_mpi", "paper"): _SEARCH | dict(generations=1, population=4, episodes_per_candidate=4),
    ("es_world_models_mpi", "cpu"): _SEARCH | dict(generations=3),
    ("pct_acktr", "paper"): dict(total_timesteps=12_800, eval_every=0),
    ("pct_acktr", "cpu"): dict(total_timesteps=12_800, eval_every=0),
}
_SHARED_RUNS = {  # of about ten seconds each
    "ppo_trxl_jax": "--preset cpu --total-timesteps 61440",
    "meta_rl_amago_style": "--preset gym --env-id Pendulum-v1 --epochs 8 --eval-episodes 1",
    "mapf_ppo_ray": "--preset cpu --total-timesteps 20480",
    "es_world_models_mpi": "--preset cpu --collect-episodes 100 --vision-epochs 3 --memory-updates 300 --generations 2 "
    "--population 16 --eval-episodes 1 --test-episodes 0",
    "pct_acktr": "--preset cpu --total-timesteps 61440 --eval-every 0",
}


def peak(size: int = 2048) -> dict[str, float]:
    """The float32 GFLOP/s of one core on large matrix products."""
    import torch

    torch.set_num_threads(1)
    matrix, times = torch.randn(size, size), []
    for _ in range(5):
        began = time.perf_counter()
        torch.mm(matrix, matrix)
        times.append(time.perf_counter() - began)
    return {"gflops": 2 * size**3 / min(times) / 1e9}


def start() -> dict[str, float]:
    """Seconds until --help and a mistyped flag are answered: the best of three."""
    results = {}
    for script in _LONG_SMOKE_RUNS:
        for word in ("--help", "--sed"):
            times = []
            for _ in range(3):
                began = time.perf_counter()
                subprocess.run([sys.executable, _ROOT / f"{script}.py", word], capture_output=True)
                times.append(time.perf_counter() - began)
            results[f"{script} {word}"] = round(min(times), 2)
    return results


def memory() -> dict[str, Any]:
    """MiB resident, at its highest in the first tenth of a run and in all of it. Small iterations show a leak best."""
    results = {}
    for script, flags in _LONG_SMOKE_RUNS.items():
        with tempfile.TemporaryDirectory() as folder:
            words = f"--preset smoke --checkpoint-every 10 {flags} --run-dir".split()
            process, samples = psutil.Popen([sys.executable, _ROOT / f"{script}.py", *words, folder]), []
            while process.poll() is None and not Path(folder, "summary.json").exists():  # drawing the curve is apart
                with suppress(FileNotFoundError, psutil.Error):
                    samples.append((process.memory_info().rss, Path(folder, "metrics.jsonl").stat().st_size))
                time.sleep(0.05)
            if process.wait():
                sys.exit("the run failed")
        samples = [(rss, size) for rss, size in samples if size < samples[-1][1]]
        early = max(rss for rss, size in samples if size <= samples[-1][1] / 10)
        results[script] = {"first_tenth": early >> 20, "whole": max(samples)[0] >> 20}
    return results


def side_by_side(scripts: tuple[str, ...] = tuple(_SHARED_RUNS), repeats: int = 3) -> dict[str, Any]:
    """Seconds of training for a run alone, and for the slower of two at once: the medians of alternating trials."""

    def seconds(script: str, count: int) -> float:
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, str(_ROOT / f"{script}.py"), *_SHARED_RUNS[script].split()]
            runs = [subprocess.Popen([*command, f"--seed={n}", f"--run-dir={folder}/{n}"]) for n in range(count)]
            if any([run.wait() for run in runs]):
                sys.exit("a run failed")
            return max(json.loads(path.read_text())["seconds"] for path in Path(folder).glob("*/summary.json"))

    results = {}
    for script in scripts:
        trials = [(seconds(script, 1), seconds(script, 2)) for _ in range(repeats)]
        alone, together = map(statistics.median, zip(*trials, strict=True))
        results[script] = {"alone": alone, "two_at_once": together, "ratio": together / alone}
    return results


def profile(script: str, preset: Literal["paper", "cpu"]) -> Any:
    """Where a short run of a torch script spends its time on one core, and its matrix GFLOP/s over all of that time.

    One run clocks each tensor operation, and a second, unwatched, gives the whole. The rest is simulators and Python.
    """
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils.flop_counter import flop_registry

    spent, flops = defaultdict[str, float](float), defaultdict[str, int](int)

    class Clock(TorchDispatchMode):  # torch.profiler keeps every event, which takes gigabytes here
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            with self:
                if (result := func.decompose(*args, **kwargs or {})) is not NotImplemented:
                    return result
            began = time.perf_counter()
            result = func(*args, **kwargs or {})
            seconds, count = time.perf_counter() - began, flop_registry.get(func.overloadpacket)
            name = "matrix products" if count else func.overloadpacket.__name__
            spent[name] += seconds
            flops[name] += count(*args, **kwargs or {}, out_val=result) if count else 0
            return result

    from common import machine

    machine.reuse_freed_memory()  # as the script's main does
    module = importlib.import_module(script)
    settings = dict(preset=preset, num_threads=1, checkpoint_every=100) | _SHORT_RUNS[script, preset]
    with tempfile.TemporaryDirectory() as folder:
        with Clock():
            module.train(module.Args(run_dir=Path(folder, "clocked"), **settings))
        seconds = module.train(module.Args(run_dir=Path(folder, "timed"), **settings))["seconds"]
    shares = {"all tensor operations": sum(spent.values())} | dict(Counter(spent).most_common(7))
    shares = {name: round(each / seconds, 2) for name, each in shares.items()}
    return {"seconds": seconds, "gflops": sum(flops.values()) / seconds / 1e9, **shares}


if __name__ == "__main__":
    benchmarks = {each.__name__.replace("_", "-"): each for each in (peak, start, memory, side_by_side, profile)}
    print(json.dumps(tyro.extras.subcommand_cli_from_dict(benchmarks), indent=2))
