"""PPO with a gated Transformer-XL memory (Parisotto et al. 2020, arXiv:1910.06764), on Craftax.

    python ppo_trxl_jax.py --num-envs 1024          the published settings; the whole budget wants a GPU
    python ppo_trxl_jax.py --preset cpu             Craftax on a laptop
    python ppo_trxl_jax.py --preset memory          a task that only an agent with memory can solve
    python ppo_trxl_jax.py eval --video play.gif    score and watch the bundled policy

Method and settings are those of Gautier Hamon's transformerXL_PPO_JAX; docs/ppo_trxl.md lists the differences.

Shapes: B environments (on this device), T steps of a rollout, M remembered steps, G steps of a gradient segment,
S segments, L layers, D width, H heads of size K, A actions.
"""

import itertools
import math
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
from tqdm import tqdm

from common import machine
from common.checkpoint import Tensors, load_checkpoint
from common.cli import check_command_line, run_command
from common.errors import require
from common.files import check_output_path
from common.pictures import save_gif
from common.run import Run
from common.settings import Count, Device, RunArgs, require_between, require_choices, require_multiple

PRESETS: dict[str, dict[str, Any]] = {
    "paper": {},
    "cpu": dict(
        total_timesteps=1_000_000, num_envs=64, num_steps=32, window_mem=16, window_grad=32, width=128, num_heads=4,
        num_layers=1, update_epochs=2, num_minibatches=4, learning_rate=1e-3, gamma=0.95, gae_lambda=0.7,
        ent_coef=0.01, scale_inputs=True, checkpoint_every=50,
    ),
    "memory": dict(
        env_id="MemoryChain", chain_length=30, total_timesteps=122_880, num_envs=64, num_steps=64, window_mem=32,
        window_grad=32, width=64, num_heads=4, update_epochs=2, num_minibatches=4, learning_rate=1e-3, gamma=0.99,
        ent_coef=0.01,
    ),
    "smoke": dict(
        env_id="MemoryChain", total_timesteps=512, num_envs=8, num_steps=16, window_mem=8, window_grad=8, width=16,
        num_heads=2, update_epochs=2, num_minibatches=2, learning_rate=1e-3, gamma=0.99, checkpoint_every=1,
    ),
}  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class Args(RunArgs):
    """Train PPO with a gated Transformer-XL. `--preset memory` is a quick test of memory; `eval` scores a policy."""

    method: ClassVar = "ppo_trxl"
    presets: ClassVar = PRESETS
    may_change: ClassVar = (*RunArgs.may_change, "total_timesteps", "num_devices", "chunk_steps", "reset_batch")
    per_launch: ClassVar = (*RunArgs.per_launch, "coordinator", "num_processes", "process_id")

    env_id: str = "Craftax-Symbolic-v1"
    """also Craftax-Classic-Symbolic-v1, MemoryChain, a gymnax id, or module:factory for your own"""
    chain_length: int = 5
    """MemoryChain only: the step on which the cue is asked for"""
    total_timesteps: Count = 1_000_000_000
    """the budget in environment steps, rounded down to whole updates"""
    num_envs: int = 1024
    """environments stepped together, over all devices; a multiple of --num-minibatches"""
    num_steps: int = 128
    """steps of each environment per update; a multiple of --window-grad"""

    window_mem: int = 128
    """earlier steps that each layer attends to; 0 is the control without memory"""
    window_grad: int = 64
    """steps of a segment, within which gradients flow back through time"""
    width: int = 256
    """size of the vector that passes from layer to layer; even"""
    qkv_width: int | None = None
    """size of queries, keys and values over all heads; by default --width"""
    head_width: int | None = None
    """size of the actor's and critic's two hidden layers; by default --width"""
    num_heads: int = 8
    """attention heads"""
    num_layers: int = 2
    """transformer blocks; memory reaches back num_layers x window_mem steps"""
    gating: bool = True
    """join sublayers by GRU gates; without them, by residual sums"""
    gating_bias: float = 2.0
    """the higher, the closer a new block is to the identity"""
    activation: Literal["relu", "tanh"] = "relu"
    """of the actor and critic"""
    previous_action_reward: bool = False
    """add the previous action and reward to the observation"""
    scale_inputs: bool = False
    """scale the observation as its environment suggests: on Craftax, amplify the inventory and the nearest tiles"""
    bfloat16: bool = False
    """multiply matrices in bfloat16; weights, softmax and losses stay in float32"""

    update_epochs: int = 4
    """passes over each rollout"""
    num_minibatches: int = 8
    """gradient steps per pass"""
    learning_rate: float = 2e-4
    """Adam's step size in the first update"""
    anneal_lr: bool = True
    """move the learning rate linearly to --final-learning-rate over the budget"""
    final_learning_rate: float = 0.0
    """where annealing ends"""
    adam_beta1: float = 0.9
    """decay of Adam's mean gradient"""
    adam_beta2: float = 0.999
    """decay of Adam's mean squared gradient"""
    adam_eps: float = 1e-5
    """added to Adam's denominator"""
    max_grad_norm: float = 1.0
    """longer gradients are scaled down to this norm"""
    gamma: float = 0.999
    """discount per step"""
    gae_lambda: float = 0.8
    """0 trusts the critic after one step, 1 uses whole returns"""
    clip_coef: float = 0.2
    """how far the probability ratio and the value may move before the loss is clipped"""
    vf_coef: float = 0.5
    """weight of the value loss"""
    ent_coef: float = 0.002
    """weight of the entropy bonus"""
    final_ent_coef: float | None = None
    """move the entropy weight linearly to this over the budget; by default it stays"""
    target_kl: float | None = None
    """skip an update's remaining epochs once an epoch's mean KL exceeds this"""

    num_devices: int | None = None
    """devices over all processes (on a CPU, one per core); by default as many as divide a minibatch"""
    chunk_steps: int | None = None
    """steps per backward pass and device, which bounds memory; by default 512 on a CPU and 16384 elsewhere"""
    reset_batch: int | None = None
    """new worlds made at a time; by default one for Craftax on a CPU, else a share of the environments"""
    coordinator: str | None = None
    """host:port on which process 0 listens, for a job of several processes; best given as an IP address"""
    num_processes: int = 1
    """processes in the job"""
    process_id: int = 0
    """this process's number, from 0"""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_between(self, 1, 2**24, "chain_length num_envs num_steps num_minibatches chunk_steps reset_batch")
        require_between(self, 1, 8192, "window_grad width qkv_width head_width num_heads num_devices num_processes")
        require_between(self, 1, 256, "num_layers update_epochs")
        require_between(self, 0, 8192, "window_mem")
        require_between(self, 0, 1e6, "learning_rate final_learning_rate vf_coef ent_coef final_ent_coef target_kl")
        require_between(self, 1e-30, 1e30, "adam_eps max_grad_norm clip_coef")
        require_between(self, 0, 1, "gamma gae_lambda")
        require_between(self, 0, 0.999999, "adam_beta1 adam_beta2")
        require_between(self, -1e6, 1e6, "gating_bias")
        require_between(self, 0, self.num_processes - 1, "process_id")
        require_multiple(self, "num_envs", "num_minibatches")
        require_multiple(self, "num_steps", "window_grad")
        require_multiple(self, "qkv_width" if self.qkv_width else "width", "num_heads")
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
    def steps_per_update(self) -> int:
        return self.num_envs * self.num_steps

    @property
    def num_updates(self) -> int:
        return self.total_timesteps // self.steps_per_update

    @property
    def minibatch_envs(self) -> int:
        return self.num_envs // self.num_minibatches


@dataclass(frozen=True, kw_only=True)
class EvalArgs:
    """Play held-out worlds to their end, and print the mean return as JSON."""

    checkpoint: Path = Path(__file__).parent / "pretrained" / "ppo_trxl.safetensors"
    """a checkpoint, or a run folder for its best one"""
    policy: Literal["trained", "greedy", "random"] = "trained"
    """trained samples its actions as in training; greedy takes the likeliest"""
    episodes: int = 200
    """worlds to play"""
    seed: int = 0
    """picks the worlds, the same for every policy"""
    video: Path | None = None
    """draw the first episode, up to 1,000 steps of it, into this GIF"""
    env_id: str | None = None
    """play this environment instead of the checkpoint's"""
    chain_length: int | None = None
    """play this MemoryChain length instead of the checkpoint's"""
    max_episode_steps: Count = 100_000
    """give up with an error if an episode lasts longer"""
    device: Device = "auto"
    """auto takes the best kind present"""

    def __post_init__(self) -> None:
        require_between(self, 1, 10**7, "episodes chain_length")
        require_between(self, 1, math.inf, "max_episode_steps")
        require_between(self, 0, 2**32 - 1, "seed")
        require_choices(self)


if __name__ == "__main__":  # --help and mistakes in the flags need not wait for the slow imports
    check_command_line(Args, EvalArgs)

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from envs.jax_catalog import make_env
from envs.jax_env import Episodes, JaxEnv, Report, advance, draw_episode, restart, unstarted
from envs.packed import Observation, flags_dot

# ---------------------------------------------------------------------------------------------------------- model

Params = Any  # a tree of arrays
Metrics = dict[str, jax.Array]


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


class Gaussian(NamedTuple):
    mean: jax.Array  # [..., A]
    log_std: jax.Array  # [..., A]

    def sample(self, key: jax.Array) -> jax.Array:
        return self.mean + jnp.exp(self.log_std) * jax.random.normal(key, self.mean.shape)

    def mode(self) -> jax.Array:
        return self.mean

    def log_prob(self, action: jax.Array) -> jax.Array:
        return jax.scipy.stats.norm.logpdf(action, self.mean, jnp.exp(self.log_std)).sum(-1)

    def entropy(self) -> jax.Array:
        return (self.log_std + 0.5 * math.log(2 * math.pi * math.e)).sum(-1)


Policy = Categorical | Gaussian


class Ring(NamedTuple):
    """One layer's cache while acting. Step t of a rollout lies in slot t mod (M + 1), so nothing is ever shifted."""

    keys: jax.Array  # [B, H, M + 1, K]
    values: jax.Array  # [B, H, M + 1, K]


def dense(args: Args, features: int, **options: Any) -> nn.Dense:
    return nn.Dense(features, dtype=jnp.bfloat16 if args.bfloat16 else jnp.float32, **options)


class Gate(nn.Module):
    """GTrXL's GRU gate, which takes the place of the residual sum x + y."""

    args: Args

    @nn.compact
    def __call__(self, x: jax.Array, y: jax.Array) -> jax.Array:
        if not self.args.gating:
            return x + y
        width, linear = self.args.width, partial(dense, self.args, use_bias=False)
        y_r, y_z, y_h = jnp.split(linear(3 * width, name="w_rzh")(nn.relu(y)), 3, axis=-1)
        x_r, x_z = jnp.split(linear(2 * width, name="u_rz")(x), 2, axis=-1)
        bias = self.param("bias", nn.initializers.constant(self.args.gating_bias), (width,))
        reset = nn.sigmoid(y_r + x_r)
        update = nn.sigmoid(y_z + x_z - bias)
        candidate = jnp.tanh(y_h + linear(width, name="u_h")(reset * x))
        return (1 - update) * x + update * candidate


class Block(nn.Module):
    """Transformer-XL's relative attention (Dai et al. 2019, section 3.3) and a feed-forward part, each gated.

    Step t attends to the steps j of its own episode with 0 <= t - j <= M. `step` computes that for one t while
    acting, and `segments` for every t of a rollout while learning.
    """

    args: Args

    def setup(self) -> None:
        args, qkv_width = self.args, self.args.qkv_width or self.args.width
        self.norm1, self.norm2, self.gate1, self.gate2 = nn.LayerNorm(), nn.LayerNorm(), Gate(args), Gate(args)
        self.query, self.key, self.value = (dense(args, qkv_width) for _ in range(3))
        self.position = dense(args, qkv_width, use_bias=False)
        self.output, self.mlp1, self.mlp2 = (dense(args, args.width) for _ in range(3))
        self.u_content = self.param("u_content", nn.initializers.zeros, (qkv_width,))
        self.u_position = self.param("u_position", nn.initializers.zeros, (qkv_width,))

    def split_heads(self, x: jax.Array) -> jax.Array:  # [..., steps, H * K] -> [..., H, steps, K]
        return x.reshape(*x.shape[:-1], self.args.num_heads, x.shape[-1] // self.args.num_heads).swapaxes(-2, -3)

    def queries(self, normed: jax.Array) -> tuple[jax.Array, jax.Array]:
        """(q + u) / sqrt(K), for content and for position."""
        query = self.query(normed)
        scale = (query.shape[-1] // self.args.num_heads) ** -0.5
        content, position = (((query + u) * scale).astype(query.dtype) for u in (self.u_content, self.u_position))
        return self.split_heads(content), self.split_heads(position)

    def keys_values(self, normed: jax.Array) -> tuple[jax.Array, jax.Array]:
        return self.split_heads(self.key(normed)), self.split_heads(self.value(normed))

    def positions(self) -> jax.Array:  # [H, M + 1, K]
        """r for the distances t - j = 0..M. As in the original, the sinusoid is taken at distance + 1."""
        frequencies = 10_000.0 ** -(np.arange(0, self.args.width, 2) / self.args.width)
        angles = np.outer(np.arange(self.args.window_mem + 1) + 1, frequencies)
        return self.split_heads(self.position(np.hstack([np.sin(angles), np.cos(angles)]).astype(np.float32)))

    def attend(self, x: jax.Array, scores: jax.Array, visible: jax.Array, values: jax.Array) -> jax.Array:
        """The block from the attention scores [..., H, steps, slots] on."""
        scores = jnp.where(visible, scores.astype(jnp.float32), -jnp.inf)
        weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
        attended = weights.astype(values.dtype) @ values / weights.sum(-1, keepdims=True)  # a softmax, divided late
        y = self.gate1(x, self.output(attended.swapaxes(-2, -3).reshape(*x.shape[:-1], -1)))
        return self.gate2(y, self.mlp2(nn.gelu(self.mlp1(self.norm2(y)))))

    def fill_ring(self, memory: jax.Array) -> Ring:  # [B, M, D]: the inputs of steps -M..-1
        return Ring(*self.keys_values(self.norm1(jnp.pad(memory, ((0, 0), (1, 0), (0, 0))))))

    def step(self, x: jax.Array, ring: Ring, positions: jax.Array, t: jax.Array, age: jax.Array) -> tuple[Any, Ring]:
        """x [B, 1, D] is the input on step t of the rollout, which is step `age` [B] of its episode."""
        slots, normed = self.args.window_mem + 1, self.norm1(x)
        write = partial(jax.lax.dynamic_update_slice_in_dim, start_index=t % slots, axis=2)
        ring = Ring(*map(write, ring, self.keys_values(normed)))
        distance = (t - jnp.arange(slots)) % slots
        content, position = self.queries(normed)
        scores = content @ ring.keys.mT + jnp.einsum("bhtk,hjk->bhtj", position, positions[:, distance])
        return self.attend(x, scores, distance <= age[:, None, None, None], ring.values), ring

    def segments(self, x: jax.Array, stored: jax.Array, age: jax.Array) -> jax.Array:
        """x [B, S, G, D] and age [B, S, G]. Before its own steps a segment sees `stored` [B, M + T, D], a constant."""
        memory, length, count = self.args.window_mem, x.shape[2], x.shape[1]

        def with_context(before: jax.Array, own: jax.Array) -> jax.Array:  # -> [B, S, H, M + G, K]
            windows = [before[:, :, start : start + memory] for start in range(0, count * length, length)]
            return jnp.concatenate([jnp.stack(windows, axis=1), own], axis=-2)

        normed, context = self.norm1(x), self.norm1(jax.lax.stop_gradient(stored[:, :-length]))
        keys, values = map(with_context, self.keys_values(context), self.keys_values(normed))
        content, position = self.queries(normed)
        by_distance = jnp.einsum("bshtk,hjk->bshtj", position, self.positions()[:, ::-1])
        distance = jnp.arange(length)[:, None] + memory - jnp.arange(memory + length)  # [G, M + G]
        visible = (distance >= 0) & (distance <= jnp.minimum(age, memory)[:, :, None, :, None])
        return self.attend(x, content @ keys.mT + skew(by_distance), visible, values)


def skew(band: jax.Array) -> jax.Array:  # [..., G, M + 1] -> [..., G, M + G]
    """Move row t right by t, by reading padded rows with a length that is one too short."""
    *batch, rows, columns = band.shape
    padded = jnp.pad(band, [(0, 0)] * (band.ndim - 1) + [(0, rows)])
    return padded.reshape(*batch, -1)[..., :-rows].reshape(*batch, rows, columns + rows - 1)


class Encoder(nn.Module):
    """A linear layer on a packed observation."""

    args: Args
    env: JaxEnv

    @nn.compact
    def __call__(self, observation: Observation) -> jax.Array:
        flags, size = self.env.num_flags, self.env.num_flags + observation.values.shape[-1]
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (size, self.args.width))
        bias = self.param("bias", nn.initializers.zeros, (self.args.width,))
        scale = np.ones(size, np.float32)
        if self.args.scale_inputs and self.env.input_scale is not None:
            scale[: len(self.env.input_scale)] = self.env.input_scale
        x = (observation.values * scale[flags:]) @ kernel[flags:] + bias
        return x + flags_dot(observation.bits, jnp.asarray(scale), kernel) if flags else x


class Head(nn.Module):
    args: Args
    outputs: int
    gain: float

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        activation, orthogonal = {"relu": nn.relu, "tanh": nn.tanh}[self.args.activation], nn.initializers.orthogonal
        for name in ("hidden1", "hidden2"):
            layer = dense(self.args, self.args.head_width or self.args.width, kernel_init=orthogonal(2**0.5), name=name)
            x = activation(layer(x))
        return nn.Dense(self.outputs, kernel_init=orthogonal(self.gain), name="output")(x)


class Agent(nn.Module):
    """Encoder, L blocks, actor and critic. Its memory is the input of each block on the last M steps."""

    args: Args
    env: JaxEnv

    def setup(self) -> None:
        self.encoder = Encoder(self.args, self.env)
        self.blocks = [Block(self.args) for _ in range(self.args.num_layers)]
        self.actor, self.critic = Head(self.args, self.env.action_size, 0.01), Head(self.args, 1, 1.0)
        if self.env.action_bounds is not None:
            self.log_std = self.param("log_std", nn.initializers.zeros, (self.env.action_size,))

    def heads(self, x: jax.Array) -> tuple[Policy, jax.Array]:
        output, value = self.actor(x), self.critic(x)[..., 0]
        if self.env.action_bounds is None:
            return Categorical(nn.log_softmax(output)), value
        return Gaussian(output, jnp.broadcast_to(self.log_std, output.shape)), value

    def fill_rings(self, memory: jax.Array) -> list[Ring]:  # [B, L, M, D]
        return [block.fill_ring(memory[:, layer]) for layer, block in enumerate(self.blocks)]

    def positions(self) -> list[jax.Array]:
        return [block.positions() for block in self.blocks]

    def step(
        self, observation: Observation, rings: list[Ring], positions: list[jax.Array], t: jax.Array, age: jax.Array
    ) -> tuple[Policy, jax.Array, jax.Array, list[Ring]]:
        """Policy and value [B] on one step, the blocks' inputs [B, L, D] to remember, and the rings after it."""
        x, inputs, rings = self.encoder(observation)[:, None], [], list(rings)
        for layer, block in enumerate(self.blocks):
            inputs.append(x)
            x, rings[layer] = block.step(x, rings[layer], positions[layer], t, age)
        return *self.heads(x[:, 0]), jnp.concatenate(inputs, axis=1), rings

    def __call__(self, observation: Observation, stored: jax.Array, age: jax.Array) -> tuple[Policy, jax.Array]:
        """Policy and value [B, T] on a whole rollout, given the blocks' inputs [B, L, M + T, D] as they were then."""
        segmented = (len(age), -1, self.args.window_grad)
        x = self.encoder(observation).reshape(*segmented, self.args.width)
        for layer, block in enumerate(self.blocks):
            x = block.segments(x, stored[:, layer], age.reshape(segmented))
        return self.heads(x.reshape(*age.shape, -1))


# -------------------------------------------------------------------------------------------------------- rollout


class Actors(NamedTuple):
    episodes: Episodes
    previous: jax.Array  # [B, A + 1] the last action and reward, or [B, 0] if they are no inputs

    def inputs(self) -> Observation:
        bits, values = self.episodes.observation
        return Observation(bits, jnp.hstack([values, jnp.where(self.episodes.age[:, None] > 0, self.previous, 0.0)]))


class Transition(NamedTuple):
    observation: Observation
    age: jax.Array  # steps since the episode began; every attention mask follows from it
    block_inputs: jax.Array
    action: jax.Array
    log_prob: jax.Array
    value: jax.Array
    reward: jax.Array
    ended: jax.Array  # this step was the episode's last
    final_value: jax.Array  # V of the last observation if a time limit ended it, else 0
    report: Report


class Batch(NamedTuple):
    """A rollout as the loss needs it: [B, T, ...] but for `stored`."""

    observation: Observation
    age: jax.Array
    stored: jax.Array  # [B, L, M + T, D]
    action: jax.Array
    log_prob: jax.Array
    value: jax.Array
    advantage: jax.Array
    target: jax.Array


Acting = tuple[Actors, list[Ring]]
Choose = Callable[[Policy, jax.Array], jax.Array]  # one environment's policy and key -> its action


def sample(policy: Policy, key: jax.Array) -> jax.Array:
    return policy.sample(key)


def begin_rollout(agent: Agent, params: Params, actors: Actors, memory: jax.Array) -> Acting:
    """Keys and values depend on the weights, so they are made anew from the memory after every update."""
    return actors, agent.bind({"params": params}).fill_rings(memory)


def make_step(agent: Agent, params: Params, choose: Choose = sample) -> Callable[..., tuple[Acting, Transition]]:
    """The function that plays step t of a rollout, in training and in evaluation."""
    args, env, network = agent.args, agent.env, agent.bind({"params": params})
    positions = network.positions()

    def look(actors: Actors, rings: list[Ring], t: jax.Array) -> tuple[Policy, jax.Array, jax.Array, list[Ring]]:
        return agent.bind({"params": params}).step(actors.inputs(), rings, positions, t, actors.episodes.age)

    def step(acting: Acting, t: jax.Array) -> tuple[Acting, Transition]:
        actors, rings = acting
        before = actors._replace(episodes=restart(env, actors.episodes, args.reset_batch))
        policy, value, block_inputs, rings = look(before, rings, t)
        action = jax.vmap(choose)(policy, before.episodes.keys(2))
        episodes, outcome = advance(env, before.episodes, action)
        previous = before.previous
        if args.previous_action_reward:
            encoded = jax.nn.one_hot(action, env.action_size) if env.action_bounds is None else action
            previous = jnp.hstack([encoded, outcome.reward[:, None]])
        after = Actors(episodes, previous)

        # At a time limit, value the last observation with its own episode's memory; step t + 1 overwrites that slot.
        # This is a loop of 0 or 1 turns because, unlike a cond, a loop does not copy the rings.
        cut_off = outcome.truncated & ~outcome.terminated
        turns = cut_off.any().astype(jnp.int32)
        final_value, rings = jax.lax.fori_loop(0, turns, lambda _, c: look(after, c[1], t + 1)[1::2], (value, rings))
        return (after, rings), Transition(
            before.inputs(), before.episodes.age, block_inputs, action, policy.log_prob(action), value,
            outcome.reward, episodes.ended, jnp.where(cut_off, final_value, 0.0), Report.of(env, episodes, outcome),
        )  # fmt: skip

    return step


def collect(agent: Agent, steps: int, params: Params, acting: Acting, start: jax.Array) -> tuple[Acting, Transition]:
    """Play one stretch of a rollout. The transitions are [B, steps, ...]."""
    acting, transitions = jax.lax.scan(make_step(agent, params), acting, start + jnp.arange(steps))
    return acting, jax.tree.map(lambda x: x.swapaxes(0, 1), transitions)


def gae(
    reward: jax.Array,  # [B, T] for the action taken at t
    value: jax.Array,  # [B, T] V(s_t)
    next_value: jax.Array,  # [B, T] V of the state that action led to, before any reset; 0 if terminal
    ended: jax.Array,  # [B, T] bool: by termination or time limit
    gamma: float,
    lam: float,
) -> jax.Array:
    """A_t = delta_t + gamma * lam * A_{t+1} within an episode (Schulman et al. 2016, eq. 16)."""
    delta = reward + gamma * next_value - value
    decay = jnp.where(ended, 0.0, gamma * lam)  # a time limit cuts the sum, but its bootstrap is in delta

    def earlier(later: jax.Array, now: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        advantage = now[0] + now[1] * later
        return advantage, advantage

    return jax.lax.scan(earlier, jnp.zeros(len(delta)), (delta.T, decay.T), reverse=True)[1].T


def finish_rollout(
    agent: Agent, params: Params, acting: Acting, memory: jax.Array, stretches: list[Transition]
) -> tuple[Batch, jax.Array, tuple[Report, jax.Array]]:
    """The batch, the memory for the next rollout, and for the log the ended episodes and the explained variance."""
    args, network, (actors, rings) = agent.args, agent.bind({"params": params}), acting
    steps = jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=1), *stretches)
    end = jnp.int32(args.num_steps)
    last_value = network.step(actors.inputs(), rings, network.positions(), end, actors.episodes.age)[1]
    next_value = jnp.where(steps.ended, steps.final_value, jnp.hstack([steps.value[:, 1:], last_value[:, None]]))
    advantage = gae(steps.reward, steps.value, next_value, steps.ended, args.gamma, args.gae_lambda)
    target = advantage + steps.value
    stored = jnp.concatenate([memory, steps.block_inputs.swapaxes(1, 2)], axis=2)
    batch = Batch(steps.observation, steps.age, stored, steps.action, steps.log_prob, steps.value, advantage, target)
    report = jax.lax.psum(jax.tree.map(lambda x: x.sum((0, 1)), steps.report), "envs")
    explained = 1 - moments(advantage)[1] / (moments(target)[1] + 1e-8)
    return batch, stored[:, :, args.num_steps :], (report, explained)


def moments(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Mean and variance over all devices."""
    mean = jax.lax.pmean(x.mean(), "envs")
    return mean, jax.lax.pmean(jnp.square(x - mean).mean(), "envs")


# ------------------------------------------------------------------------------------------------------- learning


class Learner(NamedTuple):
    params: Params
    optimizer: optax.OptState


def ppo_loss(params: Params, agent: Agent, batch: Batch, ent_coef: jax.Array) -> tuple[jax.Array, Metrics]:
    """The clipped surrogate, a clipped value loss and an entropy bonus (Schulman et al. 2017, eqs. 7 and 9)."""
    clip = agent.args.clip_coef
    policy, value = agent.bind({"params": params})(batch.observation, batch.stored, batch.age)
    log_ratio = policy.log_prob(batch.action) - batch.log_prob
    ratio = jnp.exp(log_ratio)
    policy_loss = -jnp.minimum(ratio * batch.advantage, ratio.clip(1 - clip, 1 + clip) * batch.advantage).mean()
    clipped_value = batch.value + (value - batch.value).clip(-clip, clip)
    value_loss = 0.5 * jnp.maximum((value - batch.target) ** 2, (clipped_value - batch.target) ** 2).mean()
    entropy = policy.entropy().mean()
    return policy_loss + agent.args.vf_coef * value_loss - ent_coef * entropy, {
        "policy_loss": policy_loss,
        "value_loss": value_loss,
        "entropy": entropy,
        "approx_kl": (ratio - 1 - log_ratio).mean(),
        "clipfrac": (jnp.abs(ratio - 1) > clip).mean(),
        "ratio_error": jnp.abs(ratio - 1).max(),
    }


def chunk_steps(args: Args) -> int:
    return args.chunk_steps or (512 if jax.default_backend() == "cpu" else 16_384)


def minibatch_gradient(
    agent: Agent, params: Params, batch: Batch, envs: jax.Array, ent_coef: jax.Array
) -> tuple[Params, Metrics]:
    """The loss's gradient on the environments `envs` of every device, added up chunk by chunk to bound memory."""
    args = agent.args
    mean, variance = moments(batch.advantage[envs])
    chunks = envs.reshape(-1, largest_divisor(len(envs), chunk_steps(args) // args.num_steps))

    def chunk_gradient(chunk_envs: jax.Array) -> tuple[Params, Metrics]:
        chunk = jax.tree.map(lambda x: x[chunk_envs], batch)
        chunk = chunk._replace(advantage=(chunk.advantage - mean) / (jnp.sqrt(variance) + 1e-8))
        return jax.grad(ppo_loss, has_aux=True)(params, agent, chunk, ent_coef)

    def add_chunk(total: Params, chunk_envs: jax.Array) -> tuple[Params, Metrics]:
        gradient, metrics = chunk_gradient(chunk_envs)
        return jax.tree.map(lambda sum_, part: sum_ + part / len(chunks), total, gradient), metrics

    if len(chunks) == 1:
        gradient, metrics = chunk_gradient(envs)
    else:
        gradient, metrics = jax.lax.scan(add_chunk, jax.tree.map(jnp.zeros_like, params), chunks)
    # Under check_vma=False each device holds the gradient of its own loss, so their mean is that of the whole.
    gradient, means = jax.lax.pmean((gradient, jax.tree.map(jnp.mean, metrics)), "envs")
    return gradient, {**means, "ratio_error": jax.lax.pmax(metrics["ratio_error"].max(), "envs")}


def deal_minibatch(args: Args, key: jax.Array, minibatch: jax.Array) -> jax.Array:
    """This device's environments in one minibatch of the epoch that `key` shuffles.

    Each run of num_minibatches neighbours is shuffled and gives one environment to each minibatch. So no data moves
    between devices, and the minibatches are the same for any number of devices.
    """
    hands = jnp.tile(jnp.arange(args.num_minibatches), (args.minibatch_envs, 1))
    dealt = jax.random.permutation(key, hands, axis=1, independent=True)[:, minibatch]
    mine = dealt.reshape(jax.lax.axis_size("envs"), -1)[jax.lax.axis_index("envs")]
    return mine + args.num_minibatches * jnp.arange(len(mine))


def make_optimizer(args: Args) -> optax.GradientTransformation:
    adam = optax.scale_by_adam(args.adam_beta1, args.adam_beta2, args.adam_eps)
    return optax.chain(optax.clip_by_global_norm(args.max_grad_norm), adam)


class Lesson(NamedTuple):
    """What changes between gradient steps. As arguments rather than constants, these cause no new compilation."""

    seed: Any
    update: Any
    epoch: Any
    minibatch: Any
    learning_rate: Any
    ent_coef: Any


def learn(agent: Agent, learner: Learner, batch: Batch, lesson: Lesson) -> tuple[Learner, Metrics]:
    """One gradient step."""
    key = jax.random.fold_in(jax.random.fold_in(stream(lesson.seed, "shuffle"), lesson.update), lesson.epoch)
    envs = deal_minibatch(agent.args, key, lesson.minibatch)
    gradient, metrics = minibatch_gradient(agent, learner.params, batch, envs, lesson.ent_coef)
    direction, optimizer = make_optimizer(agent.args).update(gradient, learner.optimizer)
    params = jax.tree.map(lambda weight, step: weight - lesson.learning_rate * step, learner.params, direction)
    return Learner(params, optimizer), {**metrics, "grad_norm": optax.tree.norm(gradient)}


def schedules(args: Args, update: int) -> tuple[float, float]:
    """The learning rate and the entropy weight in an update."""

    def linear(first: float, last: float | None) -> float:
        return first if last is None else first + (last - first) * update / args.num_updates

    final_rate = args.final_learning_rate if args.anneal_lr else None
    return linear(args.learning_rate, final_rate), linear(args.ent_coef, args.final_ent_coef)


# ---------------------------------------------------------------------------------------------- state and devices


class State(NamedTuple):
    """All that resuming needs. Keys are derived from the seed and counters, so there is none to carry."""

    learner: Learner  # the same on every device
    actors: Actors  # split by environment
    memory: jax.Array  # [B, L, M, D], split likewise


SHARED, SPLIT = PartitionSpec(), PartitionSpec("envs")


def stream(seed: Any, name: str) -> jax.Array:
    """Independent keys for each use of the seed. So evaluation's worlds are held out from training."""
    return jax.random.fold_in(jax.random.PRNGKey(seed), ("weights", "training", "shuffle", "evaluation").index(name))


def largest_divisor(number: int, limit: int) -> int:
    return next(divisor for divisor in range(max(1, min(number, limit)), 0, -1) if number % divisor == 0)


def new_actors(agent: Agent, key: jax.Array, count: int) -> tuple[Actors, jax.Array]:
    args = agent.args
    previous = jnp.zeros((count, agent.env.action_size + 1 if args.previous_action_reward else 0))
    memory = jnp.zeros((count, args.num_layers, args.window_mem, args.width))
    return Actors(unstarted(agent.env, key, count), previous), memory


def initial_state(agent: Agent, seed: Any) -> State:
    args = agent.args
    actors, memory = new_actors(agent, stream(seed, "training"), args.num_envs)
    observation = jax.tree.map(lambda x: x[:1, None].repeat(args.window_grad, axis=1), actors.inputs())
    stored = jnp.zeros((1, args.num_layers, args.window_mem + args.window_grad, args.width))
    params = agent.init(stream(seed, "weights"), observation, stored, jnp.zeros((1, args.window_grad), int))["params"]
    return State(Learner(params, make_optimizer(args).init(params)), actors, memory)


def to_tensors(tree: Any) -> Tensors:
    """Name every array by its path, and fetch it whole from all devices and processes."""
    if jax.process_count() > 1:
        tree = multihost_utils.process_allgather(tree, tiled=True)
    return {tensor_name(path): np.asarray(leaf) for path, leaf in jax.tree.leaves_with_path(tree)}


def from_tensors(shapes: Any, tensors: Tensors, prefix: str = "") -> Any:
    def find(path: Any, wanted: jax.ShapeDtypeStruct) -> np.ndarray:
        name = prefix + tensor_name(path)
        found = tensors[name].shape if name in tensors else "missing"
        require(
            found == wanted.shape,
            f"the checkpoint does not fit this network and environment ({name} is {found}, not {wanted.shape}): "
            "use the script and --env-id that it was trained with",
        )
        return tensors[name]

    return jax.tree.map_with_path(find, shapes)


def tensor_name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def start_jax(device: Device, cpu_devices: int, args: Args | None = None) -> None:
    """Settings that must precede JAX's first computation. A caller who has already computed keeps their own."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(machine.cache_dir("jax")))
        jax.config.update("jax_compilation_cache_max_size", 2**31)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    machine.reuse_freed_memory()
    with suppress(RuntimeError):
        jax.config.update("jax_num_cpu_devices", cpu_devices)
    if device == "cpu":
        jax.config.update("jax_platforms", "cpu")
    if args is not None and args.coordinator and not jax.distributed.is_initialized():
        jax.distributed.initialize(
            args.coordinator, args.num_processes, args.process_id, coordinator_bind_address=args.coordinator,
            cluster_detection_method="deactivate",
        )  # fmt: skip
    backend = jax.default_backend()
    require(
        device in ("auto", backend), f"--device {device} is not available, JAX runs on the {backend}: drop the flag"
    )


def make_mesh(args: Args) -> Mesh:
    """The devices that share the environments, equally many from each process."""
    processes = args.num_processes
    # XLA runs an environment's many small operations on one thread, so on a CPU each core is made a device.
    cores = min(machine.cores(), 8) if processes == 1 else 1  # hosts may differ in theirs
    start_jax(args.device, max((args.num_devices or 1) // processes, cores), args)
    present = jax.local_device_count()
    each = (args.num_devices or 0) // processes or largest_divisor(args.minibatch_envs // processes, present)
    require(
        each <= present, f"--num-devices {args.num_devices} is more than the {jax.device_count()} present: lower it"
    )
    return Mesh([device for process in range(processes) for device in jax.local_devices(process)[:each]], ("envs",))


def place(state: State, mesh: Mesh) -> State:
    """Spread a whole state, of which every process has a copy, over the devices."""

    def put(spec: PartitionSpec, leaf: Any) -> jax.Array:
        return jax.make_array_from_callback(leaf.shape, NamedSharding(mesh, spec), np.asarray(leaf).__getitem__)

    specs = (SHARED, SPLIT, SPLIT)
    return State(*(jax.tree.map(partial(put, spec), part) for spec, part in zip(specs, state, strict=True)))


def check_memory(args: Args, shapes: State, mesh: Mesh) -> float:
    """Estimate the bytes that this process needs (on an accelerator, each device), and refuse if they are not there."""
    learner, actors, memory = (sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(part)) for part in shapes)
    observations = sum(x.size * x.dtype.itemsize for x in shapes.actors.episodes.observation)
    width, local = max(args.width, args.qkv_width or 0, args.head_width or 0), len(mesh.local_devices)
    rollout = args.num_steps * (observations + 4 * args.num_envs * (args.num_layers * args.width + 80))
    attention = args.num_heads * (args.window_mem + args.window_grad)
    chunk = min(args.minibatch_envs // mesh.size * args.num_steps, max(chunk_steps(args), args.num_steps))
    backward = 4 * chunk * args.num_layers * (50 * width + 6 * attention)
    per_device = (4 * actors + 5 * memory + 3 * rollout) / mesh.size + 4 * learner + backward
    if jax.default_backend() == "cpu":
        needed, free = local * per_device + 1.5 * 2**30, machine.free_memory()  # the compiler takes the constant
    else:
        needed, free = per_device, (mesh.local_devices[0].memory_stats() or {}).get("bytes_limit", math.inf)
    machine.require_memory(needed, free, "--num-envs, --num-steps, --window-mem or --width")
    return needed


class Programs(NamedTuple):
    """The compiled parts of an update. Python calls them in turn, so it can show progress and stop in between."""

    begin: Callable[..., Acting]
    collect: Callable[..., tuple[Acting, Transition]]
    finish: Callable[..., tuple[Batch, jax.Array, tuple[Report, jax.Array]]]
    learn: Callable[..., tuple[Learner, Metrics]]
    stretch: int  # steps per call of collect


def compile_programs(agent: Agent, mesh: Mesh, state: State) -> Programs:
    args, params, on_cpu = agent.args, state.learner.params, jax.default_backend() == "cpu"
    stretch = largest_divisor(args.num_steps, 8192 // args.num_envs) if on_cpu else args.num_steps

    def build(function: Any, inputs: Any, outputs: Any, *examples: Any, donate: tuple[int, ...] = ()) -> Any:
        on_mesh = jax.shard_map(function, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False)
        shardings = jax.tree.map(partial(NamedSharding, mesh), (inputs, outputs))
        jitted = jax.jit(on_mesh, in_shardings=shardings[0], out_shardings=shardings[1], donate_argnums=donate)
        # By default XLA aborts if a CPU device waits 40 s for another, as it may when the process is suspended.
        options: dict[str, Any] = {"xla_cpu_collective_call_terminate_timeout_seconds": 10**6}
        return jitted.lower(*examples).compile(options)

    begin = build(partial(begin_rollout, agent), (SHARED, SPLIT, SPLIT), SPLIT, params, state.actors, state.memory)
    acting = begin.out_info
    play = build(partial(collect, agent, stretch), (SHARED, SPLIT, SHARED), SPLIT, params, acting, 0, donate=(1,))
    stretches = [play.out_info[1]] * (args.num_steps // stretch)
    finish = build(
        partial(finish_rollout, agent), (SHARED, SPLIT, SPLIT, SPLIT), (SPLIT, SPLIT, SHARED),
        params, acting, state.memory, stretches,
    )  # fmt: skip
    lesson, batch = Lesson(np.uint32(0), 0, 0, 0, 0.0, 0.0), finish.out_info[0]
    step = build(partial(learn, agent), (SHARED, SPLIT, SHARED), SHARED, state.learner, batch, lesson, donate=(0,))
    return Programs(begin, play, finish, step, stretch)


# ------------------------------------------------------------------------------------------------------- training

Tick = Callable[[float], None]  # told the share of an update that is done


def rollout(args: Args, programs: Programs, state: State, tick: Tick) -> tuple[State, Batch, dict[str, float]]:
    params, stretches = state.learner.params, []
    acting = programs.begin(params, state.actors, state.memory)
    for start in range(0, args.num_steps, programs.stretch):
        acting, stretch = programs.collect(params, acting, start)
        stretches.append(jax.block_until_ready(stretch))
        tick((start + programs.stretch) / args.num_steps / (1 + args.update_epochs))
    batch, memory, (report, explained_variance) = programs.finish(params, acting, state.memory, stretches)
    metrics = {**report.means(), "losses/explained_variance": float(explained_variance)}
    return state._replace(actors=acting[0], memory=memory), batch, metrics


def improve(
    args: Args, programs: Programs, learner: Learner, batch: Batch, update: int, tick: Tick
) -> tuple[Learner, dict[str, float]]:
    learning_rate, ent_coef = schedules(args, update)
    learner = jax.tree.map(jnp.copy, learner)  # `learn` works in place, and a stop must find the old weights
    history: list[Metrics] = []
    for epoch in range(args.update_epochs):
        for minibatch in range(args.num_minibatches):
            lesson = Lesson(np.uint32(args.seed), update, epoch, minibatch, learning_rate, ent_coef)
            learner, losses = programs.learn(learner, batch, lesson)
            history.append(jax.device_get(losses))
            tick((1 + len(history) / args.num_minibatches) / (1 + args.update_epochs))
        kl = np.mean([losses["approx_kl"] for losses in history[-args.num_minibatches :]])
        if args.target_kl is not None and kl > args.target_kl:
            break
    metrics = {f"losses/{name}": float(np.mean([losses[name] for losses in history])) for name in history[0]}
    # Before the first step the weights are those that acted: more than rounding error means the two paths disagree.
    metrics["losses/ratio_error"] = float(history[0]["ratio_error"])
    used = {"charts/learning_rate": learning_rate, "charts/ent_coef": ent_coef, "charts/gradient_steps": len(history)}
    return learner, {**metrics, **used}


def train(args: Args) -> dict[str, Any]:
    """Train, or resume, and return the run's summary."""
    mesh = make_mesh(args)
    agent = Agent(args, make_env(args.env_id, args.chain_length))
    initial = jax.jit(partial(initial_state, agent))
    shapes = initial.eval_shape(np.uint32(args.seed))
    memory_needed = check_memory(args, shapes, mesh)

    def gather(number: int) -> list[int]:
        return multihost_utils.process_allgather(number).tolist() if args.num_processes > 1 else [number]

    with Run[State](
        args, to_tensors, args.num_updates, args.steps_per_update, policy_prefix="learner/params/",
        leader=args.process_id == 0, gather=gather,
    ) as run:  # fmt: skip
        slow = jax.default_backend() == "cpu" and args.total_timesteps >= 10**8
        run.say(
            f"{args.env_id}: {args.num_updates:,} updates of {args.steps_per_update:,} steps on {mesh.size} "
            f"{jax.default_backend()} device(s), in about {memory_needed / 2**30:.1f} GiB of memory. "
            + ("This budget wants a GPU; --preset cpu is made for a CPU. " if slow else "")
            + "Compiling (minutes for Craftax the first time)..."
        )
        state = place(from_tensors(shapes, run.saved) if run.saved else initial(np.uint32(args.seed)), mesh)
        programs = compile_programs(agent, mesh, state)
        for update in run.iterations(state):
            state, batch, played = rollout(args, programs, state, run.tick)
            learner, learned = improve(args, programs, state.learner, batch, update, run.tick)
            state = state._replace(learner=learner)
            del batch  # or the next rollout would be made beside it
            run.record(state, {**played, **learned})
    return run.summary


# ----------------------------------------------------------------------------------------------------- evaluation

_EVAL_ENVS, _EVAL_STRETCH, _VIDEO_STEPS = 32, 32, 1000


def load_agent(args: EvalArgs) -> tuple[Agent, Params]:
    checkpoint = load_checkpoint(Path(args.checkpoint), Args.method)
    changes = {name: getattr(args, name) for name in ("env_id", "chain_length") if getattr(args, name) is not None}
    trained = Args.from_settings(checkpoint.settings, **changes)
    agent = Agent(trained, make_env(trained.env_id, trained.chain_length))
    shapes = jax.eval_shape(partial(initial_state, agent), 0).learner.params
    if args.policy == "random":  # which ignores the network, so it can play any environment
        return agent, jax.tree.map(jnp.zeros_like, shapes)
    return agent, jax.device_put(from_tensors(shapes, checkpoint.tensors, "learner/params/"))


def evaluate(args: EvalArgs) -> dict[str, Any]:
    """Episode n is the (n // 32)th of environment n % 32. Each is played out, so short ones are not favoured."""
    if args.video is not None:
        check_output_path(Path(args.video), "--video", ".gif")
    start_jax(args.device, min(machine.cores(), 8))
    agent, params = load_agent(args)
    choices: dict[str, Choose] = {
        "trained": sample,
        "greedy": lambda policy, _: policy.mode(),
        "random": lambda _, key: agent.env.random_action(key),
    }

    @partial(jax.jit, donate_argnums=1)
    def play(params: Params, acting: Acting, start: jax.Array) -> tuple[Acting, Any]:
        step = make_step(agent, params, choices[args.policy])

        def watched_step(acting: Acting, t: jax.Array) -> tuple[Acting, Any]:
            acting, transition = step(acting, t)
            episodes = acting[0].episodes
            return acting, (transition.report, episodes.number, jax.tree.map(lambda x: x[0], episodes))

        return jax.lax.scan(watched_step, acting, start + jnp.arange(_EVAL_STRETCH))

    begin = jax.jit(lambda params, key: begin_rollout(agent, params, *new_actors(agent, key, _EVAL_ENVS)))
    acting = begin(params, stream(np.uint32(args.seed), "evaluation"))
    results, film = [], []
    with tqdm(total=args.episodes, unit="episode") as bar:
        for start in itertools.count(0, _EVAL_STRETCH):
            acting, outputs = play(params, acting, start)
            report, number, first_env = jax.device_get(outputs)
            wanted = number * _EVAL_ENVS + np.arange(_EVAL_ENVS) < args.episodes
            results.append(report.values[wanted & (report.column("charts/episodes") > 0)])
            bar.update(len(results[-1]))
            if args.video is not None and start < _VIDEO_STEPS:
                film += [jax.tree.map(itemgetter(t), first_env) for t in np.flatnonzero(number[:, 0] == 0)]
            if sum(map(len, results)) == args.episodes:
                break
            in_time = np.all(np.asarray(acting[0].episodes.age)[wanted[-1]] <= args.max_episode_steps)
            require(in_time, f"an episode outlasted --max-episode-steps {args.max_episode_steps}: raise it")
    if args.video is not None:
        save_gif(Path(args.video), draw_episode(agent.env, film[:_VIDEO_STEPS]))
    played = Report(report.names, np.concatenate(results))
    return {"env_id": agent.args.env_id, "policy": args.policy, **played.score()}


def main() -> None:
    run_command(Args, train, EvalArgs, evaluate)


if __name__ == "__main__":
    main()
