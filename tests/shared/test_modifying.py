"""From the first edit of a copy to its score: edits are noticed, new state resumes, and a sweep can prune."""

import importlib
import math
import runpy
from contextlib import nullcontext

import counting
import numpy as np
import pytest
from launching import MAPF, META, PCT, PPO, ROOT, SCRIPTS, WORLD, assert_same_run, call, latest, rows
from numpy.testing import assert_array_equal

import es_world_models_mpi as wm
import plainrl
from common import provenance
from common.checkpoint import checkpoint_file, load_checkpoint, read_config
from common.cli import with_saved_flags
from common.errors import UserError
from common.run import Run
from plainrl.new import NewArgs, new
from plainrl.plot import PlotArgs, plot

COUNTING = ROOT / "tests" / "counting.py"
FLAGS = {
    PPO: {},
    META: dict(num_threads=1),
    MAPF: dict(num_threads=1, num_workers=0),
    WORLD: dict(num_threads=1, num_workers=1, test_episodes=0, max_steps=8, optimizer="oes"),
    PCT: dict(num_threads=1),
}
EVAL_FLAGS = {WORLD: dict(num_workers=1, fast_frames=True)}
each_script = pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
each_torch_script = pytest.mark.parametrize("script", SCRIPTS[1:], ids=lambda script: script.stem)


def copy_of(script, path, *edits):
    """The module of an edited copy. Each edit is an old text, which occurs once, and its replacement."""
    text = script.read_text()
    for old, replacement in edits:
        assert text.count(old) == 1, old
        text = text.replace(old, replacement)
    path.write_text(text + "# an idea\n")
    return importlib.import_module("plainrl.policies")._import_file(path)


def train(module, script, run_dir, on_iteration=None, **flags):
    return module.train(module.Args(preset="smoke", run_dir=run_dir, **FLAGS[script] | flags), on_iteration)


def score(module, script, run_dir, **flags):
    return module.evaluate(module.EvalArgs(checkpoint=run_dir, episodes=2, **EVAL_FLAGS.get(script, {}) | flags))


@each_script
def test_a_run_is_scored_by_the_code_that_trained_it_or_else_that_is_said(script, tmp_path, capsys):
    parent, run, seen = importlib.import_module(script.stem), tmp_path / "run", []
    idea = copy_of(script, tmp_path / "my_idea.py")
    stop_at = 7 if script == WORLD else 2  # World Models first trains V and M
    train(idea, script, run, on_iteration=lambda row: seen.append(row) or len(seen) == stop_at)
    assert [row["step"] for row in seen] == [row["step"] for row in rows(run)] and len(seen) == stop_at
    assert checkpoint_file(run).stem == ("best" if script in (META, WORLD) else "latest")
    assert any(name.startswith("extras.") for name in read_config(run)["script"]["extras"])

    with pytest.raises(UserError, match=r"trained by my_idea\.py, not by .*--other-script"):
        score(parent, script, run)
    capsys.readouterr()
    kept = str(run / "script" / "my_idea.py")
    assert score(parent, script, run, other_script=True)["edited_since_training"] == {"my_idea.py": kept}
    assert kept in capsys.readouterr().err
    assert provenance.check_code(run, idea.Args) == {}


def test_an_edit_of_the_script_or_of_its_extras_is_named_with_the_kept_copy(tmp_path, capsys, monkeypatch):
    layers = tmp_path / "my_extras" / "layers.py"
    layers.parent.mkdir()
    layers.write_text("import torch\n")
    (layers.parent / "planner.py").write_text("depth = 1\n")
    idea, run = tmp_path / "idea.py", tmp_path / "run"
    idea.write_text(COUNTING.read_text() + "import my_extras as extras\n")
    monkeypatch.syspath_prepend(tmp_path)

    def edits():
        script = runpy.run_path(str(idea))
        return script["evaluate"](script["EvalArgs"](checkpoint=run)).get("edited_since_training")

    script = runpy.run_path(str(idea))
    script["train"](script["Args"](run_dir=run))
    (layers.parent / "planner.py").write_text("depth = 2\n")
    assert edits() is None
    layers.write_text("import torch  # another activation\n")
    idea.write_text(idea.read_text() + "# another layer\n")
    copies = {
        "idea.py": run / "script/idea.py",
        "extras.my_extras.layers.py": run / "script/extras/extras.my_extras.layers.py",
    }
    assert edits() == {name: str(path) for name, path in copies.items()}
    assert copies["extras.my_extras.layers.py"].read_text() == "import torch\n"
    assert capsys.readouterr().err.count("warning: the code differs") == 2


@pytest.mark.parametrize("edited", ["task/world.py", "task/rules.py", "task/__init__.py", "prices.py"])
def test_an_edit_of_the_users_environment_is_named_and_plotted_apart(edited, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "task").mkdir()
    files = {"task/world.py": "from . import rules\nimport numpy", "task/rules.py": "def f():\n    import prices"}
    for name in ("task/world.py", "task/rules.py", "task/__init__.py", "prices.py", "notes.py"):
        (tmp_path / name).write_text(files.get(name, "") + "\n")

    def train(name, **flags):
        counting.train(counting.Args(run_dir=tmp_path / name, env_id="task.world:World", resume=True, **flags))

    train("before", seed=0)
    train("both", seed=1, budget=3)
    (tmp_path / "notes.py").write_text("unrelated = True")
    train("before too", seed=2)
    (tmp_path / edited).write_text(files.get(edited, "") + "\nreward = 100")
    train("after", seed=3)
    train("both", budget=6)
    assert f"the code differs from the {edited} that made the first 30 steps" in capsys.readouterr().err
    assert counting.evaluate(counting.EvalArgs(checkpoint="before"))["edited_since_training"] == {edited: None}
    folders = [tmp_path / name for name in ("before", "before too", "both", "after")]
    table = plot(PlotArgs(tuple(folders), tmp_path / "a.svg")).splitlines()[2:]
    assert [line.split(" | ")[2] for line in table] == ["2", "1", "1"] and all("with environment" in x for x in table)


ONE_MORE_LAYER = {
    META: ("        self.actor = ", "        self.bonus = nn.Linear(2, 2)\n        self.actor = "),
    MAPF: ("        self.heads = ", "        self.bonus = nn.Linear(2, 2)\n        self.heads = "),
    WORLD: ("        self.lstm = ", "        self.bonus = nn.Linear(2, 2)\n        self.lstm = "),
    PCT: ("        self.critic = ", "        self.bonus = nn.LayerNorm(2)\n        self.critic = "),
}


@each_torch_script
def test_a_copy_with_one_more_layer_starts_from_what_fits_and_its_parent_refuses_it(script, tmp_path, capsys):
    parent = importlib.import_module(script.stem)
    idea = copy_of(script, tmp_path / "my_idea.py", ONE_MORE_LAYER[script])
    train(parent, script, tmp_path / "parent")
    with pytest.raises(UserError, match="--load-partly"):
        train(idea, script, tmp_path / "idea", load_model=tmp_path / "parent")

    still = dict(vision_learning_rate=0, memory_learning_rate=0) if script == WORLD else {}
    flags = dict(load_model=tmp_path / "parent", load_partly=True, seed=1, learning_rate=0, **still)
    train(idea, script, tmp_path / "idea", **flags)
    (note,) = (line for line in capsys.readouterr().err.splitlines() if "start anew" in line)
    assert all("bonus." in name for name in note.split(": ")[-1].split(", "))
    weights, started = load_checkpoint(tmp_path / "parent", parent.Args.method).tensors, latest(tmp_path / "idea")
    matrices = [name for name in weights if name.startswith("params/") and name.endswith("weight")]
    assert len(matrices) > 3
    for name in (name for name in matrices if "target_" not in name):
        assert_array_equal(started[name], weights[name], err_msg=name)

    with pytest.raises(UserError, match=r"bonus\..* not absent"):
        score(parent, script, tmp_path / "idea", other_script=True)
    with pytest.raises(UserError, match=r"bonus\..* not absent"):
        plainrl.load_policy(tmp_path / "idea", script=script)


NEW_FIELD = {
    META: ("    trials: Trials\n\n\ndef make_train", "    trials: Trials\n    rate: float = 1.0\n\n\ndef make_train"),
    MAPF: ("between two rollouts\n", "between two rollouts\n    rate: float = 1.0\n"),
    PCT: ("    envs: PackingVectorEnv\n", "    envs: PackingVectorEnv\n    rate: float = 1.0\n"),
    WORLD: ("        self.best_score = -math.inf\n", "        self.best_score = -math.inf\n        self.rate = 1.0\n"),
}


@each_torch_script
def test_declaring_a_field_of_the_state_is_all_that_resuming_it_takes(script, tmp_path, monkeypatch):
    idea = copy_of(script, tmp_path / "my_idea.py", NEW_FIELD[script])
    save = idea.TrainState.save
    states = []
    monkeypatch.setattr(idea.TrainState, "save", lambda state: states.append(state) or save(state))

    def decay(row):
        states[-1].rate *= 0.9

    train(idea, script, tmp_path, on_iteration=lambda row: decay(row) or len(rows(tmp_path)) == 2)
    assert latest(tmp_path)["rate"] == 0.9
    train(idea, script, tmp_path, on_iteration=lambda row: True, resume=True)
    assert states[-1] is not states[0] and repr(states[-1].rate) == "0.9"


def test_a_strategy_with_plain_python_state_resumes_exactly_or_is_refused_by_name(tmp_path, monkeypatch):
    class Decaying(wm.OpenEs):
        def __init__(self, args, size):
            super().__init__(args, size)
            self.rate = 1.0

        def update(self, candidates, fitness, penalty):
            self.rate *= 0.5
            self.history = [*getattr(self, "history", []), self.rate]
            self.mean = self.mean + sum(self.history) * candidates[0]

    monkeypatch.setitem(wm.STRATEGIES, "oes", Decaying)
    train(wm, WORLD, tmp_path / "unbroken")
    train(wm, WORLD, tmp_path / "resumed", on_iteration=lambda row: row.get("charts/generation") == 2)
    train(wm, WORLD, tmp_path / "resumed", resume=True)
    assert_same_run(tmp_path / "unbroken", tmp_path / "resumed")

    strategy = Decaying(wm.Args(optimizer="oes"), 3)
    strategy.rng = np.random.default_rng()
    with pytest.raises(UserError, match="cannot save rng, a Generator"):
        strategy.save()


@pytest.mark.parametrize(
    ("tag", "is_fatal"),
    [("charts/mean_success_length", False), ("losses/mean_of_nothing", False), ("losses/value_loss", True)],
)
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_only_a_loss_or_a_score_must_be_finite(tag, is_fatal, value, tmp_path):
    state = {"params/x": np.ones(1)}
    outcome = pytest.raises(UserError, match=tag) if is_fatal else nullcontext()
    with outcome, Run(counting.Args(run_dir=tmp_path), 2, 1) as run:
        for iteration in run.iterations(state):
            run.record(state, {tag: [value, 1.0][iteration]})
    assert [row.get(tag) for row in rows(tmp_path)] == ([] if is_fatal else [None, 1.0])


@each_script
def test_resuming_a_run_that_is_not_there_says_so_first(script, tmp_path, monkeypatch, capsys):
    module = importlib.import_module(script.stem)
    monkeypatch.setattr(module, "train", with_saved_flags)
    assert call(script, "--run-dir", tmp_path / "typo", "--resume") == 0
    with_saved_flags(module.Args(run_dir=tmp_path / "typo", resume=True))
    said = f"There is no run to resume in {tmp_path / 'typo'}, so a new one begins, with --preset paper."
    assert capsys.readouterr().err.splitlines() == [said, said]


@each_script
def test_the_header_names_the_command_that_makes_a_copy(script):
    assert f"plainrl new {script.stem} my_idea.py" in importlib.import_module(script.stem).__doc__


def test_a_full_disk_leaves_no_half_of_a_copy(tmp_path, monkeypatch):
    def write_half(path, text, **_):
        path.write_bytes(text[: len(text) // 2].encode())
        raise OSError("disk full")

    monkeypatch.setattr("pathlib.Path.write_text", write_half)
    with pytest.raises(OSError, match="disk full"):
        new(NewArgs("pct_acktr", tmp_path / "my_idea.py"))
    assert not list(tmp_path.iterdir())
