"""World Models (Ha and Schmidhuber 2018, arXiv:1803.10122), with a controller evolved on MPI ranks.

    python es_world_models_mpi.py --preset cpu                             learn to drive from pixels, on a laptop
    python es_world_models_mpi.py --preset cpu --env-id doom               learn to dodge fireballs, inside a dream
    python es_world_models_mpi.py --preset cpu --env-id mygame:Catch-v0    any Gymnasium environment
    python es_world_models_mpi.py eval --video drive.gif                   score and watch the bundled policy

Vision (V) is a VAE that compresses a frame into a latent z. Memory (M) is an MDN-RNN that predicts the next z, and so
can dream the game. A linear controller (C) acts on z and M's state, and an evolution strategy searches its weights.
docs/world_models.md lists the differences from the original.

`train` goes through the paper's steps. Each is a stage, made of iterations that write one row of the log:

    collect_rollouts    the ranks play episodes (`rollout`) and store their frames
    train_vae           V learns to reconstruct the frames (`Vae.losses`)
    encode_rollouts     the ranks turn each frame into the mean and variance of its z
    train_mdn_rnn       M learns P(z[t+1] | z[t], a[t], h[t]) (`mdn_rnn_losses`)
    ranks.broadcast     every rank gets V and M. Then, in each generation:
        es.ask          sample P controllers
        ranks.map       score them in the game (`episode_returns`) or in M (`dream_returns`), and gather the returns
        es.tell         move the search distribution towards the fitter ones
        keep_best       every few generations, once `validate_controller` has scored the mean: keep it, or fall back

With --round-generations these steps repeat (iterative training): C collects more episodes, M trains on, V stays frozen.

Shapes: B frames or episodes of a batch, T steps, Z latent size, H hidden size of M, K mixture components,
A action size, P population, N weights of a controller, E episodes per candidate.
"""

import copy
import itertools
import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from common.cli import answer_help_early, run_command

answer_help_early(globals(), extra="world-models")  # so that --help does not wait for the imports below

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from common import machine
from common.checkpoint import BUNDLED_POLICIES, Checkpoint, Tensors, load_checkpoint, named
from common.errors import import_optional, require
from common.files import check_output_path, save_gif
from common.flags import Count, Inherited, JsonObject, Needs, Range, RunArgs, Seed, check_fields, note_idle_flags
from common.machine import idle_worker_notes
from common.messages import progress_bar, say
from common.mpi_launch import launch_ranks, must_launch_ranks
from common.torch_tools import describe, mean_losses, pick_device, restore, seeded, snapshot, store_as, threads
from envs.gym.naming import env_changes
from envs.gym.trained_policy import Act, Inputs, TrainedPolicy
from envs.pixels.catalog import find_game, game_saved_in, require_same_spaces, workers_for
from envs.pixels.dataset import Dataset, EpisodeFiles, require_disk_space
from envs.pixels.game_pool import closing_games, reset_games
from envs.pixels.interface import Game
from envs.pixels.players import epsilon_greedy, make_collector, play_baseline, side_by_side
from envs.pixels.scores import Scores, summarise
from envs.pixels.spec import GameSpec
from extras.world_models.agent_parts import PARTS, digest_of, load_part, load_pretrained_parts, mark_finished
from extras.world_models.lstm import LSTM
from extras.world_models.memory_estimate import require_memory
from extras.world_models.rank_pool import RankPool, open_ranks
from extras.world_models.stages import StagedRun, chunks, open_staged_run

__all__ = ["Args", "EvalArgs", "evaluate", "main", "train"]

PRESETS: dict[str, dict[str, Any]] = {
    "paper": dict(checkpoint_every=None),
    "cpu": dict(
        action_repeat=4, collect_policy="scripted", collect_noise=0.5, episodes_per_iteration=100,
        collect_per_task=None, dreams_per_task=256,
        vision="patch-vae", vision_width=16, vision_batch=32, vision_learning_rate=1.5e-3, anneal=True,
        memory_batch=16, memory_learning_rate=4e-3, mixtures=3, sample_latent=False, done_weight=1.0,
        episode_seeds="shared", weight_decay=0.0, fall_back=False,
    ),
    "smoke": dict(
        action_repeat=4, max_steps=48, collect_episodes=5, held_out_episodes=2, episodes_per_iteration=3,
        latent_size=4, vision_width=2, vision_epochs=1, vision_batch=16, vision_learning_rate=1e-3,
        memory_width=8, mixtures=2, memory_updates=4, memory_batch=2, done_coef=1.0, reward_coef=1.0,
        generations=3, population=4, episodes_per_candidate=1, eval_every=2, eval_episodes=2, eval_dreams=2,
        test_episodes=2, episodes_per_task=2, collect_per_task=None, dreams_per_task=3, checkpoint_every=1,
    ),
}  # fmt: skip

# What each game changes in a preset. "other" stands for any Gymnasium environment.
_DOOM = dict(train_in="dream", controller="zch", collect_policy="sticky", done_coef=1.0, episodes_per_task=2)
ENV_PRESETS: dict[str, dict[str, dict[str, Any]]] = {
    "carracing": {
        "cpu": dict(
            collect_policy="sticky", collect_episodes=1000, collect_steps=400, random_start=True,
            vision="vae", vision_width=8, latent_size=20, vision_epochs=3, kl_tolerance=1.2,
            memory_width=128, memory_updates=3000, reward_coef=2.0, components=64, patience=40,
            generations=100, population=48, episodes_per_candidate=3, episodes_per_task=36, sigma=0.04,
            average_decay=0.9, eval_every=10, eval_episodes=72,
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
    "other": {
        "paper": dict(vision="sprite-vae", done_coef=1.0, reward_coef=1.0, normalize_rewards=True),
        "cpu": dict(
            action_repeat=1, collect_policy="sticky", collect_noise=0.2, collect_episodes=2000, collect_steps=150,
            vision="sprite-vae", latent_size=16, vision_epochs=2, kl_tolerance=0.0,
            memory_width=128, memory_updates=4000, done_coef=3.0, reward_coef=3.0, normalize_rewards=True,
            dream_end="expected", components=32, round_generations=50, round_episodes=500, round_updates=2000,
            generations=150, population=32, episodes_per_candidate=8, episodes_per_task=64, sigma=0.2,
            eval_every=10, eval_episodes=128, eval_dreams=512, select_in_game=True,
        ),
        "smoke": dict(vision="sprite-vae", normalize_rewards=True),
    },
}  # fmt: skip

# The flags that a loaded V, M or C brings along.
_VISION_FLAGS = ("env_id", "render_frames", "vision", "latent_size", "vision_width")
_MEMORY_FLAGS = (
    "memory_width", "mixtures", "layer_norm", "normalize_rewards", "dream_starts", "action_repeat", "buttons",
)  # fmt: skip
_CONTROLLER_FLAGS = ("controller", "components")
_VAE_FLAGS = (
    "vision latent_size vision_width vision_epochs vision_batch vision_learning_rate kl_tolerance bright_weight "
    "sample_latent"
)
_LOSS_FLAGS = ("bright_weight", "done_coef", "reward_coef")  # the last two decide which heads M has

Stage = Literal["all", "collect", "vision", "encode", "memory", "evolve", "test"]


@dataclass(frozen=True, kw_only=True)
class Args(RunArgs):
    """Train a world model and evolve a controller for it. `eval` scores one."""

    # The game
    env_id: str = "carracing"
    """game to learn: carracing, doom, a Gymnasium id, module:Id-v0 or module:factory"""
    env_kwargs: JsonObject = None
    """keyword arguments of a Gymnasium environment, as JSON: '{"size": 10}'"""
    render_frames: bool = False
    """show the agent what a Gymnasium environment renders, instead of its observation"""
    stage: Stage = "all"
    """run only this stage; those before it must be finished in --run-dir"""
    action_repeat: int = 1
    """frames of the game for which each action is held"""
    max_steps: int | None = None
    """frames after which an episode is truncated; by default the game's limit, or else 1000"""

    # The data set
    collect_episodes: Annotated[Count, Range(2, 10**6)] = 10_000
    """number of episodes to collect for training V and M"""
    collect_steps: int | None = None
    """frames after which a collected episode is truncated; by default --max-steps"""
    collect_policy: Literal["network", "sticky", "scripted"] = "network"
    """policy that collects. network: a random controller for each episode;
    sticky: random actions that are held for a while, which for the car alternate with a scripted driver;
    scripted: the game's scripted baseline, which is a Gymnasium environment's scripted_action()"""
    collect_noise: Annotated[float, Range(0, 1)] = 0.0
    """share of the time for which sticky random actions override the policy while collecting"""
    random_start: bool = False
    """start the car on a random tile while collecting"""
    held_out_episodes: Annotated[int, Range(1, 10**6)] = 50
    """number of collected episodes that are held out to validate V and M"""
    episodes_per_iteration: Annotated[int, Range(1, 10**6)] = 64
    """episodes that are collected, shuffled for V, or encoded at a time; this bounds the memory in use"""
    round_generations: Annotated[int, Range(0, 10**7)] = 0
    """generations per round of iterative training, after which C collects episodes and M trains on; 0 for one round"""
    round_episodes: Annotated[int, Range(1, 10**6)] = 100
    """episodes that each later round adds to the data set"""
    round_updates: Annotated[int, Range(0, 10**7)] = 500
    """gradient steps of M in each later round"""

    # V, the VAE
    vision: Literal["vae", "vae-gan", "patch-vae", "sprite-vae", "split-vae", "none"] = "vae"
    """kind of V. vae: the paper's; vae-gan: a VAE-GAN; patch-vae: cheaper, on patches; sprite-vae: keeps small objects;
    split-vae: codes bright pixels separately; none: for a vector observation, which is standardised and used as z"""
    latent_size: Annotated[int, Range(1, 4096)] = 32
    """size of the latent vector z"""
    vision_width: Annotated[int, Range(1, 4096)] = 32
    """channels of V's first layer; the other layers grow with it"""
    vision_epochs: Annotated[int, Range(1, 10**5)] = 10
    """passes of V's training over the collected frames"""
    vision_batch: Annotated[int, Range(2, 10**6)] = 100
    """frames in each of V's minibatches"""
    vision_learning_rate: Annotated[float, Range(0, 1)] = 1e-4
    """learning rate of V's Adam optimiser"""
    kl_tolerance: Annotated[float, Range(0, 1e4)] = 0.5
    """free bits: V's loss ignores a total KL divergence below this times --latent-size; vae-gan has no such floor"""
    bright_weight: Annotated[float, Range(0, 1e4)] = 0.0
    """weight in V's loss of pixels that are bright in red, as fireballs are; without it split-vae ignores them"""
    load_vision: Path | None = None
    """take V from this checkpoint or run folder instead of training it"""

    # M, the MDN-RNN
    memory_width: Annotated[int, Range(1, 4096)] = 256
    """hidden size of M's LSTM"""
    mixtures: Annotated[int, Range(1, 4096)] = 5
    """number of Gaussians in the mixture for each dimension of the next z"""
    layer_norm: bool = False
    """normalise the LSTM's gates and cell; like dropout, this makes M slower"""
    memory_dropout: Annotated[float, Range(0, 0.9)] = 0.0
    """dropout probability of the z and h that M reads in training, with one mask for each episode"""
    memory_updates: Annotated[Count, Range(0, 10**7)] = 4000
    """gradient steps of M; 0 leaves it untrained"""
    memory_batch: Annotated[int, Range(1, 10**5)] = 100
    """whole episodes in each of M's minibatches"""
    memory_learning_rate: Annotated[float, Range(0, 1)] = 1e-3
    """learning rate of M's Adam optimiser"""
    memory_decay: Annotated[float, Range(0, 1)] = 1.0
    """decay per update of M's learning rate, towards a hundredth of its first value"""
    anneal: bool = False
    """also anneal V's and M's learning rates linearly to a tenth over each stage"""
    done_coef: Annotated[float, Range(0, 1e4)] = 0.0
    """weight of M's loss for predicting the end of the game; 0 drops the done head"""
    done_weight: Annotated[float, Range(1e-6, 100)] = 10.0
    """weight of a terminal step in the done loss, where any other step has 1"""
    reward_coef: Annotated[float, Range(0, 1e4)] = 0.0
    """weight of M's loss for predicting the reward; 0 drops the reward head, and a dream pays 1 per frame"""
    normalize_rewards: bool = False
    """predict rewards in units of their root mean square, so that --reward-coef suits any game"""
    buttons: bool = False
    """give Doom's M the button that an action presses, not its exact value, which C could exploit in the dream"""
    dream_starts: Literal["first", "anywhere"] = "first"
    """where dreams start: at first frames, or at any recorded step, with the state that M had there"""
    load_memory: Path | None = None
    """take M from this checkpoint or run folder, and V too unless --load-vision is given"""

    # C, the controller
    controller: Literal["z", "zh", "zc", "zch", "z-hidden"] = "zh"
    """inputs of C: z, and the LSTM's output h or cell c; z-hidden puts a hidden layer of 40 units after z"""
    components: Annotated[int, Range(0)] = 0
    """number of whitened principal components of those inputs that C reads; 0 gives it the inputs as they are"""
    sample_latent: bool = True
    """sample z from V's posterior; otherwise use its mean"""
    train_in: Literal["game", "dream"] = "game"
    """where candidates are scored: in the real game, or in M's dream"""
    temperature: Annotated[float, Range(1e-6, 100)] = 1.0
    """temperature of M's samples; above 1 the dream is more random than M believes the game to be"""
    dream_dropout: Annotated[float, Range(0, 0.9)] = 0.0
    """dropout probability in a dream, with a new mask at every step, so that C cannot rely on one M's errors"""
    dream_steps: int | None = None
    """frames after which a training dream is truncated; by default --max-steps"""
    dream_end: Literal["threshold", "sample", "expected"] = "threshold"
    """how a dream ends. threshold: once the predicted probability of ending exceeds 1 / (1 + --done-weight);
    sample: at random, with the predicted probability;
    expected: it goes on, with its rewards weighted by the probability of being alive"""
    load_model: Path | None = None
    """take V, M and C from this checkpoint or run folder, and begin a new search around that C"""

    # The evolution strategy
    optimizer: Literal["cma", "ga", "pepg", "ses", "oes"] = "cma"
    """evolution strategy: CMA-ES, a genetic algorithm, PEPG, PEPG with an elite mean, or OpenAI's ES"""
    generations: Annotated[Count, Range(1, 10**6)] = 2000
    """budget in generations of the evolution strategy"""
    population: Annotated[int, Range(2, 10**6)] = 64
    """candidates per generation, whatever the number of workers"""
    episodes_per_candidate: Annotated[int, Range(1, 10**5)] = 16
    """episodes that each candidate plays in a generation"""
    fitness: Literal["mean", "min"] = "mean"
    """statistic of a candidate's returns that is its fitness"""
    episode_seeds: Literal["own", "paired", "shared"] = "paired"
    """common random numbers. own: each candidate has its own episodes; paired: candidates i and i + P/2 share them;
    shared: the whole generation does"""
    epsilon: Annotated[float, Range(0, 1)] = 0.0
    """probability of a random action while a candidate is scored in the game, so that it may find a sparse reward"""
    antithetic: bool = True
    """use antithetic (mirrored) noise in oes, as pepg and ses always do"""
    sigma: Annotated[float, Range(1e-6, 100)] = 0.1
    """initial standard deviation of the search distribution"""
    sigma_decay: Annotated[float, Range(0, 1)] = 0.999
    """decay per generation of that standard deviation; cma adapts its own"""
    sigma_limit: Annotated[float, Range(0, 1e4)] = 0.02
    """standard deviation at which the decay stops"""
    learning_rate: Annotated[float, Range(0, 1e4)] = 0.01
    """learning rate of the Adam optimiser in pepg and oes"""
    weight_decay: Annotated[float | None, Range(0, 1e4)] = None
    """penalty on a candidate's mean squared weight, subtracted from its fitness (cma, ga) or its centred rank (others);
    by default 0.01 for cma and 0.005 for the others"""
    average_decay: Annotated[float, Range(0, 0.999)] = 0.0
    """decay per generation of a moving average of the search's mean, which is evaluated and saved in its place"""
    cap_time: bool = False
    """truncate training episodes at twice the last generation's mean length"""
    patience: Annotated[int, Range(0, 10**7)] = 0
    """frames without a new tile after which a car's training episode is truncated; 0 for no such limit"""

    # Evaluation
    eval_every: Annotated[int, Range(1, 10**5)] = 25
    """generations between evaluations of the search distribution's mean, always on the same episodes"""
    eval_episodes: Annotated[int, Range(1, 10**5)] = 100
    """number of episodes in the real game in each evaluation"""
    eval_dreams: Annotated[int, Range(1, 10**5)] = 1024
    """number of dreams in each evaluation, under --train-in dream"""
    select_in_game: bool = False
    """keep the controller that is best in the game, even when training in the dream"""
    fall_back: bool = True
    """reset the mean of pepg, ses and oes to the best controller after an evaluation that sets no record"""
    test_episodes: Annotated[int, Range(0, 10**5)] = 100
    """number of unseen episodes for the final score; 0 skips the test"""

    # Parallelism
    num_workers: Annotated[int | None, Range(1, 4096)] = None
    """MPI ranks to start, by default one per core; 1 needs no MPI. Under your own mpiexec, its ranks are used"""
    episodes_per_task: Annotated[int, Range(1, 256)] = 16
    """episodes that a rank plays as one batch; unlike --num-workers, this changes floating-point results"""
    collect_per_task: Annotated[int | None, Range(1, 256)] = 1
    """episodes that a rank plays as one batch while collecting; None for --episodes-per-task"""
    dreams_per_task: Annotated[int, Range(1, 10**5)] = 16
    """dreams that a rank plays as one batch; with few ranks, hundreds are faster"""
    num_threads: Annotated[int | None, Range(1, 4096)] = None
    """CPU threads that train V and M; by default OMP_NUM_THREADS, or one per core"""
    encode_on_device: bool = False
    """let every rank run V on --device, rather than on its own core; this changes the rounding"""

    # Not flags: the name in checkpoints, the presets, what may change on --resume, and what a loaded part sets.
    method: ClassVar = "world_models"
    presets: ClassVar = PRESETS
    env_presets: ClassVar = ENV_PRESETS
    may_change: ClassVar = (*RunArgs.may_change, "generations", "test_episodes", "num_threads")
    per_launch: ClassVar = (*RunArgs.per_launch, "stage", "num_workers", "encode_on_device")
    if_not_saved: ClassVar = dict(  # values for flags that an older checkpoint lacks
        env_kwargs=None, render_frames=False, layer_norm=False, normalize_rewards=False, collect_per_task=None,
        average_decay=0.0,
    )  # fmt: skip
    inherited: ClassVar = {
        "load_vision": Inherited(_VISION_FLAGS, defaults=("bright_weight",), environment=("env_kwargs",)),
        "load_memory": Inherited(_VISION_FLAGS + _MEMORY_FLAGS, defaults=_LOSS_FLAGS, environment=("env_kwargs",)),
        "load_model": Inherited(
            _VISION_FLAGS + _MEMORY_FLAGS + _CONTROLLER_FLAGS,
            defaults=(*_LOSS_FLAGS, "done_weight", "sample_latent"),
            environment=("env_kwargs",),
        ),
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        episode_frames = Range(1, self.game.step_bound)
        episode_frames.check("action_repeat", self.action_repeat)
        episode_frames.check("max_steps", self.max_steps)
        episode_frames.check("collect_steps", self.collect_steps)
        episode_frames.check("dream_steps", self.dream_steps)
        require(self.held_out_episodes < self.collect_episodes, "--held-out-episodes must be below --collect-episodes")
        if self.load_model:
            alone = not (self.load_vision or self.load_memory)
            require(alone, "--load-model brings its own V and M: drop --load-vision and --load-memory")
        if self.buttons:
            require(self.game.has_buttons, f"{self.env_id} has no buttons: give --no-buttons")
        if self.vision in ("vae-gan", "sprite-vae"):
            require(not self.bright_weight, f"--vision {self.vision} needs --bright-weight 0")
        if self.vision == "split-vae":
            require(self.latent_size > 3, "--vision split-vae needs a --latent-size above 3")
        self._check_population()
        if self.train_in == "dream":
            self._check_dream()

    def _check_population(self) -> None:
        size = self.population
        name = self.optimizer
        least = {"ga": 10, "ses": 10, "cma": 4}.get(name, 2)
        require(size >= least, f"--population {size} is too small for --optimizer {name}: give at least {least}")
        if size % 2:
            odd = f"--population {size} is odd"
            require(not self.mirrors_noise, f"{odd}, and --optimizer {name} mirrors its noise: give {size + 1}")
            require(
                self.episode_seeds != "paired",
                f"{odd}, and --episode-seeds is paired: give {size + 1}, or --episode-seeds shared",
            )

    def _check_dream(self) -> None:
        require(self.memory_updates or self.loads_memory, "an untrained M cannot dream: give --train-in game")
        head, coef = ("done", self.done_coef) if self.game.pays_for_survival else ("reward", self.reward_coef)
        require(coef, f"a dream of {self.env_id} needs M's {head} head: give --{head}-coef 1, or --train-in game")

    @classmethod
    def preset_for(cls, preset: str, env_id: str) -> dict[str, Any]:
        return super().preset_for(preset, env_id if env_id in ENV_PRESETS else "other")

    @property
    def flag_needs(self) -> list[Needs]:
        dream_flags = "dream_steps dream_dropout eval_dreams dreams_per_task select_in_game"
        trains_vision = not (self.load_vision or self.loads_memory)
        trains_memory = not self.loads_memory or self.round_generations
        return [
            Needs("a game with a track", self.game.has_track, "random_start patience"),
            Needs("--round-generations", self.round_generations, "round_episodes round_updates"),
            Needs("a V to train", trains_vision, "vision_epochs vision_learning_rate kl_tolerance"),
            Needs("an M to train", trains_memory, "memory_learning_rate memory_decay memory_dropout"),
            Needs("another --vision than vae-gan", self.vision != "vae-gan", "kl_tolerance"),
            Needs("--done-coef", self.done_coef, "done_weight dream_end"),
            Needs("--reward-coef", self.reward_coef, "normalize_rewards"),
            Needs("--train-in dream", self.train_in == "dream", dream_flags),
            Needs("--train-in game", self.train_in == "game", "patience epsilon"),
            Needs("another --optimizer than cma", self.optimizer != "cma", "sigma_decay sigma_limit"),
            Needs("--optimizer pepg, ses or oes", self.optimizer in ("pepg", "ses", "oes"), "fall_back"),
            Needs("--optimizer pepg or oes", self.optimizer in ("pepg", "oes"), "learning_rate"),
            Needs("--optimizer oes", self.optimizer == "oes", "antithetic"),
        ]

    @property
    def game(self) -> GameSpec:
        return find_game(self.env_id, self.env_kwargs, self.render_frames)

    @property
    def loads_memory(self) -> bool:
        return bool(self.load_memory or self.load_model)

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

    @property
    def collect_step_limit(self) -> int:
        return min(self.collect_steps or self.step_limit, self.step_limit)


@dataclass(frozen=True, kw_only=True)
class EvalArgs:
    """Score a policy in the real game. Prints JSON."""

    env_id: str | None = None
    """game to play; by default the checkpoint's, or carracing"""
    env_kwargs: JsonObject = None
    """keyword arguments of a Gymnasium environment, as JSON, on top of the checkpoint's"""
    checkpoint: Path | None = None
    """checkpoint or run folder to evaluate, by default the game's bundled policy; baselines use its action repeat"""
    policy: Literal["trained", "random", "scripted", "centre-line", "blind-sweep"] = "trained"
    """policy to score. scripted is a Gymnasium environment's scripted_action();
    for the car it is centre-line, which knows the track, and in Doom blind-sweep, which strafes to and fro"""
    episodes: Annotated[int, Range(1, 10**5)] = 100
    """number of episodes, none of which is ever played in training"""
    seed: Seed = 0
    """seed that picks the episodes, which are the same for every policy"""
    video: Path | None = None
    """record the first episode in this GIF: the game, V's reconstruction, and M's dream"""
    fast_frames: bool = False
    """show the car the frames of the training renderer instead of gymnasium's own, which are slow"""
    num_workers: Annotated[int | None, Range(1, 4096)] = None
    """MPI ranks to start, by default one per core; 1 needs no MPI"""

    def __post_init__(self) -> None:
        check_fields(self)


# ---------------------------------------------------------------------------------------------------- environment


def start_episodes(args: Args, seeds: np.ndarray, **options: Any) -> tuple[list[Game], np.ndarray]:
    """A game for each seed, reset with the `options` of `Game.reset`, and the first frames [B, 64, 64, 3].

    Observation: a uint8 frame [64, 64, 3], whatever the game's own size and colours. A vector stays a vector.
    Action: A numbers, which for discrete actions are one-hot. envs/pixels/catalog.py lists the games.
    Reward: the sum over the --action-repeat frames of a step.
    """
    return reset_games(args.game, args.action_repeat, seeds, **options)


def fit_to_game(args: Args) -> Args:
    """A vector observation takes the place of z."""
    size = args.game.num_values
    if not size:
        require(args.vision != "none", f"{args.env_id} shows frames, which need a V: choose another --vision")
        Range(0, args.input_size).check("components", args.components)
        return args
    # V's flags have no effect here. Once --vision is none, as after the line below, that is not said again.
    note_idle_flags([Needs("frames", args.vision == "none", _VAE_FLAGS)])
    args = replace(args, vision="none", latent_size=size, vision_epochs=1, sample_latent=False)
    if args.components > args.input_size:
        say(f"note: C has only {args.input_size} inputs, and so as many --components")
    return replace(args, components=min(args.components, args.input_size))


def make_rng(seed: int, purpose: str, *indices: int) -> np.random.Generator:
    """Random numbers depend on the seed, their purpose and their place in the run, and never on a rank."""
    return np.random.default_rng([seed, *purpose.encode(), *indices])


def episode_seeds(seed: int, purpose: str, count: int, *indices: int) -> np.ndarray:
    """Tests use the lower half of the range and all else the upper, so a test's episodes are unseen."""
    lowest = 0 if purpose == "test" else 2**30
    return lowest + make_rng(seed, purpose, *indices).integers(2**30, size=count)


def to_images(frames: np.ndarray, device: torch.device | str = "cpu") -> Tensor:
    """[B, 64, 64, 3] uint8 -> [B, 3, 64, 64] in [0, 1]. The channels stay last in memory, which is faster."""
    pixels = torch.from_numpy(frames).to(device)
    if pixels.ndim == 2:  # vector observations
        return pixels
    return pixels.permute(0, 3, 1, 2).float().div_(255)


def to_frames(images: Tensor) -> np.ndarray:
    pixels = images.permute(0, 2, 3, 1) * 255
    return pixels.round().byte().cpu().numpy()


# ----------------------------------------------------------------------------------------------------- V: the VAE

_BRIGHT = 0.62  # little but fire is redder than this


def reparameterise(mu: Tensor, logvar: Tensor) -> Tensor:
    """Sample z ~ N(mu, exp(logvar)) so that gradients reach both."""
    return mu + (logvar / 2).exp() * torch.randn_like(mu)


def kl_from_prior(mu: Tensor, logvar: Tensor) -> Tensor:  # [B, Z] -> [B]
    """KL(N(mu, exp(logvar)) || N(0, I))."""
    return -0.5 * (1 + logvar - mu.square() - logvar.exp()).sum(-1)


class Vae(nn.Module):
    """The paper's V, a convolutional VAE (appendix A.1). Its subclasses are the other kinds of --vision."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.args = args
        self.encoder, self.decoder = self.build(args.vision_width, args.latent_size)

    @property
    def device(self) -> torch.device:
        return next(itertools.chain(self.parameters(), self.buffers())).device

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

    def calibrate(self, images: Tensor) -> None:
        """Sees some frames before training. The paper's V needs none."""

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

        loss = reconstruction
        if self.args.bright_weight:
            bright_error = (squared_error * bright_pixel_weights(images)).sum()
            loss = loss + self.args.bright_weight * bright_error / len(images)
        return {"vision": loss + self.kl_loss(kl), "reconstruction": reconstruction, "kl": kl.mean()}

    def kl_loss(self, kl: Tensor) -> Tensor:
        free_bits = self.args.kl_tolerance * self.args.latent_size
        return kl.clamp(min=free_bits).mean()

    def backward(self, losses: Mapping[str, Tensor]) -> None:
        losses["vision"].backward()


def bright_pixel_weights(images: Tensor) -> Tensor:  # [B, 1, 64, 64]
    """A frame's bright pixels share their weight, or one explosion would outweigh a thousand distant fireballs."""
    bright = (images[:, :1] > _BRIGHT).float()
    count = bright.sum((1, 2, 3), keepdim=True)
    return bright * (8 / (8 + count))


class PatchVae(Vae):
    """Not in the paper. Kernels as large as their strides make every layer a matrix product, which suits a CPU."""

    def build(self, width: int, latent: int) -> tuple[nn.Module, nn.Module]:
        encoder = nn.Sequential(
            nn.Conv2d(3, width, 4, stride=4),  # 16 x 16
            nn.ReLU(inplace=True),
            nn.Conv2d(width, 2 * width, 2, stride=2),  # 8 x 8
            nn.ReLU(inplace=True),
            nn.Flatten(),
            nn.Linear(128 * width, 12 * width),
            nn.ReLU(inplace=True),
            nn.Linear(12 * width, 2 * latent),
        )
        decoder = nn.Sequential(
            nn.Linear(latent, 12 * width),
            nn.ReLU(inplace=True),
            nn.Linear(12 * width, 128 * width),
            nn.ReLU(inplace=True),
            nn.Unflatten(1, (2 * width, 8, 8)),
            nn.ConvTranspose2d(2 * width, width, 2, stride=2),  # 16 x 16
            nn.ReLU(inplace=True),
            nn.ConvTranspose2d(width, 3, 4, stride=4),  # 64 x 64
        )
        return encoder, decoder

    def encode(self, images: Tensor) -> tuple[Tensor, Tensor]:
        normalised = (images - 0.4).mul_(6)  # the games' pixels then have about mean 0 and variance 1
        return super().encode(normalised)


class SpriteVae(PatchVae):
    """Not in the paper. A plain VAE spends z on what is large, and loses a ball. Here each small thing counts as much.

    It codes the foreground: what differs from the mean frame. A linear path codes a blurred sketch of it as well, which
    is learned at once, and makes z change smoothly as things move.
    """

    background: Tensor  # [3, 64, 64]
    contrast: Tensor  # a frame's greatest difference from it, on average
    sprite_weight = 1000  # of all the pixels of a small thing together, where a plain pixel has 1
    sketch_weight = 20

    def __init__(self, args: Args) -> None:
        super().__init__(args)
        self.register_buffer("background", torch.zeros(3, 64, 64))
        self.register_buffer("contrast", torch.ones(()))
        self.sketch_encoder = nn.Linear(3 * 16 * 16, args.latent_size)
        self.sketch_decoder = nn.Linear(args.latent_size, 3 * 16 * 16)
        for weight in self.sketch_decoder.parameters():
            weight.data *= 0.1

    def calibrate(self, images: Tensor) -> None:
        self.background.copy_(images.mean(0))
        self.contrast.copy_((images - self.background).abs().amax((1, 2, 3)).mean() + 1e-3)

    def split(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The foreground, and its sketch at 16 x 16, in which small things are amplified."""
        foreground = (images - self.background) / self.contrast
        coarse = functional.avg_pool2d(foreground, 4)  # [B, 3, 16, 16]
        nearby = 25 * local_mean(coarse.abs().mean(1, keepdim=True), 5)  # [B, 1, 16, 16] sum over a 5 x 5 window
        normalised = 20 * coarse / (nearby + 0.1).sqrt()  # local contrast normalisation
        sketch = local_mean(local_mean(normalised, 3), 5)  # two box blurs
        return foreground, sketch.flatten(1)

    def posterior(self, foreground: Tensor, sketch: Tensor) -> tuple[Tensor, Tensor]:
        mu, logvar = self.encoder(4 * foreground).chunk(2, -1)
        return mu + self.sketch_encoder(sketch), logvar - 4  # the offset makes the initial posterior narrow

    def encode(self, images: Tensor) -> tuple[Tensor, Tensor]:
        return self.posterior(*self.split(images))

    def decode(self, z: Tensor) -> Tensor:
        return (self.background + self.contrast * self.decoder(z)).clamp(0, 1)

    def losses(self, images: Tensor) -> dict[str, Tensor]:
        foreground, sketch = self.split(images)
        mu, logvar = self.posterior(foreground, sketch)
        z = reparameterise(mu, logvar)
        detail = (foreground - local_mean(foreground, 5)).abs().mean(1, keepdim=True)
        weight = 1 + self.sprite_weight * shared_locally(detail)
        pixel_loss = (weight * (self.decoder(z) - foreground).square()).sum() / len(images)
        sketch_loss = (self.sketch_decoder(z) - sketch).square().sum() / len(images)
        kl = kl_from_prior(mu, logvar)
        loss = pixel_loss + self.sketch_weight * sketch_loss + self.kl_loss(kl)
        return {"vision": loss, "pixels": pixel_loss, "sketch": sketch_loss, "kl": kl.mean()}


def local_mean(images: Tensor, size: int) -> Tensor:
    """Over the square of this size round each pixel, as two matrix products."""
    places = torch.arange(images.shape[-1], device=images.device)
    near = ((places[:, None] - places).abs() <= size // 2).to(images.dtype)
    near = near / near.sum(1, keepdim=True)
    return near @ images @ near.T


def shared_locally(amount: Tensor) -> Tensor:  # [B, 1, 64, 64]
    """Weights that add up to about 1 in any square of 15 pixels that holds something, be it small or large."""
    return amount / (15**2 * local_mean(amount, 15) + 0.5)


class SplitVae(Vae):
    """Not in the paper. A few dimensions of z code the room, and the rest the glow (its bright pixels).

    In one entangled code, M's doubt about a new fireball also blurs where the player stands, and the dream falls apart.
    """

    room_size = 3  # dimensions of z
    glow_shape = (5, 32)  # rows and columns of the grid in which bright pixels are counted
    room_mean = 0.33  # these two give the room's pixels about mean 0 and variance 1
    room_gain = 6
    room_brightest = 0.55  # the room's pixels are clipped here, which removes the highlights
    room_weight = 2  # in the loss, where the glow has --bright-weight

    def build(self, width: int, latent: int) -> tuple[nn.Module, nn.Module]:
        room_pixels = 3 * 16 * 16
        room_encoder = nn.Sequential(
            nn.Linear(room_pixels, 4 * width),
            nn.ReLU(inplace=True),
            nn.Linear(4 * width, 2 * self.room_size),
        )
        room_decoder = nn.Sequential(
            nn.Linear(self.room_size, 4 * width),
            nn.ReLU(inplace=True),
            nn.Linear(4 * width, 4 * width),
            nn.ReLU(inplace=True),
            nn.Linear(4 * width, room_pixels),
        )
        glow_cells = math.prod(self.glow_shape)
        glow_size = latent - self.room_size
        self.glow_logvar = nn.Parameter(torch.full([glow_size], -3.0))
        encoder = nn.ModuleDict({"room": room_encoder, "glow": nn.Linear(glow_cells, glow_size)})
        decoder = nn.ModuleDict({"room": room_decoder, "glow": nn.Linear(glow_size, glow_cells)})
        return encoder, decoder

    def split(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The frame at 16 x 16 without its highlights, and the log of the number of bright pixels in each cell."""
        room = functional.avg_pool2d(images, 4).clamp(max=self.room_brightest)  # [B, 3, 16, 16]
        room = self.room_gain * (room.flatten(1) - self.room_mean)

        bright = (images[:, 0] > _BRIGHT).float()
        bright = functional.pad(bright, (1, 1, 8, 8))  # [B, 80, 66], to fit 5 bands of 16 rows and 32 windows of 4
        bands = bright.unflatten(1, (5, 16)).sum(2)  # [B, 5, 66]
        window = bands.new_tensor([0.25, 0.75, 0.75, 0.25])  # neighbouring cells overlap, so the glow moves smoothly
        glow = bands.unfold(-1, 4, 2) @ window  # [B, 5, 32]
        return room, glow.log1p().flatten(1)

    def posterior(self, room: Tensor, glow: Tensor) -> tuple[Tensor, Tensor]:
        room_encoder, glow_encoder = self.encoder.children()
        room_mu, room_logvar = room_encoder(room).chunk(2, -1)
        glow_mu = glow_encoder(glow)
        mu = torch.cat([room_mu, glow_mu], -1)
        logvar = torch.cat([room_logvar, self.glow_logvar.expand_as(glow_mu)], -1)
        return mu, logvar

    def reconstruct(self, z: Tensor) -> list[Tensor]:
        """The room and the glow, as `split` gives them."""
        room_decoder, glow_decoder = self.decoder.children()
        room_z, glow_z = z.tensor_split([self.room_size], -1)
        return [room_decoder(room_z), glow_decoder(glow_z)]

    def encode(self, images: Tensor) -> tuple[Tensor, Tensor]:
        return self.posterior(*self.split(images))

    def decode(self, z: Tensor) -> Tensor:
        """Paint the glow over the room. This is for pictures only: the loss compares the two parts."""
        room, glow = self.reconstruct(z)
        room = room.unflatten(1, (3, 16, 16)) / self.room_gain + self.room_mean
        room = functional.interpolate(room, 64, mode="bilinear")
        glow = glow.unflatten(1, (1, *self.glow_shape))
        glow = functional.interpolate(glow, (80, 64), mode="bilinear")
        opacity = (glow[:, :, 8:-8] - 0.3).clamp(0, 1)
        fire_colour = room.new_tensor([1.0, 0.95, 0.5])[:, None, None]
        return room.lerp(fire_colour, opacity).clamp(0, 1)

    def losses(self, images: Tensor) -> dict[str, Tensor]:
        room, glow = self.split(images)
        mu, logvar = self.posterior(room, glow)
        decoded_room, decoded_glow = self.reconstruct(reparameterise(mu, logvar))
        room_loss = (decoded_room - room).square().sum() / len(images)
        glow_loss = (decoded_glow - glow).square().sum() / len(images)
        kl = kl_from_prior(mu, logvar)
        loss = self.room_weight * room_loss + self.args.bright_weight * glow_loss + self.kl_loss(kl)
        return {"vision": loss, "room": room_loss, "glow": glow_loss, "kl": kl.mean()}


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
    """Compares frames by a discriminator's features instead of their pixels (Larsen et al. 2016, arXiv:1512.09300)."""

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
        store_as(self, discriminator="judge")  # its name in checkpoints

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


class Standardiser(Vae):
    """In place of V, for vector observations [B, Z]. Its z has mean 0 and variance 1, and next to no noise."""

    mean: Tensor
    deviation: Tensor

    def build(self, width: int, latent: int) -> tuple[nn.Module, nn.Module]:
        self.register_buffer("mean", torch.zeros(latent))
        self.register_buffer("deviation", torch.ones(latent))
        return nn.Identity(), nn.Identity()

    def calibrate(self, images: Tensor) -> None:
        deviation = images.std(0, correction=0)
        self.mean.copy_(images.mean(0))
        self.deviation.copy_(torch.where(deviation > 1e-6 * self.mean.abs(), deviation, 1.0))

    def encode(self, images: Tensor) -> tuple[Tensor, Tensor]:
        z = ((images - self.mean) / self.deviation).clamp(-100, 100)
        return z, torch.full_like(z, -10.0)

    def decode(self, z: Tensor) -> Tensor:
        """For pictures only: a bar for each number, from -3 to 3."""
        bars = functional.interpolate(z[:, None], 64)[:, None]  # [B, 1, 1, 64]
        height = torch.linspace(3, -3, 64, device=z.device)[:, None]
        return (height * (bars - height) > 0).to(z.dtype).expand(-1, 3, -1, -1)


VAE_KINDS = {
    "vae": Vae,
    "vae-gan": VaeGan,
    "patch-vae": PatchVae,
    "sprite-vae": SpriteVae,
    "split-vae": SplitVae,
    "none": Standardiser,
}


# ------------------------------------------------------------------------------------------------- M: the MDN-RNN

_NUM_DREAM_STARTS = 2000


class LstmState(NamedTuple):
    h: Tensor  # [B, H] output
    c: Tensor  # [B, H] cell


class Prediction(NamedTuple):
    """What M expects of the next step. Each dimension of z has its own mixture of Gaussians."""

    logit: Tensor  # [..., K, Z] of the mixture weights
    mean: Tensor  # [..., K, Z]
    log_std: Tensor  # [..., K, Z]
    done: Tensor | None  # [...] the logit of this step being terminal
    reward: Tensor | None  # [...] per frame


class Sequences(NamedTuple):
    """A batch of whole episodes, padded to the longest."""

    z: Tensor  # [T + 1, B, Z]
    action: Tensor  # [T, B, A] taken on seeing z[t]
    reward: Tensor  # [T, B] for that action
    terminated: Tensor  # [T, B] 1 where it ended the game; a time limit does not count
    valid: Tensor  # [T, B] 0 on padding


class MdnRnn(nn.Module):
    """The paper's M (section 2.2), an LSTM with a mixture density head: P(z[t+1], done, reward | z[t], a[t], h[t])."""

    starts: Tensor
    reward_scale: Tensor  # the unit of the reward head

    def __init__(self, args: Args, game: GameSpec | None = None) -> None:
        super().__init__()
        self.args = args
        width = args.memory_width
        action_size = (game or args.game).action_size
        self.lstm = LSTM(args.latent_size + action_size, width)  # nn.LSTM, but quicker for one step
        self.gate_norm = nn.GroupNorm(4, 4 * width) if args.layer_norm else nn.Identity()  # a layer norm for each gate
        self.cell_norm = nn.LayerNorm(width) if args.layer_norm else nn.Identity()
        self.mixture = nn.Linear(width, 3 * args.mixtures * args.latent_size)
        self.done = nn.Linear(width, 1) if args.done_coef else None
        self.reward = nn.Linear(width, 1) if args.reward_coef else None
        forget_bias = self.lstm.get_parameter("bias_hh_l0").data[width : 2 * width]
        forget_bias += 1  # the forget gate starts open
        self.register_buffer("reward_scale", torch.ones(()), persistent=args.normalize_rewards)

        # Where dreams start. A row is [mu, logvar] of a first frame, or [mu, logvar, h, c] of any step.
        row_size = 2 * args.latent_size
        if args.dream_starts == "anywhere":
            row_size += 2 * width
        self.register_buffer("starts", torch.zeros(_NUM_DREAM_STARTS, row_size, dtype=torch.half))

    def initial_state(self, count: int) -> LstmState:
        h = torch.zeros(count, self.args.memory_width, device=self.starts.device)
        return LstmState(h=h, c=torch.zeros_like(h))

    def inputs(self, z: Tensor, action: Tensor) -> Tensor:
        if self.args.buttons:
            pressed = action.abs() > 0.3333
            action = torch.where(pressed, action.sign(), 0.0)
        return torch.cat([z, action], -1)

    def cell(self, inputs: Tensor, state: LstmState) -> LstmState:
        """One step of `self.lstm`, written out to make room for layer norm (Ba et al. 2016)."""
        input_weight, hidden_weight, input_bias, hidden_bias = self.lstm.parameters()
        gates = self.gate_norm(inputs @ input_weight.T + state.h @ hidden_weight.T) + input_bias + hidden_bias
        input_gate, forget_gate, candidate, output_gate = gates.chunk(4, -1)
        c = forget_gate.sigmoid() * state.c + input_gate.sigmoid() * candidate.tanh()
        return LstmState(h=output_gate.sigmoid() * self.cell_norm(c).tanh(), c=c)

    def unroll(
        self, z: Tensor, action: Tensor, state: LstmState, mask: Tensor | None = None
    ) -> tuple[Tensor, LstmState]:
        """Read z [T, B, Z] and action [T, B, A]. Returns h after each step [T, B, H], and the last state.

        Training, playing and dreaming all go through here, and then through `predict`.
        A dropout `mask` [B, Z + H] multiplies the z and the h that each step reads.
        """
        if mask is None and not self.args.layer_norm:
            with_layer_axis = (state.h[None], state.c[None])
            outputs, (h, c) = self.lstm(self.inputs(z, action), with_layer_axis)
            return outputs, LstmState(h=h[0], c=c[0])

        z_mask, h_mask = (1.0, 1.0) if mask is None else mask.tensor_split([z.shape[-1]], -1)
        history = []
        for inputs in self.inputs(z * z_mask, action):
            state = self.cell(inputs, state._replace(h=state.h * h_mask))
            history.append(state.h)
        return torch.stack(history), state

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
        args = self.args
        mask = None
        if self.training and args.memory_dropout:
            mask = functional.dropout(z.new_ones(z.shape[1], args.latent_size + args.memory_width), args.memory_dropout)
        outputs, _ = self.unroll(z, action, self.initial_state(z.shape[1]), mask)
        return self.predict(outputs)

    def step(self, z: Tensor, action: Tensor, state: LstmState, mask: Tensor | None = None) -> LstmState:
        """The state after one step: z [B, Z], action [B, A]."""
        _, state = self.unroll(z[None], action[None], state, mask)
        return state

    def states_before(self, batch: Sequences) -> LstmState:
        """The state before each valid step of a batch, in the order of `batch.z[:-1][batch.valid.bool()]`."""
        states = [self.initial_state(batch.z.shape[1])]
        for t in range(len(batch.action) - 1):
            states.append(self.step(batch.z[t], batch.action[t], states[-1]))
        h = torch.stack([state.h for state in states])  # [T, B, H]
        c = torch.stack([state.c for state in states])
        valid = batch.valid.bool()
        return LstmState(h=h[valid], c=c[valid])

    def dream_start(self, seeds: np.ndarray) -> tuple[Tensor, Tensor, LstmState]:
        """The mu and logvar of each dream's first z, and M's state there."""
        rows = self.starts[seeds % _NUM_DREAM_STARTS].float()
        posterior, state = rows.tensor_split([2 * self.args.latent_size], -1)
        mu, logvar = posterior.chunk(2, -1)
        if self.args.dream_starts == "first":
            return mu, logvar, self.initial_state(len(seeds))
        h, c = state.chunk(2, -1)
        return mu, logvar, LstmState(h=h, c=c)


def mixture_nll(prediction: Prediction, z: Tensor) -> Tensor:  # [..., Z]
    """-log sum_k pi_k N(z; mean_k, std_k)."""
    standardised = (z.unsqueeze(-2) - prediction.mean) * (-prediction.log_std).exp()  # [..., K, Z]
    log_pi = prediction.logit.log_softmax(-2)
    log_joint = log_pi - prediction.log_std - 0.5 * standardised.square()
    return 0.5 * math.log(2 * math.pi) - log_joint.logsumexp(-2)


def mdn_rnn_losses(memory: MdnRnn, batch: Sequences, steps: float) -> dict[str, Tensor]:
    """M's whole loss under "memory", and its parts: "latent" (NLL of the next z, per dimension), "done" and "reward".

    Each is summed over the batch's valid steps, and divided by `steps`: their number in an average minibatch.
    """
    args = memory.args
    prediction = memory(batch.z[:-1], batch.action)

    has_next_z = batch.valid * (1 - batch.terminated)  # [T, B] nothing follows a terminal step
    nll = mixture_nll(prediction, batch.z[1:]).mean(-1)  # [T, B]
    parts = {"latent": (nll * has_next_z).sum() / steps}
    loss = parts["latent"]

    if prediction.done is not None:
        weight = batch.valid * (1 + (args.done_weight - 1) * batch.terminated)
        error = functional.binary_cross_entropy_with_logits(prediction.done, batch.terminated, reduction="none")
        parts["done"] = (error * weight).sum() / steps
        loss = loss + args.done_coef * parts["done"]
    if prediction.reward is not None:
        error = ((prediction.reward - batch.reward / args.action_repeat) / memory.reward_scale).square()
        parts["reward"] = (error * batch.valid).sum() / steps
        loss = loss + args.reward_coef * parts["reward"]
    return {"memory": loss, **parts}


def sample_mixture(prediction: Prediction, temperature: float, uniform: Tensor, normal: Tensor) -> Tensor:  # [B, Z]
    """Pick a component from softmax(logit / temperature), and multiply its variance by the temperature."""
    pi = (prediction.logit / temperature).softmax(-2)  # [B, K, Z]
    cumulative = pi.cumsum(-2)[:, :-1]
    component = (cumulative < uniform[:, None]).sum(-2, keepdim=True)  # [B, 1, Z]
    mean = prediction.mean.gather(-2, component)[:, 0]
    log_std = prediction.log_std.gather(-2, component)[:, 0]
    return mean + math.sqrt(temperature) * log_std.exp() * normal


def pad(arrays: Sequence[np.ndarray], device: torch.device) -> Tensor:  # B of [T_i, ...] -> [T, B, ...]
    tensors = [torch.from_numpy(array.astype(np.float32)) for array in arrays]
    return nn.utils.rnn.pad_sequence(tensors).to(device)


def to_sequences(episodes: Sequence[Tensors], sample: bool, device: torch.device) -> Sequences:
    """A batch of encoded episodes. With `sample`, z is sampled anew, so that M cannot overfit one sample."""
    mu = pad([episode["mu"] for episode in episodes], device)
    logvar = pad([episode["logvar"] for episode in episodes], device)
    return Sequences(
        z=reparameterise(mu, logvar) if sample else mu,
        action=pad([episode["action"] for episode in episodes], device),
        reward=pad([episode["reward"] for episode in episodes], device),
        terminated=pad([episode["terminated"] for episode in episodes], device),
        valid=pad([np.ones_like(episode["reward"]) for episode in episodes], device),
    )


# ---------------------------------------------------------------------------------------------- C: the controller


class Controller(nn.Module):
    """a = tanh(W [z, h] + b) (equation 1). Each episode of a batch brings its own W and b, as one flat vector."""

    weights: Tensor  # [N] the best that evolution has found
    centre: Tensor  # the mean of the inputs, under --components
    basis: Tensor  # their whitened principal axes

    def __init__(self, args: Args, game: GameSpec | None = None) -> None:
        super().__init__()
        self.args = args
        self.game = game or args.game
        num_inputs = args.components or args.input_size
        num_actions = self.game.action_size
        if args.controller == "z-hidden":
            self.layers = [(num_inputs, 40), (40, num_actions)]
        else:
            self.layers = [(num_inputs, num_actions)]
        num_weights = sum((inputs + 1) * outputs for inputs, outputs in self.layers)
        self.register_buffer("weights", torch.zeros(num_weights))
        self.register_buffer("centre", torch.zeros(args.input_size))
        self.register_buffer("basis", torch.eye(args.input_size, args.components))

    def inputs(self, z: Tensor, state: LstmState) -> Tensor:
        if self.args.controller == "zh":
            return torch.cat([z, state.h], -1)
        if self.args.controller == "zc":
            return torch.cat([z, state.c], -1)
        if self.args.controller == "zch":
            return torch.cat([z, state.c, state.h], -1)
        return z.contiguous()

    def forward(self, weights: Tensor, z: Tensor, state: LstmState) -> Tensor:  # weights [B, N] -> actions [B, A]
        x = self.inputs(z, state)
        if self.args.components:
            x = (x - self.centre) @ self.basis
        for inputs, outputs in self.layers:
            # The vector holds this layer's bias, then its matrix row by row, then the layers after it.
            bias, matrix, weights = weights.tensor_split([outputs, (inputs + 1) * outputs], dim=1)
            matrix = matrix.unflatten(1, (inputs, outputs))
            x = torch.tanh(bias + (matrix * x[:, :, None]).sum(1))
        return self.game.to_action(x)  # to the game's bounds, or for discrete actions a one-hot argmax

    def whiten(self, inputs: Tensor) -> None:
        """Fit --components by PCA. C stays linear, but the search has fewer weights, all on one scale."""
        self.centre = inputs.mean(0)
        covariance = torch.atleast_2d(inputs.double().T.cov(correction=0))
        variance, axes = torch.linalg.eigh(covariance)  # in ascending order
        whitened = axes / (variance + 1e-4).sqrt()
        self.basis = whitened[:, -self.args.components :].float().contiguous()


class Agent(nn.Module):
    """V, M and C. A finished part has a digest, so that parts of different runs are never combined by mistake."""

    digests: Tensor

    def __init__(self, args: Args, game: GameSpec | None = None) -> None:
        super().__init__()
        self.args = args
        self.vision = VAE_KINDS[args.vision](args)
        self.memory = MdnRnn(args, game)
        self.controller = Controller(args, game)
        self.register_buffer("digests", torch.zeros(len(PARTS), 32, dtype=torch.uint8))
        store_as(self, digests="seals")  # its name in checkpoints
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.eval()

    @property
    def device(self) -> torch.device:
        return self.digests.device


# -------------------------------------------------------------------------------------------- rollouts and dreams

_LEAST_ALIVE = 0.02  # a dream is dropped when its probability of being alive falls to this
_DIVERGED = "the agent's action is not finite: train it with a lower --vision-learning-rate or --memory-learning-rate"


class Transition(NamedTuple):
    """One step of those B episodes of a batch that are still running."""

    live: np.ndarray  # [B] their indices in the batch
    z: Tensor  # [B, Z]
    state: LstmState  # what C saw beside z
    action: np.ndarray  # [B, A]
    reward: np.ndarray  # [B]
    terminated: np.ndarray  # [B]
    next_frames: np.ndarray  # [B, 64, 64, 3]


ActionOverride = Callable[[np.ndarray], np.ndarray]  # from C's action to the one that is taken


def posterior_of(vae: Vae, frames: np.ndarray) -> Tensor:  # [2, B, Z] mu and logvar
    """V may be on a GPU, while the rest of a rollout is on the CPU."""
    return torch.stack(vae.encode(to_images(frames, vae.device))).cpu()


def latent_of(agent: Agent, frames: np.ndarray, rngs: Sequence[np.random.Generator], sample: bool) -> Tensor:  # [B, Z]
    """The mean of V's posterior, or a sample from it."""
    mu, logvar = posterior_of(agent.vision, frames)
    if not sample:
        return mu
    noise = np.stack([rng.standard_normal(mu.shape[1], np.float32) for rng in rngs])
    return mu + (logvar / 2).exp() * torch.from_numpy(noise)


def rollout(
    agent: Agent,
    weights: Tensor,  # [B, N] each episode's controller
    games: Sequence[Game],
    frames: np.ndarray,  # [B, 64, 64, 3] the first ones
    seeds: np.ndarray,  # [B] for sampling z
    overrides: Sequence[ActionOverride] = (),  # none, or one for each episode
) -> Iterator[Transition]:
    """Play in the real game (the pseudocode of section 2.4). An episode leaves the batch when it ends."""
    live = np.arange(len(games))
    state = agent.memory.initial_state(len(games))
    rngs = [make_rng(seed, "latent") for seed in seeds]
    while len(live):
        # V sees, and C acts.
        z = latent_of(agent, frames, [rngs[index] for index in live], agent.args.sample_latent)
        action = agent.controller(weights[live], z, state).numpy()
        if overrides:
            for row, index in enumerate(live.tolist()):
                action[row] = overrides[index](action[row])
        require(np.isfinite(action).all(), _DIVERGED)

        # The games step.
        steps = [games[index].step(action[row]) for row, index in enumerate(live.tolist())]
        frames, reward, terminated, truncated = map(np.array, zip(*steps, strict=True))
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
        state = LstmState(h=state.h[running], c=state.c[running])


class DreamTransition(NamedTuple):
    """One step of those B dreams of a batch that are still running."""

    live: Tensor  # [B] their indices in the batch
    z: Tensor  # [B, Z]
    reward: Tensor  # [B]
    duration: Tensor  # [B] in frames of the game, times the probability of being alive


def dream(agent: Agent, weights: Tensor, seeds: np.ndarray, max_steps: int) -> Iterator[DreamTransition]:
    """Play inside M (section 4), which samples the next z in place of the game and V."""
    args = agent.args
    memory = agent.memory
    size = args.latent_size
    noise = dream_noise(seeds, size)
    masks = dropout_masks(seeds, size + args.memory_width, args.dream_dropout)

    mu, logvar, state = memory.dream_start(seeds)
    normal = next(noise)[:, :size]
    z = mu + (logvar / 2).exp() * normal if args.sample_latent else mu
    live = torch.arange(len(seeds))
    alive = torch.ones(len(seeds))  # a probability, which only --dream-end expected puts between 0 and 1

    for frame in range(0, max_steps, args.action_repeat):
        action = agent.controller(weights, z, state)
        state = memory.step(z, action, state, mask=next(masks)[live] if args.dream_dropout else None)
        prediction = memory.predict(state.h)
        duration = alive * min(args.action_repeat, max_steps - frame)
        reward = duration if prediction.reward is None else duration * prediction.reward
        yield DreamTransition(live=live, z=z, reward=reward, duration=duration)

        normal, uniform, done_uniform = next(noise)[live].split([size, size, 1], -1)
        z = sample_mixture(prediction, args.temperature, uniform, normal)
        if prediction.done is None:
            continue
        alive = alive * survival(args, prediction.done, done_uniform[:, 0])
        running = (alive > _LEAST_ALIVE).nonzero()[:, 0]
        if len(running) == 0:
            return
        if len(running) < len(live):
            live = live[running]
            alive = alive[running]
            weights = weights[running]
            z = z[running]
            state = LstmState(h=state.h[running], c=state.c[running])


def survival(args: Args, done_logit: Tensor, uniform: Tensor) -> Tensor:  # [B]
    """The probability that a dream goes on after this step, by the rule of --dream-end."""
    if args.dream_end == "threshold":
        return (done_logit <= 0).float()
    done_probability = (done_logit - math.log(args.done_weight)).sigmoid()  # the loss's weight multiplied the odds
    if args.dream_end == "sample":
        return (done_probability <= uniform).float()
    return 1 - done_probability


def dream_noise(seeds: np.ndarray, size: int) -> Iterator[Tensor]:
    """For each step, [B, 2 Z + 1]: Z normal numbers, then uniform ones. A row depends on its seed alone."""
    distinct_seeds, rows = np.unique(seeds, return_inverse=True)
    rngs = [make_rng(seed, "dream") for seed in distinct_seeds]
    steps = 32  # sampled at a time
    while True:
        normal = [rng.standard_normal((steps, size), np.float32) for rng in rngs]
        uniform = [rng.random((steps, size + 1), np.float32) for rng in rngs]
        noise = np.concatenate([np.stack(normal, 1), np.stack(uniform, 1)], -1)
        for step_noise in torch.from_numpy(noise):
            yield step_noise[rows]


def dropout_masks(seeds: np.ndarray, size: int, rate: float) -> Iterator[Tensor]:
    """For each step a new mask [B, size], and so a slightly different M (Wellmer and Kwok 2021, arXiv:2109.08342)."""
    distinct_seeds, rows = np.unique(seeds, return_inverse=True)
    rngs = [make_rng(seed, "dropout") for seed in distinct_seeds]
    while True:
        uniform = np.stack([rng.random((32, size), np.float32) for rng in rngs], 1)
        for kept in torch.from_numpy(uniform >= rate):
            yield kept[rows] / (1 - rate)


# --------------------------------------------------------------------------------------------- what the ranks run
# `ranks.map(function, episodes, task_size, candidates)` cuts the episodes into tasks of B. For each task, some rank
# calls `function` with the agent of the last broadcast, the B seeds or numbers, and their candidates' weights [B, N].


def make_player(vision_device: str, args: Args) -> Agent:
    """A rank's copy of the agent, which each broadcast fills."""
    agent = Agent(args)
    agent.vision.to(pick_device(vision_device))
    return agent


def episode_returns(agent: Agent, seeds: np.ndarray, weights: Tensor, epsilon: float = 0, **options: Any) -> Tensors:
    """Score controllers in the real game."""
    games, frames = start_episodes(agent.args, seeds, **options)
    overrides = []
    if epsilon:
        for game, seed in zip(games, seeds, strict=True):
            overrides.append(epsilon_greedy(epsilon, game, make_rng(seed, "epsilon")))
    returns = np.zeros(len(seeds))
    for transition in rollout(agent, weights, games, frames, seeds, overrides):
        returns[transition.live] += transition.reward
    return {"return": returns, "length": episode_lengths(games)}


def dream_returns(agent: Agent, seeds: np.ndarray, weights: Tensor, max_steps: int) -> Tensors:
    """Score controllers in M's dream."""
    returns = torch.zeros(len(seeds))
    lengths = torch.zeros(len(seeds))
    for transition in dream(agent, weights, seeds, max_steps):
        returns.index_add_(0, transition.live, transition.reward)
        lengths.index_add_(0, transition.live, transition.duration)
    return {"return": returns.double().numpy(), "length": lengths.double().numpy()}


def baseline_returns(agent: Agent, seeds: np.ndarray, policy: str, max_steps: int) -> Tensors:
    """Score a random or scripted policy. It sees no frames, so any renderer gives it the same scores."""
    games, _ = start_episodes(agent.args, seeds, max_steps=max_steps)
    returns = []
    for game, seed in zip(games, seeds, strict=True):
        rewards = play_baseline(policy, game, make_rng(seed, policy))
        returns.append(sum(rewards))
    return {"return": np.array(returns, float), "length": episode_lengths(games)}


def episode_lengths(games: Sequence[Game]) -> np.ndarray:
    return np.array([game.steps for game in games], float)


def record_episodes(agent: Agent, numbers: np.ndarray, weights: Tensor, policy: str, folder: str) -> Tensors:
    """Play the data set's episodes with these numbers, and write a file for each."""
    args = agent.args
    seeds = np.concatenate([episode_seeds(args.seed, "collect", 1, number) for number in numbers])
    games, frames = start_episodes(args, seeds, max_steps=args.collect_step_limit, random_start=args.random_start)
    rngs = [make_rng(args.seed, "collector", number) for number in numbers]
    if policy == "network":  # a random controller for each episode, with heavy-tailed weights
        random_weights = [rng.uniform(0, 0.01) * rng.standard_cauchy(weights.shape[1]) for rng in rngs]
        weights = torch.from_numpy(np.stack(random_weights)).float()
    overrides = []  # sticky and scripted policies replace C's action
    for game, rng in zip(games, rngs, strict=True):
        overrides.append(make_collector(policy, args.collect_noise, game, rng))

    episodes = [defaultdict(list, frames=[frame]) for frame in frames]
    for transition in rollout(agent, weights, games, frames, seeds, overrides):
        for row, index in enumerate(transition.live):
            episode = episodes[index]
            episode["frames"].append(transition.next_frames[row])
            episode["action"].append(transition.action[row])
            episode["reward"].append(transition.reward[row])
            episode["terminated"].append(transition.terminated[row])

    files = EpisodeFiles(folder, args)
    for number, episode in zip(numbers, episodes, strict=True):
        files.write_frames(number, {name: np.array(values) for name, values in episode.items()})
    returns = [sum(episode["reward"]) for episode in episodes]
    return {"return": np.array(returns, float), "length": episode_lengths(games)}


def encode_episodes(agent: Agent, numbers: np.ndarray, folder: str) -> Tensors:
    """Write a second file for each episode, with V's posteriors in place of the frames."""
    files = EpisodeFiles(folder, agent.args)
    lengths = []
    for number in numbers:
        episode = dict(files.read_frames(number))
        frames = episode.pop("frames")
        episode["mu"], episode["logvar"] = encode_frames(agent.vision, frames)
        files.write_latents(number, digest_of(agent, "vision"), episode)
        lengths.append(len(frames))
    return {"length": np.array(lengths)}


def encode_frames(vae: Vae, frames: np.ndarray) -> tuple[np.ndarray, np.ndarray]:  # mu and logvar, as float16
    mu, logvar = torch.cat([posterior_of(vae, chunk) for chunk in chunks(frames, 64)], 1)
    return mu.half().numpy(), logvar.half().numpy()


# ------------------------------------------------------------------------------------------- evolution strategies


def centred_ranks(fitness: np.ndarray) -> np.ndarray:
    """Fitness shaping: from -1/2 for the worst to 1/2 for the best. Ties share their mean rank."""
    ordered = np.sort(fitness)
    first = ordered.searchsorted(fitness, "left")
    last = ordered.searchsorted(fitness, "right") - 1
    return (first + last) / 2 / (len(fitness) - 1) - 0.5


class Strategy(ABC):
    """Maximises by `tell(candidates, fitness)` after `candidates = ask()`. Its whole state is its numpy attributes."""

    def __init__(self, args: Args, size: int) -> None:
        self.args = args
        self.generation = np.array(0)
        self.mean = np.zeros(size)  # [N] of the search distribution
        self.average = np.zeros(size)  # [N] of the recent means
        self.sigma = np.array(args.sigma)

    @property
    def solution(self) -> np.ndarray:  # [N]
        """The controller that is evaluated and saved. Noisy fitness shakes the mean, and Polyak averaging calms it."""
        return self.average if self.args.average_decay and self.generation else self.mean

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
        decay = min(self.args.average_decay, 1 - 1 / self.generation)  # a plain average at first
        self.average = decay * self.average + (1 - decay) * self.mean

    @abstractmethod
    def sample(self, rng: np.random.Generator) -> np.ndarray:
        """Sample the candidates [P, N] from the search distribution."""

    @abstractmethod
    def update(self, candidates: np.ndarray, fitness: np.ndarray, penalty: np.ndarray) -> None:
        """Move the search distribution."""

    def start_at(self, mean: np.ndarray) -> None:
        """Centre a search that has yet to begin on a trained controller."""
        self.mean = mean

    def forget_fitness(self) -> None:  # noqa: B027
        """Drop any stored fitness, because M has changed. Only `Genetic` stores some."""

    def decay_sigma(self) -> None:
        decayed = self.sigma * self.args.sigma_decay
        self.sigma = np.where(self.sigma > self.args.sigma_limit, decayed, self.sigma)

    def tensors(self) -> Tensors:
        attributes = vars(self).items()
        return {name: np.asarray(x) for name, x in attributes if isinstance(x, np.ndarray | np.generic)}

    def load(self, tensors: Tensors) -> None:
        vars(self).update(tensors)


class Cma(Strategy):
    """The paper's optimiser: CMA-ES (Hansen, arXiv:1604.00772), by pycma, which minimises a cost.

    pycma's state is not arrays, so a checkpoint holds the costs so far, and loading replays them.
    """

    costs: np.ndarray  # [generations, P]

    def __init__(self, args: Args, size: int) -> None:
        super().__init__(args, size)
        self.restart()

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        self.rng = rng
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

    def restart(self) -> None:
        """Begin a new search at the present mean and sigma."""
        self.first_mean = self.mean
        self.first_sigma = self.sigma
        self.costs = np.zeros((0, self.args.population))
        self.replay()

    def replay(self) -> None:
        cma = import_optional("cma", "--optimizer cma")
        options = {
            "popsize": self.args.population,
            "randn": lambda *shape: self.rng.standard_normal(shape),
            "seed": np.nan,  # leaves numpy's global generator alone
            "verbose": -9,
        }
        self.search: Any = cma.CMAEvolutionStrategy(self.first_mean, float(self.first_sigma), options)
        first_generation = int(self.generation) - len(self.costs)
        for generation, cost in enumerate(self.costs, first_generation):
            candidates = self.sample(make_rng(self.args.seed, "candidates", generation))
            self.search.tell(list(candidates), cost.tolist())

    def load(self, tensors: Tensors) -> None:
        super().load(tensors)
        self.replay()
        if not np.allclose(self.search.mean, self.mean):  # other rounding gave other candidates for the same costs
            say("Resuming is not exact: this machine or pycma rounds differently. CMA keeps its mean and sigma only.")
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


def make_strategy(args: Args, size: int) -> Strategy:
    if args.optimizer == "cma":
        return Cma(args, size)
    if args.optimizer == "ga":
        return Genetic(args, size)
    if args.optimizer == "oes":
        return OpenEs(args, size)
    return Pepg(args, size)


# ---------------------------------------------------------------------------------------------------- train state


@dataclass
class TrainState:
    """All that resuming needs. Random numbers follow from the seed and from counters, so no generator is kept."""

    agent: Agent
    dataset: Dataset  # the episodes, on disk
    vae_optimizer: torch.optim.Adam
    mdn_rnn_optimizer: torch.optim.Adam
    es: Strategy
    step_cap: int  # frames of a training episode, which --cap-time lowers
    best_agent: Agent | None = None  # V, M and C as they were at the best evaluation, on the CPU
    best_score: float = -math.inf


def make_train_state(args: Args, run: StagedRun, ranks: RankPool, agent: Agent) -> TrainState:
    # If an episode's file was deleted, or never made (--load-memory), the data set makes it with these two.
    def collect_missing(numbers: Sequence[int]) -> None:
        ranks.broadcast(agent)
        collect_on_ranks(args, ranks, state, numbers)

    def encode_missing(numbers: Sequence[int]) -> None:
        ranks.broadcast(agent)
        encode_on_ranks(args, ranks, state, numbers)

    def vae_digest() -> str:  # to refuse latents that another V encoded
        return digest_of(agent, "vision")

    state = TrainState(
        agent=agent,
        dataset=Dataset(run, args, collect=collect_missing, encode=encode_missing, vae_digest=vae_digest),
        vae_optimizer=torch.optim.Adam([{"params": agent.vision.parameters()}], fused=True),  # V may have no weights
        mdn_rnn_optimizer=torch.optim.Adam(agent.memory.parameters(), fused=True),
        es=make_strategy(args, len(agent.controller.weights)),
        step_cap=args.step_limit,
    )
    if args.load_model:
        state.es.start_at(agent.controller.weights.double().cpu().numpy())
    return state


def take_snapshot(state: TrainState) -> Tensors:
    """A copy for checkpoints, since training changes the state in place. `eval` reads "params"."""
    return snapshot(
        agent=state.agent,
        params=state.best_agent or state.agent,
        adam={"vision": state.vae_optimizer, "memory": state.mdn_rnn_optimizer},
        strategy=state.es.tensors(),
        step_cap=state.step_cap,
        best_score=state.best_score,
    )


def load_snapshot(state: TrainState, saved: Tensors) -> None:
    restore(saved, agent=state.agent)
    restore(named(saved, "adam/"), vision=state.vae_optimizer, memory=state.mdn_rnn_optimizer)
    state.es.load(named(saved, "strategy/"))
    state.step_cap = int(saved["step_cap"])
    state.best_score = float(saved["best_score"])
    state.best_agent = None
    if state.best_score > -math.inf:
        state.best_agent = copy.deepcopy(state.agent).cpu()
        restore(saved, params=state.best_agent)


def set_learning_rate(args: Args, optimizer: torch.optim.Adam, rate: float, progress: float) -> None:
    if args.anneal:
        rate *= 1 - 0.9 * progress
    optimizer.param_groups[0]["lr"] = rate


# ------------------------------------------------------------------------------------------------- collect, and V
# `run.stage(name, items)` gives those items that a resumed run has not finished, and seeds torch for each.

_POOR_VISION = (
    "V is too poor to go on with: it keeps only {:.0%} of what moves between two frames. See its reconstructions "
    "in TensorBoard, and start again with --vision sprite-vae, more --vision-epochs or a larger --latent-size."
)


def collect_rollouts(args: Args, run: StagedRun, ranks: RankPool, state: TrainState, groups: Sequence[range]) -> None:
    """Play episodes for V and M to learn from. An iteration plays one group of them."""
    ranks.broadcast(state.agent)
    for numbers in run.stage("collect", groups):
        results = collect_on_ranks(args, ranks, state, numbers)
        metrics = describe("collect/return", results["return"])
        run.record(take_snapshot(state), metrics, work=int(results["length"].sum()))


def collect_on_ranks(args: Args, ranks: RankPool, state: TrainState, numbers: Sequence[int]) -> Tensors:
    """--collect-policy plays the first round's episodes, and the search's solution those of later rounds."""
    policy = args.collect_policy if numbers[0] < args.collect_episodes else "controller"
    return ranks.map(
        record_episodes,
        numbers,
        args.collect_per_task or args.episodes_per_task,
        candidates=state.es.solution[None],
        policy=policy,
        folder=state.dataset.folder,
    )


def train_vae(args: Args, run: StagedRun, state: TrainState, iterations: range) -> None:
    """Fit V to the frames. They do not all fit in memory, so an iteration is a pass over one group of episodes."""
    vae = state.agent.vision
    optimizer = state.vae_optimizer
    groups_per_epoch = len(iterations) // args.vision_epochs
    training_episodes = range(args.held_out_episodes, args.collect_episodes)

    for iteration in run.stage("vision", iterations):
        epoch, group = divmod(iteration, groups_per_epoch)
        shuffled = make_rng(args.seed, "epoch", epoch).permutation(training_episodes)
        frames = state.dataset.frames(np.array_split(shuffled, groups_per_epoch)[group])
        if iteration == 0:
            vae.calibrate(to_images(frames[:: 1 + len(frames) // 2000], state.agent.device))
        if isinstance(vae, Standardiser):  # which has nothing else to learn
            mark_finished(state.agent, "vision")
            run.record(take_snapshot(state), {}, work=len(frames))
            continue

        num_minibatches = max(len(frames) // args.vision_batch, 1)
        minibatches = np.array_split(torch.randperm(len(frames)).numpy(), num_minibatches)
        set_learning_rate(args, optimizer, args.vision_learning_rate, iteration / len(iterations))

        history = []
        vae.train()
        for indices in minibatches:
            losses = vae.losses(to_images(frames[indices], state.agent.device))
            optimizer.zero_grad()
            vae.backward(losses)
            optimizer.step()
            history.append({name: loss.detach() for name, loss in losses.items()})
            run.tick(len(history) / num_minibatches)
        vae.eval()

        metrics = mean_losses("losses/", history)
        is_last = iteration == iterations[-1]
        if is_last:
            mark_finished(state.agent, "vision")
            optimizer.state.clear()  # V trains no more, so checkpoints can do without Adam's moments
        if is_last or iteration % 10 == 0:
            metrics |= validate_vae(args, run, state)
        if is_last and metrics["held_out/motion_kept"] < 0.2:
            run.say(_POOR_VISION.format(max(metrics["held_out/motion_kept"], 0)))
        run.record(take_snapshot(state), metrics, work=len(frames))


@torch.no_grad()
def validate_vae(args: Args, run: StagedRun, state: TrainState) -> dict[str, float]:
    """V's losses on eight frames of each held-out episode. TensorBoard also gets a few reconstructions."""
    vae = state.agent.vision
    device = state.agent.device
    samples = []
    motion = []
    for number in range(args.held_out_episodes):
        episode = state.dataset.frames([number])
        steps = np.linspace(0, len(episode) - 1, 10, dtype=int)[1:-1]
        samples.append(episode[steps])
        motion.append(motion_errors(vae, to_images(episode[steps], device), to_images(episode[steps + 1], device)))
    frames = np.concatenate(samples)
    lost_motion, all_motion = torch.stack(motion).sum(0).tolist()

    shown = frames[:: max(len(frames) // 12, 1)][:12]
    mu, _ = vae.encode(to_images(shown, device))
    decoded = to_frames(vae.decode(mu))
    rows = [np.hstack(list(row)) for row in (shown, decoded)]
    run.add_picture("reconstructions", np.vstack(rows))

    losses = [vae.losses(to_images(chunk, device)) for chunk in chunks(frames, 64)]
    return mean_losses("held_out/", losses) | {"held_out/motion_kept": 1 - lost_motion / (all_motion + 1e-12)}


def motion_errors(vae: Vae, images: Tensor, next_images: Tensor) -> Tensor:  # [2]
    """Squared error of the reconstructed frame difference, and of predicting none; weighted by `shared_locally`."""
    decoded, next_decoded = (vae.decode(vae.encode(each)[0]) for each in (images, next_images))
    change = next_images - images
    weight = shared_locally(change.abs().mean(1, keepdim=True))
    error = next_decoded - decoded - change
    return torch.stack([(weight * error**2).sum(), (weight * change**2).sum()])


# -------------------------------------------------------------------------------------------------- encode, and M

_UPDATES_PER_ITERATION = 32
_MINIBATCHES_SORTED_TOGETHER = 8
_POOR_MEMORY = (
    "M is too poor to go on with: it predicts the next z no better than by standing still. "
    "Start again with --load-vision, and more --memory-updates or --collect-episodes."
)


def encode_rollouts(args: Args, run: StagedRun, ranks: RankPool, state: TrainState, groups: Sequence[range]) -> None:
    """Encode the collected frames with the finished V. An iteration encodes one group of episodes."""
    ranks.broadcast(state.agent)
    for numbers in run.stage("encode", groups):
        num_frames = encode_on_ranks(args, ranks, state, numbers)
        run.record(take_snapshot(state), {"encode/frames": num_frames}, work=num_frames)


def encode_on_ranks(args: Args, ranks: RankPool, state: TrainState, numbers: Sequence[int]) -> int:
    state.dataset.ensure_frames(numbers)
    results = ranks.map(encode_episodes, numbers, task_size=1, folder=state.dataset.folder)
    return int(results["length"].sum())


def train_mdn_rnn(args: Args, run: StagedRun, state: TrainState, round_index: int, groups: Sequence[range]) -> None:
    """Fit M to the encoded episodes, by teacher forcing. An iteration makes one group of updates."""
    memory = state.agent.memory
    optimizer = state.mdn_rnn_optimizer

    for updates in run.stage("memory", groups):
        if args.normalize_rewards and round_index == updates.start == 0:
            fit_reward_scale(args, state)
        num_updates = groups[-1].stop
        minibatches = sequence_minibatches(args, state, round_index, updates)
        history = []
        total_steps = 0.0
        memory.train()
        for update, (batch, steps) in zip(updates, minibatches, strict=True):
            rate = args.memory_learning_rate * (0.01 + 0.99 * args.memory_decay**update)
            set_learning_rate(args, optimizer, rate, update / num_updates)
            losses = mdn_rnn_losses(memory, batch, steps)
            optimizer.zero_grad()
            losses["memory"].backward()
            nn.utils.clip_grad_value_(memory.parameters(), 1.0)
            optimizer.step()
            history.append({name: loss.detach() for name, loss in losses.items()})
            total_steps += steps
            run.tick(len(history) / len(updates))
        memory.eval()

        metrics = mean_losses("losses/", history)
        is_last = updates.stop == num_updates
        if is_last:
            choose_dream_starts(args, state, round_index)
            mark_finished(state.agent, "memory")
        if is_last or updates.start % (10 * _UPDATES_PER_ITERATION) == 0:
            metrics |= validate_mdn_rnn(args, state)
        if is_last and updates and metrics["held_out/gain_over_standing_still"] <= 0:
            run.say(_POOR_MEMORY)
        run.record(take_snapshot(state), metrics, work=int(total_steps))


def fit_reward_scale(args: Args, state: TrainState) -> None:
    episodes = state.dataset.latents(range(min(args.collect_episodes, 1000)))
    rewards = np.concatenate([episode["reward"] for episode in episodes]) / args.action_repeat
    state.agent.memory.reward_scale.fill_(np.sqrt(np.mean(rewards**2)) or 1.0)


def episodes_after(args: Args, rounds: int) -> int:
    """The size of the data set after the first round and so many more."""
    return args.collect_episodes + rounds * args.round_episodes


def sequence_minibatches(
    args: Args, state: TrainState, round_index: int, updates: range
) -> Iterator[tuple[Sequences, float]]:
    """A minibatch for each update, and the number of steps in an average one, by which its loss is divided.

    The episodes of several minibatches are sampled at once and sorted by length, so that little is padding.
    """
    rng = make_rng(args.seed, "batches", round_index, updates.start)
    num_episodes = episodes_after(args, round_index)
    for group in chunks(updates, _MINIBATCHES_SORTED_TOGETHER):
        numbers = rng.integers(args.held_out_episodes, num_episodes, len(group) * args.memory_batch)
        episodes = state.dataset.latents(numbers)
        episodes.sort(key=lambda episode: len(episode["reward"]))
        mean_steps = sum(len(episode["reward"]) for episode in episodes) / len(group)
        minibatches = chunks(episodes, args.memory_batch)
        for index in rng.permutation(len(group)):
            yield to_sequences(minibatches[index], args.sample_latent, state.agent.device), mean_steps


@torch.no_grad()
def choose_dream_starts(args: Args, state: TrainState, round_index: int) -> None:
    """Fill `MdnRnn.starts` from the latest episodes, which are the most like the controller's own."""
    memory = state.agent.memory
    device = state.agent.device
    latest = range(episodes_after(args, round_index))[-1000:]
    rows = []
    for numbers in chunks(latest, args.episodes_per_iteration):
        episodes = state.dataset.latents(numbers)
        posteriors = [np.hstack([episode["mu"], episode["logvar"]]) for episode in episodes]
        posterior = pad(posteriors, device)[:-1]  # [T, B, 2 Z]
        if args.dream_starts == "first":
            rows.append(posterior[0].clone())
        else:
            batch = to_sequences(episodes, args.sample_latent, device)
            lstm_state = memory.states_before(batch)
            valid = batch.valid.bool()
            every_step = torch.cat([posterior[valid], lstm_state.h, lstm_state.c], -1)
            chosen = torch.randint(len(every_step), [2 * len(episodes)])
            rows.append(every_step[chosen])
    starts = torch.cat(rows)
    memory.starts.copy_(starts[torch.arange(_NUM_DREAM_STARTS) % len(starts)])


@torch.no_grad()
def validate_mdn_rnn(args: Args, state: TrainState) -> dict[str, float]:
    """M's losses on the held-out episodes, beside two baselines that it should beat."""
    memory = state.agent.memory
    episodes = state.dataset.latents(range(args.held_out_episodes))
    batch = to_sequences(episodes, args.sample_latent, state.agent.device)
    valid = batch.valid.bool()
    steps = int(valid.sum())
    losses = mdn_rnn_losses(memory, batch, steps)

    # M itself, given the wrong actions.
    shuffled = batch.action.clone()
    shuffled[valid] = batch.action[valid][torch.randperm(steps)]
    shuffled_losses = mdn_rnn_losses(memory, batch._replace(action=shuffled), steps)
    losses["latent_shuffled_actions"] = shuffled_losses["latent"]

    # The persistence baseline ("standing still"): z[t+1] ~ N(z[t], variance).
    change = batch.z[1:] - batch.z[:-1]
    has_next_z = valid & ~batch.terminated.bool()
    variance = change[has_next_z].square().sum(0) / has_next_z.sum().clamp(min=1) + 1e-12
    standing_still = 0.5 * (2 * math.pi * math.e * variance).log()  # [Z] its mean NLL, which is the Gaussian's entropy
    losses["latent_standing_still"] = standing_still.mean()

    # Nothing beats that on a dimension that never changes, such as a goal. So only the others count.
    nll = mixture_nll(memory(batch.z[:-1], batch.action), batch.z[1:])[has_next_z]  # [steps, Z]
    gain = (standing_still - nll)[:, variance > 1e-6]
    losses["gain_over_standing_still"] = gain.sum() / max(gain.numel(), 1)
    return mean_losses("held_out/", [losses])


# ------------------------------------------------------------------------------------------------------- evolve C

_FLAT_FITNESS = (
    "All candidates still score the same, so the search has nothing to follow. "
    "If the reward is sparse, start again with --load-memory, --train-in game and --epsilon 0.25."
)


@torch.no_grad()
def fit_controller_components(args: Args, state: TrainState) -> None:
    """Whiten the inputs that C would have had in the first episodes."""
    agent = state.agent
    count = min(args.collect_episodes, args.episodes_per_iteration)
    batch = to_sequences(state.dataset.latents(range(count)), args.sample_latent, agent.device)
    z = batch.z[:-1][batch.valid.bool()]
    inputs = agent.controller.inputs(z, agent.memory.states_before(batch))
    agent.controller.whiten(inputs)


def generation_seeds(args: Args, generation: int) -> np.ndarray:  # [P, E]
    """The episodes that each candidate plays. Sharing them (common random numbers) makes the ranking less noisy."""
    distinct = {"own": args.population, "paired": args.population // 2, "shared": 1}[args.episode_seeds]
    seeds = episode_seeds(args.seed, "evolve", distinct * args.episodes_per_candidate, generation)
    return np.tile(seeds.reshape(distinct, -1), (args.population // distinct, 1))


def fitness_of(args: Args, returns: np.ndarray) -> np.ndarray:  # [P, E] -> [P]
    fitness = returns.mean(1) if args.fitness == "mean" else returns.min(1)
    require(np.isfinite(fitness).any(), "no candidate has a finite fitness: lower --memory-learning-rate in a new run")
    return fitness


def finish_generation(
    args: Args, run: StagedRun, ranks: RankPool, state: TrainState, generation: int, results: Tensors
) -> None:
    """Apply --cap-time, evaluate the controller if that is due, and write the generation's row of the log."""
    lengths = np.nan_to_num(results["length"])
    if args.cap_time:
        state.step_cap = min(max(2 * int(lengths.mean()), 1), args.step_limit)

    metrics = {"charts/generation": generation + 1, "charts/sigma": float(state.es.sigma.mean())}
    metrics |= describe("charts/episodic_return", results["return"])
    metrics |= describe("charts/episodic_length", lengths)
    fitness = fitness_of(args, results["return"])
    metrics |= describe("charts/fitness", fitness)
    if generation == 4 and np.ptp(fitness) == 0:
        run.say(_FLAT_FITNESS)
    is_first_or_last = generation in (0, args.generations - 1)
    if is_first_or_last or (generation + 1) % args.eval_every == 0:
        metrics |= validate_controller(args, ranks, state)
    run.record(take_snapshot(state), metrics, work=int(lengths.sum()))


def validate_controller(args: Args, ranks: RankPool, state: TrainState) -> dict[str, float]:
    """Score the search's solution. A dream score far above the game's means that C exploits M's errors."""
    solution = state.es.solution[None]  # [1, N]
    seeds = episode_seeds(args.seed, "validate", args.eval_episodes)
    results = ranks.map(episode_returns, seeds, args.episodes_per_task, solution, max_steps=args.step_limit)
    metrics = describe("eval/game_return", results["return"])
    score = metrics.get("eval/game_return", -math.inf)

    if args.train_in == "dream":
        seeds = episode_seeds(args.seed, "validate", args.eval_dreams)
        results = ranks.map(dream_returns, seeds, args.dreams_per_task, solution, max_steps=args.step_limit)
        metrics |= describe("eval/dream_return", results["return"])
        if not args.select_in_game:
            score = metrics.get("eval/dream_return", -math.inf)

    keep_best(args, state, score)
    return metrics | {"eval/best_return": state.best_score}


def keep_best(args: Args, state: TrainState, score: float) -> None:
    """Keep the search's solution if its score is a record. Otherwise apply --fall-back."""
    agent = state.agent
    best = state.best_agent
    record = state.best_score
    scored_in_dream = args.train_in == "dream" and not args.select_in_game
    if scored_in_dream and best and digest_of(best, "memory") != digest_of(agent, "memory"):
        record = -math.inf  # it was set in the dream of an earlier M

    if score > record:
        agent.controller.weights.copy_(torch.from_numpy(state.es.solution))
        mark_finished(agent, "controller")
        state.best_agent = copy.deepcopy(agent).cpu()
        state.best_score = score
    elif args.fall_back and best and isinstance(state.es, OpenEs):
        state.es.mean = best.controller.weights.double().numpy()


# ------------------------------------------------------------------------------------------------------- training


class Schedule(NamedTuple):
    """What each iteration of each stage works on, in one round. A stage that is not needed has no iterations."""

    collect: Sequence[range]  # groups of episode numbers
    vision: range  # passes over a group of episodes
    encode: Sequence[range]  # groups of episode numbers
    memory: Sequence[range]  # groups of update numbers
    evolve: range  # generations


def make_schedules(args: Args) -> list[Schedule]:
    """One round, or with --round-generations several: the iterative training of section 5."""
    group_size = args.episodes_per_iteration
    generations_by_round = chunks(range(args.generations), args.round_generations or args.generations)
    schedules = []
    for round_index, generations in enumerate(generations_by_round):
        if round_index == 0:
            episodes = range(args.collect_episodes)
            groups_per_epoch = math.ceil((args.collect_episodes - args.held_out_episodes) / group_size)
            vae_iterations = 0 if args.load_vision else args.vision_epochs * groups_per_epoch
            updates = range(args.memory_updates)
        else:
            episodes = range(episodes_after(args, round_index - 1), episodes_after(args, round_index))
            vae_iterations = 0
            updates = range(args.round_updates)
        schedule = Schedule(
            collect=chunks(episodes, group_size),
            vision=range(vae_iterations),
            encode=chunks(episodes, group_size),
            memory=chunks(updates, _UPDATES_PER_ITERATION) or [range(0)],  # an untrained M needs dream starts too
            evolve=generations,
        )
        if round_index == 0 and args.loads_memory:
            schedule = Schedule(collect=[], vision=range(0), encode=[], memory=[], evolve=generations)
        schedules.append(schedule)
    return schedules


def make_agent(args: Args) -> Agent:
    torch.manual_seed(args.seed)
    agent = Agent(args)
    load_pretrained_parts(agent, args.load_vision, args.load_memory, args.load_model)
    return agent


def parallel_jobs(args: Args) -> dict[str, tuple[int, int, str]]:
    """For notes on idle ranks: each job's (episodes per `map`, episodes per task, advice for getting more tasks)."""
    collect_task = args.collect_per_task or args.episodes_per_task
    episodes = args.population * args.episodes_per_candidate
    in_game = (episodes, args.episodes_per_task, "lower --episodes-per-task")
    in_dream = (episodes, args.dreams_per_task, "lower --dreams-per-task")
    return {
        "collect": (args.episodes_per_iteration, collect_task, "raise --episodes-per-iteration"),
        "evolve": in_dream if args.train_in == "dream" else in_game,
        "an evaluation": (args.eval_episodes, args.episodes_per_task, "lower --episodes-per-task"),
    }


@contextmanager
def start_training(args: Args, ranks: RankPool) -> Iterator[tuple[StagedRun, TrainState]]:
    """Refuse a run that cannot work. Then open its folder, with a new state or the one that is saved there."""
    device = pick_device(args.device)
    note_idle_flags([Needs("a GPU", device.type != "cpu", "encode_on_device")])
    notices = args.game.check(args.collect_policy)
    if args.optimizer == "cma":
        import_optional("cma", "--optimizer cma")
    with torch.device("meta"):  # shapes without memory
        require_memory(args, Agent(args), ranks.size)
    require_disk_space(args)
    agent = make_agent(args).to(device)

    def seed_torch(iteration: int) -> None:
        torch.manual_seed(int(make_rng(args.seed, "torch", iteration).integers(2**63)))

    # The run's score is its last evaluation in the game, and `keep_best` chooses what best.safetensors holds.
    scoring = dict(score_tag="eval/game_return", score_episodes=1, holds_best=True)
    spaces = args.game.spaces_to_save()
    with (
        open_staged_run(args, make_schedules(args), seed_torch, spaces=spaces, **scoring) as run,
        threads(args.num_threads or machine.default_threads()),
    ):
        run.say(f"V and M train on the {device}, and {ranks.size} rank(s) play.")
        for notice in (*notices, *idle_worker_notes(ranks.size, "ranks", parallel_jobs(args))):
            run.say(f"note: {notice}")
        ranks.on_progress = run.tick
        state = make_train_state(args, run, ranks, agent)
        if run.saved:
            load_snapshot(state, run.saved)
        yield run, state


def train(args: Args) -> dict[str, Any]:
    """Train, or resume, and return the run's summary. Under your own mpiexec it returns on rank 0 only."""
    args = fit_to_game(args)
    if must_launch_ranks(workers_for(args.game, args.num_workers)):
        require_disk_space(args)  # without waiting for the ranks to start
        return launch_ranks(train, args, args.num_workers)  # mpiexec calls `train` again, on every rank

    # Only rank 0 enters this block. The others wait in `open_ranks` for its `broadcast` and `map`.
    test = {}
    player = partial(make_player, args.device if args.encode_on_device else "cpu")
    with closing_games(), open_ranks(player, Args) as ranks, start_training(args, ranks) as (run, state):
        initial_checkpoint = take_snapshot(state)  # saved if the run stops before an iteration finishes
        for round_index, schedule in run.rounds(initial_checkpoint):  # one round, without --round-generations
            collect_rollouts(args, run, ranks, state, schedule.collect)
            train_vae(args, run, state, schedule.vision)
            encode_rollouts(args, run, ranks, state, schedule.encode)
            train_mdn_rnn(args, run, state, round_index, schedule.memory)

            ranks.broadcast(state.agent)  # V and M are fixed for the round, so generations send only weights and seeds
            for generation in run.stage("evolve", schedule.evolve):
                if generation == 0 and args.components and not args.load_model:
                    fit_controller_components(args, state)
                    ranks.broadcast(state.agent)
                if round_index > 0 and generation == schedule.evolve.start:
                    state.es.forget_fitness()  # it was measured with the last round's M

                candidates = state.es.ask()  # [P, N]
                seeds = generation_seeds(args, generation)  # [P, E]
                # Scatter the episodes over the ranks, and gather their returns and lengths [P, E].
                if args.train_in == "dream":
                    max_steps = min(state.step_cap, args.dream_steps or state.step_cap)
                    results = ranks.map(dream_returns, seeds, args.dreams_per_task, candidates, max_steps=max_steps)
                else:
                    options = {"max_steps": state.step_cap, "patience": args.patience, "epsilon": args.epsilon}
                    results = ranks.map(episode_returns, seeds, args.episodes_per_task, candidates, **options)
                state.es.tell(candidates, fitness_of(args, results["return"]))
                finish_generation(args, run, ranks, state, generation, results)  # may evaluate, and `keep_best`

        if args.test_episodes and args.stage in ("all", "test") and state.best_agent:
            test["test"] = final_test(args, run, ranks, state.best_agent)
    return run.summary | test


# ----------------------------------------------------------------------------------------------------- evaluation

_PRETRAINED = {
    "carracing": BUNDLED_POLICIES / "world_models_car.safetensors",
    "doom": BUNDLED_POLICIES / "world_models_doom.safetensors",
}


def policy_returns(ranks: RankPool, agent: Agent, policy: str, seeds: np.ndarray, reference: bool = True) -> Tensors:
    """Score the agent, which the ranks must hold, or a baseline. With `reference`, no fast renderer is used."""
    task_size = agent.args.episodes_per_task
    max_steps = agent.args.step_limit
    if policy != "trained":
        return ranks.map(baseline_returns, seeds, task_size, policy=policy, max_steps=max_steps)
    weights = agent.controller.weights.numpy()[None]
    return ranks.map(episode_returns, seeds, task_size, weights, max_steps=max_steps, reference=reference)


def final_test(args: Args, run: StagedRun, ranks: RankPool, agent: Agent) -> dict[str, Any]:
    """Score the agent and random play on unseen episodes. test.json keeps those that are finished."""
    path = run.directory / "test.json"
    run.say(f"Testing the best controller, into {path}. If this is stopped, --resume continues it.")
    scores = Scores(path, digest_of(agent, "controller"))
    if scores.result.get("episodes") != args.test_episodes:
        seeds = episode_seeds(args.seed, "test", args.test_episodes)
        task_size = args.episodes_per_task
        kept = min(len(scores.returns), len(seeds)) // task_size * task_size  # whole tasks: the same batches
        returns = scores.returns[:kept]
        run.begin_stage("test", len(seeds) - kept)
        ranks.on_progress = lambda _: run.tick(len(returns) - kept)

        ranks.broadcast(agent)
        for chunk in chunks(seeds[kept:], task_size * ranks.size):
            returns += policy_returns(ranks, agent, "trained", chunk)["return"].tolist()
            scores.save(returns)
        random_returns = policy_returns(ranks, agent, "random", seeds)["return"]
        if not args.game.num_values:  # it has frames; a game with vector observations may be unable to render here
            record_video(run.directory / "test.gif", agent, "trained", int(seeds[0]), reference=True)
        scores.save(returns, summarise(np.array(returns)) | {"random_score": float(random_returns.mean())})

    result = scores.result
    run.say("Test score {score:.4g} +- {score_sem:.2g}; random {random_score:.4g}".format(**result))
    return result


@torch.inference_mode()
def record_video(path: Path, agent: Agent, policy: str, seed: int, reference: bool) -> None:
    """The game, V's reconstruction of it, and beside them the same controller playing in M's dream."""
    args = agent.args
    weights = agent.controller.weights[None]
    seeds = np.array([seed])
    steps_per_second = args.game.frames_per_second / args.action_repeat
    stride = math.ceil(steps_per_second / 12.5)  # steps between pictures
    pictures = []
    with closing_games(), threads(1):
        (game,), frames = start_episodes(args, seeds, max_steps=args.step_limit, reference=reference)
        if policy == "trained":
            dreams = (dream(agent, weights, seeds + offset, args.step_limit) for offset in itertools.count())
            dream_steps = itertools.chain.from_iterable(dreams)  # when one dream ends, the next begins
            for t, transition in enumerate(rollout(agent, weights, [game], frames, seeds)):
                z = torch.cat([transition.z, next(dream_steps).z])
                if t % stride == 0:
                    decoded, dreamed = to_frames(agent.vision.decode(z))
                    pictures.append(side_by_side(game.picture(), decoded, dreamed))
        else:
            for t, _ in enumerate(play_baseline(policy, game, make_rng(seed, policy))):
                if t % stride == 0:
                    pictures.append(game.picture())
    save_gif(path, pictures, steps_per_second / stride)


def load_agent(path: Path) -> Agent:
    return restore_agent(load_checkpoint(path, Args.method), source=path)


def restore_agent(checkpoint: Checkpoint, source: object = "the checkpoint") -> Agent:
    args = Args.from_settings(checkpoint.settings)
    with seeded(0):  # which leaves the caller's generator alone
        agent = Agent(args, game_saved_in(checkpoint, args.game))
    for part in PARTS:
        load_part(agent, part, named(checkpoint.tensors, "params/"), source)
    return agent


def agent_to_evaluate(args: EvalArgs) -> Agent:
    """A baseline needs only an agent's flags, so for a game without a bundled policy an untrained one will do."""
    env_id = args.env_id or Args.env_id
    path = args.checkpoint or _PRETRAINED.get(env_id)
    if path is None:
        untrained = fit_to_game(Args(preset="cpu", env_id=env_id, env_kwargs=args.env_kwargs))
        require(args.policy != "trained", f"no policy is bundled for {env_id}: give --checkpoint")
        return Agent(untrained)

    checkpoint = load_checkpoint(Path(path), Args.method)
    saved_id = checkpoint.settings["env_id"]
    require(args.env_id in (None, saved_id), f"{path} plays {saved_id}, not {args.env_id}: drop --env-id")
    settings = checkpoint.settings | env_changes(checkpoint.settings, args)
    return restore_agent(checkpoint._replace(settings=settings), source=path)


def evaluate(args: EvalArgs) -> dict[str, Any]:
    """Score a policy on unseen episodes of the real game."""
    if must_launch_ranks(workers_for(agent_to_evaluate(args).args.game, args.num_workers)):
        return launch_ranks(evaluate, args, args.num_workers)
    with closing_games(), open_ranks(Agent, Args) as ranks:
        return evaluate_on_ranks(args, ranks)


def evaluate_on_ranks(args: EvalArgs, ranks: RankPool) -> dict[str, Any]:
    if args.video:
        check_output_path(Path(args.video), "--video", ".gif", args=args)
    agent = agent_to_evaluate(args)
    game = agent.args.game
    require_same_spaces(game, agent.controller.game)
    job = {"eval": (args.episodes, agent.args.episodes_per_task, "lower --num-workers")}
    for notice in (*game.check(args.policy), *idle_worker_notes(ranks.size, "ranks", job)):
        say(f"note: {notice}")
    note_idle_flags([Needs("a game with a track", game.has_track, "fast_frames")])
    policy = game.scripted if args.policy == "scripted" else args.policy

    seeds = episode_seeds(args.seed, "test", args.episodes)
    reference = not args.fast_frames
    ranks.broadcast(agent)
    with progress_bar(total=len(seeds), unit="episode") as bar:
        ranks.on_progress = lambda share: bar.update(int(share * len(seeds)) - bar.n)
        results = policy_returns(ranks, agent, policy, seeds, reference)
    scores = summarise(results["return"])
    if args.video:
        record_video(Path(args.video), agent, policy, int(seeds[0]), reference)
    return scores | {
        "length": float(results["length"].mean()),
        "env_id": game.env_id,
        "policy": args.policy,
        "action_repeat": agent.args.action_repeat,
    }


def make_trained_policy(checkpoint: Checkpoint, deterministic: bool) -> TrainedPolicy:
    """The agent for a program's own loop, as `plainrl.load_policy` returns it."""
    agent = restore_agent(checkpoint)
    args = agent.args
    game = agent.controller.game

    def begin(num_envs: int) -> Act:
        h, c = agent.memory.initial_state(num_envs)
        held = np.zeros((num_envs, game.action_size), np.float32)

        @torch.no_grad()
        def act(inputs: Inputs) -> np.ndarray:
            h[inputs.time == 0] = 0
            c[inputs.time == 0] = 0
            # A `Game` repeats each action itself. On the game's own screens, the action is held here.
            repeat = args.action_repeat if game.is_raw(inputs) else 1
            due = np.flatnonzero(inputs.time % repeat == 0)
            if len(due):
                frames = game.frames_of(inputs)[due]
                rngs = [inputs.rngs[index] for index in due]
                z = latent_of(agent, frames, rngs, sample=args.sample_latent and not deterministic)
                state = LstmState(h=h[due], c=c[due])
                action = agent.controller(agent.controller.weights.expand(len(due), -1), z, state)
                h[due], c[due] = agent.memory.step(z, action, state)
                held[due] = action.numpy()
            return game.entries_of(held, inputs.action_mask)

        return act

    return TrainedPolicy(game.spaces, begin, make_rng=lambda seed: make_rng(seed, "latent"))


def main() -> None:
    run_command(Args, train, EvalArgs, evaluate)


if __name__ == "__main__":
    main()
