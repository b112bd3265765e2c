"""The script from outside: its guarantees, its options, the bundled policies and wrong input."""

import json
import signal
import sys

import numpy as np
import pytest
from launching import PCT, assert_same_run, latest, rows, succeed
from packing_helpers import DATA

import pct_acktr as pct
from common.errors import UserError

SEQUENCES = DATA / "sequences_discrete.npz"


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
        {"hints": False, "shuffle": False, "num_blocks": 2, "ent_coef": 0.01, "gamma": 0.9},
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


@pytest.mark.parametrize(("setting", "least"), [(1, 0.70), (2, 0.82), (3, 0.68)])
def test_the_bundled_policies_on_the_fixed_sequences(setting, least):
    result = pct.evaluate(pct.EvalArgs(sequences=SEQUENCES, setting=setting))
    assert result["episodes"] == 500 and result["score"] > least


@pytest.mark.parametrize("task", [{"domain": "cargo"}, *({"domain": "continuous", "setting": n} for n in (1, 2, 3))])
def test_the_other_bundled_policies_beat_a_heuristic(task):
    trained, dbl = (
        pct.evaluate(pct.EvalArgs(policy=name, episodes=60, **task))["score"] for name in ("trained", "dbl")
    )
    assert trained > dbl


def test_the_ranking_pairs_the_policies_sequence_by_sequence():
    result = json.loads(succeed(PCT, "eval", "--compare", "--episodes", 30))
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
        ("eval --plan plan.csv", "--items"),
        ("eval --picture a.jpg", ".png"),
        ("eval --leaf-holder 0", "--leaf-holder"),
        (f"eval --sequences {SEQUENCES} --bin 4 10 10 --setting 1", "can never fit"),
        (f"eval --sequences {SEQUENCES} --episodes 501", "only 500"),
        (f"eval --sequences {DATA / 'heuristics.json'}", "not a .npz"),
        (f"eval --sequences {DATA / 'kfac_mlp.npz'}", "`sizes`"),
        (f"eval --checkpoint {PCT.parent / 'pretrained' / 'ppo_trxl.safetensors'}", "ppo_trxl"),
    ],
)
def test_wrong_flags_are_named_before_anything_is_written(words, named, monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["pct_acktr.py", *words.split()])
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    with pytest.raises(SystemExit) as stopped:
        pct.main()
    assert stopped.value.code == 2 and named in capsys.readouterr().err and not list(tmp_path.iterdir())
