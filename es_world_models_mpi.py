"""World Models (Ha & Schmidhuber 2018, arXiv:1803.10122), with a controller evolved on MPI ranks.

    python es_world_models_mpi.py --preset cpu                  learn to drive from pixels, on a laptop
    python es_world_models_mpi.py --preset cpu --env-id doom    learn to dodge fireballs, inside a dream
    python es_world_models_mpi.py eval --video drive.gif        score and watch the bundled policy

Vision (V) compresses a frame into a latent z. Memory (M) predicts the next z, and so can dream the game. A tiny
controller (C) acts on z and M's state, and an evolution strategy searches its weights. A run goes through the stages
collect, vision, encode, memory, evolve and test. docs/world_models.md lists the differences from the original.

Shapes: B frames or episodes of a batch, T steps, Z latent size, H width of M, K mixture components, A action size,
P population, N weights of a controller.
"""

import copy
import hashlib
import itertools
import json
import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
from tqdm import tqdm

from common import machine
from common.checkpoint import Tensors, load_checkpoint, named
from common.cli import check_command_line, require_extra, run_command
from common.env_presets import EnvArgs
from common.errors import UserError, import_optional, require
from common.files import check_output_path
from common.mpi_job import Ranks, Request, handed_over, run_job
from common.pictures import save_gif
from common.run import Run, starting_weights
from common.settings import Count, RunArgs, require_between, require_choices
from envs.pixels.episodes import EpisodeStore
from envs.pixels.games import ACTION_SIZE, FRAME_SHAPE, MAX_STEPS, Game, check_installed, make_game
from envs.pixels.players import SCRIPTED, make_collector, play_baseline, side_by_side
from envs.pixels.scores import Scores, summarise

PRESETS: dict[str, dict[str, Any]] = {
    "paper": {},
    "cpu": dict(
        action_repeat=4, collect_policy="scripted", collect_noise=0.5, episodes_per_iteration=100,
        vision="patch-vae", vision_width=16, vision_batch=32, vision_learning_rate=1.5e-3, anneal=True,
        memory_batch=16, memory_learning_rate=4e-3, mixtures=3, sample_latent=False, done_weight=1.0,
        episode_seeds="shared", weight_decay=0.0, fall_back=False,
    ),
    "smoke": dict(
        action_repeat=4, max_steps=48, collect_episodes=5, held_out_episodes=2, episodes_per_iteration=3,
        latent_size=4, vision_width=2, vision_epochs=1, vision_batch=16, vision_learning_rate=1e-3,
        memory_width=8, mixtures=2, memory_updates=4, memory_batch=2, done_coef=1.0, reward_coef=1.0,
        generations=3, population=4, episodes_per_candidate=1, eval_every=2, eval_episodes=2, eval_dreams=2,
        test_episodes=2, episodes_per_task=2, dreams_per_task=3, checkpoint_every=1,
    ),
}  # fmt: skip
_DOOM = dict(train_in="dream", controller="zch", collect_policy="sticky", done_coef=1.0, episodes_per_task=2)
ENV_PRESETS: dict[str, dict[str, dict[str, Any]]] = {
    "carracing": {
        "cpu": dict(
            collect_policy="sticky", collect_episodes=1000, collect_steps=400, random_start=True,
            latent_size=20, vision_epochs=3, kl_tolerance=1.2,
            memory_width=128, memory_updates=3000, reward_coef=2.0, components=64, patience=40,
            generations=140, population=48, episodes_per_candidate=3, episodes_per_task=36, sigma=0.04,
            eval_every=10, eval_episodes=72,
        ),
    },
    "doom": {
        "paper": dict(
            _DOOM, latent_size=64, memory_width=512, memory_updates=24_400, memory_decay=0.99999, temperature=1.15,
        ),
        "cpu": dict(
            _DOOM, collect_policy="scripted", collect_noise=0.3, collect_episodes=3000,
            round_generations=80, round_episodes=600, round_updates=2000,
            vision="split-vae", latent_size=27, vision_epochs=1, vision_learning_rate=3e-3,
            bright_weight=25.0, kl_tolerance=0.0,
            memory_width=128, memory_updates=6000, done_coef=3.0, buttons=True, sample_latent=True,
            dream_starts="anywhere", dream_steps=600, dream_end="expected", controller="zh", components=64,
            generations=240, population=32, episodes_per_candidate=48, episodes_per_task=4, dreams_per_task=768,
            eval_every=40, eval_episodes=48, eval_dreams=512,
        ),
        "smoke": dict(_DOOM, reward_coef=0.0, episodes_per_task=1),
    },
}  # fmt: skip

EnvId = Literal["carracing", "doom"]
Stage = Literal["all", "collect", "vision", "encode", "memory", "evolve", "test"]


@dataclass(frozen=True, kw_only=True)
class Args(EnvArgs):
    """Train a world model and evolve a controller for it. `eval` scores one."""

    method: ClassVar = "world_models"
    presets: ClassVar = PRESETS
    env_presets: ClassVar = ENV_PRESETS
    may_change: ClassVar = (*RunArgs.may_change, "generations", "test_episodes", "num_threads")
    per_launch: ClassVar = (*RunArgs.per_launch, "stage", "num_workers")

    env_id: EnvId = "carracing"
    """the game; each has its own presets"""
    stage: Stage = "all"
    """run only this stage; those before it must be finished in --run-dir"""
    action_repeat: int = 1
    """frames of the game for which an action is held"""
    max_steps: int | None = None
    """frames after which an episode is cut; by default the game's limit, 1000 or 2100"""

    collect_episodes: Count = 10_000
    """episodes that V and M learn from"""
    collect_steps: int | None = None
    """frames after which such an episode is cut; by default --max-steps"""
    collect_policy: Literal["network", "sticky", "scripted"] = "network"
    """who plays them: random controllers, held random actions (mixed with a car's script), or the script"""
    collect_noise: float = 0.0
    """share of the time for which sticky random actions take over while collecting"""
    random_start: bool = False
    """collect with the car starting on a random tile"""
    held_out_episodes: int = 50
    """of --collect-episodes, kept from training to measure V and M on"""
    episodes_per_iteration: int = 50
    """episodes that are collected, shuffled for V, or encoded at a time; this bounds the memory in use"""
    round_generations: int = 0
    """after every so many generations the controller collects more episodes, and M trains on; 0 never"""
    round_episodes: int = 100
    """episodes that such a round adds"""
    round_updates: int = 500
    """M's updates in such a round"""

    vision: Literal["vae", "vae-gan", "patch-vae", "split-vae"] = "vae"
    """the paper's VAE, one with a learned similarity, a cheaper one on patches, or one that keeps Doom's fire apart"""
    latent_size: int = 32
    """numbers in z"""
    vision_width: int = 32
    """channels of V's first layer; the other layers grow with it"""
    vision_epochs: int = 10
    """passes over the frames"""
    vision_batch: int = 100
    """frames per update"""
    vision_learning_rate: float = 1e-4
    """of Adam"""
    kl_tolerance: float = 0.5
    """nats per latent dimension that cost nothing"""
    bright_weight: float = 0.0
    """extra weight of pixels that are bright in red, as fireballs are, in a VAE's loss"""
    load_vision: Path | None = None
    """take V from this checkpoint or run folder instead of training it"""

    memory_width: int = 256
    """of the LSTM"""
    mixtures: int = 5
    """Gaussians for each dimension of the next z"""
    memory_updates: Count = 4000
    """0 leaves M untrained"""
    memory_batch: int = 100
    """whole episodes per update"""
    memory_learning_rate: float = 1e-3
    """of Adam"""
    memory_decay: float = 1.0
    """factor per update by which that rate approaches a hundredth of itself"""
    anneal: bool = False
    """also lower V's and M's rates linearly to a tenth over each stage"""
    done_coef: float = 0.0
    """weight of the loss for predicting the end of the game; 0 drops that head"""
    done_weight: float = 10.0
    """how many other steps a last step counts for in that loss"""
    reward_coef: float = 0.0
    """weight of the loss for predicting the reward; 0 drops that head, and a dream pays 1 per frame"""
    buttons: bool = False
    """tell Doom's M which button an action presses, not its exact value, which C could use to cheat in the dream"""
    dream_starts: Literal["first", "anywhere"] = "first"
    """dreams begin at first frames, or at any recorded moment, with M's state as it was there"""
    load_memory: Path | None = None
    """take M from this checkpoint or run folder, and V too unless --load-vision is given"""

    controller: Literal["z", "zh", "zc", "zch", "z-hidden"] = "zh"
    """what C reads: z, and the LSTM's output h or cell c; z-hidden puts a layer of 40 after z"""
    components: int = 0
    """C reads so many whitened principal components of those inputs; 0 reads them as they are"""
    sample_latent: bool = True
    """draw z from V's posterior; otherwise use its mean"""
    train_in: Literal["game", "dream"] = "game"
    """where candidates are scored"""
    temperature: float = 1.0
    """above 1 the dream is more random than M believes the game to be"""
    dream_steps: int | None = None
    """frames after which a training dream is cut; by default --max-steps"""
    dream_end: Literal["threshold", "sample", "expected"] = "threshold"
    """a dream ends when the end is likelier than not, or by lot, or its rewards are weighted by the odds of living"""

    optimizer: Literal["cma", "ga", "pepg", "ses", "oes"] = "cma"
    """CMA-ES, a genetic algorithm, parameter-exploring policy gradients, its elite form, or OpenAI's ES"""
    generations: Count = 2000
    """the budget"""
    population: int = 64
    """candidates per generation, whatever the number of workers"""
    episodes_per_candidate: int = 16
    """episodes behind one fitness"""
    fitness: Literal["mean", "min"] = "mean"
    """of a candidate's returns"""
    episode_seeds: Literal["own", "paired", "shared"] = "paired"
    """who meets the same episodes: nobody, candidates i and i + P/2, or the whole generation"""
    antithetic: bool = True
    """oes mirrors its noise, as pepg and ses always do"""
    sigma: float = 0.1
    """the first standard deviation of the search"""
    sigma_decay: float = 0.999
    """its factor per generation; not for cma"""
    sigma_limit: float = 0.02
    """it decays no further than this"""
    learning_rate: float = 0.01
    """of Adam in pepg and oes"""
    weight_decay: float | None = None
    """penalty on the mean squared weight; by default 0.01 for cma and 0.005 for the others"""
    cap_time: bool = False
    """cut training episodes at twice the last generation's mean length"""
    patience: int = 0
    """end a car's training episode after so many frames without a new tile; 0 never"""

    eval_every: int = 25
    """generations between evaluations of the search's centre, always on the same episodes"""
    eval_episodes: int = 100
    """episodes of an evaluation in the game"""
    eval_dreams: int = 1024
    """and in the dream, when training there"""
    select_in_game: bool = False
    """keep the controller that is best in the game, even when training in the dream"""
    fall_back: bool = True
    """after an evaluation that sets no record, pepg, ses and oes return to the best controller"""
    test_episodes: int = 100
    """unseen episodes for the final score; 0 skips the test"""

    num_workers: int | None = None
    """MPI ranks to start, by default one per core; 1 needs no MPI. Under your own mpiexec, its ranks are used"""
    episodes_per_task: int = 16
    """games that a rank plays side by side; unlike the number of workers, this changes the rounding"""
    dreams_per_task: int = 256
    """likewise for dreams"""
    num_threads: int | None = None
    """CPU threads that train V and M; by default one per core"""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_between(self, 1, MAX_STEPS[self.env_id], "action_repeat max_steps collect_steps dream_steps")
        require_between(self, 1, 4096, "latent_size vision_width memory_width mixtures num_workers num_threads")
        require_between(self, 1, 10**6, "generations round_episodes held_out_episodes episodes_per_iteration")
        require_between(self, 1, 10**5, "vision_epochs memory_batch episodes_per_candidate dreams_per_task")
        require_between(self, 1, 10**5, "eval_every eval_episodes eval_dreams")
        require_between(self, 2, 10**6, "collect_episodes vision_batch population")
        require_between(self, 1, 256, "episodes_per_task")
        require_between(self, 0, 10**7, "memory_updates round_updates round_generations patience")
        require_between(self, 0, 10**5, "test_episodes")
        require_between(self, 0, self.input_size, "components")
        require_between(self, 0, 1, "collect_noise vision_learning_rate memory_learning_rate memory_decay sigma_decay")
        require_between(self, 0, 1e4, "kl_tolerance bright_weight done_coef reward_coef")
        require_between(self, 0, 1e4, "sigma_limit learning_rate weight_decay")
        require_between(self, 1e-6, 100, "temperature sigma done_weight")
        require(self.held_out_episodes < self.collect_episodes, "--held-out-episodes must be below --collect-episodes")
        require(self.vision != "vae-gan" or not self.bright_weight, "--vision vae-gan needs --bright-weight 0")
        require(self.env_id == "doom" or not self.buttons, "the car has no buttons: give --no-buttons")
        if self.vision == "split-vae":
            require(self.latent_size > 3, "--vision split-vae needs a --latent-size above 3")
        self._check_population()
        if self.train_in == "dream":
            require(self.memory_updates or self.load_memory, "an untrained M cannot dream: give --train-in game")
            head, coef = ("done", self.done_coef) if self.env_id == "doom" else ("reward", self.reward_coef)
            require(coef, f"a dream of {self.env_id} needs M's {head} head: give --{head}-coef 1, or --train-in game")

    def _check_population(self) -> None:
        least, size, name = {"ga": 10, "ses": 10, "cma": 4}.get(self.optimizer, 2), self.population, self.optimizer
        require(size >= least, f"--population {size} is too small for --optimizer {name}: give at least {least}")
        mirrored = name in ("pepg", "ses") or (name == "oes" and self.antithetic)
        odd = f"--population {size} is odd"
        require(size % 2 == 0 or not mirrored, f"{odd}, and --optimizer {name} mirrors its noise: give {size + 1}")
        require(
            size % 2 == 0 or self.episode_seeds != "paired",
            f"{odd}, and --episode-seeds is paired: give {size + 1}, or --episode-seeds shared",
        )

    @property
    def input_size(self) -> int:
        return self.latent_size + self.memory_width * {"zh": 1, "zc": 1, "zch": 2}.get(self.controller, 0)

    @property
    def step_limit(self) -> int:
        return self.max_steps or MAX_STEPS[self.env_id]


@dataclass(frozen=True, kw_only=True)
class EvalArgs:
    """Score a policy in the real game. Prints JSON."""

    env_id: EnvId | None = None
    """by default the checkpoint's game, or carracing"""
    checkpoint: Path | None = None
    """a checkpoint or a run folder; by default the game's bundled policy. Baselines use its action repeat too"""
    policy: Literal["trained", "random", "centre-line", "blind-sweep"] = "trained"
    """centre-line steers the car by the true track; blind-sweep strafes to and fro in Doom"""
    episodes: int = 100
    """none of them is ever met in training"""
    seed: int = 0
    """picks the episodes, the same for every policy"""
    video: Path | None = None
    """draw the first episode into this GIF: the game, V's reconstruction, and M's dream"""
    fast_frames: bool = False
    """show the car the frames of the training renderer instead of gymnasium's own, which are slow"""
    num_workers: int | None = None
    """MPI ranks to start, by default one per core; 1 needs no MPI"""

    def __post_init__(self) -> None:
        require_choices(self)
        require_between(self, 1, 10**5, "episodes")
        require_between(self, 0, 2**32 - 1, "seed")
        require_between(self, 1, 4096, "num_workers")


if __name__ == "__main__" and not handed_over():  # answer --help and wrong flags before the slow imports
    require_extra("world-models")
    check_command_line(Args.for_command(sys.argv[1:]), EvalArgs)

import torch
from torch import Tensor, nn
from torch.nn import functional


def generator(seed: int, purpose: str, *indices: int) -> np.random.Generator:
    """Every random draw depends on the seed, what it is for and where in the run it is, and never on a rank."""
    return np.random.default_rng([seed, *purpose.encode(), *indices])


def episode_seeds(seed: int, purpose: str, count: int, *indices: int) -> np.ndarray:
    """Tests draw from the lower half of the range and all else from the upper, so a test's episodes are unseen."""
    return generator(seed, purpose, *indices).integers(2**30, size=count) + (0 if purpose == "test" else 2**30)


# --------------------------------------------------------------------------------------------------------- vision


_BRIGHT = 0.62  # in Doom, little but fire is redder than this


def to_images(frames: np.ndarray, device: torch.device | str = "cpu") -> Tensor:
    """[B, 64, 64, 3] uint8 to [B, 3, 64, 64] in [0, 1]. The channels stay last in memory, which is faster."""
    return torch.from_numpy(frames).to(device).permute(0, 3, 1, 2).float().div_(255)


def to_frames(images: Tensor) -> np.ndarray:
    return (images.permute(0, 2, 3, 1) * 255).round().byte().cpu().numpy()


def with_relu(*layers: nn.Module) -> list[nn.Module]:
    return [part for layer in layers for part in (layer, nn.ReLU(inplace=True))]


def with_norm(*layers: nn.Conv2d | nn.ConvTranspose2d | nn.Linear) -> list[nn.Module]:
    parts: list[nn.Module] = []
    for layer in layers:
        norm = (
            nn.BatchNorm1d(layer.out_features) if isinstance(layer, nn.Linear) else nn.BatchNorm2d(layer.out_channels)
        )
        parts += [layer, norm, nn.LeakyReLU(0.2)]
    return parts


def draw(mu: Tensor, logvar: Tensor) -> Tensor:
    return mu + (logvar / 2).exp() * torch.randn_like(mu)


def kl_from_prior(mu: Tensor, logvar: Tensor) -> Tensor:  # [B, Z] to [B]
    return -0.5 * (1 + logvar - mu.square() - logvar.exp()).sum(-1)


class Vae(nn.Module):
    """The paper's V (appendix A.1)."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.args = args
        self.encoder, self.decoder = self.build(args.vision_width, args.latent_size)

    def build(self, width: int, latent: int) -> tuple[nn.Module, nn.Module]:
        down = (nn.Conv2d(a, b, 4, 2) for a, b in itertools.pairwise((3, width, 2 * width, 4 * width, 8 * width)))
        sizes = (32 * width, 4 * width, 5), (4 * width, 2 * width, 5), (2 * width, width, 6)
        encoder = nn.Sequential(*with_relu(*down), nn.Flatten(), nn.Linear(32 * width, 2 * latent))  # 64 31 14 6 2
        decoder = nn.Sequential(
            nn.Linear(latent, 32 * width),
            nn.Unflatten(1, (32 * width, 1, 1)),
            *with_relu(*(nn.ConvTranspose2d(*size, stride=2) for size in sizes)),  # 1 5 13 30
            nn.ConvTranspose2d(width, 3, 6, 2),
        )
        return encoder, decoder

    def encode(self, images: Tensor) -> tuple[Tensor, Tensor]:  # mu and logvar, [B, Z] each
        return self.encoder(images).chunk(2, -1)

    def decode(self, z: Tensor) -> Tensor:  # [B, 3, 64, 64]
        return self.decoder(z).sigmoid()

    def losses(self, images: Tensor) -> dict[str, Tensor]:
        mu, logvar = self.encode(images)
        error = functional.mse_loss(self.decode(draw(mu, logvar)), images, reduction="none")
        kl = kl_from_prior(mu, logvar)
        plain = weighted = error.sum() / len(images)
        if self.args.bright_weight:
            # A frame's bright pixels share the weight, or one explosion would outweigh a thousand distant fireballs.
            bright = (images[:, :1] > _BRIGHT).float()
            share = bright * (8 / (8 + bright.sum((1, 2, 3), keepdim=True)))
            weighted = plain + self.args.bright_weight * (error * share).sum() / len(images)
        floor = self.args.kl_tolerance * self.args.latent_size
        return {"vision": weighted + kl.clamp(min=floor).mean(), "reconstruction": plain, "kl": kl.mean()}

    def backward(self, losses: Mapping[str, Tensor]) -> None:
        losses["vision"].backward()


class PatchVae(Vae):
    """Ours. Kernels as large as their strides make every layer a plain matrix product, which suits a CPU."""

    def build(self, width: int, latent: int) -> tuple[nn.Module, nn.Module]:
        encoder = nn.Sequential(
            *with_relu(nn.Conv2d(3, width, 4, 4), nn.Conv2d(width, 2 * width, 2, 2)),  # 64 16 8
            nn.Flatten(),
            *with_relu(nn.Linear(128 * width, 12 * width)),
            nn.Linear(12 * width, 2 * latent),
        )
        decoder = nn.Sequential(
            *with_relu(nn.Linear(latent, 12 * width), nn.Linear(12 * width, 128 * width)),
            nn.Unflatten(1, (2 * width, 8, 8)),
            *with_relu(nn.ConvTranspose2d(2 * width, width, 2, 2)),
            nn.ConvTranspose2d(width, 3, 4, 4),
        )
        return encoder, decoder

    def encode(self, images: Tensor) -> tuple[Tensor, Tensor]:
        return super().encode((images - 0.4).mul_(6))  # the games' pixels then have about mean 0 and variance 1


class SplitVae(Vae):
    """Ours, for Doom. A few dimensions of z hold the room, and the rest hold a linear code of the bright pixels.

    In one tangled code, M's doubt about a new fireball also blurs where the player stands, and the dream falls apart.
    """

    room_size, glow_shape = 3, (5, 32)

    def build(self, width: int, latent: int) -> tuple[nn.Module, nn.Module]:
        room, glow, cells = self.room_size, latent - self.room_size, math.prod(self.glow_shape)
        see_room = nn.Sequential(*with_relu(nn.Linear(768, 4 * width)), nn.Linear(4 * width, 2 * room))
        hidden = with_relu(nn.Linear(room, 4 * width), nn.Linear(4 * width, 4 * width))
        draw_room = nn.Sequential(*hidden, nn.Linear(4 * width, 768))
        encoder = nn.ModuleDict({"room": see_room, "glow": nn.Linear(cells, glow)})
        decoder = nn.ModuleDict({"room": draw_room, "glow": nn.Linear(glow, cells)})
        self.glow_logvar = nn.Parameter(torch.full([glow], -3.0))
        return encoder, decoder

    def split(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The frame at 16 x 16 without its highlights, and the log of the number of bright pixels in each cell."""
        room = functional.avg_pool2d(images, 4).clamp(max=0.55).flatten(1)
        bands = functional.pad((images[:, 0] > _BRIGHT).float(), (1, 1, 8, 8)).unflatten(1, (5, 16)).sum(2)
        glow = bands.unfold(-1, 4, 2) @ bands.new_tensor([0.25, 0.75, 0.75, 0.25])
        return 6 * (room - 0.33), glow.log1p().flatten(1)

    def posterior(self, room: Tensor, glow: Tensor) -> tuple[Tensor, Tensor]:
        see_room, see_glow = self.encoder.children()
        (mu, logvar), code = see_room(room).chunk(2, -1), see_glow(glow)
        return torch.cat([mu, code], -1), torch.cat([logvar, self.glow_logvar.expand_as(code)], -1)

    def rebuild(self, z: Tensor) -> list[Tensor]:
        return [
            part(code) for part, code in zip(self.decoder.children(), z.tensor_split([self.room_size], -1), strict=True)
        ]

    def encode(self, images: Tensor) -> tuple[Tensor, Tensor]:
        return self.posterior(*self.split(images))

    def decode(self, z: Tensor) -> Tensor:
        """Only for pictures."""
        room, glow = self.rebuild(z)
        room = functional.interpolate(room.unflatten(1, (3, 16, 16)) / 6 + 0.33, 64, mode="bilinear")
        glow = functional.interpolate(glow.unflatten(1, (1, *self.glow_shape)), (80, 64), mode="bilinear")[:, :, 8:-8]
        return room.lerp(room.new_tensor([1.0, 0.95, 0.5])[:, None, None], (glow - 0.3).clamp(0, 1)).clamp(0, 1)

    def losses(self, images: Tensor) -> dict[str, Tensor]:
        seen = self.split(images)
        mu, logvar = self.posterior(*seen)
        room, glow = (
            (x - y).square().sum() / len(x) for x, y in zip(self.rebuild(draw(mu, logvar)), seen, strict=True)
        )
        kl, floor = kl_from_prior(mu, logvar), self.args.kl_tolerance * self.args.latent_size
        total = 2 * room + self.args.bright_weight * glow + kl.clamp(min=floor).mean()
        return {"vision": total, "room": room, "glow": glow, "kl": kl.mean()}


class VaeGan(Vae):
    """Compares frames by a discriminator's features instead of their pixels (Larsen et al. 2016, arXiv:1512.09300)."""

    def __init__(self, args: Args) -> None:
        super().__init__(args)
        width = args.vision_width
        down = (nn.Conv2d(a, b, 5, 2, 2) for a, b in itertools.pairwise((3, width, 4 * width, 8 * width)))
        self.features = nn.Sequential(*with_norm(*down), nn.Conv2d(8 * width, 8 * width, 5, 1, 2))
        self.judge = nn.Sequential(
            nn.BatchNorm2d(8 * width),
            nn.LeakyReLU(0.2),
            nn.Flatten(),
            *with_norm(nn.Linear(512 * width, 8 * width)),
            nn.Linear(8 * width, 1),
        )

    def build(self, width: int, latent: int) -> tuple[nn.Module, nn.Module]:
        down = (nn.Conv2d(a, b, 5, 2, 2) for a, b in itertools.pairwise((3, 2 * width, 4 * width, 8 * width)))
        sizes = itertools.pairwise((8 * width, 8 * width, 4 * width, width))
        encoder = nn.Sequential(
            *with_norm(*down), nn.Flatten(), *with_norm(nn.Linear(512 * width, latent)), nn.Linear(latent, 2 * latent)
        )
        decoder = nn.Sequential(
            *with_norm(nn.Linear(latent, 512 * width)),
            nn.Unflatten(1, (8 * width, 8, 8)),
            *with_norm(*(nn.ConvTranspose2d(a, b, 5, 2, 2, output_padding=1) for a, b in sizes)),
            nn.Conv2d(width, 3, 5, 1, 2),
        )
        return encoder, decoder

    def losses(self, images: Tensor) -> dict[str, Tensor]:
        mu, logvar = self.encode(images)
        rebuilt, invented = self.decode(torch.cat([draw(mu, logvar), torch.randn_like(mu)])).chunk(2)
        features = self.features(torch.cat([images, rebuilt, invented]))  # one batch, so one set of norm statistics
        real, fake = self.judge(features).split([len(images), 2 * len(images)])
        distance = functional.mse_loss(*features.chunk(3)[:2])
        z, kl = draw(mu, logvar), kl_from_prior(mu, logvar).mean()
        moments = z.mean(0).square().mean() + (z.var(0, correction=0) - 1).square().mean()
        return {
            "encoder": distance + 0.01 * kl / self.args.latent_size + 0.1 * moments,
            "generator": distance + functional.softplus(-fake).mean() / 2,  # -log D, which does not saturate
            "discriminator": (functional.softplus(-real).mean() + functional.softplus(fake).mean()) / 2,
            "reconstruction": (rebuilt - images).square().sum() / len(images),  # only logged
            "kl": kl,
        }

    def backward(self, losses: Mapping[str, Tensor]) -> None:
        losses["encoder"].backward(inputs=list(self.encoder.parameters()), retain_graph=True)
        losses["generator"].backward(inputs=list(self.decoder.parameters()), retain_graph=True)
        losses["discriminator"].backward(inputs=[*self.features.parameters(), *self.judge.parameters()])


# --------------------------------------------------------------------------------------------------------- memory

_DREAM_STARTS = 2000


class State(NamedTuple):
    h: Tensor  # [B, H]
    c: Tensor  # [B, H]


class Prediction(NamedTuple):
    logit: Tensor  # [..., K, Z] each dimension of the next z has its own mixture
    mean: Tensor  # [..., K, Z]
    log_std: Tensor  # [..., K, Z]
    done: Tensor | None  # [...] the logit of this step being the last
    reward: Tensor | None  # [...] per frame


class Sequences(NamedTuple):
    z: Tensor  # [T + 1, B, Z]
    action: Tensor  # [T, B, A] taken on seeing z[t]
    reward: Tensor  # [T, B] for that action
    terminated: Tensor  # [T, B] 1 where it ended the game; a time limit does not count
    valid: Tensor  # [T, B] 0 on padding


class Memory(nn.Module):
    """The MDN-RNN (section 2.2): P(z[t+1], done, reward | z[t], action[t], state[t])."""

    starts: Tensor

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.args, width = args, args.memory_width
        self.lstm = nn.LSTM(args.latent_size + ACTION_SIZE[args.env_id], width)
        self.mixture = nn.Linear(width, 3 * args.mixtures * args.latent_size)
        self.done = nn.Linear(width, 1) if args.done_coef else None
        self.reward = nn.Linear(width, 1) if args.reward_coef else None
        self.lstm.get_parameter("bias_hh_l0").data[width : 2 * width] += 1  # the forget gate starts open
        # Where dreams begin: mu, logvar, h and c. At first frames the last two are zero, and are left out.
        size = 2 * args.latent_size + 2 * width * (args.dream_starts == "anywhere")
        self.register_buffer("starts", torch.zeros(_DREAM_STARTS, size, dtype=torch.half))

    def initial(self, count: int) -> State:
        return State(*torch.zeros(2, count, self.args.memory_width, device=self.starts.device))

    def start(self, seeds: np.ndarray) -> tuple[Tensor, Tensor, State]:
        posterior, state = self.starts[seeds % _DREAM_STARTS].float().tensor_split([2 * self.args.latent_size], -1)
        mu, logvar = posterior.chunk(2, -1)
        return mu, logvar, State(*state.chunk(2, -1)) if state.numel() else self.initial(len(seeds))

    def inputs(self, z: Tensor, action: Tensor) -> Tensor:
        return torch.cat([z, action.sign() * (action.abs() > 0.3333) if self.args.buttons else action], -1)

    def step(self, z: Tensor, action: Tensor, state: State) -> State:
        return State(*torch.lstm_cell(self.inputs(z, action), state, *self.lstm.parameters()))

    def replay(self, batch: Sequences) -> State:
        """The state before each real step of a batch, in the order of `batch.z[:-1][batch.valid.bool()]`."""
        states = [self.initial(batch.z.shape[1])]
        for z, action in zip(batch.z, batch.action[:-1], strict=False):
            states.append(self.step(z, action, states[-1]))
        return State(*(torch.stack(each)[batch.valid.bool()] for each in zip(*states, strict=True)))

    def predict(self, h: Tensor) -> Prediction:
        logit, mean, log_std = self.mixture(h).unflatten(-1, (3, self.args.mixtures, -1)).unbind(-3)
        done, reward = (head(h)[..., 0] if head else None for head in (self.done, self.reward))
        return Prediction(logit, mean, log_std, done, reward)

    def forward(self, z: Tensor, action: Tensor) -> Prediction:  # whole episodes, [T, B, ...]
        return self.predict(self.lstm(self.inputs(z, action))[0])


def mixture_nll(prediction: Prediction, z: Tensor) -> Tensor:  # [..., Z]
    """-log sum_k pi_k N(z; mean_k, std_k)."""
    logit, mean, log_std, *_ = prediction
    distance = (z.unsqueeze(-2) - mean) * (-log_std).exp()
    joint = logit.log_softmax(-2) - log_std - 0.5 * distance.square()
    return 0.5 * math.log(2 * math.pi) - joint.logsumexp(-2)


def memory_losses(memory: Memory, batch: Sequences, steps: float) -> dict[str, Tensor]:
    """Each loss is summed over the batch's real steps and divided by `steps`."""
    args, prediction = memory.args, memory(batch.z[:-1], batch.action)
    continued = batch.valid * (1 - batch.terminated)  # nothing follows a death
    losses = {"latent": (mixture_nll(prediction, batch.z[1:]).mean(-1) * continued).sum() / steps}
    total = losses["latent"]
    if prediction.done is not None:
        weight = batch.valid * (1 + (args.done_weight - 1) * batch.terminated)
        errors = functional.binary_cross_entropy_with_logits(prediction.done, batch.terminated, reduction="none")
        losses["done"] = (errors * weight).sum() / steps
        total = total + args.done_coef * losses["done"]
    if prediction.reward is not None:
        errors = (prediction.reward - batch.reward / args.action_repeat).square()
        losses["reward"] = (errors * batch.valid).sum() / steps
        total = total + args.reward_coef * losses["reward"]
    return {"memory": total, **losses}


def to_sequences(episodes: Sequence[Tensors], sample: bool, device: torch.device) -> Sequences:
    def padded(arrays: Iterable[np.ndarray]) -> Tensor:
        return nn.utils.rnn.pad_sequence([torch.from_numpy(x.astype(np.float32)) for x in arrays]).to(device)

    mu, logvar, action, reward, terminated = (
        padded(episode[name] for episode in episodes) for name in ("mu", "logvar", "action", "reward", "terminated")
    )
    valid = padded(np.ones_like(episode["reward"]) for episode in episodes)
    return Sequences(draw(mu, logvar) if sample else mu, action, reward, terminated, valid)


def sample_mixture(prediction: Prediction, temperature: float, uniform: Tensor, normal: Tensor) -> Tensor:  # [B, Z]
    """Pick a component from softmax(logit / temperature), and widen its variance by the temperature."""
    below = (prediction.logit / temperature).softmax(-2).cumsum(-2)[:, :-1]
    chosen = (below < uniform[:, None]).sum(-2, keepdim=True)
    mean, log_std = (x.gather(-2, chosen)[:, 0] for x in (prediction.mean, prediction.log_std))
    return mean + math.sqrt(temperature) * log_std.exp() * normal


# ----------------------------------------------------------------------------------------------------- controller

_HIDDEN = 40


class Controller(nn.Module):
    """a = tanh(W [z, h] + b) (eq. 1). Each episode of a batch brings its own weights, as a flat vector."""

    weights: Tensor
    centre: Tensor
    basis: Tensor

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.args, hidden = args, [_HIDDEN] if args.controller == "z-hidden" else []
        self.layers = list(itertools.pairwise([args.components or args.input_size, *hidden, ACTION_SIZE[args.env_id]]))
        self.register_buffer("weights", torch.zeros(sum((inputs + 1) * outputs for inputs, outputs in self.layers)))
        self.register_buffer("centre", torch.zeros(args.input_size))
        self.register_buffer("basis", torch.eye(args.input_size, args.components))

    def inputs(self, z: Tensor, state: State) -> Tensor:
        extra = {"zh": [state.h], "zc": [state.c], "zch": [state.c, state.h]}.get(self.args.controller, [])
        return torch.cat([z, *extra], -1)

    def whiten(self, inputs: Tensor) -> None:
        """Fit the principal components. C stays linear, but the search has fewer weights, all on one scale."""
        self.centre = inputs.mean(0)
        variance, axes = torch.linalg.eigh(torch.atleast_2d(inputs.double().T.cov(correction=0)))
        self.basis = (axes / (variance + 1e-4).sqrt())[:, -self.args.components :].float().contiguous()

    def forward(self, weights: Tensor, z: Tensor, state: State) -> Tensor:  # weights [B, N] to actions [B, A]
        x = self.inputs(z, state)
        if self.args.components:
            x = (x - self.centre) @ self.basis
        for inputs, outputs in self.layers:
            bias, matrix, weights = weights.tensor_split([outputs, (inputs + 1) * outputs], dim=1)
            x = torch.tanh(bias + (matrix.unflatten(1, (inputs, outputs)) * x[:, :, None]).sum(1))
        if self.args.env_id == "carracing":  # steering, gas, brake
            return torch.stack([x[:, 0], (x[:, 1] + 1) / 2, x[:, 2].clamp(min=0)], -1)
        return x


_PARTS = ("vision", "memory", "controller")
_SHAPED_BY = {
    "vision": "--env-id, --vision, --vision-width and --latent-size",
    "memory": "--env-id, --memory-width, --mixtures, --done-coef, --reward-coef and --dream-starts",
    "controller": "--controller and --components",
}


class Agent(nn.Module):
    """V, M and C. A finished part is sealed with a digest of itself and of the parts that it was built on."""

    seals: Tensor

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.args = args
        self.vision = {"vae": Vae, "vae-gan": VaeGan, "patch-vae": PatchVae, "split-vae": SplitVae}[args.vision](args)
        self.memory, self.controller = Memory(args), Controller(args)
        self.register_buffer("seals", torch.zeros(len(_PARTS), 32, dtype=torch.uint8))
        self.to(memory_format=torch.channels_last).eval()  # type: ignore[call-overload]

    def tensors(self) -> dict[str, np.ndarray]:
        return {name: x.cpu().numpy().copy() for name, x in self.state_dict().items()}

    def load(self, tensors: Tensors) -> None:
        self.load_state_dict({name: torch.tensor(x) for name, x in tensors.items()})

    def digest(self, part: str) -> Tensor:
        args, parts = self.args, _PARTS[: _PARTS.index(part) + 1]
        digest = hashlib.sha256(f"{args.env_id} {part == 'vision' or (args.action_repeat, args.buttons)}".encode())
        for x in (x for name in parts for x in self.get_submodule(name).state_dict().values()):
            digest.update(x.cpu().numpy().tobytes())
        return torch.tensor(list(digest.digest()), dtype=torch.uint8)

    def seal(self, part: str) -> None:
        self.seals[_PARTS.index(part)] = self.digest(part)

    def adopt(self, part: str, tensors: Tensors, source: object) -> None:
        """Take one finished part of another agent, whose earlier parts must be the ones held here."""
        theirs, module, index = named(tensors, f"{part}."), self.get_submodule(part), _PARTS.index(part)
        fits = {name: x.shape for name, x in theirs.items()} == {
            name: x.shape for name, x in module.state_dict().items()
        }
        require(fits, f"the {part} in {source} has other sizes: give the {_SHAPED_BY[part]} of the run that made it")
        require(tensors["seals"][index].any(), f"the {part} in {source} is unfinished: continue its run with --resume")
        module.load_state_dict({name: torch.tensor(x) for name, x in theirs.items()})
        self.seal(part)
        require(
            np.array_equal(self.seals[index].numpy(), tensors["seals"][index]),
            f"the {part} in {source} was made for another game, V, M, --action-repeat or --buttons: use one run's",
        )


# ------------------------------------------------------------------------------------------- playing and dreaming


class Moment(NamedTuple):
    """One step of those episodes of a batch that are still going on."""

    live: np.ndarray  # their places in the batch
    z: Tensor
    state: State  # what C saw beside z
    action: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray


Meddler = Callable[[int, np.ndarray], np.ndarray]  # (place in the batch, C's action) to the action that is taken


def play(
    agent: Agent,
    weights: Tensor,
    games: Sequence[Game],
    frames: np.ndarray,
    seeds: Sequence[int],
    meddle: Meddler | None = None,
) -> Iterator[Moment]:
    """Play on from the games' first `frames` [B, 64, 64, 3], which are kept up to date in place."""
    live, state = np.arange(len(games)), agent.memory.initial(len(games))
    rngs = [generator(seed, "latent") for seed in seeds]
    while len(live):
        z, logvar = agent.vision.encode(to_images(frames[live]))
        if agent.args.sample_latent:
            noise = np.stack([rngs[place].standard_normal(z.shape[1], np.float32) for place in live])
            z = z + (logvar / 2).exp() * torch.from_numpy(noise)
        action = agent.controller(weights[live], z, state).nan_to_num().numpy()
        if meddle:
            action = np.array(
                [meddle(place, own) for place, own in zip(live.tolist(), action, strict=True)], np.float32
            )
        outcomes = (games[place].step(own) for place, own in zip(live.tolist(), action, strict=True))
        frames[live], reward, terminated, truncated = map(np.array, zip(*outcomes, strict=True))
        yield Moment(live, z, state, action, reward, terminated)
        h, c = agent.memory.step(z, torch.from_numpy(action), state)  # M reads z[t] and a[t], as it does in training
        going = ~(terminated | truncated)
        live, state = live[going], State(h[going], c[going])


def dream_noise(seeds: np.ndarray, size: int) -> Iterator[Tensor]:
    """For each step, [B, 2 Z + 1]: Z normal draws, then uniform ones. A row depends on its seed alone."""
    distinct, rows = np.unique(seeds, return_inverse=True)
    rngs, block = [generator(seed, "dream") for seed in distinct], 32
    while True:
        normal = np.stack([rng.standard_normal((block, size), np.float32) for rng in rngs], 1)
        uniform = np.stack([rng.random((block, size + 1), np.float32) for rng in rngs], 1)
        yield from (each[rows] for each in torch.from_numpy(np.concatenate([normal, uniform], -1)))


def dream(agent: Agent, weights: Tensor, seeds: np.ndarray, max_steps: int) -> Iterator[tuple[Tensor, ...]]:
    """Play inside M (section 4). Each step yields, for the dreams that go on: their places, z, reward and frames."""
    args, memory, size = agent.args, agent.memory, agent.args.latent_size
    noises = dream_noise(seeds, size)
    z, logvar, state = memory.start(seeds)
    z = z + args.sample_latent * (logvar / 2).exp() * next(noises)[:, :size]
    live, alive = torch.arange(len(seeds)), torch.ones(len(seeds))
    for step in range(0, max_steps, args.action_repeat):
        state = memory.step(z, agent.controller(weights, z, state), state)
        prediction, frames = memory.predict(state.h), alive * min(args.action_repeat, max_steps - step)
        yield live, z, frames if prediction.reward is None else frames * prediction.reward, frames
        normal, uniform, lot = next(noises)[live].split([size, size, 1], -1)
        z = sample_mixture(prediction, args.temperature, uniform, normal)
        if prediction.done is not None:
            ends = (prediction.done - math.log(args.done_weight)).sigmoid()  # the loss's weight multiplies the odds
            survives = {"threshold": prediction.done <= 0, "sample": ends <= lot[:, 0], "expected": 1 - ends}
            alive = alive * survives[args.dream_end]
            going = (alive > 0.02).nonzero()[:, 0]
            if len(going) == 0:
                return
            if len(going) < len(live):
                live, alive, weights, z, *rest = (x[going] for x in (live, alive, weights, z, *state))
                state = State(*rest)


class Worker:
    """What a rank does. A task is a fixed slice of a request's episodes, so it gives the same result on any rank."""

    def __init__(self, cleanup: ExitStack) -> None:
        self.cleanup = cleanup
        self.games: dict[bool, list[Game]] = {False: [], True: []}
        self.settings: Mapping[str, Any] = {}

    def __call__(self, request: Request, tensors: Tensors, tasks: Iterable[int]) -> Iterator[Tensors]:
        if request["settings"] != self.settings:
            self.settings, self.args = request["settings"], Args.from_settings(request["settings"])
            with torch.random.fork_rng([]):  # on rank 0, a stage may be drawing from it
                self.agent = Agent(self.args)
        self.agent.load(named(tensors, "agent/"))
        for task in tasks:
            part = slice(task * request["size"], (task + 1) * request["size"])
            rows = {name: x[part] for name, x in named(tensors, "rows/").items()}
            if "candidate" in rows:
                rows["weights"] = tensors["candidates"][rows.pop("candidate")].astype(np.float32)
            with threads(1), torch.inference_mode():
                result = getattr(self, request["verb"])(**rows, **request["options"])
            yield result

    def begin(self, seeds: np.ndarray, reference: bool = False, **options: Any) -> tuple[list[Game], np.ndarray]:
        games, args = self.games[reference], self.args
        while len(games) < len(seeds):
            game = make_game(args.env_id, action_repeat=args.action_repeat, reference=reference)
            games.append(self.cleanup.enter_context(game))
        frames = [game.reset(int(seed), **options) for game, seed in zip(games, seeds, strict=False)]
        return games[: len(seeds)], np.stack(frames)

    def game(self, weights: np.ndarray, seeds: np.ndarray, **options: Any) -> Tensors:
        (games, frames), returns = self.begin(seeds, **options), np.zeros(len(seeds))
        for moment in play(self.agent, torch.from_numpy(weights), games, frames, list(seeds)):
            returns[moment.live] += moment.reward
        return {"return": returns, "length": np.array([game.steps for game in games], float)}

    def dream(self, weights: np.ndarray, seeds: np.ndarray, max_steps: int) -> Tensors:
        returns, lengths = torch.zeros(2, len(seeds))
        for live, _, reward, frames in dream(self.agent, torch.from_numpy(weights), seeds, max_steps):
            returns.index_add_(0, live, reward)
            lengths.index_add_(0, live, frames)
        return {"return": returns.double().numpy(), "length": lengths.double().numpy()}

    def baseline(self, seeds: np.ndarray, policy: str, max_steps: int) -> Tensors:
        games, _ = self.begin(seeds, max_steps=max_steps)  # it sees no frames, and the rewards are gymnasium's
        pairs = zip(games, seeds, strict=True)
        returns = [sum(play_baseline(policy, game, generator(seed, policy))) for game, seed in pairs]
        return {"return": np.array(returns, float), "length": np.array([game.steps for game in games], float)}

    def collect(self, numbers: np.ndarray, folder: str, source: str, weights: np.ndarray, policy: str) -> Tensors:
        args, rngs = self.args, [generator(self.args.seed, "collector", number) for number in numbers]
        seeds = np.concatenate([episode_seeds(args.seed, "collect", 1, number) for number in numbers])
        limit = min(args.collect_steps or args.step_limit, args.step_limit)
        games, frames = self.begin(seeds, max_steps=limit, random_start=args.random_start)
        if policy == "network":
            weights = np.stack([rng.uniform(0, 0.01) * rng.standard_cauchy(weights.shape[1]) for rng in rngs])
        players = [make_collector(policy, args.collect_noise, game, rng) for game, rng in zip(games, rngs, strict=True)]
        firsts, steps = frames.copy(), [list[tuple[Any, ...]]() for _ in games]
        controllers = torch.from_numpy(weights).float()
        for now in play(self.agent, controllers, games, frames, list(seeds), lambda place, own: players[place](own)):
            for place, *step in zip(now.live, frames[now.live], now.action, now.reward, now.terminated, strict=True):
                steps[place].append(tuple(step))
        for number, first, episode in zip(numbers, firsts, steps, strict=True):
            seen, action, reward, terminated = map(np.array, zip(*episode, strict=True))
            tensors = dict(
                frames=np.concatenate([first[None], seen]), action=action, reward=reward, terminated=terminated
            )
            EpisodeStore(Path(folder)).write("frames", number, source, tensors)
        returns = [sum(step[2] for step in episode) for episode in steps]
        return {"return": np.array(returns, float), "length": np.array([game.steps for game in games], float)}

    def encode(self, numbers: np.ndarray, folder: str, source: str) -> Tensors:
        store, lengths = EpisodeStore(Path(folder)), []
        for number in numbers:
            episode = dict(store.read("frames", number, source))
            frames = episode.pop("frames")
            posterior = [self.agent.vision.encode(to_images(part)) for part in chunks(frames, 64)]
            mu, logvar = (torch.cat(parts).half().numpy() for parts in zip(*posterior, strict=True))
            store.write("latents", number, latent_source(self.agent, source), dict(episode, mu=mu, logvar=logvar))
            lengths.append(len(frames))
        return {"length": np.array(lengths)}


def latent_source(agent: Agent, frame_source: str) -> str:
    return f"{frame_source} {agent.seals[0].cpu().numpy().tobytes().hex()}"


def chunks(items: Any, size: int) -> list[Any]:
    return [items[start : start + size] for start in range(0, len(items), size)]


@contextmanager
def threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@dataclass(frozen=True)
class Crew:
    """Rank 0's way to have `Worker`'s methods run on all ranks."""

    ranks: Ranks
    tick: Callable[[float], None]

    def run(
        self, verb: str, agent: Agent, rows: Tensors, candidates: np.ndarray | None = None, **options: Any
    ) -> Tensors:
        """`rows` and the result hold one entry per episode. The episodes are split evenly over `candidates`."""
        args, count = agent.args, len(next(iter(rows.values())))
        size = args.dreams_per_task if verb == "dream" else args.episodes_per_task
        tensors = {f"agent/{name}": x for name, x in agent.tensors().items()}
        tasks, order = math.ceil(count / size), np.arange(count)
        if candidates is not None:
            if len(candidates) > 1:  # a good candidate's episodes are all long, so they are dealt to different tasks
                order = np.argsort(order % tasks, kind="stable")
            tensors |= {"candidates": candidates, "rows/candidate": order * len(candidates) // count}
        tensors |= {f"rows/{name}": x[order] for name, x in rows.items()}
        request = {"verb": verb, "size": size, "options": options, "settings": args.to_settings()}
        results = self.ranks.map(request, tensors, tasks, self.tick)
        return {name: np.concatenate([result[name] for result in results])[order.argsort()] for name in results[0]}


# ------------------------------------------------------------------------------------------- evolution strategies


def centred_ranks(fitness: np.ndarray) -> np.ndarray:
    """From -1/2 for the worst to 1/2 for the best. Ties share their mean rank."""
    ordered = np.sort(fitness)
    rank = (ordered.searchsorted(fitness, "left") + ordered.searchsorted(fitness, "right") - 1) / 2
    return rank / (len(fitness) - 1) - 0.5


class Strategy(ABC):
    """Maximises by `tell(candidates, fitness)` after `candidates = ask()`. Its whole state is its numpy attributes."""

    def __init__(self, args: Args, size: int) -> None:
        self.args, self.generation = args, np.array(0)
        self.mean, self.sigma = np.zeros(size), np.array(args.sigma)  # the mean is what gets evaluated and saved

    def ask(self) -> np.ndarray:  # [P, N]
        return self.sample(generator(self.args.seed, "candidates", int(self.generation)))

    def tell(self, candidates: np.ndarray, fitness: np.ndarray) -> None:
        default = 0.01 if self.args.optimizer == "cma" else 0.005
        decay = default if self.args.weight_decay is None else self.args.weight_decay
        self.update(candidates, np.where(np.isfinite(fitness), fitness, -np.inf), decay * (candidates**2).mean(1))
        self.generation = self.generation + 1

    @abstractmethod
    def sample(self, rng: np.random.Generator) -> np.ndarray:
        """The candidates."""

    @abstractmethod
    def update(self, candidates: np.ndarray, fitness: np.ndarray, penalty: np.ndarray) -> None:
        """Replace attributes, and change none in place: a checkpoint may still hold them."""

    def decay_sigma(self) -> None:
        self.sigma = np.where(self.sigma > self.args.sigma_limit, self.sigma * self.args.sigma_decay, self.sigma)

    def tensors(self) -> Tensors:
        return {name: np.asarray(x) for name, x in vars(self).items() if isinstance(x, np.ndarray | np.generic)}

    def load(self, tensors: Tensors) -> None:
        vars(self).update(tensors)


class OpenEs(Strategy):
    """Adam on the gradient of the expected rank (Salimans et al. 2017, arXiv:1703.03864)."""

    def __init__(self, args: Args, size: int) -> None:
        super().__init__(args, size)
        self.adam_m, self.adam_v = np.zeros(size), np.zeros(size)

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        noise = rng.standard_normal((self.args.population, len(self.mean)))
        if self.args.antithetic or self.args.optimizer != "oes":
            noise[len(noise) // 2 :] = -noise[: len(noise) // 2]
        return self.mean + self.sigma * noise

    def update(self, candidates: np.ndarray, fitness: np.ndarray, penalty: np.ndarray) -> None:
        merit, noise = centred_ranks(fitness) - penalty, (candidates - self.mean) / self.sigma
        advantage = (merit - merit.mean()) / (merit.std() or 1)
        self.ascend(advantage @ noise / (len(noise) * self.sigma))
        self.decay_sigma()

    def ascend(self, gradient: np.ndarray) -> None:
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
        merit, population = centred_ranks(fitness) - penalty, len(candidates)
        (plus, minus), step = np.split(merit, 2), candidates[: population // 2] - self.mean
        if self.args.optimizer == "ses":
            self.mean = candidates[np.argsort(-merit, kind="stable")[: population // 10]].mean(0)
        else:
            self.ascend((plus - minus) @ step)
        change = 0.2 / population * ((plus + minus) / 2 - merit.mean()) @ ((step**2 - self.sigma**2) / self.sigma)
        self.sigma = self.sigma + change.clip(-0.2 * self.sigma, 0.2 * self.sigma)
        self.decay_sigma()


class Genetic(Strategy):
    """Children of the best tenth, by uniform crossover and Gaussian mutation."""

    def __init__(self, args: Args, size: int) -> None:
        super().__init__(args, size)
        self.elites, self.elite_fitness = np.zeros((args.population // 10, size)), np.zeros(args.population // 10)

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        mother, father = self.elites[rng.integers(len(self.elites), size=(2, self.args.population))]
        return np.where(rng.random(mother.shape) < 0.5, mother, father) + self.sigma * rng.standard_normal(mother.shape)

    def update(self, candidates: np.ndarray, fitness: np.ndarray, penalty: np.ndarray) -> None:
        merit = fitness - penalty
        if self.generation > 0:  # the first elites have never been scored
            candidates, merit = np.vstack([candidates, self.elites]), np.concatenate([merit, self.elite_fitness])
        best = np.argsort(-merit, kind="stable")[: len(self.elites)]
        self.elites, self.elite_fitness, self.mean = candidates[best], merit[best], candidates[best[0]]
        self.decay_sigma()


class Cma(Strategy):
    """pycma's CMA-ES (Hansen, arXiv:1604.00772). It is restored by replaying the costs that it was told."""

    def __init__(self, args: Args, size: int) -> None:
        super().__init__(args, size)
        self.restart()

    def restart(self) -> None:
        self.first_mean, self.first_sigma, self.costs = self.mean, self.sigma, np.zeros((0, self.args.population))
        self.replay()

    def replay(self) -> None:
        options: dict[str, Any] = dict(popsize=self.args.population, seed=np.nan, verbose=-9)
        options["randn"] = lambda *shape: self.rng.standard_normal(shape)
        cma = import_optional("cma", "--optimizer cma")
        self.search = cma.CMAEvolutionStrategy(self.first_mean, float(self.first_sigma), options)
        for generation, cost in enumerate(self.costs, int(self.generation) - len(self.costs)):
            self.search.tell(list(self.sample(generator(self.args.seed, "candidates", generation))), cost.tolist())

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        self.rng = rng
        return np.array(self.search.ask())

    def update(self, candidates: np.ndarray, fitness: np.ndarray, penalty: np.ndarray) -> None:
        cost, finite = penalty - fitness, np.isfinite(fitness)
        cost = np.where(finite, cost, 2 * np.abs(cost[finite]).max(initial=0) + 1)
        self.search.tell(list(candidates), cost.tolist())
        self.mean, self.sigma = np.array(self.search.mean), np.array(self.search.sigma)
        self.costs = np.vstack([self.costs, cost])

    def load(self, tensors: Tensors) -> None:
        super().load(tensors)
        self.replay()
        if not np.allclose(self.search.mean, self.mean):  # other rounding drew other candidates for the same costs
            print("This machine or pycma rounds differently: CMA keeps its mean and sigma only.", file=sys.stderr)
            self.restart()


def make_strategy(args: Args, size: int) -> Strategy:
    kinds: dict[str, Callable[[Args, int], Strategy]] = dict(cma=Cma, ga=Genetic, pepg=Pepg, ses=Pepg, oes=OpenEs)
    return kinds[args.optimizer](args, size)


def generation_seeds(args: Args, generation: int) -> np.ndarray:  # [P, episodes per candidate]
    distinct = {"own": args.population, "paired": args.population // 2, "shared": 1}[args.episode_seeds]
    seeds = episode_seeds(args.seed, "evolve", distinct * args.episodes_per_candidate, generation)
    return np.tile(seeds.reshape(distinct, -1), (args.population // distinct, 1))


# ------------------------------------------------------------------------------------------------------- training

_UPDATES_PER_ITERATION = 32
_BATCHES_SORTED_TOGETHER = 8


class Phase(NamedTuple):
    """A stage's turn: there is more than one with --round-generations."""

    stage: str
    round: int
    items: Sequence[Any]  # what each of its iterations works on


def episodes_after(args: Args, rounds: int) -> int:
    return args.collect_episodes + rounds * args.round_episodes


def make_plan(args: Args) -> list[Phase]:
    """All iterations of a run. A larger --generations only appends to it."""
    plan, size = [], args.episodes_per_iteration
    for turn, generations in enumerate(chunks(range(args.generations), args.round_generations or args.generations)):
        fresh = chunks(range(episodes_after(args, turn - 1) if turn else 0, episodes_after(args, turn)), size)
        if turn or not args.load_memory:
            plan.append(Phase("collect", turn, fresh))
            if not turn and not args.load_vision:
                groups = math.ceil((args.collect_episodes - args.held_out_episodes) / size)
                plan.append(Phase("vision", turn, range(args.vision_epochs * groups)))
            updates = chunks(range(args.round_updates if turn else args.memory_updates), _UPDATES_PER_ITERATION)
            plan += [Phase("encode", turn, fresh), Phase("memory", turn, updates or [range(0)])]
        plan.append(Phase("evolve", turn, generations))
    return plan


Outcome = tuple[dict[str, float], int]  # an iteration's metrics, and the frames or steps that it went through


def averages(prefix: str, rows: Sequence[Mapping[str, Tensor]]) -> dict[str, float]:
    return {prefix + name: torch.stack([row[name] for row in rows]).mean().item() for name in (rows[0] if rows else ())}


def spread(prefix: str, values: np.ndarray) -> dict[str, float]:
    finite = values[np.isfinite(values)]
    statistics: dict[str, Callable[[np.ndarray], Any]] = {"": np.mean, "_min": np.min, "_max": np.max, "_std": np.std}
    return {prefix + name: float(measure(finite)) for name, measure in statistics.items() if len(finite)}


class Pipeline:
    """The state of a run, with a method for one iteration of each stage."""

    def __init__(self, args: Args, agent: Agent, run: Run[Tensors], ranks: Ranks) -> None:
        self.args, self.agent, self.run, self.crew = args, agent, run, Crew(ranks, run.tick)
        self.device, self.store = agent.seals.device, EpisodeStore(run.directory.absolute() / "episodes")
        self.source = f"{args.env_id} {args.seed} {args.action_repeat} {args.collect_policy}"
        self.strategy = make_strategy(args, len(agent.controller.weights))
        self.adams = {part: torch.optim.Adam(agent.get_submodule(part).parameters(), fused=True) for part in _PARTS[:2]}
        self.best: Tensors = {}  # V, M and C as they were at the best evaluation
        self.best_score, self.step_cap = -math.inf, args.step_limit

    def snapshot(self) -> Tensors:
        current = self.agent.tensors()
        groups = {"agent": current, "params": self.best or current, "strategy": self.strategy.tensors()}
        for part, adam in self.adams.items():
            for index, moments in adam.state_dict()["state"].items():
                groups[f"adam/{part}/{index}"] = {name: x.cpu().numpy().copy() for name, x in moments.items()}
        tensors = {f"{group}/{name}": x for group, members in groups.items() for name, x in members.items()}
        return tensors | {"best_score": np.array(self.best_score), "step_cap": np.array(self.step_cap)}

    def restore(self, tensors: Tensors) -> None:
        self.agent.load(named(tensors, "agent/"))
        self.strategy.load(named(tensors, "strategy/"))
        self.best_score, self.step_cap = float(tensors["best_score"]), int(tensors["step_cap"])
        self.best = named(tensors, "params/") if self.best_score > -math.inf else {}
        for part, adam in self.adams.items():
            for index, weight in enumerate(adam.param_groups[0]["params"]):
                for name, x in named(tensors, f"adam/{part}/{index}/").items():
                    # Fused Adam pairs numbers by their place in memory, so a moment needs its weight's layout.
                    empty = weight.new_empty(()) if name == "step" else torch.empty_like(weight)
                    adam.state[weight][name] = empty.copy_(torch.tensor(x))

    def collect(self, _: Phase | None, numbers: Sequence[int]) -> Outcome:
        """The first episodes are played by --collect-policy, and those of later rounds by the search's centre."""
        policy = self.args.collect_policy if numbers[0] < self.args.collect_episodes else "controller"
        options = dict(folder=str(self.store.folder), source=self.source, policy=policy)
        played = self.crew.run(
            "collect", self.agent, {"numbers": np.array(numbers)}, self.strategy.mean[None], **options
        )
        return spread("collect/return", played["return"]), int(played["length"].sum())

    def replace_lost_frames(self, numbers: Iterable[int]) -> None:
        lost = self.store.missing("frames", numbers)
        for _, group in itertools.groupby(lost, lambda number: number < self.args.collect_episodes):
            self.collect(None, list(group))

    def frames(self, numbers: Sequence[int]) -> np.ndarray:
        self.replace_lost_frames(numbers)
        return np.concatenate([self.store.read("frames", number, self.source)["frames"] for number in numbers])

    def encode(self, _: Phase | None, numbers: Sequence[int]) -> Outcome:
        self.replace_lost_frames(numbers)
        options = dict(folder=str(self.store.folder), source=self.source)
        lengths = self.crew.run("encode", self.agent, {"numbers": np.array(numbers)}, None, **options)["length"]
        count = int(lengths.sum())
        return {"encode/frames": count}, count

    def latents(self, numbers: Sequence[int]) -> list[Tensors]:
        if lost := self.store.missing("latents", numbers):
            self.encode(None, lost)
        source = latent_source(self.agent, self.source)
        return [self.store.read("latents", number, source) for number in numbers]

    def set_rate(self, part: str, rate: float, share: float) -> torch.optim.Adam:
        self.adams[part].param_groups[0]["lr"] = rate * (1 - 0.9 * share * self.args.anneal)
        return self.adams[part]

    def vision(self, phase: Phase, index: int) -> Outcome:
        """One pass over the shuffled frames of a few episodes."""
        args, vision, count = self.args, self.agent.vision, len(phase.items)
        epoch, group = divmod(index, count // args.vision_epochs)
        order = generator(args.seed, "epoch", epoch).permutation(range(args.held_out_episodes, args.collect_episodes))
        frames = self.frames(np.array_split(order, count // args.vision_epochs)[group].tolist())
        batches = np.array_split(torch.randperm(len(frames)).numpy(), max(len(frames) // args.vision_batch, 1))
        adam, rows = self.set_rate("vision", args.vision_learning_rate, index / count), []
        vision.train()
        for batch in batches:
            losses = vision.losses(to_images(frames[batch], self.device))
            adam.zero_grad()
            vision.backward(losses)
            adam.step()
            rows.append({name: loss.detach() for name, loss in losses.items()})
            self.run.tick(len(rows) / len(batches))
        vision.eval()
        if index == count - 1:
            self.agent.seal("vision")
            adam.state.clear()
        checked = self.check_vision() if index % 10 == 0 or index == count - 1 else {}
        return averages("losses/", rows) | checked, len(frames)

    @torch.no_grad()
    def check_vision(self) -> dict[str, float]:
        episodes = (self.frames([number]) for number in range(self.args.held_out_episodes))
        frames = np.concatenate([each[np.linspace(0, len(each) - 1, 10, dtype=int)[1:-1]] for each in episodes])
        vision, shown = self.agent.vision, frames[:: max(len(frames) // 12, 1)][:12]
        rebuilt = to_frames(vision.decode(vision.encode(to_images(shown, self.device))[0]))
        self.run.add_picture("reconstructions", np.vstack([np.hstack(list(shown)), np.hstack(list(rebuilt))]))
        return averages("held_out/", [vision.losses(to_images(part, self.device)) for part in chunks(frames, 64)])

    def memory_batches(self, turn: int, first_update: int, count: int) -> Iterator[tuple[Sequences, float]]:
        """Batches of episodes of like length, which need little padding, and the steps in an average one."""
        args, rng = self.args, generator(self.args.seed, "batches", turn, first_update)
        for group in chunks(range(count), _BATCHES_SORTED_TOGETHER):
            numbers = rng.integers(args.held_out_episodes, episodes_after(args, turn), len(group) * args.memory_batch)
            episodes = sorted(self.latents(numbers.tolist()), key=lambda episode: len(episode["reward"]))
            steps = sum(len(episode["reward"]) for episode in episodes) / len(group)
            batches = chunks(episodes, args.memory_batch)
            for place in rng.permutation(len(group)):
                yield to_sequences(batches[place], args.sample_latent, self.device), steps

    def memory(self, phase: Phase, updates: range) -> Outcome:
        args, memory, total, rows, work = self.args, self.agent.memory, phase.items[-1].stop, [], 0.0
        batches = self.memory_batches(phase.round, updates.start, len(updates))
        memory.train()
        for update, (batch, steps) in zip(updates, batches, strict=True):
            rate = args.memory_learning_rate * (0.01 + 0.99 * args.memory_decay**update)
            adam, losses = self.set_rate("memory", rate, update / total), memory_losses(memory, batch, steps)
            adam.zero_grad()
            losses["memory"].backward()
            nn.utils.clip_grad_value_(memory.parameters(), 1.0)
            adam.step()
            rows.append({name: loss.detach() for name, loss in losses.items()})
            work += steps
            self.run.tick(len(rows) / len(updates))
        memory.eval()
        if updates.stop == total:
            self.choose_dream_starts(phase.round)
            self.agent.seal("memory")
        due = updates.stop == total or updates.start % (10 * _UPDATES_PER_ITERATION) == 0
        return averages("losses/", rows) | (self.check_memory() if due else {}), int(work)

    @torch.no_grad()
    def choose_dream_starts(self, turn: int) -> None:
        """From the latest episodes, which are the most like the controller's own."""
        args, memory, rows = self.args, self.agent.memory, []
        for numbers in chunks(range(episodes_after(args, turn))[-1000:], args.episodes_per_iteration):
            episodes = self.latents(numbers)
            posteriors = [dict(each, mu=np.hstack([each["mu"], each["logvar"]])) for each in episodes]
            table = to_sequences(posteriors, False, self.device).z[:-1]
            if args.dream_starts == "first":
                rows.append(table[0].clone())
            else:
                batch = to_sequences(episodes, args.sample_latent, self.device)
                moments = torch.cat([table[batch.valid.bool()], *memory.replay(batch)], -1)
                rows.append(moments[torch.randint(len(moments), [2 * len(episodes)])])
        starts = torch.cat(rows)
        memory.starts.copy_(starts[torch.arange(_DREAM_STARTS) % len(starts)])

    @torch.no_grad()
    def check_memory(self) -> dict[str, float]:
        """M should beat a Gaussian around the present z, and do worse when it is told other episodes' actions."""
        batch = to_sequences(self.latents(range(self.args.held_out_episodes)), self.args.sample_latent, self.device)
        real, shuffled, steps = batch.valid.bool(), batch.action.clone(), batch.valid.sum().item()
        shuffled[real] = batch.action[real][torch.randperm(int(steps))]
        losses = memory_losses(self.agent.memory, batch, steps)
        misled = memory_losses(self.agent.memory, batch._replace(action=shuffled), steps)
        losses["latent_shuffled_actions"] = misled["latent"]
        variance = (batch.z[1:] - batch.z[:-1])[real].square().mean(0)
        losses["latent_standing_still"] = 0.5 * (2 * math.pi * math.e * (variance + 1e-12)).log().mean()
        return averages("held_out/", [losses])

    @torch.no_grad()
    def whiten_inputs(self) -> None:
        count = min(self.args.collect_episodes, self.args.episodes_per_iteration)
        batch = to_sequences(self.latents(range(count)), self.args.sample_latent, self.device)
        controller, states = self.agent.controller, self.agent.memory.replay(batch)
        controller.whiten(controller.inputs(batch.z[:-1][batch.valid.bool()], states))

    def evolve(self, _: Phase, generation: int) -> Outcome:
        args, strategy = self.args, self.strategy
        if generation == 0 and args.components:
            self.whiten_inputs()
        candidates, seeds = strategy.ask(), generation_seeds(args, generation)
        options = {"max_steps": self.step_cap, "patience": args.patience}
        if args.train_in == "dream":
            options = {"max_steps": min(self.step_cap, args.dream_steps or self.step_cap)}
        played = self.crew.run(args.train_in, self.agent, {"seeds": seeds.ravel()}, candidates, **options)
        returns, lengths = played["return"].reshape(seeds.shape), np.nan_to_num(played["length"])
        fitness = returns.mean(1) if args.fitness == "mean" else returns.min(1)
        require(np.isfinite(fitness).any(), "no candidate has a finite fitness: train M with a lower learning rate")
        strategy.tell(candidates, fitness)
        if args.cap_time:
            self.step_cap = min(max(2 * int(lengths.mean()), 1), args.step_limit)
        metrics = {"charts/generation": generation + 1, "charts/sigma": float(strategy.sigma.mean())}
        metrics |= spread("charts/episodic_return", returns) | spread("charts/episodic_length", lengths)
        metrics |= spread("charts/fitness", fitness)
        if generation in (0, args.generations - 1) or (generation + 1) % args.eval_every == 0:
            metrics |= self.check_controller()
        return metrics, int(lengths.sum())

    def check_controller(self) -> dict[str, float]:
        """Score the search's centre. A dream score far above the game's means that C exploits M's errors."""
        args, agent, metrics = self.args, self.agent, dict[str, float]()
        for venue, count in {"game": args.eval_episodes, "dream": args.eval_dreams}.items():
            if venue in ("game", args.train_in):
                rows = {"seeds": episode_seeds(args.seed, "validate", count)}
                played = self.crew.run(venue, agent, rows, self.strategy.mean[None], max_steps=args.step_limit)
                metrics |= spread(f"eval/{venue}_return", played["return"])
        venue = "game" if args.select_in_game else args.train_in
        score = metrics.get(f"eval/{venue}_return", -math.inf)
        outdated = venue == "dream" and self.best and self.best["seals"][1].tolist() != agent.seals[1].tolist()
        if score > (-math.inf if outdated else self.best_score):  # a record in an earlier M's dream counts no more
            agent.controller.weights.copy_(torch.from_numpy(self.strategy.mean))
            agent.seal("controller")
            self.best, self.best_score = agent.tensors(), score
        elif args.fall_back and self.best and isinstance(self.strategy, OpenEs):
            self.strategy.mean = self.best["controller.weights"].astype(float)
        return metrics | {"eval/best_return": self.best_score}

    def test(self) -> dict[str, Any]:
        """Score the best agent and random play on unseen episodes. test.json keeps those that are done."""
        args, agent = self.args, copy.deepcopy(self.agent).cpu()
        agent.load(self.best)
        scores = Scores(self.run.directory / "test.json", self.best["seals"][-1].tobytes().hex())
        if scores.result.get("episodes") != args.test_episodes:
            seeds, size = episode_seeds(args.seed, "test", args.test_episodes), args.episodes_per_task
            done = min(len(scores.returns), len(seeds)) // size * size  # whole tasks
            returns = scores.returns[:done]
            self.run.begin_stage("test", len(seeds) - done)
            crew = Crew(self.crew.ranks, lambda _: self.run.tick(len(returns) - done))
            for part in chunks(seeds[done:], size * crew.ranks.size):
                returns += score_episodes(crew, agent, "trained", part)["return"].tolist()
                scores.save(returns)
            chance = score_episodes(crew, agent, "random", seeds)["return"]
            film(self.run.directory / "test.gif", agent, "trained", int(seeds[0]), reference=True)
            scores.save(returns, summarise(np.array(returns)) | {"random_score": float(chance.mean())})
        return scores.result


def first_agent(args: Args) -> Agent:
    torch.manual_seed(args.seed)
    agent = Agent(args)
    for part, source in (("vision", args.load_vision or args.load_memory), ("memory", args.load_memory)):
        if tensors := starting_weights(args, source):
            agent.adopt(part, named(tensors, "params/"), source)
    return agent


def check_room(args: Args, ranks: int) -> None:
    """Refuse a run that cannot fit in memory, or its episodes on disk."""
    with torch.device("meta"):
        agent = Agent(args)
    frame, weights = math.prod(FRAME_SHAPE), len(agent.controller.weights)
    steps = math.ceil(min(args.collect_steps or args.step_limit, args.step_limit) / args.action_repeat)
    if args.env_id == "doom":
        steps = min(steps, math.ceil(700 / args.action_repeat))  # few collecting players live longer
    model = 4 * sum(x.numel() for x in agent.state_dict().values())
    vision = 2 * args.episodes_per_iteration * steps * frame + args.vision_batch * args.vision_width * 2**17
    memory = args.memory_batch * steps * 48 * (args.memory_width + args.mixtures * args.latent_size)
    search = 32 * weights * (args.population + weights * (args.optimizer == "cma"))
    search += 64 * args.population * args.episodes_per_candidate
    rank = 2**28 + 3 * model + 2 * args.episodes_per_task * steps * frame + 16 * args.dreams_per_task * weights
    flags = "--episodes-per-iteration, --episodes-per-task, --population, --num-workers, or the batches and widths"
    machine.require_memory(12 * model + max(vision, memory) + search + ranks * rank, machine.free_memory(), flags)
    store, plan = EpisodeStore(Path(args.run_dir or "runs") / "episodes"), make_plan(args)
    planned = [number for phase in plan if phase.stage == "collect" for part in phase.items for number in part]
    left = set(store.missing("frames", planned)) & set(store.missing("latents", planned))
    store.require_room(len(left), steps, frame + 4 * args.latent_size)


def iterate(args: Args, run: Run[Tensors], pipeline: Pipeline) -> bool:
    """Go through the plan, or through --stage. True if no iteration is left."""
    plan = [(phase, place) for phase in make_plan(args) for place in range(len(phase.items))]
    current = None
    for iteration in run.iterations(pipeline.snapshot()):
        phase, place = plan[iteration]
        if args.stage not in ("all", phase.stage):
            finished = any(earlier.stage == args.stage for earlier, _ in plan[:iteration])
            require(finished, f"--stage {args.stage} is not due: run --stage {phase.stage} --resume first")
            run.say(f"The stage {args.stage} is finished. The next is {phase.stage}.")
            return False
        if phase is not current:
            run.begin_stage(phase.stage, len(phase.items) - place)
            current = phase
        torch.manual_seed(int(generator(args.seed, "torch", iteration).integers(2**63)))
        metrics, work = getattr(pipeline, phase.stage)(phase, phase.items[place])
        run.record(pipeline.snapshot(), metrics, work)
        if place == len(phase.items) - 1:
            run.save()
    return True


def lead_training(args: Args, ranks: Ranks) -> dict[str, Any]:
    device = machine.torch_device_name(args.device, torch.cuda.is_available())
    check_installed(args.env_id)
    if args.optimizer == "cma":
        import_optional("cma", "--optimizer cma")
    check_room(args, min(ranks.size, machine.cores()))
    agent, count = first_agent(args).to(device), sum(len(phase.items) for phase in make_plan(args))
    tested: dict[str, Any] = {}
    run = Run[Tensors](args, dict, count, 1, score_tag="eval/game_return", score_episodes=1, holds_best=True)
    with run, threads(args.num_threads or machine.cores()):
        run.say(f"V and M train on the {device}, and {ranks.size} rank(s) play.")
        pipeline = Pipeline(args, agent, run, ranks)
        if run.saved:
            pipeline.restore(run.saved)
        if iterate(args, run, pipeline) and args.stage in ("all", "test") and args.test_episodes:
            run.say("Testing the best controller. If this is stopped, --resume continues it.")
            test = tested["test"] = pipeline.test()
            run.say(f"Test score {test['score']:.0f} +- {test['score_sem']:.0f}; random {test['random_score']:.0f}")
    return run.summary | tested


def on_ranks(verb: str, args: Args | EvalArgs, lead: Callable[[Any, Ranks], dict[str, Any]]) -> dict[str, Any]:
    machine.reuse_freed_memory()
    again = {"verb": verb, "args": json.loads(json.dumps(vars(args), default=str))}
    with ExitStack() as games:
        size = args.num_workers or machine.cores()
        return run_job(lambda ranks: lead(args, ranks), Worker(games), size, Path(__file__), again)


def train(args: Args) -> dict[str, Any]:
    """Train, or resume, and return the run's summary. Under your own mpiexec it returns on rank 0 only."""
    return on_ranks("train", args, lead_training)


# ----------------------------------------------------------------------------------------------------- evaluation

_PRETRAINED = Path(__file__).parent / "pretrained"


def score_episodes(crew: Crew, agent: Agent, policy: str, seeds: np.ndarray, reference: bool = True) -> Tensors:
    limit = agent.args.step_limit
    if policy != "trained":
        return crew.run("baseline", agent, {"seeds": seeds}, policy=policy, max_steps=limit)
    reference &= agent.args.env_id == "carracing"  # Doom has one kind of frame
    weights = agent.controller.weights.numpy()[None]
    return crew.run("game", agent, {"seeds": seeds}, weights, max_steps=limit, reference=reference)


@torch.inference_mode()
def film(path: Path, agent: Agent, policy: str, seed: int, reference: bool) -> None:
    """The game, what V makes of it, and beside them the same controller playing in M's dream."""
    args, weights = agent.args, agent.controller.weights[None]
    dreams = (step[1] for n in itertools.count(seed) for step in dream(agent, weights, np.array([n]), args.step_limit))
    every = math.ceil(4 / args.action_repeat)
    with make_game(args.env_id, action_repeat=args.action_repeat, reference=reference) as game, threads(1):
        frames = game.reset(seed, max_steps=args.step_limit)[None]
        if policy == "trained":
            latents = (torch.cat([now.z, next(dreams)]) for now in play(agent, weights, [game], frames, [seed]))
            views = (to_frames(agent.vision.decode(z)) for z in itertools.islice(latents, 0, None, every))
            pictures = [side_by_side(game.picture(), *each) for each in views]
        else:
            steps = play_baseline(policy, game, generator(seed, policy))
            pictures = [game.picture() for _ in itertools.islice(steps, 0, None, every)]
    save_gif(path, pictures, (35 if args.env_id == "doom" else 50) / (every * args.action_repeat))


def load_agent(path: Path) -> Agent:
    checkpoint = load_checkpoint(path, Args.method)
    agent = Agent(Args.from_settings(checkpoint.settings))
    for part in _PARTS:
        agent.adopt(part, named(checkpoint.tensors, "params/"), path)
    return agent


def lead_evaluation(args: EvalArgs, ranks: Ranks) -> dict[str, Any]:
    if args.video:
        check_output_path(Path(args.video), "--video", ".gif")
    agent = load_agent(Path(args.checkpoint or _PRETRAINED / f"world_models_{args.env_id or 'carracing'}.safetensors"))
    env_id = agent.args.env_id
    require(args.env_id in (None, env_id), f"{args.checkpoint} plays {env_id}, not {args.env_id}: drop --env-id")
    if args.policy not in ("trained", "random", SCRIPTED[env_id]):
        raise UserError(f"--policy {args.policy} does not play {env_id}: give {SCRIPTED[env_id]}, or change --env-id")
    check_installed(env_id)
    seeds = episode_seeds(args.seed, "test", args.episodes)
    with tqdm(total=len(seeds), unit="episode") as bar:
        crew = Crew(ranks, lambda share: bar.update(int(share * len(seeds)) - bar.n))
        played = score_episodes(crew, agent, args.policy, seeds, not args.fast_frames)
    if args.video:
        film(Path(args.video), agent, args.policy, int(seeds[0]), not args.fast_frames)
    facts = {"env_id": env_id, "policy": args.policy, "action_repeat": agent.args.action_repeat}
    return summarise(played["return"]) | {"length": float(played["length"].mean())} | facts


def evaluate(args: EvalArgs) -> dict[str, Any]:
    return on_ranks("eval", args, lead_evaluation)


def main() -> None:
    if again := handed_over():  # this is a rank that `train` or `evaluate` started
        _ = train(Args(**again["args"])) if again["verb"] == "train" else evaluate(EvalArgs(**again["args"]))
    else:
        run_command(Args.for_command(sys.argv[1:]), train, EvalArgs, evaluate)


if __name__ == "__main__":
    main()
