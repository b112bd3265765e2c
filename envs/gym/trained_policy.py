"""A trained policy between an environment's own observations and actions, and a script's network.

Shapes: B environments.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import numpy as np
from gymnasium.vector.utils import concatenate, create_empty_array

from common.errors import UserError, require
from envs.gym.adapter import mask_in
from envs.gym.spaces import Spaces

MAX_ENVS = 65_536


class Inputs(NamedTuple):
    """One step of B environments, in the formats of envs/gym/formats.py and actions.py."""

    values: np.ndarray  # [B, numbers]
    pictures: tuple[np.ndarray, ...]  # each [B, height, width, channels]
    action_mask: np.ndarray | None  # [B, entries, most choices]
    previous_action: np.ndarray  # [B, entries] as the network gave it
    reward: np.ndarray  # [B] for that action
    time: np.ndarray  # [B] steps since the memory was reset; at 0 the memory, action and reward must be ignored
    rngs: list[np.random.Generator]  # one for each episode
    new_episode: np.ndarray  # [B] bool; with a time above 0, it is a trial's next attempt


Act = Callable[[Inputs], np.ndarray]  # -> [B, entries]; it keeps the memory between its calls


class RowGenerators(NamedTuple):
    """Stands in for one NumPy generator, and draws each row of an array [B, ...] from that episode's own."""

    rngs: list[np.random.Generator]

    def random(self, shape: tuple[int, ...]) -> np.ndarray:
        return np.array([rng.random(shape[1:]) for rng in self.rngs])

    def standard_normal(self, shape: tuple[int, ...]) -> np.ndarray:
        return np.array([rng.standard_normal(shape[1:]) for rng in self.rngs])


class TrainedPolicy:
    """Acts in one environment, or in a batch of them. Memory, normalisation and the previous action are kept inside.

    `begin(B)` returns the acting function for B environments, and `make_rng(seed)` an episode's generator.
    """

    def __init__(
        self,
        spaces: Spaces,
        begin: Callable[[int], Act],
        needs_reward: bool = False,
        make_rng: Callable[[int], np.random.Generator] = np.random.default_rng,
    ) -> None:
        self.action_space = spaces.action_space
        self._spaces = spaces
        self._begin = begin
        self._needs_reward = needs_reward
        self._make_rng = make_rng
        self._seeds = np.random.default_rng()
        self._first_seed: int | None = None
        self._episodes: _Episodes | None = None
        self._may_resize = True

    def reset(self, done: Any = None, *, keep_memory: bool = False, seed: int | None = None) -> None:
        """Begin a new episode in all environments, or in those where the mask `done` is true.

        With `keep_memory` it is the next attempt of the same trial. With a `seed`, all sampling from here on
        is repeatable, and environment i samples this episode with the seed `seed + i`.
        """
        if seed is not None:
            require(isinstance(seed, int | np.integer) and seed >= 0, f"the seed is {seed!r}: give an integer from 0")
            self._seeds = np.random.default_rng([seed, 1])
        self._first_seed = seed
        self._may_resize |= done is None and not keep_memory
        episodes = self._episodes
        if episodes is None:
            return
        rows = episodes.rows(done)
        episodes.just_reset[rows] = True
        if not keep_memory:
            episodes.time[rows] = 0

    def act(self, observation: Any, reward: Any = None, action_mask: Any = None) -> Any:
        """The action for an observation, given the reward for the previous action. Each may be a batch."""
        spaces = self._spaces
        if action_mask is None and spaces.masked:
            action_mask = mask_in(observation)
        if spaces.is_jax:
            import jax

            observation = jax.tree.leaves(observation)
        size = spaces.observations.batch_size(observation)
        rows = [None] if size is None else range(size)
        episodes = self._episodes_for(len(rows))
        values, pictures = zip(*(spaces.observations.encode(observation, row) for row in rows), strict=True)
        inputs = Inputs(
            values=np.stack(values),
            pictures=tuple(map(np.stack, zip(*pictures, strict=True))),
            action_mask=self._encode_masks(action_mask, size),
            previous_action=episodes.action,
            reward=self._encode_rewards(reward, episodes),
            time=episodes.time.copy(),
            rngs=self._generators(episodes),
            new_episode=episodes.just_reset.copy(),
        )

        flat_actions = np.array(episodes.act(inputs)).reshape(episodes.action.shape)
        require(np.isfinite(flat_actions).all(), "the policy's action is not finite: use another checkpoint")
        episodes.action = flat_actions.astype(episodes.action.dtype)
        episodes.time += 1
        episodes.just_reset[:] = False
        self._may_resize = False

        actions = [spaces.actions.decode(action) for action in episodes.action]
        if size is None:
            return actions[0]
        return concatenate(self.action_space, actions, create_empty_array(self.action_space, size))

    def __deepcopy__(self, _: object) -> NoReturn:
        raise UserError("a copy of a policy would share its memory: call load_policy again")

    def _episodes_for(self, count: int) -> "_Episodes":
        require(1 <= count <= MAX_ENVS, f"the observation is for {count:,} environments: give 1 to {MAX_ENVS:,}")
        if self._episodes is None or (self._may_resize and len(self._episodes.time) != count):
            actions = self._spaces.actions
            self._episodes = _Episodes(self._begin(count), np.zeros((count, actions.size), actions.dtype))
        before = len(self._episodes.time)
        require(count == before, f"the observation is for {count} environments, not {before}: call reset() first")
        return self._episodes

    def _generators(self, episodes: "_Episodes") -> list[np.random.Generator]:
        for row in np.flatnonzero(episodes.just_reset).tolist():
            seed = self._seeds.integers(2**63) if self._first_seed is None else int(self._first_seed) + row
            episodes.rngs[row] = self._make_rng(int(seed))
        return episodes.rngs

    def _encode_rewards(self, reward: Any, episodes: "_Episodes") -> np.ndarray:
        count = len(episodes.time)
        if reward is None:
            optional = not self._needs_reward or episodes.just_reset.all()
            require(optional, "this policy reads the reward for its previous action: give act(..., reward=reward)")
            return np.zeros(count, np.float32)
        try:
            return np.asarray_chkfinite(reward, np.float32).reshape(count)
        except (TypeError, ValueError):
            raise UserError(f"the reward is {reward!r:.80}: give {count} finite number(s)") from None

    def _encode_masks(self, mask: Any, size: int | None) -> np.ndarray | None:
        if mask is None:
            advice = 'give act(..., action_mask=info["action_mask"]), or that of env.action_masks()'
            require(not self._spaces.masked, f"this policy was trained with action masks: {advice}")
            return None
        require(size is None or len(mask) == size, f"action_mask must have one row for each of {size} environments")
        masks = np.stack([self._spaces.actions.encode_mask(each) for each in ([mask] if size is None else mask)])
        require(masks.any(-1).all(), "action_mask allows no action: allow one")
        return masks


class _Episodes:
    """Those under way in B environments."""

    def __init__(self, act: Act, action: np.ndarray) -> None:
        self.act = act
        self.action = action
        self.time = np.zeros(len(action), np.int64)
        self.just_reset = np.ones(len(action), bool)
        self.rngs: list[Any] = [None] * len(action)

    def rows(self, done: Any) -> np.ndarray:
        count = len(self.time)
        mask = np.ones(count, bool) if done is None else np.ravel(done)
        is_mask = mask.dtype.kind in "bf" and len(mask) == count  # integers might be meant as indices
        if not is_mask:
            raise UserError(f"cannot reset the environments {done!r:.80}: give {count} booleans")
        return np.flatnonzero(mask)
