"""A user's own boxes, from CSV, BED-BPP JSON or OR-Library text, with every number kept exact."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from common.errors import UserError, require
from envs.packing.geometry import ANY_WAY, ORIENTATIONS, STANDING_ON, UPRIGHT
from envs.packing.limits import make_label
from envs.packing.streams import WEIGHTLESS, Stream
from extras.pct.tables import SIDES, Row, Table, TableReader, lines_of, number, require_few, user_text
from extras.pct.totals import refuse_totals

MAX_STEPS = 10**15  # of the finest unit, along a side of the bin
BOX_COLUMNS = "weight max_load stackable floor_only stop order_id"  # of an order and of a plan
_MAX_BIN_TYPES = 100
_TARGETS = {"euro-pallet": (1200, 800, 2000), "rollcontainer": (800, 700, 2000)}


class Item(NamedTuple):
    id: str
    size: tuple[Decimal, ...]  # length, width, height
    weight: Decimal | None
    turns: int  # the allowed orientations; none if it can never fit, and is only to be listed
    origin: str  # for messages: the file and the place in it
    record: Mapping[str, Any] = {}  # as a BED-BPP file has it
    max_load: Decimal | None = None
    floor_only: bool = False
    stop: int | None = None
    loaded_at: tuple[int, Decimal, Decimal, Decimal] | None = None  # the bin, x, y and z of a box of --start-from

    @property
    def where(self) -> str:
        return f"{self.origin}, box {self.id}"

    @property
    def has_limits(self) -> bool:
        return self.max_load is not None or self.floor_only or self.stop is not None

    def ways(self) -> frozenset[tuple[Decimal, ...]]:
        """The sides along x, y and z that it may have."""
        allowed = (way for turn, way in enumerate(ORIENTATIONS.tolist()) if self.turns >> turn & 1)
        return frozenset((self.size[x], self.size[y], self.size[z]) for x, y, z in allowed)


class BinType(NamedTuple):
    id: str  # empty for the one size of --bin
    size: tuple[Decimal, ...]
    max_weight: Decimal | None = None
    cost: Decimal | None = None
    quantity: float = math.inf  # in stock

    @property
    def volume(self) -> Decimal:
        return self.size[0] * self.size[1] * self.size[2]

    @property
    def price(self) -> Decimal:
        """What a plan keeps low."""
        return self.volume if self.cost is None else self.cost

    def has_room_for(self, item: Item) -> bool:
        return any(all(side <= room for side, room in zip(way, self.size, strict=True)) for way in item.ways())


class Order(NamedTuple):
    name: str
    items: list[Item]  # in arrival order
    bin_types: tuple[BinType, ...] = ()  # that it may go into
    has_id: bool = False  # its name is from a column order_id
    units: Mapping[str, str] = {}  # as in a `Table`

    @property
    def bin_size(self) -> tuple[Decimal, ...]:
        """The greatest of each side."""
        return tuple(map(max, zip(*(each.size for each in self.bin_types), strict=True)))

    @property
    def has_limits(self) -> bool:
        return any(item.has_limits for item in self.items)

    def labels(self) -> np.ndarray:  # [boxes, 4]
        return np.array([make_label(item.weight, item.max_load, item.floor_only, item.stop) for item in self.items])

    def to_stream(self) -> tuple[Stream, Fraction]:
        """The order in whole multiples of the largest unit that measures every length, and that unit."""
        require(self.bin_types, f"the file does not say what bin {self.name} goes into: give --bin L W H")
        corners = {item.loaded_at[1:] for item in self.items if item.loaded_at}
        triples = {each.size for each in self.bin_types} | {item.size for item in self.items} | corners
        lengths = {x: Fraction(x) for triple in triples for x in triple}
        unit = Fraction(math.gcd(*(x.numerator for x in lengths.values())))
        unit /= math.lcm(*(x.denominator for x in lengths.values()))
        for item in {(item.size, item.turns, item.weight): item for item in self.items if item.turns}.values():
            require(not (reason := misfit(item, self.bin_types)), reason)
        if max(self.bin_size) / unit.numerator * unit.denominator > MAX_STEPS:
            item = max(self.items, key=lambda item: max(lengths[x].denominator for x in item.size))
            raise UserError(
                f"{item.where}: with sizes as fine as {_product(item.size)} the bin is more than 1e15 steps long, "
                "which is the limit: round them, or --bin"
            )
        whole = {x: int(fraction / unit) for x, fraction in lengths.items()}
        sizes = np.array([[whole[x] for x in item.size] for item in self.items])
        density = np.ones(len(sizes))
        if any(item.weight for item in self.items):
            density = np.array([item.weight for item in self.items], float) / sizes.prod(axis=1, dtype=float)
            density[np.isnan(density)] = np.nanmean(density)  # a plan to start from need not have weights
            density = np.maximum(density / density.max(), WEIGHTLESS)
        types = np.array([size for size, _ in Counter(map(tuple, sizes.tolist())).most_common(125)])
        room, turns = np.array([whole[x] for x in self.bin_size]), np.array([item.turns for item in self.items])
        return Stream(room, sizes, density, turns, int(sizes.min()), types), unit


def misfit(item: Item, types: Sequence[BinType]) -> str:
    """Why no bin of these types could take the box even if it were alone, if so."""
    weight = item.weight or 0
    if any((each.max_weight is None or weight <= each.max_weight) and each.has_room_for(item) for each in types):
        return ""
    if any(each.has_room_for(item) for each in types):
        return f"{item.where} alone weighs {weight}: raise --max-weight, or the max_weight of --bins"
    could_tip = any(each.has_room_for(item._replace(turns=ANY_WAY)) for each in types)
    advice = "let it tip over (upright = no, and a .csv plan)" if could_tip else "check the units"
    bins = "any of --bins" if len(types) > 1 else f"the bin of {_product(types[0].size)}"
    return f"{item.where}: {_product(item.size)} can never fit {bins}: {advice}, or give a larger bin"


def _product(size: Sequence[Decimal]) -> str:
    return " x ".join(f"{x:f}" for x in size)


def read_orders(
    path: Path,
    bin_size: Sequence[float] | None = None,
    turns: int = UPRIGHT,  # of a box whose row does not say
    only: str | None = None,  # the name of the one order to keep
    renames: Sequence[str] | None = None,  # see `TableReader`
    keep_sums: bool = False,
    may_be_empty: bool = False,
) -> list[Order]:
    """The kind of file is told by how it begins. `bin_size` replaces the file's bins."""
    text = user_text(path, "--items a CSV, BED-BPP or OR-Library file")
    if path.suffix.lower() == ".json" or re.match(r"\s*\{", text):
        found = _read_bed_bpp(path, text)
    elif re.match(r"\s*(\d+\s+){5}\d", text):
        found = _read_or_library(path, text, only)
    else:
        table = TableReader(path, "box", f"quantity upright {BOX_COLUMNS}", renames).read(text, only)
        refuse_totals([] if keep_sums else table.rows)
        found = _orders_in(path, table, turns, only)
    given = (BinType("", tuple(number(side, "a side of --bin") for side in bin_size)),) if bin_size else ()
    orders, total = [], 0
    for order in (order for order in found if only in (None, order.name)):
        require_few(path, total := total + len(order.items))
        orders.append(order._replace(bin_types=given or order.bin_types))
    require(orders or only is None, f"{path} has no --order {only}: give the order_id or the name of one")
    has_boxes = may_be_empty or all(order.items for order in orders)
    require(orders and has_boxes, f"{path} has no boxes, or an order without any")
    return orders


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
            target = _target(str(order.get("properties", {}).get("target")))
            yield Order(name, items, target, units={"length": "mm", "weight": "kg"})
    except UserError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise UserError(f"{path} is not a BED-BPP file of orders, each with an item_sequence ({cause})") from None


def _target(target: str) -> tuple[BinType, ...]:
    """BED-BPP names a kind of pallet, or gives its sides as "x,y,z"."""
    sides = re.fullmatch(",".join(3 * [r"\s*([1-9]\d{0,14}(?:\.\d{1,14})?)\s*"]), target)
    size = sides.groups() if sides else _TARGETS.get(target.lower())
    return (BinType("", tuple(map(Decimal, size))),) if size else ()


def _read_or_library(path: Path, text: str, only: str | None) -> Iterator[Order]:
    """Such a problem has no arrival order, so its boxes are shuffled, always alike."""
    lines = ((at, line.split()) for at, line in enumerate(lines_of(text), 1) if line.strip())

    def take(what: str, *lengths: int) -> tuple[str, list[int]]:
        at, words = next(lines, (None, []))
        origin = f"{path}, line {at}" if at else f"{path}, at its end"
        readable = len(words) in lengths and all(re.fullmatch(r"\d{1,15}", word) for word in words)
        require(readable, f"{origin}: an OR-Library file needs {what} here. A CSV file needs a header")
        return origin, [*map(int, words)]

    for _ in range(take("the number of problems", 1)[1][0]):
        _, (problem, *_) = take("a problem's number", 1, 2)
        origin, room = take("the container's three sides", 3)
        container = BinType("", tuple(number(x, f"{origin}: a side of the container") for x in room))
        items: list[Item] = []
        for _ in range(take("the number of box types", 1)[1][0]):
            origin, (kind, *sides, quantity) = take("a box type's eight whole numbers", 8)
            size = tuple(number(x, f"{origin}, box {problem}/{kind}: a side") for x in sides[::2])
            turns = sum(mask for mask, vertical in zip(STANDING_ON, sides[1::2], strict=True) if vertical)
            require(turns, f"{origin}, box {problem}/{kind} may stand on no side: mark one with 1")
            if only in (None, str(problem)):
                require_few(path, len(items) + quantity)
                items += [Item(f"{problem}/{kind}", size, None, turns, origin)] * quantity
        yield Order(str(problem), [items[i] for i in np.random.RandomState(0).permutation(len(items))], (container,))
    require(next(lines, None) is None, f"{path} holds more problems than its first line says: correct that line")


def _orders_in(path: Path, table: Table, default_turns: int, only: str | None) -> Iterator[Order]:
    has_ids = "order_id" in table.filled
    orders: dict[str, list[Item]] = {}
    total = 0
    for row in table.rows:
        turns = {None: default_turns, True: UPRIGHT, False: ANY_WAY}[row.answer("upright")]
        item, quantity = item_in(row, table, turns), row.whole("quantity")
        name = row.cells["order_id"] if has_ids else path.stem
        require(name, f"{row.where} has no order_id: give every box one")
        require(item.weight is not None or "weight" not in table.filled, f"{row.where}: the weight is empty: give one")
        if quantity != 0 and only in (None, name):
            require_few(path, total := total + (quantity or 1))
            orders.setdefault(name, []).extend([item] * (quantity or 1))
    for name, items in orders.items():
        yield Order(name, items, has_id=has_ids, units=table.units)
    if not orders:
        yield Order(path.stem, [], units=table.units)


def item_in(row: Row, table: Table, turns: int) -> Item:
    is_stackable = row.answer("stackable", needed="stackable" in table.filled)  # an empty cell might mean either
    return Item(
        id=row.id,
        size=row.size(),
        weight=row.amount("weight"),
        turns=turns,
        origin=row.origin,
        max_load=Decimal(0) if is_stackable is False else row.amount("max_load"),
        floor_only=bool(row.answer("floor_only")),
        stop=row.whole("stop"),
    )


def with_bin_types(orders: list[Order], path: Path, renames: Sequence[str], keep_sums: bool) -> list[Order]:
    """The sizes that --bins offers. Where only one of the two files names a unit, it holds for both."""
    text = user_text(path, "--bins a CSV file with the columns id,length,width,height")
    table = TableReader(path, "bin", "max_weight cost quantity", renames).read(text)
    require(1 <= len(table.rows) <= _MAX_BIN_TYPES, f"{path} must list from 1 to {_MAX_BIN_TYPES} bins")
    refuse_totals([] if keep_sums else table.rows, by_sides_alone=False)  # cartons come in sizes that add up
    units = dict(orders[0].units)
    for measure, unit in table.units.items():
        units[measure] = other = units.get(measure) or unit
        fault = f"{path} has its {measure}s in {unit}, and --items in {other}"
        require(unit in ("", other), f"{fault}: give both in one unit")
    types = {}
    for row in table.rows:
        require(row.id not in types, f"{row.where}: an earlier bin has that id: rename one")
        cost = row.number("cost", zero_allowed=True) if "cost" in table.filled else None
        stock = math.inf if (quantity := row.whole("quantity")) is None else quantity
        types[row.id] = BinType(row.id, row.size(), row.amount("max_weight"), cost, stock)
    return [order._replace(bin_types=tuple(types.values()), units=units) for order in orders]
