"""Large neighbourhood search (MAPF-LNS; Li et al. 2021): replan a few agents, and keep what costs no more.

One agent is planned by a breadth-first search through time. A set of cells is a row of bits, so a step of that search
handles 64 cells at once. Shapes: W words of such a row.
"""

from typing import NamedTuple

import numpy as np

from envs.compiled import helper, inline, kernel
from envs.mapf.routes import opposite
from envs.mapf.worlds import NUM_ACTIONS
from extras.mapf.planner.pibt import Floor

_MAX_CELLS = 2**30  # steps times cells, each of which takes six bits
_MOST_AGENTS = 8  # in a neighbourhood
_ONE = np.uint64(1)


class _Plan(NamedTuple):
    paths: np.ndarray  # [N, T + 1] cells
    arrivals: np.ndarray  # [N]
    open: np.ndarray  # [T + 1, 5, W] the cells that each action may lead to, arriving at this time
    reached: np.ndarray  # [T + 1, W] by the agent that is being planned
    waits_late: bool


def arrivals_in(plan: np.ndarray) -> np.ndarray:  # [T + 1, N] -> [N]
    """The time from which each agent stays where it ends."""
    return ((plan != plan[-1]) * np.arange(1, len(plan) + 1)[:, None]).max(0)


class Refinement:
    """The makespan never passes the first plan's. Agents that arrive after `max_steps` are replanned most.

    An agent with time to spare spends it at the start, out of the others' way, which refines best. With `waits_late`
    it goes on until something holds it up, so that its moves make sense from a local view.
    """

    def __init__(
        self, floor: Floor, plan: np.ndarray, max_steps: int, rng: np.random.Generator, waits_late: bool = False
    ) -> None:
        self._floor, self._max_steps, self._rng, self._waits_late = floor, max_steps, rng, waits_late
        self._take(plan)

    @staticmethod
    def fits(floor: Floor, plan: np.ndarray) -> bool:
        return len(plan) * len(floor.walls) <= _MAX_CELLS

    def advance(self, iterations: int) -> bool:
        """Try so many neighbourhoods, and say whether every agent now has a shortest route."""
        _refine(self._floor, self._plan, self._max_steps, iterations, int(self._rng.integers(2**32)))
        if self._plan.arrivals.max() < 0.8 * (len(self._plan.open) - 1):  # a shorter table is quicker
            self._take(self.plan())
        return bool((self._plan.arrivals == self._floor.distances).all())

    def plan(self) -> np.ndarray:  # [T + 1, N] cells
        return self._plan.paths[:, : self._plan.arrivals.max() + 1].T

    def _take(self, plan: np.ndarray) -> None:
        walls = self._floor.walls
        spare = self._floor.step[2] // 64 + 2  # empty words at each end of a row, for shifts to read
        free = np.packbits(np.pad(~walls, (0, -len(walls) % 64 + 64 * spare)), bitorder="little").view(np.uint64)
        reached = np.zeros((len(plan), len(free)), np.uint64)
        open_cells = np.tile(free, (len(plan), NUM_ACTIONS, 1))
        self._plan = _Plan(plan.T.copy(), arrivals_in(plan), open_cells, reached, self._waits_late)
        _reserve_all(self._floor, self._plan)


@inline
def _has(row: np.ndarray, cell: int) -> bool:
    return row[cell >> 6] >> np.uint64(cell & 63) & _ONE == _ONE


@helper
def _toggle(floor: Floor, plan: _Plan, agent: int) -> None:
    """Reserve an agent's path, or release it. Row 0 of `open` loses its cells, and the others the moves against it."""
    path = plan.paths[agent]
    for time in range(1, len(path)):
        cell, before = path[time], path[time - 1]
        plan.open[time, 0, cell >> 6] ^= _ONE << np.uint64(cell & 63)
        for action in range(1, NUM_ACTIONS if cell != before else 0):
            if cell + floor.step[action] == before:
                plan.open[time, action, before >> 6] ^= _ONE << np.uint64(before & 63)


@kernel
def _reserve_all(floor: Floor, plan: _Plan) -> None:
    for agent in range(len(plan.paths)):
        _toggle(floor, plan, agent)


@inline
def _spread(before: np.ndarray, after: np.ndarray, open_now: np.ndarray, width: int, low: int, high: int) -> bool:
    """All that one step leads to, within the words from `low` to `high`. False if that is nothing."""
    words = width >> 6
    bits, rest, last = np.uint64(width & 63), np.uint64(63 - (width & 63)), np.uint64(63)
    any_cell = np.uint64(0)
    for word in range(low, high):
        right = before[word] << _ONE | before[word - 1] >> last
        left = before[word] >> _ONE | before[word + 1] << last
        down = before[word - words] << bits | before[word - words - 1] >> _ONE >> rest
        up = before[word + words] >> bits | before[word + words + 1] << _ONE << rest
        moved = right & open_now[1, word] | down & open_now[2, word] | left & open_now[3, word] | up & open_now[4, word]
        after[word] = (before[word] | moved) & open_now[0, word]
        any_cell |= after[word]
    return any_cell != 0


@helper
def _replan(floor: Floor, plan: _Plan, agent: int, latest: int) -> bool:
    """Give the agent the path that arrives for good at the earliest time, if that is no later than `latest`."""
    start, goal, width, path = floor.starts[agent], floor.goals[agent], floor.step[2], plan.paths[agent]
    earliest = len(path)
    while earliest > 1 and _has(plan.open[earliest - 1, 0], goal):
        earliest -= 1
    if earliest > 1 and earliest > latest:
        return False

    plan.reached[0, :] = 0
    plan.reached[0, start >> 6] = _ONE << np.uint64(start & 63)
    time, words = 0, (len(floor.walls) + 63) >> 6
    while not (_has(plan.reached[time], goal) and (time >= earliest or earliest == 1)):
        time += 1
        if time > latest or not _spread(plan.reached[time - 1], plan.reached[time], plan.open[time], width, 0, words):
            return False

    plan.arrivals[agent] = time
    path[time:] = goal
    turn = np.random.randint(4)  # which of equal routes it takes
    for now in range(time, 0, -1):
        cell = path[now]
        path[now - 1] = cell
        if plan.waits_late and _has(plan.reached[now - 1], cell):
            continue
        for index in range(4):
            action = (index + turn) % 4 + 1
            before = cell - floor.step[action]
            if _has(plan.reached[now - 1], before) and _has(plan.open[now, action], cell):
                is_direct = floor.closer[agent, cell] >> opposite(action) & 1 == 0
                if is_direct or not _has(plan.reached[now - 1], cell):
                    path[now - 1] = before
                if is_direct:
                    break
        if np.random.random() < 0.1:
            turn = np.random.randint(4)
    return True


@inline
def _join(group: np.ndarray, size: int, agent: int) -> int:
    for member in group[:size]:
        if member == agent:
            return size
    group[size] = agent
    return size + 1


@helper
def _choose_group(floor: Floor, plan: _Plan, max_steps: int, group: np.ndarray) -> int:
    """A late agent, and some that it would meet on a shortest route from a moment of its path, or at its goal."""
    agents, horizon = plan.paths.shape
    late = np.random.randint(agents)
    for _ in range(2):
        rival = np.random.randint(agents)
        if plan.arrivals[rival] - floor.distances[rival] > plan.arrivals[late] - floor.distances[late]:
            late = rival
    for agent in range(agents if np.random.random() < 0.5 else 0):
        if plan.arrivals[agent] > max_steps and np.random.random() < 0.5:
            late = agent
    size, wanted = _join(group, 0, late), np.random.randint(1, min(_MOST_AGENTS, agents) + 1)

    for _ in range(wanted):
        walker = group[np.random.randint(size)]
        first = np.random.randint(plan.arrivals[walker] + 1)
        cell = plan.paths[walker, first]
        for time in range(first + 1, min(plan.arrivals[walker] + 1, horizon)):
            action = np.random.randint(1, NUM_ACTIONS)
            while floor.closer[walker, cell] and not floor.closer[walker, cell] >> action & 1:
                action = action % 4 + 1
            cell += floor.step[action] * (floor.closer[walker, cell] > 0)
            is_free = _has(plan.open[time, 0], cell) and _has(plan.open[time, action], cell)
            for other in range(0 if is_free else agents):
                if size < wanted and (plan.paths[other, time] == cell or plan.paths[other, time - 1] == cell):
                    size = _join(group, size, other)
            if size == wanted:
                return size
    return size


@kernel
def _refine(floor: Floor, plan: _Plan, max_steps: int, iterations: int, seed: int) -> None:
    np.random.seed(seed)
    members, horizon = np.empty(_MOST_AGENTS, np.int64), plan.paths.shape[1]
    old_paths, old_arrivals = np.empty((_MOST_AGENTS, horizon), np.int32), np.empty(_MOST_AGENTS, np.int64)
    for _ in range(iterations):
        group = members[: _choose_group(floor, plan, max_steps, members)]
        slack, latest = 0, max_steps  # the delay that the group may have in all, and its last arrival
        for index in range(len(group)):
            swap = np.random.randint(index + 1)
            group[index], group[swap] = group[swap], group[index]
        for index, agent in enumerate(group):
            for time in range(horizon):
                old_paths[index, time] = plan.paths[agent, time]
            old_arrivals[index] = plan.arrivals[agent]
            slack += plan.arrivals[agent] - floor.distances[agent]
            latest = max(latest, plan.arrivals[agent])
            _toggle(floor, plan, agent)

        planned = 0
        for agent in group:
            if not _replan(floor, plan, agent, min(floor.distances[agent] + slack, latest, horizon - 1)):
                break
            slack -= plan.arrivals[agent] - floor.distances[agent]
            _toggle(floor, plan, agent)
            planned += 1
        if planned < len(group):
            for agent in group[:planned]:
                _toggle(floor, plan, agent)
            for index, agent in enumerate(group):
                for time in range(horizon):
                    plan.paths[agent, time] = old_paths[index, time]
                plan.arrivals[agent] = old_arrivals[index]
                _toggle(floor, plan, agent)
