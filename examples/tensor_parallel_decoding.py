"""Decodes tokens with a tensor-parallel transformer, a CUDA graph replay for each step.

    torchrun --standalone --nproc-per-node 2 examples/tensor_parallel_decoding.py

Each rank has some of the attention heads, of the MLP's width and of the vocabulary. A step makes
two small all-reduces for each layer, each fused with the residual add and the next norm, and one
all-gather. It needs a GPU, which ranks may share.
"""

import os
import sys
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

import torch_mscc

LAYERS, HEADS, HEAD_WIDTH, VOCABULARY, BATCH, STEPS = 4, 24, 32, 3072, 8, 32
WIDTH, EPS = HEADS * HEAD_WIDTH, 1e-6


class Decoder:
    """Rank `rank`'s part of the model, with its key-value cache. A world of one is all of it."""

    def __init__(self, rank: int, world: int) -> None:
        generator = torch.Generator("cuda").manual_seed(0)

        def weight(rows: int, columns: int, split: int | None) -> Tensor:
            whole: Tensor = (
                torch.randn(rows, columns, generator=generator, device="cuda") / rows**0.5
            )
            return whole if split is None else whole.chunk(world, split)[rank].contiguous()

        shapes = [(WIDTH, WIDTH, 1)] * 3 + [
            (WIDTH, WIDTH, 0),
            (WIDTH, 4 * WIDTH, 1),
            (4 * WIDTH, WIDTH, 0),
        ]
        self.world, self.gain = world, torch.ones(WIDTH, device="cuda")
        self.embedding, self.head = weight(VOCABULARY, WIDTH, None), weight(WIDTH, VOCABULARY, 1)
        self.layers = [[weight(*shape) for shape in shapes] for _ in range(LAYERS)]
        self.cache = torch.zeros(LAYERS, 2, BATCH, HEADS // world, STEPS, HEAD_WIDTH, device="cuda")

    def _add_and_norm(self, partial: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        if self.world > 1:
            return torch_mscc.ops.all_reduce_rms_norm(partial, hidden, self.gain, EPS)
        hidden = hidden + partial
        return functional.rms_norm(hidden, (WIDTH,), self.gain, EPS), hidden

    def step(self, tokens: Tensor, position: Tensor) -> Tensor:
        """The logits of the tokens that follow `tokens`."""
        hidden = self.embedding[tokens]
        normed = functional.rms_norm(hidden, (WIDTH,), self.gain, EPS)
        visible = (torch.arange(STEPS, device="cuda") <= position)[None]
        for (*projections, out, up, down), (keys, values) in zip(
            self.layers, self.cache, strict=True
        ):
            query, key, value = (
                (normed @ each).view(BATCH, -1, 1, HEAD_WIDTH) for each in projections
            )
            keys.index_copy_(2, position, key)
            values.index_copy_(2, position, value)
            attended = functional.scaled_dot_product_attention(query, keys, values, visible)
            normed, hidden = self._add_and_norm(attended.reshape(BATCH, -1) @ out, hidden)
            normed, hidden = self._add_and_norm(functional.gelu(normed @ up) @ down, hidden)
        own = normed @ self.head
        if self.world == 1:
            return own
        dist.all_gather(parts := [torch.empty_like(own) for _ in range(self.world)], own)
        return torch.cat(parts, 1)


def captured(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    step()  # cuBLAS needs a warm-up before a capture
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = step()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("this example needs a GPU")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("mscc")
    rank, world = dist.get_rank(), dist.get_world_size()
    if HEADS % world:
        sys.exit(f"the number of ranks must divide the {HEADS} heads")

    sharded, whole = Decoder(rank, world), Decoder(0, 1)
    tokens, position = (
        torch.arange(BATCH, device="cuda"),
        torch.zeros(1, dtype=torch.int64, device="cuda"),
    )
    decode = captured(lambda: sharded.step(tokens, position))
    for _ in range(STEPS):
        logits = decode()
        torch.testing.assert_close(logits, whole.step(tokens, position), rtol=1e-3, atol=1e-3)
        tokens.copy_(logits.argmax(1))  # every rank has the same bits, so all choose the same token
        position += 1

    if rank == 0:
        print(f"{STEPS} replayed steps on {world} ranks match the whole model in one process")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
