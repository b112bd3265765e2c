"""The script from outside: its guarantees, its options, the bundled policies and wrong input."""

import json
import os
import tracemalloc

import numpy as np
import pytest
from launching import PCT, assert_same_run, call, latest, refusal, rows, succeed
from packing_helpers import DATA

import pct_acktr as pct
from common import machine
from common.checkpoint import load_checkpoint, save_checkpoint
from common.errors import UserError
from extras.pct.memory_estimate import simulator_bytes

SEQUENCES = DATA / "sequences_discrete.npz"
BUNDLED = PCT.parent / "pretrained" / "pct_discrete2.safetensors"


def test_a2c_resumes_exactly(tmp_path):
    settings = dict(preset="smoke", optimizer="a2c", total_timesteps=192, num_threads=1)
    pct.train(pct.Args(run_dir=tmp_path / "whole", **settings))
    for _ in range(3):
        pct.train(pct.Args(run_dir=tmp_path / "parts", resume=True, max_minutes=0, **settings))
    assert_same_run(tmp_path / "whole", tmp_path / "parts")


@pytest.mark.parametrize(
    "settings",
    [
        *({"scheme": scheme, "setting": 1} for scheme in ("ev", "cp", "ep", "fc")),
        {"domain": "continuous", "setting": 3, "scheme": "ev", "stability": "original", "bin": (2, 1, 1.5)},
        {"domain": "cargo", "stability": "support"},
        {"sequences": SEQUENCES, "setting": 3},
        {"num_envs": 1, "num_steps": 1, "leaf_holder": 1, "internal_holder": 0, "total_timesteps": 80},
        {"hints": False, "outlook": True, "shuffle": False, "num_blocks": 2, "ent_coef": 0.01, "gamma": 0.9},
    ],
)
def test_options_train_and_evaluate(settings, tmp_path):
    pct.train(pct.Args(preset="smoke", run_dir=tmp_path, **settings))
    assert rows(tmp_path)[3]["charts/greedy_utilisation"] > 0.02
    assert 0.02 < pct.evaluate(pct.EvalArgs(checkpoint=tmp_path, episodes=3))["score"] <= 1


def test_training_on_a_users_boxes_from_another_runs_weights(tmp_path):
    (tmp_path / "boxes.csv").write_text("length,width,height\n2.5,2,1.5\n")
    pct.train(pct.Args(preset="smoke", run_dir=tmp_path / "a"))
    task = dict(items=tmp_path / "boxes.csv", bin=(2.5, 2, 4), setting=1)
    pct.train(pct.Args(preset="smoke", run_dir=tmp_path / "b", load_model=tmp_path / "a", learning_rate=0, **task))
    assert rows(tmp_path / "b")[-1]["charts/utilisation"] == 0.75
    assert np.array_equal(*(latest(tmp_path / run)["params/critic.weight"] for run in "ab"))


@pytest.mark.parametrize(("setting", "least"), [(1, 0.77), (2, 0.89), (3, 0.77)])
def test_the_bundled_policies_on_the_fixed_sequences(setting, least):
    result = pct.evaluate(pct.EvalArgs(sequences=SEQUENCES, setting=setting))
    assert result["episodes"] == 500 and result["score"] > least


def test_the_published_method_is_bundled_with_the_paper_presets_settings():
    path = BUNDLED.with_stem("pct_discrete2_paper")
    saved = load_checkpoint(path, "pct").settings
    changed = {name for name, value in vars(pct.Args()).items() if saved.get(name, value) != value}
    assert changed == {"total_timesteps"}
    assert pct.evaluate(pct.EvalArgs(checkpoint=path, sequences=SEQUENCES))["score"] > 0.815


@pytest.mark.parametrize("task", [{"domain": "cargo"}, *({"domain": "continuous", "setting": n} for n in (1, 2, 3))])
def test_the_other_bundled_policies_beat_a_heuristic(task):
    trained, dbl = (
        pct.evaluate(pct.EvalArgs(policy=name, episodes=60, **task))["score"] for name in ("trained", "dbl")
    )
    assert trained > dbl


def test_the_ranking_pairs_the_policies_sequence_by_sequence(capfd):
    assert call(PCT, "eval", "--compare", "--episodes", 30) == 0
    result = json.loads(capfd.readouterr().out)
    ranking = {row["policy"]: row for row in result["ranking"]}
    assert [*ranking][0] == "trained" and [*ranking][-1] == "random" and len(ranking) == 9  # noqa: RUF015
    assert ranking["dbl"]["score"] == pct.evaluate(pct.EvalArgs(policy="dbl", episodes=30))["score"]
    assert ranking["dbl"]["difference"] == pytest.approx(ranking["dbl"]["score"] - result["score"])
    assert ranking["trained"]["difference_sem"] == 0 < ranking["trained"]["score_sem"]


def test_looking_ahead_helps():
    one, five = (pct.evaluate(pct.EvalArgs(setting=1, episodes=100, lookahead=k))["score"] for k in (1, 5))
    assert five > one + 0.02


def test_a_robot_gets_one_decision_at_a_time():
    packer = pct.Packer((0.3, 0.2, 0.25))
    first, second = (packer.place((0.2, 0.3, 0.1001), weight=weight) for weight in (0, 2.5))
    assert first == (0, 0, 0, 0.3, 0.2, 0.1001) and second.z == 0.1001
    assert packer.place((0.2, 0.3, 0.1001), weight=1) is None and packer.utilisation == pytest.approx(0.8008)
    with pytest.raises(UserError, match="decimals"):
        packer.place((0.1, 0.1, 0.00001), weight=1)
    packer.reset()
    assert packer.place((0.1, 0.1, 0.3)) is None and packer.place((0.1, 0.1, 0.3), upright=False).length == 0.3


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("--setting 4", "--setting"),
        ("--total-timesteps 100", "one iteration"),
        ("--bin 10 10 2.5", "--domain continuous"),
        ("--bin 10 0 10", "--bin"),
        ("--bin 1000 1000 1000 --max-side 5 --min-side 1", "limit"),
        ("--max-side 11", "--max-side"),
        ("--domain continuous --scheme fc", "--scheme fc"),
        ("--sequences nowhere.npz", "nowhere.npz"),
        ("--load-model nowhere", "no checkpoint"),
        ("--damping nan", "--damping"),
        ("--num-envs 60000 --num-steps 5000 --total-timesteps 1e12", "GiB"),
        ("--momentum 1", "--momentum"),
        ("--num-blocks 65", "--num-blocks"),
        ("eval --plan plan.csv", "--items"),
        ("eval --policy best", "--items"),
        ("eval --leaf-holder 5000", "--leaf-holder"),
        ("eval --picture a.jpg", ".png"),
        ("eval --leaf-holder 0", "--leaf-holder"),
        (f"eval --sequences {SEQUENCES} --bin 4 10 10 --setting 1", "can never fit"),
        (f"eval --sequences {SEQUENCES} --episodes 501", "only 500"),
        (f"eval --sequences {DATA / 'heuristics.json'}", "not a .npz"),
        (f"eval --sequences {DATA / 'kfac_mlp.npz'}", "`sizes`"),
        (f"eval --checkpoint {PCT.parent / 'pretrained' / 'ppo_trxl_tiles.safetensors'}", "ppo_trxl"),
    ],
)
def test_wrong_flags_are_named_before_anything_is_written(words, named, monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    assert named in refusal(capsys, PCT, *words.split()) and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "words",
    [
        "--bin 36 36 36 --min-side 1 --max-side 1 --num-envs 1024",
        "--bin 36 36 36 --min-side 1 --max-side 1 --num-envs 2048 --total-timesteps 102400",
        "eval --bin 36 36 36 --episodes 100000 --checkpoint {cubes}",
    ],
)
def test_bins_of_very_many_boxes_are_refused_for_their_memory(words, monkeypatch, capsys, tmp_path):
    cubes, checkpoint = tmp_path / "cubes.safetensors", load_checkpoint(BUNDLED, "pct")
    save_checkpoint(cubes, checkpoint._replace(settings=checkpoint.settings | {"min_side": 1, "max_side": 1}))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(machine, "free_memory", lambda: 16 * 2**30)
    message = refusal(capsys, PCT, *(word.format(cubes=cubes) for word in words.split()))
    assert "GiB" in message and "--bin" in message and list(tmp_path.iterdir()) == [cubes]


@pytest.mark.parametrize(("side", "steps"), [(16, 2), (6, 200)], ids=["boxes to come", "placed boxes"])
def test_the_simulators_memory_is_as_estimated(side, steps):
    cubes = dict(bin=(side,) * 3, min_side=1, max_side=1, leaf_holder=1, shuffle=False)
    args = pct.Args(**cubes, total_timesteps=64 * steps, num_steps=1, log_every=1, eval_every=0, eval_episodes=1)
    network = pct.make_network(args, pct.pick_device("cpu"))
    pct.make_envs(args).step(np.zeros(64, int))  # so that loading the compiled simulator is not measured
    tracemalloc.start()  # which sees numpy's arrays, and not torch's
    try:
        state = pct.make_train_state(args, network)
        for _ in range(steps):
            state.envs.step(np.zeros(64, int))
        snapshots = [state.save() for _ in range(2)]
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    estimate = simulator_bytes(args, *args.task.episode_size(args.task.held_out(1, seed=0)))
    assert snapshots[1]["envs/counts"][0, 0] == steps and 0.9 * peak < estimate < 2 * peak


@pytest.mark.parametrize("flag", ["--items", "--sequences"])
def test_an_edited_file_of_boxes_is_named_on_resuming_and_its_episodes_start_again(flag, tmp_path, capsys):
    path = tmp_path / ("boxes.csv" if flag == "--items" else "boxes.npz")

    def write_cubes(side, count):
        if flag == "--items":
            path.write_text(f"length,width,height\n{side},{side},{side}\n")
        else:
            np.savez(path, sizes=np.full((2, count, 3), side))

    launch = "--preset", "smoke", flag, path, "--bin", 6, 6, 6, "--run-dir", tmp_path / "run", "--resume"
    write_cubes(1, count=50)
    assert call(PCT, *launch, "--max-minutes", 0) == call(PCT, *launch, "--max-minutes", 0) == 0
    assert "not exact" not in capsys.readouterr().err
    write_cubes(6, count=2)
    assert call(PCT, *launch) == 0
    assert f"not exact: {path} has changed" in capsys.readouterr().err
    assert rows(tmp_path / "run")[2]["charts/episodic_length"] == 1 == rows(tmp_path / "run")[2]["charts/utilisation"]


@pytest.mark.parametrize(
    ("name", "bad"), [("pointer.weight", np.nan), ("critic.bias", np.nan), ("critic.bias", np.inf)]
)
def test_a_policy_that_is_not_finite_gets_no_score(name, bad, tmp_path, capsys):
    path, checkpoint = tmp_path / "broken.safetensors", load_checkpoint(BUNDLED, "pct")
    checkpoint.tensors[f"params/{name}"].flat[0] = bad
    save_checkpoint(path, checkpoint)
    assert "not finite" in refusal(capsys, PCT, "eval", "--checkpoint", path, "--episodes", 2)
    with pytest.raises(UserError, match="not finite"):
        pct.Packer((10, 10, 10), checkpoint=path)


def test_a_run_that_diverges_just_before_an_evaluation_gets_the_usual_advice(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(pct.KFAC, "step", lambda self, *_: self.layers["pointer"].weight.data.fill_(np.nan).numel())
    assert "lower learning rate" in refusal(capsys, PCT, "--preset", "smoke", "--eval-every", 1, "--run-dir", tmp_path)


def test_help_needs_no_writable_home(tmp_path):
    (tmp_path / "home").touch()  # a file in a folder's place stops even root
    nowhere = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(tmp_path / "home"))
    assert "--leaf-holder" in succeed(PCT, "--help", env=os.environ | nowhere)
