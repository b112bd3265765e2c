"""PPO on Gymnasium environments: learning, time limits, normalisation, resuming, faults, and the page's example."""

import json
import re
import shlex
from functools import partial

import gymnasium
import jax
import numpy as np
import own_envs
import psutil
import pytest
from gymnasium.envs.registration import EnvSpec
from hypothesis import given
from hypothesis import strategies as st
from launching import PPO, ROOT, assert_all_end, assert_same_run, call, latest, refusal, rows, running, wait_for_rows
from numpy.testing import assert_allclose
from PIL import Image

import ppo_trxl_jax as ppo
from common.jax_tools import AXIS
from envs import jax_gymnasium
from extras.ppo_trxl import GRU
from extras.ppo_trxl.normalization import no_moments

SMALL = "--preset gym --num-envs 8 --num-steps 16 --width 16 --update-epochs 2 --num-minibatches 2 --seq-model rnn"
WALK = *SMALL.split(), "--env-id", "own_envs:Walk"


@pytest.fixture
def optimized():
    """Without the optimisations that conftest.py turns off, a convolution's gradient is over 100 times slower."""
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


def test_it_learns_from_every_kind_of_entry_at_any_scale_within_the_mask(tmp_path, capsys, optimized):
    """The environment asserts that each action is allowed. Chance is 1,000, and one of the two cues gives 1,500."""
    settings = dict(preset="gym", env_id="own_envs:Recall", width=32, num_steps=16, learning_rate=3e-3)
    summary = ppo.train(ppo.Args(**settings, total_timesteps=20_000, run_dir=tmp_path))
    assert summary["score"] > 1900 and "['mission'] is text" in capsys.readouterr().err
    for row in rows(tmp_path):
        assert row["losses/ratio_error"] < 1e-4
        assert row["info/score/right"] == pytest.approx(row["charts/episodic_return"] / 1000)

    video = tmp_path / "play.gif"
    result = ppo.evaluate(ppo.EvalArgs(checkpoint=tmp_path, episodes=40, env_kwargs={"length": 4}, video=video))
    assert result["episodic_length"] == 4 and result["info/score/right"] == pytest.approx(result["score"] / 1000)
    assert (Image.open(video).size, Image.open(video).n_frames) == ((10, 8), 5)
    assert ppo.evaluate(ppo.EvalArgs(checkpoint=tmp_path, policy="random"))["score"] == pytest.approx(1000, abs=150)


def test_it_makes_the_choice_that_pays_only_after_the_time_limit(tmp_path):
    """Were the limit taken for an end, or the reset's observation for the last one, it would not invest."""
    words = "--env-id own_envs:Invest --time-limit 1 --gamma 0.7 --learning-rate 0.01 --total-timesteps 1e4"
    assert call(PPO, *SMALL.split(), *words.split(), "--run-dir", tmp_path) == 0
    assert rows(tmp_path)[0]["info/invested"] < 0.9 and rows(tmp_path)[-1]["info/invested"] > 0.97
    assert {row["charts/episodes"] for row in rows(tmp_path)} == {128}  # no step is spent on a reset


def test_a_killed_run_with_workers_resumes_without_them_to_the_tensors_of_an_unbroken_one(tmp_path, capsys):
    flags = *WALK, "--total-timesteps", 12_800, "--checkpoint-every", 3
    assert call(PPO, *flags, "--run-dir", tmp_path / "unbroken") == 0
    prefix = "env", f"PYTHONPATH={ROOT / 'tests'}"
    with running(PPO, *flags, "--run-dir", tmp_path / "killed", "--num-workers", 2, prefix=prefix) as process:
        wait_for_rows(process, tmp_path / "killed", 5)
        workers = psutil.Process(process.pid).children()
    assert len(workers) == 2 and len(rows(tmp_path / "killed")) < 100
    assert_all_end(workers)
    assert call(PPO, "--run-dir", tmp_path / "killed", "--resume") == 0
    assert_same_run(tmp_path / "unbroken", tmp_path / "killed")
    assert "not exact" not in capsys.readouterr().err


def test_an_error_shows_the_users_traceback_and_saves_and_a_changed_environment_restarts(tmp_path, monkeypatch, capsys):
    with pytest.raises(ConnectionResetError) as raised:
        fault = "--env-kwargs", '{"fault": "raises", "after": 150}'
        call(PPO, *WALK, *fault, "--num-workers", 0, "--run-dir", tmp_path)  # a busy machine would choose workers
    assert raised.traceback[-1].path.name == "own_envs.py"
    assert len(rows(tmp_path)) == 9 == latest(tmp_path)["optimizer/1/count"] / 4

    init = own_envs.Walk.__init__
    monkeypatch.setattr(own_envs.Walk, "__init__", lambda self, **_: init(self, fault="unseeded"))
    assert call(PPO, "--run-dir", tmp_path, "--resume", "--total-timesteps", 1280) == 0
    assert re.search("not exact: .* seed and actions.* [1-8] running episode", capsys.readouterr().err)


def test_an_environment_that_calls_jax_does_not_wait_for_ever(tmp_path):
    assert (
        call(PPO, *SMALL.split(), "--env-id", "own_envs:CallsJax", "--total-timesteps", 256, "--run-dir", tmp_path) == 0
    )
    assert len(rows(tmp_path)) == 2


def test_an_environment_that_calls_jax_and_that_no_worker_would_find_is_named(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(gymnasium.registry, "Local-v0", EnvSpec("Local-v0", own_envs.CallsJax))
    assert "module:factory" in refusal(capsys, PPO, "--preset", "gym", "--env-id", "Local-v0", "--run-dir", tmp_path)


def test_the_gaussian_starts_with_the_standard_deviation_asked_for():
    args = ppo.Args(preset="gym", env_id="Pendulum-v1", initial_std=0.25)
    env = ppo.make_env(args)
    log_std = jax.jit(lambda: ppo.init_params(ppo.Agent(args, env), 0)["log_std"])()
    assert np.exp(log_std) == pytest.approx([0.25])


def test_an_episode_that_never_ends_is_named(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("envs.gym.adapter.MAX_EPISODE_STEPS", 400)
    assert "--time-limit" in refusal(capsys, PPO, *WALK, "--env-kwargs", '{"fault": "endless"}', "--run-dir", tmp_path)
    assert not (tmp_path / "checkpoints").exists()


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("--env-kwargs {length:3}", "JSON object"),
        ("--env-kwargs [3]", "JSON object"),
        ("--env-id MemoryChain --env-kwargs '{\"size\": 3}'", "size"),
        ("--env-id MemoryChain --num-workers 2", "--num-workers"),
        ("--env-id own_envs:CallsJax --num-workers 0", "calls JAX"),
    ],
)
def test_wrong_flags_are_named_before_anything_is_written(words, named, capsys, tmp_path):
    assert named in refusal(capsys, PPO, "--preset", "gym", *shlex.split(words), "--run-dir", tmp_path / "run")
    assert not list(tmp_path.iterdir())


def test_a_flag_of_attention_is_idle_beside_a_gru(capsys, monkeypatch):
    monkeypatch.setattr(ppo, "train", lambda args: None)
    assert call(PPO, "--seq-model", "rnn", "--window-mem", 0) == 0
    assert "--window-mem has no effect without --seq-model transformer" in capsys.readouterr().err


def test_a_bare_id_is_gymnaxs_only_if_gymnasium_lacks_it():
    pytest.importorskip("gymnax")
    ids = "gymnax:CartPole-v1", "Catch-bsuite", "CartPole-v1"
    kinds = [type(ppo.make_env(ppo.Args(preset="smoke", env_id=env_id))) for env_id in ids]
    assert kinds == [ppo.JaxEnv, ppo.JaxEnv, jax_gymnasium.GymnasiumEnv]


def test_a_jax_environment_learns_from_bytes(tmp_path, optimized):
    args = ppo.Args(
        preset="smoke", env_id="toy_envs:bright_half", seq_model="rnn", num_layers=1, learning_rate=3e-3,
        total_timesteps=4096, checkpoint_every=100, run_dir=tmp_path,
    )  # fmt: skip
    assert ppo.train(args)["score"] > 0.9
    assert latest(tmp_path)["params/encoder/ConvEncoder_0/Conv_0/kernel"].shape == (8, 8, 3, 32)


@jax.jit
def moments_of(parts):
    def on_each_device(parts):
        moments = no_moments(3)
        for part in parts:
            moments = moments.add(part)
        return moments

    return jax.tree.map(lambda x: x[0], jax.vmap(on_each_device, axis_name=AXIS)(parts))


@given(st.integers(0, 99), st.sampled_from([1e-8, 1.0, 1e8]))
def test_running_moments_are_those_of_all_the_data_and_a_constant_stays_near_0(seed, scale):
    rng = np.random.default_rng(seed)
    data = np.float32(scale * (rng.normal(size=(2, 4, 50, 3)) + rng.normal(size=(2, 4, 1, 3))))
    data[..., 0] = data[0, 0, 0, 0]
    standardized = moments_of(data).standardize(data)
    varied = data[..., 1:].astype(np.float64)
    assert_allclose(standardized[..., 1:], (varied - varied.mean((0, 1, 2))) / varied.std((0, 1, 2)), atol=1e-4)
    assert np.abs(standardized[..., 0]).max() < 0.2


def test_the_gru_equals_torchs_while_acting_and_learning():
    torch = pytest.importorskip("torch")
    gru, rng = (
        GRU(ppo.Args(preset="smoke", seq_model="rnn", width=4, num_steps=6, window_grad=3)),
        np.random.default_rng(0),
    )
    cell = torch.nn.GRUCell(4, 4).requires_grad_(False)
    params = {
        "from_input": {"kernel": cell.weight_ih.numpy().T, "bias": cell.bias_ih.numpy()},
        "from_hidden": {"kernel": cell.weight_hh.numpy().T, "bias": cell.bias_hh.numpy()},
    }
    apply = partial(gru.apply, {"params": params})
    x, age = np.float32(rng.normal(size=(1, 6, 4))), np.array([[4, 5, 6, 7, 0, 1]])
    hidden = [torch.randn(1, 4)]
    cache = apply(hidden[0].numpy()[None], method="start")
    for t in range(6):
        hidden.append(cell(torch.tensor(x[:, t]), hidden[-1] * bool(age[0, t])))
        output, cache, record = apply(x[:, t], cache, age[:, t], method="step")
        assert_allclose([output, record], [hidden[-1].numpy()] * 2, atol=1e-6)
    history = torch.stack(hidden, 1).numpy()
    outputs = apply(x, history, age, method="unroll")
    assert_allclose(outputs, history[:, 1:], atol=1e-6)


def test_the_page_leads_from_a_class_to_a_curve_and_a_video(tmp_path, monkeypatch, capsys):
    page = (ROOT / "docs" / "own_environment.md").read_text()
    (tmp_path / "corridor.py").write_text(re.search(r"```python\n(# corridor.py.*?)```", page, re.DOTALL)[1])
    monkeypatch.chdir(tmp_path)
    for command in re.findall(r"^python ppo_trxl_jax.py (.*runs/corridor.*)", page, re.MULTILINE):
        assert call(PPO, *shlex.split(command, comments=True)) == 0
    results = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert len(results) == 2 and all(result["score"] > 0.95 for result in results)
    assert results[0]["episodic_length"] < results[1]["episodic_length"]
    assert Image.open("runs/corridor/curve.png").width > 500 and Image.open("corridor.gif").n_frames > 3
