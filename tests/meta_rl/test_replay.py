"""The replay buffer: what it keeps, which windows are sampled, and what it does with bad files."""

from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import meta_rl_amago_style as meta
from common.errors import UserError
from envs.trial_files import read_trials, write_trials
from envs.trial_rows import TrialShape
from extras.meta_rl.replay import ReplayBuffer

SHAPE = TrialShape(observation_size=2, num_actions=3, max_steps=6, action_counts=(3,))


def trial(name, steps, terminated=True):
    """Each observation is (name, time)."""
    return np.array(
        [(name, t, t / 4, t % 3 if t else -1, terminated and t == steps) for t in range(steps + 1)], np.float32
    )


def sample(replay, **flags):
    return meta.sample_windows(meta.Args(**flags), replay, np.random.default_rng(0))


def as_arrays(batch):
    """The rows as `trial` writes them, the previous observations, the times and the lengths."""
    steps = batch.steps
    action = steps.previous_action @ torch.arange(1.0, 4) - 1
    rows = np.column_stack([steps.observation, steps.previous_reward, action, steps.terminated])
    return rows, steps.previous_observation.numpy(), steps.time.numpy(), batch.lengths


def names(replay):
    return set(sample(replay, batch_size=400).steps.observation[:, 0].tolist())


@given(st.lists(st.tuples(st.integers(1, 6), st.booleans()), max_size=5))
def test_files_hold_trials_exactly(tmp_path_factory, plan):
    path, trials = tmp_path_factory.mktemp("trials") / "t.npz", [trial(i, *each) for i, each in enumerate(plan)]
    write_trials(path, trials, SHAPE)
    for found, wanted in zip(read_trials(path, SHAPE), trials, strict=True):
        assert_array_equal(found, wanted, strict=True)


@pytest.mark.parametrize("on_disk", [False, True])
def test_the_oldest_go_but_demonstrations_stay_and_reloading_samples_the_same(tmp_path, on_disk):
    (tmp_path / "shown").mkdir()
    write_trials(tmp_path / "shown" / "a.npz", [trial(-1, 3)], SHAPE)
    replay, again = (
        ReplayBuffer(tmp_path / "replay", SHAPE, 5, on_disk=disk, demonstrations=tmp_path / "shown")
        for disk in (on_disk, False)
    )
    for epoch in range(4):
        replay.add(epoch, [trial(3 * epoch + i, 1 + (epoch + i) % 6) for i in range(3)])
    assert names(replay) == {-1, 7, 8, 9, 10, 11}
    replay.prune()
    assert sorted(path.name for path in (tmp_path / "replay").iterdir()) == ["000000002.npz", "000000003.npz"]
    again.load(range(replay.first_epoch, 4))
    for one, other in zip(
        *(as_arrays(sample(each, batch_size=9, max_seq_len=2)) for each in (replay, again)), strict=True
    ):
        assert_array_equal(one, other)


@pytest.mark.smoke
@pytest.mark.parametrize(
    ("overhang", "spans"),
    [("none", "02 13 24"), ("start", "01 02 13 24"), ("end", "02 13 24 34"), ("both", "01 02 13 24 34")],
)
def test_windows_are_placed_uniformly_and_keep_their_time(tmp_path, overhang, spans):
    replay = ReplayBuffer(tmp_path, SHAPE, 1)
    replay.add(0, [trial(0, 4)])
    rows, before, time, lengths = as_arrays(sample(replay, batch_size=3000, max_seq_len=2, overhang=overhang))
    assert_array_equal(rows, trial(0, 4)[time])
    assert_array_equal(before[:, 1], np.maximum(time - 1, 0))
    found = Counter(f"{each[0]}{each[-1]}" for each in np.split(time, lengths.cumsum())[:-1])
    assert found == pytest.approx(dict.fromkeys(spans.split(), 3000 / len(spans.split())), rel=0.12)


def test_bad_files_are_named_and_skipped(tmp_path):
    shown, said = tmp_path / "shown", []
    (shown / "folder").mkdir(parents=True)
    good = dict(observations=[[5, 0], [5, 1]], actions=[2], rewards=[1], lengths=[1], terminated=[True])
    np.savez_compressed(shown / "by hand.npz", **good)
    bad = dict(
        wide=dict(observations=np.zeros((2, 3))), action=dict(actions=[3]), half=dict(actions=[0.5]),
        long=dict(lengths=[7]), nan=dict(rewards=[np.nan]), pickle=dict(rewards=np.array([{}])),
        text=dict(rewards=["1"]), newer=dict(format=99),
    )  # fmt: skip
    for name, change in bad.items():
        np.savez(shown / name, **good | change)
    np.savez(shown / "other", x=1)
    (shown / "notes.txt").write_text("hello")
    (shown / "cut.npz").write_bytes((shown / "by hand.npz").read_bytes()[:-30])
    assert names(ReplayBuffer(tmp_path / "replay", SHAPE, 2, demonstrations=shown, say=said.append)) == {5}
    assert len(said) == len(bad) + 4
    assert all(any(str(path) in line for line in said) for path in shown.iterdir() if path.name != "by hand.npz")
    (shown / "by hand.npz").unlink()
    with pytest.raises(UserError, match=r"--demonstrations .* no usable"):
        ReplayBuffer(tmp_path / "replay", SHAPE, 2, demonstrations=shown)


@given(st.data())
def test_a_damaged_file_is_refused_or_reads_unchanged(tmp_path_factory, data):
    path = tmp_path_factory.mktemp("damaged") / "t.npz"
    write_trials(path, [trial(1, 4)], SHAPE)
    content = bytearray(path.read_bytes())
    content[data.draw(st.integers(0, len(content) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    path.write_bytes(content)
    try:
        assert_array_equal(read_trials(path, SHAPE), [trial(1, 4)])
    except UserError as error:
        assert "damaged" in str(error) or "needs the arrays" in str(error) or "1 GiB" in str(error)
