"""A run whose iteration hangs, even outside Python, is saved and ended by a second Ctrl-C or soon after SIGTERM."""

import signal
import threading
import time

import counting
import psutil
import pytest
from launching import ROOT, assert_all_end, latest, running, wait_for_rows

HANGS = """
import ctypes, subprocess, sys
from counting import Args, train

def hang(state):
    if state["params/count"] == 3:
        lock = ctypes.create_string_buffer(64)
        ctypes.CDLL(None).pthread_mutex_lock(lock)
        ctypes.CDLL(None).pthread_mutex_lock(lock)  # no signal interrupts this

simulator = subprocess.Popen(["sleep", "600"])
train(Args(run_dir=sys.argv[1]), hang)
"""


def test_no_thread_of_a_run_outlives_it(tmp_path):
    """One that held the last reference to JAX's arrays would abort the process at its exit."""
    counting.train(counting.Args(run_dir=tmp_path))
    assert not [thread for thread in threading.enumerate() if "_watch" in thread.name]


@pytest.mark.skipif(not psutil.LINUX, reason="it hangs in glibc")
@pytest.mark.parametrize("signals", [[signal.SIGINT] * 2, [signal.SIGTERM]], ids=["ctrl-c", "sigterm"])
def test_a_hung_run_is_saved_and_leaves_no_process(signals, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}:{ROOT / 'tests'}")
    (tmp_path / "hangs.py").write_text(HANGS)
    with running(tmp_path / "hangs.py", tmp_path / "run") as process:
        wait_for_rows(process, tmp_path / "run", 2)
        family = psutil.Process(process.pid).children()
        for number in signals:
            time.sleep(0.3)
            process.send_signal(number)
        assert process.wait(120) == 128 + number
    assert family and latest(tmp_path / "run")["params/count"] == 2
    assert_all_end(family)
