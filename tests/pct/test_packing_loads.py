"""The rules of real loads, a choice of bins, and the search, judged from the written plan alone."""

import csv
import itertools
import json
import os
import re
import shutil
import signal
import subprocess
from decimal import Decimal
from urllib.parse import unquote

import numpy as np
import pytest
from launching import PCT, refusal

import pct_acktr as pct
from common.errors import UserError
from envs.packing.heuristics import HEURISTICS
from extras.pct.orders import Item, read_orders
from extras.pct.planner import search
from extras.pct.planner.checker import InvalidPlan, check_limits

SIDES = "length", "width", "height"
EGGS = "id,length,width,height,weight,quantity,max_load\neggs,600,400,200,5,4,0\nwater,600,400,200,24,4,\n"
PALLET = 1200, 800, 1800


@pytest.fixture
def pack(tmp_path, monkeypatch):
    """The search ends by the width of its beam, and so does not depend on the machine's speed."""
    monkeypatch.setattr(search, "_MAX_WIDTH", 4)

    def run(text, bin_size=PALLET, plan="plan.csv", **options):
        for name in ("bins", "start_from"):
            if name in options:
                (tmp_path / name).write_text(options[name])
                options[name] = tmp_path / name
        (tmp_path / "boxes.csv").write_text(text)
        args = pct.EvalArgs(items=tmp_path / "boxes.csv", bin=bin_size, plan=tmp_path / plan, time_limit=1e3, **options)
        return pct.evaluate(args), list(csv.DictReader((tmp_path / plan).read_text().splitlines()))

    return run


def broken_rules(rows, boxes, bin_size, min_support=0, max_weight=None):
    """By a voxel grid of each bin. `boxes` maps an id to its weight, max_load, floor_only and stop."""
    broken = set()
    for _, group in itertools.groupby(rows, lambda row: row["bin"]):
        grid, placed, under = np.full(bin_size, -1), [], []
        for i, row in enumerate(group):
            x, y, z, a, b, c = (int(row[name]) for name in ("x", "y", "z", *SIDES))
            cells = grid[x : x + a, y : y + b, z : z + c]
            assert cells.shape == (a, b, c) and (grid[x : x + a, y : y + b, z:] == -1).all()
            cells[:] = i
            base = grid[x : x + a, y : y + b, z - 1] if z else np.zeros(0, int)
            carriers = set(base[base >= 0].tolist())
            assert carriers or z == 0
            under.append(carriers.union(*(under[j] for j in carriers)))
            placed.append(
                (boxes[row["id"]], np.s_[x : x + a, y : y + b, z + c :], np.s_[x + a :, y : y + b, z : z + c])
            )
            if z and (base >= 0).mean() < min_support:
                broken.add("support")
            if z and boxes[row["id"]][2]:
                broken.add("floor_only")
        for i, ((_, max_load, _, stop), above, in_front) in enumerate(placed):
            load = [placed[j][0][0] for j in range(len(placed)) if i in under[j]]
            if max_load is not None and load and (max_load == 0 or sum(load) > max_load):
                broken.add("max_load")
            if any(placed[j][0][3] > stop for j in {*grid[above].flat, *grid[in_front].flat} - {-1}):
                broken.add("stop")
        if max_weight is not None and sum(box[0] for box, *_ in placed) > max_weight:
            broken.add("weight")
    return broken


def random_order(seed):
    rng = np.random.default_rng(seed)
    boxes, sizes, lines = {}, {}, []
    for name in "abcdefghi":
        max_load = [None, None, 0, int(rng.integers(1, 12))][rng.integers(4)]
        boxes[name] = int(rng.integers(6)), max_load, bool(rng.random() < 0.2), int(rng.integers(1, 4))
        sizes[name] = rng.integers(2, 5, 3).tolist()
        cells = name, *sizes[name], 4, *boxes[name]
        lines.append(",".join("" if cell is None else str(cell) for cell in cells))
    return "\n".join(["id,length,width,height,quantity,weight,max_load,floor_only,stop", *lines]), boxes, sizes


@pytest.mark.parametrize("who", ["trained", *HEURISTICS, "search", "search in one bin"])
def test_every_rule_binds_every_planner(who, pack):
    options = {"any_order": True} if "search" in who else {"policy": who}
    for seed in range(3):
        text, boxes, _ = random_order(seed)
        on_full = "skip" if "one bin" in who else "new-bin"
        result, rows = pack(text, (10, 7, 9), min_support=0.7, max_weight=50, on_full=on_full, **options)
        assert not broken_rules(rows, boxes, (10, 7, 9), 0.7, 50)
        assert len(rows) + len(result["unplaced"]) == 36 and any(row["z"] != "0" for row in rows)
        assert min(each["least_support"] for each in result["per_bin"]) >= 0.7


def test_the_oracle_and_the_checker_see_the_same_rules_broken_once_the_columns_are_hidden(pack):
    text, boxes, _ = random_order(0)
    hidden = "max_load=ignore", "floor_only=ignore", "stop=ignore"
    _, rows = pack(text, (10, 7, 9), policy="dbl", on_full="skip", columns=hidden, min_support=0)
    assert broken_rules(rows, boxes, (10, 7, 9), 0.9, 50) == {"support", "weight", "max_load", "floor_only", "stop"}
    placements = np.array([[int(row[name]) for name in ("x", "y", "z", *SIDES)] for row in rows])
    for column, name in enumerate(("max_load", "floor_only", "stop"), 1):
        items = [Item("", (), boxes[row["id"]][0], 0, "", **{name: boxes[row["id"]][column]}) for row in rows]
        with pytest.raises(InvalidPlan, match=name):
            check_limits(placements, items)


def test_every_rule_binds_the_packer():
    _, boxes, sizes = random_order(1)
    packer, rows = pct.Packer((10, 7, 9), decimals=0, min_support=0.7, max_weight=30), []
    for name in 4 * list(boxes):
        weight, max_load, floor_only, stop = boxes[name]
        if place := packer.place(sizes[name], weight, max_load=max_load, floor_only=floor_only, stop=stop):
            rows.append({"id": name, "bin": 0, **place._asdict()})
    assert len(rows) > 6 and not broken_rules(rows, boxes, (10, 7, 9), 0.7, 30)
    with pytest.raises(UserError, match="weight"):
        pct.Packer((9, 9, 9), max_weight=5).place((1, 1, 1))


def test_the_packer_stacks_one_repeated_box_as_the_command_does():
    packer = pct.Packer((1200, 700, 600))
    assert all(packer.place((300, 200, 150)) for _ in range(56)) and packer.utilisation == 1


def test_max_load_is_exact_and_counts_all_that_is_above(pack):
    text = "id,length,width,height,weight,quantity,max_load\nbase,1,1,1,9,1,0.3\ntop,1,1,1,0.1,4,\n"
    assert [row["bin"] for row in pack(text, (1, 1, 9))[1]] == [*"00001"]
    with pytest.raises(UserError, match="box base has no weight"):
        pack("id,length,width,height,max_load\nbase,1,1,1,3\n")


def test_eggs_go_on_top_if_the_sequence_is_free(pack):
    result, rows = pack(EGGS, any_order=True)
    assert {(row["id"], row["z"]) for row in rows} == {("water", "0"), ("eggs", "200")}
    [figures] = result["per_bin"]
    assert (figures["height"], figures["least_support"]) == (400, 1)
    assert figures["centre_of_gravity"] == pytest.approx([600, 400, (96 * 100 + 20 * 300) / 116])
    assert pack(EGGS)[0]["bins"] == 2


def test_three_stops_share_a_container(pack):
    lines = "".join(f"{stop},12,8,10,4,{stop}\n" for stop in (1, 2, 3))
    result, rows = pack(f"id,length,width,height,quantity,stop\n{lines}", (58, 23, 23), any_order=True)
    boxes = {str(stop): (0, None, False, stop) for stop in (1, 2, 3)}
    assert result["bins"] == 1 and not broken_rules(rows, boxes, (58, 23, 23))


@pytest.mark.parametrize(
    ("pieces", "bin_size"),
    [
        ("48,46,42 52,45,42 52,55,42 48,54,42 66,32,58 66,38,58 66,30,58 34,100,58", (100, 100, 100)),
        ("28,19,24 20,40,12 20,16,28 34,15,20 14,40,20 28,21,24 28,40,16 20,24,28 34,25,20", (48, 40, 60)),
    ],
)
def test_a_bin_that_was_cut_up_is_put_together_again(pieces, bin_size, pack, monkeypatch):
    monkeypatch.setattr(search, "_MAX_WIDTH", 30)
    result, _ = pack("\n".join(["length,width,height", *pieces.split()]), bin_size, any_order=True)
    assert (result["bins"], result["score"]) == (1, 1)


@pytest.mark.parametrize("on_full", ["new-bin", "skip"])
def test_the_search_is_never_worse_than_the_files_sequence(on_full, pack, monkeypatch):
    monkeypatch.setattr(search, "_MAX_WIDTH", 0)
    for seed in range(3):
        sizes = np.random.default_rng(seed).integers(2, 7, (20, 3))
        text = "length,width,height\n" + "".join("{},{},{}\n".format(*size) for size in sizes)
        online, offline = (pack(text, (10, 10, 10), on_full=on_full, any_order=flag)[0] for flag in (False, True))
        assert offline["score"] >= online["score"] - 1e-12


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_search_with_its_best_plan(number, pack, monkeypatch):
    widths, beam_search, usual = [], search.beam_search, signal.getsignal(number)

    def interrupting(puzzle, rules, style, width, is_time_up):
        if width > 2 and not widths:
            widths.append(width)
            os.kill(os.getpid(), number)
        return beam_search(puzzle, rules, style, width, is_time_up)

    monkeypatch.setattr(search, "_MAX_WIDTH", 10**9)
    monkeypatch.setattr(search, "beam_search", interrupting)
    assert len(pack(random_order(0)[0], (10, 7, 9), any_order=True)[1]) == 36
    assert widths and signal.getsignal(number) == usual


@pytest.mark.parametrize("any_order", [False, True])
def test_the_cheapest_bins_are_chosen(any_order, pack):
    def types(boxes, bins):
        result, rows = pack(f"length,width,height,weight,quantity\n{boxes}", None, bins=bins, any_order=any_order)
        names = [each["type"] for each in result["per_bin"]]
        assert not result["unplaced"] and all(row["bin_type"] == names[int(row["bin"])] for row in rows)
        return sorted(names), result.get("cost")

    sizes = "id,length,width,height\nL,4,2,2\nS,2,2,1\n"
    assert types("1,1,1,1,3", sizes) == (["S"], None) and types("1,1,1,1,19", sizes) == (["L", "S"], None)
    assert types("1,1,1,1,7", "ID;Length;Width;Height;Cost\nL;4;2;2;3\nS;2;2;1;1,25\n") == (["S", "S"], 2.5)
    assert types("1,1,1,5,3", "id,length,width,height,max_weight,cost\nL,4,2,2,,3\nS,2,2,1,5,2\n") == (["L"], 3)
    assert types("9,1,1,1,1\n4,4,1,1,1", "id,length,width,height\ntube,9,1,1\nflat,4,4,1\n")[0] == ["flat", "tube"]
    assert types("5,5,5,1,2", "id,length,width,height,cost\nXL,50,50,50,2\nS,5,5,10,2\n") == (["S"], 2)
    with pytest.raises(UserError, match="can never fit any of --bins"):
        types("9,4,1,1,1", "id,length,width,height\ntube,9,1,1\nflat,4,4,1\n")


def test_a_second_bin_flag_is_refused(tmp_path, capsys):
    (tmp_path / "boxes.csv").write_text(EGGS)
    words = "--bin", 9, 9, 9, "--bin", *PALLET
    assert "--bins" in refusal(capsys, PCT, "eval", "--items", tmp_path / "boxes.csv", *words)


def test_orders_never_share_a_bin(pack, capsys):
    text = "id,Order ID,length,width,height,note\ntea,A,4,3,2,\nrice,B,4,3,2,\ntea,A,4,3,2,x\n"
    assert [(each["order"], each["boxes"]) for each in pack(text)[0]["per_bin"]] == [("A", 2), ("B", 1)]
    assert capsys.readouterr().err.count("not used: 'note'") == 1
    assert [row["id"] for row in pack(text, order="B")[1]] == ["rice"]
    with pytest.raises(UserError, match="line 3, box rice has no order_id"):
        pack(text.replace(",B,", ",,"))


@pytest.mark.parametrize("title", ["Max load (kg)", "MAX_LOAD", "max. load in kg", "maxload"])
def test_max_load_is_found_under_its_usual_titles(title, pack):
    plans = (pack(text, policy="dbl")[1] for text in (EGGS.replace("max_load", title), EGGS))
    titled, plain = ([[*row.values()] for row in rows] for rows in plans)
    assert titled == plain


@pytest.mark.parametrize("any_order", [False, True])
def test_skip_lists_what_can_never_fit_and_names_the_rule_that_leaves_a_box_out(any_order, pack, capsys):
    text = "id,length,width,height,weight,floor_only\na,9,9,2,1,yes\nlong,20,9,2,1,\nb,9,8,2,1,yes\nlead,1,1,1,99,\n"
    result, _ = pack(text, (9, 9, 8), on_full="skip", max_weight=9, any_order=any_order)
    notes = capsys.readouterr().err
    assert result["unplaced"] == ["long", "b", "lead"] and re.search("box b .* floor_only", notes)
    assert re.search("box long: .* can never fit", notes) and "box lead alone weighs" in notes
    assert pack("length,width,height\n10,10,10", (9, 9, 8), on_full="skip", any_order=any_order)[0]["boxes"] == 0


@pytest.mark.parametrize("any_order", [False, True])
def test_loading_goes_on_from_a_plan_and_keeps_its_limits(any_order, pack, tmp_path):
    text, boxes, _ = random_order(2)
    _, first = pack(text.replace("\na,", "\n=a,"), (10, 7, 9), max_weight=60)
    plan = (tmp_path / "plan.csv").read_text()
    _, rows = pack(text, (10, 7, 9), start_from=plan, max_weight=60, any_order=any_order)
    assert rows[: len(first)] == first and len(rows) == 72 and rows[len(first)]["bin"] == first[-1]["bin"]
    assert not broken_rules(rows, boxes | {"'=a": boxes["a"]}, (10, 7, 9), max_weight=60)


def test_a_plan_to_start_from_may_be_unsorted_and_unweighed_but_not_impossible(pack):
    plan = "id,bin,x,y,z,length,width,height\ntop,3,1.5,0,1,2,2,1\nlow,3,0,0,0,2,2,1\n"  # `top` would tip over
    text = "id,length,width,height,weight\nnew,2,2,1,1\n"
    rows = pack(text, (4, 2, 9), start_from=plan + "other,3,3.5,0,0,0.5,2,0.5\n")[1]
    assert [row["id"] for row in rows] == ["low", "other", "top", "new"]
    for changed, flags, named in [
        (plan.replace("1.5,0,1", "1.5,0,2"), {}, "line 2, box top floats"),
        (plan.replace("1.5,0,1", "1e30,0,1"), {}, "line 2, box top"),
        (plan, {"max_weight": 5}, "box low has no weight"),
        (text, {}, "not a plan"),
    ]:
        with pytest.raises(UserError, match=named):
            pack(text, (4, 2, 9), start_from=changed, **flags)


def test_a_plan_to_start_from_is_judged_by_its_own_weights(pack):
    text = "id,length,width,height,weight\nnew,2,2,1,1\n"
    header = "id,bin,x,y,z,length,width,height,weight,max_load\n"
    with pytest.raises(UserError, match=r"line 2, box base .* no forces can hold"):
        pack(text, (9, 9, 9), start_from=header + "base,0,0,0,0,2,2,2,1,\nhang,0,1,0,2,8,2,2,100,\n")
    ten_pounds = "low,0,0,0,0,2,2,2,4.5359237,4.5359237\nhigh,0,0,0,2,2,2,2,4.5359237,\n"  # finer than a label
    assert [row["bin"] for row in pack(text, (2, 2, 9), start_from=header + ten_pounds)[1]] == ["0", "0", "1"]


def test_a_plan_made_under_a_weight_limit_is_continued_under_it(pack, tmp_path):
    text = "id,length,width,height,weight\nnew,2,2,1,30\n"
    pack(text, (9, 9, 9), max_weight=50)
    result, _ = pack(text, (9, 9, 9), max_weight=50, start_from=(tmp_path / "plan.csv").read_text())
    assert [each["weight"] for each in result["per_bin"]] == [30, 30]


def test_a_plan_is_not_continued_with_another_order_or_type_of_bin(pack, tmp_path):
    header = "id,order_id,length,width,height\n"
    pack(header + "tea,=A,4,3,2\n")
    plan = (tmp_path / "plan.csv").read_text()
    assert [row["order_id"] for row in pack(header + "rice,=A,4,3,2\n", start_from=plan)[1]] == ["'=A", "'=A"]
    with pytest.raises(UserError, match="holds another order"):
        pack(header + "rice,B,4,3,2\n", start_from=plan)
    cartons = "id,bin,x,y,z,length,width,height,bin_type\na,0,0,0,0,9,9,9,L\nb,1,0,0,0,5,5,5,S\n"
    with pytest.raises(UserError, match="several types"):
        pack(header + "rice,B,4,3,2\n", start_from=cartons)


def test_files_that_name_different_units_are_refused(pack):
    text = "length (cm),width (cm),height (cm),weight (kg)\n90,60,20,12\n"
    bins = "id,length (cm),width,height,max_weight (kgs)\nS,200,150,100,2000\n"
    assert pack(text, None, bins=bins)[0]["bins"] == 1
    with pytest.raises(UserError, match="lengths in mm, and --items in cm"):
        pack(text, None, bins=bins.replace("cm", "mm"))
    with pytest.raises(UserError, match="weights in g, and --items in kg"):
        pack(text, start_from="id,x,y,z,length (cm),width,height,weight (g)\na,0,0,0,1,1,1,5\n")


def test_an_order_that_is_skipped_whole_costs_nothing_and_its_id_stays_text(pack, capsys):
    text = "id,order_id,length,width,height\ntea,A,1,1,1\n\x1b[2Jski,B,99,1,1\n"
    result, _ = pack(text, None, bins="id,length,width,height,cost\nS,2,2,2,1\n", on_full="skip")
    assert (result["bins"], result["cost"]) == (1, 1) and "box \\x1b[2Jski" in capsys.readouterr().err


def test_only_the_chosen_order_counts_towards_the_limit(pack):
    text = "order_id,length,width,height,quantity\nB,1,1,1,200000\nA,1,1,1,2\n"
    assert pack(text, order="A")[0]["boxes"] == 2
    with pytest.raises(UserError, match="more than the limit"):
        pack(text)


def test_a_bed_bpp_target_may_give_the_sides(tmp_path):
    box = {"length/mm": 1, "width/mm": 1, "height/mm": 1, "weight/kg": 1}
    order = {"item_sequence": {"1": box}, "properties": {"target": "1200, 1000,1600.5"}}
    (tmp_path / "orders.json").write_text(json.dumps({"a": order}))
    assert read_orders(tmp_path / "orders.json")[0].bin_size == (1200, 1000, Decimal("1600.5"))


_DRIVER = """<script>
  const seen = [], look = () => seen.push([element("caption").textContent, element("scene").data[1].i.length / 12]);
  look(); element("back").click(); look();
  element("bin").selectedIndex = 1; element("bin").onchange(); look();
  console.log("seen " + encodeURIComponent(JSON.stringify([seen, document.title, document.images.length])));
</script>"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_page_steps_through_the_boxes_in_a_browser_and_ids_stay_text(pack, tmp_path):
    name = "</script><img src=x onerror=document.title=1>"
    text = f"id,length,width,height\n{name},2,2,0.5\nb,2,2,0.5\nc,2,2,1\n"
    pack(text, (2, 2, 1), picture=tmp_path / "plan.html")
    with (tmp_path / "plan.html").open("a") as page:
        page.write(_DRIVER)
    flags = ["--headless", "--disable-gpu", "--no-first-run"]
    flags += ["--disable-background-networking", "--disable-component-update"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path / 'profile'}"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    command = "chromium", *flags, "--enable-logging=stderr", "--dump-dom", (tmp_path / "plan.html").as_uri()
    log = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stderr
    seen, title, images = json.loads(unquote(re.search(r'"seen (\S+)"', log)[1]))
    assert (title, images) == ("Packing plan", 0)
    assert seen == [
        ["Box 2 of 2. b: 2 \xd7 2 \xd7 0.5 at 0, 0, 0.5", 2],
        [f"Box 1 of 2. {name}: 2 \xd7 2 \xd7 0.5 at 0, 0, 0", 1],
        ["Box 1 of 1. c: 2 \xd7 2 \xd7 1 at 0, 0, 0", 1],
    ]
