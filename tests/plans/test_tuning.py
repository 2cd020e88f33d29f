"""Tuning tables, and the tuner that writes them."""

import json
import re
import shutil

import operations
import pytest
import torch
import torch.distributed as dist
from helpers import (
    ROOT,
    assert_sums,
    group_with,
    meet,
    native_log,
    paths_taken,
    python,
    rank,
    torchrun,
)
from operations import Call
from planning import FOLDER, json_in, program

from torch_mscc import plans
from torch_mscc._channels import membership
from torch_mscc._tuner import rules, table
from torch_mscc._tuner.rules import Choice, Rule

TWO_SHOT = {"collective": "allreduce", "algorithm": "default_allreduce_packet"}


def table_for(device, *listed, **changes):
    assert_sums(device)
    about = membership.describe(dist.group.WORLD, device)
    entry = {**{key: about[key] for key in table.KEY}, "rules": listed, **changes}
    return {"format": "mscc tuning", "version": 1, "entries": [entry]}


def written(folder, content, **layout):
    (path := folder / f"table{rank()}.json").write_text(json.dumps(content, **layout))
    return path


def path_of(device, group, size, operation=operations.all_reduce):
    with paths_taken(device) as taken:
        Call(operation, size // 4, torch.float32, device, group).run_and_check()
    return "".join(taken)


@pytest.mark.ranks(2, 4)
def test_the_first_rule_that_covers_a_call_chooses(device, tmp_path):
    program("ring").compile().save(tmp_path / f"ring{rank()}.json")
    content = table_for(
        device,
        {"collective": "allreduce", "from": 64, "to": "128B", "plan": f"ring{rank()}.json"},
        {**TWO_SHOT, "from": 32, "to": "1 KiB", "blocks": 3},
        {"collective": "allgather", "from": 512, "algorithm": "default_allgather_staged"},
        {"collective": "allgather", "algorithm": "default_allgather_allpair_packet"},
    )
    with group_with(tuning=written(tmp_path, content)) as group:
        paths = [path_of(device, group, size) for size in (28, 32, 64, 128, 132, 1024, 1028)]
        below, above = path_of(device, None, 28), path_of(device, None, 1028)
        assert "two_shot" not in (below, above)
        assert paths == [below, "two_shot", "plan", "plan", "two_shot", "two_shot", above]
        gathers = [path_of(device, group, size, operations.all_gather) for size in (64, 256)]
        assert gathers == ["one_shot", "staged"]
    with group_with(tuning=written(tmp_path, content), algorithm="one_shot") as group:
        assert path_of(device, group, 64) == "one_shot"


@pytest.mark.ranks("1+2")
def test_a_table_chooses_plans_over_nodes(device, tmp_path):
    program("two_level").compile().save(plan := tmp_path / f"plan{rank()}.json")
    content = table_for(device, {"collective": "allreduce", "to": "1K", "plan": str(plan)})
    with group_with(tuning=written(tmp_path, content)) as group:
        assert ["plan" in path_of(device, group, size) for size in (1024, 2048)] == [True, False]


@pytest.mark.ranks(2)
def test_ranks_must_hold_the_same_rules_however_spelt(tmp_path):
    content = table_for("cpu", {**TWO_SHOT, "to": ["1K", 1024][rank()], "note": f"of {rank()}"})
    path = written(tmp_path, content, indent=rank() or None, sort_keys=bool(rank()))
    if rank():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    with group_with(tuning=path) as group:
        assert path_of("cpu", group, 64) == "two_shot"
    differing = written(tmp_path, table_for("cpu", {**TWO_SHOT, "to": 1024 + rank()}))
    for setting in (differing, differing if rank() else ""):
        with pytest.raises(dist.DistBackendError, match="MSCC_TUNING"), group_with(tuning=setting):
            pass
    assert_sums("cpu")


@pytest.mark.ranks(2)
def test_a_table_that_one_rank_cannot_read_fails_all_at_once(tmp_path):
    path = written(tmp_path, table_for("cpu", TWO_SHOT))
    if rank():
        path.unlink()
    meet("written")
    refusal = pytest.raises((dist.DistBackendError, ValueError), match=r"MSCC_TUNING.*table1\.json")
    with refusal, group_with(tuning=path):
        pass


@pytest.mark.ranks(2, fresh=True)
@pytest.mark.parametrize("change", [{"hardware": "an abacus"}, {"nodes": [3]}], ids=str)
def test_a_table_for_other_hardware_is_ignored_with_a_warning(device, change, tmp_path):
    path = written(tmp_path, table_for(device, TWO_SHOT, **change))
    with native_log() as log:
        for _ in range(2):
            with group_with(tuning=path) as group:
                assert path_of(device, group, 64) == path_of(device, None, 64) != "two_shot"
    place = "GPU" if device == "cuda" else "CPU"
    assert log.getvalue().count(f"ignores MSCC_TUNING on the {place}") == (rank() == 0)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 7', r"table.json:3:\d+: .*version 7"),
        ('"to"', '"too"', r"table.json:\d+:\d+: .*too"),
        ('"16 KiB"', '"16 bananas"', "must be a size"),
        ('"16 KiB"', "1", '"from" is larger than "to"'),
        ("allreduce_packet", "allgather_staged", "has no algorithm default_allgather_staged"),
        ("allreduce_packet", "allreduce_nvls_packet", "NVLS runs only when"),
        ('"blocks": 16', '"blocks": -1', "blocks"),
        ("plan-1.json", "absent.json", r"table.json:\d+:\d+: .*absent.json"),
        ("plan-1.json", "table.json", "mscc plan"),
        ("plan-1.json", "ring.py", "ring.py is a program: compile it"),
        ("[1, 2]", "[2, 1]", r"for 1\+2 ranks, but its entry is for 2\+1"),
    ],
)
def test_a_damaged_table_is_refused_with_the_place(tmp_path, old, new, message):
    shutil.copy(ROOT / "tests/stored/plan-1.json", tmp_path)
    text = (ROOT / "tests/stored/tuning-1.json").read_text()
    (path := tmp_path / "table.json").write_text(text)
    assert len(table.read(path)["entries"]) == 2
    path.write_text(text.replace(old, new, 1))
    with pytest.raises(ValueError, match=message):
        table.read(path)


def test_the_manuals_files_load(tmp_path):
    assert plans.loads(json_in("plans.md")).nodes == (2,)
    (path := tmp_path / "table.json").write_text(json_in("tuning.md"))
    assert len(table.read(path)["entries"]) == 1


def test_rules_cover_only_what_was_seen_to_gain():
    a, b = Choice("a"), Choice("b", blocks=8)
    ratios = {
        1: {a: 0.99, b: 1.3},
        2: {a: 1.1, b: 1.1},
        4: {a: 0.8, b: 0.9},
        8: {a: 0.8, b: 0.5},
        16: {a: 0.9, b: 1.2},
        32: {a: 1.2},
    }
    chosen = rules.choose("all_reduce", ratios)
    choices = [
        next((rule.choice for rule in chosen if rule.covers("all_reduce", size)), None)
        for size in (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
    ]
    assert choices == [None, None, None, a, b, b, a, a, None, None]


@pytest.mark.parametrize(("at_four", "kept"), [(1.0, ["span"]), (1.1, [])])
def test_a_rule_is_confirmed_at_the_sizes_that_it_takes_over(at_four, kept):
    ratios = {("point", 4): 0.99, ("span", 2): 0.8, ("span", 4): at_four, ("span", 8): 0.9}
    found = [Rule("op", 4, 4, Choice("point"), 0.5), Rule("op", 2, 8, Choice("span"), 0.5)]

    def compare(listed, trials):
        first = [next(rule for rule in listed if rule.covers(*trial)) for trial in trials]
        return [ratios.pop((str(r.choice), t[1])) for r, t in zip(first, trials, strict=True)]

    confirmed = rules.confirm(found, [("op", size) for size in (1, 2, 4, 8)], compare)
    assert [(str(rule.choice), rule.ratio) for rule in confirmed] == [(name, 0.8) for name in kept]
    assert not ratios


def test_the_tuner_adds_to_a_table_that_then_loads(device, tmp_path):
    shutil.copytree(ROOT / "tests/stored", tmp_path, dirs_exist_ok=True)
    path = tmp_path / "tuning-1.json"
    before = table.read(path)
    options = ("--device", device, "--op", "all_reduce", "--sizes", "1K..4K", "-o", path)
    said = torchrun(2, "-m", "torch_mscc", "tune", *options, "--plan", FOLDER / "ring.py").stdout
    assert len(re.findall(r"all_reduce +\d/3 ", said)) == 3 and f"MSCC_TUNING={path}" in said
    *kept, added = table.read(path)["entries"]
    assert kept == before["entries"] and (added["device"], added["nodes"]) == (device, [2])


def test_the_tuner_leaves_a_file_that_it_cannot_read(tmp_path):
    (path := tmp_path / "table.json").write_text("my notes")
    done = python("-m", "torch_mscc", "tune", "--device", "cpu", "-o", path, check=False)
    assert done.returncode == 1 and "table.json:1:1" in done.stdout
    assert path.read_text() == "my notes"


def test_the_tuner_tries_plans_over_nodes(tmp_path):
    options = ("--device", "cpu", "--ranks", 2, "--nodes", 2, "--op", "all_reduce", "--sizes", "1K")
    path = tmp_path / "table.json"
    python("-m", "torch_mscc", "tune", *options, "--plan", FOLDER / "two_level.py", "-o", path)
    (entry,) = table.read(path)["entries"]
    assert entry["nodes"] == [1, 1] and entry["link"].endswith("tcp")


def test_bench_runs_a_plan_through_torch_and_refuses_one_for_other_ranks(tmp_path):
    program("ring").compile(2).save(plan := tmp_path / "ring.json")
    bench = ("-m", "torch_mscc", "bench", "--device", "cpu", "--sizes", "1K", "--plan", plan)
    said = python(*bench, "--ranks", 2, "--op", "all_reduce,broadcast").stdout
    assert re.search(r" ring .* plan ", said) and "ring is left out of broadcast" in said
    done = python(*bench, "--ranks", 3, check=False)
    assert done.returncode == 1 and "ring is for 2 ranks, not 3" in done.stdout


def test_bench_times_what_a_plan_is_for():
    options = ("--device=cpu", "--sizes=1K", "--plan", FOLDER / "all_gather.py")
    said = python("-m", "torch_mscc", "bench", *options).stdout
    assert re.search(r" all_gather .* plan ", said) and "all_reduce" not in said
