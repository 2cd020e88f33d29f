"""What must not be taken for a fault."""

import contextlib
import os
import random
import signal
import socket
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import worlds
from faults import ones, shorten_time_out, signal_self
from helpers import MIB, assert_equal, assert_sums, eventually, group_with, meet, rank, synchronize

import torch_mscc


def exercise(device, rounds):
    for key in range(rounds):
        with group_with() as group:
            for count in (8, MIB):
                assert_sums(device, count, key, group)
            tensor = ones(device, MIB) * (rank() + key)
            (dist.recv if rank() else dist.send)(tensor, 1 - rank(), group)
            assert_equal(tensor, ones(device, MIB) * key)
            dist.barrier(group)


@pytest.mark.ranks(2)
def test_a_pause_shorter_than_the_time_out(device):
    with group_with(timeout=timedelta(seconds=3)) as group:
        for key in range(3):
            time.sleep(1.2 * rank())
            assert_sums(device, key=key, group=group)


@pytest.mark.ranks(2)
def test_a_barrier_may_have_a_longer_time_out_than_its_group(device):
    options = dist.BarrierOptions()
    options.timeout = timedelta(seconds=20)
    with group_with() as group:
        assert_sums(device, group=group)
        shorten_time_out(group, device)
        time.sleep(1.4 * rank())
        group.barrier(options).wait()
        assert_sums(device, group=group)


@pytest.mark.kills
@pytest.mark.ranks(2, "1+1", fresh=True)
def test_being_stopped_for_less_than_the_time_out(device):
    assert_sums(device)
    worlds.store().set(f"pid {rank()}", str(os.getpid()))
    if rank() == 1:
        signal_self(signal.SIGSTOP)
    else:
        threading.Timer(1.5, os.kill, (int(worlds.store().get("pid 1")), signal.SIGCONT)).start()
    assert_sums(device, MIB)


@pytest.mark.kills
@pytest.mark.ranks(3, "2+1", victims=[0])
@pytest.mark.parametrize("count", [8, MIB])
def test_exiting_after_the_last_call(device, count):
    """With no clean-up at all, and before its last message has been received."""
    tensor = ones(device, count)
    dist.all_reduce(tensor)
    if rank() == 0:
        dist.send(ones(device) * 5, 1)
        synchronize(device)
        os._exit(0)
    time.sleep(0.5)
    assert_equal(tensor, ones(device, count) * 3)
    if rank() == 1:
        dist.recv(message := ones(device), 0)
        assert_equal(message, ones(device) * 5)
    (dist.send if rank() == 1 else dist.recv)(tensor, 3 - rank())
    synchronize(device)
    torch_mscc.check()


@pytest.mark.kills
@pytest.mark.ranks(3, victims=[2])
def test_exiting_while_the_others_are_still_in_the_last_call():
    """Rank 2 has no part in it. Rank 0 stutters, so that rank 1 is often waiting."""
    sends, receives = [0, 200 * MIB * (rank() == 0), 0], [200 * MIB * (rank() == 1), 0, 0]
    sent, received = (
        ones("cpu", sum(sends), torch.uint8),
        torch.zeros(sum(receives), dtype=torch.uint8),
    )
    worlds.store().set(f"pid {rank()}", str(os.getpid()))
    meet("set up")
    work = dist.all_to_all_single(received, sent, receives, sends, async_op=True)
    while rank() == 1 and not work.is_completed():
        for number, seconds in ((signal.SIGSTOP, 0.1), (signal.SIGCONT, 0.003)):
            os.kill(int(worlds.store().get("pid 0")), number)
            time.sleep(seconds)
    work.wait()
    if rank() == 2:
        os._exit(0)
    assert bool(received.all())
    torch_mscc.check()


@pytest.mark.ranks(2, fresh=True)
def test_signals_that_interrupt_system_calls(device):
    assert_sums(device)
    caught = []
    signal.signal(signal.SIGALRM, lambda *_: caught.append(1))
    signal.setitimer(signal.ITIMER_REAL, 0.0005, 0.0005)
    for _ in range(5):
        time.sleep(0.05 * rank())
        exercise(device, 2)
    signal.setitimer(signal.ITIMER_REAL, 0)
    assert len(caught) > 10


@pytest.mark.ranks(2, "1+1", fresh=True)
def test_data_loader_workers_that_fork_and_exit(device):
    loader = torch.utils.data.DataLoader(range(6), 2, num_workers=2, multiprocessing_context="fork")
    for _ in range(3):
        pending = dist.all_reduce(ones(device), async_op=True)
        for batch in loader:
            assert_sums(device, MIB, key=int(batch[0]))
        pending.wait()
    exercise(device, 1)


def own_listener():
    """The name of the library's socket in this very process."""
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/self/fd/{descriptor}").startswith("socket:"):
                with socket.socket(fileno=os.dup(int(descriptor))) as own:
                    if (name := own.getsockname())[:6] == b"\0mscc-":
                        return name
    return None


def pester(stop, made):
    eventually(own_listener)
    name, draw, idle = own_listener(), random.Random(rank()), []
    wrong_secret = b"\1\0\0\0" + bytes(28)
    while not stop.wait(0.001):
        stray = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        stray.connect(name)
        made.append(kind := draw.randrange(5))
        with contextlib.suppress(ConnectionError):
            if kind == 0:
                stray.send(draw.randbytes(draw.choice([0, 1, 16, 32, 3000, 100_000])))
            if kind == 1:
                socket.send_fds(stray, [wrong_secret], [0, 1, 2])
        idle.append(stray) if kind > 2 and len(idle) < 150 else stray.close()
    for stray in idle:
        stray.close()


@pytest.mark.ranks(2, join=False)
def test_stray_idle_and_garbage_connections_during_and_after_set_up(device):
    stop, made = threading.Event(), []
    (thread := threading.Thread(target=pester, args=(stop, made))).start()
    try:
        time.sleep(0.5 * rank())  # rank 0 is pestered while it waits for us
        dist.init_process_group("mscc")
        exercise(device, 5)
        eventually(lambda: len(made) > 400)
        exercise(device, 1)
        assert len(os.listdir("/proc/self/fd")) < 150 + 150, "we hold 150; strangers are let go"
    finally:
        stop.set()
        thread.join()
