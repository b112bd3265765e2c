"""V, M, C, the play loop and the dream, each against an oracle that shares no step with it."""

from contextlib import ExitStack

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from safetensors.numpy import load_file
from torch import distributions
from torch.testing import assert_close
from world_agents import load_agent, new_agent

import es_world_models_mpi as wm
from common.checkpoint import named
from common.errors import UserError
from common.torch_tools import snapshot
from envs.pixels.games import make_game
from extras.world_models.agent_parts import load_part, mark_finished
from extras.world_models.dataset import to_batch
from extras.world_models.lstm import LSTM

CPU = torch.device("cpu")


def make_agent(**flags):
    torch.manual_seed(0)
    agent = new_agent(wm.Args(preset="smoke", **flags))
    agent.memory.starts.rows.normal_()
    return agent.requires_grad_(False)


def random_weights(agent, count):
    return torch.randn(count, len(agent.controller.weights))


def count(module):
    return sum(x.numel() for x in module.parameters())


@pytest.mark.parametrize(
    ("env_id", "sizes"),
    # torch's LSTM has a second bias. In Doom it stands in for the weights of the original's restart flag.
    [("carracing", (4_348_547, 422_368 + 4 * 256, 867)), ("doom", (4_446_915, 1_678_785, 1_088 + 1))],
)
def test_the_paper_preset_has_the_published_sizes(env_id, sizes):
    agent = new_agent(wm.Args(env_id=env_id))
    assert (count(agent.vision), count(agent.memory), len(agent.controller.weights)) == sizes


@pytest.mark.smoke
@pytest.mark.parametrize("mode", ["z", "zh", "zc", "zch", "z-hidden"])
def test_the_controller_reads_bias_then_rows(mode):
    agent = make_agent(controller=mode)
    weights, z, state = random_weights(agent, 3), torch.randn(3, 4), wm.LstmState(*torch.randn(2, 3, 8))
    actions = agent.controller(weights, z, state)
    for row, own in enumerate(weights.numpy()):
        x = np.concatenate([{"z": z, "h": state.h, "c": state.c}[name][row] for name in mode.removesuffix("-hidden")])
        if mode == "z-hidden":
            x, own = np.tanh(own[:40] + x @ own[40:200].reshape(4, 40)), own[200:]
        steer, gas, brake = np.tanh(own[:3] + x @ own[3:].reshape(-1, 3))
        assert_allclose(actions[row], [steer, (gas + 1) / 2, max(brake, 0)], atol=1e-5)


def test_components_are_white_and_keep_the_largest_variance():
    pca = make_agent(components=2).controller.pca
    inputs = 5 + torch.randn(4000, 12) * torch.tensor([0.1] * 10 + [3.0, 2.0])
    pca.fit(inputs)
    assert_close(pca(inputs).T.cov(), torch.eye(2), atol=0.01, rtol=0)
    assert pca.basis[:10].abs().max() < 0.01


@pytest.mark.smoke
def test_kl_is_torchs():
    mu, logvar = torch.randn(2, 5, 4)
    exact = distributions.kl_divergence(distributions.Normal(mu, (logvar / 2).exp()), distributions.Normal(0.0, 1.0))
    assert_close(wm.kl_from_prior(mu, logvar), exact.sum(-1))


def test_latents_are_sampled_with_the_posteriors_deviation():
    torch.manual_seed(0)
    assert wm.reparameterise(torch.zeros(20_000), torch.full([20_000], np.log(9.0))).std() == pytest.approx(3, abs=0.05)


@pytest.mark.smoke
@pytest.mark.parametrize("vision", ["vae", "patch-vae"])
def test_kl_costs_nothing_below_the_floor(vision):
    def gradient(tolerance):
        model = make_agent(vision=vision, kl_tolerance=tolerance).vision.requires_grad_()
        losses = model.losses(torch.rand(3, 3, 64, 64))
        (losses["vision"] - losses["reconstruction"]).backward()
        return model.encoder[-1].bias.grad.abs().max()

    assert gradient(50.0) == 0 < gradient(0.0)


@pytest.mark.parametrize("kind", ["vae", "patch-vae"])
def test_bright_pixels_share_their_extra_weight(kind):
    vision, images = make_agent(vision=kind, bright_weight=10.0, kl_tolerance=100.0).vision, torch.zeros(2, 3, 64, 64)
    vision.decode = lambda z: torch.zeros(len(z), 3, 64, 64)
    images[0, 0, 0, :2], images[1, 0, 0, :24], images[:, 1, 5, 5] = 1, 1, 1  # red pixels, and a green one
    losses = vision.losses(images)
    assert losses["reconstruction"] == (3 + 25) / 2
    assert losses["vision"] - 400 == pytest.approx(14 + 10 * (2 * 8 / 10 + 24 * 8 / 32) / 2)


def test_each_part_of_the_vae_gan_descends_its_own_loss():
    model = make_agent(vision="vae-gan").vision.requires_grad_().train()
    losses = model.losses(torch.rand(4, 3, 64, 64))
    owners = [("encoder", model.encoder), ("generator", model.decoder)]
    owners += [("discriminator", model.features), ("discriminator", model.discriminator)]
    wanted = [torch.autograd.grad(losses[name], list(part.parameters()), retain_graph=True) for name, part in owners]
    model.backward(losses)
    for (_, part), gradients in zip(owners, wanted, strict=True):
        assert_close([x.grad for x in part.parameters()], list(gradients))
    assert model.encoder[1].running_mean.any()  # batch norm is live
    model.encoder[-1].bias.data.fill_(-6)
    assert model.encode(torch.rand(4, 3, 64, 64))[1].max() < -1  # no tanh confines the posterior


@pytest.mark.smoke
@given(st.integers(1, 4), st.integers(1, 5), st.integers(0, 1000))
def test_the_mixture_loss_is_torchs(components, size, seed):
    torch.manual_seed(seed)
    (logit, mean, log_std), z = torch.randn(3, 2, components, size), torch.randn(2, size)
    parts = distributions.Normal(mean.mT, log_std.mT.exp())
    exact = distributions.MixtureSameFamily(distributions.Categorical(logits=logit.mT), parts)
    assert_close(wm.Prediction(logit, mean, log_std, None, None).nll(z), -exact.log_prob(z))


@pytest.mark.smoke
@pytest.mark.parametrize("temperature", [1e-4, 1.0, 1.5])
def test_dreamed_latents_have_the_tempered_mixtures_moments(temperature):
    torch.manual_seed(0)
    logit, mean, std = torch.tensor([[0.0, 1.0, -1.0], [-2.0, 0.5, 3.0], [0.5, 1.0, 0.2]])
    draws, odds = 200_000, distributions.Categorical(logits=logit / temperature)
    exact = distributions.MixtureSameFamily(odds, distributions.Normal(mean, std * temperature**0.5))
    prediction = wm.Prediction(*(x[:, None].expand(draws, 3, 1) for x in (logit, mean, std.log())), None, None)
    z = prediction.sample(temperature, torch.rand(draws, 1), torch.randn(draws, 1))
    assert z.mean() == pytest.approx(exact.mean.item(), abs=0.02)
    assert z.var() == pytest.approx(exact.variance.item(), rel=0.02)


@pytest.mark.smoke
def test_mdn_rnn_losses_skip_padding_and_what_follows_a_death():
    memory, rng = make_agent(env_id="doom", reward_coef=0.5).memory, np.random.default_rng(0)

    def episode(steps, died):
        mu, action, reward = rng.normal(size=(steps + 1, 4)), rng.normal(size=(steps, 1)), rng.normal(size=steps)
        return dict(mu=mu, logvar=mu, action=action, reward=reward, terminated=np.arange(steps) == steps - died)

    episodes, latent, done, reward = [episode(5, died=True), episode(3, died=False), episode(1, died=True)], 0, 0, 0
    for each in episodes:
        z, state = torch.tensor(each["mu"]).float(), memory.initial_state(1)
        for t, action in enumerate(torch.tensor(each["action"]).float()):
            state = memory.step(z[t][None], action[None], state)
            said = memory.predict(state.h)
            latent += 0 if each["terminated"][t] else said.nll(z[t + 1][None]).mean()
            done += -10 * said.done.sigmoid().log() if each["terminated"][t] else -(1 - said.done.sigmoid()).log()
            reward += (said.reward - each["reward"][t] / 4) ** 2
    batch = to_batch(episodes, CPU)
    losses = memory.losses(batch.mu, batch, 9)
    wanted = {"memory": latent + done + reward / 2, "latent": latent, "done": done, "reward": reward}
    assert {name: 9 * x.item() for name, x in losses.items()} == pytest.approx(
        {name: x.item() for name, x in wanted.items()}, rel=1e-5
    )


@pytest.mark.parametrize("env_id", ["carracing", "doom"])
def test_playing_gives_the_states_of_the_training_pass(env_id):
    agent = make_agent(env_id=env_id, sample_latent=False)
    with ExitStack() as cleanup:
        games = [cleanup.enter_context(make_game(env_id, action_repeat=4)) for _ in range(2)]
        frames = np.stack([game.reset(3, max_steps=limit) for game, limit in zip(games, (12, 32), strict=True)])
        weights = random_weights(agent, 2)
        transitions = list(wm.rollout(agent, weights, games, frames, np.arange(2)))
        assert [list(now.live) for now in transitions] == [[0, 1]] * 3 + [[1]] * 5
        seen = [games[1].reset(3)] + [games[1].step(now.action[-1])[0] for now in transitions[:-1]]
    z, actions = agent.vision.encode(wm.to_images(np.stack(seen)))[0], np.stack([now.action[-1] for now in transitions])
    h = torch.cat([torch.zeros(1, 8), agent.memory.lstm(torch.cat([z, torch.tensor(actions)], -1))[0][:-1]])
    assert_close(torch.stack([now.z[-1] for now in transitions]), z)
    assert_close(torch.stack([now.state.h[-1] for now in transitions]), h)
    if env_id == "carracing":
        assert_allclose(agent.controller(weights[1].expand(8, -1), z, wm.LstmState(h, h)), actions, atol=1e-5)


def test_dreams_that_begin_anywhere_have_the_state_of_that_step(tmp_path):
    flags = dict(preset="smoke", env_id="doom", dream_starts="anywhere", sample_latent=False, buttons=True)
    wm.train(wm.Args(**flags, generations=1, num_workers=1, test_episodes=0, run_dir=tmp_path))
    memory, recorded = load_agent(tmp_path).memory.requires_grad_(False), []
    for path in (tmp_path / "episodes" / "latents").iterdir():
        episode = {name: torch.tensor(x).float() for name, x in load_file(path).items()}
        pressed = (episode["action"] > 1 / 3).float() - (episode["action"] < -1 / 3).float()
        h = torch.nn.LSTM.forward(memory.lstm, torch.cat([episode["mu"][:-1], pressed], -1))[0]
        recorded.append(torch.cat([episode["mu"][:-1], torch.cat([0 * h[:1], h[:-1]])], -1))
    mu, _, state = memory.dream_start(np.arange(10))
    assert state.h.any() and torch.cdist(torch.cat([mu, state.h], -1), torch.cat(recorded)).amin(1).max() < 2e-3


def test_the_split_vae_keeps_a_fireball_out_of_the_rooms_code():
    vision, images = make_agent(vision="split-vae", latent_size=9).vision, torch.full([2, 3, 64, 64], 0.6)
    images[1, 0, 30:32, 10:12] = 1
    plain, fiery = vision.encode(images)[0]
    assert_close(plain[:3], fiery[:3])
    assert (plain[3:] != fiery[3:]).all()
    assert vision.split(images)[1].expm1().sum(1).tolist() == pytest.approx([0, 4])  # each pixel counts once


def dream_returns(agent, weights, seeds, max_steps):
    return wm.dream_returns(agent, np.array(seeds), weights, max_steps)["return"]


@pytest.mark.smoke
@pytest.mark.parametrize(("end", "dropout"), [("threshold", 0), ("sample", 0), ("expected", 0), ("sample", 0.3)])
def test_a_batch_of_dreams_equals_one_at_a_time(end, dropout):
    agent = make_agent(env_id="doom", dream_end=end, dream_dropout=dropout, temperature=1.2, done_weight=1.0)
    agent.memory.done.weight.mul_(12)
    agent.memory.done.bias.fill_(-2.5)
    weights, seeds = random_weights(agent, 8), [5, 6, 7, 8, 5, 6, 9, 10]
    together = dream_returns(agent, weights, seeds, 300)
    alone = [dream_returns(agent, own[None], [seed], 300)[0] for own, seed in zip(weights, seeds, strict=True)]
    assert_allclose(together, alone, rtol=1e-4)
    assert len(set(together)) > 2


@pytest.mark.parametrize(
    ("end", "odds", "wanted"),
    # With a constant chance p of the end, the steps are geometric with mean 1 / p, and each is 4 frames.
    # A head that counts each end 3 times says 1/2 where p is 1/4.
    [("threshold", 0.4, 202), ("threshold", 0.6, 4), ("sample", 0.5, 16), ("expected", 0.5, 16)],
)
def test_how_a_dream_ends(end, odds, wanted):
    agent = make_agent(env_id="doom", dream_end=end, done_weight=3.0)
    agent.memory.done.weight.zero_()
    agent.memory.done.bias.fill_(np.log(odds / (1 - odds)))
    assert dream_returns(agent, random_weights(agent, 2000), range(2000), 202).mean() == pytest.approx(
        wanted, rel=1e-6 if end == "threshold" else 0.05
    )


def test_a_dream_of_the_car_pays_what_the_reward_head_says():
    agent = make_agent(done_coef=0.0)
    agent.memory.reward.weight.zero_()
    agent.memory.reward.bias.fill_(0.5)
    assert_allclose(dream_returns(agent, random_weights(agent, 2), [0, 1], 30), 15)


@pytest.mark.parametrize("changed", ["vision", "memory"])
def test_parts_that_do_not_belong_together_are_refused(changed):
    agent = make_agent()
    for part in ("vision", "memory", "controller"):
        mark_finished(agent, part)
    next(agent.get_submodule(changed).parameters()).add_(1)
    mark_finished(agent, changed)  # a finished part, but not the one that the later parts were built on
    other = make_agent()
    with pytest.raises(UserError, match=f"the {'memory' if changed == 'vision' else 'controller'} in X was made for"):
        for part in ("vision", "memory", "controller"):
            load_part(other, part, named(snapshot(params=agent), "params/"), "X")


@pytest.mark.smoke
def test_each_candidate_is_scored_on_its_own_row_of_episodes():
    agent = make_agent(done_coef=0.0)
    candidates, seeds = random_weights(agent, 3), np.arange(6).reshape(3, 2)
    with wm.open_ranks(wm.Agent, wm.Args) as ranks:
        ranks.broadcast(agent)
        played = ranks.map(wm.dream_returns, seeds, 4, candidates.numpy(), max_steps=20)
    alone = [dream_returns(agent, own.expand(2, -1), row, 20) for own, row in zip(candidates, seeds, strict=True)]
    assert_allclose(played["return"], alone, rtol=1e-4)


@pytest.mark.parametrize(
    "options",
    [{}, {"bias": False}, {"num_layers": 2}, {"bidirectional": True}, {"proj_size": 2}, {"batch_first": True}],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_one_step_of_the_lstm_is_torchs_under_every_option(options):
    ours, theirs, x = LSTM(3, 5, **options).eval(), torch.nn.LSTM(3, 5, **options), torch.randn(1, 4, 3)
    theirs.load_state_dict(ours.state_dict())
    state = theirs(x)[1]
    assert_close(ours(x, state), theirs(x, state))


def test_an_edit_to_the_lstm_reaches_training_and_dreams_alike():
    agent = make_agent(done_coef=0.0)
    weights, z, action = random_weights(agent, 2), torch.randn(3, 2, 4), torch.randn(3, 2, 3)
    before = agent.memory(z, action).mean, dream_returns(agent, weights, [0, 1], 20)
    agent.memory.lstm.register_forward_pre_hook(lambda _, inputs: (2 * inputs[0], inputs[1]))
    assert not torch.allclose(agent.memory(z, action).mean, before[0])
    assert not np.allclose(dream_returns(agent, weights, [0, 1], 20), before[1])
