"""What `eval` does with a policy: score it on a set, solve the user's instance, or validate another solver's plan."""

import dataclasses
from collections import Counter, abc
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np

from common.checkpoint import BUNDLED_POLICIES
from common.errors import UserError, require
from common.files import check_output_path, save_gif
from common.flags import EvalFlags, Needs, Range, Seed, note_idle_flags
from common.logs import mean_and_error
from common.messages import progress_bar, say
from common.stopping import StopSignals
from envs.mapf import baselines
from envs.mapf.drawing import draw_episode
from envs.mapf.files import read_instances, read_map, read_scenario
from envs.mapf.instances import MAX_AGENTS, Instance, check_size
from envs.mapf.maps import Generator, place
from envs.mapf.worlds import GridRules
from extras.mapf.planner import search, validator
from extras.mapf.planner.distances import route_lengths
from extras.mapf.planner.plans import MAX_PLAN_CELLS, CutOffPlan, PlanFormat, read_plan, write_plan
from extras.mapf.planner.solving import Attempt, Solver, scenes_of

_BASELINES = {"pibt": baselines.by_distance, "greedy": baselines.noisy_greedy, "random": baselines.random_moves}
_MAX_SET_CELLS = 2**30
_SECONDS_TO_FINISH = 120  # after a signal, for checking and writing the plan
_UNSOLVED = {
    None: "Unsolved after {max_steps} steps. Try --search, which finds a plan if there is one",
    "unsolvable": "No plan exists: the search has been through all that the agents can reach",
    "timeout": "No plan of at most {max_steps} steps was found in time. One may exist: raise --time-limit",
    "interrupted": "The search was stopped before it had a plan of at most {max_steps} steps",
}


@dataclass(frozen=True, kw_only=True)
class EvalArgs(EvalFlags):
    """The flags of `eval` that do not concern the network."""

    # How to play
    policy: Literal["trained", "pibt", "greedy", "random", "lacam"] = "trained"
    """policy to evaluate; greedy follows a shortest route, but takes one action in five at random.
    lacam is the same as --search"""
    search: bool = False
    """plan with LaCAM in place of a policy, and refine the plan until the time is up, Ctrl-C or SIGTERM"""
    time_limit: Annotated[float, Range(0, 86_400)] = 10.0
    """seconds that a search has for each instance, computing its distances included"""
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
    renamed_map: bool = False
    """take --map for the map that --scen names, although its file has another name"""

    # Plans and pictures
    plan: Path | None = None
    """file to write the plan of --scen to, or that of the first instance; an unsolved attempt replaces no file"""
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
        return self.policy == "trained" and not (self.validate or self.search)

    @property
    def bundled_policy(self) -> Path:
        """One is better at fixed goals, and the other in traffic that never comes to rest."""
        return BUNDLED_POLICIES / ("mapf_swaps.safetensors" if self.lifelong else "mapf_knots.safetensors")

    @property
    def flag_needs(self) -> list[Needs]:
        return [
            Needs("solving, which --validate does not", not self.validate, "policy shield search seed episodes"),
            Needs("--search", self.searches and not self.validate, "time_limit"),
            Needs("--no-search", not self.searches, "shield sample device"),
            Needs("--no-search", not self.search or self.policy == "lacam", "policy"),
            Needs("--no-search, or generated maps", not (self.searches and (self.map or self.instances)), "checkpoint"),
            Needs("--scen", self.scen, "renamed_map"),
            Needs("--plan", self.plan, "plan_format"),
            Needs("another --policy than pibt, which is a shield", self.policy != "pibt", "shield"),
            Needs("solving with --policy trained", self.runs_network, "sample device"),
        ]


def run_evaluation(
    args: EvalArgs, generator: Generator, rules: GridRules, trained: baselines.Policy | None
) -> dict[str, Any]:
    if args.validate:
        return _validate(args)
    _check_outputs(args)
    instances = _instances(args, generator)
    num_agents = len(instances[0].starts)
    most = MAX_PLAN_CELLS // num_agents - 1
    distances = [] if args.searches else [route_lengths(instance) for instance in instances]
    max_steps = args.max_steps or (most if args.searches else max(map(_ample_steps, distances)))
    require(max_steps <= most, f"the limit is {MAX_PLAN_CELLS:,} steps times agents: give --max-steps {most} or less")
    stop = StopSignals()
    if args.searches:
        attempts = _search(args, instances, max_steps, stop)
    else:
        policy = _BASELINES.get(args.policy, trained)
        assert policy is not None
        solver = Solver(policy, rules, max_steps, args.shield or args.policy == "pibt", args.lifelong, args.seed)
        played = zip(solver.solve(instances, bool(args.video)), distances, strict=True)
        attempts = ((attempt, bounds, None, {}) for attempt, bounds in played)

    rows: list[dict[str, Any]] = []
    statuses = []
    with closing(attempts):
        for (attempt, bounds, status, timings), instance in zip(attempts, instances, strict=False):
            if fault := validator.find_fault(instance.walls, instance.starts, attempt.plan):
                raise RuntimeError(f"the simulator made an invalid plan, which is a bug: {fault}")
            if not rows:
                outputs = _write_outputs(args, instance, attempt)
            plan, steps = attempt.plan, max(len(attempt.plan) - 1, 1)
            if len(plan) == 1 and status not in (None, "solved"):  # without a plan the agents wait, and pay for that
                plan = plan.repeat((args.max_steps or min(_ample_steps(bounds), most)) + 1, axis=0)
            row = {"throughput": attempt.goals_reached / steps} if args.lifelong else _measure(instance, plan, bounds)
            row |= {"collisions": attempt.collisions, "ms_per_step": 1000 * attempt.seconds / steps}
            rows.append(row | timings)
            statuses.append(status)

    result = _summarise(rows, "throughput" if args.lifelong else "success_rate") | outputs
    result |= dict(policy=args.policy, shield=args.shield, num_agents=num_agents, max_steps=max_steps)
    if args.searches:
        result |= dict(policy="lacam", shield=False, interrupted=stop.received is not None)
        result |= {"status": statuses[0]} if len(instances) == 1 else {"statuses": dict(Counter(statuses))}
    if len(rows) < len(instances):
        say(f"The search was stopped, so the figures are those of {len(rows)} of the {len(instances)} instances")
    if args.scen and not args.lifelong:
        result |= {"valid": True, "solved": bool(result["score"])}
        if not result["solved"]:
            say(_UNSOLVED[statuses[0]].format(max_steps=max_steps))
    return result


def is_unsolved(result: Mapping[str, Any]) -> bool:
    """Whether the user's own instance or plan failed, which gives exit status 3."""
    return result.get("solved") is False


def _ample_steps(distances: np.ndarray) -> int:
    return max(512, 4 * int(distances.max()))


def _search(
    args: EvalArgs, instances: list[Instance], max_steps: int, stop: StopSignals
) -> abc.Generator[tuple[Attempt, np.ndarray, str | None, dict[str, float]], None, None]:
    """A signal ends the search with its best plan, and leaves out the instances that follow."""
    search.warm_up()
    searcher = search.Search(args.time_limit, max_steps, lambda: stop.received is not None)
    bar = progress_bar(total=len(instances), unit="instance", leave=False)
    with bar, stop.caught(save=lambda: None, patience=_SECONDS_TO_FINISH):
        for index, instance in enumerate(instances):
            found = searcher.solve(instance, np.random.default_rng([args.seed, 6, index]))
            scenes = scenes_of(instance, found.plan) if args.video and index == 0 else []
            timings = {"seconds": found.seconds, "seconds_to_first_plan": found.first_seconds}
            yield Attempt(found.plan, scenes, 0, 0, found.seconds), found.distances, found.status, timings
            if searcher.is_interrupted():
                break
            bar.update()


def _check_outputs(args: EvalArgs) -> None:
    if args.video:
        check_output_path(args.video, "--video", ".gif", args=args)
    if args.plan:
        check_output_path(args.plan, "--plan", args=args)


def _write_outputs(args: EvalArgs, instance: Instance, attempt: Attempt) -> dict[str, bool]:
    is_finished = args.lifelong or np.array_equal(attempt.plan[-1], instance.goals)
    keeps_old_plan = args.plan and not is_finished and args.plan.exists() and args.plan.stat().st_size > 0
    if keeps_old_plan:
        say(f"{args.plan} is left as it was, since this attempt is unsolved. Give --plan a new name to see it")
    elif args.plan:
        write_plan(args.plan, attempt.plan, args.plan_format)
    if args.video:
        save_gif(args.video, draw_episode(instance.walls, attempt.scenes), frames_per_second=5)
    return {"plan_written": not keeps_old_plan} if args.plan else {}


def _scenario(args: EvalArgs) -> Instance:
    assert args.map and args.scen
    return read_scenario(args.scen, read_map(args.map), args.num_agents, "" if args.renamed_map else args.map.name)


def _instances(args: EvalArgs, generator: Generator) -> list[Instance]:
    if args.scen:
        return [_scenario(args)]
    if args.instances:
        instances = read_instances(args.instances, args.num_agents)
        require((args.episodes or 0) <= len(instances), f"{args.instances} has only {len(instances)} instances")
        return instances[: args.episodes]
    rngs = (np.random.default_rng([args.seed, 3, episode]) for episode in range(args.episodes or 100))
    count = args.num_agents or generator.num_agents
    if args.map:
        walls = read_map(args.map)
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
    instance = _scenario(args)
    try:
        plan = read_plan(Path(args.validate or ""))
    except CutOffPlan as error:
        return _invalid(args, f"the plan is cut off at {error}")
    if fault := validator.find_fault(instance.walls, instance.starts, plan):
        if plan.shape[1] < len(instance.starts):
            fault += f": it is cut off, or else give --num-agents {plan.shape[1]}"
        return _invalid(args, fault)
    result = _summarise([_measure(instance, plan, route_lengths(instance))], "success_rate")
    for agent in np.flatnonzero((plan[-1] != instance.goals).any(-1))[:1]:
        say(f"{args.validate} breaks no rule, but agent {agent} does not end on its goal")
    return result | {"num_agents": plan.shape[1], "valid": True, "solved": bool(result["score"])}


def _invalid(args: EvalArgs, fault: str) -> dict[str, Any]:
    say(f"{args.validate} is invalid: {fault}")
    return {"score": 0.0, "score_sem": 0.0, "episodes": 1, "valid": False, "solved": False, "fault": fault}
