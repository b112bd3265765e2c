"""What we add to SYLPH, and the plumbing that only mapf_ppo_ray.py needs. These are the names that the script uses."""

from extras.mapf.charts import loss_charts, make_run, ratio_diagnostics, rollout_charts
from extras.mapf.chunks import backward_in_chunks
from extras.mapf.flags import Args
from extras.mapf.linear import ConcatLinear
from extras.mapf.memory_estimate import plan_cluster
from extras.mapf.planner.jobs import EvalArgs, is_unsolved, run_evaluation
from extras.mapf.policy import score_actions
from extras.mapf.small_network import SmallBackbone
from extras.mapf.supervisor import Supervisor
from extras.mapf.svo_ablations import scripted_svo
