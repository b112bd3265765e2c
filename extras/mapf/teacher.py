"""The search as a teacher: it takes over some training worlds, and steers all their agents along a refined plan.

Its effort is counted in iterations, not in seconds, so that a run repeats exactly.
"""

import numpy as np

from envs.mapf.episodes import Episodes
from envs.mapf.worlds import Worlds
from extras.mapf.planner.lacam import Lacam
from extras.mapf.planner.pibt import floor_of
from extras.mapf.planner.refinement import Refinement

_SEARCH_ITERATIONS = 1000
_REFINEMENTS_PER_AGENT = 12


class Teacher:
    """Lasts for one rollout. It takes over only at the start of that or of an episode, and then stays to the end of
    either. So the policy's own steps never lead into taught ones, whose rewards would flatter them.

    With `everywhere` it takes every world. Otherwise it takes those where an agent has come no closer to its goal for
    `patience` steps, or none if that is 0. A world for which it finds no plan is left to the policy.
    """

    def __init__(self, env: Episodes, everywhere: bool, patience: int) -> None:
        self._env = env
        self._everywhere = everywhere
        self._patience = patience
        self._plans: dict[int, list[np.ndarray]] = {}  # for each world, the actions that are left, the next one last
        self._has_begun = False

    def steer(self, action: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Call before each step. Returns the world's actions [B, N] with the plans' put in, and which those are."""
        worlds = self._env.worlds
        may_begin = (worlds.time == 0) | (not self._has_begun)
        is_stuck = (worlds.stalled.max(-1) >= self._patience) & (self._patience > 0)
        self._has_begun = True
        for world in np.flatnonzero(may_begin).tolist():
            is_wanted = self._everywhere or is_stuck[world]
            self._plans[world] = list(_planned_actions(worlds, world, rng)[::-1]) if is_wanted else []

        action = action.copy()
        taught = np.zeros(action.shape, bool)
        for world, plan in self._plans.items():
            if plan:
                action[world] = plan.pop()
                taught[world] = self._env.helped[world] = True
        return action, taught


def _planned_actions(worlds: Worlds, world: int, rng: np.random.Generator) -> np.ndarray:  # [T, N]; T is 0 on failure
    floor = floor_of(worlds, world)
    num_agents = len(floor.starts)
    lacam = Lacam(floor, rng, max_nodes=_SEARCH_ITERATIONS + 1)
    lacam.advance(_SEARCH_ITERATIONS)
    if not lacam.is_solved:
        return np.zeros((0, num_agents), int)
    plan = lacam.plan()
    if Refinement.fits(floor, plan):
        refinement = Refinement(floor, plan, len(plan), rng, waits_late=True)
        for _ in range(_REFINEMENTS_PER_AGENT):
            refinement.advance(num_agents)
        plan = refinement.plan()
    return (np.diff(plan, axis=0)[..., None] == worlds.offsets).argmax(-1)
