"""Short runs of soak.py and soak_memory.py."""

from unittest import mock

import pytest
import torch.distributed as dist
from helpers import ALLOCATORS, use_allocator
from soak import soak
from soak_memory import soak_memory


@pytest.mark.ranks(3, "2+1")
def test_random_calls_are_all_right(device):
    made = soak(device, 3000, seed=7)
    assert made["eager"] > 1000 and (device == "cpu" or made["replayed"] > 100)


@pytest.mark.ranks(2)
def test_the_soak_notices_a_call_that_did_nothing(device):
    with (
        mock.patch.object(dist, "broadcast", lambda *_, **__: None),
        mock.patch.object(dist, "all_reduce", lambda *_, **__: None),
        pytest.raises(AssertionError, match="wrong elements in"),
    ):
        soak(device, 50, seed=7)


@pytest.mark.gpu
@pytest.mark.alone
@pytest.mark.ranks(3, fresh=True)
@pytest.mark.parametrize("allocator", ALLOCATORS)
def test_random_allocations_and_frees_leave_right_values_and_no_memory(device, allocator):
    use_allocator(allocator)
    made = soak_memory(2000, seed=7)
    assert min(made[what] for what in ("replayed", "emptied", "direct", "staged")) > 0
