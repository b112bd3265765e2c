"""PPO with a gated Transformer-XL memory (GTrXL; Parisotto et al. 2020, arXiv:1910.06764), on Craftax.

    python ppo_trxl_jax.py --num-envs 1024                         the published settings, which want a GPU
    python ppo_trxl_jax.py --preset cpu                            Craftax on a laptop
    python ppo_trxl_jax.py --preset memory                         a task that only an agent with memory can solve
    python ppo_trxl_jax.py --preset gym --env-id LunarLander-v3    any Gymnasium environment
    python ppo_trxl_jax.py eval --video play.gif                   score and watch the bundled policy

Method and settings are those of Gautier Hamon's transformerXL_PPO_JAX; docs/ppo_trxl.md lists the differences.

One iteration (`train_iteration`):

    collect_rollout
        start_rollout       prefill the KV cache from the memory, with the present weights
        rollout_chunk       scans `rollout_step`: forward one step, sample, step environments, bootstrap if truncated
        end_rollout         the value of the last observation
    make_batch              advantages by `gae`, and the memory for the next rollout
    ppo_update
        update_chunk        scans `gradient_step` over minibatches: `minibatch_gradient` of `ppo_loss`, then Adam

A function marked `@data_parallel` is compiled, and each device runs it on its own share of the environments. Its
inputs are REPLICATED on all devices or SHARDED among them, and the one that it `donate`s is overwritten.

Shapes: B environments (on this device), T steps of a rollout, M steps of memory, G steps of a segment, S segments,
L layers, D model width, F encoder width, H attention heads of size K, A actions.
"""

import itertools
import math
import re
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from common.cli import answer_help_early, run_command

answer_help_early(globals())  # so that --help does not wait for the imports below

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from common import jax_tools
from common.checkpoint import BUNDLED_POLICIES, Checkpoint, Tensors, load_checkpoint
from common.errors import require
from common.files import check_output_path
from common.flags import (
    Count,
    Device,
    Inherited,
    JsonObject,
    Needs,
    Range,
    RunArgs,
    Seed,
    check_fields,
    note_idle_flags,
    require_multiple,
    require_unchanged,
)
from common.jax_tools import AXIS, REPLICATED, SHARDED, data_parallel, largest_divisor, mean_and_variance
from common.run import open_run, starting_weights
from envs.gym.naming import env_changes
from envs.gym.spaces import Spaces
from envs.gym.trained_policy import Act, Inputs, TrainedPolicy
from envs.jax_catalog import flag_needs_of, make_env
from envs.jax_env import Episodes, JaxEnv, Report, Step, action_keys, info_means, reset_ended, step_envs, unstarted
from envs.jax_scores import StepRecord, record_step, score_episodes
from envs.jax_spaces import spaces_of, stand_in_env, to_observation
from envs.packed import Observation, flags_dot
from envs.tiles import embed_tiles
from extras.ppo_trxl.memory_estimate import require_memory, require_planned_memory
from extras.ppo_trxl.normalization import Moments, no_moments

__all__ = ["Args", "EvalArgs", "evaluate", "main", "train"]

PRESETS: dict[str, dict[str, Any]] = {
    "paper": dict(checkpoint_every=None),
    "cpu": dict(
        prefer_numba=True, normalize_observations=True,
        total_timesteps=1_000_000, num_envs=32, num_steps=32, checkpoint_every=100,
        tile_width=6, frame_width=128, head_width=96,
        window_mem=16, window_grad=32, width=64, num_heads=2, num_layers=1,
        update_epochs=3, num_minibatches=2, learning_rate=1.5e-3, max_grad_norm=2.0,
        gamma=0.925, gae_lambda=0.625, vf_coef=8.0, ent_coef=0.025, final_ent_coef=0.01, dynamics_coef=0.05,
    ),
    "memory": dict(
        env_id="MemoryChain", chain_length=30,
        total_timesteps=122_880, num_envs=64, num_steps=64,
        window_mem=32, window_grad=32, width=64, num_heads=4,
        update_epochs=2, num_minibatches=4, learning_rate=1e-3,
        gamma=0.99, ent_coef=0.01,
    ),
    "gym": dict(
        env_id="CartPole-v1", prefer_gymnax=False, normalize_observations=True, normalize_rewards=True,
        total_timesteps=1_000_000, num_envs=32, num_steps=64, checkpoint_every=25, num_devices=1,
        window_mem=16, window_grad=16, width=64, num_heads=2, num_layers=1,
        update_epochs=4, num_minibatches=4, learning_rate=1e-3, max_grad_norm=0.5,
        gamma=0.99, gae_lambda=0.95, ent_coef=0.003, advantage_eps=0.05,
    ),
    "smoke": dict(
        env_id="MemoryChain",
        total_timesteps=512, num_envs=8, num_steps=16, checkpoint_every=1,
        window_mem=8, window_grad=8, width=16, num_heads=2,
        update_epochs=2, num_minibatches=2, learning_rate=1e-3,
        gamma=0.99,
    ),
}  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class Args(RunArgs):
    """Train PPO with a gated Transformer-XL. `--preset gym` suits your own environment; `eval` scores a policy."""

    # The environment and the rollout
    env_id: str = "Craftax-Symbolic-v1"
    """environment: a Craftax, Gymnasium or gymnax id, MemoryChain, module:Id-v0 or module:factory"""
    env_kwargs: JsonObject = None
    """keyword arguments of the environment, as JSON: '{"length": 10}'"""
    prefer_gymnax: bool = True
    """for an id that both have, such as CartPole-v1, use gymnax (if it is installed) rather than Gymnasium"""
    prefer_numba: bool = False
    """train on a numba port of Craftax-Symbolic-v1, which plays the same episodes and is far faster on a CPU"""
    mask_actions: bool = False
    """forbid the actions of Craftax-Symbolic-v1 that would do nothing; such scores are not comparable with others"""
    time_limit: Annotated[int | None, Range(1, 2**31 - 1)] = None
    """truncate episodes after this many steps, on top of the environment's own limit"""
    chain_length: Annotated[int, Range(1, 2**24)] = 5
    """step of a MemoryChain episode on which the cue is asked for"""
    total_timesteps: Count = 1_000_000_000
    """budget in environment steps, rounded down to whole iterations"""
    num_envs: Annotated[int, Range(1, 2**24)] = 1024
    """number of parallel environments over all devices; a multiple of --num-minibatches"""
    num_steps: Annotated[int, Range(1, 2**24)] = 128
    """steps of each environment per rollout; a multiple of --window-grad"""
    normalize_observations: bool = False
    """standardise observations by their running mean and variance, which are frozen in eval"""
    normalize_rewards: bool = False
    """divide rewards by the running size of the discounted return; logged returns stay raw"""

    # The network
    seq_model: Literal["transformer", "rnn"] = "transformer"
    """sequence model: the gated Transformer-XL, or a GRU as a baseline"""
    conv_encoder: bool = True
    """read the pictures in an observation with a convolutional network, rather than flattened"""
    tile_width: Annotated[int, Range(0, 256)] = 0
    """embedding size of each tile of a map, such as Craftax's; 0 reads the map's 0/1 features with one linear layer"""
    frame_width: Annotated[int, Range(0, 8192)] = 0
    """width of a skip connection from the observation encoder to the actor and critic; 0 for none"""
    window_mem: Annotated[int, Range(0, 8192)] = 128
    """memory length: the earlier steps that each layer attends to; 0 is the control without memory"""
    window_grad: Annotated[int, Range(1, 8192)] = 64
    """segment length: the steps within which gradients flow back through time"""
    width: Annotated[int, Range(1, 8192)] = 256
    """model width: the size of the vector that passes from layer to layer; even"""
    qkv_width: Annotated[int | None, Range(1, 8192)] = None
    """size of queries, keys and values over all heads; by default --width"""
    head_width: Annotated[int | None, Range(1, 8192)] = None
    """size of the actor's and critic's two hidden layers; by default --width"""
    num_heads: Annotated[int, Range(1, 8192)] = 8
    """number of attention heads"""
    num_layers: Annotated[int, Range(1, 256)] = 2
    """number of transformer blocks or GRU layers; attention reaches back num_layers x window_mem steps"""
    gating: bool = True
    """use GRU gates in place of residual connections"""
    gating_bias: Annotated[float, Range(-1e6, 1e6)] = 2.0
    """initial bias of the gates; the higher, the closer a new block is to the identity"""
    activation: Literal["relu", "tanh"] = "relu"
    """activation function of the actor and the critic"""
    initial_std: Annotated[float, Range(1e-6, 1e6)] = 1.0
    """initial standard deviation of the Gaussian policy, for continuous actions"""
    previous_action_reward: bool = False
    """add the previous action and reward to the observation"""
    scale_inputs: bool = False
    """on Craftax, amplify the inventory and the nearest tiles; with --normalize-observations, only the tiles"""
    bfloat16: bool = False
    """multiply matrices in bfloat16; weights, softmax and losses stay in float32"""
    load_model: Path | None = None
    """start from the weights of this checkpoint or run folder, which also sets the network's flags and --env-id"""

    # The update
    update_epochs: Annotated[int, Range(1, 256)] = 4
    """epochs over each rollout"""
    num_minibatches: Annotated[int, Range(1, 2**24)] = 8
    """minibatches, and so gradient steps, per epoch"""
    learning_rate: Annotated[float, Range(0, 1e6)] = 2e-4
    """learning rate of the Adam optimiser in the first iteration"""
    anneal_lr: bool = True
    """anneal the learning rate linearly to --final-learning-rate over the budget"""
    final_learning_rate: Annotated[float, Range(0, 1e6)] = 0.0
    """learning rate at the end of annealing"""
    adam_beta1: Annotated[float, Range(0, 0.999999)] = 0.9
    """decay of Adam's first moment"""
    adam_beta2: Annotated[float, Range(0, 0.999999)] = 0.999
    """decay of Adam's second moment"""
    adam_eps: Annotated[float, Range(1e-30, 1e30)] = 1e-5
    """epsilon in Adam's denominator"""
    max_grad_norm: Annotated[float, Range(1e-30, 1e30)] = 1.0
    """clip the gradient to this global norm"""
    gamma: Annotated[float, Range(0, 1)] = 0.999
    """discount factor per step"""
    gae_lambda: Annotated[float, Range(0, 1)] = 0.8
    """lambda of generalised advantage estimation: 0 trusts the critic after one step, 1 uses whole returns"""
    advantage_eps: Annotated[float, Range(1e-30, 1e30)] = 1e-8
    """epsilon in advantage normalisation; a large one keeps the critic's noise small once a task is solved"""
    clip_coef: Annotated[float, Range(1e-30, 1e30)] = 0.2
    """clipping range of the probability ratio, and of the change in value"""
    vf_coef: Annotated[float, Range(0, 1e6)] = 0.5
    """weight of the value loss"""
    ent_coef: Annotated[float, Range(0, 1e6)] = 0.002
    """weight of the entropy bonus"""
    final_ent_coef: Annotated[float | None, Range(0, 1e6)] = None
    """anneal the entropy weight linearly to this over the budget; by default it stays constant"""
    dynamics_coef: Annotated[float, Range(0, 1e6)] = 0.0
    """weight of an auxiliary loss: to predict which of the observation's numbers an action will raise or lower"""
    target_kl: Annotated[float | None, Range(0, 1e6)] = None
    """skip an iteration's remaining epochs once an epoch's mean KL divergence exceeds this"""

    # The hardware
    num_devices: Annotated[int | None, Range(1, 8192)] = None
    """number of devices over all processes (on a CPU, one per core); by default as many as divide a minibatch"""
    chunk_steps: Annotated[int | None, Range(1, 2**24)] = None
    """steps per device in a micro-batch of gradient accumulation; by default 512 on a CPU and 16384 elsewhere"""
    reset_batch: Annotated[int | None, Range(1, 2**24)] = None
    """environments reset at a time; by default one for Craftax on a CPU, else a share of the environments"""
    num_workers: Annotated[int | None, Range(0, 1024)] = None
    """processes that step Gymnasium environments; by default one per core if they are slow, else 0"""
    coordinator: str | None = None
    """host:port on which process 0 listens, for a job of several processes; best given as an IP address"""
    num_processes: Annotated[int, Range(1, 8192)] = 1
    """number of processes in the job"""
    process_id: int = 0
    """number of this process, from 0"""

    # These are not flags.
    method: ClassVar = "ppo_trxl"  # the name in checkpoints
    presets: ClassVar = PRESETS
    # Flags that may change on --resume, and flags that are never taken from a saved run.
    may_change: ClassVar = (
        *RunArgs.may_change, "total_timesteps", "time_limit", "num_devices", "chunk_steps", "reset_batch",
    )  # fmt: skip
    per_launch: ClassVar = (*RunArgs.per_launch, "num_workers", "coordinator", "num_processes", "process_id")
    # Values for flags that an older checkpoint lacks. A new flag needs none if every preset keeps the old behaviour.
    if_not_saved: ClassVar = dict(
        env_kwargs=None, prefer_gymnax=True, prefer_numba=False, normalize_observations=False, normalize_rewards=False,
        conv_encoder=False, tile_width=0, frame_width=0, advantage_eps=1e-8, dynamics_coef=0.0,
    )  # fmt: skip
    # What --load-model takes from its checkpoint.
    inherited: ClassVar = {
        "load_model": Inherited(
            architecture=(
                "seq_model", "conv_encoder", "tile_width", "frame_width", "width", "qkv_width", "head_width",
                "num_heads", "num_layers", "gating", "gating_bias", "activation", "initial_std",
                "previous_action_reward", "scale_inputs", "normalize_observations", "normalize_rewards",
            ),
            defaults=("env_id", "window_mem", "dynamics_coef"),
            environment=("env_kwargs", "prefer_gymnax", "mask_actions", "time_limit", "chain_length"),
        )
    }  # fmt: skip

    def __post_init__(self) -> None:
        super().__post_init__()
        Range(0, self.num_processes - 1).check("process_id", self.process_id)
        require_multiple(self, "num_envs", "num_minibatches")
        require_multiple(self, "num_steps", "window_grad")
        if self.seq_model == "rnn":
            attention_flags = ["window_mem", "qkv_width", "num_heads", "gating", "gating_bias"]
            require_unchanged(self, attention_flags, "with --seq-model rnn")
        else:
            require_multiple(self, "qkv_width" if self.qkv_width else "width", "num_heads")
        require(self.num_steps > 1 or not self.dynamics_coef, "--dynamics-coef needs --num-steps of 2 or more")
        require(self.width % 2 == 0, f"--width {self.width} must be even, for the sines and cosines of positions")
        require(
            self.num_updates >= 1,
            f"--total-timesteps {self.total_timesteps} is less than one update: raise it to {self.steps_per_update}, "
            "or lower --num-envs or --num-steps",
        )
        require(
            self.minibatch_envs % (self.num_devices or self.num_processes) == 0,
            f"a minibatch (--num-envs / --num-minibatches) has {self.minibatch_envs} environments: "
            "--num-devices and --num-processes must divide that",
        )
        if self.num_devices:
            require_multiple(self, "num_devices", "num_processes")
        if self.coordinator or self.num_processes > 1:
            require(re.fullmatch(r".+:\d{1,5}", self.coordinator or ""), "give --coordinator as host:port of process 0")

    @property
    def flag_needs(self) -> list[Needs]:
        return [
            Needs("--gating", self.gating, "gating_bias"),
            Needs("--anneal-lr", self.anneal_lr, "final_learning_rate"),
            Needs("--update-epochs above 1", self.update_epochs > 1, "target_kl"),
        ]

    @property
    def encoder_width(self) -> int:
        """F."""
        return self.frame_width or self.width

    @property
    def memory_length(self) -> int:
        """M. A GRU remembers one step: its hidden state."""
        return 1 if self.seq_model == "rnn" else self.window_mem

    @property
    def steps_per_update(self) -> int:
        return self.num_envs * self.num_steps

    @property
    def num_updates(self) -> int:
        """The number of iterations: each makes one rollout and one PPO update."""
        return self.total_timesteps // self.steps_per_update

    @property
    def minibatch_envs(self) -> int:
        """A minibatch holds the whole rollouts of this many environments."""
        return self.num_envs // self.num_minibatches


@dataclass(frozen=True, kw_only=True)
class EvalArgs:
    """Play held-out episodes to their end, and print the mean return as JSON."""

    checkpoint: Path = BUNDLED_POLICIES / "ppo_trxl_tiles.safetensors"
    """checkpoint to evaluate, or a run folder for its best one"""
    policy: Literal["trained", "greedy", "random"] = "trained"
    """policy to evaluate: trained samples its actions as in training, greedy takes the likeliest"""
    episodes: Annotated[int, Range(1, 10**7)] = 200
    """number of episodes to play"""
    seed: Seed = 0
    """seed of the episodes, which are the same for every policy"""
    video: Path | None = None
    """record the first episode, up to 1,000 steps of it, in this GIF"""
    env_id: str | None = None
    """play this environment instead of the checkpoint's"""
    env_kwargs: JsonObject = None
    """keyword arguments of the environment, as JSON; without another --env-id they add to the checkpoint's"""
    time_limit: Annotated[int | None, Range(1, 2**31 - 1)] = None
    """truncate episodes after this many steps; by default the checkpoint's limit, if it has one"""
    chain_length: Annotated[int | None, Range(1, 10**7)] = None
    """play this MemoryChain length instead of the checkpoint's"""
    max_episode_steps: Annotated[Count, Range(1)] = 100_000
    """give up with an error if an episode lasts longer than this"""
    num_workers: Annotated[int | None, Range(0, 1024)] = None
    """processes that step Gymnasium environments; by default one per core if they are slow, else 0"""
    device: Device = "auto"
    """kind of device to run on; auto takes a CUDA GPU or a TPU, or else the CPU, also on a Mac"""

    def __post_init__(self) -> None:
        check_fields(self)


# ---------------------------------------------------------------------------------------------------- environment


def build_env(args: Args) -> JaxEnv:
    """A Gymnasium environment gets the same interface as a JAX one: the compiled rollout calls back into Python."""
    return make_env(
        args.env_id,
        args.chain_length,
        env_kwargs=args.env_kwargs,
        prefer_gymnax=args.prefer_gymnax,
        prefer_numba=args.prefer_numba,
        mask_actions=args.mask_actions,
        pictures=args.conv_encoder,
        time_limit=args.time_limit,
        num_workers=args.num_workers,
    )


class EnvState(NamedTuple):
    """B environments. `episodes.age` [B] is the time step within each one's episode; all attention masks follow it."""

    episodes: Episodes  # the simulator's state, the observation, and counters
    previous: jax.Array  # [B, A + 1] the previous action and reward, or [B, 0] without --previous-action-reward

    def inputs(self) -> Observation:
        """The network's input: a vector of `values`, and any packed 0/1 `bits`, `pictures` and `action_mask`."""
        observation = self.episodes.observation
        first_step = self.episodes.age[:, None] == 0
        previous = jnp.where(first_step, 0.0, self.previous)
        return observation._replace(values=jnp.hstack([observation.values, previous]))


def init_env_state(args: Args, env: JaxEnv, key: jax.Array, num_envs: int) -> EnvState:
    """Environments that wait for their first reset."""
    size = env.action_size + 1 if args.previous_action_reward else 0
    return EnvState(episodes=unstarted(env, key, num_envs), previous=jnp.zeros((num_envs, size)))


def encode_previous(args: Args, env: JaxEnv, action: jax.Array, reward: jax.Array) -> jax.Array:
    if not args.previous_action_reward:
        return jnp.zeros((len(reward), 0))
    return jnp.hstack([env.encode_action(action), reward[:, None]])


# ---------------------------------------------------------------------------------------------------------- model

Params = Any  # a tree of arrays


class Categorical(NamedTuple):
    log_probs: jax.Array  # [..., A]

    def sample(self, key: jax.Array) -> jax.Array:
        return jax.random.categorical(key, self.log_probs)

    def mode(self) -> jax.Array:
        return self.log_probs.argmax(-1)

    def log_prob(self, action: jax.Array) -> jax.Array:
        return jnp.take_along_axis(self.log_probs, action[..., None], axis=-1)[..., 0]

    def entropy(self) -> jax.Array:
        return -(jnp.exp(self.log_probs) * self.log_probs).sum(-1)


class MultiCategorical(NamedTuple):
    """Independent choices, for MultiDiscrete and MultiBinary actions."""

    entries: Categorical  # [..., entries, choices]

    def sample(self, key: jax.Array) -> jax.Array:
        return self.entries.sample(key)

    def mode(self) -> jax.Array:
        return self.entries.mode()

    def log_prob(self, action: jax.Array) -> jax.Array:
        return self.entries.log_prob(action).sum(-1)

    def entropy(self) -> jax.Array:
        return self.entries.entropy().sum(-1)


class Gaussian(NamedTuple):
    mean: jax.Array  # [..., A]
    log_std: jax.Array  # [..., A]

    def sample(self, key: jax.Array) -> jax.Array:
        noise = jax.random.normal(key, self.mean.shape)
        return self.mean + jnp.exp(self.log_std) * noise

    def mode(self) -> jax.Array:
        return self.mean

    def log_prob(self, action: jax.Array) -> jax.Array:
        std = jnp.exp(self.log_std)
        return jax.scipy.stats.norm.logpdf(action, self.mean, std).sum(-1)

    def entropy(self) -> jax.Array:
        return (self.log_std + 0.5 * math.log(2 * math.pi * math.e)).sum(-1)


Policy = Categorical | MultiCategorical | Gaussian


def discrete_policy(env: JaxEnv, output: jax.Array, action_mask: jax.Array | None) -> Policy:
    """A softmax over the allowed actions."""
    logits = output.reshape(*output.shape[:-1], *env.logits_shape)
    allowed = env.allowed_actions(action_mask)
    if allowed is not None:
        logits = jnp.where(allowed, logits, -1e9)  # -inf would make the entropy NaN
    policy = Categorical(nn.log_softmax(logits))
    return policy if env.action_counts is None else MultiCategorical(policy)


def dense(args: Args, features: int, **options: Any) -> nn.Dense:
    dtype = jnp.bfloat16 if args.bfloat16 else jnp.float32
    return nn.Dense(features, dtype=dtype, **options)


class ConvEncoder(nn.Module):
    """The Nature CNN (Mnih et al. 2015), or one 3 x 3 convolution for a picture that is too small for it."""

    args: Args

    @nn.compact
    def __call__(self, picture: jax.Array) -> jax.Array:  # [..., height, width, channels] -> [..., F]
        x = picture / 255 if picture.dtype == jnp.uint8 else picture
        is_small = min(x.shape[-3:-1]) < 36
        layers = [(16, 3, 1)] if is_small else [(32, 8, 4), (64, 4, 2), (64, 3, 1)]
        for features, size, stride in layers:
            x = nn.relu(nn.Conv(features, (size, size), stride, padding="VALID")(x))
        return dense(self.args, self.args.encoder_width)(x.reshape(*x.shape[:-3], -1))


class TileEncoder(nn.Module):
    """For a map of N tiles with the same 0/1 flags on each. One table gives every tile an embedding of size E.

    Most tiles are noise to a new agent. So the output sums two projections: of all tiles, each times a learned gain for
    its position, and of 4 attention heads ("glimpses") over the positions, with scores from `observation.values`.
    On Craftax the heads find the tile ahead.
    """

    args: Args
    env: JaxEnv

    @nn.compact
    def __call__(self, observation: Observation, flag_scale: np.ndarray) -> jax.Array:  # -> [..., F]
        num_tiles = self.env.num_tiles
        table_shape = (self.env.num_flags // num_tiles, self.args.tile_width)
        table = self.param("table", nn.initializers.normal(1.0), table_shape)
        tiles = embed_tiles(observation.bits, table, num_tiles)  # [..., E, N], centred over the N tiles
        batch_shape = tiles.shape[:-2]

        # Adam moves all weights at one pace. The factors 30 and 5 make the gains and the glimpses learn faster.
        log_gain = 30 * self.param("log_gain", nn.initializers.zeros, (num_tiles,))
        log_gain += np.log(flag_scale.reshape(num_tiles, -1).mean(-1))
        whole_map = 0.3 * jnp.exp(log_gain) * tiles

        steer = nn.Dense(4 * num_tiles, kernel_init=nn.initializers.normal(0.01), name="steer")
        scores = 5 * steer(observation.values).reshape(*batch_shape, 4, num_tiles)  # [..., 4 heads, N]
        scores += 3 * log_gain  # a prior for the positions with a high gain
        attention = jnp.split(nn.softmax(scores), 4, axis=-2)  # a CPU is faster with one glimpse at a time
        glimpses = jnp.concatenate([weights @ tiles.mT for weights in attention], axis=-2)  # [..., 4, E]

        x = dense(self.args, self.args.encoder_width, name="from_map")(whole_map.reshape(*batch_shape, -1))
        return x + dense(self.args, self.args.encoder_width, name="from_glimpses")(glimpses.reshape(*batch_shape, -1))


class Encoder(nn.Module):
    """The observation encoder: one linear layer on the observation's numbers, plus a CNN for each picture.

    The 0/1 entries (flags) come first and are packed into bits. `flags_dot` multiplies them by their kernel rows,
    unless --tile-width hands them to a `TileEncoder`.
    """

    args: Args
    env: JaxEnv

    @nn.compact
    def __call__(self, observation: Observation) -> jax.Array:  # -> [..., F]
        args = self.args
        num_flags = self.env.num_flags
        num_values = observation.values.shape[-1]
        embeds_tiles = args.tile_width > 0 and self.env.num_tiles > 0
        num_inputs = num_values if embeds_tiles else num_flags + num_values
        initializer = nn.initializers.lecun_normal() if num_inputs else nn.initializers.zeros  # pictures alone
        kernel = self.param("kernel", initializer, (num_inputs, args.encoder_width))
        bias = self.param("bias", nn.initializers.zeros, (args.encoder_width,))

        scale = np.ones(num_flags + num_values, np.float32)
        if args.scale_inputs and self.env.input_scale is not None:
            scale[: len(self.env.input_scale)] = self.env.input_scale
        if args.normalize_observations:  # which leaves the flags alone
            scale[num_flags:] = 1

        values = observation.values * scale[num_flags:]
        values_kernel = kernel[num_inputs - num_values :]  # any rows before these are for the flags
        x = values @ values_kernel + bias
        if embeds_tiles:
            x += TileEncoder(args, self.env)(observation, scale[:num_flags])
        elif num_flags:
            x += flags_dot(observation.bits, jnp.asarray(scale), kernel)
        for picture in observation.pictures:
            x += ConvEncoder(args)(picture)
        return x


class Gate(nn.Module):
    """GTrXL's GRU gate, in place of the residual connection x + y, where y is a sublayer's output."""

    args: Args

    @nn.compact
    def __call__(self, x: jax.Array, y: jax.Array) -> jax.Array:
        if not self.args.gating:
            return x + y
        width = self.args.width
        linear = partial(dense, self.args, use_bias=False)
        bias = self.param("bias", nn.initializers.constant(self.args.gating_bias), (width,))

        # The paper puts a ReLU on y. Its W_r, W_z and W_g are one matrix here, as are U_r and U_z.
        from_y = linear(3 * width, name="w_rzh")(nn.relu(y))
        from_x = linear(2 * width, name="u_rz")(x)
        y_r, y_z, y_h = jnp.split(from_y, 3, axis=-1)
        x_r, x_z = jnp.split(from_x, 2, axis=-1)

        reset = nn.sigmoid(y_r + x_r)
        update = nn.sigmoid(y_z + x_z - bias)
        candidate = jnp.tanh(y_h + linear(width, name="u_h")(reset * x))
        return (1 - update) * x + update * candidate


class KVCache(NamedTuple):
    """One layer's keys and values while acting: a ring buffer, with step t of the rollout in slot t mod (M + 1)."""

    keys: jax.Array  # [B, H, M + 1, K]
    values: jax.Array  # [B, H, M + 1, K]


class Block(nn.Module):
    """A GTrXL block: relative multi-head attention (Dai et al. 2019, section 3.3) and an MLP, each gated.

    Step t attends to the steps j of its own episode with 0 <= t - j <= M, by the score

        ((q_t + u_content) . k_j + (q_t + u_position) . r_{t-j}) / sqrt(K)

    Layer norm (`norm1`, `norm2`) comes before each sublayer, which is the paper's identity map reordering.
    While acting, `decode` gives the scores of one step from the KV cache. While learning, `segments` gives those of
    all steps at once. Both end in `attend`, which is the rest of the block. If you change the scores, change both:
    losses/ratio_error shows whether they agree.
    """

    args: Args

    def setup(self) -> None:
        args = self.args
        qkv_width = args.qkv_width or args.width
        self.norm1 = nn.LayerNorm()
        self.query = dense(args, qkv_width)
        self.key = dense(args, qkv_width)
        self.value = dense(args, qkv_width)
        self.position = dense(args, qkv_width, use_bias=False)
        self.u_content = self.param("u_content", nn.initializers.zeros, (qkv_width,))
        self.u_position = self.param("u_position", nn.initializers.zeros, (qkv_width,))
        self.output = dense(args, args.width)
        self.gate1 = Gate(args)
        self.norm2 = nn.LayerNorm()
        self.mlp1 = dense(args, args.width)
        self.mlp2 = dense(args, args.width)
        self.gate2 = Gate(args)

    def split_heads(self, x: jax.Array) -> jax.Array:  # [..., steps, H * K] -> [..., H, steps, K]
        head_size = x.shape[-1] // self.args.num_heads
        x = x.reshape(*x.shape[:-1], self.args.num_heads, head_size)
        return x.swapaxes(-2, -3)

    def queries(self, normed: jax.Array) -> tuple[jax.Array, jax.Array]:
        """(q + u) / sqrt(K), for content and for position."""
        query = self.query(normed)
        scale = (query.shape[-1] // self.args.num_heads) ** -0.5
        content_query = ((query + self.u_content) * scale).astype(query.dtype)
        position_query = ((query + self.u_position) * scale).astype(query.dtype)
        return self.split_heads(content_query), self.split_heads(position_query)

    def keys_values(self, normed: jax.Array) -> tuple[jax.Array, jax.Array]:
        keys = self.split_heads(self.key(normed))
        values = self.split_heads(self.value(normed))
        return keys, values

    def positions(self) -> jax.Array:  # [H, M + 1, K]
        """The relative position embeddings r for the distances t - j = 0..M."""
        width = self.args.width
        frequencies = 10_000.0 ** -(np.arange(0, width, 2) / width)
        distances = np.arange(self.args.window_mem + 1)
        angles = np.outer(distances + 1, frequencies)  # Hamon's code counts from 1
        sinusoids = np.hstack([np.sin(angles), np.cos(angles)])
        return self.split_heads(self.position(sinusoids.astype(np.float32)))

    def attend(self, x: jax.Array, scores: jax.Array, visible: jax.Array, values: jax.Array) -> jax.Array:
        """From the attention scores [..., H, queries, keys] and their mask to the block's output."""
        # A masked softmax. Dividing by the sum after the product with the values is cheaper.
        scores = jnp.where(visible, scores.astype(jnp.float32), -jnp.inf)
        largest = jax.lax.stop_gradient(scores.max(-1, keepdims=True))
        weights = jnp.exp(scores - largest)
        attended = weights.astype(values.dtype) @ values / weights.sum(-1, keepdims=True)
        attended = attended.swapaxes(-2, -3).reshape(*x.shape[:-1], -1)  # join the heads

        x = self.gate1(x, self.output(attended))
        hidden = nn.gelu(self.mlp1(self.norm2(x)))  # GELU, as in Hamon's code
        return self.gate2(x, self.mlp2(hidden))

    def prefill(self, memory: jax.Array) -> KVCache:
        """The KV cache for the block's inputs [B, M, D] on the steps -M..-1. Slot 0 is left free for step 0."""
        padded = jnp.pad(memory, ((0, 0), (1, 0), (0, 0)))
        keys, values = self.keys_values(self.norm1(padded))
        return KVCache(keys, values)

    def decode(
        self,
        x: jax.Array,  # [B, 1, D] the block's input on step t of the rollout
        kv_cache: KVCache,
        positions: jax.Array,  # [H, M + 1, K]
        t: jax.Array,
        age: jax.Array,  # [B]
    ) -> tuple[jax.Array, KVCache]:
        """One step, while acting."""
        num_slots = self.args.window_mem + 1
        normed = self.norm1(x)
        key, value = self.keys_values(normed)
        keys = jax.lax.dynamic_update_slice_in_dim(kv_cache.keys, key, t % num_slots, axis=2)
        values = jax.lax.dynamic_update_slice_in_dim(kv_cache.values, value, t % num_slots, axis=2)

        distance = (t - jnp.arange(num_slots)) % num_slots  # [M + 1] how many steps back each slot is
        content_query, position_query = self.queries(normed)
        content_scores = content_query @ keys.mT  # [B, H, 1, M + 1]
        position_scores = jnp.einsum("bhtk,hjk->bhtj", position_query, positions[:, distance])
        same_episode = distance <= age[:, None, None, None]
        output = self.attend(x, content_scores + position_scores, same_episode, values)
        return output, KVCache(keys, values)

    def segments(
        self,
        x: jax.Array,  # [B, S, G, D] the block's inputs, computed with the present weights
        stored: jax.Array,  # [B, M + T, D] its inputs on the steps -M..T-1, as they were while acting
        age: jax.Array,  # [B, S, G]
    ) -> jax.Array:  # [B, S, G, D]
        """All steps of a rollout, while learning. The rollout is cut into S segments of G steps.

        Segment-level recurrence: a segment attends to itself and to the M steps before it, which are stored and get no
        gradient. This is the mask for M = 3 and G = 4. A number is the distance t - j, and a dot is masked:

                         memory      segment
            key j       -3 -2 -1    0  1  2  3
            t = 0        3  2  1    0  .  .  .       causal: nothing later than t
            t = 1        .  3  2    1  0  .  .       a sliding window: nothing more than M steps back
            t = 2        .  .  .    .  .  0  .       an episode begins (age 0): nothing from before it
            t = 3        .  .  .    .  .  1  0
        """
        memory_length = self.args.window_mem
        segment_length = x.shape[2]
        starts = range(0, x.shape[1] * segment_length, segment_length)

        def prepend_memory(past: jax.Array, own: jax.Array) -> jax.Array:  # -> [B, S, H, M + G, K]
            windows = [past[:, :, start : start + memory_length] for start in starts]
            return jnp.concatenate([jnp.stack(windows, axis=1), own], axis=-2)

        normed = self.norm1(x)
        past = jax.lax.stop_gradient(stored[:, :-segment_length])  # the last segment is no segment's memory
        past_keys, past_values = self.keys_values(self.norm1(past))
        own_keys, own_values = self.keys_values(normed)
        keys = prepend_memory(past_keys, own_keys)
        values = prepend_memory(past_values, own_values)

        content_query, position_query = self.queries(normed)
        positions = self.positions()[:, ::-1]  # distances M..0, as they run along a row of the mask
        by_distance = jnp.einsum("bshtk,hjk->bshtj", position_query, positions)  # [B, S, H, G, M + 1]
        scores = content_query @ keys.mT + skew(by_distance)  # [B, S, H, G, M + G]

        t = jnp.arange(segment_length)[:, None]
        j = jnp.arange(-memory_length, segment_length)
        reach = jnp.minimum(age, memory_length)[:, :, None, :, None]  # [B, S, 1, G, 1]
        visible = (t - j >= 0) & (t - j <= reach)
        return self.attend(x, scores, visible, values)


def skew(band: jax.Array) -> jax.Array:  # [..., G, M + 1] -> [..., G, M + G]
    """Transformer-XL's relative shift: move row t right by t, by reading padded rows with a length one too short."""
    *batch, rows, columns = band.shape
    padded = jnp.pad(band, [(0, 0)] * (band.ndim - 1) + [(0, rows)])
    flat = padded.reshape(*batch, -1)[..., :-rows]
    return flat.reshape(*batch, rows, columns + rows - 1)


class GRU(nn.Module):
    """The baseline of --seq-model rnn (Cho et al. 2014), with the methods of `Block`. It remembers its state."""

    args: Args

    def setup(self) -> None:
        self.from_input = dense(self.args, 3 * self.args.width)
        self.from_hidden = dense(self.args, 3 * self.args.width, kernel_init=nn.initializers.orthogonal())

    def cell(self, hidden: jax.Array, from_input: jax.Array, age: jax.Array) -> jax.Array:
        hidden = jnp.where(age[..., None] == 0, 0.0, hidden)  # an episode begins with none
        x_r, x_z, x_h = jnp.split(from_input, 3, axis=-1)
        h_r, h_z, h_h = jnp.split(self.from_hidden(hidden), 3, axis=-1)
        reset = nn.sigmoid(x_r + h_r)
        update = nn.sigmoid(x_z + h_z)
        candidate = jnp.tanh(x_h + reset * h_h)
        return (1 - update) * candidate + update * hidden

    def positions(self) -> None:
        return None

    def prefill(self, memory: jax.Array) -> jax.Array:  # [B, 1, D] -> [B, D]
        """The last hidden state takes the place of the KV cache."""
        return memory[:, 0]

    def decode(self, x: jax.Array, hidden: jax.Array, positions: None, t: jax.Array, age: jax.Array) -> Any:
        hidden = self.cell(hidden, self.from_input(x[:, 0]), age)  # [B, D]
        return hidden[:, None], hidden

    def segments(self, x: jax.Array, stored: jax.Array, age: jax.Array) -> jax.Array:
        """Truncated backpropagation through time: each segment starts from the state that was stored while acting."""
        segment_length = x.shape[2]
        before_each_step = stored[:, :-1]  # [B, T, D]
        first_hidden = jax.lax.stop_gradient(before_each_step[:, ::segment_length])  # [B, S, D]

        def step(gru: GRU, hidden: jax.Array, from_input: jax.Array, age: jax.Array) -> Any:
            hidden = gru.cell(hidden, from_input, age)
            return hidden, hidden

        scan = nn.scan(step, variable_broadcast="params", split_rngs={"params": False}, in_axes=2, out_axes=2)
        _, outputs = scan(self, first_hidden, self.from_input(x), age)
        return outputs


class Head(nn.Module):
    """The MLP of the actor or of the critic."""

    args: Args
    outputs: int
    gain: float  # of the last layer's initialisation

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        width = self.args.head_width or self.args.width
        activation = nn.relu if self.args.activation == "relu" else nn.tanh
        orthogonal = nn.initializers.orthogonal
        for name in ("hidden1", "hidden2"):
            x = dense(self.args, width, kernel_init=orthogonal(2**0.5), name=name)(x)
            x = activation(x)
        return nn.Dense(self.outputs, kernel_init=orthogonal(self.gain), name="output")(x)


class DynamicsHead(nn.Module):
    """For --dynamics-coef. The action gates the hidden layer, since each action has effects of its own."""

    outputs: int

    @nn.compact
    def __call__(self, features: jax.Array, action: jax.Array) -> jax.Array:  # [..., F + D], [..., A] -> [..., outputs]
        hidden = nn.relu(nn.Dense(64, name="hidden")(features))
        gate = nn.Dense(64, use_bias=False, kernel_init=nn.initializers.normal(1.0), name="gate")(action)
        return nn.Dense(self.outputs, kernel_init=nn.initializers.zeros, name="output")(hidden * gate)


class StepOutput(NamedTuple):
    policy: Policy
    value: jax.Array  # [B]
    block_inputs: jax.Array  # [B, L, D] what this step adds to the memory
    kv_cache: list[KVCache]  # one for each layer


class Agent(nn.Module):
    """Encoder, L blocks, actor and critic.

    What it remembers are hidden states: each block's input on each step. They go by three names:

        block_inputs  [B, L, D]         those of one step
        memory        [B, L, M, D]      those of the M steps before a rollout
        stored        [B, L, M + T, D]  the memory, and then those of the rollout, kept for learning
    """

    args: Args
    env: JaxEnv

    def setup(self) -> None:
        self.encoder = Encoder(self.args, self.env)
        if self.args.frame_width:
            self.frame_norm = nn.LayerNorm()
            self.from_frame = dense(self.args, self.args.width)
        layer = GRU if self.args.seq_model == "rnn" else Block
        self.blocks: list[Any] = [layer(self.args) for _ in range(self.args.num_layers)]
        self.actor = Head(self.args, outputs=self.env.action_size, gain=0.01)
        self.critic = Head(self.args, outputs=1, gain=1.0)
        if self.env.action_bounds is not None:  # continuous actions
            initializer = nn.initializers.constant(math.log(self.args.initial_std))
            self.log_std = self.param("log_std", initializer, (self.env.action_size,))

    def embed(self, observation: Observation) -> tuple[jax.Array, jax.Array]:
        """The first block's input [..., D], and the frame embedding [..., F], which goes straight to the heads."""
        x = self.encoder(observation)
        if not self.args.frame_width:
            return x, x[..., :0]  # none
        frame = nn.relu(self.frame_norm(x))
        return self.from_frame(frame), frame

    def heads(self, x: jax.Array, action_mask: jax.Array | None = None) -> tuple[Policy, jax.Array]:
        output = self.actor(x)
        value = self.critic(x)[..., 0]
        if self.env.action_bounds is None:
            return discrete_policy(self.env, output, action_mask), value
        return Gaussian(output, jnp.broadcast_to(self.log_std, output.shape)), value

    def positions(self) -> list[jax.Array]:
        return [block.positions() for block in self.blocks]

    def prefill(self, memory: jax.Array) -> list[KVCache]:
        return [block.prefill(memory[:, layer]) for layer, block in enumerate(self.blocks)]

    def decode(
        self,
        observation: Observation,  # [B]
        kv_cache: list[KVCache],
        positions: list[jax.Array],
        t: jax.Array,
        age: jax.Array,
    ) -> StepOutput:
        """Acting: the policy and the value on step t of a rollout."""
        x, frame = self.embed(observation)
        x = x[:, None]  # [B, 1, D]
        block_inputs = []
        new_cache = []
        for layer, block in enumerate(self.blocks):
            output, layer_cache = block.decode(x, kv_cache[layer], positions[layer], t, age)
            block_inputs.append(output if isinstance(block, GRU) else x)  # a GRU stores its new hidden state
            new_cache.append(layer_cache)
            x = output
        policy, value = self.heads(jnp.hstack([frame, x[:, 0]]), observation.action_mask)
        return StepOutput(policy, value, block_inputs=jnp.concatenate(block_inputs, axis=1), kv_cache=new_cache)

    def features(
        self,
        observation: Observation,  # [B, T]
        stored: jax.Array,  # [B, L, M + T, D]
        age: jax.Array,  # [B, T]
    ) -> jax.Array:  # [B, T, F + D], or [B, T, D] without a frame embedding
        """Learning: what the heads read on a whole rollout."""
        num_envs, num_steps = age.shape
        age = age.reshape(num_envs, -1, self.args.window_grad)  # [B, S, G]
        x, frame = self.embed(observation)
        x = x.reshape(*age.shape, -1)  # [B, S, G, D]
        for layer, block in enumerate(self.blocks):
            x = block.segments(x, stored[:, layer], age)
        x = x.reshape(num_envs, num_steps, -1)
        return jnp.concatenate([frame, x], axis=-1)

    def __call__(self, observation: Observation, stored: jax.Array, age: jax.Array) -> tuple[Policy, jax.Array]:
        """The policy and the value [B, T] on a whole rollout."""
        return self.heads(self.features(observation, stored, age), observation.action_mask)


# -------------------------------------------------------------------------------------------------- normalisation
# All kinds are optional. Their statistics are kept in params["statistics"], and change only between iterations:
# `Moments.standardize` stops their gradient, so Adam leaves them alone. Exclude them if you add weight decay.

Statistics = dict[str, Any]  # of Moments


def init_statistics(args: Args, observation: Observation) -> Statistics:
    statistics: Statistics = {}
    if args.normalize_observations:
        statistics["values"] = no_moments(observation.values.shape[-1])
        statistics["pictures"] = [no_moments(picture.shape[-1]) for picture in observation.pictures]  # by channel
    if args.normalize_rewards:
        statistics["returns"] = no_moments(1)
    if args.dynamics_coef:
        statistics["changes"] = no_moments(observation.values.shape[-1])
    return statistics


def changes(observation: Observation, age: jax.Array) -> jax.Array:  # [B, T] -> [B, T - 1, numbers]
    """Whether each of the observation's numbers rises (1) or falls (-1) in a step. A reset counts as no change."""
    same_episode = age[:, 1:, None] > 0
    return same_episode * jnp.sign(jnp.diff(observation.values, axis=1))


def normalize(args: Args, params: Params, observation: Any) -> Observation:
    if not args.normalize_observations:
        return observation
    statistics = params["statistics"]
    observation = observation._replace(values=statistics["values"].standardize(observation.values))
    if observation.pictures:
        pictures = map(Moments.standardize, statistics["pictures"], observation.pictures)
        observation = observation._replace(pictures=tuple(pictures))
    return observation


def update_statistics(args: Args, statistics: Statistics, steps: "Transition") -> Statistics:
    """Add a rollout [B, T]."""
    statistics = dict(statistics)
    if args.normalize_observations:
        statistics["values"] = statistics["values"].add(steps.observation.values)
        statistics["pictures"] = list(map(Moments.add, statistics["pictures"], steps.observation.pictures))
    if args.normalize_rewards:
        no_value = jnp.zeros_like(steps.reward)
        returns = gae(steps.reward, no_value, no_value, steps.ended, args.gamma, lam=1.0)  # to the rollout's end
        statistics["returns"] = statistics["returns"].add(returns[..., None])
    if args.dynamics_coef:
        statistics["changes"] = statistics["changes"].add(changes(steps.observation, steps.age))
    return statistics


# --------------------------------------------------------------------------------------------------------- losses

Metrics = dict[str, jax.Array]


class Batch(NamedTuple):
    """A rollout as the loss needs it."""

    observation: Observation  # [B, T]
    age: jax.Array  # [B, T] time step within the episode
    stored: jax.Array  # [B, L, M + T, D] the memory before the rollout, then the blocks' inputs during it
    action: jax.Array  # [B, T]; [B, T, A] if continuous; [B, T, entries] if MultiDiscrete or MultiBinary
    log_prob: jax.Array  # [B, T] under the policy that acted
    value: jax.Array  # [B, T] under the critic at that time
    advantage: jax.Array  # [B, T]
    target: jax.Array  # [B, T] the lambda-return, which the critic learns


def gae(
    reward: jax.Array,  # [B, T] for the action taken at t
    value: jax.Array,  # [B, T] V(s_t)
    next_value: jax.Array,  # [B, T] V of the state that action led to, before any reset; 0 if terminal
    ended: jax.Array,  # [B, T] bool: terminated or truncated
    gamma: float,
    lam: float,
) -> jax.Array:  # [B, T]
    """Generalised advantage estimation: A_t = delta_t + gamma * lam * A_{t+1} (Schulman et al. 2016, eq. 16)."""
    delta = reward + gamma * next_value - value
    decay = jnp.where(ended, 0.0, gamma * lam)  # truncation cuts the sum too; its bootstrap is already in delta

    def step_back(next_advantage: jax.Array, step: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        delta_t, decay_t = step
        advantage = delta_t + decay_t * next_advantage
        return advantage, advantage

    after_the_end = jnp.zeros(len(delta))
    _, advantages = jax.lax.scan(step_back, after_the_end, (delta.T, decay.T), reverse=True)
    return advantages.T


def dynamics_loss(params: Params, agent: Agent, features: jax.Array, batch: Batch) -> jax.Array:
    """Auxiliary loss: the squared error in predicting sign(o_{t+1} - o_t), weighted by 1 / (its variance + 0.01).

    The signal is denser than the reward: Craftax rewards only the first wood, but every felled tree adds to the count.
    """
    change = changes(batch.observation, batch.age)
    variance = jax.lax.stop_gradient(params["statistics"]["changes"].variance)
    target = change / jnp.sqrt(variance + 0.01)
    head = DynamicsHead(outputs=change.shape[-1])
    action = jax.vmap(agent.env.encode_action)(batch.action)
    prediction = head.bind({"params": params["dynamics"]})(features, action)
    return jnp.square(prediction[:, :-1] - target).sum(-1).mean()


def ppo_loss(params: Params, agent: Agent, batch: Batch, ent_coef: jax.Array) -> tuple[jax.Array, Metrics]:
    """The clipped surrogate, the value loss and an entropy bonus (Schulman et al. 2017, eqs. 7 and 9).

    Here `batch.advantage` is normalised, by `minibatch_gradient`. Clipping the value is from OpenAI's Baselines.
    """
    clip = agent.args.clip_coef
    network = agent.bind({"params": params})
    observation = normalize(agent.args, params, batch.observation)
    features = network.features(observation, batch.stored, batch.age)
    policy, value = network.heads(features, observation.action_mask)

    log_ratio = policy.log_prob(batch.action) - batch.log_prob
    ratio = jnp.exp(log_ratio)
    surrogate = ratio * batch.advantage
    clipped_surrogate = ratio.clip(1 - clip, 1 + clip) * batch.advantage
    policy_loss = -jnp.minimum(surrogate, clipped_surrogate).mean()

    clipped_value = batch.value + (value - batch.value).clip(-clip, clip)
    squared_error = (value - batch.target) ** 2
    clipped_squared_error = (clipped_value - batch.target) ** 2
    value_loss = 0.5 * jnp.maximum(squared_error, clipped_squared_error).mean()

    entropy = policy.entropy().mean()
    loss = policy_loss + agent.args.vf_coef * value_loss - ent_coef * entropy
    metrics = {  # each is logged as losses/<name>
        "policy_loss": policy_loss,
        "value_loss": value_loss,
        "entropy": entropy,
        "approx_kl": (ratio - 1 - log_ratio).mean(),
        "clipfrac": (jnp.abs(ratio - 1) > clip).mean(),
        "ratio_error": jnp.abs(ratio - 1).max(),
    }
    if agent.args.dynamics_coef:
        metrics["dynamics_loss"] = dynamics_loss(params, agent, features, batch)
        loss += agent.args.dynamics_coef * metrics["dynamics_loss"]
    return loss, metrics


# -------------------------------------------------------------------------------------------------------- rollout

Forward = Callable[[EnvState, list[KVCache], jax.Array], StepOutput]
Choose = Callable[[Policy, jax.Array], jax.Array]  # one environment's policy and random key -> its action
Tick = Callable[[float], None]  # moves the progress bar to a share of the iteration; Ctrl-C takes effect there


class Carry(NamedTuple):
    """What passes from one step of a rollout to the next."""

    env_state: EnvState
    kv_cache: list[KVCache]


class Transition(NamedTuple):
    observation: Observation  # [B]
    age: jax.Array  # [B] time step within the episode
    block_inputs: jax.Array  # [B, L, D] for the memory
    action: jax.Array  # [B], or [B, ...] if it has several entries
    log_prob: jax.Array  # [B]
    value: jax.Array  # [B]
    reward: jax.Array  # [B]
    ended: jax.Array  # [B] terminated or truncated
    final_value: jax.Array  # V of the episode's last observation if truncated, else 0
    report: Report  # for the log: the return and length of the episodes that ended


def sample(policy: Policy, key: jax.Array) -> jax.Array:
    return policy.sample(key)


def make_forward(agent: Agent, params: Params) -> Forward:
    """The network while acting. The position embeddings are the same on every step, so they are computed once."""
    positions = agent.bind({"params": params}).positions()

    def forward(env_state: EnvState, kv_cache: list[KVCache], t: jax.Array) -> StepOutput:
        network = agent.bind({"params": params})
        observation = normalize(agent.args, params, env_state.inputs())
        return network.decode(observation, kv_cache, positions, t, env_state.episodes.age)

    return forward


def rollout_step(
    agent: Agent, forward: Forward, choose: Choose, carry: Carry, t: jax.Array
) -> tuple[Carry, Transition]:
    """Step t of a rollout, in training and in evaluation."""
    args = agent.args
    env = agent.env
    env_state, kv_cache = carry

    # Reset the environments whose episodes ended. The cache needs no reset: an age of 0 masks all of it.
    env_state = env_state._replace(episodes=reset_ended(env, env_state.episodes, args.reset_batch))

    policy, value, block_inputs, kv_cache = forward(env_state, kv_cache, t)
    action = jax.vmap(choose)(policy, action_keys(env_state.episodes))
    episodes, step = step_envs(env, env_state.episodes, action)
    next_env_state = EnvState(episodes, previous=encode_previous(args, env, action, step.reward))
    final_value = value_if_truncated(forward, step, next_env_state, kv_cache, t + 1)

    return Carry(next_env_state, kv_cache), Transition(
        observation=env_state.inputs(),
        age=env_state.episodes.age,
        block_inputs=block_inputs,
        action=action,
        log_prob=policy.log_prob(action),
        value=value,
        reward=step.reward,
        ended=episodes.ended,
        final_value=final_value,
        report=Report.of(env, episodes, step),
    )


def value_if_truncated(
    forward: Forward, step: Step, env_state: EnvState, kv_cache: list[KVCache], t: jax.Array
) -> jax.Array:
    """A truncated episode bootstraps from its last observation, with its own memory. The others get 0."""
    truncated = step.truncated & ~step.terminated

    def extra_forward_pass() -> jax.Array:
        value = forward(env_state, kv_cache, t).value
        return jnp.where(truncated, value, 0.0)

    return jax.lax.cond(truncated.any(), extra_forward_pass, lambda: jnp.zeros(len(truncated)))


@data_parallel(inputs=(REPLICATED, SHARDED, SHARDED), outputs=SHARDED)
def start_rollout(agent: Agent, params: Params, env_state: EnvState, memory: jax.Array) -> Carry:
    """Keys and values depend on the weights, so the KV cache is prefilled from the memory after every update."""
    network = agent.bind({"params": params})
    return Carry(env_state, kv_cache=network.prefill(memory))


def chunk_length(args: Args) -> int:
    """Steps per `rollout_chunk`, unrelated to --chunk-steps. A CPU takes few, so Python can show progress and stop."""
    if jax.default_backend() == "cpu":
        return largest_divisor(args.num_steps, limit=8192 // args.num_envs)
    return args.num_steps


@data_parallel(inputs=(REPLICATED, SHARDED, REPLICATED), outputs=SHARDED, donate=1)
def rollout_chunk(agent: Agent, params: Params, carry: Carry, start: int) -> tuple[Carry, Transition]:
    step = partial(rollout_step, agent, make_forward(agent, params), sample)
    times = start + jnp.arange(chunk_length(agent.args))
    carry, transitions = jax.lax.scan(step, carry, times)
    return carry, jax.tree.map(lambda x: x.swapaxes(0, 1), transitions)  # [B, steps, ...]


@data_parallel(inputs=(REPLICATED, SHARDED), outputs=SHARDED, donate=1)
def end_rollout(agent: Agent, params: Params, carry: Carry) -> tuple[Carry, jax.Array]:
    """The value of the observation after the last step. The cache is returned so that XLA need not copy it."""
    forward = make_forward(agent, params)
    output = forward(carry.env_state, carry.kv_cache, jnp.int32(agent.args.num_steps))
    return Carry(carry.env_state, output.kv_cache), output.value


class Rollout(NamedTuple):
    chunks: list[Transition]  # each [B, steps, ...]
    last_value: jax.Array  # [B]


def collect_rollout(
    agent: Agent, params: Params, env_state: EnvState, memory: jax.Array, tick: Tick
) -> tuple[EnvState, Rollout]:
    """Play T steps in every environment."""
    args = agent.args
    carry = start_rollout(agent, params, env_state, memory)
    chunks = []
    for start in range(0, args.num_steps, chunk_length(args)):
        carry, transitions = rollout_chunk(agent, params, carry, start)
        chunks.append(agent.env.wait(transitions))  # which raises any error of a Gymnasium environment
        played = (start + chunk_length(args)) / args.num_steps
        tick(played / (1 + args.update_epochs))  # on the bar, the rollout counts as one epoch
    carry, last_value = end_rollout(agent, params, carry)
    return carry.env_state, Rollout(chunks, last_value)


class RolloutSummary(NamedTuple):
    """Over all devices."""

    statistics: Statistics  # for normalisation, with this rollout added
    report: Report  # of the episodes that ended
    diagnostics: Metrics  # each is logged as losses/<name>

    def metrics(self) -> dict[str, float]:
        losses = {f"losses/{name}": float(value) for name, value in self.diagnostics.items()}
        return self.report.means() | losses


@data_parallel(inputs=(REPLICATED, SHARDED, SHARDED), outputs=(SHARDED, SHARDED, REPLICATED))
def make_batch(
    agent: Agent,
    params: Params,
    memory: jax.Array,  # before the first step
    rollout: Rollout,
) -> tuple[Batch, jax.Array, RolloutSummary]:
    """Returns the batch, the memory for the next rollout, and a summary."""
    args = agent.args
    steps = jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=1), *rollout.chunks)  # [B, T, ...]
    statistics = update_statistics(args, params.get("statistics", {}), steps)
    reward = steps.reward
    if args.normalize_rewards:
        reward /= statistics["returns"].root_mean_square()

    next_value = jnp.hstack([steps.value[:, 1:], rollout.last_value[:, None]])
    next_value = jnp.where(steps.ended, steps.final_value, next_value)
    advantage = gae(reward, steps.value, next_value, steps.ended, args.gamma, args.gae_lambda)

    batch = Batch(
        observation=steps.observation,
        age=steps.age,
        stored=jnp.concatenate([memory, steps.block_inputs.swapaxes(1, 2)], axis=2),
        action=steps.action,
        log_prob=steps.log_prob,
        value=steps.value,
        advantage=advantage,
        target=advantage + steps.value,
    )
    next_memory = batch.stored[:, :, args.num_steps :]  # the last M steps

    report = jax.tree.map(lambda x: x.sum((0, 1)), steps.report)
    _, advantage_variance = mean_and_variance(batch.advantage)
    _, target_variance = mean_and_variance(batch.target)
    diagnostics = {"explained_variance": 1 - advantage_variance / (target_variance + 1e-8)}
    return batch, next_memory, RolloutSummary(statistics, jax.lax.psum(report, AXIS), diagnostics)


# --------------------------------------------------------------------------------------------------------- update


class TrainState(NamedTuple):
    params: Params
    optimizer: optax.OptState


def make_optimizer(args: Args) -> optax.GradientTransformation:
    """Gradient clipping and Adam's direction. `gradient_step` applies the learning rate."""
    return optax.chain(
        optax.clip_by_global_norm(args.max_grad_norm),
        optax.scale_by_adam(args.adam_beta1, args.adam_beta2, args.adam_eps),
    )


def schedules(args: Args, update: int) -> tuple[float, float]:
    """The learning rate and the entropy weight in iteration number `update`."""

    def anneal(first: float, last: float) -> float:
        return first + (last - first) * update / args.num_updates

    learning_rate = args.learning_rate
    if args.anneal_lr:
        learning_rate = anneal(args.learning_rate, args.final_learning_rate)
    ent_coef = args.ent_coef
    if args.final_ent_coef is not None:
        ent_coef = anneal(args.ent_coef, args.final_ent_coef)
    return learning_rate, ent_coef


def rng_key(seed: Any, name: str) -> jax.Array:
    """An independent key for each use of the seed. So the episodes of `eval` are held out from training."""
    uses = ("weights", "training", "shuffle", "evaluation", "dynamics")
    return jax.random.fold_in(jax.random.PRNGKey(seed), uses.index(name))


@partial(jax.jit, static_argnums=0)
def minibatch_indices(args: Args, seed: Any, iteration: int, epoch: int) -> jax.Array:
    """The environments of each minibatch of an epoch: [num_minibatches, minibatch_envs].

    Each group of `num_minibatches` neighbouring environments gives one, at random, to each minibatch. So no data
    moves between devices, and the minibatches are the same for any number of devices.
    """
    key = jax.random.fold_in(rng_key(seed, "shuffle"), iteration)
    key = jax.random.fold_in(key, epoch)
    groups = jnp.arange(args.num_envs).reshape(args.minibatch_envs, args.num_minibatches)
    return jax.random.permutation(key, groups, axis=1, independent=True).T


def micro_batch_steps(args: Args) -> int:
    return args.chunk_steps or (512 if jax.default_backend() == "cpu" else 16_384)


def minibatch_gradient(
    agent: Agent,
    params: Params,
    batch: Batch,
    envs: jax.Array,  # this device's rows of the batch that are in the minibatch
    ent_coef: Any,
) -> tuple[Params, Metrics]:
    """The gradient of the loss on one minibatch, averaged over the devices."""
    args = agent.args
    mean, variance = mean_and_variance(batch.advantage[envs])

    def micro_batch_gradient(rows: jax.Array) -> tuple[Params, Metrics]:
        micro_batch = jax.tree.map(lambda x: x[rows], batch)
        normalised_advantage = (micro_batch.advantage - mean) / (jnp.sqrt(variance) + args.advantage_eps)
        micro_batch = micro_batch._replace(advantage=normalised_advantage)
        return jax.grad(ppo_loss, has_aux=True)(params, agent, micro_batch, ent_coef)

    # Gradient accumulation bounds the memory of the backward pass, and changes nothing else.
    envs_at_once = largest_divisor(len(envs), limit=micro_batch_steps(args) // args.num_steps)
    gradient, metrics = jax_tools.accumulate_gradients(micro_batch_gradient, envs.reshape(-1, envs_at_once), params)

    gradient, means = jax.lax.pmean((gradient, jax.tree.map(jnp.mean, metrics)), AXIS)
    means["ratio_error"] = jax.lax.pmax(metrics["ratio_error"].max(), AXIS)
    return gradient, means


def gradient_step(
    agent: Agent,
    train_state: TrainState,
    batch: Batch,
    indices: Any,  # [minibatch_envs] the minibatch's environments, on all devices
    learning_rate: float,
    ent_coef: float,
) -> tuple[TrainState, Metrics]:
    params, optimizer_state = train_state
    envs_per_device = len(batch.action)
    local_rows = jax_tools.local_share(indices) % envs_per_device  # from an environment's number to its row here
    gradient, metrics = minibatch_gradient(agent, params, batch, local_rows, ent_coef)
    direction, optimizer_state = make_optimizer(agent.args).update(gradient, optimizer_state)
    params = jax.tree.map(lambda weight, step: weight - learning_rate * step, params, direction)
    metrics["grad_norm"] = optax.tree.norm(gradient)
    return TrainState(params, optimizer_state), metrics


@data_parallel(inputs=(REPLICATED, SHARDED, REPLICATED, REPLICATED, REPLICATED), outputs=REPLICATED, donate=0)
def update_chunk(
    agent: Agent, train_state: TrainState, batch: Batch, minibatches: Any, learning_rate: float, ent_coef: float
) -> tuple[TrainState, Metrics]:
    """One gradient step per row of `minibatches`. Small minibatches share a call, whose dispatch costs milliseconds."""

    def step(train_state: TrainState, indices: jax.Array) -> tuple[TrainState, Metrics]:
        return gradient_step(agent, train_state, batch, indices, learning_rate, ent_coef)

    return jax.lax.scan(step, train_state, minibatches)


def ppo_update(
    agent: Agent, train_state: TrainState, batch: Batch, iteration: int, tick: Tick
) -> tuple[TrainState, dict[str, float]]:
    """Several epochs of minibatch gradient steps on one rollout."""
    args = agent.args
    learning_rate, ent_coef = schedules(args, iteration)
    train_state = jax_tools.copy(train_state)  # `update_chunk` overwrites it, and Ctrl-C saves the old one
    per_chunk = largest_divisor(args.num_minibatches, limit=2048 // (args.minibatch_envs * args.num_steps))
    history: list[dict[str, Any]] = []  # the metrics of each gradient step
    for epoch in range(args.update_epochs):
        minibatches = minibatch_indices(args, np.uint32(args.seed), iteration, epoch)
        for chunk in np.asarray(minibatches).reshape(-1, per_chunk, args.minibatch_envs):
            train_state, losses = update_chunk(agent, train_state, batch, chunk, learning_rate, ent_coef)
            history += jax_tools.unstack(losses)
            tick((1 + len(history) / args.num_minibatches) / (1 + args.update_epochs))
        epoch_kl = np.mean([losses["approx_kl"] for losses in history[-args.num_minibatches :]])
        if args.target_kl is not None and epoch_kl > args.target_kl:
            break
    return train_state, update_metrics(history, learning_rate, ent_coef)


def update_metrics(history: list[Metrics], learning_rate: float, ent_coef: float) -> dict[str, float]:
    """An update's row of the log, from the metrics of its gradient steps."""
    metrics = {}
    for name in history[0]:
        metrics[f"losses/{name}"] = float(np.mean([losses[name] for losses in history]))
    # The first minibatch meets the weights that acted: more than rounding means that `decode` and `segments` disagree.
    metrics["losses/ratio_error"] = float(history[0]["ratio_error"])
    metrics["charts/learning_rate"] = learning_rate
    metrics["charts/ent_coef"] = ent_coef
    metrics["charts/gradient_steps"] = len(history)
    return metrics


# ------------------------------------------------------------------------------------------------------- training


class RunnerState(NamedTuple):
    """All that resuming needs. Random keys follow from the seed and from counters, so none is kept."""

    train_state: TrainState  # replicated on every device
    env_state: EnvState  # sharded by environment
    memory: jax.Array  # [B, L, M, D], sharded by environment


STATE_NAMES = ("learner", "actors", "memory")  # in checkpoints
PARAMS_PREFIX = "learner/params/"


def empty_memory(args: Args, num_envs: int) -> jax.Array:
    return jnp.zeros((num_envs, args.num_layers, args.memory_length, args.width))


def init_runner_state(agent: Agent, seed: Any) -> RunnerState:
    args = agent.args
    env_state = init_env_state(args, agent.env, rng_key(seed, "training"), args.num_envs)

    # Flax takes the shapes of the weights from an example: one segment of one environment.
    age = jnp.zeros((1, args.window_grad), int)
    first_env = jnp.zeros_like(age)  # as an index, it repeats environment 0 into [1, G]
    observation = jax.tree.map(lambda x: x[first_env], env_state.inputs())
    stored = jnp.zeros((1, args.num_layers, args.memory_length + args.window_grad, args.width))
    params = agent.init(rng_key(seed, "weights"), observation, stored, age)["params"]
    if statistics := init_statistics(args, observation):
        params["statistics"] = statistics
    if args.dynamics_coef:
        head = DynamicsHead(outputs=observation.values.shape[-1])
        example = jnp.zeros(args.frame_width + args.width), jnp.zeros(agent.env.action_size)
        params["dynamics"] = head.init(rng_key(seed, "dynamics"), *example)["params"]

    return RunnerState(
        train_state=TrainState(params, optimizer=make_optimizer(args).init(params)),
        env_state=env_state,
        memory=empty_memory(args, args.num_envs),
    )


def state_to_tensors(state: RunnerState) -> Tensors:
    return jax_tools.to_tensors(dict(zip(STATE_NAMES, state, strict=True)))


def state_from_tensors(shapes: RunnerState, tensors: Tensors) -> RunnerState:
    parts: dict[str, Any] = jax_tools.from_tensors(dict(zip(STATE_NAMES, shapes, strict=True)), tensors)
    return RunnerState(*(parts[name] for name in STATE_NAMES))


def train_iteration(
    agent: Agent, state: RunnerState, iteration: int, tick: Tick = lambda share: None
) -> tuple[RunnerState, dict[str, float]]:
    train_state, env_state, memory = state
    env_state, rollout = collect_rollout(agent, train_state.params, env_state, memory, tick)
    batch, memory, summary = make_batch(agent, train_state.params, memory, rollout)
    del rollout  # free its memory for the update

    train_state, metrics = ppo_update(agent, train_state, batch, iteration, tick)
    if summary.statistics:  # only now, since the update must see the observations as the rollout did
        train_state.params["statistics"] = summary.statistics
    metrics |= summary.metrics() | info_means(agent.env.pop_last_infos())
    return RunnerState(train_state, env_state, memory), metrics


def train(args: Args) -> dict[str, Any]:
    """Train, or resume, and return the run's summary."""
    mesh = jax_tools.make_mesh(args)
    env = build_env(args)
    note_idle_flags(flag_needs_of(env, args.env_id, args.env_kwargs))
    agent = Agent(args, env)
    init = jax.jit(partial(init_runner_state, agent))
    seed = np.uint32(args.seed)
    shapes = init.eval_shape(seed)
    require_memory(args, shapes, mesh, micro_batch_steps(args))
    weights = starting_weights(args, args.load_model)  # None if the run resumes from its own checkpoint
    loaded_params = weights and jax_tools.from_tensors(shapes.train_state.params, weights, PARAMS_PREFIX)

    run = open_run(
        args,
        args.num_updates,
        args.steps_per_update,
        to_tensors=state_to_tensors,
        policy_prefix=PARAMS_PREFIX,
        leader=args.process_id == 0,
        gather=jax_tools.gather_numbers,
        spaces=spaces_of(env, args.scale_inputs).to_json(),
    )
    with closing(env), run:
        run.say(
            f"{args.env_id}: {args.num_updates:,} updates of {args.steps_per_update:,} steps on {mesh.size} "
            f"{jax.default_backend()} device(s)."
        )
        if jax.default_backend() == "cpu" and args.total_timesteps >= 10**8:
            run.say("This budget wants a GPU; --preset cpu is made for a CPU.")
        run.say("Compiling (a minute or two for Craftax the first time)...")
        state = state_from_tensors(shapes, run.saved) if run.saved else init(seed)
        if loaded_params:
            state = state._replace(train_state=state.train_state._replace(params=loaded_params))
        episodes = env.start(state.env_state.episodes, mesh)  # on --resume, Gymnasium's episodes are played again
        state = state._replace(env_state=state.env_state._replace(episodes=episodes))
        state = jax_tools.put_on_mesh(state, mesh, [REPLICATED, SHARDED, SHARDED])
        program_bytes = jax_tools.compile_ahead(train_iteration, agent, state, 0)
        bytes_needed = require_planned_memory(program_bytes, state, mesh, micro_batch_steps(args))
        run.say(f"Training needs about {bytes_needed / 2**30:.1f} GiB of memory.")
        env.finish_compiling()

        for iteration in run.iterations(state):
            state, metrics = train_iteration(agent, state, iteration, run.tick)
            run.record(state, metrics)
    return run.summary


# ----------------------------------------------------------------------------------------------------- evaluation

_EVAL_ENVS = 32
_EVAL_CHUNK_LENGTH = 32


def load_agent(args: EvalArgs) -> tuple[Agent, Params]:
    """The checkpoint's network, on its own environment or on the one that the eval flags name."""
    checkpoint = load_checkpoint(Path(args.checkpoint), Args.method)
    overrides = env_changes(checkpoint.settings, args)
    overrides["prefer_numba"] = False  # scores come from Craftax's own code
    settings = Args.from_settings(checkpoint.settings, **overrides, num_workers=args.num_workers)
    agent = Agent(settings, build_env(settings))

    shapes = jax.eval_shape(partial(init_runner_state, agent), 0).train_state.params
    if args.policy == "random":  # which ignores the network, so it can play any environment
        return agent, jax.tree.map(jnp.zeros_like, shapes)
    return agent, jax.device_put(jax_tools.from_tensors(shapes, checkpoint.tensors, PARAMS_PREFIX))


def play(agent: Agent, params: Params, choose: Choose, env_state: EnvState) -> Iterator[StepRecord]:
    """An endless rollout on one device, chunk by chunk."""

    @jax.jit
    def prefill(params: Params) -> list[KVCache]:
        return agent.bind({"params": params}).prefill(empty_memory(agent.args, len(env_state.previous)))

    @partial(jax.jit, donate_argnums=1)
    def play_chunk(params: Params, carry: Carry, first_step: int) -> tuple[Carry, StepRecord]:
        forward = make_forward(agent, params)

        def step(carry: Carry, t: jax.Array) -> tuple[Carry, StepRecord]:
            carry, transition = rollout_step(agent, forward, choose, carry, t)
            must_be_finite = (transition.observation, transition.log_prob, transition.reward)
            return carry, record_step(agent.env, carry.env_state.episodes, transition.report, must_be_finite)

        return jax.lax.scan(step, carry, first_step + jnp.arange(_EVAL_CHUNK_LENGTH))

    carry = Carry(env_state, prefill(params))
    for first_step in itertools.count(0, _EVAL_CHUNK_LENGTH):
        carry, records = play_chunk(params, carry, first_step)
        yield records


def evaluate(args: EvalArgs) -> dict[str, Any]:
    """The mean return on held-out episodes."""
    if args.video is not None:
        check_output_path(Path(args.video), "--video", ".gif", args=args)
    jax_tools.start_jax(args.device)
    agent, params = load_agent(args)
    env = agent.env
    note_idle_flags(flag_needs_of(env, agent.args.env_id, agent.args.env_kwargs))

    def choose(policy: Policy, key: jax.Array) -> jax.Array:
        if args.policy == "greedy":
            return policy.mode()
        if args.policy == "random" and not env.has_action_mask:
            return env.random_action(key)
        return policy.sample(key)  # for --policy random the weights are 0, so this is uniform over allowed actions

    key = rng_key(np.uint32(args.seed), "evaluation")
    num_envs = min(args.episodes, _EVAL_ENVS)
    env_state = jax.jit(partial(init_env_state, agent.args, env, num_envs=num_envs))(key)
    with closing(env):
        env_state = env_state._replace(episodes=env.start(env_state.episodes, record=args.video is not None))
        chunks = play(agent, params, choose, env_state)
        score = score_episodes(env, chunks, args.episodes, args.max_episode_steps, args.video)
    return {"env_id": agent.args.env_id, "policy": args.policy, **score}


def make_trained_policy(checkpoint: Checkpoint, deterministic: bool) -> TrainedPolicy:
    """The agent for a program's own loop, as `plainrl.load_policy` returns it."""
    args = Args.from_settings(checkpoint.settings)
    spaces = Spaces.saved_in(checkpoint) or spaces_of(build_env(args), args.scale_inputs)
    env = stand_in_env(spaces)
    agent = Agent(args, env)
    shapes = jax.eval_shape(partial(init_runner_state, agent), 0).train_state.params
    params = jax.device_put(jax_tools.from_tensors(shapes, checkpoint.tensors, PARAMS_PREFIX))

    @jax.jit
    def step(params: Params, kv_cache: Any, t: int, episodes: Episodes, action: Any, reward: Any, keys: Any) -> Any:
        env_state = EnvState(episodes, previous=encode_previous(args, env, action, reward))
        output = make_forward(agent, params)(env_state, kv_cache, jnp.int32(t))
        action = output.policy.mode() if deterministic else jax.vmap(sample)(output.policy, keys)
        is_finite = jnp.isfinite(output.value).all()
        action = jnp.where(is_finite, action, jnp.nan)  # argmax would hide a NaN; `TrainedPolicy` reports this one
        return action, output.kv_cache

    def begin(num_envs: int) -> Act:
        kv_cache = agent.bind({"params": params}).prefill(empty_memory(args, num_envs))
        times = itertools.count()

        def act(inputs: Inputs) -> np.ndarray:
            nonlocal kv_cache
            episodes = Episodes.seen(to_observation(spaces, env, inputs), age=inputs.time)
            keys = np.array([rng.integers(2**32, size=2, dtype=np.uint32) for rng in inputs.rngs])
            action, kv_cache = step(
                params, kv_cache, next(times), episodes, inputs.previous_action, inputs.reward, keys
            )
            return np.asarray(action)

        return act

    return TrainedPolicy(spaces, begin, needs_reward=args.previous_action_reward)


def main() -> None:
    run_command(Args, train, EvalArgs, evaluate)


if __name__ == "__main__":
    main()
