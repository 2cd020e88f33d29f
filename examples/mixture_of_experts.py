"""Trains a small mixture of experts, and then decodes with it, on a GPU in a CUDA graph.

    torchrun --standalone --nproc-per-node 2 examples/mixture_of_experts.py

Each rank has some of the experts, and a batch of its own size. The rest of the model is replicated.
Every rank also trains the whole model by itself, to compare with. Ranks may share a GPU.
"""

import os
import sys
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

from torch_mscc.moe import Dispatcher

VOCABULARY, WIDTH, EXPERTS, TOP_K, LAYERS = 32, 32, 24, 2, 2
MAX_TOKENS, STEPS, DECODED = 48, 40, 16


class Layer(nn.Module):
    """Without a dispatcher it has all experts."""

    def __init__(self, moe: Dispatcher | None) -> None:
        super().__init__()
        self.moe, self.router = moe, nn.Linear(WIDTH, EXPERTS, bias=False)
        self.own = moe.local_experts if moe else range(EXPERTS)
        experts = torch.randn(EXPERTS, WIDTH, WIDTH) / WIDTH**0.5
        self.experts = nn.Parameter(experts[self.own.start : self.own.stop].clone())

    def _run_experts(self, tokens: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """Each of them on every row, which is simple. docs/moe.md shows a grouped product."""
        own = torch.arange(self.own.start, self.own.stop, device=ids.device)
        gates = (weights[..., None] * (ids[..., None] == own)).sum(-2)
        outputs = functional.gelu(torch.einsum("...i,eio->...eo", tokens, self.experts))
        return (outputs * gates[..., None]).sum(-2)

    def forward(self, tokens: Tensor) -> Tensor:
        weights, ids = self.router(tokens).softmax(-1).topk(TOP_K)
        if not self.moe:
            return tokens + self._run_experts(tokens, ids, weights)
        got = self.moe.dispatch(tokens, ids, weights)
        results = self._run_experts(got.tokens, got.expert_ids, got.weights)
        return tokens + self.moe.combine(results, got)


def make_model(moe: Dispatcher | None, device: torch.device) -> nn.Module:
    # Where two experts tie to within rounding, the two models may choose differently and part. With
    # this seed, on 2 to 12 ranks, none comes within 1e-5.
    torch.manual_seed(22)
    layers = [Layer(moe) for _ in range(LAYERS)]
    model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *layers, nn.Linear(WIDTH, VOCABULARY))
    return model.to(device)


def successor(tokens: Tensor) -> Tensor:
    return (5 * tokens + 3) % VOCABULARY


def batch_of(rank: int, step: int, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(1000 * step + rank)
    count = (7 * step + 11 * rank) % (MAX_TOKENS + 1)
    return torch.randint(VOCABULARY, (count,), generator=generator).to(device)


def train(model: nn.Module, ranks: list[int], device: torch.device, is_sharded: bool) -> None:
    """On the batches of `ranks`."""
    optimizer = torch.optim.SGD(model.parameters(), lr=1 / MAX_TOKENS / dist.get_world_size())
    for step in range(STEPS):
        tokens = torch.cat([batch_of(rank, step, device) for rank in ranks])
        optimizer.zero_grad()
        functional.cross_entropy(model(tokens), successor(tokens), reduction="sum").backward()
        for name, parameter in model.named_parameters():
            # An expert's gradient is already that of all ranks' tokens.
            if is_sharded and parameter.grad is not None and not name.endswith("experts"):
                dist.all_reduce(parameter.grad)
        optimizer.step()


def captured(step: Callable[[], object]) -> Callable[[], object]:
    step()  # cuBLAS needs a warm-up before a capture
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    return graph.replay


@torch.no_grad()
def decode(model: nn.Module, device: torch.device) -> None:
    """The routing changes from one replay to the next."""
    tokens = torch.arange(dist.get_rank() + 1, device=device)

    def step() -> None:
        tokens.copy_(model(tokens).argmax(-1))

    run = captured(step) if device.type == "cuda" else step
    for _ in range(DECODED):
        expected = successor(tokens)
        run()
        torch.testing.assert_close(tokens, expected)


def main() -> None:
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    dist.init_process_group("mscc")
    rank, world = dist.get_rank(), dist.get_world_size()
    if EXPERTS % world:
        sys.exit(f"the number of ranks must divide the {EXPERTS} experts")

    moe = Dispatcher(EXPERTS, TOP_K, WIDTH, MAX_TOKENS, torch.float32, device)
    sharded, whole = make_model(moe, device), make_model(None, device)
    train(sharded, [rank], device, is_sharded=True)
    train(whole, list(range(world)), device, is_sharded=False)
    for (name, ours), theirs in zip(sharded.named_parameters(), whole.parameters(), strict=True):
        expected = theirs.chunk(world)[rank] if name.endswith("experts") else theirs
        torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-4)
    decode(sharded, device)

    if rank == 0:
        print(f"{world} ranks on {device.type} have one process's weights after {STEPS} steps")
        print(f"{DECODED} steps of decoding are right{', in a graph' * (device.type == 'cuda')}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
