"""The flags of our additions, and the checks of all flags."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

import tyro

from common.errors import require
from common.flags import (
    Count,
    EnvFlags,
    EvalFlags,
    Flags,
    Fraction,
    Inherited,
    JsonObject,
    LaunchFlags,
    Needs,
    NetworkFlags,
    NonNegative,
    Range,
    RunArgs,
    Whole,
)
from envs.pixels.catalog import find_game
from envs.pixels.spec import GameSpec

# Limits that are tighter than a flag's type, so that an absurd value is refused at once.
_LIMITS = {
    Range(2, 10**6): "collect_episodes vision_batch population",
    Range(1, 10**6): "held_out_episodes episodes_per_iteration round_episodes generations",
    Range(1, 10**5): "vision_epochs memory_batch episodes_per_candidate eval_every eval_episodes eval_dreams "
    "dreams_per_task episodes",
    Range(0, 10**5): "test_episodes",
    Range(0, 10**7): "round_generations round_updates memory_updates patience",
    Range(1, 4096): "latent_size vision_width memory_width mixtures num_workers num_threads",
    Range(1, 256): "episodes_per_task collect_per_task",
    Range(0, 1e4): "kl_tolerance bright_weight done_coef reward_coef sigma_limit learning_rate weight_decay",
    Range(1e-6, 100): "done_weight temperature sigma",
    Range(0, 0.9): "memory_dropout dream_dropout",
    Range(0, 0.999): "average_decay",
}


def _check_limits(args: Flags) -> None:
    for limits, names in _LIMITS.items():
        for name in names.split():
            limits.check(name, getattr(args, name, None))


class SavedWithV(NetworkFlags):
    loaded_by: ClassVar[tuple[str, ...]] = ("load_vision", "load_memory", "load_model")


class SavedWithM(NetworkFlags):
    loaded_by: ClassVar[tuple[str, ...]] = ("load_memory", "load_model")


class SavedWithC(NetworkFlags):
    loaded_by: ClassVar[tuple[str, ...]] = ("load_model",)


@dataclass(frozen=True, kw_only=True)
class _GameArgs(EnvFlags):
    loaded_by: ClassVar[tuple[str, ...]] = SavedWithV.loaded_by

    env_kwargs: JsonObject = None
    """keyword arguments of a Gymnasium environment, as JSON: '{"size": 10}'"""
    old_rules: tyro.conf.Suppress[bool] = False  # only stored runs set it: see common/upgrade.py


@dataclass(frozen=True, kw_only=True)
class _VisionArgs(SavedWithV):
    render_frames: bool = False
    """show the agent what a Gymnasium environment renders, instead of its observation"""
    bright_weight: Inherited[NonNegative] = 0.0
    """weight in V's loss of pixels that are bright in red, as fireballs are; without it split-vae ignores them"""
    latent_per_picture: tyro.conf.Suppress[int] = 0  # if z has several parts, the --latent-size that was given


@dataclass(frozen=True, kw_only=True)
class _MemoryArgs(SavedWithM):
    layer_norm: bool = False
    """normalise the LSTM's gates and cell; like dropout, this makes M slower"""
    normalize_rewards: bool = False
    """predict rewards in units of their root mean square, so that --reward-coef suits any game"""
    buttons: bool = False
    """give Doom's M the button that an action presses, not its exact value, which C could exploit in the dream"""
    dream_starts: Literal["first", "anywhere"] = "first"
    """where dreams start: at first frames, or at any recorded step, with the state that M had there"""


@dataclass(frozen=True, kw_only=True)
class _ControllerArgs(SavedWithC):
    components: Whole = 0
    """number of whitened principal components of those inputs that C reads; 0 gives it the inputs as they are"""


@dataclass(frozen=True, kw_only=True)
class _LaunchArgs(LaunchFlags):
    stage: Literal["all", "collect", "vision", "encode", "memory", "evolve", "test"] = "all"
    """run only this stage; those before it must be finished in --run-dir"""
    encode_on_device: bool = False
    """let every rank run V on --device, rather than on its own core; this changes the rounding"""


@dataclass(frozen=True, kw_only=True)
class Args(_LaunchArgs, _ControllerArgs, _MemoryArgs, _VisionArgs, _GameArgs, RunArgs):
    """Base of the script's `Args`, whose flags its methods read too."""

    load_vision: Path | None = None
    """take V from this checkpoint or run folder instead of training it"""
    load_memory: Path | None = None
    """take M from this checkpoint or run folder, and V too unless --load-vision is given"""
    load_model: Path | None = None
    """take V, M and C from this checkpoint or run folder, and begin a new search around that C"""
    collect_steps: Count | None = None
    """frames after which a collected episode is truncated; by default --max-steps"""
    collect_noise: Fraction = 0.0
    """share of the time for which sticky random actions override the policy while collecting"""
    random_start: bool = False
    """start the car on a random tile while collecting"""
    held_out_episodes: Count = 50
    """number of collected episodes that are held out to validate V and M"""
    episodes_per_iteration: Count = 64
    """episodes that are collected, shuffled for V, or encoded at a time; this bounds the memory in use"""
    memory_dropout: Fraction = 0.0
    """dropout probability of the z and h that M reads in training, with one mask for each episode"""
    dream_dropout: Fraction = 0.0
    """dropout probability in a dream, with a new mask at every step, so that C cannot rely on one M's errors"""
    epsilon: Fraction = 0.0
    """probability of a random action while a candidate is scored in the game, so that it may find a sparse reward"""
    patience: Whole = 0
    """frames without a new tile after which a car's training episode is truncated; 0 for no such limit"""
    average_decay: Fraction = 0.0
    """decay per generation of a moving average of the search's mean, which is evaluated and saved in its place"""
    test_episodes: Whole = 100
    """number of unseen episodes for the final score; 0 skips the test"""
    num_threads: Count | None = None
    """CPU threads that train V and M; by default OMP_NUM_THREADS, or one per core"""

    def __post_init__(self: Any) -> None:
        RunArgs.__post_init__(self)
        _check_limits(self)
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

    def _check_population(self: Any) -> None:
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

    def _check_dream(self: Any) -> None:
        require(self.memory_updates or self.loads_memory, "an untrained M cannot dream: give --train-in game")
        head, coef = ("done", self.done_coef) if self.game.pays_for_survival else ("reward", self.reward_coef)
        require(coef, f"a dream of {self.env_id} needs M's {head} head: give --{head}-coef 1, or --train-in game")

    @property
    def flag_needs(self: Any) -> list[Needs]:
        dream_flags = "dream_steps dream_dropout eval_dreams dreams_per_task select_in_game"
        trains_vision = not (self.loads_vision or self.loads_memory)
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
    def game(self: Any) -> GameSpec:
        return find_game(self.env_id, self.env_kwargs, self.render_frames, self.old_rules)

    @property
    def loads_vision(self: Any) -> bool:
        """Whether V is loaded and stays fixed. What is loaded only partly is a start, from which every stage trains."""
        return bool(self.load_vision) and not self.load_partly

    @property
    def loads_memory(self: Any) -> bool:
        return bool(self.load_memory or self.load_model) and not self.load_partly

    @property
    def collect_step_limit(self: Any) -> int:
        return min(self.collect_steps or self.step_limit, self.step_limit)

    @property
    def dream_limit(self: Any) -> int:
        """A dream has no game to end it."""
        return self.max_steps or self.game.usual_steps

    @property
    def regularises_lstm(self) -> bool:
        return bool(self.layer_norm or self.memory_dropout or self.dream_dropout or self.buttons)


def collect_options(args: Args) -> dict[str, Any]:
    """For the games that the data set records."""
    return {"max_steps": args.collect_step_limit, "random_start": args.random_start}


def search_options(args: Args) -> dict[str, Any]:
    """For the games in which candidates are scored."""
    return {"patience": args.patience, "epsilon": args.epsilon}


@dataclass(frozen=True, kw_only=True)
class EvalArgs(EvalFlags):
    env_kwargs: JsonObject = None
    """keyword arguments of a Gymnasium environment, as JSON, on top of the checkpoint's"""
    max_steps: Count | None = None
    """frames after which an episode is truncated; by default as in training"""
    policy: Literal["trained", "random", "scripted", "centre-line", "blind-sweep"] = "trained"
    """policy to score. scripted is a Gymnasium environment's scripted_action();
    for the car it is centre-line, which knows the track, and in Doom blind-sweep, which strafes to and fro"""
    fast_frames: bool = False
    """show the car the frames of the training renderer instead of gymnasium's own, which are slow"""

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_limits(self)
