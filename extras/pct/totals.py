"""Rows of totals and subtotals, known by their numbers wherever they stand and whatever they are called."""

import re

import numpy as np

from common.errors import require
from extras.pct.tables import Row

_ROUNDING = 1e-3  # by which a spreadsheet's sum may differ from that of the numbers that it shows
_LABEL = r"(grand |sub-?|zwischen)?(totals?|totale|totaal|sum|summe|suma|somme|gesamt):?"
_REFUSAL = "looks like a row of totals: delete it, and any others. If it is no such row, give eval --keep-sums"


def refuse_totals(rows: list[Row], by_sides_alone: bool = True) -> None:
    for i, row in enumerate(rows):  # numbers cannot tell the total of one row from a second box
        is_unnamed_copy = i > 0 and rows[i - 1].cells != row.cells == {**rows[i - 1].cells, "id": ""}
        require(not (is_unnamed_copy or re.fullmatch(_LABEL, row.id.lower())), f"{row.origin} {_REFUSAL}")
    if len(rows) < 3:
        return
    # A plan has no quantity, and its corners take that part.
    counts = (row.whole("quantity") or sum(row.amount(axis) or 0 for axis in "xyz") or None for row in rows)
    values = np.array([[*row.size(), n, row.amount("weight")] for row, n in zip(rows, counts, strict=True)], float)
    values = np.column_stack([values, values[:, 3] * values[:, 4]])  # the weight of all the row's boxes
    order_ids = np.array([row.cells.get("order_id", "") for row in rows], object)
    is_sum = _adds_up(values, np.nansum(values, axis=0) - values, by_sides_alone, is_grand=by_sides_alone)
    is_sum |= _sums_rows_above(values, order_ids, by_sides_alone)
    is_sum |= _sums_rows_above(values[::-1], order_ids[::-1], by_sides_alone)[::-1]
    require(not is_sum.any(), f"{rows[is_sum.argmax()].origin} {_REFUSAL}")


def _sums_rows_above(values: np.ndarray, order_ids: np.ndarray, by_sides_alone: bool) -> np.ndarray:
    """Small sides often add up by chance, so alone they count only if those rows go back to the start of an order."""
    above = np.nancumsum(values, axis=0) - np.nan_to_num(values)
    first = np.searchsorted(above[:, 0], above[:, 0] - values[:, 0] * (1 + _ROUNDING))
    starts_order = (first == 0) | (order_ids[first] != order_ids[first - 1])
    is_several = np.arange(len(values)) - first > 1
    return is_several & _adds_up(values, above - above[first], by_sides_alone & starts_order)


def _adds_up(values: np.ndarray, sums: np.ndarray, by_sides: np.ndarray | bool, is_grand: bool = False) -> np.ndarray:
    """The sides do, and the quantity or else the weight. In a grand total, the quantity and the weight are enough."""
    is_equal = np.isclose(values[:, [0, 1, 2, 3, 4, 4]], sums, rtol=_ROUNDING, atol=0)
    sides, quantity, weight = is_equal[:, :3].all(axis=1), is_equal[:, 3], is_equal[:, 4:].any(axis=1)
    has_quantity, has_weight = (values[:, 3:5] > 0).T
    is_confirmed = np.where(has_quantity, quantity, np.where(has_weight, weight, by_sides))
    return (sides & is_confirmed) | (is_grand & has_weight & weight & quantity)
