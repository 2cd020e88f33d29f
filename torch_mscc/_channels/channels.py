"""Memory channels, and port channels with their proxy."""

import ctypes

from torch_mscc import _abi
from torch_mscc._channels import buffers
from torch_mscc._channels.communicator import Communicator, Connection, RegisteredMemory, register
from torch_mscc._channels.handles import Channel, DeviceHandle
from torch_mscc._channels.ownership import Comm, Owned, expect
from torch_mscc._channels.semaphores import Host2DeviceSemaphore, MemoryDevice2DeviceSemaphore
from torch_mscc._errors import ArgumentError


def _own_memory(comm: Comm, given: buffers.Buffer, name: str) -> RegisteredMemory:
    """Kernels check their ranges, so an address must be one whose size is known."""
    if isinstance(given, RegisteredMemory):
        return given
    if not buffers.is_address(given):
        return register(comm, given, None, 0)
    known: list[RegisteredMemory] = [one for one in list(comm.memories) if one.data() == given]
    if not known:
        raise ArgumentError(f"mscc: {name} is an address at which no registered memory starts")
    return max(known, key=RegisteredMemory.size)


class MemoryChannel(Channel):
    """An mscc_memory_channel: a kernel loads from and stores to `remote` itself. `scratch` is this
    rank's memory that the peer puts packets in. It and `local` may also be tensors or arrays."""

    def __init__(
        self,
        semaphore: MemoryDevice2DeviceSemaphore,
        remote: RegisteredMemory,
        local: RegisteredMemory | buffers.Buffer,
        scratch: RegisteredMemory | buffers.Buffer | None = None,
    ) -> None:
        comm = expect(semaphore, MemoryDevice2DeviceSemaphore, "the semaphore").connection()._comm
        parts = (
            semaphore,
            expect(remote, RegisteredMemory, "the remote memory"),
            _own_memory(comm, local, "the local memory"),
            None if scratch is None else _own_memory(comm, scratch, "the scratch"),
        )
        struct = _abi.result(_abi.MemoryChannel, "memory_channel_get", *parts)
        self._handle = DeviceHandle(struct, *parts)


class PortChannel(Channel):
    """An mscc_port_channel: a kernel asks a proxy to move the data. A ProxyService makes them."""

    def __init__(self, service: "ProxyService", semaphore: int, remote: int, local: int) -> None:
        expect(service, ProxyService, "the service")
        struct = _abi.result(
            _abi.PortChannel, "port_channel_get", service, semaphore, remote, local
        )
        self._handle = DeviceHandle(struct, service)


class ProxyService(Owned):
    """A thread for the port channels of one device. It keeps what is added to it."""

    def __init__(self) -> None:
        made = _abi.result(ctypes.c_void_p, "proxy_service_create")
        super().__init__(made, "proxy_service_destroy")

    def start_proxy(self) -> None:
        _abi.call("proxy_service_start", self)

    def stop_proxy(self) -> None:
        """First finishes what kernels have asked for so far."""
        _abi.function("proxy_service_stop")(self)

    def _add(self, function: str, item: Owned) -> int:
        number = _abi.result(ctypes.c_uint32, function, self, item)
        self._kept.append(item)
        return int(number.value)

    def add_memory(self, memory: RegisteredMemory) -> int:
        return self._add("proxy_service_add_memory", expect(memory, RegisteredMemory, "the memory"))

    def add_semaphore(self, semaphore: Host2DeviceSemaphore) -> int:
        expect(semaphore, Host2DeviceSemaphore, "the semaphore")
        return self._add("proxy_service_add_semaphore", semaphore)

    def build_and_add_semaphore(self, communicator: Communicator, connection: Connection) -> int:
        return self.add_semaphore(Host2DeviceSemaphore(communicator, connection))

    def port_channel(self, semaphore_id: int, remote_id: int, local_id: int) -> PortChannel:
        return PortChannel(self, semaphore_id, remote_id, local_id)

    def base_port_channel(self, semaphore_id: int) -> PortChannel:
        """One whose kernel sets `remote_id` and `local_id`, or only signals and waits."""
        return PortChannel(self, semaphore_id, _abi.NO_MEMORY, _abi.NO_MEMORY)
