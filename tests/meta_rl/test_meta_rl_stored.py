"""What earlier releases stored opens and scores as it did, and no stored file chooses code."""

import json
import shutil

import gymnasium
import numpy as np
import pytest
from launching import META, ROOT, assert_same_run, call, refusal, rows
from numpy.testing import assert_array_equal

import meta_rl_amago_style as meta
import plainrl
from common import checkpoint, trust
from common.checkpoint import load_checkpoint, save_checkpoint
from common.errors import UserError
from envs.gym.naming import EnvName

STORED = ROOT / "tests" / "data" / "runs_3955285" / "meta_rl"
SCORES = json.loads((STORED / "scores.json").read_text())
RUNS = [name for name in SCORES if (STORED / name).is_dir()]
SMOKE = dict(preset="smoke", num_threads=1)


def typed_env_id(name):
    """The owner of an old run on a module of their own types its id once."""
    env_id = load_checkpoint(STORED / name, "meta_rl").settings["env_id"]
    trust.remember_env_id(env_id)
    return env_id


@pytest.mark.parametrize("name", SCORES)
def test_a_stored_policy_scores_as_it_did_and_loads(name, tmp_path):
    env_id = typed_env_id(name)
    result = meta.evaluate(meta.EvalArgs(checkpoint=STORED / name, episodes=50))
    for key in ("score", "mean_steps"):
        assert result[key] == pytest.approx(SCORES[name][key], rel=1e-4)

    policy = plainrl.load_policy(STORED / name)
    observation = np.zeros(4) if env_id == "MetaFrozenLake" else EnvName(env_id).make().reset(seed=0)[0]
    assert policy.action_space.contains(policy.act(observation))

    task = dict(max_episode_steps=5, eval_episodes=1, num_steps=1)
    meta.train(meta.Args(**SMOKE, **task, load_model=STORED / name, epochs=1, learning_rate=0.0, run_dir=tmp_path))
    before, after = (load_checkpoint(path, "meta_rl").tensors for path in (STORED / name, tmp_path))
    assert_array_equal(after["params/step_encoder.0.weight"], before["params/step_encoder.0.weight"])


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_resumes_to_the_loss_that_it_would_have_had(name, tmp_path, capsys):
    typed_env_id(name)
    folder = shutil.copytree(STORED / name, tmp_path / "run")
    assert call(META, "--run-dir", folder, "--resume") == 0
    assert len(rows(folder)) == 4 and "not exact" not in capsys.readouterr().err
    assert rows(folder)[-1]["losses/total"] == pytest.approx(SCORES[name]["last_loss"], rel=1e-3)


def test_a_new_run_obeys_masks_and_calls_reset_task_and_no_flag_says_otherwise(tmp_path):
    assert meta.Args(env_id="Taxi-v4").task.shape().has_mask
    assert meta.evaluate(meta.EvalArgs(policy="random", env_id="meta_envs:Bonus", episodes=2))["score"] >= 30
    for deleted in ("--no-use-action-mask", "--no-use-reset-task"):
        assert call(META, "--preset", "smoke", "--env-id", "Taxi-v4", deleted, "--run-dir", tmp_path) == 2


def test_a_gymnasium_run_of_the_first_release_stays_one_of_single_episodes(tmp_path, monkeypatch):
    """Such a run recorded its preset's attempts, and played none."""
    later = dict(use_action_mask=False, use_reset_task=False, normalize_inputs=False, greedy_eval=False)
    later |= dict(greedy_rollouts=False, env_kwargs=None)
    flags = dict(**SMOKE, **later, env_id="Taxi-v4", max_trial_steps=9)
    meta.train(meta.Args(**flags, run_dir=tmp_path / "whole"))
    meta.train(meta.Args(**flags, run_dir=tmp_path / "old", max_minutes=0))

    def as_released(settings):
        kept = {name: value for name, value in settings.items() if name not in later}
        return kept | dict(lake_size=3, k_episodes=2, max_episode_steps=5)

    for path in (tmp_path / "old" / "checkpoints").iterdir():
        saved = load_checkpoint(path, "meta_rl")
        with monkeypatch.context() as patch:
            patch.setattr(checkpoint, "FORMAT_VERSION", 1)
            save_checkpoint(path, saved._replace(settings=as_released(saved.settings)))
    config = json.loads((tmp_path / "old" / "config.json").read_text())
    (tmp_path / "old" / "config.json").write_text(json.dumps(config | dict(format=1, args=as_released(config["args"]))))
    assert meta.evaluate(meta.EvalArgs(checkpoint=tmp_path / "old", episodes=2))["mean_steps"] == 9
    assert call(META, "--run-dir", tmp_path / "old", "--resume") == 0
    assert_same_run(tmp_path / "whole", tmp_path / "old")


def with_settings(name, path, **settings):
    saved = load_checkpoint(STORED / name, "meta_rl")
    save_checkpoint(path, saved._replace(settings=saved.settings | settings))
    return path


@pytest.mark.parametrize("name", ["transformer", "gru_3ac3909.safetensors"])  # with spaces, and without
def test_a_file_that_names_a_function_does_not_get_it_called(name, tmp_path, capsys):
    made = tmp_path / "made"
    named = dict(env_id="os:makedirs", env_kwargs=json.dumps({"name": str(made)}), lake_size=5, k_episodes=1)
    path = with_settings(name, tmp_path / "theirs.safetensors", **named)
    for words in (
        ["eval", "--checkpoint", path],
        ["eval", "--checkpoint", path, "--env-id", "CartPole-v1", "--policy", "random"],
        ["--load-model", path, "--run-dir", tmp_path / "run"],
    ):
        assert "--env-id os:makedirs" in refusal(capsys, META, *words)
    if name in RUNS:
        assert plainrl.load_policy(path).action_space == gymnasium.spaces.Discrete(5)
    else:
        with pytest.raises(UserError, match="--env-id os:makedirs"):
            plainrl.load_policy(path)
    assert not made.exists()


def test_typing_the_environment_once_opens_its_checkpoint(tmp_path, capsys):
    env_kwargs = json.dumps({"g": 10 + np.random.default_rng().random()})  # which no earlier run has typed
    path = with_settings("ff_continuous", tmp_path / "mine.safetensors", env_kwargs=env_kwargs)
    words = "eval", "--checkpoint", path, "--episodes", 1
    assert env_kwargs in refusal(capsys, META, *words)
    assert call(META, *words, "--env-kwargs", env_kwargs) == 0 and call(META, *words) == 0
