"""The rules of Meta Frozen Lake, for many lakes at once. A trial is a function of its seed and its actions."""

import math
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np

from common.errors import require
from common.flags import Range, check_fields
from envs.compiled import inline, kernel
from envs.trial_rows import MAX_TRIAL_STEPS, REWARD, TrialShape

STAY, DOWN, UP, RIGHT, LEFT = range(5)
MOVES = np.array([(0, 0), (1, 0), (-1, 0), (0, 1), (0, -1)])
HOLE, CRACK, MET = 1, 2, 4  # the bits of a cell; MET marks a hole or crack that the walker has run into
X, Y, STEP, ATTEMPT, SUCCESSES, SWAPPED = range(6)  # the columns of a walker
NEW_ATTEMPT = 2  # the column of an observation


class _Constants(NamedTuple):
    size: int
    attempts: int
    limit: int
    hard: bool
    recover: bool
    slip: float
    progress_scale: float
    lag: bool


@dataclass(frozen=True, kw_only=True)
class LakeRules:
    lake_size: Annotated[int, Range(2, 32)] = 5
    k_episodes: Annotated[int, Range(1, MAX_TRIAL_STEPS)] = 10
    max_episode_steps: Annotated[int | None, Range(1, MAX_TRIAL_STEPS)] = None
    hard_mode: bool = False
    recover_mode: bool = False
    slip_chance: float = 0.0
    hide_k_progress: bool = False
    lag_k_progress: bool = False  # as in the original, an attempt's first observation counts the attempt before

    def __post_init__(self) -> None:
        check_fields(self)
        require(0 <= self.slip_chance < 1, f"--slip-chance must be at least 0 and below 1, not {self.slip_chance}")
        require(
            self.trial_steps <= MAX_TRIAL_STEPS,
            f"a trial of {self.trial_steps:,} steps exceeds the limit of {MAX_TRIAL_STEPS:,}: "
            "lower --k-episodes, --max-episode-steps or --slip-chance",
        )

    @property
    def attempt_steps(self) -> int:
        return self.max_episode_steps or math.floor((1 + self.hard_mode) * self.lake_size**2 / (1 - self.slip_chance))

    @property
    def trial_steps(self) -> int:
        return self.k_episodes * self.attempt_steps


@inline
def _uniform(streams: np.ndarray, lake: int) -> float:
    """SplitMix64 (Steele, Lea and Flood 2014), which gives each lake a stream of its own in eight bytes."""
    streams[lake] += np.uint64(0x9E3779B97F4A7C15)
    bits = streams[lake]
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64((bits ^ (bits >> np.uint64(31))) >> np.uint64(11)) * 2.0**-53


@kernel
def distances(blocked: np.ndarray) -> np.ndarray:
    """Steps from each cell to the goal, or -1 where there is no way."""
    size = len(blocked)
    distance, queue, end = np.full((size, size), -1), np.empty((size * size, 2), np.int64), 1
    distance[-1, -1], queue[0] = 0, size - 1
    for head in range(size * size):
        if head == end:
            break
        for move in range(1, 5):
            x, y = queue[head, 0] + MOVES[move, 0], queue[head, 1] + MOVES[move, 1]
            if 0 <= x < size and 0 <= y < size and distance[x, y] < 0 and not blocked[x, y]:
                distance[x, y] = distance[queue[head, 0], queue[head, 1]] + 1
                queue[end, 0], queue[end, 1], end = x, y, end + 1
    return distance


@inline
def _noise(rules: _Constants, streams: np.ndarray, lake: int) -> tuple[int, int]:
    if rules.hard and _uniform(streams, lake) < 0.25:
        return int(3 * _uniform(streams, lake)) - 1, int(3 * _uniform(streams, lake)) - 1
    return 0, 0


@inline
def _observe(rules: _Constants, x: int, y: int, new: bool, attempt: int, seen: np.ndarray, row: int) -> None:
    seen[row, 0] = min(max(x, 0), rules.size - 1) / rules.size
    seen[row, 1] = min(max(y, 0), rules.size - 1) / rules.size
    seen[row, NEW_ATTEMPT], seen[row, 3] = new, attempt * rules.progress_scale


@kernel
def _reset(
    constants: tuple, ice: np.ndarray, walkers: np.ndarray, streams: np.ndarray, which: np.ndarray
) -> np.ndarray:
    rules, seen = _Constants(*constants), np.empty((len(which), 4), np.float32)
    for row, lake in enumerate(which):
        while True:
            for x in range(rules.size):
                for y in range(rules.size):
                    ice[lake, x, y] = HOLE * (_uniform(streams, lake) < 0.2)
            ice[lake, 0, 0] = ice[lake, -1, -1] = 0
            if distances(ice[lake])[0, 0] >= 0:
                break
        walkers[lake] = 0
        walkers[lake, SWAPPED] = rules.hard and _uniform(streams, lake) < 0.5
        x, y = _noise(rules, streams, lake)
        _observe(rules, x, y, True, 0, seen, row)
    return seen


@kernel
def _step(
    constants: tuple,
    ice: np.ndarray,
    walkers: np.ndarray,
    streams: np.ndarray,
    which: np.ndarray,
    actions: np.ndarray,
    luck: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    rules, count, given = _Constants(*constants), len(which), len(luck) > 0
    seen, rewards, over = np.empty((count, 4), np.float32), np.empty(count, np.float32), np.empty(count, np.bool_)
    last = rules.size - 1
    for row in range(count):
        lake, action = which[row], actions[row]
        if not (0 <= lake < len(ice) and 0 <= action < 5 and walkers[lake, ATTEMPT] < rules.attempts):
            raise ValueError("a step needs an action from 0 to 4, and a trial that was reset and is not over")
        if luck[row, 0] if given else rules.slip > 0 and _uniform(streams, lake) < rules.slip:
            action = STAY
        if walkers[lake, SWAPPED] and action % 2:
            action = DOWN + RIGHT - action
        x, y = walkers[lake, X], walkers[lake, Y]
        to_x, to_y = min(max(x + MOVES[action, 0], 0), last), min(max(y + MOVES[action, 1], 0), last)
        if rules.hard and (to_x != x or to_y != y) and (luck[row, 1] if given else _uniform(streams, lake) < 0.33):
            ice[lake, x, y] |= CRACK
        won, fell = to_x + to_y == 2 * last, ice[lake, to_x, to_y] != 0
        ice[lake, to_x, to_y] |= MET * fell
        x, y = (x, y) if fell else (to_x, to_y)
        rewards[row] = won - 0.1 * (fell & rules.recover)
        steps = walkers[lake, STEP] + 1
        ended = won | (fell & (not rules.recover)) | (steps == rules.limit)
        if ended and rules.hard:
            for cell_x in range(rules.size):
                for cell_y in range(rules.size):
                    ice[lake, cell_x, cell_y] *= ice[lake, cell_x, cell_y] & HOLE
        x, y, attempt = x * (1 - ended), y * (1 - ended), walkers[lake, ATTEMPT] + ended
        walkers[lake, X], walkers[lake, Y], walkers[lake, STEP] = x, y, steps * (1 - ended)
        walkers[lake, ATTEMPT] = attempt
        walkers[lake, SUCCESSES] += won
        off_x, off_y = (luck[row, 2], luck[row, 3]) if given else _noise(rules, streams, lake)
        _observe(rules, x + off_x, y + off_y, ended, attempt - (ended & rules.lag), seen, row)
        over[row] = attempt == rules.attempts
    return seen, rewards, over


_NO_LUCK = np.empty((0, 4), np.int64)


class Lakes:
    """A batch of lakes. `which` lists those that a call concerns, and results come in its order."""

    observation_size, num_actions = 4, 5

    def __init__(self, rules: LakeRules, count: int) -> None:
        self.rules = rules
        self.max_steps = rules.trial_steps
        self.shape = TrialShape(
            self.observation_size, self.num_actions, self.max_steps, (self.num_actions,), new_attempt=NEW_ATTEMPT
        )
        self.ice = np.zeros((count, rules.lake_size, rules.lake_size), np.uint8)
        self.walkers = np.zeros((count, 6), np.int32)
        self.walkers[:, ATTEMPT] = rules.k_episodes
        self._streams = np.zeros(count, np.uint64)
        constants = (  # a plain tuple, which numba takes in much faster than a named one
            *(rules.lake_size, rules.k_episodes, rules.attempt_steps, rules.hard_mode, rules.recover_mode),
            *(float(rules.slip_chance), (not rules.hide_k_progress) / rules.k_episodes, rules.lag_k_progress),
        )
        self._state = constants, self.ice, self.walkers, self._streams

    def reset(self, which: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        """Draw new lakes, and return their first observations."""
        self._streams[which] = seeds
        return _reset(*self._state, which)

    def step(
        self, which: np.ndarray, actions: np.ndarray, luck: np.ndarray = _NO_LUCK
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Observations, rewards, terminated, truncated. Rows of `luck` (slip, crack, two offsets) replace the draws."""
        if len(actions) != len(which) or len(luck) not in (0, len(which)):
            raise ValueError("give one action for each lake")
        return *_step(*self._state, which, actions, luck), np.zeros(len(which), bool)

    def close(self) -> None:
        """Lakes hold nothing but memory."""


def successes(trial: np.ndarray) -> np.ndarray:
    """Whether each attempt of a whole trial reached the goal."""
    return trial[1:, REWARD][trial[1:, NEW_ATTEMPT] == 1] == 1
