"""An order packed bin after bin, each of the size that seems cheapest."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal

import numpy as np

from envs.packing.episodes import Chooser, Packed, play
from envs.packing.simulator import PackingRules
from extras.pct.orders import BinType
from extras.pct.planner.plans import Plan, weights_of

# Loads a bin of this type and number from the boxes that are left. Returns their positions, and their placements.
Fill = Callable[[BinType, int, np.ndarray], tuple[np.ndarray, np.ndarray]]


def bin_after_bin(
    start: Plan,
    types: Sequence[BinType],
    fill: Fill,
    one_bin: bool,
    favourite: BinType | None = None,
    most_price: Decimal | None = None,
) -> Plan:
    """Go on with the `favourite` type, or else with the one that costs least for the volume that it takes.

    Whenever some type could take all that is left, that is a plan too. The best is returned, or what was packed when
    the next bin would have passed `most_price`.
    """
    volumes = start.stream.sizes.prod(axis=1, dtype=float)
    left = np.setdiff1d(np.flatnonzero(start.stream.turns), start.packed.item)
    index = int(start.packed.bin.max(initial=0))
    plan, finished = start._replace(bin_types=(types[0],) * index), []

    def with_bin(bin_type: BinType) -> tuple[Plan, np.ndarray]:
        items, placements = fill(bin_type, index, left)
        added = items, np.full(len(items), index), placements
        packed = Packed(*map(np.concatenate, zip(plan.packed, added, strict=True)))
        return plan._replace(packed=packed, bin_types=(*plan.bin_types, bin_type)), items

    while True:
        is_roomy = {each: start.whole(each.size).prod(dtype=float) >= volumes[left].sum() * 0.999999 for each in types}
        options = [with_bin(each) for each in types if one_bin or favourite in (None, each) or is_roomy[each]]
        finished += [option for option, items in options if one_bin or len(items) == len(left)]
        useful = [
            (option.bin_types[-1] != favourite, float(option.bin_types[-1].price) / (volumes[items].sum() or 1e-9), i)
            for i, (option, items) in enumerate(options)
            if len(items) < len(left) and index in option.packed.bin[-1:]
        ]
        if not (useful or finished) and favourite:  # it takes none of the rest
            favourite = None
            continue
        if one_bin or not useful:
            break
        plan, items = options[min(useful)[-1]]
        left, index = np.setdiff1d(left, items), index + 1
        bounds = [each.price() for each in finished] + ([] if most_price is None else [most_price])
        if bounds and plan.price() + min(each.price for each in types) > min(bounds):
            break
    return min(finished or [plan if plan.bin_types else options[0][0]], key=Plan.rank)


def online_plan(
    start: Plan, types: Sequence[BinType], rules: PackingRules, choose: Chooser, options: Mapping[str, object]
) -> Plan:
    """Boxes come in the file's order. The options are those of `episodes.play`."""
    labels = start.order.labels() if start.order.has_limits else None
    one_bin = options["on_full"] != "new-bin"
    known: dict[tuple[BinType, bytes], tuple[np.ndarray, np.ndarray]] = {}
    weights = {each: weights_of(start.order, each.max_weight) for each in types}

    def fill(bin_type: BinType, _: int, left: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        key = bin_type, hashlib.sha256(left.tobytes()).digest()
        if key not in known:
            stream = start.stream.take(left)._replace(bin_size=start.whole(bin_type.size))
            box_weights, limit = weights[bin_type]
            changes = {
                "on_full": options["on_full"] if one_bin else "stop",
                "loads": [([box_weights[i] for i in left], limit)],
                "labels": None if labels is None else [labels[left]],
            }
            [packed] = play([stream], rules, choose, **{**options, **changes})  # type: ignore[arg-type]
            known[key] = left[packed.item], packed.placements
        return known[key]

    return min((bin_after_bin(start, types, fill, one_bin, each) for each in (None, *types)), key=Plan.rank)
