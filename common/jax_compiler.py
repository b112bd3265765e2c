"""What XLA must be told so that it keeps its fast kernels. Results change only by rounding."""

from typing import Any
from unittest import mock

import jax
import numpy as np

# That pass would move work out of loops that mostly run no turn, such as the resets', and so do it on every step.
_OPTIONS: dict[str, Any] = {"xla_disable_hlo_passes": "while-loop-invariant-code-motion"}
# YNNPACK keeps the products and sums. Convolutions are left to Eigen, which is three times as fast on a Nature CNN.
_CPU_OPTIONS = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_REDUCE"}
_SMALL_MATRIX = 4096  # entries, below which a transposition does not pay

_convolve = jax.lax.conv_general_dilated_p.bind
_multiply = jax.lax.dot_general_p.bind


def compile_for(platform: str, jitted: Any, arguments: Any) -> Any:
    if platform != "cpu":
        return jitted.lower(*arguments).compile(_OPTIONS)
    with (
        mock.patch.object(jax.lax.conv_general_dilated_p, "bind", _convolve_channels_last),
        mock.patch.object(jax.lax.dot_general_p, "bind", _multiply_rows),
    ):
        return jitted.lower(*arguments).compile(_OPTIONS | _CPU_OPTIONS)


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


def _multiply_rows(left: Any, right: Any, *, dimension_numbers: Any, **options: Any) -> Any:
    """A CPU's fast matrix product sums over the left side's last axis. That for a weight's gradient sums over another.

    It takes twice as long, so its smaller side is transposed and put on the left. Barriers keep XLA from undoing that.
    """
    (left_summed, right_summed), (left_batch, right_batch) = dimension_numbers
    if not left_summed or left.ndim - 1 in left_summed or min(left.size, right.size) < _SMALL_MATRIX:
        return _multiply(left, right, dimension_numbers=dimension_numbers, **options)
    batch = tuple(range(len(left_batch)))
    if right.size < left.size or right.ndim - 1 in right_summed:
        swapped = (right_summed, left_summed), (right_batch, left_batch)
        result = _multiply_rows(right, left, dimension_numbers=swapped, **options)
        middle = right.ndim - len(right_summed)
        return jax.lax.transpose(result, (*batch, *range(middle, result.ndim), *range(len(batch), middle)))
    kept = [axis for axis in range(left.ndim) if axis not in (*left_batch, *left_summed)]
    rows = jax.lax.optimization_barrier(jax.lax.transpose(left, (*left_batch, *kept, *left_summed)))
    summed = tuple(range(len(batch) + len(kept), left.ndim))
    result = _multiply(rows, right, dimension_numbers=((summed, right_summed), (batch, right_batch)), **options)
    return jax.lax.optimization_barrier(result)
