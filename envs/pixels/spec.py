"""All that World Models must know of a game before it plays one."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from envs.gym.probe import EnvFacts
from envs.gym.spaces import Spaces
from envs.gym.trained_policy import Inputs
from envs.pixels.gym_frames import Part
from envs.pixels.interface import Game

if TYPE_CHECKING:  # the games run without torch
    from torch import Tensor

USUAL_STEPS = 1000  # of an episode that has no time limit, for estimates and for dreams


class GameSpec(ABC):
    """The class attributes and `env_id` cost nothing. Anything else may have to open the game."""

    env_id: str
    step_bound: int  # the most that --max-steps may be
    scripted: str  # the name of its scripted baseline
    has_track = False  # and so a random start, a patience, and a faster renderer for training
    has_buttons = False  # which its continuous action stands for
    pays_for_survival = False  # 1 a frame, so that a dream needs a done head and no reward head

    @property
    def max_steps(self) -> int:
        """The game's own time limit, in frames. If it has none, this lies above `step_bound` and is never reached."""
        return self.step_bound

    @property
    def usual_steps(self) -> int:
        return USUAL_STEPS if self.max_steps == self.step_bound + 1 else self.max_steps

    @property
    def ends_soon(self) -> bool:
        """Whether a game without a time limit ended within a short random play. For estimates."""
        return False

    @property
    def num_values(self) -> int:
        """The size of a vector observation. 0 if the observations are frames."""
        return 0

    @property
    def parts(self) -> list[Part]:
        """Of a frame that holds more than one plain picture."""
        return []

    @property
    def facts(self) -> EnvFacts | None:
        """Of a Gymnasium environment."""
        return None

    @property
    @abstractmethod
    def frames_per_second(self) -> float: ...

    @property
    @abstractmethod
    def action_size(self) -> int:
        """The numbers that C gives and M reads."""

    @property
    @abstractmethod
    def spaces(self) -> Spaces:
        """Those of the game itself, which `plainrl.load_policy` takes and gives."""

    def spaces_to_save(self) -> dict[str, Any] | None:
        """For checkpoints, if `spaces` cannot be known without the game."""
        return None

    @abstractmethod
    def check(self, policy: str = "random") -> Iterator[str]:
        """Refuse a game that cannot be played, or not by this policy. Yields what its author may not expect."""

    @abstractmethod
    def make(self, action_repeat: int, reference: bool = False) -> Game:
        """With `reference`, a game that has a faster renderer uses its original one."""

    def to_action(self, outputs: "Tensor") -> "Tensor":  # [B, A] -> [B, A]
        """From C's outputs, between -1 and 1, to the action that M reads and `Game.step` takes."""
        return outputs

    # For a program's own loop, whose observations and actions are in `spaces`.

    @abstractmethod
    def frames_of(self, inputs: Inputs) -> np.ndarray:
        """The observations as a `Game` gives them."""

    def is_raw(self, inputs: Inputs) -> bool:
        """False if they come from a `Game`, which repeats actions itself."""
        return True

    def entries_of(self, action: np.ndarray, allowed: np.ndarray | None) -> np.ndarray:  # [..., A] -> [..., entries]
        """An action in the format of `spaces.actions`."""
        return action
