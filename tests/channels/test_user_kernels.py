"""Our buffers, the compiler of users' kernels, and what the installed headers compile to."""

import ctypes
import gc
import os
import re
import subprocess
from unittest import mock

import native_build
import numpy as np
import pytest
import torch
from channeling import kernel
from helpers import ROOT

import torch_mscc
from torch_mscc import _abi, _library
from torch_mscc._channels import compiler


@pytest.mark.ranks(2)
def test_a_raw_buffer_is_zeroed_and_lives_as_long_as_its_tensors(device):
    kind = torch_mscc.RawGpuBuffer if device == "cuda" else torch_mscc.RawHostBuffer
    buffer = kind(1002)
    address, tensor = buffer.data(), torch.from_dlpack(buffer.to_dlpack(data_type="torch.bfloat16"))
    assert buffer.bytes() == 1002 and (device == "cpu" or buffer.device_id() == tensor.get_device())
    assert (tensor.data_ptr(), tensor.shape, tensor.dtype) == (address, (501,), torch.bfloat16)
    assert tensor.device.type == device and not tensor.any()
    assert buffer.tensor(torch.int16, [3, 167]).shape == (3, 167)
    with pytest.raises(ValueError, match="no whole number"):
        buffer.to_dlpack(torch.float32)
    with pytest.raises(ValueError, match="0 bytes"):
        kind(0)
    with pytest.raises((ValueError, RuntimeError), match=r"cannot allocate|out of memory"):
        kind(1 << 45 if device == "cpu" else 1 << 38)
    assert torch_mscc.zeros((2, 3), device=device).shape == (2, 3)
    del buffer
    gc.collect()
    assert tensor.fill_(1).float().sum().item() == 501
    del tensor
    gc.collect()
    with pytest.raises(ValueError, match="not from mscc_alloc, or has been freed"):
        _abi.call("free", address)


@pytest.mark.ranks(2)
def test_arguments_reach_a_kernel_or_are_refused(device):
    echo, out = kernel("echo", device), torch.zeros(6, dtype=torch.float64, device=device)
    good = [out, -3, 2**63, 0.5, np.float64(0.1), [ctypes.c_int16(-7), np.int16(8)]]
    echo(*good)
    assert out.tolist() == [-3, 2**63, 0.5, 0.1, -7, 8]
    echo(out, np.int64(3), True, 2, np.float32(0.5), bytes(4))
    assert out.tolist() == [3, 1, 2, 0.5, 0, 0]
    for index, wrong, message in [
        (2, 3.0, "no float or double"),
        (4, out, "must be a number"),
        (1, 256, "argument 2 of echo is 256, which does not fit"),
        (5, b"abc", "has 3 bytes, but its parameter has 4"),
        (0, "text", "give a tensor"),
        (0, out[::2], "not contiguous"),
        *[(0, torch.zeros(6), "is not on cuda")] * (device == "cuda"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            echo(*good[:index], wrong, *good[index + 1 :])
    with pytest.raises(TypeError, match="takes 6 arguments, not 1"):
        echo(out)


@pytest.mark.ranks(2)
def test_a_kernel_is_compiled_again_only_when_what_it_includes_changes(device, tmp_path):
    (folder := tmp_path / f"rank {os.getpid()}").mkdir()
    (source := folder / "store.cu").write_text(
        '#include <mscc_device.h>\n#include "value.h"\nMSCC_GLOBAL store(int *at) { *at = N * M; }'
    )

    def result():
        store = torch_mscc.compile_kernel(source, "store", defines={"M": 10}, device=device)
        store(out := torch.zeros(1, dtype=torch.int32, device=device))
        return out.item()

    with mock.patch.dict(os.environ, TORCH_EXTENSIONS_DIR=str(tmp_path)):
        for value in (1, 2):
            (folder / "value.h").write_text(f"#define N {value}")
            assert result() == 10 * value
        with mock.patch.dict(os.environ, CXX="/none", CUDA_HOME="/none"):
            assert result() == 20
            (folder / "value.h").write_text("")
            with pytest.raises(RuntimeError, match="cannot run /none"):
                result()
        with pytest.raises(ValueError, match=r"(?s)does not compile.*store\.cu.*N"):
            result()
        with pytest.raises(ValueError, match=r"pathlib\.Path"):
            torch_mscc.compile_kernel(str(source), "store")


def cuda_tool(name):
    nvcc = native_build.description.find_nvcc()
    if not nvcc or not nvcc.with_name(name).exists():
        pytest.skip(f"needs {name}")
    return nvcc.with_name(name)


@pytest.mark.parametrize("architecture", [80, 90, 120])
def test_users_kernels_compile_for_a_gpu_without_warnings(architecture):
    if f"sm_{architecture}" not in subprocess.getoutput(f"{cuda_tool('nvcc')} --list-gpu-code"):
        pytest.skip("needs a newer nvcc")
    options = ["--Werror=all-warnings", "-DRANKS=4", "-DCAPACITY=64"]
    source = "".join(
        f'#include "{ROOT / name}"\n'
        for name in ("tests/support/channel_kernels.cu", "examples/custom_all_reduce.cu")
    )
    entries = compiler.compile_source(source, "echo", architecture, options).entries
    assert " ".join(f"{kind}{size}" for kind, size in entries["echo"]) == "u8 u1 u8 f4 f8 b4"
    assert entries["use_memory"][0].size == ctypes.sizeof(_abi.MemoryChannel)
    assert entries["use_port"][0].size == ctypes.sizeof(_abi.PortChannel)
    assert entries["use_semaphore"][0].size == ctypes.sizeof(_abi.SemaphoreHandle)


def test_a_text_is_compiled_again_for_a_gpu_when_a_header_changes(tmp_path, monkeypatch):
    cuda_tool("nvcc")
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    text = f'#include "{tmp_path}/kind.h"\nextern "C" __global__ void f(KIND) {{}}'
    for kind, size in [("int", 4), ("long", 8)]:
        (tmp_path / "kind.h").write_text(f"#define KIND {kind}")
        compiled = compiler.compile_source(text, "f", 80, [])
        assert compiled.entries["f"][0].size == size
    monkeypatch.setenv("CUDA_HOME", "/none")
    assert compiler.compile_source(text, "f", 80, []) == compiled
    compiled.path.unlink()
    with pytest.raises(RuntimeError, match="cannot run"):
        compiler.compile_source(text, "f", 80, [])


def test_the_switch_all_reduces_compile_to_multimem_instructions(tmp_path):
    dtypes = {"FLOAT16": "acc::f32.v4.f16x2", "BFLOAT16": "acc::f32.v4.bf16x2", "FLOAT32": "v4.f32"}
    kernels = (
        f"""extern "C" __global__ void {dtype}(const __grid_constant__ mscc_switch_call step) {{
            mscc_team team = {{&step.call, &block_shared, {{MSCC_{dtype}, 8}}, blockIdx.x}};
            mscc_run_switch(&team, &step);
        }}"""
        for dtype in dtypes
    )
    (source := tmp_path / "uses.cu").write_text(
        "\n".join(['#include "kernels/nvls/all_reduce.h"', *kernels])
    )
    command = [cuda_tool("nvcc"), *native_build.description.NVCC_FLAGS, "-w", "-arch=sm_90"]
    subprocess.run([*command, "-cubin", "--keep", source], check=True, cwd=tmp_path)
    bodies = (tmp_path / "uses.ptx").read_text().split(".entry")[1:]
    for kind, body in zip(dtypes.values(), bodies, strict=True):
        assert set(re.findall(r"(multimem\S+|fence\.proxy[.\w]+)", body)) == {
            f"multimem.ld_reduce.relaxed.sys.global.add.{kind}",
            "multimem.st.relaxed.sys.global.v4.f32",
            "multimem.st.relaxed.sys.global.b64",
            "fence.proxy.alias",
        }


def test_python_has_the_layout_of_every_struct(tmp_path):
    structs = {
        "comm_options": _abi.CommOptions,
        "call_options": _abi.CallOptions,
        "invocation": _abi.Invocation,
        "algorithm": _abi.Algorithm,
        "launch_options": _abi.LaunchOptions,
        "transfer": _abi.Transfer,
        "setting": _abi.Setting,
        "switch_channel": _abi.SwitchChannel,
    }
    facts = []
    for name, struct in structs.items():
        facts.append(f"sizeof(mscc_{name}) == {ctypes.sizeof(struct)}")
        for field, _ in getattr(struct, "_fields_", ()):
            member = (
                f"block.{field}" if name == "transfer" and field in ("data", "count") else field
            )
            offset = getattr(struct, field).offset
            facts.append(f"offsetof(mscc_{name}, {member}) == {offset}")
    for dtype in torch_mscc.DataType:
        facts.append(f"MSCC_{dtype.name.upper()} == {dtype.value}")
    for op in set(torch_mscc.ReduceOp) - {torch_mscc.ReduceOp.NOP}:
        facts.append(f"MSCC_{op.name} == {op.value}")
    lines = ["#include <mscc.h>", *(f'_Static_assert({fact}, "{fact}");' for fact in facts)]
    command = [os.environ.get("CC", "cc"), "-fsyntax-only", f"-I{_library.INCLUDE}", "-xc", "-"]
    subprocess.run(command, input="\n".join(lines), text=True, check=True)


@pytest.mark.parametrize("language", ["c", "c++"])
def test_each_public_header_compiles_by_itself(language):
    headers = sorted(_library.INCLUDE.glob("mscc*.h"))
    assert _library.INCLUDE / "mscc.h" in headers
    command = [os.environ.get("CC", "cc"), "-fsyntax-only", f"-I{_library.INCLUDE}", "-x", language]
    for header in headers:
        subprocess.run([*command, "-include", header, os.devnull], check=True)


def test_python_has_the_parameters_of_every_function():
    headers = "".join(path.read_text() for path in _library.INCLUDE.glob("mscc*.h"))
    declared = dict(re.findall(r"MSCC_API [^(;]*?\bmscc_(\w+)\(([^;]*?)\);", headers))

    unsigned = ("uint32_t", "unsigned", "mscc_medium")

    def letter(parameter):
        if "*" in parameter or "visitor" in parameter:
            return "p"
        kind = parameter.split()[0]
        return {"size_t": "z", "uint64_t": "z", "int64_t": "l"}.get(
            kind, "u" if kind in unsigned else "i"
        )

    for name, (letters, _) in _abi.PROTOTYPES.items():
        parameters = [each for each in declared[name].split(",") if each != "void"]
        assert letters == "".join(map(letter, parameters)), name
