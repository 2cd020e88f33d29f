"""The libfabric net, on its TCP provider. tests/native/disorder.h makes that act as EFA may."""

import native_build
import pytest
from helpers import needs_libfabric

ENV = {"MSCC_NET": "libfabric", "FI_PROVIDER": "tcp"}
pytestmark = needs_libfabric


@pytest.fixture
def output_of(tmp_path):
    native_build.require("address", tmp_path)

    def run(program, *arguments, **variables):
        built = native_build.build(program, "address")
        done = native_build.run(built, *arguments, **ENV, **variables)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


@pytest.mark.parametrize(
    "disorder", [{}, {"DISORDER": "1", "PORTS": "2"}], ids=["plain", "disorder"]
)
def test_libfabric_keeps_the_contract_of_a_net(output_of, disorder):
    assert output_of("net_conns", "libfabric", **disorder).startswith("passed from tcp")


def test_collectives_need_no_order_of_writes_or_completions(output_of):
    said = output_of("stress_nodes", 2, 30, 300_000, 1, 2, 1, DISORDER="2", PORTS="2")
    assert said.startswith("30 calls over libfabric")


def test_users_channels_work_over_libfabric(output_of):
    assert output_of("channels", "ib", 3) == "passed\n"


def test_users_channels_take_gpudirect_where_it_is_allowed(output_of):
    def copied_kib(level):
        return int(output_of("driver_channels", "ib", DISORDER="4", MSCC_GPUDIRECT_LEVEL=level))

    assert copied_kib("sys") <= 128  # the test of each GPU's path
    assert copied_kib("pxb") > 2048


def test_a_send_succeeds_though_its_receiver_leaves_before_it_is_acknowledged(output_of):
    assert output_of("proxy_timing", "lossy") == "passed\n"
