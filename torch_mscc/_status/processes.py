"""Finds the processes of this machine that use the library, by their sockets' names."""

import contextlib
import os
import re
from pathlib import Path


def _sockets_of(pid: int) -> set[str]:
    """Only its own user can read them."""
    found = set()
    for descriptor in os.listdir(f"/proc/{pid}/fd"):
        with contextlib.suppress(OSError):
            found.add(os.readlink(f"/proc/{pid}/fd/{descriptor}"))
    return found


def _all_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdecimal()]


def own_processes() -> dict[str, int]:
    """The pid of each of this user's, by the library's id for the process."""
    rows = Path("/proc/net/unix").read_text(errors="replace")
    names = {
        f"socket:[{inode}]": name
        for inode, name in re.findall(r" (\d+) @mscc-(\w{16})$", rows, re.M)
    }
    found: dict[str, int] = {}
    for pid in _all_pids():
        with contextlib.suppress(OSError):
            if os.stat(f"/proc/{pid}").st_uid == os.geteuid():
                found |= {names[socket]: pid for socket in _sockets_of(pid) & names.keys()}
    return found


def _stat(pid: int) -> list[str]:
    """The fields after its name, of which the first two are its state and its parent."""
    try:
        return Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")[2].split()
    except OSError:
        return ["", "0"]


def descends_from(pid: int, ancestor: int) -> bool:
    while pid not in (0, ancestor):
        pid = int(_stat(pid)[1])
    return pid == ancestor


def why_not_found(pid: int) -> str:
    try:
        owner = os.stat(f"/proc/{pid}").st_uid
        if owner != os.geteuid():
            return f"process {pid} belongs to user {owner}, and only a job's own user may ask"
        if os.readlink(f"/proc/{pid}/ns/net") != os.readlink("/proc/self/ns/net"):
            return f"process {pid} is in another network namespace; ask from inside its container"
    except FileNotFoundError:
        return f"there is no process {pid}"
    except OSError as error:
        return f"process {pid} cannot be inspected: {error.strerror}"
    return f"neither process {pid} nor any of its children has made a group of this backend"
