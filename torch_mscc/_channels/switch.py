"""Switch channels, on CUDA multicast (NVLS)."""

import ctypes
from collections.abc import Iterable

from torch_mscc import _abi
from torch_mscc._channels import buffers, devices
from torch_mscc._channels.communicator import Communicator
from torch_mscc._channels.handles import Channel, DeviceHandle
from torch_mscc._channels.ownership import Owned, expect
from torch_mscc._errors import ArgumentError


class SwitchChannel(Channel):
    """An mscc_switch_channel: one address for a buffer of each rank."""

    def __init__(self, handle: DeviceHandle) -> None:
        self._handle = handle


class NvlsConnection:
    """What `connect_nvls_collective` returns."""

    def __init__(self, communicator: Communicator, ranks: Iterable[int], most: int | None) -> None:
        self._comm = expect(communicator, Communicator, "the communicator")._comm
        numbers = [_abi.fit(rank, ctypes.c_int, "a rank") for rank in ranks]
        self._party = ((ctypes.c_int * len(numbers))(*numbers), len(numbers), devices.ordinal(None))
        self._most = most
        _abi.call("switch_check", self._comm, *self._party)

    def bind_allocated_memory(
        self, buffer: buffers.Buffer, size: int | None = None
    ) -> SwitchChannel:
        """A collective of the ranks. The memory is the start of a RawGpuBuffer, or of an allocation
        of our memory pool. The zero-copy all-reduce takes it while all ranks keep the channel."""
        found = buffers.span(buffer, size, "the buffer")
        if self._most is not None and found.bytes > self._most:
            raise ArgumentError(
                f"mscc: the connection is for {self._most} bytes, not {found.bytes}"
            )
        binding = ctypes.c_void_p()
        arguments = (*self._party, found.address, found.bytes, ctypes.byref(binding))
        struct = _abi.result(_abi.SwitchChannel, "switch_bind", self._comm, *arguments)
        return SwitchChannel(
            DeviceHandle(struct, Owned(binding, "switch_unbind", self._comm, buffer))
        )


def connect_nvls_collective(
    communicator: Communicator, all_ranks: Iterable[int], buffer_size: int | None = None
) -> NvlsConnection:
    """A collective of `all_ranks`, which include this one, on their current GPUs. It checks
    multicast with data, and fails on all if it does on any. `buffer_size` limits one binding."""
    return NvlsConnection(communicator, all_ranks, buffer_size)
