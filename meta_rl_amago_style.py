"""In-context meta-RL in the style of AMAGO (Grigsby et al. 2024, arXiv:2310.09971 and arXiv:2411.11188).

    python meta_rl_amago_style.py --preset cpu                          train on a laptop
    python meta_rl_amago_style.py --preset gym --env-id Pendulum-v1     any Gymnasium environment
    python meta_rl_amago_style.py eval --video play.gif --plot k.png    score and watch the bundled policy
    torchrun --nproc-per-node 2 meta_rl_amago_style.py                  share each update among processes (ranks)

A trial is several attempts (episodes) at one hidden task, by default a frozen lake. A causal sequence model reads the
trial so far, and an off-policy actor-critic maximises the return of the whole trial, so that the agent learns to
explore and to remember. docs/meta_rl.md lists the differences from the original.

One iteration (`train_iteration`) is an epoch:

    collect_trials      the `RolloutPolicy` acts with exploration noise, and finished trials go to the replay buffer
    train_on_replay     then, --updates-per-epoch times:
      sample_windows        a batch of trials, or of windows within them
      train_step            one pass through `Agent`, `amago_loss`, an AdamW step, and the target networks' soft update
        amago_loss          `n_step_targets`, the PopArt update, the critics' TD loss and `actor_loss_terms`

For the method, start at `amago_loss`: the sequence models before it can be skipped. A row is one time step of a trial,
as a vector: the observation, and the reward, action and termination of the step before.

Shapes: B trials or windows, T time steps, N rows of all B windows laid end to end, W numbers in a row, D model width,
H attention heads, E Mamba's channels, S its state size, G discount factors, C critics, A numbers in an action's vector
(one-hot choices, or continuous values from -1 to 1). A discrete action has `entries` (1 for Discrete, several for
MultiDiscrete), each one of `choices` options, so A = entries x choices.
"""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from common.cli import answer_help_early, run_command

answer_help_early(globals(), extra="meta-rl")  # so that --help does not wait for the imports below

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parametrize

from common.checkpoint import BUNDLED_POLICIES, Checkpoint, Tensors, load_checkpoint, named
from common.errors import require
from common.flags import Count, Device, Inherited, JsonObject, Needs, Range, RunArgs, note_idle_flags, require_multiple
from common.run import open_run, starting_weights
from common.torch_tools import free_memory, pick_device, seeded, to_floats, upload
from common.torch_tools import state as torch_state
from common.torchrun import Ranks, sum_gradients_over_ranks, sum_over_ranks, torchrun_ranks
from envs.gym.spaces import Spaces
from envs.gym.trained_policy import Act, Inputs, RowGenerators, TrainedPolicy
from envs.meta.scoring import EvalSettings, Policy, evaluate_policy, progress_metrics
from envs.meta.task import LAKE, RowWriter, Task, trial_flags
from envs.meta.trial_rows import MAX_TRIAL_STEPS, REWARD, TERMINATED, Picture, TrialShape
from envs.trials import Trials, require_finite_policy, trial_return
from extras.meta_rl.gru import FastGRU, Packing
from extras.meta_rl.memory_estimate import require_memory
from extras.meta_rl.replay import ReplayBuffer

__all__ = ["Args", "EvalArgs", "evaluate", "main", "train"]

PRESETS: dict[str, dict[str, Any]] = {
    "paper": dict(checkpoint_every=None),  # the defaults are those of the original's frozen lake example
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

# What two of the original's tasks change in the gym preset.
ENV_PRESETS: dict[str, dict[str, dict[str, Any]]] = {
    "PassiveTMaze-v0": {
        "gym": dict(
            normalize_inputs=False, head_width=64, gammas=(0.9999,), reward_scale=100.0,
            epochs=24, num_envs=32, num_steps=None, batch_size=8, max_seq_len=None,
            exploration="ends", greedy_rollouts=True, eval_every=4, eval_episodes=50,
        ),
    },
    "HalfCheetahVelocity-v0": {
        "gym": dict(
            width=96, positions="rotary", gammas=(0.95,), tau=0.03, cloning_coef=0.0,
            epochs=400, num_envs=16, num_steps=200, updates_per_epoch=200, batch_size=48, max_seq_len=6,
            buffer_size=10_000, epsilon=(0.8, 0.4), eval_every=20,
        ),
    },
}  # fmt: skip

Overhang = Literal["none", "start", "end", "both", "long"]


_TRANSFORMER_FLAGS = ("num_heads", "positions", "normformer", "head_scaling", "sigma_reparam")


@dataclass(frozen=True, kw_only=True)
class Args(RunArgs):
    """Train an agent that adapts from its memory alone. `eval` scores one."""

    # The environment
    env_id: str = LAKE
    """environment: the lake, a Gymnasium id, module:Id-v0 or module:factory"""
    env_kwargs: JsonObject = None
    """keyword arguments of a Gymnasium environment, as JSON: '{"corridor_length": 10}'"""
    use_action_mask: bool = True
    """obey info["action_mask"], if a Gymnasium environment gives one"""
    use_reset_task: bool = True
    """call a Gymnasium environment's reset_task() when a trial starts, if it has one; else the seed is the task"""
    k_episodes: int = 10
    """number of attempts in a trial; by default 1 in a Gymnasium environment"""
    max_episode_steps: int | None = None
    """time limit of an attempt; by default a Gymnasium environment's own, or else 1000.
    On the lake it is the number of cells, doubled in hard mode and divided by 1 - slip chance"""
    max_trial_steps: Annotated[int | None, Range(1, MAX_TRIAL_STEPS)] = None
    """time limit of a whole trial in a Gymnasium environment; with one attempt it replaces the environment's own"""
    hide_k_progress: bool = False
    """leave the attempt's number out of the observation, which helps a policy that is tested with more attempts"""

    # The lake
    lake_size: int = 5
    """number of cells along a side of the lake, from 2 to 32"""
    hard_mode: bool = False
    """swap down and right in half of the trials, let the ice crack behind the agent, and add noise to its position"""
    recover_mode: bool = False
    """let a hole cost a reward of 0.1 instead of ending the attempt"""
    slip_chance: float = 0.0
    """probability that the agent stays in place instead of moving"""

    # The network's inputs
    previous_step: bool = True
    """give the network the previous action and reward"""
    previous_observation: bool = False
    """also give it the previous observation, so that one input tells where a fall happened"""
    frequencies: Annotated[int, Range(0, 16)] = 0
    """number of octaves of Fourier features (sines and cosines) of the observation, which tell near values apart"""
    normalize_inputs: bool = False
    """standardise the inputs by their running mean and variance; by default on in a Gymnasium environment"""

    # The network
    seq_model: Literal["ff", "rnn", "transformer", "mamba"] = "transformer"
    """sequence model that serves as the memory; ff is feed-forward and has none, and rnn is a GRU"""
    width: Annotated[int, Range(4, 4096)] = 128
    """hidden size of the sequence model; a time step's embedding has half this size"""
    num_layers: Annotated[int, Range(1, 256)] = 3
    """number of layers in the sequence model"""
    expansion: Annotated[int, Range(1, 256)] = 4
    """hidden size of a feed-forward block, as a multiple of --width"""
    num_heads: Annotated[int, Range(1, 256)] = 8
    """number of attention heads in the transformer"""
    positions: Literal["sinusoidal", "learned", "rotary"] = "sinusoidal"
    """position encoding of the transformer"""
    normformer: bool = True
    """stabilise the transformer with NormFormer's two extra layer norms in each layer"""
    head_scaling: bool = True
    """stabilise the transformer with a learned gain for each attention head"""
    sigma_reparam: bool = True
    """stabilise the transformer with sigma-Reparam, which divides each weight matrix by its spectral norm"""
    dropout: Annotated[float, Range(0, 0.9)] = 0.05
    """dropout probability in the transformer"""
    state_size: Annotated[int, Range(1, 256)] = 16
    """size of Mamba's recurrent state for each channel"""
    head_width: Annotated[int, Range(4, 4096)] = 256
    """size of the two hidden layers of the actor and of each critic"""
    load_model: Path | None = None
    """start from the weights of this checkpoint or run folder, which also sets the network's flags"""

    # The critics' loss
    gammas: tuple[float, ...] = (0.1, 0.9, 0.95, 0.97, 0.99, 0.995, 0.999)
    """discount factors, each with its own policy and Q-values; the last one's policy acts"""
    n_step: Annotated[int, Range(1, 256)] = 1
    """number of rewards that a TD target sums before it bootstraps"""
    num_critics: Annotated[int, Range(1, 256)] = 4
    """number of critics in the ensemble"""
    critic_subset: int = 2
    """number of critics sampled for each TD target, as in REDQ"""
    tau: Annotated[float, Range(0, 1)] = 0.004
    """rate of the target networks' soft (Polyak) update, made after each gradient step"""
    target_actor: bool = True
    """compute TD targets with the actor's target network rather than with the actor"""
    reward_scale: Annotated[float, Range(1e-9, 1e9)] = 10.0
    """factor on the rewards in the TD targets"""
    popart: bool = True
    """normalise the Q-values with PopArt, by running moments of the TD targets; always off with --two-hot"""
    critic_coef: Annotated[float, Range(0, 1e9)] = 10.0
    """weight of the critics' loss"""
    two_hot: bool = False
    """use AMAGO-2's losses, which ignore the scale of returns: critics classify returns, and the actor only clones"""
    num_bins: Annotated[int, Range(4, 4096)] = 128
    """number of return bins of a two-hot critic"""
    value_range: tuple[float, float] = (-1e5, 1e5)
    """lowest and highest return of the two-hot bins, after --reward-scale; a tighter range learns faster"""

    # The actor's loss
    online_coef: Annotated[float | None, Range(0, 1e9)] = None
    """weight of the policy gradient loss, which maximises the Q-values; by default 1, or 0 with --two-hot.
    At 0 the TD targets also take the mean of the sampled critics instead of their minimum"""
    cloning_coef: Annotated[float | None, Range(0, 1e9)] = None
    """weight of the filtered behaviour cloning loss; by default 0.1, or 1 with --two-hot"""
    cloning_filter: Literal["binary", "exp", "none"] = "binary"
    """clone the actions with positive advantage, or weight each by exp(beta * advantage), or clone all"""
    filter_beta: Annotated[float, Range(0, 1e9)] = 1.0
    """inverse temperature beta of --cloning-filter exp, for advantages in the critics' units:
    returns times --reward-scale, and under PopArt divided by 10"""
    clamp_probabilities: bool = False
    """clamp the policy's probabilities and the critics' one-hot actions, as the original does;
    this leaves a confident but wrong policy without gradient"""

    # The training loop
    epochs: Annotated[Count, Range(1, 10**9 - 1)] = 700
    """budget in epochs (a rollout, then updates), over which epsilon and the learning rate are scheduled"""
    num_envs: Annotated[int, Range(1, 100_000)] = 32
    """number of environments stepped in parallel"""
    num_steps: Annotated[int | None, Range(1, MAX_TRIAL_STEPS)] = None
    """steps in each environment per epoch; by default the length of the longest possible trial"""
    updates_per_epoch: Annotated[int, Range(1, 10**9 - 1)] = 1000
    """number of gradient steps per epoch"""
    eval_every: Annotated[int, Range(1, 10**9 - 1)] = 20
    """epochs between evaluations on a fixed set of trials"""
    eval_episodes: Annotated[int, Range(1, 100_000)] = 512
    """number of trials in each evaluation"""
    greedy_eval: bool = False
    """take the likeliest actions in those evaluations, which choose the best checkpoint"""
    num_threads: Annotated[int | None, Range(1, 256)] = None
    """CPU threads of each process; by default OMP_NUM_THREADS, which torchrun sets to 1, or one per core"""

    # The replay buffer
    buffer_size: Annotated[Count, Range(1, 10**9 - 1)] = 12_500
    """capacity of the replay buffer, in trials"""
    disk_buffer: bool = False
    """keep the replay buffer in a memory-mapped file in the run folder, if it is larger than memory"""
    demonstrations: Path | None = None
    """folder of .npz trials, as `eval --record` writes them, which stay in the replay buffer for the whole run"""
    batch_size: Annotated[int, Range(1, 100_000)] = 24
    """number of trials in a gradient step, over all processes; there is no gradient accumulation"""
    max_seq_len: Annotated[int | None, Range(1, MAX_TRIAL_STEPS)] = None
    """context length: train on windows of this many steps, each from an empty memory; by default on whole trials.
    In rollouts each transformer layer attends this far back, while a GRU or Mamba keeps its state all trial"""
    overhang: Overhang = "none"
    """let windows extend past a trial's start, end or both, so that steps there are sampled as often as the others.
    Windows are cut to fit, so trials are not always whole, even without --max-seq-len.
    long acts as both on trials that are longer than a window, and keeps shorter trials whole"""

    # The optimiser
    learning_rate: Annotated[float, Range(0, 1)] = 1e-4
    """learning rate of the AdamW optimiser"""
    final_learning_rate: Annotated[float | None, Range(0, 1)] = None
    """anneal the learning rate linearly to this value over the budget; by default it is constant"""
    warmup_updates: Annotated[int, Range(0, 10**9)] = 500
    """number of gradient steps over which the learning rate rises from 0"""
    weight_decay: Annotated[float, Range(0, 1)] = 1e-3
    """weight decay of AdamW, applied to all parameters"""
    max_grad_norm: Annotated[float, Range(1e-9, 1e9)] = 1.0
    """clip the gradient to this global norm"""

    # Exploration
    exploration: Literal["egreedy", "bilevel", "ends"] = "egreedy"
    """epsilon schedule: egreedy anneals over the run, and bilevel also within each trial, towards --end-epsilon.
    ends (for the T-Maze) is egreedy on step 0 and the last 3 steps before a trial's limit, else 0.5 / that limit"""
    greedy_rollouts: bool = False
    """add the exploration noise to the likeliest action, rather than to a sampled one"""
    epsilon: Annotated[tuple[float, float], Range(0, 1)] = (1.0, 0.05)
    """probability of a random choice, or scale of a continuous action's noise, at the start and after annealing"""
    end_epsilon: Annotated[tuple[float, float], Range(0, 1)] = (0.8, 0.01)
    """the two values of epsilon at the last step of a trial, under --exploration bilevel"""
    epsilon_fraction: Annotated[float, Range(0, 1)] = 0.5
    """share of the budget over which epsilon is annealed"""
    random_epsilon: bool = True
    """multiply epsilon by a random number from [0, 1), sampled once for each trial"""

    # Not flags: the name in checkpoints, the presets, what may change on --resume, and what --load-model sets.
    method: ClassVar = "meta_rl"
    presets: ClassVar = PRESETS
    env_presets: ClassVar = ENV_PRESETS
    may_change: ClassVar = (*RunArgs.may_change, "epochs", "num_threads", "disk_buffer", "demonstrations")
    if_not_saved: ClassVar = dict(  # for flags that an older checkpoint lacks
        env_kwargs=None, use_action_mask=False, use_reset_task=False,
        normalize_inputs=False, greedy_eval=False, greedy_rollouts=False,
    )  # fmt: skip
    inherited: ClassVar = {
        "load_model": Inherited(
            architecture=(
                "previous_step", "previous_observation", "frequencies", "normalize_inputs",
                "seq_model", "width", "num_layers", "expansion", "state_size", *_TRANSFORMER_FLAGS,
                "head_width", "num_critics", "two_hot", "num_bins",
            ),
            defaults=("env_id", "gammas", "critic_subset", "reward_scale", "popart", "value_range"),
            environment=("env_kwargs", "use_action_mask", "use_reset_task", "max_trial_steps", "hide_k_progress"),
            task=("lake_size", "k_episodes", "max_episode_steps", "hard_mode", "recover_mode", "slip_chance"),
        )
    }  # fmt: skip

    def __post_init__(self) -> None:
        super().__post_init__()
        Range(1, self.num_critics).check("critic_subset", self.critic_subset)
        valid_gammas = self.gammas and all(0 <= gamma < 1 for gamma in self.gammas)
        require(valid_gammas, "--gammas needs values from 0 to below 1")

        low, high = self.value_range
        smallest_gap = 0.1 * (1 + min(abs(low), abs(high)))
        valid_range = -1e9 <= low < high <= 1e9 and high - low > smallest_gap
        require(valid_range, "--value-range needs a lower value and a clearly higher one, within 1e9 of zero")

        if self.seq_model == "transformer":
            require_multiple(self, "width", "num_heads")
            head_size = self.width // self.num_heads
            require(head_size % 2 == 0, "--width over --num-heads must be even: change either")

        _ = self.task  # which checks the environment's flags

    @classmethod
    def preset_for(cls, preset: str, env_id: str) -> dict[str, Any]:
        """Other environments ignore a preset's lake and attempt settings, and normalise their inputs by default."""
        flags = super().preset_for(preset, env_id)
        if env_id == LAKE:
            return flags
        return {"normalize_inputs": True} | flags | trial_flags(env_id)

    @classmethod
    def upgraded(cls, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Runs older than --env-kwargs played single Gymnasium episodes, whatever they recorded."""
        if "env_kwargs" not in settings and settings.get("env_id", LAKE) != LAKE:
            settings = {**settings, **trial_flags(settings["env_id"])}
        return super().upgraded(settings)

    @property
    def flag_needs(self) -> list[Needs]:
        return [
            Needs(
                "--seq-model transformer", self.seq_model == "transformer", " ".join([*_TRANSFORMER_FLAGS, "dropout"])
            ),
            Needs("--seq-model transformer or ff", self.seq_model in ("transformer", "ff"), "expansion"),
            Needs("--seq-model mamba", self.seq_model == "mamba", "state_size"),
            Needs("--two-hot", self.two_hot, "num_bins value_range"),
            Needs("--no-two-hot", not self.two_hot, "popart"),
            Needs("--cloning-filter exp", self.cloning_filter == "exp", "filter_beta"),
            Needs("a --cloning-coef above 0", self.cloning_weight, "cloning_filter filter_beta"),
            Needs("--exploration bilevel", self.exploration == "bilevel", "end_epsilon"),
            Needs("the lake", self.env_id == LAKE, "lake_size hard_mode recover_mode slip_chance"),
            Needs("a Gymnasium environment", self.env_id != LAKE, "use_action_mask use_reset_task"),
            Needs("more --k-episodes", self.k_episodes > 1, "hide_k_progress"),
        ]

    @property
    def task(self) -> Task:
        return Task.from_flags(self, PRESETS[self.preset])

    @property
    def online_weight(self) -> float:
        """--online-coef, or its default. That is 0 with --two-hot, since AMAGO-2's actor only clones."""
        default = 0.0 if self.two_hot else 1.0
        return default if self.online_coef is None else self.online_coef

    @property
    def cloning_weight(self) -> float:
        default = 1.0 if self.two_hot else 0.1
        return default if self.cloning_coef is None else self.cloning_coef


@dataclass(frozen=True, kw_only=True)
class EvalArgs(EvalSettings):  # which brings --policy, --episodes, --video, the lake's flags and others
    """Score a policy on a fixed, seeded set of trials, each played to its end. Prints JSON."""

    checkpoint: Path | None = None
    """checkpoint to evaluate, or a run folder for its best one; by default the bundled policy"""
    sample: bool = True
    """sample actions from the policy, rather than take the likeliest"""
    wipe_memory: bool = False
    """reset the sequence model's memory between attempts, as an ablation"""
    device: Device = "auto"
    """kind of device to run the network on; auto takes a CUDA GPU, or else the CPU, also on a Mac"""

    @property
    def flag_needs(self) -> list[Needs]:
        return [Needs("--policy trained", self.policy == "trained", "sample wipe_memory device")]


# ---------------------------------------------------------------------------------------------------- environment


def make_trials(args: Args) -> Trials:
    """B environments, each in the middle of a trial, which `Trials` records with one row for each time step.

    Row t holds observation t, and the reward, action and termination of the step that led to it.
    On the lake:
        Observation: the agent's row and column, whether an attempt has just begun, and the share of attempts used.
        Action: stay, down, up, right or left.
        Reward: 1 at the goal. The goal, a hole or the time limit ends an attempt; only the last attempt terminates.
    In a Gymnasium environment a trial is --k-episodes episodes. With more than one, the observation also gets the
    new-attempt flag and the share of attempts used.
    """
    rng = np.random.default_rng([args.seed, 1])
    seeds = rng.integers(2**63, size=args.num_envs)
    return Trials(args.task.make_envs(args.num_envs), seeds)


# ------------------------------------------------------------------------------------------------ sequence models
# The paper's trajectory encoders. Each maps step embeddings [N, D / 2] to hidden states [N, D], in one `forward`:
#   in training, without a `memory`, the rows are whole windows;
#   in a rollout they are the newest row of each trial, and the `memory` of earlier rows is updated in place.
# `initial_state` makes that memory. A trial whose time is 0 ignores what it holds.

Memory = list[Tensor]


class Layout:
    """Where B windows of different lengths lie among N rows. Only attention needs padding.

    For example, with lengths 3 and 2:

        row     0  1  2  3  4           padded    0  1  2
        time    5  6  7  0  1                     3  4  .     (. is padding)
    """

    def __init__(self, lengths: np.ndarray | Tensor, time: Tensor) -> None:
        self.lengths: list[int] = lengths.tolist()  # [B]
        self.time = time  # [N] a row's time step within its trial

    @cached_property
    def _padding(self) -> list[Tensor]:
        lengths = np.array(self.lengths)
        offsets = np.arange(lengths.max())  # [T]
        first_rows = lengths.cumsum() - lengths  # [B]
        # The layers are causal, so what follows a window's end may be any row.
        pad_index = (first_rows[:, None] + offsets).clip(max=len(self.time) - 1)  # [B, T]
        unpad_index = np.flatnonzero(offsets < lengths[:, None])  # [N]
        return upload([pad_index, unpad_index], self.time.device)

    @cached_property
    def offsets(self) -> Tensor:  # [N] a row's place within its window
        pad_index, unpad_index = self._padding
        return unpad_index % pad_index.shape[1]

    def pad(self, rows: Tensor) -> Tensor:  # [N, ...] -> [B, T, ...]
        pad_index, _ = self._padding
        return rows.index_select(0, pad_index.flatten()).unflatten(0, pad_index.shape)

    def unpad(self, padded: Tensor) -> Tensor:  # [B, T, ...] -> [N, ...]
        _, unpad_index = self._padding
        return padded.flatten(0, 1).index_select(0, unpad_index)


def leaky_relu(x: Tensor) -> Tensor:
    return functional.leaky_relu(x, inplace=True)


class FeedForwardModel(nn.Module):
    """The baseline without memory: residual MLP blocks on each row alone."""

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

    def forward(self, x: Tensor, layout: Layout | None = None, memory: Memory | None = None) -> Tensor:
        x = leaky_relu(self.first(x))
        for block in self.blocks:
            x = x + block(x)
        return self.last(x)


class GruModel(nn.Module):
    def __init__(self, args: Args) -> None:
        super().__init__()
        width = args.width
        # FastGRU is nn.GRU, with all its options, and a quicker backward pass on a CPU.
        self.gru = FastGRU(width // 2, width, args.num_layers, batch_first=True)
        self.last = nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width))

    def initial_state(self, num_envs: int, context_length: int) -> Memory:
        return [torch.zeros(self.gru.num_layers, num_envs, self.gru.hidden_size)]

    def forward(self, x: Tensor, layout: Layout, memory: Memory | None = None) -> Tensor:
        if memory is None:
            packing = Packing(layout.lengths, x.device)  # rows to and from torch's PackedSequence
            output, _ = self.gru(packing.pack(x))
            hidden = packing.unpack(output)
        else:
            new_trial = layout.time[:, None] == 0  # [B, 1]
            state = memory[0].masked_fill(new_trial, 0.0)
            output, memory[0] = self.gru(x[:, None], state)
            hidden = output[:, 0]
        return self.last(hidden)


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
        self.norms = nn.ModuleList(
            [
                nn.LayerNorm(width),
                extra_norm(width),
                nn.LayerNorm(width),
                extra_norm(hidden_size),
            ]
        )
        self.head_gain = nn.Parameter(torch.ones(args.num_heads, 1)) if args.head_scaling else 1.0
        if args.sigma_reparam:
            for linear in (self.qkv, self.out, self.up, self.down):
                nn.init.normal_(linear.weight, std=0.02)
                parametrize.register_parametrization(linear, "weight", SigmaReparam(linear.weight), unsafe=True)

    def forward(self, x: Tensor, time: Tensor, attend: Callable[[Tensor], Tensor]) -> Tensor:
        """`attend` is `attend_within_windows` or `attend_to_kv_cache`."""
        attention_norm, extra_attention_norm, mlp_norm, extra_mlp_norm = self.norms

        qkv = self.qkv(attention_norm(x))
        qkv = qkv.unflatten(1, (3, self.num_heads, -1))  # [N, 3, H, D / H]
        if self.rotary:
            qkv = apply_rotary_positions(qkv, time)
        attended = attend(qkv) * self.head_gain  # [N, H, D / H]
        x = x + extra_attention_norm(self.out(attended.flatten(1)))

        hidden = leaky_relu(self.up(mlp_norm(x)))
        return x + self.dropout(self.down(extra_mlp_norm(hidden)))


class TransformerModel(nn.Module):
    def __init__(self, args: Args, max_steps: int) -> None:
        super().__init__()
        self.args = args
        self.first = nn.Linear(args.width // 2, args.width)
        self.last = nn.LayerNorm(args.width)
        self.layers = nn.ModuleList(TransformerLayer(args) for _ in range(args.num_layers))
        if args.positions == "learned":
            self.position_embedding = nn.Embedding(max_steps + 1, args.width)
            torch_state.store_as(self, position_embedding="table")  # its name in checkpoints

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


def advance(
    state: Tensor,  # [K, S, E] h, of K sequences
    delta: Tensor,  # [K, 1, E] the step size
    drive: Tensor,  # [K, 1, E] delta times the input
    a: Tensor,  # [S, E]
    b: Tensor,  # [K, 1, S]
) -> Tensor:
    """h_t = exp(delta_t a) h_{t-1} + b_t drive_t (Gu and Dao 2023, algorithm 2), in place. The output is c_t h_t."""
    state.mul_((delta * a).exp_())
    return state.addcmul_(b.mT, drive)


def scan_step(state: Tensor, delta: Tensor, drive: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    return c @ advance(state, delta, drive, a, b)


def carry_over(ends: Tensor, decays: Tensor) -> Tensor:  # [K, S, E] each
    """The initial state of each of K chunks: h_{k+1} = decays_k h_k + ends_k, with h_0 = 0. Overwrites both inputs.

    `ends` are the chunks' final states when started from 0, and `decays` the products of their steps' decays.
    A parallel prefix scan (Hillis and Steele 1986), in log2(K) rounds.
    """
    reach = 1
    while reach < len(ends):
        ends[reach:] += decays[reach:] * ends[:-reach]
        decays[reach:] = decays[reach:] * decays[:-reach]
        reach *= 2
    return torch.cat([torch.zeros_like(ends[:1]), ends[:-1]])


class ChunkedScan(torch.autograd.Function):
    """`scan_step` along one sequence that is cut into K chunks of L steps, all of which run at once: [L, K, 1, ...].

    The backward pass is written out, so that only each chunk's first state is kept. It is the same scan from the other
    end. A change to the recurrence belongs in `advance` and `backward` alike; the tests compare them.
    """

    @staticmethod
    def forward(context: Any, delta: Tensor, drive: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
        steps = range(len(delta))
        state = a.new_zeros(delta.shape[1], *a.shape)
        for t in steps:
            advance(state, delta[t], drive[t], a, b[t])
        state = carry_over(state, decays=(delta.sum(0) * a).exp_())
        context.save_for_backward(delta, drive, a, b, c, state.clone())
        return torch.stack([scan_step(state, delta[t], drive[t], a, b[t], c[t]) for t in steps])

    @staticmethod
    def backward(context: Any, *grad_outputs: Tensor) -> tuple[Tensor, ...]:
        (grad_y,) = grad_outputs
        delta, drive, a, b, c, first_state = context.saved_tensors
        steps = range(len(delta))
        decays = [(delta[t] * a).exp_() for t in steps]
        states = [first_state]  # states[t] comes before step t
        for t in steps:
            states.append((decays[t] * states[t]).addcmul_(b[t].mT, drive[t]))

        grad_state = torch.zeros_like(first_state)
        for t in reversed(steps):
            grad_state.addcmul_(c[t].mT, grad_y[t]).mul_(decays[t])
        grad_state = carry_over(grad_state.flip(0), decays=(delta.sum(0) * a).exp_().flip(0)).flip(0)

        grad_delta, grad_drive, grad_b, grad_c = map(torch.empty_like, (delta, drive, b, c))
        grad_a = torch.zeros_like(first_state)
        for t in reversed(steps):
            grad_c[t] = grad_y[t] @ states[t + 1].mT
            grad_state.addcmul_(c[t].mT, grad_y[t])
            grad_drive[t] = b[t] @ grad_state
            grad_b[t] = drive[t] @ grad_state.mT
            grad_state.mul_(decays[t])
            grad_exponent = grad_state * states[t]  # with respect to delta_t a
            grad_a.addcmul_(grad_exponent, delta[t])
            grad_delta[t] = grad_exponent.mul_(a).sum(1, keepdim=True)
        return grad_delta, grad_drive, grad_a.sum(0), grad_b, grad_c


def scan_within_windows(offsets: Tensor, delta: Tensor, drive: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """All N rows are scanned as one sequence. A huge step size at a window's start decays the state to 0."""
    num_rows = len(delta)
    chunk_length = min(32, math.isqrt(num_rows))
    delta = delta.masked_fill(offsets[:, None, None] == 0, 1e30)

    def chunks(rows: Tensor) -> Tensor:  # [N, 1, ...] -> [L, K, 1, ...]
        padded = functional.pad(rows, (0, 0, 0, 0, 0, -num_rows % chunk_length))
        return padded.unflatten(0, (-1, chunk_length)).transpose(0, 1)

    y = ChunkedScan.apply(chunks(delta), chunks(drive), a, chunks(b), chunks(c))
    return y.transpose(0, 1).flatten(0, 1)[:num_rows]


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
        torch_state.store_as(  # their names in checkpoints
            self, in_projection="widen", out_projection="narrow", conv_weight="taps", conv_bias="tap_bias"
        )

    def forward(
        self,
        x: Tensor,  # [N, 1, D]
        history: Callable[[Tensor], Sequence[Tensor]],  # `history_within_windows` or `history_from_cache`
        scan: Callable[..., Tensor],  # `scan_within_windows` or `scan_step`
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
                scan = partial(scan_within_windows, layout.offsets)
            else:
                memory[index][layout.time == 0] = 0
                history = partial(history_from_cache, memory[index][:, :CONV_SIZE])
                scan = partial(scan_step, memory[index][:, CONV_SIZE:])
            x = block(x, history, scan)
        return self.last(x[:, 0])


def make_sequence_model(args: Args, max_steps: int) -> FeedForwardModel | GruModel | TransformerModel | MambaModel:
    match args.seq_model:
        case "ff":
            return FeedForwardModel(args)
        case "rnn":
            return GruModel(args)
        case "transformer":
            return TransformerModel(args, max_steps)
        case "mamba":
            return MambaModel(args)


# ------------------------------------------------------------------------------------------- action distributions
# Each is made of the actor's outputs. The losses use `rsample`, `log_prob` and `entropy`, on action vectors [..., A].
# Rollouts use `act`, which gives [B, entries] in NumPy, with exploration noise of the strength `eps` [B, 1].


def clip_and_normalise(probabilities: Tensor) -> Tensor:
    clipped = probabilities.clamp(0.001, 0.99)
    return clipped / clipped.sum(-1, keepdim=True)


def action_probabilities(args: Args, logits: Tensor) -> Tensor:  # [..., choices]
    """A softmax in which every choice keeps a small probability: 0.001, or less where there are more than five."""
    if args.clamp_probabilities:
        return clip_and_normalise(logits.softmax(-1))
    num_actions = logits.shape[-1]
    floor = min(0.001, 0.005 / num_actions)
    return (1 - floor * num_actions) * logits.softmax(-1) + floor


def sample_actions(probabilities: np.ndarray, rng: Any) -> np.ndarray:  # [..., choices] -> [...]
    """Sample by inverting the cumulative distribution."""
    cumulative = probabilities.cumsum(-1)
    uniform = rng.random((*probabilities.shape[:-1], 1)) * cumulative[..., -1:]
    return (cumulative[..., :-1] <= uniform).sum(-1)


class Categorical:
    """For Discrete actions, which have one entry."""

    def __init__(self, args: Args, logits: Tensor, allowed: Tensor | None = None) -> None:  # [..., entries, choices]
        self.allowed = allowed
        if allowed is not None:
            logits = logits.masked_fill(~allowed, -1e9)
        self.probabilities = action_probabilities(args, logits)
        # By default log pi omits the floor, so that cloning still has a gradient where the policy is confidently wrong.
        self.log_probs = self.probabilities.log() if args.clamp_probabilities else logits.log_softmax(-1)
        if allowed is not None:  # a forbidden choice loses its small probability too
            self.probabilities = functional.normalize(self.probabilities * allowed, p=1, dim=-1)

    def rsample(self) -> Tensor:
        """The mean of the one-hot actions. A table of Q-values is linear in it, so no sample is needed."""
        return self.probabilities.flatten(-2)

    def log_prob(self, action: Tensor) -> Tensor:
        return (self.log_probs.flatten(-2) * action).sum(-1)

    def entropy(self) -> Tensor:
        return torch.special.entr(self.probabilities.clamp(min=1e-30)).sum((-2, -1))

    def act(self, rng: Any, greedy: bool = False, eps: Any = 0.0) -> np.ndarray:
        """Epsilon-greedy: each entry is uniformly random with the probability `eps`."""
        probabilities = self.probabilities.numpy()
        if greedy:
            probabilities = np.arange(probabilities.shape[-1]) == probabilities.argmax(-1, keepdims=True)
        allowed = np.ones(probabilities.shape) if self.allowed is None else self.allowed.numpy()
        uniform = allowed / allowed.sum(-1, keepdims=True)
        eps = np.expand_dims(eps, -1)
        return sample_actions((1 - eps) * probabilities + eps * uniform, rng)


class MultiCategorical(Categorical):
    """Independent choices, for MultiDiscrete and MultiBinary actions."""

    def rsample(self) -> Tensor:
        """A one-hot sample of each entry, with the straight-through gradient of its probabilities."""
        choices = torch.distributions.OneHotCategoricalStraightThrough(self.probabilities, validate_args=False)
        return choices.rsample().flatten(-2)


class TanhGaussian:
    """For Box actions: a = tanh(u), where u is normal."""

    def __init__(self, outputs: Tensor) -> None:  # [..., 2 A]
        mean, spread = outputs.chunk(2, -1)
        log_std = -5 + 3.5 * (spread.tanh() + 1)  # from -5 to 2
        self.normal = torch.distributions.Normal(mean, log_std.exp(), validate_args=False)

    def rsample(self) -> Tensor:
        return self.normal.rsample().tanh()

    def log_prob(self, action: Tensor) -> Tensor:
        u = action.clamp(-0.99, 0.99).atanh()
        log_slope = 2 * (math.log(2) - u - functional.softplus(-2 * u))  # log(1 - tanh(u)^2)
        return (self.normal.log_prob(u) - log_slope).sum(-1)

    def entropy(self) -> Tensor:
        """That of u, since that of a has no closed form."""
        return self.normal.entropy().sum(-1)

    def act(self, rng: Any, greedy: bool = False, eps: Any = 0.0) -> np.ndarray:
        """With normal noise of the scale `eps`."""
        u = self.normal.loc.numpy()
        if not greedy:
            u = u + self.normal.scale.numpy() * rng.standard_normal(u.shape)
        return np.clip(np.tanh(u) + eps * rng.standard_normal(u.shape), -1, 1)


Distribution = Categorical | TanhGaussian


def make_distribution(agent: "Agent", outputs: Tensor, allowed: Tensor | None = None) -> Distribution:  # [..., A]
    shape = agent.shape
    if not shape.action_counts:
        return TanhGaussian(outputs)
    by_entry = (shape.action_size, -1)
    kind = Categorical if shape.is_single_choice else MultiCategorical
    if allowed is not None:
        allowed = allowed.unflatten(-1, by_entry)
    return kind(agent.args, outputs.unflatten(-1, by_entry), allowed)


def action_vectors(shape: TrialShape, rows: Tensor) -> Tensor:  # [N, W] -> [N, A]
    """The action that led to each row. All zeros in a trial's first row."""
    action = rows[:, shape.action_columns]
    if not shape.action_counts:
        return action
    choices = torch.arange(max(shape.action_counts), device=rows.device)
    return (action[:, :, None] == choices).flatten(1).to(rows.dtype)


# ---------------------------------------------------------------------------------------------- actor and critics


class Ensemble(nn.Module):
    """C independent MLPs with two hidden layers, computed together as batched matrix products."""

    def __init__(self, count: int, inputs: int, width: int, outputs: int) -> None:
        super().__init__()
        sizes = [(inputs, width), (width, width), (width, outputs)]
        self.weights = nn.ParameterList()
        self.biases = nn.ParameterList()
        for fan_in, fan_out in sizes:
            uniform = torch.empty(count, fan_in, fan_out).uniform_(-1, 1)
            self.weights.append(uniform * (3 / fan_in) ** 0.5)
        for fan_in, fan_out in sizes:
            uniform = torch.empty(count, 1, fan_out).uniform_(-1, 1)
            self.biases.append(uniform / fan_in**0.5)

    def forward(self, x: Tensor, frozen: bool = False) -> Tensor:  # [N, inputs] -> [C, N, outputs]
        x = x.expand(len(self.weights[0]), -1, -1)
        for layer, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            if layer > 0:
                x = leaky_relu(x)
            if frozen:
                weight, bias = weight.detach(), bias.detach()
            x = torch.baddbmm(bias, x, weight)
        return x


# Each kind of critics has a `q_function(hidden)`: it maps action vectors [N, G, A] to raw Q-values [C, N, G], which
# PopArt scales. If it is `frozen`, its gradient reaches the action alone, and neither the critics nor `hidden`.
QFunction = Callable[..., Tensor]


def look_up(table: Tensor, action: Tensor, frozen: bool = False) -> Tensor:  # [C, N, G, A], [N, G, A] -> [C, N, G]
    return ((table.detach() if frozen else table) * action).sum(-1)


class ScalarCritics(nn.Module):
    """AMAGO's critics for Discrete actions: each outputs a table of Q-values, for every discount factor and action."""

    def __init__(self, args: Args, num_actions: int) -> None:
        super().__init__()
        self.shape = (len(args.gammas), num_actions)
        self.ensemble = Ensemble(args.num_critics, args.width, args.head_width, math.prod(self.shape))

    def forward(self, hidden: Tensor) -> Tensor:  # [N, D] -> [C, N, G, A]
        return self.ensemble(hidden).unflatten(-1, self.shape)

    def q_function(self, hidden: Tensor) -> QFunction:
        return partial(look_up, self(hidden))


class ActionCritics(nn.Module):
    """AMAGO's critics for all other actions: each takes an action and a discount factor as inputs."""

    horizons: Tensor  # [G] log(1 + 1 / (1 - gamma)), the input that stands for a discount factor

    def __init__(self, args: Args, num_actions: int, num_outputs: int = 1) -> None:
        super().__init__()
        self.num_actions = num_actions
        self.ensemble = Ensemble(args.num_critics, args.width + num_actions + 1, args.head_width, num_outputs)
        horizons = [math.log1p(1 / (1 - gamma)) for gamma in args.gammas]
        self.register_buffer("horizons", torch.tensor(horizons), persistent=False)

    def outputs(self, hidden: Tensor, action: Tensor, frozen: bool = False) -> Tensor:  # -> [C, N, G, outputs]
        shape = (len(hidden), len(self.horizons))  # N, G
        if frozen:
            hidden = hidden.detach()
        parts = hidden[:, None], action, self.horizons[:, None]
        inputs = torch.cat([part.expand(*shape, -1) for part in parts], -1)
        return self.ensemble(inputs.flatten(0, 1), frozen).unflatten(1, shape)

    def q_values(self, hidden: Tensor, action: Tensor, frozen: bool = False) -> Tensor:
        return self.outputs(hidden, action, frozen)[..., 0]

    def q_function(self, hidden: Tensor) -> QFunction:
        return partial(self.q_values, hidden)


def symlog(x: Tensor) -> Tensor:
    return x.sign() * x.abs().log1p()


def symexp(x: Tensor) -> Tensor:
    return x.sign() * x.abs().expm1()


class TwoHotCritics(ActionCritics):
    """AMAGO-2's critics: their outputs are the logits of bins, into which they classify the return."""

    bins: Tensor  # evenly spaced in symlog(return)

    def __init__(self, args: Args, num_actions: int, is_single_choice: bool = True) -> None:
        super().__init__(args, num_actions, args.num_bins)
        self.is_single_choice = is_single_choice
        low, high = symlog(torch.tensor(args.value_range))
        self.register_buffer("bins", torch.linspace(low, high, args.num_bins), persistent=False)

    def labels(self, value: Tensor) -> Tensor:  # [...] -> [..., bins]
        """The two-hot encoding: the two bins around a value share it by closeness."""
        position = symlog(value).clamp(self.bins[0], self.bins[-1])
        bin_width = self.bins[1] - self.bins[0]
        distance = (position[..., None] - self.bins).abs() / bin_width
        return (1 - distance).clamp(min=0)

    def decode(self, probabilities: Tensor) -> Tensor:  # [..., bins] -> [...]
        return symexp(probabilities @ self.bins)

    def q_values(self, hidden: Tensor, action: Tensor, frozen: bool = False) -> Tensor:
        return self.decode(self.outputs(hidden, action, frozen).softmax(-1))

    def forward(self, hidden: Tensor) -> Tensor:  # [N, D] -> [C, N, G, A] the Q-values of all Discrete actions
        one_hot_actions = torch.eye(self.num_actions, device=hidden.device)
        return torch.stack([self.q_values(hidden, action) for action in one_hot_actions], -1)

    def q_function(self, hidden: Tensor) -> QFunction:
        if not self.is_single_choice:
            return super().q_function(hidden)
        with torch.no_grad():  # the critics learn from their logits
            return partial(look_up, self(hidden))


def make_critics(args: Args, shape: TrialShape) -> ScalarCritics | ActionCritics:
    if args.two_hot:
        return TwoHotCritics(args, shape.num_actions, shape.is_single_choice)
    kind = ScalarCritics if shape.is_single_choice else ActionCritics
    return kind(args, shape.num_actions)


class PopArt(nn.Module):
    """Normalises Q-values by running moments of the TD targets, for each discount factor (van Hasselt et al. 2016).

    For a critic's raw output q:    normalised = w * q + b    and    return = deviation * normalised + mean.
    The deviation starts at 10, and `update` keeps w * deviation there. If not `enabled`, all three values are the same.
    """

    mean: Tensor  # [G]
    square: Tensor  # [G] the second moment
    w: Tensor
    b: Tensor
    count: Tensor

    def __init__(self, size: int, enabled: bool) -> None:
        super().__init__()
        self.enabled = enabled
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("square", torch.full((size,), 100.0 if enabled else 1.0))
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


class InputNorm(nn.Module):
    """Standardises each feature [..., features] by a running mean and variance, which follow the training batches."""

    mean: Tensor
    variance: Tensor
    count: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("variance", torch.ones(size))
        self.register_buffer("count", torch.zeros(()))

    def update(self, x: Tensor) -> None:  # [samples, features]
        samples = sum_over_ranks(x.new_full((), len(x)))
        mean = sum_over_ranks(x.sum(0)) / samples
        variance = sum_over_ranks((x - mean).square().sum(0)) / samples
        self.count += 1
        beta = 1e-4
        rate = -beta / torch.expm1(self.count * math.log1p(-beta))  # beta / (1 - (1 - beta)^count), as in PopArt
        shift = mean - self.mean
        self.mean += rate * shift
        # The variance of a mixture of the old data and the batch. The clamps guard against rounding at a rate of 1.
        between_means = (1 - rate).clamp(min=0) * shift**2
        self.variance.lerp_(variance + between_means, rate.clamp(max=1))

    def forward(self, x: Tensor) -> Tensor:
        if self.training:
            self.update(x.flatten(0, -2))
        floor = (1e-4 * self.mean) ** 2 + 1e-30  # relative, so that tiny readings count too
        return ((x - self.mean) * (self.variance + floor).rsqrt()).clamp(-10, 10)


class ConvEncoder(nn.Module):
    """The Nature CNN (Mnih et al. 2015), or one 3 x 3 convolution for a picture that is too small for it."""

    def __init__(self, args: Args, picture: Picture) -> None:
        super().__init__()
        height, width, channels = picture.shape
        self.norm = InputNorm(channels) if args.normalize_inputs else nn.Identity()
        self.layers = nn.Sequential()
        is_small = min(height, width) < 36
        for features, size, stride in [(16, 3, 1)] if is_small else [(32, 8, 4), (64, 4, 2), (64, 3, 1)]:
            self.layers.extend([nn.Conv2d(channels, features, size, stride), nn.LeakyReLU(inplace=True)])
            height, width, channels = (height - size) // stride + 1, (width - size) // stride + 1, features
        self.layers.extend([nn.Flatten(), nn.Linear(height * width * channels, args.width), nn.LayerNorm(args.width)])

    def forward(self, picture: Tensor) -> Tensor:  # [N, height, width, channels] -> [N, D]
        x = picture / 255 if picture.dtype == torch.uint8 else picture
        return self.layers(self.norm(x).permute(0, 3, 1, 2))


def step_inputs(args: Args, shape: TrialShape, rows: Tensor, previous_rows: Tensor) -> Tensor:  # [N, W] -> [N, inputs]
    """What the network is given at each time step, beside pictures: the observation, the previous reward and action."""
    observation = shape.numbers(rows)
    if args.previous_observation:
        observation = torch.cat([observation, shape.numbers(previous_rows)], 1)

    previous_step = torch.cat([rows[:, REWARD, None], action_vectors(shape, rows)], 1)
    if not args.previous_step:
        previous_step = torch.zeros_like(previous_step)

    # Fourier features, of which the paper has none.
    frequencies = math.pi * 2 ** torch.arange(args.frequencies, device=rows.device)
    phases = (observation[:, :, None] * frequencies).flatten(1)
    return torch.cat([observation, previous_step, phases.sin(), phases.cos()], 1)


class Agent(nn.Module):
    """A time step encoder and a sequence model, shared by the actor and the critics, which have target networks."""

    def __init__(self, args: Args, shape: TrialShape) -> None:
        super().__init__()
        self.args = args
        self.shape = shape
        num_gammas = len(args.gammas)
        example_row = torch.zeros(1, shape.row_size)
        num_inputs = step_inputs(args, shape, example_row, example_row).shape[1]
        num_outputs = shape.num_actions if shape.action_counts else 2 * shape.num_actions

        self.input_norm = InputNorm(num_inputs) if args.normalize_inputs else nn.Identity()
        self.picture_encoders = nn.ModuleList(ConvEncoder(args, picture) for picture in shape.pictures)
        self.step_encoder = nn.Sequential(
            nn.Linear(num_inputs + len(shape.pictures) * args.width, args.width),
            nn.LeakyReLU(inplace=True),
            nn.Linear(args.width, args.width // 2),
            nn.LayerNorm(args.width // 2),
        )
        self.sequence = make_sequence_model(args, shape.max_steps)
        self.actor = nn.Sequential(  # [N, D] -> [N, G, outputs] one action distribution for each discount factor
            nn.Linear(args.width, args.head_width),
            nn.LeakyReLU(inplace=True),
            nn.Linear(args.head_width, args.head_width),
            nn.LeakyReLU(inplace=True),
            nn.Linear(args.head_width, num_gammas * num_outputs),
            nn.Unflatten(1, (num_gammas, -1)),
        )
        self.critics: Any = make_critics(args, shape)
        self.target_actor = copy.deepcopy(self.actor).requires_grad_(False)
        self.target_critics = copy.deepcopy(self.critics).requires_grad_(False)
        self.popart = PopArt(num_gammas, enabled=args.popart and not args.two_hot)

    @property
    def device(self) -> torch.device:
        return self.popart.mean.device

    def forward(self, rows: Tensor, previous_rows: Tensor, layout: Layout, memory: Memory | None = None) -> Tensor:
        """The hidden states [N, D] that the actor and the critics read, in training and in rollouts alike."""
        inputs = [self.input_norm(step_inputs(self.args, self.shape, rows, previous_rows))]
        for encoder, picture in zip(self.picture_encoders, self.shape.pictures_in(rows, torch), strict=True):
            inputs.append(encoder(picture))
        return self.sequence(self.step_encoder(torch.cat(inputs, 1)), layout, memory)

    @torch.no_grad()
    def soft_update_targets(self) -> None:
        """Polyak averaging of the target networks: target = (1 - tau) target + tau online."""
        online = [*self.actor.parameters(), *self.critics.parameters()]
        targets = [*self.target_actor.parameters(), *self.target_critics.parameters()]
        for target, parameter in zip(targets, online, strict=True):
            target.lerp_(parameter, self.args.tau)


_SHAPE_ADVICE = "use its script, as many --gammas, and the same spaces and trial length, of one attempt or of several"


def make_agent(args: Args, shape: TrialShape, weights: Tensors | None = None) -> Agent:
    if weights is not None and "params/input_norm.mean" not in weights:  # they were trained on raw inputs
        args = replace(args, normalize_inputs=False)
    with seeded(args.seed):
        agent = Agent(args, shape)
    if weights is not None:
        torch_state.restore(weights, _SHAPE_ADVICE, params=agent)
    return agent


# --------------------------------------------------------------------------------------------------------- losses


class Transitions(NamedTuple):
    """What happened after each row. A window's last row has no transition: it only gives the bootstrap value."""

    action: Tensor  # [N, A]
    reward: Tensor  # [N]
    terminated: Tensor  # [N] 1 if the trial terminated; 0 at a truncation, an earlier attempt's end or a window's end
    valid: Tensor  # [N] False for the last row of a window
    allowed: Tensor | None = None  # [N, 1, A] the action mask, if there is one


def transitions_of(shape: TrialShape, rows: Tensor, lengths: Tensor) -> Transitions:
    next_rows = rows.roll(-1, 0)
    last_rows = lengths.cumsum(0) - 1  # [B]
    valid = torch.ones(len(rows), dtype=torch.bool, device=rows.device)
    valid.index_fill_(0, last_rows, False)
    return Transitions(
        action=action_vectors(shape, next_rows),
        reward=next_rows[:, REWARD],
        terminated=next_rows[:, TERMINATED],
        valid=valid,
        allowed=shape.action_mask(rows[:, None]),
    )


def sample_critic_subsets(args: Args, num_rows: int, device: torch.device) -> Tensor:  # [subset, N, G]
    """Distinct critics for each row and discount factor, as in REDQ (Chen et al. 2021)."""
    noise = torch.rand(num_rows, len(args.gammas), args.num_critics, device=device)
    permutations = noise.argsort()  # [N, G, C]
    return permutations[..., : args.critic_subset].permute(2, 0, 1)


def n_step_targets(
    args: Args,
    transitions: Transitions,
    target_values: Tensor,  # [C, N, G] V of each row, by the target networks
    critic_subsets: Tensor,  # [subset, N, G]
) -> Tensor:  # [N, G]
    """TD targets y_t = r_t + ... + gamma^(n-1) r_(t+n-1) + gamma^n V_(t+n). Near a window's end, n is smaller."""
    values = target_values.gather(0, critic_subsets)
    # The minimum counters overestimation, which an actor that maximises Q exploits and one that only clones does not.
    value = values.amin(0) if args.online_weight > 0 else values.mean(0)  # [N, G]
    reward = args.reward_scale * transitions.reward[:, None]  # [N, 1]
    gammas = torch.tensor(args.gammas, dtype=value.dtype).to(value.device, non_blocking=True)
    discount = gammas * (1 - transitions.terminated[:, None])  # [N, G]

    target = value
    for _ in range(args.n_step):  # each pass turns k-step targets into (k + 1)-step targets
        next_target = target.roll(-1, 0)  # a window's last row is not valid and keeps V, so nothing crosses windows
        target = torch.where(transitions.valid[:, None], reward + discount * next_target, value)
    return target


def squared_td_error(popart: PopArt, q_stored: Tensor, td_target: Tensor) -> Tensor:  # [C, N, G], [N, G] -> [N, G]
    """AMAGO's critic loss: (Q(h, a) - y)^2 on PopArt's normalised scale, averaged over the critics."""
    normalised_target = (td_target - popart.mean) / popart.deviation
    return (popart.normalised(q_stored) - normalised_target).square().mean(0)


def two_hot_cross_entropy(critics: TwoHotCritics, hidden: Tensor, action: Tensor, td_target: Tensor) -> Tensor:
    """AMAGO-2's critic loss [N, G]: the cross-entropy with the target's two-hot label, averaged over the critics."""
    log_probs = critics.outputs(hidden, action).log_softmax(-1)  # [C, N, G, bins]
    return -(critics.labels(td_target) * log_probs).sum(-1).mean(0)


def actor_loss_terms(
    args: Args,
    popart: PopArt,
    policy: Distribution,  # [N, G]
    q_function: QFunction,
    action: Tensor,  # [N, 1, A] from the replay buffer
    q_stored: Tensor,  # [C, N, G] its raw Q-values
) -> dict[str, Tensor]:  # [N, G] each
    """The actor's two losses, and two diagnostics for the log."""
    # The online (policy gradient) loss: maximise V = E Q(h, a ~ pi) under the most pessimistic critic.
    values = q_function(policy.rsample(), frozen=True)  # [C, N, G]
    online_loss = -popart.normalised(values).amin(0)

    # Filtered behaviour cloning: -f(advantage) log pi(a | h) for the stored action.
    advantage = (q_stored.mean(0) - values.mean(0)).detach()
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

    Each term is a mean over discount factors and valid rows. With several ranks, their terms sum to the global mean.
    """
    args = agent.args
    popart = agent.popart
    row_weight = transitions.valid / sum_over_ranks(transitions.valid.sum())  # [N]
    policy = make_distribution(agent, agent.actor(hidden), transitions.allowed)  # [N, G]

    # The TD targets. The target networks read the same hidden states: there is no target sequence model.
    with torch.no_grad():
        target_policy = policy
        if args.target_actor:
            target_policy = make_distribution(agent, agent.target_actor(hidden), transitions.allowed)
        target_q_function = agent.target_critics.q_function(hidden)
        target_values = popart.unnormalised(target_q_function(target_policy.rsample()))  # [C, N, G]
        td_target = n_step_targets(args, transitions, target_values, critic_subsets)  # [N, G]
        moments = row_weight @ torch.stack([td_target, td_target**2])  # [2, G]
        mean_target, mean_square = sum_over_ranks(moments)
        popart.update(mean_target, mean_square)

    # The critics.
    action = transitions.action[:, None]  # [N, 1, A], the same for all discount factors
    q_function = agent.critics.q_function(hidden)
    if args.two_hot:
        critic_loss = two_hot_cross_entropy(agent.critics, hidden, action, td_target)
        with torch.no_grad():  # only the advantage reads these
            q_stored = q_function(action)  # [C, N, G]
    else:
        is_clamped = args.clamp_probabilities and agent.shape.is_single_choice  # the original clamps stored actions too
        q_stored = q_function(clip_and_normalise(action) if is_clamped else action)
        critic_loss = squared_td_error(popart, q_stored, td_target)

    # The actor.
    actor_terms = actor_loss_terms(args, popart, policy, q_function, action, q_stored)

    row_terms = {"critic_loss": critic_loss, **actor_terms}
    terms = {name: (row_weight @ term).mean() for name, term in row_terms.items()}
    terms["total"] = (
        args.critic_coef * terms["critic_loss"]
        + args.online_weight * terms["online_loss"]  # by default 0 in AMAGO-2, whose actor only clones
        + args.cloning_weight * terms["cloning_loss"]
    )
    return terms, mean_target


# -------------------------------------------------------------------------------------------------------- rollout


class RolloutPolicy:
    """The agent in B trials at once, with its memory of them: a KV cache or a recurrent state."""

    def __init__(self, agent: Agent, num_envs: int, max_steps: int) -> None:
        self.agent = agent.eval()  # until `train_on_replay` switches back
        window_steps = min(agent.args.max_seq_len or max_steps, max_steps)
        initial_state = agent.sequence.initial_state(num_envs, context_length=window_steps + 1)
        self.memory = [tensor.to(agent.device) for tensor in initial_state]

    def step(
        self,
        trials: Trials,
        time: np.ndarray,  # [B]
        start: np.ndarray | int = 0,  # [B]
    ) -> Distribution:  # [B]
        """Read row `time` of each trial, as if the trial had begun at row `start`."""
        rows = trials.rows_at(time)  # a copy
        previous_rows = trials.rows_at(np.maximum(time - 1, start))
        return self.read_rows(rows, previous_rows, time - start, self.agent.shape.action_mask(rows))

    @torch.no_grad()
    def read_rows(
        self, rows: np.ndarray, previous_rows: np.ndarray, time: np.ndarray, allowed: np.ndarray | None
    ) -> Distribution:
        """Add a row [B, W] to the memory of each trial, and return the distribution of its next action."""
        agent = self.agent
        agent.shape.clear_step(rows, time == 0)  # a first row has no step before it

        row_tensor, previous_row_tensor, time_tensor = upload([rows, previous_rows, time], agent.device)
        layout = Layout(lengths=np.ones_like(time), time=time_tensor)
        hidden = agent(row_tensor, previous_row_tensor, layout, self.memory)
        outputs = agent.actor(hidden)[:, -1].cpu()  # the policy of the last discount factor acts
        require_finite_policy(outputs.numpy())
        return make_distribution(agent, outputs, None if allowed is None else torch.from_numpy(allowed))

    def prefill(self, trials: Trials) -> None:
        """Build the memory of trials under way, from all rows before their newest. Shorter trials wait at row 0."""
        for steps_back in range(trials.time.max(), 0, -1):
            self.step(trials, np.maximum(trials.time - steps_back, 0))


def epsilon(args: Args, epoch: int, trials: Trials) -> np.ndarray:  # [B]
    """The strength of each environment's exploration noise."""
    annealing_epochs = max(args.epsilon_fraction * args.epochs, 1e-9)
    progress = min(epoch / annealing_epochs, 1)

    def annealed(first: float, last: float) -> float:
        return first + progress * (last - first)

    trial_start = annealed(*args.epsilon)
    trial_end = annealed(*args.end_epsilon) if args.exploration == "bilevel" else trial_start
    max_steps = trials.shape.max_steps
    eps = trial_start + (trial_end - trial_start) * trials.time / max_steps
    if args.exploration == "ends":  # for the T-Maze, where one slip in the corridor spoils the trial
        eps[(trials.time > 0) & (trials.time < max_steps - 3)] = 0.5 / max_steps
    if args.random_epsilon:
        eps *= trials.seeds / 2**63  # a trial's seed serves as its uniform random number
    return eps


@parametrize.cached()  # sigma-Reparam rescales each weight once, not at every step
def collect_trials(
    agent: Agent,
    trials: Trials,
    epoch: int,
    rng: np.random.Generator,
    tick: Callable[[], None],  # lets the run stop on a signal
) -> list[np.ndarray]:
    """Take --num-steps steps in every environment, and return the trials that ended. The others go on next epoch."""
    args = agent.args
    shape = trials.shape
    policy = RolloutPolicy(agent, args.num_envs, shape.max_steps)
    policy.prefill(trials)  # the weights have changed since the last epoch, so its memory is stale

    finished = []
    for _ in range(args.num_steps or shape.max_steps):
        tick()
        eps = epsilon(args, epoch, trials)[:, None]
        actions = policy.step(trials, trials.time).act(rng, args.greedy_rollouts, eps)
        done = trials.step(trials.all_envs, actions)

        ended_envs = np.flatnonzero(done)
        finished += [trials.so_far(env) for env in ended_envs]
        trials.start(ended_envs, seeds=rng.integers(2**63, size=len(ended_envs)))
    return finished


def as_policy(agent: Agent, sample: bool = True, wipe_memory: bool = False) -> Policy:
    """The agent in evaluation, without epsilon. A `Policy` is given new trials, and returns their acting function."""

    def begin(trials: Trials, rng: np.random.Generator) -> Callable[[Trials], np.ndarray]:
        policy = RolloutPolicy(agent, len(trials.time), trials.shape.max_steps)
        start = np.zeros_like(trials.time)  # [B] the first row that the agent remembers

        def act(trials: Trials) -> np.ndarray:
            if wipe_memory and trials.shape.new_attempt is not None:
                new_attempt = trials.rows_at(trials.time)[:, trials.shape.new_attempt] == 1
                start[new_attempt] = trials.time[new_attempt]
            actions = policy.step(trials, trials.time, start).act(rng, greedy=not sample)
            return actions[:, 0] if trials.shape.is_single_choice else actions

        return act

    return begin


# --------------------------------------------------------------------------------------------------------- update


class Batch(NamedTuple):
    """B windows of trials, laid end to end. A window of L steps has L + 1 rows."""

    rows: np.ndarray  # [N, W]
    previous_rows: np.ndarray  # [N, W] the row before each in its trial; a trial's first row stands for its own
    time: np.ndarray  # [N] a row's time step within its trial
    lengths: np.ndarray  # [B] the number of rows in each window


def sample_windows(
    args: Args,
    replay_buffer: ReplayBuffer,
    rng: np.random.Generator,
    rank_share: slice = slice(None),  # every rank samples the same windows, and keeps these
) -> Batch:
    """Sample trials uniformly, then a window of --max-seq-len steps in each, which may overhang as --overhang says."""
    trial = rng.integers(len(replay_buffer), size=args.batch_size)  # [B]
    trial_steps = replay_buffer.num_steps(trial)
    window_steps = args.max_seq_len or replay_buffer.shape.max_steps

    # A window that overhangs its trial is cut to fit, but keeps at least one step.
    earliest_start = 0
    latest_start = np.maximum(trial_steps - window_steps, 0)
    if args.overhang in ("start", "both", "long"):
        earliest_start = 1 - window_steps
    if args.overhang in ("end", "both", "long"):
        latest_start = trial_steps - 1
    start = rng.integers(earliest_start, latest_start + 1)  # [B]
    if args.overhang == "long":
        start[trial_steps <= window_steps] = 0
    first_row = np.maximum(start, 0)
    last_row = np.minimum(start + window_steps, trial_steps)
    lengths = last_row - first_row + 1

    # Sort by length and deal round-robin (`rank_share` is strided), so the ranks get about the same number of rows.
    windows = np.argsort(-lengths, kind="stable")[rank_share]
    trial_of_row = trial[windows].repeat(lengths[windows])  # [N]
    times = [np.arange(first_row[window], last_row[window] + 1) for window in windows]
    time = np.concatenate(times)  # [N]
    return Batch(
        rows=replay_buffer.rows_at(trial_of_row, time),
        previous_rows=replay_buffer.rows_at(trial_of_row, np.maximum(time - 1, 0)),
        time=time,
        lengths=lengths[windows],
    )


def make_optimizer(agent: Agent) -> torch.optim.AdamW:
    """One optimiser for the encoders, the actor and the critics."""
    args = agent.args
    trained = [parameter for parameter in agent.parameters() if parameter.requires_grad]
    return torch.optim.AdamW(trained, args.learning_rate, weight_decay=args.weight_decay, fused=True)


def learning_rate(args: Args, updates: int) -> float:
    """The rate after this many gradient steps: a linear warm-up times a linear annealing."""
    final_rate = args.learning_rate if args.final_learning_rate is None else args.final_learning_rate
    total_updates = args.epochs * args.updates_per_epoch
    rate = args.learning_rate + (final_rate - args.learning_rate) * updates / total_updates
    warmup = min((updates + 1) / max(args.warmup_updates, 1), 1)
    return rate * warmup


def train_step(agent: Agent, optimizer: torch.optim.AdamW, batch: Batch) -> dict[str, Tensor]:
    """One gradient step. A single pass through the sequence model serves all the losses."""
    args = agent.args
    rows, previous_rows, time, lengths = upload(batch, agent.device)

    hidden = agent(rows, previous_rows, Layout(batch.lengths, time))  # [N, D]
    critic_subsets = sample_critic_subsets(args, len(rows), agent.device)
    terms, mean_target = amago_loss(agent, hidden, transitions_of(agent.shape, rows, lengths), critic_subsets)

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
    rank_share: slice,
    tick: Callable[[float], None],  # moves the progress bar, and lets the run stop on a signal
) -> dict[str, float]:
    """An epoch's gradient steps. Returns the means of their metrics."""
    args = agent.args
    agent.train()
    totals: dict[str, Tensor] = {}
    for index in range(args.updates_per_epoch):
        tick(index / args.updates_per_epoch)
        updates_so_far = epoch * args.updates_per_epoch + index
        optimizer.param_groups[0]["lr"] = learning_rate(args, updates_so_far)
        batch = sample_windows(args, replay_buffer, rng, rank_share)
        metrics = train_step(agent, optimizer, batch)
        for tag, value in metrics.items():
            totals[tag] = totals.get(tag, 0) + value
    return {tag: total / args.updates_per_epoch for tag, total in to_floats(totals).items()}


# ------------------------------------------------------------------------------------------------------- training


class TrainState(NamedTuple):
    """All that resuming needs. Random numbers follow from the seed and the epoch, so no generator is kept."""

    agent: Agent
    optimizer: torch.optim.AdamW
    replay_buffer: ReplayBuffer
    trials: Trials


def train_iteration(
    args: Args,
    state: TrainState,
    ranks: Ranks,
    epoch: int,
    tick: Callable[[float], None],
) -> dict[str, float]:
    """One epoch, and its row of the log. All ranks play the same trials, and they share each batch."""
    agent = state.agent
    replay_buffer = state.replay_buffer
    rng = np.random.default_rng([args.seed, 2, epoch])  # the 2 keeps it apart from the other generators
    torch.manual_seed(int(rng.integers(2**62)) + ranks.rank)  # for dropout and the critic subsets

    finished = collect_trials(agent, state.trials, epoch, rng, partial(tick, 0.0))
    replay_buffer.add(epoch, finished)

    metrics: dict[str, float] = {}
    if min(ranks.gather(len(replay_buffer))) > 0:  # in the first epochs no trial may have ended yet
        metrics = train_on_replay(agent, state.optimizer, replay_buffer, epoch, rng, ranks.share, tick)

    if all(math.isfinite(value) for value in metrics.values()):  # a non-finite loss stops the run, so skip evaluation
        metrics |= epoch_metrics(agent, state.trials, finished, epoch)
    return metrics


def epoch_metrics(agent: Agent, trials: Trials, finished: list[np.ndarray], epoch: int) -> dict[str, float]:
    """How the rollout went, and every --eval-every epochs the score on a fixed set of trials."""
    args = agent.args
    metrics = {
        "charts/epsilon": float(epsilon(args, epoch, trials).mean()),
        "charts/trials": len(finished),
    }
    if finished:
        returns = [trial_return(trial) for trial in finished]
        metrics["charts/episodic_return"] = float(np.mean(returns))
    if (epoch + 1) % args.eval_every == 0 or epoch + 1 == args.epochs:
        policy = as_policy(agent, sample=not args.greedy_eval)
        with parametrize.cached():
            metrics |= progress_metrics(args.task, policy, args.eval_episodes, args.seed)
    return metrics


def make_train_state(args: Args, ranks: Ranks) -> TrainState:
    shape = args.task.shape()
    note_idle_flags(args.task.flag_needs())
    require(args.batch_size >= ranks.size, f"--batch-size must be at least the number of processes, {ranks.size}")
    require_memory(args, shape, free_memory(ranks.device))
    agent = make_agent(args, shape, starting_weights(args, args.load_model)).to(ranks.device)
    replay_buffer = ReplayBuffer(
        folder=Path(args.run_dir or "runs"),  # which picks the disk; `train` sets the folder once the run has one
        shape=shape,
        capacity=args.buffer_size,
        on_disk=args.disk_buffer,
        demonstrations=args.demonstrations,
        say=ranks.say,
        writes=ranks.is_leader,
    )
    return TrainState(
        agent=agent,
        optimizer=make_optimizer(agent),
        replay_buffer=replay_buffer,
        trials=make_trials(args),
    )


def take_snapshot(state: TrainState) -> Tensors:
    """A copy for checkpoints, since training changes the state in place. The replay buffer has files of its own."""
    return torch_state.snapshot(
        params=state.agent,
        optimizer=state.optimizer,
        replay=state.replay_buffer.save(),
        trials=state.trials.save(),
    )


def restore_snapshot(state: TrainState, saved: Tensors, not_exact: Callable[[str], None]) -> None:
    """Undo `take_snapshot`. `not_exact` is told each reason why the run will differ from an unbroken one."""
    torch_state.restore(saved, _SHAPE_ADVICE, params=state.agent, optimizer=state.optimizer)
    state.replay_buffer.restore(named(saved, "replay/"), not_exact)
    if not state.trials.restore(named(saved, "trials/")):
        not_exact("the environment does not repeat an episode from the same seed and actions")


def train(args: Args) -> dict[str, Any]:
    """Train, or resume, and return the run's summary."""
    with torchrun_ranks(args.device, args.num_threads) as ranks:
        state = make_train_state(args, ranks)
        replay_buffer = state.replay_buffer
        steps_per_epoch = args.num_envs * (args.num_steps or replay_buffer.shape.max_steps)
        run = open_run(
            args,
            args.epochs,
            steps_per_epoch,
            score_tag="eval/return",
            score_episodes=1,
            leader=ranks.is_leader,
            gather=ranks.gather,
            inputs=replay_buffer.demonstration_files,
            spaces=args.task.spaces().to_json(),
        )
        with closing(state.trials), run:
            replay_buffer.folder = run.directory / "replay"
            run.say(args.task.describe(ranks.device))
            if run.saved:
                restore_snapshot(state, run.saved, run.not_exact)
            for epoch in run.iterations(take_snapshot(state)):
                metrics = train_iteration(args, state, ranks, epoch, run.tick)
                run.record(take_snapshot(state), metrics)
                if "eval/return" in metrics:
                    run.save()  # after each evaluation too, since these weights may be the best
                # Delete the files of evicted trials, unless --keep-every keeps older checkpoints that need them.
                if run.is_saved and args.keep_every == 0:
                    replay_buffer.prune()
    return run.summary


# ----------------------------------------------------------------------------------------------------- evaluation

_PRETRAINED = BUNDLED_POLICIES / "meta_rl_lake.safetensors"


def evaluate(args: EvalArgs) -> dict[str, Any]:
    """Score the checkpoint's policy, or a baseline, in the checkpoint's environment."""
    checkpoint = load_checkpoint(Path(args.checkpoint or _PRETRAINED), Args.method)
    settings = Args.from_settings(checkpoint.settings)
    has_attempts = settings.task.changed_by(args).k_episodes > 1
    note_idle_flags([Needs("more --k-episodes", has_attempts, "wipe_memory")])
    note_idle_flags([Needs("training on several attempts", settings.k_episodes > 1, "hide_k_progress")])
    agent = make_agent(settings, settings.task.shape(), checkpoint.tensors)
    agent.to(pick_device(args.device))
    policy = as_policy(agent, args.sample, args.wipe_memory)
    with parametrize.cached():
        return evaluate_policy(args, settings.task, policy)


def make_trained_policy(checkpoint: Checkpoint, deterministic: bool) -> TrainedPolicy:
    """The agent for a program's own loop, as `plainrl.load_policy` returns it."""
    args = Args.from_settings(checkpoint.settings)
    spaces = Spaces.saved_in(checkpoint) or args.task.spaces()
    shape = args.task.shape_for(spaces)
    agent = make_agent(args, shape, checkpoint.tensors)

    def begin(num_envs: int) -> Act:
        policy = RolloutPolicy(agent, num_envs, shape.max_steps)
        writer = RowWriter(args.task, shape, num_envs)

        def act(inputs: Inputs) -> np.ndarray:
            rows, previous_rows = writer.add(inputs)
            allowed = shape.action_mask(rows)
            if inputs.action_mask is not None:  # also for a policy that was trained without one
                allowed = inputs.action_mask.reshape(num_envs, -1)
            distribution = policy.read_rows(rows, previous_rows, inputs.time, allowed)
            return distribution.act(RowGenerators(inputs.rngs), greedy=deterministic)

        return act

    return TrainedPolicy(spaces, begin, needs_reward=args.previous_step)


def main() -> None:
    run_command(Args, train, EvalArgs, evaluate)


if __name__ == "__main__":
    main()
