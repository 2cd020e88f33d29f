import importlib.util
import json
import os
import subprocess
import sys

import pytest
from helpers import python, torchrun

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


def test_bench_ends_the_threads_of_gloo_before_python_finalises(tmp_path):
    (script := tmp_path / "bench.py").write_text(
        "import atexit, gc, pathlib, runpy\n"
        "gc.disable()\n"
        "tasks = pathlib.Path('/proc/self/task')\n"
        "atexit.register(lambda: print('left:', [t.read_text() for t in tasks.glob('*/comm')]))\n"
        "runpy.run_module('torch_mscc', run_name='__main__')\n"
    )
    output = torchrun(2, script, "bench", "--device=cpu", "--sizes=16", "--compare").stdout
    left = [line.partition("left:")[2] for line in output.splitlines() if "left:" in line]
    assert " gloo " in output and left and "gloo" not in "".join(left)


@pytest.mark.parametrize(
    ("option", "message"),
    [("--sizes=1X", "'1X' is not a size"), ("--graph", "--graph needs --device cuda")],
)
def test_bench_names_a_bad_option(option, message):
    done = python("-m", "torch_mscc", "bench", "--device=cpu", option, check=False)
    assert done.returncode == 2 and message in done.stdout


def test_info_shows_paths_and_what_is_amiss(device):
    amiss = {"MSCC_TIMOUT": "5", "MSCC_TUNING": "no-table.json", "MSCC_PLANS": "no-plan.json"}
    output = python("-m", "torch_mscc", "info", env=amiss).stdout
    assert all(file in output.partition("Amiss")[2] for file in ("no-table.json", "no-plan.json"))
    assert "one_shot to 32 B, staged beyond" in output and "did you mean MSCC_TIMEOUT?" in output
    assert device == "cpu" or ("sm_" in output and "direct (staged until mapped) beyond" in output)


def test_a_command_ends_quietly_when_nobody_reads_its_output():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "torch_mscc", "info"]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, text=True, check=False)
    os.close(writer)
    assert done.returncode == 141 and "BrokenPipe" not in done.stderr


def test_build_needs_no_library_since_it_runs_while_that_is_compiled():
    hide = "from torch_mscc import _abi; _abi.PATH = _abi.PATH.with_name('absent.so'); "
    main = "import runpy; runpy.run_module('torch_mscc', run_name='__main__')"
    assert "_c10d" in python("-c", hide + main, "build").stdout
