"""Registers the backend with c10d. Nothing native is loaded until a group is created."""

import atexit
import os
import sys
from types import ModuleType
from typing import Any

import torch.distributed as dist

from torch_mscc import _adapters, _groups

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
        atexit.register(_close_groups)
    _loaded_in = os.getpid()
    return _native


def _create(given: Any, pg_options: Any) -> Any:
    """`pg_options` is whatever the user passed, perhaps NCCL's options."""
    options = native().Options()
    options._timeout = given.timeout
    options.group_name = given.group_id
    options.global_ranks_in_group = given.global_ranks_in_group
    options.beyond_job = dist.is_initialized() and not given.global_ranks_in_group
    options.is_high_priority_stream = bool(getattr(pg_options, "is_high_priority_stream", False))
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
