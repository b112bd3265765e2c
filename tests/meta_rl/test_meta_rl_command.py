"""The script as its user runs it: guarantees, several processes, evaluation and refusals."""

import json
import os
import shutil
import socket
import subprocess
import sys

import numpy as np
import pytest
from launching import META, assert_same_run, call, latest, loopback_only, refusal, rows
from numpy.testing import assert_allclose
from PIL import Image

import meta_rl_amago_style as meta
from common import cli
from common.checkpoint import load_checkpoint
from common.errors import UserError
from extras.meta_rl import evaluation


def train(folder, **settings):
    return meta.train(meta.Args(**dict(preset="smoke", run_dir=folder, num_threads=1) | settings))


def score(**settings):
    return meta.evaluate(meta.EvalArgs(**settings))


@pytest.mark.parametrize(
    "settings",
    [
        dict(exploration="bilevel", hard_mode=True, max_seq_len=3, overhang="both"),
        dict(seq_model="rnn", two_hot=True, disk_buffer=True),
        dict(seq_model="mamba", n_step=3, recover_mode=True, slip_chance=0.2, max_seq_len=99),
        dict(seq_model="ff", env_id="CartPole-v1", popart=False, target_actor=False),
        dict(env_id="Pendulum-v1", k_episodes=2, max_episode_steps=5, two_hot=True),
        dict(env_id="own_envs:Recall", env_kwargs={"length": 4}, k_episodes=3, max_trial_steps=10),
    ],
    ids=["transformer", "rnn", "mamba", "gymnasium", "continuous", "pictures"],
)
def test_a_run_stopped_after_each_epoch_equals_an_unbroken_one(tmp_path, settings):
    train(tmp_path / "whole", **settings)
    for _ in range(4):
        train(tmp_path / "parts", resume=True, max_minutes=0, **settings)
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    assert "losses/total" in rows(tmp_path / "whole")[-1]
    assert score(checkpoint=tmp_path / "parts", episodes=3)["episodes"] == 3


def test_a_cut_off_or_foreign_file_in_the_replay_is_named_and_the_run_goes_on(tmp_path, capsys):
    train(tmp_path)
    cut, foreign = tmp_path / "replay" / "000000003.npz", tmp_path / "replay" / "0 notes.npz"
    cut.write_bytes(cut.read_bytes()[:200])
    foreign.write_text("mine")
    assert train(tmp_path, resume=True, epochs=9)["steps"] == 9 * 4 * 7
    assert not cut.exists()  # pruned in its turn
    said = capsys.readouterr().err
    assert f"Skipping {cut}" in said and f"Skipping {foreign}" in said and foreign.exists()
    assert "Resuming is not exact" in said


def test_best_holds_the_weights_that_scored_best_and_a_kept_checkpoint_resumes_exactly(tmp_path, monkeypatch):
    scores = iter([1, 9, 2, 2, 0])
    monkeypatch.setattr(evaluation, "progress_metrics", lambda *_: {"eval/return": next(scores)})
    train(tmp_path / "whole", epochs=6, eval_every=2, checkpoint_every=5, keep_every=1)
    best = load_checkpoint(tmp_path / "whole", "meta_rl")
    assert best.progress["iteration"] == 4
    folder = shutil.copytree(tmp_path / "whole", tmp_path / "back") / "checkpoints"
    shutil.copy(folder / f"step_{4 * 4 * 7}.safetensors", folder / "latest.safetensors")
    meta.train(meta.Args(run_dir=tmp_path / "back", resume=True))
    assert_same_run(tmp_path / "whole", tmp_path / "back")
    train(tmp_path / "next", load_model=tmp_path / "whole", seed=1, learning_rate=0.0, epochs=1, eval_every=1)
    assert (latest(tmp_path / "next")["params/actor.0.weight"] == best.tensors["params/actor.0.weight"]).all()


def test_fine_tuning_keeps_the_attempt_hidden(tmp_path):
    train(tmp_path / "first", hide_k_progress=True, epochs=1)
    assert cli.with_saved_flags(meta.Args(preset="smoke", load_model=tmp_path / "first")).hide_k_progress
    assert not meta.Args(preset="smoke").hide_k_progress


def test_two_processes_take_the_same_steps_as_one(tmp_path):
    """Without the draws that each process makes for itself, and with a batch that does not divide evenly."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}".split()
    flags = "--preset smoke --dropout 0 --critic-subset 4 --batch-size 5 --normalize-inputs --run-dir".split()  # noqa: SIM905
    done = subprocess.run(
        [*loopback_only(), sys.executable, *command, META, *flags, tmp_path / "two"],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, capture_output=True, text=True, timeout=300,
    )  # fmt: skip
    assert done.returncode == 0, done.stderr
    assert Image.open(tmp_path / "two" / "curve.png").width > 300
    train(tmp_path / "one", dropout=0.0, critic_subset=4, batch_size=5, normalize_inputs=True)
    for one, two in zip(rows(tmp_path / "one"), rows(tmp_path / "two"), strict=True):
        timeless = {"seconds": 0, "charts/SPS": 0}
        assert one | timeless == pytest.approx(two | timeless, rel=1e-3, abs=1e-5)
    for name, tensor in latest(tmp_path / "one").items():
        assert_allclose(tensor, latest(tmp_path / "two")[name], atol=2e-4, rtol=1e-4, err_msg=name)
    assert train(tmp_path / "two", resume=True, epochs=5)["steps"] == 5 * 4 * 7


def test_memory_is_learned_and_used(tmp_path):
    """On the 3 x 3 lake no policy without memory beyond the last step gets far past the two routes."""
    train(
        tmp_path, preset="cpu", lake_size=3, k_episodes=4, max_episode_steps=4, width=32, head_width=32, num_layers=1,
        seq_model="rnn", learning_rate=4e-3, epochs=80, num_envs=64, num_steps=32, updates_per_epoch=30, eval_every=80,
    )  # fmt: skip
    trained, wiped = (score(checkpoint=tmp_path, wipe_memory=wipe) for wipe in (False, True))
    assert trained["success_by_attempt"][0] < 0.62  # a blind route wins 0.576 of the time
    assert trained["success_by_attempt"][-1] > 0.9  # and one of two routes 0.856
    assert trained["score"] > wiped["score"] + 0.5


def test_the_bundled_policy_adapts(tmp_path, capsys):
    flags = "--episodes", 400, "--video", tmp_path / "trial.gif", "--plot", tmp_path / "success.png"
    assert call(META, "eval", *flags) == 0
    result = json.loads(capsys.readouterr().out)
    rates = result["success_by_attempt"]
    assert result["score"] == pytest.approx(sum(rates)) and result["score"] > 8.25
    assert rates[0] < 0.248 + 0.06 and rates[0] < rates[1] < rates[2] < rates[4] and rates[-1] > 0.9
    assert Image.open(tmp_path / "trial.gif").n_frames > 40 and Image.open(tmp_path / "success.png").width > 300
    assert score(episodes=100, wipe_memory=True)["score"] < 3.5
    assert len(score(episodes=5, k_episodes=15, hard_mode=True, sample=False)["success_by_attempt"]) == 15


def test_recorded_demonstrations_can_be_cloned(tmp_path):
    (tmp_path / "shown").mkdir()
    lake = dict(lake_size=2, k_episodes=2, max_episode_steps=2)
    shown = score(policy="explorer", episodes=300, record=tmp_path / "shown" / "explorer.npz", **lake)
    only_cloning = dict(online_coef=0.0, critic_coef=0.0, cloning_filter="none", learning_rate=1e-2, batch_size=16)
    train(tmp_path / "run", demonstrations=tmp_path / "shown", updates_per_epoch=20, **lake, **only_cloning)
    assert score(checkpoint=tmp_path / "run", episodes=300, sample=False) == shown | {"policy": "trained"}
    assert np.load(tmp_path / "shown" / "explorer.npz")["lengths"].size == 300


@pytest.mark.parametrize(
    "wrong",
    [
        *(dict(slip_chance=x) for x in (1.0, -0.1, float("nan"), 0.99999)),
        *(dict(k_episodes=0), dict(max_episode_steps=0), dict(lake_size=1), dict(lake_size=33), dict(gammas=(1.0,))),
        *(dict(critic_subset=5), dict(num_heads=3), dict(value_range=(1, 1)), dict(max_trial_steps=9)),
        *(dict(env_kwargs={"a": 1}), dict(hard_mode=True, env_id="CartPole-v1"), dict(demonstrations="nowhere")),
        *(dict(batch_size=100_000, width=4096), dict(buffer_size=9e8), dict(buffer_size=9e8, disk_buffer=True)),
        *(dict(lake_size=6, preset="cpu"), dict(eval_episodes=100_000, k_episodes=40)),
    ],
    ids=str,
)
def test_wrong_flags_are_refused_by_name_before_any_work(tmp_path, wrong):
    with pytest.raises(UserError, match="--" + next(iter(wrong)).replace("_", "-")):
        meta.train(meta.Args(run_dir=tmp_path / "run", **wrong))
    assert not (tmp_path / "run").exists()


def test_evaluation_refuses_what_does_not_apply(tmp_path, capsys):
    train(tmp_path, env_id="CartPole-v1", epochs=1)
    for wrong in (dict(policy="oracle"), dict(policy="scripted"), dict(lake_size=3), dict(env_id="Acrobot-v1")):
        with pytest.raises(UserError, match="--" + next(iter(wrong)).replace("_", "-")):
            score(checkpoint=tmp_path, **wrong)
    assert (
        score(checkpoint=tmp_path, episodes=1, video=tmp_path / "a.gif")["score"]
        >= Image.open(tmp_path / "a.gif").n_frames
        > 3
    )
    capsys.readouterr()
    assert refusal(capsys, META, "eval", "--slip-chance", 1.5).startswith("error: --slip-chance")
