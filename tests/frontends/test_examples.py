"""The examples check their own results. Three ranks are more than some machines have GPUs."""

import json
import os
import shutil
import subprocess

import pytest
from helpers import ROOT, free_port, launch, python, torchrun

from torch_mscc import _library


def only(device):
    return {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}


def two_and_four(test):
    """On a GPU. Three ranks do for the CPU."""
    cases = [("cpu", 3), *(pytest.param("cuda", n, marks=pytest.mark.gpu) for n in (2, 4))]
    return pytest.mark.parametrize(("where", "ranks"), cases)(test)


@pytest.mark.parametrize("example", ["ddp_transformer", "fsdp2"])
def test_training_matches_one_process(device, example):
    output = launch(3, f"examples/{example}.py", preload="torch._dynamo", env=only(device)).stdout
    assert f"3 ranks on {device}" in output and "the weights match" in output


@pytest.mark.gpu
@pytest.mark.parametrize("expandable", [False, True])
def test_every_replay_of_the_inference_example_goes_direct(expandable):
    allocator = {"PYTORCH_CUDA_ALLOC_CONF": f"expandable_segments:{expandable}"}
    output = torchrun(4, "examples/graph_inference.py", env=allocator).stdout
    assert "by algorithm: {'direct': 20}" in output


def test_a_mixture_of_experts_trains_like_one_process_and_then_decodes(device):
    example = "examples/mixture_of_experts.py"
    output = launch(3, example, preload="torch._dynamo", env=only(device)).stdout
    assert f"3 ranks on {device} have one process's weights" in output
    assert f"decoding are right{', in a graph' * (device == 'cuda')}" in output


@pytest.mark.gpu
def test_tensor_parallel_decoding_matches_one_process():
    assert (
        "32 replayed steps on 3 ranks match"
        in torchrun(3, "examples/tensor_parallel_decoding.py").stdout
    )


@pytest.mark.kills
def test_training_resumes_after_a_rank_is_killed(device, tmp_path):
    command = ("--max-restarts=1", "examples/restart.py", tmp_path / "weights.pt")
    output = torchrun(2, *command, env=only(device)).stdout
    assert "resuming at step 20" in output
    assert f"the weights are those of an undisturbed run, on {device}" in output


@pytest.mark.kills
def test_training_goes_on_without_a_killed_rank(device):
    done = launch(3, "examples/shrink.py", env=only(device), check=False)
    assert f"2 ranks finished on {device}, and the weights match" in done.stdout
    assert done.returncode == 1 and "rank 0 ended with status -9" in done.stdout


def patched_shrink_example(folder, patch):
    (program := folder / "patched.py").write_text(f"""
import os, signal, sys, unittest.mock
import torch.distributed as dist
sys.path.insert(0, "examples")
import shrink
{patch}
shrink.main()
""")
    return program


@pytest.mark.kills
@pytest.mark.parametrize("call", ["shrink_group", "all_gather_object"])
def test_training_goes_on_though_a_second_rank_dies_as_survivors_regroup(device, call, tmp_path):
    die = "lambda *_: os.kill(os.getpid(), signal.SIGKILL)"
    program = patched_shrink_example(tmp_path, f"if os.environ['RANK'] == '2': dist.{call} = {die}")
    done = launch(4, program, env=only(device), check=False)
    assert f"2 ranks finished on {device}, and the weights match" in done.stdout
    assert done.returncode == 2 and "rank 2 ended with status -9" in done.stdout


def test_training_ends_if_shrinking_keeps_failing(tmp_path):
    patch = "dist.shrink_group = unittest.mock.Mock(side_effect=dist.DistBackendError('no answer'))"
    done = launch(2, patched_shrink_example(tmp_path, patch), env=only("cpu"), check=False)
    assert "rank 1 ended with status 1" in done.stdout and "no answer" in done.stdout


@two_and_four
def test_the_tutorial_moves_data_through_port_channels(where, ranks):
    cells = json.loads((ROOT / "examples/port_channels.ipynb").read_text())["cells"]
    code = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    output = python("-c", code, env={"RANKS": str(ranks), **only(where)}).stdout
    assert output.count(f"has all {ranks} rows on {where}") == ranks


@two_and_four
def test_a_communicator_class_picks_algorithms_by_name(where, ranks):
    pytest.importorskip("netifaces")
    output = launch(ranks, "examples/custom_communicator.py", free_port(), env=only(where)).stdout
    assert "4194304 elements are right with default_allreduce_" in output
    assert output.count(f"on {where}") == 3


@two_and_four
def test_a_users_kernel_serves_all_reduce(where, ranks):
    assert len((ROOT / "examples/custom_all_reduce.cu").read_text().splitlines()) < 60
    output = launch(ranks, "examples/custom_all_reduce.py", env=only(where)).stdout
    assert f"the kernel is right on {ranks} ranks on {where}" in output
    assert where == "cpu" or "also in a graph" in output


def test_a_users_fused_kernel_runs_as_a_collective(device):
    assert len((ROOT / "examples/fused_bias_gelu.cu").read_text().splitlines()) < 60
    output = launch(3, "examples/fused_bias_gelu.py", env=only(device)).stdout
    assert "matches all_reduce and GELU on 3 ranks" in output


@pytest.mark.parametrize("tool", ["pkg-config", "cmake"])
def test_the_c_example_builds_against_the_installed_library(tool, tmp_path):
    if not shutil.which(tool):
        pytest.skip(f"needs {tool}")
    prefix = _library.PACKAGE
    script = {
        "pkg-config": 'cc -Wall -Werror "$0/ring.c" $(pkg-config --cflags --libs mscc) -o ring',
        "cmake": 'cmake -S "$0" -B . && cmake --build .',
    }[tool]
    paths = {"PKG_CONFIG_PATH": f"{prefix}/lib/pkgconfig", "CMAKE_PREFIX_PATH": str(prefix)}
    command = ["sh", "-c", f"{script} && ./ring", ROOT / "examples/c"]
    done = subprocess.run(
        command, cwd=tmp_path, env=os.environ | paths, capture_output=True, text=True, timeout=100
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("the sum is 6") == 3
