"""From the flags that concern --items to checked plans."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from decimal import Decimal
from functools import partial
from pathlib import Path

from common.errors import require
from common.messages import progress_bar, say
from common.stopping import StopSignals
from envs.packing.episodes import Chooser
from envs.packing.geometry import UPRIGHT
from envs.packing.heuristics import QUICK_HEURISTICS
from envs.packing.simulator import PackingRules
from extras.pct.eval_flags import EvalArgs
from extras.pct.orders import Order, misfit, read_orders, with_bin_types
from extras.pct.planner.bin_choice import online_plan
from extras.pct.planner.initial_load import with_initial_load
from extras.pct.planner.plans import Plan, check_plan, continued, empty_plan
from extras.pct.planner.reasons import say_reasons_left_out
from extras.pct.planner.search import Search, warm_up, with_equal_boxes
from extras.pct.tables import number

CROWDED = 300  # boxes in a bin
_MOST_NOTES = 10  # on boxes that can never fit
_SECONDS_TO_FINISH = 600  # after a signal, for the first plans of the other orders, and the checks


def plan_file(
    args: EvalArgs, turns: int, rules: PackingRules, choosers: Mapping[str, Chooser], policy: str
) -> dict[str, list[Plan]]:
    """Each chooser's plan for each order. Those under the name `policy` are the answer, and have been checked."""
    if args.any_order:
        warm_up(rules, [choosers[name] for name in ("trained", "dbl", policy) if name in choosers])
    began = time.monotonic()
    orders = _read(args, turns)
    starts = [empty_plan(order, rules) for order in orders]
    seconds = args.time_limit - (time.monotonic() - began) / len(orders)
    rivals = {name: choosers[name] for name in (_rivals(orders) if policy == "best" else [policy])}
    contenders = choosers if args.compare else {} if args.any_order else rivals
    in_sequence, one_bin, stop = partial(_in_sequence, args, rules), args.on_full != "new-bin", StopSignals()

    def answer(start: Plan, online: Mapping[str, Plan]) -> Plan:
        if args.any_order:
            return Search(start, rules, one_bin, time.monotonic() + seconds, stop).run(in_sequence, rivals, args.seed)
        best = online.get(policy) or with_equal_boxes(start, min(online.values(), key=Plan.rank), rules, one_bin)
        check_plan(best, rules)
        return best

    plans: dict[str, list[Plan]] = defaultdict(list)
    used: Counter[str] = Counter()  # bins of each type: the orders share one stock
    total = None if args.bins else (len(contenders) + 1) * sum(len(order.items) for order in orders)
    stopping = stop.caught(lambda: None, _SECONDS_TO_FINISH) if args.any_order else nullcontext()
    with stopping, progress_bar(total=total, unit="box", delay=1) as bar:
        for batch in [[start] for start in starts] if args.bins else [starts]:
            batch = [_with_stock_left(start, used) for start in batch]
            online = {name: in_sequence(batch, name, choose, bar.update) for name, choose in contenders.items()}
            for i, start in enumerate(batch):
                found = {name: each[i] for name, each in online.items()}
                best = found[policy] = answer(start, found)
                fault = f"the bins in stock ran out before {start.order.name} was packed: raise a quantity in --bins"
                require(one_bin or len(best.packed.item) == len(start.order.items), fault)
                say_reasons_left_out(best, rules)
                used.update(each.id for each in best.used_types())
                for name, plan in found.items():
                    plans[name].append(plan)
                bar.update(len(start.order.items))
    return plans


def _read(args: EvalArgs, turns: int) -> list[Order]:
    path = Path(args.items or "")
    orders = read_orders(path, args.bin, turns, args.order, args.columns, args.keep_sums, bool(args.start_from))
    if args.bins:
        orders = with_bin_types(orders, args.bins, args.bin_columns, args.keep_sums)
    if args.max_weight is not None:
        orders = [_with_max_weight(each, number(args.max_weight, "--max-weight", zero_allowed=True)) for each in orders]
    if args.plan and args.plan.suffix.lower() == ".json":
        [(name, count)] = Counter(order.name for order in orders).most_common(1)
        require(count == 1, f"{count} orders are named {name}, and a .json plan lists them by name: write a .csv plan")
        require(not args.start_from, "a .json plan cannot say how the boxes of --start-from lie: write a .csv plan")
        orders = [_upright(order) for order in orders]
    if args.on_full == "skip":
        orders = [_skipping_misfits(order) for order in orders]
    if args.start_from:
        require(len(orders) == 1, f"--start-from continues one order, and {path} has several: add --order")
        orders = [with_initial_load(orders[0], args.start_from, args.columns, args.keep_sums)]
    return orders


def _with_max_weight(order: Order, most: Decimal) -> Order:
    types = (x._replace(max_weight=most if x.max_weight is None else min(x.max_weight, most)) for x in order.bin_types)
    return order._replace(bin_types=tuple(types))


def _upright(order: Order) -> Order:
    """BED-BPP's format cannot describe a box on its side."""
    for item in order.items:
        require(item.turns & UPRIGHT, f"{item.where} may not stand upright: write a .csv plan")
    return order._replace(items=[item._replace(turns=UPRIGHT) for item in order.items])


def _skipping_misfits(order: Order) -> Order:
    """Each gives way to a box that has its id, and may lie no way."""
    items, reasons = [], dict[str, None]()
    for item in order.items:
        if order.bin_types and (reason := misfit(item, order.bin_types)):
            reasons[reason] = None
            item = item._replace(size=order.bin_types[0].size, weight=item.weight and 0 * item.weight, turns=0)
        items.append(item)
    for reason in list(reasons)[:_MOST_NOTES]:
        say(f"note: skipping {reason}")
    return order._replace(items=items)


def _rivals(orders: Sequence[Order]) -> tuple[str, ...]:
    """Who competes for the best plan. The heuristics try every corner, which takes too long in a crowded bin."""
    for order in orders:
        volume = sum(math.prod(item.size) for item in order.items) / math.prod(order.bin_size)
        if len(order.items) / max(1.0, float(volume)) > CROWDED:
            alike = all(len({item.size for item in each.items}) <= 3 for each in orders)
            return ("trained", "grid") if alike else ("trained",)
    return ("trained", *QUICK_HEURISTICS)


def _with_stock_left(start: Plan, used: Counter[str]) -> Plan:
    types = tuple(each._replace(quantity=each.quantity - used[each.id]) for each in start.order.bin_types)
    return start._replace(order=start.order._replace(bin_types=types))


def _in_sequence(
    args: EvalArgs, rules: PackingRules, starts: list[Plan], name: str, choose: Chooser, tick: Callable[[int], object]
) -> list[Plan]:
    starts = [start._replace(policy=name) for start in starts]
    options = dict(seed=args.seed, lookahead=args.lookahead, on_full=args.on_full, tick=tick)
    if args.bins:
        return [online_plan(start, rules, choose, options) for start in starts]
    return continued(starts, rules, choose, **options)
