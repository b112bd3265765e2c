"""Ordinary files give the right plan under the default flags, or a refusal with the line and the remedy."""

import csv
import json
import re
import shlex
from collections import Counter
from decimal import Decimal

import numpy as np
import pytest
from launching import PCT, call, refusal
from packing_helpers import DATA

import pct_acktr as pct
from common.errors import UserError
from extras.pct import tables
from extras.pct.orders import read_orders
from extras.pct.planner import bin_choice, search

ORDERS, OLD_PLANS = DATA / "orders", DATA / "plans_3955285"


@pytest.fixture
def pack(tmp_path, monkeypatch):
    """Each file is a path, or its text. Returns the result, and the plan's text."""
    monkeypatch.setattr(search, "_MAX_WIDTH", 3)

    def run(items, bin_size=(120, 80, 150), plan="plan.csv", **flags):
        flags["items"] = items
        for name in ("items", "bins", "start_from"):
            if isinstance(flags.get(name), str):
                (tmp_path / f"{name}.csv").write_text(flags[name])
                flags[name] = tmp_path / f"{name}.csv"
        result = pct.evaluate(pct.EvalArgs(bin=None if "bins" in flags else bin_size, plan=tmp_path / plan, **flags))
        return result, (tmp_path / plan).read_text()

    return run


@pytest.fixture
def read(tmp_path):
    def run(text, renames=(), **options):
        (tmp_path / "items.csv").write_text(text)
        return read_orders(tmp_path / "items.csv", renames=renames, **options)

    return run


def rows_of(plan):
    return list(csv.DictReader(plan.splitlines()))


def table(header, rows):
    return "\n".join([header, *(",".join(map(str, row)) for row in rows)])


# ---------------------------------------------------------------------------------------------------------- units


def test_a_plan_keeps_its_units_and_is_continued_only_in_them(pack):
    result, plan = pack(ORDERS / "eggs_in_g.csv", (40, 30, 100))
    assert result["units"] == {"length": "cm", "weight": "g"} and plan.splitlines() == [
        "id,bin,x (cm),y (cm),z (cm),length (cm),width (cm),height (cm),weight (g),max_load (g),floor_only,stop",
        "eggs,0,0,0,0,40,30,20,600,2000,no,",
    ]
    anvil = "id,length (cm),width,height,weight (g)\nanvil,40,30,20,25000\n"
    assert [row["bin"] for row in rows_of(pack(anvil, (40, 30, 100), start_from=plan)[1])] == ["0", "1"]
    for items, named in [
        (ORDERS / "anvil_in_kg.csv", "weights in g, and --items in kg"),
        (anvil.replace("(cm)", "(mm)"), "lengths in cm, and --items in mm"),
        (anvil.replace(" (g)", ""), r"weights in g, and --items in no named unit.*'weight \(g\)'"),
    ]:
        with pytest.raises(UserError, match=named):
            pack(items, (40, 30, 100), start_from=plan)


def test_a_json_plan_is_in_mm_and_kg(pack):
    [first, second] = json.loads(pack("id,length (in),width,height,quantity\na,2,2,1,2", (2, 2, 2), "p.json")[1])[
        "items"
    ]
    assert second["flb_coordinates"] == [0, 0, 25.4] and first["item"]["weight/kg"] is None
    [action] = json.loads(pack(ORDERS / "book_in_cm.csv", plan="p.json")[1])["book_in_cm"]
    assert (action["item"]["length/mm"], action["item"]["weight/kg"]) == (400, 0.9)


@pytest.mark.parametrize("seed", range(3))
def test_an_order_gives_the_same_physical_plan_in_any_units(seed, pack):
    rng = np.random.default_rng(seed)
    kinds = rng.integers((2, 2, 2, 1, 0), (6, 6, 6, 9, 30), (6 if seed else 1, 5)).tolist()
    inch, pound, plans = Decimal("25.4"), Decimal("0.45359237"), []
    for length, mm, weight, kg in [
        ("inches", inch, "lb", pound),
        ("mm", 1, "kg", 1),
        ("m", 1000, "g", Decimal("0.001")),
    ]:
        scales = [inch / mm] * 3 + [pound / kg] * 2
        header = f"length ({length}),width,height,weight ({weight}),max_load,quantity"
        rows = [
            [*(f"{x * scale:.10f}" for x, scale in zip(kind, scales, strict=True)), 24 // len(kinds)] for kind in kinds
        ]
        bin_size = tuple(float(side * scales[0]) for side in (11, 8, 9))
        plans.append(json.loads(pack(table(header, rows), bin_size, "p.json", max_weight=float(60 * scales[3]))[1]))
    assert plans[0] == plans[1] == plans[2] and sum(map(len, plans[0].values())) == 24


def test_the_old_releases_plans_are_continued_or_refused_but_never_misread(pack):
    with pytest.raises(UserError, match=r"lengths in no named unit, and --items in cm.*'length \(cm\)'"):
        pack(ORDERS / "anvil_in_kg.csv", (40, 30, 100), start_from=OLD_PLANS / "eggs_in_g.csv")
    mended = (OLD_PLANS / "eggs_in_g.csv").read_text().replace("length", "length (cm)").replace("weight", "weight (g)")
    assert pack(ORDERS / "book_in_cm.csv", (40, 30, 100), start_from=mended)[0]["per_bin"][0]["weight"] == 1500
    for name, weight in [("day_one.csv", None), ("day_one_weighed.csv", 43)]:
        result, plan = pack(ORDERS / "day_two.csv", start_from=OLD_PLANS / name)
        assert [(each["boxes"], each["weight"]) for each in result["per_bin"]] == [(7, weight)]
        old = rows_of((OLD_PLANS / name).read_text())
        assert all(before.items() <= now.items() for before, now in zip(old, rows_of(plan), strict=False))


@pytest.mark.parametrize(
    ("name", "bin_size", "named"),
    [
        ("two_headers.csv", (120, 80, 150), "line 4 is a second header"),
        ("total_weight.csv", (120, 80, 150), "line 1: the bracket of 'Weight (total)' is no unit"),
        ("thousands.csv", (2400, 1600, 1000), "line 2, box a: the length is 1,200, which may or may not"),
        ("totals_unlabelled.csv", (120, 80, 150), "line 4 looks like a row of totals"),
        ("subtotals.csv", (120, 80, 150), "line 4 looks like a row of totals"),
        ("other_words.csv", (120, 80, 150), "'Cases', 'Order No'"),
    ],
)
def test_an_unclear_file_is_refused_by_its_line(name, bin_size, named, capsys):
    assert named in refusal(capsys, PCT, "eval", "--items", ORDERS / name, "--bin", *bin_size)


def test_wrapped_titles_a_repeated_header_and_a_workbook(read, tmp_path):
    [order] = read_orders(ORDERS / "wrapped_titles.csv")
    assert [(item.size, item.origin[-6:]) for item in order.items] == [((1, 30, 20), "line 5")]
    [order] = read(
        '"Box\nID";Length\uff08Centimetres\uff09;width;height\na;1,200;2,5;1\n\nid;length (cm);width;height\nb;1;1;1'
    )
    assert [(item.id, item.size[0]) for item in order.items] == [("a", Decimal("1.2")), ("b", 1)]
    (tmp_path / "boxes.xlsx").write_bytes(b"PK\x03\x04\xff")
    with pytest.raises(UserError, match="workbook: save it as CSV"):
        read_orders(tmp_path / "boxes.xlsx")


# -------------------------------------------------------------------------------------------------------- columns


def test_the_flag_that_a_refusal_prints_gives_the_right_plan(tmp_path, capsys):
    words = "eval", "--items", ORDERS / "other_words.csv", "--bin", 80, 30, 150, "--plan", tmp_path / "plan.csv"
    flag = refusal(capsys, PCT, *words).strip().splitlines()[-1]
    assert flag == "--columns Cases=quantity 'Order No=order_id'" and call(PCT, *words, *shlex.split(flag)) == 0
    rows = rows_of((tmp_path / "plan.csv").read_text())
    bins_of = {name: {row["bin"] for row in rows if row["id"] == name} for name in ("eggs", "steel", "books")}
    assert len(rows) == 7 and not bins_of["books"] & (bins_of["eggs"] | bins_of["steel"])
    assert not bins_of["eggs"] & bins_of["steel"]  # the eggs cover their floor


@pytest.mark.parametrize(
    "cells",
    [
        "2|4|1",
        "nein|ja|ja",
        "x||",
        "A|A|B",
        "SO-1|SO-2|SO-3",
        "do not tip||",
        "Acme Ltd|Acme Ltd|Bolt Inc",
        "2|see note|ten",
    ],
)
def test_numbers_and_marks_under_any_title_are_refused_until_a_flag_says_what_they_are(cells, read):
    text = table("length,width,height,Xyzzy", [(9, 9, 9, cell) for cell in cells.split("|")])
    with pytest.raises(UserError, match=r"line 1: .*\n--columns Xyzzy=ignore$"):
        read(text)
    assert len(read(text, ["Xyzzy=ignore"])[0].items) == len(read(text, renames=None)[0].items) == 3


@pytest.mark.parametrize(
    ("title", "cells"), [("Bezeichnung", "Grüner Tee|Reis"), ("Notes", "|x"), ("SKU", "11|12"), ("", "0|1"), ("Q", "|")]
)
def test_free_text_passes(title, cells, read):
    assert (
        len(read(table(f"{title},length,width,height", [(cell, 9, 9, 9) for cell in cells.split("|")]))[0].items) == 2
    )


def test_a_renamed_column_keeps_its_unit(read):
    text = "L (cm),B,H,Gewicht (g),Top\n4,3,2,500,no\n"
    [order] = read(text, ["L (cm)=length", "b=width", "H=height", "Gewicht (g)=weight", "Top=stackable"])
    assert order.units == {"length": "cm", "weight": "g"} and (order.items[0].weight, order.items[0].max_load) == (
        500,
        0,
    )
    with pytest.raises(UserError, match="'wieght' is no column"):
        read(text, ["Gewicht (g)=wieght"])
    with pytest.raises(UserError, match="line 3, box 2: stackable is empty"):
        read("length,width,height,stackable\n1,1,1,x\n1,1,1,\n")


# --------------------------------------------------------------------------------------------------------- totals


@pytest.mark.parametrize("seed", range(12))
def test_a_row_of_sums_put_anywhere_never_adds_a_box(seed, read):
    rng = np.random.default_rng(seed)
    columns = ["length", "width", "height", "weight", "quantity"][: 3 + seed % 3]
    values = rng.integers((10, 10, 10, 1, 1), (600, 600, 600, 400, 9), (rng.integers(2, 8), 5))[:, : len(columns)]
    values = values / [10, 10, 10, 10, 1][: len(columns)]
    rows = [(f"box {i}", *row) for i, row in enumerate(values.tolist())]
    header, label = ",".join(["id", *columns]), ["", "Razem", "合计", "all"][seed % 4]
    count = len(read(table(header, rows))[0].items)
    for at in range(len(rows) + 1):
        runs = [values, values[:at], values[at:], *([values[1:at]] if len(columns) > 3 else [])]
        for sums in (run.sum(axis=0).tolist() for run in runs if len(run) > 1):
            text = table(header, [*rows[:at], (label, *sums), *rows[at:]])
            with pytest.raises(UserError, match=f"line {at + 2} looks like a row of totals.*--keep-sums"):
                read(text)
            assert len(read(text, keep_sums=True)[0].items) > count


@pytest.mark.parametrize("last", ["x,70,50,30,9,", "x,40,30,20,9,5", "x,70.04,50,30,,5", ",30,20,10,2,3"])
def test_other_forms_of_a_total(last, read):
    with pytest.raises(UserError, match="line 4 looks like a row of totals"):
        read(f"id,length,width,height,weight,quantity\na,40,30,20,1.5,2\nb,30,20,10,2,3\n{last}")


def test_a_row_of_totals_under_a_plan_is_no_box_either(pack):
    plan = (OLD_PLANS / "day_one_weighed.csv").read_text() + "Razem,0,80,60,0,160,120,80,40"
    with pytest.raises(UserError, match="line 6 looks like a row of totals"):
        pack(ORDERS / "day_two.csv", (240, 240, 150), start_from=plan)


def test_sides_that_add_up_are_no_total_if_the_quantity_does_not_or_if_they_are_bins(pack):
    sizes = "id,length,width,height,quantity\nS,1,1,1,1\nM,2,2,2,1\nL,3,3,3,1\n"
    assert pack(sizes, bins="id,length,width,height\nS,2,2,2\nM,4,4,4\nL,6,6,6\n", policy="dbl")[0]["boxes"] == 3


def test_reading_stops_at_the_limit(read, monkeypatch):
    monkeypatch.setattr(tables, "MAX_BOXES", 5)
    text = "order_id,length,width,height\n" + "A,1,1,1\n" * 6
    with pytest.raises(UserError, match="more than the limit"):
        read(text + 'B,"a quotation mark that is never read')
    assert len(read(text + "B,1,1,1", only="B")[0].items) == 1


# -------------------------------------------------------------------------------------------- support and weights


def test_a_users_boxes_rest_on_three_quarters_of_their_base(pack):
    text = "id,length,width,height\nlow,4,4,1\nhigh,6,4,1\n"  # which would balance, with two thirds carried
    for flags, bins in [
        ({}, 2),
        ({"any_order": True, "policy": "dbl"}, 1),
        ({"min_support": 0}, 1),
        ({"setting": 2}, 1),
    ]:
        result, _ = pack(text, (6, 4, 2), **flags)
        assert result["bins"] == bins
        assert result["per_bin"][0]["least_support"] == pytest.approx(1 if "any_order" in flags or not flags else 2 / 3)
    for flags, has_place in [({}, False), ({"min_support": 0}, True), ({"setting": 2}, True)]:
        packer = pct.Packer((6, 4, 2), decimals=0, **flags)
        assert packer.place((4, 4, 1)) and (packer.place((6, 4, 1)) is not None) == has_place


@pytest.mark.parametrize("any_order", [False, True])
def test_boxes_that_are_loaded_already_need_no_such_support(any_order, pack):
    _, plan = pack("id,length,width,height\nlow,4,4,1\nhigh,6,4,1\n", (6, 4, 3), min_support=0)
    result, _ = pack("length,width,height\n1,1,1\n", (6, 4, 3), start_from=plan, any_order=any_order)
    assert [(each["boxes"], each["weight"]) for each in result["per_bin"]] == [(3, None)]


def test_a_continued_pallet_weighs_what_both_days_put_on_it(pack):
    _, plan = pack(ORDERS / "day_one.csv")
    for max_weight, weights in [(None, [43]), (42, [42, 1])]:
        result, _ = pack(ORDERS / "day_two.csv", start_from=plan, max_weight=max_weight)
        assert [each["weight"] for each in result["per_bin"]] == weights
    with pytest.raises(UserError, match="line 5, box a is in a bin that is too heavy"):
        pack(ORDERS / "day_two.csv", start_from=plan, max_weight=39)


@pytest.mark.parametrize("seed", range(6))
def test_a_plan_continued_with_nothing_is_that_plan(seed, pack):
    rng = np.random.default_rng(seed)
    titles = ["id", "length (cm)" if seed % 2 else "length", "width", "height", "quantity"]
    titles += ["weight (lb)", "max_load", "stop", "order_id"][: (0, 1, 4)[seed % 3]]
    values = rng.integers((15, 15, 15, 1, 1, 0, 1), (50, 50, 50, 5, 9, 40, 3), (6, 7))
    rows = [[f"={i}", *(row[:3] / 8), *row[3:], "A;1"][: len(titles)] for i, row in enumerate(values)]
    bins = {"bins": "id,length,width,height\ncrate,10,7.5,9\n"} if seed > 3 else {}
    first, plan = pack(table(",".join(titles), rows), (10, 7.5, 9), any_order=seed == 2, **bins)
    nothing = "length,width,height" + (",quantity\n1,1,1,0" if seed == 0 else "")
    again, same_plan = pack(nothing, (10, 7.5, 9), start_from=plan, any_order=seed in (1, 5))
    assert same_plan == plan and all(again[name] == first[name] for name in ("score", "bins", "boxes", "units"))


@pytest.mark.parametrize("name", ["upright", "floor_only", "stop"])
def test_the_packer_takes_no_text_or_nan_for_an_answer(name):
    packer = pct.Packer((9, 9, 9), decimals=0)
    for value in ("no", "", float("nan"), 0.5, [False]):
        with pytest.raises(UserError, match=re.escape(f"{name} is {value!r}")):
            packer.place((1, 1, 1), **{name: value})
    assert packer.utilisation == 0 and packer.place((1, 1, 1), **{name: np.int64(1) if name == "stop" else np.True_})


# ---------------------------------------------------------------------------------------------- bins and patterns


@pytest.mark.parametrize("flags", [{}, {"any_order": True}, {"policy": "dbl"}])
def test_a_plan_takes_only_the_bins_in_stock(flags, pack):
    result, _ = pack(ORDERS / "stock_items.csv", bins=ORDERS / "stock_bins.csv", **flags)
    assert Counter(each["type"] for each in result["per_bin"]) == {"full": 1, "half": 1}
    bins = "id,length,width,height,quantity\nnone,1,1,1,0\nS,2,2,2,1\nL,3,3,2,1\n"
    orders = "order_id,length,width,height\nA,1,1,1\nB,1,1,1\n"
    assert [each["type"] for each in pack(orders, bins=bins, **flags)[0]["per_bin"]] == ["S", "L"]
    for too_many in (orders + "C,1,1,1", "length,width,height,quantity\n2,2,2,3"):
        with pytest.raises(UserError, match="in stock ran out"):
            pack(too_many, bins=bins, **flags)
    assert pack(orders + "C,1,1,1", bins=bins, on_full="skip", **flags)[0]["unplaced"] == ["3"]


def test_the_work_grows_no_faster_than_the_sizes_of_bin(pack, monkeypatch):
    rng, play, fills = np.random.default_rng(0), bin_choice.play, []
    monkeypatch.setattr(bin_choice, "play", lambda *a, **k: fills.append(1) or play(*a, **k))
    items, sizes = table("length,width,height", rng.integers(10, 40, (40, 3))), rng.integers(40, 90, (100, 3))
    bins = pack(items, bins=table("length,width,height", sizes), policy="dbl")[0]["bins"]
    assert len(fills) < 100 * (bins + 3)


def test_equal_cartons_take_one_pallet_in_the_files_sequence(pack):
    assert pack(ORDERS / "one_carton.csv", (1200, 800, 1000))[0]["bins"] == 1
    rows = [(i, *((280, 210) if i % 2 else (210, 280)), 340, 9 + i % 3) for i in range(60)]
    result, plan = pack(table("id,length,width,height,weight", rows), (1200, 800, 1000))
    assert result["bins"] == 2 and [row["id"] for row in rows_of(plan)] == [str(i) for i in range(60)]


def test_a_pattern_for_equal_cartons_keeps_each_cartons_limits(pack):
    rows = [(i, 280, 210, 340, 2 if i else 1, "" if i else 0) for i in range(30)]  # nothing may rest on the first
    assert pack(table("id,length,width,height,weight,max_load", rows), (1200, 800, 1000))[0]["bins"] == 2
