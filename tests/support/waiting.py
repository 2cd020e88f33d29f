"""What the tests of diagnoses share."""

import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import torch.distributed as dist
import worlds
from faults import ones, within
from helpers import capture, meet, python, rank, synchronize


def summing(device, group=None):
    """A function that makes an all-reduce and waits for it. On a GPU it replays a graph."""
    tensor = ones(device)
    dist.all_reduce(tensor, group=group)
    call = lambda: dist.all_reduce(tensor, group=group)  # noqa: E731
    call = capture(call).replay if device == "cuda" else call

    def run():
        call()
        synchronize(device)

    return run


def pid_of(peer):
    """After `share_pids`."""
    return int(worlds.store().get(f"pid {peer}"))


def share_pids():
    worlds.store().set(f"pid {rank()}", str(os.getpid()))
    meet("pids")


def status(*arguments):
    with within(2):
        return python("-m", "torch_mscc", "status", *arguments).stdout


def job_status(pid):
    (job,) = json.loads(status(pid, "--json"))["jobs"]
    return job


def causes_in(job):
    return [(cause["rank"], cause["state"]) for cause in job["root_causes"]]


def beside(body, seconds):
    """Runs `body` on another thread after a while, and returns its future."""
    pool = ThreadPoolExecutor(1)
    future = pool.submit(lambda: (threading.Event().wait(seconds), body())[1])
    pool.shutdown(wait=False)
    return future
