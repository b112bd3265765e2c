"""Checkpoints that the clock paces. The clock here is a counter, which iterations and writes advance."""

import importlib
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from counting import Args
from launching import SCRIPTS, rows

from common import run as run_module
from common.cli import with_saved_flags
from common.errors import UserError
from common.run import Run


@pytest.fixture
def train(monkeypatch, tmp_path):
    """Iterations take 10 s. It returns those after which a checkpoint was written."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(run_module, "time", clock)
    monkeypatch.setattr(Run, "_save_after", lambda *_: None)

    def train(iterations, saving_seconds=0.0, **options):
        saved = []

        def to_tensors(count):
            clock.now += saving_seconds
            saved.append(count)
            return {"params/count": np.array(count)}

        args = with_saved_flags(Args(run_dir=tmp_path, resume=True, checkpoint_every=None))
        with pytest.raises(InterruptedError), Run(args, 1000, 1, to_tensors, **options) as run:
            for iteration in run.iterations(0):
                if iteration == iterations:
                    raise InterruptedError  # like a kill, this saves nothing
                clock.now += 10
                run.record(iteration + 1, {})
        return saved

    return train


def test_a_quick_checkpoint_is_written_each_minute_also_after_resuming(train):
    assert train(20, saving_seconds=0.5) == [6, 12, 18]
    assert train(31) == [24, 30]


def test_slow_checkpoints_cost_under_two_per_cent(train):
    first, second, third = train(70, saving_seconds=5)
    assert first == 6 and 0.01 < 5 / (10 * (second - first)) < 0.02 and third - second == second - first


def test_a_follower_saves_when_the_leader_does_and_not_by_its_own_clock(train):
    leader = iter([0, 0] * 2 + [0, 1] + [0, 0] * 9)  # for each iteration: whether to stop, and whether to save

    def gather(mine):
        return [next(leader) if mine in (0, 1) else mine, mine]

    assert train(10, leader=False, gather=gather) == [3]


def test_a_run_starts_again_only_if_it_was_killed_before_its_first_checkpoint(train, tmp_path):
    assert train(5) == []
    assert train(7) == [6] and len(rows(tmp_path)) == 7
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.raises(UserError, match="is missing"):
        train(9)


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_the_clock_is_each_scripts_default(script):
    assert importlib.import_module(script.stem).Args().checkpoint_every is None
