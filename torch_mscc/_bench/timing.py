"""Checks contenders, then times them in rounds in which they take turns."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.distributed as dist

import torch_mscc
from torch_mscc._bench import gpu
from torch_mscc._bench.agreement import Unable, everywhere, largest
from torch_mscc._bench.contenders import OURS, PLAN, Contender, Method
from torch_mscc._bench.operations import Case
from torch_mscc._bench.watchdog import Watchdog
from torch_mscc._units import spell_bytes

MOST_CALLS = 1000  # in a round


class Failure(Exception):
    """Our own library failed, or gave a wrong result."""


@dataclass
class Entry:
    """A contender that is ready to be timed. A round is `times` runs of `calls` calls each."""

    contender: Contender
    run: Callable[[], object]
    times: int
    calls: int = 1
    slow: bool = False  # a single call outlasts what a round aims at, so it gets half the rounds
    reset: Callable[[], object] = lambda: None
    paths: list[str] = field(default_factory=list)


@dataclass
class Timing:
    contender: Contender
    rounds_us: list[float]  # the slowest rank's time for a call
    path: str

    @property
    def microseconds(self) -> float:
        return statistics.median(self.rounds_us)


def _repeater(call: Callable[[], object], calls: int, graph: bool) -> Callable[[], None]:
    def repeat() -> None:
        for _ in range(calls):
            call()

    return everywhere(lambda: gpu.captured(repeat)) if graph else repeat


def _check(case: Case, method: Method, run: Callable[[], object]) -> None:
    case.reset(method.buffers)
    run()
    if not case.is_right(method.buffers):
        raise Unable("its result is wrong")


@dataclass
class Timer:
    device: torch.device
    watchdog: Watchdog
    note: Callable[[str], None]
    round_seconds: float = 0.01  # what a round aims at
    graph_calls: int = 50  # most calls in a graph
    rounds: int = 7

    @contextlib.contextmanager
    def attempt(self, contender: Contender, what: str) -> Iterator[None]:
        """A peer that proves unable is left out with a note."""
        self.watchdog.turn(contender.kind)
        try:
            yield
        except Unable as reason:
            if contender.kind == OURS:
                raise Failure(f"{contender.name} failed at {what}: {reason}") from None
            self.note(f"{contender.name} is left out of {what}: {reason}")
            if self.device.type == "cuda":
                torch.cuda.synchronize()  # if it has ruined the context, let that show in its turn

    def measure(self, case: Case, contenders: Sequence[Contender], graph: bool) -> list[Timing]:
        """The fastest method of each contender that can run the case."""
        entries, what = [], f"{case.op} at {spell_bytes(case.size)}"
        for contender in contenders:
            methods = []
            with self.attempt(contender, what):
                methods = everywhere(partial(contender.methods, case))
            for method in methods:
                with self.attempt(contender, f"{what} {method.name}".strip()):
                    entries.append(self._entry(case, contender, method, graph))
        timings = self.race(entries)
        by_contender = ([t for t in timings if t.contender is each] for each in contenders)
        return [min(own, key=lambda timing: timing.microseconds) for own in by_contender if own]

    def race(self, entries: Sequence[Entry]) -> list[Timing]:
        rounds: list[list[float]] = [[] for _ in entries]
        for number in range(self.rounds):
            for entry, own in zip(entries, rounds, strict=True):
                if not entry.slow or number % 2 == 1:
                    own.append(self._round(entry) * 1e6)
        return [
            Timing(entry.contender, largest(own), "+".join(entry.paths))
            for entry, own in zip(entries, rounds, strict=True)
        ]

    def _entry(self, case: Case, contender: Contender, method: Method, graph: bool) -> Entry:
        reset = partial(case.reset, method.buffers)
        everywhere(lambda: _check(case, method, method.call))
        run = once = _repeater(method.call, each := 1, graph)
        # A graph's launch costs as much as a dozen short calls, so a longer one is timed again.
        while True:
            estimate = largest([self._round(Entry(contender, run, 2, each, reset=reset))])[0]
            calls = max(each, min(MOST_CALLS, int(self.round_seconds / estimate)))
            wanted = min(calls, self.graph_calls) if graph else calls
            if wanted == each:
                break
            run = _repeater(method.call, each := wanted, graph)
            if not graph:
                break
        everywhere(lambda: _check(case, method, once))
        slow = estimate >= self.round_seconds
        paths = [method.name] if method.name else []
        return Entry(contender, run, calls // each, each, slow, reset, paths)

    def _round(self, entry: Entry) -> float:
        """Seconds for a call. One run goes first, untimed, so that the ranks start together."""
        entry.reset()
        before = self._path_counts()
        dist.barrier()
        self.watchdog.turn(entry.contender.kind)
        entry.run()
        if self.device.type == "cuda":
            seconds = gpu.seconds(entry.run, entry.times)
        else:
            began = time.perf_counter()
            for _ in range(entry.times):
                entry.run()
            seconds = time.perf_counter() - began
        if entry.contender.kind in (OURS, PLAN):
            taken = [path for path, count in self._path_counts().items() if count > before[path]]
            entry.paths += [path for path in taken if path not in entry.paths]
        return seconds / (entry.times * entry.calls)

    def _path_counts(self) -> dict[str, int]:
        counts = torch_mscc.stats()["calls"][self.device.type]
        return {path: count for path, count in counts.items() if isinstance(count, int)}
