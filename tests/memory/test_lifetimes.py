"""A pending call keeps its memory, whatever the program does to the tensors."""

import functools
import threading
import time

import pytest
import torch
import torch.distributed as dist
from helpers import MIB, assert_equal, assert_sums, data, meet, rank, synchronize, total

COUNT = 4 * MIB

DROPS = {
    "data": lambda tensor: setattr(tensor, "data", tensor.new_empty(1)),
    "set_": lambda tensor: tensor.set_(),
    "resize": lambda tensor: tensor.untyped_storage().resize_(0),
}


def reuse_freed_memory(device):
    return [torch.full((COUNT,), -1.0, device=device) for _ in range(4)]


def twice_with_a_late_peer(device):
    """Two rounds. In the second, rank 1 begins only once rank 0 has called what this yields. The
    first loads the GPU's kernels."""
    yield synchronize
    synchronize(device)
    if rank() == 1:
        meet("rank 0 has moved on")
    yield lambda _: rank() == 0 and meet("rank 0 has moved on")


@pytest.mark.ranks(2, "1+1")
@pytest.mark.parametrize("drop", DROPS)
@pytest.mark.parametrize("batched", [False, True])
def test_a_send_outlives_its_tensors_data(device, drop, batched):
    for started in twice_with_a_late_peer(device):
        tensor = data(rank(), COUNT, device=device)
        operation = dist.P2POp(dist.irecv if rank() else dist.isend, tensor, 1 - rank())
        works = (
            dist.batch_isend_irecv([operation]) if batched else [operation.op(tensor, 1 - rank())]
        )
        if rank() == 0:
            DROPS[drop](tensor)
        others = reuse_freed_memory(device)
        started(device)
        works[0].wait()
        assert all(bool(other.eq(-1).all()) for other in others)
        if rank() == 1:
            assert_equal(tensor, data(0, COUNT, device=device))


@pytest.mark.ranks(2, "1+1")
@pytest.mark.parametrize("drop", ["data", "set_"])
def test_a_collective_outlives_its_tensors_data_and_its_work(device, drop):
    for started in twice_with_a_late_peer(device):
        tensor = data(rank(), COUNT, device=device)
        dist.all_reduce(tensor, async_op=True)
        if rank() == 0:
            DROPS[drop](tensor)
        others = reuse_freed_memory(device)
        started(device)
        assert_sums(device)
        assert all(bool(other.eq(-1).all()) for other in others)
        if rank() == 1:
            assert_equal(tensor, total(COUNT, device=device))


@pytest.mark.gpu
@pytest.mark.ranks(2)
@pytest.mark.parametrize("call", ["all_reduce", "recv"])
def test_our_copy_of_a_strided_tensor_outlives_a_wait_on_another_stream(device, call):
    for started in twice_with_a_late_peer(device):
        tensor = data(rank(), 2 * COUNT, device=device)[::2]
        if call == "all_reduce":
            work, expected = dist.all_reduce(tensor, async_op=True), total(2 * COUNT, device=device)
        else:
            work = (dist.isend if rank() else dist.irecv)(tensor, 1 - rank())
            expected = data(1, 2 * COUNT, device=device)
        with torch.cuda.stream(torch.cuda.Stream()):
            work.wait()
        del work
        others = reuse_freed_memory(device)
        started(device)
        synchronize(device)
        assert_equal(tensor, expected[::2])
        assert all(bool(other.eq(-1).all()) for other in others)


CALLS = {
    "all_reduce": lambda bad, good: dist.all_reduce(bad),
    "async": lambda bad, good: dist.all_reduce(bad, async_op=True),
    "input": lambda bad, good: dist.all_gather_into_tensor(good.repeat(2), bad),
    "list": lambda bad, good: dist.all_gather([good, bad], good.clone()),
    "send": lambda bad, good: dist.send(bad, 1 - rank()),
    "batch": lambda bad, good: dist.batch_isend_irecv([dist.P2POp(dist.irecv, bad, 1 - rank())]),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(("step", "left"), [(1, 0), (1, 28), (2, 32)])
def test_a_tensor_that_reaches_beyond_its_storage_is_refused(device, call, step, left):
    bad, good = torch.ones(8 * step, device=device)[::step], torch.ones(8, device=device)
    bad.untyped_storage().resize_(left)
    with pytest.raises(ValueError, match="reaches beyond its storage"):
        CALLS[call](bad, good)
    assert_sums(device)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "call",
    [dist.all_reduce, functools.partial(dist.broadcast, src=1)],
    ids=["all_reduce", "broadcast"],
)
def test_a_blocking_call_outlives_data_that_another_thread_replaces(call):
    tensor = torch.ones(4 * COUNT)
    if rank() == 0:
        threading.Timer(0.2, DROPS["data"], [tensor]).start()
    time.sleep(0.5 * rank())
    call(tensor)
    assert len(tensor) == 1 if rank() == 0 else bool(tensor.eq(tensor[0]).all())


@pytest.mark.ranks(2)
@pytest.mark.parametrize("move", ["resize_", "share_memory_"])
@pytest.mark.parametrize("step", [1, 2])
def test_an_output_that_moves_under_its_call_is_an_error(move, step):
    whole = torch.ones(1000)
    if rank() == 1:
        meet("moved")
    work = dist.all_reduce(whole[::step], async_op=True)
    if rank() == 0:
        whole.resize_(2000) if move == "resize_" else whole.share_memory_()
        meet("moved")
        for ask in (work.wait, work.result):
            with pytest.raises(dist.DistBackendError, match="resized or moved"):
                ask()
    else:
        work.wait()
        assert whole[0] == 2
    assert_sums("cpu")
