"""Convolutions and matrix products, as they are compiled for a CPU, in a user's own layer too."""

import re
from unittest import mock

import flax.linen as nn
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from common import jax_compiler
from common.jax_compiler import compile_for


@pytest.mark.parametrize(
    ("shape", "layer", "is_plain"),
    [
        ((5, 13, 10, 4), nn.Conv(6, (4, 3), (2, 3), padding="VALID"), True),
        ((5, 9, 4), nn.Conv(6, (3,)), True),
        ((5, 7, 8, 4), nn.Conv(6, (3, 2), kernel_dilation=(2, 1), feature_group_count=2), False),
        ((5, 9, 4), nn.ConvTranspose(3, (3,), (2,)), False),
    ],
    ids=["strided", "padded", "grouped", "transposed"],
)
def test_a_gradient_in_a_loop_is_right_and_a_plain_convolution_keeps_the_fast_order(shape, layer, is_plain):
    batches = np.random.default_rng(0).normal(size=(2, *shape)).astype(np.float32)
    params = layer.init(jax.random.key(0), batches[0])
    gradient = jax.grad(lambda params, x: (layer.apply(params, x) ** 2).mean(), argnums=(0, 1))
    in_loop = jax.jit(lambda params, batches: jax.lax.map(lambda x: gradient(params, x), batches))
    program = compile_for("cpu", in_loop, (params, batches))

    second = jax.tree.map(lambda x: x[1], program(params, batches))
    jax.tree.map(lambda *pair: assert_allclose(*pair, atol=1e-6), second, jax.jit(gradient)(params, batches[1]))
    if is_plain:  # XLA rewrites the others once more
        orders = set(re.findall(r"dim_labels=([\w>-]+)", program.as_text()))
        assert orders in ({"b01f_01io->b01f"}, {"b0f_0io->b0f"})


@given(st.data())
def test_any_product_of_two_arrays_is_numpys(data):
    """The axes are batch (a, b), summed (c, d), the left side's own (e, f) and the right side's (g, h)."""
    sizes = dict(zip("abcdefgh", data.draw(st.permutations([2, 2, 3, 3, 4, 4, 5, 5])), strict=True))
    batch, summed, own, other = (axes[: data.draw(st.integers(0, 2))] for axes in ("ab", "cd", "ef", "gh"))
    names = ["".join(data.draw(st.permutations(batch + summed + kept))) for kept in (own, other)]
    rng = np.random.default_rng(0)
    arrays = [rng.integers(-9, 9, [sizes[axis] for axis in name]).astype(np.float32) for name in names]
    dimensions = [[[name.index(axis) for axis in axes] for name in names] for axes in (summed, batch)]
    product = jax.jit(lambda left, right: jax.lax.dot_general(left, right, dimensions))
    with mock.patch.object(jax_compiler, "_SMALL_MATRIX", 0):
        program = compile_for("cpu", product, arrays)
    kept = [axis for axis in "".join(names) if axis in own + other]
    assert_array_equal(program(*arrays), np.einsum(f"{','.join(names)}->{batch}{''.join(kept)}", *arrays))


@pytest.mark.parametrize("shape", [(96, 64), (64, 96)])
def test_a_weights_gradient_sums_over_the_left_sides_last_axis(shape):
    weight, inputs = np.ones(shape, np.float32), np.ones((128, shape[0]), np.float32)
    gradient = jax.jit(jax.grad(lambda weight, inputs: jax.numpy.tanh(inputs @ weight).sum()))
    program = compile_for("cpu", gradient, (weight, inputs))
    assert re.findall(r"lhs_contracting_dims={(\d)}", program.as_text()) == ["1", "1"]
