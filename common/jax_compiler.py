"""What XLA must be told so that it compiles long loops well."""

from typing import Any
from unittest import mock

import jax
import numpy as np

# That pass would move work out of loops that mostly run no turn, such as the resets', and so do it on every step.
_OPTIONS: dict[str, Any] = {"xla_disable_hlo_passes": "while-loop-invariant-code-motion"}
_GPU_OPTIONS: dict[str, Any] = {}

_convolve = jax.lax.conv_general_dilated_p.bind


def compile_for(platform: str, jitted: Any, arguments: Any) -> Any:
    if platform != "cpu":
        return jitted.lower(*arguments).compile(_OPTIONS | (_GPU_OPTIONS if platform == "gpu" else {}))
    with mock.patch.object(jax.lax.conv_general_dilated_p, "bind", _convolve_channels_last):
        return jitted.lower(*arguments).compile(_OPTIONS)


def _convolve_channels_last(inputs: Any, kernel: Any, *, dimension_numbers: Any, **options: Any) -> Any:
    """A CPU has a fast convolution only for [batch, *space, channels] with a kernel [*space, in, out].

    Those of a backward pass have other orders. XLA transposes them, but not within a loop, where they are then over
    ten times slower. So they are transposed here.
    """
    (batch, channels, *space), (outputs, features, *window), (out_batch, out_channels, *out_space) = dimension_numbers
    inputs = jax.lax.transpose(inputs, (batch, *space, channels))
    kernel = jax.lax.transpose(kernel, (*window, features, outputs))
    last = inputs.ndim - 1
    data_order = (0, last, *range(1, last))
    kernel_order = (last, last - 1, *range(last - 1))
    orders = jax.lax.ConvDimensionNumbers(data_order, kernel_order, data_order)
    result = _convolve(inputs, kernel, dimension_numbers=orders, **options)
    return jax.lax.transpose(result, np.argsort((out_batch, *out_space, out_channels)).tolist())
