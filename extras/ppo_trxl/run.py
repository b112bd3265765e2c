"""A `Run` whose state is a named tuple of JAX arrays on a mesh, and whose environments may live in other processes."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, Self

import jax
import numpy as np
from jax.sharding import Mesh

from common import jax_tools
from common.run import Run, starting_weights
from extras.ppo_trxl.memory_estimate import require_memory, require_planned_memory
from extras.ppo_trxl.spaces import spaces_of

PARAMS_PREFIX = "params/"  # of the weights in a checkpoint


class JaxRun(Run):
    """`init_state(agent, seed)` makes the state. It needs the fields `params` and `episodes`, and all are saved."""

    def __init__(self, agent: Any, init_state: Callable[..., Any], mesh: Mesh) -> None:
        args = agent.args
        self._agent = agent
        self._mesh = mesh
        self._init = jax.jit(partial(init_state, agent))
        self._shapes = self._init.eval_shape(np.uint32(args.seed))
        require_memory(args, self._shapes, mesh)
        weights = starting_weights(args, args.load_model)  # None if the run resumes from a checkpoint of its own
        self._loaded = weights and jax_tools.from_tensors(self._shapes.params, weights, PARAMS_PREFIX)
        self._bytes_needed = 0.0
        self._resources = ExitStack()
        super().__init__(
            args,
            args.num_iterations,
            args.steps_per_iteration,
            jax_tools.to_tensors,
            policy_prefix=PARAMS_PREFIX,
            leader=args.process_id == 0,
            gather=jax_tools.gather_numbers,
            spaces=spaces_of(agent.env).to_json(),
        )

    def __enter__(self) -> Self:
        super().__enter__()
        self._resources.enter_context(closing(self._agent.env))
        self._resources.enter_context(jax_tools.inspecting_programs(self._check_memory))
        return self

    def __exit__(self, *exception: Any) -> bool:  # type: ignore[override]
        with self._resources:
            return super().__exit__(*exception)

    def starting_state(self) -> Any:
        """The saved state on --resume, or else a new one, with the weights of --load-model if it is given."""
        args = self._agent.args
        backend = jax.default_backend()
        devices = f"{self._mesh.size} {backend} device(s)"
        self.say(f"{args.env_id}: {args.num_iterations:,} updates of {args.steps_per_iteration:,} steps on {devices}.")
        if backend == "cpu" and args.total_timesteps >= 10**8:
            self.say("This budget wants a GPU; --preset cpu is made for a CPU.")
        self.say("The first update compiles (a minute or two for Craftax the first time)...")

        state = jax_tools.from_tensors(self._shapes, self.saved) if self.saved else self._init(np.uint32(args.seed))
        if self._loaded:
            state = state._replace(params=self._loaded)
            self._loaded = None
        episodes = self._agent.env.start(state.episodes, self._mesh)  # on --resume, Gymnasium's are played again
        return jax_tools.put_on_mesh(state._replace(episodes=episodes), self._mesh)

    def record(self, state: Any, metrics: Mapping[str, float], work: int | None = None) -> None:
        if self._bytes_needed:  # all programs are now compiled
            self.say(f"Training needs about {self._bytes_needed / 2**30:.1f} GiB of memory.")
            self._bytes_needed = 0.0
        super().record(state, metrics, work)

    def _check_memory(self, program: Any) -> None:
        needed = require_planned_memory(self.args, jax_tools.planned_bytes(program), self._shapes, self._mesh)
        self._bytes_needed = max(self._bytes_needed, needed)
