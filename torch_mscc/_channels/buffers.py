"""What may stand for memory: a tensor, an array, one of our buffers, or an address."""

import ctypes
import math
import numbers
from typing import Any, NamedTuple

import numpy as np
import torch

from torch_mscc import _abi
from torch_mscc._errors import ArgumentError

Buffer = Any


class Span(NamedTuple):
    address: int
    bytes: int
    device: int


def is_address(buffer: Buffer) -> bool:
    return isinstance(buffer, numbers.Integral)


def _of_interface(interface: dict[str, Any], any_order: bool) -> tuple[int, int, bool, bool]:
    step = np.dtype(interface["typestr"]).itemsize
    size, dense = step * math.prod(interface["shape"]), True
    pairs = zip(interface.get("strides") or (), interface["shape"], strict=False)
    axes = [(stride, length) for stride, length in pairs if length != 1]
    for stride, length in sorted(axes) if any_order else reversed(axes):
        dense &= stride == step
        step *= length
    address, read_only = interface["data"]
    return address, size, dense or size == 0, not read_only


def _extent(buffer: Buffer, name: str, writes: bool, any_order: bool) -> tuple[int, int]:
    """The address and the size of anything but an address."""
    if isinstance(buffer, torch.Tensor):
        step = buffer.element_size()
        interface = {
            "typestr": f"V{step}",
            "shape": buffer.shape,
            "strides": [stride * step for stride in buffer.stride()],
            "data": (buffer.data_ptr(), False),
        }
    elif (interface := getattr(buffer, "__cuda_array_interface__", {})) == {}:
        try:
            array = buffer if hasattr(buffer, "__array_interface__") else memoryview(buffer)
        except TypeError:
            raise TypeError(
                f"mscc: {name} is a {type(buffer).__name__}; give a tensor, an array or an address"
            ) from None
        interface = np.asarray(array).__array_interface__
    address, size, dense, writable = _of_interface(interface, any_order)
    if not dense:
        raise ArgumentError(f"mscc: {name} is not contiguous")
    if writes and not writable:
        raise ArgumentError(f"mscc: {name} is read-only")
    return address, size


def span(
    buffer: Buffer, size: int | None, name: str, *, writes: bool = True, any_order: bool = False
) -> Span:
    """`size` bytes of it, or all. Fails unless the process has that memory. With `any_order` its
    axes may be permuted, as in channels_last."""
    if size is not None:
        size = _abi.fit(size, ctypes.c_size_t, f"the size of {name}")
    if is_address(buffer):
        if size is None:
            raise ArgumentError(f"mscc: {name} is an address, so it needs a size")
        address = _abi.fit(buffer, ctypes.c_size_t, name)
    else:
        address, room = _extent(buffer, name, writes, any_order)
        if size is None:
            size = room
        if size > room:
            raise ArgumentError(f"mscc: {name} has {room} bytes, not {size}")
    if size == 0 and address == 0:
        return Span(0, 0, buffer.get_device() if isinstance(buffer, torch.Tensor) else _abi.CPU)
    if address == 0:
        raise ArgumentError(f"mscc: {name} is a null pointer")
    return Span(address, size, _abi.result(ctypes.c_int, "locate", address, size).value)
