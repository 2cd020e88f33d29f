"""SGLang's own groups and layers, with the plug-in on."""

from types import SimpleNamespace
from unittest import mock

import engines
import pytest
import torch
import torch.distributed as dist
from engines import EPS, WIDTH, assert_norm, rows, served, summed, weight
from helpers import assert_equal, rank

pytestmark = [engines.installed, pytest.mark.engine("sglang")]


def tp_group():
    from sglang.srt.runtime_context import get_parallel

    return get_parallel().tp_group


def options():
    from sglang.srt.runtime_context import get_exec

    return get_exec()


def norm_layer(device):
    """Its unfused path fails."""
    from sglang.srt.layers.layernorm import RMSNorm

    norm = RMSNorm(WIDTH, EPS)
    norm.weight = torch.nn.Parameter(weight(device), requires_grad=False)
    norm.forward = mock.Mock(side_effect=AssertionError("the norm was not fused"))
    return norm


def after_attention(norm, input, residual):
    """The step between a layer's attention and its MLP. None if SGLang's guard does not fuse it."""
    from sglang.srt.layers.layer_boundary.fusions.allreduce import fused_ffn_input

    return fused_ffn_input(SimpleNamespace(norm=norm), input, residual, forward_batch=None)


def test_groups_are_ours_and_have_no_other_communicator(device):
    assert dist.get_backend() == dist.get_backend(tp_group().device_group) == "mscc"
    made = {name: one for name, one in vars(tp_group()).items() if name.endswith("_comm") and one}
    assert list(made) == ["pynccl_comm"]
    assert made["pynccl_comm"].group is tp_group().device_group


def test_all_reduce_in_place_and_as_compiled_graphs_call_it(device):
    from sglang.srt.distributed import tensor_model_parallel_all_reduce

    for dtype in (torch.bfloat16, torch.int64):
        mine = rows(rank(), 5, device, dtype=dtype)
        with served(device, calls=2):
            assert_equal(
                tp_group()._all_reduce_out_place(mine, "auto"), summed(5, device, 0, dtype)
            )
            assert_equal(tensor_model_parallel_all_reduce(mine), summed(5, device, 0, dtype))


def test_all_gather_and_reduce_scatter_take_either_dimension(device):
    for dim in (0, -1):
        with served(device, calls=2):
            gathered = tp_group().all_gather(rows(rank(), 4, device), dim)
            scattered = tp_group().reduce_scatter_along_dim(rows(rank(), 4, device), dim)
        assert_equal(gathered, torch.cat([rows(peer, 4, device) for peer in (0, 1)], dim))
        assert_equal(scattered, summed(4, device).chunk(2, dim)[rank()])


def test_the_logits_are_gathered_by_us(device):
    from sglang.srt.distributed.device_communicators.triton_symm_mem_ag import MultimemAllGatherer
    from sglang.srt.runtime_context import override_platform

    with override_platform(is_cuda=True):
        gatherer = MultimemAllGatherer(max_tokens=16, enabled=True)
    assert not gatherer.prebuild_pending
    with served(device):
        logits = gatherer(rows(rank(), 4, device))
    assert_equal(logits, torch.cat([rows(peer, 4, device) for peer in (0, 1)], -1))


def test_ranks_may_have_different_numbers_of_tokens(device):
    for sizes in ([1, 5], [6, 0], [3, 3], None):
        counts = sizes or [3, 3]
        with served(device, calls=2):
            (gathered,) = tp_group().all_gatherv(rows(rank(), counts[rank()], device), sizes)
            scattered = tp_group().reduce_scatterv(rows(rank(), 6, device), sizes=sizes)
        assert_equal(gathered, torch.cat([rows(peer, counts[peer], device) for peer in (0, 1)]))
        assert_equal(scattered, summed(6, device).split(counts)[rank()])


def test_all_to_all_broadcast_send_and_recv(device):
    exchanged = torch.empty_like(mine := rows(rank(), 2, device))
    with served(device, calls=2):
        tp_group()._all_to_all_single(exchanged, mine)
        tp_group().broadcast(mine, src=1)
    assert_equal(exchanged, torch.stack([rows(peer, 2, device)[rank()] for peer in (0, 1)]))
    assert_equal(mine, rows(1, 2, device))
    if rank() == 0:
        tp_group().send(rows(0, 3, device))
    else:
        assert_equal(tp_group().recv((3, WIDTH), torch.bfloat16), rows(0, 3, device))


def test_the_norm_is_fused_after_attention_and_after_the_mlp(device):
    norm, residual = norm_layer(device), rows(0, 5, device, "residual")
    for step in (
        lambda input: after_attention(norm, input, residual),
        lambda input: norm.forward_with_allreduce_fusion(input, residual, use_attn_tp_group=False),
    ):
        with served(device):
            out, total = step(rows(rank(), 5, device))
        assert_equal(residual, rows(0, 5, device, "residual"))  # SGLang may read it again
        assert_equal(total, summed(5, device) + residual)
        assert_norm(out, total)


def test_the_fused_norm_compiles_as_one_graph(device):
    norm, residual = norm_layer(device), rows(0, 5, device, "residual")
    step = torch.compile(norm.forward_with_allreduce_fusion, fullgraph=True, backend="aot_eager")
    with served(device):
        out, total = step(rows(rank(), 5, device), residual)
    assert_equal(total, summed(5, device) + residual)
    assert_norm(out, total)


def test_a_residual_of_another_dtype_gets_our_all_reduce_and_sglangs_norm(device):
    norm, residual = norm_layer(device), rows(0, 5, device, dtype=torch.float32)
    norm.forward = lambda reduced, *_: reduced
    with served(device):
        reduced = after_attention(norm, rows(rank(), 5, device), residual)
    assert_equal(reduced, summed(5, device))


def test_deterministic_mode_fuses_and_a_token_has_the_same_bits_in_any_batch(device):
    from sglang.srt.environ import envs

    torch.manual_seed(rank())
    batch, residual = torch.randn(3000, WIDTH).to(device, torch.bfloat16), rows(0, 3000, device)
    with (
        options().deterministic.override(enable_deterministic_inference=True),
        options().comm.override(enforce_disable_flashinfer_allreduce_fusion=True),
        envs.SGLANG_ENABLE_DETERMINISTIC_INFERENCE.override(True),
    ):
        first, *others = (
            after_attention(norm_layer(device), batch[:count], residual[:count])[0]
            for count in (1, 17, 3000)
        )
        with served(device):
            scattered = tp_group().reduce_scatterv(rows(rank(), 6, device), sizes=[1, 5])
    for other in others:
        assert_equal(other[:1], first)
    assert_equal(scattered, summed(6, device).split([1, 5])[rank()])


def test_options_that_rule_fusion_out_still_do(device):
    for choice in (
        options().comm.override(enforce_disable_flashinfer_allreduce_fusion=True),
        options().deterministic.override(rl_on_policy_target="fsdp"),
        options().moe.override(moe_a2a_backend="deepep"),
    ):
        with choice:
            assert after_attention(None, rows(0, 5, device), rows(0, 5, device)) is None


def test_options_that_need_another_backend_are_refused(device):
    from sglang.srt.distributed import init_distributed_environment

    with pytest.raises(RuntimeError, match='the backend "mooncake"'):
        init_distributed_environment(backend="mooncake")
    with (
        options().comm.override(enable_symm_mem=True),
        pytest.raises(RuntimeError, match="symm-mem"),
    ):
        init_distributed_environment()


@pytest.mark.gpu
def test_a_graph_captured_in_sglangs_context_replays_with_new_inputs(device):
    from sglang.srt.distributed.parallel_state import graph_capture

    input, residual, norm = rows(rank(), 6, device), rows(0, 6, device, "r"), norm_layer(device)
    graph = torch.cuda.CUDAGraph()
    with graph_capture() as context, torch.cuda.graph(graph, stream=context.stream):
        reduced = tp_group().all_reduce(input.clone())
        shard = tp_group().reduce_scatterv(input, sizes=[1, 5])
        (gathered,) = tp_group().all_gatherv(shard, [1, 5])
        out, total = after_attention(norm, input, residual)
    for key in (1, 2):
        input.copy_(rows(rank(), 6, device, key))
        with served(device, calls=4):
            graph.replay()
        assert_equal(reduced, summed(6, device, key))
        assert_equal(gathered, reduced)
        assert_equal(total, reduced + residual)
        assert_norm(out, total)
