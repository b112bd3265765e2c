"""How a trial is written down: one float32 row for each time step.

Row t holds what was seen at step t, and then the reward, the action and the termination of the step that led to it:

    numbers | pictures | action mask | wide action | REWARD | ACTION | TERMINATED

A single choice stands in the column ACTION. Any other action has columns of its own, and ACTION is 0. In row 0 ACTION
is -1. Pictures keep their bytes, four to a column, so rows may be copied and indexed but not converted or compared.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

REWARD, ACTION, TERMINATED = -3, -2, -1  # the last columns of a row
MAX_TRIAL_STEPS = 100_000


class Picture(NamedTuple):
    shape: tuple[int, int, int]  # height, width, channels
    dtype: str  # uint8 or float32

    @property
    def num_columns(self) -> int:
        return math.ceil(math.prod(self.shape) * np.dtype(self.dtype).itemsize / 4)


@dataclass(frozen=True)
class TrialShape:
    """Methods that take `rows` [..., W] work on NumPy arrays and on torch tensors.

    All but the observation's numbers are found from the row's end. So a network can also read rows with more numbers.
    """

    observation_size: int  # its numbers, without pictures
    num_actions: int  # the size of an action as a vector: each choice one-hot, and then its continuous numbers
    max_steps: int  # of a trial
    action_counts: tuple[int, ...]  # the number of choices in each discrete entry of an action
    pictures: tuple[Picture, ...] = ()
    has_mask: bool = False
    new_attempt: int | None = None  # the number of the observation that is 1 when an attempt begins
    unbounded: tuple[int, ...] = ()  # those of an action's numbers that may leave -1 to 1
    open_ended: bool = False  # no time limit ends a trial, and `max_steps` is only the room that it first gets

    def without_pictures(self) -> "TrialShape":
        return replace(self, pictures=())

    @cached_property
    def is_single_choice(self) -> bool:
        return len(self.action_counts) == 1 and not self.num_numbers

    @cached_property
    def num_choices(self) -> int:
        """The size of the one-hot part of an action as a vector, and of a mask."""
        return len(self.action_counts) * max(self.action_counts, default=0)

    @cached_property
    def num_numbers(self) -> int:
        return self.num_actions - self.num_choices

    @property
    def number_bounds(self) -> np.ndarray:  # [num_numbers] 1 or inf
        return np.where(np.isin(np.arange(self.num_numbers), self.unbounded), np.inf, 1)

    @property
    def longest_trial(self) -> int:
        return MAX_TRIAL_STEPS if self.open_ended else self.max_steps

    @cached_property
    def action_size(self) -> int:
        return len(self.action_counts) + self.num_numbers

    @property
    def existing_choices(self) -> np.ndarray:  # [entries, most choices] bool
        return np.arange(max(self.action_counts)) < np.array(self.action_counts)[:, None]

    @property
    def rows(self) -> tuple[int, int]:
        """The array that holds a trial of `max_steps`."""
        return self.max_steps + 1, self.row_size

    @cached_property
    def row_size(self) -> int:
        later_columns = -self.picture_columns.start
        return self.observation_size + later_columns

    @cached_property
    def seen_columns(self) -> slice:
        """The numbers, the pictures and the action mask."""
        return slice(None, REWARD if self.is_single_choice else REWARD - self.action_size)

    @property
    def action_columns(self) -> slice:
        return slice(ACTION, TERMINATED) if self.is_single_choice else slice(self.seen_columns.stop, REWARD)

    @property
    def mask_columns(self) -> slice:
        end = self.seen_columns.stop
        return slice(end - self.has_mask * self.num_choices, end)

    @property
    def picture_columns(self) -> slice:
        end = self.mask_columns.start
        return slice(end - sum(picture.num_columns for picture in self.pictures), end)

    def numbers(self, rows: Any) -> Any:
        return rows[..., : self.observation_size]

    def action_mask(self, rows: Any) -> Any:  # -> [..., num_choices] bool, or None
        return rows[..., self.mask_columns] > 0 if self.has_mask else None

    def pictures_in(self, rows: Any, library: Any = np) -> list[Any]:  # each [..., height, width, channels]
        """Views of the rows, whose `library` is numpy or torch."""
        edges = accumulate((picture.num_columns for picture in self.pictures), initial=self.picture_columns.start)
        views = []
        for picture, (start, end) in zip(self.pictures, pairwise(edges), strict=True):
            pixels = rows[..., start:end].view(getattr(library, picture.dtype))[..., : math.prod(picture.shape)]
            views.append(pixels.reshape(*rows.shape[:-1], *picture.shape))
        return views

    def first_rows(self, numbers: Any, pictures: Sequence[Any] = (), action_mask: Any = None) -> np.ndarray:
        """Rows [B, W] for what was seen, with no step before it. Without a mask, every choice is allowed."""
        rows = np.zeros((len(numbers), self.row_size), np.float32)
        self.numbers(rows)[:] = numbers
        for view, picture in zip(self.pictures_in(rows), pictures, strict=True):
            view[:] = picture
        if self.has_mask:
            allowed = self.existing_choices if action_mask is None else action_mask
            rows[:, self.mask_columns] = np.reshape(allowed, (-1, self.num_choices))
        self.clear_step(rows, slice(None))
        return rows

    def write_step(self, rows: np.ndarray, which: Any, reward: Any, action: Any, terminated: Any = 0) -> None:
        """Into the rows [B, W] that `which` picks. The `action` is [picked] or [picked, entries]."""
        rows[which, REWARD] = reward
        rows[which, ACTION] = 0
        rows[which, self.action_columns] = np.reshape(action, (-1, self.action_size))
        rows[which, TERMINATED] = terminated

    def clear_step(self, rows: np.ndarray, which: Any) -> None:
        """Make these the first rows of their trials."""
        self.write_step(rows, which, 0, [-1] * len(self.action_counts) + [0] * self.num_numbers)
        rows[which, ACTION] = -1

    def actions(self, rows: np.ndarray) -> np.ndarray:
        """Those that led to the rows [..., W]: [...] for a single choice, else [..., entries]."""
        actions = rows[..., ACTION] if self.is_single_choice else rows[..., self.action_columns]
        return actions.astype(np.float32 if self.num_numbers else np.int16)
