"""Imitating the search, its repairs of the policy's failures, and learning through the shield."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from launching import assert_same_run, rows
from mapf_helpers import crowds, gradient_of, instance, played, smoke
from numpy.testing import assert_allclose, assert_array_equal

import mapf_ppo_ray as mapf
from envs.mapf.episodes import STATISTICS, Episodes
from envs.mapf.maps import Generator
from envs.mapf.worlds import GridRules, Worlds
from extras.mapf.supervisor import Supervisor, correction_log_prob
from extras.mapf.teacher import Teacher

POCKET = instance(["@@@.@", "....."], [[1, 0], [1, 1]], [[1, 1], [1, 0]])
LANE = instance(["...."], [[0, 0], [0, 3]], [[0, 3], [0, 0]])  # which has no plan


def episodes_of(*instances):
    env = Episodes(len(instances), Generator(num_agents=len(instances[0].starts)), GridRules(), 10_000)
    env.worlds = Worlds.of(instances, GridRules(), np.random.default_rng(0))
    return env


def supervised(env, action_map, log_probs, rng, **flags):
    """One step's action in views that are turned by `action_map`, with the shield on, and the world's action."""
    env.observation = SimpleNamespace(action_map=action_map)
    args = smoke(shield_share=1.0, num_envs=20_000, total_timesteps=10**6, **flags)
    action = Supervisor(args).acting(mapf.sample_action, env, iteration=0, task=0)(log_probs, rng)
    return action, mapf.select(action_map, action.move)


def backward(args, network, batch):
    return Supervisor(args).learning(mapf.smp3o_loss)(args, network, batch)


def wait(env, teacher, steps):
    """The policy stands still. Returns where the teacher stepped in, [T, B]."""
    rng, history = np.random.default_rng(0), []
    for _ in range(steps):
        action, taught = teacher.steer(np.zeros_like(env.worlds.cells), rng)
        outcome = env.worlds.step(action, env.worlds.svo, rng)
        assert not (outcome.blamed | outcome.hit_wall).any()
        history.append(taught.all(-1))
    return np.array(history)


@given(crowds())
@settings(max_examples=30)
def test_the_teacher_solves_without_a_conflict_or_stays_away(crowd):
    env = episodes_of(crowd[0])
    teacher, was_solved = Teacher(env, everywhere=True, patience=0), env.worlds.solved[0]
    while wait(env, teacher, 1).any():
        pass
    assert env.worlds.solved[0] == (env.helped[0] or was_solved)


@pytest.mark.smoke
def test_repairs_begin_with_a_rollout_in_stuck_worlds_and_are_no_success():
    env = episodes_of(POCKET, LANE)
    assert not wait(env, Teacher(env, everywhere=False, patience=4), 6).any()
    assert not wait(env, Teacher(env, everywhere=False, patience=0), 1).any()
    assert not wait(env, Teacher(env, everywhere=False, patience=8), 1).any()
    taught = wait(env, Teacher(env, everywhere=False, patience=8), 20)
    assert taught[0].tolist() == env.worlds.solved.tolist() == [True, False]

    resumed, rng = episodes_of(POCKET, LANE), np.random.default_rng(0)
    resumed._generator = Generator(num_agents=2, sides=(2, 2), density=(0, 0))
    resumed.start(env.tensors(), rng)
    assert resumed.step(np.zeros((2, 2), int), resumed.worlds.svo, rng).ended.tolist() == [True, False]
    row = dict(zip(STATISTICS, resumed.finished[0], strict=True))
    assert (row["arrival_rate"], row["success_rate"]) == (1, 0) and not resumed.helped.any()


def test_taught_steps_give_the_cross_entropy_and_no_other_policy_or_value_loss():
    args = smoke(imitation_timesteps=48, maps=("random",), density=(0, 0), num_steps=8, max_steps=5)
    (network, first), (_, second) = played(args), played(args, iteration=1)
    assert first.steps.action.taught.all() and not second.steps.action.taught.any()
    terms = backward(args, network, first)
    logits = network(first.steps.observation).action_logits.flatten(0, 1)
    expected = torch.nn.functional.cross_entropy(logits, first.steps.action.move.flatten())
    assert terms["imitation_loss"].item() == pytest.approx(expected.item(), abs=1e-5)
    assert terms["policy_loss"] == terms["svo_loss"] == terms["svo_entropy"] == terms["value_loss"] == 0


def test_where_nobody_steps_in_the_gradient_is_the_scripts():
    (network, plain), (_, watched) = played(smoke()), played(smoke(repair_after=999))
    mapf.normalise_and_backward(smoke(), network, plain)
    expected = gradient_of(network)
    backward(smoke(repair_after=999), network, watched)
    assert_allclose(gradient_of(network), expected, atol=1e-6)


def test_the_teachers_action_is_labelled_as_the_view_has_it():
    env = episodes_of(instance(["..", ".."], [[0, 0]], [[1, 0]]))  # the world's action 2 goes down
    action_map, uniform = np.array([[[0, 2, 3, 4, 1]]]), np.full((1, 1, 5), np.log(0.2), np.float32)
    action, world_action = supervised(env, action_map, uniform, np.random.default_rng(0), imitation_timesteps=1)
    assert (world_action.item(), action.first_choice.item(), action.fallbacks.max()) == (2, 1, -1)


def test_the_teachers_advantages_do_not_reach_the_gradient():
    args, gradients = smoke(repair_after=999), []
    network, batch = played(args)
    batch.steps.action.taught[::2] = True
    for _ in range(2):
        backward(args, network, batch)
        gradients.append(gradient_of(network))
        batch.advantage[::2] += 50
        batch.returns[::2] += 50
    assert_allclose(*gradients, atol=1e-6)


def test_the_same_worlds_have_the_shield_at_every_step():
    args = smoke(shield_share=0.5, num_agents=6)
    actions = [played(args, task=task)[1].steps.action for task in range(3)]
    fell_back = [(action.fallbacks >= 0).reshape(args.num_steps, 2, -1).any((0, 2)) for action in actions]
    assert np.concatenate(fell_back).tolist() == [True] * 3 + [False] * 3


def test_what_the_shield_tried_is_as_frequent_as_its_likelihood_says():
    """Two agents of a lane, with views that are turned. The likelihood of a step is the product over its agents."""
    count, rng = 20_000, np.random.default_rng(0)
    env = episodes_of(instance(["@.@", "..."], [[1, 0], [1, 1]], [[1, 2], [1, 0]]))
    env.worlds = env.worlds.take(np.zeros(count, int))
    log_probs = np.tile(np.log([[0.1, 0.5, 0.2, 0.1, 0.1], [0.3, 0.1, 0.1, 0.4, 0.1]], dtype=np.float32), (count, 1, 1))
    action_map = np.tile([[0, 1, 4, 3, 2], [0, 2, 3, 4, 1]], (count, 1, 1))
    moves, world_action = supervised(env, action_map, log_probs, rng)

    tried = np.concatenate([moves.first_choice[..., None], moves.fallbacks], -1)
    keys = [each.tobytes() for each in tried]
    likelihood = dict(zip(keys, np.exp(moves.log_prob.sum(-1)), strict=True))
    common = Counter(keys).most_common(12)
    assert_allclose([seen / count for _, seen in common], [likelihood[key] for key, _ in common], rtol=0.2)
    assert 0.97 < sum(likelihood.values()) < 1 + 1e-5
    outcomes = dict(zip(keys, world_action.tolist(), strict=True))
    assert_array_equal([outcomes[key] for key in keys], world_action)
    outcome = env.worlds.step(world_action, env.worlds.svo, rng)
    assert not (outcome.blamed | outcome.hit_wall).any()


@given(crowds())
def test_a_correction_is_the_action_that_the_shield_played_instead(crowd):
    env, rng = episodes_of(crowd[0]), crowd[1]
    shape = (1, len(crowd[0].starts), 5)
    log_probs = torch.from_numpy(rng.normal(size=shape).astype(np.float32)).log_softmax(-1)
    moves, _ = supervised(env, rng.random(shape).argsort(-1), log_probs.numpy(), rng)

    found = correction_log_prob(torch.from_numpy(moves.fallbacks), log_probs)
    for agent in range(shape[1]):
        move = moves.move[0, agent]
        is_corrected = move != moves.first_choice[0, agent] and -1 in moves.fallbacks[0, agent]
        assert found[0, agent] == (log_probs[0, agent, move] if is_corrected else 0)


def test_the_correction_loss_joins_the_total_by_its_weight():
    network, batch = played(smoke(shield_share=1.0))
    without, weighted = (backward(smoke(shield_share=1.0, correction_coef=coef), network, batch) for coef in (0, 2))
    assert without["correction_loss"] > 0.1
    assert_allclose(weighted["total"] - without["total"], 2 * without["correction_loss"], atol=1e-5)


def test_a_run_with_all_three_keeps_its_ratios_and_resumes_exactly(tmp_path):
    flags = dict(imitation_timesteps=48, repair_after=2, shield_share=0.5, max_steps=20)
    mapf.train(smoke(**flags, run_dir=tmp_path / "whole", total_timesteps=240))
    mapf.train(smoke(**flags, run_dir=tmp_path / "parts", total_timesteps=144))
    mapf.train(mapf.Args(run_dir=tmp_path / "parts", resume=True, total_timesteps=240))
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    assert max(row["losses/ratio_error"] for row in rows(tmp_path / "whole")) < 1e-5
    assert any(row["charts/taught_share"] for row in rows(tmp_path / "whole")[1:])


@pytest.mark.parametrize("flags", [{"imitation_timesteps": 20_000}, {"shield_share": 1.0}], ids=["teacher", "shield"])
def test_each_alone_teaches_the_policy_to_find_paths(tmp_path, flags):
    small = dict(num_agents=6, maps=("random",), sides=(8, 8), width=64, num_envs=32, envs_per_task=32)
    mapf.train(smoke(preset="cpu", run_dir=tmp_path, total_timesteps=20_000, **small | flags))
    latest = tmp_path / "checkpoints" / "latest.safetensors"
    assert mapf.evaluate(mapf.EvalArgs(checkpoint=latest, max_steps=32, shield=True))["score"] > 0.7
