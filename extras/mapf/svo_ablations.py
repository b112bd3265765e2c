"""--svo fixed, random and none: scripted stand-ins for the upper policy, which show what it is worth."""

from typing import Any, NamedTuple

import numpy as np

from envs.mapf.worlds import NUM_LEVELS, PROSOCIAL, Worlds


class ScriptedOrientation(NamedTuple):
    """The fields of the script's `Orientation`."""

    level: np.ndarray
    sampled: np.ndarray
    probs: np.ndarray
    partner: np.ndarray


def scripted_svo(args: Any, worlds: Worlds, rng: np.random.Generator) -> ScriptedOrientation:
    """In the place of the script's `choose_svo`. No level counts as sampled, so the upper policy learns nothing."""
    shape = worlds.cells.shape
    if args.svo == "none":  # all are selfish, even on their goals, and each shares its reward with itself
        level = np.zeros(shape, np.int64)
        partner = np.indices(shape)[1]
    else:
        new_level = rng.integers(NUM_LEVELS, size=shape) if args.svo == "random" else np.full(shape, args.svo_level)
        renew = worlds.time % max(args.svo_hold, 1) == 0
        worlds.held[renew] = new_level[renew]
        level = np.where(worlds.on_goal, PROSOCIAL, worlds.held).astype(np.int64)
        partner = worlds.partner.copy()
    probs = np.eye(NUM_LEVELS, dtype=np.float32)[level]
    return ScriptedOrientation(level=level, sampled=np.zeros(shape, bool), probs=probs, partner=partner)
