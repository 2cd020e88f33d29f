"""Every kernel, briefly, for compute-sanitizer. Buffers end where their allocations do."""

import os
import sys
import time

import torch
import torch.distributed as dist
from helpers import ALGORITHMS, assert_equal, capture, data, group_with, rank, size, total
from planning import group_running
from routings import FP8, Routing, assert_same_bits

import torch_mscc
from torch_mscc import _launch

RANKS = 4  # two_level needs that many
CASES = ((1, torch.uint8), (1031, torch.float32), (300_001, torch.bfloat16))


def exercise(group, count, dtype):
    def mine(blocks=1):
        return data(rank(), count * blocks + rank(), dtype).cuda()[rank() :]

    def collectives():
        dist.all_reduce(tensor, group=group)
        dist.all_gather_into_tensor(large, small, group)
        dist.reduce_scatter_tensor(small, large, dist.ReduceOp.MAX, group)
        dist.all_to_all_single(other, large, group=group)
        dist.broadcast(small, 1, group)

    # The sanitizer knows only the mappings that a kernel was launched with. A capture asks for them
    # all and launches nothing.
    tensor, small, large, other = mine(), mine(), mine(size()), mine(size())
    graph = capture(collectives)
    time.sleep(0.3)
    dist.barrier()
    for run in (collectives, graph.replay):
        tensor.copy_(data(rank(), count, dtype))
        run()
        assert_equal(tensor, total(count, dtype))
    (dist.send if rank() % 2 else dist.recv)(small, rank() ^ 1, group)
    torch.cuda.synchronize()


def exercise_moe(group):
    for sizes in ({"hidden": 77, "dtype": FP8, "scales": (3,)}, {"hidden": 2888}):
        routing = Routing([37, 5, 0, 20], "skewed", max_tokens=37, **sizes)
        dispatcher = routing.dispatcher("cuda", group)
        routing.check(got := dispatcher.dispatch(*routing.on("cuda")))
        out = dispatcher.combine(routing.results(torch.bfloat16).cuda(), got)
        assert_same_bits(out, routing.combined(torch.bfloat16))


def exercise_plan(name, **settings):
    with group_running(name, **settings, max_blocks=4, staging_bytes="1M") as group:
        for count, dtype in CASES:
            tensor = data(rank(), count + rank(), dtype).cuda()[rank() :]
            tensor.copy_(data(rank(), count, dtype))
            dist.all_reduce(tensor, group=group)
            assert_equal(tensor, total(count, dtype))


if __name__ == "__main__":
    if "RANK" not in os.environ:
        os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
        sys.exit(_launch.run_ranks([sys.executable, __file__], RANKS))
    torch.cuda.set_device(rank() % torch.cuda.device_count())
    dist.init_process_group("mscc")
    for setting in [
        *({"algorithm": algorithm} for algorithm in ALGORITHMS[1:]),
        {"host_id": rank() % 2},
    ]:
        with group_with(**setting, max_blocks=4, staging_bytes="1M") as group:
            for count, dtype in CASES:
                exercise(group, count, dtype)
            exercise_moe(group)
    exercise_plan("all_pairs")
    exercise_plan("all_pairs_packets")
    exercise_plan("two_level", host_id=rank() % 2)
    print(paths := torch_mscc.stats()["calls"]["cuda"])
    assert all(paths.values())
    dist.destroy_process_group()
