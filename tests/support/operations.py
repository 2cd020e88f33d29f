"""Each collective as a call on guarded buffers, which can be refilled, run and checked again."""

import torch
import torch.distributed as dist
from helpers import FILLER, assert_equal, data, rank, size

GUARD = 32


class Call:
    """`count` is the size of one rank's block. Buffers lie `offset` elements off alignment."""

    def __init__(self, operation, count, dtype, device, group=None, offset=0, root=0):
        self.count, self.dtype, self.device, self.offset, self.root = (
            count,
            dtype,
            device,
            offset,
            root,
        )
        self.name = f"{operation.__name__}({count=}, {dtype}, {offset=}, {root=})"
        self.key, self.storages, self.inputs, self.results = 0, [], [], []
        function, *arguments = operation(self)
        self.run = lambda **options: function(*arguments, group=group, **options)

    def block(self, sender, receiver=0, count=None):
        count = self.count if count is None else count
        return data(sender, count, self.dtype, (self.key, receiver), self.device)

    def summed(self, receiver=0, count=None):
        return sum(self.block(sender, receiver, count) for sender in range(size()))

    def row(self, sender):
        return torch.cat([self.block(sender, receiver) for receiver in range(size())])

    def column(self, receiver=0):
        return torch.cat([self.block(sender, receiver) for sender in range(size())])

    def buffer(self, count, before=None, after=None):
        start = GUARD + self.offset
        storage = torch.full((start + count + GUARD,), FILLER, dtype=self.dtype, device=self.device)
        self.storages.append((storage, start, count))
        view = storage[start : start + count]
        self.inputs.append((view, before or (lambda: torch.full_like(view, FILLER))))
        self.results.append((view, after or before))
        return view

    def fill(self, key):
        self.key = key
        for view, values in self.inputs:
            view.copy_(values())

    def check(self):
        try:
            for view, values in self.results:
                assert_equal(view, values())
            for storage, start, count in self.storages:
                guards = torch.cat([storage[:start], storage[start + count :]])
                assert bool((guards == FILLER).all()), "memory beside a buffer has changed"
        except AssertionError as error:
            raise AssertionError(f"{self.name}: {error}") from None

    def run_and_check(self, key=0):
        self.fill(key)
        self.run()
        self.check()


def own_input(c, receiver=0, count=None):
    count = c.count if count is None else count
    return c.buffer(count, lambda: c.block(rank(), receiver, count))


def output_from(c, sender, receiver=0, count=None):
    count = c.count if count is None else count
    return c.buffer(count, after=lambda: c.block(sender, receiver, count))


def all_reduce(c):
    return dist.all_reduce, c.buffer(c.count, lambda: c.block(rank()), c.summed)


def reduce(c):
    after = c.summed if rank() == c.root else None
    return dist.reduce, c.buffer(c.count, lambda: c.block(rank()), after), c.root


def broadcast(c):
    return (
        dist.broadcast,
        c.buffer(c.count, lambda: c.block(rank()), lambda: c.block(c.root)),
        c.root,
    )


def reduce_scatter(c):
    output = c.buffer(c.count, after=lambda: c.summed(rank()))
    return dist.reduce_scatter_tensor, output, c.buffer(c.count * size(), lambda: c.row(rank()))


def reduce_scatter_in_place(c):
    def after():
        return torch.cat(
            [c.summed(p) if p == rank() else c.block(rank(), p) for p in range(size())]
        )

    whole = c.buffer(c.count * size(), lambda: c.row(rank()), after)
    return dist.reduce_scatter_tensor, whole.view(size(), c.count)[rank()], whole


def reduce_scatter_uneven(c):
    counts = [c.count * peer // size() for peer in range(size())]
    output = c.buffer(counts[rank()], after=lambda: c.summed(rank(), counts[rank()]))
    return dist.reduce_scatter, output, [own_input(c, p, counts[p]) for p in range(size())]


def all_gather(c):
    return dist.all_gather_into_tensor, c.buffer(c.count * size(), after=c.column), own_input(c)


def all_gather_in_place(c):
    def before():
        return torch.cat([c.block(p) * (p == rank()) for p in range(size())])

    whole = c.buffer(c.count * size(), before, c.column)
    return dist.all_gather_into_tensor, whole, whole.view(size(), c.count)[rank()]


def all_gather_uneven(c):
    counts = [c.count * peer // size() for peer in range(size())]
    outputs = [output_from(c, peer, 0, counts[peer]) for peer in range(size())]
    return dist.all_gather, outputs, own_input(c, 0, counts[rank()])


def gather(c):
    outputs = [output_from(c, peer) for peer in range(size())] if rank() == c.root else None
    return dist.gather, own_input(c), outputs, c.root


def scatter(c):
    inputs = [own_input(c, peer) for peer in range(size())] if rank() == c.root else None
    return dist.scatter, output_from(c, c.root, rank()), inputs, c.root


def all_to_all(c):
    output = c.buffer(c.count * size(), after=lambda: c.column(rank()))
    return dist.all_to_all_single, output, c.buffer(c.count * size(), lambda: c.row(rank()))


def all_to_all_uneven(c):
    def count(sender, receiver):
        return (0, c.count, c.count // 50, c.count // 2)[(sender + 2 * receiver + c.root) % 4]

    outputs = [output_from(c, peer, rank(), count(peer, rank())) for peer in range(size())]
    return dist.all_to_all, outputs, [own_input(c, p, count(rank(), p)) for p in range(size())]


OPERATIONS = (
    all_reduce, reduce, broadcast, reduce_scatter, reduce_scatter_in_place, reduce_scatter_uneven,
    all_gather, all_gather_in_place, all_gather_uneven, gather, scatter, all_to_all,
    all_to_all_uneven,
)  # fmt: skip


SHAPES = (  # count, dtype, whether ranks lie at different offsets
    (0, torch.float32, False),
    (1, torch.bfloat16, True),
    (1031, torch.uint8, True),
    (4096, torch.float16, False),
    (40_001, torch.bfloat16, True),
    (150_016, torch.float32, False),
)


def calls(device, group, shapes=SHAPES):
    for index, (count, dtype, skewed) in enumerate(shapes):
        for operation in OPERATIONS:
            yield Call(operation, count, dtype, device, group, rank() * skewed, index % size())
