"""Starts an engine's process as far as its groups, and has what the engines' tests share."""

import contextlib
import importlib
import os
import site
import sys

import pytest
import stand_ins
import torch
from helpers import data, paths_taken, rank

FOLDER = os.environ.get("TORCH_MSCC_TEST_ENGINES")
SWITCHES = {"vllm": "TORCH_MSCC_VLLM", "sglang": "TORCH_MSCC_SGLANG"}
WIDTH = 64
EPS = 1e-5

installed = pytest.mark.skipif(
    not FOLDER, reason="needs the engines' wheels: see .ci/engines and TORCH_MSCC_TEST_ENGINES"
)
_for_the_process = contextlib.ExitStack()


def import_engine(engine, scratch, device="cpu"):
    scratch = str(scratch)
    os.environ.update(HF_HUB_OFFLINE="1", DO_NOT_TRACK="1", VLLM_NO_USAGE_STATS="1")
    os.environ.update(VLLM_HOST_IP="127.0.0.1", SGLANG_HOST_IP="127.0.0.1")
    os.environ.update(VLLM_CACHE_ROOT=scratch, SGLANG_CACHE_DIR=scratch, VLLM_TARGET_DEVICE=device)
    if device == "cpu":
        os.environ.update(CUDA_VISIBLE_DEVICES="", SGLANG_USE_CPU_ENGINE="1")
    others = len(sys.path)
    site.addsitedir(FOLDER)
    sys.path[:] = sys.path[others:] + sys.path[:others]
    stand_ins.install(engine)
    return importlib.import_module(engine)


def load_plugins(engine):
    if engine == "vllm":
        importlib.import_module("vllm.plugins").load_general_plugins()
    else:
        importlib.import_module("sglang.srt.plugins").load_plugins()


def start(engine, scratch, device):
    os.environ[SWITCHES[engine]] = os.environ["TORCH_MSCC_VLLM_ALL2ALL"] = "1"
    import_engine(engine, scratch, device)
    gpu = torch.cuda.current_device() if device == "cuda" else rank()
    (_start_vllm if engine == "vllm" else _start_sglang)(device, gpu)


def _start_vllm(device, gpu):
    load_plugins("vllm")

    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.distributed import init_distributed_environment, initialize_model_parallel
    from vllm.platforms import current_platform

    assert current_platform.device_type == device
    _for_the_process.enter_context(set_current_vllm_config(VllmConfig()))
    init_distributed_environment(2, rank(), "env://", gpu, current_platform.dist_backend)
    initialize_model_parallel(tensor_model_parallel_size=2)


def _start_sglang(device, gpu):
    """Like the scheduler, it imports the layers before it loads the plug-ins."""
    import sglang.srt.layers.layer_boundary  # noqa: F401
    from sglang.srt.distributed import bootstrap
    from sglang.srt.runtime_context import SpawnRanks, publish
    from sglang.srt.server_args import ServerArgs

    load_plugins("sglang")
    arguments = ServerArgs(model_path="dummy", tp_size=2, device=device)
    arguments.resolve_once()
    publish(arguments, role="scheduler", ranks=SpawnRanks(world_rank=rank(), gpu_id=gpu))
    bootstrap._set_all_reduce_flags()
    bootstrap._init_parallel_groups(
        backend=bootstrap._resolve_backend(device=device),
        dist_init_method="env://",
        server_args=arguments,
        gpu_id=gpu,
    )


def rows(of_rank, count, device, key=0, dtype=torch.bfloat16):
    """Whole numbers of both signs, whose sums are exact."""
    return (data(of_rank, count * WIDTH, dtype, key) - 4).view(count, WIDTH).to(device)


def summed(count, device, key=0, dtype=torch.bfloat16):
    return rows(0, count, device, key, dtype) + rows(1, count, device, key, dtype)


def weight(device):
    return torch.linspace(0.5, 1.5, WIDTH).to(device, torch.bfloat16)


def norm_of(tensor, weight_bias=0.0):
    scaled = torch.nn.functional.rms_norm(tensor.double(), [WIDTH], eps=EPS)
    return scaled * (weight(tensor.device).double() + weight_bias)


def assert_norm(actual, tensor, weight_bias=0.0):
    torch.testing.assert_close(actual, norm_of(tensor, weight_bias).to(actual.dtype))


@contextlib.contextmanager
def served(device, calls=1):
    """The block must make at least that many of our collectives."""
    with paths_taken(device) as taken:
        yield
    assert sum(taken.values()) >= calls, taken
