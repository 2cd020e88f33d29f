"""The command line: python -m torch_mscc {info,status,verify,run,bench,tune,plan,build,prefix}."""

import argparse
import importlib
import os
import signal
import sys

# Each module has `configure(parser)` and `run(arguments)`, and is imported only if it is asked for.
COMMANDS = {
    "info": ("_info", "show versions, GPUs, NICs and settings, and what is amiss"),
    "status": ("_status.command", "ask a running job for its progress, and who holds it up"),
    "verify": (
        "_verify.command",
        "check this machine, or under torchrun a cluster, and write a report",
    ),
    "run": ("_run", "run a program with libmscc in NCCL's place"),
    "bench": ("_bench.command", "check and time collectives"),
    "tune": ("_tuner.command", "find the fastest algorithms here, and write a table"),
    "plan": ("_plans.command", "compile, prove or draw a plan"),
}


def _build(_: argparse.Namespace) -> int:
    from torch_mscc import _binding

    print(_binding.build_ahead())
    return 0


def _prefix(_: argparse.Namespace) -> int:
    from torch_mscc import _library

    print(_library.PACKAGE)
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m torch_mscc")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (module_name, summary) in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name in sys.argv[1:2]:
            module = importlib.import_module(f"torch_mscc.{module_name}")
            module.configure(command)
            command.set_defaults(run=module.run)
    for name, summary, run in (
        ("build", "compile the binding for this torch now instead of at first use", _build),
        ("prefix", "print the folder of the C library, for pkg-config and CMake", _prefix),
    ):
        commands.add_parser(name, help=summary, description=summary).set_defaults(run=run)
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
