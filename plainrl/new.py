"""`plainrl new`: a copy of a script that runs in any folder."""

import re
import shlex
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import tyro

from common.errors import require
from common.files import check_output_path, replacing
from plainrl.scripts import HOME, SCRIPT_OF_METHOD, script_file

_FIRST_IMPORT = "from common import cli"
_PREAMBLE = "import plainrl\n\nplainrl.add_to_path()  # so that `common`, `envs` and `extras` can be imported\n\n"


@dataclass(frozen=True)
class NewArgs:
    """Write a copy of a script, to start new work from."""

    script: tyro.conf.Positional[str]
    """script to copy: ppo_trxl_jax, meta_rl_amago_style, mapf_ppo_ray, es_world_models_mpi or pct_acktr"""
    copy: tyro.conf.Positional[Path]
    """file to write, such as my_idea.py"""


def new(args: NewArgs) -> str:
    """Write the copy, and return a command that tries it."""
    scripts = SCRIPT_OF_METHOD.values()
    name = args.script.lower().removesuffix(".py").replace("-", "_")
    require(name in scripts, f"unknown script {args.script}: choose from {', '.join(scripts)}")
    copy = Path(args.copy)
    check_output_path(copy, "the copy", ".py")
    require(not copy.exists(), f"{copy} exists already: choose another name")
    require(re.fullmatch(r"[\w-]+\.py", copy.name), f"cannot use the name {copy.name}: use letters, digits, _ and -")
    require(not find_spec(copy.stem), f"{copy.name} would hide the module {copy.stem}: choose another name")

    text = script_file(name).read_text(encoding="utf-8").replace(f"{name}.py", copy.name)
    text = text.replace(_FIRST_IMPORT, _path_to_checkout() + _PREAMBLE + _FIRST_IMPORT, 1)
    with replacing(copy) as scratch:
        scratch.write_text(text, encoding="utf-8")
    return f"Wrote {copy}. Try it: python {shlex.quote(str(copy))} --preset smoke"


def _path_to_checkout() -> str:
    """Empty once PlainRL is installed."""
    if not (HOME / "plainrl").is_dir():
        return ""
    return f"import sys\n\nsys.path.append({str(HOME)!r})  # PlainRL's checkout\n\n"
