"""Every script, through its command line, against kills, failed writes, damaged files and careless handling."""

import json
import random
import re
import resource
import shutil
import signal
import time

import psutil
import pytest
from filelock import FileLock
from launching import (
    MAPF,
    META,
    PCT,
    PPO,
    ROOT,
    SCRIPTS,
    WORLD,
    assert_all_end,
    assert_same_run,
    call,
    contents,
    latest,
    rows,
    running,
    succeed,
    wait_for_rows,
)

# Small iterations, and enough of them for five stops. tests/mapf/test_mapf_ray.py does the like with Ray's workers.
FLAGS = {
    PPO: "--total-timesteps 25600",
    META: "--epochs 48 --eval-every 16 --num-threads 1",
    MAPF: "--total-timesteps 2304 --update-epochs 1 --network small --num-workers 0 --num-threads 1",
    WORLD: "--generations 44 --eval-every 11 --test-episodes 0 --num-workers 1 --num-threads 1",
    PCT: "--total-timesteps 5120 --eval-every 20 --setting 3 --bin 7 5 9 --num-threads 1",
}


@pytest.fixture(scope="module", params=SCRIPTS, ids=lambda script: script.stem)
def script(request):
    return request.param


def resuming(script, folder):
    """World Models' number of ranks is not stored with a run."""
    return ["--run-dir", folder, "--resume", *["--num-workers", 1] * (script == WORLD)]


def flags(script):
    return ["--preset", "smoke", "--checkpoint-every", 3, *FLAGS[script].split()]


@pytest.fixture(scope="module")
def unbroken(script, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    assert call(script, *flags(script), "--run-dir", folder) == 0
    return folder


@pytest.fixture(scope="module")
def _begun(script, tmp_path_factory):
    folder = tmp_path_factory.mktemp("begun")
    assert call(script, *flags(script), "--run-dir", folder, "--max-minutes", 0) == 0
    return folder


@pytest.fixture
def begun(_begun, tmp_path):
    """A run of one iteration that has been moved to an awkward place."""
    return shutil.copytree(_begun, tmp_path / "été $HOME" / "run 1")


def assert_signals_change_nothing(script, words, unbroken, tmp_path):
    rng, total = random.Random(script.name), len(rows(unbroken))
    for turn, number in enumerate([signal.SIGKILL, signal.SIGINT, signal.SIGKILL, signal.SIGTERM, signal.SIGHUP]):
        ranks = ["--num-workers", 2] * (script == WORLD and turn in (1, 2, 4))
        logged = (tmp_path / "metrics.jsonl").read_bytes().count(b"\n") if turn else 0
        with running(script, *words, *ranks, "--run-dir", tmp_path, "--resume") as process:
            wait_for_rows(process, tmp_path, logged + rng.randint(2, 5))
            family = psutil.Process(process.pid).children(recursive=True)
            time.sleep(rng.uniform(0, 0.02))
            process.send_signal(number)
            assert process.wait(120) == (-number if number == signal.SIGKILL else 128 + number)
        assert_all_end(family)
    assert len(rows(tmp_path)) < total
    assert call(script, *resuming(script, tmp_path)) == 0
    assert_same_run(unbroken, tmp_path)


def test_signals_at_random_moments_change_nothing(script, unbroken, tmp_path):
    assert_signals_change_nothing(script, flags(script), unbroken, tmp_path)


def test_signals_at_random_moments_change_nothing_in_a2c(tmp_path):
    words = [*flags(PCT), "--optimizer", "a2c"]
    assert call(PCT, *words, "--run-dir", tmp_path / "unbroken") == 0
    assert_signals_change_nothing(PCT, words, tmp_path / "unbroken", tmp_path / "broken")


def test_a_second_writer_is_refused(script, begun, capsys):
    before = contents(begun)
    with FileLock(begun / ".lock"):
        assert call(script, *resuming(script, begun)) == 2
    assert "in use by another run" in capsys.readouterr().err and contents(begun) == before


@pytest.mark.parametrize("damage", ["cut", "flip"])
def test_a_damaged_checkpoint_is_named_and_nothing_is_overwritten(script, begun, damage, capsys):
    path = begun / "checkpoints" / "latest.safetensors"
    whole = path.read_bytes()
    path.write_bytes(whole[:-5] if damage == "cut" else whole[:-5] + bytes([whole[-5] ^ 4]) + whole[-4:])
    before = contents(begun)
    assert call(script, *resuming(script, begun)) == 2
    assert f"{path} is damaged" in capsys.readouterr().err and contents(begun) == before


def test_a_failed_write_and_a_cut_off_log_keep_the_last_good_state(script, unbroken, begun, capsys):
    path, limits = begun / "checkpoints" / "latest.safetensors", resource.getrlimit(resource.RLIMIT_FSIZE)
    good, resume = path.read_bytes(), resuming(script, begun)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(good) // 2, limits[1]))  # the kernel refuses, as on a full disk
    try:
        status = call(script, *resume)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    message = capsys.readouterr().err.splitlines()[-1]
    assert status == 1 and message.startswith("error: ") and str(begun) in message and "too large" in message
    assert path.read_bytes() == good and not list(begun.rglob(".tmp*"))
    with (begun / "metrics.jsonl").open("a") as log:
        log.write('{"step": 99, "seco')
    assert call(script, *resume) == 0
    assert_same_run(unbroken, begun)


def test_a_copy_under_another_name_trains_and_another_seed_differs(script, _begun, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    ranks = ["--num-workers", 2] * (script == WORLD)
    copy = shutil.copy(script, tmp_path / "my_idea.py")
    succeed(copy, *flags(script), *ranks, "--max-minutes", 0, "--seed", 1, cwd=tmp_path)
    (folder,) = (tmp_path / "runs").iterdir()
    ours, theirs = latest(folder), latest(_begun)
    assert any((ours[name] != theirs[name]).any() for name in ours if "params/" in name)
    if script == PPO:
        for name in ("params/encoder/kernel", "episodes/seed"):
            assert (ours[name] != theirs[name]).any()


def test_a_stored_run_of_format_1_evaluates_and_resumes(script, tmp_path, capsys):
    folder = shutil.copytree(ROOT / "tests" / "data" / "format_1" / script.stem, tmp_path / "run")
    before = rows(folder)
    assert call(script, "eval", "--checkpoint", folder, "--episodes", 2, *["--num-workers", 1] * (script == WORLD)) == 0
    assert json.loads(capsys.readouterr().out)["episodes"] == 2
    assert call(script, *resuming(script, folder)) == 0
    assert not re.search("Skipping|warning|not exact", capsys.readouterr().err)
    assert rows(folder)[: len(before)] == before and len(rows(folder)) > len(before)
