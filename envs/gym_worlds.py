"""Any Gymnasium environment as a batch of trials. A trial is one episode, or several attempts at one task."""

import inspect
import math
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np

from common.errors import require, users_code
from common.flags import JsonObject, Range, check_fields
from envs.gym.batch import VIDEO_FRAMES, Formatted, info_numbers
from envs.gym.naming import EnvName, is_gymnasium, naming_missing_packages
from envs.gym.probe import time_limit
from envs.gym.spaces import Spaces
from envs.trial_rows import MAX_TRIAL_STEPS, Picture, TrialShape

_MAX_ACTIONS, _DEFAULT_STEPS = 4096, 1000


@dataclass(frozen=True, kw_only=True)
class GymRules:
    env_kwargs: JsonObject = None
    k_episodes: Annotated[int, Range(1, MAX_TRIAL_STEPS)] = 1
    max_episode_steps: Annotated[int | None, Range(1, MAX_TRIAL_STEPS)] = None
    hide_k_progress: bool = False
    use_action_mask: bool = True
    use_reset_task: bool = True
    marks_attempts: bool = False  # two more numbers end the observation: see `marks`

    def __post_init__(self) -> None:
        check_fields(self)

    def marks(self, is_new: Any, attempt: Any) -> np.ndarray:  # [B, 2] or [B, 0]
        """As on the lake: whether an attempt has just begun, and the share of attempts used."""
        progress = (not self.hide_k_progress) * np.minimum(attempt / self.k_episodes, 1)
        return np.column_stack([is_new, progress])[:, : 2 * self.marks_attempts]

    def shape_for(self, spaces: Spaces) -> TrialShape:
        observations, actions = spaces.observations, spaces.actions
        pictures = zip(observations.picture_shapes, observations.picture_dtypes, strict=True)
        return TrialShape(
            observations.num_values + 2 * self.marks_attempts,
            actions.size * max(actions.counts, default=1),
            spaces.max_steps,
            action_counts=actions.counts,
            pictures=tuple(Picture(shape, np.dtype(dtype).name) for shape, dtype in pictures),
            has_mask=spaces.masked or len(set(actions.counts)) > 1,  # which then hides the choices that do not exist
            new_attempt=observations.num_values if self.marks_attempts else None,
        )


class _World:
    """One environment and its place in a trial."""

    def __init__(self, env: Any, rules: GymRules, masked: bool) -> None:
        self.env = env
        self.formatted = Formatted(env, masked, sort_keys=False, ignores_mask=not masked)
        self.has_tasks = rules.use_reset_task and _reset_task_needs(env) == []
        self.seed = self.attempt = self.attempt_steps = self.trial_steps = 0

    def begin_trial(self, seed: int) -> Any:
        self.seed, self.attempt, self.trial_steps = seed, 0, 0
        if self.has_tasks:
            self.env.unwrapped.np_random = np.random.default_rng(seed)
            self.env.get_wrapper_attr("reset_task")()
        return self.begin_attempt()

    def begin_attempt(self) -> Any:
        """Without `reset_task` the seed is the task. Some environments take no more than 32 bits of it."""
        self.attempt_steps = 0
        return self.formatted.reset(seed=(self.seed + self.has_tasks * self.attempt) % 2**32)[0]


class GymWorlds:
    """`max_steps` limits a trial, and so an episode that is a whole trial. With no limit an attempt has 1,000 steps."""

    def __init__(
        self, env_id: str, rules: GymRules, count: int, max_steps: int | None = None, render: bool = False
    ) -> None:
        self.rules = rules
        attempts = self.rules.k_episodes
        limit = self.rules.max_episode_steps or (None if self.rules.marks_attempts else max_steps)
        name = EnvName(env_id, self.rules.env_kwargs)
        self.envs = [name.make(render, max_episode_steps=limit) for _ in range(count)]
        first = self.envs[0]
        require(is_gymnasium(first), f"--env-id {env_id} gives a {type(first).__name__}: return a gymnasium.Env")

        if limit and time_limit(first):  # a factory's own TimeLimit
            for env in self.envs:
                env.set_wrapper_attr("_max_episode_steps", limit)
        self._attempt_steps = limit or time_limit(first) or max_steps or _DEFAULT_STEPS
        self.max_steps = int(min(attempts * self._attempt_steps, max_steps or math.inf))
        require(
            self.max_steps <= MAX_TRIAL_STEPS,
            f"a trial of {self.max_steps:,} steps exceeds the limit of {MAX_TRIAL_STEPS:,}: "
            "give --max-trial-steps, or lower --k-episodes or --max-episode-steps",
        )
        masked = self.rules.use_action_mask and _gives_masks(_World(first, self.rules, masked=False))
        self._worlds = [_World(env, self.rules, masked) for env in self.envs]
        self.spaces = Spaces(first.observation_space, first.action_space, masked, self.max_steps, sort_keys=False)
        self.shape = self.rules.shape_for(self.spaces)
        acts = f"--env-id {env_id} acts in {first.action_space}"
        require(self.shape.num_actions <= _MAX_ACTIONS, f"{acts}: the limit is {_MAX_ACTIONS:,} choices or numbers")

    def notices(self) -> Iterator[str]:
        """What is not as the environment's author may expect."""
        actions = self.spaces.actions
        if left_out := self.spaces.observations.left_out:
            yield f"text is left out of the observation: {', '.join(left_out)}"
        if not actions.counts and np.isinf(actions.bounds).any():
            yield "an action without two bounds stays within 1 of its value nearest to 0: give it bounds"
        if self.rules.use_reset_task and (needs := _reset_task_needs(self.envs[0])):
            yield f"reset_task is not called, since it needs {', '.join(needs)}: let it draw a task by itself"

    @property
    def has_script(self) -> bool:
        return self.envs[0].has_wrapper_attr("scripted_action")

    @users_code()
    def scripted_actions(self, count: int) -> np.ndarray:  # [count, entries]
        """What the first environments' own `scripted_action` would do; 0 where the trial is over."""
        actions = np.zeros((count, self.shape.action_size))
        for row, world in enumerate(self._worlds[:count]):
            if world.attempt < self.rules.k_episodes and world.trial_steps < self.max_steps:
                actions[row] = self.spaces.actions.encode(world.env.get_wrapper_attr("scripted_action")())
        return actions if self.shape.action_counts else actions.clip(-1, 1)

    @users_code()
    def reset(self, which: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        observations = [self._worlds[i].begin_trial(int(seed)) for i, seed in zip(which, seeds, strict=True)]
        return self._seen(which, observations, is_new=np.ones(len(which)))

    @users_code()
    def step(self, which: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """An attempt's end shows the next one's start. The last of several attempts terminates the trial."""
        attempts = self.rules.k_episodes
        observations = []
        rewards = np.zeros(len(which), np.float32)
        ended, terminated, truncated = np.zeros((3, len(which)), bool)
        for row, (index, action) in enumerate(zip(which, actions, strict=True)):
            world = self._worlds[index]
            observation, rewards[row], is_terminal, is_cut, _ = world.formatted.step(action)
            world.attempt_steps += 1
            world.trial_steps += 1
            if is_terminal or is_cut or world.attempt_steps == self._attempt_steps:
                ended[row] = True
                world.attempt += 1
                if world.attempt < attempts:
                    observation = world.begin_attempt()
                else:
                    terminated[row] = is_terminal or attempts > 1
                    truncated[row] = not terminated[row]
            observations.append(observation)
        return self._seen(which, observations, is_new=ended), rewards, terminated, truncated

    def last_info(self, index: int) -> dict[str, float]:
        """The numbers in one environment's newest info."""
        return dict(info_numbers(self._worlds[index].formatted.last_info))

    @users_code()
    def close(self) -> None:
        for env in self.envs:
            env.close()

    def _seen(self, which: np.ndarray, observations: list[Any], is_new: np.ndarray) -> np.ndarray:
        shape = self.shape
        if not observations:
            return np.empty((0, shape.row_size), np.float32)[:, shape.seen_columns]
        values, mask, *pictures = map(np.array, zip(*observations, strict=True))
        marks = self.rules.marks(is_new, np.array([self._worlds[index].attempt for index in which]))
        allowed = mask & shape.existing_choices if self.spaces.masked else None
        return shape.first_rows(np.hstack([values, marks]), pictures, allowed)[:, shape.seen_columns]


def _reset_task_needs(env: Any) -> list[str] | None:
    """The arguments that its `reset_task` insists on. None if it has no such method."""
    if not env.has_wrapper_attr("reset_task"):
        return None
    parameters = inspect.signature(env.get_wrapper_attr("reset_task")).parameters.values()
    return [each.name for each in parameters if each.default is each.empty and "VAR" not in each.kind.name]


@users_code()
def _gives_masks(world: _World) -> bool:
    world.begin_trial(0)
    return "action_mask" in world.formatted.last_info


def require_rendering(env_id: str, rules: GymRules) -> None:
    with closing(GymWorlds(env_id, rules, 1, 1)) as worlds:
        modes = worlds.envs[0].metadata.get("render_modes", ())
    require("rgb_array" in modes, f"{env_id} renders no RGB frames: drop --video")


def video_frames(env_id: str, seeds: np.ndarray, actions: np.ndarray, rules: GymRules) -> Iterator[np.ndarray]:
    """The environment's own frames of up to 1,000 steps of one trial."""
    with closing(GymWorlds(env_id, rules, 1, len(actions), render=True)) as worlds:
        worlds.reset(np.arange(1), seeds)
        for action in actions[:VIDEO_FRAMES, None]:
            with naming_missing_packages("--video cannot be recorded"), users_code():
                frame = worlds.envs[0].render()
            yield np.asarray(frame)
            worlds.step(np.arange(1), action)
