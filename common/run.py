"""A training run's bookkeeping: what is logged, when it is saved, and how it stops and resumes."""

import dataclasses
import math
import re
import shlex
import threading
import time
import uuid
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np

from common import cli, logs, machine, provenance, run_folder
from common.checkpoint import (
    Checkpoint,
    PartialWeights,
    Tensors,
    load_checkpoint,
    read_config,
    save_checkpoint,
    write_config,
)
from common.errors import UserError, require
from common.files import digest, write_json
from common.flags import RunArgs
from common.logs import MetricsLog, report_damage, save_curve
from common.messages import progress_bar, say
from common.provenance import CodeRecord
from common.sharing import sharing_cores
from common.stopping import StopSignals

_TRAINING_PER_SAVING = 60  # so that checkpoints which the clock paces cost under 2% of a run
_MUST_BE_FINITE = re.compile(  # the losses and returns among the metrics. Any other is a diagnostic
    r"^losses/(\w*loss|total|grad_norm|vision|encoder|generator|discriminator|memory)$|^charts/episodic_return$"
)

OnIteration = Callable[[dict[str, float]], object]  # gets an iteration's row of the log, and stops the run by True

_Item = TypeVar("_Item")
_under_way: ContextVar["Run | None"] = ContextVar("run", default=None)


class _Stop(Exception):
    """Abandons the iteration under way."""


@dataclass
class _Progress:
    iteration: int = 0
    step: int = 0
    seconds: float = 0.0  # in finished iterations, over all launches
    compile_seconds: float = 0.0  # from each launch to its first iteration
    best_by_evaluation: bool = False  # and not by training episodes, which earlier weights played
    recent: list[tuple[float, int]] = field(default_factory=list)  # (mean score, episodes) of the last iterations
    best_score: float | None = None
    inputs: dict[str, str] = field(default_factory=dict)  # the digest of each file that the run learns from
    run_id: str | None = None  # as in config.json
    log_checksum: int | None = None  # of the rows of metrics.jsonl so far
    spaces: dict[str, Any] | None = None  # what `load_policy` must know of the environment
    script: CodeRecord | None = None  # the code that made the last iteration
    earlier_scripts: list[CodeRecord] = field(default_factory=list)  # other code that made earlier ones

    @property
    def episodes(self) -> int:
        return sum(count for _, count in self.recent)

    @property
    def score(self) -> float | None:
        return sum(mean * count for mean, count in self.recent) / self.episodes if self.recent else None

    def add_episodes(self, mean: float, count: int, window: int) -> None:
        self.recent.append((mean, count))
        while self.episodes - self.recent[0][1] >= window:
            del self.recent[0]


def starting_weights(args: RunArgs, source: Path | None) -> Tensors | None:
    """The tensors of --load-model, unless the run resumes from a checkpoint of its own."""
    begun = args.resume and any(Path(args.run_dir or "").glob("checkpoints/latest.*"))
    if not source or begun:
        return None
    checkpoint = load_checkpoint(source, args.method)
    cli.check_against_source(args, source, checkpoint.settings)
    return PartialWeights(checkpoint.tensors) if args.load_partly else checkpoint.tensors


def tick(share: float | None = None) -> None:
    """Tell the run under way, if there is one, that this share of its iteration is done. Ctrl-C takes effect here."""
    if run := _under_way.get():
        run.tick(run.share_done if share is None else share)


def advance(share: float) -> None:
    """Like `tick`, for a further share."""
    if run := _under_way.get():
        run.tick(run.share_done + share)


def not_exact(reason: str) -> None:
    """Tell the user why the resumed run will differ from an unbroken one."""
    if machine.is_rank_zero():
        say(f"Resuming is not exact: {reason}.")


def compiling() -> AbstractContextManager[None]:
    """Goes around a compilation within an iteration, which then counts as start-up."""
    run = _under_way.get()
    return run.compiling() if run else nullcontext()


def ticking(items: Collection[_Item], start: float = 0.0, end: float = 1.0) -> Iterator[_Item]:
    """The items, with a `tick` after each. They make up the iteration from the share `start` to the share `end`."""
    for done, item in enumerate(items, 1):
        yield item
        tick(start + (end - start) * done / len(items))


class Run:
    """One launch of a training run.

        with Run(args, iterations, steps_each) as run:
            state = restore(run.saved) if run.saved else start()
            for iteration in run.iterations(state):
                state, metrics = update(state)
                run.record(state, metrics)
        return run.summary

    A signal or --max-minutes leaves the block at the next `tick` or iteration. Then, or after an error, the last
    recorded state is saved, so it must never be changed. `to_tensors` turns it into arrays; those whose names start
    with `policy_prefix` make up best.safetensors. The score is the mean of `score_tag` over the last
    `score_episodes` or more episodes, which the metric "charts/episodes" counts. A script that picks its best policy
    itself, and keeps it under `policy_prefix`, says so by `holds_best`. If one of the files `inputs` has changed
    on resuming, the user is told. `spaces` describes the environment in JSON, and goes into every checkpoint.

    In a job of several processes each has a Run, and only the `leader` writes. `gather(n)` gives every process's
    n, by which they check that they hold the same run and stop at the same place.
    """

    def __init__(
        self,
        args: RunArgs,
        iterations: int,
        steps_each: int,
        to_tensors: Callable[[Any], Tensors] = dict,
        *,
        policy_prefix: str = "params/",
        score_tag: str = "charts/episodic_return",
        score_episodes: int = 100,
        holds_best: bool = False,
        leader: bool = True,
        gather: Callable[[int], Iterable[int]] = lambda number: [number],
        inputs: Iterable[Path | None] = (),
        spaces: dict[str, Any] | None = None,
        on_iteration: OnIteration | None = None,
    ) -> None:
        self.args = args
        self.directory = Path(args.run_dir or "runs")
        self.saved: Tensors | None = None
        self.summary: dict[str, Any] = {}
        self.share_done = 0.0  # of the iteration under way
        self._count = iterations
        self._steps_each = steps_each
        self._to_tensors = to_tensors
        self._policy_prefix = policy_prefix
        self._score_tag = score_tag
        self._score_episodes = score_episodes
        self._holds_best = holds_best
        self._leader = leader
        self._gather = gather
        self._inputs = [Path(path) for path in inputs if path]
        self._spaces = spaces
        self._code = provenance.record_of(type(args), getattr(args, "env_id", None))
        self._on_iteration = on_iteration
        self._state_is_arrays = to_tensors is dict
        self._processes = 1
        self._run_id = ""
        self._bar_origin = 0
        self._scored = False  # the last iteration had a score of its own
        self._launched = time.monotonic()
        self._progress = _Progress()
        self._saved_iteration: int | None = None
        self._next_save = math.inf  # in seconds of training, for checkpoints that the clock paces
        self._signals = StopSignals()
        self._lock = threading.RLock()  # against the thread that saves a stuck run
        self._pruned = False
        self._deadline = math.inf
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as cleanup:
            fingerprint = -1
            try:
                if self.args.track and self._leader:
                    logs.require_wandb_login()
                if self._leader:
                    self.directory = run_folder.claim(self.args, cleanup)
                if self.args.resume:
                    self._load()
                self._check_inputs()
                shared = repr((run_folder.fixed_settings(self.args), self._count, self._progress))
                if self._leader:
                    self._check_folder()
                fingerprint = zlib.crc32(shared.encode()) >> 1
            finally:  # also on a refusal, or the other processes would wait for this one
                others = list(self._gather(fingerprint))
            self._processes = len(others)
            require(-1 not in others, "another process of this job could not start: see its message")
            require(
                len(set(others)) == 1,
                "the processes differ: give all the same flags, and a --run-dir that all can read",
            )
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None = None, *_: object) -> bool:
        with self._cleanup, self._lock:
            if kind in (None, _Stop) and hasattr(self, "_state"):
                self._finish()
            elif hasattr(self, "_bar"):
                self._save_after(error)
        if kind is _Stop and self._signals.received:
            raise SystemExit(128 + self._signals.received)
        return kind is _Stop

    @property
    def is_saved(self) -> bool:
        """Whether the latest checkpoint holds the last recorded state."""
        return self._saved_iteration == self._progress.iteration

    def say(self, message: str) -> None:
        if self._leader:
            say(message)

    def iterations(self, state: Any) -> Iterator[int]:
        """Count the iterations that are left. The time until here is reported as start-up."""
        progress, count, steps_each = self._progress, self._count, self._steps_each
        self._state, self.saved = state, None
        del state  # or this generator would hold it in memory to the end
        if self._leader:
            self._write_config()
            self._open_log()
        patience = 5 if self._saves_alone else 60  # else only a tick of all processes leads to a checkpoint
        self._cleanup.enter_context(self._signals.caught(self._save_while_stuck, patience))
        self._bar = progress_bar(
            total=count * steps_each, initial=progress.step, unit="step", unit_scale=True, smoothing=0, miniters=0,
            mininterval=0.5, disable=not self._leader,
        )  # fmt: skip
        self._cleanup.callback(self._bar.close)
        self._cleanup.enter_context(sharing_cores())
        self._cleanup.callback(_under_way.reset, _under_way.set(self))
        progress.compile_seconds += time.monotonic() - self._launched
        self._next_save = progress.seconds + run_folder.SHORTEST_GAP
        for iteration in range(progress.iteration, count):
            self._iteration_began = time.monotonic()
            self.tick(0.0)
            yield iteration
            if self.args.max_minutes is not None:
                self._deadline = self._launched + 60 * self.args.max_minutes

    def tick(self, share: float) -> None:
        """Move the bar to this share of the iteration under way, and leave the loop if asked to."""
        self.share_done = share
        self._show(self._progress.step + int(share * self._steps_each))
        must_stop = self._signals.received or self._pruned or time.monotonic() > self._deadline
        if any(self._gather(int(bool(must_stop)))):
            raise _Stop

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """Python's handlers would wait for the compiler, so signals act as before the loop while all is saved."""
        began = time.monotonic()
        all_is_saved = self._progress.iteration == (self._saved_iteration or 0)
        with self._signals.released() if all_is_saved else nullcontext():
            yield
        seconds = time.monotonic() - began
        self._progress.compile_seconds += seconds
        self._iteration_began += seconds
        if not self._bar.disable:
            self._bar.start_t += seconds

    def record(self, state: Any, metrics: Mapping[str, float], work: int | None = None) -> None:
        """Log a finished iteration, and save a checkpoint if one is due. `work` replaces its steps in charts/SPS."""
        for tag, value in metrics.items():
            if not math.isfinite(value) and (tag == self._score_tag or _MUST_BE_FINITE.search(tag)):
                raise self._diverged(f"{tag} is {value}")
        metrics = {tag: value for tag, value in metrics.items() if math.isfinite(value)}  # such as a mean of nothing
        with self._lock:
            self._record(state, metrics, work)
        if self._on_iteration and self._leader:
            self._pruned |= bool(self._on_iteration({"step": self._progress.step, **metrics}))

    def _record(self, state: Any, metrics: Mapping[str, float], work: int | None) -> None:
        progress = self._progress
        if self._state_is_arrays:  # any other state is costly to fetch, and is checked when it is saved
            self._checked_policy(self._to_tensors(state))
        seconds = time.monotonic() - self._iteration_began
        if self._leader:  # first, so that no checkpoint is ahead of the log
            rate = (self._steps_each if work is None else work) / seconds
            self._log.write(
                progress.step + self._steps_each, progress.seconds + seconds, {**metrics, "charts/SPS": rate}
            )
        self._state = state
        progress.iteration += 1
        progress.step += self._steps_each
        progress.seconds += seconds
        self._scored = self._score_tag in metrics
        if self._scored:
            progress.add_episodes(
                metrics[self._score_tag], int(metrics.get("charts/episodes", 1)), self._score_episodes
            )
            self._bar.set_postfix(score=f"{progress.score:.2f}", refresh=False)
        self._show(progress.step)
        keep = self.args.keep_every > 0 and progress.iteration % self.args.keep_every == 0
        if keep or self._checkpoint_is_due():
            self._save(keep)

    def save(self) -> None:
        """Save the last recorded state now, ahead of long work that is no iteration."""
        with self._lock:
            if not self.is_saved:
                self._save()

    def add_picture(self, tag: str, picture: np.ndarray) -> None:
        """Show a picture in TensorBoard, at the step that the iteration under way will reach."""
        if self._leader:
            self._log.write_picture(self._progress.step + self._steps_each, tag, picture)

    def begin_stage(self, name: str, count: int) -> None:
        """Give the next `count` iterations the bar to themselves, so that its rate and time left are theirs."""
        self._bar_origin = self._progress.step
        self._bar.set_description(name, refresh=False)
        self._bar.initial = 0
        self._bar.reset(count * self._steps_each)

    def _checkpoint_is_due(self) -> bool:
        if self.args.checkpoint_every is not None:
            return self._progress.iteration % self.args.checkpoint_every == 0
        is_due = self._leader and self._progress.seconds >= self._next_save
        return any(self._gather(int(is_due)))  # all processes save together, by the leader's clock

    def _show(self, step: int) -> None:
        self._bar.update(step - self._bar_origin - self._bar.n)

    def _load(self) -> None:
        checkpoint = run_folder.load_latest(self.args, self.directory)
        if checkpoint:
            self.saved = checkpoint.tensors
            self._progress = progress = _Progress(**checkpoint.progress)
            self._saved_iteration = progress.iteration
            enough = self._count >= progress.iteration
            require(enough, f"the run has already made {progress.step} steps: raise the budget")

    def _check_folder(self) -> None:
        """Name what is damaged but does not keep the run from going on."""
        progress, config = self._progress, read_config(self.directory)
        self._run_id = config.get("run_id") or progress.run_id or uuid.uuid4().hex
        if progress.iteration < self._count:  # a finished run stays the work of the code that made it
            self._record_code()
        if not config:
            self._write_config()  # so that a run killed while it compiles can be resumed
        report_damage(self.directory, progress.step, progress.log_checksum)
        if self.saved and (fault := run_folder.fault_of_best(self.directory, self.args.method)):
            self.say(f"warning: {fault}. The next checkpoint becomes the best one")
            progress.best_score = None

    def _record_code(self) -> None:
        progress = self._progress
        before = progress.script if progress.iteration else None
        progress.script = self._code
        provenance.keep_copies(self.directory, type(self.args))
        if before and (changed := provenance.changed_files(before, self._code)):
            progress.earlier_scripts.append(before)
            self.say(
                f"warning: the code differs from the {', '.join(changed)} that made the first {progress.step:,} steps. "
                f"The scripts are kept in {self.directory / 'script'}, and `plainrl plot` shows this run apart"
            )

    def _check_inputs(self) -> None:
        found = {str(path): digest(path) for path in self._inputs}
        saved = self._progress.inputs
        if saved and list(saved.values()) != list(found.values()):  # files that have only moved change nothing
            for name in saved | found:
                if found.get(name) != saved.get(name):
                    self.say(f"Resuming is not exact: {name} has changed since the checkpoint.")
        self._progress.inputs = found

    def _write_config(self) -> None:
        config = {
            "method": self.args.method,
            "args": self.args.to_settings(),
            "run_id": self._run_id,
            "script": self._progress.script,
            "earlier_scripts": self._progress.earlier_scripts,
            "planned_steps": self._count * self._steps_each,
        }
        write_config(self.directory, config)

    def _open_log(self) -> None:
        step = self._progress.step
        settings = {"script": self._progress.script, **self.args.to_settings()}
        self._log = MetricsLog(self.directory, step, settings if self.args.track else None, self._run_id)
        self._cleanup.callback(self._log.close)
        self._log.write_settings(step, settings)

    def _title(self) -> str:
        title = f"{self.args.method}, preset {self.args.preset}"
        environment = getattr(self.args, "env_id", None)
        return f"{environment}: {title}" if environment else title

    def _diverged(self, what: str) -> UserError:
        return UserError(
            f"{what} after step {self._progress.step}. Check the environment's observations and rewards, or start a "
            f"new run with a lower learning rate:\n{cli.command_with_lower_learning_rates(self.args, self.directory)}"
        )

    def _checked_policy(self, tensors: Tensors) -> Tensors:
        """An iteration's last gradient step can ruin the weights, and no metric would show it."""
        policy = {name: tensor for name, tensor in tensors.items() if name.startswith(self._policy_prefix)}
        for name, tensor in policy.items():
            if tensor.dtype.kind == "f" and np.isnan(tensor).any():
                raise self._diverged(f"{name} is nan")
        return policy

    @property
    def _saves_alone(self) -> bool:
        return self._processes == 1 or self._state_is_arrays

    def _save_while_stuck(self) -> None:
        """From another thread, just before the process ends. The main thread can record nothing after this."""
        self._lock.acquire()
        if self._saves_alone and not self.summary:
            self.say("The iteration under way does not end, and is given up.")
            self._finish()

    def _save_after(self, error: BaseException | None) -> None:
        """Save the last finished iteration, unless that needs other processes, which may never hear of this error."""
        self._bar.close()
        if self._progress.iteration == 0 or not (self._saves_alone or isinstance(error, UserError)):
            return
        if not self.is_saved:
            try:
                self._save()
            except Exception as second:  # the first error is the one to report
                self.say(f"The last iteration could not be saved: {str(second).splitlines()[0]}")
            else:
                self.say(f"The run is saved as it was at step {self._progress.step:,}, in {self.directory}")

    def _save(self, keep: bool = False) -> None:
        began = time.monotonic()
        tensors = self._to_tensors(self._state)  # in every process, since it may gather from all of them
        progress, folder = self._progress, self.directory / "checkpoints"
        self._saved_iteration = progress.iteration
        policy = self._checked_policy(tensors)
        if not self._leader:
            return
        self._log.sync()
        progress.run_id = self._run_id
        progress.spaces = self._spaces
        progress.best_by_evaluation = self._score_episodes == 1
        progress.log_checksum = self._log.checksum
        folder.mkdir(exist_ok=True)
        for leftover in folder.glob(".tmp*"):  # of a write that was killed
            leftover.unlink()
        score, files = progress.score, {}
        current = self._scored or self._score_episodes > 1  # a single test speaks only for the weights that took it
        if (
            self._holds_best
            or score is None
            or progress.best_score is None
            or (current and score >= progress.best_score)
        ):
            files["best"] = policy
            if progress.episodes >= self._score_episodes:  # a few lucky episodes set no record
                progress.best_score = score
        if keep:
            files[f"step_{progress.step}"] = dict(tensors)
        files["latest"] = dict(tensors)  # last: after a kill before it, resuming writes the others again
        for name, content in files.items():
            checkpoint = Checkpoint(self.args.method, self.args.to_settings(), dataclasses.asdict(progress), content)
            save_checkpoint(folder / f"{name}.safetensors", checkpoint)
        saving_seconds = time.monotonic() - began
        self._next_save = progress.seconds + max(run_folder.SHORTEST_GAP, _TRAINING_PER_SAVING * saving_seconds)

    def _finish(self) -> None:
        progress = self._progress
        self._bar.close()
        self.save()
        self.summary = {
            "steps": progress.step,
            "seconds": progress.seconds,
            "compile_seconds": progress.compile_seconds,
            "steps_per_second": progress.step / progress.seconds if progress.step else 0.0,
            "score": progress.score,
        }
        if self._leader:
            write_json(self.directory / "summary.json", self.summary)
            save_curve(self.directory, self._score_tag, self._title())
        score = "no score yet" if progress.score is None else f"score {progress.score:.2f}"
        self.say(f"{progress.step:,} steps, {score}. Curve and checkpoints are in {self.directory}")
        if progress.iteration < self._count:
            self.say(f"Stopped early. Continue with: --run-dir {shlex.quote(str(self.directory))} --resume")
