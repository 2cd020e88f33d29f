"""python -m torch_mscc run COMMAND..."""

import argparse
import os
import signal
import sys
from collections.abc import Mapping
from pathlib import Path

from torch_mscc import _library

CANNOT_EXECUTE, NOT_FOUND = 126, 127  # as from a shell


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "program", nargs=argparse.REMAINDER, metavar="COMMAND", help="with its arguments"
    )


def preloading(library: Path, environment: Mapping[str, str]) -> dict[str, str]:
    """The loader splits LD_PRELOAD at blanks, but its search path only at colons."""
    if ":" in str(library) or ";" in str(library):
        raise ValueError(f"the loader cannot take a colon or a semicolon, as in {library}")
    # A sanitizer's runtime must stay first, and another NCCL must not.
    earlier = environment.get("LD_PRELOAD", "").replace(":", " ").split()
    kept = [entry for entry in earlier if not Path(entry).name.startswith("libnccl.so")]
    if not any(character.isspace() for character in str(library)):
        return {**environment, "LD_PRELOAD": ":".join([*kept, str(library)])}
    folders = filter(None, (str(library.parent), environment.get("LD_LIBRARY_PATH")))
    preloads = ":".join([*kept, library.name])
    return {**environment, "LD_PRELOAD": preloads, "LD_LIBRARY_PATH": ":".join(folders)}


def _fail(reason: object, status: int) -> int:
    print(f"run: {reason}", file=sys.stderr)
    return status


def run(arguments: argparse.Namespace) -> int:
    program = arguments.program[arguments.program[:1] == ["--"] :]
    if not program or not program[0]:
        return _fail("name a command, as in `python -m torch_mscc run torchrun train.py`", 2)
    if not _library.NCCL_PATH.exists():  # the loader would only warn, and NCCL would run
        return _fail(f"{_library.NCCL_PATH} is missing: install torch_mscc again", 2)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(program[0], program, preloading(_library.NCCL_PATH, os.environ))
    except ValueError as error:
        return _fail(error, 2)
    except OSError as error:
        missing = isinstance(error, FileNotFoundError)
        return _fail(f"{program[0]}: {error.strerror}", NOT_FOUND if missing else CANNOT_EXECUTE)
