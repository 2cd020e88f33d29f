"""Fast collective communication for PyTorch: `dist.init_process_group("mscc")`.

torch finds the backend by itself. Import this package for what torch has no call for, such as
channels for your own kernels.
"""

import importlib as _importlib
import sys as _sys
import typing as _typing

from torch_mscc._api import GroupStats, PathCounts, Stats, check, dump, stats, take_over, trim
from torch_mscc._autoload import register as _register
from torch_mscc._errors import ArgumentError

__all__ = [
    "Algorithm",
    "AlgorithmCollection",
    "ArgumentError",
    "CommGroup",
    "Communicator",
    "Connection",
    "DataType",
    "DeviceHandle",
    "EndpointConfig",
    "Future",
    "GroupStats",
    "Host2DeviceSemaphore",
    "Host2HostSemaphore",
    "Invocation",
    "Kernel",
    "MemoryChannel",
    "MemoryDevice2DeviceSemaphore",
    "NvlsConnection",
    "PathCounts",
    "PortChannel",
    "ProxyService",
    "RawGpuBuffer",
    "RawHostBuffer",
    "ReduceOp",
    "RegisteredMemory",
    "Stats",
    "SwitchChannel",
    "TcpBootstrap",
    "Transport",
    "TransportFlags",
    "allocator",
    "check",
    "compile_kernel",
    "connect_nvls_collective",
    "create_group",
    "dump",
    "ext",
    "lost_ranks",
    "memory_stats",
    "moe",
    "ops",
    "plans",
    "resume",
    "set_algorithm_selector",
    "stats",
    "suspend",
    "take_over",
    "trim",
    "utils",
    "zeros",
]

if _typing.TYPE_CHECKING:
    from torch_mscc import ext, moe, ops, plans, utils
    from torch_mscc._channels import *  # noqa: F403
    from torch_mscc._elastic import create_group, lost_ranks, memory_stats, resume, suspend
else:
    # Every `import torch` comes here, and should not pay for the rest.
    def __getattr__(name: str) -> object:
        if name in ("ext", "moe", "ops", "plans", "utils"):
            return _importlib.import_module(f"torch_mscc.{name}")
        if name in ("create_group", "lost_ranks", "memory_stats", "resume", "suspend"):
            return getattr(_importlib.import_module("torch_mscc._elastic"), name)
        if name in __all__:
            globals()[name] = getattr(_importlib.import_module("torch_mscc._channels"), name)
            return globals()[name]
        raise AttributeError(f"module 'torch_mscc' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


# `python -m torch_mscc status` must answer in less time than importing torch takes.
if _sys.orig_argv[-len(_sys.argv) :][:2] != [__name__, "status"]:
    _register()
