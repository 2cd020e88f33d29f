"""Algorithms by name, users' own, and the selector."""

import ctypes

import numpy as np
import pytest
import torch
import torch.distributed as dist
from channeling import new_group, others
from faults import fails
from helpers import (
    ALGORITHMS,
    MIB,
    assert_equal,
    assert_sums,
    capture,
    data,
    eventually,
    group_with,
    meet,
    paths_taken,
    rank,
    size,
    total,
)

import torch_mscc
from torch_mscc import Algorithm, DataType, ReduceOp, Transport, _library, ext, utils

PATHS = {"allpair_packet": "one_shot", "packet": "two_shot", "staged": "staged"}


def built_in():
    return ext.AlgorithmCollectionBuilder().build_default_algorithms()


def case(collective, count, device):
    """This rank's input, and its output, with rank 1 as the root."""
    if collective == "reducescatter":
        whole = size() * count
        return data(rank(), whole, device=device), total(whole, device=device).chunk(size())[rank()]
    every = [data(peer, count, device=device) for peer in range(size())]
    results = {"allreduce": sum(every), "allgather": torch.cat(every), "broadcast": every[1]}
    return every[rank()], results[collective]


@pytest.mark.ranks(2, 4)
def test_every_algorithm_is_right_and_takes_its_path(device):
    communicator, scratch = new_group().communicator, torch.empty(64, device=device)
    algorithms = ext.AlgorithmCollectionBuilder().build_default_algorithms(
        scratch_buffer=scratch.data_ptr(), scratch_buffer_size=scratch.nbytes, rank=rank()
    )
    ordinary = [algorithm for algorithm in algorithms if "nvls" not in algorithm.name]
    assert len(algorithms) - 3 == len(ordinary) >= 18
    assert sum(each.collective == "allreduce" for each in ordinary) == len(ALGORITHMS)
    for algorithm in ordinary:
        assert algorithm.available and algorithm.name.split("_")[1] == algorithm.collective
        for count in (1, 30_011):
            given, expected = case(algorithm.collective, count, device)
            result = torch.zeros_like(expected)
            with paths_taken(device) as taken:
                status = algorithm.execute(
                    comm=communicator,
                    input_buffer=given.data_ptr(),
                    output_buffer=result.data_ptr(),
                    input_size=given.nbytes,
                    output_size=result.nbytes,
                    dtype=utils.torch_dtype_to_mscclpp_dtype(given.dtype),
                    op=ReduceOp.SUM,
                    stream=torch.cuda.current_stream().cuda_stream if device == "cuda" else 0,
                    root=1,
                )
            assert status == 0
            assert_equal(result, expected)
        if path := PATHS.get(algorithm.name.split("_", 2)[-1]):
            assert list(taken) == [path], algorithm.name


@pytest.mark.gpu
@pytest.mark.ranks(2, 4)
def test_memory_from_our_allocator_goes_direct(device):
    group, count = new_group(), MIB
    tensors = [torch_mscc.zeros(count, device=device)]
    with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool(torch_mscc.allocator())):
        tensors.append(torch.empty(count, device=device))
    assert pool.snapshot()

    def goes_direct():
        tensors[-1].copy_(data(rank(), count, device=device))
        with paths_taken(device) as taken:
            built_in()["default_allreduce_fullmesh"].execute(group, tensors[-1], tensors[-1])
        assert_equal(tensors[-1], total(count, device=device))
        return taken == {"direct": 1}

    while tensors:
        eventually(goes_direct)
        tensors.pop()


@pytest.mark.gpu
@pytest.mark.ranks(2, 4)
def test_an_algorithm_can_be_captured(device):
    group, algorithm = new_group(), built_in()["default_allreduce_packet"]
    tensor = torch.zeros(5000, device=device)
    graph = capture(lambda: algorithm.execute(group, tensor, tensor, op=ReduceOp.MAX))
    for step in range(3):
        tensor.fill_(step + rank())
        graph.replay()
        assert tensor.unique().tolist() == [step + size() - 1]


@pytest.mark.ranks(2, 4)
def test_nvls_is_right_or_names_what_to_use_instead(device):
    group, tensor = new_group(), torch_mscc.zeros(1024, device=device)
    usable = built_in()["default_allreduce_nvls_packet"].available and device == "cuda"
    if usable and torch.cuda.device_count() >= size():
        connection = group.make_connection(others(), Transport.CudaIpc, use_switch=True)
        channel = connection.bind_allocated_memory(tensor)
        assert len(channel.device_handle().raw) == 24
        for form in ("packet", "with_copy", "zero_copy"):
            tensor.copy_(data(rank(), 1024, device=device))
            built_in()[f"default_allreduce_nvls_{form}"].execute(group, tensor, tensor)
            assert_equal(tensor, total(1024, device=device))
        return
    for form, other in [("packet", "packet"), ("with_copy", "fullmesh"), ("zero_copy", "fullmesh")]:
        message = f"nvls_{form} is not available: .*; use default_allreduce_{other} instead"
        with pytest.raises(dist.DistBackendError, match=message):
            built_in()[f"default_allreduce_nvls_{form}"].execute(group, tensor, tensor)
    if not usable and (device == "cuda" or not torch.cuda.is_available()):
        assert not any(one.available for one in built_in() if "nvls" in one.name)
        cause = "multicast" if _library.has_cuda() else "built without nvcc"
        with pytest.raises(dist.DistBackendError, match=cause):
            torch_mscc.connect_nvls_collective(group.communicator, range(size()), 1 << 30)
        with pytest.raises(dist.DistBackendError, match=cause):
            group.make_connection(others(), Transport.CudaIpc, use_switch=True)
    built_in()["default_allreduce_packet"].execute(group, tensor.fill_(1), tensor)
    assert tensor.unique().tolist() == [size()]


@pytest.mark.ranks("1+3")
def test_over_nodes_only_the_plain_algorithm_runs():
    group, array = new_group(), np.full(5, rank(), np.int16)
    with pytest.raises(dist.DistBackendError, match="the only algorithm is default_allreduce"):
        built_in()["default_allreduce_packet"].execute(group, array, array)
    built_in()["default_allreduce"].execute(group, array, array, op=dist.ReduceOp.MAX)
    assert array.tolist() == [3] * 5


@pytest.mark.ranks(2)
def test_bad_input_to_an_algorithm_is_refused():
    group, algorithms, one = new_group(), built_in(), torch.ones(4)
    add, gather = algorithms["default_allreduce"].execute, algorithms["default_allgather"].execute
    for call, message in [
        (lambda: gather(group, one, one), "cannot make 16 bytes of output from 16"),
        (lambda: add(group, torch.ones(2, 2).T, one), "the input is not contiguous"),
        (lambda: add(group, one.int(), one), "the input is torch.int32, but the output float32"),
        (lambda: add(group, one, one, 6, 6), "cannot make 6 bytes"),
        (lambda: add(group, one, one, 32, 32), "has 16 bytes, not 32"),
        (lambda: add(group, one.data_ptr(), one.data_ptr(), 16, 16), "needs one"),
        (lambda: add(group, one, one, dtype="half"), "none of uint8"),
        (lambda: add(group, one, one, op=ReduceOp.NOP), "needs a reduction"),
        (lambda: add(group, one, one, op="sum"), "must be a ReduceOp"),
        (lambda: add(group, one, one, op=ReduceOp.BAND), "float32"),
        (lambda: add(None, one, one), "must be of type Communicator"),
        (lambda: algorithms["ring"], "'ring' is none of default_allreduce"),
        (lambda: algorithms.register_algorithm(algorithms["default_allreduce"]), "already"),
        (lambda: Algorithm("ring", "all_reduce", print), "none of .'allreduce'"),
        (lambda: torch_mscc.set_algorithm_selector("ring"), "must be a function"),
    ]:
        with pytest.raises((ValueError, TypeError, KeyError), match=message):
            call()
    add(group, one, one)
    assert one.tolist() == [2] * 4
    for dtype in DataType:
        assert utils.torch_dtype_to_mscclpp_dtype(dtype.torch_dtype) is dtype


@pytest.mark.ranks(2)
def test_ranks_that_choose_different_algorithms_are_told(device):
    group, tensor = new_group(), torch.ones(100, device=device)
    built_in()["default_allreduce"].execute(group, tensor, tensor)
    name = "default_allreduce_packet" if rank() else "default_allreduce_staged"
    with fails(device, "algorithm=packet", "algorithm=staged"):
        built_in()[name].execute(group, tensor, tensor)


@pytest.mark.ranks(2, 4)
def test_a_selector_sees_each_call_and_chooses(device):
    seen, algorithms = [], built_in()

    def select(call):
        seen.append(call)
        return algorithms[f"default_{call.collective}_staged"] if call.input_size > 4 else None

    with group_with() as group:
        torch_mscc.set_algorithm_selector(select, group)
        small, large = torch.ones(2, device=device), torch.ones(2 * size(), device=device)
        with paths_taken(device) as taken:
            dist.all_reduce(small[:1], dist.ReduceOp.MAX, group)
            dist.all_reduce(small, group=group, async_op=True).wait()
            dist.all_gather_into_tensor(large, small, group)
            dist.reduce_scatter_tensor(small, large, group=group)
            dist.broadcast(small, 1, group)
        assert taken == {"one_shot": 1, "staged": 4} and small.tolist() == [size() ** 2] * 2
        assert [(one.collective, one.input_size, one.output_size, one.op) for one in seen] == [
            ("allreduce", 4, 4, ReduceOp.MAX),
            ("allreduce", 8, 8, ReduceOp.SUM),
            ("allgather", 8, 8 * size(), ReduceOp.NOP),
            ("reducescatter", 8 * size(), 8, ReduceOp.SUM),
            ("broadcast", 8, 8, ReduceOp.NOP),
        ]
        last = seen[-1]
        assert (last.root, last.rank, last.world_size) == (1, rank(), size())
        assert (last.output_buffer, last.device) == (small.data_ptr(), small.device)

        for wrong, message in [
            (lambda call: 1 / 0, "selector raised ZeroDivisionError"),
            (lambda call: "default_allreduce", "must be of type Algorithm"),
            (lambda call: algorithms["default_broadcast"], "is for broadcast, not for all_reduce"),
        ]:
            torch_mscc.set_algorithm_selector(wrong, group)
            with pytest.raises(ValueError, match=message):
                dist.all_reduce(small, group=group)
        torch_mscc.set_algorithm_selector(None, group)
        assert_sums(device, group=group)


@pytest.mark.ranks(2, 4)
def test_a_users_algorithm_runs_by_name_and_for_the_backend(device):
    side, runs = new_group(), []

    def by_maximum(call):
        runs.append(call.input_size)
        buffers = (call.input_buffer, call.output_buffer, call.input_size, call.output_size)
        built_in()["default_allreduce"].execute(
            side, *buffers, call.dtype, ReduceOp.MAX, call.stream
        )

    algorithms = built_in()
    algorithms.register_algorithm(ours := Algorithm("by_maximum", "allreduce", by_maximum))
    assert ours.available and ours in algorithms and "by_maximum" not in built_in()
    tensors = [torch.full([count], rank(), device=device) for count in (1, 2, 3)]
    algorithms["by_maximum"].execute(new_group(), tensors[0], tensors[0])
    with group_with() as group:
        torch_mscc.set_algorithm_selector(lambda call: ours, group)
        dist.all_reduce(tensors[1], group=group)
        dist.all_reduce(tensors[2], group=group, async_op=True).wait()
    assert runs == [8, 16, 24] and torch.cat(tensors).unique().tolist() == [size() - 1]


@pytest.mark.gpu
@pytest.mark.ranks(2)
def test_a_captured_algorithm_may_branch_or_launch_nothing(device):
    group, tensor, side = new_group(), torch.zeros(2, device=device), torch.cuda.Stream()

    def branch(call):
        side.wait_stream(own := torch.cuda.current_stream())
        tensor[0].add_(1)
        with torch.cuda.stream(side):
            tensor[1].add_(2)
        own.wait_stream(side)

    idle, branching = Algorithm("idle", "allreduce", id), Algorithm("branch", "allreduce", branch)
    steps = [idle, branching, built_in()["default_allreduce"], idle, idle, branching]
    graph = capture(lambda: [step.execute(group, tensor, tensor) for step in steps])
    graph.replay()
    assert tensor.tolist() == [3, 6]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("fault", ["raises", "recurses"])
def test_a_users_algorithm_that_fails_on_one_rank_fails_on_all(device, fault):
    group, tensor = new_group(), torch.ones(4, device=device)
    plain = built_in()["default_allreduce"]
    plain.execute(group, tensor, tensor)
    meet("set up")

    def run(call):
        return ctypes.nothing if fault == "raises" else plain.execute(group, tensor, tensor)

    cause = "AttributeError" if fault == "raises" else "cannot make a collective of the group"
    with fails(device, f"algorithm for all_reduce failed on rank 0: .*{cause}"):
        (plain if rank() else Algorithm("faulty", "allreduce", run)).execute(group, tensor, tensor)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("extra", "skew"), [(1, 0), (0, 1), (3, 2)])
def test_two_ranks_stage_many_rounds_at_any_length_and_alignment(device, extra, skew):
    """Lanes collect sums from the slots that they then post to, but not the same bytes."""
    staged, count = built_in()["default_allreduce_staged"], 6 * MIB + extra
    output = torch.empty(count + skew, device=device)[skew:]
    for key in range(6 if device == "cuda" else 1):
        staged.execute(dist.group.WORLD, data(rank(), count, key=key, device=device), output)
        assert_equal(output, total(count, key=key, device=device))
