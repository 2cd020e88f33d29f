"""All-gather with two teams: while one fetches the peers' blocks, the other shows this rank's."""

from torch_mscc import plans


@plans.program("allgather")
def all_gather(s: plans.Schedule) -> None:
    shown = {}
    for rank in s.ranks:
        shower = rank.team(1)
        shown[rank] = shower.offer(rank.input[0], rank.peers)
        shower.signal(rank.peers)
        shower.copy(rank.output[rank, 0], rank.input[0])
        shower.wait(rank.peers)  # until they have fetched it
    for rank in s.ranks:
        showers = [peer.team(1) for peer in rank.peers]
        rank.wait(showers)
        for peer in rank.peers:
            rank.take(rank.output[peer, 0], shown[peer][rank])
        rank.signal(showers)
