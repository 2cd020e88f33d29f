"""Runs a rank's script, and fails unless our kernels have counted calls of it on a GPU.

python -m torch_mscc run torchrun --nproc-per-node 2 tests/support/counting.py SCRIPT [ARGUMENT...]
"""

import os
import runpy
import sys
from pathlib import Path

import torch

import torch_mscc

if __name__ == "__main__":
    del sys.argv[0]
    sys.path[0] = str(Path(sys.argv[0]).parent)
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as ending:
        if ending.code:
            raise
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    calls = torch_mscc.stats()["calls"]["cuda"]
    print(f"rank {os.environ['RANK']}: our kernels counted {calls}\n", end="")
    sys.exit(0 if any(calls.values()) else "none of our kernels ran")
