"""Plans written to files, in the user's units."""

import csv
import itertools
import json
from collections.abc import Container, Iterator, Sequence
from decimal import Decimal, localcontext
from pathlib import Path
from typing import Any, TextIO

from common.files import replacing, spreadsheet_text
from common.messages import say
from envs.packing.episodes import Packed
from extras.pct.orders import Item
from extras.pct.planner.plans import Plan
from extras.pct.tables import MEASURES, SIDES, UNITS


def _rows(plan: Plan, packed: Packed) -> Iterator[tuple[Item, list[Decimal]]]:
    for index, placement in zip(packed.item, packed.placements.tolist(), strict=True):
        with localcontext(prec=200):  # exact, since the unit is a decimal
            lengths = [Decimal(x * plan.unit.numerator) / plan.unit.denominator for x in placement]
        yield plan.order.items[index], lengths


def write_plans(path: Path, plans: Sequence[Plan]) -> None:
    """As BED-BPP's JSON if the suffix is .json, else as CSV."""
    with replacing(path) as scratch, scratch.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        if path.suffix.lower() == ".json":
            json.dump(_bed_bpp(plans), file, indent=1, default=lambda x: int(x) if x == int(x) else float(x))
        else:
            _write_csv(file, plans)


def _write_csv(file: TextIO, plans: Sequence[Plan]) -> None:
    """Further columns carry what --start-from must keep to."""
    orders = [plan.order for plan in plans]
    has_limits = any(order.has_limits for order in orders)
    is_weighed = any(item.weight is not None for order in orders for item in order.items)
    titles = ["id", "bin", "x", "y", "z", "length", "width", "height"]
    titles += ["bin_type"] * any(each.id for order in orders for each in order.bin_types)
    titles += ["order_id"] * any(order.has_id for order in orders)
    titles += ["weight"] * (has_limits or is_weighed)
    titles += ["max_load", "floor_only", "stop"] * has_limits

    plain = csv.writer(file, lineterminator="\n")
    quoted = csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_ALL)
    units = [orders[0].units.get(MEASURES.get(title, "")) for title in titles]
    plain.writerow(f"{title} ({unit})" if unit else title for title, unit in zip(titles, units, strict=True))
    bins = ((plan, *each) for plan in plans for each in zip(plan.bins(), plan.bin_types, strict=True))
    for number, (plan, packed, bin_type) in enumerate(bins):
        for item, lengths in _rows(plan, packed):
            texts = dict(id=item.id, bin_type=bin_type.id, order_id=plan.order.name if plan.order.has_id else "")
            amounts = dict(zip(titles[2:8], lengths, strict=True), weight=item.weight, max_load=item.max_load)
            cells: dict[str, Any] = dict(bin=number, floor_only="yes" if item.floor_only else "no", stop=item.stop)
            cells |= {title: spreadsheet_text(text) for title, text in texts.items()}
            cells |= {title: "" if amount is None else f"{amount:f}" for title, amount in amounts.items()}
            # Readers also split at a carriage return, a tab or a semicolon, which `plain` would leave unquoted.
            text = "".join(texts.values())
            (plain if text.isprintable() and ";" not in text else quoted).writerow(cells[title] for title in titles)


def _bin_names(order: str, taken: Container[str]) -> Iterator[str]:
    """BED-BPP's format knows one bin per order, so further bins are named order/1, order/2 and so on."""
    yield order
    for name in (f"{order}/{number}" for number in itertools.count(1)):
        if name in taken:
            say(f"{name} is an order of its own, so the plan's names for the bins of {order} skip that number.")
        else:
            yield name


def _bed_bpp(plans: Sequence[Plan]) -> dict[str, list[dict[str, Any]]]:
    """Numbers whose unit is not named are taken to be in the format's own, mm and kg."""
    mm, kg = (Decimal(sizes.get(plans[0].order.units.get(measure, ""), 1)) for measure, sizes in UNITS.items())
    taken = {plan.order.name for plan in plans}
    result: dict[str, list[dict[str, Any]]] = {}
    for plan in plans:
        names = _bin_names(plan.order.name, taken)
        for packed, bin_type, name in zip(plan.bins(), plan.bin_types, names, strict=False):
            actions = result[name] = []
            for index, (item, lengths) in zip(packed.item.tolist(), _rows(plan, packed), strict=True):
                sides = {f"{side}/mm": length * mm for side, length in zip(SIDES, item.size, strict=True)}
                made_up = {"article": item.id, "id": item.id, **sides, "weight/kg": item.weight and item.weight * kg}
                record, turned = item.record or {**made_up, "sequence": index + 1}, lengths[3] != item.size[0]
                action = {"item": record, "flb_coordinates": [x * mm for x in lengths[:3]], "orientation": int(turned)}
                actions.append(action | ({"bin_type": bin_type.id} if bin_type.id else {}))
    return result
