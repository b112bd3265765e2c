"""Whole episodes by scripted players, the players that collect a data set, and the pictures of a video."""

from collections.abc import Callable, Iterator

import numpy as np

from envs.pixels.baselines import make_baseline
from envs.pixels.interface import Game

__all__ = ["SCRIPTED", "epsilon_greedy", "make_collector", "play_baseline", "side_by_side"]

SCRIPTED = {"carracing": "centre-line", "doom": "blind-sweep"}
_SPAN_FRAMES = 16


def play_baseline(name: str, game: Game, rng: np.random.Generator) -> Iterator[float]:
    """The rewards of the episode that the game has just begun."""
    act, ended = make_baseline(name, game, rng), False
    while not ended:
        _, reward, terminated, truncated = game.step(act())
        ended = terminated or truncated
        yield reward


def make_collector(
    policy: str, noise: float, game: Game, rng: np.random.Generator
) -> Callable[[np.ndarray], np.ndarray]:
    """Turns a controller's action into the one to take: "sticky" and "scripted" replace it, other policies keep it.

    For a share `noise` of the time the sticky baseline takes over, in spans that are long enough to get into trouble.
    """
    sticky = make_baseline("sticky", game, rng)
    scripted = make_baseline(SCRIPTED.get(game.env_id, policy), game, rng) if policy == "scripted" else None
    share, noisy = 1.0 if policy == "sticky" else noise, False

    def act(own: np.ndarray) -> np.ndarray:
        nonlocal noisy
        if game.steps == 0 or rng.random() < game.action_repeat / _SPAN_FRAMES:
            noisy = rng.random() < share
        planned = scripted() if scripted else own
        return sticky() if noisy else planned

    return act


def epsilon_greedy(epsilon: float, game: Game, rng: np.random.Generator) -> Callable[[np.ndarray], np.ndarray]:
    """Turns a controller's action into a random one, with probability `epsilon`."""
    random_action = make_baseline("random", game, rng)
    return lambda own: random_action() if rng.random() < epsilon else own


def side_by_side(*pictures: np.ndarray) -> np.ndarray:
    """Pictures in a row, each enlarged to the height of the first."""
    from PIL import Image

    height = len(pictures[0])
    sized = (Image.fromarray(each).resize((each.shape[1] * height // len(each), height), 0) for each in pictures)
    return np.hstack([np.asarray(each) for each in sized])
