"""Reading instances: MovingAI's maps and scenarios, and fixed sets in JSON lines."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PureWindowsPath

import numpy as np

from common.errors import UserError, require
from common.files import read_text
from envs.mapf.instances import MAX_SIDE, Instance, check_size, components

_FREE, _BLOCKED = ".GS", "@OTW"
_SIZE_LINE = re.compile(r"(height|width)[\s:=,;]+(\d{1,9})[\s,;]*", re.IGNORECASE)
_NUMBERS = re.compile(r"(-?\d{1,9}(\.0*)? ){6}[-+\d.,e]+", re.IGNORECASE)
_BROKEN_ROW = re.compile(r"^\d+[\s,;|]\S*\.map|([\s,;|]-?\d+){3}", re.IGNORECASE)
_ROW = "bucket, map, width, height, start x, start y, goal x, goal y and length"
_SWAPPED = ". Its x and y look swapped: x is the column and y the row, from 0 at the top left"


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not empty, without the space around them."""
    require(path.is_file(), f"there is no file at {path}")
    lines = read_text(path).split("\n")
    return ((number, line.strip()) for number, line in enumerate(lines, 1) if line.strip(" \t,;"))


def read_map(path: Path) -> np.ndarray:
    """The walls of a .map file, [H, W]."""
    lines, sizes = numbered_lines(path), {}
    for _, line in lines:
        if match := _SIZE_LINE.fullmatch(line):
            sizes[match[1].lower()] = int(match[2])
        elif line.lower() == "map" and sizes:
            break
    else:
        raise UserError(f"{path} is not a MovingAI map: it must have the lines `height H`, `width W` and `map`")
    require(len(sizes) == 2, f"{path} lacks its `{'width' if 'height' in sizes else 'height'}` line")
    rows, height, width = [(f"{path}, line {number}", row) for number, row in lines], sizes["height"], sizes["width"]
    require(
        1 <= min(height, width) <= max(height, width) <= MAX_SIDE, f"{path}: the limit is 1 to {MAX_SIDE} cells a side"
    )
    if height != width and len(rows) == width and len(rows[0][1]) == height:
        raise UserError(f"{rows[0][0]}: {width} rows of {height} cells begin here, so height and width look swapped")
    walls = _parse_rows(rows[:height], width)
    last = rows[-1][0] if rows else path
    require(len(rows) >= height, f"{last}: the map ends after {len(rows)} rows, but its height is {height}")
    if len(rows) > height:
        raise UserError(f"{rows[height][0]}: the map has more rows than its height of {height}")
    return walls


def _parse_rows(rows: Sequence[tuple[str, str]], width: int) -> np.ndarray:
    for place, row in rows:
        if unknown := re.search(f"[^{_FREE}{_BLOCKED}]", row, re.IGNORECASE | re.ASCII):
            raise UserError(f"{place}: unknown cell {unknown[0]!r}; free cells are {_FREE} and walls are {_BLOCKED}")
        require(len(row) == width, f"{place}: the row has {len(row)} cells, but the map's width is {width}")
    cells = np.frombuffer("".join(row for _, row in rows).upper().encode(), np.uint8)
    return np.isin(cells, list(_BLOCKED.encode())).reshape(len(rows), width)


def read_scenario(path: Path, walls: np.ndarray, num_agents: int | None = None, map_name: str = "") -> Instance:
    """The first rows of a .scen file, or all of them. Given the name of the map's file, they must name no other."""
    lines, names, table = _scenario_rows(path, num_agents)
    require(lines, f"{path} has no agents: a row is {_ROW}")
    count = len(lines) if num_agents is None else num_agents
    require(count <= len(lines), f"{path}, line {lines[-1]}: it ends after {len(lines)} agents; lower --num-agents")
    check_size(walls.shape, count)
    for line, name, (width, height) in zip(lines, names, table[:count, :2].tolist(), strict=False):
        require(
            (height, width) in (walls.shape, (0, 0)),
            f"{path}, line {line}: it is for a map {width} wide and {height} high, but this one is {walls.shape[1]} "
            f"wide and {walls.shape[0]} high{_SWAPPED if (width, height) == walls.shape else ''}",
        )
        require(
            not map_name or _words_of(name) in (_words_of(map_name), []),
            f"{path}, line {line}: it is for the map {name}, not {map_name}. Give that map, or --renamed-map "
            "if this is the same one",
        )
    points = table[:, 2:].reshape(-1, 2, 2)[..., ::-1]  # [rows, start or goal, row or col]
    swapped = _look_swapped(walls, points)
    points = points if swapped else points[:count]  # swapped rows may be on free cells by chance, so check them all
    instance = Instance(walls, points[:, 0], points[:, 1])
    if fault := _first_fault(instance, [f"line {line}" for line in lines]):
        raise UserError(f"{path}, {fault}{_SWAPPED if swapped else ''}")
    return instance


def _words_of(map_name: str) -> list[str]:
    """What tells one map's name from another's: not its folder, letter case, punctuation or ending."""
    return re.findall(r"\w+", PureWindowsPath(map_name.lower()).name.removesuffix(".txt").removesuffix(".map"))


def _scenario_rows(path: Path, needed: int | None) -> tuple[list[int], list[str], np.ndarray]:
    """The line numbers, the maps' names, and rows of width, height, start x and y, goal x and y."""
    lines: list[int] = []
    names, rows = [], []
    for number, line in numbered_lines(path):
        text = line.replace('"', "")
        if text.lower().startswith(("version", "#")):
            continue
        splits = ([field for field in re.split(between, text) if field] for between in (r"[\s;|]+", r"[\s,]+"))
        fields = next((each for each in splits if len(each) >= 8 and _NUMBERS.fullmatch(" ".join(each[-7:]))), None)
        if fields:  # counted from the end, since the map's name may hold anything
            lines.append(number)
            has_bucket = re.fullmatch(r"[-\d.,]+", fields[0]) is not None
            names.append(" ".join(fields[has_bucket:-7]))
            rows.append([int(float(field)) for field in fields[-7:-1]])
        elif lines or _BROKEN_ROW.search(text):  # else a title, or the columns' names
            require(needed is not None and len(lines) >= needed, f"{path}, line {number}: expected {_ROW}")
    return lines, names, np.array(rows, np.int64).reshape(-1, 6)


def _look_swapped(walls: np.ndarray, points: np.ndarray) -> bool:
    """Whether swapping would mend most of the points that are not on free cells, and spoil few others."""
    misplaced, if_swapped = ((~_on_free_cells(walls, each)).sum() for each in (points, points[..., ::-1]))
    return bool(4 * if_swapped < misplaced)


def _on_free_cells(walls: np.ndarray, points: np.ndarray) -> np.ndarray:
    inside = ((points >= 0) & (points < walls.shape)).all(-1)
    return inside & ~walls[points[..., 0] * inside, points[..., 1] * inside]


def _first_fault(instance: Instance, names: Sequence[str], as_xy: bool = True) -> str | None:
    region, (height, width) = components(instance.walls), instance.walls.shape
    used: dict[tuple[str, int, int], str] = {}
    for name, start, goal in zip(names, instance.starts.tolist(), instance.goals.tolist(), strict=False):
        for kind, (row, col) in (("start", start), ("goal", goal)):
            subject = f"{name}: the {kind} " + (f"(x {col}, y {row})" if as_xy else f"(row {row}, col {col})")
            if not (0 <= row < height and 0 <= col < width):
                return f"{subject} is off the map, which is {width} wide and {height} high"
            if instance.walls[row, col]:
                return f"{subject} is on a wall"
            if used.setdefault((kind, row, col), name) != name:
                return f"{subject} is a duplicate of that of {used[kind, row, col]}"
        if region[tuple(start)] != region[tuple(goal)]:
            return f"{subject} is unreachable from its start"
    return None


def read_instances(path: Path, num_agents: int | None = None) -> list[Instance]:
    """Lines of JSON with `grid` (rows of text), and `starts` and `goals` as [row, col]. Takes the first agents."""
    instances = [_parse_instance(f"{path}, line {number}", line, num_agents) for number, line in numbered_lines(path)]
    require(instances, f"{path} has no instances")
    require(len({len(each.starts) for each in instances}) == 1, f"{path} mixes numbers of agents: give --num-agents")
    return instances


def _parse_instance(place: str, line: str, num_agents: int | None) -> Instance:
    expected = (
        f"{place}: expected a JSON object with `grid` (rows of text) and as many `starts` as `goals` ([row, col])"
    )
    try:
        fields = {name.lower(): value for name, value in json.loads(line).items()}
        grid = fields["grid"].split() if isinstance(fields["grid"], str) else [row.strip() for row in fields["grid"]]
        points, width = np.array([fields["starts"], fields["goals"]], float), len(grid[0])
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
        raise UserError(expected) from None
    require(points.ndim == 3 and points.shape[2] == 2, expected)
    require((abs(points) < 1e9).all() and not (points % 1).any(), f"{place}: starts and goals must be whole numbers")
    points = points.astype(np.int64)
    require(1 <= width <= MAX_SIDE and len(grid) <= MAX_SIDE, f"{place}: the limit is 1 to {MAX_SIDE} cells a side")
    walls = _parse_rows([(f"{place}, row {index}", row) for index, row in enumerate(grid)], width)
    count = num_agents or points.shape[1]
    require(count <= points.shape[1], f"{place}: it has only {points.shape[1]} agents; lower --num-agents {count}")
    check_size(walls.shape, count)
    instance = Instance(walls, points[0, :count], points[1, :count])
    if fault := _first_fault(instance, [f"agent {agent}" for agent in range(count)], as_xy=False):
        swapped = _look_swapped(walls, points)
        raise UserError(f"{place}, {fault}{'. Rows and columns look swapped' if swapped else ''}")
    return instance
