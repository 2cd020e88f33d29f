"""Lets a program choose the algorithms of a "mscc" process group."""

import ctypes
import dataclasses
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from torch_mscc import _abi
from torch_mscc._channels import membership
from torch_mscc._channels.algorithms import Algorithm, Invocation, read_invocation, report
from torch_mscc._channels.ownership import expect

Selector = Callable[[Invocation], Algorithm | None]

_contexts = itertools.count(1)


@dataclasses.dataclass
class _Selection:
    selector: Selector | None = None
    chosen: set[Algorithm] = dataclasses.field(default_factory=set)  # calls may yet run them
    context: int = dataclasses.field(default_factory=lambda: next(_contexts))


_by_group: weakref.WeakKeyDictionary[Any, _Selection] = weakref.WeakKeyDictionary()
_by_context: weakref.WeakValueDictionary[int, _Selection] = weakref.WeakValueDictionary()


def _select(context: int, call: Any, out: Any) -> int:
    try:
        selection = _by_context[context]
        algorithm = selection.selector and selection.selector(read_invocation(call.contents))
        if algorithm is not None:
            chosen = expect(algorithm, Algorithm, "its result")
            selection.chosen.add(chosen)
            out[0] = ctypes.addressof(chosen._struct)
    except BaseException as error:
        return report(error, "the algorithm selector raised ")
    return 0


_SELECT = _abi.Selector(_select)


def set_algorithm_selector(
    selector: Selector | None, group: dist.ProcessGroup | None = None
) -> None:
    """Has `selector` asked in each all_reduce, broadcast, all_gather_into_tensor and
    reduce_scatter_tensor of the group, and once when one is captured. It returns an algorithm, the
    same on all ranks, or None for the library's choice. The group keeps what it returns."""
    if selector is not None and not callable(selector):
        raise TypeError(f"mscc: the selector must be a function, not a {type(selector).__name__}")
    group = group or dist.distributed_c10d._get_default_group()
    ours = membership.backends_of(group)
    selection = _by_group.setdefault(group, _Selection())
    selection.selector = selector
    _by_context[selection.context] = selection
    address = ctypes.cast(_SELECT, ctypes.c_void_p).value if selector else 0
    for backend in ours:
        backend._set_selector(address, selection.context)
