"""The script from outside: its run folder, its guarantees, several processes, evaluation and wrong input."""

import json
import shutil
import signal
import socket
import subprocess
import sys

import numpy as np
import psutil
import pytest
from launching import PPO, call, contents, latest, launch, refusal, rows, running, succeed, wait_for_rows
from PIL import Image

import ppo_trxl_jax as ppo
from common import jax_tools

RUN = ("--preset", "smoke", "--total-timesteps", "1.92e4", "--checkpoint-every", 7)  # 150 updates


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("runs") / "run é 1"
    assert call(PPO, *RUN, "--run-dir", run_dir) == 0
    return run_dir


def test_the_scripts_python_runs_once_an_iteration_and_a_signal_stops_within_one(monkeypatch, tmp_path):
    ages = []
    update = ppo.ppo_update

    def noting(agent, learner, batch, iteration):
        ages.append(int(batch.steps.age[0, -1]))
        if iteration == 2:
            signal.raise_signal(signal.SIGINT)
        return update(agent, learner, batch, iteration)

    monkeypatch.setattr(ppo, "ppo_update", noting)
    with pytest.raises(SystemExit, match="130"):
        ppo.train(ppo.Args(preset="smoke", checkpoint_every=100, run_dir=tmp_path))
    assert ages == [15 % 6, 31 % 6, 47 % 6]
    assert len(rows(tmp_path)) == 2 and latest(tmp_path)["optimizer/1/count"] == 2 * 4


def test_the_run_folder(unbroken):
    summary = json.loads((unbroken / "summary.json").read_text())
    assert summary.keys() == {"steps", "seconds", "compile_seconds", "steps_per_second", "score"}
    assert summary["compile_seconds"] > 0 and summary["steps"] == 19200 and summary["score"] > 0.9
    assert [row["step"] for row in rows(unbroken)] == list(range(128, 19201, 128))
    losses = "policy_loss value_loss entropy approx_kl clipfrac explained_variance ratio_error grad_norm"
    assert {"charts/percent_of_max", "charts/SPS", *(f"losses/{name}" for name in losses.split())} < {
        *rows(unbroken)[0]
    }
    assert Image.open(unbroken / "curve.png").width > 500


def test_two_processes_take_the_gradients_of_one_device(tmp_path):
    """With a learning rate of 0 all see the same batches, and Adam's first moment is a weighted sum of gradients."""
    flags = ("--preset", "smoke", "--learning-rate", 0, "--max-grad-norm", 1e9, "--resume")
    assert call(PPO, *flags, "--num-devices", 1, "--run-dir", tmp_path / "one") == 0
    for budget in (256, 512):  # the second launch resumes
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        job = (*flags, "--num-devices", 2, "--num-processes", 2, "--coordinator", address, "--total-timesteps", budget)
        with running(PPO, *job, "--run-dir", tmp_path / "two", "--process-id", 1) as follower:
            succeed(PPO, *job, "--run-dir", tmp_path / "two", "--process-id", 0)
            assert follower.wait(120) == 0
    one, two = latest(tmp_path / "one"), latest(tmp_path / "two")
    assert np.abs(one["optimizer/1/mu/encoder/kernel"]).max() > 1e-3
    for name, tensor in one.items():
        np.testing.assert_allclose(two[name], tensor, rtol=1e-4, atol=1e-6, err_msg=name)
    assert [row["step"] for row in rows(tmp_path / "two")] == [128, 256, 384, 512]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has all of 127/8 on its loopback")
def test_a_job_listens_only_where_its_coordinator_is_reached(tmp_path):
    """The host name resolves to 127.0.0.2 here, in a name space of the test's own."""
    prefix = ["unshare", "-ru", "sh", "-c", 'hostname 127.0.0.2 && exec "$@"', "sh"]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("this system gives no name spaces")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    job = ("--preset", "smoke", "--num-devices", 2, "--num-processes", 2, "--coordinator", address)
    job += ("--total-timesteps", 10**7, "--run-dir", tmp_path)
    with (
        running(PPO, *job, "--process-id", 0, prefix=prefix) as leader,
        running(PPO, *job, "--process-id", 1, prefix=prefix) as follower,
    ):
        wait_for_rows(leader, tmp_path, 1)
        sockets = [each for process in (leader, follower) for each in psutil.Process(process.pid).net_connections()]
    listening = [each.laddr.ip.removeprefix("::ffff:") for each in sockets if each.status == psutil.CONN_LISTEN]
    assert len(listening) >= 3 and set(listening) == {"127.0.0.1"}


def test_eval_prints_one_json_object_and_draws_the_episode(unbroken, tmp_path, capsys):
    assert call(PPO, "eval", "--checkpoint", unbroken, "--episodes", 70, "--video", tmp_path / "a.gif") == 0
    result = json.loads(capsys.readouterr().out)
    assert result["episodes"] == 70 and result["score"] > 0.9 and result["episodic_length"] == 6
    assert Image.open(tmp_path / "a.gif").n_frames > 3


def test_eval_of_random_play_scores_chance_with_the_binomial_error(unbroken):
    result = ppo.evaluate(ppo.EvalArgs(checkpoint=unbroken, policy="random", episodes=1000, chain_length=40))
    assert result["episodic_length"] == 41 and abs(result["score"]) < 0.1
    assert result["score_sem"] == pytest.approx(((1 - result["score"] ** 2) / 999) ** 0.5)


@pytest.mark.parametrize("fault", ["nan_observation", "nan_reward", "huge_reward"])
def test_eval_refuses_numbers_that_are_not_finite(fault, unbroken, capsys, tmp_path):
    words = "--env-id", f"toy_envs:{fault}", "--episodes", 8, "--video", tmp_path / "a.gif"
    assert "environment" in refusal(capsys, PPO, "eval", "--checkpoint", unbroken, *words)
    assert not list(tmp_path.iterdir())


def test_a_users_error_keeps_its_traceback(tmp_path):
    with pytest.raises(ConnectionResetError):
        call(PPO, "--preset", "smoke", "--env-id", "toy_envs:disconnected", "--run-dir", tmp_path)


@pytest.fixture
def no_compiling(monkeypatch):
    monkeypatch.setattr(jax_tools, "put_on_mesh", lambda *_: pytest.fail("it went on to compile"))


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("--num-envs 9", "--num-minibatches"),
        ("--num-steps 12", "--window-grad"),
        ("--num-heads 3", "--num-heads"),
        ("--width 15 --num-heads 1", "even"),
        ("--num-devices 3", "--num-devices"),
        ("--num-envs 64 --num-devices 32 --total-timesteps 1e4", "--num-devices"),
        ("--num-processes 2", "--coordinator"),
        ("--num-processes 2 --coordinator nowhere", "host:port"),
        ("--total-timesteps 127", "one update"),
        ("--total-timesteps 1.5", "whole number"),
        ("--env-id MemoryChian", "MemoryChain?"),
        ("--env-id no_such_module:make", "no_such_module"),
        ("--env-id builtins:dict", "JaxEnv"),
        ("--activation gelu", "tanh"),
        ("--gamma nan", "--gamma"),
        ("--learning-rate inf", "--learning-rate"),
        ("--window-mem -1", "--window-mem"),
        ("--num-layers 1000", "--num-layers"),
        ("--gating-bias nan", "--gating-bias"),
        ("--scale-inputs", "--scale-inputs"),
        ("--seed -1", "--seed"),
        ("--preset fast", "--preset"),
        ("--device tpu", "--device"),
        ("--resume", "--run-dir"),
        ("--num-envs 1000000 --num-steps 8000 --total-timesteps 1e12", "GiB"),
    ],
)
def test_wrong_flags_are_named_before_anything_is_written(words, named, no_compiling, monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    assert named in refusal(capsys, PPO, "--preset", "smoke", *words.split())
    assert not list(tmp_path.iterdir())


def test_a_saved_run_is_never_harmed_by_wrong_input(unbroken, no_compiling, capsys, tmp_path):
    run_dir = shutil.copytree(unbroken, tmp_path / "moved")
    resume = ("--run-dir", run_dir, "--resume")
    before = contents(run_dir)
    for words, named in [
        ((*RUN, "--run-dir", run_dir), "--resume"),
        ((*resume, "--gamma", 0.5), "--gamma"),
        ((*resume, "--total-timesteps", 256), "budget"),
        (("eval", "--checkpoint", run_dir, "--env-id", "toy_envs:noise"), "does not fit"),
        (("eval", "--checkpoint", run_dir / "config.json"), "not a safetensors"),
        (("eval", "--checkpoint", run_dir, "--video", run_dir / "curve.png"), ".gif"),
    ]:
        assert named in refusal(capsys, PPO, *words)
    assert contents(run_dir) == before

    path = run_dir / "checkpoints" / "latest.safetensors"
    path.write_bytes(before[path][:-9])
    done = launch(PPO, *resume)
    assert done.returncode == 2 and "damaged" in done.stderr and len(done.stderr.splitlines()) <= 2
    assert contents(run_dir) == before | {path: before[path][:-9]}
