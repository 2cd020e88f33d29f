"""What is new when ranks are on several nodes. Tests elsewhere take sizes such as "2+1" too."""

import contextlib
import functools
import mmap
import os
import random
import resource
import signal
import socket
import struct
import time

import pytest
import torch
import torch.distributed as dist
import worlds
from faults import fails, ones, shorten_time_out, signal_self
from helpers import MIB, assert_equal, assert_sums, capture, group_with, meet, rank, size
from numerics import FLOATS, INTEGERS, assert_same_bits, narrow, normal, reduced, widen
from operations import SHAPES, calls
from torch.distributed import ReduceOp

import torch_mscc

LARGE = ((1_500_001, torch.float32, True),)


@pytest.mark.ranks("1+1", "2+2", "1+3")
def test_every_operation_is_right(device):
    for call in calls(device, None, SHAPES + LARGE):
        call.run_and_check()


@pytest.mark.gpu
@pytest.mark.ranks("1+1", "2+2", "1+3", "1+2+1+1+2+1")
def test_every_operation_replays_with_fresh_inputs(device):
    with group_with() as group:
        batch = list(calls(device, group, SHAPES + LARGE))
        graph = capture(lambda: [call.run() for call in batch])
        for key in range(3):
            for call in batch:
                call.fill(key)
            graph.replay()
            for call in batch:
                call.check()


@pytest.mark.ranks("2+2")
@pytest.mark.parametrize("sockets", [1, 3])
def test_only_a_ranks_share_crosses_the_network(device, sockets):
    with group_with(sockets=sockets) as group:
        before = torch_mscc.stats()
        assert_sums(device, 4 * MIB, group=group)
        after = torch_mscc.stats()
    sent = sum(after["bytes_sent"].values()) - sum(before["bytes_sent"].values())
    assert sent == pytest.approx(8 * MIB, 0.01)
    assert after["connections"] - before["connections"] == (device == "cuda")


@pytest.mark.ranks("1+2+1+1+2+1")
def test_a_sum_has_the_same_bits_on_every_rank_and_at_every_size(device):
    """Each node's sum is rounded, then that of each pair of nodes, then that of the three pairs."""
    nodes = worlds.nodes_of("1+2+1+1+2+1")
    for dtype in FLOATS[:5]:

        def add(parts, dtype=dtype):
            return narrow(functools.reduce(torch.add, map(widen, parts)), dtype)

        inputs = [normal(peer, 200_000, dtype) for peer in range(size())]
        sums = [add(x for x, at in zip(inputs, nodes, strict=True) if at == n) for n in range(6)]
        expected = add(add(sums[first::3]) for first in range(3))
        for count in (3, 1000, 40_000, len(expected)):
            assert_same_bits(reduced(inputs[rank()][:count], device), expected[:count])
        share = inputs[rank()].to(device).new_empty(len(expected) // size())
        dist.reduce_scatter_tensor(share, inputs[rank()].to(device))
        assert_same_bits(share, expected.chunk(size())[rank()])


@pytest.mark.ranks("1+3")
@pytest.mark.parametrize("count", [5, 70_001])
def test_a_mean_does_not_overflow_on_its_way(device, count):
    for dtype in (*INTEGERS, torch.float16, *FLOATS[4:]):
        limits = (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype)
        values = torch.tensor([limits.max, limits.min], dtype=dtype)
        values = values.view(torch.uint8).repeat(count).view(dtype)
        mean = reduced(values, device, ReduceOp.AVG)
        assert_equal(mean.view(torch.uint8), values.view(torch.uint8))


@pytest.mark.ranks("1+3")
@pytest.mark.parametrize("count", [100, MIB])
def test_a_broadcast_only_reads_its_roots_tensor(count):
    for root in range(size()):
        memory = mmap.mmap(-1, count, prot=mmap.PROT_READ)
        tensor = ones("cpu", count, torch.uint8)
        if rank() == root:
            tensor = torch.frombuffer(memory, dtype=torch.uint8)
        dist.broadcast(tensor, root)
        assert not tensor.any()


@pytest.mark.gpu
@pytest.mark.ranks("1+1")
def test_a_long_gap_between_sends_is_no_time_out(device):
    with group_with() as group:
        shorten_time_out(group, device)
        for count in (8, 4 * MIB):
            tensor = ones(device, count) * (rank() == 0)
            meet(f"before {count}")
            time.sleep(0.2 * rank())
            dist.recv(tensor, 0, group) if rank() else dist.send(tensor, 1, group)
            assert_equal(tensor, ones(device, count))
            time.sleep(1.2 * (count == 8))
        torch_mscc.check()


@pytest.mark.gpu
@pytest.mark.ranks("1+1")
def test_a_barrier_against_another_nodes_first_cuda_call_is_a_disagreement(device):
    tensor = ones(device)
    assert_sums(device)
    with group_with() as group:
        meet("set up")
        with fails(device, "ranks disagree in", "rank 0 has barrier", "rank 1 has a CUDA coll"):
            dist.all_reduce(tensor, group=group) if rank() else dist.barrier(group)


def own_sockets():
    """Copies of this process's TCP sockets, by descriptor."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/self/fd/{descriptor}").startswith("socket:"):
                with socket.socket(fileno=os.dup(descriptor)) as own:
                    if own.family != socket.AF_UNIX:
                        yield descriptor, own


@pytest.mark.ranks("1+1", fresh=True)
def test_a_connection_that_ends_between_living_ranks_is_an_error():
    tensor, before = ones("cpu"), dict(own_sockets())
    meet("counted")
    if rank() == 0:
        dist.send(tensor, 1)
        for descriptor, own in own_sockets():
            if descriptor not in before:
                own.shutdown(socket.SHUT_RDWR)
    meet("shut")
    with fails("cpu", "a connection between rank . and rank . .* was reset while both were run"):
        for _ in range(2):
            dist.recv(tensor, 1 - rank())


@pytest.mark.ranks("1+1", fresh=True)
def test_a_rank_with_no_descriptor_for_a_new_connection_says_so():
    tensor = ones("cpu")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    if rank() == 1:
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    meet("limited")
    with fails("cpu", r"rank 1: cannot accept a peer's connection.*ulimit -n"):
        if rank() == 0:
            dist.send(tensor, 1)  # needs no receiver, so it may end before the error arrives
        dist.recv(tensor, 1 - rank())
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.ranks("2+2")
def test_an_idle_proxy_sleeps(device):
    assert_sums(device)
    time.sleep(0.3)
    began = time.process_time()
    time.sleep(0.5)
    assert time.process_time() - began < 0.1


@pytest.mark.gpu
@pytest.mark.alone
@pytest.mark.ranks("1+1")
@pytest.mark.parametrize("how", ["eager", "replayed"])
def test_a_proxy_is_awake_while_a_call_waits_behind_other_work(device, how):
    def share_of_a_core():
        began = time.process_time()
        time.sleep(0.2)
        return (time.process_time() - began) / 0.2

    tensor = ones(device)
    assert_sums(device)
    call = functools.partial(dist.all_reduce, tensor)
    if how == "replayed":
        call = capture(call).replay
    time.sleep(0.3)
    torch.cuda._sleep(2_000_000_000)
    call()
    awake = share_of_a_core()
    torch.cuda.synchronize()
    time.sleep(0.3)
    asleep = share_of_a_core()
    assert asleep < 0.25 < awake, (asleep, awake)


@pytest.mark.kills
@pytest.mark.ranks("2+2", victims=[3])
def test_a_stopped_rank_is_named_on_every_node(device):
    assert_sums(device)
    shorten_time_out(dist.group.WORLD, device)
    if rank() == 3:
        signal_self(signal.SIGSTOP)
    with fails(device, "rank 3 stopped running, and last entered all_reduce", seconds=2):
        dist.all_reduce(ones(device))


@pytest.mark.ranks("2+2")
def test_a_wait_for_a_rank_that_waits_itself_names_the_one_behind_it(device):
    """Rank 0 alone has a short time-out, and receives from rank 1, which is in a collective."""
    with group_with() as group:
        assert_sums(device, group=group)
        if rank() == 0:
            group._get_backend(torch.device(device))._set_default_timeout(worlds.TIMEOUT / 30)
        meet("set up")
        trace = "rank 0 waited 1 s for rank 1 .*; rank 1 waited for rank 3, which last entered"
        if rank() in (0, 1):
            with fails(device, trace, seconds=2):
                tensor = ones(device)
                dist.all_reduce(tensor, group=group) if rank() else dist.recv(tensor, 1, group)
        meet("timed out")
        with fails(device, trace):
            dist.all_reduce(ones(device), group=group)


@pytest.mark.ranks("2+2", fresh=True)
def test_an_abort_reaches_every_node(device):
    assert_sums(device)
    meet("set up")
    if rank() == 3:
        dist.group.WORLD.abort()
    with fails(device, "rank 3 aborted its group"):
        dist.all_reduce(ones(device))


@pytest.mark.ranks("1+3")
def test_a_failed_call_leaves_nan_on_every_rank(device):
    tensor = ones(device, 2 * MIB + (rank() == 0))
    with group_with() as group:
        assert_sums(device, group=group)
        with fails(device, "ranks disagree", f"count={2 * MIB},", f"count={2 * MIB + 1},"):
            dist.all_reduce(tensor, group=group)
        meet("failed")
    assert bool(tensor.isnan().all()) or bool((tensor == 1).all())


@pytest.mark.ranks("1+1")
def test_demanding_verbs_names_the_rank_that_lacks_it_and_auto_takes_tcp():
    with fails("cpu", "MSCC_NET is verbs, but rank . cannot use verbs: "):
        group_with(net="verbs", ib_hca="none").__enter__()
    with group_with(ib_hca="none") as group:
        before = torch_mscc.stats()["bytes_sent"]["tcp"]
        assert_sums("cpu", group=group)
        assert torch_mscc.stats()["bytes_sent"]["tcp"] > before


def own_ports():
    listening = (socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
    return [own.getsockname()[1] for _, own in own_sockets() if own.getsockopt(*listening)]


@pytest.mark.ranks("1+1")
def test_nobody_gets_in_without_the_secret():
    """The strays send garbage, or every kind of message with a wrong secret."""
    (port,), draw = own_ports(), random.Random(1)
    for kind in range(40):
        stray = socket.create_connection(("127.0.0.1", port), timeout=5)
        with stray, contextlib.suppress(ConnectionError):
            header = struct.pack("<HH12x", 3, kind) if kind < 30 else b""
            stray.sendall(header + (bytes(8000) if kind % 2 else draw.randbytes(8000)))
            assert stray.recv(1) == b""
        if kind % 10 == 0:
            assert_sums("cpu")


@pytest.mark.ranks(2, fresh=True)
def test_a_job_on_one_node_opens_no_port():
    assert_sums("cpu")
    assert own_ports() == []
