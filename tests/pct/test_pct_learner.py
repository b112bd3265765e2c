"""The network, K-FAC and the loss, against the original's outputs and against dense linear algebra."""

import copy
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from packing_helpers import DATA
from torch import nn
from torch.distributions import Categorical, kl_divergence

import pct_acktr as pct
from envs.packing.simulator import Nodes
from extras.pct.training_log import TrainingLog
from extras.pct.tree_batch import batch_trees

CPU = torch.device("cpu")
LAYERS = {
    "box1": "embedders.0.0", "box2": "embedders.0.2", "leaf1": "embedders.1.0", "leaf2": "embedders.1.2",
    "item1": "embedders.2.0", "item2": "embedders.2.2", "q": "blocks.0.query", "k": "blocks.0.key",
    "v": "blocks.0.value", "o": "blocks.0.output", "ff1": "blocks.0.mlp.0", "ff2": "blocks.0.mlp.2",
    "context": "context", "pointer": "pointer", "value": "critic",
}  # fmt: skip


def fresh_state(**settings):
    args = pct.Args(preset="smoke", **settings)
    return args, pct.make_train_state(args, pct.make_network(args, CPU))


def small_network(num_blocks=1):
    return pct.Network(pct.NetworkArgs(width=8, hidden_size=8, num_blocks=num_blocks), (7, 6, 4)).double()


def random_trees(rng, count):
    sizes = zip(rng.integers(0, 6, count), rng.integers(1, 9, count), strict=True)
    return [[rng.random((rows, columns)) for rows, columns in [(b, 7), (n, 6), (1, 4)]] for b, n in sizes]


def join(trees):
    boxes, leaves, items = zip(*trees, strict=True)
    return Nodes(*map(np.concatenate, (boxes, leaves, items)), *(np.array([*map(len, x)]) for x in (boxes, leaves)))


def test_the_layout_drawn_in_the_docstring_of_a_tree_batch():
    trees = batch_trees(join([[np.zeros((1, 7)), np.zeros((n, 6)), np.zeros((1, 4))] for n in (1, 2)]), CPU)
    assert trees.tree_of_row.tolist() == [0, 1, 0, 1, 1, 0, 1]
    assert trees.slot_of_row.tolist() == [0, 4, 1, 5, 6, 2, 7]
    assert trees.node_rows.where(trees.node_mask, -1).tolist() == [[0, 2, 5, -1], [1, 3, 4, 6]]
    assert trees.leaf_rows.where(trees.leaf_mask, -1).tolist() == [[2, -1], [3, 4]]


@pytest.mark.smoke
def test_the_network_gives_the_originals_outputs():
    reference, network = np.load(DATA / "network_forward.npz"), pct.Network(pct.NetworkArgs(width=16), (6, 8, 6))
    weights = {
        f"{ours}.{kind}": torch.tensor(reference[f"{theirs}_{kind[0]}"])
        for theirs, ours in LAYERS.items()
        for kind in ("weight", "bias")
        if f"{theirs}_{kind[0]}" in reference
    }
    network.load_state_dict(weights | {"pointer.weight": weights["pointer.weight"].T})  # ours acts on the query
    parts = [(0, 80, 6), (80, 130, 8), (130, 131, 6)]
    trees = [[obs[a:b][obs[a:b, 8] > 0, :size] / 10 for a, b, size in parts] for obs in reference["obs"]]
    log_probs, value = (x.detach() for x in network(join(trees)))
    assert_allclose(log_probs.exp(), reference["probs"][:, : log_probs.shape[1]], atol=1e-6)
    assert_allclose(value, reference["value"], atol=2e-6)
    assert sum(p.numel() for p in pct.Network(pct.NetworkArgs(), (6, 8, 6)).parameters()) == 48_353


@pytest.mark.smoke
@given(st.integers(0, 2**32))
def test_a_tree_depends_on_neither_the_order_of_its_nodes_nor_its_company(seed):
    rng, network = np.random.default_rng(seed), small_network(num_blocks=2).requires_grad_(False)
    trees = random_trees(rng, 4)
    log_probs, values = network(join(trees))
    for (boxes, leaves, item), row, value in zip(trees, log_probs, values, strict=True):
        order = rng.permutation(len(leaves))
        alone, alone_value = network(join([[rng.permutation(boxes), leaves[order], item]]))
        assert_allclose(alone[0], row[order], atol=1e-12)
        assert abs(alone_value - value) < 1e-12 and not row[len(leaves) :].exp().any()


@pytest.mark.smoke
def test_kfac_repeats_twelve_updates_of_the_original():
    reference = {name: torch.tensor(x) for name, x in np.load(DATA / "kfac_mlp.npz").items()}
    network = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4)).double()
    names = {"0.weight": "w1", "0.bias": "b1", "2.weight": "w2", "2.bias": "b2"}
    network.load_state_dict({ours: reference[theirs][0] for ours, theirs in names.items()})
    args = pct.Args(statistics_every=1, kl_clip=0.001, damping=0.01)
    kfac = pct.KFAC(network, args)
    for update in range(12):
        with kfac.tracing() as trace:
            output = network(reference["x"][update])
        log_prob, value = output[:, :3].log_softmax(-1)[range(16), reference["action"][update]], output[:, 3]
        kfac.measure(trace, pct.fisher_loss(log_prob, value, reference["noise"][update]), 16, first=update == 0)
        network.zero_grad()
        batch = pct.Batch(log_prob, value, 0 * value, reference["ret"][update], transitions=[])
        pct.a2c_loss(args, batch)[0].backward()
        nn.utils.clip_grad_norm_(network.parameters(), 0.5)
        kfac.step(update, 1.0)
        for ours, theirs in names.items():
            assert_allclose(network.state_dict()[ours], reference[theirs][update + 1], atol=1e-12)


def measured(network, batches, noise, **settings):
    """K-FAC after seeing these trees, with the gradient of some loss in place."""
    kfac = pct.KFAC(network, pct.Args(**settings))
    with kfac.tracing() as trace:
        outputs = [network(join(batch)) for batch in batches]
    log_prob, value = torch.cat([x[:, 0] for x, _ in outputs]), torch.cat([x for _, x in outputs])
    loss = pct.fisher_loss(log_prob, value, noise)
    kfac.measure(trace, loss, len(value), first=True)
    loss.backward()
    return kfac


@pytest.mark.parametrize("change", ["an in-place activation", "a layer that is never called"])
def test_kfac_takes_the_same_step_with(change):
    trees, network = random_trees(np.random.default_rng(0), 6), small_network()
    twin, noise = copy.deepcopy(network), torch.linspace(-1, 2, 6)
    if change == "an in-place activation":
        twin.blocks[0].mlp[1] = nn.ReLU(inplace=True)
    else:
        twin.spare = nn.Linear(3, 3).double()
    plain, changed = (measured(each, [trees], noise) for each in (network, twin))
    assert plain.step(0, 1.0) == changed.step(0, 1.0) > 0
    assert all(torch.equal(factor.matrix, changed.g[name].matrix) for name, factor in plain.g.items())
    assert all(torch.equal(weight, twin.get_parameter(name)) for name, weight in network.named_parameters())


@pytest.mark.smoke
def test_padding_does_not_reach_the_update():
    """Trees in one batch are padded to the largest; one at a time they are not padded at all."""
    trees, network = random_trees(np.random.default_rng(0), 6), small_network()
    twin, start, noise = copy.deepcopy(network), network.blocks[0].key.weight.clone(), torch.linspace(-1, 2, 6)
    measured(network, [trees], noise).step(0, 1.0)
    measured(twin, [[tree] for tree in trees], noise).step(0, 1.0)
    assert (network.blocks[0].key.weight - start).abs().max() > 1e-6
    for ours, theirs in zip(network.parameters(), twin.parameters(), strict=True):
        assert_allclose(ours.detach(), theirs.detach(), atol=1e-10)


@pytest.mark.smoke
def test_the_step_is_a_dense_solve_that_ends_on_the_trust_region():
    network = small_network()
    kfac = measured(network, [random_trees(np.random.default_rng(1), 40)], torch.ones(40), momentum=0, kl_clip=1e-5)
    before, length = copy.deepcopy(network.state_dict()), 0
    nu = kfac.step(0, 1.0)
    for name, weight in network.named_parameters():
        layer, kind = name.rsplit(".", 1)
        a, g = kfac.a[layer].matrix if kind == "weight" else torch.ones(1, 1), kfac.g[layer].matrix
        fisher = torch.kron(g, a) + kfac.args.damping * torch.eye(weight.numel())
        step, solved = (before[name] - weight.detach()).ravel(), torch.linalg.solve(fisher, weight.grad.ravel())
        assert (step - 0.25 * nu * solved).norm() < 2e-3 * step.norm()  # eigenvalues under 1e-6 count as 0
        length += step @ fisher @ step
    assert nu < 1 and length == pytest.approx(1e-5, rel=1e-3)


def test_for_one_state_the_factors_multiply_to_the_outer_product_of_the_gradient():
    network = small_network()
    kfac = measured(network, [random_trees(np.random.default_rng(2), 1)], torch.ones(1))
    gradient = network.context.weight.grad.ravel()
    assert_allclose(
        torch.kron(kfac.g["context"].matrix, kfac.a["context"].matrix), gradient.outer(gradient), atol=1e-12
    )


@pytest.mark.parametrize("gradient", [0.0, math.nan, math.inf])
def test_a_zero_or_broken_gradient_moves_nothing(gradient):
    network = small_network()
    kfac = measured(network, [random_trees(np.random.default_rng(3), 3)], torch.full((3,), gradient))
    before = copy.deepcopy(network.state_dict())
    for weight in network.parameters():
        weight.grad.fill_(gradient)
    kfac.step(0, 1.0)
    assert all(torch.equal(before[name], weight) for name, weight in network.state_dict().items())
    assert all(np.isfinite(array).all() for array in kfac.save().values())


def test_an_update_with_a_broken_gradient_is_skipped_and_counted():
    args, state = fresh_state()
    factors = iter([math.nan, 1.0])
    state.network.critic.bias.register_hook(lambda gradient: gradient * next(factors))
    log = TrainingLog(args)
    for update in range(2):
        log.add(*pct.train_step(args, state, update))
    metrics = log.row(0, state.network, None)
    assert metrics["losses/skipped"] == 0.5 and all(map(math.isfinite, metrics.values()))


def test_the_log_measures_the_last_update_and_forgets_earlier_rows():
    args, state = fresh_state()
    log = TrainingLog(args)
    for iteration in range(2):
        old_network = copy.deepcopy(state.network)
        batch, metrics = pct.train_step(args, state, iteration)
        log.add(batch, metrics)
        row = log.row(iteration, state.network, None)
    nodes = batch.transitions[-1].nodes
    old, new = (Categorical(logits=network(nodes)[0].double()) for network in (old_network, state.network))
    assert row["losses/kl"] == pytest.approx(kl_divergence(old, new).mean().item(), rel=0.01)
    errors = (batch.returns - batch.value).detach().numpy()
    assert row["losses/explained_variance"] == pytest.approx(1 - errors.var() / batch.returns.numpy().var(), abs=1e-4)
    assert row["losses/value_loss"] == pytest.approx(np.mean(errors**2))


@pytest.mark.smoke
@given(st.integers(0, 2**32), st.sampled_from([0.0, 0.9, 1.0]))
def test_returns_are_the_discounted_rewards_up_to_the_episodes_end(seed, gamma):
    rng = np.random.default_rng(seed)
    reward, ended, last_value = rng.normal(size=(6, 3)), rng.random((6, 3)) < 0.3, rng.normal(size=3)
    for (t, b), got in np.ndenumerate(pct.n_step_returns(reward, ended, last_value, gamma)):
        stop = next((u + 1 for u in range(t, 6) if ended[u, b]), None)
        rewards = reward[t:stop, b].tolist() + ([last_value[b]] if stop is None else [])
        assert got == pytest.approx(sum(gamma**k * r for k, r in enumerate(rewards)))


def test_actions_are_drawn_from_the_policy_and_the_last_state_is_bootstrapped():
    args, state = fresh_state(num_envs=2000, num_steps=1, total_timesteps=4000)
    network, envs = state.network, state.envs
    with torch.no_grad():
        network.pointer.weight *= 30
        batch = pct.collect_rollout(args, network, envs, np.random.default_rng(0))
        assert_allclose(batch.returns[0], 10 * envs.bins.utilisation + network(envs.observe())[1].numpy(), atol=1e-5)
    surprise = -batch.log_prob - batch.entropy  # has mean 0 if the samples follow the probabilities
    assert surprise.std() > 0.3 and abs(surprise.mean()) < 3 * surprise.std() / 2000**0.5


@pytest.mark.smoke
def test_the_entropy_bonus_flattens_the_policy():
    args, state = fresh_state(ent_coef=1.0, actor_coef=0.0, critic_coef=0.0)
    network, envs = state.network, state.envs
    batch = pct.collect_rollout(args, network, envs, np.random.default_rng(0))
    weight = network.pointer.weight
    (uphill,) = torch.autograd.grad(batch.entropy.mean(), weight, retain_graph=True)
    (gradient,) = torch.autograd.grad(pct.a2c_loss(args, batch)[0], weight)
    assert uphill.abs().max() > 0
    assert_allclose(-gradient, uphill, rtol=1e-4, atol=1e-9)


@pytest.mark.parametrize("optimizer", ["acktr", "a2c"])
def test_it_learns_to_pack(optimizer, tmp_path):
    """Random leaves fill 56%, the untrained network's favourites 72%, and the best heuristic 77%."""
    budget = dict(total_timesteps=12_288, num_envs=16)
    pct.train(pct.Args(preset="cpu", optimizer=optimizer, num_threads=1, run_dir=tmp_path, **budget))
    assert pct.evaluate(pct.EvalArgs(checkpoint=tmp_path, episodes=100))["score"] > 0.78
