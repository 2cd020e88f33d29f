"""libmscc.so through ctypes: its structs and prototypes, and how a status becomes an exception."""

import contextlib
import ctypes
import functools
import operator
import sys
import threading
from collections.abc import Iterator, Sequence
from ctypes import c_char_p, c_double, c_int, c_int32, c_int64, c_size_t, c_uint32, c_uint64
from ctypes import c_void_p as pointer
from pathlib import Path
from typing import Any, ClassVar

from torch_mscc import _autoload
from torch_mscc._errors import ArgumentError

PATH = Path(__file__).resolve().parent / "lib" / "libmscc.so"
CPU = -1
ERR_ARGUMENT, ERR_UNSUPPORTED, ERR_INTERRUPTED = 1, 2, 10
NO_MEMORY = 2**32 - 1


class Growable(ctypes.Structure):
    _fields_: ClassVar[Sequence[Any]] = (("struct_size", c_uint32),)

    def __init__(self, **fields: Any) -> None:
        super().__init__(struct_size=ctypes.sizeof(self), **fields)


class CommOptions(Growable):
    _fields_ = (
        *((name, c_int32) for name in ("rank", "world_size", "high_priority")),
        ("timeout_ms", c_int64),
        ("store", pointer),
        *((name, c_char_p) for name in ("id", "name", "job_ranks", "rendezvous_host", "host_id")),
        ("address", c_char_p),
        ("token", c_char_p),
        ("defaults", pointer),
        ("cancel", pointer),
        ("beyond_job", c_int64),
        *((name, c_char_p) for name in ("description", "root")),
        *((name, pointer) for name in ("parent", "parent_ranks")),
        ("key", ctypes.c_uint64),
        ("prepare_device", c_int64),
        ("replaces_parent", c_int64),
    )


class CallOptions(Growable):
    _fields_ = (
        ("engine", c_int),
        ("stream", pointer),
        ("device", c_int64),
        ("done", pointer),
        ("context", pointer),
        ("timeout_ms", c_int64),
        ("factor", c_double),
        ("factor_at", pointer),
        ("check_only", c_int64),
        ("algorithm", pointer),
        ("factor_on_host", pointer),
        ("blocks", c_int64),
        ("interest", pointer),
        ("ticket", pointer),
        ("storages", pointer),
        ("storage_count", c_size_t),
    )


class Invocation(Growable):
    _fields_ = (
        ("collective", c_int),
        ("input", pointer),
        ("output", pointer),
        ("count", c_size_t),
        *((name, c_int32) for name in ("dtype", "reduction", "root", "device")),
        ("stream", pointer),
        ("rank", c_int32),
        ("world_size", c_int32),
    )


Run = ctypes.CFUNCTYPE(c_int, c_size_t, ctypes.POINTER(Invocation))
Selector = ctypes.CFUNCTYPE(c_int, c_size_t, ctypes.POINTER(Invocation), ctypes.POINTER(pointer))


class Algorithm(Growable):
    _fields_ = (("collective", c_int), ("name", c_char_p), ("run", Run), ("context", c_size_t))


class LaunchOptions(Growable):
    _fields_ = (
        ("device", c_int32),
        ("stream", pointer),
        *((name, c_uint32) for name in ("blocks", "threads", "shared_bytes", "overlap")),
    )


class CollectiveKernel(Growable):
    _fields_ = (
        ("dtype", c_int),
        ("input", pointer),
        *((name, c_size_t) for name in ("count", "row_count")),
        ("name", c_char_p),
        *((name, pointer) for name in ("kernel", "arguments")),
        *((name, c_uint32) for name in ("argument_count", "shared_bytes")),
    )


class Transfer(ctypes.Structure):
    _fields_ = (
        ("data", pointer),
        ("count", c_size_t),
        *((name, c_int32) for name in ("dtype", "direction", "peer", "tag")),
        ("sender", pointer),
    )


class Setting(ctypes.Structure):
    _fields_ = tuple((name, c_char_p) for name in ("name", "accepts", "default_value", "help"))


CounterVisitor = ctypes.CFUNCTYPE(None, pointer, c_char_p, c_uint64)

# To Python a handle is only so many bytes.
SemaphoreHandle, MemoryChannel = c_uint64 * 4, c_uint64 * 10
PortChannel, SwitchChannel = c_uint64 * 8, c_uint64 * 3

# A prototype has a letter for each parameter.
LETTERS = {"p": pointer, "i": c_int, "u": c_uint32, "l": c_int64, "z": c_size_t}
_RETURN_A_STATUS = {
    "algorithm_check": "pi",
    "all_gather": "pppzip",
    "all_reduce": "pppziip",
    "all_reduce_path": "iizp",
    "all_to_all": "pppzip",
    "alloc": "izp",
    "barrier": "pp",
    "batch": "ppzp",
    "broadcast": "pppziip",
    "comm_check": "p",
    "comm_create": "pp",
    "comm_describe": "pipz",
    "comm_describe_links": "pipz",
    "comm_drain": "pl",
    "comm_predict": "piizipp",
    "connection_finish": "p",
    "connection_flush": "p",
    "connection_open": "piiuip",
    "connection_write": "ppzpzz",
    "counters_visit": "pp",
    "free": "p",
    "gather": "pppziip",
    "kernel_launch": "ppp",
    "kernel_load": "ippp",
    "locate": "pzp",
    "memory_channel_get": "ppppp",
    "memory_recv": "piiip",
    "memory_register": "ppzup",
    "memory_send": "pii",
    "net_path": "ppz",
    "plan_load": "pp",
    "plan_parse": "pzpp",
    "port_channel_get": "puuup",
    "proxy_service_add_memory": "ppp",
    "proxy_service_add_semaphore": "ppp",
    "proxy_service_create": "p",
    "proxy_service_start": "p",
    "reduce": "pppziiip",
    "reduce_scatter": "pppziip",
    "scatter": "pppziip",
    "semaphore_create": "pip",
    "semaphore_get_handle": "pp",
    "semaphore_poll": "pp",
    "semaphore_signal": "p",
    "semaphore_wait": "p",
    "setting_value": "pp",
    "switch_bind": "ppiipzpp",
    "switch_check": "ppii",
    "trim": "",
    "tuning_check": "p",
    "unique_id_create": "p",
}
PROTOTYPES: dict[str, tuple[str, Any]] = {
    **{name: (letters, c_int) for name, letters in _RETURN_A_STATUS.items()},
    **dict.fromkeys(("dump", "process_report"), ("pz", c_size_t)),
    "has_cuda": ("", c_int),
    "setting_at": ("z", ctypes.POINTER(Setting)),
    **dict.fromkeys(("last_error", "version"), ("", c_char_p)),
    "algorithm_at": ("z", ctypes.POINTER(Algorithm)),
    "comm_ranks_on_node": ("p", c_int),
    "memory_data": ("p", pointer),
    "memory_size": ("p", c_size_t),
    **dict.fromkeys(("comm_abort", "proxy_service_stop", "set_last_error"), ("p", None)),
    **dict.fromkeys(("comm_destroy", "connection_destroy", "memory_destroy"), ("p", None)),
    **dict.fromkeys(("proxy_service_destroy", "semaphore_destroy", "switch_unbind"), ("p", None)),
}

threads_in_calls: list[int] = []


@functools.cache
def load() -> ctypes.CDLL:
    if not PATH.exists():
        raise RuntimeError(f"{PATH} is missing: build torch_mscc with `pip install .` or `make`")
    library = ctypes.CDLL(str(PATH), ctypes.RTLD_GLOBAL)  # the binding's symbols resolve to it
    library.mscc_set_start_folder(_autoload.START_FOLDER)
    return library


@functools.cache
def function(name: str) -> Any:
    letters, result = PROTOTYPES[name]
    prototype = ctypes.CFUNCTYPE(result, *(LETTERS[letter] for letter in letters))
    return prototype((f"mscc_{name}", load()))


def fit(value: Any, kind: Any, name: str = "an argument") -> int:
    """ctypes would silently cut a number that its C type cannot hold."""
    number = operator.index(value)
    if kind(number).value != number:
        raise ArgumentError(f"mscc: {name} is {number}, which is out of range")
    return number


@contextlib.contextmanager
def in_call() -> Iterator[None]:
    """Nothing may be destroyed at exit while a daemon thread is using it."""
    threads_in_calls.append(threading.get_ident())
    try:
        yield
    finally:
        threads_in_calls.remove(threading.get_ident())


def failure(status: int) -> BaseException:
    """What the backend would raise for the status that this thread has just been given."""
    if status == ERR_INTERRUPTED:
        return KeyboardInterrupt()
    text = function("last_error")().decode(errors="replace")
    if status == ERR_ARGUMENT:
        return ArgumentError(f"mscc: {text}")
    if backend := sys.modules.get("torch_mscc._backend"):
        backend.note_told(status, text)
    from torch.distributed import DistBackendError

    return DistBackendError(f"mscc: {text}")


def call(name: str, *arguments: Any) -> None:
    """Calls mscc_`name` without the GIL, and raises its failure."""
    entry = function(name)
    checked = [
        given if kind is pointer else fit(given, kind)
        for given, kind in zip(arguments, entry.argtypes, strict=True)
    ]
    with in_call():
        status = entry(*checked)
    if status != 0:
        raise failure(status)


def result(kind: Any, name: str, *arguments: Any) -> Any:
    """For a function whose last parameter points to a `kind` that it fills."""
    call(name, *arguments, ctypes.byref(out := kind()))
    return out
