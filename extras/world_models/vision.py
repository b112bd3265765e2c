"""Our other kinds of --vision. Each has the interface of the script's `Vae`: encode, decode, losses and backward."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from extras.world_models.dataset import device_of, reparameterise, to_images

VisionKind = Literal["patch-vae", "sprite-vae", "split-vae", "none"]

_BRIGHT = 0.62  # little but fire is redder than this


def kl_from_prior(mu: Tensor, logvar: Tensor) -> Tensor:  # [B, Z] -> [B]
    """KL(N(mu, exp(logvar)) || N(0, I))."""
    return -0.5 * (1 + logvar - mu.square() - logvar.exp()).sum(-1)


def bright_pixel_loss(args: Any, squared_error: Tensor, images: Tensor) -> Tensor:
    """A frame's bright pixels share their weight, or one explosion would outweigh a thousand distant fireballs."""
    bright = (images[:, :1] > _BRIGHT).float()  # [B, 1, 64, 64]
    count = bright.sum((1, 2, 3), keepdim=True)
    weights = bright * (8 / (8 + count))
    return args.bright_weight * (squared_error * weights).sum() / len(images)


class Vision(nn.Module, ABC):
    def __init__(self, args: Any) -> None:
        super().__init__()
        self.args = args
        self.encoder, self.decoder = self.build(args.vision_width, args.latent_size)

    @abstractmethod
    def build(self, width: int, latent: int) -> tuple[nn.Module, nn.Module]:
        """The encoder and the decoder."""

    def calibrate(self, images: Tensor) -> None:
        """Sees some images before training."""

    def kl_loss(self, kl: Tensor) -> Tensor:
        free_bits = self.args.kl_tolerance * self.args.latent_size
        return kl.clamp(min=free_bits).mean()

    def backward(self, losses: Mapping[str, Tensor]) -> None:
        losses["vision"].backward()


def calibrate(vae: Any, frames: np.ndarray) -> None:
    """Show up to 2,000 of the frames to a V that measures them before it trains."""
    if hasattr(vae, "calibrate"):
        vae.calibrate(to_images(frames[:: 1 + len(frames) // 2000], device_of(vae)))


class PatchVae(Vision):
    """Kernels as large as their strides make every layer a matrix product, which suits a CPU."""

    def build(self, width: int, latent: int) -> tuple[nn.Module, nn.Module]:
        encoder = nn.Sequential(
            nn.Conv2d(3, width, 4, stride=4),  # 16 x 16
            nn.ReLU(inplace=True),
            nn.Conv2d(width, 2 * width, 2, stride=2),  # 8 x 8
            nn.ReLU(inplace=True),
            nn.Flatten(),
            nn.Linear(128 * width, 12 * width),
            nn.ReLU(inplace=True),
            nn.Linear(12 * width, 2 * latent),
        )
        decoder = nn.Sequential(
            nn.Linear(latent, 12 * width),
            nn.ReLU(inplace=True),
            nn.Linear(12 * width, 128 * width),
            nn.ReLU(inplace=True),
            nn.Unflatten(1, (2 * width, 8, 8)),
            nn.ConvTranspose2d(2 * width, width, 2, stride=2),  # 16 x 16
            nn.ReLU(inplace=True),
            nn.ConvTranspose2d(width, 3, 4, stride=4),  # 64 x 64
        )
        return encoder, decoder

    def encode(self, images: Tensor) -> tuple[Tensor, Tensor]:
        normalised = (images - 0.4).mul_(6)  # the games' pixels then have about mean 0 and variance 1
        return self.encoder(normalised).chunk(2, -1)

    def decode(self, z: Tensor) -> Tensor:
        return self.decoder(z).sigmoid()

    def losses(self, images: Tensor) -> dict[str, Tensor]:
        """The paper's loss."""
        mu, logvar = self.encode(images)
        decoded = self.decode(reparameterise(mu, logvar))
        squared_error = functional.mse_loss(decoded, images, reduction="none")
        kl = kl_from_prior(mu, logvar)
        reconstruction = squared_error.sum() / len(images)
        loss = reconstruction
        if self.args.bright_weight:
            loss = loss + bright_pixel_loss(self.args, squared_error, images)
        return {"vision": loss + self.kl_loss(kl), "reconstruction": reconstruction, "kl": kl.mean()}


class SpriteVae(PatchVae):
    """A plain VAE spends z on what is large, and loses a ball. Here each small thing counts as much.

    It codes the foreground: what differs from the mean frame. A linear path codes a blurred sketch of it as well, which
    is learned at once, and makes z change smoothly as things move.
    """

    background: Tensor  # [3, 64, 64]
    contrast: Tensor  # a frame's greatest difference from it, on average
    sprite_weight = 1000  # of all the pixels of a small thing together, where a plain pixel has 1
    sketch_weight = 20

    def __init__(self, args: Any) -> None:
        super().__init__(args)
        self.register_buffer("background", torch.zeros(3, 64, 64))
        self.register_buffer("contrast", torch.ones(()))
        self.sketch_encoder = nn.Linear(3 * 16 * 16, args.latent_size)
        self.sketch_decoder = nn.Linear(args.latent_size, 3 * 16 * 16)
        for weight in self.sketch_decoder.parameters():
            weight.data *= 0.1

    def calibrate(self, images: Tensor) -> None:
        self.background.copy_(images.mean(0))
        self.contrast.copy_((images - self.background).abs().amax((1, 2, 3)).mean() + 1e-3)

    def split(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The foreground, and its sketch at 16 x 16, in which small things are amplified."""
        foreground = (images - self.background) / self.contrast
        coarse = functional.avg_pool2d(foreground, 4)  # [B, 3, 16, 16]
        nearby = 25 * local_mean(coarse.abs().mean(1, keepdim=True), 5)  # [B, 1, 16, 16] sum over a 5 x 5 window
        normalised = 20 * coarse / (nearby + 0.1).sqrt()  # local contrast normalisation
        sketch = local_mean(local_mean(normalised, 3), 5)  # two box blurs
        return foreground, sketch.flatten(1)

    def posterior(self, foreground: Tensor, sketch: Tensor) -> tuple[Tensor, Tensor]:
        mu, logvar = self.encoder(4 * foreground).chunk(2, -1)
        return mu + self.sketch_encoder(sketch), logvar - 4  # the offset makes the initial posterior narrow

    def encode(self, images: Tensor) -> tuple[Tensor, Tensor]:
        return self.posterior(*self.split(images))

    def decode(self, z: Tensor) -> Tensor:
        return (self.background + self.contrast * self.decoder(z)).clamp(0, 1)

    def losses(self, images: Tensor) -> dict[str, Tensor]:
        foreground, sketch = self.split(images)
        mu, logvar = self.posterior(foreground, sketch)
        z = reparameterise(mu, logvar)
        detail = (foreground - local_mean(foreground, 5)).abs().mean(1, keepdim=True)
        weight = 1 + self.sprite_weight * shared_locally(detail)
        pixel_loss = (weight * (self.decoder(z) - foreground).square()).sum() / len(images)
        sketch_loss = (self.sketch_decoder(z) - sketch).square().sum() / len(images)
        kl = kl_from_prior(mu, logvar)
        loss = pixel_loss + self.sketch_weight * sketch_loss + self.kl_loss(kl)
        return {"vision": loss, "pixels": pixel_loss, "sketch": sketch_loss, "kl": kl.mean()}


def local_mean(images: Tensor, size: int) -> Tensor:
    """Over the square of this size round each pixel, as two matrix products."""
    places = torch.arange(images.shape[-1], device=images.device)
    near = ((places[:, None] - places).abs() <= size // 2).to(images.dtype)
    near = near / near.sum(1, keepdim=True)
    return near @ images @ near.T


def shared_locally(amount: Tensor) -> Tensor:  # [B, 1, 64, 64]
    """Weights that add up to about 1 in any square of 15 pixels that holds something, be it small or large."""
    return amount / (15**2 * local_mean(amount, 15) + 0.5)


class SplitVae(Vision):
    """A few dimensions of z code the room, and the rest the fire: its bright pixels.

    In one entangled code, M's doubt about a new fireball also blurs where the player stands, and the dream falls apart.
    """

    room_size = 3  # dimensions of z
    fire_shape = (5, 32)  # rows and columns of the grid in which bright pixels are counted
    room_mean = 0.33  # these two give the room's pixels about mean 0 and variance 1
    room_gain = 6
    room_brightest = 0.55  # the room's pixels are clipped here, which removes the highlights
    room_weight = 2  # in the loss, where the fire has --bright-weight

    def build(self, width: int, latent: int) -> tuple[nn.Module, nn.Module]:
        room_pixels = 3 * 16 * 16
        room_encoder = nn.Sequential(
            nn.Linear(room_pixels, 4 * width),
            nn.ReLU(inplace=True),
            nn.Linear(4 * width, 2 * self.room_size),
        )
        room_decoder = nn.Sequential(
            nn.Linear(self.room_size, 4 * width),
            nn.ReLU(inplace=True),
            nn.Linear(4 * width, 4 * width),
            nn.ReLU(inplace=True),
            nn.Linear(4 * width, room_pixels),
        )
        fire_cells = math.prod(self.fire_shape)
        fire_size = latent - self.room_size
        self.fire_logvar = nn.Parameter(torch.full([fire_size], -3.0))
        encoder = nn.ModuleDict({"room": room_encoder, "fire": nn.Linear(fire_cells, fire_size)})
        decoder = nn.ModuleDict({"room": room_decoder, "fire": nn.Linear(fire_size, fire_cells)})
        return encoder, decoder

    def split(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The frame at 16 x 16 without its highlights, and the log of the number of bright pixels in each cell."""
        room = functional.avg_pool2d(images, 4).clamp(max=self.room_brightest)  # [B, 3, 16, 16]
        room = self.room_gain * (room.flatten(1) - self.room_mean)

        bright = (images[:, 0] > _BRIGHT).float()
        bright = functional.pad(bright, (1, 1, 8, 8))  # [B, 80, 66], to fit 5 bands of 16 rows and 32 windows of 4
        bands = bright.unflatten(1, (5, 16)).sum(2)  # [B, 5, 66]
        window = bands.new_tensor([0.25, 0.75, 0.75, 0.25])  # neighbouring cells overlap, so the fire moves smoothly
        fire = bands.unfold(-1, 4, 2) @ window  # [B, 5, 32]
        return room, fire.log1p().flatten(1)

    def posterior(self, room: Tensor, fire: Tensor) -> tuple[Tensor, Tensor]:
        room_encoder, fire_encoder = self.encoder.children()
        room_mu, room_logvar = room_encoder(room).chunk(2, -1)
        fire_mu = fire_encoder(fire)
        mu = torch.cat([room_mu, fire_mu], -1)
        logvar = torch.cat([room_logvar, self.fire_logvar.expand_as(fire_mu)], -1)
        return mu, logvar

    def reconstruct(self, z: Tensor) -> list[Tensor]:
        """The room and the fire, as `split` gives them."""
        room_decoder, fire_decoder = self.decoder.children()
        room_z, fire_z = z.tensor_split([self.room_size], -1)
        return [room_decoder(room_z), fire_decoder(fire_z)]

    def encode(self, images: Tensor) -> tuple[Tensor, Tensor]:
        return self.posterior(*self.split(images))

    def decode(self, z: Tensor) -> Tensor:
        """Paint the fire over the room. This is for pictures only: the loss compares the two parts."""
        room, fire = self.reconstruct(z)
        room = room.unflatten(1, (3, 16, 16)) / self.room_gain + self.room_mean
        room = functional.interpolate(room, 64, mode="bilinear")
        fire = fire.unflatten(1, (1, *self.fire_shape))
        fire = functional.interpolate(fire, (80, 64), mode="bilinear")
        opacity = (fire[:, :, 8:-8] - 0.3).clamp(0, 1)
        fire_colour = room.new_tensor([1.0, 0.95, 0.5])[:, None, None]
        return room.lerp(fire_colour, opacity).clamp(0, 1)

    def losses(self, images: Tensor) -> dict[str, Tensor]:
        room, fire = self.split(images)
        mu, logvar = self.posterior(room, fire)
        decoded_room, decoded_fire = self.reconstruct(reparameterise(mu, logvar))
        room_loss = (decoded_room - room).square().sum() / len(images)
        fire_loss = (decoded_fire - fire).square().sum() / len(images)
        kl = kl_from_prior(mu, logvar)
        loss = self.room_weight * room_loss + self.args.bright_weight * fire_loss + self.kl_loss(kl)
        return {"vision": loss, "room": room_loss, "fire": fire_loss, "kl": kl.mean()}


class Standardiser(Vision):
    """In place of V, for vector observations [B, Z]. Its z has mean 0 and variance 1, and next to no noise."""

    mean: Tensor
    deviation: Tensor

    def build(self, width: int, latent: int) -> tuple[nn.Module, nn.Module]:
        self.register_buffer("mean", torch.zeros(latent))
        self.register_buffer("deviation", torch.ones(latent))
        return nn.Identity(), nn.Identity()

    def calibrate(self, images: Tensor) -> None:
        deviation = images.std(0, correction=0)
        self.mean.copy_(images.mean(0))
        self.deviation.copy_(torch.where(deviation > 1e-6 * self.mean.abs(), deviation, 1.0))

    def encode(self, images: Tensor) -> tuple[Tensor, Tensor]:
        z = ((images - self.mean) / self.deviation).clamp(-100, 100)
        return z, torch.full_like(z, -10.0)

    def decode(self, z: Tensor) -> Tensor:
        """For pictures only: a bar for each number, from -3 to 3."""
        bars = functional.interpolate(z[:, None], 64)[:, None]  # [B, 1, 1, 64]
        height = torch.linspace(3, -3, 64, device=z.device)[:, None]
        return (height * (bars - height) > 0).to(z.dtype).expand(-1, 3, -1, -1)

    def losses(self, images: Tensor) -> dict[str, Tensor]:
        return {}

    def backward(self, losses: Mapping[str, Tensor]) -> None:
        """It has no weights."""


VISION_KINDS: dict[str, Any] = {
    "patch-vae": PatchVae,
    "sprite-vae": SpriteVae,
    "split-vae": SplitVae,
    "none": Standardiser,
}
