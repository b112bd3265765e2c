"""A plan read back from its CSV file, so that loading can go on from it."""

from pathlib import Path

import numpy as np

from common.errors import require
from common.files import read_text, spreadsheet_text
from envs.packing.streams import MAX_BOXES
from extras.pct.orders import Item, Order, item_in
from extras.pct.tables import Table, read_table

_COLUMNS = "bin x y z bin_type order_id weight max_load floor_only stop"
_AS_IT_LIES = 1  # the one orientation in which length, width and height lie along x, y and z


def with_initial_load(order: Order, path: Path) -> Order:
    """The order after the boxes of the plan, whose bins are numbered from 0 again."""
    require(path.is_file(), f"there is no file {path}: give --start-from a .csv plan")
    table = read_table(path, read_text(path, save_as="CSV UTF-8"), "box", _COLUMNS)
    table.require_units(path, order.units)
    require(len(_names_in(table, "bin_type")) <= 1, f"{path} has bins of several types: keep only its last bin")
    order_ids = _names_in(table, "order_id")
    is_one_order = len(order_ids | ({order.name} if order.has_id else set())) <= 1
    require(is_one_order, f"{path} holds another order, and orders never share a bin: keep only this order's rows")
    if order_ids:
        order = order._replace(name=order_ids.pop(), has_id=True)
    require(len(table.rows) <= MAX_BOXES, f"{path} has more than the limit of {MAX_BOXES:,} boxes: keep its last bin")
    numbers = [row.whole("bin") or 0 for row in table.rows]
    renumbered = {number: index for index, number in enumerate(sorted(set(numbers)))}

    bins: list[list[Item]] = [[] for _ in renumbered]
    for row, number in zip(table.rows, numbers, strict=True):
        require({"x", "y", "z"} <= set(row.cells), f"{path} is not a plan: it needs the columns x, y and z")
        x, y, z = (row.number(axis, zero_allowed=True) for axis in "xyz")
        item = item_in(row, is_weighed=bool(row.cells.get("weight")))
        bins[renumbered[number]].append(
            item._replace(id=_unguarded(row.id), turns=_AS_IT_LIES, loaded_at=(renumbered[number], x, y, z))
        )
    loaded = [item for items in bins for item in _from_the_floor_up(items)]
    notices = order.notices + table.notices
    if any(item.weight for item in order.items) and any(item.weight is None for item in loaded):
        notices += (f"note: {path} has boxes without a weight, which are taken to be of the order's mean density",)
    return order._replace(items=loaded + order.items, notices=notices)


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
