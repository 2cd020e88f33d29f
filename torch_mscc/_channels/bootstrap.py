"""How ranks find each other, and exchange host memory."""

import collections
import ctypes
import math
from datetime import timedelta

from torch_mscc import _abi, _backend
from torch_mscc._channels import buffers, futures
from torch_mscc._channels.ownership import Comm
from torch_mscc._errors import ArgumentError

Timeout = float | timedelta | None

_ID_BYTES = 128
_SEND, _RECV = 0, 1


def _milliseconds(timeout: Timeout) -> int:
    if timeout is None:
        return 0
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if not 0 < seconds < 1e12:
        raise ArgumentError(f"mscc: the time-out is {timeout}, but must be a positive time")
    return math.ceil(seconds * 1000)


def _text(value: str, name: str) -> bytes:
    if "\0" in value:
        raise ArgumentError(f"mscc: {name} has a null character")
    return value.encode()


def _on_host(buffer: buffers.Buffer, size: int | None, *, writes: bool) -> buffers.Span:
    found = buffers.span(buffer, size, "the buffer", writes=writes)
    if found.device != _abi.CPU:
        raise ArgumentError("mscc: a bootstrap moves host memory, but the buffer is on a GPU")
    return found


class TcpBootstrap:
    """Ranks of one node talk through shared memory, and others over TCP."""

    def __init__(self, rank: int, size: int) -> None:
        self.size = _abi.fit(size, ctypes.c_int32, "the size")
        self.rank = _abi.fit(rank, ctypes.c_int32, "the rank")
        if not 0 <= rank < size:
            raise ArgumentError(f"mscc: rank {rank} is not one of {size} ranks")
        self._joined: Comm | None = None
        self._queues: dict[object, futures.Queue] = collections.defaultdict(futures.Queue)

    @classmethod
    def create(cls, rank: int, size: int) -> "TcpBootstrap":
        return cls(rank, size)

    @staticmethod
    def create_unique_id() -> bytes:
        """A secret for one `initialize` of all ranks. This process must live until that is over."""
        return bytes(_abi.result(ctypes.c_char * _ID_BYTES, "unique_id_create"))

    def initialize(
        self, rendezvous: bytes | str, timeout: Timeout = None, *, token: str | None = None
    ) -> None:
        """Waits for all ranks. `rendezvous` is a unique id, or where rank 0 is to listen:
        "host:port" or "interface:host:port". Whoever reaches an address can join, unless all ranks
        give a `token`. `timeout`, in seconds, is for all later waits too; see MSCC_TIMEOUT."""
        if self._joined:
            raise ArgumentError("mscc: the bootstrap has been initialized already")
        options = _abi.CommOptions(
            rank=self.rank, world_size=self.size, timeout_ms=_milliseconds(timeout)
        )
        if isinstance(rendezvous, str):
            options.address = _text(rendezvous, "the address")
        elif isinstance(rendezvous, bytes) and len(rendezvous) == _ID_BYTES:
            options.id = rendezvous
        else:
            raise ArgumentError(
                "mscc: give the result of create_unique_id(), or an address as a str"
            )
        if token is not None:
            options.token = _text(token, "the token")
        _backend.native().watch_interrupts()
        self._joined = Comm(options)

    @property
    def _comm(self) -> Comm:
        if self._joined is None:
            raise ArgumentError("mscc: call the bootstrap's initialize() first")
        return self._joined

    def get_rank(self) -> int:
        return self.rank

    def get_n_ranks(self) -> int:
        return self.size

    def get_n_ranks_per_node(self) -> int:
        """On this rank's node."""
        _abi.call("comm_check", self._comm)
        return int(_abi.function("comm_ranks_on_node")(self._comm))

    def barrier(self) -> None:
        """Waits for no GPU."""
        _abi.call("barrier", self._comm, None)

    def all_gather(self, buffer: buffers.Buffer, size: int) -> None:
        """In place: `buffer` has `size` bytes for each rank, and this rank's are filled in."""
        start = _on_host(buffer, size * self.size, writes=True).address
        _abi.call("all_gather", self._comm, start + self.rank * size, start, size, 0, None)

    def send(self, buffer: buffers.Buffer, size: int | None, peer: int, tag: int = 0) -> None:
        """Needs no receiver while it fits in MSCC_PAIR_BYTES."""
        self._transfer(_SEND, _on_host(buffer, size, writes=False), peer, tag)

    def recv(self, buffer: buffers.Buffer, size: int | None, peer: int, tag: int = 0) -> None:
        """Takes the peer's oldest message with the tag, which must be of this size."""
        self._transfer(_RECV, _on_host(buffer, size, writes=True), peer, tag)

    def _transfer(self, direction: int, span: buffers.Span, peer: int, tag: int) -> None:
        peer, tag = _abi.fit(peer, ctypes.c_int32, "the peer"), _abi.fit(tag, ctypes.c_int32, "tag")
        transfer = _abi.Transfer(span.address, span.bytes, 0, direction, peer, tag)
        _abi.call("batch", self._comm, ctypes.byref(transfer), 1, None)

    def __call__(self) -> "TcpBootstrap":
        """Programs write both `communicator.bootstrap` and `communicator.bootstrap()`."""
        return self
