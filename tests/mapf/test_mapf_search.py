"""The search against breadth-first search over joint states, its command line, and the fleet controller."""

import itertools
import json
import signal
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from launching import MAPF, call
from numpy.testing import assert_array_equal
from PIL import Image

import mapf_ppo_ray as mapf
import plainrl
from common.errors import UserError
from envs.mapf import baselines
from envs.mapf.instances import Instance
from envs.mapf.maps import Generator, place
from envs.mapf.worlds import GridRules, Worlds
from extras.mapf.planner import distances, lacam, search, validator
from extras.mapf.planner.distances import route_lengths, rows_and_cols
from extras.mapf.planner.plans import read_plan
from extras.mapf.planner.refinement import Refinement
from extras.mapf.planner.restarts import RestartingLacam

MOVES = (0, 0), (0, 1), (1, 0), (0, -1), (-1, 0)


def least_steps(instance):
    """None if no plan exists."""
    free = set(map(tuple, np.argwhere(~instance.walls).tolist()))
    start, goal = (tuple(map(tuple, cells.tolist())) for cells in instance[1:])
    seen, frontier = {start}, {start}
    for steps in itertools.count():
        if goal in frontier or not frontier:
            return steps if frontier else None
        frontier = {
            after
            for state in frontier
            for after in itertools.product(*({(r + dr, c + dc) for dr, dc in MOVES} & free for r, c in state))
            if len(set(after)) == len(after)
            and not any(
                (a, b) == (d, c) for (a, b), (c, d) in itertools.combinations(zip(state, after, strict=True), 2)
            )
        } - seen
        seen |= frontier


def small_instance(seed):
    rng = np.random.default_rng(seed)
    while (~(walls := rng.random((rng.integers(1, 4), 4)) < 0.3)).sum() not in range(3, 9):
        pass
    return place(rng, walls, rng.integers(2, 4))


def assert_solves(instance, plan):
    assert validator.find_fault(instance.walls, instance.starts, plan) is None
    assert_array_equal(plan[-1], instance.goals)


def floor_of(instance):
    floor = distances.blank_floor(instance)
    assert distances.fill_distances(floor, lambda: False)
    return floor


def finished(instance, rng):
    floor = floor_of(instance)
    searcher = lacam.Lacam(floor, rng)
    while not searcher.advance(1000):
        pass
    return floor, searcher


def test_the_verdict_is_that_of_breadth_first_search():
    verdicts = []
    for seed in range(300):
        instance, rng = small_instance(seed), np.random.default_rng(seed)
        floor, searcher = finished(instance, rng)
        steps = least_steps(instance)
        verdicts.append(steps is None)
        assert searcher.is_solved == (steps is not None), seed
        if searcher.is_solved:
            refinement = Refinement(floor, searcher.plan(), 1000, rng)
            refinement.advance(50)
            for plan in (searcher.plan(), refinement.plan()):
                assert_solves(instance, rows_and_cols(floor, plan))
                assert len(plan) > steps
    assert 0.1 < np.mean(verdicts) < 0.9


def test_restarts_keep_the_verdict():
    restarted = 0
    for seed in range(300):
        instance, rng = small_instance(seed), np.random.default_rng(seed)
        searcher = RestartingLacam(floor := floor_of(instance), rng)
        iterations = next(n for n in itertools.count(0, 37) if searcher.advance(37))
        restarted += iterations > 2 * searcher._turn_length
        has_plan = least_steps(instance) is not None
        assert searcher.is_solved == has_plan, seed
        if has_plan:
            assert_solves(instance, rows_and_cols(floor, searcher.plan()))
    assert restarted > 10


def test_a_short_search_answers_for_one_that_is_stuck():
    instance = Generator(20, ("random",), (10, 10), (0, 0)).draw(rng := np.random.default_rng(0))
    searcher = RestartingLacam(floor := floor_of(instance), rng)
    searcher._complete.advance = lambda iterations: False
    assert not searcher.advance(searcher._turn_length) and searcher.advance(searcher._turn_length)
    assert_solves(instance, rows_and_cols(floor, searcher.plan()))


@settings(max_examples=12)
@given(st.sampled_from([9, 61, 62, 63, 126, 130]), st.integers(0, 1000))
def test_refinement_keeps_a_crowded_plan_valid_and_never_makes_it_worse(width, seed):
    """With its margins a row of 62 cells is exactly a word."""
    rng = np.random.default_rng(seed)
    walls = np.zeros((7, width), bool)
    walls[1::2, 1::3] = rng.random(walls[1::2, 1::3].shape) < 0.8
    instance = place(rng, walls, 25)
    floor, searcher = finished(instance, rng)
    refinement, costs = Refinement(floor, searcher.plan(), 1000, rng), []
    for iterations in (0, 10, 100, 400):
        refinement.advance(iterations)
        plan = rows_and_cols(floor, refinement.plan())
        assert_solves(instance, plan)
        assert len(plan) <= len(searcher.plan())
        costs.append(validator.arrival_times(instance.goals, plan).sum())
    bound = route_lengths(instance).sum()
    assert (np.diff(costs) <= 0).all() and costs[-1] - bound <= 0.6 * (costs[0] - bound)


def test_two_agents_in_a_lane_back_out_to_a_far_pocket_without_any_backtracking():
    walls = np.array([[cell == "@" for cell in row] for row in ("@.@@@@@@@@@@@@@@", "................")])
    cells = np.array([[1, 14], [1, 15]])
    _, searcher = finished(Instance(walls, cells, cells[::-1]), np.random.default_rng(0))
    assert len(searcher.plan()) == searcher._graph.ends[0] == 30


def test_a_search_whose_memory_is_full_starts_again_and_proves_nothing(monkeypatch):
    monkeypatch.setattr(lacam, "_MAX_BYTES", 200)
    cells = np.array([[0, 0], [0, 4]])
    impossible = Instance(np.zeros((1, 5), bool), cells, cells[::-1])
    assert search.Search(0.02, 99).solve(impossible, np.random.default_rng(0)).status == "timeout"


class Unrefined(Refinement):
    fits = staticmethod(lambda floor, plan: False)


def test_a_plan_that_is_too_long_is_searched_again(monkeypatch):
    clock = itertools.count()  # it ticks whenever it is read
    monkeypatch.setattr(search, "time", SimpleNamespace(perf_counter=lambda: next(clock) / 100))
    monkeypatch.setattr(search, "Refinement", Unrefined)
    rooms = [Generator(80, ("random",), (12, 12), (0.1, 0.1)).draw(np.random.default_rng(n)) for n in range(8)]

    def lengths(time_limit, max_steps):
        found = [search.Search(time_limit, max_steps).solve(room, np.random.default_rng(0)) for room in rooms]
        return np.array([len(each.plan) - 1 for each in found if each.status == "solved"])

    steps = lengths(20, 999)
    limit = int(np.median(steps)) - 1
    shorter = lengths(5, limit)
    assert len(shorter) > (steps <= limit).sum() and shorter.max() <= limit


@pytest.mark.parametrize(("time_limit", "status", "counted"), [(2, "timeout", 2), (9, "solved", 3)])
def test_the_distances_are_computed_once_and_on_the_clock(time_limit, status, counted, tmp_path, monkeypatch):
    """On this clock an agent's distances take a second, and nothing else takes any time."""
    search.warm_up()
    calls, guide = [], distances.guide
    monkeypatch.setattr(search, "warm_up", lambda: None)
    monkeypatch.setattr(distances, "_CELLS_AT_ONCE", 1)
    monkeypatch.setattr(distances, "guide", lambda *inputs: (calls.append(1), guide(*inputs))[1])
    monkeypatch.setattr(search, "time", SimpleNamespace(perf_counter=lambda: len(calls)))
    rooms = {"grid": [".@.@.@.@.@.", "...@...@..."], "starts": [[0, 0], [0, 4], [0, 8]]}
    (tmp_path / "set.jsonl").write_text(json.dumps(rooms | {"goals": [[0, 2], [0, 6], [0, 10]]}))
    result = mapf.evaluate(mapf.EvalArgs(instances=tmp_path / "set.jsonl", search=True, time_limit=time_limit))
    assert (result["status"], result["seconds"], len(calls)) == (status, counted, counted)
    assert result["sum_of_costs_lower_bound"] == 4 * counted + 2 * (3 - counted)  # round the wall, or through it


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("phase", [Refinement, RestartingLacam])
def test_a_signal_ends_the_search_with_its_best_plan(number, phase, tmp_path, monkeypatch):
    search.warm_up()
    advance, handler, best = phase.advance, signal.getsignal(number), []

    def interrupted(self, iterations):
        assert not best and signal.getsignal(number) != handler
        signal.raise_signal(number)
        is_finished = advance(self, 200 if phase is Refinement else 1)
        best.append(self.plan().copy())
        return is_finished

    monkeypatch.setattr(search, "warm_up", lambda: None)
    monkeypatch.setattr(phase, "advance", interrupted)
    task = dict(maps=("random",), sides=(9, 9), density=(0, 0), num_agents=40, episodes=3, plan=tmp_path / "p.txt")
    result = mapf.evaluate(mapf.EvalArgs(**task, search=True, time_limit=86_400))
    assert result["interrupted"] and result["episodes"] == 1 and signal.getsignal(number) == handler
    if phase is Refinement:
        assert (result["statuses"], result["score"]) == ({"solved": 1}, 1)
        assert_array_equal((read_plan(task["plan"]) + 1) @ [11, 1], best[0])
    else:
        assert (result["statuses"], result["score"]) == ({"interrupted": 1}, 0)


@pytest.fixture
def solve(tmp_path, capsys):
    def run(grid, agents, words):
        height, width = len(grid), len(grid[0])
        (tmp_path / "m.map").write_text("\n".join([f"height {height}\nwidth {width}\nmap", *grid]))
        (tmp_path / "s.scen").write_text("".join(f"0 m.map {width} {height} {agent} 0\n" for agent in agents))
        status = call(MAPF, "eval", "--map", tmp_path / "m.map", "--scen", tmp_path / "s.scen", *words.split())
        out, err = capsys.readouterr()
        return status, json.loads(out), err

    return run


def test_the_command_tells_a_plan_from_a_proof_and_from_a_timeout(solve, tmp_path, monkeypatch):
    pocket, swap = ["@.@@@", "....."], ["3 1 4 1", "4 1 3 1"]
    outputs = f"--plan {tmp_path}/plan.txt --video {tmp_path}/plan.gif"
    monkeypatch.setattr(mapf, "build_network", None)
    status, result, _ = solve(pocket, swap, f"--search --time-limit 0.2 {outputs}")
    assert (status, result["status"], result["makespan"]) == (0, "solved", 7)
    assert Image.open(tmp_path / "plan.gif").n_frames == 8
    assert (result["policy"], result["interrupted"]) == ("lacam", False)

    assert solve(pocket, swap, f"--validate {tmp_path}/plan.txt")[1]["sum_of_costs"] == result["sum_of_costs"]
    status, result, message = solve(["@@@@@", "....."], swap, "--policy lacam")
    assert (status, result["status"], result["solved"]) == (3, "unsolvable", False) and "No plan exists" in message
    status, result, message = solve(pocket, swap, "--policy lacam --max-steps 6 --time-limit 0.05")
    assert (status, result["status"], result["solved"]) == (3, "timeout", False) and "--time-limit" in message


def test_a_set_counts_its_statuses_and_charges_for_waiting(tmp_path):
    lines = [{"grid": grid, "starts": [[0, 0], [0, 1]], "goals": [[0, 1], [0, 0]]} for grid in ([".."], ["..", ".."])]
    (tmp_path / "set.jsonl").write_text("\n".join(map(json.dumps, lines)))
    flags = dict(instances=tmp_path / "set.jsonl", policy="lacam", time_limit=0.05, max_steps=10)
    result = mapf.evaluate(mapf.EvalArgs(**flags))
    assert (result["statuses"], result["score"]) == ({"unsolvable": 1, "solved": 1}, 0.5)
    assert result["sum_of_costs"] == (20 + 4) / 2


@given(st.integers(0, 1000))
def test_a_world_that_follows_sees_what_one_that_steps_or_starts_there_sees(seed):
    rng, rules = np.random.default_rng(seed), GridRules(view=5, hints=True)
    instance = Generator(6, sides=(6, 6), density=(0.1, 0.1)).draw(rng)
    stepping, following = (Worlds.of([instance], rules, np.random.default_rng(1)) for _ in range(2))
    for _ in range(5):
        merit, svo = baselines.noisy_greedy(stepping, rng)
        stepping.step(merit.argmax(-1), svo, np.random.default_rng(2), luck=rng.random((1, 6)))
        following.follow(stepping.cells[0], stepping.goals[0], svo, np.random.default_rng(2))
        for ours, theirs in zip(following.observe(), stepping.observe(), strict=True):
            assert_array_equal(ours, theirs)

    elsewhere = Worlds.of([place(rng, instance.walls, 6)], rules, rng)
    following.follow(elsewhere.cells[0], elsewhere.goals[0], svo, rng)
    for name in ("cells", "occupant", "closer", "remaining"):
        assert_array_equal(getattr(following, name), getattr(elsewhere, name))


def test_a_fleet_reaches_changing_goals_although_robots_slip():
    rng, grid = np.random.default_rng(0), np.zeros((6, 13), bool)
    grid[2, 2:10] = True
    free = np.argwhere(~grid)[:, ::-1]
    positions, goals = (rng.permutation(free)[:10] for _ in range(2))
    policy, arrivals = plainrl.load_policy("pretrained/mapf_swaps.safetensors"), 0
    with pytest.raises(UserError, match="call reset"):
        policy.act(positions)
    policy.reset(grid, goals, seed=0)
    for step in range(100):
        told = policy.act(positions.tolist(), goals)
        assert validator.find_fault(grid, positions[:, ::-1], np.stack([positions, told])[..., ::-1]) is None
        if step % 10:  # or else all stand
            positions = told
        if step == 49:  # all are carried off
            positions = rng.permutation(free)[:10]
        arrived = (positions == goals).all(-1)
        goals[arrived] = rng.permutation(free)[: arrived.sum()]
        arrivals += arrived.sum()
    assert arrivals > 60

    for wrong, words in [
        (positions[:9], "10 goals"),
        (positions[[0] * 10], "same position"),
        ([[3, 2]] * 10, r"robot 0, \(x 3, y 2\), is on a wall"),
        ([[2, 12]] * 10, "off the grid"),
        (positions + 0.5, "whole numbers"),
        ([[1], [1, 2]], "rows of one length"),
    ]:
        with pytest.raises(UserError, match=words):
            policy.act(wrong)
    policy.reset([[False, True, False]], [(2, 0)])
    with pytest.raises(UserError, match="cut robot 0 off"):
        policy.act([(0, 0)])
    assert policy.act([(0, 0)], goals=[(0, 0)]).tolist() == [[0, 0]]
