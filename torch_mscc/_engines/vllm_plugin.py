"""What the plug-in changes in vLLM."""

from collections.abc import Callable
from typing import Any, NoReturn

import vllm
from vllm import envs
from vllm.platforms import current_platform

from torch_mscc import _groups, _library
from torch_mscc._engines import is_on, patching, vllm_fusion
from torch_mscc._engines.patching import Patch, UnsupportedError, around, by, returning

RELEASES = ("0.32.0", "0.36.0")
NEEDING_NCCL = ("VLLM_USE_NCCL_SYMM_MEM", "VLLM_DISTRIBUTED_USE_SPLIT_GROUP")

_RAY_PREFIXES = {"MSCC_", "TORCH_MSCC_"}  # of the variables that Ray's workers must get too
_OURS = "torch_mscc._engines.vllm_communicators"
_COMMUNICATORS = "vllm.distributed.device_communicators"
_WORKSPACES = f"{_COMMUNICATORS}.flashinfer_all_reduce"
_MOE = "vllm.model_executor.layers.fused_moe"
_PASS = "vllm.compilation.passes.fusion.allreduce_rms_fusion"


def install() -> None:
    release = patching.known_release(vllm, RELEASES)
    if not (current_platform.is_cuda() or current_platform.is_cpu()):
        raise UnsupportedError(
            f"its platform is {type(current_platform).__name__}, not CUDA or CPU"
        )
    for variable in NEEDING_NCCL:
        if getattr(envs, variable):
            raise UnsupportedError(f"{variable} is set, and works only with NCCL")
    patching.install(vllm, [*_collectives(), *_fusion(release), *_all_to_all(), *_environment()])


def _collectives() -> list[Patch]:
    patches = [
        Patch(f"{_COMMUNICATORS}.base_device_communicator", "DeviceCommunicatorBase.all_gather"),
        Patch(f"{_COMMUNICATORS}.cpu_communicator", "CpuCommunicator"),
        Patch(f"{_COMMUNICATORS}.cuda_communicator", "CudaCommunicator"),
        Patch(f"{_COMMUNICATORS}.pynccl", "PyNcclCommunicator"),
        Patch(
            "vllm.distributed.stateless_coordinator",
            "StatelessGroupCoordinator.__init__",
            by(_refuse_elastic_groups),
        ),
    ]
    for module, platform, communicator in (
        ("vllm.platforms.cpu", "CpuPlatform", f"{_OURS}.MsccCpuCommunicator"),
        ("vllm.platforms.cuda", "CudaPlatformBase", f"{_OURS}.MsccCudaCommunicator"),
    ):
        patches += [
            Patch(module, f"{platform}.dist_backend", by(_groups.NAME)),
            Patch(module, f"{platform}.get_device_communicator_cls", returning(communicator)),
        ]
    return patches


def _fusion(release: str) -> list[Patch]:
    """vLLM keeps its fused operator and its compiler pass. We take FlashInfer's place below them,
    and lift the limits that are FlashInfer's."""
    patches = [
        Patch(_PASS, "flashinfer_comm", vllm_fusion.in_place_of_flashinfer),
        Patch(_WORKSPACES, "flashinfer_comm", vllm_fusion.in_place_of_flashinfer),
        Patch(_WORKSPACES, "get_fi_ar_workspace", returning(vllm_fusion.Workspace())),
        Patch(_WORKSPACES, "get_fi_ar_quant_workspace", returning(vllm_fusion.Workspace())),
        Patch("vllm.config.vllm", "OPTIMIZATION_LEVEL_TO_CONFIG", vllm_fusion.with_our_default),
        Patch(
            "vllm.config.compilation",
            "PassConfig.flashinfer_max_size",
            around(vllm_fusion.max_size),
        ),
        Patch(
            "vllm.config.compilation",
            "PassConfig.default_fi_allreduce_fusion_max_size_mb",
            by(staticmethod(vllm_fusion.default_max_sizes)),
        ),
        Patch(
            "vllm.model_executor.layers.fused_allreduce_gemma_rms_norm",
            "_can_use_flashinfer",
            by(vllm_fusion.can_fuse),
        ),
        Patch(
            "vllm.models.kimi_k3.nvidia.latent_moe_runner",
            "LatentMoERunner._get_zero_residual",
            by(staticmethod(vllm_fusion.no_residual)),
        ),
    ]
    if release != "0.32.0":
        helper = "vllm.models.common.ops.fused_allreduce_rms_norm"
        patches.append(Patch(helper, "_zero_residual", by(vllm_fusion.no_residual)))
    return patches


def _all_to_all() -> list[Patch]:
    """vLLM's names for its backends are fixed, so a variable chooses ours."""
    if not is_on("TORCH_MSCC_VLLM_ALL2ALL"):
        return []
    gathering = f"{_MOE}.prepare_finalize.naive_dp_ep"
    return [
        Patch(f"{_MOE}.all2all_utils", "maybe_make_prepare_finalize", around(_prepare_finalize)),
        Patch(gathering, "MoEPrepareAndFinalizeNaiveDPEPModular"),
        Patch(gathering, "_quantize_and_setup_dispatch"),
        Patch(gathering, "_unwrap_scale_and_prepare_for_moe"),
    ]


def _prepare_finalize(original: Callable[..., Any], moe: Any, *args: Any, **kwargs: Any) -> Any:
    from torch_mscc._engines import vllm_moe  # it imports vLLM's layers

    theirs = original(moe, *args, **kwargs)
    return None if theirs is None else vllm_moe.in_place_of(theirs, moe)


def _environment() -> list[Patch]:
    return [
        Patch("vllm.envs", "compile_factors", around(_compile_factors)),
        Patch("vllm.ray.ray_env", "DEFAULT_ENV_VAR_PREFIXES", _RAY_PREFIXES.union),
    ]


def _compile_factors(original: Callable[[], dict[str, object]]) -> dict[str, object]:
    """The key of vLLM's compile cache. Its graphs hold our operators, and our limits."""
    return {**original(), "torch_mscc": _library.version()}


def _refuse_elastic_groups(*_args: Any, **_kwargs: Any) -> NoReturn:
    raise UnsupportedError(
        "vLLM makes the groups of elastic expert parallelism with NCCL, so torch_mscc cannot serve "
        "them; leave out --enable-elastic-ep, or unset TORCH_MSCC_VLLM"
    )
