"""Gives each rank a core."""

import contextlib
import os
from collections.abc import Collection, Iterator
from pathlib import Path

_before_taking_one: set[int] = set()


def spread() -> list[int]:
    """This process's CPUs: one of each physical core first, then their siblings."""
    cores: dict[str, list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(siblings.read_text() if siblings.exists() else str(cpu), []).append(cpu)
    return [cpus[0] for cpus in cores.values()] + [c for cpus in cores.values() for c in cpus[1:]]


def confine(cpus: Collection[int]) -> None:
    """Holds for all of this process's threads, present and future."""
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), cpus)


def take_one(rank: int, world: int) -> None:
    """With fewer CPUs than ranks, the scheduler keeps its freedom."""
    if len(cpus := spread()) >= world:
        _before_taking_one.update(cpus)
        confine([cpus[rank]])


@contextlib.contextmanager
def for_helper_threads() -> Iterator[None]:
    """Threads that start meanwhile may run on any core, as they would in a real job."""
    own = os.sched_getaffinity(0)
    os.sched_setaffinity(0, _before_taking_one or own)
    try:
        yield
    finally:
        os.sched_setaffinity(0, own)
