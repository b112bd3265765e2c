"""HalfCheetah with a hidden target velocity (Finn et al. 2017), under AMAGO's reward. It needs the extra mujoco."""

from typing import Any

import gymnasium
import numpy as np

_MAX_TARGET = 3.0
_CONTROL_COST = 0.05

# The script's gait, from `benchmarks/meta_rl.py gait`. Each joint follows a sine, whose stride grows with the effort.
GAIT: dict[str, Any] = dict(
    offsets=[-0.364, -0.953, -0.267, 0.15, 0.139, -0.285],
    amplitudes=[1.101, 0.006, -0.2, 0.173, -0.805, 0.32],
    phases=[-2.638, -1.866, -10.09, -5.068, 2.88, 9.196],
    frequency=[3.828, 0.088],  # in Hz: a constant, and so much for each m/s of the target
    effort=[0.411, 0.098, 0.711],  # likewise, and for each m/s of the shortfall
    gains=[1.134, 0.03],  # stiffness and damping
)


class HalfCheetahVelocity(gymnasium.Wrapper):
    """The reward is -|velocity - target| - 0.05 |action|^2, and only it tells of the target, uniform from 0 to 3 m/s.

    The info has the `target`, and the mean `velocity` since the episode's 50th step.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 20}  # noqa: RUF012 (Gymnasium's own attribute)

    def __init__(self, render_mode: str | None = None) -> None:
        import mujoco
        from gymnasium.envs.mujoco.half_cheetah_v5 import HalfCheetahEnv

        # MuJoCo 4 warns of an old attribute in Gymnasium's model, once for each environment and into a file too.
        warn = mujoco.get_mju_user_warning()
        mujoco.set_mju_user_warning(lambda _: None)
        try:
            self._cheetah = HalfCheetahEnv(render_mode=render_mode)
        finally:
            mujoco.set_mju_user_warning(warn)
        super().__init__(self._cheetah)
        self.reset_task()

    def reset_task(self) -> None:
        self.target = self.np_random.uniform(0, _MAX_TARGET)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        self._velocities: list[float] = []
        return self.env.reset(seed=seed)[0], {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        observation, _, _, _, info = self.env.step(action)
        self._velocities.append(float(info["x_velocity"]))
        reward = -abs(info["x_velocity"] - self.target) - _CONTROL_COST * np.square(action).sum()
        settled = self._velocities[50:] or self._velocities
        return (
            observation,
            float(reward),
            False,
            False,
            {"target": self.target, "velocity": sum(settled) / len(settled)},
        )

    def scripted_action(self) -> np.ndarray:
        """It is told the target. A PD controller holds the joints to the gait."""
        gait = {name: np.array(numbers) for name, numbers in GAIT.items()}
        data = self._cheetah.data
        shortfall = self.target - np.mean(self._velocities[-8:] or 0)
        effort = np.clip(gait["effort"] @ [1, self.target, shortfall], 0, 1.5)
        phase = 2 * np.pi * data.time * (gait["frequency"] @ [1, self.target])
        angles = gait["offsets"] + effort * gait["amplitudes"] * np.sin(phase + gait["phases"])
        stiffness, damping = gait["gains"]
        return np.clip(stiffness * (angles - data.qpos[3:]) - damping * data.qvel[3:], -1, 1)
