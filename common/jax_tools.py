"""The launcher for JAX: devices and processes, data-parallel compilation, and trees of arrays in checkpoints."""

import functools
import importlib
import os
import re
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from common import machine
from common.checkpoint import Tensors, named, weights_to_load
from common.errors import require
from common.flags import Count, Device, LaunchFlags, Range, RunArgs, Size, require_multiple
from common.jax_compiler import compile_for
from common.machine import check_device
from common.run import compiling

AXIS = "envs"  # the mesh's one axis
REPLICATED = PartitionSpec()  # every device has all of it
SHARDED = PartitionSpec(AXIS)  # each device has its share of the first axis

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Tree = TypeVar("_Tree")

Sharded = Annotated[_Tree, "Sharded"]  # marks a field of a state for `put_on_mesh`

# By default XLA aborts if a CPU device waits a minute for another. It reads this only from the environment.
_PATIENCE = "--xla_cpu_collective_call_terminate_timeout_seconds=1000000"

_on_compile: ContextVar[Callable[[Any], None]] = ContextVar("on_compile", default=lambda program: None)

# -------------------------------------------------------------------------------------------------------- devices


@dataclass(frozen=True, kw_only=True)
class _ProcessArgs(LaunchFlags):
    coordinator: str | None = None
    """host:port on which process 0 listens, for a job of several processes; best given as an IP address"""
    num_processes: Size = 1
    """number of processes in the job"""
    process_id: int = 0
    """number of this process, from 0"""


@dataclass(frozen=True, kw_only=True)
class DeviceArgs(_ProcessArgs, RunArgs):
    num_devices: Size | None = None
    """number of devices over all processes (on a CPU, one per core); by default as many as divide a minibatch"""
    chunk_steps: Count | None = None
    """steps per device in a micro-batch of gradient accumulation; by default 512 on a CPU and 16384 elsewhere"""

    def __post_init__(self) -> None:
        super().__post_init__()
        Range(0, self.num_processes - 1).check("process_id", self.process_id)
        if self.num_devices:
            require_multiple(self, "num_devices", "num_processes")
        if self.coordinator or self.num_processes > 1:
            require(re.fullmatch(r".+:\d{1,5}", self.coordinator or ""), "give --coordinator as host:port of process 0")

    @property
    def micro_batch_steps(self) -> int:
        return self.chunk_steps or (512 if backend() == "cpu" else 16_384)


def start_jax(device: Device, cpu_devices: int | None = None, args: DeviceArgs | None = None) -> None:
    """Settings that must precede JAX's first computation. A caller who has already computed keeps their own."""
    if _PATIENCE not in os.environ.get("XLA_FLAGS", ""):
        os.environ["XLA_FLAGS"] = f"{_PATIENCE} {os.environ.get('XLA_FLAGS', '')}"
    os.environ.setdefault("PJRT_NPROC", str(machine.default_threads()))  # XLA's threads; it sees no container's quota
    cache = machine.cache_dir("jax")
    if jax.config.values["jax_compilation_cache_dir"] is None and machine.is_writable(cache):
        jax.config.update("jax_compilation_cache_dir", str(cache))
        jax.config.update("jax_compilation_cache_max_size", 2**31)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    with suppress(RuntimeError):
        jax.config.update("jax_num_cpu_devices", cpu_devices or _cpu_devices())
    jax.config.update("jax_cpu_enable_async_dispatch", False)  # we wait for each result, so another thread only costs
    if device == "cpu":
        jax.config.update("jax_platforms", "cpu")
    if args is not None and args.coordinator and not jax.distributed.is_initialized():
        _join_job(args.coordinator, args.num_processes, args.process_id)
    check_device(device, backend(), "JAX")


def _join_job(coordinator: str, num_processes: int, process_id: int) -> None:
    """Gloo would listen on the host name's address. It gets the one by which this process reaches the coordinator."""
    jax.distributed.initialize(
        coordinator,
        num_processes,
        process_id,
        coordinator_bind_address=coordinator,
        cluster_detection_method="deactivate",
    )
    host, _, port = coordinator.rpartition(":")
    with socket.create_connection((host.strip("[]"), int(port))) as connection:
        own_address = connection.getsockname()[0]
    bindings = importlib.import_module("jaxlib._jax")  # JAX has no setting for it
    bound = functools.partial(bindings.make_gloo_tcp_collectives, hostname=own_address)
    with mock.patch.object(bindings, "make_gloo_tcp_collectives", bound):
        jax.devices()


def backend() -> str:
    """The kind of device that computes."""
    chosen = jax.default_device.value
    return getattr(chosen, "platform", chosen) or jax.default_backend()


@contextmanager
def computing_on_cpu() -> Iterator[None]:
    """Like `jax.default_device("cpu")`, but for all threads."""
    before = jax.default_device.value
    jax.config.update("jax_default_device", "cpu")
    try:
        yield
    finally:
        jax.config.update("jax_default_device", before)


def _cpu_devices() -> int:
    """XLA runs an environment's many small operations on one thread, so each core is made a device."""
    return min(machine.default_threads(), 8)


def make_mesh(args: DeviceArgs, minibatch_envs: int) -> Mesh:
    """The devices that share the environments, equally many from each process. Their number divides a minibatch."""
    processes = args.num_processes
    wanted = (args.num_devices or 0) // processes
    cores = _cpu_devices() if processes == 1 else 1  # hosts may differ in theirs
    start_jax(args.device, max(wanted, cores), args)
    present = jax.local_device_count(backend())
    if jax.config.values["jax_disable_jit"]:
        require(processes == 1, "JAX_DISABLE_JIT runs on one device: unset it, or drop --num-processes")
        wanted = 1
    each = wanted or largest_divisor(minibatch_envs // processes, present)
    too_many = f"--num-devices {args.num_devices} is more than the {jax.device_count()} present: lower it"
    require(each <= present, too_many)
    devices = [device for process in range(processes) for device in jax.local_devices(process, backend())[:each]]
    return Mesh(devices, (AXIS,))


def largest_divisor(number: int, limit: int) -> int:
    return next(divisor for divisor in range(max(1, min(number, limit)), 0, -1) if number % divisor == 0)


def put_on_mesh(state: Any, mesh: Mesh) -> Any:
    """Spread a named tuple, of which every process has a copy, over the devices. A field is `Sharded` or replicated."""
    parts = {}
    for name, spec in specs_of(type(state)).items():
        parts[name] = jax.tree.map(functools.partial(_put, NamedSharding(mesh, spec)), getattr(state, name))
    return type(state)(**parts)


def specs_of(state_type: type) -> dict[str, PartitionSpec]:
    """By the text of each annotation, which is all there is under `from __future__ import annotations`."""
    kinds = state_type.__annotations__
    return {name: SHARDED if re.search(r"\bSharded\b", str(kind)) else REPLICATED for name, kind in kinds.items()}


def _put(sharding: Any, array: Any) -> Any:
    if _is_key(array):
        return jax.random.wrap_key_data(_put(sharding, jax.random.key_data(array)), dtype=array.dtype)
    array = np.asarray(array)
    if array.dtype != jax.dtypes.canonicalize_dtype(array.dtype):  # 64 bits, which JAX would round
        return array if array.ndim else array.item()
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)


def _is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


# ---------------------------------------------------------------------------------------------- compiled functions


def data_parallel(
    outputs: Any,
    donate: int | None = None,
    when_compiled: Callable[[Any], None] = lambda static: None,
    run_by: Callable[[Any, Callable[[], Any]], Any] = lambda static, run: run(),
) -> Callable[[_Function], _Function]:
    """Compile a function that each device runs on its share of the data: `jax.jit` of `jax.shard_map`.

    The first argument is static, and must decide the shapes of the others. Those stay as they lie on the mesh; NumPy
    arrays and numbers are replicated, and if there is nothing else, one device does the work. The argument at the
    position `donate` is overwritten. `outputs` says whether the results are REPLICATED or SHARDED. The first call
    compiles, which a run counts as start-up, and then calls `when_compiled(static)`. Each call goes through `run_by`.
    """

    def decorate(function: Any) -> Any:
        @functools.lru_cache(maxsize=8)
        def slot_for(static: Any, mesh: Mesh) -> list[Any]:
            return []

        @functools.wraps(function)
        def call(static: Any, *arguments: Any) -> Any:
            if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
                return run_by(static, lambda: _run_uncompiled(functools.partial(function, static, *arguments)))
            meshes = (leaf.sharding.mesh for leaf in jax.tree.leaves(arguments) if _is_on_mesh(leaf))
            mesh = next(meshes, None) or Mesh(jax.local_devices(backend=backend())[:1], (AXIS,))
            slot = slot_for(static, mesh)
            if not slot:
                with compiling():
                    program = _compile(functools.partial(function, static), arguments, mesh, outputs, donate)
                    _on_compile.get()(program)
                    when_compiled(static)
                slot += program, size_in_bytes(program.out_info)
            program, result_bytes = slot
            _make_room(result_bytes)
            return run_by(static, lambda: run_program(program, arguments))

        return call

    return decorate


def _is_on_mesh(leaf: Any) -> bool:
    return isinstance(getattr(leaf, "sharding", None), NamedSharding)


def _compile(function: Any, arguments: Any, mesh: Mesh, outputs: Any, donate: int | None) -> Any:
    function.__name__ = function.func.__name__  # for XLA's dumps and profiles
    inputs = jax.tree.map(lambda leaf: leaf.sharding.spec if _is_on_mesh(leaf) else REPLICATED, arguments)
    # Without check_vma, a gradient with respect to replicated weights is each device's own, and not their sum.
    on_mesh = jax.shard_map(function, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False)
    in_shardings, out_shardings = jax.tree.map(functools.partial(NamedSharding, mesh), (inputs, outputs))
    donated = () if donate is None else donate - 1  # the static argument is gone
    jitted = jax.jit(on_mesh, in_shardings=in_shardings, out_shardings=out_shardings, donate_argnums=donated)
    return compile_for(mesh.devices.flat[0].platform, jitted, arguments)


def _run_uncompiled(function: Callable[[], _Tree]) -> _Tree:
    """On one device. A `vmap` over nothing gives the collectives their axis, and leaves all arrays as they are."""
    return jax.tree.map(lambda x: x.squeeze(0), jax.vmap(function, axis_name=AXIS, axis_size=1)())


def run_program(program: Any, arguments: Any) -> Any:
    """Calls that queue behind a sum over CPU devices can take the thread that it needs, and then wait for ever."""
    return jax.block_until_ready(program(*arguments))


@contextmanager
def inspecting_programs(inspect: Callable[[Any], None]) -> Iterator[None]:
    """Show `inspect` each program that `data_parallel` compiles, before it first runs."""
    token = _on_compile.set(inspect)
    try:
        yield
    finally:
        _on_compile.reset(token)


def planned_bytes(compiled: Any) -> int:
    """What a program holds on each device: arguments, results and work space. A donated argument counts once."""
    plan = compiled.memory_analysis()
    return plan.argument_size_in_bytes + plan.output_size_in_bytes - plan.alias_size_in_bytes + plan.temp_size_in_bytes


def size_in_bytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree) if hasattr(leaf, "dtype"))


def _make_room(num_bytes: int) -> None:
    """Very large arrays do not fit the heap's holes, which would then lie idle beside them."""
    if num_bytes > 2**29:
        machine.release_freed_memory()


def local_rows(rows: jax.Array, rows_per_device: int) -> jax.Array:
    """From rows of a sharded array, in order and equally many from each device, to this device's rows of its share."""
    devices = jax.lax.axis_size(AXIS)
    return rows if devices == 1 else rows.reshape(devices, -1)[jax.lax.axis_index(AXIS)] % rows_per_device


def mean_and_variance(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Over the shares of all devices, within a `data_parallel` function."""
    mean = jax.lax.pmean(x.mean(), AXIS)
    return mean, jax.lax.pmean(jnp.square(x - mean).mean(), AXIS)


def mean_gradient(
    loss: Callable[..., Any], params: _Tree, batch: Any, rows: Any, at_once: int, maxima: Sequence[str] = ()
) -> tuple[_Tree, Any]:
    """The gradient and the metrics of `loss(params, batch[rows])`, over all devices, from `at_once` rows at a time.

    Each metric is a mean, but for those named in `maxima`.
    """
    micro_batches = rows.reshape(-1, largest_divisor(len(rows), at_once))

    def gradient_of(micro_batch: jax.Array) -> tuple[_Tree, Any]:
        return jax.grad(loss, has_aux=True)(params, jax.tree.map(lambda x: x[micro_batch], batch))

    def add(total: _Tree, micro_batch: jax.Array) -> tuple[_Tree, Any]:
        gradient, metrics = gradient_of(micro_batch)
        return jax.tree.map(lambda so_far, part: so_far + part / len(micro_batches), total, gradient), metrics

    if len(micro_batches) == 1:
        gradient, metrics = gradient_of(micro_batches[0])
    else:
        gradient, metrics = jax.lax.scan(add, jax.tree.map(jnp.zeros_like, params), micro_batches)
    gradient, means = jax.lax.pmean((gradient, jax.tree.map(jnp.mean, metrics)), AXIS)
    return gradient, means | {name: jax.lax.pmax(metrics[name].max(), AXIS) for name in maxima}


# ---------------------------------------------------------------------------------------------------- checkpoints


def gather_numbers(number: int) -> list[int]:
    """The number that each process of the job gives."""
    return multihost_utils.process_allgather(number).tolist() if jax.process_count() > 1 else [number]


def to_tensors(tree: Any) -> Tensors:
    """Name every array by its path, and fetch it whole from all devices and processes."""
    tree = with_key_data(tree)
    if jax.process_count() > 1:
        tree = multihost_utils.process_allgather(tree, tiled=True)
    _make_room(size_in_bytes(tree))
    return {tensor_name(path): _fetch(leaf) for path, leaf in jax.tree.leaves_with_path(tree)}


def _fetch(array: Any) -> np.ndarray:
    """JAX keeps a joined copy for as long as the array that was fetched lives. So this fetches a short-lived alias."""
    if np.size(array) == 0:  # XLA may give it shards of the whole shape, which JAX cannot join
        return np.zeros(array.shape, array.dtype)
    if isinstance(array, jax.Array):
        shards = [shard.data for shard in array.addressable_shards]
        array = jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards)
    return np.asarray(array)


def from_tensors(shapes: _Tree, tensors: Tensors, prefix: str = "") -> _Tree:
    """Undo `to_tensors` for a tree like `shapes`. The tensors whose names start with `prefix` must be just its own.

    Under --load-partly they need not be, and a leaf that is not loaded stays as it is in `shapes`.
    """
    stored = jax.eval_shape(with_key_data, shapes)
    wanted = {tensor_name(path): leaf for path, leaf in jax.tree.leaves_with_path(stored)}
    saved = weights_to_load(named(tensors, prefix), wanted, "use the script and --env-id that it was trained with")

    def restore(path: Any, leaf: Any) -> Any:
        array: Any = saved.get(tensor_name(path), leaf)
        return array if _is_key(array) or not _is_key(leaf) else jax.random.wrap_key_data(array, dtype=leaf.dtype)

    return jax.tree.map_with_path(restore, shapes)


def with_key_data(tree: Any) -> Any:
    """Random keys become the integers that they hold."""
    return jax.tree.map(lambda leaf: jax.random.key_data(leaf) if _is_key(leaf) else leaf, tree)


def tensor_name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")
