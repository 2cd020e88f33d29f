"""What libmscc.so says about itself."""

import ctypes
import itertools
import json
from typing import Any, NamedTuple, cast

from torch_mscc import _abi
from torch_mscc._api import GroupStats, Stats

PATH = _abi.PATH
PACKAGE = PATH.parent.parent
NCCL_PATH = PATH.with_name("libmscc_nccl.so")
INCLUDE = PACKAGE / "include"
DEVICES = ("cpu", "cuda")  # by mscc_engine


class Setting(NamedTuple):
    name: str
    accepts: str
    default: str
    help: str


def version() -> str:
    return str(_abi.function("version")().decode())


def stats() -> Stats:
    counters: dict[str, Any] = {}

    def visit(_context: object, name: bytes, value: int) -> None:
        *outer, innermost = name.decode().split(".")
        place = counters
        for key in outer:
            place = place.setdefault(key, {})
        place[innermost] = value

    _abi.call("counters_visit", _abi.CounterVisitor(visit), None)
    return cast(Stats, {**counters, "groups": _group_stats()})


def _group_stats() -> dict[str, GroupStats]:
    """Communicators of one name, such as a process's several ranks of one, are added up."""
    groups: dict[str, GroupStats] = {}
    for group in json.loads(_text_of("process_report"))["groups"]:
        total = groups.setdefault(group["name"], {"calls": 0, "bytes": 0, "waited_for": {}})
        total["calls"] += group["calls"]
        total["bytes"] += group["bytes"]
        for rank, nanoseconds in group["waited_ns"].items():
            total["waited_for"][int(rank)] = (
                total["waited_for"].get(int(rank), 0) + nanoseconds / 1e9
            )
    return groups


def trim() -> None:
    _abi.call("trim")


def dump() -> str:
    return _text_of("dump")


def _text_of(function: str) -> str:
    size, write = 1 << 15, _abi.function(function)
    while (length := write(text := ctypes.create_string_buffer(size), size)) >= size:
        size = 2 * length
    return text.value.decode(errors="replace")


def settings() -> list[Setting]:
    rows = itertools.takewhile(bool, map(_abi.function("setting_at"), itertools.count()))
    fields = [name for name, *_ in _abi.Setting._fields_]
    return [Setting(*(getattr(row.contents, name).decode() for name in fields)) for row in rows]


def choices(setting: str) -> list[str]:
    """Of a setting such as MSCC_ALGORITHM or MSCC_NET, without "auto"."""
    return next(row.accepts for row in settings() if row.name == setting).split("|")[1:]


def setting_value(name: str) -> int:
    return int(_abi.result(ctypes.c_int64, "setting_value", name.encode()).value)


def has_cuda() -> bool:
    return bool(_abi.function("has_cuda")())


def all_reduce_path(device: str, world: int, size: int) -> str:
    path = _abi.result(ctypes.c_char_p, "all_reduce_path", DEVICES.index(device), world, size)
    return str(path.value.decode())


def net_path(net: str) -> str:
    text = ctypes.create_string_buffer(200)
    _abi.call("net_path", net.encode(), text, len(text))
    return text.value.decode(errors="replace")
