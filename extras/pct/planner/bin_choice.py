"""An order packed bin after bin, each of the size that seems cheapest."""

from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any

import numpy as np

from envs.packing.episodes import Chooser, Packed, play
from envs.packing.simulator import PackingRules
from extras.pct.orders import BinType
from extras.pct.planner.plans import Plan, weights_of

_SHORTLIST = 10  # types of bin that are tried as the favourite

# Loads a bin of this type and number from the boxes that are left. Returns their positions, and their placements.
Fill = Callable[[BinType, int, np.ndarray], tuple[np.ndarray, np.ndarray]]


def bin_after_bin(
    start: Plan, fill: Fill, one_bin: bool, favourite: BinType | None = None, most_price: Decimal | None = None
) -> Plan:
    """Go on with the `favourite` type, or else with the one in stock that costs least for the volume that it takes.

    Whenever some type could take all that is left, that is a plan too. The best is returned. No bin is tried that would
    make a plan dearer than that one, or than `most_price`.
    """
    volumes = start.stream.sizes.prod(axis=1, dtype=float)
    left = np.setdiff1d(np.flatnonzero(start.stream.turns), start.packed.item)
    index, types = int(start.packed.bin.max(initial=0)), start.order.bin_types
    room = {each: float(each.volume) / float(start.unit) ** 3 * 1.000001 for each in types}
    plan, finished = start._replace(bin_types=types[:1] * index), []
    spent = plan.price()
    while True:
        useful, volume_left = [], volumes[left].sum()
        for each in sorted(types, key=lambda each: each.price):
            is_wanted = one_bin or favourite in (None, each) or room[each] >= volume_left
            is_too_dear = most_price is not None and spent + each.price > most_price
            if not is_wanted or is_too_dear or plan.bin_types.count(each) >= each.quantity:
                continue
            items, placements = fill(each, index, left)
            added = items, np.full(len(items), index), placements
            packed = Packed(*map(np.concatenate, zip(plan.packed, added, strict=True)))
            option = plan._replace(packed=packed, bin_types=(*plan.bin_types, each))
            if len(items) == len(left):
                most_price = spent + each.price
            if len(items) == len(left) or one_bin:
                finished.append(option)
            elif index in packed.bin[-1:]:
                useful.append((each != favourite, float(each.price) / (volumes[items].sum() or 1e-9), option, items))
        if useful:
            *_, plan, items = min(useful, key=lambda each: each[:2])
            left, index, spent = np.setdiff1d(left, items), index + 1, spent + plan.bin_types[-1].price
        elif favourite and not finished:  # it takes none of the rest, or has run out
            favourite = None
        else:
            return min(finished, key=Plan.rank, default=plan._replace(bin_types=plan.bin_types or types[:1]))


def online_plan(start: Plan, rules: PackingRules, choose: Chooser, options: Mapping[str, Any]) -> Plan:
    """Boxes come in the file's order. The options are those of `episodes.play`."""
    labels = start.order.labels() if start.order.has_limits else None
    types, one_bin = start.order.bin_types, options["on_full"] != "new-bin"
    options = {**options, "on_full": options["on_full"] if one_bin else "stop"}
    weights = {each: weights_of(start.order, each.max_weight) for each in types}
    known: dict[tuple[BinType, int], tuple[np.ndarray, np.ndarray]] = {}

    def fill(bin_type: BinType, _: int, left: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        key = bin_type, hash(left.tobytes())
        if key not in known:
            stream = start.stream.take(left)._replace(bin_size=start.whole(bin_type.size))
            box_weights, limit = weights[bin_type]
            loads, labels_left = [([box_weights[i] for i in left], limit)], None if labels is None else [labels[left]]
            [packed] = play([stream], rules, choose, loads=loads, labels=labels_left, **options)
            known[key] = left[packed.item], packed.placements
        return known[key]

    def first_price(bin_type: BinType) -> float:
        """For the volume that the first bin takes."""
        _, placements = fill(bin_type, 0, np.flatnonzero(start.stream.turns))
        return float(bin_type.price) / (placements[:, 3:].prod(axis=1, dtype=float).sum() or 1e-9)

    best = bin_after_bin(start, fill, one_bin)
    for favourite in sorted(types, key=first_price)[:_SHORTLIST]:
        best = min(best, bin_after_bin(start, fill, one_bin, favourite, best.price_to_beat()), key=Plan.rank)
    return best
