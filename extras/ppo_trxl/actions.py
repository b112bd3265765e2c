"""Actions with several choices, or with choices and numbers, and the previous action and reward as inputs.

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


class Mixed(NamedTuple):
    """For a Dict or Tuple with both kinds of part. An action is its choices, as floats, and then its numbers."""

    choices: MultiCategorical
    numbers: Any

    def sample(self, key: jax.Array) -> jax.Array:
        choice_key, number_key = jax.random.split(key)
        return jnp.concatenate([self.choices.sample(choice_key), self.numbers.sample(number_key)], axis=-1)

    def mode(self) -> jax.Array:
        return jnp.concatenate([self.choices.mode(), self.numbers.mode()], axis=-1)

    def log_prob(self, action: jax.Array) -> jax.Array:
        count = self.numbers.mean.shape[-1]
        return self.choices.log_prob(action[..., :-count].astype(int)) + self.numbers.log_prob(action[..., -count:])

    def entropy(self) -> jax.Array:
        return self.choices.entropy() + self.numbers.entropy()


def joint_policy(agent: Any, softmax: Callable[..., Any], gaussian: Any, output: jax.Array, mask: Any) -> Any:
    """From the actor's `output` [..., A]: the logits of the choices, and then the means of any numbers."""
    counts, count = agent.env.action_counts, agent.env.num_mixed_numbers
    if not count:
        return multi_categorical(softmax, counts, output, mask)
    logits, mean = jnp.split(output, [output.shape[-1] - count], axis=-1)
    numbers = gaussian(mean, jnp.broadcast_to(agent.log_std[-count:], mean.shape))
    return Mixed(multi_categorical(softmax, counts, logits, mask), numbers)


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
