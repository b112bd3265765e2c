"""ViZDoom's Take Cover at the paper's rules: skill 4, a point for each tic alive."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import vizdoom

from envs.pixels.doom_engine import running
from envs.pixels.frames import to_frame
from envs.pixels.interface import Game

_THRESHOLD = 0.3333


class Doom(Game):
    """An action is one number: left below -0.3333, right above 0.3333. After a death the last frame is repeated."""

    env_id = "doom"

    def __init__(self, action_repeat: int) -> None:
        super().__init__(action_repeat)
        self._engine: Any = vizdoom.DoomGame()
        self._engine.load_config(str(Path(vizdoom.scenarios_path, "take_cover.cfg")))
        self._engine.set_doom_skill(4)
        self._engine.set_window_visible(False)
        self._engine.set_screen_resolution(vizdoom.ScreenResolution.RES_160X120)
        self._engine.set_screen_format(vizdoom.ScreenFormat.RGB24)
        self._engine.set_render_hud(True)  # it moves the horizon to the middle of what the crop keeps
        self._engine.set_render_weapon(False)
        self._engine.set_render_decals(False)
        self._engine.set_render_particles(False)
        self._cleanup = ExitStack()
        self._cleanup.enter_context(running(self._engine, Path(vizdoom.__file__).with_name("vizdoom")))

    def picture(self) -> np.ndarray:
        return self._screen.repeat(2, axis=0).repeat(2, axis=1)

    def close(self) -> None:
        super().close()
        self._cleanup.close()

    def _begin(self, seed: int, random_start: bool, patience: int) -> None:
        self._engine.set_seed(seed % 2**32)
        self._engine.new_episode()
        self._screen: np.ndarray = self._engine.get_state().screen_buffer

    def _advance(self, action: list[float], frames: int) -> tuple[float, bool, bool]:
        # The engine has no time limit of its own, so an episode that it ends is a death.
        tics = self._engine.make_action([action[0] < -_THRESHOLD, action[0] > _THRESHOLD], frames)
        self.steps += round(tics)
        dead = self._engine.is_episode_finished()
        if not dead:
            self._screen = self._engine.get_state().screen_buffer
        return tics, dead, False

    def _frame(self) -> np.ndarray:
        return to_frame(self.env_id, self._screen)
