"""A fault becomes an error that names its cause and its rank, on every rank that is left."""

import contextlib
import os
import signal
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from helpers import MIB, assert_sums, capture, group_with, meet, rank, size, synchronize, torchrun
from torch.distributed import ReduceOp

import torch_mscc

SHORT = timedelta(seconds=1)


@contextlib.contextmanager
def fails(device, *patterns):
    with pytest.raises(dist.DistBackendError) as caught:
        yield
        synchronize(device)
        torch_mscc.check()
    for pattern in patterns:
        caught.match(pattern)


def ones(device, count=8, dtype=torch.float32):
    return torch.ones(count, dtype=dtype, device=device)


DISAGREEMENTS = {  # what rank 1 does, what the others do, and what the message shows of each
    "count": (
        lambda d, g: dist.all_reduce(ones(d, MIB), group=g),
        lambda d, g: dist.all_reduce(ones(d), group=g),
        f"count={MIB}",
        "count=8",
    ),
    "zero count": (
        lambda d, g: dist.all_reduce(ones(d, 0), group=g),
        lambda d, g: dist.all_reduce(ones(d), group=g),
        "count=0",
        "count=8",
    ),
    "dtype": (
        lambda d, g: dist.all_reduce(ones(d, 8, torch.int32), group=g),
        lambda d, g: dist.all_reduce(ones(d), group=g),
        "int32",
        "float32",
    ),
    "reduction": (
        lambda d, g: dist.all_reduce(ones(d, MIB), ReduceOp.MAX, g),
        lambda d, g: dist.all_reduce(ones(d, MIB), group=g),
        "op=MAX",
        "op=SUM",
    ),
    "operation": (
        lambda d, g: dist.broadcast(ones(d), 0, g),
        lambda d, g: dist.all_reduce(ones(d), group=g),
        r"broadcast\(",
        r"all_reduce\(",
    ),
    "root": (
        lambda d, g: dist.broadcast(ones(d), 1, g),
        lambda d, g: dist.broadcast(ones(d), 0, g),
        "root=1",
        "root=0",
    ),
}


@pytest.mark.ranks(3)
@pytest.mark.parametrize("subject", DISAGREEMENTS)
def test_ranks_that_disagree_all_learn_both_sides_and_can_start_again(device, subject):
    odd, usual, *shown = DISAGREEMENTS[subject]
    with group_with() as group:
        assert_sums(device, group=group)
        meet("set up")
        with fails(device, "ranks disagree in", "rank 1 has", *shown):
            (odd if rank() == 1 else usual)(device, group)
        with fails(device, "ranks disagree in"):
            usual(device, group)
    assert_sums(device)


@pytest.mark.ranks(2)
def test_a_failed_call_leaves_nan(device):
    tensor = ones(device, MIB + rank())
    with group_with() as group, fails(device, "ranks disagree"):
        dist.all_reduce(tensor, group=group, async_op=True).wait()
    assert rank() == 0 or bool(tensor.isnan().all())


@pytest.mark.ranks(2)
def test_a_send_and_its_receive_must_agree(device):
    with (
        group_with() as group,
        fails(device, r"rank 1 has recv\(count=9", r"rank 0 has send\(count=8"),
    ):
        (dist.recv if rank() else dist.send)(ones(device, 8 + rank()), 1 - rank(), group)
        dist.recv(ones(device), 1 - rank(), group)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("count", [8, MIB])
def test_a_time_out_names_all_absent_ranks(device, count):
    with group_with() as group:
        assert_sums(device, group=group)
        group._get_backend(torch.device(device))._set_default_timeout(SHORT)
        meet("set up")
        if rank() in (0, 2):
            with fails(device, "waited 1 s for rank 1 and rank 3 in all_reduce"):
                dist.all_reduce(ones(device, count), group=group)
        meet("timed out")
        with fails(device, "waited 1 s"):
            dist.all_reduce(ones(device, count), group=group)


@pytest.mark.ranks(2)
def test_a_receive_times_out(device):
    with group_with() as group:
        group._get_backend(torch.device(device))._set_default_timeout(SHORT)
        if rank() == 0:
            with fails(device, "rank 0 waited 1 s for rank 1 in recv"):
                dist.recv(ones(device), 1, group)
        meet("timed out")


@pytest.mark.ranks(4)
def test_a_monitored_barrier_names_the_absent_ranks():
    with group_with() as group:
        if rank() in (0, 3):
            with fails("cpu", "for rank 1 and rank 2 in barrier"):
                group.monitored_barrier(timedelta(seconds=0.5))
        meet("timed out")


@pytest.mark.ranks(2)
def test_a_pause_shorter_than_the_time_out_is_no_fault(device):
    with group_with(timeout=timedelta(seconds=3)) as group:
        for key in range(3):
            time.sleep(1.2 * rank())
            assert_sums(device, key=key, group=group)


@pytest.mark.kills
@pytest.mark.ranks(3, victims=[0])
@pytest.mark.parametrize("count", [8, MIB])
def test_a_killed_rank_is_named_while_its_forked_child_lives(device, count):
    assert_sums(device)
    meet("set up")
    if rank() == 0:
        if os.fork() == 0:
            time.sleep(20)
            os._exit(0)
        os.kill(os.getpid(), signal.SIGKILL)
    began = time.monotonic()
    with fails(device, "rank 0 died or exited while rank . waited for it in all_reduce"):
        dist.all_reduce(ones(device, count))
    assert time.monotonic() - began < 10, "it was noticed only when the child ended"


@pytest.mark.gpu
@pytest.mark.kills
@pytest.mark.ranks(2, victims=[1], env={"MSCC_EXIT_ON_ERROR": "off"})
def test_a_replay_whose_peer_has_died_ends(device):
    tensor = ones(device, MIB)
    graph = capture(lambda: dist.all_reduce(tensor))
    meet("captured")
    if rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with fails(device, "rank 1 died"):
        graph.replay()
    assert bool(tensor.isnan().all())


@pytest.mark.ranks(2, fresh=True)
def test_aborting_ends_a_pending_call_and_tells_the_peer(device):
    group = dist.new_group()
    assert_sums(device, group=group)
    meet("set up")
    if rank() == 0:
        work = dist.all_reduce(ones(device), group=group, async_op=True)
        group.abort()
    meet("aborted")
    with fails(device, "rank 0 aborted its group"):
        dist.all_reduce(ones(device), group=group) if rank() else work.wait()


@pytest.mark.ranks(3, join=False)
def test_a_rank_that_never_joins_is_named():
    if rank() != 1:
        with fails("cpu", "rank 1 did not join the group within 2 s"):
            dist.init_process_group("mscc", timeout=timedelta(seconds=2))
    meet("timed out")


@pytest.mark.ranks(3, join=False)
def test_ranks_must_agree_on_settings():
    settings = {"MSCC_ALGORITHM": "staged"} if rank() == size() - 1 else {}
    with (
        mock.patch.dict(os.environ, settings),
        fails("cpu", "MSCC_ALGORITHM is auto on rank 0 but staged on rank 2"),
    ):
        dist.init_process_group("mscc")


UNCOLLECTED = """
import sys, time, torch, torch.distributed as dist
dist.init_process_group("mscc")
dist.all_reduce(torch.ones(4 + dist.get_rank(), device=sys.argv[1]), async_op=True).get_future()
time.sleep(float(sys.argv[2]))
"""


@pytest.mark.kills
@pytest.mark.parametrize("seconds", [0, 300])
def test_an_error_that_nobody_collects_ends_the_process(device, seconds, tmp_path):
    (program := tmp_path / "program.py").write_text(UNCOLLECTED)
    done = torchrun(2, program, device, seconds, check=False)
    assert done.returncode != 0
    assert "nobody collected" in done.stdout and "ranks disagree in all_reduce" in done.stdout


@pytest.mark.ranks(2, fresh=True)
def test_an_error_that_a_future_raises_is_collected():
    with group_with() as group, pytest.raises(dist.DistBackendError, match="ranks disagree"):
        dist.all_reduce(ones("cpu", 4 + rank()), group=group, async_op=True).get_future().wait()
    assert_sums("cpu")


@pytest.mark.gpu
@pytest.mark.ranks(2, fresh=True)
def test_a_receive_behind_a_refused_one_does_not_take_its_message(device):
    rooms = [ones(device, 9), ones(device, 8)]
    with group_with() as group:
        with fails(device, "ranks disagree in recv"):
            works = [dist.irecv(room, 0, group) for room in rooms] if rank() else []
            meet("posted")
            if rank() == 0:
                dist.send(rooms[1], 1, group)
                dist.recv(rooms[0], 1, group)
            for work in works:
                work.wait()
        assert rank() == 0 or bool(torch.cat(rooms).isnan().all())


@pytest.mark.gpu
@pytest.mark.ranks(2, fresh=True)
@pytest.mark.parametrize("order_graphs", ["on", "off"])
def test_destroying_a_group_lets_its_queued_replays_finish(device, order_graphs):
    tensor = ones(device)
    with group_with(order_graphs=order_graphs) as group:
        graph = capture(lambda: dist.all_reduce(tensor, group=group))
        torch.cuda._sleep(200_000_000 * rank())
        graph.replay()
    assert tensor.tolist() == [2] * 8
