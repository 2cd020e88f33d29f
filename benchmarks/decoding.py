"""A step of tensor-parallel decoding through Llama-like layers, with two all-reduces in each.

Ours are fused with the residual add and the norm. A peer's are followed by torch's two kernels.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.cases import Task
from benchmarks.comparison import require_close
from torch_mscc import ops
from torch_mscc._bench import gpu
from torch_mscc._bench.agreement import everywhere
from torch_mscc._bench.contenders import OURS, Group
from torch_mscc._bench.timing import Entry

LAYERS, HEADS, CONTEXT, STEPS = 4, 32, 128, 8
SHAPES = {"cuda": (4096, 14336, torch.bfloat16), "cpu": (256, 896, torch.float32)}  # hidden, MLP
ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]  # cuDNN's would take seconds to compile
EPS = 1e-6

# From a partial sum, the residual and a weight to the next normalised input and residual.
Reduce = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


class Layer:
    """One rank's heads, and its share of the MLP's width."""

    def __init__(self, batch: int, device: torch.device) -> None:
        (hidden, mlp, dtype), world = SHAPES[device.type], dist.get_world_size()
        random = partial(torch.randn, dtype=dtype, device=device)
        self.qkv = random(3 * hidden // world, hidden) / hidden**0.5
        self.out = random(hidden, hidden // world) / hidden**0.5
        self.gate_up = random(2 * mlp // world, hidden) / hidden**0.5
        self.down = random(hidden, mlp // world) / mlp**0.5
        self.norms = torch.ones(2, hidden, dtype=dtype, device=device)
        self.cache = random(2, batch, HEADS // world, CONTEXT, hidden // HEADS)

    def __call__(self, normed: Tensor, state: Tensor, reduce: Reduce) -> tuple[Tensor, Tensor]:
        _, batch, heads, _, head_width = self.cache.shape
        qkv = functional.linear(normed, self.qkv)
        qkv = qkv.view(batch, 3, heads, 1, head_width).transpose(0, 1)
        self.cache[:, :, :, -1:] = qkv[1:]
        with sdpa_kernel(ATTENTION):
            attended = functional.scaled_dot_product_attention(qkv[0], self.cache[0], self.cache[1])
        update = functional.linear(attended.reshape(batch, -1), self.out)
        normed, state = reduce(update, state, self.norms[0])
        gate, up = functional.linear(normed, self.gate_up).chunk(2, 1)
        return reduce(
            functional.linear(functional.silu(gate) * up, self.down), state, self.norms[1]
        )


def _unfused(all_reduce: Callable[[Tensor], object]) -> Reduce:
    def reduce(update: Tensor, state: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        all_reduce(update)
        state = state + update
        return functional.rms_norm(state, weight.shape, weight, EPS), state

    return reduce


def _sum_gathered(partial_sum: Tensor) -> None:
    """What an all-reduce should give, without one."""
    parts = partial_sum.new_empty(dist.get_world_size(), *partial_sum.shape)
    dist.all_gather_into_tensor(parts.flatten(0, 1), partial_sum)
    partial_sum.copy_(parts.sum(0))


class Workload:
    def __init__(self, task: Task, device: torch.device) -> None:
        hidden, _, dtype = SHAPES[device.type]
        torch.manual_seed(0)
        self.input = torch.randn(task.size, hidden, dtype=dtype, device=device)
        self.output, self.graph = torch.empty_like(self.input), task.graph
        torch.manual_seed(1 + dist.get_rank())
        self.layers = [Layer(task.size, device) for _ in range(LAYERS)]
        if self.graph:  # loads the kernels, and gives that stream a cuBLAS workspace
            torch.cuda.synchronize()
            with torch.cuda.stream(gpu.capture_stream()):
                self._step(_unfused(lambda _: None))
            torch.cuda.synchronize()
        self._step(_unfused(_sum_gathered))
        self.expected = self.output.clone()

    def _step(self, reduce: Reduce) -> None:
        normed = state = self.input
        for layer in self.layers:
            normed, state = layer(normed, state, reduce)
        self.output.copy_(state)

    def _check(self, step: Callable[[], None]) -> None:
        self.output.zero_()
        step()
        require_close(self.output, self.expected)

    def entry(self, contender: Group) -> Entry:
        reduce = _unfused(partial(dist.all_reduce, group=contender.group))
        if contender.kind == OURS:
            reduce = partial(ops.all_reduce_rms_norm, eps=EPS, group=contender.group)
        eager = partial(self._step, reduce)
        everywhere(lambda: self._check(eager))
        step = everywhere(lambda: gpu.captured(eager)) if self.graph else eager
        everywhere(lambda: self._check(step))
        return Entry(contender, step, STEPS if self.graph else 1)
