"""The `paper` presets beside the published curves. Each command trains or resumes, draws both, and prints JSON.

python benchmarks/published.py ppo --folder runs/published --original transformerXL_PPO_JAX
python benchmarks/published.py lake --folder runs/published
python benchmarks/published.py mapf --folder runs/published
python benchmarks/published.py doom --folder runs/published --original WorldModelsExperiments
python benchmarks/published.py car --folder runs/published --original WorldModelsExperiments
python benchmarks/published.py pct --folder runs/published

`--original` is a checkout of the authors' repository, whose logs are read. Our runs have the published settings
and schedules, and are stopped early. The picture goes into `--folder`.
"""

import json
import pickletools
import re
import sys
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import tyro
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.episode_curve import episode_curve
from common.logs import learning_curve, plain_name, read_metrics

PPOTask = Literal["MemoryChain-bsuite", "DeepSea-bsuite", "GaussianBandit-misc", "Craftax-Symbolic-v1"]
Curve = np.ndarray  # [points, 2] x and y

_CRAFTAX: PPOTask = "Craftax-Symbolic-v1"
_GYMNAX_SETTINGS: dict[str, Any] = dict(num_envs=512, gamma=0.99, total_timesteps=10_000_000)
_PPO_UPDATES = {"MemoryChain-bsuite": 6, "DeepSea-bsuite": 8, "GaussianBandit-misc": 41, _CRAFTAX: 77}
_PPO_SEEDS = {"MemoryChain-bsuite": 3, "DeepSea-bsuite": 3, "GaussianBandit-misc": 1, _CRAFTAX: 1}
_SMALL_LAKE: dict[str, Any] = dict(
    lake_size=4, k_episodes=3, max_episode_steps=8,
    width=64, num_layers=2, head_width=64,
    epochs=60, updates_per_epoch=200, eval_every=5, eval_episodes=500,
)  # fmt: skip
_AS_ORIGINAL: dict[str, Any] = dict(clamp_probabilities=True, epsilon=(1.0, 0.83), epsilon_fraction=1.0)
_SMALL_CAR: dict[str, Any] = dict(
    collect_episodes=320, held_out_episodes=20, collect_per_task=16,
    vision_epochs=1, episodes_per_iteration=32, memory_updates=800, memory_batch=16,
    generations=200, population=32, episodes_per_candidate=2, episodes_per_task=32,
    eval_every=20, eval_episodes=32, test_episodes=0,
)  # fmt: skip


class Panel(NamedTuple):
    title: str
    x_label: str
    y_label: str
    ours: list[Curve]
    published: list[Curve]


def ppo(folder: Path, original: Path, tasks: tuple[PPOTask, ...] = get_args(PPOTask)) -> dict[str, Any]:
    """The mean return of the episodes that end in each update, on three tasks of gymnax and on Craftax."""
    published = {task: _ppo_logs(original, task) for task in tasks}  # first, so that a wrong path fails at once
    panels = []
    for task in tasks:
        ours = [_train_ppo(folder / task / str(seed), task, seed) for seed in range(_PPO_SEEDS[task])]
        panels.append(Panel(task, "update", "return", ours, published[task]))
    return _compare(panels, folder / "ppo_published.png")


def _train_ppo(run_dir: Path, task: PPOTask, seed: int) -> Curve:
    import ppo_trxl_jax as script

    settings = {} if task == _CRAFTAX else _GYMNAX_SETTINGS
    args = script.Args(env_id=task, seed=seed, run_dir=run_dir, resume=True, **settings)
    updates = _PPO_UPDATES[task]
    _train_for(updates, script, args)
    returns = [row.get("charts/episodic_return", np.nan) for row in read_metrics(run_dir)]
    return np.c_[range(updates), returns[:updates]]


def _ppo_logs(original: Path, task: PPOTask) -> list[Curve]:
    pattern = "results_craftax/*/*_metrics.npy" if task == _CRAFTAX else f"results_gymnax/{task}__*/*_metrics.npy"
    logs = [_pickled_floats(path, "returned_episode_returns") for path in sorted(original.glob(pattern))]
    if not logs:
        sys.exit(f"{original} has no {pattern}: give a checkout of Reytuag/transformerXL_PPO_JAX")
    updates = _PPO_UPDATES[task]
    return [np.c_[range(updates), returns[:updates]] for returns in logs]


def _pickled_floats(path: Path, key: str) -> np.ndarray:
    """One array of a dictionary that `np.save` has pickled. Loading it could run code, so it is only parsed."""
    _header, _, pickled = path.read_bytes().partition(b"\n")
    arguments = [argument for _, argument, _ in pickletools.genops(pickled)]
    data = next(each for each in arguments[arguments.index(key) :] if isinstance(each, bytes))
    return np.frombuffer(data, np.float32)


def lake(folder: Path, as_original: bool = False) -> dict[str, Any]:
    """Three seeds of a small lake and network. amago_lake.json has our three runs of the original at this size.

    With `as_original`, ours clamps its probabilities and lowers epsilon as the original does.
    """
    import meta_rl_amago_style as script

    name = "lake_as_original" if as_original else "lake"
    settings = _SMALL_LAKE | (_AS_ORIGINAL if as_original else {})
    returns = []
    success = []
    for seed in range(3):
        run_dir = folder / name / str(seed)
        args = script.Args(seed=seed, num_threads=1, run_dir=run_dir, resume=True, **settings)
        script.train(args)
        rows = enumerate(read_metrics(run_dir), 1)
        evaluated = [
            (epoch * args.updates_per_epoch, row["eval/return"]) for epoch, row in rows if "eval/return" in row
        ]
        returns.append(np.array(evaluated))
        scores = script.evaluate(script.EvalArgs(checkpoint=run_dir / "checkpoints/latest.safetensors", episodes=2000))
        success.append(np.c_[[1, 2, 3], scores["success_by_attempt"]])

    theirs = json.loads(Path(__file__).with_name("amago_lake.json").read_text())
    panels = [
        Panel("In training", "update", "return", returns, [np.array(run["return"]) for run in theirs]),
        Panel("At the end", "attempt", "success", success, [np.c_[[1, 2, 3], run["success"]] for run in theirs]),
    ]
    return _compare(panels, folder / f"{name}_published.png")


def mapf(folder: Path, width: Literal[64, 128, 256, 512] = 64, iterations: int = 30) -> dict[str, Any]:
    """The published network has a width of 512, and a narrower one gets a rate that is higher in proportion."""
    import mapf_ppo_ray as script

    run_dir = folder / "mapf" / str(width)
    paper = script.Args()
    narrowing = paper.width // width
    args = script.Args(
        width=width,
        message_width=width,
        num_heads=paper.num_heads // narrowing,
        learning_rate=paper.learning_rate * narrowing,
        num_workers=0,
        envs_per_task=paper.num_envs,
        run_dir=run_dir,
        resume=True,
    )
    _train_for(iterations, script, args)
    panels = []
    for tag in ("losses/entropy", "charts/arrival_rate", "charts/success_rate"):
        unit, curve = learning_curve(read_metrics(run_dir), tag)
        panels.append(Panel(plain_name(tag), unit, "", [curve], published=[]))  # the authors give no curve
    return _compare(panels, folder / "mapf_published.png")


def doom(folder: Path, original: Path) -> dict[str, Any]:
    """V's losses in its first 5,000 updates, which need only a fifth of the paper's 10,000 episodes."""
    import es_world_models_mpi as script

    log = (original / "doomrnn/trainlog/gpu_jobs.log.txt").read_text()
    published = np.array(re.findall(r"^step (\d+) [\d.]+ ([\d.]+) ([\d.]+)$", log, re.MULTILINE), float)

    run_dir = folder / "doom"
    data: dict[str, Any] = dict(collect_episodes=1800, collect_per_task=16)
    args = script.Args(env_id="doom", vision_epochs=1, run_dir=run_dir, resume=True, **data)
    script.train(replace(args, stage="collect"))
    script.train(replace(args, stage="vision"))

    rows = list(read_metrics(run_dir))
    frames = np.diff([0, *(row["seconds"] for row in rows)]) * [row["charts/SPS"] for row in rows]
    updates = frames[["losses/vision" in row for row in rows]].round() // args.vision_batch
    middles = updates.cumsum() - updates / 2  # a row holds the mean over its updates
    losses = [(row["losses/vision"], row["losses/reconstruction"]) for row in rows if "losses/vision" in row]
    total, error = np.transpose(losses)
    kl = total - error  # with its floor, as the original logs it

    published = published[published[:, 0] <= 6000]
    panels = [
        Panel("Squared error", "update", "per frame", [np.c_[middles, error][1:]], [published[:, [0, 1]]]),
        Panel("KL, with its floor", "update", "per frame", [np.c_[middles, kl][1:]], [published[:, [0, 2]]]),
    ]  # our first row, of the untrained V, would be far off the scale
    return _compare(panels, folder / "doom_published.png")


def car(folder: Path, original: Path) -> dict[str, Any]:
    """The paper's V, M, C and CMA-ES on a small budget. A second search, on the same V, sees only z."""
    import es_world_models_mpi as script

    history = np.array(json.loads((original / "carracing/log/carracing.cma.16.64.hist.json").read_text()))
    published = history[: _SMALL_CAR["generations"], [0, 2]]  # the generation, and its mean return

    with_h = folder / "car/zh"
    z_alone = folder / "car/z"
    script.train(script.Args(run_dir=with_h, resume=True, **_SMALL_CAR))
    script.train(script.Args(controller="z", load_memory=with_h, run_dir=z_alone, resume=True, **_SMALL_CAR))

    panels = []
    scores = {}
    for title, run_dir, theirs in ("z and h", with_h, [published]), ("z alone", z_alone, []):
        unit, ours = learning_curve(read_metrics(run_dir), "charts/episodic_return")
        panels.append(Panel(title, unit, "mean return of the population", [ours], theirs))
        scores[run_dir.name] = script.evaluate(script.EvalArgs(checkpoint=run_dir, episodes=1000, fast_frames=True))
    return _compare(panels, folder / "car_published.png") | scores


def pct(folder: Path, steps: int = 5_000_000) -> dict[str, Any]:
    """Setting 2. No curve is published, but a user's log of the original has one point (its repository's issue 6)."""
    import pct_acktr as script

    run_dir = folder / "pct"
    script.train(script.Args(setting=2, total_timesteps=steps, num_threads=1, run_dir=run_dir, resume=True))
    ours = episode_curve(run_dir, "charts/utilisation", points=50)
    ours[:, 1] *= 100
    panel = Panel("Setting 2", "steps", "per cent of the bin filled", [ours], [np.array([[4.9e6, 79.0]])])
    sequences = Path(script.__file__).parent / "tests/data/pct/sequences_discrete.npz"
    held_out = script.evaluate(script.EvalArgs(checkpoint=run_dir, sequences=sequences))
    return _compare([panel], folder / "pct_published.png") | {"held_out": held_out}


def _train_for(iterations: int, script: ModuleType, args: Any) -> None:
    """Stop a run early. Its schedules stay those of the whole budget."""

    def is_done(_: object = None) -> bool:
        return len(list(read_metrics(args.run_dir))) >= iterations

    if not is_done():
        script.train(args, is_done)


def _compare(panels: list[Panel], picture: Path) -> dict[str, Any]:
    """Draw the panels side by side, and give their numbers."""
    figure = Figure(figsize=(1.5 + 3 * len(panels), 3), layout="constrained")
    for place, panel in enumerate(panels, 1):
        axes = figure.add_subplot(1, len(panels), place, title=panel.title, xlabel=panel.x_label, ylabel=panel.y_label)
        theirs = [axes.plot(*curve.T, "o-", color="grey", linewidth=1, markersize=3)[0] for curve in panel.published]
        ours = [axes.plot(*curve.T, color="C0")[0] for curve in panel.ours]
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.grid(alpha=0.3)
        if theirs and place == 1:
            axes.legend([ours[0], theirs[0]], ["here", "the original"])
    figure.savefig(picture, dpi=110)
    return {panel.title: {"here": _as_text(panel.ours), "published": _as_text(panel.published)} for panel in panels}


def _as_text(curves: list[Curve]) -> list[str]:
    return [", ".join(f"{x:.0f}: {y:.2f}" for x, y in curve) for curve in curves]


if __name__ == "__main__":
    benchmarks: dict[str, Any] = {each.__name__: each for each in (ppo, lake, mapf, doom, car, pct)}
    print(json.dumps(tyro.extras.subcommand_cli_from_dict(benchmarks), indent=2))
