"""Every parser of a peer's bytes, under libFuzzer. FUZZ_RUNS makes it a longer run."""

import os

import native_build
import pytest
from helpers import ROOT

TARGETS = sorted(path.stem for path in (ROOT / "tests/native").glob("fuzz_*.c"))
RUNS = int(os.environ.get("FUZZ_RUNS", 5000))


@pytest.mark.parametrize("target", TARGETS)
def test_no_bytes_upset(target, tmp_path):
    native_build.require("fuzzer", tmp_path)
    options = (
        "-seed=1",
        f"-runs={RUNS}",
        "-len_control=0",
        "-max_len=4096",
        "-malloc_limit_mb=16",
        "-timeout=20",
        "-close_fd_mask=2",
        f"-artifact_prefix={tmp_path}/",
    )
    done = native_build.run(native_build.build(target, "fuzzer"), *options, seconds=100 + RUNS / 50)
    assert done.returncode == 0 and f"Done {RUNS} runs" in done.stderr, done.stderr[-5000:]
    print(target, next(line for line in done.stderr.splitlines() if "DONE" in line))
