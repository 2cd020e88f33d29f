"""All-reduce for small messages: each rank sends all to all, as packets within a node."""

from torch_mscc import plans


@plans.program("allreduce")
def all_pairs_packets(s: plans.Schedule) -> None:
    terms = {rank: rank.offer(rank.input[0], s.ranks, packets=True) for rank in s.ranks}
    for rank in s.ranks:
        rank.meet(rank.far)  # packets need no signal
        rank.reduce(rank.output[0], [terms[peer][rank] for peer in s.ranks])
