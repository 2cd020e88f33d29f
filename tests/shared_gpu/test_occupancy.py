"""Ranks that wait on a shared GPU leave room for what a late rank has to run first."""

import time

import pytest
import torch
import torch.distributed as dist
from channeling import kernel
from helpers import MIB, assert_equal, capture, group_with, rank, size

pytestmark = pytest.mark.gpu
SHAPES = [(4096, 512), (4096, 1024), (4096, 1792), (4096, 3584), (1536, 4096), (3072, 4096)]


def ones(*shape):
    return torch.ones(shape, dtype=torch.bfloat16, device="cuda")


def matrix_products():
    """cuBLAS runs some of these in clusters of eight whole multiprocessors."""
    pairs = [(ones(64, inner), ones(outer, inner)) for outer, inner in SHAPES]

    def multiply():
        return [torch.nn.functional.linear(*pair) for pair in pairs]

    assert [product[0, 0].item() for product in multiply()] == [inner for _, inner in SHAPES]
    assert_equal(ones(8) * 2, ones(8) + 1)  # with that, all kernels are loaded
    return multiply


@pytest.mark.ranks(4, 8)
@pytest.mark.parametrize("count", [MIB // 4, 32 * MIB])
def test_a_collective_leaves_room_for_a_late_ranks_matrix_products(device, count):
    multiply, tensor = matrix_products(), ones(count)
    dist.all_reduce(ones(8))
    dist.barrier()
    if rank() == 0:
        time.sleep(0.1)
        multiply()
    dist.all_reduce(tensor)
    assert_equal(tensor, ones(count) * size())


@pytest.mark.ranks(2, 4, 8)
@pytest.mark.parametrize("count", [512, MIB // 8, MIB // 2, 4 * MIB, 32 * MIB])
def test_a_successor_that_fills_the_gpu_starts_only_when_all_ranks_run(device, count):
    copy, tensor, seen = kernel("copy_in_turn", device), ones(count), ones(count)

    def calls():
        tensor.fill_(1)
        for _ in range(2):
            dist.all_reduce(tensor)
        copy(tensor, seen, count, blocks=4096, threads=1024, overlap=True)
        dist.all_reduce(seen)
        copy(seen, tensor, count, blocks=4096, threads=1024, overlap=True)

    copy(tensor, seen, count)
    calls()
    for late, run in enumerate([calls, capture(calls).replay] * 2):
        dist.barrier()
        time.sleep(0.05 * (rank() == late))
        run()
        assert_equal(tensor, ones(count) * size() ** 3)


@pytest.mark.ranks(4, 8)
def test_wide_collectives_run_beside_matrix_products(device):
    multiply, tensor = matrix_products(), ones(32 * MIB)
    for number in range(20):
        work = dist.all_reduce(tensor.fill_(1), async_op=True)
        for _ in range(10 * (number % size() == rank() or number % 3 == 0)):
            multiply()
        work.wait()
    assert_equal(tensor, ones(32 * MIB) * size())


@pytest.mark.ranks(4, 8)
@pytest.mark.parametrize("algorithm", ["direct", "staged"])
@pytest.mark.parametrize("priority", [0, -100], ids=["ordinary", "urgent"])
def test_a_wide_collective_does_not_queue_behind_another_streams_products(
    device, algorithm, priority
):
    multiply, tensor, side = matrix_products(), ones(32 * MIB), torch.cuda.Stream(priority=priority)
    with torch.cuda.stream(side):
        multiply()

    def calls():
        side.wait_stream(torch.cuda.current_stream())
        for _ in range(50):
            with torch.cuda.stream(side):
                for _ in range(4 * (rank() in (1, 2))):
                    multiply()
            dist.all_reduce(tensor, dist.ReduceOp.AVG, group)
        torch.cuda.current_stream().wait_stream(side)

    with group_with(algorithm=algorithm) as group:
        tensor.fill_(rank())
        for _ in range(10):
            calls()
        graph = capture(calls)
        for _ in range(5):
            graph.replay()
        assert_equal(tensor, ones(32 * MIB) * (size() - 1) / 2)
        del graph


@pytest.mark.ranks(8)
def test_a_smaller_groups_call_behind_a_waiting_one_leaves_room_too(device):
    multiply, small, part, whole = matrix_products(), ones(8), ones(50_000), ones(50_000) * 2
    alone, _ = dist.new_subgroups(1)

    def calls():
        dist.all_reduce(small.fill_(1))
        dist.all_gather_into_tensor(whole, part, group=alone)

    calls()
    graph = capture(calls)
    dist.barrier()
    if rank() == 0:
        time.sleep(0.1)
        multiply()
    graph.replay()
    assert_equal(small, ones(8) * size())
    assert_equal(whole, part)
    del graph
    dist.destroy_process_group(alone)


@pytest.mark.ranks(4)
def test_receives_from_all_peers_leave_room_for_matrix_products(device):
    multiply, tensors = matrix_products(), [ones(MIB) * rank() for _ in range(size())]
    peers = [peer for peer in range(size()) if peer != rank()]
    dist.barrier()
    works = [dist.irecv(tensors[peer], peer) for peer in peers]
    time.sleep(0.1)
    multiply()
    for work in [dist.isend(tensors[rank()], peer) for peer in peers] + works:
        work.wait()
    for peer, tensor in enumerate(tensors):
        assert_equal(tensor, ones(MIB) * peer)
