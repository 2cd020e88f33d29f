"""Jobs under multi-node torchrun, on nodes that are network namespaces."""

import re

import namespaces
import pytest
from helpers import ROOT, needs_libfabric


@pytest.mark.parametrize("net", ["auto", pytest.param("libfabric", marks=needs_libfabric)])
def test_a_job_finds_its_interface_over_ipv6_and_a_cut_link_names_the_peer(net):
    env = {"PYTHONPATH": str(ROOT), "MSCC_NET": net, "FI_PROVIDER": "tcp"}
    with namespaces.nodes(2, ipv6=True, decoy=True) as nodes:
        script = [
            ROOT / "tests/support/cut_link.py",
            *map(" ".join, (nodes.cut_command(1), nodes.mend_command(1))),
        ]
        ends = nodes.torchrun([1, 1], *script, env=env, seconds=60)
    for rank, end in enumerate(ends):
        assert end.returncode == 0, end.stdout
        ((seconds, error),) = re.findall(r"^after ([\d.]+) s: (.*)", end.stdout, re.MULTILINE)
        assert 2 <= float(seconds) < 3
        assert f"rank {rank} waited 2 s for rank {1 - rank} in all_reduce" in error
        assert re.search(rf"does not answer at \[{nodes.address(1 - rank)}\].*network", error)


@pytest.mark.parametrize("node", [0, 1])
def test_a_wrong_interface_on_one_node_fails_both_soon(node, tmp_path):
    (script := tmp_path / "join.py").write_text(
        "import os, torch.distributed as dist\n"
        f"if os.environ['RANK'] == '{node}': os.environ['MSCC_SOCKET_IFNAME'] = 'absent'\n"
        "dist.init_process_group('mscc')\n"
    )
    with namespaces.nodes(2) as nodes:
        ends = nodes.torchrun([1, 1], script, env={"PYTHONPATH": str(ROOT)}, seconds=40)
    for end in ends:
        assert end.returncode == 1
        assert re.search("DistBackendError: mscc: rank 1: .*MSCC_SOCKET_IFNAME", end.stdout), (
            end.stdout
        )
