"""Dispatch and combine on both devices, bit for bit against one dense reference."""

import copy
import pickle

import pytest
import torch
from helpers import assert_sums, capture, eventually, group_with, paths_taken, rank, size
from routings import FP8, KINDS, Routing, assert_same_bits, random_routing

import torch_mscc
from torch_mscc import moe


def check_round_trip(routing, device, group=None):
    dispatcher = routing.dispatcher(device, group)
    routing.check(got := dispatcher.dispatch(*routing.on(device)))
    dtype = torch.bfloat16 if routing.dtype == FP8 else routing.dtype
    out = dispatcher.combine(routing.results(dtype).to(device), got)
    assert_same_bits(out, routing.combined(dtype))


@pytest.mark.ranks(1, 2, 3, 4, 8, "1+1", "2+2", "1+3")
def test_any_routing_gives_the_references_bits(device):
    for seed in range(4 * len(KINDS)):
        check_round_trip(random_routing(100 * size() + seed), device)


@pytest.mark.ranks(3, "2+2")
def test_every_path_does(device):
    paths = [{"algorithm": "push"}, {"algorithm": "one_shot"}]
    if device == "cuda":
        paths += [{"staging_bytes": "1M"}, {"peer_access": "off"}, {"max_blocks": 1}]
    for number, settings in enumerate(paths):
        with group_with(**settings) as group:
            for seed in range(len(KINDS)):
                check_round_trip(random_routing(len(KINDS) * number + seed), device, group)


@pytest.mark.ranks(8, "1+1")
def test_the_most_ids_and_scales_travel(device):
    counts = [40 - peer for peer in range(size())]
    sizes = {"top_k": 255, "rank_experts": 65535 // size(), "max_tokens": 40}
    check_round_trip(Routing(counts, "skewed", dtype=FP8, scales=(256,), **sizes), device)


@pytest.mark.ranks(2, "1+1")
def test_tensors_may_be_strided_or_start_anywhere(device):
    routing = Routing([9, 16], dtype=FP8, scales=(3,))
    dispatcher = routing.dispatcher(device)

    def shifted(tensor):
        room = tensor.new_empty(tensor.numel() + rank())
        return room[rank() :].view_as(tensor).copy_(tensor)

    for arrange in (shifted, lambda tensor: tensor.mT.contiguous().mT):
        routing.check(got := dispatcher.dispatch(*map(arrange, routing.on(device))))
        results = arrange(routing.results(torch.bfloat16).to(device))
        assert_same_bits(dispatcher.combine(results, got), routing.combined(torch.bfloat16))


@pytest.mark.ranks(3, "1+1")
def test_several_results_are_alive_at_once_and_outlast_their_inputs(device):
    routings = [
        Routing([(5 * seed + peer) % 17 for peer in range(size())], seed=seed) for seed in range(4)
    ]
    dispatcher, all_got = routings[0].dispatcher(device), []
    for routing in routings:
        all_got.append(dispatcher.dispatch(*(inputs := routing.on(device))))
        for tensor in inputs:
            tensor.zero_()
    assert_sums(device)
    for routing, got in reversed([*zip(routings, all_got, strict=True)]):
        routing.check(got)
        out = dispatcher.combine(routing.results(torch.float32).to(device), got)
        assert_same_bits(out, routing.combined(torch.float32))


@pytest.mark.ranks(2, "1+1")
def test_empty_rows_may_be_left_alone(device):
    routing = Routing([16, 3], "skewed")
    got = routing.dispatcher(device, zero_empty_rows=False).dispatch(*routing.on(device))
    is_used = torch.arange(16, device=device) < got.counts[:, None]
    routing.check(got._replace(tokens=got.tokens.where(is_used[..., None], 0)))


@pytest.mark.ranks(2)
def test_a_module_that_holds_a_dispatcher_can_be_copied_and_saved():
    routing, module = Routing([4, 9]), torch.nn.Module()
    module.moe = routing.dispatcher("cpu")
    for other in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        routing.check(other.moe.dispatch(*routing.on("cpu")))


@pytest.mark.ranks("1+1")
def test_only_rows_that_are_needed_cross_the_network(device):
    def sent():
        return sum(torch_mscc.stats()["bytes_sent"].values())

    before, row = sent(), 2 * 8192
    check_round_trip(Routing([3, 3], "full", hidden=8192, max_tokens=64), device)
    eventually(lambda: sent() - before >= 6 * row)
    assert sent() - before < 7 * row


@pytest.mark.ranks(3)
def test_sorted_rows_suit_a_grouped_product(device):
    for seed in range(len(KINDS)):
        routing = random_routing(seed, hidden=(8, 100))
        dispatcher = routing.dispatcher(device)
        got = dispatcher.dispatch(*routing.on(device))
        rows = dispatcher.sort_by_expert(got)
        outputs, start = torch.full(rows.tokens.shape, torch.nan, device=device), 0
        for expert, end in zip(dispatcher.local_experts, rows.offsets.tolist(), strict=True):
            places = (got.expert_ids == expert).nonzero(as_tuple=True)[:2]
            assert rows.tokens[start:end].float().equal(got.tokens.float()[places])
            assert got.scales is None or rows.scales[start:end].equal(got.scales[places])
            outputs[start:end], start = rows.tokens[start:end].float() * (expert + 1), end
        assert not rows.tokens[start:].float().any()
        factors = (got.weights * (got.expert_ids + 1)).sum(-1, keepdim=True)
        torch.testing.assert_close(rows.unsort(outputs), got.tokens.float() * factors)


def check_replays(**sizes):
    """Returns a function that replays once more, and says which paths that took."""
    counts = [sizes["max_tokens"] - peer % 2 for peer in range(size())]
    first = Routing(counts, **sizes)
    dispatcher, inputs, made = first.dispatcher("cuda"), first.on("cuda"), []
    results = first.results(torch.bfloat16).cuda()

    def step():
        got = dispatcher.dispatch(*inputs)
        made.extend([got, dispatcher.combine(results, got)])

    graph = capture(step)

    def replay(seed):
        routing = Routing(counts, KINDS[seed % len(KINDS)], seed, **sizes)
        values = [*routing.inputs[rank()], routing.results(torch.bfloat16)]
        for tensor, new in zip([*inputs, results], values, strict=True):
            tensor.copy_(new)
        with paths_taken("cuda") as taken:
            graph.replay()
        routing.check(made[0])
        assert_same_bits(made[1], routing.combined(torch.bfloat16))
        return [*taken]

    for seed in range(len(KINDS)):
        replay(seed)
    return replay


@pytest.mark.gpu
@pytest.mark.ranks(2, 3, 4, 8, "2+2")
def test_one_graph_serves_changing_routings(device, world):
    for sizes in (
        {"max_tokens": 2, "hidden": 7168, "top_k": 8, "rank_experts": 32},
        {"max_tokens": 37, "hidden": 2880, "dtype": FP8, "scales": (23,)},
        {"max_tokens": 2100, "hidden": 136, "top_k": 3},
        {"max_tokens": 50, "hidden": 77},
    ):
        replay = check_replays(**sizes)
        if isinstance(world, int):
            eventually(lambda replay=replay: replay(0) == ["direct"], 30)
            assert replay(1) == ["direct"]


@pytest.mark.ranks(2)
def test_bad_input_is_refused_and_the_group_still_works(device):
    routing = Routing([4, 4])
    dispatcher, (tokens, ids, weights) = routing.dispatcher(device), routing.on(device)
    for error, words, sizes in [
        (ValueError, "7 experts do not divide among 2 ranks", (7, 2, 64, 16)),
        (ValueError, "max_tokens is 0", (8, 2, 64, 0)),
        (ValueError, "top_k is 256; it must be from 1 to 255", (8, 256, 64, 16)),
        (TypeError, "hidden must be an int, not float", (8, 2, 64.0, 16)),
        (ValueError, "dtype is torch.float64", (8, 2, 64, 16, torch.float64)),
    ]:
        with pytest.raises(error, match=words):
            moe.Dispatcher(*sizes, device=device)
    many = [tensor.repeat(5, 1) for tensor in (tokens, ids, weights)]
    for error, words, given in [
        (ValueError, f"rank {rank()} has 20 tokens, but max_tokens is 16", many),
        (ValueError, r"tokens has shape \[4, 8\].*\[tokens, 64\]", (tokens[:, :8], ids, weights)),
        (ValueError, r"expert_ids has shape \[3, 2\].*\[4, 2\]", (tokens, ids[1:], weights)),
        (ValueError, "tokens has dtype torch.float32", (tokens.float(), ids, weights)),
        (ValueError, "expert_ids has dtype torch.float32", (tokens, weights, ids)),
        (ValueError, "weights is on meta", (tokens, ids, weights.to("meta"))),
        (TypeError, "weights must be a tensor", (tokens, ids, None)),
        (ValueError, "scales has shape", (tokens, ids, weights, weights[0, 0])),
        (ValueError, "scales, in bytes, is 1200", (tokens, ids, weights, weights.repeat(1, 150))),
    ]:
        with pytest.raises(error, match=words):
            dispatcher.dispatch(*given)
    got = dispatcher.dispatch(tokens, ids, weights)
    with pytest.raises(ValueError, match=r"results has shape \[32, 64\].*\[2, 16, 64\]"):
        dispatcher.combine(got.tokens.flatten(0, 1), got)
    with pytest.raises(TypeError, match="got must be what dispatch returned"):
        dispatcher.combine(got, got.tokens)
    with pytest.raises(ValueError, match="max_tokens 16, but this has 2 and 8"):
        moe.Dispatcher(8, 2, 64, 8, device=device).combine(got.tokens[:, :8], got)
    check_round_trip(routing, device)
