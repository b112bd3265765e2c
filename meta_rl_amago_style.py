"""In-context meta-RL in the style of AMAGO (Grigsby et al. 2024, arXiv:2310.09971).

    python meta_rl_amago_style.py --preset cpu                          train on a laptop
    python meta_rl_amago_style.py --preset gym --env-id Pendulum-v1     any Gymnasium environment
    python meta_rl_amago_style.py eval --video play.gif --plot k.png    score and watch the bundled policy
    torchrun --nproc-per-node 2 meta_rl_amago_style.py                  share each update among processes (ranks)
    plainrl new meta_rl_amago_style my_idea.py                          start new work from a copy

A trial is several attempts (episodes) at one hidden task, by default a frozen lake. A causal sequence model reads the
trial so far, and an off-policy actor-critic maximises the return of the whole trial, so that the agent learns to
explore and to remember. Start at `train`: `collect_trials`, then `sample_windows`, `train_step` and `amago_loss`.
The network is `Agent`, and the paper's sequence model is `TransformerModel`.

The feed-forward, GRU and Mamba models, and most flags that are off by default, are options of the authors' program,
"the original". `extras` has the replay buffer, continuous actions, plumbing and our additions.
Left out: the paper's goals and their hindsight relabelling. Changed: the policy's probabilities get a floor, where
the original clamps them. docs/meta_rl.md lists all the differences.

Shapes: B trials or windows of them, T time steps, N time steps of all B windows laid end to end, A actions,
D model width, H attention heads, E Mamba's channels, S its state size, G discount factors, C critics.
"""

import copy
import math
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from common import cli

cli.prepare(__name__, extra="meta-rl")  # before the heavy imports: names missing packages, and limits threads

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parametrize

from common.checkpoint import BUNDLED_POLICIES, Tensors, load_checkpoint
from common.flags import Count, Device, Fraction, Inherited, NetworkFlags, NonNegative, Positive, RunArgs, Size, Whole
from common.provenance import check_code
from common.run import OnIteration, starting_weights, ticking
from common.torch_state import Resumable
from common.torch_tools import pick_device, restore, seeded, to_floats, upload
from common.torchrun import Ranks, sum_gradients_over_ranks, sum_over_ranks, torchrun_ranks
from envs.trial_rows import TrialShape
from envs.trials import Trials, require_finite_policy
from extras import meta_rl as extras
from extras.meta_rl import ReplayBuffer, Steps

# `extras.Args` has the flags of the environment (lake_size) and of our additions (frequencies, two_hot, num_bins).
PRESETS: dict[str, dict[str, Any]] = {
    "paper": {},  # the defaults are those of the original's frozen lake example
    "cpu": dict(
        lake_size=4, k_episodes=5, max_episode_steps=8,
        frequencies=3, previous_observation=True,
        width=64, num_layers=2, num_heads=4, expansion=2, state_size=4, dropout=0.0,
        head_width=64, num_critics=2,
        gammas=(0.7, 0.9, 0.97), n_step=3, tau=0.02,
        learning_rate=2e-3, final_learning_rate=0.0, warmup_updates=100,
        epochs=150, num_envs=128, num_steps=64,
        updates_per_epoch=60, batch_size=16, buffer_size=5000,
        epsilon=(0.5, 0.05), epsilon_fraction=0.5,
        eval_every=10, eval_episodes=500, checkpoint_every=10,
    ),
    "gym": dict(
        env_id="CartPole-v1",
        width=64, num_layers=1, num_heads=4, expansion=2, state_size=4, dropout=0.0,
        head_width=128, num_critics=2,
        gammas=(0.99,), n_step=3, tau=0.01,
        learning_rate=1e-3, final_learning_rate=0.0, warmup_updates=100,
        epochs=150, num_envs=8, num_steps=100,
        updates_per_epoch=100, batch_size=16, max_seq_len=32, overhang="long", buffer_size=2000,
        epsilon=(1.0, 0.1), epsilon_fraction=0.3,
        eval_every=10, eval_episodes=20, greedy_eval=True, checkpoint_every=10,
    ),
    "smoke": dict(
        lake_size=3, k_episodes=2, max_episode_steps=5,
        width=16, num_layers=2, num_heads=2, head_width=16, num_bins=16,
        learning_rate=1e-3, warmup_updates=3,
        epochs=4, num_envs=4, num_steps=7,
        updates_per_epoch=2, batch_size=4, buffer_size=8,
        eval_every=2, eval_episodes=8, checkpoint_every=1,
    ),
}  # fmt: skip


# A flag's type sets its range: Count and Size from 1, Whole from 0, Fraction from 0.0 to 1.0.
# An Inherited flag takes its value from --load-model's checkpoint, unless it is given.
@dataclass(frozen=True, kw_only=True)
class NetworkArgs(NetworkFlags):
    """The flags that shape the network. --load-model takes them from its checkpoint."""

    previous_step: bool = True
    """give the network the previous action and reward"""
    seq_model: Literal["ff", "rnn", "transformer", "mamba"] = "transformer"
    """sequence model that serves as the memory; ff is feed-forward and has none, and rnn is a GRU"""
    width: Size = 128
    """hidden size of the sequence model; a time step's embedding has half this size"""
    num_layers: Size = 3
    """number of layers in the sequence model"""
    expansion: Size = 4
    """hidden size of a feed-forward block, as a multiple of --width"""
    num_heads: Size = 8
    """number of attention heads in the transformer"""
    positions: Literal["sinusoidal", "learned", "rotary"] = "sinusoidal"
    """position encoding of the transformer"""
    normformer: bool = True
    """stabilise the transformer with NormFormer's two extra layer norms in each layer"""
    head_scaling: bool = True
    """stabilise the transformer with a learned gain for each attention head"""
    sigma_reparam: bool = True
    """stabilise the transformer with sigma-Reparam, which divides each weight matrix by its spectral norm"""
    state_size: Size = 16
    """size of Mamba's recurrent state for each channel"""
    head_width: Size = 256
    """size of the two hidden layers of the actor and of each critic"""
    num_critics: Size = 4
    """number of critics in the ensemble"""


@cli.with_presets(
    "meta_rl",
    PRESETS,
    may_change=["epochs", "num_threads", "disk_buffer", "demonstrations"],  # on --resume
    for_env=partial(extras.defaults_for_env, PRESETS),  # a Gymnasium environment has one attempt, and no lake
)
@dataclass(frozen=True, kw_only=True)
class Args(extras.Args, NetworkArgs, RunArgs):
    """Train an agent that adapts from its memory alone. `eval` scores one."""

    # The critics' loss
    gammas: Inherited[tuple[float, ...]] = (0.1, 0.9, 0.95, 0.97, 0.99, 0.995, 0.999)
    """discount factors, each with its own policy and Q-values; the last one's policy acts"""
    n_step: Count = 1
    """number of rewards that a TD target sums before it bootstraps"""
    critic_subset: Inherited[Count] = 2
    """number of critics sampled for each TD target, as in REDQ"""
    tau: Fraction = 0.004
    """rate of the target networks' soft (Polyak) update, made after each gradient step"""
    target_actor: bool = True
    """compute TD targets with the actor's target network rather than with the actor"""
    reward_scale: Inherited[Positive] = 10.0
    """factor on the TD targets' rewards; the default also divides huge or tiny rewards by the largest so far"""
    popart: Inherited[bool] = True
    """normalise the Q-values with PopArt, by running moments of the TD targets; always off with --two-hot"""
    critic_coef: NonNegative = 10.0
    """weight of the critics' loss"""

    # The actor's loss
    online_coef: NonNegative | None = None
    """weight of the policy gradient loss, which maximises the Q-values; by default 1, or 0 with --two-hot.
    At 0 the TD targets also take the mean of the sampled critics instead of their minimum"""
    cloning_coef: NonNegative | None = None
    """weight of the filtered behaviour cloning loss; by default 0.1, or 1 with --two-hot"""
    cloning_filter: Literal["binary", "exp", "none"] = "binary"
    """clone the actions with positive advantage, or weight each by exp(beta * advantage), or clone all"""
    filter_beta: NonNegative = 1.0
    """inverse temperature beta of --cloning-filter exp, for advantages in the critics' units:
    returns times --reward-scale, and under PopArt divided by its first deviation, 10"""
    clamp_probabilities: bool = False
    """clamp the policy's probabilities and the critics' one-hot actions, as the original does;
    this leaves a confident but wrong policy without gradient"""

    # The training loop
    epochs: Count = 700
    """budget in epochs (a rollout, then updates), over which epsilon and the learning rate are scheduled"""
    num_envs: Count = 32
    """number of environments stepped in parallel"""
    num_steps: Count | None = None
    """steps in each environment per epoch; by default the length of the longest possible trial"""
    updates_per_epoch: Count = 1000
    """number of gradient steps per epoch"""
    num_threads: Count | None = None
    """CPU threads of each process; by default OMP_NUM_THREADS, which torchrun sets to 1, or one per core"""

    # The replay buffer
    buffer_size: Count = 12_500
    """capacity of the replay buffer, in trials"""
    batch_size: Count = 24
    """number of trials in a gradient step, over all processes; there is no gradient accumulation"""
    max_seq_len: Count | None = None
    """context length: train on windows of this many steps, each from an empty memory; by default on whole trials.
    In rollouts each transformer layer attends this far back, while a GRU or Mamba keeps its state all trial"""
    overhang: Literal["none", "start", "end", "both", "long"] = "none"
    """let windows extend past a trial's start, end or both, so that steps there are sampled as often as the others.
    Windows are cut to fit, so trials are not always whole, even without --max-seq-len.
    long acts as both on trials that are longer than a window, and keeps shorter trials whole"""

    # The optimiser
    learning_rate: Fraction = 1e-4
    """learning rate of the AdamW optimiser"""
    final_learning_rate: Fraction | None = None
    """anneal the learning rate linearly to this value over the budget; by default it is constant"""
    warmup_updates: Whole = 500
    """number of gradient steps over which the learning rate rises from 0"""
    weight_decay: Fraction = 1e-3
    """weight decay of AdamW, applied to all parameters"""
    max_grad_norm: Positive = 1.0
    """clip the gradient to this global norm"""
    dropout: Fraction = 0.05
    """dropout probability in the transformer"""

    # Exploration
    exploration: Literal["egreedy", "bilevel", "ends"] = "egreedy"
    """epsilon schedule: egreedy anneals over the run, and bilevel also within each trial, towards --end-epsilon.
    ends (for the T-Maze) is egreedy on step 0 and the last 3 steps before a trial's limit, else 0.5 / that limit"""
    greedy_rollouts: bool = False
    """add the exploration noise to the likeliest action, rather than to a sampled one"""
    epsilon: tuple[Fraction, Fraction] = (1.0, 0.05)
    """probability of a random choice, or scale of a continuous action's noise, at the start and after annealing"""
    end_epsilon: tuple[Fraction, Fraction] = (0.8, 0.01)
    """the two values of epsilon at the last step of a trial, under --exploration bilevel"""
    epsilon_fraction: Fraction = 0.5
    """share of the budget over which epsilon is annealed"""
    random_epsilon: bool = True
    """multiply epsilon by a random number from [0, 1), sampled once for each trial"""

    # --two-hot, a flag of `extras.Args`, turns to AMAGO-2, whose actor only clones and whose critics need no PopArt.
    @property
    def online_weight(self) -> float:
        default = 0.0 if self.two_hot else 1.0
        return default if self.online_coef is None else self.online_coef

    @property
    def cloning_weight(self) -> float:
        default = 1.0 if self.two_hot else 0.1
        return default if self.cloning_coef is None else self.cloning_coef

    @property
    def uses_popart(self) -> bool:
        return self.popart and not self.two_hot


@dataclass(frozen=True, kw_only=True)
class EvalArgs(extras.EvalArgs):  # which has --policy, --episodes, --video and the environment's flags
    """Score a policy on a fixed, seeded set of trials, each played to its end. Prints JSON."""

    checkpoint: Path | None = None
    """checkpoint to evaluate, or a run folder for its best one; by default the bundled policy"""
    sample: bool = True
    """sample actions from the policy, rather than take the likeliest"""
    wipe_memory: bool = False
    """reset the sequence model's memory between attempts, as an ablation"""
    device: Device = "auto"
    """kind of device to run the network on; auto takes a CUDA GPU, or else the CPU, also on a Mac"""


# ---------------------------------------------------------------------------------------------------- environment
# On the lake the agent starts in one corner and seeks the opposite one, past holes that it cannot see.
#   Observation: the agent's row and column, whether an attempt has just begun, and the share of attempts used.
#   Action: stay, down, up, right or left.
#   Reward: 1 at the goal. The goal, a hole or the time limit ends an attempt; only the last attempt terminates.
# A Gymnasium task with several attempts has the observation's last two numbers too.
#
# `args.task` is the environment that the flags describe.
# A `TrialShape` has its `observation_size`, `num_actions`, and the `max_steps` of a trial.
# `Steps` holds N time steps, from the trials under way or from the replay buffer:
#   time             [N] counted from the start of the trial
#   observation      [N, observation_size]
#   previous_action  [N, A] one-hot; all zeros at time 0
#   previous_reward  [N]
#   terminated       [N] 1 if the previous action terminated the trial
#   action_mask      [N, A] the actions that are allowed now; None if the environment forbids none


def make_trials(args: Args) -> Trials:
    """B environments, each with the record of its trial so far. `trials.time` [B] says how far each has come."""
    rng = np.random.default_rng([args.seed, 1])
    seeds = rng.integers(2**63, size=args.num_envs)
    return Trials(args.task.make_envs(args.num_envs), seeds)


# ---------------------------------------------------------------------------------------------- time step encoder


class StepInputs(nn.Module):
    """What the network is given at each time step: the observation, and the previous reward and action.

    The paper's reset flag is part of the observation, and the time enters as the transformer's position.
    """

    def __init__(self, args: Args, shape: TrialShape) -> None:
        super().__init__()
        self.args = args
        self.size = shape.observation_size + 1 + shape.num_actions

    def forward(self, steps: Steps) -> Tensor:  # [N, size]
        previous_step = torch.cat([steps.previous_reward[:, None], steps.previous_action], 1)
        if not self.args.previous_step:
            previous_step = torch.zeros_like(previous_step)
        return torch.cat([steps.observation, previous_step], 1)


def make_step_encoder(args: Args, num_inputs: int) -> nn.Module:  # [N, inputs] -> [N, D / 2]
    return nn.Sequential(
        nn.Linear(num_inputs, args.width),
        nn.LeakyReLU(inplace=True),
        nn.Linear(args.width, args.width // 2),
        nn.LayerNorm(args.width // 2),
    )


# ------------------------------------------------------------------------------------------------ sequence models
# The trajectory encoders. Each maps step embeddings [N, D / 2] to hidden states [N, D], in one `forward`:
#   in training there is no `memory`, and the N steps are whole windows;
#   in a rollout they are the newest step of each trial, and the `memory` of earlier steps is updated in place.
# `initial_state` makes that memory. A trial whose time is 0 ignores what it holds.

Memory = list[Tensor]


class Layout:
    """Where B windows of different lengths lie among N steps.

    They are laid end to end, so that no work is spent on padding. Only attention pads them. With lengths 3 and 2:

        index     0  1  2  3  4           padded    0  1  2
        time      5  6  7  0  1                     3  4  .     (. is padding)
        offsets   0  1  2  0  1
    """

    def __init__(self, lengths: np.ndarray, time: Tensor) -> None:
        self.lengths: list[int] = lengths.tolist()  # [B]
        self.time = time  # [N] a step's place within its trial

    @cached_property
    def _padding(self) -> list[Tensor]:
        """The indices that `pad` and `unpad` select, on the device."""
        lengths = np.array(self.lengths)
        offsets = np.arange(lengths.max())  # [T]
        starts = lengths.cumsum() - lengths  # [B]
        # The layers are causal, so what follows a window's end may be any step.
        pad_index = (starts[:, None] + offsets).clip(max=len(self.time) - 1)  # [B, T]
        unpad_index = np.flatnonzero(offsets < lengths[:, None])  # [N]
        return upload([pad_index, unpad_index], self.time.device)

    @cached_property
    def offsets(self) -> Tensor:  # [N] a step's place within its window
        pad_index, unpad_index = self._padding
        return unpad_index % pad_index.shape[1]

    def pad(self, x: Tensor) -> Tensor:  # [N, ...] -> [B, T, ...]
        pad_index, _ = self._padding
        return x.index_select(0, pad_index.flatten()).unflatten(0, pad_index.shape)

    def unpad(self, padded: Tensor) -> Tensor:  # [B, T, ...] -> [N, ...]
        _, unpad_index = self._padding
        return padded.flatten(0, 1).index_select(0, unpad_index)


def leaky_relu(x: Tensor) -> Tensor:
    return functional.leaky_relu(x, inplace=True)


class FeedForwardModel(nn.Module):
    """The baseline without memory: residual MLP blocks on each step alone."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        width = args.width
        hidden_size = width * args.expansion
        self.first = nn.Linear(width // 2, width)
        self.last = nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width))
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.Linear(width, hidden_size),
                nn.LeakyReLU(),
                nn.Linear(hidden_size, width),
                nn.LeakyReLU(),
            )
            for _ in range(args.num_layers)
        )

    def initial_state(self, num_envs: int, context_length: int) -> Memory:
        return []

    def forward(self, x: Tensor, layout: Layout, memory: Memory | None = None) -> Tensor:
        x = leaky_relu(self.first(x))
        for block in self.blocks:
            x = x + block(x)
        return self.last(x)


class GruModel(nn.Module):
    """Stacked GRU layers, whose hidden states are the memory."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        width = args.width
        # FastGRU is nn.GRU, with all its options, and a quicker backward pass on a CPU.
        self.gru = extras.FastGRU(width // 2, width, args.num_layers, batch_first=True)
        self.last = nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width))

    def initial_state(self, num_envs: int, context_length: int) -> Memory:
        return [torch.zeros(self.gru.num_layers, num_envs, self.gru.hidden_size)]

    def forward(self, x: Tensor, layout: Layout, memory: Memory | None = None) -> Tensor:
        if memory is None:
            packing = extras.Packing(layout.lengths, x.device)  # to and from torch's PackedSequence
            output, _ = self.gru(packing.pack(x))
            hidden = packing.unpack(output)
        else:
            new_trial = layout.time[:, None] == 0  # [B, 1]
            state = memory[0].masked_fill(new_trial, 0.0)
            output, memory[0] = self.gru(x[:, None], state)
            hidden = output[:, 0]
        return self.last(hidden)


# ------------------------------------------------------------------------------- sequence models: the transformer


class SigmaReparam(nn.Module):
    """W -> (gain / sigma) W, with the spectral norm sigma tracked by power iteration (Zhai et al. 2023)."""

    left: Tensor  # the top singular vectors of W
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
        sigma = self.left @ weight @ self.right
        return weight * (self.gain / sigma)


def position_angles(time: Tensor, width: int) -> Tensor:  # [N] -> [N, width / 2]
    exponents = -torch.arange(0, width, 2, device=time.device) / width
    return time[:, None] * 10_000**exponents


def apply_rotary_positions(qkv: Tensor, time: Tensor) -> Tensor:  # [N, 3, H, D / H]
    """RoPE (Su et al. 2021): rotate each pair of a query's or a key's numbers by an angle that grows with time."""
    angle = position_angles(time, qkv.shape[-1])[:, None, None]
    query_and_key = qkv[:, :2]
    value = qkv[:, 2:]
    x, y = query_and_key.chunk(2, -1)
    rotated_x = x * angle.cos() - y * angle.sin()
    rotated_y = y * angle.cos() + x * angle.sin()
    rotated = torch.cat([rotated_x, rotated_y], -1)
    return torch.cat([rotated, value], 1)


def causal_attention(qkv: Tensor) -> Tensor:  # [B, T, 3, H, D / H] -> [B, T, H, D / H]
    query, key, value = (each.transpose(1, 2) for each in qkv.unbind(2))
    attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
    return attended.transpose(1, 2)


def attend_within_windows(layout: Layout, qkv: Tensor) -> Tensor:  # [N, 3, H, D / H] -> [N, H, D / H]
    if qkv.is_cpu and max(layout.lengths) > 64:  # padding would cost more than a call for each window
        windows = qkv.split(layout.lengths)
        return torch.cat([causal_attention(window[None])[0] for window in windows])
    return layout.unpad(causal_attention(layout.pad(qkv)))


def attend_to_kv_cache(
    kv_cache: Tensor,  # [2, B, H, T, D / H]
    time: Tensor,  # [B]
    qkv: Tensor,  # [B, 3, H, D / H]
) -> Tensor:  # [B, H, D / H]
    """Write each trial's key and value into the KV cache, over the oldest if it is full, and attend to the cache."""
    context_length = kv_cache.shape[3]
    all_envs = torch.arange(len(time), device=time.device)
    kv_cache[:, all_envs, :, time % context_length] = qkv[:, 1:]  # both sides are [B, 2, H, D / H]

    # Trials begin at different moments, so each one's own time says which slots it has filled.
    num_slots = context_length
    if time.is_cpu:  # skip the slots that no trial has reached; a GPU would have to stop to tell
        num_slots = min(context_length, int(time.max()) + 1)
    slots = torch.arange(num_slots, device=time.device)
    filled = slots <= time[:, None, None, None]  # [B, 1, 1, slots]
    query = qkv[:, 0, :, None]  # [B, H, 1, D / H]
    key, value = kv_cache[:, :, :, :num_slots]
    return functional.scaled_dot_product_attention(query, key, value, filled)[:, :, 0]


class TransformerLayer(nn.Module):
    """A pre-norm layer with the paper's three stabilisers: NormFormer's extra norms, head scaling and sigma-Reparam."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        width = args.width
        hidden_size = width * args.expansion
        self.num_heads = args.num_heads
        self.rotary = args.positions == "rotary"
        self.dropout = nn.Dropout(args.dropout)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width)
        self.up = nn.Linear(width, hidden_size)
        self.down = nn.Linear(hidden_size, width)

        extra_norm = nn.LayerNorm if args.normformer else nn.Identity
        self.attention_norm = nn.LayerNorm(width)
        self.extra_attention_norm = extra_norm(width)
        self.mlp_norm = nn.LayerNorm(width)
        self.extra_mlp_norm = extra_norm(hidden_size)
        self.head_gain = nn.Parameter(torch.ones(args.num_heads, 1)) if args.head_scaling else 1.0
        if args.sigma_reparam:
            for linear in (self.qkv, self.out, self.up, self.down):
                nn.init.normal_(linear.weight, std=0.02)
                parametrize.register_parametrization(linear, "weight", SigmaReparam(linear.weight), unsafe=True)

    def forward(self, x: Tensor, time: Tensor, attend: Callable[[Tensor], Tensor]) -> Tensor:
        """`attend` is `attend_within_windows` or `attend_to_kv_cache`."""
        qkv = self.qkv(self.attention_norm(x))
        qkv = qkv.unflatten(1, (3, self.num_heads, -1))  # [N, 3, H, D / H]
        if self.rotary:
            qkv = apply_rotary_positions(qkv, time)
        attended = attend(qkv) * self.head_gain  # [N, H, D / H]
        x = x + self.extra_attention_norm(self.out(attended.flatten(1)))

        hidden = leaky_relu(self.up(self.mlp_norm(x)))
        return x + self.dropout(self.down(self.extra_mlp_norm(hidden)))


class TransformerModel(nn.Module):
    """A causal transformer, whose memory is a KV cache."""

    def __init__(self, args: Args, max_steps: int) -> None:
        super().__init__()
        self.args = args
        self.first = nn.Linear(args.width // 2, args.width)
        self.last = nn.LayerNorm(args.width)
        self.layers = nn.ModuleList(TransformerLayer(args) for _ in range(args.num_layers))
        if args.positions == "learned":
            self.position_embedding = nn.Embedding(max_steps + 1, args.width)

    def initial_state(self, num_envs: int, context_length: int) -> Memory:
        """An empty KV cache for each layer."""
        num_heads = self.args.num_heads
        shape = (2, num_envs, num_heads, context_length, self.args.width // num_heads)
        return [torch.zeros(shape) for _ in self.layers]

    def embed(self, x: Tensor, time: Tensor) -> Tensor:
        x = self.first(x)
        if self.args.positions == "learned":
            last_position = self.position_embedding.num_embeddings - 1
            x = x + self.position_embedding(time.clamp(max=last_position))
        elif self.args.positions == "sinusoidal":
            angle = position_angles(time, self.args.width)
            x = x + torch.stack([angle.sin(), angle.cos()], -1).flatten(1)
        return functional.dropout(x, self.args.dropout, self.training)

    def forward(self, x: Tensor, layout: Layout, memory: Memory | None = None) -> Tensor:
        x = self.embed(x, layout.time)
        for index, layer in enumerate(self.layers):
            if memory is None:
                attend = partial(attend_within_windows, layout)
            else:
                attend = partial(attend_to_kv_cache, memory[index], layout.time)
            x = layer(x, layout.time, attend)
        return self.last(x)


# ----------------------------------------------------------------------------------------- sequence models: Mamba


def scan_step(
    state: Tensor,  # [B, S, E] h, which is updated in place
    delta: Tensor,  # [B, 1, E] the step size
    drive: Tensor,  # [B, 1, E] delta times the input
    a: Tensor,  # [S, E]
    b: Tensor,  # [B, 1, S]
    c: Tensor,  # [B, 1, S]
) -> Tensor:  # [B, 1, E]
    """h_t = exp(delta_t a) h_{t-1} + b_t drive_t, and the output is c_t h_t (Gu and Dao 2023, algorithm 2).

    `extras.scan_within_windows` is a fast kernel for this recurrence along whole windows. Change both or neither.
    """
    state.mul_((delta * a).exp_())
    state.addcmul_(b.mT, drive)
    return c @ state


CONV_SIZE = 4  # time steps that Mamba's causal convolution reads


def history_within_windows(offsets: Tensor, signal: Tensor) -> Sequence[Tensor]:  # [N], [N, 1, E]
    """The convolution's inputs: the signal delayed by 3, 2, 1 and 0 steps, with zeros before a window's start."""
    delayed = [signal.roll(lag, 0) * (offsets[:, None, None] >= lag) for lag in range(CONV_SIZE - 1, 0, -1)]
    return [*delayed, signal]


def history_from_cache(conv_cache: Tensor, signal: Tensor) -> Sequence[Tensor]:  # [B, 4, E], [B, 1, E]
    """The same for a single step, which pushes the oldest input out of the cache."""
    conv_cache.copy_(torch.cat([conv_cache[:, 1:], signal], 1))
    return conv_cache.split(1, 1)


class MambaBlock(nn.Module):
    def __init__(self, width: int, state_size: int) -> None:
        super().__init__()
        channels = 2 * width
        delta_rank = math.ceil(width / 16)
        self.sizes = (delta_rank, state_size, state_size)  # of delta, b and c, which `selection` makes from the input
        self.norm = nn.LayerNorm(width)
        self.in_projection = nn.Linear(width, 2 * channels, bias=False)
        self.out_projection = nn.Linear(channels, width, bias=False)
        self.conv_weight = nn.Parameter(torch.rand(CONV_SIZE, channels) - 0.5)
        self.conv_bias = nn.Parameter(torch.rand(channels) - 0.5)
        self.selection = nn.Linear(channels, sum(self.sizes), bias=False)
        self.delta = nn.Linear(delta_rank, channels)
        first_delta = 0.001 * 100 ** torch.rand(channels)  # log-uniform from 0.001 to 0.1
        self.delta.bias.data = first_delta.expm1().log()  # the inverse of softplus
        rates = torch.arange(1.0, state_size + 1)
        self.log_rate = nn.Parameter(rates.log()[:, None].repeat(1, channels))  # [S, E] log(-a)
        self.skip = nn.Parameter(torch.ones(channels))  # Mamba's skip weight

    def forward(
        self,
        x: Tensor,  # [N, 1, D]
        history: Callable[[Tensor], Sequence[Tensor]],  # `history_within_windows` or `history_from_cache`
        scan: Callable[..., Tensor],  # `extras.scan_within_windows` or `scan_step`
    ) -> Tensor:
        signal, gate = self.in_projection(self.norm(x)).chunk(2, -1)  # [N, 1, E] each

        # The causal depthwise convolution.
        convolved: Tensor = self.conv_bias
        for weight, delayed in zip(self.conv_weight, history(signal), strict=True):
            convolved = torch.addcmul(convolved, weight, delayed)
        signal = functional.silu(convolved)

        # The selective state space model: delta, b and c depend on the input.
        low_rank_delta, b, c = self.selection(signal).split(self.sizes, -1)
        delta = functional.softplus(self.delta(low_rank_delta))
        drive = delta * signal
        a = -self.log_rate.exp()
        y = scan(delta, drive, a, b, c)
        y = torch.addcmul(y, self.skip, signal)
        return x + self.out_projection(y * functional.silu(gate))


class MambaModel(nn.Module):
    """Stacked Mamba blocks: a causal convolution and a selective state space model in each."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.args = args
        self.first = nn.Linear(args.width // 2, args.width)
        self.last = nn.LayerNorm(args.width)
        self.blocks = nn.ModuleList(MambaBlock(args.width, args.state_size) for _ in range(args.num_layers))

    def initial_state(self, num_envs: int, context_length: int) -> Memory:
        """For each block [B, 4 + S, E]: the convolution's last four inputs, then the recurrent state."""
        shape = (num_envs, CONV_SIZE + self.args.state_size, 2 * self.args.width)
        return [torch.zeros(shape) for _ in self.blocks]

    def forward(self, x: Tensor, layout: Layout, memory: Memory | None = None) -> Tensor:
        x = self.first(x)[:, None]  # [N, 1, D]
        for index, block in enumerate(self.blocks):
            if memory is None:
                history = partial(history_within_windows, layout.offsets)
                scan = partial(extras.scan_within_windows, layout.offsets)
            else:
                memory[index][layout.time == 0] = 0
                history = partial(history_from_cache, memory[index][:, :CONV_SIZE])
                scan = partial(scan_step, memory[index][:, CONV_SIZE:])
            x = block(x, history, scan)
        return self.last(x[:, 0])


def make_sequence_model(args: Args, max_steps: int) -> Any:
    match args.seq_model:
        case "ff":
            return FeedForwardModel(args)
        case "rnn":
            return GruModel(args)
        case "transformer":
            return TransformerModel(args, max_steps)
        case "mamba":
            return MambaModel(args)


# ---------------------------------------------------------------------------------------------- actor and critics


def make_actor(args: Args, num_outputs: int) -> nn.Module:  # [N, D] -> [N, G, outputs]
    """An MLP that gives the logits of one policy for each discount factor."""
    num_gammas = len(args.gammas)
    return nn.Sequential(
        nn.Linear(args.width, args.head_width),
        nn.LeakyReLU(inplace=True),
        nn.Linear(args.head_width, args.head_width),
        nn.LeakyReLU(inplace=True),
        nn.Linear(args.head_width, num_gammas * num_outputs),
        nn.Unflatten(1, (num_gammas, -1)),
    )


def clip_and_normalise(probabilities: Tensor) -> Tensor:
    clipped = probabilities.clamp(0.001, 0.99)
    return clipped / clipped.sum(-1, keepdim=True)


class Categorical:
    """A softmax policy in which every allowed action keeps a small probability, its floor."""

    def __init__(self, args: Args, logits: Tensor, action_mask: Tensor | None = None) -> None:  # [..., A] each
        self.action_mask = action_mask
        if action_mask is not None:
            logits = logits.masked_fill(~action_mask, -1e9)

        if args.clamp_probabilities:  # the original's way
            self.probabilities = clip_and_normalise(logits.softmax(-1))
            self.log_probs = self.probabilities.log()
        else:  # ours: mix with the uniform policy
            num_actions = logits.shape[-1]
            floor = min(0.001, 0.005 / num_actions)
            self.probabilities = (1 - floor * num_actions) * logits.softmax(-1) + floor
            # log pi omits the floor, so that cloning still has a gradient where the policy is confidently wrong.
            self.log_probs = logits.log_softmax(-1)

        if action_mask is not None:  # a forbidden action loses its floor too
            self.probabilities = functional.normalize(self.probabilities * action_mask, p=1, dim=-1)

    def log_prob(self, action: Tensor) -> Tensor:  # [..., A] one-hot -> [...]
        return (self.log_probs * action).sum(-1)

    def entropy(self) -> Tensor:
        return torch.special.entr(self.probabilities.clamp(min=1e-30)).sum(-1)

    def act(self, rng: np.random.Generator, greedy: bool = False, eps: Any = 0.0) -> np.ndarray:  # -> [B]
        """Sample an action, or take the likeliest. With the probability `eps` [B, 1] it is uniformly random instead."""
        probabilities = self.probabilities.numpy()
        if greedy:
            probabilities = np.arange(probabilities.shape[-1]) == probabilities.argmax(-1, keepdims=True)
        allowed = np.ones(probabilities.shape) if self.action_mask is None else self.action_mask.numpy()
        uniform = allowed / allowed.sum(-1, keepdims=True)
        return sample_actions((1 - eps) * probabilities + eps * uniform, rng)


def sample_actions(probabilities: np.ndarray, rng: np.random.Generator) -> np.ndarray:  # [..., A] -> [...]
    """Sample by inverting the cumulative distribution."""
    cumulative = probabilities.cumsum(-1)
    uniform = rng.random((*probabilities.shape[:-1], 1)) * cumulative[..., -1:]
    return (cumulative[..., :-1] <= uniform).sum(-1)


class Ensemble(nn.Module):
    """C independent MLPs with two hidden layers, computed together as batched matrix products."""

    def __init__(self, args: Args, inputs: int, outputs: int) -> None:
        super().__init__()
        width = args.head_width
        sizes = [(inputs, width), (width, width), (width, outputs)]
        self.weights = nn.ParameterList()
        self.biases = nn.ParameterList()
        for fan_in, fan_out in sizes:
            uniform = torch.empty(args.num_critics, fan_in, fan_out).uniform_(-1, 1)
            self.weights.append(uniform * (3 / fan_in) ** 0.5)
        for fan_in, fan_out in sizes:
            uniform = torch.empty(args.num_critics, 1, fan_out).uniform_(-1, 1)
            self.biases.append(uniform / fan_in**0.5)

    def forward(self, x: Tensor) -> Tensor:  # [N, inputs] -> [C, N, outputs]
        x = x.expand(len(self.weights[0]), -1, -1)
        for layer, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            if layer > 0:
                x = leaky_relu(x)
            x = torch.baddbmm(bias, x, weight)
        return x


class QTable(NamedTuple):
    """The critics' Q-values at N hidden states. They are raw: `PopArt` gives them their scale."""

    table: Tensor  # [C, N, G, A]
    clamp_actions: bool = False

    def of_action(self, action: Tensor) -> Tensor:  # [N, 1, A] one-hot -> [C, N, G]
        """Q(h, a)."""
        if self.clamp_actions:
            action = clip_and_normalise(action)
        return (self.table * action).sum(-1)

    def of_policy(self, policy: Categorical) -> Tensor:  # [N, G] -> [C, N, G]
        """V(h) = sum of pi(a | h) Q(h, a) over the actions. Its gradient reaches the policy, and not the critics."""
        return (self.table.detach() * policy.probabilities).sum(-1)


class Critics(nn.Module):
    """C critics, each of which outputs a Q-value for every discount factor and action."""

    def __init__(self, args: Args, num_actions: int) -> None:
        super().__init__()
        self.args = args
        self.ensemble = Ensemble(args, args.width, len(args.gammas) * num_actions)

    def forward(self, hidden: Tensor) -> QTable:  # [N, D]
        table = self.ensemble(hidden).unflatten(-1, (len(self.args.gammas), -1))
        return QTable(table, clamp_actions=self.args.clamp_probabilities)


def make_critics(args: Args, shape: TrialShape) -> tuple[nn.Module, Callable[..., tuple[Tensor, Tensor]]]:
    """The critics, and the loss that trains them."""
    if args.two_hot:  # a later paper's, AMAGO-2's, which classify the return
        return extras.TwoHotCritics(args, shape, Ensemble), extras.two_hot_cross_entropy
    if not shape.is_single_choice:  # not Discrete: there is no table of all actions, so these take one as an input
        return extras.ActionCritics(args, shape, Ensemble), squared_td_error
    return Critics(args, shape.num_actions), squared_td_error


class PopArt(nn.Module):
    """Normalises Q-values by running moments of the TD targets, for each discount factor (van Hasselt et al. 2016).

    For a critic's raw output q:    normalised = w * q + b    and    return = deviation * normalised + mean.
    If not `enabled`, all three values are the same.
    """

    mean: Tensor  # [G]
    square: Tensor  # [G] the second moment
    w: Tensor
    b: Tensor
    count: Tensor

    def __init__(self, size: int, enabled: bool) -> None:
        super().__init__()
        self.enabled = enabled
        first_deviation = 10.0 if enabled else 1.0  # a raw unit stays worth this much return, whatever `update` does
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("square", torch.full((size,), first_deviation**2))
        self.register_buffer("w", torch.ones(size))
        self.register_buffer("b", torch.zeros(size))
        self.register_buffer("count", torch.ones(size))

    @property
    def deviation(self) -> Tensor:
        variance = self.square - self.mean**2
        return variance.clamp(1e-4, 1e8).sqrt()

    def normalised(self, raw: Tensor) -> Tensor:  # [..., G]
        return self.w * raw + self.b

    def unnormalised(self, raw: Tensor) -> Tensor:  # [..., G]
        return self.deviation * self.normalised(raw) + self.mean

    def update(self, mean: Tensor, square: Tensor) -> None:
        """Move the moments towards a batch's, and correct w and b so that no unnormalised value changes."""
        if not self.enabled:
            return
        old_mean = self.mean
        old_deviation = self.deviation
        self.count = self.count + 1
        beta = 5e-4
        rate = beta / (1 - (1 - beta) ** self.count)  # with a bias correction, as in Adam
        self.mean = self.mean.lerp(mean, rate)
        self.square = self.square.lerp(square, rate)
        self.w = self.w * old_deviation / self.deviation
        self.b = (old_deviation * self.b + old_mean - self.mean) / self.deviation


class Agent(nn.Module):
    """A time step encoder and a sequence model, shared by the actor and the critics, which have target networks."""

    def __init__(self, args: Args, shape: TrialShape) -> None:
        super().__init__()
        self.args = args
        # Plain `StepInputs`, unless the task has pictures or a flag such as --frequencies adds to them.
        self.inputs = extras.with_further_inputs(StepInputs(args, shape), args, shape)
        self.step_encoder = make_step_encoder(args, self.inputs.size)
        self.sequence = make_sequence_model(args, shape.max_steps)

        self.distribution = partial(Categorical, args)  # makes a policy of the actor's outputs and an action mask
        num_outputs = shape.num_actions
        if not shape.is_single_choice:  # any space but Discrete
            self.distribution, num_outputs = extras.other_distribution(shape, self.distribution)
        self.actor = make_actor(args, num_outputs)
        self.critics, self.td_loss = make_critics(args, shape)
        self.target_actor = copy.deepcopy(self.actor).requires_grad_(False)
        self.target_critics = copy.deepcopy(self.critics).requires_grad_(False)
        self.popart = PopArt(len(args.gammas), enabled=args.uses_popart)

    @property
    def device(self) -> torch.device:
        return self.popart.mean.device

    def forward(self, steps: Steps, layout: Layout, memory: Memory | None = None) -> Tensor:
        """The hidden states [N, D] that the actor and the critics read, in training and in rollouts alike."""
        embeddings = self.step_encoder(self.inputs(steps))
        return self.sequence(embeddings, layout, memory)

    @torch.no_grad()
    def soft_update_targets(self) -> None:
        """Polyak averaging of the target networks: target = (1 - tau) target + tau online."""
        online = [*self.actor.parameters(), *self.critics.parameters()]
        targets = [*self.target_actor.parameters(), *self.target_critics.parameters()]
        for target, parameter in zip(targets, online, strict=True):
            target.lerp_(parameter, self.args.tau)


def make_agent(args: Args, shape: TrialShape, weights: Tensors | None = None) -> Agent:
    with seeded(args.seed):
        agent = Agent(args, shape)
    if weights is not None:
        restore(weights, extras.SHAPE_ADVICE, params=agent)
    return agent


# --------------------------------------------------------------------------------------------------------- losses


class Transitions(NamedTuple):
    """What followed each of the N steps. A window's last step has no transition: it only gives the bootstrap value."""

    action: Tensor  # [N, 1, A], the same for all discount factors
    action_mask: Tensor | None  # [N, 1, A], under which it was chosen
    reward: Tensor  # [N]
    terminated: Tensor  # [N] 1 if the trial terminated; 0 at a truncation, an earlier attempt's end or a window's end
    valid: Tensor  # [N] False for the last step of a window


def transitions_of(steps: Steps, layout: Layout) -> Transitions:
    """An action and its outcome are recorded with the next step, so they move back by one."""
    return Transitions(
        action=steps.previous_action.roll(-1, 0)[:, None],
        action_mask=None if steps.action_mask is None else steps.action_mask[:, None],
        reward=steps.previous_reward.roll(-1, 0) / steps.reward_unit,  # by 1, unless rewards are huge or tiny
        terminated=steps.terminated.roll(-1, 0),
        valid=layout.offsets.roll(-1, 0) > 0,  # the next step begins no other window
    )


def sample_critic_subsets(args: Args, num_steps: int, device: torch.device) -> Tensor:  # [subset, N, G]
    """Distinct critics for each step and discount factor, as in REDQ (Chen et al. 2021)."""
    noise = torch.rand(num_steps, len(args.gammas), args.num_critics, device=device)
    permutations = noise.argsort()  # [N, G, C]
    return permutations[..., : args.critic_subset].permute(2, 0, 1)


def td_targets(
    args: Args,
    transitions: Transitions,
    target_values: Tensor,  # [C, N, G] V of each step, by the target networks
    critic_subsets: Tensor,  # [subset, N, G]
) -> Tensor:  # [N, G]
    """y_t = r_t + gamma (1 - terminated_t) V_(t+1), where V is the minimum over a subset of the target critics.

    With --n-step n it is r_t + ... + gamma^(n-1) r_(t+n-1) + gamma^n V_(t+n). Near a window's end, n is smaller.
    """
    values = target_values.gather(0, critic_subsets)
    # The minimum counters overestimation, which an actor that maximises Q exploits and one that only clones does not.
    value = values.amin(0) if args.online_weight > 0 else values.mean(0)  # [N, G]
    reward = args.reward_scale * transitions.reward[:, None]  # [N, 1]
    gammas = torch.tensor(args.gammas, dtype=value.dtype).to(value.device, non_blocking=True)
    discount = gammas * (1 - transitions.terminated[:, None])  # [N, G]

    target = value
    for _ in range(args.n_step):  # each pass turns k-step targets into (k + 1)-step targets
        next_target = target.roll(-1, 0)  # a window's last step is not valid and keeps V, so nothing crosses windows
        target = torch.where(transitions.valid[:, None], reward + discount * next_target, value)
    return target


def squared_td_error(q: QTable, popart: PopArt, action: Tensor, td_target: Tensor) -> tuple[Tensor, Tensor]:
    """The critics' loss [N, G]: their mean (Q(h, a) - y)^2 on PopArt's normalised scale. Also returns Q(h, a)."""
    q_taken = q.of_action(action)  # [C, N, G]
    normalised_target = (td_target - popart.mean) / popart.deviation
    error = popart.normalised(q_taken) - normalised_target
    return error.square().mean(0), q_taken


def actor_loss_terms(
    args: Args,
    popart: PopArt,
    policy: Categorical,  # [N, G]
    q: QTable,
    action: Tensor,  # [N, 1, A] from the replay buffer
    q_taken: Tensor,  # [C, N, G] its raw Q-values
) -> dict[str, Tensor]:  # [N, G] each
    """The actor's two losses, and two diagnostics for the log."""
    # The online (policy gradient) loss: maximise V = E Q(h, a ~ pi) under the most pessimistic critic.
    values = q.of_policy(policy)  # [C, N, G] with Q detached, so that this loss cannot train the critics
    online_loss = -popart.normalised(values).amin(0)

    # Filtered behaviour cloning: -f(advantage) log pi(a | h) for the stored action.
    advantage = (q_taken.mean(0) - values.mean(0)).detach()  # in raw units
    if args.cloning_filter == "binary":
        weight = (advantage > 0).float()
    elif args.cloning_filter == "exp":
        weight = (args.filter_beta * advantage).exp().clamp(max=100)
    else:
        weight = torch.ones_like(advantage)
    cloning_loss = -weight * policy.log_prob(action)

    return {
        "online_loss": online_loss,
        "cloning_loss": cloning_loss,
        "filter_share": (advantage > 0).float(),  # of the actions that the binary filter clones
        "entropy": policy.entropy().detach(),  # only logged: drop the detach to use it in a loss
    }


def amago_loss(
    agent: Agent,
    hidden: Tensor,  # [N, D]
    transitions: Transitions,
    critic_subsets: Tensor,  # [subset, N, G]
) -> tuple[dict[str, Tensor], Tensor]:
    """The paper's actor-critic loss. Returns its terms, with their weighted sum as "total", and the mean TD target [G].

    The critics' loss and the actor's both train the shared encoders, but each trains only its own head.
    Each term is a mean over discount factors and valid steps. With several ranks, their terms sum to the global mean.
    """
    args = agent.args
    popart = agent.popart
    # For x [N, G], `step_weight @ x` is its mean [G] over the valid steps.
    step_weight = transitions.valid / sum_over_ranks(transitions.valid.sum())  # [N]
    policy = agent.distribution(agent.actor(hidden), transitions.action_mask)  # [N, G]

    # The TD targets. The target networks read the same hidden states: there is no target sequence model.
    with torch.no_grad():
        target_policy = policy
        if args.target_actor:
            target_policy = agent.distribution(agent.target_actor(hidden), transitions.action_mask)
        target_q = agent.target_critics(hidden)
        target_values = popart.unnormalised(target_q.of_policy(target_policy))  # [C, N, G]
        td_target = td_targets(args, transitions, target_values, critic_subsets)  # [N, G]
        moments = step_weight @ torch.stack([td_target, td_target**2])  # [2, G] the means of y and of y^2
        mean_target, mean_square = sum_over_ranks(moments)
        popart.update(mean_target, mean_square)

    q = agent.critics(hidden)
    critic_loss, q_taken = agent.td_loss(q, popart, transitions.action, td_target)  # `squared_td_error`
    actor_terms = actor_loss_terms(args, popart, policy, q, transitions.action, q_taken)

    step_terms = {"critic_loss": critic_loss, **actor_terms}
    terms = {name: (step_weight @ term).mean() for name, term in step_terms.items()}
    terms["total"] = (
        args.critic_coef * terms["critic_loss"]
        + args.online_weight * terms["online_loss"]
        + args.cloning_weight * terms["cloning_loss"]
    )
    return terms, mean_target


# -------------------------------------------------------------------------------------------------------- rollout


class RolloutPolicy:
    """The agent in B trials at once, with its memory of them: a KV cache or a recurrent state."""

    def __init__(self, agent: Agent, num_envs: int, max_steps: int) -> None:
        self.agent = agent.eval()  # until `train_on_replay` switches back
        window_steps = min(agent.args.max_seq_len or max_steps, max_steps)
        # A window of L transitions holds L + 1 steps, and so must the KV cache.
        initial_state = agent.sequence.initial_state(num_envs, context_length=window_steps + 1)
        self.memory = [tensor.to(agent.device) for tensor in initial_state]

    @torch.no_grad()
    def step(self, steps: Steps) -> Categorical:  # [B] -> [B]
        """Add one step to the memory of each trial, and return the distribution of its next action."""
        agent = self.agent
        on_device = steps.to(agent.device)
        layout = Layout(lengths=np.ones(len(steps.time), int), time=on_device.time)
        hidden = agent(on_device, layout, self.memory)
        outputs = agent.actor(hidden)[:, -1].cpu()  # the policy of the last discount factor acts
        require_finite_policy(outputs.numpy())
        return agent.distribution(outputs, steps.action_mask)

    def prefill(self, trials: Trials) -> None:
        """Build the memory of trials under way, from all steps before their newest.

        Until its turn comes, a shorter trial repeats its step 0, which resets its memory.
        """
        for steps_back in range(trials.time.max(), 0, -1):
            time = np.maximum(trials.time - steps_back, 0)
            self.step(Steps.of_trials(trials, time))


def current_epsilon(args: Args, epoch: int, trials: Trials) -> np.ndarray:  # [B]
    """The strength of each environment's exploration noise."""
    annealing_epochs = max(args.epsilon_fraction * args.epochs, 1e-9)
    progress = min(epoch / annealing_epochs, 1)

    def annealed(first: float, last: float) -> float:
        return first + progress * (last - first)

    eps_at_start = annealed(*args.epsilon)
    eps_at_end = annealed(*args.end_epsilon) if args.exploration == "bilevel" else eps_at_start
    max_steps = trials.shape.max_steps
    eps = eps_at_start + (eps_at_end - eps_at_start) * trials.time.clip(max=max_steps) / max_steps
    if args.exploration == "ends":  # for the T-Maze, where one slip in the corridor spoils the trial
        eps[(trials.time > 0) & (trials.time < max_steps - 3)] = 0.5 / max_steps
    if args.random_epsilon:
        eps *= trials.seeds / 2**63  # a trial's seed serves as its uniform random number
    return eps


@parametrize.cached()  # sigma-Reparam rescales each weight once, not at every step
def collect_trials(agent: Agent, trials: Trials, epoch: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Take --num-steps steps in every environment, and return the trials that ended. The others go on next epoch."""
    args = agent.args
    max_steps = trials.shape.max_steps
    policy = RolloutPolicy(agent, args.num_envs, max_steps)
    policy.prefill(trials)  # last epoch's memory came from older weights

    finished = []
    for _ in ticking(range(args.num_steps or max_steps), end=0.0):  # `ticking` serves the progress bar and Ctrl-C
        distribution = policy.step(Steps.of_trials(trials, trials.time))  # each trial's newest step
        eps = current_epsilon(args, epoch, trials)[:, None]
        actions = distribution.act(rng, args.greedy_rollouts, eps)
        done = trials.step(trials.all_envs, actions)

        ended_envs = np.flatnonzero(done)
        finished += [trials.so_far(env) for env in ended_envs]  # their whole records
        trials.start(ended_envs, seeds=rng.integers(2**63, size=len(ended_envs)))
    return finished


# --------------------------------------------------------------------------------------------------------- update


class Batch(NamedTuple):
    """B windows of trials, laid end to end. A window of L transitions holds L + 1 steps."""

    steps: Steps  # [N]
    lengths: np.ndarray  # [B] the number of steps in each window


def sample_window_starts(
    args: Args,
    trial_steps: np.ndarray,  # [B]
    window_steps: int,
    rng: np.random.Generator,
) -> np.ndarray:  # [B]
    """Place a window uniformly in each trial. With --overhang, all but one of its transitions may lie outside."""
    earliest_start = 0
    latest_start = np.maximum(trial_steps - window_steps, 0)
    if args.overhang in ("start", "both", "long"):
        earliest_start = 1 - window_steps
    if args.overhang in ("end", "both", "long"):
        latest_start = trial_steps - 1
    start = rng.integers(earliest_start, latest_start + 1)
    if args.overhang == "long":
        start[trial_steps <= window_steps] = 0
    return start


def sample_windows(
    args: Args,
    replay_buffer: ReplayBuffer,
    rng: np.random.Generator,
    rank_share: slice = slice(None),  # every rank samples the same windows, and keeps these
) -> Batch:
    """Sample trials uniformly, then a window of --max-seq-len steps in each. By default that is the whole trial."""
    trial_ids = rng.integers(len(replay_buffer), size=args.batch_size)  # [B]
    trial_steps = replay_buffer.num_steps(trial_ids)  # transitions, as in `window_steps`
    window_steps = args.max_seq_len or replay_buffer.shape.max_steps
    start = sample_window_starts(args, trial_steps, window_steps, rng)
    first_time = np.maximum(start, 0)
    last_time = np.minimum(start + window_steps, trial_steps)
    lengths = last_time - first_time + 1  # time steps, one more than transitions

    # Sort by length and deal round-robin (`rank_share` is strided), so the ranks get about the same number of steps.
    kept = np.argsort(-lengths, kind="stable")[rank_share]
    trial_of_step = trial_ids[kept].repeat(lengths[kept])  # [N]
    time = np.concatenate([np.arange(first_time[window], last_time[window] + 1) for window in kept])  # [N]
    return Batch(replay_buffer.steps_at(trial_of_step, time), lengths[kept])


def make_optimizer(agent: Agent) -> torch.optim.AdamW:
    """One optimiser for the encoders, the actor and the critics."""
    args = agent.args
    trained = [parameter for parameter in agent.parameters() if parameter.requires_grad]
    return torch.optim.AdamW(trained, args.learning_rate, weight_decay=args.weight_decay, fused=True)


def learning_rate(args: Args, updates_due: int, updates_made: int) -> float:
    """A linear annealing over the budget, times a linear warm-up, which waits while the replay buffer is empty."""
    final_rate = args.learning_rate if args.final_learning_rate is None else args.final_learning_rate
    total_updates = args.epochs * args.updates_per_epoch
    rate = args.learning_rate + (final_rate - args.learning_rate) * updates_due / total_updates
    warmup = min((updates_made + 1) / max(args.warmup_updates, 1), 1)
    return rate * warmup


def train_step(agent: Agent, optimizer: torch.optim.AdamW, batch: Batch) -> dict[str, Tensor]:
    """One gradient step. A single pass through the sequence model serves all the losses."""
    args = agent.args
    steps = batch.steps.to(agent.device)
    layout = Layout(batch.lengths, steps.time)

    hidden = agent(steps, layout)  # [N, D]
    critic_subsets = sample_critic_subsets(args, len(hidden), agent.device)
    terms, mean_target = amago_loss(agent, hidden, transitions_of(steps, layout), critic_subsets)

    parameters = optimizer.param_groups[0]["params"]
    optimizer.zero_grad()
    terms["total"].backward()
    sum_gradients_over_ranks(parameters)
    grad_norm = nn.utils.clip_grad_norm_(parameters, args.max_grad_norm, foreach=True)
    optimizer.step()
    agent.soft_update_targets()

    term_values = sum_over_ranks(torch.stack(list(terms.values())).detach())
    metrics = {f"losses/{name}": value for name, value in zip(terms, term_values, strict=True)}
    metrics["losses/grad_norm"] = grad_norm
    for gamma, value in zip(args.gammas, mean_target, strict=True):
        metrics[f"values/target_gamma_{gamma}"] = value
    return metrics


def train_on_replay(
    agent: Agent,
    optimizer: torch.optim.AdamW,
    replay_buffer: ReplayBuffer,
    epoch: int,
    rng: np.random.Generator,
    ranks: Ranks,
) -> dict[str, float]:
    """An epoch's gradient steps. Returns the means of their metrics."""
    if min(ranks.gather(len(replay_buffer))) == 0:  # in the first epochs no trial may have ended yet
        return {}
    args = agent.args
    agent.train()
    totals: dict[str, Tensor] = {}
    updates_made = extras.count_steps(optimizer)
    for index in ticking(range(args.updates_per_epoch)):
        updates_due = epoch * args.updates_per_epoch + index
        optimizer.param_groups[0]["lr"] = learning_rate(args, updates_due, updates_made + index)
        batch = sample_windows(args, replay_buffer, rng, ranks.share)
        metrics = train_step(agent, optimizer, batch)
        for tag, value in metrics.items():
            totals[tag] = totals.get(tag, 0) + value
    return {tag: total / args.updates_per_epoch for tag, total in to_floats(totals).items()}


# ------------------------------------------------------------------------------------------------------- training


@dataclass
class TrainState(Resumable):
    """Each field is saved. Random numbers follow from the seed and the epoch, so no generator is kept."""

    policy = "agent"  # the field whose weights `eval` reads
    agent: Agent
    optimizer: torch.optim.AdamW
    replay_buffer: ReplayBuffer  # which has files of its own
    trials: Trials


def make_train_state(args: Args, ranks: Ranks) -> TrainState:
    shape = args.task.shape()
    extras.check_fit(args, shape, ranks)  # refuses flags that do not suit the task, the processes or the memory
    agent = make_agent(args, shape, starting_weights(args, args.load_model)).to(ranks.device)
    return TrainState(
        agent=agent,
        optimizer=make_optimizer(agent),
        replay_buffer=extras.make_replay_buffer(args, shape, ranks),
        trials=make_trials(args),
    )


def train(args: Args, on_iteration: OnIteration | None = None) -> dict[str, Any]:
    """Train, or resume, and return the run's summary. All ranks play the same trials, and they share each batch."""
    args = cli.with_saved_flags(args)
    with torchrun_ranks(args.device, args.num_threads) as ranks:
        state = make_train_state(args, ranks)
        agent = state.agent
        replay_buffer = state.replay_buffer
        trials = state.trials
        with closing(trials), extras.ReplayRun(args, ranks, replay_buffer, on_iteration) as run:
            if run.saved:
                state.restore(run.saved)
            for epoch in run.iterations(state.save()):
                rng = np.random.default_rng([args.seed, 2, epoch])  # the 2 keeps it apart from `make_trials`
                torch.manual_seed(int(rng.integers(2**62)) + ranks.rank)  # for dropout and the critic subsets

                finished = collect_trials(agent, trials, epoch, rng)
                replay_buffer.add(epoch, finished)
                metrics = train_on_replay(agent, state.optimizer, replay_buffer, epoch, rng, ranks)

                metrics |= extras.rollout_metrics(finished, current_epsilon(args, epoch, trials))
                metrics |= extras.evaluate_if_due(args, epoch, metrics, partial(RolloutPolicy, agent), trials)
                run.record(state.save(), metrics)
    return run.summary


# ----------------------------------------------------------------------------------------------------- evaluation


def evaluate(args: EvalArgs) -> dict[str, Any]:
    """Score the checkpoint's policy, or a baseline, in the checkpoint's environment."""
    edits = check_code(args.checkpoint, Args, args.other_script)  # code changed since the training
    checkpoint = load_checkpoint(args.checkpoint or BUNDLED_POLICIES / "meta_rl_lake.safetensors", Args.method)
    train_args = extras.training_args(Args, checkpoint, args)
    agent = make_agent(train_args, train_args.task.shape(), checkpoint.tensors)
    agent.to(pick_device(args.device))
    return extras.score(args, train_args.task, partial(RolloutPolicy, agent)) | edits


def main() -> None:
    cli.run_command(Args, train, EvalArgs, evaluate)


if __name__ == "__main__":
    main()
