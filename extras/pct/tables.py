"""CSV files as spreadsheets save them: any common separator, titles in any case and with units, and exact numbers."""

import csv
import re
import shlex
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from common.errors import UserError, require
from common.files import read_text
from common.messages import say
from envs.packing.streams import MAX_BOXES

SIDES = ("length", "width", "height")
MEASURES = dict.fromkeys((*SIDES, *"xyz"), "length") | dict.fromkeys(("weight", "max_load", "max_weight"), "weight")
UNITS = {  # in mm, and in kg
    "length": {"mm": "1", "cm": "10", "dm": "100", "m": "1000", "in": "25.4", "ft": "304.8"},
    "weight": {"g": "0.001", "kg": "1", "t": "1000", "oz": "0.028349523125", "lb": "0.45359237"},
}
_SPELLINGS = {"millimeter": "mm", "centimeter": "cm", "meter": "m", "inch": "in", "inche": "in", '"': "in"}
_SPELLINGS |= {"feet": "ft", "gram": "g", "kilogram": "kg", "tonne": "t", "ounce": "oz", "pound": "lb"}
_TITLE = r"(.*?)(?: ?[(\[\uff08](?:in )?(.*)[)\]\uff09]|(?: in |[ _/,]+)([mcd]?m|in|inch|inches|ft|g|kgs?|t|oz|lbs?))?"
_ANSWERS = dict.fromkeys(("1", "true", "yes", "y", "x"), True) | dict.fromkeys(("0", "false", "no", "n"), False)
_REMARK = "item|product|article|(box|item|product|article)?(description|name|sku|ean|note|comment|remark|colou?r)s?"
_HINTS = {  # words by which an unknown title suggests a column
    "quantity": "quantity|qty|count|pcs|pieces|amount|cases|cartons|stock",
    "weight": "weight|mass",
    "upright": "upright",
    "order_id": "order|shipment|customer",
    "stackable": "stackable|stacking|stack",
    "max_weight": "weight|payload|load",
    "cost": "cost|price",
}


def user_text(path: Path, wanted: str) -> str:
    require(path.is_file(), f"there is no file {path}: give {wanted}")
    require(not re.match(r"\.(xls|ods|numbers)", path.suffix.lower()), f"{path} is a workbook: save it as CSV UTF-8")
    return read_text(path, save_as="CSV UTF-8", if_too_large=": split it")


def lines_of(text: str) -> Iterator[str]:
    return (line[0] for line in re.finditer(r".*\n|.+", text))


def number(value: object, what: str, zero_allowed: bool = False) -> Decimal:
    """An exact size or weight. A float stands for the decimal that prints as it."""
    text = str(value).strip()
    exact = Decimal(text) if re.fullmatch(r"[-+]?(\d{1,40}\.?\d{0,40}|\.\d{1,40})([eE][-+]?\d\d?)?", text) else None
    if exact is None or exact < 0 or (exact == 0 and not zero_allowed):
        wanted = "a finite number, 0 or more" if zero_allowed else "a finite number above 0"
        raise UserError(f"{what} is {text[:50] or 'empty'}: make it {wanted}")
    return exact


def _may_group_thousands(cell: str) -> bool:
    return re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", cell) is not None


class Row(NamedTuple):
    """An empty cell, like a column that the file lacks, reads as None."""

    origin: str  # the file and the line
    id: str  # by default the row's number
    where: str  # both, for messages
    cells: Mapping[str, str]
    decimal_marks: set[str]  # that the file shows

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

    def answer(self, name: str, needed: bool = False) -> bool | None:
        cell = self.cells.get(name, "").lower()
        require(cell in _ANSWERS or not (cell or needed), f"{self.where}: {name} is {cell or 'empty'}: write yes or no")
        return _ANSWERS.get(cell)


class Table(NamedTuple):
    rows: list[Row]
    filled: set[str]  # the columns that are not empty
    units: dict[str, str]  # of the "length" and the "weight", if it has any: empty where no title names one


class TableReader:
    """Reads the rows under the header that has the three sides, and perhaps an id and these other `columns`.

    `renames` are the words of --columns. Training has no such flag, and gives None.
    """

    def __init__(self, path: Path, noun: str, columns: str, renames: Sequence[str] | None) -> None:
        self._path, self._noun, self._is_training = path, noun, renames is None
        self._flag = "--bin-columns" if noun == "bin" else "--columns"
        self._known = {name.replace("_", ""): name for name in ("id", *SIDES, *columns.split(), "ignore")}
        self._choices = ", ".join(self._known.values())
        pairs = (word.rpartition("=") for word in renames or ())
        self._renames = {" ".join(title.lower().split()): name for title, _, name in pairs}

    def read(self, text: str, only: str | None = None) -> Table:
        """Only the rows of the order `only`, if one is given, count towards the limit."""
        try:
            end, separator, titles = self._header(list(islice(lines_of(text), 100)))
            header, names = f"{self._path}, line {end}", [self._column(title)[0] for title in titles]
            body = dict(self._body(text, end, separator, titles, only))
        except csv.Error as error:
            raise UserError(f"{self._path} is not a readable CSV file ({error}): check its quotation marks") from None
        for name, count in Counter(names).items():
            require(count == 1 or name in ("", "ignore"), f"{header}: there are {count} columns named {name}: keep one")
        columns = [[cells[i] for cells in body.values()] for i in range(len(titles))]
        filled = {name: cells for name, cells in zip(names, columns, strict=True) if any(cells)}

        numbers = [cell for name in (*MEASURES, "cost") for cell in filled.get(name, ())]
        marks = {mark for mark in ".," for cell in numbers if mark in cell and not _may_group_thousands(cell)}
        if separator == "," and not marks:
            marks = {"."}
        rows = []
        for position, (line, cells) in enumerate(body.items(), 1):
            origin, by_name = f"{self._path}, line {line}", dict(zip(names, cells, strict=True))
            row_id = by_name.get("id") or str(position)
            rows.append(Row(origin, row_id, f"{origin}, {self._noun} {row_id}", by_name, marks))

        unnamed = {MEASURES[name]: "" for name in filled if name in MEASURES}
        table = Table(rows, set(filled), unnamed | self._units(header, titles))
        unknown = [(title, cells) for title, name, cells in zip(titles, names, columns, strict=True) if not name]
        self._refuse_unclear(header, table, [(title, cells) for title, cells in unknown if any(cells)])
        return table

    def _parse(self, title: str) -> tuple[str, str]:
        """The column and the unit that a title such as "Length (mm)" or "Max. load in kg" names."""
        word, bracket, suffix = re.fullmatch(_TITLE, title[:200]).groups("")  # type: ignore[union-attr]
        word = re.sub(r"^(box|item|keep)[ _]|[ _.-]", "", word)
        unit = (bracket or suffix).strip(" .").removesuffix("s").replace("metre", "meter")
        return self._known.get("quantity" if word == "qty" else word, ""), _SPELLINGS.get(unit, unit)

    def _column(self, title: str) -> tuple[str, str]:
        """As `_parse`, after the renaming. A title keeps its unit unless its new name has one."""
        title = " ".join(title.lower().split())
        name, unit = self._parse(title)
        if title not in self._renames:
            return name, unit
        name, new_unit = self._parse(self._renames[title].strip().lower())
        require(name, f"{self._flag}: {self._renames[title]!r} is no column: choose from {self._choices}")
        return name, new_unit or (unit if any(unit in each for each in UNITS.values()) else "")

    def _is_header(self, cells: list[str]) -> bool:
        return set(SIDES) <= {self._column(cell)[0] for cell in cells}

    def _header(self, lines: list[str]) -> tuple[int, str, list[str]]:
        """Its last line's number, since a title may be wrapped in its cell; the separator; and the titles."""
        header: tuple[int, str, list[str]] = 0, "", []
        for start, line in enumerate(lines):
            if start < header[0]:
                continue
            if header[0] and re.search(r"\d", line):  # so a heading that also names the sides gives way to the header
                break
            for separator in ",;\t|":
                reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True)
                if self._is_header(cells := next(reader)):
                    header = start + reader.line_num, separator, [" ".join(cell.split()) for cell in cells]
        advice = f"add one, or say which they are, as in {self._flag} L=length W=width H=height"
        require(header[0], f"{self._path} has no header with the columns length, width and height: {advice}")
        return header

    def _body(
        self, text: str, end: int, separator: str, titles: list[str], only: str | None
    ) -> Iterator[tuple[int, list[str]]]:
        """Each row that is not empty, with its line number. Past the limit, those of other orders are not kept."""
        columns = [self._column(title) for title in titles]
        index = {name: i for i, (name, _) in enumerate(columns)}
        reader = csv.reader(islice(lines_of(text), end, None), delimiter=separator, skipinitialspace=True, strict=True)
        count = 0
        for cells in filter(any, ([cell.strip() for cell in cells] for cells in reader)):
            line = end + reader.line_num
            fault = f"has more cells than the header: quote any that holds a {separator!r}"
            require(not any(cells[len(titles) :]), f"{self._path}, line {line} {fault}")
            cells = (cells + [""] * len(titles))[: len(titles)]
            if not cells[index["length"]][:1].isdigit() and self._is_header(cells):
                fault = f"is a second header, with other columns or units than line {end}: give all rows the same"
                require([self._column(cell) for cell in cells] == columns, f"{self._path}, line {line} {fault}")
                continue
            is_wanted = only is None or "order_id" not in index or cells[index["order_id"]] == only
            require_few(self._path, count := count + is_wanted)
            if is_wanted or line <= MAX_BOXES:
                yield line, cells

    def _units(self, header: str, titles: list[str]) -> dict[str, str]:
        units: dict[str, str] = {}
        for title in titles:
            name, unit = self._column(title)
            if unit and (measure := MEASURES.get(name)):
                fault = f"the bracket of {title!r} is no unit of {measure} ({', '.join(UNITS[measure])})"
                advice = f"If that is the {name} of one {self._noun}, add {self._flag} {shlex.quote(f'{title}={name}')}"
                require(unit in UNITS[measure], f"{header}: {fault}. {advice}")
                is_same = units.setdefault(measure, unit) == unit
                require(is_same, f"{header}: the {measure}s are in different units: give them all in one")
        return units

    def _refuse_unclear(self, header: str, table: Table, unknown: list[tuple[str, list[str]]]) -> None:
        """An unknown column may hold a count, a rule or an order, unless it is plainly free text."""
        unclear = {}
        for title, cells in unknown:
            words = set(re.findall("[a-z]+", title.lower()))
            lacking = (name for name in _HINTS if name in self._known.values() and name not in table.filled)
            guess = next((name for name in lacking if words.intersection(_HINTS[name].split("|"))), "")
            if self._is_training:
                is_unclear = guess in ("quantity", "weight", "upright")
            else:
                is_unclear = bool(guess) or not _is_free_text(title, cells, table.rows)
            if is_unclear:
                unclear[title] = guess if guess and not words & {"total", "per"} else "ignore"
        if unclear:
            flag = shlex.join([self._flag, *map("=".join, (self._renames | unclear).items())])
            raise UserError(
                f"{header}: these columns may hold a count, a rule or an order: {', '.join(map(repr, unclear))}. "
                f"Rename them, or tell eval what each is ({self._choices}). Check this guess, and add it:\n{flag}"
            )
        if unknown and not self._is_training:
            say(f"note: {self._path} has columns that are not used: {', '.join(repr(title) for title, _ in unknown)}")


def _is_free_text(title: str, cells: list[str], rows: list[Row]) -> bool:
    """By its title; or it has phrases, another for each id; or it is the index that pandas writes."""
    words = [sum(word.isalpha() and len(word) > 2 for word in cell.split()) for cell in cells]
    has_marks = min(words) == 0 or any(cell.lower() in _ANSWERS for cell in cells)
    is_prose = max(words) > 1 and not has_marks and len(set(cells)) >= len({row.id for row in rows})
    is_index = not title and cells == [str(i) for i in range(len(cells))]
    return is_prose or is_index or bool(re.fullmatch(_REMARK, re.sub("[ _]", "", title.lower())))


def require_few(path: Path, count: int) -> None:
    require(count <= MAX_BOXES, f"{path} has more than the limit of {MAX_BOXES:,} boxes: split it, or pick one --order")
