"""Stacking moves tensors and all their views into one buffer."""

import copy

import pytest
import torch

from marl.accelerate.errors import NotCompilableError
from marl.accelerate.stacked_storage import StackedStorage


def test_members_and_their_views_share_memory_with_the_stack():
    members = [torch.nn.Parameter(torch.full((2, 3), float(index))) for index in range(3)]
    columns = [member.detach()[:, 1] for member in members]
    storage = StackedStorage()
    (stacked,) = storage.stack_tensors([members])
    stacked += 10
    assert [column.tolist() for column in columns] == [[10, 10], [11, 11], [12, 12]]
    (stacked_columns,) = storage.stack_tensors([[None, *columns[1:]]])
    stacked_columns.zero_()
    assert members[2].tolist() == [[12, 0, 12]] * 2
    assert copy.deepcopy(members[0]).untyped_storage().nbytes() == members[0].nbytes


def test_shared_tensor_is_expanded_and_partly_shared_tensor_is_refused():
    shared = torch.ones(2)
    (stacked,) = StackedStorage().stack_tensors([[shared, shared]])
    assert stacked.stride() == (0, 1)
    with pytest.raises(NotCompilableError, match="some members share a tensor"):
        StackedStorage().stack_tensors([[shared, shared, torch.ones(2)]])
