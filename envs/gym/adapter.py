"""One Gymnasium environment, played as its author defined it. What cannot be played that way is refused.

Each method has a thin view of it: envs/jax_gymnasium.py, envs/gym_worlds.py and envs/pixels/gym_game.py.
"""

import inspect
import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.wrappers import NormalizeObservation, NormalizeReward

from common.errors import UserError, require
from envs.gym.actions import ActionFormat
from envs.gym.formats import MAX_PICTURE_SIDE, ObservationFormat, picture_shape
from envs.gym.naming import EnvName, environments_code, naming_render_faults

MAX_EPISODE_STEPS = 100_000  # of an episode that has no time limit
VIDEO_FRAMES = 1000

_OLD_STEP = "step returns four values, as in the old gym: return observation, reward, terminated, truncated, info"
_OLD_RESET = "reset must take the keywords seed and options, and return observation, info"
_NORMALIZES = (
    "keeps running statistics, which no checkpoint would hold: remove it. PPO has --normalize-observations and "
    "--normalize-rewards, meta-RL --normalize-inputs and --reward-scale, and World Models standardises by itself"
)
_NO_MASK = np.ones((0, 0), bool)


@dataclass(frozen=True)
class Setup:
    """All that any process needs to make an `Adapter`."""

    name: EnvName
    limit_flag: str = "--time-limit"  # for messages
    sort_keys: bool = True
    max_side: int = MAX_PICTURE_SIDE
    reads_masks: bool = True
    old_rules: bool = False  # see common/upgrade.py

    # What the probe found.
    masked: bool | None = None  # by default the first reset decides
    global_randomness: bool = False  # it draws from `random` or `np.random`


class Seen(NamedTuple):
    """An observation. `stacked` gives each array a first axis, for the environments."""

    values: np.ndarray  # [numbers]
    pictures: tuple[np.ndarray, ...]  # each [height, width, channels]
    action_mask: np.ndarray  # [entries, most choices], or [0, 0] if the environment gives none


def stacked(seen: Sequence[Seen]) -> Seen:
    values, pictures, masks = zip(*seen, strict=True)
    return Seen(np.array(values), tuple(map(np.array, zip(*pictures, strict=True))), np.array(masks))


class Adapter:
    """Takes and gives the arrays of `ObservationFormat` and `ActionFormat`, and checks every step."""

    def __init__(self, setup: Setup, render: bool = False, env: Any = None) -> None:
        """It makes the environment, unless it is given one."""
        self.setup = setup
        self.env = env = env or setup.name.make(render)
        is_gymnasium = isinstance(env, gymnasium.Env)
        require(is_gymnasium, f"--env-id {setup.name.env_id} gives a {type(env).__name__}: return a gymnasium.Env")
        for name in ("observation_space", "action_space"):
            require(getattr(env, name, None) is not None, f"the environment has no {name}: set it in __init__")
        self.observations = ObservationFormat(env.observation_space, sort_keys=setup.sort_keys, max_side=setup.max_side)
        self.actions = ActionFormat(env.action_space)

        self.layers = [env]  # its wrappers, and then itself
        while isinstance(self.layers[-1], gymnasium.Wrapper):
            self.layers.append(self.layers[-1].env)
        for layer in self.layers:
            if isinstance(layer, NormalizeObservation | NormalizeReward) and layer.update_running_mean:
                require(setup.old_rules, f"the wrapper {type(layer).__name__} {_NORMALIZES}")
        # A TimeLimit has no `spec` unless the environment is registered.
        self._limits = [(layer, steps) for layer in self.layers if (steps := getattr(layer, "_max_episode_steps", 0))]
        self.declared_limit: int | None = min((steps for _, steps in self._limits), default=None)

        self.masked = setup.masked
        self.info: Mapping[str, Any] = {}
        self._mask_method = self.method("action_masks")
        self._generators: tuple[Any, Any] | None = None

    def method(self, name: str) -> Any:
        """That of the environment or of a wrapper. None if there is none."""
        return next(filter(callable, (getattr(layer, name, None) for layer in self.layers)), None)

    @property
    def task_arguments(self) -> list[str] | None:
        """Those that its `reset_task` insists on. None if it has no such method."""
        if not self.method("reset_task"):
            return None
        parameters = inspect.signature(self.method("reset_task")).parameters.values()
        return [each.name for each in parameters if each.default is each.empty and "VAR" not in each.kind.name]

    def reset_task(self, seed: int) -> None:
        self.env.unwrapped.np_random = np.random.default_rng(seed)
        self._seed_globals(seed)
        self._call(self.method("reset_task"))

    def reset(self, seed: int, limit: int | None = None) -> Seen:
        """A `limit` replaces the environment's own."""
        self._steps, self._limit = 0, limit or self.declared_limit
        for layer, declared in self._limits:
            layer._max_episode_steps = max(declared, limit or 0)
        self._seed_globals(seed)
        try:
            result = self._call(self.env.reset, seed=seed)
        except TypeError as error:
            require("unexpected keyword" not in str(error) or "reset()" not in str(error), _OLD_RESET)
            raise
        require(isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping), _OLD_RESET)
        return self._see(result[0], result[1], has_ended=False)

    def step(self, action: np.ndarray) -> tuple[Seen, float, bool, bool]:
        """What is seen, the reward, and whether the episode terminated or was truncated. It never resets."""
        try:
            result = self._call(self.env.step, self.actions.decode(action))
        except ValueError as error:  # of a wrapper, such as TimeLimit
            require("expected 5, got 4" not in str(error), _OLD_STEP)
            raise
        require(isinstance(result, (tuple, list)) and len(result) == 5, _OLD_STEP)
        observation, reward, terminated, truncated, info = result
        try:
            reward = reward if isinstance(reward, float) else float(np.asarray(reward).item())
        except (TypeError, ValueError):
            raise UserError(f"the reward is {reward!r:.80}: return one number") from None
        if not abs(reward) < 1e18:
            raise UserError(f"the reward is {reward}: return a finite number below 1e18")

        self._steps += 1
        terminated = bool(terminated)
        truncated = bool(truncated) or self._steps == self._limit
        if self._steps == MAX_EPISODE_STEPS and not (self._limit or terminated or truncated):
            raise UserError(f"an episode goes on after {self._steps:,} steps: end it, or give {self.setup.limit_flag}")
        return self._see(observation, info or {}, terminated or truncated), reward, terminated, truncated

    def scripted_action(self) -> np.ndarray:
        return self.actions.encode(self._call(self.method("scripted_action")))

    def render(self) -> np.ndarray:  # uint8 [height, width], or with 1, 3 or 4 channels
        with naming_render_faults():
            frame = np.array(self._call(self.env.render))
        fits = frame.dtype.kind in "iuf" and frame.shape[2:] in ((), (1,), (3,), (4,))
        wanted = "bytes [height, width, 3], with sides of at least 5"
        is_picture = fits and frame.ndim > 1 and picture_shape(np.atleast_3d(frame)) and (frame % 1 == 0).all()
        require(is_picture, f"render gives {frame.dtype} of the shape {frame.shape}: return {wanted}")
        return frame.astype(np.uint8, copy=False)

    def info_numbers(self) -> dict[str, float]:
        """Those of the newest info."""
        return dict(_numbers(self.info))

    def close(self) -> None:
        self._call(self.env.close)

    def _seed_globals(self, seed: int) -> None:
        if self.setup.global_randomness:
            self._generators = random.Random(seed).getstate(), np.random.RandomState(seed % 2**32).get_state()

    def _call(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """An environment that uses the global generators gets their state to itself, so that its seed decides."""
        ours = self._generators and _swap_generators(*self._generators)
        try:
            return function(*arguments, **keywords)
        except (OSError, SystemExit):
            with environments_code():
                raise
        finally:
            self._generators = ours and _swap_generators(*ours)

    def _see(self, observation: Any, info: Mapping[str, Any], has_ended: bool) -> Seen:
        self.info = info
        values, pictures = self.observations.encode(observation)
        if not self.setup.reads_masks:
            return Seen(values, tuple(pictures), _NO_MASK)

        mask = info.get("action_mask")
        if mask is None and not self.setup.old_rules:
            mask = mask_in(observation)
            if mask is None and self._mask_method and (not has_ended or self._steps == self._limit):
                mask = self._call(self._mask_method)
        if self.masked is None:
            self.masked = mask is not None
        consistent = has_ended or self.masked == (mask is not None)
        require(consistent, "the action mask comes and goes: give it in every info, that of reset too")
        return Seen(values, tuple(pictures), self._encode_mask(mask, has_ended) if self.masked else _NO_MASK)

    def _encode_mask(self, mask: Any, has_ended: bool) -> np.ndarray:
        allowed = self.actions.exists if mask is None else self.actions.encode_mask(mask)
        if has_ended:  # no action follows, so it may allow none. After a truncation a critic still reads it
            return np.where(allowed.any(-1, keepdims=True), allowed, self.actions.exists)
        require(allowed.any(-1).all(), "the action mask allows no action: allow one, or end the episode")
        return allowed


def mask_in(observation: Any) -> Any:
    return observation.get("action_mask") if isinstance(observation, dict) else None


def _swap_generators(python: Any, numpy: Any) -> tuple[Any, Any]:
    before = random.getstate(), np.random.get_state()
    random.setstate(python)
    np.random.set_state(numpy)
    return before


def _numbers(info: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for key, value in info.items():
        if isinstance(value, Mapping):
            yield from _numbers(value, f"{prefix}{key}/")
        elif isinstance(value, int | float | np.generic | np.ndarray) and key != "action_mask":
            array = np.asarray(value)
            if array.size == 1 and array.dtype.kind in "biuf" and math.isfinite(array.item()):
                yield f"{prefix}{key}", float(array.item())
