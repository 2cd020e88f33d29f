"""What the channel cache maps, on a GPU. test_freed_memory.py has what it gives back, and
tests/native/unit/cache.c its logic."""

import time

import pytest
import torch
import torch.distributed as dist
from helpers import (
    ALLOCATORS,
    MIB,
    assert_equal,
    capture,
    data,
    eventually,
    group_with,
    launch,
    mapped_bytes,
    meet,
    path_of_replay,
    path_of_sum,
    paths_taken,
    rank,
    sum_until_direct,
    total,
    use_allocator,
)

import torch_mscc

pytestmark = pytest.mark.gpu
COUNT = 6 * MIB  # 24 MiB, which gets a segment of torch's allocator to itself


@pytest.mark.ranks(3, fresh=True)
def test_a_storage_is_mapped_once_it_recurs(device):
    tensor = torch.empty(COUNT, device=device)
    assert path_of_sum(tensor) == "staged"
    assert mapped_bytes() == 0
    sum_until_direct(tensor)
    before = torch_mscc.stats()
    assert (before["mapped_bytes"], before["mapped_allocations"]) == (4 * COUNT, 1)
    assert path_of_sum(tensor, key=1) == "direct"
    after = torch_mscc.stats()
    assert (after["hits"], after["misses"]) == (before["hits"] + 1, before["misses"])


@pytest.mark.ranks(3, fresh=True)
def test_ranks_may_use_different_offsets_of_a_mapped_allocation(device):
    whole = torch.empty(COUNT, device=device)
    sum_until_direct(whole)
    for step, offset in enumerate(
        (rank() * 4096, 1_000_000 * (2 - rank()), rank(), 7 * rank() + 1)
    ):
        whole.fill_(-1)
        assert path_of_sum(whole[offset : offset + MIB], key=step) == "direct"
        assert int((whole == -1).sum()) == COUNT - MIB
    assert torch_mscc.stats()["mapped_allocations"] == 1


@pytest.mark.ranks(3, fresh=True)
def test_an_address_that_one_rank_frees_and_reuses_is_not_taken_for_the_old_memory(device):
    tensor, reuses = torch.empty(COUNT, device=device), 0
    for step in range(4):
        sum_until_direct(tensor)
        torch.cuda.empty_cache()
        if rank() == 0:
            address = tensor.data_ptr()
            del tensor
            torch.cuda.empty_cache()
            tensor = torch.empty(COUNT, device=device)
            reuses += tensor.data_ptr() == address
        meet(f"reused {step}")  # a peer that waited on the GPU would defer the cudaFree
        assert path_of_sum(tensor, key=step) == "staged"
    assert rank() != 0 or reuses > 0, "the driver never reused the address, so this proved nothing"


@pytest.mark.ranks(3, fresh=True)
def test_a_mapping_confirmed_in_mid_launch_takes_effect_in_a_later_call(device):
    """Rank 0's kernel starts on a miss, and is still waiting for its peers when they confirm."""
    mapped, fresh = (torch.empty(COUNT, device=device) for _ in range(2))
    sum_until_direct(mapped)
    tensor = fresh if rank() == 0 else mapped
    assert path_of_sum(tensor) == "staged"
    tensor.copy_(data(rank(), COUNT, key=1, device=device))
    with paths_taken(device) as taken:
        if rank() == 0:
            dist.all_reduce(tensor)
            time.sleep(0.3)
            assert not torch.cuda.current_stream().query()
        meet("confirmed")
        if rank() != 0:
            dist.all_reduce(tensor)
    assert_equal(tensor, total(COUNT, key=1, device=device))
    assert sum(taken.values()) == 1
    sum_until_direct(tensor)


@pytest.mark.ranks(3, fresh=True)
@pytest.mark.parametrize("allocator", ALLOCATORS)
def test_a_graph_captured_on_a_miss_turns_direct(device, allocator):
    use_allocator(allocator)
    tensor = torch.empty(COUNT, device=device)
    graph = capture(lambda: dist.all_reduce(tensor))
    assert (torch_mscc.stats()["hits"], torch_mscc.stats()["misses"]) == (0, 1)
    eventually(lambda: path_of_replay(graph, tensor) == "direct")


@pytest.mark.ranks(2, fresh=True)
def test_passing_tensors_in_a_cached_segment_stay_staged(device):
    addresses = set()
    for key in range(6):
        tensor = torch.empty(COUNT, device=device)
        addresses.add(tensor.data_ptr())
        assert path_of_sum(tensor, key) == "staged"
        del tensor
    assert len(addresses) < 4 and mapped_bytes() == 0


@pytest.mark.ranks(2, fresh=True)
def test_a_storage_that_is_resized_away_is_unmapped(device):
    tensor = torch.empty(COUNT, device=device)
    sum_until_direct(tensor)
    tensor.untyped_storage().resize_(0)
    eventually(lambda: mapped_bytes() == 0)


@pytest.mark.ranks(2, env={"MSCC_CACHE_BYTES": "60M"})
def test_beyond_a_budget_that_the_user_sets_new_allocations_stay_staged(device):
    first, second, third = (torch.empty(COUNT, device=device) for _ in range(3))
    sum_until_direct(first)
    sum_until_direct(second)
    assert {path_of_sum(third, key) for key in range(5)} == {"staged"}
    assert path_of_sum(first) == "direct" and mapped_bytes() == 48 * MIB
    del first
    torch_mscc.trim()
    sum_until_direct(third)
    assert mapped_bytes() == 48 * MIB


@pytest.mark.ranks(3, fresh=True)
def test_tensors_that_span_pages_go_direct_while_their_segment_grows_and_shrinks(device):
    use_allocator("expandable")
    _skew = torch.empty((1 + 2 * rank()) * MIB, device=device)
    kept = torch.empty(3 * COUNT + 5, device=device)
    sum_until_direct(kept)
    graph = capture(lambda: dist.all_reduce(kept))
    for pages in (6, 2, 9):
        torch.cuda.empty_cache()
        before = mapped_bytes()
        passing = torch.empty(pages * 5 * MIB, device=device)
        sum_until_direct(passing)
        assert mapped_bytes() > before
        del passing
        torch.cuda.empty_cache()
        assert mapped_bytes() <= torch.cuda.memory_reserved()
        assert path_of_sum(kept, pages) == path_of_replay(graph, kept, pages) == "direct"


@pytest.mark.ranks(2, fresh=True)
def test_one_rank_alone_may_move_to_another_tensor_on_mapped_pages(device):
    use_allocator("expandable")
    whole = torch.empty(4 * COUNT, device=device)
    parts = whole.split(COUNT)
    for part in parts:
        sum_until_direct(part)
    for key, part in enumerate(parts):
        assert path_of_sum(part if rank() == 0 else parts[0], key) == "direct"
    address = whole.data_ptr()
    del whole, parts, part
    fresh = torch.empty(4 * COUNT, device=device)
    assert fresh.data_ptr() == address and path_of_sum(fresh[:COUNT]) == "direct"


@pytest.mark.ranks(2, fresh=True)
@pytest.mark.parametrize("allocator", ALLOCATORS)
def test_a_graph_stays_right_when_one_rank_gets_new_memory_at_the_same_address(device, allocator):
    use_allocator(allocator)
    tensor, moved = torch.empty(10 * COUNT, device=device), torch.ones(1)
    for _ in range(5):
        graph, address = capture(lambda: dist.all_reduce(tensor)), tensor.data_ptr()
        eventually(lambda graph=graph: path_of_replay(graph, tensor) == "direct")
        if rank() == 0:
            tensor.untyped_storage().resize_(0)
            torch.cuda.empty_cache()
            assert mapped_bytes() == 0
            tensor.untyped_storage().resize_(40 * COUNT)
        dist.all_reduce(moved.fill_(tensor.data_ptr() != address))
        if not moved:
            break
    assert not moved, "the address was never reused, so this proves nothing"
    assert path_of_replay(graph, tensor, key=1) == "staged"


STREAM_ORDERED = """
import time, torch, torch.distributed as dist, torch_mscc
dist.init_process_group("mscc")
tensor = torch.ones(2**22, device="cuda")
for _ in range(5):
    dist.all_reduce(tensor)
    time.sleep(0.05)
print(f"{tensor.unique().item()} {torch_mscc.stats()['calls']['cuda']['staged']} staged")
dist.destroy_process_group()
"""


def test_an_allocator_that_tells_nobody_of_its_frees_is_staged(tmp_path):
    (program := tmp_path / "program.py").write_text(STREAM_ORDERED)
    done = launch(2, program, env={"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"})
    assert "32.0 5 staged" in done.stdout


@pytest.mark.ranks(2, fresh=True)
def test_groups_share_mappings_and_the_last_one_closes_them(device):
    tensor = torch.empty(COUNT, device=device)
    with group_with() as outer:
        sum_until_direct(tensor, outer)
        with group_with() as inner:
            sum_until_direct(tensor, inner)
            assert torch_mscc.stats()["mapped_allocations"] == 1
        assert path_of_sum(tensor, 1, outer) == "direct"
    eventually(lambda: mapped_bytes() == 0)
