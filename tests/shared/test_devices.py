"""What --device says on a machine whose NVIDIA driver the frameworks do not use."""

import os

import jax
import pytest
import torch

from common.errors import UserError
from common.jax_tools import start_jax
from common.torch_tools import pick_device

each_framework = pytest.mark.parametrize(
    ("choose", "advice"),
    [
        (start_jax, f'pip install "jax[cuda13]=={jax.__version__}"'),
        (pick_device, f"pip install --force-reinstall torch=={torch.__version__.partition('+')[0]}"),
    ],
    ids=["jax", "torch"],
)


@pytest.fixture(autouse=True)
def driver(tmp_path, monkeypatch):
    """The driver's program, alone on the path."""
    (tmp_path / "nvidia-smi").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    return tmp_path / "nvidia-smi"


@each_framework
def test_an_unused_driver_gets_the_install_line(choose, advice, capsys):
    choose("auto")
    assert capsys.readouterr().err.endswith(f"{advice}\n")
    with pytest.raises(UserError) as refusal:
        choose("gpu")
    assert str(refusal.value).endswith(advice)


@each_framework
def test_no_install_is_advised_where_it_would_not_help(choose, advice, driver, capsys, monkeypatch):
    choose("cpu")
    with monkeypatch.context() as hidden:
        hidden.setitem(os.environ, "CUDA_VISIBLE_DEVICES", "")
        choose("auto")
    driver.unlink()
    choose("auto")
    assert "pip" not in capsys.readouterr().err
    with pytest.raises(UserError, match=r"Give --device cpu$"):
        choose("gpu")


def test_a_gpu_that_torch_finds_is_used_without_a_word(capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert [pick_device(wanted).type for wanted in ("auto", "gpu", "cpu")] == ["cuda", "cuda", "cpu"]
    assert capsys.readouterr().err == ""
