"""SYLPH's network, rollouts and loss, against the original's outputs and against their definitions."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from launching import rows
from mapf_helpers import DATA, gradient_of, instance, paper_network_and_inputs, played, smoke, world
from numpy.testing import assert_allclose, assert_array_equal

import mapf_ppo_ray as mapf
from common.errors import UserError
from common.torch_tools import snapshot
from envs.mapf.episodes import Episodes
from envs.mapf.worlds import Worlds
from extras.mapf import chunks, loss_charts
from extras.mapf.charts import has_collapsed
from extras.mapf.planner.solving import Solver
from extras.mapf.trees import tree_map


def test_the_paper_network_computes_the_originals_function():
    network, observation, _ = paper_network_and_inputs()
    moves, levels, values, blocking = (x.detach() for x in network(observation)[:4])
    got = dict(moves=moves, svo=levels.softmax(-1), value=values[..., 0], blocking=blocking.sigmoid())
    for name, expected in np.load(DATA / "network_forward.npz").items():
        assert_allclose(got[name], expected, atol=5e-5, err_msg=name)


@pytest.mark.smoke
@given(st.integers(1, 9), st.integers(0, 999))
def test_messages_equal_the_normalised_adjacency_times_the_features(count, seed):
    rng = np.random.default_rng(seed)
    partners, x = rng.integers(count, size=(3, count)), rng.normal(size=(3, count, 4))
    got = mapf.message_hops(torch.tensor(x), torch.tensor(partners)).view(3, count, 3, 4)
    for index, partner in enumerate(partners):
        linked = np.zeros((count, count))
        linked[range(count), partner] = linked[partner, range(count)] = 1
        for hop, matrix in enumerate((np.eye(count), linked, linked @ linked)):
            scale = np.diag(matrix.sum(1) ** -0.5)
            assert_allclose(got[index, :, hop], scale @ matrix @ scale @ x[index], atol=1e-12)


@pytest.mark.parametrize(
    "changes", [{}, {"svo_hold": 3}, {"network": "small", "hints": False}, {"view": 9, "width": 128}]
)
def test_ratios_begin_at_one_and_every_weight_gets_a_gradient(changes):
    args = smoke(**changes, num_agents=6, num_steps=16)
    network, batch = played(args)
    with torch.no_grad():
        assert_allclose(network(batch.steps.observation).value, batch.steps.value, atol=1e-5)
    assert mapf.normalise_and_backward(args, network, batch)["ratio_error"] < 1e-5
    assert [name for name, x in network.named_parameters() if not x.grad.abs().max() > 1e-9] == []
    assert (network.heads.weight.grad[:18].abs().amax(1) > 0).all()


@pytest.mark.smoke
def test_chunks_add_up_to_the_whole_minibatch(monkeypatch):
    (network, batch), gradients = played(smoke()), []
    for size in (100, 3):
        monkeypatch.setattr(chunks, "chunk_steps", lambda *_, size=size: size)
        mapf.normalise_and_backward(smoke(), network, batch)
        gradients.append(gradient_of(network))
    assert_allclose(*gradients, atol=2e-5)


@pytest.mark.smoke
def test_the_loss_equals_its_formula_agent_by_agent():
    args, rng = smoke(svo_hold=2), np.random.default_rng(0)
    network, batch = played(args)

    def shaken(x):
        return x + torch.tensor(rng.normal(0, 0.3, x.shape)).float()

    steps = batch.steps._replace(
        action=batch.steps.action._replace(log_prob=shaken(batch.steps.action.log_prob)),
        level_log_prob=shaken(batch.steps.level_log_prob),
        value=shaken(batch.steps.value),
        blocking=torch.tensor(rng.random(batch.steps.level.shape) < 0.3),
    )
    batch = batch._replace(steps=steps)
    moves, levels, values, blocking, offsets = (x.detach().double().numpy() for x in network(steps.observation))
    old, advantages, targets = tree_map(torch.Tensor.numpy, batch)
    scaled = (advantages - advantages.mean((0, 1))) / (advantages.std((0, 1)) + 1e-6)

    def surrogate(logits, choice, before, advantage):
        p = np.exp(logits) / np.exp(logits).sum()
        ratio = p[choice] / np.exp(before)
        return -min(ratio * advantage, np.clip(ratio, 0.8, 1.2) * advantage) + 0.01 * p @ np.log(p)

    def bce(logit, target):
        return np.mean(np.log1p(np.exp(np.where(target, -logit, logit))))

    for_all, for_chosen = [], []
    for i in np.ndindex(old.level.shape):
        logits, returns = moves[i] + offsets[i][old.level[i]], targets[i]
        clipped = np.clip(values[i], old.value[i] - 0.2, old.value[i] + 0.2)
        for_all.append(
            surrogate(logits, old.action.move[i], old.action.log_prob[i], scaled[i][0])
            + 0.08 * np.maximum((values[i] - returns) ** 2, (clipped - returns) ** 2).mean()
            + 0.5 * (bce(logits, old.valid_actions[i]) + bce(blocking[i], old.blocking[i]))
        )
        if old.level_sampled[i]:
            for_chosen.append(surrogate(levels[i], old.level[i], old.level_log_prob[i], scaled[i][1]))
    assert 0 < len(for_chosen) < len(for_all)
    total = mapf.normalise_and_backward(args, network, batch)["total"]
    assert total.item() == pytest.approx(np.mean(for_all) + np.mean(for_chosen), abs=1e-4)


@pytest.mark.parametrize("svo", ["learned", "none"])
@pytest.mark.smoke
def test_advantages_are_direct_sums_that_bootstrap_a_time_out_but_not_a_success(svo, monkeypatch):
    args = smoke(num_agents=2, maps=("random",), sides=(2, 2), max_steps=5, num_steps=150, gae_lambda=0.7, svo=svo)
    network, rng, log = mapf.build_network(args), np.random.default_rng(0), []

    episodes = Episodes(1, args.generator, args.rules, args.max_steps)
    episodes.start({}, rng)
    worlds, move = episodes.worlds, Worlds.step

    def watched(*inputs):
        partner = worlds.partner[0].copy()
        outcome = move(*inputs)
        after, solved = network(worlds.observe()).value[0].numpy(), worlds.solved[0]
        timed_out = not solved and worlds.time[0] == 5
        log.append((outcome.reward[0], outcome.reward[0, partner], after * ~solved, solved, timed_out))
        return outcome

    monkeypatch.setattr(Worlds, "step", watched)
    batch = mapf.rollout(args, network, episodes, rng, mapf.sample_action)
    own, partners, after, solved, timed_out = map(np.array, zip(*log, strict=True))
    theta = np.radians(5.0 * batch.steps.level)
    streams = [(own + partners) / 2, np.cos(theta) * own + np.sin(theta) * partners] if svo == "learned" else [own, own]
    reward, ended = np.stack(streams, -1), solved | timed_out
    assert solved.sum() > 2 and timed_out.sum() > 2 and (own != partners).any()

    def n_step(t, n):
        return sum(0.95**k * reward[t + k] for k in range(n)) + 0.95**n * after[t + n - 1]

    for t in range(150):
        left = next(n for n in range(1, 151) if ended[t + n - 1] or t + n == 150)
        target = sum(0.3 * 0.7 ** (n - 1) * n_step(t, n) for n in range(1, left)) + 0.7 ** (left - 1) * n_step(t, left)
        assert_allclose(batch.advantage[t], target - batch.steps.value[t], atol=1e-4)
        assert_allclose(batch.returns[t], target, atol=1e-4)


@pytest.mark.parametrize(("svo", "hold"), [("learned", 0), ("learned", 4), ("random", 4), ("fixed", 0), ("none", 0)])
def test_each_form_of_svo(svo, hold):
    args, rng = smoke(svo=svo, svo_hold=hold, svo_level=3, network="small"), np.random.default_rng(0)
    network, history = mapf.build_network(args), []
    worlds = world(instance(["....."], [[0, 0], [0, 2]], [[0, 4], [0, 2]]), **args.rules._asdict())
    for _ in range(40):
        output = mapf.apply_policy(args, network, worlds, worlds.observe(), rng)
        worlds.step(np.zeros((1, 2), int), output.svo.probs, rng)
        history.append(output.svo)
    outputs = tree_map(lambda *arrays: np.concatenate(arrays), *history)
    level, chosen, shown = outputs.level, outputs.sampled, outputs.probs
    assert (level[:, 1] == (0 if svo == "none" else 9)).all() and not chosen[:, 1].any()
    assert_array_equal(chosen[:, 0], (np.arange(40) % max(hold, 1) == 0) & (svo == "learned"))
    assert (shown[:, 0].max(-1) == 1).all() == (svo != "learned" or hold > 0)
    if svo in ("fixed", "none"):
        assert (level[:, 0] == (3 if svo == "fixed" else 0)).all()
    else:
        assert len(set(level[:, 0])) > 3 and (np.ptp(level[:, 0].reshape(10, 4), axis=1) == 0).all() == (hold == 4)
    given_level = network(worlds.observe()).action_logits_given
    assert torch.equal(given_level(torch.full((1, 2), 0)), given_level(torch.full((1, 2), 9))) == (not hold)


@pytest.mark.parametrize("svo", ["learned", "random"])
def test_a_held_level_returns_when_an_agent_leaves_its_goal(svo):
    args, rng = smoke(svo=svo, svo_hold=8, network="small"), np.random.default_rng(0)
    network, levels = mapf.build_network(args), []
    worlds = world(instance(["....."], [[0, 0]], [[0, 1]]), **args.rules._asdict())
    for _ in range(4):
        output = mapf.apply_policy(args, network, worlds, worlds.observe(), rng)
        worlds.step(np.ones((1, 1), int), output.svo.probs, rng)
        levels.append(output.svo.level.item())
    assert levels == [levels[0], 9, levels[0], levels[0]] and levels[0] != 9


def test_each_world_keeps_its_held_levels_when_others_are_solved_and_leave_the_batch():
    args = smoke(svo="random", svo_hold=100, network="small")
    trained, levels = mapf.make_policy(args, mapf.build_network(args), sample=True), {}

    def walk_right(worlds, rng):
        _, svo = trained(worlds, rng)
        distances = worlds.rows_and_cols(worlds.goals)[:, 0, 1].tolist()  # which tell the worlds apart
        for distance, of_world in zip(distances, svo, strict=True):
            levels.setdefault(distance, []).append(of_world.argmax(-1).tolist())
        return np.tile([0, 1, 0, 0, 0], (*worlds.cells.shape, 1)), svo

    starts = np.array([[0, 0], [1, 0], [2, 0]])
    instances = [instance(["......"] * 3, starts, starts + np.array([0, distance])) for distance in (0, 2, 5, 3)]
    list(Solver(walk_right, args.rules, max_steps=9).solve(instances))
    assert all(levels[distance] == [levels[distance][0]] * distance for distance in (2, 5, 3))
    assert levels[2][0] != levels[5][0] != levels[3][0]


def test_a_critic_that_knows_only_each_heads_mean_explains_nothing():
    _, batch = played(smoke())
    batch = batch._replace(returns=batch.advantage + torch.tensor([0.0, 9.0]))
    charts = loss_charts([{"ratio_error": torch.zeros(())}], batch)
    assert charts["losses/explained_variance"] == pytest.approx(0, abs=1e-4)


def test_draws_follow_the_probabilities():
    probabilities = np.array([0.5, 1e-30, 0.1, 0.15, 0.25])
    drawn = mapf.sample_categorical(np.tile(np.log(probabilities), (40_000, 1)), np.random.default_rng(0))
    assert_allclose(np.bincount(drawn) / len(drawn), probabilities, atol=0.01)


def test_tasks_differ_from_each_other_and_carry_their_episodes_on():
    args = smoke(max_steps=100, num_agents=6)
    worker = mapf.RolloutWorker(args)
    weights = snapshot(params=worker.network)
    first, second = (worker.run_task(weights, {}, 0, task).task_state for task in range(2))
    assert not np.array_equal(first["walls"], second["walls"])
    later = worker.run_task(weights, first, 1, 0).task_state
    assert np.array_equal(later["walls"], first["walls"]) and (later["time"] == 16).all()


def test_held_levels_last_from_one_iteration_to_the_next():
    args = smoke(max_steps=100, num_agents=6, svo="random", svo_hold=100, network="small")
    worker = mapf.RolloutWorker(args)
    weights = snapshot(params=worker.network)
    first = worker.run_task(weights, {}, 0, 0).task_state
    later = mapf.RolloutWorker(args).run_task(weights, first, 1, 0)
    levels = later.batch.steps.level.reshape(args.num_steps, *first["held"].shape)
    assert np.ptp(first["held"]) > 0 and ((levels == first["held"]) | (levels == 9)).all()
    assert_array_equal(later.task_state["held"], first["held"])


def test_it_learns_to_find_paths_and_runs_with_any_number_of_agents(tmp_path):
    settings = dict(num_agents=6, maps=("random",), sides=(8, 8), width=64, num_envs=32, envs_per_task=32, num_steps=32)
    mapf.train(
        mapf.Args(preset="cpu", run_dir=tmp_path, num_workers=0, num_threads=1, total_timesteps=40_000, **settings)
    )
    assert max(row["losses/ratio_error"] for row in rows(tmp_path)) < 1e-5

    def score(name="score", max_steps=48, **flags):
        return mapf.evaluate(mapf.EvalArgs(checkpoint=tmp_path, max_steps=max_steps, **flags))[name]

    crowded = dict(num_agents=12, sides=(12, 12))
    assert score(**crowded) > score(**crowded, policy="greedy") + 0.2 and score(num_agents=1) > 0.97
    assert score("arrival_rate", 128, num_agents=300, sides=(44, 44), density=(0, 0.1), episodes=1) > 0.4


def test_a_run_that_has_learned_to_wait_stops_and_is_saved(tmp_path):
    timid = dict(network="small", hints=False, maps=("random",), collision_cost=20.0, valid_coef=0.0, ent_coef=0.0)
    args = smoke(**timid, learning_rate=0.01, run_dir=tmp_path, checkpoint_every=1000)
    with pytest.raises(UserError, match="the policy has collapsed"):
        mapf.train(args)
    logged = rows(tmp_path)
    assert logged[0]["losses/entropy"] > 1 and logged[-1]["losses/entropy"] < 0.01
    assert mapf.evaluate(mapf.EvalArgs(checkpoint=tmp_path, episodes=20))["score"] == 0


@pytest.mark.parametrize(
    "sign_of_life", [{"losses/entropy": 0.05}, {"charts/arrival_rate": 0.9}, {"charts/success_rate": 0.01}]
)
def test_a_policy_that_explores_or_arrives_has_not_collapsed(sign_of_life):
    no_episode_ended = {"losses/entropy": 0.001, "charts/episodes": 0}
    waiting = no_episode_ended | {"charts/episodes": 4, "charts/arrival_rate": 0.02, "charts/success_rate": 0.0}
    assert has_collapsed([waiting, no_episode_ended] * 5)
    assert not has_collapsed([waiting] * 9 + [waiting | sign_of_life])
    assert not has_collapsed([waiting] * 9) and not has_collapsed([no_episode_ended] * 10)
