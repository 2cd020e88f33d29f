"""Dtypes, and sums as the library must round them."""

import torch
import torch.distributed as dist
from helpers import assert_equal
from torch.distributed import ReduceOp

FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64, *FLOAT8)
INTEGERS = (
    torch.int8,
    torch.uint8,
    torch.int16,
    torch.uint16,
    torch.int32,
    torch.uint32,
    torch.int64,
    torch.uint64,
)


def normal(seed, count, dtype):
    return torch.randn(
        count, generator=torch.Generator().manual_seed(seed), dtype=torch.float64
    ).to(dtype)


def widen(tensor):
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def narrow(wide, dtype):
    """Some torch releases saturate e4m3fn, which has no infinity. We make a NaN of an overflow."""
    if dtype == torch.float8_e4m3fn:
        wide = wide.masked_fill(wide.abs() > 464, torch.nan)
    return wide.to(dtype)


def assert_same_bits(actual, expected):
    actual = actual.cpu()
    nan = widen(expected).isnan()
    assert_equal(widen(actual).isnan(), nan)
    rows = (len(actual), actual.itemsize)
    assert_equal(
        actual.view(torch.uint8).view(rows)[~nan], expected.view(torch.uint8).view(rows)[~nan]
    )


def reduced(tensor, device, op=ReduceOp.SUM, group=None):
    dist.all_reduce(result := tensor.to(device, copy=True), op, group)
    return result.cpu()
