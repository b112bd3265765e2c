"""A run that goes through named stages, each a loop of its own, and resumes in the middle of any of them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from common.checkpoint import Tensors
from common.errors import require
from common.flags import RunArgs
from common.run import Run, open_run

__all__ = ["StagedRun", "chunks", "open_staged_run"]

_Item = TypeVar("_Item")


class _StageFinished(Exception):
    """Leaves the run after the one stage that was asked for."""


def chunks(items: Any, size: int) -> list[Any]:
    """Consecutive slices of `size` items. The last may be shorter."""
    return [items[start : start + size] for start in range(0, len(items), size)]


class StagedRun:
    """Each item of each stage is one iteration of a `Run`, numbered through the whole run.

        with open_staged_run(args, rounds, seed_iteration) as run:
            state = restore(run.saved) if run.saved else start()
            for index, schedule in run.rounds(snapshot(state)):
                for batch in run.stage("fit", schedule.fit):
                    metrics = fit(state, batch)
                    run.record(snapshot(state), metrics, len(batch))

    A round is a named tuple with a field for each stage, which lists that stage's items. On resuming, the loops
    skip what is finished, so code between them must be harmless to repeat.
    """

    def __init__(self, run: Run[Tensors], rounds: Sequence[Any], seed_iteration: Callable[[int], object]) -> None:
        self._run = run
        self._rounds = rounds
        self._seed_iteration = seed_iteration
        self._only = getattr(run.args, "stage", "all")
        self._total = _count(rounds)
        self._passed = 0  # iterations of the stages that have been entered or skipped
        self._due = 0  # the first iteration that is not finished
        self._finished_stages: set[str] = set()
        self.directory = run.directory
        self.say = run.say
        self.tick = run.tick
        self.record = run.record
        self.not_exact = run.not_exact
        self.add_picture = run.add_picture
        self.begin_stage = run.begin_stage

    @property
    def saved(self) -> Tensors | None:
        return self._run.saved

    @property
    def summary(self) -> dict[str, Any]:
        return self._run.summary

    def rounds(self, state: Tensors) -> Iterator[tuple[int, Any]]:
        """Start from `state`, and give the rounds that are not finished, each with its index."""
        self._iterations = self._run.iterations(state)
        del state
        self._advance()
        end = 0
        for index, schedule in enumerate(self._rounds):
            self._passed = end
            end += _count([schedule])
            if end <= self._due:
                self._finished_stages.update(name for name, items in schedule._asdict().items() if items)
                continue
            yield index, schedule
            if self._passed != end:
                raise RuntimeError(f"a round must run each of its stages once, with its own items: {schedule._fields}")

    def stage(self, name: str, items: Sequence[_Item]) -> Iterator[_Item]:
        """The items that are not finished. `record` each once. The end of a stage is always saved."""
        done = self._due - self._passed
        self._passed += len(items)
        if self._passed > self._total:
            raise RuntimeError(f"the stage {name} has more items than the rounds list")
        if done < len(items):
            self._check_is_wanted(name)
            self.begin_stage(name, len(items) - done)
        for index in range(done, len(items)):
            self._seed_iteration(self._due)
            yield items[index]
            if index == len(items) - 1:
                self._run.save()
            self._advance()
        if items:
            self._finished_stages.add(name)

    def _advance(self) -> None:
        self._due = next(self._iterations, self._total)

    def _check_is_wanted(self, name: str) -> None:
        only = self._only
        if only not in ("all", name):
            require(only in self._finished_stages, f"--stage {only} is not due: run --stage {name} --resume first")
            self.say(f"The stage {only} is finished. The next is {name}.")
            raise _StageFinished


@contextmanager
def open_staged_run(
    args: RunArgs, rounds: Sequence[Any], seed_iteration: Callable[[int], object], **options: Any
) -> Iterator[StagedRun]:
    """`seed_iteration` is called with each iteration's number before it begins. The `options` are those of `Run`.

    If `args.stage` names a stage, the block is left when another one is due.
    """
    with open_run(args, _count(rounds), 1, **options) as run, suppress(_StageFinished):
        yield StagedRun(run, rounds, seed_iteration)


def _count(rounds: Sequence[Any]) -> int:
    return sum(len(items) for schedule in rounds for items in schedule)
