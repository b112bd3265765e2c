"""A step that never returns."""

import signal
import time

import psutil
import pytest
from launching import META, PPO, ROOT, WORLD, assert_all_end, rows, running
from test_cases import flags

from common.checkpoint import read_progress


@pytest.mark.parametrize(
    ("script", "more"),
    [
        (PPO, "--total-timesteps 1e5 --num-devices 1 --num-workers 1"),
        (META, "--epochs 999"),
        (WORLD, "--generations 999 --num-workers 2"),
    ],
    ids=["ppo", "meta_rl", "world_models"],
)
@pytest.mark.parametrize("signals", [[signal.SIGINT] * 2, [signal.SIGTERM]], ids=["second_ctrl_c", "sigterm"])
def test_a_signal_saves_and_leaves_no_process(script, more, signals, tmp_path):
    note, folder = tmp_path / "hangs", tmp_path / "run"
    words = flags(script, "StallsWithASimulator", f"{more} --checkpoint-every 999", after=600, note=str(note))
    with running(script, *words, "--run-dir", folder, prefix=("env", f"PYTHONPATH={ROOT / 'tests'}")) as process:
        while not note.exists():
            assert process.poll() is None
            time.sleep(0.05)
        started = psutil.Process(process.pid).children(recursive=True)
        for number in signals:
            time.sleep(0.5)
            process.send_signal(number)
        assert process.wait(60) == 128 + signals[0]
    assert_all_end(started)
    assert read_progress(folder / "checkpoints" / "latest.safetensors")["iteration"] == len(rows(folder)) > 0
