"""Solving an instance within a time limit: LaCAM, with and without a policy's ranking of moves, and then refinement."""

import math
import time
from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from envs.mapf.baselines import Policy, merits_of
from envs.mapf.instances import Instance
from envs.mapf.worlds import NUM_ACTIONS, GridRules, Worlds
from extras.mapf.planner.lacam import Lacam, Ranker
from extras.mapf.planner.pibt import UNRANKED, Floor, floor_of
from extras.mapf.planner.refinement import Refinement, arrivals_in
from extras.mapf.planner.restarts import RestartingLacam

Status = Literal["solved", "unsolvable", "timeout"]

# Shares of the time limit, by which each phase ends.
_FIRST_SHARE = 0.2  # without the policy, which is far quicker and so makes sure of an answer
_GUIDED_SHARE = 0.35
_RESTART_SHARE = 0.6  # new searches with other ties, while the plan is longer than --max-steps
_POLICY_SHARE = 0.1  # of the limit, for which the policy ranks moves; the guided search then finishes by distances
_PATIENCE = 24  # steps without progress, after which an agent ranks its moves by distance


class SearchResult(NamedTuple):
    status: Status
    plan: np.ndarray  # [T + 1, N, 2]; only the starts if none was found, and cut off if it is too long
    first_seconds: float  # until the first plan, or else the end
    seconds: float


class Search(NamedTuple):
    policy: Policy | None  # None searches by distance alone
    rules: GridRules
    time_limit: float
    max_steps: int

    def warm_up(self) -> None:
        """Load the compiled code, so that it takes none of the time limit."""
        walls, cells = np.zeros((2, 2), bool), np.array([[0, 0], [0, 1]])
        worlds = Worlds.of([Instance(walls, cells, cells[::-1])], self.rules, rng := np.random.default_rng(0))
        floor = floor_of(worlds)
        lacam = Lacam(floor, rng, self.policy and _ranker_of(self.policy, worlds, rng))
        while not lacam.advance(100):
            pass
        Refinement(floor, lacam.plan(), self.max_steps, rng).advance(1)

    def solve(self, instance: Instance, rng: np.random.Generator) -> SearchResult:
        began = time.perf_counter()
        worlds = Worlds.of([instance], self.rules, rng)
        floor = floor_of(worlds)
        plans: list[np.ndarray] = []  # the cheapest so far, if any
        first_seconds = 0.0
        restart_seconds = _RESTART_SHARE * self.time_limit

        def run(lacam: Lacam | RestartingLacam, share: float) -> bool:
            nonlocal first_seconds
            if _run_until(lacam.advance, began + share * self.time_limit) and lacam.is_solved:
                first_seconds = first_seconds if plans else time.perf_counter() - began
                plans[:] = [min([*plans, lacam.plan()], key=self._cost)]
            return lacam.is_unsolvable

        plain = RestartingLacam(floor, rng)
        is_unsolvable = run(plain, _FIRST_SHARE if self.policy else 1)
        if self.policy and not is_unsolvable and not (plans and _is_optimal(floor, plans[0])):
            ranker = _ranker_of(self.policy, worlds, rng, time.perf_counter() + _POLICY_SHARE * self.time_limit)
            is_unsolvable = run(Lacam(floor, rng, ranker), _GUIDED_SHARE)
        if not (plans or is_unsolvable):
            is_unsolvable = run(plain, 1)
        while plans and len(plans[0]) > self.max_steps + 1 and time.perf_counter() < began + restart_seconds:
            run(RestartingLacam(floor, rng), _RESTART_SHARE)

        plan = plans[0] if plans else floor.starts[None]
        if plans and Refinement.fits(floor, plan):
            refinement = Refinement(floor, plan, self.max_steps, rng)
            _run_until(refinement.advance, began + self.time_limit)
            plan = refinement.plan()
        is_solved = plans and len(plan) <= self.max_steps + 1
        status: Status = "solved" if is_solved else "unsolvable" if is_unsolvable else "timeout"
        seconds = time.perf_counter() - began
        rows_and_cols = worlds.rows_and_cols(plan[: self.max_steps + 1]).astype(np.int16)
        return SearchResult(status, rows_and_cols, first_seconds if plans else seconds, seconds)

    def _cost(self, plan: np.ndarray) -> tuple[int, int]:
        return max(len(plan) - 1 - self.max_steps, 0), int(arrivals_in(plan).sum())


def _is_optimal(floor: Floor, plan: np.ndarray) -> bool:
    return bool((arrivals_in(plan) == floor.distances).all())


def _ranker_of(policy: Policy, worlds: Worlds, rng: np.random.Generator, deadline: float = math.inf) -> Ranker:
    """The policy's world follows the search, also where that jumps back."""
    svo = None

    def rank(cells: np.ndarray) -> np.ndarray:
        nonlocal svo
        if time.perf_counter() > deadline:
            return np.full((len(cells), NUM_ACTIONS), UNRANKED)
        if svo is not None:
            worlds.follow(cells, worlds.goals[0], svo, rng)
        merit, svo = merits_of(policy, worlds, rng)
        return np.where(worlds.stalled[0, :, None] > _PATIENCE, UNRANKED, np.argsort(-merit[0], axis=-1))

    return rank


def _run_until(advance: Callable[[int], bool], deadline: float) -> bool:
    """Call `advance(iterations)` at least once, in slices of a few milliseconds, until it is finished or time is up."""
    iterations = 4
    while True:
        began = time.perf_counter()
        if advance(iterations):
            return True
        now = time.perf_counter()
        if now >= deadline:
            return False
        iterations = min(2 * iterations, 2**14) if now - began < 0.005 else max(iterations // 2, 1)
