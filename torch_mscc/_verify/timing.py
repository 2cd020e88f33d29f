"""Times a few sizes, beside the cost model's prediction and beside NCCL. Times never fail a run."""

import contextlib
import ctypes
import functools
import os
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from ctypes import byref, c_size_t, c_void_p

import torch

from torch_mscc._bench import nccl
from torch_mscc._units import spell_bytes
from torch_mscc._verify.devices import Gpu
from torch_mscc._verify.group import Call, Group, new_group, paths_taken
from torch_mscc._verify.job import ARENA_BYTES, Job
from torch_mscc._verify.report import Report

CASES = (
    *(("all_reduce", size) for size in (1 << 10, 64 << 10, 1 << 20, ARENA_BYTES)),
    ("all_gather", ARENA_BYTES),
    ("reduce_scatter", ARENA_BYTES),
)
ROUNDS, ROUND_SECONDS, MOST_CALLS = 5, 0.005, 200
NCCL_PATIENCE_SECONDS = 40


def _calls(job: Job) -> Iterator[tuple[str, Call]]:
    for op, size in CASES:
        count = size // 2 // (1 if op == "all_reduce" else job.world)
        yield f"{op} {spell_bytes(size)}", Call(op, job.inputs, job.outputs, count, torch.bfloat16)


def _microseconds(group: Group, enqueue: Callable[[], object]) -> float:
    """The median over rounds of the slowest rank's time for a call; on a GPU, in a graph."""
    job, device = group.job, group.job.device

    def seconds_for(run: Callable[[], object]) -> float:
        took: list[float] = []

        def measure() -> None:
            group.barrier()
            began = time.perf_counter()
            run()
            device.synchronize()
            took.append(time.perf_counter() - began)
            group.wait()

        job.insist(measure)
        return float(job.gather(took[0], max))

    seconds_for(enqueue)
    calls = max(1, min(MOST_CALLS, int(ROUND_SECONDS / seconds_for(enqueue))))

    def repeat() -> None:
        for _ in range(calls):
            enqueue()

    with device.repeatable(repeat) as run:
        return statistics.median(seconds_for(run) for _ in range(ROUNDS)) / calls * 1e6


def _time_ours(group: Group, report: Report) -> dict[str, float]:
    times = {}
    for name, call in _calls(group.job):
        with paths_taken(group.job) as taken:
            times[name] = _microseconds(group, functools.partial(group.enqueue, call))
        said = f"{times[name]:10,.1f} µs  {', '.join(taken)}"
        if not group.spans_nodes:
            algorithm, expected = group.prediction(call.op, call.count_each, call.dtype)
            said = f"{said:<32}the model: {expected:,.1f} µs, {algorithm}"
        report.row(name, said)
    return times


@contextlib.contextmanager
def _nccl_comm(job: Job, sharers: int) -> Iterator[c_void_p]:
    unique, comm = nccl.UniqueId(), c_void_p()

    def prepare() -> None:
        nccl.require_usable(sharers)
        if sharers > 1:  # all ranks' blocks must fit on the GPU together
            os.environ.update(NCCL_MAX_CTAS=str(64 // sharers), NCCL_CGA_CLUSTER_SIZE="0")
        nccl.call("ncclGetUniqueId", byref(unique))

    job.insist(prepare)
    ctypes.memmove(unique.bytes, bytes.fromhex(job.of_rank_0(bytes(unique).hex())), 128)
    job.insist(lambda: nccl.call("ncclCommInitRank", byref(comm), job.world, unique, job.rank))
    yield comm
    nccl.call("ncclCommDestroy", comm)


def _time_nccl(group: Group, report: Report, ours: dict[str, float], sharers: int) -> None:
    job = group.job
    with _nccl_comm(job, sharers) as comm:
        for name, call in _calls(job):
            function = "nccl" + call.op.title().replace("_", "")
            buffers = (c_void_p(call.input), c_void_p(call.output), c_size_t(call.count_each))
            more = (nccl.DTYPES[call.dtype], *[nccl.SUM] * (call.op != "all_gather"))
            arguments = (*buffers, *more, comm, c_void_p(job.device.stream))
            theirs = _microseconds(group, functools.partial(nccl.call, function, *arguments))
            report.row(name, f"{theirs:10,.1f} µs  ours takes {ours[name] / theirs:.2f} of that")


def measure(job: Job, report: Report, sharers: int) -> None:
    on_gpu = isinstance(job.device, Gpu)
    report.heading(f"Times of bfloat16, {'in a graph' if on_gpu else 'eager'}")
    job.device.write(job.inputs, torch.randn(ARENA_BYTES // 2).bfloat16())
    with new_group(job) as group:
        ours = _time_ours(group, report)
        if not on_gpu:
            return
        report.heading("NCCL")
        if report.failures:
            return report.row("left out", "it may hang on a machine that has a fault")

        def give_up() -> None:
            report.row("left out", f"it has not finished in {NCCL_PATIENCE_SECONDS} s")
            os._exit(report.conclude())

        (timer := threading.Timer(NCCL_PATIENCE_SECONDS + min(job.rank, 2), give_up)).start()
        try:
            _time_nccl(group, report, ours, sharers)
        except RuntimeError as reason:
            report.quote("left out", str(reason))
        finally:
            timer.cancel()
