"""Seeded random calls, with every value checked: all operations, sizes, offsets and delays,
blocking and not, and on a GPU replayed graphs between them.

    python tests/support/soak.py --device cpu --ranks 3 --calls 1000000

Every rank holds every rank's data, so no check relies on the backend.
"""

import argparse
import collections
import os
import random
import sys
import time

import torch
import torch.distributed as dist
from helpers import rank, size
from torch.distributed import ReduceOp

import torch_mscc
from torch_mscc import _launch

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int64, torch.uint8)
MOST_COUNTS = {1: 8, 50: 30, 2000: 40, 40_000: 20, 400_000: 2}  # and how often each is drawn
GUARD, PENDING = 16, 4


class Data:
    """Whole numbers from 1 to 7, a row for each rank, and what each reduction makes of them."""

    def __init__(self, dtype, device, seed):
        shape = (size(), max(MOST_COUNTS) * (size() + 1))
        self.numbers = torch.randint(7, shape, generator=torch.Generator().manual_seed(seed))
        self.numbers = self.numbers.to(device, torch.uint8)
        self.rows = torch.empty(shape, dtype=dtype, device=device)
        self.reduced = {
            op: self.rows[0].clone() for op in (ReduceOp.SUM, ReduceOp.MAX, ReduceOp.MIN)
        }
        self.change()

    def change(self):
        """In place, so that a replay cannot pass on what the one before it left behind."""
        numbers = self.numbers.add_(1).remainder_(7) + 1
        self.rows.copy_(numbers)
        self.reduced[ReduceOp.SUM].copy_(numbers.sum(0, dtype=torch.uint8))
        self.reduced[ReduceOp.MAX].copy_(numbers.amax(0))
        self.reduced[ReduceOp.MIN].copy_(numbers.amin(0))


class Call:
    """What `agreed` draws is the same on all ranks. Offsets are each rank's `own`."""

    def __init__(self, data, agreed, own):
        self.agreed, self.own, self.buffers = agreed, own, []
        self.count = agreed.randint(0, agreed.choices(list(MOST_COUNTS), MOST_COUNTS.values())[0])
        self.root, self.op = agreed.randrange(size()), agreed.choice(list(data.reduced))
        start = agreed.randrange(max(MOST_COUNTS))
        self.rows, self.reduced = data.rows[:, start:], data.reduced[self.op][start:]
        self.operation = agreed.choice(OPERATIONS)
        self.run = self.operation(self)

    def __str__(self):
        return f"{self.operation.__name__}({self.count}, {self.rows.dtype}, {self.op}, {self.root})"

    def block(self, sender, index=0, count=None):
        """`sender` None is the reduction of all."""
        row = self.reduced if sender is None else self.rows[sender]
        return row.narrow(0, index * self.count, self.count if count is None else count)

    def buffer(self, before=None, after=None):
        after = before if after is None else after
        start = GUARD + self.own.randrange(16)
        whole = self.rows.new_empty(start + after.numel() + GUARD)
        view = whole[start:-GUARD]
        shaped = view if after.dim() == 1 else view.view(after.shape)
        self.buffers.append((whole, shaped, before, after))
        return view

    def counts(self, how_many):
        return [self.count // self.agreed.choice((1, 2, 100, 10**9)) for _ in range(how_many)]

    def start(self, asynchronous):
        for whole, view, before, _ in self.buffers:
            whole.zero_()
            if before is not None:
                view.copy_(before)
        self.work = self.run(async_op=asynchronous)

    def finish(self, wrong):
        """Adds the number of wrong elements to `wrong`, those beside the buffers included."""
        for work in self.work if isinstance(self.work, list) else [self.work]:
            if work:
                work.wait()
        self.work = None
        for whole, view, _, after in self.buffers:
            view.sub_(after)
            wrong += whole.count_nonzero()


def bound(function, *arguments):
    return lambda **options: function(*arguments, **options)


def all_reduce(c):
    return bound(dist.all_reduce, c.buffer(c.block(rank()), c.block(None)), c.op)


def reduce(c):
    after = c.block(None) if rank() == c.root else None
    return bound(dist.reduce, c.buffer(c.block(rank()), after), c.root, c.op)


def broadcast(c):
    return bound(dist.broadcast, c.buffer(c.block(rank()), c.block(c.root)), c.root)


def reduce_scatter(c):
    inputs = c.buffer(c.block(rank(), 0, size() * c.count))
    return bound(dist.reduce_scatter_tensor, c.buffer(after=c.block(None, rank())), inputs, c.op)


def reduce_scatter_uneven(c):
    counts = c.counts(size())
    inputs = [c.buffer(c.block(rank(), peer, count)) for peer, count in enumerate(counts)]
    output = c.buffer(after=c.block(None, rank(), counts[rank()]))
    return bound(dist.reduce_scatter, output, inputs, c.op)


def all_gather(c):
    outputs = c.buffer(after=c.rows[:, : c.count])
    return bound(dist.all_gather_into_tensor, outputs, c.buffer(c.block(rank())))


def all_gather_uneven(c):
    counts = c.counts(size())
    outputs = [c.buffer(after=c.block(peer, 0, count)) for peer, count in enumerate(counts)]
    return bound(dist.all_gather, outputs, c.buffer(c.block(rank(), 0, counts[rank()])))


def gather(c):
    outputs = (
        [c.buffer(after=c.block(peer)) for peer in range(size())] if rank() == c.root else None
    )
    return bound(dist.gather, c.buffer(c.block(rank())), outputs, c.root)


def scatter(c):
    inputs = (
        [c.buffer(c.block(c.root, peer)) for peer in range(size())] if rank() == c.root else None
    )
    return bound(dist.scatter, c.buffer(after=c.block(c.root, rank())), inputs, c.root)


def all_to_all(c):
    outputs = c.buffer(after=c.rows[:, rank() * c.count :][:, : c.count])
    return bound(dist.all_to_all_single, outputs, c.buffer(c.block(rank(), 0, size() * c.count)))


def all_to_all_uneven(c):
    counts, peers = [c.counts(size()) for _ in range(size())], range(size())
    outputs = [c.buffer(after=c.block(peer, rank(), counts[peer][rank()])) for peer in peers]
    inputs = [c.buffer(c.block(rank(), peer, counts[rank()][peer])) for peer in peers]
    return bound(dist.all_to_all, outputs, inputs)


def send_and_receive(c):
    hop = c.agreed.randrange(1, size())
    sender = (rank() - hop) % size()
    transfers = [
        dist.P2POp(dist.isend, c.buffer(c.block(rank())), (rank() + hop) % size()),
        dist.P2POp(dist.irecv, c.buffer(after=c.block(sender)), sender),
    ]
    return lambda async_op: dist.batch_isend_irecv(transfers)


def barrier(c):
    return dist.barrier


OPERATIONS = (
    all_reduce, all_reduce, reduce, broadcast, reduce_scatter, reduce_scatter_uneven, all_gather,
    all_gather_uneven, gather, scatter, all_to_all, all_to_all_uneven, send_and_receive, barrier,
)  # fmt: skip


class Soak:
    def __init__(self, device, seed):
        self.device, self.agreed = device, random.Random(seed)
        self.own = random.Random(f"{seed} {rank()}")
        self.data = [Data(dtype, device, seed + i) for i, dtype in enumerate(DTYPES)]
        self.wrong = torch.zeros((), dtype=torch.int64, device=device)
        self.pending, self.graphs = collections.deque(), collections.deque(maxlen=8)
        self.recent, self.made = collections.deque(maxlen=100), collections.Counter()

    def call(self, data):
        call, asynchronous = Call(data, self.agreed, self.own), self.own.random() < 0.3
        call.start(asynchronous)
        self.pending.append(call)
        self.recent.append(call)
        self.finish(PENDING if asynchronous else 0)
        return call

    def finish(self, but=0):
        while len(self.pending) > but:
            self.pending.popleft().finish(self.wrong)

    def capture(self):
        self.finish()
        data, graph = self.agreed.choice(self.data), torch.cuda.CUDAGraph()
        graph.capture_begin()
        calls = [self.call(data) for _ in range(self.agreed.randint(1, 8))]
        self.finish()
        graph.capture_end()
        self.graphs.append((graph, data, calls))

    def replay(self):
        self.finish()
        graph, data, calls = self.agreed.choice(self.graphs)
        data.change()
        graph.replay()
        self.made["replayed"] += len(calls)

    def dawdle(self):
        if self.own.random() < 0.003:
            time.sleep(self.own.random() * 0.002)
        if self.device == "cuda" and self.own.random() < 0.02:
            torch.cuda._sleep(self.own.randrange(500_000))
        if self.device == "cuda" and self.own.random() < 0.0005:
            torch.cuda.empty_cache()

    def check(self):
        wrong = int(self.wrong)
        torch_mscc.check()
        assert wrong == 0, f"{wrong} wrong elements in {', '.join(map(str, self.recent))}"

    def run(self, calls):
        while self.made.total() < calls:
            for _ in range(50):
                self.dawdle()
                choice = self.agreed.random() if self.device == "cuda" else 1
                if choice < 0.003:
                    self.capture()
                elif choice < 0.15 and self.graphs:
                    self.replay()
                else:
                    self.call(self.agreed.choice(self.data))
                    self.made["eager"] += 1
            self.check()
        self.finish()
        self.check()


def soak(device, calls, seed):
    """Returns how many calls were eager and how many replayed."""
    with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
        (state := Soak(device, seed)).run(calls)
    return dict(state.made)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    for name, default in (("ranks", 3), ("nodes", 1), ("calls", 100_000), ("seed", 1)):
        parser.add_argument(f"--{name}", type=int, default=default)
    given = parser.parse_args()
    if "RANK" not in os.environ:
        command = [sys.executable, "-Wignore::FutureWarning", *sys.argv]
        sys.exit(_launch.run_ranks(command, given.ranks, given.nodes))
    if given.device == "cuda":
        torch.cuda.set_device(rank() % torch.cuda.device_count())
    dist.init_process_group("mscc")
    began = time.monotonic()
    made = soak(given.device, given.calls, given.seed)
    dist.barrier()
    if rank() == 0:
        paths = torch_mscc.stats()["calls"][given.device]
        print(f"{size()} ranks, {made} in {time.monotonic() - began:.0f} s, none wrong: {paths}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
