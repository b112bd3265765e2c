"""From a `JaxEnv` to the `Spaces` in its checkpoints, and from those to a stand-in that a network can be built for."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces as gym_spaces

from common.checkpoint import Tensors
from envs.gym.spaces import Spaces, any_array
from envs.gym.trained_policy import Inputs
from envs.jax_env import JaxEnv
from envs.jax_gymnasium import GymnasiumEnv, GymnasiumState, action_kind
from envs.packed import Observation


def spaces_of(env: JaxEnv) -> Spaces:
    if isinstance(env.unwrapped, GymnasiumEnv):
        facts = env.unwrapped.facts
        return Spaces(facts.observations.space, facts.actions.space, masked=facts.masked)
    arrays = env.observation_arrays or jax.tree.leaves(jax.eval_shape(env.reset, jax.random.PRNGKey(0))[0])
    return Spaces(
        gym_spaces.Tuple([any_array(x.shape, np.uint8 if x.dtype == np.uint8 else np.float32) for x in arrays]),
        _action_space(env),
        masked=env.has_action_mask,
        pictures=env.has_pictures,
        rescale=False,
        is_jax=True,
        num_bits=env.num_bits,
        num_tiles=env.num_tiles,
    )


def with_room_for_actions(saved: Tensors, state: Any) -> Tensors:
    """A Gymnasium run may resume under another --time-limit, and so with other room for its episodes' actions."""
    name = "episodes/state/actions"
    if not isinstance(state, GymnasiumState) or name not in saved:
        return saved
    actions = saved[name][:, : state.actions.shape[1]]
    return {**saved, name: np.pad(actions, ((0, 0), (0, state.actions.shape[1] - actions.shape[1]), (0, 0)))}


def _action_space(env: JaxEnv) -> gym_spaces.Space:
    if env.action_bounds is not None:
        low, high = np.broadcast_arrays(*(np.asarray(bound, np.float32) for bound in env.action_bounds))
        return gym_spaces.Box(low, high)
    if env.action_counts is not None:
        return gym_spaces.MultiDiscrete(list(env.action_counts))
    return gym_spaces.Discrete(env.action_size)


def stand_in_env(spaces: Spaces) -> JaxEnv:
    """It has the shapes of the real one, and cannot be played."""
    observations = spaces.observations
    shapes = zip(observations.picture_shapes, observations.picture_dtypes, strict=True)
    pictures = tuple(np.zeros(shape, dtype) for shape, dtype in shapes)
    blank = _packed(spaces, np.zeros(observations.num_values, np.float32), pictures, action_mask=None)

    def step(*_: Any) -> Any:
        raise TypeError("a stand-in environment cannot be played")

    return JaxEnv(
        reset=lambda key: (blank, jnp.zeros(())),
        step=step,
        num_bits=spaces.num_bits,
        num_tiles=spaces.num_tiles,
        has_pictures=bool(pictures),
        **action_kind(spaces.actions),
    )


def to_observation(spaces: Spaces, env: JaxEnv, inputs: Inputs) -> Observation:
    """The batch as the network takes it."""
    mask = inputs.action_mask
    mask = None if mask is None else mask.reshape(len(mask), *env.logits_shape)
    return _packed(spaces, inputs.values, inputs.pictures, mask)


def _packed(spaces: Spaces, values: np.ndarray, pictures: tuple[np.ndarray, ...], action_mask: Any) -> Observation:
    binary, rest = np.split(values, [spaces.num_bits], axis=-1)
    return Observation(np.packbits(binary != 0, axis=-1), rest, pictures, action_mask)
