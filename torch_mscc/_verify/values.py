"""Checks the values of every operation in every algorithm, eager and replayed."""

import ctypes
import itertools
import random
import time
from collections.abc import Iterator

import torch

from torch_mscc import _abi, _library
from torch_mscc._verify.bursts import Burst, upload
from torch_mscc._verify.devices import Gpu
from torch_mscc._verify.group import OPERATIONS, Group, new_group, paths_taken
from torch_mscc._verify.inputs import Inputs
from torch_mscc._verify.job import Job
from torch_mscc._verify.report import Report

SIZES = (24, 16 << 10, 100_004, 2 << 20)
NVLS = ("nvls_packet", "nvls_with_copy")


def _complaints(burst: Burst, how: str) -> Iterator[str]:
    for call, sender, count, wrong in burst.outcomes():
        if wrong:
            what = f"{wrong} of {count} elements{'' if sender is None else f' from rank {sender}'}"
            yield f"{what} are wrong in {call.op} of {call.dtype}, {how}"


def _check(group: Group, all_inputs: list[Inputs], ops: list[str]) -> None:
    """Makes all its calls even after a wrong value, since other ranks wait for them."""
    device, draws, complaints = group.job.device, random.Random(0), list[str]()
    for inputs in all_inputs:
        upload(group, inputs)
        burst = Burst(group, inputs, itertools.product(ops, SIZES), draws)
        burst.clear()
        burst.enqueue()
        complaints += _complaints(burst, "eager")
        if not isinstance(device, Gpu):
            continue
        with device.repeatable(burst.enqueue) as replay:
            time.sleep(0.05)  # for peers to map the buffers
            for _ in range(2):
                burst.clear()
                replay()
                complaints += _complaints(burst, "replayed")
    if complaints:
        raise RuntimeError(complaints[0])


def _switch_algorithms() -> Iterator[tuple[str, int]]:
    for row in itertools.takewhile(bool, map(_abi.function("algorithm_at"), itertools.count())):
        if (name := row.contents.name.decode().removeprefix("default_allreduce_")) in NVLS:
            yield name, ctypes.addressof(row.contents)


def _try(group: Group, report: Report, name: str, inputs: list[Inputs], ops: list[str]) -> bool:
    with paths_taken(group.job) as taken:
        error = group.job.first_error(lambda: _check(group, inputs, ops))
    if name in NVLS and "is not available" in error:
        report.quote(
            f"algorithm {name}", f"not checked: {error.split('available: ')[1].split('; use')[0]}"
        )
        return False
    did_run = name in ("auto", *NVLS, *taken)
    said = "right" if did_run else "not used here; the values are right"
    report.outcome(
        f"algorithm {name}", error, f"{said}; ran as {', '.join(taken)}" if taken else said
    )
    return not error


def check(job: Job, report: Report, spans_nodes: bool, has_nvlink: bool) -> None:
    how = "eager and replayed" if isinstance(job.device, Gpu) else "eager"
    report.heading(f"Values of {len(OPERATIONS)} operations at {len(SIZES)} sizes, {how}")
    floats = torch.float32 if spans_nodes else torch.bfloat16  # nodes add up in another order
    inputs = [Inputs(dtype, job.world) for dtype in (floats, torch.int32)]
    for algorithm in ("auto", *_library.choices("MSCC_ALGORITHM")):
        with new_group(job, algorithm) as group:
            _try(group, report, algorithm, inputs, [*OPERATIONS])
    if spans_nodes or not has_nvlink:
        return
    exact = [Inputs(torch.float32, job.world)]
    with new_group(job) as group:
        for name, group.options.algorithm in _switch_algorithms():
            if not _try(group, report, name, exact, ["all_reduce"]):
                break
