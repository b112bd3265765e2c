"""Each kind of environment in tests/reported.py has its right value, in every script that can take it."""

import json

import numpy as np
import pytest
import reported
from launching import META, PPO, WORLD, assert_same_run, call, latest, refusal, rows

import es_world_models_mpi as wm
import plainrl
from extras.world_models.memory_estimate import episode_steps

SMALL = {
    PPO: "--preset smoke --seq-model rnn --num-layers 1 --num-envs 8 --total-timesteps 256",
    META: "--preset smoke --seq-model ff --num-layers 1 --num-threads 1 --epochs 2 --eval-episodes 2 --num-steps 16",
    WORLD: "--preset smoke --num-workers 1 --num-threads 1 --action-repeat 1 --max-steps None --generations 1",
}
LEARNS = {
    PPO: "--learning-rate 0.01 --total-timesteps 6400 --gamma 0.5 --checkpoint-every 100",
    META: "--preset gym --width 16 --head-width 32 --learning-rate 5e-3 --warmup-updates 10 --gammas 0.5 --epochs 6 "
    "--updates-per-epoch 40 --eval-episodes 8",
    WORLD: "--collect-policy sticky --collect-episodes 12 --episodes-per-iteration 12 --controller z --generations 12 "
    "--population 16 --sigma 0.5 --episodes-per-task 16 --eval-episodes 8 --eval-every 4 --checkpoint-every 100 "
    "--test-episodes 0 --no-sample-latent",
}
GREEDY = {PPO: "--policy greedy", META: "--no-sample", WORLD: ""}

all_scripts = pytest.mark.parametrize("script", SMALL, ids=lambda script: script.stem)
torch_scripts = pytest.mark.parametrize("script", [META, WORLD], ids=lambda script: script.stem)


def flags(script, name, more="", **kwargs):
    return *f"{SMALL[script]} --env-id reported:{name} {more}".split(), "--env-kwargs", json.dumps(kwargs)


@pytest.fixture
def train(tmp_path):
    def train(script, name, more="", folder="run", **kwargs):
        assert call(script, *flags(script, name, more, **kwargs), "--run-dir", tmp_path / folder) == 0
        return tmp_path / folder

    return train


@pytest.fixture
def evaluate(capsys):
    def evaluate(script, words, episodes=16):
        alone = "--num-workers 1" if script == WORLD else ""
        capsys.readouterr()
        assert call(script, "eval", "--episodes", episodes, *f"{words} {alone}".split()) == 0
        return json.loads(capsys.readouterr().out)

    return evaluate


@pytest.fixture
def learned(train, evaluate):
    def learned(script, name, more="", **kwargs):
        folder = train(script, name, f"{LEARNS[script]} {more}", **kwargs)
        return evaluate(script, f"--checkpoint {folder} {GREEDY[script]}")["score"]

    return learned


def test_meta_rl_plays_a_long_episode_to_its_end_and_resumes_within_it(train, tmp_path):
    more = "--num-envs 1 --num-steps 560 --eval-episodes 1 --eval-every 9 --epochs 2"
    whole = train(META, "Day", more, length=1100)
    assert rows(whole)[-1]["charts/episodic_return"] == rows(whole)[-1]["eval/return"] == 100
    stopped = train(META, "Day", f"{more} --max-minutes 0", "stopped", length=1100)
    assert call(META, "--run-dir", stopped, "--resume") == 0
    assert_same_run(whole, stopped)


@torch_scripts
def test_a_long_episode_is_scored_whole_and_an_endless_one_is_refused(script, evaluate, capsys, tmp_path, monkeypatch):
    assert evaluate(script, "--env-id reported:Day --policy random", episodes=2)["score"] == 100
    monkeypatch.setattr("envs.gym.adapter.MAX_EPISODE_STEPS", 1500)
    message = refusal(capsys, script, *flags(script, "Endless"), "--run-dir", tmp_path)
    flag = "--max-steps" if script == WORLD else "--max-episode-steps"
    assert flag in message and evaluate(script, f"--env-id reported:Endless --policy random {flag} 7")["score"] == 7


def test_ppo_plays_a_year_of_quarter_hours_to_its_end(train, evaluate):
    """Without workers, an environment whose garbage collection was taken for a call of JAX would be refused."""
    more = "--num-envs 1 --num-minibatches 1 --num-devices 1 --num-steps 1024 --update-epochs 1 --total-timesteps 35840"
    folder = train(PPO, "DayThatCollects", f"{more} --num-workers 0 --checkpoint-every 100", length=35_040)
    assert [row["charts/episodes"] for row in rows(folder)] == [0] * 34 + [1]
    assert (rows(folder)[-1]["charts/episodic_return"], rows(folder)[-1]["charts/episodic_length"]) == (100, 35_040)
    result = evaluate(PPO, f"--checkpoint {folder} --num-workers 0", episodes=1)
    assert (result["score"], result["episodic_length"]) == (100, 35_040)


def test_the_world_models_cpu_preset_collects_whole_episodes(train):
    small = "--collect-episodes 3 --held-out-episodes 1 --memory-updates 1 --memory-batch 1 --memory-width 8"
    search = "--population 4 --episodes-per-candidate 1 --eval-episodes 1 --test-episodes 0"
    folder = train(WORLD, "Day", f"--preset cpu {small} {search}", length=1100)
    assert rows(folder)[0]["collect/return_min"] == 100


def test_a_game_that_ends_soon_needs_no_room_for_long_episodes():
    short, long = (wm.Args(preset="cpu", env_id="reported:Day", env_kwargs={"length": n}) for n in (199, 201))
    assert (episode_steps(short), episode_steps(long)) == (200, 1000)


def test_ppo_takes_a_higher_limit_and_resumes_under_another(train, capsys):
    folder = train(PPO, "Endless-v0", "--time-limit 800 --total-timesteps 4480 --checkpoint-every 100")
    assert call(PPO, "--run-dir", folder, "--resume", "--time-limit", 600, "--total-timesteps", 4864) == 0
    assert rows(folder)[-1]["charts/episodic_return"] == 600 and "not exact" not in capsys.readouterr().err


@all_scripts
def test_levels_score_as_consecutive_resets_do(script, train, evaluate):
    folder = train(script, "Levels")
    assert evaluate(script, f"--checkpoint {folder}", episodes=12)["score"] == 12
    if script == WORLD:
        assert rows(folder)[0]["collect/return_max"] > rows(folder)[0]["collect/return_min"]
        assert json.loads((folder / "test.json").read_text())["returns"] == [0, 8]


@torch_scripts
@pytest.mark.parametrize("name", ["LateLevels", "Tape"])
def test_other_ways_of_moving_on(script, name, evaluate):
    assert evaluate(script, f"--env-id reported:{name} --policy random", episodes=12)["score"] == 12


def test_a_task_from_the_global_generator_holds_for_the_trial(learned):
    more = "--seq-model rnn --k-episodes 6 --max-episode-steps 1 --num-steps 48"
    assert learned(META, "Bandit", more) > 5.2


@pytest.mark.parametrize("scale", [1e6, 200, 1e-5])
def test_meta_rl_learns_at_any_scale(learned, scale):
    assert learned(META, "Money", "--epochs 3", scale=scale) == pytest.approx(8 * scale)


def test_meta_rls_seeds_fit_a_signed_integer(train):
    train(META, "Int32Seed")


@torch_scripts
def test_an_action_without_bounds_leaves_minus_1_to_1(script, learned, evaluate):
    assert evaluate(script, "--env-id reported:Thrust --policy scripted")["score"] == pytest.approx(0, abs=1e-4)
    assert learned(script, "Thrust") > -12  # within -1 to 1 the best is -16


@all_scripts
def test_choices_and_numbers_are_learned_together(script, learned, tmp_path):
    assert learned(script, "GearAndPedal") > 7
    action = plainrl.load_policy(tmp_path / "run", deterministic=True).act(np.eye(2))
    assert action["gear"].tolist() == [0, 1] and action["pedal"].shape == (2, 1)


@all_scripts
def test_a_mask_is_obeyed_in_a_nested_action_and_named(script, train, evaluate):
    """The environment asserts it."""
    folder = train(script, "MaskedTuple", "--previous-action-reward" if script == PPO else "")
    assert evaluate(script, f"--checkpoint {folder} --policy random", episodes=4)["masked"] is True


@torch_scripts
def test_a_mask_in_the_observation_is_obeyed_in_a_programs_loop_too(script, train):
    policy, env = plainrl.load_policy(train(script, "MaskInObservation")), reported.MaskInObservation()
    observation, _ = env.reset(seed=0)
    for _ in range(8):
        observation, *_ = env.step(policy.act(observation, reward=0))


def test_a_jax_environment_has_a_mask(evaluate):
    result = evaluate(PPO, "--env-id toy_envs:masked_doors --policy random")
    assert (result["score"], result["masked"]) == (1, True)


@pytest.mark.parametrize("name", ["CameraAndGoal", "TwoCameras"])
def test_all_parts_of_an_observation_reach_the_world_model(name, learned, tmp_path):
    """The second camera is a picture of floats without bounds."""
    assert learned(WORLD, name, "--latent-size 2 --components 3 --vision-epochs 2 --vision-learning-rate 0.01") > 7
    policy, env = plainrl.load_policy(tmp_path / "run"), getattr(reported, name)()
    assert all(policy.act(env.reset(seed=seed)[0]) == env.cue for seed in range(4))


def test_ppo_calls_its_environments_on_the_main_thread(train, evaluate):
    folder = train(PPO, "Watchdog", "--num-workers 0")
    assert evaluate(PPO, f"--checkpoint {folder}", episodes=2)["episodic_length"] == 8


@all_scripts
def test_an_exit_in_a_step_is_a_failure_that_saves(script, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(reported.Stalls, "steps", 0)
    more = {PPO: "--total-timesteps 1e4", META: "--epochs 50", WORLD: "--generations 50"}[script]
    assert call(script, *flags(script, "Stalls", more, after=300, quits=True), "--run-dir", tmp_path) == 1
    assert "error: the environment called sys.exit()" in capsys.readouterr().err and latest(tmp_path)


@torch_scripts
def test_a_rig_is_opened_once_at_a_time(script, train, evaluate, capsys, tmp_path):
    message = refusal(capsys, script, *flags(script, "Rig"), "--run-dir", tmp_path / "refused")
    folder = train(script, "Rig", message.rpartition("only one open copy: give")[2])
    assert evaluate(script, f"--checkpoint {folder}", episodes=3)["episodes"] == 3 and not reported.Rig.is_open
