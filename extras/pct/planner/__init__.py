"""The planner behind `eval --items`: from a user's orders to plans that are checked, written and drawn.

`job.py` is the way in. The policy and the heuristics pack in the file's sequence, and `search.py` in any order.
"""
