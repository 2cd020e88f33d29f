"""A step of DDP or FSDP2 training of a small transformer."""

import copy

import torch
import torch._dynamo  # DDP and the optimizer would import it in every rank
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.attention import sdpa_kernel
from torch.nn.parallel import DistributedDataParallel

from benchmarks.cases import Task
from benchmarks.comparison import require_close
from benchmarks.decoding import ATTENTION
from torch_mscc._bench.agreement import everywhere
from torch_mscc._bench.contenders import Group
from torch_mscc._bench.timing import Entry

LAYERS, HEADS, BATCH, STEPS = 4, 16, 4, 3
SHAPES = {"cuda": (1024, 128, torch.bfloat16), "cpu": (64, 16, torch.float32)}  # width, tokens


def _loss(model: nn.Module, batch: Tensor) -> Tensor:
    inputs, wanted = batch
    with sdpa_kernel(ATTENTION):
        return nn.functional.mse_loss(model(inputs), wanted)


def _own_gradients(model: nn.Module) -> Tensor:
    gradients = (weight.grad for weight in model.parameters() if weight.grad is not None)
    return torch.cat([(g.to_local() if isinstance(g, DTensor) else g).flatten() for g in gradients])


class Workload:
    def __init__(self, task: Task, device: torch.device) -> None:
        (width, tokens, dtype), world = SHAPES[device.type], dist.get_world_size()
        self.sharded, self.device = task.op == "FSDP2", device
        torch.manual_seed(0)
        self.model = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(
                    width,
                    HEADS,
                    4 * width,
                    0.0,
                    "gelu",
                    batch_first=True,
                    norm_first=True,
                    device=device,
                    dtype=dtype,
                )
                for _ in range(LAYERS)
            )
        )
        batches = torch.randn(2, world * BATCH, tokens, width, dtype=dtype, device=device)
        self.batch = batches.chunk(world, 1)[dist.get_rank()]
        self.expected = self._gradients_of_all(batches)

    def _gradients_of_all(self, batches: Tensor) -> Tensor:
        """What this rank should hold after a backward pass, computed without its peers."""
        weights = list(self.model.parameters())
        gradients = torch.autograd.grad(_loss(self.model, batches), weights)
        if self.sharded:
            gradients = tuple(g.chunk(dist.get_world_size())[dist.get_rank()] for g in gradients)
        return torch.cat([gradient.flatten() for gradient in gradients])

    def _parallel(self, contender: Group) -> nn.Module:
        model = copy.deepcopy(self.model)
        if not self.sharded:
            return DistributedDataParallel(
                model, process_group=contender.group, gradient_as_bucket_view=True
            )
        names = (contender.kind,)  # DTensor's caches must tell the contenders' meshes apart
        mesh = DeviceMesh.from_group(contender.group, self.device.type, mesh_dim_names=names)
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
        return model

    def entry(self, contender: Group) -> Entry:
        model = everywhere(lambda: self._parallel(contender))
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

        def backward() -> None:
            optimizer.zero_grad()
            _loss(model, self.batch).backward()

        def check() -> None:
            for _ in range(2):  # DDP rearranges its buckets after the first pass
                backward()
            require_close(_own_gradients(model), self.expected)

        def step() -> None:
            backward()
            optimizer.step()

        everywhere(check)
        return Entry(contender, step, STEPS)
