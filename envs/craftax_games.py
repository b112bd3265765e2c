"""Craftax and Craftax-Classic (Matthews et al. 2024, arXiv:2402.16801), played by the `craftax` package."""

from collections.abc import Iterable, Iterator
from importlib import import_module
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np

from envs.jax_env import JaxEnv, Step


class _Game(NamedTuple):
    package: str
    num_flags: int  # the map, which comes first in an observation
    max_return: float


GAMES = {
    "Craftax-Symbolic-v1": _Game("craftax.craftax", 9 * 11 * 83, 226.0),
    "Craftax-Classic-Symbolic-v1": _Game("craftax.craftax_classic", 7 * 9 * 21, 22.0),
}


def craftax_game(name: str, max_steps: int | None = None) -> JaxEnv:
    """The game with its own rules; `max_steps` replaces its time limit."""
    from craftax.craftax_env import make_craftax_env_from_name

    game = GAMES[name]
    env = make_craftax_env_from_name(name, auto_reset=False)
    params = env.default_params if max_steps is None else env.default_params.replace(max_timesteps=max_steps)
    unlimited = params.replace(max_timesteps=np.iinfo(np.int32).max)

    def step(key: jax.Array, state: Any, action: jax.Array) -> Step:
        observation, state, reward, done, info = env.step_env(key, state, action, params)
        terminated = env.is_terminal(state, unlimited)  # `done` also holds the time limit
        stats = {tag.lower(): percent / 100 for tag, percent in info.items() if tag.startswith("Achievements/")}
        return Step(observation, state, reward, terminated, done & ~terminated, stats)

    return JaxEnv(
        reset=lambda key: env.reset_env(key, params),
        step=step,
        num_actions=env.num_actions,
        num_flags=game.num_flags,
        max_return=game.max_return,
        costly_reset=True,
        draw=lambda states: _draw(game, states),
    )


def _draw(game: _Game, states: Iterable[Any]) -> Iterator[np.ndarray]:
    constants, renderer = import_module(f"{game.package}.constants"), import_module(f"{game.package}.renderer")
    size = constants.BLOCK_PIXEL_SIZE_IMG
    # Left alone, Craftax builds three sizes of textures and pickles them inside site-packages.
    textures = {size: constants.load_all_textures_given_size(size)}
    with mock.patch.object(renderer, "load_all_textures", return_value=textures):
        render = jax.jit(renderer.make_craftax_pixel_renderer(size))
    for state in states:
        yield np.asarray(render(state)).astype(np.uint8).repeat(2, axis=0).repeat(2, axis=1)
