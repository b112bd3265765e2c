"""Multi-agent path finding with social value orientation (SYLPH; He et al. 2024, arXiv:2408.03063), by PPO on Ray.

    python mapf_ppo_ray.py --preset cpu                  train on a laptop
    python mapf_ppo_ray.py eval --video play.gif         score and watch the bundled policy
    python mapf_ppo_ray.py eval --map M.map --scen S.scen --num-agents 32 --search --plan plan.txt

All agents share one network. Each is given a partner: the agent whose route crosses its own most. The upper policy
picks a social value orientation (SVO), one of ten levels from selfish to prosocial, which says how much the partner's
reward counts. The lower policy picks an action. As in the original's code, it is not conditioned on the level just
picked; with --svo-hold it is. In a conflict the more prosocial agent gives way.
docs/mapf.md lists the differences from the original.

One iteration of `train`:

    collect_rollouts          send the weights to the Ray workers, which run `rollout` for each task (a few worlds):
        apply_policy              choose an SVO level, and get the distribution of actions
        choose_moves              sample the actions; optionally a shield makes them safe, or a teacher replaces them
        env.step                  move, break ties by SVO and select partners (see `make_env`)
        shared_rewards            mix each agent's reward with its partner's, once for each policy
        gae                       estimate the advantages of both rewards
    ppo_update                for each epoch and minibatch:
        accumulate_gradient       normalise the advantages, and backpropagate `smp3o_loss`

Shapes: B worlds of a task, N agents, T steps of a rollout, S world-steps of a batch, R = S * N agent-steps,
V side of the view, D width, L tokens, H attention heads, K = 10 SVO levels, A = 5 actions.
A last axis of 2 is indexed by ACTION and SVO.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from common.cli import answer_help_early, run_command

answer_help_early(globals(), extra="mapf")  # so that --help does not wait for the imports below

import numpy as np
import torch
from common.memory_estimates import mapf as memory_estimate
from torch import Tensor, nn
from torch.nn import functional

from common import machine
from common.checkpoint import BUNDLED_POLICIES, Checkpoint, Tensors, load_checkpoint, named
from common.errors import require
from common.flags import Count, Device, Inherited, Needs, Range, RunArgs, require_multiple
from common.ray_tools import connect_to_ray, planned_workers, wait_until_done, workers_that_fit
from common.run import open_run, starting_weights
from common.torch_tools import named_arrays, pick_device, seeded, threads, to_floats
from common.torch_tools import state as torch_state
from envs.mapf.baselines import Policy, shield_and_tries
from envs.mapf.charts import episode_charts, level_histogram
from envs.mapf.episodes import STATISTICS, Episodes
from envs.mapf.fleet import Fleet
from envs.mapf.jobs import EvalSettings, run_evaluation
from envs.mapf.maps import Generator
from envs.mapf.teacher import Teacher
from envs.mapf.views import NUM_PLANES, VECTOR_SIZE
from envs.mapf.worlds import NUM_ACTIONS, NUM_LEVELS, PROSOCIAL, Observation, Rules, Worlds
from extras.mapf.convolution import ToomCookConv2d, max_pool2d
from extras.mapf.linear import ConcatLinear

__all__ = ["Args", "EvalArgs", "evaluate", "main", "train"]

PRESETS: dict[str, dict[str, Any]] = {
    "paper": dict(checkpoint_every=None),
    "cpu": dict(
        # environment
        num_agents=24, maps=("random", "maze"), sides=(10, 18), density=(0.1, 0.35),
        max_steps=64, view=5, hints=True, collision_cost=0.8, progress_reward=0.3,
        # network
        network="small", width=192, message_width=16,
        # rollouts
        total_timesteps=1_500_000, num_envs=64, envs_per_task=32, num_steps=32, checkpoint_every=50,
        # optimiser
        update_epochs=1, learning_rate=1e-3, final_learning_rate=0.0, max_grad_norm=1.0,
        # loss
        gamma=0.97, gae_lambda=0.7, value_clip=10.0, ent_coef=0.04, vf_coef=0.2, valid_coef=0.2,
    ),
    "smoke": dict(
        # environment
        num_agents=3, maps=("random", "house", "maze", "corridor"), sides=(5, 6),
        max_steps=10, view=5, hints=True,
        # network
        width=32, message_width=16, num_heads=2,
        # rollouts
        total_timesteps=192, num_envs=6, envs_per_task=2, num_steps=8, checkpoint_every=1,
        # optimiser
        update_epochs=2, num_minibatches=2, learning_rate=1e-3,
    ),
}  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class Args(RunArgs):
    """Train a path-finding policy. `eval` scores one, or solves your own instance."""

    # The worlds
    num_agents: int = 8
    """number of agents in each world; the trained policy runs with any other number"""
    maps: tuple[str, ...] = ("random",)
    """maps that episodes are sampled from: random, house, maze, warehouse, corridor, or your own MovingAI .map files.
    Repeat one to sample it more often"""
    sides: tuple[int, int] | None = None
    """smallest and largest side of a map; by default 10 40 for random, 10 39 for house and 10 70 for maze"""
    density: tuple[float, float] = (0.0, 0.3)
    """smallest and largest share of walls in a random map"""
    warehouse_blocks: tuple[int, int] = (1, 1)
    """size of a warehouse map in blocks of 33 x 33 cells, down and across"""
    max_steps: Annotated[int, Range(1, 2**20)] = 256
    """number of steps after which an unsolved episode is truncated"""
    view: int = 9
    """side of an agent's field of view, in cells; must be odd"""
    hints: bool = False
    """add features about the neighbours' routes and nearby lanes, and rotate the view along the agent's route"""
    swap_hints: bool = False
    """add features that say which of two neighbours in a lane should back out, and which has priority in the shield"""

    # The rewards
    step_cost: Annotated[float, Range(0, 1e3)] = 0.3
    """penalty for a step that ends off the goal"""
    collision_cost: Annotated[float, Range(0, 1e3)] = 2.0
    """penalty for hitting a wall, or for being the more prosocial agent in a conflict"""
    blocking_cost: Annotated[float, Range(0, 1e3)] = 1.0
    """penalty for waiting on the goal, per agent that this blocks"""
    progress_reward: Annotated[float, Range(0, 1e3)] = 0.0
    """reward for a step towards the goal, and penalty for a step away from it"""

    # Social value orientation
    svo: Literal["learned", "fixed", "random", "none"] = "learned"
    """how SVO levels are chosen; with none, rewards are not shared and agents on their goals do not give way"""
    svo_hold: Annotated[int, Range(0, 4096)] = 0
    """steps for which an SVO level is held, and conditions the action policy; 0: resample each step, no conditioning"""
    svo_level: Annotated[int, Range(0, PROSOCIAL)] = 5
    """SVO level of every agent under --svo fixed, from 0 (selfish) to 9 (prosocial).
    At every level the action policy learns from the pair's mean reward; only --svo none stops that"""

    # The network
    network: Literal["paper", "small"] = "paper"
    """architecture of the network: paper has convolutions and attention, small only linear layers"""
    width: Annotated[int, Range(4, 4096)] = 512
    """width of the network's trunk; the convolutions have a quarter and a half as many channels"""
    message_width: Annotated[int, Range(4, 4096)] = 512
    """width of the messages that partners exchange"""
    num_heads: Annotated[int, Range(1, 4096)] = 16
    """number of attention heads in the paper network"""
    load_model: Path | None = None
    """start from the weights of this checkpoint or run folder, which also sets the network's flags"""

    # The training loop and the optimiser
    total_timesteps: Count = 20_000_000
    """training budget in world-steps, each of which moves all agents of one world; rounded down to whole iterations"""
    num_envs: Annotated[int, Range(1, 2**20)] = 16
    """number of worlds played in each iteration"""
    num_steps: Annotated[int, Range(1, 2**20)] = 256
    """number of steps that each world makes in an iteration"""
    update_epochs: Annotated[int, Range(1, 2**20)] = 10
    """number of passes over an iteration's batch"""
    num_minibatches: Annotated[int, Range(1, 2**20)] = 16
    """number of gradient steps in each pass"""
    learning_rate: Annotated[float, Range(0, 1)] = 1e-5
    """learning rate of the Adam optimiser"""
    final_learning_rate: Annotated[float | None, Range(0, 1)] = None
    """learning rate at the end of the budget, reached linearly; by default the rate is constant"""
    max_grad_norm: Annotated[float, Range(1e-9, 1e9)] = 10.0
    """norm to which the gradient is clipped"""

    # The loss
    gamma: Annotated[float, Range(0, 1)] = 0.95
    """discount factor per step"""
    gae_lambda: Annotated[float, Range(0, 1)] = 0.95
    """lambda of generalised advantage estimation: 0 trusts the critic after one step, 1 uses whole returns"""
    clip_coef: Annotated[float, Range(1e-9, 1e9)] = 0.2
    """PPO's clipping range for the probability ratios"""
    value_clip: Annotated[float, Range(1e-9, 1e9)] = 0.2
    """clipping range for the change of a value since the rollout"""
    ent_coef: Annotated[float, Range(0, 1e3)] = 0.01
    """weight of the entropy bonus of each policy"""
    vf_coef: Annotated[float, Range(0, 1e3)] = 0.08
    """weight of the value loss, which is the mean over the two value heads"""
    valid_coef: Annotated[float, Range(0, 1e3)] = 0.5
    """weight of the auxiliary loss for predicting which actions are valid"""
    blocking_coef: Annotated[float, Range(0, 1e3)] = 0.5
    """weight of the auxiliary loss for predicting that the agent blocks another"""

    # The teacher and the shield, which are not in the paper
    imitation_timesteps: Annotated[Count, Range(0, 10**15)] = 0
    """world-steps of imitation learning at the start of the run, in which a teacher (LaCAM) steers all agents"""
    repair_after: Annotated[int, Range(0, 2**20)] = 0
    """after --imitation-timesteps, the teacher takes over a world if, when a rollout starts, an agent has come no
    closer to its goal for this many steps; 0: never"""
    imitation_coef: Annotated[float, Range(0, 1e3)] = 1.0
    """weight of the cross-entropy with the teacher's actions; on its steps it replaces the policy and value losses"""
    shield_share: Annotated[float, Range(0, 1)] = 0.0
    """share of the worlds whose actions pass the collision shield (PIBT), as under eval --shield"""
    correction_coef: Annotated[float, Range(0, 1e3)] = 0.0
    """weight of the cross-entropy with the actions that the shield played instead of the policy's first choice"""

    # Parallelism
    num_workers: Annotated[int | None, Range(0, 4096)] = None
    """number of Ray workers for the rollouts; by default one per core, up to the number of tasks; 0 needs no Ray"""
    envs_per_task: Annotated[int, Range(1, 2**20)] = 1
    """number of worlds in a task, which one worker plays as a batch; unlike --num-workers, it changes the result"""
    ray_address: str | None = None
    """address (host:port) of a Ray cluster to join instead of starting Ray on this machine"""
    num_threads: Annotated[int | None, Range(1, 4096)] = None
    """number of CPU threads for the updates; by default OMP_NUM_THREADS, or one per core"""

    # Not flags: the method's name in checkpoints, its presets, what may differ on --resume, and what --load-model sets.
    method: ClassVar = "mapf"
    presets: ClassVar = PRESETS
    may_change: ClassVar = (*RunArgs.may_change, "total_timesteps", "num_workers", "num_threads")
    per_launch: ClassVar = (*RunArgs.per_launch, "ray_address")
    if_not_saved: ClassVar = dict(  # values for flags that an older checkpoint lacks
        swap_hints=False, imitation_timesteps=0, repair_after=0, shield_share=0.0, correction_coef=0.0,
    )  # fmt: skip
    inherited: ClassVar = {
        "load_model": Inherited(
            architecture=("network", "width", "message_width", "num_heads", "view", "hints", "swap_hints"),
            defaults=("svo_hold",),
            task=("num_agents", "maps", "sides", "density", "svo"),
        )
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.view in range(3, 33, 2), f"--view must be odd and between 3 and 31, not {self.view}")
        require_multiple(self, "num_envs", "envs_per_task")
        if self.network == "paper":
            Range(16, 4096).check("width", self.width)
            require_multiple(self, "width", "num_heads")
            require_multiple(self, "message_width", "num_heads")
        steps = self.iteration_steps
        require(steps % self.num_minibatches == 0, f"--num-minibatches must divide an iteration's {steps} steps")
        require(self.num_iterations >= 1, f"--total-timesteps is less than one iteration: raise it to {steps}")
        require(self.num_workers != 0 or not self.ray_address, "--ray-address needs --num-workers above 0")
        _ = self.generator  # building it checks the flags about maps and agents

    @property
    def flag_needs(self) -> list[Needs]:
        return [
            Needs("--network paper", self.network == "paper", "num_heads"),
            Needs("--svo fixed", self.svo == "fixed", "svo_level"),
            Needs("a teacher", self.imitation_timesteps or self.repair_after, "imitation_coef"),
            Needs("--shield-share", self.shield_share, "correction_coef"),
            Needs("--maps random", "random" in self.maps, "density"),
            Needs("--maps warehouse", "warehouse" in self.maps, "warehouse_blocks"),
            Needs("--maps random, house or maze", {"random", "house", "maze"} & set(self.maps), "sides"),
        ]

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
        """Samples the map, starts and goals of an episode."""
        return Generator(
            num_agents=self.num_agents,
            kinds=self.maps,
            sides=self.sides,
            density=self.density,
            warehouse_blocks=self.warehouse_blocks,
        )

    @property
    def rules(self) -> Rules:
        """The simulator's settings."""
        return Rules(
            view=self.view,
            hints=self.hints,
            swap_hints=self.swap_hints,
            parked_yield=self.svo != "none",  # an agent on its goal is forced to the most prosocial level
            step_cost=self.step_cost,
            collision_cost=self.collision_cost,
            blocking_cost=self.blocking_cost,
            progress_reward=self.progress_reward,
        )


@dataclass(frozen=True, kw_only=True)
class EvalArgs(EvalSettings):  # which brings --policy, --map, --scen, --plan and others
    """Score a policy, solve an instance, or validate a plan. Prints JSON."""

    checkpoint: Path | None = None
    """checkpoint to evaluate, or a run folder for its best one; by default the bundled policy"""
    sample: bool = True
    """sample the actions from the policy, which breaks deadlocks, rather than take the most likely ones.
    A search always tries the most likely one first"""
    device: Device = "auto"
    """kind of device to run the network on; auto takes a CUDA GPU, or else the CPU, also on a Mac"""

    @property
    def runs_network(self) -> bool:
        return self.policy == "trained" and not self.validate

    @property
    def flag_needs(self) -> list[Needs]:
        return [
            *super().flag_needs,
            Needs("solving with --policy trained", self.runs_network, "sample device"),
            Needs("--no-search", not self.searches, "sample"),
        ]


# ---------------------------------------------------------------------------------------------------- environment


def make_env(args: Args) -> Episodes:
    """The B worlds of one task. Two parts of SYLPH are rules of the world, and run compiled inside `env.step`:

    SVO-based tie-breaking (`resolve` in envs/mapf/conflicts.py): of the agents that want one cell, the most selfish
    gets it. In every conflict the more prosocial agent pays the collision cost.

    Partner selection (`choose_partners` in envs/mapf/routes.py): an agent takes the one whose shortest route overlaps
    most with its own, counting near cells more, and keeps it while they overlap. With no overlap it takes itself.

    The `Outcome` of a step holds each agent's own reward, and the targets of the two auxiliary losses:
        valid    [A] the actions that, before the move, led into no wall and not straight back; less the one taken if
                 the agent was blamed for a conflict
        blocked  for an agent that waits on its goal, how many others it is blocking from theirs (`count_blocked`)

    An `Observation` holds, for each agent:
        planes   [9, V, V] walls, agents, its goal, their goals, the more selfish agents, and four of route guidance
        vector   [7] the direction and distance of its goal, and its last move
        svo      [K] its distribution over SVO levels at the last step
        partner  the index of its partner
        hints    bytes of extra features with --hints or --swap-hints, else empty
        frame    [A] maps an action in the agent's view to the world's; the identity unless --hints rotates the view
    """
    return Episodes(args.envs_per_task, args.generator, args.rules, args.max_steps)


# ---------------------------------------------------------------------------------------------------------- model

# Each of the two policies has its own log-probability, reward, value and advantage, side by side on a last axis.
ACTION = 0
SVO = 1

VECTOR_FEATURES = 12  # width of the goal vector's encoding


class ObservationEncoder(nn.Module):
    """Encodes the field of view: two stages of three convolutions and a max-pooling, then a linear layer."""

    def __init__(self, view: int, width: int) -> None:
        super().__init__()
        narrow = width // 4
        wide = width // 2
        self.layers = nn.ModuleList(
            [
                # A drop-in for nn.Conv2d, with the same result, that takes less CPU time in training.
                ToomCookConv2d(NUM_PLANES, narrow, kernel_size=3, padding=1),
                ToomCookConv2d(narrow, narrow, kernel_size=3, padding=1),
                ToomCookConv2d(narrow, narrow, kernel_size=3, padding=1),
                ToomCookConv2d(narrow, wide, kernel_size=2, padding=1),
                ToomCookConv2d(wide, wide, kernel_size=2, padding=1),
                ToomCookConv2d(wide, wide, kernel_size=2, padding=1),
            ]
        )
        with torch.no_grad():
            example = self.convolve(torch.zeros(1, NUM_PLANES, view, view))
        self.out = nn.Linear(example.shape[1], width - VECTOR_FEATURES)

    def convolve(self, x: Tensor) -> Tensor:  # [R, 9, V, V] -> [R, features]
        for number, layer in enumerate(self.layers, start=1):
            x = layer(x)
            if number % 3 == 0:  # the end of a stage
                x = max_pool2d(x, 2)
            x = x.relu_()
        return x.permute(0, 2, 3, 1).flatten(1)

    def forward(self, planes: Tensor) -> Tensor:  # [R, 9, V, V] -> [R, D - 12]
        return self.out(self.convolve(planes)).relu()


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
        """Cross-attention from one token to L others.

        The products are regrouped so that the L tokens need no projection: q . (W_k m) = (W_k^T q) . m, and
        sum_l a_l (W_v m_l) = W_v (sum_l a_l m_l).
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
        torch_state.store_as(self, self_attention="among", cross_attention="across")  # their names in checkpoints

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
        gets_features = x.new_ones(len(self.positions), 1)  # [L, 1] 1 for every token but the class token
        gets_features[0] = 0.0
        features = self.token(x)[:, None]  # [R, 1, D]
        tokens = torch.addcmul(self.positions, gets_features, features)  # [R, L, D] a + b * c, in one pass
        class_token = self.positions[:1]
        summary = self.block.attend(class_token, tokens)
        return self.out(self.out(summary))  # the original applies this layer twice


class NetworkOutput(NamedTuple):
    action_logits: Tensor  # [S, N, K, A] given each SVO level; the same for all levels unless --svo-hold is on
    svo_logits: Tensor  # [S, N, K]
    value: Tensor  # [S, N, 2]
    blocking_logit: Tensor  # [S, N] predicts that the agent blocks another

    def action_logits_given(self, level: Tensor) -> Tensor:  # [S, N] -> [S, N, A]
        return self.action_logits.take_along_dim(level[..., None, None], dim=2)[:, :, 0]


class ActorCritic(nn.Module):
    """The network that all agents share: encoders, a residual trunk, and heads for both policies and both values."""

    def __init__(self, args: Args, vector_size: int = VECTOR_SIZE) -> None:
        super().__init__()
        width = args.width
        paper = args.network == "paper"  # the small network has no convolutions and no attention

        self.observation_encoder = ObservationEncoder(args.view, width) if paper else nn.Flatten()
        self.vector_encoder = nn.Linear(vector_size, VECTOR_FEATURES)
        self.message = nn.Linear(vector_size + NUM_LEVELS, args.message_width)
        self.message_encoder = MessageEncoder(args.message_width, args.num_heads) if paper else nn.Flatten()

        view_features = width - VECTOR_FEATURES if paper else NUM_PLANES * args.view**2
        hint_features = args.rules.num_hints
        message_features = args.message_width if paper else 3 * args.message_width
        self.merge = ConcatLinear(view_features + hint_features + VECTOR_FEATURES + message_features, width)
        self.residual = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))
        self.semantic_transformer = SemanticTransformer(width, args.num_heads) if paper else nn.Identity()

        # All heads are slices of one linear layer.
        self.actions_depend_on_svo = args.svo_hold > 0
        self.head_sizes = (
            NUM_ACTIONS,  # action logits
            NUM_LEVELS,  # SVO logits
            2,  # values
            1,  # blocking logit
            NUM_LEVELS * NUM_ACTIONS if self.actions_depend_on_svo else 0,  # each level's offset to the action logits
        )
        self.heads = nn.Linear(width, sum(self.head_sizes))

        self.initialise(head_gain=1.0 if paper else 0.1)
        torch_state.store_as(  # their names in checkpoints
            self,
            observation_encoder="sight",
            vector_encoder="vector",
            message_encoder="listen",
            semantic_transformer="summary",
        )

    def initialise(self, head_gain: float) -> None:
        for layer in self.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d):
                gain = head_gain if layer is self.heads else 1.0
                nn.init.xavier_uniform_(layer.weight, gain=gain)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)

    @property
    def device(self) -> torch.device:
        return self.heads.weight.device

    def forward(self, observation: Observation) -> NetworkOutput:
        inputs = named_arrays.as_tensors(observation, self.device)
        dtype = inputs.vector.dtype

        # An agent's message says where its goal is and what its SVO was.
        goal_and_svo = torch.cat([inputs.vector, inputs.svo], dim=-1)
        message = self.message(goal_and_svo).relu()  # [S, N, message width]
        hops = message_hops(message, inputs.partner)  # [R, 3, message width]

        # From here on each agent is on its own.
        planes = inputs.planes.flatten(0, 1).to(dtype)  # [R, 9, V, V]
        hints = inputs.hints.flatten(0, 1).to(dtype) / 255
        view_features = self.observation_encoder(planes)
        vector_features = self.vector_encoder(inputs.vector).relu().flatten(0, 1)
        message_features = self.message_encoder(hops)

        x = self.merge(view_features, hints, torch.cat([vector_features, message_features], dim=-1))  # [R, D]
        x = (x + self.residual(x)).relu()
        x = self.semantic_transformer(x)
        x = x.unflatten(0, inputs.partner.shape)  # [S, N, D]

        action_logits, svo_logits, value, blocking_logit, offsets = self.heads(x).split(self.head_sizes, dim=-1)
        action_logits = action_logits[:, :, None].expand(-1, -1, NUM_LEVELS, -1)  # [S, N, K, A]
        if self.actions_depend_on_svo:
            action_logits = action_logits + offsets.view_as(action_logits)
        return NetworkOutput(
            action_logits=action_logits,
            svo_logits=svo_logits,
            value=value,
            blocking_logit=blocking_logit[..., 0],
        )


def build_network(args: Args, weights: Tensors | None = None) -> ActorCritic:
    with seeded(args.seed):
        network = ActorCritic(args)
    if weights is not None:
        cure = "use its --preset, widths, --view, --hints, --swap-hints and --svo-hold"
        torch_state.restore(weights, cure, params=network)
    return network


# --------------------------------------------------------------------------------------------------------- losses


class Batch(NamedTuple):
    """What PPO learns from. The fields are numpy arrays in the workers, and tensors in the update."""

    observation: Observation  # [S, N, ...]
    action: Any  # [S, N] the policy's first choice, or the teacher's; the shield may have played another
    fallbacks: Any  # [S, N, A - 1] the actions that the shield tried next, in order, padded with -1
    taught: Any  # [S, N] the action is the teacher's
    level: Any  # [S, N] the SVO level in force
    level_sampled: Any  # [S, N] the SVO policy sampled it at this step: it was not forced, held or scripted
    log_prob: Any  # [S, N, 2] of the action and of the level, at the time of the rollout
    value: Any  # [S, N, 2] likewise
    advantage: Any  # [S, N, 2]
    valid_actions: Any  # [S, N, A] target of an auxiliary loss
    blocking: Any  # [S, N] target of the other one


def smp3o_loss(
    args: Args,
    output: NetworkOutput,
    batch: Batch,
    advantage: Tensor,  # [S, N, 2] normalised
    svo_mask: Tensor,  # [S, N] weights: (svo_mask * x).mean() averages x over the steps that sampled a level
) -> dict[str, Tensor]:
    """SMP3O, the paper's PPO for two policies. Returns the loss under "total", with its terms and diagnostics.

    The advantages are cross-utilised: each policy trains on the other's. `shared_rewards` has already swapped the
    two rewards, so here the action policy reads column ACTION and the SVO policy column SVO.
    """
    action_logits = output.action_logits_given(batch.level)  # [S, N, A]
    action_log_probs = action_logits.log_softmax(-1)
    svo_log_probs = output.svo_logits.log_softmax(-1)  # [S, N, K]

    # Probability ratios. A level that the policy did not sample has none, and is left at 1.
    action_log_prob = log_prob_of(batch.action, action_log_probs)
    if args.shield_share:
        action_log_prob = action_log_prob + fallback_log_prob(batch.action, batch.fallbacks, action_log_probs)
    action_log_ratio = action_log_prob - batch.log_prob[..., ACTION]
    svo_log_ratio = log_prob_of(batch.level, svo_log_probs) - batch.log_prob[..., SVO]
    svo_log_ratio = torch.where(batch.level_sampled, svo_log_ratio, 0.0)
    log_ratio = torch.stack([action_log_ratio, svo_log_ratio], dim=-1)  # [S, N, 2]
    ratio = log_ratio.exp()

    # PPO's clipped surrogate objective, for both policies at once.
    clipped_ratio = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
    surrogate = torch.minimum(ratio * advantage, clipped_ratio * advantage)
    on_policy = ~batch.taught  # the teacher's steps are imitated instead
    policy_loss = -(on_policy * surrogate[..., ACTION]).mean()
    svo_loss = -(svo_mask * surrogate[..., SVO]).mean()
    imitation_loss = -(batch.taught * action_log_prob).mean()
    correction_loss = -correction_log_prob(batch.fallbacks, action_log_probs).mean()

    action_entropy = entropy(action_log_probs).mean()
    svo_entropy = (svo_mask * entropy(svo_log_probs)).mean()

    # The clipped value loss. It is a mean over both value heads, so each has half of --vf-coef.
    returns = batch.value + batch.advantage
    value_change = (output.value - batch.value).clamp(-args.value_clip, args.value_clip)
    clipped_error = (batch.value + value_change - returns).square()
    unclipped_error = (output.value - returns).square()
    value_loss = (on_policy[..., None] * torch.maximum(unclipped_error, clipped_error)).mean()

    # Auxiliary losses. Through a sigmoid, the action logits also predict which actions are valid.
    valid_loss = binary_cross_entropy(action_logits, batch.valid_actions)
    blocking_loss = binary_cross_entropy(output.blocking_logit, batch.blocking)

    total = (
        policy_loss
        + svo_loss
        - args.ent_coef * (action_entropy + svo_entropy)
        + args.vf_coef * value_loss
        + args.valid_coef * valid_loss
        + args.blocking_coef * blocking_loss
        + args.imitation_coef * imitation_loss
        + args.correction_coef * correction_loss
    )
    with torch.no_grad():
        approx_kl = (ratio - 1 - log_ratio)[..., ACTION].mean()
        ratio_error = (ratio - 1).abs()
        is_clipped = ratio_error[..., ACTION] > args.clip_coef
        blocking_is_right = (output.blocking_logit > 0) == batch.blocking
    return {
        "policy_loss": policy_loss,
        "svo_loss": svo_loss,
        "entropy": action_entropy,
        "svo_entropy": svo_entropy,
        "value_loss": value_loss,
        "valid_loss": valid_loss,
        "blocking_loss": blocking_loss,
        "imitation_loss": imitation_loss,
        "correction_loss": correction_loss,
        "total": total,
        "approx_kl": approx_kl,
        "clipfrac": is_clipped.float().mean(),
        "ratio_error": ratio_error.mean(),
        "blocking_accuracy": blocking_is_right.float().mean(),
    }


def log_prob_of(choice: Tensor, log_probs: Tensor) -> Tensor:  # [...], [..., choices] -> [...]
    return log_probs.gather(-1, choice[..., None]).squeeze(-1)


def fallback_log_prob(action: Tensor, fallbacks: Tensor, log_probs: Tensor) -> Tensor:  # [...]
    """After `action`, each fallback was sampled from the actions that were left (the Plackett-Luce model)."""
    total = torch.zeros_like(log_probs[..., 0])
    for fallback in fallbacks.unbind(-1):
        log_probs = log_probs.scatter(-1, action[..., None], -1e9).log_softmax(-1)  # without the action before
        action = fallback.clamp(min=0).long()
        total = total + (fallback >= 0) * log_prob_of(action, log_probs)
    return total


def correction_log_prob(fallbacks: Tensor, log_probs: Tensor) -> Tensor:  # [...]
    """Of the action that the shield played instead of the first choice, which is the last that it tried; else 0."""
    count = (fallbacks >= 0).sum(-1)
    last = torch.zeros_like(count)
    for fallback in fallbacks.unbind(-1):
        last = torch.where(fallback >= 0, fallback, last)
    was_played = (count > 0) & (count < NUM_ACTIONS - 1)  # if it tried every action, the last may have failed too
    return was_played * log_prob_of(last, log_probs)


def entropy(log_probs: Tensor) -> Tensor:  # [..., choices] -> [...]
    return -(log_probs.exp() * log_probs).sum(-1)


def binary_cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    return functional.binary_cross_entropy_with_logits(logits, target.to(logits))


# -------------------------------------------------------------------------------------------------------- rollout


class PolicyOutput(NamedTuple):
    level: np.ndarray  # [B, N] the SVO level in force
    level_sampled: np.ndarray  # [B, N] the SVO policy sampled it now
    held_level: np.ndarray  # [B, N] the last level chosen, to be passed to the next step
    svo_probs: np.ndarray  # [B, N, K] its expected level decides conflicts, and it is part of the next observation
    svo_log_probs: np.ndarray  # [B, N, K]
    action_log_probs: np.ndarray  # [B, N, A]
    value: np.ndarray  # [B, N, 2]


@torch.no_grad()
def apply_policy(
    args: Args,
    network: ActorCritic,
    worlds: Worlds,
    observation: Observation,
    held_level: np.ndarray,  # [B, N] from the last step; unused at the start of an episode
    rng: np.random.Generator,
) -> PolicyOutput:
    """The upper policy chooses an SVO level, and the lower one gives the distribution of actions at that level."""
    output = network(observation)
    svo_log_probs = output.svo_logits.log_softmax(-1).cpu().numpy()

    # A new level takes over every --svo-hold steps of an episode, by default at every step.
    period = max(args.svo_hold, 1)
    renew = (worlds.time % period == 0)[:, None]  # [B, 1]
    held_level = np.where(renew, choose_level(args, svo_log_probs, rng), held_level)

    # An agent on its goal must give way, so it is fully prosocial while it stays there. `env.step` enforces it.
    forced = worlds.on_goal & worlds.rules.parked_yield
    level = np.where(forced, PROSOCIAL, held_level)

    if args.svo == "learned" and args.svo_hold == 0:
        svo_probs = np.exp(svo_log_probs)  # as in the original, the expected level decides, not the sampled one
    else:
        svo_probs = np.eye(NUM_LEVELS, dtype=np.float32)[level]

    action_logits = output.action_logits_given(torch.as_tensor(level, device=network.device))
    return PolicyOutput(
        level=level,
        level_sampled=renew & ~forced & (args.svo == "learned"),
        held_level=held_level,
        svo_probs=svo_probs,
        svo_log_probs=svo_log_probs,
        action_log_probs=action_logits.log_softmax(-1).cpu().numpy(),
        value=output.value.cpu().numpy(),
    )


def choose_level(args: Args, svo_log_probs: np.ndarray, rng: np.random.Generator) -> np.ndarray:  # [B, N]
    """Sample the SVO policy, or apply one of the ablations of --svo."""
    shape = svo_log_probs.shape[:-1]
    if args.svo == "learned":
        return sample_categorical(svo_log_probs, rng)
    if args.svo == "random":
        return rng.integers(NUM_LEVELS, size=shape)
    if args.svo == "fixed":
        return np.full(shape, args.svo_level)
    return np.zeros(shape, np.int64)  # none: all are selfish


def sample_categorical(log_probs: np.ndarray, rng: np.random.Generator) -> np.ndarray:  # [..., choices] -> [...]
    cumulative = np.exp(log_probs[..., :-1]).cumsum(-1)
    uniform = rng.random((*log_probs.shape[:-1], 1))
    return (cumulative < uniform).sum(-1)


def select(options: np.ndarray, index: np.ndarray) -> np.ndarray:  # [..., choices], [...] -> [...]
    return np.take_along_axis(options, index[..., None], axis=-1)[..., 0]


class Moves(NamedTuple):
    world_action: np.ndarray  # [B, N] what is played
    action: np.ndarray  # this and the next two are as in `Batch`, and in the frame of the agent's view
    fallbacks: np.ndarray
    taught: np.ndarray
    log_prob: np.ndarray  # [B, N] of the action and its fallbacks


def choose_moves(
    args: Args,
    worlds: Worlds,
    teacher: Teacher,
    has_shield: np.ndarray,  # [B]
    frame: np.ndarray,  # [B, N, A] of the observation
    log_probs: np.ndarray,  # [B, N, A]
    rng: np.random.Generator,
) -> Moves:
    """Sample the policy. The teacher steers some worlds instead, and the shield guards some of the others."""
    action = sample_categorical(log_probs, rng)
    world_action = select(frame, action)  # undo the rotation of the view, if there is one
    world_action, taught = teacher.steer(world_action, rng)
    action = select(frame.argsort(-1), world_action)
    log_prob = select(log_probs, action)
    fallbacks = np.full((*action.shape, NUM_ACTIONS - 1), -1, np.int8)

    if args.shield_share:  # as in ReCAT (Suzuki and Okumura), PPO's action is the whole sequence that the shield tried
        shielded = has_shield[:, None] & ~taught
        scores = log_probs + rng.gumbel(size=log_probs.shape)  # whose order is a sample without replacement
        np.put_along_axis(scores, action[..., None], np.inf, axis=-1)  # the sampled action ranks first
        ranking = np.argsort(-scores, axis=-1)  # [B, N, A]
        world_ranking = np.take_along_axis(frame, ranking, axis=-1)
        safe_action, tries = shield_and_tries(worlds, world_ranking)  # [B, N] each
        world_action = np.where(shielded, safe_action, world_action)
        was_tried = shielded[..., None] & (np.arange(1, NUM_ACTIONS) < tries[..., None])
        fallbacks[was_tried] = ranking[..., 1:][was_tried]
        log_prob += fallback_log_prob(*map(torch.from_numpy, (action, fallbacks, log_probs))).numpy()
    return Moves(world_action=world_action, action=action, fallbacks=fallbacks, taught=taught, log_prob=log_prob)


def shared_rewards(reward: np.ndarray, partner: np.ndarray, level: np.ndarray) -> np.ndarray:  # [B, N] -> [B, N, 2]
    """The two rewards, crossed over as in SMP3O.

    The action policy (column ACTION) learns from the pair's mean reward, which the original calls the SVO reward.
    The SVO policy (column SVO) learns from the SVO-weighted reward, which the original calls the action reward.
    """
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


class Transition(NamedTuple):
    """One step of B worlds. The fields that `Batch` also has mean the same here."""

    observation: Observation
    action: np.ndarray
    fallbacks: np.ndarray
    taught: np.ndarray
    level: np.ndarray
    level_sampled: np.ndarray
    log_prob: np.ndarray
    value: np.ndarray
    valid_actions: np.ndarray
    blocking: np.ndarray
    reward: np.ndarray  # [B, N, 2]
    ended: np.ndarray  # [B] the episode was solved or truncated
    final_value: np.ndarray  # [B, N, 2] of the last observation if it was truncated, else 0


class TaskResult(NamedTuple):
    batch: Batch  # S = T * B
    episodes: np.ndarray  # a row of STATISTICS for each episode that ended
    task_state: Tensors  # the worlds and the held levels, from which the next iteration continues


@torch.no_grad()
def rollout(
    args: Args,
    network: ActorCritic,
    env: Episodes,
    held_level: np.ndarray,  # [B, N]
    rng: np.random.Generator,
    imitating: bool = False,  # the teacher steers all worlds
    first_world: int = 0,  # the number of the task's first world, among all --num-envs
) -> TaskResult:
    """Play T steps in each of a task's worlds, and estimate the advantages."""
    worlds = env.worlds
    teacher = Teacher(env, everywhere=imitating, patience=args.repair_after)
    has_shield = first_world + worlds.ids < args.shield_share * args.num_envs
    transitions = []
    episodes = [np.empty((0, len(STATISTICS)))]
    for _ in range(args.num_steps):
        observation = worlds.observe()
        policy = apply_policy(args, network, worlds, observation, held_level, rng)
        held_level = policy.held_level
        moves = choose_moves(args, worlds, teacher, has_shield, observation.frame, policy.action_log_probs, rng)

        outcome, solved, truncated = env.step(moves.world_action, policy.svo_probs, rng)
        if args.svo == "none":  # the ablation in which each agent learns from its own reward
            reward = np.stack([outcome.reward, outcome.reward], axis=-1)
        else:
            reward = shared_rewards(outcome.reward, observation.partner, policy.level)

        # A truncated episode would have gone on, so it bootstraps from its last observation.
        final_value = np.zeros_like(policy.value)
        if truncated.any():
            final_observation = worlds.take(truncated).observe()
            final_value[truncated] = network(final_observation).value.numpy()
        ended = solved | truncated
        if ended.any():
            episodes.append(env.restart(ended, rng))

        svo_log_prob = select(policy.svo_log_probs, policy.level)
        transitions.append(
            Transition(
                observation=observation,
                action=moves.action,
                fallbacks=moves.fallbacks,
                taught=moves.taught,
                level=policy.level,
                level_sampled=policy.level_sampled & ~moves.taught,
                log_prob=np.stack([moves.log_prob, svo_log_prob], axis=-1),
                value=policy.value,
                valid_actions=np.take_along_axis(outcome.valid, observation.frame, axis=-1),
                blocking=outcome.blocked > 0,
                reward=reward,
                ended=ended,
                final_value=final_value,
            )
        )

    last_value = network(worlds.observe()).value.numpy()
    return TaskResult(
        batch=make_batch(args, named_arrays.stack(transitions), last_value),
        episodes=np.concatenate(episodes),
        task_state=env.tensors() | {"held": held_level.astype(np.int8)},
    )


def make_batch(args: Args, steps: Transition, last_value: np.ndarray) -> Batch:  # [T, B, ...] -> [T * B, ...]
    """Add the advantages. `last_value` [B, N, 2] is that of the observation after the last step."""
    ended = steps.ended[:, :, None, None]  # [T, B, 1, 1]
    next_value = np.concatenate([steps.value[1:], last_value[None]])
    next_value = np.where(ended, steps.final_value, next_value)
    batch = Batch(
        observation=steps.observation,
        action=steps.action,
        fallbacks=steps.fallbacks,
        taught=steps.taught,
        level=steps.level,
        level_sampled=steps.level_sampled,
        log_prob=steps.log_prob,
        value=steps.value,
        advantage=gae(steps.reward, steps.value, next_value, ended, args.gamma, args.gae_lambda),
        valid_actions=steps.valid_actions,
        blocking=steps.blocking,
    )
    return named_arrays.flatten_time(batch)


# ------------------------------------------------------------------------------------------------ rollouts on Ray


class RolloutWorker:
    """Plays tasks. A result depends on the call's arguments alone, so any worker may play any task, or replay it."""

    def __init__(self, args: Args, own_process: bool = False) -> None:
        if own_process:
            machine.reuse_freed_memory()  # as `run_command` does for the main process
        self.args = args
        self.network = build_network(args)
        self.env = make_env(args)

    def run_task(self, weights: Tensors, task_state: Tensors, iteration: int, task: int) -> TaskResult:
        """Continue from `task_state`, which is empty in the first iteration."""
        args = self.args
        rng = np.random.default_rng([args.seed, 1, iteration, task])  # 1: the stream of the rollouts
        torch_state.restore(weights, params=self.network)
        if task_state:
            self.env.restore(task_state)
            held_level = task_state["held"]
        else:
            self.env.restart(np.ones(args.envs_per_task, bool), rng)
            held_level = np.zeros((args.envs_per_task, args.num_agents), np.int8)
        imitating = iteration * args.iteration_steps < args.imitation_timesteps
        with threads(1):  # so that floating-point results are the same in every process
            return rollout(args, self.network, self.env, held_level, rng, imitating, task * args.envs_per_task)


def start_workers(args: Args, ray: Any) -> list[Any]:
    """Ray actors. With --num-workers 0, `ray` is None and one worker lives in this process."""
    if ray is None:
        return [RolloutWorker(args)]
    # Ray restarts a worker that dies, and runs its task again.
    remote_worker = ray.remote(num_cpus=1, max_restarts=-1, max_task_retries=10)(RolloutWorker)
    count = workers_that_fit(ray, args.num_workers, args.num_tasks)
    return [remote_worker.remote(args, own_process=True) for _ in range(count)]


def collect_rollouts(
    ray: Any,
    workers: Sequence[Any],
    weights: Tensors,
    task_states: Sequence[Tensors],
    iteration: int,
    tick: Callable[[float], None],  # shows the share of the iteration that is done, and lets Ctrl-C stop the run
) -> list[TaskResult]:
    """Play every task once with these weights."""
    if ray is None:
        results = []
        for task, task_state in enumerate(task_states):
            tick(0.0)
            results.append(workers[0].run_task(weights, task_state, iteration, task))
        return results

    shared_weights = ray.put(weights)
    futures = []
    for task, task_state in enumerate(task_states):
        worker = workers[task % len(workers)]
        futures.append(worker.run_task.remote(shared_weights, task_state, iteration, task))
    wait_until_done(ray, futures, lambda: tick(0.0))
    return ray.get(futures)


# --------------------------------------------------------------------------------------------------------- update


def ppo_update(
    args: Args,
    network: ActorCritic,
    optimizer: torch.optim.Adam,
    batch: Batch,
    iteration: int,
    tick: Callable[[float], None],
) -> dict[str, float]:
    """PPO's epochs over one iteration's batch. A world-step's agents stay together, since they exchange messages."""
    optimizer.param_groups[0]["lr"] = annealed_learning_rate(args, iteration)
    rng = np.random.default_rng([args.seed, 2, iteration])  # 2: the stream of the minibatches
    batch = named_arrays.as_tensors(batch, network.device)
    num_updates = args.update_epochs * args.num_minibatches
    history: list[dict[str, Tensor]] = []

    def show_progress() -> None:
        tick(len(history) / num_updates)

    for _ in range(args.update_epochs):
        order = torch.as_tensor(rng.permutation(args.iteration_steps), device=network.device)
        for indices in order.view(args.num_minibatches, -1):
            minibatch = named_arrays.take(batch, indices)
            terms = accumulate_gradient(args, network, minibatch, show_progress)
            terms["grad_norm"] = nn.utils.clip_grad_norm_(network.parameters(), args.max_grad_norm)
            optimizer.step()
            history.append(terms)
    return loss_charts(history, batch)


def annealed_learning_rate(args: Args, iteration: int) -> float:
    if args.final_learning_rate is None:
        return args.learning_rate
    change = args.final_learning_rate - args.learning_rate
    return args.learning_rate + change * iteration / args.num_iterations


def accumulate_gradient(
    args: Args,
    network: ActorCritic,
    minibatch: Batch,
    show_progress: Callable[[], None] = lambda: None,
) -> dict[str, Tensor]:
    """Leave the minibatch's gradient in the network, and return the loss's terms."""
    # Both normalisations are over the whole minibatch, so that the size of a chunk does not matter.
    # The mean and deviation leave out the teacher's steps, but count those whose level was forced or held.
    on_policy = (~minibatch.taught).to(minibatch.advantage)  # [S, N]
    weight = on_policy[..., None] / on_policy.sum().clamp(min=1)
    mean = (weight * minibatch.advantage).sum((0, 1))  # [2]
    std = (weight * (minibatch.advantage - mean).square()).sum((0, 1)).sqrt()
    advantage = (minibatch.advantage - mean) / (std + 1e-6)
    sampled = minibatch.level_sampled.to(advantage)
    svo_mask = on_policy.mean() * sampled / sampled.mean().clamp(min=1e-9)

    # Gradient accumulation over chunks bounds the memory, and keeps a CPU's work in its cache.
    network.zero_grad()
    minibatch_size = len(minibatch.action)
    chunk_size = chunk_steps(args, network.device)
    means: dict[str, Tensor] = {}
    for start in range(0, minibatch_size, chunk_size):
        show_progress()
        rows = slice(start, start + chunk_size)
        chunk = named_arrays.take(minibatch, rows)
        output = network(chunk.observation)
        terms = smp3o_loss(args, output, chunk, advantage[rows], svo_mask[rows])
        share = len(chunk.action) / minibatch_size
        (share * terms["total"]).backward()
        for name, term in terms.items():
            means[name] = means.get(name, 0) + share * term.detach()
    return means


def chunk_steps(args: Args, device: torch.device) -> int:
    """The number of world-steps that go through the network at once."""
    agent_steps = 512 if args.network == "paper" and device.type == "cpu" else 16_384
    return max(agent_steps // args.num_agents, 1)


def loss_charts(history: Sequence[Mapping[str, Tensor]], batch: Batch) -> dict[str, float]:
    """Means over the gradient steps of an update, except for `ratio_error`, which is the first step's."""
    charts = {}
    for name in history[0]:
        charts[name] = torch.stack([terms[name] for terms in history]).mean()
    charts["ratio_error"] = history[0]["ratio_error"]  # before any step the ratio should be 1, so this is near 0
    returns = batch.advantage + batch.value
    variance = returns.var((0, 1), correction=0)  # [2] for each value head
    unexplained = batch.advantage.var((0, 1), correction=0) / (variance + 1e-8)
    charts["explained_variance"] = 1 - unexplained.mean()
    return {f"losses/{name}": value for name, value in to_floats(charts).items()}


# ------------------------------------------------------------------------------------------------------- training


def train(args: Args) -> dict[str, Any]:
    """Train, or resume, and return the run's summary."""
    # Refuse what cannot work before anything is written.
    device = pick_device(args.device)
    args.generator.check_room()
    num_workers = planned_workers(args.ray_address, args.num_workers, args.num_tasks)
    memory = estimate_memory(args)
    memory.require_free(local_workers=0 if args.ray_address else num_workers, learns_on_cpu=device.type == "cpu")
    ray_connection = connect_to_ray(args.ray_address, num_workers, memory.object_store, script=Path(__file__))

    network = build_network(args, starting_weights(args, args.load_model)).to(device)
    optimizer = torch.optim.Adam(torch_state.stored_parameters(network), args.learning_rate, fused=True)
    run = open_run(
        args,
        iterations=args.num_iterations,
        steps_each=args.iteration_steps,
        score_tag="charts/success_rate",
        score_episodes=2000,
        inputs=args.generator.files,
    )
    with ExitStack() as after_run, run, threads(args.num_threads or machine.default_threads()):
        ray = after_run.enter_context(ray_connection)  # a run that stops is saved before Ray shuts down
        workers = start_workers(args, ray)
        run.say(f"Updates run on the {device}. The simulator compiles the first time, for about half a minute...")
        task_states: list[Tensors] = [{} for _ in range(args.num_tasks)]
        if run.saved:
            torch_state.restore(run.saved, params=network, optimizer=optimizer)
            task_states = [named(run.saved, f"tasks/{task}/") for task in range(args.num_tasks)]
        state = torch_state.snapshot(params=network, optimizer=optimizer, tasks=task_states)

        for iteration in run.iterations(state):
            weights = torch_state.snapshot(params=network)
            results = collect_rollouts(ray, workers, weights, task_states, iteration, run.tick)
            task_states = [result.task_state for result in results]
            batch = named_arrays.concatenate([result.batch for result in results])

            metrics = ppo_update(args, network, optimizer, batch, iteration, run.tick)

            metrics |= episode_charts(np.concatenate([result.episodes for result in results]))
            metrics["charts/taught_share"] = float(batch.taught.mean())
            metrics |= level_histogram("svo", batch.level)
            metrics |= level_histogram("svo_chosen", batch.level[batch.level_sampled])
            state = torch_state.snapshot(params=network, optimizer=optimizer, tasks=task_states)
            run.record(state, metrics)
    return run.summary


def estimate_memory(args: Args) -> memory_estimate.MemoryNeeds:
    with torch.device("meta"):  # shapes only
        num_parameters = sum(weight.numel() for weight in ActorCritic(args).parameters())
    return memory_estimate.estimate(
        args,
        observation_bytes=NUM_PLANES * args.view**2 + args.rules.num_hints,
        num_parameters=num_parameters,
        chunk_steps=chunk_steps(args, torch.device("cpu")),
    )


# ----------------------------------------------------------------------------------------------------- evaluation

_PRETRAINED = BUNDLED_POLICIES / "mapf_knots.safetensors"
_PRETRAINED_LIFELONG = BUNDLED_POLICIES / "mapf_swaps.safetensors"  # better in traffic that never comes to rest


def make_policy(args: Args, network: ActorCritic, sample: bool) -> Policy:
    """The network as a function that the solver calls at each step."""
    held_levels = np.empty(0, np.int64)  # [B, N] by `worlds.ids`, since solved worlds leave the batch

    def policy(worlds: Worlds, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        nonlocal held_levels
        if not worlds.time.any():  # a new batch of instances
            num_agents = worlds.cells.shape[1]
            held_levels = np.zeros((worlds.ids.max() + 1, num_agents), np.int64)
        observation = worlds.observe()
        output = apply_policy(args, network, worlds, observation, held_levels[worlds.ids], rng)
        held_levels[worlds.ids] = output.held_level
        scores = score_actions(output.action_log_probs, observation.frame, sample, rng)
        return scores, output.svo_probs

    return policy


def score_actions(log_probs: np.ndarray, frame: np.ndarray, sample: bool, rng: np.random.Generator) -> np.ndarray:
    """A score for each of the world's actions, [B, N, A]. The solver takes the best, or the best that is safe."""
    # With Gumbel noise, the order of the scores is a sample from the policy without replacement.
    noise = rng.gumbel(size=log_probs.shape)
    scores = log_probs + noise if sample else log_probs
    world_scores = np.empty(scores.shape)
    np.put_along_axis(world_scores, frame, scores, axis=-1)
    return world_scores


def evaluate(args: EvalArgs) -> dict[str, Any]:
    bundled = _PRETRAINED_LIFELONG if args.lifelong else _PRETRAINED
    checkpoint = load_checkpoint(Path(args.checkpoint or bundled), Args.method)
    train_args = Args.from_settings(checkpoint.settings)
    policy = None
    if args.runs_network:
        network = build_network(train_args, checkpoint.tensors).to(pick_device(args.device))
        policy = make_policy(train_args, network, sample=args.sample and not args.searches)
    task = train_args if args.checkpoint else Args(preset="cpu")  # a bundled policy's last maps may be tiny
    return run_evaluation(args, task.generator, train_args.rules, policy)


def make_trained_policy(checkpoint: Checkpoint, deterministic: bool) -> Fleet:
    """The network as the controller of a program's own robots, as `plainrl.load_policy` returns it."""
    args = Args.from_settings(checkpoint.settings)
    network = build_network(args, checkpoint.tensors)
    return Fleet(make_policy(args, network, sample=not deterministic), args.rules)


def unsolved(result: Mapping[str, Any]) -> bool:
    """Whether the user's own instance or plan failed, which gives exit status 3."""
    return result.get("solved") is False


def main() -> None:
    run_command(Args, train, EvalArgs, evaluate, failed=unsolved)


if __name__ == "__main__":
    main()
