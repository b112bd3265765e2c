"""Bringing calls back to the thread that started a compiled program, which itself calls from any thread it likes."""

import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any


class HostThread:
    """Signal handlers and asyncio's loop need the main thread, and an OpenGL context the thread that made it."""

    def __init__(self) -> None:
        self._requests: SimpleQueue[Any] | None = None

    def serve_during(self, work: Callable[[], Any]) -> Any:
        """Do `work` on another thread, and meanwhile on this one all that it hands to `call`."""
        requests = self._requests = SimpleQueue()
        outcome: SimpleQueue[Any] = SimpleQueue()

        def do_work() -> None:
            _answer(work, outcome)
            requests.put(None)

        worker = threading.Thread(target=do_work, daemon=True)
        worker.start()
        try:
            while request := requests.get():
                _answer(*request)
        finally:
            self._requests = None
        worker.join()  # a thread that frees a framework's arrays while Python exits aborts it
        return _result(outcome)

    def call(self, function: Callable[[], Any]) -> Any:
        """Outside `serve_during`, it is a plain call."""
        if self._requests is None:
            return function()
        outcome: SimpleQueue[Any] = SimpleQueue()
        self._requests.put((function, outcome))
        return _result(outcome)


def _answer(function: Callable[[], Any], outcome: SimpleQueue[Any]) -> None:
    try:
        outcome.put((function(), None))
    except BaseException as error:
        outcome.put((None, error))


def _result(outcome: SimpleQueue[Any]) -> Any:
    result, error = outcome.get()
    if error:
        raise error
    return result
