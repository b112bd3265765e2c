"""A policy as the controller of a fleet in someone else's simulator. Positions are (x, y), and the grid is [y, x]."""

from typing import Any

import numpy as np

from common.errors import UserError, require
from envs.mapf import baselines
from envs.mapf.instances import MAX_SIDE, Instance, check_size, components
from envs.mapf.worlds import GridRules, Worlds
from extras.mapf.shield import shield


class Fleet:
    """Its moves pass the collision shield, and so never conflict if all are made. A refused call changes nothing."""

    def __init__(self, policy: baselines.Policy, rules: GridRules) -> None:
        self._policy, self._rules = policy, rules
        self.reset(np.zeros((1, 2), bool), [(1, 0)])
        for x in (0, 1):  # so that the first real step does not wait for the compiler
            self.act([(x, 0)])
        self._regions = self._goals = np.zeros((0, 2), int)

    def reset(self, grid: Any, goals: Any, seed: int | None = None) -> None:
        """Begin on a floor whose walls are true in `grid`, with a goal for each robot."""
        walls = _as_array(grid, "the grid")
        is_grid = walls.ndim == 2 and walls.size and np.isin(walls, (0, 1)).all()
        require(is_grid, "the grid must be rows of booleans, true for a wall")
        require(max(walls.shape) <= MAX_SIDE, f"the limit of a grid's side is {MAX_SIDE:,} cells")
        regions = components(walls.astype(bool))
        cells = _free_cells(regions, goals, "goal")
        check_size(walls.shape, len(cells))
        self._rng = np.random.default_rng(seed)
        self._regions, self._goals = regions, cells
        self._worlds: Worlds | None = None

    def act(self, positions: Any, goals: Any = None) -> np.ndarray:  # [N, 2] each
        """Each robot's next cell. New `goals` hold from now on. A robot may be anywhere, whatever it was told."""
        require(len(self._goals), "call reset(grid, goals) before act")
        cells = _free_cells(self._regions, positions, "position")
        targets = self._goals if goals is None else _free_cells(self._regions, goals, "goal")
        count = len(self._goals)
        require(len(cells) == len(targets) == count, f"reset was given {count} goals: give as many, or reset again")
        require(len(np.unique(cells, axis=0)) == count, "two robots have the same position")
        for robot in np.flatnonzero(self._regions[tuple(cells.T)] != self._regions[tuple(targets.T)])[:1]:
            raise UserError(f"walls cut robot {robot} off from its goal")

        self._goals, worlds = targets, self._worlds
        if worlds is None:
            worlds = self._worlds = Worlds.of([Instance(self._regions == 0, cells, targets)], self._rules, self._rng)
        else:
            worlds.follow(worlds.cells_at(cells), worlds.cells_at(targets), self._svo, self._rng)
        merit, svo = baselines.merits_of(self._policy, worlds, self._rng)
        self._svo: np.ndarray = svo
        action = shield(worlds, merit)
        return worlds.rows_and_cols(worlds.cells + worlds.offsets[action])[0, :, ::-1].astype(int)


def _as_array(values: Any, what: str) -> np.ndarray:
    try:
        return np.array(values, float)
    except (ValueError, TypeError):
        raise UserError(f"{what} must be an array of numbers, with rows of one length") from None


def _free_cells(regions: np.ndarray, points: Any, what: str) -> np.ndarray:  # [N, (x, y)] -> [N, (row, col)]
    pairs = _as_array(points, f"the {what}s")
    are_pairs = pairs.ndim == 2 and pairs.shape[1] == 2 and (pairs == pairs.round()).all()
    require(are_pairs, f"the {what}s must be a pair of whole numbers (x, y) for each robot")
    is_inside = np.all((pairs >= 0) & (pairs < regions.shape[::-1]), axis=-1)
    cells = np.where(is_inside[:, None], pairs[:, ::-1], 0).astype(int)
    for robot in np.flatnonzero(~is_inside | (regions[tuple(cells.T)] == 0))[:1]:
        x, y = pairs[robot]
        raise UserError(f"the {what} of robot {robot}, (x {x:g}, y {y:g}), is on a wall or off the grid [y, x]")
    return cells
