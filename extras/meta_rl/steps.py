"""Time steps of trials, as the network reads them."""

from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from common.torch_tools import upload
from envs.trial_rows import REWARD, TERMINATED, TrialShape
from envs.trials import Trials


class Steps:
    """N time steps, of any trials. It names the parts of their rows [N, W], which envs/trial_rows.py describes.

    `previous_rows` has the row before each in its trial, and a trial's first row stands for its own.
    """

    def __init__(self, shape: TrialShape, rows: Tensor, previous_rows: Tensor, time: Tensor) -> None:
        self.time = time  # [N]
        self.reward_unit = 1.0  # the replay buffer's
        self._shape = shape
        self._rows = rows
        self._previous_rows = previous_rows

    @classmethod
    def of_rows(cls, shape: TrialShape, rows: np.ndarray, previous_rows: np.ndarray, time: np.ndarray) -> Self:
        """On the CPU. Where the time is 0, the `rows` lose what they hold of a step before."""
        shape.clear_step(rows, time == 0)
        return cls(shape, torch.from_numpy(rows), torch.from_numpy(previous_rows), torch.from_numpy(time))

    @classmethod
    def of_trials(cls, trials: Trials, time: np.ndarray) -> Self:
        """Step `time` [B] of each trial under way."""
        return cls.of_rows(trials.shape, trials.rows_at(time), trials.rows_at(np.maximum(time - 1, 0)), time)

    def to(self, device: torch.device) -> "Steps":
        """From the CPU, in one copy."""
        if device.type == "cpu":
            return self
        arrays = [tensor.numpy() for tensor in (self._rows, self._previous_rows, self.time)]
        steps = Steps(self._shape, *upload(arrays, device))
        steps.reward_unit = self.reward_unit
        return steps

    @property
    def observation(self) -> Tensor:  # [N, observation_size], without pictures
        return self._shape.numbers(self._rows)

    @property
    def previous_observation(self) -> Tensor:
        return self._shape.numbers(self._previous_rows)

    @property
    def pictures(self) -> list[Tensor]:  # each [N, height, width, channels]
        return self._shape.pictures_in(self._rows, torch)

    @cached_property
    def previous_action(self) -> Tensor:  # [N, A] one-hot choices, then continuous values; all zeros at time 0
        action = self._rows[:, self._shape.action_columns]
        if not self._shape.action_counts:
            return action
        chosen, numbers = action.tensor_split([len(self._shape.action_counts)], 1)
        choices = torch.arange(max(self._shape.action_counts), device=action.device)
        return torch.cat([(chosen[:, :, None] == choices).flatten(1).to(action.dtype), numbers], 1)

    @property
    def previous_reward(self) -> Tensor:  # [N]
        return self._rows[:, REWARD]

    @property
    def terminated(self) -> Tensor:  # [N]
        return self._rows[:, TERMINATED]

    @cached_property
    def action_mask(self) -> Tensor | None:  # [N, A] bool
        return self._shape.action_mask(self._rows)
