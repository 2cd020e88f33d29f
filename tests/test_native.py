"""The C core and the algorithms, under ThreadSanitizer and AddressSanitizer."""

import native_build
import pytest
from helpers import ROOT


@pytest.fixture(params=native_build.SANITIZERS)
def passes(request, tmp_path):
    native_build.require(request.param, tmp_path)

    def run(program, *arguments):
        done = native_build.run(native_build.build(program, request.param), *arguments)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


@pytest.mark.parametrize(
    ("seed", "ranks", "teams", "calls"),
    [
        (1, 2, 4, 2000),
        (2, 3, 3, 1500),
        (3, 4, 2, 1000),
        (4, 8, 2, 300),
        (5, 16, 2, 80),
        (6, 1, 3, 300),
    ],
)
def test_collectives_survive_stress(passes, seed, ranks, teams, calls):
    words = passes("stress_collectives", seed, ranks, teams, calls).split()
    taken = {path for path, count in zip(words[::2], words[1::2], strict=True) if int(count)}
    assert taken >= ({"one_shot", "two_shot", "direct", "staged"} if ranks > 1 else {"one_shot"})


@pytest.mark.parametrize(("seed", "ranks", "batches"), [(1, 2, 200), (2, 4, 60)])
def test_transfers_survive_stress(passes, seed, ranks, batches):
    assert passes("stress_transfers", seed, ranks, batches) == f"{batches} batches\n"


def test_the_c_interface_works_without_torch(passes):
    assert passes("api") == "passed\n"


def test_the_channel_cache_keeps_its_promises(passes):
    assert passes("cache") == "passed\n"


PRIMITIVES, PROTOCOL = "kernels/host/primitives.h", "kernels/protocol.h"
MUTATIONS = {  # the file, what to change in it, and into what
    "acquire": (PRIMITIVES, "__ATOMIC_ACQUIRE", "__ATOMIC_RELAXED"),
    "release": (PRIMITIVES, "__ATOMIC_RELEASE", "__ATOMIC_RELAXED"),
    "acquire of a greeting": (PRIMITIVES, "mscc_load_acquire(at + 1)", "mscc_load_relaxed(at + 1)"),
    "release of a greeting": (PRIMITIVES, "mscc_store_release(at + 1", "mscc_store_relaxed(at + 1"),
    "acquire of a signal": (PROTOCOL, "mscc_load_acquire(&signals", "mscc_load_relaxed(&signals"),
    "release of a signal": (
        PROTOCOL,
        "mscc_store_release(&mscc_half",
        "mscc_store_relaxed(&mscc_half",
    ),
    "acquire of a ring": ("kernels/ring.h", "mscc_load_acquire", "mscc_load_relaxed"),
    "release of a ring": ("kernels/ring.h", "mscc_store_release", "mscc_store_relaxed"),
    "wipe before flags wrap": (PROTOCOL, "team->flag >= MSCC_FLAG_PERIOD - 1", "false"),
}


@pytest.mark.parametrize("name", MUTATIONS)
def test_the_stress_tests_notice_a_weakened_protocol(name, tmp_path):
    """One GPU could not show these faults."""
    native_build.require("thread", tmp_path)
    path, before, after = MUTATIONS[name]
    source = (ROOT / path).read_text()
    assert before in source
    (tmp_path / path).parent.mkdir(parents=True)
    (tmp_path / path).write_text(source.replace(before, after))
    program, *arguments = (
        ("stress_transfers", 1, 2, 200) if "ring" in name else ("stress_collectives", 1, 2, 4, 2000)
    )
    done = native_build.run(native_build.build(program, "thread", tmp_path), *arguments)
    assert "WARNING: ThreadSanitizer" in done.stderr or "does not hold" in done.stderr
