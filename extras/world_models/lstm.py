"""An LSTM for code that both trains on sequences and acts one step at a time."""

from typing import Any

import torch
from torch import Tensor, nn


class LSTM(nn.LSTM):
    """`nn.LSTM`, with all its options. In `eval` mode, one step of a plain layer skips the set-up for a sequence."""

    def forward(self, input: Any, hx: tuple[Tensor, Tensor] | None = None) -> Any:
        is_plain = self.num_layers == 1 and not (self.bidirectional or self.proj_size or self.batch_first)
        is_one_step = isinstance(input, Tensor) and input.dim() == 3 and len(input) == 1
        if self.training or hx is None or not (is_plain and is_one_step):
            return super().forward(input, hx)
        biases = (self.bias_ih_l0, self.bias_hh_l0) if self.bias else ()
        weights: Any = (self.weight_ih_l0, self.weight_hh_l0, *biases)
        h, c = torch.lstm_cell(input[0], (hx[0][0], hx[1][0]), *weights)
        return h[None], (h[None], c[None])
