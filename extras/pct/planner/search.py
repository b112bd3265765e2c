"""Packing an order whose boxes may be taken in any sequence.

The first plans are a greedy one, those for the file's sequence, and the policy's for the largest boxes first. Then each
core packs the whole order again and again, bin after bin, with a random `Style` and an ever wider beam.
"""

import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from decimal import Decimal
from functools import partial

import numpy as np

from common import machine
from common.errors import UserError
from common.messages import say
from common.stopping import StopSignals
from envs.packing.episodes import Chooser
from envs.packing.simulator import PackingRules
from extras.pct.orders import BinType, Item, Order
from extras.pct.planner.beam import Filling, beam_search
from extras.pct.planner.bin_choice import bin_after_bin
from extras.pct.planner.blocks import BACK_TO_FRONT, LOWEST, LOWEST_IN_ROWS, NEAREST_CORNER, Style
from extras.pct.planner.kinds import Kinds
from extras.pct.planner.plans import Plan, check_plan, continued, empty_plan

_MAX_WIDTH = 300  # which only small orders reach, and then the search ends early
_PATIENCE = 2.0  # seconds that the plans in the file's sequence are given at any limit
_EQUAL_WIDTHS = (4, 8, 12, 12, 16, 16, 24, 24, 32)  # of the beams that are tried on equal boxes
_MOST_EFFORT = 20_000  # such a beam's width x the types of bin x the boxes in one, and x 25 if they have limits

# Finishes plans with the chooser of this name, taking their boxes in sequence, and reports each number of boxes done.
InSequence = Callable[[list[Plan], str, Chooser, Callable[[int], object]], list[Plan]]


def warm_up(rules: PackingRules, choosers: Sequence[Chooser]) -> None:
    """Load the compiled code, so that it takes none of the time limit."""
    size = (Decimal(1),) * 3
    order = Order("", [Item("", size, None, 1, "", stop=1)] * 2, (BinType("", (*size[:2], Decimal(2))),))
    start = empty_plan(order, rules)
    Search(start, rules, True)
    for choose in choosers:
        continued([start], rules, choose)


def with_equal_boxes(start: Plan, best: Plan, rules: PackingRules, one_bin: bool) -> Plan:
    """Boxes of one shape keep their sequence in any pattern. So a short search, without a clock, may beat `best`."""
    order = start.order
    new = [item for item in order.items if item.turns and not item.loaded_at]
    fits_one_bin = best.price_to_beat() is not None and len(best.bin_types) == len(order.bin_types) == 1
    effort = np.bincount(best.packed.bin, minlength=1).max() * len(order.bin_types) * (25 if order.has_limits else 1)
    widths = [width for width in _EQUAL_WIDTHS if width * effort <= _MOST_EFFORT]
    if fits_one_bin or not widths or len({item.ways() for item in new}) != 1:
        return best
    heaviest = max(new, key=lambda item: item.weight or 0)  # stands in for all, so that they form blocks
    items = [heaviest if item.turns and not item.loaded_at else item for item in order.items]
    with suppress(UserError):  # it may fail its check under the boxes' own weights and limits
        search = Search(empty_plan(order._replace(items=items), rules), rules, one_bin)
        plan = search.try_widths(widths)._replace(order=order, stream=start.stream)
        check_plan(plan, rules)
        return min(best, plan, key=Plan.rank)
    return best


class Search:
    def __init__(
        self,
        start: Plan,
        rules: PackingRules,
        one_bin: bool,
        deadline: float = math.inf,
        stop: StopSignals | None = None,
    ) -> None:
        """Makes and checks the first plan, however long that takes. The deadline is by `time.monotonic`."""
        self._start, self._rules, self._one_bin = start._replace(policy="search"), rules, one_bin
        self._stop, self._deadline, self._lock = stop or StopSignals(), math.inf, threading.Lock()
        self._kinds = Kinds(start)
        self._style = self._random_style(None)
        self._best = self._checked = self._pack(self._style, 1, None)
        began = time.monotonic()
        check_plan(self._best, rules)
        self._deadline = deadline - 1.3 * (time.monotonic() - began)  # a better plan needs a check too

    def try_widths(self, widths: Sequence[int]) -> Plan:
        rng = np.random.default_rng(0)
        for width in widths:
            self._offer(self._pack(self._random_style(rng), width, rng))
        return self._best

    def run(self, in_sequence: InSequence, rivals: Mapping[str, Chooser], seed: int) -> Plan:
        """The `rivals` pack in the file's sequence, and one also with the last stop and the largest boxes first."""
        began, order = time.monotonic(), self._start.order
        if np.count_nonzero(self._start.stream.turns) == len(self._start.packed.item):  # nothing is left to place
            return self._best
        if not self._try_in_sequence(in_sequence, rivals, self._start, max(self._deadline, began + _PATIENCE)):
            say(f"note: there was no time to compare the plan for {order.name} with those in the file's sequence")
        proposer = dict(list(rivals.items())[:1])
        self._try_in_sequence(in_sequence, proposer, _sorted(self._start), began + (self._deadline - began) / 4)

        with ThreadPoolExecutor(cores := machine.cores()) as pool:
            try:
                list(pool.map(self._work, np.random.default_rng(seed).spawn(cores)))
            finally:
                self._deadline = -math.inf
        if self._best is not self._checked:
            check_plan(self._best, self._rules)
        return self._best

    def _is_time_up(self) -> bool:
        return time.monotonic() > self._deadline or self._stop.received is not None

    def _try_in_sequence(self, finish: InSequence, choosers: Mapping[str, Chooser], start: Plan, end: float) -> bool:
        """Gives up, and returns False, once it would clearly not be done by the `end`."""
        began, finished, boxes = time.monotonic(), 0, 0

        def tick(count: int) -> None:
            nonlocal boxes
            boxes += count
            share = min(boxes / len(start.order.items), 1)  # with --bins, a box is tried in several
            spent, progress = time.monotonic() - began, (finished + share) / len(choosers)
            is_hopeless = spent > 1 and spent > 1.5 * progress * (end - began)
            if began + spent > end or is_hopeless or self._stop.received:
                raise TimeoutError

        with suppress(TimeoutError):
            for name, choose in choosers.items():
                (plan,) = finish([start], name, choose, tick)
                self._offer(plan)
                finished, boxes = finished + 1, 0
        return finished == len(choosers)

    def _offer(self, plan: Plan, style: Style | None = None) -> None:
        rank = plan.rank()
        with self._lock:
            if rank < self._best.rank():
                self._best, self._style = plan, style or self._style

    def _work(self, rng: np.random.Generator) -> None:
        width, began = 1, time.monotonic()
        with suppress(TimeoutError):
            while width < _MAX_WIDTH and not self._is_time_up():
                last = time.monotonic()
                style = self._style if rng.random() < 0.4 and width > 2 else self._random_style(rng)
                self._offer(self._pack(style, width, rng), style)
                if time.monotonic() - last < 0.2 * (last - began):
                    width += 1 + width // 4

    def _random_style(self, rng: np.random.Generator | None) -> Style:
        least = max(self._rules.least_support, 1e-9)
        supports = (0.3, 0.6, 1.0) if self._rules.stability == "none" else (0.6, 0.6, 0.6, 0.8, 1.0)
        orders = [NEAREST_CORNER, NEAREST_CORNER, LOWEST, LOWEST, LOWEST, LOWEST_IN_ROWS, BACK_TO_FRONT]
        if self._kinds.has_stops:
            orders = [BACK_TO_FRONT, BACK_TO_FRONT, BACK_TO_FRONT, LOWEST_IN_ROWS]
        if rng is None:
            return Style(orders[0], max(least, 0.75), 4.0, 1.0, 0.2, 0.1)
        powers = rng.uniform((1.0, 0.0, 0.0, 0.02), (5.0, 3.0, 0.4, 0.2)).tolist()
        return Style(int(rng.choice(orders)), max(least, float(rng.choice(supports))), *powers)

    def _pack(self, style: Style, width: int, rng: np.random.Generator | None) -> Plan:
        """Once a plan holds every box, a better one needs a lower price or a lower last bin."""
        types, ceiling, price, favourite, power = self._start.order.bin_types, None, None, None, 1.0
        if rng is not None:
            best = self._best
            price = best.price_to_beat()
            if price is not None and (len(types) == 1 or rng.random() < 0.3):
                ceiling = int(best.packed.bin[-1]), _lower_ceiling(best, rng)
            if rng.random() < 0.5:
                favourite = types[int(rng.integers(len(types)))]
            if not self._one_bin:
                power = rng.uniform(1.0, 1.3)  # large boxes are the hard ones to place later
        fill = partial(self._fill, style, width, power, ceiling, {})
        return bin_after_bin(self._start, fill, self._one_bin, favourite, price)

    def _fill(
        self,
        style: Style,
        width: int,
        power: float,
        ceiling: tuple[int, int] | None,  # a bin's number, and its height
        known: dict[object, Filling],  # a bin that could be filled from the same boxes is filled alike
        bin_type: BinType,
        index: int,
        left: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        if self._deadline < math.inf and self._is_time_up():
            raise TimeoutError
        size = self._start.whole(bin_type.size)
        if ceiling and ceiling[0] == index:
            size[2] = min(size[2], ceiling[1])
        puzzle = self._kinds.puzzle(size, bin_type, index, left, power, self._one_bin)
        key = bin_type, size[2], len(puzzle.start_boxes), puzzle.counts.tobytes()
        if key not in known:
            known[key] = beam_search(puzzle, self._rules, style, width, self._is_time_up)
        _, kinds, boxes = known[key]
        return self._kinds.boxes_of(kinds, left), np.hstack([boxes[:, :3], boxes[:, 3:] - boxes[:, :3]])


def _sorted(start: Plan) -> Plan:
    items = start.order.items
    rows = sorted(range(len(items)), key=lambda i: _loading_key(items[i]))
    order = start.order._replace(items=[items[i] for i in rows])
    return start._replace(order=order, stream=start.stream.take(np.array(rows)))


def _loading_key(item: Item) -> tuple[object, ...]:
    if item.loaded_at:
        return (False,)
    stop = math.inf if item.stop is None else item.stop
    return True, -stop, not item.floor_only, item.max_load is not None, -math.prod(item.size)


def _lower_ceiling(plan: Plan, rng: np.random.Generator) -> int:
    """Somewhat under the last bin's load."""
    placements = plan.bins()[-1].placements
    height = int((placements[:, 2] + placements[:, 5]).max())
    without_gaps = placements[:, 3:].prod(axis=1, dtype=float).sum() / plan.bin_sizes()[-1, :2].prod(dtype=float)
    return max(height - 1 - int(0.3 * rng.random() ** 2 * (height - without_gaps)), 1)
