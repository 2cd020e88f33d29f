"""Memory that peers have mapped comes back when it is freed, with no barrier and no trim().

Ranks line up through the store. Only rank 0 frees, so that the GPU's free memory is its doing."""

import ctypes
import sys
import time

import pytest
import torch
import torch.distributed as dist
from helpers import (
    ALLOCATORS,
    MIB,
    TORCHRUN,
    capture,
    eventually,
    mapped_bytes,
    meet,
    path_of_replay,
    paths_taken,
    python,
    rank,
    use_allocator,
)

import torch_mscc

pytestmark = [pytest.mark.gpu, pytest.mark.alone]
BYTES = 1000 * MIB
SLACK = 64 * MIB


def free_bytes():
    return torch.cuda.mem_get_info()[0]


def is_allocated(address):
    driver = ctypes.CDLL("libcuda.so.1")
    return driver.cuMemGetAddressRange_v2(None, None, ctypes.c_uint64(address)) == 0


def large():
    return torch.empty(BYTES // 4, device="cuda")


def goes_direct(run):
    with paths_taken("cuda") as taken:
        run()
    return "direct" in taken


def use(how):
    """Returns what keeps BYTES of memory alive, after large calls on it."""
    if how == "passing":
        for _ in range(6):
            dist.all_reduce(large().zero_())
            torch.cuda.synchronize()
            time.sleep(0.05)
        return []
    if how == "eager":
        kept = large().zero_()
        eventually(lambda: goes_direct(lambda: dist.all_reduce(kept)))
    else:
        kept = capture(lambda: dist.all_reduce(large().zero_()))
        eventually(lambda: goes_direct(kept.replay))
    assert mapped_bytes() >= BYTES // 2  # a rank's own slice needs no mapping
    return [kept]


def fill_gpu():
    """Leaves too little for `more`, unless BYTES come back."""
    return torch.empty(free_bytes() - BYTES // 2, dtype=torch.uint8, device="cuda")


def more():
    with torch.cuda.stream(torch.cuda.Stream()):  # which no cached block can serve
        return torch.empty(BYTES + 100 * MIB, dtype=torch.uint8, device="cuda")


def let_peers_wait(small):
    """Rank 1's kernel is waiting when this returns on rank 0."""
    if rank() == 1:
        dist.all_reduce(small)
    meet("waiting")
    time.sleep(0.1)


def join_peers(small):
    if rank() == 0:
        dist.all_reduce(small)
    assert small.item() == 2


@pytest.mark.ranks(2, fresh=True)
@pytest.mark.parametrize("how", ["eager", "graph"])
@pytest.mark.parametrize("allocator", ALLOCATORS)
def test_memory_is_back_when_empty_cache_returns(device, allocator, how):
    use_allocator(allocator)
    kept = use(how)
    meet("used")
    if rank() == 0:
        before = free_bytes()
        kept.clear()
        torch.cuda.empty_cache()
        assert free_bytes() - before > BYTES - SLACK and mapped_bytes() == 0
    meet("measured")


@pytest.mark.ranks(2, fresh=True)
@pytest.mark.parametrize("how", ["passing", "eager", "graph"])
@pytest.mark.parametrize("allocator", ALLOCATORS)
def test_one_rank_can_run_short_while_its_peer_waits_in_the_next_call(device, allocator, how):
    use_allocator(allocator)
    small, kept = torch.ones(1, device=device), use(how)
    meet("used")
    with torch.cuda.stream(torch.cuda.Stream()):
        _ballast = fill_gpu() if rank() == 0 else None
    if rank() == 0:
        kept.clear()
    meet("dropped")
    let_peers_wait(small)
    if rank() == 0:
        more()
        assert torch.cuda.memory_stats()["num_alloc_retries"] == 1
    join_peers(small)


@pytest.mark.ranks(2, fresh=True)
@pytest.mark.parametrize("how", ["eager", "graph"])
@pytest.mark.parametrize("allocator", ALLOCATORS)
def test_a_buffer_dropped_while_the_peer_waits_is_back_once_the_call_ends(device, allocator, how):
    use_allocator(allocator)
    small, kept = torch.ones(1, device=device), use(how)
    (address,) = (s["address"] for s in torch.cuda.memory_snapshot() if s["total_size"] >= BYTES)
    meet("used")
    let_peers_wait(small)
    before = free_bytes()
    if rank() == 0:
        kept.clear()
        torch.cuda.empty_cache()
        is_late = allocator == "default"  # and then it has not been freed under the mapping
        assert (free_bytes() - before < SLACK) == (mapped_bytes() != 0) == is_late
        assert not is_late or is_allocated(address)
    join_peers(small)
    if rank() == 0:
        eventually(lambda: free_bytes() - before > BYTES - SLACK and mapped_bytes() == 0)
    meet("measured")


@pytest.mark.ranks(2, fresh=True)
def test_torch_reuses_a_buffer_that_was_dropped_while_the_peer_waits(device):
    small, kept = torch.ones(1, device=device), use("eager")
    address = kept[0].data_ptr()
    let_peers_wait(small)
    kept.clear()
    assert large().data_ptr() == address
    join_peers(small)


@pytest.mark.ranks(2, fresh=True)
@pytest.mark.parametrize("replays", [False, True])
def test_memory_comes_back_while_the_hosts_run_ahead_of_the_gpu(device, replays):
    kept, other = use("eager"), torch.zeros(32 * MIB, device=device)
    graph = capture(lambda: dist.all_reduce(other))
    meet("used")
    for step in range(8000):
        graph.replay() if replays else dist.all_reduce(other)
        if step == 500 and rank() == 0:
            kept.clear()
    assert rank() != 0 or mapped_bytes() == other.nbytes


@pytest.mark.ranks(2, fresh=True)
def test_our_own_allocators_memory_is_back_at_once(device):
    pool = torch.cuda.MemPool(torch_mscc.allocator())
    with torch.cuda.use_mem_pool(pool):
        kept = use("eager")
    meet("used")
    if rank() == 0:
        before = free_bytes()
        kept.clear()
        del pool
        torch.cuda.empty_cache()
        assert free_bytes() - before > BYTES - SLACK and mapped_bytes() == 0
    meet("measured")


class Sleeper:
    """Memory that is unmapped and mapped again at the same address, as engines do to sleep."""

    def __init__(self):
        self.cuda = cuda = pytest.importorskip("cuda.bindings.driver")
        self.properties, self.access = cuda.CUmemAllocationProp(), cuda.CUmemAccessDesc()
        self.properties.type = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        shareable = cuda.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
        self.properties.requestedHandleTypes = shareable
        self.access.flags = cuda.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for location in (self.properties.location, self.access.location):
            location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
            location.id = torch.cuda.current_device()
        self.address = cuda.cuMemAddressReserve(BYTES, 0, 0, 0)[1]
        self.wake()
        self.__cuda_array_interface__ = {
            "shape": (BYTES // 4,),
            "typestr": "<f4",
            "data": (int(self.address), False),
            "version": 2,
        }

    def wake(self):
        memory = self.cuda.cuMemCreate(BYTES, self.properties, 0)[1]
        self.cuda.cuMemMap(self.address, BYTES, 0, memory, 0)
        self.cuda.cuMemRelease(memory)
        assert not self.cuda.cuMemSetAccess(self.address, BYTES, [self.access], 1)[0]

    def sleep(self):
        assert not self.cuda.cuMemUnmap(self.address, BYTES)[0]


@pytest.mark.ranks(2, fresh=True)
def test_memory_that_sleeps_and_wakes_under_a_graph_is_right_and_is_never_held(device):
    torch.cuda.synchronize()
    tensor = torch.as_tensor(sleeper := Sleeper(), device=device)[: 8 * MIB]
    graph = capture(lambda: dist.all_reduce(tensor))
    for key in range(3):
        time.sleep(0.1)
        assert path_of_replay(graph, tensor, key) == "staged"
        meet(f"awake {key}")
        if rank() == 0:
            before = free_bytes()
            sleeper.sleep()
            assert free_bytes() - before >= BYTES
            sleeper.wake()
        meet(f"woken {key}")


THROUGH_THE_LAYER = """
import time, torch, torch.distributed as dist, torch_mscc
tensor = torch.zeros(2**28, device="cuda")
dist.init_process_group("nccl")
side, small = dist.new_group(backend="gloo"), torch.zeros(1, device="cuda")
for _ in range(4):
    dist.all_reduce(tensor)
dist.all_reduce(small.add_(1))
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    dist.all_reduce(tensor)
time.sleep(0.5)
graph.replay()
torch.cuda.synchronize()
paths = torch_mscc.stats()["calls"]["cuda"]
assert (paths["staged"], paths["direct"]) == (4, 1), paths
time.sleep(0.5)  # torch's watchdog lets go of the tensor
dist.barrier(side)
if dist.get_rank() == 0:
    del graph, tensor
time.sleep(0.3)
if dist.get_rank() == 0:
    time.sleep(0.3)  # until rank 1 is waiting
    before = torch.cuda.mem_get_info()[0]
    torch.cuda.empty_cache()
    print("came back:", round((torch.cuda.mem_get_info()[0] - before) / 2**30), "GiB")
dist.all_reduce(small)
torch.cuda.synchronize()
graph = None
dist.destroy_process_group()
"""


def test_memory_comes_back_through_the_nccl_layer(tmp_path):
    (program := tmp_path / "program.py").write_text(THROUGH_THE_LAYER)
    command = (sys.executable, *TORCHRUN, "--nproc-per-node=2", program)
    assert "came back: 1 GiB" in python("-m", "torch_mscc", "run", *command).stdout


@pytest.mark.ranks(3, fresh=True)
def test_pages_may_be_unmapped_while_they_are_being_exported(device):
    use_allocator("expandable")
    for step in range(150):
        tensor = torch.ones(40 * MIB, device=device)
        dist.all_reduce(tensor)
        dist.all_reduce(tensor)  # has its pages exported, which takes some milliseconds
        assert step % 10 or tensor[-1].item() == 9
        del tensor
        time.sleep(step % 7 * 0.0003)
        torch.cuda.empty_cache()
    eventually(lambda: mapped_bytes() == 0)
