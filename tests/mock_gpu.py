"""A CPU that keeps CUDA's rules, and counts what would make a GPU wait.

Values are computed on the CPU. A tensor is "on the GPU" if its storage is marked so, which its views then share.
It cannot see kernels, memory, NCCL, or the inside of a backward pass.
"""

from contextlib import contextmanager
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._foreach_utils import _group_tensors_by_device_and_dtype
from torch.utils._pytree import tree_leaves

from common import torch_tools

GPU = torch.device("cuda", 0)
ATTRIBUTES = {"device": GPU, "is_cuda": True, "is_cpu": False}
NEED_VALUES = {"item", "tolist", "nonzero", "__bool__", "__int__", "__float__", "__index__"}
FROM_HOST_DATA = {"tensor", "as_tensor", "new_tensor"}
ACROSS_DEVICES = {"copy_", "__set__", "view_as", "expand_as", "_has_compatible_shallow_copy_type"}


class BrokenRule(Exception):
    """What CUDA would refuse."""


def is_on_gpu(x):
    return isinstance(x, Tensor) and vars(x.untyped_storage()).get("is_on_gpu", False)


def tensors_in(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, Tensor)]


def mark(result):
    for x in tensors_in(result):
        x.untyped_storage().is_on_gpu = True
    return result


def demand(condition, rule):
    if not condition:
        raise BrokenRule(rule)


def check_one_device(name, args, kwargs):
    """A tensor without dimensions may be on either device, and indices may be on the CPU."""
    operands = tensors_in(args, kwargs)
    if name in ("__getitem__", "__setitem__"):
        indices = [x for x in tensors_in(args[1]) if x.ndim]
        demand(is_on_gpu(args[0]) or not any(map(is_on_gpu, indices)), "a CPU tensor has indices on the GPU")
        operands = tensors_in(args[0], args[2:]) if indices else []  # assigning to a slice is a copy_
    if name in ("_pack_padded_sequence", "gru", "lstm"):
        demand(not any(is_on_gpu(x) for x in operands[1:] if x.dtype == torch.int64), "lengths must be on the CPU")
        operands = [x for x in operands if x.dtype != torch.int64]
    if name not in ACROSS_DEVICES and any(map(is_on_gpu, operands)):
        demand(all(is_on_gpu(x) for x in operands if x.ndim), f"{name} mixes devices")


def check_gpu_call(name, args, kwargs):
    demand(name not in ("numpy", "__array__"), "NumPy cannot read the GPU")
    demand(kwargs.get("generator") is None, "a CPU generator cannot draw on the GPU")
    if name in ("gru", "lstm") and torch.is_grad_enabled():
        is_training = args[7 if name == "gru" and isinstance(args[2], Tensor) else 6]  # a packed call has one more
        demand(is_training, "cuDNN has no backward pass for a recurrent layer in eval mode")
    if name.startswith("_fused_adam"):
        for weight, *companions in zip(*args[:4], strict=True):
            demand(all(layout(x) == layout(weight) for x in companions), "fused Adam needs one memory layout")


def read_attribute(getter, x):
    name = getter.__self__.__name__
    if not is_on_gpu(x):
        return getter(x)
    return ATTRIBUTES[name] if name in ATTRIBUTES else mark(getter(x))  # such as a gradient, which was made unseen


def layout(x):
    return [stride for stride, size in zip(x.stride(), x.shape, strict=True) if size > 1]


class MockGpu(TorchFunctionMode):
    uploads = waits = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, dict(kwargs or {})
        if name == "__get__":
            return read_attribute(function, *args)
        if name == "_parse_to":
            return function(*args, **kwargs)
        if name in ("to", "cpu"):
            return self._convert(*args, **kwargs) if name == "to" else self._convert(args[0], "cpu")

        check_one_device(name, args, kwargs)
        runs_on_gpu = any(map(is_on_gpu, tensors_in(args, kwargs)))
        if kwargs.get("device") is not None and str(kwargs["device"]) != "meta":
            runs_on_gpu = str(kwargs["device"]).startswith("cuda")
            kwargs["device"] = "cpu"
        if not runs_on_gpu:
            return function(*args, **kwargs)

        check_gpu_call(name, args, kwargs)
        result = function(*args, **kwargs)
        self.waits += name in NEED_VALUES
        if name in FROM_HOST_DATA and not is_on_gpu(args[-1]):
            self.uploads += 1
            result = result.clone()  # as_tensor would share the host's memory
        if name == "_pack_padded_sequence":
            return mark(result[0]), result[1]  # the batch sizes stay on the CPU
        return result if name in ("copy_", "__set__") else mark(result)

    def _convert(self, x, *args, copy=False, **kwargs):
        device, dtype, _, memory_format = torch._C._nn._parse_to(*args, **kwargs)
        if args and isinstance(args[0], Tensor):
            to_gpu = is_on_gpu(args[0])
        else:
            to_gpu = is_on_gpu(x) if device is None else device.type == "cuda"
        moves = to_gpu != is_on_gpu(x)
        self.uploads += moves and to_gpu
        self.waits += moves and not to_gpu
        result = x.to(dtype or x.dtype, copy=copy or moves, memory_format=memory_format or torch.preserve_format)
        return mark(result) if to_gpu else result


def group_by_device(lists):
    """torch groups tensors in C++, which sees where they really are."""
    groups = _group_tensors_by_device_and_dtype(lists)
    return {(GPU if is_on_gpu(lists[0][0]) else device, dtype): group for (device, dtype), group in groups.items()}


@contextmanager
def mock_gpu():
    """Within the block, --device gpu and auto find one."""
    card = dict(device_count=lambda: 1, set_device=lambda _: None, mem_get_info=lambda: (2**36, 2**36))
    with (
        mock.patch.object(torch_tools, "_has_gpu", lambda: True),
        mock.patch.object(torch, "set_float32_matmul_precision"),  # which would outlast the block
        mock.patch.object(torch.nn.utils.clip_grad, "_group_tensors_by_device_and_dtype", group_by_device),
        mock.patch.multiple(torch.cuda, **card),
        MockGpu() as gpu,
    ):
        yield gpu
