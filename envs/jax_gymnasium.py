"""Gymnasium environments behind the interface of the JAX ones: a compiled rollout calls back into Python for each step.

The state of an environment is its row in the batch and the actions of its running episode. With the episode's seed
they are enough to play it again, which is how a run resumes.

Shapes: B environments on one device.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from common import machine
from common.errors import require
from common.jax_tools import call_host
from common.messages import say
from envs.gym.batch import Observations
from envs.gym.formats import ActionFormat
from envs.gym.naming import EnvName
from envs.gym.pool import EnvPool
from envs.gym.probe import EnvFacts
from envs.jax_env import Episodes, JaxEnv, LastInfo, Step, only_in_batches
from envs.packed import Observation

_REPLAYED_NUMBERS = 2**20  # of the running episodes' actions, over all environments; 16 times that with a time limit
_STEPS_WITHOUT_AN_END = 10_000
_SLOW_SECONDS = 0.003  # for a step of all environments, above which workers pay


class _State(NamedTuple):
    row: Any  # [B] in the whole batch
    actions: Any  # [B, steps, entries] since the episode began, as far as there is room


@dataclass
class _Host:
    """What changes outside JAX's sight."""

    pools: dict[int, EnvPool] = field(default_factory=dict)  # by the first row of each device
    error: BaseException | None = None
    infos: list[LastInfo] = field(default_factory=list)
    must_end: bool = False


@dataclass(frozen=True, eq=False, kw_only=True)
class GymnasiumEnv(JaxEnv):
    name: EnvName
    facts: EnvFacts
    num_workers: int | None
    _host: _Host = field(default_factory=_Host)

    @property
    def has_action_mask(self) -> bool:
        return self.facts.masked

    def empty_batch(self, key: jax.Array, count: int) -> tuple[Any, Any]:
        actions = self.facts.actions
        limit = self.facts.max_episode_steps
        room = _REPLAYED_NUMBERS // (count * actions.size)
        steps = max(1, min(limit, 16 * room) if limit else room)
        state = _State(jnp.arange(count), jnp.zeros((count, steps, actions.size), self._action_dtype))
        return jax.tree.map(jnp.zeros_like, self._shapes(count)), state

    def start(self, episodes: Episodes, mesh: Mesh | None = None, record: bool = False) -> Episodes:
        """Make the environments of this process's devices, and bring them to where `episodes` left off."""
        episodes = jax.tree.map(np.array, episodes)
        devices = list(mesh.devices.flat) if mesh else jax.local_devices()[:1]
        shares = np.split(np.arange(len(episodes.age)), len(devices))
        shares = [rows for rows, each in zip(shares, devices, strict=True) if each.process_index == jax.process_index()]
        num_workers = self._count_workers(sum(map(len, shares)))
        for rows in shares:
            workers = math.ceil(num_workers / len(shares))
            self._host.pools[int(rows[0])] = EnvPool(self.name, len(rows), workers, self.facts.masked, record)
        self._host.must_end = mesh is not None and not (self.time_limit or self.facts.max_episode_steps)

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
            return jax.tree.map(_where_rows(episodes.ended), fresh, episodes.observation)

        observation = jax.lax.cond(episodes.ended.any(), reset, lambda episodes: episodes.observation, episodes)
        return episodes._replace(observation=observation, ended=jnp.zeros_like(episodes.ended))

    def step_batch(self, episodes: Episodes, action: jax.Array) -> Step:
        row, actions = episodes.state
        count = len(row)
        action = self.clip_action(action).reshape(count, -1).astype(self._action_dtype)
        counters = jnp.stack([row, episodes.number, episodes.age])  # each argument of a callback costs a transfer
        shapes = self._shapes(count), jax.ShapeDtypeStruct((3, count), jnp.float32)
        observation, (reward, terminated, truncated) = self._call(self._step_on_host, shapes, counters, action)
        state = _State(row, actions.at[jnp.arange(count), episodes.age].set(action, mode="drop"))
        return Step(observation, state, reward, terminated > 0, truncated > 0)

    def wait(self, result: Any) -> Any:
        jax.block_until_ready(result)
        if self._host.error is not None:
            raise self._host.error
        return result

    def pop_last_infos(self) -> list[LastInfo]:
        infos, self._host.infos = self._host.infos, []
        return sorted(infos, key=lambda info: (info.number, info.row))  # devices call in any order

    def video_frames(self, episode: Sequence[Episodes]) -> Iterator[np.ndarray]:
        frames = self._host.pools[0].frames()
        if not frames:
            say(f"{self.name.env_id} has no render mode rgb_array, so the video shows its observations.")
        return iter(frames) if frames else super().video_frames(episode)

    def close(self) -> None:
        while self._host.pools:
            self._host.pools.popitem()[1].close()

    @property
    def _action_dtype(self) -> Any:
        return jnp.int32 if self.facts.actions.counts else jnp.float32

    def _count_workers(self, num_envs: int) -> int:
        if self.num_workers is not None:
            return self.num_workers
        slow = self.facts.step_seconds * num_envs > _SLOW_SECONDS
        if slow and machine.cores() > 1 and not self.name.is_local:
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

    def _observation(self, arrays: Observations) -> Observation:
        count = len(arrays.values)
        mask = arrays.action_mask.reshape(count, *self.logits_shape) if self.facts.masked else None
        return Observation(np.zeros((count, 0), np.uint8), arrays.values, arrays.pictures, mask)

    def _call(self, function: Callable[..., Any], shapes: Any, *arguments: jax.Array) -> Any:
        """An error must not pass through XLA: other devices would wait for ever. So it is kept for `wait`."""

        def guarded(*arguments: np.ndarray) -> Any:
            if self._host.error is None:
                try:
                    return function(*arguments)
                except BaseException as error:
                    self._host.error = error
            return jax.tree.map(lambda shape: np.zeros(shape.shape, shape.dtype), shapes)

        return call_host(guarded, shapes, *arguments)

    def _reset_on_host(self, rows: np.ndarray, which: np.ndarray, seeds: np.ndarray) -> Observation:
        return self._observation(self._host.pools[rows[0]].reset(which, seeds))

    def _step_on_host(self, counters: np.ndarray, action: np.ndarray) -> tuple[Observation, np.ndarray]:
        rows, number, age = counters
        finite = "the policy's action is not finite: start a new run with a lower --learning-rate"
        require(np.isfinite(action).all(), finite)
        if self._host.must_end and age[0] >= _STEPS_WITHOUT_AN_END:
            require(number.any(), f"no episode has ended in {age[0]:,} steps: end them, or give a --time-limit")
        at_limit = age + 1 >= (self.time_limit or np.inf)
        (observations, *outcome), infos = self._host.pools[rows[0]].step(action, at_limit)
        self._host.infos.extend([LastInfo(int(rows[i]), int(number[i]), info) for i, info in infos.items() if info])
        return self._observation(observations), np.array(outcome, np.float32)

    def _replay(self, episodes: Episodes, rows: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        """Returns the rows whose running episode did not come out as it was saved."""
        ages = np.where(episodes.ended, 0, episodes.age)
        actions = [episodes.state.actions[row, : ages[row]] for row in rows]
        observations, returns = self._host.pools[int(rows[0])].replay(seeds[rows], actions)
        same = (returns == episodes.total_reward[rows]) & (ages[rows] <= episodes.state.actions.shape[1])
        for new, saved in zip(
            *map(jax.tree.leaves, (self._observation(observations), episodes.observation)), strict=True
        ):
            same &= (new == saved[rows]).all(axis=tuple(range(1, new.ndim)))
        return rows[~same & ~episodes.ended[rows]]

    def _report_resuming(self, episodes: Episodes, lost: np.ndarray) -> None:
        room = episodes.state.actions.shape[1]
        if self.facts.repeatable and len(lost) == 0:
            return
        if self.facts.repeatable and (episodes.age[lost] > room).all():
            reason = f"episodes of more than {room:,} steps are not saved"
        else:
            reason = f"{self.name.env_id} is not a function of its seed and actions alone"
        say(f"Resuming is not exact: {reason}. {len(lost)} running episode(s) restart.")


def gymnasium_env(name: EnvName, facts: EnvFacts, num_workers: int | None) -> GymnasiumEnv:
    require(
        not (facts.calls_jax and num_workers == 0),
        f"{name.env_id} calls JAX, which would wait for the rollout that waits for it: drop --num-workers 0",
    )
    require(
        not (facts.calls_jax and name.is_local),
        f"{name.env_id} calls JAX, so it needs a worker process, which would not find it: name it as module:factory",
    )
    if facts.global_randomness:
        say(f"{name.env_id} uses a global random generator, so a run may not be repeatable: use self.np_random.")
    for entry in facts.observations.left_out:
        say(f"{entry} is text, and is left out.")
    kind = action_kind(facts.actions) | {"has_pictures": bool(facts.observations.picture_shapes)}
    functions = only_in_batches("a Gymnasium environment")
    return GymnasiumEnv(**functions, name=name, facts=facts, num_workers=num_workers, **kind)


def action_kind(actions: ActionFormat) -> dict[str, Any]:
    """The field of `JaxEnv` that describes these actions."""
    if not actions.counts:
        return {"action_bounds": (-actions.bounds, actions.bounds)}
    if len(actions.counts) == 1:
        return {"num_actions": actions.counts[0]}
    return {"action_counts": actions.counts}


def _seeds(keys: jax.Array) -> jax.Array:  # [B, 2] -> [B]
    """Some environments hand their seed to a generator that takes 31 bits."""
    return keys[:, 0] >> 1


def _where_rows(condition: jax.Array) -> Callable[[jax.Array, jax.Array], jax.Array]:
    return lambda new, old: jnp.where(condition.reshape(-1, *[1] * (new.ndim - 1)), new, old)
