"""A run that goes through named stages, each a loop of its own, and resumes in the middle of any of them."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, TypeVar

import torch

from common import machine
from common.checkpoint import Tensors
from common.errors import require
from common.run import OnIteration, Run
from common.torch_tools import pick_device, threads
from extras.world_models.seeds import make_rng

UPDATES_PER_ITERATION = 32  # of M

_Item = TypeVar("_Item")


def chunks(items: Any, size: int) -> list[Any]:
    """Consecutive slices of `size` items. The last may be shorter."""
    return [items[start : start + size] for start in range(0, len(items), size)]


def episodes_after(args: Any, rounds: int) -> int:
    """The size of the data set after the first round and so many more."""
    return args.collect_episodes + rounds * args.round_episodes


def groups_per_epoch(args: Any) -> int:
    """The iterations in which V passes once over the training episodes."""
    return math.ceil((args.collect_episodes - args.held_out_episodes) / args.episodes_per_iteration)


class Schedule(NamedTuple):
    """What each iteration of each stage works on, in one round. A stage that is not needed has no iterations."""

    round: int
    collect: Sequence[range]  # groups of episode numbers
    vision: range  # passes over a group of episodes
    encode: Sequence[range]  # groups of episode numbers
    memory: Sequence[range]  # groups of update numbers
    evolve: range  # generations

    @property
    def stages(self) -> dict[str, Sequence[Any]]:
        return {name: items for name, items in self._asdict().items() if name != "round"}


def make_schedules(args: Any) -> list[Schedule]:
    """One round, or with --round-generations several: the iterative training of section 5."""
    group_size = args.episodes_per_iteration
    generations_by_round = chunks(range(args.generations), args.round_generations or args.generations)
    schedules = []
    for round_index, generations in enumerate(generations_by_round):
        if round_index == 0:
            episodes = range(args.collect_episodes)
            vae_iterations = 0 if args.loads_vision else args.vision_epochs * groups_per_epoch(args)
            updates = range(args.memory_updates)
        else:
            episodes = range(episodes_after(args, round_index - 1), episodes_after(args, round_index))
            vae_iterations = 0
            updates = range(args.round_updates)
        schedule = Schedule(
            round=round_index,
            collect=chunks(episodes, group_size),
            vision=range(vae_iterations),
            encode=chunks(episodes, group_size),
            memory=chunks(updates, UPDATES_PER_ITERATION) or [range(0)],  # an untrained M needs dream starts too
            evolve=generations,
        )
        if round_index == 0 and args.loads_memory:
            schedule = Schedule(round=0, collect=[], vision=range(0), encode=[], memory=[], evolve=generations)
        schedules.append(schedule)
    return schedules


class _StageFinished(Exception):
    """Leaves the run after the one stage that was asked for."""


class StagedRun:
    """Each item of each stage is one iteration of a `Run`, numbered through the whole run.

    On resuming, the loops over `rounds` and `stage` skip what is finished, so code between them must be harmless
    to repeat.
    """

    def __init__(self, run: Run, schedules: Sequence[Schedule]) -> None:
        self._run = run
        self._schedules = schedules
        self._total = _count(schedules)
        self._passed = 0  # iterations of the stages that have been entered or skipped
        self._due = 0  # the first iteration that is not finished
        self._finished_stages: set[str] = set()
        self.args: Any = run.args
        self.test: dict[str, Any] | None = None  # the result of the final test
        self.directory = run.directory
        self.say = run.say
        self.tick = run.tick
        self.record = run.record
        self.add_picture = run.add_picture
        self.begin_stage = run.begin_stage

    @property
    def saved(self) -> Tensors | None:
        return self._run.saved

    @property
    def summary(self) -> dict[str, Any]:
        return self._run.summary | ({"test": self.test} if self.test else {})

    def rounds(self, state: Tensors) -> Iterator[Schedule]:
        """Start from `state`, and give the rounds that are not finished."""
        self._iterations = self._run.iterations(state)
        del state
        self._advance()
        end = 0
        for schedule in self._schedules:
            self._passed = end
            end += _count([schedule])
            if end <= self._due:
                self._finished_stages.update(name for name, items in schedule.stages.items() if items)
                continue
            yield schedule
            if self._passed != end:
                raise RuntimeError(f"a round must run each of its stages once, with its items: {list(schedule.stages)}")

    def stage(self, name: str, items: Sequence[_Item]) -> Iterator[_Item]:
        """The items that are not finished. Each seeds torch; `record` it once. The end of a stage is always saved."""
        done = self._due - self._passed
        self._passed += len(items)
        if self._passed > self._total:
            raise RuntimeError(f"the stage {name} has more items than the rounds list")
        if done < len(items):
            self._check_is_wanted(name)
            self.begin_stage(name, len(items) - done)
        for index in range(done, len(items)):
            torch.manual_seed(int(make_rng(self.args.seed, "torch", self._due).integers(2**63)))
            yield items[index]
            if index == len(items) - 1:
                self._run.save()
            self._advance()
        if items:
            self._finished_stages.add(name)

    def _advance(self) -> None:
        self._due = next(self._iterations, self._total)

    def _check_is_wanted(self, name: str) -> None:
        only = self.args.stage
        if only not in ("all", name):
            require(only in self._finished_stages, f"--stage {only} is not due: run --stage {name} --resume first")
            self.say(f"The stage {only} is finished. The next is {name}.")
            raise _StageFinished


@contextmanager
def open_staged_run(args: Any, num_ranks: int, on_iteration: OnIteration | None) -> Iterator[StagedRun]:
    """If --stage names a stage, the block is left when another one is due."""
    schedules = make_schedules(args)
    # The run's score is its last evaluation in the game, and the script chooses what best.safetensors holds.
    scoring: dict[str, Any] = dict(score_tag="eval/game_return", score_episodes=1, holds_best=True)
    with (
        Run(args, _count(schedules), 1, spaces=args.game.spaces_to_save(), on_iteration=on_iteration, **scoring) as run,
        suppress(_StageFinished),
        threads(args.num_threads or machine.default_threads()),
    ):
        run.say(f"V and M train on the {pick_device(args.device)}, and {num_ranks} rank(s) play.")
        for notice in machine.idle_worker_notes(num_ranks, "ranks", parallel_jobs(args)):
            run.say(f"note: {notice}")
        yield StagedRun(run, schedules)


def parallel_jobs(args: Any) -> dict[str, tuple[int, int, str]]:
    """For notes on idle ranks: each job's (episodes per `map`, episodes per task, advice for getting more tasks)."""
    collect_task = args.collect_per_task or args.episodes_per_task
    episodes = args.population * args.episodes_per_candidate
    in_game = (episodes, args.episodes_per_task, "lower --episodes-per-task")
    in_dream = (episodes, args.dreams_per_task, "lower --dreams-per-task")
    return {
        "collect": (args.episodes_per_iteration, collect_task, "raise --episodes-per-iteration"),
        "evolve": in_dream if args.train_in == "dream" else in_game,
        "an evaluation": (args.eval_episodes, args.episodes_per_task, "lower --episodes-per-task"),
    }


def _count(schedules: Sequence[Schedule]) -> int:
    return sum(len(items) for schedule in schedules for items in schedule.stages.values())
