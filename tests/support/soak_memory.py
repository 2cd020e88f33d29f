"""Large calls between which each rank, at random and by itself, allocates, frees, empties torch's
cache, captures and replays. Every value is checked, and in the end all memory must be back.

    torchrun --standalone --nproc-per-node 3 tests/support/soak_memory.py --calls 50000

Nothing else may be using the GPU.
"""

import argparse
import collections
import os
import random
import time

import torch
import torch.distributed as dist
from helpers import MIB, eventually, mapped_bytes, rank, size

import torch_mscc

CALLS = [(op, count) for op in ("sum", "gather", "scatter") for count in (MIB, 2 * MIB + 12)]


class Rank:
    def __init__(self, seed):
        self.random, self.made = random.Random(f"{seed} {rank()}"), collections.Counter()
        self.pattern = torch.arange(3 * MIB * size(), device="cuda").remainder(251).float()
        self.wrong = torch.zeros((), dtype=torch.int64, device="cuda")
        self.stream = torch.cuda.Stream()
        self.kept, self.graphs, self.ballast = {}, {}, []

    def run(self, op, count, buffer):
        """`buffer` has a block for each rank, which holds that rank's input."""
        block = buffer[rank() * count : (rank() + 1) * count]
        if op == "sum":
            dist.all_reduce(buffer)
        elif op == "gather":
            dist.all_gather_into_tensor(buffer, block)
        else:
            dist.reduce_scatter_tensor(block, buffer)

    def check(self, op, count, buffer, step):
        pattern = self.pattern[: len(buffer)]
        if op == "gather":
            expected = (
                pattern.view(size(), -1) + torch.arange(size(), device="cuda")[:, None] + step
            )
        else:
            expected = (pattern + step) * size() + sum(range(size()))
        rows = slice(rank(), rank() + 1) if op == "scatter" else slice(None)
        self.wrong += (buffer.view(-1, count)[rows] != expected.view(-1, count)[rows]).sum()

    def allocate(self, count):
        offset = self.random.choice((0, 0, 4, 3 * MIB))
        return torch.empty(offset + count * size(), device="cuda")[offset:]

    def capture(self, op, count):
        """With a buffer of the graph's own pool, or an ordinary one."""
        buffer = self.allocate(count) if self.random.random() < 0.5 else None
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self.stream):
            graph.capture_begin()
            buffer = self.allocate(count) if buffer is None else buffer
            self.run(op, count, buffer)
            graph.capture_end()
        return graph, buffer

    def call(self, op, count, step):
        way = self.random.choices(("passing", "kept", "replayed"), (1, 5, 3))[0]
        self.made[way] += 1
        graph = None
        if way == "replayed":
            if (op, count) not in self.graphs:
                self.graphs[op, count] = self.capture(op, count)
            graph, buffer = self.graphs[op, count]
        elif way == "kept":
            if count not in self.kept:
                self.kept[count] = self.allocate(count)
            buffer = self.kept[count]
        else:
            buffer = self.allocate(count)
        torch.add(self.pattern[: len(buffer)], step + rank(), out=buffer)
        graph.replay() if graph else self.run(op, count, buffer)
        self.check(op, count, buffer, step)

    def disturb(self):
        chance = self.random.random()
        if chance < 0.005 and self.kept:
            del self.kept[self.random.choice(list(self.kept))]
        elif 0.005 <= chance < 0.01 and self.graphs:
            torch.cuda.synchronize()
            del self.graphs[self.random.choice(list(self.graphs))]
        elif 0.01 <= chance < 0.02:
            torch.cuda.empty_cache()
            self.made["emptied"] += 1
        elif 0.02 <= chance < 0.04:
            self.ballast = [*self.ballast[-3:], self.allocate(self.random.randrange(1, 4 * MIB))]


def run_calls(calls, seed):
    shared, own = random.Random(seed), Rank(seed)
    for step in range(calls):
        own.call(*shared.choice(CALLS), step % 1000)
        own.disturb()
    assert own.wrong.item() == 0, f"{own.wrong.item()} wrong elements"
    return own.made


def soak_memory(calls, seed):
    """Returns how often this rank did what."""
    side = dist.new_group(backend="gloo")

    def empty_everywhere():
        torch.cuda.empty_cache()
        dist.barrier(side)

    run_calls(200, seed + 1)  # CUDA keeps what it loads
    empty_everywhere()
    eventually(lambda: mapped_bytes() == 0)
    torch_mscc.trim()
    dist.barrier(side)
    free, before = torch.cuda.mem_get_info()[0], torch_mscc.stats()["calls"]["cuda"]
    dist.barrier(side)
    made = run_calls(calls, seed)
    empty_everywhere()
    eventually(lambda: mapped_bytes() == 0)
    eventually(lambda: free - torch.cuda.mem_get_info()[0] < 8 * MIB)
    made["bytes not back"] = free - torch.cuda.mem_get_info()[0]
    dist.barrier(side)
    made.update({path: n - before[path] for path, n in torch_mscc.stats()["calls"]["cuda"].items()})
    return made


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=50_000)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("mscc")
    began, made = time.monotonic(), soak_memory(arguments.calls, arguments.seed)
    print(f"rank {rank()}: no wrong value in {time.monotonic() - began:.0f} s: {dict(made)}")
    dist.destroy_process_group()
