"""Which rule keeps a box out of its bin."""

import numpy as np

from common.messages import say
from envs.packing.limits import CAPACITY, FLOOR_ONLY, STOP, make_label
from envs.packing.simulator import PackingRules
from extras.pct.planner.plans import Plan, reloaded

_MOST_LINES = 10
_COLUMNS = {"floor_only": FLOOR_ONLY, "max_load": CAPACITY, "stop": STOP}


def say_reasons_left_out(plan: Plan, rules: PackingRules) -> None:
    """A line for each of the first rows whose box has room in the last bin, but may not go there."""
    items, packed, placed = plan.order.items, plan.bins()[-1], set(plan.packed.item.tolist())
    rows = {item.where: i for i, item in enumerate(items) if i not in placed and item.turns}
    if not rows:
        return
    suspects = np.array(list(rows.values())[:_MOST_LINES])

    # The rules are added one at a time, and the first that leaves a box no place is named.
    rules, labels = rules._replace(scheme="ems", leaf_holder=1), plan.order.labels()
    known = np.array([make_label(item.weight) for item in items])
    stages = [("", rules._replace(least_support=0.0), known.copy()), ("--min-support", rules, known.copy())]
    for name, column in _COLUMNS.items():
        known[:, column] = labels[:, column]
        stages.append((name, rules, known.copy()))
    verdicts: dict[int, str] = {}
    for name, stage_rules, stage_labels in stages:
        bins, offers, _ = reloaded(plan.stream, packed, plan.bin_sizes()[-1], stage_rules, stage_labels)
        for i in suspects[bins.leaves(offers.take(suspects)).counts == 0]:
            verdicts.setdefault(i, name)

    limit = plan.bin_types[-1].max_weight
    for i in suspects:
        is_too_heavy = limit is not None and plan.weight(packed) + (items[i].weight or 0) > limit
        if rule := verdicts.get(i, "the bin's weight limit" if is_too_heavy else ""):
            say(f"note: {items[i].where} is left out: it has room, but none that {rule} allows")
