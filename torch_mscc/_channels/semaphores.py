"""Semaphores: each wait at one end takes one signal of the other."""

import ctypes

from torch_mscc import _abi
from torch_mscc._channels.communicator import Communicator, Connection
from torch_mscc._channels.handles import DeviceHandle
from torch_mscc._channels.ownership import Owned, expect
from torch_mscc._errors import ArgumentError


class Semaphore(Owned):
    """The nth of a kind on a connection pairs with the peer's nth."""

    _kind: int

    def __init__(self, communicator: Communicator, connection: Connection) -> None:
        self._connection = expect(connection, Connection, "the connection")
        if expect(communicator, Communicator, "the communicator")._comm is not connection._comm:
            raise ArgumentError("mscc: the connection belongs to another communicator")
        made = _abi.result(ctypes.c_void_p, "semaphore_create", connection, self._kind)
        super().__init__(made, "semaphore_destroy", connection)

    def connection(self) -> Connection:
        return self._connection


class _FromHost(Semaphore):
    def signal(self) -> None:
        """Arrives after the connection's earlier writes."""
        _abi.call("semaphore_signal", self)


class _ToKernel(Semaphore):
    def device_handle(self) -> DeviceHandle:
        """An mscc_semaphore_handle."""
        return DeviceHandle(_abi.result(_abi.SemaphoreHandle, "semaphore_get_handle", self), self)


class Host2HostSemaphore(_FromHost):
    _kind = 0

    def wait(self) -> None:
        _abi.call("semaphore_wait", self)

    def poll(self) -> bool:
        """Takes a signal if one has come."""
        return bool(_abi.result(ctypes.c_int, "semaphore_poll", self))


class Host2DeviceSemaphore(_FromHost, _ToKernel):
    """The peer's host or proxy signals, and a kernel waits."""

    _kind = 1


class MemoryDevice2DeviceSemaphore(_ToKernel):
    """Kernels signal and wait, within a node."""

    _kind = 2
