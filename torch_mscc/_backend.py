"""Registers the backend with c10d. Nothing native is loaded until a group is created."""

import atexit
import os
import sys
import zlib
from datetime import timedelta
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from torch_mscc import _adapters, _groups, _options, _shrinking

_native: ModuleType | None = None
_loaded_in = 0  # a process id


def register() -> None:
    if _groups.NAME.upper() in dist.Backend._plugins:
        return
    dist.Backend.register_backend(
        _groups.NAME, _create, extended_api=True, devices=_groups.devices()
    )
    _groups.wrap()
    _adapters.wrap_at_once()
    if "MSCC_TAKEOVER" in os.environ:
        from torch_mscc import _library

        if _library.setting_value("MSCC_TAKEOVER"):
            _groups.take_over()


def native() -> ModuleType:
    global _native, _loaded_in
    if _native is None:
        from torch_mscc import _binding

        _native = _binding.load()
        _adapters.adapt_torch(_native)
        _shrinking.adapt_torch(_native)
        atexit.register(_close_groups)
    _loaded_in = os.getpid()
    return _native


def options_for(
    name: str, description: str, timeout: timedelta, device: torch.device | None, given: Any
) -> Any:
    """`given` is whatever the user passed, perhaps NCCL's options."""
    options = native().Options()
    options._timeout = timeout
    options.group_name, options.group_desc = name, description
    if device is not None and device.type == "cuda":
        options.device = torch.cuda._utils._get_device_index(device, optional=True)
    _options.apply(given, options)
    return options


def _create(given: Any, pg_options: Any) -> Any:
    if "torchft" in sys.modules and "torch_mscc.torchft" not in sys.modules:
        _options.say_once(
            "torchft makes its groups itself, with NCCL or gloo, "
            "unless its Manager is given a torch_mscc.torchft.ProcessGroupMSCC"
        )
    call, ranks = _groups.arguments.get({}), given.global_ranks_in_group
    serves_gpu = _groups.config_of(call.get("backend", _groups.NAME)).get("cuda") == _groups.NAME
    options = options_for(
        given.group_id,
        call.get("group_desc") or "",
        given.timeout,
        call.get("device_id") if serves_gpu else None,
        pg_options,
    )
    options.global_ranks_in_group = ranks
    options.beyond_job = dist.is_initialized() and not ranks
    if getattr(given, "enable_reconfigure", False):
        return native().create_unconfigured(given.group_rank, given.group_size, options)
    # The default group's store may have died with a rank that it has gone on without.
    for job in _adapters.backends_of(dist.group.WORLD) if ranks else []:
        if not job._has_store:
            return native().create_child(
                job, ranks, 1 << 32 | zlib.crc32(given.group_id.encode()), options
            )
    return native().create(given.store, given.group_rank, given.group_size, options)


def check() -> None:
    if _native is not None:
        _native.check_all()


def note_launch() -> None:
    if _native is not None:
        _native.note_launch()


def note_told(status: int, text: str) -> None:
    if _native is not None:
        _native.note_told(status, text)


def _close_groups() -> None:
    """Peers may still need this rank's pending calls, unless it is dying of an exception."""
    if _native is not None and _loaded_in == os.getpid():
        _native.close_all(hasattr(sys, "last_value"))
