"""The library on machines with a GPU for each rank, as the stand-in driver plays them."""

import json

import native_build
import planning
import pytest
from helpers import needs_libfabric

NVLINK, PCIE, HOST = "NVLink 4", "PCIe", "host memory"
COLLECTIVES = (
    *("all_reduce", "reduce", "broadcast", "reduce_scatter"),
    *("all_gather", "gather", "scatter", "all_to_all"),
)
SMALL, MEDIUM, LARGE = 100, 9_001, 100_000  # elements in a block
EVERYTHING = [
    *(f"{op}:{count}" for op in COLLECTIVES for count in (SMALL, MEDIUM, f"{LARGE}+")),
    *("norm:2", "norm:100"),
    "all_reduce:1000000",
]
SUM, SUM_BYTES = "all_reduce:1000000", 2_000_000
RING, RING_BYTES = "ring:100000", 200_000


@pytest.fixture(scope="module")
def play(tmp_path_factory):
    native_build.require("address", tmp_path_factory.mktemp("sanitizer"))
    program = native_build.build("driver_machines", "address")

    def run(machine, mode, ranks, *steps, **variables):
        """What each step said, the last time that it ran."""
        done = native_build.run(program, mode, ranks, *steps, STAND_IN_MACHINE=machine, **variables)
        assert done.returncode == 0, done.stderr
        said = {line["step"]: line for line in map(json.loads, done.stdout.splitlines())}
        return {**said, "warnings": done.stderr}

    return run


def in_pairs(rank, peer):
    return NVLINK if rank // 2 == peer // 2 else HOST


def on_two_sockets(rank, peer):
    return PCIE if rank // 4 == peer // 4 else HOST


def but_for_1_and_2(rank, peer):
    return HOST if {rank, peer} == {1, 2} else PCIE


def within_eight_peers(rank, peer):
    return HOST if 9 in (rank, peer) else PCIE


MACHINES = [  # with the link of each pair, and the algorithm of a large all-reduce
    ("switch", "processes", 8, lambda *_: NVLINK, "direct"),
    ("switch", "own_gpu_only", 8, lambda *_: NVLINK, "direct"),
    ("switch", "threads", 8, lambda *_: NVLINK, "direct"),
    ("pairs", "processes", 4, in_pairs, "push"),
    ("pairs", "own_gpu_only", 2, in_pairs, "direct"),
    ("two_sockets", "own_gpu_only", 8, on_two_sockets, "two_level"),
    ("two_sockets", "threads", 4, on_two_sockets, "push"),
    ("no_peer_access", "processes", 4, lambda *_: HOST, "push"),
    ("drops_data", "processes", 4, but_for_1_and_2, "push"),
    ("drops_data", "threads", 4, but_for_1_and_2, "push"),
    ("ten", "processes", 10, within_eight_peers, "push"),
    ("no_virtual_memory", "processes", 4, lambda *_: HOST, "push"),
]


@pytest.mark.parametrize(
    ("machine", "mode", "ranks", "link_of", "algorithm"),
    MACHINES,
    ids=["-".join(map(str, row[:3])) for row in MACHINES],
)
def test_a_machine_gives_right_values_by_the_expected_paths(
    play, machine, mode, ranks, link_of, algorithm
):
    steps = ("links", *EVERYTHING, "settle", SUM, RING, "settle", RING, f"{RING}+")
    said = play(machine, mode, ranks, *steps, MULTIPROCESSORS="2")
    for rank in range(ranks):
        links = {peer["rank"]: peer["link"] for peer in said[f"links of {rank}"]["peers"]}
        assert all(links[peer] == link_of(rank, peer) for peer in range(ranks) if peer != rank)
    assert said[f"all_reduce:{SMALL}"]["paths"].split() == ["one_shot"]
    assert said[SUM]["paths"].split() == [algorithm]
    assert bool(said["warnings"]) == (machine == "drops_data")

    used = {link_of(rank, peer) for rank in range(ranks) for peer in range(rank)}
    names = {NVLINK: "nvlink", PCIE: "pcie", HOST: "host"}
    assert {name for name, moved in said[SUM]["written"].items() if moved} == {
        *map(names.get, used)
    }
    for step in (*EVERYTHING, RING):
        assert said[step]["read"]["pcie"] == said[step]["lost"] == 0, step
        assert said[step]["flags_read"]["nvlink"] == said[step]["flags_read"]["pcie"] == 0, step

    ring = [names[link_of(rank, (rank + 1) % ranks)] for rank in range(ranks)]
    if machine != "ten":  # where a transfer's pair may be its GPU's ninth
        assert said[RING]["written"] == {n: ring.count(n) * RING_BYTES for n in names.values()}
    assert said[RING]["read"]["nvlink"] == 0  # the data lies at the receiver


@pytest.mark.parametrize("level", ["auto", "sys"])
def test_an_all_reduce_sends_at_most_twice_its_size_between_two_sockets(play, level):
    gather = "all_gather:100000"
    said = play("two_sockets", "processes", 8, SUM, gather, MSCC_P2P_LEVEL=level)
    assert said[SUM]["across"] == [2 * SUM_BYTES, SUM_BYTES]
    assert said[gather]["across"] == [4 * 200_000] * 2  # each block once
    assert bool(said[SUM]["written"]["host"]) == (level == "auto")


def test_one_level_would_send_twice_as_much(play):
    said = play("two_sockets", "processes", 8, SUM, MSCC_ALGORITHM="push")
    assert said[SUM]["across"] == pytest.approx([4 * SUM_BYTES] * 2, rel=0.001)


def test_nvlink_pairs_keep_their_nvlink_beside_pcie(play):
    written = play("pairs", "processes", 4, SUM, MSCC_P2P_LEVEL="phb")[SUM]["written"]
    assert written == pytest.approx(
        {"nvlink": 2 * SUM_BYTES, "pcie": 4 * SUM_BYTES, "host": 0}, rel=0.001
    )


def test_host_memory_gets_what_all_ranks_read_only_once(play):
    said = play("no_peer_access", "processes", 4, SUM, "broadcast:1000000", "all_gather:100000")
    assert said[SUM]["written"]["host"] == 4 * SUM_BYTES
    assert said["broadcast:1000000"]["written"]["host"] == SUM_BYTES
    assert said["all_gather:100000"]["written"]["host"] == 4 * 200_000


@pytest.mark.parametrize("first", [SUM, RING])
def test_a_pair_that_loses_data_is_remembered_for_other_groups(play, first):
    said = play(
        "drops_data",
        "processes",
        4,
        first,
        "settle",
        "regroup",
        "send:1000",
        RING,
        "settle",
        RING,
        SUM,
    )
    assert said[RING]["written"] == {"nvlink": 0, "pcie": 3 * RING_BYTES, "host": RING_BYTES}
    assert said["warnings"].count("the data does not arrive") == 2  # by each of the two, once


def test_a_send_before_any_other_call_does_not_keep_its_link_in_host_memory(play):
    said = play("switch", "own_gpu_only", 8, "send:1000", RING, "settle", RING)
    assert said["send:1000"]["written"]["host"] == 8 * 2000
    assert said[RING]["written"] == {"nvlink": 8 * RING_BYTES, "pcie": 0, "host": 0}


@pytest.mark.parametrize("multiprocessors", ["108", "132"])
def test_a_lone_transfer_gets_16_blocks_whatever_its_rank_can_see(play, multiprocessors):
    said = play("switch", "own_gpu_only", 8, "send:1000", MULTIPROCESSORS=multiprocessors)
    assert said["send:1000"]["blocks"] == 16


@pytest.mark.parametrize("mode", ["processes", "threads"])
def test_a_driver_that_waits_for_kernels_holds_nothing_up(play, mode):
    steps = ("wait", f"{SUM}+", "settle", "regroup", SUM, "settle", SUM)
    said = play("switch", mode, 4, *steps, *["connect"] * (mode == "threads"), RING, "settle")
    assert said[SUM]["paths"].split() == ["direct"]


def test_a_group_that_was_set_up_beside_a_pending_receive_goes_direct_later(play):
    said = play("switch", "processes", 4, "busy:1000000", SUM, "until_direct", SUM)
    assert said["busy:1000000"]["paths"].split() == ["staged"]
    assert said[SUM]["paths"].split() == ["direct"] and not said["warnings"]


def test_destroying_a_group_outwaits_the_driver_calls_of_its_connector(play):
    assert not play("switch", "processes", 2, "leave", RING)["warnings"]


def test_each_gpu_of_a_process_has_a_budget_of_its_own(play):
    said = play("switch", "threads", 8, SUM, "settle", SUM, MSCC_CACHE_BYTES="32M")
    assert said[SUM]["paths"].split() == ["direct"]


@pytest.mark.parametrize("algorithm", ["two_shot", "direct", "staged", "two_level"])
def test_any_algorithm_may_be_forced_on_a_mixed_group(play, algorithm):
    said = play("pairs", "processes", 4, *EVERYTHING, MSCC_ALGORITHM=algorithm)
    assert said[SUM]["paths"].split() == [algorithm if algorithm.startswith("two") else "push"]


def test_plans_run_between_other_calls_of_a_mixed_group(play, tmp_path):
    in_rank_order = ("all_pairs", "two_shot")
    plans = [f"plan:{f}" for f in planning.saved(tmp_path, 4) if f.name.startswith(in_rank_order)]
    said = play("pairs", "processes", 4, *(step for plan in plans for step in (plan, SUM)))
    assert plans and all(said[plan]["written"]["nvlink"] == 0 for plan in plans)


def test_nodes_work_without_virtual_memory(play):
    steps = ("all_gather:50000", "all_to_all:50000", RING)
    said = play("no_virtual_memory", "processes", 4, "nodes", *steps, MSCC_NET="tcp")
    assert all(said[step]["written"]["host"] for step in steps)


@needs_libfabric
@pytest.mark.parametrize(("level", "is_direct"), [("sys", True), ("pxb", False)])
def test_gpudirect_keeps_collectives_out_of_host_memory_where_it_is_allowed(play, level, is_direct):
    steps = (SUM, "all_gather:50000+", "all_to_all:50000")
    net = {"MSCC_NET": "libfabric", "FI_PROVIDER": "tcp", "DISORDER": "3", "PORTS": "2"}
    said = play("switch", "processes", 2, "nodes", *steps, MSCC_GPUDIRECT_LEVEL=level, **net)
    assert [said[step]["written"]["host"] == 0 for step in steps] == [is_direct] * 3
    assert not said["warnings"]


@pytest.mark.parametrize(("setting", "launches"), [("on", True), ("off", False)])
def test_selection_uses_the_switch_only_when_it_is_allowed(play, setting, launches):
    small, large = "all_reduce:1000", "all_reduce:8000000"
    said = play("switch", "threads", 8, small, large, MSCC_NVLS=setting)
    assert said[small]["switch_launches"] == 0
    assert said[large]["switch_launches"] == 8 * launches
