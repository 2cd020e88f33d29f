"""Compiles users' kernels against our headers, once."""

import fcntl
import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from torch_mscc import _binding, _library
from torch_mscc._errors import ArgumentError

# Gives a host kernel the calling convention of a CUDA launch, and describes its parameters.
_HOST_ENTRY = """
#include <cstring>
#include <type_traits>
#include <utility>
namespace mscc_entry {
template <class T> T read(void *from) {
    T value;
    std::memcpy(&value, from, sizeof value);
    return value;
}
template <class... T, std::size_t... i>
void run(void (*kernel)(T...), void **all, std::index_sequence<i...>) {
    kernel(read<T>(all[i])...);
}
template <class... T> void run(void (*kernel)(T...), void **all) {
    run(kernel, all, std::index_sequence_for<T...>());
}
template <class T> constexpr unsigned kind() {
    return std::is_floating_point_v<T> ? 'f' : std::is_scalar_v<T> ? 'u' : 'b';
}
template <class... T> const unsigned *describe(void (*)(T...)) {
    static const unsigned all[] = {unsigned(sizeof(T) << 8 | kind<T>())..., 0};
    return all;
}
}
extern "C" void mscc_entry_run(void **arguments) { mscc_entry::run(NAME, arguments); }
extern "C" const unsigned *mscc_entry_parameters() { return mscc_entry::describe(NAME); }
"""


class Parameter(NamedTuple):
    kind: str  # as in PTX: "f" for a float, "u" or "s" for an integer or a pointer, "b" for bytes
    size: int


class Compiled(NamedTuple):
    path: Path
    entries: dict[str, list[Parameter]]  # a cubin's kernels


def _nvcc() -> str:
    home = os.environ.get("CUDA_HOME")
    places = [f"{home}/bin/nvcc"] if home else ["nvcc", "/usr/local/cuda/bin/nvcc"]
    return next(filter(None, map(shutil.which, places)), places[0])


def _entries(ptx: str) -> dict[str, list[Parameter]]:
    one = re.compile(r"\.param\s+(?:\.align \d+\s+)?\.([a-z])(\d+)[^,\[]*(?:\[(\d+)\])?")
    return {
        name: [
            Parameter(kind, int(bits) // 8 * int(count or 1))
            for kind, bits, count in one.findall(parameters)
        ]
        for name, parameters in re.findall(r"\.entry\s+([\w$]+)\s*\(([^)]*)\)", ptx)
    }


def _digest(paths: Sequence[str]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        digest.update(Path(path).read_bytes())
    return digest.hexdigest()


def _find(record: Path) -> Compiled | None:
    """It is stale once any file that it included has changed, and also if it has itself."""
    try:
        known = json.loads(record.read_text())
        if _digest([known["output"], *known["inputs"]]) == known["digest"]:
            entries = known["entries"].items()
            kernels = {name: [Parameter(*one) for one in each] for name, each in entries}
            return Compiled(Path(known["output"]), kernels)
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        pass
    return None


def _run(command: list[str], for_gpu: bool) -> None:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        variable = "CUDA_HOME" if for_gpu else "CXX"
        raise RuntimeError(f"mscc: cannot run {command[0]} ({error}); set {variable}") from None
    if done.returncode != 0:
        raise ArgumentError(f"mscc: the kernel does not compile:\n{done.stdout}{done.stderr}")


def _build(text: str, flags: list[str], for_gpu: bool, record: Path) -> Compiled:
    with tempfile.TemporaryDirectory(dir=record.parent) as work:
        source, rule, made = (Path(work, name) for name in ("kernel.cu", "rule", "made"))
        source.write_text(text)
        if for_gpu:
            command = [_nvcc(), "--keep", "--keep-dir", work]
        else:
            command = [*shlex.split(os.environ.get("CXX", "c++")), "-x", "c++"]
        _run([*command, str(source), *flags, "-MD", "-MF", str(rule), "-o", str(made)], for_gpu)
        words = re.findall(r"(?:\\ |\S)+", rule.read_text().split(":", 1)[1].replace("\\\n", " "))
        included = {os.path.abspath(word.replace("\\ ", " ")) for word in words}
        inputs = sorted(filter(os.path.exists, included - {os.path.abspath(source)}))
        entries = _entries("".join(path.read_text() for path in Path(work).glob("*.ptx")))
        # Named by its contents, since a process never loads one name twice.
        suffix = ".cubin" if for_gpu else ".so"
        output = made.replace(record.with_name(f"{_digest([str(made)])}{suffix}"))
    digest = _digest([str(output), *inputs])
    known = {"output": str(output), "inputs": inputs, "digest": digest, "entries": entries}
    record.write_text(json.dumps(known))
    return Compiled(output, entries)


def compile_source(
    source: str | os.PathLike[str], name: str, architecture: int | None, options: Sequence[str]
) -> Compiled:
    """To a cubin for sm_`architecture`, or else to a library for the host. Ranks that get here
    together take turns, and only the first has anything to do."""
    if isinstance(source, os.PathLike):
        text = f'#include "{Path(source).resolve(strict=True)}"\n'
    else:
        text = f'#line 1 "<source>"\n{source}\n'
    flags = ["-std=c++17", "-O3", f"-I{_library.INCLUDE}", *options]
    if architecture is None:
        text += _HOST_ENTRY.replace("NAME", name)
        flags += ["-shared", "-fPIC", f"-L{_library.PATH.parent}", "-lmscc", "-Wl,-z,defs"]
    else:
        flags += ["-cubin", f"-arch=sm_{architecture}"]
    folder = _binding.cache_folder().resolve() / "kernels"
    folder.mkdir(parents=True, exist_ok=True)
    relative = any(not option.startswith("-D") for option in options)  # it may name a path
    key = hashlib.sha256(json.dumps([text, flags, os.getcwd() if relative else ""]).encode())
    record = folder / f"{key.hexdigest()}.json"
    if found := _find(record):
        return found
    with record.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        return _find(record) or _build(text, flags, architecture is not None, record)
