"""Training episodes: worlds that start again on a new map when they end, and the statistics of those that ended."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from envs.mapf.maps import Generator
from envs.mapf.worlds import GridRules, Observation, Outcome, Worlds

_TALLIES = ("episodic_return", "wall_hits", "collisions", "blocks", "goal_departures", "max_arrival_rate")
STATISTICS = (*_TALLIES, "arrival_rate", "success_rate", "episodic_length")  # per agent, but for the last two


class Step(NamedTuple):
    reward: np.ndarray  # [B, N] each agent's own
    valid_actions: np.ndarray  # [B, N, 5]
    blocking: np.ndarray  # [B, N] the agent waited on its goal, and so kept another from theirs
    ended: np.ndarray  # [B] solved or out of time
    truncated: np.ndarray  # [B] out of time
    final_observation: Observation | None  # of the truncated worlds alone, before they started again


class Episodes:
    """Actions are those of each agent's view, which hints may have turned."""

    observation: Observation  # of the present state

    def __init__(self, count: int, generator: Generator, rules: GridRules, max_steps: int) -> None:
        """Call `start` before the first step."""
        self.worlds = Worlds(count, generator.num_agents, generator.shape, rules)
        self.helped = np.zeros(count, bool)  # by a teacher, so that the episode is no success of the policy's
        self.finished = np.empty((0, len(STATISTICS)))  # a row for each episode that has ended since `start`
        self._generator = generator
        self._max_steps = max_steps
        self._tallies = np.zeros((count, len(_TALLIES)))

    def start(self, saved: Mapping[str, np.ndarray], rng: np.random.Generator) -> None:
        """Continue from what `tensors` gave, or on new instances if `saved` is empty."""
        if saved:
            self.worlds.restore(saved)
            self._tallies[:] = saved["tallies"]
            self.helped[:] = saved["helped"]
        else:
            self._restart(np.ones_like(self.helped), rng)
        self.finished = np.empty((0, len(STATISTICS)))
        self.observation = self.worlds.observe()

    def tensors(self) -> dict[str, np.ndarray]:
        return self.worlds.tensors() | {"tallies": self._tallies.copy(), "helped": self.helped.copy()}

    def step(self, action: np.ndarray, svo: np.ndarray, rng: np.random.Generator) -> Step:
        """Try the actions [B, N], with distributions over levels [B, N, 10]. A world that ends starts again."""
        worlds = self.worlds
        action_map = self.observation.action_map
        world_action = np.take_along_axis(action_map, action[..., None], axis=-1)[..., 0]
        outcome = worlds.step(world_action, svo, rng)
        self._tally(outcome)

        solved = worlds.solved
        truncated = ~solved & (worlds.time >= self._max_steps)
        ended = solved | truncated
        final_observation = worlds.take(truncated).observe() if truncated.any() else None
        if ended.any():
            self.finished = np.concatenate([self.finished, self._statistics()[ended]])
            self._restart(ended, rng)
        self.observation = worlds.observe()
        valid_actions = np.take_along_axis(outcome.valid, action_map, axis=-1)
        return Step(outcome.reward, valid_actions, outcome.blocked > 0, ended, truncated, final_observation)

    def _tally(self, outcome: Outcome) -> None:
        counted = outcome.reward, outcome.hit_wall, outcome.blamed, outcome.blocked, outcome.left_goal
        self._tallies[:, :-1] += np.mean(counted, axis=-1).T
        self._tallies[:, -1] = np.maximum(self._tallies[:, -1], self.worlds.on_goal.mean(-1))

    def _statistics(self) -> np.ndarray:  # [B, STATISTICS]
        success = self.worlds.solved & ~self.helped
        return np.column_stack([self._tallies, self.worlds.on_goal.mean(-1), success, self.worlds.time])

    def _restart(self, which: np.ndarray, rng: np.random.Generator) -> None:
        self._tallies[which] = 0
        self.helped[which] = False
        for world in np.flatnonzero(which).tolist():
            self.worlds.reset(world, self._generator.draw(rng), rng)
