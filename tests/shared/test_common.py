"""The plumbing, under a method that only counts."""

import json
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import dataclass
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from launching import ROOT, contents, latest, loopback_only, rows
from safetensors.numpy import load_file, save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from common import checkpoint, cli
from common.checkpoint import Checkpoint, load_checkpoint, save_checkpoint
from common.cli import parse_train_args
from common.errors import UserError, require
from common.flags import RunArgs, Steps
from common.run import Run, compiling, tick, ticking


@pytest.fixture
def killable(monkeypatch):
    """Like a kill, an error then saves nothing."""
    monkeypatch.setattr(Run, "_save_after", lambda *_: None)


@cli.with_presets("counting", {"paper": {}, "cpu": {"size": 2, "budget": 3}}, may_change=["budget"])
@dataclass(frozen=True, kw_only=True)
class Args(RunArgs):
    size: int = 1
    budget: Steps = 6


def train(args, during=lambda iteration: None, scores=(1, 2, 9, 3, 4, 5, 6, 7), episodes=100, **options):
    def to_tensors(count):
        return {"params/count": np.array(count), "rest": np.zeros(3)}

    args = cli.with_saved_flags(args)
    with Run(args, args.budget, 10, to_tensors, **options) as run:
        count = int(run.saved["params/count"]) if run.saved else 0
        for iteration in run.iterations(count):
            during(iteration)
            tick(0.5)
            count += 1
            run.record(count, {"charts/episodic_return": scores[iteration], "charts/episodes": episodes})
    return run.summary


def crash_in(number):
    return lambda iteration: 1 / (iteration - number)


@given(arrays(st.sampled_from(["f4", "i4", "u1", "?"]), array_shapes(min_dims=0, min_side=0)))
def test_any_array_survives_a_checkpoint_even_transposed(tmp_path_factory, array):
    path = tmp_path_factory.mktemp("round") / "c.safetensors"
    save_checkpoint(path, Checkpoint("m", {"a": "é"}, {}, {"x": array.T}))
    loaded = load_checkpoint(path, "m")
    np.testing.assert_array_equal(loaded.tensors["x"], array.T, strict=True)
    assert loaded.settings == {"a": "é"}


@settings(max_examples=300)
@given(st.data())
def test_any_flipped_bit_or_cut_is_noticed(tmp_path_factory, data):
    path = tmp_path_factory.mktemp("flip") / "c.safetensors"
    save_checkpoint(path, Checkpoint("m", {"a": 1}, {}, {"x": np.arange(20, dtype=np.float32)}))
    content = bytearray(path.read_bytes())
    at, bit = data.draw(st.integers(0, len(content) - 1)), data.draw(st.integers(0, 7))
    content[at] ^= 1 << bit
    path.write_bytes(data.draw(st.sampled_from([content, content[:at]])))
    with pytest.raises(UserError):
        load_checkpoint(path, "m")


def test_foreign_and_future_checkpoints_are_named(tmp_path, monkeypatch):
    path = tmp_path / "c.safetensors"
    with pytest.raises(UserError, match="no checkpoint"):
        load_checkpoint(path, "m")
    save_file({"x": np.ones(1)}, path)
    with pytest.raises(UserError, match="not a PlainRL"):
        load_checkpoint(path, "m")
    save_checkpoint(path, Checkpoint("other", {}, {}, {}))
    with pytest.raises(UserError, match="method other"):
        load_checkpoint(path, "m")
    monkeypatch.setattr(checkpoint, "FORMAT_VERSION", 0)
    with pytest.raises(UserError, match="upgrade"):
        load_checkpoint(path, "other")


def test_a_failed_write_keeps_the_old_checkpoint(tmp_path, monkeypatch):
    path = tmp_path / "c.safetensors"
    save_checkpoint(path, Checkpoint("m", {}, {}, {"x": np.ones(1)}))
    before = contents(tmp_path)
    monkeypatch.setattr("os.fsync", mock.Mock(side_effect=OSError("disk full")))
    with pytest.raises(OSError, match="disk full"):
        save_checkpoint(path, Checkpoint("m", {}, {}, {"x": np.zeros(1)}))
    assert contents(tmp_path) == before


def test_a_flag_outranks_the_saved_run_which_outranks_the_preset(tmp_path):
    assert parse_train_args(Args, ["--size", "1", "--preset", "cpu"]) == Args(preset="cpu", size=1, budget=3)
    assert Args(preset="cpu").size == 2
    train(Args(preset="cpu", size=5, run_dir=tmp_path))
    resumed = parse_train_args(Args, ["--run-dir", str(tmp_path), "--resume", "--budget", "1e9"])
    assert (resumed.preset, resumed.size, resumed.budget) == ("cpu", 5, 10**9)
    assert train(Args(run_dir=tmp_path, resume=True, budget=5))["steps"] == 50
    assert cli.with_saved_flags(Args(run_dir=tmp_path, resume=True)).budget == 5


def test_after_a_crash_each_step_is_logged_once_in_both_logs(tmp_path, killable):
    with pytest.raises(ZeroDivisionError):
        train(Args(run_dir=tmp_path, checkpoint_every=3), crash_in(5))
    assert latest(tmp_path)["params/count"] == 3
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 6')
    train(Args(run_dir=tmp_path, resume=True))
    expected = list(zip(range(10, 61, 10), (1, 2, 9, 3, 4, 5), strict=True))
    assert [(row["step"], row["charts/episodic_return"]) for row in rows(tmp_path)] == expected
    board = EventAccumulator(str(tmp_path)).Reload()
    assert [(point.step, point.value) for point in board.Scalars("charts/episodic_return")] == expected


def test_a_signal_abandons_the_iteration_and_saves_the_one_before(tmp_path):
    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(SystemExit, match="130"):
        train(Args(run_dir=tmp_path), lambda iteration: iteration == 2 and signal.raise_signal(signal.SIGINT))
    assert latest(tmp_path)["params/count"] == len(rows(tmp_path)) == 2
    assert signal.getsignal(signal.SIGINT) is handler


def test_a_signal_takes_effect_within_a_long_iteration(tmp_path):
    done = []

    def work(iteration):
        for item in ticking(range(9)):
            done.append(item)
            if (iteration, item) == (1, 3):
                signal.raise_signal(signal.SIGINT)

    with pytest.raises(SystemExit, match="130"):
        train(Args(run_dir=tmp_path), work)
    assert len(done) == 9 + 4 and len(rows(tmp_path)) == 1
    assert list(ticking("ab")) == ["a", "b"]  # and the stopped run is forgotten


def test_compiling_counts_as_start_up_and_holds_a_signal_back_only_if_there_is_work_to_save(tmp_path, monkeypatch):
    clock = mock.Mock(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr("common.run.time", clock)
    before, held_back = signal.getsignal(signal.SIGINT), []

    def work(_):
        with compiling():
            clock.now += 100
            held_back.append(signal.getsignal(signal.SIGINT) is not before)
        clock.now += 1

    summary = train(Args(run_dir=tmp_path, budget=2), work)
    assert (summary["seconds"], summary["compile_seconds"], held_back) == (2, 200, [False, True])


def test_args_reads_no_file_and_checks_its_flags_together_once_the_saved_ones_are_known(tmp_path):
    @cli.with_presets("counting", {"paper": {}, "cpu": {"size": 2}}, may_change=["budget"])
    @dataclass(frozen=True, kw_only=True)
    class Checked(Args):
        size: int = 100

        def __post_init__(self):
            super().__post_init__()
            require(self.budget >= self.size, "--budget is below --size")

    train(Checked(preset="cpu", budget=2, run_dir=tmp_path))
    assert Checked(run_dir=tmp_path, resume=True).size == 100
    assert train(Checked(run_dir=tmp_path, resume=True, budget=3))["steps"] == 30
    with pytest.raises(UserError, match="below --size"):
        train(Checked(run_dir=tmp_path, resume=True, budget=1))
    with pytest.raises(UserError, match="below --size"):
        Checked(budget=3)


def test_a_subclass_of_args_keeps_the_presets():
    @dataclass(frozen=True, kw_only=True)
    class Mine(Args):
        bonus: float = 0.0

    assert Mine(preset="cpu", bonus=1.0).size == 2


def test_every_launch_with_a_time_limit_makes_progress(tmp_path):
    assert [train(Args(run_dir=tmp_path, resume=True, max_minutes=0))["steps"] for _ in range(2)] == [10, 20]


def test_best_kept_copies_and_score(tmp_path):
    summary = train(Args(run_dir=tmp_path, checkpoint_every=1, keep_every=4), episodes=50)
    assert summary["score"] == 4.5  # of the last 100 episodes
    assert load_file(tmp_path / "checkpoints" / "best.safetensors") == {"params/count": 4}  # the neighbours 9 and 3
    assert load_file(tmp_path / "checkpoints" / "step_40.safetensors").keys() == {"params/count", "rest"}


@pytest.mark.parametrize(("score_episodes", "count"), [(100, 6), (1, 3)], ids=["training", "evaluation"])
def test_a_folder_stands_for_its_last_weights_unless_evaluations_chose_a_best(tmp_path, score_episodes, count):
    train(Args(run_dir=tmp_path, checkpoint_every=1), score_episodes=score_episodes)
    assert load_checkpoint(tmp_path, "counting").tensors["params/count"] == count


def test_a_folder_in_use_or_of_another_kind_is_refused(tmp_path):
    def second_writer(_):
        with pytest.raises(UserError, match="in use"):
            train(Args(run_dir=tmp_path, resume=True))

    train(Args(run_dir=tmp_path, budget=1), second_writer)
    config = json.loads((tmp_path / "config.json").read_text())
    for text, named in [
        (json.dumps(config | {"method": "other"}), "method other"),
        ("[]", "damaged"),
        ("{", "damaged"),
    ]:
        (tmp_path / "config.json").write_text(text)
        with pytest.raises(UserError, match=named):
            train(Args(run_dir=tmp_path, resume=True))


def test_a_lost_checkpoint_does_not_restart_a_finished_run(tmp_path):
    train(Args(run_dir=tmp_path))
    (tmp_path / "checkpoints" / "latest.safetensors").unlink()
    before = contents(tmp_path)
    with pytest.raises(UserError, match="is missing"):
        train(Args(run_dir=tmp_path, resume=True))
    assert contents(tmp_path) == before


def test_a_kill_between_the_first_two_checkpoint_files_starts_again(tmp_path, killable):
    with pytest.raises(ZeroDivisionError):
        train(Args(run_dir=tmp_path, checkpoint_every=2), crash_in(2))
    (tmp_path / "checkpoints" / "latest.safetensors").unlink()
    assert train(Args(run_dir=tmp_path, resume=True))["steps"] == 10 * len(rows(tmp_path)) == 60


@pytest.mark.parametrize(("other", "named"), [(-1, "could not start"), (123, "processes differ")])
def test_processes_that_do_not_hold_the_same_run_are_refused(tmp_path, other, named):
    with pytest.raises(UserError, match=named):
        train(Args(run_dir=tmp_path), gather=lambda mine: [mine, other])


def test_a_signal_that_also_closes_the_output_pipe_still_saves(tmp_path, monkeypatch):
    broken = []

    def write(text):
        if broken:
            raise BrokenPipeError

    def press_ctrl_c(iteration):
        if iteration == 2:
            broken.append(signal.raise_signal(signal.SIGINT))

    monkeypatch.setattr(sys, "stderr", mock.Mock(write=write, encoding="utf-8", spec=["write", "flush", "encoding"]))
    with pytest.raises(SystemExit):
        train(Args(run_dir=tmp_path), press_ctrl_c)
    assert latest(tmp_path)["params/count"] == 2


def test_a_float_budget_from_python_becomes_an_int():
    assert repr(Args(budget=1e3).budget) == "1000"
    with pytest.raises(UserError, match="whole number"):
        Args(budget=1.5)


def test_track_mirrors_the_metrics_or_names_the_missing_package(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(UserError, match="pip install wandb"):
        train(Args(run_dir=tmp_path, track=True))
    monkeypatch.setitem(sys.modules, "wandb", wandb := mock.Mock(Error=LookupError))
    train(Args(run_dir=tmp_path, track=True, budget=2))
    assert [(call.args[0]["step"], call.kwargs) for call in wandb.init().log.call_args_list] == [(10, {}), (20, {})]
    wandb.init().define_metric.assert_called_with("*", step_metric="step")


def test_a_copied_folder_gets_its_own_wandb_run_and_a_moved_one_keeps_its(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", wandb := mock.Mock(Error=LookupError))
    wandb.setup().settings.run_id = None
    train(Args(run_dir=tmp_path / "first", track=True, budget=1))
    for folder in shutil.copytree(tmp_path / "first", tmp_path / "copy"), (tmp_path / "first").rename(tmp_path / "b"):
        train(Args(run_dir=folder, resume=True, budget=2))
    first, copied, moved = (call.kwargs["id"] for call in wandb.init.call_args_list)
    assert first == moved != copied


def test_a_missing_login_is_named_before_the_run_begins(tmp_path, monkeypatch):
    wandb = mock.Mock(Error=LookupError, **{"login.side_effect": LookupError("No API key configured.")})
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    wandb.setup().settings.mode = "online"
    with pytest.raises(UserError, match=r"No API key.*wandb login"):
        train(Args(run_dir=tmp_path / "run", track=True))
    assert not (tmp_path / "run").exists()


def test_a_resumed_run_is_one_wandb_run_in_the_users_project(tmp_path):
    code = (
        "import sys; from counting import Args, train; train(Args(run_dir=sys.argv[1], track=True, budget=1));"
        "train(Args(run_dir=sys.argv[1], resume=True, budget=2))"
    )
    environment = {f"WANDB_{kind}_DIR": str(tmp_path / kind) for kind in ("CACHE", "CONFIG", "DATA")}
    environment |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_PROJECT": "my-thesis"}
    environment |= {"PYTHONPATH": str(ROOT / "tests")}
    command = [*loopback_only(), sys.executable, "-c", code, tmp_path / "run"]
    subprocess.run(command, cwd=ROOT, env=os.environ | environment, check=True)
    run_id = json.loads((tmp_path / "run" / "config.json").read_text())["run_id"]
    logs = list((tmp_path / "run").glob("wandb/offline-run-*/*.wandb"))
    assert len(logs) == 2 and logs[0].name == logs[1].name and run_id in logs[0].name
    assert all(b"my-thesis" in log.read_bytes() for log in logs)


def test_tensorboard_has_the_settings_and_the_curve_names_its_environment(tmp_path, monkeypatch):
    @dataclass(frozen=True, kw_only=True)
    class WithEnvironment(Args):
        env_id: str = "Lander-v3"

    monkeypatch.setattr("common.run.save_curve", save_curve := mock.Mock())
    train(WithEnvironment(run_dir=tmp_path, size=7, budget=1))
    (event,) = EventAccumulator(str(tmp_path)).Reload().Tensors("settings/text_summary")
    assert {b"    size: 7", b'    env_id: "Lander-v3"'} <= set(event.tensor_proto.string_val[0].splitlines())
    assert "Lander-v3" in save_curve.call_args.args[2]


def test_common_imports_no_framework_and_the_launcher_finds_the_script(tmp_path):
    code = (
        "import sys; sys.path.append('tests'); from counting import Args, train; train(Args(run_dir=sys.argv[1]));"
        "assert not {'jax', 'torch'} & {*sys.modules};"
        "import plainrl; sys.argv[1:] = ['eval', '--help']; plainrl.ppo_trxl_jax()"
    )
    assert "--episodes" in subprocess.check_output([sys.executable, "-c", code, tmp_path], cwd=ROOT, text=True)
