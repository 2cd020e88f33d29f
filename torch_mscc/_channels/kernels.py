"""Loads and launches users' kernels."""

import ctypes
import functools
import itertools
import numbers
import os
import shlex
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from torch_mscc import _abi, _backend
from torch_mscc._channels import buffers, compiler, devices, membership
from torch_mscc._channels.handles import DeviceHandle
from torch_mscc._channels.ownership import expect
from torch_mscc._errors import ArgumentError


def _by_value(argument: Any) -> bytes | None:
    if isinstance(argument, list | tuple):
        parts = [_by_value(part) for part in argument]
        return None if None in parts else b"".join(filter(None, parts))
    if hasattr(argument, "device_handle"):
        return bytes(argument.device_handle())
    if isinstance(argument, np.generic):
        return argument.tobytes()
    if isinstance(argument, DeviceHandle | bytes | ctypes.Structure | ctypes._SimpleCData):
        return bytes(argument)
    return None


def _number(value: numbers.Real, parameter: compiler.Parameter, name: str) -> bytes:
    if parameter.kind == "f":
        return struct.pack("f" if parameter.size == 4 else "d", value)
    if not isinstance(value, numbers.Integral):
        raise TypeError(f"mscc: {name} is {value}, but its parameter is no float or double")
    whole, width = int(value), min(parameter.size, 8)
    if not -(1 << 8 * width - 1) <= whole < 1 << 8 * width:
        raise ArgumentError(f"mscc: {name} is {whole}, which does not fit in {width} bytes")
    return whole.to_bytes(width, "little", signed=whole < 0)


def _is_pinned(argument: Any) -> bool:
    return isinstance(argument, torch.Tensor) and argument.is_pinned()


@functools.cache
def _load(device: int, cubin: Path, name: str) -> ctypes.c_void_p:
    arguments = (device, cubin.read_bytes(), name.encode())
    function: ctypes.c_void_p = _abi.result(ctypes.c_void_p, "kernel_load", *arguments)
    return function


class Kernel:
    """What `compile_kernel` returns. `path` is its cubin, which other launchers can load too."""

    def __init__(self, compiled: compiler.Compiled, name: str, device: int) -> None:
        self.name, self.path, self._device = name, compiled.path, device
        if device == _abi.CPU:
            _abi.load()
            self._host = ctypes.CDLL(str(compiled.path))
            self._host.mscc_entry_parameters.restype = ctypes.POINTER(ctypes.c_uint)
            codes = itertools.takewhile(bool, self._host.mscc_entry_parameters())
            self._parameters = [compiler.Parameter(chr(code & 255), code >> 8) for code in codes]
        elif name in compiled.entries:
            self._parameters = compiled.entries[name]
            self._function = _load(device, compiled.path, name)
        else:
            raise ArgumentError(f"mscc: there is no kernel {name}; begin it with MSCC_GLOBAL")

    def _pack(self, number: int, argument: Any, parameter: compiler.Parameter) -> bytes:
        name, size = f"argument {number} of {self.name}", parameter.size
        is_half = isinstance(argument, np.float16) and size == 2
        if isinstance(argument, numbers.Real) and not is_half:
            packed = _number(argument, parameter, name)
        elif (value := _by_value(argument)) is not None:
            packed = value
        elif parameter.kind == "f":
            raise TypeError(f"mscc: {name} must be a number, not a {type(argument).__name__}")
        elif argument is None:
            packed = struct.pack("P", 0)
        else:
            found = buffers.span(argument, None, name, writes=False, any_order=True)
            if found.bytes and found.device != self._device and not _is_pinned(argument):
                raise ArgumentError(f"mscc: {name} is not on {devices.of_ordinal(self._device)}")
            packed = struct.pack("P", found.address)
        if len(packed) != size:
            raise ArgumentError(
                f"mscc: {name} has {len(packed)} bytes, but its parameter has {size}"
            )
        return packed

    def _pointers(
        self, arguments: Sequence[Any], given: int = 0
    ) -> "ctypes.Array[ctypes.c_char_p]":
        """To the values of `arguments`, which follow those that the library has `given`."""
        parameters = self._parameters[given:]
        if len(arguments) != len(parameters):
            raise TypeError(
                f"mscc: {self.name} takes {len(parameters)} arguments, not {len(arguments)}"
            )
        packed = map(self._pack, itertools.count(1), arguments, parameters)
        return (ctypes.c_char_p * len(arguments))(*packed)

    def collective(
        self,
        input: torch.Tensor,
        *arguments: Any,
        group: dist.ProcessGroup | None = None,
        row_elements: int = 0,
        blocks: int = 0,
        shared_bytes: int = 0,
    ) -> None:
        """Runs a kernel that begins with mscc_begin_collective as a collective of a "mscc" group on
        one node, on the current stream. All ranks' blocks read `input` in tiles, which have whole
        rows if `row_elements` is given. `arguments` follow the kernel's handle, as in a launch.
        `blocks` is the most that it may get."""
        least_handle = 512
        if not self._parameters or self._parameters[0].size < least_handle:
            raise ArgumentError(f"mscc: {self.name} does not begin with an mscc_collective_handle")
        if devices.ordinal(expect(input, torch.Tensor, "input").device) != self._device:
            raise ArgumentError(f"mscc: input is not on {devices.of_ordinal(self._device)}")
        pointers = self._pointers(arguments, given=1)
        function = self._host.mscc_entry_run if self._device == _abi.CPU else self._function
        kernel = _abi.CollectiveKernel(
            row_count=_abi.fit(row_elements, ctypes.c_size_t, "row_elements"),
            name=self.name.encode(),
            kernel=ctypes.cast(function, ctypes.c_void_p),
            arguments=ctypes.addressof(pointers),
            argument_count=len(arguments),
            shared_bytes=_abi.fit(shared_bytes, ctypes.c_uint32, "shared_bytes"),
        )
        backend = membership.backends_of(group or dist.distributed_c10d._get_default_group())[0]
        most_blocks = _abi.fit(blocks, ctypes.c_int, "blocks")
        backend._launch_collective(input, ctypes.addressof(kernel), most_blocks)

    def __call__(
        self,
        *arguments: Any,
        blocks: int = 1,
        threads: int = 256,
        shared_bytes: int = 0,
        stream: Any = None,
        overlap: bool = False,
    ) -> None:
        """Launches it on `stream`, by default torch's current one. On the CPU it runs at once, as
        one thread. `overlap` is for a kernel that begins with mscc_await_stream().

        Tensors and arrays are passed as pointers; numbers, bytes, channels and semaphores by value;
        a list of those as a struct that holds an array. Keep them until the kernel is over."""
        pointers = self._pointers(arguments)
        grid = {"blocks": blocks, "threads": threads, "shared_bytes": shared_bytes}
        options = _abi.LaunchOptions(
            device=self._device,
            stream=devices.stream_handle(stream, self._device),
            overlap=overlap,
            **{name: _abi.fit(value, ctypes.c_uint32, name) for name, value in grid.items()},
        )
        if self._device != _abi.CPU:
            _backend.note_launch()
            _abi.call("kernel_launch", self._function, ctypes.byref(options), pointers)
            return
        with _abi.in_call():
            self._host.mscc_entry_run(pointers)


def compile_kernel(
    source: str | os.PathLike[str],
    name: str,
    *,
    defines: Mapping[str, object] | None = None,
    options: str | Sequence[str] = (),
    device: devices.Device = None,
) -> Kernel:
    """Compiles `source`, a text or a Path that may include <mscc_device.h>, for `device`: by
    default the current GPU, or the CPU where there is none. That takes nvcc or a C++ compiler,
    which `options` go to, unless the result is in the cache. Not during a capture."""
    if not name.isidentifier():
        raise ArgumentError(f"mscc: {name!r} is not the name of a function")
    if isinstance(source, str) and "(" not in source:
        raise ArgumentError(
            f"mscc: {source[:80]!r} is no source code; give a file as a pathlib.Path"
        )
    architecture = None
    if (number := devices.ordinal(device)) != _abi.CPU:
        major, minor = torch.cuda.get_device_capability(number)
        architecture = 10 * major + minor
    flags = [f"-D{key}={value}" for key, value in (defines or {}).items()]
    flags += shlex.split(options) if isinstance(options, str) else options
    return Kernel(compiler.compile_source(source, name, architecture, flags), name, number)
