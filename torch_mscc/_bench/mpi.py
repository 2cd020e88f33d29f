"""Open MPI through mpi4py, in ranks that mpirun started."""

import importlib.util
import shutil
import subprocess
import sys
from functools import cache, partial

import torch

from torch_mscc import _launch
from torch_mscc._bench.agreement import Unable
from torch_mscc._bench.contenders import Contender, Method
from torch_mscc._bench.operations import Buffers, Case

TRIAL = (
    "from mpi4py import MPI; assert (MPI.get_vendor()[0], MPI.COMM_WORLD.size) == ('Open MPI', 2)"
)


@cache
def obstacle() -> str | None:
    """Why ranks cannot be started under mpirun, if so."""
    if not shutil.which("mpirun") or not importlib.util.find_spec("mpi4py"):
        return "it needs mpirun and mpi4py"
    command = ["timeout", "20", *_launch.mpirun(2), sys.executable, "-c", TRIAL]
    trial = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if trial.returncode:
        return f"a trial of mpirun with mpi4py failed: {' '.join(trial.stderr.split())[:300]}"
    return None


class OpenMpi(Contender):
    def __init__(self) -> None:
        super().__init__("Open MPI", "Open MPI")
        if not _launch.under_mpirun():
            raise Unable("mpirun did not start these ranks")
        import mpi4py

        mpi4py.rc.threads = False  # spares it the locks
        mpi4py.rc.finalize = False  # a rank that fails must not wait for the others
        self.api = importlib.import_module("mpi4py.MPI")

    def methods(self, case: Case) -> list[Method]:
        if case.dtype not in (torch.float32, torch.float64):
            raise Unable("it has no 16-bit floats")
        comm, buffers = self.api.COMM_WORLD, case.buffers
        kind = self.api.FLOAT if case.dtype == torch.float32 else self.api.DOUBLE
        source, target = [buffers.input.numpy(), kind], [buffers.output.numpy(), kind]
        if case.op == "all_reduce":
            apart = Buffers(buffers.input, torch.empty_like(buffers.output))
            return [
                Method(buffers, partial(comm.Allreduce, self.api.IN_PLACE, target), "in_place"),
                Method(
                    apart, partial(comm.Allreduce, source, [apart.output.numpy(), kind]), "apart"
                ),
            ]
        after, before = (case.rank + 1) % case.world, (case.rank - 1) % case.world
        calls = {
            "reduce_scatter": partial(comm.Reduce_scatter_block, source, target),
            "all_gather": partial(comm.Allgather, source, target),
            "broadcast": partial(comm.Bcast, source, 0),
            "all_to_all": partial(comm.Alltoall, source, target),
            "send_recv": partial(comm.Sendrecv, source, after, 0, target, before),
        }
        return [Method(buffers, calls[case.op])]

    def close(self) -> None:
        self.api.Finalize()
