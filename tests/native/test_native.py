"""The C core and the algorithms, under ThreadSanitizer and AddressSanitizer."""

import os
import re
import resource

import native_build
import planning
import pytest
from helpers import ALGORITHMS, ROOT


@pytest.fixture(params=native_build.SANITIZERS)
def passes(request, tmp_path):
    native_build.require(request.param, tmp_path)
    return lambda program, *arguments: native_build.output_of(program, request.param, *arguments)


@pytest.mark.parametrize(
    ("seed", "ranks", "teams", "calls"),
    [
        (1, 2, 4, 2000),
        (2, 3, 3, 1500),
        (3, 4, 2, 1000),
        (4, 8, 2, 1500),
        (5, 16, 2, 400),
        (6, 1, 3, 300),
        (7, 3, 1, 1500),
    ],
)
def test_collectives_survive_stress(passes, seed, ranks, teams, calls):
    words = passes("stress_collectives", seed, ranks, teams, calls).split()
    taken = {path for path, count in zip(words[::2], words[1::2], strict=True) if int(count)}
    servable = {*ALGORITHMS[1:]} - ({"two_level"} if ranks < 4 else set())
    assert taken >= (servable if ranks > 1 else {"one_shot"})
    assert taken >= ({"ragged", "regular", "full"} if ranks in (2, 4, 8) else {"ragged"})
    assert "pre_barrier" in taken or 1 in (ranks, teams)
    assert "scheduled" in taken or ranks == 1


@pytest.mark.parametrize(
    ("seed", "ranks", "teams", "calls"), [(1, 2, 4, 200), (2, 3, 3, 150), (3, 8, 2, 60)]
)
def test_fused_and_grouped_calls_survive_stress(passes, seed, ranks, teams, calls):
    words = passes("stress_fused", seed, ranks, teams, calls).split()
    untaken = {path for path, count in zip(words[::2], words[1::2], strict=True) if count == "0"}
    assert untaken == ({"sliced"} if ranks == 2 else set())


def test_a_team_that_gives_up_outwaits_a_peer_that_may_still_write(passes):
    assert passes("stress_giving_up") == "passed\n"


@pytest.mark.parametrize(("ranks", "teams", "calls"), [(2, 4, 400), (3, 5, 200), (8, 2, 60)])
def test_plans_survive_stress(passes, tmp_path, ranks, teams, calls):
    counts = passes("stress_plans", ranks, teams, calls, *planning.saved(tmp_path, ranks))
    assert re.fullmatch(r"words [1-9]\d* ranges [1-9]\d* any [1-9]\d*\n", counts)


@pytest.mark.parametrize(("seed", "ranks", "batches"), [(1, 2, 200), (2, 4, 60)])
def test_transfers_survive_stress(passes, seed, ranks, batches):
    assert passes("stress_transfers", seed, ranks, batches) == f"{batches} batches\n"


@pytest.mark.parametrize(
    ("seed", "elements", "nodes"),
    [(1, 600_000, [2, 3]), (2, 100_000, [1, 2, 1, 1, 2, 1]), (3, 30_000, [1] * 16 + [2])],
    ids=["two nodes", "two levels", "a fold"],
)
def test_groups_that_span_nodes_survive_stress(passes, seed, elements, nodes):
    assert passes("stress_nodes", seed, 40, elements, *nodes).startswith("40 calls over tcp")


@pytest.mark.parametrize("nodes", ["aa", "abbb"])
def test_first_calls_may_reach_a_rank_that_is_still_creating_the_group(passes, nodes):
    assert passes("late_rank", *nodes) == "passed\n"


@pytest.mark.parametrize("nodes", ["aaa", "abb"])
def test_a_rank_that_leaves_while_another_is_still_shrinking_is_known_to_have_left(passes, nodes):
    assert passes("late_child", *nodes) == "passed\n"


def test_a_call_succeeds_though_its_peer_leaves_before_the_last_put_is_noted_as_sent(passes):
    assert passes("proxy_timing", "slow") == "passed\n"


@pytest.mark.parametrize("after", ["signal", "finish"])
def test_one_end_of_a_users_connection_may_exit_as_soon_as_it_is_done(passes, after):
    assert passes("leaving_peers", after) == "passed\n"


@pytest.mark.parametrize(
    ("nodes", "roles"),
    [
        ("aaaaa", "1.p2p"),
        ("abcde", "1p.2."),
        ("abcdefg", "1.p2.3."),
        ("abababb", "13.2p.."),
        ("abcdefgh", "1p23...."),
        ("abcdefgh", ".p2..4.1"),
        ("abcde", "1.255"),
    ],
)
def test_survivors_stay_one_group_though_shrinking_succeeded_on_only_some(passes, nodes, roles):
    assert passes("uneven_shrink", nodes, roles) == "passed\n"


def test_a_call_times_out_though_other_traffic_never_pauses(passes):
    assert passes("proxy_timing", "busy") == "passed\n"


def test_256_ranks_on_32_nodes_connect_only_to_their_partners(tmp_path):
    native_build.require("address", tmp_path)
    if resource.getrlimit(resource.RLIMIT_NOFILE)[1] < 16384:
        pytest.skip("needs a limit of 16,384 open files")
    said = native_build.output_of("stress_nodes", "address", 1, 10, 40_000, *[8] * 32)
    connections, scratch = re.findall(r"has ([\d.]+) connections and (\d+) KiB", said)[0]
    assert float(connections) == 3 + 3 + 1  # 32 is 4 x 4 x 2
    assert int(scratch) <= 32 << 10


@pytest.mark.parametrize("layout", ["blocks", "turns", "shuffled"])
def test_the_root_serves_2048_ranks_from_a_limit_of_1024_descriptors(tmp_path, layout):
    native_build.require("address", tmp_path)
    if resource.getrlimit(resource.RLIMIT_NOFILE)[1] < 4096:
        pytest.skip("needs a limit of 4,096 open files")
    sent = int(native_build.output_of("large_group", "address", 2048, 8, layout).split()[0])
    assert sent < (20 if layout == "shuffled" else 13) << 10


def test_a_full_fifo_holds_its_teams_back_and_loses_nothing(passes):
    assert passes("stress_fifo") == "passed\n"


def test_the_net_keeps_its_contract(passes):
    """test_verbs.py runs the same program on Soft-RoCE."""
    printed = passes("net_conns", net := os.environ.get("MSCC_NET") or "tcp")
    assert printed == "passed from tcp to tcp\n" or (net != "tcp" and "passed from" in printed)


def test_the_primitives_order_memory(passes):
    assert passes("stress_primitives") == "passed\n"


def test_the_c_interface_works_without_torch(passes):
    assert passes("api") == "passed\n"


@pytest.mark.parametrize("medium", ["shared", "tcp"])
def test_users_channels_work_and_may_be_destroyed_in_any_order(passes, medium):
    assert passes("channels", medium, 20) == "passed\n"


def test_users_channels_join_the_gpus_of_a_stand_in_driver(tmp_path):
    native_build.require("address", tmp_path)
    assert native_build.output_of("driver_channels", "address") == "passed\n"


def test_a_wide_call_has_top_priority_on_a_stand_in_driver(tmp_path):
    native_build.require("address", tmp_path)
    assert native_build.output_of("driver_priority", "address") == "passed\n"


@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_multicast_works_and_fails_cleanly_on_a_stand_in_driver(tmp_path, ranks):
    native_build.require("address", tmp_path)
    assert native_build.output_of("driver_switch", "address", ranks) == "passed\n"


def test_the_channel_cache_keeps_its_promises(passes):
    assert passes("cache") == "passed\n"


@pytest.mark.parametrize("binding", ["-Wl,-z,lazy", "-Wl,-z,now,-z,relro", "-fno-plt"])
def test_an_imported_function_is_redirected_however_it_is_bound(tmp_path, binding):
    sources = native_build.description.files("tests/native/unit/redirect.c", "csrc/base/*.c")
    command = [
        "cc",
        *native_build.description.C_FLAGS,
        f"-I{ROOT}/tests/native",
        binding,
        *sources,
        "-ldl",
    ]
    program = native_build.description.make(tmp_path / "redirect", [], command)
    done = native_build.run(program)
    assert done.stdout == "passed\n", done.stderr
