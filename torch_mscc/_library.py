"""libmscc.so, and the few functions of it that Python calls itself."""

import ctypes
import functools
import itertools
from pathlib import Path
from typing import NamedTuple, cast

from torch_mscc import _autoload
from torch_mscc._api import PathCounts, Stats
from torch_mscc._errors import ArgumentError

PACKAGE = Path(__file__).resolve().parent
PATH = PACKAGE / "lib" / "libmscc.so"
NCCL_PATH = PACKAGE / "lib" / "libmscc_nccl.so"
INCLUDE = PACKAGE / "include"
DEVICES = ("cpu", "cuda")  # by mscc_engine
FAMILIES = ("one_shot", "two_shot", "direct", "staged")
PATHS = (*FAMILIES, "plan")
NETS = ("tcp", "verbs")
ERR_ARGUMENT = 1


class Setting(NamedTuple):
    name: str
    accepts: str
    default: str
    help: str


class _Stats(ctypes.Structure):
    _fields_ = (
        ("struct_size", ctypes.c_uint32),
        ("mapped_allocations", ctypes.c_uint32),
        ("mapped_bytes", ctypes.c_uint64),
        ("hits", ctypes.c_uint64),
        ("misses", ctypes.c_uint64),
        ("scratch_bytes", ctypes.c_uint64 * len(DEVICES)),
        ("calls", ctypes.c_uint64 * len(PATHS) * len(DEVICES)),
        ("connections", ctypes.c_uint64),
        ("net_bytes", ctypes.c_uint64 * len(NETS)),
    )


@functools.cache
def load() -> ctypes.CDLL:
    if not PATH.exists():
        raise RuntimeError(f"{PATH} is missing: build torch_mscc with `pip install .` or `make`")
    library = ctypes.CDLL(str(PATH), ctypes.RTLD_GLOBAL)  # the binding's symbols resolve to it
    library.mscc_last_error.restype = library.mscc_version.restype = ctypes.c_char_p
    library.mscc_setting_at.restype = ctypes.POINTER(ctypes.c_char_p * len(Setting._fields))
    library.mscc_setting_at.argtypes = (ctypes.c_size_t,)
    library.mscc_dump.restype = ctypes.c_size_t
    library.mscc_dump.argtypes = (ctypes.c_char_p, ctypes.c_size_t)
    library.mscc_set_start_folder(_autoload.START_FOLDER)
    return library


def _raise_unless_ok(status: int) -> None:
    if status != 0:
        kind = ArgumentError if status == ERR_ARGUMENT else RuntimeError
        raise kind(f"mscc: {load().mscc_last_error().decode(errors='replace')}")


def version() -> str:
    return str(load().mscc_version().decode())


def stats() -> Stats:
    raw = _Stats(struct_size=ctypes.sizeof(_Stats))
    _raise_unless_ok(load().mscc_stats_get(ctypes.byref(raw)))
    calls = [cast(PathCounts, dict(zip(PATHS, counts, strict=True))) for counts in raw.calls]
    return Stats(
        hits=raw.hits,
        misses=raw.misses,
        mapped_bytes=raw.mapped_bytes,
        mapped_allocations=raw.mapped_allocations,
        scratch_bytes=dict(zip(DEVICES, raw.scratch_bytes, strict=True)),
        calls=dict(zip(DEVICES, calls, strict=True)),
        connections=raw.connections,
        bytes_sent=dict(zip(NETS, raw.net_bytes, strict=True)),
    )


def trim() -> None:
    _raise_unless_ok(load().mscc_trim())


def dump() -> str:
    size = 1 << 15
    while (length := load().mscc_dump(text := ctypes.create_string_buffer(size), size)) >= size:
        size = 2 * length
    return text.value.decode(errors="replace")


def settings() -> list[Setting]:
    rows = itertools.takewhile(bool, map(load().mscc_setting_at, itertools.count()))
    return [Setting(*(text.decode() for text in row.contents)) for row in rows]


def setting_value(name: str) -> int:
    value = ctypes.c_int64()
    _raise_unless_ok(load().mscc_setting_value(name.encode(), ctypes.byref(value)))
    return value.value


def has_cuda() -> bool:
    return bool(load().mscc_has_cuda())


def all_reduce_path(device: str, world: int, size: int) -> str:
    path = ctypes.c_char_p()
    query = load().mscc_all_reduce_path
    _raise_unless_ok(query(DEVICES.index(device), world, ctypes.c_size_t(size), ctypes.byref(path)))
    return (path.value or b"").decode()


def net_path(net: str) -> str:
    text = ctypes.create_string_buffer(200)
    _raise_unless_ok(load().mscc_net_path(net.encode(), text, ctypes.c_size_t(len(text))))
    return text.value.decode(errors="replace")
