"""Seeded programs that mix threads, batches, strided and aliased tensors, rebinding and
asynchronous calls. Each rank also plays all ranks' part on plain tensors, and compares."""

import contextlib
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from helpers import assert_equal, group_with, rank, size

STEPS = 60


class Program:
    """The same choices on every rank. `memory` is this rank's, `reference[r]` is rank r's."""

    def __init__(self, seed, device, group):
        self.draw, self.group, self.device = random.Random(seed), group, device
        self.count = self.draw.choice([6, 250, 20_000])
        generator = torch.Generator().manual_seed(seed)
        self.reference = torch.randint(
            1 << 40, (size(), 8 * size() * self.count), generator=generator
        )
        self.memory, self.pending = self.reference[rank()].to(device, copy=True), []

    def place(self, count, within=None):
        """A function that finds `count` elements in a rank's memory. Places often overlap."""
        first, end = within or (0, len(self.memory))
        step = self.draw.choice([1, 1, 2])
        start = self.draw.randrange(first, end - step * count + 1)
        if not within and self.draw.random() < 0.4:
            start = self.draw.choice([0, self.count])
        return lambda memory: memory[start : start + step * count : step]

    def values(self, place):
        return [place(memory).clone() for memory in self.reference]

    def store(self, place, of_rank):
        for peer, memory in enumerate(self.reference):
            place(memory).copy_(of_rank(peer))

    def rebind(self, tensors):
        for tensor in tensors:
            if self.draw.random() < 0.5:
                tensor.data = torch.full_like(tensor, -1)

    def call(self, function, tensors, *arguments):
        asynchronous = self.draw.random() < 0.7
        work = function(*tensors, *arguments, group=self.group, async_op=asynchronous)
        self.pending += [work] if asynchronous else []
        self.rebind(t for one in tensors for t in (one if isinstance(one, list) else [one]))

    def settle(self):
        self.draw.shuffle(self.pending)
        while self.pending:
            self.pending.pop().wait()
        assert_equal(self.memory, self.reference[rank()])

    # ---- Collectives. Each reads all its inputs, and then writes its outputs in their order.

    def all_reduce(self):
        place = self.place(self.count)
        self.call(dist.all_reduce, [place(self.memory)])
        total = sum(self.values(place))
        self.store(place, lambda _: total)

    def all_reduce_coalesced(self):
        places = [self.place(self.count) for _ in range(2)]
        places.append(self.draw.choice(places))
        self.call(dist.all_reduce_coalesced, [[place(self.memory) for place in places]])
        for place, total in zip(places, [sum(self.values(p)) for p in places], strict=True):
            self.store(place, lambda _, total=total: total)

    def broadcast(self):
        place, root = self.place(self.count), self.draw.randrange(size())
        self.call(dist.broadcast, [place(self.memory)], root)
        values = self.values(place)
        self.store(place, lambda _: values[root])

    def all_gather(self):
        outputs, source = [self.place(self.count) for _ in range(size())], self.place(self.count)
        self.call(dist.all_gather, [[one(self.memory) for one in outputs], source(self.memory)])
        for output, value in zip(outputs, self.values(source), strict=True):
            self.store(output, lambda _, value=value: value)

    def all_gather_a_temporary(self):
        output, first = self.place(size() * self.count), self.draw.randrange(1000)
        own = torch.full((self.count,), first + rank(), device=self.device)
        self.call(dist.all_gather_into_tensor, [output(self.memory), own])
        del own
        torch.full((self.count,), -2, device=self.device)
        self.store(output, lambda _: (first + torch.arange(size())).repeat_interleave(self.count))

    def reduce_scatter(self):
        output, source = self.place(self.count), self.place(size() * self.count)
        self.call(dist.reduce_scatter_tensor, [output(self.memory), source(self.memory)])
        parts = sum(self.values(source)).chunk(size())
        self.store(output, lambda peer: parts[peer])

    def all_to_all(self):
        output, source = (self.place(size() * self.count) for _ in range(2))
        self.call(dist.all_to_all_single, [output(self.memory), source(self.memory)])
        parts = [value.chunk(size()) for value in self.values(source)]
        self.store(output, lambda peer: torch.cat([theirs[peer] for theirs in parts]))

    def collectives(self):
        steps = [self.all_reduce, self.all_reduce_coalesced, self.broadcast, self.all_gather]
        steps += [self.all_gather_a_temporary, self.reduce_scatter, self.all_to_all, self.settle]
        return [*self.draw.choices(steps, k=STEPS), self.settle]

    # ---- Transfers

    def abandon_a_batch(self):
        with (
            contextlib.suppress(KeyError),
            dist._coalescing_manager(self.group, self.memory.device),
        ):
            dist.isend(self.memory, (rank() + 1) % size(), self.group)
            raise KeyError

    def shift(self):
        """Receives have places of their own, which sends may read."""
        operations, moves, share = [], [], len(self.memory) // 3
        for i in range(self.draw.randint(1, 3)):
            source = self.place(self.count)
            target = self.place(self.count, (i * share, (i + 1) * share))
            distance, tag = self.draw.randrange(1, size()), self.draw.randrange(3)
            ends = [(dist.isend, source, distance), (dist.irecv, target, -distance)]
            for operation, place, way in self.draw.sample(ends, 2):
                peer = (rank() + way) % size()
                operations.append(dist.P2POp(operation, place(self.memory), peer, self.group, tag))
            moves.append((target, distance, self.values(source)))
        self.pending += dist.batch_isend_irecv(operations)
        self.rebind(operation.tensor for operation in operations)
        for target, distance, values in moves:
            self.store(target, lambda peer, d=distance, v=values: v[(peer - d) % size()])
        self.settle()

    def transfers(self):
        return self.draw.choices([self.shift, self.abandon_a_batch], [4, 1], k=STEPS + 1)


def play(role, seed, device, group, own_turn, next_turn):
    on_own_stream = contextlib.nullcontext()
    if device == "cuda":
        torch.cuda.set_device(rank() % torch.cuda.device_count())
        on_own_stream = torch.cuda.stream(torch.cuda.Stream())
    with on_own_stream:
        for step in role(Program(seed, device, group)):
            assert own_turn.acquire(timeout=40), "another thread has failed"
            step()
            next_turn.release()


@pytest.mark.ranks(2, 3, "2+1")
@pytest.mark.parametrize("seed", range(4))
def test_a_mixed_program_gives_the_values_of_its_reference(device, seed):
    """On the CPU the threads run freely. On a GPU their streams can share a work queue, so they
    make their calls in one order on all ranks, as programs must."""
    interval = sys.getswitchinterval()
    turns = [threading.Semaphore(STEPS + 1 if device == "cpu" else int(i == 0)) for i in range(3)]
    with group_with() as shared, group_with() as other, ThreadPoolExecutor(3) as threads:
        roles = [
            (Program.collectives, shared),
            (Program.transfers, shared),
            (Program.collectives, other),
        ]
        sys.setswitchinterval(1e-5)
        try:
            outcomes = [
                threads.submit(play, role, 3 * seed + i, device, group, turns[i], turns[i - 2])
                for i, (role, group) in enumerate(roles)
            ]
            for outcome in outcomes:
                outcome.result()
        finally:
            sys.setswitchinterval(interval)
