"""Every script's command line: any values of its flags, a missing package, and the commands that the docs show."""

import dataclasses
import importlib
import math
import re
import shlex
import subprocess
import sys
from typing import Literal, get_args, get_origin

import pytest
import tyro
from hypothesis import given, settings
from hypothesis import strategies as st
from launching import MAPF, META, PCT, PPO, ROOT, SCRIPTS, WORLD, call, rows

from common.errors import UserError, flag

ALONE = {PPO: {}, META: {}, PCT: {}, MAPF: dict(num_workers=0), WORLD: dict(num_workers=1, test_episodes=0)}
NOT_DRAWN = {"resume", "track", "max_minutes", "num_workers", "num_processes", "device", "encode_on_device", "stage"}
PAGES = [ROOT / "README.md", ROOT / "benchmarks" / "README.md", *ROOT.glob("docs/*.md")]
each_script = pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)


def edge_values(kind):
    if get_origin(kind) is Literal:
        return list(get_args(kind))
    if get_origin(kind) is tuple:
        values, size = edge_values(get_args(kind)[0]), 2 if ... in get_args(kind) else len(get_args(kind))
        return [tuple((values * 3)[start : start + size]) for start in range(len(values))]
    plain = {bool: [False, True], int: [1, 2, 3, 7, 0, -1], float: [0.5, 1.0, 1e-6, 0.0, -1.0, math.inf, math.nan]}
    if isinstance(kind, type):
        return plain.get(kind, [])
    return [value for part in get_args(kind) for value in edge_values(part)]


def trains_or_is_refused(script, changes, folder):
    module = importlib.import_module(script.stem)
    try:
        module.train(module.Args(**dict(preset="smoke", run_dir=folder) | ALONE[script] | changes))
    except UserError as error:
        assert any(flag(name) in str(error) for name in changes), error
        assert not (folder / "metrics.jsonl").exists()
    else:
        assert rows(folder) and all(math.isfinite(value) for row in rows(folder) for value in row.values())


def choices(script):
    fields = dataclasses.fields(importlib.import_module(script.stem).Args)
    flags = [each for each in fields if each.name not in NOT_DRAWN and tyro.conf.Suppress not in get_args(each.type)]
    return [(each.name, value) for each in flags for value in edge_values(each.type)]


@each_script
def test_any_flag_values_train_or_are_refused_by_name(script, tmp_path_factory):
    @settings(max_examples=6 if script == PPO else 15)  # JAX compiles anew for each
    @given(st.lists(st.sampled_from(choices(script)), min_size=1, max_size=2))
    def check(changes):
        trains_or_is_refused(script, dict(changes), tmp_path_factory.mktemp("flags"))

    check()


@pytest.mark.parametrize(
    ("script", "idle", "met"),
    [
        (PPO, "--final-learning-rate 0 --no-anneal-lr", "--anneal-lr"),
        (META, "--num_bins=128", "--two-hot"),
        (META, "--lake-size 3 --env-id CartPole-v1 --preset smoke", "--env-id MetaFrozenLake"),
        (META, "eval --no-sample --policy random", "--policy trained"),
        (MAPF, "--svo-level 2", "--svo fixed"),
        (MAPF, "eval --plan-format by-step", "--plan a.txt"),
        (PCT, "--adam-learning-rate 0.1", "--optimizer a2c"),
        (PCT, "eval --on-full skip", "--items a.csv"),
        (WORLD, "--no-antithetic", "--optimizer oes"),
        (WORLD, "--dream-steps 9", "--env-id doom"),
    ],
)
def test_a_typed_flag_that_has_no_effect_is_named(script, idle, met, monkeypatch, capsys):
    for verb in ("train", "evaluate"):
        monkeypatch.setattr(importlib.import_module(script.stem), verb, lambda args: {})
    name = re.search(r"--[\w-]+", idle)[0].replace("_", "-")
    assert call(script, *idle.split()) == 0
    assert capsys.readouterr().err.startswith(f"warning: {name} has no effect without ")
    assert call(script, *idle.split(), *met.split()) == 0
    assert capsys.readouterr().err == ""


def test_a_flag_that_the_environment_does_not_read_is_named(tmp_path, capsys):
    assert call(PPO, "--preset", "smoke", "--tile-width", 4, "--chain-length", 3, "--run-dir", tmp_path) == 0
    assert re.findall(r"warning: (\S+) has no effect", capsys.readouterr().err) == ["--tile-width"]
    meta = "--preset smoke --epochs 1 --num-threads 1 --env-id Pendulum-v1 --clamp-probabilities"
    assert call(META, *meta.split(), "--run-dir", tmp_path / "meta") == 0
    assert re.findall(r"warning: (\S+) has no effect", capsys.readouterr().err) == ["--clamp-probabilities"]


@each_script
def test_flag_needs_name_flags(script):
    module = importlib.import_module(script.stem)
    for args in (module.Args(), module.EvalArgs()):
        assert {name for need in getattr(args, "flag_needs", ()) for name in need.flags.split()} <= vars(args).keys()


def without(packages, script, *words):
    """Launch a script as if these packages were not installed."""
    code = f"import runpy, sys; sys.modules.update(dict.fromkeys({packages})); del sys.argv[0]; "
    code += "runpy.run_path(sys.argv[0], run_name='__main__')"
    return subprocess.run([sys.executable, "-c", code, script, *words], cwd=ROOT, capture_output=True, text=True)


@each_script
def test_help_and_a_mistyped_flag_are_answered(script, capsys):
    assert call(script, "eval", "--help") == 0 and "--episodes" in capsys.readouterr().out
    assert call(script, "--sed", "1") == 2 and "--seed" in capsys.readouterr().err


@pytest.mark.parametrize("script", [META, MAPF, WORLD, PCT], ids=lambda script: script.stem)
def test_a_missing_package_is_named_with_its_install_line(script):
    done = without(["torch", "numba"], script)
    assert done.returncode == 2 and len(done.stderr.splitlines()) == 1
    assert "numba, torch: pip install -r" in done.stderr and "requirements.txt" in done.stderr


@each_script
def test_the_docs_commands_are_understood(script, monkeypatch, tmp_path):
    """Each goes through the script's own `main`, as far as the call that would do the work."""
    module, calls = importlib.import_module(script.stem), []
    text = "\n".join(path.read_text() for path in PAGES).replace("\\\n", " ")
    commands = re.findall(rf"^(?:python|torchrun|mpiexec|timeout) .*?{script.name}(.*)", text, re.MULTILINE)
    monkeypatch.chdir(tmp_path)
    for folder in re.findall(r"^mkdir (\w+)", text, re.MULTILINE):
        (tmp_path / folder).mkdir()
    for verb in ("train", "evaluate"):
        monkeypatch.setattr(module, verb, lambda args: calls.append(args) or {})
    for command in commands:
        assert call(script, *shlex.split(re.sub(r"\$SLURM_\w+", "0", command), comments=True)) == 0
    assert len(calls) == len(commands) >= 3


@pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "CHANGELOG.md", ROOT / "pretrained" / "README.md"], ids=lambda page: page.stem
)
def test_the_docs_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text()):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], link
