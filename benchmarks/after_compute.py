"""One call after a long kernel, during which a proxy has nothing to do.

All ranks share a GPU, so its clock ends their kernels at the same moment. The time is from then
until a kernel after the call starts.
"""

import functools

import torch
import torch.distributed as dist

import torch_mscc
from torch_mscc._bench import gpu
from torch_mscc._bench.agreement import largest
from torch_mscc._bench.contenders import Group
from torch_mscc._bench.timing import Timing

COMPUTE_NANOSECONDS, ROUNDS = 500_000_000, 7
SOURCE = r"""
#include <mscc_device.h>

MSCC_GLOBAL wait_and_stamp(const long long *until, long long *stamp) {
    long long now;
    const long long end = until ? *until : 0;
    do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)); while (now < end);
    *stamp = now;
}
"""


def measure(contender: Group, size: int, graph: bool) -> Timing:
    kernel = functools.partial(torch_mscc.compile_kernel(SOURCE, "wait_and_stamp"), threads=1)
    values = torch.randn(size // 2, dtype=torch.bfloat16, device="cuda")
    until, stamp = torch.zeros(2, 1, dtype=torch.int64, device="cuda")

    def step() -> None:
        kernel(until, stamp)
        dist.all_reduce(values, group=contender.group)
        kernel(None, stamp)

    step()
    run, rounds = gpu.captured(step) if graph else step, []
    for _ in range(ROUNDS):
        values.normal_()
        dist.all_reduce(torch.add(stamp, COMPUTE_NANOSECONDS, out=until), dist.ReduceOp.MAX)
        torch.cuda.synchronize()
        run()
        rounds.append(int(stamp - until) / 1000)
    return Timing(contender, largest(rounds), "")
