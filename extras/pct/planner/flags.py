"""The flags of `eval` that concern a user's file of boxes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from common.errors import flag, require
from common.flags import Flags, Needs, Range


@dataclass(frozen=True, kw_only=True)
class PlannerArgs(Flags):
    items: Path | None = None
    """pack the boxes in this CSV, BED-BPP JSON or OR-Library file"""
    order: str | None = None
    """pack only the order or problem of this name in the --items file"""
    columns: tuple[str, ...] = ()
    """say what columns of --items or --start-from are, as in Cases=quantity 'Order No=order_id' Price=ignore"""
    bin_columns: tuple[str, ...] = ()
    """likewise for the columns of --bins"""
    keep_sums: bool = False
    """keep the rows that look like totals of other rows"""
    bin: tuple[float, float, float] | None = None
    """length, width and height of the bin, in the boxes' unit"""
    bins: Path | None = None
    """choose among the bins of this CSV file, by the least cost or else the least volume"""
    start_from: Path | None = None
    """add the boxes to the last bin of this .csv plan"""
    any_order: bool = False
    """take the boxes in any sequence, and search for the best plan on all cores. Ctrl-C or SIGTERM ends it"""
    time_limit: Annotated[float, Range(0, 1e6)] = 10.0
    """seconds that --any-order takes for each order"""
    max_weight: Annotated[float | None, Range(0)] = None
    """largest total weight in one bin, in the unit of the boxes' weights"""
    on_full: Literal["new-bin", "stop", "skip"] = "new-bin"
    """what happens when a box of --items has no place; stop and skip use one bin"""
    plan: Path | None = None
    """write the plan for --items to this .csv file, or in BED-BPP's format to this .json file"""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("plan", "order", "max_weight", "bins", "start_from", "any_order"):
            require(self.items or getattr(self, name) is getattr(PlannerArgs, name), f"{flag(name)} needs --items")
        for word in (*self.columns, *self.bin_columns):
            require("=" in word, f"{word} does not say what a column is: write TITLE=NAME, in quotes if it has spaces")
        require(not (self.bins and self.bin), "give either --bin or --bins")
        require(not (self.bins and self.start_from), "--start-from continues in bins of one size: give that as --bin")

    @property
    def flag_needs(self) -> list[Needs]:
        for_items = Needs("--items", self.items, "on_full columns bin_columns keep_sums")
        return [for_items, Needs("--any-order", self.any_order, "time_limit")]
