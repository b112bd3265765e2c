"""An iteration's row of the log."""

from typing import Any

import jax
import numpy as np

from common.jax_tools import AXIS, REPLICATED, data_parallel, mean_and_variance
from envs.jax_env import Report, info_means


def rollout_metrics(agent: Any, batch: Any) -> dict[str, float]:
    """The means over the episodes that ended, and the share of the targets' variance that the critic explained."""
    report, explained_variance = _summarize(agent, batch.steps.report, batch.advantage, batch.target)
    diagnostics = {"losses/explained_variance": float(explained_variance)}
    return report.means() | diagnostics | info_means(agent.env.pop_last_infos())


@data_parallel(outputs=REPLICATED)
def _summarize(agent: Any, report: Report, advantage: jax.Array, target: jax.Array) -> tuple[Report, jax.Array]:
    report = jax.tree.map(lambda x: x.sum((0, 1)), report)
    _, advantage_variance = mean_and_variance(advantage)
    _, target_variance = mean_and_variance(target)
    return jax.lax.psum(report, AXIS), 1 - advantage_variance / (target_variance + 1e-8)


def update_metrics(epochs: list[dict[str, np.ndarray]], learning_rate: float, ent_coef: float) -> dict[str, float]:
    """From the losses of each epoch's gradient steps."""
    losses = {name: np.concatenate([epoch[name] for epoch in epochs]) for name in epochs[0]}
    metrics = {f"losses/{name}": float(column.mean()) for name, column in losses.items()}
    # The first minibatch meets the weights that acted: more than rounding means that `step` and `unroll` disagree.
    metrics["losses/ratio_error"] = float(losses["ratio_error"][0])
    metrics["charts/learning_rate"] = learning_rate
    metrics["charts/ent_coef"] = ent_coef
    metrics["charts/gradient_steps"] = len(losses["ratio_error"])
    return metrics
