"""The libraries build wherever torch's own wheels install."""

import os
import re
import subprocess

import pytest

from torch_mscc import _library

OLDEST_GLIBC = (2, 28)
# Newer headers turn calls of older functions into these.
RENAMED_BY_HEADERS = re.compile(r"__isoc23_\w+|[fl]?stat(at)?(64)?")


def glibc_symbols(library, which):
    listing = subprocess.check_output(["nm", "-D", f"--{which}-only", library], text=True)
    found = re.findall(r" (\w+)@+GLIBC_(\d+)\.(\d+)", listing)
    return [(name, (int(major), int(minor))) for name, major, minor in found]


@pytest.mark.parametrize("library", [_library.PATH, _library.NCCL_PATH], ids=["core", "nccl"])
def test_no_function_is_newer_than_the_oldest_glibc(library):
    compiler = os.environ.get("CC", "cc")
    libc = subprocess.check_output([compiler, "-print-file-name=libc.so.6"], text=True).strip()
    old = {name for name, version in glibc_symbols(libc, "defined") if version <= OLDEST_GLIBC}
    used = glibc_symbols(library, "undefined")
    newer = {name for name, version in used if version > OLDEST_GLIBC} - old
    assert used and not {name for name in newer if not RENAMED_BY_HEADERS.fullmatch(name)}
