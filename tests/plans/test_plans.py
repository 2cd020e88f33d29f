"""Plans at work. tests/plans/test_proofs.py has those that must not get so far."""

import time

import operations
import pytest
import torch
import torch.distributed as dist
from faults import fails, ones, shorten_time_out, signal_self
from helpers import (
    MIB,
    assert_equal,
    assert_sums,
    capture,
    data,
    group_with,
    meet,
    paths_taken,
    rank,
    size,
    synchronize,
)
from operations import Call
from planning import ALL, EXAMPLES, FOLDER, SUMS, group_running, program

import torch_mscc
from torch_mscc import ReduceOp

FORMS = {
    "allreduce": [operations.all_reduce],
    "allgather": [operations.all_gather, operations.all_gather_in_place],
    "reducescatter": [operations.reduce_scatter, operations.reduce_scatter_in_place],
}


def calls_of(name, *arguments, **options):
    return [Call(form, *arguments, **options) for form in FORMS[program(name).collective]]


def test_the_examples_are_short():
    lengths = {name: len((FOLDER / f"{name}.py").read_text().splitlines()) for name in EXAMPLES}
    assert len(lengths) == 6 and max(lengths.values()) < 40, lengths


@pytest.mark.ranks(2, 3, 4, 8, "2+2", "1+3")
def test_every_example_is_right_at_odd_sizes(device):
    large = 3 * MIB + 5 if device == "cuda" else 300_007
    for name in ALL:
        with group_running(name) as group:
            calls = [
                call
                for count, dtype, offset in [
                    (1, torch.float32, 0),
                    (7, torch.bfloat16, 1),
                    (4096, torch.bfloat16, 0),
                    (1001, torch.uint8, 3),
                    (30_011, torch.float64, 1),
                    (65_536, torch.float16, 0),
                    (large, torch.float32, 0),
                ]
                for call in calls_of(name, count, dtype, device, group, offset)
            ]
            with paths_taken(device) as taken:
                for key, call in enumerate(calls):
                    call.run_and_check(key)
            assert taken["plan"] == len(calls), (name, taken)


@pytest.mark.ranks(1, 4, "2+2")
def test_calls_of_plans_and_of_native_algorithms_may_follow_each_other(device):
    """They share their scratch, and nothing on the host comes between them."""
    built_in = torch_mscc.ext.AlgorithmCollectionBuilder().build_default_algorithms()
    with group_with() as group:
        algorithms = [program(name).compile(group) for name in SUMS if size() > 1 or name != "ring"]
        algorithms.append(built_in["default_allreduce"])
        if len(algorithms[0].nodes) == 1:
            algorithms += [built_in[f"default_allreduce_{end}"] for end in ("staged", "packet")]
        choices = torch.randint(1000, (120, 3), generator=torch.Generator().manual_seed(1)).tolist()
        counts = [(24, 4096, 70_001)[count % 3] for _, count, _ in choices]
        inputs = [data(rank(), count, key=key, device=device) for key, count in enumerate(counts)]
        outputs = [torch.zeros_like(tensor) for tensor in inputs]
        for (which, _, blocks), given, result in zip(choices, inputs, outputs, strict=True):
            algorithm = algorithms[which % len(algorithms)]
            algorithm.execute(group, given, result, blocks=(0, 1, 3)[blocks % 3])
        for key, result in enumerate(outputs):
            terms = [data(peer, len(result), key=key, device=device) for peer in range(size())]
            assert_equal(result, sum(terms))


@pytest.mark.ranks(4, "2+2")
def test_plans_reduce_in_every_way(device):
    cases = [
        (torch.int64, ReduceOp.MAX, lambda every: every.amax(0)),
        (torch.int32, ReduceOp.PRODUCT, lambda every: every.prod(0).int()),
        (torch.float16, ReduceOp.MIN, lambda every: every.amin(0)),
        (torch.float32, ReduceOp.AVG, lambda every: every.mean(0)),
        (torch.uint8, ReduceOp.BXOR, lambda every: every[0] ^ every[1] ^ every[2] ^ every[3]),
        (torch.complex64, ReduceOp.SUM, lambda every: every.sum(0)),
    ]
    with group_with() as group:
        for name in SUMS:
            plan = program(name).compile(group)
            for dtype, op, expected in cases:
                for count in (512, 1001):
                    every = torch.stack([data(p, count, dtype, device=device) for p in range(4)])
                    plan.execute(group, every[rank()], result := torch.zeros_like(every[0]), op=op)
                    assert_equal(result, expected(every))


@pytest.mark.ranks(3, "2+2")
def test_all_ranks_get_the_same_bits(device):
    with group_with() as group:
        for name in SUMS:
            torch.manual_seed(rank())
            tensor = torch.randn(50_001, device=device).bfloat16()
            dist.all_reduce(exact := tensor.double(), group=group)
            program(name).compile(group).execute(group, tensor, tensor)
            dist.broadcast(first := tensor.clone(), 0, group)
            assert_equal(tensor, first)
            torch.testing.assert_close(tensor.double(), exact, atol=0.06, rtol=0.02)


@pytest.mark.gpu
@pytest.mark.ranks(2, 4, "2+2")
def test_plans_run_in_graphs(device):
    for name in ALL:
        with group_running(name) as group:
            dist.broadcast(ones(device), 0, group)
            calls = [
                call
                for count in (2048, 999, 2 * MIB)
                for call in calls_of(name, count, torch.bfloat16, device, group)
            ]
            graph = capture(lambda calls=calls: [call.run() for call in calls])
            for key in range(3):
                for call in calls:
                    call.fill(key)
                with paths_taken(device) as taken:
                    graph.replay()
                assert taken["plan"] == len(calls)
                for call in calls:
                    call.check()
                calls[0].run_and_check(7)
            del graph


@pytest.mark.ranks(2)
def test_a_setting_gives_calls_to_the_plans_that_fit(device, tmp_path):
    files = [tmp_path / f"{name}{rank()}.json" for name in "abc"]
    for file, (name, ranks) in zip(
        files, [("ring", 3), ("ring", 2), ("all_gather", 2)], strict=True
    ):
        program(name).compile(ranks).save(file)
    with group_with(plans=":".join(map(str, files))) as group, paths_taken(device) as taken:
        assert_sums(device, group=group)
        Call(operations.all_gather, 10, torch.int32, device, group).run_and_check()
        Call(operations.reduce_scatter, 10, torch.int32, device, group).run_and_check()
        dist.all_reduce(tensor := ones(device), dist._make_nccl_premul_sum(3.0), group)
        assert tensor.unique().tolist() == [6]
    assert taken == {"plan": 2, "one_shot": 2}


@pytest.mark.ranks(4)
def test_a_call_that_a_plan_cannot_do_is_refused_and_harms_nothing(device):
    with group_with() as group:
        tensor = ones(device, dtype=torch.float16)
        with pytest.raises(ValueError, match=r"ring is for 2\+2 ranks.* 4"):
            program("ring").compile("2+2").execute(group, tensor, tensor)
        with pytest.raises(ValueError, match="ring keeps partial sums"):
            program("ring").compile(4).execute(group, tensor, tensor, op=ReduceOp.AVG)
        program("all_pairs").compile(4).execute(group, tensor, tensor, op=ReduceOp.AVG)
        assert tensor.unique().tolist() == [1]
        large = ones(device, dtype=torch.int32) * (2**31 - 1 - 2 * rank())
        program("all_pairs").compile(4).execute(group, large, large, op=ReduceOp.AVG)
        assert large.unique().tolist() == [2**31 - 4]


@pytest.mark.ranks(2, "1+1")
@pytest.mark.parametrize("name", ["ring", "all_pairs_packets"])
def test_ranks_that_disagree_in_a_plan_are_told(device, name):
    ours, other = program(name).compile(), program("all_pairs").compile()
    for plan, count, patterns in [
        (ours, 100 + rank(), ["count=100", "count=101"]),
        (ours, 100 * rank(), ["count=0", "count=100"]),
        (ours if rank() else other, 100, ["a plan with the checksum", "rank 0", "rank 1"]),
    ]:
        with group_with() as group:
            assert_sums(device, group=group)
            tensor = ones(device, count)
            meet(f"ready {patterns}")
            with fails(device, *patterns):
                plan.execute(group, tensor, tensor)


@pytest.mark.ranks(3, "1+2")
@pytest.mark.parametrize("name", ["ring", "all_pairs_packets"])
def test_a_plan_gives_up_on_an_absent_rank(device, name):
    with group_running(name) as group:
        assert_sums(device, group=group)
        shorten_time_out(group, device)
        if rank() != 1:
            with fails(device, "rank 1", seconds=2.5):
                dist.all_reduce(ones(device), group=group)
        meet("given up")


@pytest.mark.kills
@pytest.mark.ranks(3, victims=[1])
def test_a_plan_notices_a_dead_rank(device):
    with group_running("ring") as group:
        assert_sums(device, group=group)
        synchronize(device)
        meet("ready")
        if rank() == 1:
            time.sleep(0.2)
            signal_self()
        with fails(device, "rank 1", seconds=1.2):
            dist.all_reduce(ones(device, MIB), group=group)
