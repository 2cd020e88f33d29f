"""What the tests of users' channels share."""

import functools
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from helpers import rank, size, synchronize

import torch_mscc
from torch_mscc import EndpointConfig, Transport

PUT, GET, PACKETS = range(3)
nets = pytest.mark.parametrize("net", [False, True], ids=["near", "ethernet"])


@functools.cache
def kernel(name, device):
    source = Path(__file__).with_name("channel_kernels.cu")
    return torch_mscc.compile_kernel(source, name, device=device)


def new_group(timeout=30):
    return torch_mscc.CommGroup(torch_group=dist.group.WORLD, timeout=timeout)


def partner():
    """Ranks work in pairs."""
    return rank() ^ 1


def others():
    return [peer for peer in range(size()) if peer != rank()]


def endpoint(device, net=False):
    near = Transport.CudaIpc if device == "cuda" else Transport.SharedMemory
    return EndpointConfig(Transport.Ethernet if net else near, device)


def pattern(of_rank, count):
    return ((torch.arange(count) * 7 + 13 * of_rank) % 251).to(torch.uint8)


def halves(device, count):
    """Shareable bytes: this rank's pattern, and then as many zeros."""
    tensor = torch_mscc.zeros(2 * count, dtype=torch.uint8, device=device)
    tensor[:count] = pattern(rank(), count)
    settle(device)
    return tensor


def settle(device):
    synchronize(device)
    torch_mscc.check()


def assert_received(tensor, to, source, count, sender=None):
    """Only that range of the second half has been written. It is wiped again."""
    settle(tensor.device.type)
    half = len(tensor) // 2
    expected = torch.zeros(half, dtype=torch.uint8)
    sent = pattern(partner() if sender is None else sender, half)
    expected[to - half :][:count] = sent[source:][:count]
    assert torch.equal(tensor[half:].cpu(), expected)
    tensor[half:] = 0
    settle(tensor.device.type)
