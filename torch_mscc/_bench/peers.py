"""The peers of a run. Each is set up when first asked for, or left out on all ranks alike."""

from collections.abc import Callable, Iterable

import torch

from torch_mscc._bench import contenders, mpi, nccl, symmetric
from torch_mscc._bench.agreement import Unable, everywhere
from torch_mscc._bench.contenders import Contender, Group
from torch_mscc._bench.watchdog import Watchdog

KINDS = {"cuda": ("NCCL", "NCCL window", "torch symmetric"), "cpu": ("gloo", "Open MPI")}


class Peers:
    def __init__(
        self,
        device: torch.device,
        sharers: int,
        largest: int,
        watchdog: Watchdog,
        note: Callable[[str], None],
        nccl_blocks: int = 0,
    ) -> None:
        """`sharers` ranks use one GPU, and no buffer has more than `largest` bytes."""
        self.watchdog, self.note = watchdog, note
        self.made: dict[str, Contender | None] = {}
        self.makers: dict[str, Callable[[], Contender]] = {
            "NCCL": lambda: nccl.group(device, sharers, nccl_blocks),
            "NCCL window": lambda: nccl.Window(self._nccl(), device, largest),
            "torch symmetric": lambda: symmetric.Symmetric(device, sharers, largest),
            nccl.LAYER: nccl.Layer,
            "gloo": contenders.gloo,
            "Open MPI": mpi.OpenMpi,
        }

    def _nccl(self) -> Group:
        if not isinstance(plain := self.made.get("NCCL"), Group):
            raise Unable("it needs NCCL")
        return plain

    def get(self, kinds: Iterable[str]) -> list[Contender]:
        return [peer for kind in kinds if (peer := self._get(kind))]

    def _get(self, kind: str) -> Contender | None:
        if kind not in self.made:
            self.watchdog.turn(kind)
            try:
                self.made[kind] = everywhere(self.makers[kind])
            except Unable as reason:
                self.made[kind] = None
                self.note(f"{kind} is left out: {reason}")
        return self.made[kind]

    def close(self) -> None:
        for peer in filter(None, self.made.values()):
            peer.close()
