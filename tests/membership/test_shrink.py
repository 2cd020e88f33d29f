"""Going on without some ranks."""

import threading
import time

import pytest
import torch
import torch.distributed as dist
import worlds
from faults import fails, ones, signal_self, strike
from helpers import assert_equal, free_port, meet, rank, size, synchronize

import torch_mscc


def assert_sum_of_old_ranks(device, ranks, group=None):
    dist.all_reduce(tensor := ones(device) * 2 ** rank(), group=group)
    assert_equal(tensor, ones(device) * sum(2**old for old in ranks))


def survive(device, victim):
    """The store's host is rank 0, as it is without torchrun."""
    if rank() == 0:
        worlds.store().set("port", str(free_port()))
    store = dist.TCPStore("127.0.0.1", int(worlds.store().get("port")), size(), rank() == 0)
    dist.init_process_group(
        "mscc", store=store, rank=rank(), world_size=size(), timeout=worlds.TIMEOUT
    )
    assert_sum_of_old_ranks(device, range(size()))
    meet("warm")
    if rank() == victim:
        time.sleep(0.2)
        worlds.store().set("killed at", str(time.monotonic()))
        signal_self()
    with fails(device, f"rank {victim} died", seconds=2):
        dist.all_reduce(ones(device))
    assert torch_mscc.lost_ranks() == [victim]
    dist.shrink_group([victim])
    survivors = [old for old in range(size()) if old != victim]
    assert_sum_of_old_ranks(device, survivors)
    took = time.monotonic() - float(worlds.store().get("killed at"))
    print(f"a right sum {took:.3f} s after the kill")
    assert took < 1

    assert (dist.get_rank(), dist.get_world_size()) == (survivors.index(rank()), size() - 1)
    assert_sum_of_old_ranks("cpu", survivors)
    dist.broadcast_object_list(names := [rank()], src=1)
    assert names == [survivors[1]]
    assert torch_mscc.stats()["groups"][dist.group.WORLD.group_name]["calls"] >= 3
    pair = dist.new_group([1, 2])
    if dist.get_rank() != 0:
        assert_sum_of_old_ranks(device, survivors[1:], pair)
    if dist.get_rank() != 0 and (victim != 0 or torch.__version__ >= (2, 16)):  # or it reconnects
        assert_sum_of_old_ranks(device, survivors[1:], dist.group.WORLD.split_group([1, 2]))


@pytest.mark.kills
@pytest.mark.ranks(4, "2+2", join=False, victims=[0])
def test_survivors_go_on_within_a_second_of_the_death_of_rank_0_and_its_store(device):
    survive(device, 0)


@pytest.mark.kills
@pytest.mark.ranks("3+1", join=False, victims=[1])
def test_survivors_go_on_within_a_second_of_the_death_of_a_whole_node(device):
    survive(device, 1)


@pytest.mark.ranks(4, fresh=True)
def test_a_subgroup_keeps_its_global_ranks_and_shrinks_twice(device):
    group, members = dist.new_group([1, 2, 3]), [1, 2, 3]
    for excluded in (1, 0):
        if rank() not in members or rank() == members.pop(excluded):
            break
        group = dist.shrink_group([excluded], group)
        assert dist.get_process_group_ranks(group) == members
        assert_sum_of_old_ranks(device, members, group)
        dist.broadcast(tensor := ones(device) * rank(), 3, group)
        assert_equal(tensor, ones(device) * 3)
    assert_sum_of_old_ranks(device, range(4))
    assert_sum_of_old_ranks(device, range(4), dist.new_group())


@pytest.mark.parametrize("in_subgroup", [False, True])
@pytest.mark.ranks(3, "2+2", fresh=True)
def test_every_survivor_learns_of_a_rank_that_has_left(in_subgroup):
    """As one does that raises inside `try ... finally: destroy_process_group()`."""
    group, last = dist.new_group() if in_subgroup else None, size() - 1
    assert_sum_of_old_ranks("cpu", range(size()), group)
    if rank() == last:
        dist.destroy_process_group(group)
    else:
        with pytest.raises(dist.DistBackendError):
            dist.all_reduce(ones("cpu"), group=group)
        assert torch_mscc.lost_ranks(group) == [last]
        assert_sum_of_old_ranks("cpu", range(last), dist.shrink_group([last], group))
    meet("shrunk")


@pytest.mark.ranks(3, fresh=True)
def test_shrinking_with_abort_ends_a_call_that_waits_for_the_excluded_rank(device):
    dist.all_reduce(tensor := ones(device))
    synchronize(device)
    if rank() != 2:
        dist.all_reduce(ones("cpu"), async_op=True)
        dist.shrink_group([2], shrink_flags=dist.distributed_c10d.SHRINK_ABORT)
        assert_sum_of_old_ranks(tensor.device, [0, 1])
    meet("shrunk")


@pytest.mark.ranks(5, fresh=True)
def test_ranks_that_exclude_different_ranks_all_get_an_error():
    if rank() < 3:
        with fails("cpu", "ranks disagree on the members", seconds=5):
            dist.shrink_group([3 if rank() == 0 else 4])
    meet("tried")


@pytest.mark.kills
@pytest.mark.ranks(4, victims=[0, 3])
def test_shrinking_to_a_rank_that_has_died_too_fails_at_once_and_can_be_tried_again():
    meet("joined")
    strike(0), strike(3)
    for excluded, other in ((0, 3), (3, 0)):
        with fails("cpu", f"rank {other} (died|has ended)"):
            dist.shrink_group([excluded])
        worlds.store().set(f"{excluded} {rank()}", "")
        worlds.store().wait([f"{excluded} 1", f"{excluded} 2"])
    dist.shrink_group(torch_mscc.lost_ranks())
    assert_sum_of_old_ranks("cpu", [1, 2])


@pytest.mark.kills
@pytest.mark.ranks(4, "2+2", victims=[0, 3])
def test_a_late_ranks_failed_attempt_leaves_the_next_one_alone():
    meet("joined")
    strike(0), strike(3)
    time.sleep(0.3 * (rank() == 2))
    with fails("cpu", "rank 3 (died|has ended)"):
        dist.shrink_group([0])
    dist.shrink_group([0, 3])
    assert_sum_of_old_ranks("cpu", [1, 2])


@pytest.mark.kills
@pytest.mark.ranks(4, "2+2", victims=[0, 3])
@pytest.mark.parametrize("behind", [1, 2])
def test_a_rank_may_be_an_attempt_ahead_of_the_new_rank_0_or_behind_it(behind):
    meet("joined")
    strike(0)
    if rank() == behind:
        with fails("cpu", "rank 3 (died|has ended)", seconds=2):
            dist.shrink_group([0])
    if rank() == 3:
        time.sleep(0.3)
        strike(3)
    dist.shrink_group([0, 3])
    assert_sum_of_old_ranks("cpu", [1, 2])


@pytest.mark.kills
@pytest.mark.ranks(4, "2+1+1", victims=[2])
def test_the_death_of_a_rank_that_has_aborted_the_group_is_noticed_too():
    def abort_and_die():
        threading.Timer(0.3, signal_self).start()
        dist.shrink_group([3], shrink_flags=abort)

    abort = dist.distributed_c10d.SHRINK_ABORT
    meet("joined")
    strike(2, abort_and_die)
    if rank() < 2:
        with fails("cpu", "rank 2 (died|has ended)", seconds=2):
            dist.shrink_group([3], shrink_flags=abort)
        dist.shrink_group([2, 3])
        assert_sum_of_old_ranks("cpu", [0, 1])
        worlds.store().set(f"done {rank()}", "")
    worlds.store().wait(["done 0", "done 1"])


@pytest.mark.kills
@pytest.mark.ranks(5, "2+3", victims=[0, 3])
@pytest.mark.parametrize("behind", [1, 2])
def test_a_rank_that_has_kept_the_old_group_rejoins_those_that_have_the_new_one(device, behind):
    """As when a rank dies at the very end of shrinking."""
    meet("joined")
    strike(0)
    if rank() == behind:
        unused = dist.group.WORLD._get_backend(torch.device("cpu")).shrink([0])
    else:
        dist.shrink_group([0])
    worlds.store().set(f"shrunk {rank()}", "")
    worlds.store().wait([f"shrunk {peer}" for peer in range(1, 5)])
    strike(3)
    with pytest.raises(dist.DistBackendError):
        dist.all_reduce(ones("cpu"))
    dead = [0, 3] if rank() == behind else [2]
    assert set(torch_mscc.lost_ranks()) <= set(dead)
    dist.shrink_group(dead)
    if rank() == behind:
        del unused
    assert_sum_of_old_ranks(device, [1, 2, 4])
    assert_sum_of_old_ranks(device, [1, 2, 4], dist.new_group())
    dist.all_gather_object(names := [None] * 3, dist.group.WORLD.group_name)
    assert len(set(names)) == 1  # those of its splits follow from it


@pytest.mark.kills
@pytest.mark.ranks("2+2", victims=[1, 2])
def test_survivors_agree_on_a_rank_that_dies_while_they_shrink():
    meet("joined")
    strike(1)
    with fails("cpu", "rank 1 died"):
        dist.all_reduce(ones("cpu"))
    assert torch_mscc.lost_ranks() == [1]
    if rank() == 2:
        time.sleep(0.5)
        signal_self()
    with fails("cpu", "rank 2 (died|has ended)"):
        dist.shrink_group([1])
    dist.shrink_group(torch_mscc.lost_ranks())
    assert_sum_of_old_ranks("cpu", [0, 3])


@pytest.mark.skipif(not hasattr(dist.ProcessGroup, "reconfigure"), reason="this torch has none")
@pytest.mark.ranks(3, join=False)
def test_reconfiguring_takes_ranks_in_and_out(device):
    c10d = dist.distributed_c10d
    dist.init_process_group("mscc", timeout=worlds.TIMEOUT, enable_reconfigure=True)
    with pytest.raises(dist.DistBackendError, match="has yet to be reconfigured"):
        dist.all_reduce(ones(device))
    worlds.store().set(f"handle {rank()}", c10d._get_reconfigure_handle())
    handles = [worlds.store().get(f"handle {peer}").decode() for peer in range(3)]
    with pytest.raises(ValueError, match="not one of this backend"):
        c10d._reconfigure(0, ["mine", handles[rank()]])
    for uuid, members in enumerate(([0, 1, 2], [2, 1], [1, 0, 2])):
        if rank() in members:
            c10d._reconfigure(uuid, [handles[member] for member in members]).wait()
            assert (dist.get_rank(), dist.get_world_size()) == (members.index(rank()), len(members))
            assert_sum_of_old_ranks(device, members)
        meet(f"round {uuid}")
    c10d._reconfigure(9, set(handles)).wait()
    assert_sum_of_old_ranks(device, range(3))
