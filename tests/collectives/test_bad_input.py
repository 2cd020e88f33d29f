"""Bad input on one rank raises an error that names the argument, touches no data, and leaves the
group usable. Calls go to the group itself where torch's wrapper would catch the mistake first."""

import pytest
import torch
import torch.distributed as dist
from helpers import assert_sums, rank, synchronize
from torch.distributed import ReduceOp


def rooted(kind, root):
    options = kind()
    options.rootRank = root
    return options


def world():
    return dist.group.WORLD


MISTAKES = {  # t is 16 floats
    "tensor_list has 3 tensors, but the group has 2": lambda t: dist.all_gather(
        list(t[:6].chunk(3)), t[8:10]
    ),
    "input_list has 1 tensors": lambda t: dist.reduce_scatter(t[:2], [t[4:6]]),
    "gather_list has 1 tensors": lambda t: dist.gather(t[:2], [t[4:6]], 0),
    "scatter_list has 3 tensors": lambda t: dist.scatter(t[8:10], list(t[:6].chunk(3)), 0),
    "output_tensor_list has 1 tensors": lambda t: dist.all_to_all([t[:2]], [t[4:6], t[6:8]]),
    "gather: all outputs must have the same": lambda t: dist.gather(t[:2], [t[4:6], t[6:9]], 0),
    r"input has 2 elements, but outputs\[0\] has 3": lambda t: dist.all_gather(
        [t[4:7], t[7:9]], t[:2]
    ),
    "output has 5 elements; with 2 ranks and 2 in input it needs 4": lambda t: (
        dist.all_gather_into_tensor(t[4:9], t[:2])
    ),
    "input has 5 elements": lambda t: dist.reduce_scatter_tensor(t[:2], t[4:9]),
    "output has dtype Int": lambda t: dist.all_gather_into_tensor(t[4:8].view(torch.int32), t[:2]),
    "input_split_sizes adds up to 3, but the tensor has 4": lambda t: dist.all_to_all_single(
        t[4:8], t[:4], [2, 2], [1, 2]
    ),
    "output_split_sizes holds -1": lambda t: dist.all_to_all_single(t[4:8], t[:4], [-1, 5], [2, 2]),
    "output_split_sizes has 3 entries": lambda t: dist.all_to_all_single(
        t[4:8], t[:4], [2, 1, 1], [2, 2]
    ),
    "split_sizes is not given, and 3 rows": lambda t: dist.all_to_all_single(t[4:7], t[:3]),
    "root is 2, but the group's ranks are 0 to 1": lambda t: world().broadcast(
        [t], rooted(dist.BroadcastOptions, 2)
    ),
    "root is -1": lambda t: world().reduce([t], rooted(dist.ReduceOptions, -1)),
    r"peer \(dst\) is 2": lambda t: world().send([t], 2, 0),
    r"peer \(src\) is -1": lambda t: world().recv([t], -1, 0),
    "tensor is written to, but its elements overlap": lambda t: dist.all_reduce(t[:1].expand(4)),
    "op BAND has no meaning for dtype float32": lambda t: dist.all_reduce(t, ReduceOp.BAND),
    "op AVG has no meaning for dtype bool": lambda t: dist.all_reduce(
        t.view(torch.bool), ReduceOp.AVG, async_op=True
    ),
    "op PREMUL_SUM has no meaning for dtype int32": lambda t: dist.all_reduce(
        t.view(torch.int32), dist._make_nccl_premul_sum(2.0)
    ),
    "op MAX has no meaning for dtype complex64": lambda t: dist.reduce(
        t.view(torch.complex64), 0, ReduceOp.MAX
    ),
    "no reduction op has a meaning for dtype Float8_e8m0fnu": lambda t: dist.all_reduce(
        t.view(torch.float8_e8m0fnu)
    ),
    "takes only the op SUM": lambda t: dist.all_reduce(t.to_sparse(), ReduceOp.MAX),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named_and_costs_nothing(device, message):
    if rank() == 0:
        tensor = torch.arange(16.0, device=device)
        with pytest.raises(ValueError, match=message) as caught:
            MISTAKES[message](tensor)
        assert isinstance(caught.value, RuntimeError)
        synchronize(device)
        assert tensor.tolist() == list(range(16))
    assert_sums(device)


@pytest.mark.ranks(2)
def test_a_coalesced_call_with_one_bad_part_starts_none(device):
    tensor = torch.arange(16.0, device=device)
    if rank() == 0:
        with pytest.raises(ValueError, match="output has 3 elements"):
            world().allgather_into_tensor_coalesced(
                [tensor[:4], tensor[8:11]], [tensor[4:6], tensor[12:14]]
            )
    assert_sums(device)
    assert tensor.tolist() == list(range(16))


@pytest.mark.gpu
@pytest.mark.ranks(2)
def test_tensors_on_the_wrong_device_are_refused(device):
    on_gpu = torch.zeros(4, device=device)
    with pytest.raises(
        ValueError, match="output is on device cpu, but another tensor of the call is on cuda"
    ):
        dist.all_gather_into_tensor(torch.zeros(8), on_gpu)
    with pytest.raises(ValueError, match="a receive on a GPU must name its peer"):
        dist.recv(on_gpu)
    assert_sums(device)
