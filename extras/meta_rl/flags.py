"""The flags of the environment and of our additions, and the longer checks of all flags."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import tyro

from common.errors import require
from common.flags import (
    Count,
    EnvFlags,
    Inherited,
    JsonObject,
    Needs,
    NetworkFlags,
    Range,
    RunArgs,
    Size,
    TaskFlags,
    Whole,
    require_multiple,
)
from envs.meta.scoring import EvalSettings
from envs.meta.task import LAKE, Task, trial_flags
from envs.trial_rows import MAX_TRIAL_STEPS

SHAPE_ADVICE = "use its script, as many --gammas, and the same spaces and trial length, of one attempt or of several"

# What two of the original's tasks change in the gym preset.
ENV_PRESETS: dict[str, dict[str, dict[str, Any]]] = {
    "PassiveTMaze-v0": {
        "gym": dict(
            normalize_inputs=False, head_width=64, gammas=(0.9999,), reward_scale=100.0,
            epochs=24, num_envs=32, num_steps=None, batch_size=8, max_seq_len=None,
            exploration="ends", greedy_rollouts=True, eval_every=4, eval_episodes=50,
        ),
    },
    "HalfCheetahVelocity-v0": {
        "gym": dict(
            width=96, positions="rotary", gammas=(0.95,), tau=0.03, cloning_coef=0.0,
            epochs=400, num_envs=16, num_steps=200, updates_per_epoch=200, batch_size=48, max_seq_len=6,
            buffer_size=10_000, epsilon=(0.8, 0.4), eval_every=20,
        ),
    },
}  # fmt: skip

# The limits that are tighter than the flags' types.
_LIMITS = {
    Range(0, 0.9): "dropout",
    Range(0, 16): "frequencies",
    Range(0, 1e9): "critic_coef online_coef cloning_coef filter_beta warmup_updates",
    Range(1e-9, 1e9): "reward_scale max_grad_norm",
    Range(1, 256): "num_layers expansion num_heads state_size num_critics n_step num_threads",
    Range(1, MAX_TRIAL_STEPS): "max_trial_steps num_steps max_seq_len num_envs batch_size eval_episodes",
    Range(1, 10**9 - 1): "epochs updates_per_epoch eval_every buffer_size",
    Range(4, 4096): "width head_width num_bins",
}


def defaults_for_env(presets: dict[str, dict[str, Any]], preset: str, env_id: str) -> dict[str, Any]:
    """Other environments ignore a preset's lake and attempt settings, and normalise their inputs by default."""
    if env_id == LAKE:
        return {}
    for_task = ENV_PRESETS.get(env_id, {}).get(preset, {})
    return {"normalize_inputs": True} | presets[preset] | for_task | trial_flags(env_id)


@dataclass(frozen=True, kw_only=True)
class EnvArgs(EnvFlags):
    env_id: Inherited[str] = LAKE
    """environment: the lake, a Gymnasium id, module:Id-v0 or module:factory"""
    env_kwargs: JsonObject = None
    """keyword arguments of a Gymnasium environment, as JSON: '{"corridor_length": 10}'"""
    max_trial_steps: Count | None = None
    """time limit of a whole trial in a Gymnasium environment; with one attempt it replaces the environment's own"""
    hide_k_progress: bool = False
    """leave the attempt's number out of the observation, which helps a policy that is tested with more attempts"""

    # No flags. False only in a stored run that ignored info["action_mask"], or never called reset_task().
    use_action_mask: Annotated[bool, tyro.conf.Suppress] = True
    use_reset_task: Annotated[bool, tyro.conf.Suppress] = True
    old_rules: Annotated[bool, tyro.conf.Suppress] = False  # see common/upgrade.py


@dataclass(frozen=True, kw_only=True)
class TaskArgs(TaskFlags):
    k_episodes: int = 10
    """number of attempts in a trial; by default 1 in a Gymnasium environment"""
    max_episode_steps: int | None = None
    """time limit of an attempt; by default a Gymnasium environment's own, if it has one.
    On the lake it is the number of cells, doubled in hard mode and divided by 1 - slip chance"""
    lake_size: int = 5
    """number of cells along a side of the lake, from 2 to 32"""
    hard_mode: bool = False
    """swap down and right in half of the trials, let the ice crack behind the agent, and add noise to its position"""
    recover_mode: bool = False
    """let a hole cost a reward of 0.1 instead of ending the attempt"""
    slip_chance: float = 0.0
    """probability that the agent stays in place instead of moving"""


@dataclass(frozen=True, kw_only=True)
class FurtherNetworkArgs(NetworkFlags):
    previous_observation: bool = False
    """also give the network the previous observation, so that one input tells where a fall happened"""
    frequencies: Whole = 0
    """number of octaves of Fourier features (sines and cosines) of the observation, which tell near values apart"""
    normalize_inputs: bool = False
    """standardise the inputs by their running mean and variance; by default on in a Gymnasium environment"""
    two_hot: bool = False
    """use AMAGO-2's losses, which ignore the scale of returns: critics classify returns, and the actor only clones"""
    num_bins: Size = 128
    """number of return bins of a two-hot critic"""
    value_range: Inherited[tuple[float, float]] = (-1e5, 1e5)
    """lowest and highest return of the two-hot bins, after --reward-scale; a tighter range learns faster"""


@dataclass(frozen=True, kw_only=True)
class Args(FurtherNetworkArgs, TaskArgs, EnvArgs, RunArgs):
    """The base of the script's `Args`, whose flags it checks too."""

    eval_every: Count = 20
    """epochs between evaluations on a fixed set of trials"""
    eval_episodes: Count = 512
    """number of trials in each evaluation"""
    greedy_eval: bool = False
    """take the likeliest actions in those evaluations, which choose the best checkpoint"""
    disk_buffer: bool = False
    """keep the replay buffer in a memory-mapped file in the run folder, if it is larger than memory"""
    demonstrations: Path | None = None
    """folder of .npz trials, as `eval --record` writes them, which stay in the replay buffer for the whole run"""

    def __post_init__(self) -> None:
        super().__post_init__()
        _check(self)

    @cached_property  # so that a Gymnasium environment is examined once
    def task(self) -> Task:
        return Task.from_flags(self, type(self).preset_for(self.preset, LAKE))

    @property
    def flag_needs(self) -> list[Needs]:
        args: Any = self
        of_transformer = "num_heads positions normformer head_scaling sigma_reparam dropout"
        return [
            Needs("--seq-model transformer", args.seq_model == "transformer", of_transformer),
            Needs("--seq-model transformer or ff", args.seq_model in ("transformer", "ff"), "expansion"),
            Needs("--seq-model mamba", args.seq_model == "mamba", "state_size"),
            Needs("--two-hot", args.two_hot, "num_bins value_range"),
            Needs("--no-two-hot", not args.two_hot, "popart"),
            Needs("--cloning-filter exp", args.cloning_filter == "exp", "filter_beta"),
            Needs("a --cloning-coef above 0", args.cloning_weight, "cloning_filter filter_beta"),
            Needs("--exploration bilevel", args.exploration == "bilevel", "end_epsilon"),
            Needs("the lake", args.env_id == LAKE, "lake_size hard_mode recover_mode slip_chance"),
            Needs("more --k-episodes", args.k_episodes > 1, "hide_k_progress"),
        ]


def _check(args: Any) -> None:
    for limits, names in _LIMITS.items():
        for name in names.split():
            limits.check(name, getattr(args, name))
    Range(1, args.num_critics).check("critic_subset", args.critic_subset)
    valid_gammas = args.gammas and all(0 <= gamma < 1 for gamma in args.gammas)
    require(valid_gammas, "--gammas needs values from 0 to below 1")

    low, high = args.value_range
    smallest_gap = 0.1 * (1 + min(abs(low), abs(high)))
    valid_range = -1e9 <= low < high <= 1e9 and high - low > smallest_gap
    require(valid_range, "--value-range needs a lower value and a clearly higher one, within 1e9 of zero")

    if args.seq_model == "transformer":
        require_multiple(args, "width", "num_heads")
        head_size = args.width // args.num_heads
        require(head_size % 2 == 0, "--width over --num-heads must be even: change either")

    _ = args.task  # which checks the environment's flags


@dataclass(frozen=True, kw_only=True)
class EvalArgs(EvalSettings):
    """The base of the script's `EvalArgs`."""

    @property
    def flag_needs(self) -> list[Needs]:
        return [Needs("--policy trained", self.policy == "trained", "sample wipe_memory device")]
