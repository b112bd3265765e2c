"""Beam search for the fullest load of one bin. A node is judged by finishing it greedily (Araya and Riff 2014)."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from envs.packing.simulator import PackingRules
from envs.packing.stability import STABILITY_RULES
from extras.pct.planner.blocks import Puzzle, Style, carry_out, roll_out


class Filling(NamedTuple):
    value: float
    kinds: np.ndarray  # [n]
    boxes: np.ndarray  # [n, 6]


class _Node(NamedTuple):
    value: float  # once it is finished
    moves: np.ndarray  # [depth, 7]
    choices: np.ndarray  # [width, 7] for the next move


def beam_search(
    puzzle: Puzzle, rules: PackingRules, style: Style, width: int, is_time_up: Callable[[], bool]
) -> Filling:
    """Each of `width` nodes tries `width` moves. A width of 1 is the greedy load, which is always finished."""
    stability = STABILITY_RULES.index(rules.stability), float(rules.min_support)
    best = Filling(0.0, np.zeros(0, np.int64), np.zeros((0, 6), np.int64))
    value_by_volume = puzzle.values[puzzle.ways[:, 0]] / puzzle.ways[:, 1:].prod(axis=1, dtype=float)
    without_gaps = value_by_volume.max(initial=0) * puzzle.size.prod(dtype=float)
    everything = min(puzzle.values @ puzzle.counts, without_gaps) * (1 - 1e-12)

    def judge(first_moves: np.ndarray, num_choices: int) -> _Node:
        nonlocal best
        moves, value, choices = roll_out(puzzle, style, first_moves, num_choices)
        if value > best.value * (1 + 1e-12):  # the rollout asks only for support, which is quick and mostly enough
            kinds, boxes = carry_out(puzzle, moves, stability, float(rules.least_support))
            value = puzzle.values[kinds].sum()
            if value > best.value:
                best = Filling(value, kinds, boxes)
        return _Node(value, first_moves, choices)

    beam = [judge(np.zeros((0, 7), np.int64), width**2)]
    while beam and width > 1:
        children: dict[tuple[float, float], _Node] = {}
        for node in beam:
            for choice in node.choices:
                if best.value >= everything or is_time_up():
                    return best
                child = judge(np.concatenate([node.moves, choice[None]]), width)
                so_far = puzzle.values[puzzle.ways[child.moves[:, 0], 0]] @ child.moves[:, 1:4].prod(axis=1)
                children.setdefault((child.value, so_far), child)  # others are likely its twins
        beam = sorted(children.values(), key=lambda node: -node.value)[:width]
    return best
