"""What we add to World Models. The script writes each addition as `extras.name`, and imports plumbing by name."""

from extras.world_models.averaging import Averaged
from extras.world_models.evaluation import score_baseline
from extras.world_models.exploration import collectors, epsilon_greedy
from extras.world_models.flags import Args, EvalArgs, collect_options, search_options
from extras.world_models.parts import make_vision
from extras.world_models.pca import Pca, fit_pca
from extras.world_models.presets import game_preset
from extras.world_models.regularised_lstm import RegularisedLSTM, WithDreamDropout
from extras.world_models.reward_scale import fit_reward_scale
from extras.world_models.testing import final_test
from extras.world_models.video import record_video
from extras.world_models.vision import VISION_KINDS, VisionKind, bright_pixel_loss, calibrate
