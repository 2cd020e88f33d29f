"""Rank processes that run test bodies. They fork from a server that has imported torch."""

import contextlib
import faulthandler
import gc
import importlib
import multiprocessing
import multiprocessing.connection
import os
import time
import traceback
import warnings
from datetime import timedelta

import torch
import torch.distributed as dist

from torch_mscc import _launch

TIMEOUT = timedelta(seconds=30)
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch", "torch.distributed", "torch._dynamo", "pytest"])

_store = None


def store():
    """A store that does not depend on the backend, for the ranks of a test to meet in."""
    return _store


def _serve(environment, pipe, join):
    global _store
    os.environ.clear()
    os.environ.update(environment)
    faulthandler.enable()
    gc.freeze()  # or each collection would go through all of torch
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", category=FutureWarning)
    root = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]), timeout=TIMEOUT)
    for number, (module, name, arguments) in enumerate(iter(pipe.recv, None)):
        _store = dist.PrefixStore(f"test {number}", root)
        try:
            if arguments.get("device") == "cuda":
                torch.cuda.set_device(int(os.environ["RANK"]) % torch.cuda.device_count())
            if join and number == 0:
                dist.init_process_group("mscc", timeout=TIMEOUT)
            getattr(importlib.import_module(module), name)(**arguments)
            gc.collect()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            pipe.send(None)
        except BaseException:
            pipe.send(traceback.format_exc())
    if dist.is_initialized():
        dist.destroy_process_group()


def nodes_of(shape):
    """The node of each rank, for a number of ranks or a sum such as "1+3". Ranks are dealt out to
    the nodes in turn, so that neighbours are apart."""
    counts = [int(count) for count in str(shape).split("+")]
    return [node for turn in range(max(counts)) for node, n in enumerate(counts) if turn < n]


class World:
    def __init__(self, shape, environment, join):
        nodes = nodes_of(shape)
        size = len(nodes)
        self.store = _launch.host_store()
        self.pipes, self.processes = [], []
        for rank in range(size):
            ours, theirs = CONTEXT.Pipe()
            variables = {**_launch.rank_environment(self.store.port, rank, size), **environment}
            if any(nodes):
                variables["MSCC_HOST_ID"] = f"node {nodes[rank]}"
            self.processes.append(CONTEXT.Process(target=_serve, args=(variables, theirs, join)))
            self.processes[-1].start()
            theirs.close()
            self.pipes.append(ours)

    def run(self, function, arguments, victims, seconds=150):
        """Returns what went wrong. Ranks in `victims` need not report back."""
        for pipe in self.pipes:
            pipe.send((function.__module__, function.__name__, arguments))
        waiting = {pipe: rank for rank, pipe in enumerate(self.pipes) if rank not in victims}
        problems, deadline = [], time.monotonic() + seconds
        while waiting and time.monotonic() < deadline:
            for pipe in multiprocessing.connection.wait(waiting, 0.1):
                rank = waiting.pop(pipe)
                try:
                    problem = pipe.recv()
                except (EOFError, ConnectionError):
                    problem = "its process ended"
                if problem:
                    problems.append(f"rank {rank}: {problem}")
                    deadline = min(deadline, time.monotonic() + 2)
        return problems + [f"rank {rank} is stuck" for rank in waiting.values()]

    def close(self, victims=()):
        """Ranks end by themselves if they can: killing one under MPS would disturb the others."""
        for rank, (pipe, process) in enumerate(zip(self.pipes, self.processes, strict=True)):
            if rank in victims:
                process.kill()
            elif process.is_alive():
                with contextlib.suppress(ConnectionError):
                    pipe.send(None)
        deadline = time.monotonic() + TIMEOUT.seconds + 5
        for process in self.processes:
            process.join(max(deadline - time.monotonic(), 0))
            process.kill()
            process.join()
