"""World Models on Gymnasium environments: frames, actions, the parts that serve unknown games, and the ranks' tasks."""

import json
import re
from collections import Counter
from types import SimpleNamespace
from unittest.mock import Mock

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from launching import ROOT, WORLD, assert_same_run, call, refusal, succeed
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from world_agents import load_agent, new_agent

import es_world_models_mpi as wm
import plainrl
from common.checkpoint import load_checkpoint
from common.errors import UserError
from common.machine import idle_worker_notes
from common.mpi_tools import RankPool, _pack
from envs.gym.naming import EnvName
from envs.gym.spaces import Spaces
from envs.pixels.gym_frames import resized, to_rgb, value_range
from envs.pixels.gym_game import GymSpec, SavedSpec
from extras.world_models.dataset import to_batch
from extras.world_models.diagnostics import motion_errors, validate_mdn_rnn
from extras.world_models.seeds import dropout_masks
from extras.world_models.stages import make_schedules, parallel_jobs

RECALL = "own_envs:Recall"


def train(run_dir, **flags):
    fixed = dict(preset="smoke", num_workers=1, num_threads=1, action_repeat=1)
    return wm.train(wm.Args(**fixed | flags, run_dir=run_dir))


@pytest.fixture
def catch(tmp_path, monkeypatch):
    """The game of the docs, in the working folder."""
    (source,) = re.findall(
        r"```python\n(# mygame.*?)```", (ROOT / "docs" / "own_environment.md").read_text(), re.DOTALL
    )
    (tmp_path / "mygame.py").write_text(source)
    monkeypatch.chdir(tmp_path)
    return "mygame:Catch-v0"


@given(st.integers(5, 700), st.integers(5, 700), st.sampled_from([1, 3]), st.data())
def test_no_size_of_picture_loses_a_small_thing_or_moves_it(height, width, channels, data):
    y, x = data.draw(st.integers(0, height - 2)), data.draw(st.integers(0, width - 2))
    picture = np.zeros((height, width, channels), np.uint8)
    picture[y : y + 2, x : x + 2] = 255
    frame = resized(to_rgb(picture, (0, 255)))
    assert frame.shape == (64, 64, 3) and frame.dtype == np.uint8 and frame.any()
    centre = np.argwhere(frame[..., 0]).mean(0) + 0.5
    assert_allclose(centre, [(y + 1) * 64 / height, (x + 1) * 64 / width], atol=1)


@pytest.mark.parametrize(("low", "high", "dtype"), [(0, 1, float), (-1, 1, float), (0, 255, float), (0, 10, np.uint8)])
def test_a_pictures_bounds_are_black_and_white(low, high, dtype):
    space = spaces.Box(low, high, (5, 5, 1), dtype)
    picture = np.array([[[low], [high]]], dtype)
    assert to_rgb(picture, value_range(space)).tolist() == [[[0, 0, 0], [255, 255, 255]]]


@pytest.mark.parametrize("channels", [2, 4, 16])
def test_each_plane_has_a_colour_of_its_own(channels):
    colours = to_rgb(np.eye(channels, dtype=np.float32)[None], (0, 1))[0]
    assert len(np.unique(colours, axis=0)) == channels and colours.any(1).all()


@given(
    st.sampled_from(
        [
            spaces.Discrete(4, start=-1),
            spaces.MultiDiscrete([2, 5, 3], start=[1, 0, -4]),
            spaces.MultiBinary([2, 2]),
            spaces.Box(2, 5, (2, 2)),
        ]
    ),
    st.integers(0, 100),
)
def test_the_action_that_m_reads_is_the_one_that_the_game_gets(space, seed):
    spec = SavedSpec("absent", Spaces(spaces.Discrete(2), space), render_frames=False)
    outputs = np.random.default_rng(seed).uniform(-1, 1, (3, spec.action_size)).astype(np.float32)
    for output, action in zip(outputs, spec.to_action(torch.tensor(outputs)).numpy(), strict=True):
        taken = spec.spaces.actions.decode(spec.entries_of(action, None))
        assert space.contains(taken)
        assert_allclose(spec.vector_of(spec.spaces.actions.encode(taken)), action, atol=1e-6)
        if isinstance(space, spaces.MultiDiscrete):
            best = [row[:count].argmax() for row, count in zip(output.reshape(3, 5), space.nvec, strict=True)]
            assert_array_equal(taken - space.start, best)


@pytest.mark.parametrize(
    "flags",
    [
        dict(env_id=RECALL, env_kwargs={"length": 5}),  # a picture among other entries, a mask, MultiDiscrete
        dict(env_id=RECALL, render_frames=True, action_repeat=2, train_in="dream", dream_dropout=0.1),
        dict(env_id="Pendulum-v1", action_repeat=3, layer_norm=True, memory_dropout=0.1, components=12),
    ],
)
def test_a_programs_own_loop_earns_what_eval_reports(tmp_path, flags):
    train(tmp_path, **flags)
    film = tmp_path / "film.gif"
    result = wm.evaluate(wm.EvalArgs(checkpoint=tmp_path, episodes=6, num_workers=1, video=film))
    assert Image.open(film).size == (320 + 2 * 240, 240)

    policy = plainrl.load_policy(tmp_path)
    env = EnvName(flags["env_id"], json.dumps(flags.get("env_kwargs", {}))).make(True)
    env = gymnasium.wrappers.TimeLimit(env, 48)
    total = 0
    for seed in wm.episode_seeds(0, "test", 6).tolist():
        policy.reset(seed=seed)
        (observation, info), ended = env.reset(seed=seed), False
        while not ended:
            seen = env.render() if flags.get("render_frames") else observation
            observation, reward, *ends, info = env.step(policy.act(seen, action_mask=info.get("action_mask")))
            total, ended = total + reward, any(ends)
    assert total / 6 == pytest.approx(result["score"], rel=1e-4) != 0


def test_an_m_that_has_learned_nothing_is_named_and_vectors_need_no_v(tmp_path, capsys):
    train(tmp_path, env_id="Pendulum-v1", test_episodes=0)
    assert re.findall(r"(.) is too poor", capsys.readouterr().err) == ["M"]
    vision = load_agent(tmp_path).vision
    frames = wm.EpisodeFiles(tmp_path / "episodes", load_agent(tmp_path).args).read_frames
    z, _ = vision.encode(torch.tensor(np.concatenate([frames(number)["frames"] for number in (2, 3, 4)])))
    assert_allclose([z.mean(0), z.std(0, correction=0)], [[0] * 3, [1] * 3], atol=1e-4)


class Worn(gymnasium.Env):
    """Pays for each episode that it has played before. It renders grey or with opacity, and only if it is asked to."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    action_space = observation_space = spaces.Discrete(2)

    def __init__(self, render_mode=None, shape=(20, 20)):
        self.render_mode, self.shape, self.episodes = render_mode, shape, 0

    def reset(self, *, seed=None, options=None):
        self.episodes += 1
        return 0, {}

    def step(self, action):
        return 0, self.episodes + 10 * bool(self.render_mode), False, False, {}

    def render(self):
        return np.full(self.shape, 7, np.uint8)

    def scripted_action(self):
        return 2


def limited(**kwargs):
    return gymnasium.wrappers.TimeLimit(Worn(**kwargs), 2)


class Lever(gymnasium.Env):
    """Pays 1 for each pull, at each of 400 steps."""

    action_space = observation_space = spaces.Discrete(2)

    def __init__(self, pay=1):
        self.pay = pay

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return 0, {}

    def step(self, action):
        self.time += 1
        return self.time % 2, self.pay * action, self.time == 400, False, {}


@pytest.mark.parametrize("epsilon", [0, 0.25, 1])
def test_epsilon_is_the_share_of_random_actions(epsilon):
    agent = new_agent(wm.fit_to_game(wm.Args(env_id=f"{__name__}:Lever"))).requires_grad_(False)
    never_pulls = torch.zeros(4, len(agent.controller.weights))
    returns = wm.episode_returns(agent, np.array([0, 0, 1, 2]), never_pulls, epsilon)["return"]
    assert returns[0] == returns[1]
    assert returns[1:].mean() == pytest.approx(400 * epsilon / 2, rel=0.2)


@pytest.mark.parametrize("pay", [0, 1])
def test_a_search_with_nothing_to_follow_says_so(tmp_path, capsys, pay):
    flags = dict(generations=5, sigma=3, population=8, max_steps=4, test_episodes=0)
    train(tmp_path, env_id=f"{__name__}:Lever", env_kwargs={"pay": pay}, **flags)
    assert ("nothing to follow" in capsys.readouterr().err) == (not pay)


def test_a_limit_replaces_a_factorys_and_the_game_renders_only_for_a_picture():
    spec = GymSpec(EnvName(f"{__name__}:limited"), render_frames=False)
    with spec.make(action_repeat=9) as game:
        for episode, max_steps, steps in [(1, None, 2), (2, 5, 5)]:
            game.reset(0, max_steps=max_steps)
            assert game.step([1, 0])[1:] == (episode * steps, False, True)
        assert (game.picture() == 7).all()
        game.reset(0)
        with pytest.raises(UserError, match="scripted_action gives 2"):
            game.baseline("scripted", None)()


@pytest.mark.parametrize("shape", [(20, 20), (9, 7, 4)])
def test_a_grey_or_translucent_rendering_is_an_observation(shape):
    spec = GymSpec(EnvName(f"{__name__}:Worn", json.dumps({"shape": shape})), render_frames=True)
    with spec.make(action_repeat=1) as game:
        frame = game.reset(0)
    _, pictures = spec.spaces.observations.encode(Worn(shape=shape).render())
    assert (frame == 7).all() and (spec.frames_of(SimpleNamespace(values=[()], pictures=[pictures])) == frame).all()


def test_m_is_judged_on_the_dimensions_that_change():
    args = wm.Args(preset="smoke", mixtures=1, sample_latent=False, held_out_episodes=1)
    z = np.random.default_rng(0).normal(size=(2001, 4)) * [1, 1, 1, 0]
    steps = dict.fromkeys(["reward", "terminated"], np.zeros(2000))
    episode = dict(mu=z, logvar=z, action=np.zeros((2000, 3)), **steps)
    memory = new_agent(args).memory
    for weight in memory.mixture.parameters():
        weight.data.zero_()  # N(0, 1), where standing still has twice the variance
    gain = validate_mdn_rnn(memory, to_batch([episode], "cpu"))["held_out/gain_over_standing_still"]
    assert gain == pytest.approx(np.log(2) / 2, abs=0.03)


def test_a_policy_loads_where_its_game_is_not_installed(tmp_path):
    gymnasium.register("Gone-v0", lambda: gymnasium.make("CartPole-v1"))
    with pytest.raises(UserError, match="other ranks cannot make Gone-v0"):
        train(tmp_path, env_id="Gone-v0", num_workers=2)
    train(tmp_path, env_id="Gone-v0", num_workers=None)
    del gymnasium.registry["Gone-v0"]
    assert plainrl.load_policy(tmp_path).act(np.zeros(4)) in (0, 1)
    assert load_checkpoint(tmp_path, "world_models").settings["latent_size"] == 4


def test_two_ranks_and_a_resumed_run_give_the_run_of_one_rank(catch, tmp_path, capsys):
    flags = dict(env_id=catch, train_in="dream", dream_dropout=0.2, memory_dropout=0.1, collect_per_task=1)
    flags["test_episodes"] = 0
    train("one", **flags)
    assert "V is too poor" in capsys.readouterr().err  # a smoke run learns nothing
    train("two", **flags, stage="collect")
    succeed(WORLD, "--run-dir", "two", "--resume", "--num-workers", 2, cwd=tmp_path)
    assert_same_run(tmp_path / "one", tmp_path / "two")


def test_a_controller_that_only_dreamed_balances_the_pole(tmp_path, capsys):
    small = dict(
        collect_episodes=200, memory_width=16, memory_updates=400, memory_learning_rate=0.01, max_steps=100,
        round_generations=0, generations=12, population=16, controller="z", components=0, eval_every=4,
        eval_episodes=4, eval_dreams=64, test_episodes=16,
    )  # fmt: skip
    test = train(tmp_path, preset="cpu", env_id="CartPole-v1", train_in="dream", **small)["test"]
    assert test["score"] > 2 * test["random_score"]
    assert "too poor" not in capsys.readouterr().err


def test_the_sprite_vae_finds_a_ball_beside_a_large_thing_and_the_patch_vae_does_not():
    rng = np.random.default_rng(0)
    places = rng.integers(62, size=(600, 3))
    frames = np.full((600, 64, 64, 3), 90, np.uint8)
    for frame, (x, y, wall) in zip(frames, places, strict=True):
        frame[48:, :wall] = 200
        frame[y // 2 : y // 2 + 2, x : x + 2] = 255

    def error_of_a_linear_readout(kind):
        torch.manual_seed(0)
        vae = new_agent(wm.Args(preset="smoke", vision=kind, latent_size=16, kl_tolerance=0)).vision
        vae.calibrate(wm.to_images(frames))
        optimizer = torch.optim.Adam(vae.parameters(), 3e-3)
        for _ in range(100):
            optimizer.zero_grad()
            vae.losses(wm.to_images(frames[rng.integers(500, size=8)]))["vision"].backward()
            optimizer.step()
        z = np.column_stack([vae.encode(wm.to_images(frames))[0].detach(), np.ones(600)])
        readout = np.linalg.lstsq(z[:500], places[:500, 0])[0]
        return np.std(z[500:] @ readout - places[500:, 0])

    assert error_of_a_linear_readout("sprite-vae") < 10 < error_of_a_linear_readout("patch-vae")  # a guess errs by 18


def test_a_baseline_needs_no_checkpoint_and_faults_are_named(capsys):
    maze = "eval --num-workers 1 --episodes 4 --env-id envs.meta.t_maze:PassiveTMaze --policy scripted"
    assert call(WORLD, *maze.split()) == 0
    assert json.loads(capsys.readouterr().out)["score"] == 1
    for words, message in [
        ("eval --env-id CartPole-v1", "no policy is bundled for CartPole-v1"),
        ("eval --env-id CartPole-v1 --policy scripted", "no scripted_action"),
        ("eval --env-id CartPole-v1 --policy blind-sweep", "does not play CartPole-v1"),
        ("--env-id own_envs:Invest --render-frames", "renders no RGB frames"),
        (f"--env-id {RECALL} --vision none", "need a V"),
        ("--env-id carracng", "did you mean carracing"),
        ("--env-id doom --render-frames", "doom takes neither"),
    ]:
        assert message in refusal(capsys, WORLD, *words.split(), "--num-workers", 1)


def test_a_reconstruction_without_the_ball_keeps_none_of_its_motion():
    images = torch.zeros(2, 3, 64, 64)
    images[0, :, 9, 9] = images[1, :, 9, 12] = 1
    for decode, kept in [(lambda z: z, 1), (lambda z: z / 2, 0.75), (torch.zeros_like, 0)]:
        vae = SimpleNamespace(encode=lambda images: (images, None), decode=decode)
        lost, whole = motion_errors(vae, images[:1], images[1:])
        assert 1 - lost / whole == pytest.approx(kept)


def memory_and_inputs(**flags):
    torch.manual_seed(0)
    memory = wm.MdnRnn(wm.Args(preset="smoke", **flags), action_size=3)
    return memory, torch.randn(6, 2, 4), torch.randn(6, 2, 3), wm.LstmState(*torch.randn(2, 2, 8))


def test_a_dropout_mask_is_torchs_lstm_with_those_columns_of_its_weights_scaled():
    memory, z, action, state = memory_and_inputs(dream_dropout=0.5)
    mask = 2.0 * (torch.rand(12) < 0.5)
    memory.lstm.dream_mask = mask.expand(2, -1)
    outputs, last = memory.unroll(z, action, state)
    memory.lstm.dream_mask = None
    memory.lstm.weight_ih_l0.data[:, :4] *= mask[:4]
    memory.lstm.weight_hh_l0.data *= mask[4:]
    torch.testing.assert_close((outputs, last), memory.unroll(z, action, state))


def test_layer_norm_ignores_the_scale_of_each_gates_weights():
    memory, z, action, state = memory_and_inputs(layer_norm=True)
    outputs, _ = memory.unroll(z, action, state)
    for weight in (memory.lstm.weight_ih_l0, memory.lstm.weight_hh_l0):
        weight.data *= torch.tensor([2.0, 3, 5, 7]).repeat_interleave(8)[:, None]
    torch.testing.assert_close(outputs, memory.unroll(z, action, state)[0], atol=2e-3, rtol=0)


def test_m_drops_inputs_in_training_alone():
    memory, z, action, _ = memory_and_inputs(memory_dropout=0.5)
    assert not torch.equal(memory(z, action).mean, memory(z, action).mean)
    assert torch.equal(memory.eval()(z, action).mean, memory(z, action).mean)


def test_a_dreams_masks_are_new_at_each_step_and_follow_from_its_seed():
    together, alone = dropout_masks(np.array([5, 3, 5]), 400, 0.25), dropout_masks(np.array([3]), 400, 0.25)
    masks = torch.stack([next(together) for _ in range(40)])
    assert torch.equal(masks[:, 0], masks[:, 2]) and all(torch.equal(mask[1], next(alone)[0]) for mask in masks)
    assert len(masks[:, 0].unique(dim=0)) == 40
    assert ((masks == 0).float().mean(), masks.mean()) == pytest.approx((0.25, 1), abs=0.02)

    agents = [wm.make_agent(wm.Args(preset="smoke", dream_dropout=rate)) for rate in (0, 0.25)]
    plain, dropped = (next(wm.dream(each, each.controller.weights[None], np.arange(1), 9)) for each in agents)
    assert torch.equal(plain.z, dropped.z) and plain.reward != dropped.reward


class CountingRanks(RankPool):
    """Sixty-four ranks that do no work. Task i goes to rank i mod 64."""

    def _exchange(self, request, tensors, function=None):
        self.message, count = _pack(request, tensors), request["tasks"]
        self.busiest = max(Counter(task % 64 for task in range(count)).values()) / (count / 64)
        parts = wm.chunks(tensors.get("items", []), request.get("task_size", 1))
        return [{"length": np.ones(len(part)), "return": np.ones(len(part))} for part in parts]


@pytest.mark.parametrize("env_id", ["carracing", "doom"])
def test_the_paper_preset_keeps_64_ranks_equally_busy(env_id):
    args, ranks = wm.Args(env_id=env_id), CountingRanks(Mock(pack=lambda agent: ({}, {})))
    run = Mock(stage=lambda name, groups: groups[:1])
    state = Mock(agent=Mock(args=args), es=Mock(mean=np.zeros(1)))
    for stage in (wm.collect_rollouts, wm.encode_rollouts):
        stage(run, ranks, state, Mock(folder=""), make_schedules(args)[0])
        assert ranks.busiest == 1

    candidates = np.zeros((64, len(wm.Controller(args, args.game).weights)))
    seeds = wm.generation_seeds(args, 0)
    wm.score_candidates(args, ranks, candidates, seeds, args.step_limit)
    assert ranks.busiest == 1 and len(ranks.message) < candidates.nbytes + 16 * seeds.size + 1000
    assert [note[:13] for note in idle_worker_notes(64, "ranks", parallel_jobs(args))] == ["an evaluation"]
    notes = list(idle_worker_notes(64, "ranks", parallel_jobs(wm.Args(env_id="doom", dreams_per_task=256))))
    assert notes[0] == "evolve has 4 task(s) at a time, so 60 of 64 ranks wait: lower --dreams-per-task"
