"""What `eval` does with a policy: score it on a set, solve the user's instance, or validate another solver's plan."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np

from common.checkpoint import BUNDLED_POLICIES
from common.errors import UserError, require
from common.files import check_output_path, save_gif
from common.flags import Flags, Needs, Range, Seed, note_idle_flags
from common.logs import mean_and_error
from common.messages import progress_bar, say
from envs.mapf import baselines
from envs.mapf.drawing import draw_episode
from envs.mapf.files import read_instances, read_map, read_scenario
from envs.mapf.instances import MAX_AGENTS, Instance, check_size
from envs.mapf.maps import Generator, place
from envs.mapf.worlds import GridRules
from extras.mapf.planner import validator
from extras.mapf.planner.plans import MAX_PLAN_CELLS, CutOffPlan, PlanFormat, read_plan, write_plan
from extras.mapf.planner.search import Search
from extras.mapf.planner.solving import Attempt, Solver, scenes_of

_BASELINES = {"pibt": baselines.by_distance, "greedy": baselines.noisy_greedy, "random": baselines.random_moves}
_MAX_SET_CELLS = 2**30
_UNSOLVED = {
    None: "Unsolved after {max_steps} steps. Try --search, which finds a plan if there is one",
    "unsolvable": "No plan exists: the search has been through all that the agents can reach",
    "timeout": "No plan of at most {max_steps} steps was found in time. One may exist: raise --time-limit",
}


@dataclass(frozen=True, kw_only=True)
class EvalArgs(Flags):
    """The flags of `eval` that do not concern the network."""

    # How to play
    policy: Literal["trained", "pibt", "greedy", "random", "lacam"] = "trained"
    """policy to evaluate; greedy follows a shortest route, but takes one action in five at random.
    lacam is --search without a policy"""
    search: bool = False
    """search with LaCAM, in which the policy ranks each agent's moves, and refine the plan until the time is up"""
    time_limit: Annotated[float, Range(0, 86_400)] = 10.0
    """seconds that a search has for each instance"""
    shield: bool = False
    """run the policy through the collision shield CS-PIBT, which prevents every conflict"""
    lifelong: bool = False
    """give each agent a new goal on arrival; the score is then goals per step"""
    num_agents: Annotated[int | None, Range(1, MAX_AGENTS)] = None
    """number of agents; by default all in the file, else as for --checkpoint, else the cpu preset's"""
    max_steps: Annotated[int | None, Range(1, 100_000)] = None
    """step limit of an episode; by default 512, or four times the longest distance if that is more; none in a search"""
    episodes: Annotated[int | None, Range(1, 100_000)] = None
    """number of instances; by default 100 generated ones, or all in --instances"""
    seed: Seed = 0
    """seed of the generated instances, which are the same for every policy, and of the policy's sampling"""

    # Where the instances come from
    maps: tuple[str, ...] | None = None
    """kinds of map to generate, or .map files; by default as for --checkpoint, else the cpu preset's"""
    sides: tuple[int, int] | None = None
    """smallest and largest side of a generated map; by default as for --checkpoint, else the cpu preset's"""
    density: tuple[float, float] | None = None
    """smallest and largest share of walls in a random map; by default as for --checkpoint, else the cpu preset's"""
    instances: Path | None = None
    """fixed set of instances to score: JSON lines with grid, starts and goals"""
    map: Path | None = None
    """MovingAI map to play on; without --scen, agents are placed on it at random"""
    scen: Path | None = None
    """MovingAI scenario to solve on --map; the exit status is 3 if it stays unsolved"""

    # Plans and pictures
    plan: Path | None = None
    """file to write the plan of --scen to, or that of the first instance"""
    plan_format: PlanFormat = "by-step"
    """format of --plan: a line of (x,y) for each time step, or a line of (row,col) for each agent"""
    video: Path | None = None
    """GIF file to draw the episode of --scen into, or that of the first instance"""
    validate: Path | None = None
    """plan file, in either format, to check instead of solving; it must cover all of --scen, or its --num-agents"""

    def __post_init__(self) -> None:
        super().__post_init__()
        sources = self.map, self.instances, self.maps or self.sides or self.density
        require(sum(map(bool, sources)) <= 1, "give only one of --map, --instances and the generator's flags")
        require(self.map or not self.scen, "--scen needs --map, the map that it is for")
        require(not self.scen or self.episodes in (None, 1), "--scen is one instance: drop --episodes")
        require(self.scen or not self.validate, "--validate needs --map and --scen, the instance that the plan is for")
        require(not (self.searches and self.lifelong), "a search plans for fixed goals: give --lifelong with --shield")
        solving = self.plan or self.video or self.lifelong or self.max_steps
        require(
            not (self.validate and solving),
            "--validate solves nothing: drop --plan, --video, --lifelong and --max-steps",
        )

    @property
    def searches(self) -> bool:
        return self.search or self.policy == "lacam"

    @property
    def runs_network(self) -> bool:
        return self.policy == "trained" and not self.validate

    @property
    def bundled_policy(self) -> Path:
        """One is better at fixed goals, and the other in traffic that never comes to rest."""
        return BUNDLED_POLICIES / ("mapf_swaps.safetensors" if self.lifelong else "mapf_knots.safetensors")

    @property
    def flag_needs(self) -> list[Needs]:
        return [
            Needs("solving, which --validate does not", not self.validate, "policy shield search seed episodes"),
            Needs("--search", self.searches and not self.validate, "time_limit"),
            Needs("--no-search, since a search has its own shield", not self.searches, "shield"),
            Needs("--plan", self.plan, "plan_format"),
            Needs("another --policy than pibt, which is a shield", self.policy != "pibt", "shield"),
            Needs("solving with --policy trained", self.runs_network, "sample device"),
            Needs("--no-search", not self.searches, "sample"),
        ]


def run_evaluation(
    args: EvalArgs, generator: Generator, rules: GridRules, trained: baselines.Policy | None
) -> dict[str, Any]:
    if args.validate:
        return _validate(args)
    _check_outputs(args)
    instances = _instances(args, generator)
    distances = [validator.distances(*instance) for instance in instances]
    max_steps = args.max_steps or max(512, 4 * max(int(each.max()) for each in distances))
    most = MAX_PLAN_CELLS // len(instances[0].starts) - 1
    require(max_steps <= most, f"the limit is {MAX_PLAN_CELLS:,} steps times agents: give --max-steps {most} or less")
    policy = None if args.policy == "lacam" else _BASELINES.get(args.policy, trained)
    if args.searches:
        attempts = _search(args, Search(policy, rules, args.time_limit, args.max_steps or most), instances)
    else:
        assert policy is not None
        solver = Solver(policy, rules, max_steps, args.shield or args.policy == "pibt", args.lifelong, args.seed)
        attempts = ((attempt, None, {}) for attempt in solver.solve(instances, bool(args.video)))

    rows: list[dict[str, Any]] = []
    statuses = []
    for instance, bounds, (attempt, status, timings) in zip(instances, distances, attempts, strict=True):
        if fault := validator.find_fault(instance.walls, instance.starts, attempt.plan):
            raise RuntimeError(f"the simulator made an invalid plan, which is a bug: {fault}")
        if not rows:
            _write_outputs(args, instance, attempt)
        plan, steps = attempt.plan, max(len(attempt.plan) - 1, 1)
        if len(plan) == 1 and status not in (None, "solved"):  # without a plan the agents wait, and pay for that
            plan = plan.repeat(max_steps + 1, axis=0)
        row = {"throughput": attempt.goals_reached / steps} if args.lifelong else _measure(instance, plan, bounds)
        rows.append(row | {"collisions": attempt.collisions, "ms_per_step": 1000 * attempt.seconds / steps} | timings)
        statuses.append(status)

    result = _summarise(rows, "throughput" if args.lifelong else "success_rate")
    max_steps = args.max_steps or most if args.searches else max_steps
    result |= dict(policy=args.policy, shield=args.shield, num_agents=len(instances[0].starts), max_steps=max_steps)
    if args.searches:
        result |= {"status": statuses[0]} if len(statuses) == 1 else {"statuses": dict(Counter(statuses))}
    if args.scen and not args.lifelong:
        result |= {"valid": True, "solved": bool(result["score"])}
        if not result["solved"]:
            say(_UNSOLVED[statuses[0]].format(max_steps=max_steps))
    return result


def is_unsolved(result: Mapping[str, Any]) -> bool:
    """Whether the user's own instance or plan failed, which gives exit status 3."""
    return result.get("solved") is False


def _search(
    args: EvalArgs, search: Search, instances: list[Instance]
) -> Iterator[tuple[Attempt, str | None, dict[str, float]]]:
    search.warm_up()
    with progress_bar(total=len(instances), unit="instance", leave=False) as bar:
        for index, instance in enumerate(instances):
            found = search.solve(instance, np.random.default_rng([args.seed, 6, index]))
            scenes = scenes_of(instance, found.plan) if args.video and index == 0 else []
            timings = {"seconds": found.seconds, "seconds_to_first_plan": found.first_seconds}
            yield Attempt(found.plan, scenes, 0, 0, found.seconds), found.status, timings
            bar.update()


def _check_outputs(args: EvalArgs) -> None:
    if args.video:
        check_output_path(args.video, "--video", ".gif", args=args)
    if args.plan:
        check_output_path(args.plan, "--plan", args=args)


def _write_outputs(args: EvalArgs, instance: Instance, attempt: Attempt) -> None:
    if args.plan:
        write_plan(args.plan, attempt.plan, args.plan_format)
    if args.video:
        save_gif(args.video, draw_episode(instance.walls, attempt.scenes), frames_per_second=5)


def _instances(args: EvalArgs, generator: Generator) -> list[Instance]:
    if args.instances:
        instances = read_instances(args.instances, args.num_agents)
        require((args.episodes or 0) <= len(instances), f"{args.instances} has only {len(instances)} instances")
        return instances[: args.episodes]
    rngs = (np.random.default_rng([args.seed, 3, episode]) for episode in range(args.episodes or 100))
    count = args.num_agents or generator.num_agents
    if args.map:
        walls = read_map(args.map)
        if args.scen:
            return [read_scenario(args.scen, walls, args.num_agents, args.map.name)]
        check_size(walls.shape, count)
        require(count <= (~walls).sum(), f"{args.map} has only {(~walls).sum()} free cells: lower --num-agents {count}")
        return [place(rng, walls, count) for rng in rngs]
    changes: dict[str, Any] = {"kinds": args.maps, "sides": args.sides, "density": args.density, "num_agents": count}
    generator = dataclasses.replace(generator, **{name: value for name, value in changes.items() if value})
    has_sides = {"random", "house", "maze"} & set(generator.kinds)
    note_idle_flags(
        [
            Needs("--maps random", "random" in generator.kinds, "density"),
            Needs("--maps random, house or maze", has_sides, "sides"),
        ]
    )
    if (args.episodes or 100) * np.prod(generator.shape) > _MAX_SET_CELLS:
        raise UserError(f"the limit is {_MAX_SET_CELLS:,} cells in all maps together: lower --episodes")
    generator.check_room()
    return [generator.draw(rng) for rng in rngs]


def _measure(instance: Instance, plan: np.ndarray, distances: np.ndarray) -> dict[str, Any]:
    """An agent that ends off its goal costs the plan's length."""
    arrived, costs = (plan == instance.goals).all(-1).mean(-1), validator.arrival_times(instance.goals, plan)
    return {
        "success_rate": float(arrived[-1] == 1),
        "arrival_rate": float(arrived[-1]),
        "max_arrival_rate": float(arrived.max()),
        "makespan": int(costs.max()),
        "makespan_lower_bound": int(distances.max()),
        "sum_of_costs": int(costs.sum()),
        "sum_of_costs_lower_bound": int(distances.sum()),
    }


def _summarise(rows: list[dict[str, Any]], score: str) -> dict[str, Any]:
    if len(rows) == 1:
        return {"score": rows[0][score], "score_sem": 0.0, "episodes": 1, **rows[0]}
    means, errors = {}, {}
    for name in rows[0]:
        means[name], errors[name] = mean_and_error(np.array([row[name] for row in rows]))
    return {"score": means[score], "score_sem": errors[score], "episodes": len(rows), **means, "sem": errors}


def _validate(args: EvalArgs) -> dict[str, Any]:
    walls = read_map(Path(args.map or ""))
    instance = read_scenario(Path(args.scen or ""), walls, args.num_agents)
    try:
        plan = read_plan(Path(args.validate or ""))
    except CutOffPlan as error:
        return _invalid(args, f"the plan is cut off at {error}")
    if fault := validator.find_fault(walls, instance.starts, plan):
        if plan.shape[1] < len(instance.starts):
            fault += f": it is cut off, or else give --num-agents {plan.shape[1]}"
        return _invalid(args, fault)
    result = _summarise([_measure(instance, plan, validator.distances(*instance))], "success_rate")
    for agent in np.flatnonzero((plan[-1] != instance.goals).any(-1))[:1]:
        say(f"{args.validate} breaks no rule, but agent {agent} does not end on its goal")
    return result | {"num_agents": plan.shape[1], "valid": True, "solved": bool(result["score"])}


def _invalid(args: EvalArgs, fault: str) -> dict[str, Any]:
    say(f"{args.validate} is invalid: {fault}")
    return {"score": 0.0, "score_sem": 0.0, "episodes": 1, "valid": False, "solved": False, "fault": fault}
