"""Multi-agent path finding with social value orientation (SYLPH; He et al. 2024, arXiv:2408.03063), by PPO on Ray.

    python mapf_ppo_ray.py                               train the published method
    python mapf_ppo_ray.py --preset cpu                  train on a laptop, with our small network in place of this one
    python mapf_ppo_ray.py eval --video play.gif         score and watch the bundled policy
    python mapf_ppo_ray.py eval --map M.map --scen S.scen --num-agents 32 --search --plan plan.txt
    plainrl new mapf_ppo_ray my_idea.py                  start new work from a copy

All agents share one network. Each is given a partner: the agent whose route crosses its own most. The upper policy
picks a social value orientation (SVO), one of ten levels from selfish to prosocial, which says how much the partner's
reward counts. The lower policy picks an action. In a conflict the more prosocial agent gives way. Partners and
conflicts are the simulator's work: `make_env` states their rules, and where to edit them.

Read from `train` to `collect_rollouts`, `rollout`, `ppo_update` and `smp3o_loss`. `extras.*` has our additions and
faster standard operations. docs/mapf.md lists the differences from the original's code, which we follow.

Shapes: B worlds of a task, which is one call of a Ray worker; N agents, T steps of a rollout, S world-steps of a batch,
R = S * N agent-steps, V side of the view, D width, L tokens, H attention heads, K = 10 SVO levels, A = 5 actions.
A last axis of 2 has an entry for each of the two rewards of `shared_rewards`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from common import cli

cli.prepare(__name__, extra="mapf")

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from common import flags, machine
from common.checkpoint import Tensors, load_checkpoint
from common.flags import Count, Device, Fraction, Inherited, NonNegative, Positive, RunArgs, Size, Whole
from common.provenance import check_code
from common.ray_tools import Cluster, prepare_worker
from common.run import OnIteration, starting_weights, ticking
from common.torch_state import Resumable
from common.torch_tools import pick_device, restore, seeded, snapshot, threads
from envs.mapf.baselines import Policy
from envs.mapf.episodes import Episodes
from envs.mapf.views import NUM_PLANES, VECTOR_SIZE
from envs.mapf.worlds import NUM_ACTIONS, NUM_LEVELS, PROSOCIAL, Observation, Worlds
from extras import mapf as extras
from extras.mapf.trees import tree_map  # applies a function to each array of nested named tuples

PRESETS: dict[str, dict[str, Any]] = {
    "paper": {},
    "cpu": dict(
        num_agents=24, maps=("random", "maze"), sides=(10, 18), density=(0.1, 0.35), max_steps=64,
        collision_cost=0.8, progress_reward=0.3,
        network="small", view=5, hints=True, width=192, message_width=16,
        total_timesteps=1_500_000, num_envs=64, envs_per_task=32, num_steps=32, checkpoint_every=50,
        update_epochs=1, learning_rate=1e-3, final_learning_rate=0.0, max_grad_norm=1.0,
        gamma=0.97, gae_lambda=0.7, value_clip=10.0, ent_coef=0.04, vf_coef=0.2, valid_coef=0.2,
    ),
    "smoke": dict(
        num_agents=3, maps=("random", "house", "maze", "corridor"), sides=(5, 6), max_steps=10,
        view=5, hints=True, width=32, message_width=16, num_heads=2,
        total_timesteps=192, num_envs=6, envs_per_task=2, num_steps=8, checkpoint_every=1,
        update_epochs=2, num_minibatches=2, learning_rate=1e-3,
    ),
}  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class InstanceArgs(flags.TaskFlags):
    """The instances to train on. --load-model tells you if its checkpoint had others."""

    num_agents: Count = 8
    """number of agents in each world; the trained policy runs with any other number"""
    maps: tuple[str, ...] = ("random",)
    """maps that episodes are sampled from: random, house, maze, warehouse, corridor, or your own MovingAI .map files.
    Repeat one to sample it more often"""
    sides: tuple[int, int] | None = None
    """smallest and largest side of a map; by default 10 40 for random, 10 39 for house and 10 70 for maze"""
    density: tuple[float, float] = (0.0, 0.3)
    """smallest and largest share of walls in a random map"""


@dataclass(frozen=True, kw_only=True)
class NetworkArgs(flags.NetworkFlags):
    """Put a flag that shapes the network here: --load-model takes these from its checkpoint."""

    view: Count = 9
    """side of an agent's field of view, in cells; must be odd"""
    width: Size = 512
    """width of the network's trunk; the convolutions have a quarter and a half as many channels"""
    message_width: Size = 512
    """width of the messages that partners exchange"""
    num_heads: Size = 16
    """number of attention heads in the paper network"""


@cli.with_presets("mapf", PRESETS, may_change=["total_timesteps", "num_workers", "num_threads"])
@dataclass(frozen=True, kw_only=True)
class Args(
    extras.Args, NetworkArgs, InstanceArgs, RunArgs
):  # extras.Args brings our flags, such as --network and --svo
    """Train a path-finding policy. `eval` scores one, or solves your own instance."""

    # Episodes and rewards
    warehouse_blocks: tuple[int, int] = (1, 1)
    """size of a warehouse map in blocks of 33 x 33 cells, down and across"""
    max_steps: Count = 256
    """number of steps after which an unsolved episode is truncated"""
    step_cost: NonNegative = 0.3
    """penalty for a step that ends off the goal"""
    collision_cost: NonNegative = 2.0
    """penalty for hitting a wall, or for being the more prosocial agent in a conflict"""
    blocking_cost: NonNegative = 1.0
    """penalty for waiting on the goal, per agent that this blocks"""

    # Social value orientation
    svo_hold: Inherited[Whole] = 0  # `Inherited`: --load-model sets it, unless it is given
    """steps for which an SVO level is held, and conditions the action policy, as the paper's abstract describes;
    0 resamples it at each step, without conditioning, as the original's code does"""

    # The training loop and the optimiser
    total_timesteps: Count = 20_000_000
    """training budget in world-steps, each of which moves all agents of one world; rounded down to whole iterations"""
    num_envs: Count = 16
    """number of worlds played in each iteration"""
    num_steps: Count = 256
    """number of steps that each world makes in an iteration"""
    update_epochs: Count = 10
    """number of passes over an iteration's batch"""
    num_minibatches: Count = 16
    """number of gradient steps in each pass"""
    learning_rate: Fraction = 1e-5
    """learning rate of the Adam optimiser"""
    final_learning_rate: Fraction | None = None
    """learning rate at the end of the budget, reached linearly; by default the rate is constant"""
    max_grad_norm: Positive = 10.0
    """norm to which the gradient is clipped"""

    # The loss
    gamma: Fraction = 0.95
    """discount factor per step"""
    gae_lambda: Fraction = 0.95
    """lambda of generalised advantage estimation: 0 trusts the critic after one step, 1 uses whole returns"""
    clip_coef: Positive = 0.2
    """PPO's clipping range for the probability ratios"""
    value_clip: Positive = 0.2
    """clipping range for the change of a value since the rollout"""
    ent_coef: NonNegative = 0.01
    """weight of the entropy bonus of each policy"""
    vf_coef: NonNegative = 0.08
    """weight of the value loss, which is the mean over the two value heads"""
    valid_coef: NonNegative = 0.5
    """weight of the auxiliary loss for predicting which actions are valid"""
    blocking_coef: NonNegative = 0.5
    """weight of the auxiliary loss for predicting that the agent blocks another"""

    # Parallelism
    num_workers: Whole | None = None
    """number of Ray workers for the rollouts; by default one per core, up to the number of tasks; 0 needs no Ray"""
    envs_per_task: Count = 1
    """number of worlds in a task, which one worker plays as a batch; unlike --num-workers, it changes the result"""
    num_threads: Count | None = None
    """number of CPU threads for the updates; by default OMP_NUM_THREADS, or one per core"""

    @property
    def iteration_steps(self) -> int:
        return self.num_envs * self.num_steps

    @property
    def num_iterations(self) -> int:
        return self.total_timesteps // self.iteration_steps

    @property
    def num_tasks(self) -> int:
        return self.num_envs // self.envs_per_task


@dataclass(frozen=True, kw_only=True)
class EvalArgs(extras.EvalArgs):  # which brings --policy, --map, --scen, --search, --plan and others
    """Score a policy, solve an instance, or validate a plan. Prints JSON."""

    checkpoint: Path | None = None
    """checkpoint to evaluate, or a run folder for its last weights; by default the bundled policy"""
    sample: bool = True
    """sample the actions from the policy, which breaks deadlocks, rather than take the most likely ones"""
    device: Device = "auto"
    """kind of device to run the network on; auto takes a CUDA GPU, or else the CPU, also on a Mac"""


# ---------------------------------------------------------------------------------------------------- environment


def make_env(args: Args) -> Episodes:
    """The B worlds of one task. Two parts of SYLPH are rules of the world, and run compiled inside `env.step`.

    SVO-based tie-breaking (`resolve` in envs/mapf/conflicts.py) goes by each agent's expected level:
        of the agents that want one cell, the one with the lowest level gets it, with ties broken at random
        two agents that would swap places both stop, and so does any agent whose target stays occupied
        of each two agents in such a conflict, the one with the higher level is blamed

    Partner selection (`choose_partners` in envs/mapf/routes.py) goes by one shortest route for each agent:
        overlap(i, j) = the sum of 0.95^t_i + 0.95^t_j over the cells that both routes leave in different directions,
                        where t is the agent's number of steps to that cell
        i keeps its partner while they overlap, and else takes the j that overlaps most, or with none itself

    An agent's own reward is -collision_cost if it hits a wall or is blamed, else -step_cost if it ends off its goal,
    and else -blocking_cost for each agent that it blocks by waiting there.

    An `Observation` holds, for each agent:
        planes   [9, V, V] walls, agents, its goal, their goals, the more selfish agents, and four of route guidance
        vector   [7] the direction and distance of its goal, and its last move
        svo      [K] its distribution over SVO levels at the last step
        partner  the index of its partner
        hints    bytes of further features, which are empty in the paper's setting
    """
    # `args.generator` gathers the flags about instances, and `args.rules` those about the view and the costs.
    return Episodes(args.envs_per_task, args.generator, args.rules, args.max_steps)


# ---------------------------------------------------------------------------------------------------------- model

VECTOR_FEATURES = 12  # width of the goal vector's encoding


class ObservationEncoder(nn.Module):
    """Encodes the field of view: two stages of three convolutions and a max-pooling, then a linear layer."""

    def __init__(self, view: int, width: int) -> None:
        super().__init__()
        narrow = width // 4
        wide = width // 2
        self.layers = nn.Sequential(
            nn.Conv2d(NUM_PLANES, narrow, kernel_size=3, padding=1), nn.ReLU(inplace=True),
            nn.Conv2d(narrow, narrow, kernel_size=3, padding=1), nn.ReLU(inplace=True),
            nn.Conv2d(narrow, narrow, kernel_size=3, padding=1), nn.MaxPool2d(2), nn.ReLU(inplace=True),
            nn.Conv2d(narrow, wide, kernel_size=2, padding=1), nn.ReLU(inplace=True),
            nn.Conv2d(wide, wide, kernel_size=2, padding=1), nn.ReLU(inplace=True),
            nn.Conv2d(wide, wide, kernel_size=2, padding=1), nn.MaxPool2d(2), nn.ReLU(inplace=True),
        )  # fmt: skip
        with torch.no_grad():
            features = self.layers(torch.zeros(1, NUM_PLANES, view, view)).numel()
        self.out = nn.Linear(features, width - VECTOR_FEATURES)

    def forward(self, planes: Tensor) -> Tensor:  # [R, 9, V, V] -> [R, D - 12]
        x = self.layers(planes.contiguous(memory_format=torch.channels_last))  # the faster layout
        return self.out(x.permute(0, 2, 3, 1).flatten(1)).relu()


class TransformerBlock(nn.Module):
    """Pre-norm multi-head attention and MLP, each with a residual connection. `scale` multiplies the scores.

    Calling the block is self-attention, and `attend` is cross-attention.
    """

    def __init__(self, width: int, heads: int, activation: nn.Module, scale: float, bias: bool = True) -> None:
        super().__init__()
        self.head_shape = (heads, width // heads)
        self.scale = scale
        self.norm = nn.LayerNorm(width)
        self.key = nn.Linear(width, width, bias=False)  # a bias here would shift all of a query's scores alike
        self.query = nn.Linear(width, width, bias=bias)
        self.value = nn.Linear(width, width, bias=bias)
        self.out = nn.Linear(width, width, bias=bias)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, width),
            activation,
            nn.Linear(width, width),
        )

    def forward(self, tokens: Tensor) -> Tensor:  # [R, L, D] -> [R, L, D]
        """Self-attention. With three tokens, broadcasting is faster than batched matrix products."""
        normed = self.norm(tokens)
        query = self.query(normed).unflatten(-1, self.head_shape)  # [R, L, H, D / H]
        key = self.key(normed).unflatten(-1, self.head_shape)
        value = self.value(normed).unflatten(-1, self.head_shape)
        scores = (query[:, :, None] * key[:, None]).sum(-1)  # [R, L queries, L keys, H]
        attention = (scores * self.scale).softmax(2)
        attended = (attention[..., None] * value[:, None]).sum(2)  # [R, L, H, D / H]
        return self.residual_and_mlp(tokens, attended.flatten(2))

    def attend(self, token: Tensor, memory: Tensor) -> Tensor:  # [R or 1, D], [R, L, D] -> [R, D]
        """The attention of `forward`, with `token` as the only query and `memory` as the keys and values.

        For speed alone, the products are regrouped so that the L tokens need no projection:
        q . (W_k m) = (W_k^T q) . m, and sum_l a_l (W_v m_l) = W_v (sum_l a_l m_l).
        """
        key_weight = self.key.weight.unflatten(0, self.head_shape)  # [H, D / H, D]
        value_weight = self.value.weight.unflatten(0, self.head_shape)
        query = self.query(self.norm(token)) * self.scale
        query = query.unflatten(-1, self.head_shape)  # [R or 1, H, D / H]
        memory = self.norm(memory)
        projected_query = torch.einsum("rhe,hed->rdh", query, key_weight).squeeze(0)  # [R, D, H] or [D, H]
        attention = (memory @ projected_query).softmax(1)  # [R, L, H]
        mixed_memory = attention.transpose(1, 2) @ memory  # [R, H, D]
        attended = torch.einsum("rhd,hed->rhe", mixed_memory, value_weight).flatten(1)  # [R, D]
        if self.value.bias is not None:
            attended = attended + self.value.bias
        return self.residual_and_mlp(token, attended)

    def residual_and_mlp(self, x: Tensor, attended: Tensor) -> Tensor:
        x = x + self.out(attended)
        return x + self.mlp(x)


def message_hops(x: Tensor, partner: Tensor) -> Tensor:  # [S, N, D], [S, N] -> [R, 3, D]
    """Communication between partners: each agent's own message x, and what reaches it over one and over two hops.

    These are x, norm(M) x and norm(M M) x. The symmetric adjacency matrix M links each agent with its partner, and
    norm(M) = degree^-1/2 M degree^-1/2. M is never built, so the cost is linear in the number of agents.
    """
    # Give each agent of each world-step a flat index, from 0 to R - 1.
    agent = torch.arange(partner.numel(), device=x.device)
    first_agent = agent.view_as(partner)[:, :1]
    partner = (first_agent + partner).flatten()  # [R]
    x = x.flatten(0, 1)  # [R, D]
    mutual = (partner[partner] == agent)[:, None]

    def times_adjacency(x: Tensor) -> Tensor:
        """An agent hears its partner, and all who chose it as theirs. A mutual link counts once."""
        from_partner = x.index_select(0, partner)
        to_partner = x.masked_fill(mutual, 0.0)
        return from_partner.index_add(0, partner, to_partner)

    degree = times_adjacency(torch.ones_like(x[:, :1]))  # [R, 1]
    one_hop_norm = degree.rsqrt()
    two_hop_norm = times_adjacency(degree).rsqrt()
    one_hop = one_hop_norm * times_adjacency(one_hop_norm * x)
    two_hops = two_hop_norm * times_adjacency(times_adjacency(two_hop_norm * x))
    return torch.stack([x, one_hop, two_hops], dim=1)


class MessageEncoder(nn.Module):
    """The three hops attend to each other, and then the agent's own message attends to the result."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        head_width = width // heads
        # The two blocks scale their scores differently, as in the original.
        self.self_attention = TransformerBlock(width, heads, nn.GELU(), scale=width**-0.5)
        self.cross_attention = TransformerBlock(width, heads, nn.ReLU(), scale=head_width**-0.5, bias=False)

    def forward(self, hops: Tensor) -> Tensor:  # [R, 3, D] -> [R, D]
        own_message = hops[:, 0]
        return self.cross_attention.attend(own_message, self.self_attention(hops))


class SemanticTransformer(nn.Module):
    """Turns the features into 16 tokens, and summarises them in a class token.

    In the original the tokens are copies that differ only by their learned positions, and only the class token's
    output is used. So only that output is computed.
    """

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.token = nn.Linear(width, width, bias=False)
        self.out = nn.Linear(width, width)
        self.positions = nn.Parameter(0.02 * torch.randn(1 + 16, width))  # the first row is the class token
        self.block = TransformerBlock(width, heads, nn.GELU(), scale=width**-0.5)

    def forward(self, x: Tensor) -> Tensor:  # [R, D] -> [R, D]
        # Each token is its position plus the features, and the class token is its position alone.
        gets_features = x.new_ones(len(self.positions), 1)  # [L, 1]
        gets_features[0] = 0.0
        features = self.token(x)[:, None]  # [R, 1, D]
        tokens = torch.addcmul(self.positions, gets_features, features)  # [R, L, D] a + b * c, in one pass
        class_token = self.positions[:1]
        summary = self.block.attend(class_token, tokens)
        return self.out(self.out(summary))  # the original applies this layer twice


class Backbone(nn.Module):
    """From what an agent sees and hears to its features: three encoders, a residual trunk, the semantic transformer.

    --preset cpu does not use this class, and so sees no edit of it, unless you add --network paper.
    """

    head_gain = 1.0  # scales the first weights of the heads that read these features

    def __init__(self, args: Args) -> None:
        super().__init__()
        width = args.width
        self.observation_encoder = ObservationEncoder(args.view, width)
        self.vector_encoder = nn.Linear(VECTOR_SIZE, VECTOR_FEATURES)
        self.message = nn.Linear(VECTOR_SIZE + NUM_LEVELS, args.message_width)
        self.message_encoder = MessageEncoder(args.message_width, args.num_heads)
        num_features = self.observation_encoder.out.out_features + VECTOR_FEATURES + args.message_width
        # ConcatLinear(...)(a, b, ...) is a faster nn.Linear(...)(torch.cat([a, b, ...], dim=-1)).
        self.merge = extras.ConcatLinear(num_features + args.rules.num_hints, width)
        self.residual = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))
        self.semantic_transformer = SemanticTransformer(width, args.num_heads)

    def forward(self, observation: Any) -> Tensor:  # an Observation of tensors [S, N, ...] -> [R, D]
        # An agent's message says where its goal is and what its SVO was.
        goal_and_svo = torch.cat([observation.vector, observation.svo], dim=-1)
        message = self.message(goal_and_svo).relu()  # [S, N, message width]
        hops = message_hops(message, observation.partner)  # [R, 3, message width]

        # From here on each agent is on its own.
        planes = observation.planes.flatten(0, 1).to(hops.dtype)  # [R, 9, V, V]
        hints = observation.hints.flatten(0, 1).to(hops.dtype) / 255  # empty without our --hints
        view_features = self.observation_encoder(planes)
        vector_features = self.vector_encoder(observation.vector).relu().flatten(0, 1)
        message_features = self.message_encoder(hops)
        other_features = torch.cat([vector_features, message_features], dim=-1)

        x = self.merge(view_features, hints, other_features)  # [R, D]
        x = (x + self.residual(x)).relu()
        return self.semantic_transformer(x)


class NetworkOutput(NamedTuple):
    action_logits: Tensor  # [S, N, A]
    svo_logits: Tensor  # [S, N, K]
    value: Tensor  # [S, N, 2]
    blocking_logit: Tensor  # [S, N] predicts that the agent blocks another
    level_offsets: Tensor | None  # [S, N, K, A] with --svo-hold, what each SVO level adds to the action logits

    def action_logits_given(self, level: Tensor) -> Tensor:  # [S, N] -> [S, N, A]
        if self.level_offsets is None:
            return self.action_logits
        return self.action_logits + self.level_offsets.take_along_dim(level[..., None, None], dim=2)[:, :, 0]


class ActorCritic(nn.Module):
    """The network that all agents share: the backbone, and heads for both policies and both values."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.backbone = Backbone(args) if args.network == "paper" else extras.SmallBackbone(args, message_hops)

        # All heads are slices of one linear layer.
        self.head_sizes = [NUM_ACTIONS, NUM_LEVELS, 2, 1]  # in the order of `NetworkOutput`
        if args.svo_hold:
            self.head_sizes.append(NUM_LEVELS * NUM_ACTIONS)
        self.heads = nn.Linear(args.width, sum(self.head_sizes))

        for layer in self.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d):
                gain = self.backbone.head_gain if layer is self.heads else 1.0
                nn.init.xavier_uniform_(layer.weight, gain=gain)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)

    @property
    def device(self) -> torch.device:
        return self.heads.weight.device

    def forward(self, observation: Observation) -> NetworkOutput:
        inputs = tree_map(lambda x: torch.as_tensor(x, device=self.device), observation)
        x = self.backbone(inputs).unflatten(0, inputs.partner.shape)  # [S, N, D]
        action_logits, svo_logits, value, blocking_logit, *offsets = self.heads(x).split(self.head_sizes, dim=-1)
        level_offsets = offsets[0].unflatten(-1, (NUM_LEVELS, NUM_ACTIONS)) if offsets else None
        return NetworkOutput(action_logits.contiguous(), svo_logits, value, blocking_logit[..., 0], level_offsets)


def build_network(args: Args, weights: Tensors | None = None) -> ActorCritic:
    with seeded(args.seed):
        network = ActorCritic(args)
    if weights is not None:
        restore(weights, "use its --preset, widths, --view, --hints, --swap-hints and --svo-hold", params=network)
    return network


# --------------------------------------------------------------------------------------------------------- losses


class Action(NamedTuple):
    """What the lower policy sampled. Here and below, `Any` is a numpy array in a worker and a tensor in the update."""

    move: Any  # [B, N] one of the A actions
    log_prob: Any  # [B, N] at the time of the rollout

    def log_ratio(self, log_probs: Tensor) -> Tensor:  # [B, N, A] of the present policy -> [B, N]
        """The log of PPO's ratio. An action that our planner supervised overrides this."""
        return log_prob_of(self.move, log_probs) - self.log_prob


class Transition(NamedTuple):
    """One step of B worlds."""

    observation: Observation
    action: Action
    level: Any  # [B, N] the SVO level in force
    level_log_prob: Any  # [B, N] at the time of the rollout
    level_sampled: Any  # [B, N] the upper policy sampled it at this step: it was not forced or held
    value: Any  # [B, N, 2] at the time of the rollout
    reward: Any  # [B, N, 2] from `shared_rewards`
    ended: Any  # [B] the episode was solved or truncated
    final_value: Any  # [B, N, 2] of the last observation if it was truncated, else 0
    valid_actions: Any  # [B, N, A] not into a wall, not straight back, and not the move that was blamed for a conflict
    blocking: Any  # [B, N] the agent waited on its goal, and so kept another from reaching theirs


class Batch(NamedTuple):
    """What PPO learns from: S world-steps."""

    steps: Transition  # with S in the place of B
    advantage: Any  # [S, N, 2]
    returns: Any  # [S, N, 2] the targets of the two values


def smp3o_loss(args: Args, network: ActorCritic, batch: Batch, svo_weight: Tensor) -> dict[str, Tensor]:
    """SMP3O, the paper's PPO for two policies. Returns the loss under "total", with its terms and diagnostics.

    The terms are those of the original's code, which has none that ties a level to the step before's.
    The loss is called on chunks of a minibatch, so each term must be a mean over S.
    `(svo_weight * x).mean()` averages x [S, N] over the steps that sampled a level.
    """
    steps = batch.steps
    output = network(steps.observation)
    action_logits = output.action_logits_given(steps.level)  # [S, N, A]
    action_log_probs = action_logits.log_softmax(-1)
    svo_log_probs = output.svo_logits.log_softmax(-1)  # [S, N, K]

    # Probability ratios. A level that the policy did not sample has none, and is left at 1.
    action_log_ratio = steps.action.log_ratio(action_log_probs)
    svo_log_ratio = log_prob_of(steps.level, svo_log_probs) - steps.level_log_prob
    svo_log_ratio = torch.where(steps.level_sampled, svo_log_ratio, 0.0)

    # Cross-utilised advantages: the actions train on the pair's mean reward, and the levels on the SVO-weighted one.
    pair_advantage, weighted_advantage = batch.advantage.unbind(-1)  # the original's "SVO" and "action" advantages
    policy_loss = -clipped_surrogate(action_log_ratio, pair_advantage, args.clip_coef).mean()
    svo_loss = -(svo_weight * clipped_surrogate(svo_log_ratio, weighted_advantage, args.clip_coef)).mean()

    action_entropy = entropy(action_log_probs).mean()
    svo_entropy = (svo_weight * entropy(svo_log_probs)).mean()

    # The clipped value loss. It is a mean over both value heads, so each has half of --vf-coef.
    value_change = (output.value - steps.value).clamp(-args.value_clip, args.value_clip)
    clipped_error = (steps.value + value_change - batch.returns).square()
    unclipped_error = (output.value - batch.returns).square()
    value_loss = torch.maximum(unclipped_error, clipped_error).mean()

    # Auxiliary losses. Through a sigmoid, the action logits also predict which actions are valid.
    valid_loss = binary_cross_entropy(action_logits, steps.valid_actions)
    blocking_loss = binary_cross_entropy(output.blocking_logit, steps.blocking)

    total = (
        policy_loss
        + svo_loss
        - args.ent_coef * (action_entropy + svo_entropy)
        + args.vf_coef * value_loss
        + args.valid_coef * valid_loss
        + args.blocking_coef * blocking_loss
    )
    return {
        "policy_loss": policy_loss,
        "svo_loss": svo_loss,
        "entropy": action_entropy,
        "svo_entropy": svo_entropy,
        "value_loss": value_loss,
        "valid_loss": valid_loss,
        "blocking_loss": blocking_loss,
        "total": total,
        "blocking_accuracy": ((output.blocking_logit > 0) == steps.blocking).float().mean(),
        **extras.ratio_diagnostics(action_log_ratio, svo_log_ratio, args.clip_coef),
    }


def clipped_surrogate(log_ratio: Tensor, advantage: Tensor, clip_coef: float) -> Tensor:  # [S, N] each
    """PPO's objective (Schulman et al. 2017, eq. 7)."""
    ratio = log_ratio.exp()
    return torch.minimum(ratio * advantage, ratio.clamp(1 - clip_coef, 1 + clip_coef) * advantage)


def log_prob_of(choice: Tensor, log_probs: Tensor) -> Tensor:  # [...], [..., choices] -> [...]
    return log_probs.gather(-1, choice[..., None]).squeeze(-1)


def entropy(log_probs: Tensor) -> Tensor:  # [..., choices] -> [...]
    return -(log_probs.exp() * log_probs).sum(-1)


def binary_cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    return functional.binary_cross_entropy_with_logits(logits, target.to(logits))


# -------------------------------------------------------------------------------------------------------- rollout


class Orientation(NamedTuple):
    """Each agent's SVO in one step."""

    level: np.ndarray  # [B, N] the level in force
    sampled: np.ndarray  # [B, N] the upper policy sampled it now
    probs: np.ndarray  # [B, N, K] its expected level decides conflicts, and it is part of the next observation
    partner: np.ndarray  # [B, N] whose reward the level weighs


def choose_svo(args: Args, worlds: Worlds, log_probs: np.ndarray, rng: np.random.Generator) -> Orientation:
    """The upper policy samples a level. An agent on its goal must give way, and so is forced to be fully prosocial."""
    level = sample_categorical(log_probs, rng)  # [B, N]
    sampled = ~worlds.on_goal
    probs = np.exp(log_probs)  # as in the original, conflicts go by the distribution and not by the sample
    if args.svo_hold:  # a new level takes over only every so many steps of an episode
        renew = (worlds.time % args.svo_hold == 0)[:, None]
        level = np.where(renew, level, worlds.held)
        sampled &= renew
        probs = np.eye(NUM_LEVELS, dtype=np.float32)[np.where(worlds.on_goal, PROSOCIAL, level)]
    worlds.held[:] = level  # which is saved with the worlds
    level = np.where(worlds.on_goal, PROSOCIAL, level)  # `env.step` does the same to the distribution
    return Orientation(level=level, sampled=sampled, probs=probs, partner=worlds.partner.copy())


class PolicyOutput(NamedTuple):
    svo: Orientation
    svo_log_probs: np.ndarray  # [B, N, K]
    action_log_probs: np.ndarray  # [B, N, A] at the level in force
    value: np.ndarray  # [B, N, 2]


@torch.no_grad()
def apply_policy(
    args: Args, network: ActorCritic, worlds: Worlds, observation: Observation, rng: np.random.Generator
) -> PolicyOutput:
    """The upper policy chooses an SVO level, and the lower one gives the distribution of actions at that level."""
    output = network(observation)
    svo_log_probs = output.svo_logits.log_softmax(-1).cpu().numpy()
    is_learned = args.svo == "learned"  # the other values are our ablations
    svo: Any = choose_svo(args, worlds, svo_log_probs, rng) if is_learned else extras.scripted_svo(args, worlds, rng)
    action_logits = output.action_logits_given(torch.as_tensor(svo.level, device=network.device))
    action_log_probs = action_logits.log_softmax(-1).cpu().numpy()
    return PolicyOutput(svo, svo_log_probs, action_log_probs, output.value.cpu().numpy())


def sample_action(log_probs: np.ndarray, rng: np.random.Generator) -> Action:  # [B, N, A] -> [B, N]
    move = sample_categorical(log_probs, rng)
    return Action(move, log_prob=select(log_probs, move))


def sample_categorical(log_probs: np.ndarray, rng: np.random.Generator) -> np.ndarray:  # [..., choices] -> [...]
    cumulative = np.exp(log_probs[..., :-1]).cumsum(-1)
    uniform = rng.random((*log_probs.shape[:-1], 1))
    return (cumulative < uniform).sum(-1)


def select(options: np.ndarray, index: np.ndarray) -> np.ndarray:  # [..., choices], [...] -> [...]
    return np.take_along_axis(options, index[..., None], axis=-1)[..., 0]


def shared_rewards(reward: np.ndarray, partner: np.ndarray, level: np.ndarray) -> np.ndarray:  # [B, N] -> [B, N, 2]
    """The pair's mean reward, which trains the actions, and the SVO-weighted reward, which trains the levels."""
    partner_reward = np.take_along_axis(reward, partner, axis=-1)
    pair_reward = (reward + partner_reward) / 2
    angle = math.radians(5) * level  # from 0 degrees (selfish) to 45 (prosocial)
    svo_weighted_reward = np.cos(angle) * reward + np.sin(angle) * partner_reward
    return np.stack([pair_reward, svo_weighted_reward], axis=-1, dtype=np.float32)


def gae(
    reward: np.ndarray,  # [T, ...] for the action taken at t
    value: np.ndarray,  # V(s_t)
    next_value: np.ndarray,  # V of the state that action led to, before any reset; 0 if solved
    ended: np.ndarray,  # solved or truncated
    gamma: float,
    lam: float,
) -> np.ndarray:
    """A_t = delta_t + gamma * lam * A_{t+1} within an episode (Schulman et al. 2016, eq. 16)."""
    advantage = reward + gamma * next_value - value  # delta
    for t in reversed(range(len(reward) - 1)):
        advantage[t] += np.where(ended[t], 0, gamma * lam * advantage[t + 1])
    return advantage


@torch.no_grad()
def rollout(
    args: Args, network: ActorCritic, env: Episodes, rng: np.random.Generator, act: Callable[..., Action]
) -> Batch:
    """Play T steps in each of a task's worlds, and estimate the advantages. `act` is by default `sample_action`."""
    transitions = []
    for _ in range(args.num_steps):
        observation = env.observation
        policy = apply_policy(args, network, env.worlds, observation, rng)
        svo = policy.svo
        action = act(policy.action_log_probs, rng)
        step = env.step(action.move, svo.probs, rng)  # breaks ties by SVO, moves, and selects the next partners

        # A truncated episode would have gone on, so it bootstraps from its last observation.
        final_value = np.zeros_like(policy.value)
        if step.truncated.any():
            final_value[step.truncated] = network(step.final_observation).value.numpy()

        transition = Transition(
            observation=observation,
            action=action,
            level=svo.level,
            level_log_prob=select(policy.svo_log_probs, svo.level),
            level_sampled=svo.sampled,
            value=policy.value,
            reward=shared_rewards(step.reward, svo.partner, svo.level),
            ended=step.ended,
            final_value=final_value,
            valid_actions=step.valid_actions,
            blocking=step.blocking,
        )
        transitions.append(transition)

    steps = tree_map(lambda *arrays: np.stack(arrays), *transitions)  # [T, B, ...]
    ended = steps.ended[:, :, None, None]
    last_value = network(env.observation).value.numpy()
    next_value = np.concatenate([steps.value[1:], last_value[None]])
    next_value = np.where(ended, steps.final_value, next_value)
    advantage = gae(steps.reward, steps.value, next_value, ended, args.gamma, args.gae_lambda)
    batch = Batch(steps, advantage, returns=steps.value + advantage)
    return tree_map(lambda x: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]), batch)  # S = T * B


# ------------------------------------------------------------------------------------------------ rollouts on Ray


class TaskResult(NamedTuple):
    batch: Batch
    episodes: np.ndarray  # a row of statistics for each episode that ended
    task_state: Tensors  # the worlds, from which the next iteration continues


class RolloutWorker:
    """Plays tasks. A result depends on the call's arguments alone, so any worker may play any task, or replay it."""

    def __init__(self, args: Args) -> None:
        prepare_worker()
        self.args = args
        self.network = build_network(args)
        self.env = make_env(args)

    def run_task(self, weights: Tensors, task_state: Tensors, iteration: int, task: int) -> TaskResult:
        """Continue from `task_state`, which is empty in the first iteration."""
        args = self.args
        rng = np.random.default_rng([args.seed, 1, iteration, task])  # 1: the stream of the rollouts
        restore(weights, params=self.network)
        self.env.start(task_state, rng)
        act: Callable[..., Action] = sample_action
        if args.is_supervised:  # not in the paper: a planner may overrule the sampled action
            act = extras.Supervisor(args).acting(sample_action, self.env, iteration, task)
        with threads(1):  # so that floating-point results are the same in every process
            batch = rollout(args, self.network, self.env, rng, act)
        return TaskResult(batch, self.env.finished, self.env.tensors())


def start_workers(args: Args, cluster: Cluster) -> list[Any]:
    """Ray actors. Ray restarts one that dies, and runs its task again."""
    num_workers = cluster.connect()
    remote_worker = cluster.ray.remote(num_cpus=1, max_restarts=-1, max_task_retries=10)(RolloutWorker)
    return [remote_worker.remote(args) for _ in range(num_workers)]


def collect_rollouts(
    cluster: Cluster, workers: list[Any], network: ActorCritic, task_states: list[Tensors], iteration: int
) -> list[TaskResult]:
    """Play every task once with the network's present weights."""
    weights = cluster.ray.put(snapshot(params=network))
    futures = []
    for task, task_state in enumerate(task_states):
        worker = workers[task % len(workers)]
        futures.append(worker.run_task.remote(weights, task_state, iteration, task))
    return cluster.gather(futures)


# --------------------------------------------------------------------------------------------------------- update


def ppo_update(
    args: Args, network: ActorCritic, optimizer: torch.optim.Adam, batch: Batch, iteration: int
) -> dict[str, float]:
    """PPO's epochs over one iteration's batch. A world-step's agents stay together, since they exchange messages."""
    optimizer.param_groups[0]["lr"] = annealed_learning_rate(args, iteration)
    backward: Callable[..., dict[str, Tensor]] = normalise_and_backward
    if args.is_supervised:  # not in the paper: also learn from the planner
        backward = extras.Supervisor(args).learning(smp3o_loss)
    rng = np.random.default_rng([args.seed, 2, iteration])  # 2: the stream of the minibatches
    batch = tree_map(lambda x: torch.as_tensor(x, device=network.device), batch)
    history = []
    for epoch in range(args.update_epochs):
        order = torch.as_tensor(rng.permutation(args.iteration_steps), device=network.device)
        progress = epoch / args.update_epochs, (epoch + 1) / args.update_epochs
        for indices in ticking(order.chunk(args.num_minibatches), *progress):  # `ticking` moves the progress bar
            minibatch = tree_map(partial(torch.index_select, dim=0, index=indices), batch)
            optimizer.zero_grad()
            terms = backward(args, network, minibatch)
            terms["grad_norm"] = nn.utils.clip_grad_norm_(network.parameters(), args.max_grad_norm)
            optimizer.step()
            history.append(terms)
    return extras.loss_charts(history, batch)


def normalise_and_backward(args: Args, network: ActorCritic, minibatch: Batch) -> dict[str, Tensor]:
    """Normalise the two advantages over the minibatch, and backpropagate the loss. Returns its terms."""
    advantage = minibatch.advantage  # [S, N, 2]
    weight = 1 / minibatch.steps.level.numel()  # every agent-step counts, even if its level was not sampled
    mean = (weight * advantage).sum((0, 1))
    std = (weight * (advantage - mean).square()).sum((0, 1)).sqrt()
    minibatch = minibatch._replace(advantage=(advantage - mean) / (std + 1e-6))

    sampled = minibatch.steps.level_sampled.to(advantage.dtype)
    svo_weight = sampled / sampled.mean().clamp(min=1e-9)  # 0 where the level was not sampled, and 1 on average

    # A drop-in for smp3o_loss(args, network, minibatch, svo_weight)["total"].backward() that needs less memory.
    return extras.backward_in_chunks(smp3o_loss, args, network, minibatch, svo_weight)


def annealed_learning_rate(args: Args, iteration: int) -> float:
    if args.final_learning_rate is None:
        return args.learning_rate
    change = args.final_learning_rate - args.learning_rate
    return args.learning_rate + change * iteration / args.num_iterations


# ------------------------------------------------------------------------------------------------------- training


@dataclass
class TrainState(Resumable):
    """Each field is saved. Random numbers follow from the seed and from counters, so no generator is kept."""

    policy = "network"
    network: ActorCritic
    optimizer: torch.optim.Adam
    tasks: list[Tensors]  # each task's worlds, between two rollouts


def train(args: Args, on_iteration: OnIteration | None = None) -> dict[str, Any]:
    """Train, or resume, and return the run's summary."""
    args = cli.with_saved_flags(args)  # those of --resume and --load-model
    device = pick_device(args.device)
    cluster = extras.plan_cluster(args, ActorCritic, device, script=__file__)  # refuses a run that would not fit
    network = build_network(args, starting_weights(args, args.load_model)).to(device)
    optimizer = torch.optim.Adam(network.named_parameters(), args.learning_rate, fused=True)
    state = TrainState(network, optimizer, tasks=[{} for _ in range(args.num_tasks)])
    with cluster, extras.make_run(args, on_iteration) as run, threads(args.num_threads or machine.default_threads()):
        workers = start_workers(args, cluster)
        run.say(f"Updates run on the {device}. The simulator compiles the first time, for about half a minute...")
        if run.saved:
            state.restore(run.saved)
        for iteration in run.iterations(state.save()):
            results = collect_rollouts(cluster, workers, network, state.tasks, iteration)
            state.tasks = [result.task_state for result in results]
            batch = tree_map(lambda *arrays: np.concatenate(arrays), *(result.batch for result in results))
            metrics = ppo_update(args, network, optimizer, batch, iteration)
            metrics |= extras.rollout_charts(batch.steps, [result.episodes for result in results])
            run.record(state.save(), metrics)
    return run.summary


# ----------------------------------------------------------------------------------------------------- evaluation


def make_policy(args: Args, network: ActorCritic, sample: bool) -> Policy:
    """The network as a function that scores each agent's actions, and gives its distribution over SVO levels."""

    def policy(worlds: Worlds, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        observation = worlds.observe()
        output = apply_policy(args, network, worlds, observation, rng)
        return extras.score_actions(output.action_log_probs, observation, sample, rng), output.svo.probs

    return policy


def evaluate(args: EvalArgs) -> dict[str, Any]:
    edits = check_code(args.checkpoint, Args, args.other_script)  # code changed since the training
    checkpoint = load_checkpoint(args.checkpoint or args.bundled_policy, Args.method)
    train_args = Args.from_settings(checkpoint.settings)
    policy = None
    if args.runs_network:
        network = build_network(train_args, checkpoint.tensors).to(pick_device(args.device))
        policy = make_policy(train_args, network, sample=args.sample)
    defaults = train_args if args.checkpoint else Args(preset="cpu")  # a bundled policy's last maps may be tiny
    return extras.run_evaluation(args, defaults.generator, train_args.rules, policy) | edits


def main() -> None:
    cli.run_command(Args, train, EvalArgs, evaluate, failed=extras.is_unsolved)


if __name__ == "__main__":
    main()
