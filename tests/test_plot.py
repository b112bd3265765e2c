"""`plainrl plot`, on made-up runs whose means and intervals are known."""

import json
import subprocess
import sys

import pytest
from launching import ROOT
from PIL import Image

from common.errors import UserError
from plainrl.plot import PlotArgs, plot


def make_run(folder, scores, seconds_each=60, method="pct", **settings):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({"format": 1, "method": method, "args": settings}))
    lines = [{"step": 10 * n, "seconds": seconds_each * n, "charts/utilisation": x} for n, x in enumerate(scores, 1)]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines) + '{"step": 9')
    return folder


def test_seeds_are_pooled_and_groups_are_named_by_what_differs(tmp_path):
    runs = [make_run(tmp_path / f"{x}", [0, x], seed=x, num_threads=x, rate=1, same=5, name="$_{") for x in (1, 2, 6)]
    runs.append(make_run(tmp_path / "other é", [0, 1, 7], seed=1, rate=2, same=5, name="a|b"))
    command = [sys.executable, "-m", "plainrl", "plot", *runs, runs[0], "--out", tmp_path / "curves.png"]
    table = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    # 1, 2 and 6 have the standard error 1.528, and Student's t for two degrees of freedom is 4.303.
    assert table[2:] == ["| --rate 1 --name $_{ | 3 | 20 | 3 ± 6.6 |", "| --rate 2 --name a\\|b | 1 | 30 | 7 |"]
    assert Image.open(tmp_path / "curves.png").width > 500


def test_runs_are_compared_at_the_time_that_all_have_reached(tmp_path):
    runs = make_run(tmp_path / "slow", [1, 2, 3, 4], 120, seed=0), make_run(tmp_path / "fast", [1, 2, 3, 4], 60, seed=1)
    assert plot(PlotArgs(runs, tmp_path / "a.svg", against="time")).endswith("| pct | 2 | 4.0 | 3 ± 13 |")
    assert plot(PlotArgs(runs, tmp_path / "a.pdf", points=2)).endswith("| pct | 2 | 40 | 3.5 ± 0 |")


def test_wrong_input_is_named(tmp_path):
    run, broken, out = make_run(tmp_path / "run", [1]), make_run(tmp_path / "broken", [1]), tmp_path / "a.png"
    (broken / "config.json").write_text("[")
    for args, named in [
        (PlotArgs((), out), "at least one"),
        (PlotArgs((tmp_path,), out), "is no run folder"),
        (PlotArgs((broken,), out), "damaged"),
        (PlotArgs((run,), out, tag="loss"), "--tag one of .*charts/utilisation"),
        (PlotArgs((run,), run / "config.json"), "--out"),
    ]:
        with pytest.raises(UserError, match=named):
            plot(args)
    assert not out.exists()
