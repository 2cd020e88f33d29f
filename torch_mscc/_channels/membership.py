"""What lies behind a communicator or a "mscc" process group."""

import ctypes
import json
from typing import Any

import torch.distributed as dist

from torch_mscc import _abi, _adapters
from torch_mscc._channels import devices
from torch_mscc._channels.communicator import Communicator
from torch_mscc._channels.ownership import expect
from torch_mscc._errors import ArgumentError


def backends_of(group: dist.ProcessGroup) -> list[Any]:
    if ours := _adapters.backends_of(group):
        return ours
    raise ArgumentError(f'mscc: the backend of the group is "{dist.get_backend(group)}"')


def communicator_of(comm: object) -> tuple[Any, int]:
    """Its mscc_comm, and its size."""
    if isinstance(comm, dist.ProcessGroup):
        return backends_of(comm)[0]._communicator(), comm.size()
    bootstrap = expect(getattr(comm, "communicator", comm), Communicator, "comm").bootstrap
    return bootstrap._comm, bootstrap.size


def describe(comm: object, device: devices.Device) -> dict[str, Any]:
    """See mscc_comm_describe."""
    text = ctypes.create_string_buffer(1024)
    _abi.call("comm_describe", communicator_of(comm)[0], devices.ordinal(device), text, len(text))
    return dict(json.loads(text.value))
