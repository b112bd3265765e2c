"""The processes that torchrun starts, and sums over them. Without torchrun there is one, and a sum changes nothing."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, distributed

from common import machine, messages
from common.errors import require
from common.torch_tools import pick_device


@dataclass(frozen=True)
class Ranks:
    """This process's device, and its place among the `size` processes of the job."""

    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    @property
    def share(self) -> slice:
        """This rank's part of a list that all ranks hold."""
        return slice(self.rank, None, self.size)

    def say(self, message: str) -> None:
        if self.is_leader:
            messages.say(message)

    def gather(self, number: int) -> list[int]:
        """Every rank's number."""
        numbers = torch.zeros(self.size, dtype=torch.int64, device=self.device)
        numbers[self.rank] = number
        return sum_over_ranks(numbers).tolist()


@contextmanager
def torchrun_ranks(wanted_device: str, num_threads: int | None = None) -> Iterator[Ranks]:
    """Join the job. Without OMP_NUM_THREADS, the processes of a machine share its cores equally."""
    torch.set_num_threads(num_threads or machine.default_threads(machine.local_processes()))
    device = pick_device(wanted_device)
    ranks = Ranks(device, rank=int(os.environ.get("RANK", 0)), size=int(os.environ.get("WORLD_SIZE", 1)))
    if device.type == "cuda":
        enough = machine.local_processes() <= torch.cuda.device_count()
        require(enough, "each process needs a GPU of its own: lower --nproc-per-node, or give --device cpu")
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
        torch.set_float32_matmul_precision("high")
    if ranks.size > 1:
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield ranks
    finally:
        if ranks.size > 1:
            distributed.destroy_process_group()


def sum_over_ranks(x: Tensor) -> Tensor:
    """All-reduce `x` in place, and return it."""
    if distributed.is_initialized():
        distributed.all_reduce(x)
    return x


def sum_gradients_over_ranks(parameters: Sequence[Tensor]) -> None:
    """All-reduce the gradients, as one message."""
    if not distributed.is_initialized():
        return
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    total = sum_over_ranks(torch.cat([gradient.flatten() for gradient in gradients]))
    parts = total.split([gradient.numel() for gradient in gradients])
    for gradient, part in zip(gradients, parts, strict=True):
        gradient.copy_(part.view_as(gradient))
