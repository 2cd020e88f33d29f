"""Dispatch and then combine. The experts do nothing: a rank's results are what it has received."""

import ctypes
import functools
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from benchmarks import flashinfer
from benchmarks.cases import COPY, FLASHINFER_MOE
from torch_mscc import moe
from torch_mscc._bench import gpu, symmetric
from torch_mscc._bench.agreement import Unable
from torch_mscc._bench.contenders import OURS, Contender, Group, Method
from torch_mscc._bench.operations import Buffers, Case
from torch_mscc._bench.timing import Timing

EXPERTS, TOP_K, HIDDEN = 256, 8, 7168  # as in flashinfer_moe.cu
FLASHINFER_LIBRARY = flashinfer.LIBRARY.with_name("flashinfer_moe.so")
# It has a block for each token, and all of them wait for peers. More could fill a shared GPU.
FLASHINFER_MOST_ROWS = 256

_copy_rate = functools.cache(gpu.copy_rate)


@dataclass
class _Checked(Buffers):
    expected: Tensor
    is_captured: bool = False


class MoeCase(Case):
    """Every rank has `tokens` random tokens, each for TOP_K experts at random."""

    def __init__(self, tokens: int, device: torch.device) -> None:
        self.op, self.dtype, self.device = "dispatch and combine", torch.bfloat16, device
        self.rank, self.world = dist.get_rank(), dist.get_world_size()
        generator = torch.Generator(device).manual_seed(self.rank)
        self.values = torch.randn(tokens, HIDDEN, generator=generator, device=device).bfloat16()
        self.size = self.values.nbytes
        scores = torch.rand(tokens, EXPERTS, generator=generator, device=device)
        self.weights, ids = scores.topk(TOP_K)
        self.ids = ids.int()
        has_any = torch.zeros(tokens, self.world, device=device)
        self.copies = has_any.scatter_(1, ids // (EXPERTS // self.world), 1).sum(1, keepdim=True)

    def new_buffers(self, copies: Tensor | int) -> _Checked:
        """For a method that sums that many copies of each token."""
        expected = (self.values.float() * copies).bfloat16()
        return _Checked(self.values.clone(), torch.empty_like(expected), expected)

    def is_right(self, buffers: Buffers) -> bool:
        assert isinstance(buffers, _Checked)
        return torch.allclose(buffers.output, buffers.expected, rtol=0.03)

    def as_a_copy(self, ours: Group) -> Timing:
        """At the rate of a large copy: dispatch reads and writes each row that travels, and combine
        reads it again and writes each sum. The zeros of empty rows are not counted."""
        dist.all_reduce(rows := 3 * self.copies.sum() + len(self.values))
        microseconds = float(rows) * self.values[0].nbytes / _copy_rate() / 1000
        return Timing(Group(COPY, COPY, ours.group), [microseconds], "")


class Dispatching(Group):
    def __init__(self, ours: Group) -> None:
        super().__init__(OURS, OURS, ours.group)

    def methods(self, case: Case) -> list[Method]:
        assert isinstance(case, MoeCase)
        buffers = case.new_buffers(case.copies)
        dispatcher = moe.Dispatcher(EXPERTS, TOP_K, HIDDEN, len(case.values), group=self.group)

        def call() -> None:
            got = dispatcher.dispatch(buffers.input, case.ids, case.weights)
            out = dispatcher.combine(got.tokens, got)
            if not buffers.is_captured:  # the first graph is the one that is checked
                buffers.output, buffers.is_captured = out, torch.cuda.is_current_stream_capturing()

        return [Method(buffers, call)]


class GatherAndScatter(Group):
    """Of the tokens alone. An engine would gather their ids and weights too."""

    def __init__(self, peer: Contender) -> None:
        assert isinstance(peer, Group)
        super().__init__(peer.kind, peer.name, peer.group)

    def methods(self, case: Case) -> list[Method]:
        assert isinstance(case, MoeCase)
        buffers, gathered = case.new_buffers(case.world), case.values.repeat(case.world, 1)

        def call() -> None:
            dist.all_gather_into_tensor(gathered, buffers.input, group=self.group)
            dist.reduce_scatter_tensor(buffers.output, gathered, group=self.group)

        return [Method(buffers, call)]


class Call(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("workspaces", "tokens", "ids", "weights")),
        *((name, ctypes.c_void_p) for name in ("output", "stream")),
        *((name, ctypes.c_int) for name in ("rank", "ranks", "token_count", "overlaps")),
    )


class OneSided(Contender):
    """FlashInfer's all-to-all. Its results stay in its workspace, so that it copies nothing."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(FLASHINFER_MOE, FLASHINFER_MOE)
        if not FLASHINFER_LIBRARY.exists():
            raise Unable("`make flashinfer` has not built it")
        library = ctypes.CDLL(str(FLASHINFER_LIBRARY))
        self.entry, ranks = library.flashinfer_dispatch_and_combine, dist.get_world_size()
        self.entry.restype = ctypes.c_char_p
        self.memory, handle = symmetric.allocate(
            device, ranks, library.flashinfer_workspace_bytes()
        )
        self.memory.zero_()
        self.workspaces = (ctypes.c_void_p * ranks)(*handle.buffer_ptrs)
        torch.cuda.synchronize()

    def methods(self, case: Case) -> list[Method]:
        assert isinstance(case, MoeCase)
        if len(case.values) * case.world > FLASHINFER_MOST_ROWS:
            return []
        buffers = case.new_buffers(case.copies)

        def call(overlaps: bool) -> None:
            tensors = (buffers.input, case.ids, case.weights, buffers.output)
            arguments = Call(
                ctypes.addressof(self.workspaces),
                *(tensor.data_ptr() for tensor in tensors),
                torch.cuda.current_stream().cuda_stream,
                *(case.rank, case.world, len(case.values), overlaps),
            )
            if complaint := self.entry(ctypes.byref(arguments)):
                raise Unable(complaint.decode())

        return [
            Method(buffers, functools.partial(call, overlaps), "with PDL" * overlaps)
            for overlaps in (False, True)
        ]
