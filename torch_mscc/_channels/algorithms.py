"""Algorithms by name: the backend's own, and users'."""

import ctypes
import dataclasses
import functools
import itertools
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from torch_mscc import _abi
from torch_mscc._channels import buffers, devices, dtypes, membership
from torch_mscc._channels.communicator import Communicator
from torch_mscc._channels.dtypes import DataType, ReduceOp
from torch_mscc._channels.ownership import expect
from torch_mscc._errors import ArgumentError

_NUMBERS = {"allreduce": 1, "broadcast": 3, "reducescatter": 4, "allgather": 5}
_NAMES = {number: name for name, number in _NUMBERS.items()}
_REDUCE = ("allreduce", "reducescatter")

# C knows a user's algorithm by a number, so that no late call can reach a freed object.
_users: "weakref.WeakValueDictionary[int, Algorithm]" = weakref.WeakValueDictionary()
_contexts = itertools.count(1)


def _blocks(collective: str, world_size: int) -> tuple[int, int]:
    """In the input, and in the output."""
    scatters, gathers = collective == "reducescatter", collective == "allgather"
    return world_size if scatters else 1, world_size if gathers else 1


@dataclasses.dataclass(frozen=True)
class Invocation:
    """A call, for a selector or a user's algorithm. Buffers are addresses, and sizes bytes."""

    collective: str
    input_buffer: int
    output_buffer: int
    input_size: int
    output_size: int
    dtype: DataType
    op: ReduceOp
    root: int
    rank: int
    world_size: int
    device: torch.device
    stream: int


def read_invocation(call: _abi.Invocation) -> Invocation:
    collective, dtype = _NAMES[call.collective], DataType(call.dtype)
    inputs, outputs = _blocks(collective, call.world_size)
    return Invocation(
        collective=collective,
        input_buffer=call.input or 0,
        output_buffer=call.output or 0,
        input_size=inputs * call.count * dtype.itemsize,
        output_size=outputs * call.count * dtype.itemsize,
        dtype=dtype,
        op=ReduceOp(call.reduction) if collective in _REDUCE else ReduceOp.NOP,
        root=call.root,
        rank=call.rank,
        world_size=call.world_size,
        device=devices.of_ordinal(call.device),
        stream=call.stream or 0,
    )


def report(error: BaseException, prefix: str = "") -> int:
    """An exception cannot pass through C, so its text does."""
    place = traceback.extract_tb(error.__traceback__)[-1]
    text = f"{prefix}{type(error).__name__}: {error} ({place.filename}:{place.lineno})"
    _abi.function("set_last_error")(text.encode(errors="replace"))
    return _abi.ERR_ARGUMENT


def _run_users(context: int, call: Any) -> int:
    try:
        _users[context]._run(read_invocation(call.contents))
    except BaseException as error:
        return report(error)
    return 0


_RUN_USERS = _abi.Run(_run_users)


@functools.cache
def _is_available(built_in: int, device: int) -> bool:
    try:
        _abi.call("algorithm_check", built_in, device)
    except dist.DistBackendError:
        return False
    return True


class Algorithm:
    """A way to do a `collective`: "allreduce", "allgather", "reducescatter" or "broadcast".

    A user's `run` launches its kernels on the invocation's stream or, on the CPU, does the work.
    It has the same turn as a built-in one would. If it raises, the communicator fails."""

    def __init__(self, name: str, collective: str, run: Callable[[Invocation], object]) -> None:
        if collective not in _NUMBERS:
            raise ArgumentError(f"mscc: the collective {collective!r} is none of {list(_NUMBERS)}")
        if not callable(run):
            raise TypeError(f"mscc: run must be a function, not a {type(run).__name__}")
        self._run = run
        self._struct = _abi.Algorithm(
            collective=_NUMBERS[collective],
            name=expect(name, str, "the name").encode(),
            run=_RUN_USERS,
            context=next(_contexts),
        )
        _users[self._struct.context] = self

    @property
    def name(self) -> str:
        return str(self._struct.name.decode())

    @property
    def collective(self) -> str:
        return _NAMES[self._struct.collective]

    @property
    def available(self) -> bool:
        """Whether the current device has what it needs."""
        return hasattr(self, "_run") or _is_available(
            ctypes.addressof(self._struct), devices.ordinal(None)
        )

    def execute(
        self,
        comm: Communicator | dist.ProcessGroup,
        input_buffer: buffers.Buffer,
        output_buffer: buffers.Buffer,
        input_size: int | None = None,
        output_size: int | None = None,
        dtype: dtypes.Like | None = None,
        op: ReduceOp = ReduceOp.SUM,
        stream: Any = None,
        root: int = 0,
        blocks: int = 0,
    ) -> int:
        """A collective of the ranks of a communicator or a "mscc" process group: enqueued on
        `stream`, which may be capturing, or done on return for host memory. Tensors and arrays
        bring their own sizes and dtype. `blocks` limits the grid. Returns 0; a failure raises."""
        sizes = (input_size, output_size)
        function, arguments = self._prepare(
            comm, input_buffer, output_buffer, sizes, dtype, op, stream, root, blocks
        )
        _abi.call(function, *arguments)
        return 0

    def _prepare(
        self,
        comm: Communicator | dist.ProcessGroup,
        input_buffer: buffers.Buffer,
        output_buffer: buffers.Buffer,
        sizes: tuple[int | None, int | None] = (None, None),
        dtype: dtypes.Like | None = None,
        op: ReduceOp = ReduceOp.SUM,
        stream: Any = None,
        root: int = 0,
        blocks: int = 0,
    ) -> tuple[str, tuple[Any, ...]]:
        """The function of mscc.h, and its arguments."""
        address, world_size = membership.communicator_of(comm)
        input_size, output_size = sizes
        if dtype is None and not hasattr(output_buffer, "dtype"):
            raise ArgumentError("mscc: the buffers have no dtype, so execute needs one")
        kind = dtypes.data_type(output_buffer.dtype if dtype is None else dtype)
        if dtype is None and dtypes.data_type(getattr(input_buffer, "dtype", kind)) != kind:
            raise ArgumentError(
                f"mscc: the input is {input_buffer.dtype}, but the output {kind.name}"
            )
        same = input_buffer is output_buffer
        source = buffers.span(input_buffer, input_size, "the input", writes=False, any_order=same)
        target = buffers.span(output_buffer, output_size, "the output", any_order=same)
        if source.device != target.device:
            raise ArgumentError("mscc: the input and the output are on different devices")
        options = _abi.CallOptions(
            engine=target.device != _abi.CPU,
            stream=devices.stream_handle(stream, target.device),
            device=max(target.device, 0),
            algorithm=ctypes.addressof(self._struct),
            blocks=_abi.fit(blocks, ctypes.c_int64, "blocks"),
        )
        function, extras = self._function(op, root)
        count = self._count(source.bytes, target.bytes, kind, world_size)
        arguments = (source.address, target.address, count, kind.value, *extras)
        return function, (address, *arguments, ctypes.byref(options))

    def _function(self, op: ReduceOp, root: int) -> tuple[str, tuple[int, ...]]:
        if self.collective not in _REDUCE:
            return ("broadcast", (root,)) if self.collective == "broadcast" else ("all_gather", ())
        if (op := dtypes.reduce_op(op)) is ReduceOp.NOP:
            raise ArgumentError(f"mscc: {self.name} needs a reduction, not ReduceOp.NOP")
        return "all_reduce" if self.collective == "allreduce" else "reduce_scatter", (op.value,)

    def _count(self, input_size: int, output_size: int, dtype: DataType, world_size: int) -> int:
        inputs, outputs = _blocks(self.collective, world_size)
        count, rest = divmod(input_size, inputs * dtype.itemsize)
        if rest or output_size != outputs * count * dtype.itemsize:
            raise ArgumentError(
                f"mscc: {self.collective} of {dtype.name} on {world_size} ranks cannot make "
                f"{output_size} bytes of output from {input_size} of input"
            )
        return count

    def __repr__(self) -> str:
        return f"<Algorithm {self.name}>"


@functools.cache
def _built_in() -> tuple[Algorithm, ...]:
    found = []
    for struct in itertools.takewhile(bool, map(_abi.function("algorithm_at"), itertools.count())):
        found.append(Algorithm.__new__(Algorithm))
        found[-1]._struct = struct.contents
    return tuple(found)


class AlgorithmCollection:
    """Iterates over its algorithms, and finds one by name: `collection["default_allreduce"]`."""

    def __init__(self, algorithms: Iterable[Algorithm] = ()) -> None:
        self._by_name: dict[str, Algorithm] = {}
        for algorithm in algorithms:
            self.register_algorithm(algorithm)

    def register_algorithm(self, algorithm: Algorithm) -> None:
        if expect(algorithm, Algorithm, "the algorithm").name in self._by_name:
            raise ArgumentError(f"mscc: the collection has an algorithm {algorithm.name} already")
        self._by_name[algorithm.name] = algorithm

    def __iter__(self) -> Iterator[Algorithm]:
        return iter(self._by_name.values())

    def __len__(self) -> int:
        return len(self._by_name)

    def __contains__(self, wanted: object) -> bool:
        return wanted in self._by_name or wanted in self._by_name.values()

    def __getitem__(self, name: str) -> Algorithm:
        if name not in self._by_name:
            raise KeyError(f"mscc: the algorithm {name!r} is none of {', '.join(self._by_name)}")
        return self._by_name[name]


class AlgorithmCollectionBuilder:
    def build_default_algorithms(
        self,
        scratch_buffer: buffers.Buffer | None = None,
        scratch_buffer_size: int | None = None,
        rank: int | None = None,
    ) -> AlgorithmCollection:
        """The algorithms that the backend runs. They take their rank and their scratch memory from
        the communicator that executes them, so the arguments are checked and not used."""
        if scratch_buffer is not None:
            buffers.span(scratch_buffer, scratch_buffer_size, "the scratch buffer")
        if rank is not None and rank < 0:
            raise ArgumentError(f"mscc: the rank is {rank}")
        return AlgorithmCollection(_built_in())
