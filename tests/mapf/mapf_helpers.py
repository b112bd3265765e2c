"""Small worlds for the path-finding tests, and the slow, obvious version of each rule."""

import re
from collections import deque
from itertools import combinations
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from hypothesis import strategies as st

import mapf_ppo_ray as mapf
from common.torch_tools import snapshot
from envs.mapf.instances import Instance
from envs.mapf.maps import place
from envs.mapf.worlds import GridRules, Observation, Worlds
from extras.mapf.trees import tree_map

DATA = Path(__file__).parents[1] / "data" / "mapf"
MOVES = [(0, 0), (0, 1), (1, 0), (0, -1), (-1, 0)]


def instance(grid, starts, goals):
    return Instance(np.array([[cell == "@" for cell in row] for row in grid]), np.array(starts), np.array(goals))


def world(of, **rules):
    return Worlds.of([of], GridRules(**rules), np.random.default_rng(0))


def positions(worlds):
    return worlds.rows_and_cols(worlds.cells[0])


def with_means(levels):
    """Distributions over the ten levels with these means."""
    share = np.asarray(levels, np.float32)[None, :, None] / 9
    return np.concatenate([1 - share, np.zeros((1, len(levels), 8), np.float32), share], -1)


def smoke(**changes):
    return mapf.Args(**dict(preset="smoke", num_workers=0, num_threads=1, total_timesteps=10_000) | changes)


def played(args, iteration=0, task=0):
    """A new network, and one of its rollouts as tensors."""
    worker = mapf.RolloutWorker(args)
    result = worker.run_task(snapshot(params=worker.network), {}, iteration, task)
    return worker.network, tree_map(torch.as_tensor, result.batch)


def gradient_of(network):
    """Takes it out of the network."""
    gradient = torch.cat([x.grad.flatten() for x in network.parameters()])
    network.zero_grad()
    return gradient


def _recorded_name(name):
    """The weights behind network_forward.npz were drawn in the order of these names."""
    name = re.sub(r"layers\.(\d)\.", r"layers.0\1.", name.removeprefix("backbone."))
    for part, recorded in dict(
        observation_encoder="sight",
        message_encoder="listen",
        semantic_transformer="summary",
        self_attention="among",
        cross_attention="across",
    ).items():
        name = name.replace(part, recorded)
    return name


def paper_network_and_inputs():
    """The weights and inputs for which network_forward.npz holds the original's outputs."""
    with mock.patch.object(mapf, "VECTOR_SIZE", 4):
        network = mapf.ActorCritic(mapf.Args())
    rng = np.random.RandomState(0)  # this generator's stream never changes
    for name, weight in sorted(network.state_dict().items(), key=lambda item: _recorded_name(item[0])):
        is_gain = weight.ndim == 1 and name.endswith("weight")
        spread = 0.1 if weight.ndim == 1 else 1.0 if "positions" in name else (1.5 / weight[0].numel()) ** 0.5
        weight.copy_(torch.from_numpy(is_gain + spread * rng.standard_normal(weight.shape)))
    trace = np.load(DATA / "random10_n8.npz")
    names = "obs", "vector", "svo_in", "partner", "adjacency"
    planes, vector, svo, partner, adjacency = (trace[name][[1, 5, 20]] for name in names)
    nothing = np.zeros((3, 8, 0), np.uint8)
    return network, Observation(planes, nothing, vector, svo, partner.astype(np.int64), nothing), adjacency


@st.composite
def crowds(draw):
    """An instance of any shape, from one agent to a full map, and a generator for what happens in it."""
    rng = np.random.default_rng(draw(st.integers(0, 10**6)))
    walls = rng.random(rng.integers(1, 13, 2)) < rng.choice([0, 0.2, 0.4])
    walls[0, 0] = False
    return place(rng, walls, max(1, int((~walls).sum() * rng.choice([0, 0.1, 0.3, 0.6, 1.0])))), rng


def moved(cell, action):
    return cell[0] + MOVES[action][0], cell[1] + MOVES[action][1]


def free(walls, cell):
    return 0 <= cell[0] < walls.shape[0] and 0 <= cell[1] < walls.shape[1] and not walls[cell]


def distances_to(walls, goal, closed=()):
    found, queue = ({} if goal in closed else {goal: 0}), deque([] if goal in closed else [goal])
    while queue:
        cell = queue.popleft()
        for other in (moved(cell, action) for action in range(1, 5)):
            if free(walls, other) and other not in found and other not in closed:
                found[other] = found[cell] + 1
                queue.append(other)
    return found


def slow_step(walls, cells, actions, levels):
    """The next cells, and who is blamed. The levels must differ."""
    aimed = [moved(cell, action) for cell, action in zip(cells, actions, strict=True)]
    tried = {i for i, action in enumerate(actions) if action and free(walls, aimed[i])}
    movers = {i for i in tried if not any(aimed[j] == aimed[i] and levels[j] < levels[i] for j in tried)}
    movers -= {i for i in tried for j in tried if aimed[i] == cells[j] and aimed[j] == cells[i]}
    while stopped := {i for i in movers for j, cell in enumerate(cells) if aimed[i] == cell and j not in movers}:
        movers -= stopped
    pairs = [(i, j) for i, j in combinations(tried, 2) if aimed[i] == aimed[j]]
    pairs += [(i, j) for i in tried for j, cell in enumerate(cells) if aimed[i] == cell and j not in movers]
    blamed = {max(pair, key=levels.__getitem__) for pair in pairs}
    return [aimed[i] if i in movers else cell for i, cell in enumerate(cells)], blamed


def slow_blocked(walls, cells, goals, i):
    near = [j for j, cell in enumerate(cells) if j != i and np.abs(np.subtract(cell, cells[i])).max() <= 4]
    count = 0
    for j in (j for j in near if cells[j] != goals[j]):
        others = {cells[k] for k in near if k != j}
        without, beside = (distances_to(walls, goals[j], shut).get(cells[j]) for shut in (others, others | {cells[i]}))
        count += without is not None and (beside is None or beside > without + 10)
    return count


def slow_overlaps(walls, cells, goals):
    routes = []
    for cell, goal in zip(cells, goals, strict=True):
        distance, route = distances_to(walls, goal), {}
        for time in range(distance[cell] + 1):
            action = next((a for a in range(1, 5) if distance.get(moved(cell, a), np.inf) < distance[cell]), 0)
            route[cell], cell = (time, action), moved(cell, action)
        routes.append(route)

    def overlap(a, b):
        return sum(0.95 ** a[cell][0] + 0.95 ** b[cell][0] for cell in a.keys() & b.keys() if a[cell][1] != b[cell][1])

    return np.array([[overlap(a, b) for b in routes] for a in routes])


def slow_planes(walls, cells, goals, levels, i, radius):
    planes, distance = np.zeros((9, 2 * radius + 1, 2 * radius + 1), np.uint8), distances_to(walls, goals[i])
    for row, col in np.ndindex(planes.shape[1:]):
        cell = cells[i][0] + row - radius, cells[i][1] + col - radius
        planes[:3, row, col] = not free(walls, cell), cell in cells, cell == goals[i]
        if cell in cells and cell != cells[i]:
            j = cells.index(cell)
            planes[3, *(np.subtract(goals[j], cells[i]).clip(-radius, radius) + radius)] = 1
            planes[4, row, col] = levels[j] < levels[i]
        guided = max(abs(row - radius), abs(col - radius)) <= 2 and cell in distance
        for plane, action in enumerate((4, 2, 3, 1), 5):
            planes[plane, row, col] = not (guided and distance.get(moved(cell, action), np.inf) < distance[cell])
    return planes
