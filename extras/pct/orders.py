"""A user's own boxes, from CSV, BED-BPP JSON or OR-Library text, with every number kept exact."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from common.errors import UserError, require
from common.files import read_text
from envs.packing.geometry import ANY_WAY, ORIENTATIONS, STANDING_ON, UPRIGHT
from envs.packing.limits import make_label
from envs.packing.streams import MAX_BOXES, WEIGHTLESS, Stream
from extras.pct.tables import SIDES, Row, number, read_table

MAX_STEPS = 10**15  # of the finest unit, along a side of the bin
_MAX_BIN_TYPES = 100
_TARGETS = {"euro-pallet": (1200, 800, 2000), "rollcontainer": (800, 700, 2000)}
_NEAR_MISSES = {"quantity": "quantity|qty|count|pcs|pieces|amount", "weight": "weight|mass", "upright": "upright"}
_BIN_NEAR_MISSES = {"max_weight": "weight|payload|load", "cost": "cost|price"}


class Item(NamedTuple):
    id: str
    size: tuple[Decimal, ...]  # length, width, height
    weight: Decimal | None
    turns: int | None  # the allowed orientations; None leaves that to the setting
    origin: str  # for messages: the file and the place in it
    record: Mapping[str, Any] = {}  # as a BED-BPP file has it
    max_load: Decimal | None = None
    floor_only: bool = False
    stop: int | None = None
    loaded_at: tuple[int, Decimal, Decimal, Decimal] | None = None  # the bin, x, y and z of a box of --start-from
    skipped: bool = False  # it can never fit, and is only to be listed

    @property
    def has_limits(self) -> bool:
        return self.max_load is not None or self.floor_only or self.stop is not None


class BinType(NamedTuple):
    id: str  # empty for the one size of --bin
    size: tuple[Decimal, ...]
    max_weight: Decimal | None = None
    cost: Decimal | None = None

    @property
    def volume(self) -> Decimal:
        return self.size[0] * self.size[1] * self.size[2]

    @property
    def price(self) -> Decimal:
        """What a plan keeps low."""
        return self.volume if self.cost is None else self.cost


class Order(NamedTuple):
    name: str
    items: list[Item]  # in arrival order
    bin_size: tuple[Decimal, ...] | None = None  # with `bin_types`, the greatest of each side
    bin_types: tuple[BinType, ...] = ()  # of --bins
    notices: tuple[str, ...] = ()
    has_id: bool = False  # its name is from a column order_id
    units: Mapping[str, str] = {}  # of the "sides" and the "weights", where the file names them

    def types(self, max_weight: Decimal | None = None) -> tuple[BinType, ...]:
        """The bins that the order may go into, none bearing more than `max_weight`."""
        if self.bin_size is None:
            raise UserError(f"the file does not say what bin {self.name} goes into: give --bin L W H")
        return tuple(
            each._replace(max_weight=min((x for x in (each.max_weight, max_weight) if x is not None), default=None))
            for each in self.bin_types or [BinType("", self.bin_size)]
        )

    @property
    def has_limits(self) -> bool:
        return any(item.has_limits for item in self.items)

    def labels(self) -> np.ndarray:  # [boxes, 4]
        return np.array([make_label(item.weight, item.max_load, item.floor_only, item.stop) for item in self.items])

    def turns(self, default: int) -> list[int]:
        return [default if item.turns is None else item.turns for item in self.items]

    def to_stream(self, default_turns: int) -> tuple[Stream, Fraction]:
        """The order in whole multiples of the largest unit that measures every length, and that unit."""
        bin_types = self.types()
        assert self.bin_size
        corners = {item.loaded_at[1:] for item in self.items if item.loaded_at}
        triples = {each.size for each in bin_types} | {item.size for item in self.items} | corners
        lengths = {x: Fraction(x) for triple in triples for x in triple}
        unit = Fraction(math.gcd(*(x.numerator for x in lengths.values())))
        unit /= math.lcm(*(x.denominator for x in lengths.values()))
        turns = self.turns(default_turns)
        for item, allowed in {(item.size, t): (item, t) for item, t in zip(self.items, turns, strict=True)}.values():
            reason = None if item.skipped else misfit(item, allowed, bin_types)
            require(not reason, str(reason))
        if max(self.bin_size) / unit.numerator * unit.denominator > MAX_STEPS:
            item = max(self.items, key=lambda item: max(lengths[x].denominator for x in item.size))
            raise UserError(
                f"{item.origin}, box {item.id}: with sizes as fine as {_product(item.size)} the bin is more than "
                "1e15 steps long, which is the limit: round them, or --bin"
            )
        whole = {x: int(fraction / unit) for x, fraction in lengths.items()}
        sizes = np.array([[whole[x] for x in item.size] for item in self.items])
        density = np.ones(len(sizes))
        if any(item.weight for item in self.items):
            weights = np.array([np.nan if item.weight is None else float(item.weight) for item in self.items])
            density = weights / sizes.prod(axis=1, dtype=float)
            density[np.isnan(density)] = np.nanmean(density)  # a plan to start from need not have weights
            density = np.maximum(density / density.max(), WEIGHTLESS)
        types = np.array([size for size, _ in Counter(map(tuple, sizes.tolist())).most_common(125)])
        room = np.array([whole[x] for x in self.bin_size])
        return Stream(room, sizes, density, np.array(turns), int(sizes.min()), types), unit


def misfit(item: Item, turns: int, types: Sequence[BinType]) -> str | None:
    """Why no bin of these types could take the box even if it were alone, if so."""
    where = f"{item.origin}, box {item.id}"
    allowed = [way for turn, way in enumerate(ORIENTATIONS) if turns >> turn & 1]
    large_enough = [each for each in types if _fits(item, allowed, each)]
    if not large_enough:
        could_tip = any(_fits(item, ORIENTATIONS, each) for each in types)
        advice = "let it tip over (upright = no, and a .csv plan)" if could_tip else "check the units"
        if types[0].id:
            return f"{where}: {_product(item.size)} can never fit any of --bins: {advice}, or add a larger one"
        bin_size = _product(types[0].size)
        return f"{where}: {_product(item.size)} can never fit the bin of {bin_size}: {advice}, or enlarge --bin"
    if not any(each.max_weight is None or (item.weight or 0) <= each.max_weight for each in large_enough):
        return f"{where} alone weighs {item.weight}: raise {'max_weight' if types[0].id else '--max-weight'}"
    return None


def _fits(item: Item, ways: Iterable[np.ndarray], bin_type: BinType) -> bool:
    return any(all(item.size[side] <= room for side, room in zip(way, bin_type.size, strict=True)) for way in ways)


def _product(size: Sequence[Decimal]) -> str:
    return " x ".join(f"{x:f}" for x in size)


def read_orders(path: Path, bin_size: Sequence[float] | None = None, only: str | None = None) -> list[Order]:
    """The kind of file is told by how it begins. `bin_size` replaces the file's bins.

    With `only`, just the order of that name is kept.
    """
    require(path.is_file(), f"there is no file {path}: give --items a CSV, BED-BPP or OR-Library file")
    text = read_text(path, save_as="CSV UTF-8", if_too_large=": split it")
    if path.suffix.lower() == ".json" or text.lstrip().startswith("{"):
        orders = list(_read_bed_bpp(path, text))
    elif re.match(r"\s*(\d+\s+){5}\d", text):
        orders = list(_read_or_library(path, text, only))
    else:
        orders = list(_read_csv(path, text, only))
    require(orders and all(order.items for order in orders), f"{path} has no boxes, or an order without any")
    first, orders = orders[0].name, [order for order in orders if only in (None, order.name)]
    require(orders, f"{path} has no --order {only}: its first is {first}")
    _require_few(path, sum(len(order.items) for order in orders))
    room = tuple(number(side, "a side of --bin") for side in bin_size or ())
    return [order._replace(bin_size=room or order.bin_size) for order in orders]


def _require_few(path: Path, count: int) -> None:
    require(count <= MAX_BOXES, f"{path} has more than the limit of {MAX_BOXES:,} boxes: split it, or pick one --order")


def _read_bed_bpp(path: Path, text: str) -> Iterator[Order]:
    def distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        members = dict(pairs)
        if len(members) < len(pairs):  # json would keep the last, and lose an order or a box
            [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
            raise UserError(f"{path} has the name {json.dumps(name)} twice in one object: rename or delete one")
        return members

    try:
        # A NaN in a field that is only passed on stays text, so that the plan is strict JSON.
        orders = json.loads(text, parse_float=Decimal, parse_constant=str, object_pairs_hook=distinct)
        for name, order in orders.items():
            items = []
            for key, record in sorted(order["item_sequence"].items(), key=lambda pair: int(pair[0])):
                origin, box = f"{path}, order {name}", f"{name}/{key}"
                size = tuple(number(record[f"{side}/mm"], f"{origin}, box {box}: the {side}") for side in SIDES)
                weight = number(record["weight/kg"], f"{origin}, box {box}: the weight", zero_allowed=True)
                items.append(Item(box, size, weight, UPRIGHT, origin, record))
            bin_size = _target_size(str(order.get("properties", {}).get("target")))
            yield Order(name, items, bin_size, units={"sides": "mm", "weights": "kg"})
    except UserError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise UserError(f"{path} is not a BED-BPP file of orders, each with an item_sequence ({cause})") from None


def _target_size(target: str) -> tuple[Decimal, ...] | None:
    """BED-BPP names a kind of pallet, or gives its sides as "x,y,z"."""
    sides = re.fullmatch(",".join(3 * [r"\s*([1-9]\d{0,14}(?:\.\d{1,14})?)\s*"]), target)
    size = sides.groups() if sides else _TARGETS.get(target.lower())
    return tuple(map(Decimal, size)) if size else None


def _read_or_library(path: Path, text: str, only: str | None) -> Iterator[Order]:
    """Such a problem has no arrival order, so its boxes are shuffled, always alike."""
    lines = ((at, line.split()) for at, line in enumerate(text.split("\n"), 1) if line.strip())

    def take(what: str, *lengths: int) -> tuple[str, list[int]]:
        at, words = next(lines, (None, []))
        origin = f"{path}, line {at}" if at else f"{path}, at its end"
        readable = len(words) in lengths and all(re.fullmatch(r"\d{1,15}", word) for word in words)
        require(readable, f"{origin}: an OR-Library file needs {what} here. A CSV file needs a header")
        return origin, [*map(int, words)]

    total = 0
    for _ in range(take("the number of problems", 1)[1][0]):
        _, (problem, *_) = take("a problem's number", 1, 2)
        origin, room = take("the container's three sides", 3)
        bin_size, items = tuple(number(x, f"{origin}: a side of the container") for x in room), []
        for _ in range(take("the number of box types", 1)[1][0]):
            origin, (kind, *sides, quantity) = take("a box type's eight whole numbers", 8)
            size = tuple(number(x, f"{origin}, box {problem}/{kind}: a side") for x in sides[::2])
            turns = sum(mask for mask, vertical in zip(STANDING_ON, sides[1::2], strict=True) if vertical)
            is_wanted = only in (None, str(problem))
            _require_few(path, total := total + quantity * is_wanted)
            items += [Item(f"{problem}/{kind}", size, None, turns, origin)] * (quantity if is_wanted else 1)
        yield Order(str(problem), [items[i] for i in np.random.RandomState(0).permutation(len(items))], bin_size)
    require(next(lines, None) is None, f"{path} holds more problems than its first line says: correct that line")


def _read_csv(path: Path, text: str, only: str | None) -> Iterator[Order]:
    table = read_table(path, text, "box", "weight quantity upright max_load floor_only stop order_id", _NEAR_MISSES)
    is_weighed, has_orders = table.has("weight"), table.has("order_id")
    orders: dict[str, list[Item]] = {}
    total = 0
    for row in table.rows:
        item = item_in(row, is_weighed)
        upright, quantity = row.answer("upright"), row.whole("quantity")
        if upright is not None:
            item = item._replace(turns=UPRIGHT if upright else ANY_WAY)
        quantity = 1 if quantity is None else quantity
        name = row.cells["order_id"] if has_orders else path.stem
        require(name, f"{row.where} has no order_id: give every box one")
        is_wanted = only in (None, name)
        _require_few(path, total := total + quantity * is_wanted)
        if quantity:
            orders.setdefault(name, []).extend([item] * (quantity if is_wanted else 1))
    for name, items in orders.items():
        yield Order(name, items, notices=table.notices, has_id=has_orders, units=table.units)


def item_in(row: Row, is_weighed: bool) -> Item:
    return Item(
        id=row.id,
        size=row.size(),
        weight=row.number("weight", zero_allowed=True) if is_weighed else None,
        turns=None,
        origin=row.origin,
        max_load=row.amount("max_load"),
        floor_only=bool(row.answer("floor_only")),
        stop=row.whole("stop"),
    )


def read_bin_types(path: Path, units: Mapping[str, str]) -> tuple[tuple[BinType, ...], tuple[str, ...]]:
    """The sizes that --bins offers, and the file's notices. The `units` are those of the boxes."""
    require(path.is_file(), f"there is no file {path}: give --bins a CSV file with the columns id,length,width,height")
    table = read_table(path, read_text(path, save_as="CSV UTF-8"), "bin", "max_weight cost", _BIN_NEAR_MISSES)
    table.require_units(path, units)
    require(1 <= len(table.rows) <= _MAX_BIN_TYPES, f"{path} must list from 1 to {_MAX_BIN_TYPES} bins")
    has_costs = table.has("cost")
    types = {}
    for row in table.rows:
        require(row.id not in types, f"{row.where}: an earlier bin has that id: rename one")
        cost = row.number("cost", zero_allowed=True) if has_costs else None
        types[row.id] = BinType(row.id, row.size(), row.amount("max_weight"), cost)
    return tuple(types.values()), table.notices
