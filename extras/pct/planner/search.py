"""Packing an order whose boxes may be taken in any sequence.

The first plans are a greedy one, those for the file's sequence, and the policy's for the largest boxes first. Then each
core packs the whole order again and again, bin after bin, with a random `Style` and an ever wider beam.
"""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from decimal import Decimal
from functools import partial

import numpy as np

from common import machine
from common.messages import say
from envs.packing.episodes import Chooser
from envs.packing.simulator import PackingRules
from extras.pct.orders import BinType, Item, Order
from extras.pct.planner.beam import beam_search
from extras.pct.planner.bin_choice import bin_after_bin
from extras.pct.planner.blocks import BACK_TO_FRONT, LOWEST, LOWEST_IN_ROWS, NEAREST_CORNER, Style
from extras.pct.planner.kinds import Kinds
from extras.pct.planner.plans import Plan, check_plan, continued, empty_plan

_MAX_WIDTH = 300  # which only small orders reach, and then the search ends early
_PATIENCE = 2.0  # seconds that the plans in the file's sequence are given at any limit

# Plans that finish the given one, taking its boxes in sequence. They report their progress, from 0 to 1.
Rivals = Callable[[Plan, Callable[[float], None]], Iterator[Plan]]


class _TimeUpError(Exception):
    pass


@contextmanager
def ctrl_c_ends_the_search() -> Iterator[threading.Event]:
    """A second Ctrl-C acts as it would have otherwise."""
    interrupted = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield interrupted
        return

    def interrupt(*_: object) -> None:
        interrupted.set()
        signal.signal(signal.SIGINT, usual)

    usual = signal.signal(signal.SIGINT, interrupt)
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, usual)


def warm_up(rules: PackingRules, choosers: Sequence[Chooser]) -> None:
    """Load the compiled code, so that it takes none of the time limit."""
    size = (Decimal(1),) * 3
    start = empty_plan(Order("", [Item("", size, None, None, "", stop=1)] * 2, (*size[:2], Decimal(2))), 1, rules)
    Search(start, rules, start.order.types(), True, math.inf, threading.Event())
    for choose in choosers:
        continued([start], rules, "", choose, None)


class Search:
    def __init__(
        self,
        start: Plan,
        rules: PackingRules,
        types: Sequence[BinType],
        one_bin: bool,
        deadline: float,  # by time.monotonic
        interrupted: threading.Event,
    ) -> None:
        """Makes and checks the first plan, however long that takes."""
        self._start, self._rules, self._types, self._one_bin = start._replace(policy="search"), rules, types, one_bin
        self._interrupted, self._deadline, self._lock = interrupted, math.inf, threading.Lock()
        self._kinds = Kinds(start)
        self._style = self._random_style(None)
        self._best = self._checked = self._pack(self._style, 1, None)
        began = time.monotonic()
        check_plan(self._best, rules)
        self._deadline = deadline - 1.3 * (time.monotonic() - began)  # a better plan needs a check too

    def run(self, rivals: Rivals, proposals: Rivals, seed: int) -> Plan:
        """`rivals` pack in the file's sequence, and `proposals` with the last stop and the largest boxes first."""
        began, order = time.monotonic(), self._start.order
        if not self._start.stream.turns.any():  # every box is skipped
            return self._best
        try:
            for plan in rivals(self._start, self._pace(max(self._deadline, began + _PATIENCE))):
                self._offer(plan)
        except _TimeUpError:
            say(f"note: there was no time to compare the plan for {order.name} with those in the file's sequence")
        with suppress(_TimeUpError):
            pace = self._pace(began + (self._deadline - began) / 4)
            for plan in proposals(_sorted(self._start), pace):
                self._offer(plan)

        with ThreadPoolExecutor(cores := machine.cores()) as pool:
            try:
                list(pool.map(self._work, np.random.default_rng(seed).spawn(cores)))
            finally:
                self._deadline = -math.inf
        if self._best is not self._checked:
            check_plan(self._best, self._rules)
        return self._best

    def _is_time_up(self) -> bool:
        return time.monotonic() > self._deadline or self._interrupted.is_set()

    def _pace(self, deadline: float) -> Callable[[float], None]:
        """Ends work that would clearly not be done by then."""
        began = time.monotonic()

        def tick(progress: float) -> None:
            spent = time.monotonic() - began
            is_hopeless = spent > 1 and spent > 1.5 * progress * (deadline - began)
            if began + spent > deadline or is_hopeless or self._interrupted.is_set():
                raise _TimeUpError

        return tick

    def _offer(self, plan: Plan, style: Style | None = None) -> None:
        rank = plan.rank()
        with self._lock:
            if rank < self._best.rank():
                self._best, self._style = plan, style or self._style

    def _work(self, rng: np.random.Generator) -> None:
        width, began = 1, time.monotonic()
        with suppress(_TimeUpError):
            while width < _MAX_WIDTH and not self._is_time_up():
                last = time.monotonic()
                style = self._style if rng.random() < 0.4 and width > 2 else self._random_style(rng)
                self._offer(self._pack(style, width, rng), style)
                if time.monotonic() - last < 0.2 * (last - began):
                    width += 1 + width // 4

    def _random_style(self, rng: np.random.Generator | None) -> Style:
        rules = self._rules
        least = max(rules.least_support, rules.min_support if rules.stability == "support" else 0.0, 1e-9)
        supports = (0.3, 0.6, 1.0) if rules.stability == "none" else (0.6, 0.6, 0.6, 0.8, 1.0)
        orders = [NEAREST_CORNER, NEAREST_CORNER, LOWEST, LOWEST, LOWEST, LOWEST_IN_ROWS, BACK_TO_FRONT]
        if self._kinds.has_stops:
            orders = [BACK_TO_FRONT, BACK_TO_FRONT, BACK_TO_FRONT, LOWEST_IN_ROWS]
        if rng is None:
            return Style(orders[0], max(least, 0.75), 4.0, 1.0, 0.2, 0.1)
        powers = rng.uniform((1.0, 0.0, 0.0, 0.02), (5.0, 3.0, 0.4, 0.2)).tolist()
        return Style(int(rng.choice(orders)), max(least, float(rng.choice(supports))), *powers)

    def _pack(self, style: Style, width: int, rng: np.random.Generator | None) -> Plan:
        """Once a plan holds every box, a better one needs a lower price or a lower last bin."""
        types, ceiling, price, favourite, power = self._types, None, None, None, 1.0
        if rng is not None:
            best = self._best
            if len(best.packed.item) == np.count_nonzero(best.stream.turns):
                price = best.price()
                if len(types) == 1 or rng.random() < 0.3:
                    ceiling = int(best.packed.bin[-1]), _lower_ceiling(best, rng)
            if rng.random() < 0.5:
                favourite = types[int(rng.integers(len(types)))]
            if not self._one_bin:
                power = rng.uniform(1.0, 1.3)  # large boxes are the hard ones to place later
        fill = partial(self._fill, style, width, power, ceiling)
        return bin_after_bin(self._start, types, fill, self._one_bin, favourite, price)

    def _fill(
        self,
        style: Style,
        width: int,
        power: float,
        ceiling: tuple[int, int] | None,  # a bin's number, and its height
        bin_type: BinType,
        index: int,
        left: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        if self._deadline < math.inf and self._is_time_up():
            raise _TimeUpError
        size = self._start.whole(bin_type.size)
        if ceiling and ceiling[0] == index:
            size[2] = min(size[2], ceiling[1])
        puzzle = self._kinds.puzzle(size, bin_type, index, left, power, self._one_bin)
        _, kinds, boxes = beam_search(puzzle, self._rules, style, width, self._is_time_up)
        return self._kinds.boxes_of(kinds, left), np.hstack([boxes[:, :3], boxes[:, 3:] - boxes[:, :3]])


def _sorted(start: Plan) -> Plan:
    items = start.order.items
    rows = sorted(range(len(items)), key=lambda i: _loading_key(items[i]))
    return start._replace(
        order=start.order._replace(items=[items[i] for i in rows]), stream=start.stream.take(np.array(rows))
    )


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
