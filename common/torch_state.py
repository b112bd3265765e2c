"""A training state whose every field is saved and resumed, or else refused by name."""

import ast
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from common.checkpoint import Tensors, named, require_shapes
from common.errors import UserError
from common.flags import Flags
from common.torch_tools import restore, snapshot

_TEXT = ".text"  # ends the name of a Python value that is stored as its literal
_ADVICE = "use the script that made it"


class Resumable:
    """Saves its attributes: modules, optimisers, tensors, arrays, plain Python values, other objects with `save` and
    `restore`, and lists, dicts and named tuples of those.

    `save` copies, since training changes a state in place.
    """

    policy: ClassVar[str] = ""  # the attribute that is stored as "params", where `eval` looks
    not_saved: ClassVar[tuple[str, ...]] = ()  # attributes that the others determine

    def save(self) -> dict[str, np.ndarray]:
        arrays: dict[str, np.ndarray] = {}
        for name, value in self._fields().items():
            arrays |= _save("params" if name == self.policy else name, value)
        numbers = dict(self._numbers_in_modules())
        first = vars(self).setdefault("_first_numbers", numbers)
        changed = {key: number for key, number in numbers.items() if key not in first or first[key] != number}
        return arrays | {f"numbers/{'/'.join(key)}": np.array(number) for key, number in changed.items()}

    def restore(self, saved: Tensors) -> None:
        """An attribute that the checkpoint lacks keeps its first value, and one that was set later comes back."""
        vars(self).setdefault("_first_numbers", dict(self._numbers_in_modules()))
        fields = self._fields()
        for name, value in fields.items():
            setattr(self, name, _restored("params" if name == self.policy else name, value, saved))
        for name in _first_parts(saved) - vars(self).keys() - {"params", "numbers"}:
            setattr(self, name, _restored(name, None, saved))
        for key, number in named(saved, "numbers/").items():
            field, module, attribute = key.split("/")
            setattr(fields[field].get_submodule(module), attribute, number.item())

    def _fields(self) -> dict[str, Any]:
        left_out = ("_first_numbers", *self.not_saved)
        return {name: x for name, x in vars(self).items() if name not in left_out and not isinstance(x, Flags)}

    def _numbers_in_modules(self) -> Iterator[tuple[tuple[str, str, str], float]]:
        """Such as a temperature that a layer anneals. Only those that have changed are saved."""
        for field, value in self._fields().items():
            for path, module in value.named_modules() if isinstance(value, nn.Module) else ():
                for name, number in vars(module).items():
                    if isinstance(number, int | float) and name != "training" and not name.startswith("_"):
                        yield (field, path, name), number


def _save(name: str, value: Any) -> dict[str, np.ndarray]:
    if isinstance(value, nn.Module | Optimizer | Tensor | np.ndarray | np.generic | int | float):
        return snapshot(**{name: value})
    if hasattr(value, "save") and hasattr(value, "restore"):
        return snapshot(**{name: value.save()})
    with suppress(ValueError, SyntaxError):
        if value is None or (type(value) in (str, tuple, list, set, dict) and not _holds_arrays(value)):
            ast.literal_eval(repr(value))
            return {name + _TEXT: np.frombuffer(repr(value).encode(), np.uint8)}
    has_names = type(value) is dict and all(isinstance(key, str) for key in value)
    if has_names or type(value) is list or hasattr(value, "_asdict"):
        return {key: x for part, member in _members(value) for key, x in _save(f"{name}/{part}", member).items()}
    raise UserError(
        f"cannot save {name}, a {type(value).__name__}, so the run could not resume. Keep it as numbers, arrays, lists "
        "or dicts; derive its class from common.torch_state.Resumable; or name it in its owner's `not_saved`"
    )


def _holds_arrays(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(_holds_arrays(member) for _, member in _members(value))
    return isinstance(value, Tensor | np.ndarray)


def _members(container: Any) -> Any:
    container = container._asdict() if hasattr(container, "_asdict") else container
    return container.items() if isinstance(container, Mapping) else enumerate(container)


def _first_parts(tensors: Tensors) -> set[str]:
    return {name.removesuffix(_TEXT).partition("/")[0] for name in tensors}


def _restored(name: str, fresh: Any, saved: Tensors) -> Any:
    """The saved value of this name. Modules, optimisers, tensors and objects are restored in place."""
    parts = named(saved, f"{name}/")
    if name + _TEXT in saved:
        return ast.literal_eval(saved[name + _TEXT].tobytes().decode())  # which runs no code
    if name in saved and isinstance(fresh, Tensor):
        require_shapes({name: saved[name]}, {name: fresh}, _ADVICE)
        with torch.no_grad():
            return fresh.copy_(torch.tensor(saved[name]))
    if name in saved:
        is_array = saved[name].ndim or isinstance(fresh, np.ndarray | np.generic)
        return saved[name].copy() if is_array else saved[name].item()
    if isinstance(fresh, nn.Module | Optimizer):
        restore(saved, _ADVICE, **{name: fresh})
    elif parts and hasattr(fresh, "restore"):
        fresh.restore(parts)
    elif hasattr(fresh, "_asdict"):
        return type(fresh)(*(_restored(key, member, parts) for key, member in _members(fresh)))
    elif parts and isinstance(fresh, list):
        count = 1 + max(map(int, _first_parts(parts)))
        return [_restored(str(index), fresh[index] if index < len(fresh) else None, parts) for index in range(count)]
    elif parts:
        keys = dict.fromkeys(fresh or ())
        later = (key for key in parts if not key.startswith(tuple(f"{known}/" for known in keys)))
        keys |= dict.fromkeys(key.removesuffix(_TEXT) for key in later)
        return {key: _restored(key, (fresh or {}).get(key), parts) for key in keys}
    return fresh
