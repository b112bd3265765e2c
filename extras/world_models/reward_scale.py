"""--normalize-rewards: M predicts rewards in units of their root mean square."""

from typing import Any

import numpy as np

from extras.world_models.dataset import Dataset


def fit_reward_scale(memory: Any, dataset: Dataset) -> None:
    args = memory.args
    episodes = dataset.latents(range(min(args.collect_episodes, 1000)))
    rewards = np.concatenate([episode["reward"] for episode in episodes]) / args.action_repeat
    memory.reward_scale.fill_(np.sqrt(np.mean(rewards**2)) or 1.0)
