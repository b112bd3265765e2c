"""Online 3D bin packing on packing configuration trees (Zhao, Yu and Xu 2022), trained with ACKTR (Wu et al. 2017).

    python pct_acktr.py --preset cpu                                      train on a laptop
    python pct_acktr.py eval --compare                                    rank the bundled policy and the heuristics
    python pct_acktr.py eval --items boxes.csv --bin 120 80 150 --plan plan.csv --video plan.gif

The tree's inner nodes are the placed boxes, and its leaves the places where the current box could go. An attention
network reads them all and points at a leaf. docs/pct.md lists the differences from the original.

Shapes: B states, T steps of a rollout, R nodes of all states together, L nodes and C leaves of the
largest state, D width.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from common import machine
from common.checkpoint import Tensors, load_checkpoint, named
from common.cli import check_command_line, require_extra, run_command
from common.errors import require
from common.run import Run, starting_weights
from common.settings import Count, Device, RunArgs, require_between

if __name__ == "__main__":
    require_extra("pct")

from envs.packing.episodes import REWARD_SCALE, Choice, Chooser, Episodes, play
from envs.packing.jobs import Job, run_job, utilisations
from envs.packing.simulator import Bins, Nodes, Offers, Rules
from envs.packing.station import Station
from envs.packing.streams import Stream, sequences_domain, setting_turns
from envs.packing.tasks import Domain, Task, check_scheme

PRESETS: dict[str, dict[str, Any]] = {
    "paper": {},
    "cpu": dict(
        total_timesteps=3_000_000, hints=True, width=32, hidden_size=64, final_step_scale=0.0, kl_clip=0.004,
        momentum=0.5, statistics_decay=0.95,
    ),
    "smoke": dict(
        total_timesteps=320, num_envs=8, num_steps=4, log_every=2, checkpoint_every=1, eval_every=4, eval_episodes=8,
        hints=True, width=16, hidden_size=16, leaf_holder=20, statistics_every=2, inverse_every=3,
    ),
}  # fmt: skip

Scheme = Literal["ems", "ev", "cp", "ep", "fc"]
Stability = Literal["none", "conserving", "original", "support"]


@dataclass(frozen=True, kw_only=True)
class Args(RunArgs):
    """Train a packing policy. `eval` scores one, or packs your own boxes."""

    method: ClassVar = "pct"
    presets: ClassVar = PRESETS
    may_change: ClassVar = (*RunArgs.may_change, "total_timesteps", "num_threads")

    setting: Literal[1, 2, 3] = 2
    """1: boxes stay upright and must stand; 2: they turn any way and need not stand; 3: as 1, with varied densities"""
    domain: Domain = "discrete"
    """sides in whole numbers or thousandths, or realistic generated cargo with its own bins and orientations"""
    bin: tuple[float, float, float] | None = None
    """length, width and height; by default 10 10 10, or 1 1 1 in the continuous domain"""
    min_side: float | None = None
    """of a box; by default a tenth of the bin's shortest side"""
    max_side: float | None = None
    """of a box; by default half of the bin's shortest side"""
    items: Path | None = None
    """draw the boxes from this CSV, BED-BPP or OR-Library file instead"""
    sequences: Path | None = None
    """draw whole episodes from this .npz data set instead"""
    stability: Stability | None = None
    """the rule by which a box stands; by default conserving, or none in setting 2"""
    min_support: float = 0.75
    """for --stability support: the share of a box's base that must be carried"""
    scheme: Scheme = "ems"
    """where leaves are proposed: empty maximal spaces, event, corner or extreme points, or full coordinates"""
    leaf_holder: int = 50
    """leaves offered at most"""
    shuffle: bool = True
    """cut a surplus of leaves down at random, rather than in the scheme's order"""
    internal_holder: int = 80
    """the network sees the newest so many placed boxes; the bin holds any number"""
    hints: bool = False
    """also show the network how snugly each leaf sits, and how full the bin is"""

    width: int = 64
    """size of a node's embedding"""
    hidden_size: int = 128
    """size of a block's feed-forward layer"""
    num_blocks: int = 1
    """attention blocks"""
    load_model: Path | None = None
    """start from this checkpoint's weights"""

    total_timesteps: Count = 100_000_000
    """the budget in placed boxes, rounded down to whole iterations"""
    num_envs: int = 64
    """bins packed together"""
    num_steps: int = 5
    """steps of each per update"""
    log_every: int = 10
    """updates per iteration, which is a row of the log"""
    checkpoint_every: int = 20
    """iterations between checkpoints; one is also written whenever the run stops"""
    eval_every: int = 100
    """iterations between greedy evaluations on fixed sequences, held out unless from --sequences; 0 for none"""
    eval_episodes: int = 100
    """sequences in each of those"""
    gamma: float = 1.0
    """discount per step"""
    actor_coef: float = 1.0
    """weight of the policy loss"""
    critic_coef: float = 1.0
    """weight of the value loss"""
    ent_coef: float = 0.0
    """weight of the entropy bonus"""
    max_grad_norm: float = 0.5
    """longer gradients are scaled down to this norm, before any preconditioning"""
    final_step_scale: float = 1.0
    """steps shrink linearly over the budget, to this share of their size"""

    optimizer: Literal["acktr", "a2c"] = "acktr"
    """K-FAC in a trust region, or Adam on the same loss"""
    learning_rate: float = 0.25
    """K-FAC's largest step size"""
    kl_clip: float = 0.001
    """K-FAC's trust region: the most that a step's squared length may be in the Fisher metric"""
    damping: float = 0.01
    """added to the Fisher matrix's eigenvalues"""
    momentum: float = 0.9
    """of K-FAC's steps"""
    statistics_decay: float = 0.99
    """of the running Kronecker factors, per update"""
    statistics_every: int = 4
    """updates between measurements of those factors"""
    inverse_every: int = 10
    """updates between their eigendecompositions"""
    adam_learning_rate: float = 3e-3
    """for --optimizer a2c"""
    num_threads: int | None = None
    """CPU threads for the network; by default one per core, up to 4"""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_between(self, 1, 2**16, "num_envs num_steps log_every eval_episodes statistics_every inverse_every")
        require_between(self, 1, 4096, "leaf_holder width hidden_size num_threads")
        require_between(self, 0, 4096, "internal_holder")
        require_between(self, 1, 64, "num_blocks")
        require_between(self, 0, math.inf, "eval_every")
        require_between(self, 0, 1, "gamma min_support final_step_scale statistics_decay")
        require_between(self, 0, 0.999, "momentum")
        require_between(self, 0, 1e6, "actor_coef critic_coef ent_coef learning_rate adam_learning_rate")
        require_between(self, 1e-12, 1e6, "max_grad_norm kl_clip damping")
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

    @property
    def task(self) -> Task:
        return Task(self.setting, self.domain, self.bin, self.min_side, self.max_side, self.items, self.sequences)

    @property
    def rules(self) -> Rules:
        stability = self.stability or ("none" if self.setting == 2 else "conserving")
        shown = self.leaf_holder, self.shuffle, self.internal_holder, self.hints
        return Rules(self.scheme, stability, self.min_support, *shown)


@dataclass(frozen=True, kw_only=True)
class EvalArgs(Job):
    """Score a policy on held-out sequences, or pack the boxes in a file. Prints JSON."""

    checkpoint: Path | None = None
    """a checkpoint, or a run folder for its best one; by default the bundled policy for the task"""
    setting: Literal[1, 2, 3] | None = None
    """by default the checkpoint's, or 2; with --items, 1, which is a stable stack of upright boxes"""
    domain: Domain | None = None
    """by default the checkpoint's, or discrete"""
    stability: Stability | None = None
    """by default the setting's"""
    min_support: float | None = None
    """for --stability support; by default the checkpoint's"""
    scheme: Scheme | None = None
    """by default the checkpoint's"""
    leaf_holder: int = 150
    """leaves offered at most; more than in training costs nothing but time"""
    device: Device = "auto"
    """auto takes the best kind present"""


if __name__ == "__main__":  # --help and mistakes in the flags need not wait for the slow imports
    check_command_line(Args, EvalArgs)

import torch
from torch import Tensor, nn
from torch.nn import functional

# ---------------------------------------------------------------------------------------------------------- model


class Trees(NamedTuple):
    """B trees. Their nodes lie in R rows without padding: all placed boxes, then all leaves, then the current boxes."""

    features: tuple[Tensor, ...]  # of each of the three kinds
    state: Tensor  # [R] whose node a row is
    size: Tensor  # [B, 1] nodes in each tree
    rows: Tensor  # [B, L] each tree's rows, padded to the largest tree for attention
    is_node: Tensor  # [B, 1, 1, L] bool
    slot: Tensor  # [R] where in `rows` a row is
    leaf_rows: Tensor  # [B, C]
    is_leaf: Tensor  # [B, C] bool

    @staticmethod
    def of(nodes: Nodes, device: torch.device) -> "Trees":
        counts = np.stack([nodes.num_boxes, nodes.num_leaves, np.ones_like(nodes.num_leaves)])  # [3, B]
        size, first_row = counts.sum(axis=0), (counts.cumsum() - counts.ravel()).reshape(counts.shape)
        first_slot = np.arange(len(size)) * size.max() + counts.cumsum(axis=0) - counts
        slot = np.arange(size.sum()) + (first_slot - first_row).ravel().repeat(counts.ravel())
        rows = np.zeros((len(size), size.max()), np.int64)
        rows.ravel()[slot] = np.arange(len(slot))
        is_node = np.arange(size.max()) < size[:, None, None, None]
        is_leaf = np.arange(counts[1].max()) < counts[1, :, None]
        leaf_rows = is_leaf * (first_row[1, :, None] + np.arange(counts[1].max()))
        arrays = *nodes[:3], slot // size.max(), size[:, None], rows, is_node, slot, leaf_rows, is_leaf
        tensors = [torch.from_numpy(array).to(device, non_blocking=True) for array in arrays]
        return Trees(tuple(tensors[:3]), *tensors[3:])


def orthogonal(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain=2**0.5)
    nn.init.zeros_(layer.bias)
    return layer


def gather(x: Tensor, rows: Tensor) -> Tensor:
    """x[rows], with a quicker backward pass."""
    return x.index_select(0, rows.ravel()).unflatten(0, rows.shape)


class Block(nn.Module):
    """One head of attention within each tree and a feed-forward layer, each with a skip connection."""

    def __init__(self, width: int, hidden_size: int) -> None:
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(width, width, bias=False) for _ in range(3))
        self.output = nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, hidden_size), nn.ReLU(), nn.Linear(hidden_size, width))

    def forward(self, h: Tensor, trees: Trees) -> Tensor:  # [R, D]
        query, key, value = (gather(layer(h), trees.rows)[:, None] for layer in (self.query, self.key, self.value))
        attended = functional.scaled_dot_product_attention(query, key, value, trees.is_node)  # [B, 1, L, D]
        h = h + self.output(gather(attended.flatten(0, 2), trees.slot))
        return h + self.mlp(h)


class Network(nn.Module):
    """The paper's section 3.2. Every linear layer sees real nodes only, so padding cannot reach K-FAC's statistics."""

    def __init__(self, node_sizes: Sequence[int], width: int, hidden_size: int, num_blocks: int) -> None:
        super().__init__()
        embedders = (nn.Sequential(orthogonal(size, 32), nn.LeakyReLU(), orthogonal(32, width)) for size in node_sizes)
        self.embedders = nn.ModuleList(embedders)
        self.blocks = nn.ModuleList(Block(width, hidden_size) for _ in range(num_blocks))
        self.context, self.pointer = nn.Linear(width, width, bias=False), nn.Linear(width, width, bias=False)
        self.critic = orthogonal(width, 1)

    def forward(self, nodes: Nodes) -> tuple[Tensor, Tensor]:
        """Log-probabilities of the leaves [B, C], -inf beyond a tree's last, and values [B]."""
        trees = Trees.of(nodes, self.critic.weight.device)
        h = torch.cat([embed(rows) for embed, rows in zip(self.embedders, trees.features, strict=True)])
        for block in self.blocks:
            h = block(h, trees)
        query = self.context(h.new_zeros(len(trees.size), h.shape[1]).index_add(0, trees.state, h) / trees.size)
        # q . W h_leaf, with W applied to the one query rather than to every leaf
        match = (gather(self.pointer(query), trees.state) * h).sum(-1) / h.shape[1] ** 0.5
        logits = 10 * gather(match, trees.leaf_rows).tanh()
        return logits.masked_fill(~trees.is_leaf, -math.inf).log_softmax(-1), self.critic(query)[:, 0]


# ---------------------------------------------------------------------------------------------------------- K-FAC

Trace = list[tuple[str, Tensor, Tensor]]  # each call of a linear layer: its name, input and output


class KFAC:
    """Natural gradients in a trust region (Martens and Grosse 2015; Wu et al. 2017, section 3).

    The Fisher matrix of a layer with inputs a and output gradients g is taken to be G (x) A, where A = E[a a^T] and
    G = E[g g^T]. A bias is a block of its own, with the input 1.
    """

    def __init__(self, network: nn.Module, args: Args) -> None:
        self.args = args
        self.layers: dict[str, Any] = {name: x for name, x in network.named_modules() if isinstance(x, nn.Linear)}
        self.state = {f"{name}/momentum": torch.zeros_like(weight) for name, weight in network.named_parameters()}
        for name, layer in self.layers.items():
            for factor, size in (("A", layer.in_features), ("G", layer.out_features)):
                eye = torch.eye(size).to(layer.weight)
                self.state |= {f"{name}/{factor}": 0 * eye, f"{name}/{factor}/vectors": eye}
                self.state[f"{name}/{factor}/values"] = eye.new_zeros(size)

    @contextmanager
    def tracing(self) -> Iterator[Trace]:
        trace: Trace = []
        hooks = [
            layer.register_forward_hook(lambda _, inputs, output, name=name: trace.append((name, inputs[0], output)))
            for name, layer in self.layers.items()
        ]
        try:
            yield trace
        finally:
            for hook in hooks:
                hook.remove()

    def measure(self, trace: Trace, fisher_loss: Tensor, batch_size: int, first: bool) -> None:
        """Update the running factors. A is a mean over rows; G sums each state's rows, and is a mean over states."""
        gradients = torch.autograd.grad(fisher_loss, [output for *_, output in trace], retain_graph=True)
        weight = 1.0 if first else 1 - self.args.statistics_decay**self.args.statistics_every
        for name in self.layers:
            calls = [(a.detach(), g) for (layer, a, _), g in zip(trace, gradients, strict=True) if layer == name]
            inputs = torch.stack([a.T @ a for a, _ in calls]).sum(0) / max(1, sum(len(a) for a, _ in calls))
            outputs = torch.stack([g.T @ g for _, g in calls]).sum(0) * batch_size  # the loss is a mean, so g has 1 / B
            if inputs.isfinite().all() and outputs.isfinite().all():
                self.state[f"{name}/A"].lerp_(inputs, weight)
                self.state[f"{name}/G"].lerp_(outputs, weight)

    def decompose(self) -> None:
        for factor in (f"{name}/{letter}" for name in self.layers for letter in "AG"):
            values, vectors = torch.linalg.eigh(self.state[factor].double())  # float32 can fail to converge
            self.state[f"{factor}/values"].copy_(values * (values > 1e-6))
            self.state[f"{factor}/vectors"].copy_(vectors)

    def natural_gradients(self) -> Iterator[tuple[str, Any, Tensor]]:
        """Each parameter's name, itself, and (G (x) A + damping)^-1 times its gradient."""
        for name, layer in self.layers.items():
            d_a, q_a, d_g, q_g = (self.state[f"{name}/{f}/{part}"] for f in "AG" for part in ("values", "vectors"))
            rotated = q_g.T @ layer.weight.grad @ q_a / (torch.outer(d_g, d_a) + self.args.damping)
            yield f"{name}.weight", layer.weight, q_g @ rotated @ q_a.T
            if layer.bias is not None:
                yield f"{name}.bias", layer.bias, q_g @ (q_g.T @ layer.bias.grad / (d_g + self.args.damping))

    @torch.no_grad()
    def step(self, update: int, scale: float) -> float:
        """Returns nu, the share of the full step that the trust region allows; 0 if the step was not finite."""
        args = self.args
        if update % args.inverse_every == 0:
            self.decompose()
        blocks = list(self.natural_gradients())
        length = args.learning_rate**2 * float(sum((natural * weight.grad).sum() for _, weight, natural in blocks))
        if not math.isfinite(length):
            return 0.0
        nu = math.sqrt(args.kl_clip / max(length, args.kl_clip))
        for name, weight, natural in blocks:
            velocity = self.state[f"{name}/momentum"].mul_(args.momentum).add_(natural, alpha=nu)
            weight.sub_(velocity, alpha=scale * args.learning_rate * (1 - args.momentum))
        return nu


def fisher_loss(log_prob: Tensor, value: Tensor, noise: Tensor) -> Tensor:
    """Its gradients sample the Fisher matrix: actions come from the policy, value targets from a unit Gaussian."""
    return -log_prob.mean() - (value - (value + noise).detach()).square().mean()


class Adam:
    """The alternative, behind K-FAC's `state` and `step`."""

    def __init__(self, network: nn.Module, args: Args) -> None:
        self.args, self.adam = args, torch.optim.Adam(network.parameters(), fused=True)
        self.state: dict[str, Tensor] = {}
        for name, weight in network.named_parameters():
            moments = {moment: torch.zeros_like(weight) for moment in ("exp_avg", "exp_avg_sq")}
            self.adam.state[weight] = {"step": weight.new_zeros(()), **moments}
            self.state |= {f"{name}/{part}": tensor for part, tensor in self.adam.state[weight].items()}

    def step(self, update: int, scale: float) -> float:
        self.adam.param_groups[0]["lr"] = scale * self.args.adam_learning_rate
        self.adam.step()
        return 1.0


# ------------------------------------------------------------------------------------------------------- training


class State(NamedTuple):
    """All that resuming needs. Random draws are derived from the seed and counters, so no generator is carried."""

    network: Network
    optimizer: KFAC | Adam
    episodes: Episodes


class Rollout(NamedTuple):
    """The weights stay fixed while it is played, so the loss reuses the graph of the acting passes."""

    log_prob: Tensor  # [T, B] of the actions taken
    value: Tensor  # [T, B]
    entropy: Tensor  # [T, B]
    returns: Tensor  # [T, B]
    results: np.ndarray  # utilisation and box count of each episode that ended
    last: tuple[Nodes, Tensor]  # the last step's trees and log-probabilities


def n_step_returns(reward: np.ndarray, ended: np.ndarray, last_value: np.ndarray, gamma: float) -> np.ndarray:
    """R_t = r_t + gamma R_{t+1} within an episode, where R_T is the value after the last step. All [T, B]."""
    returns, later = np.empty_like(reward), last_value
    for t in reversed(range(len(reward))):
        returns[t] = later = reward[t] + gamma * np.where(ended[t], 0.0, later)
    return returns


def mean_under(log_probs: Tensor, x: Tensor) -> Tensor:  # [B, C] -> [B]
    return (log_probs.exp() * x.masked_fill(log_probs == -math.inf, 0.0)).sum(-1)


def rollout(args: Args, network: Network, episodes: Episodes, rng: np.random.Generator) -> Rollout:
    predictions, outcomes = [], []
    for _ in range(args.num_steps):
        nodes = episodes.nodes()
        log_probs, value = network(nodes)
        logits = log_probs.detach().nan_to_num(0.0, 0.0, -math.inf).cpu().numpy()
        action = (logits + rng.gumbel(size=logits.shape)).argmax(-1).clip(max=nodes.num_leaves - 1)
        outcomes.append(episodes.step(action))
        with torch.set_grad_enabled(args.ent_coef > 0):
            entropy = -mean_under(log_probs, log_probs)
        predictions.append(
            (log_probs.gather(1, torch.from_numpy(action).to(value.device)[:, None])[:, 0], value, entropy)
        )
    with torch.no_grad():
        last_value = network(episodes.nodes())[1]
    reward, ended, results = zip(*outcomes, strict=True)
    returns = n_step_returns(np.array(reward), np.array(ended), last_value.cpu().numpy(), args.gamma)
    log_prob, value, entropy = map(torch.stack, zip(*predictions, strict=True))
    last = nodes, log_probs.detach()
    return Rollout(log_prob, value, entropy, torch.from_numpy(returns).to(value), np.concatenate(results), last)


def a2c_loss(args: Args, batch: Rollout) -> tuple[Tensor, dict[str, Tensor]]:
    advantage = batch.returns - batch.value
    policy_loss, value_loss = -(advantage.detach() * batch.log_prob).mean(), advantage.square().mean()
    entropy = batch.entropy.mean()
    explained = 1 - advantage.var(correction=0) / (batch.returns.var(correction=0) + 1e-8)
    loss = args.actor_coef * policy_loss + args.critic_coef * value_loss - args.ent_coef * entropy
    return loss, dict(policy_loss=policy_loss, value_loss=value_loss, entropy=entropy, explained_variance=explained)


def update_once(args: Args, state: State, update: int) -> tuple[Rollout, dict[str, float]]:
    network, optimizer, episodes = state
    rng = np.random.default_rng([args.seed, 1, update])
    if isinstance(optimizer, KFAC) and update % args.statistics_every == 0:
        with optimizer.tracing() as trace:
            batch = rollout(args, network, episodes, rng)
        noise = torch.from_numpy(rng.normal(size=batch.value.shape)).to(batch.value)
        acting = [call for call in trace if call[2].requires_grad]  # not the pass that only bootstraps
        optimizer.measure(acting, fisher_loss(batch.log_prob, batch.value, noise), noise.numel(), first=update == 0)
    else:
        batch = rollout(args, network, episodes, rng)
    loss, metrics = a2c_loss(args, batch)
    network.zero_grad()
    loss.backward()
    norm = nn.utils.clip_grad_norm_(network.parameters(), args.max_grad_norm, foreach=True).item()
    scale = 1 + (args.final_step_scale - 1) * update / (args.num_iterations * args.log_every)
    nu, norm = (optimizer.step(update, scale), norm) if math.isfinite(norm) else (0.0, 0.0)
    return batch, {"nu": nu, "skipped": nu == 0, "grad_norm": norm, **{name: x.item() for name, x in metrics.items()}}


def iterate(args: Args, state: State, iteration: int) -> dict[str, float]:
    """The updates behind one row of the log."""
    history, results = [], []
    for update in range(iteration * args.log_every, (iteration + 1) * args.log_every):
        batch, losses = update_once(args, state, update)
        history.append(losses)
        results.append(batch.results)
    metrics = {f"losses/{name}": float(np.mean([losses[name] for losses in history])) for name in history[0]}
    with torch.no_grad():
        nodes, before = batch.last
        metrics["losses/kl"] = float(mean_under(before, before - state.network(nodes)[0]).mean())  # of the last update
    return metrics | episode_metrics(np.concatenate(results))


def episode_metrics(results: np.ndarray) -> dict[str, float]:
    if not len(results):
        return {"charts/episodes": 0}
    utilisation, boxes = results.T
    figures = dict(utilisation=utilisation.mean(), max_utilisation=utilisation.max(), min_utilisation=utilisation.min())
    figures |= dict(episodic_return=REWARD_SCALE * utilisation.mean(), episodic_length=boxes.mean())
    return {"charts/episodes": len(results), **{f"charts/{name}": float(value) for name, value in figures.items()}}


def pick_device(wanted: Device) -> torch.device:
    return torch.device(machine.torch_device_name(wanted, torch.cuda.is_available()))


def make_network(args: Args, device: torch.device, weights: Tensors | None = None) -> Network:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(args.seed)
        network = Network(args.rules.node_sizes, args.width, args.hidden_size, args.num_blocks).to(device)
    if weights is not None:
        restore(network.state_dict(), weights, "params/")
    return network


def restore(targets: dict[str, Tensor], tensors: Tensors, prefix: str) -> None:
    found = {name: tensor.shape for name, tensor in named(tensors, prefix).items()}
    fits = found == {name: target.shape for name, target in targets.items()}
    require(fits, "the checkpoint does not fit this network: use its --hints, --width, --hidden-size and --num-blocks")
    for name, target in targets.items():
        target.copy_(torch.tensor(tensors[prefix + name]))


def to_tensors(state: State) -> Tensors:
    parts = {"params": state.network.state_dict(), "optimizer": state.optimizer.state}
    tensors = {f"{part}/{name}": x.cpu().numpy() for part, group in parts.items() for name, x in group.items()}
    return tensors | {f"episodes/{name}": array for name, array in state.episodes.tensors().items()}


def check_memory(args: Args, device: torch.device) -> None:
    """Refuse a run whose rollouts would not fit if every tree were full."""
    nodes = args.leaf_holder + args.internal_holder + 1
    per_node = 100 + args.num_blocks * (12 * args.width + 2 * args.hidden_size)
    weights = args.num_blocks * (args.width + args.hidden_size) ** 2
    needed = 4 * (2 * args.num_envs * args.num_steps * nodes * per_node + 20 * weights)
    free = torch.cuda.mem_get_info()[0] if device.type == "cuda" else machine.free_memory()
    machine.require_memory(needed, free, "--num-envs, --num-steps, --leaf-holder or --width")


def train(args: Args) -> dict[str, Any]:
    """Train, or resume, and return the run's summary."""
    device, source = pick_device(args.device), args.task.source()
    held_out = args.task.held_out(args.eval_episodes, seed=0)
    check_scheme(args.scheme, held_out)
    check_memory(args, device)
    machine.reuse_freed_memory()
    torch.set_num_threads(args.num_threads or min(machine.cores(), 4))
    start = starting_weights(args, args.load_model)
    network = make_network(args, device, start)
    optimizer = KFAC(network, args) if args.optimizer == "acktr" else Adam(network, args)
    with Run[State](args, to_tensors, args.num_iterations, args.iteration_steps, score_tag="charts/utilisation") as run:
        run.say(f"Setting {args.setting} on the {device}. The simulator compiles the first time, for about a minute...")
        saved = {name.removeprefix("episodes/"): array for name, array in (run.saved or {}).items()} or None
        if run.saved:
            restore(network.state_dict(), run.saved, "params/")
            restore(optimizer.state, run.saved, "optimizer/")
        state = State(network, optimizer, Episodes(args.num_envs, args.rules, source, args.seed, saved))
        for iteration in run.iterations(state):  # the state changes in place, so the run stops only between these
            metrics = iterate(args, state, iteration)
            if args.eval_every and (iteration + 1) % args.eval_every == 0:
                scores = utilisations(held_out, play(held_out, args.rules, greedy(network)))
                metrics["charts/greedy_utilisation"] = float(scores.mean())
            run.record(state, metrics)
    return run.summary


# ----------------------------------------------------------------------------------------------------- evaluation

_PRETRAINED = Path(__file__).parent / "pretrained"


def greedy(network: Network) -> Chooser:
    """The likeliest leaf. Among several boxes, the one that the critic expects the most from goes first."""

    @torch.inference_mode()
    def choose(bins: Bins, offers: Offers, _: Sequence[Stream]) -> Choice:
        leaves = bins.leaves(offers)
        choice = Choice(np.zeros((len(offers.bin), 6), np.int64), np.full(len(offers.bin), -np.inf))
        placeable = np.flatnonzero(leaves.counts)
        for rows in (placeable[start : start + 64] for start in range(0, len(placeable), 64)):
            log_probs, value = network(bins.nodes(offers.take(rows), leaves.take(rows)))
            choice.placements[rows] = leaves.placements[rows, log_probs.argmax(-1).cpu().numpy()]
            choice.merit[rows] = value.cpu().numpy()
        return choice

    return choose


def load_policy(args: EvalArgs, own_boxes: bool) -> tuple[Args, Chooser]:
    """The checkpoint's settings with the flags' changes, and its policy."""
    domain = args.domain or (args.sequences and sequences_domain(Path(args.sequences))) or "discrete"
    name = "cargo" if domain == "cargo" or (own_boxes and not args.setting) else f"{domain}{args.setting or 2}"
    checkpoint = load_checkpoint(Path(args.checkpoint or _PRETRAINED / f"pct_{name}.safetensors"), Args.method)
    flags = ("setting", "domain", "bin", "stability", "min_support", "scheme", "leaf_holder", "sequences")
    changes = {flag: getattr(args, flag) for flag in flags if getattr(args, flag) is not None}
    if own_boxes:
        changes = {"setting": 1, **changes, "bin": None}
    if changes.get("setting", checkpoint.settings["setting"]) != checkpoint.settings["setting"]:
        changes = {"stability": None, **changes}
    if args.domain or args.sequences:
        changes = dict.fromkeys(("bin", "min_side", "max_side", "items", "sequences")) | changes
    settings = Args.from_settings(checkpoint.settings, **changes)
    return settings, greedy(make_network(settings, pick_device(args.device), checkpoint.tensors))


class Packer(Station):
    """One decision at a time, for a robot's control loop. The keywords but `decimals` mean what eval's flags do.

    packer = Packer((1200, 800, 2000))
    placement = packer.place((600, 400, 220), weight=6.3)  # None if the box has no place; then packer.reset()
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
    ) -> None:
        args = EvalArgs(
            checkpoint=checkpoint, setting=setting, stability=stability, min_support=min_support, device="cpu"
        )
        settings, choose = load_policy(args, own_boxes=True)
        super().__init__(bin_size, decimals, settings.rules, choose, setting_turns(settings.setting))


def evaluate(args: EvalArgs) -> dict[str, Any]:
    settings, policy = load_policy(args, own_boxes=args.items is not None)
    return run_job(args, settings.task, settings.rules, policy)


def main() -> None:
    run_command(Args, train, EvalArgs, evaluate)


if __name__ == "__main__":
    main()
