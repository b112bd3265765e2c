"""Critics that take the action as an input, in the place of the script's table of Q-values.

Like the script's `Critics`, each maps hidden states [N, D] to an object with `of_action` and `of_policy`, which give
raw Q-values [C, N, G]. Shapes: N steps, D model width, C critics, G discount factors, A numbers in an action.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call

from envs.trial_rows import TrialShape

MakeEnsemble = Callable[[Any, int, int], nn.Module]  # the script's `Ensemble`


class ActionCritics(nn.Module):
    """AMAGO's critics for actions other than Discrete ones: each takes an action and a discount factor as inputs."""

    horizons: Tensor  # [G] log(1 + 1 / (1 - gamma)), the input that stands for a discount factor

    def __init__(self, args: Any, shape: TrialShape, make_ensemble: MakeEnsemble, num_outputs: int = 1) -> None:
        super().__init__()
        self.shape = shape
        self.ensemble = make_ensemble(args, args.width + shape.num_actions + 1, num_outputs)
        horizons = [math.log1p(1 / (1 - gamma)) for gamma in args.gammas]
        self.register_buffer("horizons", torch.tensor(horizons), persistent=False)

    def forward(self, hidden: Tensor) -> Any:
        return QFunction(self, hidden)

    def outputs(self, hidden: Tensor, action: Tensor, frozen: bool = False) -> Tensor:  # -> [C, N, G, outputs]
        """If `frozen`, the gradient reaches the action alone, and neither the critics nor `hidden`."""
        shape = (len(hidden), len(self.horizons))  # N, G
        if frozen:
            hidden = hidden.detach()
        parts = hidden[:, None], action, self.horizons[:, None]
        inputs = torch.cat([part.expand(*shape, -1) for part in parts], -1).flatten(0, 1)
        if not (frozen and torch.is_grad_enabled()):
            return self.ensemble(inputs).unflatten(1, shape)
        constants = {name: weight.detach() for name, weight in self.ensemble.named_parameters()}
        return functional_call(self.ensemble, constants, inputs, tie_weights=False).unflatten(1, shape)

    def q_values(self, outputs: Tensor) -> Tensor:  # [..., outputs] -> [...]
        return outputs[..., 0]


class QFunction(NamedTuple):
    """Q-values at N hidden states, computed for each action that is asked about."""

    critics: ActionCritics
    hidden: Tensor

    def of_action(self, action: Tensor) -> Tensor:
        return self.critics.q_values(self.critics.outputs(self.hidden, action))

    def of_policy(self, policy: Any) -> Tensor:
        """V(h), estimated at one action from the policy. Its gradient reaches the policy through that action."""
        return self.critics.q_values(self.critics.outputs(self.hidden, policy.rsample(), frozen=True))


def symlog(x: Tensor) -> Tensor:
    return x.sign() * x.abs().log1p()


def symexp(x: Tensor) -> Tensor:
    return x.sign() * x.abs().expm1()


class TwoHotCritics(ActionCritics):
    """AMAGO-2's (arXiv:2411.11188): their outputs are the logits of bins, into which they classify the return."""

    bins: Tensor  # evenly spaced in symlog(return)

    def __init__(self, args: Any, shape: TrialShape, make_ensemble: MakeEnsemble) -> None:
        super().__init__(args, shape, make_ensemble, args.num_bins)
        low, high = symlog(torch.tensor(args.value_range))
        self.register_buffer("bins", torch.linspace(low, high, args.num_bins), persistent=False)

    def forward(self, hidden: Tensor) -> Any:
        if not self.shape.is_single_choice:
            return QFunction(self, hidden)
        with torch.no_grad():  # the critics learn from their logits
            one_hot_actions = torch.eye(self.shape.num_actions, device=hidden.device)
            table = torch.stack([self.q_values(self.outputs(hidden, action)) for action in one_hot_actions], -1)
        return TabulatedQFunction(self, hidden, table)

    def q_values(self, outputs: Tensor) -> Tensor:
        return self.decode(outputs.softmax(-1))

    def labels(self, value: Tensor) -> Tensor:  # [...] -> [..., bins]
        """The two-hot encoding: the two bins around a value share it by closeness."""
        position = symlog(value).clamp(self.bins[0], self.bins[-1])
        bin_width = self.bins[1] - self.bins[0]
        distance = (position[..., None] - self.bins).abs() / bin_width
        return (1 - distance).clamp(min=0)

    def decode(self, probabilities: Tensor) -> Tensor:  # [..., bins] -> [...]
        return symexp(probabilities @ self.bins)


class TabulatedQFunction(NamedTuple):
    """With the Q-values of all Discrete actions at hand, so that V(h) is an exact sum."""

    critics: TwoHotCritics
    hidden: Tensor
    table: Tensor  # [C, N, G, A] without gradient

    def of_action(self, action: Tensor) -> Tensor:
        return (self.table * action).sum(-1)

    def of_policy(self, policy: Any) -> Tensor:
        return self.of_action(policy.probabilities)


def two_hot_cross_entropy(q: Any, popart: nn.Module, action: Tensor, td_target: Tensor) -> tuple[Tensor, Tensor]:
    """In the place of `squared_td_error`: the critics' mean cross-entropy [N, G] with the target's label, and Q(h, a).

    It does not depend on the scale of returns, and so has no use for `popart`.
    """
    log_probs = q.critics.outputs(q.hidden, action).log_softmax(-1)  # [C, N, G, bins]
    loss = -(q.critics.labels(td_target) * log_probs).sum(-1).mean(0)
    with torch.no_grad():  # only the advantage reads these
        return loss, q.of_action(action)
