"""`plainrl plot`, on made-up runs whose means and intervals are known."""

import csv
import json
import shutil
import statistics
import subprocess
import sys
from unittest import mock
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from launching import ROOT

from common.errors import UserError
from plainrl.compare.estimates import interquartile_mean, mean
from plainrl.plot import PlotArgs, plot

FORMAT_1 = ROOT / "tests" / "data" / "format_1"
RELEASED = {"name": "pct_acktr.py", "sha256": "a" * 64}
IDEA = {"name": "my_idea.py", "sha256": "b" * 64}


def make_run(folder, scores, seconds_each=60, config=(), **settings):
    folder.mkdir()
    config = {"format": 1, "method": "pct", "args": settings, **dict(config)}
    (folder / "config.json").write_text(json.dumps(config))
    lines = [{"step": 10 * n, "seconds": seconds_each * n, "charts/utilisation": x} for n, x in enumerate(scores, 1)]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines) + '{"step": 9')
    return folder


def compare(runs, folder, **flags):
    """The rows of both CSV files. Drawing takes most of the time, and is left out."""
    files = {"csv": folder / "scores.csv", "curves_csv": folder / "curves.csv"}
    with mock.patch("plainrl.plot.save_figure"):
        plot(PlotArgs(tuple(runs), folder / "a.png", **files, **flags))
    return [list(csv.DictReader(path.read_text().splitlines(keepends=True))) for path in files.values()]


def sizes(runs, folder, **flags):
    return {row["group"].lstrip("'"): int(row["runs"]) for row in compare(runs, folder, **flags)[0]}


def texts_in(svg):
    return [each.text for each in ElementTree.parse(svg).iter("{http://www.w3.org/2000/svg}text")]


def test_the_command_pools_seeds_and_names_groups_by_their_flags_or_by_hand(tmp_path):
    runs = [make_run(tmp_path / f"{x}", [0, x], seed=x, num_threads=x, rate=1, same=5) for x in (1, 2, 6)]
    runs.append(make_run(tmp_path / "other é", [0, 1, 7], seed=1, rate=2, same=5))
    mine = [make_run(tmp_path / f"mine {x}", [x], seed=0, rate=x) for x in (3, 4)]
    groups = "--group", "Three", mine[0], "--group", "Four", mine[1]
    command = [sys.executable, "-m", "plainrl", "plot", *runs, runs[0], *groups, "--out", tmp_path / "curves.pdf"]
    header, _, *table = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    assert "space utilisation in the last 10% of a run" in header
    # 1, 2 and 6 have the standard error 1.528, and Student's t for two degrees of freedom is 4.303.
    # Below four runs nothing is trimmed, so the interquartile mean has the same interval.
    assert table == [
        "| packing | --rate 1 | 3 | 20 steps | 3 ± 6.6 | 3 [-3.572, 9.572] |",
        "| packing | --rate 2 | 1 | 30 steps | 7 | 7 |",
        "| packing | Three | 1 | 10 steps | 3 | 3 |",
        "| packing | Four | 1 | 10 steps | 4 | 4 |",
    ]
    pdf = (tmp_path / "curves.pdf").read_bytes()
    assert pdf.startswith(b"%PDF") and b"/Type3" not in pdf


@pytest.mark.parametrize(
    ("one", "other", "expected"),
    [
        ({"script": RELEASED}, {"script": IDEA}, {"pct_acktr.py": 1, "my_idea.py": 1}),
        ({"script": RELEASED | {"name": "copy.py"}}, {"script": RELEASED}, {"pct_acktr.py": 2}),
        (
            {"script": IDEA},
            {"script": IDEA | {"sha256": "c" * 64}},
            {"my_idea.py (bbbbbbb)": 1, "my_idea.py (ccccccc)": 1},
        ),
        (
            {"script": IDEA},
            {"script": IDEA, "earlier_scripts": [RELEASED]},
            {"my_idea.py": 1, "pct_acktr.py then my_idea.py": 1},
        ),
        (
            {"script": IDEA},
            {"script": None, "earlier_scripts": [IDEA]},
            {"my_idea.py": 1, "my_idea.py then code without a file": 1},
        ),
        ({}, {"script": RELEASED}, {"pct_acktr.py": 2}),
        ({}, {"script": IDEA}, {"pct (script not recorded)": 1, "my_idea.py": 1}),
        ({}, {"args": {"seed": 1, "bonus": False}}, {"pct": 1, "--no-bonus": 1}),
        ({}, {"script": RELEASED, "args": {"seed": 1, "load_model": None}}, {"pct_acktr.py": 2}),
        ({}, {"args": {"seed": 1, "a": 1, "b": 1, "c": 1, "load_model": "x"}}, {"pct": 1, "--load-model x": 1}),
        ({"args": {"seed": 0, "rate": 1}}, {"args": {"seed": 1, "rate": 1.0}}, {"pct": 2}),
    ],
)
def test_different_code_or_flags_make_different_groups(tmp_path, one, other, expected):
    runs = [make_run(tmp_path / f"{seed}", [1], config=each, seed=seed) for seed, each in enumerate([one, other])]
    assert sizes(runs, tmp_path) == expected


def test_a_label_leaves_out_the_flags_that_a_preset_explains(tmp_path, capsys):
    cases = {"x": ("cpu", 1, 1), "y": ("paper", 2, 1), "z": ("paper", 2, 5)}
    runs = [make_run(tmp_path / x, [1], preset=p, a=n, b=n, c=n, rate=rate) for x, (p, n, rate) in cases.items()]
    assert list(sizes(runs, tmp_path)) == [
        "--preset cpu --rate 1",
        "--preset paper --rate 1",
        "--preset paper --rate 5",
    ]
    assert "also differ in --a, --b, --c" in capsys.readouterr().err


def test_group_by_pools_seeds_that_load_their_own_checkpoint(tmp_path, capsys):
    runs = [make_run(tmp_path / f"{n}", [n], seed=0, load_model=f"{n}.st", ent_coef=n // 2) for n in range(4)]
    assert len(sizes(runs, tmp_path)) == 4
    assert sizes(runs, tmp_path, group_by=("ent-coef",)) == {"--ent-coef 0": 2, "--ent-coef 1": 2}
    assert "pools runs that differ in --load-model" in capsys.readouterr().err
    assert sizes(runs, tmp_path, group=(("All", *map(str, runs)),)) == {"All": 4}


@pytest.mark.parametrize("budget", [{"config": {"planned_steps": 40}}, {"total_timesteps": 49}, {"epochs": 4}])
def test_unfinished_and_repeated_runs_are_named_and_change_nothing(tmp_path, budget, capsys):
    good = [make_run(tmp_path / f"good {seed}", [0, 0, 0, 1 + seed], seed=seed, **budget) for seed in (0, 1)]
    (score,), curve = compare(good, tmp_path)
    assert (score["mean"], score["finished"], curve[-1]["x"]) == ("1.5", "1", "40.0")
    assert capsys.readouterr().err == ""

    short = make_run(tmp_path / "short", [0, 0, 0], seed=2, **budget)
    empty = make_run(tmp_path / "empty", [], seed=3, **budget)
    again = make_run(tmp_path / "again", [0], seed=0, **budget)
    twin = shutil.copytree(good[1], tmp_path / "twin")
    assert compare([short, empty, again, *good, twin], tmp_path) == [[score | {"left_out": "1"}], curve]
    said = capsys.readouterr().err
    assert all(f"{run} is unfinished" in said for run in (short, empty))
    assert f"{again} repeats seed 0" in said and f"{twin} repeats seed 1" in said

    (score,), _ = compare([again, short], tmp_path)
    assert (score["runs"], score["finished"], score["length"]) == ("1", "0", "30.0")


@settings(max_examples=20)
@given(st.randoms(use_true_random=True))
def test_final_scores_follow_their_definition_however_the_curve_is_drawn(tmp_path_factory, rng):
    folder = tmp_path_factory.mktemp("runs")
    tenth, quarter = rng.randint(1, 4), rng.randint(1, 2)
    curves = [[rng.uniform(-9, 9) for _ in range(10 * tenth)] for _ in range(4 * quarter)]
    runs = [make_run(folder / f"{n}", curve, rng.randint(1, 99), seed=n) for n, curve in enumerate(curves)]
    finals = sorted(statistics.mean(curve[-tenth:]) for curve in curves)

    (plain,), _ = compare(runs, folder)
    assert float(plain["mean"]) == pytest.approx(statistics.mean(finals))
    assert float(plain["iqm"]) == pytest.approx(statistics.mean(finals[quarter:-quarter]))
    rng.shuffle(runs)
    flags = dict(points=rng.randint(1, 60), against=rng.choice(["steps", "time"]))
    (other,), _ = compare(runs, folder, statistic=rng.choice(["mean", "iqm"]), **flags)
    assert other | {"length": 0, "unit": 0} == plain | {"length": 0, "unit": 0}


SCORES = {  # how a run's final score is distributed
    "normal": lambda rng, size: rng.normal(size=size),
    "uniform": lambda rng, size: rng.uniform(size=size),
    "skewed": lambda rng, size: rng.lognormal(0, 0.7, size),
    "outliers": lambda rng, size: rng.standard_t(3, size),
}


@pytest.mark.parametrize("seeds", [2, 3, 4, 5, 8, 10, 20])
@pytest.mark.parametrize(
    ("estimate", "kind", "least"),
    [(mean, "normal", 0.94), (interquartile_mean, "normal", 0.94), *((interquartile_mean, x, 0.91) for x in SCORES)],
)
def test_an_interval_covers_the_truth_as_often_as_it_says(estimate, kind, least, seeds):
    rng = np.random.default_rng(seeds)
    population = np.sort(SCORES[kind](rng, 100_000))
    truth = population.mean() if estimate is mean else population[25_000:75_000].mean()
    _, low, high = estimate(SCORES[kind](rng, (seeds, 10_000)))
    assert least < np.mean((low <= truth) & (truth <= high)) < 0.995


def test_curves_are_averaged_at_equal_times_by_either_statistic(tmp_path):
    runs = make_run(tmp_path / "slow", [1, 2, 3, 4], 120, seed=0), make_run(tmp_path / "fast", [1, 2, 3, 4], 60, seed=1)
    _, curve = compare(runs, tmp_path, against="time")
    assert [(row["x"], row["mean"]) for row in curve] == [("2.0", "1.5"), ("4.0", "3.0")]
    runs = [make_run(tmp_path / f"{x}", [x], seed=x) for x in (0, 1, 3, 100)]
    assert compare(runs, tmp_path, statistic="iqm")[1][0]["iqm"] == "2.0"


def test_each_environment_has_a_panel_and_users_text_stays_text(tmp_path):
    label, title = "_a|b\n$x^$", r"$\wrong$ <title>"
    runs = [str(make_run(tmp_path / f"{n}", [1, 2], env_id=name)) for n, name in enumerate(["=1+1", "$_{$"])]
    args = PlotArgs(out=tmp_path / "a.svg", group=((label, *runs),), title=title, csv=tmp_path / "a.csv")
    assert plot(args).splitlines()[2:] == [
        r"| =1+1 | \_a\|b \$x^\$ | 1 | 20 steps | 2 | 2 |",
        r"| \$\_{\$ | \_a\|b \$x^\$ | 1 | 20 steps | 2 | 2 |",
    ]
    texts = texts_in(tmp_path / "a.svg")
    assert {title, "=1+1", "$_{$", "_a|b $x^$ (n = 1)"} <= set(texts) and texts.count("space utilisation") == 2
    with (tmp_path / "a.csv").open(newline="") as file:
        assert list(csv.reader(file))[1][:2] == ["'=1+1", label]


def test_folders_of_format_1_plot_and_world_models_count_generations(tmp_path):
    scores, _ = compare(sorted(FORMAT_1.glob("*/")), tmp_path, tag="charts/SPS")
    assert [row["finished"] for row in scores] == ["0"] * 5  # each was stopped by --max-minutes 0

    runs = [shutil.copytree(FORMAT_1 / "es_world_models_mpi", tmp_path / name) for name in ("early", "late")]
    for run, first, seed in zip(runs, (7, 70), (0, 1), strict=True):
        config = json.loads((run / "config.json").read_text())
        (run / "config.json").write_text(json.dumps(config | {"args": config["args"] | {"seed": seed}}))
        rows = [{"step": first + n, "seconds": n, "charts/generation": n, "eval/game_return": n + seed} for n in (1, 3)]
        (run / "metrics.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (score,), curve = compare(runs, tmp_path)
    assert (score["runs"], score["finished"], score["unit"]) == ("2", "1", "generations")
    assert [(row["x"], row["mean"]) for row in curve] == [("1.0", "1.5"), ("3.0", "3.5")]


def test_wrong_input_is_named(tmp_path):
    run, broken, out = make_run(tmp_path / "run", [1]), make_run(tmp_path / "broken", [1]), tmp_path / "a.png"
    (broken / "config.json").write_text("[")
    nameless = make_run(tmp_path / "nameless", [1], config={"script": {"sha256": "a"}})
    for args, named in [
        (PlotArgs((), out), "at least one"),
        (PlotArgs((tmp_path,), out), "is no run folder"),
        (PlotArgs((broken,), out), "damaged"),
        (PlotArgs((nameless,), out), "damaged"),
        (PlotArgs((run,), out, tag="loss"), "--tag one of .*charts/utilisation"),
        (PlotArgs((run,), run / "config.json"), "--out"),
        (PlotArgs((run,), out, csv=tmp_path / "a.txt"), "--csv"),
        (PlotArgs((run,), out, csv=tmp_path / "a.csv", curves_csv=tmp_path / "a.csv"), "also given as"),
        (PlotArgs((run,), out, group_by=("rate",)), "--group-by rate: .* script"),
        (PlotArgs((), out, group=((str(run),),)), "needs a label"),
        (PlotArgs((), out, group=((str(run), str(broken)),)), "put a label before it"),
        (PlotArgs((), out, group=(("A", str(run)), ("B", f"{run}/../run"))), 'in the groups "A" and "B"'),
    ]:
        with pytest.raises(UserError, match=named):
            plot(args)
    assert not out.exists()
