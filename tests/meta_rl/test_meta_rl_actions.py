"""Continuous and multi-part actions, pictures and standardised inputs: against quadrature and known optima."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from launching import rows
from numpy.testing import assert_allclose
from scipy import integrate, optimize, stats

import meta_rl_amago_style as meta
import plainrl
from common.checkpoint import load_checkpoint
from envs.meta.scoring import progress_metrics
from extras.meta_rl.actions import TanhGaussian
from extras.meta_rl.critics import QFunction
from extras.meta_rl.evaluation import as_policy
from extras.meta_rl.inputs import InputNorm

QUICK = dict(
    preset="gym", seq_model="ff", width=32, head_width=32, learning_rate=5e-3, warmup_updates=10, num_threads=1,
    epochs=10, num_envs=64, num_steps=2, updates_per_epoch=40, batch_size=64, eval_episodes=50,
)  # fmt: skip


def trained(folder, env_id, **flags):
    meta.train(meta.Args(**QUICK | flags, env_id=env_id, run_dir=folder))
    return meta.evaluate(meta.EvalArgs(checkpoint=folder, sample=False, episodes=200))


def gaussian(mean, spread, count=1):
    return TanhGaussian(torch.tensor([mean, spread], dtype=torch.double).expand(count, 2))


@pytest.mark.smoke
@given(st.floats(-1.5, 1.5), st.floats(0, 1))
def test_the_squashed_density_integrates_to_the_normals_probabilities(mean, spread):
    grid = torch.linspace(-0.99, 0.99, 4001, dtype=torch.double)
    density = gaussian(mean, spread).log_prob(grid[:, None]).exp()
    normal = stats.norm(mean, np.exp(-5 + 3.5 * (np.tanh(spread) + 1)))
    wanted = normal.cdf(np.arctanh(grid.numpy())) - normal.cdf(np.arctanh(-0.99))
    assert_allclose(integrate.cumulative_trapezoid(density, grid, initial=0), wanted, atol=1e-3)


def test_learning_and_acting_sample_the_same_distribution_and_noise_is_added_and_clipped():
    torch.manual_seed(0)
    policy, rng = gaussian(0.4, 0.3, 5000), np.random.default_rng(0)
    normal = stats.norm(0.4, np.exp(-5 + 3.5 * (np.tanh(0.3) + 1)))
    for actions in (policy.rsample().numpy(), policy.act(rng)):
        assert stats.kstest(np.arctanh(actions[:, 0]), normal.cdf).pvalue > 0.01
    assert_allclose(policy.act(rng, greedy=True), np.tanh(0.4))
    assert policy.act(rng, greedy=True, eps=0.1).std() == pytest.approx(0.1, rel=0.05)
    assert abs(policy.act(rng, eps=2.0)).max() == 1
    assert policy.log_prob(torch.tensor([[1.0]])).isfinite().all()


def test_the_continuous_actor_losses_and_their_gradient_match_quadrature():
    """Under two critics, of which the lower is -(a - 0.5)^2."""
    torch.manual_seed(0)
    outputs = torch.tensor([-0.2, 0.1], dtype=torch.double, requires_grad=True)
    policy, stored = TanhGaussian(outputs.expand(200_000, 1, 2)), torch.full((200_000, 1, 1), 0.1)

    def outputs_of(hidden, action, frozen=False):
        return torch.stack([1 - (action[..., 0] - 0.5) ** 2, -((action[..., 0] - 0.5) ** 2)])

    def normal(mean, spread):
        return stats.norm(mean, np.exp(-5 + 3.5 * (np.tanh(spread) + 1)))

    def cost(mean, spread):
        return normal(mean, spread).expect(lambda u: (np.tanh(u) - 0.5) ** 2)

    q = QFunction(SimpleNamespace(outputs=outputs_of, q_values=lambda outputs: outputs), hidden=None)
    terms = meta.actor_loss_terms(meta.Args(), meta.PopArt(1, False), policy, q, stored, q.of_action(stored))
    (gradient,) = torch.autograd.grad(terms["online_loss"].mean(), outputs)
    slopes = optimize.approx_fprime([-0.2, 0.1], lambda point: cost(*point), 1e-4)
    assert_allclose([terms["online_loss"].mean().item(), *gradient], [cost(-0.2, 0.1), *slopes], rtol=0.02)

    u = normal(-0.2, 0.1)
    is_better = u.cdf(np.arctanh(0.1)) + u.sf(np.arctanh(0.9))  # than a drawn action
    log_density = np.log(u.pdf(np.arctanh(0.1)) / (1 - 0.1**2))
    assert terms["cloning_loss"].mean().item() == pytest.approx(-is_better * log_density, rel=0.02)


@pytest.mark.parametrize(
    "flags",
    [
        {},
        dict(online_coef=0.0, cloning_coef=1.0),
        dict(two_hot=True, value_range=(-20, 1), num_bins=16, online_coef=1.0),
    ],
)
def test_the_optimum_of_a_quadratic_bandit_is_found(tmp_path, flags):
    result = trained(tmp_path, "meta_envs:Quadratic", reward_scale=1.0, width=8, head_width=64, **flags)
    assert result["score"] > (-0.25 if flags else -0.05)  # the middle of the box gets -1.33, and chance -4
    assert rows(tmp_path)[-1]["baselines/scripted"] == pytest.approx(0, abs=1e-6)
    assert_allclose(plainrl.load_policy(tmp_path, deterministic=True).act([0.5]), [12.5, -3], atol=0.4)


@pytest.mark.parametrize("binary", [False, True])
def test_the_entries_of_an_action_learn_to_work_together(tmp_path, binary):
    assert trained(tmp_path, "meta_envs:Parity", env_kwargs={"binary": binary})["score"] == 1  # chance gets 0.5


def test_a_cue_in_a_picture_is_recalled_under_a_mask(tmp_path, capsys):
    """The environment asserts that no forbidden or missing choice is made."""
    flags = dict(seq_model="rnn", reward_scale=0.01, num_steps=6, batch_size=32, epochs=16)
    result = trained(tmp_path, "own_envs:Recall", **flags)
    assert result["info/score/right"] > 1.9  # of 2; chance gets 1
    assert "is text, and is left out" in capsys.readouterr().err
    assert np.load(tmp_path / "replay" / "000000009.npz")["pictures_0"].dtype == np.uint8


def test_a_continuous_task_is_inferred_from_the_first_attempt(tmp_path):
    result = trained(tmp_path, "meta_envs:SeededGoal", seq_model="rnn", k_episodes=3, num_steps=6, epochs=15)
    first, _, last = result["return_by_attempt"]
    assert first < -0.4 and last > -0.1  # a blind guess gets -0.49 at best
    flags = dict(checkpoint=tmp_path, sample=False, episodes=200)
    wiped = meta.evaluate(meta.EvalArgs(**flags, wipe_memory=True, plot=tmp_path / "a.png"))
    assert max(wiped["return_by_attempt"]) < -0.4 and (tmp_path / "a.png").exists()


@pytest.mark.smoke
@given(st.integers(0, 2**32), st.sampled_from([1e-8, 1.0, 1e6]))
def test_inputs_are_standardised_by_all_batches_so_far(seed, scale):
    rng, norm = np.random.default_rng(seed), InputNorm(3)
    batches = scale * (rng.normal(size=(5, 40, 3)) * [1, 0, 3] + rng.normal(size=(5, 1, 3)) * [2, 0, 0] + [0, 7, 50])
    for batch in torch.tensor(batches, dtype=torch.float32):
        norm(batch)
    seen = batches.reshape(-1, 3)
    found = norm.eval()(torch.tensor(seen, dtype=torch.float32))
    assert_allclose(found[:, ::2], stats.zscore(seen[:, ::2]), atol=0.01)
    assert found[:, 1].abs().max() < 0.01 and norm.count == 5


def test_a_greedy_evaluation_is_greedy(tmp_path):
    flags = dict(preset="smoke", env_id="meta_envs:Quadratic", learning_rate=0.0, epochs=1, eval_episodes=300)
    for greedy in (False, True):
        meta.train(meta.Args(**flags, greedy_eval=greedy, run_dir=tmp_path / str(greedy), num_threads=1))
        best = load_checkpoint(tmp_path / str(greedy), "meta_rl")
        args = meta.Args.from_settings(best.settings)
        shape = args.task.shape()
        policy = as_policy(partial(meta.RolloutPolicy, meta.make_agent(args, shape, best.tensors)), shape, sample=False)
        wanted = progress_metrics(args.task, policy, 300, 0)["eval/return"]
        assert (best.progress["best_score"] == wanted) == greedy


def test_a_masked_choice_has_no_probability_and_leaves_the_entropys_gradient_finite():
    logits = torch.zeros(1, 3, requires_grad=True)
    policy = meta.Categorical(meta.Args(), logits, torch.tensor([[True, False, True]]))
    assert policy.probabilities.tolist() == [[0.5, 0, 0.5]] and policy.entropy().item() == pytest.approx(np.log(2))
    assert torch.autograd.grad(policy.entropy(), logits)[0].isfinite().all()
