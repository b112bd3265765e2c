"""From an --env-id to a JaxEnv: Craftax, MemoryChain, a gymnax or Gymnasium id, or a user's own."""

import dataclasses
from functools import partial
from importlib.util import find_spec
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

from common.errors import import_optional, require, users_code
from common.flags import Needs
from common.jax_tools import backend
from envs.craftax_games import GAMES, craftax_game
from envs.gym.adapter import Setup
from envs.gym.formats import as_picture, picture_shape
from envs.gym.naming import GYMNAX, EnvName
from envs.gym.probe import EnvFacts
from envs.jax_env import JaxEnv, Step
from envs.jax_gymnasium import gymnasium_env
from envs.memory_chain import memory_chain
from envs.packed import Observation, pack

_BUILT_IN = (*GAMES, "MemoryChain")
_CRAFTAX = "Craftax-Symbolic-v1"  # the game that has a numba port and action masks


def make_env(
    env_id: str,
    chain_length: int = 5,
    *,
    env_kwargs: str | None = None,
    old_rules: bool = False,
    flatten_pictures: bool = False,
    time_limit: int | None = None,
    num_workers: int | None = None,
    prefer_numba: bool = False,
    mask_actions: bool = False,
) -> JaxEnv:
    """The keywords mean what the flags of ppo_trxl_jax.py do. Only a JAX environment can `flatten_pictures`."""
    require(env_id == _CRAFTAX or not mask_actions, f"--mask-actions is for {_CRAFTAX}: drop it for {env_id}")
    name = EnvName(env_id, env_kwargs)
    made = _make(name, chain_length)
    if isinstance(made, gymnasium.Env):
        facts = EnvFacts(Setup(name, old_rules=old_rules), env=made)
        if old_rules and time_limit:
            time_limit = min(time_limit, facts.declared_limit or time_limit)
        env: JaxEnv = gymnasium_env(facts, num_workers)
    else:
        require(not num_workers, f"{env_id} is a JAX environment, which needs no workers: drop --num-workers")
        env = made if isinstance(made, JaxEnv) else _from_gymnax_style(env_id, made, None if old_rules else time_limit)
        one_kind = sum(kind is not None for kind in (env.num_actions, env.action_bounds, env.action_counts)) == 1
        require(one_kind and env.action_size > 0, f"--env-id {env_id} must give either num_actions or action_bounds")
        env = env if flatten_pictures else _with_pictures(env)
    if prefer_numba and env_id == _CRAFTAX and not name.kwargs and backend() == "cpu":
        from envs.craftax_port.env import ported

        env = ported(env)
    if mask_actions:
        from envs.craftax_masks import MaskedCraftax

        env = MaskedCraftax.around(env)
    return dataclasses.replace(env, time_limit=time_limit) if time_limit else env


def flag_needs_of(env: JaxEnv, env_id: str, env_kwargs: str | None) -> list[Needs]:
    """The flags of ppo_trxl_jax.py that only some environments read."""
    kwargs = EnvName(env_id, env_kwargs).kwargs
    is_chain = env_id == "MemoryChain" and "length" not in kwargs
    resets_in_jax = type(env.unwrapped).reset_batch is JaxEnv.reset_batch
    return [
        Needs("--env-id MemoryChain, with no length in --env-kwargs", is_chain, "chain_length"),
        Needs(f"--env-id {_CRAFTAX}, with no --env-kwargs", env_id == _CRAFTAX and not kwargs, "prefer_numba"),
        Needs("an environment with a map of tiles", env.num_tiles, "tile_width"),
        Needs("continuous actions", env.action_bounds is not None, "initial_std"),
        Needs("an environment that is written in JAX", resets_in_jax, "reset_batch"),
    ]


def _make(name: EnvName, chain_length: int) -> Any:
    """An environment of any style. A bare id is gymnax's only if Gymnasium lacks it."""
    if name.env_id in GAMES:
        return name.call(partial(craftax_game, name.env_id))
    if name.env_id == "MemoryChain":
        return name.call(memory_chain, length=chain_length)
    others = _BUILT_IN
    is_unknown = ":" not in name.env_id and name.env_id not in gymnasium.registry
    if name.env_id.startswith(GYMNAX) or (is_unknown and find_spec("gymnax")):
        gymnax = import_optional("gymnax", f"--env-id {name.env_id}")
        bare_id = name.env_id.removeprefix(GYMNAX)
        if bare_id in gymnax.registered_envs:
            return name.call(partial(gymnax.make, bare_id))
        others += tuple(gymnax.registered_envs)
        require(is_unknown, f"unknown --env-id {name.env_id}: gymnax has {', '.join(gymnax.registered_envs)}")
    return name.make(others=others)


def _with_pictures(env: JaxEnv) -> JaxEnv:
    """Keep the pictures of an observation apart from its other entries."""
    if env.num_bits:
        return env
    with users_code():
        leaves = jax.tree.leaves(jax.eval_shape(env.reset, jax.random.PRNGKey(0))[0])
    env = dataclasses.replace(env, observation_arrays=leaves)
    if not any(picture_shape(leaf) for leaf in leaves):
        return env

    def split(observation: Any) -> Observation:
        arrays = [jnp.asarray(leaf) for leaf in jax.tree.leaves(observation)]
        pictures = [as_picture(array) for array in arrays if picture_shape(array)]
        others = [array for array in arrays if not picture_shape(array)]
        flat = pack([jnp.zeros(0), *others], num_bits=0)
        pictures = [each if each.dtype == jnp.uint8 else each.astype(jnp.float32) for each in pictures]
        return flat._replace(pictures=tuple(pictures))

    def reset(key: jax.Array) -> tuple[Observation, Any]:
        observation, state = env.reset(key)
        return split(observation), state

    def step(key: jax.Array, state: Any, action: jax.Array) -> Step:
        step = Step(*env.step(key, state, action))
        return step._replace(observation=split(step.observation))

    return dataclasses.replace(env, reset=reset, step=step, has_pictures=True)


def _from_gymnax_style(env_id: str, made: Any, time_limit: int | None) -> JaxEnv:
    """Adapt `env` or `(env, params)`, whose step returns six values (gymnax 1) or five (Craftax, older gymnax)."""
    env, params = made if isinstance(made, tuple) and len(made) == 2 else (made, getattr(made, "default_params", None))
    require(
        all(callable(getattr(env, name, None)) for name in ("reset", "step", "action_space")),
        f"--env-id {env_id} must return a gymnasium.Env, a JaxEnv, or an environment in the style of gymnax",
    )
    if time_limit and getattr(params, "max_steps_in_episode", time_limit) < time_limit:
        params = dataclasses.replace(params, max_steps_in_episode=time_limit)  # type: ignore[type-var]

    def step(key: jax.Array, state: Any, action: jax.Array) -> Step:
        observation, state, reward, terminated, *time_limit, info = env.step(key, state, action, params)
        truncated = time_limit[0] if time_limit else jnp.bool_(False)
        return Step(info.get("final_observation", observation), state, reward, terminated, truncated)

    def reset(key: jax.Array) -> tuple[Any, Any]:
        observation, state = env.reset(key, params)
        return observation, state

    space = env.action_space(params)
    if hasattr(space, "n"):
        return JaxEnv(reset, step, num_actions=int(space.n))
    require(hasattr(space, "low"), f"--env-id {env_id} has {type(space).__name__} actions: use Discrete or Box")
    low, high = (np.broadcast_to(np.asarray(bound, np.float32), space.shape) for bound in (space.low, space.high))
    return JaxEnv(reset, step, action_bounds=(low, high))
