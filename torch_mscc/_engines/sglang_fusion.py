"""Takes the place of FlashInfer's fused all-reduce and RMSNorm, and of its guard, in SGLang.

SGLang's modules are imported on use, since not every one of its processes needs them.
"""

import torch

from torch_mscc import ops
from torch_mscc._ops.norm import FLOATS


def applies(batch_size: int) -> bool:
    """Size never decides whether a batch is fused, or a token's bits would depend on its batch."""
    from sglang.srt.layers.dp_attention import is_dp_attention_enabled
    from sglang.srt.runtime_context import get_exec

    options = get_exec()
    # Deterministic mode sets the option that turns fusion off, which is meant for FlashInfer.
    turned_off = (
        options.comm.enforce_disable_flashinfer_allreduce_fusion
        and not options.deterministic.enable_deterministic_inference
    )
    # Beside an all-to-all backend for MoE layers, SGLang fuses only on request.
    wanted = (
        options.moe.moe_a2a_backend == "none"
        or options.comm.flashinfer_allreduce_fusion_backend is not None
    )
    matches_a_trainer = options.deterministic.rl_on_policy_target is not None  # and so its norm
    if turned_off or not wanted or matches_a_trainer or is_dp_attention_enabled():
        return False
    return batch_size > 0


def fused_norm(
    input_tensor: torch.Tensor,
    residual: torch.Tensor,
    weight: torch.Tensor,
    eps: float = 1e-6,
    *,
    use_attn_tp_group: bool = True,
    **_launch_options: object,
) -> tuple[torch.Tensor, torch.Tensor] | tuple[None, None]:
    """Returns the norm and a new residual. On None, SGLang calls our all-reduce and its norm."""
    from sglang.srt.layers.flashinfer_comm_fusion import resolve_fusion_group

    dtype = input_tensor.dtype
    if dtype not in FLOATS or residual.dtype != dtype:
        return None, None
    if weight.dtype not in (dtype, torch.float32):
        return None, None
    _, _, coordinator = resolve_fusion_group(use_attn_tp_group=use_attn_tp_group)
    return ops.all_reduce_rms_norm(
        input_tensor.contiguous(),
        residual.contiguous(),
        weight.contiguous(),
        eps,
        group=coordinator.device_group,
    )
