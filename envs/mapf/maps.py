"""What training draws its instances from: five generators, and the user's own maps."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Literal, get_args

import numpy as np

from common.errors import UserError, require
from envs.mapf.files import read_map
from envs.mapf.instances import Instance, check_size, components

Kind = Literal["random", "house", "maze", "warehouse", "corridor"]

_SIDES = {"random": (10, 40), "house": (10, 39), "maze": (10, 70)}
_MAX_GENERATED_SIDE = 512


@dataclass(frozen=True)
class Generator:
    """Draws instances from a mixture of kinds of map and of MovingAI files, which are read when first needed."""

    num_agents: int = 8
    kinds: tuple[str, ...] = ("random",)
    sides: tuple[int, int] | None = None
    density: tuple[float, float] = (0.0, 0.3)
    warehouse_blocks: tuple[int, int] = (1, 1)

    def __post_init__(self) -> None:
        are_known = self.kinds and all(file.suffix.lower() == ".map" for file in self.files)
        require(are_known, f"--maps takes one or more of {', '.join(get_args(Kind))}, or files that end in .map")
        least = 5 if "house" in self.kinds else 2
        ordered = self.sides is None or least <= self.sides[0] <= self.sides[1] <= _MAX_GENERATED_SIDE
        require(ordered, f"--sides takes the least and the most side, between {least} and {_MAX_GENERATED_SIDE}")
        require(0 <= self.density[0] <= self.density[1] < 1, "--density takes the least and the most share, below 1")
        require(all(1 <= count <= 15 for count in self.warehouse_blocks), "--warehouse-blocks must be between 1 and 15")
        check_size((1, 1) if self.files else self.shape, self.num_agents)

    @property
    def files(self) -> list[Path]:
        return [Path(kind) for kind in self.kinds if kind not in get_args(Kind)]

    @cached_property
    def _floors(self) -> dict[str, np.ndarray]:
        return {kind: read_map(Path(kind)) for kind in set(self.kinds) - set(get_args(Kind))}

    @property
    def shape(self) -> tuple[int, int]:
        """No map is higher or wider."""
        shapes = {kind: ((self.sides or sides)[1],) * 2 for kind, sides in _SIDES.items()}
        shapes["maze"] = (shapes["maze"][0] // 2 * 2 + 3,) * 2
        shapes["warehouse"] = 33 * self.warehouse_blocks[0] + 2, 33 * self.warehouse_blocks[1] + 2
        shapes["corridor"] = (9, max(19, self.num_agents))
        shapes |= {kind: walls.shape for kind, walls in self._floors.items()}
        return max(shapes[kind][0] for kind in self.kinds), max(shapes[kind][1] for kind in self.kinds)

    def check_room(self) -> None:
        """Refuse now a kind of map that the agents would seldom fit, rather than in the middle of a run."""
        check_size(self.shape, self.num_agents)
        for kind, walls in self._floors.items():
            free = (~walls).sum()
            require(self.num_agents <= free, f"{kind} has only {free} free cells: lower --num-agents {self.num_agents}")
        rng = np.random.default_rng(0)
        for kind in sorted(set(self.kinds)) * 3:
            self._draw_kind(kind, rng, tries=20)

    def draw(self, rng: np.random.Generator) -> Instance:
        return self._draw_kind(self.kinds[rng.integers(len(self.kinds))], rng, tries=10_000)

    def _draw_kind(self, kind: str, rng: np.random.Generator, tries: int) -> Instance:
        if kind == "corridor":
            return corridor(rng, self.num_agents)
        for _ in range(tries):
            walls = self._draw_walls(kind, rng)
            if (~walls).sum() >= self.num_agents:
                return place(rng, walls, self.num_agents)
        raise UserError(f"{self.num_agents} agents seldom fit a {kind} map: lower --num-agents, or use larger maps")

    def _draw_walls(self, kind: str, rng: np.random.Generator) -> np.ndarray:
        if kind in self._floors:
            return self._floors[kind]
        if kind == "warehouse":
            return warehouse(*self.warehouse_blocks)
        low, high = self.sides or _SIDES[kind]
        if kind == "random":
            return scattered(rng, (low, low, (low + high) // 2, high)[rng.integers(4)], *self.density)
        return (house if kind == "house" else maze)(rng, int(rng.integers(low, high + 1)))


def place(rng: np.random.Generator, walls: np.ndarray, num_agents: int) -> Instance:
    """Distinct uniform starts, and distinct uniform goals, each in its agent's region."""
    region = components(walls).ravel()
    starts = rng.choice(np.flatnonzero(region), num_agents, replace=False)
    goals = np.empty_like(starts)
    for label in np.unique(region[starts]):
        inside = region[starts] == label
        goals[inside] = rng.choice(np.flatnonzero(region == label), inside.sum(), replace=False)
    return Instance(walls, *(np.stack(np.divmod(cells, walls.shape[1]), axis=1) for cells in (starts, goals)))


def scattered(rng: np.random.Generator, side: int, low: float, high: float) -> np.ndarray:
    density = rng.triangular(low, max(low, 0.33 * low + 0.66 * high), high) if low < high else low
    return rng.random((side, side)) < density


def house(rng: np.random.Generator, side: int) -> np.ndarray:
    """Rooms: a grid of walls, less some segments, with doors opened until all rooms connect."""

    def lines() -> list[int]:  # adding 0, 1, 2, ... to a sorted draw keeps neighbours apart
        count = side // 10
        return (np.sort(rng.choice(side - 3 - count, count, replace=False)) + np.arange(count) + 2).tolist()

    walls, rows, cols = _bordered(np.zeros((side - 2, side - 2), bool)), lines(), lines()
    walls[rows], walls[:, cols] = True, True
    segments = [walls[row, a + 1 : b] for row in rows for a, b in pairwise([0, *cols, side - 1])]  # views of `walls`
    segments += [walls[a + 1 : b, col] for col in cols for a, b in pairwise([0, *rows, side - 1])]
    standing = []
    for rank, index in enumerate(rng.permutation(len(segments))):
        if rank < len(segments) // 6 or len(segments[index]) <= max(1, side // 20):
            segments[index][:] = False
        else:
            standing.append(segments[index])
    while components(walls).max() > 1:
        segment = standing.pop()
        segment[rng.integers(len(segment))] = False
    return walls


def maze(rng: np.random.Generator, size: int) -> np.ndarray:
    """Walls grow from the cells of an even lattice, and only onto free ones, so no region is ever closed off."""
    side, growths = size // 2 * 2 + 3, int(rng.integers(1, 9))
    walls, count = _bordered(np.zeros((side - 2, side - 2), bool)), int(side**2 * rng.random() / growths)
    seeds = 2 * rng.integers(side // 2 + 1, size=(count, 2))
    turns = rng.choice([0, 1, 3], (count, growths), p=[0.8, 0.1, 0.1])
    turns[:, 0] = rng.integers(4, size=count)
    for (row, col), its_turns in zip(seeds.tolist(), turns.tolist(), strict=True):
        walls[row, col], heading, grown = True, 0, False
        for turn in its_turns:
            down, right = ((0, 1), (1, 0), (0, -1), (-1, 0))[(heading + turn) % 4]
            ahead = row + 2 * down, col + 2 * right
            if min(ahead) >= 0 and max(ahead) < side and not walls[ahead]:
                walls[ahead] = walls[row + down, col + right] = True
                (row, col), heading, grown = ahead, heading + turn, True
            elif not grown:
                heading += turn
    return walls


def warehouse(blocks_down: int, blocks_across: int) -> np.ndarray:
    """Blocks of 10 x 5 shelves, each 2 x 5 cells, inside a border with one opening."""
    shelf_and_aisles = np.pad(np.ones((2, 5), bool), ((0, 1), (0, 1)))
    block = np.pad(np.tile(shelf_and_aisles, (10, 5))[:-1, :-1], 2)
    walls = _bordered(np.tile(block, (blocks_down, blocks_across)))
    walls[10, -1] = False
    return walls


def corridor(rng: np.random.Generator, num_agents: int) -> Instance:
    """One lane with dead-end branches. Agents start at their ends and must trade places."""
    branches, height = (num_agents + 1) // 2, int(rng.choice([5, 7, 9]))
    length = max(int(rng.integers(4, 20)), 2 * branches - 1)
    cols = np.arange(branches) * ((length - 1) // max(branches - 1, 1))
    walls = np.ones((height, length), bool)
    walls[height // 2], walls[:, cols] = False, False
    ends = np.array([(row, col) for col in cols for row in (0, height - 1)])
    order = np.arange(max(num_agents, 2))  # a lone agent crosses to the other end
    while (order == np.arange(len(order))).any():
        rng.shuffle(order)
    return Instance(walls, ends[:num_agents], ends[order[:num_agents]])


def _bordered(inside: np.ndarray) -> np.ndarray:
    return np.pad(inside, 1, constant_values=True)
