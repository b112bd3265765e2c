"""The script from outside, without Ray: its options, the user's own instance, the bundled policy and wrong input."""

import json
import os
import shutil
import signal
import sys

import numpy as np
import pytest
from launching import MAPF, assert_same_run, call, contents, latest, rows
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import mapf_ppo_ray as mapf
from common import machine
from common.checkpoint import load_checkpoint, save_checkpoint
from extras.mapf import memory_estimate
from extras.mapf.planner import jobs

BUNDLED = mapf.EvalArgs().bundled_policy


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Runs the command line in an empty folder, where Ray cannot be imported. Gives the status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "ray", None)
    return lambda words: (call(MAPF, *words.split()), *capsys.readouterr())


def write_instance(folder, grid, *agents):
    (folder / "m.map").write_text("\n".join([f"type octile\nheight {len(grid)}\nwidth {len(grid[0])}\nmap", *grid]))
    (folder / "s.scen").write_text(
        "version 1\n" + "".join(f"0 m.map {len(grid[0])} {len(grid)} {a} 0\n" for a in agents)
    )


def test_a_users_floor_is_trained_on_and_its_policy_loads_without_the_file(command, tmp_path):
    grid = ["....@....", "..@......"]
    write_instance(tmp_path, grid, "0 0 8 1")
    train = "--preset smoke --num-workers 0 --num-threads 1 --run-dir run --maps"
    assert "m.map has only 16 free cells" in command(f"{train} m.map --num-agents 17")[2]
    assert "no file at other.map" in command(f"{train} maze other.map")[2] and not (tmp_path / "run").exists()
    assert command(f"{train} m.map")[0] == 0
    walls = latest(tmp_path / "run")["tasks/0/walls"][0].reshape(10, 17)[4:-4, 4:-4]
    assert walls.tolist() == [[cell == "@" for cell in row] for row in grid]
    mixture = mapf.Args(maps=("m.map", "corridor")).generator
    assert {mixture.draw(np.random.default_rng(seed)).walls.shape == (2, 9) for seed in range(9)} == {True, False}

    (tmp_path / "m.map").unlink()
    assert command("eval --checkpoint run --maps maze --episodes 1 --max-steps 2")[0] == 0
    assert "no file at m.map" in command("eval --checkpoint run")[2]


@pytest.mark.parametrize(
    "flags",
    [
        "--svo fixed --svo-level 0 --no-hints --view 11",
        "--svo random --svo-hold 3 --network small --view 3",
        "--svo none --maps warehouse --warehouse-blocks 1 2",
        "--num-agents 1 --num-envs 1 --envs-per-task 1 --num-steps 1 --num-minibatches 1 --total-timesteps 4",
    ],
)
def test_options_train_and_evaluate(flags, command, tmp_path):
    assert command(f"--preset smoke --num-workers 0 --run-dir run {flags}")[0] == 0 and len(rows(tmp_path / "run")) == 4
    status, out, _ = command("eval --checkpoint run --episodes 3 --max-steps 5 --no-sample")
    assert status == 0 and json.loads(out)["episodes"] == 3
    board = EventAccumulator(str(tmp_path / "run")).Reload()
    assert sum(board.Histograms("histograms/svo")[-1].histogram_value.bucket) == pytest.approx(1)


def test_a_stop_in_the_middle_of_an_update_loses_only_that_iteration(tmp_path, monkeypatch):
    settings, calls, loss = dict(preset="smoke", num_workers=0, num_threads=1, checkpoint_every=9), [], mapf.smp3o_loss
    mapf.train(mapf.Args(run_dir=tmp_path / "a", **settings))

    def interrupted(*inputs):
        calls.append(len(calls) == 9 and signal.raise_signal(signal.SIGINT))
        return loss(*inputs)

    monkeypatch.setattr(mapf, "smp3o_loss", interrupted)
    with pytest.raises(SystemExit, match="130"):
        mapf.train(mapf.Args(run_dir=tmp_path / "b", **settings))
    assert len(rows(tmp_path / "b")) == 2
    mapf.train(mapf.Args(run_dir=tmp_path / "b", resume=True))
    assert_same_run(tmp_path / "a", tmp_path / "b")
    mapf.train(mapf.Args(run_dir=tmp_path / "c", seed=1, load_model=tmp_path / "a", learning_rate=0, **settings))
    assert np.array_equal(*(latest(tmp_path / run)["params/heads.weight"] for run in "ac"))


@pytest.mark.parametrize("flags", ["", "--shield --plan-format by-agent", "--policy pibt"])
def test_an_instance_is_solved_drawn_and_validated(flags, command, tmp_path):
    write_instance(tmp_path, ["......", ".@@...", "......"], "0 0 5 0", "5 0 0 0", "3 1 0 2", "0 1 4 2")
    status, out, _ = command(f"eval --map m.map --scen s.scen --num-agents 3 --plan p.txt --video p.gif {flags}")
    result = json.loads(out)
    assert status == 0 and result["solved"] and result["score"] == 1 and Image.open(tmp_path / "p.gif").n_frames > 5
    assert result["makespan"] > result["makespan_lower_bound"] == 5
    assert result["sum_of_costs"] > result["sum_of_costs_lower_bound"] == 14
    status, out, _ = command("eval --map m.map --scen s.scen --num-agents 3 --validate p.txt")
    assert status == 0 and json.loads(out).items() <= result.items()


PLANS = {
    "by-step": "0:(0,0),(0,1),(0,2),\n1:(0,0),(1,1),(1,2),\n2:(0,0),(1,1),(2,2),\n",
    "by-agent": "Agent 0: (0,0)->\nAgent 1: (1,0)->(1,1)->\nAgent 2: (2,0)->(2,1)->(2,2)->\n",
    "lacam": "agents=3\nsolution=\n0:(0,0),(0,1),(0,2),\n1:(0,0),(1,1),(1,2),\n2:(0,0),(1,1),(2,2),\n",
}


@pytest.mark.parametrize("layout", PLANS)
def test_a_plan_that_is_cut_off_anywhere_is_not_a_solution(layout, command, tmp_path):
    write_instance(tmp_path, ["..."] * 3, "0 0 0 0", "0 1 1 1", "0 2 2 2")
    text, plan = PLANS[layout], tmp_path / "p.txt"
    args = mapf.EvalArgs(map=tmp_path / "m.map", scen=tmp_path / "s.scen", validate=plan)
    for end in range(text.index("(") + 1, text.rindex(")") + 2):
        plan.write_text(text[:end])
        result = jobs.run_evaluation(args, None, None, None)
        assert result["solved"] == result["score"] == (end > text.rindex(")")), text[:end]
    plan.write_text(text[: text.index(")") + 1])  # a whole plan for agent 0, which starts on its goal
    words = "eval --map m.map --scen s.scen --validate p.txt"
    status, out, err = command(words)
    assert (status, json.loads(out)["score"]) == (3, 0) and "--num-agents 1" in err
    assert [command(f"{words} --num-agents {count}")[0] for count in (1, 2)] == [0, 3]
    plan.write_text(text.replace("(1,1)", "(1,", 1))  # damaged, not cut off
    assert command(words)[0] == 2


def test_no_output_replaces_an_input_a_runs_file_or_a_read_only_file(command, tmp_path):
    write_instance(tmp_path, ["..."], "0 0 2 0")
    assert command("--preset smoke --network small --total-timesteps 48 --num-workers 0 --run-dir run")[0] == 0
    for name in ("my.safetensors", "weights"):
        shutil.copy(BUNDLED, name)
    (tmp_path / "set.jsonl").write_text(json.dumps(dict(grid=[".."], starts=[[0, 0]], goals=[[0, 1]])))
    (tmp_path / "map.gif").hardlink_to(tmp_path / "m.map")
    (tmp_path / "locked.gif").touch(0o444)
    before = contents(tmp_path)
    for flags in (
        "--checkpoint my.safetensors --plan my.safetensors",
        "--checkpoint weights --plan weights",
        "--checkpoint run --plan run/checkpoints/latest.safetensors",
        "--plan run/metrics.jsonl",
        "--instances set.jsonl --plan set.jsonl",
        "--map m.map --video map.gif",
        "--plan both.gif --video both.gif",
        "--plan locked.gif",
        "--video locked.gif",
    ):
        status, _, err = command(f"eval --episodes 1 --max-steps 2 {flags}")
        assert status == 2 and "choose another name" in err and contents(tmp_path) == before, flags


@pytest.mark.parametrize("weight", [np.nan, np.inf, 3e38])
def test_weights_that_give_nan_are_never_scored(weight, command, tmp_path):
    checkpoint = load_checkpoint(BUNDLED, "mapf")
    checkpoint.tensors["params/backbone.merge.weight"] = np.full_like(
        checkpoint.tensors["params/backbone.merge.weight"], weight
    )
    save_checkpoint(tmp_path / "ruined.safetensors", checkpoint)
    status, out, err = command("eval --checkpoint ruined.safetensors --episodes 2 --max-steps 3 --plan p.txt")
    assert (status, out) == (2, "") and "finite" in err and not (tmp_path / "p.txt").exists()


def test_an_error_in_a_rollout_keeps_its_traceback_and_the_last_iteration(tmp_path, monkeypatch):
    settings = dict(preset="smoke", network="small", num_workers=0, num_threads=1, checkpoint_every=9)
    mapf.train(mapf.Args(run_dir=tmp_path / "a", **settings))
    rewards, countdown = mapf.shared_rewards, iter(range(60, -1, -1))  # an iteration has 24 calls
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(mapf, "shared_rewards", lambda *inputs: (1 / next(countdown), rewards(*inputs))[1])
        mapf.train(mapf.Args(run_dir=tmp_path / "b", **settings))
    assert load_checkpoint(tmp_path / "b" / "checkpoints" / "latest.safetensors", "mapf").progress["iteration"] == 2
    mapf.train(mapf.Args(run_dir=tmp_path / "b", resume=True))
    assert_same_run(tmp_path / "a", tmp_path / "b")


def test_the_memory_estimate_counts_the_networks_activations(command, monkeypatch):
    monkeypatch.setattr(machine, "free_memory", lambda: 8 * 2**30)
    fitting = mapf.Args(view=31, width=512, num_agents=1, num_envs=2)
    memory_estimate.estimate(fitting, mapf.ActorCritic).require_free(local_workers=0)
    status, _, err = command("--view 31 --width 1024 --num-workers 0")  # the weights and rollouts need 3 GiB
    assert status == 2 and "GiB" in err and "--view" in err


def test_an_unsolved_instance_still_gives_its_figures_and_plan(command, tmp_path):
    write_instance(tmp_path, ["..."], "0 0 2 0", "2 0 0 0")
    status, out, err = command("eval --map m.map --scen s.scen --max-steps 7 --plan p.txt")
    assert (status, json.loads(out)["solved"], json.loads(out)["valid"]) == (3, False, True) and "Unsolved" in err
    assert (tmp_path / "p.txt").read_text().startswith("0:(0,0),(2,0),\n1:") and json.loads(out)["makespan"] == 7
    (tmp_path / "p.txt").write_text("0:(0,0),(2,0),\n1:(1,0),(1,0),\n2:(2,0),(0,0),\n")
    status, out, _ = command("eval --map m.map --scen s.scen --validate p.txt")
    assert status == 3 and "at time 1 agents 0 and 1 share" in json.loads(out)["fault"]
    os.mkfifo("pipe")
    assert [command(f"eval --map m.map --scen s.scen --plan {name}")[0] for name in ("s.scen", "pipe")] == [2, 2]
    (tmp_path / "link").symlink_to("p.txt")
    command("eval --map m.map --scen s.scen --num-agents 1 --policy pibt --plan link")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "p.txt").read_text() == "0:(0,0),\n1:(1,0),\n2:(2,0),\n"


@pytest.mark.parametrize(
    "flags", ["--max-steps 7", "--search", "--search --num-agents 1 --max-steps 1 --time-limit 0.01"]
)
@pytest.mark.parametrize("source", ["--map m.map --scen s.scen", "--instances set.jsonl"])
def test_an_unsolved_attempt_replaces_no_plan(source, flags, command, tmp_path):
    write_instance(tmp_path, ["..."], "0 0 2 0", "2 0 0 0")
    ends, plan = [[0, 0], [0, 2]], tmp_path / "p.txt"
    (tmp_path / "set.jsonl").write_text(json.dumps(dict(grid=["..."], starts=ends, goals=ends[::-1])))

    def is_written(flags):
        return json.loads(command(f"eval {source} --plan p.txt {flags}")[1])["plan_written"]

    plan.touch()
    assert is_written(flags) and plan.read_text().startswith("0:(0,0),")
    assert is_written("--search --num-agents 1") and not is_written(flags)
    assert plan.read_text() == "0:(0,0),\n1:(1,0),\n2:(2,0),\n"


@pytest.mark.parametrize("job", ["--policy pibt", "--search", "--validate p.txt"])
def test_a_scenario_for_another_map_is_refused_unless_that_was_renamed(job, command, tmp_path):
    write_instance(tmp_path, [".."], "0 0 1 0")
    (tmp_path / "m.map").rename("room.map")
    (tmp_path / "p.txt").write_text("0:(0,0),\n1:(1,0),\n")
    status, out, err = command(f"eval --map room.map --scen s.scen {job}")
    assert (status, out) == (2, "") and "line 2: it is for the map m.map, not room.map" in err
    status, out, err = command(f"eval --map room.map --scen s.scen {job} --renamed-map")
    assert (status, json.loads(out)["sum_of_costs"], err) == (0, 1, "")


def test_a_fixed_set_is_scored_and_exits_with_zero(command, tmp_path):
    ends = [[0, 0], [0, 2]]
    lines = [dict(grid=grid, starts=ends, goals=ends[::-1]) for grid in (["..."], ["...", "..."])]
    lines.append(dict(grid=["..."], starts=ends, goals=ends))
    (tmp_path / "set.jsonl").write_text("\n".join(map(json.dumps, lines)))
    status, out, _ = command("eval --instances set.jsonl --num-agents 2 --max-steps 128")
    assert status == 0 and [json.loads(out)[name] for name in ("score", "score_sem")] == pytest.approx([2 / 3, 1 / 3])


def test_the_bundled_policy_beats_the_baselines():
    def score(**flags):
        task = dict(maps=("maze",), sides=(18, 18), num_agents=24, episodes=40, max_steps=128)
        return mapf.evaluate(mapf.EvalArgs(**task | flags))["score"]

    assert score() > score(policy="pibt") > score(policy="random") == 0
    lifelong = dict(lifelong=True, episodes=5)
    assert score(**lifelong, shield=True) > score(**lifelong, policy="greedy") > 0


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("--view 4", "--view"),
        ("--update-epochs 1e9", "--update-epochs"),
        ("--maps cave", "--maps"),
        ("--sides 30 10", "--sides"),
        ("--density 0 1", "--density"),
        ("--num-agents 0", "agents"),
        ("--num-agents 200 --sides 10 12", "seldom fit"),
        ("--num-envs 15 --envs-per-task 2", "--envs-per-task"),
        ("--num-minibatches 7", "--num-minibatches"),
        ("--num-heads 7", "--num-heads"),
        ("--total-timesteps 100", "one iteration"),
        ("--learning-rate nan", "--learning-rate"),
        ("--num-envs 100000 --num-steps 100000 --total-timesteps 1e12", "GiB"),
        ("--num-workers 0 --load-model nowhere", "no checkpoint"),
        (f"--num-workers 0 --load-model {BUNDLED} --view 7", "--view is 7, but --load-model"),
        ("--preset smoke", "pip install ray"),
        ("eval --scen s.scen", "--map"),
        ("eval --map nowhere.map", "nowhere.map"),
        ("eval --num-agents 10001", "--num-agents"),
        ("eval --num-agents 5000", "seldom fit"),
        ("eval --plan nowhere/plan.txt", "--plan"),
        ("eval --video a.mp4", ".gif"),
        (f"eval --checkpoint {MAPF.parent / 'pretrained' / 'pct_cargo.safetensors'}", "pct"),
    ],
)
def test_wrong_flags_are_named_before_anything_is_written(words, named, command, tmp_path):
    status, _, err = command(words)
    assert status == 2 and named in err and not list(tmp_path.iterdir())


@pytest.mark.parametrize(("lifelong", "name"), [(False, "mapf_knots"), (True, "mapf_swaps")])
def test_each_kind_of_task_gets_its_bundled_policy_on_the_cpu_presets_maps(lifelong, name):
    task = dict(episodes=3, max_steps=30, lifelong=lifelong)
    maps = dict(num_agents=24, maps=("random", "maze"), sides=(10, 18), density=(0.1, 0.35))
    default = mapf.evaluate(mapf.EvalArgs(**task))
    named = mapf.evaluate(mapf.EvalArgs(checkpoint=f"pretrained/{name}.safetensors", **task, **maps))
    assert (default["score"], default["collisions"]) == (named["score"], named["collisions"])
