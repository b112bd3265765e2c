"""The training flags of our additions, and the longer checks of all flags."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from common.errors import require
from common.flags import (
    Fraction,
    LaunchFlags,
    Needs,
    NetworkFlags,
    NonNegative,
    Range,
    RunArgs,
    TaskFlags,
    Whole,
    require_multiple,
)
from envs.mapf.maps import Generator
from envs.mapf.worlds import PROSOCIAL, GridRules

# Limits beyond those of the flags' types, so that an absurd value is refused before any work.
_LIMITS = {
    "max_steps num_envs num_steps update_epochs num_minibatches envs_per_task repair_after": Range(0, 2**20),
    "svo_hold num_heads num_workers num_threads": Range(0, 4096),
    "width message_width": Range(4, 4096),
    "step_cost collision_cost blocking_cost progress_reward": Range(0, 1e3),
    "ent_coef vf_coef valid_coef blocking_coef imitation_coef correction_coef": Range(0, 1e3),
}


@dataclass(frozen=True, kw_only=True)
class _NetworkArgs(NetworkFlags):
    network: Literal["paper", "small"] = "paper"
    """architecture of the network: paper has convolutions and attention, small only linear layers"""
    hints: bool = False
    """add features about the neighbours' routes and nearby lanes, and rotate the view along the agent's route"""
    swap_hints: bool = False
    """add features that say which of two neighbours in a lane should back out, and which has priority in the shield"""


@dataclass(frozen=True, kw_only=True)
class _TaskArgs(TaskFlags):
    svo: Literal["learned", "fixed", "random", "none"] = "learned"
    """how SVO levels are chosen; with none, rewards are not shared and agents on their goals do not give way"""


@dataclass(frozen=True, kw_only=True)
class _LaunchArgs(LaunchFlags):
    ray_address: str | None = None
    """address (host:port) of a Ray cluster to join instead of starting Ray on this machine"""


@dataclass(frozen=True, kw_only=True)
class Args(_TaskArgs, _NetworkArgs, _LaunchArgs, RunArgs):
    """Base of the script's `Args`. The methods also read the script's flags, so their `self` has no narrower type."""

    svo_level: Annotated[int, Range(0, PROSOCIAL)] = 5
    """SVO level of every agent under --svo fixed, from 0 (selfish) to 9 (prosocial).
    At every level the action policy learns from the pair's mean reward; only --svo none stops that"""
    progress_reward: NonNegative = 0.0
    """reward for a step towards the goal, and penalty for a step away from it"""

    # The teacher and the shield
    imitation_timesteps: Whole = 0
    """world-steps of imitation learning at the start of the run, in which a teacher (LaCAM) steers all agents"""
    repair_after: Whole = 0
    """after --imitation-timesteps, the teacher takes over a world if, when a rollout starts, an agent has come no
    closer to its goal for this many steps; 0: never"""
    imitation_coef: NonNegative = 1.0
    """weight of the cross-entropy with the teacher's actions; on its steps it replaces the policy and value losses"""
    shield_share: Fraction = 0.0
    """share of the worlds whose actions pass the collision shield (PIBT), as under eval --shield"""
    correction_coef: NonNegative = 0.0
    """weight of the cross-entropy with the actions that the shield played instead of the policy's first choice"""

    def __post_init__(self: Any) -> None:
        super().__post_init__()
        for names, limits in _LIMITS.items():
            for name in names.split():
                limits.check(name, getattr(self, name))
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
    def flag_needs(self: Any) -> list[Needs]:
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
    def is_supervised(self) -> bool:
        """Whether a teacher or the shield takes part in training."""
        return bool(self.imitation_timesteps or self.repair_after or self.shield_share)

    @property
    def generator(self: Any) -> Generator:
        """Samples the map, starts and goals of an episode."""
        return Generator(
            num_agents=self.num_agents,
            kinds=self.maps,
            sides=self.sides,
            density=self.density,
            warehouse_blocks=self.warehouse_blocks,
        )

    @property
    def rules(self: Any) -> GridRules:
        """The simulator's settings."""
        return GridRules(
            view=self.view,
            hints=self.hints,
            swap_hints=self.swap_hints,
            parked_yield=self.svo != "none",
            step_cost=self.step_cost,
            collision_cost=self.collision_cost,
            blocking_cost=self.blocking_cost,
            progress_reward=self.progress_reward,
        )
