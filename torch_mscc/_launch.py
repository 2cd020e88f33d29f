"""Starts ranks on this machine, with the environment that torchrun would give them."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Sequence

import torch.distributed as dist

MPIRUN_PORT = "TORCH_MSCC_MPIRUN_PORT"  # of the store, for ranks that run_under_mpirun starts
GRACE_SECONDS = 5.0  # for ranks to end by themselves once one has failed


def host_store() -> dist.TCPStore:
    return dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)


def _play_node(node: int) -> dict[str, str]:
    """Makes both libraries take ranks of other nodes for remote, by default over TCP."""
    return {
        "MSCC_HOST_ID": f"node{node}",
        "MSCC_NET": os.environ.get("MSCC_NET") or "tcp",
        "MSCC_SOCKET_IFNAME": "lo",
        "NCCL_HOSTID": f"node{node}",
        "NCCL_NET": "Socket",
        "NCCL_IB_DISABLE": "1",
        "NCCL_MNNVL_ENABLE": "0",  # NVLink between nodes
        "NCCL_SOCKET_IFNAME": "lo",
    }


def rank_environment(store_port: int, rank: int, world: int, nodes: int = 1) -> dict[str, str]:
    """The ranks play `nodes` nodes of equal size."""
    node, local_rank = divmod(rank, world // nodes)
    defaults = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    return {
        **defaults,
        **os.environ,
        **(_play_node(node) if nodes > 1 else {}),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store_port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",  # rank 0 does not host a store of its own
        "TORCHELASTIC_RESTART_COUNT": "0",
        "RANK": str(rank),
        "LOCAL_RANK": str(local_rank),
        "WORLD_SIZE": str(world),
        "LOCAL_WORLD_SIZE": str(world // nodes),
        "GROUP_RANK": str(node),
        "GROUP_WORLD_SIZE": str(nodes),
    }


def _exit_codes(pids: list[int], grace: float) -> list[int]:
    """No rank outlives this, also if the launcher is interrupted or terminated."""
    codes: dict[int, int] = {}

    def running() -> list[int]:
        for pid in {*pids} - {*codes}:
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                codes[pid] = os.waitstatus_to_exitcode(status)
        return [pid for pid in pids if pid not in codes]

    def allow_grace() -> None:
        deadline = time.monotonic() + grace
        while running() and time.monotonic() < deadline:
            time.sleep(0.02)

    def kill() -> None:
        for pid in running():
            os.kill(pid, signal.SIGKILL)
        while running():
            time.sleep(0.02)

    with contextlib.ExitStack() as afterwards:
        handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        afterwards.callback(signal.signal, signal.SIGTERM, handler)
        afterwards.callback(kill)
        afterwards.callback(allow_grace)
        while running() and not any(codes.values()):
            time.sleep(0.02)
        for pid, code in codes.items():
            if code < 0:  # it could not say so itself
                print(
                    f"rank {pids.index(pid)} has died: {signal.strsignal(-code)}", file=sys.stderr
                )
    return [codes[pid] for pid in pids]


def run_ranks(command: Sequence[str], world: int, nodes: int = 1) -> int:
    """Returns 0, or 1 if a rank failed."""
    store = host_store()
    pids = [
        os.posix_spawnp(command[0], [*command], rank_environment(store.port, rank, world, nodes))
        for rank in range(world)
    ]
    return int(any(_exit_codes(pids, GRACE_SECONDS)))


def _fork_store() -> tuple[int, socket.socket]:
    """A process that sends its store's port, and ends when the socket is closed. A store has a
    thread, which a process that is going to fork must not have."""
    ours, theirs = socket.socketpair()
    if (pid := os.fork()) == 0:
        try:
            ours.close()
            store = host_store()
            theirs.send(b"%d" % store.port)
            theirs.recv(1)
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(0)
    theirs.close()
    return pid, ours


def fork_ranks(
    serve: Callable[[], object], world: int, nodes: int = 1, grace: float = GRACE_SECONDS
) -> list[int]:
    """Spares each rank the import of torch, and returns their exit codes. When `serve` returns, a
    rank ends as a program does, through its caller's `finally` clauses and its exit handlers."""
    sys.stdout.flush()
    store, connection = _fork_store()
    port, pids = int(connection.recv(8)), []
    for rank in range(world):
        if (pid := os.fork()) == 0:
            connection.close()
            os.environ.update(rank_environment(port, rank, world, nodes))
            serve()
            sys.exit()
        pids.append(pid)
    with connection:
        codes = _exit_codes(pids, grace)
    os.waitpid(store, 0)
    return codes


def mpirun(world: int) -> list[str]:
    """Open MPI's launcher. It leaves the choice of cores to the ranks."""
    crowded = world > len(os.sched_getaffinity(0))
    options = f"--allow-run-as-root --oversubscribe --bind-to none -np {world}"
    return ["mpirun", *options.split(), "--mca", "mpi_yield_when_idle", str(int(crowded))]


def run_under_mpirun(command: Sequence[str], world: int) -> int:
    """Like `run_ranks`, for a command that calls `adopt_mpi_rank`."""
    store = host_store()
    environment = {"OMP_NUM_THREADS": "1", **os.environ, MPIRUN_PORT: str(store.port)}
    done = subprocess.run([*mpirun(world), *command], env=environment, stdin=subprocess.DEVNULL)
    return int(done.returncode != 0)


def node_count() -> int:
    """Of the job that this rank belongs to."""
    return int(os.environ.get("GROUP_WORLD_SIZE", 1))


def under_mpirun() -> bool:
    return MPIRUN_PORT in os.environ


def adopt_mpi_rank() -> None:
    if under_mpirun():
        names = (MPIRUN_PORT, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")
        os.environ.update(rank_environment(*(int(os.environ[name]) for name in names)))
