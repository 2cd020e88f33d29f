import contextlib
import os
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import worlds
from helpers import (
    assert_equal,
    assert_sums,
    data,
    launch,
    python,
    rank,
    size,
    synchronize,
    torchrun,
    total,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.utils._python_dispatch import TorchDispatchMode

import torch_mscc


def our_calls(device):
    return sum(torch_mscc.stats()["calls"][device].values())


@pytest.mark.ranks(4, "2+2")
def test_subgroups_involve_only_their_members(device):
    for ranks in ([1, 3], [0, 1, 2], [2]):
        group = dist.new_group(ranks)
        if rank() in ranks:
            assert_sums(device, 300_000, group=group)
            dist.destroy_process_group(group)


@pytest.mark.alone
@pytest.mark.ranks(2)
def test_hundreds_of_groups_may_live_at_once(device):
    descriptors = len(os.listdir("/proc/self/fd"))
    groups = [dist.new_group() for _ in range(200)]
    for key, group in enumerate(groups):
        assert_sums(device, key=key, group=group)
    assert device == "cuda" or len(os.listdir("/proc/self/fd")) < descriptors + 10
    for group in groups:
        dist.destroy_process_group(group)


@pytest.mark.ranks(2, env={"CUDA_DEVICE_MAX_CONNECTIONS": "8"})
def test_threads_may_use_their_own_groups_at_once(device):
    """Two, since ranks that share a GPU leave room for that many kernels. Eight work queues are
    CUDA's default, but under MPS it is two, and then the threads' streams may share one."""
    groups = [dist.new_group(timeout=worlds.TIMEOUT) for _ in range(2)]
    index = torch.cuda.current_device() if device == "cuda" else -1
    tensors = [
        [data(rank(), 100 + 9000 * key, key=key, device=device) for key in range(30)]
        for _ in groups
    ]
    for group in groups:
        assert_sums(device, group=group)

    def use(group, own):
        with (
            torch.cuda.device(index),
            torch.cuda.stream(torch.cuda.Stream() if index >= 0 else None),
        ):
            for work in [
                dist.all_reduce(t, group=group, async_op=len(t) % 2000 > 1000) for t in own
            ]:
                work and work.wait()

    with ThreadPoolExecutor() as pool:
        list(pool.map(use, groups, tensors))
    synchronize(device)
    torch_mscc.check()
    for group, own in zip(groups, tensors, strict=True):
        dist.destroy_process_group(group)
        for key, tensor in enumerate(own):
            assert_equal(tensor, total(len(tensor), key=key, device=device))


@pytest.mark.gpu
@pytest.mark.ranks(2)
def test_cpu_and_cuda_calls_of_a_group_are_independent(device):
    def sums(where):
        for key in range(50):
            assert_sums(where, key=key)
        finished.append(where)

    finished = []
    thread = threading.Thread(target=sums, args=("cpu",))
    thread.start()
    sums(device)
    thread.join()
    assert len(finished) == 2


@pytest.mark.ranks(3, "2+1", join=False)
def test_a_group_can_be_made_again_on_the_same_store_with_ranks_in_any_order(device):
    for cycle in range(6):
        if rank() == cycle % size():
            threading.Event().wait(0.05)
        dist.init_process_group("mscc", store=worlds.store(), rank=rank(), world_size=size())
        assert_sums(device, key=cycle)
        dist.destroy_process_group()


@pytest.mark.ranks(4, fresh=True)
def test_split_makes_a_group_in_the_order_given():
    ranks = [3, 0] if rank() in (0, 3) else [1, 2]
    child = dist.group.WORLD.split_group(ranks, timeout=worlds.TIMEOUT, group_name=f"of {ranks}")
    tensor = torch.tensor([float(rank())])
    child.broadcast(tensor, 0).wait()
    assert tensor.item() == ranks[child.rank() - ranks.index(rank())]
    assert child.size() == 2


@pytest.mark.gpu
@pytest.mark.ranks(4, join=False)
def test_a_bound_device_splits_groups_and_meshes(device):
    dist.init_process_group("mscc", device_id=torch.device(device, torch.cuda.current_device()))
    assert_sums(device, group=dist.split_group(split_ranks=[[0, 3], [1, 2]]))
    mesh = init_device_mesh(device, (2, 2), mesh_dim_names=("dp", "tp"))
    for name in ("dp", "tp"):
        assert_sums(device, 300_000, group=mesh.get_group(name))
    pair = dist.new_group([0, 1])
    if rank() < 2:
        assert_sums(device, group=pair)
    dist.barrier()


@pytest.mark.ranks(2, join=False)
@pytest.mark.parametrize(
    ("backend", "kind"), [("cpu:mscc", "mscc"), ("cpu:gloo", "gloo"), ("gloo", "gloo")]
)
def test_registering_disturbs_no_other_way_to_name_a_backend(backend, kind):
    dist.init_process_group(backend)
    assert dist.group.WORLD.name() == kind
    assert_sums("cpu")
    assert our_calls("cpu") == (kind == "mscc")


@pytest.mark.ranks(2, join=False)
@pytest.mark.parametrize("named", [True, False])
def test_the_takeover_serves_hard_coded_names_and_keeps_them(device, named):
    torch_mscc.take_over()
    name = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(name if named else None)
    assert not named or dist.get_backend() == name
    assert_sums(device)
    assert_sums(device, group=dist.new_group())
    assert our_calls(device) == 2
    dist.all_gather_object(ranks := [None] * 2, rank())
    assert ranks == [0, 1]
    dist.monitored_barrier(dist.new_group(backend="gloo"), timeout=timedelta(seconds=20))


@pytest.mark.skipif(
    torch.__version__ < (2, 15) or not torch.version.cuda, reason="needs torch 2.15 with CUDA"
)
@pytest.mark.ranks(2, join=False)
def test_the_takeover_serves_each_name_that_torch_has_for_nccl():
    torch_mscc.take_over()
    dist.init_process_group("gloo")
    for name in ("nccl2", "nccl-lazy", "nccl-legacy"):
        group = dist.new_group(backend=name)
        assert group._get_backend(torch.device("cuda")).name() == "mscc"
        assert dist.get_backend(group) == name


@pytest.mark.ranks(2, join=False)
def test_the_options_of_nccl_are_accepted(device):
    if not dist.is_nccl_available():
        pytest.skip("this torch has no NCCL")
    dist.init_process_group(
        "mscc", pg_options=dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    )
    assert dist.group.WORLD._get_backend(torch.device(device)).options.is_high_priority_stream
    dist.all_reduce(tensor := torch.ones(3, device=device), async_op=True).wait()
    assert tensor.tolist() == [2] * 3


@pytest.mark.ranks(2, env={"TORCH_FR_BUFFER_SIZE": "0"})  # or torch would add a hook of its own
def test_modes_hooks_and_users_kernels_see_an_all_reduce(device):
    seen, group = [], dist.group.WORLD
    assert type(group) is dist.ProcessGroup

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args, kwargs=None):
            seen.append(str(operator))
            return operator(*args, **kwargs or {})

    def sums(tensor, watcher=None):
        with watcher or contextlib.nullcontext():
            dist.all_reduce(tensor)
        assert tensor.tolist() == [2] * 3

    sums(torch.ones(3, device=device), Watching())
    assert seen == ["c10d.allreduce_.default"]
    sums(torch.ones(3, device=device), profile := torch.profiler.profile())
    assert "c10d::allreduce_" in {event.name for event in profile.events()}
    if hasattr(group, "register_pre_hook"):
        group.register_pre_hook(1, seen.append)
        sums(torch.ones(3, device=device))
        group.unregister_pre_hook(1)
        assert len(seen) == 2

    def refuse(*_):
        raise LookupError("dispatched")

    with torch.library._scoped_library("c10d", "IMPL") as library:
        library.impl("allreduce_", refuse, f"Autograd{device.upper()}")
        with pytest.raises(LookupError):
            dist.all_reduce(torch.ones(3, device=device))


@pytest.mark.ranks(2)
def test_the_profiler_records_calls_with_their_sizes(device):
    with torch.profiler.profile(record_shapes=True) as profile:
        assert_sums(device, 1234)
    assert {"mscc:all_reduce", "record_param_comms"} <= {event.name for event in profile.events()}
    with tempfile.NamedTemporaryFile("r", suffix=".json") as trace:
        profile.export_chrome_trace(trace.name)
        assert '"In msg nelems": 1234' in open(trace.name).read()  # noqa: SIM115


PLAIN_PROGRAM = """
import os, sys, torch, torch.distributed as dist
device = sys.argv[2]
dist.init_process_group(sys.argv[1])
tensor = torch.ones(3_000_000, device=device)
if dist.get_rank() == 0:
    __import__("time").sleep(0.5)
work = dist.all_reduce(tensor, async_op=True)
if dist.get_rank() == 0:
    work.wait()
    values = tensor.unique().tolist()  # waits for the kernel, which is what counts the call
    print("sum", values, sum(sys.modules["torch_mscc"].stats()["calls"][device].values()))
"""


@pytest.mark.parametrize(
    "env", [{}, {"MSCC_TAKEOVER": " True"}, {"TORCH_DISTRIBUTED_DEBUG": "DETAIL"}], ids=str
)
def test_a_program_needs_no_import_and_no_destroy(device, env, tmp_path):
    """Rank 1 falls off the end while its call is still pending."""
    (program := tmp_path / "program.py").write_text(PLAIN_PROGRAM)
    backend = {"cpu": "gloo", "cuda": "nccl"}[device] if "MSCC_TAKEOVER" in env else "mscc"
    output = (launch if env else torchrun)(2, program, backend, device, env=env).stdout
    assert "sum [2.0] 1" in output and "error" not in output.lower()


@pytest.mark.parametrize("first", ["torch", "torch_mscc"])
@pytest.mark.parametrize("autoload", ["0", "1"])
def test_importing_registers_the_backend_and_loads_nothing_native(first, autoload):
    check = "assert 'mscc' in torch.distributed.Backend.backend_list; "
    check += "assert 'libmscc' not in pathlib.Path('/proc/self/maps').read_text()"
    done = python(
        "-W",
        "error",
        "-c",
        f"import {first}, torch, torch_mscc, pathlib; {check}",
        env={"TORCH_DEVICE_BACKEND_AUTOLOAD": autoload},
    )
    assert done.stdout == ""


def test_a_bad_setting_does_not_break_import_torch():
    done = python("-c", "import torch", env={"MSCC_TAKEOVER": "perhaps"})
    assert 'MSCC_TAKEOVER is "perhaps"' in done.stdout


@pytest.mark.ranks(2, fresh=True)
def test_a_group_counts_its_collectives(device):
    count = dist.group.WORLD._get_sequence_number_for_group
    before = count()
    dist.all_reduce(tensor := torch.ones(3, device=device))
    dist.all_reduce(tensor, async_op=True).wait()
    dist.broadcast(tensor, 0)
    assert count() == before + 3
