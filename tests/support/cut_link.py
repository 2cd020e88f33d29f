"""A job whose link is cut after its first calls. Each rank prints its error, and how long it took.

usage: cut_link.py "COMMAND THAT CUTS" "COMMAND THAT MENDS"
"""

import os
import subprocess
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist

dist.init_process_group("mscc")
tensor = torch.ones(1 << 20)
dist.all_reduce(tensor)
assert bool((tensor == dist.get_world_size()).all())
dist.group.WORLD._get_backend(torch.device("cpu"))._set_default_timeout(timedelta(seconds=2))
dist.barrier()
time.sleep(0.2)
if dist.get_rank() == 0:
    subprocess.run(sys.argv[1].split(), check=True)
else:
    time.sleep(0.3)
began = time.monotonic()
try:
    dist.all_reduce(tensor)
except dist.DistBackendError as error:
    print(f"after {time.monotonic() - began:.1f} s: {error}", flush=True)
dist.destroy_process_group()
if os.environ["RANK"] == "0":
    time.sleep(1)
    subprocess.run(sys.argv[2].split(), check=True)  # torchrun's agents meet at the end
