"""The flags of the environments and of our additions, and the longer checks of the script's."""

from dataclasses import dataclass
from typing import Any

import tyro

from common import jax_tools
from common.errors import require
from common.flags import (
    Count,
    Device,
    EnvFlags,
    EvalFlags,
    Inherited,
    JsonObject,
    LaunchFlags,
    Needs,
    NetworkFlags,
    NonNegative,
    Range,
    Whole,
    note_idle_flags,
    require_multiple,
)
from envs import jax_catalog
from envs.jax_env import JaxEnv

_LIMITS = {  # beyond those of each flag's type
    Range(0, 0.999999): "adam_beta1 adam_beta2",
    Range(0, 256): "tile_width",
    Range(1, 256): "num_layers update_epochs",
    Range(0, 1024): "num_workers",
    Range(0, 8192): "frame_width window_mem",
    Range(1, 2**24): "chain_length num_envs num_steps num_minibatches chunk_steps reset_batch",
    Range(1, 2**31 - 1): "time_limit",
    Range(-1e6, 1e6): "gating_bias",
    Range(1e-6, 1e6): "initial_std",
    Range(0, 1e6): "learning_rate final_learning_rate vf_coef ent_coef final_ent_coef dynamics_coef target_kl",
}
_EVAL_LIMITS = {
    Range(0, 1024): "num_workers",
    Range(1, 10**7): "episodes chain_length",
    Range(1, 2**31 - 1): "time_limit",
}


def _check_limits(args: Any, limits: dict[Range, str]) -> None:
    for limit, names in limits.items():
        for name in names.split():
            limit.check(name, getattr(args, name, None))  # a copy of the script may have dropped the flag


@dataclass(frozen=True, kw_only=True)
class _EnvArgs(EnvFlags):
    env_kwargs: JsonObject = None
    """keyword arguments of the environment, as JSON: '{"length": 10}'"""
    mask_actions: bool = False
    """forbid the actions of Craftax-Symbolic-v1 that would do nothing; such scores are not comparable with others"""
    time_limit: Count | None = None
    """truncate episodes after this many steps, in place of a Gymnasium or gymnax environment's own limit"""
    chain_length: Count = 5
    """step of a MemoryChain episode on which the cue is asked for"""
    old_rules: tyro.conf.Suppress[bool] = False  # only stored runs set it: see common/upgrade.py


@dataclass(frozen=True, kw_only=True)
class _WorkerArgs(LaunchFlags):
    num_workers: Whole | None = None
    """processes that step Gymnasium environments; by default one per core if they are slow, else 0"""


@dataclass(frozen=True, kw_only=True)
class _NetworkArgs(NetworkFlags):
    tile_width: Whole = 0
    """embedding size of each tile of a map, such as Craftax's; 0 reads the map's 0/1 features with one linear layer"""
    frame_width: Whole = 0
    """width of a skip connection from the observation encoder to the actor and critic; 0 for none"""
    previous_action_reward: bool = False
    """add the previous action and reward to the observation"""
    normalize_observations: bool = False
    """standardise observations by their running mean and variance, which are frozen in eval"""
    normalize_rewards: bool = False
    """divide rewards by the running size of the discounted return; logged returns stay raw"""

    # Only stored runs set these two, which cannot be folded into their weights.
    scale_inputs: tyro.conf.Suppress[bool] = False
    flatten_pictures: tyro.conf.Suppress[bool] = False


@dataclass(frozen=True, kw_only=True)
class Args(_NetworkArgs, _EnvArgs, _WorkerArgs, jax_tools.DeviceArgs):
    prefer_numba: bool = True
    """on a CPU, train on a numba port of Craftax-Symbolic-v1, which plays the same episodes and is far faster"""
    reset_batch: Count | None = None
    """environments reset at a time; by default one for Craftax on a CPU, else all"""
    dynamics_coef: Inherited[NonNegative] = 0.0
    """weight of an auxiliary loss: to predict which of the observation's numbers an action will raise or lower"""

    def __post_init__(self: Any) -> None:
        super().__post_init__()
        _check_limits(self, _LIMITS)
        require_multiple(self, "num_envs", "num_minibatches")
        require_multiple(self, "num_steps", "window_grad")
        if self.seq_model == "transformer":
            require_multiple(self, "qkv_width" if self.qkv_width else "width", "num_heads")
        require(self.num_steps > 1 or not self.dynamics_coef, "--dynamics-coef needs --num-steps of 2 or more")
        require(self.width % 2 == 0, f"--width {self.width} must be even, for the sines and cosines of positions")
        require(
            self.num_iterations >= 1,
            f"--total-timesteps {self.total_timesteps} is less than one update: "
            f"raise it to {self.steps_per_iteration}, or lower --num-envs or --num-steps",
        )
        require(
            self.minibatch_envs % (self.num_devices or self.num_processes) == 0,
            f"a minibatch (--num-envs / --num-minibatches) has {self.minibatch_envs} environments: "
            "--num-devices and --num-processes must divide that",
        )

    @property
    def flag_needs(self: Any) -> list[Needs]:
        attention = "window_mem qkv_width num_heads gating gating_bias"
        return [
            Needs("--seq-model transformer", self.seq_model == "transformer", attention),
            Needs("--gating", self.gating, "gating_bias"),
            Needs("--anneal-lr", self.anneal_lr, "final_learning_rate"),
            Needs("--update-epochs above 1", self.update_epochs > 1, "target_kl"),
        ]

    @property
    def encoder_width(self: Any) -> int:
        return self.frame_width or self.width


@dataclass(frozen=True, kw_only=True)
class EvalArgs(EvalFlags):
    env_id: str | None = None
    """play this environment instead of the checkpoint's"""
    env_kwargs: JsonObject = None
    """keyword arguments of the environment, as JSON; without another --env-id they add to the checkpoint's"""
    time_limit: Count | None = None
    """truncate episodes after this many steps; by default the checkpoint's limit, if it has one"""
    chain_length: Count | None = None
    """play this MemoryChain length instead of the checkpoint's"""
    max_episode_steps: Count = 100_000
    """give up with an error if an episode lasts longer than this"""
    num_workers: Whole | None = None
    """processes that step Gymnasium environments; by default one per core if they are slow, else 0"""
    device: Device = "auto"
    """kind of device to run on; auto takes a CUDA GPU or a TPU, or else the CPU, also on a Mac"""

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_limits(self, _EVAL_LIMITS)


def make_env(args: Any) -> JaxEnv:
    """The environment that the flags name."""
    env = jax_catalog.make_env(
        args.env_id,
        args.chain_length,
        env_kwargs=args.env_kwargs,
        old_rules=args.old_rules,
        prefer_numba=args.prefer_numba,
        mask_actions=args.mask_actions,
        flatten_pictures=args.flatten_pictures,
        time_limit=args.time_limit,
        num_workers=args.num_workers,
    )
    note_idle_flags(jax_catalog.flag_needs_of(env, args.env_id, args.env_kwargs))
    return env
