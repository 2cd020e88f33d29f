"""The cases, the targets and the options of `python -m benchmarks`."""

import itertools
import os
import runpy

import check_cost
import pytest
import torch
import torch.distributed as dist
from helpers import ROOT

from benchmarks import cases, report, results, targets, usage
from torch_mscc import _launch
from torch_mscc._bench import contenders, cores, symmetric


def saved(folder, part, size, times):
    folder.mkdir(exist_ok=True)
    log, task = results.Log(folder), cases.Task(part, "all_reduce", size, ())
    log.add_case("planned", task, 4)
    for kind, microseconds in times.items():
        log.add_time(task, 4, kind, kind, [0, microseconds, 1e9], "")
    return folder


@pytest.mark.parametrize(
    ("size", "times", "cells"),
    [
        (
            16 << 10,
            {"mscc": 5, "NCCL": 30, "torch symmetric": 10},
            ["| 5.00 | 30.0 | 10.0 | 0.50 (0.5) |"],
        ),
        (16 << 10, {"mscc": 6, "NCCL": 10}, ["0.60 (0.5, **NOT met**)"]),
        (4 << 20, {"mscc": 6, "NCCL": 10, "FlashInfer": 5}, ["0.60 (0.7) | 1.20 (1, **NOT met**)"]),
        (256 << 20, {"mscc": 1100, "NCCL window": 1200}, ["| 1,100 | 1,200 | 0.92 (1) |"]),
        (1024, {"mscc": 5}, ["| 5.00 |", "0 met, 0 NOT met, 2 not judged"]),
        (1024, {}, ["**no figure**"]),
    ],
)
def test_the_report_holds_our_time_to_the_fastest_peer(tmp_path, size, times, cells):
    text = report.markdown(results.read([saved(tmp_path, "all_reduce", size, times)]))
    assert all(cell in text for cell in cells), text


def test_a_later_run_alone_is_judged_against_the_peers_of_an_earlier_one(tmp_path):
    first = saved(tmp_path / "first", "eager", 1024, {"mscc": 20, "NCCL": 50})
    second = saved(tmp_path / "second", "eager", 1024, {"mscc": 10})
    assert [v.ratio for v in targets.verdicts(results.read([first, second]))] == [0.2]


def test_every_planned_case_has_a_target():
    assert all(targets.targets(t.part, t.size) for job in cases.jobs(gpu=True) for t in job.tasks)


def test_the_part_for_nodes_splits_its_ranks_for_both_libraries():
    jobs = [job for job in cases.jobs(gpu=True) if cases.is_among(job.tasks[0], ["nodes"])]
    assert [job.layout for job in jobs] == ["2+2 ranks"] * 2
    ranks = [_launch.rank_environment(1, rank, 4, nodes=2) for rank in range(4)]
    for name in ("MSCC_HOST_ID", "NCCL_HOSTID"):
        assert [rank[name] for rank in ranks] == ["node0", "node0", "node1", "node1"]
    assert (ranks[2]["LOCAL_RANK"], ranks[2]["LOCAL_WORLD_SIZE"]) == ("0", "2")


def test_a_failure_costs_a_peer_its_sweep_and_leaves_the_rest():
    job = cases.Job("mps", 2, cases.UNDER_MPS)
    index = next(i for i, task in enumerate(job.tasks) if task.part == "collectives") + 1
    rest = cases.remainder(job, index, "torch symmetric").tasks
    assert len(rest) == len(job.tasks) - index
    assert {task.op for task in rest if "torch symmetric" in task.peers} == {"reduce_scatter"}
    assert cases.remainder(job, index, "mscc").tasks[0].op == "reduce_scatter"


@pytest.mark.ranks(2)
def test_calls_on_changing_tensors_take_each_in_turn_and_the_checked_one_first():
    case = usage.ChangingCase("all_reduce", 1024, torch.float32, torch.device("cpu"))
    (method,) = contenders.Group("mscc", "mscc", dist.group.WORLD).methods(case)
    for _ in range(usage.TENSORS - 1):
        method.call()
    reduced = [torch.equal(tensor, case.expected) for tensor in case.tensors]
    assert reduced == [True] * (usage.TENSORS - 1) + [False]
    case.reset(method.buffers)
    method.call()
    assert case.is_right(method.buffers)


@pytest.mark.ranks(2, fresh=True)
def test_a_rank_keeps_one_core_but_gloos_threads_get_all():
    every = os.sched_getaffinity(0)
    cores.take_one(dist.get_rank(), len(every))
    earlier = set(os.listdir("/proc/self/task"))
    contenders.gloo()
    added = set(os.listdir("/proc/self/task")) - earlier
    assert added and all(os.sched_getaffinity(int(thread)) == every for thread in added)
    assert len(os.sched_getaffinity(0)) == 1


def test_the_grids_of_torchs_symmetric_kernels_are_known():
    assert symmetric.blocks(16 << 10, symmetric.ONE_SHOT_THREADS, splits=1) == 2
    assert symmetric.blocks(1 << 20, symmetric.TWO_SHOT_THREADS, splits=8) == 8
    assert symmetric.blocks(4 << 20, symmetric.TWO_SHOT_THREADS, splits=8) == 24


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("--only c_abi --sizes 3K --out FOLDER", "no case has those parts, ranks and sizes"),
        ("--only c_abi --out FOLDER/results.jsonl", "File exists"),
        ("--report FOLDER", "line 2 of"),
        ("--patience -1", "not a positive number of seconds"),
    ],
)
def test_the_benchmarks_refuse_bad_input_and_keep_earlier_results(
    arguments, complaint, tmp_path, capsys, monkeypatch
):
    (tmp_path / results.FILE).write_text(earlier := '{"record": "setup"}\n{"record": "ti')
    monkeypatch.setattr("sys.argv", ["", *arguments.replace("FOLDER", str(tmp_path)).split()])
    with pytest.raises(SystemExit) as ending:
        runpy.run_module("benchmarks", run_name="__main__")
    assert ending.value.code == 2 and complaint in capsys.readouterr().err
    assert (tmp_path / results.FILE).read_text() == earlier


def test_the_builds_that_measure_costs_still_find_what_they_cut():
    for name, before, _ in itertools.chain(*check_cost.CUTS.values()):
        assert before in (ROOT / name).read_text(), f"{name} no longer has {before}"
