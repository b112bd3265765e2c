"""The five evolution strategies, against estool's recorded results and against their invariants."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import rankdata
from world_agents import make_strategy

import es_world_models_mpi as wm
from extras.world_models.averaging import Averaged

DATA = Path(__file__).parents[1] / "data" / "world_models"
OPTIMIZERS = ["cma", "ga", "pepg", "ses", "oes"]
STEPS = json.loads((DATA / "es_tell_steps.json").read_text())


def sphere(candidates):
    return -((candidates - 0.5) ** 2).sum(-1)


def evolve(optimizer, fitness, generations, size=10, start=None, **flags):
    strategy = start or make_strategy(wm.Args(optimizer=optimizer, **{"population": 20, **flags}), size)
    for _ in range(generations):
        candidates = strategy.ask()
        strategy.tell(candidates, fitness(candidates))
    return strategy


@pytest.mark.smoke
@pytest.mark.parametrize("case", STEPS, ids=lambda case: f"{case['optimiser']}-{case['function']}")
def test_updates_equal_estools(case):
    name, _, mirrored = case["optimiser"].partition("_")
    strategy = make_strategy(wm.Args(optimizer=name, population=20, antithetic=bool(mirrored)), 4)
    for step in case["steps"]:
        strategy.ask()
        strategy.tell(np.array(step["solutions"]), np.array(step["fitness"]))
        ours = {**strategy.save(), **({"C": strategy.search.C} if name == "cma" else {})}
        compared = step["after"].keys() - {"adam_t", "pc"}
        assert len(compared) >= 3
        for key in compared:
            assert_allclose(-ours[key] if key == "adam_m" else ours[key], step["after"][key], atol=1e-6, err_msg=key)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_sampling_and_updating_get_as_far_as_estool(optimizer):
    finals = json.loads((DATA / "es_final_fitness.json").read_text())
    (theirs,) = (case["final"] for case in finals if (case["optimiser"], case["function"]) == (optimizer, "sphere"))
    flags = dict(population=64, sigma=0.5, weight_decay=0.0, antithetic=False)
    assert -sphere(evolve(optimizer, sphere, 300, **flags).mean) < 3 * max(theirs)


def test_cmas_step_size_follows_the_authors_log_at_the_cars_size():
    """While selection is mostly noise, the step size shows only its rule. pycma's default would stay near 0.1."""
    published = {1: 0.0983, 5: 0.09311, 10: 0.08867, 20: 0.0833}  # carracing.cma.16.64.hist.json
    rng = np.random.default_rng(0)
    strategy = make_strategy(wm.Args(population=64), 867)
    sigmas = [evolve("cma", lambda x: rng.normal(size=len(x)), 1, start=strategy).sigma for _ in range(20)]
    assert_allclose([sigmas[generation - 1] for generation in published], list(published.values()), rtol=0.02)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_the_solution_is_a_moving_average_that_leaves_the_search_alone(optimizer):
    plain = evolve(optimizer, sphere, 0)
    search = evolve(optimizer, sphere, 0, average_decay=0.75)
    averaged = Averaged(search)
    means = []
    for _ in range(6):
        means.append(evolve(optimizer, sphere, 1, start=plain).mean)
        evolve(optimizer, sphere, 1, start=averaged)
        assert_array_equal(search.mean, means[-1])
    assert_allclose(averaged.mean, 0.75**2 * np.mean(means[:4], 0) + 0.75 * 0.25 * means[4] + 0.25 * means[5])


def test_averaging_comes_closer_to_the_optimum_of_a_noisy_fitness():
    rng = np.random.default_rng(0)
    search = evolve("ses", sphere, 0, average_decay=0.95, sigma=0.3)
    averaged = evolve("ses", lambda x: sphere(x) + rng.normal(size=len(x)), 120, start=Averaged(search))
    assert -sphere(averaged.mean) < -0.8 * sphere(search.mean)


@given(st.lists(st.integers(-3, 3) | st.just(-np.inf), min_size=2, max_size=12))
def test_centred_ranks_are_average_ranks(values):
    assert_allclose(wm.centred_ranks(np.array(values)), (rankdata(values) - 1) / (len(values) - 1) - 0.5)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_only_the_order_of_fitness_matters(optimizer):
    plain = evolve(optimizer, sphere, 8, weight_decay=0.0)
    warped = evolve(optimizer, lambda x: 7 + np.exp(sphere(x)), 8, weight_decay=0.0)
    assert_array_equal(plain.mean, warped.mean)
    assert sphere(plain.mean) > sphere(np.zeros(10))


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("broken", [np.nan, np.inf])
def test_a_fitness_that_is_not_finite_ranks_last(optimizer, broken):
    def with_first(value):
        return evolve(optimizer, lambda x: np.append(value, sphere(x[1:])), 4, weight_decay=0.0).mean

    assert_array_equal(with_first(broken), with_first(-1e6))
    assert not np.array_equal(with_first(broken), with_first(1e6))


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_weight_decay_shrinks_the_weights_under_flat_integer_fitness(optimizer):
    far = make_strategy(wm.Args(optimizer=optimizer, population=20), 10)
    far.mean, far.elites = np.ones(10), np.ones((2, 10))
    if optimizer == "cma":
        far.restart()
    assert np.abs(evolve(optimizer, lambda x: np.ones(len(x), int), 60, start=far).mean).mean() < 0.7


@pytest.mark.parametrize("optimizer", ["oes", "pepg"])
def test_flat_fitness_moves_nothing(optimizer):
    assert not evolve(optimizer, lambda x: np.ones(len(x)), 20, weight_decay=0.0).mean.any()


@pytest.mark.parametrize(("optimizer", "size"), [*((name, 10) for name in OPTIMIZERS), ("cma", 310)])
def test_a_restored_strategy_goes_on_exactly(optimizer, size):
    original = evolve(optimizer, sphere, 5, size)
    restored = make_strategy(original.args, size)
    restored.restore(original.save())
    assert_array_equal(*(evolve(optimizer, sphere, 3, start=each).ask() for each in (original, restored)))


def test_cma_keeps_its_mean_when_a_replay_goes_astray(capsys):
    original = evolve("cma", sphere, 10)
    restored = make_strategy(wm.Args(population=20, seed=1), 10)  # other candidates, as other rounding would draw
    restored.restore(original.save())
    assert "mean and sigma only" in capsys.readouterr().err
    assert_array_equal(restored.search.mean, original.mean)
    again = make_strategy(restored.args, 10)
    again.restore(evolve("cma", sphere, 2, start=restored).save())
    assert_array_equal(again.ask(), restored.ask())


@pytest.mark.parametrize(("sharing", "distinct"), [("own", 6), ("paired", 3), ("shared", 1)])
def test_who_meets_the_same_episodes(sharing, distinct):
    args = wm.Args(population=6, episodes_per_candidate=2, episode_seeds=sharing)
    seeds = wm.generation_seeds(args, 0)
    assert seeds.shape == (6, 2) and len(np.unique(seeds)) == 2 * distinct
    assert np.array_equal(seeds[:3], seeds[3:]) == (sharing != "own")
    assert not np.isin(wm.generation_seeds(args, 1), seeds).any()


@given(st.integers(0, 2**32 - 1), st.integers(0, 2**32 - 1), st.sampled_from(["collect", "evolve", "validate"]))
def test_no_run_meets_a_test_episode(seed, other, purpose):
    assert wm.episode_seeds(seed, "test", 50).max() < wm.episode_seeds(other, purpose, 50).min()
