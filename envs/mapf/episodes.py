"""Training episodes: worlds that start again on a new map when they end, and the statistics of those that ended."""

from collections.abc import Mapping

import numpy as np

from envs.mapf.maps import Generator
from envs.mapf.worlds import Outcome, Rules, Worlds

__all__ = ["STATISTICS", "Episodes"]

_TALLIES = ("episodic_return", "wall_hits", "collisions", "blocks", "goal_departures", "max_arrival_rate")
STATISTICS = (*_TALLIES, "arrival_rate", "success_rate", "episodic_length")  # per agent, but for the last two


class Episodes:
    def __init__(self, count: int, generator: Generator, rules: Rules, max_steps: int) -> None:
        """Call `restore`, or `restart` for all worlds, before the first step."""
        self.worlds = Worlds(count, generator.num_agents, generator.shape, rules)
        self._generator, self._max_steps = generator, max_steps
        self._tallies = np.zeros((count, len(_TALLIES)))
        self.helped = np.zeros(count, bool)  # by a teacher, so that the episode is no success of the policy's

    def step(
        self, action: np.ndarray, svo: np.ndarray, rng: np.random.Generator
    ) -> tuple[Outcome, np.ndarray, np.ndarray]:
        """Returns the outcome, and which worlds are solved and which are out of time."""
        outcome, on_goal = self.worlds.step(action, svo, rng), self.worlds.on_goal
        counted = outcome.reward, outcome.hit_wall, outcome.blamed, outcome.blocked, outcome.left_goal
        self._tallies[:, :-1] += np.mean(counted, axis=-1).T
        self._tallies[:, -1] = np.maximum(self._tallies[:, -1], on_goal.mean(-1))
        solved = self.worlds.solved
        return outcome, solved, ~solved & (self.worlds.time >= self._max_steps)

    def restart(self, which: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Give the worlds in this mask new instances. Returns a row of STATISTICS for each one's last episode."""
        on_goal = self.worlds.on_goal[which]
        success = on_goal.all(-1) & ~self.helped[which]
        rows = np.column_stack([self._tallies[which], on_goal.mean(-1), success, self.worlds.time[which]])
        self._tallies[which] = 0
        self.helped[which] = False
        for world in np.flatnonzero(which).tolist():
            self.worlds.reset(world, self._generator.draw(rng), rng)
        return rows

    def tensors(self) -> dict[str, np.ndarray]:
        return self.worlds.tensors() | {"tallies": self._tallies.copy(), "helped": self.helped.copy()}

    def restore(self, tensors: Mapping[str, np.ndarray]) -> None:
        self.worlds.restore(tensors)
        self._tallies[:] = tensors["tallies"]
        self.helped[:] = tensors.get("helped", False)  # which runs of release 3ac3909 lack
