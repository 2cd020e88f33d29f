"""What works on gloo or NCCL works here."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import worlds
from faults import ones
from helpers import ROOT, assert_equal, data, python, rank, size
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec


def part(of_rank, first, end):
    return (torch.arange(16.0) + 100 * of_rank)[first:end]


OVERLAPS = {  # t is part(rank(), 0, 16); each gives the output, and what it should hold
    "all_gather": lambda t: (
        dist.all_gather_into_tensor(t[:8], t[1:5]) or t[:8],
        torch.cat([part(0, 1, 5), part(1, 1, 5)]),
    ),
    "all_gather into overlapping outputs": lambda t: (
        dist.all_gather([t[4:8], t[6:10]], t[3:7]) or t[4:10],
        torch.cat([part(0, 3, 5), part(1, 3, 7)]),
    ),
    "reduce_scatter": lambda t: (
        dist.reduce_scatter_tensor(t[1:5], t[:8]) or t[1:5],
        (part(0, 0, 8) + part(1, 0, 8)).chunk(2)[rank()],
    ),
    "all_to_all": lambda t: (
        dist.all_to_all_single(t, t) or t,
        torch.cat([part(peer, 8 * rank(), 8 * rank() + 8) for peer in range(2)]),
    ),
    "scatter": lambda t: (
        dist.scatter(t[2:6], None if rank() else [t[:4], t[4:8]], 0) or t[2:6],
        part(0, 4 * rank(), 4 * rank() + 4),
    ),
    "gather": lambda t: (
        dist.gather(t[6:10], None if rank() else [t[:4], t[4:8]], 0) or t[:8],
        part(1, 0, 8) if rank() else torch.cat([part(0, 6, 10), part(1, 6, 10)]),
    ),
}


@pytest.mark.ranks(2, "1+1")
@pytest.mark.parametrize("call", OVERLAPS)
def test_a_call_reads_its_inputs_before_it_overwrites_them(device, call):
    assert_equal(*OVERLAPS[call](part(rank(), 0, 16).to(device)))


@pytest.mark.ranks(2)
def test_receives_of_one_batch_may_share_a_buffer(device):
    first, second = ones(device) * rank(), ones(device) * 2 * rank()
    tensors, operation = ((first, second), dist.isend) if rank() else ((first, first), dist.irecv)
    for work in dist.batch_isend_irecv([dist.P2POp(operation, t, 1 - rank()) for t in tensors]):
        work.wait()
    assert first.tolist() == [2 - rank()] * 8


@pytest.mark.ranks(2)
def test_a_group_gives_our_name_and_leaves_others_theirs():
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
        other = dist.new_group(backend="gloo")
    assert (dist.group.WORLD.name(), other.name()) == ("mscc", "gloo")
    dist.barrier()  # gloo fails on a rank that is still connecting
    dist.destroy_process_group(other)


@pytest.mark.ranks(2)
def test_a_sharded_tensor_is_gathered_on_the_cpu():
    placements = [f"rank:{peer}/cpu" for peer in range(size())]
    sharded = sharded_tensor.zeros(ChunkShardingSpec(0, placements), 4, 3)
    sharded.local_tensor().fill_(rank() + 1)
    whole = None if rank() else torch.zeros(4, 3)
    sharded.gather(0, whole)
    assert rank() or whole[:, 0].tolist() == [1, 1, 2, 2]


@pytest.mark.ranks("1+1", join=False)
def test_two_jobs_of_one_node_each_share_a_group(device):
    own = rank()
    with mock.patch.dict(os.environ, WORLD_SIZE="1", LOCAL_WORLD_SIZE="1"):
        dist.init_process_group("mscc", store=dist.HashStore(), rank=0, world_size=1)
        group, _ = dist.distributed_c10d._new_process_group_helper(
            2, own, [], "mscc", worlds.store(), "weights", timeout=worlds.TIMEOUT
        )
    dist.distributed_c10d._world.pg_group_ranks[group] = {0: 0, 1: 1}
    dist.broadcast(weights := data(own, 1000, device=device), 0, group)
    assert_equal(weights, data(0, 1000, device=device))


MOVES_AWAY = """
import os, torch, torch.distributed as dist
os.chdir("/")
dist.init_process_group("mscc", store=dist.HashStore(), rank=0, world_size=1)
dist.all_reduce(torch.ones(1))
"""


@pytest.mark.parametrize(("setting", "name"), [("PLANS", "plan-1"), ("TUNING", "tuning-1")])
def test_a_relative_path_is_found_after_chdir(setting, name):
    def run(file):
        variables = {f"MSCC_{setting}": file, "PYTHONPATH": str(ROOT)}
        return python("-c", MOVES_AWAY, env=variables, cwd=ROOT / "tests/stored", check=False)

    found, missing = run(f"{name}.json"), run("none.json")
    assert found.returncode == 0 and name not in found.stdout, found.stdout
    assert "none.json" in missing.stdout
