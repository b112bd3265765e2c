"""Trials under way in a batch of environments, written down as the rows that envs/trial_rows.py describes."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from common import machine
from common.checkpoint import Tensors
from common.errors import require
from common.run import not_exact
from envs.trial_rows import MAX_TRIAL_STEPS, REWARD, TrialShape


class VectorEnv(Protocol):
    """Simulators whose trials depend on the seed and the actions alone. `which` lists those that a call concerns."""

    shape: TrialShape

    def reset(self, which: np.ndarray, seeds: np.ndarray) -> np.ndarray: ...

    def step(self, which: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]: ...

    def close(self) -> None: ...


class Trials:
    """The trial under way in each environment. `time` [B] is the number of its newest row."""

    def __init__(self, worlds: VectorEnv, seeds: np.ndarray) -> None:
        self.worlds = worlds
        self.all_envs = np.arange(len(seeds))
        self.shape = worlds.shape
        self.rows = np.zeros((len(seeds), *self.shape.rows), np.float32)  # [B, T + 1, W]
        self.shape.clear_step(self.rows[:, 0], self.all_envs)
        self.time, self.seeds = np.zeros((2, len(seeds)), np.int64)
        self.start(self.all_envs, seeds)

    def start(self, which: np.ndarray, seeds: np.ndarray) -> None:
        self.rows[which, 0, self.shape.seen_columns] = self.worlds.reset(which, seeds)
        self.time[which], self.seeds[which] = 0, seeds

    def step(self, which: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Advance these trials, and tell of each whether it is over."""
        shape = self.shape
        actions = actions.astype(np.float32 if shape.num_numbers else np.int64)  # exactly what the rows will hold
        if shape.is_single_choice:
            actions = actions.ravel()
        seen, rewards, terminated, truncated = self.worlds.step(which, actions)
        rows = np.empty((len(which), shape.row_size), np.float32)
        rows[:, shape.seen_columns] = seen
        shape.write_step(rows, slice(None), rewards, actions, terminated)
        self.time[which] += 1
        if shape.open_ended and self.time.max() == self.rows.shape[1]:
            self._make_room()
        self.rows[which, self.time[which]] = rows
        return terminated | truncated | ((self.time[which] == shape.max_steps) & (not shape.open_ended))

    def _make_room(self) -> None:
        count, length, width = self.rows.shape
        advice = "end it, or give --max-episode-steps or --max-trial-steps"
        require(length <= MAX_TRIAL_STEPS, f"a trial goes on after {MAX_TRIAL_STEPS:,} steps: {advice}")
        longer = min(2 * length, MAX_TRIAL_STEPS + 1)
        fits = 4 * count * longer * width < machine.free_memory() / 2
        require(fits, f"{count} trial(s) go on after {length - 1:,} steps, and would fill the memory: {advice}")
        self.rows = np.pad(self.rows, ((0, 0), (0, longer - length), (0, 0)))

    def rows_at(self, time: np.ndarray) -> np.ndarray:  # [B] -> [B, W]
        """A copy of one row of each trial."""
        return self.rows[self.all_envs, time]

    def so_far(self, index: int | np.integer) -> np.ndarray:
        return self.rows[index, : self.time[index] + 1].copy()

    def play_to_end(self, policy: Callable[["Trials"], np.ndarray]) -> list[np.ndarray]:
        """The whole trials. `policy` gives an action for each, finished ones included."""
        live = self.all_envs
        while len(live):
            live = live[~self.step(live, policy(self)[live])]
        return [self.so_far(index) for index in self.all_envs]

    def save(self) -> Tensors:
        """Seeds and actions, which stand for the state of any simulator without a pickle."""
        actions = self.shape.actions(self.rows[:, 1 : self.time.max() + 1])
        actions[np.arange(self.time.max()) >= self.time[:, None]] = -1
        return {
            "seeds": self.seeds.copy(),
            "actions": actions,
            "rows": self.rows_at(self.time),
            "time": self.time.copy(),
        }

    def restore(self, saved: Tensors) -> bool:
        """Tells whether the simulators came to the same rows again."""
        self.replay(saved)
        is_exact = self.rows_at(self.time).tobytes() == saved["rows"].tobytes()
        if not is_exact:
            not_exact("the environment does not repeat an episode from the same seed and actions")
        return is_exact

    def replay(self, saved: Tensors) -> None:
        self.start(self.all_envs, saved["seeds"])
        live = np.ones(len(self.all_envs), bool)
        lengths = saved["time"]
        for time, actions in enumerate(saved["actions"].swapaxes(0, 1)):
            live &= (time >= lengths) | self._allows(actions)
            which = np.flatnonzero(live & (time < lengths))
            live[which] = ~self.step(which, actions[which])
        # A simulator that does not repeat itself may have ended early. That trial begins again.
        self.start(np.flatnonzero(~live), self.seeds[~live])

    def _allows(self, actions: np.ndarray) -> np.ndarray:  # [B]
        mask = self.shape.action_mask(self.rows_at(self.time))
        if mask is None:
            return np.ones(len(actions), bool)
        by_entry = mask.reshape(len(mask), len(self.shape.action_counts), -1)
        choices = actions.reshape(len(mask), -1, 1)[:, : by_entry.shape[1]].astype(int)
        return np.asarray(np.take_along_axis(by_entry, choices, 2).all((1, 2)))

    def close(self) -> None:
        self.worlds.close()


def trial_return(trial: np.ndarray) -> float:
    with np.errstate(over="ignore", invalid="ignore"):  # a return that is not finite is refused where it is reported
        return float(trial[:, REWARD].sum())


def attempt_returns(trial: np.ndarray, shape: TrialShape) -> np.ndarray:
    """The return of each attempt that the trial began."""
    if shape.new_attempt is None:
        return np.array([trial_return(trial)])
    attempt_of_step = (trial[:-1, shape.new_attempt] == 1).cumsum() - 1
    return np.bincount(attempt_of_step, weights=trial[1:, REWARD])


def require_finite_policy(probabilities: np.ndarray) -> None:
    """Sampling from NaNs would give the first action, and so a plausible but wrong score."""
    require(
        np.isfinite(probabilities).all(),
        "the policy's outputs are not finite: scale down the environment's observations and rewards, "
        "or use a checkpoint whose weights are finite",
    )
