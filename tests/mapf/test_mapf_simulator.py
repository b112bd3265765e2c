"""The path-finding simulator against the original's traces and against slow versions of its rules."""

import json
from collections import deque
from itertools import product

import numpy as np
import pytest
from hypothesis import given
from mapf_helpers import (
    DATA,
    MOVES,
    crowds,
    distances_to,
    free,
    instance,
    moved,
    positions,
    slow_blocked,
    slow_overlaps,
    slow_planes,
    slow_step,
    with_means,
    world,
)
from numpy.testing import assert_allclose, assert_array_equal

from common.errors import UserError
from envs.mapf import baselines, routes
from envs.mapf.episodes import STATISTICS, Episodes
from envs.mapf.instances import Instance, components
from envs.mapf.maps import Generator
from envs.mapf.worlds import GridRules, Worlds
from extras.mapf.planner import validator
from extras.mapf.planner.distances import route_lengths
from extras.mapf.planner.solving import Solver
from extras.mapf.shield import shield
from mapf_ppo_ray import shared_rewards

RNG = np.random.default_rng(0)  # only for ties that the test does not look at


def tuples(points):
    return list(map(tuple, points.tolist()))


@pytest.mark.parametrize("path", sorted(DATA.glob("*_n*.npz")), ids=lambda path: path.stem)
def test_replaying_the_originals_traces(path):
    trace = dict(np.load(path))
    worlds = world(Instance(trace["grid"] == 1, trace["pos"][0], trace["goal"]), blocking=len(trace["goal"]) < 32)
    for t, action in enumerate(trace["action"].astype(int)):
        seen, vector = worlds.observe(), trace["vector"][t]
        assert_array_equal(seen.planes[0, :, :5], trace["obs"][t, :, :5])
        assert_array_equal(seen.planes[0, :, 5:, 2:7, 2:7], trace["obs"][t, :, 5:, 2:7, 2:7])
        assert_allclose(seen.svo[0], trace["svo_in"][t], atol=1e-7)
        expected = [*vector.T[:2], vector[:, 2] / (vector[:, 2] + 10), *(vector[:, 3] == a for a in range(1, 5))]
        assert_allclose(seen.vector[0], np.transpose(expected), atol=1e-6)
        luck = np.argsort(trace["yield_order"][t]).astype(float)
        outcome = worlds.step(action[None], trace["svo_out"][t][None], RNG, luck[None])
        assert_array_equal(positions(worlds), trace["pos"][t + 1])
        assert_array_equal(outcome.hit_wall[0], trace["status"][t] == -3)
        assert_array_equal(outcome.blamed[0] & ~outcome.hit_wall[0], trace["status"][t] == -2)
        assert_array_equal(outcome.valid[0], trace["valid"][t])
        assert_array_equal(outcome.blocked[0], trace["blocking_fixed"][t])
        assert_allclose(outcome.reward[0], trace["reward_fixed"][t], atol=1e-6)
        shared = shared_rewards(trace["reward"][t], trace["partner"][t], trace["svo_index"][t])
        assert_allclose(shared.T, [trace["reward_pair"][t], trace["reward_svo"][t]], atol=1e-5)


@pytest.mark.smoke
@pytest.mark.parametrize("case", json.loads((DATA / "one_step_cases.json").read_text()), ids=lambda case: case["name"])
def test_single_steps(case):
    worlds = world(instance(case["grid"], case["pos"], case["goal"]))
    outcome = worlds.step(np.array([case["action"]]), with_means(case["svo_mean"]), RNG)
    assert positions(worlds).tolist() == case["next_pos"] and outcome.blocked[0].tolist() == case["blocking_fixed"]
    assert_allclose(outcome.reward[0], case["reward_fixed"])


@given(crowds())
def test_steps_and_views_follow_the_slow_rules(crowd):
    (walls, starts, goals), rng = crowd
    radius = int(rng.choice([1, 4, 6]))
    worlds = world(crowd[0], view=2 * radius + 1, parked_yield=False)
    cells, goals, plan = tuples(starts), tuples(goals), [starts]
    for _ in range(6):
        levels, actions = rng.permutation(len(cells)) * 9 / len(cells), rng.integers(5, size=len(cells))
        outcome = worlds.step(actions[None], with_means(levels), rng)
        cells, blamed = slow_step(walls, cells, actions, levels)
        assert tuples(positions(worlds)) == cells and set(np.flatnonzero(outcome.blamed)) == blamed
        planes = worlds.observe().planes[0]
        for i in rng.permutation(len(cells))[:4]:
            assert_array_equal(planes[i], slow_planes(walls, cells, goals, levels, i, radius))
            assert worlds.remaining[0, i] == distances_to(walls, goals[i])[cells[i]]
        plan.append(np.array(cells))
    assert validator.find_fault(walls, starts, np.array(plan)) is None


def test_blocking_follows_the_slow_rule():
    rng, total = np.random.default_rng(0), 0
    for _ in range(100):
        walls, starts, goals = Generator(12, ("maze", "random"), (10, 14), (0.2, 0.4)).draw(rng)
        parked = np.flatnonzero(~(starts[:, None] == goals).all(-1).any(-1))[:6]
        goals[parked] = starts[parked]
        outcome = world(Instance(walls, starts, goals)).step(np.zeros((1, 12), int), with_means([0] * 12), rng)
        expected = [slow_blocked(walls, tuples(starts), tuples(goals), i) for i in parked]
        assert outcome.blocked[0, parked].tolist() == expected
        total += sum(expected)
    assert total > 20


def test_equal_levels_are_settled_at_random():
    rivals, winners = instance(["..."], [[0, 0], [0, 2]], [[0, 2], [0, 0]]), []
    for seed in range(60):
        worlds = world(rivals)
        assert worlds.step(np.array([[1, 3]]), with_means([4, 4]), np.random.default_rng(seed)).blamed.all()
        winners += np.flatnonzero(positions(worlds)[:, 1] == 1).tolist()
    assert len(winners) == 60 and 15 < sum(winners) < 45


@given(crowds())
def test_relabelling_and_transposing_commute_with_a_step(crowd):
    (walls, starts, goals), rng = crowd
    order, actions = rng.permutation(len(starts)), rng.integers(5, size=len(starts))
    levels = rng.permutation(len(starts)) * 9 / len(starts)
    one = world(crowd[0], parked_yield=False)
    other = world(Instance(walls.T, starts[order, ::-1], goals[order, ::-1]), parked_yield=False)
    reward = one.step(actions[None], with_means(levels), rng).reward
    mirrored = np.array([0, 2, 1, 4, 3])[actions[order]]
    assert_array_equal(other.step(mirrored[None], with_means(levels[order]), rng).reward[0], reward[0, order])
    assert_array_equal(positions(other), positions(one)[order, ::-1])


@given(crowds())
def test_partners_are_kept_while_they_overlap_and_else_overlap_most(crowd):
    (walls, starts, goals), rng = crowd
    crowd = Instance(walls, starts[:20], goals[:20])
    worlds, before = world(crowd), range(len(crowd.starts))
    for _ in range(4):
        overlap = slow_overlaps(walls, tuples(positions(worlds)), tuples(crowd.goals))
        assert_allclose(
            routes.overlaps(worlds.closer[0], worlds.offsets, worlds.cells[0], worlds.remaining[0]), overlap
        )
        for i, (old, new) in enumerate(zip(before, worlds.partner[0], strict=True)):
            if overlap[i, old] > 0 or not overlap[i].any():
                assert new == (old if overlap[i, old] > 0 else i)
            else:
                assert overlap[i, new] == pytest.approx(overlap[i].max())
        before = worlds.partner[0].tolist()
        worlds.step(rng.integers(5, size=worlds.cells.shape), worlds.svo, rng)


def test_the_partner_is_the_one_met_soonest():
    starts, goals = [[1, 0], [0, 21], [0, 1]], [[1, 23], [2, 21], [2, 1]]
    assert world(instance(["." * 24] * 3, starts, goals)).partner[0, 0] == 2


@given(crowds())
def test_a_lone_agent_follows_its_guidance_home_in_exactly_its_distance(crowd):
    (walls, starts, goals), rng = crowd
    lengths = [distances_to(walls, tuple(goal))[tuple(start)] for start, goal in zip(starts, goals, strict=True)]
    assert world(crowd[0]).remaining[0].tolist() == route_lengths(crowd[0]).tolist() == lengths
    worlds = world(Instance(walls, starts[:1], goals[:1]), hints=bool(rng.integers(2)))
    for _ in range(worlds.remaining[0, 0]):
        assert not worlds.on_goal.any()
        seen = worlds.observe()
        action = (4, 2, 3, 1)[rng.choice(np.flatnonzero(seen.planes[0, 0, 5:, 4, 4] == 0))]
        worlds.step(seen.action_map[:, :, action], worlds.svo, rng)
    assert worlds.on_goal.all()


def test_hints_describe_a_meeting_in_a_dead_end_however_the_map_is_turned():
    walls = instance(["..@@@@", "......", "..@@@@", ".@@@@@"], [], []).walls
    marks, views = np.zeros((2, *walls.shape), int), []
    marks[0, 1, 1], marks[0, 1, 3], marks[1, 1, 5], marks[1, 1, 3] = 1, 2, 1, 2  # the second is parked in the way
    for turns, flip in product(range(4), (1, -1)):
        grid, (starts, goals) = (np.rot90(x[..., ::flip, :], turns, (-2, -1)) for x in (walls, marks))
        points = (np.array([np.argwhere(x == 1)[0], np.argwhere(x == 2)[0]]) for x in (starts, goals))
        seen = world(Instance(grid, *points), hints=True, view=3).observe()
        assert sorted(seen.action_map[0, 0]) == [0, 1, 2, 3, 4]
        views.append((seen.planes[0, :, :5], seen.vector[0], seen.hints[0, :, 130:142]))
    for view in views[1:]:
        for got, first in zip(view, views[0], strict=True):
            assert_array_equal(got, first)
    mover, parked = views[0][2]  # what lies ahead of each
    assert mover.tolist() == [255, 0, 0, 0, 0, 153, 255, 255, 0, 127, 0, 127]
    assert parked.tolist() == [255, 0, 128, 255, 127, 85, 0, 0, 127, 0, 0, 127]


@pytest.mark.parametrize(("lane_ends", "must_swap"), [("@", True), (".", False)])
@pytest.mark.parametrize("turns", range(4))
def test_swap_hints_tell_an_agent_to_back_out_of_a_dead_end_only(lane_ends, must_swap, turns):
    walls = instance([f"..@@@@@{lane_ends}", f".......{lane_ends}", f"..@@@@@{lane_ends}"], [], []).walls
    marks = np.zeros((2, *walls.shape), int)
    marks[0, 1, 3], marks[1, 1, 6 if must_swap else 7] = 1, 1
    marks[:, 1, 4] = 2  # the second agent is parked in the way
    grid, (starts, goals) = (np.rot90(x, turns, (-2, -1)) for x in (walls, marks))
    points = (np.array([np.argwhere(x == 1)[0], np.argwhere(x == 2)[0]]) for x in (starts, goals))
    worlds = world(Instance(grid, *points), hints=True, swap_hints=True)
    worlds.urgency[0] = 3, 0
    mover, parked = worlds.observe().hints[0, :, -16:].reshape(2, 4, 4) / 255  # both face the other
    assert mover[0].tolist() == [must_swap, must_swap, 0, 0] and not mover[1:].any()
    assert parked[0].tolist() == [0, 0, must_swap, 1] and not parked[1:].any()


@pytest.mark.parametrize("kind", ["random", "house", "maze", "warehouse", "corridor"])
@pytest.mark.parametrize("num_agents", [1, 7, 24])
def test_generators_make_sound_instances(kind, num_agents):
    generator, rng, shapes = Generator(num_agents, (kind,)), np.random.default_rng(0), set()
    for _ in range(25):
        walls, starts, goals = generator.draw(rng)
        shapes.add(walls.shape)
        assert len(set(tuples(starts))) == len(set(tuples(goals))) == num_agents
        assert (np.array(walls.shape) <= generator.shape).all() and (
            world(Instance(walls, starts, goals)).remaining >= 0
        ).all()
        assert kind == "random" or components(walls).max() == 1
        assert kind not in ("house", "maze") or (walls[[0, -1]].all() and walls[:, [0, -1]].all())
        assert kind != "corridor" or (starts != goals).any(-1).all()
    assert kind != "random" or shapes == {(10, 10), (25, 25), (40, 40)}
    assert kind != "warehouse" or (shapes == {(35, 35)} and walls.sum() == 50 * 10 + 4 * 34 - 1)


@pytest.mark.parametrize(
    ("starts", "goals", "cause"),
    [
        ([[0, 1]], [[0, 0]], "free cell"),
        ([[0, 0]], [[0, 9]], "free cell"),
        ([[0, 0]], [[0, 2]], "reach"),
        ([[0, 2], [0, 2]], [[0, 2], [0, 3]], "one cell"),
    ],
)
def test_the_simulator_refuses_unsound_instances(starts, goals, cause):
    with pytest.raises(UserError, match=cause):
        world(instance([".@.."], starts, goals))


def test_episodes_last_exactly_their_limit_and_are_tallied():
    episodes, rng = Episodes(1, Generator(2, sides=(4, 4)), GridRules(), max_steps=3), np.random.default_rng(0)
    episodes.worlds.reset(0, instance(["...."], [[0, 0], [0, 2]], [[0, 3], [0, 2]]), rng)
    episodes.start(episodes.tensors(), rng)
    steps = [episodes.step(np.array([action]), with_means([0, 0]), rng) for action in ([4, 0], [1, 0], [1, 0])]
    assert [step.ended.item() for step in steps] == [step.truncated.item() for step in steps] == [False, False, True]
    assert episodes.worlds.time.item() == 0
    (row,) = (dict(zip(STATISTICS, each, strict=True)) for each in episodes.finished)
    expected = dict(wall_hits=0.5, collisions=0.5, blocks=1, goal_departures=0, max_arrival_rate=0.5, arrival_rate=0.5)
    assert row == pytest.approx(expected | dict(episodic_return=-6.6 / 2, success_rate=0, episodic_length=3))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("walls", False),
        ("cells", 10**6),
        ("cells", 0),
        ("goals", -1),
        ("goals", 0),
        ("partner", 2),
        ("back", 5),
        ("held", 10),
    ],
)
def test_saved_worlds_that_would_index_out_of_bounds_are_refused(name, value):
    worlds = world(instance(["...."], [[0, 0], [0, 2]], [[0, 3], [0, 2]]))
    saved = worlds.tensors()
    worlds.restore(saved)
    saved[name][0, 0] = value
    with pytest.raises(UserError, match="damaged"):
        worlds.restore(saved)


def test_a_world_does_not_depend_on_its_neighbours_in_the_batch_or_on_its_past():
    rng = np.random.default_rng(0)
    instances = [Generator(9, ("maze", "random", "corridor"), (6, 12)).draw(rng) for _ in range(6)]
    batch = Worlds.of(instances, GridRules(hints=True), rng)
    for index, each in enumerate(instances[::-1]):
        batch.reset(index, each, rng)
    for index, each in enumerate(instances[::-1]):
        alone = world(each, hints=True)
        alone.partner[0] = batch.partner[index]
        for got, expected in zip(batch.observe(), alone.observe(), strict=True):
            assert_array_equal(got[index], expected[0])


@given(crowds())
def test_behind_the_shield_no_move_is_ever_stopped(crowd):
    (walls, starts, _), rng = crowd
    for policy in (baselines.random_moves, baselines.by_distance):
        (attempt,) = Solver(policy, GridRules(), 12, shield=True, seed=int(rng.integers(99))).solve([crowd[0]])
        assert attempt.collisions == 0 and validator.find_fault(walls, starts, attempt.plan) is None


def test_the_shield_leaves_moves_without_conflict_alone_and_pushes_a_long_queue():
    count = 1500
    queue = np.stack([np.zeros(count, int), np.arange(count)], 1)
    worlds = world(Instance(np.zeros((1, count + 1), bool), queue, queue))
    merit = np.tile([4.0, 3, 2, 1, 0], (1, count, 1))
    assert not shield(worlds, merit).any()
    merit[0, 0, 1], worlds.urgency[0, 0] = 9, 5
    assert (shield(worlds, merit) == 1).all()


def least_makespan(walls, starts, goals):
    found, queue = {starts: 0}, deque([starts])
    while queue and goals not in found:
        cells = queue.popleft()
        for after in product(
            *([moved(cell, a) for a in range(len(MOVES)) if free(walls, moved(cell, a))] for cell in cells)
        ):
            if after not in found and after[0] != after[1] and after != cells[::-1]:
                found[after] = found[cells] + 1
                queue.append(after)
    return found.get(goals)


def test_pibt_never_beats_the_joint_optimum_and_mostly_finds_a_plan():
    rng, solvable, solved = np.random.default_rng(0), 0, 0
    instances = [Generator(2, sides=(4, 4), density=(0.3, 0.3)).draw(rng) for _ in range(80)]
    attempts = Solver(baselines.by_distance, GridRules(), 40, shield=True).solve(instances)
    for (walls, starts, goals), attempt in zip(instances, attempts, strict=True):
        optimum = least_makespan(walls, tuple(tuples(starts)), tuple(tuples(goals)))
        solvable += optimum is not None
        if (attempt.plan[-1] == goals).all():
            solved += 1
            assert validator.arrival_times(goals, attempt.plan).max() == len(attempt.plan) - 1 >= optimum
            assert optimum >= route_lengths(Instance(walls, starts, goals)).max()
    assert solved > 0.8 * solvable


def test_lifelong_goals_are_counted_and_are_the_same_for_every_policy():
    lone, shuttle = instance(["..."] * 3, [[0, 0]], [[2, 2]]), instance(["..@."], [[0, 0], [0, 3]], [[0, 1], [0, 3]])
    assert next(Solver(baselines.by_distance, GridRules(), 9, lifelong=True).solve([shuttle])).goals_reached == 9
    orders = []
    for policy in (baselines.by_distance, baselines.noisy_greedy):
        goals = [
            scene.goals.tolist()
            for scene in next(Solver(policy, GridRules(), 60, lifelong=True).solve([lone], True)).scenes
        ]
        orders.append([goal for goal, before in zip(goals[1:], goals, strict=False) if goal != before][:10])
    assert orders[0] == orders[1] and len(orders[0]) == 10
