"""All-reduce round a ring: each chunk goes round once to be summed, and again to be passed on.

python -m torch_mscc plan examples/plans/ring.py --ranks 4 --draw
"""

from torch_mscc import plans


@plans.program("allreduce")
def ring(s: plans.Schedule) -> None:
    n = s.cut(len(s.ranks))
    held = {rank: rank.input[rank] for rank in s.ranks}
    for hop in range(1, 2 * n - 1):
        arrived: dict[plans.Rank, plans.Chunk] = {}
        for rank in s.ranks:
            right = s.ranks[(rank.number + 1) % n]
            arrived |= rank.offer(held[rank], [right])
            rank.signal(right)
        for rank in s.ranks:
            chunk = (rank.number - hop) % n
            rank.wait(s.ranks[rank.number - 1])
            held[rank] = rank.output[chunk]
            if hop < n:
                rank.reduce(held[rank], [arrived[rank], rank.input[chunk]])
            else:
                rank.take(held[rank], arrived[rank])
