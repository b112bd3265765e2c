"""A GRU in place of the transformer's blocks, and a path around the memory. Both have the methods of `Block`.

Shapes: B environments, T steps of a rollout, S segments, G steps of a segment, D model width, F encoder width.
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from extras.ppo_trxl.layers import dense


class GRU(nn.Module):
    """The baseline of --seq-model rnn (Cho et al. 2014). It records its hidden state, and remembers the last one."""

    args: Any

    def setup(self) -> None:
        self.from_input = dense(self.args, 3 * self.args.width)
        self.from_hidden = dense(self.args, 3 * self.args.width, kernel_init=nn.initializers.orthogonal())

    def cell(self, hidden: jax.Array, from_input: jax.Array, age: jax.Array) -> jax.Array:
        hidden = jnp.where(age[..., None] == 0, 0.0, hidden)  # an episode begins with none
        x_r, x_z, x_h = jnp.split(from_input, 3, axis=-1)
        h_r, h_z, h_h = jnp.split(self.from_hidden(hidden), 3, axis=-1)
        reset = nn.sigmoid(x_r + h_r)
        update = nn.sigmoid(x_z + h_z)
        candidate = jnp.tanh(x_h + reset * h_h)
        return (1 - update) * candidate + update * hidden

    def empty_memory(self, num_envs: int) -> jax.Array:
        return jnp.zeros((num_envs, 1, self.args.width))

    def start(self, memory: jax.Array) -> jax.Array:  # [B, 1, D] -> [B, D]
        return memory[:, 0]

    def step(self, x: jax.Array, hidden: jax.Array, age: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        hidden = self.cell(hidden, self.from_input(x), age)
        return hidden, hidden, hidden

    def unroll(self, x: jax.Array, history: jax.Array, age: jax.Array) -> jax.Array:
        """Truncated backpropagation through time: each segment starts from the state that was recorded while acting."""
        segment_length = self.args.window_grad
        before_each_step = history[:, :-1]  # [B, T, D]
        first_hidden = jax.lax.stop_gradient(before_each_step[:, ::segment_length])  # [B, S, D]
        age = age.reshape(len(age), -1, segment_length)  # [B, S, G]

        def step(gru: GRU, hidden: jax.Array, from_input: jax.Array, age: jax.Array) -> Any:
            hidden = gru.cell(hidden, from_input, age)
            return hidden, hidden

        scan = nn.scan(step, variable_broadcast="params", split_rngs={"params": False}, in_axes=2, out_axes=2)
        _, outputs = scan(self, first_hidden, self.from_input(x.reshape(*age.shape, -1)), age)
        return outputs.reshape(x.shape)


class SkipConnection(nn.Module):
    """For --frame-width: a wide embedding [..., F] of the present observation goes to the heads beside the output of a
    narrow memory, whose input is a projection of it. The design is that of Dedieu et al. 2025 (arXiv:2502.01591).
    """

    inner: Any
    args: Any

    def setup(self) -> None:
        nn.share_scope(self, self.inner)  # so that its weights have the same names as without this wrapper
        self.frame_norm = nn.LayerNorm()
        self.from_frame = dense(self.args, self.args.width)

    def empty_memory(self, num_envs: int) -> Any:
        return self.inner.empty_memory(num_envs)

    def start(self, memory: Any) -> Any:
        return self.inner.start(memory)

    def step(self, x: jax.Array, cache: Any, age: jax.Array) -> tuple[jax.Array, Any, Any]:
        present = nn.relu(self.frame_norm(x))
        remembered, cache, record = self.inner.step(self.from_frame(present), cache, age)
        return jnp.concatenate([present, remembered], axis=-1), cache, record

    def unroll(self, x: jax.Array, history: Any, age: jax.Array) -> jax.Array:
        present = nn.relu(self.frame_norm(x))
        remembered = self.inner.unroll(self.from_frame(present), history, age)
        return jnp.concatenate([present, remembered], axis=-1)
