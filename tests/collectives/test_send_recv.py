import threading
import time

import pytest
import torch
import torch.distributed as dist
from helpers import (
    MIB,
    assert_equal,
    assert_sums,
    capture,
    data,
    eventually,
    group_with,
    meet,
    rank,
    size,
    synchronize,
)

import torch_mscc


def message(sender, count, device, key=0, dtype=torch.float32):
    return data(sender, count, dtype, key, device)


def wait_all(works):
    for work in works:
        work.wait()


@pytest.mark.ranks(2, "1+1")
@pytest.mark.parametrize("pair_bytes", ["4K", "3.5M"])
def test_messages_of_any_size_and_alignment_arrive_in_order(device, pair_bytes):
    counts = (0, 1, 63, 64, 65, 513, 100_003, 5 * MIB + 1, 7)
    with group_with(pair_bytes=pair_bytes) as group:
        for sender in (0, 1):
            expected = [message(sender, n + 2, device, n, torch.uint8) for n in counts]
            if rank() == sender:
                wait_all([dist.isend(each[1:-1], 1 - sender, group) for each in expected])
                continue
            rooms = [torch.zeros(n + 6, dtype=torch.uint8, device=device) for n in counts]
            wait_all([dist.irecv(room[3:-3], sender, group) for room in rooms])
            for room, each in zip(rooms, expected, strict=True):
                assert_equal(room, torch.nn.functional.pad(each[1:-1], (3, 3)))


@pytest.mark.ranks(1, 3, "1+1")
def test_a_batch_may_receive_into_what_it_sends(device):
    count, right, left = 3 * MIB + 1, (rank() + 1) % size(), (rank() - 1) % size()
    tensor = torch.empty(count + 5, device=device)

    def pass_on():
        ops = [dist.P2POp(dist.irecv, tensor[5:], left), dist.P2POp(dist.isend, tensor[:-5], right)]
        wait_all(dist.batch_isend_irecv(ops))

    for key in range(1 + (device == "cuda")):
        run = capture(pass_on).replay if key else pass_on
        tensor[:-5] = message(rank(), count, device, key)
        run()
        assert_equal(tensor[5:], message(left, count, device, key))


@pytest.mark.ranks(1, 4, "2+2")
@pytest.mark.parametrize("repeats", [1, 40])
def test_a_batch_may_exchange_with_every_rank_and_itself(device, repeats):
    count = 2 * MIB // repeats + 1
    pairs = [(peer, key) for key in range(repeats) for peer in range(size())]
    inbox = {pair: torch.zeros(count, device=device) for pair in pairs}
    ops = [dist.P2POp(dist.isend, message(rank(), count, device, (p, key)), p) for p, key in pairs]
    ops += [dist.P2POp(dist.irecv, tensor, peer) for (peer, _), tensor in inbox.items()]
    wait_all(dist.batch_isend_irecv(ops))
    for (peer, key), tensor in inbox.items():
        assert_equal(tensor, message(peer, count, device, (rank(), key)))


@pytest.mark.ranks(2)
def test_a_rank_may_send_to_itself_outside_a_batch(device):
    sent, room = message(rank(), 3 * MIB, device), torch.zeros(3 * MIB, device=device)
    wait_all([dist.isend(sent, rank()), dist.irecv(room, rank())])
    assert_equal(room, sent)


@pytest.mark.ranks(2, "1+1")
@pytest.mark.parametrize("pieces", [1, 100])
def test_sends_that_fit_the_buffer_complete_with_no_receiver(device, pieces):
    parts = message(0, 2 * MIB, device).chunk(pieces)
    with group_with(pair_bytes="8 MiB") as group:
        for part in parts if rank() == 0 else ():
            dist.send(part, 1, group)
        synchronize(device)
        meet("sent")
        for part in parts if rank() == 1 else ():
            dist.recv(room := torch.zeros_like(part), 0, group)
            assert_equal(room, part)


@pytest.mark.ranks(3, "2+1")
def test_a_pending_receive_holds_up_no_collective_and_no_other_traffic(device):
    """Everything is done once beforehand, since CUDA loads a kernel only when the GPU is idle."""
    with group_with() as group:
        for pending in (False, True):
            late, room = torch.zeros(1000, device=device), torch.zeros(10, device=device)
            if rank() == 0 and pending:
                work = dist.irecv(late, 1, group)
            assert_sums(device, MIB, group=group)
            for sender, receiver in ((2, 0), (0, 2), (0, 1)):
                if rank() == sender:
                    dist.send(message(sender, 10, device), receiver, group)
                if rank() == receiver:
                    dist.recv(room, sender, group)
                    assert_equal(room, message(sender, 10, device))
        assert rank() != 0 or not work.is_completed()
        meet("all else is done")
        if rank() == 1:
            dist.send(message(1, 1000, device), 0, group)
        if rank() == 0:
            work.wait()
            assert_equal(late, message(1, 1000, device))


@pytest.mark.ranks(3, "2+1")
def test_the_first_transfer_needs_only_its_pair_and_no_call_from_the_peer(device):
    with group_with() as group:
        room = torch.zeros(10, device=device)
        work = dist.irecv(room, 1, group) if rank() == 0 else None
        meet("posted")
        if rank() == 1:
            dist.send(message(1, 10, device), 0, group)
        if work:
            work.wait()
            assert_equal(room, message(1, 10, device))


@pytest.mark.gpu
@pytest.mark.ranks(3, "2+1")
@pytest.mark.parametrize("peer_access", ["on", "off"])
def test_transfers_replay_in_a_graph_between_eager_ones(device, peer_access):
    after, before = (rank() + 1) % size(), (rank() - 1) % size()
    source, room, echo = (torch.zeros(2 * MIB + 1, device=device) for _ in range(3))
    with group_with(peer_access=peer_access) as group:

        def body():
            ops = [
                dist.P2POp(dist.isend, source, after, group),
                dist.P2POp(dist.irecv, room, before, group),
            ]
            wait_all(dist.batch_isend_irecv(ops))
            wait_all([dist.isend(room, before, group), dist.irecv(echo, after, group)])

        graph = capture(body)
        for key, step in enumerate((graph.replay, body, graph.replay, graph.replay)):
            source.copy_(message(rank(), len(source), device, key))
            step()
            assert_equal(room, message(before, len(source), device, key))
            assert_equal(echo, source)


@pytest.mark.gpu
@pytest.mark.ranks(2)
def test_a_link_that_began_in_host_memory_moves_to_the_gpus_under_a_graph(device):
    source, room = (torch.zeros(3 * MIB + 1, device=device) for _ in range(2))
    before = torch_mscc.stats()["scratch_bytes"]["cuda"]
    with group_with() as group:
        transfer = dist.isend if rank() == 0 else dist.irecv
        if rank() == 1:
            meet("sent")
        graph = capture(lambda: transfer([source, room][rank()], 1 - rank(), group).wait())
        if rank() == 0:
            meet("sent")
        for key in range(100):
            source.copy_(message(0, len(source), device, key))
            graph.replay()
            assert_equal([source, room][rank()], source)
        eventually(lambda: torch_mscc.stats()["scratch_bytes"]["cuda"] > before)
        meet("counted")


@pytest.mark.gpu
@pytest.mark.ranks(3)
def test_a_pending_receive_does_not_hold_up_the_opening_of_other_links(device):
    """Opening one pins host memory, which must not wait for the receive's kernel."""
    after, before = (rank() + 1) % size(), (rank() - 1) % size()
    source, room = message(rank(), 1000, device), torch.zeros(1000, device=device)
    with group_with() as group:
        receive = dist.irecv(room, before, group)
        meet("receiving")
        wait_all([dist.isend(source, after, group), receive])
        assert_equal(room, message(before, 1000, device))


@pytest.mark.ranks(2, "1+1")
def test_tags_match_large_messages_out_of_order():
    tags = (5, 9, 5, 2)
    sent = [message(0, 2 * MIB + i, "cpu", i) for i in range(len(tags))]
    for i in range(len(tags)) if rank() == 0 else (3, 0, 1, 2):
        if rank() == 0:
            dist.send(sent[i], 1, tag=tags[i])
        else:
            dist.recv(room := torch.zeros_like(sent[i]), 0, tag=tags[i])
            assert_equal(room, sent[i])


@pytest.mark.ranks(4, "2+2")
def test_a_receive_from_any_rank_names_its_sender_and_respects_tags():
    if rank() != 0:
        for tag in (1, 2):
            dist.send(message(rank(), 50 * tag, "cpu", tag), 0, tag=tag)
        return
    for tag in (2, 1):
        senders = set()
        for _ in range(3):
            senders.add(sender := dist.recv(room := torch.zeros(50 * tag), tag=tag))
            assert_equal(room, message(sender, 50 * tag, "cpu", tag))
        assert senders == {1, 2, 3}


@pytest.mark.ranks(2, "1+1")
def test_threads_may_transfer_at_once_under_their_own_tags():
    received = {}

    def ping_pong(tag):
        tensor = torch.full((100,), float(tag))
        for step in range(100):
            (dist.send if step % 2 == rank() else dist.recv)(tensor, 1 - rank(), tag=tag)
            tensor += 1
        received[tag] = tensor.unique().tolist()

    threads = [threading.Thread(target=ping_pong, args=(tag,)) for tag in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert received == {tag: [tag + 100] for tag in range(4)}


@pytest.mark.ranks(2, "1+1")
def test_a_message_outlives_its_senders_group(device):
    with group_with() as group:
        if rank() == 0:
            dist.send(message(0, 1000, device), 1, group)
        else:
            meet("destroyed")
            time.sleep(0.1)
            dist.recv(room := torch.zeros(1000, device=device), 0, group)
            assert_equal(room, message(0, 1000, device))
    if rank() == 0:
        meet("destroyed")


@pytest.mark.ranks(2)
def test_destroying_a_group_cancels_a_receive_that_nothing_comes_for():
    with group_with() as group:
        work = dist.irecv(torch.zeros(1), 1 - rank(), group) if rank() == 0 else None
        if rank() == 1:
            meet("cancelled")
    if work:
        meet("cancelled")
        eventually(work.is_completed)
        with pytest.raises(dist.DistBackendError, match="destroyed its group while this receive"):
            work.wait()


@pytest.mark.ranks(2)
def test_transfers_work_after_an_exception_in_a_coalescing_bracket(device):
    dist.group.WORLD._start_coalescing(torch.device(device))
    tensor = message(rank(), 10, device)
    (dist.send if rank() else dist.recv)(tensor, 1 - rank())
    assert_equal(tensor, message(1, 10, device))
