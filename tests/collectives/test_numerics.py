"""Inputs are combined in rank order, small floats in float32, and rounded once."""

import functools

import pytest
import torch
import torch.distributed as dist
from helpers import (
    ALGORITHMS,
    assert_equal,
    group_with,
    path_when_forced,
    paths_taken,
    rank,
    size,
    sum_until_direct,
)
from numerics import FLOAT8, FLOATS, INTEGERS, assert_same_bits, narrow, normal, reduced, widen
from torch.distributed import ReduceOp

MERGES = {
    ReduceOp.SUM: lambda a, b: a + b,
    ReduceOp.PRODUCT: lambda a, b: a * b,
    ReduceOp.MIN: min,
    ReduceOp.MAX: max,
    ReduceOp.BAND: lambda a, b: a & b,
    ReduceOp.BOR: lambda a, b: a | b,
    ReduceOp.BXOR: lambda a, b: a ^ b,
}


def random_bits(seed, count, dtype):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(
        256, (count * dtype.itemsize,), generator=generator, dtype=torch.uint8
    ).view(dtype)


@pytest.mark.ranks(3, 8)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_sum_has_the_same_bits_in_every_algorithm_and_at_every_size(device, algorithm):
    room = torch.empty(1 << 20, device=device)  # peers map only memory that comes again
    with group_with(algorithm=algorithm) as group, paths_taken(device) as taken:
        if (algorithm, device) == ("direct", "cuda"):
            sum_until_direct(room, group)
        for dtype in FLOATS[:5]:
            inputs = [
                torch.cat([random_bits(p, 500, dtype), normal(p, 150_001, dtype)])
                for p in range(size())
            ]
            expected = narrow(functools.reduce(torch.add, map(widen, inputs)), dtype)
            for count in (3, 1000, 40_000, len(expected)):
                values = room.view(dtype)[:count].copy_(inputs[rank()][:count])
                dist.all_reduce(values, group=group)
                assert_same_bits(values, expected[:count])
            part = len(expected) // size()
            whole = inputs[rank()][: part * size()].to(device)
            dist.reduce_scatter_tensor(share := whole.new_empty(part), whole, group=group)
            assert_same_bits(share, expected[part * rank() :][:part])
    is_forced = algorithm != "auto" and (algorithm, device) != ("direct", "cpu")
    assert not is_forced or path_when_forced(algorithm) in taken


@pytest.mark.ranks(2)
def test_every_pair_of_8_bit_floats_and_every_16_bit_float_rounds_as_in_torch(device):
    every = torch.arange(65536, dtype=torch.int32)
    for dtype in FLOAT8:
        inputs = [(every >> shift).to(torch.uint8).view(dtype) for shift in (0, 8)]
        assert_same_bits(
            reduced(inputs[rank()], device),
            narrow(sum(map(widen, inputs[1:]), widen(inputs[0])), dtype),
        )
    for dtype in FLOATS[:2]:
        inputs = [every.to(torch.int16).view(dtype), (every * 3 // 2).to(torch.int16).view(dtype)]
        assert_same_bits(
            reduced(inputs[rank()], device), (widen(inputs[0]) + widen(inputs[1])).to(dtype)
        )


@pytest.mark.ranks(3)
@pytest.mark.parametrize("count", [37, 70_001])
def test_every_reduction_of_floats(device, count):
    for dtype in FLOATS:
        inputs = [normal(peer, count, dtype) for peer in range(size())]
        inputs[1][5] = torch.nan
        wide = [widen(each) for each in inputs]
        factors = [0.3 + peer for peer in range(size())]
        on_device = torch.tensor([factors[rank()]], dtype=wide[0].dtype).to(dtype).to(device)
        rounded = [widen(torch.tensor(factor, dtype=wide[0].dtype).to(dtype)) for factor in factors]
        for op, expected in (
            (ReduceOp.AVG, functools.reduce(torch.add, wide) / torch.full_like(wide[0], size())),
            (ReduceOp.PRODUCT, functools.reduce(torch.mul, wide)),
            (ReduceOp.MIN, functools.reduce(torch.minimum, wide)),
            (ReduceOp.MAX, functools.reduce(torch.maximum, wide)),
            (dist._make_nccl_premul_sum(factors[rank()]), sum(map(torch.mul, wide, factors))),
            (dist._make_nccl_premul_sum(on_device), sum(map(torch.mul, wide, rounded))),
        ):
            actual = widen(reduced(inputs[rank()], device, op))
            torch.testing.assert_close(
                actual, widen(narrow(expected, dtype)), rtol=0, atol=0, equal_nan=True
            )


@pytest.mark.ranks(3)
@pytest.mark.parametrize("algorithm", ["one_shot", "staged"])
def test_every_reduction_of_integers_is_exact_or_wraps(device, algorithm):
    with group_with(algorithm=algorithm) as group:
        for dtype in INTEGERS:
            inputs = [random_bits(peer, 301, dtype) for peer in range(size())]
            columns = list(zip(*(each.tolist() for each in inputs), strict=True))
            results = {
                op: [functools.reduce(merge, c) for c in columns] for op, merge in MERGES.items()
            }
            results[ReduceOp.AVG] = [
                abs(sum(c)) // size() * (1 if sum(c) > 0 else -1) for c in columns
            ]
            low, span = torch.iinfo(dtype).min, 2 ** torch.iinfo(dtype).bits
            for op, exact in results.items():
                wrapped = [(value - low) % span + low for value in exact]
                assert reduced(inputs[rank()], device, op, group).tolist() == wrapped, (dtype, op)


@pytest.mark.ranks(3)
def test_bools_stay_zero_or_one(device):
    inputs = torch.stack([random_bits(peer, 999, torch.uint8) > 127 for peer in range(size())])
    for ops, expected in (
        ((ReduceOp.SUM, ReduceOp.MAX, ReduceOp.BOR), inputs.any(0)),
        ((ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.BAND), inputs.all(0)),
        ((ReduceOp.BXOR,), inputs.sum(0) % 2 == 1),
    ):
        for op in ops:
            assert_equal(
                reduced(inputs[rank()], device, op).view(torch.uint8), expected.to(torch.uint8)
            )


@pytest.mark.ranks(3)
@pytest.mark.parametrize("count", [5, 50_001])
def test_complex_numbers_reduce_as_complex_numbers(device, count):
    for dtype in (torch.complex32, torch.complex64, torch.complex128):
        parts = [random_bits(peer, 2 * count, torch.uint8) % 5 for peer in range(size())]
        inputs = [torch.view_as_complex(each.double().view(-1, 2)) for each in parts]
        for op, expected in (
            (ReduceOp.SUM, sum(inputs)),
            (ReduceOp.AVG, sum(inputs) / size()),
            (ReduceOp.PRODUCT, functools.reduce(torch.mul, inputs)),
            (dist._make_nccl_premul_sum(0.5), sum(inputs) / 2),
        ):
            dist.reduce(tensor := inputs[rank()].to(dtype, copy=True).to(device), 1, op)
            if rank() == 1:
                torch.testing.assert_close(
                    tensor.cpu().to(torch.complex128), expected, rtol=1e-3, atol=0
                )


@pytest.mark.ranks(2)
def test_moving_keeps_every_bit_of_any_dtype(device):
    for dtype in (*FLOATS, torch.float8_e8m0fnu, torch.complex128, torch.bits16, torch.uint64):
        parts = [random_bits(peer, 999, dtype) for peer in range(size())]
        whole = torch.empty(2 * 999 * dtype.itemsize, dtype=torch.uint8, device=device)
        own = parts[rank()].view(torch.uint8).to(device).view(dtype)
        dist.all_gather_into_tensor(whole.view(dtype), own)
        assert_equal(whole, torch.cat([part.view(torch.uint8) for part in parts]))
