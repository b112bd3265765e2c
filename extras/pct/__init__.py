"""What PlainRL adds to PCT: further flags, a batch's storage, evaluation beside the heuristics, and the planner."""

from extras.pct.eval_checkpoint import checkpoint_to_evaluate
from extras.pct.eval_flags import EvalArgs
from extras.pct.evaluation import evaluate_policy
from extras.pct.flags import Args
from extras.pct.memory_estimate import require_memory
from extras.pct.online_packer import OnlinePacker
from extras.pct.training_log import TrainingLog
from extras.pct.tree_batch import TreeBatch, batch_trees
