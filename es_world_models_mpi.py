"""World Models (Ha and Schmidhuber 2018, arXiv:1803.10122), with a controller evolved on MPI ranks.

    python es_world_models_mpi.py --preset cpu                             learn to drive from pixels, on a laptop
    python es_world_models_mpi.py --preset cpu --env-id doom               learn to dodge fireballs, inside a dream
    python es_world_models_mpi.py --preset cpu --env-id mygame:Catch-v0    any Gymnasium environment
    python es_world_models_mpi.py eval --video drive.gif                   score and watch the bundled policy
    plainrl new es_world_models_mpi my_idea.py                             start new work from a copy

Vision (V) is a VAE that compresses a frame into a latent z. Memory (M) is an MDN-RNN that predicts the next z, and so
can dream the game. A linear controller (C) acts on z and M's state, and an evolution strategy searches its weights.
`train` goes through the paper's five steps: collect rollouts, train V, encode the frames, train M, and evolve C.

The paper is `Vae`, `MdnRnn`, `Controller`, `rollout`, `dream`, `Cma` and those steps. `VaeGan`, the other strategies,
--fitness, --cap-time and --fall-back are options of the original program and its forks. A branch that calls into
`extras` is our addition: it is off by default, though --preset cpu turns some on, and even replaces `Vae`.
docs/world_models.md lists the differences from the original.

Shapes: B frames or episodes of a batch, T steps, Z latent size, H hidden size of M, K mixture components,
A action size, P population, N weights of a controller, E episodes per candidate.
"""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from common import cli

cli.prepare(__name__, extra="world-models")

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from common.checkpoint import Tensors
from common.errors import import_optional, require
from common.flags import Count, Fraction, Inherited, LaunchFlags, NonNegative, Positive, RunArgs, Seed, Size, Whole
from common.mpi_tools import RankPool, launch_ranks, must_launch_ranks
from common.provenance import check_code
from common.run import OnIteration, not_exact, ticking
from common.torch_state import Resumable
from common.torch_tools import pick_device, restore, snapshot
from envs.pixels.catalog import workers_for
from envs.pixels.game_pool import reset_games
from envs.pixels.interface import Game
from envs.pixels.spec import GameSpec
from extras import world_models as extras

# Storage, seeds, checks, the log, the frames that dreams start from, and a quicker nn.LSTM.
from extras.world_models.agent_copy import open_ranks
from extras.world_models.agent_parts import digest_of, load_pretrained_parts, mark_finished
from extras.world_models.checks import check_training, fit_to_game, require_disk_space
from extras.world_models.dataset import Dataset, Episodes, device_of, to_images
from extras.world_models.diagnostics import describe, generation_metrics, memory_metrics, vision_metrics
from extras.world_models.dream_starts import DreamStarts
from extras.world_models.episodes import EpisodeFiles
from extras.world_models.evaluation import agent_to_evaluate, evaluating, report
from extras.world_models.flags import SavedWithC, SavedWithM, SavedWithV
from extras.world_models.lstm import LSTM
from extras.world_models.seeds import DreamNoise, episode_seeds, make_rng
from extras.world_models.stages import Schedule, StagedRun, chunks, open_staged_run

# The defaults of `Args` are the paper's for the car. `extras.game_preset` adds other games' values, such as the
# paper's for Doom: Z 64, H 512, a done head, C on [z, c, h], and training in the dream at a temperature of 1.15.
PRESETS: dict[str, dict[str, Any]] = {
    "paper": {},
    "cpu": dict(
        action_repeat=4, collect_policy="scripted", collect_noise=0.5, episodes_per_iteration=100,
        collect_per_task=None, dreams_per_task=256,
        vision="patch-vae", vision_width=16, vision_batch=32, vision_learning_rate=1.5e-3, anneal=True,
        memory_batch=16, memory_learning_rate=4e-3, mixtures=3, sample_latent=False, done_weight=1.0,
        episode_seeds="shared", weight_decay=0.0, fall_back=False, checkpoint_every=10,
    ),
    "smoke": dict(
        action_repeat=4, max_steps=48, collect_episodes=5, held_out_episodes=2, episodes_per_iteration=3,
        latent_size=4, vision_width=2, vision_epochs=1, vision_batch=16, vision_learning_rate=1e-3,
        memory_width=8, mixtures=2, memory_updates=4, memory_batch=2, done_coef=1.0, reward_coef=1.0,
        generations=3, population=4, episodes_per_candidate=1, eval_every=2, eval_episodes=2, eval_dreams=2,
        test_episodes=2, episodes_per_task=2, collect_per_task=None, dreams_per_task=3, checkpoint_every=1,
    ),
}  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class VisionArgs(SavedWithV):
    """The flags that shape V. They are saved with it, and loading V restores them."""

    env_id: str = "carracing"
    """game to learn: carracing, doom, a Gymnasium id, module:Id-v0 or module:factory"""
    vision: Literal["vae", "vae-gan", extras.VisionKind] = "vae"
    """kind of V. vae: the paper's; vae-gan: a VAE-GAN; patch-vae: cheaper, on patches; sprite-vae: keeps small objects;
    split-vae: codes bright pixels separately; none: for a vector observation, which is standardised and used as z"""
    latent_size: Size = 32
    """size of the latent vector z"""
    vision_width: Size = 32
    """channels of V's first layer; the other layers grow with it"""


@dataclass(frozen=True, kw_only=True)
class MemoryArgs(SavedWithM):
    """The flags that shape M. Loading M restores them, though the command line may override an `Inherited` one."""

    action_repeat: Count = 1
    """frames of the game for which each action is held"""
    memory_width: Size = 256
    """hidden size of M's LSTM"""
    mixtures: Size = 5
    """number of Gaussians in the mixture for each dimension of the next z"""
    done_coef: Inherited[NonNegative] = 0.0
    """weight of M's loss for predicting the end of the game; 0 drops the done head"""
    reward_coef: Inherited[NonNegative] = 0.0
    """weight of M's loss for predicting the reward; 0 drops the reward head, and a dream pays 1 per frame"""


@dataclass(frozen=True, kw_only=True)
class ControllerArgs(SavedWithC):
    """The flags that shape C. Loading C restores them."""

    controller: Literal["z", "zh", "zc", "zch", "z-hidden"] = "zh"
    """inputs of C: z, and the LSTM's output h or cell c; z-hidden puts a hidden layer of 40 units after z"""
    sample_latent: Inherited[bool] = True
    """sample z from V's posterior; otherwise use its mean"""


@dataclass(frozen=True, kw_only=True)
class LaunchArgs(LaunchFlags):
    """The flags that --resume does not take from the saved run."""

    num_workers: Count | None = None
    """MPI ranks to start, by default one per core; 1 needs no MPI. Under your own mpiexec, its ranks are used"""


@cli.with_presets(
    "world_models", PRESETS, may_change=["generations", "test_episodes", "num_threads"], for_env=extras.game_preset
)
@dataclass(frozen=True, kw_only=True)
class Args(extras.Args, LaunchArgs, ControllerArgs, MemoryArgs, VisionArgs, RunArgs):
    """Train a world model and evolve a controller for it. `eval` scores one."""

    # `extras.Args` checks all flags, and has `game`, the `GameSpec` of --env-id. It also has our additions' flags, such
    # as bright_weight, dream_dropout, normalize_rewards, components (of a PCA) and average_decay, which are all off.
    # A `Count` or a `Size` is at least 1, and a `Whole` at least 0.

    # The data set
    max_steps: Count | None = None
    """frames after which an episode is truncated; by default the game's limit, if it has one"""
    collect_episodes: Count = 10_000
    """number of episodes to collect for training V and M"""
    collect_policy: Literal["network", "sticky", "scripted"] = "network"
    """policy that collects. network: a random controller for each episode;
    sticky: random actions that are held for a while, which for the car alternate with a scripted driver;
    scripted: the game's scripted baseline, which is a Gymnasium environment's scripted_action()"""
    round_generations: Whole = 0
    """generations per round of iterative training, after which C collects episodes and M trains on; 0 for one round"""
    round_episodes: Count = 100
    """episodes that each later round adds to the data set"""
    round_updates: Whole = 500
    """gradient steps of M in each later round"""

    # Training V and M
    vision_epochs: Count = 10
    """passes of V's training over the collected frames"""
    vision_batch: Count = 100
    """frames in each of V's minibatches"""
    vision_learning_rate: Fraction = 1e-4
    """learning rate of V's Adam optimiser"""
    kl_tolerance: NonNegative = 0.5
    """free bits: V's loss ignores a total KL divergence below this times --latent-size; vae-gan has no such floor"""
    memory_updates: Whole = 4000
    """gradient steps of M; 0 leaves it untrained"""
    memory_batch: Count = 100
    """whole episodes in each of M's minibatches"""
    memory_learning_rate: Fraction = 1e-3
    """learning rate of M's Adam optimiser"""
    memory_decay: Fraction = 1.0
    """decay per update of M's learning rate, towards a hundredth of its first value"""
    anneal: bool = False
    """also anneal V's and M's learning rates linearly to a tenth over each stage"""
    done_weight: Inherited[Positive] = 10.0
    """weight of a terminal step in the done loss, where any other step has 1"""

    # The dream
    train_in: Literal["game", "dream"] = "game"
    """where candidates are scored: in the real game, or in M's dream"""
    temperature: Positive = 1.0
    """temperature of M's samples; above 1 the dream is more random than M believes the game to be"""
    dream_steps: Count | None = None
    """frames after which a training dream is truncated; by default --max-steps, the game's limit, or 1000"""
    dream_end: Literal["threshold", "sample", "expected"] = "threshold"
    """how a dream ends. threshold: once the predicted probability of ending exceeds 1 / (1 + --done-weight);
    sample: at random, with the predicted probability;
    expected: it goes on, with its rewards weighted by the probability of being alive"""

    # The evolution strategy
    optimizer: Literal["cma", "ga", "pepg", "ses", "oes"] = "cma"
    """evolution strategy: CMA-ES, a genetic algorithm, PEPG, PEPG with an elite mean, or OpenAI's ES"""
    generations: Count = 2000
    """budget in generations of the evolution strategy"""
    population: Count = 64
    """candidates per generation, whatever the number of workers"""
    episodes_per_candidate: Count = 16
    """episodes that each candidate plays in a generation"""
    fitness: Literal["mean", "min"] = "mean"
    """statistic of a candidate's returns that is its fitness"""
    episode_seeds: Literal["own", "paired", "shared"] = "paired"
    """common random numbers. own: each candidate has its own episodes; paired: candidates i and i + P/2 share them;
    shared: the whole generation does"""
    antithetic: bool = True
    """use antithetic (mirrored) noise in oes, as pepg and ses always do"""
    sigma: Positive = 0.1
    """initial standard deviation of the search distribution"""
    sigma_decay: Fraction = 0.999
    """decay per generation of that standard deviation; cma adapts its own"""
    sigma_limit: NonNegative = 0.02
    """standard deviation at which the decay stops"""
    learning_rate: NonNegative = 0.01
    """learning rate of the Adam optimiser in pepg and oes"""
    weight_decay: NonNegative | None = None
    """penalty on a candidate's mean squared weight, subtracted from its fitness (cma, ga) or its centred rank (others);
    by default 0.01 for cma and 0.005 for the others"""
    cap_time: bool = False
    """truncate training episodes at twice the last generation's mean length"""

    # Choosing the best controller
    eval_every: Count = 25
    """generations between evaluations of the search distribution's mean, always on the same episodes"""
    eval_episodes: Count = 100
    """number of episodes in the real game in each evaluation"""
    eval_dreams: Count = 1024
    """number of dreams in each evaluation, under --train-in dream"""
    select_in_game: bool = False
    """keep the controller that is best in the game, even when training in the dream"""
    fall_back: bool = True
    """reset the mean of pepg, ses and oes to the best controller after an evaluation that sets no record"""

    # The ranks' tasks
    episodes_per_task: Count = 16
    """episodes that a rank plays as one batch; unlike --num-workers, this changes floating-point results"""
    collect_per_task: Count | None = 1
    """episodes that a rank plays as one batch while collecting; None for --episodes-per-task"""
    dreams_per_task: Count = 16
    """dreams that a rank plays as one batch; with few ranks, hundreds are faster"""

    @property
    def mirrors_noise(self) -> bool:
        if self.optimizer == "oes":
            return self.antithetic
        return self.optimizer in ("pepg", "ses")

    @property
    def input_size(self) -> int:
        """The size of C's input."""
        lstm_vectors = {"zh": 1, "zc": 1, "zch": 2}.get(self.controller, 0)
        return self.latent_size + lstm_vectors * self.memory_width

    @property
    def step_limit(self) -> int:
        return self.max_steps or self.game.max_steps


@dataclass(frozen=True, kw_only=True)
class EvalArgs(extras.EvalArgs):
    """Score a policy in the real game. Prints JSON."""

    env_id: str | None = None
    """game to play; by default the checkpoint's, or carracing"""
    checkpoint: Path | None = None
    """checkpoint or run folder to evaluate, by default the game's bundled policy; baselines use its action repeat"""
    episodes: Count = 100
    """number of episodes, none of which is ever played in training"""
    seed: Seed = 0
    """seed that picks the episodes, which are the same for every policy"""
    video: Path | None = None
    """record the first episode in this GIF: the game, V's reconstruction, and M's dream"""
    num_workers: Count | None = None
    """MPI ranks to start, by default one per core; 1 needs no MPI"""


# ------------------------------------------------------------------------------------------------------- environment


def start_episodes(args: Args, seeds: np.ndarray, **options: Any) -> tuple[list[Game], np.ndarray]:
    """A game of --env-id for each seed, and the first frames [B, 64, 64, 3]. `options` go to `Game.reset`.

    Observation: a uint8 frame [64, 64, 3], whatever the game's size and colours, unless it has `parts`.
    Action: A numbers, which for discrete actions are one-hot.
    Reward: the sum over the --action-repeat frames of a step.
    """
    return reset_games(args.game, args.action_repeat, seeds, **options)


# -------------------------------------------------------------------------------------------------------- V: the VAE


def reparameterise(mu: Tensor, logvar: Tensor) -> Tensor:
    """Sample z ~ N(mu, exp(logvar)) so that gradients reach both."""
    return mu + (logvar / 2).exp() * torch.randn_like(mu)


def kl_from_prior(mu: Tensor, logvar: Tensor) -> Tensor:  # [B, Z] -> [B]
    """KL(N(mu, exp(logvar)) || N(0, I))."""
    return -0.5 * (1 + logvar - mu.square() - logvar.exp()).sum(-1)


class Vae(nn.Module):
    """The paper's V, a convolutional VAE (appendix A.1). It sees images [B, 3, 64, 64], with values from 0 to 1."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.args = args
        self.encoder, self.decoder = self.build(args.vision_width, args.latent_size)

    def build(self, width: int, latent: int) -> tuple[nn.Module, nn.Module]:
        encoder = nn.Sequential(
            nn.Conv2d(3, width, 4, stride=2),  # 31 x 31
            nn.ReLU(inplace=True),
            nn.Conv2d(width, 2 * width, 4, stride=2),  # 14 x 14
            nn.ReLU(inplace=True),
            nn.Conv2d(2 * width, 4 * width, 4, stride=2),  # 6 x 6
            nn.ReLU(inplace=True),
            nn.Conv2d(4 * width, 8 * width, 4, stride=2),  # 2 x 2
            nn.ReLU(inplace=True),
            nn.Flatten(),
            nn.Linear(32 * width, 2 * latent),
        )
        decoder = nn.Sequential(
            nn.Linear(latent, 32 * width),
            nn.Unflatten(1, (32 * width, 1, 1)),
            nn.ConvTranspose2d(32 * width, 4 * width, 5, stride=2),  # 5 x 5
            nn.ReLU(inplace=True),
            nn.ConvTranspose2d(4 * width, 2 * width, 5, stride=2),  # 13 x 13
            nn.ReLU(inplace=True),
            nn.ConvTranspose2d(2 * width, width, 6, stride=2),  # 30 x 30
            nn.ReLU(inplace=True),
            nn.ConvTranspose2d(width, 3, 6, stride=2),  # 64 x 64
        )
        return encoder, decoder

    def encode(self, images: Tensor) -> tuple[Tensor, Tensor]:  # mu and logvar, [B, Z] each
        return self.encoder(images).chunk(2, -1)

    def decode(self, z: Tensor) -> Tensor:  # [B, 3, 64, 64]
        return self.decoder(z).sigmoid()

    def losses(self, images: Tensor) -> dict[str, Tensor]:
        """The loss per image under "vision": squared error + max(KL, free bits). The other entries are for the log."""
        mu, logvar = self.encode(images)
        decoded = self.decode(reparameterise(mu, logvar))
        squared_error = functional.mse_loss(decoded, images, reduction="none")  # [B, 3, 64, 64]
        kl = kl_from_prior(mu, logvar)  # [B]
        reconstruction = squared_error.sum() / len(images)
        free_bits = self.args.kl_tolerance * self.args.latent_size

        loss = reconstruction
        if self.args.bright_weight:
            loss = loss + extras.bright_pixel_loss(self.args, squared_error, images)
        loss = loss + kl.clamp(min=free_bits).mean()
        return {"vision": loss, "reconstruction": reconstruction, "kl": kl.mean()}

    def backward(self, losses: Mapping[str, Tensor]) -> None:
        losses["vision"].backward()


def with_norm(*layers: nn.Conv2d | nn.ConvTranspose2d | nn.Linear) -> list[nn.Module]:
    """Each layer, followed by batch norm and a leaky ReLU."""
    modules: list[nn.Module] = []
    for layer in layers:
        if isinstance(layer, nn.Linear):
            modules += [layer, nn.BatchNorm1d(layer.out_features), nn.LeakyReLU(0.2)]
        else:
            modules += [layer, nn.BatchNorm2d(layer.out_channels), nn.LeakyReLU(0.2)]
    return modules


class VaeGan(Vae):
    """--vision vae-gan compares images by a discriminator's features, not by pixels (Larsen et al. 2016)."""

    kl_weight = 0.01  # per dimension of z, in the encoder's loss
    moment_weight = 0.1

    def __init__(self, args: Args) -> None:
        super().__init__(args)
        width = args.vision_width
        # The discriminator's first layers give the features, and the rest turn those into the logit of "real".
        self.features = nn.Sequential(
            *with_norm(
                nn.Conv2d(3, width, 5, stride=2, padding=2),
                nn.Conv2d(width, 4 * width, 5, stride=2, padding=2),
                nn.Conv2d(4 * width, 8 * width, 5, stride=2, padding=2),  # 8 x 8
            ),
            nn.Conv2d(8 * width, 8 * width, 5, padding=2),
        )
        self.discriminator = nn.Sequential(
            nn.BatchNorm2d(8 * width),
            nn.LeakyReLU(0.2),
            nn.Flatten(),
            *with_norm(nn.Linear(512 * width, 8 * width)),
            nn.Linear(8 * width, 1),
        )

    def build(self, width: int, latent: int) -> tuple[nn.Module, nn.Module]:
        encoder = nn.Sequential(
            *with_norm(
                nn.Conv2d(3, 2 * width, 5, stride=2, padding=2),
                nn.Conv2d(2 * width, 4 * width, 5, stride=2, padding=2),
                nn.Conv2d(4 * width, 8 * width, 5, stride=2, padding=2),  # 8 x 8
            ),
            nn.Flatten(),
            *with_norm(nn.Linear(512 * width, latent)),
            nn.Linear(latent, 2 * latent),
        )
        doubling: dict[str, Any] = dict(kernel_size=5, stride=2, padding=2, output_padding=1)
        decoder = nn.Sequential(
            *with_norm(nn.Linear(latent, 512 * width)),
            nn.Unflatten(1, (8 * width, 8, 8)),
            *with_norm(
                nn.ConvTranspose2d(8 * width, 8 * width, **doubling),
                nn.ConvTranspose2d(8 * width, 4 * width, **doubling),
                nn.ConvTranspose2d(4 * width, width, **doubling),  # 64 x 64
            ),
            nn.Conv2d(width, 3, 5, padding=2),
        )
        return encoder, decoder

    def losses(self, images: Tensor) -> dict[str, Tensor]:
        """One loss each for the encoder, the generator (the decoder) and the discriminator."""
        mu, logvar = self.encode(images)
        posterior_z = reparameterise(mu, logvar)
        prior_z = torch.randn_like(mu)
        decoded, generated = self.decode(torch.cat([posterior_z, prior_z])).chunk(2)

        # Real and fake images pass as one batch, so that batch norm treats them alike.
        features = self.features(torch.cat([images, decoded, generated]))
        logits = self.discriminator(features)
        real_logit, fake_logit = logits.split([len(images), 2 * len(images)])
        real_features, decoded_features, _ = features.chunk(3)
        feature_loss = functional.mse_loss(real_features, decoded_features)

        # Over the batch, each dimension of z should have mean 0 and variance 1.
        z = reparameterise(mu, logvar)
        kl = kl_from_prior(mu, logvar).mean()
        mean_loss = z.mean(0).square().mean()
        variance_loss = (z.var(0, correction=0) - 1).square().mean()

        fooling_loss = functional.softplus(-fake_logit).mean()  # -log D(fake), which does not saturate
        real_loss = functional.softplus(-real_logit).mean()  # -log D(real)
        fake_loss = functional.softplus(fake_logit).mean()  # -log (1 - D(fake))
        kl_loss = self.kl_weight * kl / self.args.latent_size
        return {
            "encoder": feature_loss + kl_loss + self.moment_weight * (mean_loss + variance_loss),
            "generator": feature_loss + fooling_loss / 2,
            "discriminator": (real_loss + fake_loss) / 2,
            "reconstruction": (decoded - images).square().sum() / len(images),  # only logged
            "kl": kl,
        }

    def backward(self, losses: Mapping[str, Tensor]) -> None:
        """Each network gets the gradient of its own loss only."""
        encoder_weights = list(self.encoder.parameters())
        decoder_weights = list(self.decoder.parameters())
        discriminator_weights = [*self.features.parameters(), *self.discriminator.parameters()]
        losses["encoder"].backward(inputs=encoder_weights, retain_graph=True)
        losses["generator"].backward(inputs=decoder_weights, retain_graph=True)
        losses["discriminator"].backward(inputs=discriminator_weights)


VISION_KINDS: dict[str, Callable[[Args], Vae]] = {"vae": Vae, "vae-gan": VaeGan, **extras.VISION_KINDS}


# ---------------------------------------------------------------------------------------------------- M: the MDN-RNN


class LstmState(NamedTuple):
    h: Tensor  # [B, H] output
    c: Tensor  # [B, H] cell

    def select(self, rows: Tensor | np.ndarray) -> "LstmState":
        return LstmState(h=self.h[rows], c=self.c[rows])


class Prediction(NamedTuple):
    """What M expects of the next step. Each dimension of z has its own mixture of Gaussians."""

    logit: Tensor  # [..., K, Z] of the mixture weights
    mean: Tensor  # [..., K, Z]
    log_std: Tensor  # [..., K, Z]
    done: Tensor | None  # [...] the logit of this step being terminal
    reward: Tensor | None  # [...] per frame

    def nll(self, z: Tensor) -> Tensor:  # [..., Z]
        """-log sum_k pi_k N(z; mean_k, std_k)."""
        standardised = (z.unsqueeze(-2) - self.mean) * (-self.log_std).exp()  # [..., K, Z]
        log_pi = self.logit.log_softmax(-2)
        log_joint = log_pi - self.log_std - 0.5 * standardised.square()
        return 0.5 * math.log(2 * math.pi) - log_joint.logsumexp(-2)

    def sample(self, temperature: float, uniform: Tensor, normal: Tensor) -> Tensor:  # [B, Z] each -> the next z
        """Pick a component from softmax(logit / temperature), and multiply its variance by the temperature."""
        pi = (self.logit / temperature).softmax(-2)  # [B, K, Z]
        cumulative = pi.cumsum(-2)[:, :-1]
        component = (cumulative < uniform[:, None]).sum(-2, keepdim=True)  # [B, 1, Z]
        mean = self.mean.gather(-2, component)[:, 0]
        log_std = self.log_std.gather(-2, component)[:, 0]
        return mean + math.sqrt(temperature) * log_std.exp() * normal


class MdnRnn(nn.Module):
    """The paper's M (section 2.2), an LSTM with a mixture density head: P(z[t+1], done, reward | z[t], a[t], h[t])."""

    reward_scale: Tensor  # the unit of the reward head: 1, unless `extras.fit_reward_scale` sets it

    def __init__(self, args: Args, action_size: int) -> None:
        super().__init__()
        self.args = args
        inputs = args.latent_size + action_size
        width = args.memory_width
        self.starts = DreamStarts(args)  # recorded first frames, from which dreams begin
        self.lstm = extras.RegularisedLSTM(args, inputs) if args.regularises_lstm else LSTM(inputs, width)
        self.mixture = nn.Linear(width, 3 * args.mixtures * args.latent_size)
        self.done = nn.Linear(width, 1) if args.done_coef else None
        self.reward = nn.Linear(width, 1) if args.reward_coef else None
        self.register_buffer("reward_scale", torch.ones(()), persistent=args.normalize_rewards)
        _, forget_bias, _, _ = self.lstm.get_parameter("bias_hh_l0").data.chunk(4)  # of the gates i, f, g and o
        forget_bias += 1  # the forget gate starts open

    def initial_state(self, count: int) -> LstmState:
        h = torch.zeros(count, self.args.memory_width, device=device_of(self))
        return LstmState(h=h, c=torch.zeros_like(h))

    def dream_start(self, seeds: np.ndarray) -> tuple[Tensor, Tensor, LstmState]:
        """V's mu and logvar for the first frame of a random recorded episode, and M's state there, which is zero.

        Under --dream-starts anywhere, they are those of any recorded step.
        """
        mu, logvar, h, c = self.starts(seeds)
        return mu, logvar, LstmState(h=h, c=c)

    def unroll(self, z: Tensor, action: Tensor, state: LstmState) -> tuple[Tensor, LstmState]:
        """Read z [T, B, Z] and action [T, B, A]. Returns h after each step [T, B, H], and the last state.

        Training, playing and dreaming all go through here.
        """
        with_layer_axis = (state.h[None], state.c[None])
        outputs, (h, c) = self.lstm(torch.cat([z, action], -1), with_layer_axis)
        return outputs, LstmState(h=h[0], c=c[0])

    def step(self, z: Tensor, action: Tensor, state: LstmState) -> LstmState:
        """The state after one step: z [B, Z], action [B, A]."""
        _, state = self.unroll(z[None], action[None], state)
        return state

    def predict(self, h: Tensor) -> Prediction:  # [..., H]
        mixture = self.mixture(h).unflatten(-1, (3, self.args.mixtures, -1))  # [..., 3, K, Z]
        logit, mean, log_std = mixture.unbind(-3)
        return Prediction(
            logit=logit,
            mean=mean,
            log_std=log_std,
            done=self.done(h)[..., 0] if self.done else None,
            reward=self.reward_scale * self.reward(h)[..., 0] if self.reward else None,
        )

    def forward(self, z: Tensor, action: Tensor) -> Prediction:
        """The prediction after each step of whole episodes [T, B, ...]."""
        outputs, _ = self.unroll(z, action, self.initial_state(z.shape[1]))
        return self.predict(outputs)

    def losses(self, z: Tensor, batch: Episodes, mean_steps: float) -> dict[str, Tensor]:
        """M's whole loss under "memory", and its parts: "latent" (NLL of the next z), "done" and "reward".

        z is [T + 1, B, Z], and the batch's episodes are padded to the longest. `batch.action` [T, B, A] was taken on
        seeing z[t], and earned `batch.reward` [T, B]. `batch.terminated` [T, B] is 1 where it ended the game, which
        a time limit does not. `batch.valid` [T, B] is 0 on padding.
        Each loss is summed over the valid steps, and divided by `mean_steps`: their number in an average minibatch.
        """
        args = self.args
        prediction = self(z[:-1], batch.action)

        has_next_z = batch.valid * (1 - batch.terminated)  # [T, B] nothing follows a terminal step
        nll = prediction.nll(z[1:]).mean(-1)  # [T, B] per dimension of z
        parts = {"latent": (nll * has_next_z).sum() / mean_steps}
        loss = parts["latent"]

        if prediction.done is not None:
            weight = batch.valid * (1 + (args.done_weight - 1) * batch.terminated)
            error = functional.binary_cross_entropy_with_logits(prediction.done, batch.terminated, reduction="none")
            parts["done"] = (error * weight).sum() / mean_steps
            loss = loss + args.done_coef * parts["done"]
        if prediction.reward is not None:
            error = ((prediction.reward - batch.reward / args.action_repeat) / self.reward_scale).square()
            parts["reward"] = (error * batch.valid).sum() / mean_steps
            loss = loss + args.reward_coef * parts["reward"]
        return {"memory": loss, **parts}


# ------------------------------------------------------------------------------------------------- C: the controller


class Controller(nn.Module):
    """a = tanh(W [z, h] + b) (equation 1). Each episode of a batch brings its own W and b, as one flat vector."""

    weights: Tensor  # [N] the best that evolution has found

    def __init__(self, args: Args, game: GameSpec) -> None:
        super().__init__()
        self.args = args
        self.game = game
        self.pca = extras.Pca(args) if args.components else nn.Identity()
        num_inputs = args.components or args.input_size  # all of [z, h], unless our PCA reduces it
        if args.controller == "z-hidden":
            self.layers = [(num_inputs, 40), (40, game.action_size)]
        else:
            self.layers = [(num_inputs, game.action_size)]
        num_weights = sum((fan_in + 1) * fan_out for fan_in, fan_out in self.layers)
        self.register_buffer("weights", torch.zeros(num_weights))

    def inputs(self, z: Tensor, state: LstmState) -> Tensor:
        if self.args.controller == "zh":
            return torch.cat([z, state.h], -1)
        if self.args.controller == "zc":
            return torch.cat([z, state.c], -1)
        if self.args.controller == "zch":
            return torch.cat([z, state.c, state.h], -1)
        return z.contiguous()

    def forward(self, weights: Tensor, z: Tensor, state: LstmState) -> Tensor:  # weights [B, N] -> actions [B, A]
        x = self.pca(self.inputs(z, state))
        for fan_in, fan_out in self.layers:
            # The vector holds this layer's bias, then its matrix row by row, then the layers after it.
            bias, matrix, weights = weights.tensor_split([fan_out, (fan_in + 1) * fan_out], dim=1)
            matrix = matrix.unflatten(1, (fan_in, fan_out))
            x = torch.tanh(bias + (matrix * x[:, :, None]).sum(1))
        return self.game.to_action(x)  # to the game's bounds, or for discrete actions a one-hot argmax


class Agent(nn.Module):
    """V, M and C. `mark_finished` gives each a digest (a hash of its weights), so that runs' parts are never mixed."""

    def __init__(self, args: Args, game: GameSpec) -> None:
        super().__init__()
        self.args = args
        self.game = game
        self.vision = extras.make_vision(VISION_KINDS[args.vision], args, game.parts)  # one V for each observed image
        self.memory = MdnRnn(args, game.action_size)
        self.controller = Controller(args, game)
        self.register_buffer("digests", torch.zeros(3, 32, dtype=torch.uint8))
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.eval()

    def posterior(self, frames: np.ndarray) -> Tensor:  # uint8 [B, 64, 64, 3] -> mu and logvar [2, B, Z]
        """V may be on a GPU, while the rest of a rollout is on the CPU."""
        images = to_images(frames, device_of(self.vision))
        return torch.stack(self.vision.encode(images)).cpu()

    def latent(self, frames: np.ndarray, rngs: Sequence[np.random.Generator], sample: bool) -> Tensor:  # [B, Z]
        """The mean of V's posterior, or a sample from it by each episode's own generator."""
        mu, logvar = self.posterior(frames)
        if not sample:
            return mu
        noise = np.stack([rng.standard_normal(mu.shape[1], np.float32) for rng in rngs])
        return mu + (logvar / 2).exp() * torch.from_numpy(noise)


# ----------------------------------------------------------------------------------------------- rollouts and dreams


class Transition(NamedTuple):
    """One step of those B episodes of a batch that are still running."""

    live: np.ndarray  # [B] their indices in the batch
    z: Tensor  # [B, Z]
    state: LstmState  # what C saw beside z
    action: np.ndarray  # [B, A]
    reward: np.ndarray  # [B]
    terminated: np.ndarray  # [B]
    next_frames: np.ndarray  # [B, 64, 64, 3]


def rollout(
    agent: Agent,
    weights: Tensor,  # [B, N] each episode's controller
    games: Sequence[Game],
    frames: np.ndarray,  # [B, 64, 64, 3] the first ones
    seeds: np.ndarray,  # [B] for sampling z
    explore: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None,  # (live, C's actions) -> those to take
) -> Iterator[Transition]:
    """Play in the real game (the pseudocode of section 2.4). An episode leaves the batch when it ends."""
    live = np.arange(len(games))
    state = agent.memory.initial_state(len(games))
    rngs = [make_rng(seed, "latent") for seed in seeds]
    while len(live):
        # V sees, and C acts.
        z = agent.latent(frames, [rngs[index] for index in live], agent.args.sample_latent)
        action = agent.controller(weights[live], z, state).numpy()
        if explore:
            action = explore(live, action)
        require(
            np.isfinite(action).all(),
            "the agent's action is not finite: train it with a lower --vision-learning-rate or --memory-learning-rate",
        )

        # The games step.
        outcomes = [games[index].step(action[row]) for row, index in enumerate(live.tolist())]
        frames, reward, terminated, truncated = map(np.array, zip(*outcomes, strict=True))
        yield Transition(
            live=live,
            z=z,
            state=state,
            action=action,
            reward=reward,
            terminated=terminated,
            next_frames=frames,
        )

        # M reads z[t] and a[t], as it does in training.
        state = agent.memory.step(z, torch.from_numpy(action), state)
        running = ~(terminated | truncated)
        live = live[running]
        frames = frames[running]
        state = state.select(running)


class DreamTransition(NamedTuple):
    """One step of those B dreams of a batch that are still running."""

    live: Tensor  # [B] their indices in the batch
    z: Tensor  # [B, Z]
    reward: Tensor  # [B]
    duration: Tensor  # [B] in frames of the game, times the probability of being alive


def dream(agent: Agent, weights: Tensor, seeds: np.ndarray, max_steps: int) -> Iterator[DreamTransition]:
    """Play inside M (section 4), which samples the next z in place of the game and V."""
    args = agent.args
    memory: Any = extras.WithDreamDropout(agent.memory) if args.dream_dropout else agent.memory
    noise = DreamNoise(seeds, args.latent_size)  # a dream's random numbers depend on its seed alone
    live = torch.arange(len(seeds))
    alive = torch.ones(len(seeds))  # a probability, which only --dream-end expected puts between 0 and 1

    mu, logvar, state = memory.dream_start(seeds)
    normal = noise.draw(live).normal  # [B, Z]
    z = mu + (logvar / 2).exp() * normal if args.sample_latent else mu

    for elapsed in range(0, max_steps, args.action_repeat):
        # C acts, and M predicts what follows.
        action = agent.controller(weights, z, state)
        state = memory.step(z, action, state)
        prediction = memory.predict(state.h)
        duration = alive * min(args.action_repeat, max_steps - elapsed)
        # Without a reward head, each frame survived pays 1, as in Doom.
        reward = duration if prediction.reward is None else duration * prediction.reward
        yield DreamTransition(live=live, z=z, reward=reward, duration=duration)

        # M's sample is the next observation.
        drawn = noise.draw(live)
        z = prediction.sample(args.temperature, drawn.uniform, drawn.normal)
        if prediction.done is None:
            continue

        # A dream leaves the batch when it has ended, or under --dream-end expected when it nearly surely has.
        alive = alive * survival(args, prediction.done, drawn.done_uniform)
        running = (alive > 0.02).nonzero()[:, 0]
        if len(running) == 0:
            return
        if len(running) < len(live):
            live = live[running]
            alive = alive[running]
            weights = weights[running]
            z = z[running]
            state = state.select(running)


def survival(args: Args, done_logit: Tensor, uniform: Tensor) -> Tensor:  # [B]
    """The probability that a dream goes on after this step, by the rule of --dream-end."""
    if args.dream_end == "threshold":
        # The paper's rule: end if the raw output exceeds 50%, which is a true probability of 1 / (1 + --done-weight).
        return (done_logit <= 0).float()
    done_probability = (done_logit - math.log(args.done_weight)).sigmoid()  # the loss's weight multiplied the odds
    if args.dream_end == "sample":
        return (done_probability <= uniform).float()
    return 1 - done_probability


# ------------------------------------------------------------------------------------------------ what the ranks run
# `ranks.broadcast(agent)` gives every MPI rank a copy of the agent. `ranks.map(function, episodes, task_size,
# candidates)` cuts the episodes' seeds or numbers into tasks of B, and scatters those over the ranks. For each task
# a rank calls `function` with its agent, the B episodes and their candidates' weights [B, N], without gradients.
# Rank 0 gathers the results, in the shape of `episodes`.


def record_episodes(agent: Agent, numbers: np.ndarray, weights: Tensor, policy: str, folder: str) -> Tensors:
    """Play the data set's episodes with these numbers, and write a file for each."""
    args = agent.args
    seeds = np.concatenate([episode_seeds(args.seed, "collect", 1, number) for number in numbers])
    rngs = [make_rng(args.seed, "collector", number) for number in numbers]
    if policy == "network":  # in place of `weights`, a random heavy-tailed C for each episode, on the untrained V and M
        random_weights = [rng.uniform(0, 0.01) * rng.standard_cauchy(weights.shape[1]) for rng in rngs]
        weights = torch.from_numpy(np.stack(random_weights)).float()

    games, frames = start_episodes(args, seeds, **extras.collect_options(args))  # the step limit, and --random-start
    explore = extras.collectors(args, policy, games, rngs)  # sticky and scripted play replace C's actions
    transitions = rollout(agent, weights, games, frames, seeds, explore)
    returns = EpisodeFiles(folder, args).write_rollout(numbers, frames, transitions)
    return {"return": returns, "length": np.array([game.steps for game in games], float)}


def encode_episodes(agent: Agent, numbers: np.ndarray, folder: str) -> Tensors:
    """Write a second file for each episode, with V's posteriors in place of the frames."""
    files = EpisodeFiles(folder, agent.args)
    lengths = []
    for number in numbers:
        episode = dict(files.read_frames(number))
        frames = episode.pop("frames")
        posteriors = torch.cat([agent.posterior(chunk) for chunk in chunks(frames, 64)], 1)  # [2, T + 1, Z]
        episode["mu"], episode["logvar"] = posteriors.half().numpy()
        files.write_latents(number, digest_of(agent, "vision"), episode)
        lengths.append(len(frames))
    return {"length": np.array(lengths)}


def episode_returns(agent: Agent, seeds: np.ndarray, weights: Tensor, epsilon: float = 0, **options: Any) -> Tensors:
    """Score controllers in the real game."""
    games, frames = start_episodes(agent.args, seeds, **options)
    explore = extras.epsilon_greedy(epsilon, games, seeds) if epsilon else None
    returns = np.zeros(len(seeds))
    for transition in rollout(agent, weights, games, frames, seeds, explore):
        returns[transition.live] += transition.reward
    return {"return": returns, "length": np.array([game.steps for game in games], float)}


def dream_returns(agent: Agent, seeds: np.ndarray, weights: Tensor, max_steps: int) -> Tensors:
    """Score controllers in M's dream."""
    returns = torch.zeros(len(seeds))
    lengths = torch.zeros(len(seeds))
    for transition in dream(agent, weights, seeds, max_steps):
        returns.index_add_(0, transition.live, transition.reward)
        lengths.index_add_(0, transition.live, transition.duration)
    return {"return": returns.double().numpy(), "length": lengths.double().numpy()}


# ---------------------------------------------------------------------------------------------- evolution strategies


def centred_ranks(fitness: np.ndarray) -> np.ndarray:
    """Fitness shaping: from -1/2 for the worst to 1/2 for the best. Ties share their mean rank."""
    ordered = np.sort(fitness)
    first = ordered.searchsorted(fitness, "left")
    last = ordered.searchsorted(fitness, "right") - 1
    return (first + last) / 2 / (len(fitness) - 1) - 0.5


class Strategy(Resumable, ABC):
    """Maximises by `tell(candidates, fitness)` after `candidates = ask()`. Each attribute is saved."""

    def __init__(self, args: Args, size: int) -> None:
        self.args = args
        self.generation = np.array(0)
        self.mean = np.zeros(size)  # [N] of the search distribution: the controller that is evaluated and saved
        self.sigma = np.array(args.sigma)

    def ask(self) -> np.ndarray:  # [P, N]
        return self.sample(make_rng(self.args.seed, "candidates", int(self.generation)))

    def tell(self, candidates: np.ndarray, fitness: np.ndarray) -> None:
        weight_decay = self.args.weight_decay
        if weight_decay is None:
            weight_decay = 0.01 if self.args.optimizer == "cma" else 0.005
        penalty = weight_decay * (candidates**2).mean(1)  # [P]
        fitness = np.where(np.isfinite(fitness), fitness, -np.inf)
        self.update(candidates, fitness, penalty)
        self.generation = self.generation + 1

    @abstractmethod
    def sample(self, rng: np.random.Generator) -> np.ndarray:
        """Sample the candidates [P, N] from the search distribution."""

    @abstractmethod
    def update(self, candidates: np.ndarray, fitness: np.ndarray, penalty: np.ndarray) -> None:
        """Move the search distribution."""

    def start_at(self, mean: np.ndarray) -> None:
        """Centre a search that has yet to begin on a trained controller."""
        self.mean = mean

    def fall_back(self, best: np.ndarray) -> None:
        """Return to the best controller so far. `Cma` and `Genetic` never do."""

    def forget_fitness(self) -> None:
        """Drop any stored fitness, because M has changed. Only `Genetic` stores some."""

    def decay_sigma(self) -> None:
        decayed = self.sigma * self.args.sigma_decay
        self.sigma = np.where(self.sigma > self.args.sigma_limit, decayed, self.sigma)


class Cma(Strategy):
    """The paper's optimiser: CMA-ES (Hansen, arXiv:1604.00772), by pycma, which minimises a cost.

    pycma's state is not arrays, so a checkpoint holds the costs so far, and loading replays them.
    """

    costs: np.ndarray  # [generations, P]
    search: Any  # pycma's object
    cumulative = True  # the paper's rule for the step size. Without it pycma takes another, from 300 weights on
    not_saved = ("search", "rng")

    def __init__(self, args: Args, size: int) -> None:
        super().__init__(args, size)
        self.restart()

    def restart(self) -> None:
        """Begin a new search at the present mean and sigma."""
        self.first_mean = self.mean
        self.first_sigma = self.sigma
        self.costs = np.zeros((0, self.args.population))
        self.build_search()

    def build_search(self) -> None:
        cma = import_optional("cma", "--optimizer cma")
        options = {
            "popsize": self.args.population,
            "AdaptSigma": cma.sigma_adaptation.CMAAdaptSigmaCSA if self.cumulative else True,
            "randn": lambda *shape: self.rng.standard_normal(shape),
            "seed": np.nan,  # leaves numpy's global generator alone
            "verbose": -9,
        }
        self.search = cma.CMAEvolutionStrategy(self.first_mean, float(self.first_sigma), options)

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        self.rng = rng  # from which pycma's `randn` draws
        return np.array(self.search.ask())

    def update(self, candidates: np.ndarray, fitness: np.ndarray, penalty: np.ndarray) -> None:
        cost = penalty - fitness
        finite = np.isfinite(fitness)
        worse_than_all = 2 * np.abs(cost[finite]).max(initial=0) + 1
        cost = np.where(finite, cost, worse_than_all)
        self.search.tell(list(candidates), cost.tolist())
        self.mean = np.array(self.search.mean)
        self.sigma = np.array(self.search.sigma)
        self.costs = np.vstack([self.costs, cost])

    def start_at(self, mean: np.ndarray) -> None:
        self.mean = mean
        self.restart()

    def restore(self, saved: Tensors) -> None:
        super().restore(saved)
        self.build_search()
        first_generation = int(self.generation) - len(self.costs)
        for generation, cost in enumerate(self.costs, first_generation):
            candidates = self.sample(make_rng(self.args.seed, "candidates", generation))
            self.search.tell(list(candidates), cost.tolist())
        if not np.allclose(self.search.mean, self.mean):  # other rounding gave other candidates for the same costs
            not_exact("this machine or pycma rounds differently. CMA keeps its mean and sigma only")
            self.restart()


class OpenEs(Strategy):
    """Adam on the gradient of the expected rank (Salimans et al. 2017, arXiv:1703.03864)."""

    def __init__(self, args: Args, size: int) -> None:
        super().__init__(args, size)
        self.adam_m = np.zeros(size)
        self.adam_v = np.zeros(size)

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        noise = rng.standard_normal((self.args.population, len(self.mean)))
        if self.args.mirrors_noise:
            half = len(noise) // 2
            noise[half:] = -noise[:half]
        return self.mean + self.sigma * noise

    def update(self, candidates: np.ndarray, fitness: np.ndarray, penalty: np.ndarray) -> None:
        utility = centred_ranks(fitness) - penalty  # [P]
        advantage = (utility - utility.mean()) / (utility.std() or 1)
        noise = (candidates - self.mean) / self.sigma  # [P, N]
        gradient = advantage @ noise / (len(noise) * self.sigma)  # [N]
        self.ascend(gradient)
        self.decay_sigma()

    def fall_back(self, best: np.ndarray) -> None:
        self.mean = best

    def ascend(self, gradient: np.ndarray) -> None:
        """One step of Adam, uphill."""
        self.adam_m = 0.99 * self.adam_m + 0.01 * gradient
        self.adam_v = 0.999 * self.adam_v + 0.001 * gradient**2
        steps = int(self.generation) + 1
        rate = self.args.learning_rate * math.sqrt(1 - 0.999**steps) / (1 - 0.99**steps)
        self.mean = self.mean + rate * self.adam_m / (np.sqrt(self.adam_v) + 1e-8)


class Pepg(OpenEs):
    """Also learns a sigma for each weight (Sehnke et al. 2010). As `ses`, it jumps to the mean of the best tenth."""

    def __init__(self, args: Args, size: int) -> None:
        super().__init__(args, size)
        self.sigma = np.full(size, args.sigma)

    def update(self, candidates: np.ndarray, fitness: np.ndarray, penalty: np.ndarray) -> None:
        population = len(candidates)
        utility = centred_ranks(fitness) - penalty  # [P]
        plus, minus = np.split(utility, 2)  # of mean + epsilon, and of mean - epsilon
        epsilon = candidates[: population // 2] - self.mean  # [P / 2, N]

        if self.args.optimizer == "ses":
            elites = np.argsort(-utility, kind="stable")[: population // 10]
            self.mean = candidates[elites].mean(0)
        else:
            self.ascend((plus - minus) @ epsilon)

        pair_advantage = (plus + minus) / 2 - utility.mean()  # [P / 2]
        sigma_score = (epsilon**2 - self.sigma**2) / self.sigma  # [P / 2, N]
        sigma_learning_rate = 0.2
        max_change = 0.2 * self.sigma  # per generation
        change = sigma_learning_rate / population * pair_advantage @ sigma_score  # [N]
        self.sigma = self.sigma + change.clip(-max_change, max_change)
        self.decay_sigma()


class Genetic(Strategy):
    """Children of the best tenth, by uniform crossover and Gaussian mutation."""

    def __init__(self, args: Args, size: int) -> None:
        super().__init__(args, size)
        self.elites = np.zeros((args.population // 10, size))
        self.elite_fitness = np.zeros(args.population // 10)

    def start_at(self, mean: np.ndarray) -> None:
        self.mean = mean
        self.elites[:] = mean

    def forget_fitness(self) -> None:
        self.elite_fitness = np.full(len(self.elites), -np.inf)  # they breed once more, and their children replace them

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        parents = rng.integers(len(self.elites), size=(2, self.args.population))
        mother, father = self.elites[parents]  # [P, N] each
        children = np.where(rng.random(mother.shape) < 0.5, mother, father)
        return children + self.sigma * rng.standard_normal(children.shape)

    def update(self, candidates: np.ndarray, fitness: np.ndarray, penalty: np.ndarray) -> None:
        fitness = fitness - penalty
        if self.generation > 0:  # the first elites have never been scored
            candidates = np.vstack([candidates, self.elites])
            fitness = np.concatenate([fitness, self.elite_fitness])
        best = np.argsort(-fitness, kind="stable")[: len(self.elites)]
        self.elites = candidates[best]
        self.elite_fitness = fitness[best]
        self.mean = self.elites[0]
        self.decay_sigma()


STRATEGIES: dict[str, type[Strategy]] = {"cma": Cma, "ga": Genetic, "pepg": Pepg, "ses": Pepg, "oes": OpenEs}


# ------------------------------------------------------------------------------------------------------- train state


class TrainState(Resumable):
    """Each attribute is saved. Random numbers follow from the seed and from counters, so no generator is kept."""

    not_saved = ("best_agent",)

    def __init__(self, args: Args, agent: Agent) -> None:
        self.agent = agent
        # The rates are set by `set_learning_rate`. V's weights come as a group, which is empty under --vision none.
        self.vision_optimizer = torch.optim.Adam([{"params": agent.vision.parameters()}], fused=True)
        self.memory_optimizer = torch.optim.Adam(agent.memory.parameters(), fused=True)
        es = STRATEGIES[args.optimizer](args, len(agent.controller.weights))
        self.es: Any = extras.Averaged(es) if args.average_decay else es
        self.step_cap = args.step_limit  # frames of a training episode, which --cap-time lowers
        self.best_agent: Agent | None = None  # V, M and C as they were at the best evaluation, on the CPU
        self.best_score = -math.inf
        if args.load_model:
            self.es.start_at(agent.controller.weights.double().cpu().numpy())

    def save(self) -> dict[str, np.ndarray]:
        return super().save() | snapshot(params=self.best_agent or self.agent)  # which `eval` reads

    def restore(self, saved: Tensors) -> None:
        super().restore(saved)
        if self.best_score > -math.inf:
            self.best_agent = copy.deepcopy(self.agent).cpu()
            restore(saved, params=self.best_agent)


# ---------------------------------------------------------------------------------------------------- the five steps
# Each step is a stage of the run, and is cut into iterations. An iteration ends with `run.record`, which logs a row and
# may save a checkpoint. `run.stage` skips those that a resumed run has finished, and seeds torch for each of the rest.
# The five steps make a round, and a run has one round unless --round-generations is set. Its `plan` lists iterations:
#     plan.collect, plan.encode    a range of episode numbers for each iteration
#     plan.vision                  the iterations' numbers; empty after the first round, since V is then frozen
#     plan.memory                  a range of update numbers for each iteration, from 0 in each round
#     plan.evolve                  the generations' numbers


def collect(args: Args, ranks: RankPool, es: Strategy, numbers: Sequence[int], folder: str) -> Tensors:
    """--collect-policy plays the first round's episodes, and the search's mean those of later rounds."""
    is_first_round = numbers[0] < args.collect_episodes  # episodes are numbered through the whole run
    policy = args.collect_policy if is_first_round else "controller"  # which plays the given weights
    task_size = args.collect_per_task or args.episodes_per_task
    return ranks.map(record_episodes, numbers, task_size, candidates=es.mean[None], policy=policy, folder=folder)


def collect_rollouts(run: StagedRun, ranks: RankPool, state: TrainState, dataset: Dataset, plan: Schedule) -> None:
    """Step 1: play episodes for V and M to learn from. An iteration plays one group of them."""
    ranks.broadcast(state.agent)
    for numbers in run.stage("collect", plan.collect):
        results = collect(state.agent.args, ranks, state.es, numbers, dataset.folder)
        metrics = describe("collect/return", results["return"])
        run.record(state.save(), metrics, work=int(results["length"].sum()))


def set_learning_rate(args: Args, optimizer: torch.optim.Adam, rate: float, progress: float) -> None:
    if args.anneal:
        rate *= 1 - 0.9 * progress
    optimizer.param_groups[0]["lr"] = rate


def train_vae(run: StagedRun, state: TrainState, dataset: Dataset, plan: Schedule) -> None:
    """Step 2: fit V to the frames. They do not all fit in RAM, so an iteration passes over one group of episodes."""
    args = state.agent.args
    vae = state.agent.vision
    optimizer = state.vision_optimizer

    for iteration in run.stage("vision", plan.vision):
        frames = dataset.training_frames(iteration)  # uint8 [frames, 64, 64, 3]
        if iteration == 0:
            extras.calibrate(vae, frames)  # does nothing to `Vae` and `VaeGan`
        num_minibatches = max(len(frames) // args.vision_batch, 1)
        minibatches = np.array_split(torch.randperm(len(frames)).numpy(), num_minibatches)
        set_learning_rate(args, optimizer, args.vision_learning_rate, iteration / len(plan.vision))

        history = []
        vae.train()
        for indices in ticking(minibatches):  # `ticking` moves the progress bar
            losses = vae.losses(to_images(frames[indices], device_of(vae)))
            optimizer.zero_grad()
            vae.backward(losses)
            optimizer.step()
            history.append({name: loss.detach() for name, loss in losses.items()})
        vae.eval()

        is_last = iteration == plan.vision[-1]
        if is_last:
            mark_finished(state.agent, "vision")
            optimizer.state.clear()  # V trains no more, so checkpoints can do without Adam's moments
        metrics = vision_metrics(run, vae, dataset, history, iteration, is_last)
        run.record(state.save(), metrics, work=len(frames))


def encode_rollouts(run: StagedRun, ranks: RankPool, state: TrainState, dataset: Dataset, plan: Schedule) -> None:
    """Step 3: encode the collected frames with the finished V. An iteration encodes one group of episodes."""
    ranks.broadcast(state.agent)
    for numbers in run.stage("encode", plan.encode):
        dataset.ensure_frames(numbers)
        results = ranks.map(encode_episodes, numbers, task_size=1, folder=dataset.folder)
        num_frames = int(results["length"].sum())
        run.record(state.save(), {"encode/frames": num_frames}, work=num_frames)


def train_mdn_rnn(run: StagedRun, state: TrainState, dataset: Dataset, plan: Schedule) -> None:
    """Step 4: fit M to the encoded episodes, by teacher forcing. An iteration makes one group of updates."""
    args = state.agent.args
    memory = state.agent.memory
    optimizer = state.memory_optimizer

    for updates in run.stage("memory", plan.memory):
        is_first = plan.round == 0 and updates.start == 0
        if is_first and args.normalize_rewards:
            extras.fit_reward_scale(memory, dataset)
        num_updates = plan.memory[-1].stop  # of this round
        minibatches = dataset.minibatches(plan.round, updates)  # of whole episodes, drawn at random

        history = []
        total_steps = 0.0
        memory.train()
        for update in ticking(updates):
            batch, mean_steps = next(minibatches)
            # By default z is sampled anew for each batch, so that M cannot overfit one sample.
            z = reparameterise(batch.mu, batch.logvar) if args.sample_latent else batch.mu
            rate = args.memory_learning_rate * (0.01 + 0.99 * args.memory_decay**update)  # constant by default
            set_learning_rate(args, optimizer, rate, update / num_updates)
            losses = memory.losses(z, batch, mean_steps)
            optimizer.zero_grad()
            losses["memory"].backward()
            nn.utils.clip_grad_value_(memory.parameters(), 1.0)
            optimizer.step()
            history.append({name: loss.detach() for name, loss in losses.items()})
            total_steps += mean_steps
        memory.eval()

        is_last = updates.stop == num_updates
        if is_last:
            memory.starts.choose(memory, dataset, plan.round)  # store the frames from which dreams begin
            mark_finished(state.agent, "memory")
        metrics = memory_metrics(memory, dataset, history, updates, is_last)
        run.record(state.save(), metrics, work=int(total_steps))


def evolve_controller(run: StagedRun, ranks: RankPool, state: TrainState, dataset: Dataset, plan: Schedule) -> None:
    """Step 5: search C's weights. An iteration is one generation."""
    args = state.agent.args
    es = state.es
    ranks.broadcast(state.agent)  # V and M are now fixed, so generations send only weights and seeds

    for generation in run.stage("evolve", plan.evolve):
        if generation == 0 and args.components:
            extras.fit_pca(state.agent, dataset, ranks)
        if generation == plan.evolve.start:
            es.forget_fitness()  # it was measured with the last round's M

        candidates = es.ask()  # [P, N]
        seeds = generation_seeds(args, generation)  # [P, E]
        results = score_candidates(args, ranks, candidates, seeds, state.step_cap)
        returns = results["return"]  # [P, E]
        fitness = returns.mean(1) if args.fitness == "mean" else returns.min(1)  # [P]
        require(np.isfinite(fitness).any(), "no fitness is finite: lower --memory-learning-rate in a new run")
        es.tell(candidates, fitness)

        lengths = np.nan_to_num(results["length"])  # [P, E]
        if args.cap_time:
            state.step_cap = min(max(2 * int(lengths.mean()), 1), args.step_limit)
        metrics = generation_metrics(generation, es.sigma, returns, lengths, fitness)
        is_first_or_last = generation in (0, args.generations - 1)
        if is_first_or_last or (generation + 1) % args.eval_every == 0:
            metrics |= validate_controller(args, ranks, state)
        run.record(state.save(), metrics, work=int(lengths.sum()))


def generation_seeds(args: Args, generation: int) -> np.ndarray:  # [P, E]
    """The episodes that each candidate plays. Sharing them (common random numbers) makes the ranking less noisy."""
    distinct = {"own": args.population, "paired": args.population // 2, "shared": 1}[args.episode_seeds]
    seeds = episode_seeds(args.seed, "evolve", distinct * args.episodes_per_candidate, generation)
    return np.tile(seeds.reshape(distinct, -1), (args.population // distinct, 1))


def score_candidates(args: Args, ranks: RankPool, candidates: np.ndarray, seeds: np.ndarray, max_steps: int) -> Tensors:
    """Candidate i plays the episodes `seeds[i]`. The ranks share them out, and give "return" and "length" [P, E]."""
    if args.train_in == "dream":
        max_steps = min(max_steps, args.dream_steps or args.dream_limit)
        return ranks.map(dream_returns, seeds, args.dreams_per_task, candidates=candidates, max_steps=max_steps)
    options = {"max_steps": max_steps, **extras.search_options(args)}  # our --patience and --epsilon, 0 by default
    return ranks.map(episode_returns, seeds, args.episodes_per_task, candidates=candidates, **options)


def validate_controller(args: Args, ranks: RankPool, state: TrainState) -> dict[str, float]:
    """Score the search's mean. A dream score far above the game's means that C exploits M's errors."""
    mean = state.es.mean[None]  # [1, N]
    seeds = episode_seeds(args.seed, "validate", args.eval_episodes)
    results = ranks.map(episode_returns, seeds, args.episodes_per_task, candidates=mean, max_steps=args.step_limit)
    metrics = describe("eval/game_return", results["return"])
    score = metrics.get("eval/game_return", -math.inf)

    if args.train_in == "dream":
        seeds = episode_seeds(args.seed, "validate", args.eval_dreams)
        results = ranks.map(dream_returns, seeds, args.dreams_per_task, candidates=mean, max_steps=args.dream_limit)
        metrics |= describe("eval/dream_return", results["return"])
        if not args.select_in_game:
            score = metrics.get("eval/dream_return", -math.inf)

    keep_best(args, state, score)
    return metrics | {"eval/best_return": state.best_score}


def keep_best(args: Args, state: TrainState, score: float) -> None:
    """The search's mean becomes C's weights if its score is the best so far. Otherwise apply --fall-back."""
    agent = state.agent
    best = state.best_agent
    score_to_beat = state.best_score
    # Only with --round-generations: a score in the dream of an earlier M does not count.
    scored_in_dream = args.train_in == "dream" and not args.select_in_game
    if scored_in_dream and best and digest_of(best, "memory") != digest_of(agent, "memory"):
        score_to_beat = -math.inf

    if score > score_to_beat:
        agent.controller.weights.copy_(torch.from_numpy(state.es.mean))
        mark_finished(agent, "controller")
        state.best_agent = copy.deepcopy(agent).cpu()
        state.best_score = score
    elif args.fall_back and best:
        state.es.fall_back(best.controller.weights.double().numpy())


# ---------------------------------------------------------------------------------------------------------- training


def make_agent(args: Args) -> Agent:
    torch.manual_seed(args.seed)
    agent = Agent(args, args.game)
    load_pretrained_parts(agent)  # --load-vision, --load-memory and --load-model; their stages are then skipped
    return agent.to(pick_device(args.device))


def train(args: Args, on_iteration: OnIteration | None = None) -> dict[str, Any]:
    """Train, or resume, and return the run's summary. Under your own mpiexec it returns on rank 0 only."""
    args = fit_to_game(cli.with_saved_flags(args))  # a game that shows vectors, not frames, gets --vision none
    if must_launch_ranks(workers_for(args.game, args.num_workers), on_iteration):
        require_disk_space(args)  # without waiting for the ranks to start
        return launch_ranks(train, args, args.num_workers)  # mpiexec calls `train` again, on every rank

    # Only rank 0 enters this block. The others wait in `open_ranks` for its `broadcast` and `map`.
    with open_ranks(Agent, Args) as ranks:
        check_training(args, Agent, ranks.size)
        state = TrainState(args, make_agent(args))
        with open_staged_run(args, ranks.size, on_iteration) as run:
            if run.saved:
                state.restore(run.saved)
            # The episodes lie on disk. If a file is missing, the data set makes it again with these two functions.
            dataset = Dataset(run, ranks, state.agent, partial(collect, args, ranks, state.es), encode_episodes)

            # One round, or with --round-generations several (section 5), in which C collects more and M trains on.
            for plan in run.rounds(state.save()):
                collect_rollouts(run, ranks, state, dataset, plan)
                train_vae(run, state, dataset, plan)
                encode_rollouts(run, ranks, state, dataset, plan)
                train_mdn_rnn(run, state, dataset, plan)
                evolve_controller(run, ranks, state, dataset, plan)
            # Score the best agent on --test-episodes unseen episodes of the real game.
            extras.final_test(run, ranks, state.best_agent, episode_returns, rollout, dream)
    return run.summary


def evaluate(args: EvalArgs) -> dict[str, Any]:
    """Score a policy on unseen episodes of the real game."""
    agent: Agent = agent_to_evaluate(args, Agent, Args)
    if must_launch_ranks(workers_for(agent.args.game, args.num_workers)):
        return launch_ranks(evaluate, args, args.num_workers)
    edits = check_code(args.checkpoint, Args, args.other_script)  # code changed since the training

    seeds = episode_seeds(args.seed, "test", args.episodes)
    reference = not args.fast_frames  # the game's own renderer, where training has a faster one
    with open_ranks(Agent, Args) as ranks, evaluating(args, agent, ranks):  # which checks the flags, and shows a bar
        ranks.broadcast(agent)
        if args.policy == "trained":
            weights = agent.controller.weights.numpy()[None]  # [1, N]
            options = {"max_steps": agent.args.step_limit, "reference": reference}
            results = ranks.map(episode_returns, seeds, agent.args.episodes_per_task, candidates=weights, **options)
        else:
            results = extras.score_baseline(ranks, agent, args.policy, seeds)
        scores = report(args, agent, results)
        if args.video:
            extras.record_video(args.video, agent, seeds[0], rollout, dream, args.policy, reference)
    return scores | edits


def main() -> None:
    cli.run_command(Args, train, EvalArgs, evaluate)


if __name__ == "__main__":
    main()
