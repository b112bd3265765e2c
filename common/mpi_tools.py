"""MPI: starting a job on this machine or joining one, and broadcasting to its ranks and mapping over them.

Rank 0 leads and works too. The others only work, and sleep while they wait.
"""

import dataclasses
import importlib.util
import json
import math
import os
import pkgutil
import select
import signal
import subprocess
import sys
import sysconfig
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, NoReturn, Protocol

import numpy as np
import psutil
from safetensors.numpy import load, save

from common import machine
from common.checkpoint import Tensors
from common.errors import UserError, import_optional, is_from_users_code, require
from common.machine import is_rank_zero
from common.messages import make_stderr_forgiving, say
from common.run import tick
from common.stopping import STOP_SIGNALS

Header = Mapping[str, Any]  # of a message: JSON values

_RESUME_ADVICE = "What was checkpointed is kept: a training run continues with --resume"
_SECONDS_TO_ANSWER = 5  # for the other ranks, after a signal
_FAREWELL = {"farewell": True}
_broken = threading.Event()  # a rank or the launcher is gone, so waiting for an answer is in vain

# ------------------------------------------------------------------------------------------------- broadcast and map


class Replica(Protocol):
    """A rank's copy of the model that rank 0 broadcasts."""

    def pack(self, model: Any) -> tuple[Header, Tensors]:
        """On rank 0: the model as a message."""

    def update(self, header: Header, tensors: Tensors) -> None:
        """On every rank: become the model of that message."""

    def call(self, function: Callable[..., Tensors], *rows: np.ndarray, **options: Any) -> Tensors:
        """Call `function` with the copy as its first argument."""


class RankPool:
    """Rank 0's handle on all ranks, itself included. Without a communicator it does every task itself."""

    def __init__(self, replica: Replica, communicator: Any = None) -> None:
        self._replica = replica
        self._communicator = communicator
        self.size: int = communicator.size if communicator else 1
        self.one_by_one = False  # rank 0 does all of a `map`, item after item
        self.on_progress: Callable[[float], Any] = tick  # hears the share of a `map` that is done, and may raise

    def broadcast(self, model: Any) -> None:
        """Give every rank the model as it is now. Later changes reach the ranks only with another broadcast."""
        header, tensors = self._replica.pack(model)
        self._exchange({"model": header, "tasks": self.size}, tensors)

    def map(
        self,
        function: Callable[..., Tensors],
        items: Any,
        task_size: int,
        candidates: np.ndarray | None = None,
        **options: Any,
    ) -> Tensors:
        """Scatter `items`, an array of seeds or numbers, over the ranks, and gather the results in its shape.

        For each task of B <= `task_size` items, a rank calls `function(model, items [B], **options)`, which returns
        a dict of arrays [B, ...]. The tasks do not depend on the number of ranks, so neither do the results.

        With `candidates` [P, N], candidate i goes with the i-th of P equal parts of `items`, and the call is
        `function(model, items [B], candidates [B, N], **options)`.

        The function travels by its name, so it must be at the top level of its file. Options are JSON values.
        """
        items = np.asarray(items)
        task_size = 1 if self.one_by_one else task_size
        tasks = math.ceil(items.size / task_size)
        order = np.arange(items.size)
        tensors = {}
        if candidates is not None:
            if len(candidates) > 1:  # a good candidate's episodes are all long, so they are spread over the tasks
                order = np.argsort(order % tasks, kind="stable")
            tensors["candidates"] = candidates
            tensors["candidate_of_item"] = order * len(candidates) // items.size
        tensors["items"] = items.ravel()[order]
        name = f"{function.__module__}:{function.__qualname__}"
        request = {"function": name, "tasks": tasks, "task_size": task_size, "options": options}
        results = self._exchange(request, tensors, function)
        gathered = {}
        for key in results[0]:
            values = np.concatenate([result[key] for result in results])[order.argsort()]
            gathered[key] = values.reshape(*items.shape, *values.shape[1:])
        return gathered

    def _exchange(self, request: Header, tensors: Tensors, function: Any = None) -> list[Tensors]:
        """Every rank gets the same message, and task i goes to rank i mod size. Returns the results in order."""
        count = request["tasks"]
        report = self.on_progress if function else lambda share: None
        size = 1 if self.one_by_one and function else self.size
        helpers = range(1, min(size, count))
        if helpers:
            _send(self._communicator, helpers, request, tensors)
        results: list[dict[str, np.ndarray]] = [{} for _ in range(count)]
        our_tasks = range(0, count, size)
        for done, task in enumerate(our_tasks, 1):
            results[task].update(_do_task(self._replica, request, tensors, task, function))
            report(done / len(our_tasks))
        for rank in helpers:
            header, answer = _receive(self._communicator, rank, lambda: report(1.0))
            require("refusal" not in header, header.get("refusal", ""))
            if "failure" in header:
                raise OSError(f"rank {rank} failed: {header['failure']}. {_RESUME_ADVICE}")
            for name, tensor in answer.items():
                number, _, key = name.partition("/")
                results[int(number)][key] = tensor
        return list(results)

    def _dismiss(self, patience: float = math.inf) -> None:
        deadline = time.monotonic() + patience

        def idle() -> None:
            if time.monotonic() > deadline:
                raise TimeoutError

        farewells = [self._communicator.Isend(_pack(_FAREWELL, {}), rank) for rank in range(1, self.size)]
        try:
            for rank, farewell in enumerate(farewells, 1):
                while _receive(self._communicator, rank, idle)[0] != _FAREWELL:  # results that nobody waits for
                    pass
                farewell.Wait()
        except OSError:
            os._exit(1)  # finalising MPI would wait for the lost rank


def _do_task(replica: Replica, request: Header, tensors: Tensors, task: int, function: Any = None) -> Tensors:
    if "model" in request:
        replica.update(request["model"], tensors)
        return {}
    part = slice(task * request["task_size"], (task + 1) * request["task_size"])
    rows = [tensors["items"][part]]
    if "candidates" in tensors:
        rows.append(tensors["candidates"][tensors["candidate_of_item"][part]])
    return replica.call(function or pkgutil.resolve_name(request["function"]), *rows, **request["options"])


def _serve(communicator: Any, replica: Replica) -> NoReturn:
    for number in STOP_SIGNALS:  # rank 0 gets them too, saves, and dismisses the others
        signal.signal(number, lambda *_: None)
    try:
        while (message := _receive(communicator, 0))[0] != _FAREWELL:
            _send(communicator, [0], *_answer(communicator, replica, *message))
        _send(communicator, [0], _FAREWELL, {})
    except BaseException:
        _abort(communicator)
    raise SystemExit(0)


def _answer(communicator: Any, replica: Replica, request: Header, tensors: Tensors) -> tuple[Header, Tensors]:
    """This rank's results, or else its error, so that rank 0 can save before the job ends."""
    results = {}
    try:
        for task in range(communicator.rank, request["tasks"], communicator.size):
            result = _do_task(replica, request, tensors, task)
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


def _pack(header: Header, tensors: Tensors) -> bytes:
    """JSON and safetensors, so that no rank unpickles anything."""
    return json.dumps(header).encode() + b"\n" + save({name: np.asarray(x, order="C") for name, x in tensors.items()})


def _send(communicator: Any, ranks: Iterable[int], header: Header, tensors: Tensors) -> None:
    message = _pack(header, tensors)
    for rank in ranks:
        _sleep_until(communicator.Isend(message, rank).Test)


def _receive(communicator: Any, rank: int, idle: Callable[[], None] = lambda: None) -> tuple[Header, Tensors]:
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
            raise OSError(f"a rank of the MPI job or its launcher was killed. {_RESUME_ADVICE}")
        idle()
        time.sleep(min(1e-4 + (time.monotonic() - began) / 50, 0.02))


# ----------------------------------------------------------------------------------------------------- joining a job

# The first that is set counts, since mpiexec may run within a Slurm job. PMIx has no variable for the size.
_SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")
_OPEN_MPI_LIBRARY = "libmpi.40.dylib" if sys.platform == "darwin" else "libmpi.so.40"  # of versions 3 to 5


def _announced_size() -> int | None:
    """The number of tasks that the launcher started, if it says."""
    return next((int(os.environ[name]) for name in _SIZE_VARIABLES if name in os.environ), None)


def _is_in_job() -> bool:
    """A job of one task counts as none: srun sets a rank for every program that it starts."""
    return any(name in os.environ for name in machine.MPI_RANK_VARIABLES) and _announced_size() != 1


def choose_library() -> None:
    """mpi4py would load the mpich wheel, which can join neither Open MPI's launcher nor one that speaks only PMIx."""
    only_pmix = "PMIX_RANK" in os.environ and "PMI_RANK" not in os.environ
    if only_pmix or "OMPI_COMM_WORLD_RANK" in os.environ:
        os.environ.setdefault("MPI4PY_LIBMPI", _OPEN_MPI_LIBRARY)


@contextmanager
def join_job(replica: Replica) -> Iterator[RankPool]:
    """Only rank 0 enters the block. The others serve its `broadcast` and `map` until it leaves, and then exit."""
    if not _is_in_job():
        yield RankPool(replica)
        return
    _attach_to_launcher()
    communicator = _connect()
    if communicator.rank:
        _serve(communicator, replica)
    ranks = RankPool(replica, communicator)
    try:
        yield ranks
    except BaseException as error:
        if not _speaks_for_itself(error):
            _abort(communicator)
        if isinstance(error, SystemExit):  # a signal has stopped the run, which is saved. A rank may hang in a step
            ranks._dismiss(patience=_SECONDS_TO_ANSWER)
        else:
            ranks._dismiss()
        raise
    ranks._dismiss()


def _connect() -> Any:
    """The communicator of all ranks."""
    advice = "set MPI4PY_LIBMPI to the path of the libmpi that belongs to this job's launcher"
    choose_library()
    try:
        communicator = import_optional("mpi4py.MPI", "an MPI job").COMM_WORLD
    except RuntimeError as error:
        raise UserError(f"{' '.join(str(error).splitlines()[:2])}: {advice}") from None
    size = _announced_size()
    require(communicator.size > 1 or size is None, f"MPI finds 1 rank in a job of {size}: {advice}")
    return communicator


def _speaks_for_itself(error: BaseException) -> bool:
    """Whether an error needs no traceback."""
    return isinstance(error, UserError | OSError | SystemExit) and not is_from_users_code(error)


def _abort(communicator: Any) -> NoReturn:
    """End all ranks now. After a plain exception the others would wait for ever."""
    traceback.print_exc()
    say(f"error: rank {communicator.rank} failed: {sys.exception()}. {_RESUME_ADVICE}")
    communicator.Abort(1)
    os._exit(1)  # MPICH's Abort may return


# ---------------------------------------------------------------------------------------------------- starting a job

_HANDOVER = "PLAINRL_MPI_HANDOVER"  # the variable of the environment that holds `_handover`
_SCRIPT_MODULE = "__mpi_rank__"  # what the script is called in a rank that was started here
_SECONDS_TO_SAVE = 15  # for rank 0, once the job is broken


def must_launch_ranks(num_workers: int | None, on_iteration: object = None) -> bool:
    """Whether several ranks are wanted, by default one per core, and this process is not yet one of them."""
    if on_iteration and not _is_in_job():
        require((num_workers or 1) == 1, "on_iteration cannot be sent to other processes: give num_workers=1")
        return False
    return not _is_in_job() and (num_workers or machine.cores()) > 1


def launch_ranks(function: Callable[[Any], Any], args: Any, num_workers: int | None) -> Any:
    """Call a script's `function(args)` on every rank of a new job. Return or raise as it does on rank 0."""
    script = function.__globals__
    args_type = next(kind for kind in type(args).__mro__ if kind.__name__ in script)
    call = {
        "function": function.__name__,
        "args_type": args_type.__name__,
        "args": json.loads(json.dumps(dataclasses.asdict(args), default=str)),
    }
    entry = f"from {__name__} import _run_rank; _run_rank()"
    words = ["-P", "-c", entry, os.path.abspath(script["__file__"])]
    return launch(num_workers or machine.cores(), words, call)


def launch(size: int, words: Sequence[str], again: Mapping[str, Any]) -> Any:
    """Run `python *words` on `size` ranks, which find `again` in their handover, and wait for the reply."""
    # Unlike the wheel's plain mpiexec, this launcher listens on no port. One on PATH may belong to another MPI.
    launcher = Path(sysconfig.get_path("scripts"), "mpiexec.gforker")
    require(
        launcher.exists() and importlib.util.find_spec("mpi4py"),
        "more than one worker needs the optional packages mpi4py and mpich: pip install mpi4py mpich, "
        "or start the script with your own mpiexec, or give --num-workers 1",
    )
    with ExitStack() as cleanup:
        _open_standard_streams()
        lifeline, held = os.pipe()
        cleanup.callback(os.close, held)
        answer, reply = os.pipe()
        streams = [os.dup(2 if sys.stdout is sys.stderr else 1), os.dup(2)]
        environment = _outside_any_job() | {
            _HANDOVER: json.dumps({"again": again, "lifeline": lifeline, "reply": reply, "streams": streams}),
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),  # the ranks import what this process can
            "UCX_TLS": "self,sm",
        }
        theirs = lifeline, reply, *streams
        job = subprocess.Popen(
            [launcher, "-n", str(size), sys.executable, *words],
            env=environment,
            pass_fds=theirs,
            stdin=subprocess.DEVNULL,
            stdout=streams[0],
            start_new_session=True,
        )
        for descriptor in theirs:
            os.close(descriptor)
        caught = _forward_signals(job, cleanup)
        with open(answer) as file:
            text = file.read()
        status = job.wait()
    outcome = json.loads(text or "{}")
    if "result" in outcome:
        return outcome["result"]
    if caught and outcome.keys() <= {"exit"}:
        raise SystemExit(128 + caught[0])
    if not outcome:
        raise OSError(
            f"a rank of the MPI job failed or was killed (the launcher's status is {status}). {_RESUME_ADVICE}"
        )
    ((kind, content),) = outcome.items()
    raise {"exit": SystemExit, "UserError": UserError}.get(kind, OSError)(content)


def _open_standard_streams() -> None:
    """A closed one would be taken by a pipe below, and the ranks would print into that."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def _forward_signals(job: subprocess.Popen[bytes], cleanup: ExitStack) -> list[int]:
    """Returns the list to which each signal is added as it arrives."""
    caught: list[int] = []

    def kill(process: psutil.Process) -> None:
        with suppress(psutil.Error):
            process.kill()

    def forward(number: int, _: object) -> None:
        caught.append(number)
        with suppress(psutil.Error):
            for process in psutil.Process(job.pid).children(recursive=True):  # a rank's simulator may outlive it
                cleanup.callback(kill, process)
        job.send_signal(signal.SIGTERM if number == signal.SIGHUP else number)  # the launcher would die of SIGHUP

    if threading.current_thread() is threading.main_thread():
        for number in STOP_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as nohup has it
                cleanup.callback(signal.signal, number, signal.signal(number, forward) or signal.SIG_DFL)
    return caught


def _outside_any_job() -> dict[str, str]:
    """This process's environment, less what would tie new ranks to another launcher or its library."""
    prefixes = ("PMI_", "PMIX_", "OMPI_", "MPI4PY_LIBMPI", "MPI4PY_MPIABI")
    return {name: value for name, value in os.environ.items() if not name.startswith(prefixes)}


def _run_rank() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # there is nothing to save yet
    machine.reuse_freed_memory()
    machine.collect_garbage_seldom()
    _attach_to_launcher()
    spec: Any = importlib.util.spec_from_file_location(_SCRIPT_MODULE, sys.argv[1])
    script = sys.modules[_SCRIPT_MODULE] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(script)
    call = _handover()["again"]
    function, args_type = (getattr(script, call[name]) for name in ("function", "args_type"))
    _reply_with(lambda: function(args_type(**call["args"])))


def _reply_with(call: Callable[[], Any]) -> Any:
    """Tell the process that started the job what `call` returns or raises on rank 0."""
    if not is_rank_zero():
        return call()
    outcome: dict[str, Any]
    try:
        outcome = {"result": call()}
    except SystemExit as stop:
        outcome = {"exit": stop.code}
    except (UserError, OSError) as error:
        if is_from_users_code(error):
            raise
        outcome = {type(error).__name__: str(error)}
    with open(_handover()["reply"], "w") as reply:
        json.dump(outcome, reply)
    return outcome.get("result")


def _handover() -> dict[str, Any]:
    """What `launch` tells the ranks that it starts. Empty under any other launcher."""
    return json.loads(os.environ.get(_HANDOVER, "{}"))


@cache
def _attach_to_launcher() -> None:
    """Take over the streams of the process that started the job, and from now on end with it."""
    given = _handover()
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
