"""A process that uses no failed call's output is never ended, and leaves when it wants to."""

import os
import re
import time

import pytest
import torch
import torch.distributed as dist
import worlds
from faults import fails, ones, strike, within
from helpers import (
    MIB,
    assert_equal,
    assert_sums,
    eventually,
    group_with,
    launch,
    meet,
    rank,
    synchronize,
)

LONGER_THAN_ANY_GRACE = 11


@pytest.mark.kills
@pytest.mark.ranks(4, "2+2", victims=[3])
def test_an_unused_receive_and_a_fault_among_others_end_nobody(device):
    """Rank 0 has the unused receive. Rank 1 has nothing to do with rank 2's loss."""
    pair, message = dist.new_group([0, 1]), ones(device)
    assert_sums(device)
    if rank() < 2:
        assert_sums(device, group=pair)
    if rank() in (0, 2):
        dist.recv(message, 3)
        pending = dist.irecv(message, 3)
    elif rank() == 3:
        for peer in (0, 2):
            dist.send(message, peer)
        synchronize(device)
    meet("set up")
    strike(3)
    if rank() == 2:
        with fails(device, "rank 3 died"):
            pending.wait()
    time.sleep(LONGER_THAN_ANY_GRACE)
    if rank() < 2:
        assert_sums(device, group=pair)
    if rank() == 0:
        with fails(device, "rank 3 died"):
            pending.wait()


@pytest.mark.kills
@pytest.mark.ranks(2, victims=[1])
def test_polling_a_second_group_after_a_death_ends_nobody():
    group = dist.new_group()
    work = rank() or dist.all_reduce(ones("cpu"), group=group, async_op=True)
    meet("set up")
    strike(1)
    with fails("cpu", "rank 1 died"):
        dist.barrier()
    eventually(work.is_completed)
    with within(1):
        dist.destroy_process_group()


@pytest.mark.ranks(3, "2+1")
@pytest.mark.parametrize("then", ["wait", "poll", "drain"])
def test_a_receive_that_is_polled_now_and_then_may_outlast_its_sender(device, then):
    group, message = dist.new_group(), ones(device)
    assert_sums(device, group=group)
    work = None if rank() else dist.irecv(message, 1, group)
    meet("posted")
    for _ in range(0 if rank() == 1 else 40):
        time.sleep(0.025)
        assert rank() or not work.is_completed()
        (dist.recv if rank() else dist.send)(ones(device), 2 - rank(), group)
    if rank() == 2:
        synchronize(device)
        worlds.store().set("received", "")
    if rank() == 0:
        worlds.store().wait(["received"])
        with fails(device, "rank 1 .*destroy", seconds=3):
            if then == "poll":
                eventually(work.is_completed)
            group._wait_for_pending_works() if (then, device) == ("drain", "cpu") else work.wait()
    dist.destroy_process_group(group)


@pytest.mark.ranks(2)
def test_a_receive_that_destroying_gave_up_raises_when_it_is_waited_for(device):
    with group_with() as group:
        assert_sums(device, group=group)
        work = dist.irecv(ones(device), 1 - rank(), group)
        meet("posted")
    with pytest.raises(dist.DistBackendError, match="while this receive was pending"):
        work.wait()


@pytest.mark.ranks(2, fresh=True)
def test_destroying_all_groups_tells_a_peer_that_waits_in_any_of_them():
    group = dist.new_group()
    with within(5):
        if rank() == 0:
            dist.isend(ones("cpu", 16 * MIB), 1, group)
        else:
            with fails("cpu", "rank 0 .*destroy", seconds=5):
                dist.barrier()
        dist.destroy_process_group()


def connect_both_ways(device, group):
    for turn in range(2):
        (dist.send if rank() == turn else dist.recv)(ones(device), 1 - rank(), group)


@pytest.mark.ranks(2, "1+1")
def test_ranks_that_all_leave_with_a_send_pending_need_not_post_it_at_the_same_instant(device):
    group, message = dist.new_group(), ones(device, 16 * MIB)
    connect_both_ways(device, group)
    synchronize(device)
    meet("connected")
    time.sleep(0.1 * rank())
    with within(5):
        dist.isend(message, 1 - rank(), group)
        dist.destroy_process_group(group)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("pending", ["isend", "irecv"])
def test_a_large_send_to_a_rank_that_has_just_begun_to_close_fails(pending):
    group, message = dist.new_group(), ones("cpu", 16 * MIB)
    if rank() == 0:
        getattr(dist, pending)(message, 2, group)
    meet("posted")
    if rank() == 1:
        time.sleep(0.1)
        with fails("cpu", "rank 0 .*destroy", seconds=3):
            dist.send(message, 0, group)
        worlds.store().set("refused", "")
    elif rank() == 2:
        worlds.store().wait(["refused"])
    dist.destroy_process_group(group)


NEVER_MATCHED = {
    "a receive": lambda d, g: dist.irecv(ones(d), 1 - rank(), g),
    "a send": lambda d, g: dist.isend(ones(d, 16 * MIB), 1 - rank(), g),
    "a collective": lambda d, g: rank() or dist.all_reduce(ones(d), group=g, async_op=True),
}


@pytest.mark.ranks(2, "1+1")
@pytest.mark.parametrize("call", NEVER_MATCHED)
def test_destroying_a_group_does_not_wait_for_what_can_never_match(device, call):
    group = dist.new_group()
    assert_sums(device, group=group)
    connect_both_ways(device, group)
    NEVER_MATCHED[call](device, group)
    meet("posted")
    with within(5):
        if (device, call, rank()) == ("cuda", "a collective", 0):  # nothing shows it to be unused
            with pytest.raises(dist.DistBackendError, match=r"rank 1 .*its group"):
                dist.destroy_process_group(group)
                time.sleep(0.1)
        else:
            dist.destroy_process_group(group)
    assert_sums(device)


@pytest.mark.ranks(2, "1+1")
def test_destroying_a_group_lets_a_send_reach_a_late_receiver(device):
    group, tensor = dist.new_group(), ones(device, 16 * MIB) * rank()
    assert_sums(device, group=group)
    if rank() == 0:
        time.sleep(2)
        dist.recv(tensor, 1, group)
    else:
        dist.isend(tensor, 0, group)
    dist.destroy_process_group(group)
    assert_equal(tensor, torch.ones_like(tensor))


LEAVING = """
import datetime, sys, time, torch, torch.distributed as dist
dist.init_process_group("mscc", timeout=datetime.timedelta(seconds=100))
rank, tensor = dist.get_rank(), torch.ones(1 << 24, device=sys.argv[1])
dist.broadcast(tensor[:2], 0)
if sys.argv[2] == "collective":
    pending = rank or dist.all_reduce(tensor, async_op=True)
else:
    pending = getattr(dist, sys.argv[2])(tensor, 1 - rank)
    dist.all_reduce(torch.ones(1))  # a send to a rank that is exiting already would fail
sys.exit(7)
"""


@pytest.mark.parametrize("call", ["isend", "irecv", "collective"])
def test_sys_exit_is_prompt_and_keeps_its_status(device, call, tmp_path):
    (program := tmp_path / "program.py").write_text(LEAVING)
    with within(60):
        done = launch(2, program, device, call, check=False)
    assert re.findall(r"ended with status (\d+)", done.stdout) == ["7", "7"], done.stdout


EXITED = """
import os, sys, torch, torch.distributed as dist
if sys.argv[1] == "two nodes":
    os.environ["MSCC_HOST_ID"] = os.environ["RANK"]
dist.init_process_group("mscc")
dist.barrier()
if dist.get_rank() == 0:
    dist.recv(torch.ones(1), 1)
"""


@pytest.mark.parametrize("where", ["one node", "two nodes"])
def test_a_rank_that_exited_is_reported_as_exited(where, tmp_path):
    (program := tmp_path / "program.py").write_text(EXITED)
    output = launch(2, program, where, check=False).stdout
    assert re.search(r"rank 1 (exited|was exiting)", output) and "died" not in output


@pytest.mark.kills
@pytest.mark.ranks("2+2", "1+1+1+1", victims=[3])
@pytest.mark.parametrize("how", ["exits", "destroys its groups"])
def test_a_new_group_notices_at_once_that_a_rank_of_another_node_has_left(how):
    assert_sums("cpu")
    meet("set up")
    if rank() == 3:
        if how != "exits":
            dist.destroy_process_group()
        os._exit(0)
    time.sleep(0.3)
    with fails("cpu", "rank 3 ", seconds=3):
        dist.new_group()
