"""A trained network as a policy: for the planner, and for `plainrl.load_policy`."""

from pathlib import Path
from typing import Any

import numpy as np

from common.checkpoint import Checkpoint
from envs.mapf.worlds import Observation
from extras.mapf.fleet import Fleet


def score_actions(
    log_probs: np.ndarray, observation: Observation, sample: bool, rng: np.random.Generator
) -> np.ndarray:
    """A score for each of the world's actions, [B, N, A]. The solver takes the best, or the best that is safe."""
    # With Gumbel noise, the order of the scores is a sample from the policy without replacement.
    noise = rng.gumbel(size=log_probs.shape)
    scores = log_probs + noise if sample else log_probs
    world_scores = np.empty(scores.shape)
    np.put_along_axis(world_scores, observation.action_map, scores, axis=-1)
    return world_scores


def load_policy(script: Any, checkpoint: Checkpoint, path: Path, deterministic: bool) -> Fleet:
    """The network as the controller of a program's own robots."""
    args = script.Args.from_settings(checkpoint.settings)
    network = script.build_network(args, checkpoint.tensors)
    return Fleet(script.make_policy(args, network, sample=not deterministic), args.rules)
