"""Ranks that make different calls all get an error within a second, which shows both sides."""

import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import worlds
from faults import fails, ones
from helpers import MIB, assert_sums, capture, group_with, meet, paths_taken, rank, size
from torch.distributed import ReduceOp

from torch_mscc import _binding


def gather_unevenly(device, group, count_of_first):
    counts = [count_of_first, 5, 6]
    dist.all_gather([ones(device, n) for n in counts], ones(device, counts[rank()]), group)


def exchange(device, group, each, from_first):
    splits = [from_first, each, each]
    output, sent = ones(device, sum(splits)), ones(device, 3 * each)
    dist.all_to_all_single(output, sent, splits, [each] * 3, group)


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
    "barrier": (
        lambda d, g: dist.barrier(g),
        lambda d, g: dist.all_reduce(ones(d), group=g),
        "has barrier",
        r"all_reduce\(",
    ),
    "splits": (
        lambda d, g: exchange(d, g, 8, 7),
        lambda d, g: exchange(d, g, 8, 8),
        r"rank 1 has all_to_all\(count=7 for this pair",
        r"rank 0 has all_to_all\(count=8 for this pair",
    ),
    "large splits against none": (
        lambda d, g: exchange(d, g, MIB, 0),
        lambda d, g: exchange(d, g, MIB, MIB),
        "count=0 for this pair",
        f"count={MIB} for this pair",
    ),
    "uneven blocks": (
        lambda d, g: gather_unevenly(d, g, 3),
        lambda d, g: gather_unevenly(d, g, 4),
        "count=3 for this pair|checksum",  # which is all that crosses nodes
        "count=4 for this pair|checksum",
    ),
}


@pytest.mark.ranks(3, "2+1")
@pytest.mark.parametrize("subject", DISAGREEMENTS)
def test_ranks_that_disagree_all_learn_both_sides_and_can_start_again(device, subject):
    odd, usual, *shown = DISAGREEMENTS[subject]
    with group_with() as group:
        assert_sums(device, group=group)
        ones(device, dtype=torch.int32)  # a kernel's first use is not part of the second
        meet("set up")
        with fails(device, "ranks disagree in", "rank 1 has", *shown):
            (odd if rank() == 1 else usual)(device, group)
        with fails(device, "ranks disagree in"):
            usual(device, group)
    assert_sums(device)


@pytest.mark.ranks(2)
def test_a_barrier_against_a_groups_first_call_is_a_disagreement(device):
    assert_sums(device)
    with group_with() as group:
        meet("set up")
        with fails(device, "ranks disagree in", "rank 0 has barrier", r"rank 1 has all_reduce\("):
            dist.all_reduce(ones(device), group=group) if rank() else dist.barrier(group)


@pytest.mark.ranks(3)
def test_messages_give_the_jobs_ranks_and_the_groups_name(device):
    group = dist.new_group([1, 2])
    if rank() != 0:
        assert_sums(device, group=group)
        call = rf"broadcast \({device.upper()} call 2 of group {group.group_name}\)"
        with fails(device, call, r"rank 1 has [^)]*root=1\)", r"rank 2 has [^)]*root=2\)"):
            dist.broadcast(ones(device), rank(), group)
        dist.destroy_process_group(group)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("subject", ["count", "dtype"])
def test_a_disagreement_writes_nothing_of_a_peers_and_nothing_beside_a_buffer(device, subject):
    """Integers, since a failed call leaves those as they are. On a GPU the peers map the buffer."""
    tensor = ones(device, MIB, torch.int32)
    with group_with() as group:
        for _ in range(4):
            with paths_taken(device) as taken:
                dist.all_reduce(tensor, group=group)
            time.sleep(0.1)
        assert set(taken) == {"direct" if device == "cuda" else "staged"}
        odd = tensor[: MIB // 2] if subject == "count" else tensor.view(torch.uint32)
        tensor.fill_(rank() + 1)
        meet("filled")
        with fails(device, "ranks disagree"):
            dist.all_reduce(odd if rank() == size() - 1 else tensor, group=group)
        meet("failed")
    assert bool((tensor == rank() + 1).all())


@pytest.mark.ranks(2)
def test_a_failed_call_leaves_nan(device):
    tensor = ones(device, MIB + rank())
    with group_with() as group:
        assert_sums(device, group=group)
        with fails(device, "ranks disagree"):
            dist.all_reduce(tensor, group=group, async_op=True).wait()
    assert rank() == 0 or bool(tensor.isnan().all())


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("count", "dtype"), [(9, "float32"), (0, "float32"), (8, "int32")])
def test_a_send_and_its_receive_must_agree(device, count, dtype):
    room = ones(device, count, getattr(torch, dtype))
    sides = rf"rank 1 has recv\(count={count}, dtype={dtype}\).*send\(count=8, dtype=float32\)"
    with group_with() as group:
        assert_sums(device, group=group)
        with fails(device, sides):
            dist.recv(room, 0, group) if rank() else dist.send(ones(device), 1, group)
            dist.recv(ones(device), 1 - rank(), group)


@pytest.mark.gpu
@pytest.mark.ranks(2, fresh=True)
def test_a_receive_behind_a_refused_one_does_not_take_its_message(device):
    rooms = [ones(device, 9), ones(device, 8)]
    with group_with() as group:
        with fails(device, "ranks disagree in recv", seconds=10):
            works = [dist.irecv(room, 0, group) for room in rooms] if rank() else []
            meet("posted")
            if rank() == 0:
                dist.send(rooms[1], 1, group)
                dist.recv(rooms[0], 1, group)
            for work in works:
                work.wait()
        assert rank() == 0 or bool(torch.cat(rooms).isnan().all())


@pytest.mark.gpu
@pytest.mark.ranks(2)
def test_replays_of_different_graphs_disagree(device):
    tensors = [ones(device, 8), ones(device, MIB)]
    with group_with(exit_on_error="off") as group:
        graphs = [capture(lambda t=t: dist.all_reduce(t, group=group)) for t in tensors]
        meet("captured")
        with fails(device, "ranks disagree in all_reduce", "count=8,", f"count={MIB},"):
            graphs[rank()].replay()
    assert bool(tensors[rank()].isnan().all())


@pytest.mark.ranks(2)
def test_messages_that_nobody_has_asked_for_are_limited():
    refusal = "rank 1: cannot keep a message of 1048576 .* raise MSCC_EARLY_BYTES"
    with group_with(early_bytes="1M") as group, fails("cpu", refusal):
        if rank() == 0:
            dist.send(ones("cpu", MIB), 1, group, tag=1)
        dist.recv(ones("cpu"), 1 - rank(), group, tag=2)


@pytest.mark.ranks(3, "2+1", fresh=True)
def test_ranks_that_disagree_on_a_groups_members_get_an_error():
    """Rank 0 comes as the first of the two, whom rank 1 takes to be rank 2."""
    members = [[0, 1], [2, 1], [2]][rank()]
    options = _binding.load().Options()
    options._timeout, options.group_name = timedelta(seconds=5), "stage"
    options.global_ranks_in_group = members
    if rank() < 2:
        with fails("cpu", "ranks disagree on the members of a group", seconds=7):
            _binding.load().create(worlds.store(), rank(), 2, options)
    meet("refused")
    assert_sums("cpu")


@pytest.mark.gpu
@pytest.mark.ranks(2, "1+1")
@pytest.mark.parametrize("tags", [(1, 2), (0, 2), (1, 0)], ids=str)
def test_a_receive_on_a_gpu_never_takes_a_message_with_another_tag(device, tags):
    tensor = ones(device)
    with group_with() as group:
        (dist.recv if rank() else dist.send)(tensor, 1 - rank(), group, 5)
        assert_sums(device, group=group)
        with fails(device, "ranks disagree in recv", "tag"):
            (dist.recv if rank() else dist.send)(tensor, 1 - rank(), group, tags[rank()])
            dist.recv(tensor, 1 - rank(), group)
