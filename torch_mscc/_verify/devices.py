"""Where a rank's buffers are and its calls run. A GPU is driven through the CUDA driver alone, so
the result does not depend on torch's build."""

import contextlib
import ctypes
import functools
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from ctypes import byref, c_int, c_size_t, c_ulonglong, c_void_p

import torch

from torch_mscc import _abi, _library

LOAD_BYTES = 32 << 20
NON_BLOCKING, CAPTURE_RELAXED = 1, 2  # from cuda.h


class Device(ABC):
    """Buffers are addresses. Data comes from and goes to CPU tensors."""

    ordinal: int
    name: str
    stream: int | None = None

    @abstractmethod
    def allocate(self, size: int) -> int:
        """For the rest of the process."""

    @abstractmethod
    def copy(self, to: int, source: int, size: int) -> None:
        """After all earlier calls. Returns when it is done."""

    @abstractmethod
    def under_load(self) -> contextlib.AbstractContextManager[None]:
        """Other work competes for memory meanwhile."""

    @abstractmethod
    def synchronize(self) -> None:
        """Waits for all earlier calls."""

    @abstractmethod
    def repeatable(
        self, enqueue: Callable[[], None]
    ) -> contextlib.AbstractContextManager[Callable[[], None]]:
        """Gives a function that does what `enqueue` does: on a GPU, by replaying a graph."""

    def write(self, to: int, values: torch.Tensor) -> None:
        self.copy(to, values.data_ptr(), values.nbytes)

    def read(self, source: int, count: int, dtype: torch.dtype) -> torch.Tensor:
        values = torch.empty(count, dtype=dtype)
        self.copy(values.data_ptr(), source, values.nbytes)
        return values


class Cpu(Device):
    ordinal, name = _abi.CPU, "CPU"

    def __init__(self) -> None:
        self.buffers: list[torch.Tensor] = []
        self.load = torch.zeros(2, LOAD_BYTES // 8, dtype=torch.uint8)

    def allocate(self, size: int) -> int:
        self.buffers.append(torch.empty(size, dtype=torch.uint8))
        return self.buffers[-1].data_ptr()

    def copy(self, to: int, source: int, size: int) -> None:
        ctypes.memmove(to, source, size)

    def synchronize(self) -> None:
        """A call on the CPU returns when it is over."""

    @contextlib.contextmanager
    def repeatable(self, enqueue: Callable[[], None]) -> Iterator[Callable[[], None]]:
        yield enqueue

    @contextlib.contextmanager
    def under_load(self) -> Iterator[None]:
        (copier := threading.Thread(target=self.load[0].copy_, args=[self.load[1]])).start()
        yield
        copier.join()


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _cu(function: str, *arguments: object) -> None:
    if result := getattr(_driver(), f"cu{function}")(*arguments):
        _driver().cuGetErrorString(result, byref(text := ctypes.c_char_p()))
        raise RuntimeError(f"cu{function} failed: {(text.value or b'unknown error').decode()}")


def count_gpus() -> int:
    """0 without a driver, or a GPU. A driver that fails in any other way is an error."""
    no_device, stub_library = 100, 34
    try:
        if _driver().cuInit(0) in (no_device, stub_library):
            return 0
    except OSError:
        return 0
    _cu("Init", 0)
    _cu("DeviceGetCount", byref(count := c_int()))
    return count.value


class Gpu(Device):
    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        _cu("DevicePrimaryCtxRetain", byref(context := c_void_p()), ordinal)
        _cu("CtxSetCurrent", context)
        _cu("DeviceGetName", name := ctypes.create_string_buffer(256), len(name), ordinal)
        _cu("DriverGetVersion", byref(version := c_int()))
        self.name = name.value.decode(errors="replace")
        self.driver = f"{version.value // 1000}.{version.value % 1000 // 10}"
        self.stream, self.other_stream = self._new_stream(), self._new_stream()
        self.load = self._allocate_plainly(LOAD_BYTES)

    @staticmethod
    def _new_stream() -> int | None:
        _cu("StreamCreateWithPriority", byref(stream := c_void_p()), NON_BLOCKING, 0)
        return stream.value

    @staticmethod
    def _allocate_plainly(size: int) -> int:
        _cu("MemAlloc_v2", byref(address := c_ulonglong()), c_size_t(size))
        return address.value

    def allocate(self, size: int) -> int:
        """Memory that peers can map, if the driver has that kind."""
        address = c_void_p()
        status = _abi.function("alloc")(self.ordinal, size, byref(address))
        if status == _abi.ERR_UNSUPPORTED and _library.has_cuda():
            return self._allocate_plainly(size)
        if status != 0:
            raise _abi.failure(status)
        return int(address.value or 0)

    def _copy_on(self, stream: int | None, to: int, source: int, size: int) -> None:
        _cu("MemcpyAsync", c_ulonglong(to), c_ulonglong(source), c_size_t(size), c_void_p(stream))

    def copy(self, to: int, source: int, size: int) -> None:
        self._copy_on(self.stream, to, source, size)
        self.synchronize()

    def synchronize(self) -> None:
        _cu("StreamSynchronize", c_void_p(self.stream))

    @contextlib.contextmanager
    def under_load(self) -> Iterator[None]:
        half = LOAD_BYTES // 2
        for _ in range(16):
            self._copy_on(self.other_stream, self.load, self.load + half, half)
        yield
        _cu("StreamSynchronize", c_void_p(self.other_stream))

    @contextlib.contextmanager
    def repeatable(self, enqueue: Callable[[], None]) -> Iterator[Callable[[], None]]:
        stream, graph, executable = c_void_p(self.stream), c_void_p(), c_void_p()
        _cu("StreamBeginCapture_v2", stream, CAPTURE_RELAXED)
        try:
            enqueue()
        finally:
            _cu("StreamEndCapture", stream, byref(graph))
        _cu("GraphInstantiateWithFlags", byref(executable), graph, c_ulonglong(0))
        try:
            yield lambda: _cu("GraphLaunch", executable, stream)
        finally:
            _cu("GraphExecDestroy", executable)
            _cu("GraphDestroy", graph)
