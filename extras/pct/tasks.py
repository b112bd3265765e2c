"""Turns the flags that describe a packing task into a source of boxes."""

from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from common import machine
from common.errors import require
from envs.packing.streams import Source, Stream, cargo, read_sequences, resampled, setting_turns, uniform_boxes
from extras.pct.orders import read_orders
from extras.pct.tables import number

Domain = Literal["discrete", "continuous", "cargo"]

DEFAULT_BIN = {"discrete": (10, 10, 10), "continuous": (1, 1, 1)}

_MAX_FC_CELLS = 10_000
_SAMPLES = 16  # streams by which the memory of all is judged


class EpisodeSize(NamedTuple):
    drawn: int  # boxes in the longest stream
    placed: int  # the most boxes that a bin has the volume for


class Task(NamedTuple):
    setting: int = 2
    domain: Domain = "discrete"
    bin: tuple[float, ...] | None = None
    min_side: float | None = None
    max_side: float | None = None
    items: Path | None = None
    sequences: Path | None = None

    @property
    def files(self) -> list[Path]:
        """Those that the boxes come from."""
        return [path for path in (self.items, self.sequences) if path]

    def source(self) -> Source:
        require(not (self.items and self.sequences), "give either --items or --sequences")
        if self.sequences:
            streams = read_sequences(Path(self.sequences), self.setting, self.bin)
            return lambda rng: streams[rng.integers(len(streams))]
        if self.items:
            sources = self._order_sources(Path(self.items))
            return lambda rng: sources[rng.integers(len(sources))](rng)
        if self.domain == "cargo":
            sized = self.bin or self.min_side or self.max_side
            require(not sized, "--domain cargo has its own bins and boxes: drop --bin, --min-side and --max-side")
            return cargo
        fine = self.domain == "continuous"
        room = np.array([self._whole(side, "--bin") for side in self.bin or DEFAULT_BIN[self.domain]])
        low = max(1, room.min() // 10) if self.min_side is None else self._whole(self.min_side, "--min-side")
        high = max(1, room.min() // 2) if self.max_side is None else self._whole(self.max_side, "--max-side")
        require(low <= high <= room.min(), "--max-side must lie between --min-side and the shortest side of --bin")
        return uniform_boxes(self.setting, room, int(low), int(high), levels=5 if fine and self.setting != 2 else 0)

    def held_out(self, count: int | None, seed: int) -> list[Stream]:
        """Streams that training never draws, whatever its seed; or else the first of the data set."""
        require(not (self.items and self.sequences), "give either --items or --sequences")
        if self.sequences:
            return read_sequences(Path(self.sequences), self.setting, self.bin)[:count]
        source = self.source()
        count = count or 500
        samples = [source(np.random.default_rng([seed, 2, n])) for n in range(min(count, _SAMPLES))]
        bytes_each = np.mean([each.sizes.nbytes + each.density.nbytes + each.turns.nbytes for each in samples])
        flags = "the number of evaluation episodes, or the number of boxes that --bin holds"
        machine.require_memory(count * float(bytes_each), machine.free_memory(), flags)
        return samples + [source(np.random.default_rng([seed, 2, n])) for n in range(len(samples), count)]

    def episode_size(self, samples: list[Stream]) -> EpisodeSize:
        """How large an episode can be, judged by every order of `items`, or else by these `samples` of the task."""
        if self.items:
            rng = np.random.default_rng(0)
            streams: Iterable[Stream] = (source(rng) for source in self._order_sources(Path(self.items)))
        else:
            streams = samples
        drawn = placed = 0
        for stream in streams:
            filled = stream.sizes.prod(axis=1, dtype=float).cumsum()
            drawn = max(drawn, len(filled))
            placed = max(placed, int((filled <= stream.bin_size.prod(dtype=float)).sum()))
        return EpisodeSize(drawn, placed)

    def _order_sources(self, path: Path) -> list[Source]:
        return [resampled(order.to_stream()[0]) for order in read_orders(path, self.bin, setting_turns(self.setting))]

    def _whole(self, length: float, flag: str) -> int:
        fine = self.domain == "continuous"
        steps = Fraction(number(length, flag)) * (1000 if fine else 1)
        advice = "have at most three decimals" if fine else "be whole numbers, or use --domain continuous"
        require(steps.denominator == 1, f"{flag} has {length}: lengths must {advice}")
        require(steps <= 10**9, f"{flag} has {length}, which is more than the limit of 1e9 steps: use a larger unit")
        return int(steps)


def check_scheme(scheme: str, streams: list[Stream]) -> None:
    cells = max(stream.bin_size[:2].prod(dtype=float) for stream in streams)
    require(
        scheme != "fc" or cells <= _MAX_FC_CELLS,
        f"--scheme fc would try {cells:,.0f} positions, and {_MAX_FC_CELLS:,} is the limit: use ems or ev",
    )
