"""Checks one contender on one case, then times it."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist

import torch_mscc
from torch_mscc._bench.contenders import Contender
from torch_mscc._bench.operations import Case

ROUNDS = 7
ROUND_SECONDS = 0.01  # what a round aims at
MOST_CALLS = 200  # in a round


@dataclass
class Timing:
    microseconds: float
    path: str


class WrongResult(Exception):
    pass


def _slowest(values: list[float]) -> list[float]:
    dist.all_reduce(tensor := torch.tensor(values, dtype=torch.float64), dist.ReduceOp.MAX)
    return [float(value) for value in tensor]


def _repeater(case: Case, contender: Contender, calls: int, graph: bool) -> Callable[[], None]:
    def repeat() -> None:
        for _ in range(calls):
            case.call(contender.group)

    if not graph:
        return repeat
    with torch.cuda.graph(captured := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        repeat()
    return captured.replay


def _seconds(case: Case, run: Callable[[], None], times: int) -> float:
    """One run goes first, untimed, so that the ranks start the others together."""
    case.reset()
    dist.barrier()
    run()
    if case.device.type == "cpu":
        began = time.perf_counter()
        for _ in range(times):
            run()
        return time.perf_counter() - began
    start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    for _ in range(times):
        run()
    stop.record()
    stop.synchronize()
    return float(start.elapsed_time(stop)) / 1000


def _check(case: Case, contender: Contender, run: Callable[[], None]) -> None:
    case.reset()
    run()
    if _slowest([not case.is_right()])[0]:
        raise WrongResult(f"{contender.name} gave a wrong result at {case.size} bytes")


def _path_counts(case: Case) -> dict[str, int]:
    counts = torch_mscc.stats()["calls"][case.device.type]
    return {path: count for path, count in counts.items() if isinstance(count, int)}


def measure(case: Case, contender: Contender, graph: bool, graph_calls: int) -> Timing:
    """The median over rounds of the slowest rank's time for a call."""
    eager = _repeater(case, contender, 1, graph=False)
    _check(case, contender, eager)
    once = _repeater(case, contender, 1, graph)
    estimate = _slowest([_seconds(case, once, 2) / 2])[0]
    _check(case, contender, once)

    calls = max(1, min(MOST_CALLS, int(ROUND_SECONDS / estimate)))
    each = min(calls, graph_calls) if graph else calls
    run, times = _repeater(case, contender, each, graph), calls // each
    _seconds(case, run, 1)
    before = _path_counts(case)
    rounds = [_seconds(case, run, times) for _ in range(ROUNDS)]
    taken = [path for path, count in _path_counts(case).items() if count > before[path]]
    seconds = statistics.median(_slowest(rounds)) / (each * times)
    return Timing(seconds * 1e6, "+".join(taken) if contender.ours else "")
