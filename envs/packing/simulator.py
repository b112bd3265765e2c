"""A batch of bins in flat arrays: list a box's legal placements, describe them to a network, and place it.

Shapes: B bins, N offers (a box shown to one of the bins), C leaves at most.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from common.errors import require
from envs.compiled import kernel
from envs.packing.geometry import SNUGNESS_SIZE, cover_tiles, cut_spaces, drop, orient, snugness, volume_under
from envs.packing.limits import Limits, make_label, permits, record, within_limits
from envs.packing.outlook import OUTLOOK_SIZE, describe_outlook
from envs.packing.schemes import SCHEMES, propose, scramble
from envs.packing.stability import NONE, STABILITY_RULES, stands

DAMAGED_BINS = "the checkpoint's bins are not the simulator's: start a new run from its weights, with --load-model"


class PackingRules(NamedTuple):
    """Which placements are legal, and how a tree is built from them."""

    scheme: str = "ems"  # one of SCHEMES
    stability: str = "none"  # one of STABILITY_RULES
    min_support: float = 0.75  # for the rule "support": the share of a box's base that must be carried
    leaf_holder: int = 50  # C
    shuffle: bool = True  # whether a surplus of leaves is cut down at random, or in the scheme's order
    internal_holder: int = 80  # a network is shown the newest so many placed boxes; a bin holds any number
    hints: bool = False  # show it each leaf's `snugness` too, and how full the bin is
    least_support: float = 0.0  # a share of the base that must be carried too, whatever the rule of stability
    outlook: bool = False  # show the network how well the bin would take later boxes after each leaf

    @property
    def node_sizes(self) -> tuple[int, int, int]:
        """The columns of Nodes.boxes, .leaves and .items."""
        return 7, 6 + SNUGNESS_SIZE * self.hints + OUTLOOK_SIZE * self.outlook, 4 + 2 * self.hints


class Offers(NamedTuple):
    bin: np.ndarray  # [N] which bin
    size: np.ndarray  # [N, 3] the box's sides
    density: np.ndarray  # [N] float
    turns: np.ndarray  # [N] its allowed orientations, as in geometry.ORIENTATIONS
    key: np.ndarray  # [N] seeds the choice among a surplus of leaves

    def take(self, rows: np.ndarray) -> "Offers":
        return Offers(*(column[rows] for column in self))


class LabelledOffers(Offers):
    """Offers of boxes that have limits."""

    labels: np.ndarray  # [N, 4], see limits.py

    def take(self, rows: np.ndarray) -> Offers:
        return labelled(super().take(rows), self.labels[rows])

    def _replace(self, **changes: np.ndarray) -> Offers:  # type: ignore[override]
        return labelled(Offers(*self)._replace(**changes), self.labels)


def labelled(offers: Offers, labels: np.ndarray | None) -> Offers:
    if labels is None:
        return offers
    result = LabelledOffers(*offers)
    result.labels = labels
    return result


class Leaves(NamedTuple):
    placements: np.ndarray  # [N, C, 6], distinct and legal up to the count, then zeros
    counts: np.ndarray  # [N]

    def take(self, rows: np.ndarray) -> "Leaves":
        return Leaves(self.placements[rows], self.counts[rows])


class Nodes(NamedTuple):
    """The packing configuration trees of N offers, end to end without padding. The bin is scaled to a unit cube."""

    boxes: np.ndarray  # [sum(num_boxes), 7] both corners and the density
    leaves: np.ndarray  # [sum(num_leaves), 6 + hints + outlook] both corners, as the box would really lie
    items: np.ndarray  # [N, 4 + hints] the box's sides and density
    num_boxes: np.ndarray  # [N]
    num_leaves: np.ndarray  # [N]


class Contents(NamedTuple):
    size: np.ndarray  # [B, 3] each bin's sides
    min_side: np.ndarray  # [B] no box that is to come has a shorter side
    counts: np.ndarray  # [B, 3] the rows in use of boxes, spaces and tiles
    volume: np.ndarray  # [B] of the placed boxes
    boxes: np.ndarray  # [B, rows, 6] in placing order
    density: np.ndarray  # [B, rows]
    stacks: np.ndarray  # [B, rows, 3], see stability.py
    spaces: np.ndarray  # [B, rows, 5], see geometry.py
    tiles: np.ndarray  # [B, rows, 5]


class Bins:
    """B bins, each of which needs a `reset` before use. The arrays grow as needed."""

    def __init__(self, count: int, rules: PackingRules, saved: Mapping[str, np.ndarray] | None = None) -> None:
        def zeros(*shape: int, dtype: type = np.int64) -> np.ndarray:
            return np.zeros((count, *shape), dtype)

        self.rules = rules
        self.stability = STABILITY_RULES.index(rules.stability), float(rules.min_support)
        self.contents = Contents(
            zeros(3), zeros(), zeros(3), zeros(dtype=float), zeros(32, 6), zeros(32, dtype=float),
            zeros(32, 3, dtype=float), zeros(32, 5), zeros(32, 5),
        )  # fmt: skip
        self._labels = zeros(0, 4, dtype=float)  # of the placed boxes, which all have one or all have none
        if saved is not None:
            self.contents = _saved_contents(saved, like=self.contents)

    def reset(self, index: int, size: np.ndarray, min_side: int = 1) -> None:
        bins = self.contents
        bins.size[index], bins.min_side[index], bins.counts[index], bins.volume[index] = size, min_side, (0, 1, 1), 0
        bins.spaces[index, 0] = bins.tiles[index, 0] = 0, 0, 0, size[0], size[1]

    @property
    def num_boxes(self) -> np.ndarray:  # [B]
        return self.contents.counts[:, 0]

    @property
    def utilisation(self) -> np.ndarray:  # [B]
        return self.contents.volume / self.contents.size.prod(axis=1, dtype=float)

    def leaves(self, offers: Offers) -> Leaves:
        rules = self.rules
        placements = np.zeros((len(offers.bin), rules.leaf_holder, 6), np.int64)
        scheme, limits = SCHEMES.index(rules.scheme), self.limits(offers)
        counts = _list_leaves(self.contents, Offers(*offers), scheme, self.stability, limits, rules.shuffle, placements)
        return Leaves(placements, counts)

    def limits(self, offers: Offers) -> Limits:
        if not isinstance(offers, LabelledOffers):
            return Limits(self._labels, np.zeros((0, 4)), float(self.rules.least_support))
        missing = self.contents.boxes.shape[1] + 1 - self._labels.shape[1]
        if missing > 0:
            self._labels = np.hstack([self._labels, np.full((len(self._labels), missing, 4), make_label())])
        return Limits(self._labels, offers.labels, float(self.rules.least_support))

    def nodes(self, offers: Offers, leaves: Leaves) -> Nodes:
        num_boxes = np.minimum(self.num_boxes[offers.bin], self.rules.internal_holder)
        shapes = zip((num_boxes.sum(), leaves.counts.sum(), len(num_boxes)), self.rules.node_sizes, strict=True)
        boxes, leaf_rows, items = (np.empty(shape, np.float32) for shape in shapes)
        nodes = Nodes(boxes, leaf_rows, items, num_boxes, leaves.counts.copy())
        _describe(self.contents, Offers(*offers), leaves, self.rules.hints, nodes)
        if self.rules.outlook:
            _add_outlook(self.contents, offers.bin, leaves, leaf_rows[:, -OUTLOOK_SIZE:])
        return nodes

    def place(self, offers: Offers, placements: np.ndarray) -> None:
        """Put each offer's box at its placement [N, 6]. An illegal one is a ValueError."""
        self._place_and_record(offers, placements, by_labels=True)

    def _place_and_record(self, offers: Offers, placements: np.ndarray, by_labels: bool) -> None:
        if not isinstance(offers, LabelledOffers):
            self._place(offers, placements)
            return
        for n, (index, label, (x, y, z, length, width, height)) in enumerate(
            zip(offers.bin, offers.labels, placements.tolist(), strict=True)
        ):
            boxes, labels = self.contents.boxes[index, : self.num_boxes[index]], self.limits(offers).placed[index]
            box = x, y, z, x + length, y + width, z + height
            if by_labels and not permits(boxes, labels, box, label):
                raise ValueError("illegal placement")
            self._place(Offers(*offers.take(np.array([n]))), placements[n : n + 1])
            record(boxes, labels, box, label)

    def adopt(self, offer: Offers, placement: np.ndarray) -> bool:
        """Place one box [1, 6] that is already there. If the rule would not have let it stand, it counts as weightless.

        Returns whether it stands. Its label is not judged, since labels are rounded.
        """
        try:
            self._place_and_record(offer, placement, by_labels=False)
        except ValueError:
            rule, self.stability = self.stability, (NONE, 0.0)
            self._place_and_record(offer._replace(density=np.zeros(1)), placement, by_labels=False)
            self.stability = rule
            return False
        return True

    def _place(self, offers: Offers, placements: np.ndarray) -> None:
        done = 0
        while (done := _place(self.contents, offers, placements, self.stability, done)) < len(placements):
            rows = {name: array for name, array in self.contents._asdict().items() if name in Contents._fields[4:]}
            doubled = {name: np.concatenate([array, np.zeros_like(array)], axis=1) for name, array in rows.items()}
            self.contents = self.contents._replace(**doubled)


def _saved_contents(saved: Mapping[str, np.ndarray], like: Contents) -> Contents:
    """The kernels check no index, and so would write outside their arrays for the bins of a made-up checkpoint."""
    require(saved.keys() >= set(Contents._fields) and saved["boxes"].ndim == 3, DAMAGED_BINS)
    bins = Contents(**{name: np.array(saved[name]) for name in Contents._fields})
    rows = bins.boxes.shape[1]
    for name, array, empty in zip(Contents._fields, bins, like, strict=True):
        shape = (len(empty), rows, *empty.shape[2:]) if name in Contents._fields[4:] else empty.shape
        require(array.shape == shape and array.dtype == empty.dtype, DAMAGED_BINS)
    require(rows > 0 and 0 <= bins.counts.min() <= bins.counts.max() <= rows and bins.min_side.min() > 0, DAMAGED_BINS)
    for table, counts in zip((bins.boxes, bins.spaces, bins.tiles), bins.counts.T, strict=True):
        far_walls = np.tile(bins.size, 2)[:, None, : table.shape[2]]  # for the columns x, y, z, x, y and z
        is_inside = (table >= 0) & (table <= far_walls)
        require(is_inside[np.arange(rows) < counts[:, None]].all(), DAMAGED_BINS)
    return bins


@kernel
def _list_leaves(
    bins: Contents,
    offers: Offers,
    scheme: int,
    stability: tuple[int, float],
    limits: Limits,
    shuffle: bool,
    placements: np.ndarray,
) -> np.ndarray:
    counts, limit = np.zeros(len(placements), np.int64), placements.shape[1]
    for n, b in enumerate(offers.bin):
        size, (num_boxes, num_spaces, num_tiles) = bins.size[b], bins.counts[b]
        boxes, stacks, tiles = bins.boxes[b, :num_boxes], bins.stacks[b, :num_boxes], bins.tiles[b, :num_tiles]
        ways = orient(offers.size[n], offers.turns[n], size)
        proposals = propose(scheme, size, boxes, bins.spaces[b, :num_spaces], ways)
        mass = offers.density[n] * offers.size[n, 0] * offers.size[n, 1] * offers.size[n, 2]
        order, change, key = np.arange(len(proposals)), np.empty((num_boxes, 3)), scramble(offers.key[n])
        for i in range(len(order)):
            if shuffle and len(order) > limit:  # Fisher-Yates, only as far as needed
                j = i + scramble(key + i) % (len(order) - i)
                order[i], order[j] = order[j], order[i]
            sides = ways[proposals[order[i], 2]]
            box = drop(tiles, proposals[order[i], 0], proposals[order[i], 1], sides)
            if box[5] > size[2] or not within_limits(limits, n, b, boxes, box):
                continue
            if stability[0] == NONE or stands(*stability, boxes, stacks, box, mass, change):
                for axis in range(3):
                    placements[n, counts[n], axis], placements[n, counts[n], 3 + axis] = box[axis], sides[axis]
                counts[n] += 1
                if counts[n] == limit:
                    break
    return counts


@kernel
def _describe(bins: Contents, offers: Offers, leaves: Leaves, hints: bool, nodes: Nodes) -> None:
    box_rows, leaf_rows, items, box_row, leaf_row = nodes.boxes, nodes.leaves, nodes.items, 0, 0
    for n, b in enumerate(offers.bin):
        size, boxes, tiles, places = (
            bins.size[b],
            bins.boxes[b],
            bins.tiles[b, : bins.counts[b, 2]],
            leaves.placements[n],
        )
        scale = 1 / size[0], 1 / size[1], 1 / size[2]
        for i in range(bins.counts[b, 0] - nodes.num_boxes[n], bins.counts[b, 0]):
            for column in range(6):
                box_rows[box_row, column] = boxes[i, column] * scale[column % 3]
            box_rows[box_row, 6] = min(bins.density[b, i], 1.0)
            box_row += 1
        for i in range(leaves.counts[n]):
            x, y, z = places[i, 0], places[i, 1], places[i, 2]
            box = x, y, z, x + places[i, 3], y + places[i, 4], z + places[i, 5]
            for column in range(6):
                leaf_rows[leaf_row, column] = box[column] * scale[column % 3]
            if hints:
                for column, hint in enumerate(snugness(tiles, size, box)):
                    leaf_rows[leaf_row, 6 + column] = hint
            leaf_row += 1
        ways = orient(offers.size[n], offers.turns[n], size)
        sides = max(ways) if ways else (0, 0, 0)  # the same however the box happened to be listed
        for axis in range(3):
            items[n, axis] = sides[axis] * scale[axis]
        items[n, 3] = min(offers.density[n], 1.0)
        if hints:
            room = float(size[0]) * size[1] * size[2]
            items[n, 4], items[n, 5] = bins.volume[b] / room, 1 - volume_under(tiles, 0, 0, size[0], size[1]) / room


@kernel
def _add_outlook(bins: Contents, indices: np.ndarray, leaves: Leaves, features: np.ndarray) -> None:
    row = 0
    for n, b in enumerate(indices):
        tiles, count = bins.tiles[b, : bins.counts[b, 2]], leaves.counts[n]
        describe_outlook(tiles, bins.size[b], leaves.placements[n, :count], features[row : row + count])
        row += count


@kernel
def _place(bins: Contents, offers: Offers, placements: np.ndarray, stability: tuple[int, float], start: int) -> int:
    """Work from offer `start` on, and return the first for which the arrays are too short."""
    for n in range(start, len(placements)):
        b, (x, y, z, sx, sy, sz) = offers.bin[n], placements[n]
        size, (num_boxes, num_spaces, num_tiles) = bins.size[b], bins.counts[b]
        box, change = drop(bins.tiles[b, :num_tiles], x, y, (sx, sy, sz)), np.empty((num_boxes, 3))
        mass = offers.density[n] * offers.size[n, 0] * offers.size[n, 1] * offers.size[n, 2]
        legal = (sx, sy, sz) in orient(offers.size[n], offers.turns[n], size) and min(x, y) >= 0 and box[2] == z
        legal = legal and box[3] <= size[0] and box[4] <= size[1] and box[5] <= size[2]
        if not (legal and stands(*stability, bins.boxes[b, :num_boxes], bins.stacks[b, :num_boxes], box, mass, change)):
            raise ValueError("illegal placement")
        spaces = cut_spaces(bins.spaces[b, :num_spaces], box, size[2], bins.min_side[b])
        tiles = cover_tiles(bins.tiles[b, :num_tiles], box)
        if max(num_boxes + 1, len(spaces), len(tiles)) > bins.boxes.shape[1]:
            return n
        _copy_rows(spaces, bins.spaces[b])
        _copy_rows(tiles, bins.tiles[b])
        for column in range(6):
            bins.boxes[b, num_boxes, column] = box[column]
        for column in range(3):
            for i in range(num_boxes):
                bins.stacks[b, i, column] += change[i, column]
            bins.stacks[b, num_boxes, column] = (mass, 0.0, 0.0)[column]
            bins.counts[b, column] = (num_boxes + 1, len(spaces), len(tiles))[column]
        bins.density[b, num_boxes] = offers.density[n]
        bins.volume[b] += float(sx) * sy * sz
    return len(placements)


@kernel
def _copy_rows(source: np.ndarray, target: np.ndarray) -> None:
    for i in range(len(source)):  # assigning a slice takes numba seconds to compile
        for column in range(source.shape[1]):
            target[i, column] = source[i, column]
