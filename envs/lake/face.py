"""One lake as a Gymnasium environment, whose episode is a whole trial. Importing this registers MetaFrozenLake-v0."""

from typing import Any

import gymnasium
import numpy as np

from envs.lake.drawing import picture
from envs.lake.lakes import LakeRules, Lakes

_ONLY = np.arange(1)


class MetaFrozenLake(gymnasium.Env):
    """Its keywords are the fields of `LakeRules`, but `attempt_steps` for `max_episode_steps`, which `make` keeps."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 5}  # noqa: RUF012 (Gymnasium's own attribute)

    def __init__(self, render_mode: str | None = None, attempt_steps: int | None = None, **rules: Any) -> None:
        self.render_mode, self._lakes = render_mode, Lakes(LakeRules(max_episode_steps=attempt_steps, **rules), 1)
        self.observation_space = gymnasium.spaces.Box(0.0, 1.0, (Lakes.observation_size,), np.float32)
        self.action_space = gymnasium.spaces.Discrete(Lakes.num_actions)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        return self._lakes.reset(_ONLY, self.np_random.integers(2**63, size=1))[0], {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        observations, rewards, terminated, _ = self._lakes.step(_ONLY, np.array([int(action)]))
        return observations[0], float(rewards[0]), bool(terminated[0]), False, {}

    def render(self) -> Any:
        return picture(self._lakes) if self.render_mode else None


gymnasium.register("MetaFrozenLake-v0", MetaFrozenLake)
