"""The arguments of verify, and one rank's run of it."""

import argparse
import contextlib
import itertools
import os
import sys
from pathlib import Path

import torch

from torch_mscc import _launch, _library
from torch_mscc._bench import command as bench
from torch_mscc._verify import devices, machine, ordering, timing, values
from torch_mscc._verify.job import Job
from torch_mscc._verify.report import CUT_SHORT, Report


def _seconds(text: str) -> float:
    try:
        if 0 < (seconds := float(text)) < 1e6:
            return seconds
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text} is not a positive number of seconds")


def configure(parser: argparse.ArgumentParser) -> None:
    bench.configure_ranks(parser)
    parser.add_argument(
        "--seconds",
        type=_seconds,
        default=30,
        help="how long to run the ordering tests (default: %(default)s)",
    )
    parser.add_argument(
        "--out",
        "-o",
        type=bench.output_file,
        default="mscc-verify.txt",
        metavar="FILE",
        help="the report, which rank 0 writes (default: %(default)s)",
    )


def _check(job: Job, report: Report, arguments: argparse.Namespace) -> None:
    def take_device() -> None:
        if arguments.device == "cpu":
            return job.use(devices.Cpu())
        return job.use(devices.Gpu(int(os.environ.get("LOCAL_RANK", 0)) % devices.count_gpus()))

    report.hosts = {*job.gather(machine.own_host_names(), lambda all: [*{*itertools.chain(*all)}])}
    if len({*job.gather(arguments.device)}) > 1:
        raise RuntimeError("some ranks find a GPU and others none; --device cpu checks without")
    set_aside = bench.set_choices_aside()
    job.insist(take_device)
    machine.describe_software(job, report, set_aside)
    topology = machine.Topology(job)
    topology.describe(report)
    values.check(job, report, len(topology.nodes) > 1, topology.has_nvlink)
    if job.world > 1:
        ordering.check(job, report, topology.link_of, arguments.seconds)
    timing.measure(job, report, topology.sharers)


def _run_rank(arguments: argparse.Namespace) -> int:
    torch.set_num_threads(1)
    job = Job()
    report = Report(arguments.out if job.rank == 0 else None)
    try:
        _check(job, report, arguments)
    except RuntimeError as error:
        report.outcome("the run could not go on", str(error))
    status = report.conclude(", but one rank tests no link" * (job.world == 1))
    with contextlib.suppress(RuntimeError):  # the store has gone with a rank
        job.leave()
    return status


def _complaint(arguments: argparse.Namespace) -> str | None:
    """Settles the device and the ranks first."""
    try:
        gpus = 0 if arguments.device == "cpu" else devices.count_gpus()
    except RuntimeError as error:
        return f"{error}; --device cpu checks without the GPUs"
    arguments.device = arguments.device or ("cuda" if gpus else "cpu")
    if arguments.device == "cuda" and not gpus:
        return "--device cuda needs a GPU, and the CUDA driver finds none"
    if arguments.device == "cuda" and not _library.has_cuda():
        return "this build has no CUDA; build it again here with nvcc, or give --device cpu"
    if complaint := bench.complaint_about_ranks(arguments):
        return complaint
    arguments.ranks, arguments.nodes = bench.size_of_job(arguments, min(gpus, 16))
    return None


def _start_report(file: Path) -> str | None:
    """So that an earlier run's verdict never stands for this one. Returns a complaint."""
    try:
        if os.environ.get("RANK", "0") == "0":
            file.write_text(f"{CUT_SHORT}\n", encoding="utf-8")
    except OSError as error:
        return f"cannot write a file at {file}: {error.strerror}"
    return None


def run(arguments: argparse.Namespace) -> int:
    if complaint := _complaint(arguments) or _start_report(arguments.out):
        print(f"verify: {complaint}", file=sys.stderr)
        return 2
    if "RANK" in os.environ:
        return _run_rank(arguments)
    return _launch.run_ranks(bench.own_command(), arguments.ranks, arguments.nodes)
