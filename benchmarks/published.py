"""The `paper` presets beside the published curves. Each command trains, or resumes, and prints one JSON object.

python benchmarks/published.py ppo --folder runs/published

The runs have the published schedules, and are stopped early.
"""

import json
import sys
from pathlib import Path
from typing import Any, Literal

import tyro

sys.path.insert(0, str(Path(__file__).parents[1]))

from common.logs import read_metrics

PPOTask = Literal["MemoryChain-bsuite", "DeepSea-bsuite", "GaussianBandit-misc", "Craftax-Symbolic-v1"]

_CRAFTAX: PPOTask = "Craftax-Symbolic-v1"
_GYMNAX_SETTINGS: dict[str, Any] = dict(num_envs=512, gamma=0.99, ent_coef=0.01, total_timesteps=10_000_000)
_PPO_UPDATES: dict[PPOTask, int] = {
    "MemoryChain-bsuite": 11,
    "DeepSea-bsuite": 11,
    "GaussianBandit-misc": 41,
    _CRAFTAX: 420,  # 5.5e7 steps, since each published point is a mean over 1e7
}


def ppo(folder: Path, tasks: tuple[PPOTask, ...] = tuple(_PPO_UPDATES), seeds: tuple[int, ...] = (0, 1, 2)) -> Any:
    """PPO with the original's settings for gymnax, and for Craftax. Gives the last update's returns."""
    import ppo_trxl_jax as script

    for task in tasks:
        for seed in seeds:
            settings = {} if task == _CRAFTAX else _GYMNAX_SETTINGS
            run_dir = folder / task / str(seed)
            args = script.Args(env_id=task, seed=seed, run_dir=run_dir, resume=True, **settings)
            steps = _PPO_UPDATES[task] * args.steps_per_iteration
            if max((row["step"] for row in read_metrics(run_dir)), default=0) < steps:
                script.train(args, lambda row, steps=steps: row["step"] >= steps)  # type: ignore[misc]
    return {task: [rows[-1]["charts/episodic_return"] for rows in _runs(folder / task)] for task in tasks}


def _runs(folder: Path) -> list[list[dict[str, float]]]:
    return [list(read_metrics(run_dir)) for run_dir in sorted(folder.iterdir())]


if __name__ == "__main__":
    benchmarks = {each.__name__.replace("_", "-"): each for each in (ppo,)}
    print(json.dumps(tyro.extras.subcommand_cli_from_dict(benchmarks), indent=2))
