"""Survives a killed rank: torchrun starts the job again, and it resumes from its checkpoint.

    torchrun --standalone --nproc-per-node 2 --max-restarts 1 examples/restart.py /tmp/weights.pt

The last rank kills itself in the first attempt. The final weights must be, bit for bit, those of
a run that nothing disturbed. On a shared GPU, leave MPS off: a killed client disturbs the others.
"""

import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from ddp_transformer import BATCH, Transformer, choose_device, counting
from torch.nn.parallel import DistributedDataParallel

STEPS, SAVE_EVERY, FATAL_STEP = 30, 10, 25


def train(device: torch.device, checkpoint: Path | None, doomed: bool = False) -> torch.nn.Module:
    rank, world = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    model = Transformer().to(device)
    optimizer, first = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9), 0
    if checkpoint and checkpoint.exists():
        first, weights, momenta = torch.load(checkpoint, device)
        model.load_state_dict(weights)
        optimizer.load_state_dict(momenta)
        if rank == 0:
            print(f"resuming at step {first}", flush=True)

    parallel = DistributedDataParallel(model)
    for step in range(first, STEPS):
        if doomed and step == FATAL_STEP:
            os.kill(os.getpid(), signal.SIGKILL)
        optimizer.zero_grad()
        parallel(counting(step, BATCH * world).chunk(world)[rank].to(device)).backward()
        optimizer.step()
        if checkpoint and rank == 0 and (step + 1) % SAVE_EVERY == 0:
            torch.save(
                (step + 1, model.state_dict(), optimizer.state_dict()), draft := f"{checkpoint}.new"
            )
            os.replace(draft, checkpoint)
    return model


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    checkpoint, device = Path(sys.argv[1]), choose_device()
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    dist.init_process_group("mscc")
    first_attempt = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
    doomed = first_attempt and dist.get_rank() == dist.get_world_size() - 1

    resumed, undisturbed = train(device, checkpoint, doomed), train(device, None)
    torch.testing.assert_close(resumed.state_dict(), undisturbed.state_dict(), rtol=0, atol=0)
    if dist.get_rank() == 0:
        print(f"the weights are those of an undisturbed run, on {device.type}")
        checkpoint.unlink()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
