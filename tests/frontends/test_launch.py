"""The launcher behind `bench`, `tune`, the benchmarks and these tests."""

import os
import signal
import subprocess
import sys
import time

import pytest
from helpers import python

from torch_mscc import _launch

FORKING = """
import atexit, math, os, sys, time, torch.distributed as dist
from torch_mscc import _launch

def serve():
    store, rank, _ = next(dist.rendezvous("env://"))
    store.set(f"from {rank}", os.environ["GROUP_RANK"])
    assert [store.get(f"from {peer}") for peer in range(4)] == [b"0", b"0", b"1", b"1"]
    atexit.register(os.write, 1, b"a handler has run\\n")
    if rank == 1:
        sys.exit(7)

def fail_or_hang():
    os._exit(3) if os.environ["RANK"] == "1" else time.sleep(600)

print(_launch.fork_ranks(serve, 4, nodes=2, grace=math.inf))
print(_launch.fork_ranks(fail_or_hang, 3, grace=0))
try:
    os.waitpid(-1, os.WNOHANG)
except ChildProcessError:
    print("no child is left")
"""


def test_forked_ranks_meet_and_end_as_programs_and_stuck_ones_are_killed():
    output = python("-c", FORKING).stdout
    assert "[0, 7, 0, 0]\n[-9, 3, -9]\nno child is left\n" in output, output
    assert output.count("a handler has run") == 4


def test_a_job_fails_if_any_rank_does(monkeypatch):
    monkeypatch.setattr(_launch, "GRACE_SECONDS", 0)
    assert _launch.run_ranks([sys.executable, "-c", "pass"], 2) == 0
    assert _launch.run_ranks(["sh", "-c", '[ "$RANK" = 0 ] && exec sleep 600'], 2) == 1


STUCK = """
import math, os, signal, time
from torch_mscc import _launch

def hang():
    time.sleep(0.5)
    os.write(1, b"%d\\n" % os.getpid())
    time.sleep(600)

signal.signal(signal.SIGINT, signal.default_int_handler)
_launch.fork_ranks(hang, 2, grace=math.inf)
"""


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_launcher_that_is_stopped_twice_leaves_no_rank(stop):
    with subprocess.Popen([sys.executable, "-c", STUCK], stdout=subprocess.PIPE) as launcher:
        ranks = [int(launcher.stdout.readline()) for _ in range(2)]
        for _ in range(2):
            launcher.send_signal(stop)
            time.sleep(1)
    left = [pid for pid in ranks if os.path.exists(f"/proc/{pid}")]
    for pid in left:
        os.kill(pid, signal.SIGKILL)
    assert not left
