"""Process groups over libfabric, on its TCP provider."""

import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from faults import assert_a_kill_among_calls_is_named, fails, ones
from helpers import (
    MIB,
    assert_equal,
    assert_sums,
    group_with,
    needs_libfabric,
    rank,
)
from operations import SHAPES, calls

import torch_mscc

ENV = {"MSCC_NET": "libfabric", "FI_PROVIDER": "tcp"}
pytestmark = needs_libfabric


@pytest.mark.ranks("1+2", env=ENV)
def test_every_operation_is_right(device):
    for call in calls(device, None, (*SHAPES, (1_500_001, torch.float32, True))):
        call.run_and_check()
    tensor = torch.arange(3 * MIB, device=device) * (rank() == 0)
    if rank() != 1:
        (dist.recv if rank() else dist.send)(tensor, 2 - rank())
        assert_equal(tensor, torch.arange(3 * MIB, device=device))
    sent = torch_mscc.stats()["bytes_sent"]
    assert sent["libfabric"] > 0 and sent["tcp"] == 0


@pytest.mark.kills
@pytest.mark.ranks("1+1", env=ENV, victims=[1])
def test_a_rank_that_is_killed_in_the_middle_of_a_call_is_named(device):
    tensor = ones(device, 4 * MIB)
    assert_sums(device)
    assert_a_kill_among_calls_is_named(device, tensor, victim=1)


def caught_signals():
    return [line for line in Path("/proc/self/status").read_text().splitlines() if "SigCgt" in line]


@pytest.mark.ranks("1+1", env={"FI_PROVIDER": "tcp"})
def test_it_is_loaded_only_when_needed_and_leaves_the_programs_signals_alone():
    assert "libfabric" not in Path("/proc/self/maps").read_text()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    before = caught_signals()
    with group_with(net="libfabric") as group:
        assert_sums("cpu", group=group)
    assert caught_signals() == before
    with pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)


@pytest.mark.ranks("1+1", env={"FI_PROVIDER": "absent"})
def test_a_missing_provider_is_named():
    with fails("cpu", "MSCC_NET is libfabric, but rank . cannot use libfabric: .* FI_PROVIDER"):
        group_with(net="libfabric").__enter__()
