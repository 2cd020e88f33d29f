"""How ranks reach one figure and one decision. It all travels as CPU tensors of the world group."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")


class Unable(Exception):
    """Why a contender is left out."""


def largest(values: Sequence[float]) -> list[float]:
    dist.all_reduce(tensor := torch.tensor(values, dtype=torch.float64), dist.ReduceOp.MAX)
    return [float(value) for value in tensor]


def everywhere(action: Callable[[], T]) -> T:
    """The result of `action`. If it fails on any rank, all ranks raise `Unable`."""
    reason = ""
    try:
        result = action()
    except Unable as error:
        reason = str(error)
    except Exception as error:
        text = " ".join(str(error).split())[:300]
        is_ours = text.startswith("mscc: ")
        reason = text.removeprefix("mscc: ") if is_ours else f"{type(error).__name__}: {text}"
    if largest([bool(reason)])[0]:
        dist.all_gather_object(reasons := [""] * dist.get_world_size(), reason)
        raise Unable(next(filter(None, reasons)))
    return result
