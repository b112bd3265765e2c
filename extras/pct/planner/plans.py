"""From orders to checked plans."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from common.errors import UserError, require
from common.messages import progress_bar
from envs.packing.episodes import Chooser, Packed, play
from envs.packing.limits import support
from envs.packing.simulator import Bins, Offers, PackingRules
from envs.packing.streams import WEIGHTLESS, Stream
from extras.pct.orders import BinType, Order, misfit
from extras.pct.planner.checker import InvalidBox, InvalidPlan, check_bin, check_limits
from extras.pct.tasks import check_scheme


class Plan(NamedTuple):
    order: Order
    stream: Stream
    unit: Fraction  # the user's units in one of the stream's
    packed: Packed
    policy: str  # which one made it
    bin_types: tuple[BinType, ...] = ()  # of each bin; or none, if all have the stream's size

    def bins(self) -> list[Packed]:
        cuts = np.flatnonzero(np.diff(self.packed.bin)) + 1
        return [Packed(*parts) for parts in zip(*(np.split(column, cuts) for column in self.packed), strict=True)]

    def types(self) -> tuple[BinType, ...]:
        return self.bin_types or self.order.types()[:1] * (int(self.packed.bin.max(initial=0)) + 1)

    def whole(self, lengths: Iterable[Decimal]) -> np.ndarray:
        """In the stream's unit."""
        return np.array([int(Fraction(length) / self.unit) for length in lengths])

    def bin_sizes(self) -> np.ndarray:  # [bins, 3]
        sizes = {each: self.whole(each.size) for each in set(self.types())}
        return np.array([sizes[each] for each in self.types()])

    def utilisation(self) -> np.ndarray:  # [bins]
        return self.packed.utilisation(np.ones(3)) / self.bin_sizes().prod(axis=1, dtype=float)

    def weight(self, packed: Packed) -> Decimal:
        return sum((self.order.items[i].weight or Decimal(0) for i in packed.item), Decimal(0))

    def price(self) -> Decimal:
        return sum((each.price for each in self.types()), Decimal(0))

    def shortfall(self) -> tuple[float, int, int]:
        """The lower the better: volume left out, then bins, then the height of the last bin's load."""
        volume = sum(map(math.prod, self.packed.placements[:, 3:].tolist()))
        last_bin = int(self.packed.bin.max(initial=0))
        last = self.packed.placements[self.packed.bin == last_bin]
        return -volume, last_bin + 1, int((last[:, 2] + last[:, 5]).max(initial=0))

    def rank(self) -> tuple[float, Decimal, int, Decimal, int]:
        """The shortfall, with the bins' price before their number, and their room before the height."""
        volume, bins, height = self.shortfall()
        room = sum((each.volume for each in self.types()), Decimal(0))
        return volume, self.price(), bins, room, height


def empty_plan(order: Order, default_turns: int, rules: PackingRules) -> Plan:
    """With only the boxes that are already loaded, which come first in the order. They too must keep the rules."""
    stream, unit = order.to_stream(default_turns)
    nothing = np.zeros((0, 6), np.int64)
    plan = Plan(order, stream, unit, Packed(nothing[:, 0], nothing[:, 0], nothing), "")
    loaded = [(item.loaded_at, item.size) for item in order.items if item.loaded_at]
    if not loaded:
        return plan
    placements = np.array([plan.whole([*at[1:], *size]) for at, size in loaded])
    plan = plan._replace(packed=Packed(np.arange(len(loaded)), np.array([at[0] for at, _ in loaded]), placements))

    bins, zeros = Bins(1, rules), np.zeros(len(stream.sizes), np.int64)
    offers = Offers(zeros, stream.sizes, stream.density, stream.turns, zeros)
    for packed in plan.bins():
        is_weighed = all(order.items[i].weight is not None for i in packed.item)
        try:
            _check_boxes(plan, packed, stream.bin_size, rules, with_masses=is_weighed and _is_by_masses(rules))
        except InvalidBox as error:
            item = order.items[packed.item[error.index]]
            advice = "correct the plan, or the flags"
            raise UserError(f"{item.origin}, box {item.id} {error.fault}: {advice}") from None
        except InvalidPlan as error:
            raise UserError(f"in the bin of {order.items[packed.item[0]].origin}, {error}: correct the plan") from None
        bins.reset(0, stream.bin_size)
        for i in packed.item:
            if not bins.adopt(offers.take(np.array([i])), placements[[i]]):  # as its true weight may be unknown
                stream.density[i] = 0
    return plan


def make_plans(
    orders: Sequence[Order],
    rules: PackingRules,
    choosers: Mapping[str, Chooser],
    default_turns: int,
    max_weight: Decimal | None = None,
    **options: Any,
) -> dict[str, list[Plan]]:
    """Each chooser's plan for each order. The options are those of `episodes.play`."""
    starts = [empty_plan(order, default_turns, rules) for order in orders]
    for order in orders:
        require_possible(order, default_turns, max_weight)
    with progress_bar(total=len(choosers) * sum(len(order.items) for order in orders), unit="box", delay=1) as bar:
        return {
            name: continued(starts, rules, name, choose, max_weight, tick=bar.update, **options)
            for name, choose in choosers.items()
        }


def continued(
    starts: Sequence[Plan], rules: PackingRules, name: str, choose: Chooser, max_weight: Decimal | None, **options: Any
) -> list[Plan]:
    """The plans once the chooser of this name has packed the rest, in bins of one size."""
    streams = [start.stream for start in starts]
    check_scheme(rules.scheme, streams)
    if any(start.order.has_limits for start in starts):
        options["labels"] = [start.order.labels() for start in starts]
    loads = [weights_of(start.order, max_weight) for start in starts]
    packings = play(streams, rules, choose, loads=loads, starts=[start.packed for start in starts], **options)
    return [start._replace(packed=packed, policy=name) for start, packed in zip(starts, packings, strict=True)]


def weights_of(order: Order, max_weight: Decimal | None) -> tuple[Sequence[Fraction | int], Fraction | int]:
    """A load, as `episodes.play` takes it."""
    if max_weight is None:
        return [0] * len(order.items), 0
    return [Fraction(item.weight or 0) for item in order.items], Fraction(max_weight)


def require_possible(order: Order, default_turns: int, max_weight: Decimal | None) -> None:
    """Every box has a weight if a limit needs it, and could go into an empty bin."""
    types = order.types(max_weight)
    limits = {
        "--max-weight": max_weight is not None,
        "max_weight": any(each.max_weight is not None for each in order.bin_types),
        "max_load": any(item.max_load for item in order.items),
    }
    for name in (name for name, is_given in limits.items() if is_given):
        for item, turns in zip(order.items, order.turns(default_turns), strict=True):
            where = f"{item.origin}, box {item.id}"
            require(item.weight is not None, f"{where} has no weight: add a weight column, or drop {name}")
            reason = None if item.skipped else misfit(item, turns, types)
            require(not reason, str(reason))
    if max_weight is not None:
        loads: Counter[int] = Counter()
        for item in order.items:
            if item.loaded_at:
                loads[item.loaded_at[0]] += item.weight  # type: ignore[assignment, operator]
                is_light = loads[item.loaded_at[0]] <= max_weight
                require(is_light, f"{item.origin}, box {item.id} makes its bin too heavy: raise --max-weight")


def check_plan(plan: Plan, rules: PackingRules, max_weight: Decimal | None = None) -> None:
    try:
        if len(set(plan.packed.item.tolist())) < len(plan.packed.item):
            raise InvalidPlan("a box is placed twice")
        for packed, bin_type, bin_size in zip(plan.bins(), plan.types(), plan.bin_sizes(), strict=True):
            _check_boxes(plan, packed, bin_size, rules, with_masses=_is_by_masses(rules))
            if any(limit is not None and plan.weight(packed) > limit for limit in (max_weight, bin_type.max_weight)):
                raise InvalidPlan("a bin is too heavy")
    except InvalidPlan as error:
        advice = "use --stability conserving" if rules.stability == "original" else "please report this as a bug"
        raise InvalidPlan(f"the plan for {plan.order.name} failed its check ({error}): {advice}") from None


def _is_by_masses(rules: PackingRules) -> bool:
    return rules.stability in ("conserving", "original")


def _check_boxes(plan: Plan, packed: Packed, bin_size: np.ndarray, rules: PackingRules, with_masses: bool) -> None:
    stream, items = plan.stream, [plan.order.items[i] for i in packed.item]
    steps = {size: [Fraction(x) / plan.unit for x in size] for size in {item.size for item in items}}
    sizes = np.array([steps[item.size] for item in items]).reshape(-1, 3)
    masses = stream.density[packed.item] * stream.sizes[packed.item].prod(axis=1, dtype=float)
    min_support = max(rules.least_support, rules.min_support if rules.stability == "support" else 0.0)
    check_bin(
        bin_size, packed.placements, sizes, stream.turns[packed.item], masses if with_masses else None, min_support
    )
    if any(item.has_limits for item in items):
        check_limits(packed.placements, items)


def summarise(plans: Sequence[Plan]) -> dict[str, Any]:
    """Bins are numbered through all orders."""
    per_bin: list[dict[str, Any]] = []
    left_out = []
    for plan in plans:
        for packed, bin_type, utilisation in zip(plan.bins(), plan.types(), plan.utilisation(), strict=True):
            names = {"order": plan.order.name, "policy": plan.policy} | ({"type": bin_type.id} if bin_type.id else {})
            figures = {
                "boxes": len(packed.item),
                "weight": float(plan.weight(packed)),
                "utilisation": float(utilisation),
            }
            per_bin.append({"bin": len(per_bin), **names, **figures, **_shape_of_load(plan, packed)})
        placed = set(plan.packed.item.tolist())
        left_out += [item.id for i, item in enumerate(plan.order.items) if i not in placed]
    boxes = sum(len(plan.packed.item) for plan in plans)
    has_costs = any(each.cost is not None for plan in plans for each in plan.bin_types)
    cost = {"cost": float(sum(plan.price() for plan in plans if len(plan.packed.item)))} if has_costs else {}
    used = sum(each["boxes"] > 0 for each in per_bin)
    return {"bins": used, **cost, "boxes": boxes, "unplaced": left_out, "per_bin": per_bin}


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
