"""Judges a plan [T + 1, N, 2] from the rules alone. It shares no code with the simulator."""

import numpy as np


def find_fault(walls: np.ndarray, starts: np.ndarray, plan: np.ndarray) -> str | None:
    """The first broken rule, if any. Whether the goals are reached is for `arrival_times`."""
    if plan.shape[1] != len(starts):
        return f"the plan has {plan.shape[1]} agents, and the instance {len(starts)}"
    for agent in np.flatnonzero((plan[0] != starts).any(-1))[:1]:
        hint = "; x and y look swapped" if (plan[0, :, ::-1] == starts).all() else ""
        return f"agent {agent} begins at {_xy(plan[0, agent])}, not at its start {_xy(starts[agent])}{hint}"
    agents = np.arange(len(starts))
    owner = np.full(walls.shape, -1)
    before = plan[0]
    for time, now in enumerate(plan):
        inside = ((now >= 0) & (now < walls.shape)).all(-1)
        rows, cols = now.T * inside
        for agent in agents[~inside | walls[rows, cols]]:
            return f"at time {time} agent {agent} is on a wall or off the map, at {_xy(now[agent])}"
        for agent in agents[np.abs(now - before).sum(-1) > 1]:
            return f"at time {time} agent {agent} jumps to {_xy(now[agent])}"
        owner[rows, cols] = agents
        for agent in agents[owner[rows, cols] != agents]:
            return f"at time {time} agents {agent} and {owner[*now[agent]]} share {_xy(now[agent])}"
        follower = owner[*before.T]  # who is now where each agent was
        for agent in agents[(follower > agents) & (follower[follower] == agents)]:
            return f"at time {time} agents {agent} and {follower[agent]} swap places"
        owner[rows, cols] = -1
        before = now
    return None


def _xy(cell: np.ndarray) -> str:
    return f"(x {cell[1]}, y {cell[0]})"


def arrival_times(goals: np.ndarray, plan: np.ndarray) -> np.ndarray:
    """When each agent last arrives at its goal; the plan's length for one that ends elsewhere."""
    away = (plan != goals).any(-1)
    return np.minimum((away * np.arange(1, len(plan) + 1)[:, None]).max(0), len(plan) - 1)
