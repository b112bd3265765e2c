"""One bin that is filled box by box, in the user's units."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction
from numbers import Real
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from common.errors import require
from envs.packing.episodes import Chooser
from envs.packing.geometry import ANY_WAY, UPRIGHT
from envs.packing.heuristics import heuristic
from envs.packing.limits import make_label
from envs.packing.simulator import Bins, Offers, labelled
from envs.packing.streams import WEIGHTLESS, Stream, setting_turns
from extras.pct.eval_flags import with_least_support
from extras.pct.flags import Args, Stability
from extras.pct.orders import MAX_STEPS
from extras.pct.tables import number
from extras.pct.tasks import check_scheme


class Placement(NamedTuple):
    """The low corner, and the sides as placed."""

    x: float
    y: float
    z: float
    length: float
    width: float
    height: float


class OnlinePacker(ABC):
    """One decision at a time, for a robot's control loop. A script's `Packer` supplies the policy.

    packer = Packer((1200, 800, 2000))
    placement = packer.place((600, 400, 220), weight=6.3)  # None if the box has no place; then packer.reset()
    """

    def __init__(
        self,
        bin_size: Sequence[float],
        *,
        decimals: int = 4,
        checkpoint: Path | None = None,
        other_script: bool = False,
        setting: Literal[1, 2, 3] | None = None,
        stability: Stability | None = None,
        min_support: float | None = None,
        max_weight: float | None = None,
    ) -> None:
        """Lengths may have up to `decimals` decimals, and are never rounded.

        The other keywords mean what the eval flags of those names do.
        """
        trained, self._choose = self.load_policy(
            checkpoint=checkpoint and Path(checkpoint),
            other_script=other_script,
            setting=setting,
            stability=stability,
            min_support=min_support,
            device="cpu",
            for_packer=True,
        )
        rules = with_least_support(trained.rules, min_support, has_user_boxes=True)
        self._max_weight = None if max_weight is None else number(max_weight, "max_weight", zero_allowed=True)
        require(decimals in range(13), f"decimals is {decimals}: make it a whole number from 0 to 12")
        self._decimals = decimals
        self._turns = setting_turns(trained.task.setting)
        self._bins = Bins(1, rules)
        no_boxes = np.zeros((0, 3), np.int64)
        self._stream = Stream(self._whole(bin_size, "the bin"), no_boxes, np.zeros(0), no_boxes[:, 0], 1, no_boxes)
        check_scheme(rules.scheme, [self._stream])
        self.reset()
        for turns in (UPRIGHT, ANY_WAY):  # so that no real box waits for the compiler
            self._place(np.ones(3, np.int64), 1.0, turns, make_label())
        self.reset()

    @abstractmethod
    def load_policy(self, **eval_flags: Any) -> tuple[Args, Chooser]:
        """The checkpoint's flags, as these change them, and its policy."""

    def reset(self) -> None:
        """Begin an empty bin."""
        self._bins.reset(0, self._stream.bin_size)
        self._unit_density = 0.0
        self._weighed: bool | None = None
        self._weight = Decimal(0)
        self._kinds: set[tuple[int, ...]] = set()  # the sides and orientations that the bin holds

    @property
    def utilisation(self) -> float:
        return float(self._bins.utilisation[0])

    def place(
        self,
        size: Sequence[float],
        weight: float | None = None,
        upright: bool | None = None,
        *,
        max_load: float | None = None,
        floor_only: bool = False,
        stop: int | None = None,
    ) -> Placement | None:
        """Decide where the box goes, and count it as put there. None if it has no place.

        Without weights all boxes are equally dense. Without `upright` the setting says whether a box may tip over.
        `max_load`, `floor_only` and `stop` mean what those columns of a file do.
        """
        sides, density = self._whole(size, "the box"), 1.0
        require(self._weighed in (None, weight is not None), "give a weight for every box of a bin, or for none")
        exact_weight = None if weight is None else number(weight, "the weight", zero_allowed=True)
        exact_load = None if max_load is None else number(max_load, "max_load", zero_allowed=True)
        needs_weight = self._max_weight is not None or exact_load
        require(weight is not None or not needs_weight, "give the box's weight: max_weight and max_load need it")
        is_whole = isinstance(stop, Real | Decimal) and 0 <= float(stop) < 1e15 and stop % 1 == 0
        require(stop is None or is_whole, f"stop is {stop!r}: make it a whole number, or None")
        for name, answer in {"upright": upright, "floor_only": floor_only}.items():
            is_clear = isinstance(answer, Real | np.bool_) and answer in (True, False)
            require(answer is None or is_clear, f"{name} is {answer!r}: make it True, False or None")
        total_weight = self._weight + (exact_weight or 0)
        if self._max_weight is not None and total_weight > self._max_weight:
            return None

        if exact_weight is not None:
            density = float(exact_weight) / sides.prod(dtype=float)
            self._unit_density = self._unit_density or 2 * density  # the first box that weighs anything counts as 0.5
            density = max(density / (self._unit_density or 1), WEIGHTLESS)
        self._weighed = weight is not None
        turns = self._turns if upright is None else UPRIGHT if upright else ANY_WAY
        placement = self._place(sides, density, turns, make_label(exact_weight, exact_load, bool(floor_only), stop))
        if placement is not None:
            self._weight = total_weight
        return placement

    def _place(self, sides: np.ndarray, density: float, turns: int, label: tuple[float, ...]) -> Placement | None:
        """While a bin's boxes are all alike they follow a pallet pattern, which holds more than the policy would."""
        key = self._bins.num_boxes.copy()
        offers = Offers(np.zeros(1, np.int64), np.array([sides]), np.array([density]), np.array([turns]), key)
        offers = labelled(offers, np.array([label], float))
        kinds = self._kinds | {(*sorted(sides[:2]), sides[2], turns)}
        choose = heuristic("grid") if len(kinds) == 1 else self._choose
        choice = choose(self._bins, offers, [self._stream])
        if choice.merit[0] == -np.inf:
            return None
        self._bins.place(offers, choice.placements)
        self._kinds = kinds
        return Placement(*(length / 10**self._decimals for length in choice.placements[0].tolist()))

    def _whole(self, size: Sequence[float], what: str) -> np.ndarray:
        steps = [Fraction(number(side, f"a side of {what}")) * 10**self._decimals for side in size]
        require(len(steps) == 3, f"{what} needs a length, a width and a height")
        exact = all(side.denominator == 1 for side in steps)
        require(exact, f"{what} has a side with more than {self._decimals} decimals: round it, or raise `decimals`")
        require(max(steps) <= MAX_STEPS, f"{what} has a side of more than 1e15 steps: lower `decimals`")
        return np.array([int(side) for side in steps])
