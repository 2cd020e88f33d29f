"""Trains a small transformer with DDP, and checks it against the same training in one process.

    torchrun --standalone --nproc-per-node 2 examples/ddp_transformer.py

Runs on GPUs if there are any, which ranks may share, and otherwise on the CPU.
"""

import copy
import os

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

VOCABULARY, LENGTH, WIDTH, BATCH, STEPS = 32, 16, 64, 16, 60


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Parameter(torch.zeros(LENGTH, WIDTH))
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, "gelu", batch_first=True)
        self.layers = nn.TransformerEncoder(layer, 2)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: Tensor) -> Tensor:
        """The loss of predicting each token from those before it."""
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH, tokens.device)
        hidden = self.layers(self.tokens(tokens[:, :-1]) + self.positions, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), tokens[:, 1:].flatten())


def counting(step: int, rows: int) -> Tensor:
    """Rows that count up in threes from random starts."""
    starts = torch.randint(VOCABULARY, (rows, 1), generator=torch.Generator().manual_seed(step))
    return (starts + 3 * torch.arange(LENGTH + 1)) % VOCABULARY


def train(model: nn.Module, batches: list[Tensor]) -> list[float]:
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for batch in batches:
        optimizer.zero_grad()
        (loss := model(batch)).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def choose_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    torch.cuda.set_device(index := int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    return torch.device("cuda", index)


def main() -> None:
    device = choose_device()
    dist.init_process_group("mscc")  # the only line that differs from a program for NCCL or gloo
    rank, world = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(rank)  # DDP gives every rank the weights of rank 0
    model = DistributedDataParallel(Transformer().to(device))
    alone = copy.deepcopy(model.module)
    batches = [counting(step, BATCH * world).to(device) for step in range(STEPS)]
    losses = train(model, [batch.chunk(world)[rank] for batch in batches])

    train(alone, batches)
    torch.testing.assert_close(model.module.state_dict(), alone.state_dict(), rtol=1e-3, atol=1e-4)
    if rank == 0:
        print(f"{world} ranks on {device.type}: loss {losses[0]:.3f} -> {losses[-1]:.3f}")
        print("the weights match those of training in one process")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
