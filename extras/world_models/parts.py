"""V for an observation that is more than one plain picture. Its frames are bytes [B, size]: see `FrameFormat`."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from envs.pixels.gym_frames import Part
from extras.world_models.vision import Standardiser


def make_vision(kind: Callable[[Any], nn.Module], args: Any, parts: Sequence[Part]) -> Any:
    """A V of this `kind`, or one for each picture if the game's frames have `parts`."""
    return VisionOfParts(kind, args, parts) if parts else kind(args)


class VisionOfParts(nn.Module):
    """z is the latents of each picture, and then the standardised numbers. It decodes to the first picture."""

    black: Tensor  # [parts, 3] of a picture without bounds: the least of the collected values, in each colour
    white: Tensor

    def __init__(self, kind: Callable[[Any], nn.Module], args: Any, parts: Sequence[Part]) -> None:
        super().__init__()
        self.parts = parts
        self.picture_size = args.latent_per_picture
        self.models: Any = nn.ModuleList(
            kind(replace(args, latent_size=self.picture_size))
            if part.is_picture
            else Standardiser(SimpleNamespace(vision_width=0, latent_size=part.shape[0]))
            for part in parts
        )
        self.register_buffer("black", torch.zeros(len(parts), 3))
        self.register_buffer("white", torch.ones(len(parts), 3))

    def unpack(self, frames: Tensor) -> list[Tensor]:
        """Each part, as it was packed."""
        arrays = frames.split([part.num_bytes for part in self.parts], -1)
        return [
            array.contiguous().view(getattr(torch, part.dtype)).unflatten(-1, part.shape)
            for array, part in zip(arrays, self.parts, strict=True)
        ]

    def split(self, frames: Tensor) -> list[Tensor]:
        """Each model's input: images [B, 3, 64, 64] from 0 to 1, or numbers."""
        inputs = self.unpack(frames)
        for index, part in enumerate(self.parts):
            if part.is_picture:
                black, white = (0, 255) if part.dtype == "uint8" else (self.black[index], self.white[index])
                inputs[index] = ((inputs[index] - black) / (white - black)).clamp(0, 1).permute(0, 3, 1, 2)
        return inputs

    def calibrate(self, frames: Tensor) -> None:
        for index, (part, array) in enumerate(zip(self.parts, self.unpack(frames), strict=True)):
            if part.is_picture and part.dtype != "uint8":
                least, most = array.flatten(0, 2).aminmax(dim=0)
                self.black[index] = least
                self.white[index] = most.where(most > least, math.inf)  # a colour that never changes is black
        for model, inputs in zip(self.models, self.split(frames), strict=True):
            if hasattr(model, "calibrate"):
                model.calibrate(inputs)

    def encode(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        posteriors = [model.encode(inputs) for model, inputs in zip(self.models, self.split(frames), strict=True)]
        mu, logvar = zip(*posteriors, strict=True)
        return torch.cat(mu, -1), torch.cat(logvar, -1)

    def decode(self, z: Tensor) -> Tensor:
        return self.models[0].decode(z[:, : self.picture_size])

    def losses(self, frames: Tensor) -> dict[str, Tensor]:
        return {
            f"picture_{index}/{name}": loss
            for index, inputs in enumerate(self.split(frames))
            for name, loss in self.models[index].losses(inputs).items()
        }

    def backward(self, losses: Mapping[str, Tensor]) -> None:
        for index, model in enumerate(self.models):
            prefix = f"picture_{index}/"
            model.backward({name.removeprefix(prefix): x for name, x in losses.items() if name.startswith(prefix)})


def first_picture(vae: Any, images: Tensor) -> Tensor:
    """That which `vae.decode` reconstructs."""
    return vae.split(images)[0] if isinstance(vae, VisionOfParts) else images
