"""Targets, losses and acting, against the original's numbers, dynamic programming and their definitions."""

import copy
import gzip
import json
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from torch.testing import assert_close

import meta_rl_amago_style as meta
from common.torchrun import Ranks
from envs.lake.lakes import HOLE, Lakes
from envs.meta.scoring import baseline, play
from envs.trial_rows import ACTION, TrialShape
from envs.trials import Trials
from extras.meta_rl import ReplayBuffer, Steps, TwoHotCritics
from extras.meta_rl.evaluation import as_policy

CASES = json.loads(
    gzip.decompress((Path(__file__).parents[1] / "data" / "meta_rl" / "loss_cases.json.gz").read_bytes())
)
POPART = dict(mean="mu", square="nu", w="w", b="b", count="t")


def smoke(**settings):
    args = meta.Args(preset="smoke", **settings)
    return meta.make_agent(args, args.task.shape())


def batch(agent, folder):
    replay = ReplayBuffer(folder, agent.args.task.shape(), 20)
    replay.add(0, play(agent.args.task, baseline("random"), 20, 0))
    return meta.sample_windows(meta.Args(batch_size=6), replay, np.random.default_rng(0))


def terms_of(agent, windows):
    layout = meta.Layout(windows.lengths, windows.steps.time)
    hidden = agent(windows.steps, layout)
    subsets = meta.sample_critic_subsets(agent.args, len(hidden), "cpu")
    return meta.amago_loss(agent, hidden, meta.transitions_of(windows.steps, layout), subsets)[0]


def transitions_in(rows, lengths, num_actions):
    """Of rows that hold a reward, an action and a termination."""
    steps = Steps(TrialShape(0, num_actions, 9, (num_actions,)), rows, rows, torch.zeros(len(rows)))
    return meta.transitions_of(steps, meta.Layout(np.array(lengths), steps.time))


def hidden_states(agent, trial):
    rows, time = torch.from_numpy(trial), torch.arange(len(trial))
    steps = Steps(agent.args.task.shape(), rows, rows[(time - 1).clamp(min=0)], time)
    return agent(steps, meta.Layout(np.array([len(rows)]), time))


def critics_with(args, table):  # [N, C, G, A]
    critics = meta.Critics(args, 5)
    critics.ensemble.forward = lambda _: table.transpose(0, 1).flatten(2)
    return critics


def actor_terms(args, action, logits, table):
    one_hot, q = torch.eye(logits.shape[-1])[action, None], meta.QTable(table)
    policy = meta.Categorical(args, logits)
    return meta.actor_loss_terms(args, meta.PopArt(1, True), policy, q, one_hot, q.of_action(one_hot))


@pytest.mark.smoke
@pytest.mark.parametrize("case", CASES, ids=["first", "window", "n-step"])
@pytest.mark.parametrize("filler", [0, 3])  # what lies in the rows that must not matter
def test_the_originals_targets_losses_and_gradients(case, filler):
    def rows(name, later=False):
        """Each sequence's steps with one more row: after them, or before them for what belongs to t + 1."""
        parts = [torch.tensor(x[:length]) for x, length in zip(case[name], case["lengths"], strict=True)]
        return torch.cat([y for x in parts for y in (x, torch.full_like(x[:1], filler))[:: -1 if later else 1]])

    args = meta.Args(gammas=tuple(case["gammas"]), n_step=case["n_step"], clamp_probabilities=True)
    logits, q_values, popart = rows("logits").requires_grad_(), rows("q").requires_grad_(), meta.PopArt(3, True)
    popart.load_state_dict({ours: torch.tensor(case["popart_before"][theirs]) for ours, theirs in POPART.items()})
    agent = SimpleNamespace(
        args=args,
        popart=popart,
        actor=lambda _: logits,
        distribution=partial(meta.Categorical, args),
        td_loss=meta.squared_td_error,
        critics=critics_with(args, q_values),
        target_actor=lambda _: rows("next_target_logits", later=True),
        target_critics=critics_with(args, rows("next_target_q", later=True)),
    )
    stored = torch.stack([rows(name, later=True).float() for name in ("rewards", "actions", "terminated")], 1)
    steps = transitions_in(stored, np.add(case["lengths"], 1), 5)
    terms, mean_target = meta.amago_loss(agent, None, steps, rows("critic_pick", later=True).transpose(0, 1))
    terms["total"].backward()
    close = dict(atol=1e-4, rtol=1e-4)
    assert_close(mean_target, rows("td_target")[steps.valid].mean(0), **close)
    for ours, theirs in POPART.items():
        assert_allclose(getattr(popart, ours), case["popart_after"][theirs], **close)
    found = torch.stack([terms["critic_loss"], terms["online_loss"] + 0.1 * terms["cloning_loss"], terms["total"]])
    assert_allclose(found.detach(), [case["critic_loss"], case["actor_loss"], case["total_loss"]], **close)
    for leaf, name in ((logits, "grad_logits"), (q_values, "grad_q")):
        assert_close(leaf.grad, (rows(name).movedim(0, -1) * steps.valid).movedim(-1, 0), atol=1e-5, rtol=1e-3)


@pytest.mark.smoke
@given(st.integers(0, 2**32), st.integers(1, 7), st.booleans())
def test_targets_are_n_step_returns_that_stop_with_their_window(seed, n_step, only_clones):
    rng, gammas = np.random.default_rng(seed), np.array([0.0, 0.9])
    args = meta.Args(gammas=tuple(gammas), n_step=n_step, two_hot=only_clones, num_critics=2)
    lengths = rng.integers(2, 7, size=3)
    rows, values = np.zeros((lengths.sum(), 3)), rng.normal(size=(2, lengths.sum(), 2))
    rows[:, 0], rows[lengths.cumsum() - 1, 2] = rng.normal(size=len(rows)), rng.integers(2, size=3)
    steps = transitions_in(torch.tensor(rows), lengths, 1)
    found = meta.td_targets(args, steps, torch.tensor(values), meta.sample_critic_subsets(args, len(rows), "cpu"))
    for last, length in zip(lengths.cumsum() - 1, lengths, strict=True):
        for t in range(last - length + 1, last):
            n = min(n_step, last - t)
            value = (np.mean if only_clones else np.min)(values[:, t + n], axis=0) * (1 - rows[t + n, 2])
            assert_allclose(found[t], sum(10 * gammas**k * rows[t + k + 1, 0] for k in range(n)) + gammas**n * value)


def test_critics_are_sampled_distinct_and_afresh():
    picks = meta.sample_critic_subsets(meta.Args(), 500, "cpu")
    assert (picks[0] != picks[1]).all() and len((4 * picks[0, :, 0] + picks[1, :, 0]).unique()) == 12
    assert (picks[:, :, 0] != picks[:, :, 1]).any()


@pytest.mark.smoke
@pytest.mark.parametrize("env_id", ["MetaFrozenLake", "Pendulum-v1", "meta_envs:Parity"])
@pytest.mark.parametrize("two_hot", [False, True])
def test_each_loss_reaches_the_encoders_and_its_own_head_only(tmp_path, env_id, two_hot):
    agent = smoke(env_id=env_id, two_hot=two_hot, max_episode_steps=5)
    terms = terms_of(agent, batch(agent, tmp_path))
    for term, head in [("critic", "critics"), ("online", "actor"), ("cloning", "actor")]:
        agent.zero_grad()
        terms[f"{term}_loss"].backward(retain_graph=True)
        reached = {name.split(".")[0] for name, x in agent.named_parameters() if x.grad is not None and x.grad.any()}
        assert reached == {"step_encoder", "sequence", head}, term


def test_a_sure_but_wrong_policy_can_correct_itself():
    action, q_values = torch.tensor([1, 0]), torch.eye(5)[1]
    for clamp in (False, True):
        args, logits = meta.Args(clamp_probabilities=clamp), (10 * torch.eye(5)[0]).repeat(2, 1, 1).requires_grad_()
        terms = actor_terms(args, action, logits, q_values.expand(4, 2, 1, 5))
        (terms["online_loss"] + terms["cloning_loss"])[0].backward()
        assert logits.grad[0, 0, 1].item() == pytest.approx(0 if clamp else -1, abs=1e-3)
        assert_close(meta.Categorical(args, logits).probabilities.sum(-1), torch.ones(2, 1))
        assert meta.Categorical(args, logits).probabilities.min() >= 0.001


@pytest.mark.parametrize(("kind", "weights"), [("binary", [0, 1]), ("exp", np.exp([-2, 2])), ("none", [1, 1])])
def test_cloning_filters(kind, weights):
    args, action = meta.Args(cloning_filter=kind, filter_beta=2), torch.arange(2)
    q_values = torch.tensor([1.0, 3.0]).expand(4, 2, 1, 2)
    loss = actor_terms(args, action, torch.zeros(2, 1, 2), q_values)["cloning_loss"]
    assert_allclose(loss[:, 0], np.log(2) * np.array(weights), rtol=1e-5)


def test_popart_follows_the_targets_and_moves_no_value():
    popart, raw = meta.PopArt(2, True), torch.tensor([[-1.0, 2.0], [0.3, 0.0]])
    before = popart.unnormalised(raw)
    for _ in range(300):
        popart.update(torch.tensor([30.0, -1.0]), torch.tensor([1000.0, 5.0]))
    assert_close(popart.unnormalised(raw), before, atol=1e-3, rtol=1e-3)
    assert_allclose([*popart.mean, *popart.deviation], [30, -1, 10, 2], rtol=0.05)


@pytest.mark.smoke
@pytest.mark.parametrize("tau", [0.25, 1.0])
def test_an_update_clips_its_own_gradient_and_moves_the_targets(tmp_path, tau):
    agent = smoke(tau=tau, max_grad_norm=0.01, dropout=0.0, critic_subset=4)
    optimizer, windows = meta.make_optimizer(agent), batch(agent, tmp_path)
    meta.train_step(agent, optimizer, windows)
    old = copy.deepcopy(agent)
    old.zero_grad()
    terms_of(old, windows)["total"].backward()
    norm = meta.train_step(agent, optimizer, windows)["losses/grad_norm"]
    for (name, before), after in zip(old.named_parameters(), agent.parameters(), strict=True):
        if name.startswith("target_"):
            assert_close(after, (1 - tau) * before + tau * agent.get_parameter(name.removeprefix("target_")))
        else:
            assert_close(after.grad, before.grad * 0.01 / norm, atol=1e-7, rtol=1e-3)


@given(st.floats(-50, 900))
def test_two_hot_labels_decode_to_their_value(value):
    critics = TwoHotCritics(meta.Args(preset="smoke", value_range=(-20, 500)), TrialShape(0, 5, 9, (5,)), meta.Ensemble)
    labels = critics.labels(torch.tensor([value]))
    assert labels.sum().item() == pytest.approx(1, abs=1e-5) and (labels > 1e-5).sum() <= 2
    assert critics.decode(labels).item() == pytest.approx(min(max(value, -20), 500), rel=1e-4, abs=1e-4)


@pytest.mark.parametrize(("two_hot", "gammas"), [(False, (0.5, 0.8)), (True, (0.8,))])
def test_values_on_one_lake_match_dynamic_programming(tmp_path, two_hot, gammas):
    """On a 2 x 2 lake with a hole at the top right, from random play alone."""
    agent = smoke(
        lake_size=2, max_episode_steps=3, seq_model="rnn", num_layers=1, width=32, head_width=32, gammas=gammas,
        num_critics=2, tau=0.1, learning_rate=1e-2, final_learning_rate=0.0, epochs=1,
        updates_per_epoch=900 if two_hot else 500, batch_size=32, two_hot=two_hot, value_range=(0, 20), num_bins=12,
        online_coef=1.0, cloning_coef=0.1,  # cloning alone would stay near the random play
    )  # fmt: skip

    def on_the_lake(count, policy):
        trials = Trials(Lakes(agent.args.task.rules, count), np.arange(count))
        trials.worlds.ice[:] = [[0, HOLE], [0, 0]]
        return trials.play_to_end(policy)

    @cache
    def best(cell, step, attempt, gamma):
        values = []
        for move in [(0, 0), (1, 0), (-1, 0), (0, 1), (0, -1)]:
            to = tuple(np.clip(np.add(cell, move), 0, 1))
            after = ((0, 0), 0, attempt + 1) if to[1] == 1 or step == 2 else (to, step + 1, attempt)
            values.append(10 * (to == (1, 1)) + (gamma * max(best(*after, gamma)) if after[2] < 2 else 0))
        return values

    torch.manual_seed(0)
    replay, rng = ReplayBuffer(tmp_path, agent.args.task.shape(), 3000), np.random.default_rng(0)
    replay.add(0, on_the_lake(3000, lambda _: rng.choice(5, 3000, p=[0.15, 0.3, 0.15, 0.25, 0.15])))
    meta.train_on_replay(agent, meta.make_optimizer(agent), replay, 0, rng, Ranks(agent.device))
    (trial,) = on_the_lake(1, lambda trials: np.array([1, 3])[trials.time % 2])
    with torch.no_grad():
        hidden = hidden_states(agent, trial[:4])
        found = agent.popart.unnormalised(agent.critics(hidden).table.mean(0).mT).mT
    wanted = [[best((t % 2, 0), t % 2, t // 2, gamma) for gamma in gammas] for t in range(4)]
    assert np.abs(found.numpy() - wanted).mean() < 0.5  # the values run from 0 to 16.4
    assert agent.actor(hidden)[:, -1].argmax(1).tolist() == [1, 3, 1, 3]


@pytest.mark.smoke
@pytest.mark.parametrize("seq_model", ["rnn", "transformer", "mamba"])
def test_collection_acts_as_the_learner_sees_it_across_epochs(monkeypatch, seq_model):
    agent, used = smoke(seq_model=seq_model, epsilon=(0, 0), previous_observation=True, num_steps=3), []
    trials, rng, draw = (
        Trials(agent.args.task.make_envs(4), np.arange(4)),
        np.random.default_rng(0),
        meta.sample_actions,
    )

    def spy(policy, rng):
        used.extend((trials.so_far(index), policy[index]) for index in range(4))
        return draw(policy, rng)

    monkeypatch.setattr(meta, "sample_actions", spy)
    for epoch in range(4):
        agent.step_encoder[0].weight.data += 0.2 * torch.randn(16, 14)
        used.clear()
        meta.collect_trials(agent, trials, epoch, rng)
        for trial, policy in used:
            learned = agent.distribution(agent.actor(hidden_states(agent, trial))).probabilities
            assert_allclose(learned[-1, -1].detach(), policy, atol=1e-6)
    assert len({len(trial) for trial, _ in used[:4]}) > 1


def test_the_stored_action_is_the_one_after_exploration():
    agent = smoke(epsilon=(0.5, 0.5), random_epsilon=False, num_envs=300, num_steps=10)
    agent.actor[4].bias.data[-5] = 100  # the acting policy stays
    trials = Trials(agent.args.task.make_envs(300), np.arange(300))
    finished = meta.collect_trials(agent, trials, 0, np.random.default_rng(0))
    actions = np.concatenate([trial[1:, ACTION] for trial in finished]).astype(int)
    assert_allclose(np.bincount(actions) / len(actions), [0.6, 0.1, 0.1, 0.1, 0.1], atol=0.03)


def test_schedules():
    trials = SimpleNamespace(
        time=np.array([0, 5]), shape=meta.Args(preset="smoke").task.shape(), seeds=np.array([2**62, 2**61])
    )
    plain, bilevel = meta.Args(epochs=100), meta.Args(epochs=100, exploration="bilevel", random_epsilon=False)
    assert_allclose(
        [meta.current_epsilon(plain, e, trials) for e in (0, 25, 99)], np.outer([1, 0.525, 0.05], [0.5, 0.25])
    )
    assert_allclose([meta.current_epsilon(bilevel, e, trials) for e in (0, 50)], [[1, 0.9], [0.05, 0.03]])
    ends, all_steps = meta.Args(exploration="ends", random_epsilon=False), vars(trials) | {"time": np.arange(10)}
    assert_allclose(meta.current_epsilon(ends, 0, SimpleNamespace(**all_steps)), [1, *6 * [0.05], 1, 1, 1])
    assert_allclose([meta.learning_rate(plain, n, n) for n in (249, 499, 90_000)], [5e-5, 1e-4, 1e-4])
    assert meta.learning_rate(meta.Args(epochs=4, final_learning_rate=0.0), 3000, 999) == pytest.approx(2.5e-5)


def test_the_warm_up_begins_with_the_first_update_however_late_that_is(tmp_path):
    agent = smoke(learning_rate=1e-3, warmup_updates=8, updates_per_epoch=2, epochs=20)
    optimizer = meta.make_optimizer(agent)
    replay = ReplayBuffer(tmp_path, agent.args.task.shape(), 20)
    replay.add(9, play(agent.args.task, baseline("random"), 20, 0))
    rates = []
    optimizer.register_step_pre_hook(lambda *_: rates.append(optimizer.param_groups[0]["lr"]))
    for epoch in (9, 10):
        meta.train_on_replay(agent, optimizer, replay, epoch, np.random.default_rng(0), Ranks(agent.device))
    assert_allclose(rates, 1e-3 * np.arange(1, 5) / 8)


def test_a_wiped_memory_holds_nothing_of_earlier_attempts(monkeypatch):
    agent, seen = smoke(previous_observation=True, hide_k_progress=True), []
    monkeypatch.setattr(meta, "sample_actions", lambda policy, _: seen.append(policy[0]) or np.zeros(1, int))
    task = agent.args.task
    for wipe in (True, False):
        seen.clear()
        play(task, as_policy(partial(meta.RolloutPolicy, agent), task.shape(), wipe_memory=wipe), 1, 0)
        assert len(seen) == 10 and np.allclose(seen[:5], seen[5:], atol=1e-7) == wipe
