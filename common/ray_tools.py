"""Starting Ray so that it talks to nothing but this machine, or joining the cluster that the user names."""

import os
import secrets
import signal
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import psutil

from common import machine
from common.errors import UserError, import_optional, require
from common.machine import idle_worker_notes
from common.messages import say

__all__ = ["check_installed", "connect_to_ray", "planned_workers", "ray_session", "wait_until_done", "workers_that_fit"]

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


def connect_to_ray(
    address: str | None, workers: int, store_bytes: int, script: Path
) -> AbstractContextManager[ModuleType | None]:
    """A `ray_session` for this script, to be entered later; a missing Ray is refused now. No workers give None."""
    if workers == 0:
        return nullcontext()
    check_installed()
    home = Path(__file__).parents[1]
    return ray_session(address, workers, store_bytes, [script, home / "common", home / "envs"])


def workers_that_fit(ray: ModuleType, requested: int | None, tasks: int) -> int:
    """How many workers to start, now that the cluster is known. One that found no CPU would wait for ever."""
    cpus = int(ray.cluster_resources().get("CPU", 0))
    count = min(cpus if requested is None else requested, tasks)
    require(0 < count <= cpus, f"the cluster has {cpus} CPUs: add nodes, or lower --num-workers")
    rollout = {"a rollout": (tasks, 1, "raise --num-envs, or lower --envs-per-task")}
    for note in idle_worker_notes(requested or cpus, "workers", rollout):
        say(f"note: {note}")
    return count


def wait_until_done(ray: ModuleType, futures: list[Any], meanwhile: Callable[[], None]) -> None:
    """Call `meanwhile` twice a second, so that a run can stop in the middle of a long task."""
    while ray.wait(futures, num_returns=len(futures), timeout=0.5)[1]:
        meanwhile()


def check_installed() -> None:
    """Without importing Ray, which must wait for its settings."""
    require(find_spec("ray"), "workers need the optional package ray: pip install ray, or give --num-workers 0")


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
    runtime_env = {
        "py_modules": [str(path) for path in (*code, *_compat_package())],
        "excludes": ["/pretrained", "__pycache__"],  # within each folder; an installed plainrl/ holds the policies
    }
    try:
        ray.init(address=address, runtime_env=runtime_env, logging_level="error")
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise UserError(f"cannot join the Ray cluster at {address}: {str(error).splitlines()[0]}") from None


def _compat_package() -> list[Path]:
    """The folder of `plainrl`, if there is one. Copies of released scripts reach their old names through it."""
    package = find_spec("plainrl")
    return [Path(package.origin).parent] if package and package.origin else []
