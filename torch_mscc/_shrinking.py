"""Adapts dist.shrink_group to our groups. It would connect to the store again, whose host may be
the rank that has died. It would also keep only one device, and take group ranks for global ones."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from torch_mscc import _adapters, _groups, _options

_backend_type: Any = type(None)


def _shrink(
    original: Callable[..., Any], backend: Any, excluded: Any, flags: int = 0, given: Any = None
) -> Any:
    options = type(backend.options).__base__()  # type: ignore[misc]
    options._timeout = backend.options._timeout
    _options.apply(given, options)
    options.defaults = [*options.defaults, *backend.options.defaults]  # the first counts
    return original(backend, excluded, flags, None if given is None else options)


def _finalize(
    original: Callable[..., dist.ProcessGroup],
    info: Any,
    excluded: set[int],
    backend: Any,
    *flags: int,
) -> dist.ProcessGroup:
    if not isinstance(backend, _backend_type):
        return original(info, excluded, backend, *flags)
    ranks = dist.get_process_group_ranks(info["process_group"])
    for standalone in _adapters.standalone_groups:  # or torch would end them with the default group
        c10d._world.pg_group_ranks.pop(standalone, None)
    groups_made = c10d._world.group_count
    group = original(info, {ranks[rank] for rank in excluded}, backend, *flags)
    for standalone in _adapters.standalone_groups:
        _adapters.register_standalone_group(standalone)
    if info["is_default_group"]:
        c10d._world.pg_group_ranks[group] = {rank: rank for rank in range(group.size())}
    else:  # the next group is named after this count, also on ranks that have had no part in this
        c10d._world.group_count = groups_made
    if record := getattr(c10d, "_maybe_attach_flight_recorder", None):
        record(group, c10d.BackendConfig(_groups.NAME), dist.get_process_group_ranks(group))
    return group


def _create(
    original: Callable[..., dist.ProcessGroup],
    backend: Any,
    ranks: list[int],
    metadata: Any,
    is_default: bool,
) -> dist.ProcessGroup:
    if not isinstance(backend, _backend_type):
        return original(backend, ranks, metadata, is_default)
    # torch's name follows from the old group, and survivors may come from different ones.
    name = metadata["new_group_name"] = f"{backend._hash():016x}"
    description = backend.options.group_desc
    backend._rename(name)
    store = dist.PrefixStore(f"{name}/", metadata["store"])
    return _groups.group_of(backend, store, name, description, metadata["bound_device_id"])


def adapt_torch(native: ModuleType) -> None:
    global _backend_type
    _backend_type = native.Backend
    _groups.wrap_function(native.Backend, "shrink", _shrink)
    _groups.wrap_function(c10d, "_finalize_shrunk_group", _finalize)
    _groups.wrap_function(c10d, "_create_shrunk_process_group", _create)
