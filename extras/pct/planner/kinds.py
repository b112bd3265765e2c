"""An order as the search sees it."""

import numpy as np

from envs.packing.geometry import ORIENTATIONS
from envs.packing.limits import STOP, WEIGHT, weight_limit
from extras.pct.orders import BinType
from extras.pct.planner.blocks import Puzzle, fillable_lengths
from extras.pct.planner.plans import Plan


class Kinds:
    """An order's boxes, grouped where the search cannot tell them apart."""

    def __init__(self, start: Plan) -> None:
        stream = start.stream
        self._start = start
        self._labels = start.order.labels()
        self._masses = stream.density * stream.sizes.prod(axis=1, dtype=float)
        self._has_limits = start.order.has_limits
        self.has_stops = len(set(self._labels[:, STOP])) > 1

        groups: dict[tuple[object, ...], int] = {}
        sides = stream.sizes[:, ORIENTATIONS].tolist()
        kinds = []
        for ways, turns, label in zip(sides, stream.turns.tolist(), self._labels.tolist(), strict=True):
            allowed = sorted({tuple(way) for turn, way in enumerate(ways) if turns >> turn & 1})
            kinds.append(groups.setdefault((tuple(allowed), *label), len(groups)))
        self._kind = np.array(kinds)
        self._example = np.unique(self._kind, return_index=True)[1]  # [K] a box of each kind
        self._volumes = stream.sizes[self._example].prod(axis=1, dtype=float)
        rows = [(kind, *way) for (allowed, *_), kind in groups.items() for way in allowed]  # type: ignore[attr-defined]
        ways = np.array(rows, np.int64).reshape(-1, 4)
        self._ways = ways[np.argsort(-self._volumes[ways[:, 0]], kind="stable")]

    def puzzle(
        self, size: np.ndarray, bin_type: BinType, index: int, left: np.ndarray, power: float, one_bin: bool
    ) -> Puzzle:
        """For the bin of this number, and the boxes that are `left`."""
        loaded = self._start.packed.item[self._start.packed.bin == index]
        placements = self._start.packed.placements[loaded]
        max_weight = weight_limit(bin_type.max_weight) - self._labels[loaded, WEIGHT].sum()
        counts = np.bincount(self._kind[left], minlength=len(self._example))
        labels = self._labels[self._example]
        ways = self._ways[counts[self._ways[:, 0]] > 0]

        values = (self._volumes / size.prod(dtype=float)) ** power
        weights = labels[:, WEIGHT] / max(max_weight, 1.0)
        if not one_bin and weights @ counts > values @ counts:  # the bins fill up by weight
            values = values + weights
        return Puzzle(
            size=size,
            max_weight=float(max_weight),
            ways=ways,
            counts=np.minimum(counts, size.prod(dtype=float) / self._volumes + 1).astype(np.int64),  # or would fit
            values=values,
            masses=self._masses[self._example],
            labels=labels,
            has_limits=self._has_limits,
            density=max(float(labels[:, WEIGHT] @ counts), 1e-9) / max(float(self._volumes @ counts), 1.0),
            min_side=int(ways[:, 1:].min(initial=size.max())),
            fillable=fillable_lengths(size, ways),
            start_boxes=np.hstack([placements[:, :3], placements[:, :3] + placements[:, 3:]]),
            start_masses=self._masses[loaded],
            start_labels=self._labels[loaded],
        )

    def boxes_of(self, kinds: np.ndarray, left: np.ndarray) -> np.ndarray:
        """A different box for each of these kinds, taken in the file's sequence."""
        kind_of_left = self._kind[left]
        queues = {kind: iter(left[kind_of_left == kind]) for kind in set(kinds.tolist())}
        return np.array([next(queues[kind]) for kind in kinds.tolist()], np.int64)
