"""Runs several calls back to back, and then compares all their outputs with the right ones."""

import collections
import random
from collections.abc import Iterable, Iterator

import torch

from torch_mscc._verify.group import OPERATIONS, Call, Group
from torch_mscc._verify.inputs import BYTES, Inputs
from torch_mscc._verify.job import ARENA_BYTES


class Burst:
    """Each call takes another part of the inputs, and has an output of its own."""

    def __init__(
        self, group: Group, inputs: Inputs, shapes: Iterable[tuple[str, int]], draws: random.Random
    ) -> None:
        """A shape is an operation and about the bytes of its larger buffer. Those that do not fit
        are left out. All ranks must give the same, and the same `draws`."""
        self.group, self.inputs, self.used = group, inputs, 0
        self.calls: list[tuple[Call, int]] = []
        job, itemsize = group.job, inputs.dtype.itemsize
        for op, size in shapes:
            operation = OPERATIONS[op]
            blocks = job.world if operation.input_blocks or operation.output_blocks else 1
            count = max(size // itemsize // blocks, 1)
            room = -(-count * blocks * itemsize // 128) * 128
            if self.used + room > ARENA_BYTES:
                break
            start = draws.randrange((BYTES - room) // 16 + 1) * 16 // itemsize
            shift = draws.randrange(1, max(job.world, 2))
            buffers = (job.inputs + start * itemsize, job.outputs + self.used)
            self.calls.append((Call(op, *buffers, count, inputs.dtype, shift), start))
            self.used += room

    def clear(self) -> None:
        job = self.group.job
        job.device.write(job.outputs, torch.full((self.used,), 0x5A, dtype=torch.uint8))

    def enqueue(self) -> None:
        for call, _ in self.calls:
            self.group.enqueue(call)

    def outcomes(self) -> Iterator[tuple[Call, int | None, int, int]]:
        """For each block of output: its call, its sender, its elements, and how many are wrong."""
        job, dtype = self.group.job, self.inputs.dtype
        self.group.wait()
        outputs = job.device.read(job.outputs, self.used // dtype.itemsize, dtype)
        for call, start in self.calls:
            at = (call.output - job.outputs) // dtype.itemsize
            for sender, right in self.inputs.expected(call, start, job.rank, self.group.root):
                found, at = outputs[at : at + len(right)], at + len(right)
                wrong = 0 if torch.equal(found, right) else int(found.ne(right).sum())
                yield call, sender, len(right), wrong


def upload(group: Group, inputs: Inputs) -> None:
    job = group.job
    job.device.write(job.inputs, inputs.of(job.rank, 0, inputs.length))


def add_up(counts: list[dict[str, int]]) -> dict[str, int]:
    total = collections.Counter[str]()
    for each in counts:
        total.update(each)
    return total
