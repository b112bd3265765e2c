"""Calls from compiled JAX code back into Python."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import io_callback

from common.jax_tools import backend


def call_host(function: Callable[..., Any], shapes: Any, *arguments: jax.Array) -> Any:
    """Call a NumPy function, which may have side effects. Its result is a tree like `shapes`."""
    if backend() != "cpu":
        return io_callback(lambda *arrays: function(*map(np.asarray, arrays)), shapes, *arguments)

    def in_place(_: Any, outputs: Any, *buffers: Any) -> None:
        results = function(*(np.asarray(buffer).copy() for buffer in buffers))
        for output, result in zip(jax.tree.leaves(outputs), jax.tree.leaves(results), strict=True):
            np.asarray(output)[...] = result

    return _on_buffers(in_place, shapes, has_side_effect=True)(*arguments)


def update_on_host(function: Callable[..., None], updated: tuple[jax.Array, ...], *arguments: jax.Array) -> Any:
    """On a CPU, let a NumPy function of (*updated, *arguments) change the `updated` arrays, which are not copied."""

    def in_place(_: Any, outputs: Any, *inputs: Any) -> None:
        others = (np.asarray(buffer).copy() for buffer in inputs[len(updated) :])
        function(*map(np.asarray, outputs), *others)

    aliases = {index: index for index in range(len(updated))}
    return _on_buffers(in_place, updated, input_output_aliases=aliases)(*updated, *arguments)


def _on_buffers(function: Callable[..., None], shapes: Any, **options: Any) -> Callable[..., Any]:
    """A CPU's buffers can be read and written directly, which is several times faster than `io_callback`."""
    from jax.experimental.buffer_callback import buffer_callback  # a later JAX may move it, and few runs need it

    return buffer_callback(function, shapes, **options)
