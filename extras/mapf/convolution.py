"""A drop-in `nn.Conv2d` that learns faster on a CPU, and a pooling that keeps its memory layout."""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from common import toom_cook

__all__ = ["ToomCookConv2d", "max_pool2d"]

_MAX_TAPS = 5  # a larger kernel leaves tiles too short to gain anything


class ToomCookConv2d(nn.Conv2d):
    """The function, options and weights of `nn.Conv2d`, in about a third of the multiplications for small kernels.

    The Toom-Cook method (common/toom_cook.py) pays on the large batches of a CPU's updates, so it is used there while
    gradients are on. Everything that it does not cover, such as a stride, runs through `nn.Conv2d`'s own code.
    The output [R, C, H, W] is not contiguous: flatten it with `flatten` or `reshape`, not `view`.
    """

    def forward(self, input: Tensor) -> Tensor:
        if self._pays_off(input) and self._is_covered(input):
            return self._toom_cook(input)
        if input.ndim == 4:
            input = input.contiguous(memory_format=torch.channels_last)  # the faster layout for torch's own kernels
        return super().forward(input)

    def _pays_off(self, x: Tensor) -> bool:
        return x.device.type == "cpu" and torch.is_grad_enabled()

    def _is_covered(self, x: Tensor) -> bool:
        if x.dtype not in (torch.float32, torch.float64) or torch.is_autocast_enabled("cpu"):
            return False  # interpolation needs the digits
        if x.ndim != 4 or x.numel() == 0 or x.shape[1] != self.in_channels:
            return False
        if self.stride != (1, 1) or self.dilation != (1, 1) or self.groups != 1:
            return False
        if isinstance(self.padding, str) or self.padding_mode != "zeros":
            return False
        axes = zip(x.shape[2:], self.kernel_size, self.padding, strict=True)
        return all(0 <= padding < taps <= min(_MAX_TAPS, size + 2 * padding) for size, taps, padding in axes)

    def _toom_cook(self, x: Tensor) -> Tensor:
        """Works on [H, W, R, C], where each step is one large matrix product. The next layer finds it so, uncopied."""
        rows = _transforms(x.shape[2], self.kernel_size[0], self.padding[0], x.dtype)
        columns = _transforms(x.shape[3], self.kernel_size[1], self.padding[1], x.dtype)
        signal = _transform(rows.signal, columns.signal, x.permute(2, 3, 0, 1))  # [P, Q, R, C in]
        kernel = _transform(rows.kernel, columns.kernel, self.weight.permute(2, 3, 1, 0))  # [P, Q, C in, C out]
        output = _transform(rows.back, columns.back, signal @ kernel).permute(2, 3, 0, 1)
        return output if self.bias is None else output + self.bias[:, None, None]


class _Transforms(NamedTuple):
    signal: Tensor
    kernel: Tensor
    back: Tensor


@lru_cache(maxsize=256)
def _transforms(size: int, taps: int, padding: int, dtype: torch.dtype) -> _Transforms:
    matrices = toom_cook.transforms(size, taps, padding)
    return _Transforms(*(torch.tensor(matrix, dtype=dtype, device="cpu") for matrix in matrices))


def _transform(rows: Tensor, columns: Tensor, x: Tensor) -> Tensor:  # [P, H], [Q, W], [H, W, ...] -> [P, Q, ...]
    across = torch.bmm(columns.expand(len(x), -1, -1), x.flatten(2))  # [H, Q, ...]
    return (rows @ across.flatten(1)).view(len(rows), len(columns), *x.shape[2:])


def max_pool2d(x: Tensor, kernel_size: int) -> Tensor:
    """`functional.max_pool2d`, without the copy that it would make of a `ToomCookConv2d`'s output."""
    if x.ndim != 4 or x.numel() == 0 or not x.permute(2, 3, 0, 1).is_contiguous():
        return functional.max_pool2d(x, kernel_size)
    # In memory this is one channels-last picture with R * C channels.
    picture = x.permute(2, 3, 0, 1).flatten(2)[None].permute(0, 3, 1, 2)
    pooled = functional.max_pool2d(picture, kernel_size)
    return pooled.squeeze(0).permute(1, 2, 0).unflatten(2, x.shape[:2]).permute(2, 3, 0, 1)
