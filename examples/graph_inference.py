"""Replays a tensor-parallel two-layer bf16 model as a CUDA graph, with two 32 MiB all-reduces.

    torchrun --standalone --nproc-per-node 2 examples/graph_inference.py [BACKEND]

Between the two, rank 0 alone moves to another buffer. All buffers are ordinary tensors, and the
counters show that the replays still take the direct path. The same holds for the backend "nccl"
under `python -m torch_mscc run`. It needs a GPU, which ranks may share.
"""

import os
import sys
import time

import torch
import torch.distributed as dist
from torch import Tensor

import torch_mscc

TOKENS, WIDTH, REPLAYS = 4096, 4096, 10  # 4096 x 4096 bf16 values are 32 MiB


def random(seed: int, *shape: int) -> Tensor:
    generator = torch.Generator("cuda").manual_seed(seed)
    return torch.randn(shape, generator=generator, device="cuda", dtype=torch.bfloat16)


def partial_product(
    activations: Tensor, weight: Tensor, rank: int, out: Tensor | None = None
) -> Tensor:
    """What one rank's rows of the weight add to a layer's output."""
    world = dist.get_world_size()
    return torch.mm(
        activations.tensor_split(world, 1)[rank], weight.tensor_split(world)[rank], out=out
    )


def forward(inputs: Tensor, weights: list[Tensor]) -> Tensor:
    rank = dist.get_rank()
    buffer = partial_product(inputs, weights[0], rank)
    dist.all_reduce(buffer)
    hidden = buffer.relu()
    other = torch.empty_like(buffer) if rank == 0 else buffer
    partial_product(hidden, weights[1], rank, out=other)
    dist.all_reduce(other)
    return other


def forward_alone(inputs: Tensor, weights: list[Tensor]) -> Tensor:
    """Adds as mscc does: in rank order, in float32, rounding once."""

    def layer(activations: Tensor, weight: Tensor) -> Tensor:
        total = torch.zeros(TOKENS, WIDTH, device="cuda")
        for rank in range(dist.get_world_size()):
            total += partial_product(activations, weight, rank)
        return total.bfloat16()

    return layer(layer(inputs, weights[0]).relu(), weights[1])


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("this example needs a GPU")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group(sys.argv[1] if len(sys.argv) > 1 else "mscc")
    weights = [random(layer, WIDTH, WIDTH) / WIDTH**0.5 for layer in range(2)]
    inputs = random(2, TOKENS, WIDTH)
    forward_alone(inputs, weights)  # cuBLAS needs a warm-up before a capture; mscc does not

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outputs = forward(inputs, weights)
    time.sleep(0.5)  # replays that start before peers have mapped the buffers are right, but staged

    for step in range(REPLAYS):
        inputs.copy_(random(3 + step, TOKENS, WIDTH))
        graph.replay()
        torch.testing.assert_close(outputs, forward_alone(inputs, weights), rtol=0, atol=0)

    calls = {name: count for name, count in torch_mscc.stats()["calls"]["cuda"].items() if count}
    if dist.get_rank() == 0:
        print(f"{REPLAYS} replays match one process bit for bit; calls by algorithm: {calls}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
