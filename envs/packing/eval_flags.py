"""How the flags of `eval` pick a bundled policy, and change the task that a checkpoint was trained on."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from envs.packing.streams import sequences_domain

__all__ = ["bundled_policy_name", "with_eval_flags"]

_OVERRIDES = ("setting", "domain", "bin", "stability", "min_support", "scheme", "leaf_holder", "sequences")
_SOURCE_OF_BOXES = ("bin", "min_side", "max_side", "items", "sequences")


def bundled_policy_name(args: Any, own_boxes: bool) -> str:
    """The bundled policy that suits the eval flags `args`, such as "discrete2" or "cargo"."""
    domain = args.domain or "discrete"
    if args.sequences and not args.domain:
        domain = sequences_domain(Path(args.sequences))
    if domain == "cargo" or (own_boxes and not args.setting):
        return "cargo"
    is_papers_task = domain == "discrete" and not (own_boxes or args.bin)  # the outlook's cells are then the bin's own
    return f"{domain}{args.setting or 2}{'_outlook' * is_papers_task}"


def with_eval_flags(trained: Mapping[str, Any], args: Any, own_boxes: bool) -> dict[str, Any]:
    """A checkpoint's settings, with each eval flag that was given in place of the setting of its name."""
    settings = dict(trained)
    if args.domain or args.sequences:  # other boxes, so nothing that described the training boxes applies
        settings |= dict.fromkeys(_SOURCE_OF_BOXES)
    if own_boxes:
        settings["setting"] = 1
    settings |= {name: getattr(args, name) for name in _OVERRIDES if getattr(args, name) is not None}
    if own_boxes:
        settings["bin"] = None  # --bin is then in the file's unit, and is read with the file
    if settings["setting"] != trained["setting"]:
        settings["stability"] = args.stability  # None stands for the new setting's default
    return settings
