"""The four torch scripts under CUDA's rules, with every kind of network and action, and what a GPU would wait for."""

import json
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from launching import MAPF, META, PCT, WORLD, call, rows
from mock_gpu import GPU, BrokenRule, is_on_gpu, mock_gpu
from numpy.testing import assert_array_equal

import es_world_models_mpi as wm
import meta_rl_amago_style as meta
import pct_acktr as pct
from common.torch_tools import upload
from common.torchrun import Ranks

pytestmark = pytest.mark.filterwarnings("ignore:PyTorch was compiled without cuDNN")

ALONE = {MAPF: "--num-workers 0", WORLD: "--num-workers 1"}
SHORT = {META: "--epochs 2", MAPF: "", PCT: "", WORLD: "--generations 1 --test-episodes 0"}
RUNS = [
    (META, "--positions rotary"),
    (META, "--seq-model rnn --two-hot"),
    (META, "--seq-model mamba --env-id meta_envs:Quiz"),  # action masks
    (META, "--seq-model ff --env-id meta_envs:Camera"),
    (META, "--positions learned --env-id meta_envs:Quadratic --k-episodes 2"),
    (META, "--env-id meta_envs:Parity --two-hot"),
    (META, '--env-id meta_envs:Parity --env-kwargs {"binary":true}'),
    (MAPF, "--network small"),
    (MAPF, "--network paper --shield-share 0.5 --imitation-timesteps 48"),
    (PCT, "--optimizer acktr --ent-coef 0.01"),
    (PCT, "--optimizer a2c --setting 3"),
    (WORLD, "--vision vae --encode-on-device"),
    (WORLD, "--vision vae-gan --components 2"),
    (WORLD, "--vision patch-vae --layer-norm --memory-dropout 0.1"),
    (WORLD, "--vision sprite-vae --encode-on-device --train-in dream --done-coef 1 --reward-coef 1"),
    (WORLD, "--vision split-vae --encode-on-device --dream-starts anywhere --average-decay 0.5"),
    (WORLD, "--env-id CartPole-v1 --encode-on-device"),
    (WORLD, "--env-id meta_envs:short_pendulum"),
]


@pytest.mark.parametrize(("script", "flags"), RUNS, ids=[f"{script.stem} {flags}" for script, flags in RUNS])
def test_a_script_trains_resumes_and_evaluates(script, flags, tmp_path, capsys):
    alone = ALONE.get(script, "").split()
    launch = [*alone, "--device", "gpu", "--run-dir", tmp_path]
    with mock_gpu() as gpu:
        assert call(script, "--preset", "smoke", *f"{flags} {SHORT[script]}".split(), *launch, "--max-minutes", 0) == 0
        assert call(script, *launch, "--resume", *["--encode-on-device"] * ("--encode-on-device" in flags)) == 0
        assert call(script, "eval", "--checkpoint", tmp_path, "--episodes", 1, *alone * (script == WORLD)) == 0
    assert gpu.uploads and gpu.waits and len(rows(tmp_path)) > 1
    assert math.isfinite(json.loads(capsys.readouterr().out)["score"])


def backward_in_eval_mode(x):
    torch.nn.LSTM(3, 2).to(GPU).eval()(x[None])


def adam_with_another_layout(x):
    weight = torch.nn.Parameter(x.expand(3, 3).clone())
    weight.grad = torch.ones(3, 3, device=GPU).T
    torch.optim.Adam([weight], fused=True).step()


@pytest.mark.parametrize(
    "bug",
    [
        lambda x: x + torch.ones(3),
        lambda x: torch.cat([x[1:], torch.ones(3)]),
        lambda x: torch.nn.Linear(3, 1)(x),
        lambda x: torch.ones(3)[x.long()],
        lambda x: (2 * x).numpy(),
        lambda x: torch.randn(3, device=x.device, generator=torch.Generator()),
        backward_in_eval_mode,
        adam_with_another_layout,
    ],
)
def test_the_mock_catches_a_planted_bug(bug):
    with mock_gpu(), pytest.raises(BrokenRule):
        bug(torch.ones(3, device=GPU))


@given(st.lists(arrays(st.sampled_from(["?", "u1", "f2", "f4", "i8"]), array_shapes(min_dims=0, min_side=0))))
def test_any_arrays_are_uploaded_in_one_copy(given_arrays):
    given_arrays = [array.T for array in given_arrays]
    with mock_gpu() as gpu:
        uploaded = upload(given_arrays, GPU)
        assert gpu.uploads == 1 and all(map(is_on_gpu, uploaded))
        for tensor, array in zip(uploaded, given_arrays, strict=True):
            assert_array_equal(tensor.cpu().numpy(), array, strict=True)


def test_an_update_of_pct_seldom_uploads_or_waits():
    args = pct.Args(num_envs=4)
    with mock_gpu() as gpu:
        state = pct.make_train_state(args, pct.make_network(args, GPU))
        gpu.uploads = gpu.waits = 0
        pct.train_step(args, state, 0)
    assert (gpu.uploads, gpu.waits) == (3 * args.num_steps + 4, args.num_steps + 4)


@pytest.mark.parametrize("model", ["ff", "transformer", "mamba"])
def test_meta_rl_waits_once_for_each_action_and_never_in_an_update(model, tmp_path):
    args = meta.Args(preset="smoke", seq_model=model, num_steps=10, run_dir=tmp_path)
    rng = np.random.default_rng(0)
    with mock_gpu() as gpu:
        state = meta.make_train_state(args, Ranks(GPU))
        policy = meta.RolloutPolicy(state.agent, args.num_envs, 10)
        gpu.uploads = gpu.waits = 0
        policy.step(meta.Steps.of_trials(state.trials, state.trials.time))
        assert (gpu.uploads, gpu.waits) == (1, 1)

        state.replay_buffer.add(0, meta.collect_trials(state.agent, state.trials, 0, rng))
        gpu.uploads = gpu.waits = 0
        meta.train_step(state.agent.train(), state.optimizer, meta.sample_windows(args, state.replay_buffer, rng))
        assert gpu.uploads <= 3 and gpu.waits == 0


def test_ranks_encode_on_the_device_only_if_asked_and_play_alike(tmp_path, monkeypatch):
    devices, returns = {}, {}
    posterior = wm.Agent.posterior
    for asked in (False, True):
        seen = devices[asked] = set()

        def noting(agent, frames, seen=seen):
            seen.add(wm.device_of(agent.vision))
            return posterior(agent, frames)

        monkeypatch.setattr(wm.Agent, "posterior", noting)
        flags = dict(num_workers=1, generations=1, test_episodes=0, encode_on_device=asked)
        with mock_gpu():
            returns[asked] = wm.train(wm.Args(preset="smoke", run_dir=tmp_path / str(asked), **flags))["score"]
    assert devices == {False: {torch.device("cpu")}, True: {GPU}}
    assert returns[False] == returns[True]
