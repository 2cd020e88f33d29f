"""A rank that dies is named within a second. One that stays away is named at the time-out."""

import os
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import worlds
from faults import (
    assert_a_kill_among_calls_is_named,
    die_with_open_connections,
    fails,
    fork_and_die,
    ones,
    shorten_time_out,
    signal_self,
    within,
)
from helpers import MIB, assert_sums, capture, group_with, meet, rank, size, synchronize

import torch_mscc

LAST_CALL = r"last entered all_reduce\(count=1000, dtype=float32, op=SUM\) as C.* call 1 of group"


def start_again(device, survivors):
    group = dist.new_group(survivors, use_local_synchronization=True)
    for count in (1000, MIB, MIB, MIB):
        assert_sums(device, count, group=group)
    with within(1):
        dist.destroy_process_group(group)
    with within(1):
        dist.destroy_process_group()


DEATHS = {
    "killed": signal_self,
    "exits": lambda: os._exit(0),
    "killed while its child lives": lambda: fork_and_die(os.fork),
    "killed while a child that ran no fork handlers lives": die_with_open_connections,
}


@pytest.mark.kills
@pytest.mark.ranks(3, "2+1", victims=[0])
@pytest.mark.parametrize("death", DEATHS)
def test_a_rank_that_dies_between_calls_is_named_and_the_others_go_on(device, death):
    assert_sums(device)
    tensor = ones(device, MIB if "child" in death else 8)
    meet("set up")
    if rank() == 0:
        DEATHS[death]()
    with fails(device, "rank 0 died or exited while rank . waited for it in all_reduce"):
        dist.all_reduce(tensor)
    start_again(device, [1, 2])


@pytest.mark.kills
@pytest.mark.ranks(3, "2+1", victims=[2])
def test_a_rank_that_is_killed_in_the_middle_of_a_call_is_named(device):
    tensor = ones(device, 16 * MIB)
    for _ in range(4):
        dist.all_reduce(tensor)
    synchronize(device)
    assert_a_kill_among_calls_is_named(device, tensor, victim=2)
    start_again(device, [0, 1])


@pytest.mark.kills
@pytest.mark.ranks(3, "2+1", victims=[2])
def test_a_rank_that_is_killed_while_all_wait_for_a_late_one_is_named(device):
    tensor, other = ones(device, MIB), dist.new_group()
    assert_sums(device)
    meet("set up")
    if rank() == 2:
        threading.Timer(0.1, signal_self).start()
    time.sleep(1.5 * (rank() == 1))
    with fails(device, "rank 2 died or exited while rank 0 waited for it in all_re", seconds=1.1):
        dist.all_reduce(tensor)
    with fails(device, "rank 2 died or exited"):
        dist.barrier(other)


@pytest.mark.kills
@pytest.mark.ranks(3, victims=[2])
def test_the_survivors_can_start_a_new_job_on_the_same_store():
    """Their groups' names repeat, and only rank 0 knows that an earlier group 1 failed."""
    meet("set up")
    if rank() == 2:
        signal_self()
    if rank() == 0:
        with fails("cpu", "rank 2 died or exited"):
            dist.new_group()
    time.sleep(0.5)
    dist.destroy_process_group()
    dist.init_process_group("mscc", world_size=2)
    time.sleep(0.3 * (rank() == 0))
    assert_sums("cpu", group=dist.new_group())


@pytest.mark.kills
@pytest.mark.ranks(2, victims=[0], join=False)
def test_a_stopped_rank_that_hosts_the_store_is_named():
    if rank() == 0:
        hosted = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        worlds.store().set("port", str(hosted.port))
    store = dist.TCPStore("127.0.0.1", int(worlds.store().get("port")))
    dist.init_process_group("mscc", store=store, rank=rank(), world_size=2)
    if rank() == 0:
        signal_self(signal.SIGSTOP)
    time.sleep(0.1)
    with fails("cpu", "rank 0 did not join group 1 within 1 s; rank 0 stopped running", seconds=2):
        dist.new_group(timeout=timedelta(seconds=1))


@pytest.mark.gpu
@pytest.mark.kills
@pytest.mark.ranks(3, 5, "2+1", victims=[1], env={"MSCC_EXIT_ON_ERROR": "off"})
@pytest.mark.parametrize("count", [8, 16 * MIB])
def test_a_rank_that_is_killed_during_a_replay_is_named(device, count):
    tensor = ones(device, count)
    graph = capture(lambda: [dist.all_reduce(tensor, dist.ReduceOp.MAX) for _ in range(20)])
    graph.replay()
    synchronize(device)
    meet("set up")
    if rank() == 1:
        threading.Timer(0.1, signal_self).start()
    with fails(device, "rank 1 died or exited", seconds=1.1):
        while True:
            graph.replay()
            synchronize(device)
            torch_mscc.check()
    graph.replay()
    assert bool(tensor.isnan().all())
    start_again(device, [0, *range(2, size())])


@pytest.mark.kills
@pytest.mark.ranks(3, victims=[1], join=False)
def test_a_rank_that_dies_while_it_waits_for_another_to_join_is_named():
    """Rank 2 comes only afterwards."""
    dist.init_process_group("mscc", store=dist.HashStore(), rank=0, world_size=1)  # loads it all
    dist.destroy_process_group()
    meet("loaded")
    if rank() == 1:
        threading.Timer(0.3, signal_self).start()
    time.sleep(0.8 * (rank() == 2))
    with fails("cpu", "rank 1 died or exited while its group was being set up", seconds=1.3):
        dist.init_process_group("mscc")


@pytest.mark.kills
@pytest.mark.ranks(3, victims=[0])
def test_a_stopped_rank_is_named_at_the_time_out(device):
    assert_sums(device)
    shorten_time_out(dist.group.WORLD, device)
    if rank() == 0:
        signal_self(signal.SIGSTOP)
    with fails(
        device, "waited 1 s for rank 0 in", f"rank 0 stopped running, and {LAST_CALL}", seconds=2
    ):
        dist.all_reduce(ones(device))
    start_again(device, [1, 2])


@pytest.mark.ranks(4, "2+2")
@pytest.mark.parametrize("count", [8, MIB])
def test_a_time_out_names_all_absent_ranks_and_their_last_calls(device, count):
    with group_with() as group:
        assert_sums(device, group=group)
        if rank() == 3:
            dist.send(ones("cpu", 3), 0, group)
        shorten_time_out(group, device)
        if rank() in (0, 2):
            with fails(
                device,
                "waited 1 s for rank 1 and rank 3 in all_reduce",
                f"; rank 1 {LAST_CALL}",
                r"; rank 3 last entered send\(count=3, dtype=float32\) to rank 0 as a CPU call",
                seconds=2,
            ):
                dist.all_reduce(ones(device, count), group=group)
        meet("timed out")
        with fails(device, "waited 1 s"):
            dist.all_reduce(tensor := ones(device, count), group=group)
            if "MSCC_HOST_ID" in os.environ:  # between nodes, data can outrun the error
                synchronize(device)
                torch_mscc.check()
                assert tensor.eq(4).all()
                dist.all_reduce(tensor, group=group)


@pytest.mark.gpu
@pytest.mark.ranks(2, "1+1")
def test_a_replay_times_out(device):
    tensor = ones(device)
    with group_with(exit_on_error="off") as group:
        graph = capture(lambda: dist.all_reduce(tensor, group=group))
        shorten_time_out(group, device)
        if rank() == 0:
            with fails(device, "waited 1 s for rank 1 in", "as a captured CUDA call", seconds=2):
                graph.replay()
        meet("timed out")


@pytest.mark.gpu
@pytest.mark.ranks(2)
def test_a_time_out_tells_a_busy_gpu_from_a_missing_call(device):
    tensor = ones(device)
    with group_with() as group:
        assert_sums(device, group=group)
        torch.cuda._sleep(1)
        shorten_time_out(group, device)
        torch.cuda._sleep(4_000_000_000 * rank())
        with fails(
            device, "call 2 of group .*, but the GPU has not got that far", seconds=2 + 30 * rank()
        ):
            dist.all_reduce(tensor, group=group)


@pytest.mark.gpu
@pytest.mark.ranks(2)
def test_a_rank_that_never_makes_the_first_cuda_call_is_named(device):
    tensor = ones(device)
    with group_with() as group:
        shorten_time_out(group, device)
        if rank() == 0:
            with fails(device, "rank 1 did not make the first CUDA collective of group", seconds=2):
                dist.all_reduce(tensor, group=group)
        meet("timed out")


@pytest.mark.ranks(2, "1+1")
def test_a_receive_times_out(device):
    with group_with() as group:
        assert_sums(device, group=group)
        shorten_time_out(group, device)
        if rank() == 0:
            with fails(device, "rank 0 waited 1 s for rank 1 in recv", LAST_CALL, seconds=2):
                dist.recv(ones(device), 1, group)
        meet("timed out")


@pytest.mark.ranks(4, "2+2")
def test_a_monitored_barrier_names_the_absent_ranks():
    with group_with() as group:
        meet("set up")
        if rank() in (0, 3):
            with fails("cpu", "for rank 1 and rank 2 in barrier", seconds=1.5):
                dist.monitored_barrier(group, timedelta(seconds=0.5))
        meet("timed out")


@pytest.mark.ranks(3, join=False)
@pytest.mark.parametrize("absent", [0, 1])
def test_a_rank_that_never_joins_is_named(absent):
    dist.init_process_group("mscc", store=dist.HashStore(), rank=0, world_size=1)  # loads it all
    dist.destroy_process_group()
    meet("loaded")
    if rank() != absent:
        with fails("cpu", f"rank {absent} did not join group 0 within 1 s", seconds=2):
            dist.init_process_group("mscc", timeout=timedelta(seconds=1))
    meet("timed out")


@pytest.mark.ranks(3, fresh=True)
def test_a_rank_that_never_joins_a_later_group_is_named_with_its_last_call(device):
    assert_sums(device)
    meet("set up")
    if rank() != 2:
        with fails(
            device, f"rank 2 did not join group 1 within 1 s; rank 2 {LAST_CALL}", seconds=2
        ):
            dist.new_group(timeout=timedelta(seconds=1))
    meet("timed out")
    assert_sums(device)
