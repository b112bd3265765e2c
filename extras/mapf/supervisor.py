"""Learning from a teacher and through a collision shield. Neither is in the paper.

Shapes: B worlds of a task, N agents, S world-steps of a minibatch, A = 5 actions. Actions are in the agent's view.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from envs.mapf.episodes import Episodes
from envs.mapf.worlds import NUM_ACTIONS
from extras.mapf.chunks import backward_in_chunks
from extras.mapf.shield import shield_and_tries
from extras.mapf.teacher import Teacher

Sampler = Callable[[np.ndarray, np.random.Generator], Any]
Loss = Callable[..., dict[str, Tensor]]


class SupervisedAction(NamedTuple):
    """The script's `Action`, and how it came about."""

    move: Any  # [B, N] what is played
    log_prob: Any  # [B, N] of the first choice and its fallbacks
    first_choice: Any  # [B, N] the policy's, or the teacher's
    fallbacks: Any  # [B, N, A - 1] the actions that the shield tried next, in order, padded with -1
    taught: Any  # [B, N] the first choice is the teacher's


class Supervisor:
    """Steps in between the policy and the worlds, and has the policy learn from that.

    It stands in for two of the script's functions: `sample_action` in the workers, and `normalise_and_backward`.
    """

    def __init__(self, args: Any) -> None:
        self.args = args

    def acting(self, sample_action: Sampler, env: Episodes, iteration: int, task: int) -> Sampler:
        """For one rollout. The teacher steers some worlds, and the shield guards some of the others."""
        args = self.args
        imitating = iteration * args.iteration_steps < args.imitation_timesteps
        teacher = Teacher(env, everywhere=imitating, patience=args.repair_after)
        world_number = task * args.envs_per_task + np.arange(len(env.worlds.cells))
        has_shield = world_number < args.shield_share * args.num_envs

        def supervised_action(log_probs: np.ndarray, rng: np.random.Generator) -> SupervisedAction:
            action = _steer(teacher, env, sample_action(log_probs, rng).move, log_probs, rng)
            return _guard(has_shield, env, action, log_probs, rng) if args.shield_share else action

        return supervised_action

    def learning(self, smp3o_loss: Loss) -> Callable[..., dict[str, Tensor]]:
        """The teacher's steps are imitated, and train neither PPO's policies nor the critic."""

        def normalise_and_backward(args: Any, network: Any, minibatch: Any) -> dict[str, Tensor]:
            on_policy = (~minibatch.steps.action.taught).to(minibatch.advantage)  # [S, N]
            weight = on_policy[..., None] / on_policy.sum().clamp(min=1)
            mean = (weight * minibatch.advantage).sum((0, 1))
            std = (weight * (minibatch.advantage - mean).square()).sum((0, 1)).sqrt()
            advantage = on_policy[..., None] * (minibatch.advantage - mean) / (std + 1e-6)
            sampled = on_policy * minibatch.steps.level_sampled
            svo_weight = on_policy.mean() * sampled / sampled.mean().clamp(min=1e-9)
            loss = partial(_supervised_loss, smp3o_loss)
            return backward_in_chunks(loss, args, network, minibatch._replace(advantage=advantage), svo_weight)

        return normalise_and_backward


# --------------------------------------------------------------------------------------------------------- acting


def _steer(
    teacher: Teacher, env: Episodes, sampled: np.ndarray, log_probs: np.ndarray, rng: np.random.Generator
) -> SupervisedAction:
    action_map = env.observation.action_map
    world_move, taught = teacher.steer(_select(action_map, sampled), rng)
    move = _select(action_map.argsort(-1), world_move)
    fallbacks = np.full((*move.shape, NUM_ACTIONS - 1), -1, np.int8)
    return SupervisedAction(move, _select(log_probs, move), first_choice=move, fallbacks=fallbacks, taught=taught)


def _guard(
    has_shield: np.ndarray, env: Episodes, action: SupervisedAction, log_probs: np.ndarray, rng: np.random.Generator
) -> SupervisedAction:
    """As in ReCAT (Suzuki and Okumura), PPO's action is the whole sequence that the shield tried."""
    action_map = env.observation.action_map
    scores = log_probs + rng.gumbel(size=log_probs.shape)  # whose order is a sample without replacement
    np.put_along_axis(scores, action.first_choice[..., None], np.inf, axis=-1)
    ranking = np.argsort(-scores, axis=-1)  # [B, N, A]
    world_move, tries = shield_and_tries(env.worlds, np.take_along_axis(action_map, ranking, axis=-1))

    shielded = has_shield[:, None] & ~action.taught
    move = np.where(shielded, _select(action_map.argsort(-1), world_move), action.move)
    was_tried = shielded[..., None] & (np.arange(1, NUM_ACTIONS) < tries[..., None])
    fallbacks = np.where(was_tried, ranking[..., 1:], -1).astype(np.int8)
    of_fallbacks = fallback_log_prob(*map(torch.from_numpy, (action.first_choice, fallbacks, log_probs))).numpy()
    return action._replace(move=move, log_prob=action.log_prob + of_fallbacks, fallbacks=fallbacks)


def _select(options: np.ndarray, index: np.ndarray) -> np.ndarray:  # [..., choices], [...] -> [...]
    return np.take_along_axis(options, index[..., None], axis=-1)[..., 0]


# ------------------------------------------------------------------------------------------------------- learning


def _supervised_loss(smp3o_loss: Loss, args: Any, network: Any, batch: Any, svo_weight: Tensor) -> dict[str, Tensor]:
    """The script's loss, without a value error on the teacher's steps, plus the two cross-entropies."""
    steps = batch.steps
    taught = steps.action.taught[..., None]

    def network_without_taught_values(observation: Any) -> Any:
        output = network(observation)
        return output._replace(value=torch.where(taught, steps.value, output.value))

    action = _ScoredAction(steps.action, has_fallbacks=args.shield_share > 0)
    returns = torch.where(taught, steps.value, batch.returns)
    batch = batch._replace(steps=steps._replace(action=action, level_sampled=svo_weight > 0), returns=returns)
    terms = smp3o_loss(args, network_without_taught_values, batch, svo_weight)
    total = terms["total"] + args.imitation_coef * action.imitation_loss + args.correction_coef * action.correction_loss
    return terms | dict(total=total, imitation_loss=action.imitation_loss, correction_loss=action.correction_loss)


class _ScoredAction:
    """Gives the script's loss the ratio of all that was tried, and keeps the cross-entropies of the same policy."""

    def __init__(self, action: SupervisedAction, has_fallbacks: bool) -> None:
        self._action = action
        self._has_fallbacks = has_fallbacks

    def log_ratio(self, log_probs: Tensor) -> Tensor:  # [S, N, A] -> [S, N]
        action = self._action
        log_prob = _log_prob_of(action.first_choice, log_probs)
        if self._has_fallbacks:
            log_prob = log_prob + fallback_log_prob(action.first_choice, action.fallbacks, log_probs)
        self.imitation_loss = -(action.taught * log_prob).mean()
        self.correction_loss = -correction_log_prob(action.fallbacks, log_probs).mean()
        return log_prob - action.log_prob


def fallback_log_prob(action: Tensor, fallbacks: Tensor, log_probs: Tensor) -> Tensor:  # [...]
    """After `action`, each fallback was sampled from the actions that were left (the Plackett-Luce model)."""
    total = torch.zeros_like(log_probs[..., 0])
    for fallback in fallbacks.unbind(-1):
        log_probs = log_probs.scatter(-1, action[..., None], -1e9).log_softmax(-1)  # without the action before
        action = fallback.clamp(min=0).long()
        total = total + (fallback >= 0) * _log_prob_of(action, log_probs)
    return total


def correction_log_prob(fallbacks: Tensor, log_probs: Tensor) -> Tensor:  # [...]
    """Of the action that the shield played instead of the first choice, which is the last that it tried; else 0."""
    count = (fallbacks >= 0).sum(-1)
    last = torch.zeros_like(count)
    for fallback in fallbacks.unbind(-1):
        last = torch.where(fallback >= 0, fallback, last)
    was_played = (count > 0) & (count < NUM_ACTIONS - 1)  # if it tried every action, the last may have failed too
    return was_played * _log_prob_of(last, log_probs)


def _log_prob_of(choice: Tensor, log_probs: Tensor) -> Tensor:  # [...], [..., choices] -> [...]
    return log_probs.gather(-1, choice[..., None]).squeeze(-1)
