"""Format 1 to 2."""

from typing import Any


def upgrade(settings: dict[str, Any], progress: dict[str, Any], tensors: dict[str, Any]) -> None:
    settings.setdefault("outlook", False)  # 3ac3909 had no such flag, and today's cpu preset sets it
