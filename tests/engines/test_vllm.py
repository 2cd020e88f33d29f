"""vLLM's own groups, operators and helpers, with the plug-in on."""

import os
from types import SimpleNamespace
from unittest import mock

import engines
import pytest
import torch
import torch.distributed as dist
from engines import EPS, WIDTH, assert_norm, norm_of, rows, served, summed, weight
from helpers import assert_equal, rank
from stand_ins import PATTERNS

pytestmark = [engines.installed, pytest.mark.engine("vllm")]


def tp_group():
    from vllm.distributed import get_tp_group

    return get_tp_group()


def fused_operator(input, residual, pattern=PATTERNS.kARResidualRMSNorm, **outputs):
    from vllm.compilation.passes.fusion import allreduce_rms_fusion

    allreduce_rms_fusion.flashinfer_trtllm_fused_allreduce_norm(
        input, residual, weight(input.device), EPS, 2, True, True, 4096, pattern, **outputs
    )


def norm_layer(device):
    """All that the fused path reads. The unfused one would call it, and fail."""
    return SimpleNamespace(weight=weight(device), variance_epsilon=EPS)


def test_groups_are_ours_and_have_no_other_communicator(device):
    communicator = tp_group().device_communicator
    assert dist.get_backend() == dist.get_backend(tp_group().device_group) == "mscc"
    assert type(communicator).__name__ == f"Mscc{device.title()}Communicator"
    assert communicator.unique_name == tp_group().unique_name
    others = {name: one for name, one in vars(communicator).items() if name.endswith("_comm")}
    assert not any(others.values()), others


def test_all_reduce_leaves_its_input_alone(device):
    from vllm.distributed import tensor_model_parallel_all_reduce

    for dtype in (torch.bfloat16, torch.float32, torch.int64):
        for view in (torch.Tensor.detach, torch.t, lambda tensor: tensor[0, 0]):
            mine = view(rows(rank(), 5, device, dtype=dtype))
            with served(device):
                result = tensor_model_parallel_all_reduce(mine)
            assert_equal(result, view(summed(5, device, dtype=dtype)))
            assert_equal(mine, view(rows(rank(), 5, device, dtype=dtype)))


def test_all_gather_and_reduce_scatter_take_either_dimension(device):
    for dim in (0, -1):
        with served(device, calls=2):
            gathered = tp_group().all_gather(rows(rank(), 4, device), dim)
            scattered = tp_group().reduce_scatter(rows(rank(), 4, device), dim)
        assert_equal(gathered, torch.cat([rows(peer, 4, device) for peer in (0, 1)], dim))
        assert_equal(scattered, summed(4, device).chunk(2, dim)[rank()])


def test_ranks_may_have_different_numbers_of_tokens(device):
    for sizes in ([1, 5], [6, 0], [3, 3], None):
        counts, dtypes = sizes or [3, 3], (torch.bfloat16, torch.int32)
        mine = [rows(rank(), counts[rank()], device, dtype=dtype) for dtype in dtypes]
        output = torch.empty_like(mine[0])
        with served(device, calls=4):
            gathered = tp_group().all_gatherv(mine, sizes=sizes)
            scattered = tp_group().reduce_scatterv(rows(rank(), 6, device), 0, sizes)
            tp_group().reduce_scatterv_into_output(rows(rank(), 6, device), output, 0, sizes)
        for result, dtype in zip(gathered, dtypes, strict=True):
            parts = [rows(peer, counts[peer], device, dtype=dtype) for peer in (0, 1)]
            assert_equal(result, torch.cat(parts))
        assert_equal(scattered, summed(6, device).split(counts)[rank()])
        assert_equal(output, scattered)


def test_the_default_all_to_all_of_moe_layers_runs_on_our_collectives(device):
    from vllm.config import get_current_vllm_config
    from vllm.distributed import parallel_state

    parallel = get_current_vllm_config().parallel_config
    with mock.patch.object(parallel, "all2all_backend", "allgather_reducescatter"):
        experts = parallel_state.init_model_parallel_group(
            [[0, 1]], tp_group().local_rank, "mscc", group_name="ep", use_all2all=True
        )
    dtypes = (torch.bfloat16, torch.float32, torch.int32)  # tokens, their weights, their experts
    with mock.patch.object(parallel_state, "_EP", experts), served(device, calls=2):
        mine = (rows(rank(), 3, device, dtype=dtype) for dtype in dtypes)
        dispatched = experts.dispatch(*mine, is_sequence_parallel=True)
        combined = experts.combine(dispatched[0], is_sequence_parallel=True)
    for result, dtype in zip(dispatched, dtypes, strict=True):
        assert_equal(result, torch.cat([rows(peer, 3, device, dtype=dtype) for peer in (0, 1)]))
    assert_equal(combined, 2 * rows(rank(), 3, device))
    experts.destroy()


def moe_layer(**changes):
    """What vLLM makes to go around the experts of a layer, with its default backend."""
    from vllm.model_executor.layers.fused_moe import all2all_utils, config

    ranks = {"tp_size": 1, "pcp_size": 1, "dp_size": 2, "ep_size": 2, "sp_size": 1}
    ranks |= {"tp_rank": 0, "pcp_rank": 0, "dp_rank": rank(), "ep_rank": rank()}
    parallel = config.FusedMoEParallelConfig(
        **ranks, use_ep=True, all2all_backend="allgather_reducescatter", enable_eplb=False
    )
    moe = config.FusedMoEConfig.__new__(config.FusedMoEConfig)
    moe.moe_parallel_config, moe.is_lora_enabled = parallel, changes.pop("lora", False)
    manager = SimpleNamespace(world_size=2)
    return all2all_utils.maybe_make_prepare_finalize(
        moe, None, allow_new_interface=True, all2all_manager=manager, **changes
    )


def test_moe_layers_dispatch_and_combine_with_ours_if_asked(device):
    from vllm import forward_context
    from vllm.distributed import parallel_state
    from vllm.model_executor.layers.fused_moe import config, topk_weight_and_reduce
    from vllm.model_executor.layers.fused_moe.prepare_finalize import naive_dp_ep

    with pytest.raises(RuntimeError, match="Monolithic, which torch_mscc cannot take the place"):
        moe_layer(use_monolithic=True)
    with pytest.raises(RuntimeError, match="no LoRA ids"):
        moe_layer(lora=True)

    def to_fp8(tokens, *_, **__):
        scales = 2.0 ** torch.arange(len(tokens), device=device)[:, None]
        return (tokens / scales).to(torch.float8_e4m3fn), scales

    layer, counts = moe_layer(), [2, 5]
    tokens = rows(rank(), counts[rank()], device)
    ids = torch.tensor([[0, 3], [1, 0], [2, 3], [3, 2], [1, 2]], device=device)[: len(tokens)].int()
    weights = (ids + 1) / 4
    metadata = SimpleNamespace(get_chunk_sizes_across_dp_rank=lambda: counts)
    for quantise in (naive_dp_ep.moe_kernel_quantize_input, to_fp8):
        with (
            mock.patch.object(parallel_state, "_EP", tp_group()),
            mock.patch.object(naive_dp_ep, "moe_kernel_quantize_input", quantise),
            forward_context.override_forward_context(SimpleNamespace(dp_metadata=metadata)),
            served(device, calls=2),
        ):
            got, scales, _, got_ids, got_weights = layer.prepare(
                tokens, weights, ids, 4, None, False, config.FUSED_MOE_UNQUANTIZED_CONFIG
            )
            assert got_ids.ge(0).all() and (scales is None) == (quantise is not to_fp8)
            factors = (got_weights * (got_ids // 2 == rank())).sum(1, keepdim=True)
            results = (got.float() * (1 if scales is None else scales) * factors).bfloat16()
            results = results[:, :-8]  # as from a kernel that drops the tokens' padding
            summing = topk_weight_and_reduce.TopKWeightAndReduceNoOP()
            out = torch.empty_like(tokens[:, :-8])
            layer.finalize(out, results, got_weights, got_ids, False, summing)
        assert_equal(out, (tokens[:, :-8] * weights.sum(1, keepdim=True)).bfloat16())


def test_broadcast_send_and_recv(device):
    with served(device):
        result = tp_group().device_communicator.broadcast(rows(rank(), 3, device), src=1)
    assert_equal(result, rows(1, 3, device))
    if rank() == 0:
        tp_group().send(rows(0, 3, device))
    else:
        assert_equal(tp_group().recv((3, WIDTH), torch.bfloat16), rows(0, 3, device))


def test_the_fused_operator_writes_where_vllm_expects(device):
    total = summed(5, device) + rows(0, 5, device, "residual")

    input, residual = rows(rank(), 5, device), rows(0, 5, device, "residual")
    with served(device):
        fused_operator(input[None], residual[None])
    assert_norm(input, total)
    assert_equal(residual, total)

    input, residual = rows(rank(), 5, device), rows(0, 5, device, "residual")
    with served(device):
        fused_operator(input, residual, norm_out=(out := torch.empty_like(input)), weight_bias=1.0)
    assert_norm(out, total, weight_bias=1.0)
    assert_equal(input, total)
    assert_equal(residual, rows(0, 5, device, "residual"))


def test_the_fused_operator_quantises_to_fp8(device):
    total, scale = summed(5, device) + rows(0, 5, device, "residual"), torch.tensor(0.25).to(device)
    for pattern in (PATTERNS.kARResidualRMSNormFP8Quant, PATTERNS.kARResidualRMSNormOutFP8Quant):
        input, residual = rows(rank(), 5, device), rows(0, 5, device, "residual")
        out = torch.empty_like(input, dtype=torch.float8_e4m3fn)
        with served(device):
            fused_operator(input, residual, pattern, quant_out=out, scale_factor=scale)
        torch.testing.assert_close(out.double(), norm_of(total) / 0.25, rtol=0.07, atol=0.002)
        assert_equal(residual, total)
    assert_norm(input, total)


def test_nvfp4_is_our_norm_and_then_vllms_quantiser(device):
    input, residual = rows(rank(), 5, device), rows(0, 5, device, "residual")
    out = torch.empty(5, WIDTH // 2, dtype=torch.uint8, device=device)
    scales = torch.zeros(128, 1, dtype=torch.int32, device=device)
    with served(device):
        fused_operator(
            *(input, residual, PATTERNS.kARResidualRMSNormFP4Quant),
            quant_out=out,
            scale_out=scales.view(torch.float8_e4m3fn),
            scale_factor=torch.ones(1, device=device),
        )
    assert_equal(residual, summed(5, device) + rows(0, 5, device, "residual"))
    assert_equal(out, (residual[:, ::2] > 0).to(torch.uint8))  # see stand_ins.py
    assert scales.all()


def test_models_that_fuse_by_hand_get_our_operator(device):
    from vllm.model_executor.layers.fused_allreduce_gemma_rms_norm import (
        fused_allreduce_gemma_rms_norm,
    )
    from vllm.models.common.ops.fused_allreduce_rms_norm import fused_allreduce_rms_norm

    residual = rows(0, 5, device, "residual")
    for helper, added, weight_bias in (
        (fused_allreduce_rms_norm, None, 0.0),
        (fused_allreduce_rms_norm, residual, 0.0),
        (fused_allreduce_gemma_rms_norm, residual, 1.0),
    ):
        with served(device):
            out, total = helper(rows(rank(), 5, device), added, norm_layer(device))
        assert_equal(total, summed(5, device) + (0 if added is None else added))
        assert_norm(out, total, weight_bias)


def test_batch_invariant_mode_fuses_and_a_token_has_the_same_bits_in_any_batch(device):
    from vllm import envs
    from vllm.models.common.ops.fused_allreduce_rms_norm import fused_allreduce_rms_norm

    torch.manual_seed(rank())
    batch, residual = torch.randn(3000, WIDTH).to(device, torch.bfloat16), rows(0, 3000, device)
    with mock.patch.dict(os.environ, VLLM_BATCH_INVARIANT="1"):
        assert envs.VLLM_BATCH_INVARIANT
        first, *others = (
            fused_allreduce_rms_norm(batch[:count].clone(), residual[:count], norm_layer(device))[0]
            for count in (1, 17, 3000)
        )
    for other in others:
        assert_equal(other[:1], first)


def test_the_compiler_fuses_by_default_on_a_gpu_and_at_any_size(device):
    from vllm.config import PassConfig
    from vllm.config.vllm import OPTIMIZATION_LEVEL_TO_CONFIG, OptimizationLevel

    def default(level):
        passes = OPTIMIZATION_LEVEL_TO_CONFIG[level]["compilation_config"]["pass_config"]
        return passes["fuse_allreduce_rms"]

    config = SimpleNamespace(parallel_config=SimpleNamespace(tensor_parallel_size=2))
    with mock.patch.dict(os.environ, VLLM_BATCH_INVARIANT="1"):
        with mock.patch("vllm.platforms.current_platform.is_cuda", lambda: True):
            assert default(OptimizationLevel.O2)(config)
        assert default(OptimizationLevel.O2)(config) == (device == "cuda")
    assert default(OptimizationLevel.O0) is False
    for ranks in (2, 3, 8):
        assert PassConfig().flashinfer_max_size(ranks) > 1 << 40
        assert PassConfig(fi_allreduce_fusion_max_size_mb=2).flashinfer_max_size(ranks) == 2 << 20


def test_vllms_compiler_pass_rewrites_a_graph_to_our_operator(device):
    import vllm.ir.ops
    from torch.fx.experimental.proxy_tensor import make_fx
    from vllm.compilation.passes.fusion.allreduce_rms_fusion import AllReduceFusionPass
    from vllm.config import VllmConfig
    from vllm.config.utils import Range

    def layer(input, residual, gamma):
        return vllm.ir.ops.fused_add_rms_norm(tp_group().all_reduce(input), residual, gamma, EPS)

    config = VllmConfig()
    config.model_config = SimpleNamespace(dtype=torch.bfloat16, get_hidden_size=lambda: WIDTH)
    operands = (rows(rank(), 5, device), rows(0, 5, device, "residual"), weight(device))
    with mock.patch.object(tp_group(), "use_custom_op_call", True):  # as on a GPU
        fusion = AllReduceFusionPass(config)
        graph = make_fx(layer, tracing_mode="fake")(*operands)
        fusion(graph.graph)
    assert fusion.is_applicable_for_range(Range(1, config.scheduler_config.max_num_batched_tokens))
    assert fusion.matched_count == 1, graph.code
    graph.recompile()
    with served(device):
        out, total = graph(*operands)
    assert_equal(total, summed(5, device) + rows(0, 5, device, "residual"))
    assert_norm(out, total)


def test_the_compile_cache_has_a_key_of_its_own_and_ray_passes_the_switch_on(device):
    from vllm import envs
    from vllm.ray.ray_env import get_env_vars_to_copy

    assert envs.compile_factors().keys() - envs.compile_factors.__wrapped__().keys() == {
        "torch_mscc"
    }
    assert "TORCH_MSCC_VLLM" in get_env_vars_to_copy()


def test_groups_that_vllm_makes_with_another_backend_are_refused(device):
    from vllm.distributed.parallel_state import init_model_parallel_group
    from vllm.distributed.stateless_coordinator import StatelessGroupCoordinator

    with pytest.raises(RuntimeError, match=r'group "other:0" with another backend than "mscc"'):
        init_model_parallel_group([[0, 1]], tp_group().local_rank, "gloo", group_name="other")
    with pytest.raises(RuntimeError, match="leave out --enable-elastic-ep"):
        StatelessGroupCoordinator([[0, 1]], 0, "mscc", use_device_communicator=True)


@pytest.mark.gpu
def test_a_graph_captured_in_vllms_context_replays_with_new_inputs(device):
    from vllm.distributed.parallel_state import graph_capture
    from vllm.models.common.ops.fused_allreduce_rms_norm import fused_allreduce_rms_norm

    input, residual, norm = rows(rank(), 6, device), rows(0, 6, device, "r"), norm_layer(device)
    graph = torch.cuda.CUDAGraph()
    with graph_capture(input.device) as context, torch.cuda.graph(graph, stream=context.stream):
        reduced = tp_group().all_reduce(input)
        shard = tp_group().reduce_scatterv(input, 0, [1, 5])
        gathered = tp_group().all_gatherv(shard, sizes=[1, 5])
        out, total = fused_allreduce_rms_norm(input.clone(), residual, norm)
    for key in (1, 2):
        input.copy_(rows(rank(), 6, device, key))
        with served(device, calls=4):
            graph.replay()
        assert_equal(reduced, summed(6, device, key))
        assert_equal(gathered, reduced)
        assert_equal(total, reduced + residual)
        assert_norm(out, total)
