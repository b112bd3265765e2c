"""The script's agent under the scoring of envs/meta/scoring.py: in `eval`, and for the log during training."""

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
from torch.nn.utils import parametrize

from common import trust
from common.checkpoint import Checkpoint
from common.flags import Needs, RunArgs, note_idle_flags
from envs.meta.scoring import Policy, evaluate_policy, progress_metrics
from envs.meta.task import LAKE, Task
from envs.trial_rows import TrialShape
from envs.trials import Trials, trial_return
from extras.meta_rl.steps import Steps

_Args = TypeVar("_Args", bound=RunArgs)
MakePolicy = Callable[[int, int], Any]  # the script's `RolloutPolicy`, given the number of trials and their limit


def as_policy(make_policy: MakePolicy, shape: TrialShape, sample: bool = True, wipe_memory: bool = False) -> Policy:
    """The agent without epsilon. It reads the numbers of the `shape` that it was trained on, and skips any others."""

    def begin(trials: Trials, rng: np.random.Generator) -> Callable[[Trials], np.ndarray]:
        policy = make_policy(len(trials.time), trials.shape.max_steps)
        start = np.zeros_like(trials.time)  # [B] the first step that the agent remembers

        def act(trials: Trials) -> np.ndarray:
            rows = trials.rows_at(trials.time)
            if wipe_memory and trials.shape.new_attempt is not None:
                new_attempt = rows[:, trials.shape.new_attempt] == 1
                start[new_attempt] = trials.time[new_attempt]
            previous_rows = trials.rows_at(np.maximum(trials.time - 1, start))
            steps = Steps.of_rows(shape, rows, previous_rows, trials.time - start)
            return policy.step(steps).act(rng, greedy=not sample)

        return act

    return begin


def rollout_metrics(finished: list[np.ndarray], epsilon: np.ndarray) -> dict[str, float]:
    metrics = {"charts/epsilon": float(epsilon.mean()), "charts/trials": len(finished)}
    if finished:
        metrics["charts/episodic_return"] = float(np.mean([trial_return(trial) for trial in finished]))
    return metrics


@parametrize.cached()  # sigma-Reparam rescales each weight once, not at every step
def evaluate_if_due(
    args: Any, epoch: int, metrics: Mapping[str, float], make_policy: MakePolicy, trials: Trials
) -> dict[str, float]:
    """The score on a fixed set of trials, every --eval-every epochs and at the end. `trials` are those of training."""
    is_due = (epoch + 1) % args.eval_every == 0 or epoch + 1 == args.epochs
    has_diverged = not all(map(math.isfinite, metrics.values()))  # which the run reports, with better advice
    if not is_due or has_diverged:
        return {}
    policy = as_policy(make_policy, args.task.shape(), sample=not args.greedy_eval)
    if args.env_id == LAKE or args.task.facts.allows_copies:
        return progress_metrics(args.task, policy, args.eval_episodes, args.seed)

    under_way = trials.save()  # the only copy is closed, and afterwards plays these steps again
    trials.close()
    scores = progress_metrics(args.task, policy, args.eval_episodes, args.seed)
    trials.replay(under_way)
    return scores


def training_args(args_type: type[_Args], checkpoint: Checkpoint, eval_args: Any) -> _Args:
    """The flags that trained the checkpoint. An environment that was typed for `eval` is one that the user trusts."""
    trust.remember_env_id(eval_args.env_id)
    trust.remember_env_kwargs(eval_args.env_id or checkpoint.settings.get("env_id"), eval_args.env_kwargs)
    return args_type.from_settings(checkpoint.settings)


@parametrize.cached()
def score(args: Any, trained_on: Task, make_policy: MakePolicy) -> dict[str, Any]:
    """What `eval` prints."""
    has_attempts = trained_on.changed_by(args).k_episodes > 1
    note_idle_flags([Needs("more --k-episodes", has_attempts, "wipe_memory")])
    note_idle_flags([Needs("training on several attempts", trained_on.k_episodes > 1, "hide_k_progress")])
    policy = as_policy(make_policy, trained_on.shape(), args.sample, args.wipe_memory)
    return evaluate_policy(args, trained_on, policy)
