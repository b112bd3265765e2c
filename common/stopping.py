"""Stopping a run by a signal: at its next `tick`, or from another thread if it is stuck, as in a hung simulator."""

import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import psutil

STOP_SIGNALS = tuple(number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP"))


class StopSignals:
    """Notes the signals that ask a run to stop. Only the main thread can catch them."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._earlier_handlers: dict[int, Any] = {}

    @contextmanager
    def caught(self, save: Callable[[], None], patience: float) -> Iterator[None]:
        """If the block is not left soon after a second signal, or `patience` seconds after any but Ctrl-C, a thread
        calls `save` and ends this process with all that it has started.
        """
        with ExitStack() as undo:
            if threading.current_thread() is threading.main_thread():
                for number in STOP_SIGNALS:
                    if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN:  # as nohup has it
                        self._earlier_handlers[number] = signal.signal(number, self._note) or signal.SIG_DFL
                        undo.callback(signal.signal, number, self._earlier_handlers[number])
                # A handler waits until the main thread runs Python again. This socket hears of a signal at once.
                heard, told = socket.socketpair()
                undo.enter_context(heard)
                undo.enter_context(told).setblocking(False)
                left = threading.Event()
                watcher = threading.Thread(target=_watch, args=(heard, left, save, patience), daemon=True)
                watcher.start()
                undo.callback(watcher.join)  # a thread that frees a framework's arrays while Python exits aborts it
                undo.callback(told.shutdown, socket.SHUT_WR)
                undo.callback(left.set)
                undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(told.fileno(), warn_on_full_buffer=False))
            yield

    @contextmanager
    def released(self) -> Iterator[None]:
        """Within the block, signals act as they did before they were `caught`."""
        with ExitStack() as undo:
            for number, handler in self._earlier_handlers.items():
                undo.callback(signal.signal, number, signal.signal(number, handler))
            yield

    def _note(self, number: int, _: object) -> None:
        self.received = number


def _watch(heard: socket.socket, left: threading.Event, save: Callable[[], None], patience: float) -> None:
    signals: list[int] = []
    with suppress(TimeoutError):
        while len(signals) < 2 and (byte := heard.recv(1)):
            if byte[0] in STOP_SIGNALS:
                signals.append(byte[0])
                heard.settimeout(None if byte[0] == signal.SIGINT else patience)
    if not signals or left.wait(1):  # a launcher may pass on a signal that the terminal has sent too
        return
    try:
        save()
    finally:
        if not left.wait(1):
            for child in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    child.kill()
            os._exit(128 + signals[-1])
