"""What goes wrong on one rank at set-up fails all ranks at once, with the cause and the remedy."""

import contextlib
import itertools
import os
import re
import resource
import struct
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import worlds
from faults import backend_maker, fails, ones, within
from helpers import MIB, assert_sums, group_with, meet, rank, size

from torch_mscc import _abi, _library


@contextlib.contextmanager
def limit(kind, value):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (value, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


@contextlib.contextmanager
def spare_descriptors(count):
    taken = []
    with limit(resource.RLIMIT_NOFILE, max(map(int, os.listdir("/proc/self/fd"))) + 40):
        with contextlib.suppress(OSError):
            while True:
                taken.append(os.dup(0))
        for _ in range(count):
            os.close(taken.pop())
        try:
            yield
        finally:
            for descriptor in taken:
                os.close(descriptor)


def on_rank(chosen, context):
    return context if rank() == chosen else contextlib.nullcontext()


def assert_works(backend):
    backend.allreduce([tensor := ones("cpu")]).wait()
    assert tensor.tolist() == [size()] * 8


@pytest.mark.ranks(3, join=False)
def test_ranks_must_agree_on_settings():
    with (
        on_rank(2, mock.patch.dict(os.environ, MSCC_ALGORITHM="staged")),
        fails("cpu", "MSCC_ALGORITHM is auto on rank 0 but staged on rank 2", seconds=15),
    ):
        dist.init_process_group("mscc")


@pytest.mark.ranks(3, join=False)
def test_a_setting_that_one_rank_cannot_parse_fails_the_others_and_they_can_try_again():
    create = backend_maker()
    meet("loaded")
    if rank() == 1:
        with mock.patch.dict(os.environ, MSCC_PAIR_BYTES="many"), pytest.raises(ValueError):
            create()
    else:
        with fails("cpu", "rank 1: .*MSCC_PAIR_BYTES"):
            create()
    meet("failed")
    time.sleep(0.2 * rank())  # the others have time to find the old notice
    assert_works(create())


@pytest.mark.ranks(3, join=False)
def test_ranks_must_have_the_same_version(tmp_path):
    if rank() == 2:
        built = _library.PATH.read_bytes()
        version = re.findall(r'MSCC_VERSION "(.*)"', (_library.INCLUDE / "mscc.h").read_text())[0]
        _abi.PATH = tmp_path / "libmscc.so"
        _abi.PATH.write_bytes(built.replace(version.encode(), b"9" + version[1:].encode()))
    with fails("cpu", r"libmscc is version \S+ on rank 0 but 9\S+ on rank 2", seconds=15):
        dist.init_process_group("mscc")


@pytest.mark.ranks(2, join=False)
def test_a_version_with_another_protocol_is_named_on_both_sides():
    create = backend_maker()
    meet("loaded")
    if rank() == 1:
        invitation = bytearray(worlds.store().get("mscc/invitation"))
        struct.pack_into("Q", invitation, 8, 1000)
        worlds.store().set("mscc/invitation", bytes(invitation))
    with fails("cpu", "on rank 1 but another on rank 0; give all ranks the same install"):
        create()


@pytest.mark.ranks(3, join=False)
@pytest.mark.parametrize("starved", [0, 2])
def test_running_out_of_descriptors_at_any_step(starved):
    create, causes = backend_maker(), set()
    for spare in itertools.count():
        time.sleep(0.1)  # the last attempt's connections close
        meet(f"attempt {spare}")
        try:
            with within(1), on_rank(starved, spare_descriptors(spare)):
                backend = create()
            break
        except dist.DistBackendError as error:
            pattern = rf"rank {starved}: (cannot .*); raise the limit on open files \(ulimit -n\)"
            assert re.search(pattern, str(error)), error
            causes.update(re.findall(pattern, str(error)))
    assert spare >= 4 and len(causes) >= 2, causes
    assert_works(backend)


@pytest.mark.gpu
@pytest.mark.ranks(2, fresh=True)
def test_running_out_of_descriptors_in_the_first_cuda_call(device):
    assert_sums(device)
    tensor = ones(device)
    with group_with() as group:
        meet("set up")
        with fails(device, r"rank 1: .*\(ulimit -n\)"), on_rank(1, spare_descriptors(0)):
            dist.all_reduce(tensor, group=group)
    with group_with() as group:
        assert_sums(device, group=group)


@pytest.mark.ranks(3, fresh=True)
def test_running_out_of_memory():
    mapped = int(re.findall(r"VmSize:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024
    meet("set up")
    with (
        fails("cpu", "rank 1: cannot .*; free memory"),
        on_rank(1, limit(resource.RLIMIT_AS, mapped + MIB)),
    ):
        dist.new_group()
    with group_with() as group:
        assert_sums("cpu", group=group)


@pytest.mark.gpu
@pytest.mark.alone
@pytest.mark.ranks(2, fresh=True)
def test_running_out_of_gpu_memory(device):
    assert_sums(device)
    tensor = ones(device)
    ballast = []
    with group_with() as group:
        meet("set up")
        for piece in (1024 * MIB, 32 * MIB, MIB) * (rank() == 1):
            with contextlib.suppress(torch.OutOfMemoryError):
                while True:
                    ballast.append(torch.empty(piece, dtype=torch.uint8, device=device))
        meet("filled")
        with fails(device, "rank .: .*out of memory; free GPU memory.*MSCC_STAGING_BYTES"):
            dist.all_reduce(tensor, group=group)
    ballast.clear()
    torch.cuda.empty_cache()
    meet("emptied")
    with group_with() as group:
        assert_sums(device, group=group)
