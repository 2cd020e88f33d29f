"""A process group for torchft: `torchft.Manager(pg=ProcessGroupMSCC(), ...)`."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torchft.process_group import ProcessGroupWrapper

from torch_mscc import _adapters, _backend, _groups

__all__ = ["ProcessGroupMSCC"]


class _Sum(dist.Work):
    """An all-reduce whose failure shows in its future, and in False from `wait`. torchft's
    DistributedDataParallel does not survive an exception from the call or from `wait`."""

    def __init__(self, start: Callable[[], dist.Work]) -> None:
        super().__init__()
        self._failed = torch.futures.Future[Any]()
        self._work = self._attempt(start)

    def _attempt(self, action: Callable[[], Any]) -> Any:
        try:
            return None if self._failed.done() else action()
        except dist.DistBackendError as error:
            self._failed.set_exception(error)
            return None

    def wait(self, timeout: timedelta | None = None) -> bool:
        return bool(self._attempt(lambda: self._work.wait(timeout or timedelta(0))))

    def block_current_stream(self) -> None:
        self._attempt(lambda: self._work.block_current_stream())

    def get_future(self) -> torch.futures.Future[Any]:
        return self._attempt(lambda: self._work.get_future()) or self._failed


class ProcessGroupMSCC(ProcessGroupWrapper):  # type: ignore[misc, unused-ignore]
    """Serves CPU and CUDA tensors, with a new group for each quorum.

    A failure interrupts no thread, since that would end the replica. The Manager asks `errored`
    before it commits a step.
    """

    def __init__(self, timeout: timedelta = timedelta(seconds=60)) -> None:
        super().__init__(timeout)

    def getBackendName(self) -> str:
        return "torchft-mscc"

    def _create_pg(self, store: dist.Store, rank: int, world_size: int) -> dist.ProcessGroup:
        name = f"torchft_quorum_{self._quorum_id}"
        options = _backend.options_for(name, "", self._timeout, None, None)
        options.beyond_job, options.defaults = True, ["MSCC_EXIT_ON_ERROR=off"]
        backend = _backend.native().create(store, rank, world_size, options)
        return _groups.group_of(backend, store, name, name, None)

    def allreduce(self, tensors: list[torch.Tensor], opts: Any) -> dist.Work:
        return _Sum(lambda: self.parent.allreduce(tensors, opts))

    def errored(self) -> Exception | None:
        try:
            for backend in _adapters.backends_of(self._pg):
                backend._drain()
        except dist.DistBackendError as error:
            return error
        return None

    def set_timeout(self, timeout: timedelta) -> None:
        super().set_timeout(timeout)
        for backend in _adapters.backends_of(self._pg):
            backend._set_default_timeout(timeout)

    def shutdown(self) -> None:
        if self._pg is not None:
            self._pg.shutdown()
        super().shutdown()
