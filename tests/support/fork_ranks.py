"""usage: fork_ranks.py RANKS MODULE,... PROGRAM [ARGUMENT...]

Imports the modules, then runs the program in forked ranks, with torchrun's environment. Each ends
as a program does, with its exit handlers.
"""

import importlib
import math
import runpy
import sys
from pathlib import Path

from torch_mscc import _launch

if __name__ == "__main__":
    _, ranks, modules, *sys.argv = sys.argv
    for module in modules.split(","):
        importlib.import_module(module)
    sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
    statuses = _launch.fork_ranks(
        lambda: runpy.run_path(sys.argv[0], run_name="__main__"), int(ranks), grace=math.inf
    )
    for rank, status in enumerate(statuses):
        if status != 0:
            print(f"rank {rank} ended with status {status}")
    sys.exit(sum(status != 0 for status in statuses))
