"""The operations that can be timed: their buffers, their call, and their right result.

As in nccl-tests, a size is that of a rank's larger buffer, and bus bandwidth scales size over time
by the share of it that must cross each rank's link.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

PERIOD = 65521  # of the inputs; a prime, so that no misplaced piece looks right


@dataclass
class Buffers:
    input: Tensor
    output: Tensor


@dataclass(frozen=True)
class Operation:
    call: Callable[[Buffers, dist.ProcessGroup], object]
    expect: Callable[[Callable[[int], Tensor], int, int], Tensor]  # (inputs by rank, rank, world)
    bus_share: Callable[[int], float]
    in_place: bool = False
    small_input: bool = False  # one rank's part of the size
    small_output: bool = False


def _total(input_of: Callable[[int], Tensor], world: int) -> Tensor:
    total = input_of(0)
    for rank in range(1, world):
        total += input_of(rank)
    return total


def _pass_round(buffers: Buffers, group: dist.ProcessGroup) -> None:
    rank, world = dist.get_rank(), dist.get_world_size()
    send = dist.P2POp(dist.isend, buffers.input, (rank + 1) % world, group)
    receive = dist.P2POp(dist.irecv, buffers.output, (rank - 1) % world, group)
    for work in dist.batch_isend_irecv([send, receive]):
        work.wait()


def _others(world: int) -> float:
    return (world - 1) / world


OPERATIONS = {
    "all_reduce": Operation(
        lambda b, group: dist.all_reduce(b.input, group=group),
        lambda input_of, rank, world: _total(input_of, world),
        lambda world: 2 * _others(world),
        in_place=True,
    ),
    "reduce_scatter": Operation(
        lambda b, group: dist.reduce_scatter_tensor(b.output, b.input, group=group),
        lambda input_of, rank, world: _total(input_of, world).chunk(world)[rank],
        _others,
        small_output=True,
    ),
    "all_gather": Operation(
        lambda b, group: dist.all_gather_into_tensor(b.output, b.input, group=group),
        lambda input_of, rank, world: torch.cat([input_of(peer) for peer in range(world)]),
        _others,
        small_input=True,
    ),
    "broadcast": Operation(
        lambda b, group: dist.broadcast(b.input, 0, group=group),
        lambda input_of, rank, world: input_of(0),
        lambda world: 1,
        in_place=True,
    ),
    "all_to_all": Operation(
        lambda b, group: dist.all_to_all_single(b.output, b.input, group=group),
        lambda input_of, rank, world: torch.cat(
            [input_of(p).chunk(world)[rank] for p in range(world)]
        ),
        _others,
    ),
    "send_recv": Operation(
        _pass_round,
        lambda input_of, rank, world: input_of((rank - 1) % world),
        lambda world: 1,
    ),
}


def fitted_size(op: str, size: int, dtype: torch.dtype) -> int:
    """The bytes that a case has for `size`: whole elements, and as many for each rank."""
    unit = dtype.itemsize * (1 if OPERATIONS[op].in_place else dist.get_world_size())
    return max(size // unit, 1) * unit


class Case:
    """One operation at one size. Any rank can make all inputs, so checking needs no peer."""

    def __init__(self, op: str, size: int, dtype: torch.dtype, device: torch.device) -> None:
        self.op, self.dtype, self.device = op, dtype, device
        self.operation = operation = OPERATIONS[op]
        self.rank, self.world = dist.get_rank(), dist.get_world_size()
        parts = 1 if operation.in_place else self.world
        self.size = fitted_size(op, size, dtype)
        part = self.size // dtype.itemsize // parts
        self.input_count = part if operation.small_input else part * parts
        self.values = self._input_of(self.rank)
        self.expected = operation.expect(self._input_of, self.rank, self.world)
        source = self.values.clone()
        self.buffers = Buffers(
            source, source if operation.in_place else torch.empty_like(self.expected)
        )

    def _input_of(self, rank: int) -> Tensor:
        """Small whole numbers, whose sum is exact in every dtype and order."""
        generator = torch.Generator(self.device).manual_seed(rank)
        shape = (min(self.input_count, PERIOD),)
        period = torch.randint(
            1, 8, shape, generator=generator, dtype=self.dtype, device=self.device
        )
        return period.repeat(-(-self.input_count // PERIOD))[: self.input_count]

    def buffers_in(self, inputs: Tensor, outputs: Tensor | None = None) -> Buffers:
        """Views of a peer's special memory, which is given as bytes."""
        source = inputs[: self.values.nbytes].view(self.dtype)
        if self.operation.in_place:
            return Buffers(source, source)
        if outputs is None:
            return Buffers(source, self.buffers.output)
        return Buffers(source, outputs[: self.expected.nbytes].view(self.dtype))

    def reset(self, buffers: Buffers) -> None:
        if buffers.output is not buffers.input:
            buffers.output.zero_()
        buffers.input.copy_(self.values)

    def is_right(self, buffers: Buffers) -> bool:
        return torch.equal(buffers.output, self.expected)
