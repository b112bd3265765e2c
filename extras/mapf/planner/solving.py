"""Playing instances to their end with a policy."""

import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from common.messages import progress_bar
from envs.mapf import baselines
from envs.mapf.drawing import Scene
from envs.mapf.instances import Instance
from envs.mapf.worlds import GridRules, Worlds
from extras.mapf.shield import shield

_BATCH_AGENTS, _BATCH_TABLE = 2048, 2**25


def scenes_of(instance: Instance, plan: np.ndarray) -> list[Scene]:
    """For a plan that a search made, in which no agent has a level or a partner."""
    agents = np.arange(len(instance.goals))
    return [Scene(positions, instance.goals, np.zeros(len(agents)), agents) for positions in plan]


class Attempt(NamedTuple):
    plan: np.ndarray  # [T + 1, N, 2]
    scenes: list[Scene]  # of the first instance only
    collisions: int  # moves that were tried and not made
    goals_reached: int  # if lifelong
    seconds: float  # this instance's share of the stepping


class Solver(NamedTuple):
    policy: baselines.Policy
    rules: GridRules
    max_steps: int
    shield: bool = False
    lifelong: bool = False  # an agent that arrives gets a new goal, and the episode lasts max_steps
    seed: int = 0

    def solve(self, instances: Sequence[Instance], film: bool = False) -> Iterator[Attempt]:
        """All instances have the same number of agents."""
        agents = len(instances[0].starts)
        cells = int(np.max([instance.walls.shape for instance in instances], axis=0).prod())
        size = max(1, min(_BATCH_AGENTS // agents, _BATCH_TABLE // (agents * cells), 2**18 // self.max_steps))
        self._warm_up(instances[0])
        with progress_bar(total=len(instances) * self.max_steps, unit="step", unit_scale=True, leave=False) as bar:
            for first in range(0, len(instances), size):
                yield from self._solve_batch(instances[first : first + size], first, film and not first, bar)

    def _warm_up(self, instance: Instance) -> None:
        """Load the compiled code, so that no timed step includes that."""
        alone, rng = Instance(instance.walls, instance.starts[:1], instance.goals[:1]), np.random.default_rng(0)
        self._step(Worlds.of([alone], self.rules, rng), rng)

    def _step(self, worlds: Worlds, rng: np.random.Generator) -> np.ndarray:
        merit, svo = baselines.merits_of(self.policy, worlds, rng)
        action = shield(worlds, merit) if self.shield else merit.argmax(-1)
        worlds.step(action, svo, rng)
        return action

    def _solve_batch(self, instances: Sequence[Instance], first: int, film: bool, bar: tqdm) -> Iterator[Attempt]:
        rng = np.random.default_rng([self.seed, 4, first])
        worlds = Worlds.of(instances, self.rules._replace(blocking=False), rng)
        playing, scenes = np.arange(len(instances)), list[Scene]()
        plans: list[list[np.ndarray]] = [[] for _ in instances]
        collisions, reached = np.zeros((2, len(instances)), int)
        seconds = np.zeros(len(instances))
        drawn = np.zeros_like(worlds.cells)
        for step in range(self.max_steps + 1):
            for world, agent in np.argwhere(worlds.on_goal & self.lifelong).tolist():
                # Keyed by the agent and its count, so that every policy meets the same goals.
                share = np.random.default_rng([self.seed, 5, first + world, agent, drawn[world, agent]]).random()
                drawn[world, agent] += 1
                reached[world] += worlds.renew_goal(world, agent, share) and step > 0
            positions = worlds.rows_and_cols(worlds.cells).astype(np.int16)
            for index, cells in zip(playing.tolist(), positions, strict=True):
                plans[index].append(cells)
            if film and playing[0] == 0:
                goals = worlds.rows_and_cols(worlds.goals[0])
                scenes.append(Scene(positions[0], goals, worlds.mean_level[0], worlds.partner[0].copy()))
            going = ~worlds.solved | self.lifelong
            bar.update(int((~going).sum()) * (self.max_steps - step))
            if step == self.max_steps or not going.any():
                break
            if not going.all():
                worlds, playing = worlds.take(going), playing[going]
            began = time.perf_counter()
            action = self._step(worlds, rng)
            collisions[playing] += ((action != 0) & (worlds.back == 0)).sum(-1)
            seconds[playing] += (time.perf_counter() - began) / len(playing)
            bar.update(len(playing))
        for index, plan in enumerate(plans):
            counts = int(collisions[index]), int(reached[index])
            yield Attempt(np.stack(plan), [] if index else scenes, *counts, float(seconds[index]))
