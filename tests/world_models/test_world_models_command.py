"""The whole pipeline in both real games: its three guarantees, its stages and its refusals."""

import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from launching import (
    WORLD,
    assert_all_end,
    assert_same_run,
    latest,
    loopback_only,
    refusal,
    rows,
    running,
    wait_for_rows,
)
from numpy.testing import assert_array_equal
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from world_agents import load_agent

import es_world_models_mpi as wm
from common.checkpoint import load_checkpoint, save_checkpoint
from common.cli import parse_train_args
from common.errors import UserError
from common.mpi_tools import RankPool
from common.torch_tools import snapshot
from envs.pixels import car as cars
from envs.pixels import games
from extras.world_models import episodes
from extras.world_models.agent_parts import PARTS, digest_of, mark_finished
from extras.world_models.testing import Scores

CAR = dict(population=5, episode_seeds="own", round_generations=2, round_episodes=2, round_updates=2, components=3)
DOOM = dict(env_id="doom", optimizer="pepg", max_steps=400, generations=12, eval_every=6, dream_end="sample")


def train(run_dir, **flags):
    fixed = dict(preset="smoke", num_workers=1, num_threads=1, test_episodes=0)
    return wm.train(wm.Args(**{**fixed, **flags}, run_dir=run_dir))


def as_words(run_dir, **flags):
    flags = dict(preset="smoke", num_threads=1, test_episodes=0, run_dir=run_dir) | flags
    return [f"--{name}={value}" for name, value in flags.items()]


def evaluate(**flags):
    return wm.evaluate(wm.EvalArgs(**{"num_workers": 1, "episodes": 2, **flags}))


def column(run_dir, tag):
    return [row[tag] for row in rows(run_dir) if tag in row]


@pytest.fixture(scope="module")
def car(tmp_path_factory):
    folder = tmp_path_factory.mktemp("car")
    train(folder, **CAR, test_episodes=2)
    return folder


@pytest.fixture(scope="module")
def doom(tmp_path_factory):
    folder = tmp_path_factory.mktemp("doom")
    train(folder, **DOOM)
    return folder


def test_a_run_shows_its_work(car, doom):
    board = EventAccumulator(str(car)).Reload()
    assert board.Images("reconstructions")[0].height == 128
    assert {"held_out/reconstruction", "held_out/latent", "held_out/reward"} <= set(board.Tags()["scalars"])
    assert len(column(doom, "eval/dream_return")) == len(column(doom, "eval/game_return")) == 3
    assert column(car, "charts/generation") == [1, 2, 3] and len(column(car, "collect/return")) == 3
    with Image.open(car / "test.gif") as video:
        assert video.size == (320 + 2 * 240, 240) and video.n_frames == 12
    tested = json.loads((car / "test.json").read_text())["result"]
    assert evaluate(checkpoint=car)["score"] == tested["score"]
    assert evaluate(checkpoint=car, policy="random")["score"] == tested["random_score"]


def test_recorded_episodes_replay_in_the_game(doom):
    store, deaths = episodes.EpisodeStore(doom / "episodes"), 0
    with games.make_game("doom", action_repeat=4) as game:
        for number in range(5):
            recorded = store.read("frames", number, "doom 0 4 sticky")
            first = game.reset(wm.episode_seeds(0, "collect", 1, number)[0], max_steps=400)
            frames, rewards, terminated, truncated = zip(*map(game.step, recorded["action"]), strict=True)
            assert_array_equal(recorded["frames"], [first, *frames])
            assert_array_equal([recorded["reward"], recorded["terminated"]], [rewards, terminated])
            assert terminated[-1] or truncated[-1]
            deaths += terminated[-1]
    assert deaths


def test_stopping_after_every_iteration_gives_the_same_run(car, tmp_path):
    for done in range(len(rows(car))):
        train(tmp_path, **CAR, resume=True, max_minutes=0)
        assert len(rows(tmp_path)) == done + 1
    assert_same_run(car, tmp_path)


def test_a_stop_in_the_middle_of_vision_keeps_adams_moments(tmp_path):
    train(tmp_path / "whole", vision_epochs=2, generations=1)
    for minutes in (0, 0, 0, None):  # two iterations collect
        train(tmp_path, vision_epochs=2, generations=1, resume=True, max_minutes=minutes)
    assert_same_run(tmp_path / "whole", tmp_path)


def test_another_seed_gives_another_run(car, tmp_path):
    train(tmp_path, **CAR, seed=1)
    assert column(tmp_path, "collect/return") != column(car, "collect/return")
    assert not np.array_equal(latest(tmp_path)["es/mean"], latest(car)["es/mean"])


def test_three_ranks_of_the_users_own_mpiexec_give_the_same_run(car, tmp_path):
    # The plain launcher listens on every interface, so it is used only where there is none but loopback.
    launcher = Path(sysconfig.get_path("scripts"), "mpiexec" if loopback_only() else "mpiexec.gforker")
    command = [*loopback_only(), launcher, "-n", "3", sys.executable, WORLD, *as_words(tmp_path, **CAR)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900, env=os.environ | {"UCX_TLS": "self,sm"})
    assert done.returncode == 0 and "3 rank(s) play" in done.stderr, done.stderr
    assert_same_run(car, tmp_path)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_job_leaves_no_rank_or_engine_and_resumes_to_the_same_run(doom, tmp_path, number):
    endless = DOOM | {"generations": 10_000, "eval_every": 6}
    with running(WORLD, *as_words(tmp_path, **endless, num_workers=2)) as process:
        wait_for_rows(process, tmp_path, 3 if number == signal.SIGKILL else 7)
        family = psutil.Process(process.pid).children(recursive=True)
        assert sum(member.name() == "vizdoom" for member in family) == 2
        process.send_signal(number)
        assert process.wait() == (-9 if number == signal.SIGKILL else 128 + number)
        assert_all_end(family)
    generations = max(len(column(tmp_path, "charts/generation")) // 6 * 6 + 6, 12)  # however far it has come
    whole = shutil.copytree(doom, tmp_path / "whole")
    for folder in (tmp_path, whole):
        train(folder, **DOOM | {"generations": generations}, resume=True)
    assert_same_run(whole, tmp_path)


def test_stages_run_alone_and_survive_damaged_episode_files(tmp_path):
    whole, staged, flags = tmp_path / "whole", tmp_path / "staged", dict(collect_policy="scripted", collect_noise=0.5)
    train(whole, **flags)
    with pytest.raises(UserError, match="--stage memory is not due: run --stage collect"):
        train(staged, **flags, stage="memory")
    train(staged, **flags, stage="collect", resume=True)
    for kind, stages in (("frames", ["vision", "vision", "encode"]), ("latents", ["memory", "evolve"])):
        path, before = staged / "episodes" / kind / "0000003.safetensors", rows(staged)
        path.write_bytes(path.read_bytes()[:-1] + b"?")
        with pytest.raises(UserError, match=f"{path} is damaged.*delete it"):
            train(staged, **flags, resume=True)
        assert rows(staged) == before
        path.unlink()
        for stage in stages:
            train(staged, **flags, stage=stage, resume=True)
    assert_same_run(whole, staged)
    assert not (staged / "test.json").exists()
    assert train(staged, **flags, stage="test", resume=True, test_episodes=1)["test"]["episodes"] == 1


def test_a_test_keeps_its_finished_episodes(car, tmp_path):
    folder = shutil.copytree(car, tmp_path / "run")
    saved = json.loads((folder / "test.json").read_text())
    Scores(folder / "test.json", saved["policy"]).save([1000.0, 2000.0])
    assert train(folder, **CAR, resume=True, test_episodes=3)["test"]["score"] > 900
    Scores(folder / "test.json", "another").save([1000.0, 2000.0])
    assert train(folder, **CAR, resume=True, test_episodes=2)["test"] == saved["result"]


@pytest.mark.parametrize(
    "flags",
    [
        dict(vision="vae-gan", optimizer="ga", population=11, episode_seeds="shared", controller="z-hidden"),
        dict(vision="patch-vae", optimizer="ses", population=10, train_in="dream", controller="zc", anneal=True),
        dict(vision="split-vae", bright_weight=1.0, train_in="dream", dream_steps=8, select_in_game=True),
        dict(memory_updates=0, optimizer="oes", controller="z", random_start=True, patience=8, sample_latent=False),
    ],
)
def test_variants_train_and_load(tmp_path, flags):
    train(tmp_path, **flags, generations=2)
    assert load_agent(tmp_path).controller.weights.any()
    assert bool(column(tmp_path, "losses/memory")) == ("memory_updates" not in flags)


def test_fitness_cap_and_falling_back(car, tmp_path, monkeypatch):
    scores, caps, centres = iter([5.0, 9.0, 7.0]), [], []

    def play(_, function, seeds, task_size, candidates, max_steps, **__):
        caps.append(max_steps)
        if len(candidates) == 1:
            centres.append(candidates[0])
            return {"return": np.full(2, next(scores))}
        returns = np.array([[1.0, 9], [4, 3], [np.nan, 8], [0, 2]])
        return {"return": returns, "length": np.full((4, 2), 10.0 * len(centres) + 10)}

    monkeypatch.setattr(RankPool, "map", play)
    train(
        tmp_path, load_memory=car, optimizer="oes", episodes_per_candidate=2, fitness="min", cap_time=True, eval_every=1
    )
    assert column(tmp_path, "charts/fitness") == [(1 + 3 + 0) / 3] * 3
    assert caps == [48, 48, 20, 48, 40, 48] and latest(tmp_path)["step_cap"] == 48  # evaluations are never capped
    assert column(tmp_path, "eval/best_return") == [5, 9, 9] and not np.allclose(centres[1], centres[2])
    for kept in (load_agent(tmp_path).controller.weights, latest(tmp_path)["es/mean"]):
        assert_array_equal(kept, centres[1].astype(np.float32))


def test_a_record_in_an_earlier_dream_does_not_stand(tmp_path, monkeypatch):
    scores, play = iter([9.0, 5.0, 4.0, 3.0]), RankPool.map

    def scored(ranks, function, seeds, task_size, candidates=None, **options):
        if function is wm.dream_returns and len(candidates) == 1:
            return {"return": np.full(2, next(scores))}
        return play(ranks, function, seeds, task_size, candidates, **options)

    monkeypatch.setattr(RankPool, "map", scored)
    train(
        tmp_path, train_in="dream", generations=4, eval_every=1, round_generations=2, round_episodes=1, round_updates=1
    )
    assert column(tmp_path, "eval/best_return") == [9, 9, 4, 4]


def test_elites_of_an_earlier_dream_are_replaced(tmp_path, monkeypatch):
    scores, play = iter([9.0, 5.0, 4.0, 3.0]), RankPool.map

    def scored(ranks, function, seeds, task_size, candidates=None, **options):
        if function is wm.dream_returns and len(candidates) > 1:
            return {"return": np.full(seeds.shape, next(scores)), "length": np.ones(seeds.shape)}
        return play(ranks, function, seeds, task_size, candidates, **options)

    monkeypatch.setattr(RankPool, "map", scored)
    rounds = dict(generations=4, round_generations=2, round_episodes=1, round_updates=1)
    train(tmp_path, train_in="dream", optimizer="ga", population=10, weight_decay=0.0, **rounds)
    assert latest(tmp_path)["es/elite_fitness"].tolist() == [4]  # the best of the second round


def test_another_runs_parts_are_reused_only_if_they_fit(car, doom, tmp_path):
    train(tmp_path / "new", load_vision=car, memory_updates=0, generations=1)
    new, old = load_agent(tmp_path / "new"), load_agent(car)
    assert new.digests[0].equal(old.digests[0]) and not new.digests[1].equal(old.digests[1])
    assert not column(tmp_path / "new", "losses/vision")
    train(tmp_path / "other", seed=1, generations=1)
    train(tmp_path / "begun", stage="collect")
    for flags, words in [
        (dict(load_vision=tmp_path / "other", load_memory=car), "the memory in .* was made for another"),
        (dict(load_memory=car, action_repeat=2), "--action-repeat is 2, but --load-memory .* has 4"),
        (dict(load_vision=doom, env_id="carracing"), "--env-id is carracing, but --load-vision .* has doom"),
        (dict(load_vision=car, latent_size=5), "--latent-size is 5, but --load-vision .* has 4"),
        (dict(load_memory=car, done_coef=0), "other sizes: give the .*--done-coef"),
        (dict(load_model=car, load_memory=car), "brings its own V and M"),
        (dict(load_vision=tmp_path / "begun"), "unfinished"),
    ]:
        with pytest.raises(UserError, match=words):
            train(tmp_path / "refused", **flags)
    assert not (tmp_path / "refused").exists()
    with pytest.raises(UserError, match="belongs to another run"):
        episodes.EpisodeStore(car / "episodes").read("latents", 0, f"carracing 1 4 network {digest_of(new, 'vision')}")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (dict(optimizer="ga", population=8), "too small for --optimizer ga: give at least 10"),
        (dict(optimizer="ses", population=8), "too small for --optimizer ses"),
        (dict(optimizer="pepg", population=7), "odd, and --optimizer pepg mirrors its noise: give 8"),
        (dict(population=7), "--episode-seeds shared"),
        (dict(optimizer="adam"), "unknown --optimizer adam: choose from cma, ga"),
        (dict(env_id="pong"), "unknown --env-id pong"),
        (dict(train_in="dream", reward_coef=0.0), "--reward-coef 1"),
        (dict(env_id="doom", memory_updates=0), "untrained M cannot dream"),
        (dict(temperature=float("nan")), "--temperature must be between"),
        (dict(generations=10**7), "--generations must be between 1 and 1000000"),
        (dict(held_out_episodes=5), "--held-out-episodes must be below"),
        (dict(memory_width=4096, memory_batch=100_000, max_steps=1000), "GiB of memory"),
    ],
)
def test_wrong_flags_are_refused_before_any_work(tmp_path, flags, words):
    with pytest.raises(UserError, match=words):
        train(tmp_path / "run", **flags)
    assert not (tmp_path / "run").exists()


def test_a_full_disk_and_a_missing_package_are_named(tmp_path, monkeypatch):
    monkeypatch.setattr(episodes.shutil, "disk_usage", lambda _: SimpleNamespace(free=100 * 2**30))
    with pytest.raises(UserError, match=r"10,000 episodes .* about 115\.7 GiB.* lower --collect-episodes"):
        train(tmp_path, collect_episodes=10_000, max_steps=1000, action_repeat=1, latent_size=32)
    monkeypatch.setattr(games, "find_spec", lambda name: name != "vizdoom")
    with pytest.raises(UserError, match="pip install vizdoom"):
        train(tmp_path, env_id="doom")


def test_each_game_has_its_presets_on_the_command_line(doom):
    def parse(line):
        return parse_train_args(wm.Args, line.split())

    assert (parse("").latent_size, parse("--env-id doom").latent_size) == (32, 64)
    chosen = parse("--latent-size 32 --env-id doom --preset cpu --temperature 2")
    assert chosen == wm.Args(preset="cpu", env_id="doom", latent_size=32, temperature=2.0)
    resumed = parse(f"--run-dir {doom} --resume")
    assert (resumed.env_id, resumed.latent_size, resumed.optimizer) == ("doom", 4, "pepg")


def test_eval_refuses_what_does_not_fit(car, tmp_path):
    for flags, words in [
        (dict(policy="blind-sweep"), "does not play carracing: give centre-line"),
        (dict(env_id="doom"), "plays carracing, not doom"),
        (dict(video=tmp_path / "video.mp4"), "must name a .gif"),
        (dict(video=car / "test.gif"), "would replace a checkpoint or a run's file"),
    ]:
        with pytest.raises(UserError, match=words):
            evaluate(checkpoint=car, **flags)


@pytest.mark.parametrize(("env_id", "least"), [("carracing", 700), ("doom", 624)])  # a blind sweep scores 624
def test_the_bundled_policies_play_well(env_id, least):
    result = evaluate(env_id=env_id, episodes=20, fast_frames=True)
    assert result["env_id"] == env_id and result["score"] > least


def test_a_video_never_replaces_the_checkpoint(car, tmp_path, capsys):
    path = shutil.copy(car / "checkpoints" / "best.safetensors", tmp_path / "policy.gif")
    message = refusal(capsys, WORLD, "eval", "--checkpoint", path, "--video", path, "--num-workers", 1)
    assert "is also given as --checkpoint" in message


def test_generations_send_weights_and_seeds_but_not_the_agent(car, tmp_path, monkeypatch):
    sent, send = [], RankPool._exchange

    def counted(ranks, request, tensors, *rest):
        sent.append(sum(tensor.nbytes for tensor in tensors.values()))
        return send(ranks, request, tensors, *rest)

    monkeypatch.setattr(RankPool, "_exchange", counted)
    train(tmp_path, load_memory=car, generations=5)
    first_generation = next(index for index, size in enumerate(sent) if size < 2000)
    assert sent[first_generation - 1] > 50_000 and len(sent[first_generation:]) >= 5
    assert max(sent[first_generation:]) < 2000


@pytest.mark.parametrize(("policy", "exact"), [("network", False), ("sticky", True)])
def test_deleted_episodes_are_named_and_the_run_says_whether_it_is_still_exact(tmp_path, capsys, policy, exact):
    whole, robbed, flags = tmp_path / "whole", tmp_path / "robbed", dict(collect_policy=policy, generations=1)
    train(whole, **flags)
    for stage in ("collect", "vision"):
        train(robbed, **flags, stage=stage, resume=True)
    assert "missing" not in capsys.readouterr().err
    shutil.rmtree(robbed / "episodes")
    train(robbed, **flags, resume=True)
    said = capsys.readouterr().err
    assert said.count("frames/0000000.safetensors is missing") == said.count("is missing") == 1
    assert ("Resuming is not exact" not in said) == exact
    assert np.array_equal(*(latest(each)["agent/digests"] for each in (whole, robbed))) == exact


def test_episodes_that_a_loaded_model_never_collected_are_not_called_missing(car, tmp_path, capsys):
    train(tmp_path, load_memory=car, components=3, generations=1)
    assert any((tmp_path / "episodes" / "latents").iterdir()) and "missing" not in capsys.readouterr().err


def test_an_episode_of_another_run_or_under_another_number_is_refused(tmp_path):
    ours, other = tmp_path / "ours", tmp_path / "other"
    train(ours, stage="collect")
    train(other, stage="collect", collect_noise=0.5)
    third, fourth = (Path("episodes", "frames", f"000000{number}.safetensors") for number in (3, 4))
    for twin, words in [(other / third, "another run, with --collect-noise 0.5"), (ours / fourth, "another episode")]:
        shutil.copy(twin, ours / third)
        with pytest.raises(UserError, match=f"{ours / third} .*{words}"):
            train(ours, resume=True)


@pytest.mark.parametrize("result", [{}, {"score": 17.0}])
def test_a_changed_number_in_a_tests_file_is_named_and_not_believed(tmp_path, capsys, result):
    path = tmp_path / "test.json"
    Scores(path, "policy").save([17.0], result)
    assert Scores(path, "policy").returns == [17.0]
    path.write_text(path.read_text().replace("17.0", "97.0", 1))
    scores = Scores(path, "policy")
    assert (scores.returns, scores.result) == ([], {}) and f"{path} is damaged" in capsys.readouterr().err


def test_a_million_episodes_are_refused_without_a_rank_or_a_look_at_each_file(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(episodes.shutil, "disk_usage", lambda _: SimpleNamespace(free=100 * 2**30))
    monkeypatch.delattr(episodes.EpisodeStore, "path")
    monkeypatch.delattr(wm, "launch_ranks")
    words = "--collect-episodes", "1e6", "--num-workers", 2, "--run-dir", tmp_path
    assert "1,000,000 episodes" in refusal(capsys, WORLD, *words)


@pytest.mark.parametrize(("value", "words"), [(np.nan, "weights that are NaN"), (1e30, "action is not finite")])
def test_eval_refuses_an_agent_that_has_diverged(car, tmp_path, capsys, value, words):
    agent, path = load_agent(car).requires_grad_(False), tmp_path / "diverged.safetensors"
    for weight in agent.vision.encoder.parameters():
        weight.fill_(value)
    for part in PARTS:
        mark_finished(agent, part)
    save_checkpoint(path, load_checkpoint(car, wm.Args.method)._replace(tensors=snapshot(params=agent)))
    assert words in refusal(capsys, WORLD, "eval", "--checkpoint", path, "--fast-frames", "--num-workers", 1)


@pytest.mark.parametrize(("reward", "words"), [(np.nan, "gave the reward nan"), (1e307, "the score is inf")])
@pytest.mark.filterwarnings("ignore:overflow")
def test_eval_refuses_rewards_that_are_not_finite(car, monkeypatch, capsys, reward, words):
    monkeypatch.setattr(cars.FastCar, "_drive", lambda *_: (reward, False))
    flags = "--checkpoint", car, "--episodes", 2, "--fast-frames", "--num-workers", 1
    assert words in refusal(capsys, WORLD, "eval", *flags)


def test_an_error_in_a_game_saves_the_last_generation(car, tmp_path, monkeypatch):
    play, calls = wm.episode_returns, itertools.count()

    def failing(*given, **options):
        if next(calls) == 6:  # a generation has two tasks, and an evaluation one
            raise RuntimeError("the game broke")
        return play(*given, **options)

    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="the game broke"):
        patch.setattr(wm, "episode_returns", failing)
        train(tmp_path, load_memory=car, checkpoint_every=10)
    assert latest(tmp_path)["es/generation"] == 2
    train(tmp_path, resume=True)
    train(tmp_path / "whole", load_memory=car)
    assert_same_run(tmp_path / "whole", tmp_path)
