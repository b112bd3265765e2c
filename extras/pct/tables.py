"""CSV files as spreadsheets save them: any common separator, titles in any case and with units, and exact numbers."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from common.errors import UserError, require

SIDES = ("length", "width", "height")
_LENGTHS = (*SIDES, "x", "y", "z")
_WEIGHTS = ("weight", "max_load", "max_weight")
_SAME_UNIT = {"inch": "in", "inches": "in"}
_ANSWERS = dict.fromkeys(("1", "true", "yes", "y", "x"), True) | dict.fromkeys(("0", "false", "no", "n"), False)


def number(value: object, what: str, zero_allowed: bool = False) -> Decimal:
    """An exact size or weight. A float stands for the decimal that prints as it."""
    text = str(value).strip()
    exact = Decimal(text) if re.fullmatch(r"[-+]?(\d{1,40}\.?\d{0,40}|\.\d{1,40})([eE][-+]?\d\d?)?", text) else None
    if exact is None or exact < 0 or (exact == 0 and not zero_allowed):
        wanted = "a finite number, 0 or more" if zero_allowed else "a finite number above 0"
        raise UserError(f"{what} is {text[:50] or 'empty'}: make it {wanted}")
    return exact


class Row(NamedTuple):
    """An empty cell, like a column that the file lacks, reads as None."""

    origin: str  # the file and the line
    id: str  # by default the row's number
    cells: Mapping[str, str]
    decimal_marks: set[str]  # that the file shows
    noun: str  # what a row stands for

    @property
    def where(self) -> str:
        return f"{self.origin}, {self.noun} {self.id}"

    def number(self, name: str, zero_allowed: bool = False) -> Decimal:
        cell, what = self.cells.get(name, ""), f"{self.where}: the {name}"
        unclear = _may_group_thousands(cell) and self.decimal_marks != {cell[-4]}
        require(not unclear, f"{what} is {cell}, which may or may not mean thousands: write {cell}0 or drop the mark")
        return number(cell.replace(",", "."), what, zero_allowed)

    def amount(self, name: str) -> Decimal | None:
        return self.number(name, zero_allowed=True) if self.cells.get(name) else None

    def size(self) -> tuple[Decimal, ...]:
        return tuple(self.number(side) for side in SIDES)

    def whole(self, name: str) -> int | None:
        cell = self.cells.get(name, "")
        digits = re.fullmatch(r"(\d{1,15})([.,]00?)?", cell)
        advice = "make it a whole number, without a thousands mark"
        require(digits or not cell, f"{self.where}: the {name} is {cell}: {advice}")
        return int(digits[1]) if digits else None

    def answer(self, name: str) -> bool | None:
        cell = self.cells.get(name, "").lower()
        require(not cell or cell in _ANSWERS, f"{self.where}: {name} is {cell}: write yes or no")
        return _ANSWERS.get(cell)


class Table(NamedTuple):
    rows: list[Row]
    notices: tuple[str, ...]
    units: Mapping[str, str]  # of the "sides" and the "weights", where the titles name them

    def require_units(self, path: Path, of_the_boxes: Mapping[str, str]) -> None:
        for what, unit in self.units.items():
            other = of_the_boxes.get(what, unit)
            require(unit == other, f"{path} has its {what} in {unit}, and --items in {other}: give both in one unit")

    def has(self, name: str) -> bool:
        return any(row.cells.get(name) for row in self.rows)


def read_table(path: Path, text: str, noun: str, columns: str, near_misses: Mapping[str, str] = {}) -> Table:
    """The rows under the header that has the three sides, and perhaps an id and these other `columns`.

    `near_misses` maps a column to the words that, in an unknown title, suggest that it was meant.
    """
    known = {name.replace("_", ""): name for name in ("id", *SIDES, *columns.split())}
    lines = io.StringIO(text).readlines()
    try:
        start, separator, titles = _header(path, lines, known)
        names = _columns(f"{path}, line {start + 1}", titles, noun, known, near_misses)
        units = _units(f"{path}, line {start + 1}", titles, known)
        body = list(_body(path, lines, start, separator, names, known))
    except csv.Error as error:
        raise UserError(f"{path} is not a readable CSV file ({error}): check its quotation marks") from None

    numbers = [cells[name] for _, cells in body for name in (*_LENGTHS, *_WEIGHTS, "cost") if name in cells]
    marks = {mark for mark in ".," for cell in numbers if mark in cell and not _may_group_thousands(cell)}
    marks = marks or {{",": ".", ";": ","}.get(separator, "")}
    rows = [
        Row(f"{path}, line {line}", cells.get("id") or str(position), cells, marks, noun)
        for position, (line, cells) in enumerate(body, 1)
    ]
    if rows:
        _refuse_totals(rows, last_line=lines[body[-1][0] - 1])

    unused = dict.fromkeys(
        title.strip() for title, name in zip(titles, names, strict=True) if title.strip() and not name
    )
    notice = f"note: {path} has columns that are not used: {', '.join(map(repr, unused))}"
    return Table(rows, (notice,) if unused else (), units)


def _refuse_totals(rows: list[Row], last_line: str) -> None:
    """In a column other than the id, such a word may be a brand or an order, so there the lengths must add up too."""
    *others, last = rows
    word, problem = r"\b(grand |sub)?(totals?|sum)\b:?", f"{last.origin} looks like a row of totals: delete it"
    require(not re.fullmatch(word, last.id.lower()), f"{problem}, or give the {last.noun} another id")
    if len(others) > 1 and re.search(word, last_line.lower()):
        adds_up = last.number("length") == sum(row.number("length") for row in others)
        require(not adds_up, f"{problem}, or take the word out of it")


def _may_group_thousands(cell: str) -> bool:
    return re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", cell) is not None


def _header(path: Path, lines: list[str], known: Mapping[str, str]) -> tuple[int, str, list[str]]:
    """Its line's index, the separator and the titles."""
    headers: list[tuple[int, str, list[str]]] = []
    for start, line in enumerate(lines[:100]):
        if headers and re.search(r"\d", line):  # so a title that also names the sides gives way to the header
            break
        for separator in ",;\t|":
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            if set(SIDES) <= {_title(cell, known)[0] for cell in cells}:
                headers.append((start, separator, cells))
    require(headers, f"{path} has no header with the columns length, width and height: add one")
    return headers[-1]


_TITLE = re.compile(
    r"(?:(?:box|item|keep)[\s_])?([a-z]+(?:[\s_.-]+(?:load|only|id|weight|type))?)\.?"
    r"(?:\s*[(\[](.*)[)\]]|(?:\s+in\s+|[\s_/]+)(mm|cm|m|in|inch|inches|ft|g|kgs?|lbs?))?"
)


def _title(cell: str, known: Mapping[str, str]) -> tuple[str, str]:
    """The column and the unit that a title such as "Length (mm)" or "Max. load in kg" names."""
    parts = _TITLE.fullmatch(cell.strip().lower())
    if parts is None:
        return "", ""
    word = re.sub(r"[^a-z]", "", parts[1])
    return known.get("quantity" if word == "qty" else word, ""), parts[2] or parts[3] or ""


def _columns(
    header: str, cells: list[str], noun: str, known: Mapping[str, str], near_misses: Mapping[str, str]
) -> list[str]:
    """The name of each column, or "" for one that is not used."""
    names = [_title(cell, known)[0] for cell in cells]
    for name, count in Counter(filter(None, names)).items():
        require(count == 1, f"{header}: there are {count} columns named {name}: keep one")
    for name, words in near_misses.items():
        for cell in cells:
            unclear = name not in names and re.search(rf"(?<![a-z])({words})(?![a-z])", cell.lower())
            require(
                not unclear,
                f"{header}: if the column {cell} is each {noun}'s {name}, call it {name}; if not, delete it",
            )
    return names


def _units(header: str, cells: list[str], known: Mapping[str, str]) -> dict[str, str]:
    titles, found = [_title(cell, known) for cell in cells], {}
    for what, group in (("sides", _LENGTHS), ("weights", _WEIGHTS)):
        units = {_SAME_UNIT.get(unit, unit).removesuffix("s") for name, unit in titles if name in group and unit}
        require(len(units) <= 1, f"{header}: the {what} are in different units: give them all in one")
        if units:
            found[what] = units.pop()
    return found


def _body(
    path: Path, lines: list[str], start: int, separator: str, names: list[str], known: Mapping[str, str]
) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row that is not empty, with its line number."""
    reader = csv.reader(lines[start + 1 :], delimiter=separator, skipinitialspace=True, strict=True)
    for cells in reader:
        line, cells = start + 1 + reader.line_num, [cell.strip() for cell in cells]
        surplus = any(cells[len(names) :])
        require(
            not surplus, f"{path}, line {line} has more cells than the header: quote any that holds a {separator!r}"
        )
        if any(cells) and [_title(cell, known)[0] for cell in cells] != names:  # nor the header again
            yield line, dict(zip(names, cells + [""] * len(names), strict=False))
