"""The verbs net, on two Soft-RoCE devices in an emulated machine. One boot serves all tests."""

import os
import platform
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import native_build
import pytest
from helpers import ROOT

PASSED = "passed from rxe0:1 to rxe1:1\n"
LIMITED = "setpriv --bounding-set -ipc_lock"  # root is otherwise exempt from the memlock limit


def with_loss(command):
    """Repeats the command until a packet has been lost, which a short run may escape."""
    return f"""
        export MSCC_IB_TIMEOUT=18
        for port in sw0 sw1; do tc qdisc add dev $port root netem loss 1%; done
        trap 'for port in sw0 sw1; do tc qdisc del dev $port root; done' EXIT
        for _ in $(seq 20); do
            {command}
            if tc -s qdisc show dev sw1 | grep -q 'dropped [1-9]'; then break; fi
        done
        tc -s qdisc show dev sw1 >&2"""


# Shell scripts, run in this order. Each leaves the network as it found it, but for the last two.
SCRIPTS = {
    "plain": "$NET_CONNS verbs",
    "loss": with_loss("$NET_CONNS verbs traffic"),
    "two_ports": "PORTS=2 NCCL_IB_QPS_PER_CONNECTION=16 $NET_CONNS verbs traffic",
    "strict": "MSCC_IB_QUEUE_PAIRS=1 NCCL_IB_PCI_RELAXED_ORDERING=0 $NET_CONNS verbs traffic",
    "late_path": """
        ip neigh flush all
        tc qdisc add dev sw1 root netem loss 100%
        MSCC_IB_TIMEOUT=18 $NET_CONNS verbs traffic &
        until grep -qs mscc-ib-path /proc/$!/task/*/comm; do kill -0 $!; sleep 0.1; done
        tc qdisc del dev sw1 root; wait $!""",
    "two_mtus": """
        ip link set roce1 mtu 1500
        trap 'ip link set roce1 mtu 9000' EXIT
        $NET_CONNS verbs traffic""",
    "one_device": "MSCC_IB_HCA=^rxe0 $NET_CONNS verbs traffic",
    "no_device": "MSCC_IB_HCA=mlx5 $NET_CONNS verbs traffic",
    "memlock": f"ulimit -l 64; {LIMITED} $NET_CONNS verbs traffic",
    "channels": "$CHANNELS ib 3",
    "collectives": "$NODES 1 30 300000 2 1",
    "collectives_with_loss": with_loss("$NODES 2 20 100000 1 2"),
    "group_memlock": f"ulimit -l 8192; MSCC_NET=verbs {LIMITED} $NODES 1 2 100 1 1",
    "group_falls_back": f"ulimit -l 8192; {LIMITED} $NODES 1 2 100 1 1",
    "group_left_out": "DEVICE_PREFIX=mlx5_ $NODES 1 2 100 1 1",
    "group_disabled": "NCCL_IB_DISABLE=1 $NODES 1 2 100 1 1",
    "group_unrouted": """
        ip neigh flush all
        tc qdisc add dev sw1 root netem loss 100%
        trap 'tc qdisc del dev sw1 root' EXIT
        MSCC_TIMEOUT=15 MSCC_IB_QUEUE_PAIRS=8 $NODES 1 2 100 1 1""",
    "partition": "NCCL_IB_PKEY=999 $NET_CONNS verbs traffic",
    "group_cable": """
        export NCCL_IB_TIMEOUT=17
        trap 'ip link set sw1 up' EXIT
        $NODES 1 1000000 1000 1 1 &
        until [ "$(rdma resource show qp | grep -c 'type RC state RT')" -ge 4 ]; do
            kill -0 $!; sleep 0.1
        done
        sleep 1; ip link set sw1 down; wait $!""",
    "cable": "MSCC_IB_TIMEOUT=17 $NET_CONNS verbs cut 'ip link set sw1 down'",
    "port_down": "ip link set roce1 down; MSCC_IB_HCA=rxe1 $NET_CONNS verbs traffic",
}


def require_guest():
    if platform.machine() != "x86_64" or not shutil.which("apt-get"):
        pytest.skip("the emulated machine needs an x86-64 Debian host")
    if os.geteuid() != 0:
        pytest.skip("needs root, to install QEMU and Soft-RoCE's provider")
    if not Path("/usr/include/infiniband/verbs.h").exists():
        pytest.skip("needs libibverbs-dev")


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """The status and output of each script."""
    require_guest()
    folder = tmp_path_factory.mktemp("verbs")
    native_build.require("address", folder)
    environment = {
        **{name: value for name, value in os.environ.items() if not name.endswith("_IB_HCA")},
        "NET_CONNS": str(native_build.build("net_conns", "address")),
        "NODES": str(native_build.build("stress_nodes", "address")),
        "CHANNELS": str(native_build.build("channels", "address")),
        "DEVICE_PREFIX": "rxe",
        "MSCC_TIMEOUT": "60",
        "SOFTROCE_DEVICES": "2",
        "SOFTROCE_EXCHANGE": str(folder),
    }
    lines = [
        f"bash -ec {shlex.quote(script)} >{name}.out 2>{name}.err; echo $? >{name}.status"
        for name, script in SCRIPTS.items()
    ]
    command = [ROOT / "tests/tools/softroce-run", "bash", "-c", "\n".join(lines)]
    guest = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert guest.returncode == 0, guest.stderr

    def outcome(name):
        status, *output = (
            (folder / f"{name}.{end}").read_text() for end in ("status", "out", "err")
        )
        return subprocess.CompletedProcess(name, int(status), *output)

    return {name: outcome(name) for name in SCRIPTS}


def output_of(done):
    assert done.returncode == 0, done.stderr
    return done.stdout


def error_of(done):
    assert done.returncode == 1, done.stderr
    return done.stderr


def test_verbs_keeps_the_contract_of_a_net(outcomes):
    assert output_of(outcomes["plain"]) == PASSED


def test_users_channels_work_over_verbs(outcomes):
    assert output_of(outcomes["channels"]) == "passed\n"


def test_puts_survive_packet_loss(outcomes):
    assert set(output_of(outcomes["loss"]).splitlines(keepends=True)) == {PASSED}
    assert "(dropped " in outcomes["loss"].stderr
    assert "(dropped 0," not in outcomes["loss"].stderr


def test_a_connection_may_have_several_ports_and_any_number_of_queue_pairs(outcomes):
    assert output_of(outcomes["two_ports"]) == "passed from rxe0:1+rxe0:1 to rxe1:1+rxe1:1\n"
    assert output_of(outcomes["strict"]) == PASSED


def test_a_path_that_comes_late_is_still_found(outcomes):
    assert output_of(outcomes["late_path"]) == PASSED


def test_a_group_takes_tcp_where_no_data_gets_through_and_says_why(outcomes):
    assert output_of(outcomes["group_unrouted"]).startswith("2 calls over tcp")
    said = "uses tcp .* because rank . cannot use verbs: with rank ., .*(no answer|no data)"
    assert re.search(said, outcomes["group_unrouted"].stderr)


def test_ports_may_differ_in_their_mtu(outcomes):
    assert output_of(outcomes["two_mtus"]) == PASSED


def test_ranks_share_the_only_device_that_is_admitted(outcomes):
    assert output_of(outcomes["one_device"]) == "passed from rxe1:1 to rxe1:1\n"


def test_each_port_says_why_it_cannot_be_used(outcomes):
    assert "rxe1:1 is left out by MSCC_IB_HCA" in error_of(outcomes["no_device"])
    assert "rxe1:1 is down" in error_of(outcomes["port_down"])


def test_a_low_memlock_limit_is_named(outcomes):
    assert "may lock only 64 KiB of memory; raise the limit (ulimit -l" in error_of(
        outcomes["memlock"]
    )


def test_a_pulled_cable_is_named(outcomes):
    message = output_of(outcomes["cable"])
    assert "rxe0:1 got no answer from ::ffff:192.0.2.2" in message
    assert "check the cables" in message
    assert "MSCC_NET=tcp" in message


def test_every_operation_is_right_over_verbs_even_with_packet_loss(outcomes):
    assert output_of(outcomes["collectives"]).startswith("30 calls over verbs")
    assert output_of(outcomes["collectives_with_loss"]).startswith("20 calls over verbs")
    assert re.search(r"\(dropped [1-9]", outcomes["collectives_with_loss"].stderr)


def test_a_group_with_a_low_memlock_limit_fails_or_takes_tcp_and_says_why(outcomes):
    cause = "cannot use verbs: .* may lock only 8192 KiB of memory; raise the limit"
    assert re.search(f"MSCC_NET is verbs, but rank . {cause}", error_of(outcomes["group_memlock"]))
    assert output_of(outcomes["group_falls_back"]).startswith("2 calls over tcp")
    assert re.search(f"uses tcp .* because rank . {cause}", outcomes["group_falls_back"].stderr)


def test_a_pulled_cable_fails_a_group_and_names_the_peer(outcomes):
    """Connections open on first use, so the cable may also be missed by one that is opening."""
    in_use = "send to rank . over verbs: .* got no answer from .* check the cables"
    opening = "(send to|receive from) rank . over verbs: rxe1:1 has gone down .* check its cable"
    assert re.search(f"rank . cannot ({in_use}|{opening})", error_of(outcomes["group_cable"]))


def test_an_unused_adapter_is_warned_of_unless_it_is_disabled(outcomes):
    for name in ("group_left_out", "group_disabled"):
        assert output_of(outcomes[name]).startswith("2 calls over tcp")
    assert re.search("uses tcp .* because .* is left out by", outcomes["group_left_out"].stderr)
    assert "uses tcp" not in outcomes["group_disabled"].stderr


def test_a_partition_that_the_port_lacks_is_named(outcomes):
    assert "MSCC_IB_PKEY_INDEX (or NCCL_IB_PKEY)" in error_of(outcomes["partition"])


def test_a_port_that_goes_down_is_logged(outcomes):
    assert "rxe1:1 reports: port error" in outcomes["group_cable"].stderr
