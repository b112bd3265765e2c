"""A trained agent for a program's own loop, as `plainrl.load_policy` returns it."""

from pathlib import Path
from types import ModuleType

import numpy as np
import torch

from common.checkpoint import Checkpoint
from envs.gym.spaces import Spaces
from envs.gym.trained_policy import Act, Inputs, RowGenerators, TrainedPolicy
from envs.gym_worlds import GymRules
from envs.trial_rows import TrialShape
from extras.meta_rl.steps import Steps


def load_policy(script: ModuleType, checkpoint: Checkpoint, path: Path, deterministic: bool) -> TrainedPolicy:
    args = script.Args.from_settings(checkpoint.settings)
    spaces = Spaces.saved_in(checkpoint) or args.task.spaces()
    rules = args.task.gym_rules  # for the lake they add nothing: its observation has the marks of attempts
    shape = rules.shape_for(spaces)
    agent = script.make_agent(args, shape, checkpoint.tensors)

    def begin(num_envs: int) -> Act:
        policy = script.RolloutPolicy(agent, num_envs, shape.max_steps)
        writer = _StepWriter(rules, shape, num_envs)

        def act(inputs: Inputs) -> np.ndarray:
            return policy.step(writer.add(inputs)).act(RowGenerators(inputs.rngs), greedy=deterministic)

        return act

    return TrainedPolicy(spaces, begin, needs_reward=args.previous_step)


class _StepWriter:
    """The steps of B trials that the program plays, as `Trials` would record them."""

    def __init__(self, rules: GymRules, shape: TrialShape, num_envs: int) -> None:
        self._rules = rules
        self._shape = shape
        self._attempt = np.zeros(num_envs, int)
        self._rows = np.zeros((num_envs, shape.row_size), np.float32)

    def add(self, inputs: Inputs) -> Steps:
        is_first = inputs.time == 0
        self._attempt = np.where(is_first, 0, self._attempt + inputs.new_episode)
        numbers = np.hstack([inputs.values, self._rules.marks(inputs.new_episode, self._attempt)])
        rows = self._shape.first_rows(numbers, inputs.pictures, inputs.action_mask)
        self._shape.write_step(rows, slice(None), inputs.reward, inputs.previous_action)
        previous_rows = np.where(is_first[:, None], rows, self._rows)
        self._rows = rows

        steps = Steps.of_rows(self._shape, rows, previous_rows, inputs.time)
        if inputs.action_mask is not None:  # also for a policy that was trained without one
            steps.action_mask = torch.from_numpy(inputs.action_mask.reshape(len(rows), -1))
        return steps
