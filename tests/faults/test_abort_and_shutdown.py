"""How waits and processes end, and what is left of them."""

import os
import re
import shlex
import signal
import subprocess
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import worlds
from faults import fails, ones, signal_self, within
from helpers import (
    MIB,
    ROOT,
    assert_sums,
    capture,
    eventually,
    group_with,
    launch,
    meet,
    rank,
    synchronize,
)

import torch_mscc


@pytest.mark.ranks(2, fresh=True)
def test_aborting_ends_a_pending_call_and_tells_the_peer(device):
    group = dist.new_group()
    assert_sums(device, group=group)
    meet("set up")
    if rank() == 0:
        work = dist.all_reduce(ones(device), group=group, async_op=True)
        with within(1):
            group.abort()
    meet("aborted")
    with fails(device, "rank 0 aborted its group"):
        dist.all_reduce(ones(device), group=group) if rank() else work.wait()
    assert_sums(device)


@pytest.mark.gpu
@pytest.mark.ranks(2, fresh=True)
@pytest.mark.parametrize("order_graphs", ["on", "off"])
def test_destroying_a_group_lets_its_queued_replays_finish(device, order_graphs):
    tensor = ones(device)
    with group_with(order_graphs=order_graphs) as group:
        graph = capture(lambda: dist.all_reduce(tensor, group=group))
        torch.cuda._sleep(200_000_000 * rank())
        graph.replay()
    assert tensor.tolist() == [2] * 8


@pytest.mark.gpu
@pytest.mark.ranks(2, fresh=True)
@pytest.mark.parametrize("count", [8, MIB, 16 * MIB])
@pytest.mark.parametrize("aborted", [False, True])
def test_a_graph_that_outlives_its_group_keeps_no_scratch_and_gives_nan(device, count, aborted):
    assert_sums(device)
    tensor, before = ones(device, count), torch_mscc.stats()["scratch_bytes"]["cuda"]
    with group_with(exit_on_error="off") as group:
        graph = capture(lambda: dist.all_reduce(tensor, group=group))
        graph.replay()
        assert bool(tensor.eq(2).all())
        meet("replayed")
        if aborted:
            group.abort()
    meet("destroyed")
    torch_mscc.trim()
    assert torch_mscc.stats()["scratch_bytes"]["cuda"] == before
    with group_with() as successor:
        assert_sums(device, group=successor)
        for _ in range(2):
            tensor.fill_(1)
            graph.replay()
            assert bool(tensor.isnan().all())
        assert_sums(device, MIB, group=successor)


REPLAYED_LATE = """
import time, torch, torch.distributed as dist, torch_mscc
dist.init_process_group("mscc")
tensor, group = torch.ones(4, device="cuda"), dist.new_group()
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    dist.all_reduce(tensor, group=group)
dist.destroy_process_group(group)
torch_mscc.trim()
graph.replay()
time.sleep(30)
"""


@pytest.mark.gpu
@pytest.mark.kills
def test_replaying_a_destroyed_groups_graph_ends_the_process(tmp_path):
    (program := tmp_path / "program.py").write_text(REPLAYED_LATE)
    done = launch(2, program, check=False)
    assert done.returncode != 0
    assert "a graph was replayed after its group had been destroyed" in done.stdout


def destroy_with_a_pending_call(device, group):
    dist.all_reduce(ones(device), group=group, async_op=True)
    group.shutdown()


WAITS = {
    "a collective": lambda d, g: dist.all_reduce(ones(d, MIB), group=g),
    "a Work": lambda d, g: dist.all_reduce(ones(d), group=g, async_op=True).wait(),
    "a future": lambda d, g: dist.all_reduce(ones(d), group=g, async_op=True).get_future().wait(),
    "a receive": lambda d, g: dist.recv(ones(d), 1, g),
    "a send": lambda d, g: dist.send(ones(d, 8 * MIB), 1, g),
    "a barrier": lambda d, g: dist.barrier(g),
    "destroying": destroy_with_a_pending_call,
}


def assert_interrupted(device, wait, after=0.3):
    threading.Timer(after, signal_self, [signal.SIGINT]).start()
    with within(after + 1), pytest.raises(KeyboardInterrupt):
        try:
            wait()
            synchronize(device)
        finally:
            time.sleep(0)  # where torch has raised the group's error, Python raises its own here


def use_default_handler():
    """Setting it again, as notebooks do, must not matter."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    time.sleep(0.25)


@pytest.mark.ranks(2, "1+1")
@pytest.mark.parametrize("wait", WAITS)
def test_ctrl_c_ends_the_wait_for(device, wait):
    use_default_handler()
    with group_with() as group:
        assert_sums(device, group=group)
        if rank() == 0 and device == "cuda" and wait in ("a receive", "a send"):
            WAITS[wait](device, group)  # only enqueues, but may outlast the timer as it pins memory
            assert_interrupted(device, torch.cuda.synchronize)
        elif rank() == 0:
            assert_interrupted(device, lambda: WAITS[wait](device, group))
        meet("interrupted")
        if rank() == 1:
            room = ones(device, 8 * MIB)  # fits the broken-off send, which may outrun the error
            with fails(device, "rank 0 was interrupted while it waited for rank 1 in"):
                dist.recv(room, 0, group)
    assert_sums(device)


@pytest.mark.ranks(2, fresh=True)
@pytest.mark.parametrize("waiter", [0, 1])
def test_ctrl_c_ends_a_set_up(device, waiter):
    use_default_handler()
    assert_sums(device)
    group = dist.new_group()
    if rank() == waiter:
        after = 3 if device == "cuda" else 0.3  # a busy driver is slow to allocate scratch
        assert_interrupted(device, lambda: dist.all_reduce(ones(device), group=group), after)
        assert_interrupted(device, dist.new_group)
    meet("interrupted")
    dist.destroy_process_group(group)
    assert_sums(device)


@pytest.mark.gpu
@pytest.mark.ranks(2)
def test_ctrl_c_ends_a_replay(device):
    use_default_handler()
    tensor = ones(device)
    with group_with() as group:
        graph = capture(lambda: dist.all_reduce(tensor, group=group))
        meet("captured")
        if rank() == 0:
            assert_interrupted(device, graph.replay)
        meet("interrupted")
    assert_sums(device)


@pytest.mark.ranks(2)
def test_a_program_that_handles_sigint_itself_keeps_its_waits(device):
    caught = []
    signal.signal(signal.SIGINT, lambda *_: caught.append(1))
    assert_sums(device)
    time.sleep(0.25)
    threading.Timer(0.2, signal_self, [signal.SIGINT]).start()
    time.sleep(0.8 * rank())
    assert_sums(device)
    eventually(lambda: caught)
    use_default_handler()


@pytest.mark.ranks(2)
def test_ctrl_c_between_calls_harms_no_group(device):
    use_default_handler()
    assert_sums(device)
    assert_interrupted(device, lambda: time.sleep(5))
    time.sleep(0.4 * rank())
    assert_sums(device)


@pytest.mark.ranks(2)
def test_the_dump_has_the_latest_calls_and_the_verdicts(device):
    with group_with() as group:
        for count in range(200):
            dist.broadcast(ones(device, count), 1, group)
        (dist.recv if rank() else dist.send)(ones(device, 3), 1 - rank(), group)
        with fails(device, "ranks disagree", seconds=10):
            dist.all_reduce(ones(device, rank()), group=group)
        _, *calls, verdict = torch_mscc.dump().splitlines()
    engine, name = device.upper(), f"group {group.group_name}"
    assert len(calls) == 128 and verdict.startswith(f"{name} has failed: ranks disagree in")
    assert [
        re.sub(rf"^  [\d.]+ s ago: rank {rank()} entered ", "", call) for call in calls[-3:]
    ] == [
        f"broadcast(count=199, dtype=float32, root=1) as {engine} call 200 of {name}",
        ("send(count=3, dtype=float32) to rank 1", "recv(count=3, dtype=float32) from rank 0")[
            rank()
        ]
        + f" as a {engine} call of {name}",
        f"all_reduce(count={rank()}, dtype=float32, op=SUM) as {engine} call 201 of {name}",
    ]


UNCOLLECTED = """
import sys, time, torch, torch.distributed as dist
dist.init_process_group("mscc")
tensor = torch.ones(4 + dist.get_rank())
dist.broadcast(tensor[:2], 0)
work = dist.all_reduce(tensor, async_op=True)
while sys.argv[1] != "ignore" and not work.is_completed():
    time.sleep(0.01)
time.sleep({"ignore": 1, "exit": 0, "sleep": 60}[sys.argv[1]])
"""


@pytest.mark.parametrize("then", ["ignore", "exit", "sleep"])
def test_an_error_that_nobody_collects_ends_only_a_program_that_polled_the_call(then, tmp_path):
    """`is_completed()` is true of a failed call too, so such a program goes on to its output."""
    (program := tmp_path / "program.py").write_text(UNCOLLECTED)
    done = launch(2, program, then, check=False)
    assert (done.returncode != 0) == ("nobody collected" in done.stdout) == (then != "ignore")
    assert "ranks disagree in all_reduce" in done.stdout
    assert re.search(r"recent calls.*\n.*set-up of group 0\n.*broadcast\(count=2,", done.stdout)


@pytest.mark.ranks(2, fresh=True)
def test_an_error_that_a_future_raises_is_collected():
    with group_with() as group, pytest.raises(dist.DistBackendError, match="ranks disagree"):
        dist.all_reduce(ones("cpu", 4 + rank()), group=group, async_op=True).get_future().wait()
    assert_sums("cpu")


@pytest.mark.ranks(2, fresh=True)
def test_check_collects_the_errors_of_all_groups():
    """Destroying them would otherwise end the process."""
    with group_with() as first, group_with() as second:
        works = [
            dist.all_reduce(ones("cpu", rank()), group=g, async_op=True) for g in (first, second)
        ]
        eventually(lambda: all(work.is_completed() for work in works))
        with fails("cpu", "ranks disagree"):
            pass
    assert_sums("cpu")


def work_and_be_left_busy(device):
    tensor = ones(device, 32 * MIB)
    for _ in range(3):
        dist.all_reduce(tensor)
    assert bool((tensor == 8).all())
    (dist.recv if rank() else dist.send)(tensor, 1 - rank())
    synchronize(device)
    dist.irecv(tensor, 1 - rank())
    meet("busy")
    time.sleep(100)


def kill_a_job(device):
    """In a process of its own, where /dev/shm and the folder for temporary files are private."""
    worlds.World(1, {}, join=False).close()  # the server that forks ranks has files of its own
    before = [sorted(Path(folder).rglob("*")) for folder in ("/dev/shm", os.environ["TMPDIR"])]
    world = worlds.World(2, {}, join=True)
    world.run(work_and_be_left_busy, {"device": device}, victims=(0, 1))
    world.store.wait([f"test 0/busy/{peer}" for peer in range(2)], timedelta(seconds=90))
    children = [
        task.read_text()
        for process in world.processes
        for task in Path(f"/proc/{process.pid}/task").glob("*/children")
    ]
    world.close(victims=(0, 1))
    assert children and not any(children), children
    after = [sorted(Path(folder).rglob("*")) for folder in ("/dev/shm", os.environ["TMPDIR"])]
    assert after == before, after


@pytest.mark.kills
def test_a_job_needs_no_more_than_64_mb_of_dev_shm_and_killing_it_leaves_nothing(device, tmp_path):
    private = ["unshare", "--mount", *(["--map-root-user"] if os.getuid() else []), "sh", "-c"]
    mount = "mount -t tmpfs -o size=64m tmpfs /dev/shm"
    if subprocess.run(shlex.join([*private, mount]), shell=True, capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    program = [sys.executable, "-c", f"import {__name__}; {__name__}.kill_a_job('{device}')"]
    (folder := tmp_path / "t").mkdir()
    subprocess.run(
        [*private, f"{mount} && mount --bind {folder} /mnt && TMPDIR=/mnt {shlex.join(program)}"],
        cwd=ROOT / "tests/faults",
        env=os.environ | {"PYTHONPATH": f"{ROOT}:{ROOT}/tests/support"},
        timeout=200,
        check=True,
    )
