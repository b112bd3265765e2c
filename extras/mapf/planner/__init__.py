"""The solver round a policy: playing instances, LaCAM's search, refinement, plan files and their validator."""
