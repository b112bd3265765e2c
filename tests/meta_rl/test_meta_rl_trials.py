"""Trials in any environment, their files, and AMAGO's three tasks."""

import dataclasses

import gymnasium
import meta_envs
import numpy as np
import own_envs
import pytest
from gymnasium.utils.env_checker import check_env
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import meta_rl_amago_style as meta
import plainrl
from common import cli
from common.errors import UserError
from envs.meta import scoring
from envs.meta.key_to_door import DarkKeyToDoor
from envs.meta.t_maze import PassiveTMaze
from envs.trial_files import read_trials, write_trials
from envs.trial_rows import REWARD, TERMINATED
from extras.meta_rl.replay import ReplayBuffer

RANDOM, SCRIPTED = scoring.baseline("random"), scoring.baseline("scripted")


def task(env_id, **flags):
    return meta.Args(env_id=env_id, **flags).task


def train(folder, **flags):
    return meta.train(meta.Args(**dict(preset="smoke", run_dir=folder, num_threads=1) | flags))


@pytest.mark.parametrize("preset", ["paper", "cpu", "gym", "smoke"])
def test_a_gymnasium_trial_is_one_episode_unless_more_are_asked_for(preset):
    one, five = (meta.Args(preset=preset, env_id="CartPole-v1", **flags) for flags in ({}, {"k_episodes": 5}))
    sizes = [dataclasses.astuple(args.task.shape())[:3] for args in (one, five)]
    assert one.k_episodes == 1 and sizes == [(4, 2, 500), (6, 2, 2500)]
    assert one.normalize_inputs and not meta.Args(preset="cpu").normalize_inputs


@pytest.mark.smoke
def test_without_reset_task_all_attempts_begin_alike():
    trials = scoring.play(task("CartPole-v1", k_episodes=3), RANDOM, 2, 0)
    starts = np.array([trial[:-1][trial[:-1, 4] == 1] for trial in trials])  # [trial, attempt, row]
    assert (starts[..., :4] == starts[:, :1, :4]).all() and (starts[0, 0, :4] != starts[1, 0, :4]).all()
    assert_allclose(starts[0, :, 5], [0, 1 / 3, 2 / 3])
    assert [trial[:, TERMINATED].nonzero()[0].tolist() for trial in trials] == [[len(trial) - 1] for trial in trials]


@pytest.mark.smoke
def test_reset_task_begins_each_trial_and_attempts_have_their_own_starts():
    trials, again = (np.array(scoring.play(task("meta_envs:Tasks", k_episodes=4), RANDOM, 3, 0)) for _ in range(2))
    assert_array_equal(trials, again)
    assert [len(np.unique(trials[..., column])) for column in (0, 1)] == [3, 12]
    assert trials[0, :, 2].tolist() == [0, 1, 2] * 4 + [3] and trials[0, :, 3].tolist() == [1, 0, 0] * 4 + [1]
    summary = scoring.summarise(task("meta_envs:Tasks", k_episodes=4), list(trials))
    assert_allclose(summary["return_by_attempt"], 3 * trials[:, :-1:3, 1].mean(0), rtol=1e-5)


@pytest.mark.parametrize(
    ("flags", "steps", "terminated"),
    [({}, 3, 0), (dict(k_episodes=2), 6, 1), (dict(k_episodes=9, max_trial_steps=7), 7, 0),
     (dict(k_episodes=2, max_episode_steps=2), 4, 1), (dict(max_episode_steps=2), 2, 0)],
)  # fmt: skip
def test_limits_of_attempts_and_trials(flags, steps, terminated):
    (trial,) = scoring.play(task("meta_envs:Tasks", **flags), RANDOM, 1, 0)
    assert (len(trial) - 1, trial[:, TERMINATED].sum()) == (steps, terminated)


@given(
    st.sampled_from(["meta_envs:Camera", "own_envs:Recall", "own_envs:Steer", "meta_envs:Parity"]), st.integers(0, 99)
)
def test_files_hold_any_trial_exactly(tmp_path_factory, env_id, seed):
    path, played = tmp_path_factory.mktemp("trials") / "t.npz", task(env_id, k_episodes=2, max_episode_steps=4)
    trials = scoring.play(played, RANDOM, 2, seed)
    write_trials(path, trials, played.shape())
    assert [each.tobytes() for each in read_trials(path, played.shape())] == [each.tobytes() for each in trials]


def test_pictures_keep_their_bytes_in_rows_and_in_files(tmp_path):
    played, env = task("meta_envs:Camera"), meta_envs.Camera()
    write_trials(tmp_path / "t.npz", scoring.play(played, RANDOM, 1, 0), played.shape())
    seen = [env.reset(seed=int(scoring._seeds(1, 0, 3)[0]) % 2**31)[0], *(env.step(0)[0] for _ in range(4))]
    file = np.load(tmp_path / "t.npz")
    for name, key in (("pictures_0", "colour"), ("pictures_1", "depth")):
        assert_array_equal(file[name], np.array([each[key] for each in seen]), strict=True)
    assert 4 * played.shape().row_size == 37 * 37 * 3 + 1 + 4 * (25 + 25 + 3)


@pytest.mark.parametrize(
    ("env_id", "name", "change", "cause"),
    [
        ("own_envs:Steer", "actions", lambda x: x + 12, "-1 and 1"),
        ("own_envs:Steer", "actions", lambda x: x[:, 0], "shapes"),
        ("meta_envs:Parity", "actions", lambda x: x * 0 + 2, r"0 to \[1 3\]"),
        ("own_envs:Recall", "actions", lambda x: x * 0, "forbid"),
        ("own_envs:Recall", "pictures_0", lambda x: x / 255, "not uint8"),
    ],
)
def test_demonstrations_that_do_not_fit_are_refused_with_the_cause(tmp_path, env_id, name, change, cause):
    path, played = tmp_path / "t.npz", task(env_id)
    write_trials(path, scoring.play(played, RANDOM, 2, 0), played.shape())
    arrays = dict(np.load(path))
    np.savez(path, **arrays | {name: change(arrays[name])})
    with pytest.raises(UserError, match=cause):
        read_trials(path, played.shape())


@pytest.mark.parametrize("kind", [own_envs.Recall, own_envs.Steer, meta_envs.Camera])
def test_a_plain_loop_over_attempts_repeats_eval(tmp_path, kind):
    flags = dict(k_episodes=3, max_episode_steps=4, previous_observation=True, learning_rate=0.02, epochs=2)
    train(tmp_path / "run", env_id=f"{kind.__module__}:{kind.__name__}", **flags)
    meta.evaluate(meta.EvalArgs(checkpoint=tmp_path / "run", sample=False, episodes=1, record=tmp_path / "t.npz"))
    policy, env, rewards = plainrl.load_policy(tmp_path / "run", deterministic=True), kind(), [0.0]
    for attempt in range(3):
        policy.reset(keep_memory=attempt > 0)
        observation, info = env.reset(seed=int(scoring._seeds(1, 0, 3)[0]) % 2**31)
        for _ in range(4):
            action = policy.act(observation, rewards[-1], info.get("action_mask"))
            observation, reward, terminated, _, info = env.step(action)
            rewards.append(reward)
            if terminated:
                break
    assert_allclose(rewards[1:], np.load(tmp_path / "t.npz")["rewards"], atol=1e-4)


def test_eval_changes_the_attempts_and_arguments_of_a_policy_trained_on_single_episodes(tmp_path):
    train(tmp_path, env_id="Pendulum-v1", env_kwargs={"g": 0}, max_trial_steps=6, epochs=1)
    one, three, heavy = (
        meta.evaluate(meta.EvalArgs(checkpoint=tmp_path, episodes=4, sample=False, wipe_memory=True, **flags))
        for flags in ({}, {"k_episodes": 3, "video": tmp_path / "a.gif"}, {"env_kwargs": {"g": 50}})
    )
    assert three["mean_steps"] == 18 and three["return_by_attempt"] == pytest.approx([one["score"]] * 3, rel=1e-4)
    assert heavy["score"] != one["score"]


def test_a_reset_task_that_needs_an_argument_is_named_and_not_called():
    played = task("meta_envs:Quiz")
    assert "reset_task is not called, since it needs task" in played.describe("cpu")
    assert len(scoring.play(played, RANDOM, 2, 0)) == 2


def test_a_script_is_asked_only_while_its_trial_lasts_and_a_truncated_step_keeps_its_mask():
    played = task("meta_envs:Quiz")
    trials = scoring.play(played, SCRIPTED, 8, 0)
    assert len({len(trial) for trial in trials}) > 1
    for trial in trials:
        assert trial[1:, REWARD].all() and (played.shape().action_mask(trial) == [True, True, False]).all()


def test_a_baseline_in_another_environment_has_that_ones_masks_and_limits():
    def score(**flags):
        return meta.evaluate(meta.EvalArgs(policy="random", episodes=20, **flags))

    assert 0 < score(env_id="meta_envs:Quiz")["score"] < 4
    assert score(env_id="DarkKeyToDoor-v0")["mean_steps"] == 500
    assert 40 < score(env_id="DarkKeyToDoor-v0", k_episodes=1)["mean_steps"] <= 50


def test_a_limit_replaces_that_of_a_factory():
    (trial,) = scoring.play(task("meta_envs:short_pendulum", max_episode_steps=7), RANDOM, 1, 0)
    assert len(trial) == 8


def test_the_gym_preset_keeps_a_trial_whole_if_a_window_holds_it(tmp_path):
    played = task("PassiveTMaze-v0")
    replay = ReplayBuffer(tmp_path, played.shape(), 4)
    replay.add(0, scoring.play(played, RANDOM, 4, 0))
    whole, cut = (
        meta.sample_windows(
            meta.Args(preset="gym", max_seq_len=steps, batch_size=200), replay, np.random.default_rng(0)
        )
        for steps in (None, 32)
    )
    counts = np.bincount(cut.steps.time)
    assert set(whole.lengths) == {102} and min(counts[0], counts[-1]) > counts[50] / 2


def test_fine_tuning_keeps_a_gymnasium_trial(tmp_path):
    train(tmp_path, env_id="own_envs:Recall", env_kwargs={"length": 2}, k_episodes=3, epochs=1)
    again = cli.with_saved_flags(meta.Args(preset="cpu", load_model=tmp_path))
    assert again.k_episodes == 3 and again.task == cli.with_saved_flags(meta.Args(run_dir=tmp_path, resume=True)).task


@pytest.mark.parametrize("kind", [PassiveTMaze, DarkKeyToDoor])
def test_the_tasks_are_gymnasium_environments(kind):
    check_env(kind(), skip_render_check=True)


@given(st.integers(0, 99), st.lists(st.sampled_from([0, 0, 0, 0, 1, 2, 3]), min_size=4, max_size=4))
def test_the_t_maze_pays_only_the_straight_way_and_the_cued_turn(seed, actions):
    env = PassiveTMaze(corridor_length=3)
    (_, cue), _ = env.reset(seed=seed)
    observations, rewards, ends, *_ = zip(*map(env.step, actions), strict=True)
    assert ends == (False, False, False, True) and not np.array(observations)[:3, 1].any()
    assert rewards[:3] == pytest.approx([-(action != 0) / 3 for action in actions[:3]])
    assert rewards[3] == (actions == [0, 0, 0, 1 if cue == 1 else 3])


def test_the_t_mazes_script_always_wins_and_both_cues_occur():
    trials = np.array(scoring.play(task("PassiveTMaze-v0"), SCRIPTED, 100, 0))
    assert trials.shape[1] == 102 and (trials[..., REWARD].sum(1) == 1).all() and abs(trials[:, 0, 1].mean()) < 0.3


@given(st.integers(0, 2**32))
def test_the_searcher_ends_on_the_shortest_way_through_key_and_door(seed):
    env = gymnasium.make("DarkKeyToDoor-v0").unwrapped
    env.np_random = np.random.default_rng(seed)
    env.reset_task()
    for _ in range(2):
        env.reset()
        rewards, is_over = [], False
        while not is_over:
            _, reward, is_over, *_ = env.step(env.scripted_action())
            rewards.append(reward)
    to_key, to_door = np.abs(np.diff([env.start, env.key, env.door], axis=0)).sum(1).clip(1)
    assert rewards == [0] * (to_key - 1) + [1] + [0] * (to_door - 1) + [1]


def test_a_trial_of_key_to_door_has_500_steps_in_attempts_of_up_to_50():
    for trial in scoring.play(task("DarkKeyToDoor-v0"), RANDOM, 5, 0):
        assert len(trial) == 501 and np.diff(np.flatnonzero(trial[:, 4])).max() == 50


def test_the_cheetah_is_paid_for_its_hidden_velocity_and_the_script_reaches_it():
    ours, plain = gymnasium.make("HalfCheetahVelocity-v0"), gymnasium.make("HalfCheetah-v5")
    action = np.linspace(-1, 1, 6)
    assert_array_equal(ours.reset(seed=0)[0], plain.reset(seed=0)[0])
    (observation, reward, *_, info), (wanted, *_, plain_info) = ours.step(action), plain.step(action)
    assert_array_equal(observation, wanted)
    assert reward == pytest.approx(-abs(plain_info["x_velocity"] - info["target"]) - 0.05 * action @ action)

    infos = scoring.last_infos(task("HalfCheetahVelocity-v0"), SCRIPTED, 10, 0)
    target, velocity = (np.array([info[name] for info in infos]) for name in ("target", "velocity"))
    assert target.std() > 0.5 and np.median(abs(velocity - target)) < 0.25
