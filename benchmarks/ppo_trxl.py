"""PPO's figures in docs/ppo_trxl.md and benchmarks/README.md. Each prints one JSON object; use an idle machine.

python benchmarks/ppo_trxl.py speed --num-envs 64 --updates 4
python benchmarks/ppo_trxl.py profile --preset cpu
python benchmarks/ppo_trxl.py start --preset cpu
python benchmarks/ppo_trxl.py interrupt
python benchmarks/ppo_trxl.py memory-chain
python benchmarks/ppo_trxl.py pictures
python benchmarks/ppo_trxl.py craftax --flags='--total-timesteps 4e6' --seed 1
"""

import json
import os
import resource
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import tyro

_SCRIPT = [sys.executable, str(Path(__file__).parents[1] / "ppo_trxl_jax.py")]


def _train(*flags: object) -> list[dict[str, float]]:
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([*_SCRIPT, "--run-dir", folder, *map(str, flags)], check=True)
        return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def speed(num_envs: int | None = 64, updates: int = 4, preset: str = "paper") -> dict[str, Any]:
    """Steps per second, and peak memory from the launch to the last checkpoint. None is the preset's number."""
    sys.path.insert(0, str(Path(__file__).parents[1]))
    from ppo_trxl_jax import Args

    args = Args(preset=preset)  # type: ignore[arg-type]
    num_envs = num_envs or args.num_envs
    rows = _train("--preset", preset, "--num-envs", num_envs, "--total-timesteps", num_envs * args.num_steps * updates)
    peak_bytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {
        "num_envs": num_envs,
        "steps_per_second": rows[-1]["step"] / rows[-1]["seconds"],
        "each_update": [round(row["charts/SPS"]) for row in rows],
        "peak_gib": peak_bytes / 2**30,
    }


def profile(preset: str = "paper", num_envs: int | None = None, updates: int = 2) -> dict[str, Any]:
    """The share of an update that learning takes, and its GFLOP/s by XLA's count of the gradient's operations."""
    sys.path.insert(0, str(Path(__file__).parents[1]))
    import jax

    import ppo_trxl_jax as ppo
    from common import machine
    from common.jax_tools import make_mesh, put_on_mesh

    machine.reuse_freed_memory()
    changes: dict[str, Any] = {"num_envs": num_envs} if num_envs else {}
    args = ppo.Args(preset=preset, **changes)  # type: ignore[arg-type]
    mesh = make_mesh(args, args.minibatch_envs)
    agent = ppo.Agent(args, ppo.make_env(args))
    params, optimizer, episodes, memory = put_on_mesh(jax.jit(lambda: ppo.init_state(agent, 0))(), mesh)
    playing = learning = 0.0
    for update in range(1 + updates):  # the first compiles, and is not timed
        began = time.perf_counter()
        episodes, steps, last_value = ppo.rollout(agent, params, episodes, memory)
        batch = ppo.Batch(memory, steps, *ppo.advantages_and_targets(agent, params, steps, last_value))
        memory = ppo.next_memory(agent, memory, steps)
        played = time.perf_counter()
        ppo.ppo_update(agent, (params, optimizer), batch, update)
        if update:
            playing += played - began
            learning += time.perf_counter() - played
    gradient = jax.jit(jax.grad(lambda params, rows: ppo.ppo_loss(agent, params, rows, 0.0)[0]))
    costs: Any = gradient.lower(*jax.device_get((params, batch))).cost_analysis()
    return {
        "steps_per_second": updates * args.steps_per_iteration / (playing + learning),
        "learning_share": learning / (playing + learning),
        "learning_gflops": updates * args.update_epochs * costs["flops"] / learning / 1e9,
    }


def start(num_envs: int | None = None, preset: str = "paper") -> dict[str, Any]:
    """Seconds from the launch to the end of the first update, less its work: with empty caches, then with full ones."""
    seconds = {}
    flags = ["--preset", preset, *(["--num-envs", num_envs] if num_envs else [])]
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": f"{cache}/jax", "NUMBA_CACHE_DIR": f"{cache}/numba"}
        for name in ("first", "second"):
            with tempfile.TemporaryDirectory() as folder:
                process, seconds[name] = _launch_and_finish_an_update(folder, *flags, env=environment)
                process.kill()
                process.wait()
    return seconds


def interrupt(num_envs: int = 1024, after_seconds: float = 5) -> dict[str, Any]:
    """Seconds from Ctrl-C in the second iteration to the exit, checkpoint included."""
    with tempfile.TemporaryDirectory() as folder:
        process, _ = _launch_and_finish_an_update(folder, "--num-envs", num_envs, "--checkpoint-every", 100)
        time.sleep(after_seconds)
        pressed = time.monotonic()
        process.send_signal(signal.SIGINT)
        return {"status": process.wait(), "seconds_to_exit": time.monotonic() - pressed}


def _launch_and_finish_an_update(folder: str, *flags: object, **options: Any) -> tuple[subprocess.Popen[bytes], float]:
    """Also returns the seconds of start-up, most of which are compilation within that update."""
    began = time.monotonic()
    process = subprocess.Popen([*_SCRIPT, "--run-dir", folder, *map(str, flags)], **options)
    log = Path(folder, "metrics.jsonl")
    while not (log.exists() and "\n" in log.read_text()):
        if process.poll() is not None:
            sys.exit("the run failed")
        time.sleep(0.05)
    return process, time.monotonic() - began - json.loads(log.read_text().partition("\n")[0])["seconds"]


def memory_chain(seeds: tuple[int, ...] = (0, 1, 2)) -> dict[str, Any]:
    """Steps to a return of 0.95 with the cue in reach (window 32) and out of it (window 4)."""
    results = {}
    for window in (32, 4):
        for seed in seeds:
            rows = _train("--preset", "memory", "--window-mem", window, "--seed", seed)
            returns = [row["charts/episodic_return"] for row in rows]
            solved = (row["step"] for row in rows if row["charts/episodic_return"] >= 0.95)
            results[f"window {window}, seed {seed}"] = {
                "steps_to_0.95": next(solved, None),
                "mean_of_last_10_updates": sum(returns[-10:]) / 10,
            }
    return results


def pictures(seed: int = 0, steps: int = 50_000) -> dict[str, Any]:
    """The gym preset on Catch, in pictures of 84 x 84: its speed after the first update, and its learning curve."""
    rows = _train("--preset", "gym", "--env-id", "benchmarks.catch:Catch", "--total-timesteps", steps, "--seed", seed)
    return {
        "steps_per_second": (rows[-1]["step"] - rows[0]["step"]) / (rows[-1]["seconds"] - rows[0]["seconds"]),
        "returns": {row["step"]: round(row["charts/episodic_return"], 2) for row in rows},
    }


def craftax(seed: int = 0, flags: str = "") -> dict[str, Any]:
    """The cpu preset's score on 200 held-out worlds, with any further `flags`."""
    with tempfile.TemporaryDirectory() as folder:
        training = ["--preset", "cpu", "--seed", str(seed), "--run-dir", folder, *shlex.split(flags)]
        subprocess.run([*_SCRIPT, *training], check=True)
        held_out = json.loads(subprocess.check_output([*_SCRIPT, "eval", "--checkpoint", folder]))
        return {"training": json.loads(Path(folder, "summary.json").read_text()), "held_out": held_out}


if __name__ == "__main__":
    functions = speed, profile, start, interrupt, memory_chain, pictures, craftax
    benchmarks = {each.__name__.replace("_", "-"): each for each in functions}
    print(json.dumps(tyro.extras.subcommand_cli_from_dict(benchmarks), indent=2))
