"""The command line: python -m torch_mscc {info,verify,run,bench,tune,plan,build,prefix}."""

import argparse
import os
import signal
import sys

from torch_mscc import _binding, _info, _library, _run
from torch_mscc._bench import command as bench
from torch_mscc._plans import command as plan
from torch_mscc._tuner import command as tune
from torch_mscc._verify import command as verify


def _build(_: argparse.Namespace) -> int:
    print(_binding.build_ahead())
    return 0


def _prefix(_: argparse.Namespace) -> int:
    print(_library.PACKAGE)
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m torch_mscc")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary, configure, run in (
        (
            "info",
            "show versions, GPUs, NICs and settings, and what is amiss",
            _info.configure,
            _info.run,
        ),
        (
            "verify",
            "check this machine, or under torchrun a cluster, and write a report",
            verify.configure,
            verify.run,
        ),
        ("run", "run a program with libmscc in NCCL's place", _run.configure, _run.run),
        ("bench", "check and time collectives", bench.configure, bench.run),
        ("tune", "find the fastest algorithms here, and write a table", tune.configure, tune.run),
        ("plan", "compile, prove or draw a plan", plan.configure, plan.run),
        ("build", "compile the binding for this torch now instead of at first use", None, _build),
        ("prefix", "print the folder of the C library, for pkg-config and CMake", None, _prefix),
    ):
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(run=run)
        if configure:
            configure(command)
    arguments = parser.parse_args()
    try:
        status = int(arguments.run(arguments))
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # the reader has had enough, and Python flushes once more at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE


if __name__ == "__main__":
    sys.exit(main())
