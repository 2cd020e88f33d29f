"""Trains the transformer of ddp_transformer.py with FSDP2, and checks it against one process.

    torchrun --standalone --nproc-per-node 2 examples/fsdp2.py

Runs on GPUs if there are any, which ranks may share, and otherwise on the CPU.
"""

import copy

import torch
import torch.distributed as dist
from ddp_transformer import BATCH, STEPS, Transformer, choose_device, counting, train
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def main() -> None:
    device = choose_device()
    dist.init_process_group("mscc")
    rank, world = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)
    model = Transformer().to(device)
    alone = copy.deepcopy(model)
    mesh = init_device_mesh(device.type, (world,))
    for module in (*model.layers.layers, model):
        fully_shard(module, mesh=mesh)
    batches = [counting(step, BATCH * world).to(device) for step in range(STEPS)]
    losses = train(model, [batch.chunk(world)[rank] for batch in batches])

    train(alone, batches)
    gathered = {name: shard.full_tensor() for name, shard in model.state_dict().items()}
    torch.testing.assert_close(gathered, dict(alone.state_dict()), rtol=1e-3, atol=1e-4)
    if rank == 0:
        print(f"{world} ranks on {device.type}: loss {losses[0]:.3f} -> {losses[-1]:.3f}")
        print("the weights match those of training in one process")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
