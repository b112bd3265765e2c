"""PPO with a gated Transformer-XL memory (GTrXL; Parisotto et al. 2020, arXiv:1910.06764), on Craftax.

    python ppo_trxl_jax.py --num-envs 1024                         the published settings, which want a GPU
    python ppo_trxl_jax.py --preset cpu                            Craftax on a laptop, with our additions
    python ppo_trxl_jax.py --preset memory                         a task that only an agent with memory can solve
    python ppo_trxl_jax.py --preset gym --env-id LunarLander-v3    any Gymnasium environment
    python ppo_trxl_jax.py eval --video play.gif                   score and watch the bundled policy
    plainrl new ppo_trxl_jax my_idea.py                            start new work from a copy (docs/modifying.md)

Method and settings are those of Gautier Hamon's transformerXL_PPO_JAX; docs/ppo_trxl.md lists the differences.
`extras` has this script's plumbing, and our additions, which are off by default: other encoders, normalisation, a GRU,
a skip connection, an auxiliary loss. Their flags, and those of environments and devices, are in `extras.Args`.

Each device plays its share of the environments, so their data is SHARDED, while the weights are REPLICATED.
`@data_parallel` compiles a function, with a static first argument, and lets each device run it on its share.

Shapes: B environments (on this device), T steps of a rollout, M steps of memory, G steps of a segment, S segments,
D model width, H attention heads of size K, A actions.
"""

from common import cli

cli.prepare(__name__)

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from common import jax_tools
from common.checkpoint import BUNDLED_POLICIES
from common.flags import Count, Fraction, Inherited, NetworkFlags, NonNegative, Positive, RunArgs, Seed, Size, Whole
from common.jax_tools import REPLICATED, SHARDED, Sharded, data_parallel
from common.provenance import check_code
from common.run import OnIteration
from envs.jax_env import Episodes, JaxEnv, Report, Step, action_keys, reset_ended, step_envs, unstarted
from envs.packed import Observation
from extras import ppo_trxl as extras

PRESETS: dict[str, dict[str, Any]] = {
    "paper": {},
    "cpu": dict(
        total_timesteps=1_000_000, num_envs=32, num_steps=32, checkpoint_every=100, num_devices=1,
        window_mem=16, window_grad=32, width=64, num_heads=2, num_layers=1, head_width=96,
        update_epochs=3, num_minibatches=2, learning_rate=1.5e-3, max_grad_norm=2.0,
        gamma=0.925, gae_lambda=0.625, vf_coef=8.0, ent_coef=0.025, final_ent_coef=0.01,
        tile_width=6, frame_width=128, dynamics_coef=0.05, normalize_observations=True,  # our additions
    ),
    "memory": dict(
        env_id="MemoryChain", chain_length=30,
        total_timesteps=122_880, num_envs=64, num_steps=64, checkpoint_every=10,
        window_mem=32, window_grad=32, width=64, num_heads=4,
        update_epochs=2, num_minibatches=4, learning_rate=1e-3,
        gamma=0.99, ent_coef=0.01,
    ),
    "gym": dict(
        env_id="CartPole-v1", normalize_observations=True, normalize_rewards=True,
        total_timesteps=1_000_000, num_envs=16, num_steps=64, checkpoint_every=50, num_devices=1,
        window_mem=16, window_grad=16, width=64, num_heads=2, num_layers=1, activation="tanh", initial_std=0.5,
        update_epochs=5, num_minibatches=4, learning_rate=5e-3, adam_eps=5e-3,
        gamma=0.99, gae_lambda=0.97, vf_coef=2.0, ent_coef=0.003, advantage_eps=0.05,
    ),
    "smoke": dict(
        env_id="MemoryChain",
        total_timesteps=512, num_envs=8, num_steps=16, checkpoint_every=1,
        window_mem=8, window_grad=8, width=16, num_heads=2,
        update_epochs=2, num_minibatches=2, learning_rate=1e-3,
        gamma=0.99,
    ),
}  # fmt: skip

MAY_CHANGE_ON_RESUME = ["total_timesteps", "time_limit", "num_devices", "chunk_steps", "reset_batch", "prefer_numba"]


@dataclass(frozen=True, kw_only=True)
class NetworkArgs(NetworkFlags):
    """The flags that shape the weights, and that --load-model takes from its checkpoint. Add a new layer's here.

    A field and the string below it make a flag. Types such as `Size` are plain numbers with a check of their range.
    """

    seq_model: Literal["transformer", "rnn"] = "transformer"
    """sequence model: the gated Transformer-XL, or a GRU as a baseline"""
    width: Size = 256
    """model width: the size of the vector that passes from layer to layer; even"""
    qkv_width: Size | None = None
    """size of queries, keys and values over all heads; by default --width"""
    num_heads: Size = 8
    """number of attention heads"""
    num_layers: Size = 2
    """number of blocks; attention reaches back num_layers x window_mem steps"""
    gating: bool = True
    """use GRU gates in place of residual connections"""
    gating_bias: float = 2.0
    """initial bias of the gates; the higher, the closer a new block is to the identity"""
    head_width: Size | None = None
    """size of the actor's and critic's two hidden layers; by default --width"""
    activation: Literal["relu", "tanh"] = "relu"
    """activation function of the actor and the critic"""
    initial_std: Positive = 1.0
    """initial standard deviation of the Gaussian policy, for continuous actions"""


@cli.with_presets("ppo_trxl", PRESETS, may_change=MAY_CHANGE_ON_RESUME)
@dataclass(frozen=True, kw_only=True)
class Args(extras.Args, NetworkArgs, RunArgs):
    """Train PPO with a gated Transformer-XL. `--preset gym` suits your own environment; `eval` scores a policy."""

    env_id: Inherited[str] = "Craftax-Symbolic-v1"  # --load-model takes an `Inherited` flag too, unless it is given
    """environment: a Craftax or Gymnasium id, MemoryChain, gymnax:Id, module:Id-v0 or module:factory"""
    total_timesteps: Count = 1_000_000_000
    """budget in environment steps, rounded down to whole iterations"""
    num_envs: Count = 1024
    """number of parallel environments over all devices; a multiple of --num-minibatches"""
    num_steps: Count = 128
    """steps of each environment per rollout; a multiple of --window-grad"""
    window_mem: Inherited[Whole] = 128
    """memory length: the earlier steps that each layer attends to; 0 is the control without memory"""
    window_grad: Size = 64
    """segment length: the steps within which gradients flow back through time"""
    bfloat16: bool = False
    """multiply matrices in bfloat16, which is meant for a GPU or TPU; weights, softmax and losses stay in float32"""

    # The loss
    gamma: Fraction = 0.999
    """discount factor per step"""
    gae_lambda: Fraction = 0.8
    """lambda of generalised advantage estimation: 0 trusts the critic after one step, 1 uses whole returns"""
    advantage_eps: Positive = 1e-8
    """epsilon in advantage normalisation; a large one keeps the critic's noise small once a task is solved"""
    clip_coef: Positive = 0.2
    """clipping range of the probability ratio, and of the change in value"""
    vf_coef: NonNegative = 0.5
    """weight of the value loss"""
    ent_coef: NonNegative = 0.002
    """weight of the entropy bonus"""
    final_ent_coef: NonNegative | None = None
    """anneal the entropy weight linearly to this over the budget; by default it stays constant"""

    # The update
    update_epochs: Count = 4
    """epochs over each rollout"""
    num_minibatches: Count = 8
    """minibatches, and so gradient steps, per epoch"""
    learning_rate: NonNegative = 2e-4
    """learning rate of the Adam optimiser in the first iteration"""
    anneal_lr: bool = True
    """anneal the learning rate linearly to --final-learning-rate over the budget"""
    final_learning_rate: NonNegative = 0.0
    """learning rate at the end of annealing"""
    adam_beta1: Fraction = 0.9
    """decay of Adam's first moment"""
    adam_beta2: Fraction = 0.999
    """decay of Adam's second moment"""
    adam_eps: Positive = 1e-5
    """epsilon in Adam's denominator"""
    max_grad_norm: Positive = 1.0
    """clip the gradient to this global norm"""
    target_kl: NonNegative | None = None
    """skip an iteration's remaining epochs once an epoch's mean KL divergence exceeds this"""

    @property
    def steps_per_iteration(self) -> int:
        return self.num_envs * self.num_steps

    @property
    def num_iterations(self) -> int:
        """Each makes one rollout and one PPO update."""
        return self.total_timesteps // self.steps_per_iteration

    @property
    def minibatch_envs(self) -> int:
        """A minibatch holds the whole rollouts of this many environments."""
        return self.num_envs // self.num_minibatches


@dataclass(frozen=True, kw_only=True)
class EvalArgs(extras.EvalArgs):
    """Play held-out episodes to their end, and print the mean return as JSON."""

    checkpoint: Path = BUNDLED_POLICIES / "ppo_trxl_tiles.safetensors"
    """checkpoint to evaluate, or a run folder for its last weights"""
    policy: Literal["trained", "greedy", "random"] = "trained"
    """policy to evaluate: trained samples as in training, greedy takes the likeliest action, random is uniform"""
    episodes: Count = 200
    """number of episodes to play"""
    seed: Seed = 0
    """seed of the episodes, which are the same for every policy"""
    video: Path | None = None
    """record the first episode, up to 1,000 steps of it, in this GIF"""


# ---------------------------------------------------------------------------------------------------- environment


def make_env(args: Args) -> JaxEnv:
    """A Gymnasium environment gets the same interface as a JAX one: the compiled rollout calls back into Python."""
    env = extras.make_env(args)
    return extras.PreviousActionAndReward.around(env) if args.previous_action_reward else env


# ---------------------------------------------------------------------------------------------------------- model

# These are all trees of arrays. Only the sequence model looks inside the last three.
Params = Any  # the weights, and any running statistics of `extras`, which get no gradient
Record = Any  # [B, ...] what is remembered of one step
Memory = Any  # [B, M, ...] the records of the last steps, which pass from one rollout to the next
Cache = Any  # what passes from one step to the next. It may depend on the weights, so each rollout makes it anew


def dense(args: Args, features: int, **options: Any) -> nn.Dense:
    dtype = jnp.bfloat16 if args.bfloat16 else jnp.float32
    return nn.Dense(features, dtype=dtype, **options)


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

        # The paper puts a ReLU on y. Its W_r, W_z and W_g (for the candidate h) are one matrix, as are U_r and U_z.
        from_y = linear(3 * width, name="w_rzh")(nn.relu(y))
        from_x = linear(2 * width, name="u_rz")(x)
        y_r, y_z, y_h = jnp.split(from_y, 3, axis=-1)
        x_r, x_z = jnp.split(from_x, 2, axis=-1)

        reset = nn.sigmoid(y_r + x_r)
        update = nn.sigmoid(y_z + x_z - bias)
        candidate = jnp.tanh(y_h + linear(width, name="u_h")(reset * x))
        return (1 - update) * x + update * candidate


class KVCache(NamedTuple):
    """What a block keeps while acting. Each step overwrites the oldest of the M + 1 slots."""

    keys: jax.Array  # [B, H, M + 1, K]
    values: jax.Array  # [B, H, M + 1, K]
    distance: jax.Array  # [M + 1] how many steps back each slot is
    positions: jax.Array  # [H, M + 1, K] the embedding of each distance, which changes only with the weights


class Block(nn.Module):
    """A GTrXL block: relative multi-head attention (Dai et al. 2019, section 3.3) and an MLP, each gated.

        y = gate1(x, attention(norm1([stop_gradient(memory), x])))
        output = gate2(y, mlp(norm2(y)))

    Layer norm comes before each sublayer, which is the paper's identity map reordering. Step t attends to the steps j
    of its own episode with 0 <= t - j <= M, by this score, in which u_content and u_position are Dai's u and v:

        ((q_t + u_content) . k_j + (q_t + u_position) . r_{t-j}) / sqrt(K)

    While acting, `step` gives the scores of one step from the KV cache. While learning, `unroll` gives those of
    all steps at once. Both end in `attend_and_mlp`. If you change the scores, change both.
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

    def attend_and_mlp(self, x: jax.Array, scores: jax.Array, visible: jax.Array, values: jax.Array) -> jax.Array:
        """From the attention scores [..., H, queries, keys] and their mask to the block's output."""
        # A masked softmax. Dividing by the sum after the product with the values is cheaper.
        scores = jnp.where(visible, scores.astype(jnp.float32), -jnp.inf)
        largest = jax.lax.stop_gradient(scores.max(-1, keepdims=True))
        weights = jnp.exp(scores - largest)
        attended = weights.astype(values.dtype) @ values / weights.sum(-1, keepdims=True)
        attended = attended.swapaxes(-2, -3).reshape(*x.shape[:-1], -1)  # join the heads

        y = self.gate1(x, self.output(attended))
        hidden = nn.gelu(self.mlp1(self.norm2(y)))  # GELU, as in Hamon's code
        return self.gate2(y, self.mlp2(hidden))

    def empty_memory(self, num_envs: int) -> jax.Array:
        return jnp.zeros((num_envs, self.args.window_mem, self.args.width))

    def start(self, memory: jax.Array) -> KVCache:
        """Prefill the KV cache. Its oldest slot is padding, which the first step overwrites."""
        padded = jnp.pad(memory, ((0, 0), (1, 0), (0, 0)))  # [B, M + 1, D]
        keys, values = self.keys_values(self.norm1(padded))
        distance = jnp.arange(self.args.window_mem, -1, -1)
        return KVCache(keys, values, distance, self.positions())

    def step(self, x: jax.Array, cache: KVCache, age: jax.Array) -> tuple[jax.Array, KVCache, jax.Array]:
        """Acting: one step, from x [B, D]."""
        normed = self.norm1(x[:, None])  # [B, 1, D]
        key, value = self.keys_values(normed)
        oldest = cache.distance.argmax()
        keys = jax.lax.dynamic_update_slice_in_dim(cache.keys, key, oldest, axis=2)
        values = jax.lax.dynamic_update_slice_in_dim(cache.values, value, oldest, axis=2)
        distance = (cache.distance + 1) % (self.args.window_mem + 1)  # all slots age; the overwritten one wraps to 0

        content_query, position_query = self.queries(normed)
        content_scores = content_query @ keys.mT  # [B, H, 1, M + 1]
        positions = cache.positions[:, distance]  # of each slot
        position_scores = jnp.einsum("bhtk,hjk->bhtj", position_query, positions)
        same_episode = distance <= age[:, None, None, None]
        output = self.attend_and_mlp(x[:, None], content_scores + position_scores, same_episode, values)
        record = x  # a block remembers its inputs
        return output[:, 0], KVCache(keys, values, distance, cache.positions), record

    def unroll(
        self,
        x: jax.Array,  # [B, T, D] the block's inputs, computed with the present weights
        history: jax.Array,  # [B, M + T, D] its inputs on the steps -M..T-1, as they were while acting
        age: jax.Array,  # [B, T]
    ) -> jax.Array:  # [B, T, D]
        """Learning: all steps of a rollout, which is cut into S segments of G steps.

        Segment-level recurrence: a segment attends to itself and to the M steps before it, which come from the history
        and get no gradient. This is the mask for M = 3 and G = 4. A number is the distance t - j, and a dot is masked:

                         memory      segment
            key j       -3 -2 -1    0  1  2  3
            t = 0        3  2  1    0  .  .  .       causal: nothing later than t
            t = 1        .  3  2    1  0  .  .       a sliding window: nothing more than M steps back
            t = 2        .  .  .    .  .  0  .       an episode begins (age 0): nothing from before it
            t = 3        .  .  .    .  .  1  0
        """
        memory_length = self.args.window_mem
        segment_length = self.args.window_grad
        starts = range(0, x.shape[1], segment_length)
        age = age.reshape(len(age), -1, segment_length)  # [B, S, G]
        segments = x.reshape(*age.shape, -1)  # [B, S, G, D]

        def prepend_memory(earlier: jax.Array, present: jax.Array) -> jax.Array:  # -> [B, S, H, M + G, K]
            """Index i of `earlier` [B, H, steps, K] is step i - M, so each window ends where its segment starts."""
            windows = [earlier[:, :, start : start + memory_length] for start in starts]
            return jnp.concatenate([jnp.stack(windows, axis=1), present], axis=-2)

        normed = self.norm1(segments)
        history = jax.lax.stop_gradient(history[:, :-segment_length])  # the last segment is no segment's memory
        history_keys, history_values = self.keys_values(self.norm1(history))
        segment_keys, segment_values = self.keys_values(normed)
        keys = prepend_memory(history_keys, segment_keys)
        values = prepend_memory(history_values, segment_values)

        content_query, position_query = self.queries(normed)
        positions = self.positions()[:, ::-1]  # distances M..0, as they run along a row of the mask
        by_distance = jnp.einsum("bshtk,hjk->bshtj", position_query, positions)  # [B, S, H, G, M + 1]
        scores = content_query @ keys.mT + skew(by_distance)  # [B, S, H, G, M + G]

        t = jnp.arange(segment_length)[:, None]
        j = jnp.arange(-memory_length, segment_length)
        reach = jnp.minimum(age, memory_length)[:, :, None, :, None]  # [B, S, 1, G, 1]
        visible = (t - j >= 0) & (t - j <= reach)
        return self.attend_and_mlp(segments, scores, visible, values).reshape(x.shape)


def skew(band: jax.Array) -> jax.Array:  # [..., G, M + 1] -> [..., G, M + G]
    """Transformer-XL's relative shift: move row t right by t, by reading padded rows with a length one too short."""
    *batch, rows, columns = band.shape
    padded = jnp.pad(band, [(0, 0)] * (band.ndim - 1) + [(0, rows)])
    flat = padded.reshape(*batch, -1)[..., :-rows]
    return flat.reshape(*batch, rows, columns + rows - 1)


class Stack(nn.Module):
    """The sequence model: layers of `Block`, or of any other class with these four methods.

        empty_memory(B) -> memory [B, M, ...]             zeros for M records; the layer chooses M
        start(memory) -> cache                            before each rollout
        step(x [B, D], cache, age) -> y, cache, record    acting; an RNN's cache and record are both its new state
        unroll(x [B, T, D], history, age) -> y            learning; history[:, M + t] is the record of step t

    `age` is the step within the episode. Nothing is erased, so a layer must ignore all that came before age 0. It is
    also the layer's job to cut the gradient every G steps. `ppo_loss` logs whether `step` and `unroll` agree.
    """

    args: Args
    layer: Any  # a class, such as `Block`

    def setup(self) -> None:
        self.blocks = [self.layer(self.args) for _ in range(self.args.num_layers)]

    def empty_memory(self, num_envs: int) -> Memory:
        return [block.empty_memory(num_envs) for block in self.blocks]

    def start(self, memory: Memory) -> Cache:
        return [block.start(memory[index]) for index, block in enumerate(self.blocks)]

    def step(self, x: jax.Array, cache: Cache, age: jax.Array) -> tuple[jax.Array, Cache, Record]:
        new_cache = []
        record = []
        for index, block in enumerate(self.blocks):
            x, block_cache, block_record = block.step(x, cache[index], age)
            new_cache.append(block_cache)
            record.append(block_record)
        return x, new_cache, record

    def unroll(self, x: jax.Array, history: Memory, age: jax.Array) -> jax.Array:
        for index, block in enumerate(self.blocks):
            x = block.unroll(x, history[index], age)
        return x


def make_history(memory: Memory, records: Record) -> Memory:  # [B, M, ...], [B, T, ...] -> [B, M + T, ...]
    """The memory before a rollout, followed by the records of its steps."""
    return jax.tree.map(lambda before, during: jnp.concatenate([before, during], axis=1), memory, records)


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


def softmax_policy(logits: jax.Array, action_mask: jax.Array | None) -> Categorical:
    if action_mask is not None:
        logits = jnp.where(action_mask, logits, -1e9)  # -inf would make the entropy NaN
    return Categorical(nn.log_softmax(logits))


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


Policy = Categorical | Gaussian


class Encoder(nn.Module):
    """A linear layer on an observation: on its `bits`, which are 0/1 entries kept packed, and on its other `values`."""

    num_bits: int
    width: int

    @nn.compact
    def __call__(self, observation: Observation) -> jax.Array:  # -> [..., D]
        num_inputs = self.num_bits + observation.values.shape[-1]
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (num_inputs, self.width))
        bias = self.param("bias", nn.initializers.zeros, (self.width,))
        x = observation.values @ kernel[self.num_bits :] + bias
        if self.num_bits:
            x += extras.bits_dot(observation.bits, kernel)  # a fast form of unpack(bits) @ kernel[:num_bits]
        return x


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


class StepOutput(NamedTuple):
    policy: Policy
    value: jax.Array  # [B]
    cache: Cache
    record: Record


class Agent(nn.Module):
    """Encoder, sequence model, actor and critic. `step` acts; `unroll` and then `heads` do the same while learning."""

    args: Args
    env: JaxEnv

    def setup(self) -> None:
        args = self.args
        layers = {"transformer": Block, "rnn": extras.GRU}
        encoder = Encoder(self.env.num_bits, args.width)
        stack = Stack(args, layers[args.seq_model])
        self.encoder = extras.wrap_encoder(encoder, args, self.env)  # unchanged, but for pictures and our additions
        self.core = extras.SkipConnection(stack, args) if args.frame_width else stack
        nn.share_scope(self, self.core)  # checkpoints name its weights blocks_0 and so on, without a prefix
        self.actor = Head(args, outputs=self.env.action_size, gain=0.01)
        self.critic = Head(args, outputs=1, gain=1.0)
        if self.env.action_bounds is not None:  # continuous actions
            initializer = nn.initializers.constant(math.log(args.initial_std))
            self.log_std = self.param("log_std", initializer, (self.env.action_size,))

    def heads(self, features: jax.Array, action_mask: jax.Array | None) -> tuple[Policy, jax.Array]:
        output = self.actor(features)
        value = self.critic(features)[..., 0]
        if self.env.action_counts is not None:  # multi-discrete, or discrete and continuous together
            return extras.joint_policy(self, softmax_policy, Gaussian, output, action_mask), value
        if self.env.action_bounds is not None:
            return Gaussian(output, jnp.broadcast_to(self.log_std, output.shape)), value
        return softmax_policy(output, action_mask), value

    def step(self, observation: Observation, cache: Cache, age: jax.Array) -> StepOutput:  # [B]
        features, cache, record = self.core.step(self.encoder(observation), cache, age)
        policy, value = self.heads(features, observation.action_mask)
        return StepOutput(policy, value, cache, record)

    def unroll(self, observation: Observation, history: Memory, age: jax.Array) -> jax.Array:  # [B, T] -> [B, T, D]
        return self.core.unroll(self.encoder(observation), history, age)


# --------------------------------------------------------------------------------------------------------- losses

Metrics = dict[str, jax.Array]


class Transition(NamedTuple):
    """One step of B environments. A rollout has the same fields, each [B, T, ...]."""

    observation: Observation
    age: jax.Array  # the step within the episode
    record: Record
    action: jax.Array
    log_prob: jax.Array
    value: jax.Array
    reward: jax.Array
    ended: jax.Array  # terminated or truncated
    final_value: jax.Array  # V(s_{t+1}) where the episode was truncated; 0 if it terminated or goes on
    report: Report  # for the log: the return and length of the episodes that ended


class Batch(NamedTuple):
    """A rollout as the loss needs it."""

    memory: Memory  # before the first step
    steps: Transition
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


def ppo_loss(agent: Agent, params: Params, batch: Batch, ent_coef: float) -> tuple[jax.Array, Metrics]:
    """The clipped surrogate, the value loss and an entropy bonus (Schulman et al. 2017, eqs. 7 and 9).

    Here `batch.advantage` is normalised, by `gradient_step`. Clipping the value is from OpenAI's Baselines.
    """
    clip = agent.args.clip_coef
    steps = batch.steps
    network = agent.bind({"params": params})
    features = network.unroll(steps.observation, make_history(batch.memory, steps.record), steps.age)
    policy, value = network.heads(features, steps.observation.action_mask)

    log_ratio = policy.log_prob(steps.action) - steps.log_prob
    ratio = jnp.exp(log_ratio)
    surrogate = ratio * batch.advantage
    clipped_surrogate = ratio.clip(1 - clip, 1 + clip) * batch.advantage
    policy_loss = -jnp.minimum(surrogate, clipped_surrogate).mean()

    clipped_value = steps.value + (value - steps.value).clip(-clip, clip)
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
        # Logged for an update's first minibatch only. There it is under 1e-5 in float32, if `step` and `unroll` agree.
        "ratio_error": jnp.abs(ratio - 1).max(),
    }
    if agent.args.dynamics_coef:
        metrics["dynamics_loss"] = extras.dynamics_loss(agent, params, features, steps)
        loss += agent.args.dynamics_coef * metrics["dynamics_loss"]
    return loss, metrics


# -------------------------------------------------------------------------------------------------------- rollout

Carry = tuple[Episodes, Cache]  # `Episodes` has each environment's state, observation, age, seed, and whether it ended


def rollout(agent: Agent, params: Params, episodes: Episodes, memory: Memory) -> tuple[Episodes, Transition, jax.Array]:
    """Play T steps in every environment. Also returns the value [B] of the observation after the last."""
    carry = start_rollout(agent, params, episodes, memory)
    # Compiled, on each device: for t in range(T): carry, steps[:, t] = rollout_step(agent, params, carry)
    carry, steps = extras.scan_steps(partial(rollout_step, agent, params), carry, agent.args.num_steps)
    (episodes, _), last_value = end_rollout(agent, params, carry)
    return episodes, steps, last_value


@data_parallel(outputs=SHARDED)
def start_rollout(agent: Agent, params: Params, episodes: Episodes, memory: Memory) -> Carry:
    """Keys and values depend on the weights, so the KV cache is prefilled from the memory after every update."""
    return episodes, agent.bind({"params": params}).core.start(memory)


def sample(policy: Policy, key: jax.Array) -> jax.Array:
    return policy.sample(key)


def rollout_step(agent: Agent, params: Params, carry: Carry, choose: Callable = sample) -> tuple[Carry, Transition]:
    """One step of all environments, in training and in evaluation."""
    episodes, cache = carry
    # `step_envs` does not reset, so the episodes that have ended (at first, all) restart here. Age 0 masks the cache.
    episodes = reset_ended(agent.env, episodes, agent.args.reset_batch)

    network = agent.bind({"params": params})
    policy, value, cache, record = network.step(episodes.observation, cache, episodes.age)
    action = jax.vmap(choose)(policy, action_keys(episodes))  # one random key for each environment
    next_episodes, outcome = step_envs(agent.env, episodes, action)  # reward, terminated and truncated
    final_value = value_if_truncated(agent, params, outcome, next_episodes, cache)

    return (next_episodes, cache), Transition(
        observation=episodes.observation,
        age=episodes.age,
        record=record,
        action=action,
        log_prob=policy.log_prob(action),
        value=value,
        reward=outcome.reward,
        ended=next_episodes.ended,
        final_value=final_value,
        report=Report.of(agent.env, next_episodes, outcome),
    )


def value_if_truncated(agent: Agent, params: Params, outcome: Step, episodes: Episodes, cache: Cache) -> jax.Array:
    """A truncated episode bootstraps from its last observation, with its own memory. The others get 0."""
    truncated = outcome.truncated & ~outcome.terminated

    def extra_forward_pass() -> jax.Array:
        output = agent.bind({"params": params}).step(episodes.observation, cache, episodes.age)
        return jnp.where(truncated, output.value, 0.0)

    return jax.lax.cond(truncated.any(), extra_forward_pass, lambda: jnp.zeros(len(truncated)))


@data_parallel(outputs=SHARDED, donate=2)
def end_rollout(agent: Agent, params: Params, carry: Carry) -> tuple[Carry, jax.Array]:
    """The value to bootstrap from. The cache, now a step ahead, is returned only so that XLA need not copy it."""
    episodes, cache = carry
    output = agent.bind({"params": params}).step(episodes.observation, cache, episodes.age)
    return (episodes, output.cache), output.value


@data_parallel(outputs=SHARDED)
def advantages_and_targets(agent: Agent, params: Params, steps: Transition, last_value: jax.Array) -> Any:
    args = agent.args
    reward = extras.normalized_reward(params, steps, args.gamma) if args.normalize_rewards else steps.reward
    # V(s_{t+1}) is the next step's value, unless the episode ended there.
    next_value = jnp.hstack([steps.value[:, 1:], last_value[:, None]])
    next_value = jnp.where(steps.ended, steps.final_value, next_value)
    advantage = gae(reward, steps.value, next_value, steps.ended, args.gamma, args.gae_lambda)
    return advantage, advantage + steps.value


@data_parallel(outputs=SHARDED)
def next_memory(agent: Agent, memory: Memory, steps: Transition) -> Memory:
    """The last M steps of the history."""
    return jax.tree.map(lambda x: x[:, agent.args.num_steps :], make_history(memory, steps.record))


# --------------------------------------------------------------------------------------------------------- update

Learner = tuple[Params, optax.OptState]


def ppo_update(agent: Agent, learner: Learner, batch: Batch, iteration: int) -> tuple[Learner, dict[str, float]]:
    """Several epochs of minibatch gradient steps on one rollout."""
    args = agent.args
    learning_rate, ent_coef = schedules(args, iteration)
    learn = partial(gradient_step, agent, batch, learning_rate, ent_coef)
    all_losses = []
    for epoch in range(args.update_epochs):
        minibatches = shuffle_envs(args, np.uint32(args.seed), iteration, epoch)
        # Compiled, on each device: for i, envs in enumerate(minibatches): learner, losses[i] = learn(learner, envs)
        learner, losses = extras.scan_minibatches(learn, learner, minibatches)
        all_losses.append(losses)
        if args.target_kl is not None and losses["approx_kl"].mean() > args.target_kl:
            break
    return learner, extras.update_metrics(all_losses, learning_rate, ent_coef)


def schedules(args: Args, iteration: int) -> tuple[float, float]:
    """The learning rate and the entropy weight."""

    def anneal(first: float, last: float | None) -> float:
        return first if last is None else first + (last - first) * iteration / args.num_iterations

    learning_rate = anneal(args.learning_rate, args.final_learning_rate if args.anneal_lr else None)
    return learning_rate, anneal(args.ent_coef, args.final_ent_coef)


@data_parallel(outputs=REPLICATED)
def shuffle_envs(args: Args, seed: Any, iteration: int, epoch: int) -> jax.Array:
    """The environments of each minibatch of an epoch: [num_minibatches, minibatch_envs].

    Each group of `num_minibatches` neighbouring environments gives one, at random, to each minibatch. So no data
    moves between devices, and the minibatches are the same for any number of devices.
    """
    key = jax.random.fold_in(rng_key(seed, "shuffle"), iteration)
    key = jax.random.fold_in(key, epoch)
    groups = jnp.arange(args.num_envs).reshape(args.minibatch_envs, args.num_minibatches)
    return jax.random.permutation(key, groups, axis=1, independent=True).T


def gradient_step(
    agent: Agent, batch: Batch, learning_rate: float, ent_coef: float, learner: Learner, envs: jax.Array
) -> tuple[Learner, Metrics]:
    """One step of Adam on the minibatch of the environments `envs`."""
    args = agent.args
    params, opt_state = learner
    rows = jax_tools.local_rows(envs, len(batch.advantage))  # this device's share of them, as indices into its batch

    mean, variance = jax_tools.mean_and_variance(batch.advantage[rows])  # of the minibatch, over all devices
    batch = batch._replace(advantage=(batch.advantage - mean) / (jnp.sqrt(variance) + args.advantage_eps))

    # `jax.grad` of the loss, averaged over devices and over micro-batches, which bound the memory of the backward pass.
    loss = partial(ppo_loss, agent, ent_coef=ent_coef)
    micro_batch_envs = args.micro_batch_steps // args.num_steps
    gradient, metrics = jax_tools.mean_gradient(loss, params, batch, rows, micro_batch_envs, maxima=["ratio_error"])
    metrics["grad_norm"] = optax.tree.norm(gradient)

    direction, opt_state = make_optimizer(args).update(gradient, opt_state)
    params = jax.tree.map(lambda weight, change: weight - learning_rate * change, params, direction)
    return (params, opt_state), metrics


def make_optimizer(args: Args) -> optax.GradientTransformation:
    """Gradient clipping and Adam's direction. `gradient_step` applies the learning rate."""
    return optax.chain(
        optax.clip_by_global_norm(args.max_grad_norm),
        optax.scale_by_adam(args.adam_beta1, args.adam_beta2, args.adam_eps),
    )


# ------------------------------------------------------------------------------------------------------- training


class TrainState(NamedTuple):
    """A checkpoint holds every field, also any that you add. Random keys follow from the seed and from counters."""

    params: Params
    optimizer: optax.OptState
    episodes: Sharded[Episodes]
    memory: Sharded[Memory]


def rng_key(seed: Any, name: str) -> jax.Array:
    """An independent key for each use of the seed. So the episodes of `eval` are held out from training."""
    uses = ("weights", "training", "shuffle", "evaluation", "extras")
    return jax.random.fold_in(jax.random.PRNGKey(seed), uses.index(name))


def init_params(agent: Agent, seed: Any) -> Params:
    """Flax takes the shapes of the weights from the first step of one environment, which it only traces."""
    example = jax.eval_shape(partial(unstarted, agent.env, count=1), rng_key(seed, "training"))

    def first_step(network: Agent, episodes: Episodes) -> None:
        cache = network.core.start(network.core.empty_memory(1))
        network.step(episodes.observation, cache, episodes.age)

    params = agent.lazy_init(rng_key(seed, "weights"), example, method=first_step)["params"]
    return extras.add_params(agent, params, rng_key(seed, "extras"))  # none by default


def init_state(agent: Agent, seed: Any) -> TrainState:
    params = init_params(agent, seed)
    return TrainState(
        params=params,
        optimizer=make_optimizer(agent.args).init(params),
        episodes=unstarted(agent.env, rng_key(seed, "training"), agent.args.num_envs),
        memory=agent.bind({"params": params}).core.empty_memory(agent.args.num_envs),
    )


def train(args: Args, on_iteration: OnIteration | None = None) -> dict[str, Any]:
    """Train, or resume, and return the run's summary. `on_iteration(metrics)` stops the run by returning True."""
    args = cli.with_saved_flags(args)
    mesh = jax_tools.make_mesh(args, args.minibatch_envs)
    agent = extras.reuse_compiled(Agent(args, make_env(args)))  # so that a sweep compiles once
    with extras.JaxRun(args, agent, init_state, mesh, on_iteration) as run:
        state = run.starting_state()  # new, resumed, or from --load-model
        for iteration in run.iterations(state):
            episodes, steps, last_value = rollout(agent, state.params, state.episodes, state.memory)
            advantage, target = advantages_and_targets(agent, state.params, steps, last_value)
            batch = Batch(state.memory, steps, advantage, target)
            (params, optimizer), losses = ppo_update(agent, (state.params, state.optimizer), batch, iteration)
            params = extras.update_statistics(agent, params, steps)  # of our additions; none by default
            memory = next_memory(agent, state.memory, steps)

            state = state._replace(params=params, optimizer=optimizer, episodes=episodes, memory=memory)
            metrics = losses | extras.rollout_metrics(agent, batch)
            del steps, batch  # make room for a checkpoint, and for the next rollout
            run.record(state, metrics)
    return run.summary


# ----------------------------------------------------------------------------------------------------- evaluation


def evaluate(args: EvalArgs) -> dict[str, Any]:
    """The mean return on held-out episodes."""
    jax_tools.start_jax(args.device)
    edits = check_code(args.checkpoint, Args, args.other_script)
    checkpoint, trained = extras.open_checkpoint(args, Args)
    agent = Agent(trained, make_env(trained))
    params = extras.load_params(checkpoint, partial(init_params, agent), zeros=args.policy == "random")
    step = partial(rollout_step, choose=extras.action_rule(args.policy, agent.env))
    score = extras.score_episodes(args, agent, params, step, rng_key(np.uint32(args.seed), "evaluation"))
    return {"env_id": trained.env_id, "policy": args.policy, **score, **edits}


def main() -> None:
    cli.run_command(Args, train, EvalArgs, evaluate)


if __name__ == "__main__":
    main()
