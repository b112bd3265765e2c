"""The memory that PPO with a Transformer-XL needs: in this process on a CPU, and on each device of another kind."""

import math
from typing import Any

from jax.sharding import Mesh

from common import machine
from common.jax_tools import SHARDED, backend, size_in_bytes, specs_of

_COMPILER_BYTES = 1.5 * 2**30
_SIZE_FLAGS = "--num-envs, --num-steps, --window-mem or --width"


def require_memory(args: Any, shapes: Any, mesh: Mesh) -> float:
    """Refuse, before anything is compiled, a run that is clearly too large. Returns the bytes that it counted.

    `shapes` are those of the script's state. On an accelerator only the stored arrays count, and
    `require_planned_memory` has the last word.
    """
    replicated, sharded_state = _state_bytes(shapes)
    memory = size_in_bytes(shapes.memory)
    observations = size_in_bytes(shapes.episodes.observation)
    rollout = args.num_steps * (observations + 4 * args.num_envs * (args.num_layers * args.width + 80))
    stored = 2 * sharded_state + memory + 2 * rollout
    at_least = _require(stored / mesh.size + 2 * replicated, mesh, _SIZE_FLAGS)
    if backend() != "cpu":
        return at_least

    sharded = 4 * sharded_state + memory + 3 * rollout
    width = max(args.width, args.qkv_width or 0, args.head_width or 0)
    attention = args.num_heads * (args.window_mem + args.window_grad)
    steps = min(args.minibatch_envs // mesh.size * args.num_steps, max(args.micro_batch_steps, args.num_steps))
    pixels = sum(math.prod(picture.shape[1:3]) for picture in shapes.episodes.observation.pictures)
    backward = 4 * steps * (args.num_layers * (50 * width + 6 * attention) + 60 * pixels)
    return _require(sharded / mesh.size + 4 * replicated + backward, mesh, _advice(args))


def require_planned_memory(args: Any, program_bytes: int, shapes: Any, mesh: Mesh) -> float:
    """The bytes that training needs, given those that XLA plans for a program. Refuse it without them.

    Two states lie beside that program: the last one, which a checkpoint may need, and the next.
    """
    replicated, sharded = _state_bytes(shapes)
    return _require(program_bytes + 2 * (replicated + sharded / mesh.size), mesh, _advice(args))


def _state_bytes(shapes: Any) -> tuple[int, int]:
    """Of its replicated fields, and of its sharded ones."""
    specs = specs_of(type(shapes))
    sharded = size_in_bytes([getattr(shapes, name) for name, spec in specs.items() if spec == SHARDED])
    return size_in_bytes(shapes) - sharded, sharded


def _advice(args: Any) -> str:
    return f"--chunk-steps (now {args.micro_batch_steps}), which leaves the method as it is, or else {_SIZE_FLAGS}"


def _require(bytes_per_device: float, mesh: Mesh, flags: str) -> float:
    if backend() == "cpu":
        needed = len(mesh.local_devices) * bytes_per_device + _COMPILER_BYTES
        free: float = machine.free_memory()
    else:
        needed = bytes_per_device
        free = (mesh.local_devices[0].memory_stats() or {}).get("bytes_limit", math.inf)
    machine.require_memory(needed, free, flags)
    return needed
