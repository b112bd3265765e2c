"""The figures about the two games in benchmarks/README.md. Run the speeds on one core of an idle machine.

python benchmarks/pixel_games.py car-speed
python benchmarks/pixel_games.py doom-speed
python benchmarks/pixel_games.py car-physics
python benchmarks/pixel_games.py car-frames
python benchmarks/pixel_games.py baselines --env-id doom --action-repeat 4
"""

import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tyro

sys.path.insert(0, str(Path(__file__).parents[1]))

from envs.pixels.baselines import BASELINES, make_baseline
from envs.pixels.games import make_game
from envs.pixels.interface import Game


def _play(game: Game, policy: str, seed: int, **options: Any) -> Iterator[tuple[np.ndarray, np.ndarray, float, bool]]:
    """(action, frame, reward, terminated) for each step of an episode."""
    game.reset(seed, **options)
    act, terminated, truncated = make_baseline(policy, game, np.random.default_rng(seed)), False, False
    while not (terminated or truncated):
        action = act()
        frame, reward, terminated, truncated = game.step(action)
        yield action, frame, reward, terminated


def _replay_speed(game: Game, policy: str, episodes: int) -> float:
    """Game frames per second, with resets but without the time that the policy takes."""
    recorded = [[action for action, *_ in _play(game, policy, seed)] for seed in range(episodes)]
    clock = time.perf_counter if game.env_id == "doom" else time.process_time  # the engine is another process
    frames, began = 0, clock()
    for seed, actions in enumerate(recorded):
        game.reset(seed)
        for action in actions:
            game.step(action)
        frames += game.steps
    return frames / (clock() - began)


def car_speed(episodes: int = 50, stock_episodes: int = 2) -> dict[str, Any]:
    """Frames per CPU second over laps of the centre-line driver, against gymnasium as it comes."""
    import gymnasium

    game, stock = make_game("carracing", action_repeat=1), gymnasium.make("CarRacing-v3")
    laps = [list(_play(game, "centre-line", seed)) for seed in range(stock_episodes)]
    equal, began = True, time.process_time()
    for seed, lap in enumerate(laps):
        stock.reset(seed=seed)
        equal &= [stock.step(action)[1] for action, *_ in lap] == [reward for _, _, reward, _ in lap]
    results = {"rewards_equal": equal, "stock": sum(map(len, laps)) / (time.process_time() - began)}
    for repeat in (1, 4):
        results[f"repeat {repeat}"] = _replay_speed(
            make_game("carracing", action_repeat=repeat), "centre-line", episodes
        )
    results["times_stock"] = results["repeat 1"] / results["stock"]
    for name in ("new", "cached"):
        began = time.process_time()
        for seed in range(episodes, 2 * episodes):
            game.reset(seed)
        results[f"reset_ms, {name} track"] = 1000 * (time.process_time() - began) / episodes
    return results


def doom_speed(episodes: int = 30) -> dict[str, Any]:
    """Tics per second, resized frames included."""
    results = {}
    for repeat in (1, 4):
        with make_game("doom", action_repeat=repeat) as game:
            results[f"repeat {repeat}"] = _replay_speed(game, "sticky", episodes)
    return results


def car_physics(episodes: int = 600) -> dict[str, Any]:
    """Episodes in which any reward, ending or pose differs from gymnasium's by as much as a bit."""
    from envs.pixels.car import FastCar
    from envs.pixels.stock_car import StockCar

    game, stock, frames, differing = FastCar(1), StockCar(), 0, set()
    for seed in range(episodes):
        policy, random_start = BASELINES["carracing"][seed % 3], seed % 2 == 1
        stock.begin(seed, random_start)
        for action, _, reward, terminated in _play(game, policy, seed, random_start=random_start):
            outcome, hull = stock.step(action)[1:3], stock.car.hull
            if outcome != (reward, terminated) or (*hull.position, hull.angle) != game.pose()[:3]:
                differing.add(seed)
        frames += game.steps
    return {"episodes": episodes, "frames": frames, "differing_seeds": sorted(differing)}


def car_frames(episodes: int = 10) -> dict[str, Any]:
    """Mean absolute difference between our frames and gymnasium's, out of 255."""
    fast, reference = (make_game("carracing", action_repeat=10, reference=each) for each in (False, True))
    errors = []
    for seed in range(episodes):
        reference.reset(seed, random_start=True)
        for action, frame, _, _ in _play(fast, "sticky", seed, random_start=True):
            errors.append(np.abs(frame.astype(int) - reference.step(action)[0]).mean())
    return {"frames": len(errors), "mean": np.mean(errors), "worst_frame": np.max(errors)}


def baselines(env_id: str = "carracing", action_repeat: int = 1, episodes: int = 100) -> dict[str, Any]:
    """The return of each scripted policy on seeds from 0."""
    results = {}
    with make_game(env_id, action_repeat=action_repeat) as game:
        for name in BASELINES[env_id]:
            returns = [sum(reward for _, _, reward, _ in _play(game, name, seed)) for seed in range(episodes)]
            results[name] = {"mean": np.mean(returns), "std": np.std(returns), "episodes": episodes}
    return results


if __name__ == "__main__":
    every = car_speed, doom_speed, car_physics, car_frames, baselines
    benchmarks: dict[str, Any] = {each.__name__.replace("_", "-"): each for each in every}
    print(json.dumps(tyro.extras.subcommand_cli_from_dict(benchmarks), indent=2))
