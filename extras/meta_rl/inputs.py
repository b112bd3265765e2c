"""Further inputs of the time step encoder: the previous observation, Fourier features, normalisation and pictures."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from common.torchrun import sum_over_ranks
from envs.trial_rows import Picture, TrialShape
from extras.meta_rl.steps import Steps


def with_further_inputs(plain: Any, args: Any, shape: TrialShape) -> Any:
    """The script's `plain` inputs, wrapped if a flag or the environment asks for more."""
    wanted = args.previous_observation or args.frequencies or args.normalize_inputs or shape.pictures
    return FurtherInputs(plain, args, shape) if wanted else plain


class FurtherInputs(nn.Module):
    """Maps `Steps` to [N, size], as the `plain` inputs do, which begin with the observation."""

    def __init__(self, plain: Any, args: Any, shape: TrialShape) -> None:
        super().__init__()
        self.args = args
        self.plain = plain
        self.observation_size = shape.observation_size
        previous_size = shape.observation_size if args.previous_observation else 0
        fourier_size = 2 * args.frequencies * (shape.observation_size + previous_size)
        num_features = plain.size + previous_size + fourier_size
        self.norm = InputNorm(num_features) if args.normalize_inputs else nn.Identity()
        self.picture_encoders = nn.ModuleList(ConvEncoder(args, picture) for picture in shape.pictures)
        self.size = num_features + len(shape.pictures) * args.width

    def forward(self, steps: Steps) -> Tensor:
        observation, rest = self.plain(steps).tensor_split([self.observation_size], 1)
        if self.args.previous_observation:
            observation = torch.cat([observation, steps.previous_observation], 1)
        frequencies = math.pi * 2 ** torch.arange(self.args.frequencies, device=observation.device)
        phases = (observation[:, :, None] * frequencies).flatten(1)
        features = self.norm(torch.cat([observation, rest, phases.sin(), phases.cos()], 1))
        pictures = [encoder(picture) for encoder, picture in zip(self.picture_encoders, steps.pictures, strict=True)]
        return torch.cat([features, *pictures], 1)


class InputNorm(nn.Module):
    """Standardises each feature [..., features] by a running mean and variance, which follow the training batches."""

    mean: Tensor
    variance: Tensor
    count: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("variance", torch.ones(size))
        self.register_buffer("count", torch.zeros(()))

    def update(self, x: Tensor) -> None:  # [samples, features]
        samples = sum_over_ranks(x.new_full((), len(x)))
        mean = sum_over_ranks(x.sum(0)) / samples
        variance = sum_over_ranks((x - mean).square().sum(0)) / samples
        self.count += 1
        beta = 1e-4
        rate = -beta / torch.expm1(self.count * math.log1p(-beta))  # beta / (1 - (1 - beta)^count), as in PopArt
        shift = mean - self.mean
        self.mean += rate * shift
        # The variance of a mixture of the old data and the batch. The clamps guard against rounding at a rate of 1.
        between_means = (1 - rate).clamp(min=0) * shift**2
        self.variance.lerp_(variance + between_means, rate.clamp(max=1))

    def forward(self, x: Tensor) -> Tensor:
        if self.training:
            self.update(x.flatten(0, -2))
        floor = (1e-4 * self.mean) ** 2 + 1e-30  # relative, so that tiny readings count too
        return ((x - self.mean) * (self.variance + floor).rsqrt()).clamp(-10, 10)


class ConvEncoder(nn.Module):
    """The Nature CNN (Mnih et al. 2015), or one 3 x 3 convolution for a picture that is too small for it."""

    def __init__(self, args: Any, picture: Picture) -> None:
        super().__init__()
        height, width, channels = picture.shape
        self.norm = InputNorm(channels) if args.normalize_inputs else nn.Identity()
        self.layers = nn.Sequential()
        is_small = min(height, width) < 36
        for features, size, stride in [(16, 3, 1)] if is_small else [(32, 8, 4), (64, 4, 2), (64, 3, 1)]:
            self.layers.extend([nn.Conv2d(channels, features, size, stride), nn.LeakyReLU(inplace=True)])
            height, width, channels = (height - size) // stride + 1, (width - size) // stride + 1, features
        self.layers.extend([nn.Flatten(), nn.Linear(height * width * channels, args.width), nn.LayerNorm(args.width)])

    def forward(self, picture: Tensor) -> Tensor:  # [N, height, width, channels] -> [N, D]
        x = picture / 255 if picture.dtype == torch.uint8 else picture
        return self.layers(self.norm(x).permute(0, 3, 1, 2))
