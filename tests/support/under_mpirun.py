"""usage: mpirun -n RANKS python under_mpirun.py DEVICE

Ranks write their rows to each other, with CuPy arrays where there are any, or else NumPy's."""

import sys

import numpy as np
from mpi4py import MPI

import torch_mscc
from torch_mscc import EndpointConfig, Transport

group = torch_mscc.CommGroup(MPI.COMM_WORLD)
rank, size = group.my_rank, group.nranks
assert (rank, size, group.nranks_per_node) == (MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size, size)
rows = np.zeros((size, 100), np.int64)
rows[rank] = rank + 1
table, endpoint = rows, EndpointConfig(Transport.Ethernet, "cpu")
if sys.argv[1] == "cuda":
    try:
        import cupy

        table, wait = cupy.asarray(rows), cupy.cuda.runtime.deviceSynchronize
    except ImportError:
        import torch

        table, wait = torch.from_numpy(rows).cuda(), torch.cuda.synchronize
    wait()
    endpoint = Transport.CudaIpc

connections = group.make_connection([peer for peer in range(size) if peer != rank], endpoint)
memories = group.register_tensor_with_connections(table, connections)
for peer, connection in connections.items():
    connection.write(memories[peer], 800 * rank, memories[rank], 800 * rank, 800)
    connection.flush()
group.barrier()
assert table.tolist() == [[peer + 1] * 100 for peer in range(size)]
print(f"rank {rank} of {size} has its peers' rows")
