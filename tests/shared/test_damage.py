"""Damage any one file of a finished run: --resume, eval and plot give the right result, or name that file."""

import io
import re
import shutil
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from launching import MAPF, META, PCT, PPO, ROOT, WORLD, call, contents, latest

from common.checkpoint import read_progress
from common.cli import without_traceback
from common.logs import read_metrics
from plainrl.plot import PlotArgs, plot

COUNTING = ROOT / "tests" / "counting.py"
FLAGS = {  # of the first launch, of the resumed one, and of eval
    COUNTING: ("", "--budget 8", ""),
    PPO: ("--preset smoke", "--total-timesteps 640", "--episodes 8"),
    META: ("--preset smoke --num-threads 1", "--epochs 5", "--episodes 8"),
    MAPF: ("--preset smoke --network small --num-workers 0 --num-threads 1", "--total-timesteps 240", "--episodes 2"),
    WORLD: (
        "--preset smoke --max-steps 8 --round-generations 3 --round-episodes 2 --round-updates 2 --num-workers 1",
        "--generations 4 --num-workers 1",
        "--episodes 1 --fast-frames --num-workers 1",
    ),
    PCT: ("--preset smoke --num-threads 1", "--total-timesteps 384", "--episodes 4"),
}
EXAMPLES = {COUNTING: 60, PPO: 6}  # all scripts share these files; META and WORLD also have their own
WRITTEN_ANEW = "config.json", "summary.json", "curve.png", "test.json", "test.gif"


class Outcome(NamedTuple):
    result: object  # None after a refusal
    messages: str


def observed(action):
    """Any exception but an exit would be a traceback, and fails the test."""
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        try:
            status = action()
        except SystemExit as stopped:
            status = stopped.code
    timeless = re.sub(r'"ms_per_step": [^,}]+', "", out.getvalue())
    return Outcome(None if status else timeless, err.getvalue())


def use(script, folder):
    def draw():
        with without_traceback():
            print(plot(PlotArgs((folder,), folder.parent / "plot.png")))

    def resume():
        status = call(script, "--run-dir", folder, "--resume", *FLAGS[script][1].split())
        if not status:
            print({name: hash(tensor.tobytes()) for name, tensor in sorted(latest(folder).items())})
            print([row | {"seconds": 0, "charts/SPS": 0} for row in read_metrics(folder)])
        return status

    evaluated = observed(lambda: call(script, "eval", "--checkpoint", folder, *FLAGS[script][2].split()))
    return {"eval": evaluated, "plot": observed(draw), "resume": observed(resume)}


def damage(path, twin, kind, place, bit):
    content = bytearray(path.read_bytes())
    place %= len(content)
    if kind == "delete":
        path.unlink()
    elif kind == "swap":
        shutil.copy(twin, path)
    elif kind == "truncate":
        path.write_bytes(content[:place])
    else:
        content[place] ^= 1 << bit
        path.write_bytes(content)


@pytest.mark.parametrize("script", FLAGS, ids=lambda script: script.stem)
def test_damage_to_any_one_file_is_harmless_or_named(script, tmp_path):
    ours, other, copy = tmp_path / "ours", tmp_path / "other", tmp_path / "copy"
    for seed, folder in enumerate((ours, other)):
        assert call(script, *FLAGS[script][0].split(), "--seed", seed, "--run-dir", folder) == 0
        next(folder.glob("events.*")).rename(folder / "events.out.tfevents.0")
    before = {path.relative_to(ours): content for path, content in contents(ours).items()}
    right = use(script, shutil.copytree(ours, copy))
    assert all(outcome.result and "warning" not in outcome.messages for outcome in right.values())
    assert "not exact" not in right["resume"].messages
    lasting = {name for name in before if (copy / name).exists() and name.name not in WRITTEN_ANEW}

    @settings(max_examples=EXAMPLES.get(script, 20), phases=[Phase.generate])
    @given(st.randoms(use_true_random=True))
    def check(rng):
        name, kind = rng.choice(sorted(before)), rng.choice(["truncate", "flip", "delete", "swap"])
        shutil.rmtree(copy)
        shutil.copytree(ours, copy)
        twin = other / name if (other / name).exists() else min((other / name.parent).iterdir())
        damage(copy / name, twin, kind, rng.randrange(2**30), rng.randrange(8))
        for verb, outcome in use(script, copy).items():
            assert outcome.result == right[verb].result or name.name in outcome.messages, (verb, name, kind, outcome)
        for good in lasting - {name}:
            if good.parent == Path("checkpoints"):
                assert read_progress(copy / good)["step"] >= read_progress(ours / good)["step"], (good, name, kind)
            else:
                assert (copy / good).stat().st_size >= len(before[good]), (good, name, kind)

    check()
