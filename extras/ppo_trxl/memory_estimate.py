"""The memory that PPO with a Transformer-XL needs: in this process on a CPU, and on each device of another kind."""

import math
from typing import Any

import jax
from jax.sharding import Mesh

from common import machine
from common.jax_tools import size_in_bytes

__all__ = ["require_memory", "require_planned_memory"]

_COMPILER_BYTES = 1.5 * 2**30
_SIZE_FLAGS = "--num-envs, --num-steps, --window-mem or --width"


def require_memory(args: Any, shapes: Any, mesh: Mesh, micro_batch_steps: int) -> float:
    """Refuse, before anything is compiled, a run that is clearly too large. Returns the bytes that it counted.

    `shapes` are those of the train state, the environments' state and the transformer's memory. On an accelerator
    only the stored arrays count, and `require_planned_memory` has the last word.
    """
    train_state, env_state, memory = shapes
    observations = size_in_bytes(env_state.episodes.observation)
    rollout = args.num_steps * (observations + 4 * args.num_envs * (args.num_layers * args.width + 80))
    stored = 2 * size_in_bytes(env_state) + 3 * size_in_bytes(memory) + 2 * rollout
    at_least = _require(stored / mesh.size + 2 * size_in_bytes(train_state), mesh, _SIZE_FLAGS)
    if jax.default_backend() != "cpu":
        return at_least

    sharded = 4 * size_in_bytes(env_state) + 5 * size_in_bytes(memory) + 3 * rollout
    width = max(args.width, args.qkv_width or 0, args.head_width or 0)
    attention = args.num_heads * (args.window_mem + args.window_grad)
    steps = min(args.minibatch_envs // mesh.size * args.num_steps, max(micro_batch_steps, args.num_steps))
    pixels = sum(math.prod(picture.shape[1:3]) for picture in env_state.episodes.observation.pictures)
    backward = 4 * steps * (args.num_layers * (50 * width + 6 * attention) + 60 * pixels)
    return _require(sharded / mesh.size + 4 * size_in_bytes(train_state) + backward, mesh, _advice(micro_batch_steps))


def require_planned_memory(program_bytes: int, state: Any, mesh: Mesh, micro_batch_steps: int) -> float:
    """The bytes that training needs, given those that XLA plans for its largest program. Refuse it without them.

    Two states lie beside that program: the last one, which a checkpoint may need, and the next.
    """
    state_bytes = sum(array.addressable_shards[0].data.nbytes for array in jax.tree.leaves(state))
    return _require(program_bytes + 2 * state_bytes, mesh, _advice(micro_batch_steps))


def _advice(micro_batch_steps: int) -> str:
    return f"--chunk-steps (now {micro_batch_steps}), which leaves the method as it is, or else {_SIZE_FLAGS}"


def _require(bytes_per_device: float, mesh: Mesh, flags: str) -> float:
    if jax.default_backend() == "cpu":
        needed = len(mesh.local_devices) * bytes_per_device + _COMPILER_BYTES
        free: float = machine.free_memory()
    else:
        needed = bytes_per_device
        free = (mesh.local_devices[0].memory_stats() or {}).get("bytes_limit", math.inf)
    machine.require_memory(needed, free, flags)
    return needed
