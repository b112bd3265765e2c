"""Whatever a state holds comes back as it was, or is refused by name."""

from collections import Counter
from typing import NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from common.errors import UserError
from common.torch_state import Resumable

LITERALS = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**62), 2**62) | st.floats(-1e300, 1e300) | st.text(),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.integers() | st.text(), inner),
    max_leaves=8,
)


class State(Resumable):
    def __init__(self, **fields):
        vars(self).update(fields)


class Moments(NamedTuple):
    count: int
    mean: torch.Tensor


def resumed(state, fresh):
    fresh.restore(state.save())
    return fresh


@given(LITERALS, LITERALS)
def test_plain_python_values_keep_their_values_and_types(first, later):
    assert repr(resumed(State(x=later), State(x=first)).x) == repr(later)
    assert repr(resumed(State(x=later), State()).x) == repr(later)


def test_containers_of_arrays_may_grow_and_tensors_are_restored_in_place():
    archive, table = [np.ones(2), np.zeros(3)], {"a/b": np.ones(1), "c": 2}
    fresh = State(archive=[], table={}, inner=State(moments=Moments(0, mean := torch.zeros(2))))
    resumed(State(archive=archive, table=table, inner=State(moments=Moments(5, torch.ones(2)))), fresh)
    np.testing.assert_equal((fresh.archive, fresh.table), (archive, table))
    assert fresh.inner.moments.count == 5 and fresh.inner.moments.mean is mean and mean.tolist() == [1, 1]


def test_a_number_that_a_layer_changes_survives_two_resumes():
    def make():
        return State(network=torch.nn.Sequential(torch.nn.Dropout(0.5)))

    state = make()
    assert not state.save()
    state.network[0].p = 0.1
    assert resumed(resumed(state, make()), make()).network[0].p == 0.1


@pytest.mark.parametrize("value", [object(), Counter("ab"), {1: np.ones(2)}, [np.random.default_rng()], len])
def test_what_cannot_be_saved_is_refused_by_name(value):
    with pytest.raises(UserError, match="cannot save visits"):
        State(visits=value).save()
