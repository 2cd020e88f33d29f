import importlib.util
import json
import runpy

import pytest
from helpers import python, torchrun

from benchmarks import plan, report, results, targets
from torch_mscc._bench import symmetric
from torch_mscc._bench.operations import OPERATIONS


def test_bench_starts_ranks_times_every_operation_and_writes_its_files(device, tmp_path):
    results, plot = tmp_path / "results.json", tmp_path / "results.svg"
    options = [
        "--ranks=3",
        f"--device={device}",
        "--sizes=3K,1.5 MiB",
        "--op",
        ",".join(OPERATIONS),
    ]
    options += ["--graph"] if device == "cuda" else ["--compare"]
    can_plot = importlib.util.find_spec("matplotlib") is not None
    python("-m", "torch_mscc", "bench", *options, "--json", results, *["--plot", plot] * can_plot)
    rows = json.loads(results.read_text())["results"]
    names = {row["contender"] for row in rows}
    assert names - {"Open MPI"} == ({"mscc"} if device == "cuda" else {"mscc", "gloo"})
    assert len(rows) == len(OPERATIONS) * 2 * len(names)
    assert all(row["time_us"] > 0 and row["bytes"] in (3072, 1572864) for row in rows)
    large = next(row for row in rows if row["bytes"] > 3072)
    assert large["path"] == {"cpu": "staged", "cuda": "direct"}[device]
    assert large["busbw_gbps"] == pytest.approx(1572864 / large["time_us"] / 1000 * 4 / 3)
    assert not can_plot or "<svg" in plot.read_text()


def test_bench_runs_under_torchrun():
    output = torchrun(2, "-m", "torch_mscc", "bench", "--device=cpu", "--sizes=16").stdout
    assert output.count("all_reduce: 2 ranks") == 1 and "one_shot" in output


@pytest.mark.parametrize(
    ("option", "message"),
    [("--sizes=1X", "'1X' is not a size"), ("--graph", "--graph needs --device cuda")],
)
def test_bench_names_a_bad_option(option, message):
    done = python("-m", "torch_mscc", "bench", "--device=cpu", option, check=False)
    assert done.returncode == 2 and message in done.stdout


def saved(folder, part, size, times):
    folder.mkdir(exist_ok=True)
    log, task = results.Log(folder), plan.Task(part, "all_reduce", size, ())
    log.add("setup", copy_gbps=2**31 / 1e6)  # 4 ranks read and write 256 MiB each in 1,000 µs
    log.add_case("planned", task, 4)
    for kind, microseconds in times.items():
        log.add_time(task, 4, kind, kind, [0, microseconds, 1e9], "")
    return folder


@pytest.mark.parametrize(
    ("size", "times", "cells"),
    [
        (16 << 10, {"mscc": 5, "NCCL": 30, "torch symmetric": 10}, ["5.00 / 10.0 S = 0.50 met"]),
        (16 << 10, {"mscc": 6, "NCCL": 10}, ["(≤ 0.5)", "0.60 **NOT met**"]),
        (4 << 20, {"mscc": 6, "NCCL": 10}, ["(≤ 0.7)", "0.60 met"]),
        (256 << 20, {"mscc": 1100, "NCCL window": 1200}, ["W = 0.92 met", "90.9% **NOT met**"]),
        (1024, {"mscc": 5}, ["| 5.00 |", "0 met, 0 NOT met, 1 not judged"]),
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
    assert all(targets.targets(t.part, t.size) for job in plan.jobs(gpu=True) for t in job.tasks)


def test_a_failure_costs_a_peer_its_sweep_and_leaves_the_rest():
    job = plan.Job("mps", 2, plan.UNDER_MPS)
    index = next(i for i, task in enumerate(job.tasks) if task.op == "all_gather") + 1
    rest = plan.remainder(job, index, "torch symmetric").tasks
    assert len(rest) == len(job.tasks) - index
    assert {task.op for task in rest if "torch symmetric" in task.peers} == {"reduce_scatter"}
    assert plan.remainder(job, index, "mscc").tasks[0].op == "reduce_scatter"


def test_the_grids_of_torchs_symmetric_kernels_are_known():
    assert symmetric.blocks(16 << 10, symmetric.ONE_SHOT_THREADS, splits=1) == 2
    assert symmetric.blocks(1 << 20, symmetric.TWO_SHOT_THREADS, splits=8) == 8
    assert symmetric.blocks(4 << 20, symmetric.TWO_SHOT_THREADS, splits=8) == 24


def test_info_shows_paths_and_what_is_amiss(device):
    output = python("-m", "torch_mscc", "info", env={"MSCC_TIMOUT": "5"}).stdout
    assert "one_shot to 32 B, staged beyond" in output and "did you mean MSCC_TIMEOUT?" in output
    assert device == "cpu" or ("sm_" in output and "direct (staged until mapped) beyond" in output)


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
