"""A send or receive that cannot succeed fails, and names the right rank and the right message."""

import os
import signal
import time

import pytest
import torch.distributed as dist
from faults import die_with_open_connections, fails, ones, shorten_time_out, signal_self, strike
from helpers import MIB, assert_sums, group_with, meet, rank


def connect(peer, group):
    """Rank 0 and `peer` send each other a message."""
    for source, target in ((0, peer), (peer, 0)):
        if rank() == source:
            dist.send(ones("cpu"), target, group)
        elif rank() == target:
            dist.recv(ones("cpu"), source, group)


@pytest.mark.kills
@pytest.mark.ranks(3, "2+1", victims=[1])
def test_transfers_and_new_groups_fail_too_once_a_rank_has_died(device):
    groups = [dist.new_group() for _ in range(2)]
    for group in groups:
        assert_sums(device, group=group)
    meet("set up")
    strike(1)
    with fails(device, "rank 1 died or exited while rank . waited for it in recv"):
        dist.recv(ones(device), 1, groups[0])
    dist.destroy_process_group(groups[0])
    with fails(device, "rank 1 died or exited before a send of rank . to it"):
        dist.send(ones(device), 1, groups[1])
    with fails(device, "rank 1 died or exited while rank . waited for it in the set-up of group"):
        dist.new_group()


@pytest.mark.kills
@pytest.mark.ranks("1+2", victims=[1])
def test_a_send_fails_once_a_death_is_known_though_the_connections_are_still_open():
    """Rank 2's error in the first group shows that its news of the death has come."""
    first, second = dist.new_group(), dist.new_group()
    connect(2, first)
    connect(2, second)
    connect(1, second)
    meet("set up")
    strike(1, die_with_open_connections)
    with fails("cpu", "rank 1 died or exited while rank 2 waited for it in recv"):
        dist.recv(ones("cpu"), 2 if rank() == 0 else 1, first)
    if rank() == 0:
        with fails("cpu", "rank 1 died or exited before a send of rank 0 to it"):
            dist.send(ones("cpu"), 1, second)


@pytest.mark.kills
@pytest.mark.ranks("1+3", victims=[1, 2])
def test_a_second_death_is_named_too():
    for peer in (1, 2, 3):
        connect(peer, None)
    meet("set up")
    strike(1)
    strike(2, die_with_open_connections)
    if rank() == 0:
        with fails("cpu", "rank 2 died or exited while rank 0 waited for it in recv"):
            dist.recv(ones("cpu"), 2)


@pytest.mark.kills
@pytest.mark.ranks(4, victims=[2])
def test_a_receive_from_any_rank_blames_one_that_died_before_those_that_left():
    group = dist.new_group()
    meet("set up")
    strike(2)
    if rank() != 0:
        dist.destroy_process_group(group)
    else:
        with fails("cpu", "rank 2 died or exited while rank 0 waited for it in recv"):
            dist.recv(ones("cpu"), group=group)


@pytest.mark.kills
@pytest.mark.ranks(2, "1+1", victims=[1])
@pytest.mark.parametrize("count", [8, 16 * MIB])
def test_a_send_that_times_out_is_given_its_own_number(count):
    """A small one waits only between nodes, and is then wholly in the buffer."""
    shorten_time_out(dist.group.WORLD, "cpu")
    strike(1, lambda: signal_self(signal.SIGSTOP), "T")
    waits = count > 8 or os.environ.get("MSCC_HOST_ID") == "node 0"
    with fails("cpu", rf"for rank 1 in send \(CPU message {1 if waits else 2} of", seconds=2):
        dist.send(ones("cpu", count), 1)
        dist.send(ones("cpu", 16 * MIB), 1)


@pytest.mark.ranks(2, "1+1")
@pytest.mark.parametrize("refused", [1, 2, 3])
def test_a_refused_message_is_given_its_own_number_though_it_came_early(refused):
    with group_with() as group:
        if rank() == 0:
            for tag in (1, 2, 3):
                dist.send(ones("cpu"), 1, group, tag)
        meet("sent")
        if rank() == 1:
            with fails("cpu", rf"ranks disagree in recv \(CPU message {refused} of"):
                for tag in (3, 2, 1):
                    dist.recv(ones("cpu", 8 + (tag == refused)), 0, group, tag)
        meet("refused")


@pytest.mark.ranks(2, "1+1")
@pytest.mark.parametrize("count", [8, 16 * MIB])
@pytest.mark.parametrize("connected", [False, True])
def test_a_send_to_a_rank_that_has_destroyed_its_group_fails(device, count, connected):
    group, tensor = dist.new_group(), ones(device, count)
    assert_sums(device, group=group)
    if connected:
        (dist.recv if rank() else dist.send)(tensor, 1 - rank(), group)
    if rank() == 1:
        dist.destroy_process_group(group)
    meet("left")
    if rank() == 0:
        time.sleep(0.3)
        with fails(device, "rank 1 .*destroy"):
            dist.send(tensor, 1, group)
        dist.destroy_process_group(group)
