"""Any Gymnasium environment as a game for World Models."""

from collections.abc import Callable, Iterator
from contextlib import closing
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from common.errors import require, users_code
from envs.gym.batch import Formatted
from envs.gym.formats import picture_shape
from envs.gym.naming import EnvName, is_gymnasium, naming_missing_packages
from envs.gym.probe import examine, time_limit
from envs.gym.spaces import Spaces, any_array
from envs.gym.trained_policy import Inputs
from envs.pixels.gym_frames import resized, to_rgb, value_range
from envs.pixels.interface import PICTURE_SHAPE, SCRIPTED, Game
from envs.pixels.spec import GameSpec

if TYPE_CHECKING:  # the games run without torch
    from torch import Tensor

_DEFAULT_STEPS = 1000  # for an environment without a time limit
_MAX_SIDE = 4096  # of a picture
_MAX_NUMBERS = 4096  # in an action or a vector observation


class GymSpec(GameSpec):
    """The agent sees the observation's first picture, or else its numbers; with `render_frames`, what `render` gives.

    A continuous action is numbers from -1 to 1. A discrete one is one-hot, with each entry padded to the longest.
    """

    step_bound = 100_000
    scripted = "scripted"

    def __init__(self, name: EnvName, render_frames: bool, others: tuple[str, ...] = ()) -> None:
        self.env_id = name.env_id
        self.render_frames = render_frames
        self._name = name
        self._others = others

    def make_env(self, render: bool = False) -> Any:
        """Rendering is on only if it is asked for, since it can slow a game that is never drawn."""
        env = self._name.make(render, self._others)
        require(is_gymnasium(env), f"--env-id {self.env_id} gives a {type(env).__name__}: return a gymnasium.Env")
        return env

    @cached_property
    def _metadata(self) -> dict[str, Any]:
        with closing(self.make_env()) as env:
            return dict(env.metadata)

    @property
    def renders(self) -> bool:
        return "rgb_array" in self._metadata.get("render_modes", ())

    @cached_property
    def spaces(self) -> Spaces:
        if self.render_frames:
            require(self.renders, f"{self.env_id} renders no RGB frames: drop --render-frames")
        with closing(self.make_env(self.render_frames)) as env, users_code():
            formatted = Formatted(env, max_side=_MAX_SIDE)
            formatted.reset(seed=0)
            observation_space = env.observation_space
            if self.render_frames:
                observation_space = any_array(_rendered(env).shape, np.uint8)
        pictures = formatted.observations.picture_spaces
        too_many = f"{self.env_id} observes {formatted.observations.num_values:,} numbers, and the limit is 4,096"
        fits = pictures or self.render_frames or formatted.observations.num_values <= _MAX_NUMBERS
        require(fits, f"{too_many}: if they are a grey picture, make them bytes or add an axis for the channel")
        return Spaces(
            observation_space,
            env.action_space,
            masked=bool(formatted.masked),
            max_steps=min(time_limit(env) or _DEFAULT_STEPS, self.step_bound),
            max_side=_MAX_SIDE,
            picture_range=value_range(pictures[0]) if pictures and not self.render_frames else [0, 255],
        )

    @property
    def max_steps(self) -> int:
        return self.spaces.max_steps

    @property
    def num_values(self) -> int:
        observations = self.spaces.observations
        return 0 if observations.picture_shapes else observations.num_values

    @property
    def runs_anywhere(self) -> bool:
        _ = self.spaces  # which names an unknown id
        return not self._name.is_local

    @property
    def frames_per_second(self) -> float:
        return self._metadata.get("render_fps") or 30

    @property
    def action_size(self) -> int:
        actions = self.spaces.actions
        return actions.size * max(actions.counts, default=1)

    def spaces_to_save(self) -> dict[str, Any] | None:
        return self.spaces.to_json()

    def check(self, policy: str = "random") -> Iterator[str]:
        plays = policy not in SCRIPTED.values()
        require(plays, f"--policy {policy} does not play {self.env_id}: give scripted, or change --env-id")
        size = self.action_size
        require(size <= _MAX_NUMBERS, f"{self.env_id} acts by {size:,} numbers or choices, and the limit is 4,096")
        env = self.make_env()
        has_script = env.has_wrapper_attr("scripted_action")
        facts = examine(env, max_side=_MAX_SIDE)
        require(
            has_script or policy != "scripted", f"{self.env_id} has no scripted_action method: choose another policy"
        )
        return self._notices(facts.repeatable)

    def _notices(self, repeatable: bool) -> Iterator[str]:
        observations, actions = self.spaces.observations, self.spaces.actions
        if observations.left_out:
            yield f"text is left out of the observation: {', '.join(observations.left_out)}"
        if observations.picture_shapes and (observations.num_values or len(observations.picture_shapes) > 1):
            yield "the agent sees the observation's first picture, and nothing else of it"
        if not actions.counts and np.isinf(actions.bounds).any():
            yield "an action without two bounds stays within 1 of its value nearest to 0: give it bounds"
        if not repeatable:
            yield "a seed does not repeat an episode, so neither does a run: draw from self.np_random alone"

    def make(self, action_repeat: int, reference: bool = False) -> Game:
        return GymGame(self, action_repeat)

    def to_action(self, outputs: "Tensor") -> "Tensor":
        """Each entry takes its largest output. M sees only the choice, so that C cannot exploit anything finer."""
        counts = self.spaces.actions.counts
        if not counts:
            return outputs
        missing = outputs.new_tensor(np.arange(max(counts)) >= np.array(counts)[:, None]).bool()  # [entries, choices]
        by_entry = outputs.unflatten(-1, missing.shape).masked_fill(missing, -2)
        return by_entry.new_zeros(by_entry.shape).scatter_(-1, by_entry.argmax(-1, keepdim=True), 1).flatten(-2)

    def entries_of(self, action: np.ndarray, allowed: np.ndarray | None) -> np.ndarray:
        """A choice that the mask forbids gives way to the first allowed one. To M that is a rule of the game."""
        actions = self.spaces.actions
        if not actions.counts:
            return action
        by_entry = action.reshape(*action.shape[:-1], actions.size, -1)
        return (by_entry if allowed is None else (1 + by_entry) * allowed).argmax(-1)

    def vector_of(self, entries: np.ndarray) -> np.ndarray:
        """Undo `entries_of`, for one action."""
        counts = self.spaces.actions.counts
        vector = np.arange(max(counts)) == entries[:, None] if counts else entries.clip(-1, 1)
        return vector.ravel().astype(np.float32)

    def rgb_of(self, picture: np.ndarray) -> np.ndarray:
        if self.render_frames:
            picture = np.atleast_3d(picture)[..., :3]  # without its opacity
        return to_rgb(picture, self.spaces.picture_range)

    def frames_of(self, inputs: Inputs) -> np.ndarray:
        if self.num_values:
            return inputs.values
        return np.stack([resized(self.rgb_of(picture)) for picture in inputs.pictures[0]])


def _rendered(env: Any) -> np.ndarray:  # uint8 [height, width], or with 1, 3 or 4 channels
    with naming_missing_packages("the game cannot be rendered"), users_code():
        frame = np.asarray(env.render())
    fits = frame.dtype.kind in "iu" and frame.shape[2:] in ((), (1,), (3,), (4,)) and picture_shape(frame.astype("u1"))
    wanted = "bytes [height, width, 3], with sides of at least 5"
    require(fits, f"render gives {frame.dtype} of the shape {frame.shape}: return {wanted}")
    return frame.astype(np.uint8, copy=False)


class SavedSpec(GymSpec):
    """A game of which only the name and the spaces are known: enough to act in it, and never to make it."""

    def __init__(self, env_id: str, spaces: Spaces, render_frames: bool) -> None:
        super().__init__(EnvName(env_id), render_frames)
        self.spaces = spaces

    def make_env(self, render: bool = False) -> Any:
        raise RuntimeError(f"{self.env_id} is known only from a checkpoint, and so is never made")


class GymGame(Game):
    """With a vector observation, a "frame" is that vector.

    Each episode gets a new environment, since some keep a trace of the last one, which would differ between ranks.
    """

    def __init__(self, spec: GymSpec, action_repeat: int) -> None:
        super().__init__(action_repeat)
        self.env_id = spec.env_id
        self._spec = spec
        self._env: Any = None
        self._observation: Any = None

    @property
    def action_size(self) -> int:
        return self._spec.action_size

    def picture(self) -> np.ndarray:
        if not self._spec.num_values:
            return resized(self._screen(), PICTURE_SHAPE)
        if not self._spec.renders:
            return np.zeros(PICTURE_SHAPE, np.uint8)
        if not self._is_rendering:  # so play the episode again, as far as it has come
            observation = self._observation
            self._open(render=True)
            self._observation = observation
            with users_code():
                for entries in self._history:
                    self._formatted.step(entries)
        return resized(to_rgb(np.atleast_3d(_rendered(self._env))[..., :3], (0, 255)), PICTURE_SHAPE)

    def baseline(self, name: str, rng: np.random.Generator) -> Callable[[], np.ndarray]:
        """random, scripted, or sticky: random actions, each of which is held for up to ten steps."""
        if name == "scripted":
            return self._scripted_action
        longest_hold = rng.integers(1, 11) if name == "sticky" else 1
        counts = self._spec.spaces.actions.counts

        def actions() -> Iterator[np.ndarray]:
            while True:
                entries = rng.integers(counts) if counts else rng.uniform(-1, 1, self.action_size)
                for _ in range(rng.integers(1, longest_hold + 1)):
                    yield self._spec.vector_of(entries)

        return actions().__next__

    @users_code()
    def close(self) -> None:
        super().close()
        if self._env is not None:
            self._env.close()

    @users_code()
    def _scripted_action(self) -> np.ndarray:
        action = self._env.get_wrapper_attr("scripted_action")()
        actions = self._spec.spaces.actions
        entries = actions.encode(action)
        fits = not actions.counts or ((entries >= 0) & (entries < actions.counts)).all()
        require(fits, f"scripted_action gives {action!r:.80}, which is not in {actions.space}")
        return self._spec.vector_of(entries)

    def _step_limit(self, max_steps: int | None) -> int:
        return max_steps or self._spec.max_steps

    def _begin(self, seed: int, random_start: bool, patience: int) -> None:
        self._seed, self._history = seed, list[np.ndarray]()
        self._open(render=self._spec.render_frames)

    @users_code()
    def _open(self, render: bool) -> None:
        if self._env is not None:
            self._env.close()
        self._env, self._is_rendering = self._spec.make_env(render), render
        if time_limit(self._env):
            self._env.set_wrapper_attr("_max_episode_steps", self._limit)
        self._formatted = Formatted(self._env, self._spec.spaces.masked, max_side=_MAX_SIDE)
        self._observation, _ = self._formatted.reset(seed=self._seed)

    @users_code()
    def _advance(self, action: list[float], frames: int) -> tuple[float, bool, bool]:
        total = 0.0
        for _ in range(frames):
            allowed = self._observation[1] if self._formatted.masked else None
            entries = self._spec.entries_of(np.array(action), allowed)
            self._observation, reward, terminated, truncated, _ = self._formatted.step(entries)
            self._history.append(entries)
            total += reward
            self.steps += 1
            if terminated or truncated:
                break
        return total, terminated, truncated

    def _screen(self) -> np.ndarray:
        return self._spec.rgb_of(_rendered(self._env) if self._spec.render_frames else self._observation[2])

    def _frame(self) -> np.ndarray:
        return self._observation[0] if self._spec.num_values else resized(self._screen())
