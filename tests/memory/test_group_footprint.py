"""What a group costs, and that all of it comes back."""

import ctypes
import os
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from helpers import MIB, assert_sums, capture, eventually, group_with, meet, rank, size

import torch_mscc

pytestmark = pytest.mark.alone


def host_bytes():
    """Shared pages count in full, for every rank that has touched them. Those that a rank maps
    twice, for its proxy and for its GPU, count once."""
    ctypes.CDLL(None).malloc_trim(0)  # the free pages that malloc keeps vary by over 10 MiB
    mapping = r"^(\w+-\w+) \S+ (\w+ \S+ \d+) (.*)\n(?:.*\n)*?Rss: +(\d+)"
    resident = {}
    for at, pages, name, kib in re.findall(mapping, Path("/proc/self/smaps").read_text(), re.M):
        key = pages if "memfd:" in name else at
        resident[key] = max(resident.get(key, 0), int(kib))
    return sum(resident.values()) * 1024


def free_gpu_bytes(device, name):
    if device == "cpu":
        return 0
    torch.cuda.synchronize()
    meet(f"before {name}")
    free = torch.cuda.mem_get_info()[0]
    meet(f"after {name}")
    return free


@pytest.mark.ranks(2, 8, 16, "2+2", fresh=True)
def test_a_group_costs_at_most_64_mib_on_the_gpu_and_32_on_the_host(device):
    buffers = {where: torch.ones(4 * MIB, device=where) for where in {"cpu", device}}

    def use(group):
        for tensor in buffers.values():
            for count in (100, 30_000, len(tensor), len(tensor)):
                dist.all_reduce(tensor[:count], group=group)

    use(None)
    host, gpu, counted = (
        host_bytes(),
        free_gpu_bytes(device, "one"),
        torch_mscc.stats()["scratch_bytes"],
    )
    with group_with() as group:
        use(group)
        host = host_bytes() - host
        gpu = (gpu - free_gpu_bytes(device, "two")) / -(
            -size() // max(torch.cuda.device_count(), 1)
        )
        scratch = {
            key: now - counted[key] for key, now in torch_mscc.stats()["scratch_bytes"].items()
        }
    if rank() == 0:
        print(f"{size()} ranks, {device}: host {host / MIB:.1f} MiB, GPU {gpu / MIB:.1f} MiB")
    assert 0 < scratch["cpu"] <= 32 * MIB and host <= 32 * MIB
    assert device == "cpu" or (0 < scratch["cuda"] <= 64 * MIB and 0 < gpu <= 64 * MIB)


@pytest.mark.gpu
@pytest.mark.ranks(2, env={"TORCH_FR_BUFFER_SIZE": "0"})
def test_a_destroyed_group_that_was_captured_keeps_next_to_nothing(device):
    tensor = torch.ones(MIB, device=device)

    def cycles(count):
        for _ in range(count):
            with group_with() as group:
                capture(lambda group=group: dist.all_reduce(tensor, group=group)).replay()
        dist.barrier()

    cycles(10)
    host, gpu = host_bytes(), free_gpu_bytes(device, "one")
    cycles(100)
    host, gpu = host_bytes() - host, gpu - free_gpu_bytes(device, "two")
    print(f"a group keeps {host / 100:.0f} bytes on the host, and {gpu / 200:.0f} on the GPU")
    assert host < 4 * MIB and gpu <= 4 * MIB


@pytest.mark.ranks(2, "1+1", env={"TORCH_FR_BUFFER_SIZE": "0"})  # torch's own record would grow
def test_creating_using_and_destroying_groups_leaves_everything_flat(device):
    def cycles(count):
        for _ in range(count):
            with group_with() as group:
                assert_sums(device, 100_000, group=group)
                dist.barrier(group, async_op=True).wait()
                (dist.send if rank() else dist.recv)(
                    torch.ones(5, device=device), 1 - rank(), group
                )
        dist.barrier()

    def handles():
        return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))

    cycles(30)
    before, host, gpu = handles(), host_bytes(), free_gpu_bytes(device, "one")
    cycles(1000)
    eventually(lambda: all(now <= then for now, then in zip(handles(), before, strict=True)))
    grown = host_bytes() - host
    assert grown < (2 if device == "cpu" else 8) * MIB, f"{grown} more bytes are resident"
    assert gpu - free_gpu_bytes(device, "two") < 8 * MIB
