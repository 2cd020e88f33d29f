"""Giving a group's GPU memory back, and taking it again."""

import pytest
import torch
import torch.distributed as dist
from faults import fails, ones
from helpers import (
    MIB,
    assert_equal,
    assert_sums,
    capture,
    data,
    eventually,
    group_with,
    meet,
    rank,
    size,
    total,
)

import torch_mscc

FEW_WORDS = 16 << 10


@pytest.mark.ranks(2)
def test_a_suspended_group_still_serves_the_cpu():
    with group_with() as group:
        with pytest.raises(ValueError, match="is not suspended"):
            torch_mscc.resume(group)
        torch_mscc.suspend(group)
        assert torch_mscc.memory_stats(group) == {
            "suspend": 0,
            "suspended": 1,
            "persist": 0,
            "total": 0,
        }
        with pytest.raises(ValueError, match="is suspended already"):
            torch_mscc.suspend(group)
        assert_sums("cpu", group=group)
        group._get_backend(torch.device("cpu")).resume()
        assert torch_mscc.memory_stats(group)["suspended"] == 0


def pass_on(sent, received, group=None):
    operations = [
        dist.P2POp(dist.isend, sent, (rank() + 1) % size(), group),
        dist.P2POp(dist.irecv, received, (rank() - 1) % size(), group),
    ]
    for work in dist.batch_isend_irecv(operations):
        work.wait()


def free_memory(name):
    torch.cuda.synchronize()
    meet(f"before {name}")
    free = torch.cuda.mem_get_info()[0]
    meet(f"after {name}")
    return free


@pytest.mark.gpu
@pytest.mark.alone
@pytest.mark.ranks(2, "2+2", fresh=True)
def test_a_suspended_group_holds_a_few_words_and_its_graphs_replay_afterwards(device):
    tensors = [ones(device, count) for count in (8, 100_000, 8 * MIB)]
    sent, received = ones(device, MIB), ones(device, MIB)
    graph = capture(lambda: [*map(dist.all_reduce, tensors), pass_on(sent, received)])

    def check_replay(key):
        for tensor in (*tensors, sent):
            tensor.copy_(data(rank(), len(tensor), key=key, device=device))
        graph.replay()
        for tensor in tensors:
            assert_equal(tensor, total(len(tensor), key=key, device=device))
        assert_equal(received, data((rank() - 1) % size(), MIB, key=key, device=device))

    for key in range(3):
        check_replay(key), check_replay(key + 10)
        awake, held = free_memory(f"awake {key}"), torch_mscc.memory_stats()["suspend"]
        torch_mscc.suspend()
        stats = torch_mscc.memory_stats()
        assert stats["suspended"] == 1 and stats["persist"] < FEW_WORDS < MIB < held
        assert torch_mscc.stats()["scratch_bytes"]["cuda"] < FEW_WORDS
        sharers = -(-size() // torch.cuda.device_count())
        assert free_memory(f"asleep {key}") - awake >= sharers * (held - 6 * MIB * (key == 0))
        with pytest.raises(ValueError, match="is suspended"):
            dist.all_reduce(tensors[0])
        torch_mscc.resume()
    check_replay(99)
    assert_sums(device)


@pytest.mark.gpu
@pytest.mark.parametrize("is_warm", [False, True])
@pytest.mark.ranks(2)
def test_a_message_that_has_been_sent_outlasts_a_suspension(device, is_warm):
    """Its link has moved to the GPUs, or its receiver has yet to open it."""
    with group_with() as group:
        if is_warm:
            pass_on(ones(device), ones(device), group)
            eventually(lambda: torch_mscc.memory_stats(group)["suspend"] > 4 * MIB)
            meet("upgraded")
            for _ in range(20):
                pass_on(ones(device), ones(device), group)
        for key in range(2):
            message = data(0, 100_000, key=key, device=device)
            if rank() == 0:
                dist.send(message, 1, group)
            torch_mscc.suspend(group)
            torch_mscc.resume(group)
            if rank() == 1:
                dist.recv(received := torch.zeros_like(message), 0, group)
                assert_equal(received, message)


@pytest.mark.gpu
@pytest.mark.parametrize("call", ["small", "large", "transfer"])
@pytest.mark.ranks(2, "1+1")
def test_a_replay_while_suspended_is_an_error_and_the_gpu_stays_usable(device, call):
    with group_with() as group:
        tensor, other = ones(device, 8 if call == "small" else 4 * MIB), ones(device, 4 * MIB)
        graph = capture(
            lambda: (
                pass_on(tensor, other, group)
                if call == "transfer"
                else dist.all_reduce(tensor, group=group)
            )
        )
        graph.replay()
        torch_mscc.suspend(group)
        meet("suspended")
        if rank() == 0:
            with fails(device, "rank 0 replayed a graph while group .* was suspended", seconds=3):
                graph.replay()
        meet("replayed")
        del graph
    assert_sums(device)
