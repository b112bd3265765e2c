"""The figures of meta-RL in docs/ and benchmarks/README.md. Time on an idle machine.

python benchmarks/meta_rl.py lake
python benchmarks/meta_rl.py updates
python benchmarks/meta_rl.py long-trials
python benchmarks/meta_rl.py learning --folder runs/meta
python benchmarks/meta_rl.py bundled
python benchmarks/meta_rl.py gait
python benchmarks/meta_rl.py speeds --run runs/cheetah --out speeds.png
"""

import json
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tyro

sys.path.insert(0, str(Path(__file__).parents[1]))

import meta_rl_amago_style as meta
from common import machine
from common.checkpoint import load_checkpoint
from envs.lake.lakes import LakeRules, Lakes
from envs.meta.scoring import baseline, last_infos, play
from extras.meta_rl.evaluation import as_policy
from extras.meta_rl.replay import ReplayBuffer

_MODELS = ("ff", "rnn", "transformer", "mamba")
_POPGYM = dict(  # the previous action and its reward would give the answer away
    env_id="popgym:popgym-RepeatFirstEasy-v0", previous_step=False, previous_observation=False, frequencies=0, epochs=40
)
_RUNS: dict[str, dict[str, Any]] = {  # what each changes in the cpu preset
    **{f"transformer-{seed}": dict(seed=seed) for seed in range(3)},
    **{name: dict(seq_model=name) for name in ("rnn", "mamba", "ff")},
    "hard": dict(hard_mode=True),
    "two-hot": dict(two_hot=True, value_range=(0, 50), num_bins=16, gammas=(0.97,)),
    "popgym": _POPGYM,
    "popgym-ff": _POPGYM | dict(seq_model="ff"),
}


def _evaluate(**flags: Any) -> dict[str, Any]:
    result = meta.evaluate(meta.EvalArgs(**flags))
    return {name: np.round(result.get(name, []), 3).tolist() for name in ("score", "score_sem", "success_by_attempt")}


def lake(count: int = 4096, steps: int = 10_000) -> dict[str, float]:
    """Random actions on one core, with new lakes drawn as trials end."""
    lakes, everyone, rng = Lakes(LakeRules(), count), np.arange(count), np.random.default_rng(0)
    actions, seeds = rng.integers(5, size=(997, count)), rng.integers(2**62, size=count)
    lakes.reset(everyone, seeds)
    lakes.step(everyone, actions[0])
    began = time.perf_counter()
    for step in range(steps):
        over = np.flatnonzero(lakes.step(everyone, actions[step % 997])[2])
        lakes.reset(over, seeds[over] + step)
    return {"steps_per_second": count * steps / (time.perf_counter() - began)}


def _time_updates(args: meta.Args, count: int) -> dict[str, float]:
    machine.reuse_freed_memory()
    shape = args.task.shape()
    agent, rng = meta.make_agent(args, shape), np.random.default_rng(0)
    optimizer = meta.make_optimizer(agent)
    with tempfile.TemporaryDirectory() as folder:
        replay = ReplayBuffer(Path(folder), shape, args.buffer_size, demonstrations=args.demonstrations)
        replay.add(0, [] if args.demonstrations else play(args.task, baseline("random"), 250, 0))
    before, times = _peak_gib(), []
    for _ in range(2 + count):
        meta.train_step(agent, optimizer, meta.sample_windows(args, replay, rng))
        times.append(time.perf_counter())
    rate = count / (times[-1] - times[1])
    return {"updates_per_second": rate, "peak_gib": _peak_gib(), "update_gib": _peak_gib() - before}


def _peak_gib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def _in_new_process(args: meta.Args, count: int) -> dict[str, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_time_updates, args, count).result()


def updates(models: tuple[str, ...] = _MODELS, trials: Path | None = None, count: int = 20) -> dict[str, Any]:
    """The paper preset's updates, on a folder of trials or on those of random play."""
    settings: list[dict[str, Any]] = [dict(seq_model=name, demonstrations=trials) for name in models]
    return {each["seq_model"]: _in_new_process(meta.Args(**each), count) for each in settings}


def long_trials(count: int = 3) -> dict[str, Any]:
    """The paper's networks on batches of 8 trials, with 10 attempts and with 100."""
    settings: dict[str, dict[str, Any]] = {
        f"{name}, {attempts} attempts": dict(seq_model=name, k_episodes=attempts, batch_size=8, buffer_size=250)
        for name in _MODELS
        for attempts in (10, 100)
    }
    return {name: _in_new_process(meta.Args(**each), count) for name, each in settings.items()}


def learning(folder: Path, runs: tuple[str, ...] = tuple(_RUNS)) -> dict[str, Any]:
    """Train with the cpu preset, or finish doing so, and score the last weights. The popgym runs need that package."""
    results = {}
    for name in runs:
        summary = meta.train(meta.Args(preset="cpu", run_dir=folder / name, resume=True, **_RUNS[name]))
        last, on_lake = folder / name / "checkpoints" / "latest.safetensors", "env_id" not in _RUNS[name]
        results[name] = {"minutes": summary["seconds"] / 60, "trained": _evaluate(checkpoint=last)}
        for other in ("two-route", "explorer") if on_lake else ("random",):
            results[name][other] = _evaluate(checkpoint=last, policy=other)
        if on_lake:
            results[name]["wiped"] = _evaluate(checkpoint=last, wipe_memory=True)
    return results


def bundled() -> dict[str, Any]:
    """The bundled policy beside its controls and the baselines, and away from what it was trained on."""
    settings: dict[str, dict[str, Any]] = {
        **{name: dict(policy=name) for name in ("trained", "random", "two-route", "explorer", "oracle")},
        "greedy": dict(sample=False),
        "wiped": dict(wipe_memory=True),
        "15 attempts": dict(k_episodes=15),
        "slippery": dict(slip_chance=0.2),
    }
    return {name: _evaluate(**each) for name, each in settings.items()}


def gait(generations: int = 90) -> dict[str, Any]:
    """Search the gait of the cheetah's script, on three targets."""
    import cma

    from envs.meta import cheetah

    env = cheetah.HalfCheetahVelocity()
    edges = np.cumsum([len(numbers) for numbers in cheetah.GAIT.values()])
    first = [*6 * [0], *6 * [0.5], *6 * [0], 2, 0.5, 0.2, 0.3, 0.3, 1, 0.05]
    scales = [*6 * [0.15], *6 * [0.25], *6 * [2], 0.6, 0.3, 0.15, 0.1, 0.2, 0.5, 0.03]

    def cost(numbers: np.ndarray, seed: int) -> float:
        cheetah.GAIT.update(zip(cheetah.GAIT, np.split(numbers.round(3), edges), strict=False))
        total = 0.0
        for target in (0.5, 1.5, 2.5):
            env.target = target
            env.reset(seed=seed)
            total -= sum(env.step(env.scripted_action())[1] for _ in range(120))
        return total / 360

    search = cma.CMAEvolutionStrategy(first, 1, {"CMA_stds": scales, "popsize": 20, "seed": 1, "verbose": -9})
    for generation in range(generations):
        candidates = search.ask()
        search.tell(candidates, [cost(each, generation) for each in candidates])
    result = {"cost_per_step": cost(search.result.xfavorite, generations)}
    return result | {name: list(numbers) for name, numbers in cheetah.GAIT.items()}


def speeds(run: Path, out: Path, episodes: int = 60) -> dict[str, float]:
    """Plot a cheetah's velocity against its hidden target, beside the script's. Returns the mean errors."""
    from matplotlib.figure import Figure

    checkpoint = load_checkpoint(run, meta.Args.method)
    args = meta.Args.from_settings(checkpoint.settings)
    shape = args.task.shape()
    agent = meta.make_agent(args, shape, checkpoint.tensors)
    trained = as_policy(partial(meta.RolloutPolicy, agent), shape, sample=False)
    policies = {"trained": trained, "scripted, told the target": baseline("scripted")}
    figure, errors = Figure(figsize=(4.8, 4), layout="constrained"), {}
    axes = figure.subplots()
    axes.axline((0, 0), slope=1, color="grey", linewidth=1)
    for name, policy in policies.items():
        infos = last_infos(args.task, policy, episodes, seed=0)
        target, velocity = (np.array([info[key] for info in infos]) for key in ("target", "velocity"))
        axes.scatter(target, velocity, s=12, label=name)
        errors[name] = float(abs(velocity - target).mean())
    axes.set(xlabel="target (m/s)", ylabel="velocity (m/s)")
    axes.legend()
    figure.savefig(out, dpi=110)
    return errors


if __name__ == "__main__":
    functions = lake, updates, long_trials, learning, bundled, gait, speeds
    benchmarks = {each.__name__.replace("_", "-"): each for each in functions}
    print(json.dumps(tyro.extras.subcommand_cli_from_dict(benchmarks), indent=2))
