"""Encoders for pictures and for maps of tiles.

Flax names these modules after their classes, and derives their initial weights from those names.

Shapes: N tiles, E entries of a tile's embedding, F encoder width.
"""

import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from envs.craftax_games import GAMES
from envs.jax_env import JaxEnv
from envs.packed import Observation
from extras.ppo_trxl.bits_kernel import bits_dot
from extras.ppo_trxl.layers import dense
from extras.ppo_trxl.normalization import Normalized
from extras.ppo_trxl.tile_kernel import embed_tiles


class ConvEncoder(nn.Module):
    """The Nature CNN (Mnih et al. 2015), or one 3 x 3 convolution for a picture that is too small for it."""

    args: Any

    @nn.compact
    def __call__(self, picture: jax.Array) -> jax.Array:  # [..., height, width, channels] -> [..., F]
        x = picture / 255 if picture.dtype == jnp.uint8 else picture
        is_small = min(x.shape[-3:-1]) < 36
        layers = [(16, 3, 1)] if is_small else [(32, 8, 4), (64, 4, 2), (64, 3, 1)]
        for features, size, stride in layers:
            x = nn.relu(nn.Conv(features, (size, size), stride, padding="VALID")(x))
        return dense(self.args, self.args.encoder_width)(x.reshape(*x.shape[:-3], -1))


class TileEncoder(nn.Module):
    """For a map of N tiles with the same 0/1 features on each. One table gives every tile an embedding of size E.

    Most tiles are noise to a new agent. So the output sums two projections: of all tiles, each times a learned gain for
    its position, and of 4 attention heads ("glimpses") over the positions, with scores from `observation.values`.
    On Craftax the heads find the tile ahead.
    """

    args: Any
    env: JaxEnv

    @nn.compact
    def __call__(self, observation: Observation, bit_scale: np.ndarray) -> jax.Array:  # -> [..., F]
        num_tiles = self.env.num_tiles
        table_shape = (self.env.num_bits // num_tiles, self.args.tile_width)
        table = self.param("table", nn.initializers.normal(1.0), table_shape)
        tiles = embed_tiles(observation.bits, table, num_tiles)  # [..., E, N], centred over the N tiles
        batch_shape = tiles.shape[:-2]

        # Adam moves all weights at one pace. The factors 30 and 5 make the gains and the glimpses learn faster.
        log_gain = 30 * self.param("log_gain", nn.initializers.zeros, (num_tiles,))
        log_gain += np.log(bit_scale.reshape(num_tiles, -1).mean(-1))
        whole_map = 0.3 * jnp.exp(log_gain) * tiles

        steer = nn.Dense(4 * num_tiles, kernel_init=nn.initializers.normal(0.01), name="steer")
        scores = 5 * steer(observation.values).reshape(*batch_shape, 4, num_tiles)  # [..., 4 heads, N]
        scores += 3 * log_gain  # a prior for the positions with a high gain
        attention = jnp.split(nn.softmax(scores), 4, axis=-2)  # a CPU is faster with one glimpse at a time
        glimpses = jnp.concatenate([weights @ tiles.mT for weights in attention], axis=-2)  # [..., 4, E]

        x = dense(self.args, self.args.encoder_width, name="from_map")(whole_map.reshape(*batch_shape, -1))
        return x + dense(self.args, self.args.encoder_width, name="from_glimpses")(glimpses.reshape(*batch_shape, -1))


class MapEncoder(nn.Module):
    """Takes the place of the script's `Encoder`: a linear layer on the observation's numbers, plus a `TileEncoder`.

    A run that was stored with scaled inputs may have a linear layer on the map too.
    """

    args: Any
    env: JaxEnv

    @nn.compact
    def __call__(self, observation: Observation) -> jax.Array:  # -> [..., F]
        num_bits = self.env.num_bits
        num_values = observation.values.shape[-1]
        num_inputs = num_values if self.args.tile_width else num_bits + num_values
        initializer = nn.initializers.lecun_normal() if num_inputs else nn.initializers.zeros  # a map alone
        kernel = self.param("kernel", initializer, (num_inputs, self.args.encoder_width))
        bias = self.param("bias", nn.initializers.zeros, (self.args.encoder_width,))

        scale = input_scale(self.args, num_bits, num_values)
        x = (observation.values * scale[num_bits:]) @ kernel[num_inputs - num_values :] + bias
        if self.args.tile_width:
            return x + TileEncoder(self.args, self.env)(observation, scale[:num_bits])
        return x + bits_dot(observation.bits, kernel, scale)


class WithPictures(nn.Module):
    """Adds a `ConvEncoder` for each picture to an encoder of the observation's numbers."""

    inner: nn.Module
    args: Any

    def setup(self) -> None:
        nn.share_scope(self, self.inner)  # so that its weights have the same names as without this wrapper

    @nn.compact
    def __call__(self, observation: Observation) -> jax.Array:  # -> [..., F]
        if observation.values.shape[-1]:
            x = self.inner(observation)
        else:  # a linear layer without inputs
            self.param("kernel", nn.initializers.zeros, (0, self.args.encoder_width))
            x = self.param("bias", nn.initializers.zeros, (self.args.encoder_width,))
        for picture in observation.pictures:
            x += ConvEncoder(self.args)(picture)
        return x


def wrap_encoder(encoder: nn.Module, args: Any, env: JaxEnv) -> nn.Module:
    """The script's linear `encoder`, with what the environment and the flags of our additions ask for."""
    if args.frame_width:
        encoder = encoder.clone(width=args.frame_width)
    if (args.tile_width and env.num_tiles) or (args.scale_inputs and _craftax_game(env.num_bits)):
        encoder = MapEncoder(args, env)
    if env.has_pictures:
        encoder = WithPictures(encoder, args)
    return Normalized(encoder) if args.normalize_observations else encoder


def _craftax_game(num_bits: int) -> Any:
    return next((game for game in GAMES.values() if math.prod(game.view) == num_bits), None)


def input_scale(args: Any, num_bits: int, num_values: int) -> np.ndarray:  # [num_bits + num_values]
    """Ones, except in a Craftax run stored with `scale_inputs`, which amplifies the nearest tiles and the inventory."""
    scale = np.ones(num_bits + num_values, np.float32)
    game = _craftax_game(num_bits)
    if not args.scale_inputs or game is None:
        return scale
    rows, columns, channels = game.view
    distance = np.abs(np.arange(rows) - rows // 2)[:, None] + np.abs(np.arange(columns) - columns // 2)
    tiles = 4 / np.where(distance > 0, distance, 3) ** 1.5  # the tile under the player says little
    scale[:num_bits] = tiles.repeat(channels)
    if not args.normalize_observations:
        scale[num_bits : num_bits + sum(game.scalars)] = np.repeat([20, 5], game.scalars)
    return scale
