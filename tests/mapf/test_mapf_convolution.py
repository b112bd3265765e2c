"""The drop-in convolution and pooling, against torch's own."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from torch import nn
from torch.nn import functional

from common import toom_cook
from extras.mapf.convolution import ToomCookConv2d, max_pool2d


def output_and_gradients(function, x, weights=()):
    x = x.clone().requires_grad_()
    output = function(x)
    return output, *torch.autograd.grad(output.sin().sum(), [x, *weights])


def assert_same_as_torch(shape, **options):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        x = torch.randn(shape, dtype=torch.float64)
        ours, plain = (kind(4, 6, dtype=torch.float64, **options) for kind in (ToomCookConv2d, nn.Conv2d))
    plain.load_state_dict(ours.state_dict())
    got, expected = (output_and_gradients(layer, x, layer.parameters()) for layer in (ours, plain))
    torch.testing.assert_close(got, expected)


@given(st.integers(1, 31), st.integers(2, 3), st.integers(0, 99))
def test_toom_cook_is_a_convolution(size, taps, seed):
    x, w = np.random.default_rng(seed).normal(size=size), np.random.default_rng(seed + 100).normal(size=taps)
    signal, kernel, back = toom_cook.transforms(size, taps, padding=1)
    assert_allclose(back @ ((signal @ x) * (kernel @ w)), np.correlate(np.pad(x, 1), w), atol=1e-12)


@pytest.mark.parametrize("taps", range(1, 8))
def test_every_kernel_size_and_padding_is_honoured(taps):
    for padding in range(taps + 2):
        assert_same_as_torch((2, 4, 11, 7), kernel_size=taps, padding=padding)
        assert_same_as_torch((2, 4, taps, 3), kernel_size=(taps, 2), padding=(padding, 1))


@pytest.mark.parametrize(
    "options",
    [
        {"stride": 2},
        {"stride": (1, 2)},
        {"dilation": 2},
        {"groups": 2},
        {"bias": False},
        {"padding": "same"},
        {"padding": "valid"},
        {"padding_mode": "circular"},
        {"padding_mode": "reflect"},
        {"padding_mode": "replicate"},
    ],
    ids=str,
)
def test_every_other_option_is_honoured(options):
    assert_same_as_torch((2, 4, 9, 8), **{"kernel_size": 3, "padding": 1} | options)


@pytest.mark.parametrize("shape", [(4, 5, 5), (0, 4, 5, 5), (1, 4, 1, 1)])
def test_unbatched_empty_and_tiny_inputs(shape):
    assert_same_as_torch(shape, kernel_size=3, padding=1)


@pytest.mark.parametrize("shape", [(2, 3, 5, 5), (2, 4, 2, 5)])
def test_what_torch_refuses_is_refused(shape):
    with pytest.raises(RuntimeError):
        ToomCookConv2d(4, 6, kernel_size=3)(torch.zeros(shape))


def test_learning_on_a_cpu_does_not_fall_back_to_torchs_convolution(monkeypatch):
    monkeypatch.delattr(functional, "conv2d")
    assert ToomCookConv2d(4, 6, kernel_size=3, padding=1)(torch.zeros(2, 4, 9, 9)).shape == (2, 6, 9, 9)


@pytest.mark.parametrize("size", [2, 3])
def test_pooling_in_the_convolutions_layout_equals_torchs(size):
    x = torch.randn(7, 9, 3, 4, generator=torch.Generator().manual_seed(0)).permute(2, 3, 0, 1)
    got = output_and_gradients(lambda x: max_pool2d(x, size), x)
    torch.testing.assert_close(got, output_and_gradients(lambda x: functional.max_pool2d(x, size), x))
