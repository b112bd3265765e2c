"""The solver: playing instances with a policy, LaCAM's search, refinement, plan files and their validator."""
