"""What takes part in a run, and the contenders that are torch process groups."""

import functools
import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from torch_mscc._bench import cores
from torch_mscc._bench.agreement import Unable
from torch_mscc._bench.operations import Buffers, Case

TIMEOUT = timedelta(seconds=60)
OURS, PLAN = "mscc", "plan"


@dataclass
class Method:
    """One way to run a case."""

    buffers: Buffers
    call: Callable[[], object]
    name: str = ""


@dataclass
class Contender(ABC):
    kind: str
    name: str  # the kind, perhaps with a version or a setting

    @abstractmethod
    def methods(self, case: Case) -> list[Method]:
        """All are timed, and the fastest counts. Raises `Unable` if there is none."""

    def close(self) -> None:  # noqa: B027
        """For what `destroy_process_group` does not end."""


class Group(Contender):
    """Is called through torch.distributed, on ordinary tensors."""

    def __init__(self, kind: str, name: str, group: object) -> None:
        super().__init__(kind, name)
        assert isinstance(group, dist.ProcessGroup)
        self.group = group

    def methods(self, case: Case) -> list[Method]:
        call = functools.partial(case.operation.call, case.buffers, self.group)
        return [Method(case.buffers, call)]

    def first_call(self, device: torch.device) -> None:
        """A first small all-reduce, up to its result on the host."""
        dist.all_reduce(ones := torch.ones(256).to(device), group=self.group)
        if ones.cpu().ne(self.group.size()).any():
            raise Unable("its first result is wrong")


def new_group(backend: str, options: Any = None) -> object:
    return dist.new_group(backend=backend, timeout=TIMEOUT, pg_options=options)


def group_under(**settings: str) -> object:
    """Settings are read when a group is created, so each choice of them gets a group of its own."""
    with mock.patch.dict(os.environ, settings):
        return new_group("mscc")


def ours(algorithm: str | None) -> Group:
    group = group_under(MSCC_ALGORITHM=algorithm) if algorithm else group_under()
    return Group(OURS, OURS if algorithm in (None, "auto") else f"{OURS} {algorithm}", group)


def tuned(table: Path) -> Group:
    return Group(OURS, f"{OURS} tuned", group_under(MSCC_TUNING=str(table)))


def gloo() -> Group:
    """Each call passes through two more threads, which take milliseconds to share one core."""
    with cores.for_helper_threads():
        return Group("gloo", "gloo", new_group("gloo"))
