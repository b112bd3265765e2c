"""Maps, scenarios, sets and plans as users have them, and the validator."""

import json
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mapf_helpers import crowds, free, instance, moved
from numpy.testing import assert_array_equal

from common.errors import UserError
from envs.mapf import baselines
from envs.mapf.files import read_instances, read_map, read_scenario
from envs.mapf.worlds import GridRules
from extras.mapf.planner import validator
from extras.mapf.planner.plans import read_plan, write_plan
from extras.mapf.planner.solving import Solver

MAP = "type octile\nheight 3\nwidth 5\nmap\n.T..@\n..GW.\nS.O..\n"
WALLS = instance([".@..@", "...@.", "..@.."], [], []).walls
SCEN = (
    "version 1\n0\tm.map\t5\t3\t0\t1\t3\t0\t3.41\n1\tm.map\t5\t3\t4\t1\t3\t2\t1.41\n1\tm.map\t5\t3\t2\t1\t0\t2\t2.41\n"
)
SET = json.dumps({"name": "a", "grid": ["..@", "..."], "starts": [[0, 0], [1, 2]], "goals": [[1, 1], [0, 1]]}) + "\n"
PLAN = "0:(0,1),(4,1),\n1:(1,1),(4,2),\n"

ANY_FILE = [
    lambda text: text,
    lambda text: text.replace("\n", "\r\n"),
    lambda text: text.replace("\n", "\r"),
    lambda text: "\ufeff" + text.rstrip(),
    lambda text: "\n" + text.replace("\n", "  \n\n"),
    str.upper,
    str.lower,
]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("files") / "the file.txt"
    return lambda text: (path.write_bytes(text.encode(errors="surrogateescape")), path)[1]


@pytest.mark.parametrize(
    "change", [*ANY_FILE, lambda text: "Floor 2\n" + text.replace("height 3\nwidth 5", "width\t5\nheight  3")]
)
def test_maps_read_alike(change, saved):
    assert_array_equal(read_map(saved(change(MAP))), WALLS)


@pytest.mark.parametrize(
    "change",
    [
        *ANY_FILE,
        lambda text: text.replace("\t", " ").replace("m.map", "my maps/floor 2").replace("version 1", "version 1.0"),
        lambda text: text.replace("\t", ";").replace(".41", ",41") + ";;;;;;;;\n",
        lambda text: text.replace("\t", ",").replace("m.map", '"a, b.map"'),
        lambda text: text.replace("version 1", "version 1\n#0 m.map 5 3 0 0 0 0 0"),
        lambda text: text.replace("version 1", "2026 robots\nbucket\tmap\twidth\theight\tx\ty\tx\ty\tlength"),
    ],
)
def test_scenarios_read_alike(change, saved):
    _, starts, goals = read_scenario(saved(change(SCEN)), WALLS)
    assert starts.tolist() == [[1, 0], [1, 4], [1, 2]] and goals.tolist() == [[0, 3], [2, 3], [2, 0]]
    assert read_scenario(saved(change(SCEN)), WALLS, 2).goals.tolist() == [[0, 3], [2, 3]]


@pytest.mark.parametrize("change", ANY_FILE)
def test_sets_and_plans_read_alike(change, saved):
    first, second = read_instances(saved(change(SET * 2)), 1)
    assert first.walls.sum() == first.walls[0, 2] == 1 and second.goals.tolist() == [[1, 1]]
    for text in (
        PLAN,
        PLAN.replace("\n", ",,\n"),
        "agents=2\nstarts=(0,1),(4,1),\nsolution=\n" + PLAN,
        "Agent 0: (1,0)->(1,1)->\nAgent 1:(1, 4) -> (2, 4)",
    ):
        assert read_plan(saved(change(text))).tolist() == [[[1, 0], [1, 4]], [[1, 1], [2, 4]]]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("..GW.", "..GW", "line 6: the row has 4 cells"),
        ("..GW.", "..#W.", "line 6: unknown cell '#'"),
        ("S.O..\n", "", "line 6: the map ends after 2 rows"),
        ("S.O..\n", "S.O..\n.....\n", "line 8: the map has more rows"),
        ("height 3\nwidth 5", "height 5\nwidth 3", "line 5: .* look swapped"),
        ("width 5\n", "", "lacks its `width`"),
        ("height 3", "height 99999", "limit"),
        ("map\n", "", "not a MovingAI map"),
        ("octile", "\udce9", "not UTF-8"),
    ],
)
def test_bad_maps_are_refused_with_line_and_cause(old, new, message, saved):
    with pytest.raises(UserError, match=f"the file.txt.*{message}"):
        read_map(saved(MAP.replace(old, new)))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("5 3 1 0 0 2 0", r"line 4: the start \(x 1, y 0\) is on a wall$"),
        ("5 3 2 1 5 0 0", "line 4: the goal .* is off the map"),
        ("5 3 -1 1 0 2 0", "line 4: the start .* is off the map"),
        ("5 3 0 1 0 2 0", "line 4: the start .* is a duplicate of that of line 2"),
        ("5 3 2 1 3 0 0", "line 4: the goal .* is a duplicate of that of line 2"),
        ("5 3 2 1 4 2 0", "line 4: the goal .* is unreachable"),
        ("5 3 2 1 0 2", "line 4: expected bucket"),
        ("5 3 2 1.5 0 2 0", "line 4: expected bucket"),
        ("8 8 2 1 0 2 0", "line 4: it is for a map 8 wide"),
        (None, "line 3: it ends after 2 agents"),
    ],
)
def test_bad_scenarios_are_refused_with_line_and_cause(row, message, saved):
    text = SCEN[: SCEN.rindex("1\tm.map")] + (f"0 m.map {row}\n" if row else "")
    with pytest.raises(UserError, match=f"the file.txt, {message}"):
        read_scenario(saved(text), WALLS, 3)


@pytest.mark.parametrize("num_agents", [None, 1])
@pytest.mark.parametrize("typo", ["", "0 m 5 3 0 0 9 9 0\n"])
def test_swapped_coordinates_are_refused_even_if_the_first_rows_pass(num_agents, typo, saved):
    rows = ["1 2 2 0", "1 4 2 3", "0 3 1 1", "2 4 1 0", "1 4 0 3"]
    swapped = "version 1\n" + "".join(f"0 m 5 3 {row} 0\n" for row in rows) + typo
    with pytest.raises(UserError, match=r"line 3: .* x and y look swapped"):
        read_scenario(saved(swapped), WALLS, num_agents)


def test_a_fault_in_a_row_that_is_not_asked_for_does_not_matter(saved):
    assert len(read_scenario(saved(SCEN + "0 m.map 5 3 9 9 0 0 0\n"), WALLS, 3).starts) == 3


@pytest.mark.parametrize("separator", ["\t", " ", ";", ","])
@pytest.mark.parametrize(
    ("named", "given", "is_same"),
    [
        ("Floor 2.MAP", "floor 2.map", True),
        ("maps/old/floor.map", "floor.map", True),
        ("C:\\My maps\\floor.map", "floor.map.txt", True),
        ("floor", "floor.map", True),
        ('"a, b.map"', "a, b.map", True),
        ("", "floor.map", True),
        ("-", "floor.map", True),
        ("hall.map", "floor.map", False),
        ("hall", "floor.map", False),
        ("floor.map", "first-floor.map", False),
        ("hall 2.map", "floor 2.map", False),
        ("room-32-32-4.map", "room-32-32-40.map", False),
    ],
)
def test_a_scenario_must_name_no_other_map(named, given, is_same, separator, saved):
    path = saved(SCEN.replace("m.map", given, 2).replace("\tm.map", f"\t{named}").replace("\t", separator))
    assert len(read_scenario(path, WALLS, 2, given).starts) == 2
    if is_same:
        assert len(read_scenario(path, WALLS, None, given).starts) == 3
    else:
        with pytest.raises(UserError, match=f"line 4: it is for the map {named}, not {given}.*--renamed-map"):
            read_scenario(path, WALLS, None, given)


@pytest.mark.parametrize(
    ("reader", "text", "message"),
    [
        (read_instances, SET + SET.replace("[1, 2]", "[0, 2]"), "line 2, agent 1: the start .* on a wall"),
        (read_instances, SET.replace("[1, 2]", "[1.5, 2]"), "line 1: starts and goals must be whole"),
        (read_instances, SET[:-9], "line 1: expected a JSON object"),
        (read_instances, SET.replace("..@", "."), "line 1, row 1: the row has 3 cells"),
        (read_instances, "\n", "no instances"),
        (read_plan, PLAN.replace("1:", "2:"), "line 2: expected time 1"),
        (read_plan, PLAN.replace("(4,2),", ""), "line 2: it has 1 agents"),
        (read_plan, PLAN[:-4], "line 2: expected pairs"),
        (read_plan, PLAN + "2 (1,1),(4,2),", "line 3: expected a label"),
        (lambda path: read_scenario(path, WALLS, 1), SCEN.replace("\t0\t1\t3\t0\t3.41", ""), "line 2: expected bucket"),
        (read_plan, PLAN.replace("(0,1),(4,1)", "[0,1],[4,1]"), "line 1: expected pairs"),
        (read_plan, MAP, "holds no plan"),
    ],
)
def test_other_bad_files_are_refused(reader, text, message, saved):
    with pytest.raises(UserError, match=message):
        reader(saved(text))


@pytest.mark.parametrize(
    ("reader", "text"),
    [(read_map, MAP), (lambda path: read_scenario(path, WALLS), SCEN), (read_instances, SET), (read_plan, PLAN)],
)
@given(st.integers(0, 10**6))
def test_damaged_files_are_read_or_refused_by_name(reader, text, saved, seed):
    rng = np.random.default_rng(seed)
    scraps = ["", "\n", "-", "9" * 25, ".", ",", "\t", "[", "]", "null", "é", "\0", "٣", "e9", '"', "(", "0"]
    for _ in range(15):
        start = rng.integers(len(text))
        try:
            reader(saved(text[:start] + scraps[rng.integers(len(scraps))] + text[start + rng.geometric(0.3) - 1 :]))
        except UserError as error:
            assert "the file.txt" in str(error)


def test_plans_are_written_in_the_published_formats(saved):
    plan, path = np.array([[[6, 11], [9, 29]], [[7, 11], [9, 29]], [[7, 11], [9, 29]]]), saved("")
    write_plan(path, plan[:2], "by-step")
    assert path.read_text() == "0:(11,6),(29,9),\n1:(11,7),(29,9),\n"
    write_plan(path, plan, "by-agent")
    assert path.read_text() == "Agent 0: (6,11)->(7,11)->\nAgent 1: (9,29)->\n"


@given(crowd=crowds())
def test_a_plan_survives_both_formats(saved, crowd):
    plan, path = next(Solver(baselines.noisy_greedy, GridRules(), 9).solve([crowd[0]])).plan, saved("")
    for layout in ("by-step", "by-agent"):
        write_plan(path, plan, layout)
        read = read_plan(path)
        assert (read == plan[: len(read)]).all() and (read[-1] == plan[len(read) - 1 :]).all()


@pytest.mark.parametrize(
    ("after", "fault"),
    [
        ([[1, 0], [0, 0], [0, 1], [1, 1]], None),  # a rotation
        ([[0, 0], [0, 1], [1, 2], [1, 1]], None),  # following
        ([[0, 1], [0, 0], [1, 1], [1, 0]], "agents 0 and 1 swap"),
        ([[1, 0], [0, 1], [1, 1], [0, 0]], "agents 0 and 3 swap"),
        ([[0, 0], [0, 1], [0, 1], [1, 0]], "agents 1 and 2 share"),
        ([[0, 0], [0, 2], [1, 1], [1, 0]], "agent 1 is on a wall"),
        ([[-1, 0], [0, 1], [1, 1], [1, 0]], "agent 0 is on a wall or off the map"),
        ([[0, 0], [1, 2], [1, 1], [1, 0]], "agent 1 jumps"),
    ],
)
def test_the_validator_names_each_broken_rule(after, fault):
    walls, starts, _ = instance(["..@", "..."], [[0, 0], [0, 1], [1, 1], [1, 0]], [])
    found = validator.find_fault(walls, starts, np.array([starts, after]))
    assert found is None if fault is None else f"at time 1 {fault}" in found
    assert "look swapped" in validator.find_fault(walls, starts, starts[None, :, ::-1])
    assert "3 agents" in validator.find_fault(walls, starts, starts[None, :3])


@given(crowds())
def test_the_validator_agrees_with_the_rules_pair_by_pair(crowd):
    (walls, starts, _), rng = crowd
    before = list(map(tuple, starts.tolist()))
    for _ in range(20):
        actions = rng.integers(5, size=len(starts)) * (rng.random(len(starts)) < 3 / len(starts))
        after = [moved(cell, action) for cell, action in zip(before, actions, strict=True)]
        pairs = combinations(zip(before, after, strict=True), 2)
        is_valid = all(free(walls, cell) for cell in after) and all(
            b != d and (a, b) != (d, c) for (a, b), (c, d) in pairs
        )
        assert (validator.find_fault(walls, starts, np.array([before, before, after, after])) is None) == is_valid


def test_an_agents_cost_is_its_last_arrival():
    columns = np.array([[0, 1, 0, 1, 1], [5, 5, 5, 5, 5], [8, 8, 8, 8, 8]]).T
    plan = np.stack([np.zeros_like(columns), columns], -1)
    assert validator.arrival_times(np.array([[0, 1], [0, 5], [0, 9]]), plan).tolist() == [3, 0, 4]
