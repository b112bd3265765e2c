"""From --env-id and --env-kwargs to an environment: a Gymnasium id, module:Id-v0, or module:factory."""

import importlib
import inspect
import json
import re
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from difflib import get_close_matches
from functools import partial
from typing import Any

import gymnasium

from common import trust
from common.errors import UserError, require, users_code
from envs.gym.working_folder import TOP_LEVEL_NAMES, working_folder_first

_PIP_NAMES = {"Box2D": "Box2D", "pygame": "pygame-ce", "mujoco": '"gymnasium[mujoco]"'}


@dataclass(frozen=True)
class EnvName:
    """All that any process needs to make the environment."""

    env_id: str
    env_kwargs: str | None = None  # a JSON object

    @property
    def kwargs(self) -> dict[str, Any]:
        return json.loads(self.env_kwargs or "{}")

    @property
    def is_registered(self) -> bool:
        return self.env_id in gymnasium.registry

    @property
    def is_local(self) -> bool:
        """The running program defined or registered it, so that another process would not find it."""
        if ":" in self.env_id:
            return self.env_id.startswith("__main__:")
        entry_point = self._find_spec(self.env_id, others=()).entry_point
        return not (isinstance(entry_point, str) and entry_point.startswith("gymnasium."))

    def make(self, render: bool = False, others: tuple[str, ...] = (), max_episode_steps: int | None = None) -> Any:
        """A Gymnasium environment, or whatever a factory returns.

        `others` are the caller's own ids, for a hint. `max_episode_steps` replaces the limit of a registered id.
        """
        with working_folder_first(), self.naming_faults():
            module_name, _, name = self.env_id.rpartition(":")
            creator = getattr(self._import(module_name), name, None) if module_name else None
            if callable(creator):
                factory = creator
            else:
                spec = self._find_spec(name, others)
                creator = spec.entry_point
                if isinstance(creator, str):
                    creator = gymnasium.envs.registration.load_env_creator(creator)
                # We check every step ourselves.
                factory = partial(gymnasium.make, spec, max_episode_steps=max_episode_steps, disable_env_checker=True)
            self._refuse_old_gym(creator)
            kwargs = self.kwargs
            if render and "render_mode" in _named_parameters(creator):
                kwargs["render_mode"] = "rgb_array"
            env = factory(**kwargs)
        self._refuse_old_gym(type(env))
        if render and is_gymnasium(env) and "rgb_array" in env.metadata.get("render_modes", ()):
            env.unwrapped.render_mode = "rgb_array"  # for a factory that takes no such argument
        return env

    def call(self, factory: Callable[..., Any], **defaults: Any) -> Any:
        """Make one of the caller's own environments with the --env-kwargs."""
        with self.naming_faults():
            return factory(**defaults | self.kwargs)

    @contextmanager
    def naming_faults(self) -> Iterator[None]:
        """A missing package and wrong --env-kwargs become one line. Any other error keeps its traceback."""
        try:
            with naming_missing_packages(f"--env-id {self.env_id} cannot be made"), users_code():
                yield
        except TypeError as error:
            wrong_call = re.search(r"unexpected keyword|required (positional|keyword)|takes no arguments", str(error))
            if not wrong_call and not self.kwargs:
                raise
            raise self._wrong_kwargs(error) from None
        except (ValueError, AssertionError, LookupError) as error:
            if isinstance(error, UserError) or not self.kwargs:
                raise
            raise self._wrong_kwargs(error) from None

    def _wrong_kwargs(self, error: BaseException) -> UserError:
        error = error.__cause__ or error  # Gymnasium raises a TypeError anew
        place = traceback.extract_tb(error.__traceback__)[-1]
        return UserError(
            f"--env-id {self.env_id} cannot be made with --env-kwargs '{self.env_kwargs or {}}' "
            f"({error!r} at {place.filename}:{place.lineno}): give the arguments that it takes"
        )

    def _import(self, module_name: str) -> Any:
        advice = "write module:factory or module:Id-v0, with the module in the working folder or on PYTHONPATH"
        require(all(module_name.split(".")), f"cannot load --env-id {self.env_id}: {advice}")
        try:
            return importlib.import_module(module_name)
        except ModuleNotFoundError as error:
            if not f"{module_name}.".startswith(f"{error.name}."):
                raise
            raise UserError(f"cannot load --env-id {self.env_id} ({error}): install it, or {advice}") from None

    def _find_spec(self, name: str, others: tuple[str, ...]) -> Any:
        try:
            namespace, base, version = gymnasium.envs.registration.parse_env_id(name)
            if version is None:
                version = gymnasium.envs.registration.find_highest_version(namespace, base)
            return gymnasium.spec(gymnasium.envs.registration.get_env_id(namespace, base, version))
        except gymnasium.error.Error:
            hint = "".join(
                f" (did you mean {each}?)" for each in get_close_matches(name, [*others, *gymnasium.registry], 1)
            )
            advice = "use a Gymnasium id, package:Id-v0 for one that a package registers, or module:factory"
            raise UserError(f"unknown --env-id {self.env_id}{hint}: {advice}") from None

    def _refuse_old_gym(self, kind: Any) -> None:
        old = any(base.__module__.startswith("gym.") for base in getattr(kind, "__mro__", ()))
        advice = "subclass gymnasium.Env and use gymnasium.spaces, or wrap it with the package shimmy"
        require(not old, f"--env-id {self.env_id} is written for the old package gym: {advice}")


@contextmanager
def naming_missing_packages(failure: str) -> Iterator[None]:
    try:
        yield
    except (ImportError, gymnasium.error.DependencyNotInstalled) as error:
        cause = error if isinstance(error, ImportError) else error.__cause__
        package = (getattr(cause, "name", None) or "").partition(".")[0]
        missing = isinstance(cause, ModuleNotFoundError) and package not in ("", *TOP_LEVEL_NAMES)
        advice = f"pip install {_PIP_NAMES.get(package, package)}" if missing else "mend that import"
        raise UserError(f"{failure} ({cause or error}): {advice}") from None


def env_changes(saved: Mapping[str, Any], flags: Any) -> dict[str, Any]:
    """The settings of a saved run that the eval `flags` replace. Another --env-id inherits no arguments or limit."""
    trust.remember_env_id(flags.env_id)
    trust.remember_env_kwargs(flags.env_id or saved["env_id"], flags.env_kwargs)
    changes: dict[str, Any] = {}
    kwargs = json.loads(flags.env_kwargs or "{}")
    if flags.env_id in (None, saved["env_id"]):
        kwargs = json.loads(saved.get("env_kwargs") or "{}") | kwargs
    else:
        changes["time_limit"] = None
    if getattr(flags, "chain_length", None) and (flags.env_id or saved["env_id"]) == "MemoryChain":
        kwargs.pop("length", None)
    for name in ("env_id", "time_limit", "chain_length"):
        if getattr(flags, name, None) is not None:
            changes[name] = getattr(flags, name)
    return changes | {"env_kwargs": kwargs}


def is_gymnasium(env: Any) -> bool:
    return isinstance(env, gymnasium.Env)


def _named_parameters(creator: Any) -> Mapping[str, Any]:
    try:
        return inspect.signature(creator).parameters
    except ValueError:  # a built-in
        return {}
