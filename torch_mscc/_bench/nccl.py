"""NCCL as torch uses it, NCCL on a symmetric window, and our own library behind its interface."""

import ctypes
import functools
import os
from ctypes import byref, c_int, c_size_t, c_void_p
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from torch_mscc import _library
from torch_mscc._bench.agreement import Unable, everywhere
from torch_mscc._bench.contenders import TIMEOUT, Contender, Group, Method, new_group
from torch_mscc._bench.operations import Buffers, Case

SHARES_GPUS_FROM = 23000
# From nccl.h.
SUM, WIN_COLL_SYMMETRIC, WIN_REQUIRED_ALIGNMENT = 0, 1, 4096
DTYPES = {torch.float16: 6, torch.float32: 7, torch.float64: 8, torch.bfloat16: 9}
IN_USE = "libnccl.so.2"  # which may be a preloaded one and not the one torch came with
LAYER = "mscc as NCCL"


@functools.cache
def _load(name: str) -> ctypes.CDLL:
    library = ctypes.CDLL(name)
    library.ncclGetErrorString.restype = ctypes.c_char_p
    return library


def call(function: str, *arguments: object, library: str = IN_USE) -> None:
    if status := getattr(_load(library), function)(*arguments):
        raise Unable(f"{function}: {_load(library).ncclGetErrorString(status).decode()}")


def _version() -> int:
    try:
        call("ncclGetVersion", byref(version := c_int()))
    except OSError:
        major, minor, *_ = torch.cuda.nccl.version()
        return int(major * 10000 + minor * 100)
    return version.value


def require_usable(sharers: int) -> None:
    """With that many ranks on a GPU."""
    if not dist.is_nccl_available():
        raise Unable("this torch has no NCCL")
    if "libmscc_nccl" in os.environ.get("LD_PRELOAD", ""):
        raise Unable("libmscc has been preloaded in its place")
    if sharers > 1 and _version() < SHARES_GPUS_FROM:
        raise Unable("NCCL before 2.30 cannot run ranks that share a GPU; LD_PRELOAD a later one")
    if sharers > 1:
        os.environ.setdefault("NCCL_MULTI_RANK_GPU_ENABLE", "1")


def group(device: torch.device, sharers: int, blocks: int = 0) -> Group:
    """Has given its first result, since torch connects at the first call.

    It uses at most `blocks`, if that is given.
    """
    require_usable(sharers)
    version, options = _version(), dist.ProcessGroupNCCL.Options()
    if sharers > 1:  # all ranks' blocks must fit on the GPU together
        options.config.max_ctas = 128 // sharers
        options.config.cga_cluster_size = 0
    if blocks:
        options.config.max_ctas = blocks
    options._timeout = TIMEOUT
    name = f"NCCL {version // 10000}.{version // 100 % 100}.{version % 100}"
    contender = Group("NCCL", name, new_group("nccl", options))
    contender.first_call(device)
    return contender


def _method(case: Case, buffers: Buffers, comm: c_void_p, library: str) -> Method:
    source, target = c_void_p(buffers.input.data_ptr()), c_void_p(buffers.output.data_ptr())
    count = case.size // case.dtype.itemsize
    whole, part, dtype = c_size_t(count), c_size_t(count // case.world), DTYPES[case.dtype]
    steps: dict[str, dict[str, tuple[object, ...]]] = {
        "all_reduce": {"ncclAllReduce": (source, target, whole, dtype, SUM)},
        "reduce_scatter": {"ncclReduceScatter": (source, target, part, dtype, SUM)},
        "all_gather": {"ncclAllGather": (source, target, part, dtype)},
        "broadcast": {"ncclBroadcast": (source, target, whole, dtype, 0)},
        "all_to_all": {"ncclAlltoAll": (source, target, part, dtype)},
        "send_recv": {
            "ncclSend": (source, whole, dtype, (case.rank + 1) % case.world),
            "ncclRecv": (target, whole, dtype, (case.rank - 1) % case.world),
        },
    }

    def run() -> None:
        stream = c_void_p(torch.cuda.current_stream().cuda_stream)
        call("ncclGroupStart", library=library)
        try:
            for function, arguments in steps[case.op].items():
                call(function, *arguments, comm, stream, library=library)
        finally:
            call("ncclGroupEnd", library=library)

    return Method(buffers, run)


class Window(Contender):
    """Calls NCCL directly, since torch registers windows only where there is multicast.

    It borrows the communicator of `plain`, and with it the limits on blocks.
    """

    def __init__(self, plain: Group, device: torch.device, largest: int) -> None:
        super().__init__("NCCL window", "NCCL window")
        backend: Any = plain.group._get_backend(device)
        self.comm = c_void_p(backend._comm_ptr())
        half = largest + -largest % WIN_REQUIRED_ALIGNMENT
        base, size, window = c_void_p(), c_size_t(2 * half), c_void_p()
        everywhere(lambda: call("ncclMemAlloc", byref(base), size))
        call("ncclCommWindowRegister", self.comm, base, size, byref(window), WIN_COLL_SYMMETRIC)
        if not window:
            raise Unable("NCCL offers no symmetric windows on these GPUs")
        array = {"data": (base.value, False), "shape": (2 * half,), "typestr": "|u1", "version": 2}
        memory = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=array), device=device)
        self.halves = memory.chunk(2)

    def methods(self, case: Case) -> list[Method]:
        return [_method(case, case.buffers_in(*self.halves), self.comm, IN_USE)]


class UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


class Layer(Contender):
    """libmscc_nccl.so, called directly on ordinary tensors, so that it can run beside NCCL."""

    def __init__(self) -> None:
        super().__init__(LAYER, LAYER)
        self.comm, self.library, unique = c_void_p(), str(_library.NCCL_PATH), UniqueId()
        if dist.get_rank() == 0:
            call("ncclGetUniqueId", byref(unique), library=self.library)
        dist.broadcast(torch.frombuffer(unique, dtype=torch.uint8), 0)
        arguments = (byref(self.comm), dist.get_world_size(), unique, dist.get_rank())
        call("ncclCommInitRank", *arguments, library=self.library)

    def methods(self, case: Case) -> list[Method]:
        return [_method(case, case.buffers, self.comm, self.library)]
