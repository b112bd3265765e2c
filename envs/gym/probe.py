"""A short random play of a Gymnasium environment, which finds its faults and its habits before any heavy work."""

import cProfile
import gc
import random
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from common.errors import require
from envs.gym.adapter import Adapter, Setup

_STEPS, _SECONDS = 200, 1.0  # of each play
_SECONDS_TO_FIND_AN_END = 10.0


class EnvFacts:
    """With `tasks`, each episode follows a call of `reset_task`. A given `env` is examined and closed."""

    def __init__(self, setup: Setup, tasks: bool = False, render: bool = False, env: Any = None) -> None:
        with closing(Adapter(setup, render, env)) as adapter:
            self.task_arguments = adapter.task_arguments if tasks else None
            self.has_tasks = self.task_arguments == []
            generators = _global_generators()
            began = time.perf_counter()
            first = self._play(adapter, _STEPS, deadline=began + _SECONDS)
            self.step_seconds = (time.perf_counter() - began) / len(first)
            self.ends_soon = len(first) <= _STEPS and time.perf_counter() < began + _SECONDS
            global_randomness = _global_generators() != generators
            self.setup = adapter.setup = replace(setup, masked=adapter.masked, global_randomness=global_randomness)
            if global_randomness:  # from here on the seed decides those draws too
                first = self._play(adapter, len(first) - 1)

            state = _plain_state(adapter)
            with _packages_called() as packages:
                self.repeatable = self._play(adapter, len(first) - 1) == first
            # An episode may depend on those before it, as when each reset moves on to another level.
            self.has_history = not self.repeatable or _plain_state(adapter) != state
            self.frame_shape = adapter.render().shape if render else ()

        self.calls_jax = "jax" in packages
        self.observations = adapter.observations
        self.actions = adapter.actions
        self.masked = bool(adapter.masked)
        self.declared_limit = adapter.declared_limit
        self.has_script = bool(adapter.method("scripted_action"))
        self.metadata = dict(adapter.env.metadata)
        self.renders = "rgb_array" in self.metadata.get("render_modes", ())

    @cached_property
    def allows_copies(self) -> bool:
        """False if a second copy fails while one is open, as a rig's does."""
        try:
            with ExitStack() as copies:
                for _ in range(2):
                    self._play(copies.enter_context(closing(Adapter(self.setup))), steps=0)
        except Exception:
            return False
        return True

    @property
    def scores_in_one_copy(self) -> bool:
        """Whether a score must come from consecutive episodes of one copy, as in the user's own loop."""
        return self.has_history or not self.allows_copies

    def require_copies(self, flags: str) -> None:
        require(self.allows_copies, f"{self.setup.name.env_id} allows only one open copy: give {flags}")

    def require_an_end(self) -> None:
        """Ahead of training, refuse an endless episode if that is quickly seen. Otherwise the training finds it."""
        if not self.declared_limit:
            with closing(Adapter(self.setup)) as adapter:
                self._play(adapter, sys.maxsize, deadline=time.perf_counter() + _SECONDS_TO_FIND_AN_END)

    def notices(self) -> Iterator[str]:
        for entry in self.observations.left_out:
            yield f"{entry} is text, and is left out"
        if self.task_arguments:
            yield f"reset_task is not called, since it needs {', '.join(self.task_arguments)}: let it draw a task"
        if not self.repeatable:
            yield "a seed does not repeat an episode here, so a run may not repeat, and eval plays one copy in order"

    def _play(self, adapter: Adapter, steps: int, deadline: float = np.inf) -> list[Any]:
        """The start of one episode, as digests."""
        rng = np.random.default_rng(0)
        if self.has_tasks:
            adapter.reset_task(seed=0)
        seen, reward, ended = adapter.reset(seed=0), 0.0, False
        digests = []
        while True:
            digests.append(hash((reward, *(array.tobytes() for array in (seen.values, *seen.pictures)))))
            if ended or len(digests) > steps or (len(digests) > 1 and time.perf_counter() > deadline):
                return digests
            seen, reward, terminated, truncated = adapter.step(adapter.actions.sample(rng, seen.action_mask))
            ended = terminated or truncated


def _plain_state(adapter: Adapter) -> list[Any]:
    """The whole numbers and texts that the user's classes hold. A count of resets shows here before it has effects."""
    theirs = [layer for layer in adapter.layers if not type(layer).__module__.startswith("gymnasium.")]
    return [value for layer in theirs for value in vars(layer).values() if isinstance(value, int | np.integer | str)]


def _global_generators() -> tuple[Any, ...]:
    _, key, position, *_ = np.random.get_state()
    return random.getstate(), np.asarray(key).tobytes(), position


@contextmanager
def _packages_called() -> Iterator[set[str]]:
    """The packages whose functions this thread calls within the block. JAX's hook in the garbage collector is off."""
    packages: set[str] = set()
    profile, hooks = sys.getprofile(), gc.callbacks[:]
    gc.callbacks[:] = [lambda phase, _: sys.setprofile(note if phase == "stop" else None)]

    def note(frame: Any, *_: object) -> None:
        packages.add(str(frame.f_globals.get("__name__")).partition(".")[0])

    sys.setprofile(note)
    try:
        yield packages
    finally:
        gc.callbacks[:] = hooks
        sys.setprofile(profile if callable(profile) else None)
        if isinstance(profile, cProfile.Profile):
            profile.enable()
