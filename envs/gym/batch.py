"""A batch of Gymnasium environments in one process, each checked on every step.

Shapes: B environments.
"""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from common.errors import UserError, require, users_code
from envs.gym.formats import MAX_PICTURE_SIDE, ActionFormat, ObservationFormat
from envs.gym.naming import EnvName, naming_missing_packages

VIDEO_FRAMES = 1000

_OLD_STEP = "step returns four values, as in the old gym: return observation, reward, terminated, truncated, info"
_OLD_RESET = "reset must take the keywords seed and options, and return observation, info"
_MASK_COMES_AND_GOES = 'info["action_mask"] comes and goes: give it in every info, that of reset too'


class Observations(NamedTuple):
    values: np.ndarray  # [B, numbers]
    pictures: tuple[np.ndarray, ...]  # each [B, height, width, channels]
    action_mask: np.ndarray  # [B, entries, most choices], or [B, 0, 0] if the environment gives none


class Outcomes(NamedTuple):
    observations: Observations  # before any reset
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray


class Formatted(gymnasium.Wrapper):
    """One environment, with observations and actions in the shared format."""

    def __init__(
        self,
        env: gymnasium.Env,
        masked: bool | None = None,
        record: bool = False,
        sort_keys: bool = True,
        ignores_mask: bool = False,
        max_side: int = MAX_PICTURE_SIDE,
    ) -> None:
        """`masked` says whether each info has an action mask; by default the first reset decides."""
        super().__init__(env)
        for name in ("observation_space", "action_space"):
            require(getattr(env, name, None) is not None, f"the environment has no {name}: set it in __init__")
        self.observations = ObservationFormat(env.observation_space, sort_keys=sort_keys, max_side=max_side)
        self.actions = ActionFormat(env.action_space)
        self.masked = masked
        self._ignores_mask = ignores_mask
        self.last_info: Mapping[str, Any] = {}
        self.frames: list[np.ndarray] = []
        self._recording = record and env.render_mode == "rgb_array"
        self._episodes = 0

        counts = self.actions.counts
        self._mask_shape = (len(counts), max(counts, default=0)) if masked else (0, 0)
        pictures = zip(self.observations.picture_shapes, self.observations.picture_dtypes, strict=True)
        self.observation_space = spaces.Tuple(
            [
                spaces.Box(-np.inf, np.inf, (self.observations.num_values,)),
                spaces.Box(0, 1, self._mask_shape, np.bool_),  # type: ignore[arg-type]
                *(spaces.Box(0, 255, shape, dtype) for shape, dtype in pictures),
            ]
        )
        self.action_space = spaces.Box(-np.inf, np.inf, (self.actions.size,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        try:
            result = self.env.reset(seed=seed)
        except TypeError as error:
            require("unexpected keyword" not in str(error) or "reset()" not in str(error), _OLD_RESET)
            raise
        require(isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping), _OLD_RESET)
        self._episodes += 1
        if self.masked is None:
            self.masked = "action_mask" in result[1]
        return self._format(*result, last=False), {}

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        try:
            result = self.env.step(self.actions.decode(action))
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
        terminated, truncated = bool(terminated), bool(truncated)
        return self._format(observation, info or {}, last=terminated or truncated), reward, terminated, truncated, {}

    def _format(self, observation: Any, info: Mapping[str, Any], last: bool) -> tuple[np.ndarray, ...]:
        self.last_info = info
        values, pictures = self.observations.encode(observation)
        if self._recording and self._episodes == 1 and len(self.frames) < VIDEO_FRAMES:
            with naming_missing_packages("--video cannot be recorded"):
                frame = np.array(self.env.render())
            fits = frame.ndim == 2 or (frame.ndim == 3 and frame.shape[2] in (3, 4))
            require(fits, f"render gives the shape {frame.shape}, and --video needs [height, width, 3]")
            self.frames.append(frame.astype(np.uint8))
        return values, self._mask(info, last), *pictures

    def _mask(self, info: Mapping[str, Any], last: bool) -> np.ndarray:
        if self._ignores_mask or (last and not (self.masked and "action_mask" in info)):
            return np.ones(self._mask_shape, bool)
        require(("action_mask" in info) == self.masked, _MASK_COMES_AND_GOES)
        if not self.masked:
            return _NO_MASK
        mask = self.actions.encode_mask(info["action_mask"])
        if last:  # no action follows, so it may allow none. After a truncation a critic still reads it
            return mask | ~mask.any(-1, keepdims=True)
        require(mask.any(-1).all(), 'info["action_mask"] allows no action: allow one, or end the episode')
        return mask


_NO_MASK = np.ones((0, 0), bool)


class EnvBatch:
    """Nothing resets by itself, so the observation after an episode's last step is the true one."""

    def __init__(self, name: EnvName, count: int, masked: bool, record: bool) -> None:
        def make(record: bool) -> Formatted:
            return Formatted(name.make(render=record), masked, record)

        makers = [partial(make, record and index == 0) for index in range(count)]
        self._vector: Any = SyncVectorEnv(makers, copy=False, autoreset_mode=AutoresetMode.DISABLED)
        self._envs: list[Any] = self._vector.envs

    @users_code()
    def reset(self, which: np.ndarray, seeds: np.ndarray) -> Observations:
        """Reset the environments in the mask `which`. The rows of the others mean nothing."""
        observations = self._vector.reset(seed=seeds.tolist(), options={"reset_mask": which})[0]
        return _copied(observations)

    @users_code()
    def step(self, actions: np.ndarray, at_limit: np.ndarray) -> tuple[Outcomes, dict[int, dict[str, float]]]:
        """Also returns the numbers in the last info of each episode that ends, by itself or as it is `at_limit`."""
        observations, reward, terminated, truncated, _ = self._vector.step(actions)
        ended = np.flatnonzero(terminated | truncated | at_limit)
        infos = {int(row): dict(info_numbers(self._envs[row].last_info)) for row in ended}
        return Outcomes(_copied(observations), reward.astype(np.float32), terminated, truncated), infos

    @users_code()
    def replay(self, seeds: np.ndarray, actions: list[np.ndarray]) -> tuple[Observations, np.ndarray]:
        """Play each environment from its seed through its actions. A return is NaN if they cannot all be played."""
        arrays = self.reset(np.ones(len(seeds), bool), seeds)
        returns = np.zeros(len(seeds), np.float32)
        for row, env in enumerate(self._envs):
            for action in actions[row]:
                if env.masked and not arrays.action_mask[row, np.arange(len(action)), action].all():
                    returns[row] = np.nan
                    break
                (arrays.values[row], arrays.action_mask[row], *pictures), reward, *ended, _ = env.step(action)
                for batch, picture in zip(arrays.pictures, pictures, strict=True):
                    batch[row] = picture
                returns[row] += np.float32(reward)
                if any(ended):
                    returns[row] = np.nan
                    break
        return arrays, returns

    def frames(self) -> list[np.ndarray]:
        """What the first environment rendered in its first episode."""
        return self._envs[0].frames

    @users_code()
    def close(self) -> None:
        self._vector.close()


def _copied(observations: Any) -> Observations:
    values, mask, *pictures = (array.copy() for array in observations)
    return Observations(values, tuple(pictures), mask)


def info_numbers(info: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for key, value in info.items():
        if isinstance(value, Mapping):
            yield from info_numbers(value, f"{prefix}{key}/")
        elif isinstance(value, int | float | np.generic | np.ndarray) and key != "action_mask":
            array = np.asarray(value)
            if array.size == 1 and array.dtype.kind in "biuf" and math.isfinite(array.item()):
                yield f"{prefix}{key}", float(array.item())
