"""Scoring a batch of JAX environments over a fixed set of episodes, and recording the first one as a video.

Shapes: T steps of a chunk, B environments.
"""

from collections.abc import Iterable
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from common.errors import require
from common.files import save_gif
from common.messages import progress_bar
from envs.jax_env import Episodes, JaxEnv, Report, info_means

__all__ = ["StepRecord", "record_step", "score_episodes"]

_VIDEO_STEPS = 1000


class StepRecord(NamedTuple):
    report: Report
    number: Any  # [B] of each environment's episode
    age: Any  # [B]
    finite: Any
    first_env: Episodes  # for the video


def record_step(env: JaxEnv, episodes: Episodes, report: Report, must_be_finite: Any) -> StepRecord:
    """What `score_episodes` needs from one step. `episodes` is the state after that step."""
    finite = [jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(must_be_finite)]
    drawn = episodes if env.draw else episodes._replace(state=None)
    return StepRecord(
        report=report,
        number=episodes.number,
        age=episodes.age,
        finite=jnp.stack(finite).all(),
        first_env=jax.tree.map(itemgetter(0), drawn),
    )


def score_episodes(
    env: JaxEnv, chunks: Iterable[StepRecord], count: int, max_steps: int, video: Path | None = None
) -> dict[str, float]:
    """Read chunks of records [T, B, ...] until `count` episodes have ended, and return their score.

    Episode n is number n // B of environment n % B. Each is played to its end, so short ones are not favoured.
    """
    results = []
    frames: list[Episodes] = []
    with progress_bar(total=count, unit="episode") as bar:
        for chunk in (jax.device_get(env.wait(each)) for each in chunks):
            require(
                chunk.finite.all(),
                "an observation, a reward or the network's output is not finite: check the environment",
            )
            num_envs = chunk.number.shape[1]
            wanted = chunk.number * num_envs + np.arange(num_envs) < count  # [T, B]
            ended = chunk.report.column("charts/episodes") > 0
            results.append(chunk.report.values[wanted & ended])
            bar.update(len(results[-1]))
            if video is not None and len(frames) < _VIDEO_STEPS:
                first_episode = np.flatnonzero(chunk.number[:, 0] == 0)
                frames += [jax.tree.map(itemgetter(t), chunk.first_env) for t in first_episode]
            if sum(map(len, results)) == count:
                break
            in_time = np.all(chunk.age[-1, wanted[-1]] <= max_steps)
            require(in_time, f"an episode outlasted --max-episode-steps {max_steps}: raise it, or give a --time-limit")
    score = Report(chunk.report.names, np.concatenate(results)).score()
    score |= info_means(info for info in env.pop_last_infos() if info.number * num_envs + info.row < count)
    if video is not None:
        save_gif(Path(video), env.video_frames(frames[:_VIDEO_STEPS]))
    return score
