"""libmscc_nccl.so, as programs that were built for NCCL meet it."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import native_build
import planning
import pytest
import torch
import torch.distributed as dist
from helpers import ROOT, TORCHRUN, python

from torch_mscc import _launch, _library, _run

LAYER = _library.NCCL_PATH
RUN = ("-m", "torch_mscc", "run")


def symbols(library, which):
    listing = subprocess.check_output(["nm", "-D", f"--{which}-only", library], text=True)
    return set(re.findall(r" (nccl\w+)$", listing, re.MULTILINE))


def preloaded(*command, **variables):
    environment = _run.preloading(LAYER, os.environ | variables)
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def compile_c(*arguments):
    subprocess.run([os.environ.get("CC", "cc"), *map(str, arguments)], check=True)


def test_every_symbol_that_torch_imports_is_exported():
    if not dist.is_nccl_available():
        pytest.skip("needs a torch with NCCL")
    libraries = Path(torch.__file__).parent.glob("lib/*.so")
    imported = set().union(*(symbols(library, "undefined") for library in libraries))
    assert "ncclAllReduce" in imported and imported - symbols(LAYER, "defined") == set()


def test_every_symbol_that_cupy_imports_is_exported():
    if not (spec := importlib.util.find_spec("cupy_backends")):
        pytest.skip("needs CuPy")
    (module,) = Path(spec.submodule_search_locations[0]).glob("cuda/libs/nccl.*.so")
    imported = symbols(module, "undefined")
    assert "ncclSend" in imported and imported - symbols(LAYER, "defined") == set()


def test_every_function_of_nvidias_library_is_exported():
    theirs = symbols(native_build.nccl_folder() / "lib/libnccl.so.2", "defined")
    assert theirs - symbols(LAYER, "defined") <= {"ncclResetDebugInitInternal"}


def test_the_manual_lists_every_function_and_variable():
    page = (ROOT / "docs/nccl.md").read_text()
    source = (ROOT / "csrc/nccl/variables.c").read_text()
    names = symbols(LAYER, "defined") | set(re.findall(r'"(NCCL_\w+)"', source))
    assert names - set(re.findall(r"`(\w+)`", page)) == set()


def test_every_way_to_load_nccl_gives_ours():
    path = native_build.nccl_folder() / "lib/libnccl.so.2"
    program = f"""
import ctypes, torch
for name in (None, "libnccl.so", "libnccl.so.2", "libnccl.so.2.27.7", {str(path)!r}):
    ctypes.CDLL(name).ncclGetVersion(ctypes.byref(version := ctypes.c_int()))
    assert version.value == 23200, name
assert "/libnccl.so" not in open("/proc/self/maps").read()
"""
    python(*RUN, sys.executable, "-c", program)


def test_other_libraries_are_still_found_by_their_callers_runpath(tmp_path):
    (tmp_path / "empty.c").write_text("int empty;")
    (tmp_path / "main.c").write_text(
        '#include <dlfcn.h>\nint main(void) { return !dlopen("libbeside.so", RTLD_NOW); }'
    )
    compile_c("-shared", tmp_path / "empty.c", "-o", tmp_path / "libbeside.so")
    runpath = "-Wl,--enable-new-dtags,-rpath,$ORIGIN"
    compile_c(tmp_path / "main.c", runpath, "-ldl", "-o", tmp_path / "main")
    assert preloaded(tmp_path / "main") == ""


def test_run_passes_on_arguments_status_and_earlier_preloads():
    script = 'echo "$LD_PRELOAD $1"; exit 7'
    done = python(
        *RUN, "sh", "-c", script, "-", "--help", env={"LD_PRELOAD": "libm.so.6"}, check=False
    )
    assert (done.returncode, done.stdout) == (7, f"libm.so.6:{LAYER} --help\n")


def test_run_drops_a_preloaded_nccl():
    assert _run.preloading(LAYER, {"LD_PRELOAD": "/new/libnccl.so.2"})["LD_PRELOAD"] == str(LAYER)


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [((), 2, "name a command"), (("--", "no-such"), 127, "no-such: No such file")],
)
def test_run_names_a_bad_command(command, status, message):
    done = python(*RUN, *command, check=False)
    assert done.returncode == status and message in done.stdout


def test_the_library_may_lie_in_a_folder_with_a_blank(tmp_path):
    (folder := tmp_path / "my libraries").mkdir()
    for library in (LAYER, _library.PATH):
        shutil.copy(library, folder)
    environment = _run.preloading(folder / LAYER.name, os.environ)
    maps = subprocess.check_output(["cat", "/proc/self/maps"], env=environment, text=True)
    assert f"{folder}/libmscc_nccl.so" in maps and f"{folder}/libmscc.so" in maps


@pytest.mark.parametrize(("level", "prints"), [("", 0), ("NONE", 0), ("VERSION", 1), ("info", 1)])
def test_nccl_debug_says_what_serves_the_program(level, prints):
    program = "import ctypes as c; c.CDLL(None).ncclGetUniqueId(c.create_string_buffer(128))"
    output = preloaded(sys.executable, "-c", program, NCCL_DEBUG=level)
    assert output.count("NCCL version 2.32.0 is served by libmscc") == prints


@pytest.mark.parametrize(("sanitizer", "ranks"), [("address", 4), ("thread", 2)])
def test_a_c_program_gets_right_values_on_a_stand_in_driver(sanitizer, ranks, tmp_path):
    native_build.require(sanitizer, tmp_path)
    assert native_build.output_of("driver_nccl", sanitizer, ranks) == "passed\n"


def run_gpu_program(name, folder, *arguments, **variables):
    nccl, program = native_build.nccl_folder(), folder / name
    command = [native_build.description.find_nvcc(), ROOT / f"tests/native/gpu/{name}.c"]
    command += [f"-I{ROOT}/tests/native", "-o", program]
    command += [f"-I{nccl}/include", f"-I{_library.INCLUDE}", f"-L{nccl}/lib", "-l:libnccl.so.2"]
    subprocess.run([*command, _library.PATH, f"-Xlinker=-rpath={LAYER.parent}"], check=True)
    return preloaded(program, *map(str, arguments), MSCC_TIMEOUT="20 s", **variables)


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [2, 4])
def test_a_c_program_gets_right_values(ranks, tmp_path):
    assert "passed\n" in run_gpu_program(
        "gpu_nccl", tmp_path, ranks, CUDA_DEVICE_MAX_CONNECTIONS="8"
    )


@pytest.mark.gpu
@pytest.mark.alone
def test_one_thread_drives_two_ranks_of_each_node_through_a_gibibyte_in_few_kernels(tmp_path):
    print(output := run_gpu_program("gpu_nodes", tmp_path))
    assert "passed\n" in output, output


@pytest.mark.gpu
def test_a_c_program_that_captures_replays_and_destroys_always_ends_cleanly(tmp_path):
    output = run_gpu_program("gpu_exit", tmp_path, "clean", 200, 4)
    assert "400 of 400 ranks ended cleanly" in output and "error" not in output, output


@pytest.mark.gpu
def test_a_failed_calls_stream_stays_busy_until_a_c_program_aborts(tmp_path):
    assert "2 of 2 ranks ended cleanly" in run_gpu_program("gpu_exit", tmp_path, "polls", 1)


@pytest.mark.gpu
@pytest.mark.kills
def test_a_c_program_is_ended_before_it_reads_a_failed_calls_output(tmp_path):
    output = run_gpu_program("gpu_exit", tmp_path, "reads", 1)
    assert "0 of 2 ranks ended cleanly" in output and not re.search(r"^read ", output, re.MULTILINE)
    assert "it would use the output of a failed call" in output and "ranks disagree" in output


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [2, 4])
def test_the_inference_example_goes_direct_under_torchs_nccl_backend(ranks):
    command = (*TORCHRUN, f"--nproc-per-node={ranks}", "examples/graph_inference.py", "nccl")
    assert "by algorithm: {'direct': 20}" in python(*RUN, sys.executable, *command).stdout


@pytest.mark.gpu
def test_a_plan_serves_torchs_nccl_backend(tmp_path):
    planning.program("ring").compile(2).save(plan := tmp_path / "ring.json")
    command = (*TORCHRUN, "--nproc-per-node=2", "examples/graph_inference.py", "nccl")
    output = python(*RUN, sys.executable, *command, env={"MSCC_PLANS": str(plan)}).stdout
    assert "by algorithm: {'plan': 20}" in output


@pytest.mark.gpu
def test_the_cupy_example_computes_while_a_receive_waits():
    if not all(map(importlib.util.find_spec, ("cupy", "mpi4py"))) or not shutil.which("mpirun"):
        pytest.skip("needs CuPy, mpi4py and mpirun")
    output = python(*RUN, *_launch.mpirun(2), sys.executable, "examples/cupy_send_recv.py").stdout
    assert "while its receive was pending" in output and output.count("is done") == 2
