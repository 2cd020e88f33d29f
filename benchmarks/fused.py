"""The cases of the fused norm, and of grouped broadcasts."""

from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor

from benchmarks.cases import GROUPED_CALLS
from torch_mscc import ops
from torch_mscc._bench.contenders import Group, Method
from torch_mscc._bench.operations import Buffers, Case

EPS = 1e-6  # as in flashinfer.cu


class NormCase(Case):
    """Random rows, with both outputs in tensors of their own."""

    def __init__(self, tokens: int, width: int, device: torch.device) -> None:
        super().__init__("all_reduce", 2 * tokens * width, torch.bfloat16, device)
        self.residual = self._input_of(-1).view(tokens, width)
        self.weight = self._input_of(-2)[:width].clone()
        self.residual_out = torch.empty_like(self.residual)
        total = sum(self._input_of(rank).float() for rank in range(self.world))
        self.added = self.residual + torch.as_tensor(total).bfloat16().view(tokens, width)
        self.expected = torch.rms_norm(self.added, (width,), self.weight, EPS).flatten()
        self.buffers.output = torch.empty_like(self.expected)
        self.operation = replace(self.operation, call=self._call)

    def _input_of(self, rank: int) -> Tensor:
        generator = torch.Generator(self.device).manual_seed(rank + 2)
        return torch.randn(
            self.input_count, generator=generator, dtype=self.dtype, device=self.device
        )

    def _call(self, buffers: Buffers, group: dist.ProcessGroup) -> None:
        input, out = (each.view_as(self.residual) for each in (buffers.input, buffers.output))
        ops.all_reduce_rms_norm(
            input,
            self.residual,
            self.weight,
            EPS,
            group=group,
            out=out,
            residual_out=self.residual_out,
        )

    def is_right(self, buffers: Buffers) -> bool:
        pairs = ((buffers.output, self.expected), (self.residual_out, self.added))
        return all(torch.allclose(*pair, rtol=0.02, atol=0.03) for pair in pairs)


class GroupedBroadcasts(Group):
    """Does an all-gather as vLLM does an uneven one: by a broadcast for each rank and tensor."""

    def methods(self, case: Case) -> list[Method]:
        buffers, each = case.buffers, GROUPED_CALLS // case.world
        weights = [1 + (7 * i) % 11 for i in range(each)]
        counts = [case.input_count * weight // sum(weights) // 8 * 8 for weight in weights]
        counts[-1] += case.input_count - sum(counts)
        # Each rank has the sizes in another order, so those of a tensor differ between the ranks.
        blocks = buffers.output.chunk(case.world)
        pieces = [block.split(counts[root:] + counts[:root]) for root, block in enumerate(blocks)]

        def call() -> None:
            with dist.distributed_c10d._coalescing_manager(self.group, case.device):
                for tensor in range(each):
                    for root in range(case.world):
                        dist.broadcast(pieces[root][tensor], root, self.group)

        return [Method(Buffers(blocks[case.rank], buffers.output), call)]
