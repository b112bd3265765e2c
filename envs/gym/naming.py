"""From --env-id and --env-kwargs to an environment: a Gymnasium id, module:Id-v0, or module:factory."""

import ctypes
import inspect
import json
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from difflib import get_close_matches
from functools import partial, reduce
from importlib.metadata import entry_points
from typing import Any

import gymnasium

from common import trust
from common.errors import UserError, require, users_code
from envs.gym.working_folder import TOP_LEVEL_NAMES, working_folder_first

GYMNAX = "gymnax:"  # before an id in that package's registry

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
    def is_local(self) -> bool:
        """The running program defined or registered it, so that another process would not find it."""
        if ":" in self.env_id:
            return self.env_id.startswith("__main__:")
        entry_point = self._find_spec(self.env_id, others=()).entry_point
        return not (isinstance(entry_point, str) and entry_point.startswith("gymnasium."))

    def make(self, render: bool = False, others: tuple[str, ...] = ()) -> Any:
        """A Gymnasium environment, or whatever a factory returns. `others` are the caller's own ids, for a hint."""
        require(not self.env_id.startswith(GYMNAX), f"only PPO plays gymnax's environments: drop {GYMNAX}")
        kwargs = self.kwargs
        if render or "render_mode" in kwargs:
            _choose_opengl()
        with working_folder_first() as import_module, self.naming_faults():
            module_name, _, name = self.env_id.rpartition(":")
            module = self._import(import_module, module_name) if module_name else None
            creator = factory = reduce(lambda owner, part: getattr(owner, part, None), name.split("."), module)
            if not callable(creator):
                spec = self._find_spec(name, others, plugin=module_name)
                creator = spec.entry_point
                if isinstance(creator, str):
                    import_module(creator.partition(":")[0])
                    creator = gymnasium.envs.registration.load_env_creator(creator)
                factory = partial(gymnasium.make, spec, disable_env_checker=True)  # we check every step ourselves
            self._refuse_old_gym(creator)
            if render and "render_mode" in _named_parameters(creator):
                kwargs["render_mode"] = "rgb_array"
            env = factory(**kwargs)  # type: ignore[misc]
        self._refuse_old_gym(type(env))
        if render and isinstance(env, gymnasium.Env) and "rgb_array" in env.metadata.get("render_modes", ()):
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
            with naming_missing_packages(f"--env-id {self.env_id} cannot be made"), environments_code():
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

    def _import(self, import_module: Callable[[str], Any], module_name: str) -> Any:
        advice = "write module:factory or module:Id-v0, with the module in the working folder or on PYTHONPATH"
        require(all(module_name.split(".")), f"cannot load --env-id {self.env_id}: {advice}")
        try:
            return import_module(module_name)
        except ModuleNotFoundError as error:
            if not f"{module_name}.".startswith(f"{error.name}."):
                raise
            raise UserError(f"cannot load --env-id {self.env_id} ({error}): install it, or {advice}") from None

    def _find_spec(self, name: str, others: tuple[str, ...], plugin: str = "") -> Any:
        """A package such as MinAtar leaves its registering to a `plugin` hook, which Gymnasium 1 no longer calls."""
        try:
            namespace, base, version = gymnasium.envs.registration.parse_env_id(name)
            if version is None:
                version = gymnasium.envs.registration.find_highest_version(namespace, base)
            return gymnasium.spec(gymnasium.envs.registration.get_env_id(namespace, base, version))
        except gymnasium.error.Error:
            if plugin:
                for hook in entry_points(group="gymnasium.envs"):
                    if hook.module.split(".")[0] == plugin.split(".")[0] and callable(register := hook.load()):
                        register()
                return self._find_spec(name, others)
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
def environments_code() -> Iterator[None]:
    """Its errors keep their traceback, and it cannot end an unfinished run as a success."""
    try:
        with users_code():
            yield
    except SystemExit as stop:
        raise OSError(f"the environment called sys.exit({'' if stop.code is None else repr(stop.code)})") from None


def _choose_opengl() -> None:
    """MuJoCo would try to open a window, even to draw into an array."""
    if sys.platform == "linux" and not any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL"))):
        for backend, library in (("egl", "libEGL.so.1"), ("osmesa", "libOSMesa.so")):
            with suppress(OSError):
                ctypes.CDLL(library)
                os.environ.setdefault("MUJOCO_GL", backend)


@contextmanager
def naming_render_faults() -> Iterator[None]:
    with naming_missing_packages("the environment cannot be rendered"):
        try:
            yield
        except Exception as error:
            if not any("mujoco_rendering" in place.filename for place in traceback.extract_tb(error.__traceback__)):
                raise
            advice = "apt install libegl1 libegl-mesa0, or install OSMesa and set MUJOCO_GL=osmesa"
            raise UserError(f"MuJoCo finds no OpenGL to render with ({error}): {advice}") from None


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
    if saved.get("old_rules") and (changes or getattr(flags, "time_limit", None)):
        changes["old_rules"] = False
    if getattr(flags, "chain_length", None) and (flags.env_id or saved["env_id"]) == "MemoryChain":
        kwargs.pop("length", None)
    for name in ("env_id", "time_limit", "max_steps", "chain_length"):
        if getattr(flags, name, None) is not None:
            changes[name] = getattr(flags, name)
    return changes | {"env_kwargs": kwargs}


def _named_parameters(creator: Any) -> Mapping[str, Any]:
    try:
        return inspect.signature(creator).parameters
    except ValueError:  # a built-in
        return {}
