"""A plan read back from its CSV file, so that loading can go on from it."""

from pathlib import Path

import numpy as np

from common.errors import require
from common.files import spreadsheet_text
from common.messages import say
from extras.pct.orders import BOX_COLUMNS, Item, Order, item_in
from extras.pct.tables import Table, TableReader, user_text
from extras.pct.totals import refuse_totals

_AS_IT_LIES = 1  # the one orientation in which length, width and height lie along x, y and z


def with_initial_load(order: Order, path: Path, renames: tuple[str, ...], keep_sums: bool) -> Order:
    """The order after the boxes of the plan, whose bins are numbered from 0 again."""
    text = user_text(path, "--start-from a .csv plan")
    table = TableReader(path, "box", f"bin x y z bin_type {BOX_COLUMNS}", renames).read(text)
    require(table.rows or order.items, f"neither {path} nor --items has a box")
    require(not table.rows or {*"xyz"} <= table.filled, f"{path} is not a plan: it needs the columns x, y and z")
    refuse_totals([] if keep_sums else table.rows, by_sides_alone=False)
    for measure, unit in table.units.items():  # not converted: --bin and --max-weight could then be in either unit
        other = order.units.get(measure, unit)
        fault = f"{path} has its {measure}s in {unit or 'no named unit'}, and --items in {other or 'no named unit'}"
        advice = f"give both in one unit, and name it in a title, as in '{measure} ({other or unit})'"
        require(unit == other, f"{fault}: {advice}")
    type_ids, order_ids = _names_in(table, "bin_type"), _names_in(table, "order_id")
    require(len(type_ids) <= 1, f"{path} has bins of several types: keep only its last bin")
    is_one_order = len(order_ids | ({order.name} if order.has_id else set())) <= 1
    require(is_one_order, f"{path} holds another order, and orders never share a bin: keep only this order's rows")
    order = order._replace(name=order_ids.pop(), has_id=True) if order_ids else order
    types = tuple(each._replace(id="".join(type_ids)) for each in order.bin_types)

    index_of = {number: i for i, number in enumerate(sorted({row.whole("bin") or 0 for row in table.rows}))}
    bins: list[list[Item]] = [[] for _ in index_of]
    for row in table.rows:
        index, (x, y, z) = index_of[row.whole("bin") or 0], (row.number(axis, zero_allowed=True) for axis in "xyz")
        bins[index].append(item_in(row, table, _AS_IT_LIES)._replace(id=_unguarded(row.id), loaded_at=(index, x, y, z)))
    loaded = [item for items in bins for item in _from_the_floor_up(items)]
    if any(item.weight for item in order.items) and any(item.weight is None for item in loaded):
        say(f"note: {path} has boxes without a weight, which are taken to be of the order's mean density")
    return order._replace(items=loaded + order.items, bin_types=types, units={**order.units, **table.units})


def _unguarded(cell: str) -> str:
    """Undo `spreadsheet_text`."""
    return cell[1:] if spreadsheet_text(cell[1:]) == cell else cell


def _names_in(table: Table, column: str) -> set[str]:
    return {_unguarded(row.cells[column]) for row in table.rows if row.cells.get(column)}


def _from_the_floor_up(items: list[Item]) -> list[Item]:
    """A plan that was sorted in a spreadsheet no longer has its boxes in placing order."""
    low = np.array([item.loaded_at[1:] for item in items if item.loaded_at], float)
    high = low + np.array([item.size for item in items], float) * (1 - 1e-9)
    for i in range(len(items)):
        lies_over = (low[:i, :2] < high[i, :2]).all(1) & (low[i, :2] < high[:i, :2]).all(1) & (low[:i, 2] > low[i, 2])
        if lies_over.any():
            return [items[j] for j in np.argsort(low[:, 2], kind="stable")]
    return items
