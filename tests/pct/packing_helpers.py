"""One bin at a time, and a voxel grid that shares no code with the simulator."""

import itertools
from pathlib import Path

import numpy as np

from envs.packing.geometry import ANY_WAY, UPRIGHT
from envs.packing.simulator import Bins, Offers, PackingRules

DATA = Path(__file__).parents[1] / "data" / "pct"


class Bin:
    def __init__(self, size, min_side=1, **rules):
        self.bins = Bins(1, PackingRules(**{"leaf_holder": 4096, **rules}))
        self.bins.reset(0, np.array(size), min_side)

    def offer(self, size, turns=UPRIGHT, density=1.0, key=0):
        return Offers(np.array([0]), np.array([size]), np.array([float(density)]), np.array([turns]), np.array([key]))

    def leaves(self, *box, **options):
        leaves = self.bins.leaves(self.offer(*box, **options))
        return [tuple(row) for row in leaves.placements[0, : leaves.counts[0]].tolist()]

    def place(self, *placements, density=1.0):
        for placement in placements:
            self.bins.place(self.offer(placement[3:], ANY_WAY, density), np.array([placement]))
        return self

    def rows(self, name):
        count = self.bins.contents.counts[0, {"spaces": 1, "tiles": 2}.get(name, 0)]
        return getattr(self.bins.contents, name)[0, :count]


class Voxels:
    def __init__(self, size):
        self.grid = np.zeros(size, bool)

    @property
    def heights(self):
        return (self.grid * np.arange(1, self.grid.shape[2] + 1)).max(axis=2)

    def add(self, placement):
        x, y, z, a, b, c = placement
        cells = self.grid[x : x + a, y : y + b, z : z + c]
        assert min(x, y, z) >= 0 and cells.shape == (a, b, c) and not cells.any()
        assert z == self.heights[x : x + a, y : y + b].max()
        cells[:] = True

    def placements(self, size, upright):
        ways = {sides for sides in itertools.permutations(size) if not upright or sides[2] == size[2]}
        (length, width, height), heights = self.grid.shape, self.heights
        return {
            (x, y, z, a, b, c)
            for a, b, c in ways
            for x in range(length - a + 1)
            for y in range(width - b + 1)
            if (z := heights[x : x + a, y : y + b].max()) + c <= height
        }

    def maximal_spaces(self):
        (length, width, height), heights = self.grid.shape, self.heights
        level = {
            (x1, y1, x2, y2): heights[x1:x2, y1:y2].max()
            for x1, x2 in itertools.combinations(range(length + 1), 2)
            for y1, y2 in itertools.combinations(range(width + 1), 2)
        }
        return {
            (x1, y1, z, x2, y2)
            for (x1, y1, x2, y2), z in level.items()
            for wider in [[(x1 - 1, y1, x2, y2), (x1, y1 - 1, x2, y2), (x1, y1, x2 + 1, y2), (x1, y1, x2, y2 + 1)]]
            if z < height and all(level.get(each, height) > z for each in wider)
        }
