import pytest

from common import run


@pytest.fixture(autouse=True)
def no_curves(monkeypatch):
    """Drawing one takes as long as a small run. The run that a test starts in other processes still draws it."""
    monkeypatch.setattr(run, "save_curve", lambda *_: None)
