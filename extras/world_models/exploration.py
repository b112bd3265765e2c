"""Actions that replace the controller's: those that collect a data set, and --epsilon."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from envs.pixels.baselines import make_baseline
from envs.pixels.interface import SCRIPTED, Game
from extras.world_models.seeds import make_rng

Explore = Callable[[np.ndarray, np.ndarray], np.ndarray]  # (live episodes [B], C's actions [B, A]) -> those to take
_Player = Callable[[np.ndarray], np.ndarray]  # the same for one episode

_SPAN_FRAMES = 16


def collectors(args: Any, policy: str, games: Sequence[Game], rngs: Sequence[np.random.Generator]) -> Explore:
    """The policies "sticky" and "scripted" replace C's action, and others keep it, but for --collect-noise."""
    return _batched([_collector(policy, args.collect_noise, game, rng) for game, rng in zip(games, rngs, strict=True)])


def epsilon_greedy(epsilon: float, games: Sequence[Game], seeds: np.ndarray) -> Explore:
    """A random action in place of C's, with probability `epsilon`."""

    def player(game: Game, rng: np.random.Generator) -> _Player:
        random_action = make_baseline("random", game, rng)
        return lambda action: random_action() if rng.random() < epsilon else action

    return _batched([player(game, make_rng(seed, "epsilon")) for game, seed in zip(games, seeds, strict=True)])


def _collector(policy: str, noise: float, game: Game, rng: np.random.Generator) -> _Player:
    """For a share `noise` of the time the sticky baseline takes over, in spans long enough to get into trouble."""
    sticky = make_baseline("sticky", game, rng)
    scripted = make_baseline(SCRIPTED.get(game.env_id, policy), game, rng) if policy == "scripted" else None
    share = 1.0 if policy == "sticky" else noise
    noisy = False

    def act(action: np.ndarray) -> np.ndarray:
        nonlocal noisy
        if game.steps == 0 or rng.random() < game.action_repeat / _SPAN_FRAMES:
            noisy = rng.random() < share
        planned = scripted() if scripted else action
        return sticky() if noisy else planned

    return act


def _batched(players: Sequence[_Player]) -> Explore:
    def explore(live: np.ndarray, actions: np.ndarray) -> np.ndarray:
        for row, index in enumerate(live.tolist()):
            actions[row] = players[index](actions[row])
        return actions

    return explore
