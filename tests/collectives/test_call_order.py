"""Calls, their copies and their callbacks happen in the order in which they were made."""

import contextlib
import threading
import time

import pytest
import torch
import torch.distributed as dist
from faults import ones, shorten_time_out
from helpers import assert_equal, assert_sums, group_with, meet, rank, synchronize


@pytest.mark.ranks(2, "1+1")
def test_a_strided_input_is_read_after_earlier_calls_have_written_it(device):
    for lag in (0, 0.2):
        matrix, gathered = ones(device, 12).view(3, 4), ones(device, 6)
        synchronize(device)
        time.sleep(lag * rank())
        dist.all_reduce(matrix, async_op=True)
        dist.all_reduce(matrix[:, 0], async_op=True)
        dist.all_gather_into_tensor(gathered, matrix[:, 0])
        assert gathered.tolist() == [4] * 6 and matrix[0].tolist() == [4, 2, 2, 2]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("async_op", [False, True])
def test_memory_that_a_coalesced_call_names_twice_is_reduced_once(device, async_op):
    tensor = ones(device, 10)
    with dist._coalescing_manager(async_ops=async_op) as manager:
        for part in (tensor[:6], tensor[:6], tensor[4:8], tensor[::2]):
            dist.all_reduce(part)
    manager.wait()
    assert tensor.tolist() == [2] * 9 + [1]


@pytest.mark.ranks(2)
def test_an_open_batch_puts_off_no_call_of_another_thread(device):
    message = ones(device) * rank()
    assert_sums(device)

    def sum_meanwhile():
        if device == "cuda":
            torch.cuda.set_device(message.device)
        assert_sums(device)
        done.set()

    done = threading.Event()
    with dist._coalescing_manager(device=message.device, async_ops=True) as manager:
        (dist.isend if rank() else dist.irecv)(message, 1 - rank())
        threading.Thread(target=sum_meanwhile).start()
        assert done.wait(20)
    manager.wait()
    assert_equal(message, ones(device))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("put_off", ["a transfer", "a collective"])
def test_an_abandoned_batch_starts_nothing_and_swallows_nothing(device, put_off):
    message = ones(device) * rank()
    if rank() == 1:
        with contextlib.suppress(KeyError), dist._coalescing_manager(device=message.device):
            dist.isend(message * 7, 0) if put_off == "a transfer" else dist.all_reduce(message)
            raise KeyError
    assert_sums(device)
    (dist.send if rank() else dist.recv)(message, 1 - rank())
    assert_equal(message, ones(device))


@pytest.mark.ranks(2)
def test_callbacks_keep_their_order_behind_a_slow_one():
    order = []

    def note(number):
        time.sleep(1.5 * (number == 0))
        order.append(number)

    def start(number):
        future = dist.all_reduce(ones("cpu"), group=group, async_op=True).get_future()
        return future.then(lambda _: note(number))

    with group_with() as group:
        if rank() == 1:
            meet("started")
        futures = [start(number) for number in range(4)]
        if rank() == 0:
            meet("started")
            time.sleep(0.3)
        futures.append(start(4))
        torch.futures.wait_all(futures)
    assert rank() == 1 or order == [0, 1, 2, 3, 4]


@pytest.mark.ranks(2)
def test_a_callback_that_waits_for_a_later_one_is_let_through_at_the_timeout():
    with group_with() as group:
        shorten_time_out(group, "cpu")
        time.sleep(0.2 * rank())
        first, second = (
            dist.all_reduce(ones("cpu"), group=group, async_op=True).get_future() for _ in range(2)
        )
        later = second.then(lambda _: 7)
        assert first.then(lambda _: later.wait()).wait() == 7
