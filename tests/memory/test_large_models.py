"""Training a model of 3 billion parameters is zero-copy, once it has warmed up."""

import pytest
import torch
import torch.distributed as dist
from helpers import ALLOCATORS, paths_taken, rank, use_allocator
from torch import nn

pytestmark = [pytest.mark.gpu, pytest.mark.alone]
LAYERS, WIDTH = 15, 4096  # 12 x 4096 x 4096 parameters a layer


@pytest.fixture(autouse=True)
def room():
    if torch.cuda.get_device_properties().total_memory * min(torch.cuda.device_count(), 2) < 48e9:
        pytest.skip("needs 48 GB of GPU memory")


def model():
    torch.manual_seed(0)
    options = {"device": "cuda", "dtype": torch.bfloat16, "norm_first": True, "batch_first": True}
    layers = [nn.TransformerEncoderLayer(WIDTH, 32, 4 * WIDTH, **options) for _ in range(LAYERS)]
    assert sum(weight.numel() for layer in layers for weight in layer.parameters()) > 3e9
    return nn.Sequential(*layers)


def assert_trains_zero_copy(parallel):
    optimizer = torch.optim.SGD(parallel.parameters(), lr=1e-3)

    def train(steps):
        with paths_taken("cuda") as taken:
            for _ in range(steps):
                optimizer.zero_grad()
                batch = torch.randn(2, 256, WIDTH, device="cuda", dtype=torch.bfloat16)
                (loss := parallel(batch).float().square().mean()).backward()
                optimizer.step()
                assert loss.isfinite()
        return taken.get("direct", 0), taken.get("staged", 0)

    warm_up, (direct, staged) = train(10), train(20)
    if rank() == 0:
        print(f"direct and staged calls: {warm_up} in 10 steps, {direct, staged} in the next 20")
    assert direct > 9 * staged


@pytest.mark.ranks(2, fresh=True)
@pytest.mark.parametrize("allocator", ALLOCATORS)
def test_ddp(device, allocator):
    use_allocator(allocator)
    assert_trains_zero_copy(nn.parallel.DistributedDataParallel(model()))


@pytest.mark.ranks(2, fresh=True)
def test_fsdp2_with_expandable_segments(device):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    use_allocator("expandable")
    layers, mesh = model(), DeviceMesh.from_group(dist.group.WORLD, device)
    for module in (*layers, layers):
        fully_shard(module, mesh=mesh)
    assert_trains_zero_copy(layers)
