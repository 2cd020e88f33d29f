"""A communicator of all ranks, and its calls on addresses."""

import contextlib
import ctypes
import json
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_double, c_void_p
from typing import Any, NamedTuple

import torch

from torch_mscc import _abi, _library
from torch_mscc._verify.job import Job

TIMEOUT_MS = 20_000
DTYPES = {torch.int32: 5, torch.bfloat16: 10, torch.float32: 11}  # by mscc_dtype
COLLECTIVES = {"all_reduce": 1, "reduce_scatter": 4, "all_gather": 5}  # by mscc_collective
SUM, SEND, RECV = 0, 0, 1


class Operation(NamedTuple):
    reduces: bool = False
    rooted: bool = False
    input_blocks: bool = False  # one for each rank
    output_blocks: bool = False


OPERATIONS = {
    "all_reduce": Operation(reduces=True),
    "reduce": Operation(reduces=True, rooted=True),
    "broadcast": Operation(rooted=True),
    "reduce_scatter": Operation(reduces=True, input_blocks=True),
    "all_gather": Operation(output_blocks=True),
    "gather": Operation(rooted=True, output_blocks=True),
    "scatter": Operation(rooted=True, input_blocks=True),
    "all_to_all": Operation(input_blocks=True, output_blocks=True),
    "send_recv": Operation(),  # from the rank `shift` before, to the one as far after
}


class Call(NamedTuple):
    op: str
    input: int
    output: int
    count_each: int  # in a block
    dtype: torch.dtype
    shift: int = 1


class Group:
    def __init__(self, job: Job, handle: c_void_p) -> None:
        self.job, self.handle, self.root = job, handle, job.world - 1
        device = job.device
        self.options = _abi.CallOptions(
            engine=device.ordinal != _abi.CPU, stream=device.stream, device=max(device.ordinal, 0)
        )

    def enqueue(self, call: Call) -> None:
        operation, dtype = OPERATIONS[call.op], DTYPES[call.dtype]
        if call.op == "send_recv":
            rank, world = self.job.rank, self.job.world
            batch = (_abi.Transfer * 2)(
                _abi.Transfer(
                    call.input, call.count_each, dtype, SEND, (rank + call.shift) % world
                ),
                _abi.Transfer(
                    call.output, call.count_each, dtype, RECV, (rank - call.shift) % world
                ),
            )
            return _abi.call("batch", self.handle, batch, len(batch), byref(self.options))
        more = [SUM] * operation.reduces + [self.root] * operation.rooted
        buffers = (call.input, call.output, call.count_each, dtype)
        return _abi.call(call.op, self.handle, *buffers, *more, byref(self.options))

    def wait(self) -> None:
        _abi.call("comm_drain", self.handle, -1)

    def barrier(self) -> None:
        _abi.call("barrier", self.handle, None)

    def links(self) -> Any:
        text = ctypes.create_string_buffer(4096)
        _abi.call("comm_describe_links", self.handle, self.job.device.ordinal, text, len(text))
        return json.loads(text.value)

    def prediction(self, op: str, count: int, dtype: torch.dtype) -> tuple[str, float]:
        """For a group on one node."""
        name, microseconds = c_char_p(), c_double()
        given = (self.job.device.ordinal, COLLECTIVES[op], count, DTYPES[dtype])
        _abi.call("comm_predict", self.handle, *given, byref(name), byref(microseconds))
        return (name.value or b"").decode(), microseconds.value

    @property
    def spans_nodes(self) -> bool:
        return bool(_abi.function("comm_ranks_on_node")(self.handle) != self.job.world)


@contextlib.contextmanager
def new_group(job: Job, algorithm: str = "auto") -> Iterator[Group]:
    unique, handle = ctypes.create_string_buffer(128), c_void_p()
    job.insist(lambda: _abi.call("unique_id_create", unique) if job.rank == 0 else None)
    defaults = (c_char_p * 2)(f"MSCC_ALGORITHM={algorithm}".encode())
    options = _abi.CommOptions(
        rank=job.rank,
        world_size=job.world,
        timeout_ms=TIMEOUT_MS,
        id=bytes.fromhex(job.of_rank_0(unique.raw.hex())),
        name=b"verify",
        defaults=ctypes.addressof(defaults),
    )
    try:
        job.insist(lambda: _abi.call("comm_create", byref(options), byref(handle)))
        yield Group(job, handle)
    except BaseException:
        if handle:
            _abi.function("comm_abort")(handle)
        raise
    finally:
        _abi.function("comm_destroy")(handle)


@contextlib.contextmanager
def paths_taken(job: Job) -> Iterator[list[str]]:
    """Gives a list that has, afterwards, the algorithms that this rank's kernels have counted."""

    def counts() -> dict[str, Any]:
        return dict(_library.stats()["calls"]["cpu" if job.device.ordinal == _abi.CPU else "cuda"])

    before, taken = counts(), list[str]()
    yield taken
    taken += [name for name, count in counts().items() if count > before[name]]
