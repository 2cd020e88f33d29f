"""Odd but legal moments give a result or an error, and never a crash or a hang."""

import contextlib
import ctypes
import os

import pytest
import torch
import torch.distributed as dist
from faults import ones
from helpers import assert_sums, meet, rank
from torch.distributed import _functional_collectives as functional

BLOCKING = {
    "all_reduce": lambda t: dist.all_reduce(t),
    "broadcast": lambda t: dist.broadcast(t.mul_(2), 0),
    "all_gather": lambda t: dist.all_gather_into_tensor(t, t[:4] * 2),
    "reduce_scatter": lambda t: dist.reduce_scatter_tensor(t, t.repeat(2)),
    "all_to_all": lambda t: dist.all_to_all_single(t, t * 2),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("call", BLOCKING)
def test_wait_tensor_may_follow_a_blocking_call(device, call):
    tensor, registered = ones(device), torch._C._distributed_c10d._get_work_registry_size
    with functional.allow_inflight_collective_as_graph_input_ctx():
        before = registered()
        BLOCKING[call](tensor)
        assert functional.wait_tensor(tensor).tolist() == [2] * 8
        assert registered() == before


@pytest.mark.ranks(2, fresh=True)
@pytest.mark.parametrize("ask", ["wait", "is_completed", "get_future"])
def test_a_forked_child_gets_an_error_for_its_parents_pending_call(ask):
    if rank() == 1:
        meet("forked")
    work = dist.all_reduce(tensor := ones("cpu"), async_op=True)
    if rank() == 0:
        if (child := os.fork()) == 0:
            try:
                getattr(work, ask)()
            except RuntimeError as error:
                os._exit(0 if "fork" in str(error) else 2)
            os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        meet("forked")
    work.wait()
    assert tensor.tolist() == [2] * 8


@contextlib.contextmanager
def no_room_for_a_stack():
    libc, attributes = ctypes.CDLL(None), ctypes.create_string_buffer(128)

    def set_default_stack(size):
        libc.pthread_attr_init(attributes)
        libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(size))
        assert libc.pthread_setattr_default_np(attributes) == 0

    set_default_stack(1 << 60)
    yield
    set_default_stack(8 << 20)


@pytest.mark.ranks(2, fresh=True)
def test_a_future_that_gets_no_thread_raises_and_its_call_goes_on():
    dist.all_reduce(ones("cpu"), async_op=True).wait()
    if rank() == 1:
        meet("refused")
    work = dist.all_reduce(tensor := ones("cpu"), async_op=True)
    if rank() == 0:
        with no_room_for_a_stack(), pytest.raises(RuntimeError, match="cannot start a thread"):
            work.get_future()
        meet("refused")
    assert work.get_future().wait()[0] is tensor and tensor.tolist() == [2] * 8


@pytest.mark.ranks(2, fresh=True)
@pytest.mark.parametrize("transfer", [False, True])
def test_a_first_asynchronous_call_that_gets_no_thread_raises(transfer):
    assert_sums("cpu")
    tensor = ones("cpu")
    if rank() == 0:
        with no_room_for_a_stack(), pytest.raises(RuntimeError, match="thread"):
            (dist.irecv(tensor, 1) if transfer else dist.all_reduce(tensor, async_op=True)).wait()
    meet("refused")
