"""--load-model: the weights and the architecture come from the checkpoint, in every script."""

import json
import re
import shutil

import numpy as np
import pytest
from launching import MAPF, META, PCT, PPO, WORLD, assert_same_run, call, latest, refusal
from numpy.testing import assert_array_equal

import es_world_models_mpi as wm
import ppo_trxl_jax as ppo
from common.checkpoint import Checkpoint, load_checkpoint, peek_checkpoint, save_checkpoint
from common.cli import parse_train_args, with_saved_flags

# The source run's architecture, the flags that keep the weights still, and a flag that contradicts the file.
CASES = {
    PPO: ("--seq-model rnn --width 6 --normalize-rewards", "--learning-rate 0", ("--width", "8", "6")),
    META: ("--seq-model rnn --width 6 --gammas 0.5 --no-popart", "--learning-rate 0", ("--seq-model", "ff", "rnn")),
    MAPF: ("--network small --view 3 --svo-hold 2", "--learning-rate 0", ("--view", "5", "3")),
    PCT: ("--width 6 --no-hints", "--learning-rate 0", ("--width", "16", "6")),
    WORLD: (
        "--latent-size 5 --memory-width 6 --components 3 --reward-coef 0",
        "--optimizer oes --learning-rate 0",
        ("--components", "0", "3"),
    ),
}
QUICK = {
    PPO: "--total-timesteps 256",
    META: "--num-threads 1 --epochs 2",
    MAPF: "--num-workers 0 --num-threads 1",
    PCT: "--num-threads 1",
    WORLD: "--num-workers 1 --num-threads 1 --test-episodes 0 --max-steps 8",
}


@pytest.mark.parametrize("script", CASES, ids=lambda script: script.stem)
def test_a_new_run_takes_weights_and_architecture_from_the_file_and_outlives_it(script, tmp_path, capsys):
    architecture, still, (flag, given, saved) = CASES[script]
    source, smoke = tmp_path / "source", ["--preset", "smoke", *QUICK[script].split()]
    assert call(script, *smoke, *architecture.split(), "--run-dir", source) == 0
    loading = *smoke, "--load-model", source, "--seed", 1

    message = refusal(capsys, script, *loading, flag, given, "--run-dir", tmp_path / "refused")
    assert f"{flag} is {given}, but --load-model {source} has {saved}" in message
    assert not (tmp_path / "refused").exists()

    assert call(script, *loading, *still.split(), "--run-dir", tmp_path / "still") == 0
    weights, new = load_checkpoint(source, peek_checkpoint(source).method).tensors, latest(tmp_path / "still")
    for name in (name for name in weights if name.startswith("params/") and not re.search("statistics|target_", name)):
        assert_array_equal(new[name], weights[name], err_msg=name)

    assert call(script, *loading, "--run-dir", tmp_path / "unbroken") == 0
    assert call(script, *loading, "--run-dir", tmp_path / "stopped", "--max-minutes", 0) == 0
    shutil.rmtree(source)
    assert call(script, "--run-dir", tmp_path / "stopped", "--resume", *QUICK[script].split()) == 0
    assert_same_run(tmp_path / "unbroken", tmp_path / "stopped")


@pytest.mark.parametrize("optimizer", ["cma", "ga", "pepg", "ses", "oes"])
def test_every_search_is_centred_on_the_loaded_controller(optimizer):
    es = wm.STRATEGIES[optimizer](wm.Args(optimizer=optimizer, population=400), 3)
    es.start_at(np.array([5.0, -3, 1]))
    assert es.ask().mean(0) == pytest.approx([5, -3, 1], abs=0.03)


def test_bundled_policies_load_under_any_preset_from_any_folder(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    short = "--epochs 1 --updates-per-epoch 1 --eval-episodes 40 --num-envs 2 --run-dir run --num-threads 1"
    short += " --num-heads 2"  # which its GRU does not read
    assert call(META, "--preset", "cpu", "--load-model", "pretrained/meta_rl_lake.safetensors", *short.split()) == 0
    assert json.loads((tmp_path / "run" / "summary.json").read_text())["score"] > 2  # untrained, it is below 0.5
    assert "--lake-size 4, not 5" in capsys.readouterr().err

    args = parse_train_args(wm.Args, ["--preset", "cpu", "--load-memory", "pretrained/world_models_doom.safetensors"])
    assert (args.env_id, args.train_in, args.generations) == ("doom", "dream", 240)
    args = parse_train_args(wm.Args, ["--load-memory", "pretrained/world_models_car.safetensors"])
    assert wm.make_agent(args).digests[:2].any(1).all() and (args.vision_width, args.components) == (8, 0)


def test_the_environment_is_the_checkpoints_unless_another_is_named(tmp_path):
    saved = ppo.Args(preset="gym", env_id="Pendulum-v1", env_kwargs={"g": 3}, time_limit=9, seq_model="rnn")
    saved = with_saved_flags(saved)  # as training does, which records the keywords as this user's
    save_checkpoint(tmp_path / "a.safetensors", Checkpoint("ppo_trxl", saved.to_settings(), {}, {}))

    def environment(*words):
        args = parse_train_args(ppo.Args, ["--preset", "cpu", "--load-model", str(tmp_path / "a.safetensors"), *words])
        return args.env_id, args.env_kwargs, args.time_limit

    assert environment() == ("Pendulum-v1", '{"g": 3}', 9)
    assert environment("--env-kwargs", '{"g": 12}') == ("Pendulum-v1", '{"g": 12}', 9)
    assert environment("--env-id", "mine:make") == ("mine:make", None, None)
