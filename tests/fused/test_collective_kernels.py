"""Users' kernels on the public prologue, and what mscc_device.h shows them."""

import re
import subprocess

import pytest
import torch
from faults import fails
from helpers import (
    ROOT,
    assert_equal,
    assert_sums,
    capture,
    data,
    eventually,
    group_with,
    paths_taken,
    rank,
    total,
)

import torch_mscc
from torch_mscc import _library

IN_PLACE_SUM = """
#include <mscc_device.h>
MSCC_GLOBAL NAME(MSCC_CONSTANT mscc_collective_handle handle, float *room, float *data, int row) {
    MSCC_SHARED mscc_collective_shared shared;
    mscc_tile tile = mscc_begin_collective(&handle, &shared);
    while (mscc_next_tile(&tile)) {
        const uint64_t first = tile.offset / 4, count = tile.bytes / 4;
        for (uint32_t i = mscc_block_thread(); i < count; i += mscc_block_threads()) {
            room[first + i] = first % row + count % row;
            for (uint32_t rank = 0; rank < tile.world_size; rank++)
                room[first + i] += ((const float *)mscc_tile_input(&tile, rank))[i];
        }
        if (!mscc_release_tile(&tile)) break;
        for (uint32_t i = mscc_block_thread(); i < count; i += mscc_block_threads())
            data[first + i] = room[first + i];
    }
    mscc_end_collective(&tile);
}
"""
OTHER_LAYOUT = "#include <mscc.h>\n#undef MSCC_LAYOUT_VERSION\n#define MSCC_LAYOUT_VERSION 999\n"


def summing(device, name="sum", prefix=""):
    kernel = torch_mscc.compile_kernel(
        prefix + IN_PLACE_SUM, name, defines={"NAME": name}, device=device
    )

    def run(tensor, row=0, **options):
        kernel.collective(
            tensor, torch.empty_like(tensor), tensor, row or 1, row_elements=row, **options
        )

    return run


@pytest.mark.ranks(1, 2, 3)
def test_it_gets_every_ranks_tiles_in_whole_rows_on_every_path(device):
    run = summing(device)
    for settings in ({}, {"algorithm": "staged"}, {"algorithm": "push"}, {"peer_access": "off"}):
        with group_with(**settings) as group:
            for count, row, blocks in [(0, 0, 0), (1, 0, 0), (7003, 0, 3), (900 * 777, 777, 0)] * 2:
                run(tensor := data(rank(), count, device=device), row, group=group, blocks=blocks)
                assert_equal(tensor, total(count, device=device))
                assert_sums(device, group=group)


@pytest.mark.gpu
@pytest.mark.ranks(2, 4)
def test_a_replay_goes_direct_through_the_channel_cache(device):
    run, tensor = summing(device), torch.empty(3 << 20, device=device)
    graph = capture(lambda: run(tensor))

    def replay():
        tensor.copy_(data(rank(), len(tensor), device=device))
        with paths_taken(device) as taken:
            graph.replay()
        assert_equal(tensor, total(len(tensor), device=device))
        return taken

    eventually(lambda: replay() == {"direct": 1})


@pytest.mark.ranks(2)
def test_ranks_that_run_different_kernels_or_sizes_get_an_error(device):
    kernels = [summing(device), summing(device, "sun")]
    with group_with() as group, fails(device, "ranks disagree", "count=8", "count=9"):
        kernels[0](torch.ones(8 + rank(), device=device), group=group)
    with group_with() as group, fails(device, "ranks disagree", "checksum of name"):
        kernels[rank()](torch.ones(8, device=device), group=group)


@pytest.mark.ranks(2)
def test_bad_arguments_are_refused_and_the_group_goes_on(device):
    run, tensor = summing(device), torch.ones(1 << 22, device=device)
    with pytest.raises(ValueError, match="not whole rows of 3"):
        run(tensor, 3)
    with pytest.raises(ValueError, match="a tile holds at most"):
        run(tensor, len(tensor))
    plain = "#include <mscc_device.h>\nMSCC_GLOBAL plain(float *data) { *data = 0; }"
    with pytest.raises(ValueError, match="does not begin with an mscc_collective_handle"):
        torch_mscc.compile_kernel(plain, "plain", device=device).collective(tensor)
    assert_sums(device)


@pytest.mark.ranks("1+1")
def test_over_nodes_it_is_refused():
    with pytest.raises(RuntimeError, match="must share a node"):
        summing("cpu")(torch.ones(8))
    assert_sums("cpu")


@pytest.mark.ranks(2)
def test_a_kernel_of_another_layout_touches_nothing_and_fails_the_group(device):
    run, tensor = summing(device, prefix=OTHER_LAYOUT), torch.ones(8, device=device)
    with group_with() as group, fails(device, "MSCC_LAYOUT_VERSION is 999", "compile it again"):
        run(tensor, group=group)
    assert tensor.eq(1).all()


def test_the_installed_device_header_shows_only_its_public_names():
    def names_after(header):
        command = ["cc", "-E", "-dD", "-P", f"-I{_library.INCLUDE}", "-include", header, "-"]
        text = subprocess.check_output(command, input="", text=True)
        return set(re.findall(r"\b(?:mscc|MSCC)_(?!detail_|DETAIL_)\w+", text))

    source = (ROOT / "csrc/include/mscc_device.h").read_text()
    defined = re.findall(r"^(?:#define |} |MSCC_FN [^(]*[ *])(\w+)", source, re.M)
    listed = re.findall(r"\w+_\w+", re.findall(r"Also public:(.*?)\*/", source, re.S)[0])
    linked = {"mscc_host_pause", "mscc_host_ring", "mscc_host_time_since"}
    shown = names_after("mscc_device.h") - names_after("mscc.h")
    assert shown == {*defined, *listed, *linked} and len(shown) < 50
