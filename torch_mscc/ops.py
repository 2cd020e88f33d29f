"""Collectives that are fused with a residual add and an RMSNorm, for inference (docs/fused.md).

They take CPU or CUDA tensors and a "mscc" group, can be captured in CUDA graphs and traced by
torch.compile, and have no gradients. A row's bits depend on that row alone.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torch_mscc._ops import library
from torch_mscc._ops.norm import Norm, Sharding, expect

__all__ = [
    "all_reduce",
    "all_reduce_rms_norm",
    "all_reduce_rms_norm_fp8",
    "fusion_options",
    "reduce_scatter_rms_norm",
]


def _into(given: Tensor | None, result: Tensor) -> Tensor:
    return result if given is None else given.copy_(result)


def _run(
    norm: Norm, group: dist.ProcessGroup, out: Tensor | None, residual_out: Tensor | None
) -> tuple[Tensor, Tensor, Any]:
    norm.check(out, residual_out)
    if not library.is_traced(norm.input, norm.residual, norm.weight):
        return norm.run(library.backend_for(group, norm.input.device), out, residual_out)
    name = library.name_of(group)
    common = (norm.input, norm.residual, norm.weight, norm.eps, norm.weight_bias, name)
    if norm.sharding:
        gathers = norm.sharding == Sharding.GATHERED_ROWS
        made = torch.ops.mscc.reduce_scatter_rms_norm(*common, gathers)
    elif not norm.fp8:
        made = torch.ops.mscc.all_reduce_rms_norm(*common)
    elif norm.scale is not None:
        made = torch.ops.mscc.all_reduce_rms_norm_static_fp8(*common, norm.scale)
    else:
        made = torch.ops.mscc.all_reduce_rms_norm_dynamic_fp8(*common)
    return _into(out, made[0]), _into(residual_out, made[1]), made[-1]


def all_reduce_rms_norm(
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    *,
    group: dist.ProcessGroup | None = None,
    weight_bias: float = 0.0,
    out: Tensor | None = None,
    residual_out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns `(out, residual_out)`, where `residual_out` is the sum of all ranks' inputs plus
    `residual`, and `out` is its RMSNorm over the last dimension, times `weight_bias + weight`.

    Tensors are bfloat16, float16 or float32, and `weight` may also be float32. Outputs may alias
    inputs."""
    group = library.group_or_default(group)
    norm = Norm(input, residual, weight, eps, weight_bias, group.size())
    return _run(norm, group, out, residual_out)[:2]


def all_reduce_rms_norm_fp8(
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    *,
    scale: Tensor | None = None,
    group: dist.ProcessGroup | None = None,
    weight_bias: float = 0.0,
    out: Tensor | None = None,
    residual_out: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns `(out, residual_out, scale)`, where `out` is that of `all_reduce_rms_norm`, divided
    by `scale`, as float8_e4m3fn. It saturates.

    `scale` is one float32 on the input's device. Without it each token gets the scale that makes
    its largest magnitude 448, and they are returned with the shape [..., 1]."""
    group = library.group_or_default(group)
    norm = Norm(input, residual, weight, eps, weight_bias, group.size(), fp8=True, scale=scale)
    out, residual_out, scales = _run(norm, group, out, residual_out)
    return out, residual_out, scales if scale is None else scale


def reduce_scatter_rms_norm(
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    *,
    all_gather: bool = False,
    group: dist.ProcessGroup | None = None,
    weight_bias: float = 0.0,
    out: Tensor | None = None,
    residual_out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The sequence-parallel form of `all_reduce_rms_norm`, with the same bits. The ranks share the
    first dimension equally. `residual` and `residual_out` have this rank's share, and so has `out`,
    unless `all_gather` makes it whole."""
    group = library.group_or_default(group)
    sharding = Sharding.GATHERED_ROWS if all_gather else Sharding.OWN_ROWS
    norm = Norm(input, residual, weight, eps, weight_bias, group.size(), sharding.value)
    return _run(norm, group, out, residual_out)[:2]


def all_reduce(
    input: Tensor, *, group: dist.ProcessGroup | None = None, out: Tensor | None = None
) -> Tensor:
    """The sum of all ranks' inputs, which it leaves as they are, with no copy."""
    group = library.group_or_default(group)
    if not isinstance(input, Tensor):
        raise TypeError(f"mscc: all_reduce: input must be a tensor, not a {type(input).__name__}")
    if out is not None:
        expect("all_reduce", "out", out, tuple(input.shape), input.dtype, input)
    if library.is_traced(input):
        return _into(out, torch.ops.mscc.all_reduce(input, library.name_of(group)))
    out = input.new_empty(input.shape) if out is None else out
    library.backend_for(group, input.device)._all_reduce_into(out, input)
    return out


def fusion_options() -> dict[str, Any]:
    """For `torch.compile(model, options=fusion_options())`, which then fuses each all-reduce on a
    "mscc" group with the residual add and the RMSNorm that follow it."""
    from torch_mscc._ops.fusion import FusionPass

    return {"post_grad_custom_post_pass": FusionPass()}
