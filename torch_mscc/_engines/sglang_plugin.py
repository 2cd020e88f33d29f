"""What the plug-in changes in SGLang."""

import inspect
from collections.abc import Callable
from typing import Any

import sglang

from torch_mscc import _groups
from torch_mscc._engines import collectives, patching, sglang_fusion
from torch_mscc._engines.patching import Patch, UnsupportedError, around, by, returning
from torch_mscc._engines.sglang_communicator import Communicator

RELEASES = ("1.0.1",)

_STATE = "sglang.srt.distributed.parallel_state"
_COMMUNICATORS = "sglang.srt.distributed.device_communicators"
_FUSION = "sglang.srt.layers.flashinfer_comm_fusion"
_OWN_KERNELS = (
    "use_pynccl",
    "use_mscclpp",
    "use_custom_allreduce",
    "use_torch_symm_mem_all_reduce",
)


def install() -> None:
    patching.known_release(sglang, RELEASES)
    patching.install(sglang, [*_collectives(), *_fusion()])


def _collectives() -> list[Patch]:
    return [
        Patch(_STATE, "init_distributed_environment", around(_init_world)),
        Patch(_STATE, "GroupCoordinator.__init__", around(_init_group)),
        Patch(_STATE, "is_shm_available", returning(False)),
        Patch(f"{_COMMUNICATORS}.pcie_ipc_ar", "eligible_group", returning(False)),
        Patch(f"{_COMMUNICATORS}.pynccl_allocator", "is_symmetric_memory_enabled"),
        Patch(
            f"{_COMMUNICATORS}.triton_symm_mem_ag",
            "MultimemAllGatherer.__init__",
            around(_init_logits_gatherer),
        ),
    ]


def _fusion() -> list[Patch]:
    """Without a workspace, SGLang sends nothing else to FlashInfer."""
    return [
        Patch(_FUSION, "flashinfer_allreduce_residual_rmsnorm", by(sglang_fusion.fused_norm)),
        Patch(_FUSION, "ensure_workspace_initialized", returning(False)),
        Patch(_FUSION, "uses_cutedsl_ar_fusion", returning(False)),
        Patch(_FUSION, "resolve_fusion_group"),
        Patch(
            "sglang.srt.layers.layer_boundary.residual.add_norm",
            "flashinfer_ar_fusion_applies",
            by(sglang_fusion.applies),
        ),
        Patch("sglang.srt.layers.dp_attention", "is_dp_attention_enabled"),
        Patch("sglang.srt.models.beam", "_beam_owns_tp_boundaries", returning(False)),
        Patch("sglang.srt.runtime_context", "get_exec"),
    ]


def _our_backend(asked: str) -> str:
    if asked not in (_groups.NAME, *_groups.TAKEN_OVER):
        raise UnsupportedError(
            f'SGLang is set up for the backend "{asked}", and torch_mscc takes only the place of '
            "NCCL and gloo; unset TORCH_MSCC_SGLANG"
        )
    return _groups.NAME


def _init_world(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    from sglang.srt.distributed.device_communicators import pynccl_allocator

    if pynccl_allocator.is_symmetric_memory_enabled():
        raise UnsupportedError(
            "--enable-symm-mem works only with NCCL; leave it out, or unset TORCH_MSCC_SGLANG"
        )
    call = inspect.signature(original).bind(*args, **kwargs)
    call.apply_defaults()
    call.arguments["backend"] = _our_backend(call.arguments["backend"])
    original(*call.args, **call.kwargs)


def _init_group(original: Callable[..., None], group: Any, *args: Any, **kwargs: Any) -> None:
    """With no other communicator, a group sends everything to `pynccl_comm` or `device_group`."""
    call = inspect.signature(original).bind(group, *args, **kwargs)
    backend = _our_backend(call.arguments["torch_distributed_backend"])
    call.arguments.update(dict.fromkeys(_OWN_KERNELS, False), torch_distributed_backend=backend)
    original(*call.args, **call.kwargs)
    collectives.require_ours(group.device_group, group.unique_name)
    if group.world_size > 1:
        group.pynccl_comm = Communicator(group.device_group)


def _init_logits_gatherer(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """When it is not enabled, it calls the group's all-gather."""
    original(*args, **{**kwargs, "enabled": False})
