"""Groups that are larger, and networks that are faster, than any machine here can play."""

import re

import native_build
import pytest


@pytest.mark.parametrize(("nodes", "node_gbyte"), [(2, 0), (16, 450), (128, 450)])
def test_the_schedules_keep_a_simulated_wire_busy(nodes, node_gbyte):
    """Two nodes have so little to send that NVLink's rate would be the limit."""
    said = native_build.output_of("line_rate", "plain", nodes, 400, 5, node_gbyte)
    busy = [float(line.split()[1]) for line in said.splitlines()]
    assert len(busy) == 3 and all(0.9 <= share <= 1 for share in busy), said


def test_a_simulated_wire_of_long_latency_is_not_kept_busy():
    said = native_build.output_of("line_rate", "plain", 2, 400, 200, 0)
    assert all(float(line.split()[1]) < 0.6 for line in said.splitlines()), said


@pytest.mark.parametrize(("nodes", "ranks"), [(2, 8), (1024, 8), (512, 16), (8192, 1)])
def test_launches_and_scratch_do_not_grow_with_the_group(nodes, ranks):
    said = native_build.output_of("large_schedules", "plain", nodes, ranks)
    assert re.findall(r"(\d+) launches", said) == ["1", "1", "1", "4"]
    (scratch,) = re.findall(r"scratch ([\d.]+) MiB for a GPU and ([\d.]+) for", said)
    assert sum(map(float, scratch)) < 128
