"""The package's public functions. Importing this loads nothing native."""

import sys
from typing import TypedDict


class PathCounts(TypedDict):
    """Collectives that have finished, by the algorithm that ran. Each choice of MSCC_ALGORITHM
    has a key."""

    one_shot: int
    two_shot: int
    direct: int
    staged: int
    push: int
    two_level: int
    plan: int


class GroupStats(TypedDict):
    """This rank's calls in one group, their size, and the seconds that they have waited for each
    global rank. A rank that has never been waited for has no entry."""

    calls: int
    bytes: int
    waited_for: dict[int, float]


class Stats(TypedDict):
    """What `stats` returns. `scratch_bytes` and `calls` are by device type: "cpu" and "cuda"."""

    hits: int
    misses: int
    mapped_bytes: int
    mapped_allocations: int
    scratch_bytes: dict[str, int]
    calls: dict[str, PathCounts]
    connections: int
    bytes_sent: dict[str, int]
    groups: dict[str, GroupStats]


def stats() -> Stats:
    """Counters for all of this process's groups, destroyed ones included.

    `hits` and `misses` count the allocations that a call, when it was made, found mapped or not
    mapped by all peers. `mapped_bytes` is what MSCC_CACHE_BYTES limits. `calls` is
    counted by the kernels themselves, graph replays too, so synchronise the device first.
    `connections` and `bytes_sent`, by the name of the net, count data for other nodes.
    `groups` has those that exist now, by `group.group_name`.
    """
    from torch_mscc import _library

    return _library.stats()


def trim() -> None:
    """Waits, for a few seconds at most, for unmapping that is under way in the background.

    No program needs it to get freed GPU memory back. Not a collective.
    """
    from torch_mscc import _library

    _library.trim()


def check() -> None:
    """Raises `torch.distributed.DistBackendError` if any group or communicator has failed.

    A thread that uses a failed call's output gets the error without this. A CUDA call fails when it
    runs, so synchronise the device first.
    """
    try:
        if backend := sys.modules.get("torch_mscc._backend"):
            backend.check()
    finally:
        if ownership := sys.modules.get("torch_mscc._channels.ownership"):
            ownership.check_all()


def dump() -> str:
    """This process's latest 128 calls, oldest first, and the errors of its failed groups.

    Any thread may call it, also while another is stuck. Graph replays pass the host by: a captured
    call appears once, when it was captured.
    """
    from torch_mscc import _library

    return _library.dump()


def take_over() -> None:
    """Serves the groups that are created from now on as "nccl" or "gloo". They keep those names."""
    from torch_mscc import _groups

    _groups.take_over()
