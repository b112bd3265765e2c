"""A batch of adapters, stepped in this process or shared among worker processes.

Each environment depends on its own seeds and actions alone, so the number of workers changes no result.

Shapes: B environments.
"""

import os
import signal
import socket
import subprocess
import threading
import time
import traceback
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from common.errors import UserError, is_from_users_code
from common.machine import call_in_new_process
from envs.gym.adapter import VIDEO_FRAMES, Adapter, Seen, Setup, stacked

_SECONDS_TO_CLOSE = 5


class _Batch:
    """Nothing resets by itself, so the observation after an episode's last step is the true one.

    The methods take some of its `rows`, and a column of arguments with one for each.
    """

    def __init__(self) -> None:
        self._adapters: list[Adapter] = []
        self._frames: list[np.ndarray] = []

    def make(self, rows: np.ndarray, record: np.ndarray, setup: Setup, limit: int | None) -> tuple[()]:
        self._adapters.extend(Adapter(setup, render) for render in record)
        self._limit = limit
        self._is_recording = record[0] and self._adapters[0].env.render_mode == "rgb_array"
        return ()

    def reset(self, rows: np.ndarray, seeds: np.ndarray) -> Seen:
        seen = [self._adapters[row].reset(int(seed), self._limit) for row, seed in zip(rows, seeds, strict=True)]
        self._record(is_last=False)
        return stacked(seen)

    def step(self, rows: np.ndarray, actions: np.ndarray) -> tuple[Seen, np.ndarray, list[dict[str, float]]]:
        """Of all rows. Gives the reward, terminated and truncated [B, 3], and the numbers in each last info."""
        steps = [adapter.step(action) for adapter, action in zip(self._adapters, actions, strict=True)]
        outcomes = np.array([step[1:] for step in steps], np.float32)
        ended = outcomes[:, 1:].max(1) > 0
        self._record(is_last=ended[0])
        infos = [self._adapters[row].info_numbers() for row in rows[ended]]
        return stacked([step[0] for step in steps]), outcomes, infos

    def replay(self, rows: np.ndarray, seeds: np.ndarray, actions: np.ndarray, ages: np.ndarray) -> tuple[Any, ...]:
        """Play each environment from its seed through its actions. A return is NaN if they cannot all be played."""
        seen, returns = [], np.zeros(len(rows), np.float32)
        for row, adapter in enumerate(self._adapters):
            seen.append(adapter.reset(int(seeds[row]), self._limit))
            for action in actions[row, : ages[row]]:
                is_lost = not adapter.actions.allows(seen[row].action_mask, action)
                if not is_lost:
                    seen[row], reward, terminated, truncated = adapter.step(action)
                    returns[row] += np.float32(reward)
                if is_lost or terminated or truncated:
                    returns[row] = np.nan
                    break
        return stacked(seen), returns

    def frames(self, rows: np.ndarray) -> list[np.ndarray]:
        """What the first environment rendered in its first episode."""
        return self._frames

    def _record(self, is_last: bool) -> None:
        if self._is_recording:
            self._frames.append(self._adapters[0].render())
            self._is_recording = not is_last and len(self._frames) < VIDEO_FRAMES

    # As a host, like `_Worker`.

    def send(self, method: str, *arguments: Any) -> None:
        self._answer = getattr(self, method)(*arguments)

    def receive(self) -> Any:
        return self._answer

    def close(self) -> None:
        with ExitStack() as cleanup:
            for adapter in self._adapters:
                cleanup.callback(adapter.close)


class _Worker:
    """A process that imports neither the script nor its framework, and that ends when this one does."""

    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            descriptor = theirs.fileno()
            # In its own session it does not hear Ctrl-C, after which this process still finishes its step.
            self._process = call_in_new_process(serve, descriptor, pass_fds=[descriptor], start_new_session=True)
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
    batch = _Batch()
    with suppress(EOFError, OSError):
        while True:
            method, arguments = connection.recv()
            try:
                reply = False, getattr(batch, method)(*arguments)
            except Exception as error:
                reply = True, RuntimeError(f"the environment failed in a worker process:\n{traceback.format_exc()}")
                if type(error) in (UserError, OSError) and not is_from_users_code(error):  # one of our messages
                    reply = True, type(error)(str(error))
            connection.send(reply)
    batch.close()


def _end_after_parent(parent: int) -> None:
    """For an environment that hangs in a step."""
    while os.getppid() == parent:
        time.sleep(1)
    time.sleep(_SECONDS_TO_CLOSE)
    os.killpg(0, signal.SIGKILL)  # with any simulator that it started


class EnvPool:
    """`count` environments. With no `num_workers` they run in this process. A `limit` replaces their own."""

    def __init__(self, setup: Setup, count: int, num_workers: int, limit: int | None, record: bool = False) -> None:
        self.all_rows = np.arange(count)
        shares = np.array_split(self.all_rows, min(max(1, num_workers), count))
        self._starts = [int(rows[0]) for rows in shares]
        self._hosts: list[Any] = []
        try:
            self._hosts.extend(_Worker() if num_workers else _Batch() for _ in shares)
            self.call("make", self.all_rows, record & (self.all_rows == 0), shared=(setup, limit))
        except BaseException:
            self.close()
            raise

    def call(self, method: str, rows: np.ndarray, *columns: np.ndarray, shared: tuple[Any, ...] = ()) -> Any:
        """A method of `_Batch`, on these `rows` in ascending order."""
        edges = [*rows.searchsorted(self._starts), len(rows)]
        busy = []
        for index, host in enumerate(self._hosts):
            part = slice(edges[index], edges[index + 1])
            if part.start < part.stop:
                host.send(method, rows[part] - self._starts[index], *(column[part] for column in columns), *shared)
                busy.append(host)
        return _joined([host.receive() for host in busy])

    def close(self) -> None:
        while self._hosts:
            self._hosts.pop().close()


def _joined(parts: list[Any]) -> Any:
    """Concatenate arrays or lists, or tuples of them."""
    first = parts[0]
    if len(parts) == 1:
        return first
    if isinstance(first, np.ndarray):
        return np.concatenate(parts)
    if isinstance(first, list):
        return [item for part in parts for item in part]
    fields = [_joined(list(column)) for column in zip(*parts, strict=True)]
    return first._make(fields) if hasattr(first, "_make") else tuple(fields)
