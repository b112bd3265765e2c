"""Streams of boxes played into bins: endlessly for training, and once through for a score."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from common.errors import UserError, require
from envs.packing.simulator import DAMAGED_BINS, Bins, Leaves, Nodes, Offers, PackingRules, labelled
from envs.packing.streams import Source, Stream

REWARD_SCALE = 10.0  # the return of a full bin
_TREES_PER_CALL = 64  # of a policy, which bounds its memory


class Choice(NamedTuple):
    placements: np.ndarray  # [N, 6]
    merit: np.ndarray  # [N] -inf where the box has no place; of several boxes, the one with the most goes first


Chooser = Callable[[Bins, Offers, Sequence[Stream]], Choice]  # the streams are the bins', and tell what types occur


class Decision(NamedTuple):
    action: np.ndarray  # [N] the index of a leaf
    log_prob: np.ndarray  # [N] of that leaf
    value: np.ndarray  # [N]


class NonFinitePolicy(UserError):
    """Its choices would be legal but arbitrary, and so give a plausible score."""


def leaf_chooser(policy: Callable[[Nodes], Decision]) -> Chooser:
    """The chooser of a policy that decides on trees, each of which has a leaf or more."""

    def choose(bins: Bins, offers: Offers, _: Sequence[Stream]) -> Choice:
        leaves = bins.leaves(offers)
        placements = np.zeros((len(offers.bin), 6), np.int64)
        merit = np.full(len(offers.bin), -np.inf)
        placeable = np.flatnonzero(leaves.counts)
        for start in range(0, len(placeable), _TREES_PER_CALL):
            rows = placeable[start : start + _TREES_PER_CALL]
            decision = policy(bins.nodes(offers.take(rows), leaves.take(rows)))
            if not np.isfinite([decision.log_prob, decision.value]).all():
                raise NonFinitePolicy("the network's outputs are not finite: give another --checkpoint")
            placements[rows] = leaves.placements[rows, decision.action]
            merit[rows] = decision.value
        return Choice(placements, merit)

    return choose


class Step(NamedTuple):
    reward: np.ndarray  # [B]
    done: np.ndarray  # [B] the episode ended, and the bin has been reset
    episode_results: np.ndarray  # [episodes that ended, 2] the utilisation and the number of boxes


def episode_metrics(results: np.ndarray) -> dict[str, float]:
    """The log's figures for these rows of `Step.episode_results`."""
    if not len(results):
        return {"charts/episodes": 0}
    utilisation, boxes = results.T
    return {
        "charts/episodes": len(results),
        "charts/utilisation": float(utilisation.mean()),
        "charts/max_utilisation": float(utilisation.max()),
        "charts/min_utilisation": float(utilisation.min()),
        "charts/episodic_return": float(REWARD_SCALE * utilisation.mean()),
        "charts/episodic_length": float(boxes.mean()),
    }


def _no_offers(count: int) -> Offers:
    return Offers(np.arange(count), np.ones((count, 3), np.int64), np.ones(count), *np.zeros((2, count), np.int64))


class PackingVectorEnv:
    """B bins that reset themselves. An episode ends with the placement after which a box has no leaf."""

    def __init__(
        self, count: int, rules: PackingRules, source: Source, seed: int, saved: Mapping[str, np.ndarray] | None = None
    ) -> None:
        self.bins, self._source, self._seed = Bins(count, rules, saved), source, seed
        self._number = np.zeros(count, np.int64) if saved is None else _saved_numbers(saved, count)
        self._coming = Offers(*(np.zeros((count, 0, *column.shape[1:]), column.dtype) for column in _no_offers(count)))
        self._length = np.zeros(count, np.int64)
        for index in range(count):
            self._draw(index, reset=saved is None)
        self.offers, self.leaves = self._look(np.arange(count))
        self._restart(self.leaves.counts == 0)

    def save(self) -> dict[str, np.ndarray]:
        """The boxes to come follow from the seed and the episodes' numbers."""
        return {**self.bins.contents._asdict(), "number": self._number}

    def restore(self, saved: Mapping[str, np.ndarray]) -> None:
        PackingVectorEnv.__init__(self, len(self._number), self.bins.rules, self._source, self._seed, saved)

    def observe(self) -> Nodes:
        return self.bins.nodes(self.offers, self.leaves)

    def step(self, action: np.ndarray) -> Step:
        """Place each bin's box at the leaf with this index [B]."""
        everyone, before = self.offers.bin, self.bins.utilisation
        self.bins.place(self.offers, self.leaves.placements[everyone, action])
        self.offers, self.leaves = self._look(everyone)
        after, ended = self.bins.utilisation, self.leaves.counts == 0
        results = np.column_stack([after[ended], self.bins.num_boxes[ended]])
        self._restart(ended)
        return Step(reward=REWARD_SCALE * (after - before), done=ended, episode_results=results)

    def _draw(self, index: int, reset: bool) -> None:
        rng = np.random.default_rng([self._seed, 0, index, self._number[index]])
        stream = self._source(rng)
        length = self._length[index] = len(stream.sizes)
        if length >= self._coming.bin.shape[1]:
            self._coming = Offers(*(_widen(x, 2 * length) for x in self._coming))
        columns = index, stream.sizes, stream.density, stream.turns, rng.integers(2**62) + np.arange(length)
        for table, column in zip(self._coming, columns, strict=True):
            table[index, :length] = column
        self._coming.bin[index, length], self._coming.turns[index, length] = index, 0  # the end: a box that fits no way
        if reset or not self._holds_start_of(index, stream):
            self.bins.reset(index, stream.bin_size, stream.min_side)

    def _holds_start_of(self, index: int, stream: Stream) -> bool:
        """Whether a saved bin can go on with this stream. It cannot if the file of boxes has been edited."""
        contents = self.bins.contents
        boxes = contents.boxes[index, : self.bins.num_boxes[index]]
        same_bin = np.array_equal(contents.size[index], stream.bin_size)
        return same_bin and np.array_equal(np.sort(boxes[:, 3:] - boxes[:, :3]), np.sort(stream.sizes[: len(boxes)]))

    def _look(self, indices: np.ndarray) -> tuple[Offers, Leaves]:
        position = self.bins.num_boxes[indices]
        offers = Offers(*(table[indices, position] for table in self._coming))
        return offers, self.bins.leaves(offers)

    def _restart(self, ended: np.ndarray) -> None:
        indices = np.flatnonzero(ended)
        for _ in range(100):
            if not len(indices):
                return
            self._number[indices] += 1
            for index in indices.tolist():
                self._draw(index, reset=True)
            offers, leaves = self._look(indices)
            for whole, part in zip((*self.offers, *self.leaves), (*offers, *leaves), strict=True):
                whole[indices] = part
            indices = indices[leaves.counts == 0]
        require(False, "the boxes do not fit an empty bin: enlarge --bin")


def _saved_numbers(saved: Mapping[str, np.ndarray], count: int) -> np.ndarray:
    numbers = np.array(saved.get("number", []))
    require(numbers.shape == (count,) and numbers.dtype == np.int64 and numbers.min() >= 0, DAMAGED_BINS)
    return numbers


def _widen(table: np.ndarray, width: int) -> np.ndarray:
    return np.pad(table, [(0, 0), (0, width - table.shape[1]), (0, 0)][: table.ndim])


class Packed(NamedTuple):
    """What became of a stream's boxes, in placing order."""

    item: np.ndarray  # [n] positions in the stream
    bin: np.ndarray  # [n] from 0
    placements: np.ndarray  # [n, 6]

    def utilisation(self, bin_size: np.ndarray) -> np.ndarray:
        """Of each bin that was used, and of at least one."""
        volumes = np.bincount(self.bin, self.placements[:, 3:].prod(axis=1, dtype=float), minlength=1)
        return volumes / bin_size.prod(dtype=float)


def utilisations(streams: Sequence[Stream], packings: Sequence[Packed]) -> np.ndarray:
    """For each stream, the mean over the bins that it took."""
    return np.array([packed.utilisation(s.bin_size).mean() for s, packed in zip(streams, packings, strict=True)])


class _Feed:
    """One stream on its way into bins."""

    def __init__(self, length: int, weights: Sequence[Fraction | int], max_weight: Fraction | int) -> None:
        self.length, self.weights, self.max_weight = length, weights, max_weight
        self.waiting: list[int] = []
        self.rows: list[tuple[int, ...]] = []
        self.load: Fraction | int = 0
        self.arrived = self.bin = 0

    def candidates(self, lookahead: int) -> list[int]:
        """The waiting boxes that the bin can still bear."""
        while len(self.waiting) < lookahead and self.arrived < self.length:
            self.waiting.append(self.arrived)
            self.arrived += 1
        return [item for item in self.waiting if self.load + self.weights[item] <= self.max_weight]

    def take(self, item: int, placement: np.ndarray) -> None:
        self.waiting.remove(item)
        self.rows.append((item, self.bin, *placement))
        self.load += self.weights[item]

    def begin_with(self, start: Packed) -> list[int]:
        """Returns those of its boxes that are in the open bin."""
        self.rows = [tuple(row) for row in np.column_stack(start).tolist()]
        self.arrived, self.bin = len(self.rows), int(start.bin.max(initial=0))
        in_open_bin = start.item[start.bin == self.bin].tolist()
        self.load = sum(self.weights[item] for item in in_open_bin)
        return in_open_bin


def _keys(stream: Stream, seed: int) -> np.ndarray:
    """Random draws that do not depend on which other streams are played alongside."""
    return np.random.default_rng([seed, zlib.crc32(stream.sizes.tobytes())]).integers(2**62, size=len(stream.sizes))


def play(
    streams: Sequence[Stream],
    rules: PackingRules,
    choose: Chooser,
    *,
    seed: int = 0,
    lookahead: int = 1,
    on_full: str = "stop",
    loads: Sequence[tuple[Sequence[Fraction | int], Fraction | int]] | None = None,
    tick: Callable[[int], object] = lambda _: None,
    labels: Sequence[np.ndarray] | None = None,
    starts: Sequence[Packed] = (),
) -> list[Packed]:
    """Pack each stream, choosing among its next `lookahead` boxes.

    If none of them fits, `on_full` says whether to "stop", "skip" the oldest, or open a "new-bin". `loads` gives each
    stream's weights and the most that a bin bears. `tick` is told how many more boxes have been dealt with.
    `labels` are each stream's limits, and `starts` say where its first boxes already are.
    """
    bins = Bins(len(streams), rules)
    loads = loads or [([0] * len(stream.sizes), 0) for stream in streams]
    feeds = [_Feed(len(stream.sizes), *load) for stream, load in zip(streams, loads, strict=True)]
    offsets = np.cumsum([0, *(feed.length for feed in feeds)])
    sizes, density, turns = (np.concatenate([getattr(s, name) for s in streams]) for name in Stream._fields[1:4])
    owner = np.arange(len(streams)).repeat(np.diff(offsets))
    table = Offers(owner, sizes, density, turns, np.concatenate([_keys(stream, seed) for stream in streams]))
    table = labelled(table, None if labels is None else np.concatenate(labels))
    for index, stream in enumerate(streams):
        bins.reset(index, stream.bin_size, stream.min_side)
    for index, start in enumerate(starts):
        for item in feeds[index].begin_with(start):
            bins.adopt(table.take(np.array([offsets[index] + item])), start.placements[[item]])
    active = [index for index, feed in enumerate(feeds) if feed.arrived < feed.length]
    while active:
        shown = [(index, item) for index in active for item in feeds[index].candidates(lookahead)]
        offers = table.take(np.array([offsets[index] + item for index, item in shown], np.int64))
        choice, best = choose(bins, offers, streams), dict[int, Any]()
        for row in np.argsort(-choice.merit, kind="stable"):
            if choice.merit[row] > -np.inf:
                best.setdefault(shown[row][0], row)
        rows = np.array([*best.values()], np.int64)
        bins.place(offers.take(rows), choice.placements[rows])
        for index in active:
            feed = feeds[index]
            left = len(feed.waiting) + feed.length - feed.arrived
            if index in best:
                feed.take(shown[best[index]][1], choice.placements[best[index]])
            elif on_full == "stop":
                feed.waiting, feed.arrived = [], feed.length
            elif on_full == "skip" or not bins.num_boxes[index]:
                del feed.waiting[0]
            else:
                feed.bin, feed.load = feed.bin + 1, 0
                bins.reset(index, streams[index].bin_size, streams[index].min_side)
            tick(left - (len(feed.waiting) + feed.length - feed.arrived))
        active = [index for index in active if feeds[index].waiting or feeds[index].arrived < feeds[index].length]
    tables = (np.array(feed.rows, np.int64).reshape(-1, 8) for feed in feeds)
    return [Packed(table[:, 0], table[:, 1], table[:, 2:]) for table in tables]
