"""Every parser of a peer's bytes or a user's file, under libFuzzer. FUZZ_RUNS makes it longer."""

import os
import shutil

import native_build
import planning
import pytest
from helpers import ROOT

TARGETS = sorted(path.stem for path in (ROOT / "tests/native/fuzz").glob("fuzz_*.c"))
RUNS = int(os.environ.get("FUZZ_RUNS", 5000))


def first_files(folder):
    for ranks in (2, 3, "1+2"):
        planning.saved(folder, ranks)
    shutil.copy(ROOT / "tests/stored/tuning-1.json", folder)
    return folder


@pytest.mark.parametrize("target", TARGETS)
def test_no_bytes_upset(target, tmp_path):
    native_build.require("fuzzer", tmp_path)
    reads_files = target == "fuzz_plans"
    options = (
        "-seed=1",
        f"-runs={RUNS}",
        "-len_control=0",
        *(
            ["-max_len=16384", first_files(tmp_path / "files")]
            if reads_files
            else ["-max_len=4096"]
        ),
        "-malloc_limit_mb=16",
        "-timeout=20",
        "-close_fd_mask=2",
        f"-artifact_prefix={tmp_path}/",
    )
    done = native_build.run(native_build.build(target, "fuzzer"), *options, seconds=100 + RUNS / 50)
    assert done.returncode == 0 and f"Done {RUNS} runs" in done.stderr, done.stderr[-5000:]
    print(target, next(line for line in done.stderr.splitlines() if "DONE" in line))
