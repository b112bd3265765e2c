"""What `eval` does with a policy: score it on sequences or pack a user's file, beside the heuristics if asked."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np

from common.errors import import_optional, require
from common.files import check_output_path, save_gif
from common.flags import Needs, Range, Seed, check_fields, times_typed
from common.logs import mean_and_error
from common.messages import progress_bar
from envs.packing import drawing
from envs.packing.episodes import Chooser, NonFinitePolicy, Packed, play
from envs.packing.file_job import plan_file
from envs.packing.heuristics import HEURISTICS, heuristic
from envs.packing.page import bin_on_page, save_page
from envs.packing.plans import summarise, write_plans
from envs.packing.simulator import Rules
from envs.packing.streams import Stream, setting_turns
from envs.packing.tasks import Task, check_scheme

__all__ = ["EvalSettings", "evaluate_policy", "mean_utilisation", "utilisations"]


@dataclass(frozen=True, kw_only=True)
class EvalSettings:
    """The flags of `eval` that do not concern the checkpoint."""

    # The policy
    policy: Literal["trained", "best", "random", "dbl", "hm", "onlinebph", "lsah", "br", "macs", "grid"] | None = None
    """policy to run; by default trained, and with --items best: the best plan of it and the quick heuristics"""
    compare: bool = False
    """also rank the trained policy and every heuristic on the same boxes"""
    lookahead: Annotated[int, Range(1, 100)] = 1
    """number of waiting boxes to choose from: the policy goes by its value function, a heuristic by the first to fit"""

    # Scoring on sequences
    episodes: Annotated[int | None, Range(1, 100_000)] = None
    """number of sequences to pack; by default 500, or all in --sequences"""
    seed: Seed = 0
    """seed of the sequences, which are the same for every policy"""
    sequences: Path | None = None
    """pack the sequences of this .npz data set"""

    # Packing a file
    items: Path | None = None
    """pack the boxes in this CSV, BED-BPP JSON or OR-Library file"""
    order: str | None = None
    """pack only the order or problem of this name in the --items file"""
    bin: tuple[float, float, float] | None = None
    """length, width and height of the bin, in the boxes' unit"""
    bins: Path | None = None
    """choose among the bins of this CSV file, by the least cost or else the least volume"""
    start_from: Path | None = None
    """add the boxes to the last bin of this .csv plan"""
    any_order: bool = False
    """take the boxes in any sequence, and search for the best plan on all cores. Ctrl-C keeps the best so far"""
    time_limit: Annotated[float, Range(0, 1e6)] = 10.0
    """seconds that --any-order takes for each order"""
    max_weight: Annotated[float | None, Range(0)] = None
    """largest total weight in one bin, in the unit of the boxes' weights"""
    on_full: Literal["new-bin", "stop", "skip"] = "new-bin"
    """what happens when a box of --items has no place; stop and skip use one bin"""

    # Output
    plan: Path | None = None
    """write the plan for --items to this .csv file, or in BED-BPP's format to this .json file"""
    picture: Path | None = None
    """draw the first 12 bins of --items, or the first sequence, into this PNG; or all into an .html page"""
    video: Path | None = None
    """record the first 12 bins of --items, or the first sequence, box by box into this GIF"""

    def __post_init__(self) -> None:
        check_fields(self)
        require(not (self.items and self.sequences), "give either --items or --sequences")
        for_items = self.plan or self.order or self.max_weight is not None or self.policy == "best"
        require(self.items or not for_items, "--plan, --order, --max-weight and --policy best need --items, your boxes")
        for_items = self.bins or self.start_from or self.any_order
        require(self.items or not for_items, "--bins, --start-from and --any-order need --items, your boxes")
        require(not (self.bins and self.bin), "give either --bin or --bins")
        require(not (self.bins and self.start_from), "--start-from continues in bins of one size: give that as --bin")

    @property
    def flag_needs(self) -> list[Needs]:
        return [
            Needs("--items", self.items, "on_full"),
            Needs("--any-order", self.any_order, "time_limit"),
            Needs("sequences, which --items replaces", not self.items, "episodes"),
            Needs("--policy trained", self.compare or self.policy in (None, "trained", "best"), "device"),
        ]


def evaluate_policy(args: EvalSettings, task: Task, rules: Rules, trained: Chooser) -> dict[str, Any]:
    """Do what the flags ask with the `trained` policy, and return the result that `eval` prints."""
    require(times_typed("bin") < 2, "--bin is given twice: to choose among sizes, list them in a file for --bins")
    if args.video:
        check_output_path(Path(args.video), "--video", ".gif", args=args)
    if args.picture:
        check_output_path(Path(args.picture), "--picture", ".png", ".html", args=args)
    if _wants_page(args):
        import_optional("plotly", "an .html --picture")
    if args.plan:
        check_output_path(Path(args.plan), "--plan", ".csv", ".json", args=args)
    policy = args.policy or ("best" if args.items else "trained")
    names = ("trained", *HEURISTICS) if args.compare or policy == "best" else (policy,)
    choosers = {name: trained if name == "trained" else heuristic(name) for name in names}
    scores, details, loads = (_pack_file if args.items else _play_sequences)(args, task, rules, choosers, policy)
    if args.picture and not _wants_page(args):
        drawing.save_picture(Path(args.picture), loads)
    if args.video:
        save_gif(Path(args.video), drawing.video_frames(loads), frames_per_second=5)
    score, error = mean_and_error(scores[policy])
    result: dict[str, Any] = {"score": score, "score_sem": error, "episodes": len(scores[policy]), "policy": policy}
    result |= {"setting": task.setting, "stability": rules.stability, **details}
    return result | ({"ranking": _ranking(scores, policy)} if args.compare else {})


def _ranking(scores: Mapping[str, np.ndarray], reference: str) -> list[dict[str, Any]]:
    """Best first. The difference from the reference is taken sequence by sequence, so its error is a paired one."""
    columns = ("policy", "score", "score_sem", "difference", "difference_sem")
    rows = [(name, *mean_and_error(x), *mean_and_error(x - scores[reference])) for name, x in scores.items()]
    return [dict(zip(columns, row, strict=True)) for row in sorted(rows, key=lambda row: -row[1])]


def utilisations(streams: Sequence[Stream], packings: Sequence[Packed]) -> np.ndarray:
    """For each stream, the mean over the bins that it took."""
    return np.array([packed.utilisation(s.bin_size).mean() for s, packed in zip(streams, packings, strict=True)])


def mean_utilisation(streams: Sequence[Stream], rules: Rules, policy: Chooser) -> float:
    """Pack one bin from each stream. A policy that has diverged scores NaN."""
    try:
        return float(utilisations(streams, play(streams, rules, policy)).mean())
    except NonFinitePolicy:
        return math.nan


_Outcome = tuple[dict[str, np.ndarray], dict[str, Any], list[drawing.Load]]


def _play_sequences(
    args: EvalSettings, task: Task, rules: Rules, choosers: Mapping[str, Chooser], policy: str
) -> _Outcome:
    streams = task.held_out(args.episodes, args.seed)
    require(len(streams) >= (args.episodes or 0), f"the data set has only {len(streams)} sequences: lower --episodes")
    check_scheme(rules.scheme, streams)
    packings: dict[str, list[Packed]] = {name: [] for name in choosers}
    with progress_bar(total=len(choosers) * len(streams), unit="episode", delay=1) as bar:
        for name, choose in choosers.items():
            for batch in (streams[start : start + 250] for start in range(0, len(streams), 250)):
                packings[name] += play(batch, rules, choose, seed=args.seed, lookahead=args.lookahead)
                bar.update(len(batch))
    scores = {name: utilisations(streams, each) for name, each in packings.items()}
    details = {
        "variance": float(scores[policy].var()),
        "boxes": float(np.mean([len(p.item) for p in packings[policy]])),
    }
    source = {"sequences": str(task.sequences)} if task.sequences else {}
    bin_size, placements = streams[0].bin_size, packings[policy][0].placements
    if _wants_page(args):
        ids = [str(item + 1) for item in packings[policy][0].item]
        save_page(Path(args.picture or ""), [bin_on_page("The first sequence", bin_size, ids, placements)])
    return scores, {**source, **details}, [(bin_size, placements)]


def _pack_file(args: EvalSettings, task: Task, rules: Rules, choosers: Mapping[str, Chooser], policy: str) -> _Outcome:
    plans = plan_file(args, setting_turns(task.setting), rules, choosers, policy)
    chosen = plans[policy]
    if args.plan:
        with_weights = any(flag is not None for flag in (args.max_weight, args.bins, args.start_from))
        write_plans(Path(args.plan), chosen, with_weights)
    scores = {name: np.array([plan.utilisation().mean() for plan in each]) for name, each in plans.items()}
    winners = {"winners": dict(Counter(plan.policy for plan in chosen))} if policy == "best" or args.any_order else {}
    bins = [(plan, *each) for plan in chosen for each in zip(plan.bins(), plan.types(), plan.bin_sizes(), strict=True)]
    if _wants_page(args):
        pages = []
        for number, (plan, packed, bin_type, size) in enumerate(bins):
            name = ", ".join(filter(None, (f"Bin {number}", plan.order.name, bin_type.id)))
            ids = [plan.order.items[i].id for i in packed.item]
            pages.append(bin_on_page(name, size, ids, packed.placements, plan.unit))
        save_page(Path(args.picture or ""), pages)
    return scores, winners | summarise(chosen), [(size, packed.placements) for _, packed, _, size in bins]


def _wants_page(args: EvalSettings) -> bool:
    return Path(args.picture or "").suffix.lower() == ".html"
