"""From orders to checked plans."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from common.errors import UserError, require
from envs.packing.episodes import Chooser, Packed, play
from envs.packing.limits import support
from envs.packing.simulator import Bins, Offers, PackingRules, labelled
from envs.packing.streams import WEIGHTLESS, Stream
from extras.pct.orders import MAX_STEPS, BinType, Order
from extras.pct.planner.checker import InvalidPlan, check_bin, check_limits, demand
from extras.pct.tasks import check_scheme


class Plan(NamedTuple):
    order: Order
    stream: Stream
    unit: Fraction  # the user's units in one of the stream's
    packed: Packed
    policy: str  # which one made it
    bin_types: tuple[BinType, ...] = ()  # of each bin

    def bins(self) -> list[Packed]:
        cuts = np.flatnonzero(np.diff(self.packed.bin)) + 1
        return [Packed(*parts) for parts in zip(*(np.split(column, cuts) for column in self.packed), strict=True)]

    def used_types(self) -> tuple[BinType, ...]:
        return self.bin_types if len(self.packed.item) else ()

    def whole(self, lengths: Iterable[Decimal]) -> np.ndarray:
        """In the stream's unit."""
        return np.array([int(Fraction(length) / self.unit) for length in lengths])

    def bin_sizes(self) -> np.ndarray:  # [bins, 3]
        return np.array([self.whole(each.size) for each in self.bin_types])

    def utilisation(self) -> np.ndarray:  # [bins]
        return self.packed.utilisation(np.ones(3)) / self.bin_sizes().prod(axis=1, dtype=float)

    def weight(self, packed: Packed) -> Decimal:
        return sum((self.order.items[i].weight or Decimal(0) for i in packed.item), Decimal(0))

    def price(self) -> Decimal:
        return sum((each.price for each in self.bin_types), Decimal(0))

    def price_to_beat(self) -> Decimal | None:
        """None while a box is left out, since a plan that places it is better at any price."""
        return self.price() if len(self.packed.item) == np.count_nonzero(self.stream.turns) else None

    def rank(self) -> tuple[float, Decimal, int, Decimal, int]:
        """The lower the better: volume left out, the bins' price, number and room, then the last load's height."""
        volume = sum(map(math.prod, self.packed.placements[:, 3:].tolist()))
        last = self.packed.placements[self.packed.bin == self.packed.bin.max(initial=0)]
        room = sum((each.volume for each in self.bin_types), Decimal(0))
        return -volume, self.price(), len(self.bin_types), room, int((last[:, 2] + last[:, 5]).max(initial=0))


def empty_plan(order: Order, rules: PackingRules) -> Plan:
    """With only the boxes that are already loaded, which come first in the order. They too must keep the rules."""
    stream, unit = order.to_stream()
    if any(each.max_weight is not None for each in order.bin_types) or any(item.max_load for item in order.items):
        for item in (item for item in order.items if item.weight is None):
            raise UserError(f"{item.where} has no weight: add a weight column, or drop --max-weight and other limits")
    check_scheme(rules.scheme, [stream])
    loaded = [(item.loaded_at, item.size) for item in order.items if item.loaded_at]
    lengths = [min(Fraction(x) // unit, 2 * MAX_STEPS) for at, size in loaded for x in (*at[1:], *size)]
    bins, placements = np.array([at[0] for at, _ in loaded], np.int64), np.array(lengths, np.int64).reshape(-1, 6)
    plan = Plan(order, stream, unit, Packed(np.arange(len(loaded)), bins, placements), "")
    for packed in plan.bins() if loaded else ():
        is_weighed = all(order.items[i].weight is not None for i in packed.item)
        _check_load(plan, packed, order.bin_types[0], rules, is_weighed, "correct the plan, or the flags")
        _, _, stands = reloaded(stream, packed, stream.bin_size, rules)
        stream.density[packed.item[~stands]] = 0  # as their true weight may be unknown
    return plan


def reloaded(
    stream: Stream, packed: Packed, size: np.ndarray, rules: PackingRules, labels: np.ndarray | None = None
) -> tuple[Bins, Offers, np.ndarray]:
    """A simulator's bin with these boxes in it, all the stream's boxes as offers, and which of the former stand."""
    bins, zeros = Bins(1, rules), np.zeros(len(stream.sizes), np.int64)
    offers = labelled(Offers(zeros, stream.sizes, stream.density, stream.turns, zeros), labels)
    bins.reset(0, size)
    stands = [bins.adopt(offers.take(packed.item[[i]]), packed.placements[[i]]) for i in range(len(packed.item))]
    return bins, offers, np.array(stands, bool)


def continued(starts: Sequence[Plan], rules: PackingRules, choose: Chooser, **options: Any) -> list[Plan]:
    """The plans once the chooser has packed the rest, in bins of one size. The options are those of `episodes.play`."""
    if any(start.order.has_limits for start in starts):
        options["labels"] = [start.order.labels() for start in starts]
    streams = [start.stream for start in starts]
    loads = [weights_of(start.order, start.order.bin_types[0].max_weight) for start in starts]
    packings = play(streams, rules, choose, loads=loads, starts=[start.packed for start in starts], **options)
    return [
        start._replace(packed=packed, bin_types=start.order.bin_types * int(packed.bin.max(initial=0) + 1))
        for start, packed in zip(starts, packings, strict=True)
    ]


def weights_of(order: Order, max_weight: Decimal | None) -> tuple[Sequence[Fraction | int], Fraction | int]:
    """A load, as `episodes.play` takes it."""
    if max_weight is None:
        return [0] * len(order.items), 0
    return [Fraction(item.weight or 0) for item in order.items], Fraction(max_weight)


def check_plan(plan: Plan, rules: PackingRules) -> None:
    advice = "use --stability conserving" if rules.stability == "original" else "please report this as a bug"
    advice = f"the plan for {plan.order.name} failed its check, so {advice}"
    require(len(set(plan.packed.item.tolist())) == len(plan.packed.item), f"a box is placed twice: {advice}")
    is_in_stock = all(count <= each.quantity for each, count in Counter(plan.used_types()).items())
    require(is_in_stock, f"more bins are used than are in stock: {advice}")
    for packed, bin_type in zip(plan.bins(), plan.bin_types, strict=True):
        _check_load(plan, packed, bin_type, rules, True, advice)


def _check_load(plan: Plan, packed: Packed, bin_type: BinType, rules: PackingRules, weighed: bool, advice: str) -> None:
    stream, items = plan.stream, [plan.order.items[i] for i in packed.item]
    steps = {size: [Fraction(x) / plan.unit for x in size] for size in {item.size for item in items}}
    sizes = np.array([steps[item.size] for item in items]).reshape(-1, 3)
    masses = None
    if weighed and rules.stability in ("conserving", "original"):
        masses = stream.density[packed.item] * stream.sizes[packed.item].prod(axis=1, dtype=float)
    min_support = np.array([0.0 if item.loaded_at else rules.least_support for item in items])
    try:
        check_bin(plan.whole(bin_type.size), packed.placements, sizes, stream.turns[packed.item], masses, min_support)
        is_light = bin_type.max_weight is None or plan.weight(packed) <= bin_type.max_weight
        demand(is_light, len(items) - 1, "is in a bin that is too heavy for --max-weight")
        if any(item.has_limits for item in items):
            check_limits(packed.placements, items)
    except InvalidPlan as error:
        raise UserError(f"{items[error.index].where} {error.fault}: {advice}") from None


def summarise(plans: Sequence[Plan]) -> dict[str, Any]:
    """Bins are numbered through all orders."""
    per_bin: list[dict[str, Any]] = []
    left_out = []
    for plan in plans:
        for packed, bin_type, utilisation in zip(plan.bins(), plan.bin_types, plan.utilisation(), strict=True):
            names = {"order": plan.order.name, "policy": plan.policy} | ({"type": bin_type.id} if bin_type.id else {})
            is_weighed = all(plan.order.items[i].weight is not None for i in packed.item)
            weight = float(plan.weight(packed)) if is_weighed else None
            figures = {"boxes": len(packed.item), "weight": weight, "utilisation": float(utilisation)}
            per_bin.append({"bin": len(per_bin), **names, **figures, **_shape_of_load(plan, packed)})
        placed = set(plan.packed.item.tolist())
        left_out += [item.id for i, item in enumerate(plan.order.items) if i not in placed]
    has_costs = any(each.cost is not None for plan in plans for each in plan.bin_types)
    cost = {"cost": float(sum(plan.price() for plan in plans if plan.used_types()))} if has_costs else {}
    used, boxes = sum(len(plan.used_types()) for plan in plans), sum(each["boxes"] for each in per_bin)
    units = {measure: unit for measure, unit in plans[0].order.units.items() if unit}
    return {"bins": used, **cost, "boxes": boxes, "unplaced": left_out, "units": units, "per_bin": per_bin}


def _shape_of_load(plan: Plan, packed: Packed) -> dict[str, Any]:
    if not len(packed.item):
        return {"height": 0.0, "centre_of_gravity": None, "least_support": 1.0}
    low, sides = packed.placements[:, :3], packed.placements[:, 3:]
    boxes = np.hstack([low, low + sides])
    masses = np.maximum(plan.stream.density[packed.item], WEIGHTLESS) * sides.prod(axis=1, dtype=float)
    weights = [plan.order.items[i].weight for i in packed.item]
    if None not in weights and any(weights):
        masses = np.array(weights, float)
    return {
        "height": float(int(boxes[:, 5].max()) * plan.unit),
        "centre_of_gravity": (np.average(low + sides / 2, axis=0, weights=masses) * float(plan.unit)).tolist(),
        "least_support": min(support(boxes[:i], tuple(box)) for i, box in enumerate(boxes.tolist())),
    }
