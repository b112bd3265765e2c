"""`plainrl plot`: learning curves and final scores over seeds, for runs grouped by their code and flags."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import tyro

from common.cli import without_traceback
from common.errors import UserError, flag, require
from common.files import check_output_path
from common.flags import Range, check_fields
from common.messages import say
from plainrl.compare import estimates, tables
from plainrl.compare.figure import Curve, save_figure
from plainrl.compare.groups import make_groups
from plainrl.compare.runs import RunRecord, missing_metric, read_run

_STATISTICS = {
    "mean": (estimates.mean, "Mean over n runs, with Student's 95% interval"),
    "iqm": (estimates.interquartile_mean, "Interquartile mean over n runs, with a 95% interval"),
}


@dataclass(frozen=True)
class PlotArgs:
    """Draw the curve of each group of runs, with a 95% band over its seeds, and print the final scores."""

    runs: tyro.conf.Positional[tuple[Path, ...]] = ()
    """run folders; those that differ only in their seed form a group"""
    out: Path = Path("curves.png")
    """picture to write: a .png, .svg or .pdf file"""
    against: Literal["steps", "time"] = "steps"
    """quantity on the x axis; steps are generations in World Models, and time leaves out start-up and compilation"""
    tag: str | None = None
    """metric to draw, as metrics.jsonl names it; by default the method's score"""
    points: Annotated[int, Range(1, 10_000)] = 50
    """number of points to which a longer curve is averaged down; it does not change the final scores"""
    group: Annotated[
        tyro.conf.UseAppendAction[tuple[tuple[str, ...], ...]], tyro.conf.arg(metavar="LABEL FOLDER [FOLDER ...]")
    ] = ()
    """a group made by hand: its label, and then its run folders; give it once for each group"""
    group_by: tuple[str, ...] = ()
    """tell groups apart only by these: `script`, or flags without their dashes, such as `learning-rate`"""
    statistic: Literal["mean", "iqm"] = "mean"
    """the curves' average over runs: the mean, or the interquartile mean; the table has both"""
    title: str | None = None
    """title of the figure"""
    csv: Path | None = None
    """also write the table of final scores to this .csv file"""
    curves_csv: Path | None = None
    """also write the curves and their bands to this .csv file"""


def plot(args: PlotArgs) -> str:
    """Write the picture, and return the table of final scores as Markdown."""
    _check(args)
    by_hand = _labels_by_hand(args)
    runs = _read_runs([*map(Path, args.runs), *by_hand], args)
    groups = make_groups(runs, by_hand, args.group_by)

    statistic, caption = _STATISTICS[args.statistic]
    curves = []
    for group in groups:
        places, values = estimates.align([run.curve for run in group.runs], args.points)
        curves.append(Curve(group, places, statistic(values)))
    scores = [tables.summarise(group) for group in groups]

    save_figure(Path(args.out), curves, args.title, caption)
    if args.csv:
        tables.write_scores(Path(args.csv), scores)
    if args.curves_csv:
        tables.write_curves(Path(args.curves_csv), curves, args.statistic)
    return tables.markdown(scores)


def _check(args: PlotArgs) -> None:
    require(args.runs or args.group, "name at least one run folder")
    require(args.runs or not args.group_by, "--group-by has no effect on the runs of a --group: drop it")
    check_fields(args)
    check_output_path(Path(args.out), "--out", ".png", ".svg", ".pdf")
    for name in ("csv", "curves_csv"):
        if path := getattr(args, name):
            check_output_path(Path(path), flag(name), ".csv", args=args)


def _labels_by_hand(args: PlotArgs) -> dict[Path, str]:
    labels = {}
    given: dict[Path, str] = {}  # the same, however a folder is spelled
    for words in args.group:
        has_label = len(words) > 1 and str(words[0]).strip()
        require(has_label, "--group needs a label and then its run folders, as in --group Baseline runs/base-*")
        label = str(words[0])
        is_run = os.path.isfile(os.path.join(label, "config.json")) and label not in words[1:]
        require(not is_run, f"--group {label} starts with a run folder: put a label before it")
        for folder in map(Path, words[1:]):
            first = given.setdefault(folder.resolve(), label)
            require(first == label, f'{folder} is in the groups "{first}" and "{label}": take it out of one')
            labels[folder] = label
    return labels


def _read_runs(folders: list[Path], args: PlotArgs) -> list[RunRecord]:
    """Each run once, less those that have nothing to draw yet."""
    distinct = {folder.resolve(): folder for folder in folders}.values()  # the last spelling stays, a --group's if any
    runs = [read_run(folder, args.tag, args.against == "time") for folder in distinct]
    drawn = [run for run in runs if len(run.curve)]
    if not drawn:
        raise UserError(missing_metric(runs[0].folder, args.tag))
    for run in runs:
        if run not in drawn:
            say(f"warning: {run.folder} is unfinished, has no {run.panel.y_label} yet, and is left out")
    return drawn


def main() -> None:
    verbs = dict[str, Any](plot=PlotArgs)
    with without_traceback():
        print(plot(tyro.extras.subcommand_cli_from_dict(verbs, prog="plainrl")))
