"""Builds the programs of tests/native, with the library's sources, under a sanitizer."""

import importlib.util
import os
import shutil
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from helpers import ROOT

_spec = importlib.util.spec_from_file_location("build_description", ROOT / "setup.py")
description = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(description)

SANITIZERS = {
    "thread": ["-fsanitize=thread"],
    "address": ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"],
}
FUZZER = ["-fsanitize=fuzzer,address,undefined", "-fno-sanitize-recover=all"]
LINK_FLAGS = {
    "cache": ["-Wl,--wrap=mscc_redirect_import"],
    "driver": ["-Wl,--wrap=dlopen,--wrap=dlsym,--wrap=dlclose"],
    "fuzz_store": ["-Wl,--wrap=mscc_socket_connect,--wrap=mscc_tcp_connect"],
    "stress_transfers": ["-Wl,--wrap=mscc_futex_wait"],
    "stress_nodes": [
        "-Wl,--wrap=mscc_host_exchange,--wrap=mscc_host_repack",
        "-Wl,--wrap=mscc_has_cores_to_spare",
    ],
}
HOOKS = {  # for the algorithms, by the first word of a program's name
    "stress": ["-DMSCC_TEST_JITTER", "-DMSCC_TEST_SPECS", "-DMSCC_FLAG_PERIOD=6u"],
    "traffic": ["-DMSCC_TEST_TRAFFIC"],
}


def compiler_for(sanitizer):
    if sanitizer == "fuzzer":
        return ["clang", *FUZZER]
    return [os.environ.get("CC", "cc"), *SANITIZERS[sanitizer]]


def nccl_folder():
    """NVIDIA's header and library, which come with torch."""
    folder = Path(sysconfig.get_path("purelib"), "nvidia/nccl")
    if not (folder / "include/nccl.h").exists():
        pytest.skip("needs NVIDIA's nccl.h")
    return folder


def build(program, sanitizer, overlay=None):
    """Headers under `overlay` take the place of the project's, for the algorithms alone."""
    compiler, *sanitize = compiler_for(sanitizer)
    flags = [*description.C_FLAGS, f"-I{ROOT}/tests/native", "-O1", "-g1", "-w", *sanitize]
    inputs = description.files("kernels/**/*.h", "csrc/**/*.h", "tests/native/**/*.h")
    inputs += description.files("kernels/**/*.def", "csrc/**/*.def")
    folder = ROOT / "build" / sanitizer
    (main,), kind = description.files(f"tests/native/*/{program}.c"), program.split("_")[0]

    with_driver, for_driver = kind == "driver", []
    if with_driver:
        if not (nvcc := description.find_nvcc()):
            pytest.skip("needs CUDA's headers")
        for_driver = ["-isystem", description.cuda_include(nvcc), f'-DMSCC_FATBIN="{ROOT}/LICENSE"']
    sources, for_main = [main, *description.c_sources(with_driver)], for_driver
    if program == "driver_nccl":  # the stand-in has a dlopen of its own
        sources += [path for path in description.files("csrc/nccl/*.c") if path.stem != "loader"]
        for_main = [*for_driver, "-isystem", nccl_folder() / "include"]

    in_overlay = [f"-I{overlay}", f"-I{overlay}/kernels"] if overlay else []

    def compile_c(source):
        name, extra, where = "-".join(source.relative_to(ROOT).parts) + ".o", [], folder
        if source == main or source.parent.name == "cuda":
            extra = for_main if source == main else for_driver
        if kind in HOOKS and source in (main, ROOT / "kernels/entry/host.c"):
            name, extra = f"{kind}-{name}", [*HOOKS[kind], *in_overlay]
            where = overlay or folder
        if source == ROOT / "kernels/entry/host.c" or (source == main and with_driver):
            extra = [*extra, *description.algorithm_headers()]
        return description.make(
            where / name, [source, *inputs], [compiler, *extra, *flags, "-c", source]
        )

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        objects = list(pool.map(compile_c, sources))
    link = [compiler, *flags, *LINK_FLAGS.get(program, LINK_FLAGS.get(kind, [])), *objects]
    return description.make((overlay or folder) / program, objects, link)


def without_randomisation():
    """A prefix for commands, since older sanitizers cannot always cope with random addresses."""
    prefix = ["setarch", "-R"] if shutil.which("setarch") else []
    if prefix and subprocess.run([*prefix, "true"], capture_output=True).returncode:
        return []
    return prefix


def run(program, *arguments, seconds=200):
    environment = {**os.environ, "TSAN_OPTIONS": "halt_on_error=1"}
    command = [*without_randomisation(), program, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=seconds)


def require(sanitizer, tmp_path):
    entry = "LLVMFuzzerTestOneInput" if sanitizer == "fuzzer" else "main"
    command = [*compiler_for(sanitizer), "-xc", "-", "-o", tmp_path / "empty"]
    source = f"int {entry}(void) {{ return 0; }}".encode()
    if (
        not shutil.which(command[0])
        or subprocess.run(command, input=source, capture_output=True).returncode
    ):
        pytest.skip(f"needs {command[0]} with its {sanitizer} sanitizer")


def output_of(program, sanitizer, *arguments):
    """Builds and runs a program, which must succeed."""
    done = run(build(program, sanitizer), *arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout
