"""What we add to AMAGO, and its plumbing. These are the names that the script uses."""

from extras.meta_rl.actions import other_distribution
from extras.meta_rl.critics import ActionCritics, TwoHotCritics, two_hot_cross_entropy
from extras.meta_rl.evaluation import evaluate_if_due, rollout_metrics, score, training_args
from extras.meta_rl.flags import SHAPE_ADVICE, Args, EvalArgs, defaults_for_env
from extras.meta_rl.gru import FastGRU, Packing
from extras.meta_rl.inputs import with_further_inputs
from extras.meta_rl.replay import ReplayBuffer
from extras.meta_rl.run import ReplayRun, check_fit, count_steps, make_replay_buffer
from extras.meta_rl.scan import scan_within_windows
from extras.meta_rl.steps import Steps
