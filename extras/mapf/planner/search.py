"""Solving an instance within a time limit: the distances, LaCAM for a first plan, and then refinement."""

import math
import time
from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from envs.mapf.instances import Instance
from extras.mapf.planner.distances import blank_floor, fill_distances, rows_and_cols
from extras.mapf.planner.refinement import Refinement, arrivals_in
from extras.mapf.planner.restarts import RestartingLacam

Status = Literal["solved", "unsolvable", "timeout", "interrupted"]

_RESTART_SHARE = 0.6  # of the time limit: for new searches with other ties, while the plan is longer than --max-steps


class SearchResult(NamedTuple):
    status: Status
    plan: np.ndarray  # [T + 1, N, 2]; only the starts if none was found, and cut off if it is too long
    distances: np.ndarray  # [N] from each start to its goal; ignoring walls, where there was no time for more
    first_seconds: float  # until the first plan, or else the end
    seconds: float


class Search(NamedTuple):
    time_limit: float
    max_steps: int
    is_interrupted: Callable[[], bool] = lambda: False

    def solve(self, instance: Instance, rng: np.random.Generator) -> SearchResult:
        began = time.perf_counter()

        def is_over(share: float = 1.0) -> bool:
            return self.is_interrupted() or time.perf_counter() - began >= share * self.time_limit

        floor = blank_floor(instance)
        status: Status = "timeout"
        plan = floor.starts[None]
        if fill_distances(floor, is_over):
            lacam = RestartingLacam(floor, rng)
            if _run_until(lacam.advance, is_over):
                status = "solved" if lacam.is_solved else "unsolvable"
        first_seconds = time.perf_counter() - began

        if status == "solved":
            plan = lacam.plan()
            while len(plan) > self.max_steps + 1 and not is_over(_RESTART_SHARE):
                lacam = RestartingLacam(floor, rng)
                if _run_until(lacam.advance, lambda: is_over(_RESTART_SHARE)):
                    plan = min(plan, lacam.plan(), key=self._cost)
            if Refinement.fits(floor, plan) and not is_over():
                refinement = Refinement(floor, plan, self.max_steps, rng)
                _run_until(refinement.advance, is_over)
                plan = refinement.plan()
            if len(plan) > self.max_steps + 1:
                status = "timeout"
        if status == "timeout" and self.is_interrupted():
            status = "interrupted"
        plan = rows_and_cols(floor, plan[: self.max_steps + 1])
        return SearchResult(status, plan, floor.distances, first_seconds, time.perf_counter() - began)

    def _cost(self, plan: np.ndarray) -> tuple[int, int]:
        return max(len(plan) - 1 - self.max_steps, 0), int(arrivals_in(plan).sum())


def warm_up() -> None:
    """Load the compiled code, so that it takes none of the time limit."""
    one_step = Instance(np.zeros((1, 2), bool), np.array([[0, 0]]), np.array([[0, 1]]))
    Search(math.inf, max_steps=1).solve(one_step, np.random.default_rng(0))


def _run_until(advance: Callable[[int], bool], is_over: Callable[[], bool]) -> bool:
    """Call `advance(iterations)` at least once, in slices of a few milliseconds, until it is finished or time is up."""
    iterations = 4
    while True:
        began = time.perf_counter()
        if advance(iterations):
            return True
        if is_over():
            return False
        is_quick = time.perf_counter() - began < 0.005
        iterations = min(2 * iterations, 2**14) if is_quick else max(iterations // 2, 1)
