"""Small Gymnasium environments, each of a kind that someone reported to another project."""

import asyncio
import gc
import os
import random
import signal
import subprocess
import sys
import threading
import time

import gymnasium
import numpy as np
from gymnasium import spaces


class Cue(gymnasium.Env):
    """Name the cue that is shown, eight times. The best return is 8, and chance is 4."""

    observation_space = spaces.Box(0, 1, (2,))
    action_space = spaces.Discrete(2)
    length = 8

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.draw(), self.info()

    def step(self, action):
        reward = self.pay(action)
        self.t += 1
        return self.draw(), reward, self.t == self.length, False, self.info()

    def draw(self):
        self.cue = int(self.np_random.integers(2))
        return self.show()

    def show(self):
        return np.eye(2, dtype=np.float32)[self.cue]

    def pay(self, action):
        return float(action == self.cue)

    def info(self):
        return {}


class Money(Cue):
    """A right answer pays `scale`."""

    def __init__(self, scale=1e6):
        self.scale = scale

    def pay(self, action):
        return self.scale * super().pay(action)


class Day(Cue):
    """Ends by itself after `length` steps, and pays 100 then. Every policy scores 100."""

    def __init__(self, length=1440):
        self.length = length

    def pay(self, action):
        return 100.0 * (self.t == self.length - 1)


class Endless(Cue):
    """Pays 1 a step. Registered with a limit of 500 steps."""

    length = None

    def pay(self, action):
        return 1.0


gymnasium.register("Endless-v0", Endless, max_episode_steps=500)


class Levels(Cue):
    """Each reset moves on to the next of four levels, which pay 0, 8, 16 and 24 in all. The mean is 12."""

    resets = 0

    def reset(self, *, seed=None, options=None):
        self.level = self.resets % 4
        self.resets += 1
        return super().reset(seed=seed)

    def pay(self, action):
        return float(self.level)

    def info(self):
        return {"level": self.level}


class Bandit(Cue):
    """One pull of two arms. The paying one is drawn at reset from numpy's global generator, unless `own_rng`."""

    length = 1

    def __init__(self, own_rng=False):
        self.own_rng = own_rng

    def show(self):
        return np.zeros(2, np.float32)

    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed)
        self.arm = self.np_random.integers(2) if self.own_rng else np.random.randint(2)
        return result

    def pay(self, action):
        return float(action == self.arm)


class Int32Seed(Cue):
    """Hands its seed to a simulator that takes a signed 32-bit integer."""

    def reset(self, *, seed=None, options=None):
        self.simulator_seed = np.int32(seed or 0)
        return super().reset(seed=seed)


class MaskMethod(Cue):
    """Gives its mask by `action_masks()`, as for sb3-contrib. Actions 2 and 3 pay, but only one is legal at a time."""

    action_space = spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        self.illegal = 0
        return super().reset(seed=seed)

    def action_masks(self):
        return np.array([True, True, self.cue == 0, self.cue == 1])

    def pay(self, action):
        self.illegal += int(not self.action_masks()[action])
        return float(action >= 2)

    def info(self):
        return {"illegal": self.illegal}


class Depth(Cue):
    """The cue is the side of a near wall in a depth picture, in metres, that has no upper bound unless `far`."""

    def __init__(self, far=np.inf):
        self.observation_space = spaces.Box(0, far, (32, 32, 1), np.float32)

    def show(self):
        picture = np.full((32, 32, 1), 8, np.float32)
        picture[8:24, 2 + 16 * self.cue : 14 + 16 * self.cue] = 2
        return picture


class CameraAndGoal(Cue):
    """The cue is a vector beside a camera picture."""

    observation_space = spaces.Dict(camera=spaces.Box(0, 255, (32, 32, 3), np.uint8), goal=spaces.Box(0, 1, (2,)))

    def show(self):
        picture = np.zeros((32, 32, 3), np.uint8)
        picture[:, 3 * self.t : 3 * self.t + 4] = 255
        return {"camera": picture, "goal": super().show()}


class Thrust(Cue):
    """The action has no bounds, and should be -3 or 3. The best return is 0; within -1 to 1 it is -16."""

    action_space = spaces.Box(-np.inf, np.inf, (1,))

    def scripted_action(self):
        return np.float32([3 if self.cue else -3])

    def pay(self, action):
        return -abs(float(action[0] - self.scripted_action()[0]))


class GearAndPedal(Cue):
    """The right gear with the pedal down pays 1. The best return is 8, and chance is 2."""

    action_space = spaces.Dict(gear=spaces.Discrete(2), pedal=spaces.Box(0, 1, (1,)))

    def pay(self, action):
        return float(action["gear"] == self.cue) * float(action["pedal"][0])


class Watchdog(Cue):
    """Needs the main thread whenever it is called, as some simulators' clients do."""

    def __init__(self):
        signal.signal(signal.SIGALRM, lambda *_: None)
        asyncio.get_event_loop_policy().get_event_loop()

    def show(self):
        assert threading.current_thread() is threading.main_thread()
        return super().show()


class Collects(Cue):
    """Runs the garbage collector at each reset, and never calls JAX."""

    def reset(self, *, seed=None, options=None):
        gc.collect()
        return super().reset(seed=seed)


class DayThatCollects(Collects, Day):
    """Both kinds, for the price of one compilation."""


class Stalls(Cue):
    """After `after` steps in this process, `step` sleeps for ever, or with `quits` calls sys.exit()."""

    steps = 0

    def __init__(self, after=2000, quits=False):
        self.after, self.quits = after, quits

    def step(self, action):
        Stalls.steps += 1
        if Stalls.steps > self.after:
            sys.exit() if self.quits else time.sleep(1e6)
        return super().step(action)


class StallsWithASimulator(Stalls):
    """Of several MPI ranks, the first never stalls."""

    def __init__(self, after, note):
        super().__init__(after)
        self.note = note

    def step(self, action):
        if os.environ.get("PMI_RANK") == "0":
            return Cue.step(self, action)
        if Stalls.steps == self.after:
            subprocess.Popen(["sleep", "600"])
            open(self.note, "w").close()
        return super().step(action)


class LateLevels(Levels):
    """Stays on each level for three resets."""

    def pay(self, action):
        return float((self.resets - 1) // 3 % 4)


class Tape(Cue):
    """Each episode goes on where the last one ended, along 32 rewards whose mean is 1.5."""

    def __init__(self):
        self.tape = iter(np.tile(np.arange(32) // 8, 10_000))

    def pay(self, action):
        return next(self.tape)


class Noisy(Cue):
    """Takes all its randomness from the global generators."""

    def draw(self):
        self.cue = random.randrange(2) ^ np.random.randint(2)
        return self.show()


class MaskInObservation(MaskMethod):
    observation_space = spaces.Dict(cue=Cue.observation_space, action_mask=spaces.MultiBinary(4))
    action_masks = None

    def show(self):
        return {"cue": super().show(), "action_mask": MaskMethod.action_masks(self).astype(np.int8)}

    def pay(self, action):
        assert MaskMethod.action_masks(self)[action]
        return float(action >= 2)


class MaskedTuple(Cue):
    """A number without bounds, then a masked choice within a Dict."""

    action_space = spaces.Tuple([spaces.Box(0, np.inf, ()), spaces.Dict(gear=spaces.Discrete(3, start=4))])

    def info(self):
        return {"action_mask": (None, {"gear": np.int8([self.cue, 1 - self.cue, 1])})}

    def pay(self, action):
        assert self.action_space.contains(action) and action[1]["gear"] != 4 + self.cue
        return float(action[1]["gear"] == 6) - abs(action[0] - 2)


class TwoCameras(Cue):
    """Only the second picture has the cue."""

    observation_space = spaces.Tuple([spaces.Box(0, 255, (32, 32, 3), np.uint8), Depth().observation_space])

    def show(self):
        return np.full((32, 32, 3), 9 * self.t, np.uint8), Depth.show(self)


class Rig(Cue):
    is_open = False

    def __init__(self):
        assert not Rig.is_open
        Rig.is_open = True

    def close(self):
        Rig.is_open = False


def normalized(wrapper):
    return gymnasium.wrappers.TimeLimit(getattr(gymnasium.wrappers, wrapper)(Cue()), 9)
