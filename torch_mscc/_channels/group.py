"""The short way from a set of ranks to their channels."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypeVar, overload

import torch.distributed as dist

from torch_mscc._channels import buffers
from torch_mscc._channels.bootstrap import TcpBootstrap, Timeout
from torch_mscc._channels.channels import MemoryChannel, PortChannel, ProxyService
from torch_mscc._channels.communicator import Communicator, Connection, RegisteredMemory
from torch_mscc._channels.ownership import expect
from torch_mscc._channels.semaphores import (
    Host2DeviceSemaphore,
    MemoryDevice2DeviceSemaphore,
    Semaphore,
)
from torch_mscc._channels.switch import NvlsConnection, connect_nvls_collective
from torch_mscc._channels.transports import Endpoint, Transport, TransportFlags, endpoint_config
from torch_mscc._errors import ArgumentError

S = TypeVar("S", bound=Semaphore)
Connections = Mapping[int, Connection]
Endpoints = Endpoint | Mapping[int, Endpoint]


def _through_mpi(comm: Any) -> tuple[int, int, bytes]:
    rank = comm.Get_rank()
    secret = TcpBootstrap.create_unique_id() if rank == 0 else None
    return rank, comm.Get_size(), comm.bcast(secret, root=0)


def _through_torch(group: dist.ProcessGroup) -> tuple[int, int, bytes]:
    rank = expect(group, dist.ProcessGroup, "torch_group").rank()
    box = [TcpBootstrap.create_unique_id() if rank == 0 else b""]
    dist.broadcast_object_list(box, group=group, group_src=0)
    return rank, group.size(), box[0]


class CommGroup:
    """A communicator of its own for the ranks of an mpi4py communicator, of a torch process group
    of any backend, or that meet at an address (see `TcpBootstrap.initialize`).

    Results are dicts by rank. Both ends of a connection must make the same calls in one order."""

    def __init__(
        self,
        mpi_comm: Any = None,
        torch_group: dist.ProcessGroup | None = None,
        interfaceIpPortTrio: str = "",
        rank: int | None = None,
        size: int | None = None,
        *,
        token: str | None = None,
        timeout: Timeout = None,
    ) -> None:
        if isinstance(mpi_comm, dist.ProcessGroup):
            mpi_comm, torch_group = None, mpi_comm
        rendezvous: bytes | str = interfaceIpPortTrio
        if rendezvous:
            if rank is None or size is None:
                raise ArgumentError("mscc: a CommGroup from an address needs a rank and a size")
        elif mpi_comm is not None:
            rank, size, rendezvous = _through_mpi(mpi_comm)
        elif torch_group is not None:
            rank, size, rendezvous = _through_torch(torch_group)
        else:
            raise ArgumentError(
                "mscc: a CommGroup needs mpi_comm, torch_group or interfaceIpPortTrio"
            )
        self.bootstrap = TcpBootstrap(rank, size)
        self.bootstrap.initialize(rendezvous, timeout, token=token)
        self.communicator = Communicator(self.bootstrap)
        self.my_rank: int = rank
        self.nranks: int = size
        self.nranks_per_node = self.bootstrap.get_n_ranks_per_node()

    def barrier(self) -> None:
        self.bootstrap.barrier()

    def send(self, tensor: buffers.Buffer, peer: int, tag: int = 0) -> None:
        self.bootstrap.send(tensor, None, peer, tag)

    def recv(self, tensor: buffers.Buffer, peer: int, tag: int = 0) -> None:
        self.bootstrap.recv(tensor, None, peer, tag)

    def my_ib_device(self, local_rank: int) -> Transport:
        """The port with that number. Connecting says if the node has none."""
        if f"IB{local_rank}" not in Transport.__members__:
            raise ArgumentError(f"mscc: there are IB0 to IB7, so none for local rank {local_rank}")
        return Transport[f"IB{local_rank}"]

    @overload
    def make_connection(
        self, all_ranks: Iterable[int], endpoints: Endpoints, use_switch: Literal[False] = False
    ) -> dict[int, Connection]: ...

    @overload
    def make_connection(
        self, all_ranks: Iterable[int], endpoints: Endpoints, use_switch: Literal[True]
    ) -> NvlsConnection: ...

    def make_connection(
        self, all_ranks: Iterable[int], endpoints: Endpoints, use_switch: bool = False
    ) -> dict[int, Connection] | NvlsConnection:
        """`endpoints` is one for all, or one by rank."""
        ranks = list(dict.fromkeys(all_ranks))
        given = endpoints if isinstance(endpoints, Mapping) else dict.fromkeys(ranks, endpoints)
        for rank in ranks:  # all of them, before any peer hears of this call
            if rank not in range(self.nranks):
                raise ArgumentError(f"mscc: the peer {rank} is not one of {self.nranks} ranks")
            if rank not in given:
                raise ArgumentError(f"mscc: there is no endpoint for rank {rank}")
            endpoint_config(given[rank])._ordinal()
        if use_switch:
            if any(endpoint_config(given[rank]).transport != Transport.CudaIpc for rank in ranks):
                raise ArgumentError("mscc: use_switch needs Transport.CudaIpc")
            return connect_nvls_collective(self.communicator, {self.my_rank, *ranks})
        opened = {rank: self.communicator.connect(given[rank], rank) for rank in ranks}
        return {rank: future.get() for rank, future in opened.items()}

    def register_local_memory(
        self, tensor: buffers.Buffer, connections: Connections
    ) -> RegisteredMemory:
        """For the transports of the connections. Registered memory is returned as it is."""
        if isinstance(tensor, RegisteredMemory):
            return tensor
        used = (expect(one, Connection, "a connection").transport() for one in connections.values())
        return self.communicator.register_memory(tensor, TransportFlags(used))

    def register_tensor_with_connections(
        self, tensor: buffers.Buffer, connections: Connections
    ) -> dict[int, RegisteredMemory]:
        """Each peer's, and this rank's own: keep that one for as long as they use it."""
        own = self.register_local_memory(tensor, connections)
        expected = {}
        for rank in connections.keys() - {self.my_rank}:
            self.communicator.send_memory(own, rank)
            expected[rank] = self.communicator.recv_memory(rank, device=connections[rank]._device)
        return {self.my_rank: own} | {rank: expected[rank].get() for rank in sorted(expected)}

    def make_semaphore(self, connections: Connections, semaphore_type: type[S]) -> dict[int, S]:
        return {rank: semaphore_type(self.communicator, one) for rank, one in connections.items()}

    def _memory_semaphores(
        self, connections: Connections
    ) -> dict[int, MemoryDevice2DeviceSemaphore]:
        """Peers count semaphores, so whatever can be refused comes before the first."""
        for rank, connection in connections.items():
            if (transport := connection.transport()).value >= Transport.Ethernet.value:
                raise ArgumentError(
                    f"mscc: no kernel reaches rank {rank} over {transport.name}; use a port channel"
                )
        return self.make_semaphore(connections, MemoryDevice2DeviceSemaphore)

    def make_memory_channels(
        self, tensor: buffers.Buffer, connections: Connections
    ) -> dict[int, MemoryChannel]:
        """From this rank's tensor to each peer's."""
        own = self.register_local_memory(tensor, connections)
        semaphores = self._memory_semaphores(connections)
        memories = self.register_tensor_with_connections(own, connections)
        return {rank: MemoryChannel(one, memories[rank], own) for rank, one in semaphores.items()}

    def make_memory_channels_with_scratch(
        self, tensor: buffers.Buffer, scratch: buffers.Buffer, connections: Connections
    ) -> dict[int, MemoryChannel]:
        """From this rank's tensor to each peer's scratch. Only the scratch need be shareable."""
        source = self.register_local_memory(tensor, {})
        own = self.register_local_memory(scratch, connections)
        semaphores = self._memory_semaphores(connections)
        scratches = self.register_tensor_with_connections(own, connections)
        return {
            rank: MemoryChannel(one, scratches[rank], source, own)
            for rank, one in semaphores.items()
        }

    def register_memory_with_proxy(
        self, proxy_service: ProxyService, tensor: buffers.Buffer, connections: Connections
    ) -> dict[int, int]:
        """The ids of each peer's memory, and of this rank's."""
        expect(proxy_service, ProxyService, "proxy_service")
        memories = self.register_tensor_with_connections(tensor, connections)
        return {rank: proxy_service.add_memory(memory) for rank, memory in memories.items()}

    def _add_semaphores(self, service: ProxyService, connections: Connections) -> dict[int, int]:
        expect(service, ProxyService, "proxy_service")
        semaphores = self.make_semaphore(connections, Host2DeviceSemaphore)
        return {rank: service.add_semaphore(one) for rank, one in semaphores.items()}

    def register_semaphore_with_proxy(
        self, proxy_service: ProxyService, connections: Connections
    ) -> dict[int, PortChannel]:
        """Base port channels."""
        semaphores = self._add_semaphores(proxy_service, connections)
        return {rank: proxy_service.base_port_channel(one) for rank, one in semaphores.items()}

    def make_port_channels(
        self, proxy_service: ProxyService, tensor: buffers.Buffer, connections: Connections
    ) -> dict[int, PortChannel]:
        """From this rank's tensor to each peer's."""
        own = self.register_local_memory(tensor, connections)
        return self.make_port_channels_with_scratch(proxy_service, own, own, connections)

    def make_port_channels_with_scratch(
        self,
        proxy_service: ProxyService,
        tensor: buffers.Buffer,
        scratch: buffers.Buffer,
        connections: Connections,
    ) -> dict[int, PortChannel]:
        """From this rank's tensor to each peer's scratch."""
        source = self.register_local_memory(tensor, {})
        ids = self.register_memory_with_proxy(proxy_service, scratch, connections)
        own = ids[self.my_rank] if source is scratch else proxy_service.add_memory(source)
        semaphores = self._add_semaphores(proxy_service, connections)
        return {
            rank: proxy_service.port_channel(one, ids[rank], own)
            for rank, one in semaphores.items()
        }
