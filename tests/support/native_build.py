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
    "driver": ["-Wl,--wrap=realpath"],
    "driver_channels": ["-Wl,--wrap=realpath,--wrap=mscc_nic_of"],
    "driver_machines": ["-Wl,--wrap=realpath,--wrap=mscc_nic_of"],
    "fuzz_store": ["-Wl,--wrap=mscc_socket_connect,--wrap=mscc_tcp_connect"],
    "large_schedules": ["-Wl,--wrap=mscc_host_engine_submit"],
    "late": ["-Wl,--wrap=mscc_lock"],
    "leaving_peers": ["-Wl,--wrap=mscc_oob_take"],
    "net_conns": ["-Wl,--wrap=mscc_nic_of"],
    "proxy_timing": [
        "-Wl,--wrap=mscc_has_cores_to_spare,--wrap=mscc_proxy_help,--wrap=mscc_conn_flush",
        "-Wl,--wrap=mscc_nic_of,--wrap=mscc_socket_close",
    ],
    "stress_collectives": ["-Wl,--wrap=mscc_futex_wait"],
    "stress_transfers": ["-Wl,--wrap=mscc_futex_wait"],
    "uneven_shrink": ["-Wl,--wrap=mscc_comm_prepare,--wrap=mscc_net_vote_end"],
    "stress_nodes": [
        "-Wl,--wrap=mscc_host_run_pipeline,--wrap=mscc_host_run_pairs",
        "-Wl,--wrap=mscc_has_cores_to_spare,--wrap=mscc_nic_of,--wrap=mscc_net_vote_begin",
    ],
}
FUSED, MOE = "kernels/entry/host_fused.c", "kernels/entry/host_moe.c"
HOOKS = {  # for the algorithms, by the first word of a program's name
    "stress": ["-DMSCC_TEST_JITTER", "-DMSCC_TEST_SPECS", "-DMSCC_FLAG_PERIOD=6u"],
    "traffic": ["-DMSCC_TEST_TRAFFIC"],
}


def compiler_for(sanitizer):
    if sanitizer == "fuzzer":
        return ["clang", *FUZZER]
    return [os.environ.get("CC", "cc"), *([] if sanitizer == "plain" else SANITIZERS[sanitizer])]


def nccl_folder():
    """NVIDIA's header and library, which come with torch."""
    folder = Path(sysconfig.get_path("purelib"), "nvidia/nccl")
    if not (folder / "include/nccl.h").exists():
        pytest.skip("needs NVIDIA's nccl.h")
    return folder


def flags_for(sanitizer):
    compiler, *sanitize = compiler_for(sanitizer)
    # Inlining all of the algorithms would take a sanitizer minutes to compile.
    quick = ["-O1", "-g1", "-w", *["-Dalways_inline=unused"] * bool(sanitize)]
    return [compiler, *description.C_FLAGS, f"-I{ROOT}/tests/native", *quick, *sanitize]


def headers():
    patterns = ("kernels/**/*.h", "csrc/**/*.h", "tests/native/**/*.h", "kernels/**/*.def")
    return description.files(*patterns, "csrc/**/*.def")


def cuda_headers():
    if not (nvcc := description.find_nvcc()):
        pytest.skip("needs CUDA's headers")
    return ["-isystem", description.cuda_include(nvcc)]


def compile_all(compile_c, sources):
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return list(pool.map(compile_c, sources))


def stand_in(sanitizer):
    """Builds the stand-in driver, and returns the folder that has it under both of its names."""
    folder = ROOT / "build" / sanitizer / "stand_in"
    flags = [*flags_for(sanitizer), *cuda_headers(), "-fPIC", "-fvisibility=hidden"]
    flags += ["-DMSCC_TEST_TRAFFIC", "-U_FORTIFY_SOURCE"]

    def compile_c(source):
        forced = description.algorithm_headers() if source.name == "kernels.c" else []
        command = [*flags, *forced, "-c", source]
        return description.make(folder / f"{source.stem}.o", [source, *headers()], command)

    sources = ("tests/native/mock_cuda/driver/*.c", "kernels/prims/host/co*.c", FUSED, MOE)
    objects = compile_all(compile_c, description.files(*sources))
    link = [*flags, "-shared", "-Wl,-soname,libcuda.so.1,-Bsymbolic-functions", *objects, "-ldl"]
    description.make(folder / "libcuda.so.1", objects, link)
    if not (nvml := folder / "libnvidia-ml.so.1").is_symlink():
        nvml.symlink_to("libcuda.so.1")
    return folder


def build(program, sanitizer, overlay=None):
    """Headers under `overlay` take the place of the project's, for the algorithms alone."""
    compiler, *flags = flags_for(sanitizer)
    inputs = headers()
    folder = ROOT / "build" / sanitizer
    (main,), kind = description.files(f"tests/native/*/{program}.c"), program.split("_")[0]

    with_driver = kind == "driver"
    for_driver = [*cuda_headers(), f'-DMSCC_FATBIN="{ROOT}/LICENSE"'] if with_driver else []
    sources, for_main = [main, *description.c_sources(with_driver)], for_driver
    if program == "driver_nccl":  # the loader would look for NVIDIA's library
        sources += [path for path in description.files("csrc/nccl/*.c") if path.stem != "loader"]
        for_main = [*for_driver, "-isystem", nccl_folder() / "include"]
    link_flags = LINK_FLAGS.get(program, LINK_FLAGS.get(kind, []))
    if sanitizer == "thread":
        sources.append(ROOT / "tests/native/stress/sendmsg_order.c")
        link_flags = [*link_flags, "-Wl,--wrap=sendmsg"]

    in_overlay = [f"-I{overlay}", f"-I{overlay}/kernels"] if overlay else []
    fused = (ROOT / FUSED, ROOT / MOE)

    def compile_c(source):
        name, extra, where = "-".join(source.relative_to(ROOT).parts) + ".o", [], folder
        if source == main or "cuda" in source.relative_to(ROOT).parts:
            extra = for_main if source == main else for_driver
        if kind in HOOKS and source in (main, ROOT / "kernels/entry/host.c", *fused):
            name, extra = f"{kind}-{name}", HOOKS[kind]
            if overlay and (source not in fused or "fused" in program):  # they compile slowly
                extra, where = [*extra, *in_overlay], overlay
        if source == ROOT / "kernels/entry/host.c":
            extra = [*extra, *description.algorithm_headers()]
        return description.make(
            where / name, [source, *inputs], [compiler, *extra, *flags, "-c", source]
        )

    objects = compile_all(compile_c, sources)
    if with_driver:
        objects.append(stand_in(sanitizer) / "libcuda.so.1")
    link = [compiler, *flags, *link_flags, *objects]
    return description.make((overlay or folder) / program, objects, link)


def library(target, overlay, reader):
    """libmscc.so for the CPU, in which the source `reader` takes headers from `overlay` first."""
    compiler, *flags = [*flags_for("plain"), "-fPIC", "-fvisibility=hidden"]

    def compile_c(source):
        name = "-".join(source.relative_to(ROOT).parts) + ".o"
        is_reader, where = source == ROOT / reader, ROOT / "build/plain"
        extra = [f"-I{overlay}"] * is_reader
        if source == ROOT / "kernels/entry/host.c":
            extra += description.algorithm_headers()
        command = [compiler, *extra, *flags, "-c", source]
        return description.make(
            (overlay if is_reader else where) / name, [source, *inputs], command
        )

    inputs = headers()
    objects = compile_all(compile_c, description.c_sources(False))
    description.make(target, objects, [compiler, *flags, "-shared", *objects, "-ldl"])


def without_randomisation():
    """A prefix for commands, since older sanitizers cannot always cope with random addresses."""
    prefix = ["setarch", "-R"] if shutil.which("setarch") else []
    if prefix and subprocess.run([*prefix, "true"], capture_output=True).returncode:
        return []
    return prefix


def run(program, *arguments, seconds=200, **variables):
    environment = {**os.environ, "TSAN_OPTIONS": "halt_on_error=1", **variables}
    if program.name.startswith("driver_"):
        environment["LD_LIBRARY_PATH"] = str(program.parent / "stand_in")
        environment.pop("CUDA_VISIBLE_DEVICES", None)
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
