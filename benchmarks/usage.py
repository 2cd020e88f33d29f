"""Calls as programs make them, instead of back to back on one tensor."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from torch_mscc._bench.contenders import Contender, Method
from torch_mscc._bench.operations import Buffers, Case

TENSORS = 64


class ThenKernel(Contender):
    """Each call is followed by a kernel that adds its result to a residual."""

    def __init__(self, inner: Contender) -> None:
        super().__init__(inner.kind, inner.name)
        self.inner = inner

    def methods(self, case: Case) -> list[Method]:
        residual = torch.zeros_like(case.expected)

        def run(method: Method) -> None:
            method.call()
            residual.add_(method.buffers.output)

        return [replace(each, call=partial(run, each)) for each in self.inner.methods(case)]


class ChangingCase(Case):
    """In-place calls take one tensor after another. The first after a reset is the checked one."""

    def __init__(self, op: str, size: int, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(op, size, dtype, device)
        self.tensors = [self.buffers.input, *(self.values.clone() for _ in range(TENSORS - 1))]
        self.turns: Iterator[Tensor] = itertools.cycle(self.tensors)
        call = self.operation.call
        self.operation = replace(
            self.operation, call=lambda _, group: call(self._next_buffers(), group)
        )

    def _next_buffers(self) -> Buffers:
        return Buffers(tensor := next(self.turns), tensor)

    def reset(self, buffers: Buffers) -> None:
        super().reset(buffers)
        self.turns = itertools.cycle(self.tensors)
