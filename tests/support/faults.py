"""What the tests of faults share."""

import contextlib
import ctypes
import os
import signal
import threading
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import worlds
from helpers import eventually, meet, rank, size, synchronize

import torch_mscc
from torch_mscc import _binding


@contextlib.contextmanager
def within(seconds):
    began = time.monotonic()
    yield
    assert time.monotonic() - began < seconds, f"it took {time.monotonic() - began:.2f} s"


@contextlib.contextmanager
def fails(device, *patterns, seconds=1):
    """The block's calls end in an error that matches all patterns, in the promised time."""
    with within(seconds), pytest.raises(dist.DistBackendError) as caught:
        yield
        synchronize(device)
        torch_mscc.check()
    for pattern in patterns:
        caught.match(pattern)


def ones(device, count=8, dtype=torch.float32):
    return torch.ones(count, dtype=dtype, device=device)


def shorten_time_out(group, device):
    """To one second, once the ranks have got through their set-up."""
    group._get_backend(torch.device(device))._set_default_timeout(timedelta(seconds=1))
    meet("shortened")


def signal_self(number=signal.SIGKILL):
    os.kill(os.getpid(), number)


def state_of(process):
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return None


def strike(victim, blow=signal_self, state=None):
    """The victim runs `blow`. The others return once it has vanished, or is in that state."""
    if rank() == victim:
        worlds.store().set(f"victim {victim}", str(os.getpid()))
        blow()
    process = int(worlds.store().get(f"victim {victim}"))
    eventually(lambda: state_of(process) == state)


def fork_and_die(fork):
    if fork() == 0:
        ctypes.PyDLL(None).sleep(5)
        os._exit(0)
    signal_self()


def die_with_open_connections():
    """A child that ran no fork handlers keeps them, so only ranks of the same node can tell."""
    clone = {"x86_64": 56}.get(os.uname().machine, 220)
    fork_and_die(lambda: ctypes.PyDLL(None).syscall(clone, 17, 0, 0))


def backend_maker():
    """Makes backends of all ranks, all under one name and on one store, with nothing of torch's."""
    native = _binding.load()
    options = native.Options()
    options._timeout = worlds.TIMEOUT
    return lambda: native.create(worlds.store(), rank(), size(), options)


def assert_a_kill_among_calls_is_named(device, tensor, victim):
    meet("set up")
    if rank() == victim:
        threading.Timer(0.1, signal_self).start()
    with fails(device, f"rank {victim} died or exited", seconds=1.1):
        while True:
            dist.all_reduce(tensor)
            synchronize(device)
