"""The returns of a policy's test episodes, kept in a file so that a slow test can be resumed."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from common.files import write_json
from common.logs import mean_and_error
from common.messages import say

__all__ = ["Scores", "summarise"]

_FORMAT = 1


def summarise(returns: np.ndarray) -> dict[str, Any]:
    """Refuses returns that are not finite."""
    score, error = mean_and_error(returns)
    return {"score": score, "score_sem": error, "score_std": float(returns.std()), "episodes": len(returns)}


class Scores:
    """A file of another policy or format, or a damaged one, counts as empty: its episodes can be played again."""

    def __init__(self, path: Path, policy: str) -> None:
        self._path = path
        self._header = {"format": _FORMAT, "policy": policy}
        self.returns: list[float] = []
        self.result: dict[str, Any] = {}  # empty until the test is over
        try:
            self._load()
        except FileNotFoundError:
            pass
        except (ValueError, KeyError, TypeError):
            say(f"warning: {path} is damaged, so its episodes are played again")

    def save(self, returns: Sequence[float], result: Mapping[str, Any] | None = None) -> None:
        if returns:
            mean_and_error(np.array(returns))  # JSON has no NaN
        self.returns = list(map(float, returns))
        self.result = dict(result or {})
        content = {"result": self.result, "returns": self.returns}
        write_json(self._path, {**self._header, **content, _checksum_key(self.result): _checksum(**content)})

    def _load(self) -> None:
        saved = json.loads(self._path.read_bytes())
        returns = list(map(float, saved["returns"]))
        result = dict(saved["result"])
        checksum = _checksum(result, returns)
        if saved.get(_checksum_key(result), checksum) != checksum:  # the first files of this format have none
            raise ValueError("the checksum does not match")
        if all(saved[name] == value for name, value in self._header.items()):
            self.returns = returns
            self.result = result
        else:
            say(f"{self._path} is not of this controller, so the test starts again")


def _checksum_key(result: Mapping[str, Any]) -> str:
    """Two keys, so that emptying the result of a finished test by hand reopens it."""
    return "sha256" if result else "sha256_so_far"


def _checksum(result: object, returns: object) -> str:
    return hashlib.sha256(json.dumps([result, returns], sort_keys=True).encode()).hexdigest()
