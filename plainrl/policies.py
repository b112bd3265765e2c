"""`plainrl.load_policy`: find the script that made a checkpoint, and let it build the policy."""

import importlib
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from common.checkpoint import Checkpoint, checkpoint_file, load_checkpoint, peek_checkpoint
from common.errors import UserError, require
from common.files import digest
from common.messages import say
from common.run_script import kept_copy, trusted_folder
from plainrl.scripts import SCRIPT_OF_METHOD, script_file


def load_policy(path: Path, deterministic: bool, script_path: Path | None, options: dict[str, Any]) -> Any:
    header = peek_checkpoint(path)
    checkpoint = load_checkpoint(path, header.method if header else "")  # which names any fault of the file
    script = _import_file(script_path) if script_path else _script_of(checkpoint, path)
    method = getattr(getattr(script, "Args", None), "method", None)
    require(method == checkpoint.method, f"{script.__file__} is no script of the method {checkpoint.method}")
    if hasattr(script, "Packer"):
        return _packer(script, checkpoint, path, options)

    require(not options, f"only a packing checkpoint takes {', '.join(options)}: drop it")
    require(hasattr(script, "make_trained_policy"), f"{script.__file__} offers no policy to call: use its `eval`")
    return script.make_trained_policy(checkpoint, deterministic)


def _packer(script: Any, checkpoint: Checkpoint, path: Path, options: dict[str, Any]) -> Any:
    """By default for the bin and the rules of its training."""
    from envs.packing.tasks import DEFAULT_BIN

    trained = checkpoint.settings
    from_a_file = trained["items"] or trained["sequences"]
    bin_size = trained["bin"] or (None if from_a_file else DEFAULT_BIN.get(trained["domain"]))
    options = {"bin_size": bin_size, "setting": trained["setting"], **options}
    require(options["bin_size"] is not None, f"{path} was trained on many bins: give bin_size=(length, width, height)")
    return script.Packer(checkpoint=path, **options)


def _script_of(checkpoint: Checkpoint, path: Path) -> ModuleType:
    """A copy is looked for among the user's own code. That in a run folder may be a stranger's."""
    ours = SCRIPT_OF_METHOD.get(checkpoint.method)
    record = checkpoint.progress.get("script") or {}
    if ours and (not record or record["sha256"] == digest(script_file(ours))):
        return importlib.import_module(ours)
    require(record, f"{path} does not say which script made it: give script=, the file of that script")

    name = Path(record["name"]).name
    for folder in (".", *sys.path, str(trusted_folder(record))):
        file = Path(folder, name)
        if os.path.isfile(file) and digest(file) == record["sha256"]:
            return _import_file(file)
    if ours and name == script_file(ours).name:
        say(f"note: {path} was trained by another version of {name}. If that was an edited one, give it as script=")
        return importlib.import_module(ours)

    cure = "give script=, the file of that copy"
    if kept := kept_copy(checkpoint_file(path).absolute().parent.parent, record):
        cure += f". If you trust the run, its folder has one: script={str(kept)!r}"
    raise UserError(f"{path} was trained by {name}, which is not in the working folder, or has changed: {cure}")


def _import_file(file: Path) -> ModuleType:
    """Under a name of its own, so that two versions of a copy can be loaded side by side."""
    require(file.is_file() and file.suffix == ".py", f"there is no script at {file}: name a .py file")
    name = f"_plainrl_copy_{digest(file)}"
    if name not in sys.modules:
        spec: Any = importlib.util.spec_from_file_location(name, file)
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
