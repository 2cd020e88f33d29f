"""What the engines import but the tests do not install: compiled kernels, FlashInfer, and packages
for serving, quantised checkpoints and images. Everything else is the engines' own code."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from unittest import mock

import torch

UNUSED = {
    "vllm": ("llguidance", "prometheus_client", "uvloop", "vllm._C_stable_libtorch", "xgrammar"),
    "sglang": (
        *("compressed_tensors", "fastapi", "gguf", "sentencepiece", "sgl_kernel", "torchvision"),
        *("tvm_ffi", "uvicorn"),
    ),
}

# vLLM's compiler passes name these when they are imported.
_NAMED_KERNELS = (
    "dynamic_per_token_scaled_fp8_quant",
    "dynamic_scaled_fp8_quant",
    "fused_add_rms_norm",
    "fused_add_rms_norm_static_fp8_quant",
    "per_token_group_fp8_quant",
    "rms_norm_dynamic_per_token_quant",
    "rms_norm_per_block_quant",
    "rms_norm_static_fp8_quant",
    "rotary_embedding",
    "scaled_fp4_quant",
    "silu_and_mul",
)

PATTERNS = SimpleNamespace(
    kARResidualRMSNorm=1,
    kARResidualRMSNormFP8Quant=2,
    kARResidualRMSNormFP4Quant=3,
    kARResidualRMSNormOutFP8Quant=4,
    kARResidualRMSNormOutFP4Quant=5,
)


class _Unused:
    """Finds and loads modules whose every name is a mock."""

    def __init__(self, packages):
        self.prefixes = tuple(f"{package}." for package in packages)

    def find_spec(self, name, path, target=None):
        wanted = f"{name}.".startswith(self.prefixes)
        return ModuleSpec(name, self, is_package=True) if wanted else None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        def attribute(name):
            if name.startswith("__"):
                raise AttributeError(name)
            is_base_class = name == "Object"  # tvm_ffi's
            return type(name, (), {}) if is_base_class else mock.MagicMock(name=name)

        module.__getattr__ = attribute


def _module(name, **contents):
    sys.modules[name] = module = ModuleType(name)
    vars(module).update(contents, __spec__=ModuleSpec(name, None), __path__=[])
    return module


def _flashinfer():
    def fail(**_):
        raise AssertionError("FlashInfer was called")

    comm = _module(
        "flashinfer.comm",
        AllReduceFusionPattern=PATTERNS,
        QuantizationSFLayout=SimpleNamespace(SWIZZLED_128x4=0),
        allreduce_fusion=fail,
        create_allreduce_fusion_workspace=fail,
    )
    _module("flashinfer.comm.mnnvl", TorchDistBackend=fail)
    _module("flashinfer", comm=comm)


def _fp8_quant(result, input, scale, group_shape=None):
    result.copy_(input.float() / scale)


def _fp4_quant(input, input_scale, is_sf_swizzled_layout, *, output, output_scale):
    """Not NVFP4: it keeps the signs of every other column, and marks the scales."""
    output.copy_(input[..., ::2] > 0)
    output_scale.fill_(int(is_sf_swizzled_layout))


def _vllm_kernels():
    for name in _NAMED_KERNELS:
        torch.library.define(f"_C::{name}", "(Tensor input) -> ()")
    torch.library.define(
        "_C::static_scaled_fp8_quant",
        "(Tensor! result, Tensor input, Tensor scale, int[]? group_shape=None) -> ()",
    )
    torch.library.define(
        "_C::scaled_fp4_quant.out",
        "(Tensor input, Tensor input_scale, bool is_sf_swizzled_layout, *, Tensor(a!) output, "
        "Tensor(b!) output_scale) -> ()",
    )
    for kind in ("fp8", "block_fp8"):  # on a GPU, vLLM's layers ask when they are imported
        query = f"_C::cutlass_scaled_mm_supports_{kind}"
        torch.library.define(query, "(int capability) -> bool")
        torch.library.impl(query, "default", lambda _: False)
    torch.library.impl("_C::static_scaled_fp8_quant", ("cpu", "cuda"), _fp8_quant)
    torch.library.impl("_C::scaled_fp4_quant.out", ("cpu", "cuda"), _fp4_quant)


def install(engine):
    sys.modules.update(dict.fromkeys(UNUSED.keys() - {engine}))  # SGLang would import vLLM
    if engine == "vllm":
        _flashinfer()
        _vllm_kernels()
    else:
        import transformers  # noqa: F401  (it notes which packages exist, and would use the mocks)
    for package in UNUSED[engine]:
        sys.modules.pop(package, None)
    sys.meta_path.insert(0, _Unused(UNUSED[engine]))
