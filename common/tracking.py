"""Weights & Biases, for --track."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from common.errors import UserError, import_optional


def require_login() -> None:
    """On a terminal wandb asks for a missing key. Elsewhere its lack is an error."""
    with _wandb() as wandb:
        if wandb.setup().settings.mode not in ("offline", "dryrun", "disabled"):
            wandb.login()


def open_wandb_run(run_dir: Path, run_id: str | None, settings: Mapping[str, Any]) -> Any:
    """Start the wandb run with this id, or continue it."""
    with _wandb() as wandb:
        users = wandb.setup().settings  # from WANDB_PROJECT and the like, which an argument would override
        return wandb.init(
            project=users.project or "plainrl",
            name=users.run_name or run_dir.resolve().name,
            id=users.run_id or run_id,
            resume=users.resume or "allow",
            dir=run_dir,
            config=dict(settings),
        )


@contextmanager
def _wandb() -> Iterator[Any]:
    wandb = import_optional("wandb", "--track")
    try:
        yield wandb
    except wandb.Error as error:
        cause = " ".join(str(error).split())
        cure = "run `wandb login`, or set WANDB_API_KEY or WANDB_MODE=offline"
        raise UserError(f"--track cannot use Weights & Biases ({cause}): {cure}") from None
