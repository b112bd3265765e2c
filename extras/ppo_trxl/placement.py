"""Where --device auto puts the network: beside its environment, unless the network is the larger cost."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from common.jax_tools import backend, computing_on_cpu, size_in_bytes
from envs.jax_env import JaxEnv
from envs.jax_gymnasium import GymnasiumEnv

_SMALL_NETWORK_BYTES = 2**21


@contextmanager
def beside_environment(device: str, env: JaxEnv, params: Any) -> Iterator[bool]:
    """A Gymnasium environment steps on the CPU, and a GPU that waits for each step is slower than a small network.

    Yields whether the work within the block has moved from an accelerator to the CPU.
    """
    is_small = size_in_bytes(params) < _SMALL_NETWORK_BYTES and not env.has_pictures
    moves = device == "auto" and backend() != "cpu" and isinstance(env.unwrapped, GymnasiumEnv) and is_small
    with computing_on_cpu() if moves else nullcontext():
        yield moves
