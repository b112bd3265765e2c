"""The diagnostics of training. None of them changes what is learnt."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from envs.packing.episodes import Chooser, NonFinitePolicy, episode_metrics, play, utilisations
from extras.pct.flags import Args
from extras.pct.tasks import check_scheme


class TrainingLog:
    """Turns the updates of an iteration into a row of the log, with a greedy evaluation every --eval-every rows."""

    def __init__(self, args: Args) -> None:
        self._args = args
        self.eval_sequences = args.task.held_out(args.eval_episodes, seed=0)
        check_scheme(args.rules.scheme, self.eval_sequences)
        self._updates: list[dict[str, float]] = []
        self._explained_variances: list[Tensor] = []
        self._episode_results: list[np.ndarray] = []

    @torch.no_grad()
    def add(self, batch: Any, metrics: dict[str, float]) -> None:
        """One update's `Batch` and metrics."""
        self._updates.append(metrics)
        self._explained_variances.append(_explained_variance(batch.returns, batch.value))
        self._episode_results += [transition.step.episode_results for transition in batch.transitions]
        self._last_nodes = batch.transitions[-1].nodes
        self._last_log_probs = batch.transitions[-1].policy.detach()

    def row(self, iteration: int, network: nn.Module, greedy_policy: Chooser) -> dict[str, float]:
        """The means over the updates that were added since the last row."""
        losses = {name: [update[name] for update in self._updates] for name in self._updates[0]}
        losses["explained_variance"] = torch.stack(self._explained_variances).tolist()
        row = {f"losses/{name}": float(np.mean(values)) for name, values in losses.items()}
        row["losses/kl"] = self._kl_of_last_update(network)
        row |= episode_metrics(np.concatenate(self._episode_results))
        if self._args.eval_every and (iteration + 1) % self._args.eval_every == 0:
            row["charts/greedy_utilisation"] = self._mean_utilisation(greedy_policy)
        for history in (self._updates, self._explained_variances, self._episode_results):
            history.clear()
        return row

    @torch.no_grad()
    def _kl_of_last_update(self, network: nn.Module) -> float:
        """KL(policy that collected the last batch || present policy), on that batch's last states."""
        before = self._last_log_probs  # [B, C], -inf for padding
        after, _ = network(self._last_nodes)
        log_ratio = (before - after).masked_fill(before == -math.inf, 0.0)
        return (before.exp() * log_ratio).sum(-1).mean().item()

    def _mean_utilisation(self, policy: Chooser) -> float:
        """Pack one bin from each sequence. A policy that has diverged scores NaN."""
        try:
            packings = play(self.eval_sequences, self._args.rules, policy)
        except NonFinitePolicy:
            return math.nan
        return float(utilisations(self.eval_sequences, packings).mean())


def _explained_variance(returns: Tensor, value: Tensor) -> Tensor:
    return 1 - (returns - value).var(correction=0) / (returns.var(correction=0) + 1e-8)
