"""Convolutions within a compiled loop, in a user's own layer too."""

import re

import flax.linen as nn
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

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
