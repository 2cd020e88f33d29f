"""Programs, and the proved plans that they compile to."""

import ctypes
import json
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import torch.distributed as dist

from torch_mscc import _abi
from torch_mscc._channels import membership
from torch_mscc._channels.algorithms import Algorithm
from torch_mscc._plans import drawing, writer
from torch_mscc._plans.language import Schedule
from torch_mscc._units import spell_nodes

COLLECTIVES = ("allreduce", "allgather", "reducescatter")
MOST_RANKS, MOST_OF_A_NODE = 64, 16
File = str | os.PathLike[str]


class Plan(Algorithm):
    """A proved schedule for one layout of ranks. It comes from `Program.compile` or `load`."""

    def __init__(self, address: int, text: str) -> None:
        self._struct, self.text = _abi.Algorithm.from_address(address), text

    @property
    def nodes(self) -> tuple[int, ...]:
        """How many ranks each has."""
        return tuple(map(int, json.loads(self.text)["nodes"]))

    def save(self, path: File) -> None:
        Path(path).write_text(self.text, encoding="utf-8")

    def draw(self) -> str:
        """A column for each team, in which a step lies below all that it waits for."""
        return drawing.draw(json.loads(self.text, parse_float=lambda text: int(float(text))))

    def __repr__(self) -> str:
        return f"<Plan {self.name} for {spell_nodes(self.nodes)} ranks>"


def _parse(text: str, origin: str | None) -> Plan:
    data = text.encode()
    name = origin and origin.encode()
    address = _abi.result(ctypes.c_void_p, "plan_parse", data, len(data), name)
    return Plan(address.value, text.removeprefix("\ufeff"))


def loads(text: str) -> Plan:
    """Proves the text of a plan's file. A ValueError says what is wrong, and where."""
    return _parse(text, "<text>")


def load(path: File) -> Plan:
    """The same for the file."""
    address = _abi.result(ctypes.c_void_p, "plan_load", os.fsencode(path))
    return Plan(address.value, Path(path).read_text(encoding="utf-8-sig", errors="replace"))


def _sizes_of(ranks: object) -> Sequence[int]:
    if isinstance(ranks, str):
        if not re.fullmatch(r"\s*\d+(\s*\+\s*\d+)*\s*", ranks):
            raise ValueError(f"mscc: ranks is {ranks!r}, not a number or a sum such as 4+4")
        return [int(size) for size in ranks.split("+")]
    if isinstance(ranks, int | list | tuple):
        return [ranks] if isinstance(ranks, int) else ranks
    group = dist.distributed_c10d._get_default_group() if ranks is None else ranks
    return list(membership.describe(group, "cpu")["nodes"])


class Program:
    """A function that writes a schedule for any layout of ranks."""

    def __init__(self, collective: str, write: Callable[[Schedule], object], name: str) -> None:
        if collective not in COLLECTIVES:
            raise ValueError(f"mscc: a plan is for one of {COLLECTIVES}, not for {collective!r}")
        self.collective, self.name, self._write = collective, name, write

    def compile(self, ranks: object = None) -> Plan:
        """For a number of ranks on one node, the sizes of several (`[4, 4]` or "4+4"), or those of
        a process group or a communicator: by default, the default group. It involves no other rank.

        A ValueError names the rank, the step and the line that the proof fails at."""
        sizes = _sizes_of(ranks)
        nodes_fit = all(0 < size <= MOST_OF_A_NODE for size in sizes)
        if not (nodes_fit and 0 < sum(sizes) <= MOST_RANKS):
            raise ValueError(
                f"mscc: a plan is for at most {MOST_RANKS} ranks, 1 to {MOST_OF_A_NODE} a node"
            )
        self._write(schedule := Schedule(self.collective, sizes))

        def prove(sets: int) -> Plan:
            return _parse(writer.lay_out(writer.document(self.name, schedule, sets)) + "\n", None)

        try:  # one set of scratch gives the longer tiles, if passes keep out of each other's way
            return prove(1)
        except ValueError:
            pass
        return prove(2)

    def __repr__(self) -> str:
        return f"<Program {self.name}>"


def program(
    collective: str, name: str | None = None
) -> Callable[[Callable[[Schedule], object]], Program]:
    """Makes a `Program` of a function, for "allreduce", "allgather" or "reducescatter"."""
    if not isinstance(collective, str):
        raise TypeError('mscc: name the collective, as in @plans.program("allreduce")')
    return lambda write: Program(collective, write, name or write.__name__)
