"""A method that only counts, for testing the plumbing. It is also a script."""

import math
import os
import signal
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from common import cli
from common.checkpoint import load_checkpoint
from common.flags import EvalFlags, RunArgs
from common.provenance import check_code
from common.run import Run, tick

PRESETS = {"paper": {}, "cpu": {"budget": 4, "learning_rate": 0.25}}


@cli.with_presets("counting", PRESETS, may_change=["budget"])
@dataclass(frozen=True, kw_only=True)
class Args(RunArgs):
    budget: int = 6
    checkpoint_every: int | None = 10
    learning_rate: float = 0.5
    final_learning_rate: float | None = None
    shuffle: bool = True
    sides: tuple[int, int] = (1, 2)
    env_id: str = "none"
    note: str = ""
    items: Path | None = None
    hang_up_in: int | None = None


@dataclass(frozen=True, kw_only=True)
class EvalArgs(EvalFlags):
    checkpoint: Path
    bonus: float = 0.0


def train(args, during=lambda state: None, on_iteration=None):
    args = cli.with_saved_flags(args)
    with Run(args, args.budget, 10, inputs=[args.items], on_iteration=on_iteration) as run:
        print("as a chatty library would")
        state = run.saved or {"params/count": np.array(float(args.seed))}
        for iteration in run.iterations(state):
            state = {"params/count": state["params/count"] + 1}
            during(state)
            if iteration == args.hang_up_in:
                os.kill(os.getpid(), signal.SIGHUP)
            tick(0.5)
            diverged = args.learning_rate > 1 and iteration == 2
            run.record(state, {"charts/episodic_return": math.nan if diverged else args.seed + iteration / 7})
    return run.summary


def evaluate(args):
    edits = check_code(args.checkpoint, Args, args.other_script)
    return {"score": float(load_checkpoint(args.checkpoint, Args.method).tensors["params/count"]) + args.bonus} | edits


def main():
    cli.run_command(Args, train, EvalArgs, evaluate)


if __name__ == "__main__":
    main()
