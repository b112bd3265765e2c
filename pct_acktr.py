"""Online 3D bin packing on packing configuration trees (Zhao, Yu and Xu 2022), trained with ACKTR (Wu et al. 2017).

    python pct_acktr.py --preset cpu                                              train on a laptop
    python pct_acktr.py eval --compare                                            rank the policy and the heuristics
    python pct_acktr.py eval --items boxes.csv --bin 120 80 150 --plan plan.csv   pack your own boxes
    plainrl new pct_acktr my_idea.py                                              start new work from a copy

A state is a tree. Its internal nodes are the placed boxes, and its leaves the places where the current box could go.
An attention network reads all nodes and points at a leaf. `train_step` is one update of ACKTR.
docs/pct.md lists the differences from the original. extras/pct/ has our additions, batching, storage and logging.

Shapes: T steps of a rollout, B states (one for each bin), R nodes of all B trees together,
L nodes and C leaves of the largest tree, D embedding width.
"""

from common import cli

cli.prepare(__name__, extra="pct")  # before the heavy imports: names missing packages, and limits threads

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from common import machine
from common.checkpoint import Tensors
from common.errors import require
from common.flags import Count, Device, Fraction, NetworkFlags, NonNegative, Positive, Size, Steps, TaskFlags, Whole
from common.messages import say
from common.provenance import check_code
from common.run import OnIteration, Run, starting_weights
from common.torch_state import Resumable
from common.torch_tools import pick_device, restore, seeded, to_floats, upload
from envs.packing.episodes import Chooser, Decision, PackingVectorEnv, Step, leaf_chooser
from envs.packing.simulator import Nodes
from extras import pct as extras

PRESETS: dict[str, dict[str, Any]] = {
    "paper": {},
    "cpu": dict(
        hints=True, outlook=True,  # ours: each leaf also shows how snugly it fits, and what room it leaves
        width=32, hidden_size=64,
        total_timesteps=3_000_000, num_steps=16, log_every=3, checkpoint_every=20,
        kl_clip=0.01, momentum=0.5, statistics_decay=0.95, final_step_scale=0.0,
    ),
    "smoke": dict(
        leaf_holder=20, hints=True, width=16, hidden_size=16,
        total_timesteps=320, num_envs=8, num_steps=4,
        log_every=2, checkpoint_every=1, eval_every=4, eval_episodes=8,
        statistics_every=2, inverse_every=3,
    ),
}  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class TaskArgs(TaskFlags):
    """The bin and the boxes."""

    setting: Literal[1, 2, 3] = 2
    """the paper's setting. 1: upright boxes that must be stable; 2: any orientation, no stability check;
    3: as setting 1, but each box has its own density"""
    domain: Literal["discrete", "continuous", "cargo"] = "discrete"
    """kind of boxes. discrete: integer sides; continuous: sides in thousandths; cargo (ours): realistic loads"""
    bin: tuple[float, float, float] | None = None
    """length, width and height of the bin; by default 10 10 10, or 1 1 1 in the continuous domain"""
    min_side: float | None = None
    """shortest side that a box may have; by default a tenth of the bin's shortest side"""
    max_side: float | None = None
    """longest side that a box may have; by default half of the bin's shortest side"""
    sequences: Path | None = None
    """sample whole episodes from this .npz data set"""


@dataclass(frozen=True, kw_only=True)
class NetworkArgs(NetworkFlags):
    """The flags that --load-model takes from its checkpoint."""

    width: Size = 64
    """size of a node's embedding"""
    hidden_size: Size = 128
    """hidden size of an attention block's feed-forward network"""
    num_blocks: Size = 1
    """number of attention blocks"""


@cli.with_presets("pct", PRESETS, may_change=["total_timesteps", "num_threads"])
@dataclass(frozen=True, kw_only=True)
class Args(extras.Args, NetworkArgs, TaskArgs):
    """Train a packing policy. `eval` scores one, or packs your own boxes."""

    # `extras.Args` has our flags, such as hints and outlook, and also eval_every and the run's own, such as seed.

    # The tree
    scheme: Literal["ems", "ev", "cp", "ep", "fc"] = "ems"
    """leaf expansion scheme: empty maximal spaces, event points, corner points, extreme points or full coordinates"""
    leaf_holder: Count = 50
    """largest number of leaves (candidate placements) in a tree"""
    shuffle: bool = True
    """leaf interception: if there are more leaves than --leaf-holder, keep a random subset rather than the first"""
    internal_holder: Whole = 80
    """largest number of internal nodes (the newest placed boxes) in a tree; the bin itself holds any number"""

    # The training loop
    total_timesteps: Steps = 100_000_000
    """budget in environment steps (placed boxes), rounded down to whole iterations"""
    num_envs: Count = 64
    """number of bins packed in parallel"""
    num_steps: Count = 5
    """steps in each bin per update, which is the n of the n-step returns"""
    log_every: Count = 10
    """updates per iteration; each iteration writes one row of the log"""
    num_threads: Count | None = None
    """CPU threads for the network; by default OMP_NUM_THREADS or one per core, up to 4"""

    # The loss
    gamma: Fraction = 1.0
    """discount factor per step"""
    actor_coef: NonNegative = 1.0
    """weight of the policy loss"""
    critic_coef: NonNegative = 1.0
    """weight of the value loss"""
    ent_coef: NonNegative = 0.0
    """weight of the entropy bonus"""

    # The optimiser
    optimizer: Literal["acktr", "a2c"] = "acktr"
    """optimiser of the loss: acktr is K-FAC with a trust region, a2c is Adam"""
    max_grad_norm: Positive = 0.5
    """clip the gradient to this global norm, before K-FAC preconditions it"""
    final_step_scale: Fraction = 1.0
    """anneal the step size linearly to this share of its first value over --total-timesteps; 1 keeps it constant"""
    learning_rate: NonNegative = 0.25
    """largest step size of K-FAC, which the trust region may reduce"""
    kl_clip: Positive = 0.001
    """K-FAC's trust region: the largest squared Fisher length of a step before momentum, about twice its KL"""
    damping: Positive = 0.01
    """Tikhonov damping, which K-FAC adds to the eigenvalues of the Fisher matrix"""
    momentum: Fraction = 0.9
    """momentum of K-FAC's steps"""
    statistics_decay: Fraction = 0.99
    """decay per update of the moving averages of the Kronecker factors"""
    statistics_every: Count = 4
    """updates between measurements of the Kronecker factors; the original has 1, which is slower"""
    inverse_every: Count = 10
    """updates between eigendecompositions of the Kronecker factors"""
    adam_learning_rate: NonNegative = 3e-3
    """learning rate of Adam under --optimizer a2c"""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.num_iterations >= 1,
            f"--total-timesteps {self.total_timesteps} is less than one iteration: raise it to {self.iteration_steps}",
        )

    @property
    def iteration_steps(self) -> int:
        return self.num_envs * self.num_steps * self.log_every

    @property
    def num_iterations(self) -> int:
        return self.total_timesteps // self.iteration_steps


# ---------------------------------------------------------------------------------------------------- environment


def make_envs(args: Args) -> PackingVectorEnv:
    """B bins that reset themselves. `args.rules` gathers the flags of the tree, and `args.task` those of `TaskArgs`.

    The compiled simulator (envs/packing/simulator.py, where `_describe` makes the features) builds each tree anew:
        1. The box that was just placed becomes an internal node, and cuts the empty maximal spaces.
        2. Leaf expansion: --scheme proposes positions, such as those spaces' corners, for each orientation of the box.
        3. The box drops at each. Placements that stick out or are not stable are discarded.
        4. Leaf interception: at most --leaf-holder of the rest are kept.

    Observation: `Nodes`, with one row of features for each node of all B trees, in a bin scaled to the unit cube.
        boxes       [sum(num_boxes), 7]     internal nodes: a placed box's two corners and its density
        leaves      [sum(num_leaves), 6]    leaf nodes: the two corners that the current box would have there
        items       [B, 4]                  the current item: the box's sides and density
        num_boxes, num_leaves  [B]          how many of those rows each tree has
        Our --hints and --outlook add columns.
    Action: the index of a leaf.
    Reward: 10 * the box's volume / the bin's volume. An episode ends when the next box has no leaf.
    """
    return PackingVectorEnv(args.num_envs, args.rules, args.task.source(), args.seed)


# ---------------------------------------------------------------------------------------------------------- model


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

    def forward(self, h: Tensor, trees: extras.TreeBatch) -> Tensor:  # [R, D] -> [R, D]
        # From rows to a padded table, with an axis for the one head.
        query = trees.pad(self.query(h))[:, None]  # [B, 1, L, D]
        key = trees.pad(self.key(h))[:, None]
        value = trees.pad(self.value(h))[:, None]
        mask = trees.node_mask[:, None, None]  # [B, 1, 1, L] no node attends to padding
        attended = functional.scaled_dot_product_attention(query, key, value, mask)  # [B, 1, L, D]
        attended = trees.unpad(attended.squeeze(1))  # [R, D] back to rows
        h = h + self.output(attended)
        return h + self.mlp(h)


class Network(nn.Module):
    """The actor and the critic (the paper's section 3.2): node embeddings, attention, a pointer and a value head.

    Trees differ in size, and padding would distort K-FAC's statistics. So the embedders and blocks work on R rows, one
    for each real node: the boxes of all trees, then all leaves, then the items. The heads work on B rows, one for each
    tree. Only attention and the softmax use padded tables.
    A new layer should be an `nn.Linear` on either kind of rows, since K-FAC trains nothing else.
    """

    def __init__(self, args: NetworkArgs, node_sizes: Sequence[int]) -> None:
        """`node_sizes` are the numbers of features of a box, a leaf and an item."""
        super().__init__()
        width = args.width
        self.embedders = nn.ModuleList(node_embedder(size, width) for size in node_sizes)
        self.blocks = nn.ModuleList(AttentionBlock(width, args.hidden_size) for _ in range(args.num_blocks))
        self.context = nn.Linear(width, width, bias=False)
        self.pointer = nn.Linear(width, width, bias=False)
        self.critic = orthogonal_linear(width, 1)

    def forward(self, nodes: Nodes) -> tuple[Tensor, Tensor]:
        """Returns the log-probabilities of the leaves [B, C], which are -inf for padding, and the values [B]."""
        device = self.critic.weight.device
        # Indices only: `tree_of_row` [R], `num_nodes` [B], and the masks of the padded tables, [B, L] and [B, C].
        # In a padded tree the boxes come first, oldest to newest, then the leaves, then the item.
        trees = extras.batch_trees(nodes, device)

        # Each kind of node has its own embedder.
        features = upload([nodes.boxes, nodes.leaves, nodes.items], device)
        boxes, leaves, items = (embed(x) for embed, x in zip(self.embedders, features, strict=True))
        h = torch.cat([boxes, leaves, items])  # [R, D]
        for block in self.blocks:
            h = block(h, trees)

        # The global context is the mean over a tree's nodes. The actor and the critic share its projection q.
        total = torch.zeros_like(items).index_add(0, trees.tree_of_row, h)  # [B, D]
        query = self.context(total / trees.num_nodes[:, None])  # [B, D]

        # The pointer: logit = c_clip tanh(q . W h_leaf / sqrt(D)). W^T q is cheaper than W h for every leaf.
        projected_query = self.pointer(query).index_select(0, trees.tree_of_row)  # [R, D]
        compatibility = (projected_query * h).sum(-1) / math.sqrt(h.shape[1])  # [R]
        compatibility = trees.pad_leaves(compatibility)  # [B, C] keeps only the leaves' rows
        logits = 10 * compatibility.tanh()  # c_clip = 10
        log_probs = logits.masked_fill(~trees.leaf_mask, -math.inf).log_softmax(-1)
        value = self.critic(query)[:, 0]  # [B]
        return log_probs, value


def make_network(args: Args, device: torch.device, weights: Tensors | None = None) -> Network:
    with seeded(args.seed):
        network = Network(args, args.rules.node_sizes)
    if weights is not None:
        restore(weights, params=network)
    return network.to(device)


# --------------------------------------------------------------------------------------------------------- losses


class Transition(NamedTuple):
    nodes: Nodes  # the observation, for the log
    policy: Tensor  # [B, C] log-probabilities of all leaves, for the log
    log_prob: Tensor  # [B] of the action taken
    value: Tensor  # [B]
    entropy: Tensor  # [B]
    step: Step  # the simulator's answer: reward [B] and done [B]


class Batch(NamedTuple):
    """A rollout. Its tensors keep their autograd graph, so the losses need no second forward pass."""

    log_prob: Tensor  # [T, B] of the actions taken
    value: Tensor  # [T, B]
    entropy: Tensor  # [T, B]
    returns: Tensor  # [T, B] n-step returns
    transitions: list[Transition]  # the T steps, for the log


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
    return loss, {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}


def fisher_loss(log_prob: Tensor, value: Tensor, noise: Tensor) -> Tensor:
    """A loss on the model's own samples. The outer products of its gradients estimate the Fisher matrix.

    The actions were sampled from the policy. The critic counts as a Gaussian around its value, sampled with `noise`.
    This is the original's formula. Each term is a log-likelihood up to its sign, which the symmetric noise hides.
    The critic's lacks the factor 1/2, so its Fisher matrix is 4 times that of a unit Gaussian.
    """
    sampled_value = (value + noise).detach()
    return -log_prob.mean() - (value - sampled_value).square().mean()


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


def zero_factor(size: int, like: Tensor) -> KroneckerFactor:
    return KroneckerFactor(like.new_zeros(size, size), like.new_zeros(size), torch.eye(size).to(like))


class KFAC(Resumable):
    """Natural gradients in a trust region (Martens and Grosse 2015; Wu et al. 2017, section 3).

    The Fisher matrix of a layer with inputs a and output gradients g is taken to be the Kronecker product G (x) A,
    where A = E[a a^T] and G = E[g g^T]. A bias is a block of its own, with the input 1.
    Only `nn.Linear` is trained. Each must take [rows, features], and feed the policy or the value in `fisher_loss`.
    """

    not_saved = ("layers",)

    def __init__(self, network: nn.Module, args: Args) -> None:
        self.args = args
        self.layers: dict[str, Any] = {}
        for name, layer in network.named_modules():
            if isinstance(layer, nn.Linear):
                self.layers[name] = layer
            elif list(layer.parameters(recurse=False)):
                say(f"K-FAC trains only nn.Linear, so {name or 'the network'} stays fixed; --optimizer a2c trains all.")
        self.a = {name: zero_factor(layer.in_features, layer.weight) for name, layer in self.layers.items()}
        self.g = {name: zero_factor(layer.out_features, layer.weight) for name, layer in self.layers.items()}
        self.velocity = {name: torch.zeros_like(weight) for name, weight in network.named_parameters()}

    @contextmanager
    def tracing(self) -> Iterator[list[LayerCall]]:
        """Record the calls of the linear layers within the block, but for those under `no_grad`."""
        trace: list[LayerCall] = []

        def record(name: str, _: nn.Module, arguments: tuple[Tensor], outputs: Tensor) -> Tensor:
            if outputs.requires_grad:
                trace.append(LayerCall(layer_name=name, inputs=arguments[0], outputs=outputs))
            return outputs.clone()  # the network goes on with a copy, which an in-place activation may overwrite

        hooks = [layer.register_forward_hook(partial(record, name)) for name, layer in self.layers.items()]
        try:
            yield trace
        finally:
            for hook in hooks:
                hook.remove()

    def measure(self, trace: list[LayerCall], sampled_loss: Tensor, batch_size: int, first: bool) -> None:
        """Update the moving averages of A and G from the traced calls. The `first` measurement starts them."""
        activations: dict[str, list[Tensor]] = {call.layer_name: [] for call in trace}
        gradients: dict[str, list[Tensor]] = {call.layer_name: [] for call in trace}
        output_gradients = torch.autograd.grad(sampled_loss, [call.outputs for call in trace], retain_graph=True)
        for (name, inputs, _), gradient in zip(trace, output_gradients, strict=True):
            activations[name].append(inputs.detach())
            gradients[name].append(gradient)

        # --statistics-decay is per update, and a measurement stands for --statistics-every updates.
        decay = 0.0 if first else self.args.statistics_decay**self.args.statistics_every
        for name in activations:
            # A is a mean over rows, which in most layers are nodes.
            num_rows = sum(len(a) for a in activations[name])
            new_a = sum_of_outer_products(activations[name]) / max(1, num_rows)
            # G is a mean over the N = T * B states, each with the sum over its rows. The loss is a mean, so a state's
            # own gradient is N g, and G = sum (N g)(N g)^T / N = N sum g g^T.
            new_g = sum_of_outer_products(gradients[name]) * batch_size
            # A <- decay A + (1 - decay) new A, and G likewise, unless either is not finite.
            is_finite = new_a.isfinite().all() & new_g.isfinite().all()  # an `if` on it would wait for a GPU
            for average, new in [(self.a[name].matrix, new_a), (self.g[name].matrix, new_g)]:
                average.lerp_(torch.where(is_finite, new, average), 1 - decay)

    def natural_gradients(self) -> Iterator[tuple[str, Any, Tensor]]:
        """Yield each parameter's name, the parameter, and (G (x) A + damping I)^-1 times its gradient."""
        for name, layer in self.layers.items():
            if layer.weight.grad is None:  # it was not called
                continue
            a, g = self.a[name], self.g[name]
            # In the eigenvectors of A and G the Fisher matrix is diagonal: rotate there, divide, and rotate back.
            rotated = g.eigenvectors.T @ layer.weight.grad @ a.eigenvectors  # [out_features, in_features]
            rotated /= torch.outer(g.eigenvalues, a.eigenvalues) + self.args.damping
            yield f"{name}.weight", layer.weight, g.eigenvectors @ rotated @ a.eigenvectors.T
            if layer.bias is not None:
                rotated = g.eigenvectors.T @ layer.bias.grad
                rotated /= g.eigenvalues + self.args.damping
                yield f"{name}.bias", layer.bias, g.eigenvectors @ rotated

    @torch.no_grad()
    def step(self, update: int, scale: float) -> float:
        """Take update number `update`, with its step size times `scale`.

        Returns nu, the share of the full step that the trust region allows. It is 0 if the step was not finite.
        """
        args = self.args
        if update % args.inverse_every == 0:
            for factor in [*self.a.values(), *self.g.values()]:
                factor.decompose()
        directions = list(self.natural_gradients())

        # The trust region: nu = min(1, sqrt(kl_clip / (lr^2 v^T F v))). For the natural gradient v, F v = gradient,
        # where F includes the damping. So lr * nu is ACKTR's step size eta, with eta_max = lr and 2 delta = kl_clip.
        v_fisher_v = sum((natural * weight.grad).sum() for _, weight, natural in directions)
        squared_length = args.learning_rate**2 * float(v_fisher_v)
        if not math.isfinite(squared_length):
            return 0.0
        nu = min(1.0, math.sqrt(args.kl_clip / max(squared_length, 1e-30)))

        step_size = scale * args.learning_rate * (1 - args.momentum)  # the velocity sums 1 / (1 - momentum) steps
        for name, weight, natural in directions:
            velocity = self.velocity[name]
            velocity.mul_(args.momentum).add_(natural, alpha=nu)
            weight.sub_(velocity, alpha=step_size)
        return nu


def sum_of_outer_products(matrices: list[Tensor]) -> Tensor:
    """The sum of x x^T over the rows x of all the matrices."""
    return torch.stack([matrix.T @ matrix for matrix in matrices]).sum(0)


class Adam(Resumable):
    """The optimiser of --optimizer a2c, with the same `step` as KFAC."""

    def __init__(self, network: nn.Module, args: Args) -> None:
        self.args = args
        self.adam = torch.optim.Adam(network.named_parameters(), fused=True)

    def step(self, update: int, scale: float) -> float:
        self.adam.param_groups[0]["lr"] = scale * self.args.adam_learning_rate
        self.adam.step()
        return 1.0  # no trust region shortens the step


# -------------------------------------------------------------------------------------------------------- rollout


def sample_leaf(log_probs: Tensor, num_leaves: np.ndarray, rng: np.random.Generator) -> np.ndarray:  # [B]
    """Sample from the policy by the Gumbel-max trick. A policy of NaNs still gives a legal leaf; the run then stops."""
    logits = log_probs.detach().nan_to_num(nan=0.0, posinf=0.0, neginf=-math.inf)
    noisy_logits = logits.cpu().numpy() + rng.gumbel(size=logits.shape)
    return noisy_logits.argmax(-1).clip(max=num_leaves - 1)


def policy_entropy(log_probs: Tensor) -> Tensor:  # [B, C] -> [B]
    padding = log_probs == -math.inf  # where p log p would be NaN
    return -(log_probs.exp() * log_probs.masked_fill(padding, 0.0)).sum(-1)


def collect_rollout(args: Args, network: Network, envs: PackingVectorEnv, rng: np.random.Generator) -> Batch:
    """Place T boxes in each of the B bins."""
    transitions = []
    for _ in range(args.num_steps):
        nodes = envs.observe()
        log_probs, value = network(nodes)  # [B, C], [B]
        action = sample_leaf(log_probs, nodes.num_leaves, rng)  # [B]
        step = envs.step(action)

        entropy = policy_entropy(log_probs)
        action_index = torch.from_numpy(action).to(value.device, non_blocking=True)[:, None]  # [B, 1]
        log_prob = log_probs.gather(1, action_index)[:, 0]
        transitions.append(Transition(nodes, log_probs, log_prob, value, entropy, step))

    with torch.no_grad():
        _, bootstrap_value = network(envs.observe())
    returns = n_step_returns(
        reward=np.stack([t.step.reward for t in transitions]),
        ended=np.stack([t.step.done for t in transitions]),
        last_value=bootstrap_value.cpu().numpy(),
        gamma=args.gamma,
    )
    return Batch(
        log_prob=torch.stack([t.log_prob for t in transitions]),
        value=torch.stack([t.value for t in transitions]),
        entropy=torch.stack([t.entropy for t in transitions]),
        returns=torch.from_numpy(returns).to(value),
        transitions=transitions,
    )


# --------------------------------------------------------------------------------------------------------- update


@dataclass
class TrainState(Resumable):
    """Each field is saved. Random numbers follow from the seed and from counters, so no generator is kept."""

    policy = "network"  # the field whose weights `eval` reads
    network: Network
    optimizer: KFAC | Adam
    envs: PackingVectorEnv


def train_step(args: Args, state: TrainState, update: int) -> tuple[Batch, dict[str, float]]:
    """Update number `update` of the run: one rollout and one step of the optimiser."""
    network = state.network
    optimizer = state.optimizer
    rng = np.random.default_rng([args.seed, 1, update])  # the 1 keeps it apart from the simulator's generators

    # The rollout. Every few updates K-FAC records its calls of the linear layers; in the others `kfac` is None.
    kfac = optimizer if isinstance(optimizer, KFAC) and update % args.statistics_every == 0 else None
    tracing: Any = kfac.tracing() if kfac else nullcontext()
    with tracing as trace:
        batch = collect_rollout(args, network, state.envs, rng)

    # The Kronecker factors, from those calls.
    if kfac:
        noise = torch.from_numpy(rng.normal(size=batch.value.shape)).to(batch.value)  # [T, B]
        sampled_loss = fisher_loss(batch.log_prob, batch.value, noise)
        kfac.measure(trace, sampled_loss, batch_size=batch.value.numel(), first=update == 0)

    # The gradient.
    loss, loss_parts = a2c_loss(args, batch)
    network.zero_grad()
    loss.backward()
    grad_norm = nn.utils.clip_grad_norm_(network.parameters(), args.max_grad_norm, foreach=True).item()

    # The step, annealed linearly. A gradient that is not finite is skipped.
    num_updates = args.num_iterations * args.log_every  # of the whole run
    step_scale = 1 + (args.final_step_scale - 1) * update / num_updates
    if math.isfinite(grad_norm):
        nu = optimizer.step(update, step_scale)
    else:
        nu = 0.0
        grad_norm = 0.0

    metrics = {"nu": nu, "skipped": nu == 0, "grad_norm": grad_norm}
    return batch, metrics | to_floats(loss_parts)


# ------------------------------------------------------------------------------------------------------- training


def make_train_state(args: Args, network: Network) -> TrainState:
    optimizer = KFAC(network, args) if args.optimizer == "acktr" else Adam(network, args)
    return TrainState(network=network, optimizer=optimizer, envs=make_envs(args))


def train(args: Args, on_iteration: OnIteration | None = None) -> dict[str, Any]:
    """Train, or resume, and return the run's summary."""
    args = cli.with_saved_flags(args)  # those of --resume and --load-model
    device = pick_device(args.device)
    torch.set_num_threads(args.num_threads or min(machine.default_threads(), 4))
    log = extras.TrainingLog(args)  # diagnostics only
    extras.require_memory(args, log.eval_sequences, device)
    network = make_network(args, device, starting_weights(args, args.load_model))

    options: dict[str, Any] = dict(score_tag="charts/utilisation", inputs=args.task.files, on_iteration=on_iteration)
    with Run(args, args.num_iterations, args.iteration_steps, **options) as run:
        run.say(f"Setting {args.setting} on the {device}. The simulator compiles the first time, for about a minute...")
        state = make_train_state(args, network)
        if run.saved:
            state.restore(run.saved)
        for iteration in run.iterations(state.save()):  # this snapshot is saved if iteration 0 fails
            for update in range(iteration * args.log_every, (iteration + 1) * args.log_every):
                batch, metrics = train_step(args, state, update)
                log.add(batch, metrics)
            row = log.row(iteration, network, greedy(network))  # now and then with a score on held-out sequences
            run.record(state.save(), row)
    return run.summary


# ----------------------------------------------------------------------------------------------------- evaluation


@dataclass(frozen=True, kw_only=True)
class EvalArgs(extras.EvalArgs):  # which has --checkpoint, --setting, --episodes, --items and the rest
    """Score a policy on held-out sequences, or pack the boxes in a file. Prints JSON."""

    device: Device = "auto"
    """kind of device to run the network on; auto takes a CUDA GPU, or else the CPU, also on a Mac"""


def greedy(network: Network) -> Chooser:
    """The policy that takes the likeliest leaf."""

    @torch.inference_mode()
    def act(nodes: Nodes) -> Decision:
        log_probs, value = network(nodes)
        log_prob, action = log_probs.max(-1)
        return Decision(
            action=action.cpu().numpy(),
            log_prob=log_prob.cpu().numpy(),
            value=value.cpu().numpy(),
        )

    return leaf_chooser(act)  # which builds each bin's tree, and turns the leaf into a placement


def load_greedy_policy(args: EvalArgs) -> tuple[Args, Chooser]:
    """The checkpoint's flags, as those of `eval` change them, and its greedy policy."""
    checkpoint = extras.checkpoint_to_evaluate(args, Args.method)
    trained = Args.from_settings(checkpoint.settings)
    network = make_network(trained, pick_device(args.device), checkpoint.tensors)
    return trained, greedy(network)


def evaluate(args: EvalArgs) -> dict[str, Any]:
    """The mean utilisation of the greedy policy on held-out sequences, or its plan for a file of boxes."""
    edits = check_code(args.checkpoint, Args, args.other_script)  # code changed since the training
    trained, policy = load_greedy_policy(args)
    return extras.evaluate_policy(args, trained.task, trained.rules, policy) | edits


class Packer(extras.OnlinePacker):
    """Ours: one decision at a time by this file's network, for a robot. docs/packing.md shows its use."""

    def load_policy(self, **eval_flags: Any) -> tuple[Args, Chooser]:
        check_code(eval_flags["checkpoint"], Args, eval_flags["other_script"])
        return load_greedy_policy(EvalArgs(**eval_flags))


def main() -> None:
    cli.run_command(Args, train, EvalArgs, evaluate)


if __name__ == "__main__":
    main()
