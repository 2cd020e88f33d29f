"""A group's calls keep their order across streams and graphs."""

import ctypes
import struct
import time

import pytest
import torch
import torch.distributed as dist
from helpers import (
    MIB,
    assert_equal,
    assert_sums,
    capture,
    data,
    eventually,
    group_with,
    launch,
    meet,
    rank,
    size,
    total,
)

import torch_mscc

pytestmark = pytest.mark.gpu
BUSY = 40_000_000  # cycles


def inputs(counts, key):
    return [data(rank(), count, key=(key, i), device="cuda") for i, count in enumerate(counts)]


def assert_summed(tensors, key):
    torch.cuda.synchronize()
    torch_mscc.check()
    for i, tensor in enumerate(tensors):
        assert_equal(tensor, total(len(tensor), key=(key, i), device="cuda"))


@pytest.mark.ranks(3)
def test_calls_on_unrelated_streams_run_in_the_order_made(device):
    """Each rank holds up a different stream, so left alone they would run in different orders."""
    streams, tensors = [torch.cuda.Stream() for _ in range(3)], inputs([1000] * 3 + [MIB] * 3, 0)
    torch.cuda.synchronize()
    with torch.cuda.stream(streams[rank()]):
        torch.cuda._sleep(BUSY)
    for i, tensor in enumerate(tensors):
        with torch.cuda.stream(streams[i % 3]):
            dist.all_reduce(tensor, async_op=i == 4)
    assert_summed(tensors, 0)


@pytest.mark.ranks(2, "1+1", fresh=True)
@pytest.mark.parametrize("async_op", [False, True])
def test_the_first_call_of_a_process_may_be_the_captured_one(device, async_op):
    tensors = inputs([100, MIB], 0)

    def body():
        for work in [dist.all_reduce(tensor, async_op=async_op) for tensor in tensors]:
            if async_op:
                work.wait()
        dist.barrier()

    graph = capture(body)
    for key in range(3):
        torch._foreach_copy_(tensors, inputs([100, MIB], key))
        graph.replay()
        assert_summed(tensors, key)


@pytest.mark.ranks(2)
def test_calls_on_two_branches_of_a_graph_keep_their_order(device):
    tensors, side = inputs([1000, 1000], 0), torch.cuda.Stream()

    def body():
        side.wait_stream(main := torch.cuda.current_stream())
        for i, stream in enumerate((side, main)):
            with torch.cuda.stream(stream):
                torch.cuda._sleep(BUSY if rank() == i else 1)
                dist.all_reduce(tensors[i])
        main.wait_stream(side)

    capture(body).replay()
    assert_summed(tensors, 0)


@pytest.mark.ranks(3, "2+1")
def test_graphs_and_eager_calls_on_unrelated_streams_keep_their_order(device):
    tensors, streams = inputs([1000] * 3, 0), [torch.cuda.Stream() for _ in range(3)]
    first, last = (capture(lambda t=t: dist.all_reduce(t)) for t in (tensors[0], tensors[2]))
    for key in range(3):
        torch._foreach_copy_(tensors, inputs([1000] * 3, key))
        torch.cuda.synchronize()
        for i, step in enumerate((first.replay, lambda: dist.all_reduce(tensors[1]), last.replay)):
            with torch.cuda.stream(streams[i]):
                torch.cuda._sleep(BUSY if rank() == i else 1)
                step()
        assert_summed(tensors, key)


@pytest.mark.ranks(2, 3, 8)
def test_repeated_calls_get_new_data_on_any_stream(device):
    streams, whole = (
        [torch.cuda.current_stream(), torch.cuda.Stream()],
        torch.empty(3000, device=device),
    )
    calls = [(1000, dist.ReduceOp.SUM), (1000, dist.ReduceOp.MAX), (3000, dist.ReduceOp.SUM)]
    results = torch.empty(100, len(calls), 1000, device=device)
    with group_with() as group:
        for step in range(100):
            for i, (count, op) in enumerate(calls):
                stream = streams[step // 7 % 2]
                stream.wait_stream(streams[(step - 1) // 7 % 2])
                with torch.cuda.stream(stream):
                    dist.all_reduce(whole[:count].fill_(step + rank()), op, group)
                    results[step, i] = whole[count - 1000 : count]
        torch.cuda.synchronize()
    steps = torch.arange(100.0, device=device)[:, None].expand(-1, 1000)
    sums = size() * steps + sum(range(size()))
    assert_equal(results, torch.stack([sums, steps + size() - 1, sums], 1))


@pytest.mark.ranks(2, fresh=True)
@pytest.mark.parametrize("async_op", [False, True])
def test_repeated_calls_do_not_make_the_host_wait_for_a_late_peer(device, async_op):
    tensor = torch.ones(8, device=device)
    with group_with() as group:
        dist.all_reduce(tensor, group=group)
        torch.cuda.synchronize()
        if rank() == 1:
            meet("enqueued")
        for _ in range(100):
            dist.all_reduce(tensor, group=group, async_op=async_op)
        if rank() == 0:
            meet("enqueued")
        torch.cuda.synchronize()
    assert tensor.tolist() == [2.0**101] * 8


@pytest.mark.ranks(2, fresh=True)
def test_a_group_may_end_during_a_capture(device):
    tensor, graph = torch.ones(8, device=device), torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        with group_with() as group:
            for _ in range(80):
                dist.all_reduce(tensor, group=group)
            tensor.add_(0)
            torch.cuda.synchronize()
            graph.capture_begin()
        tensor.add_(tensor)
        graph.capture_end()
    graph.replay()
    assert tensor.tolist() == [2.0**81] * 8


def neighbours(question, handle):
    nodes, count = (ctypes.c_void_p * 8)(), ctypes.c_size_t(8)
    ask = getattr(ctypes.CDLL("libcuda.so.1"), question)
    assert ask(ctypes.c_void_p(handle), nodes, ctypes.byref(count)) == 0
    return nodes[: count.value]


@pytest.mark.ranks(2)
def test_a_graph_gets_one_idle_branch_however_many_calls_it_has(device):
    tensor, graph = inputs([1000], 0)[0], torch.cuda.CUDAGraph(keep_graph=True)
    with group_with(overlap_launches="off") as group:
        dist.all_reduce(tensor, group=group)
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            for _ in range(3):
                dist.all_reduce(tensor.neg_(), group=group)
        roots = neighbours("cuGraphGetRootNodes", graph.raw_cuda_graph())
        following = [neighbours("cuGraphNodeGetDependentNodes", root) for root in roots]
        assert list(map(len, following)) == [1, 1]
        after_those = [neighbours("cuGraphNodeGetDependentNodes", node) for (node,) in following]
        assert sorted(map(len, after_those)) == [0, 1]
        graph.reset()


@pytest.mark.ranks(2)
def test_a_pending_receive_does_not_hold_up_the_send_that_a_graph_starts_with(device):
    """The peer answers only that send, and the graph's own receive comes after the pending one."""
    question, first, second = (torch.zeros(1000, device=device) for _ in range(3))
    for ends in ((dist.send, dist.recv), (dist.recv, dist.send)):
        ends[rank()](question, 1 - rank())
    if rank() == 0:
        graph = capture(lambda: (dist.send(question, 1), dist.recv(second, 1)))
        question.fill_(7)
        pending = dist.irecv(first, 1)
        graph.replay()
        pending.wait()
        assert_equal(first, question + 1)
        assert_equal(second, question + 2)
    else:
        dist.recv(question.add_(1), 0)  # loads that kernel before anything is pending
        for _ in range(2):
            dist.send(question.add_(1), 0)
    torch.cuda.synchronize()


@pytest.mark.ranks(2, fresh=True)
def test_unordered_graphs_that_overlap_are_an_error(device):
    with group_with(order_graphs="off", exit_on_error="off") as group:
        tensors = inputs([1000, 1000], 0)
        graphs = [capture(lambda t=t: dist.all_reduce(t, group=group)) for t in tensors]
        meet("captured")
        for graph in graphs if rank() == 0 else ():
            with torch.cuda.stream(torch.cuda.Stream()):
                graph.replay()
        torch.cuda.synchronize()
        with pytest.raises(dist.DistBackendError, match="on rank 0 while an earlier call"):
            eventually(torch_mscc.check)
        meet("overlapped")


@pytest.mark.ranks(2)
def test_the_memory_of_a_call_that_nobody_waits_for_is_not_reused_early(device):
    assert_sums(device)
    output, source = torch.empty(2 * MIB, device=device), data(rank(), MIB, device=device)
    torch.full((MIB,), -1.0, device=device)
    if rank() == 1:
        torch.cuda._sleep(BUSY)
    dist.all_gather_into_tensor(output, source.clone(), async_op=True)
    torch.full((MIB,), -1.0, device=device)
    torch.cuda.synchronize()
    assert_equal(output, torch.cat([data(peer, MIB, device=device) for peer in range(2)]))


@pytest.mark.ranks(2)
def test_a_barrier_waits_for_the_current_stream_of_every_rank(device):
    assert_sums(device)
    torch.cuda._sleep(BUSY)
    dist.barrier()
    assert torch.cuda.current_stream().query()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("overlap", ["on", "off"])
def test_a_captured_call_waits_for_the_kernel_that_it_overlaps(device, overlap):
    """Each sum may start before the end of the slow product that makes its input, or of a sum."""
    weight, depth = torch.ones(64, 1 << 16, device=device), 1 << 16
    rows = [torch.empty(count, depth, device=device) for count in (4, 2048)]
    sums = [row @ weight.T for row in rows]
    with group_with(overlap_launches=overlap) as group:

        def body():
            for row, result in zip(rows, sums, strict=True):
                torch.mm(row, weight.T, out=result)
                for _ in range(3):
                    dist.all_reduce(result, group=group)

        graph = capture(body)
        for value in range(1, 6):
            for row in rows:
                row.fill_(value + rank())
            graph.replay()
            for result in sums:
                assert_equal(result, torch.full_like(result, 4 * depth * (2 * value + 1)))


ALLOCATING = """
import os, sys, torch, torch.distributed as dist
rank = int(os.environ["RANK"])
os.environ["MSCC_HOST_ID"] = str(rank % int(sys.argv[1]))
torch.cuda.set_device(rank % torch.cuda.device_count())
assert torch.cuda.get_allocator_backend() == "cudaMallocAsync"
dist.init_process_group("mscc")
tensor, results = torch.ones(1 << 20, device="cuda"), torch.zeros(3, device="cuda")
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    for i, count in enumerate((8, 8, 1 << 20)):
        dist.all_reduce(part := tensor[:count] * 2)
        results[i : i + 1].copy_(part[-1:])
        del part
    swap = [dist.P2POp(op, tensor, 1 - rank) for op in (dist.isend, dist.irecv)]
    dist.batch_isend_irecv(swap)[0].wait()
    dist.all_reduce(tensor[:8])
for value in (1, 2):
    tensor.fill_(value + rank)
    graph.replay()
    assert results.tolist() == [4 * value + 2] * 3
    assert tensor[7:9].tolist() == [2 * value + 1, value + 1 - rank]
print("right")
"""


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_graph_may_have_allocation_nodes(nodes, tmp_path):
    (program := tmp_path / "program.py").write_text(ALLOCATING)
    done = launch(2, program, nodes, env={"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"})
    assert done.stdout.count("right") == 2


EARLY_READER = b"""
.version 8.0
.target sm_50
.address_size 64
.visible .entry copy(.param .u64 from, .param .u64 to) {
    .reg .u64 address;
    .reg .u32 value;
    ld.param.u64 address, [from];
    ld.volatile.u32 value, [address];
    ld.param.u64 address, [to];
    st.u32 [address], value;
}"""


def early_reader():
    """A function that launches a copy of one word with programmatic stream serialization."""
    driver, module, kernel = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
    assert driver.cuModuleLoadData(ctypes.byref(module), EARLY_READER) == 0
    assert driver.cuModuleGetFunction(ctypes.byref(kernel), module, b"copy") == 0
    attribute = (ctypes.c_int * 18)(6, 0, torch.cuda.get_device_capability() >= (9, 0))

    def copy(*tensors):
        stream = torch.cuda.current_stream().cuda_stream
        config = struct.pack("7IPPI4x", *[1] * 6, 0, stream, ctypes.addressof(attribute), 1)
        values = [ctypes.c_void_p(tensor.data_ptr()) for tensor in tensors]
        arguments = (ctypes.c_void_p * 2)(*map(ctypes.addressof, values))
        assert driver.cuLaunchKernelEx(config, kernel, arguments, None) == 0

    return copy


@pytest.mark.ranks(2)
@pytest.mark.parametrize("call", ["all_gather", "broadcast"])
@pytest.mark.parametrize("count", [64, MIB])
def test_a_kernel_that_starts_early_does_not_read_weights_that_a_call_is_writing(
    device, call, count
):
    """It is launched as engines launch theirs, and reads before it waits for its predecessor."""
    weights, read = torch.zeros(2 * count, device=device), torch.zeros(2, device=device)
    own, reader = torch.zeros(count, device=device), early_reader()

    def body():
        if call == "broadcast":
            dist.broadcast(weights, 1)
        else:
            dist.all_gather_into_tensor(weights, own)
        reader(weights[-1:], read)

    graph = capture(body)
    for value in range(1, 5):
        (weights if call == "broadcast" else own).fill_(value * rank())
        torch.cuda.synchronize()
        time.sleep(0.05 * rank())
        graph.replay()
        assert read[0].item() == value
