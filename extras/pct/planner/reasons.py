"""Which rule keeps a box out of its bin."""

from collections.abc import Iterator
from decimal import Decimal

import numpy as np

from envs.packing.limits import CAPACITY, FLOOR_ONLY, STOP, WEIGHT, make_label
from envs.packing.simulator import Bins, Offers, PackingRules, labelled
from extras.pct.planner.plans import Plan

_MOST_LINES = 10
_COLUMNS = {"floor_only": FLOOR_ONLY, "max_load": CAPACITY, "stop": STOP}


def reasons_left_out(plan: Plan, rules: PackingRules, max_weight: Decimal | None) -> Iterator[str]:
    """A line for each of the first rows whose box has room in the last bin, but may not go there."""
    items, packed = plan.order.items, plan.bins()[-1]
    placed = set(plan.packed.item.tolist())
    rows = {(item.origin, item.id): i for i, item in enumerate(items) if i not in placed and not item.skipped}
    limit = (plan.bin_types or plan.order.types(max_weight))[-1].max_weight
    has_rules = limit is not None or rules.least_support or plan.order.has_limits
    if not (rows and has_rules):
        return
    suspects = np.array(list(rows.values())[:_MOST_LINES])
    verdicts: dict[int, str] = {}

    # The rules are added one at a time, and the first that leaves a box no place is named.
    labels = plan.order.labels()
    unruled = np.full_like(labels, make_label())
    unruled[:, WEIGHT] = labels[:, WEIGHT]
    stages: list[tuple[str, PackingRules, np.ndarray | None]] = [("", rules._replace(least_support=0.0), None)]
    if rules.least_support:
        stages.append(("--min-support", rules, None))
    for name, column in _COLUMNS.items():
        if (labels[:, column] != unruled[:, column]).any():
            unruled[:, column] = labels[:, column]
            stages.append((name, rules, unruled.copy()))
    for name, stage_rules, stage_labels in stages:
        for i in suspects[~_has_place(plan, stage_rules, stage_labels, suspects)]:
            verdicts.setdefault(i, name)

    for i in suspects:
        is_too_heavy = limit is not None and plan.weight(packed) + (items[i].weight or 0) > limit
        if rule := verdicts.get(i, "the bin's weight limit" if is_too_heavy else ""):
            yield f"note: {items[i].origin}, box {items[i].id} is left out: it has room, but none that {rule} allows"


def _has_place(plan: Plan, rules: PackingRules, labels: np.ndarray | None, suspects: np.ndarray) -> np.ndarray:
    stream, packed = plan.stream, plan.bins()[-1]
    zeros = np.zeros(len(stream.sizes), np.int64)
    offers = labelled(Offers(zeros, stream.sizes, stream.density, stream.turns, zeros), labels)
    bins = Bins(1, rules._replace(scheme="ems", leaf_holder=1))
    bins.reset(0, plan.bin_sizes()[-1])
    for item, placement in zip(packed.item, packed.placements, strict=True):
        bins.adopt(offers.take(np.array([item])), placement[None])
    return bins.leaves(offers.take(suspects)).counts > 0
