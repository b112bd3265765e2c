"""From a user's file of boxes to a plan."""

import csv
import io
import itertools
import json
from collections import Counter
from contextlib import suppress
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from launching import PCT, call, contents, refusal
from PIL import Image

import pct_acktr as pct
from common import machine
from common.errors import UserError
from envs.packing.drawing import draw_bin
from envs.packing.streams import WEIGHTLESS, read_sequences
from extras.pct.orders import read_orders
from extras.pct.planner import plans

HEADER = "id,length,width,height,weight,quantity,upright\n"
CLEAN = HEADER + "tea,4.5,3,2.25,1.5,7,yes\nrice,3.937,2,6,0,5,no\n"
BED_BPP = {
    "007": {
        "item_sequence": {
            str(n): {"article": "tea", "length/mm": 700, "width/mm": 800, "height/mm": 100 * n, "weight/kg": 6.25}
            for n in (10, 2, 9)
        },
        "properties": {"target": "rollcontainer"},
    }
}
OR_LIBRARY = (
    " 2\r\n 1 77\r\n 10 8 6\r\n 2\r\n 1 5 0 4 1 3 0 6\r\n 2 2 1 2 1 1 1 3\r\n 2\r\n 4 4 4\r\n 1\r\n 1 2 1 2 1 2 1 8\r\n"
)


@pytest.fixture
def pack(tmp_path):
    def run(text, bin_size=(10, 8, 7), plan="plan.csv", **options):
        (tmp_path / "boxes").write_bytes(text.encode())
        result = pct.evaluate(pct.EvalArgs(items=tmp_path / "boxes", bin=bin_size, plan=tmp_path / plan, **options))
        lines = (tmp_path / plan).read_text().splitlines()
        return result, json.loads("".join(lines)) if plan.endswith("json") else list(csv.DictReader(lines))

    return run


def corners(row):
    low = np.array([Fraction(row[axis]) for axis in "xyz"])
    return low, low + [Fraction(row[side]) for side in ("length", "width", "height")]


def test_the_command_writes_a_plan_a_picture_and_a_gif(tmp_path, monkeypatch, capfd):
    (tmp_path / "boxes.csv").write_text(CLEAN)
    words = "eval --items boxes.csv --bin 10 8 4.5 --plan plan.csv --video plan.gif --picture plan.png"
    monkeypatch.chdir(tmp_path)
    assert call(PCT, *words.split()) == 0
    result = json.loads(capfd.readouterr().out)
    lines = (tmp_path / "plan.csv").read_text().splitlines()
    rows = list(csv.DictReader(lines))
    assert lines[0] == "id,bin,x,y,z,length,width,height,weight"
    assert [row["id"] for row in rows] == ["tea"] * 7 + ["rice"] * 5
    assert all(row["height"] == "2.25" for row in rows[:7]) and all(row["height"] != "6" for row in rows)
    for one, other in itertools.combinations(rows, 2):
        (a, b), (c, d) = corners(one), corners(other)
        assert (b <= [10, 8, 4.5]).all() and (one["bin"] != other["bin"] or (b <= c).any() or (d <= a).any())
    assert [each["boxes"] for each in result["per_bin"]] == [*Counter(row["bin"] for row in rows).values()]
    assert result["score"] == pytest.approx((7 * 30.375 + 5 * 47.244) / 360 / result["bins"])
    assert sum(each["weight"] for each in result["per_bin"]) == 10.5 and result["stability"] == "conserving"
    assert Image.open(tmp_path / "plan.gif").n_frames >= 12
    assert Image.open(tmp_path / "plan.png").width == 420 * result["bins"]


@pytest.mark.parametrize(
    ("box", "count", "bin_size"),
    [
        ("5,3,3", 4, (20, 3, 3)),
        ("2.5,2.5,3", 27, (7.5, 7.5, 9)),
        ("2,3,1", 20, (6, 4, 5)),
        ("3,2,1", 45, (10, 9, 3)),  # only if turned
        ("400,300,200", 80, (1200, 1000, 1600)),  # only with some rows turned
        ("16,12,12", 40, (40, 48, 48)),
        ("300,200,150", 56, (1200, 700, 600)),
        ("0.1,0.1,0.1", 27, (0.3, 0.3, 0.3)),  # which floats would not fit
        ("3.9371,1.9685,1.0001", 400, (7874.2, 3937, 2000.2)),
    ],
)
def test_boxes_that_tile_take_one_bin_and_stay_exact(box, count, bin_size, pack):
    result, rows = pack(f"length,width,height,quantity\n{box},{count}\n", bin_size)
    assert (result["bins"], len(rows)) == (1, count)
    assert all(sorted(row[side] for side in ("length", "width", "height")) == sorted(box.split(",")) for row in rows)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t").replace(".", ","),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ", "),
        "Length, width, height in cm\n"
        + CLEAN.replace(HEADER, "Box ID,Length in cm,Width (cm),Height/cm,Weight (kgs),Quantity (pcs),Keep upright\n"),
        "Order 12, March\n,,,\n" + CLEAN.replace(HEADER, HEADER.upper() + ",,,,,,\n\n") + "\n,,,,,,\n",
        'Qty,Note,Upright,Height (in),Width [in],length_in,Weight (lb),ID\n7,"a,\nb",TRUE,2.25,3,4.5,1.5,tea\n'
        "5.0,,0,6,2,3.937,0,rice",
    ],
)
def test_a_spreadsheet_export_gives_the_same_plan(text, pack):
    (result, rows), (clean_result, clean_rows) = pack(text), pack(CLEAN)
    assert result | {"units": {}} == clean_result
    assert [[*row.values()] for row in rows] == [[*row.values()] for row in clean_rows]


@pytest.mark.parametrize(
    ("row", "named"),
    [
        *((f"b,1,{size},1,1,1,", "line 3, box b: the width") for size in ("0", "-2", "nan", "inf", "", "1e999", "a")),
        ("b,1,1,1,-1,1,", "line 3, box b: the weight"),
        ("b,11,11,1,1,1,", "line 3, box b: 11 x 11 x 1 can never fit"),
        ("b,1,1,9,1,1,yes", "tip over"),
        ("b,1,1,1,1,1.5,", "quantity"),
        ("b,1,1,1,1,1000000000000,", "100,000"),
        ("b,1,1,1,1,1,maybe", "upright"),
        ("Total,1,1,1,1,1,", "line 3 looks like a row of totals"),
        ("b,1,5,1,5,1,5,1,1,", "more cells"),
        ('b,"1,200",1,1,1,1,', "thousands"),
        ('"b,1,1,1,1,1,', "quotation"),
        ("b,1,1,0.30000000000000004,1,1,", "1e15"),
    ],
)
def test_a_bad_row_is_named_and_the_old_plan_is_kept(row, named, pack, tmp_path):
    (tmp_path / "plan.csv").write_text("old")
    with pytest.raises(UserError, match=named):
        pack(f"{HEADER}a,1,1,1,1,1,\n{row}\n")
    assert (tmp_path / "plan.csv").read_text() == "old"


def test_the_word_within_a_name_makes_no_row_of_totals(tmp_path):
    (tmp_path / "boxes.csv").write_text("id,length,width,height\nA,1,1,1\nB,2,1,1\nTotal oil,4,2,2")
    assert len(read_orders(tmp_path / "boxes.csv", (9, 9, 9))[0].items) == 3


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("length,width,height,No. of pieces\n1,1,1,40", "No. of pieces=quantity"),
        ("length in cm,width in mm,height in m\n1,1,1", "different units"),
        ("length\twidth\theight\n1.200\t1\t1", "thousands"),
        ("order_id,length,width,height\nA,1,1,1\nB,1.5,1,1\nTotal,2.5,2,2", "line 4 looks like a row of totals"),
        ("article,length,width,height,note\nA,1,1,1\nB,2,1,1\nGrand Total,3,2,2,\n\n", "line 4 looks like a row of"),
        ("1\n1\n9 9 9\n1\n1 2 1 3 0 4 0 3", "may not stand upright"),
    ],
)
def test_an_unclear_file_is_refused(text, named, pack):
    with pytest.raises(UserError, match=named):
        pack(text, plan="plan.json")


def test_a_crowded_bin_is_left_to_the_policy(pack):
    sizes = np.random.default_rng(0).uniform(0.5, 2, (600, 3))
    result, rows = pack(
        "length,width,height\n" + "".join("{:.4f},{:.4f},{:.4f}\n".format(*x) for x in sizes), (4000,) * 3
    )
    assert (result["bins"], len(rows), result["winners"]) == (1, 600, {"trained": 1})


def test_an_id_that_looks_like_a_formula_stays_text(pack):
    rows = pack('id,length,width,height\n=1+1,1,1,1\n@a,1,1,1\n007,1,1,1\n"é, ""b""",1,1,1\n')[1]
    assert [row["id"] for row in rows] == ["'=1+1", "'@a", "007", 'é, "b"']


@pytest.mark.parametrize(
    ("name", "cell"),
    [("\t=1+1", "'\t=1+1"), (" =1", "' =1"), ("\r=2", "'\r=2"), ("\ud800", "'\\ud800")]
    + [(name, name) for name in ("x\r=2", "x\n=2", "x\t=2", "x;=2")],
)
def test_an_orders_name_stays_text_in_one_cell(name, cell, pack, tmp_path):
    pack(json.dumps({name: BED_BPP["007"]}), None)
    text = (tmp_path / "plan.csv").read_bytes().decode()
    _, *rows = csv.reader(io.StringIO(text, newline=""))
    assert [row[0] for row in rows] == [f"{cell}/{key}" for key in (2, 9, 10)] and {len(row) for row in rows} == {9}
    for separator in ";\t":  # as a spreadsheet in another locale splits it
        rows = list(csv.reader(io.StringIO(text, newline=""), delimiter=separator))
        assert len(rows) == 4 and not any(each.lstrip().startswith("=") for row in rows for each in row)


def test_what_happens_when_a_box_has_no_place(pack):
    text = "id,length,width,height\na,10,8,4\nb,10,8,4\nc,10,8,3\n"
    for on_full, placed, left in [("new-bin", "a0 b1 c1", []), ("skip", "a0 c0", ["b"]), ("stop", "a0", ["b", "c"])]:
        result, rows = pack(text, on_full=on_full)
        assert [row["id"] + row["bin"] for row in rows] == placed.split() and result["unplaced"] == left
    assert [row["id"] + row["bin"] for row in pack(text, lookahead=2, policy="dbl")[1]] == ["a0", "c0", "b1"]


def test_the_weight_limit_is_exact_and_weightless_boxes_stack(pack):
    result = pack(HEADER + "a,1,1,1,0.1,7,\n", max_weight=0.3)[0]
    assert [(each["boxes"], each["weight"]) for each in result["per_bin"]] == [(3, 0.3), (3, 0.3), (1, 0.1)]
    assert pack(HEADER + "a,5,4,1,0,27,\nb,5,4,1,2,1,\n", max_weight=2)[0]["score"] == 1
    with pytest.raises(UserError, match="line 2, box a alone"):
        pack(HEADER + "a,1,1,1,0.4,7,\n", max_weight=0.3)


def test_bed_bpp_in_and_out(pack):
    result, plan = pack(json.dumps(BED_BPP), None, plan="plan.json")
    records = BED_BPP["007"]["item_sequence"]
    assert result["bins"] == 2 and plan == {
        name: [{"item": records[key], "flb_coordinates": [0, 0, z], "orientation": 1} for key, z in steps]
        for name, steps in [("007", [("2", 0), ("9", 200)]), ("007/1", [("10", 0)])]
    }


@pytest.mark.parametrize("names", [("A", "A/1"), ("A/1", "A")])
def test_a_further_bin_never_takes_the_name_of_another_order(names, pack, capsys):
    result, plan = pack(json.dumps(dict.fromkeys(names, BED_BPP["007"])), None, plan="plan.json")
    assert {name: len(actions) for name, actions in plan.items()} == {"A": 2, "A/2": 1, "A/1": 2, "A/1/1": 1}
    assert result["boxes"] == 6 and "A/1 is an order of its own" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "named"),
    [
        (json.dumps(dict.fromkeys("AB", BED_BPP["007"])).replace('"B"', '"A"'), '"A" twice'),
        (json.dumps(BED_BPP).replace('"9"', '"2"'), '"2" twice'),
        (OR_LIBRARY.replace(" 1 77", " 2 77"), "2 orders are named 2"),
    ],
    ids=["order", "box", "problem"],
)
def test_a_name_that_is_given_twice_is_refused(text, named, pack):
    with pytest.raises(UserError, match=named):
        pack(text, None, plan="plan.json")


def test_problems_of_one_number_all_reach_a_csv_plan(pack):
    assert len(pack(OR_LIBRARY.replace(" 1 77", " 2 77"), None)[1]) == 17


def test_a_nan_that_is_only_passed_on_leaves_the_plan_strict_json(pack):
    plan = pack(json.dumps(BED_BPP).replace('"tea"', "NaN"), None, plan="plan.json")[1]
    assert plan["007"][0]["item"]["article"] == "NaN"


@pytest.mark.parametrize(("flag", "suffix"), [("--plan", ".csv"), ("--picture", ".png"), ("--video", ".gif")])
def test_no_output_replaces_an_input_or_a_read_only_file(flag, suffix, tmp_path, capsys):
    items, locked, weights = (tmp_path / f"{name}{suffix}" for name in ("items", "locked", "weights"))
    items.write_text(CLEAN)
    locked.touch(0o444)
    weights.write_bytes((PCT.parent / "pretrained" / "pct_cargo.safetensors").read_bytes())
    before, words = contents(tmp_path), ("eval", "--items", items, "--bin", 9, 9, 9, "--checkpoint", weights)
    for path, named in [(items, "--items"), (locked, "read-only"), (weights, "--checkpoint")]:
        assert named in refusal(capsys, PCT, *words, flag, path)
    assert contents(tmp_path) == before


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("bad", [np.nan, np.inf, -1, 1e300])
@pytest.mark.parametrize("where", ["side", "fourth column", "density_255"])
def test_an_impossible_number_in_a_data_set_is_named(where, bad, tmp_path, capsys):
    arrays = {"sizes": np.ones((2, 5, 4 if where == "fourth column" else 3)), "density_255": np.ones((2, 5))}
    if where == "density_255":
        arrays[where][1, 3] = bad
    else:
        arrays["sizes"][1, 3, -1] = bad
    np.savez(tmp_path / "set.npz", **arrays)
    for verb in (["eval"], ["--run-dir", tmp_path / "run"]):
        assert "sequence 1, box 3" in refusal(capsys, PCT, *verb, "--sequences", tmp_path / "set.npz", "--setting", 3)


def test_a_data_set_may_hold_weightless_boxes_and_must_fit_in_memory(tmp_path, monkeypatch):
    np.savez(tmp_path / "set.npz", sizes=np.ones((1, 2, 3)), density_255=[[0, 51]])
    assert read_sequences(tmp_path / "set.npz", 3, None)[0].density.tolist() == [WEIGHTLESS, 0.2]
    monkeypatch.setattr(machine, "free_memory", lambda: 100)
    with pytest.raises(UserError, match="number of sequences"):
        read_sequences(tmp_path / "set.npz", 3, None)


def test_or_library_problems_keep_their_permitted_sides_up(pack):
    result, rows = pack(OR_LIBRARY, None)
    assert Counter(row["id"] for row in rows) == {"1/1": 6, "1/2": 3, "2/1": 8}
    assert {row["height"] for row in rows if row["id"] == "1/1"} == {"4"} and result["per_bin"][-1]["utilisation"] == 1
    assert pack(OR_LIBRARY, None, order="2")[0]["score"] == 1


def test_a_wrong_plan_is_never_written(pack, monkeypatch, tmp_path):
    play = plans.play
    shift = np.array([0, 0, 1, 0, 0, 0])
    monkeypatch.setattr(
        plans, "play", lambda *a, **k: [p._replace(placements=p.placements + shift) for p in play(*a, **k)]
    )
    with pytest.raises(UserError, match="floats"):
        pack(CLEAN)
    assert not (tmp_path / "plan.csv").exists()


@pytest.mark.parametrize("sample", [CLEAN, json.dumps(BED_BPP), OR_LIBRARY])
@given(st.lists(st.tuples(st.floats(0, 1), st.integers(0, 9), st.text('0123456789.,;-e"\n\0 []{}é', max_size=4))))
def test_a_mangled_file_is_read_or_refused(tmp_path_factory, sample, edits):
    for where, length, text in edits[:3]:
        start = int(where * len(sample))
        sample = sample[:start] + text + sample[start + length :]
    path = tmp_path_factory.getbasetemp() / "mangled"
    path.write_text(sample)
    with suppress(UserError):
        assert all(side > 0 for order in read_orders(path) for item in order.items for side in item.size)


def test_the_picture_hides_what_is_behind_in_any_order():
    room, near, far = np.array([7, 5, 9]), [3, 2, 0, 4, 3, 9], [0, 0, 0, 1, 1, 1]
    empty, alone = draw_bin(room, np.zeros((0, 6))), draw_bin(room, np.array([near]))
    assert (draw_bin(room, np.array([far])) != empty).any()
    assert all((draw_bin(room, np.array(order)) == alone).all() for order in ([near, far], [far, near]))
