"""The simulator: B worlds of N agents each, in flat arrays."""

import copy
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from common.errors import require
from envs.mapf.conflicts import REACH, count_blocked, resolve
from envs.mapf.hints import NUM_HINTS, draw_hints
from envs.mapf.instances import Instance
from envs.mapf.routes import choose_partners, guide
from envs.mapf.swaps import NUM_SWAP_HINTS, draw_swap_hints
from envs.mapf.views import draw_planes, draw_vectors

NUM_ACTIONS, NUM_LEVELS = 5, 10
PROSOCIAL = NUM_LEVELS - 1
_UNDO = np.array([0, 3, 4, 1, 2], np.int8)


class GridRules(NamedTuple):
    view: int = 9
    hints: bool = False
    blocking: bool = True  # count the agents that a parked one blocks
    parked_yield: bool = True  # an agent on its goal is forced to the most prosocial level
    step_cost: float = 0.3
    collision_cost: float = 2.0
    blocking_cost: float = 1.0
    progress_reward: float = 0.0
    swap_hints: bool = False

    @property
    def num_hints(self) -> int:
        return NUM_HINTS * self.hints + NUM_SWAP_HINTS * self.swap_hints


class Observation(NamedTuple):
    planes: np.ndarray  # [B, N, 9, V, V] bytes
    hints: np.ndarray  # [B, N, GridRules.num_hints] bytes
    vector: np.ndarray  # [B, N, 7]
    svo: np.ndarray  # [B, N, 10] the last step's distribution over levels
    partner: np.ndarray  # [B, N]
    action_map: np.ndarray  # [B, N, 5] the world's action for each of the view's


class Outcome(NamedTuple):
    reward: np.ndarray  # [B, N] each agent's own
    valid: np.ndarray  # [B, N, 5] the valid-action target
    blocked: np.ndarray  # [B, N] agents blocked by waiting on the goal
    hit_wall: np.ndarray  # [B, N]
    blamed: np.ndarray  # [B, N]
    left_goal: np.ndarray  # [B, N]


class Worlds:
    """Every attribute named in `_SAVED` and `_DERIVED` is an array with a row for each world."""

    _SAVED = ("walls", "cells", "goals", "svo", "held", "partner", "back", "nearest", "stalled", "urgency", "time")
    _DERIVED = ("occupant", "closer", "remaining")

    def __init__(self, count: int, num_agents: int, shape: tuple[int, ...], rules: GridRules) -> None:
        """Empty worlds with room for maps up to `shape`."""
        self.rules, self._margin = rules, max(REACH, rules.view // 2)
        self._height, self._width = (side + 2 * self._margin for side in shape)
        self.offsets = np.array([0, 1, self._width, -1, -self._width], np.int32)  # what each action adds to a cell
        agents, area = (count, num_agents), self._height * self._width
        self.walls = np.ones((count, area), bool)
        self.occupant = np.full((count, area), -1, np.int32)
        self.closer = np.zeros((*agents, area), np.uint8)  # see routes.py
        self.cells, self.goals, self.partner, self.remaining = np.zeros((4, *agents), np.int32)
        self.svo = np.zeros((*agents, NUM_LEVELS), np.float32)
        self.held = np.zeros(agents, np.int8)  # the policy's own note of the SVO level that it last chose
        self.back = np.zeros(agents, np.int8)  # the action that undoes the last move; 0 after none
        self.nearest, self.stalled = np.zeros((2, *agents), np.int32)  # the least distance so far, and steps since
        self.urgency = np.zeros(agents)  # PIBT's priority: steps since the goal, plus a fixed fraction
        self.time = np.zeros(count, np.int32)

    @classmethod
    def of(cls, instances: Sequence[Instance], rules: GridRules, rng: np.random.Generator) -> Self:
        shape = tuple(np.max([instance.walls.shape for instance in instances], axis=0).tolist())
        worlds = cls(len(instances), len(instances[0].starts), shape, rules)
        for world, instance in enumerate(instances):
            worlds.reset(world, instance, rng)
        return worlds

    @property
    def on_goal(self) -> np.ndarray:  # [B, N]
        return self.cells == self.goals

    @property
    def solved(self) -> np.ndarray:  # [B]
        return np.asarray(self.on_goal.all(-1))

    @property
    def mean_level(self) -> np.ndarray:  # [B, N]
        return (self.svo * np.arange(NUM_LEVELS, dtype=np.float32)).sum(-1)

    def rows_and_cols(self, cells: np.ndarray) -> np.ndarray:  # [...] -> [..., 2]
        return np.stack(np.divmod(cells, self._width), axis=-1) - self._margin

    def cells_at(self, rows_and_cols: np.ndarray) -> np.ndarray:  # [..., 2] -> [...]
        return (rows_and_cols + self._margin) @ np.array([self._width, 1])

    def reset(self, world: int, instance: Instance, rng: np.random.Generator) -> None:
        walls, margin = self.walls[world].reshape(self._height, self._width), self._margin
        walls[:] = True
        walls[margin : margin + instance.walls.shape[0], margin : margin + instance.walls.shape[1]] = instance.walls
        for cells, points in ((self.cells, instance.starts), (self.goals, instance.goals)):
            inside = ((points >= 0) & (points < instance.walls.shape)).all()
            cells[world] = self.cells_at(points)
            require(inside and not self.walls[world, cells[world]].any(), "a start or goal is not on a free cell")
        self._derive(world)
        require((self.remaining[world] >= 0).all(), "an agent cannot reach its goal")
        require((self.occupant[world] >= 0).sum() == len(instance.starts), "two agents start in one cell")
        self.svo[world], self.back[world], self.stalled[world], self.time[world] = 1 / NUM_LEVELS, 0, 0, 0
        self.nearest[world], self.urgency[world] = self.remaining[world], rng.random(len(instance.starts))
        self.partner[world] = np.arange(len(instance.starts))
        self._choose_partners(slice(world, world + 1), rng)

    def renew_goal(self, world: int, agent: int, share: float) -> bool:
        """Send an agent that is on its goal to the cell at this share of all that it can reach, if there is one."""
        reachable, one = np.flatnonzero(self.closer[world, agent]), (world, slice(agent, agent + 1))
        if len(reachable):
            self.goals[one] = reachable[int(share * len(reachable))]
            distance = guide(self.walls[world], self.offsets, self.cells[one], self.goals[one], self.closer[one])
            self.remaining[one] = self.nearest[one] = distance
        return len(reachable) > 0

    def observe(self) -> Observation:
        layout = self.walls, self.occupant, self.closer, self.offsets, self.cells, self.goals
        if self.rules.hints:
            hints, action_maps = draw_hints(*layout, self.remaining, self.stalled, self.back, self.partner)
        else:
            hints = np.zeros((*self.cells.shape, 0), np.uint8)
            action_maps = np.tile(np.arange(NUM_ACTIONS, dtype=np.int8), (*self.cells.shape, 1))
        if self.rules.swap_hints:
            swap_hints = draw_swap_hints(*layout, self.remaining, self.urgency, action_maps)
            hints = np.concatenate([hints, swap_hints.reshape(*self.cells.shape, NUM_SWAP_HINTS)], axis=-1)
        planes = draw_planes(*layout, self.mean_level, action_maps, self.rules.view // 2)
        vector = draw_vectors(self._width, self.cells, self.goals, self.back, action_maps)
        return Observation(planes, hints, vector, self.svo.copy(), self.partner.astype(np.int64), action_maps)

    def step(
        self, action: np.ndarray, svo: np.ndarray, rng: np.random.Generator, luck: np.ndarray | None = None
    ) -> Outcome:
        """Try the actions [B, N], with distributions over levels [B, N, 10]. `luck` overrides the drawn tie-break."""
        rules, was_on_goal, worlds = self.rules, self.on_goal, np.arange(len(self.cells))[:, None]
        self._set_svo(svo)
        aimed = self.cells + self.offsets[action]
        hit_wall = self.walls[worlds, aimed]
        targets, luck = np.where(hit_wall, self.cells, aimed), rng.random(action.shape) if luck is None else luck
        moves, blamed = resolve(self.occupant, self.offsets, self.cells, targets, self.mean_level, luck)
        parked = was_on_goal & (action == 0) & ~blamed & rules.blocking
        blocked = count_blocked(self.walls, self.occupant, self.closer, self.offsets, self.cells, parked)

        valid = ~self.walls[worlds[..., None], self.cells[..., None] + self.offsets]
        valid &= (self.back[..., None] != np.arange(NUM_ACTIONS)) | (self.back[..., None] == 0)
        valid[blamed & ~hit_wall, action[blamed & ~hit_wall]] = False

        distance = self.remaining.copy()
        self._move(np.where(moves, action, 0))
        self._choose_partners(slice(None), rng)
        cost = np.where(self.on_goal, rules.blocking_cost * blocked, rules.step_cost)
        cost = np.where(hit_wall | blamed, rules.collision_cost, cost)
        reward = (rules.progress_reward * (distance - self.remaining) - cost).astype(np.float32)
        return Outcome(reward, valid, blocked, hit_wall, blamed, was_on_goal & moves)

    def follow(self, cells: np.ndarray, goals: np.ndarray, svo: np.ndarray, rng: np.random.Generator) -> None:
        """A step of the only world that was decided elsewhere: its agents are now on `cells` [N], near or far."""
        self._set_svo(svo)
        self._move(((cells - self.cells)[..., None] == self.offsets).argmax(-1))
        changed = np.flatnonzero((cells != self.cells[0]) | (goals != self.goals[0]))
        self.occupant[0, self.cells[0]] = -1
        self.cells[0], self.goals[0] = cells, goals
        self.occupant[0, cells] = np.arange(len(cells))
        if len(changed):
            closer = self.closer[0, changed]
            distances = guide(self.walls[0], self.offsets, self.cells[0, changed], self.goals[0, changed], closer)
            self.closer[0, changed], self.stalled[0, changed] = closer, 0
            self.remaining[0, changed] = self.nearest[0, changed] = distances
        self._choose_partners(slice(None), rng)

    def take(self, which: np.ndarray) -> Self:
        """A copy of some of the worlds."""
        part = copy.copy(self)
        vars(part).update({name: getattr(self, name)[which] for name in self._SAVED + self._DERIVED})
        return part

    def tensors(self) -> dict[str, np.ndarray]:
        return {name: getattr(self, name).copy() for name in self._SAVED}

    def restore(self, tensors: Mapping[str, np.ndarray]) -> None:
        for name in self._SAVED:
            getattr(self, name)[:] = tensors[name]
        require(self._is_within_bounds(), "the saved worlds are damaged: start a new run, with --load-model")
        for world in range(len(self.cells)):
            self._derive(world)
        require((self.remaining >= 0).all(), "a saved agent cannot reach its goal: start a new run, with --load-model")

    def _is_within_bounds(self) -> bool:
        """The compiled code checks no index, and a checkpoint may be anybody's."""
        count, num_agents = self.cells.shape
        margin = self._margin
        free = ~self.walls.reshape(count, self._height, self._width)
        has_margin = free.sum() == free[:, margin:-margin, margin:-margin].sum()
        ends = np.concatenate([self.cells, self.goals], axis=1)
        limits = (ends, free[0].size), (self.partner, num_agents), (self.back, NUM_ACTIONS), (self.held, NUM_LEVELS)
        in_range = all(((array >= 0) & (array < limit)).all() for array, limit in limits)
        are_apart = np.diff(np.sort(self.cells)).all()
        return bool(has_margin and in_range and are_apart and not np.take_along_axis(self.walls, ends, axis=1).any())

    def _set_svo(self, svo: np.ndarray) -> None:
        self.svo[:] = svo
        if self.rules.parked_yield:
            self.svo[self.on_goal] = np.arange(NUM_LEVELS) == PROSOCIAL

    def _derive(self, world: int) -> None:
        cells = self.cells[world]
        self.occupant[world] = -1
        self.occupant[world, cells] = np.arange(len(cells))
        self.remaining[world] = guide(self.walls[world], self.offsets, cells, self.goals[world], self.closer[world])

    def _move(self, action: np.ndarray) -> None:
        worlds, agents = np.arange(len(action))[:, None], np.arange(action.shape[1])
        nearer = self.closer[worlds, agents, self.cells] >> action & 1
        self.occupant[worlds, self.cells] = -1
        self.cells += self.offsets[action]
        self.occupant[worlds, self.cells] = agents
        self.remaining += (action != 0) - 2 * nearer
        self.stalled[:] = np.where((self.remaining < self.nearest) | self.on_goal, 0, self.stalled + 1)
        np.minimum(self.nearest, self.remaining, out=self.nearest)
        self.urgency[:] = np.where(self.on_goal, self.urgency % 1, self.urgency + 1)
        self.back[:] = _UNDO[action]
        self.time += 1

    def _choose_partners(self, some: slice, rng: np.random.Generator) -> None:
        luck = rng.random(self.cells[some].shape)
        choose_partners(
            self.closer[some], self.offsets, self.cells[some], self.remaining[some], luck, self.partner[some]
        )
