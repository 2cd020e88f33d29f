"""The prover of plans, their language and their files."""

import copy
import json
import random
import re

import pytest
from helpers import ROOT, python
from planning import EXAMPLES, FOLDER, SUMS, document, program

from torch_mscc import plans

LAYOUTS = [2, 3, 4, "2+2", "1+2"]


def verdict(plan):
    try:
        plans.loads(json.dumps(plan))
    except ValueError as error:
        return str(error)
    return None


def steps_of(plan):
    return [(one, number) for one in plan["programs"] for number in range(len(one["steps"]))]


def without(plan, index):
    plan = copy.deepcopy(plan)
    one, number = steps_of(plan)[index]
    del one["steps"][number]
    plan["programs"] = [one for one in plan["programs"] if one["steps"]]
    return plan


@pytest.mark.parametrize("name", EXAMPLES)
@pytest.mark.parametrize("ranks", [*LAYOUTS, 8])
def test_no_step_of_an_example_can_be_removed(name, ranks):
    plan = document(name, ranks)
    assert verdict(plan) is None
    for index, (one, number) in enumerate(steps_of(plan)):
        said = verdict(without(plan, index))
        assert said and re.search(r"rank \d", said), (one["rank"], one["steps"][number], said)


@pytest.mark.parametrize("name", EXAMPLES)
def test_no_line_of_an_example_that_takes_steps_can_be_removed(name):
    """A `meet` takes its signals with its waits, so this needs more than their pairing."""
    lines = (FOLDER / f"{name}.py").read_text().splitlines()
    acts = re.compile(r" +\w+\.(meet|wait|signal|copy|take|reduce)\((?!.*:=)")
    numbers = [number for number, line in enumerate(lines) if acts.match(line)]
    assert len(numbers) >= 2
    for number in numbers:
        indent = lines[number][: -len(lines[number].lstrip())]
        source, scope = "\n".join([*lines[:number], indent + "pass", *lines[number + 1 :]]), {}
        exec(compile(source, f"{name}.py", "exec"), scope)
        with pytest.raises(ValueError, match=r"rank \d"):
            scope[name].compile("2+2")


def exchange(s, fault=None):
    """A right all-reduce of two ranks, but for `fault`."""
    shown = {rank: rank.scratch() for rank in s.ranks}
    for rank in s.ranks:
        rank.copy(shown[rank], rank.input[0])
    for rank in s.ranks:
        if fault == "deadlock":
            rank.wait(rank.peers)
            rank.signal(rank.peers)
        elif fault != "race":
            rank.meet(rank.peers)
        terms = [shown[rank]] * 2 if fault == "twice" else shown.values()
        if fault != "nothing":
            rank.reduce(rank.output[0], terms)


@pytest.mark.parametrize(
    ("fault", "words", "line"),
    [
        ("race", "in a race with", "rank.reduce("),
        ("deadlock", "is in a deadlock", "rank.wait("),
        ("twice", "twice", "rank.reduce("),
    ],
)
def test_a_rejection_names_the_rank_the_step_and_the_line(fault, words, line):
    with pytest.raises(ValueError, match=words) as caught:
        plans.Program("allreduce", lambda s: exchange(s, fault), "faulty").compile(2)
    caught.match(r"step \d+ of rank \d")
    number = int(re.search(r"test_proofs\.py:(\d+)", str(caught.value))[1])
    with open(__file__) as source:
        assert line in source.readlines()[number - 1]


def test_an_output_that_is_never_written_is_named():
    with pytest.raises(ValueError, match=r"output\[0\] of rank 0"):
        plans.Program("allreduce", lambda s: exchange(s, "nothing"), "idle").compile(2)


def test_a_race_between_consecutive_calls_is_found_and_mended_by_a_second_set():
    plan = json.loads(plans.Program("allreduce", exchange, "exchange").compile(2).text)
    assert plan["sets"] == 2
    assert "in an earlier pass or call" in verdict({**plan, "sets": 1})


def test_a_plan_must_be_right_in_place_too():
    def early_result(s):
        one, other = s.ranks
        other.put(theirs := one.scratch(), other.input[0])
        other.signal(one)
        one.wait(other)
        one.reduce(one.output[0], [one.input[0], theirs])
        one.put(ours := other.scratch(), one.input[0])  # which is the sum by now
        one.signal(other)
        other.wait(one)
        other.reduce(other.output[0], [ours, other.input[0]])

    with pytest.raises(ValueError, match="in place"):
        plans.Program("allreduce", early_result, "early").compile(2)


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_must_sum_in_the_same_order(ranks):
    def own_first(s):
        terms = {rank: rank.offer(rank.input[0], s.ranks, packets=True) for rank in s.ranks}
        for rank in s.ranks:
            rank.reduce(rank.output[0], [terms[peer][rank] for peer in [rank, *rank.peers]])

    with pytest.raises(ValueError, match="order"):
        plans.Program("allreduce", own_first, "own_first").compile(ranks)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda s: s.ranks[0].input[1], r"test_proofs.py:\d+, the input of rank 0 has no \[1\]"),
        (lambda s: s.ranks[0].copy(s.ranks[0].output[0], 3), "the source has 3, not a Chunk"),
        (lambda s: s.ranks[0].input[0:1], r"has no \[slice.*it takes \[chunk\]"),
        (lambda s: s.ranks[0].input[0, 0, 0], r"has no \[\(0, 0, 0\)\]"),
        (lambda s: s.ranks[0].copy(s.ranks[0].output, 3), "has <the whole output of rank 0>"),
        (
            lambda s: s.ranks[0].reduce(s.ranks[0].output[0], [s.ranks[0].input[0]] * 17),
            "16 sources",
        ),
        (lambda s: s.ranks[0].signal(1), "the peers has 1, not a Team; write s.ranks"),
        (lambda s: s.ranks[0].team(4), "there is no team 4"),
        (lambda s: s.cut(65), "1 to 64 chunks"),
        (lambda s: None, "has taken no step"),
        (lambda s: s.ranks[0].signal(s.ranks[0]), "its own team as a peer"),
        (lambda s: s.ranks[0].put(s.ranks[1].output[0], s.ranks[0].input[0]), "only its own rank"),
        (lambda s: s.ranks[0].copy(s.ranks[0].input[0], s.ranks[0].output[0]), "is only read"),
        (lambda s: [s.ranks[0].signal(s.ranks[1]) for _ in range(251)], "more than 250 steps"),
    ],
)
def test_misuse_of_the_language_is_explained(write, message):
    with pytest.raises((ValueError, TypeError), match=message):
        plans.Program("allreduce", write, "misuse").compile(2)


@pytest.mark.parametrize("ranks", [0, 17, "4+", [16] * 5, "four"])
def test_an_impossible_layout_is_refused(ranks):
    with pytest.raises(ValueError, match=r"at most 64 ranks|not a number or a sum"):
        program("ring").compile(ranks)


def test_the_largest_layouts_compile():
    assert program("all_pairs").compile(16).nodes == (16,)
    assert program("two_level").compile([8] * 8).nodes == (8,) * 8


def test_a_drawing_has_each_step_below_what_it_waits_for():
    rows = program("ring").compile(2).draw().split("\n-")
    first = {verb: next(i for i, row in enumerate(rows) if verb in row) for verb in ("->", "wait")}
    assert "rank 0" in rows[1] and "rank 1" in rows[1] and first["->"] < first["wait"]
    assert len(rows) == 2 + len(document("ring", 2)["programs"][0]["steps"])


# Files


def test_the_way_a_file_is_spelt_changes_nothing(tmp_path):
    plan, file = program("two_level").compile("2+2"), tmp_path / "plan.json"
    content = json.loads(plan.text)
    for text in [
        "\ufeff" + plan.text,
        plan.text.replace("\n", "\r\n"),
        json.dumps(content, sort_keys=True, indent="\t"),
        json.dumps({**content, "note": "für uns \U0001f600"}, separators=(",", ":")),
        plan.text.replace('"version": 1', '"version": 1.0').replace("scratch", "\\u0073cratch"),
        json.dumps({**content, "programs": content["programs"][::-1]}),
    ]:
        file.write_bytes(text.encode())
        loaded = plans.load(file)
        assert loaded.draw() == plan.draw() and loaded.nodes == (2, 2)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', r"plan.json:3:\d+: .*version 2"),
        ("mscc plan", "mscc tuning", r"plan.json:2:\d+: .*mscc plan"),
        ('"sets"', '"stes"', r"plan.json:9:\d+: .*stes"),
        ('"chunks": 2', '"chunks": 2, "chunks": 3', r"plan.json:8:\d+: .*chunks"),
        ('"chunks": 2', '"chunks": 1e99', r"plan.json:8:\d+: .*chunks"),
        ('"chunks": 2', '"chunks": 02', r"plan.json:8:\d+: .*leading zero"),
        ('"chunks": 2', '"chunks": 2.', r"plan.json:8:\d+: a digit"),
        ('"chunks": 2', '"chunks": 2, "note": 1e+-2', r"plan.json:8:\d+: a digit"),
        ('"teams": 1,', '"teams": 1', r"plan.json:8:\d+: "),
        ("input[1]", "input[2]", r"plan.json:\d+:\d+: .*input ends at 1"),
        ("scratch[0]", "scratch[-1]", "a chunk is written as"),
        ("scratch[0]", "scratch[99999]", "scratch ends at 119"),
        ("@1", "@2", "there are 2 ranks"),
        ("{", "[" * 100_000, "deep"),
        ("{", " " * (4 << 20) + "{", "4 MiB"),
    ],
    ids=lambda text: text[:20],
)
def test_a_damaged_file_is_refused_with_the_place(tmp_path, old, new, message):
    (file := tmp_path / "plan.json").write_text(
        program("ring").compile(2).text.replace(old, new, 1)
    )
    with pytest.raises(ValueError, match=message):
        plans.load(file)


def test_a_file_that_is_cut_short_or_is_none_is_refused(tmp_path):
    text = program("ring").compile(2).text.rstrip()
    for length in range(len(text)):
        with pytest.raises(ValueError, match=r"<text>:\d+:\d+"):
            plans.loads(text[:length])
    for path in (tmp_path, tmp_path / "absent.json", "/dev/zero"):
        with pytest.raises((ValueError, OSError), match=str(path)):
            plans.load(path)


def test_the_first_version_of_the_format_still_loads():
    assert plans.load(ROOT / "tests/stored/plan-1.json").nodes == (1, 2)


def simulate(plan, generator):
    """Runs the steps in a random order that their waits allow. Gives each rank's output."""
    ranks, teams = (
        sum(plan["nodes"]),
        {(p["rank"], p["team"]): p["steps"] for p in plan["programs"]},
    )
    memory = {(r, f"input[{i}]"): [(r, i)] for r in range(ranks) for i in range(plan["chunks"])}
    signals, rest = [], {team: list(steps) for team, steps in teams.items()}

    def place(chunk, team):
        name, _, owner = chunk.partition("@")
        return int(owner or team[0]), name

    def ways(step, team):
        return [((peer, step.get("team", 0)), team) for peer in step["peers"]]

    def is_ready(step, team):
        if step["do"] == "wait":
            return all(way in signals for way in ways(step, team))
        return all(place(c, team) in memory for c in step.get("from", ()) if "packets" in c)

    while ready := [team for team, steps in rest.items() if steps and is_ready(steps[0], team)]:
        step = rest[team := generator.choice(ready)].pop(0)
        if step["do"] == "signal":
            signals += [way[::-1] for way in ways(step, team)]
        elif step["do"] == "wait":
            for way in ways(step, team):
                signals.remove(way)
        else:
            value = [term for c in step["from"] for term in memory.get(place(c, team), [()])]
            memory.update({place(chunk, team): value for chunk in step["to"]})
    assert not any(rest.values()) and not signals
    return [
        [sorted(memory[rank, f"output[{i}]"]) for i in range(plan["chunks"])]
        for rank in range(ranks)
    ]


@pytest.mark.parametrize("name", SUMS)
def test_whatever_the_prover_accepts_is_right_in_any_order(name):
    generator, accepted = random.Random(1), 0
    for _ in range(500):
        plan = document(name, generator.choice(LAYOUTS))
        steps = generator.choice(plan["programs"])["steps"]
        step = steps.pop(generator.randrange(len(steps)))
        if "to" in step and generator.random() < 0.3:
            side = step[generator.choice(["from", "to"])]
            side[0] = re.sub(r"\[\d+", f"[{generator.randrange(3)}", side[0])
        steps.insert(generator.randint(0, len(steps)), step)
        if verdict(plan):
            continue
        accepted, ranks = accepted + 1, range(sum(plan["nodes"]))
        sums = [[(rank, i) for rank in ranks] for i in range(plan["chunks"])]
        assert all(simulate(plan, generator) == [sums] * len(ranks) for _ in range(5))
    assert 20 < accepted < 400


def test_the_command_proves_draws_and_writes(tmp_path):
    command, file = ("-m", "torch_mscc", "plan"), tmp_path / "ring.json"
    said = python(*command, FOLDER / "ring.py", "--ranks", "2+2", "--draw", "-o", file).stdout
    assert "ring is a right allreduce on 2+2 ranks" in said and "rank 3" in said
    file.write_text(json.dumps(without(json.loads(file.read_text()), 3), indent=1))
    done = python(*command, file, check=False)
    assert done.returncode == 1 and re.search(r"ring.json:\d+.*ring.py:\d+", done.stdout)
