"""In-context meta-RL in the style of AMAGO (Grigsby et al. 2024, arXiv:2310.09971 and arXiv:2411.11188).

    python meta_rl_amago_style.py --preset cpu                       train on a laptop
    python meta_rl_amago_style.py eval --video play.gif --plot k.png score and watch the bundled policy
    torchrun --nproc-per-node 2 meta_rl_amago_style.py               share each update among processes

A trial is several attempts on one hidden lake. A causal sequence model reads the trial so far, and an off-policy
actor-critic maximises the return of the whole trial, so that the agent learns to explore and to remember.
docs/meta_rl.md lists the differences from the original.

Shapes: B trials, T steps, N rows of all a batch's trials laid end to end, D width, G discounts, C critics, A actions.
"""

import copy
import dataclasses
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from common import machine
from common.checkpoint import Tensors, load_checkpoint, named
from common.cli import check_command_line, require_extra, run_command
from common.errors import flag, require
from common.replay import ACTION, MAX_TRIAL_STEPS, REWARD, TERMINATED, Overhang, Replay, TrialShape, Windows
from common.run import Run, starting_weights
from common.settings import Count, Device, RunArgs, require_between, require_multiple

if __name__ == "__main__":
    require_extra("meta-rl")

from envs.lake.lakes import NEW_ATTEMPT, Rules
from envs.lake.tasks import LAKE, Exam, Policy, Task, progress_metrics, run_exam
from envs.trials import Trials, trial_return

PRESETS: dict[str, dict[str, Any]] = {
    "paper": {},
    "cpu": dict(
        lake_size=4, k_episodes=5, max_episode_steps=8, frequencies=3, previous_observation=True,
        width=64, num_layers=2, num_heads=4, expansion=2, state_size=4, dropout=0.0, head_width=64, num_critics=2,
        gammas=(0.7, 0.9, 0.97), n_step=3, tau=0.02, learning_rate=2e-3, final_learning_rate=0.0, warmup_updates=100,
        epochs=150, num_envs=128, num_steps=64, updates_per_epoch=60, batch_size=16, buffer_size=5000,
        epsilon=(0.5, 0.05), epsilon_fraction=0.5, eval_every=10, checkpoint_every=10, eval_episodes=500,
    ),
    "smoke": dict(
        lake_size=3, k_episodes=2, max_episode_steps=5, width=16, num_layers=2, num_heads=2, head_width=16,
        epochs=4, num_envs=4, num_steps=7, updates_per_epoch=2, batch_size=4, buffer_size=8, num_bins=16,
        learning_rate=1e-3, warmup_updates=3, eval_every=2, eval_episodes=8, checkpoint_every=1,
    ),
}  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class Args(RunArgs):
    """Train an agent that adapts from its memory alone. `eval` scores one."""

    method: ClassVar = "meta_rl"
    presets: ClassVar = PRESETS
    may_change: ClassVar = (*RunArgs.may_change, "epochs", "num_threads", "disk_buffer", "demonstrations")

    env_id: str = LAKE
    """or any Gymnasium id with flat observations and discrete actions; another package's is package:Name"""
    lake_size: int = 5
    """side of the lake, from 2 to 32"""
    k_episodes: int = 10
    """attempts in a trial"""
    max_episode_steps: int | None = None
    """of an attempt; by default the number of cells, doubled in hard mode and divided by 1 - slip chance"""
    hard_mode: bool = False
    """down and right may be swapped, the ice cracks behind the walker, and its position is noisy"""
    recover_mode: bool = False
    """a hole costs 0.1 and does not end the attempt"""
    slip_chance: float = 0.0
    """that a move turns into staying"""
    hide_k_progress: bool = False
    """do not show the attempt's number, which helps a policy tested with more attempts"""
    max_trial_steps: int | None = None
    """where a Gymnasium episode is cut; by default its own limit, or else 1000"""

    seq_model: Literal["ff", "rnn", "transformer", "mamba"] = "transformer"
    """the memory; ff has none, and rnn is a GRU"""
    width: int = 128
    """of the sequence model; a step is encoded to half of it"""
    num_layers: int = 3
    """of the sequence model"""
    expansion: int = 4
    """feed-forward layers are so many times wider"""
    num_heads: int = 8
    """of the transformer's attention"""
    positions: Literal["sinusoidal", "learned", "rotary"] = "sinusoidal"
    """how the transformer tells the time"""
    normformer: bool = True
    """transformer stabiliser: two more norms in each layer"""
    head_scaling: bool = True
    """transformer stabiliser: a learned gain for each head"""
    sigma_reparam: bool = True
    """transformer stabiliser: weights divided by their spectral norm"""
    dropout: float = 0.05
    """in the transformer"""
    state_size: int = 16
    """Mamba's numbers of state for each channel"""
    head_width: int = 256
    """of the two hidden layers of the actor and of each critic"""
    previous_step: bool = True
    """show the previous action and reward"""
    previous_observation: bool = False
    """also show the observation before, so that one input tells where a fall happened"""
    frequencies: int = 0
    """also show sines and cosines of the observations, at so many octaves, which tells near values apart"""
    load_model: Path | None = None
    """start from this checkpoint's weights"""

    gammas: tuple[float, ...] = (0.1, 0.9, 0.95, 0.97, 0.99, 0.995, 0.999)
    """discounts that are learned together; the last one acts"""
    n_step: int = 1
    """rewards that a target sums before it trusts the critics"""
    num_critics: int = 4
    """in the ensemble"""
    critic_subset: int = 2
    """critics drawn for each target"""
    tau: float = 0.004
    """share by which the target heads follow in each update"""
    target_actor: bool = True
    """targets use the slow copy of the actor"""
    reward_scale: float = 10.0
    """rewards are multiplied by it"""
    popart: bool = True
    """normalise the values by running moments of the targets"""
    critic_coef: float = 10.0
    """weight of the critics' loss"""
    online_coef: float | None = None
    """weight of the actor's climbing of the critics; by default 1, or 0 with --two-hot"""
    cloning_coef: float | None = None
    """weight of the actor's filtered cloning; by default 0.1, or 1 with --two-hot"""
    cloning_filter: Literal["binary", "exp", "none"] = "binary"
    """clone the actions with positive advantage, or weigh each by exp(beta advantage), or clone all"""
    filter_beta: float = 1.0
    """for --cloning-filter exp"""
    clamp_probabilities: bool = False
    """the original's clamp on probabilities, which leaves a sure but wrong policy without gradient"""
    two_hot: bool = False
    """AMAGO-2's losses, which do not depend on the size of returns: critics classify, and the actor only clones"""
    num_bins: int = 128
    """of a two-hot critic"""
    value_range: tuple[float, float] = (-1e5, 1e5)
    """of the bins, in scaled rewards; tighter learns faster"""

    epochs: Count = 700
    """the budget, which the schedules of epsilon and the rate span; an epoch plays, then updates"""
    num_envs: int = 32
    """environments played together"""
    num_steps: int | None = None
    """of each per epoch; by default the longest trial"""
    updates_per_epoch: int = 1000
    """gradient steps"""
    batch_size: int = 24
    """trials in an update, over all processes"""
    max_seq_len: int | None = None
    """train on windows of so many steps; a window starts with a blank memory, while acting does not"""
    overhang: Overhang = "none"
    """a window may stick out of its trial there, so that the steps at that end are drawn as often as others"""
    learning_rate: float = 1e-4
    """of AdamW"""
    final_learning_rate: float | None = None
    """the rate moves linearly to this over the budget; by default it is constant"""
    warmup_updates: int = 500
    """over which the rate rises from 0"""
    weight_decay: float = 1e-3
    """on all parameters"""
    max_grad_norm: float = 1.0
    """longer gradients are scaled down to this norm"""

    exploration: Literal["egreedy", "bilevel"] = "egreedy"
    """bilevel also slides epsilon within each trial, from --epsilon to --end-epsilon"""
    epsilon: tuple[float, float] = (1.0, 0.05)
    """chance of a random action, early and late in the run"""
    end_epsilon: tuple[float, float] = (0.8, 0.01)
    """the same at the last step of a trial, for bilevel"""
    epsilon_fraction: float = 0.5
    """share of the budget over which epsilon falls"""
    random_epsilon: bool = True
    """each trial multiplies epsilon by its own draw from [0, 1)"""

    buffer_size: Count = 12_500
    """trials kept for replay"""
    disk_buffer: bool = False
    """keep them in a mapped file in the run folder, for sets larger than memory"""
    demonstrations: Path | None = None
    """a folder of .npz trials, as `eval --record` writes them, which are sampled alike and never dropped"""
    eval_every: int = 20
    """epochs between tests on a fixed set of trials"""
    eval_episodes: int = 512
    """trials in that set"""
    num_threads: int | None = None
    """CPU threads of each process; by default the cores are shared out"""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_between(self, 1, 10**9 - 1, "epochs buffer_size updates_per_epoch eval_every")
        require_between(
            self, 1, MAX_TRIAL_STEPS, "max_trial_steps num_steps max_seq_len num_envs batch_size eval_episodes"
        )
        require_between(self, 1, 256, "num_layers expansion num_heads state_size num_critics n_step num_threads")
        require_between(self, 4, 4096, "width head_width num_bins")
        require_between(self, 1, self.num_critics, "critic_subset")
        require_between(self, 0, 16, "frequencies")
        require_between(self, 0, 0.9, "dropout")
        require_between(self, 0, 1, "tau learning_rate final_learning_rate weight_decay epsilon_fraction")
        require_between(self, 0, 1e9, "critic_coef online_coef cloning_coef filter_beta warmup_updates")
        require_between(self, 1e-9, 1e9, "reward_scale max_grad_norm")
        require(self.gammas and all(0 <= x < 1 for x in self.gammas), "--gammas needs values from 0 to below 1")
        for name in ("epsilon", "end_epsilon"):
            require(all(0 <= x <= 1 for x in getattr(self, name)), f"{flag(name)} needs two values between 0 and 1")
        low, high = self.value_range
        apart = -1e9 <= low < high <= 1e9 and high - low > 0.1 * (1 + min(abs(low), abs(high)))
        require(apart, "--value-range needs a lower value and a clearly higher one, within 1e9 of zero")
        if self.seq_model == "transformer":
            require_multiple(self, "width", "num_heads")
            require(self.width // self.num_heads % 2 == 0, "--width over --num-heads must be even: change either")
        usual = dataclasses.asdict(Rules()) | PRESETS[self.preset]
        for name in _LAKE_FLAGS if self.env_id != LAKE else ("max_trial_steps",):
            require(getattr(self, name) == usual.get(name), f"{flag(name)} does not apply to {self.env_id}: drop it")
        _ = self.task  # which checks its own flags

    @property
    def task(self) -> Task:
        return Task(self.env_id, Rules(**{name: getattr(self, name) for name in _LAKE_FLAGS}), self.max_trial_steps)

    @property
    def actor_coefs(self) -> tuple[float, float]:
        online, cloning = (0.0, 1.0) if self.two_hot else (1.0, 0.1)
        return (
            online if self.online_coef is None else self.online_coef,
            cloning if self.cloning_coef is None else self.cloning_coef,
        )


_LAKE_FLAGS = [field.name for field in dataclasses.fields(Rules) if hasattr(Args, field.name)]


@dataclass(frozen=True, kw_only=True)
class EvalArgs(Exam):
    """Score a policy on a fixed, seeded set of trials, each played to its end. Prints JSON."""

    checkpoint: Path | None = None
    """a checkpoint, or a run folder for its best one; by default the bundled policy"""
    sample: bool = True
    """draw actions from the policy, rather than take the likeliest"""
    wipe_memory: bool = False
    """a control: forget everything between attempts"""
    device: Device = "auto"
    """auto takes the best kind present"""


if __name__ == "__main__":  # --help and mistakes in the flags need not wait for the slow imports
    check_command_line(Args, EvalArgs)

import torch
from torch import Tensor, distributed, nn
from torch.nn import functional
from torch.nn.utils import parametrize

# ------------------------------------------------------------------------------------------------ sequence models
# Each has `forward`, over whole windows, and `step`, over one row of each trial. `step` changes the memory that
# `blank` made in place, and forgets a trial's past when its time is 0.

Memory = list[Tensor]


class Layout:
    """Rows lie end to end, so that no work is spent on padding, except in the layers that mix along time."""

    def __init__(self, lengths: Tensor, time: Tensor) -> None:
        self.lengths, self.time = lengths.tolist(), time
        offsets = torch.arange(max(self.lengths), device=time.device)
        self._real = (offsets < lengths[:, None]).flatten().nonzero()[:, 0]
        # The layers are causal, so what follows a window's end may be anything.
        self._padded = ((lengths.cumsum(0) - lengths)[:, None] + offsets).clamp(max=len(time) - 1)

    def pad(self, rows: Tensor) -> Tensor:  # [N, ...] -> [B, T, ...]
        return rows.index_select(0, self._padded.flatten()).unflatten(0, self._padded.shape)

    def unpad(self, padded: Tensor) -> Tensor:  # [B, T, ...] -> [N, ...]
        return padded.flatten(0, 1).index_select(0, self._real)


def leaky(x: Tensor) -> Tensor:
    return functional.leaky_relu(x, inplace=True)


class FeedForward(nn.Module):
    """The control without memory."""

    def __init__(self, args: Args, _: int) -> None:
        super().__init__()
        width, wide = args.width, args.width * args.expansion
        self.first = nn.Linear(width // 2, width)
        self.last = nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width))
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(width, wide), nn.LeakyReLU(), nn.Linear(wide, width), nn.LeakyReLU())
            for _ in range(args.num_layers)
        )

    def forward(self, x: Tensor, _: object = None) -> Tensor:
        x = leaky(self.first(x))
        for block in self.blocks:
            x = x + block(x)
        return self.last(x)

    def blank(self, count: int, span: int) -> Memory:
        return []

    def step(self, x: Tensor, time: Tensor, memory: Memory) -> Tensor:
        return self(x)


class GruScan(torch.autograd.Function):
    """A layer of torch's GRU, from its input's share of the gates [T, B, 3 D] to the states [T, B, D].

    On a CPU torch records every step's small operations. Written out, the way back takes three for each step.
    """

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        width, matrix = weight.shape[1], weight.T.contiguous()
        gates, states = inputs.new_empty(inputs.shape), inputs.new_zeros(len(inputs) + 1, inputs.shape[1], width)
        fresh, h = torch.empty_like(states[1:]), states.unbind()
        parts = gates, fresh, *gates.chunk(3, -1), *inputs.chunk(3, -1)
        for t, (all_three, new, reset, keep, recalled, x_reset, x_keep, x_new) in enumerate(zip(*parts, strict=True)):
            torch.addmm(bias, h[t], matrix, out=all_three)
            torch.addcmul(x_new, reset.add_(x_reset).sigmoid_(), recalled, out=new).tanh_()
            torch.lerp(new, h[t], keep.add_(x_keep).sigmoid_(), out=h[t + 1])
        context.save_for_backward(weight, gates, fresh, states)
        return states[1:]

    @staticmethod
    def backward(context: Any, *to_outputs: Tensor) -> tuple[Tensor, ...]:
        (weight, gates, fresh, states), to_h = context.saved_tensors, to_outputs[0].contiguous().clone()
        (reset, keep, recalled), before = gates.chunk(3, -1), states[:-1]
        by_new = (1 - fresh.square()).mul_(1 - keep)  # slopes of the next state, by each gate before its squashing
        by_recalled, by_keep = by_new * reset, (before - fresh).mul_(keep).mul_(1 - keep)
        to_gates = torch.stack([(1 - reset).mul_(recalled).mul_(by_recalled), by_keep, by_recalled], 2)  # [T, B, 3, D]
        for t in reversed(range(len(to_h))):
            now = to_gates[t].mul_(to_h[t, :, None]).flatten(1)
            if t:
                to_h[t - 1].addcmul_(to_h[t], keep[t]).addmm_(now, weight)
        rows = to_gates.view(-1, len(weight))
        to_weight, to_bias = rows.T @ before.flatten(0, 1), rows.sum(0)
        to_gates[:, :, 2] = by_new.mul_(to_h)
        return to_gates.flatten(2), to_weight, to_bias


class Recurrent(nn.Module):
    def __init__(self, args: Args, _: int) -> None:
        super().__init__()
        self.gru = nn.GRU(args.width // 2, args.width, args.num_layers, batch_first=True)
        self.last = nn.Sequential(nn.Linear(args.width, args.width), nn.LayerNorm(args.width))

    def forward(self, x: Tensor, layout: Layout) -> Tensor:
        if not x.is_cpu:
            return self.last(layout.unpad(self.gru(layout.pad(x))[0]))
        for layer in range(self.gru.num_layers):
            w_x, w_h, b_x, b_h = list(self.gru.parameters())[4 * layer : 4 * layer + 4]
            inputs = layout.pad(functional.linear(x, w_x, b_x)).transpose(0, 1)
            x = layout.unpad(GruScan.apply(inputs, w_h, b_h).transpose(0, 1))
        return self.last(x)

    def blank(self, count: int, span: int) -> Memory:
        return [torch.zeros(self.gru.num_layers, count, self.gru.hidden_size)]

    def step(self, x: Tensor, time: Tensor, memory: Memory) -> Tensor:
        output, memory[0] = self.gru(x[:, None], memory[0] * (time > 0)[:, None])
        return self.last(output[:, 0])


class SigmaReparam(nn.Module):
    """W -> (c / sigma) W, with the spectral norm sigma tracked by power iteration (Zhai et al. 2023)."""

    left: Tensor
    right: Tensor

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        left, _, right = torch.linalg.svd(weight.detach(), full_matrices=False)
        self.register_buffer("left", left[:, 0].clone())
        self.register_buffer("right", right[0].clone())
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, weight: Tensor) -> Tensor:
        if self.training:
            self.left = functional.normalize(weight.detach() @ self.right, dim=0)
            self.right = functional.normalize(self.left @ weight.detach(), dim=0)
        return weight * (self.gain / (self.left @ weight @ self.right))


def angles(time: Tensor, width: int) -> Tensor:  # [N, width / 2]
    return time[:, None] * 10_000 ** (-torch.arange(0, width, 2, device=time.device) / width)


def causal_attention(qkv: Tensor) -> Tensor:  # [B, T, 3, heads, D / heads] -> [B, T, heads, D / heads]
    query, key, value = (each.transpose(1, 2) for each in qkv.unbind(2))
    return functional.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2)


class TransformerLayer(nn.Module):
    def __init__(self, args: Args) -> None:
        super().__init__()
        width, wide = args.width, args.width * args.expansion
        extra_norm = nn.LayerNorm if args.normformer else nn.Identity
        self.num_heads, self.rotary, self.dropout = args.num_heads, args.positions == "rotary", nn.Dropout(args.dropout)
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, wide), nn.Linear(wide, width)
        self.norms = nn.ModuleList([nn.LayerNorm(width), extra_norm(width), nn.LayerNorm(width), extra_norm(wide)])
        self.head_gain = nn.Parameter(torch.ones(args.num_heads, 1)) if args.head_scaling else 1.0
        for linear in (self.qkv, self.out, self.up, self.down) if args.sigma_reparam else ():
            nn.init.normal_(linear.weight, std=0.02)
            parametrize.register_parametrization(linear, "weight", SigmaReparam(linear.weight), unsafe=True)

    def forward(self, x: Tensor, time: Tensor, attend: Callable[[Tensor], Tensor]) -> Tensor:
        qkv = self.qkv(self.norms[0](x)).unflatten(1, (3, self.num_heads, -1))  # [N, 3, heads, D / heads]
        if self.rotary:
            turn, (first, second) = angles(time, qkv.shape[-1])[:, None, None], qkv[:, :2].chunk(2, -1)
            turned = first * turn.cos() - second * turn.sin(), second * turn.cos() + first * turn.sin()
            qkv = torch.cat([torch.cat(turned, -1), qkv[:, 2:]], 1)
        x = x + self.norms[1](self.out((attend(qkv) * self.head_gain).flatten(1)))
        return x + self.dropout(self.down(self.norms[3](leaky(self.up(self.norms[2](x))))))


class Transformer(nn.Module):
    def __init__(self, args: Args, max_steps: int) -> None:
        super().__init__()
        self.args, self.first, self.last = args, nn.Linear(args.width // 2, args.width), nn.LayerNorm(args.width)
        self.layers = nn.ModuleList(TransformerLayer(args) for _ in range(args.num_layers))
        if args.positions == "learned":
            self.table = nn.Embedding(max_steps + 1, args.width)

    def embed(self, x: Tensor, time: Tensor) -> Tensor:
        x = self.first(x)
        if self.args.positions == "learned":
            x = x + self.table(time.clamp(max=self.table.num_embeddings - 1))
        elif self.args.positions == "sinusoidal":
            angle = angles(time, self.args.width)
            x = x + torch.stack([angle.sin(), angle.cos()], -1).flatten(1)
        return functional.dropout(x, self.args.dropout, self.training)

    def forward(self, x: Tensor, layout: Layout) -> Tensor:
        def attend(qkv: Tensor) -> Tensor:
            if x.is_cpu and max(layout.lengths) > 64:  # padding would cost more than a call for each window
                return torch.cat([causal_attention(window[None])[0] for window in qkv.split(layout.lengths)])
            return layout.unpad(causal_attention(layout.pad(qkv)))

        x = self.embed(x, layout.time)
        for layer in self.layers:
            x = layer(x, layout.time, attend)
        return self.last(x)

    def blank(self, count: int, span: int) -> Memory:
        heads = self.args.num_heads
        return [torch.zeros(2, count, heads, span, self.args.width // heads) for _ in self.layers]

    def step(self, x: Tensor, time: Tensor, memory: Memory) -> Tensor:
        """The cache is a ring, and each trial's own time says how much of it is filled."""
        span, everyone = memory[0].shape[3], torch.arange(len(x), device=x.device)
        filled = torch.arange(min(span, int(time.max()) + 1), device=x.device) <= time[:, None, None, None]
        x = self.embed(x, time)
        for layer, cache in zip(self.layers, memory, strict=True):

            def attend(qkv: Tensor, cache: Tensor = cache) -> Tensor:
                cache[:, everyone, :, time % span] = qkv[:, 1:]
                key, value = cache[:, :, :, : filled.shape[-1]]
                return functional.scaled_dot_product_attention(qkv[:, 0, :, None], key, value, filled)[:, :, 0]

            x = layer(x, time, attend)
        return self.last(x)


class SelectiveScan(torch.autograd.Function):
    """S_t = exp(delta_t a) S_{t-1} + b_t drive_t and y_t = c_t S_t (Gu and Dao 2023, algorithm 2).

    Written out both ways, so that only the states are kept, and each step's work stays in the cache.
    Shapes: delta, drive and y [T, B, 1, E], b and c [T, B, 1, S], a [S, E], and a state [B, S, E].
    """

    @staticmethod
    def forward(context: Any, delta: Tensor, drive: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
        states = b.mT * drive
        for t in range(1, len(states)):
            states[t].addcmul_((delta[t] * a).exp_(), states[t - 1])
        context.save_for_backward(delta, drive, a, b, c, states)
        return c @ states

    @staticmethod
    def backward(context: Any, *to_outputs: Tensor) -> tuple[Tensor, ...]:
        (to_y,), (delta, drive, a, b, c, states) = to_outputs, context.saved_tensors
        to_states, to_delta, to_a = c.mT * to_y, torch.zeros_like(delta), torch.zeros_like(states[0])
        for t in range(len(states) - 1, 0, -1):
            carried = (delta[t] * a).exp_().mul_(to_states[t])
            to_states[t - 1] += carried
            to_exponent = carried.mul_(states[t - 1])
            to_a.addcmul_(to_exponent, delta[t])
            torch.sum(to_exponent.mul_(a), 1, keepdim=True, out=to_delta[t])
        return to_delta, b @ to_states, to_a.sum(0), drive @ to_states.mT, to_y @ states.mT


class MambaBlock(nn.Module):
    def __init__(self, width: int, state_size: int) -> None:
        super().__init__()
        inner, rank = 2 * width, math.ceil(width / 16)
        self.sizes, self.norm = (rank, state_size, state_size), nn.LayerNorm(width)
        self.widen, self.narrow = nn.Linear(width, 2 * inner, bias=False), nn.Linear(inner, width, bias=False)
        self.taps, self.tap_bias = nn.Parameter(torch.rand(4, inner) - 0.5), nn.Parameter(torch.rand(inner) - 0.5)
        self.selection, self.delta = nn.Linear(inner, sum(self.sizes), bias=False), nn.Linear(rank, inner)
        self.delta.bias.data = (0.001 * 100 ** torch.rand(inner)).expm1().log()  # softplus gives 0.001 to 0.1
        self.log_rate = nn.Parameter(torch.arange(1.0, state_size + 1).log()[:, None].repeat(1, inner))
        self.skip = nn.Parameter(torch.ones(inner))

    def forward(self, x: Tensor, history: Callable[[Tensor], Sequence[Tensor]], scan: Callable[..., Tensor]) -> Tensor:
        """`history` gives each row's last four inputs, oldest first, and `scan` runs the recurrence."""
        signal, gate = self.widen(self.norm(x)).chunk(2, -1)
        mixed: Tensor = self.tap_bias
        for tap, earlier in zip(self.taps, history(signal), strict=True):  # the causal depthwise convolution
            mixed = torch.addcmul(mixed, tap, earlier)
        signal = functional.silu(mixed)
        low_rank, b, c = self.selection(signal).split(self.sizes, -1)
        delta = functional.softplus(self.delta(low_rank))
        y = scan(delta, delta * signal, -self.log_rate.exp(), b, c)
        return x + self.narrow(torch.addcmul(y, self.skip, signal) * functional.silu(gate))


class Mamba(nn.Module):
    def __init__(self, args: Args, _: int) -> None:
        super().__init__()
        self.args, self.first, self.last = args, nn.Linear(args.width // 2, args.width), nn.LayerNorm(args.width)
        self.blocks = nn.ModuleList(MambaBlock(args.width, args.state_size) for _ in range(args.num_layers))

    def forward(self, x: Tensor, layout: Layout) -> Tensor:
        def history(signal: Tensor) -> Sequence[Tensor]:
            padded = functional.pad(signal, (0, 0, 0, 0, 0, 0, 3, 0))
            return [padded[lag : lag + len(signal)] for lag in range(3)] + [signal]

        x = layout.pad(self.first(x)).transpose(0, 1).contiguous()[:, :, None]  # [T, B, 1, D]
        for block in self.blocks:
            x = block(x, history, SelectiveScan.apply)
        return self.last(layout.unpad(x[:, :, 0].transpose(0, 1)))

    def blank(self, count: int, span: int) -> Memory:
        """For each block, its last four inputs above its state."""
        return [torch.zeros(count, 4 + self.args.state_size, 2 * self.args.width) for _ in self.blocks]

    def step(self, x: Tensor, time: Tensor, memory: Memory) -> Tensor:
        x = self.first(x)[:, None]
        for block, kept in zip(self.blocks, memory, strict=True):
            kept[time == 0] = 0

            def history(signal: Tensor, inputs: Tensor = kept[:, :4]) -> Sequence[Tensor]:
                return inputs.copy_(torch.cat([inputs[:, 1:], signal], 1)).split(1, 1)

            def scan(
                delta: Tensor, drive: Tensor, a: Tensor, b: Tensor, c: Tensor, state: Tensor = kept[:, 4:]
            ) -> Tensor:
                return c @ state.mul_((delta * a).exp()).addcmul_(b.mT, drive)

            x = block(x, history, scan)
        return self.last(x[:, 0])


SEQUENCE_MODELS: dict[str, Any] = {"ff": FeedForward, "rnn": Recurrent, "transformer": Transformer, "mamba": Mamba}

# ---------------------------------------------------------------------------------------------------------- heads


class Ensemble(nn.Module):
    """C independent networks with two hidden layers, as batched products."""

    def __init__(self, count: int, inputs: int, width: int, outputs: int) -> None:
        super().__init__()
        sizes = (inputs, width), (width, width), (width, outputs)
        self.weights = nn.ParameterList(torch.empty(count, m, n).uniform_(-1, 1) * (3 / m) ** 0.5 for m, n in sizes)
        self.biases = nn.ParameterList(torch.empty(count, 1, n).uniform_(-1, 1) / m**0.5 for m, n in sizes)

    def forward(self, x: Tensor) -> Tensor:  # [N, inputs] -> [C, N, outputs]
        x = x.expand(len(self.weights[0]), -1, -1)
        for layer, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            x = torch.baddbmm(bias, leaky(x) if layer else x, weight)
        return x


class TableCritics(nn.Module):
    def __init__(self, args: Args, num_actions: int) -> None:
        super().__init__()
        self.shape = len(args.gammas), num_actions
        self.ensemble = Ensemble(args.num_critics, args.width, args.head_width, math.prod(self.shape))

    def forward(self, hidden: Tensor) -> Tensor:  # [C, N, G, A] raw values, which PopArt scales
        return self.ensemble(hidden).unflatten(-1, self.shape)


def symlog(x: Tensor) -> Tensor:
    return x.sign() * x.abs().log1p()


class TwoHotCritics(nn.Module):
    """AMAGO-2: given a discount and an action, each critic classifies the return into bins."""

    bins: Tensor
    horizons: Tensor

    def __init__(self, args: Args, num_actions: int) -> None:
        super().__init__()
        self.num_actions = num_actions
        self.ensemble = Ensemble(args.num_critics, args.width + 1 + num_actions, args.head_width, args.num_bins)
        low, high = symlog(torch.tensor(args.value_range))
        self.register_buffer("bins", torch.linspace(low, high, args.num_bins), persistent=False)
        self.register_buffer("horizons", torch.tensor([math.log1p(1 / (1 - x)) for x in args.gammas]), persistent=False)

    def logits(self, hidden: Tensor, action: Tensor) -> Tensor:  # [C, N, G, bins]
        rows = torch.cat([hidden, functional.one_hot(action, self.num_actions)], 1)
        shape = len(hidden), len(self.horizons)
        inputs = torch.cat([rows[:, None].expand(*shape, -1), self.horizons[:, None].expand(*shape, 1)], -1)
        return self.ensemble(inputs.flatten(0, 1)).unflatten(1, shape)

    def decode(self, probabilities: Tensor) -> Tensor:
        mean = probabilities @ self.bins
        return mean.sign() * mean.abs().expm1()

    def labels(self, value: Tensor) -> Tensor:
        """The two bins around a value share it by closeness."""
        place = symlog(value).clamp(self.bins[0], self.bins[-1])[..., None]
        return (1 - (place - self.bins).abs() / (self.bins[1] - self.bins[0])).clamp(min=0)

    def forward(self, hidden: Tensor) -> Tensor:  # [C, N, G, A] real values
        actions = torch.arange(self.num_actions, device=hidden.device)[:, None].expand(-1, len(hidden))
        return torch.stack([self.decode(self.logits(hidden, action).softmax(-1)) for action in actions], -1)


class PopArt(nn.Module):
    """Follows the moments of the targets, and corrects `w` and `b` so that no value moves (van Hasselt et al. 2016)."""

    mean: Tensor
    square: Tensor
    w: Tensor
    b: Tensor
    count: Tensor

    def __init__(self, size: int, enabled: bool) -> None:
        super().__init__()
        self.enabled = enabled
        for name, start in dict(mean=0, square=100 if enabled else 1, w=1, b=0, count=1).items():
            self.register_buffer(name, torch.full((size,), float(start)))

    @property
    def deviation(self) -> Tensor:
        return (self.square - self.mean**2).clamp(1e-4, 1e8).sqrt()

    def normalised(self, raw: Tensor) -> Tensor:  # [..., G]
        return self.w * raw + self.b

    def real(self, raw: Tensor) -> Tensor:
        return self.deviation * self.normalised(raw) + self.mean

    def update(self, mean: Tensor, square: Tensor) -> None:
        if self.enabled:
            old_mean, old_deviation, self.count = self.mean, self.deviation, self.count + 1
            rate = 5e-4 / (1 - (1 - 5e-4) ** self.count)
            self.mean, self.square = self.mean.lerp(mean, rate), self.square.lerp(square, rate)
            self.w = self.w * old_deviation / self.deviation
            self.b = (old_deviation * self.b + old_mean - self.mean) / self.deviation


def model_inputs(args: Args, rows: Tensor, before: Tensor, num_actions: int) -> Tensor:
    """The observation, the previous reward and the previous action of each row."""
    seen = torch.cat([rows[:, :REWARD], before[:, :REWARD]], 1) if args.previous_observation else rows[:, :REWARD]
    phases = (seen[:, :, None] * (math.pi * 2 ** torch.arange(args.frequencies, device=rows.device))).flatten(1)
    previous = torch.cat(
        [rows[:, REWARD, None], rows[:, ACTION, None] == torch.arange(num_actions, device=rows.device)], 1
    )
    return torch.cat([seen, previous * args.previous_step, phases.sin(), phases.cos()], 1)


class Agent(nn.Module):
    """One encoder feeds the actor and the critics. Only the heads have slow copies."""

    def __init__(self, args: Args, shape: TrialShape) -> None:
        super().__init__()
        self.args, self.shape, width, hidden = args, shape, args.width, args.head_width
        row = torch.zeros(1, shape.rows[1])
        inputs = model_inputs(args, row, row, shape.num_actions).shape[1]
        self.step_encoder = nn.Sequential(
            nn.Linear(inputs, width), nn.LeakyReLU(inplace=True), nn.Linear(width, width // 2), nn.LayerNorm(width // 2)
        )
        self.sequence = SEQUENCE_MODELS[args.seq_model](args, shape.max_steps)
        self.actor = nn.Sequential(
            nn.Linear(width, hidden),
            nn.LeakyReLU(inplace=True),
            nn.Linear(hidden, hidden),
            nn.LeakyReLU(inplace=True),
            nn.Linear(hidden, len(args.gammas) * shape.num_actions),
            nn.Unflatten(1, (len(args.gammas), -1)),
        )
        self.critics: Any = (TwoHotCritics if args.two_hot else TableCritics)(args, shape.num_actions)
        self.target_actor = copy.deepcopy(self.actor).requires_grad_(False)
        self.target_critics = copy.deepcopy(self.critics).requires_grad_(False)
        self.popart = PopArt(len(args.gammas), args.popart and not args.two_hot)

    @property
    def device(self) -> torch.device:
        return self.popart.mean.device

    def encode_steps(self, rows: Tensor, before: Tensor) -> Tensor:
        return self.step_encoder(model_inputs(self.args, rows, before, self.shape.num_actions))

    @torch.no_grad()
    def move_targets(self) -> None:
        for slow, fast in ((self.target_actor, self.actor), (self.target_critics, self.critics)):
            for target, online in zip(slow.parameters(), fast.parameters(), strict=True):
                target.lerp_(online, self.args.tau)


def clip_and_normalise(probabilities: Tensor) -> Tensor:
    clipped = probabilities.clamp(0.001, 0.99)
    return clipped / clipped.sum(-1, keepdim=True)


def policy_of(args: Args, logits: Tensor) -> Tensor:
    """Every action keeps a small probability: 0.001, or less where there are more than five."""
    if args.clamp_probabilities:
        return clip_and_normalise(logits.softmax(-1))
    floor = min(0.001, 0.005 / logits.shape[-1])
    return (1 - floor * logits.shape[-1]) * logits.softmax(-1) + floor


def make_agent(args: Args, shape: TrialShape, weights: Tensors | None = None) -> Agent:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(args.seed)
        agent = Agent(args, shape)
    if weights is not None:
        load_weights(agent, weights)
    return agent


def load_weights(agent: Agent, tensors: Tensors) -> None:
    weights = {name: torch.tensor(x) for name, x in named(tensors, "params/").items()}
    fits = {name: x.shape for name, x in weights.items()} == {name: x.shape for name, x in agent.state_dict().items()}
    require(fits, "the checkpoint does not fit this network: use its --preset, --seq-model, widths and --env-id")
    agent.load_state_dict(weights)


# --------------------------------------------------------------------------------------------------------- losses


class Steps(NamedTuple):
    """What happened after each row. The last row of a window only lends its value to the row before."""

    action: Tensor  # [N]
    reward: Tensor  # [N]
    terminated: Tensor  # [N] the trial ended there; the end of an attempt or of a window is no termination
    valid: Tensor  # [N] bool: not the last row of its window


def steps_of(rows: Tensor, lengths: Tensor) -> Steps:
    after, valid = rows.roll(-1, 0), torch.ones(len(rows), dtype=torch.bool, device=rows.device)
    valid[lengths.cumsum(0) - 1] = False
    return Steps(after[:, ACTION].long().clamp(min=0), after[:, REWARD], after[:, TERMINATED], valid)


def summed(x: Tensor) -> Tensor:
    """Over the processes of the job, in place."""
    if distributed.is_initialized():
        distributed.all_reduce(x)
    return x


def draw_critics(args: Args, rows: int, device: torch.device) -> Tensor:  # [subset, N, G], distinct as in REDQ
    orders = torch.rand(rows, len(args.gammas), args.num_critics, device=device).argsort()
    return orders[..., : args.critic_subset].permute(2, 0, 1)


def td_targets(args: Args, steps: Steps, values: Tensor, picks: Tensor) -> Tensor:  # [N, G]
    """n-step returns, from each critic's value [C, N, G] of the target policy. They stop at the end of a window."""
    chosen = values.gather(0, picks)
    # The minimum guards against an actor that climbs the critics' errors. One that only clones needs no guard.
    target = value = chosen.amin(0) if args.actor_coefs[0] else chosen.mean(0)
    discount = value.new_tensor(args.gammas) * (1 - steps.terminated[:, None])
    for _ in range(args.n_step):
        longer = args.reward_scale * steps.reward[:, None] + discount * target.roll(-1, 0)
        target = torch.where(steps.valid[:, None], longer, value)
    return target


def actor_losses(args: Args, popart: PopArt, steps: Steps, logits: Tensor, table: Tensor) -> dict[str, Tensor]:
    """[N, G] each. The critics' `table` is a constant here, so that the actor cannot flatter it."""
    policy, table = policy_of(args, logits), table.detach()
    expected = (policy * table).sum(-1)  # [C, N, G]
    taken = steps.action[:, None, None].expand(*logits.shape[:2], 1)
    advantage = table.mean(0).gather(-1, taken)[..., 0] - expected.detach().mean(0)
    if args.cloning_filter == "exp":
        weight = (args.filter_beta * advantage).exp().clamp(max=100)
    else:
        weight = (advantage > 0).float() if args.cloning_filter == "binary" else torch.ones_like(advantage)
    log_policy = policy.log() if args.clamp_probabilities else logits.log_softmax(-1)
    return dict(
        online_loss=-popart.normalised(expected).amin(0),
        cloning_loss=-weight * log_policy.gather(-1, taken)[..., 0],
        filter_share=(advantage > 0).float(),
        entropy=torch.special.entr(policy.detach()).sum(-1),
    )


def regression_loss(args: Args, popart: PopArt, steps: Steps, table: Tensor, target: Tensor) -> Tensor:  # [N, G]
    taken = functional.one_hot(steps.action, table.shape[-1])[:, None].to(table)
    value = (table * (clip_and_normalise(taken) if args.clamp_probabilities else taken)).sum(-1)
    return (popart.normalised(value) - (target - popart.mean) / popart.deviation).square().mean(0)


def losses(agent: Agent, hidden: Tensor, steps: Steps, picks: Tensor) -> tuple[dict[str, Tensor], Tensor]:
    """This process's share of each term's mean over valid steps, and the mean target of each discount."""
    args, popart = agent.args, agent.popart
    share = steps.valid / summed(steps.valid.sum())  # [N]
    logits = agent.actor(hidden)
    with torch.no_grad():
        next_policy = policy_of(args, agent.target_actor(hidden) if args.target_actor else logits)
        target = td_targets(args, steps, popart.real((next_policy * agent.target_critics(hidden)).sum(-1)), picks)
        moments = summed(share @ torch.stack([target, target**2]))
        popart.update(*moments)
    if args.two_hot:
        with torch.no_grad():
            table = agent.critics(hidden)
        log_bins = agent.critics.logits(hidden, steps.action).log_softmax(-1)
        critic_loss = -(agent.critics.labels(target) * log_bins).sum(-1).mean(0)
    else:
        table = agent.critics(hidden)
        critic_loss = regression_loss(args, popart, steps, table, target)
    by_row = dict(critic_loss=critic_loss) | actor_losses(args, popart, steps, logits, table)
    terms = {name: (share @ term).mean() for name, term in by_row.items()}
    online, cloning = args.actor_coefs
    terms["total"] = (
        args.critic_coef * terms["critic_loss"] + online * terms["online_loss"] + cloning * terms["cloning_loss"]
    )
    return terms, moments[0]


def update(agent: Agent, optimizer: torch.optim.AdamW, windows: Windows) -> dict[str, Tensor]:
    """One gradient step, with one pass through the encoders for all the losses."""
    args, parameters = agent.args, optimizer.param_groups[0]["params"]
    rows, before, time, lengths = (torch.from_numpy(x).to(agent.device) for x in windows)
    hidden = agent.sequence(agent.encode_steps(rows, before), Layout(lengths, time))
    terms, mean_target = losses(agent, hidden, steps_of(rows, lengths), draw_critics(args, len(rows), agent.device))
    optimizer.zero_grad()
    terms["total"].backward()
    if distributed.is_initialized():
        gradients = [parameter.grad for parameter in parameters]
        total = summed(torch.cat([gradient.flatten() for gradient in gradients]))
        for gradient, part in zip(gradients, total.split([x.numel() for x in gradients]), strict=True):
            gradient.copy_(part.view_as(gradient))
    norm = nn.utils.clip_grad_norm_(parameters, args.max_grad_norm, foreach=True)
    optimizer.step()
    agent.move_targets()
    metrics = dict(zip(terms, summed(torch.stack(list(terms.values())).detach()), strict=True), grad_norm=norm)
    values = {f"values/target_gamma_{gamma}": value for gamma, value in zip(args.gammas, mean_target, strict=True)}
    return {f"losses/{name}": value for name, value in metrics.items()} | values


# --------------------------------------------------------------------------------------------------------- acting


class Walker:
    """The agent in a batch of trials, with its memory of them."""

    def __init__(self, agent: Agent, count: int, max_steps: int) -> None:
        self.agent, span = agent.eval(), min(agent.args.max_seq_len or max_steps, max_steps) + 1
        self.memory = [x.to(agent.device) for x in agent.sequence.blank(count, span)]

    @torch.no_grad()
    def read(self, trials: Trials, time: np.ndarray, born: np.ndarray | int = 0) -> np.ndarray:
        """Take in row `time` of each trial, as if it had begun at row `born`, and return the policy [B, A]."""
        rows, before = (trials.rows[trials.everyone, t] for t in (time, np.maximum(time - 1, born)))
        rows[time == born, REWARD:] = 0, -1, 0
        agent = self.agent
        now, earlier, age = (torch.from_numpy(x).to(agent.device) for x in (rows, before, time - born))
        hidden = agent.sequence.step(agent.encode_steps(now, earlier), age, self.memory)
        return policy_of(agent.args, agent.actor(hidden)[:, -1]).cpu().numpy()


def draw(probabilities: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return (probabilities[:, :-1].cumsum(1) < rng.random((len(probabilities), 1))).sum(1)


def epsilon(args: Args, epoch: int, trials: Trials) -> np.ndarray:  # [B]
    done = min(epoch / max(args.epsilon_fraction * args.epochs, 1e-9), 1)
    start, end = (early + done * (late - early) for early, late in (args.epsilon, args.end_epsilon))
    chance = start + (end - start) * trials.time / trials.shape.max_steps * (args.exploration == "bilevel")
    return chance * (trials.seeds / 2**63 if args.random_epsilon else 1)  # a seed is a uniform draw for its trial


@parametrize.cached()
def collect(
    agent: Agent, trials: Trials, epoch: int, rng: np.random.Generator, tick: Callable[[], None]
) -> list[np.ndarray]:
    """Step every environment, and return the trials that ended. The others go on in the next epoch."""
    args, (_, num_actions, max_steps), finished = agent.args, trials.shape, []
    walker = Walker(agent, args.num_envs, max_steps)
    for back in range(trials.time.max(), 0, -1):  # the weights have changed, so the memories are built anew
        walker.read(trials, np.maximum(trials.time - back, 0))
    for _ in range(args.num_steps or max_steps):
        tick()
        policy, chance = walker.read(trials, trials.time), epsilon(args, epoch, trials)[:, None]
        over = np.flatnonzero(trials.step(trials.everyone, draw((1 - chance) * policy + chance / num_actions, rng)))
        finished += [trials.so_far(index) for index in over]
        trials.start(over, rng.integers(2**63, size=len(over)))
    return finished


def as_policy(agent: Agent, sample: bool = True, wipe_memory: bool = False) -> Policy:
    def begin(trials: Trials, rng: np.random.Generator) -> Callable[[Trials], np.ndarray]:
        walker, born = Walker(agent, len(trials.time), trials.shape.max_steps), np.zeros_like(trials.time)

        def act(trials: Trials) -> np.ndarray:
            if wipe_memory:
                np.copyto(born, trials.time, where=trials.rows[trials.everyone, trials.time, NEW_ATTEMPT] == 1)
            policy = walker.read(trials, trials.time, born)
            return draw(policy, rng) if sample else policy.argmax(1)

        return act

    return begin


# ------------------------------------------------------------------------------------------------------- training


@contextmanager
def job(wanted: Device) -> Iterator[tuple[torch.device, int, int]]:
    """Yield this process's device, its rank, and the number of processes that torchrun started."""
    device = torch.device(machine.torch_device_name(wanted, torch.cuda.is_available()))
    rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if device.type == "cuda":
        enough = machine.local_processes() <= torch.cuda.device_count()
        require(enough, "each process needs a GPU of its own: lower --nproc-per-node, or give --device cpu")
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
        torch.set_float32_matmul_precision("high")
    if size > 1:
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield device, rank, size
    finally:
        if size > 1:
            distributed.destroy_process_group()


def learning_rate(args: Args, updates: int) -> float:
    final = args.learning_rate if args.final_learning_rate is None else args.final_learning_rate
    rate = args.learning_rate + (final - args.learning_rate) * updates / (args.epochs * args.updates_per_epoch)
    return rate * min((updates + 1) / max(args.warmup_updates, 1), 1)


def make_optimizer(agent: Agent) -> torch.optim.AdamW:
    trained = [parameter for parameter in agent.parameters() if parameter.requires_grad]
    return torch.optim.AdamW(trained, agent.args.learning_rate, weight_decay=agent.args.weight_decay, fused=True)


def improve(
    agent: Agent,
    optimizer: torch.optim.AdamW,
    replay: Replay,
    epoch: int,
    rng: np.random.Generator,
    part: slice,
    tick: Callable[[float], None],
) -> dict[str, float]:
    """An epoch's updates. Every process draws the same batch, and takes its `part` of it."""
    args, totals = agent.train().args, dict[str, Tensor]()
    for index in range(args.updates_per_epoch):
        tick(index / args.updates_per_epoch)
        optimizer.param_groups[0]["lr"] = learning_rate(args, epoch * args.updates_per_epoch + index)
        windows = replay.sample(rng, args.batch_size, args.max_seq_len or agent.shape.max_steps, args.overhang, part)
        totals = {tag: totals.get(tag, 0) + value for tag, value in update(agent, optimizer, windows).items()}
    return {tag: total.item() / args.updates_per_epoch for tag, total in totals.items()}


def snapshot(agent: Agent, optimizer: torch.optim.AdamW, trials: Trials, replay: Replay, epochs: int) -> Tensors:
    """A copy of all that resuming needs. Generators derive from the epoch, and the replay has its own files."""
    tensors = {f"params/{name}": x for name, x in agent.state_dict().items()}
    for index, state in optimizer.state_dict()["state"].items():
        tensors |= {f"optimizer/{index}/{kind}": x for kind, x in state.items()}
    copies = {name: x.cpu().numpy().copy() for name, x in tensors.items()}
    copies["replay/epochs"] = np.array([replay.first_epoch, epochs])
    copies["replay/sizes"] = np.array([replay.num_demonstrations, len(replay)])
    return copies | {f"trials/{name}": x for name, x in trials.save().items()}


def restore(agent: Agent, optimizer: torch.optim.AdamW, trials: Trials, replay: Replay, tensors: Tensors) -> bool:
    """Tells whether the run goes on exactly as it would have."""
    load_weights(agent, tensors)
    saved = (named(tensors, f"optimizer/{index}/") for index in range(len(optimizer.param_groups[0]["params"])))
    state = {index: {kind: torch.tensor(x) for kind, x in each.items()} for index, each in enumerate(saved) if each}
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
    replay.load(range(*tensors["replay/epochs"]))
    same_replay = tensors["replay/sizes"].tolist() == [replay.num_demonstrations, len(replay)]
    return trials.restore(named(tensors, "trials/")) and same_replay


def check_memory(args: Args, shape: TrialShape, device: torch.device) -> None:
    """An upper estimate, in float32 numbers, of what the weights, one update and the acting hold."""
    span, critics = min(args.max_seq_len or shape.max_steps, shape.max_steps) + 1, args.num_critics + 1
    inner = 4 * args.state_size + 30 if args.seq_model == "mamba" else 3 * args.expansion + 16
    heads = 4 * critics * (args.head_width + args.num_bins * args.two_hot) * (len(args.gammas) if args.two_hot else 1)
    learning = args.batch_size * span * (args.num_layers * args.width * inner + heads)
    weights = args.num_layers * args.width**2 * (2 * args.expansion + 6) + critics * args.head_width * (
        args.head_width + args.width
    )
    acting = args.num_envs * (math.prod(shape.rows) + 2 * span * args.num_layers * args.width)
    flags = "--batch-size, --max-seq-len, --width or --num-envs"
    free = torch.cuda.mem_get_info()[0] if device.type == "cuda" else machine.free_memory() / machine.local_processes()
    machine.require_memory(4 * (learning + 10 * weights + acting), free, flags)
    args.task.check_room(args.eval_episodes, "eval_episodes")


def epoch_metrics(agent: Agent, trials: Trials, finished: list[np.ndarray], epoch: int) -> dict[str, float]:
    args = agent.args
    metrics = {"charts/epsilon": float(epsilon(args, epoch, trials).mean()), "charts/trials": len(finished)}
    if finished:
        metrics["charts/episodic_return"] = float(np.mean([trial_return(trial) for trial in finished]))
    if (epoch + 1) % args.eval_every == 0 or epoch + 1 == args.epochs:
        with parametrize.cached():
            metrics |= progress_metrics(args.task, as_policy(agent), args.eval_episodes, args.seed)
    return metrics


def train(args: Args) -> dict[str, Any]:
    """Train, or resume, and return the run's summary."""
    machine.reuse_freed_memory()
    torch.set_num_threads(args.num_threads or max(machine.cores() // machine.local_processes(), 1))
    shape = args.task.shape()
    with job(args.device) as (device, rank, size), ExitStack() as cleanup:

        def gather(number: int) -> list[int]:
            return summed(number * (torch.arange(size, device=device) == rank)).tolist()

        require(args.batch_size >= size, f"--batch-size must be at least the number of processes, {size}")
        check_memory(args, shape, device)
        agent = make_agent(args, shape, starting_weights(args, args.load_model)).to(device)
        optimizer = make_optimizer(agent)
        worlds = cleanup.enter_context(closing(args.task.worlds(args.num_envs)))
        trials = Trials(worlds, np.random.default_rng([args.seed, 1]).integers(2**63, size=args.num_envs))
        budget = args.epochs, args.num_envs * (args.num_steps or shape.max_steps)
        run = Run[Tensors](
            args, dict, *budget, score_tag="eval/return", score_episodes=1, leader=not rank, gather=gather
        )
        replay = Replay(
            run.directory, shape, args.buffer_size,
            on_disk=args.disk_buffer, demonstrations=args.demonstrations, say=run.say, writes=not rank,
        )  # fmt: skip
        cleanup.enter_context(run)
        replay.folder = run.directory / "replay"
        if run.saved and not restore(agent, optimizer, trials, replay, run.saved):
            run.say("The stored trials have changed, or the environment ignores its seed: resuming is not exact.")
        done = int(run.saved["replay/epochs"][1]) if run.saved else 0
        for epoch in run.iterations(snapshot(agent, optimizer, trials, replay, done)):
            rng, metrics = np.random.default_rng([args.seed, 2, epoch]), {}
            torch.manual_seed(int(rng.integers(2**62)) + rank)
            finished = collect(agent, trials, epoch, rng, lambda: run.tick(0.0))
            replay.add(epoch, finished)
            if all(gather(len(replay))):
                metrics = improve(agent, optimizer, replay, epoch, rng, slice(rank, None, size), run.tick)
            metrics |= epoch_metrics(agent, trials, finished, epoch)
            run.record(snapshot(agent, optimizer, trials, replay, epoch + 1), metrics)
            if "eval/return" in metrics or (epoch + 1) % args.checkpoint_every == 0:
                run.save()
                if not args.keep_every:  # kept checkpoints need their trials
                    replay.prune()
    return run.summary


# ----------------------------------------------------------------------------------------------------- evaluation

_PRETRAINED = Path(__file__).parent / "pretrained" / "meta_rl.safetensors"


def evaluate(args: EvalArgs) -> dict[str, Any]:
    checkpoint = load_checkpoint(Path(args.checkpoint or _PRETRAINED), Args.method)
    settings = Args.from_settings(checkpoint.settings)
    require(not args.wipe_memory or settings.env_id == LAKE, "--wipe-memory needs the lake's attempts: drop the flag")
    device = torch.device(machine.torch_device_name(args.device, torch.cuda.is_available()))
    agent = make_agent(settings, settings.task.shape(), checkpoint.tensors).to(device)
    with parametrize.cached():
        return run_exam(args, settings.task, as_policy(agent, args.sample, args.wipe_memory))


def main() -> None:
    run_command(Args, train, EvalArgs, evaluate)


if __name__ == "__main__":
    main()
