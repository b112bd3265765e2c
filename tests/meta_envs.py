"""Small Gymnasium tasks whose best play is known, for meta-RL."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Quadratic(gymnasium.Env):
    """A bandit that shows x. The best action is (12 + x, -3), and the cost is the squared distance from that."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Box(np.float32([10, -4]), np.float32([14, 0]))
    _max_episode_steps = 1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(-1, 1, 1)
        return self.x, {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.x, -np.square(action - self.scripted_action()).sum(), True, False, {}

    def scripted_action(self):
        return np.array([12 + self.x[0], -3])


class Parity(gymnasium.Env):
    """Pays if the sum of two choices has the parity that is shown. Neither choice is worth anything by itself."""

    observation_space = spaces.Discrete(2)
    _max_episode_steps = 1

    def __init__(self, binary=False):
        self.action_space = spaces.MultiBinary(2) if binary else spaces.MultiDiscrete([2, 4], start=[2, -4])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.parity = self.np_random.integers(2)
        return self.parity, {}

    def step(self, action):
        assert self.action_space.contains(action)
        return 0, float(action.sum() % 2 == self.parity), True, False, {}


class SeededGoal(gymnasium.Env):
    """One guess at a goal of -0.7 or 0.7, which follows from the seed of `reset`."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Box(-1, 1, (1,))
    _max_episode_steps = 1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.goal = self.np_random.choice([-0.7, 0.7])
        return np.zeros(1), {}

    def step(self, action):
        return np.zeros(1), -(float(action[0] - self.goal) ** 2), True, False, {"goal": self.goal}


class Tasks(gymnasium.Env):
    """Shows its task, start and time. It cannot be reset before it has a task, and a limit ends each episode."""

    observation_space = spaces.Box(0, 9, (3,))
    action_space = spaces.Discrete(2)

    def reset_task(self):
        self.task = self.np_random.random()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.start, self.time = self.np_random.random(), 0
        return [self.task, self.start, 0], {}

    def step(self, action):
        self.time += 1
        return [self.task, self.start, self.time], self.start, False, self.time == 3, {}


class Camera(gymnasium.Env):
    """A colour picture of any bytes, a 5 x 5 x 1 one of floats, and a 5 x 5 table."""

    observation_space = spaces.Dict(
        colour=spaces.Box(0, 255, (37, 37, 3), np.uint8),
        depth=spaces.Box(0, 1, (5, 5, 1)),
        table=spaces.Box(0, 1, (5, 5)),
    )
    action_space = spaces.Discrete(3)
    _max_episode_steps = 4

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), float(action), False, False, {}


class Quiz(gymnasium.Env):
    """One to four questions, then a truncation. Its third answer is forbidden, and its tasks must be named."""

    observation_space = spaces.Discrete(5)
    action_space = spaces.Discrete(3)

    def reset_task(self, task):
        raise AssertionError

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.answers, self.time = self.np_random.integers(2, size=self.np_random.integers(1, 5)), 0
        return 0, {"action_mask": [1, 1, 0]}

    def step(self, action):
        assert action != 2
        reward = float(action == self.scripted_action())
        self.time += 1
        return self.time, reward, False, self.time == len(self.answers), {"action_mask": [1, 1, 0]}

    def scripted_action(self):
        return self.answers[self.time]


def short_pendulum():
    return gymnasium.make("Pendulum-v1", max_episode_steps=3)


class OnlyAPicture(gymnasium.ObservationWrapper):
    def __init__(self):
        super().__init__(Camera())
        self.observation_space = self.env.observation_space["depth"]

    def observation(self, observation):
        return observation["depth"]


class Bonus(gymnasium.Env):
    """Pays its action, and 10 more once `reset_task` has been called."""

    observation_space = spaces.Discrete(2)
    action_space = spaces.Discrete(2)
    _max_episode_steps = 3
    bonus = 0

    def reset_task(self):
        self.bonus = 10

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.integers(2), {}

    def step(self, action):
        return action, float(action + self.bonus), False, False, {}
