"""Multi-agent path finding on a 4-connected grid.

Instances, plans and pictures use (row, col); only MovingAI's files use (x, y) = (col, row). Inside the simulator a cell
is one index into a map that is padded with walls, so that no window needs a bounds check.

Actions: 0 wait, 1 right, 2 down, 3 left, 4 up. Shapes: B worlds, N agents, C cells, V the side of a view, T steps.
"""
