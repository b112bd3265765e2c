"""Where dreams start: at recorded first frames, as in the paper, or under --dream-starts at any recorded step."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from extras.world_models.dataset import Dataset, states_before
from extras.world_models.stages import chunks, episodes_after

_COUNT = 2000


class DreamStarts(nn.Module):
    """It is saved with M, which can so dream without a data set."""

    rows: Tensor  # each is [mu, logvar] of a first frame, or [mu, logvar, h, c] of any step

    def __init__(self, args: Any) -> None:
        super().__init__()
        self.args = args
        row_size = 2 * args.latent_size
        if args.dream_starts == "anywhere":
            row_size += 2 * args.memory_width
        self.register_buffer("rows", torch.zeros(_COUNT, row_size, dtype=torch.half))

    def forward(self, seeds: np.ndarray) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """For each dream, the mu and logvar [B, Z] of its first z, and the LSTM's h and c [B, H] there."""
        rows = self.rows[seeds % _COUNT].float()
        posterior, state = rows.tensor_split([2 * self.args.latent_size], -1)
        if self.args.dream_starts == "first":
            state = rows.new_zeros(len(rows), 2 * self.args.memory_width)
        mu, logvar = posterior.chunk(2, -1)
        h, c = state.chunk(2, -1)
        return mu, logvar, h, c

    @torch.no_grad()
    def choose(self, memory: Any, dataset: Dataset, round_index: int) -> None:
        """From the latest episodes, which are the most like the controller's."""
        args = self.args
        latest = range(episodes_after(args, round_index))[-1000:]
        rows = []
        for numbers in chunks(latest, args.episodes_per_iteration):
            batch = dataset.batch(numbers)
            posterior = torch.cat([batch.mu, batch.logvar], -1)[:-1]  # [T, B, 2 Z]
            if args.dream_starts == "first":
                rows.append(posterior[0].clone())
            else:
                state = states_before(memory, batch.latents(args.sample_latent), batch)
                every_step = torch.cat([posterior[batch.valid.bool()], state.h, state.c], -1)
                chosen = torch.randint(len(every_step), [2 * len(numbers)])
                rows.append(every_step[chosen])
        starts = torch.cat(rows)
        self.rows.copy_(starts[torch.arange(_COUNT) % len(starts)])
