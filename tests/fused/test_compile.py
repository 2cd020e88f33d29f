"""The fused operators under torch.compile, and the pass that fuses the plain pattern."""

import pytest
import torch
import torch.distributed as dist
from norms import EPS, Case, assert_all_same, quantised
from torch.distributed import _functional_collectives as functional

from torch_mscc import ops


@pytest.mark.ranks(2)
def test_every_operator_compiles_whole_for_any_number_of_tokens(device):
    def all_forms(input, residual, weight):
        shard = residual.chunk(2)[dist.get_rank()]
        gathered, _ = ops.reduce_scatter_rms_norm(input, shard, weight, EPS, all_gather=True)
        small, _, scales = ops.all_reduce_rms_norm_fp8(input, residual, weight, EPS)
        fixed, *_ = ops.all_reduce_rms_norm_fp8(input, residual, weight, EPS, scale=scales[0])
        total = ops.all_reduce(input)
        ops.all_reduce_rms_norm(input, residual, weight, EPS, out=input, residual_out=residual)
        return gathered, small, scales, fixed, total

    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(all_forms, fullgraph=True, backend=backend)
    for tokens in (4, 10, 12):
        case = Case(tokens, 64)
        normed, added = case.expected()
        small, scales = quantised(normed)
        tensors = case.on(device)
        expected = (normed, small, scales, quantised(normed, scales[0])[0], case.total)
        assert_all_same(compiled(*tensors), expected)
        assert_all_same(tensors[:2], (normed, added))


def summed(input):
    return functional.all_reduce(input, "sum", dist.group.WORLD)


def with_torchs_norm(input, residual, weight):
    dist.all_reduce(input)
    residual = residual + input
    return torch.nn.functional.rms_norm(residual, weight.shape, weight, EPS), residual


def as_in_llama(input, residual, weight):
    residual = summed(input) + residual
    wide = residual.float()
    wide = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + EPS)
    return weight * wide.to(input.dtype), residual


def as_in_gemma_with_a_wide_add(input, residual, weight):
    wide = summed(input).float() + residual.float()
    normed = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + EPS) * (1 + weight.float())
    return normed.to(input.dtype), wide.to(input.dtype)


def with_no_residual(input, _, weight):
    total = summed(input)
    return torch.nn.functional.rms_norm(total, weight.shape, weight, EPS), total


def with_a_maximum(input, residual, weight):
    residual = functional.all_reduce(input, "max", dist.group.WORLD) + residual
    return torch.nn.functional.rms_norm(residual, weight.shape, weight, EPS), residual


def with_the_sum_used_too(input, residual, weight):
    total = summed(input)
    return torch.nn.functional.rms_norm(total + residual, weight.shape, weight, EPS), total


FUSED = (with_torchs_norm, as_in_llama, as_in_gemma_with_a_wide_add, with_no_residual)


@pytest.mark.ranks(2)
def test_the_pass_fuses_the_plain_pattern_and_nothing_else(device):
    layers = (*FUSED, with_a_maximum, with_the_sum_used_too)

    def model(input, residual, weight):
        return [layer(input.clone(), residual, weight) for layer in layers]

    case = Case(6, 128)
    compiled = torch.compile(model, fullgraph=True, options=ops.fusion_options())
    compiled(*case.on(device))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        got = compiled(*case.on(device))
    names = [event.name for event in profile.events()]
    assert names.count("mscc::all_reduce_rms_norm") == len(FUSED)
    torch.testing.assert_close(got, model(*case.on(device)), rtol=0.02, atol=0.02)
    assert_all_same(got[0], case.expected())


@pytest.mark.ranks(2)
def test_calls_keep_their_order_where_ranks_use_the_results_differently(device):
    def model(ones, hundreds):
        first, second = ops.all_reduce(ones), ops.all_reduce(hundreds)
        return (first, second) if dist.get_rank() == 0 else (second,)

    ones = torch.ones(8, device=device)
    got = [each[0].item() for each in torch.compile(model, fullgraph=True)(ones, 100 * ones)]
    assert got == ([2, 200] if dist.get_rank() == 0 else [200])
