"""A batch of Gymnasium environments, stepped in this process or shared among worker processes.

Each environment depends on its own seeds and actions alone, so the number of workers changes no result.
"""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

from common.errors import UserError
from envs.gym.batch import EnvBatch, Observations, Outcomes
from envs.gym.naming import EnvName

_SECONDS_TO_CLOSE = 5


@cache
def env_thread() -> ThreadPoolExecutor:
    """The one thread that runs this process's environments. JAX calls from many, which OpenGL, for one, cannot bear."""
    return ThreadPoolExecutor(1, "environments")


class _InThisProcess:
    def __init__(self) -> None:
        self._server = _Server()

    def send(self, method: str, *arguments: Any) -> None:
        self._future = env_thread().submit(self._server.answer, method, arguments)

    def receive(self) -> Any:
        return self._future.result()

    def close(self) -> None:
        self.send("close")
        self.receive()


class _Server:
    batch: EnvBatch | None = None

    def answer(self, method: str, arguments: tuple[Any, ...]) -> Any:
        if method == "make":
            self.batch = EnvBatch(*arguments)
        elif self.batch is not None:
            return getattr(self.batch, method)(*arguments)
        return None


class _Worker:
    """A process that imports neither the script nor its framework, and that ends when this one does."""

    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        paths = [str(Path(__file__).parents[2]), *filter(None, sys.path)]
        code = f"import sys; sys.path[:] = {paths!r}; import envs.gym.pool; envs.gym.pool.serve({theirs.fileno()})"
        with theirs:
            # In its own session it does not hear Ctrl-C, after which this process still finishes its step.
            self._process = subprocess.Popen(
                [sys.executable, "-c", code],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                start_new_session=True,
            )
        self._connection = Connection(ours.detach())

    def send(self, method: str, *arguments: Any) -> None:
        with suppress(OSError):  # `receive` reports it
            self._connection.send((method, arguments))

    def receive(self) -> Any:
        try:
            while not self._connection.poll(1):
                if self._process.poll() is not None:  # a process that it forked holds the connection open
                    raise EOFError
            failed, answer = self._connection.recv()
        except (EOFError, OSError):
            raise UserError(
                f"an environment's worker process died with status {self._process.wait()}: "
                "check its memory, or find the fault with --num-workers 0"
            ) from None
        if failed:
            raise answer
        return answer

    def close(self) -> None:
        self._connection.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_SECONDS_TO_CLOSE)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)  # with any simulator that it started
        self._process.wait()


def serve(descriptor: int) -> None:
    """A worker's main."""
    with suppress(OSError):
        os.dup2(2, 1)  # stdout holds the JSON of `eval` alone
    threading.Thread(target=_end_after_parent, args=[os.getppid()], daemon=True).start()
    connection = Connection(descriptor)
    server = _Server()
    with suppress(EOFError, OSError):
        while True:
            request = connection.recv()
            try:
                reply = False, server.answer(*request)
            except UserError as error:
                reply = True, UserError(str(error))
            except Exception:
                reply = True, RuntimeError(f"the environment failed in a worker process:\n{traceback.format_exc()}")
            connection.send(reply)
    server.answer("close", ())


def _end_after_parent(parent: int) -> None:
    """For an environment that hangs in a step."""
    while os.getppid() == parent:
        time.sleep(1)
    time.sleep(_SECONDS_TO_CLOSE)
    os._exit(1)


class EnvPool:
    """The methods of `EnvBatch`, for `count` environments. With no `num_workers` they run in this process."""

    def __init__(self, name: EnvName, count: int, num_workers: int, masked: bool, record: bool = False) -> None:
        self._rows = [rows for rows in np.array_split(np.arange(count), max(1, num_workers)) if len(rows)]
        self._hosts: list[Any] = []
        try:
            for rows in self._rows:
                self._hosts.append(_Worker() if num_workers else _InThisProcess())
                self._hosts[-1].send("make", name, len(rows), masked, record and rows[0] == 0)
            for host in self._hosts:
                host.receive()
        except BaseException:
            self.close()
            raise
        self._last: list[Observations | None] = [None] * len(self._hosts)

    def reset(self, which: np.ndarray, seeds: np.ndarray) -> Observations:
        """The first call must reset all."""
        due = [index for index, rows in enumerate(self._rows) if which[rows].any()]
        for index in due:
            self._hosts[index].send("reset", which[self._rows[index]], seeds[self._rows[index]])
        for index in due:
            self._last[index] = self._hosts[index].receive()
        return _joined(self._last)

    def step(self, actions: np.ndarray, at_limit: np.ndarray) -> tuple[Outcomes, dict[int, dict[str, float]]]:
        for host, rows in zip(self._hosts, self._rows, strict=True):
            host.send("step", actions[rows], at_limit[rows])
        outcomes = []
        infos: dict[int, dict[str, float]] = {}
        for host, rows in zip(self._hosts, self._rows, strict=True):
            outcome, own_infos = host.receive()
            outcomes.append(outcome)
            infos |= {int(rows[row]): info for row, info in own_infos.items()}
        return _joined(outcomes), infos

    def replay(self, seeds: np.ndarray, actions: list[np.ndarray]) -> tuple[Observations, np.ndarray]:
        for host, rows in zip(self._hosts, self._rows, strict=True):
            host.send("replay", seeds[rows], [actions[row] for row in rows])
        answers = [host.receive() for host in self._hosts]
        self._last = [observations for observations, _ in answers]
        return _joined(answers)

    def frames(self) -> list[np.ndarray]:
        self._hosts[0].send("frames")
        return self._hosts[0].receive()

    def close(self) -> None:
        while self._hosts:
            self._hosts.pop().close()


def _joined(parts: list[Any]) -> Any:
    """Concatenate arrays, or tuples of them."""
    first = parts[0]
    if len(parts) == 1:
        return first
    if isinstance(first, np.ndarray):
        return np.concatenate(parts)
    fields = [_joined(list(column)) for column in zip(*parts, strict=True)]
    return first._make(fields) if hasattr(first, "_make") else tuple(fields)
