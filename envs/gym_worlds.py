"""Any Gymnasium environment with flat observations and discrete actions, as a batch. An episode is a trial."""

from collections.abc import Iterator
from contextlib import closing

import gymnasium
import numpy as np
from gymnasium import spaces

from common.errors import UserError, require

_MAX_OBSERVATION_SIZE, _MAX_ACTIONS, _DEFAULT_STEPS = 4096, 256, 1000


def _make(env_id: str, render: bool) -> gymnasium.Env:
    try:
        return gymnasium.make(env_id, render_mode="rgb_array") if render else gymnasium.make(env_id)
    except (gymnasium.error.Error, ImportError, TypeError, ValueError) as error:
        raise UserError(
            f"--env-id {env_id} cannot be made (another package's is named package:Name): {error}"
        ) from None


def _is_flat(space: spaces.Space) -> bool:
    if isinstance(space, spaces.Tuple | spaces.Dict):
        return all(map(_is_flat, space.values() if isinstance(space, spaces.Dict) else space))
    kinds = spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary
    return isinstance(space, kinds) and len(space.shape or ()) <= 1


class GymWorlds:
    """Discrete parts of an observation become one-hot. Without a limit of its own, an episode is cut at 1,000 steps."""

    def __init__(self, env_id: str, count: int, max_steps: int | None = None, render: bool = False) -> None:
        first = _make(env_id, render)
        self._space, actions = first.observation_space, first.action_space
        require(
            _is_flat(self._space) and spaces.flatdim(self._space) <= _MAX_OBSERVATION_SIZE,
            f"--env-id {env_id} observes {self._space}: choose a vector of up to {_MAX_OBSERVATION_SIZE} numbers",
        )
        if not isinstance(actions, spaces.Discrete) or int(actions.n) > _MAX_ACTIONS:
            raise UserError(
                f"--env-id {env_id} acts in {actions}: choose one with up to {_MAX_ACTIONS} Discrete actions"
            )
        self.envs = [first, *(_make(env_id, render) for _ in range(count - 1))]
        self.count, self.observation_size, self.num_actions = count, spaces.flatdim(self._space), int(actions.n)
        self.max_steps = max_steps or (first.spec and first.spec.max_episode_steps) or _DEFAULT_STEPS
        self._first_action = int(actions.start)

    def reset(self, which: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        # Some environments hand the seed to generators that take no more than 32 bits.
        return self._flatten(
            [self.envs[i].reset(seed=int(seed) % 2**32)[0] for i, seed in zip(which, seeds, strict=True)]
        )

    def step(self, which: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        steps = [self.envs[i].step(self._first_action + int(action)) for i, action in zip(which, actions, strict=True)]
        rewards, terminated, truncated = np.array([step[1:4] for step in steps], np.float32).reshape(-1, 3).T
        return self._flatten([step[0] for step in steps]), rewards, terminated > 0, truncated > 0

    def close(self) -> None:
        for env in self.envs:
            env.close()

    def _flatten(self, observations: list) -> np.ndarray:
        flat = [spaces.flatten(self._space, each) for each in observations]
        return np.array(flat, np.float32).reshape(-1, self.observation_size)


def film(env_id: str, seeds: np.ndarray, actions: np.ndarray) -> Iterator[np.ndarray]:
    """The environment's own pictures of up to 1,000 steps of one episode."""
    with closing(GymWorlds(env_id, 1)) as probe:
        draws = "rgb_array" in probe.envs[0].metadata.get("render_modes", ())
    require(draws, f"{env_id} draws no pictures: drop --video")
    with closing(GymWorlds(env_id, 1, render=True)) as worlds:
        worlds.reset(np.arange(1), seeds)
        for action in actions[:1000, None]:
            yield np.asarray(worlds.envs[0].render())
            worlds.step(np.arange(1), action)
