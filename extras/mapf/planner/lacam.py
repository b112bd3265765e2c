"""LaCAM (Okumura 2023, arXiv:2211.13432): a depth-first search over configurations, the cells of all agents.

PIBT makes each successor. Every return to a node fixes the moves of its first few agents in a new way, until all joint
moves have been tried. So the search is complete, and an empty stack proves there is no plan.
"""

from typing import NamedTuple

import numpy as np

from envs.compiled import helper, inline, kernel
from envs.mapf.worlds import NUM_ACTIONS
from extras.mapf.planner.pibt import Crowd, Floor, claim, complete_step

_SEARCHING, _SOLVED, _UNSOLVABLE, _FULL = range(4)
_MAX_BYTES = 2**30
_RESTART_CHANCE = 0.001  # of going back to the start, on meeting a known configuration

_NODE = np.dtype(
    [
        ("parent", np.int32),
        ("below", np.int32),  # on the stack, which holds a node once; -1 for none
        ("above", np.int32),
        ("depth", np.int32),  # the next constraint fixes so many agents; more than N if none is left
        ("index", np.int64),  # and is this one among those of its depth
    ]
)


class _Graph(NamedTuple):
    nodes: np.ndarray  # [capacity] of _NODE
    cells: np.ndarray  # [capacity, N]
    order: np.ndarray  # [capacity, N] agents by falling priority
    table: np.ndarray  # a hash table of nodes, each plus 1
    ends: np.ndarray  # the number of nodes, and the top of the stack


class Lacam:
    def __init__(self, floor: Floor, rng: np.random.Generator, max_nodes: int = 2**23) -> None:
        self._floor, self._rng = floor, rng
        agents, area = floor.closer.shape
        self._capacity = min(_MAX_BYTES // (6 * agents + 40), max_nodes)  # pages never written take no memory
        cells, targets, tried, pulled, askers = np.zeros((5, agents), np.int32)
        occupant, claimant = np.full((2, area), -1, np.int32)
        choices = np.zeros((agents, NUM_ACTIONS), np.int8)
        self._crowd = Crowd(cells, targets, occupant, claimant, choices, tried, pulled, askers)
        self._restart()

    @property
    def is_solved(self) -> bool:
        return self._state == _SOLVED

    def advance(self, iterations: int) -> bool:
        """Try up to so many successors, and say whether the search is over: solved, or proved unsolvable."""
        self._state = _advance(self._floor, self._crowd, self._graph, iterations, int(self._rng.integers(2**32)))
        if self._state == _FULL:
            self._restart()
        return self._state != _SEARCHING

    def plan(self) -> np.ndarray:  # [T + 1, N] cells
        parents, chain = self._graph.nodes["parent"], [self._graph.ends[1]]
        while chain[-1] > 0:
            chain.append(parents[chain[-1]])
        return self._graph.cells[chain[::-1]]

    def _restart(self) -> None:
        """Also when memory is full: other random ties may have more luck."""
        floor, shape = self._floor, (self._capacity, len(self._floor.goals))
        self._graph = graph = _Graph(
            nodes=np.empty(shape[0], _NODE),
            cells=np.empty(shape, np.int32),
            order=np.empty(shape, np.int16),
            table=np.zeros(2 * shape[0], np.int32),
            ends=np.array([1, 0]),
        )
        graph.nodes[0] = -1, -1, -1, 0, 0
        graph.cells[0] = floor.starts
        graph.order[0] = np.argsort(-floor.distances, kind="stable")
        self._state = _SEARCHING


@inline
def _are_equal(one: np.ndarray, other: np.ndarray) -> bool:
    agent = 0
    while agent < len(one) and one[agent] == other[agent]:
        agent += 1
    return agent == len(one)


@helper
def _slot_of(graph: _Graph, cells: np.ndarray) -> int:
    """Where this configuration is in the hash table, or would be."""
    code = np.uint64(0)
    for cell in cells:
        code = (code + np.uint64(cell)) * np.uint64(0x9E3779B97F4A7C15)
    slot = np.int64(code >> np.uint64(32)) % len(graph.table)
    while graph.table[slot] and not _are_equal(graph.cells[graph.table[slot] - 1], cells):
        slot = (slot + 1) % len(graph.table)
    return int(slot)


@inline
def _unstack(graph: _Graph, node: int) -> None:
    below, above = graph.nodes[node]["below"], graph.nodes[node]["above"]
    if below >= 0:
        graph.nodes[below]["above"] = above
    if above >= 0:
        graph.nodes[above]["below"] = below
    else:
        graph.ends[1] = below


@inline
def _push(graph: _Graph, node: int) -> None:
    top = graph.ends[1]
    graph.nodes[node]["below"], graph.nodes[node]["above"], graph.ends[1] = top, -1, node
    if top >= 0:
        graph.nodes[top]["above"] = node


@inline
def _apply_next_constraint(floor: Floor, crowd: Crowd, graph: _Graph, node: int) -> bool:
    """Constraints come breadth first. The digits of one's index are its agents' moves, so no queue is needed."""
    record, moves = graph.nodes[node], crowd.choices[0]
    rest, is_last, is_possible = record["index"], True, True
    for place in range(record["depth"] - 1, -1, -1):
        agent, count = graph.order[node, place], 0
        for action in range(NUM_ACTIONS):
            moves[count] = action
            count += not floor.walls[crowd.cells[agent] + floor.step[action]]
        rest, digit = divmod(rest, count)
        is_last &= digit == count - 1
        action = moves[(digit + (node * 2654435761 >> 8 + place % 16)) % count]  # in another order at each node
        is_possible = is_possible and claim(crowd, agent, crowd.cells[agent] + floor.step[action])
    record["depth"] += is_last
    record["index"] = 0 if is_last else record["index"] + 1
    return is_possible


@inline
def _add_node(floor: Floor, graph: _Graph, cells: np.ndarray, parent: int) -> int:
    """An agent's priority is the time since it was on its goal, and then its first distance."""
    node, place = graph.ends[0], 0
    graph.ends[0] += 1
    record = graph.nodes[node]
    record["parent"], record["depth"], record["index"] = parent, 0, 0
    for agent in graph.order[parent]:
        graph.cells[node, agent] = cells[agent]
        if cells[agent] != floor.goals[agent]:
            graph.order[node, place] = agent
            place += 1
    for agent in graph.order[0]:
        if cells[agent] == floor.goals[agent]:
            graph.order[node, place] = agent
            place += 1
    return node


@kernel
def _advance(floor: Floor, crowd: Crowd, graph: _Graph, iterations: int, seed: int) -> int:
    np.random.seed(seed)
    agents = len(floor.goals)
    graph.table[_slot_of(graph, graph.cells[0])] = 1
    for _ in range(iterations):
        node = graph.ends[1]
        if node < 0:
            return _UNSOLVABLE
        if _are_equal(graph.cells[node], floor.goals):
            return _SOLVED
        if graph.nodes[node]["depth"] > agents:
            _unstack(graph, node)
            continue

        for agent in range(agents):
            crowd.cells[agent], crowd.targets[agent] = graph.cells[node, agent], -1
            crowd.occupant[crowd.cells[agent]] = agent
        is_made = _apply_next_constraint(floor, crowd, graph, node)
        is_made = is_made and complete_step(floor, crowd, graph.order[node])
        for agent in range(agents):
            crowd.occupant[crowd.cells[agent]] = crowd.claimant[crowd.targets[agent]] = -1
        if not is_made:
            continue

        slot = _slot_of(graph, crowd.targets)
        if graph.table[slot]:
            known = 0 if np.random.random() < _RESTART_CHANCE else graph.table[slot] - 1
            if graph.nodes[known]["depth"] <= agents:  # so it is on the stack
                _unstack(graph, known)
                _push(graph, known)
            continue
        if graph.ends[0] == len(graph.nodes):
            return _FULL
        child = _add_node(floor, graph, crowd.targets, node)
        graph.table[slot] = child + 1
        _push(graph, child)
    return _SEARCHING
