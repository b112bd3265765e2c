"""Online 3D bin packing on packing configuration trees (Zhao, Yu and Xu 2022), trained with ACKTR (Wu et al. 2017).

    python pct_acktr.py --preset cpu                                      train on a laptop
    python pct_acktr.py eval --compare                                    rank the bundled policy and the heuristics
    python pct_acktr.py eval --items boxes.csv --bin 120 80 150 --plan plan.csv --video plan.gif

A state is a tree. Its internal nodes are the placed boxes, and its leaves the places where the current box could go.
An attention network reads all nodes and points at a leaf. docs/pct.md lists the differences from the original.

One iteration (`train_iteration`) is a row of the log, and makes --log-every updates. One update (`train_step`):

    collect_rollout     T steps in B bins: `Network` scores the leaves, `sample_leaf` picks one; then `n_step_returns`
    KFAC.measure        every few updates: the Kronecker factors A and G, from the gradients of `fisher_loss`
    a2c_loss            the actor's and the critic's loss, whose gradient is then clipped
    KFAC.step           the natural gradient, scaled to the trust region; every few updates it decomposes A and G

Shapes: T steps of a rollout, B states (one for each bin), R nodes of all B trees together, L most nodes in a tree,
C most leaves in a tree, D embedding width.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from common.cli import answer_help_early, run_command

answer_help_early(globals(), extra="pct")  # so that --help does not wait for the imports below

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from common import machine
from common.checkpoint import BUNDLED_POLICIES, Tensors, load_checkpoint, named
from common.errors import require
from common.idle_flags import Needs
from common.memory_estimates.pct import require_memory
from common.messages import say
from common.released import keep_released_names
from common.run import open_run, starting_weights
from common.settings import Count, Device, Inherited, Range, RunArgs
from common.torch_tools.devices import free_memory, pick_device, seeded, upload
from common.torch_tools.state import restore as restore_snapshot
from common.torch_tools.state import snapshot
from common.torch_tools.summaries import to_floats
from envs.packing.episodes import Chooser, Decision, PackingVectorEnv, episode_metrics, leaf_chooser
from envs.packing.eval_flags import bundled_policy_name, with_eval_flags
from envs.packing.jobs import EvalSettings, evaluate_policy, mean_utilisation
from envs.packing.simulator import Nodes, Rules
from envs.packing.station import Station
from envs.packing.streams import setting_turns
from envs.packing.tasks import Domain, Task, check_scheme

__all__ = ["Args", "EvalArgs", "Packer", "evaluate", "main", "train"]

PRESETS: dict[str, dict[str, Any]] = {
    "paper": dict(checkpoint_every=None),
    "cpu": dict(
        hints=True, outlook=True, width=32, hidden_size=64,
        total_timesteps=3_000_000, num_steps=16, log_every=3, final_step_scale=0.0,
        kl_clip=0.01, momentum=0.5, statistics_decay=0.95,
    ),
    "smoke": dict(
        leaf_holder=20, hints=True, width=16, hidden_size=16,
        total_timesteps=320, num_envs=8, num_steps=4,
        log_every=2, checkpoint_every=1, eval_every=4, eval_episodes=8,
        statistics_every=2, inverse_every=3,
    ),
}  # fmt: skip

Scheme = Literal["ems", "ev", "cp", "ep", "fc"]
Stability = Literal["none", "conserving", "original", "support"]


@dataclass(frozen=True, kw_only=True)
class Args(RunArgs):
    """Train a packing policy. `eval` scores one, or packs your own boxes."""

    # The bin and the boxes
    setting: Literal[1, 2, 3] = 2
    """the paper's setting. 1: upright boxes that must be stable; 2: any orientation, no stability check;
    3: as setting 1, but each box has its own density"""
    domain: Domain = "discrete"
    """kind of boxes. discrete: integer sides; continuous: sides in thousandths; cargo: generated, with its own bins"""
    bin: tuple[float, float, float] | None = None
    """length, width and height of the bin; by default 10 10 10, or 1 1 1 in the continuous domain"""
    min_side: float | None = None
    """shortest side that a box may have; by default a tenth of the bin's shortest side"""
    max_side: float | None = None
    """longest side that a box may have; by default half of the bin's shortest side"""
    items: Path | None = None
    """sample the boxes from this CSV, BED-BPP or OR-Library file"""
    sequences: Path | None = None
    """sample whole episodes from this .npz data set"""
    stability: Stability | None = None
    """stability rule, by default conserving (none in setting 2). original is the paper's centre-of-mass test,
    conserving is that test with the loads passed down summing to the weight above them,
    and support asks only for --min-support"""
    min_support: Annotated[float, Range(0, 1)] = 0.75
    """share of a box's base that must be supported under --stability support"""

    # The tree
    scheme: Scheme = "ems"
    """leaf expansion scheme: empty maximal spaces, event points, corner points, extreme points or full coordinates"""
    leaf_holder: Annotated[int, Range(1, 4096)] = 50
    """largest number of leaves (candidate placements) in a tree"""
    shuffle: bool = True
    """leaf interception: if there are more leaves than --leaf-holder, keep a random subset rather than the first"""
    internal_holder: Annotated[int, Range(0, 4096)] = 80
    """largest number of internal nodes (the newest placed boxes) in a tree; the bin itself holds any number"""
    hints: bool = False
    """add features that the paper lacks: how snugly each leaf fits, and how full the bin is"""
    outlook: bool = False
    """add further features that the paper lacks: how well the bin would take later boxes after each leaf"""

    # The network
    width: Annotated[int, Range(1, 4096)] = 64
    """size of a node's embedding"""
    hidden_size: Annotated[int, Range(1, 4096)] = 128
    """hidden size of an attention block's feed-forward network"""
    num_blocks: Annotated[int, Range(1, 64)] = 1
    """number of attention blocks"""
    load_model: Path | None = None
    """start from the weights of this checkpoint or run folder, which also sets the network's flags"""

    # The training loop
    total_timesteps: Count = 100_000_000
    """budget in environment steps (placed boxes), rounded down to whole iterations"""
    num_envs: Annotated[int, Range(1, 2**16)] = 64
    """number of bins packed in parallel"""
    num_steps: Annotated[int, Range(1, 2**16)] = 5
    """steps in each bin per update, which is the n of the n-step returns"""
    log_every: Annotated[int, Range(1, 2**16)] = 10
    """updates per iteration; each iteration writes one row of the log"""
    checkpoint_every: Annotated[int | None, Range(1)] = 20
    """iterations between checkpoints, or None to pace them by the clock; one is also written whenever the run stops"""
    eval_every: Annotated[int, Range(0)] = 100
    """iterations between greedy evaluations on fixed sequences, held out unless from --sequences; 0 for none"""
    eval_episodes: Annotated[int, Range(1, 2**16)] = 100
    """number of sequences in each greedy evaluation"""
    num_threads: Annotated[int | None, Range(1, 4096)] = None
    """CPU threads for the network; by default OMP_NUM_THREADS or one per core, up to 4"""

    # The loss
    gamma: Annotated[float, Range(0, 1)] = 1.0
    """discount factor per step"""
    actor_coef: Annotated[float, Range(0, 1e6)] = 1.0
    """weight of the policy loss"""
    critic_coef: Annotated[float, Range(0, 1e6)] = 1.0
    """weight of the value loss"""
    ent_coef: Annotated[float, Range(0, 1e6)] = 0.0
    """weight of the entropy bonus"""

    # The optimiser
    optimizer: Literal["acktr", "a2c"] = "acktr"
    """optimiser of the loss: acktr is K-FAC with a trust region, a2c is Adam"""
    max_grad_norm: Annotated[float, Range(1e-12, 1e6)] = 0.5
    """clip the gradient to this global norm, before K-FAC preconditions it"""
    final_step_scale: Annotated[float, Range(0, 1)] = 1.0
    """anneal the step size linearly to this share of its first value over --total-timesteps; 1 keeps it constant"""
    learning_rate: Annotated[float, Range(0, 1e6)] = 0.25
    """largest step size of K-FAC, which the trust region may reduce"""
    kl_clip: Annotated[float, Range(1e-12, 1e6)] = 0.001
    """K-FAC's trust region: the largest squared Fisher length of a step before momentum, about twice its KL"""
    damping: Annotated[float, Range(1e-12, 1e6)] = 0.01
    """Tikhonov damping, which K-FAC adds to the eigenvalues of the Fisher matrix"""
    momentum: Annotated[float, Range(0, 0.999)] = 0.9
    """momentum of K-FAC's steps"""
    statistics_decay: Annotated[float, Range(0, 1)] = 0.99
    """decay per update of the moving averages of the Kronecker factors"""
    statistics_every: Annotated[int, Range(1, 2**16)] = 4
    """updates between measurements of the Kronecker factors"""
    inverse_every: Annotated[int, Range(1, 2**16)] = 10
    """updates between eigendecompositions of the Kronecker factors"""
    adam_learning_rate: Annotated[float, Range(0, 1e6)] = 3e-3
    """learning rate of Adam under --optimizer a2c"""

    # Not flags: the name in checkpoints, the presets, what may change on --resume, and what --load-model sets.
    method: ClassVar = "pct"
    presets: ClassVar = PRESETS
    may_change: ClassVar = (*RunArgs.may_change, "total_timesteps", "num_threads")
    if_not_saved: ClassVar = dict(outlook=False)  # values for flags that an older checkpoint lacks
    inherited: ClassVar = {
        "load_model": Inherited(
            architecture=("hints", "outlook", "width", "hidden_size", "num_blocks"),
            task=("setting", "domain", "bin", "items", "sequences", "stability"),
        )
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.num_iterations >= 1,
            f"--total-timesteps {self.total_timesteps} is less than one iteration: raise it to {self.iteration_steps}",
        )

    @property
    def flag_needs(self) -> list[Needs]:
        kfac_flags = "learning_rate kl_clip damping momentum statistics_decay statistics_every inverse_every"
        return [
            Needs("--optimizer acktr", self.optimizer == "acktr", kfac_flags),
            Needs("--optimizer a2c", self.optimizer == "a2c", "adam_learning_rate"),
            Needs("--stability support", self.stability == "support", "min_support"),
            Needs("generated boxes", not (self.items or self.sequences), "domain min_side max_side"),
            Needs("an --eval-every above 0", self.eval_every, "eval_episodes"),
        ]

    @property
    def iteration_steps(self) -> int:
        return self.num_envs * self.num_steps * self.log_every

    @property
    def num_iterations(self) -> int:
        return self.total_timesteps // self.iteration_steps

    @property
    def task(self) -> Task:
        """Which bin is packed, and where the boxes come from."""
        return Task(
            setting=self.setting,
            domain=self.domain,
            bin=self.bin,
            min_side=self.min_side,
            max_side=self.max_side,
            items=self.items,
            sequences=self.sequences,
        )

    @property
    def rules(self) -> Rules:
        """Which placements are legal, and how the simulator builds a tree."""
        default_stability = "none" if self.setting == 2 else "conserving"
        return Rules(
            scheme=self.scheme,
            stability=self.stability or default_stability,
            min_support=self.min_support,
            leaf_holder=self.leaf_holder,
            shuffle=self.shuffle,
            internal_holder=self.internal_holder,
            hints=self.hints,
            outlook=self.outlook,
        )


@dataclass(frozen=True, kw_only=True)
class EvalArgs(EvalSettings):  # which brings --policy, --episodes, --items, --plan and others
    """Score a policy on held-out sequences, or pack the boxes in a file. Prints JSON."""

    checkpoint: Path | None = None
    """checkpoint to evaluate, or a run folder for its best one; by default the bundled policy for the task"""
    setting: Literal[1, 2, 3] | None = None
    """the paper's setting; by default the checkpoint's, or 2. With --items the default is 1: stable, upright boxes"""
    domain: Domain | None = None
    """kind of boxes; by default the checkpoint's, or discrete"""
    stability: Stability | None = None
    """rule that decides whether a placement is stable; by default that of the checkpoint or of --setting"""
    min_support: float | None = None
    """share of a box's base that must be supported, in addition to the --stability rule"""
    scheme: Scheme | None = None
    """leaf expansion scheme; by default the checkpoint's"""
    leaf_holder: int = 150
    """largest number of leaves (candidate placements) in a tree; it may exceed the number used in training"""
    device: Device = "auto"
    """kind of device to run the network on; auto takes a CUDA GPU, or else the CPU, also on a Mac"""


# ---------------------------------------------------------------------------------------------------- environment


def make_envs(args: Args, saved: Tensors | None = None) -> PackingVectorEnv:
    """B bins that reset themselves. Two parts of PCT run compiled inside the simulator:

    Leaf expansion (`propose` in envs/packing/schemes.py) and stability (`stands` in envs/packing/stability.py).

    Observation: `Nodes`, with one row of features for each node of all B trees, in a bin scaled to the unit cube.
        boxes       [sum(num_boxes), 7]         internal nodes: a placed box's two corners and its density
        leaves      [sum(num_leaves), 6 + ...]  leaf nodes: the two corners that the current box would have there
        items       [B, 4 + ...]                the current item: the box's sides and density
        num_boxes, num_leaves  [B]  how many of those rows each tree has
        --hints adds columns to the leaves and the items, and --outlook to the leaves.
    Action: the index of a leaf.
    Reward: 10 * the box's volume / the bin's volume. An episode ends when the next box has no leaf.
    """
    return PackingVectorEnv(args.num_envs, args.rules, args.task.source(), args.seed, saved)


# ---------------------------------------------------------------------------------------------------------- model


class TreeBatch(NamedTuple):
    """Where the nodes of B trees of different sizes lie.

    Padding would distort K-FAC's statistics, so the linear layers work on R packed rows. First come the placed boxes
    of all trees, then all leaves, then the current boxes (items). Attention and the softmax need padded tables,
    [B, L] and [B, C]. Here tree 0 has one box and one leaf, and tree 1 has one box and two leaves:

        row            0     1     2     3     4     5     6
        node          box   box   leaf  leaf  leaf  item  item
        tree_of_row    0     1     0     1     1     0     1
        slot_of_row    0     4     1     5     6     2     7

                  node_rows      its slots      leaf_rows
        tree 0    0  2  5  .     0  1  2  3     2  .          (. is padding)
        tree 1    1  3  4  6     4  5  6  7     3  4
    """

    tree_of_row: Tensor  # [R]
    slot_of_row: Tensor  # [R] a row's index in the flattened `node_rows`
    num_nodes: Tensor  # [B]
    node_rows: Tensor  # [B, L]
    node_mask: Tensor  # [B, L] False for padding
    leaf_rows: Tensor  # [B, C]
    leaf_mask: Tensor  # [B, C] False for padding


def batch_trees(nodes: Nodes, device: torch.device) -> TreeBatch:
    trees = np.arange(len(nodes.items))  # [B]
    tree_of_box = trees.repeat(nodes.num_boxes)
    tree_of_leaf = trees.repeat(nodes.num_leaves)
    tree_of_row = np.concatenate([tree_of_box, tree_of_leaf, trees])
    rows_by_tree = np.argsort(tree_of_row, kind="stable")  # 0 2 5 1 3 4 6 in the example

    num_nodes = nodes.num_boxes + nodes.num_leaves + 1
    node_rows, node_mask = pad_per_tree(rows_by_tree, num_nodes)
    slot_of_row = np.empty_like(tree_of_row)
    slot_of_row[rows_by_tree] = np.flatnonzero(node_mask)

    rows_of_leaves = len(nodes.boxes) + np.arange(len(nodes.leaves))  # 2 3 4 in the example
    leaf_rows, leaf_mask = pad_per_tree(rows_of_leaves, nodes.num_leaves)
    arrays = [tree_of_row, slot_of_row, num_nodes, node_rows, node_mask, leaf_rows, leaf_mask]
    return TreeBatch(*upload(arrays, device))


def pad_per_tree(values: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Split `values` by these lengths [B] into a zero-padded table [B, max length]. Returns it and its mask."""
    mask = np.arange(lengths.max()) < lengths[:, None]
    table = np.zeros(mask.shape, np.int64)
    table[mask] = values
    return table, mask


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(array).to(device, non_blocking=True)


def take_rows(x: Tensor, rows: Tensor) -> Tensor:
    """x[rows], with a quicker backward pass."""
    return x.index_select(0, rows.ravel()).unflatten(0, rows.shape)


def orthogonal_linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain=math.sqrt(2))
    nn.init.zeros_(layer.bias)
    return layer


def node_embedder(num_features: int, width: int) -> nn.Module:
    return nn.Sequential(
        orthogonal_linear(num_features, 32),
        nn.LeakyReLU(),
        orthogonal_linear(32, width),
    )


class AttentionBlock(nn.Module):
    """The paper's graph attention layer: one head among the nodes of each tree, then a feed-forward network."""

    def __init__(self, width: int, hidden_size: int) -> None:
        super().__init__()
        self.query = nn.Linear(width, width, bias=False)
        self.key = nn.Linear(width, width, bias=False)
        self.value = nn.Linear(width, width, bias=False)
        self.output = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, hidden_size),
            nn.ReLU(),
            nn.Linear(hidden_size, width),
        )

    def forward(self, h: Tensor, trees: TreeBatch) -> Tensor:  # [R, D] -> [R, D]
        # From rows to the padded table, with an axis for the one head.
        query = take_rows(self.query(h), trees.node_rows)[:, None]  # [B, 1, L, D]
        key = take_rows(self.key(h), trees.node_rows)[:, None]
        value = take_rows(self.value(h), trees.node_rows)[:, None]
        mask = trees.node_mask[:, None, None]  # [B, 1, 1, L] no node attends to padding
        attended = functional.scaled_dot_product_attention(query, key, value, mask)  # [B, 1, L, D]
        attended = take_rows(attended.flatten(0, 2), trees.slot_of_row)  # [R, D] back to rows
        h = h + self.output(attended)
        return h + self.mlp(h)


class Network(nn.Module):
    """The actor and the critic (the paper's section 3.2): node embeddings, attention, a pointer and a value head."""

    def __init__(self, node_sizes: Sequence[int], width: int, hidden_size: int, num_blocks: int) -> None:
        super().__init__()
        self.embedders = nn.ModuleList(node_embedder(size, width) for size in node_sizes)
        self.blocks = nn.ModuleList(AttentionBlock(width, hidden_size) for _ in range(num_blocks))
        self.context = nn.Linear(width, width, bias=False)
        self.pointer = nn.Linear(width, width, bias=False)
        self.critic = orthogonal_linear(width, 1)

    def forward(self, nodes: Nodes) -> tuple[Tensor, Tensor]:
        """Returns the log-probabilities of the leaves [B, C], which are -inf for padding, and the values [B]."""
        device = self.critic.weight.device
        trees = batch_trees(nodes, device)

        # Each kind of node has its own embedder.
        features = upload([nodes.boxes, nodes.leaves, nodes.items], device)
        boxes, leaves, items = (embed(x) for embed, x in zip(self.embedders, features, strict=True))
        h = torch.cat([boxes, leaves, items])  # [R, D]
        for block in self.blocks:
            h = block(h, trees)

        # The global context is the mean over a tree's nodes. The actor and the critic share its projection q.
        total = torch.zeros_like(items).index_add(0, trees.tree_of_row, h)  # [B, D]
        query = self.context(total / trees.num_nodes[:, None])  # [B, D]

        # The pointer: logit = 10 tanh(q . W h_leaf / sqrt(D)). W acts on q, which is cheaper than on every leaf.
        projected_query = take_rows(self.pointer(query), trees.tree_of_row)  # [R, D]
        compatibility = (projected_query * h).sum(-1) / math.sqrt(h.shape[1])  # [R]
        logits = 10 * take_rows(compatibility, trees.leaf_rows).tanh()  # [B, C]
        log_probs = logits.masked_fill(~trees.leaf_mask, -math.inf).log_softmax(-1)
        value = self.critic(query)[:, 0]  # [B]
        return log_probs, value


_SHAPE_ADVICE = "use its --hints, --outlook, --width, --hidden-size and --num-blocks"


def make_network(args: Args, device: torch.device, weights: Tensors | None = None) -> Network:
    with seeded(args.seed):
        network = Network(args.rules.node_sizes, args.width, args.hidden_size, args.num_blocks)
    if weights is not None:
        restore_snapshot(weights, _SHAPE_ADVICE, params=network)
    return network.to(device)


# --------------------------------------------------------------------------------------------------------- losses


class Batch(NamedTuple):
    """A rollout. Its tensors keep their autograd graph, so the losses need no second forward pass."""

    log_prob: Tensor  # [T, B] of the actions taken
    value: Tensor  # [T, B]
    entropy: Tensor  # [T, B] has a gradient only if --ent-coef is above 0
    returns: Tensor  # [T, B] n-step returns
    # Only for the log:
    episode_results: np.ndarray  # a row for each episode that ended
    last_nodes: Nodes  # the observation of the last step
    last_log_probs: Tensor  # [B, C] the policy at that step


def n_step_returns(
    reward: np.ndarray,  # [T, B]
    ended: np.ndarray,  # [T, B] the episode ended with this step
    last_value: np.ndarray,  # [B] V of the state after the last step
    gamma: float,
) -> np.ndarray:  # [T, B]
    """R_t = r_t + gamma R_{t+1} within an episode, bootstrapped from `last_value`."""
    returns = np.empty_like(reward)
    next_return = last_value
    for t in reversed(range(len(reward))):
        returns[t] = reward[t] + gamma * np.where(ended[t], 0.0, next_return)
        next_return = returns[t]
    return returns


def a2c_loss(args: Args, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
    """The advantage actor-critic loss, and its parts for the log."""
    advantage = batch.returns - batch.value  # [T, B]
    policy_loss = -(advantage.detach() * batch.log_prob).mean()
    value_loss = advantage.square().mean()
    entropy = batch.entropy.mean()
    loss = args.actor_coef * policy_loss + args.critic_coef * value_loss - args.ent_coef * entropy

    return_variance = batch.returns.var(correction=0)
    explained_variance = 1 - advantage.var(correction=0) / (return_variance + 1e-8)
    return loss, {
        "policy_loss": policy_loss,
        "value_loss": value_loss,
        "entropy": entropy,
        "explained_variance": explained_variance,
    }


def fisher_loss(log_prob: Tensor, value: Tensor, noise: Tensor) -> Tensor:
    """The negative log-likelihood of the model's own samples. Its gradients estimate the Fisher matrix.

    The actions were sampled from the policy. The critic counts as a Gaussian around its value, sampled with `noise`.
    The critic's term follows the original. Its sign is flipped, which does not matter since the noise is symmetric.
    It lacks the factor 1/2, so the critic's Fisher matrix is 4 times that of a unit Gaussian.
    """
    sampled_value = (value + noise).detach()
    return -log_prob.mean() - (value - sampled_value).square().mean()


def expectation(log_probs: Tensor, x: Tensor) -> Tensor:  # [B, C] -> [B]
    """The mean of x under the policy, leaving out the padding."""
    padding = log_probs == -math.inf
    return (log_probs.exp() * x.masked_fill(padding, 0.0)).sum(-1)


# ---------------------------------------------------------------------------------------------------------- K-FAC


class LayerCall(NamedTuple):
    """One forward pass through a linear layer."""

    layer_name: str
    inputs: Tensor  # [rows, in_features]
    outputs: Tensor  # [rows, out_features]


class KroneckerFactor(NamedTuple):
    """The moving average of A or of G, and its latest eigendecomposition."""

    matrix: Tensor
    eigenvalues: Tensor
    eigenvectors: Tensor

    def decompose(self) -> None:
        values, vectors = torch.linalg.eigh(self.matrix.double())  # float32 can fail to converge
        self.eigenvalues.copy_(torch.where(values > 1e-6, values, 0.0))  # tiny or negative ones are rounding error
        self.eigenvectors.copy_(vectors)


class KFAC:
    """Natural gradients in a trust region (Martens and Grosse 2015; Wu et al. 2017, section 3).

    The Fisher matrix of a layer with inputs a and output gradients g is taken to be the Kronecker product G (x) A,
    where A = E[a a^T] and G = E[g g^T]. A bias is a block of its own, with the input 1.
    Only `nn.Linear` is trained. Each must take [rows, features], and feed the policy or the value in `fisher_loss`.
    """

    def __init__(self, network: nn.Module, args: Args) -> None:
        self.args = args
        self.layers: dict[str, Any] = {}
        self.state: dict[str, Tensor] = {}  # all that changes, under its name in checkpoints
        for name, weight in network.named_parameters():
            self.state[f"{name}/momentum"] = torch.zeros_like(weight)
        for name, layer in network.named_modules():
            if isinstance(layer, nn.Linear):
                self.layers[name] = layer
                for letter, size in [("A", layer.in_features), ("G", layer.out_features)]:
                    self.state[f"{name}/{letter}"] = layer.weight.new_zeros(size, size)
                    self.state[f"{name}/{letter}/values"] = layer.weight.new_zeros(size)
                    self.state[f"{name}/{letter}/vectors"] = torch.eye(size).to(layer.weight)
            elif list(layer.parameters(recurse=False)):
                say(f"K-FAC trains only nn.Linear layers, so the parameters of {name or 'the network'} stay fixed.")

    def factor(self, layer_name: str, letter: Literal["A", "G"]) -> KroneckerFactor:
        name = f"{layer_name}/{letter}"
        return KroneckerFactor(self.state[name], self.state[f"{name}/values"], self.state[f"{name}/vectors"])

    @contextmanager
    def tracing(self) -> Iterator[list[LayerCall]]:
        """Record every call of a linear layer within the block."""
        trace: list[LayerCall] = []

        def record(name: str, _: nn.Module, arguments: tuple[Tensor], outputs: Tensor) -> None:
            trace.append(LayerCall(layer_name=name, inputs=arguments[0], outputs=outputs))

        hooks = [layer.register_forward_hook(partial(record, name)) for name, layer in self.layers.items()]
        try:
            yield trace
        finally:
            for hook in hooks:
                hook.remove()

    def measure(self, trace: list[LayerCall], fisher_loss: Tensor, batch_size: int, first: bool) -> None:
        """Update the moving averages of A and G from the traced calls. The `first` measurement starts them."""
        activations: dict[str, list[Tensor]] = {name: [] for name in self.layers}
        gradients: dict[str, list[Tensor]] = {name: [] for name in self.layers}
        layer_outputs = [outputs for _, _, outputs in trace]
        output_gradients = torch.autograd.grad(fisher_loss, layer_outputs, retain_graph=True)
        for (name, inputs, _), gradient in zip(trace, output_gradients, strict=True):
            activations[name].append(inputs.detach())
            gradients[name].append(gradient)

        # --statistics-decay is per update, and a measurement stands for --statistics-every updates.
        decay = 0.0 if first else self.args.statistics_decay**self.args.statistics_every
        for name in self.layers:
            # A is a mean over rows, which in most layers are nodes.
            num_rows = sum(len(a) for a in activations[name])
            new_a = sum_of_outer_products(activations[name]) / max(1, num_rows)
            # G is a mean over the N = T * B states, each with the sum over its rows. The loss is a mean, so a state's
            # own gradient is N g, and G = sum (N g)(N g)^T / N = N sum g g^T.
            new_g = sum_of_outer_products(gradients[name]) * batch_size
            is_finite = new_a.isfinite().all() & new_g.isfinite().all()  # an `if` on it would wait for a GPU
            a = self.factor(name, "A").matrix
            g = self.factor(name, "G").matrix
            a.lerp_(torch.where(is_finite, new_a, a), 1 - decay)
            g.lerp_(torch.where(is_finite, new_g, g), 1 - decay)

    def decompose(self) -> None:
        for name in self.layers:
            self.factor(name, "A").decompose()
            self.factor(name, "G").decompose()

    def natural_gradients(self) -> Iterator[tuple[str, Any, Tensor]]:
        """Yield each parameter's name, the parameter, and (G (x) A + damping I)^-1 times its gradient."""
        damping = self.args.damping
        for name, layer in self.layers.items():
            a = self.factor(name, "A")
            g = self.factor(name, "G")
            # In the eigenvectors of A and G the Fisher matrix is diagonal: rotate there, divide, and rotate back.
            rotated = g.eigenvectors.T @ layer.weight.grad @ a.eigenvectors  # [out_features, in_features]
            rotated /= torch.outer(g.eigenvalues, a.eigenvalues) + damping
            yield f"{name}.weight", layer.weight, g.eigenvectors @ rotated @ a.eigenvectors.T
            if layer.bias is not None:
                rotated = g.eigenvectors.T @ layer.bias.grad
                rotated /= g.eigenvalues + damping
                yield f"{name}.bias", layer.bias, g.eigenvectors @ rotated

    @torch.no_grad()
    def step(self, update: int, scale: float) -> float:
        """Take update number `update`, with its step size times `scale`.

        Returns nu, the share of the full step that the trust region allows. It is 0 if the step was not finite.
        """
        args = self.args
        if update % args.inverse_every == 0:
            self.decompose()
        blocks = list(self.natural_gradients())

        # The trust region: nu = min(1, sqrt(kl_clip / (lr^2 v^T F v))). For the natural gradient v, F v = gradient,
        # where F includes the damping. So lr * nu is ACKTR's step size eta, with eta_max = lr and 2 delta = kl_clip.
        v_fisher_v = sum((natural * weight.grad).sum() for _, weight, natural in blocks)
        squared_length = args.learning_rate**2 * float(v_fisher_v)
        if not math.isfinite(squared_length):
            return 0.0
        nu = math.sqrt(args.kl_clip / max(squared_length, args.kl_clip))

        step_size = scale * args.learning_rate * (1 - args.momentum)  # the velocity sums 1 / (1 - momentum) steps
        for name, weight, natural in blocks:
            velocity = self.state[f"{name}/momentum"]
            velocity.mul_(args.momentum).add_(natural, alpha=nu)
            weight.sub_(velocity, alpha=step_size)
        return nu


def sum_of_outer_products(matrices: list[Tensor]) -> Tensor:
    """The sum of x x^T over the rows x of all the matrices."""
    return torch.stack([matrix.T @ matrix for matrix in matrices]).sum(0)


class Adam:
    """The optimiser of --optimizer a2c, with the same `step` and `state` as KFAC."""

    def __init__(self, network: nn.Module, args: Args) -> None:
        self.args = args
        self.adam = torch.optim.Adam(network.parameters(), fused=True)
        self.state: dict[str, Tensor] = {}
        for name, weight in network.named_parameters():
            # torch would create these at the first step, too late to load a checkpoint into them.
            self.adam.state[weight] = {
                "step": weight.new_zeros(()),
                "exp_avg": torch.zeros_like(weight),
                "exp_avg_sq": torch.zeros_like(weight),
            }
            for kind, tensor in self.adam.state[weight].items():
                self.state[f"{name}/{kind}"] = tensor

    def step(self, update: int, scale: float) -> float:
        self.adam.param_groups[0]["lr"] = scale * self.args.adam_learning_rate
        self.adam.step()
        return 1.0  # no trust region shortens the step


# -------------------------------------------------------------------------------------------------------- rollout


class Transition(NamedTuple):
    log_prob: Tensor  # [B] of the action taken
    value: Tensor  # [B]
    entropy: Tensor  # [B]
    reward: np.ndarray  # [B]
    ended: np.ndarray  # [B]
    episode_results: np.ndarray


def sample_leaf(log_probs: Tensor, num_leaves: np.ndarray, rng: np.random.Generator) -> np.ndarray:  # [B]
    """Sample from the policy by the Gumbel-max trick. Even a policy of NaNs gives a legal leaf."""
    logits = log_probs.detach().nan_to_num(nan=0.0, posinf=0.0, neginf=-math.inf)
    noisy_logits = logits.cpu().numpy() + rng.gumbel(size=logits.shape)
    return noisy_logits.argmax(-1).clip(max=num_leaves - 1)


def collect_rollout(args: Args, network: Network, envs: PackingVectorEnv, rng: np.random.Generator) -> Batch:
    """Place T boxes in each of the B bins."""
    transitions = []
    for _ in range(args.num_steps):
        nodes = envs.observe()
        log_probs, value = network(nodes)  # [B, C], [B]
        action = sample_leaf(log_probs, nodes.num_leaves, rng)  # [B]
        step = envs.step(action)

        with torch.set_grad_enabled(args.ent_coef > 0):  # without a bonus it is only logged
            entropy = -expectation(log_probs, log_probs)
        action_index = to_device(action, value.device)[:, None]  # [B, 1]
        transition = Transition(
            log_prob=log_probs.gather(1, action_index)[:, 0],
            value=value,
            entropy=entropy,
            reward=step.reward,
            ended=step.done,
            episode_results=step.episode_results,
        )
        transitions.append(transition)

    with torch.no_grad():
        _, bootstrap_value = network(envs.observe())
    returns = n_step_returns(
        reward=np.stack([t.reward for t in transitions]),
        ended=np.stack([t.ended for t in transitions]),
        last_value=bootstrap_value.cpu().numpy(),
        gamma=args.gamma,
    )
    return Batch(
        log_prob=torch.stack([t.log_prob for t in transitions]),
        value=torch.stack([t.value for t in transitions]),
        entropy=torch.stack([t.entropy for t in transitions]),
        returns=torch.from_numpy(returns).to(value),
        episode_results=np.concatenate([t.episode_results for t in transitions]),
        last_nodes=nodes,
        last_log_probs=log_probs.detach(),
    )


# --------------------------------------------------------------------------------------------------------- update


class TrainState(NamedTuple):
    """All that resuming needs. Random numbers follow from the seed and from counters, so no generator is kept."""

    network: Network
    optimizer: KFAC | Adam
    envs: PackingVectorEnv


def train_step(args: Args, state: TrainState, update: int) -> tuple[Batch, dict[str, float]]:
    """Update number `update` of the run: one rollout and one step of the optimiser."""
    network = state.network
    optimizer = state.optimizer
    rng = np.random.default_rng([args.seed, 1, update])  # the 1 keeps it apart from the simulator's generators

    # The rollout. Every few updates K-FAC records it, to measure the Kronecker factors.
    if isinstance(optimizer, KFAC) and update % args.statistics_every == 0:
        with optimizer.tracing() as trace:
            batch = collect_rollout(args, network, state.envs, rng)
        trace = [call for call in trace if call.outputs.requires_grad]  # drop the no-grad bootstrap pass
        noise = torch.from_numpy(rng.normal(size=batch.value.shape)).to(batch.value)  # [T, B]
        sampled_loss = fisher_loss(batch.log_prob, batch.value, noise)
        optimizer.measure(trace, sampled_loss, batch_size=batch.value.numel(), first=update == 0)
    else:
        batch = collect_rollout(args, network, state.envs, rng)

    # The gradient.
    loss, loss_parts = a2c_loss(args, batch)
    network.zero_grad()
    loss.backward()
    grad_norm = nn.utils.clip_grad_norm_(network.parameters(), args.max_grad_norm, foreach=True).item()

    # The step, annealed linearly. A gradient that is not finite is skipped.
    num_updates = args.num_iterations * args.log_every
    step_scale = 1 + (args.final_step_scale - 1) * update / num_updates
    if math.isfinite(grad_norm):
        nu = optimizer.step(update, step_scale)
    else:
        nu = 0.0
        grad_norm = 0.0

    metrics = {"nu": nu, "skipped": nu == 0, "grad_norm": grad_norm}
    return batch, metrics | to_floats(loss_parts)


@torch.no_grad()
def kl_since(batch: Batch, network: Network) -> float:
    """KL(policy that collected the batch || present policy), on the batch's last states."""
    log_probs, _ = network(batch.last_nodes)
    log_ratio = batch.last_log_probs - log_probs  # [B, C]
    return expectation(batch.last_log_probs, log_ratio).mean().item()


def train_iteration(args: Args, state: TrainState, iteration: int) -> dict[str, float]:
    """Make --log-every updates, and return their row of the log."""
    history = []
    episode_results = []
    first_update = iteration * args.log_every
    for update in range(first_update, first_update + args.log_every):
        batch, update_metrics = train_step(args, state, update)
        history.append(update_metrics)
        episode_results.append(batch.episode_results)

    metrics = {}
    for name in history[0]:
        metrics[f"losses/{name}"] = float(np.mean([each[name] for each in history]))
    metrics["losses/kl"] = kl_since(batch, state.network)  # of the last update
    return metrics | episode_metrics(np.concatenate(episode_results))


# ------------------------------------------------------------------------------------------------------- training


def make_train_state(args: Args, network: Network, saved: Tensors | None = None) -> TrainState:
    """A new state, or the one in a `saved` snapshot."""
    optimizer = KFAC(network, args) if args.optimizer == "acktr" else Adam(network, args)
    if saved:
        restore_snapshot(saved, _SHAPE_ADVICE, params=network, optimizer=optimizer.state)
        envs = make_envs(args, named(saved, "episodes/"))
    else:
        envs = make_envs(args)
    return TrainState(network=network, optimizer=optimizer, envs=envs)


def take_snapshot(state: TrainState) -> Tensors:
    """A copy for checkpoints, since training changes the state in place."""
    return snapshot(params=state.network, optimizer=state.optimizer.state, episodes=state.envs.tensors())


def train(args: Args) -> dict[str, Any]:
    """Train, or resume, and return the run's summary."""
    device = pick_device(args.device)
    torch.set_num_threads(args.num_threads or min(machine.default_threads(), 4))
    eval_sequences = args.task.held_out(args.eval_episodes, seed=0)
    check_scheme(args.scheme, eval_sequences)
    require_memory(args, args.task.episode_size(eval_sequences), device.type, free_memory(device))
    network = make_network(args, device, starting_weights(args, args.load_model))

    with open_run(
        args,
        args.num_iterations,
        args.iteration_steps,
        score_tag="charts/utilisation",
        inputs=[args.items, args.sequences],
    ) as run:
        run.say(f"Setting {args.setting} on the {device}. The simulator compiles the first time, for about a minute...")
        state = make_train_state(args, network, run.saved)
        for iteration in run.iterations(take_snapshot(state)):  # this snapshot is saved if iteration 0 fails
            metrics = train_iteration(args, state, iteration)
            if args.eval_every and (iteration + 1) % args.eval_every == 0:
                metrics["charts/greedy_utilisation"] = mean_utilisation(eval_sequences, args.rules, greedy(network))
            run.record(take_snapshot(state), metrics)
    return run.summary


# ----------------------------------------------------------------------------------------------------- evaluation


def greedy(network: Network) -> Chooser:
    """The policy that takes the likeliest leaf. Under --lookahead, `leaf_chooser` picks a waiting box by its value."""

    @torch.inference_mode()
    def act(nodes: Nodes) -> Decision:
        log_probs, value = network(nodes)
        log_prob, action = log_probs.max(-1)
        return Decision(
            action=action.cpu().numpy(),
            log_prob=log_prob.cpu().numpy(),
            value=value.cpu().numpy(),
        )

    return leaf_chooser(act)


def load_policy(args: EvalArgs, own_boxes: bool) -> tuple[Args, Chooser]:
    """The checkpoint's settings as the eval flags change them, and its greedy policy."""
    bundled = BUNDLED_POLICIES / f"pct_{bundled_policy_name(args, own_boxes)}.safetensors"
    checkpoint = load_checkpoint(Path(args.checkpoint or bundled), Args.method)
    settings = Args.from_settings(with_eval_flags(checkpoint.settings, args, own_boxes))
    network = make_network(settings, pick_device(args.device), checkpoint.tensors)
    return settings, greedy(network)


def evaluate(args: EvalArgs) -> dict[str, Any]:
    """Score a policy on held-out sequences, or pack the boxes of --items."""
    settings, policy = load_policy(args, own_boxes=args.items is not None)
    # `least_support` applies under every stability rule; `Rules.min_support` only under --stability support.
    rules = settings.rules._replace(least_support=args.min_support or 0.0)
    return evaluate_policy(args, settings.task, rules, policy)


class Packer(Station):
    """One decision at a time, for a robot's control loop.

        packer = Packer((1200, 800, 2000))
        placement = packer.place((600, 400, 220), weight=6.3)  # None if the box has no place; then packer.reset()

    Lengths may have up to `decimals` decimals. The other keywords mean what the eval flags of those names do.
    """

    def __init__(
        self,
        bin_size: Sequence[float],
        *,
        decimals: int = 4,
        checkpoint: Path | None = None,
        setting: Literal[1, 2, 3] | None = None,
        stability: Stability | None = None,
        min_support: float | None = None,
        max_weight: float | None = None,
    ) -> None:
        args = EvalArgs(
            checkpoint=checkpoint,
            setting=setting,
            stability=stability,
            min_support=min_support,
            device="cpu",
        )
        settings, policy = load_policy(args, own_boxes=True)
        orientations = setting_turns(settings.setting)
        rules = settings.rules._replace(least_support=min_support or 0.0)
        super().__init__(bin_size, decimals, rules, policy, orientations, max_weight)


def main() -> None:
    run_command(Args, train, EvalArgs, evaluate)


keep_released_names(__name__)  # lets programs import this file's earlier names; a copy does not need it

if __name__ == "__main__":
    main()
