"""What ppo_trxl_jax.py takes from outside its paper: our additions, and the plumbing that only it needs."""

from extras.ppo_trxl.actions import PreviousActionAndReward, joint_policy
from extras.ppo_trxl.baselines import action_rule
from extras.ppo_trxl.bits_kernel import bits_dot
from extras.ppo_trxl.dynamics import dynamics_loss
from extras.ppo_trxl.encoders import wrap_encoder
from extras.ppo_trxl.evaluation import load_params, open_checkpoint, score_episodes
from extras.ppo_trxl.flags import Args, EvalArgs, make_env
from extras.ppo_trxl.memories import GRU, SkipConnection
from extras.ppo_trxl.metrics import rollout_metrics, update_metrics
from extras.ppo_trxl.normalization import normalized_reward
from extras.ppo_trxl.params import add_params, update_statistics
from extras.ppo_trxl.reuse import reuse_compiled
from extras.ppo_trxl.run import JaxRun
from extras.ppo_trxl.scans import scan_minibatches, scan_steps
