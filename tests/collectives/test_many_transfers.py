"""Posting N transfers costs time linear in N: eight times as many would otherwise cost 64 times."""

import time

import pytest
import torch
import torch.distributed as dist
from helpers import assert_equal, group_with, meet, rank, synchronize


def cost_of(count, device, how, group):
    values = torch.arange(count, device=device)[:, None] * rank()
    operation = dist.isend if rank() else dist.irecv
    tags = range(count) if "tag" in how else [0] * count
    operations = [
        dist.P2POp(operation, row, 1 - rank(), group, tag)
        for row, tag in zip(values, tags, strict=True)
    ]
    if how == "tags in reverse" and rank():
        operations.reverse()
    meet(f"{count} listed")
    began = time.thread_time()
    if how == "as a batch":
        works = dist.batch_isend_irecv(operations)
    else:
        works = [one.op(one.tensor, one.peer, group, one.tag) for one in operations]
    cost = time.thread_time() - began
    for work in works:
        work.wait()
    synchronize(device)
    assert_equal(values[:, 0], torch.arange(count))
    return cost


def assert_linear(device, how):
    with group_with() as group:
        _, few, many = (cost_of(count, device, how, group) for count in (10, 3000, 24_000))
    assert many < 28 * few


@pytest.mark.ranks(2, "1+1")
@pytest.mark.parametrize("how", ["singly", "as a batch", "with tags", "tags in reverse"])
def test_posting_transfers_takes_linear_time(how):
    assert_linear("cpu", how)


@pytest.mark.gpu
@pytest.mark.ranks(2)
def test_a_batch_on_the_gpu_takes_linear_time(device):
    assert_linear(device, "as a batch")
