"""A group's options take effect, or are reported."""

import ctypes
import json
import os
import warnings
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import worlds
from faults import fails, ones
from helpers import assert_sums, meet, rank

import torch_mscc
from torch_mscc import _abi

has_nccl = pytest.mark.skipif(
    not dist.is_nccl_available(), reason="this torch lacks NCCL's options"
)


def nccl_options(**config):
    options = dist.ProcessGroupNCCL.Options()
    for field, value in config.items():
        setattr(options.config, field, value)
    return options


def backend_of(group):
    return group._get_backend(torch.device("cpu"))


@has_nccl
@pytest.mark.ranks(2)
def test_max_ctas_is_a_setting_that_ranks_must_agree_on():
    with fails("cpu", "MSCC_MAX_BLOCKS is 3 on rank 0 but 4 on rank 1", seconds=5):
        dist.new_group(pg_options=nccl_options(max_ctas=3 + rank()))


@has_nccl
@pytest.mark.gpu
@pytest.mark.ranks(2)
def test_max_ctas_limits_the_blocks(device):
    group = dist.new_group(pg_options=nccl_options(max_ctas=3))
    text = ctypes.create_string_buffer(1024)
    _abi.call(
        "comm_describe",
        backend_of(group)._communicator(),
        torch.cuda.current_device(),
        text,
        len(text),
    )
    assert json.loads(text.value)["blocks"] == 3
    assert_sums(device, 1 << 20, group=group)
    dist.destroy_process_group(group)


@has_nccl
@pytest.mark.ranks("1+1")
def test_the_net_and_the_traffic_class_reach_the_library():
    with mock.patch.dict(os.environ, MSCC_NET="", MSCC_IB_HCA="=none"):
        group = dist.new_group(pg_options=nccl_options(net_name="Socket", traffic_class=106))
        assert backend_of(group).options.defaults == ["MSCC_NET=tcp", "MSCC_IB_TRAFFIC_CLASS=106"]
        assert_sums("cpu", group=group)
        dist.destroy_process_group(group)
        with fails("cpu", "MSCC_NET is verbs, but", seconds=5):
            dist.new_group(pg_options=nccl_options(net_name="IB"))


@has_nccl
@pytest.mark.ranks(1, fresh=True)
def test_what_cannot_be_honoured_is_said_once():
    gloo = dist.ProcessGroupGloo._Options()
    gloo._threads = 7
    with (
        warnings.catch_warnings(record=True) as caught,
        mock.patch.dict(os.environ, MSCC_MAX_BLOCKS="2"),
    ):
        warnings.simplefilter("always")
        for _ in range(2):
            dist.new_group(pg_options=nccl_options(cga_cluster_size=2, net_name="OFI", max_ctas=8))
            dist.new_group(pg_options=gloo)
            dist.new_group(pg_options=dist.ProcessGroupNCCL.Options(is_high_priority_stream=True))
    assert [str(one.message) for one in caught if "mscc" in str(one.message)] == [
        "mscc: the option config.cga_cluster_size = 2 cannot be honoured, and is ignored",
        "mscc: the option config.max_ctas gives way to MSCC_MAX_BLOCKS",
        "mscc: the option config.net_name = 'OFI' cannot be honoured, and is ignored",
        "mscc: the option _threads cannot be honoured, and is ignored",
    ]


@pytest.mark.ranks(2)
def test_the_timeout_of_the_options_applies():
    options = dist.ProcessGroupGloo._Options()
    options._timeout = timedelta(seconds=1)
    meet("ready")
    group = dist.new_group(pg_options=options)
    if rank() == 0:
        with fails("cpu", "waited 1 s", seconds=2):
            dist.all_reduce(ones("cpu"), group=group)
    meet("timed out")
    dist.destroy_process_group(group)


@pytest.mark.gpu
@pytest.mark.parametrize("bound_ranks", [(0, 1), (0,)])
@pytest.mark.ranks(2, join=False)
def test_a_device_id_on_all_ranks_sets_the_gpu_up_at_once(device, bound_ranks):
    bound = torch.device(device, torch.cuda.current_device()) if rank() in bound_ranks else None
    dist.init_process_group("mscc", timeout=worlds.TIMEOUT, device_id=bound)
    assert (torch_mscc.memory_stats()["suspend"] > 0) == (len(bound_ranks) == 2)
    assert_sums("cpu")
    assert_sums(device)
