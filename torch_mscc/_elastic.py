"""Groups that come and go beside the default one, and give their GPU memory back for a while."""

import functools
import itertools
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from torch_mscc import _adapters, _backend, _groups
from torch_mscc._errors import ArgumentError

_numbers = itertools.count()


def create_group(
    store: dist.Store,
    rank: int,
    size: int,
    timeout: timedelta = dist.default_pg_timeout,
    *,
    name: str | None = None,
    device_id: torch.device | None = None,
    pg_options: Any = None,
) -> dist.ProcessGroup:
    """A process group that needs no default one, and whose ranks may belong to different jobs.

    Its ranks count from 0, also where torch asks for a global rank. It lasts until it is given to
    `dist.destroy_process_group`. Groups that are made at the same time need different stores, or
    different prefixes. `name` must be unique in this process.
    """
    if not isinstance(store, dist.Store):
        raise ArgumentError(
            f"mscc: store is a {type(store).__name__}, not a torch.distributed.Store"
        )
    if not isinstance(timeout, timedelta):
        raise ArgumentError(
            f"mscc: timeout is a {type(timeout).__name__}, not a datetime.timedelta"
        )
    name = f"mscc-{next(_numbers)}" if name is None else name
    if name in {
        str(group.group_name) for group in (*c10d._world.pg_map, *_adapters.standalone_groups)
    }:
        raise ArgumentError(f"mscc: this process already has a group called {name!r}")
    options = _backend.options_for(name, "", timeout, device_id, pg_options)
    options.beyond_job = True
    return _adopt(_backend.native().create(store, rank, size, options), store, name, device_id)


def _adopt(
    backend: Any, store: dist.Store, name: str, device: torch.device | None
) -> dist.ProcessGroup:
    group = _groups.group_of(backend, store, name, name, device)
    _adapt_torch()
    _adapters.standalone_groups.add(group)
    _adapters.register_standalone_group(group)
    return group


def _get_rank(original: Callable[..., int], group: Any = None) -> int:
    """torch would look this process's rank in the default group up in `group`."""
    return int(group.rank()) if group in _adapters.standalone_groups else original(group)


def _get_backend(original: Callable[..., str], group: Any = None) -> str:
    return dist.Backend(_groups.NAME) if group in _adapters.standalone_groups else original(group)


def _shrink_group(
    original: Callable[..., dist.ProcessGroup],
    ranks_to_exclude: list[int],
    group: Any = None,
    shrink_flags: int = 0,
    pg_options: Any = None,
) -> dist.ProcessGroup:
    if group not in _adapters.standalone_groups:
        return original(ranks_to_exclude, group, shrink_flags, pg_options)
    backend = _backend_of(group, "shrink_group").shrink(ranks_to_exclude, shrink_flags, pg_options)
    store, name, device = group.get_group_store(), group.group_name, group.bound_device_id
    dist.destroy_process_group(group)
    return _adopt(backend, store, name, device)


@functools.cache
def _adapt_torch() -> None:
    """These functions look a group up among those of the default one."""
    _groups.wrap_exported(
        {"get_rank": _get_rank, "get_backend": _get_backend, "shrink_group": _shrink_group}
    )


def _backend_of(group: dist.ProcessGroup | None, function: str) -> Any:
    backends = _adapters.backends_of(group or c10d._get_default_group())
    if not backends:
        raise ArgumentError(f"mscc: {function} needs a group of this backend that has this rank")
    return backends[-1]


def lost_ranks(group: dist.ProcessGroup | None = None) -> list[int]:
    """For `dist.shrink_group`: the group ranks that are known to have ended, or to have destroyed
    the group while it worked."""
    return list(_backend_of(group, "lost_ranks")._lost_ranks())


def suspend(group: dist.ProcessGroup | None = None) -> None:
    """Waits for the group's CUDA calls, and gives its GPU memory back. All its ranks call this."""
    _backend_of(group, "suspend").suspend()


def resume(group: dist.ProcessGroup | None = None) -> None:
    """Undoes `suspend`, on all the group's ranks. Graphs that were captured before work again."""
    _backend_of(group, "resume").resume()


def memory_stats(group: dist.ProcessGroup | None = None) -> dict[str, int]:
    """The group's bytes on the GPU: those that `suspend` gives back or has ("suspend"), the rest
    ("persist") and both ("total"). "suspended" is 0 or 1."""
    return dict(_backend_of(group, "memory_stats").memory_stats())
