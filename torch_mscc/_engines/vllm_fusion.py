"""Takes the place of `flashinfer.comm.allreduce_fusion`, and of its limits, in vLLM.

Size never decides whether a batch is fused. If it did, a token's bits would depend on its batch.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch

from torch_mscc import ops
from torch_mscc._ops.norm import FLOATS

_UNLIMITED_MIB = 1 << 30
_MOST_RANKS = 1024


class Workspace:
    """We need none, but vLLM fuses only if it gets one."""

    backend = "mscc"

    def is_buffer_size_sufficient(self, **_shape: object) -> bool:
        return True


class _FlashInferComm:
    """FlashInfer's module for its constants, with our `allreduce_fusion`."""

    def __init__(self, module: Any) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def allreduce_fusion(
        self,
        *,
        input: torch.Tensor,
        pattern: int,
        residual_in: torch.Tensor,
        residual_out: torch.Tensor,
        norm_out: torch.Tensor,
        rms_gamma: torch.Tensor,
        rms_eps: float,
        quant_out: torch.Tensor | None = None,
        scale_out: torch.Tensor | None = None,
        scale_factor: torch.Tensor | None = None,
        weight_bias: float = 0.0,
        **_launch_options: object,
    ) -> None:
        from vllm.distributed.parallel_state import get_tp_group

        patterns = self._module.AllReduceFusionPattern
        operands = (input, residual_in if residual_in.numel() else None, rms_gamma, rms_eps)
        options: dict[str, Any] = {
            "group": get_tp_group().device_group,
            "weight_bias": weight_bias,
            "residual_out": residual_out,
        }
        if pattern == patterns.kARResidualRMSNorm:
            ops.all_reduce_rms_norm(*operands, out=norm_out, **options)
        elif pattern == patterns.kARResidualRMSNormFP8Quant:
            assert quant_out is not None
            out = quant_out.view(input.shape)
            ops.all_reduce_rms_norm_fp8(*operands, scale=scale_factor, out=out, **options)
        elif pattern == patterns.kARResidualRMSNormOutFP8Quant:
            from vllm._custom_ops import scaled_fp8_quant

            ops.all_reduce_rms_norm(*operands, out=norm_out, **options)
            scaled_fp8_quant(norm_out, scale_factor, output=quant_out)
        elif pattern in (
            patterns.kARResidualRMSNormFP4Quant,
            patterns.kARResidualRMSNormOutFP4Quant,
        ):
            assert scale_out is not None
            ops.all_reduce_rms_norm(*operands, out=norm_out, **options)
            torch.ops._C.scaled_fp4_quant.out(
                input=norm_out,
                input_scale=scale_factor,
                is_sf_swizzled_layout=True,
                output=quant_out,
                output_scale=scale_out.view(torch.int32),
            )
        else:
            raise NotImplementedError(f"torch_mscc does not know FlashInfer's pattern {pattern}")


def in_place_of_flashinfer(module: Any) -> _FlashInferComm | None:
    """Without FlashInfer vLLM has no fused operator, and calls our all-reduce and its own norm."""
    return None if module is None else _FlashInferComm(module)


def can_fuse(hidden_states: torch.Tensor, tp_size: int) -> tuple[bool, int]:
    """For models that fuse by hand. The second result is the most tokens that the call may have."""
    helpers = sys.modules["vllm.model_executor.layers.fused_allreduce_gemma_rms_norm"]
    fits = hidden_states.dim() == 2 and hidden_states.dtype in FLOATS
    has_operator = helpers.flashinfer_trtllm_fused_allreduce_norm is not None
    return has_operator and fits and hidden_states.is_contiguous(), len(hidden_states)


def no_residual(hidden_states: torch.Tensor, max_token_num: int) -> torch.Tensor:
    """FlashInfer always adds a residual, so vLLM keeps zeros for the largest batch. We have no
    largest batch, and read a tensor without rows as no residual."""
    return hidden_states.new_empty(0, hidden_states.shape[-1])


def default_max_sizes() -> dict[int, float]:
    """In MiB, by the number of ranks."""
    return dict.fromkeys(range(2, _MOST_RANKS + 1), _UNLIMITED_MIB)


def max_size(original: Callable[..., int], config: Any, world_size: int) -> int:
    """The user's limit or our default. vLLM gives neither for a size that FlashInfer lacks."""
    return original(config, 2)


def with_our_default(levels: dict[Any, Any]) -> dict[Any, Any]:
    """The optimisation levels that fuse on some GPUs do so on all, in batch-invariant mode too."""

    def fuses(config: Any) -> bool:
        from vllm.platforms import current_platform

        return bool(config.parallel_config.tensor_parallel_size > 1 and current_platform.is_cuda())

    def replaced(table: dict[Any, Any]) -> dict[Any, Any]:
        if callable(table.get("fuse_allreduce_rms")):
            return {**table, "fuse_allreduce_rms": fuses}
        return {key: replaced(one) if isinstance(one, dict) else one for key, one in table.items()}

    return replaced(levels)
