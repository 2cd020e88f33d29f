"""The kernels of torch's symmetric memory that need neither multicast nor NVSHMEM."""

import math
import os
from typing import Any

import torch
import torch.distributed as dist

from torch_mscc._bench.agreement import Unable, everywhere
from torch_mscc._bench.contenders import Contender, Method
from torch_mscc._bench.operations import Buffers, Case

# From torch's CUDASymmetricMemoryOps.cu.
MOST_BLOCKS, ONE_SHOT_THREADS, TWO_SHOT_THREADS, WIDEST_ACCESS = 24, 512, 1024, 16


def blocks(size: int, threads: int, splits: int) -> int:
    """The grid that torch launches for `size` bytes, of which a rank takes one of `splits`."""
    return min(math.ceil(size / splits / threads / math.gcd(size, WIDEST_ACCESS)), MOST_BLOCKS)


def allocate(device: torch.device, sharers: int, size: int) -> tuple[torch.Tensor, Any]:
    """Bytes that all ranks map, and the handle that says where."""
    import torch.distributed._symmetric_memory as symmetric_memory

    if sharers > 1:
        os.environ.setdefault("TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES", "1")
        os.environ.setdefault("TORCH_SYMM_MEM_DISABLE_MULTICAST", "1")
    assert dist.group.WORLD is not None
    memory = everywhere(lambda: symmetric_memory.empty(size, dtype=torch.uint8, device=device))
    return memory, symmetric_memory.rendezvous(memory, dist.group.WORLD.group_name)


class Symmetric(Contender):
    def __init__(self, device: torch.device, sharers: int, largest: int) -> None:
        super().__init__("torch symmetric", "torch symmetric")
        # Blocks wait for their counterparts on all ranks, and one can take all registers of an SM.
        self.room = torch.cuda.get_device_properties(device).multi_processor_count // sharers
        assert dist.group.WORLD is not None
        self.group_name = dist.group.WORLD.group_name
        self.memory, self.handle = allocate(device, sharers, largest)

    def methods(self, case: Case) -> list[Method]:
        ops, group = torch.ops.symm_mem, self.group_name
        source, target = case.buffers_in(self.memory).input, case.buffers.output
        apart = Buffers(source, target)
        one_shot_fits = blocks(case.size, ONE_SHOT_THREADS, 1) <= self.room
        two_shot_fits = blocks(case.size, TWO_SHOT_THREADS, case.world) <= self.room

        def one_shot() -> None:
            ops.one_shot_all_reduce_out(source, "sum", group, target)

        def two_shot() -> None:
            ops.two_shot_all_reduce_(source, "sum", group)

        def reduce_scatter() -> None:
            ops.reduce_scatter_out(source, group, False, target)

        if case.op == "all_gather":
            return [self._pulling(case, apart)]
        if case.op == "all_reduce":
            methods = [Method(apart, one_shot, "one_shot")] * one_shot_fits
            methods += [Method(Buffers(source, source), two_shot, "two_shot")] * two_shot_fits
        elif case.op == "reduce_scatter":
            methods = [Method(apart, reduce_scatter)] * two_shot_fits
        else:
            raise Unable("it has no such operation without NVSHMEM")
        if not methods:
            raise Unable("all ranks' blocks would not fit on the GPU together")
        return methods

    def _pulling(self, case: Case, buffers: Buffers) -> Method:
        """The steps of torch's low-contention all-gather, less its allocation and side stream."""
        parts, shape = buffers.output.chunk(case.world), buffers.input.shape
        peers = [(case.rank - step) % case.world for step in range(case.world)]
        copies = [(parts[peer], self.handle.get_buffer(peer, shape, case.dtype)) for peer in peers]

        def call() -> None:
            self.handle.barrier()
            for part, remote in copies:
                part.copy_(remote)
            self.handle.barrier()

        return Method(buffers, call, "copies")
