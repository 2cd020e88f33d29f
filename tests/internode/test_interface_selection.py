"""Which interface and address a node offers to the others, and whether they get through."""

import subprocess

import namespaces
import native_build
import pytest

HOSTS = """
127.0.0.1 localhost
127.0.1.1 itself
127.0.1.1 several
fd99::1 several
10.77.0.1 several
"""


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    native_build.require("address", tmp_path_factory.mktemp("probe"))
    return native_build.build("net_interface", "address")


@pytest.fixture
def start(program):
    def start(nodes, node, host, *arguments, **variables):
        nodes.hosts.write_text(HOSTS)
        command = [*nodes.prefix(node), *native_build.without_randomisation(), program, *arguments]
        variables |= {"MASTER_ADDR": host, "RESOLV_MULTI": "on"}
        return subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True)

    return start


def last_line(process):
    with process:
        lines = process.stdout.read().splitlines()
    assert process.returncode == 0
    return lines[-1] if lines else ""


def connect(start, nodes, hosts, **variables):
    """Where node 1 has reached node 0."""
    with start(nodes, 0, hosts[0], "listen", **variables) as listener:
        _, endpoint = listener.stdout.readline(), listener.stdout.readline().strip()
        outcome = last_line(start(nodes, 1, hosts[1], "connect", endpoint, **variables))
        if "cannot" in outcome:
            listener.kill()
            return outcome
        last_line(listener)
    return outcome.rpartition(":")[0]


@pytest.fixture(scope="module")
def pair():
    with namespaces.nodes(2, decoy=True) as nodes:
        yield nodes


@pytest.mark.parametrize(
    ("host", "variables", "choice"),
    [
        ("10.77.0.1", {}, "eth0 10.77.0.2:0"),
        ("10.77.0.2", {}, "eth0 10.77.0.2:0"),
        ("several", {}, "eth0 10.77.0.2:0"),
        ("", {}, "decoy0 10.78.1.1:0"),
        ("unknown", {}, "decoy0 10.78.1.1:0"),
        ("itself", {}, "decoy0 10.78.1.1:0 at_rendezvous"),
        ("0.0.0.0", {}, "decoy0 10.78.1.1:0 at_rendezvous"),
        ("itself", {"MSCC_SOCKET_IFNAME": "eth"}, "eth0 10.77.0.2:0 named"),
        ("10.77.0.1", {"NCCL_SOCKET_IFNAME": "^eth"}, "decoy0 10.78.1.1:0 named"),
        ("", {"MSCC_SOCKET_IFNAME": "=lo", "NCCL_SOCKET_IFNAME": "eth"}, "lo 127.0.0.1:0 named"),
    ],
)
def test_the_route_chooses_unless_a_setting_does(start, pair, host, variables, choice):
    assert last_line(start(pair, 1, host, **variables)) == choice


def test_a_name_that_matches_nothing_lists_what_there_is(start, pair):
    error = last_line(start(pair, 1, "10.77.0.1", MSCC_SOCKET_IFNAME="ib"))
    assert 'is "ib", which matches no interface' in error and error.endswith("lo, decoy0, eth0")


def test_the_default_route_with_the_least_metric_is_the_guess(start):
    with namespaces.nodes(1, decoy=True) as nodes:
        routes = ("route add default dev decoy0 metric 20", "route add default dev eth0 metric 3")
        nodes.ip(0, "route delete default", *routes)
        assert last_line(start(nodes, 0, "")) == "eth0 10.77.0.1:0"


def test_loopback_alone_is_enough(start):
    with namespaces.nodes(1) as nodes:
        assert last_line(start(nodes, 0, "")) == "eth0 10.77.0.1:0"
        nodes.ip(0, "link delete eth0")
        assert last_line(start(nodes, 0, "localhost")) == "lo 127.0.0.1:0 at_rendezvous"
        assert last_line(start(nodes, 0, "10.77.0.2")) == "lo 127.0.0.1:0"
        nodes.ip(0, "link set lo down")
        assert "no network interface is up" in last_line(start(nodes, 0, "localhost"))


@pytest.mark.parametrize("variables", [{}, {"MSCC_SOCKET_IFNAME": "eth0"}])
@pytest.mark.parametrize(("ipv6", "address"), [(False, "10.77.0.1"), (True, "[fd77::1]")])
def test_nodes_connect_though_the_host_knows_itself_as_loopback(start, ipv6, address, variables):
    with namespaces.nodes(2, ipv6, decoy=True) as nodes:
        assert connect(start, nodes, [address, address], **variables) == address
        assert connect(start, nodes, ["itself", address], **variables) == address


def test_link_local_addresses_serve_if_the_rendezvous_has_one(start):
    with namespaces.nodes(2, ipv6=True, decoy=True) as nodes:
        for node in range(2):
            address = f"address add fe80::{node + 1}/64 nodad dev"
            nodes.ip(node, "address flush dev eth0", f"{address} decoy0", f"{address} eth0")
        assert connect(start, nodes, ["fe80::1%eth0"] * 2) == "[fe80::1]"


def test_a_peer_out_of_reach_is_explained(start):
    with namespaces.nodes(2) as nodes:
        error = connect(start, nodes, ["", ""], MSCC_SOCKET_IFNAME="lo")
        assert "the peer is on another machine" in error
        nodes.ip(1, "route flush dev eth0")
        error = connect(start, nodes, ["10.77.0.1"] * 2)
        assert "cannot connect to 10.77.0.1:" in error and "no route, so set MSCC_SOCKET" in error


def test_a_cut_node_hears_nothing_until_it_is_mended(start):
    with namespaces.nodes(2) as nodes, start(nodes, 0, "10.77.0.1", "listen") as listener:
        _, endpoint = listener.stdout.readline(), listener.stdout.readline().strip()
        nodes.cut(1)
        sender = start(nodes, 1, "10.77.0.1", "connect", endpoint)
        with pytest.raises(subprocess.TimeoutExpired):
            listener.wait(0.5)
        nodes.mend(1)
        assert last_line(sender).startswith("10.77.0.1:") and listener.wait() == 0
