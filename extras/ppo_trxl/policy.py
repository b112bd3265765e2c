"""A checkpoint's agent for a program's loop, as `plainrl.load_policy` returns it."""

from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from common.checkpoint import Checkpoint
from envs.gym.spaces import Spaces
from envs.gym.trained_policy import Act, Inputs, TrainedPolicy
from extras.ppo_trxl.actions import PreviousActionAndReward, encode_previous, with_previous
from extras.ppo_trxl.evaluation import empty_cache, load_params
from extras.ppo_trxl.flags import make_env
from extras.ppo_trxl.spaces import spaces_of, stand_in_env, to_observation


@jax.default_device("cpu")  # on a GPU, JAX would reserve most of the memory, which the caller may need
def load_policy(script: Any, checkpoint: Checkpoint, path: Path, deterministic: bool) -> TrainedPolicy:
    args = script.Args.from_settings(checkpoint.settings)
    spaces = Spaces.saved_in(checkpoint) or spaces_of(make_env(args))
    env = stand_in_env(spaces)
    agent = script.Agent(args, PreviousActionAndReward.around(env) if args.previous_action_reward else env)
    params = load_params(checkpoint, partial(script.init_params, agent))

    @jax.jit
    def step(params: Any, cache: Any, observation: Any, age: Any, action: Any, reward: Any, keys: Any) -> Any:
        if args.previous_action_reward:
            observation = with_previous(observation, encode_previous(env, action, reward), age)
        output = agent.bind({"params": params}).step(observation, cache, age)
        action = output.policy.mode() if deterministic else jax.vmap(script.sample)(output.policy, keys)
        is_finite = jnp.isfinite(output.value).all()
        action = jnp.where(is_finite, action, jnp.nan)  # argmax would hide a NaN; `TrainedPolicy` reports this one
        return action, output.cache

    @jax.default_device("cpu")
    def begin(num_envs: int) -> Act:
        cache = empty_cache(agent, params, num_envs)

        @jax.default_device("cpu")
        def act(inputs: Inputs) -> np.ndarray:
            nonlocal cache
            observation = to_observation(spaces, env, inputs)
            keys = np.array([rng.integers(2**32, size=2, dtype=np.uint32) for rng in inputs.rngs])
            action, cache = step(params, cache, observation, inputs.time, inputs.previous_action, inputs.reward, keys)
            return np.asarray(action)

        return act

    return TrainedPolicy(spaces, begin, needs_reward=args.previous_action_reward)
