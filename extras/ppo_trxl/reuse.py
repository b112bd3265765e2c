"""Lets a later `train` in this process run the programs that an earlier one compiled.

JAX and `data_parallel` look a program up by its static argument, the agent. So the later agent must equal the earlier,
and may do so only if it would compile to the same: with the same code, environment and flags. The flags of a trial may
differ, unless compiled code has read them.
"""

import dataclasses
import dis
import hashlib
import inspect
import re
import threading
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType
from typing import Any, TypeVar

import jax
import numpy as np
from jax.extend.core import Literal, get_opaque_trace_state

from common.jax_tools import with_key_data
from envs.craftax_games import GAMES
from envs.jax_env import JaxEnv, reset_ended, step_envs, unstarted
from extras.ppo_trxl.spaces import spaces_of

_Agent = TypeVar("_Agent", bound=Any)

_TRIAL_FLAGS = (  # the script reads these between its compiled calls
    *("seed", "learning_rate", "anneal_lr", "final_learning_rate", "ent_coef", "final_ent_coef", "target_kl"),
    *("total_timesteps", "run_dir", "resume", "load_model", "load_partly", "max_minutes"),
    *("checkpoint_every", "keep_every", "track"),
)


class _Compiled:
    """What the trials that share their programs have in common."""

    def __init__(self, args_type: type, env: JaxEnv) -> None:
        self.env = env
        self.baked_in: dict[str, Any] = {}  # the flags of a trial that were read while JAX traced
        self._untraced = get_opaque_trace_state()
        methods = {"__eq__": lambda one, other: type(one) is type(other), "__hash__": lambda args: id(type(args))}
        plain_class = {"__class__": args_type}  # so that `dataclasses.replace` gives ordinary flags
        watched = {name: self._watch(name) for name in _TRIAL_FLAGS}
        self._args_type = type(args_type.__name__, (args_type,), methods | plain_class | watched)

    def suits(self, args: Any) -> bool:
        return all(getattr(args, name) == value for name, value in self.baked_in.items())

    def equal_to_the_others(self, args: Any) -> Any:
        """A copy of `args`, with the same values."""
        copy: Any = object.__new__(self._args_type)
        vars(copy).update(vars(args))
        return copy

    def _watch(self, name: str) -> property:
        def read(args: Any) -> Any:
            if name not in vars(args):  # a copy of the script may have dropped the flag
                raise AttributeError(name)
            if get_opaque_trace_state() != self._untraced:
                self.baked_in[name] = vars(args)[name]
            return vars(args)[name]

        return property(read)


def reuse_compiled(agent: _Agent) -> _Agent:
    """The agent, made equal to that of an earlier trial whose programs suit it."""
    args = agent.args
    if jax.config.values["jax_disable_jit"]:
        return agent
    slot = _slot_for(
        repr({name: value for name, value in _flags(args) if name not in _TRIAL_FLAGS}),
        _definitions(type(agent)),
        _env_digest(agent.env) if args.env_id not in GAMES else "",  # Craftax's is fixed, and slow to trace
        repr(jax.config.values),
        threading.get_ident(),  # a Gymnasium environment serves one run at a time
    )
    if not slot or not slot[0].suits(args):
        slot[:] = [_Compiled(type(args), agent.env)]
    return agent.clone(args=slot[0].equal_to_the_others(args), env=slot[0].env)


@lru_cache(maxsize=8)
def _slot_for(*key: Any) -> list[_Compiled]:
    return []


def _flags(args: Any) -> list[tuple[str, Any]]:
    return [(field.name, getattr(args, field.name)) for field in dataclasses.fields(args)]


def _definitions(agent_type: Any) -> tuple[Any, ...]:
    """All the globals of the script that `train` can reach. A notebook may replace any of them between two trials."""
    namespace = inspect.unwrap(agent_type.setup).__globals__
    found: dict[str, Any] = {}
    waiting = ["train", agent_type.__name__]
    while waiting:
        name = waiting.pop()
        if name in found or name not in namespace:
            continue
        value = namespace[name]
        members = vars(value).values() if inspect.isclass(value) else [value]
        functions = [each for each in map(inspect.unwrap, members) if inspect.isfunction(each)]
        found[name] = repr(value), *functions
        for function in functions:
            if function.__globals__ is namespace:
                waiting += _global_names(function.__code__)
    return tuple(found.values())


def _global_names(code: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            yield instruction.argval
        elif isinstance(instruction.argval, CodeType):  # a nested function
            yield from _global_names(instruction.argval)


def _env_digest(env: JaxEnv) -> str:
    """Of what a step compiles to. The same factory may give another environment, as after a change of its globals."""

    def one_step(key: jax.Array) -> Any:
        episodes = reset_ended(env, unstarted(env, key, count=1))
        return step_envs(env, episodes, env.random_action(key)[None])

    traced, shapes = jax.make_jaxpr(one_step, return_shape=True)(jax.random.PRNGKey(0))
    spaces = spaces_of(env)
    text = repr((traced, shapes, spaces.to_json(), env.max_return))
    if not spaces.is_jax:  # each run makes Gymnasium's environments anew, so any of these callbacks will do
        text = re.sub(r" at 0x\w+", "", text)
    digest = hashlib.sha256(text.encode())
    for constant in with_key_data(list(_constants(traced))):
        digest.update(np.asarray(constant).tobytes())
    return digest.hexdigest()


def _constants(traced: Any) -> Iterator[Any]:
    """The arrays that the text of a jaxpr leaves out."""
    yield from getattr(traced, "consts", ())
    for equation in traced.eqns:
        yield from (operand.val for operand in equation.invars if isinstance(operand, Literal))
        for inner in jax.tree.leaves(equation.params):
            if hasattr(inner, "eqns"):
                yield from _constants(inner)
