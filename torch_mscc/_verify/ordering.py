"""Looks for stores that arrive out of order, which only many calls under load can show. Every call
has other data, so whatever is stale or early differs from the right value."""

import collections
import functools
import random
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from torch_mscc._verify.bursts import Burst, add_up, upload
from torch_mscc._verify.group import Group, new_group
from torch_mscc._verify.inputs import Inputs
from torch_mscc._verify.job import Job
from torch_mscc._verify.report import Report

CALLS_IN_A_BURST = 48
SUMS = "sums"  # which cross all links


class Test(NamedTuple):
    name: str
    algorithms: tuple[str, ...]
    ops: tuple[str, ...]
    sizes: tuple[int, int]  # the least and the most, as powers of two
    skewed: bool = False  # one rank starts each burst late


TESTS = (
    Test("flag against data", ("staged", "push", "direct"), ("all_to_all", "send_recv"), (12, 20)),
    Test("torn packets", ("one_shot",), ("all_gather", "all_to_all"), (8, 15)),
    Test("reuse of scratch", ("auto", "push"), ("all_gather", "all_reduce"), (4, 21), skewed=True),
)


class Tally:
    """Of elements, by the link that they came over."""

    def __init__(self, link_of: Callable[[int], str]) -> None:
        self.link_of = link_of
        self.checked, self.wrong = collections.Counter[str](), collections.Counter[str]()

    def run(self, group: Group, burst: Burst, is_late: bool) -> None:
        with group.job.device.under_load():
            group.barrier()
            time.sleep(0.001 * is_late)
            burst.enqueue()
            group.wait()
        for _, sender, count, wrong in burst.outcomes():
            if sender != group.job.rank:
                link = SUMS if sender is None else self.link_of(sender)
                self.checked[link] += count
                self.wrong[link] += wrong


def _run(job: Job, test: Test, inputs: Inputs, tally: Tally, seconds: float) -> None:
    draws = random.Random(0)
    for algorithm in test.algorithms:
        with new_group(job, algorithm) as group:
            upload(group, inputs)
            deadline, goes_on = time.monotonic() + seconds / len(test.algorithms), True
            while goes_on:
                shapes = [
                    (draws.choice(test.ops), int(2 ** draws.uniform(*test.sizes)))
                    for _ in range(CALLS_IN_A_BURST)
                ]
                burst = Burst(group, inputs, shapes, draws)
                is_late = draws.randrange(job.world) == job.rank and test.skewed
                job.insist(functools.partial(tally.run, group, burst, is_late))
                goes_on = job.of_rank_0(time.monotonic() < deadline)


def check(job: Job, report: Report, link_of: Callable[[int], str], seconds: float) -> None:
    report.heading("Ordering under load")
    inputs = Inputs(torch.int32, job.world)
    for test in TESTS:
        _run(job, test, inputs, tally := Tally(link_of), seconds / len(TESTS))
        checked, wrong = job.gather(tally.checked, add_up), job.gather(tally.wrong, add_up)
        for link, count in sorted(checked.items()):
            error = f"{wrong[link]:,} of {count:,} words are wrong" if wrong[link] else ""
            report.outcome(f"{test.name}, {link}", error, f"{count:,} words are right")
