"""Groups beside the default one, or without one."""

import re

import pytest
import torch
import torch.distributed as dist
import worlds
from faults import ones
from helpers import assert_equal, rank, size

import torch_mscc


@pytest.mark.ranks(2, "1+1", join=False)
def test_a_group_needs_no_default_one(device):
    for _ in range(2):
        group = torch_mscc.create_group(worlds.store(), rank(), size(), timeout=worlds.TIMEOUT)
        assert (dist.get_rank(group), dist.get_world_size(group), group.name()) == (
            rank(),
            2,
            "mscc",
        )
        dist.all_reduce(tensor := ones(device), group=group)
        assert_equal(tensor, 2 * ones(device))
        group.broadcast(tensor.fill_(rank()), 1).wait()
        dist.broadcast(other := tensor + rank(), src=0, group=group)
        assert_equal(other, ones(device))
        assert torch_mscc.stats()["groups"][group.group_name]["calls"] == 3
        dist.barrier(group)
        dist.destroy_process_group(group)
        assert torch_mscc.stats()["groups"] == {}
    assert not dist.is_initialized()


@pytest.mark.ranks(3, fresh=True)
def test_a_group_numbers_its_ranks_itself_and_leaves_the_job_alone():
    if rank() != 1:
        group = torch_mscc.create_group(worlds.store(), 1 - rank() // 2, 2, name="weights")
        assert dist.get_rank(group) == 1 - rank() // 2
        with pytest.raises(ValueError, match="already has a group called 'weights'"):
            torch_mscc.create_group(worlds.store(), 0, 1, name="weights")
    dist.all_reduce(torch.ones(1), group=dist.new_group([0, 1, 2], use_local_synchronization=True))
    dist.destroy_process_group()
    if rank() != 1:
        dist.broadcast(tensor := torch.tensor([rank()]), src=0, group=group)
        assert tensor.item() == 2


@pytest.mark.ranks(3, fresh=True)
def test_a_group_fails_as_others_do_and_shrinks():
    group = torch_mscc.create_group(worlds.store(), rank(), 3, timeout=worlds.TIMEOUT)
    assert dist.get_backend(group) == "mscc"
    if rank() == 0:
        dist.destroy_process_group(group)
        return
    with pytest.raises(dist.DistBackendError, match="rank 0"):
        dist.all_reduce(torch.ones(1), group=group)
    group = dist.shrink_group(torch_mscc.lost_ranks(group), group)
    assert dist.get_rank(group) == rank() - 1
    dist.broadcast(tensor := torch.tensor([rank()]), src=1, group=group)
    assert tensor.item() == 2


@pytest.mark.parametrize(
    ("arguments", "said"),
    [((0, 0), "world_size is 0"), ((2, 2), "rank is 2"), ((0, 1, 30), "not a datetime.timedelta")],
)
@pytest.mark.ranks(1)
def test_bad_arguments_are_named(arguments, said):
    with pytest.raises(torch_mscc.ArgumentError, match=re.escape(said)):
        torch_mscc.create_group(dist.HashStore(), *arguments)
