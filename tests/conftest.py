import os
import signal
from pathlib import Path

from hypothesis import settings

from common import machine

machine.collect_garbage_seldom()

# Set before JAX is imported, and inherited by the scripts that tests launch, which share the compiled programs.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["CUDA_VISIBLE_DEVICES"] = ""  # only on a CPU do tensors repeat bit for bit
os.environ["JAX_NUM_CPU_DEVICES"] = "2"
os.environ["JAX_COMPILATION_CACHE_DIR"] = str(Path(__file__).parents[1] / ".pytest_cache" / "jax")
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # these programs take longer to compile than to run
os.environ["XLA_FLAGS"] = "--xla_cpu_use_fusion_emitters=false"  # XLA's other code generator takes half as long
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # waiting threads leave their core to the other test worker
os.environ["WANDB_MODE"] = "offline"

# Under nohup, the scripts that tests hang up on would ignore that too. A handler, unlike ignoring, is not inherited.
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=30)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The slowest files go first, so that parallel workers end together."""
    slow = (
        "test_survival",
        "test_damage",
        "test_craftax",
        "test_craftax_port",
        "test_ppo_learns",
        "test_flags",
        "test_ppo_command",
        "test_mapf_ray",
        "test_release",
    )
    items.sort(key=lambda item: (*slow, item.path.stem).index(item.path.stem))
