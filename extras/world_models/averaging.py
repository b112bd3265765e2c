"""--average-decay: noisy fitness shakes the search's mean, and Polyak averaging calms it."""

from typing import Any

import numpy as np

from common.checkpoint import Tensors


class Averaged:
    """A `Strategy` whose `mean` is a moving average of another's. The search itself goes on as without it."""

    def __init__(self, search: Any) -> None:
        self._search = search
        self._average = np.zeros_like(search.mean)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._search, name)

    @property
    def mean(self) -> np.ndarray:
        return self._average if self._search.generation else self._search.mean

    def tell(self, candidates: np.ndarray, fitness: np.ndarray) -> None:
        search = self._search
        search.tell(candidates, fitness)
        decay = min(search.args.average_decay, 1 - 1 / search.generation)  # a plain average at first
        self._average = decay * self._average + (1 - decay) * search.mean

    def save(self) -> Tensors:
        return {**self._search.save(), "average": self._average}

    def restore(self, saved: Tensors) -> None:
        self._search.restore({name: x for name, x in saved.items() if name != "average"})
        self._average = saved["average"]
