"""The groups that take part in a run."""

import ctypes
import os
from dataclasses import dataclass
from datetime import timedelta
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

TIMEOUT = timedelta(seconds=60)
NCCL_SHARES_GPUS_FROM = 23000


@dataclass
class Contender:
    name: str
    group: dist.ProcessGroup
    ours: bool


def _group(backend: str, options: Any = None) -> dist.ProcessGroup:
    group = dist.new_group(backend=backend, timeout=TIMEOUT, pg_options=options)
    assert isinstance(group, dist.ProcessGroup)
    return group


def ours(algorithm: str | None) -> Contender:
    """Settings are read when a group is created, so each forced family gets a group of its own."""
    with mock.patch.dict(os.environ, {"MSCC_ALGORITHM": algorithm} if algorithm else {}):
        group = _group("mscc")
    return Contender("mscc" if algorithm in (None, "auto") else f"mscc {algorithm}", group, True)


def _nccl_version() -> int:
    """That of the library in use, which may be a preloaded one and not the one torch came with."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libnccl.so.2").ncclGetVersion(ctypes.byref(version))
    except OSError:
        major, minor, *_ = torch.cuda.nccl.version()
        return int(major * 10000 + minor * 100)
    return version.value


def _nccl(sharers: int) -> Contender:
    options = dist.ProcessGroupNCCL.Options()
    if sharers > 1:  # all ranks' blocks must fit on the GPU together
        os.environ.setdefault("NCCL_MULTI_RANK_GPU_ENABLE", "1")
        options.config.max_ctas = min(64, 128 // sharers)
        options.config.cga_cluster_size = 0
    options._timeout = TIMEOUT
    group = _group("nccl", options)
    version = _nccl_version()
    return Contender(
        f"NCCL {version // 10000}.{version // 100 % 100}.{version % 100}", group, False
    )


def peers(device: torch.device, sharers: int, graph: bool) -> tuple[list[Contender], str]:
    """The peers that can run here, and why the obvious one cannot, if so."""
    reason = ""
    if device.type == "cuda":
        if not dist.is_nccl_available():
            reason = "this torch has no NCCL"
        elif sharers > 1 and _nccl_version() < NCCL_SHARES_GPUS_FROM:
            reason = "NCCL before 2.30 cannot run ranks that share a GPU; LD_PRELOAD a later one"
        else:
            return [_nccl(sharers)], ""
    if graph:
        return [], f"{reason}, and gloo cannot be captured"
    return [Contender("gloo", _group("gloo"), False)], reason
