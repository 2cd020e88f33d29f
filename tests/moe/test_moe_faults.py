"""A fault in dispatch or combine is an error on every rank, and names the one that caused it."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import worlds
from faults import fails, shorten_time_out, strike
from helpers import assert_sums, capture, group_with, meet, rank, size
from routings import FP8, Routing

import torch_mscc


def routing_of(**sizes):
    return Routing([6] * size(), **sizes)


@pytest.mark.ranks(3, "1+2")
def test_an_id_out_of_range_names_its_rank_and_token(device):
    routing = routing_of()
    for bad in (routing.experts, -2, 1 << 32):
        tokens, ids, weights = routing.on(device)
        ids[4, 1] = bad if rank() == 1 else 0
        with group_with() as group:
            assert_sums(device, group=group)
            with fails(
                device, f"token 4 of rank 1 has the expert id {bad} ", "from 0 to 11, or -1"
            ):
                routing.dispatcher(device, group).dispatch(tokens, ids, weights)


@pytest.mark.gpu
@pytest.mark.ranks(2, "1+1")
def test_in_a_replay_too_and_it_leaves_no_id_to_index_with(device):
    routing, made = routing_of(kind="full"), []
    inputs = routing.on(device)
    with group_with() as group:
        dispatcher = routing.dispatcher(device, group)

        def step():
            got = dispatcher.dispatch(*inputs)
            made.extend([got, dispatcher.combine(got.tokens, got)])

        graph = capture(step)
        graph.replay()
        routing.check(made[0])
        meet("checked")
        inputs[1][5, 0] = 99 * rank()
        with fails(device, "token 5 of rank 1 has the expert id 99"):
            graph.replay()
        torch.cuda.synchronize()
        got, out = made
        assert got.expert_ids.eq(-1).all() and not got.counts.any()
        assert got.tokens.isnan().all() and out.isnan().all()
        del graph


DISAGREEMENTS = {  # rank 1's sizes, and what the message shows of them
    "rank_experts": (5, r"\(experts=15,"),
    "top_k": (3, "top_k=3"),
    "hidden": (65, "hidden=65"),
    "max_tokens": (2000, "max_tokens=2000"),
    "dtype": (FP8, "dtype=float8_e4m3fn"),
    "scales": ((2,), "8 bytes of float32 scales"),
}


@pytest.mark.ranks(3, "1+2")
def test_ranks_that_disagree_get_an_error_that_shows_both_sides(device):
    usual = r"moe_dispatch\(experts=12, top_k=2, hidden=64, max_tokens=16, dtype=bfloat16\)"
    for name, (value, words) in DISAGREEMENTS.items():
        routing = routing_of(**{name: value} if rank() == 1 else {})
        inputs = routing.on(device)
        with group_with() as group:
            assert_sums(device, group=group)
            with fails(device, "ranks disagree", "rank 1 has", usual, words):
                routing.dispatcher(device, group).dispatch(*inputs)


@pytest.mark.ranks(2)
def test_scales_of_one_size_must_also_have_one_dtype(device):
    *inputs, scales = (routing := routing_of(scales=(2,))).on(device)
    scales = scales.bfloat16() if rank() == 0 else scales.half()
    with group_with() as group, fails(device, "of bfloat16 scales", "of float16 scales", seconds=5):
        routing.dispatcher(device, group).dispatch(*inputs, scales)


@pytest.mark.ranks(3, "1+2")
def test_results_of_different_dispatches_are_combined_on_no_rank(device):
    """The two have the same routing, and no token comes to the rank that mixes them up."""
    routing = routing_of(kind="one expert")
    inputs = routing.on(device)
    for backward in (False, True):
        with group_with() as group:
            dispatcher = routing.dispatcher(device, group)
            both = [dispatcher.dispatch(*inputs) for _ in range(2)]
            got = both[rank() == 2]
            again = partial(torch.ops.mscc.moe_dispatch_again, inputs[0])
            again(both[0].routes, 16, group.group_name)  # an operator's first call imports much
            assert_sums(device, group=group)
            with fails(device, "the routes of rank . and rank . are not from the same dispatch"):
                if backward:
                    again(got.routes, 16, group.group_name)
                else:
                    dispatcher.combine(got.tokens, got)


@pytest.mark.gpu
@pytest.mark.ranks(2, "1+1")
def test_such_a_combine_leaves_no_number_in_its_output(device):
    routing = routing_of(hidden=7168, max_tokens=128)
    with group_with() as group:
        dispatcher = routing.dispatcher(device, group)
        got = [dispatcher.dispatch(*routing.on(device)) for _ in range(2)][rank()]
        made = []
        graph = capture(lambda: made.append(dispatcher.combine(got.tokens, got)))
        meet("captured")
        with fails(device, "are not from the same dispatch"):
            graph.replay()
        torch.cuda.synchronize()
        assert made[0].isnan().all()
        del graph


@pytest.mark.ranks(2, "1+1")
def test_gradients_of_different_things_are_not_summed_though_they_are_alike(device):
    routing = routing_of(scales=(2,))
    tokens, ids, weights, scales = routing.on(device)
    (weights, scales)[rank()].requires_grad_()
    with group_with() as group:
        got = routing.dispatcher(device, group).dispatch(tokens, ids, weights, scales)
        with fails(device, "of the dispatched weights", "of the dispatched scales", seconds=5):
            (got.weights, got.scales)[rank()].sum().backward()


@pytest.mark.ranks(1, join=False)
def test_no_operator_takes_a_destroyed_group_for_the_next_one_of_its_name():
    def join():
        dist.init_process_group("mscc", store=dist.HashStore(), rank=0, world_size=1)

    def refuse_all():
        for given in (tokens, tokens.clone().requires_grad_()):
            for call in (
                partial(dispatcher.dispatch, given, *rest),
                partial(dispatcher.combine, given.new_ones(got.tokens.shape) * given.sum(), got),
                partial(torch_mscc.ops.all_reduce, given, group=dispatcher.group),
            ):
                with pytest.raises(dist.DistBackendError, match="the group has been destroyed"):
                    call()

    join()
    routing = routing_of()
    dispatcher, (tokens, *rest) = routing.dispatcher("cpu"), routing.on("cpu")
    got = dispatcher.dispatch(tokens, *rest)
    dist.destroy_process_group()
    refuse_all()
    join()
    refuse_all()


@pytest.mark.skipif(not hasattr(dist.ProcessGroup, "reconfigure"), reason="this torch has none")
@pytest.mark.ranks(2, join=False)
def test_a_dispatcher_refuses_a_group_whose_ranks_have_changed():
    c10d = dist.distributed_c10d
    dist.init_process_group("mscc", timeout=worlds.TIMEOUT, enable_reconfigure=True)
    worlds.store().set(f"handle {rank()}", c10d._get_reconfigure_handle())
    handles = [worlds.store().get(f"handle {peer}").decode() for peer in range(2)]
    c10d._reconfigure(0, handles).wait()
    routing = routing_of()
    tokens, *rest = routing.on("cpu")
    dispatcher = routing.dispatcher("cpu")
    c10d._reconfigure(1, handles).wait()
    routing.check(dispatcher.dispatch(tokens, *rest))
    c10d._reconfigure(2, handles[::-1]).wait()
    for given in (tokens, tokens.clone().requires_grad_()):
        with pytest.raises(ValueError, match=f"for rank {rank()} of 2, .* rank {1 - rank()} of 2"):
            dispatcher.dispatch(given, *rest)
    meet("refused")


@pytest.mark.ranks(2)
def test_a_rank_with_too_many_tokens_is_named_on_both_sides(device):
    routing = Routing([6, 17])
    inputs = routing.on(device)
    with group_with() as group:
        assert_sums(device, group=group)
        shorten_time_out(group, device)
        dispatcher = routing.dispatcher(device, group)
        if rank() == 1:
            with pytest.raises(ValueError, match="rank 1 has 17 tokens, but max_tokens is 16"):
                dispatcher.dispatch(*inputs)
        else:
            with fails(device, "for rank 1 in moe_dispatch", seconds=2):
                dispatcher.dispatch(*inputs)
        meet("told")


@pytest.mark.kills
@pytest.mark.ranks(3, "1+2", victims=[1])
def test_a_lost_rank_is_named_in_a_graph_too(device):
    routing = routing_of()
    dispatcher, inputs = routing.dispatcher(device), routing.on(device)

    def step():
        got = dispatcher.dispatch(*inputs)
        dispatcher.combine(got.tokens, got)

    run = capture(step).replay if device == "cuda" else step
    run()
    assert_sums(device)
    meet("set up")
    strike(1)
    with fails(device, "rank 1 died or exited"):
        run()


@pytest.mark.ranks(1)
def test_the_helpers_refuse_what_is_not_theirs():
    routing = routing_of()
    dispatcher = routing.dispatcher("cpu")
    got = dispatcher.dispatch(*routing.on("cpu"))
    with pytest.raises(TypeError, match="got must be what dispatch returned, not a Tensor"):
        dispatcher.sort_by_expert(got.tokens)
    with pytest.raises(ValueError, match="a dispatch to 4 experts, but this has 5"):
        routing_of(rank_experts=5).dispatcher("cpu").sort_by_expert(got)
    rows = dispatcher.sort_by_expert(got)
    for outputs in (rows.tokens[: rows.offsets[-1]], rows.tokens[None]):
        with pytest.raises(ValueError, match=r"it must have \[32, hidden\]"):
            rows.unsort(outputs)
    with pytest.raises(TypeError, match="group must be a ProcessGroup, not a str"):
        routing.dispatcher("cpu", "0")
