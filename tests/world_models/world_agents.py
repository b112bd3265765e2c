"""Agents for the tests of World Models."""

import es_world_models_mpi as wm
from common.checkpoint import load_checkpoint
from extras.world_models.agent_parts import restore_agent


def new_agent(args):
    return wm.Agent(args, args.game)


def load_agent(path):
    return restore_agent(wm.Agent, wm.Args, load_checkpoint(path, wm.Args.method), path)


def make_strategy(args, size):
    return wm.STRATEGIES[args.optimizer](args, size)
