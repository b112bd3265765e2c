"""What `eval` does with a policy: score it on sequences or pack a user's file, beside the heuristics if asked."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from common.errors import import_optional, require
from common.files import check_output_path, save_gif
from common.flags import times_typed
from common.logs import mean_and_error
from common.messages import progress_bar
from envs.packing import drawing
from envs.packing.episodes import Chooser, Packed, play, utilisations
from envs.packing.heuristics import HEURISTICS, heuristic
from envs.packing.simulator import PackingRules
from envs.packing.streams import setting_turns
from extras.pct.eval_flags import EvalArgs, with_least_support
from extras.pct.planner.job import plan_file
from extras.pct.planner.page import bin_on_page, save_page
from extras.pct.planner.plan_files import write_plans
from extras.pct.planner.plans import summarise
from extras.pct.tasks import Task, check_scheme


def evaluate_policy(args: EvalArgs, task: Task, rules: PackingRules, trained: Chooser) -> dict[str, Any]:
    """Do what the flags ask with the `trained` policy, and return the result that `eval` prints."""
    require(times_typed("bin") < 2, "--bin is given twice: to choose among sizes, list them in a file for --bins")
    if args.video:
        check_output_path(args.video, "--video", ".gif", args=args)
    if args.picture:
        check_output_path(args.picture, "--picture", ".png", ".html", args=args)
    if _wants_page(args):
        import_optional("plotly", "an .html --picture")
    if args.plan:
        check_output_path(args.plan, "--plan", ".csv", ".json", args=args)
    rules = with_least_support(rules, args.min_support, args.has_user_boxes)
    policy = args.policy or ("best" if args.items else "trained")
    names = ("trained", *HEURISTICS) if args.compare or policy == "best" else (policy,)
    choosers = {name: trained if name == "trained" else heuristic(name) for name in names}
    scores, details, loads = (_pack_file if args.items else _play_sequences)(args, task, rules, choosers, policy)
    if args.picture and not _wants_page(args):
        drawing.save_picture(args.picture, loads)
    if args.video:
        save_gif(args.video, drawing.video_frames(loads), frames_per_second=5)
    score, error = mean_and_error(scores[policy])
    result: dict[str, Any] = {"score": score, "score_sem": error, "episodes": len(scores[policy]), "policy": policy}
    result |= {"setting": task.setting, "stability": rules.stability, **details}
    return result | ({"ranking": _ranking(scores, policy)} if args.compare else {})


def _ranking(scores: Mapping[str, np.ndarray], reference: str) -> list[dict[str, Any]]:
    """Best first. The difference from the reference is taken sequence by sequence, so its error is a paired one."""
    columns = ("policy", "score", "score_sem", "difference", "difference_sem")
    rows = [(name, *mean_and_error(x), *mean_and_error(x - scores[reference])) for name, x in scores.items()]
    return [dict(zip(columns, row, strict=True)) for row in sorted(rows, key=lambda row: -row[1])]


_Outcome = tuple[dict[str, np.ndarray], dict[str, Any], list[drawing.Load]]


def _play_sequences(
    args: EvalArgs, task: Task, rules: PackingRules, choosers: Mapping[str, Chooser], policy: str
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


def _pack_file(
    args: EvalArgs, task: Task, rules: PackingRules, choosers: Mapping[str, Chooser], policy: str
) -> _Outcome:
    plans = plan_file(args, setting_turns(task.setting), rules, choosers, policy)
    chosen = plans[policy]
    if args.plan:
        write_plans(args.plan, chosen)
    scores = {name: np.array([plan.utilisation().mean() for plan in each]) for name, each in plans.items()}
    winners = {"winners": dict(Counter(plan.policy for plan in chosen))} if policy == "best" or args.any_order else {}
    bins = [
        (plan, *each) for plan in chosen for each in zip(plan.bins(), plan.bin_types, plan.bin_sizes(), strict=True)
    ]
    if _wants_page(args):
        pages = []
        for number, (plan, packed, bin_type, size) in enumerate(bins):
            unit = plan.order.units.get("length")
            name = ", ".join(filter(None, (f"Bin {number}", plan.order.name, bin_type.id, unit and f"in {unit}")))
            ids = [plan.order.items[i].id for i in packed.item]
            pages.append(bin_on_page(name, size, ids, packed.placements, plan.unit))
        save_page(Path(args.picture or ""), pages)
    return scores, winners | summarise(chosen), [(size, packed.placements) for _, packed, _, size in bins]


def _wants_page(args: EvalArgs) -> bool:
    return Path(args.picture or "").suffix.lower() == ".html"
