"""Meta-RL's view of the Gymnasium adapter: a batch of trials. A trial is one episode, or several attempts at a task."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np

from common.errors import require
from common.flags import JsonObject, Range, check_fields
from envs.gym.adapter import VIDEO_FRAMES, Adapter, Seen, Setup, stacked
from envs.gym.naming import EnvName
from envs.gym.probe import EnvFacts
from envs.gym.spaces import Spaces
from envs.trial_rows import MAX_TRIAL_STEPS, Picture, TrialShape

_MAX_ACTIONS = 4096
_USUAL_STEPS = 1000  # of an episode that has no time limit, for the sizes of windows and of epochs


@dataclass(frozen=True, kw_only=True)
class GymRules:
    env_kwargs: JsonObject = None
    k_episodes: Annotated[int, Range(1, MAX_TRIAL_STEPS)] = 1
    max_episode_steps: Annotated[int | None, Range(1, MAX_TRIAL_STEPS)] = None
    hide_k_progress: bool = False
    use_action_mask: bool = True
    use_reset_task: bool = True
    old_rules: bool = False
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
            actions.vector_size,
            spaces.max_steps,
            action_counts=actions.counts,
            pictures=tuple(Picture(shape, np.dtype(dtype).name) for shape, dtype in pictures),
            has_mask=spaces.masked or len(set(actions.counts)) > 1,  # which then hides the choices that do not exist
            new_attempt=observations.num_values if self.marks_attempts else None,
            unbounded=() if self.old_rules else tuple(np.flatnonzero(np.isinf(actions.bounds)).tolist()),
        )

    def examine(self, env_id: str) -> EnvFacts:
        name, masks = EnvName(env_id, self.env_kwargs), self.use_action_mask
        setup = Setup(name, "--max-episode-steps", sort_keys=False, reads_masks=masks, old_rules=self.old_rules)
        return EnvFacts(setup, tasks=self.use_reset_task)


class GymWorlds:
    """`max_steps` limits a trial, and so an episode that is a whole trial. A `reset` opens the environments."""

    def __init__(self, facts: EnvFacts, rules: GymRules, count: int, max_steps: int | None = None) -> None:
        self.facts = facts
        self.rules = rules
        self._render = False
        self.adapters: list[Adapter] = []
        self._seeds, self._attempts, self._steps = np.zeros((3, count), np.int64)  # of each trial

        self._limit = rules.max_episode_steps or (None if rules.marks_attempts else max_steps)
        self._limit = self._limit or facts.declared_limit or max_steps or (_USUAL_STEPS if rules.old_rules else None)
        most = max_steps or (np.inf if self._limit else MAX_TRIAL_STEPS)
        self.max_steps = int(min(rules.k_episodes * (self._limit or _USUAL_STEPS), most))
        require(
            self.max_steps <= MAX_TRIAL_STEPS,
            f"a trial of {self.max_steps:,} steps exceeds the limit of {MAX_TRIAL_STEPS:,}: "
            "give --max-trial-steps, or lower --k-episodes or --max-episode-steps",
        )
        observed, acted = facts.observations.space, facts.actions.space
        self.spaces = Spaces(observed, acted, facts.masked, self.max_steps, sort_keys=False)
        self.shape = replace(rules.shape_for(self.spaces), open_ended=not self._limit)
        acts = f"--env-id {facts.setup.name.env_id} acts in {acted}"
        require(self.shape.num_actions <= _MAX_ACTIONS, f"{acts}: the limit is {_MAX_ACTIONS:,} choices or numbers")

    def scripted_actions(self, count: int) -> np.ndarray:  # [count, entries]
        """What the first environments' own `scripted_action` would do; 0 where the trial is over."""
        actions = np.zeros((count, self.shape.action_size))
        for row, adapter in enumerate(self.adapters[:count]):
            is_cut = self._limit and self._steps[row] >= self.max_steps
            if self._attempts[row] < self.rules.k_episodes and not is_cut:
                actions[row] = adapter.scripted_action()
        return actions

    def reset(self, which: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        while len(self.adapters) < len(self._seeds):
            self.adapters.append(Adapter(self.facts.setup, self._render))
        self._seeds[which], self._attempts[which], self._steps[which] = seeds, 0, 0
        return self._rows(which, [self._begin_attempt(index) for index in which], is_new=np.ones(len(which)))

    def step(self, which: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """An attempt's end shows the next one's start. The last of several attempts terminates the trial."""
        seen: list[Any] = [None] * len(which)
        rewards = np.zeros(len(which), np.float32)
        terminated, truncated = np.zeros((2, len(which)), bool)
        for row, index in enumerate(which.tolist()):
            seen[row], rewards[row], terminated[row], truncated[row] = self.adapters[index].step(actions[row])
        ended = terminated | truncated
        self._steps[which] += 1
        self._attempts[which] += ended
        is_over = self._attempts[which] == self.rules.k_episodes
        for row in np.flatnonzero(ended & ~is_over).tolist():
            seen[row] = self._begin_attempt(which[row])
        terminated = is_over & (terminated | (self.rules.k_episodes > 1))
        return self._rows(which, seen, is_new=ended), rewards, terminated, is_over & ~terminated

    def close(self) -> None:
        with ExitStack() as cleanup:
            while self.adapters:
                cleanup.callback(self.adapters.pop().close)

    def video_frames(self, seeds: np.ndarray, actions: np.ndarray) -> Iterator[np.ndarray]:
        """The environment's own frames of up to 1,000 steps of one trial."""
        self._render = True
        with closing(self):
            self.reset(np.arange(1), seeds)
            for action in actions[:VIDEO_FRAMES, None]:
                yield self.adapters[0].render()
                _, _, terminated, truncated = self.step(np.arange(1), action)
                if terminated or truncated:  # early, if the environment does not repeat itself
                    return

    def _begin_attempt(self, index: int) -> Seen:
        """Without `reset_task` the seed is the task. Some environments take no more than 31 bits of it."""
        seed, attempt = int(self._seeds[index]), int(self._attempts[index])
        if self.facts.has_tasks and attempt == 0:
            self.adapters[index].reset_task(seed)
        seed += attempt if self.facts.has_tasks else 0
        return self.adapters[index].reset(seed % (2**32 if self.rules.old_rules else 2**31), self._limit)

    def _rows(self, which: np.ndarray, seen: list[Seen], is_new: np.ndarray) -> np.ndarray:
        shape = self.shape
        if not seen:
            return np.empty((0, shape.row_size), np.float32)[:, shape.seen_columns]
        values, pictures, mask = stacked(seen)
        numbers = np.hstack([values, self.rules.marks(is_new, self._attempts[which])])
        return shape.first_rows(numbers, pictures, mask if self.facts.masked else None)[:, shape.seen_columns]
