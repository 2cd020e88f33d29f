"""Inputs that any rank can make for any other, and so the right result of a call."""

import torch
from torch import Tensor

from torch_mscc._verify.group import OPERATIONS, Call

BYTES = 4 << 20


class Inputs:
    """Each rank has a long row of values, and a call takes a part of it from `start` on.

    Those of bfloat16 are random, and their sum is that in rank order. The others are
    `a + b * rank`, which any order adds up exactly, and which is cheap to check on many ranks.
    """

    def __init__(self, dtype: torch.dtype, world: int) -> None:
        self.dtype, self.world, self.length = dtype, world, BYTES // dtype.itemsize
        generator = torch.Generator().manual_seed(0)
        if dtype == torch.bfloat16:
            self.rows = torch.randn(world, self.length, generator=generator).to(dtype)
            self.total = self.rows[0].float()
            for row in self.rows[1:]:
                self.total += row
        else:
            most = (2**31, 2**31) if dtype == torch.int32 else (512, 2)
            self.a, self.b = (torch.randint(n, (self.length,), generator=generator) for n in most)
            self.total = self.a * world + self.b * (world * (world - 1) // 2)
        self.total = self.total.to(dtype)

    def of(self, rank: int, start: int, count: int) -> Tensor:
        part = slice(start, start + count)
        if self.dtype == torch.bfloat16:
            return self.rows[rank, part]
        return (self.a[part] + self.b[part] * rank).to(self.dtype)

    def expected(
        self, call: Call, start: int, rank: int, root: int
    ) -> list[tuple[int | None, Tensor]]:
        """The blocks of this rank's output, each with its sender, or None for a sum."""
        operation, count = OPERATIONS[call.op], call.count_each
        start += rank * count * operation.input_blocks
        if call.op in ("reduce", "gather") and rank != root:
            return []
        if operation.reduces:
            return [(None, self.total[start : start + count])]
        single = root if operation.rooted else (rank - call.shift) % self.world
        senders = range(self.world) if operation.output_blocks else [single]
        return [(sender, self.of(sender, start, count)) for sender in senders]
