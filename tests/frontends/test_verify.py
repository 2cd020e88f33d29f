"""python -m torch_mscc verify"""

import os
import re
import shutil
import socket

import native_build
import pytest
from helpers import ALGORITHMS, ROOT, python, torchrun

from torch_mscc._verify.report import anonymous

VERIFY = ("-m", "torch_mscc", "verify", "--seconds=1")


def test_a_sound_machine_passes_and_the_report_is_what_was_printed(device, tmp_path):
    file = tmp_path / "report.txt"
    settings = {"MSCC_ALGORITHM": "push", "MSCC_ALGORITM": "push"}
    printed = python(*VERIFY, f"--device={device}", "--out", file, env=settings).stdout
    report = file.read_text()
    assert {*report.splitlines()} <= {*printed.splitlines()}
    assert re.search(r"\nPASSED: all values are right\. .*\n$", report)
    assert re.search("MSCC_ALGORITHM +is ignored.*\n +MSCC_ALGORITM +is not a setting", report)
    for algorithm in ALGORITHMS:
        is_idle = algorithm == "two_level" or (algorithm, str(device)) == ("direct", "cpu")
        assert re.search(rf"algorithm {algorithm} +{'not used' if is_idle else 'right'}", report)
    for test in ("flag against data", "torn packets", "reuse of scratch"):
        assert re.search(rf"\n  {test}, \D+ [1-9][\d,]+ words are right", report)
    assert "the model: " in report


def test_a_cluster_passes_under_torchrun_and_its_report_names_no_host(tmp_path):
    script, file = tmp_path / "rank.py", tmp_path / "report.txt"
    script.write_text(
        "import os, runpy\n"
        "os.environ['MSCC_HOST_ID'] = f'secret{int(os.environ[\"RANK\"]) // 2}'\n"
        "runpy.run_module('torch_mscc', run_name='__main__')\n"
    )
    torchrun(4, script, *VERIFY[2:], "--device=cpu", "--out", file)
    report = file.read_text()
    assert "4 ranks on 2 nodes" in report and "torn packets, network" in report
    assert "\nPASSED" in report
    assert not re.search(rf"secret|127\.0|\b{re.escape(socket.gethostname())}\b", report)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("cannot reach 10.1.2.3:29500: refused", "cannot reach <address>: refused"),
        ("at [fe80::1%eth0]:80, or 2001:db8::2.", "at [<address>]:80, or <address>."),
        ("gpu-7.corp.example and gpu-70", "<host> and gpu-70"),
        ("/home/ann lee/my plans/a.json and /b/c", ".../a.json and .../c"),
        ("/home/ann/table.json is for 0000:1A:00.0", ".../table.json is for 0000:1A:00.0"),
    ],
)
def test_an_error_loses_its_hosts_and_addresses(text, expected):
    assert anonymous(text, ["gpu-7", ""]) == expected


def on_stand_in(machine, file):
    from torch_mscc import _library

    if not _library.has_cuda():
        pytest.skip("needs a build with CUDA")
    folder = native_build.stand_in("plain")
    variables = {
        "STAND_IN_MACHINE": machine,
        "CUDA_VISIBLE_DEVICES": "1,2",
        "LD_PRELOAD": str(folder / "libcuda.so.1"),
        "LD_LIBRARY_PATH": os.pathsep.join([str(folder), os.environ.get("LD_LIBRARY_PATH", "")]),
    }
    return python(*VERIFY, "--out", file, env=variables, check=False)


def test_a_stand_in_with_nvlink_passes(tmp_path):
    done = on_stand_in("switch", file := tmp_path / "report.txt")
    assert done.returncode == 0, done.stdout
    assert "to rank 1: NVLink 4" in file.read_text() and "ran as direct" in file.read_text()


def test_a_stand_in_that_drops_data_fails(tmp_path):
    done = on_stand_in("drops_data", file := tmp_path / "report.txt")
    assert done.returncode == 1
    assert "\nFAILED: peer access of ranks 0 and 1. " in file.read_text()


def test_a_build_that_sends_a_flag_before_its_data_fails(tmp_path):
    ring, before = "kernels/p2p/ring.h", "    mscc_copy(MSCC_WHOLE_TEAM, "
    early = (
        "if (direction == MSCC_SEND) mscc_store_release(&remote->end[0].bytes, position + step);"
    )
    source = (ROOT / ring).read_text()
    assert before in source
    (tmp_path / ring).parent.mkdir(parents=True)
    (tmp_path / ring).write_text(source.replace(before, early + before))
    package = tmp_path / "torch_mscc"
    shutil.copytree(ROOT / "torch_mscc", package, ignore=shutil.ignore_patterns("lib", "src"))
    native_build.library(package / "lib/libmscc.so", tmp_path, "csrc/p2p/tag_match.c")
    options = {"env": {"PYTHONPATH": str(tmp_path)}, "cwd": tmp_path, "check": False}
    done = python(*VERIFY[:3], "--seconds=3", "--device=cpu", **options)
    assert done.returncode == 1
    verdict = (tmp_path / "mscc-verify.txt").read_text().splitlines()[-1]
    assert verdict.startswith("FAILED") and "flag against data, shared memory" in verdict


@pytest.mark.parametrize(
    ("option", "complaint"),
    [
        ("--seconds=0", "not a positive number"),
        (f"--out={__file__}/report.txt", "cannot write a file"),
        ("--out=/dev/full", "No space left"),
    ],
)
def test_a_bad_option_is_named(option, complaint):
    done = python(*VERIFY, option, check=False)
    assert done.returncode == 2 and complaint in done.stdout


def test_a_rank_that_dies_is_named_and_leaves_no_earlier_verdict(tmp_path):
    (file := tmp_path / "report.txt").write_text("PASSED")
    (tmp_path / "sitecustomize.py").write_text(
        "import os\nif os.environ.get('RANK') == '0': os.kill(os.getpid(), 9)\n"
    )
    options = {"env": {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"}, "check": False}
    done = python(*VERIFY, "--device=cpu", "--out", file, **options)
    assert done.returncode == 1 and "rank 0 has died: Killed" in done.stdout
    assert file.read_text().startswith("FAILED")
