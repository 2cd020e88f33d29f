"""The collectives that both engines need and `torch.distributed` has no single call for."""

from collections.abc import Sequence

import torch
import torch.distributed as dist

from torch_mscc import _adapters, ops
from torch_mscc._engines.patching import UnsupportedError
from torch_mscc._ops.norm import FLOATS

# Later releases of torch have renamed these, and warn of the old names.
_all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def require_ours(group: dist.ProcessGroup | None, name: str) -> None:
    if group is None or not _adapters.backends_of(group):
        raise UnsupportedError(
            f'the engine made its group "{name}" with another backend than "mscc", so torch_mscc '
            "cannot serve it; docs/engines.md lists the options that do so"
        )


def all_reduce(tensor: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    """Leaves `tensor` alone. The result has the strides of `empty_like`, which is what the engines
    tell the compiler."""
    if tensor.dtype in FLOATS and tensor.dim() and tensor.is_contiguous():
        return ops.all_reduce(tensor, group=group)
    dist.all_reduce(total := tensor.clone(), group=group)
    return total


def all_gather_rows(
    output: torch.Tensor, rows: torch.Tensor, sizes: Sequence[int] | None, group: dist.ProcessGroup
) -> None:
    """`sizes` has each rank's number of rows, or is None if they all have the same."""
    if sizes and len(set(sizes)) > 1:
        dist.all_gather(list(output.split(list(sizes))), rows, group=group)
    else:
        _all_gather_single(output, rows, group=group)


def reduce_scatter_rows(
    output: torch.Tensor, rows: torch.Tensor, sizes: Sequence[int] | None, group: dist.ProcessGroup
) -> None:
    if sizes and len(set(sizes)) > 1:
        dist.reduce_scatter(output, list(rows.split(list(sizes))), group=group)
    else:
        _reduce_scatter_single(output, rows, group=group)
