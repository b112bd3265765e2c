"""Multi-agent path finding with social value orientation (SYLPH; He et al. 2024, arXiv:2408.03063), by PPO on Ray.

    python mapf_ppo_ray.py --preset cpu                  train on a laptop
    python mapf_ppo_ray.py eval --video play.gif         score and watch the bundled policy
    python mapf_ppo_ray.py eval --map M.map --scen S.scen --num-agents 32 --plan plan.txt

All agents share one network. Each picks a move and a social value orientation (SVO): how much its partner's reward
weighs beside its own. In a conflict the more prosocial agent gives way.
docs/mapf.md lists the differences from the original.

Shapes: B worlds, N agents, T steps of a rollout, S world-steps of a batch, R = S N rows, D width, K SVO levels.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from common import machine, toom_cook
from common.checkpoint import Tensors, load_checkpoint, named
from common.cli import check_command_line, require_extra, run_command
from common.errors import require
from common.ray_session import check_installed, ray_session
from common.run import Run, starting_weights
from common.settings import Count, Device, RunArgs, require_between, require_multiple

if __name__ == "__main__":
    require_extra("mapf")

from envs.mapf.baselines import Policy
from envs.mapf.episodes import STATISTICS, Episodes
from envs.mapf.hints import NUM_HINTS
from envs.mapf.jobs import Job, run_job
from envs.mapf.maps import Generator, Kind
from envs.mapf.views import NUM_PLANES, VECTOR_SIZE
from envs.mapf.worlds import NUM_ACTIONS, NUM_LEVELS, PROSOCIAL, Observation, Rules, Worlds

PRESETS: dict[str, dict[str, Any]] = {
    "paper": {},
    "cpu": dict(
        num_agents=24, maps=("random", "maze"), sides=(10, 18), density=(0.1, 0.35), max_steps=64,
        view=5, hints=True, collision_cost=0.8, progress_reward=0.3, network="small", width=192, message_width=16,
        total_timesteps=1_500_000, num_envs=64, envs_per_task=32, num_steps=32, update_epochs=1, checkpoint_every=50,
        learning_rate=1e-3, final_learning_rate=0.0, gae_lambda=0.7, value_clip=10.0, max_grad_norm=1.0,
        gamma=0.97, ent_coef=0.04, vf_coef=0.2, valid_coef=0.2,
    ),
    "smoke": dict(
        width=32, message_width=16, num_heads=2, view=5, hints=True, num_agents=3, sides=(5, 6), max_steps=10,
        maps=("random", "house", "maze", "corridor"), total_timesteps=192, num_envs=6, num_steps=8, update_epochs=2,
        num_minibatches=2, learning_rate=1e-3, checkpoint_every=1,
    ),
}  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class Args(RunArgs):
    """Train a path-finding policy. `eval` scores one, or solves your own instance."""

    method: ClassVar = "mapf"
    presets: ClassVar = PRESETS
    may_change: ClassVar = (*RunArgs.may_change, "total_timesteps", "num_workers", "num_threads")
    per_launch: ClassVar = (*RunArgs.per_launch, "ray_address")

    num_agents: int = 8
    """in each world; a policy runs with any other number"""
    maps: tuple[Kind, ...] = ("random",)
    """each episode draws one of these kinds; repeat a kind to draw it more often"""
    sides: tuple[int, int] | None = None
    """the least and most side of a map; by default 10 40 for random, 10 39 for house and 10 70 for maze"""
    density: tuple[float, float] = (0.0, 0.3)
    """the least and most share of walls in a random map"""
    warehouse_blocks: tuple[int, int] = (1, 1)
    """blocks of 33 x 33 cells, down and across"""
    max_steps: int = 256
    """an unsolved episode is cut after so many"""
    view: int = 9
    """side of the window that an agent sees; odd"""
    hints: bool = False
    """also show the neighbours' intentions and what lies down each way, and turn the view along the route"""
    step_cost: float = 0.3
    """for a step that ends off the goal"""
    collision_cost: float = 2.0
    """for hitting a wall, or being blamed for a conflict"""
    blocking_cost: float = 1.0
    """for each agent blocked by waiting on the goal"""
    progress_reward: float = 0.0
    """added for a step towards the goal, and taken for a step away"""

    svo: Literal["learned", "fixed", "random", "none"] = "learned"
    """how levels are chosen; none also drops the shared rewards and the yielding of parked agents"""
    svo_hold: int = 0
    """0 redraws the level each step and leaves the moves free of it; above 0, it is held so long and conditions them"""
    svo_level: int = 5
    """for --svo fixed: from 0 (selfish) to 9 (prosocial)"""

    network: Literal["paper", "small"] = "paper"
    """convolutions and attention, or linear layers alone"""
    width: int = 512
    """of the trunk; the convolutions have a quarter and a half as many channels"""
    message_width: int = 512
    """of what partners tell each other"""
    num_heads: int = 16
    """of the paper network's attention"""
    load_model: Path | None = None
    """start from this checkpoint's weights"""

    total_timesteps: Count = 20_000_000
    """the budget in steps of a world, each of which moves all its agents; rounded down to whole iterations"""
    num_envs: int = 16
    """worlds played in each iteration"""
    num_steps: int = 256
    """steps of each per iteration"""
    update_epochs: int = 10
    """passes over an iteration's steps"""
    num_minibatches: int = 16
    """gradient steps per pass"""
    learning_rate: float = 1e-5
    """of Adam"""
    final_learning_rate: float | None = None
    """the rate moves linearly to this over the budget; by default it is constant"""
    gamma: float = 0.95
    """discount per step"""
    gae_lambda: float = 0.95
    """0 trusts the critic after one step, 1 uses whole returns"""
    clip_coef: float = 0.2
    """how far from 1 a probability ratio may move with gain"""
    value_clip: float = 0.2
    """how far from the rollout's a value may move with gain"""
    ent_coef: float = 0.01
    """weight of both entropy bonuses"""
    vf_coef: float = 0.08
    """weight of the value loss"""
    valid_coef: float = 0.5
    """weight of the loss for predicting which actions are valid"""
    blocking_coef: float = 0.5
    """weight of the loss for predicting that one blocks another"""
    max_grad_norm: float = 10.0
    """longer gradients are scaled down to this norm"""

    num_workers: int | None = None
    """Ray workers for the rollouts; by default one per core, up to the number of tasks. 0 needs no Ray"""
    envs_per_task: int = 2
    """worlds that a worker plays together; unlike the number of workers, this changes the random draws"""
    ray_address: str | None = None
    """join this Ray cluster (host:port) instead of starting Ray here"""
    num_threads: int | None = None
    """CPU threads for the updates; by default one per core"""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_between(self, 1, 2**20, "max_steps num_envs num_steps update_epochs num_minibatches envs_per_task")
        require_between(self, 4, 4096, "width message_width")
        require_between(self, 1, 4096, "num_heads num_threads")
        require_between(self, 0, 4096, "num_workers svo_hold")
        require_between(self, 0, PROSOCIAL, "svo_level")
        require_between(self, 0, 1, "gamma gae_lambda learning_rate final_learning_rate")
        require_between(self, 0, 1e3, "step_cost collision_cost blocking_cost progress_reward")
        require_between(self, 0, 1e3, "ent_coef vf_coef valid_coef blocking_coef")
        require_between(self, 1e-9, 1e9, "clip_coef value_clip max_grad_norm")
        require(self.view in range(3, 33, 2), f"--view must be odd and between 3 and 31, not {self.view}")
        require_multiple(self, "num_envs", "envs_per_task")
        if self.network == "paper":
            require_between(self, 16, 4096, "width")
            require_multiple(self, "width", "num_heads")
            require_multiple(self, "message_width", "num_heads")
        steps = self.iteration_steps
        require(steps % self.num_minibatches == 0, f"--num-minibatches must divide an iteration's {steps} steps")
        require(self.num_iterations >= 1, f"--total-timesteps is less than one iteration: raise it to {steps}")
        require(self.num_workers != 0 or not self.ray_address, "--ray-address needs --num-workers above 0")
        _ = self.generator  # which checks its own flags

    @property
    def iteration_steps(self) -> int:
        return self.num_envs * self.num_steps

    @property
    def num_iterations(self) -> int:
        return self.total_timesteps // self.iteration_steps

    @property
    def num_tasks(self) -> int:
        return self.num_envs // self.envs_per_task

    @property
    def generator(self) -> Generator:
        return Generator(self.num_agents, self.maps, self.sides, self.density, self.warehouse_blocks)

    @property
    def rules(self) -> Rules:
        costs = self.step_cost, self.collision_cost, self.blocking_cost, self.progress_reward
        return Rules(self.view, self.hints, True, self.svo != "none", *costs)


@dataclass(frozen=True, kw_only=True)
class EvalArgs(Job):
    """Score a policy, solve an instance, or validate a plan. Prints JSON."""

    checkpoint: Path | None = None
    """a checkpoint, or a run folder for its best one; by default the bundled policy"""
    sample: bool = True
    """draw the moves from the policy, which breaks deadlocks, rather than take the likeliest"""
    device: Device = "auto"
    """auto takes the best kind present"""


if __name__ == "__main__":  # --help and mistakes in the flags need not wait for the slow imports
    check_command_line(Args, EvalArgs)

import torch
from torch import Tensor, nn
from torch.nn import functional

# ---------------------------------------------------------------------------------------------------------- model


class Convolutions(nn.Module):
    """Two stages of three convolutions and a pooling."""

    def __init__(self, view: int, width: int) -> None:
        super().__init__()
        channels = [NUM_PLANES, *[width // 4] * 3, *[width // 2] * 3]
        self.layers = nn.ModuleList(nn.Conv2d(channels[i], channels[i + 1], 3 - i // 3, padding=1) for i in range(6))
        self.out = nn.Linear(((view // 2 + 3) // 2) ** 2 * channels[-1], width - 12)

    def forward(self, x: Tensor) -> Tensor:  # [R, 9, V, V] -> [R, D - 12]
        if x.device.type == "cpu" and torch.is_grad_enabled():
            return self.out(self.with_fewer_products(x)).relu()
        x = x.contiguous(memory_format=torch.channels_last)
        for index, layer in enumerate(self.layers):
            x = (functional.max_pool2d(layer(x), 2) if index % 3 == 2 else layer(x)).relu_()
        return self.out(x.permute(0, 2, 3, 1).flatten(1)).relu()

    def with_fewer_products(self, x: Tensor) -> Tensor:
        """The same function in a third of the arithmetic, for the large batches of a CPU's updates."""

        def along_both_sides(matrix: Tensor, x: Tensor) -> Tensor:  # [P, V], [V, V, ...] -> [P, P, ...]
            across = torch.bmm(matrix.expand(len(x), -1, -1), x.flatten(2))
            return (matrix @ across.flatten(1)).view(len(matrix), len(matrix), *x.shape[2:])

        x = x.permute(2, 3, 0, 1)  # [V, V, R, channels]
        for index, layer in enumerate(self.layers):
            weight, bias = layer.parameters()
            signal, kernel, back = map(x.new_tensor, toom_cook.transforms(len(x), weight.shape[-1], padding=1))
            products = along_both_sides(signal, x) @ along_both_sides(kernel, weight.permute(2, 3, 1, 0))
            x = along_both_sides(back, products)
            if index % 3 == 2:
                pooled = functional.max_pool2d(x.flatten(2)[None].permute(0, 3, 1, 2), 2)
                x = pooled[0].permute(1, 2, 0).unflatten(2, x.shape[2:])
            x = (x + bias).relu_()
        return x.permute(2, 0, 1, 3).flatten(1)


class Block(nn.Module):
    """Pre-norm attention and MLP, each with a residual connection."""

    def __init__(self, width: int, heads: int, activation: nn.Module, scale: float, bias: bool = True) -> None:
        super().__init__()
        self.heads, self.scale, self.norm = heads, scale, nn.LayerNorm(width)
        self.key = nn.Linear(width, width, bias=False)  # a bias here would shift all of a query's scores alike
        self.query, self.value, self.out = (nn.Linear(width, width, bias=bias) for _ in range(3))
        self.mlp = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), activation, nn.Linear(width, width))

    def forward(self, tokens: Tensor) -> Tensor:  # [R, L, D]
        normed = self.norm(tokens)
        q, k, v = (f(normed).unflatten(-1, (self.heads, -1)) for f in (self.query, self.key, self.value))
        weights = ((q[:, :, None] * k[:, None]).sum(-1) * self.scale).softmax(2)  # [R, L, L, heads]
        return self.finish(tokens, (weights[..., None] * v[:, None]).sum(2).flatten(2))

    def read(self, token: Tensor, memory: Tensor) -> Tensor:  # [R or 1, D], [R, L, D] -> [R, D]
        """One token attends to many. The key and value matrices meet the one, so the many need no projection."""
        key, value = (f.weight.unflatten(0, (self.heads, -1)) for f in (self.key, self.value))  # [heads, D / heads, D]
        query, memory = self.query(self.norm(token)).unflatten(-1, (self.heads, -1)) * self.scale, self.norm(memory)
        probes = torch.einsum("rhe,hed->rdh", query, key).squeeze(0)
        mixed = (memory @ probes).softmax(1).transpose(1, 2) @ memory  # [R, heads, D]
        read = torch.einsum("rhd,hed->rhe", mixed, value).flatten(1)
        return self.finish(token, read if self.value.bias is None else read + self.value.bias)

    def finish(self, x: Tensor, attended: Tensor) -> Tensor:
        x = x + self.out(attended)
        return x + self.mlp(x)


class MessageAttention(nn.Module):
    """An agent's own message attends to what arrives over zero, one and two hops."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.among = Block(width, heads, nn.GELU(), width**-0.5)
        self.across = Block(width, heads, nn.ReLU(), (width // heads) ** -0.5, bias=False)

    def forward(self, hops: Tensor) -> Tensor:  # [R, 3, D] -> [R, D]
        return self.across.read(hops[:, 0], self.among(hops))


class SemanticTransformer(nn.Module):
    """A class token reads 16 tokens, which differ only by their learned positions."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.token, self.out = nn.Linear(width, width, bias=False), nn.Linear(width, width)
        self.positions = nn.Parameter(0.02 * torch.randn(17, width))  # the first is the class token
        self.block = Block(width, heads, nn.GELU(), width**-0.5)

    def forward(self, x: Tensor) -> Tensor:  # [R, D]
        is_copy = torch.arange(17, device=x.device).clamp(max=1).to(x.dtype)[:, None]
        tokens = torch.addcmul(self.positions, is_copy, self.token(x)[:, None])
        return self.out(self.out(self.block.read(self.positions[:1], tokens)))


def message_hops(x: Tensor, partner: Tensor) -> Tensor:  # [S, N, D], [S, N] -> [R, 3, D]
    """x, norm(A) x and norm(A A) x, where A links each agent with its partner and norm(M) = D^-1/2 M D^-1/2.

    A is never built, so the cost is linear in the number of agents.
    """
    rows = torch.arange(partner.numel(), device=x.device)
    x, partner = x.flatten(0, 1), (partner + rows.view_as(partner)[:, :1]).flatten()
    one_sided = (partner[partner] != rows)[:, None]

    def spread(x: Tensor) -> Tensor:  # A x
        return x.index_select(0, partner).index_add(0, partner, x * one_sided)

    degree = spread(torch.ones_like(x[:, :1]))
    one, two = degree.rsqrt(), spread(degree).rsqrt()
    return torch.stack([x, one * spread(one * x), two * spread(spread(two * x))], dim=1)


class Prediction(NamedTuple):
    moves: Tensor  # [S, N, K, 5] logits given each level, in the view's frame; all alike unless levels are held
    levels: Tensor  # [S, N, K] logits
    values: Tensor  # [S, N, 2] of the pair reward and of the SVO-weighted reward
    blocking: Tensor  # [S, N] logit

    def moves_given(self, level: Tensor) -> Tensor:  # [S, N] -> [S, N, 5]
        return self.moves.take_along_dim(level[..., None, None], dim=2)[:, :, 0]


class Network(nn.Module):
    def __init__(self, args: Args, vector_size: int = VECTOR_SIZE) -> None:
        super().__init__()
        width, talk, paper = args.width, args.message_width, args.network == "paper"
        self.sight = Convolutions(args.view, width) if paper else nn.Flatten()
        self.vector, self.message = nn.Linear(vector_size, 12), nn.Linear(vector_size + NUM_LEVELS, talk)
        self.listen = MessageAttention(talk, args.num_heads) if paper else nn.Flatten()
        sizes = (width - 12, 12 + talk) if paper else (NUM_PLANES * args.view**2, 12 + 3 * talk)
        self.merge = nn.Linear(sum(sizes) + NUM_HINTS * args.hints, width)
        self.residual = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))
        self.summary = SemanticTransformer(width, args.num_heads) if paper else nn.Identity()
        self.head_sizes = NUM_ACTIONS, NUM_LEVELS, 2, 1, NUM_LEVELS * NUM_ACTIONS * bool(args.svo_hold)
        self.heads = nn.Linear(width, sum(self.head_sizes))
        for layer in self.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d):
                nn.init.xavier_uniform_(layer.weight, gain=0.1 if layer is self.heads and not paper else 1.0)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)

    def forward(self, seen: Observation) -> Prediction:
        planes, hints, vector, svo, partner, _ = (torch.as_tensor(x, device=self.heads.weight.device) for x in seen)
        hops = message_hops(self.message(torch.cat([vector, svo], -1)).relu(), partner)
        sight, hints = self.sight(planes.flatten(0, 1).to(vector.dtype)), hints.flatten(0, 1).to(vector.dtype) / 255
        parts = sight, hints, torch.cat([self.vector(vector).relu().flatten(0, 1), self.listen(hops)], -1)
        x: Tensor = self.merge.bias  # part by part, so that no gradient is computed for raw inputs
        for part, weight in zip(parts, self.merge.weight.split([part.shape[1] for part in parts], 1), strict=True):
            x = torch.addmm(x, part, weight.T)
        x = self.summary((x + self.residual(x)).relu()).unflatten(0, partner.shape)
        moves, levels, values, blocking, by_level = self.heads(x).split(self.head_sizes, -1)
        moves = moves[:, :, None].expand(-1, -1, NUM_LEVELS, -1)
        return Prediction(
            moves + by_level.view_as(moves) if by_level.numel() else moves, levels, values, blocking[..., 0]
        )


def make_network(args: Args, weights: Tensors | None = None) -> Network:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(args.seed)
        network = Network(args)
    if weights is not None:
        load_weights(network, weights)
    return network


def load_weights(network: Network, tensors: Tensors) -> None:
    weights = {name: torch.tensor(x) for name, x in named(tensors, "params/").items()}
    fits = {name: x.shape for name, x in weights.items()} == {name: x.shape for name, x in network.state_dict().items()}
    require(fits, "the checkpoint does not fit this network: use its --preset, widths, --view, --hints and --svo-hold")
    network.load_state_dict(weights)


# --------------------------------------------------------------------------------------------------------- acting


class Decision(NamedTuple):
    level: np.ndarray  # [B, N]
    chosen: np.ndarray  # [B, N] the network drew that level now: it was not forced, held or scripted
    svo: np.ndarray  # [B, N, K] the distribution whose mean settles conflicts
    log_probs: np.ndarray  # [B, N, 5] of the moves
    level_log_probs: np.ndarray  # [B, N, K]
    values: np.ndarray  # [B, N, 2]


def draw(log_probs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    below = np.exp(log_probs[..., :-1]).cumsum(-1) < rng.random((*log_probs.shape[:-1], 1))
    return below.sum(-1)


@torch.no_grad()
def decide(args: Args, network: Network, worlds: Worlds, seen: Observation, rng: np.random.Generator) -> Decision:
    """The upper level picks an SVO; the lower gives the distribution of moves."""
    prediction = network(seen)
    level_log_probs = prediction.levels.log_softmax(-1).cpu().numpy()
    if args.svo == "learned":
        level = draw(level_log_probs, rng)
    elif args.svo == "random":
        level = rng.integers(NUM_LEVELS, size=worlds.cells.shape)
    else:
        level = np.full(worlds.cells.shape, args.svo_level if args.svo == "fixed" else 0)
    due = (worlds.time % max(args.svo_hold, 1) == 0)[:, None]
    forced = worlds.on_goal & worlds.rules.parked_yield
    np.copyto(worlds.held, level, casting="unsafe", where=due)
    level = np.where(forced, PROSOCIAL, worlds.held).astype(np.int64)
    as_in_the_original = args.svo == "learned" and not args.svo_hold  # conflicts see the mean, not the draw
    svo = np.exp(level_log_probs) if as_in_the_original else np.eye(NUM_LEVELS, dtype=np.float32)[level]
    moves = prediction.moves_given(torch.as_tensor(level, device=prediction.moves.device)).log_softmax(-1)
    chosen = due & ~forced & (args.svo == "learned")
    return Decision(level, chosen, svo, moves.cpu().numpy(), level_log_probs, prediction.values.cpu().numpy())


def shared_rewards(reward: np.ndarray, partner: np.ndarray, level: np.ndarray) -> np.ndarray:  # [B, N] -> [B, N, 2]
    """The pair's mean reward, and cos(theta) r_own + sin(theta) r_partner, where theta is 5 degrees a level."""
    partners, theta = np.take_along_axis(reward, partner, -1), math.radians(5) * level
    return np.stack([(reward + partners) / 2, np.cos(theta) * reward + np.sin(theta) * partners], -1, dtype=np.float32)


def gae(
    reward: np.ndarray,  # [T, ...] for the action taken at t
    value: np.ndarray,  # V(s_t)
    next_value: np.ndarray,  # V of the state that action led to, before any reset; 0 if solved
    ended: np.ndarray,  # solved or out of time
    gamma: float,
    lam: float,
) -> np.ndarray:
    """A_t = delta_t + gamma * lam * A_{t+1} within an episode (Schulman et al. 2016, eq. 16)."""
    advantage = reward + gamma * next_value - value
    for t in reversed(range(len(reward) - 1)):
        advantage[t] += np.where(ended[t], 0, gamma * lam * advantage[t + 1])
    return advantage


class Steps(NamedTuple):
    """What the loss needs beside the observations. The last axis of size 2 is for moves and for levels."""

    action: Any  # [S, N] in the view's frame
    level: Any  # [S, N]
    chosen: Any  # [S, N]
    log_prob: Any  # [S, N, 2]
    valid: Any  # [S, N, 5]
    blocking: Any  # [S, N]
    value: Any  # [S, N, 2]
    advantage: Any  # [S, N, 2]


class Rollout(NamedTuple):
    seen: Observation
    steps: Steps
    episodes: np.ndarray  # a row of STATISTICS for each that ended


@torch.no_grad()
def play(args: Args, network: Network, episodes: Episodes, rng: np.random.Generator) -> Rollout:
    worlds, results = episodes.worlds, [np.empty((0, len(STATISTICS)))]
    observations, steps, consequences = [], [], []
    for _ in range(args.num_steps):
        seen = worlds.observe()
        level, chosen, svo, log_probs, level_log_probs, value = decide(args, network, worlds, seen, rng)
        action = draw(log_probs, rng)
        outcome, solved, timed_out = episodes.step(pick(seen.frame, action), svo, rng)
        reward = shared_rewards(outcome.reward, seen.partner, level)
        if args.svo == "none":
            reward[:] = outcome.reward[..., None]
        final_value, ended = np.zeros_like(value), solved | timed_out
        if timed_out.any():  # the episode would have gone on, so its true last state is valued
            final_value[timed_out] = network(worlds.take(timed_out).observe()).values.numpy()
        if ended.any():
            results.append(episodes.restart(ended, rng))
        log_prob = np.stack([pick(log_probs, action), pick(level_log_probs, level)], -1)
        valid = np.take_along_axis(outcome.valid, seen.frame, -1)
        observations.append(seen)
        steps.append((action, level, chosen, log_prob, valid, outcome.blocked > 0, value))
        consequences.append((reward, value, final_value, ended[:, None, None]))

    reward, value, final_value, ended = map(np.stack, zip(*consequences, strict=True))  # [T, B, N, 2]
    following = np.concatenate([value[1:], network(worlds.observe()).values.numpy()[None]])
    advantage = gae(reward, value, np.where(ended, final_value, following), ended, args.gamma, args.gae_lambda)
    batch = Steps(*map(np.concatenate, [*zip(*steps, strict=True), advantage]))
    return Rollout(Observation(*map(np.concatenate, zip(*observations, strict=True))), batch, np.concatenate(results))


def pick(options: np.ndarray, index: np.ndarray) -> np.ndarray:
    return np.take_along_axis(options, index[..., None], -1)[..., 0]


# -------------------------------------------------------------------------------------------------------- workers


class Worker:
    """Plays tasks. A result depends on the call's arguments alone, so any worker may play any task, or replay it."""

    def __init__(self, args: Args) -> None:
        machine.reuse_freed_memory()
        self.args, self.network = args, make_network(args)
        self.episodes = Episodes(args.envs_per_task, args.generator, args.rules, args.max_steps)

    def run(self, weights: Tensors, saved: Tensors, iteration: int, task: int) -> tuple[Rollout, Tensors]:
        """Continue a task's saved worlds. Returns the rollout, and the worlds after it."""
        torch.set_num_threads(1)  # sums round alike in every process
        rng = np.random.default_rng([self.args.seed, 1, iteration, task])
        load_weights(self.network, weights)
        if saved:
            self.episodes.restore(saved)
        else:
            self.episodes.restart(np.ones(self.args.envs_per_task, bool), rng)
        return play(self.args, self.network, self.episodes, rng), self.episodes.tensors()


Collect = Callable[[Tensors, Sequence[Tensors], int], list[tuple[Rollout, Tensors]]]


def count_workers(args: Args) -> int:
    wanted = args.num_tasks if args.ray_address else machine.cores()
    return min(wanted if args.num_workers is None else args.num_workers, args.num_tasks)


@contextmanager
def workers(args: Args, waiting: Callable[[], None] = lambda: None) -> Iterator[Collect]:
    """Yield a function that plays every task once. It calls `waiting` now and then."""
    count = count_workers(args)
    if not count:
        worker = Worker(args)

        def collect_here(weights: Tensors, saved: Sequence[Tensors], iteration: int) -> list[tuple[Rollout, Tensors]]:
            results = []
            for task, each in enumerate(saved):
                waiting()
                results.append(worker.run(weights, each, iteration, task))
            return results

        yield collect_here
        return

    home = Path(machine.__file__).parents[1]
    code = [Path(__file__), home / "common", home / "envs"]
    with ray_session(args.ray_address, count, 3 * sum(memory_needs(args)[:2]), code) as ray:
        cpus = int(ray.cluster_resources().get("CPU", 0))  # an actor that finds none would wait for ever
        count = min(count, cpus) if args.num_workers is None else count
        require(0 < count <= cpus, f"the cluster has {cpus} CPUs: add nodes, or lower --num-workers")
        remote_worker = ray.remote(num_cpus=1, max_restarts=-1, max_task_retries=10)(Worker)
        actors = [remote_worker.remote(args) for _ in range(count)]

        def collect(weights: Tensors, saved: Sequence[Tensors], iteration: int) -> list[tuple[Rollout, Tensors]]:
            shared = ray.put(weights)
            calls = [actors[task % count].run.remote(shared, each, iteration, task) for task, each in enumerate(saved)]
            while ray.wait(calls, num_returns=len(calls), timeout=0.5)[1]:
                waiting()
            return ray.get(calls)

        yield collect


# ------------------------------------------------------------------------------------------------------- learning


def ppo_loss(args: Args, prediction: Prediction, steps: Steps, scaled_advantage: Tensor) -> dict[str, Tensor]:
    """Two-level PPO with crossed advantages: moves learn from the pair reward, levels from the SVO-weighted one.

    Every entry is a mean over agent-steps. `steps.chosen` weighs the levels, so that forced ones teach nothing.
    """
    logits = prediction.moves_given(steps.level)
    moves, levels = logits.log_softmax(-1), prediction.levels.log_softmax(-1)
    log_prob = torch.cat([moves.gather(-1, steps.action[..., None]), levels.gather(-1, steps.level[..., None])], -1)
    log_ratio = (log_prob - steps.log_prob) * torch.stack([torch.ones_like(steps.chosen), steps.chosen.sign()], -1)
    ratio = log_ratio.exp()
    gain = torch.minimum(
        ratio * scaled_advantage, ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef) * scaled_advantage
    )
    returns = steps.value + steps.advantage
    clipped = steps.value + (prediction.values - steps.value).clamp(-args.value_clip, args.value_clip)
    terms = dict(
        policy_loss=-gain[..., 0].mean(),
        svo_loss=-(steps.chosen * gain[..., 1]).mean(),
        entropy=-(moves.exp() * moves).sum(-1).mean(),
        svo_entropy=-(steps.chosen * (levels.exp() * levels).sum(-1)).mean(),
        value_loss=torch.maximum((prediction.values - returns).square(), (clipped - returns).square()).mean(),
        valid_loss=functional.binary_cross_entropy_with_logits(logits, steps.valid.to(logits)),
        blocking_loss=functional.binary_cross_entropy_with_logits(prediction.blocking, steps.blocking.to(logits)),
    )
    weights = 1, 1, -args.ent_coef, -args.ent_coef, args.vf_coef, args.valid_coef, args.blocking_coef
    terms["total"] = torch.stack(list(terms.values())) @ logits.new_tensor(weights)
    with torch.no_grad():
        terms["approx_kl"] = (ratio - 1 - log_ratio)[..., 0].mean()
        terms["clipfrac"] = ((ratio[..., 0] - 1).abs() > args.clip_coef).float().mean()
        terms["ratio_error"] = (ratio - 1).abs().mean()
        terms["blocking_accuracy"] = ((prediction.blocking > 0) == steps.blocking).float().mean()
    return terms


def chunk_steps(args: Args, device: torch.device) -> int:
    """A minibatch goes through the network in chunks, which bounds the memory and lets a CPU's cache work."""
    rows = 512 if args.network == "paper" and device.type == "cpu" else 16_384
    return max(rows // args.num_agents, 1)


def minibatch_gradient(
    args: Args, network: Network, seen: Observation, steps: Steps, waiting: Callable[[], None] = lambda: None
) -> dict[str, Tensor]:
    """Leave the gradient in the network, and return the loss's terms."""
    deviation, mean = torch.std_mean(steps.advantage, (0, 1), correction=0)
    scaled_advantage = (steps.advantage - mean) / (deviation + 1e-6)
    steps = steps._replace(chosen=steps.chosen / steps.chosen.to(mean).mean().clamp(min=1e-9))
    network.zero_grad()
    count, size, totals = len(steps.action), chunk_steps(args, mean.device), dict[str, Tensor]()
    for part in (slice(start, start + size) for start in range(0, count, size)):
        waiting()
        prediction, share = network(rows_of(seen, part)), len(steps.action[part]) / count
        terms = ppo_loss(args, prediction, rows_of(steps, part), scaled_advantage[part])
        (share * terms["total"]).backward()
        totals = {name: totals.get(name, 0) + share * term.detach() for name, term in terms.items()}
    return totals


def rows_of(fields: Any, rows: slice | Tensor) -> Any:
    return fields._make(x[rows] if isinstance(rows, slice) else x.index_select(0, rows) for x in fields)


def join(parts: Sequence[Any], device: torch.device) -> Any:
    return parts[0]._make(torch.from_numpy(np.concatenate(x)).to(device) for x in zip(*parts, strict=True))


def update(
    args: Args,
    network: Network,
    optimizer: torch.optim.Adam,
    rollouts: Sequence[Rollout],
    iteration: int,
    tick: Callable[[float], None],
) -> dict[str, float]:
    """PPO's epochs over one iteration's rollouts. A step's agents stay together, since they exchange messages."""
    torch.set_num_threads(args.num_threads or machine.cores())
    final = args.learning_rate if args.final_learning_rate is None else args.final_learning_rate
    optimizer.param_groups[0]["lr"] = (
        args.learning_rate + (final - args.learning_rate) * iteration / args.num_iterations
    )
    device, rng = network.heads.weight.device, np.random.default_rng([args.seed, 2, iteration])
    seen, steps = join([each.seen for each in rollouts], device), join([each.steps for each in rollouts], device)
    orders = np.array([rng.permutation(args.iteration_steps) for _ in range(args.update_epochs)])
    minibatches = torch.from_numpy(orders).to(device).view(args.update_epochs * args.num_minibatches, -1)
    history: list[dict[str, Tensor]] = []
    for rows in minibatches:
        terms = minibatch_gradient(
            args, network, rows_of(seen, rows), rows_of(steps, rows), lambda: tick(len(history) / len(minibatches))
        )
        history.append(terms | {"grad_norm": nn.utils.clip_grad_norm_(network.parameters(), args.max_grad_norm)})
        optimizer.step()
    metrics = {name: torch.stack([terms[name] for terms in history]).mean() for name in history[0]}
    metrics["ratio_error"] = history[0]["ratio_error"]  # before any step, acting and learning must agree
    metrics["explained_variance"] = 1 - steps.advantage.var() / ((steps.advantage + steps.value).var() + 1e-8)
    return {f"losses/{name}": value.item() for name, value in metrics.items()}


def rollout_metrics(rollouts: Sequence[Rollout]) -> dict[str, float]:
    episodes = np.concatenate([each.episodes for each in rollouts])
    metrics: dict[str, float] = {"charts/episodes": len(episodes)}
    if len(episodes):
        metrics |= {f"charts/{name}": float(mean) for name, mean in zip(STATISTICS, episodes.mean(0), strict=True)}
    chosen = np.concatenate([each.steps.level[each.steps.chosen] for each in rollouts])
    for name, levels in (("svo", np.concatenate([each.steps.level for each in rollouts])), ("svo_chosen", chosen)):
        shares = np.bincount(levels.ravel(), minlength=NUM_LEVELS) / max(levels.size, 1)
        metrics |= {f"histograms/{name}/{level}": float(share) for level, share in enumerate(shares)}
    return metrics


def snapshot(network: Network, optimizer: torch.optim.Adam, tasks: Sequence[Tensors]) -> Tensors:
    """A copy of all that resuming needs, since a run may stop in the middle of the next update."""
    tensors = {f"params/{name}": x for name, x in network.state_dict().items()}
    for name, parameter in network.named_parameters():
        tensors |= {f"optimizer/{name}/{kind}": x for kind, x in optimizer.state.get(parameter, {}).items()}
    copies = {name: x.cpu().numpy().copy() for name, x in tensors.items()}
    return copies | {f"tasks/{task}/{name}": x for task, saved in enumerate(tasks) for name, x in saved.items()}


def restore(network: Network, optimizer: torch.optim.Adam, tensors: Tensors) -> None:
    load_weights(network, tensors)
    saved = (named(tensors, f"optimizer/{name}/") for name, _ in network.named_parameters())
    state = {index: {kind: torch.tensor(x) for kind, x in each.items()} for index, each in enumerate(saved) if each}
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})


def memory_needs(args: Args) -> tuple[int, int, int]:
    """Bytes for an iteration's rollouts, for the weights, and for a worker's worlds."""
    rollouts = args.iteration_steps * args.num_agents * (NUM_PLANES * args.view**2 + NUM_HINTS * args.hints + 150)
    with torch.device("meta"):
        weights = 4 * sum(x.numel() for x in Network(args).parameters())
    cells = math.prod(side + max(args.view, 9) for side in args.generator.shape)
    return rollouts, weights, cells * (2 * args.envs_per_task * (args.num_agents + 5) + 2 * args.num_envs)


def check_memory(args: Args) -> None:
    (rollouts, weights, worlds), free = memory_needs(args), machine.free_memory()
    processes = 1 if args.ray_address else 1 + count_workers(args)
    needed = 4 * rollouts + 8 * weights + processes * (2**28 + 2 * weights + worlds)
    machine.require_memory(needed, free, "--num-envs, --num-steps, --num-agents or --num-workers")


def pick_device(wanted: Device) -> torch.device:
    return torch.device(machine.torch_device_name(wanted, torch.cuda.is_available()))


def train(args: Args) -> dict[str, Any]:
    """Train, or resume, and return the run's summary."""
    device = pick_device(args.device)
    check_memory(args)
    args.generator.check_room()
    if count_workers(args):
        check_installed()
    machine.reuse_freed_memory()
    start = starting_weights(args, args.load_model)
    network = make_network(args, start).to(device)
    optimizer = torch.optim.Adam(network.parameters(), args.learning_rate, fused=True)
    budget = args.num_iterations, args.iteration_steps
    run = Run[Tensors](args, dict, *budget, score_tag="charts/success_rate", score_episodes=2000)
    with run, workers(args, lambda: run.tick(0.0)) as collect:
        run.say(f"Updates run on the {device}. The simulator compiles the first time, for about half a minute...")
        if run.saved:
            restore(network, optimizer, run.saved)
        tasks: Sequence[Tensors] = [named(run.saved or {}, f"tasks/{task}/") for task in range(args.num_tasks)]
        state = snapshot(network, optimizer, tasks)
        for iteration in run.iterations(state):
            weights = {name: x for name, x in state.items() if name.startswith("params/")}
            rollouts, tasks = zip(*collect(weights, tasks, iteration), strict=True)
            metrics = update(args, network, optimizer, rollouts, iteration, run.tick) | rollout_metrics(rollouts)
            state = snapshot(network, optimizer, tasks)
            run.record(state, metrics)
    return run.summary


# ----------------------------------------------------------------------------------------------------- evaluation

_PRETRAINED = Path(__file__).parent / "pretrained" / "mapf.safetensors"


def as_policy(args: Args, network: Network, sample: bool = True) -> Policy:
    def policy(worlds: Worlds, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        seen = worlds.observe()
        decision = decide(args, network, worlds, seen, rng)
        # With Gumbel noise, the order of the merits is a draw from the policy without replacement.
        noise, merit = rng.gumbel(size=seen.frame.shape) * sample, np.empty(seen.frame.shape)
        np.put_along_axis(merit, seen.frame, decision.log_probs + noise, -1)
        return merit, decision.svo

    return policy


def evaluate(args: EvalArgs) -> dict[str, Any]:
    checkpoint = load_checkpoint(Path(args.checkpoint or _PRETRAINED), Args.method)
    settings = Args.from_settings(checkpoint.settings)
    network = make_network(settings, checkpoint.tensors).to(pick_device(args.device))
    return run_job(args, settings.generator, settings.rules, as_policy(settings, network, args.sample))


def unsolved(result: Mapping[str, Any]) -> bool:
    return result.get("solved") is False


def main() -> None:
    run_command(Args, train, EvalArgs, evaluate, failed=unsolved)


if __name__ == "__main__":
    main()
