"""World Models' view of the Gymnasium adapter: a game."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from common.errors import require
from envs.gym.adapter import MAX_EPISODE_STEPS, Adapter, Setup
from envs.gym.naming import EnvName
from envs.gym.probe import EnvFacts
from envs.gym.spaces import Spaces, any_array
from envs.gym.trained_policy import Inputs
from envs.pixels.gym_frames import FrameFormat, Part, resized, to_rgb, value_range
from envs.pixels.interface import PICTURE_SHAPE, SCRIPTED, Game
from envs.pixels.spec import USUAL_STEPS, GameSpec

if TYPE_CHECKING:  # the games run without torch
    from torch import Tensor

_MAX_SIDE = 4096  # of a picture
_MAX_NUMBERS = 4096  # in an action or an observation


class GymSpec(GameSpec):
    """The agent sees the observation, or with `render_frames` what `render` gives.

    Its action is the vector of `ActionFormat`. There a number u that has no bounds stands for sinh(2 u) / 2.
    """

    step_bound = MAX_EPISODE_STEPS
    scripted = "scripted"

    def __init__(
        self, name: EnvName, render_frames: bool, old_rules: bool = False, others: tuple[str, ...] = ()
    ) -> None:
        self.env_id = name.env_id
        self.render_frames = render_frames
        self._setup = Setup(name, "--max-steps", max_side=_MAX_SIDE, old_rules=old_rules)
        self._others = others

    @cached_property
    def facts(self) -> EnvFacts:
        env = self._setup.name.make(self.render_frames, self._others)
        renders = "rgb_array" in getattr(env, "metadata", {}).get("render_modes", ())
        require(renders or not self.render_frames, f"{self.env_id} renders no RGB frames: drop --render-frames")
        return EnvFacts(self._setup, render=self.render_frames, env=env)

    @cached_property
    def spaces(self) -> Spaces:
        facts, old_rules = self.facts, self._setup.old_rules
        observed = any_array(facts.frame_shape, np.uint8) if self.render_frames else facts.observations.space
        ranges: list[Any] = [value_range(each) for each in facts.observations.picture_spaces]
        if self.render_frames:
            ranges = [[0, 255]]
        if old_rules:
            ranges = [each or [0, 1] for each in ranges[:1]]
        max_steps = facts.declared_limit or (USUAL_STEPS if old_rules else self.step_bound + 1)
        options: dict[str, Any] = dict(max_side=_MAX_SIDE, picture_ranges=ranges, old_rules=old_rules)
        spaces = Spaces(observed, facts.actions.space, facts.masked, max_steps, **options)
        size = FrameFormat(spaces).num_values
        advice = "if they are a grey picture, make them bytes or add an axis for the channel"
        require(size <= _MAX_NUMBERS, f"{self.env_id} observes {size:,} numbers, and the limit is 4,096: {advice}")
        return spaces

    @cached_property
    def frames(self) -> FrameFormat:
        return FrameFormat(self.spaces, has_opacity=self.render_frames)

    @cached_property
    def _unbounded(self) -> np.ndarray:
        """Places in an action, counted from its end."""
        bounds = self.spaces.actions.bounds
        return np.flatnonzero(np.isinf(bounds) & (not self.spaces.old_rules)) - len(bounds)

    @property
    def max_steps(self) -> int:
        return self.spaces.max_steps

    @property
    def ends_soon(self) -> bool:
        return self.facts.ends_soon and not self.facts.declared_limit

    @property
    def num_values(self) -> int:
        return 0 if self.frames.ranges else self.frames.num_values

    @property
    def parts(self) -> list[Part]:
        return self.frames.parts

    @property
    def frames_per_second(self) -> float:
        return self.facts.metadata.get("render_fps") or 30

    @property
    def action_size(self) -> int:
        return self.spaces.actions.vector_size

    def spaces_to_save(self) -> dict[str, Any] | None:
        return self.spaces.to_json()

    def check(self, policy: str = "random") -> Iterator[str]:
        plays = policy not in SCRIPTED.values()
        require(plays, f"--policy {policy} does not play {self.env_id}: give scripted, or change --env-id")
        size = self.action_size
        require(size <= _MAX_NUMBERS, f"{self.env_id} acts by {size:,} numbers or choices, and the limit is 4,096")
        can_play = self.facts.has_script or policy != "scripted"
        require(can_play, f"{self.env_id} has no scripted_action method: choose another policy")
        return self.facts.notices()

    def make(self, action_repeat: int, reference: bool = False) -> Game:
        return GymGame(self, action_repeat)

    def to_action(self, outputs: "Tensor") -> "Tensor":
        """Each entry takes its largest output. M sees only the choice, so that C cannot exploit anything finer."""
        exists, action = self.spaces.actions.exists, outputs.clone()
        if exists.size:
            by_entry = outputs[..., : exists.size].unflatten(-1, exists.shape)
            best = by_entry.masked_fill(outputs.new_tensor(~exists).bool(), -2).argmax(-1, keepdim=True)
            action[..., : exists.size] = by_entry.new_zeros(by_entry.shape).scatter_(-1, best, 1).flatten(-2)
        if len(self._unbounded):  # undo C's tanh
            action[..., self._unbounded] = outputs[..., self._unbounded].clamp(-1 + 1e-7, 1 - 1e-7).atanh()
        return action

    def entries_of(self, action: np.ndarray, allowed: np.ndarray | None) -> np.ndarray:
        """A choice that the mask forbids gives way to the first allowed one. To M that is a rule of the game."""
        exists = self.spaces.actions.exists
        entries = action[..., exists.size :].copy()
        if len(self._unbounded):
            entries[..., self._unbounded] = np.sinh(2 * action[..., self._unbounded]) / 2
        if not exists.size:
            return entries
        by_entry = action[..., : exists.size].reshape(*action.shape[:-1], *exists.shape)
        choices = (by_entry if allowed is None else (1 + by_entry) * allowed).argmax(-1)
        return np.concatenate([choices, entries], -1) if entries.size else choices

    def vector_of(self, entries: np.ndarray) -> np.ndarray:
        """Undo `entries_of`, for one action."""
        count, longest = self.spaces.actions.exists.shape
        vector = np.append(np.arange(longest) == entries[:count, None], entries[count:].clip(-1, 1))
        vector[self._unbounded] = np.arcsinh(2 * entries[self._unbounded]) / 2
        return vector.astype(np.float32)

    def frames_of(self, inputs: Inputs) -> np.ndarray:
        rows = zip(inputs.values, *inputs.pictures, strict=True)
        return np.stack([self.frames.encode(values, pictures) for values, *pictures in rows])


class SavedSpec(GymSpec):
    """A game of which only the name and the spaces are known: enough to act in it, and never to make it."""

    def __init__(self, env_id: str, spaces: Spaces, render_frames: bool) -> None:
        super().__init__(EnvName(env_id), render_frames)
        self.spaces = spaces

    @property
    def facts(self) -> Any:  # type: ignore[override]
        raise RuntimeError(f"{self.env_id} is known only from a checkpoint, and so is never made")


class GymGame(Game):
    """Each episode gets a new environment, since some keep a trace of the last one, which would differ between ranks.

    One that has a history, such as levels, is kept instead, and begins as many resets ahead as its `number`.
    """

    def __init__(self, spec: GymSpec, action_repeat: int) -> None:
        super().__init__(action_repeat)
        self.env_id = spec.env_id
        self._spec = spec
        self._adapter: Any = None
        self._is_rendering = False

    @property
    def action_size(self) -> int:
        return self._spec.action_size

    def picture(self) -> np.ndarray:
        if not self._spec.num_values:
            return resized(self._spec.frames.first_rgb(self._pictures()), PICTURE_SHAPE)
        if not self._spec.facts.renders:
            return np.zeros(PICTURE_SHAPE, np.uint8)
        if not self._is_rendering:  # so play the episode again, as far as it has come
            self._open(render=True)
            self._adapter.reset(self._seed, self._limit)
            for entries in self._history:
                self._adapter.step(entries)
        return resized(to_rgb(np.atleast_3d(self._adapter.render())[..., :3], (0, 255)), PICTURE_SHAPE)

    def baseline(self, name: str, rng: np.random.Generator) -> Callable[[], np.ndarray]:
        """random, scripted, or sticky: random actions, each of which is held for up to ten steps."""
        if name == "scripted":
            return lambda: self._spec.vector_of(self._adapter.scripted_action())
        longest_hold = rng.integers(1, 11) if name == "sticky" else 1

        def actions() -> Iterator[np.ndarray]:
            while True:
                action = self._spec.vector_of(self._adapter.actions.sample(rng, self._seen.action_mask))
                for _ in range(rng.integers(1, longest_hold + 1)):
                    yield action

        return actions().__next__

    def close(self) -> None:
        super().close()
        adapter, self._adapter = self._adapter, None
        if adapter:
            adapter.close()

    def _step_limit(self, max_steps: int | None) -> int:
        return max_steps or self._spec.max_steps

    def _begin(self, seed: int, random_start: bool, patience: int) -> None:
        self._seed, self._history = seed, list[np.ndarray]()
        has_history = self._spec.facts.has_history
        if self._adapter is None or not has_history:
            self._open(self._spec.render_frames)
            for _ in range(self.number if has_history else 0):
                self._adapter.reset(seed)
        self._seen = self._adapter.reset(seed, None if self._limit == self._spec.max_steps else self._limit)

    def _open(self, render: bool) -> None:
        if self._adapter:
            self._adapter.close()
        self._adapter, self._is_rendering = Adapter(self._spec.facts.setup, render), render

    def _advance(self, action: list[float], frames: int) -> tuple[float, bool, bool]:
        total = 0.0
        for _ in range(frames):
            entries = self._spec.entries_of(np.array(action), self._seen.action_mask if self._adapter.masked else None)
            self._seen, reward, terminated, truncated = self._adapter.step(entries)
            self._history.append(entries)
            total += reward
            self.steps += 1
            if terminated or truncated:
                break
        return total, terminated, truncated

    def _pictures(self) -> Any:
        return [np.atleast_3d(self._adapter.render())] if self._spec.render_frames else self._seen.pictures

    def _frame(self) -> np.ndarray:
        return self._spec.frames.encode(self._seen.values, self._pictures())
