"""Measures every speed target on this machine, with all ranks on its first GPU, and reports.

Run it from the repository's root. For NCCL 2.30 or later, which ranks that share a GPU need, set
LD_PRELOAD. The exit status is 1 if a figure of our own is missing, whatever the verdicts.
"""

import argparse
import importlib.util
import os
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks import c_abi, cases, launch, mps, report, results
from torch_mscc import _binding, _library
from torch_mscc._bench import command, mpi
from torch_mscc._bench.contenders import OURS
from torch_mscc._bench.operations import OPERATIONS
from torch_mscc._bench.peers import KINDS

DEFAULT_PARTS = [part for part in cases.PARTS if part != "staged_collectives"]


def _seconds(text: str) -> float:
    if not 0 < (seconds := float(text)) < 1e6:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number of seconds")
    return seconds


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, default=Path("build/benchmarks"), help="default: %(default)s")
    add(
        "--only",
        type=command.names_from(cases.PARTS),
        default=DEFAULT_PARTS,
        help=f"any of {', '.join(cases.PARTS)}; default: all but staged_collectives",
    )
    add("--ranks", type=command.names_from(list(map(str, cases.RANKS))), help="any of 2, 4, 8")
    add("--op", type=command.names_from(OPERATIONS), help="of the operations, only these")
    add("--sizes", type=command.parse_sizes, help="of the sizes, only these, such as 1K,256M")
    add("--alone", action="store_true", help="leave the peers out")
    add(
        "--patience",
        type=_seconds,
        default=25,
        metavar="SECONDS",
        help="after which a step counts as stuck (default: %(default)s)",
    )
    add(
        "--limit",
        type=_seconds,
        default=400,
        metavar="SECONDS",
        help="after which no further case begins (default: %(default)s)",
    )
    add(
        "--report",
        type=Path,
        nargs="+",
        metavar="FOLDER",
        help="run nothing, and report saved figures; those of later folders replace earlier ones",
    )
    arguments = parser.parse_args()
    for folder in arguments.report or ():
        if not (folder / results.FILE).exists():
            parser.error(f"{folder} has no {results.FILE}")
    return arguments


def _is_wanted(task: cases.Task, arguments: argparse.Namespace) -> bool:
    if not cases.is_among(task, arguments.only):
        return False
    return task.op not in OPERATIONS or (
        task.op in (arguments.op or [task.op]) and task.size in (arguments.sizes or [task.size])
    )


def _without(job: cases.Job, kinds: list[str]) -> cases.Job:
    return replace(job, tasks=tuple(cases.without(task, kinds) for task in job.tasks))


def _jobs(arguments: argparse.Namespace, gpu: bool) -> list[cases.Job]:
    jobs = [
        replace(job, tasks=tuple(task for task in job.tasks if _is_wanted(task, arguments)))
        for job in cases.jobs(gpu)
        if not arguments.ranks or str(job.ranks) in arguments.ranks
    ]
    peers = [*KINDS["cuda"], *KINDS["cpu"], cases.FLASHINFER, cases.FLASHINFER_MOE]
    barred = peers if arguments.alone else []
    return [_without(job, barred) for job in jobs if job.tasks]


def _run_job(
    job: cases.Job, log: results.Log, daemon: mps.Daemon, patience: float, deadline: float
) -> None:
    if job.setting != "mps":
        daemon.stop()
    if job.setting in ("cpu", "c_abi") and job.ranks > len(os.sched_getaffinity(0)):
        log.note(f"{job.layout}: there is not a core for each")
    if job.setting == "c_abi":
        return c_abi.run(job, log, patience)
    if any("Open MPI" in task.peers for task in job.tasks) and (obstacle := mpi.obstacle()):
        log.note(f"Open MPI is left out: {obstacle}")
        job = _without(job, ["Open MPI"])
    launch.run(job, log, daemon, patience, deadline)


def _measure(arguments: argparse.Namespace) -> None:
    began = time.monotonic()
    deadline = began + arguments.limit
    gpu = shutil.which(mps.CONTROL) is not None  # asking CUDA would rule out forking
    lacks_gpu = not gpu and any(job.on_gpu for job in _jobs(arguments, gpu=True))
    no_gpu = f"the GPU is left out: there is no {mps.CONTROL}"
    if not (jobs := _jobs(arguments, gpu)):
        raise ValueError(no_gpu if lacks_gpu else "no case has those parts, ranks and sizes")
    arguments.out.mkdir(parents=True, exist_ok=True)
    (arguments.out / results.FILE).write_text("")
    log = results.Log(arguments.out.resolve())
    log.add("setup", torch=str(torch.__version__), torch_mscc=_library.version())
    if lacks_gpu:
        log.note(no_gpu)
    for job in jobs:
        for task in job.tasks:
            log.add_case("planned", task, job.ranks)
    if not _binding.find():
        _binding.load()  # compiles it, which is no part of starting up
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # no import may initialise CUDA before a fork
    if set(cases.END_TO_END) & set(arguments.only):
        importlib.import_module("benchmarks.training")
    daemon = mps.Daemon()
    try:
        for job in jobs:
            if (since := time.monotonic()) < deadline:
                try:
                    _run_job(job, log, daemon, arguments.patience, deadline)
                except (OSError, subprocess.SubprocessError) as error:
                    log.note(f"{job.layout}: {job.setting} could not start: {error}")
                log.took(f"{job.setting}, {job.layout}, with starting and ending them", since)
    finally:
        daemon.close()
    if time.monotonic() > deadline:
        log.note(f"the limit of {arguments.limit:g} s was reached")
    log.took("in all", began)


def main() -> int:
    arguments = _arguments()
    try:
        if not arguments.report:
            _measure(arguments)
        figures = results.read(arguments.report or [arguments.out])
        arguments.out.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        print(f"python -m benchmarks: error: {error}", file=sys.stderr)
        return 2
    print(f"\n{(text := report.markdown(figures))}", flush=True)
    (arguments.out / "report.md").write_text(text + "\n")
    if importlib.util.find_spec("matplotlib"):
        report.plot(figures, arguments.out / "all_reduce.svg")
    return int(not all(OURS in times for times in figures.times.values()))


if __name__ == "__main__":
    sys.exit(main())
