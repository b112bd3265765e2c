"""A `Run` whose state is a named tuple of JAX arrays on a mesh, and whose environments may live in other processes."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, Self

import jax
import numpy as np
from jax.sharding import Mesh

from common import jax_tools
from common.checkpoint import Tensors
from common.errors import require
from common.run import OnIteration, Run, not_exact, starting_weights
from extras.ppo_trxl.memory_estimate import require_memory, require_planned_memory
from extras.ppo_trxl.placement import beside_environment
from extras.ppo_trxl.spaces import spaces_of, with_room_for_actions

PARAMS_PREFIX = "params/"  # of the weights in a checkpoint


class JaxRun(Run):
    """`init_state(agent, seed)` makes the state. It needs the fields `params` and `episodes`, and all are saved."""

    def __init__(
        self, args: Any, agent: Any, init_state: Callable[..., Any], mesh: Mesh, on_iteration: OnIteration | None = None
    ) -> None:
        self._agent = agent
        self._init = jax.jit(init_state, static_argnums=0)
        self._shapes = self._init.eval_shape(agent, np.uint32(args.seed))
        self._placed = partial(beside_environment, args.device, agent.env, self._shapes.params)
        with self._placed() as has_moved:
            self._mesh = jax_tools.make_mesh(args, args.minibatch_envs) if has_moved else mesh
            _require_shares(self._shapes, self._mesh)
            require_memory(args, self._shapes, self._mesh)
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
            on_iteration=on_iteration,
        )

    def __enter__(self) -> Self:
        super().__enter__()
        self._resources.enter_context(self._placed())
        self._resources.enter_context(closing(self._agent.env))
        self._resources.enter_context(jax_tools.inspecting_programs(self._check_memory))
        return self

    def __exit__(self, *exception: Any) -> bool:  # type: ignore[override]
        with self._resources:
            return super().__exit__(*exception)

    def starting_state(self) -> Any:
        """The saved state on --resume, or else a new one, with the weights of --load-model if it is given."""
        args = self._agent.args
        backend = jax_tools.backend()
        devices = f"{self._mesh.size} {backend} device(s)"
        self.say(f"{args.env_id}: {args.num_iterations:,} updates of {args.steps_per_iteration:,} steps on {devices}.")
        if backend == "cpu" and args.total_timesteps >= 10**8:
            self.say("This budget wants a GPU; --preset cpu is made for a CPU.")
        self.say("A process's first update compiles (a minute or two for Craftax the first time)...")

        if self.saved:
            saved = with_room_for_actions(self.saved, self._shapes.episodes.state)
            state = jax_tools.from_tensors(self._shapes, _for_this_simulator(saved, self._shapes.episodes.state))
        else:
            state = self._init(self._agent, np.uint32(args.seed))
        if self._loaded:
            state = state._replace(params=jax.tree.map(_loaded_or_new, self._loaded, state.params))
            self._loaded = None
        episodes = self._agent.env.start(state.episodes, self._mesh)  # on --resume, Gymnasium's are played again
        return jax_tools.put_on_mesh(state._replace(episodes=episodes), self._mesh)

    def record(self, state: Any, metrics: Mapping[str, float], work: int | None = None) -> None:
        _require_same_form(state, self._shapes)
        if self._bytes_needed:  # all programs are now compiled
            self.say(f"Training needs about {self._bytes_needed / 2**30:.1f} GiB of memory.")
            self._bytes_needed = 0.0
        super().record(state, metrics, work)

    def _check_memory(self, program: Any) -> None:
        needed = require_planned_memory(self.args, jax_tools.planned_bytes(program), self._shapes, self._mesh)
        self._bytes_needed = max(self._bytes_needed, needed)


def _for_this_simulator(saved: Tensors, state: Any) -> Tensors:
    """Craftax and its port store a world differently, so under the other one every running episode is ended."""
    name = "episodes/state"
    is_port = isinstance(state, jax.ShapeDtypeStruct)
    if not (f"{name}/map" in saved if is_port else name in saved and hasattr(state, "map")):
        return saved
    not_exact("the run moves between Craftax and its numba port, so the running episodes restart")
    blank = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), state)
    others = {key: tensor for key, tensor in saved.items() if not key.startswith(name)}
    return {**others, **jax_tools.to_tensors({name: blank}), "episodes/ended": np.ones_like(saved["episodes/ended"])}


def _loaded_or_new(loaded: Any, new: jax.Array) -> Any:
    return new if isinstance(loaded, jax.ShapeDtypeStruct) else loaded


def _require_shares(shapes: Any, mesh: Mesh) -> None:
    for name, spec in jax_tools.specs_of(type(shapes)).items():
        for leaf in jax.tree.leaves(getattr(shapes, name)) if spec == jax_tools.SHARDED else ():
            require(
                leaf.shape and leaf.shape[0] % mesh.size == 0,
                f"the state's field {name} is Sharded, but {mesh.size} device(s) cannot share an array of the shape "
                f"{leaf.shape}: make the environments its first axis, or drop Sharded",
            )


def _require_same_form(state: Any, shapes: Any) -> None:
    """Resuming pours a checkpoint into the form that `init_state` gives, so no field may leave it."""

    def form(field: Any) -> Any:
        leaves, structure = jax.tree.flatten(field)
        return structure, [() if isinstance(leaf, int | float) else getattr(leaf, "shape", None) for leaf in leaves]

    for name, field, first in zip(shapes._fields, state, shapes, strict=True):
        require(
            form(field) == form(first),
            f"the state's field {name} could not be resumed, since it no longer has the form that init_state gives it: "
            "keep it a tree of numbers and arrays, with fixed keys and shapes",
        )
