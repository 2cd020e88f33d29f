"""Memory that the ranks of a node can map."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import dlpack

from torch_mscc import _abi, _library
from torch_mscc._channels import devices, dtypes
from torch_mscc._channels.ownership import Owned
from torch_mscc._errors import ArgumentError


class _RawBuffer(Owned):
    _ends_at_exit = False

    def __init__(self, size: int, device: int) -> None:
        self._size, self._device = _abi.fit(size, ctypes.c_size_t, "the size"), device
        super().__init__(_abi.result(ctypes.c_void_p, "alloc", device, size), "free")

    def data(self) -> int:
        return self._as_parameter_.value or 0

    def bytes(self) -> int:
        return self._size

    def _interface(self) -> dict[str, Any]:
        return {
            "shape": (self._size,),
            "typestr": "|u1",
            "data": (self.data(), False),
            "version": 3,
        }

    def _as_bytes(self) -> torch.Tensor:
        raise NotImplementedError

    def tensor(
        self, dtype: dtypes.Like = torch.uint8, shape: Sequence[int] | None = None
    ) -> torch.Tensor:
        """A view of all of it, which keeps it alive."""
        kind = dtypes.data_type(dtype).torch_dtype
        if self._size % kind.itemsize:
            raise ArgumentError(f"mscc: {self._size} bytes are no whole number of {kind}")
        return self._as_bytes().view(kind).view(-1 if shape is None else tuple(shape))

    def to_dlpack(self, data_type: dtypes.Like, shape: Sequence[int] | None = None) -> Any:
        """The same as a DLPack capsule. `data_type` is a dtype or its name: "torch.float16"."""
        return dlpack.to_dlpack(self.tensor(data_type, shape))


class RawGpuBuffer(_RawBuffer):
    """Zeroed memory on a GPU, by default the current one."""

    def __init__(self, bytes: int, device: devices.Device = "cuda") -> None:
        if (number := devices.ordinal(device)) == _abi.CPU:
            raise ArgumentError("mscc: a RawGpuBuffer needs a GPU; for the CPU, use RawHostBuffer")
        super().__init__(bytes, number)

    def device_id(self) -> int:
        return self._device

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return self._interface()

    def _as_bytes(self) -> torch.Tensor:
        return torch.as_tensor(self, device=devices.of_ordinal(self._device))


class RawHostBuffer(_RawBuffer):
    """Zeroed host memory."""

    def __init__(self, bytes: int) -> None:
        super().__init__(bytes, _abi.CPU)

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return self._interface()

    def _as_bytes(self) -> torch.Tensor:
        return torch.from_numpy(np.asarray(self))


def zeros(
    *shape: Any, dtype: dtypes.Like = torch.float32, device: devices.Device = None
) -> torch.Tensor:
    """A tensor on a RawGpuBuffer or a RawHostBuffer of its own."""
    like = torch.empty(*shape, dtype=dtypes.data_type(dtype).torch_dtype, device="meta")
    number = devices.ordinal(device)
    buffer = RawHostBuffer(like.nbytes) if number == _abi.CPU else RawGpuBuffer(like.nbytes, number)
    return buffer.tensor(dtype, like.shape)


@functools.cache
def allocator() -> Any:
    """RawGpuBuffer's allocator, for `torch.cuda.MemPool(torch_mscc.allocator())`."""
    devices.ordinal("cuda")
    return torch.cuda.memory.CUDAPluggableAllocator(
        str(_library.PATH), "mscc_pool_alloc", "mscc_pool_free"
    ).allocator()
