"""M's options against a controller that exploits its errors: --layer-norm, the two dropouts, and --buttons.

Shapes: T steps, B episodes, Z latent size, A action size, H hidden size.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from extras.world_models.lstm import LSTM
from extras.world_models.seeds import dropout_masks


class RegularisedLSTM(LSTM):
    """In place of M's `nn.LSTM`, whose input [T, B, Z + A] is z and the action.

    A dropout mask [B, Z + H] multiplies the z and the h that each step reads. Training draws one for each episode.
    """

    def __init__(self, args: Any, input_size: int) -> None:
        width = args.memory_width
        super().__init__(input_size, width)
        self.args = args
        self.gate_norm = nn.GroupNorm(4, 4 * width) if args.layer_norm else nn.Identity()  # a layer norm for each gate
        self.cell_norm = nn.LayerNorm(width) if args.layer_norm else nn.Identity()
        self.dream_mask: Tensor | None = None  # `WithDreamDropout` sets it for one step

    def forward(self, input: Any, hx: Any = None) -> Any:
        args = self.args
        z, action = input.tensor_split([args.latent_size], -1)
        if args.buttons:
            pressed = action.abs() > 0.3333
            action = torch.where(pressed, action.sign(), 0.0)
        mask = self.dream_mask
        if self.training and args.memory_dropout:
            mask = functional.dropout(z.new_ones(z.shape[1], args.latent_size + self.hidden_size), args.memory_dropout)
        if mask is None and not args.layer_norm:
            return super().forward(torch.cat([z, action], -1), hx)

        z_mask, h_mask = (1.0, 1.0) if mask is None else mask.tensor_split([args.latent_size], -1)
        (h,), (c,) = hx
        outputs = []
        for inputs in torch.cat([z * z_mask, action], -1):
            h, c = self.cell(inputs, h * h_mask, c)
            outputs.append(h)
        return torch.stack(outputs), (h[None], c[None])

    def cell(self, inputs: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
        """One step, written out to make room for layer norm (Ba et al. 2016)."""
        input_weight, hidden_weight, input_bias, hidden_bias = self.parameters(recurse=False)
        gates = self.gate_norm(inputs @ input_weight.T + h @ hidden_weight.T) + input_bias + hidden_bias
        input_gate, forget_gate, candidate, output_gate = gates.chunk(4, -1)
        c = forget_gate.sigmoid() * c + input_gate.sigmoid() * candidate.tanh()
        return output_gate.sigmoid() * self.cell_norm(c).tanh(), c


class _DreamState(NamedTuple):
    """M's state, and which dreams of the batch its rows belong to."""

    inner: Any
    live: Tensor

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)

    def select(self, rows: Tensor) -> "_DreamState":
        return _DreamState(self.inner.select(rows), self.live[rows])


class WithDreamDropout:
    """M, for one batch of dreams, with a new mask at each step (Wellmer and Kwok 2021, arXiv:2109.08342)."""

    def __init__(self, memory: Any) -> None:
        self._memory = memory
        self.predict = memory.predict

    def dream_start(self, seeds: np.ndarray) -> tuple[Tensor, Tensor, _DreamState]:
        args = self._memory.args
        self._masks = dropout_masks(seeds, args.latent_size + args.memory_width, args.dream_dropout)
        mu, logvar, state = self._memory.dream_start(seeds)
        return mu, logvar, _DreamState(state, live=torch.arange(len(seeds)))

    def step(self, z: Tensor, action: Tensor, state: _DreamState) -> _DreamState:
        lstm = self._memory.lstm
        lstm.dream_mask = next(self._masks)[state.live]
        try:
            return _DreamState(self._memory.step(z, action, state.inner), state.live)
        finally:
            lstm.dream_mask = None
