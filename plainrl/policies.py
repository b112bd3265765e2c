"""`plainrl.load_policy`: find the script that made a checkpoint, and hand it to its method's adapter in extras/."""

import importlib
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from common import trust
from common.checkpoint import Checkpoint, checkpoint_file, load_checkpoint, peek_checkpoint
from common.errors import UserError, require
from common.files import digest
from common.provenance import check_code, kept_copy, trusted_copy
from plainrl.scripts import SCRIPT_OF_METHOD, script_file


def load_policy(path: Path, deterministic: bool, script_path: Path | None, options: dict[str, Any]) -> Any:
    header = peek_checkpoint(path)
    checkpoint = load_checkpoint(path, header.method if header else "")  # which names any fault of the file
    script = _import_file(script_path) if script_path else _script_of(checkpoint, path)
    method = getattr(getattr(script, "Args", None), "method", None)
    require(method == checkpoint.method, f"{script.__file__} is no script of the method {checkpoint.method}")
    require(hasattr(script, "extras"), f"{script.__file__} offers no policy to call: use its `eval`")
    require(not options or hasattr(script, "Packer"), f"only a packing checkpoint takes {', '.join(options)}: drop it")
    check_code(path, script.Args, other_script=True)
    if checkpoint.progress.get("spaces"):  # which are all that a policy needs of its environment
        checkpoint = checkpoint._replace(settings=trust.without_environment(checkpoint.settings))
    adapter = importlib.import_module(f"{script.extras.__name__}.policy")
    return adapter.load_policy(script, checkpoint, path, deterministic, **options)


def _script_of(checkpoint: Checkpoint, path: Path) -> ModuleType:
    """A copy is run only if this user has trained with it. Any other file that the checkpoint names may be a trap."""
    ours = SCRIPT_OF_METHOD.get(checkpoint.method)
    record = checkpoint.progress.get("script") or {}
    if ours and (not record or record["sha256"] == digest(script_file(ours))):
        return importlib.import_module(ours)
    require(record, f"{path} does not say which script made it: give script=, the file of that script")

    trusted = trusted_copy(record)
    name = trusted.name
    if os.path.isfile(trusted):
        for file in (*(Path(folder, name) for folder in (".", *sys.path)), trusted):
            if os.path.isfile(file) and digest(file) == record["sha256"]:
                return _import_file(file)
    if ours and name == script_file(ours).name:
        return importlib.import_module(ours)

    advice = "give script=, the file of that copy"
    if kept := kept_copy(checkpoint_file(path).absolute().parent.parent, name, record["sha256"]):
        advice += f". If you trust the run, its folder has one: script={str(kept)!r}"
    raise UserError(f"{path} was trained by a {name} that you have not trained with here: {advice}")


def _import_file(file: Path) -> ModuleType:
    """Under a name of its own, so that two versions of a copy can be loaded side by side."""
    require(file.is_file() and file.suffix == ".py", f"there is no script at {file}: name a .py file")
    name = f"_plainrl_copy_{digest(file)}"
    if name not in sys.modules:
        spec: Any = importlib.util.spec_from_file_location(name, file)
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException as error:
            del sys.modules[name]
            if isinstance(error, ImportError) and (error.name or "").startswith(("common", "envs", "extras")):
                advice = "carry its edits onto a fresh copy, as CHANGELOG.md shows, and give that as script="
                raise UserError(f"{file} was written for another release ({error}): {advice}") from None
            raise
    return sys.modules[name]
