"""The ways from one rank's memory to another's."""

import dataclasses
import enum
from collections.abc import Iterable

from torch_mscc import _abi
from torch_mscc._channels import devices
from torch_mscc._channels.ownership import expect


class Transport(enum.Enum):
    """The first two work within a node. IBk is the node's kth InfiniBand or RoCE port."""

    CudaIpc = 1 << 0
    SharedMemory = 1 << 1
    Ethernet = 1 << 2
    IB0 = 1 << 3
    IB1 = 1 << 4
    IB2 = 1 << 5
    IB3 = 1 << 6
    IB4 = 1 << 7
    IB5 = 1 << 8
    IB6 = 1 << 9
    IB7 = 1 << 10

    def __or__(self, other: "Transports") -> "TransportFlags":
        return TransportFlags(self) | other


class TransportFlags:
    """A set of transports: `Transport.CudaIpc | Transport.IB0`."""

    def __init__(self, transports: "Transports | Iterable[Transport]" = ()) -> None:
        if isinstance(transports, TransportFlags):
            self._mask: int = transports._mask
        else:
            several = transports if isinstance(transports, Iterable) else [transports]
            self._mask = sum({expect(one, Transport, "a transport").value for one in several})

    @classmethod
    def _of(cls, mask: int) -> "TransportFlags":
        return cls(one for one in Transport if one.value & mask)

    def has(self, transport: Transport) -> bool:
        return bool(self._mask & transport.value)

    __contains__ = has

    def any(self) -> bool:
        return self._mask != 0

    __bool__ = any

    def none(self) -> bool:
        return self._mask == 0

    def count(self) -> int:
        return self._mask.bit_count()

    def __or__(self, other: "Transports") -> "TransportFlags":
        return self._of(self._mask | TransportFlags(other)._mask)

    def __and__(self, other: "Transports") -> "TransportFlags":
        return self._of(self._mask & TransportFlags(other)._mask)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TransportFlags) and other._mask == self._mask

    def __hash__(self) -> int:
        return self._mask

    def __repr__(self) -> str:
        return f"TransportFlags({' | '.join(str(one) for one in Transport if one in self)})"


Transports = Transport | TransportFlags


@dataclasses.dataclass
class EndpointConfig:
    """This rank's end of a connection. It serves host memory, and the memory and kernels of
    `device`: by default the CPU for SharedMemory, and otherwise the current GPU if there is one."""

    transport: Transport
    device: devices.Device = None

    def _ordinal(self) -> int:
        transport = expect(self.transport, Transport, "the endpoint")
        if self.device is None and transport is Transport.SharedMemory:
            return _abi.CPU
        return devices.ordinal(self.device)


Endpoint = EndpointConfig | Transport


def endpoint_config(endpoint: Endpoint) -> EndpointConfig:
    return endpoint if isinstance(endpoint, EndpointConfig) else EndpointConfig(endpoint)
