"""The two pixel games, against gymnasium, Box2D, Pillow and figures measured on the unchanged games."""

import json
import math
import os
import platform
import signal
import subprocess
import sys
import time
from contextlib import suppress
from itertools import chain, repeat
from pathlib import Path

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from launching import ROOT
from PIL import Image

from common.errors import UserError
from envs.pixels import games
from envs.pixels.baselines import make_baseline
from envs.pixels.chassis import new_car
from envs.pixels.games import check_installed, make_game
from envs.pixels.interface import FRAME_SHAPE, PICTURE_SHAPE
from envs.pixels.shrinking import Shrinker
from envs.pixels.stock_car import StockCar
from envs.pixels.touching import touches
from envs.pixels.tracks import make_track

MEASURED = json.loads((ROOT / "tests/data/world_models_games/measured.json").read_text())
rounds_like_box2d = pytest.mark.skipif(platform.machine() != "x86_64", reason="Box2D may fuse multiplications here")


@pytest.fixture(scope="module")
def shared_doom():
    with make_game("doom", action_repeat=1) as game:
        yield game


@pytest.fixture
def doom(shared_doom):
    shared_doom.action_repeat = 4
    return shared_doom


@pytest.fixture(scope="module")
def stock():
    return StockCar()


def car(action_repeat=1, reference=False):
    return make_game("carracing", action_repeat=action_repeat, reference=reference)


def play(game, policy, seed, **options):
    """A whole episode under a baseline's name or one fixed action: (frames, rewards, (terminated, truncated))."""
    frames, rewards, ending = [game.reset(seed, **options)], [], (False, False)
    act = make_baseline(policy, game, np.random.default_rng(seed)) if isinstance(policy, str) else lambda: policy
    while not any(ending):
        frame, reward, *ending = game.step(act())
        frames.append(frame)
        rewards.append(reward)
    return np.array(frames), rewards, tuple(ending)


def race(game, stock, actions):
    """Drive both cars, which must agree to the bit. Returns the rewards."""
    rewards = []
    for action in actions:
        _, reward, terminated, truncated = game.step(action)
        assert (reward, terminated) == stock.step(np.array(action))[1:3]
        hull = stock.car.hull
        assert game.pose() == (*hull.position, hull.angle, math.hypot(*hull.linearVelocity))
        rewards.append(reward)
        if terminated or truncated:
            break
    return rewards


def line_up(stock, seed, random_start=False):
    game = car()
    game.reset(seed, random_start=random_start)
    stock.begin(seed, random_start)
    return game


@rounds_like_box2d
@pytest.mark.parametrize("random_start", [False, True])
def test_a_finished_lap_matches_gymnasium_and_pays_1000_less_the_frames(stock, random_start):
    game = line_up(stock, 1, random_start)
    act = make_baseline("centre-line", game, np.random.default_rng(0))
    rewards = race(game, stock, (act() for _ in range(1000)))
    assert game.steps < 1000
    assert sum(rewards) == pytest.approx(1000 - 0.1 * game.steps)


@rounds_like_box2d
@pytest.mark.parametrize(("policy", "seed"), [("sticky", 2), ("sticky", 3), ("random", 4)])
def test_whole_wild_episodes_match_gymnasium(stock, policy, seed):
    game = line_up(stock, seed, random_start=True)
    act = make_baseline(policy, game, np.random.default_rng(seed))
    assert len(race(game, stock, (act() for _ in range(1000)))) > 500


@rounds_like_box2d
def test_coming_to_rest_and_setting_off_again_match_gymnasium(stock):
    game = line_up(stock, 0)
    race(game, stock, chain(repeat((0.3, 0.3, 0), 30), repeat((0, 0, 0.3), 120)))
    assert game.pose().speed < 1e-3
    race(game, stock, repeat((0, 1e-6, 0), 80))  # a creep so slow that Box2D stops it every half second
    race(game, stock, repeat((0, 1, 0), 30))


@rounds_like_box2d
def test_leaving_the_world_at_top_speed_matches_gymnasium(stock):
    game = line_up(stock, 0)
    assert race(game, stock, repeat((0, 0.5, 0)))[-1] == -100
    assert game.pose().speed == pytest.approx(100, abs=0.1)


pedal = st.sampled_from([0.0, 0.9, 1.0]) | st.floats(-0.5, 1.5)


@rounds_like_box2d
@given(st.integers(0, 4), st.booleans(), st.lists(st.tuples(st.floats(-2, 2), pedal, pedal), min_size=4, max_size=8))
def test_any_held_actions_match_gymnasium(stock, seed, random_start, actions):
    run_up = repeat((0, 1, 0), 40)
    race(line_up(stock, seed, random_start), stock, chain(run_up, *(repeat(action, 20) for action in actions)))


@rounds_like_box2d
def test_a_wheel_that_grazes_a_tile_gets_box2d_s_verdict(stock):
    from Box2D import b2TestOverlap

    stock.begin(0)
    rng, body, tiles = np.random.default_rng(0), stock.car.wheels[0], make_track(0).tiles
    for tile, corners in zip(stock.road, tiles, strict=True):
        angle, direction, inside, outside = rng.uniform(-7, 7), rng.normal(size=2), 0.0, 10.0
        for _ in range(24):  # bisect down to neighbouring floats
            distance = (inside + outside) / 2
            x, y = corners.mean(axis=0) + distance * direction / np.hypot(*direction)
            body.position, body.angle = (x, y), angle
            wheel = new_car(angle, 0, 0)[1][0]
            wheel["x"], wheel["y"] = x, y
            expected = b2TestOverlap(
                tile.fixtures[0].shape, 0, body.fixtures[0].shape, 0, tile.transform, body.transform
            )
            assert touches(corners, wheel) == expected
            inside, outside = (distance, outside) if expected else (inside, distance)


def test_tracks_and_traces_are_those_of_the_unchanged_game():
    assert [len(make_track(seed).tiles) for seed in range(20)] == MEASURED["car_tiles"]
    game = car()
    for trace in MEASURED["car_traces"]:
        game.reset(trace["seed"])
        total = sum(game.step(np.float32([0.2 * np.sin(t / 15), 0.3, 0]))[1] for t in range(200))
        assert total == pytest.approx(trace["return_200"], abs=1e-4)
        assert game.pose()[:2] == pytest.approx(trace["position"], abs=1e-3)


def test_the_reference_car_shows_gymnasium_s_observation():
    import gymnasium

    game, env = car(3, reference=True), gymnasium.make("CarRacing-v3")
    game.reset(5)
    env.reset(seed=5)
    frame, reward, *_ = game.step([0.5, 1, 0])
    steps = [env.step(np.array([0.5, 1, 0])) for _ in range(3)]
    np.testing.assert_array_equal(frame, Image.fromarray(steps[-1][0][:84]).resize((64, 64), Image.Resampling.BILINEAR))
    assert reward == sum(step[1] for step in steps)


@pytest.mark.parametrize(("seed", "random_start"), [(0, False), (2, True), (3, True)])
def test_fast_frames_are_close_to_gymnasium_s_from_the_zoom_to_the_edge_of_the_world(seed, random_start):
    fast, reference = car(20), car(20, reference=True)
    frames, expected = (play(game, (0, 0.5, 0), seed, random_start=random_start)[0] for game in (fast, reference))
    error = np.abs(frames.astype(int) - expected)
    assert error.mean(axis=(1, 2, 3)).max() < 1.5 and error.max() < 100
    assert (expected[-1, 0] == 0).all(axis=-1).any()  # the void ahead
    assert fast.picture().shape == reference.picture().shape == PICTURE_SHAPE
    assert np.abs(fast.picture().astype(int) - reference.picture()).mean() < 3


def test_a_repeated_action_is_the_same_drive_and_a_timeout_is_no_termination():
    frames, rewards, ending = play(car(1), (0.1, 0.2, 0), 0, max_steps=103)
    game = car(4)
    few_frames, sums, same_ending = play(game, (0.1, 0.2, 0), 0, max_steps=103)
    assert game.steps == 103 and ending == same_ending == (False, True)
    np.testing.assert_array_equal(few_frames, frames[[*range(0, 103, 4), 103]])
    assert sums == [sum(rewards[at : at + 4]) for at in range(0, 103, 4)]
    play(game, (0, 0, 0), 0, max_steps=5000)
    assert game.steps == 1000


@pytest.mark.parametrize("reference", [False, True])
def test_patience_ends_a_lost_drive_early_at_the_same_return(reference):
    _, rewards, _ = play(car(), (0.05, 0.1, 0), 0, max_steps=210)
    game = car(25, reference)
    _, cut, ending = play(game, (0.05, 0.1, 0), 0, max_steps=210, patience=60)
    assert game.steps == np.flatnonzero(np.array(rewards) > 0)[-1] + 1 + 60 < 210
    assert ending == (False, True) and sum(cut) == pytest.approx(sum(rewards))


def test_random_starts_are_on_the_road_and_all_round_it():
    game, shares = car(), []
    for seed in range(20):
        game.reset(seed, random_start=True)
        distances = np.hypot(*(game.track.centre_line[:, 1:] - game.pose()[:2]).T)
        assert distances.min() < 0.5
        shares.append(distances.argmin() / len(distances))
    assert np.histogram(shares, 3, (0, 1))[0].all()


@pytest.mark.parametrize("kind", ["fast", "reference", "doom"])
def test_an_episode_does_not_depend_on_earlier_ones(kind):
    env_id, action_repeat = ("doom", 3) if kind == "doom" else ("carracing", 50)
    with make_game(env_id, action_repeat=action_repeat, reference=kind == "reference") as game:
        frames, rewards, _ = play(game, "sticky", 7, max_steps=400)
        assert frames.shape[1:] == FRAME_SHAPE and frames.dtype == np.uint8
        other = play(game, "sticky", 8, random_start=True, patience=20)[0]
        assert not np.array_equal(other[-1], frames[-1])
        play(game, "random", 7, max_steps=90)  # left half way, with fireballs in the air
        frames_again, rewards_again, _ = play(game, "sticky", 7, max_steps=400)
    np.testing.assert_array_equal(frames_again, frames)
    assert rewards_again == rewards


def test_cars_on_one_track_do_not_disturb_each_other():
    alone, pair = play(car(4), (0, 0.2, 0), 3, max_steps=100), (car(4), car(4))
    for game in pair:
        game.reset(3)
    for frame, reward in zip(alone[0][1:], alone[1], strict=True):
        pair[0].step((0, 1, 0))
        got = pair[1].step((0, 0.2, 0))
        assert np.array_equal(got[0], frame) and got[1] == reward


def returns(game, policy, seeds):
    return np.array([sum(play(game, policy, seed)[1]) for seed in seeds])


def test_car_baselines_score_as_measured():
    assert returns(car(), "random", range(20)).mean() == pytest.approx(MEASURED["car_random"]["mean"], abs=0.1)
    assert returns(car(2), "centre-line", range(6)).mean() == pytest.approx(MEASURED["car_centre_line"]["mean"], abs=15)
    assert 150 < returns(car(4), "sticky", range(10)).mean() < 600  # well round the track, yet far from clean laps


@pytest.mark.parametrize(("policy", "key"), [([0.0], "doom_still"), ("blind-sweep", "doom_sweep")])
def test_doom_s_fixed_policies_score_exactly_as_measured_without_a_repeat(doom, policy, key):
    doom.action_repeat = 35
    got = returns(doom, policy, range(1, 31))
    assert (got.mean(), got.std()) == pytest.approx((MEASURED[key]["mean"], MEASURED[key]["std"]), abs=0.06)


def test_doom_s_collection_policy_scores_as_measured(doom):
    measured, got = MEASURED["doom_sticky"], returns(doom, "sticky", range(1, 61))
    error = measured["std"] * np.sqrt(1 / measured["episodes"] + 1 / len(got))
    assert got.mean() == pytest.approx(measured["mean"], abs=2.5 * error)


def test_doom_pays_the_tics_survived_and_tells_death_from_timeout(doom):
    _, rewards, ending = play(doom, [0.0], 3)
    life = doom.steps
    assert sum(rewards) == life and ending == (True, False)
    doom.action_repeat = 11
    for limit, expected in ((life - 1, (False, True)), (life, (True, False))):
        _, rewards, ending = play(doom, [0.0], 3, max_steps=limit)
        assert sum(rewards) == doom.steps == limit and ending == expected


def test_doom_s_thresholds_and_directions(doom):
    def view_after(action):
        play(doom, [action], 0, max_steps=24)
        return doom.picture()[:200].astype(int)

    def wall_shift(view):
        """How far the far wall has moved to the right on the screen."""
        return min(range(-60, 61), key=lambda by: np.abs(np.roll(still, by, axis=1) - view)[85:115, 80:240].mean())

    still = view_after(0)
    assert np.array_equal(view_after(-0.33), still) and np.array_equal(view_after(0.33), still)
    assert wall_shift(view_after(-0.34)) > 5 and wall_shift(view_after(0.34)) < -5


def test_doom_s_frame_is_the_screen_above_the_status_bar(doom):
    frame, picture = play(doom, [1.0], 0, max_steps=100)[0][-1], doom.picture()
    expected = Image.fromarray(picture[:200:2, ::2]).resize((64, 64), Image.Resampling.BILINEAR)
    assert picture.shape == PICTURE_SHAPE and np.abs(frame.astype(int) - expected).max() <= 1


@given(st.integers(0, 2**32), st.integers(16, 40), st.integers(16, 40))
def test_shrinking_agrees_with_pillow(seed, height, width):
    picture = np.random.default_rng(seed).choice(np.uint8([0, 90, 255]), (height, width, 3))
    expected = Image.fromarray(picture).resize((16, 16), Image.Resampling.BILINEAR)
    assert np.abs(Shrinker((height, width), (16, 16))(picture).astype(int) - expected).max() <= 1


DOOM_USER = """
import signal, sys
from envs.pixels.games import make_game
signal.signal(signal.SIGINT, lambda *_: None)
game = make_game("doom", action_repeat=1)
game.reset(0)
print("ready", flush=True)
sys.stdin.readline()
game.step([1])
"""


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.skipif(sys.platform != "linux", reason="looks at Linux's shared memory and cache folder")
@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGINT])
def test_doom_leaves_nothing_after_kill_9_and_plays_on_after_ctrl_c(tmp_path, sent):
    work, cache = tmp_path / "work", tmp_path / "a user's cache"
    work.mkdir()
    env = os.environ | {"PYTHONPATH": str(ROOT), "XDG_CACHE_HOME": str(cache), "NUMBA_DISABLE_JIT": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", DOOM_USER], cwd=work, env=env, process_group=0, **pipes) as user:
        assert user.stdout.readline() == b"ready\n"
        family = psutil.Process(user.pid).children(recursive=True)
        (words,) = (each.cmdline() for each in family if each.name() == "vizdoom")
        memory = "*" + words[words.index("+viz_instance_id") + 1]
        assert list(Path("/dev/shm").glob(memory))
        os.killpg(user.pid, sent)
        user.communicate(timeout=20)
    deadline = time.monotonic() + 10
    while any(map(alive, family)) and time.monotonic() < deadline:
        time.sleep(0.02)
    survivors = list(filter(alive, family))
    for each in survivors:
        each.kill()
    assert not survivors and user.returncode == (0 if sent == signal.SIGINT else -sent)
    assert not [*work.iterdir(), *(cache / "plainrl/doom").iterdir(), *Path("/dev/shm").glob(memory)]


def test_closing_doom_ends_its_processes():
    before = set(psutil.Process().children())
    with make_game("doom", action_repeat=1) as game:
        started = set(psutil.Process().children()) - before
    game.close()
    assert started and not any(map(alive, started))


@pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's cache folder")
def test_doom_starts_where_the_cache_cannot_be_written(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file" / "cache"))  # which even root cannot make
    with make_game("doom", action_repeat=1) as game:
        assert game.reset(0).any()


def test_the_interface_loads_no_game():
    code = (
        "import sys, envs.pixels.baselines as b, envs.pixels.games as g; g.check_installed('doom'); print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert not {"numba", "gymnasium", "Box2D", "pygame", "vizdoom"} & set(loaded)


def test_missing_packages_are_named_with_advice(monkeypatch):
    monkeypatch.setattr(games, "find_spec", lambda module: module not in ("Box2D", "pygame"))
    check_installed("doom")
    with pytest.raises(UserError, match=r"pip install Box2D pygame-ce$"):
        car()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: make_game("pong", action_repeat=1), "choose carracing or doom"),
        (lambda: car(0), "--action-repeat"),
        (lambda: car().reset(-1), "seed"),
        (lambda: car().reset(0, max_steps=0), "at least 1 step"),
        (lambda: car().reset(0, patience=-1), "patience"),
        (lambda: make_baseline("blind-sweep", car(), np.random.default_rng(0)), "random, sticky, centre-line"),
    ],
)
def test_wrong_settings_are_refused(mistake, message):
    with pytest.raises(UserError, match=message):
        mistake()


def test_wrong_actions_and_steps_outside_an_episode_are_refused():
    game = car()
    game.reset(0, max_steps=1)
    for action in ([0, 1], [np.nan, 0, 0], [0, np.inf, 0]):
        with pytest.raises(ValueError, match="3 finite"):
            game.step(action)
    game.step([0, 0, 0])
    with pytest.raises(RuntimeError, match="reset"):
        game.step([0, 0, 0])
