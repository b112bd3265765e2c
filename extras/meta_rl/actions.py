"""Policies for actions other than Discrete ones, in the place of the script's `Categorical`.

Each has its `log_prob`, `entropy` and `act`, and an `rsample` for critics that take the action as an input.
As a vector, an action has A numbers: one-hot choices side by side, and then continuous values.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from envs.trial_rows import TrialShape


def other_distribution(shape: TrialShape, categorical: Callable[..., Any]) -> tuple[Any, int]:
    """What makes a policy of the actor's outputs and an action mask, and how many outputs it needs."""
    choices = partial(MultiCategorical, categorical, len(shape.action_counts))
    numbers = partial(TanhGaussian, unbounded=shape.unbounded)
    if not shape.num_numbers:
        return choices, shape.num_choices
    if not shape.num_choices:
        return numbers, 2 * shape.num_numbers
    return partial(Mixed, choices, numbers, shape.num_choices), shape.num_choices + 2 * shape.num_numbers


class MultiCategorical:
    """For MultiDiscrete and MultiBinary actions: an independent `categorical` policy for each entry."""

    def __init__(
        self, categorical: Callable[..., Any], num_entries: int, logits: Tensor, action_mask: Tensor | None = None
    ) -> None:
        by_entry = (num_entries, -1)
        if action_mask is not None:
            action_mask = action_mask.unflatten(-1, by_entry)
        self.entries = categorical(logits.unflatten(-1, by_entry), action_mask)  # [..., entries, choices]

    def rsample(self) -> Tensor:
        """A one-hot sample of each entry, with the straight-through gradient of its probabilities."""
        choices = torch.distributions.OneHotCategoricalStraightThrough(self.entries.probabilities, validate_args=False)
        return choices.rsample().flatten(-2)

    def log_prob(self, action: Tensor) -> Tensor:
        return (self.entries.log_probs.flatten(-2) * action).sum(-1)

    def entropy(self) -> Tensor:
        return torch.special.entr(self.entries.probabilities.clamp(min=1e-30)).sum((-2, -1))

    def act(self, rng: Any, greedy: bool = False, eps: Any = 0.0) -> np.ndarray:  # -> [B, entries]
        """Each entry is uniformly random with the probability `eps`."""
        return self.entries.act(rng, greedy, np.expand_dims(eps, -1))


class TanhGaussian:
    """For Box actions: a = tanh(u), where u is normal. In the entries that are `unbounded`, a = u."""

    def __init__(self, outputs: Tensor, action_mask: None = None, unbounded: tuple[int, ...] = ()) -> None:
        mean, spread = outputs.chunk(2, -1)  # [..., A] each
        self.is_free = torch.zeros(mean.shape[-1], dtype=torch.bool, device=mean.device)
        if unbounded:
            self.is_free[list(unbounded)] = True
        log_std = -5 + 3.5 * (spread.tanh() + 1)  # from -5 to 2
        self.normal = torch.distributions.Normal(mean, log_std.exp(), validate_args=False)

    def rsample(self) -> Tensor:
        u = self.normal.rsample()
        return u.where(self.is_free, u.tanh())

    def log_prob(self, action: Tensor) -> Tensor:
        u = action.where(self.is_free, action.clamp(-0.99, 0.99).atanh())
        log_slope = 2 * (math.log(2) - u - functional.softplus(-2 * u))  # log(1 - tanh(u)^2)
        return (self.normal.log_prob(u) - log_slope.masked_fill(self.is_free, 0)).sum(-1)

    def entropy(self) -> Tensor:
        """That of u, since that of a has no closed form."""
        return self.normal.entropy().sum(-1)

    def act(self, rng: Any, greedy: bool = False, eps: Any = 0.0) -> np.ndarray:
        """With normal noise of the scale `eps`."""
        u = self.normal.loc.numpy()
        if not greedy:
            u = u + self.normal.scale.numpy() * rng.standard_normal(u.shape)
        noise = eps * rng.standard_normal(u.shape)
        return np.where(self.is_free.numpy(), u + noise, np.clip(np.tanh(u) + noise, -1, 1))


class Mixed:
    """For a Dict or Tuple with both kinds of part: independent policies for its choices and for its numbers."""

    def __init__(self, choices: Any, numbers: Any, size: int, outputs: Tensor, action_mask: Any = None) -> None:
        self.size = size  # of the one-hot part
        self.choices = choices(outputs[..., :size], action_mask)
        self.numbers = numbers(outputs[..., size:])

    def rsample(self) -> Tensor:
        return torch.cat([self.choices.rsample(), self.numbers.rsample()], -1)

    def log_prob(self, action: Tensor) -> Tensor:
        return self.choices.log_prob(action[..., : self.size]) + self.numbers.log_prob(action[..., self.size :])

    def entropy(self) -> Tensor:
        return self.choices.entropy() + self.numbers.entropy()

    def act(self, rng: Any, greedy: bool = False, eps: Any = 0.0) -> np.ndarray:
        return np.hstack([self.choices.act(rng, greedy, eps), self.numbers.act(rng, greedy, eps)])
