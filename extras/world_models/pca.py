"""--components: C reads whitened principal components of its inputs."""

from typing import Any

import torch
from torch import Tensor, nn

from common.mpi_tools import RankPool
from extras.world_models.dataset import Dataset, states_before


class Pca(nn.Module):
    """C stays linear, but the search has fewer weights, all on one scale."""

    centre: Tensor  # the mean of the inputs
    basis: Tensor  # their whitened principal axes

    def __init__(self, args: Any) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(args.input_size))
        self.register_buffer("basis", torch.eye(args.input_size, args.components))

    def forward(self, inputs: Tensor) -> Tensor:
        return (inputs - self.centre) @ self.basis

    def fit(self, inputs: Tensor) -> None:
        self.centre = inputs.mean(0)
        covariance = torch.atleast_2d(inputs.double().T.cov(correction=0))
        variance, axes = torch.linalg.eigh(covariance)  # in ascending order
        whitened = axes / (variance + 1e-4).sqrt()
        self.basis = whitened[:, -self.basis.shape[1] :].float().contiguous()


@torch.no_grad()
def fit_pca(agent: Any, dataset: Dataset, ranks: RankPool) -> None:
    """Whiten the inputs that C would have had in the first episodes, and tell the ranks. A loaded C keeps its axes."""
    args = agent.args
    if args.load_model and not args.load_partly:
        return
    batch = dataset.batch(range(min(args.collect_episodes, args.episodes_per_iteration)))
    z = batch.latents(args.sample_latent)
    state = states_before(agent.memory, z, batch)
    agent.controller.pca.fit(agent.controller.inputs(z[:-1][batch.valid.bool()], state))
    ranks.broadcast(agent)
