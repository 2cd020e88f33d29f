"""Coalesced collectives become few launches, and give what they would one by one."""

import random

import pytest
import torch
import torch.distributed as dist
from faults import fails
from helpers import (
    assert_equal,
    assert_sums,
    capture,
    data,
    group_with,
    paths_taken,
    rank,
    size,
    total,
)
from numerics import assert_same_bits, normal
from torch.distributed import ReduceOp


def coalescing(device, group=None, **options):
    return dist._coalescing_manager(group, torch.empty(0, device=device).device, **options)


def rooted_calls(device, counts, group=None, dtype=torch.float32, reduces=False):
    """One for each count, with the roots in turn."""
    tensors = [data(rank(), n, dtype, key, device) for key, n in enumerate(counts)]
    with coalescing(device, group):
        for key, tensor in enumerate(tensors):
            (dist.reduce if reduces else dist.broadcast)(tensor, key % size(), group=group)
    for key, tensor in enumerate(tensors):
        root, arguments = key % size(), (len(tensor), dtype, key, device)
        summed = reduces and root == rank()
        assert_equal(
            tensor, total(*arguments) if summed else data(rank() if reduces else root, *arguments)
        )


@pytest.mark.ranks(2, 4, 8)
@pytest.mark.parametrize("reduces", [False, True], ids=["broadcasts", "reduces"])
def test_32_uneven_calls_are_one_launch_if_small_and_one_for_all_roots_if_large(device, reduces):
    with paths_taken(device) as taken:
        rooted_calls(device, [1 + key % 11 for key in range(32)], reduces=reduces)
    assert taken == {"one_shot": 1}
    with paths_taken(device) as taken:
        counts = [[300_001, 3, 0, 70_000][key % 4] for key in range(2 * size())]
        rooted_calls(device, counts[: size()] * 2, reduces=reduces)
    assert sum(taken.values()) == 2


@pytest.mark.ranks(3, 9, "1+2")
def test_any_mixture_gives_the_values_of_single_calls(device):
    choose = random.Random(0)
    for algorithm in ("auto", "one_shot", "staged"):
        with group_with(algorithm=algorithm) as group:
            for _ in range(6):
                dtype = choose.choice([torch.bfloat16, torch.float32, torch.int64])
                counts = choose.choices(
                    [0, 1, 5, 64, 1001, 40_000], [1, 9, 9, 3, 2, 1], k=choose.choice([1, 2, 7, 40])
                )
                rooted_calls(device, counts, group, dtype, reduces=choose.random() < 0.5)
                check_torchs_coalesced_forms(device, counts, group, dtype)


def check_torchs_coalesced_forms(device, counts, group, dtype):
    def each(times=1):
        return [data(rank(), n * times, dtype, key, device) for key, n in enumerate(counts)]

    summed, parts, wholes, shares = each(), each(), each(size()), each()
    with coalescing(device, group):
        for tensor in summed:
            dist.all_reduce(tensor, group=group)
    with coalescing(device, group):
        for share, whole in zip(shares, wholes, strict=True):
            dist.reduce_scatter_tensor(share, whole, group=group)
    with coalescing(device, group, async_ops=True) as manager:
        for whole, part in zip(wholes, parts, strict=True):
            dist.all_gather_into_tensor(whole, part, group=group)
    manager.wait()
    for key, n in enumerate(counts):
        assert_equal(summed[key], total(n, dtype, key, device))
        assert_equal(shares[key], total(n * size(), dtype, key, device)[n * rank() :][:n])
        assert_equal(
            wholes[key], torch.cat([data(p, n, dtype, key, device) for p in range(size())])
        )


@pytest.mark.ranks(3, 4)
@pytest.mark.parametrize(
    "op", [ReduceOp.SUM, ReduceOp.AVG, ReduceOp.MAX], ids=["sum", "avg", "max"]
)
def test_a_merged_reduction_has_the_bits_of_a_single_one(device, op):
    dtypes = (torch.bfloat16, torch.float16, torch.float32) * 2
    merged = [
        normal(rank() + 9 * key, 14, dtype).to(device)[1:] for key, dtype in enumerate(dtypes)
    ]
    single = [tensor.clone() for tensor in merged]
    with coalescing(device):
        for tensor in merged:
            dist.all_reduce(tensor, op)
    for one, other in zip(merged, single, strict=True):
        dist.all_reduce(other, op)
        assert_same_bits(one, other.cpu())


@pytest.mark.ranks(3)
def test_small_calls_that_depend_on_each_other_run_in_order_even_on_one_rank_only(device):
    first = data(rank(), 9, device=device)
    second = first if rank() == 1 else torch.zeros_like(first)
    with paths_taken(device) as taken, coalescing(device):
        dist.reduce(first, 1)
        dist.broadcast(second, 1)
    assert_equal(second, total(9, device=device))
    assert taken == {"one_shot": 1}


@pytest.mark.ranks(3)
@pytest.mark.parametrize("count", [9, 300_000])
def test_calls_with_different_roots_on_one_tensor_run_in_order(device, count):
    sent, summed = data(rank(), count, device=device), data(rank(), count, device=device)
    with coalescing(device):
        dist.broadcast(sent, 2)
        dist.broadcast(sent, 1)
        dist.reduce(summed, 0)
        dist.reduce(summed, 1)
    assert_equal(sent, data(2, count, device=device))
    own, first = data(rank(), count, device=device), data(0, count, device=device)
    whole = total(count, device=device)
    assert_equal(summed, [whole, 2 * whole - first, own][rank()])


@pytest.mark.ranks(3)
def test_columns_may_be_grouped_but_a_copy_is_never_stale(device):
    matrix = torch.full((4, 3), float(rank()), device=device)
    with coalescing(device):
        for root in range(3):
            dist.broadcast(matrix[:, root], root)
    assert_equal(matrix, torch.arange(3.0).expand(4, 3))
    with (
        pytest.raises(ValueError, match="shares memory with that of an earlier"),
        coalescing(device),
    ):
        dist.reduce(matrix, 0)
        dist.broadcast(matrix.T, 0)
    assert_sums(device)


@pytest.mark.ranks(2)
def test_a_call_that_was_put_off_keeps_its_turn_and_survives_an_exception(device):
    tensor, gathered = data(rank(), 9, device=device), torch.empty(2, 9, device=device)
    with pytest.raises(KeyError), coalescing(device):
        dist.broadcast(tensor, 1)
        dist.all_gather([*gathered], tensor)
        dist.reduce(tensor[::2], 0)
        raise KeyError
    expected = data(1, 9, device=device)
    assert_equal(gathered, expected.expand(2, 9))
    expected[::2] *= 2 - rank()
    assert_equal(tensor, expected)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("count", [5, 300_000])
def test_ranks_that_disagree_get_an_error_and_roots_keep_their_data(device, count):
    tensors = [torch.ones(count + root * rank(), device=device) for root in range(2)]
    with group_with() as group, fails(device, "ranks disagree"), coalescing(device, group):
        for root, tensor in enumerate(tensors):
            dist.broadcast(tensor, root, group)
    assert tensors[rank()].eq(1).all()


@pytest.mark.gpu
@pytest.mark.ranks(2, 4)
def test_a_graph_replays_a_group(device):
    tensors = [torch.empty(100 + 37 * key, device=device) for key in range(32)]

    def broadcast_all():
        with coalescing(device):
            for key, tensor in enumerate(tensors):
                dist.broadcast(tensor, key % size())

    graph = capture(broadcast_all)
    for turn in range(3):
        for tensor in tensors:
            tensor.copy_(data(rank(), len(tensor), key=turn, device=device))
        with paths_taken(device) as taken:
            graph.replay()
        for key, tensor in enumerate(tensors):
            assert_equal(tensor, data(key % size(), len(tensor), key=turn, device=device))
        assert taken == {"one_shot": 1}
