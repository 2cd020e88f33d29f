"""Where torch offers a backend no hook, but a program needs one. Other backends' groups behave as
before, and all but `wrap_at_once` happens only once this process creates a group of ours."""

import collections
import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from datetime import timedelta
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from torch_mscc._groups import NAME, wrap_exported, wrap_function

_native: ModuleType | None = None

# Those of create_group. In torch's list of groups they would change the names that it gives later
# ones, on only some ranks of a job.
standalone_groups: set[dist.ProcessGroup] = set()


def backends_of(group: dist.ProcessGroup | None, device_type: str | None = None) -> list[Any]:
    """Those of ours, also behind the wrapper of TORCH_DISTRIBUTED_DEBUG=DETAIL."""
    if _native is None or not isinstance(group, dist.ProcessGroup):
        return []
    devices = (device for device in group._device_types if device_type in (None, device.type))
    found = (group._get_backend(device) for device in devices)
    unwrapped = dict.fromkeys(getattr(one, "wrapped_pg", one) for one in found)
    return [one for one in unwrapped if isinstance(one, _native.Backend)]


def _all_backends() -> list[Any]:
    return [backend for group in c10d._world.pg_map for backend in backends_of(group)]


def _is_ours_with_cpu(group: dist.ProcessGroup) -> bool:
    return bool(backends_of(group)) and torch.device("cpu") in group._device_types


# ---- Batches. While one is open, torch puts off the group's collectives, from any thread, and
# after an exception it goes on doing so for good.


@contextlib.contextmanager
def _coalescing(
    original: Callable[..., Any], group: Any = None, *args: Any, **kwargs: Any
) -> Iterator[Any]:
    group = group or c10d._get_default_group()
    was_open = group in c10d._world.pg_coalesce_state
    try:
        with original(group, *args, **kwargs) as manager:
            yield manager
    except BaseException:
        for backend in [] if was_open else backends_of(group):
            c10d._world.pg_coalesce_state.pop(group, None)
            backend._abandon_coalescing()
        raise


class _Batches(threading.local):
    def __init__(self) -> None:
        self.open: dict[Any, Any] = {}


def _keep_batches_by_thread() -> None:
    batches = _Batches()
    batches.open = c10d._world.pg_coalesce_state
    setattr(c10d._World, "pg_coalesce_state", property(lambda _: batches.open))  # noqa: B010


# ---- Graphs. Peers map a private pool's memory for as long as any graph has the pool.

_graphs_in: collections.Counter[tuple[int, int]] = collections.Counter()


def _leave_pool(pool: tuple[int, int]) -> None:
    assert _native is not None
    _graphs_in[pool] -= 1
    if _graphs_in[pool] == 0:
        del _graphs_in[pool]
        _native.note_pool_unused(pool)


def _capture_end(original: Callable[..., None], graph: Any) -> None:
    original(graph)
    _graphs_in[graph.pool()] += 1
    graph._mscc_leave_pool = weakref.finalize(graph, _leave_pool, graph.pool())
    graph._mscc_leave_pool.atexit = False


def _reset(original: Callable[..., None], graph: Any) -> None:
    original(graph)
    if hasattr(graph, "_mscc_leave_pool"):
        graph._mscc_leave_pool()


# ---- The rest


def _name(original: Callable[..., str], group: dist.ProcessGroup) -> str:
    """torch calls every plug-in "custom"."""
    name = original(group)
    return NAME if name == "custom" and backends_of(group) else name


def _sequence_number(original: Callable[..., int], group: dist.ProcessGroup) -> int:
    """Earlier releases of torch ask only backends of their own."""
    if group._get_backend_name() == "custom" and (ours := backends_of(group)):
        return int(ours[0]._get_sequence_number_for_group())
    return original(group)


def _synchronize(original: Callable[..., Any], *args: Any) -> None:
    """A wait for the whole GPU is also one for receives whose Works nobody has used."""
    assert _native is not None
    original(*args)
    _native.check_unused_transfers()


def register_standalone_group(group: dist.ProcessGroup) -> None:
    """For functions that take a global rank, and for functional collectives."""
    c10d._world.pg_group_ranks[group] = {rank: rank for rank in range(group.size())}
    c10d._unregister_process_group(group.group_name)
    c10d._register_process_group(group.group_name, group)


def forget_standalone_group(group: dist.ProcessGroup) -> None:
    standalone_groups.discard(group)
    c10d._world.pg_group_ranks.pop(group, None)
    c10d._unregister_process_group(group.group_name)


def _destroy(original: Callable[..., None], group: Any = None) -> None:
    """torch ends the groups in turn, but a peer may be waiting in any of them."""
    if group in standalone_groups:
        forget_standalone_group(group)
        return group.shutdown()  # type: ignore[no-any-return]
    if _native is not None and (group is None or group is c10d.GroupMember.WORLD):
        _native.close_together(_all_backends())
    original(group)
    for standalone in standalone_groups:
        register_standalone_group(standalone)
    return None


# A failed group's flight recorder is dumped on another thread, and only while its hook exists. The
# program may destroy the group before that thread has begun.
_removed_recorder_hooks: collections.deque[object] = collections.deque(maxlen=256)


def _remove_recorder_hook(original: Callable[..., None], group: dist.ProcessGroup) -> None:
    world: Any = c10d._world
    _removed_recorder_hooks.append(world.pg_flight_recorder_hooks.get(group))
    original(group)


def _preferred_device(original: Callable[..., torch.device], sharded: Any) -> torch.device:
    """ShardedTensor.gather takes a backend that serves GPUs for one that serves nothing else."""
    cpu, group = torch.device("cpu"), sharded._process_group or c10d._get_default_group()
    if not _is_ours_with_cpu(group):
        return original(sharded)
    on_cpu = all(shard.placement.device() == cpu for shard in sharded.metadata().shards_metadata)
    return cpu if on_cpu else original(sharded)


def _extend_timeouts(original: Callable[..., None], timeout: timedelta) -> None:
    original(timeout)
    for backend in _all_backends():
        backend._add_ephemeral_timeout(timeout)


def _monitored_barrier(
    original: Callable[..., None],
    group: Any = None,
    timeout: Any = None,
    wait_all_ranks: bool = False,
) -> None:
    """Before 2.14, torch refuses it to any backend that is not called gloo."""
    chosen: Any = group or c10d.GroupMember.WORLD
    if not _is_ours_with_cpu(chosen) or dist.get_backend(chosen) == "gloo":
        return original(group, timeout, wait_all_ranks)
    if isinstance(timeout, float):
        timeout = timedelta(seconds=timeout)
    limit = dist.default_pg_timeout if timeout is None else timeout
    chosen.monitored_barrier(limit, wait_all_ranks=wait_all_ranks)
    return None


@functools.cache
def wrap_at_once() -> None:
    """Programs import these by name."""
    wrappers: dict[str, Callable[..., Any]] = {
        "_coalescing_manager": _coalescing,
        "destroy_process_group": _destroy,
    }
    if torch.__version__ < (2, 14):  # type: ignore[operator]
        wrappers["monitored_barrier"] = _monitored_barrier
    wrap_exported(wrappers)


def adapt_torch(native: ModuleType) -> None:
    from torch.distributed._shard.sharded_tensor import ShardedTensor

    global _native
    _native = native
    _keep_batches_by_thread()
    wrap_function(dist.ProcessGroup, "name", _name)
    wrap_function(dist.ProcessGroup, "_get_sequence_number_for_group", _sequence_number)
    wrap_function(torch.cuda.CUDAGraph, "replay", native.replay)
    wrap_function(torch.cuda.CUDAGraph, "capture_end", _capture_end)
    wrap_function(torch.cuda.CUDAGraph, "reset", _reset)
    if torch.backends.cuda.is_built():
        torch.cuda._lazy_call(native.watch_allocator)  # type: ignore[no-untyped-call, unused-ignore]
        wrap_function(torch._C, "_cuda_synchronize", _synchronize)
        wrap_function(torch._C, "_accelerator_synchronizeDevice", _synchronize)
    wrap_function(ShardedTensor, "_get_preferred_device", _preferred_device)
    if hasattr(c10d, "_remove_flight_recorder_hook"):
        wrap_function(c10d, "_remove_flight_recorder_hook", _remove_recorder_hook)
    if torch.__version__ < (2, 14):  # type: ignore[operator]
        wrap_function(c10d, "_add_ephemeral_timeout_for_all_pgs", _extend_timeouts)
