"""The flags of `eval`. Those for a user's file of boxes are the planner's."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import tyro

from common.errors import require
from common.flags import Count, EvalFlags, Needs, Range, Seed
from envs.packing.simulator import PackingRules
from extras.pct.flags import Stability
from extras.pct.planner.flags import PlannerArgs
from extras.pct.tasks import Domain


@dataclass(frozen=True, kw_only=True)
class _ScoringArgs(EvalFlags):
    # The policy
    checkpoint: Path | None = None
    """checkpoint to evaluate, or a run folder for its last weights; by default the bundled policy for the task"""
    policy: Literal["trained", "best", "random", "dbl", "hm", "onlinebph", "lsah", "br", "macs", "grid"] | None = None
    """policy to run; by default trained, and with --items best: the best plan of it and the quick heuristics"""
    compare: bool = False
    """also rank the trained policy and every heuristic on the same boxes"""
    lookahead: Annotated[int, Range(1, 100)] = 1
    """number of waiting boxes to choose from: the policy goes by its value function, a heuristic by the first to fit"""

    # The task
    setting: Literal[1, 2, 3] | None = None
    """the paper's setting; by default the checkpoint's, or 2. With --items the default is 1: stable, upright boxes"""
    domain: Domain | None = None
    """kind of boxes; by default the checkpoint's, or discrete"""
    stability: Stability | None = None
    """rule that decides whether a placement is stable; by default that of the checkpoint or of --setting"""
    min_support: float | None = None
    """share of a box's base that must be supported, in addition to the --stability rule; by default 0.75 for the boxes
    of --items unless the rule is none, as in setting 2, and otherwise 0"""
    scheme: Literal["ems", "ev", "cp", "ep", "fc"] | None = None
    """leaf expansion scheme; by default the checkpoint's"""
    leaf_holder: Count = 150
    """largest number of leaves (candidate placements) in a tree; it may exceed the number used in training"""

    # The sequences
    episodes: Annotated[int | None, Range(1, 100_000)] = None
    """number of sequences to pack; by default 500, or all in --sequences"""
    seed: Seed = 0
    """seed of the sequences, which are the same for every policy"""
    sequences: Path | None = None
    """pack the sequences of this .npz data set"""


@dataclass(frozen=True, kw_only=True)
class EvalArgs(PlannerArgs, _ScoringArgs):
    """Base of the script's `EvalArgs`."""

    picture: Path | None = None
    """draw the first 12 bins of --items, or the first sequence, into this PNG; or all into an .html page"""
    video: Path | None = None
    """record the first 12 bins of --items, or the first sequence, box by box into this GIF"""
    for_packer: tyro.conf.Suppress[bool] = False
    """no flag: a `Packer` is handed the user's boxes one by one"""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(not (self.items and self.sequences), "give either --items or --sequences")
        require(self.items or self.policy != "best", "--policy best needs --items, your boxes")

    @property
    def flag_needs(self) -> list[Needs]:
        return [
            *super().flag_needs,
            Needs("sequences, which --items replaces", not self.items, "episodes"),
            Needs("--policy trained", self.compare or self.policy in (None, "trained", "best"), "device"),
        ]

    @property
    def has_user_boxes(self) -> bool:
        return self.for_packer or self.items is not None


def with_least_support(rules: PackingRules, min_support: float | None, has_user_boxes: bool) -> PackingRules:
    """--min-support, under any stability rule. By the paper's alone, a carton may rest on a quarter of its base."""
    if min_support is None:
        min_support = 0.75 if has_user_boxes and rules.stability != "none" else 0.0
    if has_user_boxes and rules.stability == "support":  # so that the search and the checker need read only one share
        min_support = max(min_support, rules.min_support)
    return rules._replace(least_support=min_support)
