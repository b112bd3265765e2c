"""Judges a plan [T + 1, N, 2] from the rules alone. It shares no code with the simulator."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import dijkstra


def find_fault(walls: np.ndarray, starts: np.ndarray, plan: np.ndarray) -> str | None:
    """The first broken rule, if any. Whether the goals are reached is for `arrival_times`."""
    if plan.shape[1] != len(starts):
        return f"the plan has {plan.shape[1]} agents, and the instance {len(starts)}"
    for agent in np.flatnonzero((plan[0] != starts).any(-1))[:1]:
        hint = "; x and y look swapped" if (plan[0, :, ::-1] == starts).all() else ""
        return f"agent {agent} begins at {_xy(plan[0, agent])}, not at its start {_xy(starts[agent])}{hint}"
    before = list(map(tuple, plan[0].tolist()))
    for time, cells in enumerate(plan):
        now, owners = list(map(tuple, cells.tolist())), dict[tuple[int, ...], int]()
        for agent, ((row, col), (old_row, old_col)) in enumerate(zip(now, before, strict=True)):
            if not (0 <= row < walls.shape[0] and 0 <= col < walls.shape[1]) or walls[row, col]:
                return f"at time {time} agent {agent} is on a wall or off the map, at {_xy(cells[agent])}"
            if abs(row - old_row) + abs(col - old_col) > 1:
                return f"at time {time} agent {agent} jumps to {_xy(cells[agent])}"
            if owners.setdefault((row, col), agent) != agent:
                return f"at time {time} agents {owners[row, col]} and {agent} share {_xy(cells[agent])}"
            other = owners.get((old_row, old_col), agent)
            if other != agent and before[other] == (row, col):
                return f"at time {time} agents {other} and {agent} swap places"
        before = now
    return None


def _xy(cell: np.ndarray) -> str:
    return f"(x {cell[1]}, y {cell[0]})"


def arrival_times(goals: np.ndarray, plan: np.ndarray) -> np.ndarray:
    """When each agent last arrives at its goal; the plan's length for one that ends elsewhere."""
    away = (plan != goals).any(-1)
    return np.minimum((away * np.arange(1, len(plan) + 1)[:, None]).max(0), len(plan) - 1)


def distances(walls: np.ndarray, starts: np.ndarray, goals: np.ndarray) -> np.ndarray:
    """Each agent's shortest route if it were alone. Their sum and maximum bound the sum of costs and the makespan."""
    index = np.arange(walls.size).reshape(walls.shape)
    across, down = ~walls[:, :-1] & ~walls[:, 1:], ~walls[:-1] & ~walls[1:]
    ends = np.r_[index[:, :-1][across], index[:-1][down]], np.r_[index[:, 1:][across], index[1:][down]]
    edges = sparse.csr_array((np.ones(len(ends[0])), ends), shape=(walls.size, walls.size))
    graph, sources, targets = edges + edges.T, index[tuple(starts.T)], index[tuple(goals.T)]
    groups = np.array_split(np.arange(len(starts)), min(len(starts), 1 + len(starts) * walls.size // 2**22))
    lengths = [dijkstra(graph, indices=sources[each])[np.arange(len(each)), targets[each]] for each in groups]
    return np.concatenate(lengths).astype(np.int64)
