"""All-reduce for large messages: each rank sums one chunk from all, and all fetch the sums."""

from torch_mscc import plans


@plans.program("allreduce")
def all_pairs(s: plans.Schedule) -> None:
    s.cut(len(s.ranks))
    terms = {(a, b): a.offer(a.input[b], [b])[b] for a in s.ranks for b in s.ranks}
    sums = {}
    for rank in s.ranks:
        rank.meet(rank.peers)
        total = rank.scratch()
        rank.reduce([rank.output[rank], total], [terms[peer, rank] for peer in s.ranks])
        sums[rank] = rank.offer(total, rank.peers)
        rank.meet(rank.peers)
    for rank in s.ranks:
        for peer in rank.peers:
            rank.take(rank.output[peer], sums[peer][rank])
