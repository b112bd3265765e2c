"""The one interface that every JAX environment is brought to, and batches of them that reset on demand.

Shapes: B environments.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import InitVar, dataclass, fields
from functools import partial
from typing import Any, NamedTuple, Self

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np

from common.errors import require, users_code
from common.jax_tools import backend
from common.logs import mean_and_error
from envs.packed import Observation, pack, unpack


class Step(NamedTuple):
    """What follows from an action, before any reset."""

    observation: Any
    state: Any
    reward: jax.Array
    terminated: jax.Array  # the episode ended for good
    truncated: jax.Array  # a time limit cut it off
    stats: Mapping[str, jax.Array] = {}  # scalars to log, read on an episode's last step


class LastInfo(NamedTuple):
    """The numbers in the last `info` of one Gymnasium episode."""

    row: int  # which environment
    number: int  # which of its episodes
    numbers: dict[str, float]


@dataclass(frozen=True, eq=False)
class JaxEnv:
    """One environment, as pure functions that do not reset by themselves.

    Give `num_actions`, `action_counts` or `action_bounds`. The methods from `empty_batch` on run a batch of them;
    envs/jax_gymnasium.py overrides those for environments that live in Python.
    """

    reset: Callable[[jax.Array], tuple[Any, Any]]  # key -> observation, state
    step: Callable[[jax.Array, Any, jax.Array], Step]  # key, state, action
    num_actions: int | None = None  # of a discrete action
    action_bounds: tuple[np.ndarray, np.ndarray] | None = None  # low and high of a continuous one, in its shape
    num_bits: int = 0  # leading entries of the observation that are always 0 or 1
    max_return: float | None = None
    costly_reset: bool = False
    draw: Callable[[Iterable[Any]], Iterator[np.ndarray]] | None = None  # states -> [height, width, 3] uint8 frames
    action_counts: tuple[int, ...] | None = None  # the choices in each entry of a multi-discrete action
    time_limit: int | None = None  # truncate episodes after this many steps
    has_pictures: bool = False  # they are kept apart from the other entries of an observation
    observation_arrays: Sequence[Any] = ()  # the shapes and types of the environment's arrays, if known without tracing
    num_tiles: int = 0  # of a map, if the bits describe one: tile after tile, with equally many for each
    action_mask: Callable[[Any], jax.Array] | None = None  # state -> [*logits_shape] bool: the actions that are allowed
    num_flags: InitVar[int] = 0  # also accepted for `num_bits`

    def __post_init__(self, num_flags: int) -> None:
        object.__setattr__(self, "num_bits", self.num_bits or num_flags)

    @property
    def logits_shape(self) -> tuple[int, ...]:
        """Of a policy's outputs. The entries of a multi-discrete action are padded to the one with most choices."""
        if self.action_counts is not None:
            return len(self.action_counts), max(self.action_counts)
        return (int(self.num_actions or 0) if self.action_bounds is None else np.size(self.action_bounds[0]),)

    @property
    def action_size(self) -> int:
        """The number of a policy's outputs: of discrete actions, or of entries in a continuous one."""
        return math.prod(self.logits_shape) + self.num_mixed_numbers

    @property
    def num_mixed_numbers(self) -> int:
        """Those that follow the choices, in an action of a Gymnasium environment that has both."""
        return np.size(self.action_bounds[0]) if self.action_counts and self.action_bounds is not None else 0

    @property
    def has_action_mask(self) -> bool:
        return self.action_mask is not None

    @property
    def scores_in_one_copy(self) -> bool:
        return False

    @property
    def unwrapped(self) -> "JaxEnv":
        return self

    def clip_action(self, action: jax.Array) -> jax.Array:
        """A batch of continuous actions comes flat, and is brought to the shape and the range of the bounds."""
        if self.action_bounds is None or self.action_counts:  # the adapter clips a mixed action
            return action
        low, high = self.action_bounds
        return jnp.clip(action.reshape(-1, *np.shape(low)), low, high)

    def encode_action(self, action: jax.Array) -> jax.Array:  # [B, ...] -> [B, action_size]
        """One-hot if it is discrete."""
        if self.num_mixed_numbers:
            choices, numbers = jnp.split(action, [self.logits_shape[0]], axis=1)
            one_hot = jax.nn.one_hot(choices.astype(int), self.logits_shape[1])
            return jnp.hstack([one_hot.reshape(len(action), -1), numbers])
        if self.action_bounds is not None:
            return action
        return jax.nn.one_hot(action, self.logits_shape[-1]).reshape(len(action), -1)

    def random_action(self, key: jax.Array) -> jax.Array:
        """Uniform over the actions, whatever the mask; standard normal in an entry that has no bounds."""
        if self.action_bounds is None:
            counts = np.array(self.action_counts or self.action_size)
            return jax.random.randint(key, counts.shape, 0, counts)
        low, high = map(np.ravel, self.action_bounds)
        uniform = jax.random.uniform(key, low.shape, minval=low, maxval=high)
        numbers = jnp.where(np.isfinite(high - low), uniform, jax.random.normal(key, low.shape))
        if not self.action_counts:
            return numbers
        counts = np.array(self.action_counts)
        return jnp.hstack([jax.random.randint(jax.random.fold_in(key, 1), counts.shape, 0, counts), numbers])

    def observe(self, observation: Any, state: Any) -> Observation:
        """Packed, and with the mask of that state."""
        packed = pack(observation, self.num_bits)
        if self.action_mask is None:
            return packed
        with users_code():
            mask = jnp.asarray(self.action_mask(state), bool)
        shape = self.logits_shape
        fits = mask.shape == shape and self.action_bounds is None
        require(fits, f"action_mask gives the shape {mask.shape}: give {shape}, for discrete actions")
        exists = np.arange(shape[-1]) < np.array(self.action_counts or shape)[:, None]
        return packed._replace(action_mask=mask & exists.reshape(shape))

    def empty_batch(self, key: jax.Array, count: int) -> tuple[Any, Any]:
        """Observations and states of zeros."""
        shapes = jax.eval_shape(partial(_make_world, self), key)
        return jax.tree.map(lambda leaf: jnp.zeros((count, *leaf.shape), leaf.dtype), shapes)

    def start(self, episodes: "Episodes", mesh: Any = None, record: bool = False) -> "Episodes":
        """Call it before the first step: in training with the mesh, in evaluation with whether to record a video."""
        return episodes

    def reset_batch(self, episodes: "Episodes", keys: jax.Array, batch: int | None) -> "Episodes":
        """New observations and states where `ended`, made `batch` at a time."""
        count = len(episodes.ended)
        on_cpu = backend() == "cpu"
        if batch is None and episodes.next_world is not None:
            return _enter_next_worlds(self, episodes, keys)
        if batch is None:  # a CPU pays for each world, an accelerator mostly for each call
            batch = 1 if on_cpu and self.costly_reset else count

        def reset_some(episodes: Episodes) -> Episodes:
            (due,) = jnp.nonzero(episodes.ended, size=min(batch, count), fill_value=count)  # padding is dropped below
            worlds = jax.vmap(partial(_make_world, self))(keys.at[due].get(mode="clip"))
            observation, state = jax.tree.map(
                lambda old, new: old.at[due].set(new, mode="drop"), (episodes.observation, episodes.state), worlds
            )
            ended = episodes.ended.at[due].set(False, mode="drop")
            return episodes._replace(observation=observation, state=state, ended=ended)

        if batch >= count and not (on_cpu or self.costly_reset):  # cheaper than to wait for the loop's condition
            return reset_some(episodes)
        return jax.lax.while_loop(lambda episodes: episodes.ended.any(), reset_some, episodes)

    def step_batch(self, episodes: "Episodes", action: jax.Array) -> Step:
        def step_one(key: jax.Array, state: Any, action: jax.Array) -> Step:
            with users_code():
                step = Step(*self.step(key, state, action))
            return Step(
                self.observe(step.observation, step.state),
                jax.tree.map_with_path(_like_before, step.state, state),
                _like(step.reward, jnp.float32(0)),
                _like(step.terminated, jnp.bool_(False)),
                _like(step.truncated, jnp.bool_(False)),
                {name: _like(value, jnp.float32(0)) for name, value in step.stats.items()},
            )

        return jax.vmap(step_one)(episodes.keys(1), episodes.state, self.clip_action(action))

    def finish_compiling(self) -> None:
        """Wait for a simulator that compiles in the background, so that the first step need not."""

    def run(self, steps: Callable[[], Any]) -> Any:
        """Call compiled `steps`, and return their result once they are done, or raise the error of an environment."""
        return jax.block_until_ready(steps())

    def pop_last_infos(self) -> list[LastInfo]:
        """Of the episodes that have ended since the last call. A JAX environment has `Step.stats` instead."""
        return []

    def video_frames(self, episode: Sequence["Episodes"]) -> Iterator[np.ndarray]:
        return draw_episode(self, episode)

    def close(self) -> None:
        """End what `start` began."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Wrapper(JaxEnv):
    """Another environment, with more in its observations. A subclass says how to `add` that, and to `remove` it."""

    inner: JaxEnv

    @classmethod
    def around(cls, env: JaxEnv) -> Self:
        return cls(**{field.name: getattr(env, field.name) for field in fields(JaxEnv)}, inner=env)

    def add(self, observation: Observation) -> Observation:
        raise NotImplementedError

    def remove(self, observation: Observation) -> Observation:
        raise NotImplementedError

    def inner_episodes(self, episodes: "Episodes") -> "Episodes":
        return episodes._replace(observation=self.remove(episodes.observation))

    @property
    def has_action_mask(self) -> bool:
        return self.inner.has_action_mask

    @property
    def unwrapped(self) -> JaxEnv:
        return self.inner.unwrapped

    def empty_batch(self, key: jax.Array, count: int) -> tuple[Any, Any]:
        observation, state = self.inner.empty_batch(key, count)
        return self.add(observation), state

    def start(self, episodes: "Episodes", mesh: Any = None, record: bool = False) -> "Episodes":
        return self.inner.start(self.inner_episodes(episodes), mesh, record)._replace(observation=episodes.observation)

    def reset_batch(self, episodes: "Episodes", keys: jax.Array, batch: int | None) -> "Episodes":
        episodes = self.inner.reset_batch(self.inner_episodes(episodes), keys, batch)
        return episodes._replace(observation=self.add(episodes.observation))

    def step_batch(self, episodes: "Episodes", action: jax.Array) -> Step:
        step = self.inner.step_batch(self.inner_episodes(episodes), action)
        return step._replace(observation=self.add(step.observation))

    def finish_compiling(self) -> None:
        self.inner.finish_compiling()

    def run(self, steps: Callable[[], Any]) -> Any:
        return self.inner.run(steps)

    def pop_last_infos(self) -> list[LastInfo]:
        return self.inner.pop_last_infos()

    def video_frames(self, episode: Sequence["Episodes"]) -> Iterator[np.ndarray]:
        return self.inner.video_frames([self.inner_episodes(moment) for moment in episode])

    def close(self) -> None:
        self.inner.close()


def only_in_batches(name: str) -> dict[str, Any]:
    """The `reset` and `step` of a `JaxEnv` that overrides the methods for batches."""

    def refuse(*_: Any) -> Any:
        raise TypeError(f"{name} is no pure function: use reset_ended and step_envs")

    return {"reset": refuse, "step": refuse}


class Episodes(NamedTuple):
    """B environments, each in some episode. All its randomness follows from (seed, number, age)."""

    seed: jax.Array  # [B, 2] uint32: one key per environment
    number: jax.Array  # [B] episodes begun before this one
    age: jax.Array  # [B] steps taken in it
    total_reward: jax.Array  # [B]
    ended: jax.Array  # [B] bool: waiting for `reset_ended`
    observation: Observation
    state: Any
    next_world: Any = None  # within a compiled loop, see `with_next_worlds`: its key, and its observation and state

    def keys(self, purpose: int) -> jax.Array:  # [B, 2]
        """This step's keys. Purposes 0 and 1 reset and step the environment, and 2 picks the action."""

        def derive(key: jax.Array, number: jax.Array, age: jax.Array) -> jax.Array:
            return jax.random.fold_in(jax.random.fold_in(jax.random.fold_in(key, number), age), purpose)

        return jax.vmap(derive)(self.seed, self.number, self.age)


@flax.struct.dataclass
class Report:
    """The figures of episodes that have just ended, with zeros for the others, so that reports can be added up."""

    names: tuple[str, ...] = flax.struct.field(pytree_node=False)
    values: Any  # [..., len(names)]

    @staticmethod
    def of(env: JaxEnv, episodes: Episodes, step: Step) -> "Report":
        figures = {
            "charts/episodes": jnp.ones(len(episodes.age)),
            "charts/episodic_return": episodes.total_reward,
            "charts/episodic_length": episodes.age,
            **({"charts/percent_of_max": 100 * episodes.total_reward / env.max_return} if env.max_return else {}),
            **step.stats,
        }
        return Report(tuple(figures), jnp.where(episodes.ended[:, None], jnp.stack([*figures.values()], axis=1), 0.0))

    def column(self, name: str) -> np.ndarray:
        return np.asarray(self.values)[..., self.names.index(name)]

    def means(self) -> dict[str, float]:
        """The number of episodes and, unless it is 0, each figure's mean over them."""
        totals = np.asarray(self.values, np.float64).reshape(-1, len(self.names)).sum(axis=0).tolist()
        count = round(totals[0])
        means = {name: total / count for name, total in zip(self.names, totals, strict=True) if count}
        return {**means, "charts/episodes": count}

    def score(self) -> dict[str, float]:
        """The result of an evaluation whose episodes are the rows."""
        means = {name.removeprefix("charts/"): mean for name, mean in self.means().items()}
        _, error = mean_and_error(self.column("charts/episodic_return").astype(np.float64))
        return {"score": means.pop("episodic_return"), "score_sem": error, **means}


def action_keys(episodes: Episodes) -> jax.Array:  # [B, 2]
    """A random key for each environment's action on this step."""
    return episodes.keys(2)


def unstarted(env: JaxEnv, key: jax.Array, count: int) -> Episodes:
    """Environments that wait for their first `reset_ended`. So the world generator is compiled in one place only."""
    observation, state = env.empty_batch(key, count)
    seed = jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(count))
    zeros = jnp.zeros(count, jnp.int32)
    return Episodes(seed, zeros - 1, zeros, jnp.zeros(count), jnp.ones(count, bool), observation, state)


def reset_ended(env: JaxEnv, episodes: Episodes, batch: int | None = None) -> Episodes:
    """Begin a new episode, with a seed of its own, in every environment that has ended."""
    episodes = episodes._replace(
        number=episodes.number + episodes.ended,
        age=jnp.where(episodes.ended, 0, episodes.age),
        total_reward=jnp.where(episodes.ended, 0.0, episodes.total_reward),
    )
    return env.reset_batch(episodes, episodes.keys(0), batch)


def with_next_worlds(env: JaxEnv, episodes: Episodes) -> Episodes:
    """Add room for each environment's next world, if an accelerator is to make costly ones.

    It pays for each kernel that it starts. So the worlds are made together, and again only when an environment needs
    a second.
    """
    if backend() == "cpu" or not env.costly_reset:
        return episodes
    room = env.unwrapped.empty_batch(episodes.seed[0], len(episodes.age))
    return episodes._replace(next_world=(jnp.zeros_like(episodes.seed), room))


def _enter_next_worlds(env: JaxEnv, episodes: Episodes, keys: jax.Array) -> Episodes:
    def is_stale(next_world: Any) -> jax.Array:
        return (episodes.ended[:, None] & (next_world[0] != keys)).any()

    def make_all(_: Any) -> Any:
        following = episodes._replace(number=episodes.number + 1, age=jnp.zeros_like(episodes.age))
        next_keys = jnp.where(episodes.ended[:, None], keys, following.keys(0))
        return next_keys, jax.vmap(partial(_make_world, env))(next_keys)

    next_world = jax.lax.while_loop(is_stale, make_all, episodes.next_world)  # at most one turn; a branch would copy
    where_ended = partial(jax.vmap(jax.lax.select), episodes.ended)
    observation, state = jax.tree.map(where_ended, next_world[1], (episodes.observation, episodes.state))
    return episodes._replace(observation=observation, state=state, ended=episodes.ended & False, next_world=next_world)


def step_envs(env: JaxEnv, episodes: Episodes, action: jax.Array) -> tuple[Episodes, Step]:
    """Step every environment."""
    step = env.step_batch(episodes, action)
    if env.time_limit is not None:
        step = step._replace(truncated=step.truncated | (episodes.age + 1 >= env.time_limit))
    episodes = episodes._replace(
        age=episodes.age + 1,
        total_reward=episodes.total_reward + step.reward,
        ended=step.terminated | step.truncated,
        observation=step.observation,
        state=step.state,
    )
    return episodes, step


def info_means(infos: Iterable[LastInfo]) -> dict[str, float]:
    """The mean of each number over the episodes that have it."""
    columns = defaultdict(list)
    for info in infos:
        for name, number in info.numbers.items():
            columns[f"info/{name}"].append(number)
    return {name: float(np.mean(column)) for name, column in columns.items()}


def draw_episode(env: JaxEnv, moments: Sequence[Episodes]) -> Iterator[np.ndarray]:
    """Frames of one environment. If it cannot draw itself, its observation is shown: blue below 0, red above."""
    if env.draw is not None:
        yield from env.draw(moment.state for moment in moments)
        return
    if moments[0].observation.pictures:
        yield from _draw_pictures(np.array([moment.observation.pictures[0] for moment in moments], np.float32))
        return
    from matplotlib import colormaps

    observations = np.array([unpack(moment.observation, env.num_bits) for moment in moments])
    scaled = observations / np.maximum(np.abs(observations).max(axis=0), 1e-8)
    columns = max(int(np.ceil(scaled.shape[1] ** 0.5)), min(scaled.shape[1], 8))
    zoom = max(1, 320 // columns)
    for cells in np.pad(scaled, ((0, 0), (0, -scaled.shape[1] % columns))):
        colours = colormaps["coolwarm"](0.5 + 0.5 * cells.reshape(-1, columns), bytes=True)[..., :3]
        yield colours.repeat(zoom, axis=0).repeat(zoom, axis=1)


def _draw_pictures(pictures: np.ndarray) -> Iterator[np.ndarray]:
    """In colour if they have three channels, else in grey, and stretched to the full range."""
    if pictures.shape[-1] != 3:
        pictures = pictures.mean(-1, keepdims=True).repeat(3, -1)
    stretched = 255 * (pictures - pictures.min()) / max(float(np.ptp(pictures)), 1e-30)
    zoom = max(1, 320 // pictures.shape[2])
    for picture in stretched.astype(np.uint8):
        yield picture.repeat(zoom, axis=0).repeat(zoom, axis=1)


@partial(jax.jit, static_argnums=0)  # so that it is traced once
def _make_world(env: JaxEnv, key: jax.Array) -> tuple[Observation, Any]:
    with users_code():
        observation, state = env.reset(key)
    return env.observe(observation, state), state


def _like_before(path: Any, new: Any, old: jax.Array) -> jax.Array:
    before, after = old.dtype, jnp.asarray(new).dtype
    require(
        jnp.issubdtype(before, jnp.floating) or not jnp.issubdtype(after, jnp.floating),
        f"the environment's state{jax.tree_util.keystr(path)} is {before} after reset and {after} after step: "
        "make it a float in reset",
    )
    return _like(new, old)


def _like(value: Any, model: jax.Array) -> jax.Array:
    return jnp.asarray(value, model.dtype).reshape(model.shape)
