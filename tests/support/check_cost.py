"""What the checks cost: a 1 KiB all-reduce through mscc.h, beside a build that has none.

    python tests/support/check_cost.py --device cuda --ranks 4

The other build has no flight recorder, looks for no fault while it waits, and exchanges no
signature. Its LL algorithms send no header at all; the others keep the word that frees their slots.
With `--without counters` it lacks only the groups' figures of calls, bytes and waits instead.
Both libraries take turns in the same processes. `--build` only builds, for a machine without nvcc.
"""

import argparse
import ctypes
import os
import shutil
import statistics
import struct
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from helpers import ROOT, capture, rank, size

from torch_mscc import _launch, _library
from torch_mscc._bench import gpu

DISPATCH, HEADER = "kernels/entry/dispatch.h", "kernels/protocol/header.h"
CHECKS = (  # the file, what to change in it, and into what
    (DISPATCH, "mscc_send_ll_header(team);", ""),
    (
        DISPATCH,
        "mscc_wait_headers_and_launch(team, mscc_ll_extras(team))",
        "mscc_allow_dependents(team, 0)",
    ),
    (DISPATCH, "mscc_single_word_headers(team)", "(void)0"),
    (HEADER, "mscc_ll16_store(fields[MSCC_HDR_COUNT]", "(void)(fields[0]"),
    (HEADER, "lacks = mscc_ll16_lacks(count, team->flag);", "lacks = 0;"),
    (HEADER, "if (MSCC_RARELY(kinds_differ | counts_differ))", "if (0)"),
    ("kernels/protocol/epoch.h", "return (epoch.failed |", "return false && (epoch.failed |"),
    ("kernels/algorithms/ll_single_word.h", "looks < MSCC_SINGLE_WORD_POLLS", "true"),
    (
        "kernels/protocol/wait.h",
        "gone = mscc_look_for_faults(",
        "gone = true ? 0 : mscc_look_for_faults(",
    ),
    (
        "csrc/engine/host/engine.c",
        "    mscc_comm_note_call(",
        "    if (false) mscc_comm_note_call(",
    ),
    ("csrc/api/collectives.c", "    MSCC_TRY(mscc_comm_check(comm));\n", ""),
)
TALLIES = "kernels/protocol/tallies.h"
COUNTERS = (
    (TALLIES, "if (call->replayed == 0) return;", "return;"),
    (TALLIES, "    mscc_start_clock(spin);\n", "    return false;\n"),
    (
        "csrc/engine/host/engine.c",
        "mscc_comm_count_call(comm, mscc_request_bytes(request, comm->size));",
        ";",
    ),
)
CUTS = {"checks": CHECKS, "counters": COUNTERS}
BYTES, ROUNDS = 1024, 15
# Of each library: where a group's scratch happens to lie changes its time by some percent.
GROUPS = 6


def build(folder, without):
    tree = ROOT / f"build/without_{without}"
    for part in ("csrc", "kernels"):
        shutil.copytree(ROOT / part, tree / part, dirs_exist_ok=True)
    shutil.copy(ROOT / "setup.py", tree)
    for name, before, after in CUTS[without]:
        source = (tree / name).read_text()
        assert before in source, f"{name} no longer has {before}"
        (tree / name).write_text(source.replace(before, after))
    command = "import setup as s; s.build_libraries(s.ROOT / 'out', s.ThreadPoolExecutor(), False)"
    subprocess.run([sys.executable, "-c", command], cwd=tree, check=True, capture_output=True)
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copy(tree / "out/libmscc.so", folder / "unchecked.so")
    compile_loop = [
        "cc",
        "-O2",
        "-shared",
        "-fPIC",
        f"-I{ROOT}/csrc/include",
        "-o",
        folder / "repeat.so",
    ]
    subprocess.run([*compile_loop, ROOT / "tests/native/unit/repeat.c"], check=True)


def contestant(path, folder, store, device, number):
    """Returns a function that makes many calls, and gives the microseconds for one."""
    library, loop = ctypes.CDLL(str(path)), ctypes.CDLL(str(folder / "repeat.so"))
    unique, comm = ctypes.create_string_buffer(128), ctypes.c_void_p()
    if rank() == 0:
        assert library.mscc_unique_id_create(unique) == 0
        store.set(f"{path.name} {number}", unique.raw)
    unique.raw = store.get(f"{path.name} {number}")
    options = struct.pack("IiiiqPP", 40, rank(), size(), 0, 0, 0, ctypes.addressof(unique))
    assert library.mscc_comm_create(options, ctypes.byref(comm)) == 0

    on_gpu = device == "cuda"
    dtype, code, times = (torch.bfloat16, 10, 200) if on_gpu else (torch.float32, 11, 2000)
    ones = torch.ones(BYTES // dtype.itemsize, dtype=dtype, device=device)
    sums = torch.zeros_like(ones)
    buffers = [ctypes.c_void_p(number) for number in (ones.data_ptr(), sums.data_ptr(), len(ones))]

    def calls():
        stream = torch.cuda.current_stream() if on_gpu else None
        where = stream and struct.pack("IiPq", 24, 1, stream.cuda_stream, stream.device.index)
        assert loop.repeat(library.mscc_all_reduce, comm, *buffers, code, where, times) == 0

    run = capture(calls).replay if on_gpu else calls

    def measure():
        run()  # brings the ranks together
        if on_gpu:
            seconds = gpu.seconds(run, 5) / 5
        else:
            began = time.perf_counter()
            run()
            seconds = time.perf_counter() - began
        assert sums[-1].item() == size() and ones[0].item() == 1
        return seconds / times * 1e6

    return measure


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--without", choices=CUTS, default="checks")
    parser.add_argument("--folder", type=Path, default=ROOT / "build/check_cost")
    parser.add_argument("--build", action=argparse.BooleanOptionalAction)
    given = parser.parse_args()
    if "RANK" not in os.environ:
        if given.build is not False:
            build(given.folder, given.without)
        sys.exit(0 if given.build else _launch.run_ranks([sys.executable, *sys.argv], given.ranks))
    if given.device == "cuda":
        torch.cuda.set_device(rank() % torch.cuda.device_count())
    store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))
    paths = (_library.PATH, given.folder.resolve() / "unchecked.so")
    contestants = [
        contestant(path, given.folder, store, given.device, number)
        for number, path in enumerate(paths * GROUPS)
    ]
    rounds = [[measure() for measure in contestants] for _ in range(ROUNDS)]
    medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
    checked, unchecked = statistics.mean(medians[::2]), statistics.mean(medians[1::2])
    if rank() == 0:
        print(
            f"{given.device}, {size()} ranks: {checked:.3f} µs with {given.without}, "
            f"{unchecked:.3f} µs without: {checked / unchecked - 1:+.1%}"
        )


if __name__ == "__main__":
    main()
