"""What `plainrl.load_policy` gives for a packing checkpoint."""

from pathlib import Path
from typing import Any

from common.checkpoint import Checkpoint
from common.errors import require
from extras.pct.tasks import DEFAULT_BIN


def load_policy(script: Any, checkpoint: Checkpoint, path: Path, deterministic: bool, **options: Any) -> Any:
    """The script's `Packer`, by default for the bin and the setting of its training. It always packs greedily."""
    trained = checkpoint.settings
    from_a_file = trained["items"] or trained["sequences"]
    bin_size = trained["bin"] or (None if from_a_file else DEFAULT_BIN.get(trained["domain"]))
    options = {"bin_size": bin_size, "setting": trained["setting"], "other_script": True, **options}
    require(options["bin_size"] is not None, f"{path} was trained on many bins: give bin_size=(length, width, height)")
    return script.Packer(checkpoint=path, **options)
