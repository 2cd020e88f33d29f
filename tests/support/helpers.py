"""What tests share. Every rank can make any rank's data, so no check relies on the backend."""

import contextlib
import io
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import worlds

import torch_mscc

ROOT = Path(__file__).resolve().parents[2]
_ROWS = (ROOT / "kernels/args/algorithms.def").read_text()  # importing this must not load libmscc
ALGORITHMS = ("auto", *re.findall(r'^MSCC_ALGORITHM\(\w+, "(\w+)"', _ROWS, re.MULTILINE))
ALLOCATORS = ("default", "expandable")
FILLER = 99
TORCHRUN = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")
MIB = 1 << 20


def rank():
    return int(os.environ["RANK"])


def size():
    return int(os.environ["WORLD_SIZE"])


def path_when_forced(algorithm):
    """Two levels need two halves of several ranks."""
    return "push" if algorithm == "two_level" and (size() < 4 or size() % 2) else algorithm


def data(of_rank, count, dtype=torch.float32, key=0, device="cpu"):
    """Whole numbers from 1 to 7, whose sums are exact."""
    generator = torch.Generator(device).manual_seed(zlib.crc32(repr((of_rank, key)).encode()))
    return torch.randint(1, 8, (count,), generator=generator, device=device).to(dtype)


def total(count, dtype=torch.float32, key=0, device="cpu", ranks=None):
    return sum(data(peer, count, dtype, key, device) for peer in ranks or range(size()))


def assert_equal(actual, expected):
    expected = expected.to(actual.device)
    if actual.dtype != expected.dtype or not torch.equal(actual, expected):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_sums(device, count=1000, key=0, group=None):
    dist.all_reduce(tensor := data(rank(), count, key=key, device=device), group=group)
    ranks = dist.get_process_group_ranks(group or dist.group.WORLD)
    assert_equal(tensor, total(count, key=key, device=device, ranks=ranks))


def synchronize(device):
    if device == "cuda":
        torch.cuda.synchronize()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def meet(name):
    """A barrier through the store."""
    worlds.store().set(f"{name}/{rank()}", "here")
    worlds.store().wait([f"{name}/{peer}" for peer in range(size())])


def eventually(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)


needs_libfabric = pytest.mark.skipif(
    not Path("/usr/include/rdma/fabric.h").exists(), reason="needs libfabric-dev"
)


@contextlib.contextmanager
def group_with(timeout=worlds.TIMEOUT, **settings):
    """A group of all ranks, made under the given MSCC_* settings."""
    with mock.patch.dict(os.environ, {f"MSCC_{k.upper()}": str(v) for k, v in settings.items()}):
        group = dist.new_group(timeout=timeout)
    yield group
    dist.destroy_process_group(group)


@contextlib.contextmanager
def paths_taken(device):
    """Yields a dict that afterwards counts the block's collectives by their path."""
    synchronize(device)
    before, taken = torch_mscc.stats()["calls"][device], {}
    yield taken
    synchronize(device)
    after = torch_mscc.stats()["calls"][device]
    taken.update({path: after[path] - before[path] for path in after if after[path] > before[path]})


def path_of_sum(tensor, key=0, group=None):
    tensor.copy_(data(rank(), len(tensor), key=key, device="cuda"))
    with paths_taken("cuda") as taken:
        dist.all_reduce(tensor, group=group)
    assert_equal(tensor, total(len(tensor), key=key, device="cuda"))
    (path,) = taken
    return path


def sum_until_direct(tensor, group=None):
    eventually(lambda: path_of_sum(tensor, group=group) == "direct")


def path_of_replay(graph, tensor, key=0):
    """For a graph that all-reduces `tensor`."""
    tensor.copy_(data(rank(), len(tensor), key=key, device="cuda"))
    with paths_taken("cuda") as taken:
        graph.replay()
    assert_equal(tensor, total(len(tensor), key=key, device="cuda"))
    (path,) = taken
    return path


def use_allocator(name):
    """For a fresh world, before its first allocation."""
    torch._C._accelerator_setAllocatorSettings(f"expandable_segments:{name == 'expandable'}")


def mapped_bytes():
    return torch_mscc.stats()["mapped_bytes"]


@contextlib.contextmanager
def native_log():
    """Once the block has ended, holds what this process wrote to stderr in it, from C too."""
    log, stderr = io.StringIO(), os.dup(2)
    with tempfile.TemporaryFile("w+") as file:
        os.dup2(file.fileno(), 2)
        try:
            yield log
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
        file.seek(0)
        log.write(file.read())


def capture(body):
    """With no warm-up."""
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        body()
    return graph


def python(*arguments, env=None, check=True, cwd=ROOT, executable=sys.executable):
    """Runs Python, and returns what it printed on both streams."""
    command = [executable, *map(str, arguments)]
    variables = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", **os.environ, **(env or {})}
    done = subprocess.run(
        command,
        env=variables,
        cwd=cwd,
        text=True,
        timeout=400,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    assert not check or done.returncode == 0, done.stdout
    return done


def torchrun(ranks, *arguments, **options):
    return python(*TORCHRUN, f"--nproc-per-node={ranks}", *arguments, **options)


def launch(ranks, *arguments, preload="torch", **options):
    """As torchrun, where that is not the subject, and with one import of torch for all ranks."""
    return python(ROOT / "tests/support/fork_ranks.py", ranks, preload, *arguments, **options)
