"""From the flags that concern --items to checked plans."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from decimal import Decimal
from functools import partial
from pathlib import Path

from common.errors import require
from common.messages import progress_bar, say
from envs.packing.episodes import Chooser
from envs.packing.geometry import UPRIGHT
from envs.packing.heuristics import QUICK_HEURISTICS
from envs.packing.simulator import PackingRules
from extras.pct.orders import Order, misfit, number, read_bin_types, read_orders
from extras.pct.planner import search
from extras.pct.planner.bin_choice import online_plan
from extras.pct.planner.flags import PlannerArgs
from extras.pct.planner.initial_load import with_initial_load
from extras.pct.planner.plan_files import require_distinct_names
from extras.pct.planner.plans import Plan, check_plan, continued, empty_plan, make_plans, require_possible
from extras.pct.planner.reasons import reasons_left_out
from extras.pct.tasks import check_scheme

CROWDED = 300  # boxes in a bin
_MOST_NOTES = 10  # on boxes that can never fit


def plan_file(
    args: PlannerArgs,
    turns: int,
    rules: PackingRules,
    choosers: Mapping[str, Chooser],
    policy: str,
    compare: bool,
    seed: int,
    lookahead: int,
) -> dict[str, list[Plan]]:
    """Each chooser's plan for each order. Those under the name `policy` are the answer, and have been checked.

    `compare`, `seed` and `lookahead` are the flags of those names.
    """
    if args.any_order:
        search.warm_up(rules, [choosers[name] for name in ("trained", "dbl", policy) if name in choosers])
    began = time.monotonic()
    job = _Job(args, turns, rules, seed, lookahead)
    orders = job.read()
    rivals = {name: choosers[name] for name in (_rivals(orders) if policy == "best" else [policy])}

    plans = {}
    if compare or not args.any_order:
        plans = job.in_file_order(orders, choosers if compare else rivals)
    if args.any_order:
        plans[policy] = job.in_any_order(orders, rivals, (time.monotonic() - began) * (not compare))
    else:
        if policy == "best":
            plans[policy] = [min(each, key=Plan.rank) for each in zip(*plans.values(), strict=True)]
        for plan in plans[policy]:
            check_plan(plan, rules, job.max_weight)
    for plan in plans[policy]:
        for line in reasons_left_out(plan, rules, job.max_weight):
            say(line)
    return plans


def _rivals(orders: Sequence[Order]) -> tuple[str, ...]:
    """Who competes for the best plan. The heuristics try every corner, which takes too long in a crowded bin."""
    for order in orders:
        volume = sum(math.prod(item.size) for item in order.items) / math.prod(order.bin_size or (1,))
        if len(order.items) / max(1.0, float(volume)) > CROWDED:
            alike = all(len({item.size for item in each.items}) <= 3 for each in orders)
            return ("trained", "grid") if alike else ("trained",)
    return ("trained", *QUICK_HEURISTICS)


class _Job:
    def __init__(self, args: PlannerArgs, turns: int, rules: PackingRules, seed: int, lookahead: int) -> None:
        self._args, self._turns, self._rules = args, turns, rules
        self._seed = seed
        self._options = dict(seed=seed, lookahead=lookahead, on_full=args.on_full)
        self.max_weight = (
            None if args.max_weight is None else number(args.max_weight, "--max-weight", zero_allowed=True)
        )

    def read(self) -> list[Order]:
        args = self._args
        orders = read_orders(Path(args.items or ""), args.bin, args.order)
        if args.bins:
            types, notices = read_bin_types(args.bins, orders[0].units)
            largest = tuple(map(max, zip(*(each.size for each in types), strict=True)))
            changes = dict(bin_size=largest, bin_types=types, notices=orders[0].notices + notices)
            orders = [order._replace(**changes) for order in orders]  # type: ignore[arg-type]
        if args.plan and args.plan.suffix.lower() == ".json":
            require_distinct_names(orders)
            require(not args.start_from, "a .json plan cannot say how the boxes of --start-from lie: write a .csv plan")
            orders = [self._upright(order) for order in orders]
        if args.on_full == "skip":
            orders = [self._skipping_misfits(order) for order in orders]
        if args.start_from:
            require(len(orders) == 1, f"--start-from continues one order, and {args.items} has several: add --order")
            orders = [with_initial_load(orders[0], args.start_from)]
        for notice in dict.fromkeys(notice for order in orders for notice in order.notices):
            say(notice)
        return orders

    def _upright(self, order: Order) -> Order:
        """BED-BPP's format cannot describe a box on its side."""
        for item, turns in zip(order.items, order.turns(self._turns), strict=True):
            require(turns & UPRIGHT, f"{item.origin}, box {item.id} may not stand upright: write a .csv plan")
        return order._replace(items=[item._replace(turns=UPRIGHT) for item in order.items])

    def _skipping_misfits(self, order: Order) -> Order:
        """Each gives way to a box that has its id, and may lie no way."""
        types, items, reasons = order.types(self.max_weight), [], dict[str, None]()
        for item, turns in zip(order.items, order.turns(self._turns), strict=True):
            if reason := misfit(item, turns, types):
                reasons[f"note: skipping {reason}"] = None
                weight = None if item.weight is None else Decimal(0)
                item = item._replace(size=types[0].size, weight=weight, turns=0, skipped=True)
            items.append(item)
        return order._replace(items=items, notices=(*order.notices, *list(reasons)[:_MOST_NOTES]))

    def in_file_order(self, orders: Sequence[Order], choosers: Mapping[str, Chooser]) -> dict[str, list[Plan]]:
        if not self._args.bins:
            return make_plans(orders, self._rules, choosers, self._turns, self.max_weight, **self._options)
        with progress_bar(unit="box", delay=1) as bar:
            plans = [list(self._plans(choosers, self._start(order), bar.update)) for order in orders]
        return {name: [each[i] for each in plans] for i, name in enumerate(choosers)}

    def in_any_order(self, orders: Sequence[Order], rivals: Mapping[str, Chooser], spent: float) -> list[Plan]:
        """The seconds already `spent` count against the time limit."""
        args, plans = self._args, []
        began = time.monotonic() - spent
        starts = [self._start(order) for order in orders]
        seconds = args.time_limit - (time.monotonic() - began) / len(orders)
        proposer = dict(list(rivals.items())[:1])
        with search.ctrl_c_ends_the_search() as interrupted:
            for start in progress_bar(iterable=starts, unit="order", delay=1):
                types, one_bin = start.order.types(self.max_weight), args.on_full != "new-bin"
                searcher = search.Search(start, self._rules, types, one_bin, time.monotonic() + seconds, interrupted)
                plans.append(searcher.run(partial(self._paced, rivals), partial(self._paced, proposer), self._seed))
        return plans

    def _start(self, order: Order) -> Plan:
        start = empty_plan(order, self._turns, self._rules)
        require_possible(order, self._turns, self.max_weight)
        check_scheme(self._rules.scheme, [start.stream])
        return start

    def _paced(self, choosers: Mapping[str, Chooser], start: Plan, report: Callable[[float], None]) -> Iterator[Plan]:
        finished = boxes = 0

        def tick(count: int) -> None:
            nonlocal boxes
            boxes += count
            share = min(boxes / len(start.order.items), 1)  # with --bins, a box is tried in several
            report((finished + share) / len(choosers))

        for plan in self._plans(choosers, start, tick):
            finished, boxes = finished + 1, 0
            yield plan

    def _plans(self, choosers: Mapping[str, Chooser], start: Plan, tick: Callable[[int], object]) -> Iterator[Plan]:
        options, types = self._options | {"tick": tick}, start.order.types(self.max_weight)
        for name, choose in choosers.items():
            if self._args.bins:
                yield online_plan(start._replace(policy=name), types, self._rules, choose, options)
            else:
                [plan] = continued([start], self._rules, name, choose, self.max_weight, **options)
                yield plan._replace(bin_types=types * len(plan.bins()))
