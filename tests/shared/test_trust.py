"""A stranger's checkpoint or run folder never chooses code to run. The user's own runs open without ado."""

import hashlib
import importlib
import json
import shlex
import shutil
from contextlib import suppress
from pathlib import Path

import own_envs
import pytest
from launching import META, PPO, WORLD, call, refusal

import plainrl
from common import trust
from common.checkpoint import load_checkpoint, peek_checkpoint, save_checkpoint
from common.errors import UserError

ALONE = {PPO: [], META: [], WORLD: ["--num-workers", 1]}
SHORT = {
    PPO: "--num-workers 0",
    META: "--num-threads 1",
    WORLD: "--num-threads 1 --test-episodes 0 --generations 1 --max-steps 8",
}
OWN = ["--env-id", "own_envs:Recall", "--env-kwargs", '{"length": 3}']


@pytest.fixture(scope="module", params=ALONE, ids=lambda script: script.stem)
def script(request):
    return request.param


def become_another_user(monkeypatch, home):
    monkeypatch.setattr(trust, "_typed_in_this_process", set())
    monkeypatch.setattr(trust, "cache_dir", lambda name: home / name)


@pytest.fixture(scope="module")
def owner(script, tmp_path_factory):
    """The home of a user who has trained on a module of their own. It holds that run."""
    home = tmp_path_factory.mktemp("owner")
    with pytest.MonkeyPatch.context() as patch:
        become_another_user(patch, home)
        words = "--preset", "smoke", *OWN, *SHORT[script].split(), *ALONE[script]
        assert call(script, *words, "--max-minutes", 0 if script != WORLD else 9, "--run-dir", home / "run") == 0
    return home


@pytest.fixture
def run(owner, tmp_path, monkeypatch):
    """That run, in the hands of a user who has typed nothing yet."""
    become_another_user(monkeypatch, tmp_path / "home")
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(owner / "run", tmp_path / "run")


def forge(run, settings=None, progress=None):
    """Change a run as its sender could, with valid checksums."""
    for path in (run / "checkpoints").iterdir():
        checkpoint = load_checkpoint(path, peek_checkpoint(path).method)
        checkpoint.settings.update(settings or {})
        checkpoint.progress.update(progress or {})
        save_checkpoint(path, checkpoint)
    config = json.loads((run / "config.json").read_text())
    config["args"] |= settings or {}
    (run / "config.json").write_text(json.dumps(config | {"checksum": None}))


def commands(script, run):
    return [
        ["eval", "--checkpoint", run, "--episodes", 1, *ALONE[script]],
        ["eval", "--checkpoint", run, "--episodes", 1, "--policy", "random", *ALONE[script]],
        ["--preset", "smoke", "--load-model", run, "--run-dir", "new", *ALONE[script]],
        ["--run-dir", run, "--resume", *ALONE[script]],
    ]


@pytest.mark.parametrize(
    "forged",
    [
        dict(env_id="os:makedirs", env_kwargs='{"name": "owned"}'),
        dict(env_id="trap:Anything-v0", env_kwargs=None),
        dict(env_id="FrozenLake-v1", env_kwargs='{"map_name": "owned"}'),
    ],
    ids=["call", "import", "keywords"],
)
def test_no_command_runs_what_a_file_names(script, run, forged, capsys):
    Path("trap.py").write_text("open('owned', 'w')")
    forge(run, forged)
    for words in commands(script, run):
        assert f"--env-id {forged['env_id']}" in refusal(capsys, script, *words)

    module = importlib.import_module(script.stem)
    for source in (dict(load_model=run, preset="smoke"), dict(run_dir=run, resume=True)):
        with pytest.raises(UserError, match="--env-id"):
            module.train(module.Args(**source))
    with suppress(UserError):  # World Models' digests notice the forgery
        plainrl.load_policy(run)
    forge(run, progress={"spaces": None})
    with pytest.raises(UserError, match="--env-id"):
        plainrl.load_policy(run)
    assert not Path("owned").exists() and not Path("new").exists()


def test_typing_the_id_does_not_vouch_for_a_files_keywords_nor_the_reverse(script, run, capsys):
    evaluation = commands(script, run)[0]
    assert "--env-kwargs" in refusal(capsys, script, *evaluation, *OWN[:2])
    forge(run, dict(env_id="os:makedirs", env_kwargs=None))
    assert "os:makedirs" in refusal(capsys, script, *evaluation, "--env-kwargs", '{"name": "owned"}')
    assert not Path("owned").exists()


def test_the_flags_that_the_refusal_shows_are_typed_once(script, run, capsys, monkeypatch):
    evaluation, *_, resuming = commands(script, run)
    shown = shlex.split(refusal(capsys, script, *evaluation).rpartition("training: ")[2])
    assert shown == OWN
    assert call(script, *evaluation, *shown) == 0
    monkeypatch.setattr(trust, "_typed_in_this_process", set())
    assert call(script, *resuming) == 0


def test_a_policy_with_its_spaces_loads_without_its_environment(script, run):
    assert plainrl.load_policy(run).action_space == own_envs.Recall().action_space


def test_the_owner_types_nothing(script, run, owner, monkeypatch):
    become_another_user(monkeypatch, owner)
    assert call(script, *commands(script, run)[0]) == 0


@pytest.mark.parametrize("name", ["trap.py", "../trap.py", "/"])
def test_load_policy_imports_no_file_that_a_checkpoint_names(run, name):
    trap = b"open('owned', 'w')"
    Path("trap.py").write_bytes(trap)
    forge(run, progress={"script": {"name": name, "sha256": hashlib.sha256(trap).hexdigest()}})
    with pytest.raises(UserError, match="give script="):
        plainrl.load_policy(run)
    assert not Path("owned").exists()
