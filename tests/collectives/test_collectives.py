import time

import pytest
import torch
import torch.distributed as dist
import worlds
from helpers import (
    ALGORITHMS,
    MIB,
    assert_equal,
    assert_sums,
    capture,
    data,
    eventually,
    group_with,
    meet,
    path_when_forced,
    paths_taken,
    rank,
    size,
    total,
)
from operations import (
    OPERATIONS,
    SHAPES,
    Call,
    all_gather,
    all_gather_in_place,
    all_reduce,
    broadcast,
    calls,
)


def until_direct(call, device):
    """Peers map an allocation in their own time. All see the same path, so all stop together."""

    def went_direct():
        with paths_taken(device) as taken:
            call()
        return "direct" in taken

    eventually(went_direct)


@pytest.mark.ranks(2, 3, 4, 8)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_operation_is_right_in_every_algorithm(device, algorithm):
    with group_with(algorithm=algorithm, staging_bytes="1M") as group:
        for call in calls(device, group):
            call.run_and_check()
            if algorithm == "direct" and device == "cuda" and call.count > 1:
                until_direct(lambda call=call: call.run_and_check(key=1), device)


@pytest.mark.gpu
@pytest.mark.ranks(2, 3, 4, 8)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_operation_replays_with_fresh_inputs(device, algorithm):
    with group_with(algorithm=algorithm) as group:
        batch = list(calls(device, group))
        graph = capture(lambda: [call.run() for call in batch])

        def replay(key):
            for call in batch:
                call.fill(key)
            graph.replay()
            for call in batch:
                call.check()

        replay(1)
        with paths_taken(device) as taken:
            replay(2)
        assert sum(taken.values()) == len(batch)
        assert algorithm == "auto" or path_when_forced(algorithm) in taken
        assert algorithm != "direct" or "staged" not in taken


@pytest.mark.ranks(1, 5, 16)
def test_any_world_size_works(device):
    for call in calls(device, None, ((3, torch.float32, True), (20_003, torch.bfloat16, False))):
        call.run_and_check()
    large = Call(all_reduce, 300_000, torch.bfloat16, device)
    for key in range(4):
        large.run_and_check(key)


@pytest.mark.ranks(3, 4)
@pytest.mark.parametrize("algorithm", ALGORITHMS[1:])
def test_the_counters_name_the_forced_algorithm(device, algorithm):
    path = "staged" if algorithm == "direct" else path_when_forced(algorithm)
    with group_with(algorithm=algorithm, cache_bytes=0) as group:
        for operation in (all_reduce, broadcast):
            with paths_taken(device) as taken:
                Call(operation, 700_001, torch.float32, device, group).run_and_check()
            assert taken == {"push" if (path, operation) == ("two_level", broadcast) else path: 1}


@pytest.mark.ranks(3)
def test_large_messages_take_many_steps(device):
    for operation in OPERATIONS:
        call = Call(operation, (20 if device == "cuda" else 1) * MIB + 3, torch.bfloat16, device)
        for key in range(3 if device == "cuda" else 1):
            call.run_and_check(key)


@pytest.mark.gpu
@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("algorithm", ["direct", "staged"])
def test_all_gathers_that_outgrow_the_cache_are_right(device, algorithm):
    with group_with(algorithm=algorithm) as group:
        for operation, offset in ((all_gather, 0), (all_gather, rank()), (all_gather_in_place, 0)):
            call = Call(operation, 16 * MIB + 8, torch.bfloat16, device, group, offset)
            call.run_and_check()
            if algorithm == "direct":
                until_direct(lambda call=call: call.run_and_check(key=1), device)
            graph = capture(call.run)
            call.fill(2)
            graph.replay()
            call.check()


@pytest.mark.gpu
@pytest.mark.ranks(2, 3, 4, 8)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_all_reduces_that_outgrow_the_cache_are_right(device, dtype):
    call = Call(all_reduce, 80 * MIB // size() + 3, dtype, device)
    until_direct(call.run_and_check, device)
    graph = capture(call.run)
    call.fill(1)
    graph.replay()
    call.check()


@pytest.mark.gpu
@pytest.mark.ranks("6+6")
def test_nodes_whose_shares_outgrow_the_cache_are_right(device):
    call = Call(all_reduce, 16 * MIB, torch.float32, device)
    for key in range(3):
        call.run_and_check(key)


@pytest.mark.gpu
@pytest.mark.ranks(2, 3, 4)
def test_gpus_without_peer_access_go_through_host_memory(device):
    with group_with(peer_access="off") as group:
        batch = list(calls(device, group))
        batch += [
            Call(op, count, torch.bfloat16, device, group)
            for op in OPERATIONS
            for count in (8192, 3 * MIB + 1)
        ]
        with paths_taken(device) as taken:
            for call in batch:
                call.run_and_check()
        assert {"one_shot", "staged", "push"} <= {*taken} and "direct" not in taken
        graph = capture(lambda: [call.run() for call in batch])
        for key in (1, 2):
            for call in batch:
                call.fill(key)
            graph.replay()
            for call in batch:
                call.check()


@pytest.mark.ranks(2)
def test_more_than_two_to_the_31_elements_move(device):
    count = 2**31 + 1001
    tensor = torch.zeros(count, dtype=torch.uint8, device=device)
    places = torch.tensor([0, 2**31 - 1, 2**31, count - 1], device=device)
    tensor[places] = rank() + 1
    dist.all_reduce(tensor)
    assert tensor[places].tolist() == [3] * 4
    tensor[places] += rank()
    dist.broadcast(tensor, 1)
    assert tensor[places].tolist() == [4] * 4
    tensor[places] += rank()
    (dist.send if rank() else dist.recv)(tensor, 1 - rank())
    assert tensor[places].tolist() == [5] * 4
    assert sum(int(part.count_nonzero()) for part in tensor.split(64 * MIB)) == 4


@pytest.mark.ranks(3, "2+1")
@pytest.mark.parametrize("async_op", [False, True])
def test_a_barrier_waits_for_the_last_rank(async_op):
    if rank() == 2:
        time.sleep(0.2)
        worlds.store().add("arrived", 1)
    work = dist.barrier(async_op=async_op)
    if async_op:
        work.wait()
    assert worlds.store().check(["arrived"])


@pytest.mark.ranks(3, "2+1")
def test_many_calls_in_flight_may_be_waited_for_in_any_order(device):
    batch = list(calls(device, None, SHAPES[2:5]))
    for call in batch:
        call.fill(0)
    works = [call.run(async_op=True) for call in batch]
    assert_sums(device)
    for call, work in reversed(list(zip(batch, works, strict=True))):
        work.wait()
        call.check()


@pytest.mark.ranks(2)
def test_an_asynchronous_call_returns_before_its_peer_comes(device):
    assert_sums(device)
    tensor = data(rank(), 100, device=device)
    if rank() == 0:
        work = dist.all_reduce(tensor, async_op=True)
        assert not work.is_completed()
    meet("started")
    if rank() == 1:
        work = dist.all_reduce(tensor, async_op=True)
    eventually(work.is_completed)
    assert_equal(tensor, total(100, device=device))


@pytest.mark.ranks(2)
def test_a_future_callback_may_wait_for_another_collective(device):
    def again(done):
        return dist.all_reduce(done.value()[0] + 1, async_op=True).get_future().wait()[0]

    if rank() == 1:
        time.sleep(0.1)
    future = dist.all_reduce(data(rank(), 50, device=device), async_op=True).get_future()
    assert_equal(future.then(again).wait(), (total(50, device=device) + 1) * 2)


@pytest.mark.ranks(2)
def test_a_future_callback_may_wait_for_a_later_call_and_for_transfers():
    first, second, token = (torch.ones(4) for _ in range(3))

    def callback(_):
        later.wait()
        third = dist.all_reduce(second, async_op=True)
        dist.send(token, 1)
        dist.recv(token, 1)
        third.wait()

    if rank() == 0:
        future = dist.all_reduce(first, async_op=True).get_future()
        later = dist.all_reduce(second, async_op=True)
        done = future.then(callback)
    meet("queued")
    if rank() == 0:
        done.wait()
    else:
        dist.all_reduce(first)
        dist.all_reduce(second)
        dist.recv(token, 0)
        dist.send(token.add_(1), 0)
        dist.all_reduce(second)
    assert (first[0], second[0], token[0]) == (2, 4, 2)


@pytest.mark.ranks(2)
def test_callbacks_run_in_order_and_before_wait_returns():
    def follow_up(tensor, pause):
        time.sleep(pause)
        dist.all_reduce(tensor)

    tensors, works = [torch.tensor([1.0]), torch.tensor([10.0])], []
    for tensor, pause in zip(tensors, (0.3, 0), strict=True) if rank() == 0 else ():
        works.append(dist.all_reduce(torch.ones(1), async_op=True))
        works[-1].get_future().then(lambda _, t=tensor, p=pause: follow_up(t, p))
    meet("attached")
    for tensor in (torch.ones(1), torch.ones(1), *tensors) if rank() == 1 else ():
        dist.all_reduce(tensor)
    for work in works:
        work.wait()
    assert torch.cat(tensors).tolist() == [2, 20]
