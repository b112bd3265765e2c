"""A linear layer over several inputs."""

import torch
from torch import Tensor, nn


class ConcatLinear(nn.Linear):
    """`layer(a, b, c)` is `nn.Linear` on the concatenation of the matrices a, b and c.

    It multiplies part by part, so that no gradient is computed for the parts that are raw inputs.
    """

    def forward(self, *parts: Tensor) -> Tensor:
        weights = self.weight.split([part.shape[1] for part in parts], dim=1)
        output: Tensor = self.weight.new_zeros(()) if self.bias is None else self.bias
        for part, weight in zip(parts, weights, strict=True):
            output = torch.addmm(output, part, weight.T)
        return output
