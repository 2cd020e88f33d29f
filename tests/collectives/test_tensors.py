"""Tensors as programs really hand them over."""

import pytest
import torch
import torch.distributed as dist
from helpers import assert_equal, data, rank, size, total

LAYOUTS = {
    "channels_last": lambda t: t.contiguous(memory_format=torch.channels_last),
    "transposed": lambda t: t.transpose(0, 3).contiguous().transpose(0, 3),
    "every other element": lambda t: torch.stack([t, -t], -1)[..., 0],
}


def image(of_rank, device):
    return data(of_rank, 120, device=device).view(2, 3, 4, 5)


def finish(work):
    if work:
        work.wait()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("async_op", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_elements_pair_up_by_index_even_if_only_one_rank_has_an_odd_layout(
    device, layout, async_op
):
    arrange = LAYOUTS[layout] if rank() == 0 else torch.clone
    finish(dist.all_reduce(tensor := arrange(image(rank(), device)), async_op=async_op))
    assert_equal(tensor, total(120, device=device).view(2, 3, 4, 5))
    for root in range(2):
        finish(dist.broadcast(tensor := arrange(image(rank(), device)), root, async_op=async_op))
        assert_equal(tensor, image(root, device))
        tensor = arrange(image(rank(), device))
        (dist.send if rank() == root else dist.recv)(tensor, 1 - rank())
        assert_equal(tensor, image(root, device))
    whole = arrange(torch.zeros(4, 3, 4, 5, device=device))
    finish(dist.all_gather_into_tensor(whole, arrange(image(rank(), device)), async_op=async_op))
    assert_equal(whole, torch.cat([image(peer, device) for peer in range(2)]))


@pytest.mark.ranks(2)
def test_a_strided_view_changes_only_its_own_elements(device):
    base = torch.ones(10, device=device)
    dist.all_reduce(base[::2])
    assert base.tolist() == [2, 1] * 5


@pytest.mark.ranks(2)
def test_an_expanded_tensor_can_be_read(device):
    tensor = (
        torch.tensor([7.0], device=device).expand(5)
        if rank() == 0
        else torch.zeros(5, device=device)
    )
    assert dist.broadcast(tensor, 0, async_op=True).get_future().wait()[0].tolist() == [7] * 5


@pytest.mark.ranks(2)
@pytest.mark.parametrize("layout", ["channels_last", None])
def test_leaves_and_inference_tensors_can_be_written(device, layout):
    arrange = LAYOUTS.get(layout, torch.clone)
    leaf = arrange(image(rank(), device)).requires_grad_()
    with torch.inference_mode():
        inferred = arrange(image(rank(), device))
    for tensor in (leaf, inferred):
        dist.all_reduce(tensor, async_op=True).wait()
        assert_equal(tensor.detach(), total(120, device=device).view(2, 3, 4, 5))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("async_op", [False, True])
def test_sparse_tensors_sum(device, async_op):
    def dense(peer):
        return (
            data(peer, 24, device=device).view(8, 3)
            * (torch.arange(8, device=device) % 4 < peer)[:, None]
        )

    tensor = dense(rank()).to_sparse(1)
    finish(dist.all_reduce(tensor, async_op=async_op))
    assert_equal(tensor.to_dense(), sum(map(dense, range(size()))))


@pytest.mark.ranks(2)
def test_ddp_trains_a_sparse_embedding():
    table = torch.nn.Embedding.from_pretrained(torch.ones(4, 2), freeze=False, sparse=True)
    model = torch.nn.parallel.DistributedDataParallel(table)
    model(torch.tensor([rank(), 3])).sum().backward()
    assert table.weight.grad.to_dense()[:, 0].tolist() == [0.5, 0.5, 0, 1]


@pytest.mark.ranks(2)
def test_several_tensors_in_one_all_reduce_count_as_more_ranks(device):
    tensors = [data(rank(), 10, key=key, device=device) for key in range(2)]
    dist.group.WORLD.allreduce(tensors).wait()
    for tensor in tensors:
        assert_equal(tensor, total(10, key=0, device=device) + total(10, key=1, device=device))
