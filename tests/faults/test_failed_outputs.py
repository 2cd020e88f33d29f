"""A program gets a failed CUDA call's error before it can read the output. Nothing here calls
`check()`."""

import contextlib
import ctypes
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from faults import ones, shorten_time_out, within
from helpers import MIB, assert_sums, capture, group_with, launch, meet, rank

pytestmark = pytest.mark.gpu


def after_an_event(tensor):
    (event := torch.cuda.Event()).record()
    event.synchronize()


def after_polling(tensor):
    while not torch.cuda.current_stream().query():
        time.sleep(0.001)


def with_the_gil(tensor):
    ctypes.PyDLL("libcuda.so.1").cuCtxSynchronize()


READS = {
    "item": lambda tensor: tensor[0].item(),
    "cpu": lambda tensor: tensor.cpu(),
    "tolist": lambda tensor: tensor[:4].tolist(),
    "device": lambda tensor: torch.cuda.synchronize(),
    "event": after_an_event,
    "polling": after_polling,
    "with the GIL": with_the_gil,
}


def save_checkpoint(saved):
    saved.append(True)


def assert_raises_first(call, tensor, pattern, read="cpu", seconds=2):
    saved = []
    with within(seconds), pytest.raises(dist.DistBackendError, match=pattern):
        call()
        READS[read](tensor)
        save_checkpoint(saved)
    assert not saved


@pytest.mark.ranks(2, "1+1")
@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("how", ["eager", "async", "replayed"])
def test_the_error_comes_before_any_way_to_read(device, how, read):
    tensor = ones(device, 8 + rank(), torch.int64)
    with group_with() as group:
        assert_sums(device, group=group)
        calls = {
            "eager": lambda: dist.all_reduce(tensor, group=group),
            "async": lambda: dist.all_reduce(tensor, group=group, async_op=True).wait(),
        }
        call = capture(calls["eager"]).replay if how == "replayed" else calls[how]
        meet("set up")
        assert_raises_first(call, tensor, "ranks disagree", read)
    assert_sums(device)


FAILING = {  # t has a length of the rank's own
    "large": lambda t, g: dist.all_reduce(t.repeat(MIB), group=g),
    "strided": lambda t, g: dist.all_reduce(t.repeat(2)[::2], group=g),
    "broadcast": lambda t, g: dist.broadcast(t, 1 - rank(), g),
    "all_gather": lambda t, g: dist.all_gather_into_tensor(t.repeat(2), t, g),
    "all_to_all": lambda t, g: dist.all_to_all_single(t.repeat(2), t.repeat(2), group=g),
    "future": lambda t, g: dist.all_reduce(t, group=g, async_op=True).get_future().wait(),
    "transfers": lambda t, g: dist.batch_isend_irecv(
        [dist.P2POp(op, t, 1 - rank(), g) for op in (dist.isend, dist.irecv)]
    )[0].wait(),
}


@pytest.mark.ranks(2, "1+1")
@pytest.mark.parametrize("call", FAILING)
def test_the_error_comes_first_for_every_kind_of_call(device, call):
    with group_with() as group:
        if call != "broadcast":
            FAILING[call](ones(device), group)
        assert_sums(device, group=group)
        tensor = ones(device, 8 + rank())
        meet("set up")
        assert_raises_first(lambda: FAILING[call](tensor, group), tensor, "ranks disagree")
    assert_sums(device)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("replayed", [False, True])
def test_the_thread_that_made_the_call_gets_the_error_and_no_other(device, replayed):
    tensor = ones(device, 8 + rank())
    with group_with() as group, ThreadPoolExecutor(1) as thread:

        def call():
            dist.all_reduce(tensor, group=group)

        thread.submit(torch.cuda.set_device, tensor.device).result()
        thread.submit(assert_sums, device, group=group).result()
        step = thread.submit(capture, call).result().replay if replayed else call
        meet("set up")
        thread.submit(assert_raises_first, step, tensor, "ranks disagree").result()
    assert_sums(device)


@pytest.mark.ranks(2)
def test_every_replay_of_a_failed_groups_graph_raises(device):
    tensor = ones(device, 8 + rank())
    with group_with() as group:
        graph = capture(lambda: dist.all_reduce(tensor, group=group))
        meet("captured")
        for _ in range(3):
            assert_raises_first(graph.replay, tensor, "ranks disagree")


@pytest.mark.ranks(2, "1+1")
def test_a_timeout_comes_before_the_read(device):
    tensor = ones(device)
    with group_with() as group:
        assert_sums(device, group=group)
        shorten_time_out(group, device)
        if rank() == 0:
            assert_raises_first(lambda: dist.all_reduce(tensor, group=group), tensor, " timeout ")
        meet("timed out")


@pytest.mark.kills
@pytest.mark.ranks(2, "1+1", victims=[1])
def test_a_death_comes_before_the_read_and_the_survivor_may_take_its_time(device):
    tensor, other = ones(device), dist.new_group()
    assert_sums(device)
    assert_sums(device, group=other)
    meet("set up")
    if rank() == 1:
        time.sleep(1)
        os._exit(3)
    dist.all_reduce(ones(device), group=other, async_op=True)
    assert_raises_first(lambda: dist.all_reduce(tensor), tensor, "rank 1 died", seconds=3)
    time.sleep(11)
    assert tensor.fill_(5).tolist() == [5] * 8


UNCAUGHT = """
import sys, torch, torch.distributed as dist
dist.init_process_group("mscc")
tensor = torch.ones(4 + dist.get_rank(), device="cuda")
dist.broadcast(tensor[:2], 0)
dist.all_reduce(tensor)
torch.save(tensor, sys.argv[1])
"""


def test_a_program_that_does_not_catch_it_ends_with_a_traceback(tmp_path):
    (program := tmp_path / "program.py").write_text(UNCAUGHT)
    done = launch(2, program, tmp_path / "checkpoint", check=False)
    assert done.returncode == 2 and done.stdout.count("DistBackendError: mscc: ranks disagree") >= 2


@pytest.mark.ranks(2)
def test_the_main_thread_gets_the_error_of_a_thread_that_is_idle(device):
    tensor, made, finished = ones(device, 8 + rank()), threading.Event(), threading.Event()

    def call_and_idle():
        torch.cuda.set_device(tensor.device)
        with contextlib.suppress(dist.DistBackendError):
            dist.all_reduce(tensor, group=group)
            made.set()
            finished.wait()

    with group_with() as group:
        assert_sums(device, group=group)
        torch.cuda._sleep(500_000_000)
        (thread := threading.Thread(target=call_and_idle)).start()
        assert_raises_first(made.wait, tensor, "ranks disagree", seconds=4)
        finished.set()
        thread.join()


@pytest.mark.ranks(2, "1+1")
@pytest.mark.parametrize("sender", ["disagrees", "leaves"])
def test_a_failed_receive_that_only_the_device_was_synchronised_for_raises_once(device, sender):
    group, tensor = dist.new_group(), ones(device, 9)
    (dist.send if rank() else dist.recv)(tensor, 1 - rank(), group)
    torch.cuda.synchronize()
    work = None if rank() else dist.irecv(tensor, 1, group)
    meet("posted")
    if rank() == 0:
        pattern = "ranks disagree" if sender == "disagrees" else "whose sender had exited"
        assert_raises_first(lambda: work, tensor, pattern, "device", seconds=3)
        torch.cuda.synchronize()
    elif sender == "disagrees":
        with contextlib.suppress(dist.DistBackendError):
            dist.send(tensor[:8], 0, group)
            tensor.cpu()
    dist.destroy_process_group(group)
