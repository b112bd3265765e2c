"""What a meta-learner is trained on: the lake, or a Gymnasium environment."""

import dataclasses
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from gymnasium.spaces import Box, Discrete

from common.errors import flag, require
from common.flags import Needs
from envs.gym.naming import EnvName
from envs.gym.probe import EnvFacts
from envs.gym.spaces import Spaces
from envs.gym_worlds import GymRules, GymWorlds
from envs.lake.lakes import LakeRules, Lakes
from envs.trial_files import MAX_FILE_BYTES
from envs.trial_rows import TrialShape

LAKE = "MetaFrozenLake"

LAKE_FLAGS = "lake_size", "hard_mode", "recover_mode", "slip_chance"
_ATTEMPT_FLAGS = "k_episodes", "max_episode_steps", "hide_k_progress"
_GYM_FLAGS = "env_kwargs", "max_trial_steps"
_TRIALS = {  # as many attempts as fit
    "DarkKeyToDoor-v0": dict(k_episodes=250, max_episode_steps=50, max_trial_steps=500, hide_k_progress=True),
}


def trial_flags(env_id: str) -> dict[str, Any]:
    """The usual trial of a Gymnasium environment, in place of the lake's. For most it is one episode."""
    no_lake = {name: getattr(LakeRules(), name) for name in LAKE_FLAGS}
    return no_lake | dict(k_episodes=1, max_episode_steps=None) | _TRIALS.get(env_id, {})


def _given(flags: Any, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(flags, name) for name in names if getattr(flags, name) is not None}


def _refuse(names: Any, env_id: str) -> None:
    require(not names, f"{', '.join(map(flag, names))} does not apply to {env_id}: drop it")


@dataclass(frozen=True)
class Task:
    env_id: str
    rules: LakeRules  # of the lake
    max_trial_steps: int | None = None  # of a Gymnasium environment
    gym_rules: GymRules = dataclasses.field(default_factory=GymRules)  # likewise

    def __post_init__(self) -> None:
        way, limit = 2 * self.rules.lake_size - 2, self.rules.attempt_steps
        require(
            way <= limit, f"at this --lake-size the goal is {way} steps away: raise --max-episode-steps from {limit}"
        )

    @classmethod
    def from_flags(cls, args: Any, preset: Mapping[str, Any]) -> Self:
        """A flag that does nothing here is refused, unless its value is the default or the `preset`'s."""
        attempts = _given(args, _ATTEMPT_FLAGS)
        lake = _given(args, LAKE_FLAGS)
        if args.env_id == LAKE:
            _refuse(_given(args, _GYM_FLAGS), LAKE)
            return cls(LAKE, LakeRules(**lake, **attempts))
        usual = LakeRules()
        _refuse([name for name in lake if lake[name] not in (getattr(usual, name), preset.get(name))], args.env_id)
        gym_rules = GymRules(
            **attempts,
            env_kwargs=args.env_kwargs,
            use_action_mask=args.use_action_mask,
            use_reset_task=args.use_reset_task,
            old_rules=args.old_rules,
            marks_attempts=args.k_episodes > 1,
        )
        return cls(args.env_id, usual, args.max_trial_steps, gym_rules)

    def changed_by(self, flags: Any) -> "Task":
        """With those flags of `eval` that were given."""
        env_id = flags.env_id or self.env_id
        attempts = _given(flags, _ATTEMPT_FLAGS)
        if env_id == LAKE:
            _refuse(_given(flags, _GYM_FLAGS), LAKE)
            return Task(LAKE, dataclasses.replace(self.rules, **_given(flags, LAKE_FLAGS), **attempts))
        _refuse(_given(flags, LAKE_FLAGS), env_id)

        task = self if env_id == self.env_id else self._moved_to(env_id)
        rules, max_trial_steps = task.gym_rules, task.max_trial_steps
        if attempts.get("k_episodes", 1) > 1 and not rules.marks_attempts:  # so far the trial's limit was an episode's
            limit, max_trial_steps = rules.max_episode_steps or max_trial_steps, None
            rules = dataclasses.replace(rules, max_episode_steps=limit, marks_attempts=True)
        env_kwargs = EnvName(env_id, rules.env_kwargs).kwargs | EnvName(env_id, flags.env_kwargs).kwargs
        rules = dataclasses.replace(rules, **attempts, env_kwargs=json.dumps(env_kwargs))
        return Task(env_id, self.rules, flags.max_trial_steps or max_trial_steps, rules)

    def _moved_to(self, env_id: str) -> "Task":
        """Another environment has its own limits and arguments. A number of attempts that the user chose is kept."""
        rules = self.gym_rules
        usual: dict[str, Any] = dict(env_kwargs=None, max_episode_steps=None, max_trial_steps=None, old_rules=False)
        usual |= {"k_episodes": 1 if self.env_id in _TRIALS else rules.k_episodes} | _TRIALS.get(env_id, {})
        max_trial_steps = usual.pop("max_trial_steps")
        marks_attempts = rules.marks_attempts or usual["k_episodes"] > 1
        return Task(
            env_id, self.rules, max_trial_steps, dataclasses.replace(rules, **usual, marks_attempts=marks_attempts)
        )

    @property
    def k_episodes(self) -> int:
        return self.rules.k_episodes if self.env_id == LAKE else self.gym_rules.k_episodes

    def require_room(self, count: int, name: str, pictures: bool = False) -> None:
        """Refuse more trials than could be held, or recorded in one file."""
        shape = self.shape() if pictures else self.shape().without_pictures()
        most = MAX_FILE_BYTES // (4 * math.prod(shape.rows) + 8)
        require(count <= most, f"{count:,} trials could take more than 1 GiB: lower {flag(name)} to {most}")

    @cached_property
    def facts(self) -> EnvFacts:
        """Of a Gymnasium environment."""
        return self.gym_rules.examine(self.env_id)

    def make_envs(self, count: int) -> Lakes | GymWorlds:
        if self.env_id == LAKE:
            return Lakes(self.rules, count)
        return GymWorlds(self.facts, self.gym_rules, count, self.max_trial_steps)

    def shape(self) -> TrialShape:
        return self.make_envs(1).shape

    def spaces(self) -> Spaces:
        envs = self.make_envs(1)
        if isinstance(envs, GymWorlds):
            return envs.spaces
        return Spaces(Box(0, 1, (envs.observation_size,)), Discrete(envs.num_actions), max_steps=envs.max_steps)

    def describe(self, device: object) -> str:
        steps = f"{self.shape().longest_trial:,} step(s)"
        trials = f"{self.env_id}: trials of up to {self.k_episodes} attempt(s) and {steps}, on {device}."
        return "\nnote: ".join([trials, *(() if self.env_id == LAKE else self.facts.notices())])

    def flag_needs(self) -> list[Needs]:
        """The script's flags that only some spaces give a use."""
        spaces = self.spaces()
        return [
            Needs("discrete actions", spaces.actions.counts, "clamp_probabilities"),
            Needs("numbers in the observation", spaces.observations.num_values, "previous_observation frequencies"),
        ]
