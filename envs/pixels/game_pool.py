"""The games that this process keeps open between batches of episodes, since starting Doom's engine is slow."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from envs.pixels.catalog import find_game
from envs.pixels.interface import Game
from envs.pixels.spec import GameSpec

_open_games = defaultdict[tuple[GameSpec, int, bool], list[Game]](list)


def reset_games(
    spec: GameSpec, action_repeat: int, seeds: Iterable[int], reference: bool = False, **options: Any
) -> tuple[list[Game], np.ndarray]:
    """A game for each seed, reset with the `options` of `Game.reset`, and the first frames.

    The next call reuses the same games. `reference` is that of `GameSpec.make`.
    """
    seeds = list(seeds)
    reference = reference and spec.has_track  # any other game has one renderer, and so needs one pool
    pool = _open_games[spec, action_repeat, reference]
    while len(pool) < len(seeds):
        pool.append(spec.make(action_repeat, reference))
        pool[-1].number = len(pool) - 1
    games = pool[: len(seeds)]
    frames = [game.reset(int(seed), **options) for game, seed in zip(games, seeds, strict=True)]
    return games, np.stack(frames)


@contextmanager
def closing_games() -> Iterator[None]:
    """Close the games of `reset_games` at the end of the block."""
    try:
        yield
    finally:
        find_game.cache_clear()  # a program may register another environment under the same id
        close_games()


def close_games() -> None:
    with ExitStack() as cleanup:
        for pool in _open_games.values():
            for game in pool:
                cleanup.callback(game.close)
        _open_games.clear()
