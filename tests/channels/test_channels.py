"""Registered memory, connections, semaphores and channels, from users' kernels."""

import numpy as np
import pytest
import torch
from channeling import (
    GET,
    PACKETS,
    PUT,
    assert_received,
    endpoint,
    halves,
    kernel,
    nets,
    new_group,
    others,
    partner,
    pattern,
    settle,
)
from helpers import capture, eventually, rank

import torch_mscc
from torch_mscc import (
    Host2DeviceSemaphore,
    Host2HostSemaphore,
    MemoryChannel,
    MemoryDevice2DeviceSemaphore,
    ProxyService,
    Transport,
)

HALF = 700_001
RANGES = [(0, 0, HALF), (5, 2, 1), (17, 33, 4099), (16, 32, 600_000), (9, 9, 0)]


@pytest.mark.ranks(2, 4)
@nets
def test_a_connection_writes_to_registered_memory(device, net):
    group, tensor, way = new_group(), halves(device, HALF), endpoint(device, net)
    communicator = group.communicator
    own = communicator.register_memory(tensor.data_ptr(), tensor.nbytes, way.transport)
    assert (own.data(), own.size()) == (tensor.data_ptr(), 2 * HALF)
    communicator.send_memory(own, partner())
    memory, connecting = (
        communicator.recv_memory(partner()),
        communicator.connect(way, partner(), 3),
    )
    remote, connection = memory.get(), connecting.get()
    assert connecting.get() is connection and connection.transport() is way.transport
    assert (connection.remote_rank(), connection.tag()) == (partner(), 3)
    assert remote.size() == 2 * HALF and bool(remote.data()) != net
    for to, source, count in RANGES:
        connection.write(remote, HALF + to, own, source, count)
        connection.flush()
        group.barrier()
        assert_received(tensor, HALF + to, source, count)
        group.barrier()


@pytest.mark.ranks(2, "1+3")
def test_futures_match_by_tag_and_order_however_they_are_read():
    communicator, buffer = new_group().communicator, np.zeros(10, np.uint8)
    sent = [communicator.register_memory(buffer, size, Transport.Ethernet) for size in (1, 2, 3)]
    for memory, tag in zip(sent, (0, 0, -4), strict=True):
        communicator.send_memory(memory, partner(), tag)
    futures = [communicator.recv_memory(partner(), tag, device="cpu") for tag in (-4, 0, 0)]
    assert [future.get().size() for future in reversed(futures)] == [2, 1, 3]


@pytest.mark.ranks("1+3")
def test_ranks_on_two_nodes_reach_each_other_through_an_endpoint_each(device):
    group, tensor = new_group(), halves(device, 1000)
    endpoints = {peer: endpoint(device, net=0 in (rank(), peer)) for peer in others()}
    connections = group.make_connection(others(), endpoints)
    channels = group.make_port_channels(proxy := ProxyService(), tensor, connections)
    proxy.start_proxy()
    for turn in (1, 2, 3):
        kernel("use_port", device)(channels[rank() ^ turn], -1, -1, 1010, 20, 900, 3)
        assert_received(tensor, 1010, 20, 900, rank() ^ turn)
    with pytest.raises(ValueError, match="on another node"):
        group.communicator.connect(endpoint(device), 0 if rank() else 1)


@pytest.mark.ranks(2, 4)
@nets
def test_the_host_signals_hosts_and_kernels(device, net):
    group, tensor = new_group(), halves(device, HALF)
    connections = group.make_connection([partner()], endpoint(device, net))
    memories = group.register_tensor_with_connections(tensor, connections)
    assert memories.keys() == {rank(), partner()}
    to_host = group.make_semaphore(connections, Host2HostSemaphore)[partner()]
    to_kernel = Host2DeviceSemaphore(group.communicator, connection := connections[partner()])
    assert to_host.connection() is connection and not to_host.poll()
    group.barrier()
    connection.write(memories[partner()], HALF, memories[rank()], 0, HALF)
    to_host.signal()
    to_host.signal()
    to_host.wait()
    assert_received(tensor, HALF, 0, HALF)
    eventually(to_host.poll)
    assert not to_host.poll()

    more = torch.ones(1, dtype=torch.int32, device=device)
    for _ in range(3):
        to_kernel.signal()
    kernel("use_semaphore", device)(to_kernel.device_handle(), 0, 3, more)
    assert more.item() == 0
    settle(device)


@pytest.mark.ranks(2, 4)
def test_kernels_count_each_others_signals(device):
    group = new_group()
    connections = group.make_connection(others(), endpoint(device))
    semaphores = group.make_semaphore(connections, MemoryDevice2DeviceSemaphore)
    more = torch.zeros(2, dtype=torch.int32, device=device)
    for semaphore in semaphores.values():
        kernel("use_semaphore", device)(semaphore, 3, 0, None)
    settle(device)
    group.barrier()
    for semaphore in semaphores.values():
        kernel("use_semaphore", device)(semaphore, 0, 2, more)
        kernel("use_semaphore", device)(semaphore, 0, 0, more[1:])
        assert more.tolist() == [1, 0]


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("how", [PUT, GET], ids=["put", "get"])
def test_a_memory_channel_moves_any_range(device, how):
    group, tensor = new_group(), halves(device, HALF)
    if device == "cuda":
        tensor = tensor.clone()  # ordinary memory will do
    channels = group.make_memory_channels(tensor, group.make_connection(others(), endpoint(device)))
    assert list(channels) == others() and len(channels[partner()].device_handle().raw) == 80
    for threads, (to, source, count) in zip([256, 32, 7, 1024, 64], RANGES, strict=True):
        use = kernel("use_memory", device)
        use(channels[partner()], how, HALF + to, source, count, 0, threads=threads)
        assert_received(tensor, HALF + to, source, count)


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("by_hand", [False, True], ids=["group", "by hand"])
def test_packets_go_from_private_memory_to_a_scratch(device, by_hand):
    group, tensor = new_group(), halves(device, 5000).clone()
    connections = group.make_connection([partner()], endpoint(device))
    scratch = torch_mscc.zeros(2000, dtype=torch.int64, device=device)
    own = group.register_local_memory(scratch, connections)
    if by_hand:
        semaphore = MemoryDevice2DeviceSemaphore(group.communicator, connections[partner()])
        remote = group.register_tensor_with_connections(own, connections)[partner()]
        channel = MemoryChannel(semaphore, remote, tensor, own.data())
    else:
        channel = group.make_memory_channels_with_scratch(tensor, own, connections)[partner()]
    for flag, (to, source, count) in enumerate([(0, 0, 5000), (3, 1, 4001), (8, 2, 2)], 1):
        kernel("use_memory", device)(channel, PACKETS, 5000 + to, source, count, flag)
        assert_received(tensor, 5000 + to, source, count)


@pytest.mark.ranks(2, 4)
@nets
def test_a_port_channel_moves_any_range_and_its_proxy_can_rest(device, net):
    group, tensor, proxy = new_group(), halves(device, HALF), ProxyService()
    connections = group.make_connection([partner()], endpoint(device, net))
    channel = group.make_port_channels(proxy, tensor, connections)[partner()]
    for pieces, (to, source, count) in zip([1, 1, 1500, 7, 1], RANGES, strict=True):
        proxy.start_proxy()
        kernel("use_port", device)(channel, -1, -1, HALF + to, source, count, pieces)
        assert_received(tensor, HALF + to, source, count)
        proxy.stop_proxy()


@pytest.mark.ranks(2, 4)
@nets
def test_a_port_channel_may_write_to_a_scratch_or_be_told_its_memories(device, net):
    group, scratch, proxy = new_group(), halves(device, 1000), ProxyService()
    proxy.start_proxy()
    source = pattern(rank(), 1000).to(device)
    connections = group.make_connection([partner()], endpoint(device, net))
    channels = group.make_port_channels_with_scratch(proxy, source, scratch, connections)
    kernel("use_port", device)(channels[partner()], -1, -1, 1001, 2, 30, 1)
    assert_received(scratch, 1001, 2, 30)

    ids = group.register_memory_with_proxy(proxy, scratch, connections)
    base = group.register_semaphore_with_proxy(proxy, connections)[partner()]
    kernel("use_port", device)(base, ids[partner()], ids[rank()], 1100, 5, 800, 2)
    assert_received(scratch, 1100, 5, 800)


@pytest.mark.ranks(2)
def test_a_rank_may_connect_to_itself(device):
    group, tensor, proxy = new_group(), halves(device, 1000), ProxyService()
    connections = group.make_connection([rank()], endpoint(device))
    proxy.start_proxy()
    port = group.make_port_channels(proxy, tensor, connections)[rank()]
    kernel("use_port", device)(port, -1, -1, 1000, 1, 99, 1)
    assert_received(tensor, 1000, 1, 99, rank())
    memory = group.make_memory_channels(tensor, connections)[rank()]
    kernel("use_memory", device)(memory, PUT, 1003, 1, 99, 0)
    assert_received(tensor, 1003, 1, 99, rank())


@pytest.mark.gpu
@pytest.mark.ranks(2, 4)
@nets
def test_a_port_channel_works_in_a_graph(device, net):
    group, tensor, proxy = new_group(), halves(device, HALF), ProxyService()
    connections = group.make_connection([partner()], endpoint(device, net))
    channel, use = (
        group.make_port_channels(proxy, tensor, connections)[partner()],
        kernel("use_port", device),
    )
    proxy.start_proxy()
    doomed = [torch_mscc.RawGpuBuffer(100)]  # dropping it must not spoil the capture
    graph = capture(lambda: (use(channel, -1, -1, HALF, 0, HALF, 4), doomed.clear()))
    for _ in range(5):
        graph.replay()
        assert_received(tensor, HALF, 0, HALF)
