"""usage: fork_ranks.py RANKS MODULE,... PROGRAM [ARGUMENT...]

Imports the modules, then runs the program in forked ranks, with torchrun's environment. Each ends
as a program does, with its exit handlers.
"""

import importlib
import os
import runpy
import sys
from pathlib import Path

from torch_mscc import _launch

if __name__ == "__main__":
    _, ranks, modules, *sys.argv = sys.argv
    for module in modules.split(","):
        importlib.import_module(module)
    reader, writer = os.pipe()
    children = []
    for rank in range(int(ranks)):
        if (child := os.fork()) == 0:
            port = int.from_bytes(os.read(reader, 2), "big")
            os.environ.update(_launch.rank_environment(port, rank, int(ranks)))
            sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
            runpy.run_path(sys.argv[0], run_name="__main__")
            sys.exit()
        children.append(child)
    store = _launch.host_store()  # it has a thread, so it must follow the forks
    os.write(writer, store.port.to_bytes(2, "big") * len(children))
    statuses = [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]
    for rank, status in enumerate(statuses):
        if status != 0:
            print(f"rank {rank} ended with status {status}")
    sys.exit(sum(status != 0 for status in statuses))
