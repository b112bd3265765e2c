"""Craftax and Craftax-Classic (Matthews et al. 2024, arXiv:2402.16801), played by the `craftax` package."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np

from envs.jax_env import JaxEnv, Step


class _Game(NamedTuple):
    package: str
    view: tuple[int, int, int]  # rows, columns and bits per tile of the map, with which an observation begins
    scalars: tuple[int, int]  # then come so many entries of inventory, and so many others
    max_return: float
    pixels: bool = False


GAMES = {
    "Craftax-Symbolic-v1": _Game("craftax.craftax", (9, 11, 83), (22, 29), 226.0),
    "Craftax-Classic-Symbolic-v1": _Game("craftax.craftax_classic", (7, 9, 21), (12, 10), 22.0),
}
GAMES |= {name.replace("Symbolic", "Pixels"): game._replace(pixels=True) for name, game in GAMES.items()}


def craftax_game(name: str, max_steps: int | None = None) -> JaxEnv:
    """The game with its own rules; `max_steps` replaces its time limit."""
    from craftax.craftax_env import make_craftax_env_from_name

    game = GAMES[name]
    with _textures(game, "BLOCK_PIXEL_SIZE_AGENT") if game.pixels else nullcontext():
        env = make_craftax_env_from_name(name, auto_reset=False)
    params = env.default_params if max_steps is None else env.default_params.replace(max_timesteps=max_steps)
    unlimited = params.replace(max_timesteps=np.iinfo(np.int32).max)

    def observed(observation: jax.Array) -> jax.Array:
        """Craftax divides its pixels by 255. As bytes they take a quarter of the memory."""
        return (255 * observation).round().astype(np.uint8) if game.pixels else observation

    def reset(key: jax.Array) -> tuple[jax.Array, Any]:
        observation, state = env.reset_env(key, params)
        return observed(observation), state

    def step(key: jax.Array, state: Any, action: jax.Array) -> Step:
        observation, state, reward, done, info = env.step_env(key, state, action, params)
        terminated = env.is_terminal(state, unlimited)  # `done` also holds the time limit
        stats = {tag.lower(): percent / 100 for tag, percent in info.items() if tag.startswith("Achievements/")}
        return Step(observed(observation), state, reward, terminated, done & ~terminated, stats)

    symbols = jax.ShapeDtypeStruct((math.prod(game.view) + sum(game.scalars),), np.float32)
    return JaxEnv(
        reset=reset,
        step=step,
        num_actions=env.num_actions,
        num_bits=0 if game.pixels else math.prod(game.view),
        max_return=game.max_return,
        costly_reset=True,
        draw=lambda states: _draw(game, states),
        observation_arrays=() if game.pixels else [symbols],
        num_tiles=0 if game.pixels else math.prod(game.view[:2]),
    )


@contextmanager
def _textures(game: _Game, size_name: str) -> Iterator[Any]:
    """Yields what makes a renderer. Left alone, Craftax builds three sizes of textures, and pickles them."""
    constants = import_module(f"{game.package}.constants")
    renderer = import_module(f"{game.package}.renderer")
    size = getattr(constants, size_name)
    textures = {size: constants.load_all_textures_given_size(size)}
    with mock.patch.object(renderer, "load_all_textures", return_value=textures):
        yield partial(renderer.make_craftax_pixel_renderer, size)


def _draw(game: _Game, states: Iterable[Any]) -> Iterator[np.ndarray]:
    with _textures(game, "BLOCK_PIXEL_SIZE_IMG") as make_renderer:
        render = jax.jit(make_renderer())
    for state in states:
        yield np.asarray(render(state)).astype(np.uint8).repeat(2, axis=0).repeat(2, axis=1)
