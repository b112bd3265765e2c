"""The training flags that the paper lacks, the longer checks of all flags, and what the simulator makes of them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from common.flags import Count, Fraction, Needs, NetworkFlags, Range, RunArgs, TaskFlags, Whole
from envs.packing.simulator import PackingRules
from extras.pct.tasks import Task

Stability = Literal["none", "conserving", "original", "support"]

_LIMITS = {  # tighter than those of the flags' types
    Range(1, 64): "num_blocks",
    Range(1, 4096): "leaf_holder width hidden_size num_threads",
    Range(0, 4096): "internal_holder",
    Range(1, 2**16): "num_envs num_steps log_every eval_episodes statistics_every inverse_every",
    Range(0, 0.999): "momentum",
    Range(0, 1e6): "actor_coef critic_coef ent_coef learning_rate adam_learning_rate",
    Range(1e-12, 1e6): "max_grad_norm kl_clip damping",
}


@dataclass(frozen=True, kw_only=True)
class _FeatureArgs(NetworkFlags):
    hints: bool = False
    """add features that the paper lacks: how snugly each leaf fits, and how full the bin is"""
    outlook: bool = False
    """add further features that the paper lacks: how well the bin would take later boxes after each leaf"""


@dataclass(frozen=True, kw_only=True)
class _TaskArgs(TaskFlags):
    items: Path | None = None
    """sample the boxes from this CSV, BED-BPP or OR-Library file"""
    stability: Stability | None = None
    """stability rule, by default conserving (none in setting 2). original is the paper's centre-of-mass test,
    conserving is that test with the loads passed down summing to the weight above them,
    and support asks only for --min-support"""


@dataclass(frozen=True, kw_only=True)
class Args(_FeatureArgs, _TaskArgs, RunArgs):
    """Base of the script's `Args`. Its properties also read the flags that the script declares."""

    min_support: Fraction = 0.75
    """share of a box's base that must be supported under --stability support"""
    eval_every: Whole = 100
    """iterations between greedy evaluations on fixed sequences, held out unless from --sequences; 0 for none"""
    eval_episodes: Count = 100
    """number of sequences in each greedy evaluation"""

    def __post_init__(self) -> None:
        super().__post_init__()
        for limits, names in _LIMITS.items():
            for name in names.split():
                limits.check(name, getattr(self, name, None))  # a copy of the script may have dropped a flag

    @property
    def flag_needs(self: Any) -> list[Needs]:
        kfac_flags = "learning_rate kl_clip damping momentum statistics_decay statistics_every inverse_every"
        return [
            Needs("--optimizer acktr", self.optimizer == "acktr", kfac_flags),
            Needs("--optimizer a2c", self.optimizer == "a2c", "adam_learning_rate"),
            Needs("--stability support", self.stability == "support", "min_support"),
            Needs("generated boxes", not (self.items or self.sequences), "domain min_side max_side"),
            Needs("an --eval-every above 0", self.eval_every, "eval_episodes"),
        ]

    @property
    def task(self: Any) -> Task:
        """Which bin is packed, and where the boxes come from."""
        return Task(
            setting=self.setting,
            domain=self.domain,
            bin=self.bin,
            min_side=self.min_side,
            max_side=self.max_side,
            items=self.items,
            sequences=self.sequences,
        )

    @property
    def rules(self: Any) -> PackingRules:
        """Which placements are legal, and how the simulator builds a tree."""
        default_stability = "none" if self.setting == 2 else "conserving"
        return PackingRules(
            scheme=self.scheme,
            stability=self.stability or default_stability,
            min_support=self.min_support,
            leaf_holder=self.leaf_holder,
            shuffle=self.shuffle,
            internal_holder=self.internal_holder,
            hints=self.hints,
            outlook=self.outlook,
        )
