"""PPO's view of the Gymnasium adapter: a `JaxEnv` whose compiled rollout calls back into Python for each step.

The state of an environment is its row in the batch and the actions of its running episode. With the episode's seed
they are enough to play it again, which is how a run resumes.

Shapes: B environments on one device.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from common import machine
from common.errors import require
from common.host_thread import HostThread
from common.jax_host import call_host
from common.messages import say
from envs.gym.actions import ActionFormat
from envs.gym.adapter import Seen
from envs.gym.pool import EnvPool
from envs.gym.probe import EnvFacts
from envs.jax_env import Episodes, JaxEnv, LastInfo, Step, only_in_batches
from envs.packed import Observation

_REPLAYED_NUMBERS = 2**20  # of the running episodes' actions, over all environments; 16 times that with a time limit
_SLOW_SECONDS = 0.003  # for a step of all environments, above which workers pay


class GymnasiumState(NamedTuple):
    row: Any  # [B] in the whole batch
    actions: Any  # [B, steps, entries] since the episode began, as far as there is room


@dataclass
class _Host:
    """What changes outside JAX's sight."""

    pools: dict[int, EnvPool] = field(default_factory=dict)  # by the first row of each device
    thread: HostThread = field(default_factory=HostThread)
    has_workers: bool = False
    error: BaseException | None = None
    infos: list[LastInfo] = field(default_factory=list)


@dataclass(frozen=True, eq=False, kw_only=True)
class GymnasiumEnv(JaxEnv):
    facts: EnvFacts
    num_workers: int | None
    _host: _Host = field(default_factory=_Host)

    @property
    def has_action_mask(self) -> bool:
        return self.facts.masked

    @property
    def scores_in_one_copy(self) -> bool:
        return self.facts.scores_in_one_copy

    def empty_batch(self, key: jax.Array, count: int) -> tuple[Any, Any]:
        actions = self.facts.actions
        room = _REPLAYED_NUMBERS // (count * actions.size)
        if self.facts.declared_limit:
            room = min(max(self.facts.declared_limit, self.time_limit or 0), 16 * room)
        state = GymnasiumState(jnp.arange(count), jnp.zeros((count, max(1, room), actions.size), actions.dtype))
        return jax.tree.map(jnp.zeros_like, self._shapes(count)), state

    def start(self, episodes: Episodes, mesh: Mesh | None = None, record: bool = False) -> Episodes:
        """Make the environments of this process's devices, and bring them to where `episodes` left off."""
        episodes = jax.tree.map(np.array, episodes)
        devices = list(mesh.devices.flat) if mesh else jax.local_devices()[:1]
        shares = np.split(np.arange(len(episodes.age)), len(devices))
        shares = [rows for rows, each in zip(shares, devices, strict=True) if each.process_index == jax.process_index()]
        num_envs = sum(map(len, shares))
        num_workers = self._count_workers(num_envs)
        if num_envs > max(1, num_workers):
            self.facts.require_copies("--num-envs 1 --num-minibatches 1, or as many --num-workers as --num-envs")
        if mesh and not self.time_limit:
            self.facts.require_an_end()
        vars(self._host).update(vars(_Host(has_workers=num_workers > 0)))
        for rows in shares:
            workers = math.ceil(num_workers / len(shares))
            self._host.pools[int(rows[0])] = EnvPool(self.facts.setup, len(rows), workers, self.time_limit, record)

        if (episodes.number >= 0).any():
            seeds = np.asarray(_seeds(episodes._replace(age=0 * episodes.age).keys(0)))
            lost = np.concatenate([self._replay(episodes, rows, seeds) for rows in shares])
            episodes.ended[lost] = True
            self._report_resuming(episodes, lost)
        return episodes

    def reset_batch(self, episodes: Episodes, keys: jax.Array, batch: int | None) -> Episodes:
        def reset(episodes: Episodes) -> Any:
            shapes = self._shapes(len(keys))
            fresh = self._call(self._reset_on_host, shapes, episodes.state.row, episodes.ended, _seeds(keys))
            # The fresh observations come first, in their order.
            place = episodes.ended.cumsum() - 1
            return jax.tree.map(partial(_where_rows, episodes.ended, place), fresh, episodes.observation)

        observation = jax.lax.cond(episodes.ended.any(), reset, lambda episodes: episodes.observation, episodes)
        return episodes._replace(observation=observation, ended=jnp.zeros_like(episodes.ended))

    def step_batch(self, episodes: Episodes, action: jax.Array) -> Step:
        row, actions = episodes.state
        count = len(row)
        action = self.clip_action(action).reshape(count, -1).astype(actions.dtype)
        counters = jnp.stack([row, episodes.number])  # each argument of a callback costs a transfer
        shapes = self._shapes(count), jax.ShapeDtypeStruct((count, 3), jnp.float32)
        observation, outcomes = self._call(self._step_on_host, shapes, counters, action)
        reward, terminated, truncated = outcomes.T
        state = GymnasiumState(row, actions.at[jnp.arange(count), episodes.age].set(action, mode="drop"))
        return Step(observation, state, reward, terminated > 0, truncated > 0)

    def run(self, steps: Callable[[], Any]) -> Any:
        finish = partial(super().run, steps)
        result = finish() if self._host.has_workers else self._host.thread.serve_during(finish)
        if self._host.error is not None:
            raise self._host.error
        return result

    def pop_last_infos(self) -> list[LastInfo]:
        infos, self._host.infos = self._host.infos, []
        return sorted(infos, key=lambda info: (info.number, info.row))  # devices call in any order

    def video_frames(self, episode: Sequence[Episodes]) -> Iterator[np.ndarray]:
        frames = self._host.pools[0].call("frames", np.arange(1))
        if not frames:
            say(f"{self.facts.setup.name.env_id} has no render mode rgb_array, so the video shows its observations.")
        return iter(frames) if frames else super().video_frames(episode)

    def close(self) -> None:
        while self._host.pools:
            self._host.pools.popitem()[1].close()

    def _count_workers(self, num_envs: int) -> int:
        if self.num_workers is not None:
            return self.num_workers
        slow = num_envs > 1 and self.facts.step_seconds * num_envs > _SLOW_SECONDS
        if slow and machine.cores() > 1 and not self.facts.setup.name.is_local:
            return machine.cores()
        return 1 if self.facts.calls_jax else 0

    def _shapes(self, count: int) -> Observation:
        shape = jax.ShapeDtypeStruct
        observations = self.facts.observations
        pictures = zip(observations.picture_shapes, observations.picture_dtypes, strict=True)
        return Observation(
            bits=shape((count, 0), jnp.uint8),
            values=shape((count, observations.num_values), jnp.float32),
            pictures=tuple(shape((count, *size), dtype) for size, dtype in pictures),
            action_mask=shape((count, *self.logits_shape), jnp.bool_) if self.facts.masked else None,
        )

    def _observation(self, seen: Seen) -> Observation:
        count = len(seen.values)
        mask = seen.action_mask.reshape(count, *self.logits_shape) if self.facts.masked else None
        return Observation(np.zeros((count, 0), np.uint8), seen.values, seen.pictures, mask)

    def _call(self, function: Callable[..., Any], shapes: Any, *arguments: jax.Array) -> Any:
        """An error must not pass through XLA: other devices would wait for ever. So it is kept for `run`."""

        def guarded(*arguments: np.ndarray) -> Any:
            if self._host.error is None:
                try:
                    return self._host.thread.call(partial(function, *arguments))
                except BaseException as error:
                    self._host.error = error
            return jax.tree.map(lambda shape: np.zeros(shape.shape, shape.dtype), shapes)

        return call_host(guarded, shapes, *arguments)

    def _reset_on_host(self, rows: np.ndarray, ended: np.ndarray, seeds: np.ndarray) -> Observation:
        fresh = self._observation(self._host.pools[rows[0]].call("reset", np.flatnonzero(ended), seeds[ended]))
        return jax.tree.map(lambda array: array[np.arange(len(rows)) % len(array)], fresh)  # padded to B rows

    def _step_on_host(self, counters: np.ndarray, action: np.ndarray) -> tuple[Observation, np.ndarray]:
        rows, number = counters
        finite = "the policy's action is not finite: start a new run with a lower --learning-rate"
        require(np.isfinite(action).all(), finite)
        pool = self._host.pools[rows[0]]
        seen, outcomes, infos = pool.call("step", pool.all_rows, action)
        ended = zip(np.flatnonzero(outcomes[:, 1:].any(1)), infos, strict=True)
        self._host.infos.extend([LastInfo(int(rows[i]), int(number[i]), info) for i, info in ended if info])
        return self._observation(seen), outcomes

    def _replay(self, episodes: Episodes, rows: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        """Returns the rows whose running episode did not come out as it was saved."""
        ages = np.where(episodes.ended, 0, episodes.age)[rows]
        pool = self._host.pools[int(rows[0])]
        seen, returns = pool.call("replay", pool.all_rows, seeds[rows], episodes.state.actions[rows], ages)
        same = (returns == episodes.total_reward[rows]) & (ages <= episodes.state.actions.shape[1])
        for new, saved in zip(*map(jax.tree.leaves, (self._observation(seen), episodes.observation)), strict=True):
            same &= (new == saved[rows]).all(axis=tuple(range(1, new.ndim)))
        return rows[~same & ~episodes.ended[rows]]

    def _report_resuming(self, episodes: Episodes, lost: np.ndarray) -> None:
        room = episodes.state.actions.shape[1]
        if self.facts.repeatable and len(lost) == 0:
            return
        if self.facts.repeatable and (episodes.age[lost] > room).all():
            reason = f"episodes of more than {room:,} steps are not saved"
        else:
            reason = f"{self.facts.setup.name.env_id} is not a function of its seed and actions alone"
        say(f"Resuming is not exact: {reason}. {len(lost)} running episode(s) restart.")


def gymnasium_env(facts: EnvFacts, num_workers: int | None) -> GymnasiumEnv:
    name = facts.setup.name
    require(
        not (facts.calls_jax and num_workers == 0),
        f"{name.env_id} calls JAX, which would wait for the rollout that waits for it: drop --num-workers 0",
    )
    require(
        not (facts.calls_jax and name.is_local),
        f"{name.env_id} calls JAX, so it needs a worker process, which would not find it: name it as module:factory",
    )
    for notice in facts.notices():
        say(f"note: {notice}")
    kind: dict[str, Any] = action_kind(facts.actions) | {"has_pictures": bool(facts.observations.picture_shapes)}
    return GymnasiumEnv(**only_in_batches("a Gymnasium environment"), facts=facts, num_workers=num_workers, **kind)


def action_kind(actions: ActionFormat) -> dict[str, Any]:
    """The fields of `JaxEnv` that describe these actions."""
    if len(actions.counts) == 1 == actions.size:
        return {"num_actions": actions.counts[0]}
    bounds = (-actions.bounds, actions.bounds) if len(actions.bounds) else None
    return {"action_counts": actions.counts or None, "action_bounds": bounds}


def _seeds(keys: jax.Array) -> jax.Array:  # [B, 2] -> [B]
    """Some environments hand their seed to a generator that takes 31 bits."""
    return keys[:, 0] >> 1


def _where_rows(condition: jax.Array, place: jax.Array, new: jax.Array, old: jax.Array) -> jax.Array:
    return jnp.where(condition.reshape(-1, *[1] * (new.ndim - 1)), new[place], old)
