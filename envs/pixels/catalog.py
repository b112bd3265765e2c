"""From --env-id to a game: the car, Doom, or any Gymnasium environment."""

from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from common.errors import require
from envs.gym.naming import EnvName
from envs.gym.spaces import Spaces
from envs.gym.trained_policy import Inputs
from envs.pixels.frames import game_spaces, to_frame
from envs.pixels.games import check_installed, make_game
from envs.pixels.gym_game import GymSpec
from envs.pixels.interface import ACTION_SIZE, FRAME_SHAPE, FRAMES_PER_SECOND, MAX_STEPS, SCRIPTED, Game
from envs.pixels.spec import GameSpec

if TYPE_CHECKING:  # the games run without torch
    from torch import Tensor


class _BuiltIn(GameSpec):
    def __init__(self, env_id: str) -> None:
        self.env_id = env_id
        self.step_bound = MAX_STEPS[env_id]
        self.scripted = SCRIPTED[env_id]

    @property
    def frames_per_second(self) -> float:
        return FRAMES_PER_SECOND[self.env_id]

    @property
    def action_size(self) -> int:
        return ACTION_SIZE[self.env_id]

    @property
    def spaces(self) -> Spaces:
        return game_spaces(self.env_id)

    def check(self, policy: str = "random") -> Iterator[str]:
        plays = policy == self.scripted or policy not in SCRIPTED.values()
        require(plays, f"--policy {policy} does not play {self.env_id}: give {self.scripted}, or change --env-id")
        check_installed(self.env_id)
        return iter(())

    def make(self, action_repeat: int, reference: bool = False) -> Game:
        return make_game(self.env_id, action_repeat=action_repeat, reference=reference)

    def frames_of(self, inputs: Inputs) -> np.ndarray:
        return np.stack([to_frame(self.env_id, screen) for screen in inputs.pictures[0]])

    def is_raw(self, inputs: Inputs) -> bool:
        return inputs.pictures[0].shape[1:] != FRAME_SHAPE


class _Car(_BuiltIn):
    """Steering from -1 to 1, gas and brake from 0 to 1. A lap pays 1000, tile by tile, and a frame costs 0.1."""

    has_track = True

    def to_action(self, outputs: "Tensor") -> "Tensor":
        action = outputs.clone()
        action[..., 1] = (outputs[..., 1] + 1) / 2
        action[..., 2] = outputs[..., 2].clamp(min=0)
        return action


class _Doom(_BuiltIn):
    """One number, for left, stay or right."""

    has_buttons = True
    pays_for_survival = True


_BUILT_IN = {"carracing": _Car, "doom": _Doom}


@cache
def find_game(
    env_id: str, env_kwargs: str | None = None, render_frames: bool = False, old_rules: bool = False
) -> GameSpec:
    if env_id not in _BUILT_IN:
        return GymSpec(EnvName(env_id, env_kwargs), render_frames, old_rules, others=tuple(_BUILT_IN))
    require(not (env_kwargs or render_frames), f"{env_id} takes neither --env-kwargs nor --render-frames: drop them")
    return _BUILT_IN[env_id](env_id)


def require_same_spaces(game: GameSpec, trained: GameSpec) -> None:
    """Frames of any size will do."""
    fits = (game.num_values, game.parts, game.action_size) == (trained.num_values, trained.parts, trained.action_size)
    require(fits, f"{game.env_id} now has other observations or actions than in training: check --env-kwargs")


def workers_for(game: GameSpec, wanted: int | None) -> int | None:
    """One, for a game that only this process knows, and by default for one that allows one open copy."""
    if not game.facts:
        return wanted
    if not game.facts.setup.name.is_local:
        return wanted or (None if game.facts.allows_copies else 1)
    advice = "write --env-id module:Id-v0, or give --num-workers 1"
    require(wanted in (None, 1), f"other ranks cannot make {game.env_id}, which this program registered: {advice}")
    return 1
