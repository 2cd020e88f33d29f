"""Devices and streams, as the C ABI numbers them."""

from typing import Any

import torch

from torch_mscc import _abi
from torch_mscc._errors import ArgumentError

Device = torch.device | str | int | None


def ordinal(device: Device) -> int:
    """None is the current GPU, or the CPU where there is none."""
    if device is None:
        return torch.cuda.current_device() if torch.cuda.is_available() else _abi.CPU
    try:
        named = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except RuntimeError:
        named = None
    if named is None or named.type not in ("cpu", "cuda"):
        raise ArgumentError(f"mscc: the device {device!r} is neither the CPU nor a CUDA GPU")
    if named.type == "cpu":
        return _abi.CPU
    if (named.index or 0) >= (count := torch.cuda.device_count()):
        raise ArgumentError(f"mscc: there is no device {named}: this process sees {count} GPUs")
    return torch.cuda.current_device() if named.index is None else named.index


def of_ordinal(number: int) -> torch.device:
    return torch.device("cpu") if number == _abi.CPU else torch.device("cuda", number)


def stream_handle(stream: Any, device: int) -> int:
    """Takes torch's, CuPy's or a raw one. None is torch's current stream."""
    if device == _abi.CPU:
        return 0
    if stream is None:
        return int(torch.cuda.current_stream(device).cuda_stream)
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if not isinstance(handle, int):
        raise TypeError(f"mscc: a {type(stream).__name__} is no CUDA stream")
    return handle
