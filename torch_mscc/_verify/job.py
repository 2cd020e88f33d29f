"""The ranks of a run. They talk through torch's store, so that a fault in the library cannot change
what they tell each other."""

import itertools
import json
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from torch_mscc._bench.agreement import Unable
from torch_mscc._verify.devices import Device

PATIENCE = timedelta(seconds=90)
ARENA_BYTES = 32 << 20


class Job:
    def __init__(self) -> None:
        store, self.rank, self.world = next(dist.rendezvous("env://", timeout=PATIENCE))
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self.store = dist.PrefixStore(f"mscc verify {attempt}", store)
        self.rounds = itertools.count()

    def use(self, device: Device) -> None:
        self.device = device
        self.inputs, self.outputs = device.allocate(ARENA_BYTES), device.allocate(ARENA_BYTES)

    def gather(self, own: Any, combine: Callable[[list[Any]], Any] = list) -> Any:
        """What rank 0 makes of all ranks' values, on every rank."""
        number = next(self.rounds)
        self.store.set(f"{number}/{self.rank}", json.dumps(own))
        if self.rank == 0:
            values = self.store.multi_get([f"{number}/{rank}" for rank in range(self.world)])
            self.store.set(str(number), json.dumps(combine([*map(json.loads, values)])))
        return json.loads(self.store.get(str(number)))

    def of_rank_0(self, own: Any) -> Any:
        return self.gather(own if self.rank == 0 else None, lambda values: values[0])

    def first_error(self, attempt: Callable[[], object]) -> str:
        """The same on all ranks: "" if none has raised. `attempt` must not use the store."""
        try:
            attempt()
            own = ""
        except (RuntimeError, OSError, Unable) as error:
            own = f"rank {self.rank}: {error}"
        return str(self.gather(own, lambda errors: next(filter(None, errors), "")))

    def insist(self, attempt: Callable[[], object]) -> None:
        """Raises on all ranks if `attempt` has on any."""
        if error := self.first_error(attempt):
            raise RuntimeError(error)

    def leave(self) -> None:
        """Rank 0 may host the store, and so goes last."""
        self.store.set(f"left/{self.rank}", "")
        if self.rank == 0:
            self.store.wait([f"left/{rank}" for rank in range(self.world)])
