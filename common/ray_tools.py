"""Starting Ray so that it talks to nothing but this machine, or joining the cluster that the user names."""

import os
import secrets
import signal
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, Self
from unittest import mock

import psutil

from common import machine
from common.errors import UserError, import_optional, require
from common.messages import say
from common.run import tick, ticking

_QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # despite its name, also on Linux; read once, at import
_MIN_STORE_BYTES = 100 * 2**20
_JANITOR = """
import contextlib, psutil, sys
family = [each for each in psutil.process_iter() if str(each.pid) in sys.argv[1:]]
sys.stdin.read()
for each in family:
    with contextlib.suppress(psutil.Error):
        each.kill()  # psutil first checks that the id has not passed to another process
"""


def planned_workers(address: str | None, requested: int | None, tasks: int) -> int:
    """How many workers to ask for: by default one per core, or one per task on a cluster. Never more than tasks."""
    if requested is None:
        requested = tasks if address else machine.cores()
    return min(requested, tasks)


class Cluster:
    """Where a script's tasks run. `connect` starts or joins Ray, and leaving the `with` block shuts it down.

    Enter it ahead of the run and connect inside both. Then a wrong run folder is refused before Ray starts, and a run
    that stops is saved before Ray ends. With no workers, `ray` is a stand-in that needs no Ray.
    """

    ray: Any

    def __init__(self, address: str | None, requested: int | None, tasks: int, store_bytes: int, script: Path) -> None:
        self._address = address
        self._requested = requested
        self._tasks = tasks
        self._store_bytes = store_bytes
        self._script = script
        self._cleanup = ExitStack()
        is_available = requested == 0 or find_spec("ray")  # without importing Ray, which must wait for its settings
        require(is_available, "workers need the optional package ray: pip install ray, or give --num-workers 0")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def connect(self) -> int:
        """Returns how many workers to start."""
        if self._requested == 0:
            self.ray = _InProcess()
            return 1
        home = Path(__file__).parents[1]
        code = [self._script, home / "common", home / "envs", home / "extras"]
        cpus = planned_workers(self._address, self._requested, self._tasks)
        self.ray = self._cleanup.enter_context(ray_session(self._address, cpus, self._store_bytes, code))
        return self._workers_that_fit()

    def gather(self, futures: list[Any]) -> list[Any]:
        """`ray.get`, during which the run can be stopped."""
        while self.ray.wait(futures, num_returns=len(futures), timeout=0.5)[1]:
            tick(0.0)
        return self.ray.get(futures)

    def _workers_that_fit(self) -> int:
        """A worker that found no CPU would wait for ever."""
        cpus = int(self.ray.cluster_resources().get("CPU", 0))
        count = min(cpus if self._requested is None else self._requested, self._tasks)
        require(0 < count <= cpus, f"the cluster has {cpus} CPUs: add nodes, or lower --num-workers")
        rollout = {"a rollout": (self._tasks, 1, "raise --num-envs, or lower --envs-per-task")}
        for note in machine.idle_worker_notes(self._requested or cpus, "workers", rollout):
            say(f"note: {note}")
        return count


def prepare_worker() -> None:
    """In an actor's process, manage memory as the command line does. Any other process is left as it is."""
    ray = sys.modules.get("ray")
    if ray and ray.is_initialized() and ray.get_runtime_context().get_actor_id():
        machine.reuse_freed_memory()


class _InProcess:
    """The calls of Ray that a script makes. An actor is a plain object, and a future is a call that `get` will make."""

    def remote(self, **options: Any) -> Callable[[type], Any]:
        return lambda actor_type: SimpleNamespace(remote=lambda *inputs: _LocalActor(actor_type(*inputs)))

    def put(self, value: Any) -> Any:
        return value

    def wait(self, futures: list[Any], **options: Any) -> tuple[list[Any], list[Any]]:
        return futures, []

    def get(self, futures: list[Callable[[], Any]]) -> list[Any]:
        return [call() for call in ticking(futures, end=0.0)]


class _LocalActor:
    def __init__(self, actor: Any) -> None:
        self._actor = actor

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._actor, name)
        return SimpleNamespace(remote=lambda *inputs: partial(method, *inputs))


@contextmanager
def ray_session(address: str | None, cpus: int, store_bytes: int, code: Sequence[Path]) -> Iterator[ModuleType]:
    """Yield the `ray` module, connected. `code` is what a cluster's workers need to import."""
    with ExitStack() as cleanup:
        cleanup.enter_context(mock.patch.dict(os.environ, _QUIET if address else _QUIET | _LOOPBACK))
        ray = import_optional("ray", "--num-workers above 0")
        require(not ray.is_initialized(), "Ray is already connected in this process: call ray.shutdown() first")
        cleanup.callback(ray.shutdown)
        if address:
            _join(ray, address, code)
        else:
            others = set(psutil.Process().children(recursive=True))
            with _hangups_blocked():
                _start(ray, cpus, store_bytes)
                cleanup.enter_context(_janitor(set(psutil.Process().children(recursive=True)) - others))
            cleanup.callback(ray.shutdown)  # ahead of the janitor
        yield ray


@contextmanager
def _hangups_blocked() -> Iterator[None]:
    """Processes started here keep the block. A lost terminal signals them all, and Ray must outlast the run."""
    with ExitStack() as cleanup:
        if hasattr(signal, "SIGHUP"):
            before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
            cleanup.callback(signal.pthread_sigmask, signal.SIG_SETMASK, before)
        yield


def _start(ray: ModuleType, cpus: int, store_bytes: int) -> None:
    require(
        not ray._private.ray_constants.ENABLE_RAY_CLUSTER,
        "Ray was imported earlier and would listen beyond this machine: set RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 first",
    )
    os.environ["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))  # workers import what this process can
    os.environ.setdefault("RAY_worker_niceness", "0")  # at Ray's 15, any other busy program starves the workers
    if not _has_place_for_token():
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))  # for this session alone
    # The API server probes cloud metadata addresses, and no setting stops it. Ray tolerates its absence.
    # Looking for TPUs can ask a metadata server too, so their number is given.
    with mock.patch.object(ray._private.services, "start_api_server", return_value=(None, None)):
        ray.init(
            address="local", include_dashboard=False, num_cpus=cpus, num_gpus=0, resources={"TPU": 0},
            object_store_memory=max(store_bytes, _MIN_STORE_BYTES), logging_level="error",
        )  # fmt: skip


def _has_place_for_token() -> bool:
    """Ray keeps the token that guards its ports in ~/.ray, and many containers have a read-only home."""
    folder = Path.home() / ".ray"
    return "RAY_AUTH_TOKEN_PATH" in os.environ or os.path.exists(folder / "auth_token") or machine.is_writable(folder)


def _janitor(family: Iterable[psutil.Process]) -> subprocess.Popen[bytes]:
    """Ends these processes once its pipe closes. After kill -9, Ray's agents would otherwise linger for a minute."""
    command = [sys.executable, "-c", _JANITOR, *(str(each.pid) for each in family)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)


def _join(ray: ModuleType, address: str, code: Sequence[Path]) -> None:
    require(address != "local", "drop --ray-address local: without the flag, a local Ray is started")
    runtime_env = {"py_modules": [str(path) for path in code], "excludes": ["__pycache__"]}
    try:
        ray.init(address=address, runtime_env=runtime_env, logging_level="error")
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise UserError(f"cannot join the Ray cluster at {address}: {str(error).splitlines()[0]}") from None
