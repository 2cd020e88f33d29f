"""Users' channels refuse bad input, never hang, and may be dropped in any order."""

import copy
import ctypes
import gc
import os
import random
import signal
import threading

import numpy as np
import pytest
import torch
import torch.distributed as dist
from channeling import (
    PUT,
    assert_received,
    endpoint,
    halves,
    kernel,
    nets,
    new_group,
    partner,
    settle,
)
from faults import fails, signal_self, within
from helpers import eventually, launch, meet, rank, synchronize

import torch_mscc
from torch_mscc import (
    EndpointConfig,
    Host2DeviceSemaphore,
    Host2HostSemaphore,
    MemoryChannel,
    MemoryDevice2DeviceSemaphore,
    ProxyService,
    Transport,
    _abi,
)


def shorten_time_out(group):
    _abi.load().mscc_comm_set_timeout(group.bootstrap._comm, ctypes.c_int64(300))


def connected(device, net=False, timeout=30):
    for name in ("use_memory", "use_port", "flood_port", "use_semaphore"):
        kernel(name, device)
    meet("compiled")
    group = new_group(timeout)
    return group, halves(device, 1000), group.make_connection([partner()], endpoint(device, net))


@pytest.mark.ranks(2)
def test_bad_input_is_refused_and_loses_nothing(device):
    group, tensor, connections = connected(device)
    communicator, connection, proxy = group.communicator, connections[partner()], ProxyService()
    memories = group.register_tensor_with_connections(tensor, connections)
    own, remote, near = memories[rank()], memories[partner()], connection.transport()
    between_kernels = MemoryDevice2DeviceSemaphore(communicator, connection)
    stranger, register = new_group().communicator, communicator.register_memory
    absent = f"cuda:{torch.cuda.device_count()}"
    for call, message in [
        (lambda: connection.write(remote, 1999, own, 0, 2), "2 bytes at offset 1999 lie outside"),
        (lambda: connection.write(remote, 0, own, 2**64 - 1, 2), "outside the source"),
        (lambda: connection.write(remote, -1, own, 0, 2), "out of range"),
        (lambda: connection.write(own, 0, remote, 0, 2), f"must be rank {partner()}'s"),
        (lambda: connection.write(remote, 0, tensor, 0, 2), "must be of type RegisteredMemory"),
        (lambda: register(tensor, 2001, near), "has 2000 bytes, not 2001"),
        (lambda: register(tensor.data_ptr(), 1 << 30, near), "ends after"),
        (lambda: register(tensor.data_ptr(), near), "needs a size"),
        (lambda: register(0, 8, near), "null pointer"),
        (lambda: register(tensor, 0, near), "0 bytes"),
        (lambda: register(tensor[::2], near), "not contiguous"),
        (lambda: register("text", near), "give a tensor"),
        (lambda: register(tensor), "needs the transports"),
        (lambda: register(np.zeros(4), Transport.SharedMemory), "take it from RawHostBuffer"),
        (lambda: register(np.zeros(4), Transport.CudaIpc), "cannot reach host memory"),
        (lambda: communicator.send_memory(remote, partner()), "only that can send it"),
        (lambda: stranger.send_memory(own, partner()), "another communicator"),
        (lambda: communicator.send_memory(own, 2), "peer"),
        (lambda: communicator.recv_memory(-1), "peer"),
        (lambda: communicator.connect("CudaIpc", partner()), "must be of type Transport"),
        (lambda: communicator.connect(EndpointConfig(near, absent), 0), f"no device {absent}"),
        (lambda: communicator.connect(EndpointConfig(Transport.CudaIpc, "cpu"), 0), "is for a GPU"),
        (lambda: group.make_connection([0, 1], {0: near}), "no endpoint for rank 1"),
        (lambda: torch_mscc.RawGpuBuffer(8, absent), f"no device {absent}"),
        (lambda: Host2HostSemaphore(stranger, connection), "another communicator"),
        (lambda: MemoryChannel(between_kernels, own, own), "the remote memory is rank"),
        (lambda: MemoryChannel(between_kernels, remote, own.data() + 8), "no registered memory"),
        (lambda: proxy.add_semaphore(between_kernels), "must be of type Host2DeviceSemaphore"),
        (lambda: proxy.port_channel(0, 0, 0), "no semaphore with the id 0"),
        (lambda: copy.copy(own), "cannot be copied"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()
    with pytest.raises(dist.DistBackendError, match=r"verbs|port|IB7"):
        communicator.connect(Transport.IB7, partner())
    other = group.make_connection([partner()], endpoint(device))
    if rank() == 0:
        with pytest.raises(ValueError, match="not contiguous"):
            group.make_memory_channels(tensor[::2], other)
    channel = group.make_memory_channels(tensor, other)[partner()]
    kernel("use_memory", device)(channel, PUT, 1000, 0, 1000, 0)
    assert_received(tensor, 1000, 0, 1000)


@pytest.mark.ranks(2)
def test_a_kernel_cannot_leave_the_memory_of_its_channel(device):
    group, tensor, connections = connected(device)
    channel = group.make_memory_channels(tensor, connections)[partner()]
    with fails(device, "kernel of rank 0 misused", "8 bytes at offset 1999 lie outside its 2000"):
        kernel("use_memory", device)(channel, PUT, 1999, 0, 0 if rank() else 8, 0)
        meet("launched")
        synchronize(device)
        group.barrier()
    assert not tensor[1000:].any()


@pytest.mark.ranks(2)
@nets
def test_a_proxy_refuses_a_range_outside_registered_memory(device, net):
    group, tensor, connections = connected(device, net)
    channel = group.make_port_channels(proxy := ProxyService(), tensor, connections)[partner()]
    proxy.start_proxy()
    with fails(device, "port channel of rank 0 to rank 1", "8 bytes at offset 1999 lie outside"):
        kernel("use_port", device)(channel, -1, -1, 1999, 0, 0 if rank() else 8, 1)
    assert not tensor[1000:].any()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("what", ["signal", "memory", "transport"])
def test_waits_time_out_and_disagreements_are_named(device, what):
    group, _, connections = connected(device)
    semaphore = Host2DeviceSemaphore(group.communicator, connections[partner()])
    handle = semaphore.device_handle()
    if what != "transport":
        shorten_time_out(group)
    meet("ready")
    message = "has Ethernet" if what == "transport" else "0.3 s for rank 1|rank 1 did not send"
    with fails(device, message, seconds=2):
        if what == "transport":
            group.communicator.connect(endpoint(device, net=rank() == 1), partner()).get()
        elif rank() == 1:
            eventually(group.communicator.check)  # it raises at last
        elif what == "signal":
            kernel("use_semaphore", device)(handle, 0, 1, None)
        else:
            group.communicator.recv_memory(1).get()
    meet("failed")


@pytest.mark.ranks(2)
def test_a_proxy_that_was_not_started_is_named_and_serves_no_more_after_a_gap(device):
    group, tensor, connections = connected(device)
    sharer, _, other = connected(device)
    channel = group.make_port_channels(proxy := ProxyService(), tensor, connections)[partner()]
    sharer.make_port_channels(proxy, tensor, other)
    shorten_time_out(group)
    meet("ready")
    with fails(device, "waited 0.3 s for the proxy .* start the proxy service", seconds=2):
        kernel("flood_port", device)(channel, 1000)
    meet("failed")
    proxy.start_proxy()
    with pytest.raises(dist.DistBackendError, match="a kernel gave up a request"):
        eventually(sharer.communicator.check)


@pytest.mark.kills
@pytest.mark.ranks(2, victims=[1])
@nets
def test_a_wait_ends_when_its_peer_dies(device, net):
    group, _, connections = connected(device, net)
    handle = Host2DeviceSemaphore(group.communicator, connections[partner()]).device_handle()
    meet("ready")
    if rank() == 1:
        signal_self()
    with fails(device, "rank 1"):
        kernel("use_semaphore", device)(handle, 0, 1, None)


@pytest.mark.ranks(2, fresh=True)
def test_ctrl_c_ends_a_wait():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
    group = new_group()
    connections = group.make_connection([partner()], endpoint("cpu"))
    semaphore = Host2HostSemaphore(group.communicator, connections[partner()])
    if rank() == 0:
        threading.Timer(0.1, signal_self, [signal.SIGINT]).start()
        with within(1), pytest.raises(KeyboardInterrupt):
            semaphore.wait()
    meet("interrupted")


def resources():
    with open("/proc/self/maps") as maps:
        shared = sum(line.split()[1].endswith("s") and "mscc" in line for line in maps)
    return np.array([len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task")), shared])


def use_and_drop(device, net, seed):
    group, tensor, proxy = new_group(), halves(device, 1000), ProxyService()
    connections = group.make_connection([partner()], endpoint(device, net))
    memories = group.register_tensor_with_connections(tensor, connections)
    semaphores = group.make_semaphore(connections, Host2HostSemaphore)
    handle = group.make_port_channels(proxy, tensor, connections)[partner()].device_handle()
    proxy.start_proxy()
    unread = group.communicator.recv_memory(partner(), 9)
    objects = [group, group.communicator, group.bootstrap, proxy, unread, tensor]
    objects += [*connections.values(), *memories.values(), *semaphores.values()]
    del group, tensor, proxy, connections, memories, semaphores, unread
    random.Random(2 * seed + rank()).shuffle(objects)
    if seed % 4 == 0:
        objects.append(objects)  # then the collector chooses the order
    else:
        del objects[: seed % len(objects)]
    kernel("use_port", device)(handle, -1, -1, 1000, 0, 1000, 2)
    settle(device)


@pytest.mark.ranks(2, 4)
@nets
def test_objects_may_be_dropped_in_any_order_and_leave_nothing(device, net):
    for seed in range(1, 13):
        use_and_drop(device, net, seed)
        if seed in (1, 12):
            gc.collect()
            meet(f"dropped {seed}")
        if seed == 1:
            before = resources()
    eventually(lambda: (resources() <= before).all())


@pytest.mark.gpu
@pytest.mark.alone
@pytest.mark.ranks(2, 4)
def test_dropped_objects_give_their_gpu_memory_back(device):
    """Streams are kept for reuse, so the first two rounds, one for each transport, make them."""
    free = []
    for seed in range(1, 13):
        use_and_drop(device, seed % 2 == 0, seed)
        gc.collect()  # or a cycle's connections would hold their streams into later rounds
        meet(f"dropped {seed}")
        free.append(torch.cuda.mem_get_info()[0])
        meet(f"measured {seed}")
    lost = [free[1] - later for later in free[2:]]
    assert lost[-1] < 8 << 20, f"bytes lost after each round: {lost}"


def test_a_program_may_exit_with_all_its_objects_alive(tmp_path):
    (program := tmp_path / "program.py").write_text("""
import os, numpy, torch.distributed as dist, torch_mscc as m
dist.init_process_group("mscc")
group, proxy = m.CommGroup(torch_group=dist.group.WORLD), m.ProxyService()
data = numpy.ones(1 << 20)
peer = 1 - group.my_rank
connections = group.make_connection([peer], m.EndpointConfig(m.Transport.Ethernet, "cpu"))
channels = group.make_port_channels(proxy, data, connections)
memories = group.register_tensor_with_connections(data, connections)
semaphore = group.make_semaphore(connections, m.Host2HostSemaphore)[peer]
proxy.start_proxy()
if peer:
    data[:] = 5
    connections[1].write(memories[1], 0, memories[0], 0, data.nbytes)
    semaphore.signal()
else:
    semaphore.wait()
    print("sum", data.sum() / data.size)
""")
    assert launch(2, program).stdout == "sum 5.0\n"


@pytest.mark.ranks(2)
def test_a_handle_of_another_layout_fails_the_communicator(device):
    group, tensor, connections = connected(device)
    channel = group.make_memory_channels(tensor, connections)[partner()]
    newer = (999).to_bytes(8, "little") + channel.device_handle().raw[8:]
    group.barrier()
    with fails(device, "MSCC_LAYOUT_VERSION", "compile it again"):
        kernel("use_memory", device)(newer, PUT, 1000, 0, 8, 0)
    assert not tensor[1000:].any()
