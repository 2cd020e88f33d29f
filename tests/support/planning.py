"""What the tests of plans and tuning tables share."""

import contextlib
import functools
import json
import re

from helpers import ROOT, group_with

import torch_mscc
from torch_mscc import plans
from torch_mscc._plans.command import programs_in

FOLDER = ROOT / "examples/plans"
EXAMPLES = sorted(path.stem for path in FOLDER.glob("*.py"))
SUMS = [name for name in EXAMPLES if name != "all_gather"]


@plans.program("reducescatter")
def scatter_sums(s):
    """Two chunks, each with a team of its own."""
    for chunk in range(s.cut(2)):
        terms = {
            (a, b): a.team(chunk).offer(a.input[b, chunk], [b])[b] for a in s.ranks for b in s.ranks
        }
        for rank in s.ranks:
            team = rank.team(chunk)
            team.meet(peer.team(chunk) for peer in rank.peers)
            team.reduce(rank.output[chunk], [terms[peer, rank] for peer in s.ranks])


def pass_on(s, chunks):
    """Sends each rank's chunk to the next rank, and says where they have arrived."""
    following = {rank: s.ranks[(rank.number + 1) % len(s.ranks)] for rank in s.ranks}
    arrived = {to: rank.offer(chunks[rank], [to], True)[to] for rank, to in following.items()}
    for rank in s.ranks:
        rank.meet(rank.far)
    return arrived


@plans.program("allgather")
def relayed_packets(s):
    """Packets are copied both to an output and to other packets."""
    held = {rank: rank.input[0] for rank in s.ranks}
    for hops in range(len(s.ranks)):
        for rank in s.ranks:
            rank.copy(rank.output[(rank.number - hops) % len(s.ranks), 0], held[rank])
        if hops < len(s.ranks) - 1:
            held = pass_on(s, held)


@plans.program("reducescatter")
def sums_in_the_output(s):
    """A partial sum goes round the ring, and rests in each output: no term of a sum is packets."""
    held = pass_on(s, {rank: rank.input[rank, 0] for rank in s.ranks})
    for hops in range(1, len(s.ranks)):
        for rank in s.ranks:
            own = rank.input[(rank.number - hops) % len(s.ranks), 0]
            rank.copy(rank.output[0], held[rank])
            rank.reduce(rank.output[0], [rank.output[0], own])
        held = pass_on(s, {rank: rank.output[0] for rank in s.ranks})
    for rank in s.ranks:
        rank.copy(rank.output[0], held[rank])


OTHERS = {other.name: other for other in (scatter_sums, relayed_packets, sums_in_the_output)}
ALL = [*EXAMPLES, *OTHERS]


@functools.cache
def program(name):
    return OTHERS.get(name) or programs_in(FOLDER / f"{name}.py")[0]


def document(name, ranks):
    return json.loads(program(name).compile(ranks).text)


def json_in(page):
    return re.search(r"```json\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)[1]


def saved(folder, ranks):
    """The files of all the programs."""
    folder.mkdir(exist_ok=True)
    files = [folder / f"{name}-{ranks}.json" for name in ALL]
    for name, file in zip(ALL, files, strict=True):
        program(name).compile(ranks).save(file)
    return files


@contextlib.contextmanager
def group_running(name, **settings):
    """A group whose selector gives every call of the plan's collective to the plan."""
    with group_with(**settings) as group:
        plan = program(name).compile(group)
        torch_mscc.set_algorithm_selector(
            lambda call: plan if call.collective == plan.collective else None, group
        )
        yield group
