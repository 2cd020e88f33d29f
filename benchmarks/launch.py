"""Runs a job in a set of processes, and what is left of it in new ones after a failure."""

import pickle
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import cases, rank
from benchmarks.mps import Daemon
from benchmarks.results import Log
from torch_mscc import _launch

ATTEMPTS = 4


def _attempt(job: cases.Job, log: Log, patience: float, deadline: float) -> tuple[int, str]:
    """The task at which the ranks stopped, and in whose turn."""
    with tempfile.TemporaryDirectory() as scratch:
        orders = rank.Orders(job, log, Path(scratch, "trail"), patience, deadline)
        orders.trail.write_text("0 ")
        if any("Open MPI" in task.peers for task in job.tasks):
            (file := Path(scratch, "orders")).write_bytes(pickle.dumps(orders))
            _launch.run_under_mpirun(
                [sys.executable, "-m", "benchmarks.rank", str(file)], job.ranks
            )
        else:
            _launch.fork_ranks(lambda: rank.serve(orders), job.ranks, job.nodes)
        index, _, kind = orders.trail.read_text().partition(" ")
    return int(index), kind.strip()


def run(job: cases.Job, log: Log, mps: Daemon, patience: float, deadline: float) -> None:
    for _ in range(ATTEMPTS):
        if not job.tasks or time.monotonic() > deadline:
            return
        if job.setting == "mps":
            mps.start()
        index, culprit = _attempt(job, log, patience, deadline)
        if index == len(job.tasks):
            return
        task = job.tasks[index]
        log.note(
            f"{job.layout}: {culprit or 'the set-up'} failed or timed out "
            f"in {task.part} ({task.op}, {task.size})"
        )
        mps.stop()  # a client that dies with kernels in flight leaves its server in doubt
        if not culprit:
            return
        job = cases.remainder(job, index, culprit)
