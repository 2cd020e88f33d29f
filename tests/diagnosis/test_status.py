"""`python -m torch_mscc status` names the rank that holds a job up."""

import asyncio
import ctypes
import os
import re
import signal
import socket
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import worlds
from faults import ones, signal_self
from helpers import capture, meet, python, rank
from waiting import beside, causes_in, job_status, pid_of, share_pids, status, summing

import torch_mscc
from torch_mscc._status import processes, survey

SETTLES = 0.5  # seconds, until a wait counts as holding a job up


@pytest.mark.ranks(3, "2+2", fresh=True)
def test_a_straggler_is_ranked_first(device):
    run = summing(device)
    share_pids()
    for _ in range(10):
        time.sleep(0.08 * (rank() == 1))
        run()
    if rank() == 0:
        job = job_status(os.getpid())
        first, *others = job["stragglers"]
        assert first["rank"] == 1 and first["seconds"] > 0.3
        assert all(other["seconds"] < first["seconds"] / 2 for other in others)
        assert job["root_causes"] == [] and job["deadlock"] == []
        assert [(one["calls"], one["bytes"]) for one in job["groups"][0]["ranks"]] == [
            (11, 11 * 32)
        ] * dist.get_world_size()
        assert "Stragglers: rank 1 (" in status(os.getpid())
    meet("asked")


@pytest.mark.ranks(3, fresh=True)
def test_one_long_wait_hides_no_straggler():
    share_pids()
    time.sleep(0.6 * (rank() == 0))
    for _ in range(6):
        dist.all_reduce(torch.ones(1))
        time.sleep(0.1 * (rank() == 2))
    if rank() == 0:
        late = {one["rank"]: one["seconds"] for one in job_status(os.getpid())["stragglers"]}
        assert late[0] > 0.3 and late[2] > 0.3
    meet("asked")


@pytest.mark.ranks(3)
def test_a_rank_outside_any_call_is_named_though_it_holds_the_gil(device):
    run = summing(device)
    share_pids()
    if rank() == 2:
        ctypes.PyDLL(None).usleep(2_500_000)
    asked = beside(lambda: status(pid_of(2)), SETTLES) if rank() == 0 else None
    run()
    if asked:
        assert re.match(
            rf"Root cause: rank 2 \(.*, pid {pid_of(2)}\) is outside any call\n", asked.result()
        )
        assert re.search(r"rank 0 has waited \d\.\d s for rank 2 in all_reduce", asked.result())


@pytest.mark.kills
@pytest.mark.ranks("2+1")
def test_a_stopped_rank_is_named_also_when_it_is_the_one_asked(device):
    def ask():
        try:
            return [causes_in(job_status(pid_of(asked))) for asked in (0, 2)]
        finally:
            os.kill(pid_of(2), signal.SIGCONT)

    run = summing(device)
    share_pids()
    if rank() == 2:
        signal_self(signal.SIGSTOP)
    asked = beside(ask, SETTLES) if rank() == 0 else None
    run()
    assert not asked or asked.result() == [[(2, "stopped")]] * 2


@pytest.mark.ranks("2+2")
def test_waits_are_followed_over_two_groups_and_two_nodes(device):
    """Rank 0 waits for rank 1 on the other node, and that in another group for rank 2."""
    pairs = [
        dist.new_group(ranks, group_desc=name) for name, ranks in (("dp", [0, 1]), ("tp", [1, 2]))
    ]
    runs = [
        summing(device, pair) for pair in reversed(pairs) if isinstance(pair, dist.ProcessGroup)
    ]
    share_pids()
    if rank() == 2:
        time.sleep(SETTLES)
        job = job_status(pid_of(3))
        assert causes_in(job) == [(2, "outside any call")]
        chain = job["root_causes"][0]["chain"]
        assert [(step["rank"], step["waits_for"]) for step in chain] == [(0, 1), (1, 2)]
        assert '"dp"' in chain[0]["call"] and '"tp"' in chain[1]["call"]

        # As from another machine, where only one process has a Unix socket.
        one = {name: pid for name, pid in processes.own_processes().items() if pid == pid_of(3)}
        reports = asyncio.run(survey.take(one, list(one), 1)).reports.values()
        assert sorted(report["pid"] for report in reports) == sorted(map(pid_of, range(4)))
    for run in runs:
        run()
    meet("asked")
    for pair in pairs:
        dist.destroy_process_group(pair)


@pytest.mark.ranks(2, fresh=True)
def test_ranks_that_wait_for_each_other_are_a_deadlock():
    share_pids()
    asked = beside(lambda: job_status(os.getpid()), 1.2)
    with pytest.raises(dist.DistBackendError, match="timeout"):
        dist.irecv(ones("cpu"), 1 - rank()).wait(timedelta(seconds=3))
    job = asked.result()
    assert [(step["rank"], step["waits_for"]) for step in job["deadlock"]] == [(0, 1), (1, 0)]
    assert job["root_causes"] == []


@pytest.mark.ranks(2)
def test_a_receive_that_nobody_waits_for_hides_no_root_cause(device):
    run, tensor = summing(device), ones(device)
    share_pids()
    if rank() == 1:
        receive = dist.irecv(tensor, 0)
        time.sleep(SETTLES)
        assert causes_in(job_status(os.getpid())) == [(1, "outside any call")]
    dist.all_reduce(torch.ones(1))
    dist.send(tensor, 1) if rank() == 0 else receive.wait()
    run()


@pytest.mark.ranks(2, join=False)
def test_a_rank_that_has_not_joined_may_run_another_backend():
    share_pids()
    if rank() == 1:
        time.sleep(1)
        text = status(pid_of(0))
        assert "Root cause: rank 1 has yet to join" in text and "another backend" in text
    dist.init_process_group("mscc", timeout=worlds.TIMEOUT)


@pytest.mark.ranks(2)
def test_users_names_stay_text():
    description = 'é "a" \\n \\ b\n} 1\n\x1b[2J%s' + "x" * 100
    group = dist.new_group(group_desc=description)
    dist.all_reduce(ones("cpu"), group=group)
    meet("made")
    if rank() == 0:
        assert description in [one["description"] for one in job_status(os.getpid())["groups"]]
        assert "\x1b" not in (text := status(os.getpid())) and 'é "a"' in text
        label = r'\w+="(?:[^"\\\n]|\\["\\n])*"'
        lines = status(os.getpid(), "--prometheus").removesuffix("\n").split("\n")
        assert all(
            re.fullmatch(rf"# .*|mscc_\w+{{{label}(,{label})*}} [-\d.e]+", line) for line in lines
        )
        escaped = r'description="é \"a\" \\n \\ b\n} 1\n' + "\x1b[2J%s" + "x" * 100
        assert any(
            line.startswith("mscc_calls_total") and f'{escaped}",rank="1"}} 1' in line
            for line in lines
        )
    meet("asked")
    dist.destroy_process_group(group)


def answer_to(name, subject):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        connection.connect(f"\0mscc-{name}")
        connection.send(subject)
        return connection.recv(1 << 16)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs to become another user")
@pytest.mark.ranks(2)
def test_only_the_jobs_own_user_may_ask():
    (name,) = (name for name, pid in processes.own_processes().items() if pid == os.getpid())
    assert answer_to(name, b"members\0").startswith(b"{")
    assert answer_to(name, b"whatever") == b""
    if (child := os.fork()) == 0:
        os.setuid(65534)
        refused = answer_to(name, b"report\0\0") == answer_to(name, b"members\0") == b""
        os._exit(0 if refused and "own user" in processes.why_not_found(os.getppid()) else 1)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize(
    ("pid", "said"), [(2**22 + 1, "there is no process"), (0, "there is no process")]
)
def test_a_pid_without_a_job_is_explained(pid, said):
    done = python("-m", "torch_mscc", "status", pid, check=False)
    assert done.returncode == 1 and said in done.stdout


@pytest.mark.ranks(2, "1+1")
def test_stats_has_each_groups_calls_bytes_and_waits(device):
    group = dist.new_group()
    run, tensor, peer = summing(device, group), ones(device, 100), 1 - rank()
    exchange = lambda: dist.send(tensor, 1, group) if rank() == 0 else dist.recv(tensor, 0, group)  # noqa: E731
    exchange()
    dist.all_gather_into_tensor(ones(device, 200), tensor, group=group)
    dist.barrier(group)
    exchange = capture(exchange).replay if device == "cuda" else exchange
    before = torch_mscc.stats()["groups"][group.group_name]
    assert (before["calls"], before["bytes"]) == (3, 32 + 400 + 800)
    for _ in range(4):
        time.sleep(0.1 * rank())
        run()
    exchange()
    run()
    after = torch_mscc.stats()["groups"][group.group_name]
    assert (after["calls"], after["bytes"]) == (9, before["bytes"] + 5 * 32 + 400)
    waited = after["waited_for"].get(peer, 0) - before["waited_for"].get(peer, 0)
    assert 0.25 < waited < 1 if rank() == 0 else waited < 0.2
    assert set(after["waited_for"]) <= {peer}
    dist.destroy_process_group(group)
    assert group.group_name not in torch_mscc.stats()["groups"]
