"""The launcher for JAX: devices and processes, data-parallel compilation, and trees of arrays in checkpoints."""

import functools
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback, multihost_utils
from jax.experimental.buffer_callback import buffer_callback
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from common import machine
from common.checkpoint import Tensors, require_shapes
from common.errors import require
from common.flags import Count, Device, LaunchFlags, Range, RunArgs, Size, require_multiple
from common.machine import check_device
from common.run import advance, compiling

AXIS = "envs"  # the mesh's one axis
REPLICATED = PartitionSpec()  # every device has all of it
SHARDED = PartitionSpec(AXIS)  # each device has its share of the first axis

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Tree = TypeVar("_Tree")

Sharded = Annotated[_Tree, "sharded"]  # marks a field of a state for `put_on_mesh`

# By default XLA aborts if a CPU device waits a minute for another. It reads this only from the environment.
_PATIENCE = "--xla_cpu_collective_call_terminate_timeout_seconds=1000000"
# That pass would move work out of loops that mostly run no turn, such as the resets', and so do it on every step.
_COMPILER_OPTIONS: dict[str, Any] = {"xla_disable_hlo_passes": "while-loop-invariant-code-motion"}
_ACTING_STEPS = 8192  # of all environments in one call, on a CPU
_LEARNING_STEPS = 2048  # small minibatches share a call, whose dispatch costs milliseconds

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
        return self.chunk_steps or (512 if jax.default_backend() == "cpu" else 16_384)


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
        jax.distributed.initialize(
            args.coordinator,
            args.num_processes,
            args.process_id,
            coordinator_bind_address=args.coordinator,
            cluster_detection_method="deactivate",
        )
    check_device(device, jax.default_backend(), "JAX")


def _cpu_devices() -> int:
    """XLA runs an environment's many small operations on one thread, so each core is made a device."""
    return min(machine.default_threads(), 8)


def make_mesh(args: DeviceArgs, minibatch_envs: int) -> Mesh:
    """The devices that share the environments, equally many from each process. Their number divides a minibatch."""
    processes = args.num_processes
    wanted = (args.num_devices or 0) // processes
    cores = _cpu_devices() if processes == 1 else 1  # hosts may differ in theirs
    start_jax(args.device, max(wanted, cores), args)
    present = jax.local_device_count()
    each = wanted or largest_divisor(minibatch_envs // processes, present)
    too_many = f"--num-devices {args.num_devices} is more than the {jax.device_count()} present: lower it"
    require(each <= present, too_many)
    return Mesh([device for process in range(processes) for device in jax.local_devices(process)[:each]], (AXIS,))


def largest_divisor(number: int, limit: int) -> int:
    return next(divisor for divisor in range(max(1, min(number, limit)), 0, -1) if number % divisor == 0)


def put_on_mesh(state: Any, mesh: Mesh) -> Any:
    """Spread a named tuple, of which every process has a copy, over the devices. A field is `Sharded` or replicated."""
    parts = {}
    for name, spec in specs_of(type(state)).items():
        parts[name] = jax.tree.map(functools.partial(_put, NamedSharding(mesh, spec)), getattr(state, name))
    return type(state)(**parts)


def specs_of(state_type: type) -> dict[str, PartitionSpec]:
    kinds = state_type.__annotations__
    return {name: SHARDED if "sharded" in get_args(kind) else REPLICATED for name, kind in kinds.items()}


def _put(sharding: Any, array: Any) -> jax.Array:
    return jax.make_array_from_callback(array.shape, sharding, np.asarray(array).__getitem__)


# ---------------------------------------------------------------------------------------------- compiled functions


def data_parallel(
    outputs: Any, donate: int | None = None, when_compiled: Callable[[Any], None] = lambda static: None
) -> Callable[[_Function], _Function]:
    """Compile a function that each device runs on its share of the data: `jax.jit` of `jax.shard_map`.

    The first argument is static, and must decide the shapes of the others. Those stay as they lie on the mesh; NumPy
    arrays and numbers are replicated, and if there is nothing else, one device does the work. Number `donate` among
    them is overwritten. `outputs` says whether the results are REPLICATED or SHARDED. The first call compiles, which a
    run counts as start-up, and then calls `when_compiled(static)`.
    """

    def decorate(function: Any) -> Any:
        @functools.lru_cache(maxsize=8)
        def slot_for(static: Any, mesh: Mesh) -> list[Any]:
            return []

        @functools.wraps(function)
        def call(static: Any, *arguments: Any) -> Any:
            meshes = (leaf.sharding.mesh for leaf in jax.tree.leaves(arguments) if _is_on_mesh(leaf))
            mesh = next(meshes, None) or Mesh(jax.local_devices()[:1], (AXIS,))
            slot = slot_for(static, mesh)
            if not slot:
                with compiling():
                    program = _compile(functools.partial(function, static), arguments, mesh, outputs, donate)
                    _on_compile.get()(program)
                    when_compiled(static)
                slot += program, size_in_bytes(program.out_info)
            program, result_bytes = slot
            _make_room(result_bytes)
            return run_program(program, arguments)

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
    jitted = jax.jit(on_mesh, in_shardings=in_shardings, out_shardings=out_shardings, donate_argnums=donate)
    return jitted.lower(*arguments).compile(_COMPILER_OPTIONS)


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
    return rows.reshape(jax.lax.axis_size(AXIS), -1)[jax.lax.axis_index(AXIS)] % rows_per_device


def mean_and_variance(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Over the shares of all devices, within a `data_parallel` function."""
    mean = jax.lax.pmean(x.mean(), AXIS)
    return mean, jax.lax.pmean(jnp.square(x - mean).mean(), AXIS)


def mean_gradient(loss: Callable[..., Any], params: _Tree, batch: Any, rows: Any, at_once: int) -> tuple[_Tree, Any]:
    """The gradient and the metrics of `loss(params, batch[rows])`, over all devices, from `at_once` rows at a time.

    Each metric is a mean, but `ratio_error` is the largest.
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
    if "ratio_error" in metrics:
        means["ratio_error"] = jax.lax.pmax(metrics["ratio_error"].max(), AXIS)
    return gradient, means


# ---------------------------------------------------------------------------------------------------------- scans
# Each is cut into several calls, between which the bar moves and Ctrl-C takes effect. A call back into Python could do
# that from within one program, but JAX does not cache such programs. The `step` is `partial(function, agent, *arrays)`,
# where the agent is static, and has the script's `args` and its `env`.


def scan_steps(step: functools.partial, carry: Any, count: int) -> tuple[Any, Any]:
    """Repeat `carry, result = step(carry)`, and stack the results as [environments, count, ...].

    The carry and the results are SHARDED. The carry is overwritten.
    """
    agent, *arrays = _arguments_of(step)
    is_cpu = jax.default_backend() == "cpu"
    length = largest_divisor(count, limit=_ACTING_STEPS // agent.args.num_envs) if is_cpu else count
    parts = []
    for _ in range(count // length):
        carry, part = act((step.func, agent, length), arrays, carry)
        parts.append(agent.env.wait(part))  # which raises any error of a Gymnasium environment
        advance(length / count / (1 + agent.args.update_epochs))  # on the bar, the rollout counts as one epoch
    return carry, _join(agent, parts) if len(parts) > 1 else parts[0]


def scan_minibatches(step: functools.partial, carry: Any, minibatches: Any) -> tuple[Any, dict[str, np.ndarray]]:
    """`jax.lax.scan` over the minibatches of an epoch. The carry and the resulting metrics are REPLICATED."""
    agent, *arrays = _arguments_of(step)
    count, num_envs = minibatches.shape
    length = largest_divisor(count, limit=_LEARNING_STEPS // (num_envs * agent.args.num_steps))
    carry = _copy(agent, carry)  # `learn` overwrites it, and Ctrl-C saves the caller's
    parts = []
    for chunk in np.asarray(minibatches).reshape(-1, length, num_envs):
        carry, metrics = learn((step.func, agent), arrays, carry, chunk)
        parts.append(metrics)
        advance(length / count / (1 + agent.args.update_epochs))
    return carry, {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _arguments_of(step: functools.partial) -> tuple[Any, ...]:
    if step.keywords:
        raise TypeError(f"give {', '.join(step.keywords)} to partial({step.func.__name__}, ...) by position")
    return step.args


@data_parallel(outputs=SHARDED, donate=1, when_compiled=lambda static: static[1].env.finish_compiling())
def act(static: tuple[Any, Any, int], arrays: list[Any], carry: Any) -> tuple[Any, Any]:
    function, agent, length = static
    carry, results = jax.lax.scan(lambda carry, _: function(agent, *arrays, carry), carry, length=length)
    return carry, jax.tree.map(lambda x: x.swapaxes(0, 1), results)


@data_parallel(outputs=REPLICATED, donate=1)
def learn(static: tuple[Any, Any], arrays: list[Any], carry: Any, xs: Any) -> tuple[Any, Any]:
    function, agent = static
    return jax.lax.scan(functools.partial(function, agent, *arrays), carry, xs)


@data_parallel(outputs=SHARDED)
def _join(agent: Any, parts: list[Any]) -> Any:
    return jax.tree.map(lambda *arrays: jnp.concatenate(arrays, axis=1), *parts)


@data_parallel(outputs=REPLICATED)
def _copy(agent: Any, tree: _Tree) -> _Tree:
    return jax.tree.map(jnp.copy, tree)


# ---------------------------------------------------------------------------------------- calls back into Python


def call_host(function: Callable[..., Any], shapes: Any, *arguments: jax.Array) -> Any:
    """Call a NumPy function, which may have side effects, from compiled code. Its result is a tree like `shapes`."""
    if jax.default_backend() != "cpu":
        return io_callback(lambda *arrays: function(*map(np.asarray, arrays)), shapes, *arguments)

    def in_place(_: Any, outputs: Any, *buffers: Any) -> None:
        """A CPU's buffers can be read and written directly, which is several times faster than `io_callback`."""
        results = function(*(np.asarray(buffer).copy() for buffer in buffers))
        for output, result in zip(jax.tree.leaves(outputs), jax.tree.leaves(results), strict=True):
            np.asarray(output)[...] = result

    return buffer_callback(in_place, shapes, has_side_effect=True)(*arguments)


def update_on_host(function: Callable[..., None], updated: tuple[jax.Array, ...], *arguments: jax.Array) -> Any:
    """Let a NumPy function of (*updated, *arguments) change the `updated` arrays. A CPU does not copy them."""

    def on_copies(*arrays: Any) -> tuple[np.ndarray, ...]:
        copies = tuple(map(np.array, arrays))
        function(*copies)
        return copies[: len(updated)]

    def in_place(_: Any, outputs: Any, *inputs: Any) -> None:
        others = (np.asarray(buffer).copy() for buffer in inputs[len(updated) :])
        function(*map(np.asarray, outputs), *others)

    if jax.default_backend() != "cpu":
        return io_callback(on_copies, updated, *updated, *arguments)
    aliases = {index: index for index in range(len(updated))}
    return buffer_callback(in_place, updated, input_output_aliases=aliases)(*updated, *arguments)


# ---------------------------------------------------------------------------------------------------- checkpoints


def gather_numbers(number: int) -> list[int]:
    """The number that each process of the job gives."""
    return multihost_utils.process_allgather(number).tolist() if jax.process_count() > 1 else [number]


def to_tensors(tree: Any) -> Tensors:
    """Name every array by its path, and fetch it whole from all devices and processes."""
    if jax.process_count() > 1:
        tree = multihost_utils.process_allgather(tree, tiled=True)
    _make_room(size_in_bytes(tree))
    return {tensor_name(path): _fetch(leaf) for path, leaf in jax.tree.leaves_with_path(tree)}


def _fetch(array: Any) -> np.ndarray:
    """JAX keeps a joined copy for as long as the array that was fetched lives. So this fetches a short-lived alias."""
    if isinstance(array, jax.Array):
        shards = [shard.data for shard in array.addressable_shards]
        array = jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards)
    return np.asarray(array)


def from_tensors(shapes: _Tree, tensors: Tensors, prefix: str = "") -> _Tree:
    """Undo `to_tensors` for a tree like `shapes`, whose names start with `prefix`."""
    wanted = {prefix + tensor_name(path): leaf for path, leaf in jax.tree.leaves_with_path(shapes)}
    saved = {name: tensors[name] for name in wanted if name in tensors}
    require_shapes(saved, wanted, "use the script and --env-id that it was trained with")
    return jax.tree.map_with_path(lambda path, _: saved[prefix + tensor_name(path)], shapes)


def tensor_name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")
