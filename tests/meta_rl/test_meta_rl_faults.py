"""Faults that only meta-RL can meet: in its replay files, its demonstrations, and a user's Gymnasium environment."""

import math
import re
import shutil

import numpy as np
import pytest
from faulty_gym_env import Faulty
from launching import META, assert_same_run, call, contents, latest, refusal, rows

from common.checkpoint import load_checkpoint, save_checkpoint

SMOKE = "--preset", "smoke", "--seq-model", "ff", "--num-threads", 1
FAULTY = *SMOKE, "--env-id", "faulty_gym_env:Faulty-v0", "--num-envs", 1, "--num-steps", 20, "--updates-per-epoch", 1


def trained(tmp_path_factory, *flags):
    folder = tmp_path_factory.mktemp("run")
    assert call(META, *flags, "--run-dir", folder) == 0
    return folder


@pytest.fixture(scope="module")
def lake_run(tmp_path_factory):
    return trained(tmp_path_factory, *SMOKE)


@pytest.fixture(scope="module")
def gym_run(tmp_path_factory):
    return trained(tmp_path_factory, *FAULTY, "--epochs", 9, "--checkpoint-every", 10, "--eval-every", 10)


def resume(capsys, folder, epochs, *flags):
    capsys.readouterr()
    assert call(META, "--run-dir", folder, "--resume", "--epochs", epochs, *flags) == 0
    return capsys.readouterr().err


def change_a_reward(path):
    """The file stays valid, and keeps the number and the lengths of its trials."""
    arrays = dict(np.load(path))
    arrays["rewards"][0] += 1
    np.savez(path, **arrays)


@pytest.mark.parametrize(
    "damage",
    [
        change_a_reward,
        lambda path: path.unlink(),
        lambda path: path.write_bytes(path.read_bytes()[:-9]),
        lambda path: shutil.copy(path.with_name("000000002.npz"), path),
        lambda path: shutil.rmtree(path.parent),
    ],
    ids=["edit", "delete", "truncate", "swap", "delete all"],
)
def test_a_replay_file_that_is_not_the_runs_own_is_named(lake_run, tmp_path, damage, capsys):
    folder = shutil.copytree(lake_run, tmp_path / "run")
    path = folder / "replay" / "000000003.npz"
    damage(path)
    (line,) = (line for line in resume(capsys, folder, 5).splitlines() if "Resuming is not exact" in line)
    assert str(path) in line
    assert "not exact" not in resume(capsys, folder, 6)


def test_changed_demonstrations_are_named_and_moved_ones_are_not(tmp_path, capsys):
    demos, folder = tmp_path / "demos", tmp_path / "run"
    demos.mkdir()
    lake = "--lake-size", 3, "--k-episodes", 2, "--max-episode-steps", 5
    assert call(META, "eval", "--policy", "explorer", "--episodes", 3, *lake, "--record", demos / "a.npz") == 0
    assert call(META, *SMOKE, "--epochs", 1, "--demonstrations", demos, "--run-dir", folder) == 0
    demos = demos.rename(tmp_path / "moved")
    assert "not exact" not in resume(capsys, folder, 2, "--demonstrations", demos)
    change_a_reward(demos / "a.npz")
    assert f"not exact: {demos / 'a.npz'}" in resume(capsys, folder, 3)
    shutil.copy(demos / "a.npz", demos / "b.npz")
    assert f"not exact: {demos / 'b.npz'}" in resume(capsys, folder, 4)
    (demos / "a.npz").unlink()
    assert f"not exact: {demos / 'a.npz'}" in resume(capsys, folder, 5)


@pytest.mark.parametrize(
    ("kind", "value"),
    [("error", ValueError("mine")), ("error", ConnectionResetError()), ("observation", math.nan), ("reward", math.nan)],
    ids=repr,
)
def test_a_fault_at_step_151_leaves_seven_epochs_that_resume_exactly(
    gym_run, tmp_path, monkeypatch, kind, value, capsys
):
    flags = *FAULTY, "--epochs", 9, "--checkpoint-every", 10, "--eval-every", 10, "--run-dir", tmp_path
    with monkeypatch.context() as patch:
        patch.setattr(Faulty, "fault", (151, kind, value))
        if kind == "error":
            with pytest.raises(type(value)) as caught:
                call(META, *flags)
            assert caught.traceback[-1].path.name == "faulty_gym_env.py"
        else:
            assert re.search(f"{kind} is .*finite", refusal(capsys, META, *flags))
    assert latest(tmp_path)["replay_buffer/epochs"][1] == len(rows(tmp_path)) == 7
    assert "not exact" not in resume(capsys, tmp_path, 9)
    assert_same_run(gym_run, tmp_path)


@pytest.mark.parametrize("kind", [ValueError, TypeError, ConnectionResetError])
def test_an_error_in_the_environments_constructor_keeps_its_traceback(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(Faulty, "fault", (0, "error", kind("mine")))
    with pytest.raises(kind, match="mine"):
        call(META, *FAULTY, "--run-dir", tmp_path)


@pytest.mark.parametrize("env_id", ["a:b:c", ":Name-v0", ".a:Name-v0", "nowhere:Name-v0"])
def test_a_malformed_id_is_no_error_of_an_environment(tmp_path, env_id, capsys):
    assert f"--env-id {env_id}" in refusal(capsys, META, "--env-id", env_id, "--run-dir", tmp_path)


@pytest.mark.parametrize(
    ("kind", "value", "policy"),
    [
        ("observation", math.nan, "trained"),
        ("observation", 3e38, "trained"),
        ("reward", math.nan, "trained"),
        ("reward", 1e308, "trained"),
        ("reward", 3e38, "trained"),
        ("reward", 3e38, "random"),
    ],
)
def test_eval_prints_no_score_from_numbers_that_are_not_finite(gym_run, monkeypatch, kind, value, policy, capsys):
    monkeypatch.setattr(Faulty, "fault", (3, kind, value))
    assert call(META, "eval", "--checkpoint", gym_run, "--episodes", 4, "--policy", policy) == 2
    printed = capsys.readouterr()
    assert printed.out == "" and kind in printed.err


def test_eval_refuses_weights_that_are_not_finite(lake_run, tmp_path, capsys):
    checkpoint = load_checkpoint(lake_run, "meta_rl")
    checkpoint.tensors["params/actor.0.bias"][0] = math.nan
    save_checkpoint(tmp_path / "nan.safetensors", checkpoint)
    assert "not finite" in refusal(capsys, META, "eval", "--checkpoint", tmp_path / "nan.safetensors", "--episodes", 2)


def test_a_loss_that_is_not_finite_is_reported_before_an_evaluation(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(Faulty, "fault", (40, "reward", 1e17))  # the last step of epoch 2, which no policy reads
    flags = (
        "--reward-scale",
        1e9,
        "--batch-size",
        64,
        "--eval-every",
        1,
        "--checkpoint-every",
        10,
        "--run-dir",
        tmp_path,
    )
    message = refusal(capsys, META, *FAULTY, *flags)
    assert "losses/critic_loss is" in message and "--learning-rate" in message
    assert len(rows(tmp_path)) == 1 and all(np.isfinite(tensor).all() for tensor in latest(tmp_path).values())


@pytest.mark.parametrize(("flag", "suffix"), [("--video", ".gif"), ("--plot", ".png"), ("--record", ".npz")])
def test_no_output_replaces_the_checkpoint_a_runs_file_or_a_read_only_file(lake_run, tmp_path, flag, suffix, capsys):
    checkpoint = shutil.copy(lake_run / "checkpoints" / "best.safetensors", tmp_path / f"policy{suffix}")
    locked = tmp_path / f"locked{suffix}"
    locked.touch(0o444)
    causes = {checkpoint: "--checkpoint", locked: "read-only", lake_run / "replay" / f"000000003{suffix}": "run's file"}
    before = contents(tmp_path) | contents(lake_run)
    for path, cause in causes.items():
        assert cause in refusal(capsys, META, "eval", "--checkpoint", checkpoint, "--episodes", 2, flag, path)
    assert contents(tmp_path) | contents(lake_run) == before
