"""Runs a fused kernel of the user's, fused_bias_gelu.cu, as a collective on ordinary tensors.

    torchrun --standalone --nproc-per-node 2 examples/fused_bias_gelu.py

On a GPU it is captured and replayed too. Without one the same source runs on the CPU.
"""

import os
from pathlib import Path

import torch
import torch.distributed as dist

import torch_mscc

TOKENS, WIDTH = 96, 1024


def main() -> None:
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    dist.init_process_group("mscc")
    kernel = torch_mscc.compile_kernel(Path(__file__).with_suffix(".cu"), "bias_gelu")

    bias = torch.linspace(-1, 1, WIDTH, device=device)
    partial, output = torch.empty(2, TOKENS, WIDTH, device=device)

    def step() -> None:
        kernel.collective(partial, bias, WIDTH, output, row_elements=WIDTH)

    run = step
    if device.type == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
        run = graph.replay

    for _ in range(20):
        partial.normal_()
        run()
        dist.all_reduce(partial)
        torch.testing.assert_close(output, torch.nn.functional.gelu(partial + bias))

    if dist.get_rank() == 0:
        print(f"the fused kernel matches all_reduce and GELU on {dist.get_world_size()} ranks")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
