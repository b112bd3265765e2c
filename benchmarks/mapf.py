"""Path finding's figures. Time on an idle machine. DATA holds the folders movingai/ and pogema/ (see README.md).

python benchmarks/mapf.py simulator --data DATA
python benchmarks/mapf.py paper-network
python benchmarks/mapf.py ray-workers
python benchmarks/mapf.py cpu-preset --run-dir runs/mapf
python benchmarks/mapf.py many-agents --data DATA
python benchmarks/mapf.py pogema --data DATA
python benchmarks/mapf.py movingai --data DATA
python benchmarks/mapf.py lifelong --data DATA
python benchmarks/mapf.py search --data DATA --lacam3 PROGRAM
python benchmarks/mapf.py large-map
python benchmarks/mapf.py first-plan --data DATA --lacam0 PROGRAM
python benchmarks/mapf.py svo --data DATA
"""

import itertools
import json
import subprocess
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

import mapf_ppo_ray as mapf
from common import machine
from common.torch_tools import snapshot
from envs.mapf import baselines
from envs.mapf.files import read_map, read_scenario
from envs.mapf.maps import place
from envs.mapf.worlds import GridRules, Worlds
from extras.mapf import plan_cluster
from extras.mapf.planner import validator
from extras.mapf.planner.distances import route_lengths
from extras.mapf.planner.plans import read_plan

_MAPS = "random-32-32-10", "random-32-32-20", "room-32-32-4", "maze-32-32-2", "warehouse-10-20-10-2-1"
_CROWDS = (_MAPS[1], 400), (_MAPS[2], 341), (_MAPS[3], 200), (_MAPS[3], 333), (_MAPS[4], 400)
_POLICIES: dict[str, dict[str, Any]] = {"trained": {}, "shielded": {"shield": True}, "pibt": {"policy": "pibt"}}


def _evaluate(*names: str, **flags: Any) -> dict[str, float]:
    result = mapf.evaluate(mapf.EvalArgs(**flags))
    return {name: round(result[name], 3) for name in names}


def _solved_and_cost(runs: list[dict[str, float]]) -> dict[str, Any]:
    ratios = [run["sum_of_costs"] / run["sum_of_costs_lower_bound"] for run in runs if run["score"]]
    return {"solved": len(ratios), "cost_ratio": round(np.mean(ratios), 2) if ratios else None}


def _scenario(data: Path, name: str) -> dict[str, Path]:
    return {"map": data / "movingai" / f"{name}.map", "scen": data / "movingai" / f"{name}-random-1.scen"}


def simulator(data: Path, count: int = 16, steps: int = 128) -> dict[str, Any]:
    """Steps of a world per second on one core, with observations, partners and blocking, under noisy greedy moves."""
    walls, rng, results = read_map(data / "movingai" / "random-32-32-10.map"), np.random.default_rng(0), {}
    for agents in (8, 32, 128):
        worlds, clock = Worlds.of([place(rng, walls, agents) for _ in range(count)], GridRules(), rng), []
        for _ in range(steps + 1):  # the first compiles
            merit, svo = baselines.noisy_greedy(worlds, rng)
            action, began = merit.argmax(-1), time.perf_counter()
            worlds.step(action, svo, rng)
            worlds.observe()
            clock.append(time.perf_counter() - began)
        results[f"{agents} agents"] = count * steps / sum(clock[1:])
    return results


def paper_network(minibatches: int = 4) -> dict[str, Any]:
    """The paper's settings: acting on one thread, minibatches on all, and an iteration at those rates."""
    paper, args = mapf.Args(), mapf.Args(num_envs=1, num_steps=256, num_minibatches=1, update_epochs=minibatches)
    worker = mapf.RolloutWorker(args)
    network, optimizer = worker.network, torch.optim.Adam(worker.network.parameters(), 1e-5, fused=True)
    weights, clock = snapshot(params=network), []
    torch.set_num_threads(machine.cores())
    for _ in range(2):  # the first warms up
        clock = [time.perf_counter()]
        batch = worker.run_task(weights, {}, 0, 0).batch
        clock.append(time.perf_counter())
        mapf.ppo_update(args, network, optimizer, batch, 0)
        clock.append(time.perf_counter())
    acting, minibatch = 256 / (clock[1] - clock[0]), (clock[2] - clock[1]) / minibatches
    seconds = paper.iteration_steps / acting / machine.cores() + paper.update_epochs * paper.num_minibatches * minibatch
    return {"acting_steps_per_second": acting, "seconds_per_minibatch": minibatch, "seconds_per_iteration": seconds}


def ray_workers(iterations: int = 40) -> dict[str, Any]:
    """Rollout steps per second with the cpu preset, in this process and through one and two Ray workers."""
    results = {}
    for count in (0, 1, 2):
        args = mapf.Args(preset="cpu", num_workers=count)
        network = mapf.build_network(args)
        tasks: list[Any] = [{}] * args.num_tasks
        with plan_cluster(args, mapf.ActorCritic, network.device, mapf.__file__) as cluster:
            workers = mapf.start_workers(args, cluster)
            clock = []
            for iteration in range(iterations + 1):  # the first starts the workers
                played = mapf.collect_rollouts(cluster, workers, network, tasks, iteration)
                tasks = [result.task_state for result in played]
                clock.append(time.perf_counter())
        results[f"{count} workers"] = iterations * args.iteration_steps / (clock[-1] - clock[0])
    return results


def cpu_preset(run_dir: Path) -> dict[str, Any]:
    """Train through Ray. Memory is that of all processes together, with shared pages counted once (Linux only)."""
    began, peak = time.monotonic(), 0
    process = psutil.Popen([sys.executable, mapf.__file__, "--preset", "cpu", "--run-dir", run_dir])
    while process.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, sum(each.memory_full_info().pss for each in [process, *process.children(recursive=True)]))
        time.sleep(3)
    summary = json.loads((run_dir / "summary.json").read_text())
    return summary | {"minutes_in_all": (time.monotonic() - began) / 60, "peak_gib": peak / 2**30}


def many_agents(data: Path) -> dict[str, Any]:
    """The bundled policy on the warehouse map with random starts and goals, on one core."""
    torch.set_num_threads(1)
    task = dict(map=data / "movingai" / f"{_MAPS[-1]}.map", episodes=1, max_steps=128)
    return {f"{agents} agents": _evaluate("ms_per_step", **task, num_agents=agents) for agents in (100, 300, 1000)}


def pogema(
    data: Path,
    checkpoint: Path | None = None,
    policies: tuple[str, ...] = (*_POLICIES, "greedy", "search"),
    agents: tuple[int, ...] = (8, 16, 32, 64),
) -> dict[str, Any]:
    """Success and the sum of costs on POGEMA's validation sets, within 128 steps."""
    known = _POLICIES | {"search": {"search": True, "time_limit": 1}}
    results = {}
    for policy, name in itertools.product(policies, ("random", "mazes")):
        task = dict(instances=data / "pogema" / f"{name}.jsonl", max_steps=128, checkpoint=checkpoint)
        flags = known.get(policy, {"policy": policy})
        runs = {count: _evaluate("score", "sum_of_costs", **task, **flags, num_agents=count) for count in agents}
        results[f"{policy}, {name}"] = {count: run["score"] for count, run in runs.items()}
        results[f"{policy}, {name}, sum of costs"] = {count: run["sum_of_costs"] for count, run in runs.items()}
    return results


def lifelong(data: Path, checkpoint: Path | None = None) -> dict[str, Any]:
    """Goals a step on POGEMA's validation sets, in episodes as long as its own."""
    results = {}
    for policy, (name, steps), count in itertools.product(_POLICIES, (("random", 256), ("mazes", 128)), (32, 64)):
        task = dict(instances=data / "pogema" / f"{name}.jsonl", num_agents=count, max_steps=steps, lifelong=True)
        flags = _POLICIES[policy] | {"checkpoint": checkpoint}
        results[f"{policy}, {name}, {count}"] = _evaluate("score", "score_sem", **task, **flags)
    return results


def movingai(data: Path, seeds: int = 5) -> dict[str, Any]:
    """Each map's scenario random-1 within 512 steps: runs solved, their sum of costs over its bound, and arrivals."""
    results = {}
    for name in _MAPS:
        files = _scenario(data, name)
        for agents in (8, 32, 128):
            for policy, flags in _POLICIES.items():
                wanted = "score", "sum_of_costs", "sum_of_costs_lower_bound", "arrival_rate"
                runs = [
                    _evaluate(*wanted, **files, **flags, num_agents=agents, max_steps=512, seed=n) for n in range(seeds)
                ]
                arrival_rate = round(np.mean([run["arrival_rate"] for run in runs]), 3)
                results[f"{name}, {agents}, {policy}"] = _solved_and_cost(runs) | {"arrival_rate": arrival_rate}
    return results


def search(
    data: Path, lacam3: Path, time_limits: tuple[int, ...] = (1, 10), seeds: tuple[int, ...] = (0, 1)
) -> dict[str, Any]:
    """Our search and your build of github.com/Kei18/lacam3 in turns, on crowded scenarios. Pin it to one core."""
    settings = {"lacam3": (), "lacam3, one PIBT and refiner": ("--pibt-num", 1, "--refiner-num", 1)}
    results = {}
    for (name, agents), time_limit, seed in itertools.product(_CROWDS, time_limits, seeds):
        files, case = _scenario(data, name), f"{name}, {agents}, {time_limit} s, seed {seed}"
        with tempfile.TemporaryDirectory() as folder:
            plan = Path(folder, "plan.txt")
            ours = _evaluate(
                "seconds", **files, num_agents=agents, search=True, time_limit=time_limit, seed=seed, plan=plan
            )
            results[f"{case}, ours"] = _judge(files, agents, plan) | ours
            for solver, options in settings.items():
                flags = "-m", files["map"], "-i", files["scen"], "-N", agents, "-t", time_limit, "-s", seed, "-o", plan
                subprocess.run([lacam3, *map(str, (*flags, *options))], check=True, capture_output=True)
                log = dict(line.split("=") for line in plan.read_text().split() if "=" in line)
                costs = _judge(files, agents, plan) if log["solved"] == "1" else {}
                results[f"{case}, {solver}"] = costs | {"seconds": float(log["comp_time"]) / 1000}
    return results


def _judge(files: dict[str, Path], agents: int, path: Path) -> dict[str, float]:
    """A solved plan's sum of costs, and the sum of loss that LaCAM3 minimises, over their common lower bound."""
    instance, plan = read_scenario(files["scen"], read_map(files["map"]), agents), read_plan(path)
    away = (plan != instance.goals).any(-1)
    if away[-1].any() or validator.find_fault(instance.walls, instance.starts, plan):
        return {}
    bound = route_lengths(instance).sum()
    cost, loss = validator.arrival_times(instance.goals, plan).sum(), (away[:-1] | away[1:]).sum()
    return {"cost_ratio": round(cost / bound, 3), "loss_ratio": round(loss / bound, 3)}


def large_map() -> dict[str, Any]:
    """1,000 agents on 316 x 316 cells with a limit of 2 s: the search's own seconds, and those of the whole call."""
    _evaluate(search=True, episodes=1, time_limit=0)  # compiles
    results = {}
    for density in (0.0, 0.2):
        task = dict(maps=("random",), sides=(316, 316), density=(density, density), num_agents=1000, episodes=1)
        began = time.perf_counter()
        run = _evaluate("score", "seconds_to_first_plan", "seconds", **task, search=True, time_limit=2)
        results[f"density {density}"] = run | {"seconds_in_all": time.perf_counter() - began}
    return results


def first_plan(data: Path, lacam0: Path, seeds: int = 5) -> dict[str, Any]:
    """Our search and your build of github.com/Kei18/lacam0, in turns: medians over the seeds."""
    results = {}
    for name, agents in _CROWDS:
        files, runs = _scenario(data, name), []
        for seed in range(seeds):
            ours = _evaluate(
                "seconds_to_first_plan", **files, num_agents=agents, policy="lacam", time_limit=1, seed=seed
            )
            with tempfile.TemporaryDirectory() as folder:
                log = Path(folder, "result.txt")
                flags = "-m", files["map"], "-i", files["scen"], "-N", agents, "-s", seed, "-o", log, "--log_short"
                subprocess.run([lacam0, *map(str, flags)], check=True, capture_output=True)
                theirs = dict(line.split("=") for line in log.read_text().split())
            cost_ratio = int(theirs["soc"]) / int(theirs["soc_lb"])
            runs.append((ours["seconds_to_first_plan"], float(theirs["comp_time"]) / 1000, cost_ratio))
        names = "seconds", "lacam0_seconds", "lacam0_cost_ratio"
        results[f"{name}, {agents}"] = dict(zip(names, np.median(runs, axis=0).round(3), strict=True))
    return results


def svo(
    data: Path,
    steps: int = 100_000,
    seeds: tuple[int, ...] = (0, 1, 2),
    forms: tuple[str, ...] = ("learned", "held", "fixed", "random", "none"),
) -> dict[str, Any]:
    """Short runs of the cpu preset on one core with each form of SVO, scored on POGEMA at 32 agents."""
    results = {}
    for form in forms:
        flags: dict[str, Any] = {"svo_hold": 8} if form == "held" else {"svo": form}
        flags |= dict(preset="cpu", total_timesteps=steps, num_envs=32, envs_per_task=32, num_workers=0, num_threads=1)
        for seed in seeds:
            with tempfile.TemporaryDirectory() as folder:
                mapf.train(mapf.Args(run_dir=Path(folder), seed=seed, **flags))
                task = dict(checkpoint=Path(folder, "checkpoints", "latest.safetensors"), num_agents=32, max_steps=128)
                results[f"{form}, seed {seed}"] = {
                    name: _evaluate("score", "collisions", instances=data / "pogema" / f"{name}.jsonl", **task)
                    for name in ("random", "mazes")
                }
    return results


if __name__ == "__main__":
    machine.reuse_freed_memory()  # as the script's command line does
    speeds = simulator, paper_network, ray_workers, cpu_preset, many_agents, first_plan, large_map
    scores = pogema, lifelong, movingai, search, svo
    benchmarks = {each.__name__.replace("_", "-"): each for each in (*speeds, *scores)}
    print(json.dumps(tyro.extras.subcommand_cli_from_dict(benchmarks), indent=2))
