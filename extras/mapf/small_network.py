"""--network small: linear layers only, which learn in minutes on a CPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from envs.mapf.views import NUM_PLANES, VECTOR_SIZE
from envs.mapf.worlds import NUM_LEVELS
from extras.mapf.linear import ConcatLinear

_VECTOR_FEATURES = 12


class SmallBackbone(nn.Module):
    """The script's `Backbone` without convolutions or attention: the planes and the three hops go in as they are."""

    head_gain = 0.1

    def __init__(self, args: Any, message_hops: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        width = args.width
        self.message_hops = message_hops
        self.vector_encoder = nn.Linear(VECTOR_SIZE, _VECTOR_FEATURES)
        self.message = nn.Linear(VECTOR_SIZE + NUM_LEVELS, args.message_width)
        features = NUM_PLANES * args.view**2 + args.rules.num_hints + _VECTOR_FEATURES + 3 * args.message_width
        self.merge = ConcatLinear(features, width)
        self.residual = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))

    def forward(self, observation: Any) -> Tensor:  # tensors [S, N, ...] -> [S * N, width]
        goal_and_svo = torch.cat([observation.vector, observation.svo], dim=-1)
        message = self.message(goal_and_svo).relu()
        hops = self.message_hops(message, observation.partner).flatten(1)

        planes = observation.planes.flatten(0, 1).to(hops).flatten(1)
        hints = observation.hints.flatten(0, 1).to(hops) / 255
        vector_features = self.vector_encoder(observation.vector).relu().flatten(0, 1)
        x = self.merge(planes, hints, torch.cat([vector_features, hops], dim=-1))
        return (x + self.residual(x)).relu()
