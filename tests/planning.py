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
ALL = [*EXAMPLES, "scatter_sums"]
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


@functools.cache
def program(name):
    return scatter_sums if name == "scatter_sums" else programs_in(FOLDER / f"{name}.py")[0]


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
