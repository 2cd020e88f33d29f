"""All-reduce in two levels: within each node, then along rails, so few bytes cross the network.

A rail is the ranks that have the same place in their nodes. It carries one chunk.
"""

from torch_mscc import plans


@plans.program("allreduce")
def two_level(s: plans.Schedule) -> None:
    rails = [[node[place] for node in s.nodes] for place in range(min(map(len, s.nodes)))]
    s.cut(len(rails))
    owners = [(owner, chunk) for chunk, rail in enumerate(rails) for owner in rail]
    terms = {
        owner: [rank.offer(rank.input[chunk], [owner])[owner] for rank in s.nodes[owner.node]]
        for owner, chunk in owners
    }
    for rank in s.ranks:
        rank.meet(rank.mates)

    partial = {}
    for owner, chunk in owners:
        owner.reduce(of_node := owner.scratch(), terms[owner])
        partial[owner] = owner.offer(of_node, rails[chunk])
    total = {owner: owner.scratch() for owner, _ in owners}
    for owner, chunk in owners:
        owner.meet(peer for peer in rails[chunk] if peer is not owner)
        owner.reduce(total[owner], [partial[peer][owner] for peer in rails[chunk]])

    for rank in s.ranks:
        rank.meet(rank.mates)
        for chunk, rail in enumerate(rails):
            rank.take(rank.output[chunk], total[rail[rank.node]])
