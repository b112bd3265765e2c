"""The four memories: sizes, causality, acting against learning, and slow statements of their formulas."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_sequence
from torch.testing import assert_close

import meta_rl_amago_style as meta
from envs.trial_rows import TrialShape
from extras.meta_rl.gru import FastGRU
from extras.meta_rl.steps import Steps

SHAPE = TrialShape(4, 5, 80, (5,))
MODELS = [
    *(dict(seq_model=name) for name in ("ff", "rnn", "transformer", "mamba")),
    dict(positions="rotary", normformer=False),
    dict(positions="learned", sigma_reparam=False, head_scaling=False),
]
each_model = pytest.mark.parametrize("settings", MODELS, ids=lambda settings: next(iter(settings.values())))


def model(**settings):
    """With every weight moved from its start, where a gain of 1 or a bias of 0 would hide a mistake."""
    sequence = meta.make_agent(meta.Args(preset="smoke", **settings), SHAPE).sequence.eval().double()
    torch.manual_seed(0)
    for parameter in sequence.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    return sequence


def whole(sequence, *windows, start=0):
    time = torch.cat([start + torch.arange(len(x)) for x in windows])
    lengths = [len(x) for x in windows]
    return sequence(torch.cat(windows), meta.Layout(torch.tensor(lengths), time)).split(lengths)


def step(sequence, x, time, memory):
    return sequence(x, meta.Layout(torch.ones_like(time), time), memory)


def noise(*shape):
    return torch.randn(*shape, dtype=torch.float64)


@pytest.mark.parametrize(
    ("name", "size"), [("ff", 420_224), ("rnn", 289_408), ("transformer", 606_116), ("mamba", 358_784)]
)
def test_sizes_are_the_originals(name, size):
    agent = meta.make_agent(meta.Args(seq_model=name), SHAPE)
    parts = agent.step_encoder, agent.sequence, agent.actor, agent.critics
    assert [sum(x.numel() for x in part.parameters()) for part in parts] == [9_792, size, 107_811, 431_244]
    assert sum(x.numel() for x in meta.make_optimizer(agent).param_groups[0]["params"]) == 548_847 + size


@pytest.mark.smoke
@each_model
@torch.no_grad()
def test_steps_equal_whole_trials_when_these_begin_at_different_times(settings):
    sequence, plans = model(**settings), [[70], [3, 1, 60, 6], [35, 35]]
    x, time = noise(3, 70, 8), torch.stack([torch.cat([torch.arange(n) for n in plan]) for plan in plans])
    memory = [each.double() for each in sequence.initial_state(3, 70)]
    stepped = torch.stack([step(sequence, x[:, t], time[:, t], memory) for t in range(70)], 1)
    for index, plan in enumerate(plans):
        assert_close(stepped[index], torch.cat(whole(sequence, *x[index].split(plan))), atol=1e-6, rtol=0)


@each_model
@pytest.mark.parametrize("longest", [12, 70])
def test_an_output_reads_its_own_past_and_nothing_else(settings, longest):
    windows = [noise(length, 8).requires_grad_() for length in (longest, 9, 2)]
    (whole(model(**settings), *windows)[1][5] @ noise(16)).backward()
    read = [x.grad.abs().sum(1).nonzero().flatten().tolist() for x in windows]
    assert read == [[], [5] if settings.get("seq_model") == "ff" else [0, 1, 2, 3, 4, 5], []]


@torch.no_grad()
def test_a_full_cache_drops_its_oldest_entry_and_time_goes_on():
    sequence = model(num_layers=1)
    x, memory = noise(9, 8), [each.double() for each in sequence.initial_state(1, 4)]
    stepped = [step(sequence, x[t, None], torch.tensor([t]), memory) for t in range(9)]
    assert_close(stepped[-1][0], whole(sequence, x[5:], start=5)[0][-1])


@torch.no_grad()
def test_rotary_positions_are_relative():
    sequence, x = model(positions="rotary", num_layers=1), noise(6, 8)
    assert_close(whole(sequence, x), whole(sequence, x, start=17), atol=1e-5, rtol=0)
    assert not torch.allclose(whole(sequence, x)[0][-1], whole(sequence, x[[1, 0, 2, 3, 4, 5]])[0][-1], atol=1e-4)


@pytest.mark.smoke
@torch.no_grad()
def test_the_transformer_is_its_formula():
    sequence, inputs = model(), noise(5, 8)
    waves = [[(math.sin, math.cos)[i % 2](t / 10_000 ** (i // 2 / 8)) for i in range(16)] for t in range(3, 8)]
    x = sequence.first(inputs) + torch.tensor(waves)
    for layer in sequence.layers:
        query, key, value = layer.qkv(layer.attention_norm(x)).split(16, 1)
        mixed = torch.zeros_like(x)
        for t, head in np.ndindex(5, 2):
            part = slice(8 * head, 8 * head + 8)
            attention = (key[: t + 1, part] @ query[t, part] / 8**0.5).softmax(0)
            mixed[t, part] = layer.head_gain[head] * attention @ value[: t + 1, part]
        x = x + layer.extra_attention_norm(layer.out(mixed))
        x = x + layer.down(layer.extra_mlp_norm(functional.leaky_relu(layer.up(layer.mlp_norm(x)), 0.01)))
    assert_close(whole(sequence, inputs, start=3)[0], sequence.last(x), atol=1e-5, rtol=0)


def test_sigma_reparam_holds_the_spectral_norm_at_its_gain():
    linear = meta.make_agent(meta.Args(preset="smoke"), SHAPE).eval().sequence.layers[0].up
    raw, reparam = linear.parametrizations.weight.original, linear.parametrizations.weight[0]
    assert torch.linalg.matrix_norm(linear.weight, 2).item() == pytest.approx(1, abs=1e-3)
    raw.data[0] += 1
    reparam.gain.data.fill_(-3)
    left = reparam.left.clone()
    assert torch.linalg.matrix_norm(linear.weight, 2) > 4 and reparam.left.equal(left)
    weight = [linear.train().weight for _ in range(10)][-1]
    assert torch.linalg.matrix_norm(weight, 2).item() == pytest.approx(3, abs=1e-3)
    # The scale of the raw weight has no effect, and the gradient must know that.
    (gradient,) = torch.autograd.grad(weight[0].sum(), raw)
    assert gradient.norm() > 0.1 and abs((gradient * raw).sum()) < 1e-4


def slow_mamba_block(block, x):
    signal, gate = block.in_projection(block.norm(x)).chunk(2, 1)
    kernel = block.conv_weight.T[:, None]
    u = functional.silu(functional.conv1d(signal.T, kernel, block.conv_bias, padding=3, groups=32)[:, : len(x)].T)
    low_rank, b, c = block.selection(u).split([1, 16, 16], 1)
    delta, state, outputs = functional.softplus(block.delta(low_rank)), 0, []
    for t in range(len(x)):
        state = (delta[t, :, None] * -block.log_rate.T.exp()).exp() * state + torch.outer(delta[t] * u[t], b[t])
        outputs.append(state @ c[t] + block.skip * u[t])
    return x + block.out_projection(torch.stack(outputs) * functional.silu(gate))


@pytest.mark.smoke
@pytest.mark.parametrize("delta_bias", [0, 40])  # with 40, a product of decays underflows within a few steps
@pytest.mark.parametrize("lengths", [[1], [11, 4], [2, 1, 70, 8]])
def test_mamba_and_its_gradients_equal_a_plain_loop(delta_bias, lengths):
    sequence, windows = model(seq_model="mamba"), [noise(length, 8) for length in lengths]
    sequence.blocks[0].delta.bias.data += delta_bias
    slow = [sequence.first(x) for x in windows]
    for block in sequence.blocks:
        slow = [slow_mamba_block(block, x) for x in slow]
    outputs, weights = (torch.cat(whole(sequence, *windows)), sequence.last(torch.cat(slow))), noise(sum(lengths), 16)
    assert_close(*outputs)
    assert_close(*(torch.autograd.grad((y * weights).sum(), list(sequence.parameters())) for y in outputs))


def test_mambas_operations_hardly_grow_with_the_length():
    def operations(length):
        with torch.profiler.profile() as profile:
            whole(model(seq_model="mamba", num_layers=1), noise(length, 8))[0].sum().backward()
        return sum(event.name == "aten::addcmul_" for event in profile.events())

    assert 0 < operations(1024) == operations(8192) < 200


def test_inputs_are_observation_previous_reward_and_previous_action():
    shape, rows = TrialShape(1, 3, 9, (3,)), torch.tensor([[0.5, 0, -1, 0], [0.25, 7, 2, 1]])
    steps = Steps(shape, rows, rows[[0, 0]], torch.arange(2))
    plain = meta.make_agent(meta.Args(preset="smoke"), shape).inputs
    assert type(plain) is meta.StepInputs and plain(steps).tolist() == [[0.5, 0, 0, 0, 0], [0.25, 7, 0, 0, 1]]
    args = meta.Args(preset="smoke", previous_step=False, previous_observation=True, frequencies=1)
    wanted = torch.tensor([0.25, 0.5, 0, 0, 0, 0, 0.5**0.5, 1, 0.5**0.5, 0])
    assert_close(meta.make_agent(args, shape).inputs(steps)[1], wanted)


def test_the_papers_agent_has_no_layer_from_extras():
    args = meta.Args()
    agent = meta.make_agent(args, args.task.shape())
    parts = [*map(type, agent.modules()), agent.distribution.func, agent.td_loss]
    assert {part.__module__.partition(".")[0] for part in parts} == {"meta_rl_amago_style", "torch"}


@pytest.mark.parametrize("lengths", [[1], [3, 7, 1, 7]])
def test_the_gru_written_out_is_torchs_with_its_gradients(lengths):
    torch.manual_seed(0)
    model = meta.GruModel(meta.Args(preset="smoke")).double()
    x = torch.randn(sum(lengths), 8, dtype=torch.double, requires_grad=True)
    ours = model(x, meta.Layout(torch.tensor(lengths), torch.zeros(len(x))))
    theirs = model.last(torch.cat([nn.GRU.forward(model.gru, window)[0] for window in x.split(lengths)]))
    direction, inputs = torch.randn_like(ours), [x, *model.parameters()]
    torch.testing.assert_close(*((y, *torch.autograd.grad(y, inputs, direction)) for y in (ours, theirs)))


@pytest.mark.parametrize(
    "options", [{}, dict(dropout=0.5), dict(bias=False), dict(bidirectional=True), dict(batch_first=True)], ids=str
)
@pytest.mark.parametrize("call", ["packed", "from a state", "dense"])
def test_the_fast_gru_honours_every_option_of_torchs(options, call):
    ours, theirs = (kind(3, 4, 2, dtype=torch.double, **options) for kind in (FastGRU, nn.GRU))
    theirs.load_state_dict(ours.state_dict())
    x, state = noise(12, 3).requires_grad_(), noise(4 if ours.bidirectional else 2, 3, 4)
    results = []
    for gru in (ours, theirs):
        torch.manual_seed(0)
        inputs = x.view(4, 3, 3) if call == "dense" else pack_sequence(x.split([3, 8, 1]), enforce_sorted=False)
        output, final = gru(inputs, state if call == "from a state" else None)
        output = output if call == "dense" else output.data
        loss = output.sin().sum() + final.cos().sum()
        results.append((output, final, *torch.autograd.grad(loss, [x, *gru.parameters()])))
    assert_close(*results)


def test_an_edit_to_the_gru_takes_effect_in_learning():
    sequence, x = model(seq_model="rnn").train(), noise(6, 8)
    before = whole(sequence, x)[0]
    sequence.gru.dropout = 0.5
    assert not torch.allclose(whole(sequence, x)[0], before)
