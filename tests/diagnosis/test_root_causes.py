"""A long wait, and a time-out, say by themselves who is to blame."""

import ctypes
import time
from datetime import timedelta

import pytest
import torch.distributed as dist
from faults import fails, ones
from helpers import group_with, meet, native_log, rank
from waiting import summing


@pytest.mark.ranks(2)
def test_a_long_wait_is_logged_once(device):
    with group_with(warn_after="0.5 s") as group:
        run = summing(device, group)
        meet("ready")
        with native_log() as log:
            time.sleep(1.3 * rank())
            run()
    warnings = [line for line in log.getvalue().splitlines() if "has been waiting" in line]
    assert len(warnings) == 1 - rank()
    assert rank() == 1 or "the root cause is rank 1, which is outside any call" in warnings[0]


def load_the_next_batch(holds_the_gil):
    (ctypes.PyDLL if holds_the_gil else ctypes.CDLL)(None).usleep(2_200_000)


@pytest.mark.parametrize("holds_the_gil", [False, True])
@pytest.mark.ranks("2+1", fresh=True)
def test_a_time_out_names_the_root_cause_whose_stack_is_printed(device, holds_the_gil):
    """Rank 0 waits for rank 1, and that in another group for rank 2."""
    pairs = {
        name: dist.new_group(ranks, group_desc=name)
        for name, ranks in (("dp", [0, 1]), ("tp", [1, 2]))
    }
    runs = {
        name: summing(device, pair)
        for name, pair in pairs.items()
        if isinstance(pair, dist.ProcessGroup)
    }
    if rank() == 0:
        pairs["dp"]._get_backend(ones(device).device).options._timeout = timedelta(seconds=1.2)
    meet("ready")
    with native_log() as log:
        if rank() == 0:
            chain = (
                r'for rank 1 in all_reduce \(.*"dp"\).*rank 1 waits for rank 2 in group .*"tp"; '
            )
            with fails(
                device,
                chain + "the root cause is rank 2, which is outside any call",
                " timeout ",
                seconds=2.2,
            ):
                runs["dp"]()
        else:
            if rank() == 2:
                load_the_next_batch(holds_the_gil)
            runs["tp"]()
    assert ("in load_the_next_batch" in log.getvalue()) == (rank() == 2)
    meet("over")
    for pair in pairs.values():
        dist.destroy_process_group(pair)


@pytest.mark.ranks(2)
def test_a_time_out_says_that_ranks_wait_for_each_other():
    groups = [dist.new_group(timeout=timedelta(seconds=seconds)) for seconds in (1, 30)]
    meet("ready")
    if rank() == 0:
        with fails(
            "cpu", "rank 1 waits for rank 0 in", "these ranks wait for each other", seconds=2
        ):
            dist.all_reduce(ones("cpu"), group=groups[0])
    dist.all_reduce(ones("cpu"), group=groups[1])
    for group in groups:
        dist.destroy_process_group(group)


@pytest.mark.ranks(2, join=False)
def test_a_rank_that_never_joins_may_run_another_backend():
    if rank() == 0:
        with fails("cpu", "rank 1 did not join", "another backend", seconds=3):
            dist.init_process_group("mscc", timeout=timedelta(seconds=0.3))
