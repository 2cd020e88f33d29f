"""A timeout counts the time that a rank spends blocked with no progress."""

import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from faults import fails, ones, shorten_time_out
from helpers import MIB, assert_equal, assert_sums, eventually, group_with, meet, rank, synchronize
from torch.distributed import distributed_c10d as c10d

import torch_mscc


def connect(device, group):
    assert_sums(device, group=group)
    (dist.send if rank() else dist.recv)(ones(device), 1 - rank(), group)
    assert_equal(ones(device) * 2, ones(device) + 1)  # a pending call holds up a kernel's loading


@pytest.mark.ranks(2, "1+1")
def test_a_receive_may_stand_while_the_ranks_work(device):
    message = ones(device) * rank()
    with group_with() as group:
        connect(device, group)
        shorten_time_out(group, device)
        work = None if rank() else dist.irecv(message, 1, group)
        for _ in range(10):
            time.sleep(0.25)
            dist.all_reduce(ones(device), group=group)
        (work or dist.isend(message, 0, group)).wait()
        assert_equal(message, ones(device))


@pytest.mark.ranks(2, "1+1")
def test_a_queue_of_sends_may_drain_slowly(device):
    messages = [ones(device, 4 * MIB) * rank() * i for i in range(8)]
    with group_with() as group:
        connect(device, group)
        shorten_time_out(group, device)
        for work in reversed([dist.isend(m, 0, group) for m in messages if rank()]):
            work.wait()
        for message in messages if rank() == 0 else []:
            time.sleep(0.35)
            dist.recv(message, 1, group)
        assert [message[-1].item() for message in messages] == list(range(8))


@pytest.mark.ranks(2, "1+1")
@pytest.mark.parametrize("call", ["all_reduce", "recv"])
@pytest.mark.parametrize("limit", [timedelta(seconds=20), timedelta(days=99_999_999)], ids=str)
def test_a_wait_may_be_longer_than_the_groups_timeout(device, call, limit):
    tensor = ones(device) * rank()
    with group_with() as group:
        connect(device, group)
        shorten_time_out(group, device)
        time.sleep(1.6 * rank())
        if call == "all_reduce":
            dist.all_reduce(tensor, group=group, async_op=True).wait(limit)
        else:
            (dist.isend if rank() else dist.irecv)(tensor, 1 - rank(), group).wait(limit)
        assert_equal(tensor, ones(device))


@pytest.mark.ranks(2, "1+1")
@pytest.mark.parametrize("days", [0, 36_500, 99_999_999])
def test_a_timeout_of_zero_or_of_ages_means_none(device, days):
    with group_with() as group:
        group._get_backend(torch.device(device))._set_default_timeout(timedelta(days=days))
        for _ in range(2):
            time.sleep(0.2 * rank())
            assert_sums(device, group=group)


@pytest.mark.ranks(2, fresh=True)
def test_an_ephemeral_timeout_serves_one_call(device):
    group = dist.new_group()
    assert_sums(device, group=group)
    shorten_time_out(group, device)
    c10d._add_ephemeral_timeout_for_all_pgs(timedelta(seconds=20))
    time.sleep(1.6 * rank())
    assert_sums(device, group=group)
    time.sleep(0.3)
    if rank() == 0:
        with fails(device, " timeout ", seconds=2):
            dist.all_reduce(ones(device), group=group)
    meet("timed out")


@pytest.mark.ranks(2, "1+1")
def test_a_wait_that_runs_out_says_timeout_and_leaves_the_call_pending(device):
    tensor = ones(device)
    assert_sums(device)
    if rank() == 1:
        meet("ran out")
    work = dist.all_reduce(tensor, async_op=True)
    if rank() == 0:
        with pytest.raises(dist.DistBackendError, match=" timeout "):
            work.wait(timedelta(seconds=0.1))
        meet("ran out")
    work.wait()
    synchronize(device)
    assert tensor.tolist() == [2] * 8


@pytest.mark.ranks(2, "1+1")
def test_a_pending_receive_with_another_tag_leaves_the_sender_waiting():
    message, stop = ones("cpu", 4 * MIB), ones("cpu")
    with group_with() as group:
        control = None if rank() else dist.irecv(stop, 1, group, tag=9)
        works = [dist.isend(message, 0, group) for _ in range(40 * rank())]
        time.sleep(1)
        assert sum(work.is_completed() for work in works) < 20
        meet("counted")
        for _ in range(0 if rank() else 40):
            dist.recv(message, 1, group)
        (control or dist.isend(stop, 0, group, tag=9)).wait()
        eventually(lambda: all(work.is_completed() for work in works))
        torch_mscc.check()


@pytest.mark.ranks(2, "1+1")
def test_a_message_that_is_awaited_gets_past_those_that_are_not():
    messages = [ones("cpu", 4 * MIB) * tag * rank() for tag in range(12)]
    with group_with() as group:
        works = [dist.isend(m, 0, group, tag) for tag, m in enumerate(messages) if rank()]
        for tag in reversed(range(0 if rank() else 12)):
            dist.recv(messages[tag], 1, group, tag)
        for work in works:
            work.wait()
    assert [message[-1].item() for message in messages] == list(range(12))


@pytest.mark.ranks(2)
def test_a_long_wait_for_a_receive_leaves_the_collectives_their_timeout(device):
    with group_with() as group, ThreadPoolExecutor(1) as thread:
        connect(device, group)
        shorten_time_out(group, device)
        if rank() == 0:
            listening = thread.submit(dist.irecv(ones(device), 1, group).wait, timedelta(hours=1))
            time.sleep(0.2)
            with fails(device, "waited 1 s for rank 1 in all_reduce", seconds=2):
                dist.all_reduce(ones(device), group=group)
            assert isinstance(listening.exception(), dist.DistBackendError)
        meet("timed out")
