"""Seeded cases for the fused norm, and its arithmetic as docs/fused.md states it."""

import functools

import torch
from helpers import rank, size
from numerics import assert_same_bits

from torch_mscc import ops

FP8, EPS = torch.float8_e4m3fn, 1e-6


def pairwise_sum(values):
    padded = 1 << (values.shape[-1] - 1).bit_length()
    values = torch.nn.functional.pad(values, (0, padded - values.shape[-1]))
    while values.shape[-1] > 1:
        values = values[..., 0::2] + values[..., 1::2]
    return values


def normalised(total, residual, weight, eps=EPS, bias=0.0):
    """`out` and `residual_out`, from the rounded sum."""
    added = total if residual is None else (total.float() + residual.float()).to(total.dtype)
    wide = added.float()
    mean = pairwise_sum(wide * wide) * (1 / torch.tensor(float(wide.shape[-1])))
    inverse = (1 / (mean + eps).double().sqrt().float().double()).float()
    return (wide * (bias + weight.float()) * inverse).to(total.dtype), added


def quantised(out, scale=None):
    if scale is None:
        scale = (out.float().abs().amax(-1, keepdim=True).double() / 448).float()
        scale = scale.clamp(min=1 / (448 * 512))
    return (out.double() / scale.double()).float().clamp(-448, 448).to(FP8), scale


class Case:
    """Every rank makes all ranks' inputs, on the CPU. Rows differ widely in size."""

    def __init__(self, tokens, width, dtype=torch.bfloat16, seed=0, weight_dtype=None):
        generator = torch.Generator().manual_seed(seed)
        normal = functools.partial(torch.randn, generator=generator)
        scales = normal(tokens, 1).exp()
        self.inputs = [(normal(tokens, width) * scales).to(dtype) for _ in range(size())]
        self.residual = normal(tokens, width).to(dtype)
        self.weight = normal(width).to(weight_dtype or dtype)
        self.total = functools.reduce(torch.add, (one.float() for one in self.inputs)).to(dtype)

    def on(self, device):
        tensors = (self.inputs[rank()], self.residual, self.weight)
        return [tensor.to(device, copy=True) for tensor in tensors]

    def expected(self):
        return normalised(self.total, self.residual, self.weight)

    def check(self, device, **options):
        assert_all_same(ops.all_reduce_rms_norm(*self.on(device), EPS, **options), self.expected())


def assert_all_same(actual, expected):
    for one, other in zip(actual, expected, strict=True):
        assert one.shape == other.shape and one.dtype == other.dtype
        assert_same_bits(one.contiguous().flatten(), other.flatten())
