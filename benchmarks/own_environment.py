"""PPO's figures on Gymnasium tasks, in benchmarks/README.md. Each prints one JSON object.

python benchmarks/own_environment.py learn --task lunar-lander --folder runs/gym
python benchmarks/own_environment.py early --task aim
python benchmarks/own_environment.py curves --folder runs/gym --out curves.png
python benchmarks/own_environment.py speed --env-id CartPole-v1

They need: pip install "gymnasium[mujoco]" minigrid popgym sb3-contrib
"""

import json
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import tyro

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.episode_curve import episode_curve

_SCRIPT = [sys.executable, str(Path(__file__).parents[1] / "ppo_trxl_jax.py")]
_SMALL_STEPS = (
    "--num-envs 32 --update-epochs 4 --learning-rate 1e-3 --adam-eps 1e-5 --max-grad-norm 0.5 "
    "--gae-lambda 0.95 --vf-coef 0.5 --activation relu"
)
_POPGYM = (
    f"--env-id popgym:popgym-RepeatPreviousMedium-v0 {_SMALL_STEPS} --window-grad 32 --gamma 0 "
    "--ent-coef 0.05 --final-ent-coef 0 --update-epochs 2"
)
_MINIGRID = (
    f"--env-id benchmarks.minigrid_memory:make {_SMALL_STEPS} --total-timesteps 2e6 --window-grad 32 "
    "--ent-coef 0.02 --gating-bias 0 --num-heads 4"
)
_TASKS = {  # the flags beside --preset gym
    "cartpole": "--env-id CartPole-v1 --total-timesteps 2e5",
    "lunar-lander": "--env-id LunarLander-v3",
    "half-cheetah": "--env-id HalfCheetah-v5",
    "half-cheetah-tuned": (
        f"--env-id HalfCheetah-v5 {_SMALL_STEPS} --window-mem 0 --ent-coef 0 --num-minibatches 8 "
        "--gamma 0.98 --gae-lambda 0.9 --learning-rate 5e-4 --initial-std 0.4"
    ),
    "minigrid": f"{_MINIGRID} --window-mem 32",
    "minigrid-no-memory": f"{_MINIGRID} --window-mem 0",
    "popgym": f"{_POPGYM} --window-mem 32 --num-heads 8 --gating-bias 0",
    "popgym-rnn": f"{_POPGYM} --seq-model rnn",
}
_EARLY_TASKS = {
    "aim": "benchmarks.own_environment:Aim",
    "pendulum": "Pendulum-v1",
    "lunar-lander": "LunarLander-v3",
    "lunar-lander-continuous": "LunarLanderContinuous-v3",
    "half-cheetah": "HalfCheetah-v5",
}
_TITLES = {
    "benchmarks.minigrid_memory:make": "MiniGrid-MemoryS9",
    "popgym:popgym-RepeatPreviousMedium-v0": "RepeatPreviousMedium",
}


class Aim(gymnasium.Env):
    """Point at the spot that is shown, eight times. The best return is 0, and always the middle gives -6.4."""

    observation_space = gymnasium.spaces.Box(-0.8, 0.8, (2,))
    action_space = gymnasium.spaces.Box(-1, 1, (2,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.age = 0
        return self._new_spot(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        miss = float(np.abs(action - self.spot).sum())
        self.age += 1
        return self._new_spot(), -miss, self.age == 8, False, {}

    def _new_spot(self) -> np.ndarray:
        self.spot = self.np_random.uniform(-0.8, 0.8, 2).astype(np.float32)
        return self.spot


def early(task: str, seeds: tuple[int, ...] = (0, 1, 2), episodes: int = 20) -> dict[str, Any]:
    """The preset alone, after 1e5 steps: held-out returns, and the CPU seconds of training with its compilation."""
    import ppo_trxl_jax as ppo

    results = {}
    for seed in seeds:
        with tempfile.TemporaryDirectory() as folder:
            flags: dict[str, Any] = dict(env_id=_EARLY_TASKS[task], total_timesteps=100_000, seed=seed)
            began = time.process_time()
            ppo.train(ppo.Args(preset="gym", num_workers=0, run_dir=Path(folder), **flags))  # no CPU time goes unseen
            seconds = time.process_time() - began
            held_out = partial(ppo.EvalArgs, checkpoint=Path(folder, "checkpoints/latest.safetensors"), num_workers=0)
            results[f"seed {seed}"] = {
                "cpu_seconds": seconds,
                "sampled": ppo.evaluate(held_out(episodes=episodes, policy="trained"))["score"],
                "greedy": ppo.evaluate(held_out(episodes=episodes, policy="greedy"))["score"],
            }
    return {task: results}


def learn(task: str, folder: Path, seeds: tuple[int, ...] = (0, 1, 2), episodes: int = 100) -> dict[str, Any]:
    """Train or resume each seed, and score its last weights on held-out episodes."""
    results = {}
    for seed in seeds:
        run_dir = str(folder / f"{task}_{seed}")
        flags = ["--preset", "gym", *_TASKS[task].split(), "--seed", str(seed), "--run-dir", run_dir, "--resume"]
        subprocess.run([*_SCRIPT, *flags], check=True)
        last = f"{run_dir}/checkpoints/latest.safetensors"
        printed = subprocess.check_output([*_SCRIPT, "eval", "--checkpoint", last, "--episodes", str(episodes)])
        results[f"seed {seed}"] = json.loads(printed) | {
            "training": json.loads(Path(run_dir, "summary.json").read_text())
        }
    return {task: results}


def curves(folder: Path, out: Path) -> dict[str, Any]:
    """A panel for each environment in `learn`'s folder, and a line for each seed."""
    from matplotlib.figure import Figure

    runs: dict[str, list[Path]] = {}
    for task in _TASKS:
        for run in sorted(folder.glob(f"{task}_*")):
            env_id = _TASKS[task].split()[1]
            runs.setdefault(_TITLES.get(env_id, env_id), []).append(run)
    figure = Figure((3.2 * len(runs), 2.8), layout="constrained")
    for axes, (env_id, folders) in zip(figure.subplots(1, len(runs), squeeze=False)[0], runs.items(), strict=True):
        tasks = list(dict.fromkeys(run.name.partition("_")[0] for run in folders))
        for run in folders:
            curve = episode_curve(run, "charts/episodic_return", points=40)
            task, _, seed = run.name.partition("_")
            axes.plot(*curve.T, color=f"C{tasks.index(task)}", label=task if seed == "0" else None)
        axes.set(title=env_id, xlabel="steps", ylabel="return in training")
        axes.ticklabel_format(axis="x", scilimits=(0, 0))
        if len(tasks) > 1:
            axes.legend()
    figure.savefig(out, dpi=90)
    return {"runs": sum(map(len, runs.values()))}


def speed(env_id: str, iterations: int = 12, repeats: int = 3) -> dict[str, Any]:
    """Steps per second of --seq-model rnn and of sb3-contrib's RecurrentPPO, alternately, at the same sizes.

    Both have 32 environments, 64 steps, 4 epochs of 4 minibatches, one recurrent layer of 64 that actor and critic
    share, heads of 64 x 64, and normalisation. RecurrentPPO offers only an LSTM, and backpropagates through the whole
    rollout, so ours does too. Neither counts its first iteration.
    """
    rates: dict[str, list[int]] = {"ours": [], "sb3": []}
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as folder:
            steps = 2048 * (1 + iterations)
            flags = f"--preset gym {_SMALL_STEPS} --seq-model rnn --window-grad 64 --total-timesteps {steps}"
            subprocess.run([*_SCRIPT, *flags.split(), "--env-id", env_id, "--run-dir", folder], check=True)
            rows = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
        rates["ours"].append(round(2048 * iterations / (rows[-1]["seconds"] - rows[0]["seconds"])))
        rates["sb3"].append(round(2048 * iterations / _sb3_seconds(env_id, iterations)))
    return {**rates, "ratio": np.mean(rates["ours"]) / np.mean(rates["sb3"])}


def _sb3_seconds(env_id: str, iterations: int) -> float:
    from sb3_contrib import RecurrentPPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    network = dict(lstm_hidden_size=64, shared_lstm=True, enable_critic_lstm=False, net_arch=[64, 64])
    model = RecurrentPPO(
        "MlpLstmPolicy", VecNormalize(make_vec_env(env_id, 32, seed=0)), learning_rate=1e-3, n_steps=64,
        batch_size=512, n_epochs=4, ent_coef=0.003, policy_kwargs=network, seed=0,
    )  # fmt: skip
    model.learn(2048)
    began = time.perf_counter()
    model.learn(2048 * iterations, reset_num_timesteps=False)
    return time.perf_counter() - began


if __name__ == "__main__":
    commands: dict[str, Any] = {"learn": learn, "early": early, "curves": curves, "speed": speed}
    print(json.dumps(tyro.extras.subcommand_cli_from_dict(commands)))
