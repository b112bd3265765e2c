"""When a run without --checkpoint-every saves: often enough to lose little, and seldom enough to cost under 2%."""

SHORTEST_GAP = 60.0  # seconds of training between two checkpoints
_TRAINING_PER_SAVING = 60


def gap_after(saving_seconds: float) -> float:
    """The seconds of training until the next checkpoint, if the last one took this long."""
    return max(SHORTEST_GAP, _TRAINING_PER_SAVING * saving_seconds)
