"""The figures for calling and fine-tuning a policy. Each prints one JSON object.

python benchmarks/using.py act
python benchmarks/using.py fine-tune --folder runs/own    # after own_environment.py learn --task lunar-lander
"""

import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import tyro

sys.path.insert(0, str(Path(__file__).parents[1]))

import plainrl
from common.logs import read_metrics

_SCRIPT = [sys.executable, str(Path(__file__).parents[1] / "ppo_trxl_jax.py")]
_OBSERVATIONS = {  # for the bundled policies, which are of the cpu presets
    "ppo_trxl_tiles": np.zeros(8268, np.float32),
    "meta_rl_lake": np.zeros(4, np.float32),
    "world_models_car": np.zeros((64, 64, 3), np.uint8),  # on such a frame, no action is held
    "world_models_doom": np.zeros((64, 64, 3), np.uint8),
}
_WINDY = ["--env-id", "LunarLander-v3", "--env-kwargs", '{"enable_wind": true}']
_SOLVED = 200


def act(episodes: int = 20, steps: int = 100) -> dict[str, Any]:
    """Milliseconds for one `act` of each bundled policy: the median, and the 99th percentile."""
    results = {}
    for name, observation in _OBSERVATIONS.items():
        policy = plainrl.load_policy(f"pretrained/{name}.safetensors")
        policy.act(observation)  # which compiles
        seconds = []
        for _ in range(episodes):
            policy.reset()
            for _ in range(steps):
                began = time.perf_counter()
                policy.act(observation, reward=0.0)
                seconds.append(time.perf_counter() - began)
        results[name] = (1000 * np.percentile(seconds, [50, 99])).round(2).tolist()
    return results


def fine_tune(folder: Path, seeds: tuple[int, ...] = (0, 1, 2), steps: int = 600_000) -> dict[str, Any]:
    """Steps until LunarLander with wind is solved, from a policy trained without wind and from scratch."""
    results = {}
    for seed in seeds:
        source = str(folder / f"lunar-lander_{seed}")
        printed = subprocess.check_output([*_SCRIPT, "eval", "--checkpoint", source, *_WINDY, "--episodes", "100"])
        result = {"score before fine-tuning": json.loads(printed)["score"]}
        starts = {"fine-tuned": ["--load-model", source, "--learning-rate", "1.5e-3"], "scratch": []}
        for name, start in starts.items():
            run_dir = folder / f"wind-{name}_{seed}"
            flags = ["--preset", "gym", "--total-timesteps", str(steps), "--seed", str(seed), "--run-dir", str(run_dir)]
            subprocess.run([*_SCRIPT, *flags, *_WINDY, *start, "--resume"], check=True)
            result[name] = _steps_to_solve(run_dir)
        results[f"seed {seed}"] = result
    return results


def _steps_to_solve(run_dir: Path) -> int | None:
    """The first step at which the last 100 training episodes have a mean return of 200."""
    returns: list[float] = []
    for row in read_metrics(run_dir):
        returns += [row.get("charts/episodic_return", 0.0)] * int(row["charts/episodes"])
        if len(returns) >= 100 and np.mean(returns[-100:]) >= _SOLVED:
            return int(row["step"])
    return None


if __name__ == "__main__":
    print(json.dumps(tyro.extras.subcommand_cli_from_dict({"act": act, "fine-tune": fine_tune})))
