"""The operators torch.ops.mscc.*, which compilers trace. They name a group by its `group_name`, and
return new tensors. Each has an ordered effect, so a compiler neither moves nor drops one."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._library.effects import EffectType
from torch.autograd import forward_ad

from torch_mscc import _adapters
from torch_mscc._errors import ArgumentError
from torch_mscc._ops.norm import Norm, Sharding

_DESTROYED = "the group has been destroyed"


def backend_for(group: dist.ProcessGroup, device: torch.device) -> Any:
    if ours := _adapters.backends_of(group, device.type):
        return ours[0]
    raise ArgumentError(f'mscc: the group has no "mscc" backend for {device.type} tensors')


def group_named(name: Any) -> dist.ProcessGroup:
    try:
        group: dist.ProcessGroup = dist.distributed_c10d._resolve_process_group(name)
    except RuntimeError:
        raise dist.DistBackendError(f"mscc: no group is named {name}; {_DESTROYED}") from None
    return group


def name_of(group: dist.ProcessGroup) -> str:
    """After another init_process_group, a destroyed group's name is that of a new one."""
    name: str = group.group_name
    if not torch.compiler.is_compiling() and group_named(name) is not group:
        raise dist.DistBackendError(f"mscc: another group is now named {name}; {_DESTROYED}")
    return name


def group_or_default(group: dist.ProcessGroup | None) -> dist.ProcessGroup:
    group = dist.group.WORLD if group is None else group
    if isinstance(group, dist.ProcessGroup):
        return group
    if group is None or group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ArgumentError("mscc: there is no process group, or this rank is not a member of it")
    raise TypeError(f"mscc: group must be a ProcessGroup, not a {type(group).__name__}")


def is_traced(*tensors: Tensor | None) -> bool:
    """Whether a compiler or autograd must see the call, which then goes through an operator."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
        return True
    if torch._C._are_functorch_transforms_active() and any(
        t is not None and torch._C._functorch.is_functorch_wrapped_tensor(t) for t in tensors
    ):
        raise ArgumentError("mscc: these operators do not work under torch.func's transforms")
    if forward_ad._current_level >= 0 and any(
        t is not None and forward_ad.unpack_dual(t).tangent is not None for t in tensors
    ):
        raise ArgumentError("mscc: these operators have no forward-mode gradients")
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def _outputs(norm: Norm, group_name: str, is_fake: bool) -> tuple[Tensor, ...]:
    norm.check()
    made = (
        norm.outputs()
        if is_fake
        else norm.run(backend_for(group_named(group_name), norm.input.device))
    )
    return tuple(tensor for tensor in made if tensor is not None)


def _define(name: str, more_arguments: str, outputs: int, options: Any) -> None:
    """`options` turns the arguments that follow the common ones into fields of Norm."""

    def implement(is_fake: bool) -> Any:
        def run(*arguments: Any) -> tuple[Tensor, ...]:
            input, residual, weight, eps, weight_bias, group_name, *more = arguments
            ranks = group_named(group_name).size()
            norm = Norm(input, residual, weight, eps, weight_bias, ranks, **options(*more))
            return _outputs(norm, group_name, is_fake)

        return run

    common = "Tensor input, Tensor? residual, Tensor weight, float eps, float weight_bias"
    schema = f"({common}, str group_name{more_arguments}) -> ({', '.join(['Tensor'] * outputs)})"
    operator = torch.library.custom_op(
        f"mscc::{name}", implement(False), mutates_args=(), schema=schema
    )
    operator.register_fake(implement(True))
    operator.register_effect(EffectType.ORDERED)


_define("all_reduce_rms_norm", "", 2, dict)
_define(
    "all_reduce_rms_norm_static_fp8",
    ", Tensor scale",
    2,
    lambda scale: {"fp8": True, "scale": scale},
)
_define("all_reduce_rms_norm_dynamic_fp8", "", 3, lambda: {"fp8": True})
_define(
    "reduce_scatter_rms_norm",
    ", bool all_gather",
    2,
    lambda gathers: {"sharding": (Sharding.GATHERED_ROWS if gathers else Sharding.OWN_ROWS).value},
)


@torch.library.custom_op("mscc::all_reduce", mutates_args=())
def _all_reduce(input: Tensor, group_name: str) -> Tensor:
    out = input.new_empty(input.shape)
    backend_for(group_named(group_name), input.device)._all_reduce_into(out, input)
    return out


_all_reduce.register_fake(lambda input, group_name: input.new_empty(input.shape))
_all_reduce.register_effect(EffectType.ORDERED)
