"""Holding --device against what a framework finds, and telling the owner of an unused GPU what to install."""

import os
import shutil
from importlib.metadata import version
from typing import Literal

from common.errors import UserError
from common.messages import say

Framework = Literal["JAX", "PyTorch"]


def check_device(wanted: str, found: str, framework: Framework) -> None:
    """`found` is the kind of device that the framework would run on."""
    has_unused_gpu = found == "cpu" and _has_nvidia_driver()
    if wanted == "auto":
        if has_unused_gpu:
            say(f"note: {framework} runs on the cpu, though an NVIDIA driver is present. {_cure(framework)}")
    elif wanted != found:
        cure = _cure(framework) if wanted == "gpu" and has_unused_gpu else f"Give --device {found}"
        raise UserError(f"--device {wanted} is not available, {framework} runs on the {found}. {cure}")


def _has_nvidia_driver() -> bool:
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return shutil.which("nvidia-smi") is not None and not is_hidden


def _cure(framework: Framework) -> str:
    """Both get CUDA 13, since the cuDNN wheels of two CUDAs overwrite each other."""
    if framework == "JAX":
        packages = f'"jax[cuda13]=={version("jax")}"'
    else:  # pip takes an installed 2.13.0+cpu for 2.13.0
        packages = f"--force-reinstall torch=={version('torch').partition('+')[0]}"
    return f"On Linux or WSL 2, with driver 580 or later: pip install {packages}"
