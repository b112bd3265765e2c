"""The run, and its log's figures about episodes, SVO levels and losses."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common.errors import require
from common.run import OnIteration, Run
from common.torch_tools import to_floats
from envs.mapf.episodes import STATISTICS
from envs.mapf.worlds import NUM_LEVELS
from extras.mapf.supervisor import SupervisedAction

_COLLAPSED_ITERATIONS = 10
_COLLAPSED = (
    "the policy has collapsed: its entropy is gone, and it solves nothing. Waiting costs no more than a step and "
    "risks no collision, so agents may settle for it. Start a new run with --valid-coef 5 or --ent-coef 0.2"
)


def rollout_charts(steps: Any, episodes: Sequence[np.ndarray]) -> dict[str, float]:
    """From an iteration's transitions, and each task's rows of STATISTICS for the episodes that ended."""
    rows = np.concatenate(episodes)
    charts: dict[str, float] = {"charts/episodes": len(rows)}
    if len(rows):
        for name, mean in zip(STATISTICS, rows.mean(0), strict=True):
            charts[f"charts/{name}"] = float(mean)
    chosen = steps.level_sampled
    if isinstance(steps.action, SupervisedAction):
        charts["charts/taught_share"] = float(steps.action.taught.mean())
        chosen = chosen & ~steps.action.taught
    return charts | _level_histogram("svo", steps.level) | _level_histogram("svo_chosen", steps.level[chosen])


def _level_histogram(name: str, levels: np.ndarray) -> dict[str, float]:
    shares = np.bincount(levels.ravel(), minlength=NUM_LEVELS) / max(levels.size, 1)
    return {f"histograms/{name}/{level}": float(share) for level, share in enumerate(shares)}


@torch.no_grad()
def ratio_diagnostics(action_log_ratio: Tensor, svo_log_ratio: Tensor, clip_coef: float) -> dict[str, Tensor]:
    """How far the policies have moved since the rollout. `ratio_error` is of both, the others of the action policy."""
    log_ratio = torch.stack([action_log_ratio, svo_log_ratio], dim=-1)
    change = log_ratio.exp() - 1
    return {
        "approx_kl": (change - log_ratio)[..., 0].mean(),
        "clipfrac": (change[..., 0].abs() > clip_coef).float().mean(),
        "ratio_error": change.abs().mean(),
    }


def loss_charts(history: Sequence[Mapping[str, Tensor]], batch: Any) -> dict[str, float]:
    """Means over the gradient steps of an update, except for `ratio_error`, which is the first step's."""
    charts = {}
    for name in history[0]:
        charts[name] = torch.stack([terms[name] for terms in history]).mean()
    charts["ratio_error"] = history[0]["ratio_error"]  # before any step the ratio should be 1, so this is near 0
    variance = batch.returns.var((0, 1), correction=0)  # [2] for each value head
    unexplained = batch.advantage.var((0, 1), correction=0) / (variance + 1e-8)
    charts["explained_variance"] = 1 - unexplained.mean()
    return {f"losses/{name}": value for name, value in to_floats(charts).items()}


def make_run(args: Any, on_iteration: OnIteration | None) -> Run:
    """A run whose score is the success rate of its last 2,000 episodes. It stops if its policy collapses."""
    recent: deque[Mapping[str, float]] = deque(maxlen=_COLLAPSED_ITERATIONS)

    def watch(metrics: dict[str, float]) -> object:
        recent.append(metrics)
        require(not has_collapsed(recent), _COLLAPSED)
        return on_iteration and on_iteration(metrics)

    scoring: dict[str, Any] = dict(score_tag="charts/success_rate", score_episodes=2000, on_iteration=watch)
    return Run(args, args.num_iterations, args.iteration_steps, inputs=args.generator.files, **scoring)


def has_collapsed(recent: Sequence[Mapping[str, float]]) -> bool:
    """Whether the actions are all but certain, and lead nowhere. In a crowd, a good policy may solve nothing too."""
    scored = [metrics for metrics in recent if metrics["charts/episodes"]]
    return (
        len(recent) >= _COLLAPSED_ITERATIONS
        and bool(scored)
        and all(metrics["losses/entropy"] < 0.01 for metrics in recent)
        and all(metrics["charts/success_rate"] == 0 and metrics["charts/arrival_rate"] < 0.2 for metrics in scored)
    )
