"""An episode as a GIF."""

import itertools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from common.files import save_gif
from common.torch_tools import threads
from envs.gym.adapter import VIDEO_FRAMES
from envs.pixels.game_pool import close_games, closing_games, reset_games
from extras.world_models.dataset import to_frames
from extras.world_models.evaluation import baseline_rewards


@torch.inference_mode()
def record_video(
    path: Path, agent: Any, seed: int, rollout: Callable, dream: Callable, policy: str, reference: bool
) -> None:
    """The game, V's reconstruction of it, and beside them the same controller playing in M's dream."""
    args = agent.args
    weights = agent.controller.weights[None]
    seeds = np.array([seed])
    steps_per_second = args.game.frames_per_second / args.action_repeat
    stride = math.ceil(steps_per_second / 12.5)  # steps between pictures
    pictures = []
    max_steps = VIDEO_FRAMES * stride
    close_games()  # a game that has levels begins again
    with closing_games(), threads(1):
        (game,), frames = reset_games(args.game, args.action_repeat, seeds, reference, max_steps=args.step_limit)
        if policy == "trained":
            dreams = (dream(agent, weights, seeds + offset, args.dream_limit) for offset in itertools.count())
            dream_steps = itertools.chain.from_iterable(dreams)  # when one dream ends, the next begins
            for t, transition in enumerate(itertools.islice(rollout(agent, weights, [game], frames, seeds), max_steps)):
                z = torch.cat([transition.z, next(dream_steps).z])
                if t % stride == 0:
                    decoded, dreamed = to_frames(agent.vision.decode(z))
                    pictures.append(side_by_side(game.picture(), decoded, dreamed))
        else:
            for t, _ in enumerate(itertools.islice(baseline_rewards(args, policy, game, seed), max_steps)):
                if t % stride == 0:
                    pictures.append(game.picture())
    save_gif(path, pictures, steps_per_second / stride)


def side_by_side(*pictures: np.ndarray) -> np.ndarray:
    """Pictures in a row, each enlarged to the height of the first."""
    height = len(pictures[0])
    sized = (Image.fromarray(each).resize((each.shape[1] * height // len(each), height), 0) for each in pictures)
    return np.hstack([np.asarray(each) for each in sized])
