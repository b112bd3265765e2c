"""Naming a Gymnasium environment, the format of its spaces, its faults, and worker processes."""

import json
import subprocess
import sys
from contextlib import closing
from types import SimpleNamespace

import jax
import numpy as np
import psutil
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from launching import ROOT, assert_all_end
from numpy.testing import assert_allclose, assert_array_equal

from common.errors import UserError
from envs.gym.actions import ActionFormat
from envs.gym.adapter import Adapter, Setup
from envs.gym.formats import ObservationFormat, as_picture, picture_shape
from envs.gym.naming import EnvName, env_changes
from envs.gym.pool import EnvPool
from envs.gym.probe import EnvFacts


def examine(env_id, **kwargs):
    return EnvFacts(Setup(EnvName(env_id, json.dumps(kwargs))))


def pool_of(env_id, count, num_workers, limit=None, **kwargs):
    return closing(EnvPool(Setup(EnvName(env_id, json.dumps(kwargs))), count, num_workers, limit))


counts = st.lists(st.integers(1, 4), min_size=1, max_size=3)
discrete_spaces = st.one_of(
    st.builds(spaces.Discrete, st.integers(1, 5), start=st.integers(-3, 3)),
    counts.map(lambda nvec: spaces.MultiDiscrete(nvec, start=[n - 2 for n in nvec])),
    st.just(spaces.MultiDiscrete([[2, 3], [4, 1]])),
    st.sampled_from([1, 3, (2, 2)]).map(spaces.MultiBinary),
)
boxes = st.builds(
    lambda shape, dtype: spaces.Box(0, 200, shape, dtype),
    st.sampled_from([(), (1,), (3,), (5, 5), (6, 7, 3), (2, 6, 7), (16, 17), (2, 5, 6, 3)]),
    st.sampled_from([np.uint8, np.int64, np.float32]),
)
observation_spaces = st.recursive(
    discrete_spaces | boxes,
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple)
        | st.dictionaries(st.sampled_from("abc"), inner, min_size=1).map(spaces.Dict)
    ),
    max_leaves=5,
)


def reordered(observation):
    if isinstance(observation, dict):
        return {key: reordered(observation[key]) for key in reversed(observation)}
    return tuple(map(reordered, observation)) if isinstance(observation, tuple) else observation


@given(observation_spaces)
def test_an_observation_keeps_every_number_whatever_the_order_of_its_keys(space):
    space.seed(0)
    observation, format_ = space.sample(), ObservationFormat(space)
    values, pictures = format_.encode(observation)
    assert values.shape == (format_.num_values,) and [each.shape for each in pictures] == format_.picture_shapes
    flat = spaces.flatten(space, observation)
    assert_allclose(np.sort(np.concatenate([values, *pictures], axis=None)), np.sort(flat), rtol=1e-6)
    if not pictures:
        assert_allclose(values, flat, rtol=1e-6)
    jax.tree.map(assert_array_equal, format_.encode(reordered(observation)), (values, pictures))


def test_pictures_are_found_by_their_shape_and_get_their_channels_last():
    shapes = {(7, 7, 3): (7, 7, 3), (4, 84, 84): (84, 84, 4), (10, 10, 10): (10, 10, 10), (20, 30): (20, 30, 1)}
    shapes |= {(2, 8, 9, 3): (8, 9, 6)} | dict.fromkeys([(5, 5), (3, 3, 3), (40, 40, 40), (100,), (6, 8, 8, 3)])
    assert {shape: picture_shape(np.zeros(shape, np.uint8)) for shape in shapes} == shapes
    assert picture_shape(np.zeros((20, 30), np.float32)) is None  # a table, whose columns each have their own scale
    frames = np.arange(2 * 8 * 9 * 3).reshape(2, 8, 9, 3)
    assert_array_equal(as_picture(frames), np.concatenate(frames, axis=-1))
    picture = np.arange(2 * 6 * 7, dtype=np.uint8).reshape(2, 6, 7)
    (encoded,) = ObservationFormat(spaces.Box(0, 255, (2, 6, 7), np.uint8)).encode(picture)[1]
    assert encoded.dtype == np.uint8 and encoded[4, 5, 1] == picture[1, 4, 5]


@pytest.mark.parametrize("wrong", [1, 5, 2.5, "a"])
def test_a_discrete_observation_outside_its_space_is_refused(wrong):
    with pytest.raises(UserError, match=r"observation\['x'\]"):
        ObservationFormat(spaces.Dict(x=spaces.Discrete(3, start=2))).encode({"x": wrong})


def test_fractions_are_refused_where_bytes_are_declared():
    format_ = ObservationFormat(spaces.Box(0, 255, (6, 6, 3), np.uint8))
    assert format_.encode(np.full((6, 6, 3), 7.0))[1][0].max() == 7
    with pytest.raises(UserError, match="uint8"):
        format_.encode(np.full((6, 6, 3), 0.7))


@given(discrete_spaces, st.integers(0, 99))
def test_a_mask_allows_just_the_actions_that_gymnasium_would_sample(space, seed):
    rng, format_ = np.random.default_rng(seed), ActionFormat(space)

    def random_mask(count):
        if np.ndim(count):
            return tuple(map(random_mask, count))
        return np.int8((rng.random(count) < 0.5) | (np.arange(count) == rng.integers(count)))

    if isinstance(space, spaces.MultiBinary):
        mask = rng.integers(3, size=space.shape, dtype=np.int8)
    else:
        mask = random_mask(space.n if isinstance(space, spaces.Discrete) else space.nvec)
    space.seed(seed)
    allowed = format_.encode_mask(mask)
    ours = [format_.decode((allowed * (1 + rng.random(allowed.shape))).argmax(-1)) for _ in range(60)]
    theirs = [space.sample(mask) for _ in range(60)]
    assert all(map(space.contains, ours))
    for one, other in zip(np.reshape(ours, (60, -1)).T, np.reshape(theirs, (60, -1)).T, strict=True):
        assert set(one) == set(other)


def test_continuous_actions_span_their_bounds_in_their_own_type():
    low, high = np.array([100, -np.inf, 5, -np.inf]), np.array([110, np.inf, np.inf, -2])
    format_ = ActionFormat(spaces.Box(low, high, dtype=np.float64))
    assert format_.bounds.tolist() == [1, np.inf, np.inf, np.inf]
    decoded = [format_.decode(np.full(4, action, np.float32)).tolist() for action in (-1, 0, 3)]
    assert decoded == [[100, -1, 5, -3], [105, 0, 5, -2], [110, 3, 8, -2]]
    whole = ActionFormat(spaces.Box(1, 9, (1, 1), np.int16)).decode(np.float32([0.2]))
    assert (whole.tolist(), whole.dtype) == ([[6]], np.int16)


@pytest.mark.parametrize(
    ("env_id", "limit"), [("own_envs:Walk", None), ("own_envs:Walk-v0", 30), ("CartPole-v1", 500), ("CartPole", 500)]
)
def test_each_spelling_of_an_id(env_id, limit):
    facts = examine(env_id)
    assert (facts.declared_limit, facts.repeatable, facts.masked) == (limit, True, False)


@pytest.mark.parametrize(
    ("env_id", "kwargs", "named"),
    [
        ("CartPol-v1", {}, "CartPole-v1?"),
        ("own_envs:Wlak-v0", {}, "Walk-v0?"),
        ("no_such_module:make", {}, "working folder"),
        ("own_envs:needs_a_package", {}, "pip install no_such_package"),
        ("CartPole-v1", {"lenght": 3}, "--env-kwargs .*lenght"),
        ("FrozenLake-v1", {"map_name": "9x9"}, "--env-kwargs .*9x9"),
        ("own_envs:OldGym", {}, "old package gym"),
        ("own_envs:OldReset", {}, "seed and options"),
        ("own_envs:with_spaces", {"action": "old"}, "gymnasium.spaces"),
        ("own_envs:with_spaces", {"action": "sequence"}, "action has the space Sequence"),
        ("own_envs:with_spaces", {"observation": "sequence"}, "observation has the space Sequence"),
        ("own_envs:with_spaces", {"observation": "text"}, "no numbers"),
        ("own_envs:with_spaces", {"observation": "huge"}, "limit is 65,536"),
        ("own_envs:Walk", {"fault": "four"}, "four values"),
        ("own_envs:Walk-v0", {"fault": "four"}, "four values"),
        ("own_envs:Walk", {"fault": "shape"}, r"shape \(3,\), not \(2,\)"),
        ("own_envs:Walk", {"fault": "nan"}, "not a finite"),
        ("own_envs:Walk", {"fault": "reward"}, "reward is inf"),
        ("own_envs:Walk", {"fault": "rewards"}, "one number"),
        ("own_envs:Walk", {"fault": "empty_mask"}, "allows no action"),
        ("own_envs:Walk", {"fault": "long_mask"}, "2 numbers"),
        ("own_envs:Walk", {"fault": "no_mask"}, "every info"),
    ],
)
def test_a_fault_is_named_by_the_trial_run(env_id, kwargs, named):
    with pytest.raises(UserError, match=named) as refusal:
        examine(env_id, **kwargs)
    assert "\n" not in str(refusal.value)


def test_the_trial_run_notices_randomness_from_outside_the_seed():
    assert not examine("own_envs:Walk", fault="unseeded").repeatable
    shared, own = examine("own_envs:Cards"), examine("own_envs:Walk")
    assert shared.setup.global_randomness and shared.repeatable and not own.setup.global_randomness


def test_a_replay_never_plays_an_action_that_is_forbidden_this_time():
    """The environment asserts that."""
    with pool_of("own_envs:Cards", 2, 0) as pool:
        _, returns = pool.call("replay", pool.all_rows, np.arange(2), np.zeros((2, 40, 1), int), np.array([40, 0]))
    assert_array_equal(returns, [np.nan, 0])


def test_only_an_id_that_a_new_process_would_find_goes_to_workers():
    local = {"Walk-v0": True, "__main__:Walk": True, "own_envs:Walk-v0": False, "CartPole": False}
    assert {env_id: EnvName(env_id).is_local for env_id in local} == local


def test_a_package_that_rendering_needs_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "pygame", None)
    with pytest.raises(UserError, match=r"rendered .*pip install pygame-ce"):
        adapter = Adapter(Setup(EnvName("CartPole-v1")), render=True)
        adapter.reset(0)
        adapter.render()


def test_eval_flags_add_to_the_saved_arguments_of_the_same_environment_only():
    saved = {"env_id": "A", "env_kwargs": '{"a": 1, "b": 2}', "time_limit": 9}
    same, other = (SimpleNamespace(env_id=name, env_kwargs='{"b": 3}') for name in (None, "B"))
    assert env_changes(saved, same) == {"env_kwargs": {"a": 1, "b": 3}}
    assert env_changes(saved, other) == {"env_id": "B", "env_kwargs": {"b": 3}, "time_limit": None}
    chain = {"env_id": "MemoryChain", "env_kwargs": '{"length": 10}'}
    longer = SimpleNamespace(env_id=None, env_kwargs=None, chain_length=20)
    assert env_changes(chain, longer) == {"chain_length": 20, "env_kwargs": {}}


def test_a_users_packages_may_be_named_like_ours(tmp_path):
    files = {
        "envs/__init__.py": "import gymnasium; gymnasium.register('Mine-v0', 'envs.lake:Mine')",
        "envs/lake.py": "from own_envs import Walk; from common.errors import SIZE; from common import helpers\n"
        "class Mine(Walk):\n    size = SIZE + helpers.MORE",
        "common/errors.py": "SIZE = 40",
        "common/helpers.py": "MORE = 2",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    code = f"""if True:
        import sys; sys.path[:1] = {[str(ROOT), str(ROOT / "tests")]}
        from envs.gym.adapter import Setup
        from envs.gym.naming import EnvName
        from envs.gym.pool import EnvPool
        for name in ("envs:Mine-v0", "envs.lake:Mine", "envs:Mine-v0"):
            assert EnvName(name).make().unwrapped.size == 42
        EnvPool(Setup(EnvName(name)), 1, num_workers=1, limit=None).close()
        from common.errors import UserError
        import envs.lake.lakes
    """
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


def played(num_workers):
    rng, history = np.random.default_rng(0), []
    with pool_of("own_envs:Recall", 5, num_workers) as pool:
        due = pool.all_rows
        for time in range(9):
            history.append(pool.call("reset", due, rng.integers(1000, size=len(due))))
            seen, outcomes, infos = pool.call("step", pool.all_rows, rng.integers([1, 0], [3, 2], size=(5, 2)))
            assert len(infos) == outcomes[:, 1].sum() and all(list(info) == ["score/right"] for info in infos)
            due = np.flatnonzero(outcomes[:, 1] + (pool.all_rows == time % 5))
            history.append((seen, outcomes, infos))
    return history


def test_workers_change_nothing_and_earlier_observations_stay_as_they_were():
    alone = played(0)
    assert alone[0].pictures[0].any(axis=(1, 2, 3)).all() and alone[5][2]
    jax.tree.map(assert_array_equal, played(2), alone)


@pytest.mark.parametrize(
    ("fault", "kind", "named"),
    [("dies", UserError, "died with status 9"), ("raises", RuntimeError, "own_envs.py"), ("nan", UserError, "finite")],
)
def test_a_fault_in_a_worker_is_named_and_leaves_no_process(fault, kind, named):
    before = set(psutil.Process().children(recursive=True))
    with pool_of("own_envs:with_a_simulator", 2, 2, fault=fault) as pool:
        workers = set(psutil.Process().children(recursive=True)) - before
        pool.call("reset", pool.all_rows, np.arange(2))
        with pytest.raises(kind, match=named):
            pool.call("step", pool.all_rows, np.zeros((2, 1)))
    assert len(workers) == 4
    assert_all_end(workers)
