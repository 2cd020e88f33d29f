"""The all-reduce that is fused with a residual add and an RMSNorm.

Both devices are compared bit for bit with one reference, which knows nothing of batches, algorithms
or grids.
"""

import random

import pytest
import torch
import torch.distributed as dist
from faults import fails
from helpers import (
    ALGORITHMS,
    assert_sums,
    capture,
    eventually,
    group_with,
    paths_taken,
    rank,
    size,
)
from norms import EPS, FP8, Case, assert_all_same, normalised, quantised

from torch_mscc import ops

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
WIDTHS = (1, 3, 8, 100, 256, 768, 2880, 4096, 5001, 7168, 8192, 16384, 16392, 50_000)
ALIASES = ("none", "out is input", "both in place", "crossed", "residual_out is input")


def check_random_call(choose, device, group):
    dtype, width = choose.choice(DTYPES), choose.choice(WIDTHS)
    tokens = choose.choice([1, 2, 5, 16, 33, 150, 700][: 3 + min(4, 16384 // width)])
    form = choose.choice(["plain", "plain", "static fp8", "fp8", "scatter", "gather"])
    scatters = form in ("scatter", "gather")
    tokens = -(-tokens // size()) * size() if scatters else tokens
    case = Case(tokens, width, dtype, choose.getrandbits(30), choose.choice([dtype, torch.float32]))
    bias, has_residual = choose.choice([0.0, 1.0]), choose.random() < 0.8
    expected = normalised(
        case.total, case.residual if has_residual else None, case.weight, EPS, bias
    )

    input, residual, weight = case.on(device)
    own = (lambda tensor: tensor.chunk(size())[rank()]) if scatters else (lambda tensor: tensor)
    residual = own(residual) if has_residual else None
    whole_input = input if form == "gather" else own(input)
    # Ranks need not agree on what they alias.
    out, residual_out = {
        "none": (None, None),
        "out is input": (whole_input, None),
        "both in place": (whole_input, residual),
        "crossed": (None, own(input)) if form == "gather" else (residual, own(input)),
        "residual_out is input": (None, own(input)),
    }[ALIASES[(choose.randrange(5) + rank()) % 5]]
    arguments = (input, residual, weight, EPS)
    options = {"group": group, "weight_bias": bias, "residual_out": residual_out}

    if scatters:
        got = ops.reduce_scatter_rms_norm(
            *arguments, all_gather=form == "gather", out=out, **options
        )
        expected = (expected[0] if form == "gather" else own(expected[0]), own(expected[1]))
    elif form == "plain":
        got = ops.all_reduce_rms_norm(*arguments, out=out, **options)
    else:
        scale = torch.tensor([0.004]) if form == "static fp8" else None
        got = ops.all_reduce_rms_norm_fp8(
            *arguments, scale=scale if scale is None else scale.to(device), **options
        )
        values, scale = quantised(expected[0], scale)
        expected = (values, expected[1], scale)
    assert_all_same(got, expected)
    assert residual_out is None or got[1] is residual_out


@pytest.mark.ranks(1, 2, 3, 4, 8)
def test_any_call_has_the_references_bits_in_every_algorithm_and_grid(device):
    choose = random.Random(size())
    settings = [{"algorithm": name} for name in ALGORITHMS]
    if device == "cuda":
        settings += [
            {"max_blocks": 1},
            {"max_blocks": 5},
            {"cache_bytes": 0},
            {"peer_access": "off"},
        ]
    for each in settings:
        with group_with(**each) as group:
            for _ in range(24 if size() < 8 else 8):
                check_random_call(choose, device, group)


@pytest.mark.ranks(2, 4)
def test_a_row_has_the_same_bits_in_any_batch(device):
    case = Case(600, 4096)
    input, residual, weight = case.on(device)
    with paths_taken(device) as taken:
        for first, count in [(0, 600), (7, 1), (5, 3), (0, 16), (3, 70), (1, 257)]:
            rows = slice(first, first + count)
            got = ops.all_reduce_rms_norm(input[rows], residual[rows], weight, EPS)
            assert_all_same(got, [each[rows] for each in case.expected()])
    assert sum(taken.values()) == 6


@pytest.mark.ranks("1+1", "2+2", "1+2")
def test_over_nodes_a_row_has_the_same_bits_in_any_batch_and_form(device):
    case = Case(12 * 30, 2048)
    input, residual, weight = case.on(device)
    total = ops.all_reduce(input).cpu()
    expected = normalised(total, case.residual, case.weight)
    for rows in (slice(0, 360), slice(9, 10), slice(100, 117)):
        got = ops.all_reduce_rms_norm(input[rows], residual[rows], weight, EPS)
        assert_all_same(got, [each[rows] for each in expected])
    shard = residual.chunk(size())[rank()]
    got = ops.reduce_scatter_rms_norm(input, shard, weight, EPS, all_gather=True)
    assert_all_same(got, [expected[0], expected[1].chunk(size())[rank()]])


@pytest.mark.ranks(3)
def test_it_agrees_with_float64(device):
    for dtype in DTYPES:
        for width in (7, 4096, 70_001):
            case = Case(9, width, dtype)
            out, added = (each.cpu() for each in ops.all_reduce_rms_norm(*case.on(device), EPS))
            step = torch.finfo(dtype).eps
            exact = sum(one.double() for one in case.inputs) + case.residual
            terms = sum(one.double().abs() for one in case.inputs) + case.residual.abs()
            assert ((added - exact).abs() <= 2 * step * terms).all()
            exact = torch.rms_norm(added.double(), (width,), case.weight.double(), EPS)
            torch.testing.assert_close(out.double(), exact, rtol=step / 2 + 1e-6, atol=1e-7)


@pytest.mark.ranks(2)
def test_a_row_of_zeros_or_with_a_nan_spoils_no_other(device):
    case = Case(4, 512)
    for one in (*case.inputs, case.total, case.residual):
        one[0], one[2, 5] = 0, torch.nan
    case.check(device)
    out, _, scales = ops.all_reduce_rms_norm_fp8(*case.on(device), EPS)
    assert out.float().isnan().all(1).tolist() == [False, False, True, False]
    assert scales[0] > 0 and not out[0].float().any()


@pytest.mark.ranks(2)
def test_any_layout_works_and_ranks_need_not_share_one(device):
    case = Case(6, 256)
    expected = case.expected()

    def laid_out(tensor, how):
        if how == "strided":
            return tensor.repeat_interleave(2, -1)[..., ::2]
        room = tensor.new_empty(tensor.numel() + 1)
        return room[int(how == "unaligned") :][: tensor.numel()].view_as(tensor).copy_(tensor)

    for how in ("strided", "unaligned"):
        input, residual, weight = (laid_out(one, how if rank() else "") for one in case.on(device))
        ops.all_reduce_rms_norm(input, residual, weight, EPS, out=input, residual_out=residual)
        assert_all_same((input, residual), expected)

    input, residual, weight = case.on(device)
    both = torch.cat([input, input[:1]])
    assert_all_same(
        ops.all_reduce_rms_norm(both[:6], residual, weight, EPS, out=both[1:]), expected
    )
    got = ops.all_reduce_rms_norm(input.view(2, 3, -1), residual.view(2, 3, -1), weight, EPS)
    assert_all_same(got, [each.view(2, 3, -1) for each in expected])
    got = ops.all_reduce_rms_norm(input[0], residual[0], weight, EPS)
    assert_all_same(got, [each[0] for each in expected])
    assert ops.all_reduce_rms_norm(input[:0], residual[:0], weight, EPS)[0].shape == (0, 256)
    over_input = input.view(FP8).flatten()[: input.numel()].view_as(input)
    got = ops.all_reduce_rms_norm_fp8(input, residual, weight, EPS, out=over_input)
    assert_all_same(got[::2], quantised(expected[0]))


@pytest.mark.ranks(2)
def test_bad_arguments_are_refused_by_name_and_the_group_goes_on(device):
    case = Case(3, 64)
    good = dict(zip(("input", "residual", "weight"), case.on(device), strict=True), eps=EPS)
    input, residual, weight, _ = good.values()
    for change, words in [
        ({"residual": residual[:2]}, r"residual has shape \[2, 64\].*must have \[3, 64\]"),
        ({"weight": weight[:8]}, r"weight has shape \[8\]"),
        ({"weight": weight.double()}, "weight has dtype torch.float64"),
        ({"residual": residual.float()}, "residual has dtype"),
        ({"residual": residual.to("meta")}, "residual is on device meta"),
        ({"input": input.int()}, "input has dtype torch.int32"),
        ({"input": input[:, :0]}, "width of at least 1"),
        ({"out": input.T}, "out has shape"),
        ({"residual_out": weight}, "residual_out has shape"),
        ({"out": input, "residual_out": input}, "out and residual_out overlap"),
        ({"out": input[:1].expand(3, 64)}, "out is written to, but its elements overlap"),
        ({"eps": -1.0}, "eps is -1"),
        ({"weight_bias": float("nan")}, "weight_bias is not finite"),
        ({"group": dist.new_group(backend="gloo")}, 'no "mscc" backend'),
    ]:
        with pytest.raises(ValueError, match=words):
            ops.all_reduce_rms_norm(**good | change)
    with pytest.raises(TypeError, match="weight must be a tensor"):
        ops.all_reduce_rms_norm(**good | {"weight": None})
    with pytest.raises(TypeError, match="eps must be a number"):
        ops.all_reduce_rms_norm(**good | {"eps": None})
    with pytest.raises(ValueError, match="scale has shape"):
        ops.all_reduce_rms_norm_fp8(**good, scale=torch.ones(3, device=device))
    with pytest.raises(ValueError, match="3 tokens, which do not divide among 2 ranks"):
        ops.reduce_scatter_rms_norm(**good)
    case.check(device)


DISAGREEMENTS = {  # rank 1's tokens, width and eps, and what the message shows of it
    "tokens": (300, 512, EPS, "rows=300, width=512"),
    "shape": (2, 1024, EPS, "rows=2, width=1024"),
    "ragged": (4, 511, EPS, "rows=4, width=511"),
    "eps": (4, 512, 1e-5, "checksum of eps"),
    "operation": (4, 512, None, r"all_reduce\(count=2048"),
}


@pytest.mark.ranks(3, "1+1")
def test_ranks_that_disagree_get_an_error_that_shows_both_sides(device):
    for name, (tokens, width, eps, words) in DISAGREEMENTS.items():
        if rank() != 1:
            tokens, width, eps = 4, 512, EPS
        input, residual, weight = Case(tokens, width).on(device)
        before = input.clone()
        with group_with() as group:
            assert_sums(device, group=group)
            with fails(device, "ranks disagree", words, r"rms_norm\(rows=4, width=512"):
                if eps is None:
                    dist.all_reduce(input, group=group)
                else:
                    ops.all_reduce_rms_norm(input, residual, weight, eps, group=group, out=input)
            # It does not run at all if the error has come first.
            assert input.isnan().all() or input.equal(before), name


@pytest.mark.ranks(2)
def test_gradients_are_refused_and_not_dropped():
    input, residual, weight = Case(2, 8, torch.float32).on("cpu")
    out, _ = ops.all_reduce_rms_norm(input, residual, weight.requires_grad_(), EPS)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        out.sum().backward()


def check_replays(tokens, width, fp8):
    """Returns the path that it settles on."""
    tensors = input, residual, _ = Case(tokens, width).on("cuda")
    out = torch.empty_like(input, dtype=FP8) if fp8 else input
    call = ops.all_reduce_rms_norm_fp8 if fp8 else ops.all_reduce_rms_norm
    graph = capture(lambda: call(*tensors, EPS, out=out, residual_out=residual))

    def replay(seed):
        case = Case(tokens, width, seed=seed)
        for tensor, values in zip(tensors, case.on("cuda"), strict=True):
            tensor.copy_(values)
        with paths_taken("cuda") as taken:
            graph.replay()
        normed, added = case.expected()
        assert_all_same((out, residual), (quantised(normed)[0] if fp8 else normed, added))
        return [*taken]

    eventually(lambda: replay(1) != ["staged"], 30)
    return replay(2)


@pytest.mark.gpu
@pytest.mark.ranks(2, 3, 4, 8)
def test_a_graph_replays_it_on_new_data_and_large_ones_go_direct(device):
    assert check_replays(1, 8192, fp8=False) == ["one_shot"]
    check_replays(2, 4096, fp8=True)
    check_replays(24, 4096, fp8=False)
    check_replays(5, 5001, fp8=True)
    for tokens, width, fp8 in [(64, 8192, False), (1100, 2880, False), (400, 8192, True)]:
        assert check_replays(tokens, width, fp8) == ["direct"]
