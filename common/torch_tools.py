"""Plumbing for the torch scripts: the device, threads and seed, and networks to a checkpoint's arrays and back."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from common import machine
from common.checkpoint import Tensors, named, require_shapes, weights_to_load

_ALIGNMENT = 64  # bytes; a GPU's kernels read aligned memory faster


def pick_device(wanted: str) -> torch.device:
    """The device that --device asks for."""
    on_gpu = _has_gpu() and wanted != "cpu"
    machine.check_device(wanted, "gpu" if on_gpu else "cpu", "PyTorch")
    return torch.device("cuda" if on_gpu else "cpu")


def _has_gpu() -> bool:
    return torch.cuda.is_available()


def free_memory(device: torch.device) -> float:
    """The bytes that this process may use there."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info()[0]
    return machine.free_memory() / machine.local_processes()


def upload(arrays: Sequence[np.ndarray], device: torch.device) -> list[Tensor]:
    """The arrays as tensors on the device. A GPU gets them all in one copy, and the CPU shares their memory."""
    tensors = [torch.from_numpy(array) for array in arrays]
    if device.type == "cpu":
        return tensors
    starts = np.cumsum([0, *(array.nbytes + -array.nbytes % _ALIGNMENT for array in arrays)]).tolist()

    def views_into(block: Tensor) -> list[Tensor]:
        return [
            block[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            for start, tensor in zip(starts, tensors, strict=False)
        ]

    block = torch.empty(starts[-1], dtype=torch.uint8)
    for view, tensor in zip(views_into(block), tensors, strict=True):
        view.copy_(tensor)
    return views_into(block.to(device, non_blocking=True))


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch within the block, and leave the caller's CPU generator as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        yield


@contextmanager
def threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def to_floats(scalars: Mapping[str, Tensor]) -> dict[str, float]:
    """The `item()` of each, with one wait for the device."""
    return dict(zip(scalars, torch.stack(list(scalars.values())).tolist(), strict=True))


# --------------------------------------------------------------------------------------------------- checkpoints


def snapshot(**parts: Any) -> dict[str, np.ndarray]:
    """A copy of each part, under names that start with its keyword: `snapshot(params=network, optimizer=adam)`.

    A part is a module, an optimiser, an array, a number, or a mapping or list of parts.
    """
    arrays = {}
    for name, part in parts.items():
        if isinstance(part, Tensor):
            arrays[name] = part.detach().cpu().numpy().copy()
        elif isinstance(part, nn.Module | Optimizer | Mapping | list | tuple):
            arrays |= snapshot(**{f"{name}/{key}": member for key, member in _members(part).items()})
        else:
            arrays[name] = np.array(part)
    return arrays


def restore(saved: Tensors, advice: str = "use the script that made it", **parts: Any) -> None:
    """Undo `snapshot`, in place, for modules, optimisers and mappings of tensors. Refuse other shapes with `advice`."""
    for name, part in parts.items():
        arrays = named(saved, f"{name}/")
        if isinstance(part, Optimizer):
            _restore_optimizer(part, arrays, advice)
            continue
        targets = _members(part)
        with torch.no_grad():
            for key, array in weights_to_load(arrays, targets, advice).items():
                targets[key].copy_(torch.tensor(array))


def _members(part: Any) -> Mapping[Any, Any]:
    if isinstance(part, nn.Module):
        return part.state_dict()
    if isinstance(part, Optimizer):
        return {name: part.state.get(weight, {}) for name, weight in _weights(part).items()}
    return part if isinstance(part, Mapping) else dict(enumerate(part))


def _weights(optimizer: Optimizer) -> dict[Any, Tensor]:
    """By name if the optimiser was given named parameters, else by number."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    names = [name for group in optimizer.param_groups for name in group.get("param_names", ())]
    return dict(zip(names or range(len(weights)), weights, strict=True))


def _restore_optimizer(optimizer: Optimizer, arrays: Tensors, advice: str) -> None:
    state: dict[int, dict[str, Tensor]] = {}
    for index, (name, weight) in enumerate(_weights(optimizer).items()):
        for kind, array in named(arrays, f"{name}/").items():
            value = torch.tensor(array)
            if kind.removeprefix("max_").startswith("exp_avg"):  # fused Adam would write beyond a shorter moment
                require_shapes({f"{name}/{kind}": array}, {f"{name}/{kind}": weight}, advice)
            if kind != "step" and value.shape == weight.shape:
                # Fused Adam pairs numbers by their place in memory, so a moment needs its weight's layout.
                value = torch.empty_like(weight).copy_(value)
            state.setdefault(index, {})[kind] = value
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
