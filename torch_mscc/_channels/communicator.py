"""Registered memory and connections, and what makes them."""

import ctypes

from torch_mscc import _abi
from torch_mscc._channels import buffers, devices
from torch_mscc._channels.bootstrap import TcpBootstrap
from torch_mscc._channels.futures import Future
from torch_mscc._channels.ownership import Comm, Owned, expect
from torch_mscc._channels.transports import (
    Endpoint,
    Transport,
    TransportFlags,
    Transports,
    endpoint_config,
)
from torch_mscc._errors import ArgumentError


class RegisteredMemory(Owned):
    """A range of this rank's memory, which keeps its tensor or array alive, or of a peer's."""

    def __init__(self, made: ctypes.c_void_p, comm: Comm, buffer: buffers.Buffer = None) -> None:
        super().__init__(made, "memory_destroy", comm, buffer)
        self._comm = comm
        self._data: int = _abi.function("memory_data")(self) or 0
        self._size: int = _abi.function("memory_size")(self)

    def data(self) -> int:
        """Its address in this process, or 0 for a peer's that only a network reaches."""
        return self._data

    def size(self) -> int:
        return self._size


def register(comm: Comm, buffer: buffers.Buffer, size: int | None, mask: int) -> RegisteredMemory:
    found = buffers.span(buffer, size, "the buffer", writes=mask != 0, any_order=True)
    made = _abi.result(ctypes.c_void_p, "memory_register", comm, found.address, found.bytes, mask)
    comm.memories.add(memory := RegisteredMemory(made, comm, buffer))
    return memory


class Connection(Owned):
    def __init__(self, comm: Comm, endpoint: Endpoint, peer: int, tag: int) -> None:
        config = endpoint_config(endpoint)
        device = config._ordinal()
        self._comm, self._transport, self._peer, self._tag = comm, config.transport, peer, tag
        self._device = devices.of_ordinal(device)
        arguments = (comm, peer, tag, config.transport.value, device)
        made = _abi.result(ctypes.c_void_p, "connection_open", *arguments)
        self._unflushed: set[RegisteredMemory] = set()
        super().__init__(made, "connection_destroy", comm, self._unflushed)

    def _finish(self) -> "Connection":
        _abi.call("connection_finish", self)
        return self

    def transport(self) -> Transport:
        return self._transport

    def remote_rank(self) -> int:
        return self._peer

    def tag(self) -> int:
        return self._tag

    def write(
        self,
        dst: RegisteredMemory,
        dst_offset: int,
        src: RegisteredMemory,
        src_offset: int,
        size: int,
    ) -> None:
        """Starts to copy bytes from this rank's memory to the peer's. It follows no stream: the
        source must be ready, and stay as it is until a flush."""
        expect(dst, RegisteredMemory, "the destination")
        expect(src, RegisteredMemory, "the source")
        _abi.call("connection_write", self, dst, dst_offset, src, src_offset, size)
        if self._transport is Transport.CudaIpc:  # over a net, releasing `src` waits for it
            self._unflushed.update((dst, src))

    def flush(self) -> None:
        """Waits until all that has been written is there."""
        written = self._unflushed.copy()
        _abi.call("connection_flush", self)
        self._unflushed -= written


class Communicator:
    """Peers match what they send and connect by tag and, within a tag, by order."""

    def __init__(self, bootstrap: TcpBootstrap) -> None:
        self.bootstrap = expect(bootstrap, TcpBootstrap, "the bootstrap")
        self._comm = bootstrap._comm

    def register_memory(
        self,
        buffer: buffers.Buffer,
        size: int | Transports | None = None,
        transports: Transports | None = None,
    ) -> RegisteredMemory:
        """Lets peers reach it through `transports`. A tensor or an array needs no `size`."""
        if isinstance(size, Transport | TransportFlags):
            size, transports = None, size
        if transports is None:
            raise TypeError("mscc: register_memory needs the transports that may reach the memory")
        return register(self._comm, buffer, size, TransportFlags(transports)._mask)

    def send_memory(self, memory: RegisteredMemory, peer: int, tag: int = 0) -> None:
        """Never waits. Keep the memory for as long as the peer uses it."""
        if expect(memory, RegisteredMemory, "the memory")._comm is not self._comm:
            raise ArgumentError("mscc: the memory belongs to another communicator")
        _abi.call("memory_send", memory, peer, tag)

    def recv_memory(
        self, peer: int, tag: int = 0, *, device: devices.Device = None
    ) -> Future[RegisteredMemory]:
        """GPU memory of this node is mapped for `device`, by default the current one."""
        if not 0 <= _abi.fit(peer, ctypes.c_int, "the peer") < self.bootstrap.size:
            raise ArgumentError(f"mscc: the peer {peer} is not one of {self.bootstrap.size} ranks")
        comm = self._comm
        arguments = (comm, peer, _abi.fit(tag, ctypes.c_int, "tag"), devices.ordinal(device))
        return Future(
            self.bootstrap._queues["memory", peer, tag],
            lambda: RegisteredMemory(_abi.result(ctypes.c_void_p, "memory_recv", *arguments), comm),
        )

    def connect(self, endpoint: Endpoint, peer: int, tag: int = 0) -> Future[Connection]:
        """Both ends call it. Only the future waits."""
        connection = Connection(self._comm, endpoint, peer, tag)
        return Future(self.bootstrap._queues["connection", peer, tag], connection._finish)

    def check(self) -> None:
        """Raises the fault of any of its channels. Synchronise the device first."""
        _abi.call("comm_check", self._comm)
