"""What `eval` does round the script's step: read the checkpoint, count a fixed set of episodes, and film the first.

Shapes: T steps of a chunk, B environments.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from common import jax_tools
from common.checkpoint import Checkpoint, load_checkpoint
from common.errors import require
from common.files import check_output_path, save_gif
from common.jax_tools import REPLICATED, data_parallel
from common.messages import progress_bar
from envs.gym.naming import env_changes
from envs.jax_env import Episodes, JaxEnv, Report, info_means, unstarted
from extras.ppo_trxl.placement import beside_environment
from extras.ppo_trxl.run import PARAMS_PREFIX

NUM_ENVS = 32
_CHUNK_LENGTH = 32
_VIDEO_STEPS = 1000


class StepRecord(NamedTuple):
    report: Report
    number: Any  # [B] of each environment's episode
    age: Any  # [B]
    finite: Any
    first_env: Episodes  # for the video


def open_checkpoint(args: Any, args_type: Any) -> tuple[Checkpoint, Any]:
    """The checkpoint of the eval flags `args`, and its training flags with the environment that `args` name."""
    if args.video is not None:
        check_output_path(args.video, "--video", ".gif", args=args)
    checkpoint = load_checkpoint(args.checkpoint, args_type.method)
    changes = env_changes(checkpoint.settings, args)
    changes["prefer_numba"] = False  # scores come from the `craftax` package
    return checkpoint, args_type.from_settings(checkpoint.settings, **changes, num_workers=args.num_workers)


def load_params(checkpoint: Checkpoint, init_params: Callable[[int], Any], zeros: bool = False) -> Any:
    """The checkpoint's weights. With `zeros` they are 0 instead, and so fit any environment."""
    shapes = jax.eval_shape(init_params, 0)
    if zeros:
        return jax.tree.map(jnp.zeros_like, shapes)
    return jax.device_put(jax_tools.from_tensors(shapes, checkpoint.tensors, PARAMS_PREFIX))


@partial(jax.jit, static_argnums=(0, 2))
def empty_cache(agent: Any, params: Any, num_envs: int) -> Any:
    core = agent.bind({"params": params}).core
    return core.start(core.empty_memory(num_envs))


def score_episodes(args: Any, agent: Any, params: Any, step: Callable[..., Any], key: jax.Array) -> dict[str, float]:
    """Play the episodes of the eval flags `args` on one device, by `step(agent, params, (episodes, cache))`."""
    env = agent.env
    num_envs = 1 if env.unwrapped.scores_in_one_copy else min(args.episodes, NUM_ENVS)
    with beside_environment(args.device, env, params), closing(env):
        episodes = jax.jit(partial(unstarted, env, count=num_envs))(key)
        episodes = env.start(episodes, record=args.video is not None)
        chunks = _play(agent, params, step, episodes)
        score = _score(env, chunks, args.episodes, args.max_episode_steps, args.video)
    return score | ({"masked": True} if env.has_action_mask and not agent.args.old_rules else {})


def _play(agent: Any, params: Any, step: Callable[..., Any], episodes: Episodes) -> Iterator[StepRecord]:
    """An endless rollout, chunk by chunk."""
    carry = episodes, empty_cache(agent, params, len(episodes.age))
    while True:
        carry, records = play_chunk((step, agent), params, carry)
        yield records


@data_parallel(outputs=REPLICATED, donate=2, run_by=lambda static, steps: static[1].env.run(steps))
def play_chunk(static: tuple[Any, Any], params: Any, carry: Any) -> tuple[Any, StepRecord]:
    step, agent = static

    def recorded_step(carry: Any, _: None) -> tuple[Any, StepRecord]:
        carry, transition = step(agent, params, carry)
        must_be_finite = (transition.observation, transition.log_prob, transition.reward)
        return carry, _record_step(agent.env, carry[0], transition.report, must_be_finite)

    return jax.lax.scan(recorded_step, carry, length=_CHUNK_LENGTH)


def _record_step(env: JaxEnv, episodes: Episodes, report: Report, must_be_finite: Any) -> StepRecord:
    """What `_score` needs from one step. `episodes` is the state after that step."""
    finite = [jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(must_be_finite)]
    drawn = episodes if env.draw else episodes._replace(state=None)
    return StepRecord(
        report=report,
        number=episodes.number,
        age=episodes.age,
        finite=jnp.stack(finite).all(),
        first_env=jax.tree.map(itemgetter(0), drawn),
    )


def _score(
    env: JaxEnv, chunks: Iterable[StepRecord], count: int, max_steps: int, video: Path | None
) -> dict[str, float]:
    """Read chunks of records [T, B, ...] until `count` episodes have ended, and return their score.

    Episode n is number n // B of environment n % B. Each is played to its end, so short ones are not favoured.
    """
    results = []
    frames: list[Episodes] = []
    with progress_bar(total=count, unit="episode") as bar:
        for chunk in map(jax.device_get, chunks):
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
        save_gif(video, env.video_frames(frames[:_VIDEO_STEPS]))
    return score
