"""TcpBootstrap, transports, and the ways to make a CommGroup."""

import os
import shutil
import socket
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist
import worlds
from channeling import partner
from faults import within
from helpers import ROOT, free_port, meet, rank, size

import torch_mscc
from torch_mscc import CommGroup, TcpBootstrap, Transport, TransportFlags


def from_rank_0(name, make):
    if rank() == 0:
        worlds.store().set(name, make())
    return worlds.store().get(name)


def shared_port(name="port"):
    return int(from_rank_0(name, lambda: str(free_port())))


@pytest.mark.ranks(2, 4, "1+3")
def test_a_bootstrap_from_a_unique_id_moves_host_memory():
    bootstrap = TcpBootstrap.create(rank(), size())
    bootstrap.initialize(from_rank_0("id", bootstrap.create_unique_id))
    assert (bootstrap.get_rank(), bootstrap.get_n_ranks()) == (rank(), size())
    assert (bootstrap.rank, bootstrap.size) == (rank(), size())
    node = os.environ.get("MSCC_HOST_ID")
    assert bootstrap.get_n_ranks_per_node() == {None: size(), "node 0": 1, "node 1": 3}[node]

    table = np.zeros((size(), 3), np.int32)
    table[rank()] = rank() + 1
    bootstrap.all_gather(table.ctypes.data, table[0].nbytes)
    assert table.tolist() == [[peer + 1] * 3 for peer in range(size())]

    for tag in (7, 8):
        bootstrap.send(bytes([rank(), tag]), None, partner(), tag)
    bootstrap.send(0, 0, partner(), 9)
    bootstrap.recv(0, 0, partner(), 9)
    bootstrap.recv((late := torch.zeros(2, dtype=torch.uint8)).data_ptr(), 2, partner(), 8)
    bootstrap.recv(early := bytearray(2), 2, partner(), 7)
    assert (list(early), late.tolist()) == ([partner(), 7], [partner(), 8])

    if rank() == 1:
        time.sleep(0.05)
        worlds.store().set("late", "yes")
    bootstrap.barrier()
    assert worlds.store().check(["late"])


@pytest.mark.ranks(2, "1+3")
@pytest.mark.parametrize("form", ["127.0.0.1:{}", "lo:127.0.0.1:{}", "localhost:{}", " [::1]:{}\n"])
def test_ranks_meet_at_an_address(form):
    if "::" in form:
        try:
            socket.create_server(("::1", 0), family=socket.AF_INET6).close()
        except OSError:
            form = "lo:localhost:{}"
    address = form.format(shared_port())
    for token in ("secret", None):  # the port can be used again at once
        time.sleep(0.02 * (rank() == 0))
        group = CommGroup(interfaceIpPortTrio=address, rank=rank(), size=size(), token=token)
        group.send(np.full(3, rank()), partner(), 0)
        group.recv(got := np.zeros(3, int), partner(), 0)
        assert got.tolist() == [partner()] * 3
        group.barrier()


@pytest.mark.ranks(2)
def test_a_wrong_token_and_a_silent_caller_keep_nobody_out():
    port = shared_port()
    bootstrap = TcpBootstrap(rank(), 2)
    if rank() == 1:
        with pytest.raises(dist.DistBackendError, match="has another token"):
            bootstrap.initialize(f"127.0.0.1:{port}", token="guess")
        idle = socket.create_connection(("127.0.0.1", port))
        idle.send(b"GET /")
    bootstrap.initialize(f"127.0.0.1:{port}", token="secret")
    bootstrap.barrier()


@pytest.mark.ranks(2)
def test_an_address_that_does_not_work_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        if rank() == 0:
            with pytest.raises(dist.DistBackendError, match=f"listen at {address}.*free port"):
                TcpBootstrap(0, 2).initialize(address)
    if rank() == 1:
        with within(2), pytest.raises(dist.DistBackendError, match=f"nobody answered at {address}"):
            TcpBootstrap(1, 2).initialize(address, 0.3)
    meet("done")


@pytest.mark.ranks(2)
def test_bad_input_to_a_bootstrap_is_refused():
    bootstrap = TcpBootstrap(0, 1)
    for address in ("", "5000", "lo:", ":1", "a:0", "a:65536", "a:1x", "::1:5", "a:b:c:1", "a b:1"):
        with pytest.raises(ValueError, match="neither host:port nor interface:host:port"):
            bootstrap.initialize(address)
    for arguments, options, message in [
        (["no-such-if:127.0.0.1:5000"], {}, "no-such-if"),
        ([b"short"], {}, "create_unique_id"),
        ([bytes(128)], {}, "id"),
        (["127.0.0.1:5000", -1], {}, "positive"),
        (["127.0.0.1:5000"], {"token": "x" * 128}, "more than 127 bytes"),
        (["127.0.0.1:5000\0"], {}, "null character"),
    ]:
        with pytest.raises((ValueError, dist.DistBackendError), match=message):
            bootstrap.initialize(*arguments, **options)
    with pytest.raises(ValueError, match=r"initialize\(\) first"):
        bootstrap.barrier()
    with pytest.raises(ValueError, match="rank 2 is not one of 2"):
        TcpBootstrap.create(2, 2)
    bootstrap.initialize(TcpBootstrap.create_unique_id())
    for call, message in [
        (lambda: bootstrap.initialize("127.0.0.1:5000"), "already"),
        (lambda: bootstrap.send(4096, 8, 0, 0), "has no 8 bytes at 0x1000"),
        (lambda: bootstrap.send(np.zeros(2), 17, 0, 0), "has 16 bytes, not 17"),
        (lambda: bootstrap.send(np.zeros(4)[::2], None, 0, 0), "not contiguous"),
        (lambda: bootstrap.recv(b"ab", 2, 0, 0), "read-only"),
        (lambda: bootstrap.send(b"ab", 2, 1, 0), "1"),
        (lambda: bootstrap.send(b"ab", 2, 0, 2**32), "out of range"),
        (lambda: CommGroup(), "needs mpi_comm"),
        (lambda: CommGroup(interfaceIpPortTrio="a:1"), "needs a rank"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    bootstrap.barrier()


@pytest.mark.ranks(4)
@pytest.mark.parametrize("backend", ["mscc", "gloo"])
def test_a_comm_group_has_the_ranks_of_a_torch_group(backend):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    odd = dist.new_group([1, 3], backend=backend)
    if rank() % 2:
        group = CommGroup(torch_group=odd)
        assert (group.my_rank, group.nranks, group.nranks_per_node) == (rank() // 2, 2, 2)
        assert group.communicator.bootstrap().get_rank() == group.communicator.bootstrap.rank
        assert [group.my_ib_device(i).name for i in range(8)] == [f"IB{i}" for i in range(8)]
        with pytest.raises(ValueError, match="local rank 8"):
            group.my_ib_device(8)
        group.barrier()
        dist.destroy_process_group(odd)


def test_a_comm_group_works_under_mpirun(device):
    pytest.importorskip("mpi4py")
    if not shutil.which("mpirun"):
        pytest.skip("needs mpirun")
    allowed = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    for ranks in (2, 4) if device == "cuda" else (2,):
        command = ["mpirun", "--oversubscribe", "--bind-to", "none", "-n", str(ranks)]
        command += [sys.executable, ROOT / "tests/support/under_mpirun.py", device]
        done = subprocess.run(
            command, env=os.environ | allowed, capture_output=True, text=True, timeout=120
        )
        assert done.returncode == 0, done.stdout + done.stderr
        assert done.stdout.count(f"of {ranks} has its peers' rows") == ranks


def test_transports_make_sets():
    flags = TransportFlags()
    assert flags.none() and not flags.any() and not flags
    flags |= Transport.IB0
    flags |= Transport.CudaIpc | Transport.IB0
    assert flags == TransportFlags([Transport.CudaIpc, Transport.IB0]) and flags.count() == 2
    assert flags.has(Transport.IB0) and Transport.Ethernet not in flags
    assert flags & Transport.IB0 == TransportFlags(Transport.IB0)
    assert repr(flags) == "TransportFlags(Transport.CudaIpc | Transport.IB0)"
    with pytest.raises(TypeError, match="must be of type Transport"):
        TransportFlags(3)


def test_every_public_name_is_there_and_documented():
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    for name in torch_mscc.__all__:
        assert getattr(torch_mscc, name) and name in dir(torch_mscc)
        assert name in manual or name in ("GroupStats", "PathCounts", "Stats")
