"""Gradients through dispatch and combine, against a dense model of all ranks in one process."""

import pytest
import torch
import torch.distributed as dist
from helpers import rank, size
from routings import FP8, KINDS, Routing, random_routing
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint


def tables(routing):
    """Each expert is an element-wise product with a row of the first, and then a sine."""
    generator = torch.Generator().manual_seed(routing.seed)
    shapes = [(routing.experts, routing.hidden)] + [(n, routing.hidden) for n in routing.counts]
    return [torch.randn(shape, generator=generator) for shape in shapes]


def apply_experts(tokens, ids, weights, experts):
    outputs = (tokens[..., None, :] * experts[ids.long()]).sin()
    return (outputs * (weights * (ids >= 0))[..., None]).sum(-2)


def layer(dispatcher, tokens, ids, weights, experts):
    got = dispatcher.dispatch(tokens, ids, weights)
    return dispatcher.combine(apply_experts(got.tokens, got.expert_ids, got.weights, experts), got)


def sorted_layer(dispatcher, tokens, ids, weights, experts):
    got = dispatcher.dispatch(tokens, ids, weights)
    rows = dispatcher.sort_by_expert(got)
    numbers = torch.arange(rows.tokens.shape[0], device=tokens.device, dtype=torch.int32)
    own = experts[dispatcher.local_experts.start : dispatcher.local_experts.stop]
    places = torch.searchsorted(rows.offsets, numbers, right=True).clamp(max=len(own) - 1)
    return dispatcher.combine(rows.unsort((rows.tokens * own[places]).sin()), got)


def check_gradients(routing, device, run, dispatcher=None):
    experts, *slopes = tables(routing)
    wanted = {}
    for peer, (tokens, ids, weights) in enumerate(routing.inputs):
        leaves = [one.clone().requires_grad_() for one in (tokens, weights, experts)]
        out = apply_experts(leaves[0], ids, *leaves[1:])
        wanted[peer] = [out, *torch.autograd.grad(out, leaves, slopes[peer])]
    expected = [*wanted[rank()][:3], sum(each[3] for each in wanted.values())]

    tokens, ids, weights = routing.on(device)
    leaves = [one.requires_grad_() for one in (tokens, weights, experts.to(device))]
    out = run(dispatcher or routing.dispatcher(device), tokens, ids, *leaves[1:])
    actual = [out, *torch.autograd.grad(out, leaves, slopes[rank()].to(device))]
    dist.all_reduce(actual[-1])
    for ours, theirs in zip(actual, expected, strict=True):
        torch.testing.assert_close(ours.cpu(), theirs, rtol=1e-3, atol=2e-3)


@pytest.mark.ranks(2, 3, 8, "2+2")
def test_tokens_weights_and_results_get_their_gradients(device):
    def recomputed(*arguments):
        return checkpoint(layer, *arguments, use_reentrant=False)

    for seed in range(2 * len(KINDS)):
        routing = random_routing(seed, hidden=(3, 24), dtype=torch.float32, scales=None)
        check_gradients(routing, device, (layer, sorted_layer, recomputed, layer)[seed % 4])


@pytest.mark.ranks(2)
def test_a_rank_whose_experts_are_idle_still_makes_its_backward_calls(device):
    routing = Routing([5, 7], "one expert", dtype=torch.float32)
    dispatcher, (tokens, ids, weights) = routing.dispatcher(device), routing.on(device)
    got = dispatcher.dispatch(tokens.requires_grad_(), ids, weights)
    results = 3 * got.tokens if got.counts.any() else torch.zeros_like(got.tokens)
    assert results.requires_grad == (rank() == 0)
    dispatcher.combine(results, got).sum().backward()
    assert tokens.grad.eq(3).all()


@pytest.mark.ranks(2)
def test_fp8_tokens_and_their_scales_get_gradients_and_so_does_a_gradient(device):
    routing = Routing([5, 7], "full", dtype=FP8, scales=(1,))
    dispatcher, (tokens, ids, weights, scales) = routing.dispatcher(device), routing.on(device)
    got = dispatcher.dispatch(tokens.requires_grad_(), ids, weights, scales.requires_grad_())
    out = dispatcher.combine(got.tokens.float() * got.scales**2, got)
    of_tokens, of_scales = torch.autograd.grad(out.sum(), (tokens, scales), create_graph=True)
    sums = tokens.detach().float().sum(1, keepdim=True)
    torch.testing.assert_close(of_scales, 2 * size() * scales * sums)
    each = (scales**2).detach().to(FP8).float().expand_as(tokens)
    assert of_tokens.float().equal(size() * each)
    torch.testing.assert_close(torch.autograd.grad(of_scales.sum(), scales)[0], 2 * size() * sums)


@pytest.mark.ranks(2)
def test_sorted_fp8_tokens_get_gradients_too(device):
    routing = Routing([5, 7], "full", dtype=FP8)
    dispatcher, (tokens, ids, weights) = routing.dispatcher(device), routing.on(device)
    got = dispatcher.dispatch(tokens.requires_grad_(), ids, torch.ones_like(weights))
    rows = dispatcher.sort_by_expert(got)
    dispatcher.combine(rows.unsort(rows.tokens.float()), got).sum().backward()
    assert tokens.grad.float().eq(routing.top_k).all()


@pytest.mark.ranks(1)
def test_forward_mode_gradients_are_refused_and_not_dropped():
    routing = Routing([5], dtype=torch.float32)
    tokens, *rest = routing.on("cpu")
    with forward_ad.dual_level(), pytest.raises(ValueError, match="no forward-mode gradients"):
        routing.dispatcher("cpu").dispatch(forward_ad.make_dual(tokens, tokens), *rest)


@pytest.mark.ranks(2)
def test_a_layer_compiles_whole_for_any_number_of_tokens(device):
    # Inductor only orders the calls around its own kernels, whose compiler is slow on a CPU.
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(sorted_layer, fullgraph=True, dynamic=True, backend=backend)
    dispatcher = Routing([0, 0], dtype=torch.float32).dispatcher(device)
    for seed, counts in enumerate(([5, 9], [16, 3], [0, 7])):
        routing = Routing(counts, KINDS[seed], seed, dtype=torch.float32)
        check_gradients(routing, device, compiled, dispatcher)


@pytest.mark.ranks(1)
def test_the_transforms_of_torch_func_are_refused_by_name():
    routing = Routing([5], dtype=torch.float32)
    dispatcher, (tokens, *rest) = routing.dispatcher("cpu"), routing.on("cpu")
    for transform, given in ((torch.func.grad, tokens), (torch.func.vmap, tokens[None])):
        with pytest.raises(ValueError, match=r"do not work under torch\.func"):
            transform(lambda rows: dispatcher.dispatch(rows, *rest).tokens.sum())(given)
