"""Compiles and runs c_abi.c."""

import json
import statistics
import subprocess
import tempfile
from pathlib import Path

from benchmarks.cases import Job
from benchmarks.results import Log
from torch_mscc import _launch, _library
from torch_mscc._bench import cores
from torch_mscc._bench.contenders import OURS


def _output(job: Job, patience: float) -> tuple[str, str]:
    """What the program printed, and what went wrong."""
    source, folder = Path(__file__).with_suffix(".c"), _library.PATH.parent
    linking = [f"-I{_library.INCLUDE}", f"-L{folder}", f"-Wl,-rpath,{folder}", "-lmscc"]
    arguments = [",".join(str(task.size) for task in job.tasks), *map(str, cores.spread())]
    with tempfile.TemporaryDirectory() as scratch:
        program = f"{scratch}/c_abi"
        for command in (
            ["mpicc", "-O2", "-o", program, str(source), *linking],
            [*_launch.mpirun(job.ranks), program, *arguments],
        ):
            limited = ["timeout", "-k", "3", str(patience), *command]
            done = subprocess.run(limited, stdin=subprocess.DEVNULL, capture_output=True, text=True)
            if done.returncode:
                complaint = " ".join(done.stderr.split())[:300]
                return done.stdout, f"{command[0]} ended with {done.returncode}: {complaint}"
    return done.stdout, ""


def run(job: Job, log: Log, patience: float) -> None:
    output, complaint = _output(job, patience)
    if complaint:
        log.note(f"{job.ranks} ranks: through the C ABI, {complaint}")
    lines = [json.loads(line) for line in output.splitlines() if line.endswith("]}")]
    for task in job.tasks:
        for kind in (OURS, *task.peers):
            if own := [line for line in lines if (line["size"], line["kind"]) == (task.size, kind)]:
                best = min(own, key=lambda line: statistics.median(line["rounds_us"]))
                log.add_time(task, job.ranks, kind, kind, best["rounds_us"], best["path"])
