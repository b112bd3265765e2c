"""Spreading tasks over MPI ranks. Rank 0 leads and works too; the others only work, and sleep while they wait."""

import json
import os
import select
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any, NoReturn

import numpy as np
from safetensors.numpy import load, save

from common.checkpoint import Tensors
from common.errors import UserError, import_optional, is_from_users_code, require
from common.machine import is_rank_zero
from common.messages import make_stderr_forgiving, say
from common.mpi_environment import announced_size, choose_library, is_in_job
from common.run import STOP_SIGNALS

__all__ = ["Ranks", "Request", "Work", "join_job"]

Request = Mapping[str, Any]  # JSON values
Work = Callable[[Request, Tensors, Iterable[int]], Iterator[Tensors]]  # yields a result for each task that it is given

HANDOVER = "PLAINRL_MPI_HANDOVER"
RESUME_ADVICE = "What was checkpointed is kept: a training run continues with --resume"

_FAREWELL = {"farewell": True}
_SECONDS_TO_SAVE = 15  # for rank 0, once the job is broken
_broken = threading.Event()  # a rank or the launcher is gone, so waiting for an answer is in vain


class Ranks:
    """Rank 0's handle on the job. Without a communicator it does every task itself."""

    def __init__(self, work: Work, communicator: Any = None) -> None:
        self._work = work
        self._communicator = communicator
        self.size: int = communicator.size if communicator else 1

    def map(
        self, request: Request, tensors: Tensors, count: int, tick: Callable[[float], None] = lambda _: None
    ) -> list[Tensors]:
        """The results of tasks 0 to count - 1. `tick` hears the share that is done, and may raise to end the job."""
        helpers = range(1, min(self.size, count))
        if helpers:
            _send(self._communicator, helpers, {"request": request, "count": count}, tensors)
        results: dict[int, Tensors] = {}
        own = range(0, count, self.size)
        for task, result in zip(own, self._work(request, tensors, own), strict=True):
            results[task] = result
            tick(len(results) / len(own))
        for rank in helpers:
            header, answer = _receive(self._communicator, rank, lambda: tick(1.0))
            require("refusal" not in header, header.get("refusal", ""))
            if "failure" in header:
                raise OSError(f"rank {rank} failed: {header['failure']}. {RESUME_ADVICE}")
            for name, tensor in answer.items():
                number, _, key = name.partition("/")
                results[int(number)] = {**results.get(int(number), {}), key: tensor}
        return [results.get(task, {}) for task in range(count)]

    def _dismiss(self) -> None:
        farewells = [self._communicator.Isend(_pack(_FAREWELL, {}), rank) for rank in range(1, self.size)]
        try:
            for rank, farewell in enumerate(farewells, 1):
                while _receive(self._communicator, rank)[0] != _FAREWELL:  # results that nobody waits for any more
                    pass
                farewell.Wait()
        except OSError:
            os._exit(1)  # finalising MPI would wait for the lost rank


@contextmanager
def join_job(work: Work) -> Iterator[Ranks]:
    """Only rank 0 enters the block. The others `work` until it leaves, and then exit."""
    if not is_in_job():
        yield Ranks(work)
        return
    attach_to_launcher()
    communicator = _connect()
    if communicator.rank:
        _serve(communicator, work)
    ranks = Ranks(work, communicator)
    try:
        yield ranks
    except BaseException as error:
        if not _speaks_for_itself(error):
            _abort(communicator)
        ranks._dismiss()
        raise
    ranks._dismiss()


def _connect() -> Any:
    """The communicator of all ranks."""
    cure = "set MPI4PY_LIBMPI to the path of the libmpi that belongs to this job's launcher"
    choose_library()
    try:
        communicator = import_optional("mpi4py.MPI", "an MPI job").COMM_WORLD
    except RuntimeError as error:
        raise UserError(f"{' '.join(str(error).splitlines()[:2])}: {cure}") from None
    size = announced_size()
    require(communicator.size > 1 or size is None, f"MPI finds 1 rank in a job of {size}: {cure}")
    return communicator


def handover() -> dict[str, Any]:
    """What common/mpi_launch.py tells the ranks that it starts. Empty under any other launcher."""
    return json.loads(os.environ.get(HANDOVER, "{}"))


@cache
def attach_to_launcher() -> None:
    """Take over the streams of the process that started the job, and from now on end with it."""
    given = handover()
    for number, stream in enumerate(given.get("streams", ()), 1):
        os.dup2(stream, number)  # our launcher stops forwarding a rank's output at the first byte that is not ASCII
        os.close(stream)
    make_stderr_forgiving()
    if given and is_rank_zero() and threading.current_thread() is threading.main_thread():
        # When a rank is lost, our launcher sends SIGINT, and SIGQUIT a second later. Saving may take longer.
        signal.signal(signal.SIGQUIT, lambda *_: _broken.set())
    threading.Thread(target=_die_with_launcher, args=(os.getppid(), given.get("lifeline")), daemon=True).start()


def _die_with_launcher(parent: int, lifeline: int | None) -> None:
    """The lifeline closes when the process that started the job dies, even by kill -9."""

    def is_cut(seconds: float) -> bool:
        return bool(select.select([] if lifeline is None else [lifeline], [], [], seconds)[0])

    while os.getppid() == parent and not _broken.is_set():
        if is_cut(0.2):
            os._exit(1)
    if is_rank_zero() and not is_cut(0):
        _broken.set()
        os.kill(os.getpid(), signal.SIGTERM)  # a run saves its last iteration; anything else ends here
        is_cut(_SECONDS_TO_SAVE)
    os._exit(1)


def _serve(communicator: Any, work: Work) -> NoReturn:
    for number in STOP_SIGNALS:  # rank 0 gets them too, saves, and dismisses the others
        signal.signal(number, lambda *_: None)
    try:
        while (message := _receive(communicator, 0))[0] != _FAREWELL:
            _send(communicator, [0], *_answer(communicator, work, *message))
        _send(communicator, [0], _FAREWELL, {})
    except BaseException:
        _abort(communicator)
    raise SystemExit(0)


def _answer(communicator: Any, work: Work, header: Request, tensors: Tensors) -> tuple[Request, Tensors]:
    """This rank's results, or else its error, so that rank 0 can save before the job ends."""
    tasks = range(communicator.rank, header["count"], communicator.size)
    results = {}
    try:
        for task, result in zip(tasks, work(header["request"], tensors, tasks), strict=True):
            results.update({f"{task}/{name}": tensor for name, tensor in result.items()})
            if communicator.Iprobe(0):  # the farewell
                break
    except UserError as error:
        return {"refusal": str(error)}, {}
    except Exception as error:
        if not _speaks_for_itself(error):
            traceback.print_exc()
        return {"failure": str(error) or repr(error)}, {}
    return {}, results


def _speaks_for_itself(error: BaseException) -> bool:
    """Whether an error needs no traceback."""
    return isinstance(error, UserError | OSError | SystemExit) and not is_from_users_code(error)


def _abort(communicator: Any) -> NoReturn:
    """End all ranks now. After a plain exception the others would wait for ever."""
    traceback.print_exc()
    say(f"error: rank {communicator.rank} failed: {sys.exception()}. {RESUME_ADVICE}")
    communicator.Abort(1)
    os._exit(1)  # MPICH's Abort may return


def _pack(header: Request, tensors: Tensors) -> bytes:
    """JSON and safetensors, so that no rank unpickles anything."""
    return json.dumps(header).encode() + b"\n" + save({name: np.asarray(x, order="C") for name, x in tensors.items()})


def _send(communicator: Any, ranks: Iterable[int], header: Request, tensors: Tensors) -> None:
    message = _pack(header, tensors)
    for rank in ranks:
        _sleep_until(communicator.Isend(message, rank).Test)


def _receive(communicator: Any, rank: int, idle: Callable[[], None] = lambda: None) -> tuple[Request, Tensors]:
    from mpi4py import MPI

    status = MPI.Status()
    _sleep_until(lambda: communicator.Iprobe(rank, status=status), idle)
    message = bytearray(status.Get_count())
    communicator.Recv(message, rank)
    header, _, body = bytes(message).partition(b"\n")
    return json.loads(header), load(body)


def _sleep_until(ready: Callable[[], bool], idle: Callable[[], None] = lambda: None) -> None:
    """MPI's own waits spin. The pause grows with the wait, to at most 20 ms."""
    began = time.monotonic()
    while not ready():
        if _broken.is_set():
            raise OSError(f"a rank of the MPI job or its launcher was killed. {RESUME_ADVICE}")
        idle()
        time.sleep(min(1e-4 + (time.monotonic() - began) / 50, 0.02))
