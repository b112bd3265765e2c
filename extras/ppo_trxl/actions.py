"""Actions with several discrete entries, and the previous action and reward as inputs.

Shapes: B environments, A outputs of the actor.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from envs.jax_env import Episodes, JaxEnv, Step, Wrapper
from envs.packed import Observation


class MultiCategorical(NamedTuple):
    """Independent choices, for MultiDiscrete and MultiBinary actions."""

    entries: Any  # a categorical policy over [..., entries, choices]

    def sample(self, key: jax.Array) -> jax.Array:
        return self.entries.sample(key)

    def mode(self) -> jax.Array:
        return self.entries.mode()

    def log_prob(self, action: jax.Array) -> jax.Array:
        return self.entries.log_prob(action).sum(-1)

    def entropy(self) -> jax.Array:
        return self.entries.entropy().sum(-1)


def multi_categorical(softmax: Callable[..., Any], counts: tuple[int, ...], logits: jax.Array, mask: Any) -> Any:
    """`softmax(logits, mask)` for each entry of the action. Entries are padded to the one with most choices."""
    logits = logits.reshape(*logits.shape[:-1], len(counts), max(counts))
    if mask is None:  # an environment's mask forbids the padding already
        mask = np.arange(max(counts)) < np.array(counts)[:, None]
    return MultiCategorical(softmax(logits, mask))


def with_previous(observation: Observation, previous: jax.Array, age: jax.Array) -> Observation:
    """Append the previous action and reward [B, A + 1]. On an episode's first step they are 0."""
    previous = jnp.where(age[:, None] == 0, 0.0, previous)
    return observation._replace(values=jnp.hstack([observation.values, previous]))


def encode_previous(env: JaxEnv, action: jax.Array, reward: jax.Array) -> jax.Array:  # -> [B, A + 1]
    return jnp.hstack([env.encode_action(action), reward[:, None]])


class PreviousActionAndReward(Wrapper):
    """For --previous-action-reward: they are the observation's last A + 1 numbers."""

    def add(self, observation: Observation) -> Observation:
        return observation._replace(values=jnp.pad(observation.values, ((0, 0), (0, self.action_size + 1))))

    def remove(self, observation: Observation) -> Observation:
        return observation._replace(values=observation.values[..., : -self.action_size - 1])

    def reset_batch(self, episodes: Episodes, keys: jax.Array, batch: int | None) -> Episodes:
        previous = episodes.observation.values[:, -self.action_size - 1 :]
        episodes = self.inner.reset_batch(self.inner_episodes(episodes), keys, batch)
        return episodes._replace(observation=with_previous(episodes.observation, previous, episodes.age))

    def step_batch(self, episodes: Episodes, action: jax.Array) -> Step:
        step = self.inner.step_batch(self.inner_episodes(episodes), action)
        previous = encode_previous(self, action, step.reward)
        return step._replace(observation=with_previous(step.observation, previous, episodes.age + 1))
