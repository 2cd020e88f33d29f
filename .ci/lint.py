"""Runs ruff, mypy, clang-format, clang-tidy and layers.py. This Python's own tools come first."""

import importlib
import os
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from torch_mscc import _binding

description = importlib.import_module("setup")
files = description.files


def nccl_include() -> Path:
    """NVIDIA's header comes with torch."""
    return Path(sysconfig.get_path("purelib"), "nvidia/nccl/include")


def forced(source: Path) -> list[str]:
    if source.name == "kernels.c":
        return [*description.algorithm_headers(), "-DMSCC_TEST_TRAFFIC"]
    return list(description.algorithm_headers()) if source.parent.name == "entry" else []


def commands() -> list[list[object]]:
    folders = ("benchmarks", "csrc", "examples", "kernels", "tests")
    suffixes = ("c", "h", "cpp", "hpp", "cu", "cuh")
    native = files(*(f"{folder}/**/*.{suffix}" for folder in folders for suffix in suffixes))
    flags = [*description.C_FLAGS, f"-I{description.ROOT}/tests/native", '-DMSCC_FATBIN=""']
    for_driver = files(
        "csrc/*/cuda/**/*.c", "tests/native/mock_cuda/**/*.c", "tests/native/gpu/*.c"
    )
    programs = files(
        "csrc/nccl/*.c", "tests/native/*/*.c", "benchmarks/prediction.c", "examples/c/*.c"
    )
    sources = description.c_sources(with_cuda=False) + sorted({*programs} - {*for_driver})
    # By default the analyser follows 225,000 states of each function, which takes six minutes.
    flags += ["-Xclang", "-analyzer-config", "-Xclang", "max-nodes=30000"]
    if nvcc := description.find_nvcc():
        flags += ["-isystem", description.cuda_include(nvcc), "-isystem", nccl_include()]
        sources += for_driver
    binding = description.ROOT / "csrc/c10d"
    # The analyser would spend minutes in torch's headers, and the sources compile as one file.
    left_out = "-clang-analyzer-*,-bugprone-suspicious-include"
    tidy_binding = ["clang-tidy", "--quiet", f"--checks={left_out}", binding / "module.cpp"]
    return [
        [*tidy_binding, "--", *_binding.compile_flags(binding)],
        [sys.executable, "-m", "mypy"],
        [sys.executable, "-m", "ruff", "check", ".", ".ci"],
        [sys.executable, "-m", "ruff", "format", "--check", ".", ".ci"],
        ["clang-format", "--dry-run", "--Werror", *native],
        [sys.executable, description.ROOT / ".ci/layers.py"],
        *(["clang-tidy", "--quiet", source, "--", *flags, *forced(source)] for source in sources),
    ]


def passes(command: list[object]) -> bool:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        print(done.stdout + done.stderr, flush=True)
    return done.returncode == 0


if __name__ == "__main__":
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        sys.exit(not all(list(pool.map(passes, commands()))))
