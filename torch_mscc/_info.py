"""python -m torch_mscc info"""

import argparse
import ctypes
import difflib
import itertools
import os
import platform
import resource
import shutil
import socket
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import torch

from torch_mscc import _abi, _binding, _library, _units, plans

MPS_ENABLED = 133  # CU_DEVICE_ATTRIBUTE_MPS_ENABLED
Rows = Iterator[tuple[str, str]]


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--ranks",
        type=int,
        choices=range(1, 17),
        metavar="N",
        help="the group size to show paths for (default: a rank for each GPU, or 2)",
    )
    parser.add_argument(
        "--settings", action="store_true", help="print the reference of all settings"
    )


def settings_page() -> str:
    """The text of docs/settings.md."""
    lines = [
        "# Settings",
        "",
        "Environment variables, read whenever a group is created. Case and blanks do not matter",
        "in a value. Sizes are powers of 1024 however they are spelt (`1M`, `1 MiB`, `1mb`);",
        "switches also take `1`, `0`, `true`, `false`, `yes` and `no`. A bad value is an error,",
        "and an unknown `MSCC_*` name gets a warning.",
        "`python -m torch_mscc info --settings` prints this page.",
        "",
        "A group fails at set-up unless its ranks agree on `MSCC_ALGORITHM`, `MSCC_TUNING`,",
        "`MSCC_PLANS`, `MSCC_STAGING_BYTES`, `MSCC_PAIR_BYTES`, `MSCC_MAX_BLOCKS`,",
        "`MSCC_PEER_ACCESS`, `MSCC_P2P_LEVEL`, `MSCC_NVLS` and `MSCC_NET`.",
        "",
        "| Name | Values | Default | Meaning |",
        "|---|---|---|---|",
    ]
    for name, accepts, default, text in _library.settings():
        lines.append(f"| `{name}` | {accepts.replace('|', ', ')} | {default} | {text} |")
    return "\n".join(lines)


def _versions(problems: list[str]) -> Rows:
    yield "torch_mscc", f"{_library.version()}, {'with' if _library.has_cuda() else 'without'} CUDA"
    yield "library", str(_library.PATH)
    yield "NCCL layer", str(_library.NCCL_PATH)
    yield "header", str(_library.INCLUDE / "mscc.h")
    yield "binding", str(_binding.find() or "not compiled yet for this torch")
    yield "torch", f"{torch.__version__}, CUDA {torch.version.cuda or 'none'}"
    yield "Python", platform.python_version()
    if torch.__version__ < (2, 11):  # type: ignore[operator]
        problems.append(f"torch {torch.__version__} is not supported: install 2.11 or newer")
    can_compile = shutil.which(os.environ.get("CXX", "c++").split()[0])
    if not _binding.find() and not (
        can_compile and Path(sysconfig.get_path("include"), "Python.h").exists()
    ):
        problems.append("the binding cannot be compiled: install g++ and Python's headers")
    if torch.cuda.is_available() and not _library.has_cuda():
        problems.append("libmscc was built without nvcc: put nvcc on PATH and install it again")


def _uses_mps(device: int) -> bool:
    value = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDeviceGetAttribute(ctypes.byref(value), MPS_ENABLED, device)
    return bool(value.value)


def _gpus(problems: list[str], ranks: int) -> Rows:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if count == 0:
        yield "none", "only CPU tensors can be used"
        return
    for index in range(count):
        gpu = torch.cuda.get_device_properties(index)
        yield (
            f"cuda:{index}",
            f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory >> 30} GiB",
        )
        if gpu.major < 8:
            problems.append(f"cuda:{index} is older than sm_80: hide it with CUDA_VISIBLE_DEVICES")
    pairs = itertools.permutations(range(count), 2)
    cut_off = [f"{a} to {b}" for a, b in pairs if not torch.cuda.can_device_access_peer(a, b)]
    yield "peer access", f"not from {', '.join(cut_off)}" if cut_off else "between all GPUs"
    yield "MPS", "on" if _uses_mps(0) else "off"
    if cut_off:
        problems.append(
            "without peer access data goes through host memory: see `nvidia-smi topo -p2p rw`"
        )
    if ranks > count and not _uses_mps(0):
        problems.append(
            f"{ranks} ranks would take turns on {count} GPU(s), at up to milliseconds a "
            "collective: run `nvidia-cuda-mps-control -d` first"
        )
    allocator = os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "") + os.environ.get(
        "PYTORCH_ALLOC_CONF", ""
    )
    if "cudaMallocAsync" in allocator:
        problems.append(
            "this allocator's memory cannot be mapped, so large collectives are staged: "
            "use torch's native allocator for the direct path"
        )


def _network(problems: list[str]) -> Rows:
    yield "interfaces", ", ".join(name for _, name in socket.if_nameindex())
    classes = (Path("/sys/class", name) for name in ("infiniband", "cxi"))
    adapters = sorted(nic.name for folder in classes for nic in folder.glob("*"))
    yield "RDMA", ", ".join(adapters) or "none"
    nets, reasons = _library.choices("MSCC_NET"), {}
    for net in nets:
        try:
            yield net, _library.net_path(net)
        except (ValueError, RuntimeError) as error:
            reasons[net] = str(error).removeprefix("mscc: ")
            yield net, f"not usable: {reasons[net]}"
    adapters_go_unused = adapters and {*nets} - {*reasons} <= {"tcp"}
    for net, reason in reasons.items():
        if (net == "tcp" or adapters_go_unused) and reason not in problems:
            problems.append(reason)


def _read_files(name: str, value: str) -> None:
    if name == "MSCC_TUNING":
        _abi.call("tuning_check", os.fsencode(value))
    for path in filter(None, value.split(":") if name == "MSCC_PLANS" else ()):
        plans.load(path)


def _settings(problems: list[str]) -> Rows:
    names = [setting.name for setting in _library.settings()]
    for name, value in sorted(os.environ.items()):
        if not name.upper().startswith("MSCC_"):
            continue
        yield name, value
        if name not in names:
            stems = [known.removeprefix("MSCC_") for known in names]
            stem = name.upper().removeprefix("MSCC_")
            alike = difflib.get_close_matches(stem, stems, 1)
            alike += [known for known in stems if len(stem) >= 3 and stem in known]
            advice = f"did you mean MSCC_{alike[0]}?" if alike else "see docs/settings.md"
            problems.append(f"{name} is not a setting: {advice}")
            continue
        try:
            if _library.setting_value(name):
                _read_files(name, value)
        except (OSError, ValueError) as error:
            if (reason := str(error).removeprefix("mscc: ")) not in problems:
                problems.append(reason)
    yield "the rest", "defaults (--settings lists them)"
    if resource.getrlimit(resource.RLIMIT_NOFILE)[0] < 256:
        problems.append("few files may be open: raise the limit with `ulimit -n 1024`")


def _paths(ranks: int) -> Rows:
    for device in _library.DEVICES[: 1 + _library.has_cuda()]:
        try:
            chosen = [(1 << n, _library.all_reduce_path(device, ranks, 1 << n)) for n in range(31)]
        except ValueError:
            yield device, "unknown until the settings are mended"
            continue
        runs = [
            (path, list(run)[-1][0])
            for path, run in itertools.groupby(chosen, lambda pair: pair[1])
        ]
        spans = [f"{path} to {_units.spell_bytes(last)}" for path, last in runs[:-1]]
        last_path = runs[-1][0].replace("direct", "direct (staged until mapped)")
        yield device, ", ".join([*spans, f"{last_path} {'beyond' if spans else 'always'}"])


def run(arguments: argparse.Namespace) -> int:
    if arguments.settings:
        print(settings_page())
        return 0
    ranks = arguments.ranks or max(torch.cuda.device_count(), 2)
    problems: list[str] = []
    for title, rows in (
        ("Versions", _versions(problems)),
        ("GPUs", _gpus(problems, ranks)),
        ("NICs", _network(problems)),
        ("Settings", _settings(problems)),
        (f"Paths of all_reduce on {ranks} ranks", _paths(ranks)),
    ):
        print(title)
        for name, value in rows:
            print(f"  {name:<12} {value}")
    print("\n  ".join(["Amiss", *problems]) if problems else "Nothing is amiss.")
    return 0
