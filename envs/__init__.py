"""The worlds, which know no learner."""
