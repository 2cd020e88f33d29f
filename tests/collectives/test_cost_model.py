"""The cost model: its formulas against the bytes that really cross, and what follows from it."""

import subprocess

import native_build
import pytest
from helpers import ALGORITHMS, ROOT


def formula(operation, algorithm, ranks, block):
    """The bytes that cross in all, and one way on the busiest link. Flags double a packet."""
    peers, each = ranks - 1, block * (2 if algorithm.endswith("shot") else 1)
    sliced = algorithm != "one_shot"
    match operation:
        case "all_reduce" if algorithm == "two_level":  # float32 goes across, and bfloat16 back
            return 2 * (ranks - 2) * each + 3 * each, 2 * each
        case "all_reduce" if sliced:
            return 2 * peers * each, 2 * peers * each // ranks
        case "reduce" if sliced:
            return peers * each + peers * each // ranks, 2 * peers * each // ranks
        case "broadcast" if sliced:
            return peers * each, each
        case "reduce" | "broadcast" | "gather" | "scatter":
            return peers * each, peers * each
    return ranks * peers * each, peers * each


@pytest.mark.parametrize("ranks", [2, 3, 4, 8])
def test_each_algorithm_sends_the_bytes_of_its_formula(ranks, tmp_path):
    native_build.require("address", tmp_path)
    block = 128 * 8 * 7 * 3  # cuts into equal slices for all these worlds, and for their peers
    seen = set()
    for line in native_build.output_of("traffic", "address", ranks, block).splitlines():
        operation, algorithm, *numbers = line.split()
        total, busiest, model_total, model_busiest, control, fetched = map(int, numbers)
        assert (total, busiest) == formula(operation, algorithm, ranks, block), line
        assert (total, busiest) == (model_total, model_busiest), line
        assert 0 < control <= 128 * ranks * (ranks - 1), line
        stores = operation == "all_gather" and (algorithm == "direct" or ranks == 2)
        assert (fetched != 0) == (algorithm in ("direct", "staged") and not stores), line
        seen.add((operation, algorithm))
    assert {algorithm for operation, algorithm in seen if operation == "all_reduce"} == {
        *ALGORITHMS[1:]
    } - ({"two_level"} if ranks < 4 else set())
    assert len({each for each in seen if each[1] in ALGORITHMS[1:6]}) == 8 * 4 + 2  # in two shots


def test_grids_and_algorithms_follow_the_topology(tmp_path):
    native_build.require("address", tmp_path)
    assert native_build.output_of("planning", "address") == "passed\n"


def test_the_published_prediction_is_the_models():
    table = subprocess.check_output(
        ["make", "-s", "--no-print-directory", "prediction"], cwd=ROOT, text=True
    )
    assert "256 MiB" in table and table in (ROOT / "docs/performance.md").read_text()
