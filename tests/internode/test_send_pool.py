"""Sends between nodes share one pool of pages."""

import contextlib
import os
import random
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import worlds
from channeling import endpoint, new_group
from faults import state_of
from helpers import MIB, assert_equal, data, eventually, group_with, meet, rank, size, synchronize
from waiting import pid_of, share_pids

SHAPE = "1+6"
FITS = 3 * MIB // 4  # elements; six such messages are more than a pool holds


def shared_memory():
    """The bytes of it that this process has mapped."""
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if "memfd:" in line]
    ranges = [line.split()[0].split("-") for line in lines]
    return sum(int(end, 16) - int(start, 16) for start, end in ranges)


def swap_with(peer, device, group):
    got, sent = data(rank(), FITS, device=device), data(rank(), FITS, device=device)
    for work in (dist.isend(sent, peer, group), dist.irecv(got, peer, group)):
        work.wait()
    assert_equal(got, data(peer, FITS, device=device))


@pytest.mark.ranks(SHAPE)
def test_memory_does_not_grow_with_the_peers(device):
    with group_with() as group:
        if rank() != 0:
            swap_with(0, device, group)
        else:
            swap_with(1, device, group)
            with_one = shared_memory()
            for peer in range(2, size()):
                swap_with(peer, device, group)
            assert 0 < shared_memory() < with_one + MIB
        meet("swapped")


@pytest.mark.ranks(SHAPE)
@pytest.mark.parametrize("counts", [[FITS], [7] * 150 + [20_000] * 30], ids=["long", "many"])
def test_sends_that_fit_need_no_receiver_however_many_senders_there_are(device, counts):
    with group_with() as group:
        for turn in range(2):
            for key, count in enumerate(counts if rank() != 0 else []):
                dist.send(data(rank(), count, key=key + turn, device=device), 0, group)
            synchronize(device)
            meet(f"sent {turn}")
            for peer in reversed(range(1, size()) if rank() == 0 else []):
                for key, count in enumerate(counts):
                    dist.recv(got := torch.empty(count, device=device), peer, group)
                    assert_equal(got, data(peer, count, key=key + turn, device=device))
            meet(f"received {turn}")


@pytest.mark.ranks(SHAPE)
def test_long_messages_from_and_to_all_peers_share_the_pages(device):
    with group_with() as group:
        peers = range(1, size()) if rank() == 0 else [0]
        sent = data(rank(), 5 * MIB + 3, device=device)
        got = {peer: torch.empty_like(sent) for peer in peers}
        transfers = [dist.P2POp(dist.isend, sent, peer, group) for peer in peers]
        transfers += [dist.P2POp(dist.irecv, got[peer], peer, group) for peer in peers]
        for work in dist.batch_isend_irecv(transfers):
            work.wait()
        for peer in peers:
            assert_equal(got[peer], data(peer, len(sent), device=device))


@pytest.mark.ranks(SHAPE)
def test_messages_outside_the_pool_outlast_their_senders_groups(device):
    group = dist.new_group(timeout=worlds.TIMEOUT)
    if rank() != 0:
        dist.send(data(rank(), FITS, device=device), 0, group)
        synchronize(device)
        dist.destroy_process_group(group)
    meet("left")
    if rank() == 0:
        time.sleep(0.2)
        for peer in range(1, size()):
            dist.recv(got := torch.empty(FITS, device=device), peer, group)
            assert_equal(got, data(peer, FITS, device=device))
        dist.destroy_process_group(group)


@contextlib.contextmanager
def connected_group():
    """Rank 0 has exchanged messages with every other rank, and all can signal each other."""
    share_pids()
    with group_with() as group:
        for peer in [0] if rank() else range(1, size()):
            swap_with(peer, "cpu", group)
        meet("connected")
        yield group


def send_signal(number, peers):
    for peer in peers:
        os.kill(pid_of(peer), number)
    eventually(
        lambda: all((state_of(pid_of(peer)) == "T") == (number == signal.SIGSTOP) for peer in peers)
    )


@pytest.mark.kills
@pytest.mark.ranks(SHAPE)
def test_stopped_receivers_hold_up_no_send_to_another():
    stopped, healthy, got = range(1, size() - 1), size() - 1, torch.empty(FITS)
    with connected_group() as group:
        if rank() == 0:
            send_signal(signal.SIGSTOP, stopped)
            held_up = [dist.isend(data(0, FITS), peer, group) for peer in stopped]
            time.sleep(0.2)
            try:
                dist.send(data(0, FITS), healthy, group)
            finally:
                send_signal(signal.SIGCONT, stopped)
            for work in held_up:
                work.wait()
        else:
            dist.recv(got, 0, group)
            assert_equal(got, data(0, FITS))


@pytest.mark.kills
@pytest.mark.ranks("1+8")
def test_stopped_senders_hold_up_no_receive_from_another():
    """They ask for pages while the receiver is stopped, and never fill those that they get."""
    stopped, healthy, got = range(1, size() - 1), size() - 1, torch.empty(FITS)
    with connected_group() as group:
        if rank() == 0:
            for peer in (healthy, *stopped):
                dist.recv(got, peer, group)
                assert_equal(got, data(peer, FITS))
        elif rank() == healthy:
            send_signal(signal.SIGSTOP, [0])
            worlds.store().set("receiver stopped", "")
            time.sleep(0.5)
            send_signal(signal.SIGSTOP, stopped)
            send_signal(signal.SIGCONT, [0])
            time.sleep(0.2)
            try:
                dist.send(data(rank(), FITS), 0, group)
            finally:
                send_signal(signal.SIGCONT, stopped)
        else:
            worlds.store().wait(["receiver stopped"])
            dist.send(data(rank(), FITS), 0, group)


@pytest.mark.ranks("1+1", fresh=True)
def test_pages_that_a_returning_receive_grants_are_sent_beside_a_users_connection():
    group, message, delays = new_group(3), np.ones(16), random.Random(0)
    connections = group.make_connection([1 - rank()], endpoint("cpu", net=True))
    transfer = group.bootstrap.recv if rank() else group.bootstrap.send
    cores = sorted(os.sched_getaffinity(0))
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), {cores[rank() % len(cores)]})
    for turn in range(200):
        for _ in range(1 if rank() else 2):
            transfer(message, None, 1 - rank())
        meet(f"one waits {turn}")
        until = time.monotonic() + delays.random() * 0.0008 * rank()
        while time.monotonic() < until:
            pass
        for _ in range(1 if rank() else 5):
            transfer(message, None, 1 - rank())
        meet(f"all are sent {turn}")
        for _ in range(5 * rank()):
            transfer(message, None, 1 - rank())
    assert connections and message.sum() == 16
