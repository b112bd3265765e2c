"""Keeping OpenMP's waiting threads, and so PyTorch's, from spinning while another program wants the cores.

Such a thread spins 300,000 times before it sleeps. On an idle machine that saves a fifth of the time. On a busy one it
holds the core that the awaited thread needs, and two runs take twenty times as long as one. GNU's OpenMP reads its
settings only once, but spins just 100 times whenever it has more threads than cores. So it is given some idle ones.
No result depends on how a thread waits.
"""

import ctypes
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_DELAYED_SHARE = 0.1  # of the time, from which on the cores count as wanted


@contextmanager
def sharing_cores() -> Iterator[None]:
    """Watch how long the calling thread has to wait for a core. That needs Linux, with OpenMP already loaded."""
    statistics = Path(f"/proc/self/task/{threading.get_native_id()}/schedstat")
    if not (statistics.exists() and hasattr(ctypes.CDLL(None), "GOMP_parallel")):
        yield
        return
    done = threading.Event()

    def is_delayed_within(seconds: float) -> bool:
        before = _seconds_delayed(statistics)
        return not done.wait(seconds) and _seconds_delayed(statistics) - before > _DELAYED_SHARE * seconds

    def keep_idle_threads() -> None:
        """A team's threads sleep after their task, and end with the thread that made them."""
        process = ctypes.CDLL(None)
        process.GOMP_parallel(process.sched_yield, None, len(os.sched_getaffinity(0)) + 1, 0)
        while is_delayed_within(1.0):
            pass

    def watch() -> None:
        while not done.is_set():
            if is_delayed_within(0.1):
                keeper = threading.Thread(target=keep_idle_threads, daemon=True)
                keeper.start()
                keeper.join()

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()


def _seconds_delayed(statistics: Path) -> float:
    return int(statistics.read_text().split()[1]) / 1e9
