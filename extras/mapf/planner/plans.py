"""Plans as text, in the two formats that other solvers and viewers use. In memory a plan is [T + 1, N, (row, col)].

by-step    0:(11,6),(29,9),            a line for each time, with (x,y)
by-agent   Agent 0: (6,11)->(7,11)->   a line for each agent, with (row,col), up to its last move
"""

import re
from pathlib import Path
from typing import Literal

import numpy as np

from common.errors import UserError, require
from common.files import replacing
from envs.mapf.files import numbered_lines

PlanFormat = Literal["by-step", "by-agent"]
MAX_PLAN_CELLS = 20_000_000  # steps times agents

_LABEL = re.compile(r"(agent)?(\d{1,9}):(.*)")
_PATH = re.compile(r"(\(-?\d{1,9},-?\d{1,9}\)(,|;|->)*+)++")
_START_OF_PATH = re.compile(r"(\(-?\d{1,9},-?\d{1,9}\)(,|;|->)*+)*+(\(-?\d*(,-?\d*)?|-)?")


class CutOffPlan(UserError):
    """A plan file that ends in the middle of a line."""


def write_plan(path: Path, plan: np.ndarray, layout: PlanFormat) -> None:
    with replacing(path) as scratch, scratch.open("w", encoding="utf-8") as file:
        if layout == "by-step":
            for time, cells in enumerate(plan):
                print(f"{time}:", *(f"({col},{row})," for row, col in cells.tolist()), sep="", file=file)
        else:
            for agent, cells in enumerate(plan.swapaxes(0, 1)):
                moves = np.flatnonzero((cells[1:] != cells[:-1]).any(-1))
                visited = cells[: moves.max(initial=-1) + 2].tolist()
                print(f"Agent {agent}: ", *(f"({row},{col})->" for row, col in visited), sep="", file=file)


def read_plan(path: Path) -> np.ndarray:
    """Either format. Lines without a label, such as LaCAM's `key=value`, are skipped."""
    rows: list[np.ndarray] = []
    by_agent = None
    lines = list(numbered_lines(path))
    for number, line in lines:
        match, place = _LABEL.fullmatch("".join(line.lower().split())), f"{path}, line {number}"
        if not match or not (rows or "(" in line or match[2] == "0"):
            require(not (rows and "(" in line) or "=" in line, f"{place}: expected a label, such as `3:` or `Agent 3:`")
            continue
        is_last = number == lines[-1][0]
        if not _PATH.fullmatch(match[3]):
            error = CutOffPlan if is_last and _START_OF_PATH.fullmatch(match[3]) else UserError
            raise error(f"{place}: expected pairs of whole numbers, such as (3,4)")
        by_agent = bool(match[1]) if by_agent is None else by_agent
        expected = f"{place}: expected {'agent' if by_agent else 'time'} {len(rows)} next"
        require(bool(match[1]) == by_agent and int(match[2]) == len(rows), expected)
        rows.append(np.array(re.findall(r"-?\d+", match[3]), np.int32).reshape(-1, 2))
        if not by_agent and len(rows[-1]) != len(rows[0]):
            error = CutOffPlan if is_last and len(rows[-1]) < len(rows[0]) else UserError
            raise error(f"{place}: it has {len(rows[-1])} agents, but time 0 has {len(rows[0])}")
    require(rows, f"{path} holds no plan: its lines must read `0:(x,y),(x,y),` or `Agent 0: (row,col)->(row,col)->`")
    longest = max(map(len, rows))
    require(longest * len(rows) <= MAX_PLAN_CELLS, f"{path} is over the limit of {MAX_PLAN_CELLS:,} steps times agents")
    if by_agent:
        return np.stack([np.pad(cells, ((0, longest - len(cells)), (0, 0)), "edge") for cells in rows], axis=1)
    return np.stack(rows)[..., ::-1]
