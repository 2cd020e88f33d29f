"""The command."""

import argparse
import asyncio
import json
import math
import sys

from torch_mscc._status import diagnosis, formats, processes, survey


def _seconds(text: str) -> float:
    if not 0 < (seconds := float(text)) < math.inf:
        raise argparse.ArgumentTypeError("it must be a number of seconds above 0")
    return seconds


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "pid",
        nargs="?",
        type=int,
        metavar="PID",
        help="a rank, or its launcher (default: all your jobs on this machine)",
    )
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print every figure as JSON")
    form.add_argument("--prometheus", action="store_true", help="print in Prometheus' text format")
    parser.add_argument(
        "--patience",
        type=_seconds,
        default=0.7,
        metavar="SECONDS",
        help="after which a rank that has not answered counts as stopped (default: %(default)s)",
    )


def run(arguments: argparse.Namespace) -> int:
    local, pid = processes.own_processes(), arguments.pid
    chosen = [
        name
        for name in local
        if pid is None or (pid > 0 and processes.descends_from(local[name], pid))
    ]
    if not chosen:
        none = "none of your processes on this machine has made a group of this backend"
        sys.exit(f"status: {none if pid is None else processes.why_not_found(pid)}")
    found = asyncio.run(survey.take(local, chosen, arguments.patience))
    jobs = [
        diagnosis.Job(found, job).status()
        for job in diagnosis.jobs_in(found)
        if not job.isdisjoint(chosen)
    ]
    if not jobs:
        sys.exit("status: no group exists at the moment")
    if arguments.json:
        print(json.dumps({"jobs": jobs}, indent=2))
    elif arguments.prometheus:
        sys.stdout.buffer.write(formats.prometheus(jobs).encode() + b"\n")
    else:
        print(
            formats.text(jobs)
            .encode(sys.stdout.encoding, "backslashreplace")
            .decode(sys.stdout.encoding)
        )
    return 0
