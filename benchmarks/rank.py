"""One rank's run of a job."""

import functools
import gc
import itertools
import os
import pickle
import sys
import time
import traceback
import warnings
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import NoReturn

import torch
import torch.distributed as dist

from benchmarks import after_compute, cases, flashinfer, fused, moe, usage
from benchmarks.results import LINK_RATE, Log
from torch_mscc import _launch, ext
from torch_mscc._bench import command, contenders, cores, gpu
from torch_mscc._bench.agreement import largest
from torch_mscc._bench.contenders import OURS, Contender, Group
from torch_mscc._bench.named import Named
from torch_mscc._bench.operations import Case
from torch_mscc._bench.peers import Peers
from torch_mscc._bench.timing import Timer, Timing
from torch_mscc._bench.watchdog import Watchdog
from torch_mscc._plans.command import plans_in

EXAMPLE_PLANS = Path(__file__).resolve().parent.parent / "examples/plans"
ROUND_SECONDS = {"cuda": 0.004, "cpu": 0.01}
# Long enough for a round's most calls, since the slowest rank loses milliseconds now and then.
EAGER_ROUND_SECONDS = 0.03
# The host's cores pace these parts, and their rounds differ by more than the margins to be judged.
NOISY_PARTS, NOISY_ROUNDS = ("eager", "train", "train_expandable", "cpu"), 35
RELEASE_FROM = 64 * cases.MIB  # smaller cases leave little in torch's cache


@dataclass
class Orders:
    job: cases.Job
    log: Log
    trail: Path  # where rank 0 keeps the number of the task, and whose turn it is
    patience: float
    deadline: float  # of time.monotonic, after which no task begins


def _use_expandable_segments() -> None:
    """PYTORCH_CUDA_ALLOC_CONF from now on. A new stream is served from new segments only."""
    torch.cuda.empty_cache()
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    torch.cuda.set_stream(torch.cuda.Stream())


def _is_expandable(tensor: torch.Tensor) -> bool:
    return any(
        segment["is_expandable"]
        and 0 <= tensor.data_ptr() - segment["address"] < segment["total_size"]
        for segment in torch.cuda.memory_snapshot()
    )


def _group_under(**settings: str) -> Group:
    return Group(OURS, OURS, contenders.group_under(**settings))


class Rank:
    def __init__(self, orders: Orders) -> None:
        self.orders, self.job, self.number = orders, orders.job, int(os.environ["RANK"])
        self.log = orders.log if self.number == 0 else None
        self.trail, self.index, self.expandable = os.open(orders.trail, os.O_WRONLY), 0, False
        self.watchdog = Watchdog(orders.patience, self._mark)
        self.watchdog.turn("")
        self.device = torch.device("cuda:0" if self.job.on_gpu else "cpu")
        self._take_hardware()
        self.startup = self._join()
        self.ours = contenders.ours(None)
        self.group_under = functools.cache(_group_under)
        sizes = [task.size for task in self.job.tasks]
        peers = partial(Peers, self.device, self.job.ranks, max(sizes), self.watchdog, self._note)
        self.peers = peers()
        self.peers_with = {n: peers(n) for n in (cases.FEW_BLOCKS, *cases.BLOCKS_OF.values())}
        self.peers.makers[cases.FLASHINFER] = partial(flashinfer.FlashInfer, self.device)
        self.peers.makers[cases.FLASHINFER_MOE] = partial(moe.OneSided, self.device)
        # Blocks that wait for a late rank must leave room for that rank's matrix products.
        self.peers_in_decoding = peers(64 // self.job.ranks if self.job.ranks > 2 else 0)
        self.timer = Timer(self.device, self.watchdog, self._note, ROUND_SECONDS[self.device.type])

    def _mark(self, kind: str) -> None:
        if self.number == 0:
            os.pwrite(self.trail, f"{self.index} {kind}".ljust(40).encode(), 0)

    def _note(self, text: str) -> None:
        if self.log:
            self.log.note(f"{self.job.layout}: {text}")

    def _take_hardware(self) -> None:
        if self.job.on_gpu:
            torch.cuda.set_device(self.device)
            torch.ones(256).to(self.device).cpu()  # makes the context
        if self.log:
            self.log.add("setup", **{self.device.type: command.describe(self.device, 1)})
        if self.job.setting == "crowded":
            cores.confine(cores.spread()[: cases.CROWDED_CORES])
        elif self.job.setting == "cpu" and self.job.nodes == 1:  # a network needs a second thread
            cores.take_one(self.number, self.job.ranks)

    def _join(self) -> Timing:
        """Lines the ranks up, then times the world group up to its first result."""
        store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        if store.add("arrived", 1) == self.job.ranks:
            store.set("go", "")
        store.wait(["go"])
        began, timeout = time.perf_counter(), timedelta(seconds=2 * self.orders.patience)
        dist.init_process_group(
            "mscc", store=store, rank=self.number, world_size=self.job.ranks, timeout=timeout
        )
        (world := Group(OURS, OURS, dist.group.WORLD)).first_call(self.device)
        return Timing(world, largest([(time.perf_counter() - began) * 1e6]), "")

    def _start_up(self, task: cases.Task) -> list[Timing]:
        """The peer comes second, so whatever the two share is paid for by us."""
        dist.barrier()
        began = time.perf_counter()
        made = self.peers.get(task.peers)
        elapsed = largest([(time.perf_counter() - began) * 1e6])
        return [self.startup, *(Timing(peer, elapsed, "") for peer in made)]

    def _plans_and_their_models(self, size: int) -> list[Named]:
        """Each contender counts with the fastest of its algorithms."""
        native = ext.AlgorithmCollectionBuilder().build_default_algorithms()
        kind, names = cases.STAGED, ["staged"]
        if size <= cases.SMALL_SIZES[-1]:
            kind, names = cases.PACKETS, ["packet", "allpair_packet"]
        models = [native[f"default_allreduce_{name}"] for name in names]
        examples = plans_in(sorted(EXAMPLE_PLANS.glob("*.py")))
        group = self.ours.group
        return [Named(cases.PLANS, cases.PLANS, group, examples), Named(kind, kind, group, models)]

    def _timer_for(self, task: cases.Task) -> Timer:
        timer = replace(self.timer, rounds=NOISY_ROUNDS) if task.part in NOISY_PARTS else self.timer
        return replace(timer, round_seconds=EAGER_ROUND_SECONDS) if task.part == "eager" else timer

    def _contenders(self, task: cases.Task) -> list[Contender]:
        settings = {"MSCC_CACHE_BYTES": "0"} if task.part.startswith("staged") else {}
        if task.part == "host_memory":
            settings["MSCC_PEER_ACCESS"] = "off"
        if blocks := {"few_blocks": cases.FEW_BLOCKS, **cases.BLOCKS_OF}.get(task.part):
            limited = self.group_under(**settings, MSCC_MAX_BLOCKS=str(blocks))
            return [limited, *self.peers_with[blocks].get(task.peers)]
        if task.part == "grouped":
            return [
                self.ours,
                fused.GroupedBroadcasts(cases.GROUPED, cases.GROUPED, self.ours.group),
            ]
        ours = self.group_under(**settings) if settings else self.ours
        field = [ours, *self.peers.get(task.peers)]
        if task.part == "plans":
            field += self._plans_and_their_models(task.size)
        return [*map(usage.ThenKernel, field)] if task.part == "then_kernel" else field

    def _collective(self, task: cases.Task) -> list[Timing]:
        field = self._contenders(task)
        self.watchdog.turn(OURS)
        dtype = torch.bfloat16 if self.job.on_gpu else torch.float32
        if task.part == "norm":
            rows = fused.NormCase(task.size, cases.WIDTH_OF[task.op], self.device)
            return self.timer.measure(rows, field, task.graph)
        make = usage.ChangingCase if task.part == "eager" else Case
        case = make(task.op, task.size, dtype, self.device)
        assert not self.expandable or _is_expandable(case.buffers.input)
        return self._timer_for(task).measure(case, field, task.graph)

    def _dispatch_and_combine(self, task: cases.Task) -> list[Timing]:
        peers = self.peers.get(task.peers)
        field = [moe.GatherAndScatter(peer) if isinstance(peer, Group) else peer for peer in peers]
        self.watchdog.turn(OURS)
        case = moe.MoeCase(task.size, self.device)
        timings = self.timer.measure(case, [moe.Dispatching(self.ours), *field], task.graph)
        return [*timings, case.as_a_copy(self.ours)]

    def _end_to_end(self, task: cases.Task) -> list[Timing]:
        from benchmarks import decoding, training  # seconds of imports that others do not need

        peers = self.peers_in_decoding if task.part == "decode" else self.peers
        groups = [self.ours, *(p for p in peers.get(task.peers) if isinstance(p, Group))]
        self.watchdog.turn(OURS)
        make = decoding.Workload if task.part == "decode" else training.Workload
        workload, entries = make(task, self.device), []
        for group in groups:
            with self.timer.attempt(group, task.op):
                entries.append(workload.entry(group))
        return self._timer_for(task).race(entries)

    def _run(self, task: cases.Task) -> None:
        self.watchdog.turn(OURS)
        end_to_end = task.part in cases.END_TO_END
        if task.part.endswith("expandable") and not self.expandable:
            _use_expandable_segments()
            self.expandable = True
        if task.part == "host_memory" and task.size == cases.HOST_SIZES[-1]:
            rate = gpu.link_rate()
            if self.log:
                self.log.add("setup", **{LINK_RATE: round(rate, 1)})
        if task.part == "startup":
            timings = self._start_up(task)
        elif task.part.endswith(cases.AFTER_COMPUTE):
            timings = [after_compute.measure(self.ours, task.size, task.graph)]
        elif task.part == "moe":
            timings = self._dispatch_and_combine(task)
        elif end_to_end:
            timings = self._end_to_end(task)
        else:
            timings = self._collective(task)
        for timing in timings:
            if self.log:
                kind, name = timing.contender.kind, timing.contender.name
                self.log.add_time(task, self.job.ranks, kind, name, timing.rounds_us, timing.path)
        gc.collect()  # never by itself: within a capture, it could destroy another graph
        if self.job.on_gpu and (end_to_end or task.part == "moe" or task.size >= RELEASE_FROM):
            torch.cuda.empty_cache()

    def run(self) -> None:
        for part, tasks in itertools.groupby(self.job.tasks, lambda task: task.part):
            began = time.monotonic()
            for task in tasks:
                if largest([time.monotonic()])[0] < self.orders.deadline:
                    self._run(task)
                self.index += 1
            if self.log:
                self.log.took(f"  {part}, {self.job.layout}", began)
        self.watchdog.turn("")
        if self.job.on_gpu:
            torch.cuda.synchronize()
        for peers in (
            self.peers,
            *self.peers_with.values(),
            self.peers_in_decoding,
        ):
            peers.close()
        largest([0])


def serve(orders: Orders) -> NoReturn:
    """Ends without taking its groups apart, which would cost seconds, and never returns into the
    clean-up of the launcher that forked it."""
    try:
        warnings.filterwarnings("ignore", category=FutureWarning)
        torch.set_num_threads(1)
        gc.disable()
        gc.freeze()
        Rank(orders).run()
        os._exit(0)
    except BaseException:
        traceback.print_exc(limit=-4)
    finally:
        os._exit(1)


if __name__ == "__main__":
    _launch.adopt_mpi_rank()
    serve(pickle.loads(Path(sys.argv[1]).read_bytes()))
