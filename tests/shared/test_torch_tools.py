"""Networks and optimisers to a checkpoint's arrays, and back."""

import pytest
import torch

from common.errors import UserError
from common.torch_tools import restore, snapshot


def test_a_moment_of_another_shape_never_reaches_adam():
    layer = torch.nn.Linear(3, 2)
    adam = torch.optim.Adam(layer.named_parameters(), fused=True)
    layer(torch.ones(3)).sum().backward()
    adam.step()
    saved = snapshot(optimizer=adam)
    restore(saved, optimizer=adam)
    saved["optimizer/weight/exp_avg"] = saved["optimizer/weight/exp_avg"][:1]
    with pytest.raises(UserError, match="weight/exp_avg is"):
        restore(saved, optimizer=adam)
