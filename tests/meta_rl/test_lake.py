"""Meta Frozen Lake against the original's traces, exact counts over all maps, and a slow statement of the rules."""

import gzip
import json
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

from common.errors import UserError
from envs.gym_worlds import GymRules
from envs.lake.lakes import CRACK, DOWN, HOLE, STAY, SWAPPED, LakeRules, Lakes, successes
from envs.meta.scoring import baseline, play, summarise
from envs.meta.task import LAKE, Task
from envs.trials import Trials, trial_return

DATA = Path(__file__).parents[1] / "data" / "meta_rl"
TRACES = json.loads(gzip.decompress((DATA / "lake_traces.json.gz").read_bytes()))
BASELINES = json.loads((DATA / "baselines.json").read_text())
ONLY = np.arange(1)


def rules_of(config, **more):
    shared = {name: config[name] for name in ("k_episodes", "max_episode_steps", "hard_mode", "recover_mode")}
    return LakeRules(lake_size=config["size"], slip_chance=config["slip_chance"], **shared, **more)


def fresh(count, **rules):
    lakes = Lakes(LakeRules(**rules), count)
    return lakes, lakes.reset(np.arange(count), np.random.default_rng(0).integers(2**63, size=count))


@pytest.mark.parametrize("lag", [True, False])
def test_the_originals_traces(lag):
    for trace in TRACES:
        shown = trace["config"]["show_k_progress"]
        rules = rules_of(trace["config"], hide_k_progress=not shown, lag_k_progress=lag)
        assert rules.attempt_steps == trace["step_limit"]
        lakes = Lakes(rules, 1)
        lakes.reset(ONLY, ONLY)
        lakes.ice[0] = [[HOLE * (cell == "H") for cell in row] for row in trace["map"]]
        lakes.walkers[0, SWAPPED] = trace["swapped"]
        for t, action in enumerate(trace["action"]):
            luck = np.array([[trace["slipped"][t], trace["cracked"][t], *trace["noise"][t]]])
            seen, reward, terminated, truncated = (x[0] for x in lakes.step(ONLY, np.array([action]), luck))
            wanted = np.array(trace["obs"][t])
            wanted[3] += (not lag) * shown * wanted[2] / rules.k_episodes
            assert_allclose([*seen, reward], [*wanted, trace["reward"][t]], atol=2e-6)
            assert (terminated, truncated) == (trace["terminated"][t], False)
            assert lakes.walkers[0, :2].tolist() == trace["position"][t]


@pytest.mark.parametrize("size", [3, 4, 5])
def test_maps_have_the_statistics_of_the_full_list(size):
    ice, exact = fresh(40_000, lake_size=size)[0].ice > 0, BASELINES["exact"][str(size)]
    left_and_bottom = ~ice[:, :, 0].any(1) & ~ice[:, -1].any(1)
    top_and_right = ~ice[:, 0].any(1) & ~ice[:, :, -1].any(1)
    assert ice.sum((1, 2)).mean() == pytest.approx(exact["mean_holes"], abs=0.03)
    assert left_and_bottom.mean() == pytest.approx(exact["fixed_route_success"], abs=0.008)
    assert (left_and_bottom | top_and_right).mean() == pytest.approx(exact["two_route_success"], abs=0.008)
    assert all(0 < (parts := ndimage.label(~lake)[0])[0, 0] == parts[-1, -1] for lake in ice[:2000])


def test_chances_of_slips_swaps_cracks_and_noise():
    lakes, first = fresh(40_000, hard_mode=True, recover_mode=True, slip_chance=0.3)
    lakes.ice[:], lakes.walkers[:, :2] = 0, 2
    seen = lakes.step(np.arange(40_000), np.full(40_000, DOWN))[0]
    moved = lakes.walkers[:, :2].sum(1) == 5
    assert moved.mean() == pytest.approx(0.7, abs=0.01)
    assert (lakes.walkers[moved, 1] == 3).mean() == pytest.approx(0.5, abs=0.01)
    assert (lakes.ice[moved, 2, 2] == CRACK).mean() == pytest.approx(0.33, abs=0.01) and not lakes.ice[~moved].any()
    offsets = np.rint(5 * seen[:, :2] - lakes.walkers[:, :2]).astype(int) + 1
    assert_allclose(np.bincount(offsets @ [3, 1]) / 40_000, 0.25 / 9 + 0.75 * (np.arange(9) == 4), atol=0.007)
    assert (first[:, 0] > 0).mean() == pytest.approx(0.25 / 3, abs=0.007)


@pytest.mark.parametrize("mode", BASELINES["settings"])
def test_baselines_score_as_another_implementation_does(mode):
    setting = BASELINES["settings"][mode]
    task = Task(LAKE, rules_of(setting))
    for name in ("random", "two-route", "explorer", "oracle"):
        result, wanted = (
            summarise(task, play(task, baseline(name), 600, 0)),
            setting["policies"][name.replace("-", "_")],
        )
        assert result["score"] == pytest.approx(wanted["mean_return"], abs=4 * result["score_sem"] + 0.02), name
        assert_allclose(result["success_by_attempt"], wanted["success_by_attempt"], atol=0.08)


@given(st.integers(0, 2**32), st.integers(2, 6), st.integers(1, 4), st.integers(1, 9), st.booleans(), st.booleans())
def test_a_trial_depends_on_its_seed_and_actions_alone(seed, size, attempts, limit, hard, recover):
    rules = LakeRules(
        lake_size=size,
        k_episodes=attempts,
        max_episode_steps=limit,
        hard_mode=hard,
        recover_mode=recover,
        slip_chance=0.2,
    )
    rng = np.random.default_rng(seed)
    seeds, actions = rng.integers(2**63, size=5), rng.choice(5, rules.trial_steps + 1, p=[0.1, 0.35, 0.1, 0.35, 0.1])
    lakes = Lakes(rules, 5)
    Trials(lakes, seeds + 1).play_to_end(lambda trials: rng.integers(5, size=5))  # which must leave no trace
    together = Trials(lakes, seeds).play_to_end(lambda trials: actions[trials.time])
    for one, trial in zip(seeds, together, strict=True):
        assert_array_equal(trial, Trials(Lakes(rules, 1), one[None]).play_to_end(lambda t: actions[t.time])[0])
        assert len(successes(trial)) == attempts and trial[:, -1].tolist() == [0] * (len(trial) - 1) + [1]
        assert recover or trial_return(trial) == successes(trial).sum()


def gym_worlds(env_id, count, max_steps=None):
    return Task(env_id, LakeRules(), max_steps, GymRules()).make_envs(count)


@pytest.mark.parametrize("make", [lambda: Lakes(LakeRules(hard_mode=True), 3), lambda: gym_worlds("CartPole-v1", 3)])
def test_trials_under_way_are_restored_from_seeds_and_actions(make):
    rng, trials, copy = np.random.default_rng(0), Trials(make(), np.arange(3)), Trials(make(), np.zeros(3, int))
    for which in ([0, 1], [0], [0, 1], [0]):
        trials.step(np.array(which), rng.integers(2, size=len(which)))
    assert not copy.restore({**trials.save(), "rows": trials.rows[:, 0]}) and copy.restore(trials.save())
    for one, other in zip(*(each.play_to_end(lambda t: t.time % 2) for each in (trials, copy)), strict=True):
        assert_array_equal(one, other)


def test_the_gymnasium_face():
    env = gymnasium.make("envs.lake.face:MetaFrozenLake-v0", k_episodes=1, attempt_steps=2, hard_mode=True)
    check_env(env.unwrapped)
    env.reset(seed=0)
    with pytest.raises(ValueError, match="action from 0 to 4"):
        env.unwrapped.step(5)
    assert [env.step(STAY)[2] for _ in range(2)] == [False, True]
    with pytest.raises(ValueError, match="is not over"):
        env.step(STAY)


def test_gymnasium_spaces_are_flattened_and_a_time_limit_is_no_termination():
    assert gym_worlds("Blackjack-v1", 1).shape.observation_size == 32 + 11 + 2
    (trial,) = Trials(gym_worlds("MountainCar-v0", 1), ONLY).play_to_end(lambda t: t.time * 0)
    assert len(trial) == 201 and not trial[:, -1].any() and trial_return(trial) == -200


@pytest.mark.parametrize(("observation", "reward"), [([0, 0, 0], 0), ([0, np.nan], 0), ([0, 0], [1, 2])])
@pytest.mark.filterwarnings("ignore")
def test_a_malformed_step_is_named(observation, reward):
    worlds = gym_worlds("MountainCar-v0", 1, 500)
    worlds.reset(ONLY, ONLY)
    assert worlds.adapters[0].env.spec.max_episode_steps == 500
    worlds.adapters[0].env.step = lambda _: (observation, reward, False, False, {})
    with pytest.raises(UserError, match=r"^observation (has|is)|^the reward is"):
        worlds.step(ONLY, ONLY)
