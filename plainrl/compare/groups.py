"""Sorting runs into groups, and choosing the runs that count in each."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from common.errors import require
from common.messages import say
from plainrl.compare.labels import Traits, describe, differing, label_flags, spelled
from plainrl.compare.runs import Panel, RunRecord


class Group(NamedTuple):
    panel: Panel
    label: str
    runs: list[RunRecord]  # those that count: either all are finished, or none is
    left_out: int  # unfinished runs that do not count

    @property
    def finished(self) -> bool:
        return self.runs[0].finished


def make_groups(runs: Sequence[RunRecord], by_hand: Mapping[Path, str], group_by: Sequence[str]) -> list[Group]:
    """Runs with the same panel and label form a group. `by_hand` has the labels that the user gave to folders."""
    traits = describe(runs)
    labels = _labels({run: traits[run] for run in runs if run.folder not in by_hand}, group_by)
    labels |= {run: by_hand[run.folder] for run in runs if run.folder in by_hand}
    members: dict[tuple[Panel, str], list[RunRecord]] = {}
    for run in runs:
        members.setdefault((run.panel, labels[run]), []).append(run)

    groups = []
    for (panel, label), pooled in members.items():
        if mixed := differing([traits[run] for run in pooled]):
            say(f'note: the group "{label}" pools runs that differ in {spelled(mixed)}')
        distinct = _without_repeats(pooled, traits)
        counted = _without_unfinished(distinct)
        groups.append(Group(panel, label, counted, len(distinct) - len(counted)))
    return groups


def _labels(traits: Mapping[RunRecord, Traits], group_by: Sequence[str]) -> dict[RunRecord, str]:
    names = [name.lstrip("-").replace("-", "_") for name in group_by]
    every = list(traits.values())
    for name in names if every else ():
        advice = ", ".join(dict.fromkeys(["script", *differing(every)])).replace("_", "-")
        require(any(name in each for each in every), f"--group-by {name}: these runs can be grouped by {advice}")

    methods = dict.fromkeys(run.method for run in traits)
    if names:
        flags = [name for name in names if name not in ("method", "script")]
        shown = dict.fromkeys(methods, flags)
        source = "script" if "script" in names else "method"
    else:
        rivals: dict[str, dict[Panel, list[Traits]]] = {method: {} for method in methods}
        for run, each in traits.items():
            rivals[run.method].setdefault(run.panel, []).append(each)
        shown = {method: label_flags(list(panels.values())) for method, panels in rivals.items()}
        source = "script"

    show_source = len({each[source] for each in every}) > 1
    labels = {}
    for run, each in traits.items():
        flags = [each[name] for name in shown[run.method] if name in each]
        labels[run] = " ".join([each[source], *flags] if show_source or not flags else flags)
    return labels


def _without_repeats(runs: Sequence[RunRecord], traits: Mapping[RunRecord, Traits]) -> list[RunRecord]:
    """Of the runs with the same code, flags and seed, the one that got furthest."""
    kept: dict[object, RunRecord] = {}
    for run in sorted(runs, key=lambda run: (-run.step, run.folder)):
        first = kept.setdefault((str(run.seed), frozenset(traits[run].items())), run)
        if first is not run:
            say(f"warning: {run.folder} repeats seed {run.seed} of {first.folder}, and is left out")
    return list(kept.values())


def _without_unfinished(runs: Sequence[RunRecord]) -> list[RunRecord]:
    """The finished runs. If there is none, those within a tenth of the furthest."""
    furthest = max(run.step for run in runs)
    counted = [run for run in runs if run.finished] or [run for run in runs if 10 * run.step >= 9 * furthest]
    for run in runs:
        if not run.finished:
            fate = "its group is marked so" if run in counted else "is left out"
            say(f"warning: {run.folder} is unfinished at step {run.step:,}, and {fate}")
    return counted
