"""A weakened acquire or release must fail a test here, since one GPU could not show it."""

import re
import subprocess

import native_build
import pytest
from helpers import ROOT

PRIMITIVES, BARRIER = "kernels/prims/host/primitives.h", "kernels/protocol/barrier.h"
HEADER = "kernels/protocol/header.h"
MUTATIONS = {  # the file, what to change in it, and into what
    "acquire": (PRIMITIVES, "__ATOMIC_ACQUIRE", "__ATOMIC_RELAXED"),
    "release": (PRIMITIVES, "__ATOMIC_RELEASE", "__ATOMIC_RELAXED"),
    "acquire of a header": (PRIMITIVES, "mscc_load_acquire(at + 1)", "mscc_load_relaxed(at + 1)"),
    "release of a header": (PRIMITIVES, "mscc_store_release(at + 1", "mscc_store_relaxed(at + 1"),
    "acquire of an addition": (PRIMITIVES, "__ATOMIC_ACQ_REL", "__ATOMIC_RELEASE"),
    "release of an addition": (PRIMITIVES, "__ATOMIC_ACQ_REL", "__ATOMIC_ACQUIRE"),
    "acquire of a signal": (BARRIER, "mscc_load_acquire(", "mscc_load_relaxed("),
    "release of a signal": (BARRIER, "mscc_store_release(signal", "mscc_store_relaxed(signal"),
    "end of reads": (PRIMITIVES, "mscc_store_release(at, value)", "mscc_store_relaxed(at, value)"),
    "acquire of a ring": ("kernels/p2p/ring.h", "mscc_load_acquire", "mscc_load_relaxed"),
    "release of a ring": ("kernels/p2p/ring.h", "mscc_store_release", "mscc_store_relaxed"),
    "wipe before flags wrap": (HEADER, "team->flag >= MSCC_FLAG_PERIOD - 1", "false"),
}


@pytest.mark.parametrize("name", MUTATIONS)
def test_the_stress_tests_notice_a_weakened_protocol(name, tmp_path):
    native_build.require("thread", tmp_path)
    path, before, after = MUTATIONS[name]
    source = (ROOT / path).read_text()
    assert before in source
    (tmp_path / path).parent.mkdir(parents=True)
    (tmp_path / path).write_text(source.replace(before, after))
    program, *arguments = (
        ("stress_transfers", 1, 2, 200) if "ring" in name else ("stress_collectives", 1, 2, 4, 2000)
    )
    if "addition" in name:  # it orders only atomic accesses, among which no sanitizer sees a race
        program = "stress_primitives"
    done = native_build.run(native_build.build(program, "thread", tmp_path), *arguments)
    assert "WARNING: ThreadSanitizer" in done.stderr or "does not hold" in done.stderr


WORDS = "kernels/prims/cuda/words.cuh"
PROMISES = {  # a use of each CUDA primitive, and the instruction that the PTX memory model needs
    "*out = mscc_load_relaxed(at)": r"ld\.relaxed\.sys",
    "*out = mscc_load_acquire(at)": r"ld\.acquire\.sys",
    "*out = mscc_ll16_load(at).low": r"ld\.relaxed\.sys",
    "*out = mscc_ll16_load_acquire(at).low": r"ld\.acquire\.sys",
    "mscc_store_relaxed(at, 1)": r"st\.relaxed\.sys",
    "mscc_store_release(at, 1)": r"st\.release\.sys",
    "mscc_store_after_reads(at, 1)": r"st\.relaxed\.sys",
    "mscc_ll16_store(at, {1, 2})": r"st\.relaxed\.sys",
    "mscc_ll16_store_if(*out, at, {1, 2})": r"@p st\.relaxed\.sys",
    "mscc_ll16_load_if(*out, at, (mscc_ll16 *)out)": r"@p ld\.relaxed\.sys",
    "mscc_ll16_store_on_entry(at, {1, 2})": r"st\.relaxed\.sys",
    "*out = mscc_add_ordered(at, 1)": r"atom\.acq_rel\.gpu",
    "mscc_fence()": r"(membar|fence\.sc)\.sys",
}


def broken_promises(words, folder):
    if not (nvcc := native_build.description.find_nvcc()):
        pytest.skip("needs nvcc")
    kernels = (
        f"__global__ void use{i}(uint64_t *at, uint64_t *out) {{ {use}; }}"
        for i, use in enumerate(PROMISES)
    )
    (source := folder / "uses.cu").write_text("\n".join([words, *kernels]))
    command = [nvcc, *native_build.description.NVCC_FLAGS, "-w", "-arch=sm_80", "-ptx", source]
    subprocess.run([*command, "-o", folder / "uses.ptx"], check=True)
    bodies = (folder / "uses.ptx").read_text().split(".entry")[1:]
    pairs = zip(PROMISES.items(), bodies, strict=True)
    return {use for (use, instruction), body in pairs if not re.search(instruction, body)}


def test_the_cuda_primitives_compile_to_the_orderings_that_they_promise(tmp_path):
    assert broken_promises((ROOT / WORDS).read_text(), tmp_path) == set()


def test_a_weakened_cuda_primitive_is_noticed(tmp_path):
    words = re.sub(r"\.(acquire|release|acq_rel)\.", ".relaxed.", (ROOT / WORDS).read_text())
    ordered = {use for use in PROMISES if re.search("acquire|release|ordered", use)}
    assert broken_promises(words, tmp_path) == ordered and len(ordered) == 4


def test_a_cuda_primitive_that_does_not_reach_other_gpus_is_noticed(tmp_path):
    words = (ROOT / WORDS).read_text().replace(".sys.", ".gpu.").replace("fence_system", "fence")
    assert broken_promises(words, tmp_path) == {use for use in PROMISES if "ordered" not in use}
