"""Our dispatch and combine, in place of vLLM's all-gather and reduce-scatter around the experts.

The experts' kernels see what they would after that all-gather: rows, some of whose ids are other
ranks'. So whichever kernel vLLM has chosen will do.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.distributed import get_ep_group
from vllm.forward_context import get_forward_context
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe import modular_kernel, topk_weight_and_reduce
from vllm.model_executor.layers.fused_moe.prepare_finalize import naive_dp_ep

from torch_mscc._engines.patching import UnsupportedError
from torch_mscc.moe import Dispatched, Dispatcher

_logger = init_logger("vllm.torch_mscc")


def in_place_of(theirs: Any, moe: Any) -> Any:
    """`theirs` is what vLLM has made for a layer with the configuration `moe`."""
    if not moe.moe_parallel_config.use_all2all_kernels:
        return theirs
    if not isinstance(theirs, naive_dp_ep.MoEPrepareAndFinalizeNaiveDPEPModular):
        raise UnsupportedError(
            f"vLLM has chosen {type(theirs).__name__}, which torch_mscc cannot take the place of; "
            "use --all2all-backend allgather_reducescatter and a --moe-backend that takes expert "
            "ids, such as triton, or unset TORCH_MSCC_VLLM_ALL2ALL"
        )
    if moe.is_lora_enabled:
        raise UnsupportedError("torch_mscc dispatches no LoRA ids; unset TORCH_MSCC_VLLM_ALL2ALL")
    _logger.info_once("torch_mscc dispatches and combines the tokens of MoE layers")
    return MsccPrepareAndFinalize(theirs.num_dispatchers())


def _most_tokens(own: int) -> int:
    """All ranks know each other's numbers, and pad them alike in graphs."""
    metadata = get_forward_context().dp_metadata
    return max(1, *(metadata.get_chunk_sizes_across_dp_rank() if metadata else [own]))


def _dispatcher_for(rows: Tensor, experts: int, ids: Tensor, max_tokens: int) -> Dispatcher:
    sizes = (experts, ids.shape[1], rows.shape[1], max_tokens)
    return Dispatcher(*sizes, rows.dtype, rows.device, get_ep_group().device_group)


class MsccPrepareAndFinalize(modular_kernel.FusedMoEPrepareAndFinalizeModular):  # type: ignore[misc]
    def __init__(self, dispatchers: int) -> None:
        super().__init__()
        self._dispatchers = dispatchers
        self._pending: tuple[Dispatcher, Dispatched] | None = None

    @property
    def activation_format(self) -> Any:
        return modular_kernel.FusedMoEActivationFormat.Standard

    def max_num_tokens_per_rank(self) -> None:
        return None

    def topk_indices_dtype(self) -> torch.dtype:
        return torch.int32

    def num_dispatchers(self) -> int:
        return self._dispatchers

    def output_is_reduced(self) -> bool:
        return True

    def prepare(
        self,
        a1: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        num_experts: int,
        expert_map: Tensor | None,
        apply_router_weight_on_input: bool,
        quant_config: Any,
        defer_input_quant: bool = False,
    ) -> tuple[Tensor, Tensor | None, None, Tensor, Tensor]:
        if apply_router_weight_on_input:
            a1 = a1 * topk_weights.to(a1.dtype)
        tokens, _, scales = naive_dp_ep._quantize_and_setup_dispatch(
            a1, quant_config, defer_input_quant
        )
        is_by_token = scales is not None and scales.dim() > 1
        if scales is not None and not is_by_token and quant_config.a1_scale is None:
            raise UnsupportedError(
                "this model makes one scale for all of a rank's tokens, which torch_mscc cannot "
                "dispatch; unset TORCH_MSCC_VLLM_ALL2ALL"
            )
        moe = _dispatcher_for(tokens, num_experts, topk_ids, _most_tokens(len(a1)))
        got = moe.dispatch(tokens, topk_ids, topk_weights, scales if is_by_token else None)
        self._pending = (moe, got)
        if got.scales is not None:
            scales = naive_dp_ep._unwrap_scale_and_prepare_for_moe(
                [got.scales.flatten(0, 1)], quant_config
            )
        # Some kernels index `expert_map` with an id before they look at it.
        ids = got.expert_ids.where(got.expert_ids >= 0, moe.local_experts.stop % num_experts)
        return got.tokens.flatten(0, 1), scales, None, ids.flatten(0, 1), got.weights.flatten(0, 1)

    def finalize(
        self,
        output: Tensor,
        fused_expert_output: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        apply_router_weight_on_input: bool,
        weight_and_reduce_impl: Any,
    ) -> None:
        if isinstance(weight_and_reduce_impl, topk_weight_and_reduce.TopKWeightAndReduceDelegate):
            weight_and_reduce_impl = topk_weight_and_reduce.TopKWeightAndReduceContiguous()
        results = weight_and_reduce_impl.apply(
            output=None,
            fused_expert_output=fused_expert_output,
            topk_weights=topk_weights,
            topk_ids=topk_ids,
            apply_router_weight_on_input=apply_router_weight_on_input,
        )
        assert self._pending
        (moe, got), self._pending = self._pending, None
        # Tokens may be packed or padded, and so have another width than results.
        moe = _dispatcher_for(results, moe.experts, topk_ids, moe.max_tokens)
        output.copy_(moe.combine(results.unflatten(0, got.expert_ids.shape[:2]), got))
