"""How the flags of `eval` pick a bundled policy, and change the task that a checkpoint was trained on."""

from collections.abc import Mapping
from typing import Any

from common.checkpoint import BUNDLED_POLICIES, Checkpoint, load_checkpoint
from envs.packing.streams import sequences_domain
from extras.pct.eval_flags import EvalArgs

_OVERRIDES = ("setting", "domain", "bin", "stability", "min_support", "scheme", "leaf_holder", "sequences")
_SOURCE_OF_BOXES = ("bin", "min_side", "max_side", "items", "sequences")


def checkpoint_to_evaluate(args: EvalArgs, method: str) -> Checkpoint:
    """That of --checkpoint, or else a bundled one. Each eval flag that was given replaces the setting of its name."""
    bundled = BUNDLED_POLICIES / f"pct_{_bundled_name(args)}.safetensors"
    checkpoint = load_checkpoint(args.checkpoint or bundled, method)
    return checkpoint._replace(settings=_with_eval_flags(checkpoint.settings, args))


def _bundled_name(args: EvalArgs) -> str:
    """Such as "discrete2" or "cargo"."""
    domain: str = args.domain or "discrete"
    if args.sequences and not args.domain:
        domain = sequences_domain(args.sequences)
    if domain == "cargo" or (args.has_user_boxes and not args.setting):
        return "cargo"
    # Only on the paper's task are the outlook's cells those of the bin.
    is_papers_task = domain == "discrete" and not (args.has_user_boxes or args.bin)
    return f"{domain}{args.setting or 2}{'_outlook' * is_papers_task}"


def _with_eval_flags(trained: Mapping[str, Any], args: EvalArgs) -> dict[str, Any]:
    settings = dict(trained)
    if args.domain or args.sequences:  # other boxes, so nothing that described the training boxes applies
        settings |= dict.fromkeys(_SOURCE_OF_BOXES)
    if args.has_user_boxes:
        settings["setting"] = 1
    settings |= {name: getattr(args, name) for name in _OVERRIDES if getattr(args, name) is not None}
    if args.has_user_boxes:
        settings["bin"] = None  # --bin is then in the file's unit, and is read with the file
    if settings["setting"] != trained["setting"]:
        settings["stability"] = args.stability  # None stands for the new setting's default
    return settings
