"""FlashInfer's all-reduce, plain or fused with the norm, as a peer. `make flashinfer` builds it."""

import ctypes
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.cases import FLASHINFER, FLASHINFER_LARGEST
from benchmarks.fused import NormCase
from torch_mscc._bench import symmetric
from torch_mscc._bench.agreement import Unable
from torch_mscc._bench.contenders import Contender, Method
from torch_mscc._bench.operations import Buffers, Case

LIBRARY = Path(__file__).resolve().parent.parent / "build/flashinfer/flashinfer.so"
ROW_ELEMENTS, BLOCKS_PER_ROW = 8192, (1, 2, 4, 8)
FLAG_BYTES = 1 << 20


class Call(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("workspace", "input", "output")),
        *((name, ctypes.c_void_p) for name in ("residual", "residual_output", "weight", "stream")),
        *((name, ctypes.c_int) for name in ("rank", "ranks", "rows", "row_elements")),
        *((name, ctypes.c_int) for name in ("blocks_per_row", "one_shot")),
    )


class FlashInfer(Contender):
    """One shot and two shot, each with several grids. Tensors are ordinary ones."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(FLASHINFER, FLASHINFER)
        if not LIBRARY.exists():
            raise Unable("`make flashinfer` has not built it")
        self.entry = ctypes.CDLL(str(LIBRARY)).flashinfer_all_reduce
        self.entry.restype = ctypes.c_char_p
        # Each rank has a buffer for two shot, its flags, and three buffers for one shot, in which
        # a negative zero stands for a value that has not come yet.
        ranks = dist.get_world_size()
        each = ranks * FLASHINFER_LARGEST
        self.memory, self.handle = symmetric.allocate(device, ranks, 4 * each + FLAG_BYTES)
        self.memory.zero_()[each + FLAG_BYTES :].view(torch.bfloat16).fill_(-0.0)
        self.counters = torch.tensor([0, 0, 0, each, 0], dtype=torch.int32, device=device)
        parts = [
            base + at for at in (0, each, each + FLAG_BYTES) for base in self.handle.buffer_ptrs
        ]
        self.workspace = torch.tensor([*parts, self.counters.data_ptr()], device=device)
        torch.cuda.synchronize()

    def methods(self, case: Case) -> list[Method]:
        buffers = Buffers(case.buffers.input, torch.empty_like(case.expected))
        more = (case.residual, case.residual_out, case.weight) if isinstance(case, NormCase) else ()
        row = len(more[-1]) if more else min(buffers.input.numel(), ROW_ELEMENTS)
        rows = buffers.input.numel() // row
        return [
            Method(
                buffers,
                partial(
                    self._run, buffers, more, case.rank, case.world, rows, row, blocks, one_shot
                ),
                f"{'one' if one_shot else 'two'} shot, {blocks} blocks a row",
            )
            for one_shot in ((True, False) if rows % case.world == 0 else (True,))
            for blocks in (BLOCKS_PER_ROW if row >= ROW_ELEMENTS // 2 else (1,))
        ]

    def _run(self, buffers: Buffers, more: tuple[torch.Tensor, ...], *numbers: int) -> None:
        pointers = [
            one.data_ptr() for one in (self.workspace, buffers.input, buffers.output, *more)
        ]
        pointers += [0] * (3 - len(more))
        call = Call(*pointers, torch.cuda.current_stream().cuda_stream, *numbers)
        if complaint := self.entry(ctypes.byref(call)):
            raise Unable(complaint.decode())
